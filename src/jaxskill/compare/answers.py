"""What every comparison shares: its settings, the form of its answer, and what changed in the compiled programs."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from jaxskill import hlo
from jaxskill.answer import Gate, Location, Remarks, Unavailable
from jaxskill.errors import BadInput
from jaxskill.hlo.model import tuple_of

GATES = ("slower", "same", "inconclusive", "different", "close", "not-compared")

Agreement = Literal["identical", "close", "different", "not-compared"]


@dataclass(frozen=True)
class Tolerance:
    exact: bool = False
    rtol: float | None = None
    atol: float | None = None
    max_ulp: int | None = None

    @property
    def is_set(self) -> bool:
        return self != Tolerance()


@dataclass(frozen=True)
class Settings:
    tolerance: Tolerance
    margin: float
    budget_s: float
    runs: int
    regimes: tuple[str, ...]
    grad: bool
    oracle: bool
    jit: bool | None
    eager: bool
    one_at_a_time: bool
    diagnose: bool
    steps: int | None
    argv: tuple[str, ...]  # the command's own arguments

    def more_samples(self, option: Literal["--runs", "--budget"]) -> Remarks:
        """Suggest the same command with more samples, for a timing that is inconclusive."""
        remarks = Remarks()
        more = max(5, 2 * self.runs) if option == "--runs" else max(4, 4 * self.budget_s)
        end = self.argv.index("--") if "--" in self.argv else len(self.argv)
        kept = [
            word
            for previous, word in itertools.pairwise(("", *self.argv[:end]))
            if option not in (previous, word.partition("=")[0])
        ]
        remarks.suggest(
            "get a verdict on speed from more samples", "compare", *kept, f"{option}={more:g}", *self.argv[end:]
        )
        return remarks


class Worst(TypedDict):
    index: list[int]
    before: float | str
    after: float | str


class NonFinite(TypedDict):
    nan_before: int
    nan_after: int
    inf_before: int
    inf_after: int
    same_places: bool
    everywhere: bool  # nothing but NaN on both sides


class _LeafDetails(TypedDict, total=False):
    regime: str
    change: Literal["added", "removed", "shape", "dtype", "value"]
    type_after: str
    max_ulp: int | None
    max_abs_error: float | None
    l2_error: float | None
    relative_l2_error: float | None
    outside_tolerance: int
    rtol: float
    worst: Worst
    non_finite: NonFinite
    zero_signs_differ: int


class Leaf(_LeafDetails):
    name: str
    verdict: Agreement
    type: str
    bitwise_equal: bool


class Regime(TypedDict):
    name: str
    verdict: Agreement
    max_ulp: int | None
    relative_l2_error: float | None


class OracleRow(TypedDict):
    """Relative L2 errors against the oracle, in the leaf where either is largest."""

    regime: str
    leaf: str
    before_error: float | None
    after_error: float | None


class Narrowing(TypedDict):
    dtype: str
    location: Location | None


class Oracle(TypedDict):
    float64: bool | None
    reason: str
    nearer: Literal["before", "after", "neither"] | None
    errors: list[OracleRow]
    narrowed_at: list[Narrowing]


class PrintedLine(TypedDict):
    before: str | None
    after: str | None
    verdict: Literal["close", "different", "timing", "varies", "unmatched"]


class Printed(TypedDict):
    verdict: Agreement
    numbers_compared: int
    results_compared: int  # those of them that agree, and are neither counts nor NaN
    lost: list[str]  # results that only the first script prints
    negligible: list[str]  # lines of the first side whose differing numbers are zero to within rounding
    lines: list[PrintedLine]  # those that are not identical


class FirstDifference(TypedDict):
    """The first line on each side whose value has no counterpart on the other."""

    before: Location | None
    after: Location | None


class _NumericsDetails(TypedDict, total=False):
    decided_by: Literal["files", "figures", "printed", "variables", "calls", "coverage", "random-stream"] | None
    seeded: list[str]  # the generators on the host that were given the same entropy on both sides
    covered: list[str]
    not_covered: list[Unavailable]
    first_difference: FirstDifference | None
    leaves: list[Leaf]
    regimes: list[Regime]
    structure: dict[str, str]
    oracle: Oracle
    printed: Printed
    unmatched_arrays: dict[str, list[str]]


class Numerics(_NumericsDetails):
    verdict: Agreement
    max_ulp: int | None
    reason: str


def not_compared(reason: str) -> Numerics:
    return Numerics(verdict="not-compared", max_ulp=None, reason=reason)


def gate_on(timing: str, numerics: str, fail_on: tuple[str, ...]) -> Remarks:
    verdicts = {"timing": timing, "numerics": numerics}
    tripped = [f"{part}: {verdict}" for part, verdict in verdicts.items() if verdict in fail_on]
    remarks = Remarks(Gate(tripped=bool(tripped), reason="; ".join(tripped) or f"no verdict is {' or '.join(fail_on)}"))
    for asked, unknown in (("slower", "inconclusive"), ("different", "not-compared")):
        if asked in fail_on and unknown in verdicts.values() and not tripped:
            remarks.warn(
                "gate-undecided", f"`{asked}` could not be ruled out. Add {unknown} to --fail-on to fail on that too."
            )
    return remarks


def match(old: Sequence[Any], new: Sequence[Any], keys: Sequence[Callable[[Any], Hashable]]) -> list[tuple[Any, Any]]:
    """Pair by the first key, then what is left by the next. What has no partner is paired with None."""
    pairs: list[tuple[Any, Any]] = []
    for key in keys:
        waiting: dict[Hashable, list[Any]] = defaultdict(list)
        for item in reversed(new):
            waiting[key(item)].append(item)
        left = []
        for item in old:
            if key(item) is not None and waiting[key(item)]:
                pairs.append((item, waiting[key(item)].pop()))
            else:
                left.append(item)
        unpaired = {id(item) for items in waiting.values() for item in items}
        old, new = left, [item for item in new if id(item) in unpaired]
    return [*pairs, *((item, None) for item in old), *((None, item) for item in new)]


class Figures(TypedDict, total=False):
    """What was measured on one side. Each kind of comparison fills its own fields."""

    target: str
    python: str
    jax_version: str | None
    backend: str | None
    device: str | None
    called: Literal["as-written", "under-jit", "eager"]
    first_call_ms: float
    compile_count: int | None
    compile_ms: float | None
    median_ms: float | None
    donated: list[str]
    wall_ms: float | None
    step: str | None
    step_ms: float | None
    step_count: int | None
    busy_ms: float | None
    peak_rss_bytes: int | None
    peak_device_bytes: int | None
    run_folder: str


class FindingRow(TypedDict):
    kind: str
    severity: str
    location: Location | None
    code: str | None
    message: str


class Findings(TypedDict):
    gone: list[FindingRow]
    appeared: list[FindingRow]
    remaining: list[FindingRow]


class Answer(TypedDict):
    mode: Literal["functions", "function", "eager", "scripts", "traces", "runs"]
    unavailable: list[Unavailable]


# What changed in the compiled programs

_METADATA = re.compile(r',? metadata=\{(?:[^{}"]|"(?:\\.|[^"\\])*")*\}')
_NAME = re.compile(r"%[\w.-]+")


class Change(TypedDict):
    before: int | None
    after: int | None


class OpcodeChange(Change):
    opcode: str


class CollectiveChange(TypedDict):
    kind: str
    count: Change
    bytes: Change


class Compiled(TypedDict):
    """Sums over a side's programs, each run once; the sizes in bytes are those of its largest program."""

    same_hlo: bool
    programs: Change
    flops: Change
    flops_are_lower_bounds: bool
    bytes_accessed: Change
    temp_bytes: Change
    total_bytes: Change  # arguments, outputs and temporaries, less what is donated
    instructions: Change
    fusions: Change
    collectives: list[CollectiveChange]
    opcodes: list[OpcodeChange]  # those whose count changed


@dataclass(frozen=True)
class CompiledProgram:
    summary: hlo.Summary
    form: object  # equal for programs that differ only in names and source lines
    memory: Mapping[str, int | None]
    arguments: str  # their shapes, largest first


def compiled_program(
    module: hlo.Module, text: str | None = None, memory: Mapping[str, int] | None = None
) -> CompiledProgram:
    summary = hlo.summarize(module, rows=0)
    sizes: dict[str, Any] = dict(summary["memory"])
    form = _form_of_text(text) if text else _form_of_module(module)
    shapes = sorted(
        (leaf for one in module.entry.parameters for leaf in one.shape.leaves()), key=lambda s: (-s.elements, s.dims)
    )
    arguments = f"{sum(shape.elements for shape in shapes)} elements in {tuple_of(shapes).brief(3)}"
    return CompiledProgram(
        summary, form, memory or {key.removesuffix("_bytes"): size for key, size in sizes.items()}, arguments
    )


def _form_of_text(text: str) -> str:
    header, *lines = text.splitlines()
    code = [line.partition(" (")[0] if line.endswith("{") else line for line in lines if "%" in line]
    numbers: dict[str, int] = {}
    body = _METADATA.sub("", "\n".join(line for line in code if not line[0].isdigit()))
    return header.partition(",")[2] + _NAME.sub(lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", body)


def _form_of_module(module: hlo.Module) -> str:
    numbers = {instruction: number for number, instruction in enumerate(module.instructions())}
    rows = [(op.opcode, str(op.shape), [numbers[x] for x in op.operands], op.attributes) for op in numbers]
    return repr((module.aliased_outputs, rows))


def compiled_changes_of_records(
    before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]], unavailable: list[Unavailable]
) -> Compiled | None:
    """Compare the programs that the probe wrote out."""

    def read(record: Mapping[str, Any]) -> CompiledProgram:
        text = Path(record["file"]).read_text(encoding="utf-8")
        return compiled_program(hlo.parse_text(text), text, record["memory"])

    try:
        return compiled_changes([read(record) for record in before], [read(record) for record in after], unavailable)
    except (BadInput, OSError) as error:
        unavailable.append(Unavailable(what="compiled", reason=str(error)))
        return None


def compiled_changes(
    before: Sequence[CompiledProgram], after: Sequence[CompiledProgram], unavailable: list[Unavailable]
) -> Compiled | None:
    if not before or not after:
        reason = f"No compiled program was seen {'after' if before else 'before' if after else 'on either side'}."
        unavailable.append(Unavailable(what="compiled", reason=reason))
        return None
    sides = [_totals(before), _totals(after)]

    def change(key: object, missing: int | None = 0) -> Change:
        return Change(before=sides[0].get(key, missing), after=sides[1].get(key, missing))

    keys = [key for key in {**sides[0], **sides[1]} if isinstance(key, tuple)]
    moved = {key[1]: abs(sides[0][key] - sides[1][key]) for key in keys if key[0] == "opcode"}
    return Compiled(
        same_hlo=Counter(program.form for program in before) == Counter(program.form for program in after),
        programs=Change(before=len(before), after=len(after)),
        flops=change("flops"),
        flops_are_lower_bounds=any(program.summary["cost_is_lower_bound"] for program in [*before, *after]),
        bytes_accessed=change("bytes_accessed"),
        temp_bytes=change("temp", None),
        total_bytes=change("total", None),
        instructions=change("instruction_count"),
        fusions=change("fusion_count"),
        collectives=[
            CollectiveChange(kind=kind, count=change(("count", kind)), bytes=change(("bytes", kind)))
            for what, kind in keys
            if what == "count"
        ],
        opcodes=[
            {"opcode": opcode, **change(("opcode", opcode))}
            for opcode in sorted(moved, key=lambda opcode: -moved[opcode])
            if moved[opcode]
        ],
    )


def _totals(programs: Sequence[CompiledProgram]) -> Counter[Any]:
    totals: Counter[Any] = Counter()
    for program in programs:
        summary, memory = program.summary, program.memory
        for key in ("flops", "bytes_accessed", "instruction_count", "fusion_count"):
            totals[key] += summary[key]
        totals.update({("opcode", opcode): count for opcode, count in summary["opcodes"].items()})
        for row in summary["collectives"]:
            totals.update({("count", row["kind"]): row["count"], ("bytes", row["kind"]): row["bytes"]})
        if memory["temp"] is not None:
            held = sum(memory[part] or 0 for part in ("argument", "output", "temp")) - (memory["alias"] or 0)
            totals["temp"], totals["total"] = max(totals["temp"], memory["temp"]), max(totals["total"], held)
    return totals
