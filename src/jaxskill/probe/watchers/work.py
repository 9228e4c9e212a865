"""What the host is doing with the device: the function that it builds, calls or waits for, and its reads and clocks."""

from __future__ import annotations

import _thread
import itertools
import re
import sys
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import field, replace
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

import numpy as np

from .. import diagnosis_records, frames, records
from ..diagnosis_records import Build, Container, Conversion, HostState
from ..frames import Frame, Stack
from ..hooks import arrays, events, internals, interpreter
from ..hooks.arrays import is_pending
from ..hooks.events import Budget, Bus, Dispatch, Function, Program, Site, Trace, Traceable
from ..host import now
from ..program import graphs, outline
from ..program.capture import Pending, reference_to_a_result
from ..records import Interval, ReadSite, Timing, record
from .sampler import Key, Seen, look
from .steps import StepFinder

MIN_STEPS, MIN_EAGER_STEPS = 4, 8
MIN_EAGER_LOOP_SHARE = 0.05  # of the run. Operations that repeat for less long are set-up.
MAX_GAP_SHARE = 0.3  # of the time in which an operation repeats, for one turn of its loop
MAX_WORKS = 20_000
MAX_LISTED_WORKS = 300
SLOW_BUILD_S = 0.05  # the lines of a quicker one are not counted
REAL_WAIT_S = 1e-3
REAL_TRACE_S = 1e-3  # a quicker one came from JAX's cache
UNKNOWN_TURNS = 1000  # for weighing a loop against other work
SHOWN_TYPES = 4
FINGERPRINT_ELEMENTS = 4096
LONG_LIST = 64


@record
class Executable:
    identity: int
    module: str
    weight: float  # a rough size of one call's work
    has_loop: bool
    memory_bytes: int


@record(eq=False)
class Work:
    """The calls of one function from one line."""

    record: diagnosis_records.Work
    function: Function
    is_in_trace: bool  # it is evaluated while something else is traced
    program: Program | None = None
    weight: float = 0.0
    warm_at: float = 0.0
    last_at: float = 0.0
    works_then: int = 0  # how many there were at its last call
    longest_gap_s: float = 0.0  # between two later calls, of those in which other lines ran for the first time
    blocked_s: float = 0.0  # the host's time in its calls, and in waits for them
    unchanged: dict[int, Any] | None = None  # the fingerprints of leaves that have been the same so far
    host_sizes: dict[int, int] = field(default_factory=dict)


class WorkWatcher:
    """A wait is put down to the heaviest call since the device was last idle. A profile later shows what really ran."""

    NAME = "time"

    def __init__(self, bus: Bus, finder: StepFinder) -> None:
        self.progress_at = now()
        self.works: dict[object, Work] = {}
        self.executables: weakref.WeakKeyDictionary[Program, Executable] = weakref.WeakKeyDictionary()
        self.suspect: Work | None = None
        self.charged: Work | None = None  # what the host was last seen blocked on
        self.is_blocked = False  # at the last sample
        self.on_interrupt: Callable[[Program, Work | None], None] | None = None
        self._bus, self._finder = bus, finder
        self._suspect_weight = 0.0
        self._billed_read: float | None = None
        self._result: Callable[[], Any] | None = None  # a weak reference to one result of the suspect's last call
        self._by_site: dict[Site, Work] = {}
        self._by_point: dict[object, Work] = {}  # the places from which JAX's fast path is entered
        self._by_callee: dict[object, Work] = {}
        self._calling: dict[int, Work] = {}  # by thread, as are the next two
        self._tracing: dict[int, Trace] = {}
        self._lowering: dict[int, Program] = {}
        # By the id of the Python function, which JitHooks keeps each of these alive for.
        self._traceables: weakref.WeakValueDictionary[int, Traceable] = weakref.WeakValueDictionary()
        self._builds: dict[Function, Build] = {}
        self._calls_at_last_build: dict[Function, int] = {}
        self._slowest_s: dict[Function, float] = {}
        self._conversions: dict[Frame, Conversion] = {}
        bus.subscribe(self.NAME, events.TraceStarted, self._trace_started)
        bus.subscribe(self.NAME, events.TraceEnded, self._trace_ended)
        bus.subscribe(self.NAME, events.LoweringStarted, self._lowering_started)
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.DispatchStarted, self._dispatching)
        bus.subscribe(self.NAME, Dispatch, self._dispatched)
        bus.subscribe(self.NAME, events.SampledDispatch, self._look_at_call)
        bus.subscribe(self.NAME, events.HostRead, self._read)
        bus.subscribe(self.NAME, events.Transfer, self._transferred)

    # Building

    def _trace_started(self, event: events.TraceStarted) -> None:
        self._tracing[get_ident()] = event.trace
        self._traceables[id(event.trace.callable)] = event.trace.traceable

    def _lowering_started(self, event: events.LoweringStarted) -> None:
        self._lowering[get_ident()], self.progress_at = event.program, now()

    def _trace_ended(self, event: events.TraceEnded) -> None:
        function = event.trace.traceable.function
        if function and (event.trace.seconds or 0) > REAL_TRACE_S:
            self.build_of(function).retraces += 1
            self._calls_at_last_build[function] = function.calls

    def build_of(self, function: Function) -> Build:
        if function not in self._builds:
            self._builds[function] = Build(len(self._builds), function.name, function.kind, function.source)
        return self._builds[function]

    def _compiled(self, event: events.Compiled) -> None:
        self.progress_at = now()
        self._lowering.pop(get_ident(), None)
        build, program = self.build_of(event.function), event.program
        build.compiles += not event.is_earlier
        self._calls_at_last_build[event.function] = event.function.calls
        if program is None:
            return
        if event.function.kind != "op" and event.function not in self._slowest_s:
            build.stack = program.stack
        self.executables[program] = _describe_executable(event, program)
        if program.seconds > max(SLOW_BUILD_S, 2 * self._slowest_s.get(event.function, 0)):
            self._count_equations(program)

    def _count_equations(self, program: Program) -> None:
        if program.function.kind != "op" and program.parts:
            self._slowest_s[program.function] = program.seconds
            build = self.build_of(program.function)
            build.stack, (build.equations, build.makers) = program.stack, outline.makers(program.parts[0])

    # Calling

    def work_at(self, function: Function, stack: Stack) -> Work:
        key = (function, *stack[:1]) if len(self.works) < MAX_WORKS else function
        if key not in self.works:
            record = diagnosis_records.Work(len(self.works), function.name, function.kind, function.source, stack, None)
            self.works[key] = Work(record, function, self._bus.thread.tracing, weight=function.footprint)
        return self.works[key]

    def _use_program(self, work: Work, program: Program | None) -> None:
        if program is not None and program is not work.program and (executable := self.executables.get(program)):
            work.program, work.weight = program, executable.weight

    def _dispatching(self, event: events.DispatchStarted) -> None:
        work = self._calling[get_ident()] = self.work_at(event.function, frames.user_stack())
        work.record.slow_calls += 1
        self._use_program(work, event.program)

    def _dispatched(self, call: Dispatch) -> None:
        work = self._by_site.get(call.site)
        if work is None:
            work = self._by_site[call.site] = self.work_at(call.site.function, call.site.stack)
        work.record.calls += 1
        if work.works_then != len(self.works):
            work.works_then = len(self.works)
            if work.record.calls > 2:
                work.longest_gap_s = max(work.longest_gap_s, call.time - work.last_at)
        work.last_at = self.progress_at = call.time
        if work.record.calls == 2:
            work.warm_at = call.time
        if work.weight >= self._suspect_weight:
            self.suspect, self._suspect_weight, self._result = work, work.weight, reference_to_a_result(call)

    def _read(self, read: events.HostRead) -> None:
        self._suspect_weight, self.progress_at = 0.0, read.ended

    def _look_at_call(self, event: events.SampledDispatch) -> None:
        call = event.call
        work = self._by_site[call.site]
        if work.record.calls <= 3 or call.site.count <= 3:
            stack = interpreter.own_stack()
            seen = look(list(itertools.dropwhile(lambda one: one.code.co_filename.startswith(frames.PROBE), stack)))
            work.record.callee = seen.callee
            if seen.callee:
                self._by_callee[seen.stack[:1], seen.callee] = work
            if call.program is None:
                self._by_point[seen.point] = work
        self._use_program(work, call.find_program())
        leaves = call.arguments().leaves
        if not work.record.looked_at:
            work.record.types = [graphs.type_text(leaf) for leaf in leaves[:SHOWN_TYPES] if hasattr(leaf, "dtype")]
        work.record.looked_at += 1
        work.record.leaves = len(leaves)
        if work.function.kind != "op":
            _compare_arguments(work, leaves)

    def _transferred(self, event: events.Transfer) -> None:
        elements, element = 1, event.data
        while type(element) in (list, tuple) and element:
            elements, element = elements * len(element), element[0]
        if elements >= LONG_LIST and (frame := frames.user_frame()):
            at = frames.position(frame)
            conversion = self._conversions.setdefault(at, Conversion(at, 0, elements, _element_type(event.data)))
            conversion.calls, conversion.elements = conversion.calls + 1, max(conversion.elements, elements)

    # For the sampler, on its thread

    def has_ended(self) -> bool:
        return self._bus.closed

    def dispatches(self) -> int:
        return self._bus.totals.dispatches

    def is_device_busy(self) -> bool:
        result = self._result and self._result()
        return is_pending(result)

    def explain(self, thread: int, seen: Seen, *, is_idle: bool) -> tuple[HostState, Any] | None:
        """The state that a stack really is in, and what that is about. None when the stack says it all."""
        is_busy = self.is_device_busy()
        if not is_busy:
            self._suspect_weight = 0.0
        if seen.state == "import":
            return None
        if seen.is_own:
            return ("wait", self.suspect) if is_idle and is_busy else None
        if seen.state == "callback":
            calling = self._calling.get(thread)
            is_first_call = calling and calling.function.kind != "op" and not calling.record.calls
            return "callback", calling if is_first_call else self.suspect
        if seen.state == "compile":
            program = self._lowering.get(thread)
            return "compile", program and program.function
        trace = self._tracing.get(thread)
        if trace and trace.seconds is None and (trace.outermost or seen.state == "trace"):
            return "trace", trace.traceable
        if seen.state == "call":
            return "call", self._calling.get(thread)
        if seen.state == "trace":
            return None
        if reading := self._bus.reading.get(thread):
            value, pending_since = reading
            # Old JAX holds the GIL while it waits, so the first sample after the wait stands for it.
            has_waited = pending_since not in (None, self._billed_read) and now() - (pending_since or 0) > REAL_WAIT_S
            self._billed_read = pending_since
            is_array = type(value) is internals.array_class()
            return ("wait", self.suspect) if has_waited or is_pending(value) or not is_array else None
        if work := self._by_point.get(seen.point):
            return "call", work
        if is_idle and is_busy and not seen.is_waiting:  # such as NumPy, reading a value in a way that has no hook
            return "wait", self.suspect
        work = self._by_callee.get((seen.stack[:1], seen.callee))
        return ("python", work) if work else None

    def meet_call(self, seen: Seen, called: Any) -> None:
        """The main thread has been in one native call for a while. From now on, know it if it is a jitted function."""
        traceable = self._traceables.get(id(internals.jitted_function(called)))
        if traceable and traceable.function and traceable.function.programs and seen.point not in self._by_point:
            work = self._by_point[seen.point] = self.work_at(traceable.function, list(seen.stack))
            self._use_program(work, work.program or traceable.function.programs[-1])

    def charge(self, about: Any, seconds: float) -> None:
        self.is_blocked = isinstance(about, Work)
        if self.is_blocked:
            self.charged = about
            about.blocked_s += seconds

    def numbers_of(self, about: Any) -> tuple[int | None, int | None]:
        """The numbers of the work and the build that a sample is about."""
        if isinstance(about, Work):
            return about.record.number, None
        function = about.function if isinstance(about, Traceable) else about
        return None, self.build_of(function).number if function else None

    def _step(self) -> tuple[diagnosis_records.Steady, float, float] | None:
        """The step, with the times of its second call and its last."""
        if loop := self._finder.step(MIN_STEPS):
            works = (work for work in list(self.works.values()) if work.record.stack[:1] == [loop.site])
            stack = next((work.record.stack for work in works), [])
            return diagnosis_records.Steady(loop.name, stack, loop.calls - 2), loop.warm_at, loop.last_at
        outside = (work for work in list(self.works.values()) if not work.is_in_trace)
        repeated = [work for work in outside if work.record.calls >= MIN_EAGER_STEPS]
        # A line that two distant parts of the program use says nothing about the time between them.
        repeated = [work for work in repeated if work.longest_gap_s <= MAX_GAP_SHARE * (work.last_at - work.warm_at)]
        if not repeated:
            return None
        longest_s = max(work.last_at - work.warm_at for work in repeated)
        if longest_s < MIN_EAGER_LOOP_SHARE * (self.progress_at - self._bus.recorder.started):
            return None
        lasting = (work for work in repeated if 2 * (work.last_at - work.warm_at) >= longest_s)
        work = min(lasting, key=lambda work: work.record.calls)
        return diagnosis_records.Steady(None, work.record.stack, work.record.calls - 2), work.warm_at, work.last_at

    def is_steady(self) -> Callable[[float, Key], bool]:
        """Whether a sample fell between steps. So does a later wait for the steps that were still queued."""
        if (step := self._step()) is None:
            return lambda at, key: False
        _, start, end = step

        def is_between_steps(at: float, key: Key) -> bool:
            is_catching_up = key.state == "wait" and key.about and start <= key.about.last_at <= end
            return at > start and (at <= end or bool(is_catching_up))

        return is_between_steps

    def add_to(self, record: diagnosis_records.Time) -> None:
        sampled = {sample.work for sample in record.samples}
        works = sorted(self.works.values(), key=lambda work: (work.record.number not in sampled, -work.weight))
        listed = works[: max(len(sampled), MAX_LISTED_WORKS // 10)][:MAX_LISTED_WORKS]
        record.works = list(map(self._describe, listed))
        built = {sample.build for sample in record.samples} | {work.build for work in record.works}
        for function, calls in self._calls_at_last_build.copy().items():
            self.build_of(function).has_settled = calls < function.calls / 4
        record.builds = [build for build in list(self._builds.values()) if build.number in built]
        record.conversions = list(self._conversions.values())[:MAX_LISTED_WORKS]
        record.steady = step[0] if (step := self._step()) else None

    def _describe(self, work: Work) -> diagnosis_records.Work:
        unchanged = list(work.unchanged or ()) if work.record.looked_at > 1 else []
        record = replace(work.record, build=self.build_of(work.function).number, unchanged=unchanged)
        record.host_bytes = sum(work.host_sizes.values())
        record.unchanged_host_bytes = sum(work.host_sizes.get(index, 0) for index in unchanged)
        if work.program and work.function.kind != "op" and work.program.input_names:
            roots = Counter(name.replace(".", "[").partition("[")[0] for name in work.program.input_names)
            record.largest = Container(*roots.most_common(1)[0])
        return record

    def interrupted(self, about: Any) -> None:
        """Describe the program that is stuck, in its compilation or on the device."""
        stuck = [program for program in list(self._lowering.values()) if program.function is about]
        for program in stuck:
            self._count_equations(program)
        if self.on_interrupt:
            with self._bus.busy():
                for program in stuck:
                    self.on_interrupt(program, None)
                if isinstance(about, Work) and about.program:
                    self.on_interrupt(about.program, about)


def _describe_executable(event: events.Compiled, program: Program) -> Executable:
    equations = (equation for part in program.parts for equation in internals.opened(part).eqns)
    loops = [equation for equation in equations if equation.primitive.name in ("scan", "while")]
    turns = max((loop.params.get("length", UNKNOWN_TURNS) for loop in loops), default=1)
    weight, temporary_bytes = float(program.footprint), 0
    if program.function.kind != "op" or program.footprint > 1 << 15:
        weight += internals.estimated_work(event.executable)  # which counts a loop's body once
        temporary_bytes = internals.temp_bytes(event.executable) or 0
    return Executable(
        id(event.executable), event.name, weight * turns, bool(loops), program.footprint + temporary_bytes
    )


def _element_type(values: Any) -> str:
    """Going by the last few elements, since plain numbers often stand before or between a list's results."""
    jax = sys.modules["jax"]
    while type(values) in (list, tuple) and values:
        values = next((one for one in values[-LONG_LIST:] if isinstance(one, jax.Array)), values[-1])
    if isinstance(values, jax.Array):
        return "Tracer" if isinstance(values, jax.core.Tracer) else "Array"
    return type(values).__name__


def _compare_arguments(work: Work, leaves: list[Any]) -> None:
    """Keep the positions of the leaves that are the same as in every call that was looked at before."""
    work.host_sizes = {index: leaf.nbytes for index, leaf in enumerate(leaves) if type(leaf) is np.ndarray}
    if work.unchanged is None:
        work.unchanged = dict(enumerate(map(_fingerprint, leaves)))
        return
    kept = ((index, old) for index, old in work.unchanged.items() if index < len(leaves))
    work.unchanged = {index: old for index, old in kept if _is_same(old, leaves[index])}


def _fingerprint(leaf: Any) -> Any:
    if type(leaf) in (bool, int, float, complex) or isinstance(leaf, np.generic):
        return leaf
    if type(leaf) is np.ndarray:  # the program may write to it, so some of its elements are looked at
        stride = leaf.size // FINGERPRINT_ELEMENTS + 1
        return weakref.ref(leaf), zlib.crc32(leaf.flat[::stride].tobytes())
    return (weakref.ref(leaf), None) if isinstance(leaf, sys.modules["jax"].Array) else None


def _is_same(old: Any, leaf: Any) -> bool:
    if type(old) is tuple:
        return old[0]() is leaf and (old[1] is None or old[1] == _fingerprint(leaf)[1])
    return type(old) is type(leaf) and bool(old == leaf)


MAX_READ_SITES = 200
TIMINGS_PER_INTERVAL = 5
MAX_WAITERS = 4
LAST_WAIT_S = 5
_WRAPPING_LIBRARY = re.compile(r"\b(beartype|typeguard|jaxtyping|chex|flax|equinox|haiku)\b")


class ReadWatcher:
    """Counts the reads of each line, and the time that they cost."""

    NAME = "reads"

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._sites: dict[tuple[int, int], ReadSite] = {}
        self._codes: list[CodeType] = []  # kept so that their ids stay unique
        self._waited_s = 0.0
        self._dispatchers = {threading.main_thread().ident}  # a thread that only logs is not among them
        self._idle: tuple[ReadSite, float, float] | None = None  # the last sync and its wait, until the next call
        self._last_idle_s: dict[int, float] = {}  # by the id of the site
        self._last_function: str | None = None
        self._numpy = arrays.numpy_reads_seen()
        bus.subscribe(self.NAME, events.HostRead, self._read)
        bus.subscribe(self.NAME, events.Dispatch, self._dispatched)
        bus.recorder.keep(records.READS, self._snapshot)

    def _read(self, read: events.HostRead) -> None:
        if self._bus.thread.tracing or threading.get_ident() not in self._dispatchers:
            return
        totals, blocked_s = self._bus.totals, read.ended - read.started
        self._waited_s += blocked_s
        if read.how is None or (frame := frames.user_frame()) is None:
            return
        building_s = totals.trace_s + totals.compile_s  # which is no part of the loop's pace
        site = self._sites.get((id(frame.f_code), frame.f_lineno)) or self._meet(frame, read.started - building_s)
        site.bytes = site.bytes or internals.size_bytes(read.array)
        site.reads += 1
        site.ways[read.how] = site.ways.get(read.how, 0) + 1
        site.blocked_s += blocked_s
        if site.last_step != totals.jitted_calls:
            site.syncs += 1
            site.last_step, site.last_s, site.after = totals.jitted_calls, read.ended - building_s, self._last_function
            self._idle = self._idle or (site, self._without_other_causes(read.ended), blocked_s)

    def _meet(self, frame: FrameType, time: float) -> ReadSite:
        site = self._sites[id(frame.f_code), frame.f_lineno] = ReadSite(
            stack=frames.user_stack(frame),
            by_user=frames.called_by_user(),
            first_step=self._bus.totals.jitted_calls,
            first_s=time,
            library_depth=_library_depth(frame),
            hideable_s=0.0,
            in_callback=any(map(_is_callback, frames.codes_until(sys._getframe(1), None))),
        )
        self._codes.append(frame.f_code)
        return site

    def _without_other_causes(self, time: float) -> float:
        """A clock that stands still while JAX traces, compiles or runs eager operations."""
        totals = self._bus.totals
        return time - totals.trace_s - totals.compile_s - totals.eager_s

    def _dispatched(self, call: events.Dispatch) -> None:
        if call.site.function.kind != "op":
            self._dispatchers.add(threading.get_ident())
            self._last_function = call.site.function.name
            if self._idle:
                (site, since, blocked_s), self._idle = self._idle, None
                idle_s = max(0, self._without_other_causes(call.time) - since)
                # A single long pause is other work, between two runs of the loop.
                hideable_s = min(idle_s, self._last_idle_s.get(id(site), 0.0), blocked_s)
                self._last_idle_s[id(site)] = idle_s
                site.idle_s, site.hideable_s = site.idle_s + idle_s, (site.hideable_s or 0) + hideable_s

    def _snapshot(self) -> records.Reads:
        sites = sorted(self._sites.values(), key=lambda site: -site.reads)
        if len(sites) > MAX_READ_SITES:
            self._bus.gap(self.NAME, f"Only the {MAX_READ_SITES} lines that read most often were kept.", sampled=True)
        return records.Reads(self._waited_s, self._numpy, sites[:MAX_READ_SITES])


def _library_depth(frame: FrameType) -> int | None:
    """How many of the user's frames lie inside the first library that does more than wrap a function."""
    depth = between = 0
    for code in frames.codes_until(frame, None):
        if frames.is_user_file(code.co_filename):
            if between > 1:
                return depth
            depth, between = depth + 1, 0
        elif not (frames.is_plumbing(code.co_filename) or _WRAPPING_LIBRARY.search(code.co_filename)):
            between += 1
    return None


def _is_callback(code: CodeType) -> bool:
    """Also JAX's own reads: the check of `jax_debug_nans`, and printing a function with its arrays, to name it."""
    is_own_read = code.co_name in ("_nan_check_posthook", "check_special", "_check_special", "fun_sourceinfo")
    is_one = is_own_read or code.co_filename.endswith(("/callback.py", "/debugging.py"))
    return is_one and frames.is_jax_file(code.co_filename)


@record
class _Waiter:
    measured_s: float
    stopped_at: float  # when the program read its clock
    ended_at: float = 0.0  # when the work did end
    done: threading.Event = field(default_factory=threading.Event)


class ClockWatcher:
    """Notices when the user's code reads a clock while work that it dispatched is still running."""

    NAME = "clocks"

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._intervals: dict[tuple[Frame, Frame], Interval] = {}
        self._previous: tuple[Frame, float] | None = None
        self._work: tuple[Site, Pending] | None = None  # the last call since that read
        self._budget = Budget(share=0.002, allowance_s=0.002)
        self._waiters: list[_Waiter] = []
        self._unmeasured: Pending | None = None  # work that is queued ahead, and whose end no thread will note
        bus.subscribe(self.NAME, events.ClockRead, self._read)
        bus.subscribe(self.NAME, events.Dispatch, self._dispatched)
        bus.subscribe(self.NAME, events.Finished, self._finished)
        bus.recorder.keep(records.CLOCKS, lambda: [row for row in self._intervals.values() if row.pending])

    def _dispatched(self, call: events.Dispatch) -> None:
        if self._previous is None:
            return
        is_in_eager_loop = call.site.function.kind == "op" and call.site.count > MIN_EAGER_STEPS
        if self._work and (self._work[0] is call.site or is_in_eager_loop) and not self._budget.allows():
            self._work[1].follow(call)
        else:
            self._work = call.site, Pending(call)
            self._budget.spend(now() - call.time)

    def _read(self, read: events.ClockRead) -> None:
        frame = frames.user_frame(read.frame)
        if frame is None or self._bus.thread.tracing:
            return
        previous, work, place = self._previous, self._work, frames.position(frame)
        self._previous, self._work = (place, read.time), None
        if previous is None or work is None:
            return
        (start, started_at), (site, results) = previous, work
        if (start, place) not in self._intervals:
            self._intervals[start, place] = Interval(start, frames.user_stack(frame), timeit=read.frame is not frame)
        interval = self._intervals[start, place]
        interval.count += 1
        if results.is_ready() is False:
            interval.pending, interval.function, interval.work = interval.pending + 1, site.function.name, site.stack
            ahead = self._waiters[-1] if self._waiters else None
            self._waiters = [waiter for waiter in self._waiters if not waiter.done.is_set()]
            is_behind_unknown = self._unmeasured is not None and self._unmeasured.is_ready() is not True
            if len(interval.samples) >= TIMINGS_PER_INTERVAL or len(self._waiters) >= MAX_WAITERS or is_behind_unknown:
                self._unmeasured = results
                return
            # Waiting here would change the program's next measurement, so a thread that it cannot see waits.
            self._waiters.append(waiter := _Waiter(read.time - started_at, read.time))
            _thread.start_new_thread(self._wait, (waiter, ahead, results, interval))
        else:
            self._unmeasured = None

    def _wait(self, waiter: _Waiter, ahead: _Waiter | None, results: Pending, interval: Interval) -> None:
        """Work that was queued behind an earlier interval's is timed from the end of that."""
        with self._bus.busy():
            has_waited = results.wait()
        waiter.ended_at = now()
        if ahead:
            ahead.done.wait()
        if has_waited:
            began_at = max(waiter.stopped_at, ahead.ended_at if ahead else 0.0)
            interval.samples.append(Timing(waiter.measured_s, max(0.0, waiter.ended_at - began_at)))
        waiter.done.set()

    def _finished(self, event: events.Finished) -> None:
        for waiter in () if self._bus.recorder.is_interrupted else self._waiters:
            waiter.done.wait(LAST_WAIT_S)
