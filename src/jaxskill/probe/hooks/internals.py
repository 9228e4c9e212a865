"""What the probe reads from JAX's private names. Nothing here changes JAX; a name that this JAX lacks raises."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from types import CodeType
from typing import Any

from .. import frames
from ..frames import Frame, Stack
from ..records import Job, Runtime


@functools.cache
def private(name: str) -> Any:
    return import_module(f"jax._src.{name}")


def loaded(name: str, attribute: str, default: Any = None) -> Any:
    """An attribute of a private module, if the program has imported it. This imports nothing, and suits any thread."""
    return getattr(sys.modules.get(f"jax._src.{name}"), attribute, default)


def runtime() -> Runtime:
    """The version, backend and distributed job so far. Nothing is started."""
    backend, state = loaded("xla_bridge", "_default_backend"), loaded("distributed", "global_state")
    job = None
    if state is not None and state.coordinator_address and (state.num_processes or 1) > 1:
        job = Job(rank=state.process_id, size=state.num_processes, coordinator=state.coordinator_address)
    version = getattr(sys.modules.get("jax.version"), "__version__", None)
    return Runtime(jax_version=version, backend=backend and backend.platform, job=job)


def started_backends() -> list[Any]:
    """The backends that the program has started. `jax.live_arrays` and `jax.devices` would start one."""
    return list(loaded("xla_bridge", "_backends", {}).values())


def backend_started() -> bool:
    return bool(started_backends())


def live_arrays() -> list[Any]:
    """Of every backend that has started, with the arrays that the probe holds."""
    return [array for backend in started_backends() for array in backend.live_arrays()]


# Tracing


def outside_trace() -> bool:
    """False while jit, grad, vmap or the like is tracing on this thread."""
    return private("core").trace_state_clean()


def current_trace() -> Any:
    return private("core").trace_ctx.trace


def trace_context() -> Any:
    """The config values and mesh context that are part of jit's cache key."""
    return private("config").trace_context()


def jitted_function(value: Any) -> Any:
    """The Python function inside what `jax.jit` returned. None for anything else."""
    return getattr(value, "_fun", None) if type(value).__name__ == "PjitFunction" else None


def abstract_value(value: Any) -> Any:
    return private("core").shaped_abstractify(value)


# Jaxprs and their tracebacks


def opened(jaxpr: Any) -> Any:
    """The jaxpr inside a ClosedJaxpr; an open one as it is."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Any) -> dict[Any, Any]:
    return dict(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))


def constant_bytes(jaxprs: Sequence[Any]) -> int:
    return sum(size_bytes(value) for jaxpr in jaxprs for value in constants(jaxpr).values())


def with_constants(jaxpr: Any, values: Sequence[Any]) -> Any:
    """A ClosedJaxpr like this one, with other objects as its constants."""
    return jaxpr.replace(consts=values)


def as_function(jaxpr: Any) -> Any:
    return private("core").jaxpr_as_fun(jaxpr)


def without_storing_compilations() -> Any:
    """A context in which nothing is added to the user's persistent compilation cache."""
    return private("config").persistent_cache_min_compile_time_secs(math.inf)


def argument_names(jaxpr: Any) -> Sequence[str | None]:
    return getattr(opened(jaxpr).debug_info, "arg_names", None) or ()


def result_paths(jaxpr: Any) -> Sequence[str]:
    paths = getattr(opened(jaxpr).debug_info, "result_paths", None)
    return paths if isinstance(paths, tuple) else ()


def definition_of(jaxpr: Any) -> Frame | None:
    """Where the traced Python function is defined. None for a callable object."""
    match = re.fullmatch(r"(.*?) at (.*):(\d+)", getattr(opened(jaxpr).debug_info, "func_src_info", None) or "")
    return Frame(match[2], int(match[3]), match[1]) if match else None


def inner_jaxprs(equation: Any) -> list[Any]:
    """The jaxprs among an equation's parameters, each with its constants where it has some."""
    if equation.primitive.name == "custom_linear_solve":  # of its four, only this one runs
        return [equation.params["jaxprs"].solve]
    values = (item for value in equation.params.values() for item in (value if type(value) is tuple else (value,)))
    return [value for value in values if type(value).__name__ in ("Jaxpr", "ClosedJaxpr")]


def nested(jaxpr: Any) -> list[Any]:
    """This jaxpr and those inside it, each once."""
    found, seen = [jaxpr], {id(jaxpr)}
    for outer in found:
        for equation in opened(outer).eqns:
            for inner in inner_jaxprs(equation):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)
    return found


def _is_under(equation: Any, transformation: str) -> bool:
    """Old JAX prints no transformation in a name stack that has no scope, so look at its parts."""
    parts = equation.source_info.name_stack.stack
    return any(type(part).__name__ == "Transform" and part.name == transformation for part in parts)


def is_backward(equation: Any) -> bool:
    return _is_under(equation, "transpose")


def is_mapped(equation: Any) -> bool:
    return _is_under(equation, "vmap")


def is_differentiated(equation: Any) -> bool:
    return _is_under(equation, "jvp")


def scan_split(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carried, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carried)


def bind(equation: Any, values: Sequence[Any], **changed_params: Any) -> list[Any]:
    """Evaluate one equation."""
    params = equation.primitive.get_bind_params({**equation.params, **changed_params})
    functions, params = params if isinstance(params, tuple) else ((), params)
    with equation.ctx.manager:
        result = equation.primitive.bind(*functions, *values, **params)
    return list(result) if equation.primitive.multiple_results else [result]


def traceback_frames(traceback: Any) -> Stack:
    """The user's frames, innermost first, in one of jaxlib's tracebacks (of an array, or an equation)."""
    return [] if traceback is None else _users_frames(traceback).copy()


@functools.lru_cache(maxsize=4096)
def _users_frames(traceback: Any) -> Stack:
    """Several watchers ask about each equation, and the turns of a Python loop have equal tracebacks."""
    return frames.only_user(
        Frame(code.co_filename, traceback.code_addr2line(code, offset), code.co_name)
        for code, offset in zip(*traceback.raw_frames(), strict=True)
        if frames.is_user_file(code.co_filename)
    )


def made_at(value: Any) -> Stack:
    """Where an array or a tracer was made, if JAX knows."""
    if "jax" not in sys.modules:
        return []
    while isinstance(value, private("core").Tracer):
        if (source := getattr(value, "_line_info", None)) is not None:
            return traceback_frames(source.traceback)
        value = next((getattr(value, name) for name in ("primal", "val") if hasattr(type(value), name)), None)
    value = storage(value) if isinstance(value, sys.modules["jax"].Array) else None
    return traceback_frames(value.traceback) if isinstance(value, array_class()) else []


def traceback_codes(traceback: Any) -> list[CodeType]:
    return [] if traceback is None else traceback.raw_frames()[0]


def calling_instruction(traceback: Any) -> tuple[CodeType, int] | None:
    """The code that called JAX, and the offset of that call in it."""
    calls = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return next(((code, offset) for code, offset in calls if not frames.is_plumbing(code.co_filename)), None)


def traceback_key(traceback: Any, depth: int | None) -> int:
    """Equal for tracebacks whose innermost `depth` frames, or all, pass through the same instructions."""
    return hash(tuple(traceback.raw_frames()[1][:depth]))


# Modules and executables


def stablehlo_to_hlo(text: str) -> Any:
    """The unoptimised HLO module for StableHLO text."""
    convert = private("lib").xla_client._xla.mlir.mlir_module_to_xla_computation
    return convert(text, use_tuple_args=False, return_tuple=False).as_hlo_module()


def compile_stablehlo(text: str, devices: Any) -> Any:
    """The loaded executable for StableHLO text. `devices` is an array of replicas by partitions."""
    options = private("compiler").get_compile_options(*devices.shape, device_assignment=devices)
    options.executable_build_options.use_shardy_partitioner = "sdy." in text
    results = text.partition("@main(")[2].partition("\n")[0].rpartition(") -> ")[2]
    if "sharding" not in results:  # as jit does without out_shardings
        options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    backend = devices.flat[0].client
    if hasattr(backend, "compile_and_load"):
        return backend.compile_and_load(text, private("lib").xla_client.DeviceList(tuple(devices.flat)), options)
    return backend.compile(text, options)


def temp_bytes(executable: Any) -> int | None:
    with contextlib.suppress(Exception):  # some backends keep no such figures
        return int(executable.get_compiled_memory_stats().temp_size_in_bytes)
    return None


def allocator(device: Any) -> dict[str, int] | None:
    try:
        return device.memory_stats() or None
    except RuntimeError:  # a device that exists only for the compiler
        return None


def module_name(stablehlo: Any) -> str:
    return stablehlo.operation.attributes["sym_name"].value


def estimated_work(executable: Any) -> float:
    """XLA's rough count of the operations and bytes of one call."""
    with contextlib.suppress(Exception):  # not every backend offers it
        cost = executable.cost_analysis()
        return 1.0 + max(cost.get("flops", 0), 0) + max(cost.get("bytes accessed", 0), 0)
    return 1.0


def live_hlo(identity: int) -> bytes | None:
    """The serialised module of the executable with this id, if it is still alive."""
    for backend in started_backends():
        for executable in backend.live_executables():
            if id(executable) == identity:
                return executable.hlo_modules()[0].as_serialized_hlo_module_proto()
    return None


def hlo_text(executable: Any) -> str:
    with contextlib.suppress(Exception):  # not every backend offers it
        return "".join(module.to_string() for module in executable.hlo_modules())
    return ""


# Arrays


@functools.cache
def array_class() -> Any:
    return private("array").ArrayImpl


def size_bytes(value: Any) -> int:
    """Of an array or an abstract value. It is 0 for anything else, such as a token."""
    return math.prod(getattr(value, "shape", (0,))) * getattr(getattr(value, "dtype", None), "itemsize", 0)


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return bool(sys.modules["jax"].dtypes.issubdtype(dtype, sys.modules["numpy"].inexact))


def is_float(value: Any) -> bool:
    """Also for a complex value."""
    return is_inexact(value.dtype) if hasattr(value, "dtype") else isinstance(value, (float, complex))


def is_key(value: Any) -> bool:
    """Whether an array, or its abstract value, holds typed PRNG keys."""
    dtypes = sys.modules["jax"].dtypes
    return hasattr(value, "dtype") and dtypes.issubdtype(value.dtype, dtypes.prng_key)


def is_any_key(value: Any) -> bool:
    """A typed PRNG key, or an array of the raw ones that `PRNGKey` makes."""
    if "jax" not in sys.modules or not hasattr(value, "dtype"):
        return False
    return is_key(value) or (value.dtype == "uint32" and value.shape[-1:] == (2,))


def is_x64_enabled() -> bool:
    return private("config").enable_x64.value


def enable_x64() -> contextlib.AbstractContextManager[None]:
    return private("config").enable_x64(True)


def wrap_keys(aval: Any, words: Any) -> Any:
    return sys.modules["jax"].random.wrap_key_data(words, impl=aval.dtype._impl.name)


def storage(array: Any) -> Any:
    """The plain array behind a PRNG key array or an unreduced one, which is what the backend lists as alive.

    Any other value comes back as it is. Nothing is dispatched.
    """
    for name in ("_lo_val", "_base_array"):
        array = getattr(array, name, array)
    return array


def ref_contents(value: Any) -> Any:
    """The array inside a `jax.Ref`; any other value as it is."""
    if issubclass(type(value), loaded("core", "Ref", ())):
        return getattr(value._refs, "_buf", None)
    return value


def alias(array: Any) -> Any:
    """A throwaway array on the same memory. An array keeps the shards and host copies that it has handed out."""
    if hasattr(array, "_rewrap_with_aval_and_sharding"):
        return array._rewrap_with_aval_and_sharding(array.aval, array.sharding)
    with contextlib.suppress(Exception):
        client = private("lib").xla_client
        return client.reorder_shards(array, array.sharding, client.ArrayCopySemantics.REUSE_INPUT)
    return array


def rewrap_keys(keys: Any, words: Any) -> Any:
    """An array of PRNG keys like `keys`, around other words. Nothing is dispatched."""
    return type(keys)(keys._impl, words)


def local_shards(array: Any) -> list[Any]:
    """One single-device array for each shard in this process."""
    return list(alias(array)._arrays)


def device_order(sharding: Any) -> list[Any]:
    return list(sharding._device_assignment)


def partitions(spec: Any) -> tuple[Any, ...]:
    """The entries of a PartitionSpec. One with unreduced axes refuses to be iterated."""
    return tuple(getattr(spec, "_partitions", spec))


def varying_axes(aval: Any) -> list[str] | None:
    """The shard_map axes along which a value differs. None when this JAX does not track them."""
    axes = aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", None)
    return None if axes is None else sorted(map(str, axes))


# Source lines of derivative rules


@contextlib.contextmanager
def lines_of_derivative_rules() -> Iterator[None]:
    """While tracing in this block, the equations of a custom derivative rule get the rule's own lines.

    JAX gives them the line that called the function. This alone in this module changes JAX, and only for the block.
    """
    module = private("source_info_util")
    original = module.current

    def current() -> Any:
        callers = (frame.f_code.co_filename for frame in frames.stack_from(frames.user_frame()))
        if any(file.endswith("/jax/_src/custom_derivatives.py") for file in callers):
            return original().replace(traceback=private("lib").xla_client.Traceback.get_traceback())
        return original()

    vars(module)["current"] = current
    try:
        yield
    finally:
        vars(module)["current"] = original
