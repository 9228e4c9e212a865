"""Compare two functions, or one with its eager self, or time one alone. Each side has a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import random
import statistics
import time
from collections.abc import Sequence
from typing import Literal, TypedDict

from jaxskill import hardware, runs
from jaxskill.answer import Location, Remarks, Unavailable, progress, show_ms, show_path
from jaxskill.compare import timing
from jaxskill.compare.answers import (
    Answer,
    Compiled,
    Figures,
    Numerics,
    Settings,
    compiled_changes_of_records,
    not_compared,
)
from jaxskill.compare.sides import BURST_S, Reply, Side, Worker
from jaxskill.errors import BadInput
from jaxskill.launch.running import Program, frame_location
from jaxskill.rules.crashes import tracer_case

_MIN_ROUNDS = 10  # before stopping early
_FEWEST_ROUNDS = 3  # even when the time is spent
_DISPATCH_FACTOR = 4  # a call within this many times an empty call is mostly dispatch
_DISPATCH_MS = 0.05  # and so is any call shorter than this


class Raised(TypedDict):
    type: str
    message: str
    location: Location | None


class OneWay(TypedDict):
    works: Literal["eager", "compiled"]
    error: Raised
    explanation: str


class _Optional(Answer, total=False):
    only_one_way: OneWay


class FunctionComparison(_Optional):
    timing: timing.Timing
    numerics: Numerics
    before: Figures
    after: Figures | None
    compiled: Compiled | None
    run_folder: str
    program: Program  # of the last side


def compare(sides: Sequence[Side], settings: Settings, run: runs.Run) -> FunctionComparison:
    from jaxskill.compare.outputs import compare_outputs

    paired, remarks = len(sides) == 2, sides[0].launch.remarks
    take_turns = paired and (
        settings.one_at_a_time
        or any(side.launch.policy.preallocate for side in sides)
        or hardware.attached_accelerators(os.environ, remarks)[0] == "tpu"
    )
    workers = [Worker(_sharing_memory(side) if paired and not take_turns else side, run) for side in sides]
    if take_turns:
        workers[0].rival, workers[1].rival = workers[1], workers[0]
    unavailable: list[Unavailable] = []
    with contextlib.ExitStack() as scope:
        for worker in workers:
            scope.callback(worker.kill)
            if not take_turns:
                worker.start()
        progress("loading the functions")
        input_bytes = _share_inputs(workers, run)
        one_way = _prepare(workers, settings, remarks)
        if one_way:
            reason = f"The function works only {'eagerly' if one_way['works'] == 'eager' else 'when compiled'}."
            timed, numerics = timing.untimed(reason), _nothing_covered(reason)
        elif paired:
            numerics = compare_outputs(workers[0], workers[1], settings, input_bytes, unavailable)
            timed, on_timing = (_time_in_turns if take_turns else _time_pair)(workers, settings)
            remarks.add(on_timing)
        else:
            timed = _time_alone(workers[0], settings)
            numerics = _nothing_covered("There is one function. Add a second one, --git REF or --against eager.")
        for worker in workers:
            worker.stop()
    remarks.add(_dispatch_warning(workers))
    changes = None
    if paired and not settings.eager:
        changes = compiled_changes_of_records(workers[0].facts["programs"], workers[1].facts["programs"], unavailable)
    if changes and changes["same_hlo"] and not _gradients_differ(numerics):
        remarks.warn(
            "same-hlo", "Both sides compile to the same HLO: only dispatch, flags or large constants can differ."
        )
    assert workers[-1].program
    answer = FunctionComparison(
        mode="eager" if settings.eager else "functions" if paired else "function",
        timing=timed,
        numerics=numerics,
        before=workers[0].figures(),
        after=workers[1].figures() if paired else None,
        compiled=changes,
        unavailable=unavailable,
        run_folder=show_path(run.path),
        program=workers[-1].program,
    )
    return {**answer, "only_one_way": one_way} if one_way else answer


def _nothing_covered(reason: str) -> Numerics:
    gap = Unavailable(what="out", reason=reason)
    return {**not_compared(reason), "covered": [], "not_covered": [gap], "first_difference": None}


def _gradients_differ(numerics: Numerics) -> bool:
    """The HLO is that of the forward pass alone, so it can be the same for functions with other gradients."""
    differing = [leaf["name"] for leaf in numerics.get("leaves", []) if leaf["verdict"] == "different"]
    are_lost = any(gap["what"] == "gradients" for gap in numerics.get("not_covered", []))
    return any(name.startswith("grad ") for name in differing) or (are_lost and numerics["verdict"] == "different")


def _sharing_memory(side: Side) -> Side:
    return dataclasses.replace(side, launch=side.launch.with_policy(preallocate=False))


def _share_inputs(workers: Sequence[Worker], run: runs.Run) -> int:
    """Give every process the first one's values, even where the maker is not seeded. Returns their size."""
    first, maker = workers[0], workers[0].side.target.inputs.spec()["maker"]
    homes = [worker.side.target.spec() for worker in workers]
    beside = bool(maker) and any((home["file"], home["module"]) == (maker["file"], maker["module"]) for home in homes)

    for own_maker in (True, False) if beside else (False,):
        made = [worker.make_inputs(own_maker)["leaves"] for worker in workers]
        if [leaf["shape"] for leaf in made[0]] == [leaf["shape"] for leaf in made[-1]]:
            break
    else:
        hint = "Make the inputs in a file of their own that both versions can use, or give them with --arg."
        raise BadInput("inputs-differ", "--inputs gives the two sides arrays of different number or shape.", hint)
    if unequal := [n for n, (a, b) in enumerate(zip(made[0], made[-1], strict=True)) if a["digest"] != b["digest"]]:
        entries = first.ask("export_inputs", positions=unequal, file=str(run.path / "inputs.bin"))["entries"]
        for worker in workers:
            worker.ask("adopt_inputs", entries=entries)
            worker.setup.append({"do": "adopt_inputs", "entries": entries})
    first.facts["input_elements"] = sum(math.prod(leaf["shape"]) for leaf in made[0])
    return sum(leaf["bytes"] for leaf in made[0])


def _prepare(workers: Sequence[Worker], settings: Settings, remarks: Remarks) -> OneWay | None:
    """Make each side's first call, one after the other so that they do not slow each other's compilation."""
    jitted = [worker.facts["jitted"] for worker in workers]
    jit = settings.jit if settings.jit is not None else not any(jitted)
    while True:
        progress("compiling")
        ways = [{"jit": jit and not own, "eager": False} for own in jitted]
        if settings.eager:
            ways[0] = {"jit": False, "eager": True}
        # Last side first, which saves a restart where the sides take turns.
        replies = [workers[n].attempt("prepare", **ways[n]) for n in reversed(range(len(workers)))][::-1]
        errors = [reply["error"] for reply in replies if "error" in reply]
        if not (errors and jit and settings.jit is None and not settings.eager):
            break
        jit, refusal = False, errors[0]["type"]
        if tracer_case(refusal, errors[0]["message"]) or "Tracer" in refusal or refusal == "TypeError":
            cause = f"{refusal}: {errors[0]['message'].splitlines()[0][:120]}" if errors[0]["message"] else refusal
            remarks.warn("not-jittable", f"Each function is called as it is written, since jax.jit gives a {cause}")
    if settings.eager and len(errors) == 1:
        return _explain_one_way("eager" if "error" in replies[1] else "compiled", errors[0])
    for worker, way, reply in zip(workers, ways, replies, strict=True):
        called = "eager" if way["eager"] else "under-jit" if way["jit"] else "as-written"
        worker.facts.update(worker.require(reply), called=called)
        worker.setup.append({"do": "prepare", **way})
    # Under jit it is harmless to assign into a dict or list argument, so that counts only where no side is.
    plain = not (jit or any(jitted) or settings.eager)
    updates = sorted({name for reply in replies for name, in_object in reply["updated"].items() if in_object or plain})
    if updates:
        for worker in workers:
            worker.ask("track_updates", names=updates)
            worker.setup.append({"do": "track_updates", "names": updates})
    if settings.jit is None and len(set(jitted)) == 2:
        name = workers[jitted.index(False)].side.name
        remarks.warn("one-side-jitted", f"{name} is not jitted, and is called as it is. --jit compiles both sides.")
    return None


def _explain_one_way(works: Literal["eager", "compiled"], error: Reply) -> OneWay:
    if works == "eager":
        general = "Under jit the arguments are tracers, which have a shape and a dtype but no values."
        case = tracer_case(error["type"], error["message"])
        explanation = f"The line {case.happened}. {case.rewrite}" if case else general
    else:
        explanation = (
            "Without jit, Python numbers stay Python numbers, indices are concrete, and the bodies of scan, cond and "
            "while_loop run as plain Python. The code relies on jit making them arrays, or on being traced only once."
        )
    raised = Raised(type=error["type"], message=error["message"], location=frame_location(error["stack"]))
    return OneWay(works=works, error=raised, explanation=explanation)


def _warm_up(workers: Sequence[Worker]) -> None:
    for worker in workers:
        if "floor_ms" not in worker.facts:
            worker.facts["floor_ms"] = worker.ask("dispatch_floor")["ms"]
        worker.ask("time_calls", seconds=BURST_S)


def _sample(workers: Sequence[Worker], margin: float, budget_s: float) -> list[timing.Round]:
    """Rounds of one burst from each side, until the verdict is settled or the time is spent."""
    _warm_up(workers)
    rounds: list[timing.Round] = []
    order, deadline = random.Random(0), time.monotonic() + budget_s
    while len(rounds) < _FEWEST_ROUNDS or time.monotonic() < deadline:
        first = order.getrandbits(1)  # at random, so that no periodic load falls on one side
        times = {index: workers[index].time_burst() for index in (first, 1 - first)}
        rounds.append((times[0], times[1]))
        progress(f"timing: round {len(rounds)}")
        if len(rounds) >= _MIN_ROUNDS and timing.paired(rounds).is_settled(margin):
            break
    return rounds


def _time_pair(workers: Sequence[Worker], settings: Settings) -> tuple[timing.Timing, Remarks]:
    """A difference small enough to be the luck of one process has to show again in a fresh pair."""
    groups = [_sample(workers, settings.margin, settings.budget_s)]
    estimate = timing.paired(*groups)
    if estimate.verdict(settings.margin) in ("faster", "slower") and min(map(abs, (estimate.low, estimate.high))) < 1:
        progress("timing again in fresh processes")
        for worker in workers:
            worker.stop()
        for worker in reversed(workers):
            worker.start()
        groups.append(_sample(workers, settings.margin, settings.budget_s))
    remedy = "Raise --budget, use larger inputs, or wait for a quieter machine."
    spreads = [worker.spread() for worker in workers]
    timed, remarks = timing.judge(
        timing.paired(*groups), settings.margin, "call", sum(map(len, groups)), spreads, remedy
    )
    if timed["verdict"] == "inconclusive":
        remarks.add(settings.more_samples("--budget"))
    return timed, remarks


def _time_in_turns(workers: Sequence[Worker], settings: Settings) -> tuple[timing.Timing, Remarks]:
    """Where only one process can hold the device, each round is a fresh process for each side."""
    rounds: list[timing.Round] = []
    while len(rounds) < settings.runs and not (
        len(rounds) >= _FEWEST_ROUNDS and timing.paired(rounds).is_settled(settings.margin)
    ):
        times = {}
        for worker in workers[:: 1 if len(rounds) % 2 else -1]:
            times[worker] = statistics.median(_bursts(worker, settings.budget_s / settings.runs / 2))
            worker.stop()
        rounds.append((times[workers[0]], times[workers[1]]))
    spreads = [worker.spread() for worker in workers]
    timed, remarks = timing.judge(timing.paired(rounds), settings.margin, "call", len(rounds), spreads, "Raise --runs.")
    if timed["verdict"] == "inconclusive":
        remarks.add(settings.more_samples("--runs"))
    return timed, remarks


def _bursts(worker: Worker, budget_s: float) -> list[float]:
    """Bursts of one side, until its time is known to 1% or the time is spent."""
    _warm_up([worker])
    medians: list[float] = []
    deadline = time.monotonic() + budget_s
    while len(medians) < _FEWEST_ROUNDS or time.monotonic() < deadline:
        medians.append(worker.time_burst())
        spread = timing.spread(medians) if len(medians) >= _MIN_ROUNDS else None
        if spread and spread["interval_ms"] and spread["interval_ms"][1] < spread["median_ms"] * 1.01:
            break
    return medians


def _time_alone(worker: Worker, settings: Settings) -> timing.Timing:
    median = statistics.median(_bursts(worker, settings.budget_s))
    return timing.untimed(f"A call takes {show_ms(median)}. There is no second side to judge.", worker.spread())


def _dispatch_warning(workers: Sequence[Worker]) -> Remarks:
    remarks = Remarks()
    for worker in workers:
        spread = worker.spread()
        if spread and spread["median_ms"] < max(_DISPATCH_FACTOR * worker.facts["floor_ms"], _DISPATCH_MS):
            message = (
                f"A call of {worker.side.name} takes {show_ms(spread['median_ms'])}, and one that does nothing takes "
                f"{show_ms(worker.facts['floor_ms'])}. The timing is mostly dispatch; use larger inputs."
            )
            remarks.warn("dispatch-dominates", message)
            break
    return remarks
