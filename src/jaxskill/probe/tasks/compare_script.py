"""One run of a script for `compare`, or the reading of the files that it wrote. The options say what it records.

Every run records its compilations and the pace of its step, which hardly slows it. With `results`, it also records
what the script computes, and with `watchers` what `diagnose` would. With `trail`, it stops at one call, and follows
the values inside it. With `eager_trail`, it follows the operations up to one call and a while beyond.
`steps` ends any run after that many steps, without the script's clean-up.

With `files`, which maps names to where they are stored, nothing runs: those files are read as values. That happens in
the user's interpreter, because only that has the libraries which wrote them, and because opening a pickle runs code.
"""

from __future__ import annotations

import contextlib
import csv
import importlib
import json
import math
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from .. import frames, records, stored
from ..hooks import events, internals, runtime
from ..hooks.arrays import wait_for_live_arrays
from ..hooks.events import Bus
from ..host import now, peak_rss_bytes
from ..program.capture import Pending
from ..records import ProgramMemory, SavedProgram
from ..session import Finish, Session, StartWatcher, Watch
from ..stored import FileContents
from ..watchers.results import ResultWatcher
from ..watchers.steps import Loop, StepFinder
from . import diagnose

MAX_PROGRAMS = 200
TIMED_CALLS = 8  # a step is timed over the calls between its last three marks, which it has from here on
TRAIL_S = 30
MAX_EAGER_POINTS = 20_000
EAGER_POINTS_BEYOND = 3000  # that are followed from the call which differs, to take in the rest of its step


def describe_program(executable: Any, folder: str, number: int) -> SavedProgram:
    """Write a compiled program's HLO, and return its file and what XLA says of its memory."""
    file = os.path.join(folder, f"program-{number}.hlo.txt")
    with Path(file).open("w", encoding="utf-8") as out:
        out.write(executable.hlo_modules()[0].to_string())
    memory = None
    with contextlib.suppress(Exception):  # not every backend has it
        stats = executable.get_compiled_memory_stats()
        memory = ProgramMemory(
            argument=stats.argument_size_in_bytes,
            output=stats.output_size_in_bytes,
            temp=stats.temp_size_in_bytes,
            alias=stats.alias_size_in_bytes,
        )
    return {"file": file, "memory": memory}


def _identify(call: events.Dispatch) -> list[Any]:
    """A call as the options name it: its function, its line and its number."""
    site = call.site
    return [site.function.name, [list(frame) for frame in site.stack[:1]], site.count]


class _EagerFollower:
    """What comes before the wanted call is known to agree. It gets no line, so that it cannot be blamed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._start: int | None = None  # the wanted call's place in the trail
        self._deadline = math.inf

    def subscribe(self, bus: Bus) -> None:
        from ..program.trail import EagerTrail

        self._trail = EagerTrail()
        bus.subscribe("trail", events.Dispatch, self._dispatched)

    def _dispatched(self, call: events.Dispatch) -> None:
        site = call.site
        points: list[Any] = self._trail.points
        if self._start is None and _identify(call) == self._session.options["eager_trail"]:
            self._start, self._deadline = len(points), now() + TRAIL_S
            self._session.keep(stored.TRAIL, lambda: points)
        with sys.modules["jax"].transfer_guard("allow"):
            stack = [] if self._start is None else site.stack
            self._trail.add(site.function.name, id(site), stack, call.arguments().leaves, call.results())
        last_point = MAX_EAGER_POINTS if self._start is None else self._start + EAGER_POINTS_BEYOND
        if len(points) > last_point or now() > self._deadline:
            self._session.stop_program()


class ScriptRun:
    def __init__(self, session: Session) -> None:
        self._session, self._options = session, session.options
        self._record = records.ScriptRun()
        self._finder: StepFinder | None = None
        self._marks: dict[Loop, list[tuple[int, float]]] = {}  # call numbers, and when their results were ready
        self._main_frame: FrameType | None = None
        generators_used = runtime.seed_host_generators(session.reporter("seeding"))
        self._results = ResultWatcher(session, generators_used) if self._options.get("results") else None
        watchers: dict[str, StartWatcher] = {}
        if self._options.get("watchers"):
            watchers.update(diagnose.Watchers(session).wanted())
        watchers["compile"] = self._subscribe  # before the results, which must not hear of the step that is too many
        if self._results:
            watchers[ResultWatcher.NAME] = self._results.subscribe
        if self._options.get("eager_trail"):
            watchers["trail"] = _EagerFollower(session).subscribe
        self._watch = Watch(session, watchers, eager_ops=self._results is not None or "trail" in watchers)
        session.keep(records.SCRIPT_RUN, self._snapshot)
        session.on_stop(self._watch.stop)
        self._started, self._import_s = now(), None
        if not (self._results or self._options.get("trail") or self._options.get("eager_trail")):  # a timed run
            self._import_s = runtime.time_imports(lambda: now() - self._build_s(), session.reporter("warm_timing"))

    def _build_s(self) -> float:
        return self._watch.bus.totals.trace_s + self._watch.bus.totals.compile_s

    def _subscribe(self, bus: Bus) -> None:
        bus.subscribe("compile", events.Compiled, self._compiled)
        self._finder = StepFinder(bus, "steps", self._stepped)
        if self._options.get("trail"):
            runtime.ignore_donation(self._session.reporter("trail"))
            bus.subscribe("trail", events.Dispatch, self._follow_if_wanted)

    def _compiled(self, event: events.Compiled) -> None:
        start, record = now(), self._record
        record.compile_count, record.compile_ms = record.compile_count + 1, record.compile_ms + event.seconds * 1e3
        if self._results:
            with self._session.guard("programs"):
                self._remember_main()
                if len(record.programs) < MAX_PROGRAMS:
                    record.programs.append(
                        describe_program(event.executable, self._session.folder, len(record.programs))
                    )
        record.own_ms += (now() - start) * 1e3

    def _remember_main(self) -> None:
        """Keep the frame of a function such as `main`, whose variables are the script's results."""
        for frame in frames.stack_from(sys._getframe()):
            if frame.f_code.co_name == "main" and frames.is_user_file(frame.f_code.co_filename):
                self._main_frame = frame

    def _stepped(self, loop: Loop, call: events.Dispatch) -> None:
        if (steps := self._options.get("steps")) and loop.calls >= steps and self._is_the_step(loop, call):
            self._count_down(loop, call, is_last=loop.calls == steps)
        # Calls 2, 4, 8... of each loop are marked: rarely enough to keep the pace, and often enough to see it.
        if loop.calls > 1 and loop.calls.bit_count() == 1:
            if not self._options.get("watchers"):  # waiting would change what diagnose finds
                Pending(call).wait()
            elapsed_ms = now() * 1e3 - self._record.compile_ms - self._record.own_ms
            self._marks.setdefault(loop, []).append((loop.calls, elapsed_ms))

    def _is_the_step(self, loop: Loop, call: events.Dispatch) -> bool:
        """A loop that trains, or that feeds its results back, and so is not one that only prepares data."""
        if self._results is None:
            return self._options["stop_at"] == [loop.name, list(loop.site) if loop.site else None]
        return loop.differentiates or self._results.feeds_back(call)

    def _count_down(self, loop: Loop, call: events.Dispatch, *, is_last: bool) -> None:
        """The run ends at the call after the last one, when the rest of the last step has been dispatched too."""
        if is_last:
            if self._results:
                self._results.copy_results_of(call)
            return
        Pending(call).wait()
        if self._results:
            self._results.stop_before(call, (loop.name, loop.site))
        self._conclude(
            [frame for frame in frames.stack_from(sys._getframe()) if frames.is_user_file(frame.f_code.co_filename)]
        )
        self._watch.stop()
        self._session.stop_program()

    def _follow_if_wanted(self, call: events.Dispatch) -> None:
        from ..program.trail import trail_of

        if _identify(call) == self._options["trail"]:
            with self._session.guard("trail"), sys.modules["jax"].transfer_guard("allow"):
                program = call.find_program()
                trail: list[Any] = trail_of(program and program.jaxpr(), call.arguments().leaves, TRAIL_S)
                self._session.keep(stored.TRAIL, lambda: trail)
            self._session.stop_program()

    def _snapshot(self) -> records.ScriptRun:
        step = self._finder.step(TIMED_CALLS) if self._finder else None
        if step and len(marks := self._marks.get(step, [])) >= 3:
            (first, start), (last, end) = marks[-3], marks[-1]
            self._record.step = records.StepTime(step.name, step.calls, (end - start) / (last - first))
        return self._record

    def _conclude(self, scopes: list[FrameType]) -> None:
        start, record = now(), self._record
        record.rss = peak_rss_bytes()
        if self._import_s:
            record.build_ms = self._build_s() * 1e3
            record.warm_ms = (start - self._started - self._import_s()) * 1e3 - record.build_ms - record.own_ms
        if internals.backend_started():
            devices = sys.modules["jax"].local_devices()
            peaks = [(internals.allocator(device) or {}).get("peak_bytes_in_use", 0) for device in devices]
            record.device_peak, record.device = max(peaks) or None, devices[0].device_kind
        if self._results:
            with self._session.guard(ResultWatcher.NAME), self._watch.bus.busy():
                self._results.store(scopes, self._session.globals)
        record.own_ms += (now() - start) * 1e3

    def finish(self, crash: BaseException | None) -> None:
        """Wait for what the program left queued, which is its own time; the rest is ours."""
        if crash is None:
            with self._watch.bus.busy():
                wait_for_live_arrays()
            self._conclude([self._main_frame] if self._main_frame else [])
        start = now()
        self._watch.finish(crash)
        self._record.own_ms += (now() - start) * 1e3


def main(session: Session) -> None:
    if "files" in session.options:
        _read_files(session)
        return
    finish = follow(session)
    finish(session.run_target())


def follow(session: Session) -> Finish:
    run = ScriptRun(session)

    def finish(crash: BaseException | None) -> None:
        if not session.forked:
            with session.guard("finish"):
                run.finish(crash)

    return finish


# The files that a script wrote


MAX_FILE_BYTES = 2 << 30
_SAFETENSORS_TYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_SAFETENSORS_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}
_MAGIC = {b"\x93NUMPY": ".npy", b"\x80\x02": ".pkl", b"\x80\x03": ".pkl", b"\x80\x04": ".pkl", b"\x80\x05": ".pkl"}


def _read_files(session: Session) -> None:
    contents = {}
    for number, (name, path) in enumerate(session.options["files"].items()):
        contents[name] = _contents(name, path, os.path.join(session.folder, f"arrays-{number}.bin"))
    session.keep(stored.FILE_CONTENTS, lambda: contents)


def _contents(name: str, path: str, destination: str) -> FileContents:
    if (reader := _reader_for(name, path)) is None:
        return FileContents(problem="its format is not one that is read as values")
    if os.path.getsize(path) > MAX_FILE_BYTES:
        return FileContents(problem=f"it is larger than {MAX_FILE_BYTES >> 30} GiB")
    try:
        found, gaps = stored.open_value("", reader(path))
        return FileContents(stored.store(found, destination), gaps)
    except Exception as error:  # a reader can fail in any way that its library can
        return FileContents(problem=f"reading it raised {type(error).__name__}: {error}"[:200])


def _reader_for(name: str, path: str) -> Callable[[str], Any] | None:
    if os.path.isdir(path):
        return _read_orbax
    with open(path, "rb") as file:
        head = file.read(8)
    by_content = next((suffix for magic, suffix in _MAGIC.items() if head.startswith(magic)), None)
    return _READERS.get(by_content or os.path.splitext(name)[1].lower())


def _read_numpy(path: str) -> Any:
    import numpy as np

    loaded = np.load(path, allow_pickle=True)
    return dict(loaded) if hasattr(loaded, "files") else loaded


def _read_safetensors(path: str) -> Any:
    import ml_dtypes
    import numpy as np

    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = memoryview(file.read())
    header.pop("__metadata__", None)
    tensors = {}
    for name, tensor in header.items():
        kind = _SAFETENSORS_TYPES.get(tensor["dtype"]) or _SAFETENSORS_KINDS[tensor["dtype"][0]] + tensor["dtype"][1:]
        dtype = np.dtype(getattr(ml_dtypes, kind, kind))
        tensors[name] = np.frombuffer(data[slice(*tensor["data_offsets"])], dtype).reshape(tensor["shape"])
    return tensors


def _read_json(path: str) -> Any:
    with open(path, encoding="utf-8-sig") as file:
        return json.load(file)


def _read_json_lines(path: str) -> Any:
    """By key, as the columns of a table."""
    columns: dict[str, list[Any]] = {}
    with open(path, encoding="utf-8-sig") as file:
        for row in (json.loads(line) for line in file if line.strip()):
            for key, value in row.items() if isinstance(row, dict) else [("", row)]:
                columns.setdefault(key, []).append(value)
    return {key: _column(list(map(str, values))) for key, values in columns.items()}


def _read_table(path: str) -> Any:
    """The columns of a CSV file, or of numbers that `np.savetxt` wrote."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        lines = [line for line in file if line.strip()]
    delimiter = next((mark for mark in ",\t;" if mark in lines[-1]), None)
    rows = list(csv.reader(lines, delimiter=delimiter)) if delimiter else [line.lstrip("# ").split() for line in lines]
    has_header = len(rows) > 1 and all(isinstance(_column([cell]), str) for cell in rows[0])
    names = rows.pop(0) if has_header else [str(number) for number in range(len(rows[0]))]
    return {name: _column(list(cells)) for name, cells in zip(names, zip(*rows, strict=True), strict=True)}


def _column(cells: list[str]) -> Any:
    import numpy as np

    for kind in (int, float):
        try:
            return np.array([kind(cell) for cell in cells])
        except ValueError:
            continue
    return "\n".join(cells)


class _Instance:
    """Stands in for an instance of one of the user's own classes, so that none of their code has to run."""

    def __new__(cls, *args: Any, **kwargs: Any) -> _Instance:
        instance = super().__new__(cls)
        vars(instance).update(arguments=args, **kwargs)
        return instance

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            is_own = module == "__main__" or frames.is_user_file(importlib.import_module(module).__file__ or "")
        except ImportError:  # the project is not on this process's path
            is_own = True
        except AttributeError:  # a built-in module has no file
            is_own = False
        return type(name, (_Instance,), {}) if is_own else super().find_class(module, name)


def _read_pickle(path: str) -> Any:
    with open(path, "rb") as file:
        return _Unpickler(file).load()


def _read_msgpack(path: str) -> Any:
    """Flax's reader knows its own encoding of arrays, and reads any other file too."""
    with open(path, "rb") as file:
        data = file.read()
    try:
        return importlib.import_module("flax.serialization").msgpack_restore(data)
    except ImportError:
        return importlib.import_module("msgpack").unpackb(data, strict_map_key=False)


def _read_orbax(path: str) -> Any:
    orbax = importlib.import_module("orbax.checkpoint")
    checkpointer, numpy = orbax.PyTreeCheckpointer(), sys.modules["numpy"]
    metadata = checkpointer.metadata(path)
    tree = getattr(metadata, "item_metadata", metadata)
    as_numpy = sys.modules["jax"].tree.map(
        lambda _: orbax.RestoreArgs(restore_type=numpy.ndarray), getattr(tree, "tree", tree)
    )
    return checkpointer.restore(path, restore_args=as_numpy)


_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys((".npy", ".npz"), _read_numpy),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat"), _read_table),
    **dict.fromkeys((".pkl", ".pickle"), _read_pickle),
    **dict.fromkeys((".msgpack", ".mpk", ".flax"), _read_msgpack),
    ".safetensors": _read_safetensors,
    ".json": _read_json,
    ".jsonl": _read_json_lines,
}
