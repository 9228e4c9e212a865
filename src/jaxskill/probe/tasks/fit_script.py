"""Run a script on stand-in devices until it reaches its step, then compile that step for the target on request.

Options: `hardware` and `limit_bytes` describe the target, `step` names the function, and `plans` says that changed
steps may be asked for. The script never goes on from there, and none of its clean-up runs.
"""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypedDict

from .. import array_facts, frames
from ..diagnosis_records import STEPS, SavedStep
from ..frames import Frame, Stack
from ..hooks import events, internals, standins
from ..hooks.events import Bus, Program, Traceable
from ..program import retarget
from ..program.retarget import Argument, Compiled, StepRaised, TargetCompiler
from ..program.rewrites import NotApplicable, Policy, Rewriter, Rewritten, brief
from ..session import Finish, Session, Watch
from ..target import Refusal
from ..watchers.steps import Loop, StepFinder

MAX_CONSTANT_BYTES = 1 << 30
MAX_READ_BYTES = 4 << 30  # of hollow arrays, which the script may then write to its disk
MAX_NOTED_LINES = 20
PATIENCE_S = 60
_REMOTE_STORAGE = re.compile(r"\b(gs|gcs|s3a?|az|abfss?|hdfs)://")
_QUICK_COMPILES = "jax_disable_most_optimizations"
_DECIDING_READS = ("a truth test", "int()", "use as an index")


class Change(TypedDict):
    """How a plan differs from the step. The numbers are positions among the step's flattened arguments."""

    donate: list[int]
    shard: list[int]  # the state to shard
    batch: list[int]
    policy: Policy | None
    parts: int


class Request(TypedDict):
    name: str  # of the module's files in the run folder
    change: Change | None


@dataclass
class Applied:
    """What the edit for a change has to say."""

    rewritten: Rewritten | None = None
    jitted_at: Frame | None = None
    jitted_by: str | None = None  # the library whose `jit` it is, unless that is JAX
    has_stated_shardings: bool = False
    donated_arguments: list[int | str] = field(default_factory=list)  # as the caller passes them
    axis: str | None = None  # that the state is sharded over
    axis_size: int = 1
    is_new_mesh: bool = False
    shards_batch: bool = False


@dataclass
class Noted:
    """Something that the script did which the stand-ins cannot answer truly."""

    what: str
    at: Frame | None


@dataclass
class SetUp:
    mesh: dict[str, int]
    other_bytes: int | None  # on the first device, of the arrays that are no argument of the step
    other_at: Frame | None  # the line that made most of them
    peak_bytes: int
    peak_at: Frame | None
    noted: list[Noted]
    other_functions: list[str]  # that could have been meant, when the step was a guess


class _Script(TypedDict, total=False):
    set_up: SetUp
    applied: Applied


class ScriptCompiled(Compiled, _Script):
    pass


@dataclass
class _Call:
    function: Any
    options: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    traceable: Traceable

    def leaves(self) -> list[Any]:
        return self.traceable.flatten(self.args, self.kwargs).leaves

    def dynamic(self) -> dict[int | str, Any]:
        """The traced arguments by position or name, in the order of the jaxpr's inputs."""
        static = self.traceable.static_arguments(self.args, self.kwargs)
        given: list[tuple[int | str, Any]] = [*enumerate(self.args), *sorted(self.kwargs.items())]
        return {key: value for key, value in given if key not in static}

    def trace(self, replaced: dict[int, Any]) -> Any:
        """The jaxpr for this call, with other leaves at some positions."""
        tree, dynamic = sys.modules["jax"].tree, self.dynamic()
        leaves, structure = tree.flatten(list(dynamic.values()))
        values = tree.unflatten(structure, [replaced.get(index, leaf) for index, leaf in enumerate(leaves)])
        changed = dict(zip(dynamic, values, strict=True))
        args = [changed.get(position, value) for position, value in enumerate(self.args)]
        kwargs = {name: changed.get(name, value) for name, value in self.kwargs.items()}
        return standins.trace_again(self.function, self.options, args, kwargs)


class StepCatcher:
    """Keeps the call that was traced last, so that a `Step` can be made when it is lowered."""

    def __init__(self, bus: Bus) -> None:
        self._call: _Call | None = None
        bus.subscribe("step", events.TraceEnded, self._traced)
        bus.subscribe("step", events.Dispatch, self._forget)

    def _traced(self, event: events.TraceEnded) -> None:
        trace = event.trace
        is_plain_call = trace.outermost and trace.jaxpr is not None
        self._call = (
            _Call(trace.callable, trace.options, trace.args, trace.kwargs, trace.traceable) if is_plain_call else None
        )

    def _forget(self, event: events.Dispatch) -> None:
        self._call = None

    def step(self, event: events.LoweringStarted) -> Step:
        program, call = event.program, self._call
        is_its_call = call and program.trace and program.trace.traceable is call.traceable
        if not (call and is_its_call and len(call.leaves()) == len(program.inputs)):
            call = None
        return Step(program, standins.Lowering(event), call)


class Step:
    """A function as the script was about to compile it. `call` is None when it cannot be traced again."""

    def __init__(self, program: Program, lowering: standins.Lowering, call: _Call | None) -> None:
        self.program, self.lowering, self.call = program, lowering, call
        self.leaves = call.leaves() if call else []
        self.made: list[Stack] = [internals.made_at(leaf) for leaf in self.leaves]
        self.differentiates = any(
            internals.is_backward(equation) for part in program.parts for equation in internals.opened(part).eqns
        )
        self.constant_bytes = internals.constant_bytes(program.parts)

    @property
    def mesh(self) -> Any:
        meshes = (getattr(one, "mesh", None) for one in (*self.lowering.in_shardings, *self.lowering.out_shardings))
        return max(filter(None, meshes), key=lambda mesh: mesh.size, default=None)

    def compile(
        self, compiler: TargetCompiler, rewriter: Rewriter | None, request: Request, folder: str
    ) -> ScriptCompiled:
        lowering, program = self.lowering, self.program
        jaxpr, donated = lowering.jaxpr, lowering.donated
        shardings, results = lowering.in_shardings, lowering.out_shardings
        applied, stood_in = Applied(), set[str]()
        if change := request["change"]:
            self._describe_jit(applied, change["donate"])
            donated = [is_donated or index in change["donate"] for index, is_donated in enumerate(donated)]
            if change["shard"]:
                shardings, results = self._sharded(change, applied, compiler.devices)
            jaxpr = self._traced_again(change, shardings, rewriter, applied)
        with standins.without_callbacks(stood_in.add):
            lowered = lowering.again(jaxpr, shardings, results, donated, compiler.platform)
        stem = os.path.join(folder, request["name"])
        result, _ = compiler.compile(lambda options: standins.compile_on(compiler.devices, lowered, options), stem)
        used, devices = standins.used_inputs(lowered), standins.device_count(lowered)
        arguments: list[Argument] = [
            {
                **retarget.array_facts_of(name, aval, sharding),
                "donated": donated[index],
                "stated": sharding is not None,
                "unused": index not in used,
            }
            for index, (name, aval, sharding) in enumerate(
                zip(program.input_names, program.inputs, shardings, strict=True)
            )
        ]
        reply = ScriptCompiled(
            **result,  # type: ignore[typeddict-item]  # the keys that it lacks are optional
            hardware=compiler.describe(),
            devices_used=devices,
            arguments=arguments,
            outputs=[
                retarget.array_facts_of(f"result[{index}]", aval, None)
                for index, aval in enumerate(program.outputs)
                if hasattr(aval, "shape")
            ],
            stood_in=sorted(stood_in),
            applied=applied,
        )
        if not change:
            reply["step"] = self.save(reply, stem, used)
        return reply

    def save(self, reply: Compiled, stem: str, used: set[int] | None) -> SavedStep:
        from ..program.outline import save_step

        program, devices = self.program, reply["hardware"]
        program.kept = used if used is not None else program.kept
        saved = save_step(
            program, self.lowering.jaxpr, self.lowering.in_shardings, self.made, reply["devices_used"] or 1, stem
        )
        saved.platform, saved.device_kind = devices["platform"], devices["kind"]
        saved.limit_bytes = devices["limit_bytes"]
        if file := reply["proto"] or reply["hlo"]:
            saved.hlo = os.path.basename(file)
        if sizes := reply["assigned"] or reply["memory"]:
            saved.count_memory(sizes["argument"], sizes["output"], sizes["alias"], sizes["temp"])
        return saved

    def _describe_jit(self, applied: Applied, donate: Sequence[int]) -> None:
        traceable = self.program.trace.traceable if self.program.trace else Traceable()
        applied.jitted_at = next(iter(traceable.made_at), None) or self.program.function.source
        applied.has_stated_shardings = any(self.lowering.out_shardings)
        if self.call is None:
            return
        if traceable.is_pmap or not traceable.by_user:
            wrappers = (str(type(leaf).__module__) for leaf in (self.call.function, *self.call.args))
            inner = getattr(getattr(self.call.function, "__code__", None), "co_filename", "")
            names = " ".join([inner, *wrappers])
            library = next((name for name in ("equinox", "nnx") if name in names), None)
            applied.jitted_by = "pmap" if traceable.is_pmap else library
        start = 0
        for key, value in self.call.dynamic().items():
            end = start + len(sys.modules["jax"].tree.leaves(value))
            if any(start <= index < end for index in donate) or any(self.lowering.donated[start:end]):
                applied.donated_arguments.append(key)
            start = end

    def _sharded(self, change: Change, applied: Applied, targets: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Shard the state along the batch's mesh axis, and the batch too if it is not yet."""
        import jax

        if any(one.primitive.name == "shard_map" for one in internals.opened(self.lowering.jaxpr).eqns[:1]):
            raise NotApplicable("the step is one `shard_map` or `pmap`, which fixes the layout of its state")
        mesh, old, avals = self.mesh, self.lowering.in_shardings, self.program.inputs
        if mesh is None or mesh.size == 1:
            stand_ins = jax.devices()  # a function is lowered for the target's own devices, and has none
            devices = stand_ins if len(stand_ins) == len(targets) else targets
            mesh, applied.is_new_mesh = jax.sharding.Mesh(devices, ("data",)), True
            old = [None] * len(old)
        specs = [_entries(sharding, len(aval.shape)) for sharding, aval in zip(old, avals, strict=True)]
        batch_axes = [specs[index][0] for index in change["batch"] if specs[index][0] in mesh.axis_names]
        axis = max(batch_axes or mesh.axis_names, key=lambda name: mesh.shape[name])
        applied.axis, applied.axis_size = str(axis), mesh.shape[axis]
        shardings = [one or jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()) for one in old]
        for index in (*change["shard"], *change["batch"]):
            shape, spec, is_batch = avals[index].shape, specs[index], index in change["batch"]
            free = [
                n for n in range(1 if is_batch else len(shape)) if spec[n] is None and shape[n] % mesh.shape[axis] == 0
            ]
            if free and not any(axis == entry or (isinstance(entry, tuple) and axis in entry) for entry in spec):
                spec[max(free, key=shape.__getitem__)] = axis
                shardings[index] = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
                applied.shards_batch |= is_batch
        if all(shardings[index] == old[index] for index in change["shard"]) or mesh.shape[axis] == 1:
            raise NotApplicable(
                f"the state is sharded over `{axis}` already, or cannot be split {mesh.shape[axis]} ways"
            )
        return shardings, [None] * len(self.lowering.out_shardings)

    def _traced_again(self, change: Change, shardings: list[Any], rewriter: Rewriter | None, applied: Applied) -> Any:
        import jax

        avals, call, parts = self.program.inputs, self.call, change["parts"]
        # With explicit mesh axes, a sharding is part of an array's type.
        is_retyped = change["shard"] and self.mesh and any(kind.name == "Explicit" for kind in self.mesh.axis_types)
        if not (change["policy"] or parts > 1 or is_retyped):
            return self.lowering.jaxpr
        if call is None or rewriter is None:
            raise NotApplicable("the step is called under another transformation, so it cannot be traced by itself")

        def typed(index: int, shape: Sequence[int]) -> Any:
            return jax.ShapeDtypeStruct(shape, avals[index].dtype, sharding=shardings[index])

        whole = {
            index: typed(index, avals[index].shape) for index in (*change["shard"], *change["batch"]) if is_retyped
        }
        if not (change["policy"] or parts > 1):
            return call.trace(whole)
        axis = 1 if applied.jitted_by == "pmap" else 0  # which has an axis for its devices first

        def smaller(index: int) -> Any:
            shape = list(avals[index].shape)
            on_device = shardings[index].shard_shape(tuple(shape)) if shardings[index] else shape
            if len(shape) <= axis or on_device[axis] % parts:
                raise NotApplicable(f"a device's part of the batch cannot be split {parts} ways")
            shape[axis] //= parts
            return typed(index, shape)

        small = {**whole, **{index: smaller(index) for index in change["batch"] if parts > 1}}
        jaxpr, applied.rewritten = rewriter.trace(
            lambda: call.trace(whole), lambda: call.trace(small), change["policy"], parts
        )
        return jaxpr


def _entries(sharding: Any, rank: int) -> list[Any]:
    spec = internals.partitions(sharding.spec) if hasattr(sharding, "spec") else ()
    return [*spec, *[None] * rank][:rank]


def answer_plan(step: Step, compiler: TargetCompiler, rewriter: Rewriter | None, request: Request, folder: str) -> Any:
    """A change that cannot be made is an answer too."""
    try:
        return step.compile(compiler, rewriter, request, folder)
    except NotApplicable as reason:
        return StepRaised(error=str(reason))
    except Exception as error:
        return StepRaised(error=f"with this change, the step raises {brief(error)}")


class StandInRun:
    def __init__(self, session: Session) -> None:
        self._session, self._wanted = session, session.options["step"]
        self._compiler = TargetCompiler(session.options["hardware"], session.options["limit_bytes"])
        self._largest: Step | None = None  # among the functions that do not differentiate
        self._others: dict[Frame | None, int] | None = None  # the arrays that were alive beside its arguments
        self._names: set[str] = set()
        self._noted: list[Noted] = []
        self._read_bytes = 0
        self._hollow: standins.HollowArrays | None = None
        self._serving = threading.Lock()
        self._watch = Watch(session, {"step": self._or_abort(self._start)})

    def _or_abort(self, listener: Callable[[Any], None]) -> Callable[[Any], None]:
        """Other commands let the program go on when a hook fails. Here it would then allocate its state, and train."""

        def listen(event: Any) -> None:
            try:
                listener(event)
            except Exception as error:
                self._session.abort(error)

        return listen

    def _start(self, bus: Bus) -> None:
        options = self._session.options
        standins.stand_in_for(options["platform"], self._note)
        self._rewriter = Rewriter() if options["plans"] else None
        self._catcher = StepCatcher(bus)
        self._finder = StepFinder(bus, "step", self._stepped)
        bus.subscribe("step", events.LoweringStarted, self._or_abort(self._lowering))
        bus.subscribe("step", events.HostRead, self._or_abort(self._read))
        self._hollow = standins.HollowArrays()
        self._was_quick = sys.modules["jax"].config.read(_QUICK_COMPILES)
        sys.modules["jax"].config.update(_QUICK_COMPILES, True)  # little of what the set-up compiles will run

    def _note(self, what: str) -> None:
        noted = Noted(what, next(iter(frames.user_stack()), None))
        if noted not in self._noted and sum(one.what == what for one in self._noted) < MAX_NOTED_LINES:
            self._noted.append(noted)

    def _read(self, read: events.HostRead) -> None:
        if not (read.how and self._hollow and self._hollow.is_hollow(read.array)):
            return
        self._note("decided" if read.how in _DECIDING_READS else "read")
        self._read_bytes += internals.size_bytes(read.array) if "NumPy" in read.how else 0
        if self._read_bytes <= standins.SMALL_BYTES:
            return
        line = next((f" at line {frame.line}" for frame in frames.user_stack()), "")
        hint = "Turn off the checkpoint before the first step for this run, or give it a local folder."
        if self._read_bytes > MAX_READ_BYTES:
            message = f"Before its step, the script copies more than {MAX_READ_BYTES >> 30} GiB to the host{line}."
            raise Refusal(
                "reads-state", message, "Turn off the checkpoint before the first step for this run.", exit_code=4
            )
        if remote := _REMOTE_STORAGE.search(" ".join([*sys.argv, self._sources])):
            message = (
                f"The script copies values that were not computed to the host{line}, and it names {remote[0]} storage, "
                "which cannot be isolated. It was stopped before it could write them there."
            )
            raise Refusal("reads-state", message, hint, exit_code=4)

    def _lowering(self, event: events.LoweringStarted) -> None:
        function = event.program.function
        if function.kind == "op" and function.name != self._wanted:
            return
        self._names.add(function.name)
        step = self._catcher.step(event)
        is_the_step = function.name == self._wanted if self._wanted else step.differentiates
        is_largest = self._largest is None or event.program.footprint >= self._largest.program.footprint
        if is_the_step or (is_largest and not self._wanted):
            self._others = _other_arrays(step.leaves) if step.call else None
            if is_the_step:
                self._serve(step)
            step.call, step.leaves, self._largest = None, [], step  # the script must be able to free its arguments

    def _stepped(self, loop: Loop, call: events.Dispatch) -> None:
        """A script may sample or evaluate for a while before it trains."""
        if self._largest and self._finder.has_lasted(loop):
            is_patient = loop.last_at - loop.first_at < PATIENCE_S and re.search(r"grad\b|vjp\b|optax", self._sources)
            if not is_patient:
                self._serve(self._largest)

    @functools.cached_property
    def _sources(self) -> str:
        """The text of all the user's modules."""
        files = {str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())}
        return "".join(line for file in files if frames.is_user_file(file) for line in linecache.getlines(file))

    def finish(self, crash: BaseException | None) -> None:
        """The script has ended without differentiating."""
        decided = next((noted.at for noted in self._noted if noted.what in ("decided", "read") and noted.at), None)
        if crash is not None or self._session.exit_status:
            if decided:
                message = f"From line {decided.line} on, the script read values that were not computed, and were zeros."
                self._session.warn("stand-in-values", f"{message} That may be why it failed.")
            return
        if self._largest and not (self._wanted or self._session.is_alone):  # a later process may have the real step
            hint = f"Name the step with --step. One process compiled {', '.join(sorted(self._names)[:10])}."
            raise Refusal("no-step", "No process of the command compiled a function that differentiates.", hint)
        if self._largest:
            with self._watch.bus.busy():
                self._serve(self._largest)
        if self._wanted:
            message = f"The script ended without compiling a function named {self._wanted!r}."
            raise Refusal(
                "no-step", message, "Name a jitted function.", wrong=self._wanted, choices=sorted(self._names)
            )
        hint = (
            "Put the step under jax.jit. `pmap` before jax 0.8 is not seen. To follow workers, use `-- python SCRIPT`."
        )
        raise Refusal("no-step", "The script ended without compiling a jitted function.", hint)

    def _serve(self, step: Step) -> NoReturn:
        self._serving.acquire()  # another thread of the script waits here for ever
        try:
            if step.constant_bytes > MAX_CONSTANT_BYTES:
                message = f"`{step.program.function.name}` closes over {step.constant_bytes >> 20:,} MiB of arrays."
                hint = "They would be copied into the compiled program. Pass them as arguments."
                raise Refusal("large-constants", message, hint)
            set_up = self._set_up(step)
            sys.modules["jax"].config.update(_QUICK_COMPILES, self._was_quick)
            self._session.serve(lambda request: self._answer(step, set_up, request))
        except Exception as error:
            self._session.abort(error)
        self._session.stop_program()

    def _answer(self, step: Step, set_up: SetUp, request: Request) -> ScriptCompiled | StepRaised:
        folder = self._session.folder
        if request["change"]:
            return answer_plan(step, self._compiler, self._rewriter, request, folder)
        self._compiler.describe()  # a target that is unavailable is no fault of the step's
        try:
            reply = step.compile(self._compiler, None, request, folder)
        except Exception as error:
            message = f"The step cannot be compiled for the target. {type(error).__name__}: {error}"[:900]
            hint = "A kernel that needs the device or its libraries cannot be compiled here. Try --target cpu:N."
            raise Refusal("cannot-compile", message, hint, exit_code=4) from None
        self._session.keep(STEPS, lambda: [reply["step"]])
        return {**reply, "set_up": set_up}

    def _set_up(self, step: Step) -> SetUp:
        assert self._hollow is not None
        others, is_guess = self._others, not (self._wanted or step.differentiates)
        return SetUp(
            mesh={str(axis): size for axis, size in step.mesh.shape.items()} if step.mesh else {},
            other_bytes=None if others is None else sum(others.values()),
            other_at=max(others, key=others.__getitem__) if others else None,
            peak_bytes=self._hollow.peak_bytes,
            peak_at=next(iter(self._hollow.peak_stack), None),
            noted=self._noted,
            other_functions=sorted(self._names - {step.program.function.name}) if is_guess else [],
        )


def _other_arrays(arguments: Sequence[Any]) -> dict[Frame | None, int]:
    """By the line that made them, the bytes on the first device of the live arrays that are not among these."""
    census, first = array_facts.Census(), array_facts.device_name(sys.modules["jax"].devices()[0])
    stored = (internals.storage(internals.ref_contents(leaf)) for leaf in arguments)
    counted = {buffer for one in stored if type(one) is internals.array_class() for buffer in census.buffers(one)}
    found: dict[Frame | None, int] = {}
    for array in internals.live_arrays():
        new = [buffer for buffer in census.buffers(array) if buffer not in counted and buffer.device == first]
        counted.update(new)
        at = next(iter(internals.made_at(array)), None)
        found[at] = found.get(at, 0) + sum(buffer.size for buffer in new if not buffer.on_host)
    return found


def main(session: Session) -> None:
    finish = follow(session)
    finish(session.run_target())


def follow(session: Session) -> Finish:
    retarget.require_compiler(session.options["hardware"]["kind"], session.warn)
    return StandInRun(session).finish
