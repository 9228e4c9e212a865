"""Match the values that two scripts computed by role, and not by name or count.

A value has a counterpart when the other script made an equal one, in any function and under any name. It may be the
last row of a stacked array there, as after a loop became a `scan` or a `vmap`, or the start of a padded one.

A result is a value that was carried from step to step, read by the host, or not used again. The others are
intermediates, which a correct edit may stop making. NumPy must be importable before this module is.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxskill.compare import numerics
from jaxskill.compare.answers import Leaf, Tolerance
from jaxskill.compare.numerics import is_float
from jaxskill.probe.stored import Entry, Result, ScriptResults, load

SLACK = 10  # a whole program compounds its rounding errors
_SCREENED = 8  # elements of an array that are looked at before all of it is
_SCREEN_ERROR = 0.05  # relative to their size
_SCREEN_ROUNDING = 1e-5  # arrays that are nearer than this count as equally near
_NEAREST = 4  # an array that is over twice as far as this many others is no counterpart
_ROUND_DIGITS = 4  # a number with no more, such as an accuracy, hides most differences in what it was computed from
_UNRELATED_ERROR = 0.5  # relative to their size
_REPEAT_ERROR = 1e-6  # up to which two runs computed the same, on a device whose sums have no fixed order
_SLIGHT_WORK = 1e-5  # of all that a script does, as in the mean of a few timings
_FIRST_STEP_ERROR = 1e-3  # that rounding can make in one step
_MAX_MAGNIFICATION = 1000  # of a rounding error, by the sums and norms that are taken of it
_MAX_SUBSEQUENCE = 100_000
_MAX_DECIMALS = 8
_LAST_DIGIT_SHARE = 1e-3  # of the largest value, up to which a written number may differ by one in its last digit
_AN_ITEM = re.compile(r"(?P<list>.+)\[(?P<index>\d+)\]")
AN_EFFORT = re.compile(r"(?<![a-z])(n_?)?(iter(ation)?s?|it|[fj]evs?|evals?|steps?|count|[ijkn])(?![a-z])", re.I)


def entry_of(name: str, array: Any) -> Entry:
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), "array": array}


def is_all_non_finite(array: Any) -> bool:
    return is_float(array) and not np.isfinite(array).any()


def is_informative(array: Any) -> bool:
    """Whether agreement on this array shows anything. That on NaNs, zeros, a count or no element at all does not."""
    flat = array.reshape(-1)
    if not is_float(array):
        return flat.size > 1 and bool((flat != flat[0]).any())
    return bool((np.isfinite(flat) & (flat != 0)).any())


@dataclass(eq=False)
class Value:
    record: Result
    array: Any
    counterpart: Value | None = None
    leaf: Leaf | None = None  # how it compares with its counterpart
    is_whole: bool = True  # all of it was compared, and not just a row or its start

    @property
    def name(self) -> str:
        return self.record.entry["name"]

    @property
    def is_result(self) -> bool:
        record = self.record
        return not record.leftover and (record.carried or record.read or not record.consumed)

    @property
    def is_recurrent(self) -> bool:
        return bool(self.record.bit & self.record.ancestors)

    @functools.cached_property
    def screen(self) -> Any:
        return _screen(self.array)

    @functools.cached_property
    def is_informative(self) -> bool:
        is_computed_count = (
            self.record.bit and self.record.read and self.array.size == 1 and self.array.dtype.kind in "iu"
        )
        return not self.record.leftover and (is_informative(self.array) or bool(is_computed_count and self.array.any()))

    @functools.cached_property
    def is_telling(self) -> bool:
        """Whether it has so many digits that it would show a change in what it was computed from."""
        if not (self.is_informative and is_float(self.array)):
            return False
        sample = np.abs(self.array.reshape(-1)[:: self.array.size // 64 + 1]).astype(np.float64)
        return any(abs(float(f"{x:.{_ROUND_DIGITS}g}") - x) > 1e-6 * x for x in sample[np.isfinite(sample)])


def _screen(array: Any) -> Any:
    picked = array.flat[np.arange(_SCREENED) * (array.size - 1) // (_SCREENED - 1)]
    return np.nan_to_num(np.abs(picked) if array.dtype.kind == "c" else picked.astype(np.float64), posinf=0, neginf=0)


class _Parts:
    """Arrays of one size, each with the value that it is a part of."""

    def __init__(self, parts: list[tuple[Value, Any]]) -> None:
        self._parts = parts
        self._screens = np.array([_screen(part) for _, part in parts]).reshape(-1, _SCREENED)

    def near(self, screen: Any) -> Iterator[tuple[Value, Any]]:
        """A history holds thousands of nearly equal arrays, so only the nearest of those are given."""
        size = np.abs(screen).max()
        distances = np.maximum(np.abs(self._screens - screen).max(axis=1), _SCREEN_ROUNDING * size)
        allowed = _SCREEN_ERROR * size
        if len(distances) > _NEAREST:
            allowed = min(allowed, 2 * np.partition(distances, _NEAREST)[_NEAREST])
        return (self._parts[index] for index in np.flatnonzero(distances <= allowed))


class _Pool:
    """One side's values, and the parts of them that a value of the other side may equal."""

    def __init__(self, values: list[Value]) -> None:
        self._values = [value for value in values if value.array.size]
        self._by_size: dict[int, list[tuple[Value, Any]]] = defaultdict(list)
        self._by_shape: dict[tuple[int, ...], tuple[_Parts, _Parts]] = {}
        for value in sorted(self._values, key=lambda value: not value.is_result):
            self._by_size[value.array.size].append((value, value.array))
        for value in self._values:
            row = value.array
            while row.ndim and not value.record.leftover:
                row = row[-1, ...]
                if row.size < value.array.size:
                    self._by_size[row.size].append((value, row))

    def candidates(self, value: Value) -> Iterator[tuple[Value, Any]]:
        """The likeliest first: those of the same size, and then the starts of larger ones."""
        array = value.array
        if array.shape not in self._by_shape:
            self._by_shape[array.shape] = _Parts(list(self._alike(array))), _Parts(list(self._starts(array)))
        for parts in self._by_shape[array.shape]:
            for other, part in parts.near(value.screen):
                yield other, np.ascontiguousarray(part).reshape(array.shape)

    def _alike(self, array: Any) -> Iterator[tuple[Value, Any]]:
        for value, row in self._by_size[array.size]:
            if np.squeeze(row).shape == np.squeeze(array).shape or 1 in (row.ndim, array.ndim):
                yield value, row

    def _starts(self, array: Any) -> Iterator[tuple[Value, Any]]:
        for value in self._values if array.size > 1 else ():
            for larger in (value.array, value.array[-1, ...]) if value.array.ndim > 1 else (value.array,):
                is_larger = larger.ndim == array.ndim and larger.size > array.size
                if is_larger and all(map(operator.ge, larger.shape, array.shape)):
                    yield value, larger[tuple(map(slice, array.shape))]


def compare_arrays(name: str, before: Any, after: Any, tolerance: Tolerance) -> Leaf:
    """As `numerics.compare_leaf`, but a Python float is as good as the float32 that it was read from."""
    if before.dtype != after.dtype and before.shape == after.shape and not tolerance.exact:
        if {before.dtype.name, after.dtype.name} == {"float32", "float64"}:
            before, after = before.astype(np.float32), after.astype(np.float32)
        elif not (is_float(before) or is_float(after)):
            before, after = before.astype(np.int64), after.astype(np.int64)
    return numerics.compare_leaf(name, entry_of(name, before), entry_of(name, after), tolerance, SLACK)


def _find_counterparts(values: list[Value], others: _Pool, tolerance: Tolerance, *, is_before: bool) -> None:
    for value in values:
        for other, part in others.candidates(value) if value.array.size else ():
            leaf = compare_values(value, value.array, other, part, tolerance, is_before=is_before)
            if leaf["verdict"] != "different":
                value.counterpart, value.leaf = other, leaf
                if part.size < other.array.size and other.counterpart is None and value.is_informative:
                    other.counterpart, other.is_whole = value, False
                break


def compare_values(
    value: Value, array: Any, other: Value, part: Any, tolerance: Tolerance, *, is_before: bool = True
) -> Leaf:
    """float64 on the host is held only to the precision of float32, from which it was most likely computed."""
    with np.errstate(over="ignore"):
        if array.dtype == part.dtype == np.float64 and not (
            (value.record.bit and other.record.bit) or tolerance.is_set
        ):
            return compare_host_arrays(value.name, *((array, part) if is_before else (part, array)), tolerance)
        return compare_arrays(value.name, *((array, part) if is_before else (part, array)), tolerance)


def compare_host_arrays(name: str, before: Any, after: Any, tolerance: Tolerance) -> Leaf:
    """For numbers whose precision is unknown, as those in a text file. They may stem from float32, or be rounded."""
    leaf = compare_arrays(name, before, after, tolerance)
    if leaf["verdict"] == "different" and "change" not in leaf and before.dtype == np.float64 and not tolerance.is_set:
        with np.errstate(all="ignore"):
            if _agree_as_float32(before, after) or _differ_in_the_last_digit(before, after):
                leaf["verdict"], leaf["outside_tolerance"] = "close", 0
    return leaf


def _agree_as_float32(before: Any, after: Any) -> bool:
    old, new = before.astype(np.float32), after.astype(np.float32)
    is_in_range = all(np.allclose(*pair, rtol=1e-6, atol=0, equal_nan=True) for pair in ((before, old), (after, new)))
    return is_in_range and compare_arrays("", old, new, Tolerance())["verdict"] != "different"


def _differ_in_the_last_digit(before: Any, after: Any) -> bool:
    for decimals in range(1, _MAX_DECIMALS + 1):
        if all((np.round(array, decimals) == array).all() for array in (before, after)):
            digit = 10.0**-decimals
            return digit <= _LAST_DIGIT_SHARE * np.abs(before).max() and np.abs(before - after).max() <= 1.001 * digit
    return False


def is_thinned(one: Any, other: Any) -> bool:
    """Whether the shorter of two histories holds some of the longer's values in order, as when a script logs less."""
    if (
        one.ndim != 1
        or other.ndim != 1
        or not 0 < min(one.size, other.size) < max(one.size, other.size) <= _MAX_SUBSEQUENCE
    ):
        return False
    shorter, longer = sorted((one, other), key=len)
    remaining = iter(longer.tolist())
    in_order = all(any(math.isclose(abs(x), abs(y), rel_tol=1e-4) for y in remaining) for x in shorter.tolist())
    return in_order and not (len(shorter) > 1 and np.allclose(shorter, longer[: len(shorter)], rtol=1e-4))


class Conflict(NamedTuple):
    """Two values that have the same role, and differ."""

    before: Value
    after: Value
    leaf: Leaf


@dataclass
class Matching:
    before: list[Value]
    after: list[Value]
    conflicts: list[Conflict] = field(default_factory=list)
    excused: list[tuple[str, str]] = field(default_factory=list)  # values that differ, and why that is no fault


def values_of(results: ScriptResults, *, first_calls: bool = False) -> list[Value]:
    records = (record for record in results.values if "shape" in record.entry and record.kind != "figure")
    return [Value(record, load(record.entry)) for record in records if (record.number is not None) == first_calls]


def match(before: ScriptResults, after: ScriptResults, tolerance: Tolerance) -> Matching:
    old, new = values_of(before), values_of(after)
    _find_counterparts(old, _Pool(new), tolerance, is_before=True)
    _find_counterparts(new, _Pool(old), tolerance, is_before=False)
    _report_items_against_their_rows(old, new, tolerance, is_before=True)
    _report_items_against_their_rows(new, old, tolerance, is_before=False)
    matching = Matching(old, new)
    vouched = [_vouched_for(values) for values in (old, new)]
    for first, second in _same_roles(old, new):
        leaf = compare_values(first, first.array, second, second.array, tolerance)
        if leaf["verdict"] != "different":
            first.counterpart, first.leaf, second.counterpart = second, leaf, first
        elif reason := _excuse(first, second, vouched):
            if first.record.kind == "variable" and reason is not _ELSEWHERE:
                matching.excused.append((first.name, reason))
        else:
            matching.conflicts.append(Conflict(first, second, leaf))
    matching.conflicts.sort(
        key=lambda conflict: (conflict.before.record.kind == "variable", numerics.severity(conflict.leaf)), reverse=True
    )
    return matching


def _report_items_against_their_rows(
    values: list[Value], others: list[Value], tolerance: Tolerance, *, is_before: bool
) -> None:
    """Where a list became an array, the error of `name[i]` is that against row i, and not against any near value."""
    arrays = {other.name: other for other in others if other.record.kind == "variable" and other.array.ndim}
    for value in values:
        item = _AN_ITEM.fullmatch(value.name)
        other = arrays.get(item["list"]) if item and value.leaf else None
        if item and other and int(item["index"]) < len(other.array):
            row = other.array[int(item["index"]), ...]
            leaf = compare_values(value, value.array, other, row, tolerance, is_before=is_before)
            if leaf["verdict"] != "different":
                value.leaf = leaf


def _vouched_for(values: list[Value]) -> int:
    """The bits of all that went into a value which agrees, and which would have shown a change."""
    return functools.reduce(
        int.__or__, (one.record.ancestors for one in values if one.counterpart and one.is_result and one.is_telling), 0
    )


def _same_roles(old: list[Value], new: list[Value]) -> Iterator[tuple[Value, Value]]:
    """Pairs by name, function or line. Then each result that is still alone, with the nearest of its shape."""
    by_role: dict[object, list[Value]] = defaultdict(list)
    for value in new:
        by_role[value.record.kind, value.record.role].append(value)
    paired: set[Value] = set()
    for value in old:
        others = by_role[value.record.kind, value.record.role]
        if (
            value.record.kind != "variable"
        ):  # one function may be called from several lines, and one line make several shapes
            others = [other for other in others if _is_alone(other) and _is_alone(value) and other not in paired]
            others.sort(key=lambda other: other.array.shape != value.array.shape)
        if others:
            paired.update((value, others[0]))
            yield value, others[0]
    waiting: dict[object, list[Value]] = defaultdict(list)
    for value in new:
        if value not in paired and value.is_result and _is_alone(value) and value.record.bit:
            waiting[_kind_of_result(value)].append(value)
    for value in old:
        if value not in paired and value.is_result and _is_alone(value) and value.record.bit:
            needs_a_free_one = value.counterpart or _is_unused(value)
            others = [one for one in waiting[_kind_of_result(value)] if not (needs_a_free_one and one.counterpart)]
            if others and (value.array.size > 1 or (value.array.size and value.record.carried)):
                distances = np.abs(np.array([other.screen for other in others]) - value.screen).max(axis=1)
                is_unrelated = distances.min() > _UNRELATED_ERROR * np.abs(value.screen).max()
                if not (is_unrelated and _is_unused(value)):
                    yield value, others[distances.argmin()]


def _is_alone(value: Value) -> bool:
    """It has no counterpart, or it is a result and has only an intermediate for one."""
    return value.counterpart is None or (value.is_result and not value.counterpart.is_result)


def _is_unused(value: Value) -> bool:
    """An operation's result that nothing reads, and that is no state of a loop. `jit` would drop it."""
    return value.record.kind == "operation" and not (value.record.read or value.is_recurrent)


def _kind_of_result(value: Value) -> object:
    return value.array.shape, is_float(value.array)


_ELSEWHERE = "its value is elsewhere"


def _excuse(first: Value, second: Value, vouched: list[int]) -> str | None:
    """Why two values of one role may differ after a correct edit."""
    old, new, pair = first.record, second.record, (first, second)
    if leftover := old.leftover or new.leftover:
        return f"It is {leftover}."
    is_named_result = old.kind == "variable" and old.bit and not AN_EFFORT.search(first.name)
    if all(value.array.size == 1 and not is_float(value.array) for value in pair) and not is_named_result:
        return "It is a count, such as that of a solver's iterations."
    # One name may stand for two things, as when it holds the last batch on one side, and all data on the other.
    if all(value.counterpart or not (value.is_result or _is_computed(value)) for value in pair) and any(
        value.counterpart for value in pair
    ):
        return _ELSEWHERE
    if first.array.shape != second.array.shape:
        if is_thinned(first.array, second.array):
            return "One side has only some of its values, as when it logs less often."
        if not all(value.is_result and value.counterpart is None for value in pair):
            return _ELSEWHERE
    elif any(
        value.counterpart and not _is_computed(other) and not other.is_result for value, other in (pair, pair[::-1])
    ):
        return _ELSEWHERE
    if _is_rebound_in_a_loop(first, second, vouched[0]) or _is_rebound_in_a_loop(second, first, vouched[1]):
        return _ELSEWHERE
    if _is_continued_elsewhere(first, second, vouched[0]) or _is_continued_elsewhere(second, first, vouched[1]):
        return _ELSEWHERE
    is_occasional = all(map(_is_only_looked_at, pair))
    if is_occasional and old.calls != new.calls and min(old.calls, new.calls) > 1:
        return "It was last computed at another step on each side."
    if old.kind == "operation" and not (first.is_result and second.is_result):
        return _ELSEWHERE
    is_vouched_for = all(value.record.bit & bits for value, bits in zip(pair, vouched, strict=True))
    if old.kind != "variable" and is_vouched_for and not (first.is_result or second.is_result):
        return _ELSEWHERE
    return None


def _is_rebound_in_a_loop(value: Value, other: Value, vouched: int) -> bool:
    """One side's loop leaves an intermediate under a name, where the other still has what both made before the loop."""
    is_harmless = not value.is_result and bool(value.record.bit & vouched)
    return is_harmless and value.record.calls > 1 and other.record.calls == 1 and other.counterpart is not None


def _is_continued_elsewhere(value: Value, other: Value, vouched: int) -> bool:
    """One side calls its step less often, and a `scan` takes each result on to the final state, which agrees."""
    record = value.record
    leads_to_agreement = record.consumed and bool(record.bit & vouched)
    return (
        record.kind == "call" and leads_to_agreement and record.calls < other.record.calls and bool(other.counterpart)
    )


def _is_only_looked_at(value: Value) -> bool:
    """A logged number seems recurrent when batches come from the host, since those may depend on all that it read.

    The line that computes a logged loss may last have run under `grad`, which drops that number unread.
    """
    record = value.record
    is_logged = (record.read or record.kind == "operation") and value.array.size == 1 and not record.carried
    return not record.consumed and (is_logged or not value.is_recurrent)


def _is_computed(value: Value) -> bool:
    """Whether it comes out of a loop or a jitted function, and so is more than an input."""
    return value.is_recurrent or value.record.carried or value.record.kind == "call"


def identity(value: Value) -> object:
    """What a value has in common with itself in another run of the same script."""
    return value.record.kind, value.record.role, value.record.bit, value.array.shape


def slight_bits(results: ScriptResults) -> int:
    """The bits of un-jitted operations that are next to none of the work, and are not the state of a loop."""
    sites = (site for site in results.work if site.elements < _SLIGHT_WORK * results.total_work)
    bits = functools.reduce(int.__or__, (site.bits for site in sites), 0)
    others = (one for one in results.values if one.kind == "call" or one.bit & one.ancestors)
    return bits & ~functools.reduce(int.__or__, (one.bit for one in others), 0)


def computes_the_same(first: ScriptResults, second: ScriptResults) -> bool:
    """Whether JAX gave the same results in two runs of one script, but for statistics that may be those of times."""
    slight = slight_bits(first)
    old, new = (
        {identity(one): one.record.entry for one in values_of(run) if one.record.bit & ~slight}
        for run in (first, second)
    )
    errors = (numerics.relative_error(entry, new.get(key)) for key, entry in old.items())
    return all(error is not None and error <= _REPEAT_ERROR for error in errors)


def start_alike(first: ScriptResults, second: ScriptResults) -> bool:
    """Whether two runs of one script differ by little in each line's first results, unless a loop led up to those."""
    in_loops = functools.reduce(int.__or__, (one.bit for one in first.values if one.bit & one.ancestors), 0)
    old, new = (
        {identity(one): one.record for one in values_of(run, first_calls=True) if one.record.number == 1}
        for run in (first, second)
    )
    at_start = (key for key in old.keys() & new.keys() if not old[key].ancestors & in_loops)
    errors = (numerics.relative_error(old[key].entry, new[key].entry) for key in at_start)
    return all(error is not None and error <= _FIRST_STEP_ERROR for error in errors)


def negligible_size(found: Matching) -> float:
    """Below this, a number is zero to within the rounding errors that the edit is seen to have changed."""
    sizes = (
        min(numerics.default_rtol(value.array, 1), _MAX_MAGNIFICATION * (value.leaf.get("max_abs_error") or 0))
        for value in found.before
        if value.leaf
        and value.record.bit
        and value.array.dtype.name in ("float32", "float64", "complex64", "complex128")
    )
    return max(sizes, default=0.0)


def bits_of(values: Iterable[Value]) -> int:
    return functools.reduce(int.__or__, (value.record.bit | value.record.ancestors for value in values), 0)


def covered_bits(values: list[Value]) -> int:
    """The bits of the values that agree and show something, with those of all that went into them."""
    return bits_of(value for value in values if value.counterpart and value.is_informative)


def first_unmatched(before: ScriptResults, after: ScriptResults) -> tuple[Result | None, Result | None]:
    """On each side, the earliest result of a first call that has no counterpart, and leads to none that has."""
    early = [values_of(results, first_calls=True) for results in (before, after)]
    found = []
    for own, others, results in ((early[0], early[1], after), (early[1], early[0], before)):
        _find_counterparts(own, _Pool([*others, *values_of(results)]), Tolerance(), is_before=True)
        alone = [value for value in own if value.counterpart is None]
        harmless = {
            number: bits_of(v for v in own if v.counterpart and v.is_telling and v.record.number == number)
            for number in {v.record.number for v in alone}
        }
        culprits = [
            value.record
            for value in alone
            if not value.record.bit & harmless[value.record.number] or value.record.kind == "call"
        ]
        found.append(min(culprits, key=lambda record: record.order, default=None))
    return found[0], found[1]


def finite_reads(values: list[Value], read_by_host: int) -> int:
    """The bits of what the host read, and so may have printed or saved, short of what led only to NaNs."""
    spoilt = (value for value in values if value.record.read and is_all_non_finite(value.array))
    return read_by_host & ~bits_of(spoilt)
