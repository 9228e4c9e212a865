"""Loops that run op by op, and the words that tell a user what to put under `jit`.

The advice comes from the probe's trials, in which that very code was traced.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeGuard, TypeVar

from jaxskill.answer import show_ms, where
from jaxskill.probe.diagnosis_records import TRIALS, JitObstacle, JitObstacleKind, Region
from jaxskill.probe.frames import Frame, Stack
from jaxskill.probe.records import CallSite, ReadSite
from jaxskill.rules.account import CONVERTERS, PLOTTING, Spent, by_line, package, total, while_idle
from jaxskill.rules.evidence import MAX_CODE_LETTERS, Evidence, Found, Loop, Verdicts, iterating_builtin, listed, rule

T = TypeVar("T")
SiteT = TypeVar("SiteT", CallSite, ReadSite)

MANY_OPS, MANY_OPS_S = 1500, 0.03
MANY_SLOW_OPS, MANY_SLOW_OPS_S = 100, 0.4
MIN_SLOW_REPEATS = 20  # of one operation. Fewer are set-up, however slow.
MIN_RUNNING_SHARE = 0.01
MIN_OPS_PER_STEP = 3.9  # four, allowing for a first or last step that has none
MAX_OPS_PER_STEP = 2000  # with more, the jitted call is not the loop's step
LIBRARY_LOOP_CALLS = 200
HOLDING_SHARE = 0.9  # of the operations, that the loop which is blamed must hold
PLUMBING_S, PLUMBING_SHARE, PLUMBING_STEP_SHARE = 0.2, 0.1, 0.4
HIDDEN_IDLE_SHARE = 0.2  # a device that is idle for less of the dispatching is not waiting for it
HIDDEN_WAIT_SHARE = 0.2  # of the dispatching, that the host must wait for a step which hides it
FUSED_SHARE = 0.5  # of the device time of element-wise operations, that fusing them is taken to save
_HEAVY_OP = re.compile(
    r"matmul|dot|einsum|conv_|convolve|solve|sort|fft|cholesky|svd|eig|inv|qr|lu\b|scatter|update_sl|normal"
)
FEW_STEPS = 20  # in a loop with fewer, the first turn may be most of the time
FAR_LONGER, STALL_S = 2, 0.2  # one garbage collection can add that much to any line
MOST_OPS = 0.7  # a fix that saves a smaller share of the cost says so
ALWAYS_WARNED_SHARE = 0.2  # of the run, however little of it a simple fix saves
TAKING_APART = re.compile(r"_?(unstack|(dynamic_)?slice|squeeze|gather)")
_PREPARING_AN_INDEX = re.compile(r"convert_element_type|less|lt|add|select_n|broadcast_in_dim|_broadcast_arrays")
_FILLING = re.compile(r"_?(convert_element_type|broadcast_in_dim|stage|squeeze|scatter|concatenate|iota|reshape)")
_COMPARING = re.compile(r"(less|greater|not)(_equal)?|equal|lt|le|gt|ge|eq|ne")
_ASSEMBLERS = ("stack", "vstack", "hstack", "concatenate")


@rule(
    "eager-dispatch", order=1, cost=True, reads=["calls.sites"], explains=["host-sync", "call-overhead"], tries_jit=True
)
def eager_dispatch(evidence: Evidence) -> Verdicts:
    """A Python loop runs JAX operation by operation, paying for a dispatch each time and getting no fusion.

    It is reported from 1,500 operations and 30 ms, or from 100 and 400 ms. Beside a jitted step, arithmetic counts from
    four operations a step, as in an un-jitted optimiser update. Splitting a key, slicing a batch or adding to a total
    counts only once it takes 200 ms and a fifth of the run, or a tenth of the run and 40% of the steady step. The cost
    is the sampled time that JAX spent on the host for those lines, plus half of the device time of their element-wise
    operations. Beside a step that keeps the device busy, only the time in which it is idle counts. Where two loops in
    turn call one function, its operations are shared between them by a sample, to within about a quarter. A loop that
    several lines call is reported once, and so are loops that one traced fix covers.

    The fix names up to three places to put under `jit`, with their arguments and results. `evidence.fix_was_traced`
    says that just those functions were traced when the program had ended, and that they froze nothing which was seen to
    change. Small ones were also compiled. One that took longer to compile than it would save is left out, and if no
    other is left, the fix says so. None was run, so prove the gain with `compare`. Where `jit` refuses a line, the fix
    says why. The finding is weighed by what its fix saves, but stays a `warning` from a fifth of the run. Operations
    that a plotting library makes get a `note`, and so does a function that is timed both with and without `jit`.
    [slow.md](slow.md#how-the-advice-to-jit-is-tried) has the trial's limits.
    """
    groups: dict[Loop | Frame, list[CallSite]] = {}
    if evidence.calls and not evidence.calls.jit_disabled:
        for site in evidence.calls.sites:
            if site.stack:
                groups.setdefault(outer_loop(evidence, site.stack), []).append(site)
    callers: dict[Loop | Frame, list[Loop | Frame]] = {}  # of the loop that does the work, the busiest first
    for outer in sorted(groups, key=lambda outer: -_count(groups[outer])):
        inner, _ = _responsible_loop(evidence, [site for site in groups[outer] if site.kind == "op"])
        callers.setdefault(inner or outer, []).append(outer)
    findings: list[Found] = []
    for outers in callers.values():
        if found := _eager_ops(evidence, outers, [site for outer in outers for site in groups[outer]]):
            if earlier := next((one for one in findings if _can_be_joined(evidence, one, found)), None):
                _add_to(evidence, earlier, found)
            else:
                findings.append(found)
    yield from findings


def _can_be_joined(evidence: Evidence, first: Found, second: Found) -> bool:
    """Only a traced fix is sure to name its place, so that the same words mean the same edit.

    A loop that the user ignores stays apart, or its comment would hide the other loop too.
    """
    if not (first.evidence["fix_was_traced"] and first.fix == second.fix and first.severity == second.severity):
        return False
    return not any(evidence.is_ignored(found, "eager-dispatch") for found in (first, second))


def _add_to(evidence: Evidence, found: Found, other: Found) -> None:
    """Let a finding stand for another loop too, since its fix covers both."""
    own_s, other_s = found.seconds or 0, other.seconds or 0
    found.seconds = own_s + other_s
    found.saving = (found.saving * own_s + other.saving * other_s) / found.seconds
    found.keeps_severity = evidence.share(found.seconds) >= ALWAYS_WARNED_SHARE
    found.evidence["operations"] += other.evidence["operations"]
    found.message += f" With the same work at {where(other.at)}, it is {evidence.spent(found.seconds)}."
    found.related = [other.at, *found.related]
    found.also_about = [found.subject, *found.also_about, other.subject, *other.also_about]
    if evidence.is_in_steady_loop(other.subject):
        found.subject, found.steady_s = other.subject, other.steady_s


def outer_loop(evidence: Evidence, stack: Stack) -> Loop | Frame:
    return evidence.sources.outermost_loop(stack) or stack[-1]


def _count(sites: list[CallSite]) -> int:
    return sum(site.count for site in sites)


def _eager_parts(evidence: Evidence, outers: list[Loop | Frame]) -> list[Spent]:
    eager = (part for part in evidence.account.parts if part.is_eager and part.stack)
    return [part for part in eager if outer_loop(evidence, part.stack) in outers]


def _on_host(parts: list[Spent]) -> list[Spent]:
    return [part for part in parts if part.activity in ("dispatch", "python")]


def _eager_cost(
    evidence: Evidence, loop: Loop | None, parts: list[Spent], ops: list[CallSite], step: CallSite | None
) -> tuple[float, float | None]:
    """Its seconds, and those between steps. A run without samples has the pauses before the operations instead."""
    if not evidence.account.is_recorded:
        return sum(site.seconds for site in ops), None
    if step and _is_hidden_behind(evidence, step, parts):
        return while_idle(_on_host(parts))
    host_s, steady_host_s = total(_on_host(parts))
    retracing_s = total(part for part in parts if part.activity == "trace" and part.build is None)[1]
    device_s, steady_device_s = total(
        part for part in parts if part.activity == "device" and not _HEAVY_OP.search(part.name)
    )
    steady = evidence.account.record.steady
    if steady and 0 < steady.steps < FEW_STEPS and loop in dict(evidence.sources.loops(steady.stack)):
        host_s = min(host_s, steady_host_s * (steady.steps + 2) / steady.steps)  # `jit` would trace once too
    return host_s + retracing_s + FUSED_SHARE * device_s, steady_host_s + retracing_s + FUSED_SHARE * steady_device_s


def _is_hidden_behind(evidence: Evidence, step: CallSite, parts: list[Spent]) -> bool:
    """Whether the device nearly always had the step's work while the host dispatched these parts.

    On busy cores even a tiny step is pending most of the time, so the host must also have waited for the step.
    """
    host_s = total(_on_host(parts))[0]
    waits = [part for part in evidence.account.parts if part.activity == "device"]
    step_s = total(part for part in waits if part.work and part.work.stack[:1] == step.stack[:1])[0]
    own_device_s = total(part for part in parts if part.activity == "device")[0]
    is_device_busy = while_idle(_on_host(parts))[0] < HIDDEN_IDLE_SHARE * host_s
    return is_device_busy and own_device_s < host_s < step_s / HIDDEN_WAIT_SHARE


def _eager_ops(evidence: Evidence, outers: list[Loop | Frame], sites: list[CallSite]) -> Found | None:
    ops = [site for site in sites if site.kind == "op"]
    count = _count(ops)
    if count < MANY_SLOW_OPS:
        return None
    loop, lines = _responsible_loop(evidence, ops)
    step, parts = _step_beside(evidence, sites, loop, count), _eager_parts(evidence, outers)
    seconds, steady_s = _eager_cost(evidence, loop, parts, ops, step)
    arithmetic = _count([site for site in ops if not site.plumbing]) if step else count
    is_plumbing = step is not None and arithmetic < MIN_OPS_PER_STEP * step.count
    if is_plumbing:
        of_run, of_step = evidence.share(seconds), evidence.account.shares(seconds, steady_s or 0)[1]
        is_costly = of_run >= ALWAYS_WARNED_SHARE or (of_run >= PLUMBING_SHARE and of_step >= PLUMBING_STEP_SHARE)
        is_reported = seconds >= PLUMBING_S and is_costly
    else:
        is_reported = (arithmetic >= MANY_OPS and seconds >= MANY_OPS_S) or seconds >= MANY_SLOW_OPS_S
    if not is_reported or seconds < MIN_RUNNING_SHARE * evidence.running_s:
        return None
    at, lines = _blamed_line(evidence, ops, lines, parts, step)
    if loop is None and any(conversion.at == at for conversion in evidence.account.record.conversions):
        return None  # which `list-to-array` judges
    names = listed(name for name, _ in _totals(ops, lambda site: site.name).most_common())
    holder = f"The loop at {where(loop.at)}" if loop else f"`{evidence.sources.code(at)}`"
    message = f"{holder} dispatches {count} operations one by one ({names}), about {evidence.spent(seconds)}"
    if step and evidence.sources.has_word([*step.stack], step.name.strip("<>")):  # and is not a library's helper
        calls = sum(site.count - site.backward for site in sites if site.kind != "op" and site.name == step.name)
        if count >= calls:
            message += f": {count / max(1, calls):.0f} for each call of the jitted `{step.name}`"
    assembly, plotter = _assembling_line(parts), _plotting_library(evidence.account.parts, at)
    saving, is_tried = 1.0, False
    if plotter:
        fix = f"`{plotter}` takes JAX arrays apart. Give it NumPy arrays, from `jax.device_get`, in all its calls."
    elif assembly:
        fix = (
            f"`{evidence.sources.code(assembly)}` sends each part to the device by itself. If the parts are NumPy "
            "arrays, join them with NumPy's own `stack`. If they are results, keep them in a list and join them once."
        )
    elif without_jit := _fix_without_jit(evidence, at, loop, ops, is_beside_step=is_plumbing):
        fix = without_jit
    else:
        fix, saving, is_tried = _plan(evidence, at, loop, ops, _on_host(parts), seconds)
        if loop and saving < SMALL_SAVING and (with_numpy := _fix_for_filling(at, ops)):
            fix, saving, is_tried = with_numpy, 1.0, False
        elif loop and step and is_plumbing and not is_tried and not _is_for_its_effect(evidence, at):
            fix, saving = _fix_for_feeding(evidence, at, step), 1.0
    if 0 < saving < MOST_OPS:
        message += f". The fix saves about {saving:.0%} of that"
    if rival := _timed_with_jit(evidence, ops):
        message += f". That looks deliberate, since {where(rival.stack[0])} times `{rival.name}` with `jit`"
    inner = _totals(ops, lambda site: site.stack[0])
    return Found(
        "warning" if _is_repeated(outers[0], ops) and not (plotter or rival) else "note",
        assembly or at,
        f"{message}.",
        fix,
        {"operations": count, "beside": step.name if step else None, "fix_was_traced": is_tried},
        related=[loop.at if loop else None, at, *(line for line, _ in [*lines.most_common(2), *inner.most_common(3)])],
        seconds=seconds,
        steady_s=steady_s,
        saving=saving,
        keeps_severity=evidence.share(seconds) >= ALWAYS_WARNED_SHARE,
        estimated=True,
        subject=outers[0],
        also_about=outers[1:],
    )


def _timed_with_jit(evidence: Evidence, ops: list[CallSite]) -> CallSite | None:
    """The jitted half of a benchmark, if these operations are in a timed call of the same function without `jit`."""
    is_timed = functools.cache(evidence.sources.is_near_a_timer)

    def is_in_timed_call(site: CallSite, name: str) -> bool:
        return any(called.function == name and is_timed(caller) for called, caller in itertools.pairwise(site.stack))

    for jitted in (site for site in evidence.sites if site.kind == "jit" and site.stack and is_timed(site.stack[0])):
        if _count([site for site in ops if is_in_timed_call(site, jitted.name)]) >= _count(ops) / 2:
            return jitted
    return None


def _step_beside(evidence: Evidence, sites: list[CallSite], loop: Loop | None, operations: int) -> CallSite | None:
    """The jitted function that the loop calls in each turn, if there is one."""
    calls = (site for site in sites if site.kind != "op")
    in_loop = (site for site in calls if not loop or loop in dict(evidence.sources.loops(site.stack)))
    step = max(in_loop, key=lambda site: site.count, default=None)
    return step if step and operations < MAX_OPS_PER_STEP * step.count else None


def _is_repeated(outer: Loop | Frame, ops: list[CallSite]) -> bool:
    """Outside any loop of the user's, only a much repeated operation shows that a library is looping."""
    repeated = _count([site for site in ops if site.count >= LIBRARY_LOOP_CALLS])
    is_looping = isinstance(outer, Loop) or repeated >= _count(ops) / 2
    return is_looping and (_count(ops) >= MANY_OPS or max(site.count for site in ops) >= MIN_SLOW_REPEATS)


def _blamed_line(
    evidence: Evidence, ops: list[CallSite], lines: Counter[Frame], parts: list[Spent], step: CallSite | None
) -> tuple[Frame, Counter[Frame]]:
    """The finding's line, and the operations by line in the function that it was chosen from."""
    at = _costliest(lines, parts)
    if isinstance(evidence.sources.own_statement(at), ast.For):  # a generator does the work
        at = _totals([site for site in ops if at in site.stack] or ops, lambda site: site.stack[0]).most_common(1)[0][0]
    calls_own_code = any(at[:2] == frame[:2] for site in ops for frame in site.stack[1:])
    if step and calls_own_code and at[:2] in {frame[:2] for frame in step.stack}:  # it holds both, so look inside it
        lines = _totals(ops, lambda site: _first_apart(site.stack, set(step.stack)))
        line, most = lines.most_common(1)[0]
        at = line if 2 * most >= _count(ops) else at
    return at, lines


def _costliest(lines: Counter[Frame], parts: list[Spent]) -> Frame:
    """The line with most operations, unless another took far longer, as one with an un-jitted transformation does."""
    on_host = _on_host(parts)
    seconds = {line: total(part for part in on_host if line in part.stack)[0] for line in lines}
    busiest, slowest = lines.most_common(1)[0][0], max(seconds, key=seconds.__getitem__)
    return slowest if seconds[slowest] > FAR_LONGER * seconds[busiest] + STALL_S else busiest


def _assembling_line(parts: list[Spent]) -> Frame | None:
    """The line that joins many parts into one array, if that takes most of the time."""
    on_host = _on_host(parts)
    assembling = [part for part in on_host if part.callee and part.callee.function in _ASSEMBLERS]
    return by_line(assembling)[0][0] if assembling and 2 * total(assembling)[0] >= total(on_host)[0] else None


def _plotting_library(parts: list[Spent], at: Frame) -> str | None:
    """The library that takes most of a line's time, if it only draws."""
    on_line = [part for part in parts if at in part.stack and part.activity != "compile"]
    for library in PLOTTING:
        its_own = (part for part in on_line if part.callee and package(part.callee) == library)
        if 2 * total(its_own)[0] > total(on_line)[0]:
            return library
    return None


def _fix_without_jit(
    evidence: Evidence, at: Frame, loop: Loop | None, ops: list[CallSite], *, is_beside_step: bool
) -> str | None:
    """For operations that only move data about."""
    sources = evidence.sources
    builtins = map(iterating_builtin, sources.around(loop.at)) if loop and not loop.is_statement else ()
    if builtin := next(filter(None, builtins), None):
        return f"Python's `{builtin}` takes an array apart element by element. Use the `jax.numpy` function."
    on_line = _beneath(at, ops)
    if _is_ordering_scalars(evidence, at, on_line):
        return (
            f"`{sources.statement(at)}` compares JAX scalars one by one on the host, which `jit` cannot do. Give it "
            "plain numbers: convert each array with `np.asarray` before its items are collected, or each lone scalar "
            "with `float` when it is stored."
        )
    if loop is None or not on_line:
        return None
    comprehensions = [node for node in sources.around(loop.at) if isinstance(node, (ast.ListComp, ast.GeneratorExp))]
    if comprehensions and not loop.is_statement and any(site.name.endswith("unstack") for site in on_line):
        return (
            f"That comprehension takes `{ast.unparse(comprehensions[-1].generators[0].iter)}` apart. Compute its "
            "expression once, on the whole array, or with `jax.vmap`."
        )
    in_loop = [site for site in ops if loop in dict(sources.loops(site.stack))]
    moving = on_line if is_beside_step else in_loop
    moving = [site for site in moving if not (site.plumbing and _PREPARING_AN_INDEX.fullmatch(site.name))]
    is_yielded = any(isinstance(node, ast.Yield) for node in sources.around(at))
    if is_yielded and _count([site for site in on_line if site.plumbing]) >= HOLDING_SHARE * _count(on_line):
        generator = sources.frame_at(at.file, at.line).function
        return (
            f"`{sources.statement(at)}` makes batches by indexing JAX arrays. Convert those to NumPy with `np.asarray` "
            f"at the start of `{generator}`, and their indices too. Indexing then dispatches nothing."
        )
    if moving and _are_mostly(TAKING_APART, moving):
        indexing = _totals(moving, lambda site: site.stack[0]).most_common(1)[0][0]
        if indexing.function != at.function:
            return f"{where(indexing)} indexes JAX arrays. {fix_for_indexing(evidence, indexing)}"
        return fix_for_indexing(evidence, at)
    return None


def _is_ordering_scalars(evidence: Evidence, at: Frame, on_line: list[CallSite]) -> bool:
    """As `sorted`, `heapq` or pandas does, in a loop of its own, for a container of JAX scalars."""
    comparisons, reads = _count(on_line), sum(site.reads for site in _beneath(at, evidence.reads.sites))
    compares_itself = any(isinstance(node, ast.Compare) for node in evidence.sources.around(at))
    is_all_here = bool(on_line) and all(site.stack[0][:2] == at[:2] for site in on_line)
    return is_all_here and not compares_itself and _are_mostly(_COMPARING, on_line) and 2 * reads >= comparisons


def _is_for_its_effect(evidence: Evidence, at: Frame) -> bool:
    """Whether the statement is a bare call, such as an `append`, which cannot move into a jitted function."""
    return isinstance(evidence.sources.own_statement(at), ast.Expr)


def _fix_for_feeding(evidence: Evidence, at: Frame, step: CallSite) -> str:
    """For a line that makes the keys or the batch for a jitted step, where no trial has found a region."""
    return (
        f"Move `{evidence.sources.statement(at)}` into the jitted `{step.name}`, and pass in and return what it "
        f"updates. Mark static what sets a shape.{evidence.keep_out_of_jit([at])}"
    )


def _are_mostly(pattern: re.Pattern[str], sites: list[CallSite]) -> bool:
    return _count([site for site in sites if pattern.fullmatch(site.name)]) >= HOLDING_SHARE * _count(sites)


def _fix_for_filling(at: Frame, ops: list[CallSite]) -> str | None:
    on_line = _beneath(at, ops)
    if not (on_line and _are_mostly(_FILLING, on_line)):
        return None
    inner = _totals(on_line, lambda site: site.stack[0]).most_common(3)
    return (
        f"The operations at {_places(line for line, _ in inner)} only build arrays from small parts. Build "
        "them with NumPy there, and pass the finished arrays to JAX."
    )


def _beneath(at: Frame, sites: list[SiteT]) -> list[SiteT]:
    return [site for site in sites if at[:2] in (frame[:2] for frame in site.stack)]


def _places(lines: Iterable[Frame]) -> str:
    return ", ".join(map(where, sorted(lines)))


def _first_apart(stack: Stack, shared: set[Frame]) -> Frame:
    """The outermost frame that is not among the shared ones."""
    lines = {frame[:2] for frame in shared}
    return next((frame for frame in reversed(stack) if frame[:2] not in lines), stack[0])


def _totals(sites: list[CallSite], key: Callable[[CallSite], T]) -> Counter[T]:
    totals: Counter[T] = Counter()
    for site in sites:
        totals[key(site)] += site.count
    return totals


def _responsible_loop(evidence: Evidence, sites: list[CallSite]) -> tuple[Loop | None, Counter[Frame]]:
    """The innermost loop statement that holds nearly all of the operations, with their counts by line of its body."""
    bodies: dict[Loop, Counter[Frame]] = {}
    for site in sites:
        for loop, frame in dict(evidence.sources.loops(site.stack)).items():
            innermost = next(other for other in site.stack if other[:2] == frame[:2])
            bodies.setdefault(loop, Counter())[innermost] += site.count
    holding = [loop for loop, lines in bodies.items() if lines.total() >= HOLDING_SHARE * _count(sites)]
    if not holding:
        return None, _totals(sites, lambda site: site.stack[0])
    long = (loop for loop in reversed(holding) if loop.is_statement and not _is_over_layers(evidence, loop, holding[0]))
    loop = next(long, holding[0])
    return loop, bodies[loop]


def _is_over_layers(evidence: Evidence, loop: Loop, outermost: Loop) -> bool:
    """A short loop in a function that an outer loop calls. Jit belongs around that call, and will unroll this loop."""
    statements = [node for node in evidence.sources.around(loop.at) if isinstance(node, ast.For)]
    if loop.at.function == outermost.at.function or not statements:
        return False
    over = ast.unparse(statements[-1].iter)
    return (
        re.fullmatch(r"range\(([12]?\d|.*(layer|depth).*)\)|.*(layer|param|weight|block|size|feature).*", over)
        is not None
    )


def fix_for_indexing(evidence: Evidence, at: Frame) -> str:
    """For a line that only takes JAX arrays apart, which needs no `jit`."""
    statements = evidence.sources.statements(at)
    loops = [statement for statement in statements if isinstance(statement, (ast.For, ast.While))]
    indexed = [ast.unparse(item.value) for one in statements[-1:] for item in ast.walk(one) if _is_item(item)]
    indexed = [name for name in indexed if "(" not in name] or indexed
    arrays, when = f"what `{evidence.sources.statement(at)}` takes apart", "before the loop"
    if indexed:
        arrays = listed(indexed, MAX_NAMED)
        when = "where it is made" if loops and _variables(loops[-1], ast.Store) >= set(indexed) else when
    elif loops and isinstance(loop := loops[-1], ast.For):
        is_unpacking_a_row = not _variables(loop.target, ast.Store).isdisjoint(_variables(statements[-1], ast.Load))
        arrays = f"the array in `{ast.unparse(loop.iter)}`" if is_unpacking_a_row else arrays
    return f"Convert {arrays} to NumPy with `np.asarray`, once, {when}. Indexing it then dispatches nothing."


def _is_item(node: ast.AST) -> TypeGuard[ast.Subscript]:
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)


def _variables(root: ast.AST, context: type[ast.expr_context]) -> set[str]:
    nodes = (node for node in ast.walk(root) if isinstance(node, (ast.Name, ast.Attribute)))
    return {ast.unparse(node) for node in nodes if isinstance(node.ctx, context)}


# The advice to jit

MAX_REGIONS = 3
MIN_REGION_SHARE = 0.1  # of the cost
RARE_SHARE = 0.05  # of a region's operations. Sites that share a count, and have fewer, do not run in each turn.
SMALL_SAVING = 0.5  # a fix that saves less of the cost also says what is in the way
WELL_SAMPLED_S = 0.5  # from this much sampled time, it weighs as much as the number of operations
# A new function costs about as much to compile as its operations did one by one. Beyond this many, they mostly repeat.
FREE_OPS, COMPILE_S_PER_OP = 300, 0.002
DISPATCH_S = 5e-5  # a generous time for one call with a few arguments
INNER_LOOP_SHARE = 0.2  # of the operations beneath a line
LOSING_SHARE = 0.03  # of the run, by which compiling must exceed a saving before the fix is taken to be a loss
MAX_OBSTACLES, MAX_STATE = 2, 10
MAX_NAMED = 40  # of the variables that a new function takes or returns

_SIZED_BY_VALUES = re.compile(r"unique|(flat)?nonzero|argwhere|(setdiff|setxor|intersect|union)1d")
FIX_FOR_GROWING = (
    "Make it at its full length first, fill it with `.at[i].set`, and pass `i` to whatever needs its length or its end."
)
_STAY_ON_DEVICE = "use `jnp.where` for an `if`, and `jnp` for `np` or Python's `max`"
_OBSTACLES: dict[JitObstacleKind, str] = {
    "value": f"needs a value on the host: {_STAY_ON_DEVICE}",
    "mask": "indexes with a boolean mask: use `jnp.where`",
    "slice": "has a slice whose bounds change: use `jax.lax.dynamic_slice`",
    "effect": "calls `{}`, which would run only once: call that outside, and pass in what it gives",
    "state": "depends on changing state, {}: pass all of that in, and return whatever is assigned",
    "shapes": "is given another shape of `{}` each time, which would compile again: keep it fixed",
    "long-loop": "is in a long loop, which would be unrolled: write that as `jax.lax.scan` or `jax.vmap`",
    "argument": "uses `{}`, which can be neither traced nor static: pass its arrays",
}
_NEEDED_VALUES = {
    "size": "needs a concrete value, as a size or as an index of a list: pass it as static if it is a Python integer "
    "with only a few values, or else do that part outside",
    "number": "converts a traced value to a Python number: keep it as an array, and convert the result outside",
}


class _Plan(NamedTuple):
    fix: str
    saving: float  # as a share of the loop's cost
    is_tried: bool = False


def _plan(
    evidence: Evidence, at: Frame, loop: Loop | None, ops: list[CallSite], samples: list[Spent], cost_s: float
) -> _Plan:
    """`samples` is the host's time for the operations. Their number is exact, but misses what each one takes."""
    count, seconds = _count(ops), total(samples)[0]
    time_weight = min(0.5, seconds / (2 * WELL_SAMPLED_S))
    avoidable = (part for part in samples if part.seconds and not (part.callee and part.callee.function in CONVERTERS))
    shares = [(site.stack, (1 - time_weight) * site.count / count) for site in ops]
    shares += [(part.stack, time_weight * part.seconds / seconds) for part in avoidable]

    savings = []
    for region in reversed(evidence.trials.regions):  # one that was found later may hold an earlier one
        counts = [site.count for site in ops if region.holds(site.stack)]
        turns = _turns(counts)
        part = _part_of_its_statement(region, turns, sum(counts))
        held = part * sum(share for stack, share in shares if region.holds(stack))
        calls_left = _share_left(region, turns, samples)
        compile_s = _added_compile_s(evidence, region)
        savings.append((max(0.0, held * (1 - calls_left) - compile_s / (seconds or compile_s or 1)), region))
        shares = [(stack, share * (1 - part) if region.holds(stack) else share) for stack, share in shares]
    savings.sort(key=lambda pair: -pair[0])
    candidates = [pair for pair in savings[:MAX_REGIONS] if pair[0] >= MIN_REGION_SHARE]
    chosen = [(share, region) for share, region in candidates if not _is_a_loss(evidence, region, share * cost_s)]
    if candidates and not chosen:
        _, best = candidates[0]
        warning = f"Compiling that took {show_ms(1e3 * (best.compile_s or 0))}, so it pays only in a longer run."
        return _Plan(f"{_advice(evidence, best)} {warning}", saving=0.0, is_tried=True)
    saving, fixes = sum(share for share, _ in chosen), [_advice(evidence, region) for _, region in chosen]
    fix = " ".join(f"({number}) {one}" for number, one in enumerate(fixes, 1)) if fixes[1:] else "".join(fixes)
    obstacles = _costliest_obstacles(evidence, loop, shares) if saving < SMALL_SAVING else []
    if inner := _loops_called_from(evidence, at, _beneath(at, ops)):  # the trial stopped before it met that loop
        obstacles = [one for one in obstacles if one.kind != "argument"]
    if obstacles:
        reasons = " ".join(_reason(evidence, one, ops) for one in obstacles)
        if inner and not any(one.kind == "long-loop" for one in obstacles):
            reasons += f" {_advice_to_scan(evidence, inner)}"
        rewrite = f"{reasons} Then put `{_work_of(evidence, obstacles[0].statement)}` under `jit`."
        rewrite += _cautions(evidence, obstacles[0].statement, ops, explained=[one.at for one in obstacles])
        fix = (
            f"{fix} To save more, rewrite what `jit` refuses. {rewrite}" if chosen else f"`jit` refuses this. {rewrite}"
        )
    if fix:
        return _Plan(fix, saving, bool(chosen))
    gains_little = any(region.holds(site.stack) for region in evidence.trials.regions for site in ops)
    return _untried_plan(evidence, at, ops, loop is not None or gains_little)


def _reason(evidence: Evidence, obstacle: JitObstacle, ops: list[CallSite]) -> str:
    at = obstacle.at
    if obstacle.kind == "long-loop" and (loop := evidence.sources.outermost_loop([at])):
        return _advice_to_scan(evidence, [loop])
    if obstacle.kind == "value" and _is_sized_by_values(evidence, at):
        return _advice_on_sizes([at])
    if obstacle.kind == "value" and not _uses_jax(evidence, at, ops):
        return (
            f"{where(at)} tests a Python value that changes: run that code outside, and pass in what it gives. "
            "If it decides which operations run, pass the value as a static argument, with tuples for lists."
        )
    if obstacle.kind == "value" and obstacle.detail:
        return f"{where(at)} {_NEEDED_VALUES[obstacle.detail]}."
    detail = listed(obstacle.detail.split(", "), MAX_STATE) if obstacle.kind == "state" else obstacle.detail
    return f"{where(at)} {_OBSTACLES[obstacle.kind].format(detail)}."


def _uses_jax(evidence: Evidence, at: Frame, ops: list[CallSite]) -> bool:
    """Whether the function that holds this line was seen to dispatch an operation, or to read an array."""
    stacks = [*(site.stack for site in ops), *(site.stack for site in evidence.reads.sites)]
    return any(frame[::2] == at[::2] for stack in stacks for frame in stack)


def _work_of(evidence: Evidence, at: Frame) -> str:
    """The code of a statement that can go under `jit`. Returning its result, or adding that to a list, cannot."""
    statement = evidence.sources.own_statement(at)
    if isinstance(statement, ast.Expr) and _is_an_append(statement.value):
        return _shortened(ast.unparse(statement.value.args[0]))
    if isinstance(statement, ast.Return) and statement.value:
        return _shortened(ast.unparse(statement.value))
    return evidence.sources.statement(at)


def _shortened(expression: str) -> str:
    return textwrap.shorten(expression, MAX_CODE_LETTERS, placeholder=" ...")


def _is_an_append(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "append" and len(node.args) == 1


def _turns(counts: list[int]) -> int:
    """How often a region ran, from the counts of its sites. Most run once in each turn, and some only in the first."""
    sites_by_count, fewest_operations = Counter(counts), RARE_SHARE * sum(counts)
    usual = [count for count in counts if count * sites_by_count[count] >= fewest_operations]
    return min(statistics.multimode(usual or counts), default=0)


def _is_a_loss(evidence: Evidence, region: Region, saved_s: float) -> bool:
    return _measured_extra_s(evidence, region) > saved_s + LOSING_SHARE * evidence.wall_s


def _measured_extra_s(evidence: Evidence, region: Region) -> float:
    """How much longer the trial's function took to compile than all that it replaces."""
    compiling = (part for part in evidence.account.parts if part.activity == "compile" and region.holds(part.stack))
    return max(0.0, (region.compile_s or 0) - total(compiling)[0])


def _added_compile_s(evidence: Evidence, region: Region) -> float:
    """XLA compiles a copy of a jitted function for each call of it in the new one, as for the stages of Runge-Kutta."""
    seconds = COMPILE_S_PER_OP * max(0, region.operations - FREE_OPS)
    for source, calls in Counter(source[:2] for source in region.jitted_calls).items():
        builds = [build for build in evidence.account.builds.values() if build.source and build.source[:2] == source]
        compiling = (part for part in evidence.account.parts if part.activity == "compile" and part.build in builds)
        if compiles := sum(build.compiles for build in builds):
            seconds += total(compiling)[0] * max(0, calls / compiles - 1)
    return seconds if region.compile_s is None else min(seconds, _measured_extra_s(evidence, region))


def _share_left(region: Region, turns: int, samples: list[Spent]) -> float:
    """Of a region's cost. The new function is one dispatch, and so is each thing that stays outside it.

    That is far less than an operation takes which a transformation, such as `grad`, must handle in Python first.
    """
    dispatches = 1 + len(region.outside)
    by_count = dispatches / max(1, region.operations + len(region.outside))
    sampled_s = total(part for part in samples if region.holds(part.stack))[0]
    return min(by_count, turns * dispatches * DISPATCH_S / sampled_s) if sampled_s >= WELL_SAMPLED_S else by_count


def _part_of_its_statement(region: Region, turns: int, dispatched: int) -> float:
    """An expression shares its line with other operations. `dispatched` counts them all."""
    if not (region.expression and dispatched):
        return 1.0
    return min(1.0, region.operations * turns / dispatched)


def _costliest_obstacles(evidence: Evidence, loop: Loop | None, shares: list[tuple[Stack, float]]) -> list[JitObstacle]:
    """Those of the statements that hold much of what no region saves. Jitting a caller of the loop would unroll it."""
    if loop:
        shares = [(_within(loop, stack), share) for stack, share in shares]
    costs: dict[Frame, tuple[float, JitObstacle]] = {}
    for obstacle in (one for one in evidence.trials.obstacles if one.kind in _OBSTACLES):
        statement = evidence.sources.own_statement(obstacle.statement)
        may_run_the_loop = obstacle.kind == "effect" and obstacle.at == obstacle.statement  # as SciPy's solvers do
        beneath = ((stack[:1] if may_run_the_loop else stack, share) for stack, share in shares)
        holding = (share for stack, share in beneath if statement in map(evidence.sources.own_statement, stack))
        cost = sum(holding)
        if cost >= MIN_REGION_SHARE and not _leads_to_drawing(evidence, obstacle.statement):
            costs.setdefault(obstacle.at, (cost, obstacle))
    return [obstacle for _, obstacle in sorted(costs.values(), key=lambda pair: -pair[0])[:MAX_OBSTACLES]]


def _leads_to_drawing(evidence: Evidence, at: Frame) -> bool:
    """No rewrite puts such a statement under `jit`. The source shows a plot that is too rare to be in any sample."""
    sources = evidence.sources
    plotting = (part for part in evidence.account.parts if part.callee and package(part.callee) in PLOTTING)
    plotting_lines = {frame for part in plotting for frame in part.stack}
    if sources.own_statement(at) in map(sources.own_statement, plotting_lines):
        return True
    calls = ((file, node) for file, node in sources.reached_nodes([at], evidence.files) if isinstance(node, ast.Call))
    return any(sources.full_name(file, call).startswith("matplotlib.") for file, call in calls)


def _within(loop: Loop, stack: Stack) -> Stack:
    """The stack without the callers of the function that has the loop."""
    depths = [depth for depth, frame in enumerate(stack) if frame[::2] == loop.at[::2]]
    return stack[: depths[-1] + 1] if depths else stack


def _untried_plan(evidence: Evidence, at: Frame, ops: list[CallSite], was_searched: bool) -> _Plan:
    """Where the trials found nothing worth jitting. Code that they did search needs a rewrite of unknown worth."""
    jit, statement = evidence.sources.usual_jit(at), _work_of(evidence, at)
    cut_short = evidence.trials.cut_short if evidence.run.has_state(TRIALS.name) else "the run has no trials"
    beneath = _beneath(at, ops)
    caution = _cautions(evidence, at, ops)
    if was_searched and not cut_short:
        fix = f"Do the work of `{statement}` on whole arrays, or write the loop as `jax.lax.scan`."
        if inner := _loops_called_from(evidence, at, beneath):
            fix = (
                f"{_advice_to_scan(evidence, inner)} Then put what `{statement}` calls under `{jit}`, only once, or "
                "each call would compile that loop again. Close over the objects that it uses."
            )
        return _Plan(fix + caution, saving=0.0)
    fix = f"Put the code around `{statement}` in one function under `{jit}`. Pass in and return whatever changes."
    fix += caution
    return _Plan(fix + (f" This was not tried, since {cut_short}." if cut_short else ""), saving=1.0)


def _advice_to_scan(evidence: Evidence, loops: list[Loop]) -> str:
    advice = (
        f"Write the loop{'s' * (len(loops) > 1)} at {_places(loop.at for loop in loops)} as `jax.lax.scan`, with all "
        "that is updated in the carry, which must start with the shapes and dtypes that it ends with."
    )
    needs = (sentence for loop in loops for sentence in needs_for_a_traced_turn(evidence, loop))
    return " ".join([advice, *needs, "A loop over layers, or of fewer than ten turns, can stay as it is."])


def needs_for_a_traced_turn(evidence: Evidence, loop: Loop) -> list[str]:
    """What else must change in a `for` statement, once its variables are traced and its body runs only once."""
    statement = evidence.sources.own_statement(loop.at)
    if not isinstance(statement, ast.For):
        return []
    variables = _loop_variables(statement)

    def needs_the_turn(node: ast.AST) -> bool:
        return any(isinstance(part, ast.Name) and part.id in variables for part in ast.walk(node))

    sentences: dict[str, ast.stmt | ast.expr] = {}
    for node in (node for inner in statement.body for node in ast.walk(inner)):
        if isinstance(node, ast.For) and needs_the_turn(node.iter):
            sentence = (
                "The `range` at {} depends on the turn, so write that loop as `jax.lax.fori_loop` too. Under `grad`, "
                "give it fixed bounds, and skip turns with `jnp.where`."
            )
        elif isinstance(node, (ast.If, ast.IfExp)) and needs_the_turn(node.test):
            sentence = "The `if` at {} depends on the turn, so write it with `jnp.where` or `jax.lax.cond`."
        elif isinstance(node, ast.Subscript) and any(map(needs_the_turn, _slices(node))):
            sentence = "The slice at {} depends on the turn: use `jax.lax.dynamic_slice`, or a mask if its size varies."
        elif isinstance(node, ast.Subscript) and needs_the_turn(node.slice):
            sentence = "Whatever the turn indexes, as at {}, must be a JAX array, and no list or NumPy array."
        elif _is_an_append(node):
            sentence = (
                "Return what is appended at {} as the output of `scan`, which stacks it. If later turns read that "
                "list, carry just what they need, such as its last item or its sum."
            )
        else:
            continue
        sentences.setdefault(sentence, node)
    needs = [sentence.format(where(loop.at._replace(line=node.lineno))) for sentence, node in sentences.items()]
    reached = evidence.sources.reached_nodes([loop.at], evidence.files)
    assignments = (Frame(file, node.lineno, "") for file, node in reached if isinstance(node, ast.Assign))
    if growing := evidence.sources.first_growing_array(assignments):
        at, name = growing
        needs.append(f"`{name}` grows at {where(at)}. {FIX_FOR_GROWING}")
    return needs


def choice_by_name(evidence: Evidence, loop: Loop) -> Frame | None:
    """Where a `for` statement compares one of its variables with a string, which no traced turn can be."""
    statement = evidence.sources.own_statement(loop.at)
    if not isinstance(statement, ast.For):
        return None
    variables = _loop_variables(statement)
    for node in (node for node in ast.walk(statement) if isinstance(node, ast.Compare)):
        constants = (part.value for part in ast.walk(node.comparators[0]) if isinstance(part, ast.Constant))
        if ast.unparse(node.left) in variables and any(isinstance(value, str) for value in constants):
            return loop.at._replace(line=node.lineno)
    return None


def _loop_variables(statement: ast.For) -> set[str]:
    return {node.id for node in ast.walk(statement.target) if isinstance(node, ast.Name)}


def _slices(node: ast.Subscript) -> list[ast.Slice]:
    return [part for part in ast.walk(node.slice) if isinstance(part, ast.Slice)]


def _cautions(evidence: Evidence, at: Frame, ops: list[CallSite], explained: Iterable[Frame] = ()) -> str:
    """A trial stops at its first obstacle. These are all that the run and the source show beneath a line."""
    called = [at, *(frame for site in _beneath(at, ops) for frame in _called_by(at, site.stack))]
    cautions = evidence.keep_out_of_jit(called)
    if reads := {site.stack[0] for site in _beneath(at, evidence.reads.sites)}:
        cautions += (
            f" Values are read on the host at {_places(reads)}: {_STAY_ON_DEVICE}. Return any other value as an "
            "array, and read it outside."
        )
    if sized := {frame for frame in called if _is_sized_by_values(evidence, frame)} - set(explained):
        cautions += f" {_advice_on_sizes(sized)}"
    return cautions


def _is_sized_by_values(evidence: Evidence, at: Frame) -> bool:
    """Whether the statement calls a function such as `unique`, or `where` with only a condition, without `size=`."""
    statement = evidence.sources.own_statement(at)
    nodes = ast.walk(statement) if statement and not hasattr(statement, "body") else ()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name, keywords = getattr(call.func, "attr", ""), {keyword.arg for keyword in call.keywords}
        gives_indices = name == "where" and len(call.args) == 1 and not keywords
        if gives_indices or (_SIZED_BY_VALUES.fullmatch(name) and "size" not in keywords):
            return True
    return False


def _advice_on_sizes(lines: Iterable[Frame]) -> str:
    return (
        f"The shape of the result at {_places(lines)} depends on values, which `jit` refuses: pass `size=`, or "
        "compute it and its inputs with NumPy if they never change."
    )


def _called_by(at: Frame, stack: Stack) -> Stack:
    return list(itertools.takewhile(lambda frame: frame[:2] != at[:2], stack))


def _loops_called_from(evidence: Evidence, at: Frame, beneath: list[CallSite]) -> list[Loop]:
    """The busy loops in the functions that a line calls. A backward pass runs at the line itself, outside it."""
    operations = Counter[Loop]()
    for site in beneath:
        loops = (loop for loop, _ in evidence.sources.loops(_called_by(at, site.stack)))
        if loop := next((loop for loop in loops if not _is_plainly_short(evidence, loop)), None):
            operations[loop] += site.count
    return [loop for loop, count in operations.items() if count >= INNER_LOOP_SHARE * _count(beneath)]


def _is_plainly_short(evidence: Evidence, loop: Loop) -> bool:
    """Whether the source gives the loop fewer than ten turns, so that `jit` may as well unroll it."""
    statement = evidence.sources.own_statement(loop.at)
    return isinstance(statement, ast.For) and re.fullmatch(r"range\(\d\)", ast.unparse(statement.iter)) is not None


def tried_fix(evidence: Evidence, stack: Stack) -> str | None:
    """How to put the work at this stack under one `jit`, so that it is compiled as a whole, and only once."""
    return next((_advice(evidence, region) for region in evidence.trials.regions if region.holds(stack)), None)


def _advice(evidence: Evidence, region: Region) -> str:
    """It spells out the new function's arguments and results, since a variable that it closes over is frozen."""

    def named(names: Iterable[str]) -> str:
        return listed(names, MAX_NAMED)

    sentences = []
    if function := region.whole_function:
        sentences.append(f"Put `{region.jit}` on `{function.function}` ({where(function)}).")
    else:
        place = f"just above the loop at line {region.loop_line}" if region.loop_line else "only once, at the top level"
        sentences.append(f"Put {_what_to_put(region)} in one function under `{region.jit}`, defined {place}.")
        if region.helpers:
            sentences.append(
                f"Move the definition of {named(region.helpers)} inside it, or copy it if other lines use it."
            )
        if region.traced or region.static:
            sentences.append(f"Pass it {named(region.traced + region.static)}.")
    if region.jit == "eqx.filter_jit":
        numbers = f"Pass {named(region.numbers)} through `jnp.asarray`" if region.numbers else "Pass numbers as arrays"
        sentences.append(f"{numbers}, since it compiles again for each new value of a Python number.")
    elif region.static:
        sentences.append(f"Mark {named(region.static)} static.")
    if parts := [text for text in (*region.traced, *region.results) if text.partition(".")[0] in region.static]:
        sentences.append(f"Inside it, use only local variables for {named(parts)}, since a static owner is frozen.")
    if region.outside:
        sentences.append(f"Keep {named(region.outside)} outside, and pass in what that gives.")
    for reader, names in region.closures.items():
        what = "those arguments" if names[1:] else "that an argument"
        sentences.append(f"`{reader}` reads {named(names)}, so make {what}: `jit` would keep the first value.")
    if region.lossy_lines:
        sentences.append(
            f"A power of Python numbers is subtracted at {_places(region.lossy_lines)}, and would lose digits in "
            "float32. Keep those numbers in Python, compute that difference outside, and pass it in."
        )
    if region.expression:
        sentences.append("Leave the rest of that statement in Python.")
    elif region.returns and not function:
        others = f", and {named(region.results)} to assign outside" if region.results else ""
        sentences.append(f"Let it return what `{region.at.function}` does{others}.")
    elif region.results:
        sentences.append(f"Return {named(region.results)}, and assign what it returns outside.")
    if region.containers:
        too = " too" if region.results or region.returns or region.expression else ""
        sentences.append(
            f"Return {named(region.containers)}{too}, and update the original from that in place, with `[:] =` for a "
            "list or `.update` for a dict."
        )
    carried = [text for text in region.traced if text in region.results]
    if carried and _starts_with_weak_types(evidence, region):
        sentences.append(
            f"Before the first call, replace each array `a` in {named(carried)} by "
            "`jnp.asarray(a, jnp.result_type(a))`. Some start with a weak type, so it would compile twice."
        )
    if region.is_loop_body and not (region.outside or region.containers) and region.jit == "jax.jit":
        form = "jax.lax.scan" if carried else "jax.vmap"
        sentences.append(f"Better still, move the innermost loop around it into that jitted function, as `{form}`.")
    return " ".join(sentences)


def _starts_with_weak_types(evidence: Evidence, region: Region) -> bool:
    """The trial sees only later turns. A jitted function in the region shows what changed after the first."""
    changes = (change for row in evidence.builds.repeated if row.kind == "jit" for change in row.changes)
    differences = (what for change in changes if region.holds(change.stack) for what in change.what)
    return any(what.aspect == "weak" and what.old for what in differences)


def _what_to_put(region: Region) -> str:
    if region.expression:
        return f"`{_shortened(region.expression)}` at {where(region.at)}"
    if region.last_line == region.at.line:
        return f"the statement at {where(region.at)}"
    return f"the lines from {where(region.at)} to {region.last_line}"
