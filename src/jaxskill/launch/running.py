"""The one place that runs user code: a probe task, under the user's interpreter, writing to a run folder."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from jaxskill import cache, errors, runs
from jaxskill.answer import Location, Remarks, location, progress, show_path
from jaxskill.launch.process import LOG_HEAD_BYTES, LOG_TAIL_BYTES, Process, Workers
from jaxskill.launch.settings import Interpreter, Launch, choose_interpreter, explain_flag_death
from jaxskill.launch.target import Notebook, Target, parse_mesh
from jaxskill.probe import host, records
from jaxskill.probe.frames import Stack
from jaxskill.probe.records import record

if TYPE_CHECKING:
    from jaxskill.launch.isolation import Isolation

_BOOT = Path(__file__).parent.parent / "probe" / "boot.py"
TICK_S = 0.5
_REFUSALS = {kind.exit_code: kind for kind in (errors.BadInput, errors.Missing, errors.ProgramFailed)}

Stopped = Literal["timeout", "interrupt", "done"]


class Program(TypedDict):
    python: str
    jax_version: str | None
    backend: str | None
    exit_code: int | None  # null when jaxskill stopped it; negative for a signal
    signal: str | None
    stopped: Stopped | None  # "done": jaxskill had what it needed
    wall_ms: float | None
    peak_rss_bytes: int | None
    stdout_log: str
    stderr_log: str
    stdout_tail: str
    stderr_tail: str


@record
class Outcome:
    """Under a command, `run` belongs to the one process that answers, unless the task merges them all."""

    run: runs.Run
    program: Program
    remarks: Remarks
    run_folder: str
    processes: Sequence[runs.Run] = ()  # that joined the run

    @property
    def succeeded(self) -> bool:
        return self.program["exit_code"] == 0 or self.program["stopped"] == "done"

    def failure(self) -> errors.ProgramFailed:
        """Why the program did not succeed, as the error to raise."""
        program = self.program
        extra = {"run_folder": self.run_folder, "program": program}
        if program["stopped"] == "timeout":
            hint = "Raise --timeout, or give the program less work. What it recorded is in the run folder."
            return errors.ProgramFailed("timeout", "The program was stopped at the timeout.", hint, **extra)
        if program["stopped"] == "interrupt":
            hint = "What it recorded is in the run folder."
            return errors.ProgramFailed("interrupted", "The program was interrupted.", hint, **extra)
        cause, check_flags = explain_flag_death(program["stderr_log"], program["python"])
        if cause:
            self.remarks.add(check_flags)
            return errors.ProgramFailed("program-failed", cause, "Run the `next` command, then fix the flag.", **extra)
        if crash := next(filter(None, (run.last(records.Crash) for run in (self.run, *self.processes))), None):
            where = frame_location(crash.stack)
            at = f" at {where['file']}:{where['line']}" if where else ""
            message = f"The program raised {crash.type}{at}: {crash.message[:600]}"
        elif program["signal"]:
            message = f"The program was ended by {program['signal']}."
        else:
            message = f"The program exited with code {program['exit_code']}."
        if (again := self.run.manifest.get("argv")) and self.run.manifest["command"] != "diagnose":
            self.remarks.suggest("explain the failure", "diagnose", *again)
        return errors.ProgramFailed("program-failed", message, f"Read {program['stderr_log']}.", **extra)

    def require_success(self) -> None:
        if not self.succeeded:
            raise self.failure()

    def warn_if_failed(self) -> None:
        """For a command that can answer from a partial run."""
        if not self.succeeded:
            self.remarks.warn("partial-run", f"{self.failure().message} The answer covers what ran before that.")


def frame_location(stack: Stack | None) -> Location | None:
    """The innermost frame of a stack that the probe recorded."""
    return location(*stack[0]) if stack else None


class Running:
    """A probe task in progress. Leaving the `with` block ends it and its children.

    `task` names a module of jaxskill.probe.tasks, whose `main(session)` finds `options` in `session.options`.
    `grace_s` is the time that it gets to save its evidence when it is stopped.
    With `isolation`, the program writes to its own copy of the files.
    `spec` replaces `target.spec()`, for a target with a file that only that copy has.
    With `merges`, a script's workers are followed as a command's are, and the caller reads them all. Otherwise one of a
    command's processes answers: the busiest of those for which `has_answer` is true.
    """

    def __init__(
        self,
        run: runs.Run,
        task: str,
        target: Target | None,
        launch: Launch,
        options: Mapping[str, Any] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        python: Interpreter | None = None,
        isolation: Isolation | None = None,
        spec: Mapping[str, Any] | None = None,
        grace_s: float = 3,
        merges: bool = False,
        has_answer: Callable[[runs.Run], object] = lambda run: True,
    ) -> None:
        self.run, self._grace_s, self._label = run, grace_s, target.name if target else task
        self._python = python or interpreter_for(target, launch)
        self._remarks, self._isolation = launch.remarks, isolation
        self._stopped: Stopped | None = None
        policy = launch.policy
        if target and not policy.host_devices and (devices := math.prod(parse_mesh(target.inputs.mesh).values())) > 1:
            policy = dataclasses.replace(policy, host_devices=devices)  # no effect on an accelerator's devices
        environment = {**os.environ, **(env or {})}
        environment.update(policy.variables(environment))
        spec = (spec or target.spec()) if target else None
        self._is_command = target is not None and target.kind == "command"
        self._merges, self._has_answer = merges, has_answer
        self._workers = Workers(run, launch.remarks) if merges or self._is_command else None
        if self._workers and target and self._is_command:
            self._workers.prepare_command(target.args, environment, self._python.executable if launch.python else None)
        notebook = Notebook(target.path, launch.remarks) if target and target.path and target.is_notebook else None
        if notebook and spec:
            spec = {**spec, **notebook.spec(run.path, self._python.version)}
        run.update(
            task=task,
            target=spec,
            launcher=host.launcher_place() if merges else None,
            startup=self._workers and self._workers.startup,
            options=options or {},
            policy=dataclasses.asdict(policy),
            argv=[*launch.argv(), *target.argv()] if target else None,
        )
        lifeline, self._lifeline = os.pipe()
        self._channel, far_end = socket.socketpair()
        self._replies = self._channel.makefile("rb")
        descriptors = [lifeline, far_end.detach()]
        first = sys.executable if self._is_command else self._python.executable
        command = [first, str(_BOOT), str(run.path), cache.folder("bytecode"), *map(str, descriptors)]

        def start(words: Sequence[str], variables: Mapping[str, str], more: Sequence[int], cwd: str | None) -> Process:
            return Process(words, variables, run.path, pass_fds=[*descriptors, *more], cwd=cwd)

        try:
            if isolation:
                self._process = isolation.start(command, environment, start)
            else:
                self._process = start(command, environment, [], None)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._deadline = self._process.started + (launch.timeout or math.inf)
        self._outcome: Outcome | None = None
        if notebook:
            threading.Thread(target=notebook.play, args=(run.path, self._process.ended), daemon=True).start()

    def __enter__(self) -> Running:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outcome is None:
            self._close()

    def _close(self) -> None:
        self._process.close()
        if self._isolation:
            self._isolation.finish(self._process.stderr.tail(4000))

    def ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Send a request to a task that calls `session.serve`, and wait for its reply."""
        try:
            remaining = self._deadline - time.monotonic()
            self._channel.settimeout(max(remaining, 0.001) if remaining < 1e9 else None)
            self._channel.sendall(json.dumps(request).encode() + b"\n")
            if (line := self._replies.readline()).endswith(b"\n"):
                return json.loads(line)
        except OSError:  # it timed out or died, and wait() tells which
            pass
        raise self.wait().failure()

    def wait(self) -> Outcome:
        """Wait until the task ends, the timeout passes, or the user interrupts."""
        if self._outcome is None:
            self._replies.close()
            self._channel.close()
            try:
                self._stopped = self._wait_for_end()
                if self._stopped:
                    with contextlib.suppress(OSError, KeyboardInterrupt):
                        os.write(self._lifeline, b"stop")
                        self._process.ended.wait(self._grace_s)
                elif self._workers:
                    self._workers.finish(self._grace_s)
                    if self._is_command and not (self.run.state(records.RUNTIME) or records.Runtime()).stopped_early:
                        self._workers.remark_on_leftovers()
            finally:
                self._close()
                os.close(self._lifeline)
            self._outcome = self._conclude()
            self._raise_probe_errors(self._outcome)
        return self._outcome

    def _conclude(self) -> Outcome:
        program, answering = self._report(), self.run
        self.run.update(program=program)  # This fails on a full disk, on which the evidence is not whole either.
        processes = self._workers.conclude(program) if self._workers else []
        if self._is_command and processes:
            chosen = max(processes, key=self._claim_to_answer)
            program.update({name: chosen.program[name] for name in ("python", "jax_version", "backend")})  # type: ignore[typeddict-item]
            program["peak_rss_bytes"] = max(run.program["peak_rss_bytes"] for run in processes)
            answering = self.run if self._merges else chosen
        self.run.update(program=program, pid=self._process.pid)
        return Outcome(answering, program, self._remarks, show_path(self.run.path), processes)

    def _claim_to_answer(self, run: runs.Run) -> tuple[bool, bool, bool, float]:
        runtime, process = run.state(records.RUNTIME) or records.Runtime(), run.state(records.PROCESS)
        has_answer = bool(self._has_answer(run)) and not run.last(records.Refused)
        return runtime.stopped_early, has_answer, runtime.backend is not None, process.cpu_s if process else 0.0

    def _wait_for_end(self) -> Stopped | None:
        try:
            while not self._process.ended.wait(max(0, min(TICK_S, self._deadline - time.monotonic()))):
                if self._workers:
                    self._workers.look_for_unwatched()
                if time.monotonic() >= self._deadline:
                    return "timeout"
                progress(f"running {self._label}: {time.monotonic() - self._process.started:.0f} s")
        except KeyboardInterrupt:
            return "interrupt"
        return None

    def _report(self) -> Program:
        process, runtime = self._process, self.run.state(records.RUNTIME) or records.Runtime()
        stopped: Stopped | None = self._stopped or ("done" if runtime.stopped_early else None)
        killed = not stopped and process.status < 0
        for log in (process.stdout, process.stderr):
            if log.size > LOG_HEAD_BYTES + LOG_TAIL_BYTES:
                self._remarks.warn(
                    "log-cut", f"The program wrote {log.size} bytes; {log.path.name} keeps the start and the end."
                )
        for warning in self.run.records(records.ProbeWarning):
            self._remarks.warn(warning.code, warning.message)
        return Program(
            python=self._python.executable,
            jax_version=runtime.jax_version,
            backend=runtime.backend,
            exit_code=None if stopped else process.status,
            signal=_signal_name(-process.status) if killed else None,
            stopped=stopped,
            wall_ms=round(process.wall_s * 1e3, 1),
            peak_rss_bytes=process.peak_rss_bytes,
            stdout_log=show_path(process.stdout.path),
            stderr_log=show_path(process.stderr.path),
            stdout_tail=process.stdout.tail(),
            stderr_tail=process.stderr.tail(),
        )

    def _raise_probe_errors(self, outcome: Outcome) -> None:
        if self._workers and self._is_command:
            if not (outcome.processes or self._merges or self.run.manifest["task"] == "plain") and outcome.succeeded:
                raise self._workers.none_seen(run_folder=outcome.run_folder, program=outcome.program)
            self._workers.remark_on_command(outcome.processes, outcome.run)
        if refusal := outcome.run.last(records.Refused):
            hint = errors.suggest_name(refusal.wrong, refusal.choices) if refusal.choices else refusal.hint
            raise _REFUSALS[refusal.exit_code](refusal.code, refusal.message, hint)
        if error := next(filter(None, (run.last(records.ProbeError) for run in (self.run, *outcome.processes))), None):
            raise RuntimeError(f"the probe failed:\n{error.traceback}")


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def interpreter_for(target: Target | None, launch: Launch) -> Interpreter:
    """A command finds its own. The one that is chosen for it only checks options and reads files."""
    if target and target.kind == "command":
        return choose_interpreter(launch.python, Remarks(), need_jax=False)
    return choose_interpreter(launch.python, launch.remarks, target.path if target else None)


def start_task(
    command: str, task: str, target: Target | None, launch: Launch, options: Mapping[str, Any] | None = None, **how: Any
) -> Running:
    """Start one probe task in a new run folder. `how` goes to `Running`."""
    how["python"] = how.get("python") or interpreter_for(target, launch)
    running = Running(runs.claim(command, launch.out, launch.remarks), task, target, launch, options, **how)
    runs.prune_beside(running.run)  # while the program starts
    return running


def run_task(
    command: str, task: str, target: Target | None, launch: Launch, options: Mapping[str, Any] | None = None, **how: Any
) -> Outcome:
    with start_task(command, task, target, launch, options, **how) as running:
        return running.wait()


DEFAULT_TIMEOUT_S = 40


@contextlib.contextmanager
def asking(command: str, python: Interpreter, launch: Launch, **options: object) -> Iterator[Running]:
    """A running probe/tasks/machine.py. Without `--out`, its run folder lasts only as long as the block."""
    import tempfile

    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 28),  # XLA's usage text is read from the heap after it is freed
        "MALLOC_MMAP_THRESHOLD_": str(1 << 24),
    }
    launch = dataclasses.replace(launch, timeout=launch.timeout or DEFAULT_TIMEOUT_S)
    with tempfile.TemporaryDirectory(prefix="jaxskill-") as scratch:
        run = runs.create(command, launch.out or scratch, launch.remarks)
        with Running(run, "machine", None, launch, options, env=environment, python=python, grace_s=1) as running:
            yield running


@record
class Observed:
    """What the probe saw of an install. A part that it did not reach is None, or is empty."""

    installed: records.Installed
    imported: records.Imported | None = None
    config: records.Config | None = None
    named: records.NamedInSource | None = None
    started: records.BackendStarted | None = None
    gpu_ready: records.GpuReady | None = None
    platforms: records.Platforms | None = None
    loaded: records.LoadedLibraries | None = None
    raised: records.StageRaised | None = None
    complaints: tuple[str, ...] = ()
    libraries: tuple[records.LibraryImported, ...] = ()
    failed_stage: Literal["start", "import", "backend"] | None = None
    failure: str | None = None  # completes "import jax ...": raised this, was ended by that, did not finish

    @property
    def options(self) -> dict[str, records.ConfigOption]:
        return self.config.options if self.config else {}

    def option(self, name: str, default: Any = None) -> Any:
        return self.options[name]["value"] if name in self.options else default

    def backend_error(self, platform: str) -> str | None:
        """Why JAX passed over this platform in silence."""
        return self.platforms.errors.get(platform) if self.platforms else None


def observe(command: str, python: Interpreter, launch: Launch, **options: object) -> Observed:
    """Put a question to an install that may raise, abort or hang."""
    with asking(command, python, launch, **options) as running:
        outcome = running.wait()
        if outcome.program["stopped"] == "interrupt":
            raise KeyboardInterrupt
        seen, stage = _observed(outcome.run), outcome.run.last(records.Stage)
        if seen.raised:
            return dataclasses.replace(seen, failed_stage=seen.raised.stage, failure=f"raised {seen.raised.error}")
        if stage and stage.name is None:
            return seen
        return dataclasses.replace(seen, failed_stage=stage.name if stage else "start", failure=_death(outcome, launch))


def _observed(run: runs.Run) -> Observed:
    return Observed(
        installed=run.last(records.Installed) or records.Installed({}, None, []),
        imported=run.last(records.Imported),
        config=run.last(records.Config),
        named=run.last(records.NamedInSource),
        started=run.last(records.BackendStarted),
        gpu_ready=run.last(records.GpuReady),
        platforms=run.last(records.Platforms),
        loaded=run.last(records.LoadedLibraries),
        raised=run.last(records.StageRaised),
        libraries=tuple(run.records(records.LibraryImported)),
        complaints=tuple(dict.fromkeys(complaint.text for complaint in run.records(records.Complaint))),
    )


def _death(outcome: Outcome, launch: Launch) -> str:
    program = outcome.program
    if program["stopped"]:
        stuck = outcome.run.last(records.Stuck)
        where = f"; it was at {stuck.at}" if stuck else ""
        return f"hung, or needs more than the timeout of {launch.timeout or DEFAULT_TIMEOUT_S:g} s{where}"
    how = f"died of {program['signal']}" if program["signal"] else f"ended the process with exit {program['exit_code']}"
    with open(program["stderr_log"], errors="replace") as log:
        lines = log.read(1 << 20).splitlines()
    fatal = [line for line in lines if re.match(r"F\d{4} |ERROR: |[\d :.-]+ F ", line)]
    last_words = " ".join(fatal or lines[-3:]).strip()
    return f"{how}: {last_words}" if last_words else how
