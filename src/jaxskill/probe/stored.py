"""The values of a comparison: how its inputs are drawn, and how its results are opened, stored and described.

Any Python value is opened into named leaves: numeric arrays, Python numbers, and strings that spell out a whole value.
A `repr` is never taken for the value of an object, because it may leave out anything.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import mmap
import os
import re
import struct
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from . import frames, records
from .frames import Frame
from .hooks import internals
from .hooks.internals import is_key

# One leaf: its name, and either `text`, or `dtype` and `shape` with where its bytes are (`file` and `offset`).
# A part of a stored array holds the `array` itself.
Entry = dict[str, Any]

MAX_FIRST_BYTES = 1 << 20  # of one result of a script's first calls, which is kept to locate a difference


@dataclass
class Result:
    """A value that a script made, and the part that it played.

    Each result of a call site has a bit of its own. `ancestors` has the bits of all that it was computed from.
    """

    entry: Entry
    kind: Literal["variable", "call", "operation", "figure"]
    role: str  # equal on both sides for a variable, a result of a function, or a line, that was not renamed or edited
    made_at: Frame | None = None
    bit: int = 0
    ancestors: int = 0
    calls: int = 0  # of the site that made it; 0 for a value that the host made
    number: int | None = None  # set for the result of one of a site's first calls, which only locates a difference
    order: int = 0  # of its making, among all dispatches
    consumed: bool = False  # it was passed on to JAX
    carried: bool = False  # its site feeds it back to itself
    read: bool = False  # by the host
    leftover: str | None = None  # what it is, if not a result: "a loop variable"


@dataclass
class Work:
    """What one call site computed, as a count of elements that does not change when a loop becomes a scan."""

    name: str
    at: Frame | None
    bits: int
    elements: float


@dataclass
class Randomness:
    draws: dict[str, float] = field(default_factory=dict)  # how many keys were drawn from, by the shape of the draw
    numbers: float = 0
    derivations: dict[str, float] = field(default_factory=dict)  # how often a key was folded, or split so many ways
    derived_keys: float = 0


@dataclass
class ScriptResults:
    values: list[Result] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    read_by_host: int = 0  # the bits of all that the host read, and of its ancestors
    randomness: Randomness = field(default_factory=Randomness)
    seeded: list[str] = field(default_factory=list)  # the generators on the host that the script drew from
    figure_files: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)  # the user's files that it read before it wrote them, if it did
    written: list[str] = field(default_factory=list)
    never_called: list[str] = field(default_factory=list)  # functions that the user's code jitted
    gaps: list[tuple[str, str]] = field(default_factory=list)  # what was left out, and why
    stopped_at: tuple[str, Frame | None] | None = None  # the step, if --steps ended the run
    time_labels: list[str] = field(default_factory=list)  # text after which the script prints a reading of a clock
    source_files: list[str] = field(default_factory=list)  # of the user's modules
    largest_value: int = 0  # in elements, of any operation before XLA fuses it

    @property
    def total_work(self) -> float:
        return sum(site.elements for site in self.work)


SCRIPT_RESULTS = records.State("results", ScriptResults)


@dataclass
class FileContents:
    """`entries` is empty, and `problem` says why, for a file that cannot be read as values."""

    entries: list[Entry] = field(default_factory=list)
    gaps: list[tuple[str, str]] = field(default_factory=list)
    problem: str | None = None


FILE_CONTENTS = records.State("files", dict[str, FileContents])
TRAIL = records.State("trail", list[dict[str, Any]])

_MAPPINGS: weakref.WeakValueDictionary[tuple[int, int, int], mmap.mmap] = weakref.WeakValueDictionary()


def is_array(value: Any) -> bool:
    import numpy as np

    jax = sys.modules.get("jax")
    return isinstance(value, (np.ndarray, np.generic)) or (jax is not None and isinstance(value, jax.Array))


def to_host(value: Any) -> Any:
    import numpy as np

    jax = sys.modules.get("jax")
    return np.asarray(jax.random.key_data(value) if jax and is_key(value) else value, order="C")


def store(leaves: Iterable[tuple[str, Any]], file: str) -> list[Entry]:
    import numpy as np

    entries: list[Entry] = []
    with open(file, "wb") as out:
        for name, leaf in leaves:
            array = to_host(leaf) if is_array(leaf) or isinstance(leaf, (int, float, complex)) else None
            if array is None or array.dtype.kind in "OSUMm" or array.dtype.names:
                entries.append({"name": name, "text": re.sub(r" at 0x\w+", "", repr(leaf))})
                continue
            place = {"file": file, "offset": out.tell()}
            entries.append({"name": name, "dtype": array.dtype.name, "shape": list(array.shape), **place})
            out.write(array.astype(array.dtype.newbyteorder("="), copy=False).reshape(-1).view(np.uint8).data)
    return entries


def load(entry: Entry) -> Any:
    """A stored array, mapped and not read."""
    import ml_dtypes
    import numpy as np

    if "array" in entry:
        return entry["array"]
    dtype, shape = np.dtype(getattr(ml_dtypes, entry["dtype"], entry["dtype"])), tuple(entry["shape"])
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _mapped(entry["file"]), entry["offset"])


def _mapped(path: str) -> mmap.mmap:
    """A file's arrays share one mapping, since each mapping takes one of the process's few file descriptors."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        version = status.st_dev, status.st_ino, status.st_size
        if (mapping := _MAPPINGS.get(version)) is None:
            mapping = _MAPPINGS[version] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapping


# The named kinds of input on which two functions are compared

ORDINARY_REGIMES = ("normal", "scaled-small", "scaled-large", "heavy-tailed", "outliers", "cancellation", "offset")
FLOAT_EDGES = ("zeros", "ties", "nan", "inf")
INTEGER_EDGES = ("negative-integers", "large-integers")
REGIMES = (*ORDINARY_REGIMES, "keys", *FLOAT_EDGES, *INTEGER_EDGES)

# The variants of each edge regime, which `generate_edge` tells apart by these names or ranges.
VARIANTS: dict[str, Sequence[Any]] = {
    "zeros": ("some", "all"),
    "ties": ("few values", "one value"),
    "nan": (float("nan"),),
    "inf": (float("-inf"), float("inf")),
    "negative-integers": ((-7, 0), (-1000, 1000)),
    "large-integers": ((8, 64), (300, 1000), (70_000, 200_000), (1 << 24, 1 << 25)),
}


def is_inexact(value: Any) -> bool:
    import jax.numpy as jnp

    return is_array(value) and jnp.issubdtype(value.dtype, jnp.inexact)


def generate(regime: str, like: Any, rng: Any) -> Any:
    """Values of one regime. `rng` is a RandomState, whose stream is the same in every NumPy."""
    import ml_dtypes
    import numpy as np

    def draw() -> Any:
        values = rng.standard_normal(like.size)
        if regime == "heavy-tailed":
            return rng.standard_t(2, like.size)
        if regime == "outliers":
            values[rng.randint(like.size, size=like.size // 1000 + 1) if like.size else []] *= 100
        elif regime == "cancellation" and (half := like.size // 2):  # neighbours nearly cancel, in rows and in all
            values[1 : 2 * half : 2] = -values[: 2 * half : 2] * (1 + 1e-4 * rng.standard_normal(half))
        elif regime == "offset":  # a mean far from zero, which one-pass variances and plain exponentials fail on
            values += 100
        return values * {"scaled-small": 1e-3, "scaled-large": 30}.get(regime, 1)

    largest = float(ml_dtypes.finfo(like.dtype).max)
    values = np.clip(draw(), -largest, largest)
    return (values + 1j * draw() if like.dtype.kind == "c" else values).reshape(like.shape).astype(like.dtype)


def applies(regime: str, leaf: Any) -> bool:
    if not is_array(leaf):
        return False
    if is_key(leaf) or (leaf.dtype == "uint32" and leaf.shape == (2,)):  # the second is jax.random.PRNGKey's form
        return regime == "keys"
    if regime in INTEGER_EDGES:
        return leaf.dtype.kind == "i" or (leaf.dtype.kind == "u" and regime == "large-integers")
    return regime != "keys" and is_inexact(leaf)


def generate_edge(regime: str, variant: int, host: Any, rng: Any) -> Any:
    """Values like `host` for one variant of an edge regime, or the words of another key."""
    import numpy as np

    if regime == "keys":
        return rng.randint(0, 2**32, host.shape, np.uint32)
    kind = VARIANTS[regime][variant]
    if regime in INTEGER_EDGES:
        end = min(kind[1], np.iinfo(host.dtype).max + 1)
        start = max(kind[0], np.iinfo(host.dtype).min) if kind[0] < end else end // 2
        return rng.randint(start, end, host.shape).astype(host.dtype)
    if kind == "all":
        return np.zeros_like(host)
    if kind == "one value":
        return np.ones_like(host)
    if kind == "few values":  # exact in every dtype, and so are their sums and products in float32
        return rng.choice([-1.5, -1, -0.5, 0.5, 1, 1.5, 2], host.shape).astype(host.dtype)
    values = host.flatten()
    share, planted = (2, 0) if kind == "some" else (16, kind)
    values[rng.permutation(values.size)[: max(values.size // share, 1)]] = planted
    return values.reshape(host.shape)


def nudged(array: Any, strength: float, rng: Any) -> Any:
    """The array with each element moved by about 16 units of rounding (1 in narrow types), times `strength`."""
    import ml_dtypes
    import numpy as np

    info = ml_dtypes.finfo(array.dtype)
    size = min(float(info.eps) * (16 if info.bits >= 32 else 1) * strength, 0.5)
    wide = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    with np.errstate(all="ignore"):
        moved = np.asarray(wide * (1 + size * rng.choice([-1, 1], array.shape))).astype(array.dtype)
        return np.where(np.isfinite(moved), moved, array)


# Opening a value into leaves


MAX_DEPTH = 24
MAX_LEAVES = 20_000
MAX_ITEMS = 1000  # taken from an iterator
LONG_LIST = 64  # a list of more Python numbers than this becomes one array
CLOSURE = ".<closure>."  # joins a function's name to that of a variable which it holds

_NUMBERS = (bool, int, float, complex)
_SPELLED_OUT_MODULES = ("datetime", "decimal", "fractions", "pathlib", "uuid", "ipaddress")
_SPELLED_OUT_CLASSES = ("PartitionSpec", "P", "ShapeDtypeStruct", "PyTreeDef", "Timestamp", "Timedelta", "NAType")
_POINTER_BYTES = struct.calcsize("P")


def open_value(
    name: str,
    value: Any,
    *,
    consume: bool = False,
    max_depth: int = MAX_DEPTH,
    skip: Sequence[Any] = (),
    skip_packages: Sequence[str] = (),
) -> tuple[list[tuple[str, Any]], list[tuple[str, str]]]:
    """The leaves by path, and the paths that could not be opened, each with a sentence that says why.

    Paths extend `name` as JAX spells them: `out['w'][0].bias`. None has no leaves. An iterator is used up, as far as
    MAX_ITEMS, only with `consume`. Arrays are handed back as they are, so this waits for no device. The very
    objects in `skip`, and all objects of the classes of `skip_packages`, are passed over wherever they occur.
    """
    opener = _Opener(consume, max_depth, skip, skip_packages)
    opener.open(name, value, 0)
    return opener.leaves, opener.gaps


class _Opener:
    def __init__(self, consume: bool, max_depth: int, skip: Sequence[Any], skip_packages: Sequence[str]) -> None:
        self.consume, self.max_depth = consume, max_depth
        self.leaves: list[tuple[str, Any]] = []
        self.gaps: list[tuple[str, str]] = []
        self._skipped, self._skipped_packages = set(map(id, skip)), skip_packages
        self._ancestors: set[int] = set()  # what a cycle leads back to is being opened already
        self._visits = 0

    def open(self, name: str, value: Any, depth: int) -> None:
        if value is None or id(value) in self._ancestors or id(value) in self._skipped:
            return
        if str(type(value).__module__).partition(".")[0] in self._skipped_packages:
            return
        self._visits += 1
        if len(self.leaves) >= MAX_LEAVES or self._visits > 5 * MAX_LEAVES:
            reason = f"It and all that follows it lie beyond the first {MAX_LEAVES} values."
            if not self.gaps or self.gaps[-1][1] != reason:
                self.gaps.append((name, reason))
            return
        self._ancestors.add(id(value))
        try:
            if (leaf := _as_leaf(value)) is not None:
                self.leaves.append((name, leaf))
            elif depth >= self.max_depth:
                self.gaps.append((name, f"It is nested more than {self.max_depth} levels deep."))
            else:
                for suffix, part in self._parts(name, value):
                    self.open(name + suffix, part, depth + 1)
        except Exception as error:  # the value's own code may raise anything
            self.gaps.append((name, f"Reading it raised {type(error).__name__}."))
        finally:
            self._ancestors.discard(id(value))

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """What the value holds, each with the suffix of its path."""
        import numpy as np

        package = str(type(value).__module__).partition(".")[0]
        if isinstance(value, np.ndarray | np.generic):
            yield from _array_parts(value)
        elif package in ("pandas", "polars", "xarray") and (table := _table_parts(value)) is not None:
            yield from table
        elif package == "scipy" and hasattr(value, "tocoo"):
            yield from _sparse_parts(value)
        elif package == "torch" and hasattr(value, "detach"):
            yield "", value.detach().cpu().numpy()
        elif isinstance(value, set | frozenset):
            yield from _set_parts(value)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial) or _is_jitted(value):
            yield from self._function_parts(name, value)
        elif isinstance(value, Iterator):
            yield from self._iterator_parts(name, value)
        elif (children := _pytree_children(value)) is not None:
            yield from children
            yield from _static_fields(value, children)
        else:
            yield from self._object_parts(name, value)

    def _function_parts(self, name: str, function: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(function, functools.partial):
            yield from _as_attributes({"func": function.func, "args": function.args, "keywords": function.keywords})
        elif isinstance(function, types.MethodType):
            yield from _as_attributes({"__func__": function.__func__, "__self__": function.__self__})
        elif _is_jitted(function):
            yield "", function.__wrapped__
        else:
            if frames.is_user_file(function.__code__.co_filename):
                self.gaps.append((name, "It is a function, and was not called."))
            else:
                yield "", f"{function.__module__}.{function.__qualname__}"
            for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    yield CLOSURE + variable, cell.cell_contents
            yield CLOSURE + "__defaults__", function.__defaults__

    def _iterator_parts(self, name: str, iterator: Iterator[Any]) -> Iterator[tuple[str, Any]]:
        if not self.consume or hasattr(iterator, "fileno"):
            self.gaps.append((name, "It is an iterator, and reading it would use it up."))
            return
        items = list(itertools.islice(iterator, MAX_ITEMS + 1))
        if len(items) > MAX_ITEMS:
            self.gaps.append((name, f"It is an iterator, and only its first {MAX_ITEMS} items were read."))
        yield "", items[:MAX_ITEMS]

    def _object_parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            yield from ((f"[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, list | tuple | collections.deque | type({}.values()) | type({}.keys())):
            yield "", list(value)
        elif _has_native_state(type(value)):
            self.gaps.append((name, f"It is a {type(value).__name__}, whose contents Python cannot list."))
        elif not _attributes(value) and frames.is_user_file(_file_of(type(value))):
            self.gaps.append((name, f"It is a {type(value).__name__} without attributes, and no method was called."))
        elif not _attributes(value):
            yield "", f"an empty {type(value).__name__}"
        yield from _as_attributes(_attributes(value))


def _as_leaf(value: Any) -> Any:
    """The value as a leaf, or None if it has parts."""
    import numpy as np

    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.ndarray | np.generic):
        is_numeric = value.dtype.kind not in "OSUTMm" and not value.dtype.names
        return value if is_numeric and not hasattr(value, "mask") else None
    if isinstance(value, (*_NUMBERS, str)):
        return value
    if jax := sys.modules.get("jax"):
        if isinstance(value, jax.Array) or internals.ref_contents(value) is not value:
            return value
        if isinstance(value, jax.Device | jax.sharding.Sharding | jax.sharding.Mesh):
            return str(value)
    if isinstance(value, list | tuple) and len(value) > LONG_LIST:
        kinds = set(map(type, value))
        array = np.array(value) if len(kinds) == 1 and kinds <= set(_NUMBERS) else None
        return array if array is not None and array.dtype.kind != "O" else None
    if isinstance(value, bytes | bytearray):
        return f"{len(value)} bytes with checksum {zlib.crc32(value):08x}"
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return value.__name__
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    is_spelled_out = (
        isinstance(value, range | slice | np.dtype | types.EllipsisType)
        or package in _SPELLED_OUT_MODULES
        or (package in ("jax", "jaxlib", "pandas") and kind.__name__ in _SPELLED_OUT_CLASSES)
    )
    return repr(value) if is_spelled_out else None


def _is_jitted(value: Any) -> bool:
    return str(type(value).__module__).startswith("jax") and callable(value) and hasattr(value, "__wrapped__")


def _pytree_children(value: Any) -> list[tuple[str, Any]] | None:
    """One level of a pytree. None for what JAX takes as a leaf, and for a dict whose keys it cannot sort."""
    if type(value) in (list, tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    jax = sys.modules.get("jax")
    if jax is None:
        return None
    try:
        children, _ = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda child: child is not value)
    except (TypeError, ValueError):
        return None
    if len(children) == 1 and children[0][1] is value:
        return None
    return [(jax.tree_util.keystr(path), child) for path, child in children]


def _static_fields(tree: Any, children: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The settings that a dataclass keeps beside its pytree. Code, such as a train state's optimiser, is left out."""
    if dataclasses.is_dataclass(tree) and all(suffix.startswith(".") for suffix, _ in children):
        fields = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
        for suffix, value in _as_attributes(fields):
            if isinstance(value, (*_NUMBERS, str, enum.Enum)) and suffix not in dict(children):
                yield suffix, value


def _array_parts(array: Any) -> Iterator[tuple[str, Any]]:
    """Of a NumPy array that holds more than plain numbers."""
    import numpy as np

    if hasattr(array, "mask"):
        yield from _as_attributes({"data": np.asarray(array.filled(0)), "mask": np.ma.getmaskarray(array)})
    elif array.dtype.names:
        yield from ((f"[{field!r}]", np.asarray(array[field])) for field in array.dtype.names)
    elif array.dtype.kind in "Mm":
        yield "", array.astype(f"{array.dtype.kind}8[ns]").astype(np.int64)
    elif array.dtype.kind != "O" or all(isinstance(item, str) for item in array.flat):
        yield "", repr(array.tolist())
    else:
        yield "", array.tolist()


def _table_parts(table: Any) -> list[tuple[str, Any]] | None:
    """The columns and labels of a pandas, Polars or xarray object. None for their other classes."""
    if hasattr(table, "data_vars"):
        return [(f"[{label!r}]", table[label]) for label in table.data_vars]
    if not hasattr(table, "to_numpy"):
        return None
    labels = [(".index", table.index.to_numpy())] if hasattr(table, "iloc") else []
    if hasattr(table, "coords"):
        labels = [(f".coords[{label!r}]", values.to_numpy()) for label, values in table.coords.items()]
    if not hasattr(type(table), "columns"):
        return [("", table.to_numpy()), *labels]
    names = list(table.columns)
    columns = [table.iloc[:, index] if labels else table[name] for index, name in enumerate(names)]
    suffixes = [f"[{name!r}]" if names.count(name) == 1 else f".iloc[:, {n}]" for n, name in enumerate(names)]
    values = [(suffix, column.to_numpy()) for suffix, column in zip(suffixes, columns, strict=True)]
    return [*values, (".columns", repr(names)), *labels]


def _sparse_parts(matrix: Any) -> Iterator[tuple[str, Any]]:
    """In one form for every storage format: dense if it is small, and else its nonzero entries by rows."""
    if matrix.shape[0] * matrix.shape[-1] <= 1 << 22:
        yield "", matrix.toarray()
        return
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    places = {"indices": rows.indices.astype("int64"), "indptr": rows.indptr.astype("int64")}
    yield from _as_attributes({"shape": repr(rows.shape), "data": rows.data, **places})


def _set_parts(items: set[Any] | frozenset[Any]) -> Iterator[tuple[str, Any]]:
    """In an order that is the same in every process."""
    try:
        yield "", sorted(items)
    except TypeError:
        yield "", sorted(items, key=lambda item: repr(open_value("", item)[0]))


def _attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its `__slots__`."""
    found = {str(key): item for key, item in getattr(value, "__dict__", {}).items()}
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):  # the slot is empty
            found[name] = slot.__get__(value)
    return {name: item for name, item in found.items() if not name.startswith("__")}


def _as_attributes(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((f".{name}", value) for name, value in values.items())


def _slots(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _has_native_state(kind: type) -> bool:
    """Whether instances are larger than their slots, `__dict__` and weak references account for."""
    if kind is types.SimpleNamespace:
        return False
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__itemsize__ > 0 or kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER_BYTES


def _file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


# What a call changes


class State:
    """The leaves of some variables at one moment, from which a later moment can tell what has changed."""

    def __init__(self, variables: Mapping[str, Any], max_depth: int = MAX_DEPTH) -> None:
        opened = (open_value(name, value, max_depth=max_depth)[0] for name, value in variables.items())
        self.leaves = {name: leaf for leaves in opened for name, leaf in leaves if not isinstance(leaf, str)}
        self._contents = {name: _contents(leaf) for name, leaf in self.leaves.items()}

    def changed_since(self, earlier: State) -> list[str]:
        return [name for name, contents in self._contents.items() if contents != earlier._contents.get(name)]


def _contents(leaf: Any) -> object:
    """Equal while a leaf is unchanged. A JAX array cannot change, so its identity will do."""
    import numpy as np

    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return repr(leaf) if isinstance(leaf, _NUMBERS) else id(leaf)


def user_modules() -> list[types.ModuleType]:
    modules = [module for module in list(sys.modules.values()) if isinstance(module, types.ModuleType)]
    return [module for module in modules if frames.is_user_file(vars(module).get("__file__") or "")]


def data_in(module: types.ModuleType) -> dict[str, Any]:
    """The globals of a module that can hold results: all but code, and the objects of libraries other than arrays."""

    def holds_data(value: Any) -> bool:
        if isinstance(value, type | types.ModuleType | types.FunctionType | Iterator):
            return False
        is_tree = _pytree_children(value) is not None
        return is_tree or isinstance(value, _NUMBERS) or hasattr(type(value), "shape") or bool(_containers_of(value))

    return {name: value for name, value in vars(module).items() if not name.startswith("__") and holds_data(value)}


def _containers_of(value: Any) -> list[Any]:
    """The built-in containers in which a value keeps what can be assigned to it."""
    if isinstance(value, dict | list | set | collections.deque):
        return [value]
    if isinstance(value, types.SimpleNamespace) or frames.is_user_file(_file_of(type(value))):
        return [vars(value)] if isinstance(getattr(value, "__dict__", None), dict) else []
    return []


def restore_point(values: Sequence[Any], max_depth: int = 4) -> Callable[[], None]:
    """A function that undoes what is assigned from now on in these containers and objects, and those they hold."""
    saved: dict[int, tuple[Any, Any]] = {}

    def save(value: Any, depth: int) -> None:
        for container in _containers_of(value):
            if id(container) in saved or len(container) > MAX_LEAVES:
                continue
            copy = dict(container) if isinstance(container, dict) else list(container)
            saved[id(container)] = container, copy
            if depth < max_depth:
                items = copy.items() if isinstance(copy, dict) else enumerate(copy)
                for key, item in items:
                    if key != "__builtins__":
                        save(item, depth + 1)

    def restore() -> None:
        for container, copy in saved.values():
            if _identities(container) != _identities(copy):
                if isinstance(container, dict):  # an import cannot be undone, so a package keeps its new modules
                    copy.update({key: item for key, item in container.items() if isinstance(item, types.ModuleType)})
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(copy)

    for value in values:
        save(value, 0)
    return restore


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))
