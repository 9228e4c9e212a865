"""What a script computes: the last results of each call site, its final variables, and the data of its figures.

Each value is recorded with the part that it played, so that `compare` can tell a result from an intermediate, and
match it by role and not by name.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import math
import os
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple

from .. import frames, isolation, stored
from ..frames import Frame
from ..hooks import events, internals, interpreter, runtime
from ..hooks.arrays import hold
from ..hooks.events import Bus, Program, Recorder, Site
from ..hooks.internals import is_any_key, size_bytes
from ..program import graphs
from ..records import record
from ..stored import Result

FIRST_CALLS = 3  # of each site, whose results are kept to locate a difference
MAX_OPERATION_BYTES = 32 << 20
MAX_HELD_BYTES = 1 << 30
MAX_SLOTS = 20_000
_IPYTHON_NAMES = ("In", "Out", "get_ipython", "exit", "quit", "open")
MAX_VARIABLES = 5000
MAX_VARIABLE_BYTES = 1 << 30

_CLOCK = re.compile(r"time|timeit|repeat|(perf_counter|monotonic|process_time|time)(_ns)?|now|utcnow|default_timer")
_EAGER_DERIVATION = re.compile(r"_?threefry_(split|fold_in)")  # outside `jit`, JAX goes around those primitives
_PARTLY_UNSET = "._faces"  # Matplotlib pads the faces of a 3D surface with whatever was in memory
_REPORTING_LIBRARIES = ("matplotlib", "tqdm", "rich", "psutil", "wandb", "mlflow", "tensorboardX")


@record(eq=False)
class _Slot:
    """One result of one call site."""

    site: Site
    position: int
    bit: int
    carried: bool = False
    last: tuple[Any, _Made] | None = None
    first: list[tuple[Any, _Made]] = field(default_factory=list)


@dataclass(eq=False, repr=False, slots=True)
class _Made:
    """Where an array came from, and what became of it. One that the host made has no slot."""

    slot: _Slot | None
    ancestors: int
    number: int = 0
    order: int = 0
    consumed: bool = False
    read: bool = False


@record
class _Content:
    """What one call of a program does."""

    elements: float = 0
    largest_value: int = 0
    draws: Counter[str] = field(default_factory=Counter)
    numbers: float = 0
    derivations: Counter[str] = field(default_factory=Counter)
    derived_keys: float = 0


class ResultWatcher:
    NAME = "results"

    def __init__(self, session: Recorder, generators_used: Callable[[], list[str]]) -> None:
        self._session, self._generators_used = session, generators_used
        self._record = stored.ScriptResults()
        self._slots: dict[tuple[Site, int, object], _Slot] = {}
        self._made: dict[int, tuple[_Made, weakref.ref[Any]]] = {}
        self._contents: weakref.WeakKeyDictionary[Program, _Content] = weakref.WeakKeyDictionary()
        self._calls: dict[tuple[Site, int], tuple[_Content, int]] = {}
        self._figures: dict[str, list[tuple[str, Any]]] = {}
        self._saved_figures: weakref.WeakSet[Any] = weakref.WeakSet()
        self._held_bytes = self._dispatches = 0
        self._jitted: set[str] = set()
        self._compiled_names: set[str] = set()
        self._copied: events.Dispatch | None = None
        self._files_read = runtime.collect_files_read_first()
        runtime.before_saving_figure(self._saving_figure, functools.partial(session.hook_failed, "figures"))

    def subscribe(self, bus: Bus) -> None:
        bus.subscribe(self.NAME, events.JitMade, lambda event: self._jitted.add(frames.plain_name(event.name)))
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.Dispatch, self._dispatched)
        bus.subscribe(self.NAME, events.HostRead, self._read)
        bus.subscribe(self.NAME, events.Transfer, self._transferred)

    def _gap(self, what: str, reason: str) -> None:
        if (what, reason) not in self._record.gaps:
            self._record.gaps.append((what, reason))

    # Following values from call to call

    def _origin(self, value: Any) -> _Made | None:
        known = self._made.get(id(internals.storage(value)))
        return known[0] if known else None

    def _remember(self, value: Any, made: _Made) -> _Made:
        value = internals.storage(value)
        self._made[id(value)] = made, weakref.ref(value, functools.partial(self._made.pop, id(value)))
        return made

    def _consume(self, values: Iterable[Any]) -> int:
        """Mark the arguments of a call, and return the bits of all that they were computed from."""
        ancestors = 0
        for value in values:
            made = self._origin(value)
            if made is None and hasattr(type(value), "shape") and type(value).__weakrefoffset__:
                made = self._remember(value, _Made(None, self._record.read_by_host))
            if made:
                made.consumed = True
                ancestors |= made.ancestors | (made.slot.bit if made.slot else 0)
        return ancestors

    def feeds_back(self, call: events.Dispatch) -> bool:
        origins = map(self._origin, call.arguments().leaves)
        return any(made and made.slot and made.slot.site is call.site for made in origins)

    def _compiled(self, event: events.Compiled) -> None:
        if event.program:
            _add_content(content := _Content(), event.program.parts[0], times=1)
            if deriving := _EAGER_DERIVATION.fullmatch(frames.plain_name(event.program.name)):
                shape = event.program.outputs[0].shape[:-1]  # whose last axis has the words of a key
                ways = shape[-1] if deriving[1] == "split" else 1
                _add_derivation(content, f"random_{deriving[1]}", ways, math.prod(shape))
            self._contents[event.program] = content
            inner = (equation.params.get("name") for part in event.program.parts for equation in part.eqns)
            self._compiled_names.update(frames.plain_name(str(name)) for name in (event.program.name, *inner))

    def _dispatched(self, call: events.Dispatch) -> None:
        site, arguments = call.site, call.arguments().leaves
        ancestors, self._dispatches = self._consume(arguments), self._dispatches + 1
        # The backward half of a differentiated call shares its site, and takes residuals, which are not carried state.
        may_carry = site.function.kind != "op" and not call.is_backward
        for made in map(self._origin, arguments) if may_carry else ():
            if made and made.slot and made.slot.site is site:
                made.slot.carried = True
        if (program := call.find_program()) and (content := self._contents.get(program)):
            self._calls[site, id(content)] = content, self._calls.get((site, id(content)), (content, 0))[1] + 1
        for position, result in enumerate(call.results()):
            if isinstance(internals.storage(result), internals.array_class()) and (
                slot := self._slot(call, position, result)
            ):
                self._keep(
                    slot,
                    result,
                    self._remember(result, _Made(slot, ancestors, site.count, self._dispatches)),
                    call is self._copied,
                )

    def _slot(self, call: events.Dispatch, position: int, result: Any) -> _Slot | None:
        # One line under `tree.map` makes every leaf, so an operation has a slot for each shape.
        site = call.site
        key = site, position, result.shape if site.function.kind == "op" else call.is_backward
        if key not in self._slots and len(self._slots) >= MAX_SLOTS:
            self._gap("later calls", f"Only the first {MAX_SLOTS:,} kinds of results were followed.")
            return None
        return self._slots.get(key) or self._slots.setdefault(key, _Slot(site, position, 1 << len(self._slots)))

    def _keep(self, slot: _Slot, result: Any, made: _Made, copy: bool) -> None:
        size, is_op = size_bytes(result), slot.site.function.kind == "op"
        self._held_bytes -= size_bytes(slot.last[0]) if slot.last else 0
        slot.last = None
        if is_any_key(result) or (is_op and size > MAX_OPERATION_BYTES):
            return
        if self._held_bytes + size > MAX_HELD_BYTES:
            self._gap(
                f"results of `{slot.site.function.name}`", f"Only {MAX_HELD_BYTES >> 30} GiB of results are kept."
            )
            return
        if (held := hold(result)) is not None:
            slot.last = stored.to_host(held).copy() if copy else held, made
            self._held_bytes += size
            if made.number <= FIRST_CALLS and size <= stored.MAX_FIRST_BYTES:
                slot.first.append(slot.last)

    def _transferred(self, transfer: events.Transfer) -> None:
        self._consume([transfer.data])

    def _read(self, read: events.HostRead) -> None:
        if read.how and (made := self._origin(read.array)) and made.slot:
            made.read = True
            self._record.read_by_host |= made.ancestors | made.slot.bit

    def copy_results_of(self, call: events.Dispatch) -> None:
        """Have this call's results copied to the host, since the next call may donate them."""
        self._copied = call

    def stop_before(self, call: events.Dispatch, step: tuple[str, Frame | None]) -> None:
        self._record.stopped_at, self._copied = step, None
        self._consume(call.arguments().leaves)

    # Figures

    def _saving_figure(self, figure: Any, destination: Any) -> None:
        name = f"figure {len(self._figures) + 1}"
        if isinstance(destination, (str, os.PathLike)):
            path = os.path.realpath(destination)
            self._record.figure_files.append(path if os.path.splitext(path)[1] else f"{path}.png")
        self._saved_figures.add(figure)
        self._figures[name] = list(_plotted(figure))

    def _figure_values(self) -> Iterator[tuple[Result, Any]]:
        registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
        for manager in registry.get_all_fig_managers() if registry else ():
            if manager.canvas.figure not in self._saved_figures:
                self._saving_figure(manager.canvas.figure, None)
        for figure, parts in self._figures.items():
            for part, data in parts:
                yield Result({"name": f"{figure}, {part}"}, "figure", f"{figure}, {part}"), data

    # The end of the run

    def store(self, scopes: list[FrameType], main: dict[str, Any]) -> None:
        values = [*self._variable_values(scopes, main), *self._call_values(), *self._figure_values()]
        readable = [(result, value) for result, value in values if self._is_readable(result, value)]
        file = os.path.join(self._session.folder, "arrays.bin")
        with sys.modules["jax"].transfer_guard("allow") if "jax" in sys.modules else contextlib.nullcontext():
            entries = stored.store(((result.entry["name"], _throwaway(value)) for result, value in readable), file)
        for (result, _), entry in zip(readable, entries, strict=True):
            result.entry = entry
        self._record.values = [result for result, _ in readable]
        self._add_up_work()
        self._record.read = sorted(filter(frames.is_user_file, self._files_read()))
        self._record.written = sorted(isolation.written_files(self._session))
        self._record.never_called = sorted(self._jitted - self._compiled_names)
        self._record.seeded = self._generators_used()
        self._session.keep(stored.SCRIPT_RESULTS, lambda: self._record)

    def _is_readable(self, result: Result, value: Any) -> bool:
        if "jax" not in sys.modules or not isinstance(value, sys.modules["jax"].Array):
            return True
        if isinstance(value, sys.modules["jax"].core.Tracer) or value.is_deleted():
            return False
        if not value.is_fully_addressable:
            self._gap(result.entry["name"], "Other processes hold parts of it.")
        return value.is_fully_addressable

    def _described(
        self, name: str, kind: Literal["variable", "call", "operation"], role: str, made: _Made | None
    ) -> Result:
        result = Result({"name": name}, kind, role)
        if made:
            result.ancestors, result.consumed, result.read = made.ancestors, made.consumed, made.read
        if made and (slot := made.slot):
            result.made_at, result.bit = next(iter(slot.site.stack), None), slot.bit
            result.calls, result.carried = slot.site.count, slot.carried
        return result

    def _call_values(self) -> Iterator[tuple[Result, Any]]:
        for slot in list(self._slots.values()):
            site = slot.site
            kind: Literal["call", "operation"] = "operation" if site.function.kind == "op" else "call"
            if kind == "call":
                name, role = f"result {slot.position} of {site.function.name}", f"{site.function.name} {slot.position}"
            else:
                line = linecache.getline(*site.stack[0][:2]).strip() if site.stack else ""
                name, role = f"{site.function.name} in {line[:60]}", f"{site.function.name} {line}"
            if slot.last:
                yield self._described(name, kind, role, slot.last[1]), slot.last[0]
            for value, made in slot.first:
                result = self._described(site.function.name, kind, role, made)
                result.number, result.order = made.number, made.order
                yield result, value

    def _variable_values(self, scopes: list[FrameType], main: dict[str, Any]) -> Iterator[tuple[Result, Any]]:
        found: dict[str, tuple[Any, str | None]] = {}
        for prefix, file, variables in _namespaces(scopes, main):
            source = _read_source(file)
            self._record.source_files.append(file)
            self._record.time_labels = sorted({*self._record.time_labels, *source.time_labels})
            not_the_users = _IPYTHON_NAMES if "_ih" in variables else ()
            for variable, value in variables.items():
                if not variable.startswith("_") and variable not in not_the_users and _may_hold_results(value):
                    opened, _ = stored.open_value(prefix + variable, value, skip_packages=_REPORTING_LIBRARIES)
                    for name, leaf in _lists_as_arrays(opened):
                        is_a_time = name.endswith(source.time_fields)
                        if type(leaf) is not str and not name.endswith(_PARTLY_UNSET):
                            found[name] = leaf, "a time" if is_a_time else source.leftovers.get(variable)
        total = 0
        for count, (name, (leaf, leftover)) in enumerate(
            sorted(found.items(), key=lambda item: size_bytes(item[1][0]))
        ):
            leaf = internals.ref_contents(leaf)
            total += size_bytes(leaf)
            if total > MAX_VARIABLE_BYTES or count >= MAX_VARIABLES:
                self._gap(
                    f"`{name}` and {len(found) - count - 1} more variables", "They are too large or too many to keep."
                )
                return
            result = self._described(name, "variable", name, self._origin(leaf))
            is_python_number = not stored.is_array(leaf)
            if is_any_key(leaf):
                result.leftover = "a PRNG key"
            elif leftover and (leftover != "a setting" or is_python_number):
                result.leftover = leftover
            yield result, leaf

    def _add_up_work(self) -> None:
        bits: dict[Site, int] = {}
        for slot in self._slots.values():
            bits[slot.site] = bits.get(slot.site, 0) | slot.bit
        elements, randomness = Counter[Site](), self._record.randomness
        for (site, _), (content, calls) in self._calls.items():
            elements[site] += round(calls * content.elements)
            self._record.largest_value = max(self._record.largest_value, content.largest_value)
            randomness.numbers += calls * content.numbers
            randomness.derived_keys += calls * content.derived_keys
            for total, part in ((randomness.draws, content.draws), (randomness.derivations, content.derivations)):
                total.update({key: total.get(key, 0) + calls * count for key, count in part.items()})
        self._record.work = [
            stored.Work(site.function.name, next(iter(site.stack), None), own, max(elements[site], site.count))
            for site, own in bits.items()
        ]


def _throwaway(value: Any) -> Any:
    """Reading an array on an accelerator leaves a copy of it on the host, for as long as that array lives."""
    return internals.alias(value) if "jax" in sys.modules and type(value) is internals.array_class() else value


def _add_content(content: _Content, jaxpr: Any, times: int) -> None:
    """A `while` counts as one turn, and a `cond` as all of its branches."""
    for equation in internals.opened(jaxpr).eqns:
        name, params = equation.primitive.name, equation.params
        if inner := internals.inner_jaxprs(equation):
            loop = graphs.Loop.of(equation)
            for part in inner:
                _add_content(content, part, times * (loop.length if loop and loop.length is not None else 1))
            continue
        sizes = [math.prod(getattr(atom.aval, "shape", ())) for atom in (*equation.outvars, *equation.invars)]
        elements = max(sizes, default=0)
        content.largest_value = max(content.largest_value, elements)
        if name == "dot_general":
            elements = sizes[0] * math.prod(
                equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0]
            )
        elif name in ("gather", "slice", "dynamic_slice"):
            elements = sizes[0]
        elif name == "random_bits":
            content.draws[str(math.prod(params["shape"]))] += times * sizes[1]
            content.numbers += times * sizes[0]
        elif name in ("random_split", "random_fold_in"):
            _add_derivation(content, name, math.prod(params.get("shape", ())), times * sizes[0])
        content.elements += times * elements


def _add_derivation(content: _Content, primitive: str, ways: int, keys: int) -> None:
    content.derivations[f"{primitive} {ways}"] += keys // max(ways, 1)
    content.derived_keys += keys


def _namespaces(scopes: list[FrameType], main: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The prefix, source file and variables of each module of the user's, and then of these frames, outermost first."""
    for module in stored.user_modules():
        if vars(module) is not main:
            yield f"{module.__name__}.", vars(module)["__file__"], dict(vars(module))
    yield "", main.get("__file__") or "", dict(main)
    for frame in reversed(scopes):
        yield "", frame.f_code.co_filename, interpreter.variables(frame)


def _may_hold_results(value: Any) -> bool:
    """Code, and the objects of the standard library that deal in no numbers, such as loggers, do not."""
    package = str(type(value).__module__).partition(".")[0]
    is_code = isinstance(value, (type, type(sys))) or (
        callable(value) and package in ("builtins", "jax", "jaxlib", "functools")
    )
    return not is_code and (package not in sys.stdlib_module_names or package in ("builtins", "collections", "types"))


def _lists_as_arrays(opened: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A list of Python floats, such as a history of losses, is one value, whose length may change."""
    lists: dict[str, list[Any]] = {}
    for name, leaf in opened:
        if item := re.fullmatch(r"(.*)\[\d+\]", name):
            lists.setdefault(item[1], []).append(leaf)
    joined = {name: items for name, items in lists.items() if all(type(item) is float for item in items)}
    rest = [(name, leaf) for name, leaf in opened if re.sub(r"\[\d+\]$", "", name) not in joined]
    return [*rest, *((name, sys.modules["numpy"].array(items)) for name, items in joined.items())]


class _Source(NamedTuple):
    """What a file's source shows to be no result."""

    leftovers: dict[str, str]  # what each such variable is
    time_fields: tuple[str, ...] = ()  # the ends of the paths under which it stores times, such as `['seconds']`
    time_labels: tuple[str, ...] = ()


@functools.cache
def _read_source(file: str) -> _Source:
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, RecursionError):
        return _Source({})
    assigned: list[tuple[set[str], ast.expr]] = []
    for node in nodes:
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                assigned += [(_names(part, ast.Store), value) for part, value in pairs]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "append":
            owner = node.func.value
            assigned += [(set() if _field(owner) else _names(owner, ast.Load), value) for value in node.args]
    computed = {name for names, value in assigned if _names(value, ast.Load) for name in names}
    found = {name: "a setting" for names, _ in assigned for name in names - computed}
    found.update(
        {
            name: "a loop variable"
            for node in nodes
            if isinstance(node, ast.For)
            for name in _names(node.target, ast.Store)
        }
    )
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        last, given = function.body[-1], {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        if isinstance(last, ast.Return) and last.value and given.isdisjoint(_names(last.value, ast.Load)):
            assigned.append(({f"{function.name}()"}, last.value))
    times: set[str] = set()
    while more := {name for names, value in assigned if _is_a_time(value, times) for name in names} - times:
        times |= more
    fields = {name for node in nodes for name, value in _stored_fields(node) if name and _is_a_time(value, times)}
    labels = {text for node in nodes for text, value in _labelled(node) if _is_a_time(value, times)}
    return _Source({**found, **dict.fromkeys(times, "a time")}, tuple(fields), tuple(labels))


def _field(node: ast.expr) -> str | None:
    """How the path of an attribute, or of an item with a fixed key, ends."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and type(node.slice.value) is str:
        return f"[{node.slice.value!r}]"
    return f".{node.attr}" if isinstance(node, ast.Attribute) else None


def _stored_fields(node: ast.AST) -> Iterator[tuple[str | None, ast.expr]]:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        yield from ((f"[{key.value!r}]", value) for key, value in pairs if isinstance(key, ast.Constant))
    elif isinstance(node, ast.Assign):
        yield _field(node.targets[0]), node.value
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "append":
        yield from ((_field(node.func.value), value) for value in node.args)


def _labelled(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Each value in an f-string or a `print`, with the words before it."""
    is_print = isinstance(node, ast.Call) and ast.unparse(node.func) == "print"
    parts = node.values if isinstance(node, ast.JoinedStr) else getattr(node, "args", ()) if is_print else ()
    for before, value in itertools.pairwise(parts):
        if isinstance(before, ast.Constant) and re.search(r"[^\W\d]", text := str(before.value)):
            yield text.strip(), value.value if isinstance(value, ast.FormattedValue) else value


def _names(node: ast.AST, context: type) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context)}


def _is_a_time(node: ast.expr, times: set[str]) -> bool:
    """A read of a clock, or plain arithmetic on one."""
    if isinstance(node, (ast.List, ast.Tuple)):
        return bool(node.elts) and all(_is_a_time(part, times) for part in node.elts)
    if isinstance(node, ast.BinOp):
        return _is_a_time(node.left, times) or _is_a_time(node.right, times)
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func)
        if called.rpartition(".")[2] in ("min", "max", "sum", "mean", "median", "std", "array", "round", "float"):
            return any(_is_a_time(argument, times) for argument in node.args)
        is_repeat = called.endswith("repeat") and not called.startswith("timeit")
        return f"{called}()" in times or (_CLOCK.fullmatch(called.rpartition(".")[2]) is not None and not is_repeat)
    return isinstance(node, ast.Name) and node.id in times


def _plotted(figure: Any) -> Iterator[tuple[str, Any]]:
    """The numbers behind a Matplotlib figure's lines, images, bars and collections."""
    import numpy as np

    def numbers(data: Any) -> Any:
        return np.ma.filled(np.ma.asarray(data, dtype=float), np.nan).copy()

    for number, axes in enumerate(figure.axes, 1):
        parts = [("line", line.get_xydata()) for line in axes.lines]
        parts += [("image", image.get_array()) for image in axes.images]
        if bars := [patch.get_bbox().bounds for patch in axes.patches if hasattr(patch, "get_bbox")]:
            parts.append(("bars", bars))
        for collection in axes.collections:
            outlines = (
                [path.vertices for path in collection.get_paths()]
                if hasattr(collection, "get_segments") or hasattr(collection, "set_verts")
                else []
            )
            arrows = [collection.U, collection.V] if hasattr(collection, "U") else None
            parts += [("points", collection.get_offsets()), ("colours", collection.get_array()), ("arrows", arrows)]
            parts += [("outlines", np.concatenate(outlines))] if outlines and arrows is None else []
            parts += [("levels", getattr(collection, "levels", None))]
        counts = Counter[str]()
        for kind, data in parts:
            if data is not None:
                counts[kind] += 1
                yield f"axes {number}, {kind} {counts[kind]}", numbers(data)
