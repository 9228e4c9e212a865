"""Count a program's calls, and find its step. Every command that needs the step gets it from here.

A loop is a jitted function that is called again and again from one line. The step is the call of the loop that
outranks the others.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import field

from .. import frames, records
from ..frames import Frame, Stack
from ..hooks import events, internals, patching
from ..hooks.events import Bus, Dispatch, Function, Site
from ..host import now
from ..records import record

SETTLE_S = 2.0  # a loop that lasts this long, with nothing new compiled, has taken over from those that ended before it
PATIENCE_S = 15.0  # and so has one that lasts this long in any case
WORK_MARGIN = 2  # how many times more work a later loop must do to outrank an earlier one
MAX_LOOPS = 2000
MAX_LISTED_SITES = 2000
MAX_PACE_POINTS = 400
CHARTED_CALLS = 8
MIN_PHASE_CALLS = 4  # fewer calls from an earlier caller are counted with the later ones


@record(eq=False)
class Loop:
    name: str
    site: Frame | None
    first_at: float
    last_at: float = 0.0
    gap_s: float = 0.0  # between its last two calls
    calls: int = 0
    work_per_call: float = 1.0
    differentiates: bool = False
    warm_at: float = 0.0  # when its second call was dispatched

    @property
    def work(self) -> float:
        return self.calls * self.work_per_call


@record
class _Compiled:
    differentiates: bool = False
    work: float = 1.0


class StepFinder:
    """Follows the loops. `on_call(loop, call)` is told of each call that counts as a turn of one.

    The calls of the function named `merged` are one loop, whichever line makes them.
    """

    def __init__(
        self, bus: Bus, name: str, on_call: Callable[[Loop, Dispatch], None] | None = None, merged: str | None = None
    ) -> None:
        self.loops: dict[object, Loop] = {}
        self.novel_at = 0.0  # when something was last compiled
        self._bus, self._name, self._on_call, self._merged = bus, name, on_call, merged
        self._compiled: weakref.WeakKeyDictionary[Function, _Compiled] = weakref.WeakKeyDictionary()
        self._by_site: dict[Site, Loop] = {}
        bus.subscribe(name, events.Compiled, self._was_compiled)
        bus.subscribe(name, Dispatch, self._dispatched)

    def _is_candidate(self, function: Function) -> bool:
        return function.kind != "op" or function.name == self._merged

    def _was_compiled(self, event: events.Compiled) -> None:
        self.novel_at = now()
        if self._is_candidate(event.function):
            if event.program:
                equations = (equation for part in event.program.parts for equation in internals.opened(part).eqns)
                differentiates = any(map(internals.is_backward, equations))
            else:
                differentiates = "transpose(jvp(" in internals.hlo_text(event.executable)
            self._compiled[event.function] = _Compiled(differentiates, internals.estimated_work(event.executable))

    def _dispatched(self, call: Dispatch) -> None:
        if not self._is_candidate(call.site.function):
            return
        loop = self._by_site.get(call.site) or self._meet(call)
        if loop is None:
            return
        if call.is_backward:
            loop.differentiates = True
            return
        loop.calls, loop.gap_s, loop.last_at = loop.calls + 1, call.time - loop.last_at, call.time
        if loop.calls == 2:
            loop.warm_at = call.time
        if self._on_call:
            self._on_call(loop, call)

    def _meet(self, call: Dispatch) -> Loop | None:
        function, line = call.site.function, next(iter(call.site.stack), None)
        is_control_flow = function.kind == "loop" and function.programs  # a trace shows it as `scan` or `while`
        name = frames.plain_name(function.programs[-1].name if is_control_flow else function.name)
        key = name if name == self._merged else (name, line)
        if key not in self.loops:
            if len(self.loops) >= MAX_LOOPS:
                self._bus.gap("step", f"Only the first {MAX_LOOPS:,} calling lines were searched for the step.")
                return None
            compiled = self._compiled.get(function) or _Compiled()
            self.loops[key] = Loop(name, line, call.time, 0.0, 0.0, 0, compiled.work, compiled.differentiates)
        loop = self._by_site[call.site] = self.loops[key]
        loop.site = line
        return loop

    def has_lasted(self, loop: Loop) -> bool:
        quiet_s = loop.last_at - max(loop.first_at, self.novel_at)
        return quiet_s > SETTLE_S or loop.last_at - loop.first_at > PATIENCE_S

    def outranks(self, new: Loop, old: Loop) -> bool:
        """A loop that has taken over wins, then one that differentiates, and then one that does far more work."""
        if old.last_at < new.first_at and self.has_lasted(new):
            return True
        if new.differentiates != old.differentiates:
            return new.differentiates
        return new.work > WORK_MARGIN * old.work

    def step(self, min_calls: int) -> Loop | None:
        """The best so far of the loops that have made this many calls."""
        best = None
        for loop in list(self.loops.values()):
            if loop.calls >= min_calls and (best is None or self.outranks(loop, best)):
                best = loop
        return best


@record
class _Pace:
    """A thinning sample of a loop's call numbers, with their times."""

    points: list[tuple[int, float]] = field(default_factory=list)
    next_call: int = 0

    def add(self, loop: Loop) -> None:
        if loop.calls >= self.next_call or loop.last_at - self.points[-1][1] > 1:
            self.points.append((loop.calls, loop.last_at))
            self.next_call = loop.calls + 1 + loop.calls // 4
            if len(self.points) > MAX_PACE_POINTS:
                del self.points[1::2]


class CallWatcher:
    """Records the totals of a run, the count at each call site, and the pace of the step."""

    NAME = "calls"

    def __init__(self, bus: Bus, watchers: list[str]) -> None:
        self._bus, self._watchers = bus, watchers
        # For each stack that a site was sampled under, the numbers of the first such call and of the last.
        self._sites: dict[Site, dict[tuple[Frame, ...], tuple[int, int]]] = {}
        self._paces: dict[Loop, _Pace] = {}
        self._ended: float | None = None
        self._compiles: dict[str, int] = {}
        self.finder = StepFinder(bus, self.NAME, self._stepped)
        bus.subscribe(self.NAME, events.SampledDispatch, self._sampled)
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.Finished, self._finished)
        bus.recorder.keep(records.CALLS, self._snapshot)

    def _sampled(self, event: events.SampledDispatch) -> None:
        site = event.call.site
        callers = self._sites.setdefault(site, {})
        if site.function.kind == "op":
            first, _ = callers.get(stack := tuple(site.stack), (site.count, 0))
            callers[stack] = first, site.count

    def _stepped(self, loop: Loop, call: Dispatch) -> None:
        (self._paces.get(loop) or self._paces.setdefault(loop, _Pace())).add(loop)

    def _compiled(self, event: events.Compiled) -> None:
        name = event.function.name
        if event.function.kind != "op" and (name in self._compiles or len(self._compiles) < MAX_LISTED_SITES):
            self._compiles[name] = self._compiles.get(name, 0) + (not event.is_earlier)

    def _finished(self, event: events.Finished) -> None:
        self._ended = now()

    def _snapshot(self) -> records.Calls:
        totals, times = self._bus.totals, os.times()
        phases = (row for site, callers in self._sites.copy().items() for row in _phases(site, callers.copy()))
        sites = sorted(phases, key=lambda row: -row.count)
        if len(sites) > MAX_LISTED_SITES:
            self._bus.gap("calls.sites", f"Only the {MAX_LISTED_SITES:,} busiest call sites were kept.", sampled=True)
        step = self.finder.step(CHARTED_CALLS)
        return records.Calls(
            watchers=self._watchers,
            jit_disabled=bool(sys.modules["jax"].config.jax_disable_jit),
            import_s=patching.import_seconds.get("jax"),
            program_s=(self._ended or now()) - self._bus.recorder.started,
            cpu_s=times.user + times.system,
            children_cpu_s=times.children_user + times.children_system,
            trace_s=totals.trace_s,
            compile_s=totals.compile_s,
            compiles=totals.compiles,
            old_pmaps=totals.unexplained_compiles,
            steps=totals.jitted_calls,
            dispatches=totals.dispatches,
            sites=sites[:MAX_LISTED_SITES],
            step=records.Pace(step.name, self._paces[step].points) if step else None,
            compiles_by_name=dict(self._compiles),
        )


def _phases(site: Site, callers: dict[tuple[Frame, ...], tuple[int, int]]) -> Iterator[records.CallSite]:
    """A row for each stretch of the run that had callers of its own, as when two loops in turn use one function."""

    def row(stack: Stack, count: int) -> records.CallSite:
        seconds, backward = site.seconds * count / site.count, site.backward * count // site.count
        return records.CallSite(site.function.name, site.function.kind, site.plumbing, stack, count, seconds, backward)

    counted, latest, latest_stack = 0, 0, site.stack
    for stack, (first, last) in callers.items():
        if first > latest >= counted + MIN_PHASE_CALLS:
            end = (latest + first) // 2
            yield row(latest_stack, end - counted)
            counted = end
        if last > latest:
            latest, latest_stack = last, list(stack)
    yield row(site.stack, site.count - counted)
