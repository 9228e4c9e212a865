"""See inside the calls that keep the host waiting: profile short windows of them, and save their programs.

A CPU records every turn of a compiled loop, at up to 60 MB a second. So a window on a loop starts very short, and
grows only while it stays small. An op is recorded only if it starts and ends inside a window, so the first call of a
heavy program without loops is profiled from before its dispatch.
"""

from __future__ import annotations

import dataclasses
import math
import threading
from pathlib import Path
from typing import Any

from .. import diagnosis_records, host
from ..diagnosis_records import SavedProgram, Window
from ..hooks import events, internals, runtime
from ..hooks.events import Budget, Bus, Program
from ..host import now
from ..program import outline
from ..program.capture import CapturedStep, Pending, Settled
from ..program.replay import CannotReplay
from ..records import record
from .work import Work, WorkWatcher

MATTERS_S = 0.04  # of waiting for one call site, before it is profiled
HEAVY_WEIGHT, LIGHT_WEIGHT = 5e7, 1e6
MANY_LEAVES = 1000
LEAF_S, FIRST_CALLS = 1e-5, 10  # a first call can take as long as this many later ones
FIRST_LOOP_WINDOW_S, WINDOW_GROWTH, LONGEST_WINDOW_S = 0.002, 8, 20.0
SHORTEST_WINDOW_S = 0.02
TELLING_CALLS, LATER_WINDOW_S = 3, 5.0  # after a window that held this many calls, the next can wait this long
ENOUGH_CALLS = 40  # more than JAX lets a CPU queue, so one of them has ended
MAX_DISPATCHES = 400
WINDOW_BYTES, WORK_BYTES, TOTAL_BYTES = 60_000, 500_000, 4 << 20
GROWTH_BYTES = 30 << 20  # of the process, beyond what the call itself needs, that ends a window
MAX_WINDOWS = 40
MAX_PROGRAMS = 16
MAX_HLO_CONSTANT_BYTES = 32 << 20
SLOW_COMPILE_S, FEW_EQUATIONS = 1.0, 2000
COUNTED_S, COUNTED_SHARE = 0.4, 0.1  # of waiting for a program, before its turns are counted
COUNTING_S, LEAST_COUNTING_S = 8.0, 1.5
SLOWER_WHEN_COUNTED = 3  # how many times as long as the call its counting may take
COUNTED_ARGUMENT_BYTES = 64 << 20


@record
class _Plan:
    """How one call site has been profiled so far."""

    length_s: float = FIRST_LOOP_WINDOW_S
    due_s: float = MATTERS_S  # of its blocked time
    bytes: int = 0


@record
class _Open:
    session: Any
    work: Work
    at: float
    blocked_s: float
    calls: int
    dispatches: int
    resident_bytes: int
    first_call: Pending | None = None
    has_synced: bool = False


class DeviceWatcher:
    NAME = "device"

    def __init__(self, bus: Bus, works: WorkWatcher) -> None:
        self._bus, self._works = bus, works
        self._record = diagnosis_records.Device()
        self._lock = threading.RLock()
        self._open: _Open | None = None
        self._plans: dict[Work, _Plan] = {}
        self._saved: dict[Program, SavedProgram] = {}
        self._first_calls: dict[Program, CapturedStep | None] = {}  # of programs whose turns may be counted
        self._budget = Budget(share=0.02, allowance_s=0.15, clock=now)
        self._bytes = 0
        self._may_profile = True
        self._has_compiled_a_loop = False
        works.on_interrupt = self._save_program
        runtime.before_own_profiler(self._give_way, lambda error: bus.switch_off(self.NAME, error))
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.DispatchStarted, self._dispatching)
        bus.subscribe(self.NAME, events.Dispatch, self._dispatched)
        bus.subscribe(self.NAME, events.HostRead, self._read)
        bus.subscribe(self.NAME, Settled, self._settled)
        bus.subscribe(self.NAME, events.Finished, self._finished)
        bus.recorder.keep(diagnosis_records.DEVICE, lambda: self._record)

    def _give_way(self) -> None:
        """A process can hold one profiler session, and the program's comes first."""
        self._stop_profiling("The program runs the profiler itself.")

    def _stop_profiling(self, reason: str | None) -> None:
        with self._lock:
            if self._may_profile:
                self._may_profile, self._record.unprofiled = False, reason
            self._close()

    # The program's events

    def _compiled(self, event: events.Compiled) -> None:
        program = event.program
        if program is None:
            return
        self._has_compiled_a_loop |= self._has_loop(program)
        is_short = len(program.inputs) + sum(len(internals.opened(part).eqns) for part in program.parts) < FEW_EQUATIONS
        if event.seconds > SLOW_COMPILE_S and is_short:
            self._save_program(program, None)
        if len(self._first_calls) < MAX_PROGRAMS and outline.has_turns_to_count(program.parts):
            self._first_calls[program] = None

    def _settled(self, event: Settled) -> None:
        for step in event.steps:
            if step.is_first and step.program in self._first_calls and step.arguments is not None:
                kept = (program for program, first in self._first_calls.items() if first)
                if step.program.footprint + sum(program.footprint for program in kept) <= COUNTED_ARGUMENT_BYTES:
                    self._first_calls[step.program] = dataclasses.replace(step, results=[])

    def _dispatching(self, event: events.DispatchStarted) -> None:
        program = event.program
        executable = self._works.executables.get(program) if program and not program.calls else None
        if program and executable and executable.weight >= HEAVY_WEIGHT and not executable.has_loop:
            with self._lock:
                if self._open and self._open.work.weight < executable.weight and self._open.work.blocked_s < MATTERS_S:
                    self._close()
                self._start(self._works.work_at(event.function, program.stack))

    def _dispatched(self, call: events.Dispatch) -> None:
        window = self._open
        if window and window.first_call is None and call.site.function is window.work.function:
            window.first_call = Pending(call)

    def _read(self, read: events.HostRead) -> None:
        if (window := self._open) and window.first_call is not None:
            window.has_synced = True

    # Windows

    def tick(self) -> float:
        """On the sampler's thread. Returns how soon it must be called again."""
        try:
            with self._lock, self._bus.busy():
                if self._open and self._has_enough(self._open):
                    self._close()
                if self._open is None and (work := self._works.charged):
                    plan = self._plans.get(work) or _Plan()
                    if work.blocked_s >= plan.due_s and plan.bytes < WORK_BYTES and not self._only_dispatches(work):
                        self._save_program(work.program, work)
                        self._start(work)
                if self._open and self._has_loop(self._open.work.program):
                    return self._plans[self._open.work].length_s
        except Exception as error:
            self._bus.switch_off(self.NAME, error)
            self._stop_profiling(None)
        return math.inf

    def _has_loop(self, program: Program | None) -> bool:
        executable = program and self._works.executables.get(program)
        return bool(executable and executable.has_loop)

    def _only_dispatches(self, work: Work) -> bool:
        """A light step with very many arrays, whose calls take no longer than handling those. Its profile is large."""
        leaves = len(work.program.inputs) if work.program else 0
        is_light = leaves >= MANY_LEAVES and work.weight < LIGHT_WEIGHT and not self._has_loop(work.program)
        return is_light and work.blocked_s <= LEAF_S * leaves * (work.record.calls + FIRST_CALLS)

    def _start(self, work: Work) -> None:
        is_affordable = self._budget.allows() and len(self._record.windows) < MAX_WINDOWS and self._bytes < TOTAL_BYTES
        if self._open or not (self._may_profile and is_affordable):
            return
        options = runtime.new_profile_options()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        try:
            with self._budget.spending():
                session = runtime.start_profiler(options)
        except RuntimeError as error:
            self._stop_profiling(f"The profiler did not start: {error}"[:200])
            return
        self._plans.setdefault(work, _Plan())
        dispatches, resident_bytes = self._bus.totals.dispatches, host.resident_bytes()
        self._open = _Open(session, work, now(), work.blocked_s, work.record.calls, dispatches, resident_bytes)

    def _has_enough(self, window: _Open) -> bool:
        work, age_s = window.work, now() - window.at
        executable = work.program and self._works.executables.get(work.program)
        has_grown = host.resident_bytes() - window.resident_bytes > GROWTH_BYTES + (
            executable.memory_bytes if executable else 0
        )
        if age_s > LONGEST_WINDOW_S or self._bus.totals.dispatches - window.dispatches > MAX_DISPATCHES:
            return True
        if has_grown and self._has_compiled_a_loop:  # a window on any call records a loop that is queued ahead of it
            return True
        if self._has_loop(work.program) and age_s >= self._plans[work].length_s:
            return True
        if age_s < SHORTEST_WINDOW_S:
            return False
        if window.first_call is None:  # the call began before the window, or is computing inside its dispatch
            return not (self._works.is_blocked or self._works.is_device_busy())
        is_ready = window.first_call.is_ready()
        if is_ready is None:  # its results were donated
            return window.has_synced or work.record.calls - window.calls > ENOUGH_CALLS
        return is_ready

    def _close(self) -> None:
        window, self._open = self._open, None
        if window is None:
            return
        work, plan, age_s = window.work, self._plans[window.work], now() - window.at
        with self._budget.spending():
            trace = runtime.without_tensorflow(window.session.stop)
        covered_s = work.blocked_s - window.blocked_s
        if work.blocked_s < MATTERS_S / 4:
            return
        file = f"window-{len(self._record.windows)}.xplane.pb"
        Path(self._bus.recorder.folder, file).write_bytes(trace)
        self._record.windows.append(Window(file, work.record.number, window.blocked_s, covered_s))
        self._bytes, plan.bytes = self._bytes + len(trace), plan.bytes + len(trace)
        was_cut_short = self._has_loop(work.program) and age_s >= plan.length_s and len(trace) < WINDOW_BYTES
        if was_cut_short and work.record.calls - window.calls < 3:
            plan.length_s, plan.due_s = plan.length_s * WINDOW_GROWTH, 0.0
        else:
            is_telling = work.record.calls - window.calls >= TELLING_CALLS
            plan.due_s = max(LATER_WINDOW_S if is_telling else MATTERS_S, 3 * work.blocked_s)
        for other in sorted(self._works.works.values(), key=lambda other: -other.weight)[:MAX_PROGRAMS]:
            executable = other.program and self._works.executables.get(other.program)
            is_telling = other is work or other.function.kind != "op" or other.weight > HEAVY_WEIGHT
            if executable and is_telling and work.blocked_s >= MATTERS_S and executable.module.encode() in trace:
                self._save_program(other.program, other)

    # Programs

    def _save_program(self, program: Program | None, work: Work | None) -> None:
        if program is None:
            return
        with self._lock:
            if program not in self._saved:
                jaxpr = program.parts[0] if program.parts else program.jaxpr()
                is_full = len(self._saved) >= MAX_PROGRAMS and not self._bus.recorder.is_interrupted
                if jaxpr is None or is_full:
                    return
                self._saved[program] = self._write_program(program, jaxpr)
                self._record.programs.append(self._saved[program])
            saved = self._saved[program]
            if work and work.record.number not in saved.works:
                saved.works.append(work.record.number)

    def _write_program(self, program: Program, jaxpr: Any) -> SavedProgram:
        folder, stem = Path(self._bus.recorder.folder), f"program-{len(self._saved)}"
        outline.write(jaxpr, program, folder / f"{stem}.json")
        build = self._works.build_of(program.function).number
        saved = SavedProgram(program.function.name, None, [], build, f"{stem}.json", None)
        if executable := self._works.executables.get(program):
            saved.module = executable.module
            is_small = program.hoisted or internals.constant_bytes(internals.nested(jaxpr)) <= MAX_HLO_CONSTANT_BYTES
            if is_small and (module := internals.live_hlo(executable.identity)):
                saved.hlo = f"{stem}.hlo.pb"
                (folder / saved.hlo).write_bytes(module)
        return saved

    def _finished(self, event: events.Finished) -> None:
        window = self._open
        if window and window.first_call and not (self._bus.recorder.is_interrupted or internals.runtime().job):
            window.first_call.wait()
        self._stop_profiling(None)
        elapsed_s = now() - self._bus.recorder.started
        for work in sorted(self._works.works.values(), key=lambda work: -work.blocked_s)[:MAX_PROGRAMS]:
            if work.blocked_s >= MATTERS_S and not self._only_dispatches(work):
                self._save_program(work.program, work)
            if work.blocked_s >= max(COUNTED_S, COUNTED_SHARE * elapsed_s) and not self._bus.recorder.is_interrupted:
                self._count_turns(work, elapsed_s)

    def _count_turns(self, work: Work, elapsed_s: float) -> None:
        program = work.program
        if program is None or program not in self._first_calls or program not in self._saved:
            return
        step, name = self._first_calls.pop(program), work.function.name
        call_s = work.blocked_s / max(work.record.calls, 1)
        cost_s, allowed_s = program.seconds + call_s, max(LEAST_COUNTING_S, SLOWER_WHEN_COUNTED * call_s)
        try:
            if program.jaxpr() is None:
                raise CannotReplay("the program had let go of that function")
            if step is None or not step.can_replay:
                raise CannotReplay("the arguments of its first call were too large to keep")
            if cost_s > COUNTING_S:
                raise CannotReplay(f"evaluating it again would take more than {COUNTING_S:.0f} s")
            with_scans = cost_s < elapsed_s / 4
            self._saved[program].turns = outline.count_turns(step.jaxpr, step.values, allowed_s, with_scans=with_scans)
        except Exception as error:
            reason = str(error) if isinstance(error, CannotReplay) else f"that raised {type(error).__name__}"
            self._bus.gap("device.turns", f"The turns and branches of `{name}` were not counted: {reason}.")
