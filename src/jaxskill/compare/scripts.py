"""Compare two scripts: one run each for what they compute and what is wrong with them, then timed runs in turns."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxskill import runs
from jaxskill.answer import Remarks, Unavailable, location, progress, show_path, significant
from jaxskill.compare import timing
from jaxskill.compare.answers import (
    Answer,
    Compiled,
    Figures,
    FindingRow,
    Findings,
    FirstDifference,
    Numerics,
    Settings,
    compiled_changes_of_records,
    match,
    not_compared,
)
from jaxskill.compare.sides import Side
from jaxskill.launch.running import Outcome, Program
from jaxskill.probe import frames, records, stored
from jaxskill.rules import engine
from jaxskill.rules.evidence import Evidence

if TYPE_CHECKING:
    from jaxskill.compare import verdict

_IMPORTS_A_CLOCK = re.compile(rb"\b(import|from)\b[\w., ]*\b(time|timeit|datetime|tqdm|logging)\b")
# Flags under which XLA computes the same program with other rounding errors.
_OTHER_ROUNDING = {"cpu": ("--xla_cpu_max_isa=AVX",), "gpu": ("--xla_gpu_autotune_level=0",)}
# Flags under which a CPU rounds a jitted function as it does the same operations one by one.
_AS_WRITTEN = (
    *_OTHER_ROUNDING["cpu"],
    "--xla_disable_hlo_passes=algsimp,constant_folding,dot-library-rewriter,dot-merger,fusion,transpose-folding",
)
_MAX_UNFUSED_ELEMENTS = 1 << 26  # of one value, which then needs memory of its own
_FLOAT64_ROUNDING = 1e-8  # with a larger one, the scripts did not compute in float64
_MAX_SLOWDOWN = 10  # of a script that is run again
_MAYBE_ROUNDING = 0.02  # with --runs 1, a larger relative difference is not checked against other rounding
_ROUNDS_BEFORE_STOPPING = 3
_MIN_PART_SHARE = 0.02  # of the wall time. A part that is smaller on both sides gets no verdict.
_PARTS = {
    "build_timing": "Tracing and compiling alone",
    "warm_timing": "The warm run alone",
    "step_timing": "The steady step alone",
}
_CHECKPOINTS_TRIED = 3
_CODE = (".py", ".pyc")


class ScriptComparison(Answer):
    timing: timing.Timing
    build_timing: timing.Timing | None  # of tracing and compiling alone
    warm_timing: timing.Timing | None  # of the run without those, and without its imports
    step_timing: timing.Timing | None  # of the steady step alone, if both scripts call theirs equally often
    numerics: Numerics
    findings: Findings | None
    before: Figures
    after: Figures
    compiled: Compiled | None
    run_folder: str
    program: Program  # the last run of the second script


@dataclass
class _Run:
    outcome: Outcome
    watch: records.ScriptRun

    @property
    def wall_ms(self) -> float:
        return (self.outcome.program["wall_ms"] or 0) - self.watch.own_ms


def compare(sides: Sequence[Side], settings: Settings, run: runs.Run) -> ScriptComparison:
    try:
        return _Comparison(sides, settings, run).answer()
    finally:
        for file in run.path.glob("*/**/arrays*.bin"):
            if file.with_name(runs.MANIFEST).is_file():  # and so is ours, not one that a script wrote
                file.unlink()


class _Comparison:
    def __init__(self, sides: Sequence[Side], settings: Settings, run: runs.Run) -> None:
        self.sides, self.settings, self.run = list(sides), settings, run
        self.remarks = sides[0].launch.remarks
        self.unavailable: list[Unavailable] = []

    def answer(self) -> ScriptComparison:
        watched = self._watch_both()
        before_works = watched[0].outcome.succeeded
        is_timed = before_works and self.settings.runs > 1
        done = self._time(watched) if is_timed else [[one] for one in watched]
        if before_works:
            numerics = self._numerics(watched, done)
        else:
            self.remarks.warn("before-fails", f"{self.sides[0].name}: {watched[0].outcome.failure().message}")
            numerics = not_compared("The first script fails, so it has no results.")
            numerics.update({"covered": [], "not_covered": [Unavailable(what="before", reason="It fails.")]})
        for failure in (failure for one in watched for failure in one.outcome.run.records(records.HookFailed)):
            self.unavailable.append(Unavailable(what=failure.hook, reason=failure.error))
        parts: dict[str, timing.Timing | None] = dict.fromkeys(_PARTS)
        if is_timed:
            parts["build_timing"] = self._part_timing(done, "build_timing", lambda watch: watch.build_ms)
            parts["warm_timing"] = self._part_timing(done, "warm_timing", lambda watch: watch.warm_ms)
            parts["step_timing"] = self._step_timing(done)
        return ScriptComparison(
            mode="scripts",
            timing=self._timing(done, before_works, parts),
            build_timing=parts["build_timing"],
            warm_timing=parts["warm_timing"],
            step_timing=parts["step_timing"],
            numerics=numerics,
            findings=self._findings(watched) if self.settings.diagnose else None,
            before=_figures(self.sides[0], done[0]),
            after=_figures(self.sides[1], done[1]),
            compiled=self._compiled(watched),
            unavailable=self.unavailable,
            run_folder=show_path(self.run.path),
            program=done[1][-1].outcome.program,
        )

    def _run(
        self, side: Side, folder: runs.Run, *, may_fail: bool = False, may_time_out: bool = False, **options: Any
    ) -> _Run:
        fatal_stops = ("interrupt",) if may_time_out else ("interrupt", "timeout")
        with side.blamed(), side.start(folder, "compare_script", steps=self.settings.steps, **options) as running:
            outcome = running.wait()
            if not may_fail or outcome.program["stopped"] in fatal_stops:
                outcome.require_success()
        return _Run(outcome, outcome.run.state(records.SCRIPT_RUN) or records.ScriptRun())

    def _watch(self, side: Side, *, may_fail: bool) -> _Run:
        """The run that is not timed."""
        progress(f"recording the results of {side.name}")
        if not self.settings.diagnose:
            return self._run(side, self.run.child(f"{side.role}-results"), may_fail=may_fail, results=True)
        folder = runs.create_under("diagnose", str(self.run.path / f"{side.role}-diagnose"))
        return self._run(side, folder, may_fail=may_fail, results=True, **engine.probe_options())

    def _watch_both(self) -> list[_Run]:
        """The first script may crash, which is a fault that the second may well have fixed."""
        watched = [self._watch(side, may_fail=side.role == "before") for side in self.sides]
        resumed = tuple(sorted({path for one in watched for path in _resumed_from(one)}))
        resumed = resumed or self._finished_checkpoint(watched)
        if not resumed:
            return watched
        fresh_sides = [dataclasses.replace(side, hidden=resumed) for side in self.sides]
        fresh = [self._watch(side, may_fail=True) for side in fresh_sides]
        if not all(one.outcome.succeeded for one in fresh):  # they are inputs that the scripts update
            return watched
        names = ", ".join(map(show_path, resumed[:5]))
        self.remarks.warn(
            "fresh-start",
            f"The scripts both read and write {names}, as a checkpoint. Every run was started without it.",
        )
        self.sides = fresh_sides
        return fresh

    def _finished_checkpoint(self, watched: list[_Run]) -> tuple[str, ...]:
        """A file or folder that spares the first script most of its work, and that it writes where it is absent."""
        old = _results(watched[0])
        if not (old and watched[0].outcome.succeeded and _has_idle_code(self.sides[0], old)):
            return ()
        for path in _possible_checkpoints(old)[:_CHECKPOINTS_TRIED]:
            progress(f"checking whether {show_path(path)} is a checkpoint")
            side = _quiet(dataclasses.replace(self.sides[0], hidden=(path,)))
            trial = self._run(side, self.run.child("before-fresh"), may_fail=True, results=True)
            fresh = _results(trial) if trial.outcome.succeeded else None
            if fresh is None or fresh.total_work <= 2 * old.total_work:
                continue
            if fresh.stopped_at or any(Path(file).is_relative_to(path) for file in fresh.written):
                return (path,)
        return ()

    def _time(self, watched: list[_Run]) -> list[list[_Run]]:
        done: list[list[_Run]] = [[], []]
        for number in range(1, self.settings.runs + 1):
            for index in (0, 1) if number % 2 else (1, 0):
                side, results = self.sides[index], _results(watched[index])
                progress(f"timed run {number} of at most {self.settings.runs}: {side.name}")
                done[index].append(self._run(side, self.run.child(side.role), stop_at=results and results.stopped_at))
            rounds = _rounds(done)
            is_settled = number >= _ROUNDS_BEFORE_STOPPING and timing.paired(rounds).is_settled(self.settings.margin)
            if is_settled or timing.plain_gap(rounds, self.settings.margin):
                break
        return done

    def _timing(
        self, done: list[list[_Run]], before_works: bool, parts: dict[str, timing.Timing | None]
    ) -> timing.Timing:
        spreads = [timing.spread([one.wall_ms for one in side_runs]) for side_runs in done]
        if not before_works:
            return timing.untimed("The first script fails, so its time means nothing.", None, spreads[1])
        rounds, margin = _rounds(done), self.settings.margin
        remedy = "Raise --runs, or compare the step as a function, which leaves out start-up."
        timed, on_timing = timing.judge(_estimate(rounds, margin), margin, "wall", len(rounds), spreads, remedy)
        self.remarks.add(on_timing)
        news = {"faster", "slower"} - {timed["verdict"]}
        differing = {field: part["verdict"] for field, part in parts.items() if part and part["verdict"] in news}
        for field, outcome in differing.items():
            timed["reason"] += f" {_PARTS[field]} is {outcome}: see `{field}`."
        if timed["verdict"] == "inconclusive" and not differing:
            self.remarks.add(self.settings.more_samples("--runs"))
        return timed

    def _part_timing(
        self, done: list[list[_Run]], field: str, read: Callable[[records.ScriptRun], float | None]
    ) -> timing.Timing | None:
        """Each part is free of the others' noise. They need no step, so they also judge a loop that was not jitted."""
        before, after = ([read(one.watch) or 0.0 for one in side_runs] for side_runs in done)
        if any(len(_using_jax(one.outcome)) > 1 for one in done[0] + done[1]):
            reason = "Several processes ran JAX, and their times overlap."
        elif max(*before, *after) < _MIN_PART_SHARE * done[0][0].wall_ms:
            reason = f"It is under {_MIN_PART_SHARE:.0%} of the run, or the scripts ended without their clean-up."
        elif min(*before, *after) <= 0:
            reason = "It was not measured in every run."
        else:
            return self._judge_part(before, after, "wall")
        self.unavailable.append(Unavailable(what=field, reason=reason))
        return None

    def _step_timing(self, done: list[list[_Run]]) -> timing.Timing | None:
        """A short run is mostly start-up, which hides a gain that a long one would have at every step."""
        steps = [[one.watch.step for one in side_runs if one.watch.step] for side_runs in done]
        if any(len(found) < len(side_runs) for found, side_runs in zip(steps, done, strict=True)):
            return None
        if len({step.calls for found in steps for step in found}) > 1:
            reason = "The scripts do not call their steps equally often, so one step is not the same work in both."
            self.unavailable.append(Unavailable(what="step_timing", reason=reason))
            return None
        before, after = ([step.period_ms for step in found] for found in steps)
        return self._judge_part(before, after, "step")

    def _judge_part(self, before: list[float], after: list[float], measure: timing.Measure) -> timing.Timing:
        rounds, margin = list(zip(before, after, strict=True)), self.settings.margin
        spreads = [timing.spread(before), timing.spread(after)]
        return timing.judge(_estimate(rounds, margin), margin, measure, len(rounds), spreads, "Raise --runs.")[0]

    def _numerics(self, watched: list[_Run], done: list[list[_Run]]) -> Numerics:
        from jaxskill.compare import verdict

        before, after = map(_outputs, watched, done)
        reads_clock = any(map(_may_read_a_clock, self.sides, (before.results, after.results)))
        judge = _Judge(self, reads_clock)
        numerics = judge(before, after)
        if judge.suspects_times and (repeat := self._again(watched, 0, "repeat")) and judge.learn_times(before, repeat):
            numerics = judge(before, after)
        may_be_rounding = numerics["verdict"] == "different" and not self.settings.tolerance.is_set
        if may_be_rounding and self.settings.runs == 1 and verdict.largest_difference(numerics) > _MAYBE_ROUNDING:
            numerics["reason"] += " With one run each, a script that disagrees with itself would look the same."
            may_be_rounding = False
        backend = watched[0].outcome.program["backend"] or ""
        if may_be_rounding and (again := self._again(watched, 0, "again", _OTHER_ROUNDING.get(backend, ()))):
            numerics = judge(before, after, again)
            if backend == "cpu" and not (judge.found_moved_nans or _agrees(numerics)):
                numerics = self._with_equal_rounding(watched, judge, again, numerics)
        numerics["first_difference"] = None
        if numerics["verdict"] == "different" and before.results and after.results:
            numerics["first_difference"] = self._first_difference(before.results, after.results)
        if any(len(_using_jax(one.outcome)) > 1 for one in watched):
            reason = "Several processes ran JAX, so only what the command printed and wrote to files was compared."
            numerics["not_covered"].insert(0, Unavailable(what="jitted calls and variables", reason=reason))
        if self.settings.steps and not any(one.results and one.results.stopped_at for one in (before, after)):
            message = f"No step was called more than {self.settings.steps} times, so both scripts ran to their end."
            self.remarks.warn("steps-not-reached", message)
        return numerics

    def _with_equal_rounding(
        self, watched: list[_Run], judge: _Judge, without_fma: verdict.Outputs, usual: Numerics
    ) -> Numerics:
        """`jit` rounds in other ways. No mistake in an edit goes away when both scripts are run without those."""
        from jaxskill.compare import verdict

        second = self._again(watched, 1, "again", _OTHER_ROUNDING["cpu"])
        if second and _agrees(found := judge(without_fma, second)):
            return _only_rounding(found, "without fused multiply-adds")
        old, new = map(_results, watched)
        if not (old and new) or max(old.largest_value, new.largest_value) > _MAX_UNFUSED_ELEMENTS:
            return usual
        if (as_written := self._both_as_written(watched, old, new)) and _agrees(found := judge(*as_written)):
            return _only_rounding(found, "without XLA's fusion and algebraic rewrites")
        # A larger difference may be a loss of accuracy, which float64 would hide.
        if verdict.differs_slightly(usual) and (widened := self._agreement_in_float64(watched, judge)):
            return _only_rounding(widened, "in float64")
        return usual

    def _agreement_in_float64(self, watched: list[_Run], judge: _Judge) -> Numerics | None:
        """Python computes with its numbers in float64, and JAX with the same ones in float32 once `jit` traces them."""
        first = self._again(watched, 0, "float64", x64=True)
        second = first and self._again(watched, 1, "float64", x64=True)
        if not (first and second and _agrees(found := judge(first, second))):
            return None
        errors = (leaf.get("relative_l2_error") or 0 for leaf in found["leaves"])
        return found if max(errors, default=math.inf) <= _FLOAT64_ROUNDING else None

    def _both_as_written(self, watched: list[_Run], *results: stored.ScriptResults) -> list[verdict.Outputs] | None:
        """None if XLA's rewrites change a script by more than rounding at its start."""
        from jaxskill.compare import matching

        found = []
        for index, usual in enumerate(results):
            again = self._again(watched, index, "as-written", _AS_WRITTEN)
            if not (again and again.results and matching.start_alike(usual, again.results)):
                return None
            found.append(again)
        return found

    def _again(
        self, watched: list[_Run], index: int, name: str, xla_flags: tuple[str, ...] = (), *, x64: bool = False
    ) -> verdict.Outputs | None:
        """One script's results once more. None if it then fails, or takes far longer."""
        side = _quiet(self.sides[index])
        policy = side.launch.policy
        launch = side.launch.with_policy(xla_flags=(*policy.xla_flags, *xla_flags), x64=policy.x64 or x64)
        longest_s = _MAX_SLOWDOWN * (watched[index].outcome.program["wall_ms"] or math.inf) / 1e3
        launch = dataclasses.replace(launch, timeout=min(launch.timeout or math.inf, longest_s))
        progress(f"running {side.name} again, to see what changes by itself")
        folder = self.run.child(f"{side.role}-{name}")
        again = self._run(
            dataclasses.replace(side, launch=launch), folder, may_fail=True, may_time_out=True, results=True
        )
        return _outputs(again) if again.outcome.succeeded else None

    def _first_difference(self, before: stored.ScriptResults, after: stored.ScriptResults) -> FirstDifference | None:
        from jaxskill.compare import matching, numerics

        old, new = matching.first_unmatched(before, after)
        if old is None or new is None:
            reason = (
                "The scripts first differ on the host, after the first three calls of each line, or in a result of "
                f"over {stored.MAX_FIRST_BYTES >> 20} MiB. For a large result, compare the step as FILE:FUNCTION."
            )
            self.unavailable.append(Unavailable(what="first_difference", reason=reason))
            return None
        if old.kind == new.kind == "operation":
            return FirstDifference(
                before=old.made_at and location(*old.made_at), after=new.made_at and location(*new.made_at)
            )
        trails: list[Any] = []
        for side, result in zip(self.sides, (old, new), strict=True):
            progress(f"following the values in {side.name}")
            call = [result.entry["name"], [result.made_at] if result.made_at else [], result.number]
            wanted: dict[str, Any] = {"eager_trail" if result.kind == "operation" else "trail": call}
            followed = self._run(side, self.run.child(f"{side.role}-trail"), may_fail=True, stop_at=None, **wanted)
            if not (trail := followed.outcome.run.state(stored.TRAIL)):
                failure = followed.outcome.run.last(records.HookFailed)
                reason = failure.error if failure else "The call that differs was not reached again."
                self.unavailable.append(Unavailable(what="first_difference", reason=reason))
                return None
            trails.append(trail)
        if old.kind != new.kind:
            numerics.mark_outputs(*(trails if old.kind == "operation" else reversed(trails)))
        return numerics.first_difference(*trails)

    def _compiled(self, watched: list[_Run]) -> Compiled | None:
        if any(len(one.watch.programs) < one.watch.compile_count for one in watched):
            self.unavailable.append(
                Unavailable(what="compiled", reason="A side compiled too many programs to keep them all.")
            )
            return None
        return compiled_changes_of_records(watched[0].watch.programs, watched[1].watch.programs, self.unavailable)

    def _findings(self, watched: list[_Run]) -> Findings:
        before, after = (one.outcome.run for one in watched)
        findings = compare_findings(before, after, self.unavailable)
        if any(row["severity"] != "note" for row in [*findings["appeared"], *findings["remaining"]]):
            self.remarks.suggest("see the faults that are left, with their fixes", "diagnose", *after.manifest["argv"])
        return findings


class _Judge:
    """Gives the verdict on two runs' outputs, and remembers which of their numbers are times."""

    def __init__(self, comparison: _Comparison, reads_clock: bool) -> None:
        from jaxskill.compare import verdict

        self._comparison, self._reads_clock = comparison, reads_clock
        self._measured = verdict.Measurements()
        self.suspects_times = False  # in the last verdict, what differs may be only those
        self.found_moved_nans = False  # in the last verdict. That matters to the user even if rounding caused it.

    def __call__(
        self, before: verdict.Outputs, after: verdict.Outputs, again: verdict.Outputs | None = None
    ) -> Numerics:
        from jaxskill.compare import verdict

        tolerance = self._comparison.settings.tolerance
        tally = verdict.Tally(before, after, again, tolerance, self._measured)
        answer, remarks = verdict.judge(tally, self._read_files, reads_clock=self._reads_clock)
        self._comparison.remarks.add(remarks)
        self.found_moved_nans = tally.is_broken
        is_on_host = tally.may_be_measured and tally.jax_error <= _MAYBE_ROUNDING
        self.suspects_times = self._reads_clock and is_on_host and not tolerance.exact
        return answer

    def learn_times(self, first: verdict.Outputs, repeat: verdict.Outputs) -> bool:
        """False if two runs of the script cannot tell its times from its results."""
        from jaxskill.compare import verdict

        found = verdict.find_measurements(first, repeat, self._read_files)
        self._measured = found or self._measured
        return found is not None

    def _read_files(self, role: str, files: dict[str, str]) -> dict[str, stored.FileContents]:
        side, folder = self._comparison.sides[role == "after"], self._comparison.run.child(f"{role}-files")
        with side.blamed(), side.start_helper(folder, "compare_script", files=files) as running:
            return running.wait().run.state(stored.FILE_CONTENTS) or {}


def _outputs(first: _Run, timed: Sequence[_Run] = ()) -> verdict.Outputs:
    from jaxskill.compare import verdict

    logs = [first.outcome.run.path, *(one.outcome.run.path for one in timed if one is not first)]
    return verdict.Outputs(_results(first), verdict.written_files(first.outcome.run), logs)


def _agrees(numerics: Numerics) -> bool:
    return numerics["verdict"] in ("identical", "close")


def _only_rounding(agreement: Numerics, how: str) -> Numerics:
    reason = f"The scripts differ only by rounding, which this program magnifies. They were run again {how}."
    return {**agreement, "verdict": "close", "reason": f"{reason} {agreement['reason']}"}


def _may_read_a_clock(side: Side, results: stored.ScriptResults | None) -> bool:
    if side.target.path is None:
        return True
    files = filter(os.path.isfile, [side.target.path, *(results.source_files if results else ())])
    return any(_IMPORTS_A_CLOCK.search(Path(file).read_bytes()) for file in files)


def _using_jax(outcome: Outcome) -> list[runs.Run]:
    return [run for run in outcome.processes if run.program["backend"]]


def _results(one: _Run) -> stored.ScriptResults | None:
    """None if they were not recorded to the end, since the last results that were would pass for final ones."""
    run = one.outcome.run
    if len(_using_jax(one.outcome)) > 1:
        return None
    has_failed = any(failure.hook == "results" for failure in run.records(records.HookFailed))
    return None if has_failed else run.state(stored.SCRIPT_RESULTS)


def _resumed_from(one: _Run) -> list[str]:
    """The files that were there before a run, and that it read before it wrote them."""
    results = _results(one)
    return [path for path in results.read if path in results.written and os.path.isfile(path)] if results else []


def _has_idle_code(side: Side, results: stored.ScriptResults) -> bool:
    """Whether a jitted function never ran, or a script that speaks of gradients fed no result back into a step."""
    speaks_of_gradients = side.target.path is not None and b"grad" in Path(side.target.path).read_bytes()
    has_a_step = any(value.bit & value.ancestors for value in results.values)
    return bool(results.never_called) or (speaks_of_gradients and not has_a_step)


def _possible_checkpoints(results: stored.ScriptResults) -> list[str]:
    """The data files that a run read below the working directory, newest first, each after the folder that it is in."""
    here, found = Path.cwd().resolve(), []
    files = (Path(path) for path in results.read if os.path.isfile(path) and not path.endswith(_CODE))
    for file in sorted(files, key=os.path.getmtime, reverse=True):
        if file.is_relative_to(here) and frames.is_user_file(str(file)):
            found += [str(here / file.relative_to(here).parts[0]), str(file)]
    return list(dict.fromkeys(found))


def _quiet(side: Side) -> Side:
    """The same side, for a trial run whose warnings would only repeat the others'."""
    return dataclasses.replace(side, launch=dataclasses.replace(side.launch, remarks=Remarks()))


def _rounds(done: list[list[_Run]]) -> list[timing.Round]:
    return [(before.wall_ms, after.wall_ms) for before, after in zip(*done, strict=True)]


def _estimate(rounds: list[timing.Round], margin: float) -> timing.Estimate:
    estimate = timing.paired(rounds)
    is_unclear = estimate.verdict(margin) == "inconclusive"
    return (timing.plain_gap(rounds, margin) or estimate) if is_unclear else estimate


def _figures(side: Side, done: list[_Run]) -> Figures:
    def median(values: list[Any]) -> Any:
        known = [value for value in values if value is not None]
        return statistics.median_low(known) if known else None

    program, steps = done[-1].outcome.program, [step for one in done if (step := one.watch.step)]
    compile_ms = median([one.watch.compile_ms for one in done])
    return Figures(
        target=side.name,
        python=program["python"],
        jax_version=program["jax_version"],
        backend=program["backend"],
        device=done[-1].watch.device,
        wall_ms=round(statistics.median(one.wall_ms for one in done), 1),
        compile_count=median([one.watch.compile_count for one in done]),
        compile_ms=compile_ms and round(compile_ms, 1),
        step=steps[0].name if steps else None,
        step_ms=significant(statistics.median(step.period_ms for step in steps)) if steps else None,
        peak_rss_bytes=median([one.watch.rss or one.outcome.program["peak_rss_bytes"] for one in done]),
        peak_device_bytes=median([one.watch.device_peak for one in done]),
    )


def compare_findings(before: runs.Run, after: runs.Run, unavailable: list[Unavailable]) -> Findings:
    verdicts = []
    for evidence in map(Evidence, (before, after)):
        verdicts.append(engine.judge(evidence)[0])
        evidence.sources.store()
    old, new = (
        [
            FindingRow(
                kind=f["kind"], severity=f["severity"], location=f["location"], code=f["code"], message=f["message"]
            )
            for f in v["findings"]
        ]
        for v in verdicts
    )
    findings = pair_findings(old, new)
    # A limit under which the finding was made before does not keep it from being made again.
    gaps = (
        row for row in verdicts[1]["not_checked"] if not row.get("sampled") and not _is_shared_limit(row, verdicts[0])
    )
    unchecked = {row["kind"]: row["reason"] for row in gaps}
    for row in [row for row in findings["gone"] if row["kind"] in unchecked]:
        findings["gone"].remove(row)
        reason = f"The first script has it, and the second was not checked for it: {unchecked[row['kind']]}"
        unavailable.append(Unavailable(what=f"finding {row['kind']}", reason=reason))
    return findings


def pair_findings(old: list[FindingRow], new: list[FindingRow]) -> Findings:
    """Edits move lines, so findings of a kind are paired by their code first, then by function, then in order."""
    warned = {_place(row) for row in old if row["severity"] != "note"}
    keys: list[Callable[[FindingRow], Hashable]] = [
        lambda row: (_place(row), row["severity"] == "note", row["code"]),
        lambda row: (_place(row), row["severity"] == "note"),
        lambda row: None if _place(row) in warned else _place(row),  # a note is a larger share of a faster run
        lambda row: (row["kind"], row["severity"] == "note"),
    ]
    pairs = match(old, new, keys)
    return Findings(
        gone=[was for was, now in pairs if was and not now],
        appeared=[now for was, now in pairs if now and not was],
        remaining=[now for was, now in pairs if was and now],
    )


def _place(row: FindingRow) -> Hashable:
    return row["kind"], row["location"] and row["location"]["function"]


def _is_shared_limit(gap: engine.NotChecked, before: engine.Judgement) -> bool:
    return gap["kind"] == "nan" and gap["reason"].startswith("Only a sample") and gap in before["not_checked"]
