"""The account of a run's wall time, by activity and by the user's line. Every moment is in at most one row."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from jaxskill import runs
from jaxskill.answer import Location, location, show_ms, where
from jaxskill.probe import diagnosis_records, records
from jaxskill.probe.diagnosis_records import Build, Sampled, Work
from jaxskill.probe.frames import Frame, Stack, is_jax_file
from jaxskill.rules.pricing import Pricer

Activity = Literal["import", "trace", "compile", "device", "dispatch", "python"]

MAX_ROWS = 200
SHOWN_PARTS = 3
READ_PROFILE_S, READ_PROFILE_SHARE = 0.05, 0.02  # less time than this is not worth reading a profile for
NAMED_GAP_SHARE = 0.1
DOMINANT_SHARE = 0.5
RECOMPILED = 3  # from this many compilations, the line that calls is the cause, and not what is compiled
RECOMPILED_OPS = 5
EXPANSION = 4  # HLO instructions for each equation, from which lowering made the program long
EAGER = "un-jitted operations"
MIN_SLIPPED_S, SLIPPED_SHARE = 0.2, 0.3  # of the time in which the program dispatched rapidly
CONVERTERS = ("array", "asarray", "device_put")
MIN_STEADY_STEPS = 5  # fewer calls of a function are no sign that a longer run would have more
PLOTTING = ("matplotlib", "mpl_toolkits", "seaborn", "plotly", "imageio", "tqdm")


class LineShare(TypedDict):
    location: Location
    share_percent: float  # of the row's equations if it is about one function's build, and otherwise of its time


class _Details(TypedDict, total=False):
    count: int  # of compilations, or of calls
    equations: int
    lines: list[LineShare]
    ops: list[str]  # the costliest, with their shapes
    estimated: bool  # shared among the function's lines by a rough cost, and not by a profile


class TimeRow(_Details):
    activity: Activity
    name: str
    location: Location | None
    time_ms: float
    share_percent: float  # of the wall time
    steady_percent: float | None  # of the steady step; null when the program has none


class SteadyStep(TypedDict):
    """The stretch from the step's second call to its last."""

    step: str | None  # null for a loop that calls no jitted function
    location: Location | None
    steps: int
    step_ms: float
    time_ms: float
    startup_ms: float  # all the rest, which a longer run would not repeat
    long_run: str


@dataclass
class Spent:
    """The smallest part of the account."""

    activity: Activity
    name: str
    stack: Stack
    seconds: float
    steady_s: float
    busy_s: float = 0.0  # the part during which the device had work
    callee: Frame | None = None
    work: Work | None = None
    build: Build | None = None
    is_eager: bool = False
    is_callback: bool = False
    op: str = ""
    is_estimate: bool = False
    waiter: Frame | None = None


@dataclass
class _Row:
    activity: Activity
    name: str
    at: Frame | None
    parts: list[Spent]

    @property
    def seconds(self) -> float:
        return total(self.parts)[0]


def total(parts: Iterable[Spent]) -> tuple[float, float]:
    """Their seconds, and those of them that fall between steps."""
    listed = list(parts)
    return sum(part.seconds for part in listed), sum(part.steady_s for part in listed)


def while_idle(parts: list[Spent]) -> tuple[float, float]:
    """Like `total`, for the time during which the device had nothing to do."""
    seconds, steady_s = total(parts)
    share = 1 - sum(part.busy_s for part in parts) / seconds if seconds else 0.0
    return seconds * share, steady_s * share


def by_line(parts: Iterable[Spent]) -> list[tuple[Frame, float]]:
    """The seconds of each innermost line, the costliest first."""
    lines = defaultdict[Frame, float](float)
    for part in parts:
        if part.stack:
            lines[part.stack[0]] += part.seconds
    return sorted(lines.items(), key=lambda item: -item[1])


def package(callee: Frame) -> str:
    """The library or standard module that a function belongs to."""
    if is_jax_file(callee.file):
        return "jax"
    found = re.search(r".*/(?:(?:site|dist)-packages|python3[\d.t]*)/([^/.]+)", callee.file)
    return found[1] if found else os.path.basename(callee.file).removesuffix(".py").strip("<>")


class Account:
    """The time of a process, less the checks that were made once its program had ended.

    `innermost_turn(stack)` is the line of the innermost Python loop's body that a stack is in.
    """

    def __init__(self, run: runs.Run, wall_s: float, innermost_turn: Callable[[Stack], Frame | None]) -> None:
        self._run, self._innermost_turn = run, innermost_turn
        self._is_from_outside = run.has_state(diagnosis_records.LIVE.name)
        self.gaps: list[str] = []
        self.parts: list[Spent] = []
        self.record = diagnosis_records.Time(0.0, 0.0, [])
        self.works: dict[int, Work] = {}
        self.builds: dict[int, Build] = {}
        self._wall_s = wall_s
        try:
            self._read()
            self._rows = self._make_rows()
        except Exception as error:
            self.parts, self._rows = [], []
            damage = error.message if isinstance(error, runs.DamagedRecord) else f"{type(error).__name__}: {error}"
            self.gaps.append(f"The time could not be accounted for: {damage}"[:300])

    def _read(self) -> None:
        record = self._run.state(diagnosis_records.TIME)
        self.pricer = Pricer(self._run, record.works if record else [])
        if record is None:
            self.gaps.append("This run recorded no samples of its time. Diagnose the program again.")
            return
        process_s = max(self._wall_s, record.sampled_s)
        self.record, self._wall_s = record, process_s - record.checks_s
        self.works = {work.number: work for work in record.works}
        self.builds = {build.number: build for build in record.builds}
        for failure in self._run.records(records.HookFailed):
            if failure.hook in ("time", "device"):
                self.gaps.append(f"A hook failed on this JAX, so the account may be incomplete: {failure.error}")
        if record.slipped_s >= max(MIN_SLIPPED_S, SLIPPED_SHARE * record.rapid_s):
            self.gaps.append(
                "In a loop that dispatches rapidly, the time of the Python between JAX calls may have gone to those "
                "calls. Exact samples there need Linux, a free core, and no other busy thread."
            )
        blocked: dict[int, list[Sampled]] = defaultdict(list)
        for sample in record.samples:
            if sample.state in ("call", "wait") and sample.work is not None and sample.work in self.works:
                blocked[sample.work].append(sample)
            else:
                self.parts.append(self._on_host(sample))
        for number, samples in blocked.items():
            self._split(self.works[number], samples)
        for charge in self.pricer.charges():
            is_eager = charge.work is not None and charge.work.kind == "op"
            spent = Spent("device", charge.name, charge.stack, charge.seconds, charge.steady_s, work=charge.work)
            spent.op, spent.is_estimate, spent.is_eager = charge.op, charge.is_estimate, is_eager
            self.parts.append(spent)
        program = self._run.program
        if process := self._run.state(records.PROCESS):
            self.parts.append(Spent("python", "before JAX was imported", [], process.before_s, 0.0))
        elif program and program.get("exit_code") is not None and not program.get("signal"):
            self.parts.append(Spent("python", "starting and ending Python", [], process_s - record.sampled_s, 0.0))

    def _on_host(self, sample: Sampled) -> Spent:
        callee, work = sample.callee, None if sample.work is None else self.works.get(sample.work)
        build = None if sample.build is None else self.builds.get(sample.build)
        called = f"{package(callee)}: {callee.function}" if callee else None
        own_name = called or (sample.stack[0].function if sample.stack else "Python")
        spent = Spent(
            "python", own_name, sample.stack, sample.seconds, sample.steady_s, sample.busy_s, callee, work, build
        )
        spent.waiter = sample.waiter
        is_in_jax = callee is not None and is_jax_file(callee.file)
        if self._is_from_outside and sample.state in ("trace", "compile", "wait"):  # which names no function
            spent.activity = "device" if sample.state == "wait" else "trace" if sample.state == "trace" else "compile"
            spent.name = "waiting for the device" if sample.state == "wait" else "a call from this line"
        elif sample.state == "import":
            spent.activity, spent.name = "import", package(callee) if callee else "import"
            spent.steady_s = 0.0
        elif sample.state in ("trace", "compile"):
            spent.activity = "trace" if sample.state == "trace" else "compile"
            spent.is_eager = build is None or build.kind == "op"
            spent.name = EAGER if spent.is_eager or build is None else build.name
            if build and not self._recurs(build, sample):  # as for an evaluation that first runs between two steps
                spent.steady_s = 0.0
        elif sample.state == "callback":
            spent.name, spent.is_callback = "host callback", True
            if work and (not sample.stack or sample.stack[0] in work.stack):
                spent.stack = self._callback_stack(work)
        elif sample.state in ("wait", "call"):
            spent.activity, spent.name = "device", "an unknown call"
        elif callee and is_in_jax and callee.function in CONVERTERS:
            spent.is_eager = True
        elif callee and package(callee) in PLOTTING:  # it dispatches an operation now and then, but mostly draws
            spent.work = None
        elif work or (callee and is_in_jax and not callee.file.endswith(("/array.py", "/xla_bridge.py"))):
            spent.activity, spent.is_eager = "dispatch", work is None or work.kind == "op"
            spent.name = EAGER if spent.is_eager or work is None else work.name
        return spent

    def _recurs(self, build: Build, sample: Sampled) -> bool:
        if build.kind == "op":  # one that is never compiled fails each time that it is lowered
            return not build.compiles or tuple(sample.stack[:1]) in self._recompiling_lines
        count = max(build.compiles, build.retraces if sample.state == "trace" else 0)
        return count >= RECOMPILED and not build.has_settled

    @functools.cached_property
    def _recompiling_lines(self) -> set[tuple[Frame, ...]]:
        try:
            builds = self._run.state(records.BUILDS) or records.Builds()
        except runs.DamagedRecord:  # which the rules that read it report
            return set()
        return {tuple(row.stack[:1]) for row in builds.repeated if row.count >= RECOMPILED_OPS}

    def _callback_stack(self, work: Work) -> Stack:
        """The line of the callback that runs most often, for the time that JAX takes to make the call."""
        program = self.pricer.program_of(work)
        callbacks = program.callbacks() if program else []
        return program.stack(max(callbacks, key=program.repeats)) if program and callbacks else work.stack

    def _split(self, work: Work, samples: list[Sampled]) -> None:
        """Split the time that the host was blocked on one call site into dispatching and the device's work."""
        blocked_s, steady_s = sum(one.seconds for one in samples), sum(one.steady_s for one in samples)
        matters = blocked_s >= max(READ_PROFILE_S, READ_PROFILE_SHARE * self._wall_s)
        if matters:
            self.pricer.read_windows(work)
        calls = [sample for sample in samples if sample.state == "call"]
        in_calls_s, busy_s = sum(call.seconds for call in calls), sum(call.busy_s for call in calls)
        share, is_eager = self.pricer.dispatch_share(work, in_calls_s, busy_s), work.kind == "op"
        name = EAGER if is_eager else work.name
        dispatching = [
            Spent("dispatch", name, one.stack, share * one.seconds, share * one.steady_s, 0.0, None, work)
            for one in calls
        ]
        for part, call in zip(dispatching, calls, strict=True):
            part.is_eager, part.callee = is_eager, call.callee if is_eager else None
            part.busy_s = share * call.busy_s if is_eager else 0.0
        self.parts += dispatching
        dispatch_s, steady_dispatch_s = total(dispatching)
        device_s = blocked_s - dispatch_s
        if device_s <= 0:
            return
        if not matters:
            op = f"{work.name}({', '.join(work.types)})" if is_eager else ""
            spent = Spent("device", work.name, work.stack, device_s, steady_s - steady_dispatch_s, work=work, op=op)
            spent.is_eager = is_eager
            self.parts.append(spent)
            return
        is_measured = self.pricer.spread(work, device_s, steady_s - steady_dispatch_s, blocked_s)
        if not is_measured and not is_eager and device_s >= NAMED_GAP_SHARE * self._wall_s:
            why = self.pricer.record.unprofiled or "No window of the profiler saw its ops."
            self.gaps.append(f"{why} So the device time of `{work.name}` is shared among its lines by an estimate.")

    # Shares

    @property
    def is_recorded(self) -> bool:
        return bool(self.parts)

    @functools.cached_property
    def steady_s(self) -> float:
        return total(self.parts)[1]

    @functools.cached_property
    def warm_s(self) -> float:
        """The steady time, less any compiling in it."""
        return self.steady_s - total(part for part in self.parts if part.activity == "compile")[1]

    def shares(self, seconds: float, steady_s: float) -> tuple[float, float]:
        """Of the run as it would be without us, and of its steady step."""
        run_s = self._wall_s - self.record.own_s
        return seconds / run_s if run_s > 0 else 0.0, min(1.0, steady_s / self.warm_s) if self.warm_s > 0 else 0.0

    def steady_part(self, seconds: float, parts: Iterable[Spent]) -> float | None:
        """The part of a cost that falls between steps, going by the samples that it lies among."""
        if not self.is_recorded:
            return None
        sampled_s, steady_s = total(parts)
        return seconds * steady_s / sampled_s if sampled_s else 0.0

    # The reply

    def _make_rows(self) -> list[_Row]:
        groups: dict[tuple[Activity, object], list[Spent]] = defaultdict(list)
        for part in self.parts:
            groups[part.activity, self._group(part)].append(part)
        rows = [row for (activity, _), parts in groups.items() for row in self._rows_of(activity, parts)]
        return sorted((row for row in rows if row.seconds >= 5e-5), key=lambda row: -row.seconds)[:MAX_ROWS]

    def _group(self, part: Spent) -> object:
        if part.build and not part.is_eager:
            return part.build.number
        if part.is_eager and part.activity in ("trace", "compile", "dispatch"):
            return EAGER, self._innermost_turn(part.stack) or tuple(part.stack[:1])
        name = part.name if part.activity in ("device", "dispatch") or not part.stack or part.is_callback else None
        return tuple(part.stack[:1]), None if part.is_eager else name

    def _rows_of(self, activity: Activity, parts: list[Spent]) -> Iterator[_Row]:
        first, lines = parts[0], by_line(parts)
        names = Counter[str]()
        for part in parts:
            names[part.name] += part.seconds  # type: ignore[assignment]
        name, at = names.most_common(1)[0][0], lines[0][0] if lines else None
        if first.build and not first.is_eager:
            yield _Row(activity, name, self._cause_of_build(activity, first.build, parts) or at, parts)
        elif len(lines) < 2:
            yield _Row(activity, name, at, parts)
        elif lines[0][1] < DOMINANT_SHARE * total(parts)[0]:  # spread over a model's lines, so blame their caller
            yield _Row(activity, name, self._innermost_turn(first.stack), parts)
        else:
            for line, _ in lines:
                yield _Row(activity, name, line, [part for part in parts if part.stack[0] == line])

    def _cause_of_build(self, activity: Activity, build: Build, parts: list[Spent]) -> Frame | None:
        lines = by_line(parts)
        if build.compiles >= RECOMPILED and build.stack:
            return build.stack[0]
        has_slow_line = lines and lines[0][1] >= DOMINANT_SHARE * total(parts)[0] and lines[0][0] not in build.stack
        if activity == "trace" and has_slow_line:
            return lines[0][0]
        expanded = self._most_instructions(build) if activity == "compile" and total(parts)[0] >= 1 else None
        return expanded or next((line for line, _ in makers(build)), build.source)

    def _most_instructions(self, build: Build) -> Frame | None:
        """The line with the most HLO, where a few equations, such as a sampler's, were lowered to a lot of it."""
        saved = next((one for one in self.pricer.record.programs if one.build == build.number and one.hlo), None)
        lines = self.pricer.instructions_by_line(saved) if saved else Counter()
        return lines.most_common(1)[0][0] if lines and lines.total() > EXPANSION * build.equations else None

    def lines(self) -> list[tuple[Frame, Activity, float]]:
        """The rows' seconds by line and activity, the costliest first."""
        spent = defaultdict[tuple[Frame, Activity], float](float)
        for row in self._rows:
            if row.at:
                spent[row.at._replace(function=""), row.activity] += row.seconds
        return sorted(((at, activity, seconds) for (at, activity), seconds in spent.items()), key=lambda one: -one[2])

    def rows(self) -> list[TimeRow]:
        return list(map(self._describe, self._rows))

    def _describe(self, row: _Row) -> TimeRow:
        (seconds, steady_s), first = total(row.parts), row.parts[0]
        described = TimeRow(
            activity=row.activity,
            name=row.name,
            location=location(*row.at) if row.at else None,
            time_ms=round(seconds * 1e3, 1),
            share_percent=round(100 * seconds / self._wall_s, 1),
            steady_percent=round(100 * steady_s / self.steady_s, 1) if self.steady_s else None,
        )
        if first.build and not first.is_eager:
            described["count"] = first.build.compiles
            if first.build.makers and row.activity == "compile":
                described["equations"] = first.build.equations
                described["lines"] = _line_shares(makers(first.build), first.build.equations)
            elif len(lines := by_line(row.parts)) > 1:
                described["lines"] = _line_shares(lines, seconds)
        elif row.activity == "device":
            ops = defaultdict[str, float](float)
            for part in row.parts:
                ops[part.op] += part.seconds
            costliest = sorted(filter(None, ops), key=lambda op: -ops[op])[: SHOWN_PARTS - 1]
            described["ops"] = [op for op in costliest if ops[op] >= 0.1 * ops[costliest[0]]]
            if any(part.is_estimate for part in row.parts):
                described["estimated"] = True
        elif len(lines := by_line(row.parts)) > 1:
            described["lines"] = _line_shares(lines, seconds)
        elif first.work and not first.is_eager and row.activity == "dispatch":
            described["count"] = first.work.calls
        return described

    def unexplained_percent(self) -> float | None:
        if not self.is_recorded:
            return None
        return round(max(0.0, 100 - 100 * sum(row.seconds for row in self._rows) / self._wall_s), 1)

    def steady_step(self) -> SteadyStep | None:
        steady = self.record.steady
        if steady is None or steady.steps < 1 or not self.steady_s or not self._rows:
            return None
        row = max(self._rows, key=lambda row: total(row.parts)[1])
        activities = {one.activity: total(p for p in self.parts if p.activity == one.activity)[1] for one in self._rows}
        activity = max(activities, key=activities.__getitem__)
        at = f" at {where(row.at)}" if row.at else ""
        step_ms = self.steady_s * 1e3 / steady.steps
        long_run = (
            f"A step takes {show_ms(step_ms)}, and a long run will be {activities[activity] / self.steady_s:.0%} "
            f"`{activity}`. The step's largest row is `{row.activity}`{at}, with "
            f"{total(row.parts)[1] / self.steady_s:.0%}."
        )
        return SteadyStep(
            step=steady.name,
            location=location(*steady.stack[0]) if steady.stack else None,
            steps=steady.steps,
            step_ms=round(step_ms, 3),
            time_ms=round(self.steady_s * 1e3, 1),
            startup_ms=round((self._wall_s - self.steady_s) * 1e3, 1),
            long_run=long_run,
        )


def makers(build: Build) -> list[tuple[Frame, float]]:
    """The lines that made a function's equations, the most prolific first. A library's are put down to its caller."""
    lines = Counter[Frame]()
    for stack, equations in build.makers:
        if at := next(iter(stack or build.stack), build.source):
            lines[at] += equations
    return list(lines.most_common())


def _line_shares(lines: Sequence[tuple[Frame, float]], whole: float) -> list[LineShare]:
    return [
        LineShare(location=location(*line), share_percent=round(min(100.0, 100 * part / whole), 1))
        for line, part in lines[:SHOWN_PARTS]
        if part >= 0.05 * whole
    ]
