"""The task behind array-info: look at a program's arrays at its end, after one line, or at its memory peak."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from .. import array_facts, frames, target
from ..array_facts import DeviceTotal, Facts, Placement, SavedFacts, SavedSnapshot
from ..hooks import events, internals
from ..hooks.events import Bus
from ..hooks.interpreter import LineTracer, reading_other_threads
from ..host import now
from ..session import Finish, Session, Watch

EXACT_PEAK_ROWS = 20_000  # once so many arrays have been described, a new peak must be up to 5% higher to be listed
CROWD = (
    256  # with more live arrays, counting is expensive: it follows lines for a fifth of the time, and big operations
)
QUIET_VISITS = 32  # a line that has made no array this often is checked less and less


class Snapshot(NamedTuple):
    stack: frames.Stack
    arrays: list[Facts]
    devices: list[DeviceTotal]


class Observer:
    """Takes snapshots, of which the session keeps the latest."""

    def __init__(self, session: Session) -> None:
        self.session, self.census = session, array_facts.Census()
        self.snapshot: Snapshot | None = None
        session.keep(array_facts.ARRAYS, self._saved)

    def _saved(self) -> SavedSnapshot | None:
        if (snapshot := self.snapshot) is None:
            return None
        places = {id(row["placement"]): row["placement"] for row in snapshot.arrays}
        numbers = {key: number for number, key in enumerate(places)}
        rows: list[SavedFacts] = [{**row, "placement": numbers[id(row["placement"])]} for row in snapshot.arrays]
        return SavedSnapshot(
            stack=snapshot.stack, arrays=rows, devices=snapshot.devices, placements=list(places.values())
        )

    def scopes(self, stack: Iterable[FrameType], traced: FrameType | None = None) -> list[array_facts.Scope]:
        main = self.session.globals
        if self.session.target["kind"] == "function" and "args" in main:
            named = target.by_parameter(target.load_function(self.session.target), main["args"])
            main = {**named, "result": main.get("result")}
        return array_facts.scopes(stack, main, traced)

    def look(
        self, stack: Iterable[FrameType], at: frames.Frame | None, traced: FrameType | None = None, values: bool = True
    ) -> list[tuple[Any, Facts]]:
        options = self.session.options
        rows, devices = self.census.take(self.scopes(stack, traced), stats=options["stats"], values=values)
        self.snapshot = Snapshot([at] if at else [], [facts for _, facts in rows], devices)
        return rows

    def follow_lines(self, tracer: LineTracer) -> Finish:
        tracer.start(new_threads=True)
        tracer.follow_running_frames()

        def finish(crash: BaseException | None) -> None:
            if tracer.is_running and not tracer.stop():
                message = "The program called `sys.settrace`, so the lines that it ran after that were not followed."
                self.session.warn("partial-run", message)

        return finish


def _position(frame: FrameType | None) -> frames.Frame | None:
    return frames.position(frame) if frame else None


def at_end(observer: Observer) -> Finish:
    def look_while_running() -> None:
        with reading_other_threads():
            frame = sys._current_frames().get(observer.session.main_thread)
            observer.look(frames.stack_from(frame), _position(frames.user_frame(frame)), values=False)

    def finish(crash: BaseException | None) -> None:
        stack: list[FrameType] = []
        traceback = crash.__traceback__ if crash else None
        while traceback:
            stack.insert(0, traceback.tb_frame)
            traceback = traceback.tb_next
        where = frames.traceback_stack(crash.__traceback__) if crash else []
        observer.look(stack, where[0] if where else None, values=not crash)

    observer.session.on_stop(look_while_running)
    return finish


class AtLine:
    """Looks when a statement has just run, or, for a `def` line, when that function has just been entered."""

    def __init__(self, observer: Observer, place: dict[str, Any]) -> None:
        self.observer, self.session, self.place = observer, observer.session, place
        self.hits = 0
        self.inside: set[int] = set()  # frames that are running the statement
        self.done = False
        self._files: dict[str, bool] = {}
        self.tracer = LineTracer(self.wants, self.on_event)
        self.session.keep(array_facts.HITS, lambda: self.hits)

    def wants(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_filename not in self._files:
            self._files[code.co_filename] = os.path.realpath(code.co_filename) == self.place["file"]
        if self.done or not self._files[code.co_filename]:
            return False
        if code.co_name == self.place["enters"] and self.place["first"] <= code.co_firstlineno <= self.place["last"]:
            self._hit(frame)
        return True

    def on_event(self, frame: FrameType, event: str) -> None:
        if self.done:
            self._after(frame)
        elif not self.place["enters"]:
            within = self.place["first"] <= (frame.f_lineno or 0) <= self.place["last"]
            if id(frame) in self.inside and (event == "return" or (event == "line" and not within)):
                self.inside.discard(id(frame))
                self._hit(frame)
            elif event == "line" and within and self.inside.isdisjoint(map(id, frames.stack_from(frame))):
                self.inside.add(id(frame))  # a lambda or a comprehension is part of the statement around it

    def _hit(self, frame: FrameType) -> None:
        self.hits += 1
        if self.hits == self.place["hit"] and not self.session.forked:
            self.done = True
            with self.session.guard("arrays"):
                at = frames.Frame(frame.f_code.co_filename, self.place["line"], frame.f_code.co_name)
                for array, facts in self.observer.look(frames.stack_from(frame), at, frame):
                    if facts["kind"] == "tracer" and facts["placement"] is None:
                        facts["no_sharding"] = _resolve(array, facts)
            self.session.save()
            self._after(frame)

    def _after(self, frame: FrameType) -> None:
        if not self.session.options["stop"] or internals.runtime().job:  # the other ranks would wait for this one
            self.tracer.stop_soon()
        elif "jax" not in sys.modules or not any(map(_is_jax, frames.stack_from(frame))):
            self.session.stop_program()  # outside JAX, so what was being traced has been compiled


def _is_jax(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("jax.")


def _resolve(tracer: Any, facts: Facts) -> str | None:
    """Fill in a tracer's placement, now or when it is compiled. Returns why it may stay unknown."""
    if internals.runtime().job:
        return "a multi-process program is compiled exactly as it is, without asking for shardings"
    if internals.backend_started() and len(devices := sys.modules["jax"].devices()) == 1:
        facts["placement"] = array_facts.on_one_device(devices[0], len(tracer.shape))
        return None

    def chosen(place: Placement) -> None:
        if facts["placement"] is None:
            facts.update({"placement": place, "chosen_by_compiler": True})

    try:
        return array_facts.ask_compiler(tracer, chosen) or "the function was not compiled after this trace"
    except Exception as error:  # a tracer that outlived its trace, or a transformation without a rule for this
        return f"the compiler could not be asked ({type(error).__name__})"


class AtPeak:
    """Counts live bytes after each line of the user's code and after each operation, and keeps the highest."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.session, self.census = observer, observer.session, observer.census
        self.peak = self.listed = self.described = 0
        self.unnamed: list[tuple[weakref.ref[Any], Facts]] = []  # seen mid-line, before they were assigned
        self.quiet: dict[tuple[str, int], int] = {}
        self.running: dict[int, frames.Frame] = {}  # the line that each frame last began
        self.busy = threading.Lock()
        self.crowded, self.next_count = False, 0.0
        self.ceiling = 0  # the last count, plus the results of all operations since
        self.hungriest: array_facts.Temporaries | None = None
        self.session.keep(array_facts.PEAK, lambda: self.peak)
        self.session.keep(array_facts.TEMPORARIES, lambda: self.hungriest)

    def subscribe(self, bus: Bus) -> None:
        bus.subscribe("dispatch", events.Dispatch, self.on_operation)
        bus.subscribe("temporaries", events.Compiled, self.on_compile)

    def on_compile(self, event: events.Compiled) -> None:
        size = internals.temp_bytes(event.executable)
        if size is not None and (self.hungriest is None or size > self.hungriest.temp_bytes):
            self.hungriest = array_facts.Temporaries(event.name, size, frames.user_stack(limit=1))

    def on_event(self, frame: FrameType, event: str) -> None:
        finished = self.running.pop(id(frame), None)
        if event != "return" and (begun := _position(frame)):
            self.running[id(frame)] = begun
        if finished:
            visits = self.quiet[finished[:2]] = self.quiet.get(finished[:2], 0) + 1
            due = visits <= QUIET_VISITS or visits & (visits - 1) == 0
            if self.unnamed or (due and not (self.crowded and now() < self.next_count)):
                if self.count(frame, finished, traced=frame):
                    self.quiet[finished[:2]] = 0
            elif due and visits <= QUIET_VISITS:
                self.quiet[finished[:2]] -= 1  # it was not looked at

    def on_operation(self, call: events.Dispatch) -> None:
        if self.crowded:
            arrays = [array for array in map(internals.storage, call.results()) if array_facts.kind_of(array) == "jax"]
            self.ceiling += sum(array.nbytes * len(array.sharding.device_set) for array in arrays)
            if self.ceiling <= self.threshold:
                return
        frame = frames.user_frame()
        if frame or self.session.target["kind"] == "function":
            self.count(frame, _position(frame), traced=None)

    @property
    def threshold(self) -> float:
        return self.listed * (1 if self.described < EXACT_PEAK_ROWS else min(1.05, 1 + self.described / 1e6))

    def count(self, frame: FrameType | None, at: frames.Frame | None, traced: FrameType | None) -> bool:
        """True when there were new arrays."""
        if self.session.forked or not self.busy.acquire(blocking=False):
            return False
        started = now()
        try:
            with self.session.guard("arrays"):
                if traced:
                    self.name_late(frame)
                live = internals.live_arrays()
                if not self.census.has_news(live):
                    return False
                total = self.census.device_bytes(live)
                self.peak, self.ceiling, self.crowded = max(self.peak, total), total, len(live) > CROWD
                if total > self.threshold:
                    rows = self.observer.look(frames.stack_from(frame), at, traced, values=False)
                    self.listed, self.described = total, self.described + len(rows)
                    rows = [(array, facts) for array, facts in rows if facts["kind"] == "jax" and not facts["names"]]
                    self.unnamed = [] if traced else [(weakref.ref(array), facts) for array, facts in rows]
            return True
        finally:
            self.next_count = started + 5 * (now() - started)
            self.busy.release()

    def name_late(self, frame: FrameType | None) -> None:
        """Give the results of the peak's own line the names that they have been assigned since."""
        waiting, self.unnamed = [(ref(), facts) for ref, facts in self.unnamed], []
        if any(array is not None for array, _ in waiting):
            found = array_facts.find_arrays(self.observer.scopes(frames.stack_from(frame), frame))
            names = {id(internals.storage(array)): names for array, names in found.values()}
            for array, facts in waiting:
                facts.update({"names": names.get(id(array), []), "being_assigned": id(array) in names})


def at_peak(observer: Observer) -> Finish:
    peak = AtPeak(observer)
    watch = Watch(observer.session, {"dispatch": peak.subscribe})
    tracer = LineTracer(lambda frame: frames.is_user_file(frame.f_code.co_filename), peak.on_event)
    stop_tracing = observer.follow_lines(tracer)

    def finish(crash: BaseException | None) -> None:
        stop_tracing(crash)
        peak.name_late(None)
        peak.count(None, None, traced=None)
        if observer.snapshot is None:
            observer.look([], None)
        watch.finish(crash)

    return finish


def follow(session: Session) -> Finish:
    observer, at = Observer(session), session.options["at"]
    if at == "end":
        return at_end(observer)
    return at_peak(observer) if at == "peak" else observer.follow_lines(AtLine(observer, at).tracer)


def main(session: Session) -> None:
    finish = follow(session)
    finish(session.run_target())
