"""Gradients that are missing, wrong or weak."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxskill.answer import Severity, where
from jaxskill.probe.diagnosis_records import (
    Cut,
    Differentiation,
    WrongSlope,
    trend,
)
from jaxskill.probe.frames import Frame
from jaxskill.rules.evidence import Evidence, Found, Verdicts, listed, own_variables, rule, top
from jaxskill.rules.learning import MIN_STEPS, course, loss_name, rounded, subject_of, trainings, unfinished

_DISCRETE = {
    "argmax": "takes an `argmax`",
    "argmin": "takes an `argmin`",
    "convert_element_type": "casts to an integer or a boolean",
    "sort": "keeps only the order of a sort",
    "top_k": "keeps only the indices of `top_k`",
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), "keeps only the outcome of a comparison"),
}
_CANCELLING = ("add", "sub", "reduce_sum")  # as a bias does that goes into both sides of a difference
_STRAIGHT_THROUGH = "`soft + jax.lax.stop_gradient(hard - soft)`"


@rule("no-gradient", order=1, reads=["learning.gradient", "learning.values"], explains=["flat-loss"])
def no_gradient(evidence: Evidence) -> Verdicts:
    """A parameter gets no gradient, so it cannot learn. The finding has its path, and the line that cuts it off.

    | `evidence.cause` | What was seen | Severity |
    |---|---|---|
    | `discrete` | Every path to the loss goes through a rounding, a comparison, an `argmax` or an integer | `warning` |
    | `penalty` | The same, but for a term that sees no data, such as weight decay | `warning` |
    | `python-number` | A field of an Equinox module is declared as an array, and holds a float | `warning` |
    | `unused` | The loss does not depend on it | `warning` for all, or for a slip, and otherwise a `note` |
    | `outer-copy` | One term of the loss, such as a penalty, reads it from outside the function | `warning` |
    | `outside` | The step uses it before the function that it differentiates | `warning` if it never moves |
    | `stopped` | `stop_gradient` | `warning` for all parameters, and otherwise no fault |
    | `decays` | It is behind `stop_gradient`, and still shrinks, as under weight decay | `warning` from 1% |
    | `vanishes` | It was zero in the first step and the last | `warning`, unless it cancels or meets a constant 0 |
    | `saturated` | A `tanh` or `sigmoid` after it starts nine tenths flat, and the loss did not halve | `warning` |

    It is a slip when a name that nothing reads gets the parameter's result, or the loss reads a namesake in its place.
    All but the last three are read from the operations that were differentiated, so they need no values. A flat vector
    of up to 64 parameters is judged entry by entry, if the function unpacks it or picks entries by constant indices.
    """
    yield from unfinished(evidence)
    found: dict[object, Found] = {}
    for one in evidence.learning.differentiations:
        for cut in one.cuts:
            if item := _cut(evidence, one, cut):
                found.setdefault((item.at, cut.cause), item)
            elif item := _decay(evidence, one, cut):
                found.setdefault((item.at, "decays"), item)
    yield from found.values()


SERIOUS_DECAY = 0.01


def _decay(evidence: Evidence, one: Differentiation, cut: Cut) -> Found | None:
    left = {moved.path: moved.decayed_to for moved in one.movements if moved.decayed_to and moved.path in cut.paths}
    if not left:
        return None
    paths, least = list(left), min(left.values())
    message = (
        f"`{evidence.sources.code(top(cut.stack))}` stops the gradient of {listed(paths)}, but the update still "
        f"shrinks it, as weight decay does. In the latest step that was kept, {least:.1%} of its size was left."
    )
    fix = (
        "Keep it out of the optimizer's update as well: give `optax.adamw` a `mask` that is false for it, give it "
        "`optax.set_to_zero()` in `optax.multi_transform`, or keep it apart from the parameters."
    )
    details = {"cause": "decays", "parameters": paths[:8], "count": len(paths), "operation": cut.operation}
    severity: Severity = "warning" if least <= 1 - SERIOUS_DECAY else "note"
    return Found(severity, top(cut.stack) or top(one.stack), message, fix, details, [top(one.update), top(one.stack)])


class _Explained(NamedTuple):
    message: str
    fix: str
    is_serious: bool = True
    at: Frame | None = None  # the line to edit, if that is not where the gradient ends
    related: Sequence[Frame] = ()


def _cut(evidence: Evidence, one: Differentiation, cut: Cut) -> Found | None:
    explained = _EXPLAINERS[cut.cause](evidence, one, cut)
    if explained is None:
        return None
    end = top(cut.stack) or (None if explained.at else top(one.stack))
    return Found(
        "warning" if explained.is_serious else "note",
        explained.at or end,
        explained.message + course(one),
        explained.fix,
        {"cause": cut.cause, "parameters": cut.paths[:8], "count": len(cut.paths), "operation": cut.operation},
        related=[end, *explained.related, *cut.stack[1:3], top(one.stack)],
        subject=subject_of(one),
        apart_from=() if cut.cause in ("vanishes", "saturated") else ["wrong-gradient", "cannot-fit"],
    )


def _is_all(one: Differentiation, cut: Cut) -> bool:
    return not cut.is_of_entries and len(cut.paths) == one.parameters


def _nothing_learns(one: Differentiation) -> bool:
    whole = (cut for cut in one.cuts if cut.is_whole)
    return sum(len(cut.paths) for cut in whole) == one.parameters


def _discrete(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained:
    left = "comes only from a penalty term, and not from the data" if cut.cause == "penalty" else "is zero"
    start = f"The gradient of {listed(cut.paths)} {left}:"
    is_serious = one.is_outermost_gradient or (_is_all(one, cut) and one.by_user)
    events = evidence.sources.calls(cut.stack, r"(.*\.)?Event") if cut.operation == "sign" else []
    if len(events) == 1 and "root_finder" not in evidence.sources.whole_statement(events[0]):
        return _Explained(
            f"{start} an `Event` with no root finder stops at the end of a whole step.",
            "Give it one, such as `root_finder=optimistix.Newton(1e-5, 1e-5)`, which finds the exact time.",
            is_serious,
            events[0],
        )
    does = _DISCRETE.get(cut.operation, f"applies `{cut.operation}`")
    return _Explained(
        f"{start} `{evidence.sources.code(top(cut.stack))}` {does}, which has no slope.",
        "Compute the loss from the smooth values before that operation, or from a softmax, sigmoid or interpolation in "
        f"its place. To keep the hard value in the forward pass, write {_STRAIGHT_THROUGH}. If it is not meant to be "
        "learnt, take it out of what is differentiated.",
        is_serious,
    )


def _vanished(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained:
    is_all = _is_all(one, cut)
    is_meant = (cut.zero_operand == "constant" or cut.operation in _CANCELLING) and not is_all
    may_be_an_optimum = cut.zero_operand == "value" or one.parameters == 1  # where a sampler may well start
    is_proven = one.steps >= MIN_STEPS or (is_all and not (cut.zero_operand and may_be_an_optimum))
    is_serious = one.is_outermost_gradient and not is_meant and is_proven
    if any(movement.has_moved for movement in one.movements if movement.path in cut.paths):
        is_serious = is_all and trend(one) == "flat"
    made = cut.made if cut.zero_operand == "parameter" else []
    return _Explained(*_vanishing(evidence, cut), is_serious, top(made), made[1:2])


def _saturated(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained:
    return _Explained(
        f"Almost no gradient reaches {listed(cut.paths)}, because the `{cut.operation}` of "
        f"`{evidence.sources.code(top(cut.stack))}` starts saturated.",
        "Standardise the inputs, and start that layer's weights small, at about 1 / sqrt(inputs).",
    )


def _outer_copy(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained | None:
    if _nothing_learns(one):  # which `_unused` reports
        return None
    return _Explained(
        f"`{evidence.sources.code(top(cut.stack))}` reads {listed(cut.paths)} from outside {loss_name(one)}, and not "
        "from its argument. So that term is in the value of the loss, but not in its gradient.",
        "Compute that term from the function's own argument.",
    )


def _python_number(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained:
    return _Explained(
        f"{listed(cut.paths)} is declared as an array but holds a Python float, so Equinox leaves it out of the "
        "gradient.",
        "Store `jnp.asarray(value)` in that field. If it is not meant to be learnt, declare it as a `float`.",
        at=top(evidence.sources.stores(one.stack, cut.paths[0].rpartition(".")[2])),
    )


def _outside(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained | None:
    if not one.is_outermost_gradient:
        return None
    # The line in the step is the one to move, and not the model's own.
    at = next((line for line in cut.stack if one.stack and line[::2] == one.stack[0][::2]), top(cut.stack))
    # A critic or a target network is used in this way too, and is then updated by other means.
    moved = [movement.has_moved for movement in one.movements if movement.path in cut.paths]
    return _Explained(
        f"`{evidence.sources.code(at)}` uses {listed(cut.paths)} outside {loss_name(one)}, which takes the result as "
        "a constant. So they get no gradient.",
        "Move that line inside the differentiated function, and compute it from that function's own argument. If they "
        "are meant to be frozen, say so with `jax.lax.stop_gradient`.",
        _is_all(one, cut) or set(moved) == {False},
        at,
    )


def _stopped(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained | None:
    if not (one.is_outermost_gradient and _nothing_learns(one)):
        return None
    return _Explained(
        f"No parameter gets a gradient: `stop_gradient` in `{evidence.sources.code(top(cut.stack))}` lies on every "
        f"path from {listed(cut.paths)}.",
        "Apply `stop_gradient` only to the target or the frozen part.",
    )


def _unused(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained | None:
    if not one.is_outermost_gradient:
        return None
    sources, is_all, has_steps = evidence.sources, _is_all(one, cut), one.steps >= MIN_STEPS
    whose = "that" if len(cut.paths) == 1 else "their"
    message = f"{loss_name(one).capitalize()} does not depend on {listed(cut.paths)}, so {whose} gradient is zero."
    is_serious = is_all or (_nothing_learns(one) and has_steps)
    if not is_all and (slip := _slip(evidence, one, cut)):
        is_only_training = has_steps and len(trainings(evidence)) == 1
        return slip._replace(message=f"{message} {slip.message}", is_serious=is_serious or is_only_training)
    at = top(cut.stack) or _reads_another_copy(evidence, one, cut) or one.function
    fix = (
        "If they are meant to be learnt, compute with them inside this function: a value that was stored beforehand "
        "carries no gradient. Otherwise take them out of what is differentiated."
    )
    if cut.operation:
        at = next((line for line in cut.stack if one.function and line[::2] == one.function[::2]), at)
        message += f" `{sources.code(at)}` computes a value from them, which never reaches the loss."
        fix = "If they are meant to be learnt, use that value in the loss. Check the names on the lines after it."
    elif is_all:
        message += f" `{sources.code(at)}` uses other arrays of their shapes, from outside." if cut.stack else ""
        fix = (
            "Compute the loss from the function's own argument, and not from a variable outside it, such as the first "
            "parameters or predictions made beforehand. Check also that `argnums` names the parameters."
        )
    return _Explained(message, fix, is_serious, at)


def _slip(evidence: Evidence, one: Differentiation, cut: Cut) -> _Explained | None:
    """A sign in the source that some parameters were not left unused on purpose."""
    sources = evidence.sources
    if cut.operation:
        for line in cut.stack:
            if name := sources.unread_result(line):
                message = f"`{sources.code(line)}` computes `{name}` from them, and nothing reads it."
                return _Explained(message, f"Use `{name}` on the lines after it, or remove that line.", at=line)
    elif namesake := _reads_a_namesake(evidence, one, cut):
        fix = "Take it from the parameters there. If it is not meant to be learnt, take it out of them."
        return _Explained(f"`{sources.code(namesake)}` reads another value of that name.", fix, at=namesake)
    return None


_EXPLAINERS: dict[str, Callable[[Evidence, Differentiation, Cut], _Explained | None]] = {
    "discrete": _discrete,
    "penalty": _discrete,
    "vanishes": _vanished,
    "saturated": _saturated,
    "outer-copy": _outer_copy,
    "python-number": _python_number,
    "outside": _outside,
    "stopped": _stopped,
    "unused": _unused,
}


def _vanishing(evidence: Evidence, cut: Cut) -> tuple[str, str]:
    start = f"The gradient of {listed(cut.paths)} was exactly zero, because `{evidence.sources.code(top(cut.stack))}`"
    if cut.zero_operand == "parameter":
        return (
            f"{start} multiplies with `{cut.zero_path}`, which starts at zero and stays there.",
            "Start the weights from small random values. Only biases, or one factor of a product, may start at zero.",
        )
    if cut.zero_operand:
        return (
            f"{start} multiplies with zeros.",
            "Find why that factor is zero: a mask, a weight, or a dead activation.",
        )
    if cut.operation in _CANCELLING:
        return (
            f"{start} cancels their effect out.",
            "That does no harm to the rest. If they should matter, see why it cancels.",
        )
    if "softmax" in cut.operation:
        return f"{start} takes a `softmax` that does not change.", "Take it over an axis of two or more classes."
    return (
        f"{start} gives the same result when they change: its `{cut.operation}` is flat at these values.",
        "Start inside the range where that operation has a slope, or use a smooth one, such as `softplus` or "
        "`sigmoid`.",
    )


def _reads_another_copy(evidence: Evidence, one: Differentiation, cut: Cut) -> Frame | None:
    """The line of a loss function that names parameters or a model from outside it."""
    if one.function is None or len(cut.paths) < one.parameters:
        return None
    function = evidence.sources.function_at(one.function)
    if function is None:
        return None
    own = own_variables(function)
    outside = (node for node in ast.walk(function) if isinstance(node, (ast.Name, ast.Attribute)))
    texts = ((node.lineno, ast.unparse(node)) for node in outside if ast.unparse(node).partition(".")[0] not in own)
    lines = [line for line, text in texts if re.search(r"param|model|weight|net\b|pred|logit|state", text)]
    return one.function._replace(line=min(lines)) if lines else None


def _reads_a_namesake(evidence: Evidence, one: Differentiation, cut: Cut) -> Frame | None:
    """Where the loss computes with an attribute of `self`, or a global, that is named like an unused parameter."""
    function, key = evidence.sources.function_at(one.function), re.findall(r"\w+", cut.paths[0])[-1]
    if one.function is None or function is None or key.isdigit():
        return None
    for part in (function, *evidence.sources.reached_functions(one.function.file, [function])):
        nodes: list[Any] = list(ast.walk(part))
        is_local = any(getattr(node, "arg", None) == key for node in nodes) or any(
            isinstance(node, ast.Name) and node.id == key and isinstance(node.ctx, ast.Store) for node in nodes
        )
        spellings = [f"self.{key}"] if is_local else [f"self.{key}", key]
        operands = (side for node in nodes if isinstance(node, ast.BinOp) for side in ast.walk(node))
        for read in (side for side in operands if isinstance(side, ast.expr) and ast.unparse(side) in spellings):
            return evidence.sources.frame_at(one.function.file, read.lineno)
    return None


SERIOUS_SLOPE_ERROR = 0.05


@rule(
    "wrong-gradient",
    order=1,
    reads=["learning.rules", "learning.values"],
    explains=["no-gradient", "flat-loss", "uphill-update", "diverging-loss"],
)
def wrong_gradient(evidence: Evidence) -> Verdicts:
    """A derivative differs from central differences in float64, on the values that the program had.

    Each of your `custom_vjp` and `custom_jvp` rules is tried along three random directions for each argument, with the
    first parameters and the last. It is a `warning` from a difference of 5%, and a `note` from 1%. A function with a
    part that runs only in float32, such as a linear solve, is tried with longer steps, and must differ by 10%. A rule
    that gives zero for an argument is a `note`, unless a parameter then gets no gradient. These are not reported: a
    rule that clips or normalises, the rule of an identity or of a function that rounds, and one that passes the
    gradient straight through a `clip` or a comparison. Rules that are declared through a library's wrapper are not
    checked.

    Without such a rule, the whole gradient is tried along one direction, with `stop_gradient` held fixed. A mismatch is
    narrowed to a `special-point`, where `where`, `maximum` or `abs` sits exactly on its edge, or to a loss of
    `precision`.
    """
    yield from unfinished(evidence)
    for one in evidence.learning.differentiations:
        for slope in one.slopes:
            yield _wrong_rule(evidence, one, slope) if slope.function else _wrong_total(evidence, one, slope)


def _slopes(slope: WrongSlope) -> dict[str, Any]:
    return {"cause": slope.cause, "given": rounded(slope.given), "real": rounded(slope.real)}


def _wrong_rule(evidence: Evidence, one: Differentiation, slope: WrongSlope) -> Found:
    assert slope.function
    name, kind = slope.function.function, "custom_jvp" if "jvp" in slope.operation else "custom_vjp"
    at, *others = evidence.sources.derivative_rules(slope.function, slope.argument) or [slope.function]
    message = (
        f"The `{kind}` rule of `{name}` is wrong for its argument {slope.argument} ({slope.argument_type}). Along a "
        f"random direction it gives the slope {slope.given:.4g}, and the function's real slope is {slope.real:.4g}."
    )
    fix = (
        f"Correct the derivative, and what the forward rule saves for it. Confirm with `jax.test_util.check_grads("
        f"{name}, args, order=1, modes=['rev'])`, or remove the rule and let JAX differentiate `{name}`."
    )
    severity: Severity = "warning" if slope.error >= SERIOUS_SLOPE_ERROR else "note"
    if slope.cause == "ignores-cotangent":
        fix = f"Multiply each derivative by the incoming {'tangent' if kind == 'custom_jvp' else 'cotangent'}. {fix}"
    elif slope.cause == "zero-rule" and not any(movement.has_gradient is False for movement in one.movements):
        severity = "note"
    details = {**_slopes(slope), "function": name, "argument": slope.argument, "error": round(slope.error, 3)}
    related = [*others, slope.function, top(slope.stack)]
    return Found(severity, at, message + course(one), fix, details, related=related, subject=subject_of(one))


def _wrong_total(evidence: Evidence, one: Differentiation, slope: WrongSlope) -> Found:
    at = top(slope.stack) or top(one.stack)
    message = (
        f"Along a random direction, the first gradient of {loss_name(one)} gives the slope {slope.given:.4g}, and "
        f"differences in float64 give {slope.real:.4g}."
    )
    code, fix = evidence.sources.code(at), "Compare with the gradient under `--x64`, to see whether rounding causes it."
    if slope.cause == "special-point":
        message += f" `{code}` is exactly on the edge of its `{slope.operation}`, so JAX follows one branch alone."
        fix = "Give that branch the right slope as well as the right value, or start a little away from that point."
    elif slope.cause == "precision":
        message += f" The `{slope.operation}` in `{code}` loses most of its digits in the program's precision."
        fix = "Rewrite it so that nearly equal numbers are not subtracted, or use a wider dtype."
    is_harmful = one.steps < MIN_STEPS or trend(one) != "falling"
    severity: Severity = "warning" if slope.cause != "unknown" and is_harmful else "note"
    return Found(
        severity, at, message + course(one), fix, _slopes(slope), related=one.stack[:1], subject=subject_of(one)
    )


@rule("squashed-twice", order=2, reads=["learning.gradient"], explains=["flat-loss"])
def squashed_twice(evidence: Evidence) -> Verdicts:
    """Probabilities from a `softmax` or `sigmoid` go straight into a function that expects logits.

    Those functions are `log_softmax`, `log_sigmoid` and Optax's cross-entropies. Only differentiated code is looked at.
    """
    squashes = {top(s.stack): (one, s) for one in evidence.learning.differentiations for s in one.squashes}
    for at, (one, squash) in squashes.items():
        yield Found(
            "warning",
            at,
            f"The `{squash.first}` at {where(at)} gives probabilities, and {where(top(squash.second_stack))} takes "
            f"them as logits (`{squash.second}`). So the loss cannot get near zero, and its gradient is weak."
            + course(one),
            f"Pass the values from before the `{squash.first}` to the loss. Apply it only to make predictions.",
            {"first": squash.first, "second": squash.second},
            related=[top(squash.second_stack), *squash.stack[1:2]],
            subject=subject_of(one),
        )
