"""Try `jit` on the code that ran op by op, so that the advice names only what it accepts, with an interface that works.

Once the program has ended, the busiest statement and its neighbours become the body of a new function. That is traced,
with the variables that `scopes` kept. If `jit` refuses it, or would freeze something that changes, the search goes on
with fewer statements, then with one expression, and then inside the functions they call. What passes is compiled, to
see what that costs, but is never run.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import dataclasses
import functools
import itertools
import re
import sys
import threading
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import frames
from ..diagnosis_records import TRIALS, JitObstacle, JitObstacleKind, Region, Trials
from ..frames import Frame
from ..hooks import events, internals, interpreter
from ..hooks.events import Bus
from ..host import now
from ..program import graphs
from . import scopes
from .scopes import ASSIGNMENTS, INNER_SCOPES, Builder, Describer, Load, Path, Scope, Statement

DEFAULT_S = 5.0
PAUSE_S = 1.0  # how long a program that is being stopped gets to reach its next dispatch
MIN_OPS, MIN_OPS_SHARE, MIN_COMPILES = 100, 0.03, 4  # beneath a statement that is worth a trial
MIN_CALLS = 4  # of a function that holds a loop
MANY_CALLERS = 3  # lines that call a function, from which it counts as called repeatedly
MANY_SHAPES = 6  # from this many sampled compilations of one operation, its shapes are taken to keep changing
MAX_FRAMES = 100
MAX_EXPRESSIONS = 6  # that are tried in one statement
MAX_TURNS, FEW_TURNS = 100, 8  # of a loop that is unrolled: at most, and if that makes a large program
LARGE_OPS, LARGE_CALLS = 300, 150_000  # the size of a large program, and the Python calls that tracing it takes
MAX_LEAVES_PER_OP, FREE_LEAVES = 4, 50  # with more arguments, the call costs about as much as the operations did
MAX_COMPILED_EQUATIONS, MAX_COMPILED_CONSTANT_BYTES = 1500, 1 << 20  # since nothing can interrupt a compilation

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_ARRAYS = (jax.Array, np.ndarray)
_LEAVING = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom, ast.Await, ast.Raise, ast.NamedExpr)
_HOST_PACKAGES = ("numpy", "math")
_READING_A_NUMBER = re.compile(r"`(float|int|complex)` function|(item|tolist)\(\) method")  # in JAX's error
_TRIED = "<tried>"  # the name of the new function


class TrialWatcher:
    NAME = "trials"

    def __init__(self, bus: Bus, seconds: float | None) -> None:
        self._bus, self._seconds = bus, DEFAULT_S if seconds is None else seconds
        self._record = Trials(cut_short="the program was killed, or is still running")
        self._paused, self._finished = threading.Event(), threading.Event()
        bus.recorder.keep(TRIALS, lambda: self._record)
        if bus.recorder.owns_process:
            self._watcher = scopes.ScopeWatcher(bus, self.NAME)
            bus.subscribe(self.NAME, events.Finished, self._try_all)
        else:
            self._record.cut_short = "the program goes on after the watched block"

    def pause_program(self) -> None:
        """For a program that is being stopped. It must not run while its global variables are swapped for a trial."""

        def wait(call: events.Dispatch) -> None:
            if threading.get_ident() == self._bus.recorder.main_thread:
                self._paused.set()
                self._finished.wait()

        if self._bus.recorder.is_interrupted and _Search(self._watcher, 0).next_statement():
            self._bus.subscribe(self.NAME, events.Dispatch, wait)
            self._paused.wait(PAUSE_S)

    def _try_all(self, event: events.Finished) -> None:
        search = _Search(self._watcher, now() + self._seconds)
        self._record = search.record
        self._record.cut_short = "the trial failed"
        try:
            if search.next_statement() is None:
                self._record.cut_short = None
            elif self._is_user_code_running():
                self._record.cut_short = "the program was still running"
            else:
                with interpreter.without_writing():
                    search.run()
                    if not self._bus.recorder.is_interrupted:  # and so about to be killed
                        search.compile_what_passed()
                self._record.cut_short = None
        except _OutOfTime:
            self._record.cut_short = "the time for it ran out (raise --check-seconds)"
        finally:
            if sys.gettrace() is _ignore:
                sys.settrace(None)
            self._finished.set()

    def _is_user_code_running(self) -> bool:
        still = {threading.get_ident(), self._bus.recorder.main_thread if self._paused.is_set() else None}
        with interpreter.reading_other_threads():
            stacks = [interpreter.stack_of(thread) for thread in interpreter.running_code().keys() - still]
        return any(frames.is_user_file(frame.code.co_filename) for stack in stacks for frame in stack)


class _OutOfTime(BaseException):  # which the user's `except Exception` must not catch
    pass


class _Refused(BaseException):
    """`line` is the one in the tried statements that is to blame, if that is known. `at` may be in a callee."""

    def __init__(
        self, kind: JitObstacleKind, detail: str = "", line: int | None = None, at: Frame | None = None
    ) -> None:
        self.kind, self.detail, self.line, self.at = kind, detail, line, at


class _Passed(NamedTuple):
    region: Region
    jaxpr: Any
    has_static_floats: bool


def _is_safe_to_compile(jaxpr: Any) -> bool:
    """XLA may fold a large constant for long, and the ranks of a job may wait for each other while they compile."""
    beyond_limit = itertools.islice(graphs.inlined_equations(jaxpr), MAX_COMPILED_EQUATIONS, None)
    has_large_constants = internals.constant_bytes(internals.nested(jaxpr)) > MAX_COMPILED_CONSTANT_BYTES
    return next(beyond_limit, None) is None and not has_large_constants and not internals.runtime().job


def _time_compiling(jaxpr: Any) -> float | None:
    """None if it fails. That says nothing about the fix, since the arguments here have lost their shardings."""
    started = now()
    try:
        types = [jax.ShapeDtypeStruct(one.shape, one.dtype, weak_type=one.weak_type) for one in jaxpr.in_avals]
        with jax.log_compiles(False), internals.without_storing_compilations():
            jax.jit(internals.as_function(jaxpr)).lower(*types).compile()
    except Exception:
        return None
    return now() - started


# Which statements to try


class _Search:
    def __init__(self, watcher: scopes.ScopeWatcher, deadline: float) -> None:
        self.record, self._deadline = Trials(), deadline
        self._scopes = {statement.node: kept for statement, kept in watcher.scopes.copy().items() if len(kept) > 1}
        loads = list(watcher.loads.values())
        for statement in _with_many_callers(loads):
            for scope in self._scopes.get(statement.node, ()):
                scope.is_called_repeatedly = True
        self._dispatching = {statement.node for load in loads for statement in load.statements}
        self._loads = [load for load in loads if load.site.function.kind != "jit"]  # those in no region so far
        self._least_ops = max(MIN_OPS, MIN_OPS_SHARE * sum(load.count for load in self._loads))
        self._tried: set[Statement] = set()
        self._passed: list[_Passed] = []
        self._kept_out: set[Any] = set()  # statements that are in a region already, or that `jit` has refused
        self._starts: set[Any] = set()  # statements that could not follow those before them in one function

    def next_statement(self) -> Statement | None:
        """The one with most operations beneath it. Of two with as many, that is the caller."""
        operations, arithmetic, compiles = Counter[Statement](), Counter[Statement](), Counter[Statement]()
        for load in self._loads:
            for statement in dict.fromkeys(load.statements):
                operations[statement] += load.count
                arithmetic[statement] += 0 if load.site.plumbing else load.count
                compiles[statement] += load.count if load.site.function.kind == "loop" else 0
        for statement, count in operations.most_common():
            is_busy = count >= self._least_ops and arithmetic[statement] > 0
            is_open = statement not in self._tried and statement.node in self._scopes
            if is_open and (is_busy or compiles[statement] >= MIN_COMPILES):
                return statement
        return None

    def run(self) -> None:
        while statement := self.next_statement():
            self._tried.add(statement)
            if found := self._statements_around(statement) or self._expression_in(statement):
                self._passed.append(found)
                self.record.regions.append(found.region)
                self._loads = [load for load in self._loads if not _is_in(found.region, load)]

    def compile_what_passed(self) -> None:
        for region, jaxpr, _ in self._passed:
            if now() < self._deadline and _is_safe_to_compile(jaxpr):
                region.compile_s = _time_compiling(jaxpr)

    def _statements_around(self, statement: Statement) -> _Passed | None:
        while span := self._span(statement):
            try:
                passed = self._trial(statement, span).run()
            except _Refused as refusal:
                blamed = next((node for node in span if (refusal.line or 0) in _lines(node)), span[-1])
                is_first = blamed is span[0]
                (self._kept_out if is_first else self._starts).add(blamed)
                if is_first:
                    at = statement.at._replace(line=blamed.lineno)
                    self.record.obstacles.append(JitObstacle(at, refusal.at or at, refusal.kind, refusal.detail))
            else:
                self._kept_out.update(span)
                return passed
        return None

    def _expression_in(self, statement: Statement) -> _Passed | None:
        """The part with most operations, of a statement that also prints, stores or tests the result."""
        node, found = statement.node, []
        pending = _computing_parts(getattr(node, "test", None) or getattr(node, "value", None))
        was_tried_whole = isinstance(node, (ast.Assign, ast.Return)) and node in self._kept_out
        if was_tried_whole and pending == [node.value]:
            pending = _parts_of(node.value)
        for part in itertools.islice(pending, MAX_EXPRESSIONS):
            try:
                found.append(self._trial(statement, [ast.copy_location(ast.Return(part), part)], part).run())
            except _Refused as refusal:
                pending += _parts_of(part)
                if refusal.at:
                    self.record.obstacles.append(JitObstacle(statement.at, refusal.at, refusal.kind, refusal.detail))
        fusing = (one for one in found if one.region.operations > 1)
        return max(fusing, key=lambda one: one.region.operations, default=None)

    def _trial(self, statement: Statement, span: list[Any], expression: Any = None) -> _Trial:
        start = statement.node if expression else span[0]
        loads = [load for load in self._loads if statement in load.statements]
        on_host = [
            node for node in span if not self._dispatches(node) and _nodes(node, (ast.Call, ast.BinOp, ast.AugAssign))
        ]
        return _Trial(statement, span, expression, self._scopes[start], loads, on_host, self._deadline)

    def _span(self, statement: Statement) -> list[Any]:
        """The statement with those of its neighbours that may share a function. It starts where a scope was kept."""
        block = _block(statement)
        if statement.node not in block or not self._may_be_jitted(statement, statement.node):
            return []
        start = end = block.index(statement.node)
        while start and block[start] not in self._starts and self._may_be_jitted(statement, block[start - 1]):
            start -= 1
        for node in block[end + 1 :]:
            if node in self._starts or not self._may_be_jitted(statement, node):
                break
            end += 1
        span = block[start : end + 1]
        while not (isinstance(span[-1], ast.Return) or self._dispatches(span[-1])):
            span.pop()
        return list(itertools.dropwhile(lambda node: node not in self._scopes, span))

    def _dispatches(self, node: Any) -> bool:
        return not self._dispatching.isdisjoint(ast.walk(node))

    def _may_be_jitted(self, near: Statement, node: Any) -> bool:
        if node in self._kept_out:
            return False
        if isinstance(node, ast.Return) or _makes_a_function(node):
            return not near.loops or not isinstance(node, ast.Return)
        if not isinstance(node, (*ASSIGNMENTS, ast.Expr, ast.For, ast.If)) or _nodes(node, _LEAVING):
            return False
        if isinstance(node, (ast.For, ast.If)) and node is near.node:  # its scope may be from after its first turn
            return False
        if self._dispatches(node):
            return not isinstance(node, ast.Expr) or "flax.nnx" in sys.modules  # whose modules are updated in place
        return isinstance(node, ASSIGNMENTS)


def _with_many_callers(loads: list[Load]) -> list[Statement]:
    callers = {(one, load.statements[:depth]) for load in loads for depth, one in enumerate(load.statements)}
    return [statement for statement, count in Counter(one for one, _ in callers).items() if count >= MANY_CALLERS]


def _is_in(region: Region, load: Load) -> bool:
    stack = [statement.at for statement in reversed(load.statements)]
    return region.holds(stack)


def _block(statement: Statement) -> list[Any]:
    blocks = (getattr(statement.holders[-1], name, []) for name in ("body", "orelse"))
    return next((block for block in blocks if statement.node in block), [])


def _makes_a_function(node: Any) -> bool:
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
        return ast.unparse(node.value.func).endswith(("grad", "vmap", "jacfwd", "jacrev", "hessian", "partial"))
    return isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "value", None), ast.Lambda)


def _helpers(near: Statement, span: list[Any], holder: Any) -> dict[str, Any]:
    """The earlier statements in `holder` that make a function which the span uses, anew each time. By its name."""
    earlier = (one for one in scopes.statements_by_line(near.file).values() if one.node.lineno < span[0].lineno)
    own = {one.node for one in earlier if holder in one.holders and one.function is near.function}
    makers: dict[str, list[Any]] = {}
    for node in sorted(own, key=lambda node: node.lineno):
        if isinstance(node, (*ASSIGNMENTS, ast.FunctionDef)):
            for name in [node.name] if isinstance(node, ast.FunctionDef) else _names(node, ast.Store):
                makers.setdefault(name, []).append(node)
    found, users = {}, list(span)
    for user in users:
        for name in _names(user, ast.Load):
            if name not in found and len(makers.get(name, ())) == 1 and _makes_a_function(makers[name][0]):
                found[name] = makers[name][0]
                users.append(found[name])
    return dict(sorted(found.items(), key=lambda item: item[1].lineno))


def _computing_parts(node: Any) -> list[Any]:
    """The largest calls and arithmetic in an expression."""
    if isinstance(node, (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.ListComp)):
        return [node]
    return [] if node is None or isinstance(node, INNER_SCOPES) else _parts_of(node)


def _parts_of(node: Any) -> list[Any]:
    children = () if isinstance(node, INNER_SCOPES) else ast.iter_child_nodes(node)
    return [part for child in children for part in _computing_parts(child)]


def _lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def _nodes(root: Any, kinds: Any) -> list[Any]:
    return [node for node in ast.walk(root) if isinstance(node, kinds)]


def _names(root: Any, context: type) -> list[str]:
    return [node.id for node in _nodes(root, ast.Name) if isinstance(node.ctx, context)]


def _targets(root: Any) -> list[Any]:
    return [node for node in _nodes(root, (ast.Name, ast.Attribute)) if isinstance(node.ctx, ast.Store)]


# One trial


class _Variables:
    """A statement's variables, built anew, and which of them were seen to change."""

    def __init__(self, statement: Statement, kept: list[Scope]) -> None:
        self.scope, self.builder = kept[-1], Builder()
        self.values = _values(self.scope, self.builder)
        self.earlier = kept[:-1]
        self.is_beside_loop = _is_beside_loop(statement, self.scope)
        self.changes = [path for earlier in self.earlier for path in _changes(self.scope, earlier)]
        if not self.is_beside_loop:  # so the function may be called again, after the last scope was kept
            self.changes += _changes(self.scope, self.describe({}))
        self._recent = _changes(self.scope, kept[-2])
        self._assigned = {name for loop in statement.loops[:1] for name in _assigned(loop)}
        self._assigned -= _constants(statement.function or statement.holders[0])
        self.changes += self._possible_changes(statement)

    def _possible_changes(self, statement: Statement) -> Iterator[Path]:
        """What the source may assign while the new function is in use, as it may do in a turn that was not seen."""
        names = set[str]().union(*map(scopes.reassigned_names, {statement.file, *self.scope.files}))
        for root in self.scope.roots:
            for path in scopes.paths(root):
                owner, key = path[-1]
                is_loops_own = owner.form == "closure" if statement.function else owner.source is self.scope.globals
                if owner.has_attributes:
                    may_change = f".{key}" in names and not _is_function(owner.parts[key])
                else:
                    may_change = owner.has_variables and (key in names or (is_loops_own and key in self._assigned))
                if may_change:
                    yield path

    def describe(self, variables: dict[str, Any]) -> Scope:
        """These local variables, and the global ones as they are now."""
        describer = Describer()
        described = describer.variables(variables)
        for namespace in self.scope.namespaces.values():
            describer.add_globals(namespace.source, namespace.parts)
        return dataclasses.replace(self.scope, variables=described, namespaces=describer.namespaces)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Functions read their module's own dictionary, so the new objects take the place of the program's there."""
        originals = [(one.source, dict(one.source)) for one in self.scope.namespaces.values()]
        random_state = np.random.get_state(legacy=False)
        try:
            for namespace in self.scope.namespaces.values():
                namespace.source.update(self.builder.build(namespace))
            yield
        finally:
            np.random.set_state(random_state)
            for namespace, original in originals:
                namespace.update(original)
                for name in namespace.keys() - original.keys():
                    del namespace[name]

    def is_local(self, name: str) -> bool:
        return name in self.scope.variables.parts

    def is_changing(self, keys: Sequence[Any]) -> bool:
        """Whether a variable, or its part at these keys, is replaced or has anything replaced in it."""
        return keys[0] in self._assigned or any(self._overlaps(keys, path) for path in self.changes)

    def is_replaced_each_time(self, keys: Sequence[Any]) -> bool:
        return any(self._overlaps(keys, path) and len(path) <= len(keys) for path in self._recent)

    def can_be_closed_over(self, keys: Sequence[Any]) -> bool:
        is_visible = self.is_beside_loop or not self.is_local(keys[0])
        is_replaced = any(self._overlaps(keys, path) and len(path) <= len(keys) for path in self.changes)
        return is_visible and not is_replaced and keys[0] not in self._assigned

    def _overlaps(self, keys: Sequence[Any], path: Path) -> bool:
        root = self.scope.variables if self.is_local(keys[0]) else self.scope.namespaces[id(self.scope.globals)]
        return path[0][0] is root and all(key == own for key, (_, own) in zip(keys, path, strict=False))


def _is_beside_loop(statement: Statement, scope: Scope) -> bool:
    """Whether a function that is defined just above the statement's loop is made only once."""
    return bool(statement.loops) and not scope.is_called_repeatedly


def _values(scope: Scope, builder: Builder) -> dict[str, Any]:
    own_globals = builder.build(scope.namespaces[id(scope.globals)])
    return {**scope.globals, **own_globals, **builder.build(scope.variables)}


def _changes(new: Scope, old: Scope) -> list[Path]:
    pairs = [(new.variables, old.variables)]
    pairs += [(namespace, old.namespaces[key]) for key, namespace in new.namespaces.items() if key in old.namespaces]
    return [path for one, other in pairs for path in scopes.differences(one, other)]


def _assigned(node: Any) -> list[str]:
    return _names(node, ast.Store) + [function.name for function in _nodes(node, ast.FunctionDef)]


@functools.cache
def _constants(holder: Any) -> frozenset[str]:
    """The names that are only ever given one literal, such as a size that a loop sets again in each turn."""
    bindings = Counter([*_assigned(holder), *(argument.arg for argument in _nodes(holder, ast.arg))])
    shared = {name for node in _nodes(holder, (ast.Global, ast.Nonlocal)) for name in node.names}
    of_literals = (node for node in _nodes(holder, ast.Assign) if isinstance(node.value, ast.Constant))
    named = (node.targets[0].id for node in of_literals if isinstance(node.targets[0], ast.Name))
    return frozenset(name for name in named if bindings[name] == 1) - shared


def _is_function(described: scopes.Copy) -> bool:
    return "__call__" in dir(described.type)


def _is_nnx(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object)


def _is_equinox(value: Any) -> bool:
    """Whether it holds one of Equinox's modules, which may have functions among their leaves."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    return any(isinstance(leaf, module) for leaf in jax.tree.leaves(value, lambda part: isinstance(part, module)))


def _module(function: Any) -> str:
    return str(getattr(function, "__module__", None) or type(getattr(function, "__self__", function)).__module__)


def _package(function: Any) -> str:
    return _module(function).partition(".")[0]


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return not isinstance(value, scopes.Unkept)


def _prefixes(node: Any) -> list[tuple[Any, Any]] | None:
    """For `a.b["c"]`, the nodes `a`, `a.b` and `a.b["c"]`, each with its last key. None for any other expression."""
    if isinstance(node, ast.Name):
        return [(node, node.id)]
    is_item = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    if (is_item or isinstance(node, ast.Attribute)) and (before := _prefixes(node.value)):
        return [*before, (node, node.slice.value if is_item else node.attr)]
    return None


class _Interface(ast.NodeTransformer):
    """Rewrites statements into a function's body. What that must be given becomes a parameter, by its source text."""

    def __init__(self, variables: _Variables, span: list[Any], *, traces_floats: bool) -> None:
        self._traces_floats = traces_floats  # also those that never change
        self.roles: dict[str, str] = {}  # traced, static or outside
        self.arguments: dict[str, Any] = {}
        self.stored: list[str] = []  # variables and attributes, so far
        self.containers: list[str] = []
        self._variables, self._bound = variables, set[str]()
        self._identifiers: dict[str, str] = {}
        self._targets = {ast.unparse(target) for node in span for target in _targets(node)}
        self._line = 0
        loops = (loop for node in span for loop in _nodes(node, (ast.For, ast.FunctionDef, *INNER_SCOPES)))
        self._repeated_calls = {(call.lineno, call.col_offset) for loop in loops for call in _nodes(loop, ast.Call)}
        self.body = [self.visit(copy.deepcopy(node)) for node in span]

    def identifier(self, text: str) -> str:
        return text if text.isidentifier() else self._identifiers.setdefault(text, f"_part{len(self._identifiers)}")

    def _variable(self, node: Any) -> ast.Name:
        return ast.copy_location(ast.Name(self.identifier(ast.unparse(node)), getattr(node, "ctx", ast.Load())), node)

    def _evaluate(self, node: Any) -> Any:
        try:
            return eval(ast.unparse(node), self._variables.values)
        except Exception as error:
            raise _Refused(*_kind_of(error), self._line) from None

    def _take(self, node: Any, role: str) -> ast.Name:
        if (text := ast.unparse(node)) not in self.roles:
            self.roles[text], self.arguments[text] = role, self._evaluate(node)
        return self._variable(node)

    def visit(self, node: Any) -> Any:
        self._line = node.lineno if isinstance(node, ast.stmt) else self._line
        if isinstance(node, (*INNER_SCOPES, ast.FunctionDef)):
            return self._visit_scope(node)
        if isinstance(node, (*ASSIGNMENTS, ast.For)):
            return self._visit_assignment(node)
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return self._visit_target(node)
        if prefixes := _prefixes(node):
            return self._visit_read(node, prefixes)
        return self._take(node, "outside") if self._stays_outside(node) else self.generic_visit(node)

    def _visit_scope(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef) and node.name not in self._bound:
            self.stored.append(node.name)
        outer = self._bound
        self._bound = outer.union(_assigned(node), (argument.arg for argument in _nodes(node, ast.arg)))
        self.generic_visit(node)
        self._bound = outer
        return node

    def _visit_assignment(self, node: Any) -> Any:
        """In the order in which Python evaluates it."""
        if isinstance(node, ast.AugAssign):
            self.visit(ast.parse(text := ast.unparse(node.target), mode="eval").body)
            if isinstance(self.arguments.get(text), np.ndarray):
                raise _Refused("error", f"`{text}` is a NumPy array that is updated in place", self._line)
        for name in ("value", "iter", "targets", "target", "body", "orelse"):
            if part := getattr(node, name, None):
                setattr(node, name, list(map(self.visit, part)) if isinstance(part, list) else self.visit(part))
        return node

    def _visit_target(self, node: Any) -> Any:
        if isinstance(node, ast.Subscript):
            container = node.value
            while isinstance(container, ast.Subscript):
                container = container.value
            if self._is_from_outside(container):
                self._take(container, "traced")
                self.containers.append(ast.unparse(container))
        elif isinstance(node, ast.Name) and node.id not in self._bound:
            self.stored.append(node.id)
        elif isinstance(node, ast.Attribute) and self._is_from_outside(node.value):
            self.stored.append(ast.unparse(node))
            return self._variable(node)
        return self.generic_visit(node)

    def _is_from_outside(self, node: Any) -> bool:
        read = map(ast.unparse, _nodes(node, (ast.Name, ast.Attribute)))
        return self._bound.union(self.stored).isdisjoint(read)

    def _visit_read(self, node: Any, prefixes: list[tuple[Any, Any]]) -> Any:
        """Of `a.b.c`, the shortest part that can be closed over or passed."""
        name = prefixes[0][1]
        if name in self._bound or (name not in self._variables.values and name not in self.stored):
            return node
        for length, (prefix, _) in enumerate(prefixes, 1):
            text, keys = ast.unparse(prefix), [key for _, key in prefixes[:length]]
            if text not in self.stored and self.roles.get(text) != "traced":
                has_parts = prefix is not node and self._is_data(prefixes[length][0])
                role = self._role(self._evaluate(prefix), text, keys, has_parts=has_parts)
                if role == "parts":
                    continue
                if role == "closed":
                    return node
                self._take(prefix, role)
            if prefix is node:
                return self._variable(node)
            prefixes[length][0].value = self._variable(prefix)
            return node
        raise AssertionError("the whole expression has no further parts")

    def _is_data(self, node: Any) -> bool:
        """Whether it is a part of its owner, and not a method."""
        with contextlib.suppress(_Refused):
            return not isinstance(self._evaluate(node), (types.MethodType, types.BuiltinFunctionType))
        return True

    def _role(self, value: Any, text: str, keys: list[Any], *, has_parts: bool) -> str:
        variables = self._variables
        if any(target.startswith(f"{text}.") for target in self._targets) and has_parts:
            return "parts"
        if text in self._targets or _is_nnx(value):
            return "traced"
        leaves, is_changing = jax.tree.leaves(value), variables.is_changing(keys)
        arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
        is_data = all(isinstance(leaf, (*_ARRAYS, *_NUMBERS)) for leaf in leaves) or (arrays and _is_equinox(value))
        is_on_device = is_data and any(isinstance(leaf, jax.Array) for leaf in arrays)
        if not (is_changing or is_on_device) and variables.can_be_closed_over(keys):
            return "closed"
        is_setting = not arrays and not is_changing and _is_hashable(value)
        if is_data and (not is_setting or (self._traces_floats and isinstance(value, float))):
            return "traced"
        if has_parts:
            return "parts"
        if variables.can_be_closed_over(keys):
            return "closed"
        if _is_hashable(value) and not variables.is_replaced_each_time(keys):
            return "static"
        if callable(value) or isinstance(value, scopes.Unkept):
            raise _Refused("error", f"`{text}` is made anew each time, or could not be kept", self._line)
        raise _Refused("argument", text, self._line)

    def _stays_outside(self, node: Any) -> bool:
        """Whether it is work for the host that gives another value each time, such as a slice or a random number."""
        if not isinstance(node, (ast.Call, ast.Subscript)) or not self._is_from_outside(node):
            return False
        if isinstance(node, ast.Subscript):
            has_moving_bounds = any(map(self.is_changing, _nodes(node.slice, ast.Slice)))
            owner = self._evaluate(node.value) if _prefixes(node.value) else None
            is_hosts = isinstance(owner, (list, tuple, dict, np.ndarray)) and self.is_changing(node.slice)
            return is_hosts or (has_moving_bounds and isinstance(owner, jax.Array))
        if not _prefixes(node.func):
            return False
        function = self._evaluate(node.func)
        if _package(function) in _HOST_PACKAGES or any(function is one for one in (float, int, bool)):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            differs = any(map(self.is_changing, arguments))
            if "random" in _module(function):  # one draw cannot stand for those of a loop
                differs = (node.lineno, node.col_offset) not in self._repeated_calls
            return differs and all(_prefixes(one) or not self._uses_jax(one) for one in arguments)
        is_conversion = getattr(function, "__name__", None) in ("array", "asarray") and node.args
        return bool(is_conversion and _prefixes(node.args[0])) and type(self._evaluate(node.args[0])) in (list, tuple)

    def _uses_jax(self, node: Any) -> bool:
        if not _prefixes(node):
            return any(map(self._uses_jax, ast.iter_child_nodes(node)))
        value = self._evaluate(node)
        return isinstance(value, jax.Array) or (
            callable(value) and _package(value) not in (*_HOST_PACKAGES, "builtins")
        )

    def is_changing(self, node: Any) -> bool:
        if prefixes := _prefixes(node):
            return prefixes[0][1] in self._variables.values and self._variables.is_changing([k for _, k in prefixes])
        return any(map(self.is_changing, ast.iter_child_nodes(node)))


class _Traced(NamedTuple):
    jit: str  # the name of the one that suits the arguments
    jaxpr: Any
    lossy_lines: list[Frame]


class _Trial:
    """`on_host` are the statements of the span that compute something without JAX."""

    def __init__(
        self,
        near: Statement,
        span: list[Any],
        expression: Any,
        kept: list[Scope],
        loads: list[Load],
        on_host: list[Any],
        deadline: float,
    ) -> None:
        self._near, self._span, self._expression, self._kept = near, span, expression, kept
        self._on_host, self._deadline = on_host, deadline
        self._keeps_compiling = any(load.compiles >= MANY_SHAPES for load in loads if load.site.function.kind == "op")
        repeats = max(load.count for load in loads)
        self._max_turns = min(MAX_TURNS, max(1, repeats // MIN_CALLS))
        self._helpers = _helpers(near, span, near.loops[0] if _is_beside_loop(near, kept[-1]) else near.function)
        self._body = [*self._helpers.values(), *span]
        self._called: dict[types.CodeType, int] = {}  # the user's functions that ran, with the id of their globals
        self._turns = Counter[tuple[types.FrameType, int, int, types.CodeType]]()  # of each call in each frame
        self._calls = 0
        self._random_states: dict[Any, bytes] = {}  # of NumPy's generators, before the trace
        self._closures: dict[tuple[scopes.Copy, str], str] = {}  # variables of callees, with a function that reads each

    def run(self) -> _Passed:
        """Raises _Refused. A float is static only if it must be, since another caller may pass a tracer for it."""
        passed = self._run(traces_floats=False)
        if passed.has_static_floats:
            with contextlib.suppress(_Refused):
                with_floats = self._run(traces_floats=True)
                if with_floats.region.lossy_lines == passed.region.lossy_lines:
                    return with_floats
        return passed

    def _run(self, *, traces_floats: bool) -> _Passed:
        try:
            while True:
                known = len(self._closures)
                passed = self._attempt(traces_floats=traces_floats)
                if len(self._closures) == known:
                    return passed
        except (Exception, SystemExit, _Refused) as error:
            raise self._refusal(error) from None

    def _attempt(self, *, traces_floats: bool) -> _Passed:
        variables = _Variables(self._near, self._kept)
        local_values = variables.builder.build(variables.scope.variables)
        with variables.installed():
            with interpreter.without_side_effects():
                interface = _Interface(variables, self._body, traces_floats=traces_floats)
                self._check_types(interface, variables)
            before = variables.describe(local_values)
            self._random_states = {np.random: scopes.random_state(np.random)}
            results = self._results(interface)
            for node in self._on_host:
                if not set(results).isdisjoint(map(ast.unparse, _targets(node))):
                    raise _Refused("error", "what the host computes would become a JAX array", node.lineno)
            traced = self._trace(interface, variables, results)
            changed = _changes(variables.describe(local_values), before)
            if changed:
                raise _Refused("state", ", ".join(dict.fromkeys(map(_spell, changed))))
            if any(scopes.random_state(source) != state for source, state in self._random_states.items()):
                raise _Refused("effect", "np.random")
        self._find_frozen(interface, variables)
        region = self._region(interface, variables, results, traced)
        has_static_floats = any(isinstance(interface.arguments[text], float) for text in region.static)
        return _Passed(region, traced.jaxpr, has_static_floats)

    def _check_types(self, interface: _Interface, variables: _Variables) -> None:
        """Each new shape or length would compile again. The scopes may have met an odd batch, or a few sizes."""

        def types_of(value: Any) -> Any:
            return [np.shape(leaf) if isinstance(leaf, _ARRAYS) else () for leaf in jax.tree.leaves(value)]

        earlier = [_values(scope, Builder()) for scope in variables.earlier]
        for text, value in interface.arguments.items():
            seen = []
            for values in earlier if interface.roles[text] != "static" else ():
                with contextlib.suppress(Exception):  # it did not exist yet
                    before = eval(text, values)
                    has_become_an_array = isinstance(value, _ARRAYS) and not isinstance(before, _ARRAYS)
                    if not has_become_an_array:  # as a list of starting values does, only once
                        seen.append(types_of(before))
            if seen and len(types_of(value)) not in map(len, seen):
                raise _Refused("error", f"`{text}` changes its length", self._first_line_with(text))
            if seen and types_of(value) not in seen and self._keeps_compiling:
                raise _Refused("shapes", text, self._first_line_with(text))

    def _first_line_with(self, text: str) -> int | None:
        return next((node.lineno for node in self._span if text in map(ast.unparse, _nodes(node, ast.expr))), None)

    def _results(self, interface: _Interface) -> list[str]:
        """What the statements assign, if any other line reads it, or their own next turn does."""
        holder, lines = self._near.function or self._near.holders[0], range(self._span[0].lineno, self._last_line + 1)
        reads = (node for node in _nodes(holder, ast.Name) if isinstance(node.ctx, ast.Load))
        inner = _own_names_of_inner_scopes(holder)
        needed = {name for node in _nodes(holder, (ast.Global, ast.Nonlocal)) for name in node.names}
        if not isinstance(self._span[-1], ast.Return):
            needed.update(node.id for node in reads if node.lineno not in lines and node not in inner)
            needed.update(interface.roles if self._near.loops else ())
        if self._near.function is None and not self._near.file.endswith(".py"):  # a later cell may read any variable
            needed.update(interface.stored)
        stored = dict.fromkeys(text for text in interface.stored if text not in self._helpers)
        results = [text for text in stored if text in needed or "." in text]
        if results or interface.containers or isinstance(self._span[-1], (ast.Return, ast.Expr)):
            return results
        return _names(self._span[-1], ast.Store)

    @property
    def _last_line(self) -> int:
        return int(self._span[-1].end_lineno)

    def _define(self, interface: _Interface, variables: _Variables, results: list[str]) -> Any:
        returned = ", ".join(map(interface.identifier, [*results, *interface.containers]))
        parameters = ", ".join(map(interface.identifier, interface.roles))
        module: Any = ast.parse(f"def function({parameters}): return [{returned}]")
        function, body = module.body[0], list(interface.body)
        if isinstance(body[-1], ast.Return):
            function.body[0].value.elts.append(body.pop().value or ast.Constant(None))
        function.body[:0], function.name = body, _TRIED
        namespace = dict(variables.values)
        exec(compile(ast.fix_missing_locations(module), self._near.file, "exec"), namespace)
        return namespace[_TRIED]

    def _trace(self, interface: _Interface, variables: _Variables, results: list[str]) -> _Traced:
        function, closures = self._define(interface, variables, results), list(self._closures)
        originals = [variables.builder.build(owner.parts[name]) for owner, name in closures]

        def assign_closures(values: Iterable[Any]) -> None:
            for (owner, name), value in zip(closures, values, strict=True):
                if owner.form == "closure":
                    variables.builder.put(owner, name, value)
                else:
                    owner.source[name] = value

        def body(closed_over: list[Any], *arguments: Any) -> Any:
            given = dict(
                zip([*(name for _, name in closures), *interface.roles], [*closed_over, *arguments], strict=True)
            )
            before = {text: jax.tree.leaves(value, _is_nnx) for text, value in given.items()}  # which keeps their ids
            assign_closures(closed_over)
            try:
                returned = function(*arguments)
            finally:
                assign_closures(originals)
            for text in given.keys() - interface.containers:  # `jit` passes a copy, so the update would be lost
                if list(map(id, jax.tree.leaves(given[text], _is_nnx))) != list(map(id, before[text])):
                    raise _Refused("state", text, self._first_line_with(text))
            for text, value in zip(results, returned, strict=False):
                if isinstance(value, (*_NUMBERS, np.ndarray)):
                    raise _Refused("error", f"`{text}` would become a JAX array", self._first_line_with(text))
            return returned

        arguments = [originals, *interface.arguments.values()]
        static = [position for position, role in enumerate(interface.roles.values(), 1) if role == "static"]
        traced = [value for position, value in enumerate(arguments) if position not in static]
        self._turns.clear()
        self._called.clear()
        self._calls = 0
        with interpreter.without_side_effects(self._on_call):
            if any(map(_is_nnx, jax.tree.leaves(traced, _is_nnx))):
                jit, nnx = "nnx.jit", sys.modules["flax.nnx"]
                jaxpr = nnx.jit(body, static_argnums=static).trace(*arguments).traced.jaxpr
            elif _is_equinox(traced):
                for position, value in enumerate(arguments):
                    if position not in static and isinstance(value, _NUMBERS):
                        arguments[position] = np.asarray(value)
                jit, jaxpr = "eqx.filter_jit", sys.modules["equinox"].filter_make_jaxpr(body)(*arguments)[0]
            else:
                jit, jaxpr = "jax.jit", jax.jit(body, static_argnums=static).trace(*arguments).jaxpr
        operations = len(jaxpr.eqns)
        for (frame, _, line, _), turns in self._turns.most_common(1):
            if turns > FEW_TURNS and operations > LARGE_OPS:
                raise _Refused("long-loop", at=frames.position(frame)._replace(line=line))
        if len(jaxpr.in_avals) > FREE_LEAVES + MAX_LEAVES_PER_OP * operations and jit == "jax.jit":
            widest = max(interface.arguments, key=lambda text: len(jax.tree.leaves(interface.arguments[text])))
            raise _Refused("argument", widest, self._first_line_with(widest))
        lossy = graphs.lossy_differences(jaxpr, jax.tree.leaves(traced)) if jit == "jax.jit" else []
        lossy_lines = list(dict.fromkeys(line for equation in lossy for line in graphs.stack(equation)[:1]))
        return _Traced(jit, jaxpr, lossy_lines)

    def _on_call(self, frame: types.FrameType) -> None:
        self._calls += 1
        code, caller = frame.f_code, frame.f_back
        if frames.is_user_file(code.co_filename):
            self._enter_users_function(frame)
        if caller is None or not frames.is_user_file(caller.f_code.co_filename):
            return
        self._check_time()
        if code.co_name == "silent_print":
            raise _Refused("effect", "print")
        place = caller, caller.f_lasti, caller.f_lineno, code
        turns = self._turns[place] = self._turns[place] + 1
        if turns > self._max_turns or (turns > FEW_TURNS and self._calls > LARGE_CALLS):
            raise _Refused("long-loop")

    def _enter_users_function(self, frame: types.FrameType) -> None:
        if frame.f_code not in self._called:
            self._called[frame.f_code] = id(frame.f_globals)
            self._note_generators(frame)
        if _has_a_while(frame.f_code) and sys.gettrace() in (None, _ignore):
            sys.settrace(_ignore)  # without which a frame's own trace function is not called
            frame.f_trace = self._check_time

    def _check_time(self, *event: Any) -> Any:
        """It is also a trace function, since a `while` that looks for something among zeros may never call anything."""
        if now() > self._deadline:
            raise _OutOfTime
        return self._check_time

    def _note_generators(self, frame: types.FrameType) -> None:
        """A default argument or a class may hold one, which no scope describes."""
        arguments = list(frame.f_locals.values())
        of_classes = (member for one in arguments[:1] for member in vars(type(one)).values())
        for value in (*arguments, *of_classes, *map(frame.f_globals.get, frame.f_code.co_names)):
            if type(value) in scopes.GENERATORS:
                self._random_states.setdefault(value, scopes.random_state(value))

    def _find_frozen(self, interface: _Interface, variables: _Variables) -> None:
        """Look for what changes, and is read by a function that ran. `jit` would keep its first value."""
        called = [code for code in self._called if code.co_name != _TRIED and not self._is_in_span(code)]
        named = {name for code in self._called for name in scopes.names_in(code)}
        static = (ast.parse(text) for text, role in interface.roles.items() if role == "static")
        named.update(node.attr for tree in static for node in _nodes(tree, ast.Attribute))  # which are now parameters
        frozen: dict[str, types.CodeType] = {}  # each with a function that reads it
        for path in variables.changes:
            start = _last_variable(path)
            (owner, name), below = path[start], path[start + 1 :]
            reader = self._reader(owner, name, called)
            is_given = start == 0 and interface.roles.get(name, "static") != "static"
            is_named_here = start == 0 and any(name in _names(node, ast.Load) for node in self._body)
            attributes = [key for holder, key in below if holder.has_attributes]
            value = variables.builder.build(owner.parts[name])
            is_data = _is_nnx(value) or all(isinstance(leaf, (*_ARRAYS, *_NUMBERS)) for leaf in jax.tree.leaves(value))
            if reader and (is_data or _is_equinox(value)):
                self._closures.setdefault((owner, name), reader.co_name)
            elif reader and not attributes:
                frozen.setdefault(_spell(path[start:]), reader)
            elif attributes and (reader or (is_named_here and not is_given)):
                inner = next((code for code in self._called if attributes[-1] in scopes.names_in(code)), None)
                if inner and named.issuperset(attributes):
                    frozen.setdefault(_spell(path[start:]), inner)
        if frozen:
            raise _Refused("state", ", ".join(frozen), at=frames.definition(next(iter(frozen.values()))))

    def _is_in_span(self, code: types.CodeType) -> bool:
        return code.co_filename == self._near.file and any(code.co_firstlineno in _lines(node) for node in self._body)

    def _reader(self, owner: scopes.Copy, name: str, called: list[types.CodeType]) -> types.CodeType | None:
        """A function that ran and that reads this global variable, or this variable of a closure."""
        if owner.form == "closure":
            return owner.source[0] if owner.source[0] in called else None
        of_module = (code for code in called if self._called[code] == id(owner.source))
        return next((code for code in of_module if name in scopes.global_names(code)), None)

    def _refusal(self, error: BaseException) -> _Refused:
        stack = frames.traceback_stack(error.__traceback__, MAX_FRAMES)
        refusal = error if isinstance(error, _Refused) else _Refused(*_kind_of(error))
        refusal.line = refusal.line or next((frame.line for frame in stack if frame.function == _TRIED), None)
        if stack and not refusal.at:
            refusal.at = stack[0]._replace(function=self._near.at.function) if len(stack) == 1 else stack[0]
        return refusal

    def _region(self, interface: _Interface, variables: _Variables, results: list[str], traced: _Traced) -> Region:
        near, span, roles = self._near, self._span, interface.roles
        closures: dict[str, list[str]] = {}
        for (_, name), reader in self._closures.items():
            closures.setdefault(reader, []).append(name)
        holder = near.holders[-1]
        is_counting = isinstance(holder, ast.For) and ast.unparse(holder.iter).startswith("range(")
        has_fixed_turns = is_counting and not interface.is_changing(holder.iter)  # or `scan` would compile for each
        return Region(
            at=near.at._replace(line=span[0].lineno),
            last_line=self._last_line,
            expression=self._expression and ast.unparse(self._expression),
            jit=traced.jit,
            loop_line=near.loops[0].lineno if variables.is_beside_loop else None,
            traced=[text for text in roles if roles[text] == "traced"],
            static=[text for text in roles if roles[text] == "static"],
            outside=[text for text in roles if roles[text] == "outside"],
            helpers=list(self._helpers),
            closures=closures,
            results=results,
            containers=list(dict.fromkeys(interface.containers)),
            returns=not self._expression and isinstance(span[-1], ast.Return),
            whole_function=None if results else self._whole_function(roles),
            called=[frames.definition(code) for code in self._called if code.co_name != _TRIED],
            operations=len(traced.jaxpr.eqns),
            is_loop_body=has_fixed_turns and span == holder.body,
            lossy_lines=traced.lossy_lines,
            numbers=[
                text for text in roles if roles[text] != "static" and isinstance(interface.arguments[text], _NUMBERS)
            ],
            jitted_calls=graphs.jitted_calls(traced.jaxpr),
        )

    def _whole_function(self, roles: dict[str, str]) -> Frame | None:
        """One at the top level, with no decorator, whose parameters are just what the statements must be given."""
        function = self._near.function
        if function is None or len(self._near.holders) > 2 or function.decorator_list:
            return None
        body = function.body[1:] if ast.get_docstring(function) else function.body
        parameters = {argument.arg for argument in function.args.args}
        is_whole = body == self._span and parameters == roles.keys()
        return Frame(self._near.file, function.lineno, function.name) if is_whole else None


def _ignore(*event: Any) -> None:
    pass


@functools.cache
def _has_a_while(code: types.CodeType) -> bool:
    statements = (scopes.statements_by_line(code.co_filename).get(line or 0) for _, _, line in code.co_lines())
    return any(statement and isinstance(statement.node, ast.While) for statement in statements)


@functools.cache
def _own_names_of_inner_scopes(holder: Any) -> set[ast.Name]:
    found: set[ast.Name] = set()
    for scope in _nodes(holder, (*INNER_SCOPES, ast.FunctionDef)):
        if scope is not holder and not _nodes(scope, (ast.Global, ast.Nonlocal)):
            own = {*_names(scope, ast.Store), *(argument.arg for argument in _nodes(scope, ast.arg))}
            found.update(name for name in _nodes(scope, ast.Name) if name.id in own)
    return found


def _last_variable(path: Path) -> int:
    """The place in a path of its last variable. A path through a closure has more than one."""
    return max(depth for depth, (owner, _) in enumerate(path) if owner.has_variables)


def _spell(path: Path) -> str:
    start = _last_variable(path)
    parts = (f".{key}" if owner.has_attributes else f"[{key!r}]" for owner, key in path[start + 1 :])
    return f"{path[start][1]}{''.join(parts)}"


def _kind_of(error: BaseException) -> tuple[JitObstacleKind, str]:
    if isinstance(error, interpreter.SideEffect):
        return "effect", error.name
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return "mask", ""
    if isinstance(error, IndexError) and "static" in str(error):
        return "slice", ""
    if isinstance(error, (jax.errors.TracerBoolConversionError, jax.errors.TracerArrayConversionError)):
        return "value", ""
    if isinstance(error, (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError)):
        return "value", "number" if _READING_A_NUMBER.search(str(error)) else "size"
    return "error", f"{type(error).__name__}: {error}".partition("\n")[0][:200]
