"""Plain facts about arrays: their types, where their pieces lie, and which are alive. Nothing here keeps an array.

The records of array-info are defined here, under the rules of records.py.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypedDict

from . import frames
from .frames import Stack
from .hooks import internals, interpreter
from .records import State, record

Kind = Literal["jax", "numpy", "tracer", "abstract", "type", "file"]

CHUNK_ELEMENTS = 1 << 22

# Under these, the compiler's answer is for another shape, or asking for it breaks lowering.
_UNINSPECTABLE = {
    "/jax/_src/interpreters/batching.py": "vmap",
    "/shard_map.py": "shard_map",
    "/jax/_src/pallas/": "a Pallas kernel",
    "/jax/_src/export/": "jax.export",
    "/jax/_src/custom_partitioning.py": "custom_partitioning",
    "/jax/experimental/jet.py": "jet",
    "/jax/experimental/sparse/": "sparsify",
}
_NEVER_COMPILED = ("eval_shape", "make_jaxpr_f")


class _PartialSums(TypedDict, total=False):
    unreduced: list[str]  # each device along these axes holds a partial sum


class Placement(_PartialSums):
    """Any sharding as a mesh, a spec and the devices in mesh order."""

    kind: str
    memory_kind: str | None
    mesh: dict[str, int]
    spec: list[list[str]]  # the mesh axes that split each dimension
    axis_types: list[str] | None  # None for a sharding without names, whose mesh is made up
    devices: list[str] | None


class Stats(TypedDict):
    min: float | None
    max: float | None
    mean: float | None
    nan_count: int
    inf_count: int


class Name(NamedTuple):
    path: str
    variable: str
    function: str | None


class _Details(TypedDict, total=False):
    item_bytes: int
    size_bytes: int  # where it does not follow from the type
    bytes_per_device: int | None
    weak_type: bool
    deleted: bool
    committed: bool
    addressable: bool
    stack: Stack  # the line that allocated it
    varying: list[str] | None  # present inside shard_map; None when this JAX does not tell the axes
    undecided: bool  # the compiler may still split it along some axes
    chosen_by_compiler: bool
    no_sharding: str | None  # why a tracer's placement may be unknown
    value: bool | float | str
    stats: Stats
    no_stats: str  # why there are none
    names: list[Name]
    shares_memory: bool
    being_assigned: bool
    file: str


class _Unplaced(_Details):
    kind: Kind
    shape: list[int | str]  # a symbolic size is a text
    dtype: str


class Facts(_Unplaced):
    placement: Placement | None


class SavedFacts(_Unplaced):
    placement: int  # a position in the snapshot's `placements`


class DeviceTotal(TypedDict):
    device: str
    live_bytes: int
    offloaded_bytes: int
    allocator: dict[str, int] | None


class SavedSnapshot(TypedDict):
    """The arrays at one moment. Each distinct placement is stored once, since one can list thousands of devices."""

    stack: Stack
    arrays: list[SavedFacts]
    devices: list[DeviceTotal]
    placements: list[Placement | None]


@record
class Temporaries:
    """The compiled program with the largest temporaries."""

    name: str
    temp_bytes: int
    stack: Stack


ARRAYS = State("arrays", SavedSnapshot)
HITS = State("hits", int)
PEAK = State("peak", int)
TEMPORARIES = State("temporaries", Temporaries)


def kind_of(value: Any) -> Kind | None:
    """`jax`, `tracer`, `abstract` or `numpy`; None for anything else. Runs none of the value's own code."""
    jax, numpy, kind = sys.modules.get("jax"), sys.modules.get("numpy"), type(value)
    if numpy and issubclass(kind, numpy.ndarray):
        return "numpy"
    if jax is None or not hasattr(jax, "ShapeDtypeStruct"):
        return None
    if issubclass(kind, jax.core.Tracer):
        return "tracer" if hasattr(value.aval, "shape") and hasattr(value.aval, "dtype") else None
    if issubclass(kind, jax.Array):
        return "jax"
    return "abstract" if issubclass(kind, jax.ShapeDtypeStruct) else None


def describe(array: Any, *, stats: bool = False, value: bool = False) -> Facts:
    """`stats` and `value` (of a scalar) read the contents, where this process holds them all."""
    kind = kind_of(array)
    assert kind is not None
    facts: Facts = {
        "kind": kind,
        "shape": [size if isinstance(size, int) else str(size) for size in array.shape],
        "dtype": str(array.dtype),
        "item_bytes": getattr(array.dtype, "itemsize", 0),
        "weak_type": bool(getattr(array.aval if kind == "tracer" else array, "weak_type", False)),
        "placement": None,
    }
    if kind == "jax":
        stored = internals.storage(array)
        facts["deleted"], facts["committed"] = stored.is_deleted(), stored.committed
        facts["addressable"], facts["bytes_per_device"] = stored.is_fully_addressable, bytes_per_device(stored)
        facts["placement"] = placement(array.sharding, array.shape)
        if not facts["deleted"]:
            facts["stack"] = internals.traceback_frames(stored.traceback)[:1]
    elif kind == "numpy":
        facts["size_bytes"] = facts["bytes_per_device"] = array.nbytes
    elif kind == "abstract" and array.sharding is not None:
        facts["placement"] = placement(array.sharding, array.shape)
    elif kind == "tracer":
        _add_typed_sharding(facts, array.aval)
    if stats or (value and not array.shape):
        _add_contents(facts, array, stats)
    return facts


def bytes_per_device(stored: Any) -> int | None:
    """What the backend says that one shard occupies, with padding and packing."""
    if stored.is_deleted():
        return 0
    try:
        if stored.sharding.addressable_devices:
            return int(internals.alias(stored).on_device_size_in_bytes()) // len(stored.sharding.device_set)
    except RuntimeError:  # not every backend tells
        pass
    return None


def _add_typed_sharding(facts: Facts, aval: Any) -> None:
    """What a tracer's type settles: everything, once no mesh axis is left to the compiler."""
    mesh = getattr(getattr(aval, "sharding", None), "mesh", None)
    if mesh is None or not mesh.axis_names:
        return
    place = placement(aval.sharding, aval.shape)
    kinds = set(place["axis_types"] or ())
    if "manual" in kinds:
        facts.update({"placement": place, "varying": internals.varying_axes(aval), "undecided": "auto" in kinds})
    elif "auto" not in kinds:
        facts["placement"] = place


@functools.lru_cache(maxsize=512)
def placement(sharding: Any, shape: tuple[int, ...]) -> Placement:
    mesh = getattr(sharding, "mesh", None)
    if mesh is None:
        sizes, spec, devices = _grid(sharding, shape)
        axis_types = None
    else:
        entries = [*internals.partitions(sharding.spec), *[None] * len(shape)][: len(shape)]
        sizes = {str(axis): size for axis, size in mesh.shape.items()}
        spec = [_axes(entry, mesh.axis_names) for entry in entries]
        axis_types = [kind.name.lower() for kind in mesh.axis_types or ()] or ["auto"] * len(mesh.shape)
        devices = list(mesh.devices.flat) if isinstance(mesh, sys.modules["jax"].sharding.Mesh) else []
    return Placement(
        kind=type(sharding).__name__,
        memory_kind=sharding.memory_kind,
        unreduced=[] if mesh is None else sorted(map(str, getattr(sharding.spec, "unreduced", ()))),
        mesh=sizes,
        spec=spec,
        axis_types=axis_types,
        devices=[device_name(device) for device in devices] or None,
    )


def on_one_device(device: Any, rank: int) -> Placement:
    names = [device_name(device)]
    return Placement(
        kind="SingleDeviceSharding", memory_kind=None, mesh={}, spec=[[]] * rank, axis_types=None, devices=names
    )


def _axes(entry: Any, known: tuple[Any, ...]) -> list[str]:
    return [str(axis) for axis in (entry if isinstance(entry, tuple) else [entry]) if axis in known]


def _grid(sharding: Any, shape: tuple[int, ...]) -> tuple[dict[str, int], list[list[str]], list[Any]]:
    indices = sharding.devices_indices_map(shape)
    corners = {
        device: tuple(part if isinstance(part, int) else part.start or 0 for part in indices[device])
        for device in internals.device_order(sharding)
    }
    ways = [len(set(starts)) for starts in zip(*corners.values(), strict=True)]
    sizes = {f"dim{index}": count for index, count in enumerate(ways) if count > 1}
    spec = [[f"dim{index}"] if count > 1 else [] for index, count in enumerate(ways)]
    return {**sizes, "copies": len(corners) // math.prod(ways)}, spec, sorted(corners, key=corners.__getitem__)


def device_name(device: Any) -> str:
    return f"{device.platform}:{device.id}"


def ask_compiler(tracer: Any, callback: Callable[[Placement], None]) -> str | None:
    """Have `callback` get the placement that the compiler chooses for a tracer; or return why it cannot."""
    import jax

    for frame in frames.stack_from(sys._getframe(1)):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if "/jax/" in file:
            if function in _NEVER_COMPILED:
                return "this trace is never compiled"
            for part, transform in _UNINSPECTABLE.items():
                if part in file or function == "f_pmapped" or "_pmap" in function:
                    return f"the compiler cannot be asked inside {transform if part in file else 'pmap'}"
    shape = tuple(tracer.shape)
    if not all(isinstance(size, int) for size in shape) or type(tracer.aval).__name__ != "ShapedArray":
        return "it is no array of a fixed shape"
    if jax.dtypes.issubdtype(tracer.dtype, jax.dtypes.extended):
        return "the compiler sees only the data of PRNG keys"
    jax.debug.inspect_array_sharding(tracer, callback=lambda sharding: callback(placement(sharding, shape)))
    return None


def _add_contents(facts: Facts, array: Any, stats: bool) -> None:
    if problem := _why_unreadable(array, facts):
        if stats:
            facts["no_stats"] = problem
        return
    if stats:
        facts["stats"] = statistics(_pieces(array, facts))
    if not array.shape:
        item = next(_pieces(array, facts)).item()
        facts["value"] = item if isinstance(item, (int, float)) and math.isfinite(item) else str(item)


def _why_unreadable(array: Any, facts: Facts) -> str | None:
    if facts["kind"] not in ("jax", "numpy"):
        return "it has no values"
    if facts.get("deleted"):
        return "it is deleted"
    if facts.get("addressable") is False:
        return "other processes hold parts of it"
    if facts["placement"] and facts["placement"]["unreduced"]:
        return "it holds partial sums"
    return None if is_numeric(array.dtype) else f"{array.dtype} is not numeric"


def is_numeric(dtype: Any) -> bool:
    import numpy as np

    if not isinstance(dtype, np.dtype):
        return False
    return dtype.kind in "biufc" or dtype.type.__module__.startswith("ml_dtypes")


def _pieces(array: Any, facts: Facts) -> Iterator[Any]:
    """Each distinct shard on the host, one at a time. Nothing is compiled, and no device sends to another."""
    import numpy as np

    if facts["kind"] == "numpy":
        yield np.asarray(array)
        return
    indices, seen = array.sharding.devices_indices_map(array.shape), set()
    shards = internals.local_shards(array)
    while shards:
        shard = shards.pop()
        if (index := repr(indices[next(iter(shard.sharding.device_set))])) not in seen:
            seen.add(index)
            with sys.modules["jax"].transfer_guard("allow"):
                piece = np.asarray(shard)
            yield piece


def statistics(pieces: Iterable[Any]) -> Stats:
    """NaN and Inf counts, and min, max and mean of the finite values (of their magnitudes, when complex)."""
    import numpy as np

    lows, highs, means, nan_count, inf_count = [], [], [], 0, 0
    for piece in pieces:
        flat = piece.reshape(-1) if piece.flags.c_contiguous else piece.flat
        for start in range(0, piece.size, CHUNK_ELEMENTS):
            chunk = flat[start : start + CHUNK_ELEMENTS]
            with np.errstate(all="ignore"):
                if chunk.dtype.kind == "c":
                    chunk = np.where(np.isnan(chunk), np.nan, np.abs(chunk.astype(np.complex128)))
                if chunk.dtype.kind not in "iu":
                    chunk = chunk.astype(np.int8 if chunk.dtype.name.startswith(("bool", "int", "uint")) else float)
                nan_count, inf_count = nan_count + int(np.isnan(chunk).sum()), inf_count + int(np.isinf(chunk).sum())
                finite = chunk[np.isfinite(chunk)]
                if finite.size:
                    lows.append(finite.min().item())
                    highs.append(finite.max().item())
                    mean = float(finite.mean(dtype=float))
                    means.append((mean if math.isfinite(mean) else float((finite / finite.size).sum()), finite.size))
    count = sum(size for _, size in means)
    return {
        "min": min(lows, default=None),
        "max": max(highs, default=None),
        "mean": math.fsum(mean * (size / count) for mean, size in means) if count else None,
        "nan_count": nan_count,
        "inf_count": inf_count,
    }


# The census: which arrays are alive, what the program calls them, and how many bytes each device holds

MAX_OBJECTS = 500_000
MAX_DEPTH = 24
MAX_NAMES = 4

_PLAIN = (int, float, complex, bool, str, bytes, bytearray, range, type(None))
_CODE = (type, types.ModuleType, types.BuiltinFunctionType, types.MethodType, types.FrameType)

Scope = tuple[str | None, dict[str, Any]]  # the function (None at module level) and its variables


class Buffer(NamedTuple):
    device: str
    on_host: bool  # offloaded, so no part of the device's own memory
    address: int
    size: int


def scopes(
    stack: Iterable[types.FrameType], main: dict[str, Any], traced: types.FrameType | None = None
) -> list[Scope]:
    """The variables of these frames, innermost first; then those of `main` and of the user's other modules."""
    found: list[Scope] = [
        (frame.f_code.co_name, interpreter.variables(frame, being_traced=frame is traced))
        for frame in stack
        if frame.f_code.co_name != "<module>" and is_users(frame)
    ]
    found.append((None, dict(main)))
    for name, module in sys.modules.copy().items():
        namespace = vars(module) if type(module) is types.ModuleType else {}
        if namespace is not main and frames.is_user_file(str(namespace.get("__file__") or "")) and not _ours(name):
            found.append((None, {f"{name}.{key}": value for key, value in namespace.copy().items() if key[:2] != "__"}))
    return found


def _ours(module: str) -> bool:
    return module.partition(".")[0] == "jaxskill"


def is_users(frame: types.FrameType) -> bool:
    module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
    typed_in = module == "__main__" and not file.startswith(frames.PROBE)  # a prompt or a notebook has no file
    return typed_in or (frames.is_user_file(file) and not _ours(module))


def find_arrays(where: list[Scope]) -> dict[int, tuple[Any, list[Name]]]:
    """The arrays that the variables lead to, by id, each with its names: shortest paths of inner scopes first."""
    found: dict[int, tuple[Any, list[Name]]] = {}
    visited: dict[int, Any] = {}
    for function, variables in where:
        queue = collections.deque(
            (value, Name(key, key, function), 0, False)
            for key, value in variables.items()
            if isinstance(key, str) and not key.startswith(("__", "."))
        )
        while queue and len(visited) < MAX_OBJECTS:
            value, name, depth, in_library = queue.popleft()
            value = internals.ref_contents(value)
            if kind := kind_of(value):
                if kind == "jax" or not (in_library or (kind == "numpy" and value.dtype.hasobject)):
                    names = found.setdefault(id(value), (value, []))[1]
                    names.extend([name] if len(names) < MAX_NAMES else [])
            elif id(value) not in visited and depth < MAX_DEPTH and not issubclass(type(value), _CODE):
                visited[id(value)] = value
                children, opaque = _children(value)
                queue.extend(
                    (child, name._replace(path=name.path + step), depth + 1, in_library or opaque)
                    for step, child in children
                )
    return found


def _children(value: Any) -> tuple[list[tuple[str, Any]], bool]:
    """What a value holds, with the Python that reaches it; and whether that is a library's private state.

    The user's own classes are read through their attributes, so none of the user's code runs.
    """
    kind: Any = type(value)
    if kind in _PLAIN:
        return [], False
    if kind is types.FunctionType:
        return (_closure(value) if frames.is_user_file(value.__code__.co_filename) else []), False
    own = _is_users_class(kind)
    if issubclass(kind, dict):
        return [(f"[{_key(key)}]", item) for key, item in list(dict.items(value)) if type(item) not in _PLAIN], False
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return [(f".{field}", item) for field, item in zip(kind._fields, tuple.__iter__(value), strict=False)], False
    for base in (list, tuple, collections.deque):
        if issubclass(kind, base):
            items = list(base.__iter__(value))
            return [(f"[{index}]", item) for index, item in enumerate(items) if type(item) not in _PLAIN], False
    if not own and (keyed := _pytree_children(value)):
        return keyed, False
    fields: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        fields.update(object.__getattribute__(value, "__dict__"))
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            fields[name] = slot.__get__(value)
    return [(f".{key}", item) for key, item in fields.items() if type(item) not in _PLAIN], not own


def _key(key: Any) -> str:
    plain = all(type(part) in _PLAIN for part in (key if type(key) is tuple else [key]))
    return repr(key)[:200] if plain else f"<{type(key).__name__}>"


def _closure(function: types.FunctionType) -> list[tuple[str, Any]]:
    held = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            held.append((f".<closure>.{name}", cell.cell_contents))
    return held


@functools.lru_cache(maxsize=4096)
def _slots(kind: Any) -> list[tuple[str, Any]]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [(name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType and name[:2] != "__"]


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or frames.is_user_file(str(getattr(module, "__file__", None) or ""))


def _pytree_children(value: Any) -> list[tuple[str, Any]]:
    """One level of a library's pytree node, under the keys that it registered."""
    try:
        tree_util = sys.modules["jax"].tree_util
        children, _ = tree_util.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)
    except Exception:  # no JAX yet, or a node that is half built
        return []
    if any(not path or isinstance(path[0], tree_util.FlattenedIndexKey) for path, _ in children):
        return []
    return [(tree_util.keystr(path), child) for path, child in children]


class Census:
    """Counts live arrays. It remembers their buffers and facts while they live, through weak references."""

    def __init__(self) -> None:
        self._buffers: dict[int, tuple[weakref.ref[Any], tuple[Buffer, ...], Facts | None]] = {}

    def has_news(self, live: list[Any]) -> bool:
        """Whether any of these arrays has not been counted before."""
        return not all(map(self._buffers.__contains__, map(id, live)))

    def buffers(self, stored: Any) -> tuple[Buffer, ...]:
        """The memory behind an array. Aliases, and shards that were handed out as arrays, have equal buffers."""
        key, known = id(stored), self._buffers
        if stored.is_deleted():
            return ()
        if key not in known:
            known[key] = weakref.ref(stored, lambda _: known.pop(key, None)), _buffers_of(stored), None
        return known[key][1]

    def _describe(self, array: Any, stats: bool, value: bool) -> Facts:
        lasting = not value and kind_of(array) == "jax" and internals.storage(array) is array
        if not (lasting and self.buffers(array)):
            return describe(array, stats=stats, value=value)
        reference, buffers, facts = self._buffers[id(array)]
        if facts is None:
            facts = describe(array, stats=stats)
            self._buffers[id(array)] = reference, buffers, facts
        return facts

    def device_bytes(self, live: list[Any]) -> int:
        distinct = {buffer for array in live for buffer in self.buffers(array)}
        return sum(buffer.size for buffer in distinct if not buffer.on_host)

    def take(
        self, where: list[Scope], *, stats: bool = False, values: bool = False
    ) -> tuple[list[tuple[Any, Facts]], list[DeviceTotal]]:
        """Every named or live array with its facts, and the totals of each local device."""
        rows, counted, listed = [], set[Buffer](), set()
        for array, names in find_arrays(where).values():
            facts: Facts = {**self._describe(array, stats, values), "names": names}
            if facts["kind"] == "jax":
                stored = internals.storage(array)
                buffers = self.buffers(stored)
                facts["shares_memory"] = bool(buffers) and counted.issuperset(buffers)
                counted.update(buffers)
                listed.add(id(stored))
            rows.append((array, facts))
        for array in sorted(internals.live_arrays(), key=lambda array: -len(self.buffers(array))):
            buffers = self.buffers(array)
            if id(array) not in listed and not array.is_deleted() and not (buffers and counted.issuperset(buffers)):
                counted.update(buffers)
                rows.append((array, {**self._describe(array, stats, False), "names": []}))
        return rows, _device_totals(counted)


def _buffers_of(stored: Any) -> tuple[Buffer, ...]:
    sharding = stored.sharding
    devices = [device for device in internals.device_order(sharding) if device in sharding.addressable_devices]
    if not devices:
        return ()
    size = bytes_per_device(stored)
    if size is None:
        size = stored.nbytes * math.prod(sharding.shard_shape(stored.shape)) // (stored.size or 1)
    addresses = [id(stored)] * len(devices)
    if size:
        with contextlib.suppress(RuntimeError, ValueError):  # a backend that hides addresses, or a failed computation
            addresses = [shard.unsafe_buffer_pointer() for shard in internals.local_shards(stored)]
    on_host = sharding.memory_kind not in (None, devices[0].default_memory().kind)
    names = map(device_name, devices)
    return tuple(Buffer(name, on_host, address, size) for name, address in zip(names, addresses, strict=True))


def _device_totals(buffers: set[Buffer]) -> list[DeviceTotal]:
    sizes = collections.Counter[tuple[str, bool]]()
    for buffer in buffers:
        sizes[buffer.device, buffer.on_host] += buffer.size
    backends = internals.started_backends()
    totals = []
    for device in (device for backend in backends for device in backend.local_devices()):
        name = device_name(device)
        if device.platform != "cpu" or len(backends) == 1 or sizes[name, False]:
            live, offloaded, stats = sizes[name, False], sizes[name, True], internals.allocator(device)
            totals.append(DeviceTotal(device=name, live_bytes=live, offloaded_bytes=offloaded, allocator=stats))
    return totals
