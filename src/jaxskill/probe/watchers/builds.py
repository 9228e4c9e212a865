"""Why each function was compiled again, and what is big in each compiled program."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import linecache
import math
import re
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import jax

from .. import frames, records
from ..frames import Frame
from ..hooks import events, internals, interpreter
from ..hooks.events import Bus, Function, Program, Trace, Traceable
from ..hooks.internals import size_bytes
from ..host import peak_rss_bytes
from ..program import graphs
from ..records import CompiledProgram, Difference, Floors, LargestValue, Layout, LoweredProgram, Recompiled
from . import scopes

Signature = dict[str, dict[str, Any]]  # everything that jit's cache is keyed on, as {argument path: {aspect: value}}

MAX_HISTORIES = 20_000
MAX_LISTED_HISTORIES = 300
KEPT_CHANGES = 48  # of one function
KEPT_DIFFERENCES = 6
KEPT_SIGNATURES = 4  # besides the first
CHEAP_MISSES = 100  # after so many misses of the fast path, only those that really trace are described
REAL_TRACE_S = 1e-3
MAX_STATIC_NODES, MAX_STATIC_DEPTH, MAX_STATIC_PARTS = 500, 6, 200
MAX_PROGRAMS = 64
MAX_INPUTS = 200
MAX_COUNTED_EQUATIONS = 30_000
MAX_REPEATS = 200
MAX_LAYOUT_ARGUMENTS, MAX_CONSTRAINTS = 20, 200
_RULE = re.compile(r"^_p?jit_(batcher|jvp|linearize|partial_eval|transpose)|^backward_pass")
RECURSION_LEVELS = 3  # a line that is on one stack this often is a recursion


class BuildWatcher:
    """`name_constant(traceable, value)` is the name under which the user's code read a constant, if that is known."""

    NAME = "builds"

    def __init__(self, bus: Bus, name_constant: Callable[[Traceable, Any], str | None]) -> None:
        self._bus, self._name_constant = bus, name_constant
        self._misses: weakref.WeakKeyDictionary[Traceable, int] = weakref.WeakKeyDictionary()
        self._signatures: weakref.WeakKeyDictionary[Trace, Signature] = weakref.WeakKeyDictionary()
        self._histories: dict[object, tuple[Function, Recompiled, list[Signature], int]] = {}
        self._contents: set[tuple[object, int]] = set()  # a history's key, with the hash of what a program held
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closures: dict[CodeType, scopes.Closures] = {}
        self._closed_over: weakref.WeakKeyDictionary[Traceable, scopes.Closures] = weakref.WeakKeyDictionary()
        self._programs: list[CompiledProgram] = []
        self._not_yet_called: dict[Program, CompiledProgram] = {}  # eager operations
        self._eager_results: list[tuple[CompiledProgram, weakref.ref[Any]]] = []
        self._latest: Program | None = None  # the likely culprit when memory runs out
        self._before_crash: LoweredProgram | None = None
        bus.subscribe(self.NAME, events.TraceEnded, self._traced)
        bus.subscribe(self.NAME, events.LoweringStarted, self._lowering)
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.SampledDispatch, self._dispatched)
        bus.subscribe(self.NAME, events.Crashed, self._crashed)
        bus.recorder.keep(records.BUILDS, self._snapshot)

    def _traced(self, event: events.TraceEnded) -> None:
        trace, traceable = event.trace, event.trace.traceable
        is_op = traceable.function.kind == "op" if traceable.function else not traceable.made_at
        takes_function = is_op and any(map(inspect.isfunction, trace.args))  # as `odeint` does
        if traceable.made_at or trace.control_flow:
            for function in (*traceable.static_arguments(trace.args, trace.kwargs).values(), trace.callable):
                self._follow_closure(traceable, function)
        if trace.jaxpr is not None and (takes_function or not is_op):
            misses = self._misses[traceable] = self._misses.get(traceable, 0) + 1
            if misses <= CHEAP_MISSES or (trace.seconds or 0) > REAL_TRACE_S:
                is_wrapped = misses > 1 and bool(traceable.made_at) and not traceable.by_user
                self._signatures[trace] = _signature(trace, _callers_names() if is_wrapped else {})

    def _follow_closure(self, traceable: Traceable, function: Any) -> None:
        if (found := scopes.users_function(function)) and function not in self._followed:
            self._followed.add(function)
            closures = self._closed_over[traceable] = self._closures.setdefault(found[0].__code__, scopes.Closures())
            closures.add(*found)

    def _lowering(self, event: events.LoweringStarted) -> None:
        self._latest = event.program

    def _compiled(self, event: events.Compiled) -> None:
        if (program := event.program) is None:
            return
        signature = self._signatures.pop(program.trace, {}) if program.trace else {}
        self._add_to_history(program, signature, is_earlier=event.is_earlier)
        if program.function.kind != "op" or program.footprint >= Floors.EAGER_RESULT_BYTES:
            self._inspect(program, event.executable, signature)

    def _add_to_history(self, program: Program, signature: Signature, *, is_earlier: bool) -> None:
        function, trace, is_op = program.function, program.trace, program.function.kind == "op"
        made_at = trace.traceable.made_at[:1] if trace else []
        # Each transformation of a function, and each line that jits it, needs a compilation of its own.
        transformations = () if is_op else _transformations()
        key = (function, *program.stack) if is_op else (function, transformations, *made_at)
        if key not in self._histories:
            if len(self._histories) >= MAX_HISTORIES:
                self._bus.gap("builds.repeated", f"Only the first {MAX_HISTORIES:,} compiled functions were followed.")
                return
            by_library = is_op and _through_library()
            first = Recompiled(
                function.name, function.kind, function.source, program.stack, by_library, program.seconds
            )
            first.is_backward = any(name.startswith("backward_pass") for name in transformations)
            self._histories[key] = function, first, [], self._bus.totals.dispatches
        _, history, earlier, dispatches_before = self._histories[key]
        history.count += not is_earlier  # an earlier one is only what the next is compared with
        history.seconds, history.stack = history.seconds + program.seconds, program.stack
        if len(history.changes) >= KEPT_CHANGES:
            reason = f"Causes were sought only for the first {KEPT_CHANGES} recompilations of a function."
            self._bus.gap("builds.repeated", reason, sampled=True)
            return
        signature = dict(signature or zip(program.input_names, map(_aspects, program.inputs), strict=True))
        if trace and not is_op:
            signature["function"] = {"function": trace.traceable.serial}
            history.made_at, history.is_pmap = trace.traceable.made_at, trace.traceable.is_pmap
        equations = [] if is_op else [one for part in program.parts for one in internals.opened(part).eqns]
        is_other_code = self._is_new(key, (equation.primitive for equation in equations))
        has_other_shapes = self._is_new(key, map(_sizes, equations))
        has_other_numbers = self._is_new((key, "numbers"), _numbers(equations))
        if closures := self._closed_over.get(trace.traceable) if trace else None:
            closures.note_compilation(has_other_shapes=has_other_shapes)
            history.closure = closures.variables()
            is_other_code |= self._is_new((key, "flags"), closures.flags)
        if earlier and not is_earlier:  # against the nearest earlier call, which need not be the last
            what = min((_differences(old, signature) for old in reversed(earlier)), key=len)
            since = self._bus.totals.dispatches - dispatches_before
            contents = is_other_code, has_other_shapes, has_other_numbers
            history.changes.append(
                records.Recompilation(program.seconds, program.stack, what[:KEPT_DIFFERENCES], since, *contents)
            )
        earlier.append(signature)
        del earlier[1:-KEPT_SIGNATURES]

    def _is_new(self, key: object, items: Iterable[Hashable]) -> bool:
        """Whether no earlier program of this history had just these items."""
        contents = key, hash(frozenset(items))
        is_new = contents not in self._contents
        self._contents.add(contents)
        return is_new

    def _inspect(self, program: Program, executable: Any, signature: Signature) -> None:
        is_op, memory = program.function.kind == "op", executable.get_compiled_memory_stats()
        equations = sum(len(internals.opened(part).eqns) for part in program.parts)
        is_long = equations >= Floors.EQUATIONS and not is_op
        constants = list(self._baked_constants(program))
        largest = _largest_value(program, Floors.TEMPORARY_BYTES)
        is_spread = len(executable.local_devices()) > 1 or jax.process_count() > 1
        needs_hlo = memory.temp_size_in_bytes >= Floors.TEMPORARY_BYTES or (largest and not is_op) or is_spread
        if not (is_long or constants or largest or needs_hlo):
            return
        if len(self._programs) >= MAX_PROGRAMS:
            self._bus.gap("builds.programs", f"Only the first {MAX_PROGRAMS} large programs were inspected.")
            return
        results = set(map(graphs.type_text, program.outputs))
        row = CompiledProgram(
            **vars(_describe(program, largest)),
            equations=equations,
            spread=_layouts(program, signature) if is_spread else False,
            updated=sorted({math.prod(aval.shape) for aval in program.inputs if graphs.type_text(aval) in results}),
            temporary_bytes=memory.temp_size_in_bytes,
            argument_bytes=memory.argument_size_in_bytes,
            output_bytes=memory.output_size_in_bytes,
            limit_bytes=(internals.allocator(executable.local_devices()[0]) or {}).get("bytes_limit"),
            rss_before_bytes=peak_rss_bytes(),
            repeats=self._repeats(program.parts[0]) if is_long else [],
            constants=constants,
        )
        if needs_hlo:
            row.hlo = f"module-{len(self._programs)}.hlo.pb"
            module = executable.hlo_modules()[0].as_serialized_hlo_module_proto()
            Path(self._bus.recorder.folder, row.hlo).write_bytes(module)
        if is_op:
            self._not_yet_called[program] = row
        self._programs.append(row)

    def _baked_constants(self, program: Program) -> Iterator[records.Constant]:
        hoisted = {graphs.spell_type(*kind) for kind in program.hoisted}
        for part in program.parts:
            for variable, value in internals.constants(part).items():
                size, text = size_bytes(variable.aval), graphs.type_text(variable.aval)
                if size >= Floors.CONSTANT_BYTES and text not in hoisted:
                    user = next(_users(variable, [part]), None)
                    name = self._name_constant(program.trace.traceable, value) if program.trace else None
                    yield records.Constant(size, text, graphs.stack(user) if user else [], name)

    def _repeats(self, jaxpr: Any) -> list[records.Repeat]:
        counts: dict[tuple[Frame, ...], Counter[object]] = {}
        equations = graphs.located_equations(jaxpr)
        for equation in itertools.islice(equations, MAX_COUNTED_EQUATIONS):
            if (traceback := equation.source_info.traceback) is not None:
                stack, depth = graphs.stack(equation), None
                if again := next((frame for frame in stack if stack.count(frame) >= RECURSION_LEVELS), None):
                    # Each level of a recursion has a traceback of its own, so only the innermost level is looked at.
                    stack = [*stack[: stack.index(again)], again, again]
                    places = [(code.co_filename, code.co_name) for code in internals.traceback_codes(traceback)]
                    depth = 1 + places.index((again.file, again.function))
                same = (
                    equation.primitive.name,
                    internals.traceback_key(traceback, depth),
                    internals.is_backward(equation),
                )
                counts.setdefault(tuple(stack), Counter())[same] += 1
        if next(equations, None) is not None:
            reason = f"Repeats were counted only in the first {MAX_COUNTED_EQUATIONS:,} equations of a program."
            self._bus.gap("builds.repeats", reason, sampled=True)
        largest = sorted(counts.items(), key=lambda item: -item[1].total())[:MAX_REPEATS]
        return [records.Repeat(list(stack), seen.total(), _turns(seen)) for stack, seen in largest]

    def _dispatched(self, event: events.SampledDispatch) -> None:
        """An eager result is a temporary only if the program soon lets go of it."""
        call = event.call
        if call.program in self._not_yet_called and call.result:
            self._eager_results.append((self._not_yet_called.pop(call.program), weakref.ref(call.result[0])))

    def _crashed(self, event: events.Crashed) -> None:
        if self._latest and (self._latest.parts or self._latest.jaxpr() is not None):
            self._before_crash = _describe(self._latest, _largest_value(self._latest, 1))

    def _snapshot(self) -> records.Builds:
        for row, result in self._eager_results:
            row.freed = result() is None
        repeated = []
        for function, history, *_ in list(self._histories.values()):
            if history.count > 1:
                history.calls = function.calls
                repeated.append(history)
        repeated.sort(key=lambda history: -history.seconds)
        if len(repeated) > MAX_LISTED_HISTORIES:
            reason = f"Only the {MAX_LISTED_HISTORIES} functions that took longest to recompile were kept."
            self._bus.gap("builds.repeated", reason, sampled=True)
        return records.Builds(repeated[:MAX_LISTED_HISTORIES], self._programs, self._before_crash)


# Why a function was compiled again


def _through_library() -> bool:
    """Whether a library or a tree map, and not the user's line itself, chose this operation's shapes."""
    in_tree_map = any(code.co_name == "tree_map" for code in frames.codes_until(sys._getframe(1), None))
    return in_tree_map or not frames.called_by_user()


def _sizes(equation: Any) -> Hashable:
    """What a compilation fixes, and no argument can change afterwards."""
    return equation.params.get("length"), *(getattr(result.aval, "shape", None) for result in equation.outvars)


def _numbers(equations: list[Any]) -> Iterator[Hashable]:
    """Each literal, with the primitive that takes it."""
    for equation in equations:
        for atom in equation.invars:
            if graphs.is_literal(atom) and not atom.aval.shape:
                yield equation.primitive, str(atom.val)


def _transformations() -> tuple[str, ...]:
    """The rules of grad, vmap and the like through which JAX has come to compile a jitted function."""
    codes = frames.codes_until(sys._getframe(1), None)
    return tuple(code.co_name for code in codes if frames.is_jax_file(code.co_filename) and _RULE.search(code.co_name))


def _callers_names() -> dict[int, str]:
    """By id, the arrays in the variables that the user's calling line names, as that line would spell them."""
    frame = frames.user_frame()
    if frame is None:
        return {}
    words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, frame.f_lineno))
    variables, names = frame.f_globals | interpreter.variables(frame), {}
    for word in words:
        value = variables.get(word)
        if not isinstance(value, (list, tuple, dict)) or len(value) <= MAX_STATIC_NODES:
            for path, leaf in jax.tree_util.tree_leaves_with_path(value):
                if hasattr(type(leaf), "dtype"):
                    names[id(leaf)] = word + jax.tree_util.keystr(path)
    return names


def _aspects(aval: Any) -> dict[str, Any]:
    return {"type": graphs.type_text(aval), "weak": bool(getattr(aval, "weak_type", False))}


def _signature(trace: Trace, users_names: dict[int, str]) -> Signature:
    """A library's jit packs the arguments in its own way, so `users_names` has what the caller knows them as."""
    try:
        parameters = [p for p in inspect.signature(trace.callable).parameters.values() if p.kind < p.VAR_POSITIONAL]
    except (TypeError, ValueError):
        parameters = []
    named: list[tuple[int | str, Any]] = [*enumerate(trace.args), *trace.kwargs.items()]
    static = trace.traceable.static_arguments(trace.args, trace.kwargs)
    signature: Signature = {}
    for key, value in named:
        name = key if isinstance(key, str) else parameters[key].name if key < len(parameters) else f"args[{key}]"
        if key in static:
            signature.update(_static_parts(name, value))
            continue
        leaves, structure = jax.tree_util.tree_flatten_with_path(value)
        for path, leaf in leaves:
            aspects = signature[name + jax.tree_util.keystr(path)] = _aspects(internals.abstract_value(leaf))
            if id(leaf) in users_names:
                aspects["name"] = users_names[id(leaf)]
            if trace.outermost and isinstance(leaf, jax.Array):
                aspects["sharding"] = _placement(leaf.sharding, getattr(leaf, "committed", True))
        for index, (kind, data) in enumerate(itertools.islice(_node_data(structure), MAX_STATIC_NODES)):
            for field, part in _by_field(kind, data):
                label = f"{name} ({kind.__name__}{field}{f', node {index}' if index else ''})"
                signature.update(_static_parts(label, part, aspect="metadata"))
    signature["context"] = {"context": zlib.crc32(repr(internals.trace_context()).encode())}
    return signature


@functools.lru_cache(maxsize=256)
def _placement(sharding: Any, committed: bool) -> str:
    if hasattr(sharding, "spec"):
        return f"{sharding.spec} on {dict(sharding.mesh.shape)}"
    devices = ", ".join(sorted(map(str, sharding.device_set)))
    return devices if committed else f"{devices}, uncommitted"


def _node_data(structure: Any) -> Iterator[tuple[type, Any]]:
    """The static fields of custom pytree nodes."""
    node = structure.node_data()
    if node is not None and node[1] is not None and node[0] is not dict:
        yield node
    for child in structure.children():
        yield from _node_data(child)


def _by_field(kind: type, data: Any) -> list[tuple[str, Any]]:
    """A node's static data, under its fields' names where it is a dataclass of JAX's or Flax's making."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = [f".{f.name}" for f in fields if f.metadata.get("static") or not f.metadata.get("pytree_node", True)]
    if type(data) is tuple and len(names) == len(data) > 0:
        return list(zip(names, data, strict=True))
    return [("", data)]


def _static_parts(name: str, value: Any, aspect: str = "static", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A static value, opened up as far as equality looks into it."""
    parts: list[tuple[str, Any]] = []
    fields = getattr(type(value), "__dataclass_fields__", None)
    by_identity = scopes.is_hashed_by_identity(value) and not (value is None or isinstance(value, type))
    if depth < MAX_STATIC_DEPTH and not by_identity:
        if isinstance(value, tuple) and any(type(item) not in (int, float, str, bool) for item in value):
            labels = [f".{label}" for label in getattr(value, "_fields", ())] or [f"[{i}]" for i in range(len(value))]
            parts = list(zip(labels, value, strict=True))
        elif fields and not isinstance(value, type):
            parts = [(f".{label}", getattr(value, label, None)) for label in fields]
    if 0 < len(parts) <= MAX_STATIC_PARTS:
        for label, item in parts:
            yield from _static_parts(name + label, item, aspect, depth + 1)
    elif by_identity and not hasattr(value, "_value_"):
        callable_name = getattr(value, "__qualname__", None) if inspect.isfunction(value) else None
        what = callable_name or ("functools.partial" if isinstance(value, functools.partial) else type(value).__name__)
        yield name, {"identity": f"{what} at {id(value):#x}"}
    else:
        text = repr(value)
        yield name, {aspect: text if len(text) <= 80 else f"{text[:64]}... #{zlib.crc32(ascii(text).encode()):08x}"}


def _differences(old: Signature, new: Signature) -> list[Difference]:
    found = [Difference(path, "structure", "absent", "present") for path in new if path not in old]
    found += [Difference(path, "structure", "present", "absent") for path in old if path not in new]
    for path in new:
        for aspect, value in new[path].items():
            if path in old and aspect != "name" and old[path].get(aspect, value) != value:
                found.append(Difference(new[path].get("name", path), aspect, old[path][aspect], value))
                break
    return found


# What is large in a program


def _largest_inputs(program: Program, count: int) -> list[tuple[str, Any]]:
    return sorted(zip(program.input_names, program.inputs, strict=True), key=lambda pair: -size_bytes(pair[1]))[:count]


def _describe(program: Program, largest: LargestValue | None) -> LoweredProgram:
    function = program.function
    inputs = [
        records.Input(name, graphs.type_text(aval), size_bytes(aval))
        for name, aval in _largest_inputs(program, MAX_INPUTS)
    ]
    return LoweredProgram(
        function.name, function.kind, function.source, program.stack, program.seconds, inputs, largest
    )


def _turns(seen: Counter[object]) -> int:
    """A loop's first or last turn may be traced another way (under vmap, say), and a turn may repeat an equation."""
    most = max(seen.values())
    fewest = min(count for count in seen.values() if 8 * count >= most or (count >= 8 and most % count == 0))
    return max(count for count in seen.values() if count <= fewest + min(2, fewest // 8))


def _layouts(program: Program, signature: Signature) -> records.Layouts:
    """The layouts that the user chose: those of the largest arguments, and the constraints inside."""
    layouts = records.Layouts([], [])
    for name, aval in _largest_inputs(program, MAX_LAYOUT_ARGUMENTS):
        spec, _, mesh = signature.get(name, {}).get("sharding", "").partition(" on ")
        if mesh:
            layouts.arguments.append(Layout(size_bytes(aval), spec, name=name))
    for equation in graphs.located_equations(program.parts[0]):
        if equation.primitive.name in ("sharding_constraint", "reshard") and len(layouts.constraints) < MAX_CONSTRAINTS:
            sharding = equation.params.get("sharding") or equation.params.get("dst_sharding")
            if (spec := getattr(sharding, "spec", None)) is not None:
                size = size_bytes(equation.outvars[0].aval)
                layouts.constraints.append(Layout(size, str(spec), stack=graphs.stack(equation)))
    return layouts


def _users(variable: Any, parts: list[Any]) -> Iterator[Any]:
    equations = (equation for part in parts for equation in internals.opened(part).eqns)
    return (equation for equation in equations if any(atom is variable for atom in equation.invars))


def _largest_value(program: Program, at_least: int) -> LargestValue | None:
    """The first of the largest values that the program computes, before XLA fuses any away."""

    def size(equation: Any) -> int:
        return max((size_bytes(variable.aval) for variable in equation.outvars), default=0)

    parts = program.parts or internals.nested(program.jaxpr())
    if max((size(equation) for part in parts for equation in internals.opened(part).eqns), default=0) < at_least:
        return None
    equation = max(graphs.located_equations(parts[0]), key=size)
    value = max(equation.outvars, key=lambda variable: size_bytes(variable.aval))
    return LargestValue(
        bytes=size(equation),
        type=graphs.type_text(value.aval),
        stack=program.stack if program.function.kind == "op" else graphs.stack(equation) or program.stack,
        primitive=equation.primitive.name,
        saved=not internals.is_backward(equation) and any(map(internals.is_backward, _users(value, parts))),
    )
