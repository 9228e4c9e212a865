"""What every task gets: the target, its options, a watch over it, and ways to record evidence that survive a kill."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import dataclasses
import faulthandler
import fcntl
import gc
import json
import os
import re
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from . import family, frames, policy, records, target
from .hooks import events, internals, patching, runtime
from .hooks.arrays import ArrayHooks, wait_for_live_arrays
from .hooks.autodiff import AutodiffHooks
from .hooks.events import Bus, Recorder
from .hooks.interpreter import watch_clocks
from .hooks.jit import JitHooks
from .host import now, sleep
from .records import Event, State
from .target import Refusal

T = TypeVar("T")
Finish = Callable[[BaseException | None], None]  # ends a task, given what crashed the program
StartWatcher = Callable[[Bus], object]  # subscribes a new watcher to the bus

SNAPSHOT_EVERY_S = 1.0
COSTLY_SNAPSHOT_GROWTH = 1.5  # how much longer the run must have become
MAX_MESSAGE_LETTERS = 8000
KILL_AFTER_S = 2
WORKERS_FINISH_S = 30
_TRACEBACK_LINE = re.compile(r'File "(.*)", line (\d+), in (.*)')


def _to_json(value: Any) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) else repr(value)


_encode = json.JSONEncoder(default=_to_json).encode


class Session:
    """The records of one run. By itself, it watches a block of a program that stays in charge of its process."""

    owns_process = False
    is_alone = True  # false for one of the processes that a command or a program has started

    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, "run.json"), encoding="utf-8") as file:
            self.manifest: dict[str, Any] = json.load(file)
        self.folder, self.started = folder, now()
        self.target: dict[str, Any] = self.manifest["target"]
        self.options: dict[str, Any] = self.manifest["options"]
        self.globals: dict[str, Any] = {}  # of the script or module, once it runs
        self.exit_status: Any = 0
        self.main_thread = threading.get_ident()
        self._channel = (-1, -1)  # the descriptors of the requests and the replies
        self._pid = self.first_pid = os.getpid()
        self._exit_now = os._exit
        self.is_interrupted = False  # by the timeout or by Ctrl-C
        self._snapshots: dict[State[Any], Callable[[], Any]] = {}
        self._costly_saved_s = 0.0
        self._written: dict[str, str] = {}
        self._saving = threading.RLock()
        self._on_stop: list[Callable[[], None]] = []
        self._runtime = records.Runtime()
        self._failed_hooks: set[str] = set()
        self.keep(records.RUNTIME, self._describe_runtime)

    @property
    def forked(self) -> bool:
        """True in a forked child of the program, which records nothing here."""
        return os.getpid() != self._pid

    def elapsed_s(self) -> float:
        return now() - self.started

    def record(self, event: Event) -> None:
        """Append one event to records.jsonl. Use `keep` for anything that happens on every step."""
        if not self.forked:
            line = _encode({"kind": event.KIND, **vars(event)}) + "\n"
            with contextlib.suppress(OSError), Path(self.folder, "records.jsonl").open("ab", 0) as file:
                file.write(line.encode())

    def warn(self, code: str, message: str) -> None:
        """Add a warning to the command's reply."""
        self.record(records.ProbeWarning(code, message))

    def keep(self, state: State[T], snapshot: Callable[[], T | None]) -> None:
        """Save `snapshot()` as NAME.state.json every second, from another thread, and at the end."""
        self._snapshots[state] = snapshot

    def on_stop(self, callback: Callable[[], None]) -> None:
        """Call this on a timeout or an interrupt (from another thread), or when the program calls os._exit.

        Callbacks run in the order in which they were added.
        """
        self._on_stop.append(callback)

    def hook_failed(self, name: str, error: BaseException) -> None:
        if name not in self._failed_hooks:
            self._failed_hooks.add(name)
            details = "".join(traceback.format_exception(error))
            self.record(records.HookFailed(name, f"{type(error).__name__}: {error}"[:300], details))

    def reporter(self, name: str) -> Callable[[Exception], None]:
        """What a hook calls with an error of its own."""
        return lambda error: self.hook_failed(name, error)

    @contextlib.contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Record an error of our own as `hook-failed`, and let the program go on."""
        try:
            yield
        except Exception as error:
            self.hook_failed(name, error)

    def run_target(self) -> BaseException | None:
        """Run the script or module as Python would, or call the function once. Returns what crashed it."""
        return self.run(lambda: target.run(self.target, self.globals_are))

    def globals_are(self, namespace: dict[str, Any]) -> None:
        self.globals = namespace

    def run(self, user_code: Callable[[], object]) -> BaseException | None:
        """Call code that runs the user's. What it raises is the program's failure, not the probe's."""
        crash = None
        try:
            user_code()
        except Refusal:
            raise
        except SystemExit as request:
            self.exit_status = request.code
        except BaseException as error:
            crash, self.exit_status = error, 1
            if not self._runtime.stopped_early:
                self._report_crash(error)
        return crash

    def record_crash(self, error: BaseException) -> None:
        stack = [*_stack_in_worker(error), *frames.traceback_stack(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            stack.insert(0, frames.Frame(error.filename, error.lineno, "<module>"))
        message = "".join(traceback.format_exception_only(error)).partition(f"{type(error).__name__}: ")[2]
        self.record(records.Crash(type(error).__name__, message.strip()[:MAX_MESSAGE_LETTERS], stack))

    def _report_crash(self, error: BaseException) -> None:
        self.record_crash(error)
        shown = error.__traceback__
        while shown is not None and shown.tb_frame.f_code.co_filename.startswith(frames.PROBE):
            shown = shown.tb_next
        with contextlib.suppress(Exception):
            sys.excepthook(type(error), error.with_traceback(shown), shown)

    def serve(self, answer: Callable[[Any], Mapping[str, Any]]) -> None:
        """Answer the CLI's `Running.ask` until it stops asking."""
        incoming, outgoing = self._channel
        with open(incoming, "rb", closefd=False) as requests, open(outgoing, "wb", closefd=False) as replies:
            for line in requests:
                replies.write(_encode(answer(json.loads(line))).encode() + b"\n")
                replies.flush()

    def stop_program(self, farewell: Callable[[], None] | None = None) -> NoReturn:
        """End the program here, because the task has what it needs.

        The program runs on during `farewell`. If that makes it fail, the failure is not the program's.
        """
        self._runtime.stopped_early = True
        self.save()
        try:
            if farewell:
                farewell()
        finally:
            self._leave()

    def _leave(self) -> NoReturn:
        self._exit_now(0)

    def abort(self, error: Exception) -> NoReturn:
        """End the program here, without its clean-up, because the task has refused or failed."""
        self.record_failure(error)
        self.stop_program()

    def record_failure(self, error: Exception) -> None:
        if isinstance(error, Refusal):
            self.record(records.Refused(**vars(error)))
        else:
            self.record(records.ProbeError("".join(traceback.format_exception(error))))
            self.exit_status = 1

    def save(self) -> None:
        """Write out the snapshots and the program's buffered output."""
        if self.forked:
            return
        self._write_snapshots()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    def _write_snapshots(self, *, costly: bool = True) -> None:
        with self._saving:
            for state, snapshot in self._snapshots.copy().items():
                if state.is_costly and not costly:
                    continue
                name = state.name
                path = os.path.join(self.folder, f"{name}.state.json")
                # RuntimeError: the program changed a dict while we read it. The next round will do.
                with self.guard(name), contextlib.suppress(OSError, RuntimeError):
                    if (text := _encode(snapshot())) != self._written.get(name):
                        Path(f"{path}.new").write_bytes(text.encode())
                        os.replace(f"{path}.new", path)
                        self._written[name] = text

    def _describe_runtime(self) -> records.Runtime:
        """What was once known stays known, although the program may shut its job or backends down."""
        vars(self._runtime).update({name: value for name, value in vars(internals.runtime()).items() if value})
        return self._runtime


def _stack_in_worker(error: BaseException) -> frames.Stack:
    """A pool raises a worker's exception again in the parent, with the worker's traceback as text."""
    is_remote = type(error.__cause__).__name__.endswith("RemoteTraceback")
    lines = _TRACEBACK_LINE.findall(str(error.__cause__)) if is_remote else []
    return frames.only_user(frames.Frame(file, int(line), name) for file, line, name in reversed(lines))


class ProcessSession(Session):
    """The records of a whole process, which a thread saves as it goes."""

    owns_process = True

    def start(self) -> None:
        with contextlib.suppress(OSError):
            self._fault_log = open(os.path.join(self.folder, "fault.log"), "w")  # noqa: SIM115
            faulthandler.enable(self._fault_log, all_threads=False)
        patching.after_import("jax", self._note_joining_a_job)
        runtime.before_immediate_exit(self._exiting_now, self.reporter("stop"))
        _thread.start_new_thread(self._watch, ())  # not a `threading` thread, so the program does not see it

    def _watch(self) -> None:
        raise NotImplementedError

    def _exiting_now(self) -> None:
        self._wrap_up()

    def follow_forks(self, relatives: family.Family) -> None:
        """A forked child joins the run when it first needs JAX. Most never do, such as a data loader's workers."""

        def join() -> None:
            if self.forked and not internals.backend_started():  # JAX cannot work in a fork that was made after that
                relatives.join()

        def wait_for_use() -> None:
            for hook in (runtime.before_tracing, runtime.before_backend_start, runtime.before_joining_job):
                with self.guard("job"):
                    hook(join, self.reporter("job"))

        def wait_for_import() -> None:
            if "jax" not in sys.modules:
                relatives.wait_for_jax()

        patching.after_import("jax", wait_for_use)
        patching.after_fork(wait_for_import, in_child=True)

    def _note_joining_a_job(self) -> None:
        """Save the rank at once, so that a process that dies early is still known as part of its job."""
        with contextlib.suppress(AttributeError):
            runtime.after_joining_job(self._write_snapshots, self.reporter("job"))

    def enforce_policy(self) -> None:
        guard = policy.Guard(self.manifest["policy"], self.manifest["argv"] or [], self.warn)

        def guard_options() -> None:
            with self.guard("policy"):
                for name, value in guard.options_to_set().items():
                    sys.modules["jax"].config.update(name, value)
                runtime.filter_config_updates(guard.settle_option)

        if guard.is_needed:
            with self.guard("policy"):
                runtime.filter_environment(guard.settle_variable, guard.sets_variable, guard.hides_variable)
            patching.after_import("jax", guard_options)

    def _wrap_up(self) -> None:
        if not self.forked:
            self._write_snapshots()
            while self._on_stop:
                with self.guard("stop"):
                    self._on_stop.pop(0)()
            self.save()

    def _save_what_is_due(self) -> None:
        elapsed_s = self.elapsed_s()
        is_due = elapsed_s > COSTLY_SNAPSHOT_GROWTH * self._costly_saved_s
        if is_due:
            self._costly_saved_s = elapsed_s
        self._write_snapshots(costly=is_due)


class LaunchedSession(ProcessSession):
    """The process that the CLI started."""

    def __init__(self, folder: str, lifeline: int, channel: int) -> None:
        super().__init__(folder)
        self._lifeline, self._channel = lifeline, (channel, channel)
        for descriptor in (lifeline, channel):
            os.set_inheritable(descriptor, False)
        atexit.register(self._die_when_told)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a kill must not lose printed lines

    def _die_when_told(self) -> None:
        """Python is about to stop our thread, and native code, such as MPI's clean-up, may then wait for ever.

        From now on, the CLI's word or its death raises SIGIO, which ends the process.
        """
        with contextlib.suppress(OSError):
            if not (self.forked or self.is_interrupted):
                fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, os.getpid())
                fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def _watch(self) -> None:
        """Save snapshots until the CLI says stop, or dies."""
        poller = select.poll()
        poller.register(self._lifeline, select.POLLIN)
        while True:
            events = poller.poll(SNAPSHOT_EVERY_S * 1000)
            if events and events[0][1] & select.POLLNVAL:  # the program closed our descriptor
                poller.unregister(self._lifeline)
            elif events:
                break
            self._save_what_is_due()
        self.is_interrupted = True
        workers = family.process_folders(self.folder)
        family.ask_to_finish(workers, family.INTERRUPTED)
        self._wrap_up()
        family.wait_for(workers, WORKERS_FINISH_S)
        os.killpg(0, signal.SIGTERM)
        sleep(KILL_AFTER_S)
        os.killpg(0, signal.SIGKILL)


class Watch:
    """Starts the watchers as soon as the program has imported JAX, and then installs the hooks that feed them.

    With `eager_ops` false, eager operations emit no Dispatch, which disturbs a timed run less.
    """

    def __init__(self, recorder: Recorder, watchers: Mapping[str, StartWatcher], *, eager_ops: bool = True) -> None:
        self.bus = Bus(recorder)
        self._watchers = watchers
        self._jit, self._arrays = JitHooks(self.bus, eager_ops=eager_ops), ArrayHooks(self.bus)
        self._started = False
        patching.after_fork(self._close, in_child=True)  # a forked child needs a watch of its own
        patching.on_undo(self._close)
        patching.after_import("jax", self._start)

    def _start(self) -> None:
        bus = self.bus
        with self._sparing_old_objects():
            for name, start in self._watchers.items():
                try:
                    start(bus)
                except Exception as error:
                    bus.switch_off(name, error)
        self._attempt(runtime.hide_probe_frames)
        self._attempt(self._jit.install)
        self._attempt(self._arrays.install)
        self._attempt(AutodiffHooks(bus).install)
        if bus.wants(events.ClockRead):
            try:
                watch_clocks(bus)
            except Exception as error:
                bus.source_failed([events.ClockRead], error)
        if bus.recorder.owns_process:
            atexit.register(self._wait_for_the_cpu)  # which then runs before JAX's own clean-up
            patching.after_fork(lambda: atexit.unregister(self._wait_for_the_cpu), in_child=True)
        self._started = True

    def _wait_for_the_cpu(self) -> None:
        """Plain Python waits for queued work when it frees the CPU backend, but a watched process may never free it.

        Without this wait, the process may free the code of a matrix product that is still running, and crash.
        """
        running = internals.runtime()
        if running.backend == "cpu" and not (running.job or self.bus.recorder.is_interrupted):
            wait_for_live_arrays()

    def _close(self) -> None:
        self.bus.closed = True

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            for name in self._watchers:
                self.bus.recorder.hook_failed(name, error)

    def stop(self) -> None:
        """Stop listening, and let the watchers finish. The program may still be running, or be stuck."""
        if self._started and not self.bus.closed:
            self._close()
            self.bus.recorder.save()
            with self._sparing_old_objects():
                self.bus.emit(events.Finished())

    def finish(self, crash: BaseException | None = None) -> None:
        """After the program has ended: stop, and check that no hook was silent only because JAX went around it."""
        if crash is not None and self._started:
            self.bus.emit(events.Crashed(crash))
        self.stop()
        if self._started and crash is None and internals.backend_started():
            self._attempt(self._jit.verify)
            self._attempt(self._arrays.verify)

    @contextlib.contextmanager
    def _sparing_old_objects(self) -> Iterator[None]:
        """Our imports and last checks make many objects, which would bring on a search of all others for garbage."""
        with contextlib.ExitStack() as restore:
            if self.bus.recorder.owns_process:
                gc.freeze()
                restore.callback(gc.unfreeze)
            yield


def load_task(name: str) -> Any:
    """A module of `tasks`. Its `main(session)` runs the target.

    One that can watch a process which it did not start also has `follow(session)`, which returns a `Finish`.
    """
    return import_module(f".tasks.{name}", __package__)


def main(folder: str, bytecode: str, lifeline: int, channel: int) -> NoReturn:
    session = LaunchedSession(folder, lifeline, channel)
    try:
        session.start()
        if startup := session.manifest.get("startup"):
            relatives = family.Family(folder, startup, bytecode)
            relatives.follow_children()
            session.follow_forks(relatives)
        if session.target and session.target["kind"] == "command":
            import_module(".joining", __package__).supervise(session)
        session.enforce_policy()
        if (task := session.manifest["task"]) == "plain":
            session.run_target()
        else:
            load_task(task).main(session)
    except Exception as error:
        session.record_failure(error)
    session.save()
    sys.exit(session.exit_status)
