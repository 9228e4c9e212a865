"""What becomes of large arrays: what a step holds, whether an argument could have been donated, and what piles up."""

from __future__ import annotations

import os
import re
import weakref
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import field
from pathlib import Path
from typing import Any

import jax

from .. import records
from ..diagnosis_records import STEPS, SavedStep
from ..hooks import events, internals
from ..hooks.events import Budget, Bus, Function, Program
from ..hooks.internals import size_bytes
from ..host import now
from ..program import graphs, outline
from ..records import Floors, LargeArgument, LargeFunction, MemorySample, Share, record

MAX_FUNCTIONS = 50
SMALLEST_PART = 16  # an argument is followed from this fraction of the floor, since several may add up to it
MAX_REMEMBERED_RESULTS = 20_000

LOCATED_ARRAYS = 400  # in each sample; the others are taken to be like them
ALWAYS_LOCATED = 50  # the largest
LINES_PER_SAMPLE = 12
KEPT_SAMPLES = 120
LOOPING_CALLS = 8  # an eager operation that has run this often is in a loop


@record(eq=False)
class _Candidate:
    """An argument that is not donated although results have its types. Its largest array stands for it."""

    row: LargeArgument
    index: int
    passed: deque[tuple[weakref.ref[Any], bool]] = field(default_factory=deque)  # and whether in the first call


class DonationWatcher:
    """For large arguments that a result could reuse: does the caller really let go of them?"""

    NAME = "donation"

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._budget = Budget(share=0.01, allowance_s=0.05)
        self._record = records.Donation()
        self._functions: set[Function] = set()
        self._programs: dict[Program, tuple[LargeFunction, list[_Candidate]]] = {}
        self._donors: dict[Function, list[str]] = {}
        self._watched: dict[int, tuple[weakref.ref[Any], _Candidate]] = {}  # arrays that donation would have deleted
        self._results: dict[int, weakref.ref[Any]] = {}
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.Dispatch, self._dispatched)
        bus.subscribe(self.NAME, events.HostRead, lambda read: self._used([read.array] if read.how else []))
        bus.recorder.keep(records.DONATION, lambda: self._record)

    def _compiled(self, event: events.Compiled) -> None:
        program, function = event.program, event.function
        if program is None or function.kind != "jit":
            return
        if any(program.donated):
            donated = (name for name, flag in zip(program.input_names, program.donated, strict=True) if flag)
            self._donors[function] = sorted(set(map(_argument_name, donated)))
        if program.footprint < Floors.DONATION_BYTES:
            return
        if len(self._record.functions) >= MAX_FUNCTIONS:
            self._bus.gap(self.NAME, f"Only the first {MAX_FUNCTIONS} programs with large arguments were followed.")
            return
        floor = Floors.DONATION_BYTES // SMALLEST_PART
        arguments = [one for one in _match_with_results(program) if one.row.donated or one.row.matched_bytes >= floor]
        if arguments:
            rows = [one.row for one in arguments]
            free_bytes = sum(map(size_bytes, program.outputs)) - sum(row.matched_bytes for row in rows if row.donated)
            self._record.functions.append(
                LargeFunction(function.name, function.source, program.stack, rows, free_bytes)
            )
            self._programs[program] = self._record.functions[-1], [one for one in arguments if not one.row.donated]
            self._functions.add(function)

    def _dispatched(self, call: events.Dispatch) -> None:
        function = call.site.function
        if function in self._donors:
            self._record.last_donor = records.Donor(function.name, self._donors[function], call.site.stack)
        if not (self._watched or function in self._functions):
            return
        if not self._budget.allows():
            self._bus.gap(
                self.NAME, "To save time, only some calls were checked for arrays that they reuse.", sampled=True
            )
            return
        with self._budget.spending():
            leaves = call.arguments().leaves
            self._used(leaves)
            program = call.find_program() if function in self._functions else None
            if program in self._programs:
                row, candidates = self._programs[program]
                row.calls, row.stack = function.calls, call.site.stack
                for candidate in candidates:
                    self._passed(candidate, leaves[candidate.index])
                self._remember(call.results())

    def _remember(self, results: list[Any]) -> None:
        alive = {key: reference for key, reference in self._results.items() if reference() is not None}
        self._results = alive if len(alive) < MAX_REMEMBERED_RESULTS else {}
        self._results.update({id(one): weakref.ref(one) for one in results if isinstance(one, jax.Array)})

    def _used(self, values: Iterable[Any]) -> None:
        for value in values:
            if (entry := self._watched.get(id(value))) and entry[0]() is value:
                entry[1].row.used_later = True
                del self._watched[id(value)]

    def _passed(self, candidate: _Candidate, value: Any) -> None:
        row, key = candidate.row, id(value)
        if not isinstance(value, jax.Array) or row.used_later:
            return
        row.seen += 1
        row.fed_back += key in self._results and self._results[key]() is value
        reference = weakref.ref(value, lambda _: self._watched.pop(key, None))
        self._watched[key] = reference, candidate
        passed = candidate.passed
        passed.append((reference, row.seen == 1))
        while passed and (passed[0][0]() is None or len(passed) > Floors.DONATION_GRACE_CALLS):
            reference, is_first = passed.popleft()
            if reference() is None:
                row.dropped += 1
            elif is_first:
                row.first_kept = True
            else:
                row.kept += 1


def _match_with_results(program: Program) -> list[_Candidate]:
    """Each argument, with how much of it results could reuse. The donated ones have the first claim on them."""
    free = Counter(map(graphs.type_text, program.outputs))
    leaves: dict[str, list[int]] = {}
    for index, name in enumerate(program.input_names):
        leaves.setdefault(_argument_name(name), []).append(index)
    sizes, texts = list(map(size_bytes, program.inputs)), list(map(graphs.type_text, program.inputs))
    largest = {
        name: max(((sizes[index], index) for index in indices if free[texts[index]]), default=(0, 0))[1]
        for name, indices in leaves.items()
    }
    found = {}
    for name in sorted(leaves, key=lambda name: not program.donated[leaves[name][0]]):
        donated = program.donated[leaves[name][0]]
        types = Counter((texts[index], sizes[index]) for index in leaves[name])
        matched = {kind: min(count, free[kind[0]]) for kind, count in types.items()}
        total, matched_bytes = (sum(size * count for (_, size), count in one.items()) for one in (types, matched))
        found[name] = _Candidate(LargeArgument(name, donated, total, matched_bytes), largest[name])
        if donated:
            free.subtract({text: count for (text, _), count in matched.items()})
    return [found[name] for name in leaves]


def _argument_name(path: str) -> str:
    """`state` for `state.params['w']`, but `args[0]` for `args[0].params`."""
    match = re.match(r"(kw|flat_)?args\[[^]]*\]|[^.\[]+", path)
    return match[0] if match else path


class GrowthWatcher:
    """Samples the live arrays now and then, by the line that made them."""

    NAME = "growth"

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._budget = Budget(share=0.005, allowance_s=0.03)
        self._record = records.Growth()
        self._gap_s = 0.0
        bus.subscribe(self.NAME, events.SampledDispatch, self._dispatched)
        bus.subscribe(self.NAME, events.Crashed, self._sample)
        bus.subscribe(self.NAME, events.Finished, self._sample)
        bus.recorder.keep(records.GROWTH, lambda: self._record)

    def _dispatched(self, event: events.SampledDispatch) -> None:
        site, samples = event.call.site, self._record.samples
        is_looping = site.function.kind != "op" or site.count >= LOOPING_CALLS
        is_due = not samples or now() - self._bus.recorder.started - samples[-1].time_s >= self._gap_s
        if is_looping and is_due and self._budget.allows():
            with self._budget.spending():
                self._sample(event)

    def _sample(self, event: object) -> None:
        if not internals.backend_started():
            return
        arrays = jax.live_arrays()
        sizes = list(map(size_bytes, arrays))
        lines = self._by_line(arrays, sizes) if sum(sizes) >= Floors.GROWTH_BYTES else {}
        time, samples = now() - self._bus.recorder.started, self._record.samples
        samples.append(MemorySample(time, self._bus.totals.jitted_calls, sum(sizes), lines))
        if len(samples) > KEPT_SAMPLES:
            self._record.samples, self._gap_s = samples[::2], (time - samples[0].time_s) / KEPT_SAMPLES

    def _by_line(self, arrays: list[Any], sizes: list[int]) -> dict[str, Share]:
        """The lines that hold most. Of many arrays, an even sample is located, and each stands for its neighbours."""
        negligible = sum(sizes) / len(sizes) / 8
        ranked = sorted(((size, index) for index, size in enumerate(sizes) if size >= negligible), reverse=True)
        stride = 1 + len(ranked) // LOCATED_ARRAYS
        lines: dict[str, Share] = {}
        for weight, chosen in ((1, ranked[:ALWAYS_LOCATED]), (stride, ranked[ALWAYS_LOCATED::stride])):
            for size, index in chosen:
                if stack := internals.traceback_frames(arrays[index].traceback):
                    key = f"{stack[0].file}:{stack[0].line}"
                    self._record.lines.setdefault(key, records.AllocatingLine(stack, graphs.type_text(arrays[index])))
                    before = lines.get(key, Share(0, 0))
                    lines[key] = Share(before.bytes + size * weight, before.arrays + weight)
        return dict(sorted(lines.items(), key=lambda item: -item[1].bytes)[:LINES_PER_SAMPLE])


MAX_SAVED_STEPS = 6
SMALLEST_STEP_BYTES, SMALLEST_STEP_WORK = 2 << 20, 1e7  # its memory, or else its FLOPs and bytes
LARGER = 2  # how many times more memory a function's later compile must need, to be saved too
MAX_CONSTANT_BYTES = 32 << 20  # the compiled module holds a copy of them


class InsideWatcher:
    """Saves the larger compiled functions before their first call, which may be the one that runs out of memory."""

    NAME = "inside"

    def __init__(self, bus: Bus) -> None:
        self._bus, self._files = bus, 0
        self._saved: dict[Function, SavedStep] = {}
        bus.subscribe(self.NAME, events.DispatchStarted, self._dispatching)
        bus.recorder.keep(STEPS, self._snapshot)

    def _snapshot(self) -> list[SavedStep]:
        for function, saved in self._saved.copy().items():
            saved.calls = function.calls
        return list(self._saved.values())

    def _dispatching(self, event: events.DispatchStarted) -> None:
        program, executable = event.program, event.executable
        if program is None or program.calls or program.function.kind == "op" or (jaxpr := program.jaxpr()) is None:
            return
        needed_bytes = program.footprint + (internals.temp_bytes(executable) or 0)
        if needed_bytes < SMALLEST_STEP_BYTES and internals.estimated_work(executable) < SMALLEST_STEP_WORK:
            return
        is_full = program.function not in self._saved and len(self._saved) >= MAX_SAVED_STEPS
        rival = min(self._saved, key=lambda one: self._saved[one].needed_bytes or 0) if is_full else program.function
        if is_full:
            self._bus.gap(self.NAME, f"Only the {MAX_SAVED_STEPS} largest functions were looked into.", sampled=True)
        if rival in self._saved and needed_bytes < LARGER * (self._saved[rival].needed_bytes or 0):
            return
        self._saved.pop(rival, None)
        self._saved[program.function] = self._save(event, program, jaxpr)

    def _save(self, event: events.DispatchStarted, program: Program, jaxpr: Any) -> SavedStep:
        self._files += 1
        executable, stem = event.executable, os.path.join(self._bus.recorder.folder, f"step-{self._files}")
        leaves, device = event.args[len(event.args) - len(program.inputs) :], executable.local_devices()[0]
        shardings = [getattr(leaf, "sharding", None) for leaf in leaves]
        devices = max([len(executable.local_devices()), *(len(one.device_set) for one in shardings if one)])
        is_large = (size_bytes(aval) * SMALLEST_PART**2 >= program.footprint for aval in program.inputs)
        made = [internals.made_at(leaf) if large else [] for leaf, large in zip(leaves, is_large, strict=True)]
        saved = outline.save_step(program, jaxpr, shardings, made, devices, stem)
        saved.platform, saved.device_kind = device.platform, device.device_kind
        saved.limit_bytes = (internals.allocator(device) or {}).get("bytes_limit")
        sizes = executable.get_compiled_memory_stats()
        saved.count_memory(
            *(getattr(sizes, f"{part}_size_in_bytes") for part in ("argument", "output", "alias", "temp"))
        )
        if program.hoisted or internals.constant_bytes(internals.nested(jaxpr)) <= MAX_CONSTANT_BYTES:
            saved.hlo = f"step-{self._files}.hlo.pb"
            Path(f"{stem}.hlo.pb").write_bytes(executable.hlo_modules()[0].as_serialized_hlo_module_proto())
        return saved
