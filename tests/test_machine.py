"""env, devices, xla-flags, the launch policy and jaxskill.device, also on broken installs and stand-ins for hardware.

The stand-ins drive the real nvidia-ml-py and tpu-info. They show our handling, not how hardware behaves.
"""

import dataclasses
import glob
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import mostly_slow
from hypothesis import given
from hypothesis import strategies as st

from jaxskill import device, hardware
from jaxskill.answer import Remarks
from jaxskill.errors import BadInput
from jaxskill.launch.running import Observed
from jaxskill.launch.settings import Interpreter, Policy, choose_interpreter
from jaxskill.machine import checks, doctor, flags, run
from jaxskill.probe import records
from jaxskill.probe.policy import flag_name, join_flags, merge_flags, split_flags

GIB = 1 << 30

# Two GPUs, the second of them busy. NVML_FAIL_<what> makes a call return that error number.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;
static int number(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
int nvmlInitWithFlags(unsigned flags) { return number("NVML_FAIL_INIT", 0); }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text) { sprintf(text, "%d.54.03", number("NVML_DRIVER", 580)); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = number("NVML_CUDA", 13000); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, long *gpu) { *gpu = i + 1; return i ? number("NVML_FAIL_SECOND", 0) : 0; }
int nvmlDeviceGetName(long gpu, char *text) { strcpy(text, "NVIDIA Stand-in"); return 0; }
int nvmlDeviceGetUUID(long gpu, char *text) { sprintf(text, "GPU-%ldabc-def", gpu); return 0; }
int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) { *major = 9; *minor = 0; return 0; }
int nvmlDeviceGetMemoryInfo(long gpu, u64 *memory) {
  memory[0] = 80ULL << 30; memory[2] = gpu == 2 ? 60ULL << 30 : 0; memory[1] = memory[0] - memory[2];
  return number("NVML_FAIL_MEMORY", 0);
}
int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, Process *found) {
  if (getenv("NVML_FAIL_PROCESSES")) return number("NVML_FAIL_PROCESSES", 0);
  *count = gpu == 2;
  if (gpu != 2) return 0;
  if (!found) return 7;
  found->pid = number("NVML_PID", 1); found->used = 60ULL << 30;
  return 0;
}
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
"""
NOT_SUPPORTED, NO_PERMISSION, NO_DRIVER, GPU_LOST, MISMATCH = 3, 4, 9, 15, 18


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    """The variables that put the stand-in driver in place."""
    if not shutil.which("gcc") or sys.platform != "linux":
        pytest.skip("needs gcc on Linux")
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libnvidia-ml.so.1"], input=DRIVER.encode(), check=True
    )
    (folder / "libcuda.so.1").symlink_to("libnvidia-ml.so.1")
    return {"LD_LIBRARY_PATH": str(folder), "NVML_PID": str(os.getpid())}


def in_python(cli, source, env):
    return json.loads(subprocess.check_output([sys.executable, "-c", source], env={**cli.env, **env}))


def overlay(cli, files=None, packages=None):
    """Variables that put these files, and the metadata of these packages, before the real ones."""
    for name, source in (files or {}).items():
        cli.write(f"site/{name}", source)
    for name, version in (packages or {}).items():
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        cli.write(f"site/{name.replace('-', '_')}-{version}.dist-info/METADATA", metadata)
    return {"PYTHONPATH": f"{cli.env['PYTHONPATH']}:{cli.folder / 'site'}"}


def by_id(reply):
    return {check["id"]: check for check in reply["checks"]}


def failed(reply):
    return [check["id"] for check in reply["checks"] if check["status"] == "fail"]


def jaxlib_of(python):
    ask = "import jaxlib.version as v; print(v.__file__, v.__version__, sep='\\n')"
    file, version = subprocess.check_output([python, "-c", ask], text=True).splitlines()
    return Path(file).parent, version


# Installs


@pytest.mark.probe
def test_a_healthy_install_passes_and_leaves_nothing_behind(cli, user_python):
    reply = cli("env", "--fail-on", "fail", "--config", "x64|debug_nans", env={"JAX_ENABLE_X64": "1"})
    assert (reply["backend"], failed(reply), reply["gate"]["tripped"]) == ("cpu", [], False)
    assert reply["packages"]["jaxlib"] == jaxlib_of(user_python)[1]
    assert reply["variables"]["JAX_ENABLE_X64"] == "1"
    assert by_id(reply)["variable-names"]["status"] == "ok"
    options = [(one["name"], one["value"], one["default"]) for one in reply["config"]]
    assert options[0] == ("jax_enable_x64", True, False)
    assert ("jax_debug_nans", False, False) in options
    assert not list(cli.folder.iterdir())


@pytest.mark.probe
@pytest.mark.parametrize("version", mostly_slow(["0.4.1", "9.0.0"]))
def test_a_mismatched_jaxlib_is_named(cli, user_python, version):
    env = overlay(cli, {"jaxlib/version.py": f"__version__ = {version!r}"}, {"jaxlib": version})
    for part in jaxlib_of(user_python)[0].iterdir():
        if part.name not in ("version.py", "__pycache__"):
            (cli.folder / "site/jaxlib" / part.name).symlink_to(part)
    reply = cli("env", "--fail-on", "fail", env=env, exit_code=5)
    assert failed(reply) == ["versions", "jax-import"]
    assert all(version in by_id(reply)[name]["message"] for name in failed(reply))
    assert f"jax=={reply['packages']['jax']}" in by_id(reply)["versions"]["fix"]
    assert reply["backend"] is None
    assert cli("devices", env=env, exit_code=3)["next"][0]["command"].endswith(" env")


@pytest.mark.installs
def test_a_jaxlib_of_another_release_is_named(cli):
    other = "0.6.1" if jaxlib_of(sys.executable)[1] != "0.6.1" else "0.6.0"
    uv = shutil.which("uv")
    pip = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
    subprocess.run([*pip, "--quiet", "--no-deps", "--target", cli.folder / "site", f"jaxlib=={other}"], check=True)
    reply = cli("env", "--python", sys.executable, env=overlay(cli))
    assert failed(reply) == ["versions", "jax-import"]
    assert reply["packages"]["jaxlib"] == other


@pytest.mark.parametrize(
    ("source", "timeout", "said"),
    mostly_slow(
        [
            ("raise ImportError('no symbol in libfoo')", 300, "no symbol in libfoo"),
            ("import os, sys; print('bad CPU', file=sys.stderr, flush=True); os.abort()", 300, "SIGABRT: bad CPU"),
            ("import os; os._exit(0)", 300, "exit 0"),
            ("import time; time.sleep(900)", 5, "hung"),
        ],
        quick=2,
    ),
)
def test_it_answers_when_the_import_does_not(cli, source, timeout, said):
    reply = cli("env", "--timeout", timeout, env=overlay(cli, {"jax/__init__.py": source}))
    assert by_id(reply)["jax-import"]["status"] == "fail"
    assert said in by_id(reply)["jax-import"]["message"]
    assert "backend" in [gap["what"] for gap in reply["unavailable"]]


def test_it_answers_without_jax_or_graphviz(cli):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cli.folder / "bare"], check=True)
    reply = cli("env", "--python", "bare", env={"PATH": str(cli.folder)})
    assert (reply["packages"]["jax"], failed(reply)) == (None, ["jax-import"])
    assert "pip install" in by_id(reply)["jax-import"]["fix"]
    assert by_id(reply)["graphviz"]["status"] == "warn"
    assert cli("devices", "--python", "bare", exit_code=3)["error"]["code"] == "no-jax"


@pytest.mark.probe
def test_each_bad_setting_is_named(cli):
    settings = {
        "XLA_FLAGS": "--xla_dump_too=x --xla_disable_all_hlo_passes",
        "LIBTPU_INIT_ARGS": "xla_tpu_x=1",
        "JAX_ENABLE_X46": "1",
        "JAX_COORDINATOR_ADDRESS": "localhost:1",
        "XLA_PYTHON_CLIENT_PREALOCATE": "false",
        "JAX_DEBUG_NANS": "true",
        "JAX_DISABLE_JIT": "0",
        "XLA_CLIENT_MEM_FRACTION": ".5",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "90",
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_COMPILATION_CACHE_DIR": str(cli.write("file", "") / "cache"),
    }
    reply = cli("env", "--fail-on", "warn", env=settings, exit_code=5)
    said = {name: check["message"] for name, check in by_id(reply).items() if check["status"] != "ok" and check["fix"]}
    assert failed(reply)[0] == "xla-flags"
    assert "Did you mean --xla_dump_to?" in said["xla-flags"]
    assert "--xla_tpu_x=1" in said["libtpu-init-args"]
    assert "JAX_ENABLE_X64?" in said["variable-names"] and "XLA_PYTHON_CLIENT_PREALLOCATE?" in said["variable-names"]
    assert "COORDINATOR" not in said["variable-names"]
    assert "JAX_DEBUG_NANS, --xla_disable_all_hlo_passes" in said["debug-modes"] and "JIT" not in said["debug-modes"]
    assert "both set" in said["memory-variables"] and "'90'" in said["memory-variables"]
    assert "empty" in said["cuda-visible-devices"]
    assert "cannot be written" in said["compilation-cache"]


def test_a_wrong_platform_is_named_and_the_report_is_safe_to_paste(cli):
    host = socket.gethostname()
    private = {
        "JAX_PLATFORMS": "cdua",
        "JAX_API_TOKEN": "abc",
        "HF_TOKEN": "s3cr3t-value",
        "JAX_COORDINATOR_ADDRESS": "trainer-7.invalid:1234",
        "JAX_DUMP_IR_TO": f"{cli.folder}/{host}/s3cr3t-value",
        "JAX_NOTES": "https://me:hunter2@example.invalid/x?sig=opensesame",
        "JAX_DEBUG_KEY_REUSE": "false",
    }
    reply = cli("env", "--config", "dump_ir_to", env=private)
    assert "Write cuda" in by_id(reply)["jax-platforms"]["fix"]
    assert reply["variables"]["JAX_API_TOKEN"] == "<redacted>"
    assert reply["variables"]["JAX_DEBUG_KEY_REUSE"] == "false"
    hidden = ["s3cr3t", "trainer-7", "hunter2", "opensesame", *([f"/{host}/"] if host != "localhost" else [])]
    assert [word for word in hidden if word in json.dumps(reply)] == []


def test_a_host_name_goes_in_every_spelling():
    clean = doctor.Redactor({}, "Node-12.lab.example").clean
    assert clean(["on node-12.lab.example:80", "/tmp/NODE-12_x", "node-123"]) == [
        "on <host>:80",
        "/tmp/<host>_x",
        "node-123",
    ]


# NVIDIA GPUs


def test_devices_shows_memory_processes_and_hidden_gpus(cli, nvml):
    reply = cli("devices", "--visible-gpus", "1", "--host-devices", "3", env={**nvml, "JAX_PLATFORMS": ""})
    assert (reply["device_count"], len(reply["devices"]), reply["device_kinds"]) == (3, 3, ["cpu"])
    idle, busy = reply["gpus"]
    assert (idle["hidden"], idle["processes"], idle["compute_capability"]) == (True, [], "9.0")
    assert (busy["hidden"], busy["total_bytes"], busy["free_bytes"], busy["used_bytes"]) == (
        False,
        80 * GIB,
        20 * GIB,
        60 * GIB,
    )
    assert [(one["pid"], one["used_bytes"]) for one in busy["processes"]] == [(os.getpid(), 60 * GIB)]
    assert "accelerator-unused" in [warning["code"] for warning in reply["warnings"]]
    assert not list(cli.folder.iterdir())


@pytest.mark.probe
def test_no_hardware_gives_empty_lists(cli):
    if hardware.read_nvidia().gpus or hardware.tpu_functions():
        pytest.skip("this machine has an accelerator")
    reply = cli("devices")
    assert (reply["backend"], reply["process_count"], reply["gpus"], reply["tpus"]) == ("cpu", 1, [], [])
    assert device.gpus() == device.tpus() == []
    assert "No NVIDIA driver or device" in reply["why_no_gpu"] and "No CUDA plugin" in reply["why_no_gpu"]


@pytest.mark.parametrize(
    ("failing", "error", "count", "unknown", "reason"),
    [
        ("INIT", NO_DRIVER, 0, None, "DriverNotLoaded"),
        ("INIT", MISMATCH, 0, None, "LibRmVersionMismatch"),
        ("MEMORY", NOT_SUPPORTED, 2, "total_bytes", "NotSupported"),
        ("MEMORY", NO_PERMISSION, 2, "free_bytes", "NoPermission"),
        ("PROCESSES", NO_PERMISSION, 2, "processes", "NoPermission"),
        ("SECOND", GPU_LOST, 2, "name", "GpuIsLost"),
        ("MEMORY", 12345, 2, "used_bytes", "12345"),
    ],
)
def test_an_nvml_error_costs_only_its_field(cli, nvml, failing, error, count, unknown, reason):
    source = """
import json
from jaxskill import device
from jaxskill import hardware
print(json.dumps([vars(hardware.read_nvidia()), [vars(gpu) for gpu in device.gpus()]]))
"""
    found, public = in_python(cli, source, {**nvml, f"NVML_FAIL_{failing}": str(error)})
    assert len(found["gpus"]) == len(public) == count
    assert reason in found["unavailable"][-1]["reason"]
    if count:
        assert found["gpus"][1][unknown] is None
        assert (public[0]["name"], public[0]["compute_capability"]) == ("NVIDIA Stand-in", [9, 0])


@pytest.mark.parametrize(
    ("environment", "hidden"),
    [
        ({}, [False, False, False]),
        ({"CUDA_VISIBLE_DEVICES": ""}, [True, True, True]),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, [False, True, False]),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,1"}, [False, True, True]),
        ({"CUDA_VISIBLE_DEVICES": "1,1"}, [True, True, True]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1a"}, [True, False, True]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-77"}, [None, None, None]),
        ({"JAX_PLATFORMS": "cpu"}, [True, True, True]),
    ],
)
def test_hidden_gpus_follow_cudas_rules(environment, hidden):
    gpus = [{"index": index, "name": "same", "uuid": f"GPU-{index}abc"} for index in range(3)]
    hardware.mark_hidden(gpus, environment)
    assert [gpu["hidden"] for gpu in gpus] == hidden


@pytest.mark.probe
def test_a_gpu_that_jax_does_not_use_is_explained(cli, nvml, user_python):
    version = jaxlib_of(user_python)[1]
    plugins = {f"jax-cuda{major}-{part}": version for major in (12, 13) for part in ("plugin", "pjrt")}
    files = {
        "jax_plugins/broken/__init__.py": "def initialize(): raise RuntimeError('Unable to load cuDNN')",
        "nvidia/cudnn/lib/libcudnn.so.9": "",
    }
    system = cli.write("system/libcudnn.so.9", "").parent
    env = {**nvml, **overlay(cli, files, {**plugins, "jax-cuda12-plugin": "0.4.30"}), "JAX_PLATFORMS": ""}
    env.update(NVML_DRIVER="550", NVML_CUDA="12040", LD_LIBRARY_PATH=f"{nvml['LD_LIBRARY_PATH']}:{system}")
    reply = cli("env", env=env)
    found = by_id(reply)
    assert failed(reply) == ["versions", "cuda-plugins", "nvidia-driver", "nvidia-gpu"]
    assert "jax-cuda12-plugin 0.4.30" in found["versions"]["message"]
    assert (
        "CUDA 13 needs 580" in found["nvidia-driver"]["message"] and "CUDA 12" not in found["nvidia-driver"]["message"]
    )
    assert "Unable to load cuDNN" in json.dumps(found["nvidia-gpu"])
    assert found["ld-library-path"]["evidence"] == [str(system / "libcudnn.so.9")]
    assert found["gpu-memory"]["status"] == "warn" and f"pid {os.getpid()}" in found["gpu-memory"]["message"]


@pytest.mark.probe
def test_the_doctor_stops_before_a_gpu_context_is_made(cli, nvml):
    plugin = """
        from jax._src import hardware_utils, xla_bridge
        from jax._src.lib import xla_client

        def initialize():
            hardware_utils.has_visible_nvidia_gpu = lambda: True
            start = lambda: xla_client.make_c_api_client("cuda", {}, None)
            xla_bridge.register_backend_factory("cuda", start, priority=500, fail_quietly=False)
    """
    env = {**nvml, **overlay(cli, {"jax_plugins/zz/__init__.py": plugin}), "JAX_PLATFORMS": "cuda,cpu"}
    reply = cli("env", env={**env, "CUDA_VISIBLE_DEVICES": "0"})
    assert (reply["backend"], failed(reply), by_id(reply)["gpu-memory"]["status"]) == ("gpu", [], "ok")
    assert "No context was made" in by_id(reply)["backend"]["message"]
    reply = cli("env", env={**env, "JAX_PLATFORM_NAME": "cpu"})
    assert (reply["backend"], by_id(reply)["nvidia-gpu"]["fix"]) == ("cpu", "Unset JAX_PLATFORM_NAME to use the GPU.")


def verdict(name, *, python=(3, 12, 0), packages=(), driver="580.1", cuda="13.0", capability="9.0", **changes):
    gpu = {
        "index": 0,
        "name": "G",
        "uuid": None,
        "compute_capability": capability,
        "hidden": False,
        "total_bytes": None,
        "free_bytes": None,
    }
    listed = {package: {"version": "0.8.0", "requires": []} for package in ("jax", "jaxlib", *packages)}
    on_cpu = records.BackendStarted("cpu", 1, 1, 0, 1, ["cpu"], [])
    seen = Observed(records.Installed(listed, None, []), started=on_cpu)
    nvidia = hardware.Nvidia([gpu], driver, cuda)
    facts = checks.Facts(Interpreter("my python", python, "jax"), {}, seen, nvidia, True, [], "2.24.4", {})
    return by_id({"checks": doctor.judge(dataclasses.replace(facts, **changes))[0]})[name]


@pytest.mark.parametrize(
    ("major", "driver", "cuda", "capability", "status"),
    [
        (12, "525.60", "12.0", "5.2", "ok"),
        (12, "520.61", "11.8", "9.0", "fail"),
        (13, "580.65", "13.0", "7.5", "ok"),
        (13, "575.57", "12.9", "9.0", "fail"),
        (13, "535.10", "13.0", "9.0", "ok"),  # the forward compatibility package
        (13, "580.65", "13.0", "7.0", "fail"),
    ],
)
def test_driver_thresholds(major, driver, cuda, capability, status):
    found = verdict(
        "nvidia-driver", packages=[f"jax-cuda{major}-plugin"], driver=driver, cuda=cuda, capability=capability
    )
    assert found["status"] == status


def test_a_missing_plugin_gets_the_wheel_that_the_driver_supports():
    assert shlex.split(verdict("nvidia-gpu")["fix"])[1:] == ["my python", "-m", "pip", "install", "jax[cuda13]==0.8.0"]
    assert "jax[cuda12]" in verdict("nvidia-gpu", driver="550.1", cuda="12.4")["fix"]


def test_a_machine_without_a_gpu_says_so_and_whether_it_has_a_plugin():
    bare = {"nvidia": hardware.Nvidia(error="LibraryNotFound"), "nvidia_on_bus": False}
    plain, plugged = verdict("nvidia-gpu", **bare), verdict("nvidia-gpu", packages=["jax-cuda13-plugin"], **bare)
    assert plain["status"] == "ok" and "No NVIDIA driver or device" in plain["message"]
    assert "No CUDA plugin" in plain["message"] and "installed (jax-cuda13-plugin)" in plugged["message"]


def test_causes_that_need_no_import():
    assert "Reboot" in verdict("nvidia-driver", nvidia=hardware.Nvidia(error="LibRmVersionMismatch"))["fix"]
    assert verdict("nvidia-driver", nvidia=hardware.Nvidia(error="LibraryNotFound"))["status"] == "fail"
    assert "'3' is not one of" in verdict("cuda-visible-devices", variables={"CUDA_VISIBLE_DEVICES": "3"})["message"]
    assert [verdict("python", python=(3, minor))["status"] for minor in (9, 10, 12)] == ["fail", "warn", "ok"]
    assert [verdict("xprof", xprof_version=have)["status"] for have in (None, "2.23.1", "2.24.4")] == [
        "warn",
        "warn",
        "ok",
    ]


# TPUs


def pci_tree(folder, functions):
    for address, (vendor, device_id, pci_class) in functions.items():
        (folder / address).mkdir(parents=True)
        for name, text in {
            "vendor": vendor,
            "device": device_id,
            "subsystem_device": "0x00f2",
            "class": pci_class,
        }.items():
            (folder / address / name).write_text(f"{text}\n")


def test_mixed_and_unknown_chips_are_counted_once_each(tmp_path, monkeypatch):
    google, accelerator = "0x1ae0", "0xff0000"
    functions = {f"0000:00:0{slot}.{part}": (google, "0x0076", accelerator) for slot in range(4) for part in (0, 1)}
    functions |= {f"0000:01:0{slot}.0": (google, "0x0063", accelerator) for slot in range(2)}
    functions["0000:02:00.0"] = google, "0x0083", accelerator
    functions["0000:03:00.0"] = google, "0x0999", accelerator
    functions["0000:04:00.0"] = google, "0x0998", "0x020000"  # a network card
    functions["0000:05:00.0"] = "0x8086", "0x0063", accelerator
    pci_tree(tmp_path, functions)
    real = glob.glob
    monkeypatch.setattr(glob, "glob", lambda pattern: real(pattern.replace("/sys/bus/pci/devices", str(tmp_path))))
    found = list(map(dataclasses.astuple, device.tpus()))
    assert found == [("7x", 4, 2, 192), ("v5e", 2, 1, 16), ("8i", 1, None, None), (None, 1, None, None)]


def test_tpu_chips_without_libtpu(cli):
    pci_tree(cli.folder / "pci", {"0000:00:04.0": ("0x1ae0", "0x006f", "0xff0000")})
    redirect = f"""
        import glob
        real, tree = glob.glob, {str(cli.folder / "pci")!r}
        glob.glob = lambda pattern, **how: real(pattern.replace("/sys/bus/pci/devices", tree), **how)
    """
    env = {**overlay(cli, {"sitecustomize.py": redirect, "libtpu.py": "raise ImportError"}), "JAX_PLATFORMS": "cpu"}
    check = by_id(cli("env", env=env))["tpu"]
    assert check["status"] == "fail" and "1 x v6e" in check["message"] and "jax[tpu]" in check["fix"]


@pytest.mark.parametrize(
    ("call", "module", "package"),
    [(device.gpus, "pynvml", "nvidia-ml-py"), (device.tpus, "tpu_info.device", "tpu-info")],
)
def test_a_missing_package_is_named(monkeypatch, call, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=package):
        call()


# XLA flags and the launch policy

REPORT = """
import json, jax
print(json.dumps([jax.device_count(), jax.config.jax_enable_x64, os.environ.get("XLA_FLAGS")]))
"""


def codes(reply):
    return [warning["code"] for warning in reply["warnings"]]


def follow(cli, reply, word):
    """Run the one `next` command that holds the word, as printed."""
    (command,) = [step["command"] for step in reply["next"] if word in step["command"]]
    return json.loads(subprocess.run(command, shell=True, cwd=cli.folder, env=cli.env, capture_output=True).stdout)


# Splitting and merging

any_flag = st.builds("--{}={}".format, st.sampled_from(["a", "b_c", "d"]), st.text(" \t\n'\"\\=-é#x"))


@given(st.lists(any_flag))
def test_joined_flags_split_again(words):
    assert split_flags(join_flags(words)) == (words, "")


@given(st.text(" \t\n'\"\\=-ab"), any_flag)
def test_a_merged_flag_is_always_read_and_only_once(earlier, flag):
    found = split_flags(merge_flags(earlier, [join_flags([flag])]))[0]
    assert [word for word in found if flag_name(word) == flag_name(flag)] == [flag]


@given(st.text(), st.text())
def test_any_text_is_taken_or_refused_cleanly(text, other):
    try:
        assert split_flags(Policy(xla_flags=(text,)).variables({})["XLA_FLAGS"])[0]
    except BadInput as error:
        assert error.code == "bad-flag"
    assert "x" in flags.parse_usage(f'\t--x="{text}"\tint32\t{other}')
    assert flags.matcher(text)(text) or "*" in text or "|" in text


@pytest.mark.parametrize("encoded", [b"--a=1\n--b=2\n", b"--a=1\r\n--b=2\r\n"])
def test_a_file_of_flags_is_merged(tmp_path, encoded):
    (tmp_path / "flags").write_bytes(encoded)
    assert merge_flags(str(tmp_path / "flags"), ["--a=3"]) == "--b=2 --a=3"


# xla-flags


@pytest.mark.probe
def test_the_list_is_whole_and_comes_from_the_installed_jaxlib(cli, jax_version):
    reply = cli("xla-flags", "--limit", "0", env={"XLA_FLAGS": "--xla_not_a_flag"})
    found = {flag["name"]: flag for flag in reply["flags"]}
    assert reply["total"] == len(found) > (300 if jax_version >= (0, 10) else 200)
    assert [found["xla_force_host_platform_device_count"][key] for key in ("type", "default")] == ["int32", 1]
    assert found["xla_cpu_fast_math_honor_nans"]["default"] is True
    assert "FUSION" in found["xla_gpu_enable_command_buffer"]["allowed"]
    assert "xla_fuel" in found and "xla_gpu_no_such" not in found
    every = [f"--{name}={value}" for name, flag in found.items() for value in flag["allowed"] or []]
    assert cli("xla-flags", "--check", " ".join(every))["valid"]
    assert cli("xla-flags")["truncated"]["flags"]["total"] == len(found)
    matching = [flag["name"] for flag in cli("xla-flags", "DUMP_HLO", "--limit", "0")["flags"]]
    assert "xla_dump_hlo_as_text" in matching and matching == [name for name in found if "dump_hlo" in name]
    assert "xla_dump_to" in cli("xla-flags", "xla_dump_too")["warnings"][0]["message"]
    assert not list(cli.folder.iterdir())


@pytest.mark.slow
@pytest.mark.probe
def test_a_cut_usage_text_is_completed_from_the_descriptor(user_python):
    """The way that it goes where the parser's memory cannot be read."""
    with flags._parsers(choose_interpreter(user_python, Remarks()), Remarks()) as parsers:
        raw = parsers.catalog()
        whole = flags.parse_usage(raw["usage"])
        rebuilt = {
            flag["name"]: flag
            for flag in flags.build_catalog({**raw, "usage": raw["usage"][:15_000]}, parsers)["flags"]
        }
    assert len(rebuilt) > 200
    plain = [name for name, flag in rebuilt.items() if name in whole and flag["type"] in ("bool", "int32", "int64")]
    same = [name for name in plain if rebuilt[name]["default"] == whole[name]["default"]]
    assert len(same) > 0.95 * len(plain) > 100


def test_the_cache_is_used_and_renewed(cli, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    version = cli("xla-flags", "fuel", env=env)["jaxlib"]
    (file,) = (tmp_path / "jaxskill/xla-flags").iterdir()
    entry = {**json.loads(file.read_text()), "jaxlib": "cached"}
    file.write_text(json.dumps(entry))
    assert cli("xla-flags", "fuel", env=env)["jaxlib"] == "cached"
    file.write_text(json.dumps({**entry, "build": [entry["build"][0], 1, 1]}))
    assert cli("xla-flags", "fuel", env=env)["jaxlib"] == version


@pytest.mark.probe
def test_check_names_every_bad_flag(cli):
    expected = {
        "--xla_dump_too=x": ("unknown-flag", "--xla_dump_to"),
        "--xla_dump_hlo_as_text=yes": ("bad-value", "--xla_dump_hlo_as_text=true"),
        "--xla_gpu_shape_checks=RUNTME": ("bad-value", "--xla_gpu_shape_checks=RUNTIME"),
        "--xla_force_host_platform_device_count": ("bad-value", None),
        "--xla_tpu_enable_async_collective_fusion=true": ("wrong-variable", None),
        "-xla_cpu_enable_fast_math": ("not-a-flag", "--xla_cpu_enable_fast_math"),
        "xla_dump_hlo_as_dot": ("ignored", "--xla_dump_hlo_as_dot"),
    }
    reply = cli("xla-flags", "--check", f"--xla_dump_to='a b' {' '.join(expected)}", exit_code=2)
    assert {one["flag"]: (one["kind"], one["nearest"]) for one in reply["problems"]} == expected
    assert "LIBTPU_INIT_ARGS" in reply["error"]["message"]
    assert cli("xla-flags", "--check", "no_such_file", exit_code=2)["problems"][0]["kind"] == "not-a-flag"
    assert cli("xla-flags", "--check", "--a " * 501, exit_code=2)["error"]["code"] == "too-large"
    assert cli("xla-flags", "--check", "")["valid"]


@pytest.mark.probe
def test_libtpus_own_parser_checks_its_flags(cli, user_python):
    check = [
        "xla-flags",
        "--libtpu",
        "--check",
        "--xla_dump_to=x --xla_tpu_scoped_vmem_limit_kb=1 --xla_tpu_scoped_vmem_limit_kib=x",
    ]
    if subprocess.run([user_python, "-c", "import importlib.util as u; exit(not u.find_spec('libtpu'))"]).returncode:
        assert cli(*check, exit_code=3)["error"]["code"] == "no-libtpu"
        return
    if subprocess.run("unshare -rn true", shell=True).returncode:
        pytest.skip("libtpu is loaded only without a network")
    cli.argv = ["unshare", "-rn", *cli.argv]
    problems = {one["kind"]: one for one in cli(*check, exit_code=2)["problems"]}
    assert problems["wrong-variable"]["belongs_in"] == "XLA_FLAGS"
    assert problems["unknown-flag"]["nearest"] == problems["bad-value"]["flag"].removesuffix("=x")
    cli.write("a.py", f"import os\nos.environ.update(JAX_PLATFORMS='', LIBTPU_INIT_ARGS={check[-1]!r})\n{REPORT}")
    reply = cli("run", "a.py", env={"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}, exit_code=4)  # another test may hold its lock
    assert "LIBTPU_INIT_ARGS: --xla_dump_to" in reply["error"]["message"]


# run


@pytest.mark.parametrize(
    "option",
    [
        "--visible-gpus=0,a",
        "--visible-gpus=-1",
        "--visible-gpus=0,0",
        "--xla-flag=xla_dump_to=x",
        "--xla-flag=--xla_dump_to /x",
        "--xla-flag=",
        "--xla-flag=--xla_dump_too=x",
        "--config=jax_enable_x64",
        "--config=jax_enable_x46=1",
        "--config=jax_enable_x64=maybe",
        "--dump-hlo=pdf",
    ],
)
def test_a_bad_policy_is_refused_before_the_program_starts(cli, option):
    cli.write("a.py", "open('ran', 'w')")
    assert cli("run", option, "a.py", exit_code=2)["error"]["hint"]
    assert [path.name for path in cli.folder.iterdir()] == ["a.py"]


@pytest.mark.probe
@pytest.mark.parametrize(
    "line",
    mostly_slow(
        [
            'os.environ["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=false --xla_force_host_platform_device_count=2"',
            'os.environ.clear(); os.environ.update(JAX_ENABLE_X64="0", JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")',
            'os.environ.setdefault("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")',
            'if "XLA_FLAGS" not in os.environ: os.environ["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=false"',
            'os.putenv("XLA_FLAGS", ""); import jax; jax.config.update("jax_num_cpu_devices", 2)',
        ]
    ),
)
def test_a_script_cannot_cancel_the_policy_in_silence(cli, line):
    cli.write("a.py", f"import os\n{line}\nos.environ['TPU_SKIP_MDS_QUERY'] = '1'\n{REPORT}")
    reply = cli("run", "--host-devices", "4", "--x64", "a.py")
    count, x64, xla_flags = json.loads(reply["program"]["stdout_tail"])
    assert (count, x64, "fast_math" in xla_flags) == (4, True, "fast_math" in line)
    assert "policy-kept" in codes(reply) and "a.py:2" in reply["warnings"][-1]["message"]


def test_a_mesh_asks_only_for_enough_devices(cli):
    cli.write("a.py", f"import os\nos.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=6'\n{REPORT}")
    reply = cli("run", "--mesh", "x=2", "a.py")
    assert (json.loads(reply["program"]["stdout_tail"])[0], codes(reply)) == (6, [])


@pytest.mark.probe
def test_options_reach_jax_and_an_override_in_code_is_told(cli):
    source = """
        import jax
        values = jax.config.values
        print(values["jax_numpy_rank_promotion"], values["jax_cpu_enable_async_dispatch"])
        jax.config.update("jax_enable_x64", False)
        jax.jit(jax.numpy.log)(-1.0)
    """
    cli.write("a.py", source)
    options = ["--config", "jax_numpy_rank_promotion=raise", "--config", "cpu_enable_async_dispatch=off"]
    reply = cli("run", *options, "--x64", "--debug-nans", "a.py", exit_code=4)
    with open(cli.folder / reply["program"]["stdout_log"]) as log:
        assert log.readline() == "raise False\n"
    assert "FloatingPointError at a.py:5" in reply["error"]["message"]
    assert "policy-overridden" in codes(reply)


@pytest.mark.probe
@pytest.mark.parametrize("flag", mostly_slow(["--xla_dump_too=x", "--xla_dump_hlo_as_text=ture"]))
def test_a_program_that_died_of_a_flag_is_told_so(cli, flag):
    cli.write("a.py", f"import os\nos.environ['XLA_FLAGS'] = {flag!r}\n{REPORT}")
    reply = cli("run", "a.py", exit_code=4)
    assert "XLA_FLAGS" in reply["error"]["message"] and flag in reply["error"]["message"]
    assert follow(cli, reply, "xla-flags")["problems"][0]["nearest"]


@pytest.mark.probe
def test_every_module_is_dumped_despite_the_cache_and_the_scripts_flags(cli):
    source = """
        import os
        os.environ["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=false"
        import jax
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        @jax.jit
        def wave(x):
            return jax.numpy.sin(x) * 2
        wave(1.0)
    """
    cli.write("a.py", source)
    cli("run", "a.py")
    for form, out in [([], "é 'a' \"b\" #"), (["html"], "pages")]:
        (module,) = cli("run", "--out", out, "--dump-hlo", *form, "a.py")["modules"]
        assert module["name"] == "jit_wave"
        assert all("sine" in (cli.folder / module[stage]).read_text() for stage in ("before", "after"))
        assert ("after_html" in module) == bool(form)


def test_the_index_knows_the_names_of_gpu_dumps(tmp_path):
    stages = [
        "before_optimizations",
        "sm_9.0a_gpu_after_optimizations",
        "sm_9.0a_gpu_after_optimizations-buffer-assignment",
    ]
    for stage in stages:
        (tmp_path / f"module_0007.jit_f.{stage}.txt").write_text("x")
    (module,) = run.index_dump(tmp_path)
    assert (module["name"], module["id"], module["size_bytes"]) == ("jit_f", 7, 2)


@pytest.mark.slow
def test_an_eager_success_is_qualified_and_next_rechecks_it(cli):
    cli.write("a b.py", "import jax\nprint(jax.jit(lambda x: 1 if x > 0 else 0)(1.0))")
    reply = cli("run", "--disable-jit", "a b.py")
    assert "eager-only" in codes(reply)
    assert "TracerBoolConversionError" in follow(cli, reply, " run ")["error"]["message"]
    cli.write("f.py", "def sign(x): return 1 if x > 0 else 0")
    (step,) = cli("run", "--disable-jit", "f.py:sign", "--arg=f32[]")["next"]
    assert cli(*shlex.split(step["command"])[len(cli.argv) :])["only_one_way"]["works"] == "eager"


def test_a_dry_run_gives_lines_for_a_shell_and_runs_nothing(cli):
    cli.write("a.py", "open('ran', 'w')")
    policy = [
        "--visible-gpus=1,0",
        "--tpu-chip=2",
        "--no-preallocate",
        "--xla-flag=--xla_dump_to='$(x) y'",
        "--debug-nans",
    ]
    reply = cli("run", "--dry-run", *policy, "a.py", env={"XLA_FLAGS": "--xla_dump_to=old --xla_dump_hlo_as_text"})
    show = shlex.join([sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"])
    exported = json.loads(subprocess.check_output(["sh", "-c", f"{reply['shell']}\n{show}"]))
    assert reply["variables"].items() <= exported.items()
    assert exported["XLA_FLAGS"] == '--xla_dump_hlo_as_text --xla_dump_to="$(x) y"'
    wanted = {
        "CUDA_VISIBLE_DEVICES": "1,0",
        "TPU_VISIBLE_CHIPS": "2",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_DEBUG_NANS": "1",
    }
    assert wanted.items() <= exported.items()
    assert [path.name for path in cli.folder.iterdir()] == ["a.py"]


# jaxskill.device


@pytest.mark.probe
def test_the_api_works_in_any_order_and_knows_when_it_is_too_late(cli, user_python):
    source = """
        import dataclasses, os, sys
        from jaxskill import device

        def too_late(call, *arguments):
            before = dict(os.environ)
            try:
                call(*arguments)
            except RuntimeError:
                return os.environ == before

        device.configure_jax()
        device.add_xla_flag("--xla_force_host_platform_device_count=2")
        device.set_visible_cuda(range(2))
        device.configure_single_chip(0)
        device.configure_jax(preallocate=True, matmul_precision=None)
        assert not {"jax", "click", "orjson"} & set(sys.modules)
        assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ("0,1", "true")
        import jax
        assert jax.config.jax_default_matmul_precision == "high"
        assert too_late(device.set_visible_cuda, [0]) and too_late(device.configure_single_chip, 0)
        assert too_late(device.configure_jax)
        device.add_xla_flag("--xla_force_host_platform_device_count=3")
        assert dataclasses.astuple(device.device_info()) == ("cpu", 3, 3, 0, 1, ("cpu",))
        assert too_late(device.add_xla_flag, "--xla_dump_to=x")
    """
    subprocess.run([user_python, cli.write("api.py", source)], env=cli.env, check=True)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: device.set_visible_cuda([0, True]), TypeError),
        (lambda: device.set_visible_cuda("0"), TypeError),
        (lambda: device.set_visible_cuda([1.0]), TypeError),
        (lambda: device.set_visible_cuda([0, -1]), ValueError),
        (lambda: device.configure_single_chip(False), TypeError),
        (lambda: device.configure_single_chip(-1), ValueError),
        (lambda: device.configure_jax(preallocate="no"), TypeError),
        (lambda: device.configure_jax(matmul_precision=3), TypeError),
        (lambda: device.configure_jax(matmul_precision="hihg"), ValueError),
        (lambda: device.add_xla_flag(["--a"]), TypeError),
        (lambda: device.add_xla_flag("a=1"), ValueError),
    ],
)
def test_a_failed_call_changes_nothing(monkeypatch, call, error):
    for name in ("jax", "jax._src.xla_bridge"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    before = dict(os.environ)
    with pytest.raises(error):
        call()
    assert os.environ == before


def test_a_compute_capability_is_a_pair_and_a_float():
    capability = device.ComputeCapability((8, 6))
    assert (capability >= (8, 0), capability[0], float(capability)) == (True, 8, 8.6)


def check_gpu_paths(cli, *options):
    command = [sys.executable, cli.root / "scripts/gpu_check.py", "--cpu", "--out", cli.folder, *options]
    return subprocess.run(command, env=cli.env, capture_output=True, text=True)


@pytest.mark.slow
def test_the_gpu_script_passes_on_a_cpu(cli):
    done = check_gpu_paths(cli)
    assert done.returncode == 0 and "18 of 18 paths passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_the_gpu_script_dumps_the_stacks_of_a_hang_and_goes_on(cli):
    done = check_gpu_paths(cli, "--only=stuck,wrong", "--seconds=10")
    assert done.returncode == 1 and "it hung" in done.stdout and "ok wrong" in done.stdout, done.stdout + done.stderr
    (stacks,) = cli.folder.glob("*/stuck.stacks.txt")
    assert "endless.py" in stacks.read_text()
