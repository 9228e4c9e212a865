"""Time that goes to tracing and compiling, and could be saved."""

from __future__ import annotations

import ast
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from jaxskill.answer import show_bytes, show_ms, where
from jaxskill.probe.frames import Frame
from jaxskill.probe.records import ClosedOver, CompiledProgram, Difference, Recompiled, Repeat
from jaxskill.rules import jitting
from jaxskill.rules.account import total
from jaxskill.rules.evidence import (
    MIB,
    Evidence,
    Found,
    Loop,
    Verdicts,
    innermost_holder,
    iterating_builtin,
    listed,
    rule,
    top,
)

MANY_COMPILES, MANY_NEEDLESS_COMPILES = 8, 4
MIN_LOST_S = 0.15
COSTLY_S, COSTLY_SHARE, COSTLY_COMPILES = 1.0, 0.15, 4
NOTE_S = 0.5
MAX_BUCKETS, MIN_CALLS_PER_BUCKET = 8, 10
NEEDED_VARIANTS = 3
MIN_EAGER_COMPILES, MIN_EAGER_LOST_S = 10, 0.25
SPREAD_COMPILES, SPREAD_OPS = 4, 12
MAX_NAMED = 8  # of the arguments that a fix must change
HOLDING_SHARE = 0.6  # of the compile time, that the function which is blamed must hold

_NEEDLESS = ("function", "identity", "weak")
_BUCKETABLE = ("shape", "static", "structure", "dtype", "function-and-shape")
_MADE_ANEW = ("function", "function-and-shape")
_MAKE_IT_ONCE = "Define the function and jit it only once, at the top level."
_PASS_ITS_CLOSURE = (
    "Pass the values that it closes over as arguments, and mark those static that are functions or set a shape, a "
    "length or a branch. If such a function or an optimiser is made anew too, make it inside, from its numbers."
)
_HIDE_PADDING = (
    "Padding silently changes whatever depends on the length, such as a mean, an `argmax`, a softmax, a solve or "
    "`x[-1]`. So pass a mask or the true length as an array, apply it in each such place, and cut the padding off the "
    "results, also wherever else the padded array is read. A padded index must not update a real element."
)


@rule(
    "recompile", order=0, cost=True, reads=["builds.repeated"], explains=["eager-dispatch", "host-sync"], tries_jit=True
)
def recompile(evidence: Evidence) -> Verdicts:
    """One function was compiled again and again. The finding names what differed between the calls.

    The cause can be an argument's shape, dtype, weak type, sharding or pytree structure; a static value; a static
    object or pytree field that is compared by identity; a config or mesh context; or a `jit`, lambda or loop body made
    anew. A new function that also works on new shapes is judged as a change of shape, since making it once would save
    nothing. Un-jitted operations whose shapes keep changing are reported by line.

    From three function objects of one definition, up to twelve are compared, and the fix names what they close over:
    which variables to trace, which to mark static, and which are functions that are made anew too. An integer is taken
    for a size, and so made static, until it has had a new value in a program with no new shapes. The fix is not traced.

    The cost is the measured tracing, lowering and compiling that the cause was seen to bring about. It is a `warning`
    from 150 ms and 8 compilations (4 when nothing real changed), or from 1 s and 15% of the run. Up to 8 shape buckets
    that are each reused ten times or more are at most a `note`. These are not reported: up to three different shapes,
    structures or static values, a new function with other primitives or closed-over flags than earlier ones, and the
    compilation that each transformation of a function needs. Un-jitted operations outside any loop are a `note` under
    15% of the run, unless the fix was traced.
    """
    eager: dict[object, list[Recompiled]] = defaultdict(list)
    functions: dict[object, list[Recompiled]] = defaultdict(list)
    for row in evidence.builds.repeated:
        if row.kind != "op" or _main_cause(row)[0] == "identity":
            forward = _forward_pass(evidence, row)
            functions[forward.name, forward.source or top(forward.stack)].append(row)
        elif row.stack:
            eager[jitting.outer_loop(evidence, row.stack)].append(row)
    for rows in functions.values():
        if found := _function(evidence, rows):
            yield found
    for loop, rows in eager.items():
        turn_length = _turn_length(evidence, loop)
        rows = [later for row in rows if (later := _after_first_turn(row, turn_length)).count > 1]
        lost, own = sum(row.seconds - row.first_s for row in rows), [row for row in rows if not row.by_library]
        # A few shapes for a few operations may be the layers of a model that is being set up.
        is_spread = sum(row.count >= SPREAD_COMPILES for row in own) >= SPREAD_OPS
        if lost >= MIN_EAGER_LOST_S and (is_spread or any(row.count >= MIN_EAGER_COMPILES for row in own)):
            yield _eager(evidence, loop, rows, lost)


def _forward_pass(evidence: Evidence, row: Recompiled) -> Recompiled:
    """The backward pass of an un-jitted loop compiles at the call of `grad`, and has no body of the user's."""
    if not (row.is_backward and row.kind == "loop"):
        return row
    namesakes = (one for one in evidence.builds.repeated if one.name == row.name and not one.is_backward)
    return next((one for one in namesakes if any(top(row.stack) in change.stack for change in one.changes)), row)


def _turn_length(evidence: Evidence, loop: object) -> float:
    """How many dispatches one turn of a Python loop makes. Most of its lines run once in each."""
    sites = (site for site in evidence.sites if site.stack)
    counts = [site.count for site in sites if evidence.sources.outermost_loop(site.stack) == loop]
    return sum(counts) / min(statistics.multimode(counts)) if counts else 0.0


def _after_first_turn(row: Recompiled, turn_length: float) -> Recompiled:
    """Without the compilations that one line needs within a turn, for the leaves of a pytree or for a gradient."""
    early = [one for one in row.changes if one.dispatches is not None and one.dispatches < turn_length / 2]
    first_s = row.first_s + sum(one.seconds for one in early)
    return replace(row, count=row.count - len(early), first_s=first_s, changes=row.changes[len(early) :])


def _cause(change: Difference) -> str:
    if change.aspect == "type":
        old_shape, new_shape = (str(value).partition("[")[2] for value in (change.old, change.new))
        return "dtype" if old_shape == new_shape else "shape"
    return change.aspect


def _main_cause(row: Recompiled) -> tuple[str, list[Difference], float]:
    """The cause that cost most, the differences that show it, and the seconds that it cost."""
    seconds, shown = defaultdict[str, float](float), defaultdict[str, list[Difference]](list)
    for change in row.changes:
        # A function made anew compiles again whatever else changed, so that cause comes first.
        first = min(change.what, key=lambda what: what.aspect != "function", default=None)
        if first and first.aspect == "identity" and change.has_other_shapes:  # reusing the object would save nothing
            first = next((what for what in change.what if _cause(what) == "shape"), first)
        cause = _cause(first) if first else "unknown"
        if cause in ("function", "identity") and change.is_other_code:  # as when it is given another model or policy
            cause = "needed"
        elif cause == "function" and change.has_other_shapes:
            cause = "function-and-shape"
        seconds[cause] += change.seconds
        shown[cause] += [first] if first else []
    variants = NEEDED_VARIANTS - (row.calls <= row.count)  # fewer, if no compilation was ever used again
    avoidable = [cause for cause in seconds if cause not in _BUCKETABLE or len(shown[cause]) >= variants]
    cause = max((one for one in avoidable if one != "needed"), key=seconds.__getitem__, default="needed")
    if cause == "needed":
        return cause, [], 0.0
    share = seconds[cause] / (sum(seconds.values()) or 1)  # only the first changes are kept
    return cause, shown[cause], share * (row.seconds - row.first_s)


def _are_buckets(compiles: int, calls: int) -> bool:
    """A few sizes that are each used often. Padding them all to the largest can cost more than their compilations."""
    return compiles <= MAX_BUCKETS and calls >= MIN_CALLS_PER_BUCKET * compiles


def _function(evidence: Evidence, rows: list[Recompiled]) -> Found | None:
    """`rows` are the histories of one function under each transformation. The forward ones name its arguments."""
    causes = [(row, *_main_cause(row)) for row in rows]
    named = [one for one in causes if one[2] and not one[2][0].path.startswith("#")]
    row, cause, changes, _ = max(named or causes, key=lambda one: (not one[0].is_backward, one[3]))
    if cause == "needed":
        return None
    lost = sum(seconds for *_, seconds in causes)
    count = row.count if len(row.changes) + 1 < row.count or not changes else len(changes) + 1
    bucketed = cause in _BUCKETABLE and _are_buckets(count, row.calls)
    often = count >= (MANY_NEEDLESS_COMPILES if cause in _NEEDLESS else MANY_COMPILES) and lost >= MIN_LOST_S
    is_avoidable = cause in (*_NEEDLESS, "sharding") or count >= COSTLY_COMPILES
    costly = is_avoidable and lost >= COSTLY_S and evidence.share(lost) >= COSTLY_SHARE
    if not (often or costly or lost >= NOTE_S):
        return None
    name = f"`{row.name}`" if row.kind != "loop" else f"The un-jitted `{row.name}`"
    call = top(Counter(tuple(change.stack) for change in row.changes).most_common(1)[0][0])
    made_at = top(row.made_at) if cause in _MADE_ANEW and row.kind == "jit" else None
    at = made_at or call or row.source
    is_hidden = cause not in (*_MADE_ANEW, "context", "unknown") and not _is_users_name(evidence, row, changes[0].path)
    why, fix = _explain_hidden(evidence, row, cause, changes, at) if is_hidden else _explain(row, cause, changes, at)
    if cause == "function" and at:
        fix = _fix_for_new_function(evidence, row, at)
    elif cause == "identity" and at and row.closure is not None:
        fix = (
            f"Put the call at {where(at)}, with the definition of the function that it passes, in one function under "
            f"`{evidence.sources.usual_jit(at)}`, defined only once, at the top level. Hand on the call's other "
            f"arguments, and keep static those that are. {_how_to_pass(row.closure)}"
        )
    draw = next((draw for draw in evidence.baked.draws if draw.function == row.name), None)
    if draw and cause not in _MADE_ANEW:
        fix += (
            f" That changes the results, since `{draw.text}` at {where(top(draw.stack))} draws only when "
            f"`{row.name}` is traced. So first draw outside it, and pass the numbers in."
        )
    building = (part for part in evidence.account.parts if part.build and part.build.name == row.name)
    return Found(
        "warning" if (often or costly) and not bucketed else "note",
        at,
        f"{name} compiled {count} times ({evidence.spent(lost)}) because {why}.",
        fix,
        {
            "function": row.name,
            "count": count,
            "calls": row.calls,
            "cause": "made-anew" if cause in _MADE_ANEW else "weak-type" if cause == "weak" else cause,
            "changes": [
                {"argument": None if is_hidden else path, "old": old, "new": new}
                for path, _, old, new in changes[:3]
                if cause not in _MADE_ANEW
            ],
        },
        related=[row.source, call, *row.stack[1:3]],
        seconds=lost,
        steady_s=evidence.account.steady_part(lost, building),
        subject=evidence.sources.outermost_loop(row.stack) if row.kind == "loop" else None,
    )


def _fix_for_new_function(evidence: Evidence, row: Recompiled, at: Frame) -> str:
    fix = _MAKE_IT_ONCE
    if row.kind == "loop":
        if tried := jitting.tried_fix(evidence, [at, *row.stack[1:]]):
            return tried
        fix = (
            f"Put the `{row.name}` at {where(at)}, with the definition of its body, in one function under "
            f"`{evidence.sources.usual_jit(at)}`, defined only once, at the top level. Pass it the operands of the "
            f"`{row.name}`, and mark static any that is a length."
        )
    passing = _PASS_ITS_CLOSURE if row.closure is None else _how_to_pass(row.closure)
    if row.kind == "loop" and row.name in ("while_loop", "cond"):
        passing += " Do the same for its other function."
    return f"{fix} {passing}{evidence.keep_out_of_jit([row.source] if row.source else [])}"


def _how_to_pass(closure: list[ClosedOver]) -> str:
    """A number that never changes is made static, since the function may need its value while it is traced."""
    traced = [one.name for one in closure if one.kind == "arrays" or (one.varying and one.kind == "number")]
    static = [one.name for one in closure if one.kind in ("number", "size", "setting") and one.name not in traced]
    sentences = [] if closure else ["It closes over nothing."]
    if traced or static:
        sentences.append(f"Make arguments of {listed(traced + static, jitting.MAX_NAMED)}, which it closes over.")
    if static:
        sentences.append(f"Mark {listed(static, jitting.MAX_NAMED)} static.")
    for one in closure:
        varying = listed(one.varying, MAX_NAMED)
        if one.kind == "function":
            as_they_are = f"{varying} and any arrays" if varying else "any arrays"
            sentences.append(
                f"`{one.name}` is made anew too, so it cannot be static: make it inside the new function. Pass in all "
                f"that it is made from: {as_they_are} as they are, and the rest static."
            )
        elif one.kind == "object":
            changing = f", in which {varying} changed" if varying else ""
            sentences.append(
                f"Do not pass `{one.name}` itself{changing}. Pass the parts of it that are read: arrays and floats as "
                "they are, and the rest static."
            )
    return " ".join(sentences)


def _values(changes: Iterable[Difference]) -> list[str]:
    return [str(value) for change in changes for value in (change.old, change.new)]


def _is_users_name(evidence: Evidence, row: Recompiled, path: str) -> bool:
    """False for a path into the packing that a library or a transformation gives the arguments."""
    if row.kind == "op" or row.is_pmap or path.startswith("#"):
        return False
    lines = [frame for frame in (row.source, top(row.stack)) if frame]
    has_no_source = not any(evidence.sources.text(frame.file) for frame in lines)
    is_starred = row.source is not None and re.match(r"args\b", path) is not None  # the user's own `*args`
    return has_no_source or is_starred or evidence.sources.names_argument(lines, path)


def _passed_loop_variables(evidence: Evidence, call: Frame | None) -> list[str]:
    """The variables of the `for` loops around a call that it is passed as they are."""
    around = evidence.sources.around(call)
    targets = (part for node in around if isinstance(node, ast.For) for part in ast.walk(node.target))
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    calls = [node for node in around if isinstance(node, ast.Call)]
    arguments = (one for node in calls for one in (*node.args, *(keyword.value for keyword in node.keywords)))
    return [one.id for one in arguments if isinstance(one, ast.Name) and one.id in names]


def _explain_hidden(
    evidence: Evidence, row: Recompiled, cause: str, changes: list[Difference], at: Frame | None
) -> tuple[str, str]:
    """For a change in an argument whose name is not the user's."""
    path = Counter(change.path for change in changes).most_common(1)[0][0]
    values = listed(_values(change for change in changes if change.path == path), 2)
    if cause == "identity":
        renewed = (what for change in row.changes for what in change.what if what.aspect == "identity")
        made = listed((str(what.new).rpartition(" at ")[0].replace("<locals>.", "") for what in renewed), MAX_NAMED)
        return (
            f"it is given a new function or object each time ({made}), which is compared by identity",
            f"Make each of those only once, at the top level. Pass what they close over to the call at {where(at)}, "
            "as array arguments.",
        )
    if cause == "sharding" and row.is_pmap:
        return (
            f"the placement of an argument changed: {values}",
            "Before the first call, pass the state that it updates through `jax.pmap(lambda state: state)`, with the "
            "same `axis_name` and `devices` if you give any. That places it as the results of a `pmap` are.",
        )
    if cause in ("static", "metadata"):
        passed = _passed_loop_variables(evidence, at)
        guess = f" It is probably `{passed[0]}`." if len(passed) == 1 else ""
        return (
            f"an argument that is no array changed: {values}",
            f"The library's jit holds whatever is no array static. Pass that value through `jnp.asarray`.{guess}",
        )
    return {
        "shape": (
            f"the shape of an argument changed: {values}",
            f"Pad it to a fixed size, or to a few bucket sizes. {_HIDE_PADDING}",
        ),
        "dtype": (f"the dtype of an argument changed: {values}", "Cast it to one dtype before the call."),
        "weak": (
            "an argument changed between a weak type and a fixed dtype",
            "Give it an explicit dtype at the start.",
        ),
        "sharding": (f"the placement of an argument changed: {values}", "`jax.device_put` it before the first call."),
        "structure": ("the structure of its arguments changed", "Pass the same kinds of object in every call."),
    }[cause]


def _explain(row: Recompiled, cause: str, changes: list[Difference], at: Frame | None) -> tuple[str, str]:
    if cause == "function-and-shape":
        return (
            f"{where(at)} is given a new function object each time, which works on other shapes or lengths",
            "Each size needs a compilation, so making the function only once saves nothing by itself. Also pad what "
            f"varies to a fixed size, or to a few bucket sizes, and pass it to one jitted function. {_HIDE_PADDING}",
        )
    if cause == "function" and row.kind == "loop":
        return f"its body is a new function object each time that {where(at)} runs", _MAKE_IT_ONCE
    if cause == "function":
        return f"{where(at)} jits a new function object each time", _MAKE_IT_ONCE
    if cause == "unknown":
        return (
            "of something that was not seen: its arguments were alike",
            "Look for a function that is made anew each time, a transformation applied anew, or `jax.clear_caches()`.",
        )
    if cause == "context":
        return "a JAX config option or mesh context changed between calls", "Set it once, before the first call."
    path = Counter(change.path for change in changes).most_common(1)[0][0]
    paths = listed((change.path for change in changes), 2)
    alike = (what.path for change in row.changes for what in change.what if _cause(what) == cause)
    every_path = listed((path, *alike), MAX_NAMED)
    values = _values(change for change in changes if change.path == path)
    shown = listed(values, 2) if row.count <= len(row.changes) + 1 else f"{listed(values[:2])} and more"
    made = values[0].rpartition(" at ")[0]
    has_other_numbers = any(change.has_other_numbers for change in row.changes)
    if cause == "identity" and made.endswith((".init_fn", ".update_fn")):  # the two halves of an Optax optimiser
        return (
            f"`{path}` belongs to a new optimiser each time, which is compared by identity",
            "Its settings differ, so make it once with `optax.inject_hyperparams`. After each `init`, set them in "
            "`opt_state.hyperparams`, as float32 arrays."
            if has_other_numbers
            else "Make the optimiser only once, and reuse it.",
        )
    if cause == "identity" and made.endswith(("<lambda>", "partial")):
        return (
            f"`{path}` is a new `{made}` object each time, and is compared by identity",
            f"Define that function once, at the top level. Stop marking `{path}` static, and pass "
            "`jax.tree_util.Partial(function, ...)` with the arrays that it closes over. Keep shapes and flags static.",
        )
    if cause == "identity" and has_other_numbers:
        return (
            f"`{path}` is a new `{made}` object each time, is compared by identity, and holds other numbers",
            f"Reusing one object would change the results. Take the numbers that differ out of `{path}`, and pass "
            "them as traced arguments. Make what is left of it only once.",
        )
    return {
        "shape": (
            f"the shape of `{path}` changed: {shown}",
            f"Pad {every_path} to a fixed size, or to a few bucket sizes. {_HIDE_PADDING}",
        ),
        "dtype": (f"the dtype of `{path}` changed: {shown}", f"Cast {every_path} to one dtype before the call."),
        "weak": (
            f"{paths} changed between a weak type (that of a Python number, or an array made from one) and a fixed "
            "dtype",
            f"Fix the dtype of {every_path} before the first call, with `jnp.asarray(a, jnp.result_type(a))`, which "
            "keeps its precision. For a whole pytree, such as an optimiser's state, apply that with `jax.tree.map`.",
        ),
        "sharding": (
            f"the placement of `{path}` changed: {shown}",
            f"`jax.device_put` `{path}` to one sharding before the first call, and pin results with `out_shardings`.",
        ),
        "static": (
            f"the static argument `{path}` changed: {shown}",
            f"Stop marking `{path}` static, and pass it as an array. If it sets a shape, round it to a few values.",
        ),
        "metadata": (
            f"a static field of {path} changed: {shown}",
            "Store that field as an array leaf of the pytree, or keep it constant.",
        ),
        "identity": (
            f"`{path}` is a new `{made}` object each time, and is compared by identity",
            "Make that object once and reuse it, or give its class `__eq__` and `__hash__` by value "
            "(`@dataclass(frozen=True)`).",
        ),
        "structure": (
            f"the pytree structure of its arguments changed: {paths} came or went",
            "Pass the same keys and list lengths every time. In place of a list that grows, pass an array that is "
            "padded to a fixed length. Go over it with `jax.vmap` or `jax.lax.scan`, since a Python loop would be "
            f"unrolled to that whole length. {_HIDE_PADDING}",
        ),
    }[cause]


def _eager(evidence: Evidence, loop: object, rows: list[Recompiled], lost: float) -> Found:
    by_line = defaultdict[Frame, float](float)
    for row in rows:
        by_line[row.stack[0]] += row.seconds
    lines = sorted(by_line, key=lambda line: -by_line[line])
    at = lines[0]
    worst = max((row for row in rows if row.stack[0] == at), key=lambda row: row.seconds)
    if worst.by_library and isinstance(loop, Loop):  # a model only takes the shapes that its caller gives it
        at = innermost_holder([(row.stack, row.seconds) for row in rows], HOLDING_SHARE) or at
    changes = (what for change in worst.changes for what in change.what[:1] if _cause(what) == "shape")
    types = [str(what.new) for what in changes]
    count = sum(row.count for row in rows)
    more_lines = f" and {len(lines) - 1} more line{'s' * (len(lines) > 2)}" if lines[1:] else ""
    why = f"{'shapes' if types else 'slice bounds or other static values'} keep changing"
    fix = (
        "Collect in a list and concatenate once, or prepare ragged data in NumPy. Otherwise keep shapes fixed: "
        f"preallocate and use `.at[i].set`, and mask in place of filtering. {_HIDE_PADDING}"
    )
    is_a_guess = False
    if worst.name == "integer_pow" and not types:
        why = "a Python integer that is an exponent keeps changing"
        fix = "Make that exponent a float, as in `base ** float(step)`. JAX compiles each integer power by itself."
    elif any(one.kind == "mask" and one.at[:2] == at[:2] for one in evidence.trials.obstacles):
        why = "a boolean mask selects another number of elements each time"
        fix = "Use `jnp.where` in place of indexing with a boolean mask, there and wherever else that is done."
    elif growing := evidence.sources.first_growing_array(lines):
        at, name = growing
        why, more_lines, types = f"`{name}` grows", "", []
        fix = (
            "If nothing reads it before the loop ends, collect its parts in a list, and join them once. Otherwise: "
            f"{jitting.FIX_FOR_GROWING} {_HIDE_PADDING}"
        )
    elif all(jitting.TAKING_APART.fullmatch(row.name) for row in rows):
        fix = jitting.fix_for_indexing(evidence, at)
    elif isinstance(loop, Frame):  # no loop of the user's shows that they change over time
        why, types = "each is compiled by itself, for every shape that it meets", []
        holder = innermost_holder([(row.stack, row.seconds) for row in rows], HOLDING_SHARE) or at
        stack = next(row.stack[row.stack.index(holder) :] for row in rows if holder in row.stack)
        tried = jitting.tried_fix(evidence, stack)
        is_a_guess = not tried and evidence.share(lost) < COSTLY_SHARE
        fix = tried or (
            f"Put the function that `{evidence.sources.statement(loop)}` calls under "
            f"`{evidence.sources.usual_jit(loop)}`, which compiles it as a whole. Mark static its functions and "
            f"flags. If its shapes change from call to call, make them fixed first.{evidence.keep_out_of_jit([loop])}"
        )
    # Under `grad`, an operation is dispatched from a line further out than the one that it was compiled for.
    calls = sum(site.count for site in evidence.sites if site.name == worst.name and top(site.stack) in worst.stack)
    bucketed = isinstance(loop, Loop) and _are_buckets(worst.count, calls)
    return Found(
        "note" if is_a_guess or bucketed else "warning",
        at,
        f"Un-jitted operations ({listed(row.name for row in rows)}) compiled {count} times ({evidence.spent(lost)}) "
        f"because {why} at {where(at)}{more_lines}" + (f": {listed(types, 2)}." if types else "."),
        fix,
        {"function": worst.name, "count": count, "calls": None, "cause": "eager-shapes", "changes": []},
        related=[*lines[:3], *worst.stack[1:3]],
        seconds=lost,
        steady_s=evidence.account.steady_part(lost, (p for p in evidence.account.parts if at in p.stack)),
        subject=loop,
    )


MIN_REPEATS, MIN_EQUATIONS, MIN_BUILD_S = 40, 400, 0.25
SLOW_REPEATS, SLOW_BUILD_S, SLOW_SHARE = 20, 1.0, 0.3
NOTE_REPEATS, NOTE_BUILD_S = 8, 5.0
MAX_OTHER_LOOPS = 3  # of the same function, that a fix names


@rule(
    "unrolled-loop",
    order=3,
    cost=True,
    reads=["builds.programs", "builds.repeats"],
    explains=["eager-dispatch"],
)
def unrolled_loop(evidence: Evidence) -> Verdicts:
    """A Python loop inside a jitted function was unrolled into a huge graph, which is slow to trace and compile.

    Comprehensions, `map`, `functools.reduce`, recursion, and Python's `sum` or `max` over an array count as loops.
    A loop of 40 repeats and 400 equations is always reported, and is a `warning` from 250 ms. So is one that takes 1 s
    and 30% of the run, if it has 20 repeats together with the function's other loops of 8 or more. The fix names those
    too, since few equations, such as a random draw's, can be slow to compile. From 8 repeats, as in a stack of layers,
    it is a `note` once building takes 5 s. The cost is the measured build time, times the loop's share of the
    equations. The fix also names what in the loop's own body needs the turn as a Python value: an inner `range`, an
    `if`, a slice, an index or an `append`. A loop whose turns choose their code by a string is only a `note`.
    """
    found: dict[Loop, Found] = {}
    for program in evidence.builds.programs:
        if program.repeats and (result := _unrolled(evidence, program)):
            loop, item = result
            if loop in found:
                found[loop].seconds = (found[loop].seconds or 0) + (item.seconds or 0)
            found.setdefault(loop, item)
    yield from found.values()


def _unrolled(evidence: Evidence, program: CompiledProgram) -> tuple[Loop, Found] | None:
    outside = {loop.at[:2] for loop, _ in evidence.sources.loops(program.stack)}  # around the call, so not in the graph
    sizes, repeats, recursions = Counter[Loop](), dict[Loop, Counter[int]](), set[Loop]()
    outside_loops: list[Repeat] = []
    turns = Counter[Loop]()  # of the lines directly in each loop, some of which may run only now and then
    ran_once = set[Loop]()  # they have a line of their own that was traced only once
    outermost = set[Loop]()
    for row in program.repeats:
        inside = [frame for frame in row.stack if frame not in program.stack]
        loops = [
            loop for loop in dict(evidence.sources.loops(inside)) if not (loop.is_statement and loop.at[:2] in outside)
        ]
        if len(inside) > 1 and inside[-1] == inside[-2]:
            loops = [Loop(inside[-1], is_statement=False), *loops]
            recursions.add(loops[0])
        if row.times == 1:
            ran_once.update(loops[-1:])
            continue
        if loops:
            turns[loops[-1]] = max(turns[loops[-1]], row.times)
            outermost.add(loops[0])
        else:
            outside_loops.append(row)
        for loop in dict.fromkeys(loops):
            sizes[loop] += row.equations
            repeats.setdefault(loop, Counter())[row.times] += row.equations
    for loop in ran_once - turns.keys():  # a loop of one turn, around one that does repeat
        del sizes[loop]
    if not sizes:
        return None
    loop, size = sizes.most_common(1)[0]
    times = max(turns[loop], repeats[loop].most_common(1)[0][0])
    # A backward pass may repeat each turn's equations at the line that differentiates, outside the loop.
    size += sum(row.equations for row in outside_loops if abs(row.times - times) <= 2)
    seconds = program.seconds * size / max(size, sum(row.equations for row in program.repeats))
    beside = [one for one, _ in sizes.most_common() if one in outermost - {loop} and turns[one] >= NOTE_REPEATS]
    all_times = times + sum(turns[one] for one in beside)
    is_long = times >= MIN_REPEATS
    is_slow = all_times >= SLOW_REPEATS and seconds >= SLOW_BUILD_S and evidence.share(seconds) >= SLOW_SHARE
    is_fault = size >= MIN_EQUATIONS and (is_long or is_slow)
    if not is_fault and not (times >= NOTE_REPEATS and seconds >= NOTE_BUILD_S):
        return None
    is_small = seconds < MIN_BUILD_S
    what, count = ("recursion", f"at least {times}") if loop in recursions else ("Python loop", times)
    fix = (
        f"Rewrite `{evidence.sources.code(loop.at)}` as `jax.lax.scan` or `jax.lax.fori_loop`, with what the body "
        "updates as the carry. If its turns are independent, use `jax.vmap` or one array operation."
    )
    fix += "".join(f" {sentence}" for sentence in jitting.needs_for_a_traced_turn(evidence, loop))
    if beside:
        lines = ", ".join(where(one.at) for one in beside[:MAX_OTHER_LOOPS])
        fix += f" Do the same at {lines}, since one unrolled loop that is left can keep the compilation as slow."
    if choice := jitting.choice_by_name(evidence, loop):
        is_fault = False
        fix = (
            f"A string chooses the code of each turn, at {where(choice)}, so `scan` cannot take this loop as it is. If "
            "a block of turns repeats, such as a layer, scan over those blocks. Otherwise keep the compiled program "
            "between runs, by setting `jax_compilation_cache_dir`."
        )
    builtins = () if loop.is_statement else map(iterating_builtin, evidence.sources.around(loop.at))
    if builtin := next(filter(None, builtins), None):
        what = f"loop in Python's `{builtin}`"
        fix = f"`{builtin}` takes an array apart element by element. Use the `jax.numpy` function, on one array."
    repeated = "its body" if times == turns[loop] else "the body of a loop inside it"
    how = f"is unrolled inside `{program.name}`: {repeated} is traced {count} times, into {size} equations"
    if _nests_derivatives(evidence, loop):
        how = f"differentiates the last derivative again on each turn, which grows `{program.name}` to {size} equations"
        fix = "Get all orders in one pass, with Taylor mode: `jax.experimental.jet.jet`."
    return loop, Found(
        "warning" if is_fault and not is_small else "note",
        loop.at,
        f"The {what} at {where(loop.at)} {how}, and building that took about {evidence.spent(seconds)}.",
        fix,
        {
            "function": program.name,
            "repeats": times,
            "equations": size,
            "compile_ms": round(program.seconds * 1e3, 1),
            **({"is_small": True} if is_small else {}),
        },
        related=[*(other.at for other, _ in sizes.most_common(3)), program.source, *program.stack[:1]],
        seconds=seconds,
        steady_s=0.0 if evidence.account.is_recorded else None,
        estimated=True,
        subject=loop,
    )


def _nests_derivatives(evidence: Evidence, loop: Loop) -> bool:
    """Whether the loop does `f = grad(f)`."""
    bodies = [ast.unparse(node) for node in evidence.sources.around(loop.at) if isinstance(node, ast.For)]
    return any(re.search(r"\b(\w+) = (jax\.)?(grad|jacfwd|jacrev)\(\1\b", body) for body in bodies[-1:])


FOLDING_S, FOLDED_ELEMENTS, FEW_NODES = 1.0, 1e6, 60


@rule("constant-folding", order=16, cost=True, reads=["device", "time"])
def constant_folding(evidence: Evidence) -> Verdicts:
    """A short program took over a second to compile, and XLA evaluated a large part of it while compiling.

    Work that depends on no argument is done by a slow interpreter inside the compiler. It is a `warning` when XLA has
    said so on stderr, and otherwise a `note`, for a program of up to 60 equations.
    The cost is that function's compile time.
    """
    account, log = evidence.account, evidence.run.path / "stderr.log"
    for saved in account.pricer.record.programs if account.is_recorded else ():
        seconds = total(
            p for p in account.parts if p.activity == "compile" and p.build and p.build.number == saved.build
        )[0]
        program = account.pricer.open(saved) if seconds >= FOLDING_S else None
        if program is None or (worst := program.largest_constant_work(FOLDED_ELEMENTS)) is None:
            continue
        is_told = log.is_file() and b"Constant folding an instruction is taking" in log.read_bytes()
        if not is_told and len(program.nodes) > FEW_NODES:
            continue
        yield Found(
            "warning" if is_told else "note",
            program.line(worst),
            f"`{program.name}` took {evidence.spent(seconds)}, to compile. `{program.describe(worst)}` depends only on "
            f"constants, so XLA {'evaluated' if is_told else 'may have evaluated'} it while compiling, which is slow.",
            "Compute that value outside the jitted function and pass it in, or pass the arrays that it closes over "
            "as arguments.",
            {"function": program.name, "op": program.describe(worst)},
            related=program.stack(worst)[1:3],
            seconds=seconds,
            steady_s=0.0,
            estimated=True,
        )


WARNING_CONSTANT_BYTES = 16 * MIB


@rule(
    "captured-constant",
    order=4,
    cost=True,
    reads=["builds.programs", "baked.names"],
)
def captured_constant(evidence: Evidence) -> Verdicts:
    """A jitted function closes over a big array, and this JAX copies it into the compiled program.

    That slows compiling and holds a second copy. It is a `warning` from 16 MiB and a `note` from 4 MiB. JAX 0.12 passes
    such arrays as hidden arguments, so there nothing is reported.
    """
    seen = set()
    for program in evidence.builds.programs:
        constants = sorted(program.constants, key=lambda constant: -constant.bytes)
        if not constants or (key := (program.name, program.source)) in seen:
            continue
        seen.add(key)
        size = sum(constant.bytes for constant in constants)
        names = listed(constant.name or constant.type for constant in constants)
        yield Found(
            "warning" if size >= WARNING_CONSTANT_BYTES else "note",
            top(constants[0].stack) or program.source or top(program.stack),
            f"`{program.name}` closes over {names} ({show_bytes(size)}), which is baked into the program as a "
            f"constant. Building it took {show_ms(program.seconds * 1e3)}.",
            f"Pass {names} as an argument of each jitted call, not through a closure, `functools.partial` or a "
            "static `self`.",
            {
                "function": program.name,
                "types": [constant.type for constant in constants[:5]],
                "compile_ms": round(program.seconds * 1e3, 1),
            },
            related=[program.source, top(program.stack)],
            memory_bytes=size,
        )
