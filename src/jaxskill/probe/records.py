"""The evidence that the probe writes and the command line reads. Both sides import each record from here.

An event is a line of records.jsonl, under its `KIND`. A state is a file NAME.state.json, which is replaced as the
program runs. `jaxskill.runs` checks what it reads against these definitions. The names are those of the run
folder's format, so a field that is added needs a default, and none may be renamed.

The records of the time account are in diagnosis_records.py, and those of array-info in array_facts.py. The requests
and replies of `fit` and `xla-flags` are in their tasks.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypedDict, TypeVar

from .frames import Frame, Stack

T = TypeVar("T")

FunctionKind = Literal["jit", "loop", "op"]  # `loop` is control flow outside jit; `op` is an eager operation
NumpyReads = Literal["all", "asarray", "none"]
BadValue = Literal["nan", "inf"]


class _MadeOnFirstUse:
    """Stands in for one attribute that `dataclass` would have given a class."""

    def __init__(self, name: str, cls: type, body: dict[str, Any]) -> None:
        self._name, self._cls, self._body = name, cls, body

    def __get__(self, instance: object, owner: type) -> Any:
        # `dataclass` changes the class that it is given. Giving it a copy lets two threads do this at once.
        name, copy = self._name, type(self._cls.__name__, self._cls.__bases__, self._body)
        dataclass(copy, init=name == "__init__", eq=name == "__eq__", repr=name == "__repr__")
        for made in (name, "__dataclass_fields__", "__dataclass_params__"):
            setattr(self._cls, made, vars(copy)[made])
        return getattr(owner if instance is None else instance, name)


if TYPE_CHECKING:
    from dataclasses import dataclass as record
else:

    def record(cls: type | None = None, *, eq: bool = True) -> Any:
        """`dataclass`, which makes each method on its first use. Making them all would add 0.15 s to every run."""
        if cls is None:
            return lambda cls: record(cls, eq=eq)
        body = {name: value for name, value in vars(cls).items() if name not in ("__dict__", "__weakref__")}
        body["__doc__"] = cls.__doc__ or cls.__name__  # which `dataclass` would otherwise take long to write
        for name in ("__dataclass_fields__", "__init__", "__repr__"):
            setattr(cls, name, _MadeOnFirstUse(name, cls, body))
        if eq:
            cls.__eq__, cls.__hash__ = _MadeOnFirstUse("__eq__", cls, body), None
        return cls


class State(Generic[T]):
    """The name of a state file, and the type of its content."""

    def __init__(self, name: str, content: type[T], *, is_costly: bool = False) -> None:
        self.name, self.content = name, content
        self.is_costly = is_costly  # and so it is saved less often as the run grows longer


class Event:
    KIND: ClassVar[str]


# Any task


@record
class Job:
    rank: int
    size: int
    coordinator: str


@record
class Runtime:
    jax_version: str | None = None
    backend: str | None = None
    job: Job | None = None
    stopped_early: bool = False  # by the task, which had what it needed


RUNTIME = State("runtime", Runtime)


@record
class Process:
    """A process that joined the run when it imported JAX. Its records begin there."""

    pid: int
    host: str
    python: str
    command: list[str]
    before_s: float  # how long it had been running by then
    own_code: list[str]  # files whose packages count as the user's, wherever they are installed
    launcher_rank: int | None  # from the variables of mpiexec or Slurm
    name: str | None = None  # that `multiprocessing` or Ray gave it
    wall_s: float = 0.0
    cpu_s: float = 0.0
    peak_rss_bytes: int = 0
    ended: Literal["exit", "asked", "interrupted"] | None = None  # None while it runs, and after it was killed


PROCESS = State("process", Process)


class Cell(NamedTuple):
    """What IPython compiled under one file name, in a live notebook."""

    number: int  # as in the prompt `In[3]`
    skipped_lines: int  # of the cell, before the compiled text


CELLS = State("cells", dict[str, Cell])


@record
class ProbeWarning(Event):
    """A warning for the command's reply."""

    KIND = "warning"
    code: str
    message: str


@record
class HookFailed(Event):
    """The watcher named `hook` raised, or a hook that it depends on did, or does not fire."""

    KIND = "hook-failed"
    hook: str
    error: str
    traceback: str


@record
class Gap(Event):
    """A limit was reached, so some evidence is missing. If `sampled`, the check still ran on a part of everything."""

    KIND = "gap"
    evidence: str  # a watcher, or a part of what it records, such as `builds.programs`
    reason: str
    sampled: bool = False


@record
class Crash(Event):
    KIND = "crash"
    type: str
    message: str
    stack: Stack


@record
class Library:
    """An installed package that is built on JAX."""

    name: str
    version: str
    needs: str | None  # its requirement on jax


@record
class Refused(Event):
    KIND = "refusal"
    code: str
    message: str
    hint: str
    exit_code: Literal[2, 3, 4]
    wrong: str
    choices: list[str]


@record
class ProbeError(Event):
    KIND = "probe-error"
    traceback: str


# diagnose


class Floors:
    """The least that is worth recording, and so the least that a rule can report."""

    CONSTANT_BYTES = 4 << 20
    TEMPORARY_BYTES = 32 << 20
    EAGER_RESULT_BYTES = 4 << 20
    EQUATIONS = 300
    DONATION_BYTES = 2 << 20
    DONATION_GRACE_CALLS = 3  # an argument that is still alive this many calls later is being kept
    GROWTH_BYTES = 8 << 20
    ACCUMULATOR_STEPS = 64
    GAP_ERROR = 0.1  # how much narrowing changes the gaps between neighbours
    FLOAT64_NOISE = 1e-13  # relative to the values; a smaller gap between two is only rounding
    OFFSET_RATIO = 5.0  # of the values' size to their range


@record
class CallSite:
    name: str
    kind: FunctionKind
    plumbing: bool  # it indexes, or handles random keys
    stack: Stack
    count: int
    seconds: float
    backward: int = 0  # those among `count` that are the second half of a call which is differentiated from outside


@record
class Pace:
    name: str
    pace: list[tuple[int, float]]  # a sample of the step's call numbers, with their times


@record
class Calls:
    watchers: list[str]
    jit_disabled: bool
    import_s: float | None
    program_s: float
    trace_s: float
    compile_s: float
    compiles: int
    steps: int  # calls of anything but eager operations
    dispatches: int
    sites: list[CallSite]
    cpu_s: float = 0.0
    children_cpu_s: float = 0.0
    old_pmaps: int = 0  # compilations by the pmap of old JAX, which bypasses jit
    step: Pace | None = None
    compiles_by_name: dict[str, int] = field(default_factory=dict)  # of anything but eager operations


CALLS = State("calls", Calls)


class Difference(NamedTuple):
    """One thing that differs between two calls. `aspect` is what jit's cache is keyed on, such as type or static."""

    path: str
    aspect: str
    old: bool | int | str
    new: bool | int | str


@record
class Recompilation:
    seconds: float
    stack: Stack
    what: list[Difference]  # against the nearest earlier call
    dispatches: int | None = None  # that the program has made since the first compilation
    is_other_code: bool = False  # no earlier program of the function had just these primitives and closed-over flags
    has_other_shapes: bool = False  # none had just these shapes and lengths of loops inside it
    has_other_numbers: bool = False  # none had just these Python numbers in its equations


ClosedOverKind = Literal["arrays", "number", "size", "setting", "function", "object"]


class ClosedOver(NamedTuple):
    """A variable that a function reads without being passed it. A `setting` is compared by value, or never replaced."""

    name: str
    kind: ClosedOverKind
    varying: list[str]  # the numbers and arrays that were seen to differ, which are itself or inside it


@record
class Recompiled:
    """The compilations of one function, or of one eager operation at one place."""

    name: str
    kind: FunctionKind
    source: Frame | None
    stack: Stack
    by_library: bool  # a library or a tree map chose this operation's shapes
    first_s: float
    seconds: float = 0.0
    count: int = 0
    calls: int = 0
    changes: list[Recompilation] = field(default_factory=list)
    made_at: Stack = field(default_factory=list)
    closure: list[ClosedOver] | None = None  # of it, or of a static function, where that is made anew each time
    is_backward: bool = False  # it is the backward pass of a function, and `stack` is that of the call of `grad`
    is_pmap: bool = False


class Input(NamedTuple):
    name: str
    type: str
    bytes: int


@record
class LargestValue:
    bytes: int
    type: str
    stack: Stack
    primitive: str
    saved: bool  # for the backward pass


@record
class Constant:
    bytes: int
    type: str
    stack: Stack
    name: str | None


@record
class Repeat:
    """The equations that one stack of lines made. The stack of a recursion ends with its line twice."""

    stack: Stack
    equations: int
    times: int  # how often the very same equation was traced


@record
class Layout:
    """A sharding that the user chose, for an argument with a `name` or by a constraint with a `stack`."""

    bytes: int
    layout: str
    name: str | None = None
    stack: Stack = field(default_factory=list)


@record
class Layouts:
    arguments: list[Layout]
    constraints: list[Layout]


@record
class LoweredProgram:
    name: str
    kind: FunctionKind
    source: Frame | None
    stack: Stack
    seconds: float
    inputs: list[Input]  # the largest first
    largest: LargestValue | None


@record
class CompiledProgram(LoweredProgram):
    equations: int
    spread: Layouts | Literal[False]  # False for a program on one device
    updated: list[int]  # the element counts of arguments that have the type of a result
    temporary_bytes: int
    argument_bytes: int
    output_bytes: int
    limit_bytes: int | None
    rss_before_bytes: int
    repeats: list[Repeat] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    hlo: str | None = None  # a file in the run folder
    freed: bool = False  # for an eager operation: the program has let go of its result


@record
class Builds:
    repeated: list[Recompiled] = field(default_factory=list)
    programs: list[CompiledProgram] = field(default_factory=list)
    last_built: LoweredProgram | None = None  # before a crash


BUILDS = State("builds", Builds)


@record
class StaleValue:
    text: str
    stack: Stack
    old: str
    new: str
    function: str
    call: Stack


@record
class HostDraw:
    text: str
    stack: Stack
    in_loop: bool
    function: str
    calls: int
    traces: int


@record
class Counted:
    """A number that outlives a trace, and that the traced code changes."""

    text: str
    stack: Stack
    in_control_flow: bool
    is_used: bool  # another line of the traced code computes with it
    function: str
    calls: int
    traces: int


@record
class Baked:
    changed: list[StaleValue] = field(default_factory=list)
    draws: list[HostDraw] = field(default_factory=list)
    unwatched: list[str] = field(default_factory=list)  # as clauses, such as "a debugger already traces the program"
    counted: list[Counted] = field(default_factory=list)


BAKED = State("baked", Baked)


@record
class ReadSite:
    """A line that reads device values. A sync is its first read after a jitted call. Times leave compiling out."""

    stack: Stack
    by_user: bool
    first_step: int
    first_s: float
    last_step: int = -1
    last_s: float = 0.0
    in_callback: bool = False
    ways: dict[str, int] = field(default_factory=dict)
    reads: int = 0
    syncs: int = 0
    blocked_s: float = 0.0
    idle_s: float = 0.0  # from a sync until the next jitted call
    after: str | None = None  # the function that was called last
    library_depth: int | None = None  # how many of the stack's frames a library, such as a solver, has called
    hideable_s: float | None = None  # the shorter of each sync's wait and its idle time, summed
    bytes: int = 0  # of the first value that was read

    @property
    def calls_per_sync(self) -> float:
        return (self.last_step - self.first_step) / self.syncs


@record
class Reads:
    waited_s: float | None = None
    numpy: NumpyReads = "all"
    sites: list[ReadSite] = field(default_factory=list)


READS = State("reads", Reads)


class Timing(NamedTuple):
    measured_s: float
    missed_s: float  # how much longer the work went on


@record
class Interval:
    """Two reads of a clock with a dispatch between them. `pending` counts the times when its work had not ended."""

    start: Frame
    stack: Stack  # of the second read
    timeit: bool
    count: int = 0
    pending: int = 0
    samples: list[Timing] = field(default_factory=list)
    function: str = ""
    work: Stack = field(default_factory=list)


CLOCKS = State("clocks", list[Interval])


@record
class Draw:
    sampler: str
    stack: Stack  # empty for an eager draw
    by_user: bool


class LoopAround(NamedTuple):
    stack: Stack
    by_user: bool


@record
class KeyReuse:
    """Two draws from one key: in one call, in two turns of a compiled loop, or in two calls."""

    first: Draw
    second: Draw
    scope: Literal["call", "loop", "calls"]
    function: str
    stack: Stack
    count: int = 0
    calls: int | None = None  # from the line of the second call
    loop: LoopAround | None = None
    first_call: Stack = field(default_factory=list)
    second_call: Stack = field(default_factory=list)
    reseeded: bool = False  # the program set a seed again between the calls
    same_arguments: bool = False
    by_user: bool = False
    fixed_inside: bool = False  # the key depends on no argument
    made: Stack = field(default_factory=list)
    fork: Stack = field(default_factory=list)  # where the second key became a twin of the first, then the first's line
    meet: bool | None = None  # whether some result depends on both draws. None if that could not be followed.


KEYS = State("keys", list[KeyReuse])


@record
class Operation:
    primitive: str
    stack: Stack
    gradient: bool
    iteration: int | None


@record
class Origin:
    """Where a NaN or Inf came from. The fields of an operation are set when `made` is "op"."""

    made: Literal["op", "constant", "input", "unknown"]
    value: BadValue
    reason: str = ""  # why it is unknown
    argument: str | None = None
    function: str | None = None
    number: int | None = None  # of the call
    tested: bool = False  # the program itself asked whether a bad value is finite
    primitive: str = ""
    stack: Stack = field(default_factory=list)
    gradient: bool = False
    iteration: int | None = None
    dtype: str = ""
    operands: list[str] = field(default_factory=list)
    via_gradient: bool = False
    masked_forward: bool = False
    operand_argument: str | None = None  # the call's argument that the first operand is, or is a part of
    became_nan: Operation | None = None
    # For an operation of a library's, with no line of the user's inside the call:
    library_function: str | None = None
    fed_by: Stack = field(default_factory=list)  # the user's last line on the way to its operand


@record
class BadResult:
    """A NaN or Inf that the host read, that a loop carried on, that a jitted function returned, or that decided."""

    how: Literal["read", "carried", "returned", "decided"]
    at: Stack
    call: Stack
    value: BadValue
    function: str | None
    number: int | None
    all: bool = False  # no element is finite
    negative: bool = False  # it holds -inf, and no +inf
    origin: Origin | None = None
    growth: list[float] = field(default_factory=list)  # the largest size among the small values of the calls before it


@record
class Nans:
    deep: bool = False
    complete: bool = True
    reports: list[BadResult] = field(default_factory=list)


NANS = State("nans", Nans)


@record
class ReplayFailed(Event):
    KIND = "replay-failed"
    error: str


@record
class Narrowing:
    """What the cast to 32 bits did to some data. The last three fields are set when values were merged."""

    effect: Literal["wrapped", "overflowed", "underflowed", "merged"]
    target: str
    before: int | float
    type: str = ""
    stack: Stack = field(default_factory=list)
    name: str | None = None
    after: int | float | str | None = None
    gap: float | None = None
    spacing: float | None = None
    gap_error: float | None = None


@record
class Accumulator:
    """A 16-bit total. `exact` and `error` are known for one that a compiled loop carries."""

    over: Literal["loop", "calls"]
    stack: Stack
    outer: Stack
    steps: int
    dtype: str
    total: float
    stalled: float  # the share of updates that changed nothing
    exact: float | None = None
    error: float | None = None


@record
class Precision:
    narrowed: list[Narrowing] = field(default_factory=list)
    stalls: list[Accumulator] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


PRECISION = State("precision", Precision)


@record
class LargeArgument:
    """An argument, and what became of its largest array after the calls that were looked at."""

    name: str
    donated: bool
    bytes: int
    matched_bytes: int  # the part that has the types of results
    seen: int = 0
    fed_back: int = 0
    dropped: int = 0
    kept: int = 0
    first_kept: bool = False
    used_later: bool = False


@record
class LargeFunction:
    name: str
    source: Frame | None
    stack: Stack
    arguments: list[LargeArgument]
    free_bytes: int  # of results that reuse no donated argument
    calls: int = 0


@record
class Donor:
    name: str
    arguments: list[str]
    stack: Stack


@record
class Donation:
    functions: list[LargeFunction] = field(default_factory=list)
    last_donor: Donor | None = None


DONATION = State("donation", Donation)


class Share(NamedTuple):
    bytes: int
    arrays: int


@record
class MemorySample:
    time_s: float
    steps: int
    bytes: int
    lines: dict[str, Share]


@record
class AllocatingLine:
    stack: Stack
    type: str


@record
class Growth:
    samples: list[MemorySample] = field(default_factory=list)
    lines: dict[str, AllocatingLine] = field(default_factory=dict)


GROWTH = State("growth", Growth)


# collect-profile


@record
class ProfilePlan:
    """What the command line asks the probe to record."""

    step: str | None
    steps: int
    skip_steps: int
    duration_ms: float
    run_to_end: bool
    bounded: bool  # the user chose no size, so the trace is kept small
    fields: dict[str, Any]  # of JAX's ProfileOptions
    advanced: dict[str, tuple[str, Any]]  # each with the platform that it is for
    libtpu_flags: list[str]


@record
class LoopCount:
    name: str
    site: Frame | None
    calls: int


@record
class Loops:
    loops: list[LoopCount] = field(default_factory=list)
    jitted: list[str] = field(default_factory=list)
    found: bool = False  # the step that was asked for by name


LOOPS = State("loops", Loops)


@record
class RecordedSteps:
    name: str
    site: Frame | None
    skipped: int
    seconds: list[float] = field(default_factory=list)
    compiles: int = 0
    full: bool = False  # the recording ended early, because the trace had grown large


@record
class TraceSaved(Event):
    KIND = "trace"
    file: str
    step: RecordedSteps | None
    window_s: float | None


@record
class TraceLost(Event):
    KIND = "trace-lost"
    errno: int
    path: str


@record
class LibtpuFlags(Event):
    KIND = "libtpu-flags"
    flags: list[str]


# hlo-dot


class Kernel(NamedTuple):
    """A Pallas kernel, with the figures of its `cost_estimate` if it has one."""

    name: str
    sizes: list[int]  # the elements of each result
    flops: int | None
    transcendentals: int
    bytes: int


@record
class ModuleSaved(Event):
    """A module whose files are modules/NUMBER.*."""

    KIND = "module"
    name: str
    asked: bool  # rather than kept in case the program compiles nothing of its own
    variant: int
    definition: Frame | None
    number: int = 0
    main: str | None = None  # the script
    temp: int | None = None
    cached: bool = False
    shown_name: str | None = None  # for a pmap, whose module JAX names after a wrapper of its own
    kernels: list[Kernel] = field(default_factory=list)


@record
class ModuleLeftOut(Event):
    KIND = "left-out"
    name: str
    asked: bool


@record
class BadStableHlo(Event):
    KIND = "bad-stablehlo"
    message: str


# compare


class ProgramMemory(TypedDict):
    argument: int
    output: int
    temp: int
    alias: int


class SavedProgram(TypedDict):
    file: str  # of its HLO text
    memory: ProgramMemory | None


@record
class StepTime:
    name: str
    calls: int
    period_ms: float


@record
class ScriptRun:
    """One run of a script. The fields from `rss` on are set once it has ended well."""

    compile_count: int = 0
    compile_ms: float = 0.0
    own_ms: float = 0.0  # what the probe itself took
    programs: list[SavedProgram] = field(default_factory=list)
    step: StepTime | None = None
    rss: int | None = None
    device_peak: int | None = None
    device: str | None = None
    build_ms: float | None = None  # of a timed run: tracing, lowering and compiling
    warm_ms: float | None = None  # and all the rest of it, except for imports


SCRIPT_RUN = State("watch", ScriptRun)


# env and devices


class ConfigOption(TypedDict):
    value: Any
    type: str
    allowed: list[Any] | None
    help: str | None


class Package(TypedDict):
    version: str | None  # None when its metadata is damaged
    requires: list[str] | None  # only for JAX itself


class Device(TypedDict):
    id: int
    platform: str
    kind: str
    process_index: int
    limit_bytes: int | None  # what JAX's allocator may use


@record
class Stage(Event):
    """A stage that may end the process has begun, or, with no name, has ended well."""

    KIND = "stage"
    name: Literal["import", "backend"] | None


@record
class StageRaised(Event):
    KIND = "raised"
    stage: Literal["import", "backend"]
    error: str


@record
class LibraryImported(Event):
    KIND = "library"
    module: str
    library: Library
    error: str | None


@record
class Stuck(Event):
    KIND = "stuck"
    at: str  # where the main thread was at the timeout


@record
class Complaint(Event):
    KIND = "complaint"
    text: str  # what JAX logged or warned of


@record
class Installed(Event):
    KIND = "packages"
    packages: dict[str, Package]
    libtpu: str | None
    cuda_libraries: list[str]  # those that wheels brought


@record
class Imported(Event):
    KIND = "imported"
    version: str


@record
class Config(Event):
    KIND = "config"
    options: dict[str, ConfigOption]
    read: list[str]  # the environment variables that the import read


@record
class NamedInSource(Event):
    KIND = "named"
    variables: list[str]
    options: list[str]


@record
class BackendStarted(Event):
    KIND = "devices"
    backend: str
    device_count: int
    local_device_count: int
    process_index: int
    process_count: int
    device_kinds: list[str]
    devices: list[Device]


@record
class GpuReady(Event):
    """The CUDA plugin loaded, and its start was stopped before it made a context."""

    KIND = "gpu-ready"
    count: int
    backend: str


@record
class Platforms(Event):
    KIND = "platforms"
    known: list[str]
    errors: dict[str, str]


@record
class LoadedLibraries(Event):
    KIND = "loaded"
    libraries: list[str]
