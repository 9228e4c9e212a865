"""Find random keys that are drawn from twice: inside a jaxpr by numbering values, across calls by their bits."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .. import frames, records
from ..frames import Frame, Stack
from ..hooks import events, internals
from ..hooks.events import Budget, Bus, Function, Program, Site
from ..hooks.internals import is_key
from ..program import capture, graphs
from ..program.capture import is_ready, on_host
from ..records import KeyReuse, LoopAround, record

FIRST_CALLS = 64  # at each site; after these it is sampled in short bursts
BURST_CALLS, BURST_EVERY = 3, 1024
REMEMBERED = 20_000  # keys, and seeds
MAX_INPUTS = 8  # that one key is derived from
COMPARED_ENDS = 4  # of a call's leaves, that tell whether it repeats another
MAX_DRAWS = 64  # of one program, that are followed from call to call
MAX_KEY_BYTES = 1 << 16
MAX_EQUATIONS = 200_000
MAX_REUSES_INSIDE = 1000
MAX_REPORTS = 200
MAX_WAITING = 4096  # calls whose keys are not ready yet
_DRAWS = ("random_bits", "random_gamma")
_SAME_VALUE = (
    "random_wrap",
    "random_unwrap",
    "copy",
    "copy_p",
    "device_put",
    "sharding_constraint",
    "pvary",
    "reshard",
)


class Value(NamedTuple):
    """Equal `number`s mean equal values. `inputs` lists the arguments that it is a function of, if it is one."""

    number: int
    inputs: tuple[int, ...] | None
    recipe: int  # like `number`, but the same whichever arguments those are


class Draw(NamedTuple):
    key: Value
    sampler: str
    stack: Stack
    by_user: bool
    loop: LoopAround | None  # set in the second pass over a loop

    def describe(self) -> records.Draw:
        return records.Draw(self.sampler, self.stack, self.by_user)


_INPUT = 0  # the recipe of an argument used as it is
_fresh = itertools.count(1)


def _opaque() -> Value:
    return Value(hash(("opaque", next(_fresh))), None, 1)


def _derived(how: Any, operands: Sequence[Value]) -> Value:
    inputs = None
    if all(operand.inputs is not None for operand in operands):
        inputs = tuple(index for operand in operands for index in operand.inputs or ())
    number, recipe = (hash((how, *(operand[part] for operand in operands))) for part in (0, 2))
    return Value(number, inputs if inputs is not None and len(inputs) <= MAX_INPUTS else None, recipe)


def _bits(value: Any) -> int | None:
    pieces = on_host(value) if internals.size_bytes(value) <= MAX_KEY_BYTES else None
    return None if pieces is None else hash(b"".join(piece.tobytes() for piece in pieces))


def _constant(value: Any) -> Value:
    bits = _bits(value) if not isinstance(value, jax.core.Tracer) and is_ready([value]) else None
    return _opaque() if bits is None else Value(bits, (), bits)


class _Numbering:
    def __init__(self) -> None:
        self.draws: dict[int, Draw] = {}
        self.reuses: list[tuple[Draw, Draw]] = []
        self.forks: dict[int, Stack] = {}  # for a key that was derived twice, the second line and the first
        self._derived_at: dict[int, Stack] = {}
        self.loop: LoopAround | None = None
        self.steps = 0

    def run(self, jaxpr: Any, args: Sequence[Value]) -> list[Value]:
        body, constants = internals.opened(jaxpr), internals.constants(jaxpr)
        values = dict(zip(body.invars, args, strict=True))

        def read(atom: Any) -> Value:
            if graphs.is_literal(atom):
                return _constant(atom.val)
            if atom not in values:
                values[atom] = _constant(constants[atom]) if atom in constants else _opaque()
            return values[atom]

        for equation in graphs.live_equations(body):
            self.steps += 1
            if self.steps > MAX_EQUATIONS:
                break
            if internals.inner_jaxprs(equation) or equation.primitive.name in _DRAWS or not _all_floats(equation):
                results = self._apply(equation, [read(atom) for atom in equation.invars])
                values.update(zip(equation.outvars, results, strict=False))
        return [read(atom) for atom in body.outvars]

    def _apply(self, equation: Any, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if name in _SAME_VALUE:
            return operands
        if sampler := _sampler(equation):
            keys = [value for value, atom in zip(operands, equation.invars, strict=True) if is_key(atom.aval)]
            for key in keys[:1]:
                self._draw(Draw(key, sampler, graphs.stack(equation), graphs.written_by_user(equation), self.loop))
            return [_opaque() for _ in equation.outvars]
        if loop := graphs.Loop.of(equation):
            return self._twice(equation, loop, operands)
        if name == "cond":  # only one branch runs
            before, merged = self.draws, {}
            for branch in equation.params["branches"]:
                self.draws = dict(before)
                self.run(branch, operands[1:])
                merged.update(self.draws)
            self.draws = merged
        elif equation.params.get("differentiated"):  # remat repeats the forward pass's draws on purpose
            pass
        elif (inner := graphs.called_jaxpr(equation)) is not None:
            return self.run(inner, operands)
        elif not (internals.inner_jaxprs(equation) or equation.effects or name == "random_clone" or "callback" in name):
            how = name, repr(equation.params)
            results = [_derived((how, index), operands) for index in range(len(equation.outvars))]
            self._note_fork(equation, operands, results)
            return results
        return [_opaque() for _ in equation.outvars]

    def _note_fork(self, equation: Any, operands: list[Value], results: list[Value]) -> None:
        fork = next((self.forks[one.number] for one in operands if one.number in self.forks), None)
        if fork is None and equation.primitive.name in ("random_split", "random_fold_in"):
            line = graphs.stack(equation)[:1]
            first = self._derived_at.setdefault(results[0].number, line)
            fork = [*line, *first] if line and first and first != line else None
        if fork:
            self.forks.update(dict.fromkeys((result.number for result in results), fork))

    def _twice(self, equation: Any, loop: graphs.Loop, operands: list[Value]) -> list[Value]:
        """Two iterations show any key that the body fails to advance."""
        _, constants, start, scanned = loop.split(operands)
        carry, outer = start, self.loop
        for turn in range(2 if loop.length is None else min(2, loop.length)):
            if turn:
                self.loop = LoopAround(graphs.stack(equation), graphs.written_by_user(equation))
            rows = [_derived(("row", turn, loop.reverse), [value]) for value in scanned]
            carry = self.run(loop.body, [*constants, *carry, *rows])[: loop.carried]
        self.loop = outer
        return [old if old == new else _opaque() for old, new in zip(start, carry, strict=True)]

    def _draw(self, draw: Draw) -> None:
        first = self.draws.setdefault(draw.key.number, draw)
        if first is not draw and len(self.reuses) < MAX_REUSES_INSIDE:
            self.reuses.append((first, draw))


def _all_floats(equation: Any) -> bool:
    return all(jax.dtypes.issubdtype(getattr(v.aval, "dtype", np.float32), np.inexact) for v in equation.outvars)


def _draws_inside(jaxpr: Any) -> bool:
    return any(equation.primitive.name in _DRAWS for equation in graphs.equations(jaxpr))


def _is_sampler(jaxpr: Any) -> bool:
    """One of jax.random's functions, which may use its key as it sees fit."""
    defined = internals.definition_of(jaxpr)
    return (
        defined is not None
        and frames.is_jax_file(defined.file)
        and "/random" in defined.file[-40:]
        and _draws_inside(jaxpr)
    )


def _sampler(equation: Any) -> str | None:
    if equation.primitive.name in _DRAWS:
        return equation.primitive.name.removeprefix("random_")
    if equation.primitive.name in ("jit", "pjit") and _is_sampler(equation.params["jaxpr"]):
        return equation.params["name"].lstrip("_")
    return None


@record(eq=False)
class _Call:
    """A call that draws, with the arguments that its keys come from."""

    program: Program
    site: Site
    keys: dict[int, Any]  # by position; emptied once they have been read
    made_at: dict[int, Stack]
    stack: Stack
    by_user: bool
    reseeds: int  # how often the program had set a seed again by then
    arguments: list[object]  # see `_sameness`
    ancestry: dict[int, Descent | None]  # of each key
    mark: int  # which its results carry


class KeyWatcher:
    NAME = "keys"

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._draws: weakref.WeakKeyDictionary[Program, list[Draw]] = weakref.WeakKeyDictionary()
        self._drawing: set[Function] = set()
        self._waiting: deque[_Call] = deque()
        self._used: dict[int, tuple[Draw, _Call]] = {}
        self._reuses: dict[object, tuple[KeyReuse, Site | None, tuple[int, int] | None]] = {}
        self._lineage = Lineage()
        self._seeds: set[int] = set()
        self._reseeds = 0
        bus.subscribe(self.NAME, events.Seeded, self._seeded)
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.Dispatch, self._dispatched)
        bus.subscribe(self.NAME, events.HostRead, self._lineage.read)
        bus.subscribe(self.NAME, events.Finished, lambda _: self._settle(everything=not bus.recorder.is_interrupted))
        bus.recorder.keep(records.KEYS, self._snapshot)

    def _seeded(self, event: events.Seeded) -> None:
        self._reseeds += event.seed in self._seeds
        if len(self._seeds) < REMEMBERED:
            self._seeds.add(event.seed)

    def _compiled(self, event: events.Compiled) -> None:
        program, function = event.program, event.function
        if program is None:
            return
        if not any(eq.primitive.name in _DRAWS for part in program.parts for eq in internals.opened(part).eqns):
            return
        arguments = [Value(hash(("argument", index)), (index,), _INPUT) for index in range(len(program.inputs))]
        if function.kind == "op":  # its tracebacks are those of whichever line called it first
            keys = [value for value, aval in zip(arguments, program.inputs, strict=True) if is_key(aval)]
            self._draws[program] = [Draw(key, function.name.lstrip("_"), [], True, None) for key in keys[:1]]
        else:
            self._draws[program] = self._look_inside(program, arguments)
        self._drawing.add(function)

    def _look_inside(self, program: Program, arguments: list[Value]) -> list[Draw]:
        """Report the reuses within one call, and return the draws whose keys can be told from its arguments."""
        numbering = _Numbering()
        numbering.run(program.parts[0], arguments)
        for first, second in numbering.reuses:
            loop = second.loop if second.loop is not first.loop else None
            if loop and not loop.stack and program.function.kind == "loop":  # outside jit, it is the call itself
                loop = LoopAround(program.stack, frames.called_by_user())
            reuse = _reuse(first, second, program, "loop" if loop else "call", loop=loop)
            reuse.fork = numbering.forks.get(second.key.number, [])
            self._report(reuse)
        draws = [draw for draw in numbering.draws.values() if draw.key.inputs is not None]
        if numbering.steps > MAX_EQUATIONS:
            self._bus.gap(self.NAME, f"Keys were followed only through {MAX_EQUATIONS:,} equations of a program.")
        if len(draws) > MAX_DRAWS:
            reason = f"Only the first {MAX_DRAWS} draws of a program were followed from call to call."
            self._bus.gap(self.NAME, reason, sampled=True)
        return draws[:MAX_DRAWS]

    def _dispatched(self, call: events.Dispatch) -> None:
        site = call.site
        if site.function not in self._drawing:
            if site.count <= FIRST_CALLS:
                self._lineage.follow(call, 0)
            return
        if site.count > FIRST_CALLS and site.count % BURST_EVERY >= BURST_CALLS:
            self._bus.gap(self.NAME, _SAMPLED, sampled=True)
            return
        program, leaves = call.find_program(), call.arguments().leaves
        stack = frames.user_stack()
        mark = self._lineage.mark_of((site, *stack))
        self._lineage.follow(call, mark)
        if program is None or not self._draws.get(program):
            return
        positions = {index for draw in self._draws[program] for index in draw.key.inputs or ()}
        if any(internals.size_bytes(leaves[index]) > MAX_KEY_BYTES for index in positions):
            reason = f"Keys in arguments of more than {MAX_KEY_BYTES >> 10} KiB were not compared between calls."
            self._bus.gap(self.NAME, reason, sampled=True)
        small = {index: leaves[index] for index in positions if internals.size_bytes(leaves[index]) <= MAX_KEY_BYTES}
        drawing = _Call(
            program=program,
            site=site,
            keys={index: capture.Value.of(leaf).data for index, leaf in small.items()},
            made_at={index: _made_at(leaf) for index, leaf in small.items()},
            stack=stack,
            by_user=frames.called_by_user(),
            reseeds=self._reseeds,
            arguments=list(map(_sameness, (*leaves[:COMPARED_ENDS], *leaves[-COMPARED_ENDS:]))),
            ancestry={index: self._lineage.descent(leaf) for index, leaf in small.items()},
            mark=mark,
        )
        self._waiting.append(drawing)
        self._settle(everything=len(self._waiting) > MAX_WAITING)

    def _settle(self, *, everything: bool) -> None:
        """Compare the keys of the waiting calls with earlier ones, as far as they are ready."""
        while self._waiting and (everything or all(is_ready([key]) for key in self._waiting[0].keys.values())):
            call = self._waiting.popleft()
            may_wait = jax.process_count() == 1  # in a job, a collective may be waiting for a rank that has gone
            bits = {index: _bits(key) for index, key in call.keys.items() if may_wait or is_ready([key])}
            call.keys = {}
            for draw in self._draws[call.program]:
                inputs = [bits.get(index) for index in draw.key.inputs or ()]
                if None not in inputs:
                    self._compare(draw, call, _identity(draw.key, inputs))
            if len(self._used) > REMEMBERED:
                self._used = dict(itertools.islice(self._used.items(), REMEMBERED // 2, None))
                reason = f"A key was compared only with the last {REMEMBERED // 2:,} before it."
                self._bus.gap(self.NAME, reason, sampled=True)

    def _compare(self, draw: Draw, call: _Call, identity: int) -> None:
        first, earlier = self._used.setdefault(identity, (draw, call))
        if earlier is not call:
            reuse = _reuse(first, draw, call.program, "calls")
            reuse.first_call, reuse.second_call = earlier.stack, call.stack
            reuse.reseeded = earlier.reseeds != call.reseeds
            reuse.same_arguments = _are_same(earlier.arguments, call.arguments)
            reuse.by_user, reuse.fixed_inside = earlier.by_user or call.by_user, not draw.key.inputs
            reuse.made = call.made_at[draw.key.inputs[0]] if draw.key.inputs else []
            if draw.key.inputs and first.key.inputs:
                reuse.fork = fork(earlier.ancestry[first.key.inputs[0]], call.ancestry[draw.key.inputs[0]])
            self._report(reuse, call.site, (earlier.mark, call.mark))
        elif first is not draw:  # two arguments held the same key
            self._report(_reuse(first, draw, call.program, "call"))

    def _report(self, reuse: KeyReuse, site: Site | None = None, marks: tuple[int, int] | None = None) -> None:
        key = reuse.scope, *(tuple(stack[:2]) for stack in (reuse.first.stack, reuse.second.stack, reuse.second_call))
        if key not in self._reuses and len(self._reuses) >= MAX_REPORTS:
            self._bus.gap(self.NAME, f"Only the first {MAX_REPORTS} places that reuse a key were kept.")
        else:
            self._reuses.setdefault(key, (reuse, site, marks))[0].count += 1

    def _snapshot(self) -> list[KeyReuse]:
        return [
            replace(reuse, calls=site.count if site else None, meet=self._lineage.do_meet(*marks) if marks else None)
            for reuse, site, marks in list(self._reuses.values())
        ]


_SAMPLED = (
    f"After {FIRST_CALLS} calls from a line, the keys of only {BURST_CALLS} in every {BURST_EVERY:,} were compared."
)


def _reuse(
    first: Draw, second: Draw, program: Program, scope: Literal["call", "loop", "calls"], loop: LoopAround | None = None
) -> KeyReuse:
    return KeyReuse(first.describe(), second.describe(), scope, program.function.name, program.stack, loop=loop)


def _identity(key: Value, inputs: list[int | None]) -> int:
    """Equal for keys that are made in the same way from the same bits."""
    if key.recipe == _INPUT:  # the identity that it would have as a closed-over constant
        return inputs[0] or 0
    return hash((key.recipe, *inputs)) if inputs else key.recipe


def _sameness(leaf: Any) -> object:
    """A number, or an array's one weak reference. Its id would not do, since a later array can get the same."""
    is_array = isinstance(leaf, (jax.Array, np.ndarray))
    return weakref.ref(leaf) if is_array else leaf if type(leaf) in (int, float) else None


def _are_same(first: list[object], second: list[object]) -> bool:
    pairs = itertools.zip_longest(first, second)
    return all(one is two if isinstance(one, weakref.ref) else one == two for one, two in pairs)


def _made_at(key: Any) -> Stack:
    words = internals.storage(key)
    is_alive = isinstance(words, internals.array_class()) and not words.is_deleted()
    return internals.traceback_frames(words.traceback)[:1] if is_alive else []


# From call to call: which draws each array depends on, and which keys each key descends from

MAX_MARKS = 2000
MAX_COMBINATIONS = 5000


class Descent:
    """How a key was made: at which line, and from which other key."""

    __slots__ = ("at", "is_seed", "parent")

    def __init__(self, at: Frame | None, parent: Descent | None, *, is_seed: bool) -> None:
        self.at, self.parent, self.is_seed = at, parent, is_seed


class _Known(NamedTuple):
    array: weakref.ref[Any]
    marks: int  # one bit for each place that draws
    descent: Descent | None


class Lineage:
    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._bits: dict[object, int] = {}
        self._combinations: set[int] = set()  # of marks, that the arguments of one call had together
        self._on_host = 0  # the marks of values that went to the host, where they cannot be followed
        self._is_complete = True
        self._budget = Budget(share=0.01, allowance_s=0.05)

    def mark_of(self, place: object) -> int:
        if len(self._bits) >= MAX_MARKS:
            self._is_complete = False
            return 0
        return self._bits.setdefault(place, 1 << len(self._bits))

    def _find(self, leaf: Any) -> _Known | None:
        return self._known.get(id(internals.storage(leaf)))

    def descent(self, key: Any) -> Descent | None:
        known = self._find(key)
        return known.descent if known else None

    def follow(self, call: events.Dispatch, mark: int) -> None:
        """`mark` is that of the call itself, if it draws."""
        is_seed = "seed" in call.site.function.name
        if not (self._known or mark or is_seed):
            return
        if not (call.site.count == 1 or self._budget.allows()):  # a line's first call is where draws usually meet
            self._is_complete = False
            return
        with self._budget.spending():
            sources = self._sources(call)
            marks = functools.reduce(int.__or__, (known.marks for known in sources), 0)
            parent = next((known.descent for known in sources if known.descent), None)
            results = [leaf for leaf in map(internals.storage, call.results()) if type(leaf) is internals.array_class()]
            # A scalar that a drawing call only returns, such as a loss to print, meets nothing until it is used.
            self._combine(marks | mark if any(result.shape for result in results) else marks)
            for result in results:
                is_key = (
                    (parent or is_seed) and result.dtype == "uint32" and internals.size_bytes(result) <= MAX_KEY_BYTES
                )
                descent = Descent(next(iter(call.site.stack), None), parent, is_seed=is_seed) if is_key else None
                if descent or marks | mark:
                    forget = weakref.ref(result, functools.partial(self._known.pop, id(result)))
                    self._known[id(result)] = _Known(forget, 0 if descent else marks | mark, descent)

    def _sources(self, call: events.Dispatch) -> list[_Known]:
        """Draws do not meet in a function that reads only their shapes, as a model's `init` does."""
        known = {index: one for index, leaf in enumerate(call.arguments().leaves) if (one := self._find(leaf))}
        program = call.find_program() if len(known) > 1 and call.site.function.kind != "op" else None
        if program is None or program.kept is None or program.hoisted:
            return list(known.values())
        return [one for index, one in known.items() if index in program.kept]

    def _combine(self, marks: int) -> None:
        if len(self._combinations) >= MAX_COMBINATIONS:
            self._is_complete = False
        elif marks & (marks - 1):
            self._combinations.add(marks)

    def read(self, read: events.HostRead) -> None:
        if self._known and read.how not in (None, "printing", "formatting") and (known := self._find(read.array)):
            self._on_host |= known.marks

    def do_meet(self, first: int, second: int) -> bool | None:
        """Whether some result depends on both draws. None when they may meet where they were not followed."""
        both = first | second
        if first and second and any(marks & both == both for marks in list(self._combinations)):
            return True
        return False if self._is_complete and first != second and not self._on_host & both else None


def _ancestors(descent: Descent | None) -> list[Descent]:
    found = []
    while descent is not None:
        found.append(descent)
        descent = descent.parent
    return found


def fork(first: Descent | None, second: Descent | None) -> Stack:
    """Where two equal keys parted: the second's line and the first's, or the one line that made their common key."""
    if first is None or second is None or first is second:
        return []
    ones, twos = _ancestors(first), _ancestors(second)
    common = None
    while ones and twos and ones[-1] is twos[-1]:
        common = twos.pop()
        ones.pop()
    if not (ones and twos) or (common is None and not (ones[-1].is_seed and twos[-1].is_seed)):
        return []
    lines = [twos[-1].at, ones[-1].at] if twos[-1].at != ones[-1].at else [(common or twos[-1]).at]
    return [line for line in lines if line]
