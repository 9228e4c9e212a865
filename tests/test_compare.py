"""compare, for scripts and for functions: its statistics and numerics, then whole commands. None asserts on speed."""

import importlib.util
import math
import os
import random
import re
import shlex
import shutil
import subprocess
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from conftest import programs
from hypothesis import given
from hypothesis import strategies as st

from jaxskill.answer import Remarks
from jaxskill.compare import functions as compare_functions
from jaxskill.compare import matching, numerics, printed, timing
from jaxskill.compare.answers import Settings, Tolerance
from jaxskill.compare.scripts import pair_findings
from jaxskill.probe.stored import ORDINARY_REGIMES, Result, generate, load, open_value, store

QUICK = ("--budget=0", "--margin=1000")


def codes(reply):
    return {warning["code"] for warning in reply["warnings"]}


def verdict_of_pairs(rng, slowdown, noise, offset):
    def rounds():
        luck = rng.gauss(0, offset)
        return [(math.exp(rng.gauss(luck, noise)), slowdown * math.exp(rng.gauss(0, noise))) for _ in range(60)]

    return timing.paired(rounds(), rounds()).verdict(0.05)


def test_noise_and_the_luck_of_a_process_are_rarely_called_a_difference():
    rng = random.Random(0)
    same = [verdict_of_pairs(rng, 1.0, noise=0.1, offset=0.05) for _ in range(200)]
    slower = [verdict_of_pairs(rng, 1.2, noise=0.1, offset=0.03) for _ in range(200)]
    assert same.count("faster") + same.count("slower") <= 10
    assert slower.count("slower") >= 180


def test_verdicts_need_a_tight_interval():
    assert timing.paired([(1.0, 1.001), (1.001, 1.0), (1.0, 1.0)]).verdict(0.05) == "same"
    assert timing.paired([(1.0, 2.0), (2.0, 1.0), (3.0, 1.0)]).verdict(0.05) == "inconclusive"
    once, _ = timing.judge(timing.paired([(9.0, 1.0)]), 0.05, "wall", 1, [None, None], "")
    assert (once["verdict"], once["speedup"], once["interval"]) == ("inconclusive", 9, None)


def test_a_cost_that_comes_now_and_then_is_not_called_the_same():
    remarks = Remarks()

    def verdict(before, after):
        estimate = timing.unpaired(before, after, 0)
        timed, on_timing = timing.judge(estimate, 0.05, "step", 30, [timing.spread(before), timing.spread(after)], "")
        remarks.add(on_timing)
        return timed["verdict"]

    steady, stalling = [5.0] * 30, ([5.0] * 9 + [105.0]) * 3
    assert (verdict(stalling, stalling), verdict([50.0] * 30, stalling)) == ("same", "faster")
    assert not remarks.warnings
    assert verdict(steady, stalling) == verdict([8.0] * 30, stalling) == "inconclusive"
    assert verdict(steady, [*steady[1:], 305.0]) == "same"
    assert "1 of 30" in remarks.warnings[-1]["message"]


def verdict_of(before, after, reads_clock=False):
    sides = [[printed.parse_printed(text) for text in side.split("|")] for side in (before, after)]
    return printed.judge_printed(*sides, Tolerance(), reads_clock)["verdict"]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("loss 0.5000\r\n", "loss  0.5000", "identical"),
        ("loss 0.5000", "loss 0.5001", "close"),
        ("accuracy 0.91", "accuracy 0.92", "different"),
        ("count 100000", "count 100001", "different"),
        ("loss nan", "loss 1.5", "different"),
        ("ok True", "ok False", "different"),
        ("loss=1.5", "final loss: 2.5", "different"),
        ("n 3\nconverged", "n 3\ndiverged", "not-compared"),
        ("step 1 loss 9.0\nstep 2 loss 8.0", "step 2 loss 8.0", "close"),
        ("step 1 loss 9.0\nstep 2 loss 8.0", "step 2 loss 7.0", "different"),
        ("step 1 loss 9.0\nstep 2 loss 8.0\nstep 3 loss 7.0", "step 1 loss 9.0\nstep 2 loss 8.0", "not-compared"),
        ("step 1 loss 9.0", "step 1 loss 9.0\nstep 2 loss nan", "not-compared"),
        ("loss 2.5 in 3.1 s|loss 2.5 in 3.4 s", "loss 2.5 in 0.2 s|loss 2.5 in 0.2 s", "identical"),
        ("gap 0.000 s|gap 0.000 s", "gap 0.175 s|gap 0.175 s", "different"),
        ("n 1 loss 0.3|n 1 loss 0.7", "n 1 loss 0.5|n 1 loss 0.2", "not-compared"),
        ("12:00:01 loss 2.5", "12:00:09 loss 2.5", "identical"),
        ("[1. 2.]", "[1. 3.]", "different"),
        ("(Array(1.5, dtype=float32, weak_type=True),)", "(array(1.5, dtype=float32),)", "identical"),
        ("(Array(1.5, dtype=float32),)", "(array(2.5, dtype=float32),)", "different"),
        ("", "", "not-compared"),
        ("loss 2.5 after 57 iterations", "loss 2.5 after 60 iterations", "close"),
        ("loss 0.30|loss 0.31", "loss 9.0|loss 9.0", "different"),
        ("loss 0.30|loss 0.31", "loss nan", "different"),
        ("loss 0.30|loss nan", "loss nan", "not-compared"),
        ("{'w': [1.5 2.5], 'b': 3.5}", "{'b': 3.5, 'w': [1.5 2.5]}", "identical"),
        ("{'w': 1.5, 'b': 3.5}", "{'b': 1.5, 'w': 3.5}", "different"),
    ],
)
def test_printed_numbers(before, after, expected):
    assert verdict_of(before, after) == expected


def test_a_time_that_repeats_to_four_digits_is_a_result():
    assert verdict_of("n 4 time 1.722|n 4 time 1.722", "n 4 time 0.016|n 4 time 0.016", reads_clock=True) == "different"
    assert verdict_of("n 4 took 1.2 s|n 4 took 1.2 s", "n 4 took 0.1 s|n 4 took 0.1 s", reads_clock=True) == "identical"


@pytest.mark.parametrize(("loss", "expected"), [(2.5, "identical"), (2.6, "different")])
def test_logged_numbers_count_and_the_rest_of_stderr_does_not(tmp_path, loss, expected):
    for n, value in enumerate([2.5, loss]):
        (tmp_path / str(n)).mkdir()
        (tmp_path / f"{n}/stdout.log").write_text("")
        (tmp_path / f"{n}/stderr.log").write_text(
            f"I1225 12:00:0{n}.5 14{n} train.py:1{n}] loss {value}\n"
            f"W0000 00:00:17.{n} 2{n} cpu_client.cc:9] {n} threads\n"
            f"a.py:{n}: UserWarning: {n} left\n  x = {n}\n"
            f"2026-12-25 12:00:0{n},5 [7{n}] INFO [{n}] rate 0.1\n"
            f"\r 5{n}%|#| {n}/9 [00:01<00:0{n}, 5.{n}it/s, error={n}]\r100%|##| 9/9 [00:0{n}<00:00, {n}s/it, error=3]\n"
            + n
            * "only here 1\n"
        )
    found = printed.compare_printed([tmp_path / "0"], [tmp_path / "1"], Tolerance(), Remarks(), reads_clock=True)
    assert (found["verdict"], found["numbers_compared"]) == (expected, 3)


@pytest.mark.parametrize(("shown", "expected"), [([9, 5], "identical"), ([9, 4], "different")])
def test_a_progress_bar_may_be_updated_less_often(tmp_path, shown, expected):
    for name, losses in [("old", [9, 7, 5, 3]), ("new", shown)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "stdout.log").write_text("")
        bar = "".join(f"\rfit: 50%|#| 2/4 [00:01<00:01, 2.00it/s, loss={loss}]" for loss in losses)
        (tmp_path / name / "stderr.log").write_text(bar)
    found = printed.compare_printed([tmp_path / "old"], [tmp_path / "new"], Tolerance(), Remarks(), reads_clock=True)
    assert found["verdict"] == expected


@given(st.text("0123456789.,e-+xs nainf#:\n٣²", max_size=40), st.text("0123456789.,e-+xs nainf#:\n٣²", max_size=40))
def test_any_output_can_be_compared(first, second):
    assert verdict_of(first, first) in ("identical", "not-compared")
    assert verdict_of(first, second) in ("identical", "close", "different", "not-compared")


@pytest.fixture
def git(cli):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
    return lambda *words: subprocess.check_output(["git", *identity, *words], cwd=cli.folder)


@pytest.mark.probe
def test_one_run_proves_a_fix_against_git(cli, git):
    source = "import jax.numpy as jnp\nx = jnp.arange(4.0)\ny = jnp.sqrt({})\nprint(y.sum())\n"
    cli.write("sub dir/f.py", source.format("x - 1"))
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    cli.write("sub dir/f.py", source.format("abs(x - 1)"))
    reply = cli("compare", "--git=HEAD", "--runs", "1", "sub dir/f.py", "--", "--runs", "7")
    (gone,) = reply["findings"]["gone"]
    assert (gone["kind"], gone["location"]["file"], gone["location"]["line"]) == ("nan", "sub dir/f.py", 3)
    assert "checkout" not in gone["message"]
    assert (reply["numerics"]["verdict"], reply["numerics"]["max_ulp"], reply["timing"]["rounds"]) == (
        "different",
        None,
        1,
    )
    again = shlex.split(reply["next"][-1]["command"])
    assert again[again.index("compare") + 1 :] == ["--git=HEAD", "sub dir/f.py", "--runs=5", "--", "--runs", "7"]


@pytest.mark.probe
def test_git_takes_the_old_side_of_an_installed_package_and_touches_nothing(cli, git):
    cli.write("src/pkg/__init__.py", "")
    cli.write("src/pkg/rate.py", "RATE = 2")
    cli.write("shift.txt", "0")
    (cli.folder / "link.txt").symlink_to(cli.folder.resolve() / "shift.txt")
    cli.write(
        "f.py",
        "from pkg.rate import RATE\nRATE += int(open('link.txt').read())\ndef f(x):\n    return x * RATE + "
        "int(open('data.txt').read())",
    )
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    cli.write("data.txt", "0")
    cli.write("src/pkg/rate.py", "RATE = 2.5")
    cli.write("shift.txt", "1")
    status, index = git("status", "--porcelain"), (cli.folder / ".git/index").read_bytes()
    env = {"PYTHONPATH": f"{cli.env['PYTHONPATH']}:{cli.folder / 'src'}"}
    reply = cli("compare", "--git=HEAD", "f.py:f", "--arg=f32[4]", "--regimes=normal", *QUICK, env=env)
    assert reply["numerics"]["leaves"][0]["relative_l2_error"] == pytest.approx(0.75)
    assert ((cli.folder / ".git/index").read_bytes(), git("status", "--porcelain")) == (index, status)
    assert cli("compare", "--git=HAED", "f.py:f", exit_code=2)["error"]["code"] == "bad-ref"


SCRIPT = """
    import sys, time
    import jax, jax.numpy as jnp

    def main():
        start = time.perf_counter()
        step = jax.jit(lambda w, rate: w * rate, {options})
        w = jnp.ones(8)
        for n in range(int(sys.argv[1])):
            w = step(w, 1 - n / 1000)
        print(f"sum {{w.sum():.4f}} in {{time.perf_counter() - start:.5f}} s")
        {last}

    main()
"""


@pytest.mark.slow
def test_a_handle_on_the_process_is_no_result(cli):
    source = "import jax, psutil\nprocess = psutil.Process()\nw = jax.jit(lambda x: x * 2)(jax.numpy.arange(9.0))"
    cli.write("p.py", source)
    assert cli("compare", "p.py", "p.py", "--runs=1", "--no-diagnose")["numerics"]["verdict"] == "identical"


@pytest.mark.slow
def test_the_step_gets_a_verdict_of_its_own_if_both_scripts_take_as_many(cli):
    loop = "import time, jax\nstep, w = jax.jit(lambda w: w * 1), jax.numpy.ones(3)\ntime.sleep({})\n"
    loop += "for _ in range({}):\n    w = step(w)\n    time.sleep({})\nprint(w)"
    cli.write("old.py", loop.format(0, 20, 0.05))
    cli.write("new.py", loop.format(1, 20, 0))
    cli.write("fewer.py", loop.format(0, 10, 0))
    reply = cli("compare", "old.py", "new.py", "--runs=2", "--no-diagnose")
    assert (reply["step_timing"]["verdict"], reply["step_timing"]["measure"]) == ("faster", "step")
    assert reply["step_timing"]["before"]["median_ms"] >= 50
    reply = cli("compare", "old.py", "fewer.py", "--runs=2", "--no-diagnose")
    assert reply["step_timing"] is None and "step_timing" in [row["what"] for row in reply["unavailable"]]


@pytest.mark.probe
def test_compiling_and_the_warm_run_get_verdicts_of_their_own(cli):
    cli.write("slow_import.py", "import time\ntime.sleep(1)")
    script = """
        import time, jax, slow_import
        w = jax.jit(lambda w: time.sleep({traced}) or w * 2)(jax.numpy.ones(3))
        time.sleep({warm})
        """
    cli.write("old.py", script.format(traced=0, warm=2))
    cli.write("new.py", script.format(traced=2, warm=0.1))
    reply = cli("compare", "old.py", "new.py", "--runs=2", "--no-diagnose")
    assert (reply["build_timing"]["verdict"], reply["warm_timing"]["verdict"]) == ("slower", "faster")
    assert reply["warm_timing"]["after"]["median_ms"] < 1000 < reply["warm_timing"]["before"]["median_ms"]
    assert reply["step_timing"] is None


@pytest.mark.slow
def test_a_few_outliers_among_many_unrepeatable_results_are_no_difference(cli):
    script = """
        import random, jax.numpy as jnp
        noisy = [jnp.full(2, random.SystemRandom().gauss(1, 0.1)) * 2 for _ in range(200)]
        repeatable = jnp.arange(5.0) * {}
        """
    cli.write("old.py", script.format(2))
    cli.write("new.py", script.format(3))
    assert cli("compare", "old.py", "old.py", "--runs=2", "--no-diagnose")["numerics"]["verdict"] == "not-compared"
    assert cli("compare", "old.py", "new.py", "--runs=2", "--no-diagnose")["numerics"]["verdict"] == "different"


@pytest.mark.probe
def test_scripts_lose_a_finding_and_still_agree(cli):
    cli.write("old.py", SCRIPT.format(options="static_argnums=1", last=""))
    cli.write("new.py", SCRIPT.format(options="", last=""))
    reply = cli("compare", "old.py", "new.py", "--runs=2", "--", "24")
    assert "recompile" in [row["kind"] for row in reply["findings"]["gone"]]
    assert reply["before"]["compile_count"] > 24 > reply["after"]["compile_count"]
    assert reply["numerics"]["verdict"] in ("identical", "close") and reply["timing"]["rounds"] == 2
    assert "variable w" in reply["numerics"]["covered"]
    assert reply["after"]["step_ms"] > 0 and reply["after"]["peak_rss_bytes"] > 0
    folders = [f"{reply['run_folder']}/{role}-diagnose" for role in ("before", "after")]
    assert cli("compare", *folders)["findings"]["gone"][0]["kind"] == "recompile"


@pytest.mark.probe
def test_scripts_that_print_alike_differ_in_an_array_or_fail(cli):
    cli.write("old.py", SCRIPT.format(options="", last=""))
    cli.write("new.py", SCRIPT.format(options="", last="w = -w"))
    cli.write("bad.py", "raise SystemExit(3)")
    once = ["--runs=1", "--no-diagnose", "--", "2"]
    agreement = cli("compare", "old.py", "new.py", *once)["numerics"]
    assert (agreement["verdict"], agreement["printed"]["verdict"]) == ("different", "identical")
    assert "No array differs" not in agreement["reason"]
    mended = cli("compare", "bad.py", "new.py", *once)
    assert mended["numerics"]["verdict"] == "not-compared" and "before-fails" in codes(mended)
    assert cli("compare", "-m", "old", "-m", "old", *once)["numerics"]["verdict"] == "identical"
    assert cli("compare", "bad.py", "bad.py", *once, exit_code=4)["error"]["message"].startswith("After")


@pytest.mark.slow
def test_a_difference_that_no_printed_result_shows_is_called_slight(cli):
    script = "import jax.numpy as jnp\nw = jnp.linspace(1, 2, 50) * {}\nprint(f'mean {{w.mean():.2f}}')"
    for name, factor in (("old.py", 1.32), ("slight.py", 1.3205)):
        cli.write(name, script.format(factor))
    agreement = cli("compare", "old.py", "slight.py", "--runs=1", "--no-diagnose")["numerics"]
    assert agreement["verdict"] == "different" and "No array differs by more than 0.00038" in agreement["reason"]


PAIRS = programs("compare/scripts/")
EVERYDAY = ("file_only", "loop_to_scan", "ellipsis", "resume", "both_nan")


def write_pair(cli, name):
    """Write old.py and new.py, and return the header's options, verdicts, deciding evidence and words of the reason."""
    header, text = PAIRS[name].split("\n", 1)
    for file, other, own in (("old.py", "+", "-"), ("new.py", "-", "+")):
        lines = [line.removeprefix(own) for line in text.splitlines() if not line.startswith(other)]
        cli.write(file, PAIRS["head"] + "\n".join(lines) + "\n")
    return [part.strip() for part in header.split(";")]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.probe if name in EVERYDAY else pytest.mark.slow)
        for name in PAIRS
        if name != "head"
    ],
)
def test_an_edit_gets_its_verdict(cli, name):
    options, verdicts, decided_by, words = write_pair(cli, name)
    for module in re.findall(r"^import (\w+).*  # optional$", PAIRS[name], re.MULTILINE):
        pytest.importorskip(module)
    before = {file.name: file.read_bytes() for file in cli.folder.iterdir()}
    numerics = cli("compare", "old.py", "new.py", "--runs=1", "--no-diagnose", *options.split())["numerics"]
    assert numerics["verdict"] in verdicts.split(), numerics["reason"]
    assert (numerics["decided_by"], words in numerics["reason"]) == (decided_by, True), numerics["reason"]
    assert ("numpy.random" in numerics["seeded"]) == (name == "unseeded")
    assert bool(numerics["covered"]) or numerics["verdict"] not in ("identical", "close")
    assert {file.name: file.read_bytes() for file in cli.folder.iterdir() if file.is_file()} == before
    if "# parts here" in PAIRS[name]:
        lines = [numerics["first_difference"][side]["line"] for side in ("before", "after")]
        assert lines == [cli.line(file, "# parts here") for file in ("old.py", "new.py")]


@pytest.mark.parametrize("name", ["resume", pytest.param("finished_checkpoint", marks=pytest.mark.slow)])
def test_a_checkpoint_from_an_earlier_run_is_set_aside(cli, user_python, name):
    write_pair(cli, name)
    subprocess.run([user_python, "old.py"], cwd=cli.folder, check=True)
    checkpoint = (cli.folder / "ckpt.npz").read_bytes()
    reply = cli("compare", "old.py", "new.py", "--runs=1", "--no-diagnose")
    assert reply["numerics"]["verdict"] == "different" and "fresh-start" in codes(reply)
    assert (cli.folder / "ckpt.npz").read_bytes() == checkpoint


def test_a_script_that_is_plainly_faster_is_settled_in_two_rounds(cli):
    cli.write("old.py", "import time; time.sleep(2); print(2.5)")
    cli.write("new.py", "print(2.5)")
    reply = cli("compare", "old.py", "new.py")
    assert (reply["timing"]["verdict"], reply["timing"]["rounds"]) == ("faster", 2)
    assert reply["numerics"]["verdict"] == "identical"


def test_two_rounds_settle_only_a_gap_that_noise_cannot_make():
    assert timing.plain_gap([(4.1, 2.2), (3.9, 2.0)], 0.05).verdict(0.05) == "faster"
    assert timing.plain_gap([(2.0, 4.1), (2.2, 3.9)], 0.05).verdict(0.05) == "slower"
    assert timing.plain_gap([(2.6, 2.0), (2.7, 2.1)], 0.05) is None
    assert timing.plain_gap([(9.0, 1.0)], 0.05) is None


def test_cpu_traces_match_ops_whose_lines_moved(cli):
    source = (cli.root / "examples/train.py").read_text()
    shutil.copy(cli.root / "examples/train.py", cli.folder / "old.py")
    cli.write("new.py", "# moved\n\n" + source.replace("jax.nn.relu(h)", "jnp.sort(jax.nn.relu(h))"))
    for name in ("old", "new"):
        cli("collect-profile", f"{name}.py", "--steps=4", "--out", name)
    reply = cli("compare", "old", "new", "--limit=0")
    (sort,) = [op for op in reply["ops"] if op["category"] == "sort"]
    assert sort["before"] is None and sort["location"]["line"] == cli.line("new.py", "jnp.sort")
    assert all(op["before"] and op["after"] for op in reply["ops"] if op["category"] == "matmul")
    assert not reply["compiled"]["same_hlo"] and "workloads-differ" not in codes(reply)


def test_accelerator_traces(cli, shared):
    same = cli("compare", shared("traces/gpu_conv_8dev"), shared("traces/gpu_conv_8dev"))
    assert same["timing"]["verdict"] == "same" and not any(row["change_ms"] for row in same["ops"] + same["kernels"])
    unlike = cli("compare", shared("traces/gpu_attention"), shared("traces/tpu_offload"))
    assert {"hardware-differ", "workloads-differ"} <= codes(unlike)


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ([], "usage"),
        (["f.py"], "usage"),
        (["f.py", "f.py", "f.py"], "usage"),
        (["f.py", "f.py:f"], "usage"),
        (["f.py", "."], "usage"),
        (["f.py", "f.py", "--grad"], "usage"),
        (["f.py:f", "f.py:f", "--steps=3"], "usage"),
        (["f.py:f", "f.py:f", "--exact", "--rtol=1"], "usage"),
        (["f.py:f", "--after=--nothing"], "usage"),
        (["f.py:f", "f.py:f", "--fail-on=slow"], "usage"),
        (["f.py", "g.py"], "not-found"),
        (["gone", "too"], "not-found"),
        (["--git=HEAD", "f.py"], "git-failed"),
        (["f.py:a", "f.py:b", "--rtol", "nan"], "usage"),
    ],
)
def test_bad_requests_are_refused(cli, words, code):
    cli.write("f.py", "")
    env = {"GIT_CEILING_DIRECTORIES": str(cli.folder.parent)}
    assert cli("compare", *words, exit_code=2, env=env)["error"]["code"] == code


PROGRAMS = programs("compare/functions/")
FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_an_inconclusive_pair_of_functions_suggests_a_larger_budget(monkeypatch):
    monkeypatch.setattr(compare_functions, "_sample", lambda *_: [(1.0, 2.0), (2.0, 1.0)])
    argv = ("a.py:f", "--budget=2", "b.py:f")
    settings = Settings(Tolerance(), 0.05, 2.0, 5, (), False, False, None, False, False, True, None, argv)
    _, remarks = compare_functions._time_pair([SimpleNamespace(spread=lambda: None)] * 2, settings)
    assert remarks.next[0].arguments == ("compare", "a.py:f", "b.py:f", "--budget=8")


@pytest.fixture
def leaf(tmp_path):
    def judge(before, after, **tolerance):
        entries = store([("x", np.asarray(before)), ("x", np.asarray(after))], str(tmp_path / "both"))
        return numerics.compare_leaf("x", *entries, Tolerance(**tolerance))

    return judge


@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float4_e2m1fn])
def test_ulp_counts_neighbours_also_across_zero(dtype, leaf):
    one, tiny = np.ones(3, dtype), np.array([ml_dtypes.finfo(dtype).smallest_subnormal], dtype)
    moved = one.copy()
    moved.view(f"u{one.itemsize}")[1] += 1
    found = leaf(one, moved)
    assert (found["verdict"], found["max_ulp"], found["worst"]["index"]) == ("close", 1, [1])
    assert leaf(one, moved, exact=True)["verdict"] == "different"
    assert leaf(tiny, -tiny)["max_ulp"] == 2


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_ulp_agrees_with_xparity(name):
    if importlib.util.find_spec("xprof") is None:
        pytest.skip("needs xprof")
    from xprof.xparity import ulp

    a, b = np.random.default_rng(0).standard_normal((2, 4096)).astype(getattr(ml_dtypes, name, name))
    np.testing.assert_array_equal(numerics.ulp_distance(a, b), ulp.compute_ulp_distance(a, b, name))


def test_zeros_nans_integers_and_complex_numbers(leaf):
    zeros = leaf(np.float32([1, 0.0]), np.float32([1, -0.0]))
    assert (zeros["verdict"], zeros["max_ulp"], zeros["zero_signs_differ"]) == ("close", 0, 1)
    assert zeros["worst"]["index"] == [1]
    assert leaf([np.nan, np.inf], [np.nan, np.inf])["verdict"] == "identical"
    moved = leaf([np.nan, 1.0, np.inf], [np.nan, 1.0, -np.inf], rtol=1)
    assert (moved["verdict"], moved["non_finite"]["same_places"], moved["worst"]["after"]) == (
        "different",
        False,
        "-inf",
    )
    assert moved["max_ulp"] is None and numerics.max_ulp([zeros, moved]) is None
    large = leaf([2**62], [2**62 + 1])
    assert (large["verdict"], large["max_abs_error"]) == ("different", 1)
    assert leaf([-(2**63)], [2**63 - 1])["max_ulp"] == 2**64 - 1
    assert leaf(np.array([-8], ml_dtypes.int4), np.array([7], ml_dtypes.int4))["max_ulp"] == 15
    assert leaf([True], [False])["verdict"] == "different"
    assert leaf(np.complex64([1 + 1j]), np.complex64([1 + 1.0000001j]))["max_ulp"] == 1
    assert leaf(np.complex128([1 + 1j]), np.complex128([1 - 1j]))["verdict"] == "different"


def test_changes_of_type_and_set_tolerances(leaf):
    assert leaf(np.ones(2), np.ones(3))["change"] == "shape"
    narrowed = leaf(np.ones(2), np.ones(2, np.float32))
    assert (narrowed["verdict"], narrowed["change"], narrowed["max_abs_error"]) == ("different", "dtype", 0)
    assert leaf(np.ones(0), np.ones(0, np.int32))["change"] == "dtype"
    assert leaf([100.0], [101.0])["verdict"] == leaf([100.0], [101.0], atol=0.5)["verdict"] == "different"
    assert leaf([100.0], [101.0], rtol=0.02)["verdict"] == leaf([100], [101], max_ulp=1)["verdict"] == "close"
    assert leaf(np.float32([-1e30, 1]), np.float32([-1e30, 1.01]))["verdict"] == "different"


@given(st.sampled_from([*FLOATS, np.complex64, np.int64, np.uint8]), st.binary(min_size=32, max_size=32))
def test_any_bits_can_be_compared(tmp_path_factory, dtype, data):
    a, b = np.frombuffer(data, dtype).reshape(2, -1)
    entries = store([("x", a), ("x", b)], str(tmp_path_factory.getbasetemp() / "bits"))
    found = numerics.compare_leaf("x", *entries, Tolerance())
    assert (found["verdict"] == "identical") == (a.tobytes() == b.tobytes())
    assert found["verdict"] == "identical" or "`x`" in numerics.explain(found)


@pytest.fixture
def functions(cli):
    cli.write("f.py", PROGRAMS["basics.py"])
    return lambda names, *rest, **how: cli("compare", *(f"f.py:{n}" for n in names.split()), *QUICK, *rest, **how)


@pytest.mark.probe
def test_a_reassociated_sum_is_close_even_where_it_cancels(functions):
    reply = functions("total running_total", "--arg=f32[4096]", "--limit=0", "--fail-on=different")
    regimes = {row["name"]: row for row in reply["numerics"]["regimes"]}
    assert reply["numerics"]["verdict"] == "close" and regimes["cancellation"]["max_ulp"] > 100
    assert not reply["gate"]["tripped"]
    low, high = reply["timing"]["interval"]
    assert low < reply["timing"]["speedup"] < high
    assert reply["before"]["called"] == "under-jit" and reply["after"]["compile_ms"] > 0
    assert {"opcode": "while", "before": 0, "after": 1} in reply["compiled"]["opcodes"]


@pytest.mark.probe
@pytest.mark.slow
def test_a_regime_exposes_an_unstable_rewrite(functions):
    reply = functions("variance one_pass_variance", "--arg=f32[8,512]", "--regimes=normal,offset")
    assert [row["verdict"] for row in reply["numerics"]["regimes"]] == ["close", "different"]


@pytest.mark.probe
@pytest.mark.slow
def test_the_oracle_exposes_a_lossy_baseline(functions):
    reply = functions("one_pass_variance variance", "--arg=f32[8,64]", "--oracle", "--regimes=normal,offset")
    oracle = reply["numerics"]["oracle"]
    assert (oracle["float64"], oracle["nearer"]) == (True, "after") and "lossy-baseline" in codes(reply)


@pytest.mark.probe
@pytest.mark.slow
def test_the_oracle_names_a_hard_coded_cast(cli, functions):
    reply = functions("narrowed total", "--arg=f32[64]", "--oracle", "--regimes=normal")
    oracle = reply["numerics"]["oracle"]
    assert oracle["float64"] is False and "oracle-not-float64" in codes(reply)
    assert oracle["narrowed_at"][0]["location"]["line"] == cli.line("f.py", "# the cast")


@pytest.mark.probe
def test_equal_outputs_with_other_gradients_trip_the_gate(functions):
    reply = functions("square half_gradient", "--arg=bf16[16]", "--grad", "--fail-on=slower,different", exit_code=5)
    verdicts = {leaf["name"]: leaf["verdict"] for leaf in reply["numerics"]["leaves"]}
    assert verdicts == {"out['y']": "identical", "grad args[0]": "different"}
    assert reply["compiled"]["same_hlo"] and "same-hlo" not in codes(reply)


@pytest.mark.probe
@pytest.mark.slow
def test_donation_shardings_keys_and_structure_one_process_at_a_time(functions):
    inputs = ["--arg=f32[64@d]", "--arg=key[]", "--mesh=d=2", "--regimes=normal"]
    reply = functions("add add_in_place", *inputs, "--one-at-a-time", "--runs=1")
    assert (reply["before"]["donated"], reply["after"]["donated"]) == ([], ["args[0]"])
    assert reply["numerics"]["structure"] == {"before": "tuple(*, *)", "after": "list(*, *)"}
    assert all(leaf["bitwise_equal"] for leaf in reply["numerics"]["leaves"]) and reply["timing"]["rounds"] == 1
    assert reply["next"][0]["command"].endswith("--one-at-a-time --runs=5")


@pytest.mark.probe
def test_what_cannot_be_jitted_is_called_as_written(functions):
    reply = functions("boxed boxed_wrong", "--arg=i32[4]")
    assert reply["after"]["called"] == "as-written" and "not-jittable" in codes(reply)
    assert [(leaf["name"], leaf["verdict"]) for leaf in reply["numerics"]["leaves"]] == [("out.value", "different")]


@pytest.mark.probe
@pytest.mark.slow
def test_one_function_alone_and_against_eager(cli, functions):
    alone = functions("total", "--arg=f32[8]")
    assert alone["after"] is None and alone["timing"]["before"]["samples"] >= 3
    one_way = functions("branch", "--against=eager", "--arg=f32[8]")["only_one_way"]
    assert (one_way["works"], one_way["error"]["location"]["line"]) == ("eager", cli.line("f.py", "# the branch"))
    frozen = functions("noisy", "--against=eager", "--arg=f32[8]", "--regimes=normal")["numerics"]
    assert frozen["verdict"] == "different" and "randomness" in frozen["reason"]


@pytest.mark.probe
def test_a_failure_names_its_side(functions):
    message = functions("total broken", "--arg=f32[8]", exit_code=4)["error"]["message"]
    assert message.startswith("After (f.py:broken)") and "no good" in message


@pytest.mark.parametrize(
    ("function", "maker", "options", "leaf"),
    [
        slow("lifted", "model", [], "updated args[0].kernel"),
        slow("plain", "model", [], "updated args[0].kernel"),
        slow("store", "ref", [], "updated args[0]"),
        slow("assign", "table", ["--no-jit"], "updated args[0]['w']"),
    ],
)
def test_state_that_is_updated_in_place_is_compared(cli, function, maker, options, leaf):
    cli.write("old.py", PROGRAMS["stateful.py.template"].format(update="if True:"))
    cli.write("new.py", PROGRAMS["stateful.py.template"].format(update="if False:"))
    words = [f"--inputs=old.py:{maker}", "--python", cli.argv[0], *options, *QUICK]
    found = cli("compare", f"old.py:{function}", f"new.py:{function}", *words)["numerics"]
    assert found["verdict"] == "different" and found["leaves"][0]["name"].startswith(leaf)
    assert cli("compare", *[f"old.py:{function}"] * 2, *words)["numerics"]["verdict"] == "identical"


@pytest.mark.probe
def test_versions_of_a_module_do_not_mix_and_share_unseeded_inputs(cli):
    for number, folder in enumerate(["old é #1", "new"]):
        cli.write(f"{folder}/model.py", PROGRAMS["model.py.template"].format(factor=number + 2))
        cli.write(f"{folder}/helper.py", f"VALUE = {number}")
    sides = ["old é #1/model.py:f", "new/model.py:f", "--inputs=old é #1/model.py:inputs", "--after=--x64"]
    leaves = cli("compare", *sides, *QUICK)["numerics"]["leaves"]
    assert [leaf["name"] for leaf in leaves if leaf["verdict"] == "identical"] == ["out['input']"] and len(leaves) == 4


def test_a_printed_set_has_the_same_order_on_both_sides(cli, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    for name in ("old.py", "new.py"):
        cli.write(name, "import jax.numpy as jnp\nprint(set('abcdefghijklmnop'), jnp.ones(3).sum())\n")
    assert cli("compare", "old.py", "new.py", "--runs=1", "--no-diagnose")["numerics"]["verdict"] == "identical"


# Agreement needs coverage


@pytest.fixture
def hidden(cli):
    """Compares a function of hidden.py with the one in which a factor is `after` and not 2."""

    def compare(name, *options, after=5.0):
        cli.write("old.py", PROGRAMS["hidden.py.template"].format(factor=2.0))
        cli.write("new.py", PROGRAMS["hidden.py.template"].format(factor=after))
        return cli("compare", f"old.py:{name}", f"new.py:{name}", "--arg=f32[8]", *QUICK, *options)["numerics"]

    return compare


def gaps(found):
    return {gap["what"]: gap["reason"] for gap in found["not_covered"]}


def test_results_outside_pytrees_are_opened(hidden):
    found = hidden("everything", "--limit=0", "--regimes=normal")
    assert {leaf["name"] for leaf in found["leaves"] if leaf["verdict"] == "different"} == {
        "out['slots'].y",
        "out['closure'].<closure>.w",
        "out['batches'][0]",
        "out['batches'][1]",
        "out['set'][0]",
        "global STATE['total']",
        "global HISTORY[1]",
    }


@pytest.mark.slow
@pytest.mark.parametrize(("name", "package"), [("table", "pandas"), ("sparse", "scipy"), ("writes_a_global", "jax")])
def test_an_opened_result_differs_or_agrees(hidden, user_python, name, package):
    if subprocess.run([user_python, "-c", f"import {package}"], capture_output=True).returncode:
        pytest.skip(f"needs {package}")
    assert hidden(name)["verdict"] == "different"
    unchanged = hidden(name, after=2.0)
    assert unchanged["verdict"] == "identical" and unchanged["covered"]


@pytest.mark.parametrize(
    ("name", "what", "reason"),
    [
        ("opaque_part", "out[1]", "is a function"),
        slow("endless", "out", "first 1000 items"),
        slow("empty", "out['hits']", "no elements"),
        slow("nans", "out[0]", "NaN"),
        slow("nothing", "out", "no numbers"),
        slow("text", "out", "leaves out"),
        slow("unreached", "out", "zeros"),
        slow("count", "out", "counts"),
    ],
)
def test_results_that_prove_nothing_are_not_agreement(hidden, name, what, reason):
    found = hidden(name, *(["--regimes=normal"] if name == "endless" else []))
    assert found["verdict"] == "not-compared"
    assert reason in gaps(found)[what] and gaps(found)[what] in found["reason"]


@pytest.mark.slow
def test_code_that_a_train_state_carries_is_no_gap(cli):
    cli.write("f.py", PROGRAMS["train_state.py"])
    reply = cli("compare", "f.py:step", "f.py:step", "--inputs=f.py:inputs", "--python", cli.argv[0], *QUICK)
    assert reply["numerics"]["verdict"] == "identical", reply["numerics"]["reason"]


def test_any_value_is_opened_or_named_as_a_gap():
    class Node:
        def __init__(self):
            self.weight, self.owner, self.lock = 1.5, self, threading.Lock()

    rows = iter([1, 2])
    value = {"node": Node(), "rows": rows, "long": [0.5] * 100, "words": np.array(["a"] * 2000 + ["b"] + ["a"] * 9)}
    found, unopened = map(dict, open_value("v", value))
    assert list(unopened) == ["v['node'].lock", "v['rows']"]
    assert found["v['node'].weight"] == 1.5 and found["v['long']"].shape == (100,) and "'b'" in found["v['words']"]
    assert open_value("v", rows, consume=True) == ([("v[0]", 1), ("v[1]", 2)], [])


# Regimes, and each element's own scale

VECTOR, MATRIX = "--arg=f32[64]", "--arg=f32[16,16]"


@pytest.fixture
def pair(cli):
    cli.write("f.py", PROGRAMS["pairs.py"])
    return lambda name, *rest: cli("compare", f"f.py:{name}_before", f"f.py:{name}_after", *QUICK, *rest)


@pytest.mark.parametrize(
    ("name", "arguments", "regime"),
    [
        ("sample", ["--arg=key[]", VECTOR], "keys"),
        slow("sample", ["--arg=u32[2]", VECTOR], "keys"),
        slow("norm", [VECTOR], "zeros"),
        slow("mean", [VECTOR], "nan"),
        slow("finite", [VECTOR], "inf"),
        slow("largest", [VECTOR], "ties"),
        slow("capped", ["--arg=i32[]", VECTOR], "large-integers"),
        slow("halved", ["--arg=i32[16]"], "negative-integers"),
    ],
)
def test_an_edge_regime_exposes_what_ordinary_inputs_do_not(pair, name, arguments, regime):
    found = pair(name, *arguments, "--limit=0")["numerics"]
    verdicts = {row["name"]: row["verdict"] for row in found["regimes"]}
    assert found["verdict"] == verdicts[regime] == "different"
    assert found["regimes"][0]["verdict"] in ("identical", "close")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sigmoid", [VECTOR]),
        slow("sigmoid", ["--arg=bf16[4096]", "--grad"]),
        slow("softmax", ["--arg=f32[64,128]", "--grad"]),
        slow("chain", ["--arg=f32[256,256]"] * 3),
        slow("flash", ["--arg=f32[128,32]"] * 3),
        slow("flash", ["--arg=f32[64,16]"] * 3 + ["--grad"]),
        slow("waves", ["--arg=i32[16]"]),
        slow("onehot", ["--arg=i32[16]", VECTOR]),
    ],
)
def test_a_correct_rewrite_still_agrees(pair, name, arguments):
    found = pair(name, *arguments)["numerics"]
    assert found["verdict"] in ("identical", "close"), found["reason"]
    assert found["covered"] and found["first_difference"] is None


@pytest.mark.probe
@pytest.mark.slow
def test_indices_outside_their_array_do_not_count(pair):
    reply = pair("lookup", "--arg=i32[16]", "--arg=f32[8]", "--regimes=normal,negative-integers,large-integers")
    assert reply["numerics"]["verdict"] == "identical" and "small-integers" in codes(reply)
    assert "from the end" in gaps(reply["numerics"])["regime negative-integers"]
    assert "out of bounds" in gaps(reply["numerics"])["regime large-integers"]


@pytest.mark.slow
def test_a_side_that_never_ends_is_replaced(pair):
    reply = pair("halving", VECTOR, "--regimes=normal,nan,zeros")
    assert [(row["name"], row["verdict"]) for row in reply["numerics"]["regimes"]] == [
        ("normal", "identical"),
        ("zeros", "identical"),
    ]
    assert reply["numerics"]["verdict"] == "identical" and reply["timing"]["rounds"] >= 3
    assert "did not return" in gaps(reply["numerics"])["regime nan"]
    stuck = pair("stuck", VECTOR, "--regimes=nan")["numerics"]
    assert stuck["verdict"] == "not-compared" and "The second function did not return" in stuck["reason"]


def test_the_ordinary_regimes_keep_their_inputs():
    rng, like = np.random.RandomState([0, 1]), np.empty(4, np.float32)
    firsts = [float(generate(regime, like, rng)[0]) for regime in ORDINARY_REGIMES[1:]]
    assert firsts == pytest.approx([-0.0002009911, -17.36744, -0.7177505, 12.81034, -0.5016631, 99.94248])


# The line where they part


@pytest.mark.probe
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mixed", [VECTOR]),
        slow("loop", ["--arg=f32[6,8]"]),
        ("rule", [VECTOR, "--grad"]),
        slow("layers", [MATRIX, MATRIX]),
        slow("rows", [MATRIX]),
        slow("rolled", [VECTOR]),
        slow("masked", [MATRIX]),
        slow("scaled", ["--arg=f32[3]"]),
    ],
)
def test_the_first_line_without_a_counterpart_is_named(cli, pair, name, arguments):
    found = pair(name, *arguments, "--regimes=normal")["numerics"]
    assert found["verdict"] == "different"
    lines = {side: place["line"] for side, place in found["first_difference"].items()}
    assert lines == {side: cli.line("f.py", f"# {name} {side}") for side in ("before", "after")}


@pytest.mark.probe
@pytest.mark.parametrize(("name", "marker"), [slow("drifting", "# the draw"), slow("simplified", "# the logarithm")])
def test_the_line_where_jit_parts_from_eager_is_named(cli, name, marker):
    cli.write("f.py", PROGRAMS["pairs.py"])
    found = cli("compare", f"f.py:{name}", "--against=eager", VECTOR, "--regimes=normal", *QUICK)["numerics"]
    assert [place["line"] for place in found["first_difference"].values()] == [cli.line("f.py", marker)] * 2


def test_a_function_that_is_far_faster_is_called_faster(cli):
    cli.write("f.py", PROGRAMS["pairs.py"])
    reply = cli("compare", "f.py:slow_before", "f.py:slow_after", "--arg=f32[256]", "--regimes=normal")
    assert (reply["timing"]["verdict"], reply["numerics"]["verdict"]) == ("faster", "identical")
    assert reply["timing"]["speedup"] > 10


@pytest.mark.slow
def test_a_list_that_became_an_array_is_held_against_its_rows(cli):
    head = "import jax, jax.numpy as jnp\nstep = jax.jit(lambda x: x + 1 / 4096)\nx = jnp.float32(10.1)\n"
    cli.write("old.py", head + "history = []\nfor _ in range(20):\n    x = step(x)\n    history.append(x)")
    cli.write("new.py", head + "x, history = jax.lax.scan(lambda x, _: (step(x),) * 2, x, length=20)")
    leaves = cli("compare", "--runs", 1, "--no-diagnose", "--limit", 0, "old.py", "new.py")["numerics"]["leaves"]
    items = [leaf for leaf in leaves if leaf["name"].startswith("history[")]
    assert len(items) > 1 and all(leaf["bitwise_equal"] for leaf in items)


def test_results_that_moved_slightly_are_held_against_the_nearest(cli):
    head = "import jax, jax.numpy as jnp\nx = jnp.arange(1.0, 4.0)\n"
    cli.write("old.py", head + "jnp.exp(x)\njnp.log1p(x)\n")
    cli.write("new.py", head + "jax.jit(lambda v: (jnp.log1p(v) * 1.002, jnp.exp(v) * 1.002))(x)\n")
    answer = cli("compare", "old.py", "new.py", "--runs", 1, "--no-diagnose")["numerics"]
    errors = [leaf["relative_l2_error"] for leaf in answer["leaves"] if leaf["verdict"] == "different"]
    assert errors == pytest.approx([0.002, 0.002], rel=0.05)


def test_stored_arrays_need_no_file_descriptor_each(tmp_path):
    entries = store(((str(number), np.float32(number)) for number in range(100)), str(tmp_path / "arrays.bin"))
    open_before = len(os.listdir("/dev/fd"))
    arrays = list(map(load, entries))
    assert arrays == list(range(100)) and len(os.listdir("/dev/fd")) <= open_before + 1


def test_an_item_of_a_long_history_is_compared_with_only_a_few():
    history = [np.float32([1 + step / 20_000, 2]) for step in range(1000)]
    values = [matching.Value(Result({"name": "loss"}, "variable", "loss"), array) for array in history]
    candidates = [other for other, _ in matching._Pool(values).candidates(values[500])]
    assert values[500] in candidates and len(candidates) < 20


def test_the_finding_that_went_is_told_from_others_of_its_kind():
    def row(severity, function, code=None):
        return {"kind": "eager-dispatch", "severity": severity, "location": {"function": function}, "code": code}

    fixed, other = row("warning", "filter"), row("warning", "sample")
    paired = pair_findings([fixed, row("note", "sample")], [other])
    assert paired == {"gone": [fixed], "appeared": [], "remaining": [other]}
    first, second = row("warning", "main", "a = f(a)"), row("warning", "main", "b = g(b)")
    assert pair_findings([first, second], [second])["gone"] == [first]


def test_a_difference_in_a_large_result_names_the_limit_and_is_located_as_a_function(cli):
    for name, rate in (("a.py", 0.5), ("b.py", 0.25)):
        step = f"import jax, jax.numpy as jnp\n@jax.jit\ndef step(w):\n    return w * {rate}\n"
        cli.write(name, step + "if __name__ == '__main__':\n    w = step(jnp.ones(300_000))\n")
    reply = cli("compare", "a.py", "b.py", "--runs=1")
    assert reply["numerics"]["verdict"] == "different" and reply["numerics"]["first_difference"] is None
    assert "over 1 MiB" in next(gap["reason"] for gap in reply["unavailable"] if gap["what"] == "first_difference")
    reply = cli("compare", "a.py:step", "b.py:step", "--arg=f32[300000]", "--budget=0.2")
    assert reply["numerics"]["first_difference"]["after"]["line"] == 4
