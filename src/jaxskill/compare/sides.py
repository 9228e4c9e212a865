"""The two sides of a comparison, and how each is launched."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from jaxskill import errors, runs
from jaxskill.answer import show_path
from jaxskill.compare import timing
from jaxskill.compare.answers import Figures
from jaxskill.errors import ProgramFailed
from jaxskill.launch.isolation import Isolation, OlderVersion
from jaxskill.launch.running import Program, Running, frame_location, interpreter_for
from jaxskill.launch.settings import Interpreter, Launch
from jaxskill.launch.target import Target
from jaxskill.probe.tasks.compare_function import (
    Error,
    Evaluated,
    Evaluation,
    InFloat64,
    MadeInputs,
    Mishaps,
    Trail,
    Trial,
)
from jaxskill.rules.evidence import SOURCES

_NO_FILE, _SUBMODULE = "000000", "160000"  # as git spells their modes


@dataclass(frozen=True)
class Side:
    """One version of the code, and how to launch it."""

    role: str
    target: Target
    launch: Launch
    python: Interpreter
    name: str
    snapshot: OlderVersion | None = None
    inputs_file: str | None = None  # where the older version has today's file of `--inputs`
    hidden: tuple[str, ...] = ()  # files or folders that its runs do not see, such as an earlier checkpoint
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def start(self, run: runs.Run, task: str, **options: Any) -> Running:
        """Start a task that writes to its own copy of the files."""
        spec = self.target.spec()
        if self.inputs_file:
            spec["inputs"]["maker"]["file"] = self.inputs_file
        if self.snapshot:
            _store_older_sources(self.snapshot, self.target, run)
        isolation = Isolation(run.path, self.target.path, self.launch.remarks, self.snapshot, self.hidden)
        return Running(
            run,
            task,
            self.target,
            self.launch,
            options,
            env={"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"), **self.env},  # so that sets keep one order
            python=self.python,
            isolation=isolation,
            spec=spec,
        )

    def start_helper(self, run: runs.Run, task: str, **options: Any) -> Running:
        """Start a task in this side's interpreter that does not run its code."""
        return Running(run, task, None, self.launch, options, python=self.python)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Say which side a failure is about."""
        try:
            yield
        except errors.Failure as failure:
            failure.message = f"{self.role.capitalize()} ({self.name}): {failure.message}"
            raise


def _store_older_sources(older: OlderVersion, target: Target, run: runs.Run) -> None:
    """Findings quote the sources that their run has stored. Without these, they would quote today's lines."""
    script, texts = target.path and os.path.realpath(target.path), {}
    for name in older.files():
        path, then = os.path.join(older.root, name), Path(older.folder, name)
        if (name.endswith(".py") or path == script) and then.is_file():
            texts[path] = then.read_text(encoding="utf-8-sig", errors="replace")
    if target.path and script in texts:
        texts[os.path.abspath(target.path)] = texts[script]
    (run.path / f"{SOURCES.name}.state.json").write_text(json.dumps(texts))


def make_side(role: str, target: Target, launch: Launch) -> Side:
    return Side(role, target, launch, interpreter_for(target, launch), target.name)


def from_git(ref: str, side: Side, run: runs.Run) -> Side:
    """The side as it was at `ref`. The index and the working tree are only read.

    The files that differ are written to the run folder, and each run of this side sees them in place of today's.
    """
    target = side.target
    home = os.path.dirname(os.path.realpath(target.path)) if target.path else os.getcwd()
    root = os.path.realpath(_git(home, "rev-parse", "--show-toplevel").removesuffix("\n"))
    try:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except errors.BadInput:
        names = ["HEAD", *_git(root, "for-each-ref", "--format=%(refname:short)").split()]
        raise errors.BadInput("bad-ref", f"{root} has no commit {ref!r}.", errors.suggest_name(ref, names)) from None
    if target.path and not _git(root, "--literal-pathspecs", "ls-tree", commit, "--", os.path.realpath(target.path)):
        hint = "Name a commit that has the file, or give both versions: jaxskill compare OLD NEW"
        raise errors.BadInput("not-found", f"{target.path} does not exist at {ref}.", hint)
    changed, added = _differences(root, commit)
    copy = run.path.resolve() / "checkout"
    _check_out(root, commit, changed, copy)
    inputs_file = _todays_inputs(target.inputs.maker, root, added, copy)
    return dataclasses.replace(
        side,
        name=f"{target.name} at {ref} ({commit[:8]})",
        snapshot=OlderVersion(root, str(copy), _with_emptied_folders(root, added, copy)),
        inputs_file=inputs_file,
    )


def _differences(root: str, commit: str) -> tuple[list[str], set[str]]:
    """The commit's files that may differ from today's, and the tracked files that it lacks."""
    fields = _git(root, "diff-index", "-z", "--raw", "--no-renames", commit, "--").split("\0")
    changed, added = [], set()
    for modes, name in zip(fields[::2], fields[1::2], strict=False):
        then, now = modes.removeprefix(":").split()[:2]
        if _SUBMODULE in (then, now):
            continue
        if then == _NO_FILE:
            added.add(name)
        else:
            changed.append(name)
    return changed, added


def _check_out(root: str, commit: str, names: list[str], copy: Path) -> None:
    copy.mkdir()
    index, plain = copy.with_suffix(".index"), ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
    _git(root, *plain, "read-tree", commit, index=index)
    _git(root, *plain, "checkout-index", "-z", "--stdin", f"--prefix={copy}/", index=index, stdin="\0".join(names))
    index.unlink()
    for name in names:
        then, now = copy / name, Path(root, name)
        if now.is_file() and not then.is_symlink() and int(then.stat().st_mtime) == int(now.stat().st_mtime):
            later = then.stat().st_mtime + 1  # Python would take today's bytecode for a file of the same second.
            os.utime(then, (later, later))


def _todays_inputs(maker: str | None, root: str, added: set[str], copy: Path) -> str | None:
    """Keep an `--inputs` function that the commit lacks. Returns its file, if that needs another name."""
    file, _, function = (maker or "").rpartition(":")
    if not os.path.isfile(file) or not Path(file).resolve().is_relative_to(root):
        return None
    name = Path(file).resolve().relative_to(root)
    added.discard(str(name))
    then = copy / name
    if not then.is_file() or function.split(".")[0].encode() in then.read_bytes():
        return None
    beside = name.with_stem(f"{name.stem}_today")
    shutil.copyfile(file, copy / beside)
    return str(root / beside)


def _with_emptied_folders(root: str, added: set[str], copy: Path) -> list[str]:
    """The added files, or their folder where it holds nothing else: an empty one could be imported as a package."""
    absent = set(added)
    folders = {folder for name in added for folder in Path(name).parents[:-1]}
    for folder in sorted(folders, key=lambda path: len(path.parts), reverse=True):
        today = root / folder
        if today.is_dir() and not (copy / folder).is_dir() and not Path.cwd().is_relative_to(today):
            held = {str(folder / name) for name in os.listdir(today) if name != "__pycache__"}
            if held <= absent:
                absent = (absent - held) | {str(folder)}
    return sorted(absent)


def _git(folder: str, *arguments: str, index: Path | None = None, stdin: str = "") -> str:
    env = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", **({"GIT_INDEX_FILE": str(index)} if index else {})}
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, input=os.fsencode(stdin), capture_output=True)
    except FileNotFoundError:
        raise errors.Missing("no-git", "--git needs git, which is not on PATH.", "Install git.") from None
    if done.returncode:
        hint = "Use --git on a file in a git repository, or give both versions: jaxskill compare OLD NEW"
        raise errors.BadInput("git-failed", f"git in {folder}: {done.stderr.decode(errors='replace').strip()}", hint)
    return os.fsdecode(done.stdout)


# The process in which one side of a function comparison runs

Reply = dict[str, Any]

BURST_S = 0.015


class NoResult(Exception):
    """The function raised `error`. Without one, it passed its time limit or took its process down."""

    def __init__(self, error: Error | None, limit_s: float | None = None) -> None:
        self.error = error
        what = f"raised {error['type']}" if error else f"did not return within {limit_s or 0:.0f} s"
        super().__init__(what)


class Worker:
    """A side's process. It starts when it is asked something, and a fresh one repeats the steps in `setup`."""

    def __init__(self, side: Side, run: runs.Run) -> None:
        self.side, self.run, self.remarks = side, run, side.launch.remarks
        self.rival: Worker | None = None  # must not run while this one does
        self.setup: list[Reply] = []
        self.facts: Reply = {}
        self.program: Program | None = None
        self.bursts: list[list[float]] = []
        self._running: Running | None = None
        self._is_set_up = False
        self._scope = contextlib.ExitStack()

    def start(self) -> Running:
        if self._running is None:
            if self.rival:
                self.rival.stop()
            running = self.side.start(self.run.child(self.side.role), "compare_function")
            self._running, self._is_set_up = self._scope.enter_context(running), False
        return self._running

    def stop(self) -> None:
        if self._running is not None:
            running, self._running = self._running, None
            self.program = running.wait().program
            if self.program["stopped"] == "interrupt":
                raise KeyboardInterrupt

    def kill(self) -> None:
        self._scope.close()

    def attempt(self, do: str, **arguments: Any) -> Reply:
        """The reply holds `error` when the function raised."""
        running = self.start()
        with self.side.blamed():
            if not self._is_set_up:
                for request in self.setup:
                    self._checked(running.ask(request))
                self._is_set_up = True
            return running.ask({"do": do, **arguments})

    def ask(self, do: str, **arguments: Any) -> Reply:
        return self.require(self.attempt(do, **arguments))

    def make_inputs(self, own_maker: bool) -> MadeInputs:
        self.setup = []
        reply = cast(MadeInputs, self.ask("make_inputs", own_maker=own_maker))
        self.setup = [{"do": "make_inputs", "own_maker": own_maker}]
        self.facts.update(jitted=reply["jitted"], arrays_in=reply["arrays_in"])
        return reply

    def evaluate(self, request: Evaluation) -> Evaluated:
        """Raises NoResult, as do the next three. After a time limit, the next request gets a fresh process."""
        return self._result("evaluate", request["limit_s"], request=request)

    def oracle(self, request: Evaluation) -> InFloat64:
        return self._result("oracle", None, request=request)

    def mishaps(self, trial: Trial) -> Mishaps:
        return self._result("mishaps", None, trial=trial)

    def trail(self, trial: Trial, names: list[str], *, compiled: bool, afresh: bool, seconds: float) -> Trail:
        return self._result("trail", None, trial=trial, names=names, compiled=compiled, afresh=afresh, seconds=seconds)

    def _result(self, do: str, limit_s: float | None, **arguments: Any) -> Any:
        try:
            reply = self.attempt(do, **arguments)
        except ProgramFailed:
            self.stop()
            assert self.program
            if limit_s is None or self.program["stopped"] or not self._is_set_up:
                raise
            raise NoResult(None, limit_s) from None
        if "error" in reply:
            raise NoResult(reply["error"])
        return reply

    def require(self, reply: Reply) -> Reply:
        with self.side.blamed():
            return self._checked(reply)

    def _checked(self, reply: Reply) -> Reply:
        if "error" not in reply:
            return reply
        error, where = reply["error"], frame_location(reply["error"]["stack"])
        self.stop()
        assert self.program
        at = f" at {where['file']}:{where['line']}" if where else ""
        message, hint = f"It raised {error['type']}{at}: {error['message']}", f"Read {self.program['stderr_log']}."
        raise ProgramFailed("program-failed", message, hint, run_folder=show_path(self.run.path), program=self.program)

    def time_burst(self) -> float:
        reply = self.ask("time_calls", seconds=BURST_S)
        if reply["compiles"]:
            message = f"{self.side.name} compiles again on later calls, so its steady time includes compilation."
            self.remarks.warn("recompiles", message)
            if not self.side.snapshot:
                self.remarks.suggest(
                    "see why it compiles again", "diagnose", *self.side.launch.argv(), *self.side.target.argv()
                )
        self.bursts.append(reply["ms"])
        return statistics.median(reply["ms"])

    def spread(self) -> timing.Spread | None:
        calls = [ms for burst in self.bursts for ms in burst]
        return timing.spread(calls, [statistics.median(burst) for burst in self.bursts])

    def figures(self) -> Figures:
        assert self.program
        figures = Figures(
            target=self.side.name,
            python=self.program["python"],
            jax_version=self.program["jax_version"],
            backend=self.program["backend"],
        )
        if "first_call_ms" in self.facts:
            facts, spread = self.facts, self.spread()
            figures["device"], figures["called"] = facts["device"], facts["called"]
            figures["first_call_ms"], figures["compile_count"] = (
                round(facts["first_call_ms"], 2),
                facts["compile_count"],
            )
            figures["compile_ms"] = round(facts["compile_ms"], 2) if facts["compile_count"] else None
            figures["median_ms"], figures["donated"] = spread and spread["median_ms"], facts["donated"]
        return figures
