#!/usr/bin/env python3
"""Measure the speed and accuracy targets, each as a ratio to a baseline from the same run.

    python scripts/bench.py [AREA ...]
    python scripts/bench.py public --programs FOLDER
    python scripts/bench.py mutation [--programs FOLDER] [--report FILE]

Run it on a quiet machine, with an interpreter that has the project's dependencies (`scripts/test.py --where`
prints one). `AREAS` lists the areas, each a function that takes a scratch folder and yields Results.
The area `mutation`, in scripts/mutation.py, takes an hour or more, so it runs only when it is named. `symptoms`,
`wrong`, `reports` and `waste` need flax, optax, equinox, diffrax, optimistix, numpyro and dm-haiku in the interpreter
that JAXSKILL_PYTHON names. Public traces and modules are read from the folder that JAXSKILL_TEST_INPUTS names, and
skipped without it.
"""

import argparse
import functools
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("JAXSKILL_TEST_INPUTS") or ROOT.parent / "shared")
JAXSKILL = [sys.executable, "-m", "jaxskill"]


@dataclass
class Result:
    """A figure against its target. `value` is None when it could not be measured, and `detail` says why."""

    name: str
    value: float | None
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        return self.value <= self.at_most if self.at_most is not None else self.value >= self.at_least

    def __str__(self) -> str:
        if self.value is None:
            return f"skipped {self.name}: {self.detail}"
        target = f"at most {self.at_most:g}" if self.at_most is not None else f"at least {self.at_least:g}"
        return f"{'ok' if self.met else 'MISSED'} {self.name}: {self.value:.4g} ({target}) {self.detail}"


def read_cases(name: str) -> dict[str, str]:
    """The files of one folder of cases.txtar."""
    _, *parts = re.split(r"^-- (\S+) --\n", (ROOT / "scripts/cases.txtar").read_text("utf-8"), flags=re.MULTILINE)
    files = zip(parts[::2], parts[1::2], strict=True)
    return {path.removeprefix(f"{name}/"): text for path, text in files if path.startswith(f"{name}/")}


def unpack_cases(name: str, folder: Path) -> Path:
    (folder / name).mkdir(exist_ok=True)
    for path, text in read_cases(name).items():
        (folder / name / path).write_text(text, "utf-8")
    return folder / name


def timed(command, **options) -> tuple[float, int]:
    """Wall seconds and peak resident bytes of one run, which must succeed."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def side_by_side(*commands, rounds: int = 9, **options) -> list[float]:
    """Median wall seconds of each command, run in turns after one warm-up round."""
    samples = [[timed(command, **options)[0] for command in commands] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def reply(*arguments, **options) -> dict:
    return json.loads(subprocess.run([*JAXSKILL, *map(str, arguments)], capture_output=True, **options).stdout)


# The area `commands`

ROUNDS = 21


def measure_commands(folder):
    """Single commands: start-up, a warm `xla-flags`, and `array-info` and `fit` on large meshes."""
    yield from starting(folder)
    yield from flags(folder)
    yield from large_meshes(folder)


def starting(folder):
    baseline = [sys.executable, "-c", "import click, orjson"]
    options, usage = [*JAXSKILL, "profile-options"], [*JAXSKILL, "--help"]
    # The launcher is timed as on a fresh machine: from a bare interpreter, with the packages in its cache.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
    launcher = [folder / "bare" / "bin" / "python", ROOT / "scripts" / "run.py", "profile-options"]
    env = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache")}
    base_s, options_s, usage_s, launcher_s = side_by_side(baseline, options, usage, launcher, rounds=ROUNDS, env=env)
    for name, seconds in [("profile-options", options_s), ("--help", usage_s)]:
        detail = f"{seconds * 1e3:.0f} ms against {base_s * 1e3:.0f} ms"
        yield Result(f"{name} against importing click and orjson", seconds / base_s, at_most=1.5, detail=detail)
    yield Result("ms that the warm launcher adds", (launcher_s - options_s) * 1e3, at_most=60)


def flags(folder):
    env = {**os.environ, "XDG_CACHE_HOME": str(folder), "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    listing, importing = side_by_side(
        [*JAXSKILL, "xla-flags"], [sys.executable, "-c", "import jax"], cwd=folder, env=env
    )
    detail = f"{listing * 1e3:.0f} ms against {importing * 1e3:.0f} ms"
    yield Result("warm xla-flags / import jax", listing / importing, at_most=0.25, detail=detail)


def large_meshes(folder):
    """`fit` runs under JAXSKILL_TEST_TPU_PYTHON, which has libtpu."""

    def on_mesh(side):
        return [*JAXSKILL, "array-info", "f32[4096@x,4096@y]", "--mesh", f"x={side},y={side}", "--picture"]

    huge, small = side_by_side(on_mesh(256), on_mesh(2), cwd=folder)
    yield Result("array-info on 65,536 devices, seconds", huge, at_most=1)
    yield Result("array-info on 65,536 devices against 4", huge / small, at_most=1.2)

    python, example = os.environ.get("JAXSKILL_TEST_TPU_PYTHON"), ROOT / "examples" / "transformer.py"
    for size, target, mesh in [
        ("small", "tpu:v5e:2x2", "data=2,model=2"),
        ("large", "tpu:v5e:16x16", "data=32,model=8"),
    ]:
        name = f"fit of the {size} transformer for {target}, GB of host memory"
        if not python:
            yield Result(name, None, detail="JAXSKILL_TEST_TPU_PYTHON is not set")
            continue
        words = [f"{example}:train_step", f"--inputs={example}:{size}", f"--target={target}", f"--mesh={mesh}"]
        offline = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
        printed = subprocess.check_output([*offline, *JAXSKILL, "fit", *words, f"--python={python}"], cwd=folder)
        program = json.loads(printed)["program"]
        yield Result(name, program["peak_rss_bytes"] / 1e9, at_most=4, detail=f"in {program['wall_ms'] / 1e3:.0f} s")


# The area `compare`

TRIALS = int(os.environ.get("COMPARE_TRIALS", 20))
FUNCTIONS = """
import jax, jax.numpy as jnp

def relax(steps):
    return jax.jit(lambda x: jax.lax.fori_loop(0, steps, lambda _, y: jnp.sin(y) + x, x))

base, longer = relax(50), relax(60)

def left(a, b):
    return jnp.tanh(a @ b).sum(axis=1)

def right(a, b):
    return jnp.tanh(b.T @ a.T).sum(axis=0)
"""
LOAD = "import random, time\nwhile True:\n  end = time.time() + random.random()\n  while time.time() < end: pass\n  time.sleep(random.random() / 4)"  # noqa: E501


def timing(folder, before, after, size):
    return reply("compare", f"f.py:{before}", f"f.py:{after}", f"--arg=f32[{size}]", cwd=folder)["timing"]


def verdicts(folder, after, size):
    found = [timing(folder, "base", after, size)["verdict"] for _ in range(TRIALS)]
    return found, ", ".join(f"{found.count(verdict)} {verdict}" for verdict in sorted(set(found)))


def casebook(folder):
    cases = unpack_cases("kinds", folder)
    kept, agreeing, doubted = [], [], []
    for case in json.loads((cases / "cases.json").read_text()):
        answer = reply("compare", cases / case["script"], cases / case["fixed"], "--runs=2", "--limit=0", cwd=folder)
        agrees = answer["numerics"]["verdict"] in ("identical", "close")
        if "same printed result" in case["measured"]:
            version = answer["before"]["jax_version"]
            gone = [row["kind"] for row in answer["findings"]["gone"]]
            kept += [case["script"]] if case["kind"] not in gone and version in case.get("real_on", [version]) else []
            doubted += [] if agrees else [case["script"]]
        elif agrees and case["kind"] != "async-timing":  # that twin changes only the time that it prints
            agreeing.append(case["script"])
    yield Result("performance pairs whose finding is not gone", len(kept), at_most=0, detail=" ".join(kept))
    yield Result("pairs with another result that agree", len(agreeing), at_most=0, detail=" ".join(agreeing))
    yield Result("performance pairs that do not agree", len(doubted), at_most=0, detail=" ".join(doubted))


def measure_compare(folder):
    """False and missed verdicts, their cost, and the casebook's pairs. COMPARE_TRIALS sets the number of trials."""
    (folder / "f.py").write_text(FUNCTIONS)
    size = 8192
    size = round(size * 5 / reply("compare", "f.py:base", f"--arg=f32[{size}]", cwd=folder)["before"]["median_ms"])
    load = subprocess.Popen([sys.executable, "-c", LOAD])
    try:
        found, detail = verdicts(folder, "base", size)
        wrong = found.count("faster") + found.count("slower")
        yield Result("share of self-comparisons called unequal, under load", wrong / TRIALS, 0.05, detail=detail)
        found, detail = verdicts(folder, "longer", size)
        share = found.count("slower") / TRIALS
        yield Result("share of 20% slowdowns found at 5 ms, under load", share, at_least=0.9, detail=detail)
    finally:
        load.kill()
        load.wait()
    typical = [*JAXSKILL, "compare", "f.py:left", "f.py:right", "--arg=f32[512,512]", "--arg=f32[512,512]"]
    ours, baseline = side_by_side(typical, [sys.executable, "-c", "import jax"], rounds=3, cwd=folder)
    yield Result("a function comparison over import jax", ours / baseline, at_most=10, detail=f"{ours:.1f} s")
    yield from casebook(folder)


# The area `diagnose`

PAIRS = 25  # single runs differ by 15% on a shared machine
CALIBRATIONS = 8

# Prints its own time per step, with the size chosen once so that a step takes about 1 ms.
STEADY = """
import sys, time, jax, jax.numpy as jnp
step = jax.jit(lambda w, x: (w - 1e-3 * jnp.tanh(x @ w).mean(0), w.sum()))
w, x = jnp.ones((128, 128)), jnp.ones((int(sys.argv[1]), 128))
laps = []
for _ in range(21):
    start = time.perf_counter()
    for _ in range(int(sys.argv[2])):
        w, loss = step(w, x)
    w.block_until_ready()
    laps.append((time.perf_counter() - start) / int(sys.argv[2]))
print(sum(laps[1:]) / 20)
"""


def measure_diagnose(folder):
    """What watching a program costs, and how merging scales with the ranks of a job."""
    yield twins(folder)
    yield steady_step(folder)
    yield from many_leaves(folder)
    yield long_run(folder)
    yield merging(folder)


def twins(folder):
    name = "wall time under diagnose, median over the fixed twins"
    scripts = sorted(unpack_cases("kinds", folder).glob("*.fixed.py"))
    times = [side_by_side([sys.executable, s], [*JAXSKILL, "diagnose", s], rounds=1, cwd=folder) for s in scripts]
    ratios = [watched / plain for plain, watched in times]
    return Result(
        name, statistics.median(ratios), at_most=1.3, detail=f"{len(ratios)} programs, worst {max(ratios):.2f}"
    )


def steady_step(folder):
    (folder / "steady.py").write_text(STEADY)

    def plain(*arguments):
        return float(subprocess.check_output([sys.executable, "steady.py", *map(str, arguments)], cwd=folder))

    rows, step_s = 2048, {}
    for _ in range(CALIBRATIONS):  # the time is noisy, and not proportional to the size
        step_s[rows] = statistics.median(plain(rows, 25) for _ in range(3))
        rows = int(rows * (1e-3 / step_s[rows]) ** 0.7)
    rows = min(step_s, key=lambda size: abs(step_s[size] - 1e-3))
    pairs = [
        (plain(rows, 100), float(reply("diagnose", "steady.py", rows, 100, cwd=folder)["program"]["stdout_tail"]))
        for _ in range(PAIRS)
    ]
    ratio = statistics.median(watched / alone for alone, watched in pairs)
    detail = f"{statistics.median(alone for alone, _ in pairs) * 1e3:.2f} ms a step, {PAIRS} pairs of runs"
    return Result("steady step under diagnose", ratio, at_most=1.05, detail=detail)


MANY_LEAVES = """
import jax, jax.numpy as jnp, numpy as np
state = {f"w{i}": jax.device_put(np.ones(4, "f4")) for i in range(5000)}
step, x = jax.jit(lambda state, x: (state, x + 1)), jnp.ones(())
for _ in range(50):
    state, x = step(state, x)
print(float(x))
"""


def many_leaves(folder):
    """The CPU time is that of the whole command. The memory is that of the program's own process."""
    (folder / "leaves.py").write_text(MANY_LEAVES)

    def measure(run):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        memory = run()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, memory

    plain = functools.partial(measure, lambda: timed([sys.executable, "leaves.py"], cwd=folder)[1])
    watched = functools.partial(
        measure, lambda: reply("diagnose", "leaves.py", cwd=folder)["program"]["peak_rss_bytes"]
    )
    pairs = [(plain(), watched()) for _ in range(3)]
    ratio = statistics.median(seen[0] / alone[0] for alone, seen in pairs)
    yield Result("CPU time of a step with 5,000 leaves under diagnose", ratio, at_most=1.3)
    extra = statistics.median(seen[1] - alone[1] for alone, seen in pairs) / 1e6
    yield Result("MB more for a step with 5,000 leaves", extra, at_most=100)


MANY_STEPS = """
import sys, jax, jax.numpy as jnp
step, x = jax.jit(lambda x: x / 2 + 1), jnp.ones(4)
for _ in range(int(sys.argv[1])):
    x = step(x)
print(x)
"""


def long_run(folder):
    (folder / "steps.py").write_text(MANY_STEPS)
    short, long = (
        reply("diagnose", "steps.py", steps, cwd=folder)["program"]["peak_rss_bytes"] for steps in ("100000", "1000000")
    )
    return Result("memory over a million steps, against 100,000", long / short, at_most=1.05)


def merging(folder):
    stored = folder / reply("diagnose", ROOT / "examples" / "slow_training.py", cwd=folder)["run_folder"]
    for size in (26, 256):
        for rank in range(size):
            copy = shutil.copytree(stored, folder / f"job-{size}" / f"run-{rank}")
            (copy / "runtime.state.json").write_text(
                json.dumps({"job": {"rank": rank, "size": size, "coordinator": "c"}})
            )
    few, many = side_by_side(*([*JAXSKILL, "diagnose", f"job-{size}"] for size in (26, 256)), rounds=3, cwd=folder)
    size = len(subprocess.check_output([*JAXSKILL, "diagnose", "job-256"], cwd=folder))
    return Result("merging 256 ranks against 26", many / few, at_most=12, detail=f"{many:.2f} s, {size} bytes")


# The area `fit`

SEVEN_BILLION = """
import jax, jax.numpy as jnp, numpy as np, optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
WIDTH, HIDDEN, LAYERS, HEADS, WORDS, LENGTH, BATCH = 4096, 11008, 32, 32, 32000, 2048, 16
mesh, keys = Mesh(np.array(jax.devices()), ("data",)), iter(jax.random.split(jax.random.key(0), 7 * LAYERS + 2))
def weight(*shape): return 0.02 * jax.random.normal(next(keys), shape)
def layer():
    square = {name: weight(WIDTH, WIDTH) for name in "qkvo"}
    return {**square, "up": weight(WIDTH, HIDDEN), "gate": weight(WIDTH, HIDDEN), "down": weight(HIDDEN, WIDTH)}
def norm(x):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)
def block(p, x):
    p = jax.tree.map(lambda w: w.astype(x.dtype), p)
    q, k, v = ((norm(x) @ p[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
    x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["o"]
    return x + (jax.nn.silu(norm(x) @ p["gate"]) * (norm(x) @ p["up"])) @ p["down"]
def loss(params, tokens):
    x = params["embed"][tokens[:, :-1]].astype(jnp.bfloat16)
    for p in params["layers"]:
        x = block(p, x)
    logits = (x @ params["out"].astype(x.dtype)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
optimizer = optax.adamw(1e-3)
@jax.jit
def step(params, state, tokens):
    updates, state = optimizer.update(jax.grad(loss)(params, tokens), state, params)
    return optax.apply_updates(params, updates), state
params = {"embed": weight(WORDS, WIDTH), "out": weight(WIDTH, WORDS), "layers": [layer() for _ in range(LAYERS)]}
params = jax.device_put(params, NamedSharding(mesh, P()))
tokens = jax.device_put(np.zeros((BATCH, LENGTH + 1), np.int32), NamedSharding(mesh, P("data")))
step(params, optimizer.init(params), tokens)
"""


def measure_fit(folder):
    """A 7B-parameter script on eight absent H100s. JAXSKILL_BENCH_GPU_PYTHON has the GPU compiler and Optax."""
    if not (python := os.environ.get("JAXSKILL_BENCH_GPU_PYTHON")):
        yield Result("a 7B-parameter script", None, detail="JAXSKILL_BENCH_GPU_PYTHON is not set")
        return
    (folder / "large.py").write_text(SEVEN_BILLION)
    for name, options, seconds in (("answered", [], 120), ("planned", ["--plan"], 600)):
        start = time.perf_counter()
        answer = reply("fit", "large.py", "--target=gpu:h100:8", f"--python={python}", *options, cwd=folder)
        plans = [plan["changes"] for plan in answer.get("plans", [])]
        yield Result(f"seconds until a 7B script is {name}", time.perf_counter() - start, seconds, detail=str(plans))
    yield Result("GB of host memory for it", answer["program"]["peak_rss_bytes"] / 1e9, at_most=8)
    rest = answer["peak"][-1]["bytes"] / answer["memory"]["needed_bytes"]
    yield Result("share of its peak in the row for the rest", rest, at_most=0.15)


# The area `hlo`

COLLECTIVES = {"all-gather": 7, "all-reduce": 8, "reduce-scatter": 5, "all-to-all": 2}

XLA_DOT = """
import sys
from jaxlib import _hlo
module = _hlo.hlo_module_from_text(open(sys.argv[1]).read())
open("xla.dot", "w").write(_hlo.hlo_module_to_dot_graph(module))
"""


def repeated(text: str, copies: int) -> str:
    """A module whose entry calls so many copies of the given one's, which share no computation and no scope."""
    start = re.search(r"^%", text, re.MULTILINE).start()
    head, body = text[:start], text[start:]
    entry = re.search(r"^ENTRY (%[\w.\-]+)", body, re.MULTILINE)[1]
    parts, calls = [], []
    for copy in range(copies):
        renamed = re.sub(r"%[\w.\-]+", rf"\g<0>.c{copy}", body.replace("\nENTRY ", "\n"))
        parts.append(renamed.replace("jit(main)/", f"jit(main)/part{copy}a/"))
        calls.append(f"  %call.{copy} = () call(), to_apply={entry}.c{copy}\n")
    return "".join([head, *parts, "\nENTRY %all {\n", *calls, "}\n"])


def measure_hlo(folder):
    """hlo-dot against XLA's own graph, and against itself on a module ten times the size."""
    text, proto = (SHARED / "hlo" / f"h100_train_step.hlo.{form}" for form in ("txt", "pb"))
    if not (text.exists() and shutil.which("dot")):
        yield Result("hlo-dot", None, detail="needs the public modules and Graphviz")
        return
    for path in (text, proto):
        (module,) = reply("hlo-dot", path, cwd=folder)["modules"]
        counts = {row["kind"]: row["count"] for row in module["collectives"]}
        wrong = sum(counts.get(kind) != COLLECTIVES.get(kind) for kind in {*counts, *COLLECTIVES})
        yield Result(f"wrong collective counts, from {path.suffix}", wrong, at_most=0)

    runs = []
    for copies in (1, 10):
        (folder / "copies.txt").write_text(repeated(text.read_text(), copies))
        runs.append(min(timed([*JAXSKILL, "hlo-dot", "copies.txt"], cwd=folder) for _ in range(3)))
    (small_s, small_bytes), (large_s, large_bytes) = runs
    yield Result("time for 10x the instructions", large_s / small_s, at_most=12, detail=f"{large_s:.1f} s")
    yield Result(
        "memory for 10x the instructions", large_bytes / small_bytes, at_most=12, detail=f"{large_bytes >> 20} MiB"
    )

    ours = side_by_side(*([*JAXSKILL, "hlo-dot", path] for path in (text, proto)), rounds=3, cwd=folder)
    theirs = timed([sys.executable, "-c", XLA_DOT, text], cwd=folder)[0]
    theirs += timed(["dot", "-Tsvg", "-O", "xla.dot"], cwd=folder)[0]
    for path, seconds in zip((text, proto), ours, strict=True):
        detail = f"{seconds:.2f} s against {theirs:.0f} s"
        yield Result(
            f"speed-up over XLA's DOT and dot, from {path.suffix}", theirs / seconds, at_least=25, detail=detail
        )


# The area `trace`

REPLACED = ["get_overview", "get_roofline_model", "check_host_boundness", "get_top_hlo_ops", "get_memory_profile"]

MANY_OPS = """
import jax, jax.numpy as jnp

@jax.jit
def step(x):
    return jax.lax.fori_loop(0, 3000, lambda i, x: jnp.sort(x) * 0.5 + i, x)

x = jnp.ones(256)
while True:
    x = step(x)
"""

PLANTED = """
import json, statistics, sys, time
import jax, jax.numpy as jnp

@jax.jit
def step(x, w):
    y = jnp.tanh(x) + 1
    z = y @ w  # planted
    return x + jnp.sin(z).mean()

x, w, times = jnp.ones((1000, 1000)), jnp.ones((1000, 1000)), []
step(x, w).block_until_ready()
with jax.profiler.trace(sys.argv[1]):
    for _ in range(20):
        start = time.perf_counter()
        step(x, w).block_until_ready()
        times.append(time.perf_counter() - start)
print(json.dumps(1e3 * statistics.median(times)))
"""


def measure_trace(folder):
    """analyze: against the xprof calls that it replaces, from its cache, on large traces, and against a timer."""
    yield from _against_xprof(folder)
    yield from _against_a_timer(folder)
    yield from _scaling(folder)


def _cold(folder, name):
    return {**os.environ, "XDG_CACHE_HOME": str(folder / name)}


def _against_xprof(folder):
    trace = SHARED / "traces" / "tpu_offload"
    if not trace.exists():
        yield Result("cold analyze against five xprof calls", None, detail=f"{trace} is absent")
        return
    ours, theirs, again = [], [], []
    for turn in range(3):
        env = _cold(folder, f"cache{turn}")
        ours.append(timed([*JAXSKILL, "analyze", trace], env=env)[0])
        again.append(timed([*JAXSKILL, "analyze", trace, "--view", "roofline"], env=env)[0])
        copy, scratch = folder / f"copy{turn}", folder / f"tmp{turn}"
        copy.mkdir()
        scratch.mkdir()
        shutil.copyfile(trace / "host0.xplane.pb", copy / "host0.xplane.pb")
        xprof, env = Path(sys.executable).with_name("xprof"), {**os.environ, "TMPDIR": str(scratch)}
        theirs.append(sum(timed([xprof, name, copy], env=env)[0] for name in REPLACED))
    cold, five, warm = map(statistics.median, (ours, theirs, again))
    yield Result("cold analyze against five xprof calls", cold / five, 0.75, detail=f"{cold:.2f} s and {five:.2f} s")
    yield Result("a second view against the cold answer", warm / cold, 0.5, detail=f"{warm:.2f} s")
    size = len(subprocess.check_output([*JAXSKILL, "analyze", trace], env=_cold(folder, "cache0")))
    yield Result("bytes in the default answer", size, 10_000)


def _against_a_timer(folder):
    (folder / "planted.py").write_text(PLANTED)
    env = {**_cold(folder, "cache"), "JAX_PLATFORMS": "cpu"}
    timer = json.loads(subprocess.check_output([sys.executable, "planted.py", "logs"], cwd=folder, env=env))
    step = reply("analyze", "logs", cwd=folder, env=env)["steps"]["median_ms"]
    yield Result("CPU step time, error against a blocking timer", abs(step / timer - 1), 0.1, detail=f"{step} ms")
    lines = [row["location"]["line"] for row in reply("analyze", "logs", "--view=lines", cwd=folder, env=env)["lines"]]
    planted = next(number for number, text in enumerate(PLANTED.split("\n"), 1) if "# planted" in text)
    yield Result("rank of the planted line", lines.index(planted) + 1, 1)


def _scaling(folder):
    (folder / "many.py").write_text(MANY_OPS)
    env = {**_cold(folder, "cache"), "JAX_PLATFORMS": "cpu"}

    def record(steps):
        answer = reply("collect-profile", "many.py", "--steps", steps, "--skip-steps", 1, cwd=folder, env=env)
        return folder / answer["traces"][0]

    steps = round(20e6 / (record(4).stat().st_size / 4))
    traces = [record(steps), record(10 * steps)]
    (small_s, small_bytes), (large_s, large_bytes) = (timed([*JAXSKILL, "analyze", one], env=env) for one in traces)
    sizes = " and ".join(f"{one.stat().st_size / 1e6:.0f} MB" for one in traces)
    yield Result(
        "time for ten times the trace", large_s / small_s, 12, detail=f"{small_s:.1f} s, {large_s:.1f} s; {sizes}"
    )
    detail = f"{small_bytes >> 20} MiB, {large_bytes >> 20} MiB"
    yield Result("memory for ten times the trace", large_bytes / small_bytes, 12, detail=detail)


def diagnose_case(source: str, case: dict) -> dict:
    """Both twins run under one name, so that the name tells nothing."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(source, "utf-8")
        timeout = "--timeout=15" if case.get("symptom") == "hang" else "--timeout=90"
        done = subprocess.run([*JAXSKILL, "diagnose", timeout, "program.py"], cwd=folder, capture_output=True)
    return json.loads(done.stdout)


def grade(case: dict, faulty: dict, healthy: dict) -> dict[str, bool]:
    """A waste that is too small to matter on a CPU may be a note. A fault that this JAX lacks need not be found."""

    def serious(answer: dict) -> list[dict]:
        return [finding for finding in answer["findings"] if finding["severity"] != "note"]

    def is_fair(rows: list[dict]) -> bool:
        return bool(rows) and (rows[0]["location"] or {}).get("line") in case["lines"]

    if not (faulty["ok"] and healthy["ok"]):
        return dict.fromkeys(("found", "located", "quiet"), False)
    version = faulty["program"]["jax_version"]
    if version not in case.get("real_on", [version]):
        return {"quiet": not serious(healthy)}
    findings = faulty["findings"] if case.get("symptom") == "wasteful" else serious(faulty)
    is_found = is_fair(findings) and case.get("kind") in (None, findings[0]["kind"])
    rows = [row for row in faulty["time"] if row["activity"] != "import" and case.get("symptom") == "slow"]
    return {"found": is_found, "located": is_found or is_fair(rows), "quiet": not serious(healthy)}


def measure_accuracy(name: str, targets: dict[str, float], _: Path):
    files = read_cases(name)
    cases = [case for case in json.loads(files["cases.json"]) if "target" not in case]  # those need libtpu

    def score(case: dict) -> dict[str, bool]:
        return grade(case, *(diagnose_case(files[case[twin]], case) for twin in ("script", "fixed")))

    with ThreadPoolExecutor(2) as pool:
        grades = dict(zip((case["script"] for case in cases), pool.map(score, cases), strict=True))
    for what, target in targets.items():
        graded = {script: one[what] for script, one in grades.items() if what in one}
        failed = [script for script, passed in graded.items() if not passed]
        detail = " ".join([f"{len(graded) - len(failed)} of {len(graded)}", *failed])
        yield Result(f"share {what}", 1 - len(failed) / len(graded), at_least=target, detail=detail)


TIME_CHILDREN = """
import statistics, subprocess, sys, time
def once():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], check=True)
    return time.perf_counter() - start
print(1e3 * statistics.median(once() for _ in range(100)))
"""


def measure_children(folder: Path):
    (folder / "children.py").write_text(TIME_CHILDREN)
    plain_ms = float(subprocess.check_output([sys.executable, "children.py"], cwd=folder))
    reply = json.loads(
        subprocess.check_output([*JAXSKILL, "diagnose", "--", sys.executable, "children.py"], cwd=folder)
    )
    added_ms = float(reply["program"]["stdout_tail"]) - plain_ms
    yield Result(
        "ms added to a Python child that never imports JAX", added_ms, at_most=10, detail=f"to {plain_ms:.1f} ms"
    )


def measure_public(programs: Path | None):
    """Each script in the folder, and each `main.py` one level down, is diagnosed where it lies."""
    name = "median unexplained_percent"
    scripts = sorted([*programs.glob("*.py"), *programs.glob("*/main.py")]) if programs else []
    shares, with_checks = [], []
    for script in scripts:
        with tempfile.TemporaryDirectory() as folder:
            command = [*JAXSKILL, "diagnose", "--timeout=120", "--limit=0", f"--out={folder}", script.name]
            answer = json.loads(subprocess.run(command, cwd=script.parent, capture_output=True).stdout)
        if answer["ok"] and answer["unexplained_percent"] is not None:
            shares.append(answer["unexplained_percent"])
            with_checks.append(100 - sum(row["time_ms"] for row in answer["time"]) / answer["program"]["wall_ms"] * 100)
        findings = [one for one in answer.get("findings", []) if one["severity"] != "note"]
        for message in [one["message"] for one in findings] if answer["ok"] else [answer["error"]["message"]]:
            print(f"public: {script.relative_to(programs)}: {message}")
    if shares:
        detail = f"over {len(shares)} programs, and {statistics.median(with_checks):.1f} with the checks after them"
        yield Result(name, statistics.median(shares), at_most=10, detail=detail)
    else:
        yield Result(name, None, detail="give --programs a folder of scripts that use JAX")


AREAS = {
    "kinds": functools.partial(measure_accuracy, "kinds", {"found": 1, "quiet": 1}),
    "symptoms": functools.partial(measure_accuracy, "symptoms", {"found": 0.6, "located": 0.85, "quiet": 0.9}),
    "wrong": functools.partial(measure_accuracy, "wrong", {"found": 2 / 3, "quiet": 0.9}),
    "reports": functools.partial(measure_accuracy, "reports", {"found": 2 / 3, "quiet": 0.9}),
    "waste": functools.partial(measure_accuracy, "waste", {"found": 0.75, "quiet": 0.9}),
    "children": measure_children,
    "fit": measure_fit,
    "commands": measure_commands,
    "compare": measure_compare,
    "diagnose": measure_diagnose,
    "hlo": measure_hlo,
    "trace": measure_trace,
}


def main() -> int:
    from mutation import add_options, measure_mutation  # which imports this module

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("areas", nargs="*", metavar="AREA")
    add_options(parser)
    options = parser.parse_args()
    areas = {
        **AREAS,
        "public": lambda _: measure_public(options.programs),
        "mutation": lambda _: measure_mutation(options),
    }
    if unknown := set(options.areas) - set(areas):
        sys.exit(f"no area {', '.join(sorted(unknown))}; choose from {', '.join(areas)}")
    sys.path.insert(0, str(ROOT / "src"))
    os.environ.update(PYTHONPATH=str(ROOT / "src"), TPU_SKIP_MDS_QUERY="1")
    os.environ.setdefault("JAXSKILL_PYTHON", sys.executable)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # users have bytecode, on both sides of each ratio
    missed = 0
    for area in options.areas or AREAS:
        with tempfile.TemporaryDirectory() as folder:
            for result in areas[area](Path(folder)):
                missed += result.met is False
                print(f"{area}: {result}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
