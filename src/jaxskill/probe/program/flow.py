"""A program as one graph of values, with its calls inlined, and the evaluation of a part of that graph on the host.

Evaluating runs none of the user's Python, and repeats no side effect.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .. import frames
from ..frames import Stack
from ..hooks import internals, interpreter
from ..hooks.events import Place
from ..hooks.internals import is_key
from ..host import now
from . import graphs, numpy_ops
from .replay import CannotReplay

MAX_OPERATIONS = 30_000
MAX_VALUE_BYTES = 64 << 20
MAX_EVALUATED_BYTES = 768 << 20
_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr")
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze", "expand_dims")
_FLAT = ("round", "floor", "ceil", "sign", "stop_gradient")  # their derivative is zero


class OutOfTime(CannotReplay):
    pass


@dataclass(eq=False, repr=False, slots=True)
class Value:
    aval: Any
    block: Block
    op: Op | None = None  # None for an input or a constant. For what enters a body, it is the op that owns the body.
    sources: Sequence[Value] = ()
    data: Any = None  # of a constant

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def is_float(self) -> bool:
        return internals.is_float(self.aval)

    @property
    def maker(self) -> str | None:
        return self.op.name if self.op else None

    def smooth_sources(self) -> list[Value]:
        """The sources to which a gradient passes."""
        if not self.is_float or self.maker in _FLAT:
            return []
        return [source for source in self.sources if source.is_float]


@dataclass(eq=False, repr=False, slots=True)
class Block:
    """The program itself, or a body of a loop, of a `cond` or of a function with a custom rule."""

    owner: Op | None
    inputs: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    controls: list[Value] = field(default_factory=list)  # what decides whether it runs

    def owners(self) -> list[Op]:
        """Innermost first."""
        return [self.owner, *self.owner.block.owners()] if self.owner else []


@dataclass(eq=False, repr=False, slots=True)
class Op:
    name: str  # the primitive's, or `rule` for a call of a function with a custom derivative
    equation: Any
    calls: tuple[Any, ...]  # the equations around it, outermost first
    block: Block
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    bodies: list[Block] = field(default_factory=list)
    number: int = 0  # in the order of evaluation

    def _located(self) -> list[Any]:
        """The equations whose lines can be trusted. JAX's own functions are cached, with their first caller's."""
        chain = [*self.calls, self.equation]
        return chain[: next((i for i, one in enumerate(chain) if graphs.is_jax_function(one)), len(chain)) + 1]

    @property
    def stack(self) -> Stack:
        return functools.reduce(graphs.joined, map(graphs.stack, reversed(self._located())), [])

    @property
    def codes(self) -> list[Any]:
        """Of the Python functions that made it, innermost first, libraries included."""
        return internals.traceback_codes(self._located()[-1].source_info.traceback)

    @property
    def is_called_by_user(self) -> bool:
        """Whether the user's code called JAX for it, with no library in between."""
        callers = (code.co_filename for code in self.codes if not frames.is_plumbing(code.co_filename))
        return frames.is_user_file(next(callers, ""))

    @property
    def instruction(self) -> object:
        """Equal for the operations that one call of a JAX function made."""
        return internals.calling_instruction(self._located()[-1].source_info.traceback)

    @property
    def functions(self) -> list[str]:
        """The names of JAX's own jitted functions that it is inside, outermost first."""
        return [call.params.get("name", "") for call in self.calls if graphs.is_jax_function(call)]

    @property
    def is_backward(self) -> bool:
        return any(map(internals.is_backward, (*self.calls, self.equation)))


class Graph:
    """Of a jaxpr or a tape. What a tape closes over comes after its inputs."""

    def __init__(self, jaxpr: Any) -> None:
        self.ops: list[Op] = []
        self.inlined: list[Op] = []  # the calls of jitted functions, each under its function's name
        self.top = Block(None)
        self._values: dict[Any, Value] = {}  # by variable, from the first call of a function that is called twice
        body = internals.opened(jaxpr)
        given = [*body.invars, *(body.constvars if not hasattr(jaxpr, "consts") else ())]
        self.inputs = self.top.inputs = [Value(variable.aval, self.top) for variable in given]
        self.outputs = self.top.outputs = self._inline(jaxpr, dict(zip(given, self.inputs, strict=True)), self.top, ())
        self.constants = [self._values[variable] for variable in internals.constants(jaxpr)]

    def find(self, place: Place) -> Value | None:
        return self._values.get(place.mark.variable) if place.mark else None

    def _inline(self, jaxpr: Any, values: dict[Any, Value], block: Block, calls: tuple[Any, ...]) -> list[Value]:
        for variable, data in internals.constants(jaxpr).items():
            values[variable] = Value(variable.aval, block, data=data)

        def read(atom: Any) -> Value:
            return Value(atom.aval, block, data=atom.val) if graphs.is_literal(atom) else values[atom]

        for equation in internals.opened(jaxpr).eqns:
            if len(self.ops) > MAX_OPERATIONS:
                raise CannotReplay(f"it has more than {MAX_OPERATIONS:,} operations")
            results = self._add(equation, list(map(read, equation.invars)), block, calls)
            values.update(zip(equation.outvars, results, strict=True))
        for variable, value in values.items():
            self._values.setdefault(variable, value)
        return list(map(read, internals.opened(jaxpr).outvars))

    def _call(self, jaxpr: Any, operands: Sequence[Value], block: Block, calls: tuple[Any, ...]) -> list[Value]:
        return self._inline(jaxpr, dict(zip(internals.opened(jaxpr).invars, operands, strict=True)), block, calls)

    def _add(self, equation: Any, operands: list[Value], block: Block, calls: tuple[Any, ...]) -> list[Value]:
        name, inside = equation.primitive.name, (*calls, equation)
        if stage := getattr(equation, "stage", None):
            with contextlib.suppress(Exception), interpreter.without_side_effects():  # or else it stays opaque
                return self._call(stage(equation), operands, block, calls)
        inner = graphs.called_jaxpr(equation) if name not in ("pallas_call", "scatter", "xla_pmap") else None
        if inner is not None and name not in _RULES and (name != "shard_map" or equation.params["mesh"].size == 1):
            self.inlined.append(Op(str(equation.params.get("name")), equation, calls, block, operands))
            return self._call(inner, operands, block, inside)
        op = Op("rule" if name in _RULES else name, equation, calls, block, operands)
        op.outputs = [Value(variable.aval, block, op, operands) for variable in equation.outvars]
        if loop := graphs.Loop.of(equation):
            self._add_loop(op, loop)
        elif name == "cond":
            branches = [self._add_body(op, branch, operands[1:]) for branch in equation.params["branches"]]
            for branch in branches:
                branch.controls = operands[:1]
            for index, output in enumerate(op.outputs):
                output.sources = [operands[0], *(branch.outputs[index] for branch in branches)]
        elif op.name == "rule" and inner is not None:
            for output, result in zip(op.outputs, self._add_body(op, inner, operands).outputs, strict=True):
                output.sources = [*operands, result]
        op.number = len(self.ops)
        block.ops.append(op)
        self.ops.append(op)
        return op.outputs

    def _add_body(self, op: Op, jaxpr: Any, operands: Sequence[Value]) -> Block:
        body, variables = Block(op), internals.opened(jaxpr).invars
        body.inputs = [Value(one.aval, body, op, [operand]) for one, operand in zip(variables, operands, strict=True)]
        body.outputs = self._call(jaxpr, body.inputs, body, (*op.calls, op.equation))
        op.bodies.append(body)
        return body

    def _add_loop(self, op: Op, loop: graphs.Loop) -> None:
        tested, constants, carry, scanned = loop.split(op.inputs)
        body = self._add_body(op, loop.body, [*constants, *carry, *scanned])
        carried = body.inputs[loop.constants : loop.constants + loop.carried]
        for entering, leaving in zip(carried, body.outputs, strict=False):
            entering.sources = [*entering.sources, leaving]
        if loop.condition is not None:
            body.controls = self._add_body(op, loop.condition, [*tested, *carried]).outputs
        for index, output in enumerate(op.outputs):
            output.sources = [(carried if index < loop.carried else body.outputs)[index], *body.controls]

    @functools.cached_property
    def _users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = {}
        for op in self.ops:
            for value in itertools.chain(op.outputs, *(body.inputs for body in op.bodies)):
                for source in value.sources:
                    users.setdefault(source, []).append(value)
        return users

    def users(self, value: Value) -> list[Value]:
        """The values that are computed directly from this one."""
        return self._users.get(value, [])

    def smooth_users(self, value: Value) -> list[Value]:
        return [user for user in self.users(value) if value.is_float and user.is_float and user.maker not in _FLAT]


def reach(start: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> dict[Value, None]:
    """The start and all that `step` leads to, nearest first."""
    pending = list(dict.fromkeys(start))
    found = dict.fromkeys(pending)
    for value in pending:
        for other in step(value):
            if other not in found:
                found[other] = None
                pending.append(other)
    return found


def ancestors(values: Iterable[Value]) -> dict[Value, None]:
    return reach(values, lambda value: value.sources)


def is_within(values: Iterable[Value], limit: int) -> bool:
    """Whether they have at most this many ancestors."""
    counter = itertools.count(1)
    reach(values, lambda value: value.sources if next(counter) <= limit else ())
    return next(counter) <= limit + 1


def _is_copy(value: Value, source: Value, *, any_shape: bool) -> bool:
    """Whether it is the source again: in another dtype or shape, or on the other side of a loop's boundary."""
    if value.op is None:
        return False
    if value.op.name in ("scan", "while", "cond"):
        return source not in value.op.bodies[0].controls
    is_reshaped = value.op.name in _RESHAPES and (any_shape or math.prod(value.shape) == math.prod(source.shape))
    return is_reshaped or value.op.name in (*numpy_ops.IDENTITIES, "convert_element_type")


def unchanged_users(graph: Graph, value: Value) -> dict[Value, None]:
    """The value and its later copies."""
    return reach([value], lambda one: (user for user in graph.users(one) if _is_copy(user, one, any_shape=False)))


def origin(value: Value, *, any_shape: bool = False) -> Value:
    """The earliest value of which this is a copy. For a loop's carry, that is where it starts."""
    while value.sources and _is_copy(value, value.sources[0], any_shape=any_shape):
        value = value.sources[0]
    return value


def before_broadcast(value: Value) -> Value:
    while value.maker == "convert_element_type":
        value = value.sources[0]
    return value.sources[0] if value.maker in _RESHAPES else value


def is_uniform(value: Value) -> bool:
    """Whether it is one number, broadcast."""
    return math.prod(origin(value, any_shape=True).shape) == 1


def sums(graph: Graph, value: Value) -> list[Value]:
    """The results of adding something to this value or to a multiple of it, in the order of their making."""

    def multiples(one: Value) -> Iterator[Value]:
        for user in graph.users(one):
            is_scaled = user.maker == "mul" and any(other is not one and is_uniform(other) for other in user.sources)
            if user.shape == one.shape and (is_scaled or _is_copy(user, one, any_shape=False)):
                yield user

    terms = reach([value], multiples)
    users = {user: term for term in terms for user in graph.users(term) if user.shape == value.shape}
    added = (
        one for one, term in users.items() if one.maker == "add" or (one.maker == "sub" and one.sources[0] is term)
    )
    return sorted(added, key=lambda one: one.op.number if one.op else 0)


def successor(graph: Graph, parameter: Value, from_gradient: Collection[Value]) -> Value | None:
    """A parameter after its update. With weight decay, that is the last of several sums."""
    while parameter.maker == "convert_element_type":  # from the master copy, in mixed precision
        parameter = parameter.sources[0]
    updated = [one for one in sums(graph, parameter) if one.block is parameter.block and one.op]
    updated = [one for one in updated if one in from_gradient and not (one.op and one.op.is_backward)]
    if not updated:
        return None
    return next((user for user in graph.users(updated[-1]) if user.maker == "convert_element_type"), updated[-1])


def counter_step(carry: Value) -> int | None:
    """What each turn adds to a loop's carry, if that is a constant integer."""
    following = carry.sources[-1]
    if following.maker == "add" and following.sources[0] is carry and not (carry.is_float or carry.shape):
        return None if following.sources[1].data is None else int(following.sources[1].data)
    return None


def to_host(data: Any) -> Any:
    """As one NumPy array, which for a PRNG key is its words."""
    stored = internals.storage(data)
    if isinstance(stored, internals.array_class()):
        if stored.is_deleted() or not stored.is_fully_addressable:
            stored = None
        else:
            with jax.transfer_guard("allow"):
                return np.asarray(internals.alias(stored))
    if stored is None:
        raise CannotReplay("its arguments were donated, or too large to keep")
    return np.asarray(stored)


def first_lane(place: Place, array: Any) -> Any:
    """Under `vmap`, one lane stands for all."""
    for axis in place.batch_axes:
        array = array.take(0, axis)
    return array


class Evaluation:
    """Computes the `wanted` values, and only what they need. With `wide`, every float is a float64.

    Subclasses override `apply`, `turns` or `ended` to look at the values, or to change them. `apply` also sees the
    `watched` operations. Nothing outside the block `within` is needed.
    """

    def __init__(
        self,
        wanted: Collection[Value],
        deadline: float,
        *,
        wide: bool = False,
        watched: Collection[Op] = (),
        within: Block | None = None,
    ) -> None:
        self.is_exact = True  # no operation had to fall back from float64 to the program's own precision
        self.values: dict[Value, Any] = {}
        self.deadline, self.wide = deadline, wide
        given = set(within.inputs if within else ())

        def requirements(value: Value) -> list[Value]:
            return [] if value in given else [*value.sources, *_controls(value.block, within)]

        self.needed = reach(
            [*wanted, *(value for op in watched for value in _controls(op.block, within))], requirements
        )
        blocks = {value.block for value in self.needed} | {op.block for op in watched}
        self._ops = {*watched, *(value.op for value in self.needed), *(op for block in blocks for op in block.owners())}
        sizes = [internals.size_bytes(value.aval) * (2 if wide else 1) for value in self.needed]
        if max(sizes, default=0) > MAX_VALUE_BYTES or sum(sizes) > MAX_EVALUATED_BYTES:
            raise CannotReplay("its values are too large to evaluate on the host")

    def run(self, block: Block, inputs: Sequence[Any]) -> None:
        given = zip(block.inputs, inputs, strict=True)
        with np.errstate(all="ignore"):
            self._run(block, [self._cast(to_host(data), one) if one in self.needed else None for one, data in given])

    def read(self, value: Value) -> Any:
        """None for a value that is not needed."""
        if value not in self.values and value.data is not None and value in self.needed:
            self.values[value] = self._cast(to_host(value.data), value)
        return self.values.get(value)

    def _cast(self, array: Any, value: Value) -> Any:
        dtype = getattr(value.aval, "dtype", None)
        if dtype is None or dtype == jax.dtypes.float0 or is_key(value.aval):
            return array
        if self.wide and value.is_float:
            dtype = np.complex128 if dtype.kind == "c" else np.float64
        return np.asarray(array).astype(dtype, copy=False)

    def _run(self, block: Block, inputs: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.inputs, inputs, strict=True))
        for op in block.ops:
            if op in self._ops:
                if now() > self.deadline:
                    raise OutOfTime("the time for checks was spent")
                results = self.apply(op, list(map(self.read, op.inputs)))
                self.values.update(zip(op.outputs, results, strict=True))
        self.ended(block)
        return list(map(self.read, block.outputs))

    def ended(self, block: Block) -> None:
        """Called each time that a block has run, while `read` still gives its values."""

    def turns(self, op: Op, loop: graphs.Loop, carry: list[Any]) -> Iterator[int]:
        """The indices of a loop's turns. It may change the carry, in place, before each."""
        return itertools.count() if loop.length is None else iter(range(loop.length)[:: -1 if loop.reverse else 1])

    def apply(self, op: Op, operands: list[Any]) -> list[Any]:
        if op.name == "cond":
            return self._run(op.bodies[min(max(int(operands[0]), 0), len(op.bodies) - 1)], operands[1:])
        if op.name == "rule" and op.bodies:
            return self._run(op.bodies[0], operands)
        if op.bodies and (loop := graphs.Loop.of(op.equation)):
            return self._loop(op, loop, operands)
        has_key = any(is_key(value.aval) for value in (*op.inputs, *op.outputs))
        if has_key and not _has_default_keys(op):
            function = None
        else:
            function = (numpy_ops.KEY_OPERATIONS if has_key else numpy_ops.OPERATIONS).get(op.name)
        if op.name.startswith("psum") and all(isinstance(axis, int) for axis in op.equation.params["axes"]):
            results = [operand.sum(op.equation.params["axes"]) for operand in operands]  # over the lanes of `vmap`
        elif function is None or (op.name == "bitcast_convert_type" and not _keeps_width(op, operands)):
            results = self._with_jax(op, operands)
        else:
            results = function(op.equation.params, *operands)
            results = results if isinstance(results, list) else [results]
        for result, value in zip(results, op.outputs, strict=True):
            if not has_key and np.shape(result) != value.shape:
                raise CannotReplay(f"`{op.name}` could not be evaluated on the host")
        return list(map(self._cast, results, op.outputs))

    def _loop(self, op: Op, loop: graphs.Loop, operands: list[Any]) -> list[Any]:
        tested, constants, carry, scanned = loop.split(operands)
        wanted = [output in self.needed for output in op.outputs[loop.carried :]]
        rows: dict[int, list[Any]] = {}
        for index in self.turns(op, loop, carry):
            if loop.condition is not None:
                (goes_on,) = self._run(op.bodies[1], [*tested, *carry])
                if goes_on.ndim:
                    raise CannotReplay("it has a `while_loop` under `vmap`")
                if not goes_on:
                    break
            row = [None if array is None else array[index] for array in scanned]
            results = self._run(op.bodies[0], [*constants, *carry, *row])
            carry[:] = results[: loop.carried]
            if any(wanted):
                rows[index] = results[loop.carried :]
        order = sorted(rows)
        return [*carry, *(np.stack([rows[i][n] for i in order]) if want else None for n, want in enumerate(wanted))]

    def _with_jax(self, op: Op, operands: list[Any]) -> list[Any]:
        """For the primitives that numpy_ops lacks. Each costs a compilation."""
        equation, inner = op.equation, internals.inner_jaxprs(op.equation)
        parts = [equation, *(part for jaxpr in inner for part in graphs.equations(jaxpr))]
        if op.name == "rule" or any(part.effects or "callback" in part.primitive.name for part in parts):
            raise CannotReplay("it has side effects, or calls back into Python")
        if "axis_name" in equation.params or op.name in ("shard_map", "xla_pmap") or op.name.startswith("psum"):
            raise CannotReplay("it runs on several devices")
        is_wide = self.wide and not inner and not {"dtype", "new_dtype"} & set(equation.params)
        self.is_exact &= is_wide or not any(value.is_float for value in op.inputs)
        changed = {"preferred_element_type": None} if is_wide and "preferred_element_type" in equation.params else {}
        with internals.enable_x64() if is_wide else contextlib.nullcontext(), jax.transfer_guard("allow"):
            arrays = [_to_jax(array, value, is_wide) for array, value in zip(operands, op.inputs, strict=True)]
            arrays = jax.device_put(arrays)  # a library's own primitive may need the methods of a JAX array
            with jax.debug_nans(False), jax.disable_jit(False):
                return list(map(to_host, internals.bind(equation, arrays, **changed)))


def _controls(block: Block, within: Block | None) -> list[Value]:
    return [*block.controls, *_controls(block.owner.block, within)] if block.owner and block is not within else []


def _has_default_keys(op: Op) -> bool:
    kinds = {str(value.aval.dtype) for value in (*op.inputs, *op.outputs) if is_key(value.aval)}
    return (
        op.equation.params.get("num_streams", 1) in (1, None)
        and kinds == {"key<fry>"}
        and jax.config.jax_threefry_partitionable
    )


def _keeps_width(op: Op, operands: list[Any]) -> bool:
    return operands[0].dtype.itemsize == op.outputs[0].aval.dtype.itemsize


def _to_jax(array: Any, value: Value, is_wide: bool) -> Any:
    if is_key(value.aval):
        return internals.wrap_keys(value.aval, jax.device_put(array))
    return array if is_wide else np.asarray(array).astype(value.aval.dtype)
