"""The task behind `diagnose`: watch one run, and keep the evidence that jaxskill.rules judges.

Options: `watchers` (their names, or null for all), `deep_nan`, which checks every call, and `check_seconds`, for
evaluating kept steps again.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ..hooks import internals
from ..hooks.events import Bus
from ..session import Finish, Session, StartWatcher, Watch
from ..watchers.crash import CrashWatcher
from ..watchers.sampler import Sampler

if TYPE_CHECKING:
    from ..program.capture import RecentSteps
    from ..program.kept import CheckTime, KeptSteps
    from ..watchers.baked import BakedWatcher
    from ..watchers.nans import NanWatcher
    from ..watchers.trials import TrialWatcher

CAPTURING_SHARE = 0.1  # of `check_seconds`, for keeping more calls to check
# In the order in which they hear of an event. Each is a method of `Watchers`.
WATCHERS = (
    "calls",
    "trials",
    "time",
    "device",
    "baked",
    "builds",
    "reads",
    "clocks",
    "keys",
    "nans",
    "precision",
    "learning",
    "values",
    "donation",
    "growth",
    "inside",
)


class Watchers:
    """Starts each watcher. Their modules import JAX, so they are imported only after the program has done that."""

    def __init__(self, session: Session) -> None:
        self._options = session.options
        self._names: list[str] = self._options.get("watchers") or list(WATCHERS)
        self._recent: RecentSteps | None = None
        self._kept: tuple[KeptSteps, CheckTime] | None = None
        self._baked: BakedWatcher | None = None
        self.nan_watcher: NanWatcher | None = None
        self._sampler = Sampler(session)  # it needs no JAX, and so it sees the imports too
        self._trials: TrialWatcher | None = None
        session.on_stop(self._sampler.describe_stop)
        session.on_stop(self._pause_for_trials)

    def _pause_for_trials(self) -> None:
        if self._trials:
            self._trials.pause_program()

    def wanted(self) -> dict[str, StartWatcher]:
        return {name: getattr(self, name) for name in WATCHERS if name in self._names}

    def _recent_steps(self, bus: Bus) -> RecentSteps:
        from ..program.capture import RecentSteps

        extra_s = CAPTURING_SHARE * (self._options.get("check_seconds") or 0)
        self._recent = self._recent or RecentSteps(bus, exhaustive=self._options["deep_nan"], extra_s=extra_s)
        return self._recent

    def calls(self, bus: Bus) -> None:
        from ..watchers.steps import CallWatcher

        self._finder = CallWatcher(bus, self._names).finder

    def trials(self, bus: Bus) -> None:
        from ..watchers.trials import TrialWatcher

        self._trials = TrialWatcher(bus, self._options.get("check_seconds"))

    def time(self, bus: Bus) -> None:
        from ..watchers.work import WorkWatcher

        self._work = self._sampler.jax = WorkWatcher(bus, self._finder)

    def device(self, bus: Bus) -> None:
        from ..watchers.device import DeviceWatcher

        self._recent_steps(bus)
        self._sampler.on_tick = DeviceWatcher(bus, self._work).tick

    def baked(self, bus: Bus) -> None:
        from ..watchers.baked import BakedWatcher

        self._baked = BakedWatcher(bus)

    def builds(self, bus: Bus) -> None:
        from ..watchers.builds import BuildWatcher

        BuildWatcher(bus, self._baked.name_constant if self._baked else lambda traceable, value: None)

    def reads(self, bus: Bus) -> None:
        from ..watchers.work import ReadWatcher

        ReadWatcher(bus)

    def clocks(self, bus: Bus) -> None:
        from ..watchers.work import ClockWatcher

        ClockWatcher(bus)

    def keys(self, bus: Bus) -> None:
        from ..watchers.keys import KeyWatcher

        KeyWatcher(bus)

    def nans(self, bus: Bus) -> None:
        from ..watchers.nans import NanWatcher

        self.nan_watcher = NanWatcher(bus, self._recent_steps(bus))

    def precision(self, bus: Bus) -> None:
        from ..watchers.precision import PrecisionWatcher

        self._recent_steps(bus)
        PrecisionWatcher(bus)

    def _kept_steps(self, bus: Bus) -> tuple[KeptSteps, CheckTime]:
        from ..program.kept import CheckTime, KeptSteps

        self._recent_steps(bus)
        self._kept = self._kept or (KeptSteps(bus), CheckTime(bus, self._options.get("check_seconds")))
        return self._kept

    def learning(self, bus: Bus) -> None:
        from ..watchers.learning import LearningWatcher

        LearningWatcher(bus, *self._kept_steps(bus))

    def values(self, bus: Bus) -> None:
        from ..watchers.values import ValueWatcher

        ValueWatcher(bus, *self._kept_steps(bus))

    def donation(self, bus: Bus) -> None:
        from ..watchers.memory import DonationWatcher

        DonationWatcher(bus)

    def growth(self, bus: Bus) -> None:
        from ..watchers.memory import GrowthWatcher

        GrowthWatcher(bus)

    def inside(self, bus: Bus) -> None:
        from ..watchers.memory import InsideWatcher

        InsideWatcher(bus)


def follow(session: Session) -> Finish:
    watchers = Watchers(session)
    watch = Watch(session, watchers.wanted())
    session.on_stop(watch.stop)
    scene = CrashWatcher(session)

    def finish(crash: BaseException | None) -> None:
        if session.forked:
            return
        if crash is not None:
            with session.guard(scene.NAME), watch.bus.busy():
                scene.describe(crash)
        if watchers.nan_watcher and session.target["kind"] == "function":
            with session.guard("nans"), watch.bus.busy():
                for leaf in sys.modules["jax"].tree.leaves(session.globals.get("result")):
                    if isinstance(leaf, internals.array_class()):
                        watchers.nan_watcher.check_result(leaf)
        watch.finish(crash)

    return finish


def main(session: Session) -> None:
    finish = follow(session)
    finish(session.run_target())
