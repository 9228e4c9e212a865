"""The hooks on tracing, lowering, compiling and dispatching, and the bookkeeping that ties their events together."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

from .. import frames
from ..frames import Frame, Stack
from ..host import now
from ..records import FunctionKind
from . import events, internals
from .arrays import hold_constant
from .events import Bus, Dispatch, Function, Program, Site, Trace, Traceable
from .internals import private
from .patching import Hook, Steps, assign, on_undo

MAX_SITES = 20_000
MAX_PROGRAMS_BY_KEY = 64  # of one function object; calls of later ones are looked up by their shapes
MAX_EXECUTABLES = 4096
MAX_UNCOMPILED = 64  # lowerings that wait for their compilation
KEPT_CONSTANT_BYTES = 1 << 20
MAX_DISPATCH_S = 500e-6  # a longer pause before an eager operation is the program's own work, or the device's
LIBRARY_OP_EQUATIONS = 20  # a library's jitted helper up to this size counts as one eager operation
MAX_ADOPTIONS = 100  # calls of an earlier function, whose programs are looked up in JAX's caches
SEARCHED_EQUATIONS = 200  # for the user's function, in a jaxpr that a library's wrapper made

EVENTS = (
    events.JitMade,
    events.TraceStarted,
    events.TraceEnded,
    events.LoweringStarted,
    events.Lowered,
    events.CompileStarted,
    events.Compiled,
    events.DispatchStarted,
    events.Dispatch,
    events.SampledDispatch,
)
_BODY_POSITIONS = {"scan": 0, "map": 0, "fori_loop": 2, "while_loop": 1, "cond": 1}
_CONTROL_FLOW_PRIMITIVES = ("scan", "while", "cond")
_JIT_API_FILES = ("/api.py", "/pjit.py", "/traceback_util.py", "/pmap.py", "/linear_util.py")
_PLUMBING_FILES = ("/indexing.py", "/random.py", "/random/", "/prng.py", "/scatter.py", "/array.py")


class _Thread(threading.local):
    trace: Trace | None = None  # the last one, until it is lowered
    program: Program | None = None  # the one that is being lowered
    from_cache = False


class JitHooks:
    """With `eager_ops` false, eager operations emit no Dispatch, which makes them cheaper."""

    def __init__(self, bus: Bus, *, eager_ops: bool) -> None:
        self._bus, self._eager_ops = bus, eager_ops
        self._thread = _Thread()
        self._hooks: list[Hook] = []
        self._functions: dict[tuple[Any, ...], Function] = {}
        self._by_name: dict[str, Function] = {}
        self._traceables: weakref.WeakKeyDictionary[Any, Traceable] = weakref.WeakKeyDictionary()
        self._jitted: dict[int, tuple[Function, Traceable | None, object]] = {}
        self._executables: dict[int, tuple[Function, Program | None]] = {}
        self._uncompiled: deque[Program] = deque(maxlen=MAX_UNCOMPILED)
        self._sites: dict[tuple[Function, int, int], Site] = {}
        self._last_dispatch = now()
        self._fast_calls = self._announced_compiles = 0
        self._is_late = "jax" in sys.modules  # so the program may have jitted, and compiled, functions already
        self._adoptions: weakref.WeakKeyDictionary[Traceable, int] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        jax, bus = sys.modules["jax"], self._bus
        self._hook("pjit", "_cpp_pjit", self._making_jit)
        self._hook("pjit", "_infer_params", self._staging)
        self._hook("interpreters.pxla", "lower_sharding_computation", self._lowering)
        self._compile_hook = self._hook("compiler", "compile_or_get_cached", self._compiling)
        if bus.wants(events.Lowered):
            self._hook("interpreters.mlir", "lower_jaxpr_to_module", self._making_stablehlo)
        self._slow_hook = None
        if bus.wants(events.Dispatch, events.SampledDispatch):
            self._slow_hook = self._hook("interpreters.pxla", "ExecuteReplicated.__call__", self._slow_call)
            self._attempt(lambda: _set_post_hook(self._fast_call))
        for name in _BODY_POSITIONS:
            self._attempt(functools.partial(self._hook_control_flow, name))
        jax.monitoring.register_event_listener(self._announced)
        jax.monitoring.register_event_duration_secs_listener(self._announced)
        on_undo(self._stop_hearing_announcements)

    def _stop_hearing_announcements(self) -> None:
        """Old JAX has no public way to do this."""
        for name in ("_event_listeners", "_event_duration_secs_listeners"):
            listeners = getattr(private("monitoring"), name, [])
            listeners[:] = [listener for listener in listeners if listener != self._announced]

    def _failed(self, error: Exception) -> None:
        self._bus.source_failed(EVENTS, error)

    def _attempt(self, install: Callable[[], Any]) -> Any:
        try:
            return install()
        except Exception as error:
            self._failed(error)
            return None

    def _hook(self, module: str, path: str, steps: Callable[..., Steps]) -> Hook | None:
        def install() -> Hook:
            *owners, name = path.split(".")
            self._hooks.append(Hook(functools.reduce(getattr, owners, private(module)), name, steps, self._failed))
            return self._hooks[-1]

        return self._attempt(install)

    def _hook_control_flow(self, name: str) -> None:
        Hook(sys.modules["jax"].lax, name, functools.partial(self._control_flow, name), self._failed)

    def _announced(self, event: str, *args: Any, **kwargs: Any) -> None:
        """What JAX itself publishes, which does not depend on any patch."""
        if event.endswith("/cache_hits"):
            self._thread.from_cache = True
        elif event.endswith("/backend_compile_duration"):
            self._announced_compiles += 1

    def verify(self) -> None:
        """Report hooks that are installed, but that JAX goes around. The bus must be closed.

        If one has never fired, that may be the program's doing, so a tiny function is run to see whether it can.
        """
        if self._compile_hook and (missed := self._announced_compiles - self._compile_hook.fired) > 0:
            self._failed(RuntimeError(f"JAX compiled {missed} times without the hook on its compiler firing"))
        unproven = [hook for hook in self._hooks if not (hook.fired and hook.is_in_place)]
        if not unproven and (self._fast_calls or not self._slow_hook):
            return
        fired_before, calls_before = [hook.fired for hook in unproven], self._calls_seen()
        calls_made = _run_a_tiny_function()
        for hook, before in zip(unproven, fired_before, strict=True):
            if hook.fired == before:
                self._failed(RuntimeError(f"the hook on `{hook.name}` does not fire"))
        if self._slow_hook and self._calls_seen() - calls_before < calls_made:
            self._failed(RuntimeError("the hook on JAX's fast dispatch does not fire"))

    def _calls_seen(self) -> int:
        return self._fast_calls + (self._slow_hook.fired if self._slow_hook else 0)

    # Tracing

    def _traceable(self, function: Any) -> Traceable:
        try:
            return self._traceables.get(function) or self._traceables.setdefault(function, Traceable())
        except TypeError:  # it cannot be hashed or weakly referenced
            return Traceable()

    def _note_if_earlier(self, function: Any, traceable: Traceable) -> None:
        """Its definition stands in for the line that jitted it, which ran before the watch began."""
        if self._is_late and not (traceable.made_at or traceable.is_earlier):
            traceable.is_earlier, defined = True, _definition(function)
            if defined is None or not frames.is_jax_file(defined.file):
                traceable.by_user = defined is not None and frames.is_user_file(defined.file)
                traceable.made_at = [defined] if defined and traceable.by_user else frames.user_stack()

    def _making_jit(self, function: Any, /, *args: Any, **kwargs: Any) -> Steps:
        if not self._bus.is_listening:
            return
        maker, is_pmap = _jit_maker()  # some releases make a pmap's jit anew at each call
        if maker and (is_pmap or not frames.is_jax_file(maker.f_code.co_filename)):
            traceable = self._traceable(function)
            traceable.made_at, traceable.is_pmap = frames.user_stack(maker), is_pmap
            traceable.by_user = frames.is_user_file(maker.f_code.co_filename)
            if not is_pmap:  # JAX jits a wrapper of its own, whose name means nothing to the user
                self._bus.emit(events.JitMade(private("util").fun_name(function)))
        yield

    def _staging(self, function: Any, options: Any, args: Any, kwargs: Any, /, *more: Any, **named: Any) -> Steps:
        if self._bus.thread.tracing or not self._bus.is_listening or (self._thread.trace and _is_expanding()):
            return
        traceable = self._traceable(function)
        self._note_if_earlier(function, traceable)
        traceable.static_positions, traceable.static_names = options.static_argnums, options.static_argnames
        trace = self._begin_trace(Trace(function, args, kwargs, traceable, internals.outside_trace(), options))
        try:
            staged = yield
            trace.jaxpr = staged[0].params["jaxpr"]
        finally:
            self._leave_trace(trace)

    def _control_flow(self, name: str, /, *args: Any, **kwargs: Any) -> Steps:
        """Outside jit, these trace their body and compile it as a program of its own."""
        position = _BODY_POSITIONS[name]
        if self._bus.thread.tracing or not self._bus.is_listening or len(args) <= position:
            return
        if internals.outside_trace():
            body = args[position]
            trace = self._begin_trace(Trace(body, (), {}, self._traceable(body), outermost=True, control_flow=name))
            try:
                yield
            finally:
                self._leave_trace(trace)

    def _begin_trace(self, trace: Trace) -> Trace:
        self._bus.emit(events.TraceStarted(trace))
        self._bus.thread.tracing, self._thread.trace, trace.started = True, trace, now()
        return trace

    def _leave_trace(self, trace: Trace) -> None:
        self._bus.thread.tracing = False
        if trace.seconds is None:
            self._end_trace(trace)

    def _end_trace(self, trace: Trace) -> None:
        trace.seconds = now() - trace.started
        if trace.outermost:
            self._bus.totals.trace_s += trace.seconds
        try:
            self._bus.emit(events.TraceEnded(trace))
            if trace.outermost and trace.jaxpr is not None:
                trace.cache_key = trace.traceable.flatten(trace.args, trace.kwargs).cache_key()
        finally:
            trace.callable, trace.args, trace.kwargs = None, (), {}

    # Lowering and compiling

    def _lowering(self, jaxpr: Any, api: str, name: str, /, *args: Any, **kwargs: Any) -> Steps:
        if not self._bus.is_listening:
            return
        donated = args[4] if len(args) > 4 else kwargs.get("donated_invars", ())
        program = self._new_program(jaxpr, name, donated, self._take_trace(jaxpr, name))
        self._bus.emit(events.LoweringStarted(program, (jaxpr, api, name, *args), kwargs))
        outer, self._thread.program, start = self._thread.program, program, now()
        try:
            lowered = yield
        finally:
            self._thread.program = outer
        seconds = now() - start
        self._bus.totals.compile_s += seconds
        program.seconds += seconds
        self._await_compilation(program, lowered)

    def _await_compilation(self, program: Program, lowered: Any) -> None:
        program.hoisted = [(value.shape, value.dtype) for value in getattr(lowered, "const_args", ())]
        program.kept = getattr(lowered, "compile_args", {}).get("kept_var_idx")
        self._uncompiled.append(program)

    def _take_trace(self, jaxpr: Any, name: str) -> Trace | None:
        """This thread's last trace, if it is the one that made this jaxpr."""
        trace = self._thread.trace
        if trace is None:
            return None
        if trace.control_flow and name in _CONTROL_FLOW_PRIMITIVES:
            if trace.seconds is None:
                self._end_trace(trace)
        elif trace.seconds is None:  # the trace evaluates something as it goes
            return None
        self._thread.trace = None
        traced, trace.jaxpr = trace.jaxpr, None
        if traced is not jaxpr:  # a transformation has rewritten it
            trace.cache_key = None
            if traced is not None and internals.definition_of(traced) != internals.definition_of(jaxpr):
                return None
        return trace

    def _new_program(self, jaxpr: Any, name: str, donated: Sequence[bool], trace: Trace | None) -> Program:
        stack, parts = frames.user_stack(), internals.nested(jaxpr)
        function = self._function(parts, name, trace, stack)
        if trace:
            trace.traceable.function = function
        inputs, outputs = list(jaxpr.in_avals), list(jaxpr.out_avals)
        names = internals.argument_names(jaxpr)
        if len(names) != len(inputs):
            names = [None] * len(inputs)
        return Program(
            name=name,
            function=function,
            stack=stack,
            trace=trace,
            jaxpr=_keep_jaxpr(parts),
            parts=parts,
            inputs=inputs,
            outputs=outputs,
            input_names=[label or f"#{index}" for index, label in enumerate(names)],
            donated=list(donated) if len(donated) == len(inputs) else [False] * len(inputs),
            footprint=sum(map(internals.size_bytes, [*inputs, *outputs])),
            seconds=(trace and trace.seconds) or 0.0,
        )

    def _function(self, parts: list[Any], name: str, trace: Trace | None, stack: Stack) -> Function:
        """The function that a jaxpr belongs to. This is the one place that names it, and decides its kind."""
        traceable = trace.traceable if trace else Traceable()
        defined = internals.definition_of(parts[0])
        from_jax = defined is None or frames.is_jax_file(defined.file)
        is_control_flow = from_jax and name in _CONTROL_FLOW_PRIMITIVES
        source = defined if defined and frames.is_user_file(defined.file) else None
        if source is None and (is_control_flow or traceable.made_at):
            source = _users_function_inside(parts)
        is_large_helper = not from_jax and len(parts[0].eqns) > LIBRARY_OP_EQUATIONS
        kind: FunctionKind
        anchor: object
        lowered_as = name
        if is_control_flow:
            kind, name, anchor = "loop", (trace and trace.control_flow) or name, tuple(stack[:1])
        elif source or traceable.by_user or traceable.is_pmap or is_large_helper:
            kind, anchor = "jit", source or tuple(stack[:1])
            if traceable.is_pmap:
                name = source.function if source else "pmap"
        else:
            kind, anchor = "op", None
        function = self._functions.setdefault((name, kind, anchor), Function(name, kind, source))
        self._by_name[lowered_as] = function
        return function

    def _named(self, name: str, *, is_users: bool) -> Function:
        """A function that was not seen being lowered."""
        name = frames.plain_name(name)
        if name not in self._by_name or (is_users and self._by_name[name].kind == "op"):
            self._by_name[name] = Function(name, "jit" if is_users else "op", None)
        return self._by_name[name]

    def _making_stablehlo(self, name: str, jaxpr: Any, /, *args: Any, **kwargs: Any) -> Steps:
        if self._bus.is_listening:
            module = (yield).module
            self._bus.emit(events.Lowered(internals.module_name(module), self._thread.program, jaxpr, module))

    def _compiling(self, backend: Any, stablehlo: Any, /, *args: Any, **kwargs: Any) -> Steps:
        if not self._bus.is_listening:
            return
        name, totals = internals.module_name(stablehlo), self._bus.totals
        self._bus.emit(events.CompileStarted(name))
        self._thread.from_cache, start = False, now()
        totals.compiling += 1
        try:
            executable = yield
        finally:
            totals.compiling -= 1
        seconds = now() - start
        totals.compile_s += seconds
        totals.compiles += 1
        program = self._take_program(name)
        if program:
            program.seconds += seconds
        else:
            totals.unexplained_compiles += name.startswith("pmap")
        function = program.function if program else self._named(name, is_users=name.startswith("pmap"))
        self._announce(events.Compiled(name, function, program, executable, seconds, self._thread.from_cache))

    def _announce(self, event: events.Compiled) -> None:
        function, program, executable = event.function, event.program, event.executable
        self._executables.pop(id(executable), None)
        if len(self._executables) >= MAX_EXECUTABLES:
            del self._executables[next(iter(self._executables))]
        self._executables[id(executable)] = function, program
        self._bus.emit(event)
        if program:
            program.parts = []

    def _take_program(self, module: str) -> Program | None:
        """The latest lowering that this module comes from, which from now on counts as one of its function's."""
        letters = _letters(module)
        program = next((one for one in reversed(self._uncompiled) if _letters(one.name) in letters), None)
        if program is None:
            return None
        self._uncompiled.remove(program)
        function, trace = program.function, program.trace
        function.programs.append(program)
        function.footprint = max(function.footprint, program.footprint)
        # This is not done at lowering, because a lowering may end in an executable that JAX already has.
        if trace and trace.cache_key is not None and len(trace.traceable.programs) < MAX_PROGRAMS_BY_KEY:
            trace.traceable.programs[trace.cache_key] = program
        return program

    def _adopt(self, jitted: Any, traceable: Traceable, args: Any, kwargs: Any) -> None:
        """Get a program that was compiled before the watch began from JAX's caches. None of the user's code runs."""
        self._adoptions[traceable] = self._adoptions.get(traceable, 0) + 1
        if traceable.flatten(args, kwargs).cache_key() in traceable.programs:
            return
        name = _dispatcher_name(jitted)
        try:
            with private("config").no_tracing(True):
                traced = jitted.trace(*args, **kwargs)
            with self._bus.busy():
                lowered = traced.lower()
                executable = lowered.compile().runtime_executable()
            donated = [argument.donated for argument in sys.modules["jax"].tree.leaves(lowered.args_info)]
            trace = self._thread.trace
            jaxpr = trace.jaxpr if trace else traced.jaxpr
            self._await_compilation(
                self._new_program(jaxpr, name, donated, self._take_trace(jaxpr, name)), lowered._lowering
            )
            self._announce_earlier(executable)
        except Exception:
            self._adoptions[traceable] = MAX_ADOPTIONS
            self._bus.gap("calls", f"`{name}` was compiled before the watch began, and JAX no longer has its jaxpr.")

    def _announce_earlier(self, executable: Any) -> None:
        name = executable.hlo_modules()[0].name
        if program := self._take_program(name):
            program.seconds = 0.0
            for watcher in ("learning", "baked") if program.function.kind != "op" else ():
                reason = (
                    "What only tracing shows, such as gradients, was not seen for functions traced before the watch."
                )
                self._bus.gap(watcher, reason)
            self._announce(events.Compiled(name, program.function, program, executable, 0.0, False, is_earlier=True))

    # Dispatching

    def _slow_call(self, runner: Any, /, *args: Any, **kwargs: Any) -> Steps:
        if not self._bus.is_listening:
            return
        executable, totals = runner.xla_executable, self._bus.totals
        if self._is_late and self._uncompiled and id(executable) not in self._executables:
            self._announce_earlier(executable)  # it was lowered again, and JAX had the executable
        trace = self._thread.trace
        is_users = trace is not None and trace.seconds is not None and self._is_late and bool(trace.traceable.made_at)
        function, program = self._executables.get(id(executable)) or (self._named(runner.name, is_users=is_users), None)
        if trace and trace.seconds is not None:  # its program was found in a cache, and so it is never lowered
            trace.traceable.function, self._thread.trace = trace.traceable.function or function, None
        self._bus.emit(events.DispatchStarted(function, program, executable, args))
        totals.dispatching += 1
        try:
            results = yield
        finally:
            totals.dispatching -= 1
        if program:
            program.calls += 1
        self._dispatched(function, None, program, args, {}, results)

    def _fast_call(self, jitted: Any, args: Any, kwargs: Any, result: Any, /, *more: Any, **named: Any) -> None:
        self._fast_calls += 1
        if self._bus.is_listening:
            try:
                function, traceable, _ = self._jitted.get(id(jitted)) or self._meet(jitted, args, kwargs)
                if traceable and traceable.is_earlier and self._adoptions.get(traceable, 0) < MAX_ADOPTIONS:
                    self._adopt(jitted, traceable, args, kwargs)
                self._dispatched(function, traceable, None, args, kwargs, result)
            except Exception as error:
                self._failed(error)

    def _meet(self, jitted: Any, args: Any, kwargs: Any) -> tuple[Function, Traceable | None, object]:
        inner = getattr(jitted, "_fun", None)  # None for functions that were compiled ahead of time
        traceable = None if inner is None else self._traceable(inner)
        if traceable and not traceable.function:
            self._note_if_earlier(inner, traceable)
            if traceable.is_earlier:
                self._adopt(jitted, traceable, args, kwargs)
        function = traceable and traceable.function
        if not function:
            is_users = type(jitted).__name__ == "PmapFunction" or bool(
                traceable and traceable.is_earlier and traceable.made_at
            )
            function = self._named(_dispatcher_name(jitted), is_users=is_users)
        forget = weakref.ref(jitted, functools.partial(self._jitted.pop, id(jitted)))
        self._jitted[id(jitted)] = function, traceable, forget
        return function, traceable, forget

    def _dispatched(
        self,
        function: Function,
        traceable: Traceable | None,
        program: Program | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        is_op, bus = function.kind == "op", self._bus
        if is_op and not self._eager_ops:
            return
        time = now()
        site, is_backward = self._site(function, sys._getframe(2))
        site.count += 1
        site.backward += is_backward
        function.calls += 1
        bus.totals.dispatches += 1
        if is_op:
            pause = min(time - self._last_dispatch, MAX_DISPATCH_S)
            site.seconds += pause
            bus.totals.eager_s += pause
        else:
            bus.totals.jitted_calls += 1
        is_sampled = site.count >= site.next_sample or time - site.sampled_at > 1
        if is_sampled:
            site.next_sample, site.sampled_at = site.count + 1 + site.count // 4, time
            site.stack = frames.user_stack()
        call = Dispatch(site, traceable, program, args, kwargs, result, time, is_backward)
        bus.emit(call)
        if is_sampled:
            bus.emit(events.SampledDispatch(call))
        self._last_dispatch = now()

    def _site(self, function: Function, start: FrameType) -> tuple[Site, bool]:
        """The site of the call that is under way, and whether JAX makes it as part of a backward pass."""
        frame: FrameType | None = start
        is_backward = False
        while frame is not None and not frames.is_user_file(frame.f_code.co_filename):
            is_backward = is_backward or frame.f_code.co_name.startswith("backward_pass")
            frame = frame.f_back
        key = (function, id(frame.f_code), frame.f_lasti) if frame else (function, 0, 0)
        if site := self._sites.get(key):
            return site, is_backward
        if len(self._sites) >= MAX_SITES:
            self._bus.gap("calls", f"Calls from more than {MAX_SITES:,} places were counted together, by function.")
            key = (function, 0, 0)
        if key not in self._sites:
            files = [code.co_filename for code in frames.codes_until(start, frame)]
            plumbing = any(frames.is_jax_file(file) and part in file for file in files for part in _PLUMBING_FILES)
            self._sites[key] = Site(function, frame.f_code if frame else None, plumbing)
        return self._sites[key], is_backward


def _jit_maker() -> tuple[FrameType | None, bool]:
    """The frame that called `jax.jit` or a pmapped function, and whether it was the latter."""
    is_pmap = False
    for frame in frames.stack_from(sys._getframe(1)):
        file = frame.f_code.co_filename
        if frames.is_jax_file(file) and file.endswith(_JIT_API_FILES):
            is_pmap = is_pmap or file.endswith("/pmap.py")
        elif not file.startswith(frames.PROBE):
            return frame, is_pmap
    return None, is_pmap


def _is_expanding() -> bool:
    """Whether new JAX is writing out a primitive such as `searchsorted`, in a function that it has just traced."""
    codes = frames.codes_until(sys._getframe(1), frames.user_frame())
    return not internals.outside_trace() and any(code.co_name == "lower_jaxpr" for code in codes)


def _definition(function: Any) -> Frame | None:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _definition(function.func)
    code = getattr(function, "__code__", None)
    return frames.definition(code) if isinstance(code, CodeType) else None


def _users_function_inside(parts: list[Any]) -> Frame | None:
    """The outermost function of the user's that ran in a trace, which a wrapper such as pmap's hides from JAX."""
    around = set(frames.codes_until(sys._getframe(1), None))
    equations = (equation for part in parts for equation in internals.opened(part).eqns)
    for equation in itertools.islice(equations, SEARCHED_EQUATIONS):
        for code in reversed(internals.traceback_codes(equation.source_info.traceback)):
            if frames.is_user_file(code.co_filename) and code not in around:
                return frames.definition(code)
    return None


def _keep_jaxpr(parts: list[Any]) -> Callable[[], Any]:
    """A way to get the jaxpr later, which keeps none of the program's arrays alive, and no large ones at all."""
    jaxpr = parts[0]
    own, *inner = (list(internals.constants(part).values()) for part in parts)
    nested = [value for values in inner for value in values]
    if any(map(_may_be_users, nested)) or sum(map(internals.size_bytes, [*own, *nested])) > KEPT_CONSTANT_BYTES:
        return weakref.ref(jaxpr)
    kept = internals.with_constants(jaxpr, list(map(hold_constant, own))) if own else jaxpr
    return lambda: kept


def _may_be_users(constant: Any) -> bool:
    """False for a table that a library made for itself, such as the coefficients of a solver."""
    if type(constant) is not internals.array_class():
        return isinstance(constant, sys.modules["jax"].Array)  # a tracer or a PRNG key, and not a NumPy array
    codes = internals.traceback_codes(constant.traceback) if constant.traceback else ()
    files = (code.co_filename for code in codes)
    return next((frames.is_user_file(file) for file in files if not frames.is_plumbing(file)), True)


def _letters(name: str) -> str:
    """What is left of a name in any of the ways in which JAX sanitises it."""
    return "".join(filter(str.isalnum, name.encode("ascii", "ignore").decode()))


def _dispatcher_name(jitted: Any) -> str:
    """A function that was compiled ahead of time has no `__name__`, but pickles with it."""
    return getattr(jitted, "__name__", None) or jitted.__getstate__()["function_name"]


_post_hook_slots: list[Any] = []


def _set_post_hook(callback: Callable[..., None]) -> None:
    """Have `callback(jitted function, args, kwargs, result)` follow each call that JAX dispatches from C++.

    JAX has one slot for this, meant for jax_debug_nans, and clears it whenever that option is touched, as many of its
    own functions do. So JAX is given a slot that nothing reads, and its check is called from here.
    """
    api, config = private("api"), private("config")
    debug_nans, debug_infs = config.debug_nans, config.debug_infs
    holder = "_post_hook_state" if hasattr(api, "_post_hook_state") else "jax_jit"
    if (callbacks := getattr(getattr(api, holder), "jaxskill_callbacks", None)) is not None:  # a watch inside a watch
        callbacks.append(callback)
        on_undo(functools.partial(callbacks.remove, callback))
        return
    callbacks = [callback]

    def hook(*args: Any, **kwargs: Any) -> None:
        if debug_nans.value or debug_infs.value:
            api._nan_check_posthook(*args, **kwargs)
        for one in callbacks:
            one(*args, **kwargs)
        if Hook.after_each is not None:
            Hook.after_each()

    if holder == "_post_hook_state":
        _post_hook_slots[:] = [api._post_hook_state]  # jaxlib keeps reading this object
        fill, fill_for_thread = api._post_hook_state.set_global, api._post_hook_state.set_local
        unread = SimpleNamespace(set_global=lambda hook: None, set_local=lambda hook: None)
    else:
        native, unused = private("lib").jax_jit, SimpleNamespace()
        fill = functools.partial(setattr, native.global_state(), "post_hook")
        fill_for_thread = functools.partial(setattr, native.thread_local_state(), "post_hook")
        unread = SimpleNamespace(**{**vars(native), "global_state": lambda: unused})
        unread.thread_local_state = lambda: unused
    unread.jaxskill_callbacks = callbacks
    fill(hook)
    fill_for_thread(hook)  # JAX may have emptied this thread's slot, which would hide the other

    def give_back() -> None:
        fill(None)
        api._update_debug_special_global(None)
        api._update_debug_special_thread_local(None)

    on_undo(give_back)
    assign(api, holder, unread)


def _run_a_tiny_function() -> int:
    """Trace, compile and call a function that every hook must see. Returns the number of calls."""
    jax, calls = sys.modules["jax"], 2
    with jax.log_compiles(False), jax.disable_jit(False), jax.transfer_guard("allow"):
        function = jax.jit(lambda x: x)  # which XLA compiles without generating any code
        for _ in range(calls):
            function(1.0)
    return calls
