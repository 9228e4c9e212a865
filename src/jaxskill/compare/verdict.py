"""Whether two scripts compute the same: their files, figures, printed numbers, variables and calls.

Finding no difference is not agreement. That needs the results of most of each script's work to have been compared.
NumPy must be importable before this module is.
"""

from __future__ import annotations

import filecmp
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxskill import runs
from jaxskill.answer import Remarks, Unavailable, show_path
from jaxskill.compare import matching, numerics, printed
from jaxskill.compare.answers import Agreement, Leaf, Numerics, Printed, Tolerance, match
from jaxskill.compare.matching import Matching, Value
from jaxskill.launch.isolation import OUTPUTS
from jaxskill.probe.isolation import is_within
from jaxskill.probe.stored import Entry, FileContents, Randomness, ScriptResults, Work, load

ReadFiles = Callable[[str, dict[str, str]], dict[str, FileContents]]  # takes the role of the side that wrote them

MAX_TEXT_BYTES = 4 << 20
_ORBAX_MARKERS = ("_METADATA", "manifest.ocdbt")
_HOLDS_ONLY_TIMES = "_CHECKPOINT_METADATA"
_A_TIME = re.compile(
    r"(?<![a-z])(elapsed|duration|(wall|run|train|step|compile)?_?time(stamp)?|seconds|secs?|ms|date|created"
    r"|throughput|per_sec\w*)(?![a-z])",
    re.IGNORECASE,
)
_NOT_FINITE = re.compile(r"\b(nan|inf)\b", re.IGNORECASE)
_UNREAD = FileContents(problem="it could not be read")


Source = Literal["files", "figures", "printed", "variables", "calls"]

MAX_LISTED = 12
SLIGHT_ERROR = 1e-3
MEASURED_CHANGE = 1e-5  # two measured durations are rarely nearer than this
SERIES_SHARE = 0.9  # of the elements along an axis, that must change for the others to be taken for times too
TAME_IT = "Seed it, or compare fewer steps with --steps."


@dataclass
class Outputs:
    """What one side left. `logs` are the folders of its runs, of which the first recorded the rest."""

    results: ScriptResults | None
    files: dict[str, str]  # where each is stored, by the path under which the script knows it
    logs: list[Path]
    contents: dict[str, FileContents] = field(default_factory=dict)


@dataclass
class Measurements:
    """What differs between two runs in which JAX computed the same. That is no result, but a time or the like."""

    elements: dict[str, Any] = field(default_factory=dict)  # a mask for each such array, by its name
    printed: set[printed.Place] = field(default_factory=set)

    def mask(self, name: str, array: Any) -> Any:
        mask = self.elements.get(name)
        return mask if mask is not None and mask.shape == array.shape else np.zeros(array.shape, bool)


class Tally:
    """What has been found so far. `again` is another run of the first script, to show how far it moves alone."""

    def __init__(
        self, before: Outputs, after: Outputs, again: Outputs | None, tolerance: Tolerance, measured: Measurements
    ) -> None:
        self.before, self.after, self.again = before, after, again
        self.tolerance, self.measured = tolerance, measured
        self.leaves: list[Leaf] = []
        self.differences: list[tuple[Source, str]] = []
        self.doubts: list[str] = []  # each says why there can be no agreement, and what would allow one
        self.covered: list[str] = []
        self.not_covered: list[Unavailable] = []
        self.agreeing: Counter[Source] = Counter()  # how many informative values of each sort agree
        self.unsteady: Counter[str] = Counter()  # by verdict, the arrays that also differ between the first's two runs
        self.is_exact = True
        self.is_broken = False  # there is a difference that no other random numbers would explain
        self.negligible = 0.0  # below this, a number is zero to within rounding
        self.has_residues = False  # such numbers differ
        self.may_be_measured = False  # a value that the host made differs, as a time would
        self.jax_error = 0.0  # the largest relative error among the results of JAX that differ

    def agree(self, source: Source, name: str | None, count: int = 1) -> None:
        self.agreeing += Counter({source: count})
        if name and name not in self.covered:
            self.covered.append(name)

    def differ(self, source: Source, sentence: str, *, is_broken: bool = False) -> None:
        self.differences.append((source, sentence))
        self.is_broken |= is_broken

    def leave_out(self, what: str, reason: str, *, doubt: str | None = None) -> None:
        self.not_covered.append(Unavailable(what=what, reason=reason))
        self.is_exact = False
        if doubt:
            self.doubts.append(doubt)

    def leave_out_residue(self, what: str) -> None:
        self.has_residues = True
        self.leave_out(what, "It differs, but is zero to within rounding on both sides.")

    def without_noise(self, leaf: Leaf, before: Any, after: Any) -> Leaf | None:
        """An array's leaf without its times and its rounding errors. None if only those differ."""
        if leaf["verdict"] != "different":
            return leaf
        is_measured = self.measured.mask(leaf["name"], before)
        if "change" in leaf:
            is_explained = is_measured.any() and is_measured.all()
        else:
            is_noise = is_measured | ((np.abs(before) < self.negligible) & (np.abs(after) < self.negligible))
            if not is_noise.any():
                return leaf
            leaf = matching.compare_host_arrays(leaf["name"], before, np.where(is_noise, before, after), self.tolerance)
            is_explained = leaf["verdict"] != "different"
        if not is_explained:
            return leaf
        if is_measured.any():
            self.leave_out(leaf["name"], "It holds a measurement, such as a time: it changes while no result does.")
        else:
            self.leave_out_residue(leaf["name"])
        return None

    def add_leaf(self, source: Source, leaf: Leaf, before: Any = None, again: Any = None) -> None:
        """Count a compared array. `again` is its value in the first script's other run, if there was one."""
        has_moved_nans = not leaf.get("non_finite", {"same_places": True})["same_places"]
        error = math.inf if has_moved_nans else leaf.get("relative_l2_error") or math.inf
        if leaf["verdict"] == "different" and again is not None and "change" not in leaf:
            if again.shape == before.shape:  # how far its times move says nothing of its other elements
                again = np.where(self.measured.mask(leaf["name"], before), before, again)
            spread = numerics.relative_error(*(matching.entry_of("", array) for array in (before, again)))
            if spread is None or error <= printed.SPREAD_FACTOR * spread:
                leaf["verdict"] = "close" if spread is not None and spread <= printed.SMALL_SPREAD else "not-compared"
            self.unsteady[leaf["verdict"]] += spread != 0
        self.leaves.append(leaf)
        if leaf["verdict"] == "different":
            self.differ(source, f"{numerics.explain(leaf)}.", is_broken=has_moved_nans)
        elif leaf["verdict"] == "not-compared":
            reason = (
                "It differs as much between two runs of the first script, by chance or because rounding errors grow."
            )
            self.leave_out(leaf["name"], reason, doubt=f"`{leaf['name']}` cannot be compared. {reason} {TAME_IT}")


def written_files(run: runs.Run) -> dict[str, str]:
    """Where each file that a run wrote is stored. An Orbax checkpoint, which is a folder, counts as one file."""
    outputs = run.path / OUTPUTS
    stored = [file for file in outputs.rglob("*") if file.is_file() and file.name != _HOLDS_ONLY_TIMES]
    checkpoints = sorted({file.parent for file in stored if file.name in _ORBAX_MARKERS})

    def whole(file: Path) -> Path:
        return next((folder for folder in checkpoints if is_within(str(file), str(folder))), file)

    return {os.sep + str(path.relative_to(outputs)): str(path) for path in map(whole, stored)}


def _series(path: str) -> str:
    return re.sub(r"\d+", "#", path)


def _latest_first(path: str) -> list[str]:
    """An order in which the last checkpoints of both sides are paired, however many each side saves."""
    return [f"{10**20 - int(part)}" if part.isdecimal() else part for part in re.split(r"(\d{1,19})", path)]


def _pairs(before: Outputs, after: Outputs) -> list[tuple[Any, Any]]:
    """By path, and then more loosely, since a name may hold the time. Pictures are left to `compare_figures`."""
    keys: list[Callable[[str], Hashable]] = [str, _series, os.path.basename, lambda path: os.path.splitext(path)[1]]
    figures = {path for side in (before, after) if side.results for path in side.results.figure_files}
    old, new = (sorted(side.files.keys() - figures, key=_latest_first) for side in (before, after))
    return match(old, new, keys)


def compare_files(tally: Tally, read_files: ReadFiles, *, values_differ_slightly: bool) -> None:
    """`values_differ_slightly` says that rounding differs between the scripts, which changes the bytes of any file."""
    before, after, again = tally.before, tally.after, tally.again
    pairs = _pairs(before, after)
    both = [(old, new) for old, new in pairs if old and new]
    for old, new in pairs:
        if old and not new and all(_series(old) != _series(other) for other, _ in both):
            tally.differ("files", f"Only the first script writes {show_path(old)}.")
        elif not (old and new):  # a new file, or one of a series that is saved less often
            tally.leave_out(show_path(old or new), f"Only the {'first' if old else 'second'} script writes it.")
    changed = [(old, new) for old, new in both if not _have_equal_bytes(before.files[old], after.files[new])]
    # Files with equal bytes are read too, since only their values tell whether they show anything.
    _read(before, "before", [old for old, _ in both], read_files)
    _read(after, "after", [new for _, new in changed], read_files)
    repeated = _in_another_run(before, again, [old for old, _ in changed], read_files) if again else {}
    for old, new in both:
        name, first = show_path(old), before.contents.get(old, _UNREAD)
        if (old, new) not in changed:
            shows_something = any("shape" in entry and matching.is_informative(load(entry)) for entry in first.entries)
            tally.agree("files", f"file {name}", count=int(shows_something))
        elif problem := first.problem or after.contents.get(new, _UNREAD).problem:
            is_explained = values_differ_slightly or _only_times_differ(tally, before.files[old], after.files[new])
            doubt = f"The bytes of {name} differ, and {problem}. Save its numbers as .npy, .npz or JSON instead."
            tally.leave_out(name, f"Its bytes differ, and {problem}.", doubt=None if is_explained else doubt)
        else:
            second = after.contents[new]
            own = repeated.get(old, _UNREAD)
            for part, reason in [*first.gaps, *second.gaps][:MAX_LISTED]:
                tally.leave_out(name + part, reason)
            _compare_entries(tally, "files", name, *(numerics.by_name(one.entries) for one in (first, second, own)))


def _in_another_run(first: Outputs, other: Outputs, paths: list[str], read_files: ReadFiles) -> dict[str, FileContents]:
    """What another run of the first script wrote in place of these files."""
    own_paths = {path: own for path, own in _pairs(first, other) if own and path in paths}
    _read(other, "before", list(own_paths.values()), read_files)
    return {path: other.contents.get(own, _UNREAD) for path, own in own_paths.items()}


def _have_equal_bytes(first: str, second: str) -> bool:
    return os.path.isfile(first) and os.path.isfile(second) and filecmp.cmp(first, second, shallow=False)


def _read(side: Outputs, role: str, paths: list[str], read_files: ReadFiles) -> None:
    if unread := {path: side.files[path] for path in paths if path not in side.contents}:
        side.contents.update(read_files(role, unread))


def _only_times_differ(tally: Tally, first: str, second: str) -> bool:
    """For a log: TensorBoard's always holds times, and a text is compared as printed lines are."""
    if "tfevents" in os.path.basename(first):
        return True
    if not all(os.path.isfile(path) and os.path.getsize(path) <= MAX_TEXT_BYTES for path in (first, second)):
        return False
    try:
        old, new = (printed.parse_printed(Path(path).read_text(encoding="utf-8")) for path in (first, second))
    except UnicodeDecodeError:
        return False
    return printed.judge_printed([old], [new], tally.tolerance, reads_clock=True)["verdict"] in ("identical", "close")


def _plotted(side: Outputs | None) -> dict[str, Entry]:
    values = side.results.values if side and side.results else []
    return {value.role: value.entry for value in values if value.kind == "figure"}


def compare_figures(tally: Tally) -> None:
    if tally.before.results and tally.after.results:
        _compare_entries(tally, "figures", "", *map(_plotted, (tally.before, tally.after, tally.again)))


def find_measurements(first: Outputs, repeat: Outputs, read_files: ReadFiles) -> Measurements | None:
    """`repeat` is another run of the same script, with the same rounding. None if JAX gave it other results."""
    if not (first.results and repeat.results and matching.computes_the_same(first.results, repeat.results)):
        return None

    slight = matching.slight_bits(first.results)

    def candidates(run: Outputs, results: ScriptResults, files: dict[str, FileContents]) -> dict[str, Any]:
        arrays = {value.name: value.array for value in matching.values_of(results) if not value.record.bit & ~slight}
        entries = _plotted(run)
        for path, contents in files.items():
            entries |= {show_path(path) + part: entry for part, entry in numerics.by_name(contents.entries).items()}
        return arrays | {name: load(entry) for name, entry in entries.items() if "shape" in entry}

    old = candidates(first, first.results, first.contents)
    new = candidates(repeat, repeat.results, _in_another_run(first, repeat, list(first.contents), read_files))
    comparable = (name for name in old if name in new and new[name].shape == old[name].shape)
    masks = {name: measured_elements(old[name], new[name]) for name in comparable}
    return Measurements(masks, printed.changing_places([*first.logs, *repeat.logs]))


def measured_elements(first: Any, repeat: Any) -> Any:
    """Those that change between two runs. In a long series, a few times repeat by chance, and lie among the others."""
    changes = ~np.isclose(first, repeat, rtol=MEASURED_CHANGE, atol=0, equal_nan=True)
    is_measured = changes
    for axis in range(first.ndim if changes.any() else 0):
        is_series = changes.mean(axis, keepdims=True) >= SERIES_SHARE
        shortest = np.where(changes, first, np.inf).min(axis, keepdims=True)
        longest = np.where(changes, first, -np.inf).max(axis, keepdims=True)
        is_measured = is_measured | (is_series & (shortest <= first) & (first <= longest))
    return is_measured


def _compare_entries(
    tally: Tally,
    source: Source,
    whole: str,
    old: dict[str, Entry],
    new: dict[str, Entry],
    again: dict[str, Entry],
) -> None:
    def array(entry: Entry | None) -> Any:
        return load(entry) if entry and "shape" in entry else None

    for part in {**old, **new}:
        if part not in old:
            tally.leave_out(whole + part, "Only the second script has it.")
            continue
        first, second, own = old[part], new.get(part), again.get(part)
        is_array = "shape" in first and second is not None and "shape" in second
        if is_array and second:
            leaf = matching.compare_host_arrays(whole + part, load(first), load(second), tally.tolerance)
        else:
            leaf = numerics.compare_leaf(whole + part, first, second, tally.tolerance)
        if leaf["verdict"] == "different" and not tally.tolerance.exact and _is_a_leftover(part, first, own):
            tally.leave_out(whole + part, "It is a time, a count of iterations or a PRNG key.")
        elif is_array:
            if not (rest := tally.without_noise(leaf, load(first), array(second))):
                continue
            tally.may_be_measured |= rest["verdict"] == "different"
            tally.add_leaf(source, rest, load(first), array(own))
            if rest["verdict"] in ("identical", "close") and matching.is_informative(load(first)):
                tally.agree(source, f"file {whole}" if whole else part.partition(",")[0])
        elif leaf["verdict"] == "different":
            tally.add_leaf(source, leaf)


def _is_a_leftover(name: str, entry: Entry, again: Entry | None) -> bool:
    """A value that is named like a time is one only if the script does not repeat it, as it would a time axis."""
    if "text" in entry:
        return again.get("text") != entry["text"] if again else _A_TIME.search(name) is not None
    array = load(entry)
    if array.dtype == "uint32" and array.shape[-1:] == (2,):
        return True
    if array.size == 1 and not numerics.is_float(array) and matching.AN_EFFORT.search(name):
        return True
    is_repeated = again is not None and "shape" in again and load(again).tobytes() == array.tobytes()
    return _A_TIME.search(name) is not None and array.ndim <= 1 and not is_repeated


COVERED_SHARE = 0.8  # of each side's work, whose results must have been compared
UNUSED_SHARE = 0.5  # up to which un-jitted operations whose results are never used need not be compared
FAR_LESS_WORK = 0.1

_SHOW_IT = "Print the result with all digits, save it, or keep it in a variable at module level or in `main`."
_TITLES = {
    "files": "values in files",
    "figures": "plotted arrays",
    "printed": "printed numbers",
    "variables": "variables",
    "calls": "results of calls",
}


def judge(tally: Tally, read_files: ReadFiles, *, reads_clock: bool) -> tuple[Numerics, Remarks]:
    before, after, remarks = tally.before, tally.after, Remarks()
    found = matching.match(before.results, after.results, tally.tolerance) if before.results and after.results else None
    compared = [value.leaf for value in found.before if value.is_result and value.leaf] if found else []
    if found and not tally.tolerance.is_set:
        tally.negligible = matching.negligible_size(found)
    compare_files(tally, read_files, values_differ_slightly=not all(leaf["bitwise_equal"] for leaf in compared))
    compare_figures(tally)
    logs = [*before.logs, *(tally.again.logs if tally.again else [])]
    values = [*found.before, *found.after] if found else []
    times = [value.array.item() for value in values if value.record.leftover == "a time" and value.array.size == 1]
    labels = tuple(label for side in (before, after) if side.results for label in side.results.time_labels)
    text = printed.compare_printed(
        logs,
        after.logs,
        tally.tolerance,
        remarks,
        reads_clock=reads_clock,
        times=times,
        time_labels=labels,
        measured=tally.measured.printed,
        negligible=tally.negligible,
    )
    _add_printed(tally, text)
    if found:
        _add_conflicts(tally, found)
        _add_agreeing_values(tally, found)
        _add_values_left_out(tally, found)
    else:
        reason = "A script ended without returning to Python, or could not be watched."
        tally.leave_out("variables and the results of calls", reason)
    verdict, decided_by, reason = _decide(tally, found)
    seeded = sorted({name for side in (before, after) if side.results for name in side.results.seeded})
    if verdict == "close" and tally.has_residues:
        reason += f" Numbers below {tally.negligible:.0e} differ, as rounding errors would: see `not_covered`."
    if seeded:
        reason += f" Where a script did not seed `{'` or `'.join(seeded)}`, both got the same seed."
    leaves = sorted(tally.leaves, key=numerics.severity, reverse=True)
    max_ulp = numerics.max_ulp(leaves)
    more = len(tally.covered) - MAX_LISTED
    answer = Numerics(
        verdict=verdict,
        max_ulp=None if verdict == "different" and not max_ulp else max_ulp,  # the difference is not in the arrays
        reason=reason,
        decided_by=decided_by,
        covered=tally.covered[:MAX_LISTED] + ([f"and {more} more"] if more > 0 else []),
        not_covered=tally.not_covered,
        seeded=seeded,
        printed=text,
        leaves=leaves,
        unmatched_arrays=_unmatched_names(found),
    )
    return answer, remarks


def _add_printed(tally: Tally, text: Printed) -> None:
    tally.is_exact &= text["verdict"] != "close"
    tally.may_be_measured |= any(line["verdict"] in ("different", "varies") for line in text["lines"])
    for residue in text["negligible"]:
        tally.leave_out_residue(f"a number in the printed line {residue!r}")
    if count := text["results_compared"]:
        tally.agree("printed", f"{count} printed numbers", count)
    for line in (line for line in text["lines"] if line["verdict"] == "different"):
        has_nan = any(_NOT_FINITE.search(side or "") for side in (line["before"], line["after"]))
        tally.differ("printed", f"The output changed from {line['before']!r} to {line['after']!r}.", is_broken=has_nan)
    if varying := next((line["before"] for line in text["lines"] if line["verdict"] == "varies"), None):
        doubt = f"{varying!r} changes from run to run of the same script, or with its rounding. {TAME_IT}"
        tally.leave_out(f"printed line {varying!r}", "It changes from run to run.", doubt=doubt)
    for lost in text["lost"]:
        doubt = f"Only the first script prints {lost!r}. Print the same results from both."
        tally.leave_out(f"printed line {lost!r}", "Only the first script prints it.", doubt=doubt)
    unmatched = [line for line in text["lines"] if line["verdict"] == "unmatched"]
    are_on_both_sides = any(line["before"] for line in unmatched) and any(line["after"] for line in unmatched)
    if text["verdict"] == "not-compared" and are_on_both_sides:
        doubt = "The scripts print lines that cannot be matched. Print the same results from both."
        tally.leave_out("printed lines", "Some cannot be matched.", doubt=doubt)


def _source(value: Value) -> Source:
    return "variables" if value.record.kind == "variable" else "calls"


def _title(value: Value) -> str:
    """A whole variable or function, and not each of its leaves."""
    if value.record.kind == "variable":
        return "variable " + re.split(r"[.\[]", value.name)[0]
    return f"results of {value.record.role.rpartition(' ')[0]}"


def _add_conflicts(tally: Tally, found: Matching) -> None:
    results = tally.again.results if tally.again else None
    again = {matching.identity(value): value.array for value in matching.values_of(results)} if results else {}
    slight = matching.slight_bits(tally.before.results) if tally.before.results else 0
    for first, second, whole in found.conflicts:
        if not (leaf := tally.without_noise(whole, first.array, second.array)):
            continue
        if first.record.bit & ~slight:
            tally.jax_error = max(tally.jax_error, leaf.get("relative_l2_error") or math.inf)
        else:
            tally.may_be_measured = True
        tally.add_leaf(_source(first), leaf, first.array, again.get(matching.identity(first)))
        if leaf["verdict"] == "close":
            first.counterpart, first.leaf, second.counterpart = second, None, first


def _add_agreeing_values(tally: Tally, found: Matching) -> None:
    """The reply lists variables, and the results of jitted calls that no variable holds."""
    in_variables = {value.record.bit for value in found.before if value.record.kind == "variable"}
    for value in (value for value in found.before if value.counterpart and value.is_informative):
        record, is_from_jax = value.record, bool(value.record.bit)
        is_listed = record.kind == "variable" or (record.kind == "call" and record.bit not in in_variables)
        if not (is_listed or value.is_result):
            continue
        if value.leaf and (is_listed or record.read) and (is_from_jax or value.array.ndim):
            tally.leaves.append(value.leaf)
        if is_from_jax or (value.is_result and value.is_telling):
            tally.agree(_source(value), _title(value) if is_listed else None)
        tally.is_exact &= value.is_whole or not is_listed


def _add_values_left_out(tally: Tally, found: Matching) -> None:
    for name, reason in found.excused[:MAX_LISTED]:
        tally.not_covered.append(Unavailable(what=name, reason=f"It differs. {reason}"))
    for which, side, values in (("first", tally.before, found.before), ("second", tally.after, found.after)):
        for what, reason in side.results.gaps if side.results else ():
            tally.leave_out(what, reason)
        results = (value for value in values if value.is_result and value.is_informative and value.record.bit)
        alone = (value for value in results if not value.counterpart and value.record.kind != "operation")
        if not tally.differences:
            for title in list(dict.fromkeys(map(_title, alone)))[:MAX_LISTED]:
                tally.leave_out(title, f"Only the {which} script has this value.")


def _decide(tally: Tally, found: Matching | None) -> tuple[Agreement, Any, str]:
    """The verdict, the evidence that decided it, and the reason."""
    old, new = tally.before.results, tally.after.results
    if old and new and (old.stopped_at or new.stopped_at) and not _stopped_alike(old, new, tally):
        reason = "--steps ended the scripts at different points, since their steps are not alike. Leave --steps out."
        return "not-compared", "coverage", reason
    if tally.differences and not _is_chaos(tally):
        if old and new and not tally.is_broken and (change := _stream_change(old.randomness, new.randomness)):
            tally.leave_out("all that depends on random numbers", "The random stream changed.")
            reason = (
                f"The edit changes the random stream: {change}. The results differ, as they then must, so they show "
                "neither a fault nor agreement. Pass both scripts the same random numbers to compare them."
            )
            return "not-compared", "random-stream", reason
        source, reason = tally.differences[0]
        return "different", source, reason + _if_slight(tally)
    if doubt := next(iter(tally.doubts), None) or _lack_of_coverage(tally, found):
        return "not-compared", "coverage", doubt
    is_identical = tally.is_exact and all(leaf["verdict"] == "identical" for leaf in tally.leaves)
    *counts, last = (f"{_TITLES[source]} ({count})" for source, count in tally.agreeing.items())
    listed = f"{', '.join(counts)} and {last}" if counts else last
    reason = f"{listed.capitalize()} {'are equal' if is_identical else 'agree within the tolerance'}."
    return "identical" if is_identical else "close", next(iter(tally.agreeing)), reason


def _is_chaos(tally: Tally) -> bool:
    """Whether most arrays that differ do so as much with other rounding, and none of the rest is repeatable.

    One other run gives only a rough spread, so among many such arrays some exceed theirs by chance.
    """
    different = sum(leaf["verdict"] == "different" for leaf in tally.leaves)
    return not tally.is_broken and 0 < different == tally.unsteady["different"] < tally.unsteady["not-compared"]


def _differing_errors(leaves: list[Leaf]) -> list[float]:
    return [leaf.get("relative_l2_error") or math.inf for leaf in leaves if leaf["verdict"] == "different"]


def largest_difference(answer: Numerics) -> float:
    """The largest relative error among the arrays that differ. It is 0 when only printed numbers do."""
    return max(_differing_errors(answer["leaves"]), default=0.0)


def differs_slightly(answer: Numerics) -> bool:
    """A printed residual is small itself, so it may differ by about as much as the arrays that agree."""
    errors = (leaf.get("max_abs_error") or 0 for leaf in answer["leaves"] if leaf["verdict"] == "close")
    tolerance = Tolerance(rtol=SLIGHT_ERROR, atol=printed.SPREAD_FACTOR * max(errors, default=0))
    lines = (line for line in answer["printed"]["lines"] if line["verdict"] == "different")
    return largest_difference(answer) <= SLIGHT_ERROR and all(printed.is_within(line, tolerance) for line in lines)


def _if_slight(tally: Tally) -> str:
    """Two sentences, with a space before them, if only arrays differ, and by so little that no printed result does."""
    errors = _differing_errors(tally.leaves)
    is_slight = len(errors) == len(tally.differences) and max(errors) < SLIGHT_ERROR and not tally.is_broken
    if not (is_slight and tally.agreeing["printed"]) or tally.tolerance.is_set:
        return ""
    return (
        f" No array differs by more than {max(errors):.2g}, and the printed results agree. A small real change, such "
        "as another epsilon, looks like that, but so does rounding that tips one `relu` or `max` during training."
    )


def _lack_of_coverage(tally: Tally, found: Matching | None) -> str | None:
    """Why what agrees does not stand for the scripts' real computation, if it does not."""
    old, new = tally.before.results, tally.after.results
    if old and new and found:
        on_host = (value for value in found.before if value.counterpart and not value.record.bit)
        shows_what_was_read = tally.agreeing.keys() & {"files", "figures", "printed"} or any(
            value.is_result and value.is_telling for value in on_host
        )
        for which, results, values in (("first", old, found.before), ("second", new, found.after)):
            bits = matching.covered_bits(values)
            if shows_what_was_read and not tally.has_residues:  # which may be all that the work led to
                bits |= matching.finite_reads(values, results.read_by_host)
            missed = [site for site in results.work if not site.bits & bits]
            if _is_much(missed, results, 1 - COVERED_SHARE):
                missed = _without_unused_work(tally, missed, results, values)
            if _is_much(missed, results, 1 - COVERED_SHARE):
                site = max(missed, key=lambda site: site.elements)
                name = _name(site)
                cause, remedy = _why_not_covered([value for value in values if _stems_from(value, site.bits)])
                tally.leave_out(name, cause)
                if new.total_work < FAR_LESS_WORK * old.total_work:
                    cause += (
                        f" The second script does only {new.total_work / old.total_work:.0%} of the first one's work."
                    )
                return f"No result of {name} in the {which} script could be compared. {cause} {remedy}"
    if not tally.agreeing:
        return f"No result could be compared: counts, NaNs and empty arrays prove nothing. {_SHOW_IT}"
    return None


def _is_much(sites: list[Work], results: ScriptResults, share: float) -> bool:
    return sum(site.elements for site in sites) > share * results.total_work


def _name(site: Work) -> str:
    return f"`{site.name}`" + (f" at {show_path(site.at.file)}:{site.at.line}" if site.at else "")


def _without_unused_work(tally: Tally, missed: list[Work], results: ScriptResults, values: list[Value]) -> list[Work]:
    """`jit` drops operations whose results go nowhere. Where those are most of the work, they are a benchmark."""
    used = results.read_by_host | matching.bits_of(value for value in values if value.record.kind != "operation")
    unused = [site for site in missed if not site.bits & used]
    if not unused or _is_much(unused, results, UNUSED_SHARE):
        return missed
    tally.leave_out(_name(max(unused, key=lambda site: site.elements)), "The script never uses its result.")
    return [site for site in missed if site.bits & used]


def _stems_from(value: Value, bits: int) -> bool:
    return bool((value.record.bit | value.record.ancestors) & bits)


def _why_not_covered(values: list[Value]) -> tuple[str, str]:
    """The cause and the remedy, given all the values that stem from a call which is not covered."""
    results = [value for value in values if value.is_result]
    if any(value.is_informative for value in results):
        return (
            "The other script has no such value.",
            "Check that it still does this work, and keeps or prints the result.",
        )
    if any(value.array.size and matching.is_all_non_finite(value.array) for value in results):
        return (
            "Its results are NaN or infinite.",
            "Find the cause with `diagnose`, or use inputs that give finite results.",
        )
    if results:
        return "Its results are only zeros, counts or empty arrays.", "Use inputs that give other results."
    return "None of its results could be kept.", _SHOW_IT


def _unmatched_names(found: Matching | None) -> dict[str, list[str]]:
    sides = (found.before, found.after) if found else ([], [])
    old, new = (
        {value.name for value in values if value.record.kind == "variable" and value.array.ndim} for values in sides
    )
    return {
        role: sorted({re.sub(r"\[\d+\]", "[*]", name) for name in names})
        for role, names in (("before", old - new), ("after", new - old))
    }


def _stopped_alike(old: ScriptResults, new: ScriptResults, tally: Tally) -> bool:
    """Whether --steps stopped both scripts, and either they agree, or they did about as much work."""
    are_as_long = max(old.total_work, new.total_work) <= 2 * min(old.total_work, new.total_work)
    return bool(old.stopped_at and new.stopped_at) and (are_as_long or not tally.differences)


def _stream_change(old: Randomness, new: Randomness) -> str | None:
    """How as many random numbers are drawn in another way, if they are. Keys that stop advancing are no such change."""
    if not old.numbers or not math.isclose(old.numbers, new.numbers, rel_tol=0.01):
        return None
    old_draws, new_draws = (sum(side.draws.values()) for side in (old, new))
    if old.derived_keys + 1 >= old_draws and new.derived_keys + 1 < new_draws:
        return None
    if old.draws != new.draws and old_draws != new_draws:
        return f"it makes {new_draws:g} draws where the first script makes {old_draws:g}"
    is_rearranged = old.derivations.keys() != new.derivations.keys()
    return "it derives its keys in another way" if is_rearranged and old.draws == new.draws else None
