"""Differentiate a step's loss as an edited script would: with its repeated blocks checkpointed, or in micro-batches.

The loss is traced to a jaxpr, which is changed and then differentiated. So this works in any framework, and the
result is what the compiler would get if the user made the edit.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import linecache
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from .. import frames
from ..frames import Frame
from ..hooks import internals, interpreter, standins
from ..records import record
from . import graphs

Policy = Literal["nothing_saveable", "dots_with_no_batch_dims_saveable"]

FUNCTION_OVER_LOOP = 0.85  # a function is easier to checkpoint, so it wins when it frees this much of what a loop would
FURTHER_BLOCK_SHARE = 0.15  # of what the best block frees, for another to be checkpointed too
_FRAMEWORKS = ("flax.linen", "flax.nnx", "haiku", "equinox")
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze", "expand_dims", "transpose", "constant", "copy", "copy_p")
_OPENED = ("scan", "jit", "pjit", "closed_call")


class NotApplicable(Exception):
    """The text says why this step cannot be rewritten in this way."""


@record
class Block:
    """A function of the user's, or the body of a loop, that runs several times in the loss."""

    at: Frame  # the line of its `def` or `for`
    is_loop: bool
    framework: str | None  # of the module that it is a method of
    takes_only_arrays: bool
    runs: int = 0


@record
class Rewritten:
    blocks: list[Block] = field(default_factory=list)
    differentiated_at: Frame | None = None
    is_mean: bool = True  # the loss averages over the batch, and does not sum
    draws_for_batch: bool = False  # so micro-batches get other random numbers


class _Span(NamedTuple):
    """One call of a function, or one turn of a loop."""

    block: tuple[CodeType, int | None]  # the code, and the line of the loop in it
    serial: tuple[int, ...]


class _Loss(NamedTuple):
    """A loss as a jaxpr whose first result is its value. `rebuild` makes the function's own result from them all."""

    jaxpr: Any
    rebuild: Callable[[Sequence[Any]], Any]


class Rewriter:
    """Stands between the user's code and `jax.value_and_grad`, and changes nothing until `trace` asks for it."""

    def __init__(self) -> None:
        self._policy: Policy | None = None
        self._parts = 1
        self._is_active = False
        self._is_small_pass = False
        self._small: list[tuple[Any, _Spans]] = []  # each loss for one micro-batch, in the order of differentiation
        self._done = Rewritten()
        standins.around_differentiation(self._differentiate)

    def trace(
        self, whole: Callable[[], Any], small: Callable[[], Any], policy: Policy | None, parts: int
    ) -> tuple[Any, Rewritten]:
        """`whole` traces the step as it is, and `small` with one of `parts` micro-batches. Returns the new jaxpr."""
        self._policy, self._parts, self._small, self._done = policy, parts, [], Rewritten()
        self._is_active = True
        try:
            if parts > 1:
                self._is_small_pass = True
                try:
                    small()
                except Exception as error:
                    raise NotApplicable(f"with a smaller batch, the step raises {brief(error)}") from None
            self._is_small_pass = False
            jaxpr = whole()
        finally:
            self._is_active = self._is_small_pass = False
        if self._done.differentiated_at is None:
            raise NotApplicable("the step calls neither `jax.grad` nor `jax.value_and_grad` itself")
        if policy and not self._done.blocks:
            raise NotApplicable("the loss repeats no function or loop of yours that is not checkpointed already")
        return jaxpr, self._done

    def _differentiate(self, differentiate: Any, options: dict[str, Any], args: Any, kwargs: Any) -> Any:
        if not self._is_active:
            return differentiate(**options)(*args, **kwargs)
        self._is_active = False  # a derivative inside the loss stays as it is
        try:
            return self._rewrite(differentiate, options, args, kwargs)
        finally:
            self._is_active = True

    def _rewrite(self, differentiate: Any, options: dict[str, Any], args: Any, kwargs: Any) -> Any:
        import jax

        is_single = isinstance(options["argnums"], int)
        positions = [options["argnums"]] if is_single else list(options["argnums"])
        parameters, structure = jax.tree.flatten([args[position] for position in positions])

        def call(*leaves: Any) -> Any:
            given = list(args)
            for position, value in zip(positions, jax.tree.unflatten(structure, leaves), strict=True):
                given[position] = value
            return options["fun"](*given, **kwargs)

        spans = _Spans()
        with standins.noting_equations(spans.note if self._policy else lambda traceback: None):
            loss = _trace_loss(call, parameters)
        constants = list(internals.constants(loss.jaxpr).values())
        gradient_options = {**options, "argnums": 0, "has_aux": True}

        def gradient(jaxpr: Any, spans: _Spans, closure: Sequence[Any]) -> Any:
            chosen = self._choose(jaxpr, spans)

            def run(leaves: list[Any]) -> Any:
                results = _evaluate(jaxpr, closure, leaves, _Checkpoints(spans, chosen, self._policy))
                return results[0], results

            (_, results), gradients = differentiate(**{**gradient_options, "fun": run})(parameters)
            return results, gradients

        if self._is_small_pass:
            self._small.append((loss.jaxpr, spans))
            results = _evaluate(loss.jaxpr, constants, parameters, _Checkpoints(spans, set(), None))
            gradients = parameters  # only their types matter
        elif self._parts > 1:
            small, small_spans = self._small.pop(0)
            self._check_examples_are_apart(small, loss.jaxpr)
            results, gradients = _accumulate(
                functools.partial(gradient, small, small_spans), small, loss.jaxpr, parameters, constants, self._parts
            )
        else:
            results, gradients = gradient(loss.jaxpr, spans, constants)
        self._done.differentiated_at = self._done.differentiated_at or next(iter(frames.user_stack()), None)
        trees = jax.tree.unflatten(structure, gradients)
        return loss.rebuild(results), trees[0] if is_single else tuple(trees)

    def _choose(self, jaxpr: Any, spans: _Spans) -> set[Any]:
        if self._policy is None:
            return set()
        survey = _Survey(spans)
        survey.walk(jaxpr, (), 1)
        chosen = survey.best()
        for key in chosen:
            spans.blocks[key].runs = survey.runs[key]
            if spans.blocks[key] not in self._done.blocks:
                self._done.blocks.append(spans.blocks[key])
        return set(chosen)

    def _check_examples_are_apart(self, small: Any, whole: Any) -> None:
        """Compare the loss at two batch sizes. What has the batch's size must not depend on a reduction over it."""
        from . import outline

        one, other = (
            outline.describe(jaxpr, [""] * len(internals.opened(jaxpr).invars), trusts_lines=True)
            for jaxpr in (small, whole)
        )
        # A batch of one is reshaped in other ways, so only the arithmetic is matched.
        ours, theirs = (
            [n for n, node in enumerate(graph.nodes) if node.primitive not in _RESHAPES] for graph in (one, other)
        )
        twins = {index: one.nodes[twin] for twin, index in zip(ours, theirs, strict=False)}
        if any(other.nodes[index].primitive != twin.primitive for index, twin in twins.items()):
            raise NotApplicable("the loss does other operations with a smaller batch")
        has_batch: list[bool] = []
        is_reduced: list[bool] = []
        for index, node in enumerate(other.nodes):
            operands = [] if node.primitive in ("scan", "while", "cond") else [n for n in node.operands if n < index]
            takes_batch, takes_reduced = (any(flags[n] for n in operands) for flags in (has_batch, is_reduced))
            twin = twins.get(index)
            has_batch.append(twin.shape != node.shape if twin else takes_batch)
            is_square = twin and sum(a != b for a, b in zip(node.shape, twin.shape, strict=False)) > 1
            if (twin and has_batch[-1] and takes_reduced) or is_square:
                at = next((f" (line {frame.line})" for frame in other.origins[node.origin].stack), "")
                raise NotApplicable(f"the examples of a batch affect each other{at}, as in batch normalisation")
            is_reduced.append(not has_batch[-1] and (takes_reduced or takes_batch))
            self._done.draws_for_batch |= has_batch[-1] and node.primitive.startswith("random_")
        if not any(has_batch):
            raise NotApplicable("the size of the loss's batch does not follow from the step's arguments")
        self._done.is_mean = any(is_reduced[index] for index, node in enumerate(other.nodes) if node.primitive == "div")


def brief(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:240]


def _trace_loss(call: Callable[..., Any], parameters: Sequence[Any]) -> _Loss:
    import jax

    returned: list[Any] = []

    def arrays_of_result(*leaves: Any) -> list[Any]:
        results, structure = jax.tree.flatten(call(*leaves))
        returned[:] = structure, [None if isinstance(result, jax.Array) else result for result in results]
        return [result for result in results if isinstance(result, jax.Array)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(returned[0], [next(remaining) if one is None else one for one in returned[1]])

    return _Loss(jax.make_jaxpr(arrays_of_result)(*parameters), rebuild)


# Which call or turn made each equation


@functools.cache
def _loops(code: CodeType) -> list[tuple[int, int, int]]:
    """The `for` loops of a function, outermost first: their first and last offset, and their line."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    heads = (one for one in dis.get_instructions(code) if one.opname == "FOR_ITER")
    return [(head.offset, head.argval, lines[head.offset] or 0) for head in heads]


@record
class _Running:
    frame: FrameType  # kept, so that its id stays unique
    serial: int
    offset: int = -1
    callee: int | None = None
    turns: Counter[int] = field(default_factory=Counter)


class _Spans:
    def __init__(self) -> None:
        self.blocks: dict[Any, Block] = {}
        self._outside = set(map(id, frames.stack_from(sys._getframe(1))))
        self._running: dict[int, _Running] = {}
        self._by_traceback: dict[int, tuple[Any, tuple[_Span, ...]]] = {}

    def note(self, traceback: Any) -> None:
        if id(traceback) in self._by_traceback:
            return
        inside = itertools.takewhile(lambda frame: id(frame) not in self._outside, frames.stack_from(sys._getframe()))
        users = [frame for frame in inside if frames.is_user_file(frame.f_code.co_filename)][::-1]
        spans: list[_Span] = []
        for frame, callee in itertools.zip_longest(users, users[1:]):
            spans += self._open_in(frame, callee)
        self._by_traceback[id(traceback)] = traceback, tuple(spans)

    def _open_in(self, frame: FrameType, callee: FrameType | None) -> Iterator[_Span]:
        code, offset = frame.f_code, frame.f_lasti
        running = self._running.setdefault(id(frame), _Running(frame, len(self._running)))
        loops = [loop for loop in _loops(code) if loop[0] <= offset < loop[1]]
        calls_anew = offset == running.offset and callee is not None and id(callee) != running.callee
        if offset < running.offset or calls_anew:  # the innermost loop around both places has begun another turn
            for start, _, _ in [loop for loop in loops if loop[0] <= running.offset < loop[1]][-1:]:
                running.turns[start] += 1
        running.offset, running.callee = offset, callee and id(callee)
        if not code.co_name.startswith("<"):
            yield self._span(frame, None, (running.serial,))
            for depth, (_, _, line) in enumerate(loops, 1):
                yield self._span(frame, line, (running.serial, *(running.turns[loop[0]] for loop in loops[:depth])))

    def _span(self, frame: FrameType, loop_line: int | None, serial: tuple[int, ...]) -> _Span:
        if (frame.f_code, loop_line) not in self.blocks:
            self.blocks[frame.f_code, loop_line] = _describe_block(frame, loop_line)
        return _Span((frame.f_code, loop_line), serial)

    def of(self, jaxpr: Any, around: Sequence[Any]) -> list[tuple[_Span, ...]]:
        """For each equation, its spans within the blocks `around` the jaxpr. One that was not seen joins the last."""
        found: list[tuple[_Span, ...]] = []
        for equation in internals.opened(jaxpr).eqns:
            known = self._by_traceback.get(id(equation.source_info.traceback))
            own = known and tuple(span for span in known[1] if span.block not in around)
            found.append(own if own is not None else found[-1] if found else ())
        return found


def _describe_block(frame: FrameType, loop_line: int | None) -> Block:
    jax, code, variables = sys.modules["jax"], frame.f_code, interpreter.variables(frame)
    values = [variables.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    bases = [base.__module__ for base in type(values[0]).__mro__] if values else []
    framework = next((name for name in _FRAMEWORKS if any(base.startswith(name) for base in bases)), None)
    takes_only_arrays = not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) and all(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values[1:] if framework else values)
    )
    line = code.co_firstlineno  # which is that of the first decorator
    while (text := linecache.getline(code.co_filename, line)) and not text.lstrip().startswith("def "):
        line += 1
    at = Frame(code.co_filename, loop_line or line, getattr(code, "co_qualname", code.co_name))
    return Block(at, loop_line is not None, framework, takes_only_arrays)


def _opened_jaxpr(equation: Any) -> Any:
    """The jaxpr inside an equation, if the user's blocks may be in it."""
    if equation.primitive.name in _OPENED and not graphs.is_jax_function(equation):
        return internals.inner_jaxprs(equation)[0]
    return None


class _Survey:
    """For each block: how often it runs, and the bytes of the values that it makes and nothing outside it reads."""

    def __init__(self, spans: _Spans) -> None:
        self._spans = spans
        self.runs, self._inner_bytes = Counter[Any](), Counter[Any]()
        self._overlaps: dict[Any, set[Any]] = defaultdict(set)

    def walk(self, jaxpr: Any, around: tuple[Any, ...], repeats: int) -> None:
        body, spans_of = internals.opened(jaxpr), self._spans.of(jaxpr, around)
        staying: dict[int, tuple[int, set[_Span]]] = {}  # for each value: its bytes, and the spans that it stays in
        for equation, spans in zip(body.eqns, spans_of, strict=True):
            blocks = (*around, *(span.block for span in spans))
            for atom in equation.invars:
                if id(atom) in staying:
                    staying[id(atom)][1].intersection_update(spans)
            size = repeats * sum(internals.size_bytes(variable.aval) for variable in equation.outvars)
            if equation.primitive.name.startswith(("remat", "checkpoint")):
                size = 0
            elif (inner := _opened_jaxpr(equation)) is not None:
                self.walk(inner, blocks, repeats * equation.params.get("length", 1))
            for variable in equation.outvars:
                staying[id(variable)] = size // len(equation.outvars), set(spans)
            self._inner_bytes.update(dict.fromkeys(around, size))
            if spans:
                self._overlaps[blocks[-1]].update(blocks)
        for atom in body.outvars:
            staying.pop(id(atom), None)
        for size, spans_left in staying.values():
            self._inner_bytes.update({span.block: size for span in spans_left})
        for span in set(itertools.chain(*spans_of)):
            self.runs[span.block] += repeats

    def _gain(self, block: Any) -> float:
        """One run's values are still needed at a time."""
        gain = self._inner_bytes[block] * (1 - 1 / self.runs[block])
        return gain * FUNCTION_OVER_LOOP if self._spans.blocks[block].is_loop else gain

    def best(self) -> list[Any]:
        ranked = sorted((block for block in self.runs if self._gain(block)), key=lambda block: -self._gain(block))
        chosen: list[Any] = []
        for block in ranked:
            is_apart = not any({block, other} <= nest for other in chosen for nest in self._overlaps.values())
            if is_apart and self._gain(block) >= FURTHER_BLOCK_SHARE * self._gain(ranked[0]):
                chosen.append(block)
        return chosen


# Evaluating the loss


class _Checkpoints(NamedTuple):
    spans: _Spans
    blocks: set[Any]
    policy: Policy | None
    around: tuple[Any, ...] = ()


def _evaluate(jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Any], checkpoints: _Checkpoints) -> list[Any]:
    import jax

    body = internals.opened(jaxpr)
    values = dict(zip([*body.constvars, *body.invars], [*constants, *inputs], strict=True))
    last_use = {id(atom): index for index, equation in enumerate(body.eqns) for atom in equation.invars}
    last_use.update({id(atom): len(body.eqns) for atom in body.outvars})
    spans_of = checkpoints.spans.of(jaxpr, checkpoints.around)

    def run(indexes: list[int], wanted: list[Any], inside: _Checkpoints) -> list[Any]:
        for index in indexes:
            equation = body.eqns[index]
            operands = [atom.val if graphs.is_literal(atom) else values[atom] for atom in equation.invars]
            around = (*inside.around, *(span.block for span in spans_of[index]))
            values.update(
                zip(equation.outvars, _apply(equation, operands, inside._replace(around=around)), strict=True)
            )
        return [values[variable] for variable in wanted]

    def span_at(index: int) -> _Span | None:
        return next((span for span in spans_of[index] if span.block in checkpoints.blocks), None)

    for span, group in itertools.groupby(range(len(body.eqns)), span_at):
        indexes = list(group)
        if span is None:
            run(indexes, [], checkpoints)
            continue
        made = (variable for index in indexes for variable in body.eqns[index].outvars)
        results = [variable for variable in made if last_use.get(id(variable), -1) > indexes[-1]]
        block = functools.partial(run, indexes, results, checkpoints._replace(blocks=set()))
        policy = getattr(jax.checkpoint_policies, str(checkpoints.policy))
        values.update(zip(results, jax.checkpoint(block, policy=policy)(), strict=True))
    return [atom.val if graphs.is_literal(atom) else values[atom] for atom in body.outvars]


def _apply(equation: Any, operands: list[Any], checkpoints: _Checkpoints) -> list[Any]:
    import jax

    inner = _opened_jaxpr(equation) if checkpoints.blocks else None
    if inner is None:
        return internals.bind(equation, operands)
    run = functools.partial(_evaluate, inner, list(internals.constants(inner).values()), checkpoints=checkpoints)
    if (loop := graphs.Loop.of(equation)) is None:
        return run(operands)
    _, fixed, first, scanned = loop.split(operands)

    def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run([*fixed, *carry, *rows])
        return results[: loop.carried], results[loop.carried :]

    last, stacked = jax.lax.scan(turn, first, scanned, loop.length, loop.reverse, equation.params["unroll"])
    return [*last, *stacked]


def _accumulate(
    gradient: Callable[..., Any], small: Any, whole: Any, parameters: Sequence[Any], closure: Sequence[Any], parts: int
) -> Any:
    """The mean over micro-batches. What the loss closes over is split wherever the small loss takes less of it."""
    import jax
    import jax.numpy as jnp

    shapes = [variable.aval.shape for variable in internals.opened(small).constvars]
    axes = [_split_axis(jnp.shape(value), shape, parts) for value, shape in zip(closure, shapes, strict=True)]
    pieces = [None if axis is None else _split(value, axis, parts) for value, axis in zip(closure, axes, strict=True)]

    def of_piece(rows: list[Any]) -> Any:
        return gradient([value if row is None else row for value, row in zip(closure, rows, strict=True)])

    def add(totals: list[Any], rows: list[Any]) -> Any:
        results, gradients = of_piece(rows)
        return [total + part / parts for total, part in zip(totals, gradients, strict=True)], results

    totals, stacked = jax.lax.scan(add, list(map(jnp.zeros_like, parameters)), pieces)
    results = [
        rows[-1] if rows.shape[1:] == aval.shape else rows.swapaxes(0, 1).reshape(aval.shape)
        for rows, aval in zip(stacked, whole.out_avals, strict=True)
    ]
    return results, totals


def _split_axis(whole: Sequence[int], small: Sequence[int], parts: int) -> int | None:
    changed = [axis for axis, sizes in enumerate(zip(whole, small, strict=True)) if sizes[0] != sizes[1]]
    if len(changed) > 1 or any(whole[axis] != parts * small[axis] for axis in changed):
        raise NotApplicable("the loss uses an array that cannot be split along with the batch")
    return changed[0] if changed else None


def _split(value: Any, axis: int, parts: int) -> Any:
    """Each part takes every Nth example, so that it is spread over the devices as the whole batch is."""
    shape = value.shape
    return sys.modules["jax"].numpy.moveaxis(value.reshape(*shape[:axis], -1, parts, *shape[axis + 1 :]), axis + 1, 0)
