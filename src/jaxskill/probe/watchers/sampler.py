"""Sample the main thread's stack from another thread, and describe all threads when the program is stopped.

It starts before the program does, and so it imports nothing of JAX.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import functools
import gc
import itertools
import os
import re
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, CoroutineType
from typing import Any, NamedTuple, Protocol

from .. import diagnosis_records, frames
from ..diagnosis_records import HostState, Sampled, ThreadSeen
from ..frames import Frame
from ..hooks import internals, interpreter, patching, runtime
from ..hooks.events import Budget, Recorder
from ..hooks.interpreter import Instruction
from ..host import now, sleep

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.006, 0.025
SAMPLES_PER_RUN = 250  # the pause grows with the run, so that each stretch of it gets about this many
# A host that only waits for the device shows nothing new, and on a CPU each sample takes time from the device.
RECENT_SAMPLES, MOSTLY_BLOCKED, BLOCKED_PAUSE_S = 30, 0.9, 0.05
MAX_LOG = 4000
MAX_ROWS = 1000
IDLE_SHARE = 0.05  # of a pause, below which the thread's CPU time shows that it was blocked
SHARED_GIL_S = 1.0  # after another thread was seen at work, the program's own switch interval holds this long
RAPID_DISPATCH_S = 5e-4  # with dispatches this close together, the GIL must be asked for at once
SECOND_LOOK_S = 0.4
END_S = 5
LONG_CALL_SAMPLES = 3
MAX_THREADS, MAX_NUMBERS = 20, 300
_GOLDEN = 0.618  # spreads the pauses, so that they do not keep time with a step

_COMPILING = {
    "lower_sharding_computation", "lower_parallel_callable", "compile_or_get_cached", "from_hlo", "_resolve_and_lower",
}  # fmt: skip
_TRACING = {"trace_to_jaxpr_dynamic", "trace_to_jaxpr"}
_WAITING = {
    "threading.py": ("wait", "join", "_wait_for_tstate_lock", "_shutdown", "acquire"),
    "selectors.py": ("select",),
    "connection.py": ("_recv", "accept"),
    "subprocess.py": ("_try_wait", "_wait", "communicate"),
    "popen_fork.py": ("poll",),
    "synchronize.py": ("__enter__", "wait"),
    "socket.py": ("readinto", "accept"),
    "thread.py": ("_worker",),
    "pool.py": ("worker", "_handle_tasks"),
}
_WRAPPERS = ("/traceback_util.py", "/jax/_src/profiler.py", "/contextlib.py", "/functools.py")
# Python hands over the GIL where a function starts, so time seen in these was mostly spent before or beneath them.
_OUR_WRAPPERS = ("exec_module", "hook", "_called", "wants_frame", "_profiled", "starting", "_deliver")
_TYPE_CHECKER, _JITTING_LIBRARY = re.compile(r"/(jaxtyping|typeguard)/|^<@beartype"), re.compile(r"/(flax|equinox)/")
_cpu_time = functools.partial(time.clock_gettime)


class Seen(NamedTuple):
    """What one stack shows."""

    state: HostState
    stack: tuple[Frame, ...]
    callee: Frame | None
    innermost: Frame
    point: tuple[object, ...]  # equal for stacks that are at the same call, in the user's code and innermost
    is_own: bool  # the probe was at work
    is_waiting: bool


class Key(NamedTuple):
    state: HostState
    stack: tuple[Frame, ...]
    callee: Frame | None
    about: Any = None  # what `JaxActivity` says that it was calling, waiting for or building
    waiter: Frame | None = None


class JaxActivity(Protocol):
    """What the hooks know, and a stack does not show."""

    progress_at: float

    def has_ended(self) -> bool: ...
    def dispatches(self) -> int: ...
    def is_device_busy(self) -> bool: ...
    def explain(self, thread: int, seen: Seen, *, is_idle: bool) -> tuple[HostState, Any] | None: ...
    def meet_call(self, seen: Seen, called: Any) -> None: ...
    def charge(self, about: Any, seconds: float) -> None: ...
    def numbers_of(self, about: Any) -> tuple[int | None, int | None]: ...
    def is_steady(self) -> Callable[[float, Key], bool]: ...
    def add_to(self, record: diagnosis_records.Time) -> None: ...
    def interrupted(self, about: Any) -> None: ...


@functools.lru_cache(maxsize=1 << 14)
def _role(file: str, function: str) -> str | None:
    if file.startswith(frames.PROBE):
        if file.endswith(("/target.py", "/session.py")) and function in ("run", "<lambda>", "_run_kernel"):
            return "start"
        is_between = file == patching.UNSEEN_FILE or function in _OUR_WRAPPERS
        return "wrapper" if is_between else "own"
    if file.startswith("<frozen importlib"):
        return "import"
    if frames.is_jax_file(file):
        if function in _COMPILING:
            return "compile"
        if function in _TRACING:
            return "trace"
        if function == "__call__" and file.endswith("/pxla.py"):
            return "call"
        if function in ("_wrapped_callback", "_callback") and file.endswith(("/callback.py", "/debugging.py")):
            return "callback"
    return "wrapper" if file.endswith(_WRAPPERS) or file == "<frozen runpy>" else None


def _is_waiting(file: str, function: str) -> bool:
    return function in _WAITING.get(os.path.basename(file), ()) and not frames.is_user_file(file)


def look(stack: Sequence[Instruction]) -> Seen:
    """A main thread has no frame once its script has ended, when something other than the probe started that."""
    if not stack:
        return classify([("<python>", 0, "exit")], [0])
    positions = [(code.co_filename, line or 0, code.co_name) for code, line, _ in stack]
    return classify(positions, [one.offset for one in stack])


def classify(positions: Sequence[tuple[str, int, str]], offsets: Sequence[int]) -> Seen:
    """`positions` has the file, line and function of each frame, innermost first. `offsets` has their instructions."""
    roles = [_role(file, function) for file, _, function in positions]
    end = roles.index("start") if "start" in roles else len(roles)
    users = [index for index in range(end) if frames.is_user_file(positions[index][0])]
    above = users[0] if users else end
    inner_roles, outer_roles = set(roles[:above]), set(roles[above:end])
    state: HostState = "python"
    if "import" in inner_roles:
        state = "import"
    elif "compile" in inner_roles:
        state = "compile"
    elif "callback" in inner_roles | outer_roles:
        state = "callback"
    elif "call" in inner_roles:
        state = "call"
    elif "trace" in inner_roles | outer_roles:
        state = "trace"
    called = [positions[index] for index in reversed(range(above)) if roles[index] not in ("wrapper", "import", "own")]
    if called and state != "import" and _TYPE_CHECKER.search(called[0][0]):  # it may wrap a library's own jit
        called = [one for one in called if _JITTING_LIBRARY.search(one[0])] or called
    callee = next((Frame(file, 0, function) for file, _, function in called), None)
    stack = tuple(Frame(file, line or 0, name) for file, line, name in (positions[index] for index in users))
    file, line, function = next((one for one in positions if not one[0].startswith(frames.PROBE)), positions[0])
    return Seen(
        state=state,
        stack=stack[: frames.MAX_STACK],
        callee=callee,
        innermost=Frame(file, line or 0, function),
        point=(file, line, stack[:1], offsets[above] if users else 0),
        is_own="own" in inner_roles,
        is_waiting=_is_waiting(file, function),
    )


class Sampler:
    """Bills each pause to what the main thread is doing at its end. While that thread waits, to the one that works."""

    NAME = "time"

    def __init__(self, recorder: Recorder) -> None:
        self.jax: JaxActivity | None = None
        self.on_tick: Callable[[], float] | None = None  # returns how soon it must be called again
        self._recorder, self._main = recorder, recorder.main_thread
        self._ours = {self._main}
        self._clock = time.pthread_getcpuclockid(self._main) if hasattr(time, "pthread_getcpuclockid") else None
        self._switch = interpreter.SwitchInterval()
        self._spinning = Budget(share=0.02, allowance_s=0.03)  # which is costly where no core is free
        self._log: list[tuple[float, Key, float, bool]] = []  # the time, what was seen, its weight, the device's state
        self._keys: dict[Key, Key] = {}  # so that equal samples share one object
        self._least_weight_s = self._unlogged_s = self._own_s = self._checks_s = self._shared_at = 0.0
        self._stall_s = self._longest_stall_s = self._rapid_s = self._slipped_s = 0.0
        self._wakes_on_time: bool | None = None  # until JAX has been imported
        self._sampled_at = now()
        self._were_blocked: deque[bool] = deque(maxlen=RECENT_SAMPLES)
        self._turns = itertools.count()
        self._looking = threading.Lock()
        patching.after_import("jax", self._guard_leak_checks)
        self._points: list[object] = []  # where the other threads were at the last sample
        self._point: object = None  # where the main thread was, and for how many samples
        self._stayed = self._forks = self._dispatches = 0
        self._is_running = True
        recorder.keep(diagnosis_records.TIME, self._snapshot)
        patching.after_fork(self._forked, in_child=False)
        if recorder.owns_process:
            atexit.register(recorder.save)  # the program may still wait for its threads after its last line
            self._dump_stack_when_terminated()
        self._has_ended = threading.Event()
        patching.on_undo(functools.partial(self._end, os.getpid()))
        _thread.start_new_thread(self._run, ())

    def _end(self, pid: int) -> None:
        self._is_running = False
        if os.getpid() == pid:  # a forked child has no such thread
            self._has_ended.wait(END_S)

    def _forked(self) -> None:
        self._forks += internals.backend_started()

    def _dump_stack_when_terminated(self) -> None:
        """Native code that never gives up the GIL stops every thread of ours. This needs no GIL."""
        with contextlib.suppress(OSError):
            self._stack_log = Path(self._recorder.folder, "terminated.log").open("w")  # noqa: SIM115
            faulthandler.register(signal.SIGTERM, self._stack_log, all_threads=False, chain=True)
            patching.after_fork(functools.partial(faulthandler.unregister, signal.SIGTERM), in_child=True)

    def _main_cpu_s(self) -> float | None:
        return None if self._clock is None else _cpu_time(self._clock)

    def _run(self) -> None:
        cpu_s, soon_s, before = self._main_cpu_s(), LONGEST_PAUSE_S, self._sampled_at
        try:
            while self._is_running:
                if self.jax and self._wakes_on_time is None:
                    self._wakes_on_time = interpreter.wake_on_time()
                pause_s = min(soon_s, self._pause_s() * (0.5 + next(self._turns) * _GOLDEN % 1))
                self._sleep(pause_s, is_rapid=self._is_dispatching_rapidly(self._sampled_at - before))
                before, self._sampled_at, cpu_before_s, cpu_s = self._sampled_at, now(), cpu_s, self._main_cpu_s()
                with self._looking, interpreter.reading_other_threads():
                    self._sample(self._sampled_at - before, _is_idle(cpu_before_s, cpu_s, self._sampled_at - before))
                soon_s = self.on_tick() if self.on_tick else LONGEST_PAUSE_S
        except Exception as error:
            self._recorder.hook_failed(self.NAME, error)
        finally:
            self._switch.shorten(None)
            self._has_ended.set()

    def _is_dispatching_rapidly(self, last_pause_s: float) -> bool:
        before, self._dispatches = self._dispatches, self.jax.dispatches() if self.jax else 0
        return (self._dispatches - before) * RAPID_DISPATCH_S > last_pause_s

    def _sleep(self, seconds: float, *, is_rapid: bool) -> None:
        """Threads of the program that share the GIL would be slowed by a short interval, so they keep their own."""
        is_alone = self._sampled_at - self._shared_at > SHARED_GIL_S
        usual = interpreter.PROMPT_SWITCH_S if is_alone else None
        is_instant = is_rapid and is_alone and self._wakes_on_time and self._spinning.allows()
        if is_rapid:
            self._rapid_s += seconds
            self._slipped_s += 0.0 if is_instant else seconds
        if is_instant:
            self._switch.shorten(interpreter.INSTANT_SWITCH_S)
            with self._spinning.spending():
                sleep(seconds)
            self._switch.shorten(usual)
        else:
            self._switch.shorten(usual)
            sleep(seconds)

    def _pause_s(self) -> float:
        if sum(self._were_blocked) >= MOSTLY_BLOCKED * RECENT_SAMPLES:
            return BLOCKED_PAUSE_S
        if self._log and self._log[-1][1].state == "import":  # whose stacks are deep, and so slow to read
            return LONGEST_PAUSE_S
        elapsed_s = self._sampled_at - self._recorder.started
        return min(max(elapsed_s / SAMPLES_PER_RUN, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)

    def _guard_leak_checks(self) -> None:
        with contextlib.suppress(AttributeError):
            runtime.before_leak_check(
                self._let_go_of_frames, lambda error: self._recorder.hook_failed(self.NAME, error)
            )

    def _let_go_of_frames(self) -> None:
        """A frame that a sample is reading keeps its tracers alive, which JAX would take for a leak."""
        with self._looking:
            pass

    def _other_threads(self) -> dict[int, Seen]:
        """The program's other threads that are at work."""
        working = {}
        for thread, code in interpreter.running_code().items():
            if thread not in self._ours and not _is_waiting(code.co_filename, code.co_name):
                stack = interpreter.stack_of(thread)
                if _is_our_thread(stack):
                    self._ours.add(thread)
                elif stack:
                    working[thread] = look(stack)
        return working

    def _sample(self, seconds: float, is_idle: bool | None) -> None:
        stack = interpreter.stack_of(self._main)
        thread, seen = self._main, look(stack)
        self._note_point(seen, stack)
        key = self._key(thread, seen, is_idle=bool(is_idle))
        is_checking = self.jax and self.jax.has_ended() and any(_is_ours(one.code) for one in stack)
        if is_checking and not (key and key.state == "wait"):  # the checks first wait for what the program left running
            self._checks_s += seconds
            return
        others = self._other_threads()
        points: list[object] = [other.point for other in others.values() if other.state != "callback"]
        if points and self._points and points != self._points:  # a thread that stays in one call needs no GIL
            self._shared_at = self._sampled_at
        self._points = points
        if key and key.state in ("call", "wait"):
            others = {one: other for one, other in others.items() if other.state == "callback"}
        elif seen.is_waiting:
            others = {one: other for one, other in others.items() if other.stack}
        else:
            others = {}
        if others:
            thread, other = list(others.items())[next(self._turns) % len(others)]
            if (instead := self._key(thread, other, is_idle=False)) and key:
                about = key.about if instead.state == "callback" else instead.about
                key = instead._replace(waiter=next(iter(seen.stack), None), about=about)
        self._note_stall()
        if self.jax:
            self.jax.charge(key.about if key and key.state in ("call", "wait", "callback") else None, seconds)
        if key is None:
            self._own_s += seconds
        else:
            self._were_blocked.append(key.state in ("call", "wait"))
            self._append(key, seconds)

    def _note_point(self, seen: Seen, stack: list[Instruction]) -> None:
        """A CPU may compute inside a call on JAX's fast path, of which no hook tells until it returns."""
        self._point, self._stayed = seen.point, self._stayed + 1 if seen.point == self._point else 0
        if self.jax and self._stayed == LONG_CALL_SAMPLES and stack and frames.is_user_file(stack[0].code.co_filename):
            self.jax.meet_call(seen, interpreter.being_called(self._main, stack[0]))

    def _key(self, thread: int, seen: Seen, *, is_idle: bool) -> Key | None:
        """None for the probe's own work."""
        explained = self.jax.explain(thread, seen, is_idle=is_idle) if self.jax else None
        if explained is None and seen.is_own:
            return None
        state, about = explained or (seen.state, None)
        return Key(state, seen.stack, seen.callee, about)

    def _note_stall(self) -> None:
        stall_s = self._sampled_at - (self.jax.progress_at if self.jax else self._recorder.started)
        if stall_s < self._stall_s and self._log and self._log[-1][1].state in ("call", "wait", "python", "callback"):
            self._longest_stall_s = max(self._longest_stall_s, self._stall_s)
        self._stall_s = stall_s

    def _append(self, key: Key, seconds: float) -> None:
        self._unlogged_s += seconds
        if self._unlogged_s < self._least_weight_s:
            return
        is_busy = bool(self.jax and self.jax.is_device_busy())
        self._log.append((self._sampled_at, self._keys.setdefault(key, key), self._unlogged_s, is_busy))
        self._unlogged_s = 0.0
        if len(self._log) >= MAX_LOG:  # each pair becomes one sample, so that memory stays flat
            pairs = zip(self._log[::2], self._log[1::2], strict=True)
            self._log = [(at, kept, first[2] + weight, busy) for first, (at, kept, weight, busy) in pairs]
            self._keys = {entry[1]: entry[1] for entry in self._log}
            self._least_weight_s = 2 * (self._sampled_at - self._recorder.started) / MAX_LOG

    def _snapshot(self) -> diagnosis_records.Time:
        rows: dict[object, Sampled] = {}
        is_steady = self.jax.is_steady() if self.jax else None
        for at, key, seconds, is_busy in list(self._log):
            numbers = self.jax.numbers_of(key.about) if self.jax else (None, None)
            identity = key.state, key.stack, key.callee, numbers, key.waiter
            if identity not in rows:
                rows[identity] = Sampled(key.state, list(key.stack), key.callee, *numbers, key.waiter)
            row = rows[identity]
            row.seconds += seconds
            row.steady_s += seconds if is_steady and is_steady(at, key) else 0.0
            row.busy_s += seconds if is_busy else 0.0
        largest = sorted(rows.values(), key=lambda row: -row.seconds)[:MAX_ROWS]
        record = diagnosis_records.Time(self._sampled_at - self._recorder.started, self._own_s, largest)
        record.checks_s, record.rapid_s, record.slipped_s = self._checks_s, self._rapid_s, self._slipped_s
        if self.jax:
            if self._is_running and self.jax.has_ended():  # the checks may end before the next sample is due
                unsampled_s = now() - self._sampled_at
                record.checks_s += unsampled_s
                record.sampled_s += unsampled_s
            self.jax.add_to(record)
        return record

    def describe_stop(self) -> None:
        """On a timeout or Ctrl-C. This runs on another thread, and waits for nothing that the program does."""
        if not self._recorder.is_interrupted:
            return
        cpu_before_s, first_numbers = self._main_cpu_s(), self._numbers()
        sleep(SECOND_LOOK_S)
        self._is_running = False
        is_idle = _is_idle(cpu_before_s, self._main_cpu_s(), SECOND_LOOK_S)
        with self._looking, interpreter.reading_other_threads():
            stacks = {thread: interpreter.stack_of(thread) for thread in interpreter.running_code()}
            main = look(stacks.get(self._main, []))
            others = {thread: look(stack) for thread, stack in stacks.items() if stack and not _is_our_thread(stack)}
            if not main.stack and "asyncio" in sys.modules:
                main = main._replace(stack=_awaiting_lines())
        key = self._key(self._main, main, is_idle=bool(is_idle)) or Key(main.state, main.stack, main.callee)
        if self.jax:
            self.jax.interrupted(key.about)
        work, build = self.jax.numbers_of(key.about) if self.jax else (None, None)
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        others = {self._main: main._replace(state=key.state)} | {t: one for t, one in others.items() if t != self._main}
        threads = [
            ThreadSeen(
                names.get(thread, "native"), one.state, list(one.stack), one.callee, one.innermost, one.is_waiting
            )
            for thread, one in others.items()
        ]
        later_numbers = self._numbers()
        numbers = [
            {name: [first_numbers.get(frame, {}).get(name, ""), text] for name, text in values.items()}
            for frame, values in later_numbers.items()
        ]
        self._recorder.record(
            diagnosis_records.Stopped(
                threads=threads[:MAX_THREADS],
                at_s=self._sampled_at - self._recorder.started,
                stalled_s=self._stall_s,
                longest_stall_s=self._longest_stall_s,
                is_idle=is_idle,
                forks=self._forks,
                work=work,
                build=build,
                numbers=numbers,
            )
        )

    def _numbers(self) -> dict[int, dict[str, str]]:
        """The numbers among the variables of each of the user's frames, innermost first."""
        found: dict[int, dict[str, str]] = {}
        with self._looking, interpreter.reading_other_threads():
            live = list(frames.stack_from(sys._current_frames().get(self._main)))
        for frame in live:
            if frames.is_user_file(frame.f_code.co_filename) and len(found) < frames.MAX_STACK:
                used = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
                texts = ((name, _number_text(value)) for name, value in (used | interpreter.variables(frame)).items())
                found[id(frame)] = dict(itertools.islice(((name, text) for name, text in texts if text), MAX_NUMBERS))
        return found


def _awaiting_lines() -> tuple[Frame, ...]:
    """Where the user's coroutines are suspended, the youngest first. A notebook's cell may be one."""
    suspended = (one.cr_frame for one in gc.get_objects() if type(one) is CoroutineType and one.cr_await is not None)
    return tuple(frames.only_user(map(frames.position, reversed(list(filter(None, suspended))))))


def _is_idle(cpu_before_s: float | None, cpu_s: float | None, seconds: float) -> bool | None:
    return None if cpu_before_s is None or cpu_s is None else cpu_s - cpu_before_s < IDLE_SHARE * seconds


def _is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(frames.PROBE)


def _is_our_thread(stack: list[Instruction]) -> bool:
    return any(_is_ours(code) and code.co_name != "<module>" for code, _, _ in stack[-1:])


def _number_text(value: object) -> str | None:
    """None for anything but a number, and for one that the device has not finished."""
    if type(value) in (bool, int, float):
        return repr(value) if type(value) is not int or value.bit_length() < 64 else None
    numpy, array_class = sys.modules.get("numpy"), internals.loaded("array", "ArrayImpl")
    if numpy and issubclass(type(value), (numpy.number, numpy.bool_)):
        return str(value)
    if numpy and type(value) is array_class:
        array: Any = value
        if array.shape == () and not array.is_deleted() and array.is_ready() and array.is_fully_addressable:
            with sys.modules["jax"].transfer_guard("allow"):
                return str(numpy.asarray(internals.alias(array)))
    return None
