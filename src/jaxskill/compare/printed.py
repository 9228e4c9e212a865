"""Compare what two scripts print, line by line and number by number."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from jaxskill.answer import Remarks
from jaxskill.compare.answers import Agreement, Printed, PrintedLine, Tolerance

MAX_LOG_BYTES = 2 << 20  # from each end of a log
MAX_LINE_LETTERS = 200  # that the reply shows
SPREAD_FACTOR = 10  # two sides may be this many times as far apart as two runs of one side
SMALL_SPREAD = 1e-3  # a side that disagrees with itself by more can show no agreement
_PRINTED_RTOL = 1e-4
_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:0x[\da-f]+|(?:\d{1,3}(?:,\d{3})+(?![\d,])|\d+)(?:\.\d*)?(?:e[-+]?\d+)?|\.\d+(?:e[-+]?\d+)?"
    r"|(?:nan|inf|true|false)\b)",
    re.IGNORECASE,
)
_TIME_AFTER = re.compile(r"\s*(?:[nuµμm]?s|m?secs?|(?:milli|micro)?seconds?|min|minutes?|\w+/s(?:ec)?|\w+ per s\w*)\b")
_TIME_BEFORE = re.compile(r"(?:time|elapsed|took|throughput|latency|speed|duration|_ms|_s|/s|per_sec)\w*\W*$", re.I)
_EFFORT = r"iter(ation)?s?|n?it|sweeps?|n?[fj]evs?|eval(uation)?s?|compil\w+|(re)?trac\w+|calls?|rounds?"
_EFFORT_AFTER = re.compile(rf"\s*(\w+ )?({_EFFORT})\b", re.I)
_EFFORT_BEFORE = re.compile(rf"(\b|_)({_EFFORT})\W*$|converged (in|after|at)( \w+)? *$", re.I)
_STAMP = re.compile(r"\b(?:\d{4}-\d\d-\d\d[ T])?\d\d?:\d\d:\d\d(?:[.,]\d+)?|\x1b\[[\d;]*[A-Za-z]| at 0x\w+")
_KEY = re.compile(r"\b(\w+)['\"]?\s*[:=]")
_ORDER = ["different", "varies", "unmatched", "close", "timing"]
_LOG_PREFIX = re.compile(
    r"^.{0,80}?\b(DEBUG|INFO|WARNING|ERROR)\b\]?(\s*\[[^]]*\])*|^[IWEF]\d{4} [\d:.]+ +\d+ |\S+\.py:\d+\S*"
)
_NOT_LOGGED = re.compile(r"^\s|\w\.(cc|h):\d+|Warning: |jax\._src")
_BAR = re.compile(r"(?P<label>.*?)\s*(\d+%\|.*|\d+\w* )\[[\d:]+(<[\d:?]+)?, *[^,\]]*/[^,\]]*(?P<values>.*)\]\s*")

# Where a number is printed: the words of its line, which of the lines without letters that is, and its position there.
Place = tuple[str, int, int]
_NumberVerdict = Literal["close", "different", "negligible", "timing", "varies"]


@dataclass(frozen=True)
class _Line:
    text: str
    words: str
    numbers: tuple[str, ...]
    timings: tuple[bool, ...]  # which numbers read as a time or a rate
    efforts: tuple[bool, ...]  # and which as a count of iterations or the like, which a correct edit may change


def _read(log: Path, remarks: Remarks) -> str:
    with open(log, "rb") as file:
        data = file.read(2 * MAX_LOG_BYTES)
        if file.read(1):
            remarks.warn(
                "log-cut", f"Only the first and last {MAX_LOG_BYTES >> 20} MiB of what the scripts print are compared."
            )
            file.seek(-MAX_LOG_BYTES, 2)
            data = data[:MAX_LOG_BYTES].rpartition(b"\n")[0] + b"\n" + file.read().partition(b"\n")[2]
    return data.decode(errors="replace")


class _Stderr:
    """What was logged, without the logger's prefix; and the values that each progress bar showed, in order."""

    def __init__(self, log: Path, remarks: Remarks) -> None:
        self.logged: list[str] = []
        self.bars: dict[str, list[str]] = {}
        for line in re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", _read(log, remarks)).splitlines() if log.is_file() else ():
            if bar := _BAR.fullmatch(line := line[:500]):
                if values := bar["values"].strip(", "):
                    self.bars.setdefault(bar["label"], []).append(values)
            elif not _NOT_LOGGED.search(line):
                self.logged.append(_LOG_PREFIX.sub("", line))

    def lines(self, other: _Stderr) -> list[_Line]:
        """A bar counts by its last values, or by the other side's last if it passed them: that one updates less."""
        ends = []
        for label, shown in self.bars.items():
            theirs = other.bars.get(label, [None])
            ends.append(f"{label} {theirs[-1] if theirs[-1] in shown and shown[-1] not in theirs else shown[-1]}")
        return parse_printed("\n".join([*self.logged, *ends]))


def parse_printed(output: str) -> list[_Line]:
    lines = []
    output = output.replace("Array(", "array(").replace(", weak_type=True", "")  # as it prints after `device_get`
    for text in filter(None, (_STAMP.sub("", line).strip() for line in output.splitlines())):
        found = list(_NUMBER.finditer(text))
        timings = [
            _TIME_AFTER.match(text, m.end(), m.end() + 40)
            or _TIME_BEFORE.search(text, max(m.start() - 30, 0), m.start())
            for m in found
        ]
        words = "".join(_NUMBER.sub("#", text).split())
        efforts = [
            m[0].isdigit() and bool(_EFFORT_AFTER.match(text, m.end()) or _EFFORT_BEFORE.search(text, 0, m.start()))
            for m in found
        ]
        numbers = tuple(match[0].lower() for match in found)
        lines.append(_Line(text, words, numbers, tuple(map(bool, timings)), tuple(efforts)))
    return lines


def _pairs(before: list[_Line], after: list[_Line]) -> Iterator[tuple[_Line | None, _Line | None]]:
    groups: dict[tuple[str, int], tuple[list[_Line], list[_Line]]] = {}
    for index, lines in enumerate((before, after)):
        for line in lines:
            groups.setdefault((line.words, len(line.numbers)), ([], []))[index].append(line)
    for old, new in groups.values():
        if old and new:
            yield from zip(old, new, strict=True) if len(old) == len(new) else _by_counter(old, new)
    gone = [line for old, new in groups.values() if not new for line in old]
    added = [line for old, new in groups.values() if not old for line in new]
    if [len(line.numbers) for line in gone] == [len(line.numbers) for line in added]:  # reworded
        yield from ((old, _in_the_order_of(old, new)) for old, new in zip(gone, added, strict=True))
    else:
        yield from itertools.chain(((line, None) for line in gone), ((None, line) for line in added))


def _labels(line: _Line) -> list[str]:
    """For each number, the last key before it, as in `'loss': 0.5` or `loss=0.5`."""
    labels, label = [], ""
    for gap in _NUMBER.split(line.text)[:-1]:
        label = [label, *_KEY.findall(gap)][-1]
        labels.append(label)
    return labels


def _in_the_order_of(old: _Line, new: _Line) -> _Line:
    """The new line with its numbers moved, if only its keys are in another order. A jitted function sorts a dict's."""
    old_labels, new_labels = _labels(old), _labels(new)
    if sorted(old.words) != sorted(new.words) or sorted(old_labels) != sorted(new_labels):
        return new
    places: dict[str, list[int]] = {}
    for place, label in enumerate(new_labels):
        places.setdefault(label, []).append(place)
    order = [places[label].pop(0) for label in old_labels]
    if order == sorted(order):
        return new
    return _Line(new.text, old.words, tuple(new.numbers[place] for place in order), old.timings, old.efforts)


def _by_counter(old: list[_Line], new: list[_Line]) -> Iterator[tuple[_Line | None, _Line | None]]:
    """One side prints this line less often: match by a leading step number, or else only the last ones."""
    counted = all(len(line.numbers) > 1 and line.numbers[0].isdigit() for line in [*old, *new])
    keyed = [{line.numbers[0] if counted else "": line for line in lines} for lines in (old, new)]
    fewer, more = sorted(map(list, keyed), key=len)
    if counted and 1 < len(fewer) < len(more) and more[: len(fewer)] == fewer:  # it does not print less: it stops early
        yield from zip(old, new, strict=False)
        yield from [(old[-1], None), (None, new[-1])]
        return
    for key in {**keyed[0], **keyed[1]}:
        yield keyed[0].get(key), keyed[1].get(key)
    if not counted:
        yield (old[0], None) if len(old) > len(new) else (None, new[0])


def _value(token: str) -> float:
    try:
        return float(token.replace(",", ""))
    except ValueError:  # True, False or hexadecimal, which are equal only to themselves
        return math.nan


def _is_close(first: str, second: str, tolerance: Tolerance) -> bool:
    a, b = _value(first), _value(second)
    if not (math.isfinite(a) and math.isfinite(b)):
        return first.lstrip("+-") == second.lstrip("+-") == "nan"
    if tolerance.exact:
        return a == b
    if tolerance.rtol is not None or tolerance.atol is not None:
        return abs(a - b) <= (tolerance.atol or 0) + (tolerance.rtol or 0) * abs(a)
    if "." not in first + second and "e" not in first + second:
        return first.replace(",", "").lstrip("+0") == second.replace(",", "").lstrip("+0")
    digit = max(_last_digit(first), _last_digit(second))  # rounding can move it, but only a small step is excused
    return abs(a - b) <= max(_PRINTED_RTOL * abs(a), 1.001 * digit if digit <= 1e-3 * abs(a) else 0)


def is_within(line: PrintedLine, tolerance: Tolerance) -> bool:
    """Whether the numbers of a line that differs, but for its times, would agree under this tolerance."""
    old, new = (parse_printed(text or "")[0] for text in (line["before"], line["after"]))
    is_whole = max(len(old.text), len(new.text)) < MAX_LINE_LETTERS
    numbers = zip(old.numbers, new.numbers, old.timings, strict=True)
    return is_whole and all(is_time or a == b or _is_close(a, b, tolerance) for a, b, is_time in numbers)


def _is_a_measurement(token: str) -> bool:
    """A finite number with a fraction, which a count, a flag or a NaN is not."""
    return math.isfinite(_value(token)) and ("." in token or "e" in token)


def _spread_that_explains(own: Sequence[set[str]]) -> float | None:
    """How far a number moves between runs of one side, for its size, if the sides are not much further apart."""
    old, new = ([_value(token) for token in seen] for seen in own)
    if not all(map(math.isfinite, [*old, *new])):
        # A number that only moves does not explain a NaN. One that is sometimes a NaN, or a flag that flips, does.
        comes_and_goes = any(len(side) > 1 and not all(map(math.isfinite, side)) for side in (old, new))
        return math.inf if comes_and_goes else None
    spread, gap = max(max(old) - min(old), max(new) - min(new)), min(abs(a - b) for a in old for b in new)
    if not spread or gap > SPREAD_FACTOR * spread:
        return None
    return spread / (max(map(abs, old)) or spread)


def _last_digit(token: str) -> float:
    digits, _, exponent = token.partition("e")
    return float(f"1e{int(exponent[:8] or 0) - len(digits.partition('.')[2])}")


def _repeats(logs: Sequence[list[_Line]]) -> dict[int, list[_Line]]:
    """For each line of the first run, by id, its likes in the other runs."""
    found: dict[int, list[_Line]] = {}
    for other in logs[1:]:
        for line, again in _pairs(logs[0], other):
            if line and again:
                found.setdefault(id(line), []).append(again)
    return found


def compare_printed(
    before: Sequence[Path],
    after: Sequence[Path],
    tolerance: Tolerance,
    remarks: Remarks,
    *,
    reads_clock: bool,
    times: Sequence[float] = (),
    time_labels: tuple[str, ...] = (),
    measured: Set[Place] = frozenset(),
    negligible: float = 0.0,
) -> Printed:
    """Each side gives its runs' folders. With `reads_clock`, a number with a time's unit or label is a timing.

    So is one that equals one of `times`, the values of variables that were computed from a clock, or that follows
    one of `time_labels`. So is one in a `measured` place.
    Much on stderr is no result, so only lines with numbers that both sides write there count.
    """
    errors = {folder: _Stderr(folder / "stderr.log", remarks) for folder in (*before, *after)}
    logged = {folder: own.lines(errors[(after if folder in before else before)[0]]) for folder, own in errors.items()}
    common = {line.words for line in logged[before[0]] if line.numbers} & {line.words for line in logged[after[0]]}

    def lines(folder: Path) -> list[_Line]:
        found = parse_printed(_read(folder / "stdout.log", remarks))
        found += [line for line in logged[folder] if line.words in common]
        if measured:
            found = _with_places_marked(found, measured)
        return [_with_times_marked(line, times, time_labels) for line in found] if times or time_labels else found

    return judge_printed(list(map(lines, before)), list(map(lines, after)), tolerance, reads_clock, negligible)


def _forms(lines: list[_Line]) -> Iterator[tuple[str, int]]:
    """Lines with the same words hold the same sorts of number. Bare numbers may each be anything."""
    counts = Counter[str]()
    for line in lines:
        counts[line.words] += not any(map(str.isalpha, line.words))
        yield line.words, counts[line.words]


def _with_places_marked(lines: list[_Line], places: Set[Place]) -> list[_Line]:
    return [
        replace(line, timings=tuple(is_time or (*form, at) in places for at, is_time in enumerate(line.timings)))
        for line, form in zip(lines, _forms(lines), strict=True)
    ]


def changing_places(folders: Sequence[Path]) -> set[Place]:
    """Where runs of one script print other numbers than the first of them."""
    errors = [_Stderr(folder / "stderr.log", Remarks()) for folder in folders]
    logs = [
        parse_printed(_read(folder / "stdout.log", Remarks())) + own.lines(own)
        for folder, own in zip(folders, errors, strict=True)
    ]
    repeats = _repeats(logs)
    return {
        (*form, at)
        for line, form in zip(logs[0], _forms(logs[0]), strict=True)
        for again in repeats.get(id(line), ())
        for at, (number, other) in enumerate(zip(line.numbers, again.numbers, strict=True))
        if number != other and not _is_close(number, other, Tolerance())
    }


def _with_times_marked(line: _Line, times: Sequence[float], labels: tuple[str, ...]) -> _Line:
    def is_a_time(token: str) -> bool:
        value = _value(token)
        if not math.isfinite(value) or _last_digit(token) > 1e-3 * abs(value):  # few digits may be equal by chance
            return False
        return any(abs(value - time) <= _last_digit(token) for time in times)

    is_labelled = [line.text[: found.start()].rstrip().endswith(labels) for found in _NUMBER.finditer(line.text)]
    timings = map(any, zip(line.timings, is_labelled, map(is_a_time, line.numbers), strict=True))
    return replace(line, timings=tuple(timings))


def judge_printed(
    before: list[list[_Line]],
    after: list[list[_Line]],
    tolerance: Tolerance,
    reads_clock: bool,
    negligible: float = 0.0,
) -> Printed:
    """Numbers below `negligible` are zero to within rounding. Two that differ are no difference, and no agreement."""
    repeats = {**_repeats(before), **_repeats(after)}
    rows: list[PrintedLine] = []
    compared, results, alone = 0, 0, set()
    printed_after = {number for line in after[0] for number in line.numbers}
    times_printed = Counter(line.words for line in before[0])
    lost: list[str] = []
    with_residues: list[str] = []

    def number(old: _Line, new: _Line, at: int) -> _NumberVerdict | None:
        own = [{line.numbers[at] for line in [side, *repeats.get(id(side), [])]} for side in (old, new)]
        varies = any(not _is_close(min(seen), other, tolerance) for seen in own for other in seen - {min(seen)})
        # No clock gives the same four digits twice.
        repeated = id(old) in repeats and id(new) in repeats and len(own[0]) == len(own[1]) == 1
        is_fixed = repeated and any(len(re.sub(r"e.*|\D", "", min(seen)).lstrip("0")) >= 4 for seen in own)
        if (old.timings[at] or new.timings[at]) and (varies or (reads_clock and not is_fixed)):
            return "timing"
        if old.numbers[at] == new.numbers[at]:
            return None
        if old.efforts[at] and new.efforts[at] and not tolerance.exact:
            return "close"
        if _is_close(old.numbers[at], new.numbers[at], tolerance):
            return "close"
        if all(abs(_value(side.numbers[at])) < negligible for side in (old, new)):
            return "negligible"
        if tolerance.is_set or (spread := _spread_that_explains(own)) is None:
            return "different"
        return "close" if spread <= SMALL_SPREAD else "varies"

    for old, new in _pairs(before[0], after[0]):
        if old and new:
            found = [number(old, new, at) for at in range(len(old.numbers))]
            compared += sum(verdict not in ("timing", "varies", "negligible") for verdict in found)
            if "..." not in old.text:
                agreeing = (
                    token for token, verdict in zip(old.numbers, found, strict=True) if verdict in (None, "close")
                )
                results += sum(map(_is_a_measurement, agreeing))
            old_text, new_text = old.text[:MAX_LINE_LETTERS], new.text[:MAX_LINE_LETTERS]
            with_residues += [old_text] if "negligible" in found else []
            shown: list[Any] = ["close" if one == "negligible" else one for one in found if one]
            verdict = min(shown, key=_ORDER.index, default=None)
            if old.words != new.words and verdict != "different":  # the words may be the result
                alone |= set() if old.numbers else {"before", "after"}
                rows.append(PrintedLine(before=old_text, after=new_text, verdict="unmatched"))
            if verdict and old.text != new.text:
                rows.append(PrintedLine(before=old_text, after=new_text, verdict=verdict))
        elif (line := old or new) and not (line.numbers and all(line.timings)):
            is_broken = any(number.lstrip("+-") in ("nan", "inf") for number in line.numbers)
            alone |= {"before", "after"} if is_broken else {"before" if old else "after"}
            text = line.text[:MAX_LINE_LETTERS]
            measured = [
                token
                for token, is_time in zip(line.numbers, line.timings, strict=True)
                if _is_a_measurement(token) and not is_time
            ]
            if old and times_printed[old.words] == 1 and measured and printed_after.isdisjoint(measured):
                lost.append(text)
            rows.append(PrintedLine(before=text if old else None, after=text if new else None, verdict="unmatched"))
    rows.sort(key=lambda row: _ORDER.index(row["verdict"]))
    kinds = {row["verdict"] for row in rows}
    overall: Agreement = "close" if kinds & {"close", "unmatched"} else "identical"
    if "different" in kinds:
        overall = "different"
    elif "varies" in kinds or len(alone) == 2 or not compared:
        overall = "not-compared"
    return Printed(
        verdict=overall,
        numbers_compared=compared,
        results_compared=results,
        lost=lost[:5],
        negligible=with_residues[:5],
        lines=rows,
    )
