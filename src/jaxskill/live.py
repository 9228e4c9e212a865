"""Sample a process that is already running, through py-spy, and store what it saw as a run.

py-spy only reads the process's memory. With `--nonblocking`, it never stops it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxskill import cache, runs
from jaxskill.answer import Remarks, progress
from jaxskill.errors import BadInput, Failure, Missing
from jaxskill.probe import diagnosis_records, family, frames
from jaxskill.probe.diagnosis_records import Doing, HostState, Live, Sampled
from jaxskill.probe.frames import Frame
from jaxskill.probe.watchers.sampler import Seen, classify
from jaxskill.rules.account import package
from jaxskill.rules.evidence import Sources
from jaxskill.rules.stuck import MPI_CALL, PEER_FILES

SECONDS, MAX_SECONDS = 3, 600
SAMPLES_PER_S = 100
SPY_PATIENCE_S = 30
LOOKS_AT_VARIABLES = 5  # after the sample. In a single look, a loop's counter may happen to be back where it was.
# While JAX waits for the device, it wakes this often to look for Ctrl-C. Any other rhythm is calls that end.
JAX_WAKES_EVERY_S = 0.2
WAKE_POLL_S, WAKE_JITTER_S = 0.005, 0.03
_MAIN_FUNCTIONS = ("<module>", "_run_module_as_main")
_READS = re.compile(r"_value|__array__|__buffer__|block_until_ready|try_to_block|device_get|effects_barrier")
_LOADERS = {
    *("torch", "tensorflow", "tensorflow_datasets", "grain", "datasets", "webdataset", "PIL", "cv2", "h5py", "zarr"),
    *("pandas", "pyarrow", "fsspec", "gzip", "zipfile", "tarfile", "csv", "pickle", "queue"),
}
_LOADING = re.compile(r"__getitem__|__next__|__iter__|.*(load|read|fetch|batch|augment|preprocess|dataset).*")
_WAITS_FOR_DEVICE = re.compile(r"block_until_ready|device_get")

Position = tuple[str, int, str]


class _Sample(NamedTuple):
    doing: Doing
    state: HostState
    seen: Seen
    waiter: Frame | None


def sample(pid: int, seconds: float | None, out: str | None, remarks: Remarks) -> runs.Run:
    if seconds and seconds > MAX_SECONDS:
        raise BadInput("usage", f"--pid samples for at most {MAX_SECONDS} s.", "Lower --timeout.")
    spy = _Spy(pid, remarks)
    variables_before, command = spy.variables(), _command_of(pid)
    run = runs.create("diagnose", out, remarks)
    progress(f"sampling process {pid}")
    threads, sampled_s, wakes = spy.record(math.ceil(seconds or SECONDS), run.path / "speedscope.json")
    main = next((stacks for stacks in threads if stacks[0][-1][2] in _MAIN_FUNCTIONS), threads[0])
    _claim_package(command, main[0])
    sources = Sources(run)
    samples = _follow_work(main, [stacks for stacks in threads if stacks is not main], sources)
    try:
        has_moved = any(spy.variables() != variables_before for _ in range(LOOKS_AT_VARIABLES))
    except Failure:
        has_moved = True
        remarks.warn("partial-run", f"Process {pid} ended while it was being sampled.")
    is_still = not has_moved and len({tuple(stack) for stack in main}) == 1 and len({one.seen for one in samples}) == 1
    doing = Counter(one.doing for one in samples).most_common(1)[0][0]
    seen = Counter(one.seen for one in samples if one.doing == doing).most_common(1)[0][0]
    children = _below_with_jax(pid)
    waits_for_children = bool(children) and doing == "waiting"
    live = Live(
        pid=pid,
        command=command,
        samples=len(samples),
        doing=doing,
        stack=list(seen.stack),
        innermost=seen.innermost,
        children=children,
        is_in_one_call=is_still and not waits_for_children and not _shows_calls_ending(wakes, seen, sources),
        has_jax=_has_loaded_jax(pid),
    )
    _store(run, diagnosis_records.LIVE.name, live)
    _store(run, diagnosis_records.TIME.name, diagnosis_records.Time(sampled_s, 0.0, _add_up(samples, sampled_s)))
    run.update(task="diagnose", argv=[f"--pid={pid}"])
    return run


def _store(run: runs.Run, name: str, record: Any) -> None:
    (run.path / f"{name}.state.json").write_text(json.dumps(dataclasses.asdict(record)))


class _Spy:
    def __init__(self, pid: int, remarks: Remarks) -> None:
        self._pid = pid
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            raise _gone(pid) from None
        except PermissionError:  # py-spy may still have the right to read it
            pass
        beside = os.path.dirname(cache.python_with("py-spy", remarks))
        folders = [os.path.join(site, "bin") for site in filter(None, [cache.site_of("py-spy")])]
        program = shutil.which("py-spy", path=os.pathsep.join([*folders, beside, *os.get_exec_path()]))
        if program is None:
            raise Missing("missing-package", "--pid needs py-spy.", f"Run: {sys.executable} -m pip install py-spy")
        self._program = program

    def _start(self, *arguments: str) -> subprocess.Popen[str]:
        command = [self._program, *arguments, "--nonblocking", "--full-filenames", f"--pid={self._pid}"]
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, errors="replace", env={**os.environ, "RUST_BACKTRACE": "0"}, **pipes)

    def variables(self) -> object:
        """The main thread's frames, with the addresses of their variables. Their values are not kept."""
        complaint = ""
        for _ in range(5):  # reading a stack that is changing can fail
            dump = self._start("dump", "--json", "--locals")
            try:
                text, complaint = dump.communicate(timeout=SPY_PATIENCE_S)
            except subprocess.TimeoutExpired:
                dump.kill()
                raise self._refusal("It did not answer.") from None
            if dump.returncode == 0:
                stacks = [thread["frames"] for thread in json.loads(text) if thread["frames"]]
                mains = [stack for stack in stacks if stack[-1]["name"] in _MAIN_FUNCTIONS]
                return [[local["addr"] for local in frame["locals"] or ()] for stack in mains for frame in stack]
        raise self._refusal(complaint)

    def record(self, seconds: int, file: Path) -> tuple[list[list[list[Position]]], float, list[float] | None]:
        """Each thread's stacks, the time that they cover, and the moments at which the main thread woke."""
        options = ["--idle", "--format=speedscope", f"--rate={SAMPLES_PER_S}", f"--duration={seconds}"]
        recorder, started = self._start("record", *options, f"--output={file}"), time.monotonic()
        wakes: list[float] = []
        count = first_count = _count_wakes(self._pid)
        with contextlib.suppress(KeyboardInterrupt):
            while recorder.poll() is None and time.monotonic() < started + seconds + SPY_PATIENCE_S:
                time.sleep(WAKE_POLL_S)
                before, count = count, _count_wakes(self._pid) or count
                wakes += [time.monotonic()] * min((count or 0) - (before or 0), 2)
        sampled_s = min(seconds, time.monotonic() - started)
        recorder.send_signal(signal.SIGINT)  # if it still runs, it then writes what it has
        _, complaint = recorder.communicate()
        profile = json.loads(file.read_bytes() or b"{}") if file.is_file() else {}
        positions = [
            (frame["file"], frame["line"], frame["name"].rpartition(".")[2])
            for frame in profile.get("shared", {}).get("frames", [])
        ]
        threads = [
            [[positions[index] for index in reversed(stack)] for stack in thread["samples"] if stack]
            for thread in profile.get("profiles", [])
        ]
        if not any(threads):
            raise self._refusal(complaint or "It saw no Python code running.")
        return list(filter(None, threads)), sampled_s, None if first_count is None else wakes

    def _refusal(self, complaint: str) -> Failure:
        pid, said = self._pid, " ".join(complaint.split())[:300]
        if re.search("permission|not permitted|requires root", said, re.IGNORECASE):
            hint = (
                "Run this command with sudo. On Linux, a process of your own can also be read once "
                "kernel.yama.ptrace_scope is 0, and a container needs --cap-add SYS_PTRACE. "
                "Or start the job under jaxskill: diagnose -- COMMAND"
            )
            return Missing("no-permission", f"The system does not let you read the memory of process {pid}.", hint)
        command = _command_of(pid)
        if "process is running" in said or (os.path.isdir("/proc/self") and not command):
            return _gone(pid)
        below = _below_with_jax(pid)
        hint = "Give the ID of the Python process, which `pgrep -af python` lists. A new Python needs a new py-spy."
        if below:
            hint = f"Below it, these processes have JAX: {', '.join(map(str, below[:8]))}. Try: --pid {below[0]}"
        message = f"Process {pid} (`{shlex.join(command)[:100]}`) is no Python that py-spy can read. {said}"
        return BadInput("not-python", message, hint)


def _gone(pid: int) -> Failure:
    hint = "List those that run with `pgrep -af python`. In a container, use the ID that it has inside."
    return BadInput("no-such-process", f"There is no running process {pid}.", hint)


def _proc(pid: int, name: str) -> bytes | None:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return None


def _below_with_jax(pid: int) -> list[int]:
    everyone = sorted(int(entry.name) for entry in Path("/proc").glob("[0-9]*"))
    return [other for other in everyone if pid in family.lineage(other)[1:] and _has_loaded_jax(other)]


def _command_of(pid: int) -> list[str]:
    return [os.fsdecode(word) for word in (_proc(pid, "cmdline") or b"").split(b"\0") if word]


def _has_loaded_jax(pid: int) -> bool | None:
    maps = _proc(pid, "maps")
    return b"/jaxlib/" in maps if maps else None


def _count_wakes(pid: int) -> int | None:
    found = re.search(rb"\nvoluntary_ctxt_switches:\s*(\d+)", _proc(pid, "status") or b"")
    return int(found[1]) if found else None


def _shows_calls_ending(wakes: list[float] | None, seen: Seen, sources: Sources) -> bool:
    """A loop that spends nearly all its time in one native call has the same stack in every sample."""
    is_plain_wait = seen.is_waiting or "sleep(" in sources.line(seen.innermost)
    if seen.state != "python" or is_plain_wait or not wakes:
        return False
    gaps = [later - earlier for earlier, later in itertools.pairwise(wakes)]
    return not gaps or any(abs(gap - JAX_WAKES_EVERY_S) > WAKE_JITTER_S for gap in gaps)


def _claim_package(command: Sequence[str], stack: Sequence[Position]) -> None:
    """The package of `python -m` is the user's, wherever it is installed."""
    module = command[command.index("-m") + 1] if "-m" in command[1:-1] else None
    file = next((file for file, _, function in reversed(stack) if function == "<module>"), None)
    if module and file and module.partition(".")[0] not in frames.RUNNERS:
        frames.claim(file)


def _follow_work(main: list[list[Position]], others: list[list[list[Position]]], sources: Sources) -> list[_Sample]:
    """While the main thread waits for another, its time goes to the user's line in the threads that work."""
    looks = (classify(stack, [0] * len(stack)) for stacks in others for stack in stacks)
    working = itertools.cycle([seen for seen in looks if seen.stack and not seen.is_waiting])
    samples = []
    for stack in main:
        seen = classify(stack, [0] * len(stack))
        doing, state = _judge(seen, sources)
        if seen.is_waiting and (other := next(working, None)):
            theirs, state = _judge(other, sources)
            waiter = next(iter(seen.stack), None)
            samples.append(_Sample(doing if doing == "loading-data" else theirs, state, other, waiter))
        else:
            samples.append(_Sample(doing, state, seen, None))
    return samples


def _judge(seen: Seen, sources: Sources) -> tuple[Doing, HostState]:
    """Native code has no frames, so where the user's line calls it directly, the line's text is the evidence."""
    callee, inner = seen.callee, seen.innermost
    line = sources.line(inner) if seen.stack[:1] == (inner,) else ""
    if (callee and callee.file.endswith(PEER_FILES) and seen.state != "compile") or MPI_CALL.search(line):
        return "waiting-for-peer", "python"
    by_state: dict[HostState, Doing] = {"import": "importing", "trace": "tracing", "compile": "compiling"}
    if seen.state in by_state:
        return by_state[seen.state], seen.state
    is_reading = frames.is_jax_file(inner.file) and _READS.fullmatch(inner.function)
    if seen.state == "call" or is_reading or _WAITS_FOR_DEVICE.search(line) or _calls_jitted(line, inner, sources):
        return "waiting-for-device", "wait"
    is_library_loading = callee and (package(callee) in _LOADERS or callee.function.startswith("load"))
    if is_library_loading or any(_LOADING.fullmatch(frame.function) for frame in seen.stack[:2]):
        return "loading-data", seen.state
    return "waiting" if seen.is_waiting or "sleep(" in line else "running-python", seen.state


def _calls_jitted(line: str, at: Frame, sources: Sources) -> bool:
    """Whether the line calls a name that its file jits, with a decorator or an assignment."""
    names = "|".join(re.findall(r"(\w+)\(", line))
    jitted = rf"@.*(jit|pmap)\b.*\n(\s*@.*\n)*\s*def ({names})\(|\b({names}) *= *[\w.]*(jit|pmap)\("
    return bool(names) and re.search(jitted, sources.text(at.file)) is not None


def _add_up(samples: Sequence[_Sample], seconds: float) -> list[Sampled]:
    counts = Counter((one.state, one.seen.stack, one.seen.callee, one.waiter) for one in samples)
    return [
        Sampled(state, list(stack), callee, None, None, waiter, seconds * count / len(samples))
        for (state, stack, callee, waiter), count in counts.most_common()
    ]
