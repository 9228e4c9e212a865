"""The hooks on values that cross between the host and a device, and the way to hold an array's value unnoticed."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

from .. import frames
from ..host import now
from ..records import NumpyReads
from . import events, internals
from .events import Bus
from .patching import Hook, Steps

_TO_NUMPY = "conversion to NumPy"
_READING_METHODS = {
    "__float__": "float()",
    "__int__": "int()",
    "__index__": "use as an index",
    "__complex__": "complex()",
    "__bool__": "a truth test",
    "item": ".item()",
    "tolist": ".tolist()",
    "__array__": _TO_NUMPY,
    "__buffer__": _TO_NUMPY,
    "__str__": "printing",
    "__repr__": "printing",
    "__format__": "formatting",
    "block_until_ready": None,  # a wait, not a read
}
_HELD = "_held_by_jaxskill"


def hold(array: Any) -> Any:
    """Another array on the same memory, which `jax.live_arrays` leaves out.

    The program's own object is freed when the program lets go of it. If it is donated, this one is deleted with it.
    Returns None for a value that cannot be held this way.
    """
    if type(array) is not internals.array_class():
        words = getattr(array, "_base_array", None)  # of PRNG keys
        held = None if words is None else hold(words)
        return None if held is None else internals.rewrap_keys(array, held)
    if array.is_deleted() or (twin := internals.alias(array)) is array:
        return None
    setattr(twin, _HELD, True)
    return twin


def hold_constant(value: Any) -> Any:
    """Like `hold`, for a value that is needed whether or not it can be held unnoticed."""
    held = hold(value)
    return value if held is None else held


def is_pending(value: Any) -> bool:
    try:
        return type(value) is internals.array_class() and not value.is_deleted() and not value.is_ready()
    except RuntimeError:  # the program has donated it meanwhile
        return False


def wait_for_live_arrays() -> None:
    """An error in the work for one of them is left for the program to meet."""
    for array in filter(is_pending, internals.live_arrays()):
        with contextlib.suppress(Exception):
            array.block_until_ready()


def is_held(array: Any) -> bool:
    return hasattr(array, _HELD)


def numpy_reads_seen() -> NumpyReads:
    """Which conversions to NumPy can be watched.

    Before Python 3.12, NumPy reads a CPU array through a C slot that cannot be wrapped. Its two main entry points can
    be, unless Numba is installed, which knows them by identity.
    """
    if hasattr(internals.array_class(), "__buffer__"):
        return "all"
    return "none" if importlib.util.find_spec("numba") else "asarray"


class ArrayHooks:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._read_hooks: list[Hook] = []

    def install(self) -> None:
        jax, bus = sys.modules["jax"], self._bus
        if bus.wants(events.Dispatch):
            self._hook(jax, "live_arrays", _leaving_out_held, events.Dispatch)
        if bus.wants(events.HostRead):
            self._hook_reads()
        if bus.wants(events.Transfer):
            for owner, name in ((jax.numpy, "asarray"), (jax.numpy, "array"), (jax, "device_put")):
                self._hook(owner, name, functools.partial(self._transferring, owner is jax.numpy), events.Transfer)
        if bus.wants(events.Seeded):
            for name in ("key", "PRNGKey"):
                self._hook(jax.random, name, self._seeding, events.Seeded, first_argument=int)

    def _hook(
        self, owner: Any, name: str, steps: Callable[..., Steps], event: type, first_argument: type | None = None
    ) -> Hook | None:
        failed = functools.partial(self._bus.source_failed, [event])
        try:
            return Hook(owner, name, steps, failed, first_argument)
        except Exception as error:
            failed(error)
            return None

    def _hook_reads(self) -> None:
        array = internals.array_class()
        places = [(array, name, how, array) for name, how in _READING_METHODS.items() if hasattr(array, name)]
        places.append((sys.modules["jax"], "block_until_ready", None, object))
        if numpy_reads_seen() == "asarray":
            places += [(sys.modules["numpy"], name, _TO_NUMPY, array) for name in ("asarray", "array")]
        for owner, name, how, kind in places:
            if hook := self._hook(owner, name, functools.partial(self._reading, how), events.HostRead, kind):
                self._read_hooks.append(hook)

    def verify(self) -> None:
        """Report that reads go unseen, if not even one of our own fires a hook. The bus must be closed."""
        if self._read_hooks and not any(hook.fired for hook in self._read_hooks):
            jax = sys.modules["jax"]
            with jax.transfer_guard("allow"):
                float(jax.device_put(0.0))
            if not any(hook.fired for hook in self._read_hooks):
                self._bus.source_failed([events.HostRead], RuntimeError("the hooks on reads of an array do not fire"))

    def _reading(self, how: str | None, array: Any, /, *args: Any, **kwargs: Any) -> Steps:
        thread = self._bus.thread
        if not self._bus.is_listening:
            return
        thread.busy, start, reader = True, now(), get_ident()  # one read is often made of others
        self._bus.reading[reader] = array, start if is_pending(array) else None
        try:
            result = yield
        finally:
            thread.busy = False
            del self._bus.reading[reader]
        self._bus.emit(events.HostRead(array, result, how, start, now()))

    def _transferring(self, takes_dtype: bool, /, *args: Any, **kwargs: Any) -> Steps:
        if not args or isinstance(args[0], (sys.modules["jax"].Array, float, int)) or not self._bus.is_listening:
            return
        if not _called_by_jax():
            result = yield
            dtype = kwargs.get("dtype", args[1] if takes_dtype and len(args) > 1 else None)
            self._bus.emit(events.Transfer(args[0], result, dtype))

    def _seeding(self, seed: int, /, *args: Any, **kwargs: Any) -> Steps:
        if self._bus.is_listening and not self._bus.thread.tracing and not _called_by_jax():
            self._bus.emit(events.Seeded(seed))
        yield


def _leaving_out_held(*args: Any, **kwargs: Any) -> Steps:
    arrays = yield
    return [array for array in arrays if not is_held(array)]


def _called_by_jax() -> bool:
    files = (code.co_filename for code in frames.codes_until(sys._getframe(1), None))
    return frames.is_jax_file(next((file for file in files if not file.startswith(frames.PROBE)), ""))
