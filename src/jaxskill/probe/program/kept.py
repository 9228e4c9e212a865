"""A few calls of each function, kept until the program ends, and the time that checking them may take."""

from __future__ import annotations

import contextlib
import traceback
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .. import frames
from ..frames import Stack
from ..hooks import events, internals
from ..hooks.arrays import hold_constant
from ..hooks.events import Bus, Function, Program, Site, Traceable
from ..hooks.internals import size_bytes
from ..host import now
from ..records import ReplayFailed, record
from . import numpy_ops
from .capture import MAX_LEAVES, SMALL_BYTES, CapturedStep, Settled, Value
from .flow import Graph, OutOfTime
from .replay import CannotReplay

T = TypeVar("T")

FIRST_CALLS = 3
LATER_CALL = 10  # this call and the next are kept too, since a warm-up may hold the first ones still
MAX_SERIES = 64
MAX_SCALARS = 12
MAX_SITES, MAX_FOLLOWED_SITES = 2000, 200
KEPT_BYTES, CONSTANT_BYTES = 48 << 20, 32 << 20
MAX_PROGRAMS, MAX_HISTORIES_PER_SITE = 48, 8
ROUTINE_S, ROUTINE_SHARE = 0.15, 0.02
DEFAULT_SEARCH_S, GLANCE_S = 5.0, 1.0
LEAST_S = 0.025  # for a routine check after a slow one has used up their time, until they have taken it twice


class Sample(Generic[T]):
    """The first calls, two later ones in a row, and the last two."""

    def __init__(self) -> None:
        self._early: list[T] = []
        self._last: deque[T] = deque(maxlen=2)

    def add(self, number: int, item: T) -> None:
        is_early = len(self._early) < FIRST_CALLS or (number >= LATER_CALL and len(self._early) < FIRST_CALLS + 2)
        (self._early if is_early else self._last).append(item)

    def items(self) -> list[T]:
        return [*self._early, *self._last]


class Series(Generic[T]):
    """Items by the number of their call. They are thinned evenly as the run goes on, and the last is always there."""

    def __init__(self) -> None:
        self._items: list[tuple[int, T]] = []
        self._stride = 1

    def add(self, number: int, item: T) -> None:
        if len(self._items) > 1 and self._items[-1][0] - self._items[-2][0] < self._stride:
            self._items.pop()
        self._items.append((number, item))
        if len(self._items) > MAX_SERIES:
            self._items, self._stride = self._items[::2], 2 * self._stride

    def items(self) -> list[tuple[int, T]]:
        return list(self._items)


class Seen(NamedTuple):
    """One of the program's arrays, without a hold on it or on its memory."""

    identity: weakref.ref[Any] | None
    made_at: Any  # a traceback
    shape: tuple[int, ...]

    @classmethod
    def of(cls, leaf: Any) -> Seen:
        if type(leaf) is internals.array_class():
            return cls(weakref.ref(leaf), leaf.traceback, leaf.shape)
        return cls(weakref.ref(leaf), None, leaf.shape) if type(leaf) is np.ndarray else cls(None, None, ())


@record(eq=False)
class History:
    """The calls from one site, of one function object and with one number of results. They are numbered from 1.

    `small` has some of each call's small results, by their position among the small ones.
    """

    site: Site
    stack: Stack
    traceable: Traceable | None
    offset: int  # the site's calls before the first of these
    first_at: float
    first_arguments: list[Seen]
    by_user: bool  # the user's own line makes the call
    part_of: str | None  # for an operation, the function of JAX that makes the call
    result_count: int
    latest_at: float = 0.0
    latest_arguments: list[Seen] = field(default_factory=list)
    sample: Sample[CapturedStep] = field(default_factory=Sample)
    small: Series[dict[int, Value]] = field(default_factory=Series)
    scalars: list[tuple[int, int]] | None = None  # their positions among the small results, and among all
    has_room: bool | None = None
    replayable: CapturedStep | None = None  # the latest call whose arguments were not deleted by donation
    end: int | None = None  # the site's count when another function object took over

    @property
    def count(self) -> int:
        return (self.end or self.site.count) - self.offset

    def steps(self) -> list[CapturedStep]:
        return sorted({*self.sample.items(), *filter(None, [self.replayable])}, key=lambda step: step.number)


class KeptSteps:
    NAME = "recent"

    def __init__(self, bus: Bus) -> None:
        self.histories: list[History] = []
        self._by_site: dict[Site, list[History]] = {}
        self.constants: dict[Program, list[Seen]] = {}
        self.wanted: set[str] = set()  # further functions of JAX whose un-jitted calls are kept
        self._bus = bus
        self._too_wide: set[Function] = set()
        self._indexing: set[Function] = set()
        self._jaxprs: dict[Program, Any] = {}
        self._graphs: dict[object, Graph] = {}
        self._bytes = self._constant_bytes = self._followed = 0
        bus.subscribe(self.NAME, events.Compiled, self._compiled)
        bus.subscribe(self.NAME, events.Dispatch, self._dispatched)
        bus.subscribe(self.NAME, Settled, self._settled)

    def _compiled(self, event: events.Compiled) -> None:
        program = event.program
        if program is None:
            return
        if len(program.inputs) > MAX_LEAVES:
            for evidence in ("learning", "values.indices", "values.broadcasts"):
                self._bus.gap(
                    evidence, f"A function with more than {MAX_LEAVES:,} arrays as arguments was not followed."
                )
            self._too_wide.add(program.function)
            return
        equations = [equation for part in program.parts for equation in internals.opened(part).eqns]
        if program.function.kind == "op":
            names = {equation.primitive.name for equation in equations}
            may_wrap = any(map(numpy_ops.may_wrap, equations)) and any(aval.shape for aval in program.inputs)
            is_cast = names == {"convert_element_type"} and _casts_to_integers(program)
            if (
                may_wrap
                or is_cast
                or "one_hot" in program.name
                or any(numpy_ops.index_positions(name, 3) for name in names)
            ):
                self._indexing.add(program.function)
        elif len(self._jaxprs) < MAX_PROGRAMS:
            self._keep_jaxpr(program, differentiates=any(map(internals.is_backward, equations)))

    def _keep_jaxpr(self, program: Program, *, differentiates: bool) -> None:
        """A step that is defined inside `main` is gone before the program ends."""
        own, *inner = (list(internals.constants(part).values()) for part in program.parts)
        size = sum(size_bytes(value) for values in (own, *inner) for value in values)
        self.constants[program] = list(map(Seen.of, own))
        if self._constant_bytes + size <= CONSTANT_BYTES and (differentiates or not any(inner)):
            self._constant_bytes += size
            self._jaxprs[program] = internals.with_constants(program.parts[0], list(map(hold_constant, own)))

    def _dispatched(self, call: events.Dispatch) -> None:
        site, histories = call.site, self._by_site.get(call.site)
        if site.function in self._too_wide:
            return
        if histories is None or (call.program and site.function.kind != "op"):
            histories = self._begin_history(call, histories or [])
        if histories and (count := site.count - histories[-1].offset) & (count - 1) == 0:  # at each power of two
            histories[-1].latest_at = call.time
            histories[-1].latest_arguments = _see(call) if count > 1 else histories[-1].first_arguments

    def _begin_history(self, call: events.Dispatch, earlier: list[History]) -> list[History]:
        """A `train` function that is called again jits a new step, or gives the old one another model."""
        traceable = call.program.trace.traceable if call.program and call.program.trace else None
        result_count = len(call.results())
        is_same = earlier and traceable in (None, earlier[-1].traceable) and result_count == earlier[-1].result_count
        if is_same or len(earlier) >= MAX_HISTORIES_PER_SITE or len(self.histories) >= MAX_SITES:
            return earlier
        offset, arguments = call.site.count - 1, _see(call)
        if earlier:
            earlier[-1].end = offset
        by_user, part_of = frames.called_by_user(), frames.called_jax_function()
        stack = frames.user_stack()
        history = History(call.site, stack, traceable, offset, call.time, arguments, by_user, part_of, result_count)
        self.histories.append(history)
        self._by_site[call.site] = [*earlier, history]
        return self._by_site[call.site]

    def _settled(self, event: Settled) -> None:
        for step in event.steps:
            function = step.site.function
            history = next((one for one in self._by_site.get(step.site, [])[::-1] if one.offset < step.number), None)
            if history is None or not self._is_followed(history):
                continue
            is_whole_call = function.kind != "op" and step.arguments is not None
            if is_whole_call and len(step.results) != history.result_count:  # another model takes turns at this line
                continue
            if history.offset:
                step = replace(step, number=step.number - history.offset)
            if history.has_room is None:
                history.has_room = self._make_room(step)
            if step.arguments is not None and (history.has_room or (step.number == 1 and self._take(step.size))):
                history.sample.add(step.number, step)
                if step.program and any(step.program.donated) and not any(one.is_gone for one in step.arguments):
                    history.replayable = step
            elif step.number == 1 and step.program:  # its program is still of use
                history.sample.add(1, replace(step, arguments=None, results=[]))
            if function.kind != "op":
                self._keep_scalars(history, step)

    def _is_followed(self, history: History) -> bool:
        function = history.site.function
        is_wanted = history.by_user and (function.name in self.wanted or history.part_of in self.wanted)
        return function.kind != "op" or function in self._indexing or is_wanted

    def _take(self, size: int) -> bool:
        fits = self._bytes + size <= KEPT_BYTES
        self._bytes += size if fits else 0
        return fits

    def _make_room(self, step: CapturedStep) -> bool:
        """One call's results are mostly the next one's arguments, so the sample holds about five calls' memory."""
        self._followed += 1
        return self._followed <= MAX_FOLLOWED_SITES and self._take(5 * step.size)

    def _keep_scalars(self, history: History, step: CapturedStep) -> None:
        if step.arguments is None:  # it has only its small results
            pairs = [(among_small, among_small) for among_small, _ in history.scalars or _scalars(step)]
        else:
            pairs = history.scalars = history.scalars or _scalars(step)
        results = step.results
        history.small.add(step.number, {key: results[place] for key, place in pairs if place < len(results)})

    def has_missed_calls(self) -> bool:
        return any(len(history.steps()) < history.count for history in filter(self._is_followed, self.histories))

    def jaxpr(self, program: Program | None) -> Any:
        return program and (self._jaxprs.get(program) or program.jaxpr())

    def has_graph(self, program: Program | None) -> bool:
        with contextlib.suppress(CannotReplay):
            return bool(self.graph(program))
        return False

    def graph(self, program: Program | None) -> Graph:
        if program not in self._graphs:
            if (jaxpr := self.jaxpr(program)) is None:
                raise CannotReplay("its jaxpr was not kept")
            self._graphs[program] = Graph(jaxpr)
        return self._graphs[program]

    def graph_of_tape(self, tape: events.Tape) -> Graph:
        if tape.lost:
            raise CannotReplay(tape.lost)
        if tape not in self._graphs:
            self._graphs[tape] = Graph(tape)
        return self._graphs[tape]


def _casts_to_integers(program: Program) -> bool:
    return internals.is_float(program.inputs[0]) and str(program.outputs[0].dtype).startswith(("int", "uint"))


def _see(call: events.Dispatch) -> list[Seen]:
    return list(map(Seen.of, call.arguments().leaves))


def _scalars(step: CapturedStep) -> list[tuple[int, int]]:
    """The smallest floating-point results, among which a loss would be."""
    small = [place for place, value in enumerate(step.results) if size_bytes(value.data) <= SMALL_BYTES]
    floats = [pair for pair in enumerate(small) if internals.is_float(step.results[pair[1]].data)]
    return sorted(floats, key=lambda pair: size_bytes(step.results[pair[1]].data))[:MAX_SCALARS]


def position_among_small(outputs: Sequence[Any], index: int) -> int:
    return sum(size_bytes(value.aval) <= SMALL_BYTES for value in outputs[:index])


class CheckTime:
    """Routine checks get a little time. A search that a bad sign calls for gets more. `seconds` sets both."""

    def __init__(self, bus: Bus, seconds: float | None) -> None:
        self._bus, self._asked_s = bus, seconds
        self._spent_s = {False: 0.0, True: 0.0}

    def _allowed_s(self, is_search: bool) -> float:
        if self._asked_s is not None:
            return self._asked_s - self._spent_s[not is_search]
        return DEFAULT_SEARCH_S if is_search else ROUTINE_S + ROUTINE_SHARE * (now() - self._bus.recorder.started)

    @contextlib.contextmanager
    def check(self, evidence: str, what: str, *, is_search: bool = False, is_glance: bool = False) -> Iterator[float]:
        """Gives the deadline. If the block cannot finish, that becomes a gap, which starts with `what`.

        A glance is a short search, on a sign that many healthy programs show too.
        """
        start, is_search = now(), is_search or is_glance
        left_s = self._allowed_s(is_search) - self._spent_s[is_search]
        if self._asked_s is None and is_glance:
            left_s = min(left_s, GLANCE_S)
        elif self._asked_s is None and not is_search and left_s > -self._allowed_s(is_search):
            left_s = max(left_s, LEAST_S)
        try:
            with np.errstate(all="ignore"):  # NumPy would warn of our own arithmetic on the program's stderr
                yield start + left_s
        except OutOfTime:
            self._bus.gap(evidence, f"{what}, for lack of time. Raise --check-seconds.")
        except CannotReplay as error:
            self._bus.gap(evidence, f"{what}: {error}.")
        except Exception as error:  # evaluating can fail in any way that JAX can
            self._bus.recorder.record(ReplayFailed("".join(traceback.format_exception(error))[-2000:]))
            self._bus.gap(evidence, f"{what}: evaluating it failed with {type(error).__name__}.")
        finally:
            self._spent_s[is_search] += now() - start
