"""Watch the user's lines as JAX traces them, for Python state and host randomness that end up baked in."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import linecache
import random
import types
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import field
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .. import frames, records
from ..frames import Stack
from ..hooks import events, internals, interpreter
from ..hooks.events import Budget, Bus, Trace, Traceable
from ..hooks.interpreter import LineMonitor, LineTracer
from ..host import now
from ..program import graphs
from ..records import Counted, HostDraw, StaleValue, record

WATCHED_TRACES = 3  # of each definition; watching slows tracing down
CALLS_PER_CLOCK_READ = 4096
WATCHED_S = 1.5
WATCHED_VISITS = 2  # of each line in one trace
FIRST_CALLS, LATER_STRIDE = 64, 17  # so that a fast loop does not spend the whole budget before anything changes
MAX_VALUES = 200
MAX_WRAPPERS = 8
SAMPLED_ELEMENTS = 4096  # of a NumPy array, for its fingerprint
MAX_ITEMS, MAX_NESTING = 32, 3  # of a list or dict that still counts as one value
SMALL_ELEMENTS = 16  # an array this small may be folded into the equations, and so not be among the constants
_MISSING = object()
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_NO_DRAW = ("seed", "get_state", "set_state", "getstate", "setstate", "spawn", "bit_generator")
_SEEDING = ("seed", "default_rng", "RandomState", "Random", "Generator")
_STRUCTURE = ("shape", "ndim", "dtype", "size")

Noted = TypeVar("Noted", HostDraw, Counted)
Path = tuple[tuple[bool, Any], ...]  # each step is (is an attribute, name or key)


class Chain(NamedTuple):
    """An expression like `self.config["rate"]`."""

    root: str
    path: Path
    text: str
    unseeded: bool  # it is called with no arguments


class _Lines(NamedTuple):
    reads: dict[int, list[Chain]]  # those that are read for their value
    writes: dict[int, list[Chain]]


@functools.cache
def _chains(file: str) -> _Lines:
    reads, writes = lines = _Lines({}, {})

    def visit(node: ast.AST, bare_call: bool = False) -> None:
        is_print = isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[0] in ("print", "logging", "logger")
        if is_print or isinstance(node, (ast.Assert, ast.Raise)):
            return
        path: list[tuple[bool, Any]] = []
        root = node
        while isinstance(root, ast.Attribute) or (
            isinstance(root, ast.Subscript) and isinstance(root.slice, ast.Constant)
        ):
            path.insert(
                0, (True, root.attr) if isinstance(root, ast.Attribute) else (False, ast.literal_eval(root.slice))
            )
            root = root.value
        if not isinstance(root, ast.Name):
            for child in ast.iter_child_nodes(node):
                visit(child, isinstance(node, ast.Call) and child is node.func and not (node.args or node.keywords))
        elif isinstance(getattr(node, "ctx", None), ast.Load):
            reads.setdefault(root.lineno, []).append(Chain(root.id, tuple(path), ast.unparse(node), bare_call))
        else:
            writes.setdefault(root.lineno, []).append(Chain(root.id, tuple(path), ast.unparse(node), False))

    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        visit(ast.parse("".join(linecache.getlines(file))))
    return lines


def _follow(value: Any, path: Path) -> tuple[Any, Path]:
    """Go as far along the path as plain lookups lead, running none of the user's code. Returns the rest too."""
    for index, (is_attribute, key) in enumerate(path):
        found = _MISSING
        if isinstance(value, (*_GENERATORS, np.ndarray, jax.Array, str, int, float)):
            pass
        elif not is_attribute:
            if isinstance(value, dict):
                found = dict.get(value, key, _MISSING)
            elif type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
                found = value[key]
        elif isinstance(value, types.ModuleType):
            found = np.random if value is np and key == "random" else vars(value).get(key, _MISSING)
        elif type(value) not in (dict, list, tuple):
            found = inspect.getattr_static(value, key, _MISSING)
            if isinstance(found, types.MemberDescriptorType) or type(found).__name__ == "_tuplegetter":
                found = getattr(value, key, _MISSING)
        if found is _MISSING:
            return value, path[index:]
        value = found
    return value, ()


_serials: dict[int, tuple[int, weakref.ref[Any]]] = {}
_next_serial = itertools.count()


def _serial(array: Any) -> int:
    """Unlike an id, it is never given to another array."""
    key = id(array)
    if key not in _serials:
        _serials[key] = next(_next_serial), weakref.ref(array, lambda _: _serials.pop(key, None))
    return _serials[key][0]


def _fingerprint(value: Any, depth: int = 0) -> Any:
    """Something that differs when the value does, and that holds no array. None for what is not plain data."""
    if isinstance(value, (bool, int, float, complex, str, np.generic)):
        return repr(value.item() if isinstance(value, np.generic) else value)[:60]
    if isinstance(value, types.FunctionType) and not depth:
        return f"`{value.__name__}` of line {value.__code__.co_firstlineno}"
    if isinstance(value, np.ndarray) and value.dtype != object:
        sample = value.flat[:: 1 + value.size // SAMPLED_ELEMENTS]
        return f"{graphs.type_text(value)} #{zlib.crc32(sample.tobytes()):08x}"
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return f"{graphs.type_text(value)} at {_serial(value):#x}"
    if type(value) in (dict, list, tuple) and 0 < len(value) <= MAX_ITEMS and depth < MAX_NESTING:
        parts = [_fingerprint(item, depth + 1) for item in (value.values() if type(value) is dict else value)]
        return None if None in parts else f"({', '.join(parts)})"
    return None


@record(eq=False)
class Baked:
    root: Callable[[], Any]
    path: Path
    text: str
    stack: Stack
    is_argument: bool  # the root was passed to the traced function, so only calls with that object count
    seen: list[Any] = field(default_factory=list)

    def current(self) -> Any:
        value, rest = _follow(self.root(), self.path)
        return _MISSING if rest else value


class _Reader:
    """Collects what the user's code reads during one trace."""

    def __init__(self, bus: Bus, trace: Trace) -> None:
        self.bus, self.trace, self.until = bus, trace, now() + WATCHED_S
        self.values: dict[object, Baked] = {}
        self.draws: dict[tuple[str, int], HostDraw] = {}
        self.written: set[str] = set()
        self.cells: dict[str, list[Any]] = {}
        self.visits: dict[tuple[int, int], int] = {}
        self.seeded = self.cut_short = False
        self.calls = 0
        self.tracer: LineMonitor | LineTracer = (
            LineMonitor(self.on_event) if interpreter.HAS_MONITORING else LineTracer(self.wants_frame, self.on_event)
        )
        self.counted: dict[str, Counted] = {}
        self.used: dict[str, set[int]] = {}  # the lines that read each chain
        self.learn(trace.callable)
        self.outer_names = set(self.cells)

    def wants_frame(self, frame: FrameType) -> bool:
        self.calls += 1
        if self.calls % CALLS_PER_CLOCK_READ == 0 and now() > self.until:  # a library may run for long on one line
            self.cut_short = True
            self.tracer.stop_soon()
        return frames.is_user_file(frame.f_code.co_filename)

    def learn(self, function: Any) -> None:
        """Frames do not show their closure cells, so collect them from the functions that we meet."""
        for _ in range(MAX_WRAPPERS):
            if isinstance(function, types.FunctionType):
                for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                    if not any(cell is known for known in self.cells.setdefault(name, [])):
                        self.cells[name].append(cell)
            if isinstance(function, (types.MethodType, functools.partial)):
                function = function.func if isinstance(function, functools.partial) else function.__func__
            elif (function := inspect.getattr_static(function, "__wrapped__", None)) is None:
                return

    def on_event(self, frame: FrameType, event: str) -> None:
        if now() > self.until:
            self.cut_short = True
            self.tracer.stop_soon()
        elif event == "line":
            place = id(frame.f_code), frame.f_lineno
            self.visits[place] = self.visits.get(place, 0) + 1
            if self.visits[place] <= WATCHED_VISITS:
                try:
                    self.read_line(frame)
                except Exception as error:
                    self.bus.switch_off(BakedWatcher.NAME, error)
                    self.tracer.stop_soon()

    def read_line(self, frame: FrameType) -> None:
        reads, writes = _chains(frame.f_code.co_filename)
        code = frame.f_code
        local = {*code.co_varnames, *code.co_cellvars}
        written = [chain for chain in writes.get(frame.f_lineno, ()) if chain.text not in local]
        self.written.update(chain.text for chain in written)
        chains = [*reads.get(frame.f_lineno, ()), *written]
        variables = interpreter.variables(frame, being_traced=not interpreter.HAS_MONITORING) if chains else {}
        for chain in chains:
            if chain.root in local or chain.root in code.co_freevars:
                root = variables.get(chain.root, _MISSING)
            else:
                root = frame.f_globals.get(chain.root, _MISSING) if chain.root in code.co_names else _MISSING
            if root is _MISSING or isinstance(root, jax.core.Tracer):
                continue
            if any(chain is one for one in written):
                self.note_write(frame, chain, root, chain.root in local)
            else:
                self.used.setdefault(chain.text, set()).add(frame.f_lineno)
                self.read_chain(frame, chain, root, chain.root in local)

    def note_write(self, frame: FrameType, chain: Chain, root: Any, is_local: bool) -> None:
        """An object that the traced code made for itself starts afresh in every trace, and so is left out."""
        value, rest = _follow(root, chain.path)
        given = (*self.trace.args, *self.trace.kwargs.values(), getattr(self.trace.callable, "__self__", None))
        if is_local:
            outlives = any(root is one for one in given)
        else:
            outlives = chain.root in self.outer_names or chain.root not in frame.f_code.co_freevars
        if outlives and not rest and type(value) in (int, float):
            in_flow = any("/lax/control_flow/" in code.co_filename for code in frames.codes_until(frame, None))
            self.counted.setdefault(chain.text, Counted(chain.text, frames.user_stack(frame), in_flow, False, "", 0, 0))

    def read_chain(self, frame: FrameType, chain: Chain, root: Any, is_local: bool) -> None:
        value, rest = _follow(root, chain.path)
        last = chain.text.rpartition(".")[2]
        owner = value if rest else getattr(value, "__self__", None) if inspect.isroutine(value) else None
        makes_generator = (
            last in _SEEDING and "random" in str(getattr(value, "__module__", None) or type(owner)).lower()
        )
        if makes_generator and not chain.unseeded:
            self.seeded = True
        elif makes_generator or (isinstance(owner, _GENERATORS) and last not in _NO_DRAW):
            if not self.seeded:
                in_loop = any("control_flow/loops" in code.co_filename for code in frames.codes_until(frame, None))
                draw = HostDraw(chain.text, frames.user_stack(frame), in_loop, function="", calls=0, traces=0)
                self.draws.setdefault((frame.f_code.co_filename, frame.f_lineno), draw)
        elif callable(value):
            self.learn(value)
            if isinstance(value, types.FunctionType) and not (rest or is_local) and value.__name__ != last:
                self.note_value(frame, chain.root, root, chain.path, is_local)  # a variable that chooses a function
        elif _fingerprint(value) is not None and not _only_structure(value, rest):
            is_library = isinstance(root, types.ModuleType) and not frames.is_user_file(getattr(root, "__file__", ""))
            if not is_library:
                self.note_value(frame, chain.root, root, chain.path[: len(chain.path) - len(rest)], is_local)

    def note_value(self, frame: FrameType, name: str, root: Any, path: Path, is_local: bool) -> None:
        if len(self.values) >= MAX_VALUES:
            self.bus.gap(BakedWatcher.NAME, f"Only the first {MAX_VALUES} values that a trace read were followed.")
        elif getter := self.getter(frame, name, root, is_local, path):
            text = name + "".join(f".{key}" if attribute else f"[{key!r}]" for attribute, key in path)
            is_argument = is_local and any(root is arg for arg in (*self.trace.args, *self.trace.kwargs.values()))
            key = text, id(root) if is_local else frame.f_code.co_filename
            self.values.setdefault(key, Baked(getter, path, text, frames.user_stack(frame), is_argument))

    def getter(self, frame: FrameType, name: str, root: Any, is_local: bool, path: Path) -> Callable[[], Any] | None:
        if not is_local and name not in frame.f_code.co_freevars:
            return functools.partial(frame.f_globals.get, name)
        for cell in () if is_local else self.cells.get(name, ()):
            if _contents(cell) is root:
                return functools.partial(_contents, cell)
        try:
            return weakref.ref(root) if path else None
        except TypeError:
            return None


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _only_structure(value: Any, rest: Path) -> bool:
    if not rest:
        return False
    return rest[0][1] in _STRUCTURE or (type(value) in (dict, list, tuple) and rest[0][1] not in ("items", "values"))


def _arrays_in(value: Any) -> Iterator[Any]:
    return (leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, (np.ndarray, jax.Array)) and leaf.ndim)


@record(eq=False)
class _Known:
    """What has been learnt about one traced function object."""

    values: dict[object, Baked] = field(default_factory=dict)
    array_names: dict[object, str] = field(default_factory=dict)  # by id, and by shape
    traces: int = 0
    lifetime: object = None  # a weak reference to it, which drops `values` and so its closure when it is freed


class BakedWatcher:
    NAME = "baked"

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._budget = Budget(share=0.005, allowance_s=0.03)
        self._known: weakref.WeakKeyDictionary[Traceable, _Known] = weakref.WeakKeyDictionary()
        self._traces: dict[object, int] = {}  # by definition
        self._readers: dict[Trace, _Reader] = {}
        self._changed: dict[object, StaleValue] = {}
        self._draws: dict[object, tuple[HostDraw, Traceable]] = {}
        self._counted: dict[object, tuple[Counted, Traceable]] = {}
        bus.subscribe(self.NAME, events.TraceStarted, self._trace_started)
        bus.subscribe(self.NAME, events.TraceEnded, self._trace_ended)
        bus.subscribe(self.NAME, events.Dispatch, self._dispatched)
        bus.recorder.keep(records.BAKED, self._snapshot)

    def name_constant(self, traceable: Traceable, value: Any) -> str | None:
        names = self._known[traceable].array_names if traceable in self._known else {}
        return names.get(id(value)) or names.get(value.shape)

    def _trace_started(self, event: events.TraceStarted) -> None:
        trace, traceable = event.trace, event.trace.traceable
        if traceable.function:
            is_op = traceable.function.kind == "op"
        else:
            is_op = not (traceable.made_at or trace.control_flow or _is_users(trace.callable))
        has_values = traceable in self._known and self._known[traceable].values
        if is_op or (self._traces.get(_definition(trace), 0) >= WATCHED_TRACES and not has_values):
            return
        if jax.config.jax_check_tracer_leaks:  # it would take the closures that we look into for leaks
            self._bus.gap(self.NAME, "Traces were not watched while the program checked for leaked tracers.")
            return
        reader = _Reader(self._bus, trace)
        if reader.tracer.start():
            self._readers[trace] = reader
        else:
            self._bus.gap(self.NAME, "A debugger or coverage tool already traces the program.")

    def _trace_ended(self, event: events.TraceEnded) -> None:
        trace, traceable = event.trace, event.trace.traceable
        if (reader := self._readers.pop(trace, None)) is None:
            return
        was_in_place = reader.tracer.stop()
        if reader.cut_short:
            self._bus.gap(self.NAME, f"Only the first {WATCHED_S:g} s of a long trace were watched.")
        elif not was_in_place:
            self._bus.gap(
                self.NAME, "The program called `sys.settrace` during a trace, so the rest of it was not watched."
            )
        if not reader.visits:  # JAX had the trace already, so this is one more call
            self._compare(traceable, trace.args, trace.kwargs, trace.control_flow or type(trace.callable).__name__)
            return
        definition = _definition(trace)
        self._traces[definition] = self._traces.get(definition, 0) + 1
        for place, draw in reader.draws.items():
            self._draws.setdefault(place, (draw, traceable))
        for text, counted in reader.counted.items():
            counted.is_used = bool(reader.used.get(text, set()) - {counted.stack[0].line})
            self._counted.setdefault((text, counted.stack[0]), (counted, traceable))
        known = self._known.setdefault(traceable, _Known())
        known.traces += 1
        with contextlib.suppress(TypeError):  # it cannot be weakly referenced
            known.lifetime = weakref.ref(trace.callable, lambda _: known.values.clear())
        _learn_values(known, reader)
        reader.values.clear()
        reader.cells.clear()

    def _dispatched(self, call: events.Dispatch) -> None:
        if call.site.function.kind == "op" or call.traceable is None:
            return
        if call.traceable not in self._known or not self._known[call.traceable].values:
            return
        is_due = call.site.count <= FIRST_CALLS or call.site.count % LATER_STRIDE == 0
        if is_due and self._budget.allows():
            with self._budget.spending():
                self._compare(call.traceable, call.args, call.kwargs, call.site.function.name)
        else:
            self._bus.gap(
                self.NAME, "To save time, only some calls were checked for values that changed.", sampled=True
            )

    def _compare(self, traceable: Traceable, args: Any, kwargs: Any, fallback_name: str) -> None:
        values = self._known[traceable].values if traceable in self._known else {}
        for key, baked in list(values.items()):
            if baked.is_argument and not any(baked.root() is value for value in (*args, *kwargs.values())):
                continue
            fingerprint = _fingerprint(baked.current())
            if fingerprint is not None and fingerprint not in baked.seen:
                del values[key]
                name = traceable.function.name if traceable.function else fallback_name
                stale = StaleValue(
                    baked.text, baked.stack, baked.seen[-1][:80], fingerprint[:80], name, frames.user_stack()
                )
                self._changed.setdefault((baked.text, *baked.stack[:1]), stale)

    def _snapshot(self) -> records.Baked:
        changed, counted = list(self._changed.values()), self._with_counts(self._counted)
        return records.Baked(changed, self._with_counts(self._draws), counted=counted)

    def _with_counts(self, found: dict[object, tuple[Noted, Traceable]]) -> list[Noted]:
        rows = []
        for row, traceable in list(found.values()):
            if function := traceable.function:
                traces = max(len(function.programs), self._known[traceable].traces)
                rows.append(dataclasses.replace(row, function=function.name, calls=function.calls, traces=traces))
            elif isinstance(row, Counted) and row.in_control_flow:
                rows.append(row)
        return rows


def _learn_values(known: _Known, reader: _Reader) -> None:
    """Remember the present state of each value that the trace made into a constant."""
    jaxpr = reader.trace.jaxpr
    parts = internals.nested(jaxpr) if jaxpr is not None and reader.values else []
    shapes = {variable.aval.shape for part in parts for variable in internals.opened(part).constvars}
    for key, baked in reader.values.items():
        value = baked.current()
        arrays = list(_arrays_in(value))
        for array in arrays:
            known.array_names.update({id(array): baked.text, array.shape: baked.text})
        # An array whose shape is not among the constants was read for its structure alone.
        is_constant = not (arrays and parts) or any(one.shape in shapes or one.size <= SMALL_ELEMENTS for one in arrays)
        if is_constant and baked.text not in reader.written and (fingerprint := _fingerprint(value)) is not None:
            known.values.setdefault(key, baked).seen.append(fingerprint)


def _definition(trace: Trace) -> object:
    """The same for all function objects that one line makes."""
    return tuple(trace.traceable.made_at[:1]) or getattr(trace.callable, "__code__", trace.traceable.serial)


def _is_users(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and frames.is_user_file(code.co_filename)
