"""Follow each differentiation over the run: its loss, its gradient, and what the updates do to its parameters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from .. import diagnosis_records
from ..diagnosis_records import STRETCHES, Cut, Differentiation, Loss, Movement, is_slow, late_loss, trend
from ..frames import Stack
from ..hooks import events, internals
from ..hooks.arrays import is_pending
from ..hooks.events import Bus, Differentiated, Place
from ..host import now
from ..program import flow, gradients, graphs
from ..program.capture import CALL_BYTES, CapturedStep
from ..program.flow import Block, Evaluation, Graph, Op, Value, first_lane, to_host
from ..program.kept import MAX_SERIES, CheckTime, History, KeptSteps, Sample, Seen, Series, position_among_small
from ..program.replay import CannotReplay
from ..records import record
from .state import StateChecks, Trained

MAX_CHECKED = 12
MAX_MOVEMENTS = 300
MIN_TRAINING_STEPS = 5
OTHER_BATCHES = 3
BAD_TRENDS = ("flat", "rising", "not-finite")
DECAY_TOLERANCE = 0.02
FAINT_SHARE = 1e-3  # of the whole gradient's norm
NO_BETTER_SHARE = 0.4  # of a constant prediction's loss. Some losses take half of the squared error.
MIN_SAME_SLICES, SAME_SHARE = 3, 1e-5


@record(eq=False)
class _Site:
    taped: list[Differentiated] = field(default_factory=list)
    calls: int = 0  # outside jit
    started_at: float = field(default_factory=now)
    sample: Sample[tuple[int, Differentiated]] = field(default_factory=Sample)
    losses: Series[Place] = field(default_factory=Series)


class Moment(NamedTuple):
    """One step of training, on the host."""

    parameters: list[Any]
    gradients: list[Any]
    following: list[Any] | None  # the parameters after its update, with None for one that it leaves alone


class _Eager:
    """A differentiation outside jit, whose values were held as they came."""

    def __init__(self, site: _Site, record: Differentiation) -> None:
        self._site, self._kept = site, sorted(site.sample.items(), key=lambda pair: pair[0])
        self.event, self.is_in_while = site.taped[0], False
        self.second_event = site.taped[1] if len(site.taped) > 1 else None
        self.count = len(self._kept)
        record.steps, record.update = site.calls, _made_at(self._kept[-1][1].parameters) if site.calls > 1 else []

    def losses(self, deadline: float) -> list[Loss]:
        return [_loss(number, _fetch([place])[0]) for number, place in self._site.losses.items()]

    def parameters(self, index: int, deadline: float) -> list[Any]:
        if self.count < 2 and index:
            raise CannotReplay("only its first call could be kept")
        return _fetch(self._kept[index][1].parameters)

    def moment(self, index: int, deadline: float) -> Moment:
        (number, event), index = self._kept[index], index % self.count
        is_followed = index + 1 < self.count and self._kept[index + 1][0] == number + 1
        following = self.parameters(index + 1, deadline) if is_followed else None
        return Moment(_fetch(event.parameters), _fetch(event.gradients or ()), following)

    def first_inputs(self, deadline: float) -> list[Any]:
        assert self.event.tape
        return [
            *_fetch(self.event.parameters),
            *(_fetch([p])[0] if p.data is not None else None for p in self.event.tape.closure),
        ]

    def trained(self) -> Iterator[tuple[int, Seen, Any, float]]:
        for index, (first, last) in enumerate(zip(self.event.parameters, self._kept[-1][1].parameters, strict=True)):
            yield index, Seen(first.identity, first.made_at, np.shape(first.data)), last.made_at, self._site.started_at


class _Enough(Exception):
    pass


class _Visit(Evaluation):
    """Stops when the innermost block of the wanted values has run once. `finals` replace a loop's first carry."""

    def __init__(self, wanted: Sequence[Value], deadline: float, finals: dict[Value, Any]) -> None:
        super().__init__(wanted, deadline)
        self._block = max((value.block for value in wanted), key=lambda block: len(block.owners()))
        self._finals = finals

    def turns(self, op: Op, loop: graphs.Loop, carry: list[Any]) -> Iterator[int]:
        for position, output in enumerate(op.outputs[: loop.carried]):
            if output in self._finals:
                carry[position] = to_host(self._finals[output])
        return super().turns(op, loop, carry)

    def ended(self, block: Block) -> None:
        if block is self._block:
            raise _Enough


class _Call(NamedTuple):
    """A kept call of the function that holds a differentiation. With `is_after`, the state that the call left."""

    step: CapturedStep
    graph: Graph
    event: Differentiated
    arguments: list[Any]
    is_after: bool = False


class _Staged:
    """A differentiation inside a jitted function or a loop, whose values come from evaluating kept calls again."""

    def __init__(self, kept: KeptSteps, history: History, calls: list[_Call], record: Differentiation) -> None:
        self._kept, self._history, self._calls, first = kept, history, calls, calls[0]
        self.event, self._graph = first.event, first.graph
        self.second_event = next((call.event for call in calls if call.step.number == 2), None)
        self._loops = [op for op in _mark(first.graph, first.event).block.owners() if op.name in ("scan", "while")]
        self.is_in_while = any(op.name == "while" for op in self._loops)
        self._turns = math.prod(op.equation.params.get("length", 1) for op in self._loops)
        record.steps, record.call = history.count * self._turns, history.stack
        record.step_source = history.site.function.source
        if successors := list(filter(None, self._successors(first))):
            record.update = successors[0].op.stack if successors[0].op else []
            record.is_update_returned = any(one in flow.ancestors(first.graph.outputs) for one in successors)
        elif history.count > 1:
            record.update = _made_at([history.latest_arguments[index] for index in self._inputs().values()])
        self._add_final_state()
        self.count = len(self._calls)

    def _add_final_state(self) -> None:
        """A loop's last turns, and calls whose arguments were donated, are known only from what they returned."""
        last = self._calls[-1]
        if self._loops and self._returns_parameters(last):
            self._calls.append(last._replace(is_after=True))
        earlier = {id(result.identity): j for call in self._calls for j, result in enumerate(call.step.results)}
        if _is_whole(last.step):
            self._calls = [call for call in self._calls if _is_whole(call.step)]
        elif last.step.arguments:
            fed_back = [
                last.step.results[earlier[id(one.identity)]] if id(one.identity) in earlier else one
                for one in last.step.arguments
            ]
            alive = [call for call in self._calls if _is_whole(call.step)] or self._calls[:1]
            is_whole = not any(value.is_gone for value in fed_back)
            self._calls = (
                alive + [last._replace(arguments=[value.data for value in fed_back], is_after=False)] * is_whole
            )

    def _returns_parameters(self, call: _Call) -> bool:
        """Whether the call returns what its outermost loop made of them. It may return only the losses."""
        op, finals = self._loops[-1], self._finals(call)
        loop = graphs.Loop.of(op.equation)
        assert loop
        entering = op.bodies[0].inputs[loop.constants : loop.constants + loop.carried]
        sources = flow.reach(filter(None, map(self._graph.find, self.event.parameters)), _before_the_turn(entering))
        leaving = [output for value, output in zip(entering, op.outputs, strict=False) if value in sources]
        floats = [output for output in leaving if output.is_float]
        return all(output in finals for output in floats) if floats else any(one in finals for one in op.outputs)

    def _finals(self, call: _Call) -> dict[Value, Any]:
        results = zip(call.graph.outputs, call.step.results, strict=False)
        return {value: result.data for value, result in results if value.is_float and not result.is_gone}

    @functools.cache  # noqa: B019  # an instance lives only while the checks run
    def _successors_in(self, graph: Graph, event: Differentiated) -> list[Value | None]:
        from_gradient = flow.reach(filter(None, map(graph.find, event.gradients or ())), graph.users)
        return [value and flow.successor(graph, value, from_gradient) for value in map(graph.find, event.parameters)]

    def _successors(self, call: _Call) -> list[Value | None]:
        return self._successors_in(call.graph, call.event)

    def _inputs(self) -> dict[int, int]:
        """The position among the function's arguments of each parameter that is one."""
        origins = (value and flow.origin(value) for value in map(self._graph.find, self.event.parameters))
        positions = {value: index for index, value in enumerate(self._graph.inputs)}
        return {index: positions[value] for index, value in enumerate(origins) if value in positions}

    def _evaluate(self, call: _Call, places: Sequence[tuple[Value | None, Place]], deadline: float) -> list[Any]:
        known = dict(zip(call.graph.inputs, call.arguments, strict=True))
        if _is_whole(call.step) and not call.is_after:
            known |= self._finals(call)
        if wanted := [value for value, _ in places if value and value not in known]:
            visit = _Visit(wanted, deadline, self._finals(call) if call.is_after else {})
            try:
                visit.run(call.graph.top, call.arguments)
            except _Enough:
                known |= {value: visit.read(value) for value in wanted}
            else:
                raise CannotReplay("it did not run in the calls that were kept")
        found = (known[value] if value else place.data for value, place in places)
        return [
            None if data is None else first_lane(place, to_host(data))
            for data, (_, place) in zip(found, places, strict=True)
        ]

    def _at(self, call: _Call, places: Sequence[Place], deadline: float) -> list[Any]:
        return self._evaluate(call, [(call.graph.find(place), place) for place in places], deadline)

    def losses(self, deadline: float) -> list[Loss]:
        returned = self._returned_losses()
        if len(returned) > 1 or (returned and self.count < 2):
            return returned
        return [self._loss_in(call, deadline) for call in self._calls]

    def _loss_in(self, call: _Call, deadline: float) -> Loss:
        assert call.event.loss
        step = call.step.number * self._turns if call.is_after else (call.step.number - 1) * self._turns + 1
        (loss,) = self._at(call, [call.event.loss], deadline)
        if loss is None:  # new JAX drops what a function does not return
            loss = gradients.loss_at(self._tape_graph(call), self._inputs_in(call, deadline), deadline)
        return _loss(step, loss)

    def _tape_graph(self, call: _Call) -> Graph:
        assert call.event.tape
        return self._kept.graph_of_tape(call.event.tape)

    def _returned_losses(self) -> list[Loss]:
        """If the function returns its loss, or a loop's losses, they cost nothing to read."""
        value = self.event.loss and not self.event.loss.batch_axes and self._graph.find(self.event.loss)
        copies = flow.unchanged_users(self._graph, value) if value else {}
        index = next((index for index, output in enumerate(self._graph.outputs) if output in copies), None)
        if index is None:
            return []
        position = position_among_small(self._graph.outputs, index)
        kept = {number: small[position] for number, small in self._history.small.items() if position in small}
        kept |= {call.step.number: call.step.results[index] for call in self._calls if call.step.results}
        losses = []
        for number, result in sorted(kept.items()):
            array = np.ravel([] if result.is_gone else to_host(result.data))
            for turn in np.linspace(0, array.size - 1, min(array.size, MAX_SERIES // len(kept) + 1)).astype(int):
                losses.append(
                    _loss((number - 1) * self._turns + 1 + int(turn) * self._turns // array.size, array[turn])
                )
        return losses

    def parameters(self, index: int, deadline: float) -> list[Any]:
        if self.count < 2 and index:
            raise CannotReplay("only its first call could be kept")
        found = self._at(self._calls[index], self._calls[index].event.parameters, deadline)
        if any(value is None for value in found):
            raise CannotReplay("some of them are not in the jaxpr that ran")
        return found

    def moment(self, index: int, deadline: float) -> Moment:
        call, index = self._calls[index], index % self.count
        places, successors = [*call.event.parameters, *(call.event.gradients or ())], self._successors(call)
        count = len(successors)
        updated = [(value, place._replace(data=None)) for value, place in zip(successors, places, strict=False)]
        values = self._evaluate(call, [*((call.graph.find(place), place) for place in places), *updated], deadline)
        if any(value is None for value in values[: 2 * count]):
            raise CannotReplay("a part of its gradient is never used, and so is not computed")
        following: list[Any] | None = values[2 * count :]
        if not any(successors):
            is_followed = index + 1 < self.count and self._calls[index + 1].step.number == call.step.number + 1
            following = self.parameters(index + 1, deadline) if is_followed and not self._loops else None
        return Moment(values[:count], values[count : 2 * count], following)

    def first_inputs(self, deadline: float) -> list[Any]:
        return self._inputs_in(self._calls[0], deadline)

    def _inputs_in(self, call: _Call, deadline: float) -> list[Any]:
        assert call.event.tape
        return self._at(call, [*call.event.parameters, *call.event.tape.closure], deadline)

    def untrained_losses(self, graph: Graph, deadline: float) -> list[float]:
        """What the first parameters would have scored on the batches of the next calls."""
        later = [call for call in self._calls[1:] if call.event is self.event and not call.is_after]
        parameters = self.parameters(0, deadline)
        batches = (self._inputs_in(call, deadline)[len(parameters) :] for call in later[:OTHER_BATCHES])
        losses = [gradients.loss_at(graph, [*parameters, *batch], deadline) for batch in batches]
        return list(filter(math.isfinite, losses))

    def use_outside(self, index: int) -> Stack:
        """The line at which a parameter goes into a value that the differentiated function only closes over."""
        assert self.event.tape
        parameter = self._graph.find(self.event.parameters[index])
        closure = map(self._graph.find, self.event.tape.closure)
        feeding = flow.reach(filter(None, closure), Value.smooth_sources)
        users = (user.op for user in self._graph.users(parameter) if user in feeding) if parameter else ()
        return next((op.stack for op in users if op), [])

    def trained(self) -> Iterator[tuple[int, Seen, Any, float]]:
        history = self._history
        for index, position in self._inputs().items():
            latest = history.latest_arguments[position].made_at if history.count > 1 else None
            yield index, history.first_arguments[position], latest, history.first_at


def _before_the_turn(carry: Sequence[Value]) -> Callable[[Value], Sequence[Value]]:
    """A step back to a value's sources that stops at this carry, and enters an inner loop only by its start."""

    def sources(value: Value) -> Sequence[Value]:
        is_entering = value in value.block.inputs
        return () if value in carry else value.sources[:1] if is_entering else value.sources

    return sources


def _is_whole(step: CapturedStep) -> bool:
    return not any(value.is_gone for value in step.arguments or ())


def _mark(graph: Graph, event: Differentiated) -> Any:
    """A value that shows where in the graph the differentiation is, or None if it is not there."""
    assert event.tape
    places = [*filter(None, [event.loss]), *(event.gradients or ()), *event.parameters, *event.tape.closure]
    return next(filter(None, map(graph.find, places)), None)


def _fetch(places: Sequence[Place]) -> list[Any]:
    return [first_lane(place, to_host(place.data)) for place in places]


def _made_at(arrays: Sequence[Place | Seen]) -> Stack:
    return next(filter(None, (internals.traceback_frames(array.made_at) for array in arrays)), [])


def _loss(step: int, array: Any) -> Loss:
    value = float(np.asarray(array).astype(np.complex128).real)
    return Loss(step, value if math.isfinite(value) else None)


def _norm(arrays: Iterator[Any] | Sequence[Any]) -> float:
    return math.sqrt(sum(float(np.sum(np.abs(gradients.widened(array)) ** 2)) for array in arrays))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole and math.isfinite(part) and math.isfinite(whole) else None


class LearningWatcher:
    NAME = "learning"

    def __init__(self, bus: Bus, kept: KeptSteps, time: CheckTime) -> None:
        self._bus, self._kept, self._time = bus, kept, time
        self._sites: dict[object, _Site] = {}
        self._record = diagnosis_records.Learning()
        self._trained: list[Trained] = []
        self._checked_rules: set[object] = set()
        self._state = StateChecks(bus, kept, time, self._record)
        bus.subscribe(self.NAME, Differentiated, self._differentiated)
        bus.subscribe(self.NAME, events.Finished, self._finished)
        bus.recorder.keep(diagnosis_records.LEARNING, lambda: self._record)

    def _differentiated(self, event: Differentiated) -> None:
        site = self._sites.setdefault(event.site, _Site())
        if event.tape:
            site.taped.append(event)
        if not event.is_staged:
            site.calls += 1
            if site.calls == 1 or sum(internals.size_bytes(place.data) for place in event.parameters) <= CALL_BYTES / 2:
                site.sample.add(site.calls, (site.calls, event))
            if event.loss:
                site.losses.add(site.calls, event.loss)

    def _finished(self, event: events.Finished) -> None:
        sites = sorted((site for site in self._sites.values() if site.taped), key=lambda site: site.taped[0].is_nested)
        if len(sites) > MAX_CHECKED:
            self._bus.gap(self.NAME, f"Only {MAX_CHECKED} of {len(sites)} places that differentiate were checked.")
        for site in sites[:MAX_CHECKED]:
            self._follow(site)
        self._state.check(self._trained)
        self._record.is_finished = True

    def _follow(self, site: _Site) -> None:
        event = site.taped[0]
        assert event.tape
        name = f"`{event.function.function}`" if event.function else "a library's function"
        record = Differentiation(
            event.stack, event.function, len(event.paths), event.by_user, event.loss is not None, event.is_nested
        )
        self._record.differentiations.append(record)
        graph = source = None
        with self._time.check("learning.gradient", f"The gradient of {name} was not followed"):
            graph = self._kept.graph_of_tape(event.tape)
            record.cuts, record.squashes = gradients.find_cuts(graph, event.paths), list(gradients.find_squashes(graph))
            record.cuts += [Cut("python-number", list(event.left_out))] if event.left_out else []
            if record.is_outermost_gradient and (copies := _outer_copies(event)):
                record.cuts += filter(None, [gradients.find_constant_term(graph, event.paths, copies)])
            record.is_squared_error = record.is_gradient and gradients.is_squared_error(graph, record.parameters)
            if event.depth >= 2:  # a second derivative, inside the gradient of a loss
                record.obstacles += filter(None, [gradients.find_kink(graph, record.parameters)])
            record.loss_stack = next((value.op.stack for value in graph.outputs if value.op), [])
        is_training = record.is_outermost_gradient
        if is_training or (graph and gradients.users_rules(graph, record.parameters)):
            with self._time.check(self.NAME, f"The values of {name} were not looked at"):
                may_hang = self._bus.recorder.is_interrupted or internals.runtime().job
                if may_hang and any(is_pending(place.data) for _, place in site.losses.items()):
                    raise CannotReplay("its last step had not ended")
                source = _Eager(site, record) if site.sample.items() else self._find_calls(site, record)
        if source is None:
            return
        graph = self._kept.graph_of_tape(source.event.tape) if graph and source.event.tape else None
        if is_training and isinstance(source, _Staged):
            _note_uses_outside(source, record)
        if (second := source.second_event) and second.paths == source.event.paths:
            record.lost_settings = [path for path in source.event.settings if path not in second.settings]
        if is_training:
            self._follow_training(source, graph, record, name)
        if graph:
            self._check_rules(source, graph, record)

    def _find_calls(self, site: _Site, record: Differentiation) -> _Staged:
        """The busiest line that calls a function which holds this differentiation."""
        jitted = (history for history in self._kept.histories if history.site.function.kind != "op")
        for history in sorted(jitted, key=lambda history: -history.count):
            calls = []
            for step in history.steps():
                if self._kept.has_graph(step.program):
                    graph = self._kept.graph(step.program)
                    calls += [
                        _Call(step, graph, one, step.values or [None] * len(graph.inputs))
                        for one in site.taped
                        if _mark(graph, one)
                    ][:1]
            if calls:
                return _Staged(self._kept, history, calls, record)
        raise CannotReplay("no call of it was kept, or an outer transformation traced it again")

    def _follow_training(
        self, source: _Eager | _Staged, graph: Graph | None, record: Differentiation, name: str
    ) -> None:
        first = None
        with self._time.check("learning.loss", f"The loss of {name} was not followed") as deadline:
            record.losses = source.losses(deadline)
        with self._time.check("learning.loss", f"The parameters of {name} were not followed") as deadline:
            first = source.parameters(0, deadline)
            record.movements = [
                Movement(p, graphs.type_text(a)) for p, a in zip(source.event.paths, first, strict=True)
            ]
            if record.steps > 1:
                self._compare_ends(source, record, first, source.parameters(-1, deadline))
            if graph and record.steps >= MIN_TRAINING_STEPS:
                record.cuts += gradients.find_cuts_inside_rules(graph, source.event.paths, _still(record))
        if first is not None and graph and record.steps >= MIN_TRAINING_STEPS:
            if isinstance(source, _Staged) and not source.is_in_while and trend(record) in BAD_TRENDS:
                what = f"The first parameters of {name} were not tried on other batches"
                with self._time.check("learning.loss", what, is_glance=True) as deadline:
                    record.untrained_losses = source.untrained_losses(graph, deadline)
            self._find_obstacles(source, graph, record, name)
            if is_slow(record) and not self._bus.recorder.is_interrupted:
                with self._time.check("learning.loss", f"Longer steps were not tried on {name}", is_glance=True) as end:
                    record.stretched = _stretched_losses(source, graph, first, end)
        if first is not None:
            is_search = _has_bad_sign(record) and not source.is_in_while
            what = f"The gradient and the updates of {name} were not checked on its values"
            with self._time.check("learning.values", what, is_search=is_search) as deadline:
                self._check_values(source, graph, record, deadline, is_search=is_search)
        record.movements = sorted(record.movements, key=_is_unremarkable)[:MAX_MOVEMENTS]

    def _find_obstacles(self, source: _Eager | _Staged, graph: Graph, record: Differentiation, name: str) -> None:
        what, meeting, baseline = f"The predictions of {name} were not looked at", None, math.inf
        with self._time.check("learning.fit", what) as deadline:
            for find in (gradients.find_mixed_examples, gradients.find_normalised_pair):
                record.obstacles += filter(None, [find(graph, record.parameters)])
            if meeting := gradients.find_meeting(graph, record.parameters):
                inputs = source.first_inputs(deadline)
                targets = gradients.targets_of(graph, meeting, inputs, deadline)
                record.obstacles += filter(None, [gradients.find_unreachable(meeting, targets)])
                baseline = gradients.loss_of_a_constant(meeting, targets)
        is_no_better = (late_loss(record.losses) or 0) > NO_BETTER_SHARE * baseline
        if meeting and is_no_better and not record.obstacles and not self._bus.recorder.is_interrupted:
            with self._time.check("learning.fit", what, is_glance=True) as deadline:
                trained = [*source.parameters(-1, deadline), *inputs[record.parameters :]]
                record.obstacles += filter(None, [gradients.find_collapse(graph, meeting, trained, deadline)])

    def _compare_ends(
        self, source: _Eager | _Staged, record: Differentiation, first: list[Any], last: list[Any]
    ) -> None:
        stopped = {path for cut in record.cuts if cut.cause == "stopped" for path in cut.paths}
        for movement, old, new in zip(record.movements, first, last, strict=True):
            movement.has_moved = not np.array_equal(old, new)
            if movement.has_moved and movement.path in stopped:
                movement.decayed_to = _common_factor(gradients.widened(old), gradients.widened(new))
        moves = (gradients.widened(new) - gradients.widened(old) for old, new in zip(first, last, strict=True))
        record.total_move = _ratio(_norm(moves), _norm(first) or 1.0)
        owners: dict[int, int] = {}  # the first parameter that began as each array
        for index, initial, latest_made_at, started_at in source.trained():
            movement, twin = record.movements[index], owners.setdefault(id(initial.identity or index), index)
            if twin != index and np.ptp(np.abs(first[index])) > 0 and not np.allclose(last[index], last[twin]):
                movement.twin = record.movements[twin].path
            if movement.has_moved and record.steps >= MIN_TRAINING_STEPS:
                movement.same_along = _axis_of_symmetry(last[index])
                movement.began_at = next(iter(_made_at([initial])), None) if index < MAX_MOVEMENTS else None
            if movement.twin or movement.same_along is not None or first[index].dtype.itemsize < 4:
                movement.made = _made_at([initial])
            if record.movements[index].has_moved and record.steps >= MIN_TRAINING_STEPS:
                lines = [*record.call[:1], *record.update[:1], *internals.traceback_frames(latest_made_at)[:1]]
                path = record.movements[index].path
                self._trained.append(Trained(path, initial, lines, record.call or record.stack, started_at))

    def _check_values(
        self,
        source: _Eager | _Staged,
        graph: Graph | None,
        record: Differentiation,
        deadline: float,
        *,
        is_search: bool,
    ) -> None:
        """The checks that a bad sign needs come first."""
        start = source.moment(0, deadline)
        _note_gradients(record, start)
        first_update = start if _note_update(record, start) else None
        # A warm-up starts from a rate of zero, and a layer behind one that starts at zero gets its gradient later.
        for index in range(1, source.count):
            if all(movement.cosine is not None for movement in record.movements if movement.has_moved):
                break
            moment = source.moment(index, deadline)
            first_update = moment if _note_update(record, moment) and not first_update else first_update
        moment = first_update or start
        if not all(movement.has_gradient for movement in record.movements) and source.count > 1:
            _note_gradients(record, source.moment(-1, deadline))
        if graph is None:
            return
        inputs = source.first_inputs(deadline)
        if is_search and moment.following and trend(record) in ("rising", "not-finite"):
            following = [
                old if new is None else new for old, new in zip(moment.parameters, moment.following, strict=True)
            ]
            points = ([*point, *inputs[len(point) :]] for point in (moment.parameters, following))
            losses = [gradients.loss_at(graph, point, deadline) for point in points]
            record.after_update = losses if all(map(math.isfinite, losses)) else []
        self._find_vanishing(source, graph, record, inputs, deadline)
        has_own_rule = gradients.users_rules(graph, record.parameters)
        if not has_own_rule and (slope := gradients.check_gradient(graph, inputs, start.gradients, deadline)):
            record.slopes.append(slope)

    def _find_vanishing(
        self, source: _Eager | _Staged, graph: Graph, record: Differentiation, inputs: list[Any], deadline: float
    ) -> None:
        explained, paths = _explained(record), source.event.paths
        zero = [
            index
            for index, movement in enumerate(record.movements)
            if not movement.has_gradient and movement.path not in explained and np.size(inputs[index])
        ]
        if zero and (cut := gradients.find_vanishing(graph, inputs, paths, zero, deadline)):
            initial = {paths[index]: seen for index, seen, _, _ in source.trained()}
            cut.made = _made_at([initial[cut.zero_path]]) if cut.zero_path in initial else []
            record.cuts.append(cut)
        faint = [
            index
            for index, movement in enumerate(record.movements)
            if (movement.gradient_norm or math.inf) < FAINT_SHARE * (record.gradient_norm or 0)
        ]
        if faint and record.steps >= MIN_TRAINING_STEPS and len(record.losses) > 1 and not _has_halved(record):
            record.cuts += filter(None, [gradients.find_saturation(graph, inputs, paths, faint, deadline)])

    def _check_rules(self, source: _Eager | _Staged, graph: Graph, record: Differentiation) -> None:
        for op, positions in gradients.users_rules(graph, record.parameters).items():
            function = next(map(internals.definition_of, internals.inner_jaxprs(op.equation)), None)
            key = function or op, *positions
            is_known_wrong = any(slope.function == function and slope.cause != "zero-rule" for slope in record.slopes)
            if key in self._checked_rules or (function and is_known_wrong):
                continue
            self._checked_rules.add(key)
            what = f"The custom rule that line {op.stack[0].line if op.stack else '?'} uses was not checked"
            with self._time.check("learning.rules", what, is_search=True) as deadline:
                if self._bus.recorder.is_interrupted:
                    raise CannotReplay("the program was still running")
                inputs = source.first_inputs(deadline)
                points = [inputs]
                if source.count > 1:  # a rule can be right at the start alone, where everything is zero or one
                    points.append([*source.parameters(-1, deadline), *inputs[record.parameters :]])
                operands = (gradients.operands_of(graph, point, op, deadline) for point in points)
                slopes = (gradients.check_rule(op, seen, positions, deadline) for seen in operands)
                record.slopes += itertools.islice(filter(None, slopes), 1)


def _outer_copies(event: Differentiated) -> dict[int, int]:
    """Among the inputs of a tape, those that it closes over and that are one of its parameters, with their position."""

    def identity(place: Place) -> int:
        return id(place.mark.variable if place.mark else place.identity or place)

    assert event.tape
    positions = {identity(place): index for index, place in enumerate(event.parameters)}
    closure = enumerate(map(identity, event.tape.closure), len(event.parameters))
    return {place: positions[one] for place, one in closure if one in positions}


def _stretched_losses(source: _Eager | _Staged, graph: Graph, first: list[Any], deadline: float) -> list[float]:
    """Go on in the direction that training took, for as long as the loss falls."""
    batch, starts = source.first_inputs(deadline)[len(first) :], list(map(gradients.widened, first))
    moves = [gradients.widened(end) - start for start, end in zip(starts, source.parameters(-1, deadline), strict=True)]
    losses: list[float] = []
    for stretch in STRETCHES:
        point = [start + stretch * move for start, move in zip(starts, moves, strict=True)]
        loss = gradients.loss_at(graph, [*point, *batch], deadline)
        if not math.isfinite(loss) or (losses and loss >= losses[-1]):
            break
        losses.append(loss)
    return losses


def _note_uses_outside(source: _Staged, record: Differentiation) -> None:
    """Unused parameters that shape the loss's inputs. A `stop_gradient` on the way shows that to be meant."""
    for cut in [cut for cut in record.cuts if cut.cause == "unused"]:
        uses = {path: source.use_outside(source.event.paths.index(path)) for path in cut.paths[:MAX_MOVEMENTS]}
        if used := [path for path, stack in uses.items() if stack]:
            cut.paths = [path for path in cut.paths if path not in used]
            record.cuts = [one for one in record.cuts if one.paths] + [Cut("outside", used, "", uses[used[0]])]


def _axis_of_symmetry(weights: Any) -> int | None:
    """For a matrix that is not simply constant."""
    array = gradients.widened(weights)
    if array.ndim < 2 or not np.isfinite(array).all():
        return None
    spread = np.ptp(np.abs(array))
    long = (axis for axis, size in enumerate(array.shape) if size >= MIN_SAME_SLICES)
    return next((axis for axis in long if np.abs(array - array.take([0], axis)).max() < SAME_SHARE * spread), None)


def _is_unremarkable(movement: Movement) -> bool:
    is_odd = movement.twin or movement.same_along is not None or movement.is_rounded_away
    return movement.has_moved is True and not is_odd and movement.decayed_to is None


def _common_factor(old: Any, new: Any) -> float | None:
    """The factor below 1 by which all elements shrank, as under weight decay. A moving average has none."""
    if np.size(old) < 2 or np.ptp(np.abs(old)) == 0:
        return None
    factor = _norm([new]) / _norm([old])
    return factor if factor < 1 and _norm([new - factor * old]) < DECAY_TOLERANCE * _norm([new - old]) else None


def _explained(record: Differentiation) -> set[str]:
    """The parameters that are known to get no gradient from the data."""
    return {path for cut in record.cuts if cut.is_whole for path in cut.paths}


def _still(record: Differentiation) -> list[int]:
    """The positions of the parameters that never moved, for no known reason."""
    explained = _explained(record)
    return [i for i, one in enumerate(record.movements) if one.has_moved is False and one.path not in explained]


def _has_halved(record: Differentiation) -> bool:
    return (late_loss(record.losses) or 0) < (record.losses[0].value or 0) / 2


def _has_bad_sign(record: Differentiation) -> bool:
    if record.steps < MIN_TRAINING_STEPS:
        return False
    is_complex = any(movement.type.startswith("c") for movement in record.movements)
    return bool(_still(record)) or is_complex or trend(record) in BAD_TRENDS


def _note_gradients(record: Differentiation, moment: Moment) -> None:
    for movement, gradient in zip(record.movements, moment.gradients, strict=True):
        movement.has_gradient = bool(movement.has_gradient or np.any(gradient))
        movement.gradient_norm = movement.gradient_norm or _ratio(_norm([gradient]), 1.0)
    record.gradient_norm = record.gradient_norm or _ratio(_norm(moment.gradients), 1.0)


def _note_update(record: Differentiation, moment: Moment) -> bool:
    """Whether this step changed anything."""
    if moment.following is None:
        return False
    moves = []
    for movement, old, gradient, new in zip(
        record.movements, moment.parameters, moment.gradients, moment.following, strict=True
    ):
        if new is None or np.shape(new) != np.shape(old) or movement.cosine is not None:
            continue
        move, gradient = gradients.widened(new) - gradients.widened(old), gradients.widened(gradient)
        moves.append(move)
        movement.cosine = _ratio(float(np.sum(gradient * move).real), _norm([gradient]) * _norm([move]))
        movement.is_raw_gradient = bool(move.any()) and _norm([move - gradient]) < 0.01 * _norm([gradient])
        real, imaginary = np.sum(gradient.real * move.real), -np.sum(gradient.imag * move.imag)
        movement.lacks_conjugate = bool(real <= 0 < imaginary and imaginary > -0.01 * real)
        is_short = old.dtype.itemsize < 4 and gradient.any()
        movement.is_rounded_away = bool(is_short and np.mean(move[gradient != 0] == 0) > 0.9)
    record.proposed_move = record.proposed_move or _ratio(_norm(moves), _norm(moment.parameters) or 1.0)
    return any(move.any() for move in moves)
