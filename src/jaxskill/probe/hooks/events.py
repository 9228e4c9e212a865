"""The one bus between the hooks and the watchers, its events, and the functions, programs and call sites in them.

An event may hold the program's own objects, such as a call's arguments. A watcher must not keep those, or the program
could tell that they stay alive; `program.capture` has ways to keep their values.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from ..frames import Frame, Stack
from ..host import now, thread_cpu_s
from ..records import Event, FunctionKind, Gap, State, record

RECENT_PROGRAMS = 32  # of one function, among which a call is looked up by its shapes

_serials = itertools.count()


class Arguments(NamedTuple):
    """A call's traced arguments, in the order of the jaxpr's inputs, and the rest of what jit's cache is keyed on."""

    leaves: list[Any]
    structure: Any = None
    static_hash: int = 0

    def cache_key(self) -> tuple[Any, int, int]:
        types = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))) for leaf in self.leaves)
        return self.structure, self.static_hash, hash(types)


@record(eq=False)
class Function:
    """All of the Python function objects that were made from one definition."""

    name: str
    kind: FunctionKind
    source: Frame | None
    calls: int = 0
    footprint: int = 0  # the most bytes of arguments and results among its programs
    programs: deque[Program] = field(default_factory=lambda: deque(maxlen=RECENT_PROGRAMS))


@record(eq=False)
class Traceable:
    """One Python function object that JAX has been asked to trace. JAX's caches are keyed on it."""

    serial: int = field(default_factory=lambda: next(_serials))
    function: Function | None = None  # known once it has been lowered
    made_at: Stack = field(default_factory=list)  # where jit was applied to it, unless JAX itself did that
    by_user: bool = False  # the user's own line applied jit
    is_pmap: bool = False
    is_earlier: bool = False  # it was jitted before the watch began
    static_positions: Sequence[int] = ()
    static_names: Sequence[str] = ()
    programs: dict[Any, Program] = field(default_factory=dict)  # by `Arguments.cache_key`

    def static_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int | str, Any]:
        """The static arguments of a call, by position or name."""
        positions = [index % len(args) for index in self.static_positions if -len(args) <= index < len(args)]
        static: dict[int | str, Any] = {index: args[index] for index in positions}
        static.update({name: kwargs[name] for name in self.static_names if name in kwargs})
        return static

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        static_hash = 0
        if self.static_positions or self.static_names:
            static = self.static_arguments(args, kwargs)
            args = [value for index, value in enumerate(args) if index not in static]
            kwargs = {name: value for name, value in kwargs.items() if name not in static}
            static_hash = hash(tuple(static.items()))
        leaves, structure = sys.modules["jax"].tree_util.tree_flatten((list(args), kwargs))
        return Arguments(leaves, structure, static_hash)


@record(eq=False)
class Trace:
    """A call that missed JAX's fast path, from just before it is traced until it is lowered."""

    callable: Any  # this, `args` and `kwargs` are dropped when the trace has ended
    args: Sequence[Any]
    kwargs: dict[str, Any]
    traceable: Traceable
    outermost: bool  # not under grad, vmap or another transformation
    options: Any = None  # jit's own
    control_flow: str | None = None  # such as "scan", for one that runs outside jit
    started: float = field(default_factory=now)
    seconds: float | None = None
    jaxpr: Any = None
    cache_key: Any = None


@record(eq=False)
class Program:
    """One lowering of a function, and the executable that it is compiled to."""

    name: str
    function: Function
    stack: Stack
    trace: Trace | None
    jaxpr: Callable[[], Any]  # returns None once it is gone; one with large constants is not kept alive
    parts: list[Any]  # the jaxpr and those inside it; emptied once it is compiled
    inputs: list[Any]  # abstract values
    outputs: list[Any]
    input_names: list[str]
    donated: list[bool]
    footprint: int  # the bytes of its inputs and outputs
    seconds: float  # of tracing, lowering and compiling
    hoisted: list[Any] = field(default_factory=list)  # the shape and dtype of constants that are passed as arguments
    kept: Collection[int] | None = None  # the inputs that the compiled module takes, where JAX tells
    calls: int = 0  # only those that were dispatched from Python, such as the first

    def accepts(self, leaves: Sequence[Any]) -> bool:
        narrowed = sys.modules["jax"].dtypes.canonicalize_dtype  # as a NumPy array's 64 bits are
        return len(leaves) == len(self.inputs) and all(
            getattr(leaf, "shape", ()) == getattr(aval, "shape", None)
            and narrowed(getattr(leaf, "dtype", aval.dtype), allow_extended_dtype=True) == aval.dtype
            for leaf, aval in zip(leaves, self.inputs, strict=True)
        )


def find_program(function: Function, traceable: Traceable | None, arguments: Arguments) -> Program | None:
    """The program that a call on JAX's fast path ran, if that can be told."""
    if traceable and (known := traceable.programs.get(arguments.cache_key())):
        return known
    fitting = [program for program in function.programs if program.accepts(arguments.leaves)]
    return fitting[0] if len(fitting) == 1 else None


@dataclass(eq=False, repr=False, slots=True)
class Site:
    """One place in the user's code that calls one function."""

    function: Function
    code: CodeType | None  # kept so that its id stays unique
    plumbing: bool  # it indexes, or handles random keys
    stack: Stack = field(default_factory=list)  # at its latest sampled call
    count: int = 0
    backward: int = 0  # those among `count` that a backward pass made
    seconds: float = 0.0  # for an eager operation, an estimate of the time that dispatching it took
    next_sample: int = 0
    sampled_at: float = 0.0


@record(eq=False)
class Mark:
    """A variable of the jaxpr that is being traced. Old JAX renames them all when the trace ends."""

    variable: Any


class Place(NamedTuple):
    """Where a value of a differentiation can be found later. Neither of the first two is set for one that is lost."""

    mark: Mark | None
    data: Any
    batch_axes: Sequence[int]  # that each `vmap` around it added, outermost first
    made_at: Any = None  # the traceback of a JAX array
    identity: Any = None  # a weak reference to it


@dataclass(eq=False, repr=False, slots=True)
class TapedVariable:
    aval: Any


@record(eq=False)
class TapedEquation:
    primitive: Any
    params: dict[str, Any]
    invars: list[TapedVariable]
    outvars: list[TapedVariable]
    source_info: Any
    ctx: Any
    stage: Callable[..., Any] | None  # for a call of a function with a custom rule, makes its jaxpr
    effects: Sequence[Any] = ()


@record(eq=False)
class Tape:
    """A function as it ran under differentiation, with the fields of a jaxpr. `closure` has its `constvars`."""

    invars: list[TapedVariable] = field(default_factory=list)
    constvars: list[TapedVariable] = field(default_factory=list)
    eqns: list[TapedEquation] = field(default_factory=list)
    outvars: list[TapedVariable] = field(default_factory=list)
    closure: list[Place] = field(default_factory=list)
    lost: str | None = None  # why it is incomplete


# The events


@record(eq=False)
class Differentiated:
    """A function was differentiated. Only the first events of a site have a tape, and the fields after it."""

    site: object  # equal for the differentiations that one stack of lines asks for
    stack: Stack
    parameters: list[Place]
    depth: int  # how many other differentiations it is inside
    loss: Place | None = None  # this and `gradients` are set for `grad` and `value_and_grad`
    gradients: list[Place] | None = None
    tape: Tape | None = None
    paths: Sequence[str] = ()
    function: Frame | None = None
    by_user: bool = False
    left_out: Sequence[str] = ()  # fields that are declared as arrays, which Equinox skips because they hold floats
    settings: Sequence[str] = ()  # the leaves of an Equinox model that are not arrays, such as its activations

    @property
    def is_nested(self) -> bool:
        return self.depth > 0

    @property
    def is_staged(self) -> bool:
        """Whether it was traced into a jaxpr, and so has no values yet."""
        return any(place.mark for place in (*self.parameters, *filter(None, [self.loss])))


@record(eq=False)
class JitMade:
    """`jax.jit` was applied to a function that is not JAX's own."""

    name: str


@record(eq=False)
class TraceStarted:
    trace: Trace


@record(eq=False)
class TraceEnded:
    """`trace.jaxpr` is None when tracing raised, and for control flow."""

    trace: Trace


@record(eq=False)
class LoweringStarted:
    """`args` and `kwargs` are those of JAX's lowering function, which `standins.Lowering` can call again."""

    program: Program
    args: Sequence[Any]
    kwargs: dict[str, Any]


@record(eq=False)
class Lowered:
    """A jaxpr was lowered to a StableHLO module."""

    name: str
    program: Program | None
    jaxpr: Any
    stablehlo: Any


@record(eq=False)
class CompileStarted:
    name: str


@record(eq=False)
class Compiled:
    """A module was compiled, or loaded from the persistent cache. The pmap of old JAX has no `program`."""

    name: str
    function: Function
    program: Program | None
    executable: Any
    seconds: float
    from_cache: bool
    is_earlier: bool = False  # it was compiled before the watch began, and has now been called


@record(eq=False)
class DispatchStarted:
    """A call is about to be dispatched from Python, as every first call is. Its donated arguments still exist."""

    function: Function
    program: Program | None
    executable: Any
    args: Sequence[Any]


@dataclass(eq=False, repr=False, slots=True)
class Dispatch:
    """A call or an eager operation was dispatched. Its results need not be ready.

    From Python it comes flat, with its program. From JAX's fast path it comes as the caller wrote it.
    """

    site: Site
    traceable: Traceable | None
    program: Program | None
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    time: float
    is_backward: bool  # the second half of one call that is differentiated from outside its jit
    _arguments: Arguments | None = None
    _results: list[Any] | None = None

    def arguments(self) -> Arguments:
        if self._arguments is None:
            if self.program:  # hoisted constants come first
                self._arguments = Arguments(list(self.args[len(self.args) - len(self.program.inputs) :]))
            else:
                self._arguments = (self.traceable or _UNKNOWN).flatten(self.args, self.kwargs)
        return self._arguments

    def results(self) -> list[Any]:
        if self._results is None:
            self._results = sys.modules["jax"].tree_util.tree_leaves(self.result)
        return self._results

    def find_program(self) -> Program | None:
        return self.program or find_program(self.site.function, self.traceable, self.arguments())


_UNKNOWN = Traceable()


@record(eq=False)
class SampledDispatch:
    """Follows each of a site's first dispatches, and then fewer and fewer. It is for checks that cost more."""

    call: Dispatch


@record(eq=False)
class HostRead:
    """The host read a device value, in the way that `how` names, or only waited for it, when `how` is None."""

    array: Any
    result: Any
    how: str | None
    started: float
    ended: float


@record(eq=False)
class Transfer:
    """Data on the host was made into a JAX array. `dtype` is the one that was asked for, if any."""

    data: Any
    result: Any
    dtype: Any


@record(eq=False)
class Seeded:
    """A PRNG key was made from a Python integer."""

    seed: int


@record(eq=False)
class ClockRead:
    """The code of this frame, which is the user's or timeit's, is about to read a clock."""

    frame: FrameType
    time: float


@record(eq=False)
class Crashed:
    error: BaseException


@record(eq=False)
class Finished:
    """The program has ended or is being stopped. No other event follows."""


# The bus, on which the hooks emit events and the watchers subscribe to them


T = TypeVar("T")


class Recorder(Protocol):
    """Where the evidence goes."""

    folder: str
    started: float
    is_interrupted: bool
    main_thread: int
    first_pid: int
    owns_process: bool  # false for a block that the program itself asked to have watched

    def record(self, event: Event) -> None: ...
    def keep(self, state: State[T], snapshot: Callable[[], T | None]) -> None: ...
    def save(self) -> None: ...
    def hook_failed(self, name: str, error: BaseException) -> None: ...


class _Thread(threading.local):
    busy = False  # the probe itself is using JAX, so the hooks must not report it
    tracing = False


@record
class Totals:
    """What the hooks have counted so far."""

    jitted_calls: int = 0  # calls of anything but eager operations
    dispatches: int = 0
    compiles: int = 0
    unexplained_compiles: int = 0  # with no lowering before them, as the pmap of old JAX makes
    trace_s: float = 0.0
    compile_s: float = 0.0  # lowering included
    eager_s: float = 0.0
    compiling: int = 0  # threads that are in the compiler now
    dispatching: int = 0  # threads that are in a dispatch from Python now, which may compute before it returns


class Bus:
    """Delivers each event to its subscribers, in the order in which they subscribed.

    A watcher that raises is reported and switched off; the others, and the program, go on.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.thread = _Thread()
        self.totals = Totals()
        self.closed = False
        # By thread: the value that it is reading or waiting for now, and since when if it was not ready.
        self.reading: dict[int, tuple[Any, float | None]] = {}
        self._listeners: dict[type, tuple[tuple[str, Callable[[Any], None]], ...]] = {}
        self._gaps: set[tuple[str, str]] = set()

    @property
    def is_listening(self) -> bool:
        """Whether what happens on this thread now is the program's own doing, and is still of interest."""
        return not (self.thread.busy or self.closed)

    def subscribe(self, watcher: str, event: type[T], listener: Callable[[T], None]) -> None:
        self._listeners[event] = (*self._listeners.get(event, ()), (watcher, listener))

    def wants(self, *events: type) -> bool:
        return any(self._listeners.get(event) for event in events)

    def emit(self, event: object) -> None:
        thread = self.thread
        was_busy, thread.busy = thread.busy, True
        try:
            for watcher, listener in self._listeners.get(type(event), ()):
                try:
                    listener(event)
                except Exception as error:
                    self.switch_off(watcher, error)
        finally:
            thread.busy = was_busy

    def switch_off(self, watcher: str, error: Exception) -> None:
        self.recorder.hook_failed(watcher, error)
        for event, listeners in self._listeners.copy().items():
            self._listeners[event] = tuple(entry for entry in listeners if entry[0] != watcher)

    def source_failed(self, events: Iterable[type], error: Exception) -> None:
        """Report a hook's failure for each watcher that depends on its events."""
        for event in events:
            for watcher, _ in self._listeners.get(event, ()):
                self.recorder.hook_failed(watcher, error)

    def gap(self, evidence: str, reason: str, *, sampled: bool = False) -> None:
        """Record, once, that a limit was reached. `evidence` names the watcher, or a part of it: `builds.programs`."""
        if (evidence, reason) not in self._gaps:
            self._gaps.add((evidence, reason))
            self.recorder.record(Gap(evidence=evidence, reason=reason, sampled=sampled))

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """For the probe's own use of JAX outside a listener."""
        was_busy, self.thread.busy = self.thread.busy, True
        try:
            yield
        finally:
            self.thread.busy = was_busy


class Budget:
    """Optional work may take a fixed allowance, plus a share of the time that has passed.

    Work is charged by its CPU time, so that a busy machine, which stalls it, does not make a diagnosis see less.
    Work that waits for other threads needs the wall's `clock`.
    """

    def __init__(self, share: float, allowance_s: float, clock: Callable[[], float] = thread_cpu_s) -> None:
        self._share, self._balance, self._since, self._clock = share, allowance_s, now(), clock

    def left_s(self) -> float:
        return self._balance + self._share * (now() - self._since)

    def allows(self) -> bool:
        return self.left_s() > 0

    def spend(self, seconds: float) -> None:
        self._balance -= seconds

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = self._clock()
        try:
            yield
        finally:
            self.spend(self._clock() - start)
