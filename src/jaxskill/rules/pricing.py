"""Share the time that the host was blocked on the device among the equations that the device ran.

The profile's windows say which of XLA's ops took it, and each op is matched to equations by its line and primitive.
Where no window saw the work, a rough cost of each equation stands in.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from jaxskill import runs
from jaxskill.probe import diagnosis_records
from jaxskill.probe.diagnosis_records import Node, Outline, SavedProgram, Turns, Window, Work
from jaxskill.probe.frames import Frame, Stack, plain_name
from jaxskill.step import HOLDERS, INPUTS, LOOPS, UPDATES, VIEWS, Graph, read_outline, size

if TYPE_CHECKING:
    from jaxskill import hlo

UNKNOWN_TURNS = 100
TELLING_SHARE = 0.2  # of the blocked time in a window, that its ops must cover
# Dispatching takes at most this long. A call that takes longer is computing, or is waiting for room in the queue.
CALL_S, LEAF_S, HOST_BYTE_S = 3e-4, 1e-5, 2e-9

_SLICES = ("slice", "dynamic_slice", "gather", "iota", "split")
_TRANSCENDENTAL = ("exp", "log", "tanh", "sin", "cos", "pow", "logistic", "erf", "erf_inv", "log1p", "random_bits")
_PRIMITIVES_OF_OPCODES = {
    "convolution": ("conv_general_dilated",),
    "dot": ("dot_general",),
    "sort": ("sort",),
    "reduce-window": ("reduce_window_sum", "reduce_window_max", "reduce_window_min", "cumsum"),
    "copy": UPDATES,
}
_FLOPS_PER_ELEMENT = 16  # in the time that a plain operation takes for one element
_OP_ELEMENTS = 8  # what running any operation at all costs


@dataclass
class OpTime:
    """An op that XLA inserted, such as a copy or a collective."""

    instruction: hlo.Instruction
    in_loop: bool
    seconds: float = 0.0


class Priced(Graph):
    """A program's equations, each with its part of the device's time."""

    def __init__(self, saved: SavedProgram, outline: Outline, works: list[Work]) -> None:
        super().__init__(outline, works[0].stack if works else [])
        self.saved, self.works = saved, works
        self.seconds = [0.0] * len(self.nodes)
        self.looped_s = [0.0] * len(self.nodes)  # the part that XLA really ran inside a loop
        self.inserted: dict[hlo.Instruction, OpTime] = {}
        self.total_s = self.steady_s = self.estimated_s = 0.0

    @property
    def name(self) -> str:
        return self.saved.name

    @property
    def calls(self) -> int:
        return sum(work.calls for work in self.works)

    def callbacks(self) -> list[int]:
        """Those that a library keeps in a branch, to raise an error, are left out."""
        found = (index for index, node in enumerate(self.nodes) if node.primitive.endswith(("callback", "debug_print")))
        return [index for index in found if not (self.nodes[index].is_library_part and self._is_in_branch(index))]

    def _is_in_branch(self, index: int) -> bool:
        return any(self.nodes[holder].primitive == "cond" for holder in self.holders(index))

    def cost(self, indexes: Iterable[int]) -> float:
        return sum(self.seconds[index] for index in set(indexes))

    def steady_part(self, seconds: float) -> float:
        return seconds * self.steady_s / self.total_s if self.total_s else 0.0

    def turns(self, index: int, primitive: str | None = None) -> Turns | None:
        wanted = primitive or self.nodes[index].primitive
        same = (one for one in self.saved.turns if one.primitive == wanted)
        at_line = (one for one in same if one.stack[:1] == self.origin(index).stack[:1])
        return max(at_line, key=lambda one: one.most, default=None)

    def repeats(self, index: int) -> int:
        """Roughly how often a node runs in one call."""
        return math.prod(self._length(one) for one in self.holders(index) if self.nodes[one].primitive in LOOPS)

    @functools.cache  # noqa: B019  # it lives as long as the command
    def _length(self, loop: int) -> int:
        counted = self.turns(loop)
        return self.nodes[loop].length or (counted.most if counted else 0) or UNKNOWN_TURNS

    def largest_constant_work(self, at_least: float) -> int | None:
        """The heaviest node that depends on no argument."""
        fixed = set(range(len(self.nodes))) - self.dependents(self.where("argument", "carry"))
        return max(
            (index for index in fixed if self.weights[index] >= at_least), key=self.weights.__getitem__, default=None
        )

    @functools.cached_property
    def weights(self) -> list[float]:
        """A rough time for each node, over all of its turns."""
        return [self._weight(node) * self.repeats(index) for index, node in enumerate(self.nodes)]

    def _weight(self, node: Node) -> float:
        if node.primitive in (*INPUTS, *HOLDERS, *VIEWS) or node.is_library_part:
            return 0.0
        elements = size(node)
        if node.primitive in UPDATES[:-2]:
            elements = max((size(self.nodes[operand]) for operand in node.operands[1:]), default=0)
        elif node.primitive not in _SLICES:
            elements = max([elements, *(size(self.nodes[operand]) for operand in node.operands)])
        if node.primitive in _TRANSCENDENTAL:
            elements *= 4
        return _OP_ELEMENTS + elements + node.flops / _FLOPS_PER_ELEMENT

    @functools.cached_property
    def _by_line(self) -> dict[tuple[str, int], list[int]]:
        found = defaultdict(list)
        for index, node in enumerate(self.nodes):
            if node.primitive not in INPUTS and (line := self.line(index)):
                found[line[:2]].append(index)
        return found

    def match(self, instruction: hlo.Instruction) -> list[int]:
        """The nodes that an op may stand for."""
        from jaxskill import hlo

        main, place = hlo.costliest(instruction), hlo.locate(instruction)
        is_one_line = len(self._by_line) == 1
        on_line = (
            next(iter(self._by_line.values())) if is_one_line else self._by_line.get(place[:2], []) if place else []
        )
        if instruction.opcode in ("while", "call", "conditional"):
            return [index for index in on_line if self.nodes[index].primitive in HOLDERS] or on_line
        parts = [part for called in instruction.called for part in called.instructions] or [instruction]
        unplaced = (part for part in (instruction, *parts) if not part.op_name or part.opcode == "copy")
        rewritten = next((part for part in unplaced if part.opcode in _PRIMITIVES_OF_OPCODES), None)
        if rewritten:
            alike = self.where(*_PRIMITIVES_OF_OPCODES[rewritten.opcode])
            sized = [index for index in alike if size(self.nodes[index]) == rewritten.shape.elements]
            if found := sized or (alike if rewritten.opcode != "copy" else []):
                return [index for index in found if index in on_line] or found
        same = [index for index in on_line if self.nodes[index].primitive == main.primitive]
        if not same and (place is None or place.borrowed):
            same = self.where(main.primitive)
        largest = max(leaf.elements for leaf in main.shape.leaves()) if main.shape.leaves() else 0
        found = [index for index in same if size(self.nodes[index]) == largest] or same or on_line
        if not found and _is_in_loop(instruction):  # such as a copy of what the loop carries
            carries = (self.nodes[index] for index in self.where("carry"))
            found = [carry.operands[-1] for carry in carries if size(carry) == largest] or self.where(*LOOPS)
        return found

    def charge(self, indexes: Sequence[int], seconds: float, *, in_loop: bool) -> None:
        total = sum(self.weights[index] for index in indexes)
        for index in indexes:
            part = seconds * (self.weights[index] / total if total else 1 / len(indexes))
            self.seconds[index] += part
            self.looped_s[index] += part if in_loop else 0.0


class Charge(NamedTuple):
    """Device time at one stack."""

    name: str
    stack: Stack
    op: str
    seconds: float
    steady_s: float
    is_estimate: bool
    work: Work | None


class _Target(NamedTuple):
    """What a profile's event stands for."""

    module: str
    op: str
    instruction: hlo.Instruction | None
    is_opaque: bool  # it ran a whole loop, and recorded nothing of its inside


@dataclass
class _Profile:
    window: Window
    ops: Counter[_Target] = field(default_factory=Counter)  # seconds
    calls: list[tuple[float, float]] = field(default_factory=list)  # each one's length, and its part with no op running

    def stands_for_s(self, call_s: float) -> float:
        """The blocked time that its ops must explain. Only in a loop is a part of a call like the rest of it."""
        may_be_looping = any(
            one.instruction is None or one.is_opaque or _is_in_loop(one.instruction) for one in self.ops
        )
        return self.window.covered_s if may_be_looping else max(self.window.covered_s, call_s)


class Pricer:
    def __init__(self, run: runs.Run, works: Sequence[Work]) -> None:
        self._run, self._works = run, works
        self.record = run.state(diagnosis_records.DEVICE) or diagnosis_records.Device()
        self._priced: dict[str, Priced] = {}
        self._charges: list[Charge] = []
        self._profiles: dict[int, list[_Profile]] = {}

    @property
    def programs(self) -> list[Priced]:
        """Those that were charged, the costliest first."""
        return sorted((one for one in self._priced.values() if one.total_s), key=lambda one: -one.total_s)

    def open(self, saved: SavedProgram) -> Priced:
        if saved.outline not in self._priced:
            outline = read_outline(self._run.path / saved.outline)
            works = [work for number in saved.works for work in self._works if work.number == number]
            self._priced[saved.outline] = Priced(saved, outline, works)
        return self._priced[saved.outline]

    def program_of(self, work: Work) -> Priced | None:
        saved = next((one for one in reversed(self.record.programs) if work.number in one.works), None)
        return self.open(saved) if saved else None

    def read_windows(self, work: Work) -> None:
        windows = (window for window in self.record.windows if window.work == work.number)
        self._profiles[work.number] = [self._read(window, work) for window in windows]

    def dispatch_share(self, work: Work, in_calls_s: float, busy_s: float) -> float:
        """How much of the time inside a function's calls went to dispatching them.

        In `busy_s` of it the device had earlier work. A window misses an op that outlasts it, and takes that for idle.
        """
        limit_s = CALL_S + LEAF_S * work.leaves + HOST_BYTE_S * work.host_bytes
        calls = [call for profile in self._profiles.get(work.number, ()) for call in profile.calls]
        most = min(1.0, limit_s * max(work.calls, 1) / in_calls_s) if in_calls_s else 0.0
        if len(calls) < 2:
            return most
        idle_share = sum(idle_s for _, idle_s in calls) / (sum(length_s for length_s, _ in calls) or 1.0)
        return min(idle_share, most + 1 - busy_s / in_calls_s) if in_calls_s else idle_share

    def spread(self, work: Work, seconds: float, steady_s: float, blocked_s: float) -> bool:
        """Charge the device time that was put down to one call site. False when it had to be estimated."""
        profiles = self._profiles.get(work.number, [])
        share, call_s = seconds / blocked_s, blocked_s / max(work.calls, 1)
        telling = [one for one in profiles if one.ops.total() > TELLING_SHARE * share * one.stands_for_s(call_s)]
        if not telling:
            self._estimate(work, seconds, steady_s)
            return False
        edges = [0.0, *(one.window.blocked_s for one in telling[1:]), max(blocked_s, telling[-1].window.blocked_s)]
        shares: Counter[_Target] = Counter()
        for profile, start, end in zip(telling, edges, edges[1:], strict=False):
            for target, op_s in profile.ops.items():
                shares[target] += (end - start) / edges[-1] * op_s / profile.ops.total()  # type: ignore[assignment]
        for target, part in shares.items():
            self._charge(work, target, seconds * part, steady_s * part)
        return True

    def _estimate(self, work: Work, seconds: float, steady_s: float) -> None:
        program = self.program_of(work)
        if program is None or not any(program.weights):
            op = f"{work.name}({', '.join(work.types)})" if work.kind == "op" else ""
            self._charges.append(Charge(work.name, work.stack, op, seconds, steady_s, work.kind != "op", work))
            return
        if program.saved.hlo:
            self._charge_inside(work, program, [self._module(program.saved.hlo).entry], seconds, steady_s)
            return
        program.charge(range(len(program.nodes)), seconds, in_loop=False)
        program.total_s, program.steady_s = program.total_s + seconds, program.steady_s + steady_s
        program.estimated_s += seconds

    def _charge_inside(
        self, work: Work, program: Priced, computations: Sequence[hlo.Computation], seconds: float, steady_s: float
    ) -> None:
        """Share time among ops that left no events, by the cost of each."""
        weights = dict(_rough_times(program, computations, 1))
        whole = sum(weights.values())
        program.estimated_s += seconds
        if not whole:
            self._charges.append(Charge(work.name, work.stack, "", seconds, steady_s, True, work))
        for instruction, weight in weights.items():
            if weight:
                target = _Target(program.saved.module or "", instruction.name, instruction, is_opaque=False)
                self._charge(work, target, seconds * weight / whole, steady_s * weight / whole)

    def _charge(self, blamed: Work, target: _Target, seconds: float, steady_s: float) -> None:
        saved = self._saved_as(target.module, blamed)
        instruction, program = target.instruction, self.open(saved) if saved else None
        if program and instruction and target.is_opaque:
            self._charge_inside(blamed, program, instruction.called, seconds, steady_s)
            return
        if program and instruction:
            in_loop = _is_in_loop(instruction)
            if not instruction.op_name or instruction.opcode.startswith(("copy", "all-", "collective", "reduce-sc")):
                program.inserted.setdefault(instruction, OpTime(instruction, in_loop)).seconds += seconds
            if indexes := program.match(instruction):
                program.charge(indexes, seconds, in_loop=in_loop)
                program.total_s, program.steady_s = program.total_s + seconds, program.steady_s + steady_s
                return
        namesakes = (work for work in (blamed, *self._works) if _letters(work.name) == _letters(target.module))
        work = program.works[0] if program and program.works else next(namesakes, blamed)
        op = f"{work.name}({', '.join(work.types)})" if work.kind == "op" else target.op
        self._charges.append(Charge(work.name, work.stack, op, seconds, steady_s, False, work))

    def _saved_as(self, module: str, work: Work) -> SavedProgram | None:
        namesakes = [saved for saved in self.record.programs if saved.module == module and saved.works]
        return max(reversed(namesakes), key=lambda saved: work.number in saved.works, default=None)

    def instructions_by_line(self, saved: SavedProgram) -> Counter[Frame]:
        from jaxskill import hlo

        places = map(hlo.locate, self._module(saved.hlo).instructions()) if saved.hlo else ()
        return Counter(
            Frame(place.file, place.line, (place.function or "").rpartition(".")[2]) for place in places if place
        )

    def charges(self) -> Iterator[Charge]:
        yield from self._charges
        for program in self.programs:
            work, is_estimate = next(iter(program.works), None), 2 * program.estimated_s > program.total_s
            for index, seconds in enumerate(program.seconds):
                if seconds:
                    op, steady_s = program.describe(index), program.steady_part(seconds)
                    yield Charge(program.name, program.stack(index), op, seconds, steady_s, is_estimate, work)

    @functools.cache  # noqa: B019  # it lives as long as the command
    def _module(self, file: str) -> hlo.Module:
        from jaxskill import hlo

        return hlo.parse_proto((self._run.path / file).read_bytes())

    def _read(self, window: Window, work: Work) -> _Profile:
        from jaxskill.trace import digest, timeline
        from jaxskill.trace.catalog import Catalog

        space = timeline.messages()["Space"].FromString((self._run.path / window.file).read_bytes())
        events = timeline.Timeline(space, [timeline.Plane(proto) for proto in space.planes])
        names = {event.op.module for lane in events.lanes for event in lane.events}
        saved = {name: self._saved_as(name, work) for name in names if name}
        catalog = Catalog(events, {name: self._module(one.hlo) for name, one in saved.items() if one and one.hlo})
        profile, spent = _Profile(window), Counter[timeline.OpKey]()
        runs_: dict[object, tuple[int, int]] = {}
        for lane, shares in zip(
            events.lanes, digest.wall_shares(events.lanes, catalog.ops, events.platform), strict=True
        ):
            for number, (event, share) in enumerate(zip(lane.events, shares, strict=True)):
                spent[event.op] += share  # type: ignore[assignment]
                run = (lane.name, number) if event.run is None else event.run
                start, end = runs_.get(run, event[:2])
                runs_[run] = min(start, event.start), max(end, event.end)
        devices = 1 if events.platform == "cpu" else max(1, sum(bool(lane.events) for lane in events.lanes))
        for key, picoseconds in spent.items():
            op = catalog.ops[key]
            is_opaque = op.category == "control-flow" and not op.holds_ops
            target = _Target(
                key.module or "", f"{key.name} {op.shape or ''}".strip(), catalog.instruction(key), is_opaque
            )
            profile.ops[target] += picoseconds / 1e12 / devices  # type: ignore[assignment]
        running = timeline.Cover(runs_.values())
        for start, end, function in events.call_spans:
            # An earlier call may have waited for an op that began before the window, and so left no event.
            if _letters(function) == _letters(work.name) and running.starts and start > running.starts[0]:
                profile.calls.append(((end - start) / 1e12, (end - start - running.within(start, end)) / 1e12))
        return profile


def _rough_times(
    program: Priced, computations: Sequence[hlo.Computation], runs_: int
) -> Iterator[tuple[hlo.Instruction, float]]:
    from jaxskill import hlo

    for instruction in (one for computation in computations for one in computation.instructions):
        if instruction.opcode in ("while", "call", "conditional"):
            turns = (hlo.trip_count(instruction) or UNKNOWN_TURNS) if instruction.opcode == "while" else 1
            yield from _rough_times(program, instruction.called, runs_ * turns)
        elif instruction.opcode == "custom-call":  # XLA counts a factorisation as free
            yield instruction, max((program.weights[index] for index in program.match(instruction)), default=0.0)
        else:
            cost = hlo.cost(instruction)
            arithmetic = (
                cost.flops / (_FLOPS_PER_ELEMENT if "dot" in instruction.name else 1) + 4 * cost.transcendentals
            )
            yield instruction, runs_ * max(cost.bytes / 8, arithmetic)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, plain_name(name)))


def _is_in_loop(instruction: hlo.Instruction) -> bool:
    callers = instruction.computation.callers
    return bool(callers) and (callers[0].opcode == "while" or _is_in_loop(callers[0]))
