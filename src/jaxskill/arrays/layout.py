"""From the facts about an array to its row in an answer: sizes, replicas, and which device holds which slice.

This is arithmetic on a mesh and a spec, so its cost does not grow with the number of devices.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from jaxskill.answer import Location, location
from jaxskill.launch.target import DTYPE_BITS, ArrayType
from jaxskill.probe.array_facts import Facts, Placement, Stats
from jaxskill.probe.target import short_dtype

# On more devices than this, the first three shards and the last are listed, with four devices each.
LISTED_DEVICES = 64
LISTED_DEVICES_AMONG_MANY = 16  # for an array that shares its answer with others
FEW = 4  # the shards in a summary, and the devices named for each
PICTURE_SIDE = 16
PICTURE_PANELS = 8


class _ShardingExtras(TypedDict, total=False):
    unreduced: list[str]  # each device along these axes holds a partial sum
    varying: list[str]  # inside shard_map: the axes along which the value differs
    chosen_by_compiler: bool


class Sharding(_ShardingExtras):
    kind: str
    mesh: dict[str, int] | None
    axis_types: dict[str, str] | None
    spec: list[str | list[str] | None] | None
    memory_kind: str | None


class Shard(TypedDict):
    index: list[list[int]]  # start and stop in each dimension
    devices: list[str] | list[int]  # names; positions in the mesh when there are no real devices


class _ArrayExtras(TypedDict, total=False):
    function: str  # the function whose local variable `name` starts with
    aliases: list[str]
    file: str
    value: bool | float | str
    weak_type: bool
    committed: bool
    addressable: bool
    deleted: bool
    shares_memory: bool  # with an array named before it, so the totals count it once
    being_assigned: bool  # made by the line of the peak, which then gives it this name
    location: Location | None  # the line that allocated it
    shard_count: int
    shards: list[Shard]
    shards_summarised: bool
    stats: Stats | None
    picture: list[str]


class ArrayInfo(_ArrayExtras):
    name: str | None
    kind: Literal["jax", "numpy", "tracer", "abstract", "type", "file"]
    type: str
    shape: list[int | str]
    dtype: str
    size_bytes: int | None
    shard_shape: list[int] | None
    bytes_per_device: int | None
    replicas: int | None
    sharding: Sharding | None


@dataclass(frozen=True)
class Layout:
    """An array on a mesh. Devices are numbered by position in the mesh, with the last axis running fastest."""

    shape: Sequence[int]
    mesh: Mapping[str, int]
    spec: Sequence[Sequence[str]]
    names: Sequence[str] | None = None

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Layout:
        """An array that is on no mesh."""
        return cls(shape, {}, [()] * len(shape))

    @property
    def ways(self) -> list[int]:
        return [math.prod(self.mesh[axis] for axis in axes) for axes in self.spec]

    @property
    def shard_shape(self) -> list[int]:
        return [-(-size // ways) for size, ways in zip(self.shape, self.ways, strict=True)]

    @property
    def device_count(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def copies(self) -> int:
        return self.device_count // math.prod(self.ways)

    def tile_of(self, position: int) -> list[int]:
        """The number of a device's piece along each dimension."""
        at = dict(zip(self.mesh, _digits(position, list(self.mesh.values())), strict=True))
        return [_number([at[axis] for axis in axes], [self.mesh[axis] for axis in axes]) for axes in self.spec]

    def holders(self, tile: Sequence[int], most: int) -> list[int]:
        """The first positions that hold a piece."""
        at: dict[str, int] = {}
        for piece, axes in zip(tile, self.spec, strict=True):
            at.update(zip(axes, _digits(piece, [self.mesh[axis] for axis in axes]), strict=True))
        free = {axis: size for axis, size in self.mesh.items() if axis not in at}
        positions = []
        for copy in range(min(most, self.copies)):
            at.update(zip(free, _digits(copy, list(free.values())), strict=True))
            positions.append(_number([at[axis] for axis in self.mesh], list(self.mesh.values())))
        return positions

    def shard(self, tile: Sequence[int], positions: list[int]) -> Shard:
        steps = zip(tile, self.shard_shape, self.shape, strict=True)
        index = [[min(piece * step, size), min((piece + 1) * step, size)] for piece, step, size in steps]
        return Shard(index=index, devices=[self.names[at] for at in positions] if self.names else positions)

    def positions_of(self, devices: Sequence[int]) -> list[int]:
        """Where the devices with these ids are in the mesh. Without real devices, an id is a position."""
        if self.names:
            return [at for at, name in enumerate(self.names) if int(name.rpartition(":")[2]) in devices]
        return [device for device in devices if device < self.device_count]


def _digits(number: int, bases: Sequence[int]) -> list[int]:
    digits = []
    for base in reversed(bases):
        number, digit = divmod(number, base)
        digits.append(digit)
    return digits[::-1]


def _number(digits: Sequence[int], bases: Sequence[int]) -> int:
    number = 0
    for digit, base in zip(digits, bases, strict=True):
        number = number * base + digit
    return number


def type_facts(array: ArrayType, mesh: dict[str, int]) -> Facts:
    spec = [list(axes) for axes in array.spec]
    place = Placement(kind="NamedSharding", mesh=mesh, spec=spec, axis_types=[], memory_kind=None, devices=None)
    return Facts(kind="type", shape=list(array.shape), dtype=array.dtype, placement=place if mesh else None)


def packed_bytes(shape: Sequence[int], dtype: str, item_bytes: int = 0) -> int:
    return -(-math.prod(shape) * DTYPE_BITS.get(dtype, item_bytes * 8) // 8)


def type_text(dtype: str, shape: Sequence[int | str], spec: Sequence[Sequence[str]] = ()) -> str:
    """The type as JAX prints it, and as `parse_type` reads it."""
    marks = ["" if not axes else f"@{axes[0]}" if len(axes) == 1 else f"@({','.join(axes)})" for axes in spec]
    sizes = (f"{size}{mark}" for size, mark in itertools.zip_longest(shape, marks, fillvalue=""))
    return f"{short_dtype(dtype) if dtype in DTYPE_BITS else dtype}[{','.join(sizes)}]"


def array_row(
    facts: Facts, name: str | None, *, picture: bool = False, devices: Sequence[int] = (), alone: bool = True
) -> ArrayInfo:
    """With `devices`, the shards listed are those of the devices with these ids."""
    shape, dtype, place = list(facts["shape"]), facts["dtype"], facts["placement"]
    sizes = [size for size in shape if isinstance(size, int)]
    fixed = len(sizes) == len(shape)  # jax.export has symbolic sizes
    named = place is not None and place["axis_types"] is not None
    row = ArrayInfo(
        name=name,
        kind=facts["kind"],
        type=type_text(dtype, shape, place["spec"] if place and named else ()),
        shape=shape,
        dtype=dtype,
        size_bytes=facts.get("size_bytes", packed_bytes(sizes, dtype, facts.get("item_bytes", 0)) if fixed else None),
        shard_shape=None,
        bytes_per_device=None,
        replicas=None,
        sharding=_sharding(facts, place, named) if place else None,
    )
    if fixed and not facts.get("undecided") and (place or facts["kind"] != "tracer"):
        layout = Layout(sizes, place["mesh"], place["spec"], place["devices"]) if place else Layout.whole(sizes)
        row["shard_shape"] = layout.shard_shape
        row["bytes_per_device"] = facts.get("bytes_per_device")
        if row["bytes_per_device"] is None:
            row["bytes_per_device"] = packed_bytes(layout.shard_shape, dtype, facts.get("item_bytes", 0))
        distinct = (place.get("unreduced", []) if place else []) + (facts.get("varying") or [])
        if facts.get("varying", []) is not None:
            row["replicas"] = layout.copies // math.prod(layout.mesh[axis] for axis in set(distinct))
        if row["sharding"] and "varying" not in facts:  # inside shard_map the value is one device's block
            _add_shards(row, layout, devices, LISTED_DEVICES if alone else LISTED_DEVICES_AMONG_MANY)
        if picture and "varying" not in facts:
            row["picture"] = draw(layout)
    _add_details(row, facts)
    return row


def _sharding(facts: Facts, place: Placement, named: bool) -> Sharding:
    sharding = Sharding(kind=place["kind"], mesh=None, axis_types=None, spec=None, memory_kind=place["memory_kind"])
    if named:
        sharding["mesh"] = dict(place["mesh"])
        sharding["axis_types"] = dict(zip(place["mesh"], place["axis_types"] or [], strict=False)) or None
        sharding["spec"] = [axes[0] if len(axes) == 1 else list(axes) or None for axes in place["spec"]]
    if place.get("unreduced"):
        sharding["unreduced"] = list(place["unreduced"])
    if (varying := facts.get("varying")) is not None:
        sharding["varying"] = varying
    if facts.get("chosen_by_compiler"):
        sharding["chosen_by_compiler"] = True
    return sharding


def _add_shards(row: ArrayInfo, layout: Layout, devices: Sequence[int], listed: int) -> None:
    count = row["shard_count"] = math.prod(layout.ways)
    if devices:
        row["shards"] = [layout.shard(layout.tile_of(at), [at]) for at in layout.positions_of(devices)]
        return
    whole = layout.device_count <= listed
    numbers = range(count) if whole or count <= FEW else [*range(FEW - 1), count - 1]
    tiles = [_digits(number, layout.ways) for number in numbers]
    row["shards"] = [layout.shard(tile, layout.holders(tile, layout.copies if whole else FEW)) for tile in tiles]
    if not whole:
        row["shards_summarised"] = True


def _add_details(row: ArrayInfo, facts: Facts) -> None:
    if "committed" in facts:
        row["committed"] = facts["committed"]
    if "addressable" in facts:
        row["addressable"] = facts["addressable"]
    if "value" in facts:
        row["value"] = facts["value"]
    if "stats" in facts or "no_stats" in facts:
        row["stats"] = facts.get("stats")
    for mark in ("deleted", "shares_memory", "being_assigned"):
        if facts.get(mark):
            row[mark] = True
    if facts["kind"] in ("jax", "tracer", "abstract"):
        row["weak_type"] = facts["weak_type"]
    if facts["kind"] == "jax":
        row["location"] = location(*facts["stack"][0]) if facts.get("stack") else None
    if names := facts.get("names"):
        if function := names[0].function:
            row["function"] = function
        if aliases := [path for path in dict.fromkeys(name.path for name in names) if path != row["name"]]:
            row["aliases"] = aliases


def draw(layout: Layout) -> list[str]:
    """A text grid of which devices hold what: the last two split dimensions, and one panel for each of the rest."""
    ways = layout.ways
    split = [dimension for dimension, count in enumerate(ways) if count > 1]
    down, across = [None, None, *split][-2:]
    if split == [0] and len(ways) > 1:  # keep rows as rows
        down, across = across, down
    outer = split[:-2]
    panels = math.prod(ways[dimension] for dimension in outer)
    lines: list[str] = []
    for panel in range(min(panels, PICTURE_PANELS)):
        fixed = dict(zip(outer, _digits(panel, [ways[dimension] for dimension in outer]), strict=True))
        lines += (
            [", ".join(f"dim {key} = {_span(layout, key, piece)}" for key, piece in fixed.items())] if outer else []
        )
        lines += _panel(layout, fixed, down, across)
    return lines + ([f"... and {panels - PICTURE_PANELS} more panels"] if panels > PICTURE_PANELS else [])


def _span(layout: Layout, dimension: int | None, piece: int | None) -> str:
    if dimension is None or piece is None:
        return "all" if dimension is None else "..."
    step = layout.shard_shape[dimension]
    return f"{piece * step}:{min((piece + 1) * step, layout.shape[dimension])}"


def _panel(layout: Layout, fixed: dict[int, int], down: int | None, across: int | None) -> list[str]:
    def pieces(dimension: int | None) -> list[int | None]:
        count = 1 if dimension is None else layout.ways[dimension]
        return list(range(count)) if count <= PICTURE_SIDE else [0, 1, 2, None, count - 1]

    def cell(row: int | None, column: int | None) -> str:
        if row is None or column is None:
            return "..."
        shown = {down: row, across: column}
        positions = layout.holders([shown.get(dim, fixed.get(dim, 0)) for dim in range(len(layout.shape))], FEW)
        ids = [layout.names[at].rpartition(":")[2] if layout.names else str(at) for at in positions]
        platform = f"{layout.names[0].partition(':')[0]} " if layout.names else ""
        return platform + ",".join(ids) + (f" +{layout.copies - FEW}" if layout.copies > FEW else "")

    corner = " \\ ".join(f"dim {dimension}" for dimension in (down, across) if dimension is not None)
    table = [[corner, *(_span(layout, across, column) for column in pieces(across))]]
    table += [[_span(layout, down, row), *(cell(row, column) for column in pieces(across))] for row in pieces(down)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rule = f"+{'+'.join('-' * (width + 2) for width in widths)}+"
    texts = [f"| {' | '.join(text.center(width) for text, width in zip(row, widths, strict=True))} |" for row in table]
    return [rule, texts[0], rule, *texts[1:], rule]
