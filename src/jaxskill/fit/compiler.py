"""Drive the process that compiles a step for a target, and search for the largest size that fits."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from types import TracebackType

from jaxskill import runs
from jaxskill.answer import (
    progress,
)
from jaxskill.errors import BadInput, ProgramFailed
from jaxskill.fit import plans
from jaxskill.fit.verdict import Attempt, Fit, LayoutRow, Search, Try, advise, answer_for, best, layout_row
from jaxskill.hardware import MAX_CPU_DEVICES, Hardware, attached_accelerators, parse_hardware
from jaxskill.launch.isolation import Isolation
from jaxskill.launch.running import Outcome, Running, interpreter_for
from jaxskill.launch.settings import Launch
from jaxskill.launch.target import Inputs, Target, looks_like_type, parse_mesh, parse_type
from jaxskill.probe import frames
from jaxskill.probe.program.retarget import StepRaised
from jaxskill.probe.tasks.fit import CompileRequest
from jaxskill.probe.tasks.fit_script import Change, ScriptCompiled

MAX_COMPILES = 16
MAX_SIZE = 2**31 - 1
ACCELERATOR_SLACK = 0.01  # a compile near the limit can take minutes there, so the last 1% is not searched
_FIRST_GROWTH = 16  # how many times larger the next size may be, after one measurement
_MAX_GROWTH = 4096  # and after more
_WIDE_RATIO = 4  # a range whose ends differ by more is split at their geometric mean
_CREEPING_RATIO = 1.5  # a curve that keeps missing on one side of a wider range is set aside
_ROUNDING = 1e-12
MAX_TILE = 1024  # memory that stays level over more sizes than this is not explained by padding


@dataclasses.dataclass(frozen=True)
class Setup:
    """What to compile for. `limit` is in bytes, and replaces the memory of one of the hardware's devices."""

    hardware: Hardware
    limit: int | None = None
    donate: Sequence[int] = ()
    explicit_axes: bool = False
    step: str | None = None  # the function of a script to compile
    plan_s: float | None = None  # the time to spend on plans, if they are wanted


class StepFailed(Exception):
    """The user's code raised for one mesh or size. The compiler process can go on to the next."""


class Compiler:
    """One process of the user's interpreter, which compiles the step once for each `compile`."""

    def __init__(self, command: str, target: Target, launch: Launch, setup: Setup) -> None:
        hardware = setup.hardware
        is_script, variables = target.kind != "function", dict[str, str]()
        platform, count = hardware.kind, hardware.device_count
        if is_script and hardware.kind == "local":
            environment = {**os.environ, **launch.policy.variables(os.environ)}
            platform, count = attached_accelerators(environment, launch.remarks)
            variables["JAX_PLATFORM_NAME"] = "cpu"  # the default backend, beside which the others still start
        if count and (is_script or hardware.kind == "cpu"):
            if count > MAX_CPU_DEVICES:
                message = f"A script can be run on at most {MAX_CPU_DEVICES} stand-in devices, not {count}."
                raise BadInput("bad-hardware", message, "Name the step as FILE:FUNCTION, with --inputs and --mesh.")
            launch = launch.with_policy(host_devices=count)
        if hardware.kind == "local" and launch.policy.preallocate is None:
            launch = launch.with_policy(preallocate=False)
        self.hardware, self.remarks, self._setup = hardware, launch.remarks, setup
        self.attempts: list[Attempt] = []
        self.alive = True
        python = interpreter_for(target, launch)
        run = runs.create(command, launch.out, launch.remarks)
        if target.path:
            frames.claim(target.path)
        options = {
            "hardware": hardware.spec(),
            "platform": platform,
            "limit_bytes": setup.limit,
            "step": setup.step,
            "plans": setup.plan_s is not None,
        }
        self._running = Running(
            run,
            "fit_script" if is_script else "fit",
            dataclasses.replace(target, inputs=Inputs()),  # each request brings its own
            launch,
            options,
            env={**variables, **hardware.variables(str(run.path / "libtpu-logs"))},
            python=python,
            isolation=Isolation(run.path, target.path, launch.remarks) if is_script else None,
        )
        run.update(argv=None)  # so that a failure does not suggest a command which would allocate the inputs

    def __enter__(self) -> Compiler:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._running:
            if isinstance(error, StepFailed):
                raise self._failure() from None

    def _failure(self) -> ProgramFailed:
        failure = self._running.wait().failure()
        if self.hardware.kind in ("gpu", "tpu") and re.search("devices", failure.message, re.IGNORECASE):
            failure.hint += (
                " Here jax.devices() is the CPU: take the target's mesh as the `mesh` parameter of --inputs."
            )
        if re.search("explicit|type Auto", failure.message, re.IGNORECASE) and not self._setup.explicit_axes:
            failure.hint += " The mesh has automatic axes; fit takes --explicit-axes."
        return failure

    def compile(
        self, inputs: Inputs, name: str | None = None, size: int | None = None, change: Change | None = None
    ) -> Attempt:
        """With `name`, that size in the types, or that keyword of the `--inputs` function, is `size`."""
        spec = (with_size(inputs, name, size) if name and size else inputs).spec()
        check_mesh(spec["mesh"], self.hardware)
        progress(f"compiling for {self.hardware.text} {inputs.mesh or ''} {f'{name}={size}' if name else ''}")
        request = CompileRequest(
            name=f"module-{len(self.attempts) + 1}",
            change=change,
            inputs=spec,
            sizes={name: size} if name and size else {},
            donate=list(self._setup.donate),
            explicit=self._setup.explicit_axes,
        )
        if not self.alive:
            raise self._running.wait().failure()
        self.alive = False  # unless it replies
        reply = self._running.ask(request)
        self.alive = True
        if "error" in reply:
            raise StepFailed(runs.decode_reply(StepRaised, reply)["error"])
        attempt = Attempt(runs.decode_reply(ScriptCompiled, reply), spec["mesh"], None, size)
        if set_up := (self.attempts[0] if self.attempts else attempt).reply.get("set_up"):
            attempt.mesh, attempt.other_bytes = set_up.mesh, set_up.other_bytes
        attempt.limit = self._setup.limit or attempt.reply["hardware"]["limit_bytes"] or self._default_limit(attempt)
        self.attempts.append(attempt)
        return attempt

    def _default_limit(self, attempt: Attempt) -> int | None:
        if self.hardware.generation:
            return self.hardware.generation.usable_bytes
        if self.hardware.kind == "local" and attempt.reply["hardware"]["platform"] == "cpu":
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // attempt.device_count
        return None

    def try_change(self, inputs: Inputs, name: str | None, size: int | None, change: Change) -> Attempt | str:
        """The compile of a changed step, or why there is none."""
        try:
            return self.compile(inputs, name, size, change)
        except StepFailed as reason:
            return str(reason)

    def finish(self, keep: Sequence[Attempt]) -> Outcome:
        """End the process, and delete the modules of all other attempts."""
        for attempt in self.attempts:
            if not any(attempt is kept for kept in keep):
                attempt.delete_files()
        return self._running.wait()


def check(
    target: Target,
    layouts: Sequence[Inputs],
    launch: Launch,
    setup: Setup,
    maximize: str | None,
    multiple_of: int | None,
) -> Fit:
    """Compile the step for each layout, at the largest size of `maximize` if that is given, and judge the best."""
    hardware = setup.hardware
    if len(layouts) == 1:  # refuse bad input before anything starts
        _check_layout(layouts[0], hardware, maximize)
    if hardware.kind == "local" and not launch.policy.host_devices and layouts[0].mesh:
        most = max(math.prod(parse_mesh(inputs.mesh).values()) for inputs in layouts)
        launch = launch.with_policy(host_devices=min(most, MAX_CPU_DEVICES))  # no effect on an accelerator's devices

    with Compiler("fit", target, launch, setup) as compiler:
        results: list[tuple[Attempt, Search | None]] = []
        rows: list[LayoutRow] = []
        for inputs in layouts:
            try:
                _check_layout(inputs, hardware, maximize)
                results.append(
                    _search(compiler, inputs, maximize, multiple_of) if maximize else (compiler.compile(inputs), None)
                )
                rows.append(layout_row(inputs, *results[-1]))
            except (BadInput, ProgramFailed, StepFailed) as error:
                if not results and (inputs is layouts[-1] or not compiler.alive):
                    raise
                rows.append(LayoutRow(mesh=inputs.mesh or "", fits=None, error=str(error)))
        chosen = best([attempt for attempt, _ in results])
        if setup.plan_s is not None:
            layout = next(
                inputs for inputs in layouts if target.kind != "function" or parse_mesh(inputs.mesh) == chosen.mesh
            )
            planned = plans.search(
                chosen, functools.partial(compiler.try_change, layout, maximize, chosen.size), setup.plan_s
            )
        outcome = compiler.finish([attempt for attempt, _ in results])

    if not compiler.alive:
        outcome.warn_if_failed()
    answer = answer_for(chosen, hardware, outcome)
    if search := next(search for attempt, search in results if attempt is chosen):
        answer["maximize"] = search
    if len(layouts) > 1:
        answer["layouts"] = rows
    if setup.plan_s is not None:
        answer["plans"] = planned.rows
        answer["unavailable"] += planned.untried
    launch.remarks.add(advise(chosen, answer, hardware))
    if setup.plan_s is None and answer["fits"] is False and not maximize:
        launch.remarks.suggest("find the cheapest edit that fits", "fit", "--plan", *sys.argv[2:])
    return answer


def with_all_axes(meshes: tuple[str, ...]) -> list[str | None]:
    """An axis that only some meshes have gets size 1 in the others, so that the same types suit them all."""
    parsed = [parse_mesh(mesh) for mesh in meshes]
    ones = {axis: 1 for mesh in parsed for axis in mesh}
    whole = [{**mesh, **{axis: 1 for axis in ones if axis not in mesh}} for mesh in parsed]
    return [",".join(f"{axis}={size}" for axis, size in mesh.items()) for mesh in whole] or [None]


def _check_layout(inputs: Inputs, hardware: Hardware, name: str | None) -> None:
    check_mesh(parse_mesh(inputs.mesh), hardware)
    (with_size(inputs, name, size_step(inputs, name)) if name else inputs).spec()


def _search(compiler: Compiler, inputs: Inputs, name: str, multiple_of: int | None) -> tuple[Attempt, Search]:
    step = multiple_of if multiple_of and inputs.maker else math.lcm(size_step(inputs, name), multiple_of or 1)
    tried: dict[int, Attempt] = {}

    def measure(count: int) -> tuple[bool, float | None]:
        attempt = tried[count] = compiler.compile(inputs, name, count * step)
        if attempt.fits is None:
            raise BadInput("usage", "These devices report no memory limit to search against.", "Add --memory-limit.")
        needed = attempt.memory["needed_bytes"]
        return attempt.fits, needed / attempt.limit if needed and attempt.limit else None

    slack = 0 if compiler.hardware.kind == "cpu" else ACCELERATOR_SLACK
    try:
        largest(measure, max(1, MAX_SIZE // step), slack)
    except ProgramFailed:  # a timeout: what is known so far still answers
        if not tried:
            raise
    low = max((count for count, attempt in tried.items() if attempt.fits), default=0)
    high = min((count for count, attempt in tried.items() if not attempt.fits), default=None)
    if high is None:
        compiler.remarks.warn("search-open", f"Every {name} that was tried fits, up to {low * step}.")
    elif high - low > max(1, slack * low):
        compiler.remarks.warn(
            "search-open", f"After {len(tried)} compiles, the limit of {name} is in {low * step} to {high * step}."
        )
    tries = [
        Try(size=count * step, fits=bool(one.fits), needed_bytes=one.memory["needed_bytes"])
        for count, one in tried.items()
    ]
    return tried[low or 1], Search(
        name=name,
        size=low * step or None,
        smallest_failing=high * step if high else None,
        multiple_of=step,
        compiles=len(tried),
        tried=tries[::-1],
    )


def compile_for(
    command: str, target: Target, launch: Launch, hardware: str, step: str | None = None
) -> tuple[Attempt, Outcome]:
    """Compile a function, or the step of a script, for a `--target` text."""
    with Compiler(command, target, launch, Setup(parse_hardware(hardware), step=step)) as compiler:
        attempt = compiler.compile(target.inputs)
        outcome = compiler.finish([attempt])
    if problem := attempt.reply["out_of_memory"]:
        if not attempt.reply["hlo"]:
            hint = "Use smaller inputs; `fit` tells how much memory is missing."
            raise ProgramFailed("program-failed", problem[:600], hint, run_folder=outcome.run_folder)
        launch.remarks.warn("does-not-fit", f"The module does not fit {hardware}: {problem.splitlines()[0][:300]}")
    return attempt, outcome


def check_mesh(mesh: dict[str, int], hardware: Hardware) -> None:
    if hardware.device_count and (size := math.prod(mesh.values())) > hardware.device_count:
        message = f"The mesh needs {size} devices, and {hardware.text} has {hardware.device_count}."
        raise BadInput("bad-mesh", message, "Use a smaller mesh or a larger target.")


def _dimension(name: str) -> re.Pattern[str]:
    """A dimension that is called `name`. A name inside parentheses is a mesh axis."""
    return re.compile(rf"(?<=[\[,])\s*{re.escape(name)}\s*(?=[@,\]])(?![^(]*\))")


def with_size(inputs: Inputs, name: str, size: int) -> Inputs:
    types = [
        _dimension(name).sub(str(size), text) if looks_like_type(text) else str(size) if text == name else text
        for text in inputs.types
    ]
    return dataclasses.replace(inputs, types=tuple(types))


def size_step(inputs: Inputs, name: str) -> int:
    """The smallest value of `name` that the mesh splits evenly. An `--inputs` function could split it any way."""
    mesh = parse_mesh(inputs.mesh)
    if inputs.maker:
        return math.prod(mesh.values())
    if not any(text == name or _dimension(name).search(text) for text in inputs.types):
        raise BadInput("usage", f"No --arg has a size called {name}.", f"Use it as in --arg 'f32[{name}@data,512]'.")
    step = 1
    for text in filter(looks_like_type, inputs.types):
        once, twice = (parse_type(_dimension(name).sub(str(n * math.prod(mesh.values())), text), mesh) for n in (1, 2))
        for axes, one, other in zip(once.spec, once.shape, twice.shape, strict=True):
            step = math.lcm(step, math.prod(mesh[axis] for axis in axes)) if one != other else step
    return step


def largest(measure: Callable[[int], tuple[bool, float | None]], most: int, slack: float = 0) -> tuple[int, int | None]:
    """The largest count found to fit (or 0), and the smallest found not to. `measure` gives (fits, share of the limit).

    Memory is close to a polynomial in a size, so a curve through the measurements nearest the limit predicts where
    it crosses. Padding makes steps, on which a curve creeps: so moves in one direction double, up to half the range.
    Sizes that take the same memory also show how wide a step is, and only the ends of steps are tried from then on.
    The search ends once the two are neighbours, or within `slack` of each other.
    """
    shares: dict[int, float] = {}
    low, high, count, streak, before = 0, None, 1, 0, None
    for _ in range(MAX_COMPILES):
        fits, share = measure(count)
        low, high = (count, high) if fits else (low, count)
        if share and fits == (share <= 1):
            shares[count] = share
        if (high and high - low <= max(1, slack * low)) or low == most:
            break
        curve, tile = _without_padding(shares)
        top = high - 1 if high else min(most, low * (_FIRST_GROWTH if len(shares) < 2 else _MAX_GROWTH))
        middle = math.isqrt(low * top) if top > _WIDE_RATIO * low else (low + top + 1) // 2
        streak, before = streak + 1 if fits == before else 0, fits
        least = max(1 << max(streak - 2, 0), int(slack * low))
        if high and (high not in shares or low not in shares or (streak > 1 and high > _CREEPING_RATIO * low)):
            count = middle
        else:
            count = _crossing(curve, low, high, top) if len(curve) > 1 else top
            count = max(count, min(low + least, middle)) if fits else min(count, max(top + 1 - least, middle))
        count = _end_of_step(min(max(count, low + 1), top), tile, low, top)
    return low, high


def _without_padding(shares: dict[int, float]) -> tuple[dict[int, float], int]:
    """The largest count of each level of memory, and the power of two that counts seem to be padded to."""
    levels = collections.defaultdict(list)
    for count in sorted(shares):
        levels[shares[count]].append(count)
    widths = [counts[-1] - counts[0] for counts in levels.values()]
    widest = max((width for width in widths if width < MAX_TILE), default=0)
    return {counts[-1]: share for share, counts in levels.items()}, 1 << widest.bit_length()


def _end_of_step(count: int, tile: int, low: int, top: int) -> int:
    """A multiple of `tile` near `count`, above `low` and up to `top`. With none left, the edge is likely at `low`."""
    first, last = (low // tile + 1) * tile, top // tile * tile
    if first <= last:
        return min(max(count // tile * tile, first), last)
    return low + 1 if low % tile == 0 else count


def _crossing(shares: dict[int, float], low: int, high: int | None, top: int) -> int:
    """The last count up to `top` at which a line, or a parabola that bends upwards, is within the limit."""
    nearest = sorted(shares, key=lambda count: (count not in (low, high), abs(math.log(shares[count])), -count))
    first, second, *others = nearest

    def slope(one: int, other: int) -> float:
        return (shares[other] - shares[one]) / (other - one)

    bend = max(0, (slope(second, others[0]) - slope(first, second)) / (others[0] - first)) if others else 0
    while low < top:
        at = (low + top + 1) // 2
        predicted = shares[first] + (at - first) * (slope(first, second) + bend * (at - second))
        low, top = (at, top) if predicted <= 1 + _ROUNDING else (low, at - 1)
    return low
