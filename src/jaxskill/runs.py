"""Run folders: where a command keeps its evidence, and how it is read back.

    run.json        format version, command, target, and `program` once it has ended
    records.jsonl   events, appended by the probe as they happen
    NAME.state.json a running total, replaced by the probe about once a second
    stdout.log, stderr.log
    process-N/      a run folder of its own for each other process that imported JAX, with links to the logs

`jaxskill.probe.records` defines the events and states, and each is checked against its definition when it is read.

A folder given with `--out` is used itself when it is empty. Otherwise each run takes the next free `run-N`
inside it, so that reruns and the ranks of one job never overwrite each other.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import tempfile
import time
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from jaxskill import __version__, cache
from jaxskill.answer import Remarks
from jaxskill.errors import BadInput
from jaxskill.probe import family
from jaxskill.probe.records import PROCESS, RUNTIME, Event, Job, State

T = TypeVar("T")
E = TypeVar("E", bound=Event)

FORMAT = 1
MANIFEST = "run.json"
EVENTS = "records.jsonl"
KEPT_RUNS = 30
_ABANDONED_S = 7 * 24 * 3600  # a run that has not ended after a week never will


@dataclass
class Run:
    path: Path
    manifest: dict[str, Any]
    _parsed: tuple[int, list[dict[str, Any]]] = field(default_factory=lambda: (0, []), init=False, compare=False)

    @property
    def program(self) -> Any:
        """The report on the program, or None until it has ended."""
        program = self.manifest.get("program")
        return (
            program
            if isinstance(program, dict) and type(program.get("wall_ms", "")) in (int, float, type(None))
            else None
        )

    def update(self, **fields: object) -> None:
        """Add fields to run.json."""
        self.manifest.update(fields)
        cache.write_whole(self.path / MANIFEST, json.dumps(self.manifest, indent=1).encode())

    def records(self, kind: type[E]) -> list[E]:
        """The recorded events of one kind. A line that a kill cut short is passed over."""
        found = (event for event in self._events() if event.get("kind") == kind.KIND)
        return [decode(kind, event, f"A {kind.KIND} event in {self.path / EVENTS}") for event in found]

    def _events(self) -> list[dict[str, Any]]:
        """Every rule asks for these, so the file is parsed again only when it has grown."""
        file = self.path / EVENTS
        size = file.stat().st_size if file.is_file() else 0
        if size != self._parsed[0]:
            lines = file.read_bytes().splitlines()
            self._parsed = size, [event for event in map(_parse, lines) if isinstance(event, dict)]
        return self._parsed[1]

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.records(kind)), None)

    def has_state(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.path, f"{name}.state.json"))

    def state(self, state: State[T]) -> T | None:
        """The latest snapshot of this state, or None if there is none."""
        if not self.has_state(state.name):
            return None
        file = self.path / f"{state.name}.state.json"
        data = file.read_bytes()
        return None if data == b"null" else decode(state.content, _parse(data), str(file))

    def child(self, name: str) -> Run:
        """A run folder inside this one, for a command that starts several programs."""
        return create_under(self.manifest["command"], str(self.path / name))


class DamagedRecord(BadInput):
    def __init__(self, message: str) -> None:
        super().__init__("not-a-run-folder", message, "Run the program again.")


class _Mismatch(Exception):
    """Its arguments are the path to the value that is wrong, from the inside out."""


def decode(kind: type[T], value: Any, source: str) -> T:
    """Parsed JSON as one of the probe's records. Unknown fields are passed over, since a later release may add some."""
    try:
        return _decode_part(kind, value, "")
    except _Mismatch as mismatch:
        path = "".join(reversed(mismatch.args)).lstrip(".")
        problem = f"`{path}` is missing or has the wrong type" if path else "it is not what the probe writes"
        raise DamagedRecord(f"{source} is damaged: {problem}.") from None


def decode_reply(kind: type[T], value: Any) -> T:
    """A running task's reply. It never lay on a disk, so one of the wrong form is our bug and not bad input."""
    try:
        return decode(kind, value, "The probe's reply")
    except DamagedRecord as error:
        raise RuntimeError(error.message) from None


def prepare_to_decode(*modules: types.ModuleType) -> None:
    """Make the decoders of these modules' records ahead of time, while the program runs."""
    for module in modules:
        for kind in vars(module).values():
            if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                _decoder(cast(Any, kind))
                kind.__init__  # noqa: B018 (a record makes this on its first use)


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is Literal:
        return lambda value: _require(any(type(value) is type(one) and value == one for one in parts), value)
    if origin in (typing.Union, types.UnionType):
        return functools.partial(_decode_either, parts)
    if origin is list:
        return lambda value: _decode_items(itertools.repeat(parts[0]), _require(type(value) is list, value))
    if origin is dict:
        return lambda value: {
            key: _decode_part(parts[1], item, f".{key}") for key, item in _require(type(value) is dict, value).items()
        }
    if origin is tuple:
        return lambda value: tuple(_decode_row(parts, value))
    if dataclasses.is_dataclass(kind) or typing.is_typeddict(kind):
        return functools.partial(_decode_fields, kind, typing.get_type_hints(kind), _required_fields(kind))
    if issubclass(kind, tuple):
        columns = list(typing.get_type_hints(kind).values())
        return lambda value: kind(*_decode_row(columns, value))
    allowed = (int, float) if kind is float else (kind,)
    return lambda value: _require(type(value) in allowed, value)


def _require(condition: bool, value: Any) -> Any:
    if not condition:
        raise _Mismatch
    return value


def _decode_part(kind: Any, value: Any, step: str) -> Any:
    try:
        return _decoder(kind)(value)
    except _Mismatch as mismatch:
        raise _Mismatch(*mismatch.args, step) from None


def _decode_either(kinds: Iterable[Any], value: Any) -> Any:
    deepest = _Mismatch()
    for kind in kinds:
        try:
            return _decoder(kind)(value)
        except _Mismatch as mismatch:
            deepest = max(deepest, mismatch, key=lambda error: len(error.args))
    raise deepest


def _decode_items(kinds: Iterable[Any], items: list[Any]) -> list[Any]:
    return [
        _decode_part(kind, item, f"[{index}]") for index, (kind, item) in enumerate(zip(kinds, items, strict=False))
    ]


def _decode_row(kinds: Sequence[Any], value: Any) -> list[Any]:
    return _decode_items(kinds, _require(type(value) is list and len(value) == len(kinds), value))


def _required_fields(kind: Any) -> set[str]:
    if typing.is_typeddict(kind):
        return set(kind.__required_keys__)
    return {one.name for one in dataclasses.fields(kind) if one.default is one.default_factory is dataclasses.MISSING}


def _decode_fields(kind: Any, hints: dict[str, Any], required: set[str], value: Any) -> Any:
    if missing := required - _require(type(value) is dict, value).keys():
        raise _Mismatch(f".{min(missing)}")
    return kind(**{name: _decode_part(hint, value[name], f".{name}") for name, hint in hints.items() if name in value})


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def create(command: str, out: str | None, remarks: Remarks) -> Run:
    """Claim a new run folder, and delete the oldest ones beside it."""
    run = claim(command, out, remarks)
    prune_beside(run)
    return run


def claim(command: str, out: str | None, remarks: Remarks) -> Run:
    """A new run folder: under `out` when given, else under .jaxskill/."""
    if out is not None:
        return create_under(command, out)
    return _begin(command, _default_folder(command, remarks), prunable=True)


def prune_beside(run: Run) -> None:
    if run.manifest["prunable"]:
        older = [path for path in run.path.parent.iterdir() if path != run.path and _is_prunable(path)]
        cache.prune(list(map(str, older)), keep=KEPT_RUNS)


def create_under(command: str, out: str) -> Run:
    try:
        path = _free_folder(Path(out).absolute())
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise BadInput("bad-out", f"Cannot use {out} as a folder: {error.strerror}.", "Name another --out.") from None
    return _begin(command, path, prunable=False)


def _begin(command: str, path: Path, *, prunable: bool) -> Run:
    run = Run(path, {"prunable": prunable})
    run.update(format=FORMAT, jaxskill=__version__, command=command, created=time.time(), cwd=os.getcwd())
    return run


def _free_folder(out: Path) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    candidates = itertools.chain([] if any(out.iterdir()) else [out], (out / f"run-{n}" for n in itertools.count(1)))
    while True:
        path = next(candidates)
        try:
            path.mkdir(exist_ok=path == out)
            (path / MANIFEST).touch(exist_ok=False)
        except FileExistsError:
            continue
        return path


def _default_folder(command: str, remarks: Remarks) -> Path:
    prefix = time.strftime(f"%Y%m%d-%H%M%S-{command}-")
    home = Path(".jaxskill").absolute()
    try:
        home.mkdir(exist_ok=True)
        if not (home / ".gitignore").exists():
            (home / ".gitignore").write_text("*\n")
        path = tempfile.mkdtemp(prefix=prefix, dir=home)
    except OSError as error:
        home = Path(cache.folder("runs"))
        path = tempfile.mkdtemp(prefix=prefix, dir=home)
        remarks.warn("run-folder-moved", f"Cannot write to .jaxskill here ({error.strerror}), so the run is in {path}.")
    return Path(path)


def _is_prunable(path: Path) -> bool:
    """Only folders that we named, and whose program is not still running (given up on after a week)."""
    try:
        manifest = _parse((path / MANIFEST).read_bytes())
    except OSError:
        return False
    if not (_is_manifest(manifest) and manifest.get("prunable")):
        return False
    return "target" not in manifest or "program" in manifest or time.time() - manifest["created"] > _ABANDONED_S


def _is_manifest(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("format")) is int and type(value.get("created")) is float


def is_run_folder(path: str | Path) -> bool:
    return bool(_manifests(Path(path)))


def _manifests(path: Path) -> list[Path]:
    """The first run of a shared folder has no folder of its own, so a manifest can be named in place of one."""
    if path.name == MANIFEST and path.is_file():
        return [path]
    return [file for file in [path / MANIFEST, *path.glob(f"run-*/{MANIFEST}")] if file.is_file()]


def open_all(path: str | Path, remarks: Remarks | None = None) -> list[Run]:
    """Every run stored in a run folder or a shared `--out` folder, oldest first. `remarks` hears of damaged ones."""
    remarks = remarks or Remarks()
    found = []
    for file in _manifests(Path(path).absolute()):
        manifest = _parse(file.read_bytes())
        if not _is_manifest(manifest):
            remarks.warn("damaged-run", f"{file} is not a readable run manifest, so that run is left out.")
        elif manifest["format"] > FORMAT:
            message = f"{file} has format {manifest['format']}, and this jaxskill reads up to {FORMAT}."
            raise BadInput("newer-run-format", message, "Open it with the jaxskill that wrote it, or a later one.")
        else:
            found.append(Run(file.parent, manifest))
    if not found:
        raise BadInput("not-a-run-folder", f"{path} holds no readable {MANIFEST}.", "Pass a reply's `run_folder`.")
    return sorted(found, key=lambda run: run.manifest["created"])


def processes_of(run: Run) -> dict[int, Run]:
    """The processes that joined a run, by their numbers. One that died before it had described itself is left out."""
    found = {}
    for folder in map(Path, family.process_folders(str(run.path))):
        manifest: Any = _parse((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).is_file() else None
        if _is_manifest(manifest) and (process := Run(folder, manifest)).has_state(PROCESS.name):
            found[int(folder.name.removeprefix(family.PROCESS_PREFIX))] = process
    return found


def is_worker(run: Run) -> bool:
    return run.has_state(PROCESS.name)


def latest_job(runs: list[Run]) -> tuple[dict[int, Run], int]:
    """The newest of these runs by rank, with the other ranks of its jax.distributed job, and the job's size."""
    jobs = [(run, job_of(run)) for run in reversed(runs)]
    newest = jobs[0][1]
    if newest is None:
        return {0: runs[-1]}, 1
    ranks: dict[int, Run] = {}
    for run, job in jobs:
        if job and job.size == newest.size and len({job.coordinator, newest.coordinator} - {""}) <= 1:
            if job.rank in ranks:  # an earlier launch of the same job
                break
            ranks[job.rank] = run
    return dict(sorted(ranks.items())), newest.size


def job_of(run: Run) -> Job | None:
    """Its `jax.distributed` job, or else that of the launcher which started `diagnose` once per rank."""
    try:
        runtime = run.state(RUNTIME)
        if runtime and runtime.job:
            return runtime.job
        rank, size = decode(tuple[int, int], run.manifest.get("launcher") or [0, 1], MANIFEST)
    except DamagedRecord:  # the run is then taken to stand alone
        return None
    return Job(rank, size, coordinator="") if size > 1 else None
