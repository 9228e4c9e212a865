"""Evaluate a jaxpr again to learn what a comparison needs to know about its inner values.

`trail_of` summarises every value, so that two programs can be searched for the line where they part.
`with_other_rounding` shows how far rounding can move each result, and `integer_mishaps` whether an index left its
array. None of the user's Python runs again, and no side effect is repeated.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from ..frames import Stack
from ..hooks import internals
from ..hooks.internals import is_key
from ..host import now
from . import graphs
from .replay import CannotReplay, Replay

MAX_POINTS = 30_000
MAX_HELD_BYTES = 1 << 30
MAX_ITERATIONS = 128  # of one loop, op by op; the rest run compiled
_CHUNK = 1 << 18
_MASK_FILLS = -(10.0 ** np.arange(4, 31))
_LOOP_SHARE = 0.25  # of the time that is left, for one loop's iterations

# These primitives only pick or move elements.
_MOVES = re.compile(
    r"broadcast_in_dim|concatenate|copy|(dynamic_)?(update_)?slice|gather|pad|reshape|rev|scatter|select_n|split"
    r"|squeeze|stack|transpose"
)
# Nor do these round. A program may test their results for equality with their operands.
_EXACT = re.compile(
    _MOVES.pattern + r"|abs|ceil|clamp|(bitcast_)?convert_(element_)?type|floor|iota|(cum|reduce_(window_)?)?(max|min)"
    r"|neg|round|sign|sort|stop_gradient|top_k"
)


class Summary(TypedDict):
    """Only `in_order` and `size` change when an array is transposed, shuffled or broadcast."""

    size: int
    epsilon: float  # of its dtype, and 0 for integers
    least: float  # this and the next five take NaN and Inf as 0
    most: float
    mean: float
    mean_abs: float
    rms: float
    mean_log: float  # of the magnitudes that are not zero, which small elements move as much as large ones
    nan_share: float
    inf_share: float  # with the stand-ins for -Inf that masks use, such as -1e9
    in_order: float  # a sum with fixed random weights, about as large as `rms`


class TrailPoint(TypedDict):
    """One value of a program. A trail lists them in the order of their making."""

    summary: Summary
    stack: Stack  # empty for an argument or a constant
    operation: str  # the primitive with its plain parameters and literal operands; empty for an argument or a constant
    moves: bool  # whether it only picks or moves elements
    site: int  # equal for the values that one operation makes in the iterations of a loop
    sources: list[int]  # the places in the trail of its operands
    is_output: bool


def trail_of(jaxpr: Any, arguments: Sequence[Any], seconds: float, *, compiled: bool = False) -> list[TrailPoint]:
    """Every value that the jaxpr computes from its flat arguments, op by op. Raises CannotReplay with the reason.

    With `compiled`, one program computes them all, so XLA simplifies them as under jit. Loops are then not entered.
    """
    trail = _Trail(seconds, compiled)

    def follow(*values: Any) -> list[Any]:
        for result in trail.evaluate(jaxpr, [trail.given(value) for value in values]):
            if result.place is not None:
                trail.points[result.place]["is_output"] = True
        return trail.held

    try:
        with jax.disable_jit(False):
            if compiled:
                values = jax.jit(follow)(*arguments)
                for point, value in zip(trail.points, values, strict=True):
                    point["summary"] = summarise(value)
            else:
                follow(*arguments)
    except CannotReplay:
        raise
    except Exception as error:
        raise CannotReplay(f"evaluating it op by op raised {type(error).__name__}") from error
    return trail.points


class EagerTrail:
    """The trail of calls as they are dispatched one by one. A jitted call among them counts as one operation."""

    def __init__(self) -> None:
        self.points: list[TrailPoint] = []
        self._places: dict[int, tuple[int, weakref.ref[Any]]] = {}

    def add(self, name: str, site: int, stack: Stack, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        known = (self._places.get(id(internals.storage(value))) for value in arguments)
        sources = [place for place, _ in filter(None, known)]
        for position, result in enumerate(results):
            array = internals.storage(result)
            if not isinstance(array, internals.array_class()):
                continue
            self._places[id(array)] = (
                len(self.points),
                weakref.ref(array, functools.partial(self._places.pop, id(array))),
            )
            point = TrailPoint(
                summary=summarise(result),
                stack=stack[:1],
                operation=name,
                moves=bool(_MOVES.fullmatch(name)),
                site=hash((site, position, result.shape)),
                sources=sources,
                is_output=False,
            )
            self.points.append(point)


class _Tracked(NamedTuple):
    value: Any
    place: int | None = None  # in the trail; None for a literal


class _Trail(Replay):
    """Its values are `_Tracked`."""

    def __init__(self, seconds: float, compiled: bool) -> None:
        super().__init__(seconds)
        self.points: list[TrailPoint] = []
        self.held: list[Any] = []  # when compiled, the value of each point, to be summarised after the run
        self._held_bytes = 0
        self._compiled = compiled
        self._stack: Stack = []  # of the innermost equation whose own traceback can be trusted
        self._trusts_lines = True
        self._site = 0

    def given(self, value: Any) -> _Tracked:
        return self._add(value, [], "", [])

    def constant(self, value: Any) -> _Tracked:
        return self.given(value) if np.ndim(value) or is_key(value) else _Tracked(value)

    def _add(self, value: Any, stack: Stack, operation: str, sources: Sequence[_Tracked], output: int = 0) -> _Tracked:
        is_array = isinstance(value, jax.Array | np.ndarray | np.generic | int | float) or hasattr(value, "__array__")
        if not is_array or getattr(value, "dtype", None) == jax.dtypes.float0:
            return _Tracked(value)
        self._held_bytes = internals.size_bytes(value) + (self._held_bytes if self._compiled else 0)
        if len(self.points) >= MAX_POINTS or self._held_bytes > MAX_HELD_BYTES:
            raise CannotReplay("its values are too many or too large to follow")
        if self._compiled:
            self.held.append(value)
        point = TrailPoint(
            summary=summarise(0 if self._compiled else value),
            stack=stack[:1],
            operation=operation,
            moves=bool(_MOVES.fullmatch(operation.partition(" ")[0])),
            site=hash((self._site, output, np.shape(value))) if operation else len(self.points),
            sources=[source.place for source in sources if source.place is not None],
            is_output=False,
        )
        self.points.append(point)
        return _Tracked(value, len(self.points) - 1)

    def apply(self, equation: Any, operands: list[_Tracked]) -> list[_Tracked]:
        outer = self._stack, self._trusts_lines, self._site
        if self._trusts_lines:
            self._stack = graphs.stack(equation) or self._stack
            self._trusts_lines = not graphs.is_jax_function(equation)
        traceback = equation.source_info.traceback
        written_at = traceback and internals.traceback_key(traceback, None)
        self._site = hash((self._site, written_at, equation.primitive.name, internals.is_backward(equation)))
        try:
            inside = self._inside(equation, operands)
            return self._whole(equation, operands, operands) if inside is None else inside
        finally:
            self._stack, self._trusts_lines, self._site = outer

    def _whole(self, equation: Any, operands: list[_Tracked], sources: list[_Tracked]) -> list[_Tracked]:
        values = super().apply(equation, [operand.value for operand in operands])
        plain = {key: value for key, value in equation.params.items() if _is_plain(value) and "shape" not in key}
        literals = [f"{operand.value}" for operand in operands if operand.place is None]
        operation = f"{equation.primitive.name} {plain} {literals}"
        return [self._add(value, self._stack, operation, sources, index) for index, value in enumerate(values)]

    def _inside(self, equation: Any, operands: list[_Tracked]) -> list[_Tracked] | None:
        if (inner := _plain_call(equation)) is not None:
            is_random = any(is_key(operand.value) for operand in operands) and not self._trusts_lines
            return None if is_random else self.evaluate(inner, operands)
        if self._compiled or not self._trusts_lines:  # the loops inside JAX's own functions tell nothing
            return None
        if loop := graphs.Loop.of(equation):
            return self._inside_loop(equation, loop, operands)
        if equation.primitive.name == "cond":
            results = self.evaluate(equation.params["branches"][int(operands[0].value)], operands[1:])
            return [self._add(one.value, self._stack, "cond", [one, operands[0]]) for one in results]
        return None

    def _inside_loop(self, equation: Any, loop: graphs.Loop, operands: list[_Tracked]) -> list[_Tracked] | None:
        """Follow the iterations op by op. Of a long loop follow the first ones, and take its results from one call."""
        tested, constants, carry, scanned = loop.split(operands)
        scanned = [one if is_key(one.value) else one._replace(value=np.asarray(one.value)) for one in scanned]
        indices = itertools.count() if loop.length is None else range(loop.length)[:: -1 if loop.reverse else 1]
        leave_at = now() + _LOOP_SHARE * (self.deadline - now())
        most_points = len(self.points) + _LOOP_SHARE * (MAX_POINTS - len(self.points))
        rows: list[list[_Tracked]] = []
        for index in indices:
            if loop.condition is not None:
                goes_on = self.function(loop.condition)(*(one.value for one in (*tested, *carry)))[0]
                if np.ndim(goes_on):  # under vmap each element stops in its own time
                    return None
                if not goes_on:
                    break
            if len(rows) >= MAX_ITERATIONS or (rows and (now() > leave_at or len(self.points) > most_points)):
                return self._whole(equation, operands, [*operands, *carry, *itertools.chain(*rows)])
            sliced = [one._replace(value=one.value[index]) for one in scanned]
            results = self.evaluate(loop.body, [*constants, *carry, *sliced])
            carry = results[: loop.carried]
            rows.append(results[loop.carried :])
        if not rows:
            return None
        columns = zip(*(rows[::-1] if loop.reverse else rows), strict=True)
        stacked = [
            self._add(_stacked([one.value for one in column]), self._stack, "stack", column, index)
            for index, column in enumerate(columns)
        ]
        return [*carry, *stacked]


def _stacked(values: list[Any]) -> Any:
    return jnp.stack(values) if is_key(values[0]) else jnp.asarray(np.stack(values))


def _is_plain(parameter: Any) -> bool:
    return all(map(_is_plain, parameter)) if isinstance(parameter, tuple) else isinstance(parameter, int | float)


def _plain_call(equation: Any) -> Any:
    """The jaxpr that an equation calls, where its equations can be evaluated one by one."""
    name = equation.primitive.name
    is_special = name in ("shard_map", "pallas_call", "xla_pmap") or "scatter" in name
    return None if is_special else graphs.called_jaxpr(equation)


@functools.cache
def _weights() -> Any:
    return np.random.RandomState(0).standard_normal(_CHUNK)


def summarise(value: Any) -> Summary:
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value).reshape(-1)
    epsilon = float(jnp.finfo(array.dtype).eps) if jnp.issubdtype(array.dtype, jnp.inexact) else 0.0
    size, least, most = array.size, math.inf, -math.inf
    sums = np.zeros(7)
    with np.errstate(all="ignore"):
        for start in range(0, size, _CHUNK):
            chunk = array[start : start + _CHUNK]
            if chunk.dtype.kind == "c":  # an uneven mix, so that a conjugate does not pass for the number
                chunk = chunk.real + 0.618 * chunk.imag
            fills = _MASK_FILLS.astype(chunk.dtype).astype(np.float64) if epsilon else np.empty(0)
            chunk = chunk.astype(np.float64)
            nans, infs = np.isnan(chunk), np.isinf(chunk) | (chunk < _MASK_FILLS.min()) | np.isin(chunk, fills)
            chunk = np.where(nans | infs, 0, chunk).clip(-1e140, 1e140)  # its squares must be finite too
            least, most = min(least, chunk.min()), max(most, chunk.max())
            weighted = (chunk * _weights()[: chunk.size]).sum()
            sizes = np.abs(chunk)
            logs = np.log(sizes[sizes > 0]).sum()
            sums += chunk.sum(), sizes.sum(), np.square(chunk).sum(), logs, nans.sum(), infs.sum(), weighted
    mean, mean_abs, mean_square, mean_log, nan_share, inf_share, weighted = (sums / max(size, 1)).tolist()
    return Summary(
        size=size,
        epsilon=epsilon,
        least=float(least) if size else 0.0,
        most=float(most) if size else 0.0,
        mean=mean,
        mean_abs=mean_abs,
        rms=math.sqrt(mean_square),
        mean_log=mean_log,
        nan_share=nan_share,
        inf_share=inf_share,
        in_order=weighted * math.sqrt(size),
    )


# Compiled evaluations that carry a state of their own


class _Threaded(Replay):
    """A replay under jit. It shows each equation to `visit`, and carries `state` through loops and branches."""

    enters_while = True

    def __init__(self, seconds: float, state: Any) -> None:
        super().__init__(seconds)
        self.state = state

    def visit(self, equation: Any, operands: list[Any], results: list[Any]) -> list[Any]:
        return results

    def _run(self, jaxpr: Any, state: Any, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
        self.state = state
        results = self.evaluate(jaxpr, operands)
        return self.state, results

    def apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        loop = graphs.Loop.of(equation)
        if (inner := _plain_call(equation)) is not None:
            return self.evaluate(inner, operands)
        if equation.primitive.name == "cond":
            branches = [functools.partial(self._run, branch) for branch in equation.params["branches"]]
            self.state, results = jax.lax.switch(operands[0], branches, self.state, operands[1:])
            return results
        if loop and loop.condition is None:
            return self._scan(loop, operands)
        if loop and self.enters_while and not internals.opened(loop.condition).outvars[0].aval.shape:
            return self._while(loop, operands)
        return self.visit(equation, operands, super().apply(equation, operands))

    def _scan(self, loop: graphs.Loop, operands: list[Any]) -> list[Any]:
        _, constants, carry, scanned = loop.split(operands)

        def step(held: Any, row: list[Any]) -> tuple[Any, list[Any]]:
            state, results = self._run(loop.body, held[0], [*constants, *held[1], *row])
            return (state, results[: loop.carried]), results[loop.carried :]

        (self.state, carry), stacked = jax.lax.scan(step, (self.state, carry), scanned, loop.length, loop.reverse)
        return [*carry, *stacked]

    def _while(self, loop: graphs.Loop, operands: list[Any]) -> list[Any]:
        tested, constants, carry, _ = loop.split(operands)
        self.state, carry = jax.lax.while_loop(
            lambda held: self.function(loop.condition)(*tested, *held[1])[0],
            lambda held: self._run(loop.body, held[0], [*constants, *held[1]]),
            (self.state, carry),
        )
        return carry


def with_other_rounding(jaxpr: Any, seconds: float) -> Callable[..., list[Any]]:
    """A compiled function of a seed and the arguments, in which every rounded value is off by a few roundings."""
    return jax.jit(lambda seed, *arguments: _Rounding(seconds, jnp.uint32(seed)).evaluate(jaxpr, arguments))


class _Rounding(_Threaded):
    """Its state seeds the noise, which is a hash because that compiles much faster than jax.random."""

    enters_while = False  # noise could keep a solver from converging

    def visit(self, equation: Any, operands: list[Any], results: list[Any]) -> list[Any]:
        return results if _EXACT.fullmatch(equation.primitive.name) else list(map(self._moved, results))

    def _moved(self, value: Any) -> Any:
        if not (hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)):
            return value
        self.state = self.state * np.uint32(1664525) + np.uint32(1013904223)
        bits = jax.lax.iota(np.uint32, value.size).reshape(value.shape) + self.state
        for factor in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ (bits >> 15)) * np.uint32(factor)
        info = jnp.finfo(value.dtype)
        largest = float(info.eps) * (16 if info.bits >= 32 else 2)
        noise = (bits.astype(np.float32) * 2.0**-31 - 1) * largest
        return value * (1 + noise.astype(value.dtype))


MISHAPS = ("out-of-bounds", "negative-index", "overflow")
_ARITHMETIC = ("add", "sub", "mul", "integer_pow", "reduce_sum", "reduce_prod", "cumsum", "cumprod")


def integer_mishaps(jaxpr: Any, seconds: float) -> Callable[..., list[str]]:
    """A function of the arguments that says which of MISHAPS happen on them. JAX passes over all three in silence."""

    def flags(*arguments: Any) -> Any:
        replay = _Mishaps(seconds)
        replay.evaluate(jaxpr, arguments)
        return replay.state

    if not any(_has_integers(equation) for equation in graphs.equations(jaxpr)):
        return lambda *_: []
    compiled = jax.jit(flags)
    return lambda *arguments: list(itertools.compress(MISHAPS, np.asarray(compiled(*arguments))))


def _has_integers(equation: Any) -> bool:
    dtypes = (getattr(atom.aval, "dtype", bool) for atom in equation.invars)
    return any(jnp.issubdtype(dtype, jnp.integer) for dtype in dtypes)


class _Mishaps(_Threaded):
    """Its state has a flag for each of MISHAPS."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds, jnp.zeros(len(MISHAPS), bool))
        self._sign_tests: list[tuple[Any, Any]] = []  # the result of each `index < 0`, and the index

    def _note(self, mishap: str, happened: Any) -> None:
        self.state = self.state | (jnp.any(happened) & (np.array(MISHAPS) == mishap))

    def apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        results = super().apply(equation, operands)
        if equation.params.get("name") == "_one_hot":  # it gives a row of zeros for a class that does not exist
            self._note("out-of-bounds", jnp.count_nonzero(results[0]) < np.size(operands[0]))
        return results

    def visit(self, equation: Any, operands: list[Any], results: list[Any]) -> list[Any]:
        name = equation.primitive.name
        for start, last in _index_ranges(equation, operands):
            self._note("out-of-bounds", (start < 0) | (start > min(last, jnp.iinfo(jnp.result_type(start)).max)))
        dtype = getattr(equation.invars[0].aval, "dtype", bool) if equation.invars else bool
        is_signed = jnp.issubdtype(dtype, jnp.signedinteger)
        if name == "lt" and is_signed:
            self._sign_tests.append((results[0], operands[0]))
        elif name == "select_n" and any(operands[0] is a and operands[1] is b for a, b in self._sign_tests[-4:]):
            self._note("negative-index", operands[0])  # how JAX counts an index from the end
        elif name in _ARITHMETIC and is_signed:
            (unbounded,) = internals.bind(equation, [jnp.asarray(operand, np.float32) for operand in operands])
            self._note("overflow", jnp.abs(unbounded) > float(jnp.iinfo(dtype).max) + 1)
        return results


def _index_ranges(equation: Any, operands: list[Any]) -> Iterator[tuple[Any, int]]:
    """For each axis that an equation indexes, where its windows start and the last start that is in bounds."""
    name, params = equation.primitive.name, equation.params
    shape = np.shape(operands[0]) if operands else ()
    if name in ("dynamic_slice", "dynamic_update_slice"):
        window = params["slice_sizes"] if name == "dynamic_slice" else np.shape(operands[1])
        starts = operands[len(operands) - len(shape) :]
        yield from ((start, size - width) for start, size, width in zip(starts, shape, window, strict=True))
    elif name == "gather":
        for column, axis in enumerate(params["dimension_numbers"].start_index_map):
            yield operands[1][..., column], shape[axis] - params["slice_sizes"][axis]
    elif name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        widths = iter(np.shape(operands[2])[axis] for axis in numbers.update_window_dims)
        window = [1 if axis in single else next(widths) for axis in range(len(shape))]
        for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            yield operands[1][..., column], shape[axis] - window[axis]
