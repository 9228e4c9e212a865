"""Look for values that go wrong in silence: indices and inputs that JAX does not test, broadcasts, and rounding."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .. import diagnosis_records, frames
from ..diagnosis_records import (
    BadIndex,
    Demand,
    Rebuilt,
    SharedDraw,
    Square,
    TinyStep,
    Unmet,
    Unsorted,
    Warned,
    Wrapped,
)
from ..frames import Stack
from ..hooks import events, internals, runtime
from ..hooks.events import Bus
from ..program import capture, flow, gradients, graphs, numpy_ops
from ..program.capture import CapturedStep
from ..program.flow import Block, Evaluation, Graph, Op, Value
from ..program.kept import CheckTime, History, KeptSteps
from ..records import BadResult, BadValue, Floors, Origin

MAX_FOUND = 20
CHEAP_VALUES = 200  # an index that needs no more is checked before the others
SAMPLED_TURNS = 16  # at each end of a loop that only counts, and twice as many between
MIN_SQUARE_SIDE = 4
SMALL_OPS, SMALL_FOOTPRINT = 300, 1 << 20  # of a function that is evaluated again in float64
FIRST_INPUTS, MAX_INPUT_SIZE, MAX_INPUT_LINES = 4, 10_000, 500
_LOOKUPS = ("_take", "take_along_axis", "_one_hot", "gather", "scatter")  # JAX's jitted functions that take indices
_AT_METHODS = ("add", "subtract", "multiply", "divide", "power", "min", "max")  # which `jax.numpy` has too
_PUBLIC_LOOKUPS = ("take", "take_along_axis", "put", "put_along_axis", "bincount", *_AT_METHODS)
_LOOKUP_LAYERS = ("Embed", "embedding", "_classification.py", "/linear.py")
_ARITHMETIC = re.compile(r"_?(add|subtract|multiply|power|square|reduce_sum|reduce_prod|cumsum|cumulative_reduction)")
_LOSSY = re.compile(r"scatter inputs have incompatible types|discards the imaginary part")
_ON_JAX = re.compile(r"/(jax|flax|optax|equinox|haiku|numpyro|blackjax|diffrax|optimistix|lineax|jaxopt|chex)/")
_BINARY = ("add", "sub", "mul", "div", "eq", "ne")
_EAGER_BINARY = ("add", "subtract", "multiply", "true_divide", "equal", "not_equal")
_CHANGING = ("add", "sub", "mul", "div", "neg", "exp", "log", "sqrt", "transpose")  # when applied a second time
UNFLATTEN_DEPTH, ONE_HOT_DEPTH = 30, 15  # of the innermost Python frames, that are searched
_PLAIN_ERROR = ("square", "integer_pow", "abs", "convert_element_type", "reduce_sum")


class ValueWatcher:
    NAME = "values"

    def __init__(self, bus: Bus, kept: KeptSteps, time: CheckTime) -> None:
        self._bus, self._kept, self._time = bus, kept, time
        self._record = diagnosis_records.Values()
        self._tapes: dict[object, events.Tape] = {}
        self._unsorted: weakref.WeakKeyDictionary[events.Traceable, list[list[str]]] = weakref.WeakKeyDictionary()
        self._inputs: dict[object, list[Any]] = {}  # the first float64 inputs from the host, by line
        kept.wanted |= {*_DEMANDS, "categorical"}
        bus.subscribe(self.NAME, events.Differentiated, self._differentiated)
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.TraceEnded, self._traced)
        bus.subscribe(self.NAME, events.SampledDispatch, self._sampled)
        bus.subscribe(self.NAME, events.Transfer, self._transferred)
        bus.subscribe(self.NAME, events.Finished, self._finished)
        runtime.on_warning(self._warned, functools.partial(bus.switch_off, self.NAME))
        bus.recorder.keep(diagnosis_records.VALUES, lambda: self._record)

    def _differentiated(self, event: events.Differentiated) -> None:
        if (
            event.tape and not event.tape.lost
        ):  # a program may lack the part of its loss that the gradient does not need
            self._tapes.setdefault(event.site, event.tape)

    def _compiled(self, event: events.Compiled) -> None:
        program = event.program
        if program and program.function.name in _EAGER_BINARY and len(program.inputs) == 2 and program.stack:
            column, row = sorted(program.inputs, key=lambda aval: -aval.ndim)
            padded = (1,) * (column.ndim - row.ndim) + row.shape
            if column.ndim > row.ndim and _square_axes(column.shape, padded) and frames.called_by_user():
                one, two, result = map(graphs.type_text, (column, row, program.outputs[0]))
                self._add_square(Square(program.stack, program.function.name, one, two, result, [], None, False, None))

    def _warned(self, warning: Warning) -> None:
        is_about_versions = isinstance(warning, (DeprecationWarning, PendingDeprecationWarning, FutureWarning))
        if is_about_versions and not _LOSSY.search(str(warning)):
            return
        files = (code.co_filename for code in frames.codes_until(sys._getframe(), None))
        called = list(itertools.takewhile(lambda file: not frames.is_user_file(file), files))
        library = next(filter(None, map(_ON_JAX.search, called)), None)
        is_wanted = self._bus.is_listening and len(self._record.warnings) < MAX_FOUND
        if library and is_wanted and not any(file.startswith("<frozen importlib") for file in called):
            self._record.warnings.append(Warned(frames.user_stack(), str(warning)[:300], library[1]))

    def _add_square(self, square: Square) -> None:
        others = [one for one in self._record.squares if one.stack[:1] != square.stack[:1]]
        self._record.squares = [*others[: MAX_FOUND - 1], square]

    # Steps of finite differences

    def _traced(self, event: events.TraceEnded) -> None:
        self._note_inputs("call", list(event.trace.args))
        for position, value in enumerate(event.trace.args if event.trace.jaxpr is not None else ()):
            keys = list(value) if type(value) is dict else []
            if all(type(key) is str for key in keys) and keys != sorted(keys):
                self._unsorted.setdefault(event.trace.traceable, []).append(keys)
                if event.trace.outermost and len(self._record.unsorted) < MAX_FOUND:
                    self._record.unsorted.append(Unsorted(frames.user_stack(), position, keys))

    def _sampled(self, event: events.SampledDispatch) -> None:
        if event.call.site.count <= FIRST_INPUTS and event.call.program is None:
            self._note_inputs("call", list(event.call.args))

    def _transferred(self, event: events.Transfer) -> None:
        self._note_inputs("transfer", [event.data])

    def _note_inputs(self, how: str, leaves: list[Any]) -> None:
        doubles = [leaf for leaf in leaves if type(leaf) in (np.ndarray, np.float64) and leaf.dtype == np.float64]
        doubles = [leaf for leaf in doubles if leaf.size <= MAX_INPUT_SIZE]
        frame = frames.user_frame() if doubles and len(self._inputs) < MAX_INPUT_LINES else None
        if frame is None or internals.is_x64_enabled():
            return
        earlier = self._inputs.setdefault((how, frame.f_code, frame.f_lasti), [])
        if len(earlier) >= FIRST_INPUTS:
            return
        earlier.append(np.concatenate([np.ravel(leaf) for leaf in doubles]))
        first, latest = earlier[0], earlier[-1]
        places = np.flatnonzero(first != latest if first.shape == latest.shape else [])
        if len(places) == 1 and not self._record.tiny_steps:
            value, step = float(first[places[0]]), float(abs(latest - first)[places[0]])
            spacing = float(np.spacing(np.float32(abs(value) or 1)))
            if Floors.FLOAT64_NOISE * abs(value) < step < 2 * spacing:
                self._record.tiny_steps.append(TinyStep(frames.user_stack(), value, step, spacing))

    # When the program has ended

    def _finished(self, event: events.Finished) -> None:
        histories = [history for history in self._kept.histories if history.steps()]
        with self._time.check("values.broadcasts", "Broadcasts were not looked at"):
            for tape in self._tapes.values():
                self._look_at_graph(self._kept.graph_of_tape(tape))
        for program in {program.function: program for program in self._kept.constants}.values():
            with self._time.check("values.broadcasts", f"`{program.function.name}` was not looked at"):
                self._look_at_graph(self._kept.graph(program))
                self._record.shared_draws += itertools.islice(_shared_draws(self._kept.graph(program)), 1)
                unsorted = self._unsorted.get(program.trace.traceable, []) if program.trace else []
                self._record.rebuilt += itertools.islice(_rebuilt(self._kept.graph(program), program, unsorted), 1)
        if self._kept.has_missed_calls():
            reason = "Values were checked only in a sample of the calls from each line."
            for evidence in ("values.indices", "values.integers", "values.inputs"):
                self._bus.gap(evidence, reason, sampled=True)
        for is_cheap, history in itertools.product((True, False), histories):
            is_op = history.site.function.kind == "op"
            name = "un-jitted operations" if is_op else f"`{history.site.function.name}`"
            with self._time.check("values.indices", f"Some indices of {name} were not checked") as deadline:
                steps = history.steps()
                for step in dict.fromkeys([steps[0], steps[-1], *steps]):
                    if step.program and not any(value.is_gone for value in step.arguments or ()):
                        self._check_indices(history, step, deadline, is_cheap=is_cheap)
        for history in (history for history in histories if history.site.function.kind != "op" or history.by_user):
            with self._time.check("values.integers", "Some integer arithmetic was not checked") as deadline:
                for step in dict.fromkeys([history.steps()[0], history.steps()[-1]]):
                    self._check_integers(history, step, deadline)
        for history in histories:
            ends = dict.fromkeys([history.steps()[0], history.steps()[-1]])
            for step in (one for one in ends if self._can_evaluate(one)):
                self._check_inputs(history, step)
                self._check_decisions(history, step)
            if history.site.function.kind == "jit" and self._can_evaluate(first := history.steps()[0]):
                self._check_digits(history, first)
        self._record.is_finished = True

    def _can_evaluate(self, step: CapturedStep) -> bool:
        is_whole = step.arguments is not None and not any(value.is_gone for value in step.arguments)
        return is_whole and self._kept.has_graph(step.program)

    def _check_inputs(self, history: History, step: CapturedStep) -> None:
        """Few programs call these functions, so the cheap cases get more than the routine time."""
        graph, known = self._kept.graph(step.program), {row.stack[0] for row in self._record.unmet}
        is_op = history.site.function.kind == "op"
        uses = [
            use for use in _uses(graph, history) if known.isdisjoint((history.stack if is_op else use.op.stack)[:1])
        ]
        by_cheapness: dict[bool, list[_Use]] = {True: [], False: []}
        for use in uses:
            by_cheapness[_is_worth_a_glance(use)].append(use)
        for is_cheap, chosen in by_cheapness.items():
            if chosen:
                what = f"Some inputs of `{chosen[0].function}` were not checked"
                with self._time.check("values.inputs", what, is_glance=is_cheap) as deadline:
                    for use, seen in _InputCheck(chosen, deadline).failures(graph, step.values):
                        stack = history.stack if is_op else use.op.stack or history.stack
                        unmet = Unmet(use.demand, use.function, stack, graphs.type_text(use.values[0].aval), seen)
                        self._record.unmet += [unmet] if stack and len(known) < MAX_FOUND else []

    def _check_digits(self, history: History, step: CapturedStep) -> None:
        """Only of a small function with no loop, in which rounding cannot grow for an honest reason."""
        graph, name = self._kept.graph(step.program), history.site.function.name
        is_small = step.program and step.program.footprint <= SMALL_FOOTPRINT and len(graph.ops) <= SMALL_OPS
        is_plain = is_small and all(op.name in numpy_ops.OPERATIONS and not op.is_backward for op in graph.ops)
        has_results = len(step.results) == len(graph.outputs) and not any(one.is_gone for one in step.results)
        may_lose_digits = any(op.name == "sub" or _is_in_float16(op) for op in graph.ops)
        if is_plain and has_results and may_lose_digits:
            with self._time.check("values.digits", f"`{name}` was not evaluated in float64") as deadline:
                results = [flow.to_host(result.data) for result in step.results]
                self._record.cancelled += filter(
                    None, [gradients.find_lost_digits(name, graph, step.values, results, deadline)]
                )

    def _check_decisions(self, history: History, step: CapturedStep) -> None:
        """A comparison with NaN is false, so a result that is all one value is the sign to look for one."""
        graph, function = self._kept.graph(step.program), history.site.function
        if function.kind == "op" or self._record.decisions or len(step.results) != len(graph.outputs):
            return
        ops = [op for op in graph.ops if op.name in _DECIDING and op.inputs[0].is_float and _is_users_decision(op)]
        decided = flow.reach((op.outputs[0] for op in ops), graph.users)
        pairs = zip(graph.outputs, step.results, strict=True)
        idle = flow.ancestors(value for value, result in pairs if value in decided and _is_idle(result))
        if ops := [op for op in ops if op.outputs[0] in idle and _may_not_be_finite(op)]:
            what = f"`{function.name}` was not searched for a NaN that a comparison hides"
            with self._time.check("values.decisions", what, is_glance=True) as deadline:
                check = _DecisionCheck(ops, deadline)
                for op, origin in check.failures(graph, step.values):
                    origin = replace(origin, function=function.name, number=step.number)
                    report = BadResult(
                        "decided", op.stack, history.stack, origin.value, function.name, step.number, all=True
                    )
                    self._record.decisions.append(replace(report, origin=origin))

    def _check_integers(self, history: History, step: CapturedStep, deadline: float) -> None:
        if step.program is None or any(value.is_gone for value in step.arguments or ()):
            return
        is_op, graph = history.site.function.kind == "op", self._kept.graph(step.program)
        ops = (op for op in graph.ops if numpy_ops.may_wrap(op.equation) and _is_users_arithmetic(op, history))
        if watched := [op for op in ops if flow.is_within(op.inputs, CHEAP_VALUES)]:
            check = _IntegerCheck(watched, deadline)
            check.run(graph.top, step.values or [None] * len(graph.inputs))
            for op, exact, got in check.found[:MAX_FOUND]:
                stack, dtype = history.stack if is_op else op.stack, str(op.outputs[0].aval.dtype)
                self._record.wrapped.append(Wrapped(stack, op.name, dtype, exact, got))

    def _look_at_graph(self, graph: Graph) -> None:
        for square in _squares(graph):
            self._add_square(square)

    def _check_indices(self, history: History, step: CapturedStep, deadline: float, *, is_cheap: bool) -> None:
        is_op, graph = history.site.function.kind == "op", self._kept.graph(step.program)
        if is_op and not history.by_user and history.site.function.name not in _LOOKUPS[:3]:
            return
        lookups = [op for op in graph.ops if _index_values(op) and _is_users_lookup(op, history if is_op else None)]
        known = {index.stack[0] for index in self._record.indices}
        lookups = [op for op in lookups if known.isdisjoint((step.stack if is_op else op.stack)[:1])]
        lookups = [op for op in lookups if flow.is_within(_index_values(op), CHEAP_VALUES) == is_cheap]
        if not lookups or len(known) >= MAX_FOUND:
            return
        check = _IndexCheck(lookups, deadline)
        try:
            check.run(graph.top, step.values or [None] * len(graph.inputs))
        finally:
            for op, index in check.found.items():
                index.stack, index.function_call = step.stack if is_op else op.stack or step.stack, step.number
                index.function = (history.part_of or history.site.function.name) if is_op else index.function
                index.is_guarded = _is_guarded(graph, op)
                if not is_op and index.effect in ("clamped", "filled"):
                    what = f"Whether the index at line {index.stack[0].line} changes a result was not checked"
                    with self._time.check("values.indices", what, is_search=True) as later:
                        index.matters = _matters(graph, step.values, op, later)
                self._record.indices += [index] if index.stack else []


# Pytrees


def _rebuilt(graph: Graph, program: events.Program, unsorted: list[list[str]]) -> Iterator[Rebuilt]:
    live, names = flow.ancestors(graph.outputs), dict(zip(graph.inputs, program.input_names, strict=True))
    for value, name in names.items():
        for user in (user for copy in flow.unchanged_users(graph, value) for user in graph.users(copy)):
            if user.op is None or user not in live:
                continue
            if user.maker in _CHANGING and any("unflatten" in code.co_name for code in user.op.codes[:UNFLATTEN_DEPTH]):
                yield Rebuilt("recomputed", user.op.stack, program.function.name, name)
            elif unsorted and user.maker in ("concatenate", "stack"):
                joined = [names.get(flow.origin(part), "") for part in user.sources]
                for keys in unsorted:
                    order = [key for path in joined for key in keys if path.endswith(f"[{key!r}]")]
                    if order == sorted(keys):
                        argument, is_weighted = name.partition("[")[0], _is_weighted(graph, user)
                        yield Rebuilt("sorted", user.op.stack, program.function.name, argument, keys, is_weighted)


def _is_weighted(graph: Graph, joined: Value) -> bool:
    """Whether its entries are multiplied by those of another array, so that their order changes the result."""
    derived = flow.reach([joined], graph.users)
    users = (user for copy in flow.unchanged_users(graph, joined) for user in graph.users(copy))
    factors = (factor for user in users if user.maker in ("mul", "dot_general") for factor in user.sources)
    return any(factor not in derived and not flow.is_uniform(factor) for factor in factors)


# Noise under vmap

MIN_LANES = 8


def _terms(value: Value) -> list[Value]:
    """What a value is a sum of, or a copy of. A product is that only of what it scales by one number."""
    if value.maker not in ("mul", "div", "dot_general"):
        return value.smooth_sources()
    arrays = [source for source in value.sources if flow.before_broadcast(source).shape]
    return arrays if len(arrays) == 1 else []


def _shared_draws(graph: Graph) -> Iterator[SharedDraw]:
    """Only where the state is all that differs between the lanes. A sweep over settings shares its noise on purpose."""
    draws = [op for op in graph.ops if op.name == "random_bits"]
    if not draws:
        return
    noise = flow.reach((op.outputs[0] for op in draws), graph.users)
    for op in (one for one in graph.ops if one.name == "add" and one.outputs[0] in noise and one.outputs[0].is_float):
        shape = op.outputs[0].shape
        lanes = shape[0] if shape else 0
        if lanes < MIN_LANES or not any(map(internals.is_mapped, (*op.calls, op.equation))) or op.is_backward:
            continue
        states = [value for value in (*graph.inputs, *graph.constants) if lanes in value.shape]
        if [value.shape for value in states] != [shape]:
            continue
        for kick, other in (op.inputs, op.inputs[::-1]):
            sources = flow.reach([kick], lambda value: () if value.maker == "random_bits" else value.sources)
            drawn = next((value for value in sources if value.maker == "random_bits"), None)
            is_shared = drawn and lanes not in drawn.shape and lanes not in flow.before_broadcast(kick).shape
            if drawn and drawn.op and is_shared and states[0] in flow.reach([other], _terms):
                yield SharedDraw(drawn.op.stack, op.stack, lanes)


# Indices and integers


def _index_values(op: Op) -> list[Value]:
    if op.name == "eq" and "_one_hot" in (*op.functions, *(code.co_name for code in op.codes[:ONE_HOT_DEPTH])):
        return op.inputs[:1]
    return [op.inputs[position] for position in numpy_ops.index_positions(op.name, len(op.inputs))]


def _is_users_lookup(op: Op, eager: History | None) -> bool:
    """JAX's own algorithms, such as `interp` and `tril_indices`, index past the end on purpose."""
    in_jax = itertools.takewhile(lambda code: frames.is_plumbing(code.co_filename), op.codes)
    names = [code.co_name for code in in_jax if frames.is_jax_file(code.co_filename)]
    called = eager.part_of if eager else next(reversed(names), None)
    if called and called not in _PUBLIC_LOOKUPS and hasattr(jax.numpy, called):
        return False
    if eager:
        name = eager.site.function.name
        return name in _LOOKUPS or name == op.name
    if op.is_backward or not set(op.functions) <= set(_LOOKUPS):
        return False
    caller = next((code.co_filename for code in op.codes if not frames.is_plumbing(code.co_filename)), "")
    return frames.is_user_file(caller) or any(layer in caller for layer in _LOOKUP_LAYERS)


def _windows(op: Op, operands: list[Any]) -> numpy_ops.Windows:
    if op.name == "eq":  # of `one_hot`, where a negative label is the usual way to mark padding
        classes = max(n for n, other in zip(op.inputs[1].shape, op.inputs[0].shape, strict=True) if other == 1)
        return numpy_ops.Windows([np.maximum(operands[0].astype(np.int64), 0)], [1], [classes])
    indices = [operands[position] for position in numpy_ops.index_positions(op.name, len(operands))]
    return numpy_ops.windows_of(op.name, op.equation.params, [value.shape for value in op.inputs], indices)


def _effect(op: Op) -> Literal["clamped", "filled", "dropped", "zeros"]:
    mode = getattr(op.equation.params.get("mode"), "name", "CLIP")
    if op.name == "eq":
        return "zeros"
    if op.name == "gather" and mode == "FILL_OR_DROP":
        return "filled"
    return "dropped" if op.name.startswith("scatter") and mode != "CLIP" else "clamped"


def _is_guarded(graph: Graph, lookup: Op) -> bool:
    copies = flow.unchanged_users(graph, lookup.outputs[0])
    users = [user for copy in copies for user in graph.users(copy) if user not in copies]
    if not users or any(user.maker != "select_n" for user in users) or not copies.keys().isdisjoint(graph.outputs):
        return False
    from_index = {value for value in flow.ancestors(_index_values(lookup)) if value.data is None}
    return all(not from_index.isdisjoint(flow.ancestors(user.sources[:1])) for user in users)


class _Sampling(Evaluation):
    def turns(self, op: Op, loop: graphs.Loop, carry: list[Any]) -> Iterator[int]:
        """Of a long loop that carries only counters, a sample of the turns will do."""
        body, order = op.bodies[0], list(super().turns(op, loop, carry)) if loop.length else []
        entering = body.inputs[loop.constants : loop.constants + loop.carried]
        steps = {i: flow.counter_step(value) for i, value in enumerate(entering) if value in self.needed}
        if len(order) < 8 * SAMPLED_TURNS or None in steps.values() or any(one in self.needed for one in op.outputs):
            yield from super().turns(op, loop, carry)
            return
        first, ends = list(carry), [*range(SAMPLED_TURNS), *range(len(order) - SAMPLED_TURNS, len(order))]
        for turn in sorted({*ends, *range(0, len(order), len(order) // (2 * SAMPLED_TURNS))}):
            for position, step in steps.items():
                carry[position] = np.asarray(first[position] + turn * (step or 0))
            yield order[turn]


class _IntegerCheck(_Sampling):
    def __init__(self, ops: Sequence[Op], deadline: float) -> None:
        super().__init__([op.outputs[0] for op in ops], deadline)
        self.found: list[tuple[Op, float, int]] = []  # with the exact result, and the one that wrapped
        self._watched = set(ops)

    def apply(self, op: Op, operands: list[Any]) -> list[Any]:
        results = super().apply(op, operands)
        if op in self._watched:
            exact = numpy_ops.OPERATIONS[op.name](op.equation.params, *(one.astype(np.float64) for one in operands))
            for place in np.flatnonzero(exact != results[0])[:1]:
                self._watched.remove(op)
                self.found.append((op, float(np.ravel(exact)[place]), int(np.ravel(results[0])[place])))
        return results


def _is_users_arithmetic(op: Op, history: History) -> bool:
    if history.site.function.kind == "op":
        return _ARITHMETIC.fullmatch(history.site.function.name) is not None
    return op.is_called_by_user and all(map(_ARITHMETIC.fullmatch, op.functions))


class _IndexCheck(_Sampling):
    def __init__(self, lookups: Sequence[Op], deadline: float) -> None:
        super().__init__([value for op in lookups for value in _index_values(op)], deadline, watched=lookups)
        self.found: dict[Op, BadIndex] = {}
        self._lookups = set(lookups)

    def apply(self, op: Op, operands: list[Any]) -> list[Any]:
        if op in self._lookups and op not in self.found:
            windows = _windows(op, operands)
            for axis, size in enumerate(windows.shape):
                if (outside := windows.outside(axis)).any():
                    worst = max(windows.starts[axis][outside].flat, key=abs)
                    was_wrapped = worst < 0 and any(v.maker == "select_n" for v in flow.ancestors(_index_values(op)))
                    called = [code.co_name for code in op.codes if frames.is_jax_file(code.co_filename)]
                    self.found[op] = BadIndex(
                        stack=[],
                        effect=_effect(op),
                        function=next((name for name in called if name.startswith("segment_")), op.name),
                        value=int(worst - size if was_wrapped else worst),
                        axis=axis,
                        size=int(size),
                        window=int(windows.sizes[axis]),
                        array=graphs.type_text(op.inputs[0].aval),
                        outside=int(outside.sum()),
                        indices=outside.size,
                        function_call=None,
                        matters=None,
                        counts_from_one=bool(windows.starts[axis].min() == 1 and worst == size > 2),
                    )
                    break
        is_needed = op.bodies or any(value in self.needed for value in op.outputs)
        return super().apply(op, operands) if is_needed else [None] * len(op.outputs)


class _Disturbed(Evaluation):
    """What one operation reads out of bounds is replaced by other values."""

    def __init__(self, graph: Graph, deadline: float, lookup: Op, filler: int) -> None:
        super().__init__(graph.outputs, deadline)
        self._lookup, self._filler = lookup, filler

    def apply(self, op: Op, operands: list[Any]) -> list[Any]:
        results = super().apply(op, operands)
        if op is not self._lookup:
            return results
        windows = _windows(op, operands)
        outside = windows.any_outside()
        if op.name == "gather":
            spread = np.broadcast_to(
                outside.reshape(outside.shape + (1,) * len(windows.sizes)), (*outside.shape, *windows.sizes)
            )
            outside = numpy_ops.lay_out_gathered(op.equation.params, outside.shape, spread)
        return [np.where(outside, np.asarray(self._filler).astype(results[0].dtype), results[0])]


def _matters(graph: Graph, arguments: Sequence[Any], lookup: Op, deadline: float) -> bool:
    results = []
    for filler in (0, 1):
        evaluation = _Disturbed(graph, deadline, lookup, filler)
        evaluation.run(graph.top, arguments)
        results.append([np.asarray(evaluation.read(value)).tobytes() for value in graph.outputs])
    return results[0] != results[1]


# Inputs that JAX relies on, and does not test. Each test gives a clause on what it saw, or None.

VISITS = 3  # of an operation inside a loop
MAX_MATRIX_SIDE = 500
ASYMMETRY, OUT_OF_RANGE_SHARE = 0.05, 0.01


def _repeats(op: Op, indices: Any, updates: Any) -> str | None:
    """One slot at either end may be where masked writes are sent."""
    windows = numpy_ops.windows_of(op.name, op.equation.params, [value.shape for value in op.inputs], [indices])
    axes, inside = op.equation.params["dimension_numbers"].update_window_dims, ~windows.any_outside().ravel()
    rows = np.moveaxis(updates, axes, range(-len(axes), 0)).reshape(inside.size, -1)[inside]
    places = np.ravel_multi_index([start.ravel()[inside] for start in windows.starts], windows.shape)
    _, first, groups = np.unique(places, return_index=True, return_inverse=True)
    is_lost = ~np.isclose(rows, rows[first[groups]], equal_nan=True).all(axis=1)
    table = indices.reshape(inside.size, -1)[inside]
    contested = np.unique(table[is_lost], axis=0)
    if not len(contested) or (len(contested) == 1 and contested[0, 0] in (0, table[:, 0].max())):
        return None
    return f"{is_lost.sum()} of its {inside.size} writes go to a place that another one sets to a different value"


def _descent(op: Op, values: Any) -> str | None:
    rows = values.reshape(-1, values.shape[-1])
    for row, place in np.argwhere(rows[:, 1:] < rows[:, :-1] - 1e-5 * np.abs(rows[:, :-1]))[:1]:
        return f"{rows[row, place]:.6g} comes before {rows[row, place + 1]:.6g}"
    return None


def _matrices(array: Any) -> Any:
    """The first few of a batch. There are none if they are too large, or not square."""
    side = array.shape[-1] if array.ndim > 1 else 0
    if not 1 < side <= MAX_MATRIX_SIDE or array.shape[-2] != side or not np.isfinite(array).all():
        return []
    return array.reshape(-1, side, side)[:VISITS].astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _asymmetry(op: Op, array: Any) -> str | None:
    """A matrix with only one triangle filled in is left to `_one_triangle`."""
    for matrix in _matrices(array):
        share = np.linalg.norm(matrix - matrix.conj().T) / (np.linalg.norm(matrix) or 1)
        if share > ASYMMETRY and np.triu(matrix, 1).any() and np.tril(matrix, -1).any():
            return f"it differs from its transpose by {share:.0%} of its norm"
    return None


def _one_triangle(op: Op, array: Any) -> str | None:
    for matrix in _matrices(array):
        if np.triu(matrix, 1).any() != np.tril(matrix, -1).any():
            return "JAX first averages it with its transpose, which halves every entry off the diagonal"
    return None


def _is_symmetrised(call: Op) -> bool:
    """Whether the function that is called adds the matrix to its transpose. An option or its variant may not."""
    inside = (op for op in call.block.ops if call.equation is None or any(one is call.equation for one in op.calls))
    sums = (op for op in inside if op.name == "add" and call.inputs[0] in op.inputs)
    return any(value.maker in ("transpose", "conj") for op in sums for value in op.inputs)


def _cut_off_columns(op: Op, array: Any) -> str | None:
    """By default, singular values are dropped below the dtype's epsilon times the larger side, times the largest."""
    is_tall = array.ndim == 2 and 1 < array.shape[1] <= min(array.shape[0], MAX_MATRIX_SIDE)
    if not (is_tall and array.dtype.kind == "f" and array.size <= MAX_MATRIX_SIDE**2 and np.isfinite(array).all()):
        return None
    matrix, cut_off = array.astype(np.float64), np.finfo(array.dtype).eps * len(array)
    scaled = matrix / np.maximum(np.linalg.norm(matrix, axis=0), np.finfo(np.float64).tiny)
    rank, scaled_rank = (np.linalg.matrix_rank(one, cut_off * np.linalg.norm(one, 2)) for one in (matrix, scaled))
    return f"it keeps only {rank} of {scaled_rank} independent directions" if rank < scaled_rank else None


def _singularity(op: Op, array: Any) -> str | None:
    """Rows and columns of very different scales do no harm, so they are evened out first."""
    for matrix in _matrices(array) if array.dtype.kind in "fc" else ():
        for axis in (0, 1):
            matrix = matrix / np.maximum(np.abs(matrix).max(axis, keepdims=True), np.finfo(np.float64).tiny)
        condition = np.linalg.cond(matrix)
        if condition * np.finfo(array.dtype).eps > 2:
            return f"its condition number is {condition:.2g}, so in {array.dtype} no digit of the result is sure"
    return None


def _not_logits(op: Op, logits: Any) -> str | None:
    if logits.ndim == 0 or np.ptp(logits) == 0:
        return None
    if logits.min() >= 0 and np.allclose(logits.sum(-1), 1, atol=1e-4):
        return "its values lie between 0 and 1 and sum to 1, as probabilities do"
    if logits.shape[-1] > 2 and np.allclose((1 / (1 + np.exp(-logits))).sum(-1), 1, atol=1e-5):
        return "its values are the log-odds, log(p / (1 - p)), of probabilities that sum to 1"
    return None


def _not_probabilities(op: Op, chances: Any) -> str | None:
    """One above 1 is usual, as the ratio by which a sampler accepts a move."""
    return f"it goes down to {chances.min():.3g}" if chances.size and chances.min() < -1e-3 else None


def _zeros(op: Op, divisors: Any) -> str | None:
    is_integer = all(value.aval.dtype.kind in "iu" for value in op.inputs)
    count = np.count_nonzero(divisors == 0) if is_integer else 0
    return f"{count} of its {divisors.size} divisors are 0" if count else None


def _out_of_range(op: Op, numbers: Any) -> str | None:
    """Infinities are left out, since they mark padding."""
    limits, finite = np.iinfo(op.outputs[0].aval.dtype), numbers[np.isfinite(numbers)].astype(np.float64)
    outside = finite[(finite <= limits.min - 1) | (finite > limits.max + 1)]
    if len(outside) <= OUT_OF_RANGE_SHARE * numbers.size:
        return None
    return f"{len(outside) / numbers.size:.0%} of them, such as {outside[0]:.6g}, do not fit {limits.dtype}"


_TESTS: dict[Demand, Callable[..., str | None]] = {
    "distinct": _repeats,
    "sorted": _descent,
    "symmetric": _asymmetry,
    "filled": _one_triangle,
    "regular": _singularity,
    "scaled": _cut_off_columns,
    "logits": _not_logits,
    "probabilities": _not_probabilities,
    "nonzero": _zeros,
    "in-range": _out_of_range,
}
# By the name of JAX's jitted function: the position of an argument, and what it must be.
_DEMANDS: dict[str, tuple[int, Demand]] = {
    "_interp": (1, "sorted"),
    "searchsorted": (0, "sorted"),
    **dict.fromkeys(("eigh", "_eigh", "eigvalsh", "cholesky", "_cholesky"), (0, "symmetric")),
    **dict.fromkeys(("solve", "_solve", "inv"), (0, "regular")),
    **dict.fromkeys(("_lstsq", "_pinv"), (0, "scaled")),
    "_bernoulli": (1, "probabilities"),
    **dict.fromkeys(("floor_divide", "remainder"), (1, "nonzero")),
}


class _Use(NamedTuple):
    demand: Demand
    function: str
    op: Op
    values: list[Value]


def _uses(graph: Graph, history: History) -> Iterator[_Use]:
    """Those that the user's own lines make. A library knows what it passes."""
    is_op, name = history.site.function.kind == "op", history.site.function.name
    if is_op and not history.by_user:
        return
    calls = [op for op in graph.inlined if op.name in _DEMANDS and graphs.is_jax_function(op.equation)]
    if is_op:
        calls = [Op(name, None, (), graph.top, graph.inputs)] if name in _DEMANDS else []
    for call in calls:
        position, demand = _DEMANDS[call.name]
        if position >= len(call.inputs):  # as in a part that `grad` has split off
            continue
        has_own_cut_off = demand == "scaled" and not call.inputs[-1].shape
        if not has_own_cut_off and (is_op or _is_users_own(call)):
            yield _Use(demand, call.name.lstrip("_"), call, [call.inputs[position]])
            if demand == "symmetric" and _is_symmetrised(call):
                yield _Use("filled", call.name.lstrip("_"), call, call.inputs[:1])
    for op in graph.ops:
        if op.name == "scatter" and math.prod(op.inputs[1].shape[:-1]) > 1 and op.inputs[2].is_float:
            if name in (*_LOOKUPS, "_scatter_impl") if is_op else _is_users_own(op):
                yield _Use("distinct", "set", op, op.inputs[1:])
        elif op.name == "convert_element_type" and op.inputs[0].is_float and op.outputs[0].aval.dtype.kind in "iu":
            if op.inputs[0].aval.dtype.kind != "c" and (name == op.name if is_op else _is_users_own(op)):
                yield _Use("in-range", "astype", op, op.inputs)
        elif op.name == "add" and op.inputs[1].is_float and op.inputs[1].shape:
            if is_op and (history.part_of, name) == ("categorical", "add"):
                yield _Use("logits", "categorical", op, graph.inputs[1:])
            elif not is_op and _adds_noise_to_logits(op) and _is_users_own(op):
                yield _Use("logits", "categorical", op, op.inputs[1:])


def _is_worth_a_glance(use: _Use) -> bool:
    """It is cheap to compute, or it should be logits and comes from a division, as the result of a softmax does."""
    maker = flow.origin(use.values[0]).op
    is_suspect = use.demand == "logits" and maker is not None and maker.name == "div"
    return is_suspect or flow.is_within(use.values, CHEAP_VALUES)


def _adds_noise_to_logits(op: Op) -> bool:
    """As `categorical` does, which is not a jitted function."""
    is_noise = op.inputs[0].op is not None and "_gumbel" in op.inputs[0].op.functions
    return is_noise and any(code.co_name == "categorical" and frames.is_jax_file(code.co_filename) for code in op.codes)


def _is_users_own(op: Op) -> bool:
    return not (op.functions or op.is_backward) and graphs.written_by_user(op.equation)


class _Enough(Exception):
    pass


class _InputCheck(Evaluation):
    def __init__(self, uses: Sequence[_Use], deadline: float) -> None:
        super().__init__([value for use in uses for value in use.values], deadline)
        self._open, self._visits = list(uses), 0
        self._found: list[tuple[_Use, str]] = []

    def failures(self, graph: Graph, arguments: Sequence[Any]) -> list[tuple[_Use, str]]:
        with contextlib.suppress(_Enough):
            self.run(graph.top, arguments)
        return self._found

    def ended(self, block: Block) -> None:
        for use in [use for use in self._open if use.op.block is block]:
            self._visits += 1
            if seen := _TESTS[use.demand](use.op, *map(self.read, use.values)):
                self._found.append((use, seen))
                self._open.remove(use)
        if self._visits >= VISITS * (len(self._open) + len(self._found)):
            raise _Enough


# A NaN or Inf that a comparison hides

_DECIDING = ("lt", "le", "gt", "ge", "argmax", "argmin")
_PARTIAL = ("log", "log1p", "sqrt", "rsqrt", "div", "pow", "acos", "asin", "cholesky", "custom_linear_solve", "exp")


def _is_users_decision(op: Op) -> bool:
    is_plain = all(re.search("arg(max|min)|less|greater", name) for name in op.functions)
    return is_plain and op.is_called_by_user


def _is_in_float16(op: Op) -> bool:
    return any(str(getattr(value.aval, "dtype", None)) == "float16" for value in op.outputs)


def _is_idle(result: capture.Value) -> bool:
    """All zeros, or one row over and over."""
    pieces = capture.on_host(result.data) if internals.size_bytes(result.data) <= capture.CALL_BYTES else None
    if not pieces or not pieces[0].size:
        return False
    array = pieces[0]
    return not array.any() or (array.ndim > 0 and len(array) >= MIN_SQUARE_SIDE and bool((array == array[0]).all()))


def _may_not_be_finite(op: Op) -> bool:
    return any(value.maker in _PARTIAL for value in flow.ancestors(op.inputs))


class _DecisionCheck(Evaluation):
    """Follows each NaN or Inf from the operation that made it. It stops once a loop has run a few turns."""

    def __init__(self, ops: Sequence[Op], deadline: float) -> None:
        super().__init__([value for op in ops for value in op.inputs], deadline, watched=ops)
        self._visits = Counter(dict.fromkeys(ops, 0))
        self._makers: list[tuple[Op, Origin]] = []
        self._found: list[tuple[Op, Origin]] = []

    def failures(self, graph: Graph, arguments: Sequence[Any]) -> list[tuple[Op, Origin]]:
        with contextlib.suppress(_Enough):
            self.run(graph.top, arguments)
        return self._found

    def apply(self, op: Op, operands: list[Any]) -> list[Any]:
        floats = [one for one, value in zip(operands, op.inputs, strict=True) if value.is_float and one is not None]
        if op in self._visits:
            if any(one.size and not np.isfinite(one).any() for one in floats):
                sources = flow.ancestors(op.inputs)
                self._found = [(op, origin) for maker, origin in self._makers if maker.outputs[0] in sources][:1]
            self._visits[op] += 1
            if self._found or self._visits.total() >= VISITS * len(self._visits):
                raise _Enough
        results = super().apply(op, operands)
        is_bad = not op.bodies and op.outputs[0].is_float and not np.isfinite(results[0]).all()
        if is_bad and all(np.isfinite(one).all() for one in floats):
            bad: BadValue = "nan" if np.isnan(results[0]).any() else "inf"
            origin = Origin("op", bad, primitive=op.name, stack=op.stack, dtype=str(op.outputs[0].aval.dtype))
            self._makers.append((op, origin))
        return results


# Broadcasts


def _square_axes(column: Sequence[int], row: Sequence[int]) -> tuple[int, int] | None:
    """The axis along which only the column varies, and a later one of the same length along which only the row does."""
    pairs = list(zip(column, row, strict=True))
    for first, second in itertools.combinations(range(len(pairs)), 2):
        if pairs[first][1] == 1 and pairs[first][0] >= MIN_SQUARE_SIDE and pairs[second] == pairs[first][::-1]:
            return first, second
    return None


def _is_given_axis_by(value: Value, op: Op) -> bool:
    """Whether the same call of JAX gave this operand an axis, as it does when the ranks differ."""
    while value.maker == "convert_element_type":
        value = value.sources[0]
    is_expanded = value.op and value.maker in ("broadcast_in_dim", "reshape")
    return bool(is_expanded and value.op and value.op.instruction == op.instruction)


def _is_implicit_square(op: Op, column: Value, row: Value) -> bool:
    missing_axes = len(column.shape) - len(row.shape)
    if op.name == "rule" and missing_axes > 0:  # such as `xlogy`, which broadcasts inside
        axes = _square_axes(column.shape, (1,) * missing_axes + row.shape)
        is_square = axes is not None and op.outputs[0].shape.count(column.shape[axes[0]]) > 1
        return is_square and graphs.is_jax_function(op.equation)
    is_square = op.name in _BINARY and not missing_axes and _square_axes(column.shape, row.shape) is not None
    return is_square and _is_given_axis_by(row, op) and not _is_given_axis_by(column, op)


def _squares(graph: Graph) -> Iterator[Square]:
    found: dict[Value, tuple[Op, Value, Value]] = {}
    for op in graph.ops:
        for column, row in (op.inputs, op.inputs[::-1]) if len(op.inputs) == 2 and not op.is_backward else ():
            if _is_implicit_square(op, column, row):
                found[op.outputs[0]] = op, column, row
    derived = flow.reach(found, graph.users)
    for result, (op, column, row) in found.items():
        path = _path_to_total(graph, result, derived)
        is_own_work = all(name in (*_EAGER_BINARY, op.name) or name.startswith("_") for name in op.functions)
        if path is None or not is_own_work or flow.origin(column, any_shape=True) is flow.origin(row, any_shape=True):
            continue
        while column.maker == "convert_element_type":
            column = column.sources[0]
        made: Stack = column.op.stack if column.op else []
        explicit: Literal["same-line", "earlier"] | None = None
        if column.op and column.maker in ("broadcast_in_dim", "reshape") and graphs.written_by_user(column.op.equation):
            is_kept_axis = column.sources[0].op and column.sources[0].op.instruction == column.op.instruction
            explicit = None if is_kept_axis else "same-line" if made[:1] == op.stack[:1] else "earlier"
        row_type = graphs.type_text(flow.before_broadcast(row).aval)
        is_plain = op.name in ("sub", "eq", "ne") and set(path) <= set(_PLAIN_ERROR)
        types = graphs.type_text(column.aval), row_type, graphs.type_text(result.aval)
        feeding = [] if op.is_called_by_user else _feeding_line(op, column, row)
        if stack := feeding or op.stack:
            yield Square(stack, op.name, *types, made, explicit, is_plain, True, is_in_library=bool(feeding))


def _feeding_line(op: Op, *operands: Value) -> Stack:
    """Where an operand was made, if that was in a function of the user's which the library had called before."""
    nearest = (one.op for one in itertools.islice(flow.ancestors(operands), CHEAP_VALUES) if one.op)
    made = next((one.stack for one in nearest if one.is_called_by_user), [])
    around = {frame[::2] for frame in op.stack}
    is_earlier_line = any(frame[::2] in around and frame not in op.stack for frame in made)
    return [] if is_earlier_line or made[:1] == op.stack[:1] else made


def _is_another_square(value: Value, square: Value, side: int) -> bool:
    """Not a mere broadcast, and not a mask that a library makes from a row and a column along with that square."""

    def square_sources(one: Value) -> list[Value]:
        return [source for source in one.sources if source.shape.count(side) > 1]

    def is_made_alongside(op: Op | None) -> bool:
        if op is None or square.op is None or op.name in ("dot_general", "iota"):
            return False
        return op.stack == square.op.stack and not op.is_called_by_user

    if flow.origin(value, any_shape=True).shape.count(side) <= 1:
        return False
    return not all(is_made_alongside(one.op) for one in flow.reach([value], square_sources))


def _path_to_total(graph: Graph, square: Value, derived: dict[Value, None]) -> list[str] | None:
    """The operations on the way to a reduction over both of the square's axes, if nothing else that large joins."""
    side = max(size for size in square.shape if square.shape.count(size) > 1)
    pending: list[tuple[Value, list[str]]] = [(square, [])]
    seen = {square}
    for value, path in pending:
        for user in graph.users(value):
            if user in seen or user.op is None:
                continue
            seen.add(user)
            others = (one for one in user.op.inputs if one not in derived)
            if user.op.name.startswith("reduce_"):
                if user.shape.count(side) <= square.shape.count(side) - 2:
                    return [*path, user.op.name]
            elif (
                user.shape != value.shape
                or user.op.name == "dot_general"
                or any(_is_another_square(one, square, side) for one in others)
            ):
                continue
            pending.append((user, [*path, user.op.name]))
    return None
