"""One side of a function comparison. Each public method of `Worker` is a request that the CLI can make."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import inspect
import re
import statistics
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypedDict

from .. import frames, target
from ..hooks import events, internals
from ..hooks.events import Bus
from ..hooks.internals import is_key
from ..records import SavedProgram
from ..session import Session, Watch
from ..stored import (
    ORDINARY_REGIMES,
    REGIMES,
    Entry,
    State,
    applies,
    data_in,
    generate,
    generate_edge,
    is_array,
    is_inexact,
    load,
    nudged,
    open_value,
    restore_point,
    store,
    to_host,
    user_modules,
)
from .compare_script import describe_program

if TYPE_CHECKING:
    from ..program.trail import TrailPoint

Reply = dict[str, Any]

_GLOBALS_DEPTH = 6
_TRACING_S = 60


class Trial(TypedDict):
    """One set of inputs. Both sides make the same values from it."""

    regime: str
    variant: int  # a place in VARIANTS, or the number of a key
    only: int | None  # the one array, among those that the regime applies to, that it changes; None for all


class Evaluation(TypedDict):
    """The request `evaluate`. `oracle` takes the same."""

    trial: Trial
    grad: bool
    file: str  # where to store the results
    nudge: float  # moves the inputs by this many times a few roundings
    other_rounding: bool  # moves every rounded value inside the function too
    draw: int  # seeds both
    limit_s: float | None  # the process ends itself after this long


class Error(TypedDict):
    type: str
    message: str
    stack: frames.Stack


class Failed(TypedDict):
    """The reply to any request during which the function raised."""

    error: Error


class InputLeaf(TypedDict):
    shape: list[int]
    bytes: int
    digest: tuple[str, int]


class MadeInputs(TypedDict):
    jitted: bool
    leaves: list[InputLeaf]
    arrays_in: dict[str, int]  # how many arrays each regime applies to


class Prepared(TypedDict):
    first_call_ms: float
    compile_ms: float
    compile_count: int
    donated: list[str]
    updated: dict[str, bool]  # the leaves of the arguments that it changes, and whether an object or a ref holds each
    output_bytes: int
    device: str
    programs: list[SavedProgram]


class Evaluated(TypedDict):
    leaves: dict[str, Entry]
    gaps: dict[str, str]  # the parts of the result that could not be opened, each with the reason
    outline: str
    grad_error: Error | None
    seconds: float


class NarrowResult(TypedDict):
    dtype: str
    stack: frames.Stack


class InFloat64(Evaluated):
    narrow: list[NarrowResult] | None  # None, like `random`, when the function cannot be traced
    random: bool | None


class Mishaps(TypedDict):
    mishaps: list[str] | None  # of trail.MISHAPS; None when the function cannot be traced


class Trail(TypedDict):
    points: list[TrailPoint]


class Worker:
    def __init__(self, session: Session) -> None:
        self.session, self.inputs = session, session.target["inputs"]
        self.compiles: list[tuple[Any, float]] = []
        self.counting = False  # our own small programs are not the function's
        self.donated: set[int] = set()
        self.updates: set[str] = set()  # leaves of the arguments that either side changes in place
        self.rewritten: set[str] = set()  # globals that the first call changed, and a later one may write unchanged
        self.traces: dict[str, Any] = {}  # what was made from the function's jaxpr, or None where that failed
        self.scope = contextlib.ExitStack()
        Watch(session, {"compile": self._subscribe})
        self.function = target.load_function(session.target)

    def _subscribe(self, bus: Bus) -> None:
        def compiled(event: events.Compiled) -> None:
            if self.counting:
                self.compiles.append((event.executable, event.seconds))

        bus.subscribe("compile", events.Compiled, compiled)

    def make_inputs(self, own_maker: bool) -> MadeInputs:
        """With `own_maker`, a function of the maker's name beside the target makes them, from this side's classes."""
        import jax

        inputs, path = self.inputs, list(sys.path)
        if own_maker and hasattr(target.import_home(self.session.target), inputs["maker"]["function"].split(".")[0]):
            inputs = {**inputs, "maker": {**self.session.target, "function": inputs["maker"]["function"]}}
        arguments = target.make_arguments(inputs, self.function)
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]  # late imports find this side first
        named, self.tree = jax.tree_util.tree_flatten_with_path(arguments)
        self.names = [f"args{jax.tree_util.keystr(path)}" for path, _ in named]
        self.leaves = [leaf for _, leaf in named]
        described = [
            InputLeaf(shape=list(host.shape), bytes=host.nbytes, digest=(host.dtype.name, zlib.crc32(host.tobytes())))
            for host in (to_host(self.leaves[index]) for index in self._numeric())
        ]
        arrays_in = {regime: len(self._changed_by(regime)) for regime in REGIMES}
        return MadeInputs(jitted=hasattr(self.function, "lower"), leaves=described, arrays_in=arrays_in)

    def _changed_by(self, regime: str) -> list[int]:
        return [index for index, leaf in enumerate(self.leaves) if applies(regime, leaf)]

    def _numeric(self) -> list[int]:
        return [i for i, leaf in enumerate(self.leaves) if is_array(leaf) or type(leaf) in (int, float, complex)]

    def export_inputs(self, positions: list[int], file: str) -> Reply:
        numeric = self._numeric()
        return {"entries": store(((str(n), self.leaves[numeric[n]]) for n in positions), file)}

    def adopt_inputs(self, entries: list[Entry]) -> Reply:
        numeric = self._numeric()
        for entry in entries:
            index = numeric[int(entry["name"])]
            self.leaves[index] = _place(load(entry).copy(), self.leaves[index])
        return {}

    def prepare(self, jit: bool, eager: bool) -> Prepared:
        """Make the first call. `jit` puts a plain function under jax.jit, and `eager` turns jit off."""
        import jax
        import numpy as np

        self.scope.close()
        self.scope.enter_context(target.mesh_context(self.inputs))
        self.scope.enter_context(jax.disable_jit() if eager else contextlib.nullcontext())
        self.callable, self.passed = self.function, list(range(len(self.tree.children())))
        leaves = self.leaves
        if jit or hasattr(self.function, "lower"):  # else every call would time a transfer from the host
            leaves = [jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        if jit:
            arguments = self.tree.unflatten(leaves)
            self.callable, kept = target.jitted(_refusing_updates(self.function), arguments)
            self.passed = [i for i, argument in enumerate(arguments) if any(argument is other for other in kept)]
        copies = _copies(leaves)
        self.compiles.clear()
        self.is_eager, self.runs_python = eager, eager or not hasattr(self.callable, "lower")
        outputs: list[Any] = []
        self.wait: Callable[[Any], Any] = lambda result: outputs.extend(_wait_for_all(result))
        arguments = self._arguments(copies)
        modules = user_modules()  # what a module sets while the call imports it is no result
        held, globals_before = _state(arguments), self._globals(modules)
        restore = self._restore_point()
        try:
            first_call_s, result = self._timed(arguments)
        except Exception:
            restore()  # a failed attempt at jit must leave no tracer behind
            raise
        self.leaves = leaves
        self.donated = {i for i, leaf in enumerate(copies) if isinstance(leaf, jax.Array) and leaf.is_deleted()}
        self.rewritten = _maybe_rewritten(globals_before, self._globals(modules))
        in_tree = set(map(id, jax.tree.leaves(result)))
        hides_work = any(isinstance(leaf, Iterator) for leaf in jax.tree.leaves(result)) or any(
            isinstance(leaf, jax.Array) and id(leaf) not in in_tree for leaf in outputs
        )
        self.wait = _wait_for_all if hides_work else jax.block_until_ready
        reply = Prepared(
            first_call_ms=first_call_s * 1e3,
            compile_ms=sum(seconds for _, seconds in self.compiles) * 1e3,
            compile_count=len(self.compiles),
            donated=[self.names[index] for index in sorted(self.donated)],
            updated=_updated(held, arguments, outputs),
            output_bytes=sum(internals.size_bytes(leaf) for leaf in outputs if is_array(leaf)),
            device=jax.devices()[0].device_kind,
            programs=[],
        )
        with self.session.guard("programs"):
            reply["programs"] = self._describe_programs()
        return reply

    def _globals(self, modules: Sequence[ModuleType] = ()) -> State:
        """A compiled call runs no Python, and so writes no global."""
        return _global_state(self.function, modules or user_modules()) if self.runs_python else State({})

    def track_updates(self, names: list[str]) -> Reply:
        """Treat these leaves of the arguments, as they are after a call, as outputs."""
        self.updates = set(names)
        return {}

    def _describe_programs(self) -> list[SavedProgram]:
        executables = [executable for executable, _ in self.compiles]
        if not executables and hasattr(self.callable, "lower"):  # it was compiled while its module was imported
            executables = [self.callable.lower(*self._arguments(self.leaves)).compile().runtime_executable()]
        return [describe_program(executable, self.session.folder, n) for n, executable in enumerate(executables)]

    def _arguments(self, leaves: list[Any]) -> list[Any]:
        arguments = self.tree.unflatten(leaves)
        return [arguments[index] for index in self.passed]

    def _timed(self, arguments: list[Any]) -> tuple[float, Any]:
        import jax

        self.counting = True
        try:
            start = time.perf_counter()
            result = self.callable(*arguments)
            self.wait(result)
            if self.updates:
                jax.block_until_ready(list(map(internals.ref_contents, jax.tree.leaves(arguments))))
            jax.effects_barrier()
            return time.perf_counter() - start, result
        finally:
            self.counting = False

    def time_calls(self, seconds: float) -> Reply:
        """Time calls one by one for about this long: three at least, unless they are slow."""
        self.compiles.clear()
        times: list[float] = []
        start, collecting = time.perf_counter(), gc.isenabled()
        gc.disable()
        while not times or time.perf_counter() - start < seconds * (1 if len(times) >= 3 else 5):
            leaves = list(self.leaves)
            for index, copy in zip(self.donated, _copies([leaves[index] for index in self.donated]), strict=True):
                leaves[index] = copy
            times.append(self._timed(self._arguments(leaves))[0] * 1e3)
        if collecting:
            gc.enable()
        return {"ms": times, "compiles": len(self.compiles)}

    def dispatch_floor(self) -> Reply:
        """The time of a compiled call that takes these arrays and does next to nothing."""
        import jax

        arrays = [leaf for leaf in self.leaves if isinstance(leaf, jax.Array)]
        nothing, times = jax.jit(lambda *_: 0.0, keep_unused=True), []
        with jax.disable_jit(False):
            for _ in range(21):
                start = time.perf_counter()
                jax.block_until_ready(nothing(*arrays))
                times.append(time.perf_counter() - start)
        return {"ms": statistics.median(times) * 1e3}

    def evaluate(self, request: Evaluation) -> Evaluated:
        """Store the results on one set of inputs."""
        leaves = self._inputs_in(request["trial"], request["nudge"], request["draw"])
        if request["other_rounding"]:
            return self._outputs_with_other_rounding(leaves, request)
        with _time_limit(request["limit_s"]):
            return self._outputs(leaves, request["grad"], request["file"])

    def oracle(self, request: Evaluation) -> InFloat64:
        """Store the outputs for the same inputs in float64, and say what was still computed in less."""
        import jax

        leaves, was_on = self._inputs_in(request["trial"]), jax.config.jax_enable_x64
        jax.config.update("jax_enable_x64", True)
        try:
            leaves = [x.astype(_wide_dtype(x)) if is_inexact(x) else x for x in leaves]
            evaluated = self._outputs(leaves, request["grad"], request["file"])
            reply: InFloat64 = {**evaluated, "narrow": None, "random": None}
            with contextlib.suppress(Exception):  # a function that cannot be traced cannot be inspected
                with jax.disable_jit(False):
                    equations = list(_equations(self._trace(leaves, grad=False)[0].jaxpr))
                reply["random"] = any(equation.primitive.name == "random_bits" for equation in equations)
                reply["narrow"] = list(_narrow_results(equations))[:20]
            return reply
        finally:
            jax.config.update("jax_enable_x64", was_on)

    def mishaps(self, trial: Trial) -> Mishaps:
        """Whether an index leaves its array on these inputs, or an integer overflows."""
        import jax

        from ..program import trail

        leaves = self._inputs_in(trial)
        with jax.disable_jit(False):
            try:
                if "mishaps" not in self.traces:
                    self.traces["mishaps"] = trail.integer_mishaps(self._trace(leaves, grad=False)[0], _TRACING_S)
                return Mishaps(mishaps=self.traces["mishaps"] and self.traces["mishaps"](*_arrays(leaves)))
            except Exception:
                self.traces["mishaps"] = None
                return Mishaps(mishaps=None)

    def trail(self, trial: Trial, names: list[str], compiled: bool, afresh: bool, seconds: float) -> Trail:
        """The values on the way to the results of these names. `afresh` traces jitted functions again."""
        import jax

        from ..program import trail

        leaves = self._inputs_in(trial)
        if afresh:  # a cached derivative rule has the lines of its caller
            jax.clear_caches()
        with internals.lines_of_derivative_rules():
            jaxpr, _ = self._trace(leaves, any(name.startswith("grad ") for name in names), names)
        return Trail(points=trail.trail_of(jaxpr, _arrays(leaves), seconds, compiled=compiled))

    def _inputs_in(self, trial: Trial, nudge: float = 0, draw: int = 0) -> list[Any]:
        import numpy as np

        seed, regime, leaves = self.inputs["seed"] % 2**32, trial["regime"], list(self.leaves)
        generating, nudging = np.random.RandomState([seed, 1]), np.random.RandomState([seed, 2, draw])
        if regime in ORDINARY_REGIMES[1:]:
            for index in self._changed_by(regime):
                leaves[index] = _place(generate(regime, leaves[index], generating), leaves[index])
        elif regime not in ("normal", "given"):
            generating = np.random.RandomState([seed, 4, trial["variant"]])
            changed = self._changed_by(regime)
            for index in changed if trial["only"] is None else [changed[trial["only"]]]:
                host = generate_edge(regime, trial["variant"], to_host(leaves[index]), generating)
                leaves[index] = _place(host, leaves[index])
        if nudge:
            leaves = [_place(nudged(np.asarray(x), nudge, nudging), x) if is_inexact(x) else x for x in leaves]
        return leaves

    def _restore_point(self) -> Callable[[], None]:
        return restore_point([*map(vars, user_modules()), *self.leaves])

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Each call starts from the same globals and objects, however many calls this side has made."""
        restore = self._restore_point()
        try:
            yield
        finally:
            restore()

    def _outputs(self, leaves: list[Any], grad: bool, file: str) -> Evaluated:
        start = time.perf_counter()
        # Against jit, state that moves on from call to call is the very thing to find.
        with self._leaving_no_trace() if self.runs_python and not self.is_eager else contextlib.nullcontext():
            arguments, globals_before = self._arguments(_copies(leaves)), self._globals()
            result = self.callable(*arguments)
            named, gaps = self._results(result, arguments)
            globals_after = self._globals()
            written = {*globals_after.changed_since(globals_before), *self.rewritten}
            named += [(name, leaf) for name, leaf in globals_after.leaves.items() if name in written]
            named = [(name, leaf) for name, leaf in named if not _is_traced(leaf)]
            entries = store(named, file)
        grad_error = None
        if grad:
            try:
                with self._leaving_no_trace():
                    entries += store(self._gradients(leaves), f"{file}-grad")
            except Exception as error:
                grad_error = _describe_error(error)
        return Evaluated(
            leaves={entry["name"]: entry for entry in entries},
            gaps=dict(gaps),
            outline=outline(result),
            grad_error=grad_error,
            seconds=time.perf_counter() - start,
        )

    def _results(self, result: Any, arguments: list[Any]) -> tuple[list[tuple[str, Any]], list[tuple[str, str]]]:
        """The leaves of what a call returned and of what it changed in its arguments, and what cannot be opened."""
        passed_in = [leaf for leaf in self.leaves if inspect.isfunction(leaf)]  # such as a model's activation
        named, gaps = open_value("out", result, consume=True, skip=passed_in)
        if self.updates:
            named += [(f"updated {n}", leaf) for n, leaf in _state(arguments).leaves.items() if n in self.updates]
        named = [(name, internals.ref_contents(leaf)) for name, leaf in named]
        return [(name, leaf) for name, leaf in named if not _is_deleted(leaf)], gaps

    def _outputs_with_other_rounding(self, leaves: list[Any], request: Evaluation) -> Evaluated:
        import jax

        from ..program import trail

        with jax.disable_jit(False):
            if "rounding" not in self.traces:
                jaxpr, names = self._trace(leaves, request["grad"])
                self.traces["rounding"] = trail.with_other_rounding(jaxpr, _TRACING_S), names
            function, names = self.traces["rounding"]
            with _time_limit(request["limit_s"] and request["limit_s"] + _TRACING_S):
                entries = store(zip(names, function(request["draw"], *_arrays(leaves)), strict=True), request["file"])
        return Evaluated(leaves={one["name"]: one for one in entries}, gaps={}, outline="", grad_error=None, seconds=0)

    def _trace(self, leaves: list[Any], grad: bool, wanted: Sequence[str] = ()) -> tuple[Any, list[str]]:
        """The jaxpr from the arrays among the leaves to the results, or to the `wanted` ones, and their names."""
        import jax

        names: list[str] = []

        def call(*arrays: Any) -> list[Any]:
            tracers = iter(arrays)
            traced = [next(tracers) if is_array(leaf) else leaf for leaf in leaves]
            arguments, globals_before = self._arguments(traced), self._globals()
            with self._leaving_no_trace():
                named, _ = self._results(self.callable(*arguments), arguments)
                globals_after = self._globals()
            named += [(name, globals_after.leaves[name]) for name in globals_after.changed_since(globals_before)]
            if grad:
                named += self._gradients(traced)
            named = [(name, leaf) for name, leaf in named if is_array(leaf) and (name in wanted or not wanted)]
            names.extend(name for name, _ in named)
            return [leaf for _, leaf in named]

        leaves = _copies(leaves)
        with self._leaving_no_trace():
            return jax.make_jaxpr(call)(*_arrays(leaves)), names

    def _gradients(self, leaves: list[Any]) -> list[tuple[str, Any]]:
        """Pull back seeded weights. Equal weights would give zero for any output that is normalised."""
        import jax
        import numpy as np

        if not any(map(_is_traced, leaves)):
            leaves = _copies(leaves)
        positions = [index for index, leaf in enumerate(leaves) if is_inexact(leaf)]

        def call(*floats: Any) -> list[Any]:
            changed = dict(zip(positions, floats, strict=True))
            result = self.callable(*self._arguments([changed.get(index, leaf) for index, leaf in enumerate(leaves)]))
            return [leaf for _, leaf in open_value("", result, consume=True)[0] if is_inexact(leaf)]

        outputs, pull_back = jax.vjp(call, *(leaves[index] for index in positions))
        if not positions or not outputs:
            raise TypeError("it has no floating-point input array, or no floating-point output")
        rng = np.random.RandomState([self.inputs["seed"] % 2**32, 3])
        weights = [rng.randint(-8, 9, out.shape) / 4 if out.shape else np.ones(()) for out in outputs]  # exact in f8
        gradients = pull_back([_place(weight, out) for weight, out in zip(weights, outputs, strict=True)])
        return [(f"grad {self.names[index]}", gradient) for index, gradient in zip(positions, gradients, strict=True)]


@contextlib.contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Nothing can interrupt a compiled loop, so the process ends, and leaves its stack in the log."""
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _arrays(leaves: list[Any]) -> list[Any]:
    return list(filter(is_array, leaves))


def _is_traced(value: Any) -> bool:
    import jax

    return isinstance(value, jax.core.Tracer)


def _is_deleted(value: Any) -> bool:
    return not _is_traced(value) and hasattr(value, "is_deleted") and value.is_deleted()


def _is_ref(value: Any) -> bool:
    return internals.ref_contents(value) is not value


def _state(arguments: Sequence[Any]) -> State:
    return State({"args": list(arguments)})


def _global_state(function: Any, modules: Sequence[ModuleType]) -> State:
    """The data in the user's modules. That of the function's own has no module name, which may differ between sides."""
    variables = {}
    for module in modules:
        prefix = "" if module.__name__ == getattr(function, "__module__", None) else f"{module.__name__}."
        variables.update({f"global {prefix}{name}": value for name, value in data_in(module).items()})
    return State(variables, _GLOBALS_DEPTH)


def _maybe_rewritten(before: State, after: State) -> set[str]:
    """The globals that a call changed, and that the next one could write again without a sign of it.

    A JAX array is a new object whenever it is written, and an item that was appended to a list stays as it is.
    """
    import jax

    changed = [name for name in after.changed_since(before) if not isinstance(after.leaves[name], jax.Array)]
    return {name for name in changed if name in before.leaves or not re.search(r"\[\d+\]", name)}


def _updated(held: State, arguments: Sequence[Any], outputs: Sequence[Any]) -> dict[str, bool]:
    """What a call changed in its arguments and did not return; each with whether an object or a ref holds it."""
    returned, state = set(map(id, outputs)), _state(arguments)
    changed = set(state.changed_since(held))
    return {
        name: _is_ref(leaf) or "." in re.sub(r"\[.*?\]", "", name)
        for name, leaf in state.leaves.items()
        if _is_ref(leaf) or (name in changed and id(leaf) not in returned)
    }


def _refusing_updates(function: Callable[..., Any]) -> Callable[..., Any]:
    """jax.jit hands a function copies of its arguments' objects, and drops what it does to them and to globals."""

    @functools.wraps(function, updated=())
    def checked(*arguments: Any) -> Any:
        held, globals_before = _state(arguments), _global_state(function, user_modules())
        result = function(*arguments)
        outputs = [leaf for _, leaf in open_value("", result)[0]]
        for name, in_object in _updated(held, arguments, outputs).items():
            if in_object and not _is_ref(held.leaves.get(name)):
                raise TypeError(f"it updates {name} in place, and jax.jit would lose that")
        globals_after = _global_state(function, user_modules())
        for name in globals_after.changed_since(globals_before):
            if _is_traced(globals_after.leaves[name]):
                raise TypeError(f"it writes the {name}, and jax.jit would lose that")
        return result

    return checked


def outline(tree: Any) -> str:
    """The containers of a pytree, without the module names and addresses that differ between two processes."""
    import jax

    def describe(node: Any) -> str:
        if node.node_data() is None:
            return "*"
        return f"{node.node_data()[0].__name__}({', '.join(map(describe, node.children()))})"

    return describe(jax.tree.structure(tree))


def _wide_dtype(array: Any) -> str:
    return "complex128" if array.dtype.kind == "c" else "float64"


def _copies(leaves: list[Any]) -> list[Any]:
    """Leaves that a call may donate or change."""
    import jax

    def copy(leaf: Any) -> Any:
        return jax.new_ref(leaf[...].copy()) if _is_ref(leaf) else leaf.copy() if is_array(leaf) else leaf

    return jax.block_until_ready(list(map(copy, leaves)))


def _place(host: Any, like: Any) -> Any:
    """Host values in the form of `like`: its kind of object, its dtype and its sharding."""
    import jax

    if not is_array(like):
        return type(like)(host)
    if not isinstance(like, jax.Array) or _is_traced(like):
        return host.astype(like.dtype)
    if is_key(like):
        host = jax.random.wrap_key_data(host, impl=jax.random.key_impl(like))
    else:
        host = host.item() if like.weak_type and not like.shape else host.astype(like.dtype)
    return jax.device_put(host, like.sharding if like.committed else None)


def _wait_for_all(result: Any) -> list[Any]:
    """The leaves of a result, when they are ready. JAX alone would neither look into objects nor run a generator."""
    import jax

    return jax.block_until_ready([leaf for _, leaf in open_value("", result, consume=True)[0]])


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        for inner in internals.inner_jaxprs(equation):
            yield from _equations(getattr(inner, "jaxpr", inner))
        yield equation


def _narrow_results(equations: list[Any]) -> Iterator[NarrowResult]:
    import jax.numpy as jnp

    for equation in equations:
        for dtype in (getattr(variable.aval, "dtype", None) for variable in equation.outvars):
            if dtype is not None and jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits < 64:
                yield {"dtype": dtype.name, "stack": internals.traceback_frames(equation.source_info.traceback)}


def _describe_error(error: BaseException) -> Error:
    stack = frames.traceback_stack(error.__traceback__)
    return {"type": type(error).__name__, "message": str(error).strip().split("\n\n")[0][:500], "stack": stack}


def main(session: Session) -> None:
    def serve() -> None:
        worker = Worker(session)

        def answer(request: Reply) -> Reply:
            try:
                return getattr(worker, request.pop("do"))(**request)
            except target.Refusal:
                raise
            except Exception as error:
                traceback.print_exc()
                return dict(Failed(error=_describe_error(error)))

        session.serve(answer)

    session.run(serve)
