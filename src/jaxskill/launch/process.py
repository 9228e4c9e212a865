"""A child process with bounded logs and all that it starts: which of them joined the run, and how to stop them all."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from jaxskill import cache, runs
from jaxskill.answer import Remarks, show_path
from jaxskill.errors import BadInput
from jaxskill.probe import family, frames, records
from jaxskill.probe.host import peak_rss_bytes

LOG_HEAD_BYTES = 64 << 20
LOG_TAIL_BYTES = 1 << 20
_PR_SET_CHILD_SUBREAPER = 36
_running: set[int] = set()


class Log(threading.Thread):
    """Copies a pipe to a file. Past the limit only the end is kept; a full disk never reaches the program."""

    def __init__(self, pipe: IO[bytes], path: Path) -> None:
        super().__init__(daemon=True)
        self.pipe, self.path = pipe, path
        self.size = 0
        self.recent = bytearray()

    def run(self) -> None:
        self._append(b"")
        with self.pipe:
            while chunk := os.read(self.pipe.fileno(), 1 << 20):
                if self.size < LOG_HEAD_BYTES:
                    self._append(chunk[: LOG_HEAD_BYTES - self.size])
                self.size += len(chunk)
                self.recent += chunk
                del self.recent[:-LOG_TAIL_BYTES]
        if (unwritten := self.size - LOG_HEAD_BYTES) > 0:
            end = self.recent[-unwritten:]
            gap = f"\n[jaxskill left out {unwritten - len(end)} bytes]\n" if unwritten > len(end) else ""
            self._append(gap.encode() + end)

    def _append(self, data: bytes) -> None:
        with contextlib.suppress(OSError), open(self.path, "ab") as file:
            file.write(data)

    def tail(self, size: int = 500) -> str:
        return self.recent[-size:].decode(errors="replace")


class Process:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], logs: Path, *, pass_fds: Sequence[int], cwd: str | None
    ) -> None:
        _adopt_orphans()
        self.started = time.monotonic()
        self._popen = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=None if _stdin_is_file() else subprocess.DEVNULL,  # a pipe or terminal could block for ever
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[*pass_fds, *_inherited_descriptors()],
            start_new_session=True,
        )
        self.pid = self._popen.pid
        _running.add(self.pid)
        assert self._popen.stdout and self._popen.stderr
        self.stdout = Log(self._popen.stdout, logs / "stdout.log")
        self.stderr = Log(self._popen.stderr, logs / "stderr.log")
        self.ended = threading.Event()
        self.status = self.peak_rss_bytes = 0
        self.wall_s = 0.0
        self._held = contextlib.ExitStack()
        for thread in (self.stdout, self.stderr, threading.Thread(target=self._reap, daemon=True)):
            thread.start()

    def begin_after_launcher(self) -> None:
        """Start the clock anew. Hold the launcher's mounts, so that taking them down is not the program's time."""
        self.started = time.monotonic()
        with contextlib.suppress(OSError):
            self._held.callback(os.close, os.open(f"/proc/{self.pid}/ns/mnt", os.O_RDONLY))

    def _reap(self) -> None:
        _, status, usage = os.wait4(self.pid, 0)
        self.wall_s = time.monotonic() - self.started
        self.status = self._popen.returncode = os.waitstatus_to_exitcode(status)
        self.peak_rss_bytes = peak_rss_bytes(usage)
        self.ended.set()

    def close(self) -> None:
        """End the process, if it still runs, and all that it left behind; then finish the logs."""
        try:
            if not self.ended.is_set():
                self._signal_group(signal.SIGTERM)
                self.ended.wait(2)
        finally:
            self._signal_group(signal.SIGKILL)
            self.ended.wait()
            _running.discard(self.pid)
            while orphans := _orphans():  # each one that dies hands its own children to us
                for pid in orphans:
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                        os.waitpid(pid, 0)
            for log in (self.stdout, self.stderr):
                log.join(2)
            self._held.close()

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


def _inherited_descriptors() -> list[int]:
    """What our caller left open beyond the standard three, such as the socket through which MPICH starts a rank."""
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def _stdin_is_file() -> bool:
    try:
        return stat.S_ISREG(os.fstat(0).st_mode)
    except OSError:
        return False


def _adopt_orphans() -> None:
    """On Linux, become the parent of descendants whose own parent ends, even those that left the process group."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _orphans() -> list[int]:
    """Adopted processes that belong neither to this tool's session nor to a program that still runs."""
    spared = {os.getsid(0), *_running}
    adopted = (pid for pid, parent, session in _every_process() if parent == os.getpid() and session not in spared)
    return list(filter(_may_signal, adopted))


def _every_process() -> Iterator[tuple[int, int, int]]:
    """The ID, parent and session of each process in /proc."""
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
            _, parent, _, session = file.read().rpartition(b")")[2].split()[:4]
            yield int(name), int(parent), int(session)


def descendants() -> dict[int, int]:
    """The parent of each process below this one. It is empty where there is no /proc."""
    parents = {pid: parent for pid, parent, _ in _every_process()}
    found: dict[int, int] = {}
    while children := {
        pid: parent
        for pid, parent in parents.items()
        if pid not in found and (parent in found or parent == os.getpid())
    }:
        found.update(children)
    return found


def _may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


# The CLI's side of following the processes below a program or a command. probe/family.py is theirs.


MAX_COMMAND_LETTERS = 100
LEFTOVERS_S = 1
_FATAL_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_ELSEWHERE = {
    **dict.fromkeys(("docker", "podman", "singularity", "apptainer", "enroot", "kubectl"), "in a container"),
    **dict.fromkeys(("ssh", "gcloud", "pdsh"), "on another host"),
    **dict.fromkeys(("sbatch", "qsub", "bsub"), "later, in a batch job"),
}
# bash reads this before a script. After `export PYTHONPATH=src`, it lends the startup folder to each later command,
# and takes it back for one that reads the variable. Its last argument keeps `$_` as it was.
_BASH_ENV = """\
_jaxskill_startup={startup} _jaxskill_lent=
_jaxskill_lend() {{
  if [[ $1 == *PYTHONPATH* && $1 != PYTHONPATH=*\\ * ]]; then
    [[ -z $_jaxskill_lent ]] || PYTHONPATH=${{PYTHONPATH#"$_jaxskill_startup:"}} _jaxskill_lent=
  elif [[ ${{PYTHONPATH+set}} && :$PYTHONPATH: != *:"$_jaxskill_startup":* ]]; then
    PYTHONPATH=$_jaxskill_startup:$PYTHONPATH _jaxskill_lent=yes
  fi
}}
set -o functrace
trap '{{ _jaxskill_lend "$BASH_COMMAND" "$_"; }} 2>/dev/null' DEBUG
"""


class Workers:
    """Makes the run's startup folder, and accounts for the processes that did, or did not, join through it."""

    def __init__(self, run: runs.Run, remarks: Remarks) -> None:
        self._run, self._remarks = run, remarks
        self._folder = run.path / family.STARTUP
        self._folder.mkdir()
        self.startup = cache.without_separator(str(self._folder))
        places = {"folder": str(run.path), "startup": self.startup, "bytecode": cache.folder("bytecode")}
        text = family.SITECUSTOMIZE.format(name=family.NAME, file=family.__file__, **places)
        (self._folder / "sitecustomize.py").write_text(text)
        self._programs: set[str] = set()  # the names of all that were seen to run
        self._unwatched: dict[int, str] = {}  # why each process that has JAX did not join

    def prepare_command(self, words: Sequence[str], environment: dict[str, str], python: str | None) -> None:
        """Refuse a command that cannot start, and add to `environment` what it needs."""
        if python:
            environment["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path(environment)])
        if shutil.which(words[0], path=environment.get("PATH")) is None:
            message, hint = f"There is no command {words[0]!r} on PATH.", "Activate its environment, or give its path."
            if os.path.isfile(words[0]):
                message, hint = f"{words[0]} cannot be run by itself.", f"Name its shell: -- bash {shlex.join(words)}"
            elif "=" in words[0]:
                hint = f"Set variables with env: -- env {shlex.join(words)}"
            raise BadInput("not-found", message, hint)
        self._programs.update(map(os.path.basename, words))
        users = f". {shlex.quote(environment['BASH_ENV'])}\n" if environment.get("BASH_ENV") else ""
        script = self._folder / "bash_env"
        script.write_bytes(os.fsencode(users + _BASH_ENV.format(startup=shlex.quote(self.startup))))
        environment["BASH_ENV"] = re.sub(r"([$`\\])", r"\\\1", str(script))  # bash expands it
        if self._run.manifest["command"] in ("fit", "diagnose", "hlo-dot"):
            for name in (family.REQUESTS, family.REPLIES):
                os.mkfifo(self._folder / name)

    def look_for_unwatched(self) -> None:
        """Note the processes that have loaded jaxlib without joining. A fork is its parent's copy, and is none."""
        joined = set(family.local_processes(str(self._run.path)).values())
        for pid, parent in descendants().items():
            if pid in joined or pid in self._unwatched or parent == os.getpid():
                continue
            with contextlib.suppress(OSError):
                words = _entries(pid, "cmdline")
                self._programs.update(map(os.path.basename, words[:1]))
                is_new_program = words != _entries(parent, "cmdline")
                if is_new_program and b"/jaxlib/" in Path(f"/proc/{pid}/maps").read_bytes():
                    self._unwatched[pid] = self._why_unwatched(words, _entries(pid, "environ"))

    def _why_unwatched(self, words: Sequence[str], variables: Sequence[str]) -> str:
        shown = f"`{shlex.join([os.path.basename(words[0]), *words[1:]])[:MAX_COMMAND_LETTERS]}`"
        if option := next((word for word in words[1:3] if re.fullmatch(r"-[a-zA-Z]*[IES][a-zA-Z]*", word)), None):
            return f"{shown} has the option {option}, which keeps jaxskill out. Leave that out."
        if not any(entry.startswith("PYTHONPATH=") and self.startup in entry for entry in variables):
            return f"{shown} was given a new PYTHONPATH. Extend it instead: PYTHONPATH=FOLDER:$PYTHONPATH"
        return f"{shown} did not load jaxskill's sitecustomize. Another may come earlier in its PYTHONPATH."

    def finish(self, seconds: float) -> None:
        """The program has ended. Those of its workers that live on may save what they have seen."""
        folders = family.process_folders(str(self._run.path))
        family.ask_to_finish(folders)
        with contextlib.suppress(KeyboardInterrupt):
            family.wait_for(folders, seconds)

    def remark_on_leftovers(self) -> None:
        """A command may have left a job in the background. Python's own helpers end by themselves, a moment later."""

        def left_running() -> list[str]:
            commands = (_entries_if_alive(pid, "cmdline") for pid in descendants())
            return [shlex.join(words)[:MAX_COMMAND_LETTERS] for words in commands if words]

        deadline = time.monotonic() + LEFTOVERS_S
        while (left := left_running()) and time.monotonic() < deadline:
            time.sleep(family.POLL_S)
        if left:
            self._remarks.warn(
                "left-running",
                f"The command ended while {len(left)} of its processes still ran, such as `{left[0]}`. They were ended "
                "too, so the answer does not cover the rest of their work. Add `wait` to the end of a shell script.",
            )

    def conclude(self, program: Mapping[str, Any]) -> list[runs.Run]:
        """Once all have ended, give each process its own report, as `program` is the whole run's."""
        shutil.rmtree(self._folder, ignore_errors=True)
        processes = list(runs.processes_of(self._run).values())
        for run in processes:
            process, runtime = run.state(records.PROCESS), run.state(records.RUNTIME) or records.Runtime()
            assert process is not None
            self._unwatched.pop(process.pid, None)
            for path in process.own_code:
                frames.claim(path)
            for warning in run.records(records.ProbeWarning):
                self._remarks.warn(warning.code, warning.message)
            fault = _text(run.path / "fault.log")
            signal = next((name for text, name in _FATAL_SIGNALS.items() if f"error: {text}" in fault), None)
            held_the_gil = process.ended is None and _text(run.path / "terminated.log")
            was_interrupted = process.ended == "interrupted" or held_the_gil
            own = {
                "python": process.python,
                "jax_version": runtime.jax_version,
                "backend": runtime.backend,
                "exit_code": None,  # only its parent knows
                "signal": signal,
                "stopped": program["stopped"] if was_interrupted else "done" if process.ended == "asked" else None,
                "wall_ms": round((process.before_s + process.wall_s) * 1e3, 1),
                "peak_rss_bytes": process.peak_rss_bytes,
            }
            run.update(program={**program, **own})
        for reason in list(dict.fromkeys(self._unwatched.values()))[:3]:
            self._remarks.warn("child-processes", f"A process ran JAX and was not watched: {reason}")
        return processes

    def remark_on_command(self, processes: Sequence[runs.Run], answering: runs.Run) -> None:
        busy = [run for run in processes if run.program["backend"]]
        if not processes:
            failure = self.none_seen()
            self._remarks.warn(failure.code, f"{failure.message} {failure.hint}")
        elif len(busy) > 1 and answering in processes and self._run.manifest["task"] != "plain":
            process = answering.state(records.PROCESS)
            assert process is not None
            self._remarks.warn(
                "several-processes",
                f"{len(busy)} processes ran JAX. This answer is for `{describe_command(process)}` (PID {process.pid}), "
                f"whose records are in {show_path(answering.path)}.",
            )

    def none_seen(self, **extra: Any) -> BadInput:
        message = "No Python process that imports JAX was seen below this command, so nothing was checked."
        hint = (
            "If it does run JAX, that may be in a container, on another host, in a server that was already running, "
            "or under `python -I`. Run jaxskill there, or use `diagnose --pid`."
        )
        if self._unwatched:
            hint = next(iter(self._unwatched.values()))
        elif name := next((name for name in _ELSEWHERE if name in self._programs), None):
            hint = f"`{name}` runs its program {_ELSEWHERE[name]}. Put jaxskill inside that command."
        return BadInput("no-jax-process", message, hint, **extra)


def describe_command(process: records.Process) -> str:
    return process.name or shlex.join(process.command)[:MAX_COMMAND_LETTERS]


def _entries(pid: int, name: str) -> list[str]:
    return [os.fsdecode(entry) for entry in Path(f"/proc/{pid}/{name}").read_bytes().split(b"\0") if entry]


def _entries_if_alive(pid: int, name: str) -> list[str]:
    try:
        return _entries(pid, name)
    except OSError:
        return []


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""
