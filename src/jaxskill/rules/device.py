"""Causes of device time, found in the equations of a program and priced by its profile."""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxskill.answer import where
from jaxskill.probe.diagnosis_records import SavedProgram
from jaxskill.probe.frames import Frame
from jaxskill.rules.account import total
from jaxskill.rules.evidence import Evidence, Found, Verdicts, listed, rule, top
from jaxskill.rules.pricing import Priced
from jaxskill.step import HOLDERS, INPUTS, LOOPS, UPDATES, VIEWS, Step, size, type_text

MIN_SAVING_S = 0.1
NOTE_SHARE = 0.1  # of the function's device time. A smaller part may be a stray of the matching.
WARNING_S, RUN_SHARE, STEP_SHARE = 0.2, 0.15, 0.25
SMALL_PART = 16  # something this many times smaller than an array is a small part of it
READS = ["device", "time"]


@dataclass
class Waste:
    """One cause at one place. `seconds` is what its fix would save."""

    cause: str
    node: int
    seconds: float
    message: str
    fix: str
    related: list[Frame | None] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    is_certain: bool = True
    at: Frame | None = None  # in place of the node's line


def _findings(evidence: Evidence, find: Callable[[Priced], Iterable[Waste]]) -> Verdicts:
    """Sum each cause over its lines and programs, and report it once, where it costs most."""
    causes: dict[str, list[tuple[Priced, Waste]]] = defaultdict(list)
    for program in evidence.account.pricer.programs if evidence.account.is_recorded else ():
        if program.total_s >= MIN_SAVING_S:
            for waste in find(program):
                causes[waste.cause].append((program, waste))
    for cause, wastes in causes.items():
        wastes.sort(key=lambda pair: -pair[1].seconds)
        program, worst = wastes[0]
        device_s = sum(one.total_s for one in {one for one, _ in wastes})
        seconds = min(device_s, sum(waste.seconds for _, waste in wastes))
        if seconds < max(MIN_SAVING_S, NOTE_SHARE * device_s):
            continue
        run_share, step_share = evidence.account.shares(seconds, program.steady_part(seconds))
        is_serious = worst.is_certain and seconds >= WARNING_S and (run_share >= RUN_SHARE or step_share >= STEP_SHARE)
        others = (waste.at or one.line(waste.node) for one, waste in wastes[1:] if waste.seconds > seconds / 10)
        yield Found(
            "warning" if is_serious else "note",
            worst.at or program.line(worst.node),
            f"{worst.message} That costs about {evidence.spent(seconds)}.",
            worst.fix,
            {"cause": cause, "function": program.name, "op": program.describe(worst.node), **worst.details},
            related=[*worst.related, *others, *program.stack(worst.node)[:3]],
            seconds=seconds,
            steady_s=program.steady_part(seconds),
            estimated=True,
            subject=program.name,
            step_share=seconds / device_s,
            apart_from=() if cause == "argument" else ["missed-donation"],
            also_about=[one.hlo for one in evidence.builds.programs if one.name == program.name and one.hlo],
        )


# Callbacks

MANY_CALLBACKS = 100


@rule("callback-in-step", order=9, cost=True, reads=READS)
def callback_in_step(evidence: Evidence) -> Verdicts:
    """A compiled function stops to call Python again and again: `jax.debug.print`, or another callback.

    The cost is what making the calls takes. The time in your own callback's lines is not counted, and has its rows in
    `time`. It needs 100 calls and 200 ms. A callback that a library keeps in a branch, to raise an error, is no fault.
    """
    account = evidence.account
    for work in account.works.values():
        parts = [part for part in account.parts if part.is_callback and part.work is work]
        program = account.pricer.program_of(work) if parts else None
        if program is None or not (callbacks := program.callbacks()):
            continue
        lines = {program.line(index) for index in callbacks}
        seconds, steady_s = total(part for part in parts if top(part.stack) in lines)
        waited_s = 0.0 if program.estimated_s else program.cost(callbacks)
        seconds, steady_s = seconds + waited_s, steady_s + program.steady_part(waited_s)
        worst = max(callbacks, key=lambda index: (program.seconds[index], program.repeats(index)))
        if seconds < WARNING_S or program.repeats(worst) * max(work.calls, 1) < MANY_CALLBACKS:
            continue
        loops = [one for one in program.holders(worst) if program.nodes[one].primitive in LOOPS]
        is_batched = bool(loops) and "vmap" in program.scopes(worst) and program.line(loops[0]) == program.line(worst)
        when = f"on every turn of the loop at {where(program.line(loops[0]))}" if loops else "in every call"
        fix = (
            "Return the values from the compiled function (from a loop, as its stacked outputs) and use them on the "
            "host afterwards, or call back only now and then, under `jax.lax.cond`."
        )
        if program.nodes[worst].primitive == "pure_callback":
            fix = "Write what it computes with `jax.numpy`, or call it once on all of the data, outside the loop."
        if is_batched:
            when = "once for each lane of `vmap`"
            fix = (
                'Pass `vmap_method="broadcast_all"`. Each argument of the callback then has a leading axis for each '
                "`vmap`, and so must its results. If it can handle only one item, loop over those axes inside it."
            )
        yield Found(
            "warning",
            program.line(worst),
            f"`{evidence.sources.code(program.line(worst))}` makes `{program.name}` stop and call Python {when}. "
            f"That costs about {evidence.spent(seconds)}.",
            fix,
            {"function": program.name, "callback": program.nodes[worst].primitive, "calls": work.calls},
            related=[*(program.line(one) for one in loops), *lines, top(work.stack)],
            seconds=seconds,
            steady_s=steady_s,
        )


# What a loop pays on every turn

LARGE_ELEMENTS = 1 << 14
SMALL_COLLECTIVE_BYTES = 1 << 14
_MOVES = (*UPDATES, *VIEWS, "select_n", "add_any", "add", "slice", "cond", "transpose")


@rule("repeated-copy", order=10, cost=True, reads=READS)
def repeated_copy(evidence: Evidence) -> Verdicts:
    """A large array is rewritten whole, on every turn of a loop or in every call, to change a small part of it.

    `evidence.cause` is `shift` (a concatenation), `select` (a `where` or `cond` around the update), `gradient` (of
    indexing inside a loop), `copy` (XLA could not update it in place) or `argument` (it is not donated). Like the other
    causes of device time, it is a `warning` from 200 ms and either 15% of the run or a quarter of the step.
    """
    return _findings(evidence, lambda program: itertools.chain(_loop_copies(program), _argument_copies(program)))


def _is_small_update(program: Priced, index: int) -> bool:
    node = program.nodes[index]
    if node.primitive not in UPDATES or size(node) < LARGE_ELEMENTS:
        return False
    sizes = sorted(size(program.nodes[operand]) for operand in node.operands)
    changed = sizes[-1] if node.primitive == "pad" else sum(sizes[:-1])
    return changed * SMALL_PART <= size(node)


def _loop_copies(program: Priced) -> Iterator[Waste]:
    for carry in program.where("carry"):
        buffer = program.nodes[carry]
        if size(buffer) < LARGE_ELEMENTS or len(buffer.operands) < 2 or buffer.parent is None:
            continue
        chain, pending = set[int](), buffer.operands[1:]
        while pending:
            index = pending.pop()
            node = program.nodes[index]
            if index > carry and index not in chain and node.primitive in _MOVES and 2 * size(node) > size(buffer):
                chain.add(index)
                pending += node.operands
        updates = [index for index in chain if _is_small_update(program, index)]
        if not updates:
            continue
        update, primitives = (
            max(updates, key=program.seconds.__getitem__),
            {program.nodes[one].primitive for one in chain},
        )
        what = f"all of `{type_text(buffer)}` on every turn of the loop at {where(program.line(buffer.parent))}"
        if program.nodes[update].primitive == "concatenate":
            cause, message = "shift", f"To shift in a small part, `{program.name}` rewrites {what}."
            fix = (
                "Keep a ring buffer: write with `buffer.at[t % n].set(new)`, and read what you need from that "
                "result, at an index modulo n. Give it one spare row if the oldest entry is still needed."
            )
        elif "transpose" in program.scopes(update) and primitives & {"add_any", "add"}:
            cause, message = "gradient", f"The gradient of this indexing adds to {what}."
            fix = (
                "Pass the array as `xs` of `jax.lax.scan`, so that each turn gets its row, or gather before the "
                "loop. If the array is the carry, carry only the rows that the next turn reads."
            )
        elif primitives & {"select_n", "cond"}:
            cause, message = (
                "select",
                f"To choose between the old array and the updated one, `{program.name}` rewrites {what}.",
            )
            fix = "Put the choice on the small part: `buffer.at[i].set(jnp.where(test, new, buffer[i]))`."
        elif primitives & {"add", "add_any"}:
            cause, message = "copy", f"To add to a small part, `{program.name}` rewrites {what}."
            fix = "Add in place, with `buffer.at[i].add(part)`."
        else:
            cause, message = "copy", f"XLA cannot make this small update in place, and so copies {what}."
            fix = (
                "Read nothing from the old array that the update does not depend on: read from the updated array, or "
                "carry what is read next as a value of its own."
            )
        seconds = program.cost(chain)
        if cause == "copy" and not primitives & {"add", "add_any"}:  # an update in place may be slow for other reasons
            seconds = min(seconds, _copying_s(program, size(buffer)))
        yield Waste(cause, update, seconds, message, fix, [program.line(buffer.parent)])


def _copying_s(program: Priced, elements: int) -> float:
    copies = (one for one in program.inserted.values() if "copy" in one.instruction.name)
    return sum(one.seconds for one in copies if one.instruction.shape.elements == elements)


def _argument_copies(program: Priced) -> Iterator[Waste]:
    for index in program.where(*UPDATES[:-2]) if program.calls >= 10 else ():
        node = program.nodes[index]
        argument = program.nodes[program.source(node.operands[0])]
        if argument.primitive == "argument" and _is_small_update(program, index):
            is_eager = program.works[0].kind == "op"
            copier = f"`{argument.name}` is not donated, so `{program.name}` copies"
            fix = f"Donate `{argument.name}` (`donate_argnums`), and use only the result from then on."
            if is_eager:
                copier = "Outside `jit`, this update copies"
                fix = (
                    "Make the update in a jitted function that donates the array (`donate_argnums=0`), and that "
                    "takes the index as an argument. An array that is filled from the host can be a NumPy array."
                )
            seconds = program.seconds[index] if is_eager else _copying_s(program, size(node))
            message = f"{copier} all of `{type_text(node)}` in each of {program.calls} calls, to change a small part."
            yield Waste("argument", index, seconds, message, fix)


@rule("collective-in-loop", order=11, cost=True, reads=READS)
def collective_in_loop(evidence: Evidence) -> Verdicts:
    """The devices exchange a few bytes on every turn of a compiled loop, and so wait for each other each time.

    The usual cause is a `while_loop` under `vmap` over a sharded batch, whose stop test is reduced over all devices.
    These are not reported: collectives of more than 16 KiB, which move real data.
    """
    return _findings(evidence, _loop_collectives)


def _loop_collectives(program: Priced) -> Iterator[Waste]:
    inserted = (
        one for one in program.inserted.values() if one.in_loop and one.instruction.opcode.startswith(("all-", "coll"))
    )
    small = [one for one in inserted if one.instruction.bytes <= SMALL_COLLECTIVE_BYTES]
    if not small or not (loops := program.where(*LOOPS)):
        return
    loop = max(loops, key=lambda one: program.cost(program.inside(one)))
    worst, condition = max(small, key=lambda one: one.seconds).instruction, program.nodes[loop].condition
    message = (
        f"Every turn of the loop at {where(program.line(loop))} waits for an `{worst.label}` of `{worst.shape}` over "
        "the devices."
    )
    fix = "Reduce once after the loop, or keep what the loop needs on one device."
    if condition is not None and program.nodes[condition].shape:
        message += " Under `vmap`, the loop asks all devices whether any lane is still running."
        fix = "Wrap the vmapped function in `jax.shard_map` over the batch axis, so that each device runs its own loop."
    related = [None if condition is None else program.line(condition), top(program.call_stack)]
    yield Waste("collective", loop, sum(one.seconds for one in small), message, fix, related)


# Work that is done again

MIN_CALLS = 5


@rule("repeated-work", order=12, cost=True, reads=READS)
def repeated_work(evidence: Evidence) -> Verdicts:
    """The same values are computed again in every call, or on every turn of a compiled loop.

    Between calls, an argument counts as unchanged when it was the very same array in each of a sample of the calls; for
    a NumPy array, up to 4,096 of its elements are compared too. These are not reported: a timing loop, in which no
    argument changes, and work that XLA has moved out of the loop by itself.
    """
    return _findings(
        evidence, lambda one: itertools.chain(_same_in_every_call(evidence, one), _same_on_every_turn(evidence, one))
    )


def _same_in_every_call(evidence: Evidence, program: Priced) -> Iterator[Waste]:
    arguments = program.where("argument")
    if program.is_cut or len(program.works) != 1 or program.calls < MIN_CALLS:
        return
    work = program.works[0]
    if work.kind == "op" or work.leaves != len(arguments):
        return
    changing = program.dependents(set(arguments) - set(work.unchanged))
    if not changing.intersection(program.results):
        return
    fixed = [
        index
        for index, node in enumerate(program.nodes)
        if index not in changing and node.primitive not in (*INPUTS, *VIEWS, "transpose") and program.seconds[index]
        if not any(one in changing for one in program.holders(index))
    ]
    if not fixed:
        return
    worst = max(fixed, key=program.seconds.__getitem__)
    used = [program.nodes[one].name or "" for one in work.unchanged if worst in program.dependents([one])][:20]
    outer = program.origin(worst).stack[-1:] if work.source is None else _lines_in(program, worst, work.source)
    inputs = f"{listed(used)}, which never changed" if used else "constants"
    shared = {frame for index in changing for frame in program.origin(index).stack}
    only_fixed = [frame for frame in program.origin(worst).stack if frame not in shared]
    line = top(outer) or program.line(worst)
    if line in shared and only_fixed:  # such as the line that asks for the gradient
        line = only_fixed[0]
    is_whole_line = line not in shared
    what = f"`{evidence.sources.code(line)}`"
    if not is_whole_line:
        what = f"the `{program.nodes[worst].primitive}` in {what}, with all that it reads,"
    yield Waste(
        "every-call",
        worst,
        program.cost(fixed) * (1 - 1 / work.calls),
        f"`{program.name}` computes `{program.describe(worst)}` anew in each of {work.calls} calls, from {inputs}.",
        f"Compute {what} once, before the loop, and pass the result in.",
        [line, *outer, top(work.stack)],
        {"unchanged": used[:6]},
        is_certain=is_whole_line or bool(program.nodes[worst].flops),  # XLA fuses the rest, so its share is a guess
    )


def _lines_in(program: Priced, index: int, function: Frame) -> list[Frame]:
    return [
        one for one in program.origin(index).stack if (one.file, one.function) == (function.file, function.function)
    ]


def _same_on_every_turn(evidence: Evidence, program: Priced) -> Iterator[Waste]:
    for loop in program.where(*LOOPS):
        inside = program.inside(loop)[:-1]
        starts = (index for index in inside if program.nodes[index].parent == loop)
        changing = program.dependents(
            index for index in starts if program.nodes[index].primitive in ("carry", "scanned")
        )
        fixed = [
            index
            for index in inside
            if index not in changing and program.nodes[index].primitive not in (*VIEWS, "transpose", "iota")
            if program.looped_s[index]
            and next(one for one in program.holders(index) if program.nodes[one].primitive in LOOPS) == loop
        ]
        if fixed:
            worst = max(fixed, key=program.looped_s.__getitem__)
            yield Waste(
                "every-turn",
                worst,
                sum(program.looped_s[index] for index in fixed),
                f"`{program.describe(worst)}` is computed anew on every turn of the loop at "
                f"{where(program.line(loop))}, although nothing that it depends on changes.",
                "Compute it once, before the loop. For a solve with a fixed matrix, factorise there (`lu_factor`, "
                "`cho_factor`), and only solve in the loop.",
                [program.line(loop)],
            )


# What vmap did

WASTED_SHARE = 0.7  # of the batched work, since running lanes one by one is slower for each
MIN_LANE_S = 1e-6


class BatchedBranch(NamedTuple):
    select: int
    number: int
    nodes: set[int]


def batched_branches(program: Priced) -> Iterator[BatchedBranch]:
    """The branches of each `cond` that `vmap` has turned into a select, with the nodes that only that branch needs."""
    selects: dict[object, list[int]] = defaultdict(list)
    for index in program.where("select_n"):
        node, origin = program.nodes[index], program.origin(index)
        is_guard = any(program.nodes[operand].primitive == "stop_gradient" for operand in node.operands)
        if origin.callees[:1] in (["cond"], ["switch"], ["_cond"]) and not is_guard:
            selects[tuple(origin.stack)].append(index)
    for group in selects.values():
        for number in range(len(program.nodes[group[0]].operands) - 1):
            choices = [program.nodes[index].operands[1:] for index in group]
            results = {one[number] for one in choices if number < len(one) and one.count(one[number]) == 1}
            own = [index for index in results if set(program.users[index]) <= set(group)]
            yield BatchedBranch(group[-1], number, program.only_for(own))


@rule("vmap-waste", order=13, cost=True, reads=[*READS, "device.turns"])
def vmap_waste(evidence: Evidence) -> Verdicts:
    """`vmap` makes every lane do work that few of them need: both branches of a `cond`, or the longest lane's turns.

    The function's first call is evaluated again, to count the lanes that take each branch and the turns of each lane.
    It is a `warning` when 70% of that work is wasted. Without those counts it is a `note`.
    """
    return _findings(evidence, lambda program: itertools.chain(_both_branches(program), _longest_lane(program)))


def _both_branches(program: Priced) -> Iterator[Waste]:
    for select, group in itertools.groupby(batched_branches(program), key=lambda branch: branch.select):
        branches, counted = list(group), program.turns(select, "cond")
        costs = [program.cost(branch.nodes) for branch in branches]
        chosen = counted.chosen if counted and len(counted.chosen) == len(costs) else [1 / len(costs)] * len(costs)
        seconds = sum(cost * (1 - share) for cost, share in zip(costs, chosen, strict=True))
        costliest = max(branches, key=lambda branch: costs[branch.number])
        if not costliest.nodes:
            continue
        line = program.line(max(costliest.nodes, key=program.seconds.__getitem__))
        message = (
            f"Under `vmap`, this `cond` runs all of its branches for every lane. The costliest is at {where(line)}"
        )
        message += (
            f", and {chosen[costliest.number] * counted.lanes:.0f} of {counted.lanes} lanes took it in the first call."
            if counted
            else "."
        )
        lane_s = sum(costs) / (max(program.calls, 1) * program.repeats(select) * (counted.lanes if counted else 1))
        yield Waste(
            "both-branches",
            select,
            seconds,
            message,
            "Use `jax.lax.map` in place of that `vmap`, so that each item runs only its own branch. On an accelerator, "
            "gather the items that need the costly branch, and `vmap` it over those.",
            [line],
            {"taken_percent": [round(100 * share, 1) for share in chosen] if counted else None},
            is_certain=counted is not None and seconds >= WASTED_SHARE * sum(costs) and lane_s >= MIN_LANE_S,
        )


def _longest_lane(program: Priced) -> Iterator[Waste]:
    for loop in program.where("while"):
        counted = program.turns(loop)
        if counted and counted.lanes > 1 and counted.mean < (1 - WASTED_SHARE) * counted.most:
            yield Waste(
                "longest-lane",
                loop,
                program.cost(program.inside(loop)) * (1 - counted.mean / counted.most),
                f"Under `vmap`, this loop runs all {counted.lanes} lanes until the last is done. In the first call "
                f"that took {counted.most} turns, while a lane needed {counted.mean:.0f} on average.",
                "Use `jax.lax.map` in place of that `vmap`, so that each item stops by itself. Or batch items of like "
                "difficulty together, or limit the turns and finish the few slow items apart.",
                details={"lanes": counted.lanes, "most_turns": counted.most, "mean_turns": round(counted.mean, 1)},
            )


# Solvers

MIN_TURNS, SETTLED_SHARE = 50, 0.3
MANY_FIXED_STEPS, MANY_ADAPTIVE_STEPS = 1000, 2000
_IF_STIFF = "If the problem is stiff, use an implicit solver such as `diffrax.Kvaerno5`."
_IF_ILL_CONDITIONED = (
    "If the problem is ill-conditioned, rescale it, or use a method that knows curvature, such as BFGS."
)
_PRECONDITION = "Give it a preconditioner, or solve a small system directly."
_SOLVERS = {
    "diffeqsolve": _IF_STIFF,
    "odeint": _IF_STIFF,
    "minimise": _IF_ILL_CONDITIONED,
    "minimize": _IF_ILL_CONDITIONED,
    "least_squares": "Use a method made for least squares, such as Gauss-Newton or Levenberg-Marquardt.",
    "root_find": "Use Newton's method, or start nearer to the root.",
    "fixed_point": "Use Newton's method, or start nearer to the fixed point.",
    "linear_solve": _PRECONDITION,
    "cg": _PRECONDITION,
    "gmres": _PRECONDITION,
    "bicgstab": _PRECONDITION,
}


@rule("needless-turns", order=14, cost=True, reads=[*READS, "device.turns"])
def needless_turns(evidence: Evidence) -> Verdicts:
    """A compiled loop or a solver takes far more steps than it needs.

    The function's first call is evaluated again with a counter, if the call took under 8 s. Counting gives up once it
    has taken 1.5 s and three times as long as the call. `evidence.cause` is `settled` when the loop's state stopped
    changing, beyond rounding, within the first 30% of its turns. It is `fixed-steps` for a Diffrax solve of 1,000 steps
    with no step size controller, and `many-steps` for any library's solver that takes 2,000. Those two are judged by
    the count alone, so check the fix with `compare`.
    """
    return _findings(evidence, lambda program: _needless_turns(evidence, program))


def _needless_turns(evidence: Evidence, program: Priced) -> Iterator[Waste]:
    loops = sorted(program.where(*LOOPS), key=lambda loop: -program.cost(program.inside(loop)))
    for loop in {program.line(loop): loop for loop in reversed(loops)}.values():
        counted, seconds = program.turns(loop), program.cost(program.inside(loop))
        if counted is None or counted.most < MIN_TURNS:
            continue
        solve, details = _solver_call(evidence, program.line(loop)), {"turns": counted.most}
        name = ast.unparse(solve.func).rpartition(".")[2] if solve else ""
        if counted.settled is not None and counted.settled <= SETTLED_SHARE * counted.most:
            fix = "Stop when the state no longer changes (`jax.lax.while_loop` with a tolerance), or take fewer turns."
            if program.nodes[loop].primitive == "while":
                fix = "Its stop test is not met. Loosen the tolerance to what the dtype can reach, or lower the limit."
            message = (
                f"This loop took {counted.most} turns in the first call of `{program.name}`, but its state stopped "
                f"changing after {counted.settled}."
            )
            saving = seconds * (1 - counted.settled / counted.most)
            yield Waste("settled", loop, saving, message, fix, details={**details, "settled_after": counted.settled})
        elif solve and name == "diffeqsolve" and counted.most >= MANY_FIXED_STEPS and _has_fixed_steps(solve):
            message = f"`diffeqsolve` takes {counted.most} steps of one size, since it has no step size controller."
            fix = (
                "Pass `stepsize_controller=diffrax.PIDController(rtol=..., atol=...)`, with the accuracy that you need "
                "and a solver that estimates its error, such as `Tsit5`."
            )
            yield Waste("fixed-steps", loop, 0.9 * seconds, message, fix, details=details)
        elif solve and counted.most >= MANY_ADAPTIVE_STEPS:
            message = f"`{name}` takes {counted.most} steps."
            fix = (
                f"{_SOLVERS[name]} Also check that its tolerances are no finer than you need, and than the dtype can "
                "give."
            )
            yield Waste("many-steps", loop, 0.9 * seconds, message, fix, details=details)


def _solver_call(evidence: Evidence, line: Frame | None) -> ast.Call | None:
    calls = (node for node in evidence.sources.around(line) if isinstance(node, ast.Call))
    return next((node for node in calls if ast.unparse(node.func).rpartition(".")[2] in _SOLVERS), None)


def _has_fixed_steps(call: ast.Call) -> bool:
    given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    return None not in given and "ConstantStepSize" in given.get("stepsize_controller", "ConstantStepSize")


# Formulations with a cheaper twin

LARGE_KERNEL, LARGE_WINDOW = 400, 64
WIDE = 32  # an axis of this length is worth a matrix product
LONG_SORT = 10_000
_ONLY_ON_CPU = ("grouped-convolution", "median-by-sort")
TIMED_S, ESTIMATED_SHARE = 0.5, 0.3
MANY_TURNS, TINY_TURN_S = 1000, 2e-5


@rule("costly-formulation", order=15, cost=True, reads=READS, explains=["large-intermediate"], on_target=True)
def costly_formulation(evidence: Evidence) -> Verdicts:
    """A line computes something in a way that has a much cheaper equivalent.

    | `evidence.cause` | What was seen | The cheaper way |
    |---|---|---|
    | `direct-convolution` | A kernel of 400 elements or more | An FFT |
    | `grouped-convolution` | `vmap` over kernels, on a CPU | `lax.map` |
    | `sliding-window` | A windowed sum or extreme of 64 elements or more | Running sums; one axis at a time |
    | `full-sort` | A sort or a shuffle, of which a small part is used | `top_k`; drawing indices |
    | `median-by-sort` | A median or quantile of 10,000 elements or more, on a CPU | NumPy |
    | `matrix-norm` | The 2-norm of a matrix, which is an SVD | Power iteration |
    | `sparse-product` | A product of two `BCOO` matrices | Applying them in turn |
    | `many-categoricals` | Many samples of one `categorical` with many classes | `choice` |
    | `explicit-inverse` | An inverse that is only multiplied with a few vectors | `solve` |
    | `dense-selector` | A product with a diagonal or one-hot matrix | Broadcasting; indexing |
    | `product-order` | A large product that is then multiplied with a few vectors | The other order |
    | `only-diagonal` | A product or Jacobian of which only the diagonal is used | `einsum`; `vmap(grad)` |
    | `only-a-slice` | A product of which a small slice is used, such as the last position's logits | Slicing first |
    | `jacobian-mode` | `jacfwd` with far more inputs than outputs, or the reverse | The other mode |
    | `jacobian-product` | A whole Jacobian that is only multiplied with a vector | `jvp` or `vjp` |
    | `broadcast-product` | A product or squared distance, summed out of a broadcast | A matrix product |
    | `serial-loop` | 1,000 tiny turns that do not depend on each other | `vmap` |

    The cost is the measured time of what the cheaper way leaves out, so it is the most that could be saved. In a
    step that is too short to time, or only compiled, it is a `note` from 30% of the work that the shapes imply.
    """
    measured = [] if evidence.is_only_compiled else list(_findings(evidence, lambda one: formulations(evidence, one)))
    yield from measured
    known = {found.evidence["cause"] for found in measured if isinstance(found, Found)}
    for step in evidence.steps:
        program = estimated(step)
        is_timed = any(one.name == program.name and one.total_s >= TIMED_S for one in evidence.account.pricer.programs)
        shares: dict[str, list[Waste]] = defaultdict(list)
        for waste in () if is_timed else formulations(evidence, program):
            shares[waste.cause].append(waste)
        for cause, wastes in shares.items():
            worst, share = max(wastes, key=lambda waste: waste.seconds), min(1, sum(waste.seconds for waste in wastes))
            if cause not in known and share >= ESTIMATED_SHARE:
                known.add(cause)
                yield Found(
                    "note",
                    worst.at or program.line(worst.node),
                    f"{worst.message} By its shapes, that is about {share:.0%} of the work in `{program.name}`.",
                    worst.fix,
                    {"cause": cause, "function": program.name, "op": program.describe(worst.node), **worst.details},
                    related=[*worst.related, *program.stack(worst.node)[:3]],
                    estimated=True,
                    step_share=share,
                    subject=evidence.subject_of(step),
                )


def formulations(evidence: Evidence, program: Priced) -> Iterator[Waste]:
    finders = [
        _convolutions,
        _windows,
        _sorts,
        _library_calls,
        _products,
        _low_rank_updates,
        _jacobians,
        _broadcast_products,
        _serial_loops,
    ]
    wastes = (waste for find in finders for waste in find(program))
    return (waste for waste in wastes if evidence.backend == "cpu" or waste.cause not in _ONLY_ON_CPU)


@functools.cache
def estimated(step: Step) -> Priced:
    """The step with one second shared among its equations, by the work that their shapes imply."""
    saved = SavedProgram(step.saved.name, None, [], None, step.saved.outline, None)
    program = Priced(saved, step.outline, [])
    program.call_stack = step.saved.stack
    program.charge(range(len(program.nodes)), 1.0, in_loop=False)
    return program


def _convolutions(program: Priced) -> Iterator[Waste]:
    convolutions = program.where("conv_general_dilated")
    forward = [index for index in convolutions if "transpose" not in program.scopes(index)]
    for index in forward:  # the backward pass of a small kernel has a large one
        node = program.nodes[index]
        seconds = program.cost(one for one in convolutions if program.line(one) == program.line(index))
        seconds /= sum(program.line(one) == program.line(index) for one in forward)
        if math.prod(node.window) >= LARGE_KERNEL and size(node) >= LARGE_KERNEL:
            message = f"This convolution is computed directly, with a kernel of {'x'.join(map(str, node.window))}."
            fix = 'Use `jax.scipy.signal.fftconvolve`, or `method="fft"`. For a correlation, reverse the kernel.'
            yield Waste("direct-convolution", index, seconds, message, fix)
        elif node.groups > 1 and "vmap" in program.scopes(index):
            message = (
                f"`vmap` over the kernels has made this one convolution of {node.groups} groups, which is slow on a "
                "CPU."
            )
            yield Waste(
                "grouped-convolution", index, seconds / 2, message, "Use `jax.lax.map` in place of that `vmap`."
            )


def _windows(program: Priced) -> Iterator[Waste]:
    for index in program.where("reduce_window_sum", "reduce_window_max", "reduce_window_min"):
        node = program.nodes[index]
        overlap = node.flops / max(size(program.nodes[node.operands[0]]), 1)
        message = f"Each window of {math.prod(node.window)} elements is reduced from scratch, though they overlap."
        if overlap >= LARGE_WINDOW and node.primitive == "reduce_window_sum":
            fix = "Take differences of `jnp.cumsum` along each axis. Subtract the mean first, to keep the precision."
            yield Waste("sliding-window", index, program.seconds[index], message, fix)
        elif overlap >= LARGE_WINDOW and sum(length > 1 for length in node.window) > 1:
            yield Waste("sliding-window", index, program.seconds[index], message, "Reduce along one axis at a time.")


def _sorts(program: Priced) -> Iterator[Waste]:
    for index in program.where("sort"):
        node, scopes = program.nodes[index], program.scopes(index)
        users = program.consumers(index, (*VIEWS, "rev", "neg", "transpose"))
        are_slices = users and all(program.nodes[user].primitive in ("slice", "dynamic_slice") for user in users)
        if {"median", "quantile"} & set(scopes) and node.window[0] >= LONG_SORT:
            message = f"This median or quantile sorts all of `{type_text(node)}`, which is slow on a CPU."
            fix = (
                "Take it with NumPy, outside the jitted function, which selects without sorting. Or take it of a "
                "sample."
            )
            yield Waste("median-by-sort", index, program.seconds[index], message, fix)
        if not users or not are_slices or {"median", "quantile", "unique"} & set(scopes):
            continue
        kept = sum(size(program.nodes[user]) for user in set(users))
        if kept * SMALL_PART > size(node):
            continue
        message = f"All of `{type_text(node)}` is sorted, and only {kept} elements are used."
        fix = "Use `jax.lax.top_k` (on the negated values for the smallest), or `argmax` or `argmin` for just one."
        seconds = program.cost(one for one in program.where("sort") if program.origin(one) is program.origin(index))
        if "shuffle" in scopes:
            message = f"Drawing {kept} elements without replacement shuffles all of `{type_text(node)}`, by sorting it."
            fix = (
                "Shuffle once for each epoch and take slices, or use `jax.random.randint` if a rare repeat does no "
                "harm. Either one draws other numbers."
            )
        yield Waste("full-sort", index, seconds, message, fix)


def _library_calls(program: Priced) -> Iterator[Waste]:
    """Functions of JAX's that do far more than their name suggests."""
    for index in program.where("svd"):
        if "norm" in program.scopes(index):
            message = (
                "The 2-norm of a matrix takes a whole SVD of "
                f"`{type_text(program.nodes[program.nodes[index].operands[0]])}`."
            )
            fix = (
                "Estimate it with a few turns of power iteration, started from the last result. If you meant the "
                "Frobenius norm, leave out the `2`."
            )
            yield Waste("matrix-norm", index, program.seconds[index], message, fix)
    for index in program.where("bcoo_spdot_general"):
        message = "A product of two sparse matrices stores a candidate entry for every pair of their entries."
        fix = "Apply them one after the other to the dense operand, as in `a @ (b @ v)`."
        yield Waste("sparse-product", index, program.seconds[index], message, fix)
    for index in program.where("argmax"):
        origin, noise = program.origin(index), program.nodes[program.nodes[index].operands[0]]
        if origin.callees[:1] != ["categorical"] or size(program.nodes[index]) < WIDE:
            continue
        classes = size(noise) // size(program.nodes[index])
        shares_logits = any(size(program.nodes[program.source(one)]) == classes for one in noise.operands)
        if classes >= 4 * WIDE and shares_logits:
            message = (
                f"`categorical` draws a number for each of {classes} classes, for each of its "
                f"{size(program.nodes[index])} samples."
            )
            fix = (
                "Use `jax.random.choice` with `p=jax.nn.softmax(logits)`, which draws one for each sample. It gives "
                "other numbers."
            )
            drawing = (one for one in program.only_for([index]) if program.line(one) == program.line(index))
            yield Waste("many-categoricals", index, program.cost(drawing), message, fix)


def _takes_diagonal(program: Priced, users: list[int] | None) -> bool:
    return bool(users) and all({"diag", "diagonal", "trace"} & set(program.scopes(user)) for user in users or ())


def _sliced_elements(program: Priced, users: list[int]) -> int | None:
    """How many elements the users take, if they all take slices."""
    nodes = [program.nodes[user] for user in set(users)]
    return sum(map(size, nodes)) if all(node.primitive in ("slice", "dynamic_slice") for node in nodes) else None


def _thin_products(program: Priced, index: int, users: list[int] | None) -> int | None:
    """With how many vectors a matrix is multiplied, if that is all that is done with it, and they are few."""
    users = [user for user in users or () if program.nodes[user].primitive not in HOLDERS]  # which pass it inside
    if not users or any(program.nodes[user].primitive != "dot_general" for user in users):
        return None
    node = program.nodes[index]
    vectors = (
        sum(program.nodes[user].flops * program.known_repeats(user) for user in users)
        // program.known_repeats(index)
        // (2 * max(size(node), 1))
    )
    return vectors if len(node.shape) > 1 and vectors * SMALL_PART <= min(node.shape[-2:]) else None


def _products(program: Priced) -> Iterator[Waste]:
    for index in program.where("dot_general"):
        node, users = program.nodes[index], program.consumers(index)
        sources = [program.source(operand) for operand in node.operands]
        for source in sources:
            scopes, matrix = program.scopes(source), program.nodes[source]
            if "inv" in scopes and _thin_products(program, source, program.consumers(source)):
                inverse = [one for one in program.only_for([source]) if "inv" in program.scopes(one)]
                seconds = program.cost(one for one in inverse if program.nodes[one].primitive != "lu")
                message = f"The inverse of `{type_text(matrix)}` is formed only to multiply a few vectors."
                fix = "Use `jnp.linalg.solve(matrix, vectors)`, or `cho_solve` if the matrix is positive definite."
                yield Waste("explicit-inverse", source, seconds, message, fix, [program.line(index)])
            elif (
                {"diag", "one_hot"} & set(scopes)
                and matrix.shape
                and matrix.shape[-1] >= 4 * WIDE
                and len(matrix.shape) > 1
            ):
                kind = "diagonal" if "diag" in scopes else "one-hot"
                message = f"This product multiplies by a {kind} `{type_text(matrix)}`, which is nearly all zeros."
                fix = "Scale by the vector itself, with broadcasting: `d[:, None] * x` or `x * d`."
                if kind == "one-hot":
                    fix = "Index with the integers (`table[ids]`), or sum by them with `jax.ops.segment_sum`."
                seconds = program.cost([index, *program.only_for([source])])
                yield Waste("dense-selector", index, seconds, message, fix, [program.line(source)])
        if "jacfun" in program.origin(index).callees or "transpose" in program.scopes(index):  # not the user's choice
            continue
        combined = program.consumers(index, (*VIEWS, "transpose", "add", "sub"))
        if combined and _takes_diagonal(program, combined):
            message = f"All of the product `{type_text(node)}` is computed, and only its diagonal is used."
            fix = 'Compute just that, as `jnp.einsum("ij,ji->i", a, b)`.'
            yield Waste("only-diagonal", index, program.seconds[index], message, fix, [program.line(combined[0])])
        elif combined and (kept := _sliced_elements(program, combined)) and kept * SMALL_PART <= size(node):
            message = f"All of the product `{type_text(node)}` is computed, and only {kept} of its elements are used."
            fix = "Take that slice of the operand first, and multiply only it."
            yield Waste("only-a-slice", index, program.seconds[index], message, fix, [program.line(combined[0])])
        elif (vectors := _thin_products(program, index, users)) and users:
            reordered = 2 * vectors * sum(size(program.nodes[operand]) for operand in node.operands)
            if reordered * SMALL_PART <= 2 * node.flops and node.parent == program.nodes[users[0]].parent:
                message = (
                    f"The product `{type_text(node)}` is formed only to multiply {vectors} vector{'s' * (vectors > 1)}."
                )
                fix = "Multiply the vectors first: `a @ (b @ v)`, or use `jnp.linalg.multi_dot`."
                yield Waste("product-order", index, program.seconds[index], message, fix, [program.line(users[0])])


def _low_rank_updates(program: Priced) -> Iterator[Waste]:
    for index in program.where("dot_general"):
        node = program.nodes[index]
        rank = node.flops // (2 * max(size(node), 1))
        if len(node.shape) != 2 or rank * SMALL_PART > min(node.shape) or "transpose" in program.scopes(index):
            continue
        sums = [
            one
            for one in program.consumers(index, (*VIEWS, "mul", "div")) or ()
            if program.nodes[one].primitive == "add"
        ]
        readers = [
            one
            for total in sums
            for one in program.consumers(total) or ()
            if program.nodes[one].primitive == "dot_general"
        ]
        forward = [one for one in readers if "transpose" not in program.scopes(one)]
        rows = sum(program.nodes[one].flops for one in forward) // (2 * size(node))
        if forward and rows <= min(node.shape):
            lines = {program.line(one) for one in (index, *forward)}
            full = [
                one
                for one, other in enumerate(program.nodes)
                if size(other) == size(node) and program.line(one) in lines
            ]
            message = (
                f"Two factors of rank {rank} are multiplied out to `{type_text(node)}`, only to be applied to {rows} "
                "rows."
            )
            fix = "Apply the parts one by one, as in `x @ w + (x @ a) @ b`."
            yield Waste("product-order", index, program.cost(full), message, fix, [program.line(forward[0])])


def _jacobians(program: Priced) -> Iterator[Waste]:
    calls: dict[Frame, list[int]] = defaultdict(list)
    for index, node in enumerate(program.nodes):
        origin = program.origin(index)
        if "jacfun" in origin.callees and node.primitive not in INPUTS:
            calls[origin.stack[len(origin.callees) - 1 - origin.callees[::-1].index("jacfun")]].append(index)
    for line, members in calls.items():
        inside = set(members)
        results = [
            index for index in members if index in program.results or not inside.issuperset(program.users[index])
        ]
        iotas = [program.nodes[index].shape for index in members if program.nodes[index].primitive == "iota"]
        basis = max((shape[0] for shape in iotas if len(shape) == 2 and shape[0] == shape[1]), default=0)
        if not results or basis < WIDE:
            continue
        result = max(results, key=lambda index: size(program.nodes[index]))
        users, seconds, whole = program.consumers(result), program.cost(members), type_text(program.nodes[result])
        other_side = sum(size(program.nodes[index]) for index in results) / basis
        is_reverse = any("transpose" in program.scopes(index) for index in members)
        if other_side * SMALL_PART <= basis:
            used, better, passes = ("jacrev", "jacfwd", "output") if is_reverse else ("jacfwd", "jacrev", "input")
            message = (
                f"`{used}` makes a pass for each of {basis} {passes}s, where the other mode needs "
                f"{math.ceil(other_side)}."
            )
            yield Waste("jacobian-mode", result, seconds, message, f"Use `jax.{better}`.", at=line)
        elif _takes_diagonal(program, users):
            message = f"All of the Jacobian `{whole}` is computed, and only its diagonal is used."
            fix = (
                "If each output depends only on its own input, use `jax.vmap(jax.grad(f))`, or one `jax.jvp` with ones."
            )
            yield Waste("only-diagonal", result, seconds, message, fix, at=line)
        elif _thin_products(program, result, users):
            message = f"All of the Jacobian or Hessian `{whole}` is computed, only to multiply a few vectors."
            fix = "Use `jax.jvp` or `jax.vjp`. For a Hessian, that is `jax.jvp(jax.grad(f), (x,), (v,))[1]`."
            yield Waste("jacobian-product", result, seconds, message, fix, at=line)


def _broadcast_products(program: Priced) -> Iterator[Waste]:
    for index in program.where("reduce_sum"):
        summed = program.nodes[index].operands[0]
        product = maker = program.nodes[summed]
        is_square = product.primitive in ("integer_pow", "square") or len(set(product.operands)) == 1
        if product.primitive not in ("mul", "integer_pow", "square") or "transpose" in program.scopes(index):
            continue
        if is_square and (maker := program.nodes[product.operands[0]]).primitive != "sub":
            continue
        sides = [size(program.nodes[program.source(operand)]) for operand in maker.operands]
        depth = size(product) // max(size(program.nodes[index]), 1)
        if depth >= WIDE and all(depth < side and side * WIDE <= size(product) for side in sides):
            what = "Squared distances are" if is_square else "A product is"
            message = f"{what} summed out of a broadcast `{type_text(product)}`, element by element."
            fix = "Use a matrix product (`@` or `jnp.einsum`)"
            fix += ": `(a**2).sum(1)[:, None] - 2 * a @ b.T + (b**2).sum(1)`, clipped at zero." if is_square else "."
            members = [index, summed, *product.operands, *_as_large_on_its_line(program, summed)]
            yield Waste("broadcast-product", index, program.cost(members), message, fix)


def _as_large_on_its_line(program: Priced, index: int) -> Iterator[int]:
    """The nodes of the same line that make or read an array of this size, such as those of its gradient."""
    line, elements = program.line(index), size(program.nodes[index])
    for other, node in enumerate(program.nodes):
        sizes = (size(program.nodes[one]) for one in (other, *node.operands))
        if line and node.primitive not in HOLDERS and elements in sizes and program.line(other) == line:
            yield other


def _serial_loops(program: Priced) -> Iterator[Waste]:
    for loop in program.where("scan"):
        node, inside = program.nodes[loop], program.inside(loop)
        seconds, turns = program.cost(inside), (node.length or 0) * program.repeats(loop) * max(program.calls, 1)
        if (node.length or 0) < MANY_TURNS or seconds > TINY_TURN_S * turns:
            continue
        has_effects = set(inside).intersection(program.callbacks())
        if has_effects or any(program.nodes[index].primitive in HOLDERS for index in inside[:-1]):
            continue
        carries = [index for index in inside if program.nodes[index].primitive == "carry"]
        if all(_only_collects(program, carry) for carry in carries):
            message = (
                f"This loop runs {node.length} tiny turns one after another, though none depends on an earlier one."
            )
            fix = "Use `jax.vmap` or array operations over all items at once, or `jax.lax.map` with a `batch_size`."
            yield Waste("serial-loop", loop, seconds, message, fix)


def _only_collects(program: Priced, carry: int) -> bool:
    """Whether a carried value is a counter, a total or a result that is filled in, and so no turn reads it."""
    node = program.nodes[carry]
    following = program.nodes[node.operands[-1]]
    is_added_to = following.primitive == "add" and carry in following.operands
    if is_added_to and any(program.nodes[operand].primitive == "constant" for operand in following.operands):
        return True
    is_filled = following.primitive in UPDATES[:-2] and following.operands[0] == carry
    is_unread = program.users[carry] == [node.operands[-1]] and set(program.users[node.operands[-1]]) <= {
        carry,
        node.parent,
    }
    return (is_added_to or is_filled) and is_unread
