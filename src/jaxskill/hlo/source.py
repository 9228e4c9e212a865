"""What an instruction stands for: the user's line, the part of a training step, and its buffers at the module's peak.

XLA tells only the total of its temporaries. So its schedule is followed here, through tuples, loops and updates in
place, as its own buffer assignment does. The result is close to that total, and the caller accounts for the difference.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxskill import answer
from jaxskill.hlo.costs import FREE, cost, is_marker, result_of
from jaxskill.hlo.model import Computation, Instruction, Module, Shape
from jaxskill.probe.frames import Frame, is_user_file, plain_name

Lender = Literal["consumer", "producer", "caller"]

_NEIGHBOURS: tuple[Lender, ...] = ("consumer", "producer")
_MAX_DISTANCE = 16  # further away, a line says nothing about the instruction
# What moving one element costs, in additions. A transpose reads against the order of memory, which is slow.
_ELEMENT_MOVES = {"transpose": 6, "copy": 6, "reverse": 1, "concatenate": 1, "pad": 1, "dynamic-update-slice": 1}
_MOVES_NOTHING = FREE | {"broadcast", "reshape", "iota"}


class Place(NamedTuple):
    """`borrowed` is None for the instruction's own line, and otherwise says whose line it is."""

    file: str
    line: int
    function: str | None
    borrowed: Lender | None = None

    def location(self) -> answer.Location:
        return answer.location(self.file, self.line or None, self.function)


def repair_remat_lines(module: Module) -> Module:
    """Under remat, JAX may record only the line that called the whole module. That is not the op's own line.

    Such an op takes the line of its named scope if the rest of that scope has a single line, and otherwise has none.
    Both parsers call this before they return the module.
    """
    stacks = {one.stack for one in module.instructions()}
    own = {stack: [frame for frame in stack if is_user_file(frame[0])] for stack in stacks}
    callers = _calling_frames(own.values(), plain_name(module.name))
    cut = {stack for stack, frames in own.items() if frames and frames[0] in callers}
    if not cut:
        return module
    by_scope: dict[str, dict[Frame, tuple[Frame, ...]]] = {}  # the whole stacks of each scope, by their line
    for one in module.instructions():
        if own[one.stack] and one.stack not in cut:
            by_scope.setdefault(_innermost_scope(one), {})[own[one.stack][0]] = one.stack
    for one in module.instructions():
        if one.stack in cut:
            scope = _innermost_scope(one)
            lines = by_scope.get(scope, {}) if scope.isidentifier() else {}
            one.stack = next(iter(lines.values())) if len(lines) == 1 else ()
    return module


def _calling_frames(stacks: Iterable[list[Frame]], function: str) -> set[Frame]:
    """The frames that call `function` from outside, and not by way of the function itself."""

    def is_in_function(frame: Frame) -> bool:
        return frame[2].rpartition(".")[2] == function

    return {
        outer
        for frames in stacks
        for inner, outer in itertools.pairwise(frames)
        if is_in_function(inner) and not is_in_function(outer)
        if all(frame[2] != inner[2] for frame in frames[frames.index(outer) :])
    }


def _innermost_scope(instruction: Instruction) -> str:
    return "".join(instruction.scopes[-2:-1])


def locate(instruction: Instruction, borrow: bool = True) -> Place | None:
    """The innermost frame in the user's code; for a fusion, that of its costliest instruction.

    XLA leaves what it inserts or rewrites without a frame. With `borrow`, such an instruction takes the line of its
    nearest consumer, else of its nearest producer, else of the loop or call that holds it.
    """
    if frame := _own_frame(instruction):
        return _place(frame, None)
    if not borrow:
        return None
    for lender, frames in zip(_NEIGHBOURS, _lent_frames(instruction.computation), strict=True):
        if instruction in frames:
            return _place(frames[instruction][1], lender)
    callers = instruction.computation.callers
    place = locate(callers[0]) if callers else None
    return place._replace(borrowed="caller") if place else None


def location(instruction: Instruction, borrow: bool = True) -> answer.Location | None:
    """`locate`, as the `location` of a reply."""
    place = locate(instruction, borrow)
    return place.location() if place else None


def user_stack(instruction: Instruction) -> list[Frame]:
    """All of the user's frames behind the instruction, or behind a fusion's costliest one, innermost first."""
    return [frame for frame in costliest(instruction).stack if is_user_file(frame[0])]


def costliest(instruction: Instruction) -> Instruction:
    """What a fusion or an asynchronous pair mostly does, among its parts that have a line; else the instruction."""
    while instruction.opcode in ("async-done", "async-update") and instruction.operands:
        instruction = instruction.operands[0]
    if instruction.opcode not in ("fusion", "async-start") or not instruction.called:
        return instruction
    if instruction.costliest_part is None:
        inside = instruction.called[0].instructions
        parts = [costliest(part) for part in reversed(inside) if part.opcode not in ("parameter", "constant")]
        best = max([part for part in parts if _user_frame(part)] or parts, key=_weight, default=instruction)
        is_telling = _user_frame(best) and best.opcode not in _MOVES_NOTHING
        instruction.costliest_part = best if is_telling or not _user_frame(instruction) else instruction
    return instruction.costliest_part


def maker(instruction: Instruction, shape: Shape) -> Instruction:
    """The part of a fusion that makes its result of this shape, where its costliest part makes something else.

    A TPU fuses a matmul with work from several other lines, and each of the fusion's results belongs to one of them.
    """
    if instruction.opcode != "fusion" or not instruction.called:
        return instruction
    root = instruction.called[0].root
    results = root.operands if root.opcode == "tuple" else [root]
    part = next((one for one in results if one.shape[:2] == shape[:2]), None)
    if part is None or costliest(instruction).shape.elements == shape.elements:
        return instruction
    while part.operands and (
        part.opcode in _ELEMENT_MOVES or part.opcode in ("bitcast", "convert") or not _user_frame(part)
    ):
        part = part.operands[1 if part.opcode == "dynamic-update-slice" and len(part.operands) > 1 else 0]
    return part if _user_frame(part) and part.opcode != "parameter" else instruction


def _weight(instruction: Instruction) -> float:
    """A rough time, in additions, for ranking the parts of one fusion."""
    if instruction.opcode in _MOVES_NOTHING:
        return 0
    spent = cost(instruction)
    if instruction.opcode in ("gather", "scatter", "transpose", "copy"):
        return spent.flops + spent.bytes // 4
    if instruction.opcode == "convert" or not (spent.flops or spent.transcendentals):
        return spent.bytes // 32
    return spent.flops * (2 if instruction.called else 1) + 8 * spent.transcendentals


def mostly_moves(parts: Iterable[Instruction]) -> bool:
    """Whether these parts of one op spend more on moving elements than on the little arithmetic beside that."""
    moving = computing = 0
    for part in parts:
        if part.opcode in _ELEMENT_MOVES:
            elements = part.operands[1].shape.elements if part.opcode == "dynamic-update-slice" else part.shape.elements
            moving += _ELEMENT_MOVES[part.opcode] * elements
        elif part.opcode not in _MOVES_NOTHING and part.opcode != "convert":
            spent = cost(part)
            computing += spent.flops + 8 * spent.transcendentals + spent.opaque * part.shape.elements
    return moving > computing


def _user_frame(instruction: Instruction) -> Frame | None:
    return next((frame for frame in instruction.stack if is_user_file(frame[0])), None)


def _own_frame(instruction: Instruction) -> Frame | None:
    if instruction.opcode.endswith("-done") and instruction.operands and not instruction.stack:
        instruction = instruction.operands[0]
    return _user_frame(costliest(instruction)) or _user_frame(instruction)


def _lent_frames(computation: Computation) -> list[dict[Instruction, tuple[int, Frame]]]:
    """For each instruction, the distance to its nearest consumer with a frame, and the frame; then the producers."""
    if not computation.lent_frames:
        own = {one: _own_frame(one) for one in computation.instructions if one.opcode != "constant"}
        for order, edge in ((computation.instructions[::-1], "users"), (computation.instructions, "operands")):
            nearest: dict[Instruction, tuple[int, Frame]] = {}
            for one in order:
                offers = []
                for other in getattr(one, edge):
                    if frame := own.get(other):
                        offers.append((1, frame))
                    # What else a tuple holds has nothing to do with it.
                    elif other in nearest and other.opcode != "tuple" and nearest[other][0] < _MAX_DISTANCE:
                        offers.append((nearest[other][0] + 1, nearest[other][1]))
                if offers:
                    nearest[one] = min(offers, key=lambda offer: offer[0])
            computation.lent_frames.append(nearest)
    return computation.lent_frames


def _place(frame: Frame, borrowed: Lender | None) -> Place:
    return Place(frame[0], frame[1], frame[2] or None, borrowed)


# The parts of a training step, and the buffers that are alive at the peak


Phase = Literal["forward", "backward", "recomputation", "other"]

_SAME_BUFFERS = {"bitcast", "opt-barrier", "add-dependency", "async-update", "tuple"}
_IN_PLACE = {"dynamic-update-slice", "scatter"}
_READS_ANYWHERE = {"dot", "convolution", "custom-call", "transpose", "copy", "gather", "reverse", "concatenate", "fft"}


def phase_of_name(op_name: str) -> Phase:
    if "rematted_computation" in op_name:
        return "recomputation"
    return "backward" if "transpose(" in op_name else "forward" if "jvp(" in op_name else "other"


def phase(instruction: Instruction) -> Phase | None:
    """None for what XLA inserted. A fusion may repeat cheap forward operations, so its latest part decides."""
    parts = instruction.called[0].instructions if instruction.opcode == "fusion" and instruction.called else []
    names = {part.op_name for part in (instruction, *parts) if "/" in part.op_name}
    phases = set(map(phase_of_name, names))
    if "other" in phases and "/" in instruction.op_name and phase_of_name(instruction.op_name) == "other":
        return "other"
    ranked: tuple[Phase, ...] = ("backward", "recomputation", "forward", "other")
    return next((one for one in ranked if one in phases), None)


@dataclass(eq=False)
class Value:
    """One buffer. `writer` fills it, which for a loop's result is an instruction in the loop's body."""

    shape: Shape
    writer: Instruction
    first: int
    last: int
    kind: Literal["argument", "constant", "temporary", "output", "shared"] = "temporary"
    readers: list[Instruction] = field(default_factory=list)
    loop: Instruction | None = None  # the `while` that writes it, turn by turn

    @property
    def stored_bytes(self) -> int:
        return 0 if self.shape.memory_space else self.shape.bytes + self.shape.padding_bytes


class Liveness:
    """`arguments` are in the order of the module's parameters. `at_peak` are the temporaries alive at `peak_time`."""

    def __init__(self, module: Module) -> None:
        self.values: list[Value] = []
        self._time = 0
        given = [self._new(parameter, parameter.shape, "argument") for parameter in module.entry.parameters]
        self.arguments = list(itertools.chain(*given))
        results = self._walk(module.entry, given)
        root = module.entry.root.shape
        starts = _starts(root) if root.dtype == "tuple" else [0]
        donated = {starts[index[0]] if index else 0 for index in module.aliased_outputs if index < (len(starts),)}
        for position, value in enumerate(results):
            if value.kind == "temporary":
                value.kind = "shared" if position in donated else "output"
        self.outputs = [value for value in self.values if value.kind == "output"]
        self.temporaries = [value for value in self.values if value.kind == "temporary" and value.stored_bytes]
        self._share_with_dying_operands()
        changes = [0] * (self._time + 2)
        for value in self.temporaries:
            changes[value.first] += value.stored_bytes
            changes[value.last + 1] -= value.stored_bytes
        alive = list(itertools.accumulate(changes))
        self.peak_time = alive.index(max(alive))
        self.at_peak = [value for value in self.temporaries if value.first <= self.peak_time <= value.last]

    def cannot_be_written_in_place(self, output: Value) -> bool:
        """Whether its writer reads all over each argument that could hold it, as a stencil does."""
        fitting = [value for value in self.arguments if str(value.shape) == str(output.shape)]
        is_reading_them = bool(fitting) and all(output.writer in value.readers for value in fitting)
        return is_reading_them and output.writer.opcode != "copy" and not _is_elementwise(output.writer)

    def _new(
        self, writer: Instruction, shape: Shape, kind: Literal["argument", "constant", "temporary"]
    ) -> list[Value]:
        made = [Value(leaf, writer, self._time, self._time, kind) for leaf in shape.leaves()]
        self.values += made
        return made

    def _walk(self, computation: Computation, given: Sequence[list[Value]]) -> list[Value]:
        held = dict(zip(computation.parameters, given, strict=False))
        starts: dict[Instruction, list[int]] = {}
        for instruction in computation.instructions:
            operands = [held[operand] for operand in instruction.operands]
            if instruction.opcode == "get-tuple-element" and operands:
                whole = instruction.operands[0]
                if whole not in starts:
                    starts[whole] = _starts(whole.shape)
                index = min([*instruction.integers("index"), len(starts[whole]) - 1])
                held[instruction] = operands[0][starts[whole][index] :][: len(instruction.shape.leaves())]
            elif instruction not in held:
                held[instruction] = self._run(instruction, operands)
        return held[computation.root]

    def _run(self, instruction: Instruction, operands: list[list[Value]]) -> list[Value]:
        opcode, flat = instruction.opcode, list(itertools.chain(*operands))
        if opcode in _SAME_BUFFERS or (operands and is_marker(instruction)):
            return flat if opcode in ("tuple", "opt-barrier") else operands[0] if operands else []
        if opcode in ("constant", "parameter"):
            return self._new(instruction, instruction.shape, "constant")
        self._time += 1
        if opcode == "while" and len(instruction.called) == 2:
            return self._loop(instruction, flat)
        if opcode in ("call", "conditional") and instruction.called:
            inputs = [operands] if opcode == "call" else [[operand] for operand in operands[1:]]
            first, *others = map(self._walk, instruction.called, inputs)
            for value in itertools.chain(*others):  # all branches write the same results
                value.kind = "shared" if value.kind == "temporary" and value not in flat else value.kind
            return first
        for value in flat:
            value.last = self._time
            value.readers.append(instruction)
        if opcode.endswith("-done"):
            return flat[: len(instruction.shape.leaves())]
        if opcode == "all-reduce-start":
            return flat
        if opcode.endswith("-start"):  # its operands are needed until it is done
            return [*self._new(instruction, result_of(instruction), "temporary"), *flat]
        results = self._new(instruction, instruction.shape, "temporary")
        for position, operand in _updated_operands(instruction).items():
            if position < len(results) and operands[operand]:
                results[position].kind, results[position] = "shared", operands[operand][0]
                results[position].writer = (
                    instruction if results[position].kind != "argument" else results[position].writer
                )
        return results

    def _loop(self, loop: Instruction, carried: list[Value]) -> list[Value]:
        condition, body = loop.called
        start, writers = self._time, [value.writer for value in carried]
        self._walk(condition, [carried])
        for value, writer, result in zip(carried, writers, self._walk(body, [carried]), strict=False):
            value.last = self._time
            if result.kind == "temporary" and result.first > start:
                result.kind, value.writer = "shared", result.writer if value.kind == "temporary" else value.writer
            if value.writer is not writer:
                value.loop = loop
        return carried

    def _share_with_dying_operands(self) -> None:
        """An elementwise operation may write over an operand that nothing else needs."""
        born: dict[tuple[int, int], int] = {}
        for value in self.values:
            if value.kind in ("temporary", "output", "shared"):
                key = value.first, value.stored_bytes
                born[key] = born.get(key, 0) + 1
        for value in self.temporaries:
            key = value.last, value.stored_bytes
            if born.get(key) and value.first < value.last and value.readers and _is_elementwise(value.readers[-1]):
                born[key] -= 1
                value.last -= 1


def _starts(shape: Shape) -> list[int]:
    """Where each part of a tuple begins among its leaves."""
    return [0, *itertools.accumulate(len(part.leaves()) for part in shape.parts)]


def _is_elementwise(instruction: Instruction) -> bool:
    parts = instruction.called[0].instructions if instruction.opcode == "fusion" else [instruction]
    if instruction.attributes.get("kind") == "kCustom" or costliest(instruction).opcode.startswith("reduce"):
        return False
    return not any(part.opcode in _READS_ANYWHERE for part in parts)


def _updated_operands(instruction: Instruction) -> dict[int, int]:
    """For the results that are written into an operand's buffer, that operand's position."""
    if instruction.opcode in _IN_PLACE and instruction.operands:
        return {0: 0}
    if instruction.opcode != "fusion" or not instruction.called:
        return {}
    root, found = instruction.called[0].root, {}
    for position, result in enumerate(root.operands if root.opcode == "tuple" else [root]):
        is_update = False
        while result.operands and (result.opcode in _IN_PLACE or result.opcode == "bitcast"):
            is_update, result = is_update or result.opcode in _IN_PLACE, result.operands[0]
        number = result.integers("number")
        if is_update and result.opcode == "parameter" and number and 0 <= number[0] < len(instruction.operands):
            found[position] = number[0]
    return found
