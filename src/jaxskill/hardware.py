"""Accelerators: the chips that `--target` can name, with their published figures, and those on this machine.

NVIDIA GPUs are read through NVML and TPU chips through tpu-info. Neither starts JAX or takes device memory.
"""

from __future__ import annotations

import collections
import contextlib
import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from jaxskill import cache
from jaxskill.answer import Remarks, Unavailable
from jaxskill.errors import BadInput, suggest_name

MAX_CPU_DEVICES = 2048  # XLA's CPU compiler takes more for several processes
MAX_CHIPS = 9216  # the largest pod
_TARGET_FORMS = "Use gpu:MODEL:N (gpu:h100:8), tpu:GENERATION:TOPOLOGY (tpu:v5e:2x2, tpu:v5p:4x4x4), cpu:N or local."


class GpuDesign(NamedTuple):
    """What XLA must be told of a GPU in order to compile for it."""

    device_kind: str
    memory_bytes: int
    capability: int  # the major number of its compute capability
    cores: int
    clock_ghz: float
    l2_bytes: int
    per_host: int = 8
    per_nvlink_domain: int = 8


class Chip(NamedTuple):
    """Peak figures for one JAX device. `network` is what all its links can bring in, one way."""

    name: str
    kinds: str  # a pattern for `device_kind`
    flops_per_s: float  # dense bf16
    memory_bytes_per_s: float
    network_bytes_per_s: float | None
    source: str
    gpu: GpuDesign | None = None


_TPU7X_PAGE = "https://docs.cloud.google.com/tpu/docs/tpu7x"  # its table also has v5p and v6e
_TPU_CHAPTER = "https://jax-ml.github.io/scaling-book/tpus/"
_XLA_SPECS = "https://github.com/openxla/xla/tree/main/xla/backends/gpu/target_config/specs"
_H100_PAGE = "https://www.nvidia.com/en-us/data-center/h100/"
_GH200_PAGE = "https://www.nvidia.com/en-us/data-center/grace-hopper-superchip/"
_MIB = 1 << 20

# The first that matches a device kind is its chip. The links of a GPU are NVLink's, which a PCIe card may lack.
CHIPS = [
    Chip("v3", r"TPU v3$", 123e12 / 2, 900e9 / 2, None, "https://cloud.google.com/tpu/docs/v3"),  # half a chip
    Chip("v4", r"TPU v4$", 275e12, 1200e9, 6 * 45e9, _TPU_CHAPTER),
    Chip("v5e", r"TPU v5( lite|e)$", 197e12, 819e9, 1600e9 / 8, "https://cloud.google.com/tpu/docs/v5e"),
    Chip("v5p", r"TPU v5p?$", 459e12, 2765e9, 1200e9 / 2, _TPU7X_PAGE),
    Chip("v6e", r"TPU v6( lite|e)$", 918e12, 1638e9, 800e9 / 2, _TPU7X_PAGE),
    Chip("7x", r"TPU7x$", 2307e12 / 2, 7380e9 / 2, 1200e9 / 2, _TPU7X_PAGE),  # two devices share a chip and its links
    Chip("a100-40gb", r"\bA100\b.*40GB", 312e12, 1555e9, 300e9, _XLA_SPECS,
         GpuDesign("NVIDIA A100-SXM4-40GB", 42_298_834_944, 8, 108, 1.41, 40 * _MIB)),
    Chip("a100-pcie", r"\bA100\b.*PCIe", 312e12, 1935e9, 300e9, "https://www.nvidia.com/en-us/data-center/a100/",
         GpuDesign("NVIDIA A100 80GB PCIe", 85_100_068_864, 8, 108, 1.41, 40 * _MIB)),
    Chip("a100", r"\bA100\b", 312e12, 2039e9, 300e9, _XLA_SPECS,
         GpuDesign("NVIDIA A100-SXM4-80GB", 85_100_068_864, 8, 108, 1.41, 40 * _MIB)),
    Chip("h100-pcie", r"\bH100 PCIe", 756e12, 2039e9, 300e9, _XLA_SPECS,
         GpuDesign("NVIDIA H100 PCIe", 84_942_979_072, 9, 114, 1.755, 50 * _MIB)),
    Chip("h100-nvl", r"\bH100 NVL", 835e12, 3900e9, 300e9, _H100_PAGE,
         GpuDesign("NVIDIA H100 NVL", 93 << 30, 9, 132, 1.785, 50 * _MIB)),
    Chip("h100", r"\bH100\b", 989e12, 3352e9, 450e9, _XLA_SPECS,
         GpuDesign("NVIDIA H100 80GB HBM3", 84_942_979_072, 9, 132, 1.98, 50 * _MIB)),
    Chip("h200", r"\bH200\b", 989e12, 4800e9, 450e9, _XLA_SPECS,
         GpuDesign("NVIDIA H200", 151_397_597_184, 9, 132, 1.98, 50 * _MIB)),
    Chip("gh200", r"\bGH200\b", 989e12, 4000e9, 450e9, _GH200_PAGE,
         GpuDesign("NVIDIA GH200 480GB", 95 << 30, 9, 132, 1.98, 50 * _MIB, per_host=4, per_nvlink_domain=4)),
    Chip("b200", r"\bB200\b", 2225e12, 7672e9, 900e9, _XLA_SPECS,
         GpuDesign("NVIDIA B200", 191_502_876_672, 10, 148, 1.965, 132_644_864)),
    Chip("gb200", r"\bGB200\b", 2398e12, 7928e9, 900e9, _XLA_SPECS,
         GpuDesign("NVIDIA GB200", 197_897_617_408, 10, 152, 2.062, 135_528_448, per_host=4, per_nvlink_domain=72)),
]  # fmt: skip
GPUS = {chip.name: chip for chip in CHIPS if chip.gpu}
_OTHER_GPU_NAMES = {"a100-80gb": "a100", "a100-sxm": "a100", "h100-80gb": "h100", "h100-sxm": "h100"}


def target_config(chip: Chip) -> str:
    """XLA's GpuTargetConfigProto as text, with the word MEMORY in place of the size of its memory."""
    gpu = chip.gpu
    assert gpu is not None
    is_ampere = gpu.capability == 8
    extension = "" if is_ampere else "feature_extension: ACCELERATED_FEATURES"
    fields = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": (163 if is_ampere else 227) << 10,
        "shared_memory_per_core": (164 if is_ampere else 228) << 10,
        "fpus_per_core": 64 if is_ampere else 128,
        "core_count": gpu.cores,
        "clock_rate_ghz": gpu.clock_ghz,
        "l2_cache_size": gpu.l2_bytes,
        "memory_bandwidth": int(chip.memory_bytes_per_s),
        "device_memory_size": "MEMORY",
        "cuda_compute_capability": f"{{major: {gpu.capability} {extension}}}",
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'gpu_device_info {{{device}}} platform_name: "CUDA" dnn_version_info {{major: 9 minor: 10}} '
        f'device_description_str: "{gpu.device_kind}"'
    )


class Generation(NamedTuple):
    libtpu_name: str
    dimensions: int
    devices_per_chip: int
    usable_bytes: int  # as libtpu 0.0.53 reports it, for a libtpu that does not


GENERATIONS = {
    "v4": Generation("v4", 3, 1, 33_014_413_312),
    "v5e": Generation("v5e", 2, 1, 16_909_336_064),
    "v5p": Generation("v5p", 3, 1, 102_786_660_352),
    "v6e": Generation("v6e", 2, 1, 33_546_041_344),
    "7x": Generation("tpu7x", 3, 2, 101_724_450_816),
}
_OTHER_NAMES = {"tpu7x": "7x", "v7x": "7x", "ironwood": "7x", "trillium": "v6e", "v5litepod": "v5e"}


@dataclass(frozen=True)
class Hardware:
    text: str
    kind: Literal["gpu", "tpu", "cpu", "local"]
    device_count: int | None = None
    generation: Generation | None = None
    topology: str | None = None
    chip: Chip | None = None  # of a GPU

    def spec(self) -> dict[str, Any]:
        if self.chip and self.chip.gpu:
            described = {"chip_config": target_config(self.chip), "memory_bytes": self.chip.gpu.memory_bytes}
            return {"kind": self.kind, "topology": self.topology, **described}
        # JAX joins the two cores of a v4 chip into one device, and libtpu's compile-only default does not.
        megacore = self.generation == GENERATIONS["v4"]
        return {"kind": self.kind, "topology": self.topology, "chip_config": "megacore" if megacore else None}

    def variables(self, log_folder: str) -> dict[str, str]:
        """The environment that compiles for it. With these, libtpu asks no metadata server about its machine."""
        shared = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        if self.kind == "local":
            return shared
        if self.kind == "cpu":
            return {**shared, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(self.device_count)}
        if self.kind == "gpu":  # the plugin would otherwise insist on cuDNN and the other run-time libraries
            return {**shared, "JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
        absent = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost"}
        quiet = {"TPU_LOG_DIR": log_folder, "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"}
        return {**shared, **absent, **quiet, "JAX_PLATFORMS": "cpu"}


def parse_hardware(text: str) -> Hardware:
    spelled = text.strip().lower()
    if spelled == "local":
        return Hardware("local", "local")
    if cpu := re.fullmatch(r"cpu(?::([0-9]{1,9}))?", spelled):
        if not 1 <= (count := int(cpu[1] or 1)) <= MAX_CPU_DEVICES:
            raise BadInput("bad-hardware", f"{text} is out of range.", f"Use 1 to {MAX_CPU_DEVICES} CPU devices.")
        return Hardware(f"cpu:{count}", "cpu", count)
    if gpu := re.fullmatch(r"gpu:([a-z][\w-]*)(?::(?:([1-9][0-9]{0,3})x)?([1-9][0-9]{0,3}))?", spelled):
        return _gpus(_OTHER_GPU_NAMES.get(gpu[1], gpu[1]), int(gpu[2]) if gpu[2] else None, int(gpu[3] or 1))
    if not (tpu := re.fullmatch(r"tpu:([\w-]+):([1-9][0-9]{0,3}(?:x[1-9][0-9]{0,3})*)", spelled)):
        raise BadInput("bad-hardware", f"Cannot read --target {text!r}.", _TARGET_FORMS)
    name, sides = _OTHER_NAMES.get(tpu[1], tpu[1]), [int(side) for side in tpu[2].split("x")]
    if name not in GENERATIONS:
        raise BadInput("bad-hardware", f"{tpu[1]!r} is no known TPU generation.", suggest_name(name, GENERATIONS))
    generation = GENERATIONS[name]
    if not 2 <= len(sides) <= 3 or math.prod(sides[generation.dimensions :]) > 1 or math.prod(sides) > MAX_CHIPS:
        message = f"A {name} slice has {generation.dimensions} dimensions and at most {MAX_CHIPS} chips, not {tpu[2]}."
        raise BadInput("bad-hardware", message, f"For example: tpu:{name}:{'x'.join('4' * generation.dimensions)}")
    shape = "x".join(map(str, [*sides, 1][: generation.dimensions]))
    count = math.prod(sides) * generation.devices_per_chip
    return Hardware(f"tpu:{name}:{shape}", "tpu", count, generation, f"{generation.libtpu_name}:{shape}")


def _gpus(model: str, hosts: int | None, count: int) -> Hardware:
    """`count` GPUs on each of `hosts`. Without `hosts`, `count` in all, on hosts of the usual size."""
    if model not in GPUS:
        raise BadInput("bad-hardware", f"{model!r} is no known GPU.", suggest_name(model, GPUS))
    design = GPUS[model].gpu
    assert design is not None
    per_host = count if hosts else min(count, design.per_host)
    total = count * (hosts or 1)
    if total % per_host or total > MAX_CPU_DEVICES:
        message = f"{total} GPUs do not fill hosts of {per_host}, or are more than {MAX_CPU_DEVICES}."
        raise BadInput("bad-hardware", message, f"Give the hosts and the GPUs of each, as in gpu:{model}:3x4.")
    hosts = total // per_host
    linked = max(design.per_nvlink_domain // design.per_host, 1)
    hosts_per_domain = max(size for size in range(1, linked + 1) if hosts % size == 0)
    text = f"gpu:{model}:{total}" if per_host == min(total, design.per_host) else f"gpu:{model}:{hosts}x{per_host}"
    topology = f"{hosts // hosts_per_domain}x{hosts_per_domain}x{per_host}"
    return Hardware(text, "gpu", total, topology=topology, chip=GPUS[model])


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS if re.search(chip.kinds, device_kind)), None)


def parse_size(text: str) -> int:
    """`16GiB` and XLA's `15.75G` count in 1024s, and `80GB` in 1000s."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([kmgtp])(ib?|b)?|b)?", text.strip().lower())
    if match:
        power = "kmgtp".index(match[2]) + 1 if match[2] else 0
        if 0 < (size := int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)) < 2**63:
            return size
    raise BadInput("usage", f"Cannot read the size {text!r}.", "Write it like 16GiB, 80GB or 512MiB.")


_GOOGLE, _NVIDIA = "0x1ae0", "0x10de"
_DISPLAY_CLASS = "0x03"
_ACCELERATOR_CLASSES = ("0x12", "0xff")
_NOT_TPUS = ("0x001f", "0x0042")  # the disk and network controllers of a Google Cloud machine
_ONLY_JAX_KNOWS = {"0x0056": "plc", "0x007c": "8t", "0x0083": "8i"}  # from jax/_src/hardware_utils.py


class GpuProcess(TypedDict):
    pid: int
    name: str | None
    used_bytes: int | None


class Gpu(TypedDict):
    index: int
    name: str | None
    uuid: str | None
    total_bytes: int | None
    free_bytes: int | None
    used_bytes: int | None
    compute_capability: str | None
    processes: list[GpuProcess] | None
    hidden: bool | None  # from JAX, by CUDA_VISIBLE_DEVICES or JAX's own settings


class Tpu(TypedDict):
    generation: str | None
    count: int
    devices_per_chip: int | None
    hbm_gib: int | None
    pci_device_id: str


@dataclass
class Nvidia:
    gpus: list[Gpu] = field(default_factory=list)
    driver_version: str | None = None
    cuda_version: str | None = None  # the newest CUDA that the driver supports
    error: str | None = None  # why NVML did not start, as the name of its error: LibraryNotFound, DriverNotLoaded, ...
    unavailable: list[Unavailable] = field(default_factory=list)


def _require(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        message = f"This needs the {package} package ({module}): python -m pip install {package}"
        raise ImportError(message, name=module) from error


def read_nvidia() -> Nvidia:
    """All that NVML will tell. A field that it refuses is None, with the reason under `unavailable`."""
    nvml, found = _require("pynvml", "nvidia-ml-py"), Nvidia()

    def ask(what: str, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            answer = query(*arguments)
        except (nvml.NVMLError, UnicodeDecodeError) as error:
            found.unavailable.append(Unavailable(what=what, reason=f"NVML: {_error_name(error)}"))
            return None
        return answer.decode(errors="replace") if isinstance(answer, bytes) else answer

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        found.error = _error_name(error)
        found.unavailable.append(Unavailable(what="gpus", reason=f"NVML: {found.error}"))
        return found
    try:
        found.driver_version = ask("driver_version", nvml.nvmlSystemGetDriverVersion)
        if cuda := ask("driver_cuda_version", nvml.nvmlSystemGetCudaDriverVersion):
            found.cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}"
        found.gpus = [_gpu(nvml, ask, index) for index in range(ask("gpus", nvml.nvmlDeviceGetCount) or 0)]
    finally:
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()
    return found


def _error_name(error: Exception) -> str:
    name = type(error).__name__
    return name.partition("_")[2] or f"{name} {getattr(error, 'value', '')}".strip()


def _gpu(nvml: Any, ask: Callable[..., Any], index: int) -> Gpu:
    handle = ask(f"gpus[{index}]", nvml.nvmlDeviceGetHandleByIndex, index)

    def read(what: str, query: Callable[..., Any]) -> Any:
        return None if handle is None else ask(f"gpus[{index}].{what}", query, handle)

    memory = read("memory", nvml.nvmlDeviceGetMemoryInfo)
    capability = read("compute_capability", nvml.nvmlDeviceGetCudaComputeCapability)
    running = read("processes", nvml.nvmlDeviceGetComputeRunningProcesses)
    processes = [GpuProcess(pid=one.pid, name=_program(one.pid), used_bytes=one.usedGpuMemory) for one in running or []]
    return Gpu(
        index=index,
        name=read("name", nvml.nvmlDeviceGetName),
        uuid=read("uuid", nvml.nvmlDeviceGetUUID),
        total_bytes=memory and memory.total,
        free_bytes=memory and memory.free,
        used_bytes=memory and memory.used,
        compute_capability=capability and f"{capability[0]}.{capability[1]}",
        processes=None if running is None else sorted(processes, key=lambda one: -(one["used_bytes"] or 0)),
        hidden=None,
    )


def _program(pid: int) -> str | None:
    """Only the name: a command line can hold secrets."""
    return _text(f"/proc/{pid}/comm") or None


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


@dataclass(frozen=True)
class Selection:
    """What CUDA makes of CUDA_VISIBLE_DEVICES."""

    indices: list[int] | None  # None when NVML cannot tell which GPUs the entries name
    invalid: str | None = None  # the entry at which CUDA stops reading
    repeated: bool = False  # CUDA then shows no GPU at all


def select_gpus(gpus: list[Gpu], variable: str | None) -> Selection:
    if variable is None:
        return Selection([gpu["index"] for gpu in gpus])
    chosen: list[int] = []
    for entry in variable.rstrip(",").split(",") if variable else []:
        entry = entry.strip()
        if entry.startswith("MIG-") or (entry.startswith("GPU-") and not all(gpu["uuid"] for gpu in gpus)):
            return Selection(None)
        if entry.startswith("GPU-"):
            named = [gpu["index"] for gpu in gpus if str(gpu["uuid"]).startswith(entry)]
        else:
            named = [gpu["index"] for gpu in gpus if str(gpu["index"]) == (entry.lstrip("0") or entry[:1])]
        if len(named) != 1:
            return Selection(chosen, entry)
        if named[0] in chosen:
            return Selection([], entry, repeated=True)
        chosen += named
    return Selection(chosen)


def mark_hidden(gpus: list[Gpu], environment: Mapping[str, str], jax_visible: str = "all") -> None:
    """Fill in `hidden`. `jax_visible` is the option jax_cuda_visible_devices, which counts among CUDA's GPUs."""
    variable, platforms = environment.get("CUDA_VISIBLE_DEVICES"), environment.get("JAX_PLATFORMS")
    shown = select_gpus(gpus, variable).indices
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        shown = []
    elif shown and jax_visible != "all":
        shown = [index for position, index in enumerate(shown) if str(position) in jax_visible.split(",")]
    # CUDA counts the fastest GPU first and NVML counts along the bus, so with mixed models an index is ambiguous.
    mixed = len({gpu["name"] for gpu in gpus}) > 1 and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if shown and len(shown) < len(gpus) and mixed and not (variable or "").startswith("GPU-"):
        shown = None
    for gpu in gpus:
        gpu["hidden"] = None if shown is None else gpu["index"] not in shown


def _pci_functions(vendor: str) -> list[str]:
    return [path for path in sorted(glob.glob("/sys/bus/pci/devices/*")) if _text(f"{path}/vendor") == vendor]


def nvidia_card_on_bus() -> bool:
    """True also when no driver is installed."""
    return any(_text(f"{path}/class").startswith(_DISPLAY_CLASS) for path in _pci_functions(_NVIDIA))


def why_no_gpu(nvidia: Nvidia, on_bus: bool, packages: Iterable[str]) -> str:
    """For a machine where NVML lists no GPU. `packages` are the names of those installed beside JAX."""
    if on_bus:
        found = "An NVIDIA device is on the PCI bus, but no driver lists it"
    elif nvidia.driver_version:
        found = f"NVIDIA driver {nvidia.driver_version} is loaded, but it lists no device"
    elif nvidia.error in ("LibraryNotFound", "DriverNotLoaded"):
        found = "No NVIDIA driver or device was found on this machine"
    else:
        found = "No NVIDIA device was found on the PCI bus, and the driver could not be asked"
    plugins = ", ".join(sorted(name for name in packages if name.startswith("jax-cuda")))
    plugin = f"A CUDA plugin is installed ({plugins})" if plugins else "No CUDA plugin is installed"
    return f"{found}, so JAX has no CUDA GPU to use. {plugin}."


def tpu_functions() -> list[str]:
    """The sysfs folders of Google's PCI devices that may be TPUs."""
    return [path for path in _pci_functions(_GOOGLE) if _text(f"{path}/device") not in _NOT_TPUS]


def read_tpus() -> list[Tpu]:
    """One row for each kind of chip, the most numerous first.

    tpu-info names the chips. Its own count is not used, because it fails on mixed chips, skips those that it does
    not know, and counts a chip once for each of its PCI functions.
    """
    chips = _require("tpu_info.device", "tpu-info").TpuChip
    slots: dict[tuple[str, Any], set[str]] = collections.defaultdict(set)
    for path in tpu_functions():
        device_id, pci_class = _text(f"{path}/device"), _text(f"{path}/class")
        chip = chips.from_pci_device_id(device_id, _text(f"{path}/subsystem_device"))
        if chip or device_id in _ONLY_JAX_KNOWS or not pci_class or pci_class.startswith(_ACCELERATOR_CLASSES):
            slots[device_id, chip and chip.value].add(os.path.basename(path).partition(".")[0])
    rows = [
        Tpu(
            generation=specs.name if specs else _ONLY_JAX_KNOWS.get(device_id),
            count=len(addresses),
            devices_per_chip=specs and specs.devices_per_chip,
            hbm_gib=specs and specs.hbm_gib,
            pci_device_id=device_id,
        )
        for (device_id, specs), addresses in slots.items()
    ]
    return sorted(rows, key=lambda row: -row["count"])


def attached_accelerators(
    environment: Mapping[str, str], remarks: Remarks
) -> tuple[Literal["gpu", "tpu", "cpu"], int | None]:
    """The platform and the number of devices that JAX is likely to find here, without starting it."""
    gpus = read_nvidia().gpus if nvidia_card_on_bus() or os.path.exists("/dev/nvidiactl") else []
    mark_hidden(gpus, environment)
    if count := sum(not gpu["hidden"] for gpu in gpus):
        return "gpu", count
    if tpu_functions() and environment.get("JAX_PLATFORMS") != "cpu":
        cache.importable("tpu-info", remarks)
        count = sum(row["count"] * (row["devices_per_chip"] or 1) for row in read_tpus())
    return ("tpu", count) if count else ("cpu", None)
