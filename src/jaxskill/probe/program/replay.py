"""Evaluate a captured jaxpr one equation at a time, and follow NaNs and Infs through it to their origin.

This happens after the program has ended. None of the user's Python runs again, and no side effect is repeated.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import frames
from ..frames import Frame, Stack
from ..hooks import internals
from ..hooks.internals import is_float, is_key
from ..host import now
from ..records import BadValue, Operation, Origin
from . import graphs
from .capture import worst_value

_REARRANGING = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "slice", "dynamic_slice", "gather")
_ON_MATRICES = ("cholesky", "lu", "eigh", "eig", "svd", "qr", "triangular_solve")  # no one element is at fault


class CannotReplay(Exception):
    pass


class Replay:
    """Subclasses override `apply` to look at each equation."""

    def __init__(self, seconds: float) -> None:
        if jax.process_count() > 1:
            raise CannotReplay("evaluating it again would add collectives to a multi-process job")
        self.deadline = now() + seconds

    def check_time(self) -> None:
        if now() > self.deadline:
            raise CannotReplay("evaluating it op by op took too long")

    def evaluate(
        self, jaxpr: Any, args: Sequence[Any], extra: Sequence[Any] = (), apply: Callable[..., Any] | None = None
    ) -> list[Any]:
        """The jaxpr's results, followed by the values of the `extra` variables."""
        body = internals.opened(jaxpr)
        values = {variable: self.constant(value) for variable, value in internals.constants(jaxpr).items()}
        values.update(zip(body.invars, args, strict=True))
        last_use = {v: i for i, eq in enumerate(body.eqns) for v in eq.invars if not graphs.is_literal(v)}
        last_use.update({v: -1 for v in (*body.outvars, *extra) if not graphs.is_literal(v)})

        def read(atom: Any) -> Any:
            return self.constant(atom.val) if graphs.is_literal(atom) else values[atom]

        for index, equation in enumerate(body.eqns):
            self.check_time()
            if any(variable in last_use for variable in equation.outvars):  # which also skips jax.debug.print
                results = (apply or self.apply)(equation, [read(atom) for atom in equation.invars])
                values.update(zip(equation.outvars, results, strict=True))
            for atom in equation.invars:
                if not graphs.is_literal(atom) and last_use[atom] == index:
                    values.pop(atom, None)
        return [read(atom) for atom in (*body.outvars, *extra)]

    def constant(self, value: Any) -> Any:
        return value

    def apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        """Evaluate an equation without its side effects, and without donating."""
        if _is_failed_check(equation):
            return [jax.numpy.zeros(result.aval.shape, result.aval.dtype) for result in equation.outvars]
        if "callback" in equation.primitive.name:
            raise CannotReplay("it calls back into Python")
        if not (_has_effects(equation) or any(equation.params.get("donated_invars", ()))):
            return internals.bind(equation, operands)
        plain = Replay(self.deadline - now())
        if equation.primitive.name == "cond":
            branches = [plain.function(branch) for branch in equation.params["branches"]]
            if isinstance(operands[0], jax.core.Tracer):
                return jax.lax.switch(operands[0], branches, *operands[1:])
            return branches[int(operands[0])](*operands[1:])  # another branch may call back
        if loop := graphs.Loop.of(equation):
            return plain._quiet_loop(loop, operands)
        if (inner := graphs.called_jaxpr(equation)) is not None and equation.primitive.name != "shard_map":
            return plain.evaluate(inner, operands)
        raise CannotReplay(f"{equation.primitive.name} has side effects")

    def function(self, jaxpr: Any, extra: Sequence[Any] = ()) -> Callable[..., list[Any]]:
        plain = Replay(self.deadline - now())
        return lambda *args: plain.evaluate(jaxpr, args, extra)

    def _quiet_loop(self, loop: graphs.Loop, operands: list[Any]) -> list[Any]:
        tested, constants, carry, scanned = loop.split(operands)
        body = self.function(loop.body)
        if loop.condition is not None:
            condition = self.function(loop.condition)
            return jax.lax.while_loop(lambda c: condition(*tested, *c)[0], lambda c: body(*constants, *c), carry)

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = body(*constants, *carry, *row)
            return results[: loop.carried], results[loop.carried :]

        carry, stacked = jax.lax.scan(step, carry, scanned, loop.length, loop.reverse)
        return [*carry, *stacked]

    def iterations(
        self, loop: graphs.Loop, operands: list[Any], extra: Sequence[Any] = ()
    ) -> Iterator[tuple[int, list[Any], list[Any]]]:
        """Run a loop from Python: the index, the body's inputs and the body's results of each iteration."""
        tested, constants, carry, scanned = loop.split(operands)
        scanned = [array if is_key(array) else np.asarray(array) for array in scanned]
        body = jax.jit(self.function(loop.body, extra))
        condition = loop.condition and jax.jit(self.function(loop.condition))
        indices = itertools.count() if loop.length is None else range(loop.length)[:: -1 if loop.reverse else 1]
        for index in indices:
            self.check_time()
            if condition and not np.any(condition(*tested, *carry)[0]):
                return
            inputs = [*constants, *carry, *(array[index] for array in scanned)]
            results = body(*inputs)
            yield index, inputs, results
            carry = results[: loop.carried]


def _is_failed_check(equation: Any) -> bool:
    """The callback by which Equinox, and so Diffrax, raises. A call that returned has not taken its branch."""
    if "callback" not in equation.primitive.name:
        return False
    codes = internals.traceback_codes(equation.source_info.traceback)
    return any(code.co_filename.endswith("/equinox/_errors.py") for code in codes)


def _has_effects(equation: Any) -> bool:
    inside = (eq for inner in internals.inner_jaxprs(equation) for eq in graphs.equations(inner))
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects) or any(
        "callback" in eq.primitive.name for eq in inside
    )


class Followed(NamedTuple):
    """A value, with its origin if it is not finite."""

    value: Any
    bad: BadValue | None = None
    origin: Origin | None = None
    written_at: Sequence[Frame] = ()  # the user's last line inside the call that had a part in it
    argument: str | None = None  # of the call, if the value is that argument or only rearranges it


class OriginFinder(Replay):
    """Its values are `Followed`. A finite result drops its history, so a masked NaN leaves no trace."""

    def __init__(self, seconds: float, stack: Stack, *, trusts_lines: bool) -> None:
        super().__init__(seconds)
        self.tested = False  # whether the program itself asked if a bad value is finite
        self._call = self._stack = stack  # the second is of the innermost equation whose traceback can be trusted
        self._located: Any = None  # that equation
        self._trusts_lines = trusts_lines
        self._in_gradient = False
        self._iteration: int | None = None
        self._masked: set[Frame] = set()  # lines whose bad values a forward operation has made finite

    def constant(self, value: Any) -> Followed:
        bad = worst_value(value)
        return Followed(value, bad, Origin("constant", bad) if bad else None)

    def apply(self, equation: Any, operands: list[Followed]) -> list[Followed]:
        values = super().apply(equation, [operand.value for operand in operands])
        states = list(map(worst_value, values))
        if not any(states):
            self._note_handling(equation, operands, values)
            own = graphs.stack(equation) if self._trusts_lines else []
            written_at = own if own and own[0] not in self._call else _written_at(operands)
            argument = operands[0].argument if equation.primitive.name in _REARRANGING else None
            return [Followed(value, written_at=written_at, argument=argument) for value in values]
        outer = self._stack, self._located, self._trusts_lines, self._in_gradient, self._iteration
        if self._trusts_lines:
            self._stack, self._located = graphs.stack(equation) or self._stack, equation
            self._trusts_lines = not graphs.is_jax_function(equation)
        self._in_gradient |= internals.is_backward(equation)
        try:
            inner = self._inside(equation, operands) or [None] * len(values)
            return [
                Followed(value, bad, (known or self._blame(equation, operands, value, bad)) if bad else None)
                for value, bad, known in zip(values, states, inner, strict=True)
            ]
        finally:
            self._stack, self._located, self._trusts_lines, self._in_gradient, self._iteration = outer

    def _note_handling(self, equation: Any, operands: list[Followed], values: list[Any]) -> None:
        """An equation with finite results may have tested or masked a bad operand."""
        if any(operand.bad for operand in operands):
            inside = (eq for inner in internals.inner_jaxprs(equation) for eq in graphs.equations(inner))
            self.tested |= any(eq.primitive.name == "is_finite" for eq in (equation, *inside))
        is_forward = not (self._in_gradient or internals.is_backward(equation))
        if is_forward and any(map(is_float, values)):
            self._masked.update(line for operand in operands if operand.origin for line in operand.origin.stack[:1])

    def _inside(self, equation: Any, operands: list[Followed]) -> list[Origin | None] | None:
        if loop := graphs.Loop.of(equation):
            return self._inside_loop(loop, operands)
        if equation.primitive.name == "cond":
            inner, operands = equation.params["branches"][int(operands[0].value)], operands[1:]
        elif equation.primitive.name in ("shard_map", "pallas_call"):
            return None
        else:
            inner = graphs.called_jaxpr(equation)
        return None if inner is None else [result.origin for result in self.evaluate(inner, operands)]

    def _inside_loop(self, loop: graphs.Loop, operands: list[Followed]) -> list[Origin | None]:
        """Run the body compiled, and op by op only where a result turns bad, or worse."""
        _, constants, carry, scanned = loop.split(operands)
        finite = Followed(None)
        known = [*carry, *[finite] * (len(internals.opened(loop.body).outvars) - len(carry))]
        for index, inputs, results in self.iterations(loop, [operand.value for operand in operands]):
            states = list(map(worst_value, results))
            if any(bad and before.bad not in (bad, "nan") for bad, before in zip(states, known, strict=True)):
                self._iteration = index
                sources = [*constants, *known[: loop.carried], *scanned]
                followed = [
                    Followed(value, worst_value(value), source.origin)
                    for value, source in zip(inputs, sources, strict=True)
                ]
                for position, result in enumerate(self.evaluate(loop.body, followed)):
                    if result.bad and known[position].bad != "nan":
                        known[position] = Followed(None, states[position], result.origin)
            for position in range(loop.carried):
                if not states[position]:
                    known[position] = finite
        return [item.origin for item in known]

    def _blame(self, equation: Any, operands: list[Followed], result: Any, bad: BadValue) -> Origin:
        wrong = (np.isnan if bad == "nan" else np.isinf)(np.asarray(result))
        here = Operation(equation.primitive.name, self._stack, self._in_gradient, self._iteration)
        source = _likeliest_source(equation, operands, wrong, bad)
        if source and (inherited := source.origin):
            if self._in_gradient:
                masked = not self._masked.isdisjoint(inherited.stack[:1])
                inherited = replace(inherited, via_gradient=True, masked_forward=masked)
            if source.bad == bad:
                return replace(inherited, stack=inherited.stack or self._stack)
            if inherited.made in ("op", "unknown"):
                return replace(inherited, became_nan=here)
        shown = [] if here.primitive in _ON_MATRICES else _operands_at(operands, wrong)
        argument = operands[0].argument if operands else None
        origin = Origin("op", bad, **vars(here), dtype=str(result.dtype), operands=shown, operand_argument=argument)
        if self._located and self._stack[:1] == self._call[:1] and (fed_by := _written_at(operands)):
            codes = internals.traceback_codes(self._located.source_info.traceback)
            names = (code.co_name for code in codes if not frames.is_plumbing(code.co_filename))
            return replace(origin, library_function=next(names, None), fed_by=list(fed_by))
        return origin


def _written_at(operands: Sequence[Followed]) -> Sequence[Frame]:
    return next((one.written_at for one in operands if one.written_at and is_float(one.value)), ())


def _likeliest_source(equation: Any, operands: list[Followed], wrong: Any, bad: BadValue) -> Followed | None:
    """The bad operand that spoils the `wrong` elements of the result, if one does."""
    sources = [operand for operand in operands if operand.bad and operand.origin]
    if equation.primitive.name == "select_n":  # only the chosen branch counts
        chosen = np.broadcast_to(np.asarray(operands[0].value), wrong.shape)[wrong].astype(int)
        sources = [one for index, one in enumerate(operands[1:]) if one.origin and one.bad and index in chosen]
    elif all(np.shape(operand.value) in (wrong.shape, ()) for operand in operands):  # elementwise, most likely
        sources = [one for one in sources if (~np.isfinite(np.asarray(one.value)) & wrong).any()] or sources

    def unlikeliness(source: Followed) -> tuple[bool, bool]:
        """Among equals, what an operation made is likelier than a deliberate constant."""
        return source.bad != bad, source.origin is None or source.origin.made != "op"

    return min(sources, key=unlikeliness, default=None)


def _operands_at(operands: Sequence[Followed], wrong: Any) -> list[str]:
    """The operands at the first wrong element, or else the largest magnitude in each."""
    first = np.unravel_index(np.argmax(wrong), wrong.shape)
    shown = []
    for array in (np.asarray(operand.value) for operand in operands[:3] if is_float(operand.value)):
        if array.shape in (wrong.shape, ()):
            shown.append(f"{array[first if array.shape else ()].item():.4g}")
        elif array.ndim == wrong.ndim and all(n in (1, m) for n, m in zip(array.shape, wrong.shape, strict=True)):
            shown.append(f"{np.broadcast_to(array, wrong.shape)[first].item():.4g}")
        elif array.size:
            shown.append(f"values up to {np.abs(array).max().item():.4g}")
    return shown
