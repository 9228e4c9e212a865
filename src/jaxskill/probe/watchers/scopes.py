"""Keep what the variables held at the statements that run op by op, so that those can be traced once the program ends.

A scope is a description, and not the program's own objects, which must be freed when the program lets go of them. Of
an array it has the type, and of a list, a closure or an instance the parts. Each trial builds new objects from it.
Only modules, classes, plain functions and JAX's own objects, such as jitted functions, are kept as they are.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import dis
import enum
import functools
import inspect
import linecache
import pickle
import sys
import types
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .. import frames
from ..hooks import events, internals, interpreter
from ..hooks.arrays import hold
from ..hooks.events import Budget, Bus, Site
from ..records import ClosedOver, ClosedOverKind, record

MIN_EAGER_OPS = 100  # in the whole program, before any scope is kept
FIRST_COUNT, EARLY_COUNT = 2, 8  # a scope is kept when a site beneath it has run 2, 4 and 8 times, then 32, 128, ...
MAX_STATEMENTS, MAX_STACKS = 400, 5000
MAX_PARTS, MAX_VARIABLE_PARTS, MAX_DEPTH = 8000, 3000, 40
LONG_LIST = 256  # a longer list is described by its length and its first item
KEPT_BYTES = 1024  # of an array whose values are kept. A larger one is built of zeros, which tracing cannot tell.
MAX_ARRAY_BYTES = 512 << 20
MAX_ALIASES = 4  # paths from one variable to one object, along which a change is looked for
MAX_DESCRIBED_CLOSURES = 12  # of the function objects that one definition makes
MAX_FLAG_DEPTH = 4  # of closures within closures, whose code and flags are compared

LOOPS = (ast.For, ast.While)
ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)
_CONSTRUCTORS = ("__init__", "__post_init__", "setup")
INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_VALUES = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
_SHARED = (type, types.ModuleType, enum.Enum, slice, np.dtype, np.ufunc, type(np.sum), type(...))
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_DATA = (int, float, np.generic, np.ndarray, jax.Array)
GENERATORS = (np.random.Generator, np.random.RandomState)

Form = Literal["same", "made", "tuple", "list", "long-list", "dict", "object", "closure", "call", "variables"]


class Unkept:
    """Stands for what cannot be described, such as a file, an iterator or a huge object. Any use of it fails."""


@dataclass(eq=False, repr=False, slots=True)
class Copy:
    """The description of one value. Two differ if their types, their marks or any of their parts do."""

    form: Form
    type: Any
    source: Any = None  # what `form` needs to build it
    mark: Any = None
    parts: dict[Any, Copy] = field(default_factory=dict)
    identity: Any = None  # a weak reference, which is kept so that its id, the mark, stays unique

    @property
    def has_attributes(self) -> bool:
        """Whether its parts are attributes. A module or a class of the user's is kept as it is, but has them too."""
        return self.form in ("object", "same")

    @property
    def has_variables(self) -> bool:
        return self.form in ("variables", "closure")


Path = tuple[tuple[Copy, Any], ...]  # from a scope's variables down to a value: each owner, with a key of its parts


class Describer:
    """Describes values, and the global variables that the user's functions among them name."""

    def __init__(self) -> None:
        self.namespaces: dict[int, Copy] = {}
        self.saw_tracer = False
        self._copies: dict[int, tuple[Any, Copy]] = {}
        self._followed: set[Any] = set()
        self.files: set[str] = set()  # of the user's functions that were met
        self._pending: list[tuple[dict[str, Any], Iterable[str]]] = []
        self._limit = 0

    def variables(self, values: dict[str, Any]) -> Copy:
        return Copy("variables", dict, parts={name: self._variable(value) for name, value in values.items()})

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self._pending.append((namespace, names))
        while self._pending:
            namespace, names = self._pending.pop()
            parts = self.namespaces.setdefault(id(namespace), Copy("variables", dict, namespace)).parts
            for name in names:
                if name in namespace and name not in parts:
                    parts[name] = self._variable(namespace[name])

    def _variable(self, value: Any) -> Copy:
        self._limit = min(MAX_PARTS, len(self._copies) + MAX_VARIABLE_PARTS)
        return self._describe(value, 0)

    def _describe(self, value: Any, depth: int) -> Copy:
        kind = type(value)
        if issubclass(kind, _VALUES):
            return Copy("same", kind, value, value if value == value else "nan")
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        is_within_limits = depth < MAX_DEPTH and len(self._copies) < self._limit
        described, parts = self._shell(value, kind) if is_within_limits else (_UNKEPT, {})
        self._copies[id(value)] = value, described
        for key, part in parts.items():
            described.parts[key] = self._describe(part, depth + 1)
        return described

    def _shell(self, value: Any, kind: Any) -> tuple[Copy, dict[Any, Any]]:
        """A description that lacks its parts, and those parts. None of the user's code runs for it."""
        if issubclass(kind, jax.core.Tracer):
            self.saw_tracer = True
            return Copy("made", kind, Unkept), {}
        if kind is np.ndarray or issubclass(kind, jax.Array):
            return _array(value), {}
        if kind in GENERATORS:
            kept = copy.deepcopy(value)
            return Copy("made", kind, functools.partial(copy.deepcopy, kept), random_state(kept)), {}
        if kind in (list, collections.deque) and len(value) > LONG_LIST:
            return Copy("long-list", kind, mark=len(value)), {0: value[0]}
        if kind in (list, collections.deque):
            return Copy("list", kind), dict(enumerate(value))
        if issubclass(kind, tuple):
            return Copy("tuple", kind), dict(enumerate(tuple.__iter__(value)))
        if kind in _DICTS:
            return Copy("dict", kind), dict(value)
        if kind is types.MethodType:
            return Copy("call", kind, types.MethodType), {"__func__": value.__func__, "__self__": value.__self__}
        if kind is functools.partial:
            parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
            return _identified(Copy("call", kind, _partial), value), parts
        if kind is types.FunctionType:
            return self._function(value)
        if (kind is types.ModuleType or issubclass(kind, type)) and _is_users(value):
            self._follow_members(value)
            data = {name: part for name, part in vars(value).items() if issubclass(type(part), _DATA)}
            return Copy("same", kind, value, id(value)), data
        self._follow_members(kind)
        is_builtin = kind is types.BuiltinFunctionType and isinstance(value.__self__, (types.ModuleType, type(None)))
        if is_builtin or issubclass(kind, _SHARED) or kind is object or _is_shared_by_jax(kind):
            return Copy("same", kind, value, id(value)), {}
        if not _can_be_rebuilt(kind):
            return _UNKEPT, {}
        attributes = _attributes(value)
        is_sentinel = not attributes and not _is_users(kind)
        if is_sentinel:
            return Copy("same", kind, value, id(value)), {}
        return _identified(Copy("object", kind), value), attributes

    def _function(self, function: Any) -> tuple[Copy, dict[Any, Any]]:
        code = function.__code__
        self._follow(function)
        is_public = vars(sys.modules.get(function.__module__, sys)).get(function.__name__) is function
        if not function.__closure__ or (is_public and not frames.is_user_file(code.co_filename)):
            return Copy("same", types.FunctionType, function, id(function)), {}
        cells = _cells(function) | {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        return _identified(Copy("closure", types.FunctionType, (code, function.__globals__)), function), cells

    def _follow(self, function: Any) -> None:
        code = getattr(function, "__code__", None) if type(function) is types.FunctionType else None
        if code and code not in self._followed and frames.is_user_file(code.co_filename):
            self._followed.add(code)
            self.files.add(code.co_filename)
            self._pending.append((function.__globals__, names_in(code)))

    def _follow_members(self, holder: Any) -> None:
        """The functions of a class or a module."""
        if holder not in self._followed:
            self._followed.add(holder)
            for base in filter(_is_users, holder.__mro__ if isinstance(holder, type) else [holder]):
                for member in vars(base).values():
                    is_wrapped = type(member) in (types.FunctionType, staticmethod, classmethod)
                    self._follow(getattr(member, "__wrapped__", member) if is_wrapped else None)


_UNKEPT = Copy("made", Unkept, Unkept)
_FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__dict__")


def _cells(function: Any) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            cells[name] = cell.cell_contents
    return cells


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def _identified(described: Copy, value: Any) -> Copy:
    with contextlib.suppress(TypeError):  # its class has no weak references
        described.identity = weakref.ref(value)
        described.mark = id(described.identity)
    return described


def _array(array: Any) -> Copy:
    shape, dtype, size = array.shape, array.dtype, internals.size_bytes(array)
    if size > MAX_ARRAY_BYTES:
        return _UNKEPT
    if type(array) is np.ndarray:
        if size <= KEPT_BYTES and not dtype.hasobject:
            return Copy("made", np.ndarray, array.copy().copy, (shape, array.tobytes()))
        return _identified(Copy("made", np.ndarray, functools.partial(np.zeros, shape, dtype)), array)
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.extended)
    held = hold(array) if size <= KEPT_BYTES or is_key else None

    def build() -> Any:
        is_usable = held is not None and not internals.storage(held).is_deleted()
        return held if is_usable else jax.device_put(np.zeros(shape, dtype))

    return _identified(Copy("made", jax.Array, build), array)


def random_state(generator: Any) -> bytes:
    """Of one of NumPy's generators, or of `np.random` itself."""
    is_modern = type(generator) is np.random.Generator
    return pickle.dumps(generator.bit_generator.state if is_modern else generator.get_state(legacy=False))


def _is_shared_by_jax(kind: type) -> bool:
    """Whether it is one of JAX's own classes, or a library's jitted function. Caches are keyed on their instances."""
    is_jitted = hasattr(kind, "lower") and not _is_users(kind)
    return is_jitted or str(kind.__module__).partition(".")[0] in ("jax", "jaxlib")


def _is_users(holder: Any) -> bool:
    """For a class or a module."""
    module = sys.modules.get(holder.__module__) if isinstance(holder, type) else holder
    names = getattr(module, "__dict__", {})
    return names.get("__name__") == "__main__" or frames.is_user_file(str(names.get("__file__") or ""))


def _can_be_rebuilt(kind: type) -> bool:
    """Whether its instances are no more than their attributes, and do nothing when they are freed."""
    is_python = all("__module__" in vars(base) for base in kind.__mro__[:-1])
    return kind is types.SimpleNamespace or (is_python and not hasattr(kind, "__del__"))


def _attributes(value: Any) -> dict[str, Any]:
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


@functools.cache
def names_in(code: types.CodeType) -> frozenset[str]:
    """The global variables, attributes and closure variables that a function names, with the functions inside it."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(code.co_freevars, *inner)


@functools.cache
def global_names(code: types.CodeType) -> frozenset[str]:
    """The global variables that a function reads itself."""
    return frozenset(one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")


class Builder:
    """Makes new objects from descriptions. Values that were one object are one again."""

    def __init__(self) -> None:
        self._built: dict[Copy, Any] = {}

    def build(self, described: Copy) -> Any:
        if described.form == "same":
            return described.source
        if described not in self._built:
            try:
                self._built[described] = self._build_anew(described)
            except (TypeError, AttributeError):  # of a class that is written in C, or of a key that was donated
                self._built[described] = Unkept()
        return self._built[described]

    def _build_anew(self, described: Copy) -> Any:
        form, parts = described.form, described.parts
        if form == "tuple":
            return tuple.__new__(described.type, [self.build(part) for part in parts.values()])
        if form in ("made", "call"):
            return described.source(*map(self.build, parts.values()))
        if form == "long-list":
            return described.type([self.build(parts[0])] * described.mark)
        shell = self._built[described] = _empty(described)
        for key, part in parts.items():
            self.put(described, key, self.build(part))
        return shell

    def put(self, owner: Copy, key: Any, value: Any) -> None:
        built = self._built[owner]
        if owner.form == "closure" and key not in _FUNCTION_ATTRIBUTES:
            built.__closure__[built.__code__.co_freevars.index(key)].cell_contents = value
        elif owner.form in ("closure", "object"):
            object.__setattr__(built, key, value)
        else:
            built[key] = value


def _empty(described: Copy) -> Any:
    if described.form == "closure":
        code, namespace = described.source
        return types.FunctionType(code, namespace, closure=tuple(types.CellType() for _ in code.co_freevars))
    if described.form == "object":
        return described.type() if described.type is types.SimpleNamespace else object.__new__(described.type)
    return described.type([None] * len(described.parts)) if described.form == "list" else {}


def differences(new: Copy, old: Copy) -> Iterator[Path]:
    """The outermost places where two sets of variables differ. A variable that only one of them has does not count."""
    for name, variable in new.parts.items():
        if name in old.parts:
            yield from _differences(variable, old.parts[name], ((new, name),), Counter())


def _differences(new: Copy, old: Copy, path: Path, visits: Counter[Copy]) -> Iterator[Path]:
    """Objects that refer to each other, as a figure's do, have far too many paths between them to follow them all."""
    if new.type is not old.type or new.mark != old.mark or new.parts.keys() != old.parts.keys():
        yield path
    elif new.parts and visits[new] < MAX_ALIASES and all(owner is not new for owner, _ in path):
        visits[new] += 1
        for key, part in new.parts.items():
            yield from _differences(part, old.parts[key], (*path, (new, key)), visits)


def paths(described: Copy, path: Path = (), seen: set[Copy] | None = None) -> Iterator[Path]:
    """One path to each part of a description."""
    seen = set() if seen is None else seen
    if described not in seen:
        seen.add(described)
        for key, part in described.parts.items():
            yield (*path, (described, key))
            yield from paths(part, (*path, (described, key)), seen)


# A function that is made anew


class Closures:
    """Compares the function objects that one definition makes, to tell what a single one would have to be passed."""

    def __init__(self) -> None:
        self.flags: frozenset[tuple[str, Any]] = frozenset()  # what chooses the latest one's code
        self._integers: set[tuple[str, int]] = set()
        self._compiled_integers: set[tuple[str, int]] = set()
        self._count = 0
        self._latest: Copy | None = None
        self._kinds: dict[str, ClosedOverKind] = {}
        self._replaced: set[str] = set()
        self._varying: dict[str, set[str]] = {}
        self._not_sizes: set[str] = set()

    def add(self, function: Any, bound: dict[str, Any]) -> None:
        """The first one is not described, since most definitions make no second."""
        own = _cells(function) | bound
        values = _global_reads(function) | own if self._count else own
        self._count += 1
        self.flags = frozenset(_flags(own, MAX_FLAG_DEPTH))
        self._integers = {(name, value) for name, value in values.items() if _is_integer(value)}
        if 1 < self._count <= MAX_DESCRIBED_CLOSURES:
            self._compare(values, own)

    def _compare(self, values: dict[str, Any], own: dict[str, Any]) -> None:
        earlier, self._latest = self._latest, Describer().variables(values)
        if earlier is None:
            return
        self._replaced.update(path[0][1] for path in differences(self._latest, earlier))
        needed = (name for name in values if name in own or name in self._replaced)  # and no constant global
        self._kinds = {name: _kind_of_variable(values[name]) for name in needed}
        before = _data_in(earlier)
        for keys, mark in _data_in(self._latest).items():
            if before.get(keys, mark) != mark:
                named = (key for key in reversed(keys) if type(key) is str and key not in _FUNCTION_ATTRIBUTES)
                self._varying.setdefault(keys[0], set()).add(next(named))

    def note_compilation(self, *, has_other_shapes: bool) -> None:
        """An integer is taken for a size, until it has had a new value in a program with no new shapes."""
        if not has_other_shapes:
            self._not_sizes.update(name for name, _ in self._integers - self._compiled_integers)
        self._compiled_integers |= self._integers

    def variables(self) -> list[ClosedOver] | None:
        """None until two descriptions have been compared."""
        if self._count <= 2:
            return None
        found = []
        for name, kind in self._kinds.items():
            varying = sorted(self._varying.get(name, ()))
            if kind == "function" and name not in self._replaced:
                kind = "setting"
            elif kind == "setting" and varying:
                kind = "object"
            elif kind == "size" and name in self._not_sizes:
                kind = "number"
            found.append(ClosedOver(name, kind, varying))
        return found


def _flags(variables: dict[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    """The booleans and strings among them, and the code of the user's functions, with the flags of those in turn."""
    for name, value in variables.items():
        if type(value) in (bool, str):
            yield name, value
        elif depth and (found := users_function(value)):
            function, bound = found
            yield name, function.__code__
            yield from _flags(_cells(function) | bound, depth - 1)


def users_function(wrapped: Any) -> tuple[Any, dict[str, Any]] | None:
    """The user's function beneath transformations, `partial` and a method, with the arguments that those bind."""
    if type(wrapped) not in (types.FunctionType, types.MethodType, functools.partial):
        return None
    function: Any = wrapped
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    if type(function) is functools.partial:
        function, args, keywords = function.func, function.args, function.keywords
    if type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    function = inspect.unwrap(function)
    if type(function) is not types.FunctionType or not frames.is_user_file(function.__code__.co_filename):
        return None
    return function, dict(zip(function.__code__.co_varnames, args, strict=False)) | keywords


def _global_reads(function: Any) -> dict[str, Any]:
    """The global variables that it reads, itself or through the functions of its module that it names."""
    found: dict[str, Any] = {}
    namespace, codes = function.__globals__, [function.__code__]
    for code in codes:
        codes += (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        for name in sorted((global_names(code) & namespace.keys()) - found.keys()):
            value = found[name] = namespace[name]
            if type(value) is types.FunctionType and value.__globals__ is namespace:
                codes.append(value.__code__)
    return found


def _kind_of_variable(value: Any) -> ClosedOverKind:
    try:
        leaves = jax.tree.leaves(value)
    except Exception:  # JAX itself never flattened it, and cannot if it holds itself or has keys of several types
        return "object"
    if any(isinstance(leaf, (jax.Array, np.ndarray)) for leaf in leaves):
        return "arrays"
    if isinstance(value, (float, np.floating)):
        return "number"
    if _is_integer(value):
        return "size"
    by_identity = [leaf for leaf in leaves if is_hashed_by_identity(leaf) or inspect.isroutine(leaf)]
    if any(callable(leaf) and not _is_users(type(leaf)) for leaf in by_identity):
        return "function"
    is_hashable = type(value).__hash__ is not None
    return "setting" if is_hashable and all(isinstance(leaf, _SHARED) for leaf in by_identity) else "object"


def is_hashed_by_identity(value: Any) -> bool:
    return inspect.getattr_static(type(value), "__hash__") is object.__hash__


def _is_integer(value: Any) -> bool:
    return type(value) is int or issubclass(type(value), np.integer)


def _data_in(root: Copy) -> dict[tuple[Any, ...], Any]:
    """The marks of all its numbers and arrays, by their keys."""
    parts = ((path, path[-1][0].parts[path[-1][1]]) for path in paths(root))
    data = ((path, part) for path, part in parts if issubclass(part.type, _DATA) and part.type is not bool)
    return {tuple(key for _, key in path): part.mark for path, part in data}


# The user's statements


class Statement(NamedTuple):
    file: str
    node: Any
    holders: tuple[Any, ...]  # the module, and each definition or compound statement around it, outermost first

    @property
    def function(self) -> Any:
        return next((node for node in reversed(self.holders) if isinstance(node, ast.FunctionDef)), None)

    @property
    def loops(self) -> list[Any]:
        """Those of its own function."""
        own = self.holders[self.holders.index(self.function) :] if self.function else self.holders
        return [node for node in own if isinstance(node, LOOPS)]

    @property
    def at(self) -> frames.Frame:
        return frames.Frame(self.file, self.node.lineno, self.function.name if self.function else "<module>")


@functools.cache
def statements_by_line(file: str) -> dict[int, Statement]:
    """The innermost statement that each line is part of."""
    found: dict[int, Statement] = {}

    def visit(node: Any, holders: tuple[Any, ...]) -> None:
        if isinstance(node, ast.stmt):
            found.update(dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), Statement(file, node, holders)))
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child, (*holders, node))

    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        visit(ast.parse("".join(linecache.getlines(file))), ())
    return found


@functools.cache
def reassigned_names(file: str) -> frozenset[str]:
    """The attributes that a loop or any function but a constructor assigns, and what is declared global or nonlocal."""
    found: set[str] = set()
    for statement in set(statements_by_line(file).values()):
        is_later = statement.function.name not in _CONSTRUCTORS if statement.function else statement.loops
        if isinstance(statement.node, (ast.Global, ast.Nonlocal)):
            found.update(statement.node.names)
        elif is_later and isinstance(statement.node, ASSIGNMENTS):
            parts = (part for part in ast.walk(statement.node) if isinstance(part, ast.Attribute))
            found.update(f".{part.attr}" for part in parts if isinstance(part.ctx, ast.Store))
    return frozenset(found)


@functools.cache
def _names_at_top_level(statement: Statement) -> frozenset[str]:
    outermost = (*statement.holders, statement.node)[1]
    return frozenset(node.id for node in ast.walk(outermost) if isinstance(node, ast.Name))


@record(eq=False)
class Scope:
    """The variables just before a statement has finished, and so its inputs."""

    variables: Copy  # the local ones
    namespaces: dict[int, Copy]  # the global ones, by the id of their module's dictionary
    globals: dict[str, Any]  # the real dictionary of the statement's module
    files: set[str]  # of the functions that it may call
    is_called_repeatedly: bool  # from a loop, or by a library, which may have one

    @property
    def roots(self) -> list[Copy]:
        return [self.variables, *self.namespaces.values()]


@record(eq=False)
class Load:
    """The dispatches that one site made beneath some statements, of which the outermost comes first."""

    statements: tuple[Statement, ...]
    site: Site
    count: int = 0
    compiles: int = 0  # the sampled dispatches that had just been compiled


class ScopeWatcher:
    """`scopes` has up to three for each statement: the first, and the latest two."""

    def __init__(self, bus: Bus, name: str) -> None:
        self.scopes: dict[Statement, list[Scope]] = {}
        self.loads: dict[object, Load] = {}
        self._bus = bus
        self._budget = Budget(share=0.02, allowance_s=0.1)
        self._due: dict[Statement, int] = {}
        self._counted = Counter[Site]()
        bus.subscribe(name, events.SampledDispatch, self._sampled)

    def _sampled(self, event: events.SampledDispatch) -> None:
        site, totals = event.call.site, self._bus.totals
        is_eager = site.function.kind == "loop" or totals.dispatches - totals.jitted_calls >= MIN_EAGER_OPS
        if site.count < FIRST_COUNT or not is_eager:
            return
        with self._budget.spending():
            running = list(_running_statements())
            statements = tuple(statement for statement, _, _ in running)
            if (site, statements) in self.loads or len(self.loads) < MAX_STACKS:
                load = self.loads.setdefault((site, statements), Load(statements, site))
                load.count += site.count - self._counted[site]
                load.compiles += event.call.program is not None and event.call.program.calls <= 1
            self._counted[site] = site.count
            for statement, frame, is_called_repeatedly in running:
                if statement is statements[-1] and statement.function and not statement.loops:
                    is_called_repeatedly |= site.function.kind == "loop"  # as its count shows, if from several lines
                is_repeated = is_called_repeatedly or statement.loops
                is_due = site.count >= self._due.get(statement, 0) and self._budget.allows()
                has_room = statement in self._due or len(self._due) < MAX_STATEMENTS
                if is_repeated and is_due and has_room:
                    self._due[statement] = site.count * (2 if site.count < EARLY_COUNT else 4)
                    self._keep(statement, frame, is_called_repeatedly)

    def _keep(self, statement: Statement, frame: types.FrameType, is_called_repeatedly: bool) -> None:
        describer, is_top_level = Describer(), frame.f_code.co_name == "<module>"
        variables = describer.variables({} if is_top_level else interpreter.variables(frame))
        names = _names_at_top_level(statement) if is_top_level else names_in(frame.f_code)
        describer.add_globals(frame.f_globals, names)
        # Under `grad` or `vmap`, the `jit` belongs outside. Elsewhere, a tracer is one that leaked into an object.
        if describer.saw_tracer and any(frames.is_jax_file(one.f_code.co_filename) for one in frames.stack_from(frame)):
            self.scopes[statement], self._due[statement] = [], sys.maxsize
        else:
            kept = self.scopes.setdefault(statement, [])
            kept.append(Scope(variables, describer.namespaces, frame.f_globals, describer.files, is_called_repeatedly))
            del kept[1:-2]


def _running_statements() -> Iterator[tuple[Statement, types.FrameType, bool]]:
    """The user's statements that are under way, outermost first, and whether each is in a function that repeats."""
    is_repeated = is_below_user = False
    for frame in reversed(list(frames.stack_from(frames.user_frame()))):
        code = frame.f_code
        if not frames.is_user_file(code.co_filename):
            is_repeated = is_repeated or is_below_user
            continue
        is_below_user = True
        statement = statements_by_line(code.co_filename).get(frame.f_lineno)
        if statement and _function_name(statement) == code.co_name:  # and not a lambda or a comprehension in it
            yield statement, frame, is_repeated
            is_repeated = is_repeated or _repeats_its_calls(statement)


@functools.cache
def _function_name(statement: Statement) -> str:
    return statement.at.function


@functools.cache
def _repeats_its_calls(statement: Statement) -> bool:
    return bool(statement.loops) or any(isinstance(node, (*LOOPS, *INNER_SCOPES)) for node in ast.walk(statement.node))
