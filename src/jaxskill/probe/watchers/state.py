"""Follow the state from step to step: results that are not fed back, and old values that are read in place of new."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .. import frames
from ..diagnosis_records import Drift, Dropped, Learning, Schedule, Stale, Stalled
from ..frames import Frame, Stack
from ..hooks import events, internals, interpreter, patching
from ..hooks.events import Bus
from ..hooks.internals import is_any_key
from ..hooks.patching import Hook, Steps
from ..program import capture, flow
from ..program.capture import CapturedStep
from ..program.flow import Graph, Op, Value
from ..program.kept import CheckTime, History, KeptSteps, Seen
from ..program.replay import CannotReplay

MIN_CALLS = 5
MAX_FUNCTIONS, MAX_SCHEDULES = 12, 4
SCHEDULE_POINTS = 41
MIN_DRIFT = 1e-4
_COUNTERS = ("safe_increment", "safe_int32_increment")
_APPLIES_A_MODEL = re.compile(r"matmul|dot|einsum|conv_|take")


class Trained(NamedTuple):
    path: str
    initial: Seen
    lines: list[Frame]  # at which its newer values are made
    call: Stack
    started_at: float


class StateChecks:
    def __init__(self, bus: Bus, kept: KeptSteps, time: CheckTime, record: Learning) -> None:
        self._bus, self._kept, self._time, self._record = bus, kept, time, record
        self._first_steps: dict[Frame, Stalled | None] = {}  # of un-jitted optimisers; None once one has advanced
        self._schedules: list[tuple[Any, Stack]] = []
        self._steps_per_update: int | None = 1  # under `optax.MultiSteps`; None when it varies
        patching.after_import("optax", self._hook_optax)

    # Optax's schedules, and its counters outside jit

    def _hook_optax(self) -> None:
        def failed(error: Exception) -> None:
            self._bus.switch_off("learning", error)

        numerics = sys.modules.get("optax._src.numerics")
        for name in _COUNTERS:
            if hasattr(numerics, name):
                Hook(numerics, name, self._counting, failed, internals.array_class())
        if hasattr(sys.modules["optax"], "scale_by_schedule"):
            Hook(sys.modules["optax"], "scale_by_schedule", self._scheduling, failed)
            Hook(sys.modules["optax"].MultiSteps, "__init__", self._accumulating, failed)

    def _scheduling(self, step_size_fn: Any) -> Steps:
        if self._bus.is_listening and len(self._schedules) < MAX_SCHEDULES:
            self._schedules.append((step_size_fn, frames.user_stack()))
        yield

    def _accumulating(self, wrapper: Any, opt: Any, every_k_schedule: Any, *args: Any, **kwargs: Any) -> Steps:
        self._steps_per_update = every_k_schedule if isinstance(every_k_schedule, int) else None
        yield

    def _counting(self, count: Any, /) -> Steps:
        if self._bus.is_listening and (stack := frames.user_stack()):
            made = internals.traceback_frames(count.traceback)
            first = Stalled("optimiser", "dropped", stack, stack, 0, None, made)
            if stalled := self._first_steps.setdefault(stack[0], first):
                stalled.steps += 1
                if made[:1] == stack[:1]:  # this line made that count, so it was fed back
                    self._first_steps[stack[0]] = None
        yield

    # When the program has ended

    def check(self, trained: Sequence[Trained]) -> None:
        self._record.stalled += [one for one in self._first_steps.values() if one and one.steps >= 4 * MIN_CALLS]
        jitted = [history for history in self._kept.histories if history.site.function.kind != "op"]
        for history in sorted(jitted, key=lambda history: -history.count)[:MAX_FUNCTIONS]:
            if steps := history.steps():
                with self._time.check(
                    "learning.state", f"The state of `{history.site.function.name}` was not followed"
                ):
                    self._record.drifts += filter(None, [self._drift(history, steps[0], steps[-1])])
                    self._follow(history, [step for step in steps if step.program is steps[-1].program])
        trainings = [one for one in self._record.differentiations if one.is_gradient and one.steps >= MIN_CALLS]
        for schedule, stack in self._schedules if trainings and not self._bus.recorder.is_interrupted else ():
            # Of several trainings, the one that was started from the same lines as the schedule.
            training = max(trainings, key=lambda one: (len(set(one.stack) & set(stack)), one.steps))
            with self._time.check(
                "learning.schedule", "A learning rate's schedule was not read", is_search=True
            ) as end:
                if not self._steps_per_update:
                    raise CannotReplay("the steps that `MultiSteps` accumulates vary")
                self._note_schedule(schedule, stack, max(1, training.steps // self._steps_per_update), end)
        with self._time.check("learning.state", "Reads of the first parameters were not followed"):
            self._record.stale += itertools.islice(self._stale_reads(trained), 1)

    def _differentiates(self, history: History) -> bool:
        return any(set(history.stack[:1]) & set(one.stack) for one in self._record.differentiations)

    def _drift(self, history: History, first: CapturedStep, last: CapturedStep) -> Drift | None:
        """Running statistics may differ between devices on purpose, so nothing that changed may have stayed equal."""
        devices = max((len(sharding.device_set) for sharding in last.shardings if sharding), default=1)
        if devices == 1 or history.count < MIN_CALLS or len(first.values) != len(last.values):
            return None
        gaps = []
        for old, new in zip(first.values, last.values, strict=True):
            if internals.is_float(new) and np.shape(new)[:1] == (devices,) and np.shape(old) == np.shape(new):
                old, new = flow.to_host(old), flow.to_host(new)
                if (old == old[0]).all() and (old != new).any():
                    gaps.append(float(np.abs(new - new[0]).max() / (np.abs(new).max() or 1)))
        if not (self._differentiates(history) and gaps and min(gaps) > MIN_DRIFT):
            return None
        function = history.site.function
        return Drift(function.name, function.source, history.stack, history.count, len(gaps), devices, max(gaps))

    def _note_schedule(self, schedule: Any, stack: Stack, steps: int, deadline: float) -> None:
        later = [steps * 2**power for power in range(1, 16) if steps * 2**power < 2**31]
        counts = np.array([*np.linspace(0, steps - 1, SCHEDULE_POINTS), *later], np.int32)
        with interpreter.without_side_effects():
            graph = Graph(jax.make_jaxpr(jax.vmap(schedule))(counts))
        evaluation = flow.Evaluation(graph.outputs, deadline)
        evaluation.run(graph.top, [counts])
        rates = np.abs(evaluation.read(graph.outputs[0])).astype(float).tolist()
        beyond = list(zip(later, rates[SCHEDULE_POINTS:], strict=True))
        source = next((op.stack[0] for op in graph.ops[::-1] if op.is_called_by_user and op.stack), None)
        self._record.schedules.append(Schedule(stack, steps, rates[:SCHEDULE_POINTS], beyond, source))

    def _follow(self, history: History, steps: list[CapturedStep]) -> None:
        program = steps[-1].program
        if program is None:
            return
        graph = self._kept.graph(program)
        if len(steps) > 1:
            columns = list(zip(*(step.arguments or () for step in steps), strict=True))
        else:  # the calls were too large to keep, but an array that is passed every time is still known
            ends = zip(history.first_arguments, history.latest_arguments, strict=False)
            columns = [tuple(capture.Value(None, seen.identity) for seen in pair) for pair in ends]
        if any(len(step.arguments or graph.inputs) != len(graph.inputs) for step in steps) or len(columns) != len(
            graph.inputs
        ):
            return  # its pytree keeps changing
        fixed = {value: index for index, value in enumerate(graph.inputs) if _is_constant(columns[index])}
        changing = [value for value in graph.inputs if value not in fixed]
        if history.count >= MIN_CALLS:
            returned = {id(result.identity) for step in steps for result in step.results if result.identity}
            fed_back = {i for i, column in enumerate(columns) if any(id(one.identity) in returned for one in column)}
            made = (internals.traceback_frames(seen.made_at)[:1] for seen in history.latest_arguments)
            fed_back |= {
                index for index, line in enumerate(made) if line == history.stack[:1] and index not in fixed.values()
            }
            found = _returned_successors(graph, {value: i for value, i in fixed.items() if i not in fed_back})
            results = steps[-1].results
            if pairs := [
                (i, j, op) for i, j, op in found if not (results and _is_constant([columns[i][-1], results[j]]))
            ]:
                live = [graph.inputs[index] for index in fed_back]
                self._note_dropped(history, program, pairs, live, is_changing=bool(changing))
        varying = flow.reach([*changing, *_moving_carries(graph)], graph.users)
        running = list(_running_state(graph))
        for what, op, old in running:
            turns = max((owner.equation.params.get("length", 1) for owner in op.block.owners()), default=1)
            if any(other in varying and beside.stack[:1] == op.stack[:1] for _, beside, other in running):
                continue  # this `update` keeps other state, so an outer optimizer resets an inner one on purpose
            if old not in varying and history.count * turns >= MIN_CALLS:
                stalled = Stalled(what, "constant", op.stack, history.stack, history.count * turns, None, [])
                if (index := fixed.get(flow.origin(old))) is not None:
                    stalled.source = history.site.function.source
                    stalled.argument = program.input_names[index]
                    stalled.made = internals.traceback_frames(history.latest_arguments[index].made_at)
                    is_returned = any(True for _ in _returned_successors(graph, {graph.inputs[index]: index}))
                    stalled.how = "dropped" if is_returned else "not-returned"
                    if is_returned and not _is_one_object(columns[index]):
                        stalled.how = "made-anew"
                self._record.stalled.append(stalled)
                break

    def _note_dropped(
        self,
        history: History,
        program: events.Program,
        pairs: list[tuple[int, int, Op]],
        fed_back: list[Value],
        *,
        is_changing: bool,
    ) -> None:
        function, results = history.site.function, internals.result_paths(self._kept.jaxpr(program))
        by_result: dict[str, Dropped] = {}
        for index, position, op in pairs:
            argument, result = program.input_names[index], results[position] if position < len(results) else ""
            inside = re.sub(r"^\w+", "", argument)
            dropped = Dropped(
                function=function.name,
                source=function.source,
                call=history.stack,
                calls=history.count,
                arguments=[],
                result=result.removeprefix("result"),
                update=op.stack,
                is_same_structure=bool(inside) and result.endswith(inside),
                has_live_state=bool(fed_back),
                has_changing_input=is_changing,
                is_live_state_a_key=bool(fed_back) and all(is_any_key(value.aval) for value in fed_back),
            )
            by_result.setdefault(argument.removesuffix(inside), dropped).arguments.append(argument)
        self._record.dropped += by_result.values()

    def _stale_reads(self, trained: Sequence[Trained]) -> Iterator[Stale]:
        initial = {id(one.initial.identity): one for one in trained if one.initial.identity}
        training = {line for one in trained for line in (*one.lines, *one.call[:1])}
        others = [one for one in self._kept.histories if training.isdisjoint(one.stack)]
        reads = [
            (history, position, found)
            for history in others
            if history.site.function.kind != "op" or _APPLIES_A_MODEL.search(history.site.function.name)
            for at, arrays in self._readings(history)
            for position, seen in enumerate(arrays)
            if (found := initial.get(id(seen.identity))) and at > found.started_at
        ]
        for history, position, found in reads:
            newer = [(other, place) for other in others for place in self._places_of_newer(other, found)]
            if (users := self._users(history, position)) is None:
                continue
            if all(self._users(other, place) is None for other, place in newer):
                names = history.site.function.programs[-1].input_names
                ignored = next(
                    (names[place] for other, place in newer if other is history and place < len(names)), None
                )
                yield Stale(found.path, users or history.stack, history.stack, found.call, ignored)

    def _readings(self, history: History) -> Iterator[tuple[float, list[Seen]]]:
        """When a site read which arrays. A library's wrapper may swap them for equal ones, as `nnx.jit` does."""
        yield history.latest_at, self._arrays(history)
        if not (history.by_user or self._differentiates(history)):
            yield history.first_at, history.first_arguments

    def _arrays(self, history: History) -> list[Seen]:
        """The arguments of a site's latest call, and then what its function closes over."""
        programs = history.site.function.programs
        return [*history.latest_arguments, *(self._kept.constants.get(programs[-1], ()) if programs else ())]

    def _places_of_newer(self, history: History, trained: Trained) -> Iterator[int]:
        for position, seen in enumerate(self._arrays(history)):
            made_at = internals.traceback_frames(seen.made_at)[:1] if seen.shape == trained.initial.shape else []
            if made_at and made_at[0] in trained.lines:
                yield position

    def _users(self, history: History, position: int) -> Stack | None:
        """The jitted function's own line that first reads one of `_arrays`. None if its results do not depend on it."""
        function = history.site.function
        if function.kind == "op" or not (function.programs and self._kept.has_graph(function.programs[-1])):
            return []
        graph = self._kept.graph(function.programs[-1])
        value, live = [*graph.inputs, *graph.constants][position], flow.ancestors(graph.outputs)
        if value not in live:
            return None
        stack = next((user.op.stack for user in graph.users(value) if user.op and user in live), [])
        return [frame for frame in stack if frame not in history.stack][-1:]


def _is_one_object(column: Sequence[capture.Value]) -> bool:
    return column[0].identity is not None and all(value.identity is column[0].identity for value in column)


def _is_constant(column: Sequence[capture.Value]) -> bool:
    if _is_one_object(column):
        return True
    if any(value.is_gone for value in column):
        return False
    first = flow.to_host(column[0].data)
    return all(np.array_equal(first, flow.to_host(value.data)) for value in column[:0:-1])


def _returned_successors(graph: Graph, inputs: dict[Value, int]) -> Iterator[tuple[int, int, Op]]:
    """The position of an argument, that of a result which is it plus a change, and the operation that adds."""
    positions = {value: position for position, value in enumerate(graph.outputs)}
    for value, index in inputs.items():
        for successor in flow.sums(graph, value)[::-1] if value not in positions else ():
            copies = flow.unchanged_users(graph, successor)
            found = [positions[one] for one in copies if one in positions and one.shape == value.shape]
            if found and successor.op and not successor.op.is_backward:
                yield index, found[0], successor.op
                break


def _moving_carries(graph: Graph) -> Iterator[Value]:
    for op in graph.ops:
        if op.name in ("scan", "while"):
            yield from (one for one in op.bodies[0].inputs if one.sources[-1] is not one and len(one.sources) == 2)


def _running_state(graph: Graph) -> Iterator[tuple[Literal["optimiser", "statistics"], Op, Value]]:
    """Optax's counters and momentum, and Flax's running averages, each with the old value that it adds to."""
    for op in graph.ops:
        if op.name != "add":
            continue
        code = next((code for code in op.codes if not frames.is_plumbing(code.co_filename)), None)
        file, name = (code.co_filename, code.co_name) if code else ("", "")
        scaled = [value for value in op.inputs if value.maker == "mul" and value.sources[0].data is not None]
        if "/optax/" in file and any(map(internals.is_differentiated, (*op.calls, op.equation))):
            continue  # an inner loop of meta-learning, which starts afresh on purpose
        if "/optax/" in file and name in _COUNTERS:
            yield "optimiser", op, op.inputs[0]
        elif "/optax/" in file and file.endswith("_accumulation.py") and name == "<lambda>" and len(scaled) == 1:
            yield "optimiser", op, scaled[0].sources[1]
        elif "/flax/" in file and file.endswith("normalization.py") and len(scaled) == 2:
            yield "statistics", op, scaled[0].sources[1]
