"""Whether two sides hold the same numbers. NumPy must be importable before this module is.

Stored arrays are compared leaf by leaf. An element is close when its error is within rounding of the larger of its
own size and the leaf's typical size, or within what the reference itself moves when its inputs are nudged by a few
roundings. The second test is what tells a reassociated sum that cancels from a wrong one. A caller that can measure how
far rounding moves each element may also hold each to its own scale, so that a large neighbour excuses nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from jaxskill.answer import significant
from jaxskill.compare.answers import FirstDifference, Leaf, NonFinite, Tolerance
from jaxskill.launch.running import frame_location
from jaxskill.probe.stored import Entry, load
from jaxskill.probe.target import short_dtype

_CHUNK = 1 << 20
_RTOL = {"float64": 1e-12, "float32": 1e-5, "float16": 4e-3, "bfloat16": 1.6e-2}  # narrower types get one step
_TAIL_ROOM = 4
RANK = {"identical": 0, "close": 1, "not-compared": 2, "different": 3}


def is_float(array: Any) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def _wide(array: Any) -> Any:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _chunks(*arrays: Any) -> Iterator[tuple[int, list[Any]]]:
    for start in range(0, arrays[0].size, _CHUNK):
        yield start, [array.reshape(-1)[start : start + _CHUNK] for array in arrays]


def _sample(array: Any) -> Any:
    return _wide(array.reshape(-1)[:: array.size // 65536 | 1])


def _rms(values: Any) -> float:
    finite = values[np.isfinite(values)]
    return _norm(finite) / math.sqrt(finite.size) if finite.size else 0.0


def _same_bits(a: Any, b: Any) -> Any:
    width = min(a.itemsize, 8)
    return (a.view(f"u{width}") == b.view(f"u{width}")).reshape(a.size, -1).all(axis=1)


def _ordered(array: Any) -> Any:
    """Unsigned integers in the order of the values, one apart for neighbours. Both zeros get the same one."""
    middle = np.uint64(1 << 63)
    if not is_float(array):
        return array.astype(np.uint64) if array.dtype.kind == "u" else array.astype(np.int64).view(np.uint64) ^ middle
    bits, info = array.view(f"u{array.itemsize}").astype(np.uint64), ml_dtypes.finfo(array.dtype)
    if float(info.min) > 0:  # a type with no sign bit
        return bits
    sign = np.uint64(1 << (info.bits - 1))
    magnitude = bits & (sign - np.uint64(1))
    return np.where(bits & sign, middle - magnitude, middle + magnitude)


def ulp_distance(a: Any, b: Any) -> Any:
    """How many representable values apart the elements are; for complex ones, the larger of both parts."""
    if a.dtype.kind == "c":
        return np.maximum(ulp_distance(a.real, b.real), ulp_distance(a.imag, b.imag))
    first, second = _ordered(a), _ordered(b)
    return np.maximum(first, second) - np.minimum(first, second)


def default_rtol(array: Any, slack: float) -> float:
    """`slack` allows for long sums, in types wide enough to have digits to spare."""
    if not is_float(array):
        return 0.0
    info = ml_dtypes.finfo(array.dtype)
    return _RTOL.get(info.dtype.name, float(info.eps)) * (slack if info.bits >= 32 else 1)


def _type(entry: Entry | None) -> str | None:
    if entry is None:
        return None
    return entry["text"][:80] if "text" in entry else f"{short_dtype(entry['dtype'])}{entry['shape']}".replace(" ", "")


def _shown(value: Any) -> float | str:
    if value.dtype.kind == "c":
        return f"{complex(value):.9g}"
    if not is_float(value):
        return int(value)
    number = float(value)
    return significant(number, 17 if value.itemsize == 8 else 9) if math.isfinite(number) else str(number)


def compare_leaf(
    name: str,
    before: Entry | None,
    after: Entry | None,
    tolerance: Tolerance,
    slack: float = 1,
    nudged: Sequence[Entry] = (),
    ordinary: Entry | None = None,
    own_scale: Sequence[tuple[Entry, Entry]] | None = None,
) -> Leaf:
    """`nudged` are the reference's results on slightly moved inputs.

    For inputs so large that results saturate, `ordinary` is the result on ordinary ones, which sets the scale.
    With `own_scale`, each element must also be within rounding of its own size, or within a few times the distance
    between its values in one of these pairs: a result of either side, and the same result rounded differently.
    """
    leaf = Leaf(name=name, verdict="different", type=_type(before) or _type(after) or "", bitwise_equal=False)
    if before is None or after is None:
        return {**leaf, "change": "added" if before is None else "removed"}
    if "text" in before or "text" in after:
        if before.get("text") == after.get("text"):
            return {**leaf, "verdict": "identical", "bitwise_equal": True}
        return {**leaf, "change": "value", "type_after": _type(after) or ""}
    if _type(before) != _type(after):
        leaf["change"] = "shape" if before["shape"] != after["shape"] else "dtype"
        leaf["type_after"] = _type(after) or ""
        if leaf["change"] == "shape":
            return leaf
    a, b = load(before), load(after)
    with np.errstate(all="ignore"):
        if a.dtype == b.dtype and all(_same_bits(*pair).all() for _, pair in _chunks(a, b)):
            leaf.update({"verdict": "identical", "bitwise_equal": True, "max_ulp": 0})
        else:
            others = [load(entry) for entry in nudged if _type(entry) == _type(before)]
            allowance = _Allowance(a, b, others, tolerance, slack, ordinary)
            if own_scale is not None:
                alike = [pair for pair in own_scale if _type(pair[0]) == _type(pair[1]) == _type(before)]
                allowance.own_scale = [(load(first), load(second)) for first, second in alike]
            _measure(leaf, a, b, allowance)
        if is_float(a) or is_float(b):
            _place_non_finite(leaf, a, b)
    if "change" in leaf or (tolerance.exact and not leaf["bitwise_equal"]):
        leaf["verdict"] = "different"
    return leaf


class _Allowance:
    """The error that each element of one leaf may have."""

    def __init__(
        self, reference: Any, other: Any, nudged: list[Any], tolerance: Tolerance, slack: float, ordinary: Entry | None
    ) -> None:
        self.tolerance, self.nudged = tolerance, nudged
        self.own_scale: list[tuple[Any, Any]] | None = None
        self.rtol = (tolerance.rtol or 0.0) if tolerance.is_set else default_rtol(reference, slack)
        info = ml_dtypes.finfo(reference.dtype) if is_float(reference) else None
        wide = info is not None and info.bits >= 32
        self.gain = 8 * slack if wide else 4
        self.flushed = float(info.tiny) if info is not None and info.nexp >= 8 else 0.0  # XLA flushes subnormals
        sample = _sample(reference)
        errors = np.abs(_sample(other) - sample)
        differing = errors > 0  # a mask of -1e30, equal on both sides, sets no scale
        self.typical = _rms(sample[differing])
        if ordinary and ordinary.get("shape") == list(reference.shape):
            self.typical = max(self.typical, _rms(_sample(load(ordinary))[differing]))
        moves = np.zeros(1)
        if nudged and info is not None:
            moves = np.max([np.nan_to_num(np.abs(_sample(one) - sample), posinf=0) for one in nudged], axis=0)
        self.typical_move = _rms(moves) if ordinary else float(np.median(moves))
        # Rounding errors have tails, so single elements get more room when the leaf as a whole is within rounding.
        self.room = _TAIL_ROOM if _rms(errors[differing]) <= max(self.rtol * self.typical, self.typical_move) else 1

    def of(self, reference: Any, nudged: list[Any], start: int) -> Any:
        """For the chunk of the flat arrays that begins at `start`."""
        if self.tolerance.is_set:
            return (self.tolerance.atol or 0.0) + self.rtol * np.abs(reference)
        allowed = np.maximum(self.rtol * np.maximum(np.abs(reference), self.typical), self.flushed)
        for other in nudged:
            move = np.nan_to_num(np.abs(_wide(other) - reference), posinf=0)
            allowed = np.maximum(allowed, self.gain * np.maximum(move, self.typical_move))
        if self.own_scale is None:
            return allowed * self.room
        own = np.maximum(self.rtol * np.abs(reference), self.flushed)
        for pair in self.own_scale:
            first, second = (_wide(array.reshape(-1)[start : start + _CHUNK]) for array in pair)
            own = np.maximum(own, self.gain * np.nan_to_num(np.abs(first - second), posinf=0))
        return np.minimum(allowed * self.room, own * _TAIL_ROOM)


def _measure(leaf: Leaf, a: Any, b: Any, allowance: _Allowance) -> None:
    same_type, most_ulp = a.dtype == b.dtype, allowance.tolerance.max_ulp
    error_l2 = size_l2 = max_error = 0.0
    max_ulp = outside = zero_signs = 0
    worst = (-1.0, -1.0, 0)  # how far outside the tolerance, the error, the position
    for start, (old, new, *nudged) in _chunks(a, b, *allowance.nudged):
        x, y = _wide(old), _wide(new)
        finite = np.isfinite(x) & np.isfinite(y)
        misplaced = ~finite & ~((x == y) | (np.isnan(x) & np.isnan(y)))
        error = np.where(finite, np.abs(x - y), 0)
        ulp = np.where(finite, ulp_distance(old, new), np.uint64(0)) if same_type else np.zeros(1, np.uint64)
        if same_type and not is_float(old):
            error = ulp.astype(np.float64)  # exact, where float64 cannot tell two large integers apart
        elif same_type:
            zero_signs += int(np.count_nonzero((x == y) & ~_same_bits(old, new)))
        excess = np.where(error > 0, error / allowance.of(x, nudged, start), 0)
        if most_ulp is not None and same_type:
            excess[ulp <= np.uint64(most_ulp)] = 0
        excess[misplaced] = np.inf
        outside += int(np.count_nonzero(excess > 1))
        rank = np.where(misplaced, np.inf, np.where(excess > 1, error, 0)) if (excess > 1).any() else error
        at = int(rank.argmax() if rank.any() or not same_type else _same_bits(old, new).argmin())
        worst = max(worst, (float(excess[at] > 1), float(rank[at]), start + at))
        max_ulp, max_error = max(max_ulp, int(ulp.max())), max(max_error, float(error.max()))
        error_l2, size_l2 = math.hypot(error_l2, _norm(error)), math.hypot(size_l2, _norm(x[finite]))
    leaf["verdict"] = "different" if outside else "close"
    leaf["max_ulp"] = max_ulp if same_type else None
    leaf["max_abs_error"], leaf["l2_error"] = _finite(max_error), _finite(error_l2)
    leaf["relative_l2_error"] = _finite(error_l2 / size_l2) if size_l2 else None if error_l2 else 0.0
    leaf["outside_tolerance"], leaf["rtol"] = outside, significant(allowance.rtol, 2)
    if a.size:
        index = tuple(int(n) for n in np.unravel_index(worst[2], a.shape))
        leaf["worst"] = {"index": list(index), "before": _shown(a[index]), "after": _shown(b[index])}
    if zero_signs:
        leaf["zero_signs_differ"] = zero_signs


def _finite(value: float) -> float | None:
    return significant(value, 3) if math.isfinite(value) else None


def _norm(values: Any) -> float:
    sizes = np.abs(values)
    largest = float(sizes.max(initial=0))
    return largest * math.sqrt(np.square(sizes / largest).sum()) if 0 < largest < math.inf else largest


def _place_non_finite(leaf: Leaf, a: Any, b: Any) -> None:
    counts = NonFinite(nan_before=0, nan_after=0, inf_before=0, inf_after=0, same_places=True, everywhere=a.size > 0)
    for _, (old, new) in _chunks(a, b):
        if np.isfinite(old).all() and np.isfinite(new).all():
            counts["everywhere"] = False
            continue
        x, y = _wide(old), _wide(new)
        counts["nan_before"] += int(np.isnan(x).sum())
        counts["nan_after"] += int(np.isnan(y).sum())
        counts["inf_before"] += int(np.isinf(x).sum())
        counts["inf_after"] += int(np.isinf(y).sum())
        both_nan, both_finite = np.isnan(x) & np.isnan(y), np.isfinite(x) & np.isfinite(y)
        counts["same_places"] &= bool((both_nan | both_finite | (x == y)).all())
        counts["everywhere"] &= bool(both_nan.all())
    if counts["nan_before"] + counts["nan_after"] + counts["inf_before"] + counts["inf_after"]:
        leaf["non_finite"] = counts
    if not counts["same_places"]:
        leaf["max_ulp"] = None


def typical_size(entry: Entry) -> float:
    return _rms(_sample(array)) if "shape" in entry and is_float(array := load(entry)) else 0.0


def census(entry: Entry) -> tuple[int, int, int]:
    """How many elements of a stored array are NaN, how many are Inf, and how many are neither of these nor zero."""
    nans = infs = others = 0
    for _, (chunk,) in _chunks(load(entry)):
        values = chunk if chunk.dtype.kind in "fciub" else _wide(chunk)
        nans, infs = nans + int(np.isnan(values).sum()), infs + int(np.isinf(values).sum())
        others += int((np.isfinite(values) & (values != 0)).sum())
    return nans, infs, others


def by_name(entries: Sequence[Entry]) -> dict[str, Entry]:
    return {entry["name"]: entry for entry in entries}


def relative_error(reference: Entry | None, other: Entry | None) -> float | None:
    """The relative L2 distance. None when they are not arrays of one shape, or are not finite in the same places."""
    leaf = compare_leaf("", reference, other, Tolerance())
    if not leaf.get("non_finite", {"same_places": True})["same_places"] or "max_ulp" not in leaf:
        return None
    return leaf.get("relative_l2_error", 0.0)


def max_ulp(leaves: Sequence[Leaf]) -> int | None:
    """None when a leaf differs in a way that ULPs do not measure: in its type, or in where it is NaN or Inf."""
    if any(leaf["verdict"] == "different" and leaf.get("max_ulp") is None for leaf in leaves):
        return None
    return max((ulp for leaf in leaves if (ulp := leaf.get("max_ulp")) is not None), default=None)


def severity(leaf: Leaf) -> tuple[int, bool, float, int]:
    broken = "change" in leaf or not leaf.get("non_finite", {"same_places": True})["same_places"]
    return RANK[leaf["verdict"]], broken, leaf.get("relative_l2_error") or 0.0, leaf.get("max_ulp") or 0


def explain(leaf: Leaf) -> str:
    """Why a leaf that is not identical got its verdict, as a sentence without its full stop."""
    name = f"`{leaf['name']}`"
    if leaf.get("change") in ("added", "removed"):
        return f"{name} was {leaf['change']}"
    if "change" in leaf:
        return f"{name} changed from {leaf['type']} to {leaf['type_after']}"
    worst = leaf["worst"]
    where = f"{worst['before']} became {worst['after']}" + (f" at {worst['index']}" if worst["index"] else "")
    if not leaf.get("non_finite", {"same_places": True})["same_places"]:
        return f"{name} has NaN or Inf in other places: {where}"
    if not leaf["max_abs_error"] and not leaf["max_ulp"]:
        return f"{name} differs only in the bits of zeros or NaNs"
    size = f"by a relative L2 error of {leaf['relative_l2_error']}" if leaf["relative_l2_error"] else "from zero"
    return f"{name} differs {size}: {where}"


# The line where two programs part, from their trails: the summaries of all their inner values

if TYPE_CHECKING:
    from jaxskill.probe.program.trail import TrailPoint

_STATISTICS = ("least", "most", "mean", "mean_abs", "rms", "nan_share", "inf_share")
_LEAST, _MOST, _MEAN, _MEAN_ABS, _RMS, _NAN_SHARE, _INF_SHARE, _LOGS, _EPSILON = range(9)  # the columns of a row
_LOOSEST = 1e-4  # two values whose statistics are further apart than this never match, unless their dtype is narrow


def first_difference(before_trail: Sequence[TrailPoint], after_trail: Sequence[TrailPoint]) -> FirstDifference | None:
    """The first line on each side whose value has no counterpart on the other, and leads to an output that differs.

    None when the trails show no difference.
    """
    # Logarithms show a wrong small element among large ones, but also the rounding of elements near zero.
    for log_weight in (0, 0.01):
        if found := _parting(_Path(before_trail, log_weight), _Path(after_trail, log_weight)):
            return found
    return None


def mark_outputs(eager_trail: Sequence[TrailPoint], jitted_trail: Sequence[TrailPoint]) -> None:
    """Eager operations have no outputs. Take for such the values that are nearest to those of the jitted call."""
    eager, jitted = _Path(eager_trail, 0), _Path(jitted_trail, 0)
    for output in jitted.outputs:
        size = jitted_trail[output]["summary"]["size"]
        places = [
            place for place, point in enumerate(eager_trail) if point["stack"] and point["summary"]["size"] == size
        ]
        if places:
            nearest = _distances(jitted.rows[output], eager.rows[places]).argmin()
            eager_trail[places[nearest]]["is_output"] = True


def _parting(before: _Path, after: _Path) -> FirstDifference | None:
    if not before.outputs or not after.outputs:
        return None
    # The larger the difference at the end, the less a tiny one on the way has to do with it.
    gaps = [_distances(before.rows[place], after.rows[after.outputs]).min() for place in before.outputs]
    tolerance = min(max(gaps) / 1000, _LOOSEST)
    before.match(after, tolerance)
    after.match(before, tolerance)
    old, new = before.culprit(), after.culprit()
    if old is None and new is None:
        old, new = _rearranged_outputs(before, after, tolerance)
    if old is not None and new is not None:
        old, new = _follow_operands(before, after, old, new, tolerance)
    first = frame_location(before.points[old]["stack"]) if old is not None else None
    second = frame_location(after.points[new]["stack"]) if new is not None else None
    return FirstDifference(before=first, after=second) if first or second else None


def _distances(row: Any, rows: Any) -> Any:
    """How far one value's statistics are from each of some others', relative to their sizes."""
    scale = np.maximum(np.abs(row[:_EPSILON]), np.abs(rows[:, :_EPSILON]))
    typical = scale[:, [_MEAN_ABS]]  # the first three can be near zero by cancellation
    scale[:, :_MEAN_ABS] = np.maximum(scale[:, :_MEAN_ABS], typical)
    return (np.abs(row[:_EPSILON] - rows[:, :_EPSILON]) / np.maximum(scale, 1e-300)).max(axis=1)


def _allowed(epsilon: Any, tolerance: float) -> Any:
    """The distance that rounding explains. Integers match only exactly."""
    return np.where(epsilon > 1e-5, 2 * epsilon, np.where(epsilon > 0, np.maximum(64 * epsilon, tolerance), 1e-12))


def _matches(row: Any, rows: Any, tolerance: float) -> Any:
    return _distances(row, rows) <= _allowed(np.maximum(row[_EPSILON], rows[:, _EPSILON]), tolerance)


class _Path:
    """One side's trail, and which of its values the other side has too."""

    def __init__(self, points: Sequence[TrailPoint], log_weight: float) -> None:
        self.points = points
        self.outputs = [place for place, point in enumerate(points) if point["is_output"]]
        summaries: list[Any] = [point["summary"] for point in points]
        self.rows = np.array(
            [[*map(one.get, _STATISTICS), 1 + log_weight * one["mean_log"], one["epsilon"]] for one in summaries]
        )
        by_site: dict[int, list[int]] = defaultdict(list)
        for place, point in enumerate(points):
            by_site[point["site"]].append(place)
        # What a loop makes piece by piece, the other side may make at once.
        self.pools = [(places, _pooled(self.rows[places])) for places in by_site.values() if len(places) > 1]
        offered = np.array([*self.rows, *(row for _, row in self.pools)]).reshape(-1, _EPSILON + 1)
        self.offered = offered[np.argsort(offered[:, _RMS])]
        self.coarsest = float(offered[:, _EPSILON].max(initial=0))
        self.matched: list[bool] = []
        self.odd_outputs: list[int] = []  # those that are no output of the other side

    def has(self, row: Any, tolerance: float) -> bool:
        reach = 2 * float(_allowed(max(row[_EPSILON], self.coarsest), tolerance))
        sizes = self.offered[:, _RMS]
        start, end = sizes.searchsorted(row[_RMS] * (1 - reach)), sizes.searchsorted(row[_RMS] * (1 + reach), "right")
        nearby = self.offered[start:end]
        if row[_LEAST] == row[_MOST]:  # among many single numbers of a narrow dtype, one is near by chance
            nearby = nearby[nearby[:, _EPSILON] <= max(row[_EPSILON], 1e-5)]
        return bool(_matches(row, nearby, tolerance).any())

    def match(self, other: _Path, tolerance: float) -> None:
        self.matched = [other.has(row, tolerance) for row in self.rows]
        for places, row in self.pools:
            if other.has(row, tolerance):
                for place in places:
                    self.matched[place] = True
        theirs = other.rows[other.outputs]
        self.odd_outputs = [place for place in self.outputs if not _matches(self.rows[place], theirs, tolerance).any()]

    def culprit(self) -> int | None:
        """The first value without a counterpart on the way to a differing output, or else that output itself."""
        # An output that seems to match may hold a small part that does not, beside a large one.
        suspects = self._unmatched_behind(self.odd_outputs or self.outputs, through_moves=not self.odd_outputs)
        suspects = {place for place in suspects if self.points[place]["stack"]}
        varied = (self.rows[:, _EPSILON] > 0) & (self.rows[:, _LEAST] < self.rows[:, _MOST])
        telling = [place for place, point in enumerate(self.points) if varied[place] and not point["moves"]]
        sources = [source for place in telling if self.matched[place] for source in self.points[place]["sources"]]
        harmless = self._unmatched_behind(sources, through_moves=False)
        return min(suspects - harmless or suspects or self.odd_outputs, default=None)

    def _unmatched_behind(self, places: Sequence[int], through_moves: bool) -> set[int]:
        """The values without a counterpart from which these are made, as far back as values that have one."""
        seen, waiting = set(places), list(places)
        while waiting:
            place = waiting.pop()
            if not self.matched[place] or (through_moves and self.points[place]["moves"]):
                fresh = set(self.points[place]["sources"]) - seen
                seen |= fresh
                waiting += fresh
        return {place for place in seen if not self.matched[place]}


def _pooled(rows: Any) -> Any:
    """The statistics of several arrays of one size, taken together."""
    pooled = rows.mean(axis=0)
    pooled[_LEAST], pooled[_MOST] = rows[:, _LEAST].min(), rows[:, _MOST].max()
    pooled[_RMS] = math.sqrt(np.square(rows[:, _RMS]).mean())
    return pooled


def _same_order(first: TrailPoint, second: TrailPoint, tolerance: float) -> bool:
    a, b = first["summary"], second["summary"]
    allowed = 4 * float(_allowed(max(a["epsilon"], b["epsilon"]), tolerance)) * max(a["rms"], b["rms"])
    return a["size"] == b["size"] and abs(a["in_order"] - b["in_order"]) <= allowed


def _same_line(first: TrailPoint, second: TrailPoint) -> bool:
    """Whether both come from one operation, at the same line of like-named functions."""
    places = [[(line, function) for _, line, function in point["stack"]] for point in (first, second)]
    return first["operation"] == second["operation"] and places[0] == places[1] != []


def _rearranged_outputs(before: _Path, after: _Path, tolerance: float) -> tuple[int | None, int | None]:
    """A pair of outputs that hold the same numbers in another order."""
    for old in before.outputs:
        alike = np.array(after.outputs)[_matches(before.rows[old], after.rows[after.outputs], tolerance)].tolist()
        if alike and not any(_same_order(before.points[old], after.points[new], tolerance) for new in alike):
            return old, alike[0]
    return None, None


def _follow_operands(before: _Path, after: _Path, old: int, new: int, tolerance: float) -> tuple[int, int]:
    """Where both sides blame the same operation, go back to the operand that makes its results differ.

    That one seemed to have a counterpart: it holds the same numbers in another order, or equals some other value.
    """
    blamed = old, new
    while True:
        first, second = before.points[old], after.points[new]
        if first["operation"] != second["operation"] or len(first["sources"]) != len(second["sources"]):
            return blamed
        operands = list(zip(first["sources"], second["sources"], strict=True))
        unlike = [(a, b) for a, b in operands if not _matches(before.rows[a], after.rows[[b]], tolerance)[0]]
        if unlike:  # operands from other lines may just be the wrong variable, which is this line's mistake
            causes = [(a, b) for a, b in unlike if _same_line(before.points[a], after.points[b])]
        else:
            causes = [(a, b) for a, b in operands if not _same_order(before.points[a], after.points[b], tolerance)]
        if not causes:
            return blamed
        old, new = causes[0]
        blamed = old if before.points[old]["stack"] else blamed[0], new if after.points[new]["stack"] else blamed[1]
