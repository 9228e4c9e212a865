"""Values that should have been fresh and were not: baked into a trace, random keys, and the state of training."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxskill.answer import Severity, where
from jaxskill.probe.diagnosis_records import (
    Differentiation,
    Dropped,
    Stalled,
    trend,
)
from jaxskill.probe.frames import Frame, Stack
from jaxskill.probe.records import HostDraw, KeyReuse
from jaxskill.rules.evidence import Evidence, Found, Sources, Unchecked, Verdicts, listed, rule, top
from jaxskill.rules.learning import calls_near, course, is_a_loss, subject_of, trainings, unfinished


@rule("trace-side-effect", order=4, reads=["baked"])
def trace_side_effect(evidence: Evidence) -> Verdicts:
    """Python state or host randomness was read once, while tracing, and the compiled function goes on using that value.

    Your lines are watched as they are traced. A global, closure variable, attribute or dictionary entry that they read
    is reported when it has changed by a later call that did not retrace. A draw from NumPy's or Python's generators is
    reported when the function then runs more than once, or the draw is inside a `scan` body. A generator seeded inside
    the traced code makes a deliberate constant, and is no fault. Values behind properties or computed keys are not
    seen.

    A counter that the traced code adds to is a `warning` when that code also computes with it, or when it is in a
    branch or a loop's body. Otherwise it may count the traces on purpose, and is a `note`.
    """
    for clause in evidence.baked.unwatched:
        yield Unchecked(f"{clause[:1].upper()}{clause[1:]}.")
    for row in evidence.baked.changed:
        at, name, function = top(row.stack), row.text, row.function
        change = "has changed" if re.search(r" at 0x| #\w{8}", row.old) else f"changed from {row.old} to {row.new}"
        yield Found(
            "error",
            at,
            f"`{name}` was baked into `{function}` when it was traced. It {change} since, and the call at "
            f"{where(top(row.call))} still uses the old value.",
            f"Pass `{name}` to `{function}` as an argument; mark it static if Python branches on it.",
            {"name": name, "function": function},
            related=[top(row.call), *row.stack[1:]],
        )
    yield from _frozen_draws(evidence)
    yield from _counters(evidence)


def _frozen_draws(evidence: Evidence) -> Iterable[Found]:
    """One finding for the draws that one function of the user's makes in one trace."""
    groups: dict[object, list[HostDraw]] = {}
    for draw in evidence.baked.draws:
        if draw.in_loop or draw.calls > draw.traces:
            holder = [(frame.file, frame.function) for frame in draw.stack[:1]]
            groups.setdefault((draw.function, draw.in_loop, *holder), []).append(draw)
    for draw, *others in groups.values():
        runs = "every iteration of the loop" if draw.in_loop else f"all {draw.calls} calls of `{draw.function}`"
        lines = list(dict.fromkeys(top(other.stack) for other in others if top(other.stack) != top(draw.stack)))
        also = f" Do the same for the draws at {', '.join(map(where, lines))}." if lines else ""
        yield Found(
            "error",
            top(draw.stack),
            f"`{draw.text}` ran only while tracing, so {runs} got the same random numbers.",
            f"Draw with `jax.random` from a key that you pass in and split each time, or draw outside "
            f"`{draw.function}` and pass the numbers in.{also}",
            {"name": draw.text, "function": draw.function, "calls": draw.calls},
            related=[*lines, *draw.stack[1:]],
        )


def _counters(evidence: Evidence) -> Iterable[Found]:
    """One finding for those that are reached from one line, as the branches of a `switch` are."""
    found: dict[object, Found] = {}
    for count in evidence.baked.counted:
        at, code = count.stack[0], evidence.sources.whole_statement(count.stack[0])
        is_counter = re.match(rf"{re.escape(count.text)} ([-+*/]=|= .*{re.escape(count.text)})", code)
        if not is_counter or re.search("trac|compil", count.text, re.IGNORECASE):
            continue
        if count.in_control_flow:
            runs = "once while JAX traces that branch or loop body, however often it is then taken"
        elif count.calls > count.traces:
            runs = f"only while `{count.function}` is traced, and not in the other {count.calls - count.traces} calls"
        else:
            continue
        item = Found(
            "warning" if count.in_control_flow or count.is_used else "note",
            at,
            f"`{evidence.sources.code(at)}` runs {runs}. So `{count.text}` does not keep count.",
            f"Make `{count.text}` part of the state that is passed in and returned, or update it outside.",
            {"name": count.text, "function": count.function or None},
            related=count.stack[1:],
        )
        first = found.setdefault((item.severity, runs, *count.stack[1:2]), item)
        if first is not item:
            first.related = [at, *first.related]
    return found.values()


FEW_RESEEDINGS = 6
MANY_REPEATS = 10  # of one call with the same arguments, which only makes sense if its draws should differ
OCCASIONAL_SHARE = 0.25  # of all jitted calls, up to which a call with a fixed key is taken for an evaluation
TIMING_LINES = 3  # how near to a call a sign of timing must be

_SPLIT_FIRST = "Split first (`key_a, key_b = jax.random.split(key)`), and give each draw its own key."


_A_COPY = re.compile(r"(?<![a-z])(target|ema|teacher)_(param|net|model|state|q|critic|actor)|_(ema|teacher)\b")


@rule("key-reuse", order=5, reads=["keys", "values.broadcasts"])
def key_reuse(evidence: Evidence) -> Verdicts:
    """Two random draws used the same key, so their numbers are identical or correlated.

    Typed and legacy keys are followed inside a compiled function (through `split`, `fold_in`, and two turns of each
    `scan` or `while`) and, by their bits, across calls. Both uses are given. The first 64 calls at each line are
    checked, then three in every 1,024.

    It is also reported when a jitted `vmap` adds one draw to every lane's state, and the lanes differ in nothing else.

    When one key was split or seeded twice, the location is that line. These get only a `note`: two draws on which no
    result depends together, a fixed key for an occasional evaluation, a timing loop that repeats one call, a seed that
    the program sets again a few times, two un-jitted shuffles, which keep inputs and labels together, a target network
    that starts from the online one's key, and reuse inside a library's own loop.

    An occasional call is still a `warning` once it has been made ten times with the very same
    arguments, which only makes sense if its draws should differ. These are not reported: the two branches of a `cond`,
    and `remat`.
    """
    groups: dict[object, Found] = {}
    by_first_use: dict[object, Frame | None] = {}
    for reuse in evidence.keys:
        found = _JUDGES[reuse.scope](evidence, reuse)
        # The engine would drop a whole group for one comment, and so hide the reuses that nobody has looked at.
        if found and not (found.at and evidence.sources.ignores(found.at, "key-reuse")):
            found.fix += " If it is deliberate, add `# jaxskill: ignore[key-reuse]`."
            _point_to_fork(evidence, reuse, found)
            # One stale key spoils every draw of the call that it is passed to.
            key = top(reuse.second_call if reuse.scope == "calls" else reuse.first.stack)
            key = found.at if found.at in reuse.fork[:1] else key
            if (
                reuse.scope == "calls" and reuse.first_call != reuse.second_call
            ):  # and all its later users are one fault
                key = by_first_use.setdefault((top(reuse.first_call), found.severity), key)
            if reuse.first.sampler == reuse.second.sampler == "shuffle" and reuse.first_call != reuse.second_call:
                found.severity = "note"
                found.message += " That is right if two arrays are meant to be shuffled or sampled alike."
            elif reuse.first_call != reuse.second_call and _starts_a_copy(evidence, reuse):
                found.severity = "note"
                found.message += " That is right if a target or averaged network is meant to start as a copy."
            if key not in groups or (groups[key].severity == "note" and found.severity != "note"):
                groups[key] = found
            else:
                groups[key].related = [*groups[key].related, found.at]
    yield from groups.values()
    for row in {top(row.stack): row for row in evidence.values.shared_draws}.values():
        yield Found(
            "warning",
            top(row.stack or row.added),
            f"All {row.lanes} lanes of a `vmap` have one key, so {where(top(row.added))} adds the same random numbers "
            "to each, and they move together.",
            f"Map over `jax.random.split(key, {row.lanes})` too. If they should share their noise, add "
            "`# jaxskill: ignore[key-reuse]`.",
            {"scope": "lanes", "samplers": [], "repeats": row.lanes},
            related=[*row.stack[1:2], top(row.added)],
        )


def _starts_a_copy(evidence: Evidence, reuse: KeyReuse) -> bool:
    """Whether one function makes the same draws twice, and one of its results is named as the other's copy."""
    callers = _first_difference(reuse.first_call, reuse.second_call)
    if callers is None or top(reuse.first_call) != top(reuse.second_call):
        return False
    names = (evidence.sources.whole_statement(caller).partition("=")[0] for caller in callers)
    return sum(_A_COPY.search(name) is not None for name in names) == 1


def _point_to_fork(evidence: Evidence, reuse: KeyReuse, found: Found) -> None:
    """Two equal keys that are not one array have a line where they parted, and that is the line to change."""
    if not reuse.fork or reuse.scope == "loop" or (reuse.scope == "calls" and reuse.first_call == reuse.second_call):
        return
    at, *others = reuse.fork
    code = evidence.sources.code(at)
    if others:
        found.message += f" The keys are equal because `{code}` at {where(at)} repeats what {where(others[0])} did."
        found.fix = f"Give {where(others[0])} and {where(at)} different keys: use a key only once, also to split it."
    else:
        found.message += f" Both descend from the one key of `{code}` at {where(at)}."
        found.fix = "Split that key, or pass a key of its own to each of its users."
    found.at, found.related = at, [*others, found.at, *found.related]


def _stacks(reuse: KeyReuse) -> tuple[Stack, Stack]:
    """Where each draw is. An eager draw is at the line that called it."""
    return reuse.first.stack or reuse.first_call or reuse.stack, reuse.second.stack or reuse.second_call or reuse.stack


def _details(reuse: KeyReuse) -> dict[str, Any]:
    samplers = [reuse.first.sampler, reuse.second.sampler]
    return {"scope": reuse.scope, "samplers": samplers, "repeats": None if reuse.scope == "loop" else reuse.count}


def _first_difference(one: Stack, two: Stack) -> tuple[Frame, Frame] | None:
    return next(((first, second) for first, second in zip(one, two, strict=False) if first != second), None)


def _in_a_loop(evidence: Evidence, reuse: KeyReuse) -> Found | None:
    assert reuse.loop is not None
    (one, two), loop = _stacks(reuse), top(reuse.loop.stack)
    if not reuse.second.by_user and evidence.sources.has_word(two, "VirtualBrownianTree"):
        return None  # it draws its one path again at each step
    in_body = [frame for frame in two if frame not in reuse.loop.stack]
    gets = "the same key in every iteration"
    if one != two:
        gets = f"the key that `{reuse.first.sampler}` at {where(top(one))} used in the previous iteration"
    return Found(
        "warning" if reuse.second.by_user or reuse.loop.by_user else "note",
        top(two if reuse.second.by_user else in_body[-1:] or two),  # a layer only uses the key that it is handed
        f"`{reuse.second.sampler}` at {where(top(two))} gets {gets} of "
        + (f"the loop at {where(loop)}." if loop else "a loop inside a library."),
        "The body must return a new key in its carry: after `key, sub = jax.random.split(key)`, draw from `sub` "
        "and return that `key`, and neither `sub` nor the one that came in. Or scan over `jax.random.split(key, n)`.",
        _details(reuse),
        related=[loop, top(one), top(two), *two[1:2], *one[1:2]],
    )


def _in_one_call(evidence: Evidence, reuse: KeyReuse) -> Found | None:
    one, two = _stacks(reuse)
    is_librarys_own = not (reuse.first.by_user or reuse.second.by_user or (reuse.first.stack and reuse.second.stack))
    if is_librarys_own or (one == two and not reuse.second.by_user):
        return None
    at = top(two)
    if top(one) != at:
        how = f"uses the key that `{reuse.first.sampler}` already used at {where(top(one))}"
    elif callers := _first_difference(one, two):
        how = f"draws from the same key when called from {where(callers[0])} and from {where(callers[1])}"
    else:
        how = "draws from the same key more than once"
    message = f"`{reuse.second.sampler}` at {where(at)} {how}."
    return Found("warning", at, message, _SPLIT_FIRST, _details(reuse), related=[top(one), *two[1:2], *one[1:2]])


def _in_two_calls(evidence: Evidence, reuse: KeyReuse) -> Found | None:
    if _is_inside_one_library_call(evidence, reuse):
        return None
    one, two = _stacks(reuse)
    subject = f"`{reuse.second.sampler}`"
    if reuse.second.stack:
        subject = f"`{reuse.function}`, whose {subject} is at {where(top(two))},"
    describe = _from_one_line if reuse.first_call == reuse.second_call else _from_two_lines
    found = describe(evidence, reuse, subject)
    found.related = [*found.related, top(reuse.first_call), top(two), top(one), *reuse.second_call[1:2]]
    if reuse.reseeded and reuse.count + 1 < FEW_RESEEDINGS:
        found.severity = "note"
    if reuse.fixed_inside:
        found.at = top(two if reuse.second.by_user else reuse.second_call)
        found.related = [top(reuse.second_call), *found.related]
        found.fix = f"The key is fixed inside `{reuse.function}`. Pass in a fresh one, or the model that holds it."
    return found


def _is_inside_one_library_call(evidence: Evidence, reuse: KeyReuse) -> bool:
    first, second = reuse.first_call, reuse.second_call
    if reuse.by_user or first[-1:] != second[-1:] or evidence.sources.outermost_loop(second):
        return False
    return sum(frame in second for frame in first) in (len(first), len(second))


def _from_one_line(evidence: Evidence, reuse: KeyReuse, subject: str) -> Found:
    at, made = top(reuse.second_call), top(reuse.made)
    is_occasional = (reuse.calls or 0) <= OCCASIONAL_SHARE * evidence.jitted_calls
    is_mere_repeat = reuse.same_arguments and reuse.count >= MANY_REPEATS
    is_deliberate = (is_occasional and not is_mere_repeat) or (reuse.same_arguments and _is_timed(evidence, at))
    found = Found(
        "note" if is_deliberate else "warning",
        at,
        f"{subject} gets the same key in at least {reuse.count + 1} calls from {where(at)}, and so draws the same "
        "numbers.",
        "Advance the key each time (`key, sub = jax.random.split(key)`, or `jax.random.fold_in(key, step)`).",
        _details(reuse),
    )
    if made and made != at:
        found.message += f" The key comes from `{evidence.sources.code(made)}` at {where(made)}."
        found.related = [made]
    return found


def _from_two_lines(evidence: Evidence, reuse: KeyReuse, subject: str) -> Found:
    earlier, at = top(reuse.first_call), top(reuse.second_call)
    # One helper or one library call is run again from the same key, as when a model is initialised anew.
    is_rerun = reuse.first.sampler == reuse.second.sampler and (earlier == at or not reuse.by_user)
    if earlier == at:  # a helper, so its callers are what differ
        earlier, at = _first_difference(reuse.first_call, reuse.second_call) or (None, at)
        message = f"{subject} draws from the same key when called from {where(earlier)} and from {where(at)}."
    else:
        message = (
            f"{subject} called at {where(at)} uses a key that `{reuse.first.sampler}` already used, called at "
            f"{where(earlier)}."
        )
    # The same compiled function on the same key, from another line: a warm-up, or one result checked again.
    is_repeat = bool(reuse.first.stack) and reuse.first == reuse.second and reuse.same_arguments
    is_apart = reuse.meet is False or (reuse.meet is None and is_rerun)
    if is_apart:
        message += " No result was seen to depend on both."
    severity: Severity = "note" if is_repeat or is_apart else "warning"
    return Found(severity, at, message, _SPLIT_FIRST, _details(reuse), related=[earlier])


def _is_timed(evidence: Evidence, call: Frame | None) -> bool:
    if call is None:
        return False
    nearby = range(call.line - TIMING_LINES, call.line + TIMING_LINES + 1)
    text = " ".join(evidence.sources.line(call._replace(line=line)) for line in nearby)
    return any(sign in text for sign in ("block_until_ready", "perf_counter", "time.time", "timeit"))


_JUDGES = {"loop": _in_a_loop, "call": _in_one_call, "calls": _in_two_calls}


# The state of training

_UPDATING = r".*\.(apply_updates|apply_gradients|tree_map|map)|tree_map|\w*update\w*"


@rule("dropped-state", order=2, reads=["learning.state", "learning.loss"], explains=["flat-loss", "key-reuse"])
def dropped_state(evidence: Evidence) -> Verdicts:
    """Each step computes a new state, and the next step starts from the old one again.

    | `evidence.cause` | What was seen |
    |---|---|
    | `dropped` | A jitted function returns an argument plus a change, and every call is given that same argument |
    | `not-returned`, `constant`, `made-anew` | Optax's state, or Flax's running statistics, start anew in every step |
    | `never-moved` | All parameters end as they began, although they have a gradient and the code computes an update |
    | `zero-update` | They have a gradient and no update, in a program that freezes some with Optax |
    | `old-carry` | The body of a `scan` computes `new_h`, or `h` plus a change, and returns `h` as its carry |
    | `lost-leaves` | After its first step, an Equinox model has None in place of its leaves that are not arrays |

    It needs five steps. It is a `note` when the result is used inside the loop and nothing but a key is fed back, as in
    a sweep from one starting point. These are not reported: a timing loop, and parameters that are frozen while others
    move.
    """
    yield from unfinished(evidence)
    learning = evidence.learning
    found = [_dropped(evidence, row) for row in learning.dropped]
    reported = [
        top(row.call) for row, item in zip(learning.dropped, found, strict=True) if item and item.severity != "note"
    ]
    for one in trainings(evidence):
        if top(one.call) not in reported and (item := _never_moved(evidence, one)):
            found.append(item)
            reported.append(top(one.call or one.stack))
    found += (_lost_leaves(evidence, one) for one in trainings(evidence) if one.lost_settings)
    found += _carried_unchanged(evidence)
    found += (_stalled(evidence, row) for row in learning.stalled if top(row.call) not in reported)
    serious = {item.at for item in found if item and item.severity != "note"}
    unique = {item.at: item for item in found[::-1] if item and (item.severity != "note" or item.at not in serious)}
    for item in unique.values():
        item.subject, item.also_about = "state", [subject_of(one) for one in trainings(evidence)]
        yield item


def _lost_leaves(evidence: Evidence, one: Differentiation) -> Found:
    filters = evidence.sources.calls(one.stack[:1], r"(.*\.)?(filter|partition)", within=top(one.stack))
    return Found(
        "warning",
        filters[0] if len(filters) == 1 else top(one.update) or top(one.stack),
        f"After the first step, the model has None in place of {listed(one.lost_settings)}, so another model is "
        f"trained from then on. Filtering a model for its arrays does that.{course(one)}",
        "Apply the update to the whole model with `eqx.apply_updates(model, updates)`, or put the rest back with "
        "`eqx.combine(arrays, model)`.",
        {"cause": "lost-leaves", "leaves": one.lost_settings[:8], "steps": one.steps},
        related=[top(one.update), top(one.stack)],
    )


def _stem(name: str) -> str:
    return re.sub(r"^(new|next|updated)_|_(new|next|updated)$", "", name)


def _carried_unchanged(evidence: Evidence) -> Iterator[Found]:
    sources = evidence.sources
    for loop in sources.calls(evidence.lines, r"(.*\.)?scan"):
        body = sources.function_passed_to(loop, "scan", 0)
        function, carry = sources.function_at(body), sources.returned(body, 0)
        if not (body and carry and isinstance(function, ast.FunctionDef)):
            continue
        stored = [node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        returned = {node.id for node in ast.walk(carry) if isinstance(node, ast.Name)}
        as_they_are = set(map(ast.unparse, getattr(carry, "elts", [carry])))
        successors = {node: _stem(node.id) for node in stored if _stem(node.id) in as_they_are}
        if not successors and _wants_final_carry(sources, loop):
            successors = _added_to_carry(function, ast.unparse(carry))
        for new, old in successors.items():
            if new.id not in returned and not any(node.id == old and node.lineno >= new.lineno for node in stored):
                yield Found(
                    "warning",
                    body._replace(line=carry.lineno),
                    f"`{function.name}` computes `{new.id}`, but hands `{old}` on to the next turn of the `scan` at "
                    f"{where(loop)}. So every turn starts from the first `{old}`.",
                    f"Return `{new.id}` in the carry.",
                    {"cause": "old-carry", "function": function.name, "arguments": [old]},
                    related=[body._replace(line=new.lineno), loop],
                )


def _wants_final_carry(sources: Sources, loop: Frame) -> bool:
    """Whether a `scan`'s line returns its whole result, or gives the last carry a new name that is then read."""
    own = sources.statements(loop)[-1]
    if isinstance(own, ast.Return):
        return isinstance(own.value, ast.Call)
    final = sources.fate_of_result(loop, 0)[0]
    names = (node for node in sources.nodes(loop.file) if isinstance(node, ast.Name) and node.id == final)
    reads = [node.lineno for node in names if isinstance(node.ctx, ast.Load)]
    return bool(reads) and min(reads) > own.end_lineno


def _added_to_carry(body: ast.FunctionDef, returned: str) -> dict[Any, str]:
    """If a body returns its whole carry as it came, the first name that gets that carry plus or minus something."""
    nodes: list[Any] = list(ast.walk(body))
    is_rebound = any(
        isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node) == returned for node in nodes
    )
    if is_rebound or returned not in [one.arg for one in body.args.args[:1]]:
        return {}
    for node in (one for one in nodes if isinstance(one, ast.Assign) and isinstance(one.targets[0], ast.Name)):
        sums = (
            part
            for part in ast.walk(node.value)
            if isinstance(part, ast.BinOp) and isinstance(part.op, (ast.Add, ast.Sub))
        )
        if any(ast.unparse(part.left) == returned for part in sums):
            return {node.targets[0]: returned}
    return {}


def _dropped(evidence: Evidence, row: Dropped) -> Found | None:
    at, argument = top(row.call), re.split(r"[.\[]", row.arguments[0])[0]
    position = int(found[1]) if (found := re.match(r"\[(\d+)\]", row.result)) else None
    returned = evidence.sources.returned(row.source, position)
    training = next((one for one in trainings(evidence) if top(one.call) == at), None)
    is_update = training is not None and top(training.update) == top(row.update) and training.total_move == 0
    is_named = returned is not None and _stem(ast.unparse(returned)) == _stem(argument)
    adds_to_it = returned is not None and re.match(
        rf"([\w.]+ \* )?{re.escape(argument)}( \* [\w.]+)? \+", ast.unparse(returned)
    )
    is_named = is_named or bool(adds_to_it and row.has_live_state)
    is_a_step = re.search(r"step|update|advance", row.function)
    is_only_result = not row.result and not row.has_changing_input and is_a_step
    is_wrapped = not evidence.sources.names_argument([row.source, at], argument)
    is_wrapped |= ".states[" in row.arguments[0]  # NNX's own packing of a module, which it updates in place
    if at is None or is_wrapped or not (row.is_same_structure or is_named or is_update or is_only_result):
        return None
    if not row.has_live_state and evidence.sources.is_near_a_timer(at):
        return None
    target, is_used = evidence.sources.fate_of_result(at, position)
    goes = f"The caller stores it in `{target}`" if target else "The caller does not keep it"
    # A function that adds noise to its input hands a key on too, and is rightly given the same input each time.
    carries_state = row.has_live_state and (is_a_step or is_update or not row.is_live_state_a_key)
    return Found(
        "warning" if carries_state or not is_used or (is_update and not row.has_changing_input) else "note",
        at,
        f"`{row.function}` returns a new {listed(row.arguments, 2)}, but each of its {row.calls} calls is given the "
        f"same old value. {goes if target or not is_used else 'It is not passed back in'}."
        + (course(training) if training else ""),
        f"Assign that result to the variable that is passed as `{argument}`, and make that variable once, before the "
        "loop.",
        {"cause": "dropped", "function": row.function, "arguments": row.arguments[:8], "calls": row.calls},
        related=[top(row.update), row.source],
    )


def _stalled(evidence: Evidence, row: Stalled) -> Found:
    at, related = top(row.stack), [top(row.call), top(row.stack)]
    named = f" (`{row.argument}`)" if row.argument and evidence.sources.names_argument(related, row.argument) else ""
    if row.what == "statistics":
        message = (
            f"The running statistics of {where(at)}{named} start from the same values in each of {row.steps} steps."
        )
        effect = "So evaluation normalises with their first values."
        fix = (
            "Return the updated `batch_stats` from the loss (`has_aux=True`) and from the step, and pass them back in."
        )
        at = next(iter(evidence.sources.calls_on(row.stack, r".*apply(_fn)?")), at)
    else:
        message = f"The optimiser's state{named} starts from the same value in each of {row.steps} steps."
        effect = "So its schedule stays at step 0, and its moments never build up."
        fix = (
            "Keep the state that `update` returns, and pass it to the next `update`. Call `init` once, before the loop."
        )
        inits = evidence.sources.calls(row.stack, r".*\.init", within=top(row.stack))
        at = inits[0] if inits and row.how == "constant" else at
    if row.how == "dropped" or at is None:
        at = top(row.call)
    elif row.made and top(row.made) != top(row.call) and evidence.sources.outermost_loop(row.made):
        at = top(row.made)
    elif row.how == "not-returned" and (result := evidence.sources.returned(row.source, None)) and row.source:
        related = [at, *related]
        is_discarded = re.search(r"\b_\b.*=", evidence.sources.whole_statement(at)) if at else False
        at = at if is_discarded else row.source._replace(line=result.lineno)
    details = {"cause": row.how, "state": row.what, "argument": row.argument, "steps": row.steps}
    return Found("warning", at, f"{message} {effect}", fix, details, related=related)


def _all_frozen(one: Differentiation, freezing: Frame) -> Found:
    return Found(
        "warning",
        freezing,
        f"All {one.parameters} parameters have a gradient, but none moved in {one.steps} steps, and {where(freezing)} "
        f"freezes parameters.{course(one)}",
        f"Print the labels or the mask: they may match no real path, such as `{one.movements[-1].path}`. If they are "
        "right, see that the next step is given the updated parameters.",
        {"cause": "zero-update", "parameters": one.parameters, "steps": one.steps},
        related=[top(one.update), top(one.call or one.stack)],
    )


def _never_moved(evidence: Evidence, one: Differentiation) -> Found | None:
    has_gradient = any(movement.has_gradient for movement in one.movements)
    is_still = one.movements and all(movement.has_moved is False for movement in one.movements)
    call = top(one.call or one.stack)
    if not (is_still and has_gradient) or evidence.sources.is_near_a_timer(call):
        return None
    if trend(one) == "falling":  # so something else is trained, and this is a derivative by an input
        return None
    fix = "Keep the updated parameters, and pass them to the next step."
    freezing = calls_near(evidence, one, r"(.*\.)?(set_to_zero|selective_transform)|optax\.(\w+\.)?freeze")
    if freezing and not one.proposed_move:
        return _all_frozen(one, freezing[0])
    if one.is_update_returned is None:
        if any(row.what == "optimiser" for row in evidence.learning.stalled):  # as `MultiSteps` then never updates
            return None
        in_loop = (
            line
            for line in calls_near(evidence, one, _UPDATING)
            if evidence.sources.share_a_loop(line, one.call or one.stack)
        )
        if (at := next(in_loop, None)) is None or not is_a_loss(evidence, one):
            return None
        message = f"`{evidence.sources.code(at)}` computes an update, but the next step does not get it."
    elif not one.proposed_move:
        return None
    elif one.is_update_returned:
        at, message = (
            call,
            f"The step returns the update of {where(top(one.update))}, but the next call does not get it.",
        )
    else:
        at, message = top(one.update), f"The update of `{evidence.sources.code(top(one.update))}` is not returned."
        fix = "Return the updated parameters from the step, and pass them back in."
    if (
        one.step_source
        and "jax.jit" in evidence.sources.line(one.step_source)
        and calls_near(evidence, one, r"nnx\..*")
    ):
        at, fix = (
            one.step_source,
            "Use `nnx.jit`: under `jax.jit`, changes to a model or an optimiser stay inside the call.",
        )
    return Found(
        "warning",
        at,
        f"{listed(movement.path for movement in one.movements)} never moved in {one.steps} steps. "
        f"{message}{course(one)}",
        fix,
        {"cause": "never-moved", "parameters": one.parameters, "steps": one.steps},
        related=[top(one.update), call],
    )


@rule("drifting-replicas", order=2, reads=["learning.state"])
def drifting_replicas(evidence: Evidence) -> Verdicts:
    """Under `pmap`, the copies of the parameters began equal and have moved apart, so each device trains by itself.

    It is not reported when any part of the state changed and stayed equal, since then the rest, such as running
    statistics, differs on purpose.
    """
    yield from unfinished(evidence)
    for row in evidence.learning.drifts:
        asked = (one.stack[0] for one in evidence.learning.differentiations if row.call[0] in one.stack)
        yield Found(
            "warning",
            next(asked, row.source),
            f"After {row.calls} calls of `{row.function}`, the {row.devices} copies of its state differ "
            f"by up to {row.gap:.0%}, although they began equal. Each device follows the gradient of its own data.",
            "Average the gradients before the update: `grads = jax.lax.pmean(grads, axis_name)`. Averaging the loss "
            "is not enough.",
            {"arrays": row.arrays, "devices": row.devices},
            related=[row.source, top(row.call)],
        )


_BASELINE = re.compile(r"init|before|start|baseline|untrained|random|prior|\w0\b", re.IGNORECASE)


@rule("stale-parameters", order=2, reads=["learning.state"], explains=["trace-side-effect"])
def stale_parameters(evidence: Evidence) -> Verdicts:
    """After training has begun, a function computes with the very arrays that training started from.

    It is reported only when nothing but the training step ever computes with the trained values, so a comparison of
    before and after is no fault. It is a `note` when the line speaks of a baseline or of initial values, or repeats the
    training's own line, as a timing does.
    """
    yield from unfinished(evidence)
    for row in evidence.learning.stale:
        apart = [frame for frame in row.call if frame not in row.training]
        at = top(row.stack) if row.ignored else top(apart[-1:] or row.call[-1:])
        is_meant = not row.ignored and _BASELINE.search(
            " ".join(re.findall(r"""["'].*["']""", evidence.sources.code(at)))
        )
        trains_again = any(evidence.sources.code(frame) == evidence.sources.code(at) for frame in row.training)
        is_repeat = trains_again and at not in row.training
        fix = "Use the parameters that the last step returned."
        related = [at, *row.call[:3], top(row.stack), top(row.training)]
        ignored = f", and ignores its argument `{row.ignored}`, which has the trained value" if row.ignored else ""
        message = (
            f"`{evidence.sources.code(at)}` computes with the value that `{row.path}` had before training{ignored}. "
            f"Nothing but the step at {where(top(row.training))} uses the trained one."
        )
        if not row.ignored and (kept := _kept_to_itself(evidence, row.training)):
            at, fix = kept[0], f"Return `{kept[1]}` from `{kept[0].function}` as well, and let its caller keep it."
        yield Found(
            "note" if is_meant or is_repeat else "warning",
            at,
            message,
            fix,
            {"parameter": row.path, "ignored_argument": row.ignored},
            related=related,
        )


def _kept_to_itself(evidence: Evidence, training: Stack) -> tuple[Frame, str] | None:
    """The `return` of a function that updates one of its own arguments in the step's line, and leaves that one out."""
    around = evidence.sources.around(top(training))
    steps = [node for node in around if isinstance(node, ast.Assign)]
    if not (steps and isinstance(function := around[0], ast.FunctionDef) and isinstance(function.body[-1], ast.Return)):
        return None
    updated = {node.id for node in ast.walk(steps[0].targets[0]) if isinstance(node, ast.Name)}
    returned = {node.id for node in ast.walk(function.body[-1]) if isinstance(node, ast.Name)}
    lost = [one.arg for one in function.args.args if one.arg in updated - returned and "key" not in one.arg]
    return (training[0]._replace(line=function.body[-1].lineno), lost[0]) if lost else None
