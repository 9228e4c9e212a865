"""Numbers that went wrong: lost precision, NaNs and Infs, and what JAX clamps, broadcasts or casts in silence."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxskill.answer import SEVERITIES, Severity, Suggestion, where
from jaxskill.probe.diagnosis_records import BadIndex, Cancelled, Demand, Square, TinyStep
from jaxskill.probe.frames import Frame, Stack
from jaxskill.probe.records import Accumulator, BadResult, Floors, Narrowing, Origin
from jaxskill.rules.evidence import Evidence, Found, Unchecked, Verdicts, rule, top

MIN_TOTAL_ERROR = 0.05
MIN_STALLED_SHARE = 0.8

_INTEGRATORS = r"(.*\.)?(solve_ivp|odeint)"  # which begin with a tiny step in time, and take no slope from it
_X64 = 'or enable 64-bit types first: `jax.config.update("jax_enable_x64", True)`.'


@rule(
    "precision-loss",
    order=2,
    reads=["precision", "values", "values.digits"],
)
def precision_loss(evidence: Evidence) -> Verdicts:
    """32 or 16 bits were too few: for the data, for finite differences, for a subtraction, or for a running total.

    **Narrowing.** Without `jax_enable_x64`, JAX casts NumPy's float64 and int64 to 32 bits in silence. Rounding is no
    fault. It is reported when integers wrap, when floats overflow or all underflow, or when values share so large an
    offset (timestamps, coordinates) that the gaps between neighbours change by 10% or more. `jnp.asarray`, `jnp.array`,
    `jax.device_put` and arguments of jitted calls are watched; gaps are measured on the first 2,048 rows.

    **Finite differences.** Among the first four calls from a line, two have float64 inputs that differ in one place,
    by less than two float32 spacings. SciPy's optimisers do that when they are given no gradient.

    **Cancellation.** The first call of a small jitted function with no loop and no gradient is evaluated again in
    float64. It is reported when a result moves by 10%, and the first operation to lose its digits is a sum or a
    difference of yours, or overflows to an Inf that a division then hides. A result or a change under 0.001 is taken
    for a residual.

    **Accumulators.** After the program ends, a `scan` or `while` of 64 or more steps that adds to a 16-bit carry is
    replayed beside an exact total, and reported when they differ by 5% or more. A total fed back from call to call is
    reported when the last of 64 or more calls lost at least 80% of its updates whole.
    """
    precision, seen = evidence.precision, set[object]()
    for reason in precision.skipped[:2]:
        yield Unchecked(f"A 16-bit accumulator could not be replayed ({reason}).")
    for row in precision.narrowed:
        same_data = row.effect, row.before
        if row.effect == "merged" and any(top(step.stack) == top(row.stack) for step in evidence.values.tiny_steps):
            continue
        if (row.gap_error is None or row.gap_error >= Floors.GAP_ERROR) and same_data not in seen:
            seen.add(same_data)
            yield _narrowed(evidence, row)
    for step in evidence.values.tiny_steps:
        if not evidence.sources.calls_on(step.stack, _INTEGRATORS):
            yield _differences_in_float32(evidence, step)
    for lost in {top(one.stack): one for one in evidence.values.cancelled}.values():
        yield _lost_digits(evidence, lost)
    for total in precision.stalls:
        is_wrong = total.stalled >= MIN_STALLED_SHARE if total.error is None else total.error >= MIN_TOTAL_ERROR
        if is_wrong and top(total.stack) not in seen:
            seen.add(top(total.stack))
            yield _stalled(evidence, total)


def _fields(record: object, *left_out: str) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if value is not None and name not in left_out}


def _narrowed(evidence: Evidence, row: Narrowing) -> Found:
    at, target = top(row.stack), row.target
    what = f"`{row.name}` ({row.type})" if row.name else f"The {row.type} data in `{evidence.sources.code(at)}`"
    if row.effect == "merged":
        effect = f"near {row.before:.6g} its values are {row.spacing:.3g} apart, and the data's are {row.gap:.3g} apart"
        fix = f"Subtract the offset in NumPy, while it is still float64 (`x - x[0]`), {_X64}"
    else:
        effect = f"{row.before} {row.effect} to {row.after}"
        remedy = (
            "Map the values to small ones in NumPy first (`np.unique(x, return_inverse=True)`, or subtract an offset)"
        )
        fix = (
            f"{remedy if row.effect == 'wrapped' else 'Rescale the values, or take logarithms, in NumPy first'}, {_X64}"
        )
    details = _fields(row, "stack", "name")
    return Found("error", at, f"{what} is narrowed to {target}: {effect}.", fix, details, related=row.stack[1:])


def _differences_in_float32(evidence: Evidence, row: TinyStep) -> Found:
    solvers = evidence.sources.calls_on(
        row.stack, r"(.*\.)?(minimize|least_?sq\w*|curve_fit|root|fsolve|fmin\w*|approx_\w+|check_grad)"
    )
    at = solvers[0] if solvers else top(row.stack)
    return Found(
        "error" if solvers else "warning",
        at,
        f"`{evidence.sources.code(at)}` takes finite differences with a step of {row.step:.3g} at {row.value:.6g}. JAX "
        f"computes in float32, whose values there are {row.spacing:.3g} apart, so the slopes are zero or noise.",
        f"Pass the exact gradient, as in `jac=jax.grad(f)`, {_X64}",
        {"effect": "finite-differences", "step": row.step, "spacing": row.spacing, "value": row.value},
        related=row.stack,
    )


def _lost_digits(evidence: Evidence, row: Cancelled) -> Found:
    at = top(row.stack)
    if row.overflows:
        effect, does = "hidden-overflow", f"overflows {row.dtype}, and a later operation hides that Inf"
        fix = "Cast its operands to a wider float first, or scale them down."
    else:
        effect, does = (
            "cancellation",
            f"subtracts nearly equal numbers in {row.dtype}, which leaves only rounding noise",
        )
        fix = (
            "Use a form without that difference: `jax.grad` for a finite difference, centred data for a variance, or "
            f"`expm1` and `log1p` near 1. Otherwise {_X64.removeprefix('or ')}"
        )
    return Found(
        "warning",
        at,
        f"`{evidence.sources.code(at)}` {does}. `{row.function}` returns {row.got:.6g} where float64 gives "
        f"{row.exact:.6g}.",
        fix,
        {"effect": effect, "function": row.function, "got": row.got, "exact": row.exact},
        related=row.stack[1:],
    )


def _stalled(evidence: Evidence, row: Accumulator) -> Found:
    at = top(row.stack)
    if row.over == "loop":
        effect = f"after {row.steps} steps it holds {row.total:.6g}, where the exact sum is {row.exact:.6g}"
    else:
        effect = f"in call {row.steps}, {row.stalled:.0%} of the updates were too small to change it at all"
    return Found(
        "error" if row.over == "loop" else "warning",
        at,
        f"`{evidence.sources.code(at)}` accumulates in {row.dtype}: {effect}.",
        f"Make the total float32 where it is initialised (before {where(top(row.outer))}), add "
        "`term.astype(jnp.float32)`, and cast down only where it is used.",
        {
            key: round(value, 4) if key in ("error", "stalled") else value
            for key, value in _fields(row, "stack", "outer").items()
        },
        related=[*row.stack[1:], *row.outer],
        subject=("update", at),
    )


_DEEPER = Suggestion("find the operation that made the NaN", ("diagnose", "--only", "nan"))
_SPELLED = {"nan": "NaN", "inf": "Inf"}
_GUARD = (
    "Guard the input, not the result: in `jnp.where(ok, f(x), 0)` the gradient still sees `f(x)`, so write "
    "`f(jnp.where(ok, x, 1))`."
)
_FIXES = {
    "exp": "Subtract the maximum before `exp`, or use `jax.nn.softmax`, `log_softmax`, `logsumexp`, `sigmoid` or "
    "`softplus`.",
    "log": "Keep the argument positive (`jnp.maximum(x, 1e-12)`), stay in log space (`jax.nn.log_softmax`, "
    "`log_sigmoid`), or use `jax.scipy.special.xlogy` for `x * log(y)`.",
    "sqrt": "Keep the argument non-negative: `jnp.sqrt(jnp.maximum(x, 0))`.",
    "rsqrt": "Add a small epsilon under the root.",
    "div": "Keep the divisor away from zero: add an epsilon, or divide by `jnp.where(d == 0, 1, d)`.",
    "pow": "Keep the base positive, or use an integer exponent.",
    "acos": "Clip the argument first: `jnp.clip(x, -1 + 1e-6, 1 - 1e-6)`.",
    "cholesky": "The matrix is not positive definite in this precision. Add jitter to its diagonal, or use float64.",
    "reduce_prod": "A product of many factors leaves the range. Sum logarithms, or use `jnp.linalg.slogdet`.",
    "gather": "An index is out of range, which this lookup fills with NaN. Fix the indices.",
    "convert_element_type": "The value does not fit the narrower type. Keep it in float32, scale it, or use bfloat16.",
}
_FIXES.update(log1p=_FIXES["log"], asin=_FIXES["acos"], atanh=_FIXES["acos"], expm1=_FIXES["exp"])
_NEEDS_A_DOMAIN = ("log", "log1p", "sqrt", "rsqrt", "pow", "lgamma", "acos", "asin", "atanh")
_GROWING = ("mul", "add", "sub", "integer_pow", "square", "dot_general", "reduce_sum", "add_any")
_DIVERGED = (
    "The values grew until they left the range of their type, so an epsilon would only hide the fault. Lower the step "
    "size (the learning rate, or a simulation's time step), clip gradients, or rescale the inputs."
)
_SOLVERS = r"(.*\.)?(diffeqsolve|odeint)"
_A_SCALE = re.compile(r"""param\(['"](?!log|raw)\w*(scale|sigma|std|sd|rate|conc|var)""")
_ORIGINS = ("op", "input", "constant", "unknown")  # the most telling first
MIN_GROWING_CALLS, MIN_GROWTH = 3, 30
BLOWN_UP = 1e12


@rule("nan", order=3, reads=["nans", "values.decisions"], explains=["crash"])
def nan(evidence: Evidence) -> Verdicts:
    """A NaN or Inf reached a result: the host read it, a jitted function returned it, or the loop carried it on.

    A comparison or an `argmax` of a value with no finite element counts too, although its result looks sound.
    Inside a jitted function, that is looked for when a result is all zeros, or one row over and over.

    Recent calls are kept with their arguments. After the program ends, the one that first gave a bad value is replayed
    op by op, into `scan`, `while` and `cond`, to find the operation that made it. None of your Python runs again. An
    overflow that later turns into NaN is blamed on the overflow, and a NaN in a gradient on the forward line. If a
    library makes it from a value of yours, as NumPyro's `log_prob` may, the location is the line of that value. When a
    function's small results grew thirtyfold over the calls before, the finding says that it was already diverging.
    If that call then crashes for lack of a finite value, as a sampler or a solver may, this takes the crash's place.
    When a trained parameter went straight into a `log` or a root, the finding names it.

    These are not reported: a NaN that `where` masks, an `inf` or `nan` that you wrote, the `-inf` of `log(0)` in part
    of an array, and missing values in the input that stay confined to part of the result and spoil no gradient. An Inf
    from a Diffrax solve with `throw=False`, whose `result` is never read, is a `warning`. A float16 gradient that
    overflows in a step that tests for it with `isfinite`, as loss scaling does, is a `note` unless it is carried on.

    The default pass never waits for the device and spends about 2% of the run, so in a long run it may check only a
    sample. It keeps few arguments that are donated, and none larger than 8 MiB (64 MiB in a first call). When it sees a
    NaN whose origin it lacks, it says so. `--only nan` then checks every call and switches donation off, which costs
    time and memory.
    """
    nans = evidence.nans
    if not nans.complete:
        yield Unchecked(
            "Only a sample of results was checked, as some were donated, large or too many. `--only nan` checks "
            "them all."
        )
    # Where a library's NaN was traced to a line of the user's, its other bad values in that call follow from it.
    fed = [report.origin.stack[:1] for report in nans.reports if report.origin and report.origin.fed_by]
    seen = [*nans.reports, *evidence.values.decisions]
    reports = (one for one in seen if not one.origin or one.origin.fed_by or one.origin.stack[:1] not in fed)
    found = [item for report in reports if (item := _judge_bad_result(evidence, report))]
    found.sort(key=lambda item: (_ORIGINS.index(item.evidence["origin"]), SEVERITIES.index(item.severity)))
    places: set[str] = set()
    for item in found:
        # Once an origin is known, sightings without one are most likely its consequences.
        if str(item.at) not in places and (item.evidence["origin"] == "op" or not places):
            places.add(str(item.at))
            yield item


_LACKS_A_NUMBER = re.compile(r"valid initial|finite|\bnan\b", re.IGNORECASE)


def _with_its_crash(evidence: Evidence, report: BadResult, found: Found) -> Found:
    crash = evidence.crash
    if not (crash and crash.stack and report.call and found.at and _LACKS_A_NUMBER.search(crash.message)):
        return found
    if crash.stack[0][:2] == report.call[0][:2] != found.at[:2]:
        found.severity, found.also_about = "error", ["crash"]
        found.message += f" The program then crashed at {where(crash.stack[0])} with {crash.type}."
    return found


def _judge_bad_result(evidence: Evidence, report: BadResult) -> Found | None:
    origin = report.origin or Origin(
        "unknown", report.value, "the program was killed before that call could be replayed"
    )
    if origin.made == "op":
        if _is_log_of_zero(report, origin):
            return None
        return _with_its_crash(evidence, report, _made_by_op(evidence, report, origin))
    if report.how == "decided":  # a NaN that was written down may be there to make the first comparison false
        return None
    if unsolved := _failed_solve(evidence, report, origin):
        return unsolved
    if origin.via_gradient and origin.made != "unknown" and (report.value, report.how) == ("nan", "carried"):
        return _through_gradient(evidence, report, origin)
    if origin.made == "unknown":
        return None if _may_be_a_written_inf(evidence, report) else _of_unknown_origin(evidence, report, origin)
    return _from_outside(report, origin) if report.value == "nan" and report.all else None


def _may_be_a_written_inf(evidence: Evidence, report: BadResult) -> bool:
    """An array of nothing but Inf, in a function that spells out `inf`, as for the first bounds of a search."""
    holder = evidence.sources.around(top(report.call))[:1]
    return report.value == "inf" and report.all and any(re.search(r"\.inf\b", ast.unparse(node)) for node in holder)


def _is_log_of_zero(report: BadResult, origin: Origin) -> bool:
    """The `-inf` of a log-probability, unless it is all that the host read."""
    is_harmless = report.how not in ("read", "decided") or (report.negative and not report.all)
    return report.value == "inf" and origin.primitive in ("log", "log1p") and is_harmless


def _reaches(report: BadResult) -> str:
    if report.how == "carried":
        return f"is carried from call to call at {where(top(report.at))}"
    if report.how == "decided":
        return f"is compared at {where(top(report.at))}, which hides it and gives every element one outcome"
    if report.how == "returned":
        return f"is returned by `{report.function}`"
    return f"reaches {where(top(report.at))}" if report.at else "reaches the result"


def _details(report: BadResult, origin: Origin) -> dict[str, Any]:
    return {"origin": origin.made, "value": report.value, "reached": report.how, "call_number": report.number}


def _of_unknown_origin(evidence: Evidence, report: BadResult, origin: Origin) -> Found:
    at, is_deep = top(report.call), evidence.nans.deep
    source = f"the result of `{report.function}`" if report.function else "an array made"
    severity: Severity = "warning" if report.how == "read" and report.all else "note"
    if report.value == "nan" and (report.how == "carried" or report.all):
        severity = "error"
    return Found(
        severity,
        at,
        f"{'An Inf' if report.value == 'inf' else 'A NaN'} was first seen in {source} at {where(at)}, and "
        f"{_reaches(report)}. Its origin is unknown: {origin.reason}.{_divergence(report)}",
        "Look at the inputs of that call." if is_deep else "Run `diagnose --only nan` to find the operation.",
        _details(report, origin),
        related=report.at,
        subject="nan",
        next=[] if is_deep else evidence.on_same_target(_DEEPER),
    )


def _from_outside(report: BadResult, origin: Origin) -> Found:
    at = top(origin.stack or report.call)
    argument = f"the argument `{origin.argument}`" if origin.argument and origin.function else "the input data"
    source = f"was already in {argument}" if origin.made == "input" else "is a constant, or closed-over data,"
    return Found(
        "warning",
        at,
        f"A NaN that {source} at {where(at)} {_reaches(report)} and spoils the whole value.",
        "Clean the data first, or mask it before computing: `jnp.where(jnp.isnan(x), 0, x)`. Multiplying by a mask "
        "keeps NaN.",
        _details(report, origin),
        related=[*report.call, *report.at],
    )


def _through_gradient(evidence: Evidence, report: BadResult, origin: Origin) -> Found:
    at = top(origin.stack or report.call)
    data = f"the argument `{origin.argument}`" if origin.argument and origin.function else "the data"
    return Found(
        "error",
        at,
        f"A NaN in {data} enters at `{evidence.sources.code(at)}`, spoils the gradient, and {_reaches(report)}.",
        "Replace it before anything is computed from it: `jnp.where(missing, 0, data)`, and then leave those elements "
        "out of the loss with that mask. `nanmean`, or a `where` on the result, cleans only the loss.",
        _details(report, origin),
        related=[*report.call, *report.at],
        subject="nan",
    )


def _failed_solve(evidence: Evidence, report: BadResult, origin: Origin) -> Found | None:
    """Diffrax gives Inf for the times that it did not reach. It pads with Inf too, for saved steps or an event."""
    solves = evidence.sources.calls(report.call, r"(.*\.)?diffeqsolve")
    if report.value != "inf" or len(solves) != 1 or ".result" in evidence.sources.text(solves[0].file):
        return None
    statement = evidence.sources.whole_statement(solves[0])
    if "throw=False" not in statement or re.search(r"\b(steps|event)=", statement):
        return None
    return Found(
        "warning",
        solves[0],
        f"An Inf {_reaches(report)}. That is what `diffeqsolve` gives for the times that it did not reach, and "
        "`throw=False` hides its error.",
        "Test `solution.result == diffrax.RESULTS.successful`, or drop `throw=False` to see why it failed. Most often "
        "`max_steps` is too low.",
        _details(report, origin),
        related=[*report.call, *report.at],
        subject="nan",
    )


def _severity(report: BadResult, origin: Origin) -> Severity:
    overflows_in_half_gradient = origin.gradient and origin.dtype == "float16" and origin.value == "inf"
    if overflows_in_half_gradient and origin.tested and report.how != "carried":  # as loss scaling does
        return "note"
    return "warning" if report.how in ("returned", "decided") or (report.value == "inf" and not report.all) else "error"


def _had_blown_up(origin: Origin) -> bool:
    """Whether an operand was already enormous, in a later call or a later turn of a loop."""
    is_later = (origin.iteration or 0) > 0 or (origin.number or 0) > 1
    sizes = (float(size) for operand in origin.operands for size in re.findall(r"[\d.]+e\+\d+", operand))
    return is_later and max(sizes, default=0) > BLOWN_UP


def _nan_fix(origin: Origin, code: str, *, backward: bool, leaks: bool) -> str:
    if re.search(r"\bdet\(", code) and origin.value == "inf":
        return _FIXES["reduce_prod"]
    if backward and re.search(r"\b(svd|eigh?)\(", code):
        return (
            "The derivative of the vectors is infinite where two singular values or eigenvalues are equal, as for the "
            "identity or a matrix of low rank. Start from a slightly disturbed matrix, or use only the values."
        )
    if backward and origin.primitive == "div" and ".update(" in code:
        return "To differentiate through Adam or the like, give it `eps_root=1e-8`: its root has no slope at zero."
    if origin.primitive == "mul" and any("inf" in operand for operand in origin.operands):
        return "Zero times infinity is NaN. Mask with a large finite number, such as -1e9, or select with `jnp.where`."
    overflows = origin.value == "inf" and origin.primitive in (*_GROWING, "convert_element_type")
    if overflows and (origin.primitive == "convert_element_type" or origin.dtype == "float16"):
        return _FIXES["convert_element_type"]
    if overflows or _had_blown_up(origin):
        return _DIVERGED
    if origin.primitive == "exp" and "where" not in code:
        return _FIXES["exp"]
    if origin.primitive == "div" and origin.dtype == "float16":
        return "In float16 an epsilon under 6e-8 is zero. Keep the parameters and the optimiser's state in float32."
    if leaks:
        return _GUARD
    if origin.primitive == "div" and not backward and origin.operands == ["0", "0"] and re.search(r"\bmean\(", code):
        return f"The mean of no elements is NaN, so skip it when there are none. Otherwise: {_FIXES['div']}"
    if backward and origin.primitive == "rsqrt" and re.search(r"\ba(rc)?(cos|sin)\(", code):
        return f"Its derivative is infinite at -1 and 1. {_FIXES['acos']}"
    if backward and origin.primitive == "div" and re.search(r"\blog\(", code) and not re.search("sqrt|norm", code):
        return _FIXES["log"]
    if backward and origin.primitive != "exp":
        return (
            "The derivative is infinite or undefined there, as for `sqrt` or a norm at 0. Add an epsilon inside: "
            f"`jnp.sqrt(x + 1e-9)`. {_GUARD}"
        )
    return _FIXES.get(
        origin.primitive,
        "Keep the operands inside the operation's domain. With -inf masks, a row that is masked whole gives NaN.",
    )


def _divergence(report: BadResult) -> str:
    """A sentence, with a space before it, if the results had been growing from call to call."""
    sizes = report.growth
    rises = sum(later > earlier for earlier, later in itertools.pairwise(sizes))
    if len(sizes) < MIN_GROWING_CALLS or rises < 0.75 * (len(sizes) - 1) or sizes[-1] < MIN_GROWTH * sizes[0]:
        return ""
    return (
        f" Its results were already diverging: over the {len(sizes)} calls before, they grew from {sizes[0]:.3g} to "
        f"{sizes[-1]:.3g}."
    )


def _unconstrained_parameter(evidence: Evidence, origin: Origin) -> Frame | None:
    """If NumPyro's own code met a negative number, the one `param` that is named as a scale and has no constraint."""
    if origin.fed_by or not evidence.sources.calls_on(origin.stack[:1], r"\w*svi\w*\.(run|update)|SVI\(.*\.run"):
        return None
    lines = evidence.sources.calls(origin.stack, r"(numpyro\.)?param")
    statements = {line: evidence.sources.whole_statement(line) for line in lines}
    free = [line for line, text in statements.items() if _A_SCALE.search(text) and "constraint" not in text]
    return free[0] if len(free) == 1 and any(value.startswith("-") for value in origin.operands) else None


def _trained_parameter(evidence: Evidence, origin: Origin) -> str | None:
    """The argument that went straight into an operation outside its domain, if earlier steps had been moving it."""
    is_later_step = (origin.number or 0) > 1 and origin.primitive in _NEEDS_A_DOMAIN
    if not (is_later_step and origin.operand_argument):
        return None
    inside = re.sub(r"^\w+", "", origin.operand_argument)
    trained = (movement for one in evidence.learning.differentiations for movement in one.movements)
    is_trained = any(one.has_moved is not False and re.sub(r"^\w+", "", one.path) == inside for one in trained)
    return origin.operand_argument if is_trained and inside else None


def _made_by_op(evidence: Evidence, report: BadResult, origin: Origin) -> Found:
    at, later = top(origin.stack), origin.became_nan
    code = evidence.sources.code(at)
    # Masked on the way forward only. Where only the gradient is wanted, the mask itself may never be evaluated.
    leaks = origin.masked_forward or (origin.via_gradient and "where" in code)
    backward = origin.gradient or leaks or bool(later and later.gradient)
    when = f" in call {origin.number} of `{origin.function}`" if origin.function and origin.number else ""
    if origin.iteration is not None:
        when += f", loop iteration {origin.iteration}"
    subject = f"The gradient of `{code}`" if backward else f"`{code}`"
    operands = f" of {' and '.join(origin.operands)}" if origin.operands else ""
    turn = f"It turns into NaN at {where(top(later.stack))} and" if later else "It"
    diverging = _divergence(report)
    fix = _DIVERGED if diverging else _nan_fix(origin, code, backward=backward, leaks=leaks)
    solves = evidence.sources.calls_on([*origin.stack, *(later.stack if later else ())], _SOLVERS)
    if solves and fix == _DIVERGED and not diverging:
        at = solves[0]
        fix = (
            "The solution blew up. If the true one stays bounded, the steps are too long for this solver: shorten "
            "them, let a `PIDController` choose them, or use an implicit solver if the equation is stiff."
        )
    elif origin.primitive in _NEEDS_A_DOMAIN and (free := _unconstrained_parameter(evidence, origin)):
        at, subject = free, f"Inside NumPyro, `{code}`"
        fix = f"Nothing keeps `{evidence.sources.code(free)}` positive. Give it `constraint=dist.constraints.positive`."
    elif not (backward or diverging) and (parameter := _trained_parameter(evidence, origin)):
        subject = f"Training moved `{parameter}` out of its range, so {subject}"
        fix = (
            f"Nothing constrains `{parameter}`. Train a free value in its place, and pass that through `jnp.exp` or "
            "`jax.nn.softplus` (for a probability, `jax.nn.sigmoid`). Clamping it would stop its gradient."
        )
    elif origin.fed_by and origin.library_function and not (backward or diverging):
        at = origin.fed_by[0]
        subject = f"A value from `{evidence.sources.code(at)}` goes into a library's `{origin.library_function}`, which"
        if origin.primitive in _NEEDS_A_DOMAIN:
            fix = (
                f"Keep that value inside the range that `{origin.library_function}` takes. For a distribution, that "
                "is its support: constrain or transform the value, or draw it from one with the same support."
            )
    return Found(
        _severity(report, origin),
        at,
        f"{subject} makes the first {_SPELLED[origin.value]} (`{origin.primitive}`{operands}, in {origin.dtype})"
        f"{when}. {turn} {_reaches(report)}.{diverging}",
        fix,
        {
            "was_diverging": bool(diverging) if len(report.growth) >= MIN_GROWING_CALLS else None,
            **_details(report, origin),
            "primitive": origin.primitive,
            "backward": backward,
            "iteration": origin.iteration,
            "call_number": origin.number,
        },
        related=[
            *origin.stack[:1],
            top(later.stack) if later else None,
            *origin.stack[1:3],
            top(report.call),
            top(report.at),
        ],
        subject="nan",
    )


# Values that JAX lets go wrong in silence

_EFFECTS = {
    "clamped": "JAX clamps it to the nearest valid index",
    "filled": "JAX gives NaN or an extreme integer for it",
    "dropped": "JAX drops that update",
    "zeros": "`one_hot` gives a row of zeros for it",
}
_REDUCTION = re.compile(r"_?(reduce_)?(mean|sum|norm)")
REDUCED_WITHIN_LINES = 2


def _unfinished(evidence: Evidence) -> Iterator[Unchecked]:
    if not evidence.values.is_finished:
        yield Unchecked("The program was killed before its calls could be looked at.")


@rule("index-out-of-bounds", order=2, reads=["values.indices"], explains=["nan"])
def index_out_of_bounds(evidence: Evidence) -> Verdicts:
    """An index was past the end of an array, and JAX clamped it, filled the result or dropped the update.

    The indices of your own indexing, `take`, `dynamic_slice`, `one_hot` and embedding layers are computed again for up
    to seven calls from each line: the first three, two later ones and the last two. Of a long loop that only counts, 64
    turns are looked at. These are not reported: a statement with `mode=`, a read whose value changes no result, and a
    negative label. These get only a `note`: `segment_sum`, which documents that it drops them, unless they run from 1
    to the number of segments, un-jitted indexing beside a `where` or a mask, and an update whose result is kept or
    not by a test of that index, as in a `cond` under `vmap`.
    """
    yield from _unfinished(evidence)
    reported = set()  # a line that takes one index from several arrays has one fault
    for row in evidence.values.indices:
        text, fault = evidence.sources.whole_statement(row.stack[0]), (row.stack[0], row.value, row.effect, row.matters)
        if row.matters is not False and not re.search(r"\bmode\s*=", text) and fault not in reported:
            reported.add(fault)
            looks_masked = row.effect != "dropped" and re.search(r"where|mask|valid", text)
            is_masked = row.matters is None and (looks_masked or row.is_guarded)
            is_documented = row.function.startswith("segment_") and not row.counts_from_one
            found = _bad_index(evidence, row)
            found.severity = "note" if is_masked or is_documented else "warning"
            yield found


def _bad_index(evidence: Evidence, row: BadIndex) -> Found:
    at, last = row.stack[0], row.size - row.window
    what = f"label {row.value} of {row.size} classes"
    if row.effect != "zeros":
        window = f"a window of {row.window} at " if row.window > 1 else ""
        what = f"{window}index {row.value} on axis {row.axis} of {row.array}"
    count = f" That holds for {row.outside} of its {row.indices} indices." if row.indices > 1 else ""
    fix = (
        "Correct the index where it is made, or give the array the size that the data needs. If this is meant, say so "
        'with `mode=`, as in `x.at[i].get(mode="clip")`.'
    )
    if row.counts_from_one:
        fix = (
            f"The indices run from 1 to {row.size}. If they count from 1, subtract 1 where they are made. If they look "
            "one place ahead, stop one earlier, or wrap around with `%`."
        )
    return Found(
        "warning",
        at,
        f"`{evidence.sources.code(at)}` takes {what}, where the last valid one is {last}. {_EFFECTS[row.effect]}, and "
        f"raises no error.{count}",
        fix,
        {"value": row.value, "limit": last, "axis": row.axis, "effect": row.effect, "call_number": row.function_call},
        related=row.stack[1:],
        subject="nan" if row.effect == "filled" else None,
    )


class _Demanded(NamedTuple):
    problem: str
    fix: str
    waived_by: str = ""  # a pattern for a statement that shows it to be meant


_DEMANDED: dict[Demand, _Demanded] = {
    "distinct": _Demanded(
        "writes to repeated indices, and JAX keeps an arbitrary one of the values",
        "Say how to combine them, with `.at[...].add`, `.max` or `.min`, or make the indices unique first.",
        r"where|mask|valid",
    ),
    "sorted": _Demanded(
        "gives `{function}` a table ({type}) that is not in increasing order",
        "Sort that table, with whatever belongs to it: `order = jnp.argsort(xp)`, then `xp[order]` and `fp[order]`.",
        r"(period|sorter)\s*=",
    ),
    "symmetric": _Demanded(
        "gives `{function}` a matrix ({type}) that is not symmetric, so it solves another problem",
        "If it should be symmetric, correct the line that builds it. Otherwise use `jnp.linalg.eig` or `solve`.",
        r"(symmetrize_input|UPLO)\s*=",
    ),
    "filled": _Demanded(
        "gives `{function}` a matrix ({type}) with only one triangle filled in",
        "Fill in the other triangle, or pass `symmetrize_input=False` to the `jax.numpy.linalg` function.",
    ),
    "scaled": _Demanded(
        "gives `{function}` a matrix ({type}) whose columns differ so much in size that its cut-off drops some",
        "Divide each column by its norm first, and the solution by the same norms. Or enable `jax_enable_x64`.",
    ),
    "regular": _Demanded(
        "gives `{function}` a matrix ({type}) that is singular or nearly so",
        "Remove redundant rows or features, or add a ridge to its diagonal. For least squares, use `jnp.linalg.lstsq` "
        "on the data itself. If the problem is only badly conditioned, enable `jax_enable_x64`.",
    ),
    "logits": _Demanded(
        "gives `categorical` something other than logits, so the draws follow another distribution",
        "Pass `jnp.log(p)`, or the values from before the `softmax`.",
    ),
    "probabilities": _Demanded(
        "gives `bernoulli` something other than probabilities ({type})",
        "For logits, pass `jax.nn.sigmoid(logits)`.",
    ),
    "nonzero": _Demanded(
        "divides integers by zero, for which JAX gives an arbitrary number",
        "Divide by `jnp.where(d == 0, 1, d)`, and choose the result for those elements with another `where`.",
        r"where|mask|valid",
    ),
    "in-range": _Demanded(
        "casts floats ({type}) to integers, and JAX gives the nearest limit where NumPy would wrap around",
        "Say what is meant before the cast: `jnp.clip` to stop at the limits, `%` to wrap, or a wider dtype.",
    ),
}


@rule("unchecked-input", order=2, reads=["values.inputs"])
def unchecked_input(evidence: Evidence) -> Verdicts:
    """A function of JAX was given values that it is not made for. It does not test them, and returns a wrong result.

    | `evidence.cause` | What was seen |
    |---|---|
    | `distinct` | `.at[i].set` writes different floats to one place. One at either end is taken for padding |
    | `sorted` | The table of `interp` or `searchsorted` is not in increasing order |
    | `symmetric` | The matrix of `eigh` or `cholesky` differs from its transpose by over 5% |
    | `filled` | It has only one triangle, and JAX averages it with its transpose, which NumPy does not |
    | `scaled` | `lstsq` or `pinv`, with no `rcond`, drops directions that it would keep if the columns had one size |
    | `regular` | The matrix of `solve` or `inv`, of up to 500 rows, is too badly conditioned for its dtype |
    | `logits` | `categorical` is given probabilities, or log-odds |
    | `probabilities` | `bernoulli` is given a negative value |
    | `nonzero` | `//` or `%` divides integers by zero |
    | `in-range` | Over 1% of the floats that are cast to integers do not fit |

    Only your own calls are checked, in the first and the last call from each line, and in a loop's first three turns.
    It is a `note` when the statement masks its indices, or has an option that allows such input.
    """
    yield from _unfinished(evidence)
    for at, row in {row.stack[0]: row for row in evidence.values.unmet[::-1]}.items():
        problem, fix, waived_by = _DEMANDED[row.demand]
        is_waived = waived_by and re.search(waived_by, evidence.sources.whole_statement(at))
        yield Found(
            "note" if is_waived else "warning",
            at,
            f"`{evidence.sources.code(at)}` {problem.format(function=row.function, type=row.type)}: {row.seen}.",
            fix,
            {"cause": row.demand, "function": row.function, "type": row.type},
            related=row.stack[1:],
        )


@rule("silent-broadcast", order=2, reads=["values.broadcasts"], explains=["flat-loss"])
def silent_broadcast(evidence: Evidence) -> Verdicts:
    """A column such as `[n,1]` meets a vector `[n]`, which makes an `[n,n]` square, and all of that is then reduced.

    So every prediction is held against every target. These are not reported: both sides were given their axes
    explicitly, both come from one array, the square is reduced along one axis only, or it meets another square. It is a
    `note` when your code gave the column its axis just before, as in `x[:, None] - y`. If a library broadcasts what a
    function of yours gave it, as NumPyro does with a distribution and its `obs=`, the location is in that function.
    """
    yield from _unfinished(evidence)
    for row in evidence.values.squares:
        at, code = row.stack[0], evidence.sources.code(row.stack[0])
        if row.is_reduced is None and not _is_reduced_nearby(evidence, at):
            continue
        subject = f"`{code}`"
        if row.is_in_library:
            at = _observing_line(evidence, row.stack) or at
            subject = f"With the values from `{evidence.sources.code(at)}`, a library"
        yield Found(
            "note" if _may_be_meant(row, code) else "warning",
            at,
            f"{subject} broadcasts {row.column} against {row.row}, which gives {row.result}, and that is reduced as a "
            "whole. So each element of one is paired with every element of the other.",
            "Give both the same shape first: drop the column's last axis with `[..., 0]`, or add one to the vector. If "
            "all pairs are meant, write `a[:, None]` and `b[None, :]`.",
            {"shapes": [row.column, row.row], "result": row.result, "operation": row.operation},
            related=[top(row.column_made), *row.stack],
            subject="broadcast",
            also_about=[("training", *one.stack) for one in evidence.learning.differentiations],
        )


def _observing_line(evidence: Evidence, stack: Stack) -> Frame | None:
    """In a probabilistic model, the one call from a line of this stack onwards that is given observations."""
    for frame in stack:
        calls = (node for holder in evidence.sources.around(frame)[:1] for node in ast.walk(holder))
        observing = [node for node in calls if isinstance(node, ast.keyword) and node.arg == "obs"]
        if len(later := [node for node in observing if node.lineno >= frame.line]) == 1:
            return frame._replace(line=later[0].lineno)
    return None


def _may_be_meant(row: Square, code: str) -> bool:
    if row.is_reduced is None:
        return re.search(r"None|newaxis|reshape|expand_dims|axis|\.T\b", code) is not None
    return row.explicit == "same-line" or (row.explicit == "earlier" and not row.is_plain_error)


def _is_reduced_nearby(evidence: Evidence, at: Frame) -> bool:
    """For un-jitted code: a reduction that names no axis, on the same line or just below."""
    sites = (site for site in evidence.sites if _REDUCTION.fullmatch(site.name))
    lines = (site.stack[0] for site in sites if site.stack and site.stack[0].file == at.file)
    near = (line for line in lines if 0 <= line.line - at.line <= REDUCED_WITHIN_LINES)
    return any(not re.search(r"axis|(mean|sum)\(-?\d", evidence.sources.code(line)) for line in near)


@rule("integer-overflow", order=2, reads=["values.integers"])
def integer_overflow(evidence: Evidence) -> Verdicts:
    """A sum, difference, product or power of integers did not fit its dtype, and wrapped around.

    Your own arithmetic on `int32` and narrower types is computed again for the first and the last call from each line.
    These are not reported: `uint32`, in which hashes wrap on purpose, and a statement with `%`, `&`, `^` or a shift.
    """
    for at, row in {top(row.stack): row for row in evidence.values.wrapped[::-1]}.items():
        if at and not re.search(r"[%&^]|<<|>>", evidence.sources.whole_statement(at)):
            is_power = row.operation == "mul" and re.search(r"\*\*|power", evidence.sources.whole_statement(at))
            yield Found(
                "warning",
                at,
                f"`{evidence.sources.code(at)}` overflows {row.dtype}: its `{row.operation}` should give "
                f"{row.exact:.10g}, and gives {row.got}."
                + (" An integer to a negative power does that too." if is_power else ""),
                "Cast to a float, or to a wider signed integer, before that operation. For int64, "
                f"{_X64.removeprefix('or ')}",
                {"dtype": row.dtype, "exact": row.exact, "got": row.got},
                related=row.stack[1:],
            )


@rule("lossy-cast", order=2, reads=["values"])
def lossy_cast(evidence: Evidence) -> Verdicts:
    """A float was written into an array of integers, or a complex number into a real one, and part of it was lost.

    JAX warns of both on stderr, with no line of yours. These are not reported: a program that filters that warning out,
    and a float that is only made narrower.
    """
    for at, row in {top(row.stack): row for row in evidence.values.warnings}.items():
        types = re.findall(r"dtype=(\w+)", row.text)[:2]
        if len(types) == 2 and re.match(r"b?float|complex", types[0]) and not re.match(r"b?float|complex", types[1]):
            lost, wanted = f"writes {types[0]} into an array of {types[1]}, which keeps no fraction or NaN", "a float"
        elif "discards the imaginary part" in row.text:
            lost, wanted = "casts a complex value to a real one, which drops the imaginary part", "a complex"
        else:
            continue
        yield Found(
            "warning",
            at,
            f"`{evidence.sources.code(at)}` {lost}.",
            f"Give that array {wanted} dtype where it is made: `zeros_like` and `jnp.array` take the dtype of what "
            "they are given. If the loss is meant, round or take `.real` yourself.",
            {"warning": row.text},
            related=row.stack[1:],
        )
