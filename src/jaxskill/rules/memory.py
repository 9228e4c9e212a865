"""Device memory that could be saved: copies, temporaries, and arrays that pile up."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxskill.answer import show_bytes, where
from jaxskill.probe.frames import Frame, Stack
from jaxskill.probe.records import (
    AllocatingLine,
    CompiledProgram,
    Floors,
    LargeArgument,
    LargeFunction,
    LargestValue,
    LoweredProgram,
    Share,
)
from jaxskill.rules.evidence import MIB, Evidence, Found, Loop, Verdicts, listed, rule, top
from jaxskill.rules.waste import NOTE_SHARE, TAMED_WARNING_BYTES, causes_of_peak, memory_severity, of_its_need
from jaxskill.step import STATE, Held, Step, root_of, size, total_bytes

WARNING_COPY_BYTES = 20 * MIB
MOST_OF_A_COPY = 0.9  # a donation that saves less of the copy says how much


@rule(
    "missed-donation",
    order=5,
    cost=True,
    reads=["donation"],
    explains=["crash", "repeated-copy"],
    on_target=True,
)
def missed_donation(evidence: Evidence) -> Verdicts:
    """A big argument is replaced by the result on every call, but is not donated, so each call writes a second copy.

    It is reported only when the result is fed back as that argument, and the old array is then freed without being read
    or passed on. An array that you keep, or use after the call, could not be donated. It is a `warning` from three
    calls and a saving of 20 MiB. On one device, the saving leaves out what would then need room of its own, such as
    the gradient of the largest layer, or a copy of the field that a stencil reads.

    It also reports a donated argument that no result can reuse, and (as an `error`) a crash from using an array after
    donating it. With `--target` no call is seen, so any state that a result replaces counts.
    """
    if evidence.is_only_compiled:
        yield from filter(None, (_undonated_state(evidence, step) for step in evidence.steps))
        return
    crash, donor = evidence.crash, evidence.donation.last_donor
    if crash and donor and re.search(r"(Array|[Bb]uffer) has been deleted|deleted or donated", crash.message):
        yield Found(
            "error",
            _alias_line(evidence, crash.stack) or top(crash.stack),
            f"{where(top(crash.stack))} uses an array that was deleted. The last donation was "
            f"{listed(donor.arguments)}, to `{donor.name}` at {where(top(donor.stack))}.",
            f"Use the result of `{donor.name}` from there on. To keep an earlier value, copy its arrays before the "
            "call with `jax.tree.map(jnp.copy, value)`: a second name, list or dict holds the same arrays.",
            {"function": donor.name, "arguments": donor.arguments},
            related=[top(crash.stack), top(donor.stack)],
            subject="crash",
        )
    seen = set()
    for function in evidence.donation.functions:
        namesakes = (one for one in evidence.steps if one.saved.name == function.name)
        step = next((one for one in namesakes if one.saved.source == function.source), None)
        if (found := _undonated(function, step)) and found.at not in seen:
            seen.add(found.at)
            found.subject = function.name
            needed = step.saved.needed_bytes if step else None
            found.step_share = min(1, (found.memory_bytes or 0) / needed) if needed else None
            yield found


def _alias_line(evidence: Evidence, raised: Stack) -> Frame | None:
    """The line that gave a second name, which the raising line uses, to what the donating call is given."""
    sources, donor = evidence.sources, evidence.donation.last_donor

    def names_at(line: Frame | None) -> set[str]:
        return {
            node.id for node in sources.around(line) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        }

    donated = names_at(top(donor.stack)) if donor else set()
    for name in sorted(names_at(top(raised)) - donated):
        made = sources.assignment(raised[0], name)
        assignment = sources.own_statement(made)
        if isinstance(assignment, ast.Assign):
            pairs = zip(
                *(getattr(side, "elts", [side]) for side in (assignment.targets[0], assignment.value)), strict=False
            )
            value = next((ast.unparse(value) for target, value in pairs if ast.unparse(target) == name), "")
            if re.sub(r"^(dict|list|tuple)\((.*)\)$", r"\2", value) in donated:
                return made
    return None


def _undonated_state(evidence: Evidence, step: Step) -> Found | None:
    saved = step.saved
    is_state = (
        is_replaced and (role in STATE or not step.differentiates)
        for is_replaced, role in zip(step.replaced, step.roles, strict=True)
    )
    spare = [one for one, is_spare in zip(saved.arguments, is_state, strict=True) if is_spare and not one.donated]
    copied, names = sum(one.device_bytes for one in spare), list(dict.fromkeys(root_of(one.name) for one in spare))
    if not (spare and (severity := memory_severity(evidence, step, copied, WARNING_COPY_BYTES))):
        return None
    return Found(
        severity,
        saved.source or top(saved.stack),
        f"The state is not donated, so the results that replace it take up to {of_its_need(step, copied)}.",
        "If the caller replaces it by the result, donate it. `fit --plan` gives the option to write, and the saving.",
        {"function": saved.name, "arguments": names, "calls": 0, "unusable": []},
        related=[top(saved.stack)],
        memory_bytes=copied,
        step_share=copied / (saved.needed_bytes or copied),
    )


def _is_spare(argument: LargeArgument) -> bool:
    replaced = argument.fed_back >= max(2, argument.seen / 2) and argument.dropped >= 1
    return replaced and not (argument.donated or argument.kept or argument.used_later)


def _undonated(function: LargeFunction, step: Step | None) -> Found | None:
    spare = [argument for argument in function.arguments if _is_spare(argument)]
    useless = [one for one in function.arguments if one.donated and one.matched_bytes < one.bytes / 2]
    copied = min(function.free_bytes, sum(argument.matched_bytes for argument in spare))
    name, names, wrong = function.name, [one.name for one in spare], listed(one.name for one in useless)
    at, related = function.source or top(function.stack), [top(function.stack)]
    details = {
        "function": name,
        "arguments": names,
        "calls": function.calls,
        "unusable": [one.name for one in useless],
    }
    if copied >= Floors.DONATION_BYTES:
        message = (
            f"`{name}` writes a new {show_bytes(copied)} on each of {function.calls} calls, because "
            f"the caller drops {listed(names)} without donating it."
        )
        if names[0] == "dynamic_nodonate":  # which is how Equinox packs all the arguments
            message = message.replace("`dynamic_nodonate`", "the old state")
            fix = 'Give its `eqx.filter_jit` `donate="all"`, or `"all-except-first"` to keep the first argument.'
        elif all(name.isidentifier() for name in names):
            fix = f"Give its `jax.jit` `donate_argnames={tuple(names)!r}`."
        elif names[0].startswith("flat_args"):  # pmap numbers the leaves of all its arguments
            fix = "Give its `jax.pmap` `donate_argnums`, with the position of each argument that the result replaces."
        else:
            fix = f"Donate {listed(names)} (`donate_argnums`)."
        if useless:
            message += f" {wrong} is donated in its place, and no result can reuse that."
            fix += f" Stop donating {wrong}."
        if any(argument.first_kept for argument in spare):
            fix += " Something still refers to the initial value, which donation will delete."
        # The compiled step counts the bytes of one device, and `copied` may count those of all.
        most = step.most_saved_by_donation if step and step.saved.devices == 1 else None
        saved = copied if most is None else min(copied, most)
        if saved < MOST_OF_A_COPY * copied:
            gain = f"only about {show_bytes(saved)}" if saved else "no memory"
            message += f" Donating saves {gain}, since a temporary would take that room."
        return Found(
            "warning" if saved >= WARNING_COPY_BYTES else "note",
            at,
            message,
            fix,
            details,
            related,
            memory_bytes=saved,
        )
    if (wasted := sum(argument.bytes for argument in useless)) >= Floors.DONATION_BYTES:
        message = (
            f"`{name}` is donated {wrong} ({show_bytes(wasted)}), but no result has its shape and dtype, so it is "
            "not reused."
        )
        fix = f"Donate the argument that the result replaces, or return {wrong} with the dtype that it came in."
        return Found(
            "warning" if wasted >= WARNING_COPY_BYTES else "note",
            at,
            message,
            fix,
            details,
            related,
            memory_bytes=wasted,
        )
    return None


MIN_TEMPORARY_BYTES, MIN_TEMPORARY_RATIO = 96 * MIB, 8
NOTE_TEMPORARY_BYTES, NOTE_TEMPORARY_RATIO = 8 * MIB, 4
MIN_DEVICE_SHARE = 0.01
SCALAR_BYTES = 64  # an input up to this size is a setting rather than data
GROWTH_RANGE = (0.6, 4.0)  # of the process, against a value that XLA does not count, for the one to explain the other
MAX_REQUESTS, ROUNDED_UP = 8, 1.05  # a step asks for its memory in a few large parts, and the message rounds them
PEAK_ROWS_IN_FINDING = 10
MAX_NEXT_LARGEST = 3
NEGLIGIBLE_SHARE = 1e-3  # of a request that failed

_IN_CHUNKS = "Work through its largest axis in chunks (`jax.lax.map(f, xs, batch_size=...)` or `scan`)"
_FUSE_IT = (
    "Put this line, and those that reduce its result, in one function under `jax.jit` that returns only the smaller "
    "arrays. XLA may then fuse it away. If the peak does not fall: "
)


@rule(
    "large-intermediate",
    order=6,
    cost=True,
    reads=["builds.programs"],
    explains=["crash"],
    on_target=True,
)
def large_intermediate(evidence: Evidence) -> Verdicts:
    """A function holds a temporary that dwarfs its inputs and results, or the program ran out of memory.

    The size is that of the biggest buffer left after XLA's fusion. What a CPU library allocates behind XLA's back is an
    estimate, reported only when the process grew by about as much.

    | `evidence.cause` | What holds the memory | The fix |
    |---|---|---|
    | `attention` | A softmax of scores for all pairs of positions | A fused attention, or blocks of queries |
    | `logits` | A softmax or one-hot over a large vocabulary, for all tokens at once | The loss in chunks |
    | `loop-residuals` | What each turn of a `scan` saves for the backward pass | `jax.checkpoint` on its body |
    | `activations` | What many repeated layers save for the backward pass | `jax.checkpoint` on a layer |
    | `per-example-gradients` | A gradient for each example, of which only the sum is used | The gradient of the sum |
    | A cause of `costly-formulation` | A Jacobian taken the expensive way, for example | As there |
    | `null` | Temporaries of one size, 8 times the arguments and results (4 for a `note`) | Chunks, or a matmul |

    A known cause is a `note` from 20% of what its step needs. It is a `warning` from 96 MiB and 40% of the program's
    peak, or from a tenth of the device. An un-jitted operation's short-lived result is judged too. The largest of those
    is reported, and names the next ones. The bits behind a random draw are a `note`, since their fix changes the draws.

    After an out-of-memory crash, or for a step that does not fit its `--target`, it is an `error`, and `evidence.peak`
    splits the need as `fit` does. If the function never compiled, the size is an estimate from before fusion.
    """
    programs = evidence.builds.programs
    if too_large := _step_that_does_not_fit(evidence):
        yield _does_not_fit(evidence, too_large)
        return
    if evidence.out_of_memory:
        yield from _out_of_memory(evidence, programs)
        return
    explained = [item for step in evidence.steps for item in _avoidable(evidence, step)]
    names = {item.evidence["function"] for item in explained}
    unexplained = (_large_temporary(evidence, program) for program in programs if program.name not in names)
    found = [*explained, *filter(None, unexplained)]
    names = {item.evidence["function"] for item in found}
    found += filter(None, (_large_family(evidence, step) for step in evidence.steps if step.saved.name not in names))
    found.sort(key=lambda item: -(item.memory_bytes or 0))
    unjitted = [item for item in found if item.evidence["function"] is None]
    if unjitted:
        _name_next_largest(*unjitted)
    seen: set[object] = set()
    for item in found:
        same = (str(item.at), (item.evidence["function"], item.evidence["cause"]))
        if not seen.intersection(same):
            seen.update(same)
            yield item


def _name_next_largest(largest: Found, *others: Found) -> None:
    """Un-jitted temporaries come and go, so only the largest gets a finding. The next then sets the peak."""
    sizes: dict[Frame, int] = {}
    for other in others:
        if other.at and other.at != largest.at:
            sizes.setdefault(other.at, other.memory_bytes or 0)
    if named := list(sizes)[:MAX_NEXT_LARGEST]:
        places = ", ".join(f"{where(line)} ({show_bytes(sizes[line])})" for line in named)
        largest.fix += f" The peak falls only as far as the next largest un-jitted temporaries allow: {places}."
        largest.related = [*named, *largest.related]


def _avoidable(evidence: Evidence, step: Step) -> Iterator[Found]:
    for cause in causes_of_peak(evidence, step):
        severity = memory_severity(evidence, step, cause.bytes, cause.warning_bytes)
        if severity and not (cause.is_tamed and cause.bytes < TAMED_WARNING_BYTES):
            yield Found(
                severity,
                cause.at,
                f"{cause.message} That holds {of_its_need(step, cause.bytes)}.",
                cause.fix,
                {
                    "function": step.saved.name,
                    "cause": cause.name,
                    "type": cause.type,
                    "temporaries_bytes": step.saved.temp_bytes,
                },
                related=[*cause.related, step.saved.source],
                memory_bytes=cause.bytes,
                subject=evidence.subject_of(step),
                step_share=cause.bytes / (step.saved.needed_bytes or cause.bytes),
            )


def _first_of_the_largest(held: list[Held]) -> Held:
    return max(held, key=lambda one: (one.bytes, -one.value.first if one.value else 0))


def _large_family(evidence: Evidence, step: Step) -> Found | None:
    """Temporaries of one size that together dwarf the arguments and results, for no known cause."""
    families: dict[int, list[Held]] = defaultdict(list)
    for one in step.peak:
        if one.value and one.role in ("activations", "temporaries"):
            families[one.value.shape.elements].append(one)
    family = max(families.values(), key=total_bytes, default=[])
    total, visible = total_bytes(family), step.role_bytes(*STATE, "inputs", "outputs")
    severity = memory_severity(evidence, step, total, TAMED_WARNING_BYTES if len(family) > 1 else MIN_TEMPORARY_BYTES)
    if not severity or total < max(NOTE_TEMPORARY_BYTES, NOTE_TEMPORARY_RATIO * visible):
        return None
    severity = severity if total >= MIN_TEMPORARY_RATIO * visible else "note"
    largest = _first_of_the_largest(family)
    others = f", and {len(family) - 1} more of that size" if len(family) > 1 else ""
    is_saved, is_stacked = largest.role == "activations", bool(largest.value and largest.value.loop)
    if severity == "note" and largest.value and largest.value.writer.computation.callers and not is_stacked:
        return None  # it is made in a loop, and so is a chunk already
    temporary = _Temporary(largest.bytes, largest.what, [], "scan" if is_stacked else "", is_saved)
    severity = "note" if temporary.is_random_bits else severity
    fix = _temporary_fix(evidence, temporary, largest.at)
    if largest.value and largest.value.writer.primitive == "broadcast_in_dim":
        fix = (
            "It only repeats a smaller array. Give that axis to the other operand, by a reshape, and let "
            "`jnp.einsum` broadcast."
        )
    return Found(
        severity,
        largest.at,
        f"`{evidence.sources.code(largest.at)}` makes a temporary {largest.what}{others}, from inputs of "
        f"{show_bytes(step.role_bytes(*STATE, 'inputs'))}. That holds {of_its_need(step, total)}.",
        fix,
        {"function": step.saved.name, "cause": None, "type": largest.what, "temporaries_bytes": step.saved.temp_bytes},
        related=[*(one.at for one in family), step.saved.source],
        memory_bytes=total,
        subject=evidence.subject_of(step),
        step_share=total / (step.saved.needed_bytes or total) / 2,  # less than a known cause of the same size
    )


def _requested_bytes(evidence: Evidence) -> int:
    asked = re.search(
        r"(?:allocat\w+|Used) ([\d.]+) ?([KMGT]?)(?:i?B|bytes)?", evidence.crash.message if evidence.crash else ""
    )
    return int(float(asked[1]) * 1024 ** " KMGT".index(asked[2] or " ")) if asked else 0


def _step_that_does_not_fit(evidence: Evidence) -> Step | None:
    """The largest step, if it exceeds its target, or the program failed to allocate a large part of what it needs."""
    step = evidence.steps[0] if evidence.steps else None
    if step is None or not step.peak or (needed := step.saved.needed_bytes) is None:
        return None
    if evidence.is_only_compiled:
        return step if needed > (step.saved.limit_bytes or math.inf) else None
    if not evidence.out_of_memory or (evidence.crash and evidence.crash.type.endswith("MemoryError")):
        return None
    is_too_large = needed > (step.saved.limit_bytes or math.inf)
    return step if is_too_large or needed / MAX_REQUESTS <= _requested_bytes(evidence) <= ROUNDED_UP * needed else None


def _does_not_fit(evidence: Evidence, step: Step) -> Found:
    saved, needed = step.saved, step.saved.needed_bytes or 0
    roles = Counter[str]()
    for one in step.peak:
        roles[one.role.replace("_", " ")] += one.bytes
    split = ", ".join(f"{role} {show_bytes(size)}" for role, size in roles.most_common(4) if 20 * size >= needed)
    largest, cause = _first_of_the_largest(step.peak), next(iter(causes_of_peak(evidence, step)), None)
    at, what = (
        largest.at,
        f"The biggest value is the {largest.what} ({show_bytes(largest.bytes)}) of "
        f"`{evidence.sources.code(largest.at)}`.",
    )
    temporary = _Temporary(largest.bytes, largest.what, [], "", saved=largest.role == "activations")
    fix = _temporary_fix(evidence, temporary, at)
    if cause and cause.bytes >= NOTE_SHARE * needed:
        at, what, fix = cause.at, f"{cause.message} That holds {show_bytes(cause.bytes)}.", cause.fix
    elif 2 * step.role_bytes(*STATE, "outputs") > needed:
        at, what = saved.source or at, "Most of it is the state."
        fix = "Donate the state, shard it over more devices, or keep less of it. `fit --plan` compiles such edits."
    crash_stack = evidence.crash.stack if evidence.crash else saved.stack
    failure = (
        f"The program ran out of memory at {where(top(crash_stack))}" if evidence.crash else "The step does not fit"
    )
    limit = f", and a device has {show_bytes(saved.limit_bytes)}" if saved.limit_bytes else ""
    return Found(
        "error",
        at,
        f"{failure}. `{saved.name}` needs {show_bytes(needed)} ({split}){limit}. {what}",
        fix,
        {
            "function": saved.name,
            "cause": cause.name if cause and at == cause.at else None,
            "type": largest.what,
            "requested_bytes": _requested_bytes(evidence) or None,
            "needed_bytes": needed,
            "peak": step.peak_rows(needed, PEAK_ROWS_IN_FINDING),
        },
        related=[top(crash_stack), saved.source],
        memory_bytes=needed,
        subject="crash",
    )


@dataclass
class _Temporary(LargestValue):
    estimated: bool = False

    @property
    def is_random_bits(self) -> bool:
        return self.type.startswith("u32[")


def _biggest(evidence: Evidence, program: CompiledProgram) -> _Temporary | None:
    """The biggest temporary that really is in memory."""
    largest = program.largest
    if program.kind == "op":
        combines_arrays = sum(one.bytes > SCALAR_BYTES for one in program.inputs) >= 2
        return _Temporary(**vars(largest)) if largest and program.freed and combines_arrays else None
    if program.hlo is None:
        return None
    from jaxskill import hlo

    buffer = next((one for one in hlo.buffers(evidence.module(program.hlo)) if one.role == "temporary"), None)
    if buffer and buffer.bytes >= Floors.TEMPORARY_BYTES:
        place, shape = hlo.locate(buffer.instruction), str(buffer.shape)
        stack = [Frame(place.file, place.line, place.function or "")] if place else []
        if largest and largest.type.partition("[")[2] == shape.partition("[")[2]:
            return _Temporary(buffer.bytes, shape, largest.stack or stack, largest.primitive, largest.saved)
        return _Temporary(buffer.bytes, shape, stack, primitive="", saved=False)
    # A library fusion on CPU allocates behind XLA's back. The process's own growth gives it away.
    if largest and largest.bytes > program.output_bytes and evidence.program and evidence.backend == "cpu":
        grown = (evidence.program["peak_rss_bytes"] or 0) - program.rss_before_bytes
        if GROWTH_RANGE[0] <= grown / largest.bytes <= GROWTH_RANGE[1]:
            return _Temporary(**vars(largest), estimated=True)
    return None


def _shape(temporary: _Temporary) -> list[int]:
    return list(map(int, re.findall(r"\d+", temporary.type.partition("[")[2].partition("]")[0])))


def _outermost_vmap(evidence: Evidence, biggest: _Temporary, at: Frame) -> Frame | None:
    """The line of the `vmap` that made a temporary for all of its items at once, if the source shows one."""
    elements, stacks = math.prod(_shape(biggest)), []
    for graph in (step.graph for step in evidence.steps):
        for index, node in enumerate(graph.nodes):
            line = graph.line(index)
            if line and line[:2] == at[:2] and size(node) == elements and "vmap" in graph.scopes(index):
                stacks.append(graph.stack(index))
    callers = {frame[:2] for frame in biggest.stack}  # several calls may map the same function
    stack = max(stacks, key=lambda stack: sum(frame[:2] in callers for frame in stack), default=[])
    return next(filter(None, (evidence.sources.transformed_at(frame, "vmap") for frame in reversed(stack))), None)


def _vmap_outside_jit(evidence: Evidence, program: CompiledProgram) -> Frame | None:
    """No jaxpr shows such a `vmap`, so it must name the function that it led to."""
    stack = [program.source, *program.stack] if program.kind != "op" and program.source else program.stack
    for called, caller in reversed(list(itertools.pairwise(stack))):
        vmap = evidence.sources.transformed_at(caller, "vmap")
        calls = (node for node in evidence.sources.around(vmap) if isinstance(node, ast.Call))
        mapped = (ast.unparse(call) for call in calls if ast.unparse(call.func).endswith("vmap"))
        if any(called.function.strip("<>") in re.findall(r"\w+", text) for text in mapped):
            return vmap
    return None


def _fix_for_vmap(vmap: Frame, biggest: _Temporary) -> str:
    fix = (
        f"The `vmap` at {where(vmap)} makes it for all items at once. Use `jax.lax.map(f, xs, batch_size=...)` in its "
        "place, with a batch of about a tenth of the items, and close over what is not mapped. If `f` returns this "
        "array, move the lines that reduce it into `f`."
    )
    if biggest.saved:
        fix += " If the gradient is taken around that map, and not inside `f`, put `jax.checkpoint` on `f`."
    return fix


def _temporary_fix(evidence: Evidence, biggest: _Temporary, at: Frame | None) -> str:
    if biggest.is_random_bits:  # which JAX may make in a loop of its own
        return (
            "Random numbers are made from such arrays of bits. Draw and use them in chunks, with `jax.lax.map` over "
            "split keys. That draws other numbers, so the results will agree only in their distribution."
        )
    if biggest.saved and biggest.primitive == "scan":
        return (
            "The scan saves it for the backward pass. Put `jax.checkpoint` on the scan's body, so that only the carry "
            "is saved. If the carries are too much, scan over blocks of steps, and checkpoint each block."
        )
    if biggest.primitive == "scan":
        return (
            "The scan stacks it, turn by turn. Carry only what is needed afterwards, such as a sum or the last value."
        )
    if at and (vmap := _outermost_vmap(evidence, biggest, at)):
        return _fix_for_vmap(vmap, biggest)
    if biggest.saved:
        return f"{_IN_CHUNKS}. The backward pass needs it too, so put `jax.checkpoint` on the function for one chunk."
    if biggest.primitive == "dot_general":
        return f"{_IN_CHUNKS}, reducing each chunk before the next, or reorder the products so that it is never formed."
    return f"{_IN_CHUNKS}, or rewrite the expression as a matmul or `einsum` so that it is never formed."


def _large_temporary(evidence: Evidence, program: CompiledProgram) -> Found | None:
    if not program.largest and program.temporary_bytes < Floors.TEMPORARY_BYTES:
        return None
    biggest, eager = _biggest(evidence, program), program.kind == "op"
    visible = program.argument_bytes + (0 if eager else program.output_bytes)
    if biggest is None or biggest.bytes < max(MIN_TEMPORARY_BYTES, MIN_TEMPORARY_RATIO * visible):
        return None
    at = top(biggest.stack) or program.source or top(program.stack)
    holder = "un-jitted" if eager else f"in `{program.name}`"
    differentiating = {one.stack[0][:2] for one in evidence.learning.differentiations if one.stack}
    if biggest.primitive != "scan" and any(frame[:2] in differentiating for frame in biggest.stack[1:]):
        biggest = replace(biggest, saved=True)  # chunks alone would all be saved
    has_many_items = next(iter(_shape(biggest)), 0) > 1  # `vmap` puts their axis first
    if has_many_items and (vmap := _vmap_outside_jit(evidence, program)):
        fix = _fix_for_vmap(vmap, biggest)
    else:
        fix = (_FUSE_IT if eager else "") + _temporary_fix(evidence, biggest, at)
    is_large = biggest.bytes >= MIN_DEVICE_SHARE * (program.limit_bytes or 0)
    return Found(
        "warning" if is_large and not biggest.is_random_bits else "note",
        at,
        f"`{evidence.sources.code(at)}`, {holder}, makes a temporary {biggest.type} of "
        f"{show_bytes(biggest.bytes)} from inputs of {show_bytes(program.argument_bytes)}.",
        fix,
        {
            "function": None if eager else program.name,
            "cause": None,
            "type": biggest.type,
            "temporaries_bytes": None if biggest.estimated else program.temporary_bytes or None,
        },
        related=[*biggest.stack[1:2], program.source, top(program.stack)],
        memory_bytes=biggest.bytes,
        estimated=biggest.estimated,
        subject=program.hlo,
    )


def _out_of_memory(evidence: Evidence, programs: list[CompiledProgram]) -> Iterator[Found]:
    assert evidence.crash is not None
    last, stack, wanted = evidence.builds.last_built, evidence.crash.stack, _requested_bytes(evidence)
    options: list[tuple[_Temporary | None, LoweredProgram]] = [
        (_biggest(evidence, program), program) for program in programs if program.kind != "op"
    ]
    if last and last.largest and not any(found and program.name == last.name for found, program in options):
        options.append((_Temporary(**vars(last.largest), estimated=last.kind != "op"), last))
    sized = [(found, program) for found, program in options if found and found.bytes >= NEGLIGIBLE_SHARE * wanted]
    if not sized or evidence.crash.type.endswith("MemoryError"):
        return
    biggest, program = max(sized, key=lambda pair: pair[0].bytes)
    at = top(biggest.stack) or top(stack)
    yield Found(
        "error",
        at,
        f"The program ran out of memory at {where(top(stack))}"
        + (f", asking for {show_bytes(wanted)}" if wanted else "")
        + ". "
        f"The biggest value in `{program.name}` is the {biggest.type} ({show_bytes(biggest.bytes)}) of "
        f"`{evidence.sources.code(at)}`.",
        _temporary_fix(evidence, biggest, at),
        {"function": program.name, "type": biggest.type, "requested_bytes": wanted or None},
        related=[top(stack), program.source],
        memory_bytes=biggest.bytes,
        estimated=biggest.estimated,
        subject="crash",
    )


MIN_GROWTH_BYTES, MIN_GROWTH_ARRAYS, MIN_RISES = 64 * MIB, 12, 3
MAX_JUMP_SHARE = 0.9  # of the growth, that may come at once
MIN_STEPS_SHARE = 0.2  # of all jitted calls, that the growth must span
MIN_EAGER_ARRAYS = 32  # in a loop with no jitted call
MIN_TURNS = 8  # fewer cannot be what drives the growth
LASTING_SHARE = 0.75  # of all jitted calls, that must come before the peak
MAX_KEEPERS = 3  # statements that a fix names


@rule(
    "memory-growth",
    order=7,
    cost=True,
    reads=["growth"],
    explains=["large-intermediate", "crash"],
)
def memory_growth(evidence: Evidence) -> Verdicts:
    """Arrays made by one line pile up on the device as the program loops.

    Live arrays are sampled by the line that made them. It is a `warning` when a line's arrays grow through at least
    four samples, by 64 MiB and 12 arrays or more. Growth that ends before the steps begin, such as loading data or
    making parameters, is no fault. It is an `error` when the program then ran out of memory. It is a `note` on a CPU
    if the program converts that much to NumPy, in the loop or after it. It then uses the arrays, and only on an
    accelerator would it gain by moving them to the host. The fix names the statements of the loop that append or store
    that line's result. That is read from the source, and not measured.
    """
    found = [(_growth(evidence, key, line), key, line) for key, line in evidence.growth.lines.items()]
    growing = [(item, evidence.sources.outermost_loop(line.stack) or key) for item, key, line in found if item]
    by_loop: dict[object, Found] = {}
    for item, loop in sorted(growing, key=lambda pair: -(pair[0].memory_bytes or 0)):
        largest = by_loop.setdefault(loop, item)
        largest.related = [*largest.related, item.at]
    yield from by_loop.values()


def _growth(evidence: Evidence, key: str, line: AllocatingLine) -> Found | None:
    samples = evidence.growth.samples
    sizes = [sample.lines.get(key, Share(0, 0)) for sample in samples]
    peak = max(range(len(sizes)), key=lambda index: sizes[index].bytes)
    start = max(0, next(index for index, size in enumerate(sizes) if size.bytes or index == peak) - 1)
    changes = [new.bytes - old.bytes for old, new in itertools.pairwise(sizes[start : peak + 1])]
    grown, arrays = sizes[peak].bytes - sizes[start].bytes, sizes[peak].arrays - sizes[start].arrays
    if grown < MIN_GROWTH_BYTES or arrays < MIN_GROWTH_ARRAYS:
        return None
    if sum(change > 0 for change in changes) < MIN_RISES or max(changes) > MAX_JUMP_SHARE * grown:
        return None
    steps, loop = samples[peak].steps - samples[start].steps, evidence.sources.outermost_loop(line.stack)
    if steps < MIN_STEPS_SHARE * evidence.jitted_calls or not (steps or (loop and arrays >= MIN_EAGER_ARRAYS)):
        return None
    at, turns = top(line.stack), _turns(evidence, loop)
    lasted = samples[peak].steps >= LASTING_SHARE * samples[-1].steps
    per_step = round(sizes[peak].bytes / turns) if turns >= MIN_TURNS and lasted else None
    per_second = round(grown / (samples[peak].time_s - samples[start].time_s))
    rate = f"{show_bytes(per_step)} per step" if per_step else f"{show_bytes(per_second)} per second"
    fatal = evidence.out_of_memory and grown >= samples[-1].bytes / 2
    reads = (site for site in evidence.reads.sites if site.stack and site.last_step >= samples[start].steps)
    reader = next((site.stack[0] for site in reads if 2 * site.bytes * site.reads >= grown), None)
    in_use = f" They seem to be needed, since {where(reader)} reads about as much or more." if reader else ""
    return Found(
        "error" if fatal else "note" if reader and evidence.backend == "cpu" else "warning",
        at,
        f"Arrays ({line.type}) made by `{evidence.sources.code(at)}` pile up: {sizes[peak].arrays} were alive, holding "
        f"{show_bytes(sizes[peak].bytes)}, and growing by about {rate}.{in_use}",
        f"{_what_keeps_them(evidence, line.stack)} Store only what you need later (a scalar, every Nth)"
        + ("." if evidence.backend == "cpu" else ", or move them to the host with `jax.device_get`."),
        {
            "arrays": sizes[peak].arrays,
            "type": line.type,
            "per_step_bytes": per_step,
            "per_second_bytes": per_second,
        },
        related=[*line.stack[1:3], loop.at if loop else None],
        memory_bytes=sizes[peak].bytes,
        subject="crash" if fatal else None,
    )


def _what_keeps_them(evidence: Evidence, stack: Stack) -> str:
    """The statements of the loop that put the result of this stack into a container just as it is."""
    turn = evidence.sources.innermost_turn(stack)
    statements = evidence.sources.statements(turn)
    loops = [node for node in statements if isinstance(node, (ast.For, ast.While))]
    keepers = []
    if turn and loops:
        own = statements[-1]
        made = {node.id for node in ast.walk(own) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for statement in (node for node in ast.walk(loops[-1]) if isinstance(node, ast.stmt)):
            stored = _stored_values(statement)
            if (stored and statement is own) or not made.isdisjoint(map(ast.unparse, stored)):
                keepers.append(turn._replace(line=statement.lineno))
    if not keepers:
        return "Find the list, dict or cache that keeps them."
    places = " or ".join(f"`{evidence.sources.code(keeper)}` ({where(keeper)})" for keeper in keepers[:MAX_KEEPERS])
    return f"They seem to be kept by {places}."


def _stored_values(statement: ast.stmt) -> list[ast.expr]:
    """What a statement appends to a container or sets as its item, with tuples, lists and dictionaries opened."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="append"), [value])) | ast.Assign([ast.Subscript()], value):
            if isinstance(value, (ast.Tuple, ast.List, ast.Dict)):
                return [part for part in ast.iter_child_nodes(value) if isinstance(part, ast.expr)]
            return [value]
    return []


def _turns(evidence: Evidence, loop: Loop | None) -> int:
    """How often a loop made its most frequent jitted call."""
    sites = (site for site in evidence.sites if site.kind != "op")
    return max((site.count for site in sites if evidence.sources.outermost_loop(site.stack) == loop), default=0)
