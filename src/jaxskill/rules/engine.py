"""Judge recorded evidence: apply each rule, fold symptoms into their causes, and rank what is left."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from jaxskill.answer import SEVERITIES, Location, Remarks, Severity, location
from jaxskill.probe import records
from jaxskill.probe.frames import Frame
from jaxskill.rules import (
    account,
    compiling,
    conventions,
    crashes,
    device,
    gradients,
    host,
    jitting,
    learning,
    memory,
    numerics,
    sharding,
    staleness,
    stuck,
    waste,
)
from jaxskill.rules.evidence import MIB, Evidence, Found, Rule, Unchecked
from jaxskill.runs import DamagedRecord

_FAMILIES = (
    *(crashes, stuck, numerics, conventions, staleness, gradients, learning),
    *(compiling, jitting, host, device, memory, sharding, waste),
)
_DEFINED = (value for family in _FAMILIES for value in vars(family).values() if isinstance(value, Rule))
RULES = {rule.kind: rule for rule in sorted(_DEFINED, key=lambda rule: (rule.cost, rule.order))}
KINDS = tuple(RULES)

MAX_RELATED = 4
# What a fix must save to get a warning. A step's share rests on few samples, and `compare` has a margin of 5% itself.
WORTHWHILE_SHARE, WORTHWHILE_STEP_SHARE = 0.05, 0.1
_UNSEEN_FROM_OUTSIDE = {
    "time": "Sampling from outside sees only Python's stacks. Device time is at the line that waited for it, and not "
    "at the line inside the jitted function. No function is named, and no steps are counted.",
    "recompile": "Sampling shows that the job compiles, but not how often, or which argument changed.",
    "nan": "Sampling sees no values, shapes, shardings or memory. So no kind but `stuck` is checked. For the others, "
    "start the job under `jaxskill diagnose`.",
}
_NEED_A_JAXPR = {
    "builds",
    "baked",
    "keys",
    "donation",
    "device",
    "learning",
    "values",
    "inside",
}  # the watchers that cannot look into the pmap of old JAX


def chosen_kinds(only: Collection[str], ignore: Collection[str]) -> list[str]:
    return [kind for kind in KINDS if kind in (only or KINDS) and kind not in ignore]


class Cost(TypedDict):
    """All null for a wrong result, whose cost is not time or memory."""

    time_ms: float | None
    share_percent: float | None  # of the program's wall time
    memory_bytes: int | None
    estimated: bool


class _Ranks(TypedDict, total=False):
    ranks: list[int]
    processes: list[int]  # the `id`s of those that have it, where the program had several


class Finding(_Ranks):
    kind: str
    severity: Severity
    location: Location | None
    code: str | None  # the line at `location`
    related: list[Location]
    message: str
    fix: str
    cost: Cost
    evidence: dict[str, Any]


class _Sampled(TypedDict, total=False):
    sampled: bool  # the check did run, on a fair part of the whole run


class NotChecked(_Sampled):
    kind: str
    reason: str


class Summary(TypedDict):
    """Where the wall time went. The five parts add up to it."""

    wall_ms: float | None
    import_ms: float | None  # of JAX
    trace_ms: float | None
    compile_ms: float | None
    wait_ms: float | None  # in reads and block_until_ready
    other_ms: float | None
    compiles: int | None
    jitted_calls: int | None
    eager_ops: int | None
    jaxskill_ms: float | None  # what watching took, which is part of the above and of `unexplained_percent`
    checks_ms: float | None  # what jaxskill took once the program had ended, which is no part of `wall_ms`


class Judgement(TypedDict):
    findings: list[Finding]
    not_checked: list[NotChecked]
    summary: Summary
    time: list[account.TimeRow]
    unexplained_percent: float | None
    steady: account.SteadyStep | None
    training: list[learning.Training]


class _Verdict(NamedTuple):
    rule: Rule
    found: Found


def probe_options(
    kinds: Iterable[str] = KINDS, *, deep_nan: bool = False, check_seconds: float | None = None
) -> dict[str, Any]:
    """What the probe's `diagnose` task must record for these kinds."""
    rules = [RULES[kind] for kind in kinds]
    always = {"calls", "time", *(["inside"] if any(rule.on_target for rule in rules) else [])}
    if any(rule.tries_jit for rule in rules):
        always.add("trials")
    return {
        "watchers": sorted(always.union(*(rule.watchers for rule in rules))),
        "deep_nan": deep_nan,
        "check_seconds": check_seconds,
    }


def judge(evidence: Evidence, kinds: Sequence[str] = KINDS) -> tuple[Judgement, Remarks]:
    """The findings, and the next steps that they call for. A rule that fails costs only its own kind."""
    verdicts: list[_Verdict] = []
    not_checked: list[NotChecked] = []
    if evidence.is_only_compiled:
        kinds = [kind for kind in kinds if RULES[kind].on_target]
        reason = f"With --target the step is only compiled, so only these kinds are checked: {', '.join(kinds)}."
        not_checked.append(NotChecked(kind="time", reason=reason))
    if evidence.live:
        kinds = [kind for kind in kinds if kind == "stuck"]
        not_checked += (NotChecked(kind=kind, reason=reason) for kind, reason in _UNSEEN_FROM_OUTSIDE.items())
    for rule in (RULES[kind] for kind in kinds):
        for item in _apply(rule, evidence):
            if isinstance(item, Found):
                verdicts.append(_Verdict(rule, item))
            else:
                not_checked.append(NotChecked(kind=rule.kind, reason=item.reason))
                if item.sampled:
                    not_checked[-1]["sampled"] = True
    for verdict in verdicts:
        _weigh(evidence, verdict)
    ranked = [one for one in sorted(_fold(verdicts), key=_rank) if not evidence.is_ignored(one.found, one.rule.kind)]
    remarks = Remarks()
    for _, found in ranked:
        if found.severity != "note":
            for step in found.next:
                remarks.suggest(step.why, *step.arguments)
    distinct = {(rule.kind, found.at and found.at[:2], found.message): _Verdict(rule, found) for rule, found in ranked}
    findings = [_finding(evidence, verdict) for verdict in distinct.values()]
    if not evidence.is_only_compiled:
        not_checked += (NotChecked(kind="time", reason=reason) for reason in evidence.account.gaps)
    judgement = Judgement(
        findings=findings,
        time=evidence.account.rows(),
        unexplained_percent=evidence.account.unexplained_percent(),
        steady=evidence.account.steady_step(),
        training=_training(evidence),
        not_checked=_distinct(not_checked),
        summary=_summary(evidence),
    )
    return judgement, remarks


def _training(evidence: Evidence) -> list[learning.Training]:
    try:
        return learning.summarise(evidence)
    except DamagedRecord:  # which the rules that read it report
        return []


def _weigh(evidence: Evidence, verdict: _Verdict) -> None:
    """Make a warning a note if its fix would save too little of both the run and its steady step."""
    rule, found = verdict
    if not rule.cost or found.severity != "warning" or found.keeps_severity or found.memory_bytes:
        return
    if found.seconds is None or found.steady_s is None:
        return
    steady = evidence.account.record.steady
    has_steps = steady is not None and steady.steps >= account.MIN_STEADY_STEPS
    steady_s = found.steady_s if has_steps and evidence.is_in_steady_loop(found.subject) else 0.0
    of_run, of_step = evidence.account.shares(found.saving * found.seconds, found.saving * steady_s)
    if of_run < WORTHWHILE_SHARE and of_step < WORTHWHILE_STEP_SHARE:
        found.severity, found.evidence["is_small"] = "note", True
    elif of_run < WORTHWHILE_SHARE:
        found.message += f" The fix pays only in a longer run, where it saves about {of_step:.0%} of each step."


def _apply(rule: Rule, evidence: Evidence) -> list[Found | Unchecked]:
    try:
        if reason := _why_blind(rule, evidence):
            return [Unchecked(reason), *(item for item in rule.check(evidence) if isinstance(item, Found))]
        return [*_limits_reached(rule, evidence), *rule.check(evidence)]
    except DamagedRecord as error:
        return [Unchecked(error.message)]
    except Exception as error:
        return [Unchecked(f"The rule failed: {type(error).__name__}: {error}"[:300])]


def _why_blind(rule: Rule, evidence: Evidence) -> str | None:
    """Why the absence of a finding of this kind means little."""
    needed, calls, run = rule.watchers, evidence.calls, evidence.run
    if not needed or evidence.is_only_compiled:
        return None
    for failure in evidence.failed_hooks:
        if failure.hook in (*needed, "calls") or (
            failure.hook == "recent" and needed & {"nans", "precision", "device", "learning", "values"}
        ):
            return f"A hook failed on this JAX, so the evidence may be incomplete: {failure.error}"
    if calls is None:
        runtime = run.state(records.RUNTIME)
        if runtime and runtime.jax_version:
            return "The program ended before anything was recorded."
        return "The program's own process never imported JAX."
    if not (calls.dispatches or calls.compiles):
        return "The program's own process ran no JAX computation."
    if not needed <= {"calls", *calls.watchers}:
        return "This run did not record its evidence. Diagnose the program again without --only or --ignore."
    if missing := [name for name in sorted(needed) if not run.has_state(name)]:
        return f"The run folder has no {missing[0]}.state.json."
    if calls.jit_disabled and rule.cost:
        return "jit is disabled, so what is compiled and dispatched says nothing about the real program."
    if calls.old_pmaps and needed & _NEED_A_JAXPR:
        return f"On this JAX, what `pmap` compiles is not looked into. It compiled {calls.old_pmaps} times."
    return None


def _limits_reached(rule: Rule, evidence: Evidence) -> Iterator[Unchecked]:
    for gap in evidence.gaps:
        if gap.evidence in rule.reads or gap.evidence in rule.watchers & {"learning"}:
            yield Unchecked(gap.reason, gap.sampled)


def _distinct(gaps: list[NotChecked]) -> list[NotChecked]:
    """One row for each source of evidence and reason comes first, since a long list is cut from its end."""
    unique = list({(gap["kind"], gap["reason"]): gap for gap in gaps}.values())
    first: dict[object, NotChecked] = {}
    for gap in unique:
        watchers = RULES[gap["kind"]].watchers if gap["kind"] in RULES else {gap["kind"]}
        first.setdefault((min(watchers, default=""), gap["reason"]), gap)
    return [*first.values(), *(gap for gap in unique if gap not in first.values())]


def _fold(verdicts: list[_Verdict]) -> list[_Verdict]:
    """Move each symptom into the finding that explains it. A cause that explains more has the first claim."""
    causes = [verdict for verdict in verdicts if verdict.found.subject]
    folded: set[int] = set()
    for rule, cause in sorted(causes, key=lambda verdict: -len(verdict.rule.explains)):
        for kind in rule.explains:
            for other, symptom in verdicts:
                may_explain = cause.severity != "note" or (symptom.severity == "note" and cause.step_share is not None)
                is_open = may_explain and folded.isdisjoint((id(cause), id(symptom)))
                is_apart = kind in cause.apart_from or rule.kind in symptom.apart_from
                is_symptom = (
                    other.kind == kind and symptom.subject in (cause.subject, *cause.also_about) and not is_apart
                )
                is_smaller = cause.memory_bytes or (symptom.seconds or 0) <= (cause.seconds or 0)
                if is_open and is_symptom and (not rule.cost or is_smaller):
                    if rule.cost and cause.seconds is None:
                        cause.seconds, cause.estimated = symptom.seconds, symptom.estimated
                    cause.evidence.setdefault("symptoms", []).append(f"{kind}: {symptom.message}")
                    cause.related = [*cause.related, symptom.at]
                    folded.add(id(symptom))
    return [verdict for verdict in verdicts if id(verdict.found) not in folded]


def _rank(verdict: _Verdict) -> tuple[bool, bool, bool, int, float, float]:
    """Errors come first and notes last. Wrong results come before costs, of which a MiB counts as a millisecond.

    Among notes, the waste that takes most of its step comes first, since it grows with the program.
    """
    rule, found = verdict
    is_error = found.severity == "error"
    size = max((found.seconds or 0) * 1e3, (found.memory_bytes or 0) / MIB)
    is_note = found.severity == "note"
    step_share = (found.step_share or 0) if is_note else 0
    return is_note, not is_error, rule.cost and not is_error, 0 if rule.cost else rule.order, -step_share, -size


def _finding(evidence: Evidence, verdict: _Verdict) -> Finding:
    rule, found = verdict
    others: dict[tuple[str, int], Frame] = {(frame.file, frame.line): frame for frame in found.related if frame}
    if found.at:
        others.pop((found.at.file, found.at.line), None)
    seconds = found.seconds
    return Finding(
        kind=rule.kind,
        severity=found.severity,
        location=location(*found.at) if found.at else None,
        code=evidence.sources.code(found.at) or None,
        related=[location(*frame) for frame in list(others.values())[:MAX_RELATED]],
        message=found.message,
        fix=found.fix,
        cost=Cost(
            time_ms=_ms(seconds),
            share_percent=None if seconds is None else round(100 * evidence.share(seconds), 1),
            memory_bytes=found.memory_bytes,
            estimated=found.estimated,
        ),
        evidence=found.evidence,
    )


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e3, 1)


def _summary(evidence: Evidence) -> Summary:
    calls, waited_s = evidence.calls, evidence.reads.waited_s
    return Summary(
        wall_ms=_ms(evidence.wall_s or None),
        import_ms=_ms(calls.import_s) if calls else None,
        trace_ms=_ms(calls.trace_s) if calls else None,
        compile_ms=_ms(calls.compile_s) if calls else None,
        wait_ms=_ms(waited_s),
        other_ms=_ms(max(0, evidence.running_s - (waited_s or 0))) if calls else None,
        compiles=calls.compiles if calls else None,
        jitted_calls=calls.steps if calls else None,
        eager_ops=calls.dispatches - calls.steps if calls else None,
        jaxskill_ms=_ms(evidence.account.record.own_s) if evidence.account.is_recorded else None,
        checks_ms=_ms(evidence.account.record.checks_s) if evidence.account.is_recorded else None,
    )


def merge(by_number: dict[int, Judgement], field: Literal["ranks", "processes"], timed: int | None = None) -> Judgement:
    """One judgement for several processes: each finding once, as the one that it cost most saw it.

    `field` lists the numbers of those that have a finding. The time is that of number `timed`, or of the slowest.
    """
    merged: dict[object, Finding] = {}
    order: dict[object, int] = {}
    for number, judgement in by_number.items():
        for position, finding in enumerate(judgement["findings"]):
            at = finding["location"]
            key = finding["kind"], at and (at["file"], at.get("cell"), at["line"])
            numbers = merged[key][field] if key in merged else []
            if key not in merged or _weight(finding) > _weight(merged[key]):
                merged[key] = finding
            if number not in numbers[-1:]:
                numbers.append(number)
            merged[key][field], order[key] = numbers, min(position, order.get(key, position))
    ranked = sorted(merged, key=lambda key: (SEVERITIES.index(merged[key]["severity"]), order[key]))
    slowest = max(by_number.values(), key=lambda judgement: judgement["summary"]["wall_ms"] or 0)
    return {
        **(slowest if timed is None else by_number[timed]),
        "findings": [merged[key] for key in ranked],
        "not_checked": _distinct([gap for judgement in by_number.values() for gap in judgement["not_checked"]]),
    }


def explain_hang(judgement: Judgement, by_rank: Mapping[int, Evidence], size: int) -> Finding | None:
    """Put one finding for the whole job in place of those of the ranks that wait for each other."""
    if not any(finding["kind"] == "stuck" for finding in judgement["findings"]):
        return None
    if (explained := stuck.stuck_job(by_rank, size)) is None:
        return None
    evidence, found = explained
    hang = _finding(evidence, _Verdict(stuck.stuck, found))
    waiting = [row for row in found.evidence["ranks"] if row["state"] == "waiting"]
    hang["ranks"] = sorted(rank for row in waiting for rank in row["ranks"])
    others = [one for one in judgement["findings"] if one["kind"] != "stuck" or not _only_waits(one, hang["ranks"])]
    judgement["findings"] = sorted([hang, *others], key=lambda finding: SEVERITIES.index(finding["severity"]))
    return hang


def _only_waits(finding: Finding, waiting: Sequence[int]) -> bool:
    return set(finding.get("ranks", ())) <= set(waiting) or finding["evidence"]["where"] in ("lock", "peer")


def _weight(finding: Finding) -> tuple[int, float]:
    return -SEVERITIES.index(finding["severity"]), finding["cost"]["time_ms"] or 0


def reference() -> str:
    """The text of references/findings.md."""
    sections = [f"## {kind}\n\n{inspect.getdoc(rule.check)}\n" for kind, rule in RULES.items()]
    head = "# Finding kinds\n\n<!-- Generated from the docstrings in src/jaxskill/rules/. Edit those. -->\n"
    return "\n".join([head, *sections])
