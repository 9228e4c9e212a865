#!/usr/bin/env python3
"""Run every GPU path of jaxskill once, each under its own timeout, in under ten minutes in all.

    python3 scripts/gpu_check.py [--python PYTHON] [--only NAME,...] [--out FOLDER] [--cpu]

It prints a line for each path. FOLDER gets each reply, its run folder and, after a hang, the stacks of all its
processes. Record the result under "What has run where" in references/benchmarks.md. `--cpu` tests this script itself,
and leaves out what only a GPU can show.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOTAL_S = 570
PATH_S = 60
STOP_S = 10

HEAD = """\
import os, sys
import jax, jax.numpy as jnp, numpy as np
ON_GPU = os.environ["GPU_CHECK_DEVICE"] == "gpu"  # under `fit`, jax.default_backend() says "cpu"
WIDTH = 4096 if ON_GPU else 384
def loss(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w).mean()  # <- matmul
@jax.jit
def step(w, x):
    return w - 0.1 * jax.grad(loss)(w, x)
def inputs():
    return jnp.eye(WIDTH), jnp.ones((4 * WIDTH, WIDTH))
"""
PROGRAMS = {
    "train.py": """\
if __name__ == "__main__":
    w, x = inputs()
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 100):
        w = step(w, x).block_until_ready()
    print(float(w.sum()))
    print((jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"), file=sys.stderr)
""",
    "busy.py": """\
w, x = inputs()
print(float(step(w, x).sum()))
while True:
    w = step(w, x).block_until_ready()  # <- wait
""",
    "endless.py": """\
@jax.jit
def forever(x):
    return jax.lax.while_loop(lambda v: v.sum() > -1, lambda v: jnp.abs(v @ v) % 1, x)  # <- loop
print(forever(jnp.ones((256, 256))))
""",
    "wrong.py": """\
def update(p, x):
    gradients = jax.grad(lambda p: (jnp.round(p["a"]) * x).sum() + (p["b"] ** 2).sum())(p)  # <- cut
    return jax.tree.map(lambda value, gradient: value - 0.1 * gradient, p, gradients)
update = jax.jit(update, donate_argnums=0)
p = {"a": jnp.ones(8), "b": jnp.ones(8)}
for _ in range(20):
    p = update(p, jnp.ones(8))
print(jax.jit(lambda x: jnp.log(x - 5))(p["b"]))  # <- nan
""",
    "huge.py": """\
@jax.jit
def distances(x):
    return jnp.sort(x @ x.T, axis=1)[:, 1].sum()  # <- square
print(distances(jnp.ones((2_000_000, 8))))
""",
    "attention.py": """\
@jax.jit
def attend(q):
    return jax.nn.dot_product_attention(q, q, q, implementation="cudnn" if ON_GPU else "xla")  # <- attention
q = jnp.ones((4, 2048 if ON_GPU else 128, 8, 64), jnp.bfloat16)
for _ in range(30):
    q = attend(q)
""",
    "eager.py": """\
def relax(x):
    for _ in range(20):
        x = jnp.tanh(x) * 0.5 + jnp.roll(x, 1) * 0.5
    return x
x = jnp.arange(64.0)
for _ in range(200):
    x = relax(x)
print(float(x.sum()))
""",
    "full.py": """\
limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 1 << 26)
decay = jax.jit(lambda state: ([0.5 * part for part in state], state[0][0]), donate_argnums=0)
state = [jnp.ones(int(0.9 * limit / 4 / 64)) for _ in range(64)]
for _ in range(40):
    state, first = decay(state)
print(float(first))
""",
    "test_block.py": """\
def lengths():
    total = jax.jit(lambda x: jnp.tanh(x).sum())
    for length in range(1, 25):
        total(np.ones(length, np.float32))  # <- lengths
def test_block():
    import jaxskill
    with jaxskill.watch() as seen:
        lengths()
    assert seen.findings[0]["kind"] == "recompile" and seen.reply["program"]["backend"] == jax.default_backend()
def test_plugin():
    lengths()
""",
}


class Failed(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Failed(str(message)[:400])


def line_of(program, mark):
    return next(n for n, text in enumerate((HEAD + PROGRAMS[program]).split("\n"), 1) if text.endswith(f"<- {mark}"))


def places(reply, kind):
    return [one["location"] and one["location"]["line"] for one in reply["findings"] if one["kind"] == kind]


class Checks:
    """Each method that has a docstring is one path. It raises Failed, or returns what it measured."""

    def __init__(self, options, folder):
        self.python, self.on_gpu, self.folder = options.python, not options.cpu, folder
        self.name, self.deadline = "", 0.0

    def run(self, command, *arguments, python=True):
        words = [sys.executable, ROOT / "scripts/run.py", command, *["--python", self.python] * python, *arguments]
        process = subprocess.Popen(list(map(str, words)), cwd=self.folder, stdout=subprocess.PIPE)
        try:
            text, _ = process.communicate(timeout=max(0.1, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise Failed(f"it hung; the stacks are in {self._stop(process)}") from None
        with (self.folder / f"{self.name}.jsonl").open("ab") as replies:
            replies.write(text)
        reply = json.loads(text)
        require(reply["ok"], reply.get("error"))
        require("hook-failed" not in [warning["code"] for warning in reply["warnings"]], reply["warnings"])
        backend = (reply.get("program") or {}).get("backend")
        require(backend != "cpu" or not self.on_gpu or command == "fit", "the program ran on the CPU")
        return reply

    def _stop(self, process):
        """py-spy shows native frames too. Without it, each run's terminated.log has the Python ones."""
        file = self.folder / f"{self.name}.stacks.txt"
        spy = shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(self.python), *os.get_exec_path()]))
        with file.open("wb") as stacks:
            for pid in family_of(process.pid) if spy else ():
                dump = ["timeout", str(STOP_S), spy, "dump", "--native", f"--pid={pid}"]
                subprocess.run(dump, stdout=stacks, stderr=stacks)
            below = family_of(process.pid)
            for number in (signal.SIGTERM, signal.SIGKILL):
                subprocess.run(["kill", f"-{int(number)}", *map(str, reversed(below))], capture_output=True)
                time.sleep(1)
            process.communicate()
            for log in self.folder.glob(".jaxskill/**/terminated.log"):
                stacks.write(log.read_bytes())
        return file

    def machine(self):
        """`env`, `devices` and `xla-flags`"""
        failing = [check["message"] for check in self.run("env")["checks"] if check["status"] == "fail"]
        require(not failing, failing)
        require(self.run("xla-flags", "xla_gpu_autotune")["flags"], "no flag was listed")
        devices = self.run("devices")
        require(bool(devices["gpus"]) or not self.on_gpu, "NVML listed no GPU")
        return ", ".join(devices["device_kinds"])

    def account(self):
        """The time account, from profiler windows"""
        reply = self.run("diagnose", "train.py", "--", 200)
        row = next((row for row in reply["time"] if row["activity"] == "device"), None)
        require(row and row["location"]["line"] == line_of("train.py", "matmul"), row)
        require(not row.get("estimated"), "no window of the profiler was read")
        return f"{row['share_percent']}% at the matmul, {reply['unexplained_percent']}% unexplained"

    def wrong(self):
        """A cut gradient in a step that donates its state, and the origin of a NaN"""
        reply = self.run("diagnose", "wrong.py")
        require(places(reply, "nan") == [line_of("wrong.py", "nan")], reply["findings"])
        require(places(reply, "no-gradient") == [line_of("wrong.py", "cut")], reply["findings"])

    def trial(self):
        """A fix that is traced before it is given"""
        findings = self.run("diagnose", "eager.py")["findings"]
        require(findings[0]["kind"] == "eager-dispatch" and findings[0]["evidence"]["fix_was_traced"], findings)

    def full_memory(self):
        """A step whose donated state fills nine tenths of the device, so that no copy of it fits"""
        reply = self.run("diagnose", "full.py")
        require(reply["program"]["exit_code"] == 0, reply["findings"])

    def out_of_memory(self):
        """The diagnosis of running out of memory"""
        reply = self.run("diagnose", "huge.py")
        first = next(iter(reply["findings"]), {})
        require(first.get("severity") == "error" and first["location"]["line"] == line_of("huge.py", "square"), first)
        return first["message"][:100]

    def profile(self):
        """`collect-profile` with `--set`, its analysis, and `compare` of traces"""
        option = "gpu_max_activity_api_events=1000000" if self.on_gpu else "host_tracer_level=2"
        reply = self.run("collect-profile", "--analyze", f"--set={option}", "train.py")
        hottest = reply["analysis"]["ops"][0]
        require(hottest["location"]["line"] == line_of("train.py", "matmul"), hottest)
        function = self.run("collect-profile", "train.py:step", "--inputs=train.py:inputs")
        self.run("compare", reply["logdir"], function["logdir"], python=False)
        return f"{reply['step']['median_ms']} ms a step, bound by {reply['analysis']['bottleneck']['kind']}"

    def attention(self):
        """cuDNN's attention in a trace"""
        ops = self.run("collect-profile", "--analyze", "attention.py")["analysis"]["ops"]
        require(ops[0]["location"]["line"] == line_of("attention.py", "attention"), ops[0])
        require(ops[0]["category"] == "matmul" or not self.on_gpu, ops[0])

    def arrays(self):
        """`array-info --at peak` and `hlo-dot`"""
        require(self.run("array-info", "--at=peak", "train.py", "--", 3)["peak_bytes"], "no peak")
        require(self.run("hlo-dot", "train.py", "--", 3)["modules"][0]["flops"], "no FLOPs")

    def compare(self):
        """`compare` of scripts, with `--steps` and `first_difference`"""
        small = (self.folder / "train.py").read_text().replace("4096", "384")  # only small results are followed
        (self.folder / "small.py").write_text(small)
        (self.folder / "edited.py").write_text(small.replace("0.1 *", "-90.0 *"))
        numerics = self.run("compare", "--runs=1", "--steps=5", "small.py", "edited.py")["numerics"]
        require(numerics["verdict"] == "different" and numerics["first_difference"], numerics)

    def compare_functions(self):
        """`compare` of a function with itself"""
        reply = self.run("compare", "train.py:step", "train.py:step", "--inputs=train.py:inputs", "--budget=1")
        require(reply["numerics"]["verdict"] in ("identical", "close"), reply["numerics"])
        return f"timing: {reply['timing']['verdict']}"

    def fit(self):
        """`fit` without the device, beside `fit` with it and the measured peak"""
        kind = self.run("devices")["device_kinds"][0].lower()
        model = next((name for name in ("gb200", "b200", "gh200", "h200", "h100", "a100") if name in kind), None)
        require(model or not self.on_gpu, f"`fit` has no target for a {kind}")
        targets = [f"gpu:{model}:1" if model else "cpu:1", "local"]
        absent, local = (self.run("fit", f"--target={one}", "train.py")["memory"]["needed_bytes"] for one in targets)
        measured = self.run("run", "train.py", "--", 3)["program"]["stderr_tail"].split()[-1]
        figures = f"{absent} bytes for {targets[0]}, {local} for local, and a measured peak of {measured}"
        require(not self.on_gpu or 0.8 < absent / int(measured) < 1.25, figures)
        return figures

    def command(self):
        """A process below a command"""
        reply = self.run("diagnose", "--", "sh", "-c", '"$0" wrong.py', self.python)
        require(places(reply, "nan") == [line_of("wrong.py", "nan")], reply["findings"])

    def block(self):
        """`watch` and the pytest plugin"""
        tests = [self.python, "-m", "pytest", "-p", "jaxskill.watching", "test_block.py", "-k"]
        path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        for options, expected in ((["not plugin"], "1 passed"), (["plugin", "--jaxskill"], "1 of 1 watched tests")):
            printed = self.run("run", "--", "env", f"PYTHONPATH={path}", *tests, *options)["program"]["stdout_tail"]
            require(expected in printed, printed[-400:])

    def notebook(self):
        """A notebook"""
        cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        cells = [{**cell, "source": HEAD + PROGRAMS["wrong.py"]}]
        notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}
        (self.folder / "wrong.ipynb").write_text(json.dumps(notebook))
        reply = self.run("diagnose", "wrong.ipynb")
        require(places(reply, "nan") == [line_of("wrong.py", "nan")], reply["findings"])

    def live(self):
        """`diagnose --pid` of a job that waits for the device"""
        with subprocess.Popen([self.python, "-u", "busy.py"], cwd=self.folder, stdout=subprocess.PIPE) as job:
            try:
                job.stdout.readline()
                live = self.run("diagnose", f"--pid={job.pid}", python=False)["live"]
            finally:
                job.kill()
        require(live["state"] == "waiting-for-device" and live["location"]["line"] == line_of("busy.py", "wait"), live)

    # These come last, since a kernel that never ends can keep the GPU busy after its process has been killed.

    def stuck(self):
        """A `while_loop` that never ends, under `diagnose`"""
        reply = self.run("diagnose", "--timeout=12", "endless.py")
        require(places(reply, "stuck") == [line_of("endless.py", "loop")], reply["findings"])

    def endless_profile(self):
        """The same loop, under `collect-profile`"""
        return f"recorded: {self.run('collect-profile', '--timeout=12', 'endless.py')['recorded']}"


def family_of(pid):
    """A process, and then all those below it."""
    children = (int(word) for file in Path(f"/proc/{pid}/task").glob("*/children") for word in file.read_text().split())
    return [pid, *(one for child in children for one in family_of(child))]


def main():
    paths = {name: method for name, method in vars(Checks).items() if name[0] != "_" and method.__doc__}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has JAX for the GPU")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(paths), metavar="NAME,...")
    parser.add_argument("--out", type=Path, metavar="FOLDER")
    parser.add_argument("--seconds", type=float, default=PATH_S, help=f"the limit of each path (default {PATH_S})")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.only) - set(paths):
        parser.error(f"there is no path {', '.join(sorted(unknown))}; choose from {', '.join(paths)}")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="gpu-check-", dir=options.out)).resolve()
    os.environ["GPU_CHECK_DEVICE"] = "cpu" if options.cpu else "gpu"
    for name, text in PROGRAMS.items():
        (folder / name).write_text(HEAD + text)
    checks, end, failures = Checks(options, folder), time.monotonic() + TOTAL_S - 3 * STOP_S, 0
    for name in options.only:
        started = time.monotonic()
        checks.name, checks.deadline = name, min(end, started + options.seconds)
        try:
            require(started < end, "not run, because the ten minutes are spent")
            status, detail = "ok", paths[name](checks) or ""
        except (Failed, LookupError, TypeError, ValueError) as error:
            status, detail, failures = "FAILED", f"{error}" if isinstance(error, Failed) else repr(error), failures + 1
        print(f"{status} {name} ({time.monotonic() - started:.0f} s): {paths[name].__doc__}. {detail}", flush=True)
    print(f"{len(options.only) - failures} of {len(options.only)} paths passed. The replies are in {folder}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
