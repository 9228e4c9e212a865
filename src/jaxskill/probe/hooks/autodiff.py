"""The hooks on differentiation, which write down the function that is differentiated while JAX runs it.

After differentiation a jaxpr no longer shows which values were the parameters, the loss and the gradient, or where a
custom rule was used, and outside jit there is no jaxpr at all. So the operations are noted as they pass through JAX's
own trace. The program's function is not called a second time, and nothing is added to it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, SimpleNamespace
from typing import Any

from .. import frames
from . import events, internals
from .arrays import hold
from .events import Bus, Differentiated, Mark, Place, Tape, TapedEquation, TapedVariable
from .internals import is_float, private
from .patching import Hook, Steps

MAX_SITES = 24
TAPES_PER_SITE = 3  # JAX traces a loop's body twice, and a step again when a weak type becomes strong
MAX_EQUATIONS, MAX_MARKS = 20_000, 200_000
MAX_HELD_BYTES = 32 << 20  # of one function's parameters, and again of the arrays that it closes over
TOTAL_HELD_BYTES = 128 << 20  # of all sites together
LATE_HELD_BYTES = 4 << 20  # takes the place of MAX_HELD_BYTES once that total is reached

_NO_CONTEXT = SimpleNamespace(manager=contextlib.nullcontext())
_WRAPPER_PATHS = re.compile(r"\.states\[\d+\]|\.(raw_)?value$|\[<flat index \d+>\]")


class _Taping:
    """One differentiation that is under way. It keeps no tracer, so that JAX's check for leaks stays quiet."""

    def __init__(self, inputs: int, max_bytes: int) -> None:
        self.tape = Tape()
        self.awaited_inputs = inputs
        self.trace: int | None = None  # its id
        self.is_inside_operation = False
        self._variables: dict[int, tuple[weakref.ref[Any], TapedVariable]] = {}
        self._primals: dict[int, tuple[weakref.ref[Any], TapedVariable]] = {}
        self._max_bytes, self.held_bytes = max_bytes, 0

    def add_input(self, tracer: Any) -> None:
        self.trace, self.awaited_inputs = id(tracer._trace), self.awaited_inputs - 1
        self.tape.invars.append(self.define(tracer))

    def define(self, value: Any) -> TapedVariable:
        variable = TapedVariable(internals.abstract_value(value))
        with contextlib.suppress(TypeError):  # a Python number has no weak reference, and is a new constant each time
            self._variables[id(value)] = weakref.ref(value), variable
            if isinstance(value, private("core").Tracer) and id(value._trace) == self.trace:
                self._primals[id(value.primal)] = weakref.ref(value.primal), variable
        return variable

    def read(self, value: Any, *, may_be_primal: bool = False) -> TapedVariable:
        """JAX takes a value out of its tracer for `stop_gradient`, and for the function's result."""
        for table in (self._primals, self._variables) if may_be_primal else (self._variables,):
            if (known := table.get(id(value))) and known[0]() is value:
                return known[1]
        if isinstance(value, private("core").Tracer) and id(value._trace) == self.trace:
            self.tape.lost = "one of its values was made in a way that jaxskill does not follow"
        variable, place = self.define(value), place_of(value, self._max_bytes - self.held_bytes)
        self.held_bytes += internals.size_bytes(place.data)
        self.tape.constvars.append(variable)
        self.tape.closure.append(place)
        return variable


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tapings: list[_Taping] = []


class AutodiffHooks:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._thread = bus, _Thread()
        self._tapes: dict[object, int] = {}  # how many were made, by site
        self._held_bytes = 0  # for all the tapes

    @property
    def _max_bytes(self) -> int:
        return MAX_HELD_BYTES if self._held_bytes < TOTAL_HELD_BYTES else LATE_HELD_BYTES

    def install(self) -> None:
        if not self._bus.wants(Differentiated):
            return
        api, ad = private("api"), private("interpreters.ad")
        try:
            self._hook(api, "_vjp" if hasattr(api, "_vjp") else "vjp", self._reverse)
            self._hook(api, "_jvp", self._forward)
            if hasattr(private("interpreters.partial_eval"), "_inline_literals"):
                self._hook(private("interpreters.partial_eval"), "_inline_literals", _renaming)
            for trace, tracer in ((ad.JVPTrace, ad.JVPTracer), (ad.LinearizeTrace, ad.LinearizeTracer)):
                self._hook(tracer, "__init__", self._new_tracer)
                self._hook(trace, "process_primitive", self._primitive)
                for method in ("process_custom_jvp_call", "process_custom_vjp_call"):
                    self._hook(trace, method, functools.partial(self._custom_call, method))
        except Exception as error:
            self._failed(error)

    def _hook(self, owner: Any, name: str, steps: Callable[..., Steps]) -> None:
        Hook(owner, name, steps, self._failed)

    def _failed(self, error: Exception) -> None:
        self._bus.source_failed([Differentiated], error)

    # One differentiation

    def _forward(self, function: Any, primals: Any, /, *args: Any, **kwargs: Any) -> Steps:
        if self._bus.is_listening and frames.called_by_user():
            event, _ = yield from self._differentiating(tuple(primals), None)
            if event:
                self._bus.emit(event)

    def _reverse(self, function: Any, /, *primals: Any, **kwargs: Any) -> Steps:
        if not self._bus.is_listening:
            return None
        caller = _value_and_grad_frame()
        if caller is None and not frames.called_by_user():
            return None
        event, result = yield from self._differentiating(primals, caller)
        if event and caller:  # which keeps the pullback to itself, so the program never sees ours
            if not hasattr(result[0], "shape"):  # JAX is about to refuse it as a loss
                return None
            event.loss = place_of(result[0], self._max_bytes)
            return (result[0], self._watching(result[1], event), *result[2:])
        if event:
            self._bus.emit(event)
        return None

    def _differentiating(self, primals: Sequence[Any], caller: FrameType | None) -> Steps:
        jax, stack = sys.modules["jax"], frames.user_stack()
        leaves = list(filter(is_float, jax.tree.leaves(primals)))
        site = tuple(stack), len(leaves), caller is None
        if site not in self._tapes and len(self._tapes) >= MAX_SITES:
            self._bus.gap("learning", f"Only the first {MAX_SITES} places that differentiate were followed.")
            return None, (yield)
        event = Differentiated(site, stack, _places_of(leaves, self._max_bytes), depth=len(self._thread.tapings))
        made = self._tapes.get(site, 0)
        if made >= (1 if internals.outside_trace() else TAPES_PER_SITE):
            return event, (yield)
        self._tapes[site], taping = made + 1, _Taping(len(leaves), self._max_bytes)
        if jax.config.jax_check_tracer_leaks:
            taping.tape.lost = "the program checks for leaked tracers"
        self._thread.tapings.append(taping)
        try:
            result = yield
        finally:
            self._thread.tapings.remove(taping)
        event.tape, event.by_user = taping.tape, frames.called_by_user()
        event.tape.outvars = [taping.read(leaf, may_be_primal=True) for leaf in jax.tree.leaves(result[0])]
        self._held_bytes += taping.held_bytes + sum(internals.size_bytes(place.data) for place in event.parameters)
        if taping.awaited_inputs:
            event.tape.lost = "the hook on JAX's tracers did not fire"
        event.function, event.paths = _describe(primals, caller, event.tape)
        if (
            caller
            and "/equinox/" in getattr(getattr(caller.f_locals["fun"], "__code__", None), "co_filename", "")
            and len(caller.f_locals["args"]) > 1
        ):
            undifferentiated = caller.f_locals["args"][1]
            event.left_out = list(_floats_in_array_fields(undifferentiated, "params"))
            event.settings = [
                "params" + jax.tree_util.keystr(path)
                for path, leaf in jax.tree_util.tree_flatten_with_path(undifferentiated)[0]
                if not hasattr(leaf, "shape")
            ]
        return event, result

    def _watching(self, pullback: Any, event: Differentiated) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:  # the stack sampler looks through functions of this name
            gradients = pullback(*args, **kwargs)
            try:
                leaves = list(filter(is_float, sys.modules["jax"].tree.leaves(gradients)))
                event.gradients = _places_of(leaves, self._max_bytes)
                self._bus.emit(event)
            except Exception as error:
                self._failed(error)
            return gradients

        vars(hook)["with_logs"] = getattr(pullback, "with_logs", None)
        return hook

    # What passes through the trace

    def _new_tracer(self, tracer: Any, /, *args: Any, **kwargs: Any) -> Steps:
        """JAX first makes a tracer for each input, in order. Each later one should come from an operation."""
        tapings = self._thread.tapings
        if tapings and tapings[-1].awaited_inputs:
            yield
            if is_float(tracer.primal):
                tapings[-1].add_input(tracer)
        elif tapings:
            yield
            taping = next((one for one in tapings if one.trace == id(tracer._trace)), None)
            if taping and not taping.is_inside_operation and is_float(tracer.primal):
                taping.tape.lost = "a part of it, such as a `shard_map` or a `pmap`, is not followed"

    def _taping_of(self, trace: Any) -> _Taping | None:
        taping = next((one for one in self._thread.tapings if one.trace == id(trace)), None)
        if taping is None or taping.is_inside_operation or taping.tape.lost:
            return None
        if len(taping.tape.eqns) >= MAX_EQUATIONS:
            taping.tape.lost = f"it has more than {MAX_EQUATIONS:,} operations"
        return taping

    def _primitive(self, trace: Any, primitive: Any, operands: Any, params: Any, /) -> Steps:
        if self._thread.tapings and (taping := self._taping_of(trace)):
            yield from _note(taping, primitive, operands, dict(params), None)

    def _custom_call(self, method: str, trace: Any, primitive: Any, /, *args: Any, **kwargs: Any) -> Steps:
        if self._thread.tapings and (taping := self._taping_of(trace)):
            count = 2 if "jvp" in method else 3  # of functions: the primal one, then its rules
            stage = functools.partial(_stage_custom_call, method, primitive, args[:count], args[count + 1 :], kwargs)
            yield from _note(taping, primitive, args[count], {}, stage)


def _note(taping: _Taping, primitive: Any, operands: Any, params: Any, stage: Callable[..., Any] | None) -> Steps:
    inputs = [taping.read(operand, may_be_primal=primitive.name == "stop_gradient") for operand in operands]
    source, taping.is_inside_operation = private("source_info_util").current(), True
    try:
        result = yield
    finally:
        taping.is_inside_operation = False
    outputs = list(map(taping.define, result if primitive.multiple_results else [result]))
    taping.tape.eqns.append(TapedEquation(primitive, params, inputs, outputs, source, _NO_CONTEXT, stage))


def _stage_custom_call(method: str, primitive: Any, functions: Any, more: Any, named: Any, taped: Any) -> Any:
    """The jaxpr of one call of a function with a custom rule. This calls the function itself, but not its rule."""
    jax = sys.modules["jax"]

    def call(*operands: Any) -> Any:
        for store in filter(None, functions[0].stores):
            store.reset()
        with private("core").take_current_trace() as trace:
            return getattr(trace, method)(primitive, *functions, operands, *more, **named)

    avals = (variable.aval for variable in taped.invars)
    closed = jax.make_jaxpr(call)(*(jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals))
    body = internals.opened(closed)
    equations = [equation.replace(source_info=taped.source_info) for equation in body.eqns]
    return SimpleNamespace(
        invars=body.invars, constvars=body.constvars, consts=closed.consts, eqns=equations, outvars=body.outvars
    )


_awaiting_names: dict[Any, Mark] = {}


def _mark(variable: Any) -> Mark:
    if hasattr(private("interpreters.partial_eval"), "_inline_literals") and len(_awaiting_names) < MAX_MARKS:
        return _awaiting_names.setdefault(variable, Mark(variable))
    return Mark(variable)


def _renaming(jaxpr: Any, /, *args: Any, **kwargs: Any) -> Steps:
    if _awaiting_names:
        renamed, _ = yield
        old, new = (
            [*one.invars, *(out for equation in one.eqns for out in equation.outvars)] for one in (jaxpr, renamed)
        )
        for variable, successor in zip(old, new, strict=False):
            if mark := _awaiting_names.pop(variable, None):
                mark.variable = successor


def _places_of(leaves: list[Any], max_bytes: int) -> list[Place]:
    """Holding a large model's arrays would double its memory, so then none is held."""
    fits = sum(map(internals.size_bytes, leaves)) <= max_bytes
    return [place_of(leaf, max_bytes if fits else 0) for leaf in leaves]


def place_of(value: Any, max_bytes: int) -> Place:
    """Where a value can be found later: under jit that is a variable of the jaxpr, and otherwise a copy."""
    core, numpy, batch_axes = private("core"), sys.modules["numpy"], []
    while isinstance(value, core.Tracer):
        if hasattr(type(value), "batch_dim"):
            if value.batch_dim is not None:
                batch_axes.append(value.batch_dim)
            value = value.val
        elif hasattr(type(value), "primal"):
            value = value.primal
        elif type(value).__name__ == "DynamicJaxprTracer":
            atom = value.val if hasattr(type(value), "val") else value._trace.frame.tracer_to_var.get(id(value))
            if not hasattr(atom, "val"):
                return Place(_mark(atom), None, batch_axes[::-1])
            value = atom.val
        else:
            return Place(None, None, [])
    if internals.size_bytes(value) > max_bytes:
        return Place(None, None, [])
    if isinstance(value, sys.modules["jax"].Array):
        return Place(None, hold(value), batch_axes[::-1], internals.storage(value).traceback, weakref.ref(value))
    return Place(None, numpy.array(value), batch_axes[::-1])


def _value_and_grad_frame() -> FrameType | None:
    """The frame of `jax.grad` or `jax.value_and_grad`, if that is what asks for this differentiation."""
    for frame in frames.stack_from(sys._getframe(1)):
        file = frame.f_code.co_filename
        if not (file.startswith(frames.PROBE) or file.endswith("/traceback_util.py")):
            return frame if frames.is_jax_file(file) and frame.f_code.co_name == "value_and_grad_f" else None
    return None


def _floats_in_array_fields(node: Any, path: str) -> Iterator[str]:
    declared = (
        {field.name: str(field.type) for field in dataclasses.fields(node)} if dataclasses.is_dataclass(node) else {}
    )
    tree_util = sys.modules["jax"].tree_util
    for keys, child in tree_util.tree_flatten_with_path(node, is_leaf=lambda part: part is not node)[0]:
        name = tree_util.keystr(keys)
        if type(child) is float and re.fullmatch(r"[^|,]*(Array|ndarray)\b[^|]*", declared.get(name[1:], "")):
            yield path + name
        elif keys:
            yield from _floats_in_array_fields(child, path + name)


def _describe(primals: Sequence[Any], caller: FrameType | None, tape: events.Tape) -> tuple[Any, list[str]]:
    """The definition of the user's function, and the path of each parameter as that function would spell it."""
    around = set(frames.codes_until(sys._getframe(1), None))
    traced = (reversed(internals.traceback_codes(equation.source_info.traceback)) for equation in tape.eqns[::-1][:50])
    inside = (code for codes in traced for code in codes if frames.is_user_file(code.co_filename))
    code = next((code for code in inside if code not in around), None)
    names = ["params"] if len(primals) == 1 else [f"args[{index}]" for index in range(len(primals))]
    if caller:
        asked, argnums = inspect.unwrap(caller.f_locals["fun"]), caller.f_locals["argnums"]
        if inspect.isfunction(asked) and frames.is_user_file(asked.__code__.co_filename):
            code, positions = asked.__code__, [argnums] if isinstance(argnums, int) else list(argnums)
            if max(positions) < code.co_argcount:
                names = [code.co_varnames[: code.co_argcount][position] for position in positions]
    tree_util = sys.modules["jax"].tree_util
    paths = [
        name + _WRAPPER_PATHS.sub("", tree_util.keystr(path))
        for name, primal in zip(names, primals, strict=True)
        for path, leaf in tree_util.tree_flatten_with_path(primal)[0]
        if is_float(leaf)
    ]
    return code and frames.definition(code), paths
