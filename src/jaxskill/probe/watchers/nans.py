"""Follow NaNs and Infs from call to call, and explain those that reach the host or the carried state."""

from __future__ import annotations

import math
import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np

from .. import frames, records
from ..frames import Stack
from ..hooks import events, internals
from ..hooks.events import Budget, Bus, Function, Site
from ..hooks.internals import is_float, size_bytes
from ..host import now, thread_cpu_s
from ..program.capture import (
    CALL_BYTES,
    EARLY_CALLS,
    SMALL_BYTES,
    CapturedStep,
    RecentSteps,
    Settled,
    Value,
    on_host,
    worst_value,
)
from ..program.replay import CannotReplay, Followed, OriginFinder
from ..records import BadResult, BadValue, Origin, record

MAX_REPORTS = 24
MAX_RETURNING_FUNCTIONS = 6
MAX_DONORS = 4
MAX_CHAIN = 12  # of calls that are kept because each passed a bad value on to the next
MAX_LABELS = 10_000
MAX_GROWING_SITES, MAX_GROWING_RESULTS, GROWTH_CALLS = 16, 8, 12
GLANCED_FUNCTIONS, GLANCED_RESULTS, GLANCED_BYTES = 3, 4, 1 << 16
FULL_SCANS = 3  # of the recent calls, that one function's bad results may set off beyond the budget
FREE_READ_ELEMENTS = 4096  # a read of up to this many is always checked
REPLAY_S, EXHAUSTIVE_REPLAY_S = 30, 600
INF_REPLAY_S = 5  # an Inf is often deliberate, so a healthy program is not kept waiting long for one
_DECIDING = ("less", "less_equal", "greater", "greater_equal", "_argmax", "_argmin")


@record(eq=False)
class _Suspect:
    """A call whose results were not finite. It is kept, with its arguments, to be replayed if they matter."""

    step: CapturedStep | None
    stack: Stack
    trusted: bool  # every earlier call was checked, so an unexplained bad input came from outside JAX
    parents: dict[int, _Label] = field(default_factory=dict)  # by the position of the argument
    passed: set[Function] = field(default_factory=set)
    depth: int = 0
    masked: bool = False
    origins: list[Origin | None] | None = None


@dataclass(frozen=True)
class _Label:
    suspect: _Suspect
    index: int  # among the call's results
    bad: BadValue


def _shows_finite_values(result: object) -> bool:
    """Whether what a read gave the program already shows that all is well, so that the array need not be read again."""
    if type(result) is float:
        return math.isfinite(result)
    if type(result) in (np.ndarray, memoryview):
        values = np.asarray(result)
        return values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) == values.size
    return False


class NanWatcher:
    NAME = "nans"

    def __init__(self, bus: Bus, recent: RecentSteps) -> None:
        self._bus, self._recent = bus, recent
        self._budget, self._late_budget = Budget(share=0.008, allowance_s=0.06), Budget(share=0.004, allowance_s=0)
        self._labels: dict[int, tuple[_Label, weakref.ref[Any]]] = {}  # by the id of `Value.identity`
        self._reached: dict[object, tuple[_Label, BadResult]] = {}
        self._returned: dict[Function, _Label] = {}
        self._donors: dict[Function, CapturedStep] = {}  # first calls, whose results were donated before they were seen
        self._before: dict[Site, deque[tuple[int, list[Value]]]] = {}
        self._full_scans: dict[Function, int] = {}
        self._checked_all, self._replay_s = True, 0.0
        bus.subscribe(self.NAME, Settled, self._settled)
        bus.subscribe(self.NAME, events.HostRead, self._read)
        bus.subscribe(self.NAME, events.Finished, self._finished)
        bus.recorder.keep(records.NANS, self._snapshot)

    @property
    def _complete(self) -> bool:
        return self._checked_all and self._recent.complete

    def _settled(self, event: Settled) -> None:
        steps, start = event.steps, thread_cpu_s()
        is_early = any(step.number <= EARLY_CALLS for step in steps)
        allowed_s = self._budget.left_s() if is_early else min(self._budget.left_s(), self._late_budget.left_s())
        checked = 0
        while checked < len(steps) and (self._recent.exhaustive or thread_cpu_s() - start < allowed_s):
            self._inspect(steps[checked])
            checked += 1
        if (unchecked := steps[checked:]) and self._looks_newly_bad(unchecked):
            for step in unchecked:
                self._inspect(step)
        elif unchecked:
            self._checked_all = False
        self._forget_freed()
        self._budget.spend(thread_cpu_s() - start)
        self._late_budget.spend(0 if is_early else thread_cpu_s() - start)

    def _looks_newly_bad(self, steps: list[CapturedStep]) -> bool:
        """The cheap look: the last call of a few functions, and only its small results once time is short."""
        limit = CALL_BYTES if self._budget.allows() else GLANCED_BYTES
        last = {step.site.function: step for step in steps}
        for function in sorted(last, key=lambda function: function.kind == "op")[:GLANCED_FUNCTIONS]:
            results = sorted((result.data for result in last[function].results), key=size_bytes)[:GLANCED_RESULTS]
            scans = self._full_scans.get(function, 0)
            if scans < FULL_SCANS and any(worst_value(data) for data in results if size_bytes(data) <= limit):
                self._full_scans[function] = scans + 1
                return True
        return False

    def _inspect(self, step: CapturedStep) -> None:
        function, results = step.site.function, step.results
        states = [worst_value(result.data) for result in results]
        if any(result.is_gone and (result.data is None or is_float(result.data)) for result in results):
            self._checked_all = False
            if step.is_first and step.arguments is not None and len(self._donors) < MAX_DONORS:
                self._donors.setdefault(function, step)
        if not any(states) and function.kind != "op":
            self._note_size(step)
        if not (any(states) or self._labels):
            return
        labelled = ((index, self._labels.get(id(value.identity))) for index, value in enumerate(step.arguments or ()))
        parents = {index: entry[0] for index, entry in labelled if entry}
        if not any(states):
            for parent in parents.values():
                parent.suspect.masked |= any(is_float(result.data) for result in results)
            for index, parent in parents.items() if function.name in _DECIDING else ():
                pieces = on_host(step.values[index])
                if parent.bad == "nan" and pieces and all(np.isnan(piece).all() for piece in pieces):
                    self._reach(parent, "decided", step.stack, step.values[index])
            return
        depth = 1 + max((parent.suspect.depth for parent in parents.values()), default=0)
        suspect = _Suspect(replace(step, results=[]), step.stack, self._complete, parents, depth=depth)
        for index, (result, bad) in enumerate(zip(results, states, strict=True)):
            if bad:
                self._label(result, self._choose_label(_Label(suspect, index, bad), function))

    def _note_size(self, step: CapturedStep) -> None:
        """Keep the last few small results of a function, which show whether they grew before they went bad."""
        if step.site in self._before or len(self._before) < MAX_GROWING_SITES:
            small = [result for result in step.results[:MAX_GROWING_RESULTS] if size_bytes(result.data) <= SMALL_BYTES]
            self._before.setdefault(step.site, deque(maxlen=GROWTH_CALLS)).append((step.number, small))

    def _growth(self, step: CapturedStep) -> list[float]:
        earlier = (results for number, results in self._before.get(step.site, ()) if number < step.number)
        pieces = (
            [p for one in results if is_float(one.data) for p in on_host(one.data) or () if p.size]
            for results in earlier
        )
        return [max(float(np.abs(piece).max()) for piece in call) for call in pieces if call]

    def _choose_label(self, fresh: _Label, function: Function) -> _Label:
        """A bad value that only passes through keeps its label, which bounds how many calls are kept."""
        suspect = fresh.suspect
        for parent in suspect.parents.values():
            comes_round = function in parent.suspect.passed
            is_no_worse = parent.bad in (fresh.bad, "nan")
            if is_no_worse and (comes_round or function.kind == "op" or suspect.depth > MAX_CHAIN):
                if comes_round and function.kind != "op":
                    self._reach(parent, "carried", suspect.stack)
                return parent
        suspect.passed = {function}.union(*(parent.suspect.passed for parent in suspect.parents.values()))
        if function.kind != "op" and fresh.bad == "nan" and function not in self._returned:
            if len(self._returned) < MAX_RETURNING_FUNCTIONS:
                self._returned[function] = fresh
            else:
                self._too_many()
        return fresh

    def _too_many(self) -> None:
        self._bus.gap(self.NAME, "So many results were not finite that only the first were followed.")

    def _label(self, result: Value, label: _Label) -> None:
        if len(self._labels) >= MAX_LABELS:
            self._too_many()
        elif result.identity is not None:
            self._labels[id(result.identity)] = label, result.identity

    def _forget_freed(self) -> None:
        """Drop the labels of arrays that the program has freed, unless a call that is still in flight took them."""
        if self._labels:
            in_flight = {id(value.identity) for step in self._recent.steps for value in step.arguments or ()}
            for key, (_, identity) in self._labels.copy().items():
                if identity() is None and key not in in_flight:
                    del self._labels[key]

    def _read(self, read: events.HostRead) -> None:
        array = read.array
        if read.how is None or self._bus.thread.tracing or not is_float(array):
            return
        is_small = array.size <= FREE_READ_ELEMENTS
        if is_small and _shows_finite_values(read.result):
            return
        if is_small or self._recent.exhaustive or self._budget.allows():
            with self._budget.spending():
                if (bad := worst_value(array)) and (stack := frames.user_stack()):
                    self._reached_the_host(array, bad, stack)

    def check_result(self, array: Any) -> None:
        """Note it if a result of the function that was diagnosed is not finite."""
        if bad := worst_value(array):
            self._reached_the_host(array, bad, [])

    def _reached_the_host(self, array: Any, bad: BadValue, stack: Stack) -> None:
        identity = weakref.ref(array)
        if id(identity) not in self._labels:
            self._recent.sweep()
        if id(identity) in self._labels:
            label = self._labels[id(identity)][0]
        else:
            made_at = internals.traceback_frames(array.traceback) or stack
            label = _Label(_Suspect(None, made_at, self._complete), 0, bad)
        self._reach(label, "read", stack, array)

    def _reach(
        self, label: _Label, how: Literal["read", "carried", "returned", "decided"], stack: Stack, array: Any = None
    ) -> None:
        step = label.suspect.step
        function = step.site.function if step else None
        key = how, label.bad, function, *label.suspect.stack[:1]
        if key in self._reached:
            return
        if len(self._reached) >= MAX_REPORTS:
            self._too_many()
            return
        report = BadResult(
            how,
            stack,
            label.suspect.stack,
            label.bad,
            function.name if function else None,
            step.number if step else None,
        )
        report.growth = self._growth(step) if step else []
        if pieces := on_host(array):
            report.all = not any(np.isfinite(piece).any() for piece in pieces)
            report.negative = label.bad == "inf" and not any((piece == np.inf).any() for piece in pieces)
        self._reached[key] = label, report

    def _finished(self, event: events.Finished) -> None:
        for label in self._returned.values():
            if not label.suspect.masked:
                self._reach(label, "returned", label.suspect.stack)
        self._bus.recorder.save()
        exhaustive = self._recent.exhaustive
        deadline = now() + (EXHAUSTIVE_REPLAY_S if exhaustive else REPLAY_S)
        for label, report in sorted(self._reached.values(), key=lambda pair: pair[0].bad != "nan"):
            self._replay_s = min(deadline - now(), INF_REPLAY_S if label.bad == "inf" and not exhaustive else math.inf)
            report.origin = self._explain(label)
            if report.origin.made == "unknown":
                for step in self._donors.values():
                    origins = self._replay(_Suspect(step, step.stack, trusted=False))
                    report.origin = next((found for found in origins if found and found.made == "op"), report.origin)

    def _explain(self, label: _Label) -> Origin:
        suspect = label.suspect
        if suspect.origins is None:
            suspect.origins = self._replay(suspect)
        reason = "it is finite when evaluated op by op, so fusion, reduced precision or a changed input made it"
        return suspect.origins[min(label.index, len(suspect.origins) - 1)] or Origin("unknown", label.bad, reason)

    def _replay(self, suspect: _Suspect) -> list[Origin | None]:
        step = suspect.step
        if step is None:
            return [Origin("input" if suspect.trusted else "unknown", "nan", "the call that made it was not kept")]
        if step.arguments is not None and step.jaxpr is None:
            return [Origin("unknown", "nan", "the program had let go of that function, or it could not be told apart")]
        if not step.can_replay or step.program is None:
            return [Origin("unknown", "nan", "the arguments of that call were donated, or too large to keep")]
        is_op, names = step.site.function.kind == "op", step.program.input_names
        inputs = [self._input(suspect, index, value, names[index]) for index, value in enumerate(step.values)]
        try:
            finder = OriginFinder(self._replay_s, suspect.stack, trusts_lines=not is_op)
            with jax.transfer_guard("allow"), jax.debug_nans(False), np.errstate(all="ignore"):
                origins = [result.origin for result in finder.evaluate(step.jaxpr, inputs)]
        except Exception as error:  # a replay can fail in any way that JAX can
            self._bus.recorder.record(records.ReplayFailed(repr(error)[:2000]))
            reason = str(error) if isinstance(error, CannotReplay) else f"replaying it raised {type(error).__name__}"
            return [Origin("unknown", "nan", reason)]
        function = None if is_op else step.site.function.name
        return [
            replace(found, function=function, number=step.number, tested=finder.tested)
            if found and found.number is None  # otherwise an earlier call made it
            else found
            for found in origins
        ]

    def _input(self, suspect: _Suspect, index: int, value: Any, name: str) -> Followed:
        if not (bad := worst_value(value)):
            return Followed(value, argument=name)
        if index in suspect.parents:
            return Followed(value, bad, self._explain(suspect.parents[index]))
        is_from_outside = suspect.trusted or not isinstance(value, jax.Array)
        reason = "it came from a call that was not checked"
        return Followed(value, bad, Origin("input" if is_from_outside else "unknown", bad, reason, argument=name))

    def _snapshot(self) -> records.Nans:
        return records.Nans(self._recent.exhaustive, self._complete, [report for _, report in self._reached.values()])
