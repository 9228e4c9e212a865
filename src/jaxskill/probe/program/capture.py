"""A captured step: a call's program and the values of its arguments, kept so that it can be walked or replayed.

The program's own array objects are never kept. Other arrays on the same memory are (see `hooks.arrays.hold`).
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..frames import Stack
from ..hooks import events, internals, runtime
from ..hooks.arrays import hold
from ..hooks.events import Arguments, Budget, Bus, Dispatch, Program, Site, Traceable
from ..hooks.internals import is_float, is_key, size_bytes
from ..host import thread_cpu_s
from ..records import BadValue

CALL_BYTES = 8 << 20  # a larger call is captured without its arguments and its large results
FIRST_CALL_BYTES = 64 << 20
COPIED_BYTES = 4 << 20  # of a call that donates, whose results are now and then copied
SMALL_BYTES = 16 << 10
MAX_LEAVES, ENDS_OF_WIDE_CALL = 4000, 32
HELD_BYTES = 96 << 20
ARRAY_OVERHEAD_BYTES = 1024  # what an array costs on the host, whatever its size
SWEEP_BYTES = 24 << 20
SWEEP_CALLS = 64
EARLY_CALLS = 200  # at each site. Later ones have a smaller budget, so that a steady loop keeps its pace.
NEW_SITE_CALLS, NEW_SITE_LEAVES = 3, 500  # so many calls with no more leaves are captured whatever the budget
# So are four pairs of calls in each doubling of the count, so that one of them is in the last fifth of the run.
FIRST_MILESTONE, MILESTONE_BITS = 16, 3
BURST_S = 0.002  # once the budget is spent, this much must build up again, so that calls are captured in a row

_PLAIN = (bool, int, float, complex)


class Value:
    """One leaf of a call. `data` is None when it could not be kept.

    `identity` is the one weak reference to the program's array, so it is the same object wherever that array appears.
    """

    __slots__ = ("data", "identity")

    def __init__(self, data: Any, identity: weakref.ref[Any] | None = None) -> None:
        self.data, self.identity = data, identity

    @classmethod
    def of(cls, leaf: Any) -> Value:
        if isinstance(leaf, _PLAIN):
            return cls(leaf)
        numpy = sys.modules["numpy"]
        if isinstance(leaf, (numpy.ndarray, numpy.generic)):  # the program may write to it later
            return cls(leaf.copy())
        held = hold(leaf)
        return cls(held, None if held is None else weakref.ref(leaf))

    @property
    def is_gone(self) -> bool:
        """Whether it was donated, or never kept."""
        stored = internals.storage(self.data)
        return stored is None or (isinstance(stored, internals.array_class()) and stored.is_deleted())


@dataclass(eq=False, repr=False, slots=True)
class CapturedStep:
    """One call. `arguments` is None when they were too large to keep; `results` then holds only the small ones."""

    site: Site
    number: int  # among the calls at its site
    arguments: list[Value] | None
    results: list[Value]
    is_first: bool = False  # the first call of its program
    size: int = 0
    _program: Program | None = None
    _traceable: Traceable | None = None
    _call: Arguments | None = None  # without its leaves

    @property
    def program(self) -> Program | None:
        """What ran, with its jaxpr, input names and donation. It is looked up late, since few steps are asked."""
        if self._program is None and self._call is not None and self.arguments is not None:
            arguments, self._call = self._call._replace(leaves=self.values), None
            self._program = events.find_program(self.site.function, self._traceable, arguments)
        return self._program

    @property
    def jaxpr(self) -> Any:
        return self.program and self.program.jaxpr()

    @property
    def values(self) -> list[Any]:
        return [argument.data for argument in self.arguments or ()]

    @property
    def shardings(self) -> list[Any]:
        """Of each argument; None for one that came from the host."""
        return [getattr(value, "sharding", None) for value in self.values]

    @property
    def stack(self) -> Stack:
        return self.site.stack

    @property
    def can_replay(self) -> bool:
        return self.jaxpr is not None and self.arguments is not None and not any(v.is_gone for v in self.arguments)


@dataclass(slots=True)
class Settled:
    """The event for captured steps whose results are ready, oldest first."""

    steps: list[CapturedStep]


class RecentSteps:
    """Captures calls, and keeps them until their results are ready, so that nothing ever waits for the device.

    `complete` says that no call so far was left out or cut down. With `exhaustive`, none is: each call is waited for,
    and nothing is donated. `extra_s` is further time for capturing the early calls of each site.
    """

    NAME = "recent"

    def __init__(self, bus: Bus, *, exhaustive: bool, extra_s: float = 0) -> None:
        self.exhaustive, self.complete = exhaustive, True
        self.steps: list[CapturedStep] = []
        self._bus = bus
        self._bytes = 0
        self._sweep_at, self._sweep_at_bytes = SWEEP_CALLS, SWEEP_BYTES
        self._early_budget = Budget(share=0.012, allowance_s=0.12 + extra_s)
        self._late_budget, self._needed_s = Budget(share=0.003, allowance_s=0.004), 0.0
        self._too_wide: set[Site] = set()  # little of their calls is kept, so they get the smaller budget
        self._sweeping = threading.Lock()
        self._before_donation: list[Value] | None = None
        self._latest: dict[int, Value] = {}  # the last call's values, which are often the next one's arguments
        self._copies: dict[int, Value] = {}  # of results that the next call may be given, and so delete
        if exhaustive:
            runtime.ignore_donation(functools.partial(bus.switch_off, self.NAME))
        bus.subscribe(self.NAME, events.DispatchStarted, self._copy_donated)
        bus.subscribe(self.NAME, Dispatch, self._dispatched)
        bus.subscribe(self.NAME, events.Finished, self._finished)

    def _finished(self, event: events.Finished) -> None:
        self.sweep(wait=not self._bus.recorder.is_interrupted)  # an interrupted call may never end

    def _copy_donated(self, event: events.DispatchStarted) -> None:
        program, self._before_donation = event.program, None
        if program and not program.calls and any(program.donated) and program.footprint <= FIRST_CALL_BYTES:
            leaves = event.args[len(event.args) - len(program.inputs) :]
            self._before_donation = [
                _host_copy(leaf) if donated else Value.of(leaf)
                for leaf, donated in zip(leaves, program.donated, strict=True)
            ]

    def _dispatched(self, call: Dispatch) -> None:
        is_first = call.program is not None and call.program.calls == 1
        is_early = call.site.count <= EARLY_CALLS and call.site not in self._too_wide
        budget = self._early_budget if is_early else self._late_budget
        if not (is_first or self.exhaustive or _is_always_captured(call)):
            if budget.left_s() <= self._needed_s:
                self.complete, self._needed_s, self._latest = False, BURST_S, {}
                return
            self._needed_s = 0.0
        start = thread_cpu_s()
        step = self._capture(call, is_first)
        captured_at = thread_cpu_s()
        self.steps.append(step)
        self._bytes += step.size
        if self.exhaustive or len(self.steps) >= self._sweep_at or self._bytes > self._sweep_at_bytes:
            self.sweep(wait=self.exhaustive)
        if not is_first:  # a late call also pays for the checks that it brings on
            budget.spend((captured_at if is_early else thread_cpu_s()) - start)

    def _capture(self, call: Dispatch, is_first: bool) -> CapturedStep:
        site, results, arguments = call.site, call.results(), call.arguments()
        limit = FIRST_CALL_BYTES if is_first else CALL_BYTES
        size = call.program.footprint if call.program else site.function.footprint
        if size > limit and site.function.kind == "op":  # its other shapes may be larger than this one
            size = sum(map(size_bytes, [*arguments.leaves, *results]))
        if len(arguments.leaves) > MAX_LEAVES:
            self._too_wide.add(site)
        is_too_large = size > limit or len(arguments.leaves) > MAX_LEAVES
        size += ARRAY_OVERHEAD_BYTES * (len(arguments.leaves) + len(results))
        if not is_too_large and self._bytes + size > HELD_BYTES:
            self.sweep()
        if (is_too_large or self._bytes + size > HELD_BYTES) and not self.exhaustive:
            self.complete, self._latest = False, {}
            is_wide = len(results) > MAX_LEAVES  # a loss usually comes first or last
            looked_at = [*results[:ENDS_OF_WIDE_CALL], *results[-ENDS_OF_WIDE_CALL:]] if is_wide else results
            small = [Value.of(leaf) for leaf in looked_at if size_bytes(leaf) <= SMALL_BYTES]
            return CapturedStep(site, site.count, None, small, is_first, 0, call.program)
        kept, self._before_donation = self._before_donation if is_first else None, None
        reusable = {} if kept else {id(leaf): self._reuse(leaf) for leaf in arguments.leaves}
        kept = kept or [reusable[id(leaf)] for leaf in arguments.leaves]
        if _donates(call) and _is_milestone(site.count):
            outputs = list(map(_device_copy, results))
            self._copies = dict(zip(map(id, results), outputs, strict=True))
        else:
            outputs = list(map(Value.of, results))
        self._latest = {**reusable, **dict(zip(map(id, results), outputs, strict=True))}
        bare = arguments._replace(leaves=[])
        return CapturedStep(site, site.count, kept, outputs, is_first, size, call.program, call.traceable, bare)

    def _reuse(self, leaf: Any) -> Value:
        known = self._copies.get(id(leaf)) or self._latest.get(id(leaf))
        return known if known and known.identity and known.identity() is leaf else Value.of(leaf)

    def sweep(self, *, wait: bool = False) -> None:
        """Emit the steps whose results are ready, and let go of them."""
        if not self._sweeping.acquire(blocking=False):
            return
        try:
            low, high = 0, len(self.steps)
            if wait and not internals.runtime().job:  # in a job, a collective may wait for a rank that has gone
                low = high
            while low < high:  # calls finish in order, near enough
                middle = (low + high) // 2
                is_done = is_ready(value.data for value in self.steps[middle].results)
                low, high = (middle + 1, high) if is_done else (low, middle)
            settled = self.steps[:low]
            del self.steps[:low]
            self._bytes -= sum(step.size for step in settled)
            # Counted from what is still in flight, or a program that runs ahead would be swept at every call.
            self._sweep_at, self._sweep_at_bytes = len(self.steps) + SWEEP_CALLS, self._bytes + SWEEP_BYTES
            if settled:
                self._bus.emit(Settled(settled))
        finally:
            self._sweeping.release()


def _is_milestone(count: int) -> bool:
    is_round = count >= FIRST_MILESTONE and count % 2 ** (count.bit_length() - MILESTONE_BITS) == 0
    return is_round or 0 < count <= NEW_SITE_CALLS


def _donates(call: Dispatch) -> bool:
    function = call.site.function
    return function.footprint <= COPIED_BYTES and bool(function.programs) and any(function.programs[-1].donated)


def _is_always_captured(call: Dispatch) -> bool:
    """Calls come in pairs, which show what is fed back. A call that donates needs the results of the one before."""
    if call.site.function.kind == "op":
        return False
    is_due = _is_milestone(call.site.count) or _is_milestone(call.site.count - 1)
    return is_due and len(call.arguments().leaves) <= NEW_SITE_LEAVES


class Pending:
    """A call's results, kept only to ask whether they are ready, even if the program drops them at once."""

    HELD_BYTES = 64 << 20

    def __init__(self, call: Dispatch | None = None) -> None:
        self._held: list[Any] = []
        self._others: list[Callable[[], Any]] = []
        if call is not None:
            array = internals.array_class()
            arrays = [leaf for leaf in map(internals.storage, call.results()) if type(leaf) is array]
            chosen = arrays if len(arrays) <= 1 else [arrays[0], arrays[-1]]
            if call.site.function.footprint > self.HELD_BYTES and arrays:
                smallest = min(arrays, key=size_bytes)
                chosen = [smallest] if size_bytes(smallest) <= self.HELD_BYTES else []
            self._held, self._others = list(map(hold, chosen)), list(map(weakref.ref, arrays))

    def follow(self, call: Dispatch) -> None:
        """Also cover a later call of the same function, for as long as the program keeps its result. This is cheap."""
        if reference := reference_to_a_result(call):
            self._others = [reference]

    def __bool__(self) -> bool:
        return bool(self._others)

    def _alive(self, others: int | None) -> list[Any]:
        arrays = [*self._held, *(reference() for reference in self._others[:others])]
        return [array for array in arrays if array is not None and not array.is_deleted()]

    def is_ready(self) -> bool | None:
        """None when there is no telling, because the arrays were donated."""
        with contextlib.suppress(RuntimeError):  # another thread has donated one meanwhile
            if arrays := self._alive(others=4):
                return all(array.is_ready() for array in arrays)
        return None

    def wait(self) -> bool:
        """False when there was nothing to wait for, because the arrays were donated or their computation failed."""
        waited = False
        for array in self._alive(others=None):
            with contextlib.suppress(Exception):  # the program will find a failure for itself
                array.block_until_ready()
                waited = True
        return waited


def reference_to_a_result(call: Dispatch) -> Callable[[], Any] | None:
    """One of a call's results, found without flattening them all where that can be avoided."""
    result = call.result
    while isinstance(result, (tuple, list, dict)) and result:
        result = next(iter(result.values())) if isinstance(result, dict) else result[0]
    array_class = internals.array_class()
    if type(result) is not array_class:
        result = next((leaf for leaf in map(internals.storage, call.results()) if type(leaf) is array_class), None)
    return None if result is None else weakref.ref(result)


def is_ready(values: Iterable[Any]) -> bool:
    """Whether the first array among the values is ready."""
    for leaf in map(internals.storage, values):
        if isinstance(leaf, internals.array_class()) and not leaf.is_deleted():
            return leaf.is_ready()
    return True


def on_host(value: Any) -> Sequence[Any] | None:
    """This process's part of a value as NumPy arrays. None when it is gone, or its computation failed."""
    numpy, value = sys.modules["numpy"], internals.storage(value)
    if not isinstance(value, internals.array_class()):
        return None if value is None else [numpy.asarray(value)]
    if value.is_deleted():
        return None
    try:
        pieces = [value] if len(value.sharding.device_set) == 1 else internals.local_shards(value)
        with sys.modules["jax"].transfer_guard_device_to_host("allow"):
            return [numpy.asarray(piece) for piece in (pieces[:1] if value.is_fully_replicated else pieces)]
    except RuntimeError:
        return None


def worst_value(value: Any) -> BadValue | None:
    """Whether a value holds a NaN, or else an Inf. None when it is finite, or gone."""
    numpy = sys.modules["numpy"]
    pieces = (on_host(value) if is_float(value) else None) or ()
    if all(numpy.isfinite(piece).all() for piece in pieces):
        return None
    return "nan" if any(numpy.isnan(piece).any() for piece in pieces) else "inf"


def _device_copy(leaf: Any) -> Value:
    """It outlives the donation of the leaf, and making it does not wait for the device."""
    jax = sys.modules["jax"]
    if type(leaf) is not internals.array_class() or leaf.is_deleted() or len(leaf.sharding.device_set) > 1:
        return Value.of(leaf)
    with jax.transfer_guard("allow"):
        return Value(hold(jax.device_put(leaf, may_alias=False)), weakref.ref(leaf))


def _host_copy(leaf: Any) -> Value:
    jax = sys.modules["jax"]
    if not isinstance(leaf, jax.Array) or not leaf.is_fully_addressable or leaf.is_deleted():
        return Value.of(leaf)
    with jax.transfer_guard("allow"):
        words = sys.modules["numpy"].array(internals.alias(internals.storage(leaf)))
        data = hold(jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))) if is_key(leaf) else words
    return Value(data, weakref.ref(leaf))
