"""The hooks on Python itself: the lines that run, the variables of a frame, and reads of a clock.

No clock function is replaced, because libraries that fake the time depend on finding the real ones.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import dis
import functools
import gc
import inspect
import itertools
import operator
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, NamedTuple

from .. import frames
from ..host import now
from . import events
from .events import Budget, Bus
from .patching import Hook, after_fork, assign, on_undo, replace

_gettrace = sys.gettrace

# The interpreter's lock

PROMPT_SWITCH_S, INSTANT_SWITCH_S = 1e-4, 1e-6
_PR_SET_TIMERSLACK = 29


class SwitchInterval:
    """Makes a running thread give up the GIL promptly, while the program still sees its own setting.

    A sampling thread otherwise gets the GIL only where the program lets go of it, and so blames those lines. Python
    starts the interval anew at each such place, so a program that dispatches more often than that needs the instant
    one. With it, a waiting thread spins for as long as native code holds the GIL.
    """

    def __init__(self) -> None:
        self._set, self._own = sys.setswitchinterval, sys.getswitchinterval()
        self._shortened_to: float | None = None
        get = sys.getswitchinterval

        def set_own(interval: float, /) -> None:
            self._set(interval)
            self._own, self._shortened_to = get(), None

        replace(sys, "setswitchinterval", set_own)
        replace(sys, "getswitchinterval", lambda: self._own)
        after_fork(lambda: self.shorten(None), in_child=True)
        on_undo(lambda: self.shorten(None))

    def shorten(self, seconds: float | None) -> None:
        """None puts the program's own setting back."""
        if seconds != self._shortened_to:
            self._shortened_to = seconds
            self._set(min(seconds or self._own, self._own))


def wake_on_time() -> bool:
    """Ask Linux not to add 50 microseconds to this thread's timed waits, such as that for the GIL. True if it won't."""
    return sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, 1) == 0


@contextlib.contextmanager
def reading_other_threads() -> Iterator[None]:
    """Holds the garbage collector off while the frames of another thread are read.

    Before Python 3.12, making a frame object can start a collection. JAX's callback then lets the other thread run on
    and free that frame, which crashes the process, or ask for the frames too, which deadlocks it. A threshold is used
    since programs do switch `gc.disable` around.
    """
    threshold = gc.get_threshold()[0] if sys.version_info < (3, 12) else 0
    if threshold:
        gc.set_threshold(0)
    try:
        yield
    finally:
        if threshold and not gc.get_threshold()[0]:
            gc.set_threshold(threshold)


# The stacks of other threads
#
# A frame that we hold while its function returns keeps that function's variables alive: an array is not freed, and a
# file is not closed. Python switches threads only between bytecodes. So these functions chain iterators that are
# written in C, and one call takes the frames, reads them and lets go of them. A frame's code is taken through the C
# API, because reading `f_code` runs the Python of every audit hook, and `compare` has one.


class Instruction(NamedTuple):
    """Where a frame is."""

    code: CodeType
    line: int | None
    offset: int


_instruction = operator.attrgetter("f_code", "f_lineno", "f_lasti")
_code_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyFrame_GetCode", ctypes.pythonapi))
_INSTRUCTION_READERS: list[Callable[[Any], Any]] = [
    _code_of,
    operator.attrgetter("f_lineno"),
    operator.attrgetter("f_lasti"),
]


def _frames_when_asked() -> Iterator[dict[int, FrameType]]:
    return itertools.starmap(sys._current_frames, [()])


def _frame_when_asked(thread: int) -> Iterator[Any]:
    """One item: the thread's innermost frame, or None."""
    return map(dict.get, _frames_when_asked(), [thread])


def stack_of(thread: int) -> list[Instruction]:
    """A thread's frames, innermost first. It has none when it has ended, or runs no Python code."""
    with_callers = itertools.accumulate(itertools.chain(_frame_when_asked(thread), itertools.repeat("f_back")), getattr)
    stack = itertools.takewhile(bool, with_callers)
    # The copies that `tee` makes hold frames, so no variable may outlast the call with them.
    read = list(zip(*map(map, _INSTRUCTION_READERS, itertools.tee(stack, len(_INSTRUCTION_READERS))), strict=True))
    return list(map(Instruction._make, read))


def own_stack() -> list[Instruction]:
    """Like `stack_of`, for this thread. It needs no `reading_other_threads`."""
    return [Instruction._make(_instruction(frame)) for frame in frames.stack_from(sys._getframe(1))]


def running_code() -> dict[int, CodeType]:
    """The innermost function of each thread."""
    items = itertools.chain.from_iterable(map(dict.items, _frames_when_asked()))
    threads_and_frames: Iterator[Any] = itertools.chain.from_iterable(items)  # which alternate
    return dict(zip(threads_and_frames, map(_code_of, threads_and_frames), strict=True))


def being_called(thread: int, at: Instruction) -> Any:
    """What a thread is in the middle of calling, if it calls it by a plain name. Native code has no frame to show."""
    name = _called_name(at)
    if name is None:
        return None
    if name not in (*at.code.co_varnames, *at.code.co_cellvars, *at.code.co_freevars):
        return next(map(getattr, _frame_when_asked(thread), ["f_globals"], [{}])).get(name)
    frame = next(_frame_when_asked(thread))  # a local variable can be read only by holding the frame
    return variables(frame).get(name) if frame and _instruction(frame) == at else None


def _called_name(at: Instruction) -> str | None:
    done = [one for one in dis.get_instructions(at.code) if one.offset <= at.offset]
    if not done or not done[-1].opname.startswith("CALL"):
        return None
    pushed = 0
    for start in reversed(range(len(done))):  # back to where the expression begins, which as a whole pushes one value
        pushed += dis.stack_effect(done[start].opcode, done[start].arg)
        if pushed == 1:
            load, following = [one for one in done[start:] if one.opname != "PUSH_NULL"][:2]
            is_plain = load.opname.startswith("LOAD_") and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
            return load.argval if is_plain and isinstance(load.argval, str) else None
    return None


# Frames and their variables
#
# Before Python 3.13, reading `f_locals` leaves a snapshot on the frame, which would keep deleted arrays alive. The
# snapshot can be emptied, except while a trace function runs for that frame, since Python then writes it back.

_HAS_SNAPSHOTS = sys.version_info < (3, 13)
_EVERY_EVENT_SNAPSHOTS = sys.version_info < (3, 11)
_OUR_REFERENCES = 3  # to a snapshot: the frame's, a variable's and the call's. Any more are the program's `locals()`.
_stale: set[int] = set()  # the ids of frames that have a snapshot of our making


def variables(frame: FrameType, *, being_traced: bool = False) -> dict[str, Any]:
    """A copy of a frame's variables. `being_traced` marks the frame that a trace function was called for."""
    found = dict(frame.f_locals)
    if being_traced:
        _stale.add(id(frame))
    else:
        _empty_snapshot(frame)
    return found


def _empty_snapshot(frame: FrameType) -> None:
    if frame.f_trace is None:
        _stale.discard(id(frame))
    else:  # Python fills it again before the next trace event
        _stale.add(id(frame))
    code = frame.f_code
    is_debugged = frame.f_trace is not None and not _is_ours(frame.f_trace)
    if _HAS_SNAPSHOTS and code.co_flags & inspect.CO_OPTIMIZED and not is_debugged:
        snapshot = frame.f_locals
        if sys.getrefcount(snapshot) <= _OUR_REFERENCES:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)


def _empty_snapshots_above(frame: FrameType) -> None:
    for caller in frames.stack_from(frame.f_back):
        if id(caller) in _stale:
            _empty_snapshot(caller)


# Events in the user's code alone, from Python 3.12

HAS_MONITORING = sys.version_info >= (3, 12)
_MONITORING_TOOLS = (4, 3)  # the numbers that Python reserves for no kind of tool. A watch inside a run needs both.


class _Monitor:
    """Asks `sys.monitoring` for events in the user's functions, so that JAX's own run at their full speed.

    A listener gets the frame, and then what `sys.monitoring` passes after the code. It may return `disable`, to hear no
    more of that instruction.
    """

    def __init__(self) -> None:
        self._api = api = vars(sys)["monitoring"]
        self.disable = api.DISABLE
        self._tool = min(_MONITORING_TOOLS, key=lambda tool: api.get_tool(tool) is not None)
        self._listeners: dict[str, list[Callable[..., object]]] = {"CALL": [], "LINE": []}
        # By id, since the code objects of two files can be equal.
        self._codes: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        api.use_tool_id(self._tool, "jaxskill")
        for name, listeners in self._listeners.items():
            api.register_callback(self._tool, getattr(api.events, name), functools.partial(self._deliver, listeners))
        api.register_callback(self._tool, api.events.PY_START, self.starting)
        api.set_events(self._tool, api.events.PY_START)
        api.restart_events()  # those that an earlier watch switched off
        self._silence = atexit.register(functools.partial(api.set_events, self._tool, 0))  # before names are emptied
        on_undo(self._close)
        for running in frames.codes_until(sys._getframe(), None):
            self.starting(running, 0)

    def listen(self, name: str, listener: Callable[..., object]) -> None:
        self._listeners[name].append(listener)
        self._ask_for_events(self._codes.copy().values())

    def stop_listening(self, name: str, listener: Callable[..., object]) -> None:
        if listener in self._listeners[name]:
            self._listeners[name].remove(listener)
            self._ask_for_events(self._codes.copy().values())

    def starting(self, code: CodeType, offset: int) -> object:
        if _runs_users_lines(code):
            self._codes[id(code)] = code
            self._ask_for_events([code])
        return self.disable

    def _ask_for_events(self, codes: Iterable[CodeType]) -> None:
        wanted = sum(getattr(self._api.events, name) for name, listeners in self._listeners.items() if listeners)
        for code in codes:
            self._api.set_local_events(self._tool, code, wanted)

    def _deliver(self, listeners: list[Callable[..., object]], code: CodeType, *details: Any) -> object:
        frame, answer = sys._getframe(1), None
        for listener in listeners.copy():
            answer = listener(frame, *details)
        return answer

    def _close(self) -> None:
        self._api.set_events(self._tool, 0)
        for name in ("PY_START", *self._listeners):
            self._api.register_callback(self._tool, getattr(self._api.events, name), None)
        self._api.free_tool_id(self._tool)
        atexit.unregister(self._silence)


@functools.cache
def _monitor() -> _Monitor:
    monitor = _Monitor()
    on_undo(_monitor.cache_clear)
    return monitor


def _runs_users_lines(code: CodeType) -> bool:
    return frames.is_user_file(code.co_filename) or code.co_filename == "<timeit-src>"


# Lines


class LineMonitor:
    """Like `LineTracer`, for the user's lines on this thread, and with no returns. It needs Python 3.12.

    A trace function would slow all of JAX's code down, and make Python prepare each function anew for every trace.
    """

    def __init__(self, on_event: Callable[[FrameType, str], None]) -> None:
        self._on_event, self._thread, self._monitor = on_event, threading.get_ident(), _monitor()

    def start(self) -> bool:
        self._monitor.listen("LINE", self._stepped)
        return True

    def stop(self) -> bool:
        self._monitor.stop_listening("LINE", self._stepped)
        return True

    stop_soon = stop

    def _stepped(self, frame: FrameType, line: int) -> None:
        if threading.get_ident() == self._thread:
            self._on_event(frame, "line")


class LineTracer:
    """Calls `on_event(frame, event)` for the lines and returns of each frame for which `wants(frame)` is true.

    The program's own `sys.gettrace()` does not show it, and a trace function that the program sets is left in place.
    """

    def __init__(self, wants: Callable[[FrameType], bool], on_event: Callable[[FrameType, str], None]) -> None:
        self._wants, self._on_event = wants, on_event
        self._trace_function = self._called  # kept alive, for the reason that `_ClockWindows` gives
        self.is_running = False

    def start(self, *, new_threads: bool = False) -> bool:
        """False when a debugger or a coverage tool already traces this thread."""
        if (current := _gettrace()) is not None and not _is_ours(current):
            return False
        _hide_our_tracers()
        self.is_running = True
        if new_threads:
            threading.settrace(self._trace_function)
        sys.settrace(self._trace_function)
        return True

    def follow_running_frames(self) -> None:
        """For a tracer that has started in the middle of the program."""
        for frame in frames.stack_from(sys._getframe(1)):
            if self.is_running and self._wants(frame):
                frame.f_trace = self._stepped

    def stop(self) -> bool:
        """False when the program has displaced it, so that it has missed some lines."""
        self.is_running = False
        is_ours = _is_ours(_gettrace())
        if is_ours:
            _stop_tracing(sys._getframe())
        return is_ours

    def stop_soon(self) -> None:
        """For `on_event`. The tracer stays until it has emptied the snapshots that it left."""
        self.is_running = False

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.is_running:
            _stop_tracing(frame)
            return None
        if _stale and frame.f_back and id(frame.f_back) in _stale:
            _empty_snapshot(frame.f_back)
        return self._stepped if self._wants(frame) else None

    def _stepped(self, frame: FrameType, event: str, argument: Any) -> Any:
        if _EVERY_EVENT_SNAPSHOTS:
            _stale.add(id(frame))
        elif id(frame) in _stale:
            frame.f_locals  # noqa: B018  # renews the snapshot, which drops what the last line deleted
        if self.is_running:
            self._on_event(frame, event)
        if event == "return":
            _stale.discard(id(frame))
        return self._stepped


def _stop_tracing(frame: FrameType) -> None:
    sys.settrace(None)
    _empty_snapshots_above(frame)
    _stale.clear()


def _is_ours(trace_function: Any) -> bool:
    return isinstance(getattr(trace_function, "__self__", None), LineTracer)


@functools.cache
def _hide_our_tracers() -> None:
    def gettrace() -> Any:
        current = _gettrace()
        return None if _is_ours(current) else current

    replace(sys, "gettrace", gettrace)
    on_undo(_hide_our_tracers.cache_clear)


# Tracing the user's code once more

_COMPUTING_LIBRARY = re.compile(
    r"/(jax|jaxlib|numpy|flax|equinox|optax|chex|jaxtyping|ml_dtypes|haiku|numpyro|blackjax|diffrax|lineax|optimistix"
    r"|jaxopt|distrax|rlax|jraph|einops|collections)/|/(abc|copy|dataclasses|enum|typing)\.py$|^<"
)
_COMPUTING_BUILTIN = re.compile(r"builtins|math|cmath|_functools|_operator|itertools|numpy.*|jax.*")
_WRITERS = ("open", "input", "exec", "tofile", "dump", "save", "savez", "savez_compressed", "savetxt")


class SideEffect(PermissionError):  # which Python ignores when it cannot cache the bytecode of an import
    def __init__(self, name: str) -> None:
        super().__init__(f"it calls `{name}`, which may have a side effect")
        self.name = name


@contextlib.contextmanager
def without_side_effects(on_call: Callable[[FrameType], None] | None = None) -> Iterator[None]:
    """For tracing a function of the user's once the program has ended, when only the world outside could notice.

    `print` does nothing. A call from the user's code to anything but JAX, NumPy and the like raises before it starts.
    `on_call` is given the frame of each Python function that starts, and may raise too.
    """

    def silent_print(*args: Any, **kwargs: Any) -> None:
        pass

    def check(frame: FrameType, event: str, builtin: Any) -> None:
        if on_call and event == "call":
            on_call(frame)
        caller = frame.f_back if event == "call" else frame
        if event not in ("call", "c_call") or not (caller and frames.is_user_file(caller.f_code.co_filename)):
            return
        if event == "call":
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            is_safe = frames.is_user_file(file) or frames.is_plumbing(file) or _COMPUTING_LIBRARY.search(file)
        else:
            name = builtin.__name__
            is_safe = _COMPUTING_BUILTIN.fullmatch(builtin.__module__ or type(builtin.__self__).__module__)
        if name in _WRITERS or not is_safe:
            raise SideEffect(name)

    printing, profiler = builtins.print, sys.getprofile()
    vars(builtins)["print"] = silent_print
    sys.setprofile(check)
    try:
        yield
    finally:
        sys.setprofile(profiler)
        vars(builtins)["print"] = printing


_CHANGING_THE_WORLD = re.compile(r"(shutil|socket|subprocess|tempfile|_thread)\..*|os\.(?!listdir|scandir|walk).*")


@contextlib.contextmanager
def without_writing() -> Iterator[None]:
    """Also keeps the libraries that `without_side_effects` trusts from changing a file, as a saved checkpoint would.

    An audit hook cannot be removed, so this is only for a process whose program has ended.
    """
    guarded = {threading.get_ident()}

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() in guarded:
            is_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_writing or _CHANGING_THE_WORLD.fullmatch(event):
                raise SideEffect(event)

    sys.addaudithook(audit)
    try:
        yield
    finally:
        guarded.clear()


# Clocks

_CLOCKS = frozenset(f"{name}{unit}" for name in ("time", "perf_counter", "monotonic") for unit in ("", "_ns"))
_IMPORTS_A_CLOCK = re.compile(rb"\b(import|from)\b[\w., ]*\b(time|timeit|datetime)\b")

FIRST_WINDOWS = 4  # after so many calls or reads at one line, a window is short and needs the budget
LONG_WINDOW_EVENTS = 4000
SHORT_WINDOW_EVENTS = 200
EVENT_S = 0.4e-6  # about what one event of a profile function costs


def watch_clocks(bus: Bus) -> None:
    """Emit ClockRead when the user's code, or timeit, calls a clock of `time`, or `datetime.now`."""
    if HAS_MONITORING:
        _monitor_clocks(bus)
    else:
        _ClockWindows(bus)


def _is_clock(function: Any) -> bool:
    if type(function) is not BuiltinFunctionType:
        return False
    return function.__name__ == "now" or (function.__self__ is time and function.__name__ in _CLOCKS)


def _monitor_clocks(bus: Bus) -> None:
    """Each call in the user's code is looked at once. Only those of a clock stay switched on."""
    monitor = _monitor()

    def calling(frame: FrameType, offset: int, function: Any, first_argument: Any) -> object:
        if not _is_clock(function):
            return monitor.disable
        if bus.is_listening:
            bus.emit(events.ClockRead(frame, now()))
        return None

    monitor.listen("CALL", calling)
    on_undo(functools.partial(monitor.stop_listening, "CALL", calling))


class _Window(threading.local):
    events_left = 0


class _ClockWindows:
    """Before Python 3.12, only a profile function sees a call of a builtin, and it slows every other call down too.

    So one is set for a short window after each dispatch or read, which is where a timer is started or stopped, and only
    in a program that imports a clock.

    The profile function must stay alive once it has removed itself. Python 3.11 picks it up, then makes a frame object,
    and only then calls it. A garbage collection in between can end the window, and calling a freed method is a crash.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus, self._window = bus, _Window()
        self._profile_function = self._profiled
        self._budget = Budget(share=0.005, allowance_s=0.02)
        self._openings: dict[tuple[int, int], int] = {}
        self._modules_searched = 0
        self._program_has_clock = False
        bus.subscribe("clocks", events.Dispatch, self._dispatched)
        bus.subscribe("clocks", events.HostRead, self._renew)
        assign(Hook, "after_each", self._resume)
        on_undo(self._close)

    def _close(self) -> None:
        if sys.getprofile() is self._profile_function:
            sys.setprofile(None)
        self._window.events_left = 0

    def _dispatched(self, call: events.Dispatch) -> None:
        if self._program_has_clock and call.site.count > FIRST_WINDOWS:  # there is no need to find its line
            self._open_short_window()
        else:
            self._renew(call)

    def _renew(self, event: object) -> None:
        frame = frames.user_frame()
        if frame is None or not (self._program_has_clock or self._search_for_clock(frame)):
            return
        place = id(frame.f_code), frame.f_lineno
        self._openings[place] = self._openings.get(place, 0) + 1
        if self._openings[place] <= FIRST_WINDOWS:
            self._window.events_left = LONG_WINDOW_EVENTS
        else:
            self._open_short_window()

    def _open_short_window(self) -> None:
        if self._budget.allows():
            self._window.events_left = SHORT_WINDOW_EVENTS
        else:
            self._window.events_left = 0
            self._note_gap()

    def _search_for_clock(self, frame: FrameType) -> bool:
        files = [frame.f_code.co_filename]
        if len(sys.modules) != self._modules_searched:
            self._modules_searched = len(sys.modules)
            namespaces = (vars(module) for module in list(sys.modules.values()) if type(module) is type(sys))
            files += filter(frames.is_user_file, (str(names.get("__file__") or "") for names in namespaces))
        self._program_has_clock = any(map(_imports_a_clock, files))
        return self._program_has_clock

    def _note_gap(self) -> None:
        reason = "Before Python 3.12, a clock is seen only when it is read soon after a JAX call, and not after each."
        self._bus.gap("clocks", reason, sampled=True)

    def _resume(self) -> None:
        if _stale:
            _empty_snapshots_above(sys._getframe())
            if _gettrace() is None:  # the rest belong to frames that have ended
                _stale.clear()
        if self._window.events_left > 0 and self._bus.is_listening and not self._bus.thread.tracing:
            if _snapshots_would_pass_for_leaks():
                self._bus.gap("clocks", "Reads of a clock were not seen while the program checked for leaked tracers.")
            elif sys.getprofile() is None:
                sys.setprofile(self._profile_function)
            else:
                self._bus.gap("clocks", "The program runs a Python profiler, so its reads of a clock were not seen.")

    def _profiled(self, frame: FrameType, event: str, function: Any) -> None:
        window, code = self._window, frame.f_code
        window.events_left -= 1
        self._budget.spend(EVENT_S)
        if _EVERY_EVENT_SNAPSHOTS and frames.is_user_file(code.co_filename):
            _stale.add(id(frame))
        if (event == "call" and code.co_filename.startswith(frames.PROBE)) or (
            event == "return" and _snapshots_would_pass_for_leaks()
        ):  # the hook resumes us when it is done
            sys.setprofile(None)
        elif event == "c_call" and (function is sys.getprofile or function is sys.setprofile):
            window.events_left = 0
            sys.setprofile(None)
        elif event == "c_call" and _is_clock(function) and _runs_users_lines(code):
            self._bus.emit(events.ClockRead(frame, now()))
        elif window.events_left <= 0:
            sys.setprofile(None)
            self._note_gap()


def _snapshots_would_pass_for_leaks() -> bool:
    """JAX deletes its variables before it looks for leaked tracers, and a snapshot of its frame would keep them."""
    return _EVERY_EVENT_SNAPSHOTS and sys.modules["jax"].config.jax_check_tracer_leaks


@functools.cache
def _imports_a_clock(file: str) -> bool:
    with contextlib.suppress(OSError):
        return _IMPORTS_A_CLOCK.search(Path(file).read_bytes()) is not None
    return False
