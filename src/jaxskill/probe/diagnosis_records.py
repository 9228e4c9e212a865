"""The evidence of `diagnose`'s general instruments: the time account, gradients and state, values, and a crash.

The rules of records.py hold here too: a field that is added needs a default, and none may be renamed.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import field
from typing import Literal, NamedTuple

from .frames import Frame, Stack
from .records import BadResult, Event, FunctionKind, Kernel, Library, State, record

# `call` is inside a dispatch, which may compute before it returns. `wait` is a read of a value that is not ready.
HostState = Literal["import", "trace", "compile", "call", "wait", "callback", "python"]


@record
class Sampled:
    """All the samples that saw the same thing."""

    state: HostState
    stack: Stack
    callee: Frame | None  # the library function that the innermost of the user's lines had called
    work: int | None  # the number of the `Work` that was being called or waited for
    build: int | None  # the number of the `Build` that was being traced or compiled
    waiter: Frame | None  # the main thread's line, when it was waiting for the thread that `stack` belongs to
    seconds: float = 0.0
    steady_s: float = 0.0  # the part that fell between steps
    busy_s: float = 0.0  # the part during which the device had work


class Container(NamedTuple):
    """An argument that is a pytree, or a list that was made into an array."""

    name: str
    leaves: int


@record
class Work:
    """The calls of one function from one line. The facts on arguments come from a sample of those calls."""

    number: int
    name: str
    kind: FunctionKind
    source: Frame | None
    stack: Stack
    callee: Frame | None  # the library function through which the line makes the call
    build: int | None = None
    calls: int = 0
    slow_calls: int = 0  # those that missed JAX's fast path
    looked_at: int = 0
    leaves: int = 0
    largest: Container | None = None
    host_bytes: int = 0  # of NumPy arguments
    unchanged_host_bytes: int = 0
    unchanged: list[int] = field(default_factory=list)  # the positions of leaves that were the same in every call
    types: list[str] = field(default_factory=list)  # of the first few leaves


class Maker(NamedTuple):
    stack: Stack
    equations: int


@record
class Build:
    """The tracing and compiling of one function."""

    number: int
    name: str
    kind: FunctionKind
    source: Frame | None
    stack: Stack = field(default_factory=list)
    compiles: int = 0
    retraces: int = 0
    makers: list[Maker] = field(default_factory=list)  # of its slowest compilation, the most prolific first
    equations: int = 0
    has_settled: bool = False  # its last compilation came in the first quarter of its calls


@record
class Conversion:
    """A line that makes Python lists into arrays."""

    at: Frame
    calls: int
    elements: int  # of the longest, counting those of inner lists
    element_type: str


@record
class Steady:
    """From the step's second call to its last. A loop with no jitted call has an operation for its step."""

    name: str | None
    stack: Stack
    steps: int


@record
class Time:
    sampled_s: float  # from the probe's start to this snapshot
    own_s: float  # what the probe itself took, on the program's thread
    samples: list[Sampled]
    works: list[Work] = field(default_factory=list)
    builds: list[Build] = field(default_factory=list)
    conversions: list[Conversion] = field(default_factory=list)
    steady: Steady | None = None
    checks_s: float = 0.0  # what the probe took after the program had ended, which is no part of `own_s`
    rapid_s: float = 0.0  # during which the program dispatched rapidly
    slipped_s: float = 0.0  # the part of that in which a sample could not ask for the GIL at once


TIME = State("time", Time, is_costly=True)


# What the device ran


@record
class Node:
    """One equation of a jaxpr whose calls are inlined. Operands and loops are positions in the list of nodes.

    Besides JAX's primitives there are `argument`, `constant`, `carry` (its operands are its first and next value) and
    `scanned`. The nodes of a loop or a `cond` come before the node itself, which is their `parent`.
    """

    primitive: str
    dtype: str
    shape: list[int]  # of its largest result
    operands: list[int] = field(default_factory=list)
    origin: int = 0  # a position in the list of origins
    parent: int | None = None
    flops: int = 0
    length: int | None = None  # of a scan
    name: str | None = None  # of an argument, or of the function that a callback calls
    groups: int = 1  # of a convolution
    window: list[int] = field(default_factory=list)  # of a convolution or a windowed reduction
    condition: int | None = None  # the node that a `while` tests
    is_library_part: bool = False  # a library wrote it, and the user's code only called that library
    is_users_cast: bool = False  # the user's own code widens a 16-bit value here


@record
class Origin:
    stack: Stack
    callees: list[str]  # for each of those frames, the library function that it called, or ""
    scope: str  # the transformations and JAX's own functions around it, such as `vmap()/jit(inv)`


@record
class Outline:
    nodes: list[Node]
    origins: list[Origin]
    results: list[int]
    is_cut: bool = False


@record
class Turns:
    """What a loop or a batched `cond` did when its program's first call was evaluated again."""

    stack: Stack
    primitive: Literal["while", "scan", "cond"]
    lanes: int = 1
    most: int = 0  # the turns of the longest lane
    mean: float = 0.0
    settled: int | None = None  # the last turn that changed any floating-point state by more than rounding
    chosen: list[float] = field(default_factory=list)  # the share of lanes that took each branch


@record
class SavedProgram:
    """`outline` and `hlo` are files in the run folder."""

    name: str
    module: str | None
    works: list[int]
    build: int | None
    outline: str
    hlo: str | None
    turns: list[Turns] = field(default_factory=list)


@record
class Window:
    """A short profile. It stands for the time that the host was blocked on `work`, from `blocked_s` on."""

    file: str
    work: int
    blocked_s: float
    covered_s: float  # how much of that time lies inside it


@record
class Device:
    programs: list[SavedProgram] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)
    unprofiled: str | None = None  # why profiling ended early


DEVICE = State("device", Device)


# What `jit` accepts of the code that ran op by op


@record
class Region:
    """Statements, or one expression, that were traced as the body of a new jitted function, with this interface."""

    at: Frame  # its first line
    last_line: int
    expression: str | None  # null for whole statements
    jit: str
    loop_line: int | None  # the function is defined just above this loop, or else once, at the top level
    traced: list[str]
    static: list[str]
    outside: list[str]  # expressions that the host evaluates, and whose values are passed in
    helpers: list[str]  # functions that are made anew each time, and so must be made inside it
    closures: dict[str, list[str]]  # by function, the changing variables that it reads and must be given instead
    results: list[str]
    containers: list[str]  # lists and dictionaries that it stores into
    returns: bool  # it ends in the `return` of the function that holds it
    whole_function: Frame | None  # the function of which it is the whole body, if that can be jitted as it stands
    called: list[Frame]  # the definitions of the user's functions that it runs
    operations: int  # the equations at the top level of its jaxpr
    is_loop_body: bool  # all of the body of a `for` over a `range`
    lossy_lines: list[Frame] = field(default_factory=list)  # whose arithmetic on Python numbers needs float64
    jitted_calls: list[Frame] = field(default_factory=list)  # a function's definition, for each call of it
    compile_s: float | None = None  # null if it was not compiled
    numbers: list[str] = field(default_factory=list)  # the arguments that are Python numbers, and are not static

    def holds(self, stack: Stack) -> bool:
        """Whether the work at this stack would be inside the new function."""
        lines = range(self.at.line, self.last_line + 1)
        depths = [depth for depth, frame in enumerate(stack) if frame.file == self.at.file and frame.line in lines]
        if not depths or not self.expression or not depths[0]:
            return bool(depths)
        return stack[depths[0] - 1][::2] in [function[::2] for function in self.called]


JitObstacleKind = Literal["value", "mask", "slice", "effect", "state", "shapes", "long-loop", "argument", "error"]


class JitObstacle(NamedTuple):
    """Why a statement could not be jitted. `at` is in that statement or in a function that it calls."""

    statement: Frame
    at: Frame
    kind: JitObstacleKind
    detail: str  # for `state`, all that changes, with commas between; for `value`, "size" or "number" if it is one


@record
class Trials:
    regions: list[Region] = field(default_factory=list)
    obstacles: list[JitObstacle] = field(default_factory=list)
    cut_short: str | None = None  # why some statements were not tried


TRIALS = State("trials", Trials)


# Inside a step


@record
class StepArgument:
    name: str
    type: str
    device_bytes: int
    replicas: int | None  # the devices that hold the same part of it; None if it is not placed on several
    donated: bool
    unused: bool  # so it is no parameter of the compiled module
    made: Stack


@record
class SavedStep:
    """A compiled function, for the questions about its memory and its work. `outline` and `hlo` are files."""

    name: str
    source: Frame | None
    stack: Stack  # of its first call
    outline: str
    devices: int
    arguments: list[StepArgument]
    result_types: list[str]
    hlo: str | None = None
    platform: str = "cpu"
    device_kind: str = "cpu"
    limit_bytes: int | None = None
    needed_bytes: int | None = None  # on one device
    temp_bytes: int | None = None
    calls: int = 0
    kernels: list[Kernel] = field(default_factory=list)
    is_manual: bool = False  # it has a `shard_map`, inside which the outline's shapes are those of one device

    def count_memory(self, argument_bytes: int, output_bytes: int, donated_bytes: int, temp_bytes: int) -> None:
        """jit drops the arguments that the step does not use, but the caller still holds them."""
        unused_bytes = sum(argument.device_bytes for argument in self.arguments if argument.unused)
        self.needed_bytes = argument_bytes + unused_bytes + output_bytes - donated_bytes + temp_bytes
        self.temp_bytes = temp_bytes


STEPS = State("inside", list[SavedStep])


# Where the program was when it was stopped


@record
class ThreadSeen:
    name: str
    state: HostState
    stack: Stack
    callee: Frame | None
    innermost: Frame
    is_waiting: bool  # on a lock, a queue, a socket or another thread


@record
class Stopped(Event):
    """The main thread comes first. To stall is to go on with no call, read or compilation ending."""

    KIND = "stopped"
    threads: list[ThreadSeen]
    at_s: float
    stalled_s: float
    longest_stall_s: float  # among those that ended
    is_idle: bool | None  # the main thread used no CPU time
    forks: int  # made after JAX had started its threads
    work: int | None
    build: int | None
    # For each frame of the main thread's stack, its numbers at two moments, written as text.
    numbers: list[dict[str, list[str]]] = field(default_factory=list)


# A process that was sampled from outside

Doing = Literal[
    "importing",
    "tracing",
    "compiling",
    "waiting-for-device",
    "waiting-for-peer",
    "loading-data",
    "waiting",
    "running-python",
]


@record
class Live:
    pid: int
    command: list[str]
    samples: int
    doing: Doing  # in most samples
    stack: Stack  # the most common one among those
    innermost: Frame
    is_in_one_call: bool
    has_jax: bool | None
    children: list[int]  # the processes below it that have JAX


LIVE = State("live", Live)


# Gradients and training


@record
class Cut:
    """Parameters that get no gradient from the data, for one reason.

    With `penalty`, a discrete operation cuts the data off and only a term such as weight decay is left. With
    `vanishes`, the gradient was exactly zero although a path exists, and with `saturated` all but zero. With
    `unused`, `operation` is the last one on the parameters, if there is any, whose result is then dropped. With
    `outer-copy`, one term of the loss reads them from outside the function, and so adds nothing to their gradient.
    """

    cause: Literal[
        "discrete", "penalty", "stopped", "unused", "outside", "outer-copy", "vanishes", "saturated", "python-number"
    ]
    paths: list[str]
    operation: str = ""
    stack: Stack = field(default_factory=list)
    zero_operand: Literal["parameter", "constant", "value"] | None = None  # what the operation multiplies with
    zero_path: str | None = None  # of that parameter
    made: Stack = field(default_factory=list)  # where that parameter's first value was made
    is_of_entries: bool = False  # `paths` are single entries of a flat vector

    @property
    def is_whole(self) -> bool:
        """Whether each path is a leaf that was differentiated, and of which nothing gets a gradient from the data."""
        return not self.is_of_entries and self.cause not in ("python-number", "outer-copy")


@record
class WrongSlope:
    """A derivative along one direction, as the program gets it and as differences in float64 give it."""

    cause: Literal["rule", "ignores-cotangent", "zero-rule", "special-point", "precision", "unknown"]
    stack: Stack
    given: float
    real: float
    error: float  # relative, over all the directions that were tried
    operation: str = ""
    function: Frame | None = None  # the definition of one with a custom rule
    argument: int = 0  # among that function's leaves
    argument_type: str = ""


@record
class Movement:
    """What became of one parameter. The fields from `cosine` to `is_rounded_away` describe one early update."""

    path: str
    type: str
    has_moved: bool | None = None  # between the first step and the last
    has_gradient: bool | None = None
    cosine: float | None = None  # between the update and the direction in which the loss rises
    is_raw_gradient: bool = False
    lacks_conjugate: bool = False
    is_rounded_away: bool = False
    same_along: int | None = None  # an axis along which all of its slices were still equal at the end
    twin: str | None = None  # another parameter that began as the very same array, and ended apart
    made: Stack = field(default_factory=list)  # where it began, for those two cases and for 16-bit types
    decayed_to: float | None = None  # of a parameter behind `stop_gradient` that only shrank, the share that is left
    began_at: Frame | None = None  # of one that moved
    gradient_norm: float | None = None  # in the first step


class Loss(NamedTuple):
    step: int
    value: float | None  # None when it is not finite


Trend = Literal["falling", "flat", "rising", "not-finite", "unknown"]
FLAT_CHANGE = 0.01
NOISE_MARGIN = 3
RUNAWAY = 1000  # times the first loss
WIDE_SCATTER = 2  # the usual ratio between neighbouring losses, as when each step scores one example


STRETCHES = (0, 1, 10, 100, 1000, 10_000)
MANY_STEPS, SLOW_GAIN = 50, 0.05


def late_loss(losses: Sequence[Loss]) -> float | None:
    """The median of the last quarter of the finite ones, or the last itself if it ran away at the very end."""
    finite = [loss.value for loss in losses if loss.value is not None]
    if not finite:
        return None
    median = statistics.median(finite[-max(1, len(finite) // 4) :])
    return finite[-1] if finite[-1] > RUNAWAY * max(abs(finite[0]), abs(median)) else median


def starting_loss(training: Differentiation) -> float | None:
    """The level from which the loss began. Its first value alone may be low by the luck of one batch."""
    finite = [loss.value for loss in training.losses if loss.value is not None]
    if not finite:
        return None
    if training.untrained_losses:
        return statistics.fmean([finite[0], *training.untrained_losses])
    pairs = _noisy_pairs(finite)
    if pairs and min(finite) > 0 and statistics.median(max(pair) / min(pair) for pair in pairs) > WIDE_SCATTER:
        return max(finite[:3])
    return finite[0]


def _noisy_pairs(finite: Sequence[float]) -> list[tuple[float, float]]:
    """Neighbouring losses in the second half of the run, if they go both up and down."""
    pairs = list(itertools.pairwise(finite[len(finite) // 2 :]))
    is_noisy = len(pairs) >= 4 and 0.2 < sum(second > first for first, second in pairs) / len(pairs) < 0.8
    return pairs if is_noisy else []


def trend(training: Differentiation) -> Trend:
    losses = training.losses
    finite = [loss.value for loss in losses if loss.value is not None]
    start, late = starting_loss(training), late_loss(losses)
    if losses and losses[-1].value is None:
        return "not-finite"
    if len(finite) < 2 or start is None or late is None:
        return "unknown"
    jumps = [abs(second - first) for first, second in _noisy_pairs(finite)]
    noise = statistics.median(jumps) if jumps and late < 10 * abs(start) else 0.0
    if abs(late - start) <= max(FLAT_CHANGE * abs(start), NOISE_MARGIN * noise):
        return "flat"
    return "rising" if late > start else "falling"


def is_slow(training: Differentiation) -> bool:
    """Whether many steps moved the parameters, and left a positive loss about where it began."""
    start, late = starting_loss(training), late_loss(training.losses)
    if not (start and late and start > 0 and training.total_move and training.steps >= MANY_STEPS):
        return False
    return trend(training) == "flat" or 0 <= start - late < SLOW_GAIN * start


@record
class Differentiation:
    """All that one stack of lines differentiated."""

    stack: Stack
    function: Frame | None
    parameters: int
    by_user: bool  # the user's own line called JAX for it
    is_gradient: bool  # `grad` or `value_and_grad`, and not a Jacobian or the like
    is_nested: bool
    loss_stack: Stack = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    slopes: list[WrongSlope] = field(default_factory=list)
    squashes: list[Squash] = field(default_factory=list)
    steps: int = 1
    call: Stack = field(default_factory=list)  # of the jitted function that holds it
    step_source: Frame | None = None  # that function's definition
    losses: list[Loss] = field(default_factory=list)
    untrained_losses: list[float] = field(default_factory=list)  # of the first parameters, on the next batches
    movements: list[Movement] = field(default_factory=list)
    update: Stack = field(default_factory=list)  # where the new parameters are computed
    proposed_move: float | None = None  # the size of one early update, relative to the parameters
    total_move: float | None = None
    is_update_returned: bool | None = None  # None when the update is outside the jitted function
    after_update: list[float] = field(default_factory=list)  # the loss on one batch, before and after an update
    gradient_norm: float | None = None
    is_squared_error: bool = False
    obstacles: list[Obstacle] = field(default_factory=list)
    lost_settings: list[str] = field(default_factory=list)  # leaves other than arrays, which only the first step had
    # The loss on the first batch at each multiple in `STRETCHES` of the whole way of training, while it falls.
    stretched: list[float] = field(default_factory=list)

    @property
    def is_outermost_gradient(self) -> bool:
        """As the gradient of a training step is, unlike a Jacobian or a derivative inside a loss."""
        return self.is_gradient and not self.is_nested


@record
class Obstacle:
    """An operation of the model that keeps its predictions from fitting the targets."""

    cause: Literal["range", "axis", "normalised", "constant", "linear"]
    operation: str
    stack: Stack
    loss_stack: Stack  # where the predictions meet the targets
    seen: str  # a clause on the values or the shapes


@record
class Squash:
    """Probabilities that go into a function which expects logits."""

    first: str
    stack: Stack
    second: str
    second_stack: Stack


@record
class Dropped:
    """A function returns the successor of an argument, and is then called with the old one again."""

    function: str
    source: Frame | None
    call: Stack
    calls: int
    arguments: list[str]
    result: str  # the path of the first one's successor
    update: Stack
    is_same_structure: bool  # the two paths end alike
    has_live_state: bool  # another result is fed back
    has_changing_input: bool
    is_live_state_a_key: bool = False  # all that is fed back is a PRNG key


@record
class Stalled:
    """A library's running state, which every step computes from the same old value."""

    what: Literal["optimiser", "statistics"]
    how: Literal["dropped", "not-returned", "made-anew", "constant"]
    stack: Stack
    call: Stack
    steps: int
    argument: str | None
    made: Stack
    source: Frame | None = None  # the definition of the jitted function


@record
class Stale:
    """After training began, something read the very arrays that it started from."""

    path: str
    stack: Stack
    call: Stack
    training: Stack
    ignored: str | None  # an argument that held the trained value, and was not used


@record
class Schedule:
    """A schedule of Optax's learning rate, at evenly spaced steps of the run, and then at ever later ones."""

    stack: Stack
    steps: int
    during: list[float]
    later: list[tuple[int, float]]
    source: Frame | None = None  # its last line that computes, if the user wrote it


@record
class Drift:
    """Copies of the state that began equal on all devices, and that training moved apart."""

    function: str
    source: Frame | None
    call: Stack
    calls: int
    arrays: int
    devices: int
    gap: float  # the largest difference between copies, relative to their size


@record
class Learning:
    drifts: list[Drift] = field(default_factory=list)
    schedules: list[Schedule] = field(default_factory=list)
    differentiations: list[Differentiation] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    stalled: list[Stalled] = field(default_factory=list)
    stale: list[Stale] = field(default_factory=list)
    is_finished: bool = False


LEARNING = State("learning", Learning)


# Values


@record
class BadIndex:
    stack: Stack
    effect: Literal["clamped", "filled", "dropped", "zeros"]
    function: str  # of JAX's, which the line called
    value: int
    axis: int
    size: int
    window: int
    array: str  # its type
    outside: int  # how many of one operation's indices were
    indices: int
    function_call: int | None
    matters: bool | None  # whether other values in those places would change a result
    counts_from_one: bool = False  # the indices run from 1 to the size
    is_guarded: bool = False  # only a choice that depends on the index uses the result, as a `cond` under `vmap` does


@record
class Square:
    """A column and a row of one length were broadcast against each other."""

    stack: Stack
    operation: str
    column: str  # these three are types
    row: str
    result: str
    column_made: Stack
    explicit: Literal["same-line", "earlier"] | None  # where the user's code gave the column its axis
    is_plain_error: bool  # only squared or made absolute before it is reduced
    is_reduced: bool | None  # None for an un-jitted operation, which cannot be followed
    is_in_library: bool = False  # it broadcasts what a function of the user's, such as a model, made at `stack`


@record
class TinyStep:
    """Two calls in a row whose float64 inputs differ in one place, by less than float32 can follow."""

    stack: Stack
    value: float
    step: float
    spacing: float


@record
class Cancelled:
    """A result of a jitted function that is far from what float64 gives, and the operation that causes that."""

    stack: Stack
    function: str
    dtype: str
    got: float
    exact: float
    overflows: bool = False  # that operation gives an Inf, which a later one hides. Otherwise it is a subtraction


@record
class Wrapped:
    """Integer arithmetic whose exact result does not fit its dtype."""

    stack: Stack
    operation: str
    dtype: str
    exact: float
    got: int


@record
class Warned:
    """A warning that JAX or a library on it gave."""

    stack: Stack
    text: str
    library: str = "jax"


@record
class Rebuilt:
    """What happened to an argument when JAX took it apart and put it together again."""

    cause: Literal["recomputed", "sorted"]
    stack: Stack
    function: str
    argument: str
    keys: list[str] = field(default_factory=list)  # of a dictionary, in the caller's order
    is_weighted: bool = False  # its joined values are multiplied by an array that comes from elsewhere


@record
class SharedDraw:
    """Under `vmap`, every lane adds the same random numbers to its own state."""

    stack: Stack  # of the draw
    added: Stack
    lanes: int


@record
class Unsorted:
    """A jitted function was given a dictionary whose keys are not in the order that JAX puts them in."""

    stack: Stack
    position: int  # among the call's arguments
    keys: list[str]


Demand = Literal[
    "distinct", "sorted", "symmetric", "filled", "regular", "scaled", "logits", "probabilities", "nonzero", "in-range"
]


@record
class Unmet:
    """An argument lacks a property that a function of JAX relies on, and does not test."""

    demand: Demand
    function: str
    stack: Stack
    type: str
    seen: str  # a clause on the values


@record
class Values:
    unmet: list[Unmet] = field(default_factory=list)
    decisions: list[BadResult] = field(default_factory=list)  # made on a NaN, inside a jitted function
    wrapped: list[Wrapped] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    rebuilt: list[Rebuilt] = field(default_factory=list)
    shared_draws: list[SharedDraw] = field(default_factory=list)
    unsorted: list[Unsorted] = field(default_factory=list)
    indices: list[BadIndex] = field(default_factory=list)
    squares: list[Square] = field(default_factory=list)
    tiny_steps: list[TinyStep] = field(default_factory=list)
    cancelled: list[Cancelled] = field(default_factory=list)
    is_finished: bool = False


VALUES = State("values", Values)


# A crash


@record
class Leaf:
    path: str  # inside its operand
    type: str  # an array's dtype and shape, or else the name of the class
    kind: str  # the name of the class
    identity: int
    is_array: bool  # one that JAX accepts
    is_number: bool  # of Python's
    made: Stack
    has_nan: bool = False
    span: list[float] = field(default_factory=list)  # the least and the greatest finite value of a small array


@record
class Operand:
    """A name or an attribute in a statement that was running, or an argument of the call of JAX that raised."""

    text: str
    type: str
    identity: int
    leaves: list[Leaf]
    is_hashable: bool
    nodes: dict[str, str]  # the class of each container in it, by path. It is empty for a large tree.
    odd_key: str | None = None  # of a dictionary whose keys have several types, one of the rarest type
    value: str | None = None  # of a Python number or truth value, or of a short tuple of integers, such as a shape


@record
class Caller:
    at: Frame
    operands: list[Operand]


@record
class Refusal:
    """The innermost statement of a library that was running, with the values that it names."""

    at: Frame
    code: str
    is_test: bool  # the code is the test of an `assert`, or of the `if` around a `raise`
    operands: list[Operand]


@record
class Misfit:
    """An argument of a library's function that is not an instance of the class in its annotation."""

    function: str
    declared: str
    argument: Operand


@record
class FirstError:
    """The error that a library caught, and raised its own from."""

    text: str
    stack: Stack


@record
class CrashScene(Event):
    KIND = "crash-scene"
    callers: list[Caller]  # the user's frames, innermost first
    given: list[Operand]
    libraries: list[Library]  # those between the error and the user's line, innermost first, and then JAX
    traced_at: Stack  # where the operation was traced, for an error that a later transformation raised
    refusal: Refusal | None = None
    misfits: list[Misfit] = field(default_factory=list)
    first_error: FirstError | None = None  # if it has a stack, the fields above describe it
