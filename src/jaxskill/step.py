"""A compiled step from inside: its equations as a graph, and what its memory holds at the peak."""

from __future__ import annotations

import functools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict

from jaxskill import runs
from jaxskill.answer import Location, location
from jaxskill.probe.diagnosis_records import Node, Origin, Outline, SavedStep
from jaxskill.probe.frames import Frame, Stack

if TYPE_CHECKING:
    from jaxskill import hlo

LOOPS = ("scan", "while")
HOLDERS = (*LOOPS, "cond", "custom_linear_solve")
INPUTS = ("argument", "constant", "carry", "scanned")
UPDATES = ("dynamic_update_slice", "scatter", "scatter-add", "scatter_add", "concatenate", "pad")
VIEWS = (
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "expand_dims",
    "stop_gradient",
    "convert_element_type",
    "copy",
    "copy_p",
)
PRODUCTS = ("dot_general", "conv_general_dilated")
_PASSES_ON = (*VIEWS, "transpose", "carry", "scanned", "sharding_constraint", "reshard", "all_gather", "pvary")


def size(node: Node) -> int:
    return math.prod(node.shape)


def type_text(node: Node) -> str:
    return f"{node.dtype}[{','.join(map(str, node.shape))}]"


def read_outline(file: Path) -> Outline:
    return runs.decode(Outline, json.loads(file.read_bytes()), str(file))


class Graph:
    """A program's equations. A node is named by its position, and `call_stack` is where the program was called."""

    def __init__(self, outline: Outline, call_stack: Stack) -> None:
        self.nodes, self.results, self.is_cut = outline.nodes, outline.results, outline.is_cut
        self.call_stack, self._origins = call_stack, outline.origins
        self.users: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for operand in node.operands:
                self.users[operand].append(index)

    def origin(self, index: int) -> Origin:
        return self._origins[self.nodes[index].origin]

    def stack(self, index: int) -> Stack:
        own = self.origin(index).stack
        return [*own, *(frame for frame in self.call_stack if frame not in own)]

    def line(self, index: int) -> Frame | None:
        return next(iter(self.origin(index).stack or self.call_stack), None)

    def where(self, *primitives: str) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.primitive in primitives]

    def holders(self, index: int) -> Iterator[int]:
        """The loops and branches that a node is in, innermost first."""
        parent = self.nodes[index].parent
        while parent is not None:
            yield parent
            parent = self.nodes[parent].parent

    def inside(self, holder: int) -> range:
        """A loop or branch, with all the nodes in it."""
        first = holder
        while first and (parent := self.nodes[first - 1].parent) is not None and first <= parent <= holder:
            first -= 1
        return range(first, holder + 1)

    def known_repeats(self, index: int) -> int:
        """How often a node runs in one call, with a `while` counted once."""
        return math.prod(self.nodes[holder].length or 1 for holder in self.holders(index))

    def only_for(self, targets: Iterable[int]) -> set[int]:
        """The targets, and the nodes that exist only to feed them."""
        found, results = set(targets), set(self.results)
        for index in range(max(found, default=0), -1, -1):
            users = self.users[index]
            is_needed_elsewhere = index in results or not users or not found.issuperset(users)
            if index in found or not is_needed_elsewhere:
                found.update(self.inside(index) if self.nodes[index].primitive in HOLDERS else [index])
        return found

    def dependents(self, sources: Iterable[int], within: Collection[int] | None = None) -> set[int]:
        """The sources, and all that is computed from them. With `within`, only by way of those nodes."""
        found, pending = set[int](), list(sources)
        while pending:
            if (index := pending.pop()) not in found:
                found.add(index)
                pending += (user for user in self.users[index] if within is None or user in within)
        return found

    def describe(self, index: int) -> str:
        """`dot_general(f32[8,64], f32[64,64]) -> f32[8,64]`"""
        node = self.nodes[index]
        if node.primitive in HOLDERS:
            return f"{node.primitive} of {node.length} turns" if node.length else node.primitive
        operands = sorted(dict.fromkeys(node.operands), key=lambda operand: -size(self.nodes[operand]))[:2]
        shown = ", ".join(type_text(self.nodes[operand]) for operand in node.operands[:8] if operand in operands)
        return f"{node.primitive}({shown}) -> {type_text(node)}"

    def scopes(self, index: int) -> list[str]:
        """The transformations and JAX functions around a node, such as `vmap` and `inv`."""
        return [part.removeprefix("jit(").removesuffix(")").lstrip("_") for part in self.origin(index).scope.split("/")]

    def source(self, index: int, through: Iterable[str] = (*VIEWS, "transpose")) -> int:
        """The node that made a value, before it was only reshaped or cast."""
        while self.nodes[index].primitive in through and self.nodes[index].operands:
            index = self.nodes[index].operands[0]
        return index

    def consumers(self, index: int, through: Iterable[str] = (*VIEWS, "transpose")) -> list[int] | None:
        """The nodes that use a value, past those that only reshape or cast it. None if it is also a result."""
        found: list[int] = []
        if index in self.results:
            return None
        for user in self.users[index]:
            further = self.consumers(user, through) if self.nodes[user].primitive in through else [user]
            if further is None:
                return None
            found += further
        return found


# Memory

Role = Literal[
    "parameters", "optimizer_state", "inputs", "outputs", "gradients", "activations", "temporaries", "padding", "other"
]
STATE: tuple[Role, ...] = ("parameters", "optimizer_state")
PEAK_ROWS = 14
_MODEL_LEAVES = 4  # an argument with this many arrays is taken for a model, where no gradient tells
_WEIGHT_NAME = re.compile(r"param|weight|kernel|model|embed|\bw\w?\b", re.IGNORECASE)


class PeakRow(TypedDict):
    role: Role
    bytes: int
    location: Location | None  # of the line that holds most of it
    lines: int  # how many the row sums
    largest: str | None  # its largest array


class SavedRow(TypedDict):
    bytes: int
    location: Location | None
    arrays: int
    largest: str


class Held(NamedTuple):
    """Memory that one buffer takes on one device."""

    role: Role
    bytes: int
    at: Frame | None
    what: str
    value: hlo.Value | None = None


class Step:
    """`module` is None when the compiled module was not kept, and then nothing is known about the peak."""

    def __init__(self, saved: SavedStep, folder: Path, module: hlo.Module | None) -> None:
        self.saved, self.module = saved, module
        self.outline = read_outline(folder / saved.outline)
        self.graph = Graph(self.outline, saved.stack)

    @functools.cached_property
    def differentiates(self) -> bool:
        return any("transpose" in self.graph.scopes(index) for index in range(len(self.graph.nodes)))

    @functools.cached_property
    def hides_its_passes(self) -> bool:
        """Old JAX marks the forward and the backward pass in a compiled module only inside named scopes."""
        instructions = self.module.instructions() if self.module else ()
        return self.differentiates and not any("jvp(" in instruction.op_name for instruction in instructions)

    @functools.cached_property
    def matmul_flops(self) -> int:
        """Of the whole step as it is written, over all devices."""
        return sum(self.graph.nodes[one].flops * self.graph.known_repeats(one) for one in self.graph.where(*PRODUCTS))

    def is_part_of(self, elements: int, sizes: Collection[int]) -> bool:
        """Whether an array on one device could be a shard of one that has any of these sizes."""
        devices = self.saved.devices
        return any(elements * ways in sizes for ways in range(1, devices + 1) if devices % ways == 0)

    @functools.cached_property
    def replaced(self) -> list[bool]:
        """For each argument, whether a result could take its place. Donated ones have the first claim."""
        results, arguments = Counter(self.saved.result_types), self.saved.arguments
        found = [False] * len(arguments)
        for index in sorted(
            range(len(arguments)), key=lambda index: (not arguments[index].donated, not self._is_read(index))
        ):
            found[index] = results[arguments[index].type] > 0
            results[arguments[index].type] -= 1
        return found

    @functools.cached_property
    def roles(self) -> list[Role]:
        """Of each argument. The loss reads the parameters, and not the optimizer's state."""
        found: list[Role] = []
        leaves = Counter(root_of(argument.name) for argument in self.saved.arguments)
        for index, argument in enumerate(self.saved.arguments):
            is_float = argument.type.startswith(("f", "bf", "c"))
            is_model = self.replaced[index] if self.differentiates else leaves[root_of(argument.name)] >= _MODEL_LEAVES
            if self.replaced[index] and self.differentiates and not self._is_read(index):
                found.append("optimizer_state")
            elif (is_float and is_model) or _WEIGHT_NAME.search(argument.name):
                found.append("parameters")
            else:
                found.append("inputs")
        return found

    def _is_read(self, argument: int) -> bool:
        """Whether the differentiated function reads an argument."""
        return any("jvp" in self.graph.scopes(user) for user in self.readers(argument))

    def readers(self, node: int) -> list[int]:
        found: list[int] = []
        pending, seen = [node], {node}
        while pending:
            for user in self.graph.users[pending.pop()]:
                if user not in seen:
                    seen.add(user)
                    (pending if self.graph.nodes[user].primitive in _PASSES_ON else found).append(user)
        return found

    def argument_line(self, index: int) -> Frame | None:
        """The line that made it, or else the first that reads it."""
        readers = (self.graph.line(user) for user in sorted(self.readers(index)))
        return next(iter(self.saved.arguments[index].made), None) or next(readers, None) or self.saved.source

    @functools.cached_property
    def liveness(self) -> hlo.Liveness | None:
        from jaxskill import hlo

        return hlo.Liveness(self.module) if self.module and self.module.is_scheduled else None

    @functools.cached_property
    def _parameter_shapes(self) -> set[tuple[int, ...]]:
        pairs = zip(self._argument_values, self.roles, strict=True)
        return {tuple(sorted(value.shape.dims)) for value, role in pairs if value and role == "parameters"}

    @functools.cached_property
    def _argument_values(self) -> list[hlo.Value | None]:
        """The module's parameters end with the arguments that are used."""
        given = list(self.liveness.arguments) if self.liveness else []
        found = [None if one.unused or not given else given.pop() for one in reversed(self.saved.arguments)]
        return found[::-1]

    def _temporary(self, value: hlo.Value) -> Held:
        from jaxskill import hlo

        writer = value.writer
        made_in = hlo.phase(writer) or next(filter(None, map(hlo.phase, writer.operands)), None)
        read_in = set(map(hlo.phase, value.readers))
        role: Role = "temporaries"
        if made_in == "forward" and read_in & {"backward", "recomputation"}:
            role = "activations"
        elif made_in == "backward" and (
            "other" in read_in or tuple(sorted(value.shape.dims)) in self._parameter_shapes
        ):
            role = "gradients"
        return Held(
            role,
            value.shape.bytes,
            line_of(hlo.maker(writer, value.shape)) or self.saved.source,
            str(value.shape),
            value,
        )

    @functools.cached_property
    def activations(self) -> list[Held]:
        """All that the forward pass leaves for the backward pass, whether or not it is alive at the peak."""
        held = map(self._temporary, self.liveness.temporaries if self.liveness else ())
        return [one for one in held if one.role == "activations"]

    @functools.cached_property
    def peak(self) -> list[Held]:
        """What one device holds at the peak. The sum is at most `needed_bytes`."""
        liveness, saved = self.liveness, self.saved
        if liveness is None or saved.needed_bytes is None:
            return []
        arguments = [
            Held(
                self.roles[index],
                value.shape.bytes if value else one.device_bytes,
                self.argument_line(index),
                one.name,
                value,
            )
            for index, (one, value) in enumerate(zip(saved.arguments, self._argument_values, strict=True))
            if not (value and value.shape.memory_space)
        ]
        outputs = [
            Held("outputs", value.shape.bytes, line_of(value.writer) or saved.source, str(value.shape), value)
            for value in liveness.outputs
            if value.stored_bytes
        ]
        unwritten = [one for one in outputs if one.value and one.value.first > liveness.peak_time]
        written = [one for one in outputs if one.value and one.value.first <= liveness.peak_time]
        fixed, temporaries = (
            _with_padding([*arguments, *written]),
            _with_padding(map(self._temporary, liveness.at_peak)),
        )
        # XLA keeps temporaries in the results that it has not written yet, and shares some that were not followed.
        room = max(saved.needed_bytes - total_bytes(fixed), 0)
        temporaries = _within(temporaries, room)
        return [
            *_within(fixed, saved.needed_bytes),
            *temporaries,
            *_within(_with_padding(unwritten), room - total_bytes(temporaries)),
        ]

    @property
    def most_saved_by_donation(self) -> int | None:
        """The bytes of the results, less what would then need room of its own.

        That is the temporaries that XLA keeps in results which it has not written yet, or a copy for a stencil to read.
        """
        liveness = self.liveness
        if liveness is None or self.saved.temp_bytes is None:
            return None
        in_results = sum(value.stored_bytes for value in liveness.at_peak) - self.saved.temp_bytes
        copies = [value.stored_bytes for value in liveness.outputs if liveness.cannot_be_written_in_place(value)]
        return max(0, sum(value.stored_bytes for value in liveness.outputs) - max(0, in_results, *copies))

    def role_bytes(self, *roles: Role) -> int:
        return total_bytes(one for one in self.peak if one.role in roles)

    def peak_rows(self, needed_bytes: int, count: int = PEAK_ROWS) -> list[PeakRow]:
        """The largest lines, each role's other lines together, and a last row that makes the sum `needed_bytes`."""
        lines: dict[tuple[Role, Frame | None], list[Held]] = defaultdict(list)
        for one in self.peak:
            if one.bytes:
                lines[one.role, one.at].append(one)
        ranked = sorted(lines.values(), key=lambda group: -total_bytes(group))
        roles = len({group[0].role for group in ranked})
        apart = [group for group in ranked[: max(count - 1 - roles, 0)] if 100 * total_bytes(group) >= needed_bytes]
        rest: dict[Role, list[list[Held]]] = defaultdict(list)
        for group in ranked[len(apart) :]:
            rest[group[0].role].append(group)
        rows = [_peak_row(groups) for groups in (*([group] for group in apart), *rest.values())]
        other = PeakRow(role="other", bytes=needed_bytes - total_bytes(self.peak), location=None, lines=0, largest=None)
        return [*sorted(rows, key=lambda row: -row["bytes"]), other]

    def saved_rows(self) -> list[SavedRow]:
        lines: dict[Frame | None, list[Held]] = defaultdict(list)
        for one in self.activations:
            lines[one.at].append(one)
        rows = [
            SavedRow(
                bytes=total_bytes(group),
                location=location(*at) if at else None,
                arrays=len(group),
                largest=_largest(group),
            )
            for at, group in lines.items()
        ]
        return sorted(rows, key=lambda row: -row["bytes"])


def root_of(name: str) -> str:
    """`params`, for the leaf `params['w']`."""
    return re.split(r"[.\[]", name, maxsplit=1)[0]


def line_of(instruction: hlo.Instruction) -> Frame | None:
    from jaxskill import hlo

    place = hlo.locate(instruction)
    return Frame(place.file, place.line, place.function or "") if place else None


def total_bytes(held: Iterable[Held]) -> int:
    return sum(one.bytes for one in held)


def _largest(held: Iterable[Held]) -> str:
    return max(held, key=lambda one: one.bytes).what


def _with_padding(held: Iterable[Held]) -> list[Held]:
    found = list(held)
    padded = (one for one in found if one.value and one.value.shape.tiled)
    return found + [one._replace(role="padding", bytes=one.value.shape.padding_bytes) for one in padded if one.value]


def _within(held: list[Held], room: int) -> list[Held]:
    total = total_bytes(held)
    return held if total <= room else [one._replace(bytes=one.bytes * room // total) for one in held]


def _peak_row(groups: list[list[Held]]) -> PeakRow:
    first = groups[0][0]
    return PeakRow(
        role=first.role,
        bytes=sum(map(total_bytes, groups)),
        location=location(*first.at) if first.at else None,
        lines=len(groups),
        largest=_largest(groups[0])[:80],
    )
