"""Compile a step for a target's devices, which need not be here, and save what the compiler says about it."""

from __future__ import annotations

import fcntl
import functools
import glob
import importlib.metadata
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from .. import array_facts, host
from ..array_facts import Facts, Placement
from ..diagnosis_records import SavedStep
from ..hooks import internals, standins
from ..target import Refusal

LIBTPU_LOCK = "/tmp/libtpu_lockfile"
DEFAULT_GPU_SHARE = 0.75  # of a GPU's memory, that JAX's allocator takes
COMPILER_GPU_SHARE = 0.8  # of a GPU's memory, that XLA plans with when no allocator tells it the limit
FIRST_CUDA_13 = (0, 7, 1)  # the first JAX that has a plugin for it
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# Autotuning needs the device, and would allocate. The others only shorten the making of machine code.
_GPU_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_disable_gpuasm_optimizations": True,
}


class TargetDevices(TypedDict):
    platform: str
    kind: str
    count: int
    limit_bytes: int | None


class Sizes(TypedDict):
    """Bytes in one device's main memory."""

    argument: int
    output: int
    alias: int  # counted in both `argument` and `output`
    temp: int


class MemoryAnalysis(Sizes):
    generated_code: int
    host_argument: int
    host_output: int
    host_temp: int


class NamedArray(Facts):
    name: str


class Argument(NamedArray):
    donated: bool
    stated: bool  # the user gave its sharding
    unused: bool  # so jit dropped it


class CompilerResult(TypedDict):
    out_of_memory: str | None  # the compiler's words
    memory: MemoryAnalysis | None
    assigned: Sizes | None  # from the compiler's dump
    hlo: str | None  # the module's file
    proto: str | None


class _Inside(TypedDict, total=False):
    step: SavedStep
    stood_in: list[str]  # what was left out or replaced, since it cannot be compiled without the device


class Compiled(CompilerResult, _Inside):
    hardware: TargetDevices
    devices_used: int | None  # None without an executable
    arguments: list[Argument]
    outputs: list[NamedArray]


class StepRaised(TypedDict):
    error: str


# The target's compiler


def require_compiler(kind: str, warn: Callable[[str, str], None]) -> None:
    """Refuse with the command that installs it. This imports nothing, so it can come before the user's code."""
    if kind == "tpu":
        if host.find_libtpu() is None:
            install = _install_command([f"jax[tpu]=={importlib.metadata.version('jax')}"])
            message = f"Compiling for a TPU needs libtpu, which {sys.executable} lacks."
            hint = f"It is about 450 MB, under Google Cloud's terms. To install it: {install}"
            raise Refusal("no-libtpu", message, hint, exit_code=3)
        _wait_for_libtpu(warn)
    if kind == "gpu" and (missing := _missing_gpu_packages()):
        message = f"Compiling for an NVIDIA GPU needs XLA's CUDA compiler, which {sys.executable} lacks."
        hint = f"It needs no GPU or driver, and is about 1.2 GB. To install it: {_install_command(missing)}"
        raise Refusal("no-gpu-compiler", message, hint, exit_code=3)


def _install_command(packages: Sequence[str]) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _missing_gpu_packages() -> list[str]:
    jaxlib = importlib.metadata.version("jaxlib")
    newest = 13 if tuple(map(int, re.findall(r"\d+", jaxlib)[:3])) >= FIRST_CUDA_13 else 12
    cuda = next((number for number in (13, 12) if _version(f"jax-cuda{number}-pjrt")), newest)
    plugin = [f"jax-cuda{cuda}-{part}" for part in ("plugin", "pjrt")]
    assembler = ["nvidia-cuda-nvcc", "nvidia-nvvm"] if cuda == 13 else ["nvidia-cuda-nvcc-cu12"]
    missing = [f"{package}=={jaxlib}" for package in plugin if not _version(package)]
    if missing or not shutil.which("ptxas"):
        missing += [package for package in assembler if not _version(package)]
    return missing


def _wait_for_libtpu(warn: Callable[[str, str], None]) -> None:
    """Queue for the lock that libtpu only tries once. It belongs to the process, so libtpu then gets it too."""
    try:
        lock = os.open(LIBTPU_LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    except OSError:  # another user's: libtpu will say so
        return
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        warn("waited-for-libtpu", f"Another process was using libtpu, so this one waited for {LIBTPU_LOCK}.")
        fcntl.lockf(lock, fcntl.LOCK_EX)


class TargetCompiler:
    """`hardware` is a `Hardware.spec()`. `limit_bytes` replaces the memory of one of its devices."""

    def __init__(self, hardware: dict[str, Any], limit_bytes: int | None) -> None:
        self._hardware, self._given_limit = hardware, limit_bytes
        self._needs_dump = False  # old JAX has no memory figures or module for an absent GPU

    @functools.cached_property
    def devices(self) -> list[Any]:
        import jax
        from jax.experimental import topologies

        kind, topology, chip_config = (self._hardware[key] for key in ("kind", "topology", "chip_config"))
        try:
            if kind == "gpu":
                devices = self._absent_gpus(topologies)
                standins.tell_pallas_of_gpu(devices[0].device_kind)
                return devices
            if kind == "tpu":
                config = {"chip_config_name": chip_config} if chip_config else {}
                return list(topologies.get_topology_desc(topology, "tpu", **config).devices)
            default = list(jax.devices())
            attached = (backend for backend in internals.started_backends() if backend.platform != "cpu")
            return next((list(backend.devices()) for backend in attached), default)
        except RuntimeError as error:
            if kind == "tpu" and "INVALID_ARGUMENT" in str(error):
                hint = "Use a slice that exists, such as tpu:v5e:4x4 or tpu:v5p:2x2x4. A new chip needs a new libtpu."
                raise Refusal("bad-hardware", f"libtpu refuses {topology}: {str(error)[:400]}", hint) from None
            hint = "Run `jaxskill env` to check that jax, jaxlib and their plugins match."
            message = f"The target's devices are unavailable: {str(error)[:600]}"
            raise Refusal("no-backend", message, hint, exit_code=3) from None

    def _absent_gpus(self, topologies: Any) -> list[Any]:
        """XLA recomputes values to stay within the limit, so it is told of a GPU that gives it the real limit."""
        config = self._hardware["chip_config"].replace("MEMORY", str(int(self._gpu_limit / COMPILER_GPU_SHARE)))
        describe = functools.partial(topologies.get_topology_desc, platform="cuda", topology=self._hardware["topology"])
        try:
            return list(describe(target_config=config).devices)
        except RuntimeError:  # an older jaxlib refuses a field that it does not know
            return list(describe(target_config=re.sub(r"feature_extension: \w+", "", config)).devices)

    @functools.cached_property
    def _gpu_limit(self) -> int:
        share = next(filter(None, map(os.environ.get, _SHARE_VARIABLES)), DEFAULT_GPU_SHARE)
        return self._given_limit or int(float(share) * self._hardware["memory_bytes"])

    @property
    def platform(self) -> str:
        return "gpu" if self._hardware["kind"] == "gpu" else self.devices[0].platform

    def describe(self) -> TargetDevices:
        first = self.devices[0]
        limit = self._gpu_limit if self._hardware["kind"] == "gpu" else None
        limit = limit or (internals.allocator(first) or {}).get("bytes_limit")
        limit = limit or getattr(first, "device_memory_bytes_limit", None)
        return {"platform": self.platform, "kind": first.device_kind, "count": len(self.devices), "limit_bytes": limit}

    def compile(self, compile_with: Callable[[dict[str, Any] | None], Any], stem: str) -> tuple[CompilerResult, Any]:
        """What the compiler says, and XLA's executable unless memory ran out. The module is saved as STEM.hlo.*

        `compile_with` takes compiler options, and returns the executable.
        """
        import jax

        dump, executable = f"{stem}.dump", None
        result = CompilerResult(out_of_memory=None, memory=None, assigned=None, hlo=None, proto=None)
        try:
            executable = self._compile_with_options(compile_with, dump)
            if self._needs_dump:
                result["hlo"], result["proto"] = _from_dump(dump, "txt", stem), _from_dump(dump, "hlo.pb", stem)
                return result, executable
            result["memory"] = _memory_analysis(executable)
        except jax.errors.JaxRuntimeError as error:
            if executable is not None and "UNIMPLEMENTED" in str(error):
                self._needs_dump = True
                return self.compile(compile_with, stem)
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            result["out_of_memory"], result["hlo"] = str(error)[:8000], _from_dump(dump, "txt", stem)
        finally:
            result["assigned"] = assigned_bytes(dump)
            shutil.rmtree(dump, ignore_errors=True)
        if executable is not None:
            module = executable.hlo_modules()[0]
            text, result["hlo"] = module.to_string(), f"{stem}.hlo.txt"
            Path(f"{stem}.hlo.txt").write_text(text, "utf-8")
            if "\nStackFrames\n" not in text:  # old JAX prints one frame, which may be a library's
                result["proto"] = f"{stem}.hlo.pb"
                Path(f"{stem}.hlo.pb").write_bytes(module.as_serialized_hlo_module_proto())
        return result, executable

    def _compile_with_options(self, compile_with: Callable[[dict[str, Any] | None], Any], dump: str) -> Any:
        if self.platform == "gpu":
            dumping = {"xla_dump_to": dump, "xla_dump_hlo_as_text": True, "xla_dump_hlo_as_proto": True}
            return compile_with({**_GPU_OPTIONS, **dumping} if self._needs_dump else _GPU_OPTIONS)
        if self.platform != "tpu":
            return compile_with(None)
        try:
            return compile_with({"xla_dump_to": dump, "xla_dump_compact_gte": False})  # keep every instruction
        except RuntimeError as error:
            if "xla_dump_compact_gte" not in str(error):  # an older libtpu has no such option, and no need of it
                raise
            return compile_with({"xla_dump_to": dump})


def _from_dump(dump: str, suffix: str, stem: str) -> str | None:
    """Take the optimised module out of the compiler's dump."""
    files = glob.glob(os.path.join(glob.escape(dump), f"*[._]after_optimizations.{suffix}"))
    return shutil.move(files[0], f"{stem}.hlo.{suffix.rpartition('.')[2]}") if files else None


def _memory_analysis(executable: Any) -> MemoryAnalysis | None:
    if not (sizes := executable.get_compiled_memory_stats()):
        return None
    parts = {part: getattr(sizes, f"{part}_size_in_bytes", 0) for part in MemoryAnalysis.__annotations__}
    return cast(MemoryAnalysis, parts)


def assigned_bytes(dump: str) -> Sizes | None:
    """The allocations in main device memory, from the compiler's dump, which it writes even when they do not fit."""
    for file in glob.glob(os.path.join(glob.escape(dump), "*after_optimizations-buffer-assignment.txt"))[:1]:
        sizes = Sizes(argument=0, output=0, alias=0, temp=0)
        with open(file, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                found = re.match(r"allocation \d+: (?:0x\w+, )?size (\d+)", line)
                if found and not re.search(r", color [1-9]|thread-local", line):
                    is_argument, is_output = ", parameter " in line, "maybe-live-out" in line
                    sizes["argument"] += int(found[1]) * is_argument
                    sizes["output"] += int(found[1]) * is_output
                    sizes["alias"] += int(found[1]) * (is_argument and is_output)
                    sizes["temp"] += int(found[1]) * (not is_argument and not is_output)
        return sizes if any(sizes.values()) else None
    return None


def array_facts_of(name: str, info: Any, sharding: Any) -> NamedArray:
    shape = tuple(info.shape)
    place: Placement | None = None if sharding is None else {**array_facts.placement(sharding, shape), "devices": None}
    return NamedArray(
        name=name,
        kind="abstract",
        shape=list(shape),
        dtype=str(info.dtype),
        item_bytes=getattr(info.dtype, "itemsize", 0),
        weak_type=False,
        placement=place,
    )
