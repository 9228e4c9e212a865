"""Time that the host loses: by costly calls, and by being out of step with the device."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from typing import Any, Literal

from jaxskill.answer import show_bytes, show_ms, where
from jaxskill.probe.diagnosis_records import Work
from jaxskill.probe.frames import Frame, is_jax_file
from jaxskill.probe.records import Interval, ReadSite
from jaxskill.rules import jitting
from jaxskill.rules.account import CONVERTERS, MIN_STEADY_STEPS, PLOTTING, Spent, by_line, package, total, while_idle
from jaxskill.rules.evidence import (
    MIB,
    Evidence,
    Found,
    Loop,
    Unchecked,
    Verdicts,
    own_variables,
    rule,
    top,
)

# Handing work to the device

MIN_S = 0.2


def _fix_for_list(element_type: str) -> str:
    if element_type == "Array":
        return (
            "Make those values in one call, with `jax.vmap` or `jax.lax.scan`, or fetch them with `jax.device_get` "
            "and use NumPy."
        )
    if element_type == "Tracer":  # which NumPy cannot convert
        return "Make those values as one array: with operations on whole arrays, `jax.vmap` or `jax.lax.scan`."
    return "Convert it with NumPy first, as in `jnp.asarray(np.asarray(values))`, or keep the data in a NumPy array."


@rule("list-to-array", order=17, cost=True, reads=["time"], explains=["eager-dispatch", "recompile", "host-bound"])
def list_to_array(evidence: Evidence) -> Verdicts:
    """`jnp.array`, `jnp.asarray` or `jax.device_put` is given a long Python list, and inspects it element by element.

    It is reported from 64 elements and 200 ms. The cost is the sampled time of those calls.
    """
    account = evidence.account
    converting = [part for part in account.parts if part.callee and part.callee.function in CONVERTERS and part.stack]
    lists = {conversion.at: conversion for conversion in account.record.conversions}
    parts = [
        part for part in converting if part.stack[0] in lists and is_jax_file(part.callee.file if part.callee else "")
    ]
    seconds, steady_s = total(parts)
    if seconds < MIN_S:
        return
    lines = [line for line, _ in by_line(parts)]
    worst = lists[lines[0]]
    fix = _fix_for_list(worst.element_type)
    if alike := [line for line in lines[1:] if _fix_for_list(lists[line].element_type) == fix]:
        fix += f" Do the same at {', '.join(map(where, alike))}."
    stack = next(part.stack for part in parts if part.stack[0] == worst.at)
    yield Found(
        "warning",
        worst.at,
        f"`{evidence.sources.code(worst.at)}` converts a Python list of {worst.elements:,} `{worst.element_type}` "
        f"values one by one. That takes {evidence.spent(seconds)}.",
        fix,
        {"elements": worst.elements, "element_type": worst.element_type, "calls": worst.calls},
        related=lines,
        seconds=seconds,
        steady_s=steady_s,
        subject=jitting.outer_loop(evidence, stack),
    )


MANY_LEAVES, HUGE_LEAVES = 100, 500
STEP_SHARE = 0.3
TINY_CALLS, TINY_CALLS_S, TINY_CALLS_SHARE = 5000, 0.5, 0.25
LONG_WRAPPER_S, WRAPPER_RUN_SHARE = 1.0, 0.15
_SOLVING_ON_HOST = ("scipy", "sklearn", "nlopt", "cyipopt", "emcee")  # `jit` cannot trace these


@rule("call-overhead", order=18, cost=True, reads=["time"], explains=["unrolled-loop"])
def call_overhead(evidence: Evidence) -> Verdicts:
    """Calling a jitted function costs the host more than it should, before the device does anything.

    `evidence.cause` is `leaves` (a pytree of 100 arrays or more), `wrapper` (a library's own jit, or `grad` or `vmap`
    outside `jit`), `host-arrays` (NumPy arguments that never change, sent each time), `slow-path` (JAX's fast dispatch
    is missed) or `tiny-calls` (5,000 calls that do almost nothing, and take a quarter of the run). It is reported from
    200 ms and 30% of the steady step. Time during which the device had work is not counted. A wrapper
    is how its library is meant to be used, so it is a `note` under both 1 s and 15% of the run. A library that runs
    the loop itself, as SciPy's optimisers do, is no wrapper.
    """
    account = evidence.account
    by_work: dict[int, list[Spent]] = defaultdict(list)
    for part in account.parts:
        if part.activity == "dispatch" and part.work and part.work.kind != "op":
            by_work[part.work.number].append(part)
    found: dict[tuple[str, str], Found] = {}
    for number, work in account.works.items():
        if work.kind != "op" and (one := _overhead(evidence, work, by_work[number])):
            first = found.setdefault((work.name, one.evidence["cause"]), one)
            if first is not one and one.evidence["cause"] != "leaves":
                first.seconds, first.related = (first.seconds or 0) + (one.seconds or 0), [*first.related, one.at]
    yield from found.values()


def _overhead(evidence: Evidence, work: Work, parts: list[Spent]) -> Found | None:
    account = evidence.account
    seconds, steady_s = while_idle(parts)
    building = [part for part in account.parts if part.build and part.build.number == work.build]
    counts_building = work.leaves >= HUGE_LEAVES and work.largest and not any(map(_is_large, work.types))
    if counts_building:
        seconds += total(building)[0]  # so many small arguments also make the program long
    run_share, step_share = account.shares(seconds, steady_s)
    if seconds < MIN_S or max(run_share, step_share) < STEP_SHARE:
        return None
    in_wrapper_s = total(part for part in parts if part.callee)[0]
    each = show_ms(1e3 * total(parts)[0] / max(work.calls, 1))
    message = f"Each of {work.calls:,} calls of `{work.name}` costs the host {each}"
    if work.callee and 2 * in_wrapper_s > total(parts)[0] and work.calls > 1:
        if package(work.callee) in _SOLVING_ON_HOST:
            return None
        cause, (why, fix) = "wrapper", _wrapper(evidence, work, work.callee)
        seconds, steady_s = while_idle([part for part in parts if part.callee])  # JAX's own dispatch would stay
    elif work.leaves >= MANY_LEAVES:
        cause, why = "leaves", f"because it is passed {work.leaves:,} separate arrays or numbers"
        name = f"`{work.largest.name}`" if work.largest and not work.largest.name.startswith("#") else "that argument"
        why += f", {work.largest.leaves:,} of them in {name}" if work.largest and name != "that argument" else ""
        fix = (
            f"Stack the like leaves of {name} into a few arrays, once, and pass those. A list of numbers should be "
            "one array."
        )
    elif work.unchanged_host_bytes >= MIB:
        cause, why = (
            "host-arrays",
            f"because {show_bytes(work.unchanged_host_bytes)} of the same NumPy data is sent each time",
        )
        fix = "Put those arrays on the device once, with `jax.device_put`, before the loop."
    elif 2 * work.slow_calls > work.calls > 20 and work.kind == "jit":
        cause, why = "slow-path", "because the calls miss JAX's fast dispatch"
        fix = "Apply `jax.jit` once, outside the loop, and keep callbacks and debug options out of the step."
    elif work.calls >= TINY_CALLS and seconds >= TINY_CALLS_S and run_share >= TINY_CALLS_SHARE:
        cause, why = "tiny-calls", "which is more than the device needs for it"
        fix = "Do many steps in one call, with `jax.lax.scan`, or with `jax.vmap` if they are independent."
        fix += evidence.keep_out_of_jit(work.stack[:1])
    else:
        return None
    is_brief = cause == "wrapper" and seconds < LONG_WRAPPER_S and run_share < WRAPPER_RUN_SHARE
    return Found(
        "note" if is_brief else "warning",
        top(work.stack),
        f"{message}, {why}. {'With its compilation, that' if counts_building else 'That'} takes "
        f"{evidence.spent(seconds)}.",
        fix,
        {"cause": cause, "function": work.name, "calls": work.calls, "leaves": work.leaves},
        related=[work.source, *work.stack[1:2]],
        seconds=seconds,
        steady_s=steady_s,
        subject=evidence.sources.outermost_loop(work.stack),
    )


def _is_large(type_text: str) -> bool:
    return "," in type_text


def _wrapper(evidence: Evidence, work: Work, wrapper: Frame) -> tuple[str, str]:
    library = package(wrapper)
    if library == "jax":
        return (
            "because a transformation such as `grad` or `vmap` is applied outside its `jit`, again in each call",
            "Put `jax.jit` around the transformed function, as in `jax.jit(jax.grad(f))`, once and outside the loop.",
        )
    why = f"mostly in the Python of `{library}`, which handles its {work.leaves} arrays before and after each call"
    if library == "flax":
        return (
            why,
            "Before the loop, call `graphdef, state = nnx.split((model, optimizer))`, with any other NNX object that "
            "the step is passed, such as metrics. Replace the step's `nnx.jit` with `jax.jit`: it closes over "
            "`graphdef`, takes `state`, calls `nnx.merge(graphdef, state)`, and returns their new `nnx.state` beside "
            "its other results. Call `nnx.update` on the same tuple with `state` before anything else reads one of "
            "them, inside the loop too, and take a new `nnx.state` after anything else changes one, as `reset` does.",
        )
    if library == "equinox":
        return why, (
            "Before the loop, call `arrays, static = eqx.partition((model, opt_state), eqx.is_array)` and "
            "`leaves, tree = jax.tree.flatten(arrays)`. Let a plain `jax.jit` step take `leaves`, rebuild both with "
            "`eqx.combine(jax.tree.unflatten(tree, leaves), static)`, and return the new "
            "`jax.tree.leaves(eqx.filter((model, opt_state), eqx.is_array))`. Rebuild the model in the same way before "
            "anything else reads it, and after the loop."
        )
    if library in ("jaxtyping", "typeguard") or library.startswith("@beartype"):
        return why, "Put that decorator below the `jit`, so that the types are checked only while it traces."
    return why, (
        f"Put the whole step, with that library's call inside it, under one "
        f"`{evidence.sources.usual_jit(work.stack[0])}`. Pass in and return whatever changes."
        + evidence.keep_out_of_jit(work.stack[:1])
    )


@rule("debug-option", order=20, cost=True, reads=["time"], explains=["call-overhead", "host-sync", "eager-dispatch"])
def debug_option(evidence: Evidence) -> Verdicts:
    """`jax_debug_nans` or `jax_disable_jit` was left on, and it slows the program.

    The location is the line that names the option, if one of the running files has it. It is reported from 200 ms. The
    cost of `jax_disable_jit` is all the time of un-jitted operations. These are not reported: jaxskill's own
    `--disable-jit`.
    """
    account, policy = evidence.account, evidence.run.manifest.get("policy")
    checks = [part for part in account.parts if part.callee and part.callee.function == "_nan_check_posthook"]
    cases = [("debug_nans", checks, "makes the host fetch and check every result of every call")]
    if evidence.calls and evidence.calls.jit_disabled and not (isinstance(policy, dict) and policy.get("disable_jit")):
        cases.append(("disable_jit", [part for part in account.parts if part.is_eager], "runs everything op by op"))
    for option, parts, effect in cases:
        seconds, steady_s = total(parts)
        if seconds < MIN_S:
            continue
        stack = max(parts, key=lambda part: part.seconds).stack
        texts = ((frame, evidence.sources.text(frame.file).lower().split("\n")) for frame in reversed(stack))
        setting = re.compile(rf"""{option}["'(]|--(jax_)?{option}""")  # as an option's name, and not a variable's
        naming = (
            Frame(one.file, n, "<module>")
            for one, lines in texts
            for n, text in enumerate(lines, 1)
            if setting.search(text)
        )
        yield Found(
            "warning",
            next(naming, top(stack)),
            f"`jax_{option}` is on, which {effect}. That takes {evidence.spent(seconds)}.",
            f"Switch it off, in the code or as the environment variable `JAX_{option.upper()}`.",
            {"option": f"jax_{option}"},
            related=stack[:1],
            seconds=seconds,
            steady_s=steady_s,
            subject=evidence.sources.outermost_loop(stack),
        )


# The host and the device out of step: a clock that does not wait, a read that does, and a device left idle

MIN_MISSED_S = 1e-3
MIN_MISSED_SHARE = 0.5  # of what was measured


@rule("async-timing", order=6, reads=["clocks"])
def async_timing(evidence: Evidence) -> Verdicts:
    """A clock was read while the work that it was meant to time was still running.

    JAX returns before the device has finished. Reads of `time.time`, `perf_counter`, `monotonic` and `datetime.now`
    from your code, and `timeit`, are watched. It is reported when the read ends an interval, and the work went on for
    at least 1 ms more and at least half as long again as the interval. Before Python 3.12, a read is seen only when it
    comes soon after a JAX call: within 2,000 Python calls the first four times at a line, and within 100 after that.
    """
    reported = set()
    for row in evidence.clocks:
        at, is_mostly_early = top(row.stack), row.pending * 2 >= row.count
        if at in reported or not (row.samples and is_mostly_early and _ends_interval(evidence, row)):
            continue
        by_error = sorted(row.samples, key=lambda timing: timing.missed_s / (timing.measured_s or 1e-9))
        measured, missed = by_error[len(by_error) // 2]
        if missed >= max(MIN_MISSED_S, MIN_MISSED_SHARE * measured):
            reported.add(at)
            yield Found(
                "warning",
                at,
                f"The clock at {where(at)} stops before `{row.function}` has finished: it measured "
                f"{show_ms(measured * 1e3)}, and the work took {show_ms(missed * 1e3)} more.",
                f"Call `jax.block_until_ready` on the result of `{row.function}` before reading the clock.",
                {"measured_ms": round(measured * 1e3, 3), "missed_ms": round(missed * 1e3, 3)},
                related=[top(row.work), *row.stack[1:2], row.start],
            )


def _ends_interval(evidence: Evidence, row: Interval) -> bool:
    """Whether the previous clock read is subtracted from this one, other than to test a deadline."""
    if row.timeit:
        return True
    (file, line, _), start = row.stack[0], row.start
    nodes = evidence.sources.nodes(file)
    stops, starts = _assigned(nodes, line), _assigned(evidence.sources.nodes(start.file), start.line)
    if (file, line) == (start.file, start.line) and not stops:  # one line read twice: time since some earlier start
        return False
    tests = {id(part) for node in nodes if isinstance(node, ast.Compare) for part in ast.walk(node)}
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) and id(node) not in tests:
            is_this = ast.unparse(node.left) in stops or (isinstance(node.left, ast.Call) and node.left.lineno == line)
            if is_this and (ast.unparse(node.right) in starts or not starts):
                return True
    return False


def _assigned(nodes: list[ast.AST], line: int) -> set[str]:
    """The names that this line assigns a clock's value to."""
    found = [node for node in nodes if isinstance(node, ast.Assign) and node.lineno == line]
    targets = [target for node in found if isinstance(node.value, (ast.Call, ast.Tuple)) for target in node.targets]
    return {ast.unparse(part) for target in targets for part in getattr(target, "elts", [target])}


MIN_SYNCS, MAX_CALLS_PER_SYNC = 30, 4
MANY_SYNCS, MUCH_LOST_S = 100, 0.5
MANY_INDICES = 4  # that one line reads in each step
BULK_BYTES = 32 * MIB  # that one line reads in the whole run
SHORT_STEP_S = 0.025
MIN_LOST_SHARE = 0.02  # of the loop's time
_PLAIN_CALL = re.compile(
    r"(j?np|numpy|jax|math)\..*|float|int|bool|abs|round|len|min|max|.*\.(item|tolist|mean|sum|copy|astype|reshape|block_until_ready)"
)
_COMPUTING = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)
_STORING_CALL = re.compile(r"(?P<container>[\w.]+)(\[.*?\])*\.(append|extend|add|push|put|store)\(")


@rule("host-sync", order=2, cost=True, reads=["reads"], explains=["eager-dispatch"])
def host_sync(evidence: Evidence) -> Verdicts:
    """A line reads a device value on every step, so the host cannot queue the next step while this one runs.

    `float`, `int`, `.item()`, `.tolist()`, `if`, printing, formatting, `jax.device_get` and conversion to NumPy are
    watched. `blocked_ms` is the time that the line waited, which is mostly the step's own work, and `idle_ms` the time
    from the read until the next dispatch. The cost is the smaller of the two at each read, which is all that running
    ahead could hide. A fix that also prints less can save more. The gain is largest on an accelerator. On CPU, host and
    device share the cores, so `compare` may show only equal numerics, and that this finding is `gone`.

    It is a `warning` from 100 reads that are at most four jitted calls apart, when steps take under 25 ms or the cost
    is 2% of the loop, however small its share of the run. The test of a `while`, and a read in another loop than that
    of the steady step, are weighed like any other cost. It is a `note` when the algorithm needs the value, or another
    that is read in the same step: in a library's own loop, in an `if` that keeps the best step so far, or when host
    code, such as an environment, makes the next step's input from it. So is a line that reads 32 MiB or more in all,
    such as the frames of a film. To tell those, the value is followed through the source: by assignments, branches,
    containers, `return` and the functions that close over it, as far as the innermost loop. What another method does
    with a stored value is not seen.

    On CPU before Python 3.12, NumPy's reads are seen only through `np.asarray` and
    `np.array`. These are not reported: reads in a callback, or in a thread that makes no jitted call.
    """
    if evidence.reads.numpy == "none" and evidence.backend == "cpu":
        yield Unchecked("On CPU before Python 3.12, with Numba installed, conversions to NumPy cannot be seen.")
    groups: dict[Loop | Frame | None, list[ReadSite]] = {}
    for site in evidence.reads.sites:
        if site.syncs >= MIN_SYNCS and site.calls_per_sync <= MAX_CALLS_PER_SYNC and not site.in_callback:
            groups.setdefault(evidence.sources.outermost_loop(site.stack) or top(site.stack[-1:]), []).append(site)
    for loop, sites in groups.items():
        if found := _syncs(evidence, loop, sites):
            yield found


def _syncs(evidence: Evidence, loop: Loop | Frame | None, sites: list[ReadSite]) -> Found | None:
    worst = max(sites, key=lambda site: site.blocked_s)
    idle, blocked = sum(site.idle_s for site in sites), sum(site.blocked_s for site in sites)
    span, count, at = worst.last_s - worst.first_s, worst.syncs, top(worst.stack)
    # Running ahead could hide the shorter of the two behind the other.
    lost = min(idle, blocked) if worst.hideable_s is None else sum(site.hideable_s or 0 for site in sites)
    slows_the_step = span / count < SHORT_STEP_S or lost >= MIN_LOST_SHARE * span
    if not (slows_the_step and (count >= MANY_SYNCS or lost >= MUCH_LOST_S)):
        return None
    how, use = _usual_way(worst), _use(evidence, worst, loop)
    fix = _SYNC_FIXES[use]
    others = (site for site in sites if top(site.stack) != at and 2 * site.syncs > count)
    beside = {top(site.stack): _use(evidence, site, loop) for site in others}
    needed = [line for line, its_use in beside.items() if its_use in _NEEDED_USES]
    if needed and use not in _NEEDED_USES:
        fix = f"The read at {where(needed[0])} is needed in each step, so removing this one gains little."
    elif use not in _NEEDED_USES:
        fix += _fixes_for_other_reads(beside, use)
        if wait := _wait_in_each_turn(evidence, worst):
            fix += f" Remove the `block_until_ready` at {where(wait)} too, which waits in every step."
    return Found(
        "note" if needed or use in _NEEDED_USES else "warning",
        at,
        f"`{evidence.sources.code(at)}` reads a device value by {_as_written(evidence, how, at)} after each of {count} "
        f"calls of `{worst.after}`. The host was blocked for {show_ms(blocked * 1e3)}, and by running ahead could "
        f"gain about {evidence.spent(lost)}.",
        fix,
        {"count": count, "how": how, "blocked_ms": round(blocked * 1e3, 1), "idle_ms": round(idle * 1e3, 1)},
        related=[*(top(site.stack) for site in sites), *worst.stack[1:2]],
        seconds=lost,
        estimated=True,
        subject=loop,
        steady_s=lost if evidence.account.is_recorded else None,
        keeps_severity=use != "loop-test" and evidence.is_in_steady_loop(loop),
        apart_from=() if use in ("loop-test", "test", "branch", "round-trip") else ["eager-dispatch"],
    )


_Use = Literal[
    "solver",
    "library",
    "host-code",
    "selection",
    "loop-test",
    "test",
    "branch",
    "index",
    "indices",
    "batch",
    "round-trip",
    "bulk",
    "logging",
]
_JITTING_LIBRARIES = ("jax", "flax", "equinox", "haiku", "chex")
_NEEDED_USES = ("solver", "library", "host-code", "selection", "bulk")
_SYNC_FIXES: dict[_Use, str] = {
    "solver": "A library's loop, such as a solver's, needs this value. Only a solver written in JAX avoids that.",
    "library": "The loop is the library's own. Look for its option to switch off a progress bar or logging.",
    "host-code": "Host code makes the next step's input from this value. Only porting that code to JAX avoids it.",
    "loop-test": "Move the loop and its test into `jax.lax.while_loop`, with `jnp` in place of any `np`.",
    "selection": "Every step must be tested, to keep the best. Choose on the device, with `jnp.where` over each array.",
    "test": "Move the loop and its test into `jax.lax.while_loop`. If it may run some steps longer, test only every "
    "100th.",
    "branch": "If the value only counts steps, count them in a Python integer too, and test that. Otherwise choose on "
    "the device, with `jax.lax.cond` inside the jitted function.",
    "index": "Count in a Python integer on the host, or index a device array inside the jitted function.",
    "indices": "The indices come one by one from a device array. Fetch that once, with `.tolist()`, and loop over the "
    "list.",
    "batch": "A batch is picked or handed on as a JAX array, and goes through NumPy. Convert that array, or the one "
    "that it is cut from, with `np.asarray`, once, before the generator's loop.",
    "round-trip": "The value only goes back into the next call. Keep it on the device: make the arrays on that line "
    "JAX arrays, once, and compute or index inside the jitted function.",
    "bulk": "Keeping such large results on the device would fill its memory. To overlap the copy with the next step, "
    "call `copy_to_host_async()` on each, and read it one step later.",
    "logging": "Keep the arrays in a list, fetch them after the loop with `jax.device_get(kept)`, and move "
    "whatever uses their values there too. To see progress while it runs, read the value only when you log "
    "(`if step % 100 == 0`). The gain is largest on an accelerator.",
}


def _fixes_for_other_reads(uses: dict[Frame | None, _Use], fixed: _Use) -> str:
    """One read that is left in each step holds the host up as all of them did."""
    sentences = []
    for use in dict.fromkeys(uses.values()):
        lines = ", ".join(where(line) for line, its_use in uses.items() if its_use == use)
        sentences.append(
            f" Do the same at {lines}." if use == fixed else f" Each step also reads at {lines}. {_SYNC_FIXES[use]}"
        )
    return "".join(sentences)


def _wait_in_each_turn(evidence: Evidence, read: ReadSite) -> Frame | None:
    """A line in the read's own loop that would go on blocking the host without it."""
    at = read.stack[0]
    for loop in [node for node in evidence.sources.around(at) if isinstance(node, (ast.For, ast.While))][-1:]:
        for statement in loop.body:
            is_plain = isinstance(statement, (ast.Assign, ast.Expr))
            if is_plain and statement.lineno != at.line and "block_until_ready(" in ast.unparse(statement):
                return at._replace(line=statement.lineno)
    return None


def _usual_way(read: ReadSite) -> str:
    return max(read.ways, key=read.ways.__getitem__)


def _as_written(evidence: Evidence, how: str, at: Frame | None) -> str:
    """NumPy and `math` call `float` or `int` for the user, who would look for that call on the line in vain."""
    names = {node.id for node in evidence.sources.around(at) if isinstance(node, ast.Name)}
    is_implicit = how in ("float()", "int()") and how.removesuffix("()") not in names
    return "conversion to a Python number" if is_implicit else how


def _use(evidence: Evidence, read: ReadSite, loop: Loop | Frame | None) -> _Use:
    """What the value is read for."""
    sources, how = evidence.sources, _usual_way(read)
    around_read = sources.around(top(read.stack))
    is_returned = any(isinstance(node, ast.Return) for node in around_read)
    if read.library_depth and not sources.outermost_loop(read.stack[: read.library_depth]):
        return "solver"
    if not isinstance(loop, Loop) and (is_returned or not read.by_user):
        return "solver" if read.by_user else "library"
    if not read.by_user and _is_called_by_a_library(evidence, read):
        return "solver"
    if how == "conversion to NumPy" and _yields_an_item(around_read):
        return "batch"
    use = _follow(evidence, read)
    branch = next((node for node in reversed(around_read) if isinstance(node, ast.If)), None)
    if how == "a truth test" and branch and _tests_only_the_turn(around_read, branch):
        return "indices"
    only_assigns = branch and all(isinstance(statement, ast.Assign) for statement in branch.body)
    if how == "a truth test" and use is None and only_assigns:
        return "selection"
    if use in (None, "round-trip", "test") and how in ("a truth test", "use as an index"):
        if how == "a truth test":
            return "branch" if branch and not _leaves_a_loop(around_read, branch) else "test"
        return "indices" if read.reads >= MANY_INDICES * read.syncs else "index"
    return use or ("bulk" if read.bytes * read.reads >= BULK_BYTES else "logging")


def _yields_an_item(around: list[Any]) -> bool:
    """As in `yield images[indices]`."""
    yielded = (part for node in around if isinstance(node, ast.Yield) for part in ast.walk(node))
    return any(isinstance(part, ast.Subscript) for part in yielded)


def _leaves_a_loop(around: list[Any], branch: ast.If) -> bool:
    """Whether the `if` is in a loop among these nodes, which it may end."""
    is_in_loop = any(isinstance(node, (ast.For, ast.While)) for node in around)
    return is_in_loop and any(isinstance(node, (ast.Break, ast.Return, ast.Raise)) for node in ast.walk(branch))


def _tests_only_the_turn(around: list[Any], branch: ast.If) -> bool:
    """Whether the test reads nothing but the counter of a loop over an `arange`, which must then be JAX's."""
    counting = (node for node in around if isinstance(node, ast.For) and "arange(" in ast.unparse(node.iter))
    counters = {name for loop in counting for name in _names(loop.target, ast.Store)}
    return bool(counters) and _names(branch.test, ast.Load) <= counters


def _is_called_by_a_library(evidence: Evidence, read: ReadSite) -> bool:
    """Whether the library that reads a value also calls the step, itself or through a function of the user's."""
    at = top(read.stack)
    for work in (work for work in evidence.account.works.values() if work.name == read.after):
        is_through_library = work.callee is not None and package(work.callee) not in _JITTING_LIBRARIES
        if at in work.stack[1:] or (at in work.stack and is_through_library):
            return True
    return False


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context)}


def _follow(evidence: Evidence, read: ReadSite) -> _Use | None:
    """Follow the value outwards, as long as it is returned, up to the body of a loop. None if it is only logged."""
    steps = {frame[:2] for site in evidence.sites if site.kind != "op" for frame in site.stack}
    flow = None
    for frame in read.stack:
        if frame.function.startswith("<") and frame.function != "<module>":  # its parent frame has its statement
            continue
        around = evidence.sources.statements(frame)
        loops = [node for node in around if isinstance(node, (ast.For, ast.While))]
        if not around:
            return None
        step_lines = {line for file, line in steps if file == frame.file}
        flow = _Flow((loops or around[:1])[-1], frame.line, step_lines, _closures(evidence, frame), flow)
        if flow.use or loops or not flow.is_returned:
            return flow.use
    return None


def _closures(evidence: Evidence, frame: Frame) -> dict[str, set[str]]:
    """For each function that is defined in the frame's own scope, the variables of that scope which it may read."""
    sources = evidence.sources
    scope = sources.frame_at(frame.file, frame.line).function
    closures = {}
    for node in sources.nodes(frame.file):
        if isinstance(node, ast.FunctionDef) and _defining_scope(evidence, frame.file, node) == scope:
            closures[node.name] = _names(node, ast.Load) - own_variables(node)
    return closures


def _defining_scope(evidence: Evidence, file: str, function: ast.FunctionDef) -> str:
    outermost = evidence.sources.around(Frame(file, function.lineno, ""))[0]
    return "<module>" if outermost is function else getattr(outermost, "name", "<module>")


class _Flow:
    """What becomes of a value in one loop or function. It is read at line `start`, or comes from `callee` there."""

    def __init__(
        self, scope: ast.stmt, start: int, step_lines: set[int], closures: dict[str, set[str]], callee: _Flow | None
    ) -> None:
        self.is_returned = self.is_processed = False
        self.positions: list[int] | None = None  # of the value, in a tuple that is returned
        self._start, self._step_lines, self._closures, self._callee = start, step_lines, closures, callee
        self._raw, self._processed = set[str](), set[str]()  # what holds the value, before and after host code had it
        self._uses: set[_Use] = set()
        statements = sorted((node for node in ast.walk(scope) if isinstance(node, ast.stmt)), key=lambda n: n.lineno)
        simple: list[Any] = [node for node in statements if isinstance(node, _COMPUTING) and node.value]
        self._state = {name for node in filter(self._is_step, simple) for name in _names(node, ast.Store)}
        self._state -= {name for node in filter(self._holds_start, simple) for name in _names(node.value, ast.Load)}
        is_loop = isinstance(scope, (ast.For, ast.While))
        for statement in statements * 2 if is_loop else [one for one in statements if (one.end_lineno or 0) >= start]:
            if isinstance(statement, ast.If):
                self._branch(statement, is_loop=is_loop)
            elif statement in simple:
                self._compute(statement)
        if isinstance(scope, ast.While) and (self._holds_start(scope.test) or self._reads(scope.test, self._raw)):
            self._uses.add("loop-test")
        weightiest_first: list[_Use] = ["loop-test", "host-code", "selection", "round-trip", "test"]
        self.use = next((use for use in weightiest_first if use in self._uses), None)

    def _holds_start(self, node: Any) -> bool:
        return bool(node.lineno <= self._start <= node.end_lineno)

    def _is_step(self, node: Any) -> bool:
        return not self._step_lines.isdisjoint(range(node.lineno, node.end_lineno + 1))

    def _reads(self, root: ast.AST, holders: set[str]) -> bool:
        """The length of a history says nothing of the values in it."""
        if isinstance(root, (ast.Name, ast.Attribute)) and ast.unparse(root) in holders:
            return True
        if isinstance(root, ast.Call) and not holders.isdisjoint(self._closures.get(ast.unparse(root.func), ())):
            return True
        is_length = isinstance(root, ast.Call) and ast.unparse(root.func) == "len"
        return not is_length and any(self._reads(child, holders) for child in ast.iter_child_nodes(root))

    def _has_value(self, node: ast.AST) -> bool:
        return self._holds_start(node) or self._reads(node, self._raw | self._processed)

    def _branch(self, branch: ast.If, *, is_loop: bool) -> None:
        if not self._has_value(branch.test):
            return
        if self._is_step(branch.test) and self._reads(branch.test, self._processed):
            self._uses.add("host-code")
        self._processed |= _names(branch, ast.Store)
        inside = [node for statement in (*branch.body, *branch.orelse) for node in ast.walk(statement)]
        if any(isinstance(node, ast.Name) and node.id in self._state for node in inside):
            self._uses.add("selection")
        elif is_loop and any(isinstance(node, (ast.Break, ast.Return, ast.Raise)) for node in inside):
            self._uses.add("test")
        elif any(isinstance(node, ast.Return) for node in inside):  # what is returned depends on the value
            self.is_returned = self.is_processed = True

    def _compute(self, statement: Any) -> None:
        value, is_start = statement.value, self._holds_start(statement)
        if not self._has_value(value):
            return
        calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
        steps = [call for call in calls if call.lineno in self._step_lines]
        if any(self._reads(step, self._processed) for step in steps):
            self._uses.add("host-code")
        if self._is_step(value) and not is_start:
            self._uses.add("round-trip")
            return
        if self._start not in self._step_lines and any(self._holds_start(one) for step in steps for one in step.args):
            self._uses.add("round-trip")
        callee = self._callee if is_start else None
        is_host_code = not all(_PLAIN_CALL.fullmatch(ast.unparse(call.func)) for call in calls if call not in steps)
        is_processed = is_host_code or self._reads(value, self._processed) or bool(callee and callee.is_processed)
        if isinstance(statement, ast.Return):
            self.is_returned, self.is_processed = True, is_processed
            if isinstance(value, ast.Tuple):
                self.positions = [position for position, part in enumerate(value.elts) if self._is_in(part)]
        else:
            (self._processed if is_processed else self._raw).update(
                _receivers(statement, callee.positions if callee else None)
            )

    def _is_in(self, part: ast.expr) -> bool:
        """On the line of the read itself, a part that is a plain name is no read."""
        is_named = self._reads(part, self._raw | self._processed)
        return is_named or (self._holds_start(part) and not isinstance(part, (ast.Name, ast.Attribute)))


def _receivers(statement: Any, positions: list[int] | None) -> set[str]:
    """The variables and attributes that a statement stores into. Of a tuple, only those at these positions."""
    if isinstance(statement, ast.Expr):
        storing = _STORING_CALL.match(ast.unparse(statement))
        return {storing["container"]} if storing else set()
    targets = getattr(statement, "targets", None) or [statement.target]
    if isinstance(targets[0], (ast.Tuple, ast.List)):
        targets = [one for at, one in enumerate(targets[0].elts) if positions is None or at in positions]
    return {ast.unparse(target).partition("[")[0] for target in targets}


HOST_BOUND_SHARE, HOST_BOUND_S = 0.5, 0.4
READING_SHARE, READ_S = 0.2, 1e-4  # a line that is this quick, and spends this much in reads, does little else
_ONLY_A_CALL = re.compile(r"([\w, ]+ = )?\w+\([\w, ]*\)")
_SAVING = ("orbax", "pickle", "flax", "json", "safetensors", "tensorboard", "tensorboardX", "wandb")


@rule("host-bound", order=19, cost=True, reads=["time"], explains=["host-sync"])
def host_bound(evidence: Evidence) -> Verdicts:
    """The device waits for the host between steps, as it does for a slow input pipeline.

    It is reported when Python and libraries other than JAX take half of the steady step, and 400 ms in all, while the
    device has nothing to do. While the main thread waits for another thread, that thread's line is the one named. It is
    a `note` when the time goes to plotting, or to a library that runs the loop itself, such as SciPy's optimisers.
    When it goes to printing arrays, the `host-sync` of those prints is listed as a symptom. When it goes to a NumPy
    function that tries a JAX array's own method first, the cost includes JAX's share of that attempt.
    """
    account, steady = evidence.account, evidence.account.record.steady
    if steady is None or steady.name is None or steady.steps < MIN_STEADY_STEPS:
        return
    parts = [
        part
        for part in account.parts
        if part.activity == "python" and part.steady_s and part.stack and not (part.is_callback or part.is_eager)
    ]
    spent_s, reads = dict(by_line(parts)), (site for site in evidence.reads.sites if site.stack)
    reading = {site.stack[0] for site in reads if site.blocked_s > READING_SHARE * spent_s.get(site.stack[0], 0)}
    reading &= {line for line, seconds in spent_s.items() if seconds < READ_S * steady.steps}
    calling = {site.stack[0] for site in evidence.sites if site.stack}
    calling = {line for line in calling if _ONLY_A_CALL.fullmatch(evidence.sources.code(line))}
    parts = [part for part in parts if part.callee or part.stack[0] not in calling]  # no host code runs there
    parts = [part for part in parts if part.stack[0] not in reading]  # which `host-sync` judges
    attempts = list(filter(_is_failed_attempt, account.parts))
    parts += attempts
    seconds = while_idle(parts)[1]
    if seconds < HOST_BOUND_S or account.shares(seconds, seconds)[1] < HOST_BOUND_SHARE:
        return
    lines = by_line(parts)
    worst = max((part for part in parts if part.stack[0] == lines[0][0]), key=lambda part: part.steady_s)
    at, library = worst.stack[0], package(worst.callee) if worst.callee else None
    callers = [frame for frame in worst.stack[1:] if frame not in steady.stack[1:]]
    runs_the_loop = library is not None and at in steady.stack[1:]
    message = (
        f"The device is idle for {account.shares(seconds, seconds)[1]:.0%} of each step of `{steady.name}` "
        f"({show_ms(1e3 * seconds / steady.steps)}), while the host works, most of all on `{evidence.sources.code(at)}`"
    )
    message += f", for which {where(worst.waiter)} waits" if worst.waiter else ""
    fix = (
        "Take that work out of the loop: do it once beforehand if the same inputs come back, or do it for the whole "
        "batch with NumPy or inside the jitted step. A prefetching thread can hide no more than the step's own time."
    )
    is_formatting = worst.callee is not None and worst.callee.function in ("__str__", "__repr__", "__format__")
    is_handed_to_jax = any(part.stack[0] == at for part in attempts)
    if is_handed_to_jax:
        message += ". NumPy first calls the JAX array's own method there, which is lowered and fails in every step"
        fix = f"Convert the JAX array with `np.asarray` before it is passed to NumPy's function at {where(at)}."
    elif is_formatting:
        fix = "Formatting arrays as text is slow. Print only in some steps (`if step % 100 == 0`), or print less."
    elif library in (*PLOTTING, *_SAVING):
        fix = (
            "Let that run in the background, without waiting for it in each step, or do it after the loop. If you "
            "don't need it for every step, do it less often."
        )
    elif flattening := next((frame for frame in worst.stack if "flatten" in frame.function), None):
        fix = (
            f"JAX calls `{flattening.function}` ({where(flattening)}) around every jitted call. Let it only move "
            "attributes: make the object with `object.__new__`, and not through `__init__`."
        )
    elif runs_the_loop:
        fix = f"That is the work of `{library}` itself. Only a solver written in JAX avoids it."
    yield Found(
        "note" if runs_the_loop or library in PLOTTING else "warning",
        at,
        f"{message}. That takes {evidence.spent(seconds)}.",
        fix,
        {"step": steady.name, "steps": steady.steps, "library": library},
        related=[*callers[-1:], worst.waiter, *(line for line, _ in lines[1:3]), top(steady.stack)],
        seconds=seconds,
        steady_s=seconds,
        subject=evidence.sources.outermost_loop(steady.stack),
        apart_from=() if is_formatting or is_handed_to_jax else ["host-sync"],
    )


def _is_failed_attempt(part: Spent) -> bool:
    """A function such as `np.argsort` tries its argument's own method, and converts the argument if that raises."""
    is_never_compiled = part.activity == "compile" and part.build is not None and not part.build.compiles
    return is_never_compiled and bool(part.steady_s and part.stack and part.callee and package(part.callee) == "numpy")
