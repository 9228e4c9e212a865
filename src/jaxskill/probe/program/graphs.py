"""Read jaxprs: their equations, constants, loops and source lines."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .. import frames
from ..frames import Frame, Stack
from ..hooks import internals
from ..hooks.internals import nested, opened
from ..records import Kernel
from ..target import short_dtype

_NOT_CALLS = ("scan", "while", "cond", "reduce", "reduce_window", "sort", "custom_linear_solve")
_POWERS = ("pow", "integer_pow")
_PYTHONS_OPERATORS = ("add", "sub", "mul", "div", "neg", "convert_element_type", *_POWERS)


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def equations(jaxpr: Any) -> Iterator[Any]:
    return (equation for part in nested(jaxpr) for equation in opened(part).eqns)


def inlined_equations(jaxpr: Any) -> Iterator[Any]:
    """Like `equations`, with those of an inner function once for each call of it, as XLA compiles them."""
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in internals.inner_jaxprs(equation):
            yield from inlined_equations(inner)


def located_equations(jaxpr: Any) -> Iterator[Any]:
    """The equations whose tracebacks can be trusted: those outside JAX's own jitted functions, which are cached."""
    for equation in opened(jaxpr).eqns:
        yield equation
        if not is_jax_function(equation):
            for inner in internals.inner_jaxprs(equation):
                yield from located_equations(inner)


def live_equations(jaxpr: Any, *, with_effects: bool = False) -> list[Any]:
    """The equations of this one jaxpr that its results need. XLA removes the rest, unless they have effects."""
    body = opened(jaxpr)
    needed, live = {id(atom) for atom in body.outvars}, []
    for equation in reversed(body.eqns):
        if (with_effects and equation.effects) or any(id(variable) in needed for variable in equation.outvars):
            needed.update(map(id, equation.invars))
            live.append(equation)
    return live[::-1]


def lossy_differences(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
    """The user's subtractions like `1 - b ** t`, whose operands stem from Python numbers among these flat arguments.

    Python computes those in float64. In float32 they lose enough digits to move a result by far more than one rounding.
    """
    body, found = opened(jaxpr), []
    numbers = {variable for variable, value in zip(body.invars, arguments, strict=False) if type(value) in (int, float)}
    powers: set[Any] = set()  # and what is computed from them
    for equation in body.eqns:
        name, operands = equation.primitive.name, {atom for atom in equation.invars if not is_literal(atom)}
        if name in _PYTHONS_OPERATORS and operands and operands <= numbers and written_by_user(equation):
            numbers.update(equation.outvars)
            if name in _POWERS or operands & powers:
                powers.update(equation.outvars)
            if name == "sub" and operands & powers and equation.outvars[0].aval.dtype == "float32":
                found.append(equation)
    return found


def is_jax_function(equation: Any) -> bool:
    if equation.primitive.name not in ("jit", "pjit", "custom_jvp_call"):
        return False
    defined = next(map(internals.definition_of, internals.inner_jaxprs(equation)), None)
    return defined is not None and frames.is_jax_file(defined.file)


def jitted_calls(jaxpr: Any) -> list[Frame]:
    """For each call of a jitted function that is not JAX's own, in this one jaxpr, the function's definition."""
    calls = (one for one in opened(jaxpr).eqns if one.primitive.name in ("jit", "pjit") and not is_jax_function(one))
    return list(filter(None, (internals.definition_of(call.params["jaxpr"]) for call in calls)))


def stack(equation: Any) -> Stack:
    return internals.traceback_frames(equation.source_info.traceback)


def joined(inner: Stack, outer: Stack) -> Stack:
    """New JAX ends an equation's traceback at the function that holds it. Old JAX gives all of it."""
    return [*inner, *(frame for frame in outer if frame not in inner)][: frames.MAX_STACK]


def written_by_user(equation: Any) -> bool:
    """Whether the user's code called JAX for this equation, rather than a library in between."""
    files = (code.co_filename for code in internals.traceback_codes(equation.source_info.traceback))
    return next((frames.is_user_file(file) for file in files if not frames.is_plumbing(file)), False)


def type_text(value: Any) -> str:
    """As JAX prints it: f32[8,128]."""
    return spell_type(getattr(value, "shape", ()), getattr(value, "dtype", type(value).__name__))


@functools.lru_cache(maxsize=4096)
def spell_type(shape: tuple[Any, ...], dtype: Any) -> str:
    return f"{short_dtype(str(dtype))}[{','.join(map(str, shape))}]"


def called_jaxpr(equation: Any) -> Any:
    """The jaxpr that an equation simply calls with its operands, as jit, remat and custom derivatives do."""
    inner = internals.inner_jaxprs(equation)
    if len(inner) != 1 or equation.primitive.name in _NOT_CALLS:
        return None
    body = opened(inner[0])
    same = len(body.invars) == len(equation.invars) and len(body.outvars) == len(equation.outvars)
    return inner[0] if same else None


class Loop(NamedTuple):
    """A scan or a while. Its operands are: the condition's constants, the body's, the carry, then what is scanned."""

    body: Any
    condition: Any
    condition_constants: int
    constants: int
    carried: int
    length: int | None
    reverse: bool

    @classmethod
    def of(cls, equation: Any) -> Loop | None:
        params = equation.params
        if equation.primitive.name == "scan":
            return cls(params["jaxpr"], None, 0, *internals.scan_split(equation), params["length"], params["reverse"])
        if equation.primitive.name == "while":
            counts = params["cond_nconsts"], params["body_nconsts"], len(equation.outvars)
            return cls(params["body_jaxpr"], params["cond_jaxpr"], *counts, None, False)
        return None

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
        first = self.condition_constants
        second = first + self.constants
        third = second + self.carried
        return (
            list(operands[:first]),
            list(operands[first:second]),
            list(operands[second:third]),
            list(operands[third:]),
        )


def kernels(jaxpr: Any) -> list[Kernel]:
    """The distinct Pallas kernels, which are the equations that can take a `cost_estimate`."""
    found: list[Kernel] = []
    for part in internals.nested(jaxpr):
        for equation in internals.opened(part).eqns:
            if "cost_estimate" in equation.params:
                estimate, body = equation.params["cost_estimate"], equation.params.get("jaxpr")
                name = equation.params.get("name") or getattr(getattr(body, "debug_info", None), "func_name", "")
                sizes = [math.prod(getattr(variable.aval, "shape", ())) for variable in equation.outvars]
                kernel = Kernel(str(name), sizes, None, 0, 0)
                if estimate is not None:
                    figures = map(int, (estimate.flops, estimate.transcendentals, estimate.bytes_accessed))
                    kernel = Kernel(str(name), sizes, *figures)
                if kernel not in found:
                    found.append(kernel)
    return found
