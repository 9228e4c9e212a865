"""Describe a jaxpr for the rules that explain its time: as a flat graph, by its lines, and by its loops' turns."""

from __future__ import annotations

import itertools
import json
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import frames
from ..diagnosis_records import Maker, Node, Origin, Outline, SavedStep, StepArgument, Turns
from ..frames import Frame, Stack
from ..hooks import internals
from ..hooks.events import Program
from ..host import now
from ..target import short_dtype
from . import graphs
from .replay import CannotReplay, Replay

MAX_NODES = 20_000
SAMPLED_EQUATIONS = 1500
MAX_MAKERS = 40
MIN_COUNTED_TURNS = 50  # of a scan
FIRST_TIMED_TURN = 8
ROUNDING_ULPS = 16
TRACING_S = 20.0
_FACTORISATIONS = {"cholesky": 1 / 3, "lu": 2 / 3, "geqrf": 4 / 3, "qr": 3, "eigh": 9, "eig": 25, "svd": 22}
_CASTS = {"astype", "_astype", "asarray", "array", "convert_element_type"}
_SKIPPED_CALLEES = ("reraise_with_filtered_traceback", "wrapper", "wrapped", "hooked")


def makers(jaxpr: Any) -> tuple[int, list[Maker]]:
    """The number of equations, and the stacks that made most of them. A long jaxpr is sampled."""
    sizes: dict[int, int] = {}

    def walk(part: Any, around: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], int]]:
        for equation in internals.opened(part).eqns:
            inner = [one for one in internals.inner_jaxprs(equation) if id(one) not in sizes]
            sizes.update({id(one): sum(1 for _ in graphs.equations(one)) for one in inner})
            if inner and graphs.is_jax_function(equation):
                yield (equation, *around), 1 + sum(sizes[id(one)] for one in inner)
            else:
                yield (equation, *around), 1
                for one in inner:
                    yield from walk(one, (equation, *around))

    found, counts = list(walk(jaxpr, ())), Counter[tuple[Frame, ...]]()
    stride = len(found) // SAMPLED_EQUATIONS + 1
    for index in range(0, len(found), stride):
        nest, size = found[min(index + index // stride * 7 % stride, len(found) - 1)]  # out of step with any loop
        stack: Stack = []
        for equation in nest:
            stack = graphs.joined(stack, graphs.stack(equation))
        counts[tuple(stack)] += size * stride
    total = sum(size for _, size in found)
    return total, [Maker(list(stack), count) for stack, count in counts.most_common(MAX_MAKERS)]


# The graph


class _Full(Exception):
    pass


class _Place(NamedTuple):
    origin: Origin
    trusts_lines: bool  # JAX's own jitted functions are cached, with the lines of whoever called them first


def describe(jaxpr: Any, names: Sequence[str], *, trusts_lines: bool) -> Outline:
    graph = _Graph()
    inputs = internals.opened(jaxpr).invars
    arguments = [graph.add(_node("argument", one.aval, name=name)) for one, name in zip(inputs, names, strict=True)]
    try:
        results = graph.inline(jaxpr, arguments, _Place(graph.origins[0], trusts_lines))
    except _Full:
        return Outline(graph.nodes, graph.origins, [], is_cut=True)
    return Outline(graph.nodes, graph.origins, results)


_written: weakref.WeakKeyDictionary[Program, Path] = weakref.WeakKeyDictionary()


def write(jaxpr: Any, program: Program, file: Path) -> None:
    """Several watchers may want one program's outline, which is slow to make."""
    if (first := _written.get(program)) and first.exists():
        file.write_bytes(first.read_bytes())
        return
    described = describe(jaxpr, program.input_names, trusts_lines=program.function.kind != "op")
    file.write_bytes(json.dumps(described, default=vars).encode())
    _written[program] = file


def save_step(
    program: Program, jaxpr: Any, shardings: Sequence[Any], made: Sequence[Stack], devices: int, stem: str
) -> SavedStep:
    """Write the outline as STEM.json. For each argument, `shardings` has one or None, and `made` may have a stack."""
    file = Path(f"{stem}.json")
    write(jaxpr, program, file)
    arguments = []
    for index, (name, aval, sharding) in enumerate(zip(program.input_names, program.inputs, shardings, strict=True)):
        shape = getattr(aval, "shape", ())
        is_spread = sharding is not None and len(sharding.device_set) > 1 and math.prod(shape)
        pieces = math.prod(shape) // math.prod(sharding.shard_shape(shape)) if is_spread else 1
        argument = StepArgument(
            name=name,
            type=graphs.type_text(aval),
            device_bytes=internals.size_bytes(aval) // pieces,
            replicas=devices // pieces if is_spread else None,
            donated=program.donated[index],
            unused=program.kept is not None and index not in program.kept,
            made=made[index][:2] if made else [],
        )
        arguments.append(argument)
    function, result_types = program.function, list(map(graphs.type_text, program.outputs))
    saved = SavedStep(function.name, function.source, program.stack, file.name, devices, arguments, result_types)
    saved.kernels = graphs.kernels(jaxpr)
    saved.is_manual = devices > 1 and any(one.primitive.name == "shard_map" for one in graphs.equations(jaxpr))
    return saved


def _node(primitive: str, aval: Any, **fields: Any) -> Node:
    dtype = short_dtype(str(getattr(aval, "dtype", "token")))
    return Node(primitive, dtype, list(map(int, getattr(aval, "shape", ()))), **fields)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origins = [Origin([], [], "")]
        self._origin_numbers: dict[object, int] = {}

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def inline(self, jaxpr: Any, operands: Sequence[int], around: _Place) -> list[int]:
        body = internals.opened(jaxpr)
        values = dict(zip(body.invars, operands, strict=True))

        def read(atom: Any) -> int:
            if graphs.is_literal(atom):
                return self.add(_node("constant", atom.aval))
            if atom not in values:
                values[atom] = self.add(_node("constant", atom.aval))
            return values[atom]

        for equation in graphs.live_equations(body, with_effects=True):
            if len(self.nodes) > MAX_NODES:
                raise _Full
            results = self._equation(equation, [read(atom) for atom in equation.invars], around)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in body.outvars]

    def _equation(self, equation: Any, operands: list[int], around: _Place) -> list[int]:
        number = self._origin(equation, around)
        origin, name, start = self.origins[number], equation.primitive.name, len(self.nodes)
        if (inner := graphs.called_jaxpr(equation)) is not None and name != "pallas_call":
            if called := equation.params.get("name"):
                origin = Origin(origin.stack, origin.callees, f"{origin.scope}/jit({called})")
            return self.inline(
                inner, operands, _Place(origin, around.trusts_lines and not graphs.is_jax_function(equation))
            )
        largest = max((one.aval for one in equation.outvars), key=internals.size_bytes, default=None)
        node = _node(name, largest, operands=operands, origin=number, **_details(equation))
        inside = _Place(origin, around.trusts_lines)
        if loop := graphs.Loop.of(equation):
            node.length = loop.length
            node.operands = [*operands, *self._loop(loop, operands, inside, node)]
        elif name == "cond":
            branches = [self.inline(branch, operands[1:], inside) for branch in equation.params["branches"]]
            node.operands = [*operands, *itertools.chain(*branches)]
        elif name == "custom_linear_solve":
            node.operands = [*operands, *self.inline(*_solver(equation, operands), inside)]
        position = self.add(node)
        for child in self.nodes[start:position]:
            child.parent = position if child.parent is None else child.parent
        return [position] * len(equation.outvars)

    def _loop(self, loop: graphs.Loop, operands: list[int], inside: _Place, node: Node) -> list[int]:
        tested, constants, first, scanned = loop.split(operands)
        inputs = internals.opened(loop.body).invars[loop.constants :]
        kinds = ["carry"] * len(first) + ["scanned"] * len(scanned)
        turn = [
            self.add(_node(kind, variable.aval, operands=[source], origin=node.origin))
            for kind, variable, source in zip(kinds, inputs, [*first, *scanned], strict=True)
        ]
        if loop.condition is not None:
            (node.condition,) = self.inline(loop.condition, [*tested, *turn], inside)
        results = self.inline(loop.body, [*constants, *turn], inside)
        for carry, result in zip(turn[: loop.carried], results, strict=False):
            self.nodes[carry].operands.append(result)
        return results

    def _origin(self, equation: Any, around: _Place) -> int:
        traceback = equation.source_info.traceback if around.trusts_lines else None
        own_scope = "/".join(part.name for part in equation.source_info.name_stack.stack)
        outer = around.origin
        key = traceback and internals.traceback_key(traceback, None), own_scope, tuple(outer.stack), outer.scope
        if key not in self._origin_numbers:
            stack, callees = internals.traceback_frames(traceback), _callees(traceback)
            known = dict(zip([*outer.stack, *stack], [*outer.callees, *callees], strict=False))
            stack = graphs.joined(stack, outer.stack)
            scope = "/".join(filter(None, (outer.scope, own_scope)))
            self._origin_numbers[key] = len(self.origins)
            self.origins.append(Origin(stack, [known.get(frame, "") for frame in stack], scope))
        return self._origin_numbers[key]


def _solver(equation: Any, operands: list[Any]) -> tuple[Any, list[Any]]:
    """Of the four jaxprs that a `custom_linear_solve` holds, the one that runs, with its operands."""
    lengths = equation.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    return equation.params["jaxprs"].solve, [*operands[first : first + lengths.solve], *operands[sum(lengths) :]]


def _callees(traceback: Any) -> list[str]:
    """For each of the user's frames, the library function that it called."""
    found, latest = [], ""
    for code in internals.traceback_codes(traceback):
        if frames.is_user_file(code.co_filename):
            found.append(latest)
            latest = ""
        elif code.co_name not in _SKIPPED_CALLEES:
            latest = code.co_name
    return found[: frames.MAX_STACK]


def _is_users_cast(equation: Any) -> bool:
    """Unlike a conversion that JAX makes to promote an operand, or that a library makes."""
    codes = internals.traceback_codes(equation.source_info.traceback)
    inside = itertools.takewhile(lambda code: not frames.is_user_file(code.co_filename), codes)
    names = {code.co_name for code in inside}
    return bool(names & _CASTS) and not any("promote" in name for name in names) and graphs.written_by_user(equation)


def _details(equation: Any) -> dict[str, Any]:
    """The fields of a node that only some primitives have."""
    name, params = equation.primitive.name, equation.params
    shapes: list[Any] = [getattr(atom.aval, "shape", ()) for atom in equation.invars]
    if "callback" in name or name == "debug_print":
        return {"is_library_part": not graphs.written_by_user(equation)}
    if name == "convert_element_type" and equation.invars[0].aval.dtype.itemsize == 2:
        return {"is_users_cast": _is_users_cast(equation)}
    if name == "dot_general":
        depth = math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        return {"flops": 2 * depth * math.prod(equation.outvars[0].aval.shape)}
    if name == "conv_general_dilated":
        _, features, *spatial = (shapes[1][axis] for axis in params["dimension_numbers"].rhs_spec)
        flops = 2 * features * math.prod(spatial) * math.prod(equation.outvars[0].aval.shape)
        return {
            "flops": flops,
            "window": spatial,
            "groups": params["feature_group_count"] * params["batch_group_count"],
        }
    if name.startswith("reduce_window"):
        window = list(map(int, params["window_dimensions"]))
        return {"flops": math.prod(window) * math.prod(equation.outvars[0].aval.shape), "window": window}
    if name in _FACTORISATIONS:
        return {"flops": int(_FACTORISATIONS[name] * math.prod(shapes[0]) * min(list(shapes[0])[-2:]))}
    if name == "triangular_solve":
        return {"flops": math.prod(shapes[1]) * shapes[0][-1]}
    if name == "sort":
        length = shapes[0][params["dimension"]]
        return {"flops": int(100 * math.prod(shapes[0]) * math.log2(length + 1)), "window": [length]}
    return {}


# Turns


def _is_batched_branch(equation: Any) -> bool:
    """Under `vmap`, a `cond` whose predicate differs between lanes becomes a select between its branches' results."""
    if equation.primitive.name != "select_n":
        return False
    codes = itertools.takewhile(
        lambda code: not frames.is_user_file(code.co_filename),
        internals.traceback_codes(equation.source_info.traceback),
    )
    return any(code.co_filename.endswith("/conditionals.py") for code in codes) and bool(equation.invars[0].aval.shape)


def _is_iteration(equation: Any) -> bool:
    """A long scan that only applies its body to its carry again and again, as a solver does."""
    loop = graphs.Loop.of(equation)
    if loop is None or loop.length is None:
        return False
    has_rows = len(equation.outvars) > loop.carried or len(equation.invars) > loop.constants + loop.carried + 1
    return loop.length >= MIN_COUNTED_TURNS and not has_rows


def has_turns_to_count(parts: Sequence[Any]) -> bool:
    equations = (equation for part in parts for equation in internals.opened(part).eqns)
    return any(one.primitive.name == "while" or _is_iteration(one) or _is_batched_branch(one) for one in equations)


def count_turns(jaxpr: Any, values: Sequence[Any], seconds: float, *, with_scans: bool) -> list[Turns]:
    """Evaluate one call again, with a counter in each loop. A loop inside another is counted on the outer's first turn.

    It is compiled as one program, from which XLA removes whatever the counts do not need. A counted turn looks at the
    whole carry, and so can take far longer than the real one. The loops give up once they have run for `seconds`.
    """
    counter = _Counter(with_scans)

    def counted(*arguments: Any) -> list[Any]:
        counter.evaluate(jaxpr, arguments)
        return counter.counts

    with jax.log_compiles(False), jax.transfer_guard("allow"), jax.debug_nans(False):
        jaxpr_of_counts = jax.jit(counted).trace(*values)
        if not counter.found:
            return []
        compiled = jaxpr_of_counts.lower().compile()
        counter.give_up_at = now() + seconds
        counts = jax.device_get(compiled(*values))
    if counter.has_given_up:
        raise CannotReplay(f"that took more than {seconds:.1f} s")
    for turns, count in zip(counter.found, counts, strict=True):
        if turns.primitive == "cond":
            turns.lanes, turns.chosen = (
                count.size,
                (np.bincount(count.ravel(), minlength=turns.most) / count.size).tolist(),
            )
        else:
            lanes, settled = count
            turns.lanes, turns.most, turns.mean = lanes.size, int(lanes.max()), float(lanes.mean())
            turns.settled = int(settled) if settled >= 0 else None
    return counter.found


class _Counter(Replay):
    def __init__(self, with_scans: bool) -> None:
        super().__init__(TRACING_S)
        self.found: list[Turns] = []
        self.counts: list[Any] = []
        self.give_up_at, self.has_given_up = math.inf, False
        self._with_scans = with_scans
        self._around: Stack = []
        self._trusts_lines = True

    def _quietly(self, equation: Any, operands: list[Any]) -> list[Any]:
        """A library's pure callback only raises its errors, and the first call has already passed those."""
        inside = (one for inner in internals.inner_jaxprs(equation) for one in graphs.equations(inner))
        callbacks = [one for one in (equation, *inside) if "callback" in one.primitive.name]
        is_harmless = all(
            one.primitive.name == "pure_callback" and not graphs.written_by_user(one) for one in callbacks
        )
        if callbacks and is_harmless and not equation.effects:
            return internals.bind(equation, operands)
        return Replay.apply(self, equation, operands)

    def apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        around, trusted = self._around, self._trusts_lines
        inner_parts = [part for inner in internals.inner_jaxprs(equation) for part in internals.nested(inner)]
        if not (graphs.Loop.of(equation) or _is_batched_branch(equation) or has_turns_to_count(inner_parts)):
            return self._quietly(equation, operands)
        self._around = graphs.joined(graphs.stack(equation) if trusted else [], around)
        self._trusts_lines = trusted and not graphs.is_jax_function(equation)
        try:
            return self._count(equation, operands)
        finally:
            self._around, self._trusts_lines = around, trusted

    def _count(self, equation: Any, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name == "select_n":  # the last at a line chooses between the results, and the others guard the inputs
            same = [index for index, turns in enumerate(self.found) if turns.stack == self._around]
            for index in reversed(same):
                del self.found[index], self.counts[index]
            self.found.append(Turns(self._around, "cond", most=len(operands) - 1))
            self.counts.append(operands[0].astype(jnp.int32))
        elif loop := graphs.Loop.of(equation):
            _, constants, carry, scanned = loop.split(operands)
            if loop.length != 0:
                self.evaluate(loop.body, [*constants, *carry, *(rows[0] for rows in scanned)])
            if name == "while" or (self._with_scans and _is_iteration(equation)):
                return self._count_loop(name, loop, operands)
        elif name == "custom_linear_solve":
            return self.evaluate(*_solver(equation, operands))
        elif (inner := graphs.called_jaxpr(equation)) is not None and name not in ("shard_map", "pallas_call"):
            return self.evaluate(inner, operands)
        return self._quietly(equation, operands)

    def _has_time(self, turn: Any) -> Any:
        """The host is asked only when the count has doubled, since each callback takes as long as many small turns."""

        def ask(turn: Any) -> np.bool_:
            self.has_given_up |= now() > self.give_up_at
            return np.bool_(not self.has_given_up)

        answer = jax.ShapeDtypeStruct((), np.bool_)
        is_due = (turn >= FIRST_TIMED_TURN) & (turn & (turn - 1) == 0)
        return jax.lax.cond(is_due, lambda: jax.pure_callback(ask, answer, turn), lambda: jnp.bool_(True))

    def _count_loop(self, name: Any, loop: graphs.Loop, operands: list[Any]) -> list[Any]:
        tested, constants, first, scanned = loop.split(operands)

        def running(carry: list[Any], turn: Any) -> Any:
            if loop.condition is None:
                return turn < loop.length
            return self.evaluate(loop.condition, [*tested, *carry], apply=self._quietly)[0]

        def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
            carry, turn, lanes, settled, active = state
            index = loop.length - 1 - turn if loop.length and loop.reverse else turn
            rows = [array[index] for array in scanned]
            new = self.evaluate(loop.body, [*constants, *carry, *rows], apply=self._quietly)
            if active.ndim:
                masks = (jax.lax.broadcast_in_dim(active, jnp.shape(one), range(active.ndim)) for one in new)
                new = list(map(jax.lax.select, masks, new, carry))
            settled = jnp.where(_has_moved(carry, new, first), turn + 1, settled)
            return new, turn + 1, lanes + active, settled, running(new, turn + 1) & self._has_time(turn + 1)

        zero = jnp.int32(0)
        active = running(first, zero)
        start = first, zero, jnp.zeros(active.shape, jnp.int32), zero, active
        last, _, lanes, settled, _ = jax.lax.while_loop(lambda state: state[-1].any(), advance, start)
        self.found.append(Turns(self._around, name))
        self.counts.append((lanes, settled if any(map(_is_inexact, first)) else -1))
        return last


def _is_inexact(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(jax.dtypes.result_type(value), np.inexact))


def _has_moved(before: Sequence[Any], after: Sequence[Any], first: Sequence[Any]) -> Any:
    """Whether a turn changed the state by more than rounding. An integer scalar is taken for a counter."""
    moved = jnp.bool_(False)
    for old, new, start in zip(before, after, first, strict=True):
        if _is_inexact(old) and jnp.size(old):
            scale = jnp.maximum(jnp.abs(new).max(), jnp.nan_to_num(jnp.abs(start), posinf=0).max())
            rounding = ROUNDING_ULPS * jnp.finfo(jax.dtypes.result_type(old)).eps * scale
            moved |= ~(jnp.abs(new - old).max() <= rounding)
        elif jnp.ndim(old):
            moved |= (old != new).any()
    return moved
