"""The diagnose command: each rule on programs of its own, then its options, stored runs, and the casebook.

The rules' programs are in programs.txtar. A line marked `# <- kind: words` must be reported, with those words in
the message or the fix, and nothing else may be: the unmarked code is made of near misses.
"""

import dataclasses
import json
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from conftest import mostly_slow, programs
from hypothesis import given
from hypothesis import strategies as st

from jaxskill import diagnosis, runs
from jaxskill.answer import Remarks
from jaxskill.errors import BadInput
from jaxskill.rules import engine
from jaxskill.rules.engine import RULES
from jaxskill.rules.evidence import Evidence

PROGRAMS = programs("rules/faults/")
HEAD = PROGRAMS["head.py"]


def names_under(folder):
    names = [name for name in PROGRAMS if name.startswith(folder)]
    assert names, f"programs.txtar has no program under {folder}"
    return names


def without_marks(source):
    return source.replace("# <-", "#")


def check_marks(cli, source, *options):
    text = cli.write("program.py", HEAD + source).read_text()
    reply = cli("diagnose", "--limit", 0, *options, "program.py")
    marks = [(number, re.search(r"# <- ([\w-]+): (.*)", line)) for number, line in enumerate(text.splitlines(), 1)]
    wanted = {(mark[1], number): mark[2] for number, mark in marks if mark}

    def counts(finding):
        """Among many faults in one program, each may be too small a share of the run for a warning."""
        is_marked = finding["location"] and (finding["kind"], finding["location"]["line"]) in wanted
        return finding["severity"] != "note" or (is_marked and finding["evidence"].get("is_small"))

    serious = list(filter(counts, reply["findings"]))
    got = [(finding["kind"], finding["location"]["line"]) for finding in serious]
    assert sorted(got) == sorted(wanted), [(key, f["message"]) for key, f in zip(got, serious, strict=True)]
    for key, finding in zip(got, serious, strict=True):
        assert wanted[key] in f"{finding['message']} {finding['fix']}"
    assert [gap for gap in reply["not_checked"] if "failed" in gap["reason"]] == []
    return reply


@pytest.mark.parametrize("name", names_under("finishes/"))
@pytest.mark.probe
def test_faults_are_found_and_near_misses_are_not(cli, name):
    reply = check_marks(cli, PROGRAMS[name])
    assert reply["program"]["exit_code"] == 0
    for growth in (finding for finding in reply["findings"] if finding["kind"] == "memory-growth"):
        assert growth["evidence"]["per_step_bytes"] == pytest.approx(4 << 20, rel=0.3)


@pytest.mark.parametrize("name", mostly_slow(names_under("fixes/")))
def test_a_fix_suits_the_code_that_it_is_for(cli, name):
    assert check_marks(cli, PROGRAMS[name])["program"]["exit_code"] == 0


@pytest.mark.slow
def test_ignoring_one_of_two_loops_with_one_fix_leaves_the_other(cli):
    program = PROGRAMS["fixes/two_callers.py"].replace("With the same work at program.py:14", "Put `jax.jit` on")
    check_marks(cli, program.rstrip() + "  # jaxskill: ignore\n")


def test_scan_is_not_advised_for_a_loop_whose_length_changes(cli):
    program = PROGRAMS["fixes/scan_under_jit.py"].replace("4), 150)", "4), 150 + turn)")
    (finding,) = check_marks(cli, re.sub(r"(eager-dispatch: ).*", r"\1Return `level`", program))["findings"]
    assert "scan" not in finding["fix"]


WASTE = programs("rules/waste/")


@pytest.mark.probe
@pytest.mark.parametrize("name", sorted(WASTE.keys() - {"head.py"}))
def test_waste_in_a_step_is_named_and_near_misses_are_not(cli, name):
    lines = cli.write("program.py", WASTE["head.py"] + WASTE[name]).read_text().splitlines()
    marks = {
        (mark[1], n): mark[2] for n, line in enumerate(lines, 1) if (mark := re.search(r"# <- ([\w-]+): (.*)", line))
    }
    kinds = ",".join(kind for kind, rule in RULES.items() if rule.on_target and kind != "layout-copies")
    reply = cli("diagnose", "program.py", "--limit", 0, "--only", kinds, "--host-devices", 4)
    got = {(one["kind"], one["location"]["line"]): f"{one['message']} {one['fix']}" for one in reply["findings"]}
    assert sorted(got) == sorted(marks), got
    assert [words for key, words in marks.items() if words not in got[key]] == []


def test_padding_and_copies_are_read_from_a_step_that_was_only_compiled(cli):
    """The TPU compiler is absent, so a CPU's module is given the layouts that a TPU would choose."""
    cli.write("f.py", "import jax.numpy as jnp\ndef step(x):\n    return jnp.transpose(x, (1, 0, 2)) + 1\n")
    reply = cli("diagnose", "f.py:step", "--arg", "f32[512,1024,3]", "--target", "cpu")
    assert [(one["kind"], one["location"]["line"]) for one in reply["findings"]] == [("layout-copies", 3)]
    folder = cli.folder / reply["run_folder"]
    module, state = folder / "module-1.hlo.txt", folder / "inside.state.json"
    module.write_text(module.read_text().replace("{2,1,0}", "{2,1,0:T(8,128)}"))
    stored_bytes = 2 * 512 * 1024 * 128 * 4
    state.write_text(json.dumps([{**json.loads(state.read_text())[0], "needed_bytes": stored_bytes}]))
    padding = cli("diagnose", folder)["findings"][0]
    assert (padding["kind"], padding["severity"]) == ("tile-padding", "warning") and "axis of 3 to 128" in padding[
        "message"
    ]
    assert padding["cost"]["memory_bytes"] == stored_bytes * 125 // 128


@pytest.mark.parametrize("name", names_under("crashes/"))
@pytest.mark.probe
def test_a_crash_is_one_error(cli, name):
    reply = check_marks(cli, PROGRAMS[name])
    assert reply["program"]["exit_code"] != 0
    assert reply["findings"][0]["severity"] == "error"


@pytest.mark.probe
def test_a_captured_constant_is_reported_only_where_jax_bakes_it_in(cli, jax_version):
    source = PROGRAMS["captured_constant.py"]
    check_marks(cli, source if jax_version < (0, 12) else without_marks(source))


@pytest.mark.probe
def test_traced_lines_are_watched_beside_a_debugger_or_the_gap_is_named(cli):
    cli.write("program.py", PROGRAMS["under_a_debugger.py"])
    reply = cli("diagnose", "--only", "trace-side-effect", "program.py")
    has_monitoring = json.loads(reply["program"]["stdout_tail"]) >= [3, 12]
    assert [finding["location"]["line"] for finding in reply["findings"]] == ([4] if has_monitoring else [])
    assert any("debugger" in gap["reason"] for gap in reply["not_checked"]) != has_monitoring


@pytest.mark.probe
def test_pmap_is_watched_as_jit_is_or_the_gap_is_named(cli, jax_version):
    source = PROGRAMS["pmap.py"]
    is_old = jax_version < (0, 8)
    reply = check_marks(cli, without_marks(source) if is_old else source)
    assert any("pmap" in gap["reason"] for gap in reply["not_checked"]) == is_old


@pytest.mark.slow
def test_the_fix_for_a_pmap_whose_state_moves_saves_its_second_compilation(cli):
    source = HEAD + PROGRAMS["pmap_placement.py"]
    cli.write("program.py", source)
    folder = cli.folder / cli("diagnose", "program.py")["run_folder"]
    state = json.loads((folder / "builds.state.json").read_text())
    (step,) = state["repeated"]
    step["seconds"] = 60  # as a large model would take
    (folder / "builds.state.json").write_text(json.dumps(state))
    (finding,) = cli("diagnose", folder)["findings"]
    placing = re.search(r"`(jax.pmap\(.*?\))`", finding["fix"])[1]
    cli.write("program.py", source.replace("for _ in", f"state = {placing}(state)\nfor _ in"))
    folder = cli.folder / cli("diagnose", "program.py")["run_folder"]
    assert json.loads((folder / "builds.state.json").read_text())["repeated"] == []


@pytest.mark.slow
def test_the_bits_of_a_random_draw_are_a_note_that_says_that_its_fix_draws_other_numbers(cli):
    (finding,) = check_marks(cli, PROGRAMS["random_bits.py"])["findings"]
    assert (finding["kind"], finding["severity"]) == ("large-intermediate", "note")
    assert "draws other numbers" in finding["fix"]


@pytest.mark.slow
def test_scan_is_not_urged_for_a_loop_whose_turns_choose_their_code_by_name(cli):
    (finding,) = check_marks(cli, PROGRAMS["circuit.py"])["findings"]
    assert finding["kind"] == "unrolled-loop" and "A string chooses" in finding["fix"]


@pytest.mark.parametrize("order", ["sorted([0, 1, 2] * 40)", "[0, 1, 2] * 40"])
def test_the_loss_of_each_model_that_one_line_trains_is_its_own(cli, order):
    cli.write("program.py", HEAD + PROGRAMS["three_models.py"].replace("ORDER", order))
    training = cli("diagnose", "program.py")["training"]
    losses = [one[end] for one in training for end in ("first_loss", "last_loss") if one[end] is not None]
    assert losses and all(3 <= loss <= 4 for loss in losses)


@pytest.mark.slow
def test_what_is_held_for_many_large_derivatives_has_a_bound(cli):
    """The peak varies from 900 to 1,150 MiB. If every derivative is held, it is over 1,700 MiB."""
    cli.write("program.py", HEAD + PROGRAMS["many_derivatives.py"])
    assert cli("diagnose", "program.py")["program"]["peak_rss_bytes"] < 1400 << 20


@pytest.mark.slow
@pytest.mark.parametrize(("turns", "severity"), [(1, "warning"), (20, "note")])
def test_a_few_batch_sizes_that_are_each_used_often_are_only_a_note(cli, turns, severity):
    cli.write("program.py", HEAD + PROGRAMS["batch_schedule.py"].replace("TURNS", str(turns)))
    (finding,) = cli("diagnose", "--only", "recompile", "program.py")["findings"]
    assert finding["severity"] == severity


@pytest.mark.probe
def test_a_late_nan_under_donation_leads_to_the_deeper_pass(cli):
    cli.write("program.py", HEAD + PROGRAMS["late_nan.py"])
    cheap = cli("diagnose", "program.py")
    (seen,) = cheap["findings"]
    assert (seen["evidence"]["origin"], seen["location"]["line"]) == ("unknown", cli.line("program.py", "called here"))
    assert cheap["next"][0]["command"].endswith("diagnose --only nan program.py")
    (found,) = cli("diagnose", "--only", "nan", "program.py")["findings"]
    assert found["location"]["line"] == cli.line("program.py", "made here")
    assert found["evidence"]["call_number"] == 3002


# The time account, the causes that rules add to it, a stuck program, and the advice

TIMED = programs("rules/account/")
CAUSE_KINDS = {kind for text in TIMED.values() for kind in re.findall(r"# <- ([\w-]+):", text)}


def account(cli, name, *options):
    cli.write("program.py", TIMED["head.py"] + TIMED[name])
    reply = cli("diagnose", "--limit", 0, *options, "program.py")
    assert [gap for gap in reply["not_checked"] if re.search("failed|could not", gap["reason"])] == []
    return reply


def spent_ms(reply, line, activity=None):
    rows = (row for row in reply["time"] if row["location"] and row["location"]["line"] == line)
    return sum(row["time_ms"] for row in rows if activity in (None, row["activity"]))


def marks(cli):
    lines = (cli.folder / "program.py").read_text().splitlines()
    found = ((number, re.search(r"# <- ([\w-]+): (\S+)", line)) for number, line in enumerate(lines, 1))
    return sorted((mark[1], mark[2], number) for number, mark in found if mark)


def causes(reply):
    rows = (finding for finding in reply["findings"] if finding["kind"] in CAUSE_KINDS)
    return sorted(
        (row["kind"], str(row["evidence"].get("cause", row["evidence"].get("where"))), row["location"]["line"])
        for row in rows
    )


@pytest.mark.probe
def test_each_kind_of_time_goes_to_the_line_that_spent_it(cli):
    reply = account(cli, "parts.py", "--html", "page.html")
    line = {name: cli.line("program.py", f"# {name}") for name in ("python", "device", "thread", "step", "waits")}
    assert spent_ms(reply, line["python"], "python") > 2 * spent_ms(reply, cli.line("program.py", "the GIL"), "python")
    assert spent_ms(reply, line["thread"], "python") > spent_ms(reply, cli.line("program.py", "worker.join"))
    assert spent_ms(reply, line["device"], "device") > 2 * spent_ms(reply, line["waits"], "device")
    row = next(row for row in reply["time"] if row["activity"] == "device")
    assert "dot_general(f32[1000,1000], f32[1000,1000]) -> f32[1000,1000]" in row["ops"] and "estimated" not in row
    shares = [row["share_percent"] for row in reply["time"]]
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) + reply["unexplained_percent"] == pytest.approx(100, abs=2)
    assert (reply["steady"]["step"], reply["steady"]["location"]["line"]) == ("step", line["step"])
    assert f"`device` at program.py:{line['device']}" in reply["steady"]["long_run"]
    assert not any(row["steady_percent"] for row in reply["time"] if row["activity"] == "import")
    assert causes(reply) == []
    assert re.search(r'title="device: .*\n.*jnp\.tanh\(b @ b / 1000\)', (cli.folder / "page.html").read_text())
    assert cli("diagnose", "--limit", 0, reply["run_folder"])["time"] == reply["time"]


def test_python_between_rapid_dispatches_gets_its_time_or_the_reply_says_why_not(cli):
    reply = account(cli, "rapid.py")
    holding, dispatching = (spent_ms(reply, cli.line("program.py", words)) for words in ("# holds", "# lets go"))
    is_admitted = any("dispatches rapidly" in gap["reason"] for gap in reply["not_checked"])  # as on busy cores
    assert is_admitted or holding > dispatching / 20


def test_the_checks_after_a_program_are_no_part_of_its_time(cli):
    reply = account(cli, "slow_to_trace.py")
    summary = reply["summary"]
    assert summary["checks_ms"] > 300 > spent_ms(reply, cli.line("program.py", "# only in the trial"))
    assert summary["wall_ms"] + summary["checks_ms"] == pytest.approx(reply["program"]["wall_ms"], abs=1)
    assert sum(row["time_ms"] for row in reply["time"]) <= summary["wall_ms"] + 1


@pytest.mark.slow
def test_operations_that_queue_behind_a_step_are_not_blamed_for_it(cli):
    reply = account(cli, "queued_behind_the_step.py")
    assert [row for row in reply["findings"] if row["kind"] == "eager-dispatch" and row["severity"] != "note"] == []
    stepping_ms = spent_ms(reply, cli.line("program.py", "step = "), "device")
    assert spent_ms(reply, cli.line("program.py", "# waits in the queue"), "dispatch") < stepping_ms / 2


@pytest.mark.slow
def test_a_window_on_a_call_that_queues_behind_a_loop_stays_small(cli):
    reply = account(cli, "queued_behind_a_loop.py", "--timeout", 30)
    assert reply["program"]["stopped"] is None and reply["program"]["peak_rss_bytes"] < 1 << 30
    assert spent_ms(reply, cli.line("program.py", "# turns"), "device") > 0


@pytest.mark.slow
def test_a_fix_does_not_compile_a_costly_function_once_for_each_stage(cli):
    reply = account(cli, "stages.py")
    (region, *_) = json.loads((cli.folder / reply["run_folder"] / "trials.state.json").read_text())["regions"]
    assert [name for _, _, name in region["jitted_calls"]] == ["slope"] * 8
    (finding,) = (row for row in reply["findings"] if row["kind"] == "eager-dispatch")
    assert (finding["severity"], finding["evidence"]["fix_was_traced"]) == ("note", False)


@pytest.mark.probe
def test_a_fix_that_compiles_for_longer_than_it_saves_says_so(cli):
    env = {"JAX_COMPILATION_CACHE_DIR": str(cli.folder / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    cli.write("program.py", TIMED["head.py"] + TIMED["random_walk.py"])
    folder = cli.folder / cli("diagnose", "program.py", env=env)["run_folder"]
    assert not [file for file in (cli.folder / "cache").iterdir() if "jaxpr" in file.name]
    assert "persistent compilation cache" not in (folder / "stderr.log").read_text()
    state = json.loads((folder / "trials.state.json").read_text())
    (region,) = state["regions"]
    assert region["compile_s"] > 0
    for compile_s, is_a_loss in [(0.001, False), (600, True)]:
        region["compile_s"] = compile_s
        (folder / "trials.state.json").write_text(json.dumps(state))
        (fix,) = (row["fix"] for row in cli("diagnose", folder)["findings"] if row["kind"] == "eager-dispatch")
        assert ("pays only in a longer run" in fix) == is_a_loss and "`jax.jit`" in fix


@pytest.mark.slow
def test_an_untried_fix_names_a_shape_that_depends_on_values(cli):
    findings = account(cli, "sized_by_values.py", "--check-seconds", 0)["findings"]
    (fix,) = (row["fix"] for row in findings if row["kind"] == "eager-dispatch")
    assert f"The shape of the result at program.py:{cli.line('program.py', 'setdiff1d')} depends on values" in fix


@pytest.mark.probe
@pytest.mark.slow
def test_counting_a_loops_turns_gives_up_in_time(cli):
    reply = account(cli, "large_carry.py", "--timeout", 100)
    assert (reply["program"]["exit_code"], reply["program"]["stopped"]) == (0, None)
    assert any("of `fill` were not counted" in gap["reason"] for gap in reply["not_checked"])


@pytest.mark.probe
def test_a_single_long_call_is_profiled(cli):
    row = next(row for row in account(cli, "one_call.py")["time"] if row["activity"] == "device")
    assert row["location"]["line"] == cli.line("program.py", "# sorts")
    assert "estimated" not in row


@pytest.mark.slow
def test_a_window_on_the_last_moments_of_a_call_does_not_stand_for_all_of_it(cli):
    folder = cli.folder / account(cli, "ends_with_a_slice.py")["run_folder"]
    state = json.loads((folder / "device.state.json").read_text())
    (window,) = state["windows"]  # It opened during the sort, so it saw only the slice.
    window["covered_s"] = 1e-6
    (folder / "device.state.json").write_text(json.dumps(state))
    assert causes(cli("diagnose", folder)) == marks(cli)


@pytest.mark.probe
@pytest.mark.slow
def test_compile_time_goes_to_the_line_that_made_the_equations(cli):
    row = next(row for row in account(cli, "long_compile.py")["time"] if row["name"] == "long" and "equations" in row)
    assert row["location"]["line"] == cli.line("program.py", "# equations")
    assert row["equations"] > 450 and row["lines"][0]["share_percent"] > 90


@pytest.mark.probe
@pytest.mark.parametrize("name", mostly_slow(["own_profiler_later.py", "own_profiler.py"]))
def test_the_programs_own_profile_comes_first(cli, name):
    reply = account(cli, name)
    assert reply["program"]["exit_code"] == 0
    (trace,) = cli.folder.glob("own/**/*.xplane.pb")
    assert b"hlo_op" in trace.read_bytes()
    row = next(row for row in reply["time"] if row["activity"] == "device")
    assert row["location"]["line"] == cli.line("program.py", "# device")
    if name == "own_profiler.py":
        assert row["estimated"]
        assert any("runs the profiler itself" in gap["reason"] for gap in reply["not_checked"])


@pytest.mark.parametrize("name", mostly_slow(name for name in TIMED if name.startswith("causes/")))
def test_causes_are_named_and_near_misses_are_not(cli, name):
    reply = account(cli, name, *(["--host-devices", 2] if "collective" in name else []))
    assert reply["program"]["exit_code"] == 0
    assert causes(reply) == marks(cli)


@pytest.mark.probe
@pytest.mark.parametrize("name", mostly_slow(name for name in TIMED if name.startswith("stuck/")))
def test_a_stuck_program_is_told_where_it_is(cli, name):
    cli.write("program.py", TIMED["head.py"] + TIMED[name])
    process, request = cli.start("diagnose", "--limit", 0, "--timeout", 120, "program.py"), cli.folder / "interrupt"
    while process.poll() is None and not (request.exists() and request.read_text()):
        time.sleep(0.05)
    time.sleep(float(request.read_text()))
    process.send_signal(signal.SIGINT)
    reply = cli.finish(process)
    assert reply["program"]["stopped"] == "interrupt"
    assert [cause for cause in causes(reply) if cause[0] == "stuck"] == marks(cli)
    words = {
        "stuck/while.py": "under `vmap`. Its condition, `v > -1`",
        "stuck/queue.py": "died of `ZeroDivisionError",
        "stuck/python_loop.py": "`error` stayed 0.0",
        "stuck/peer.py": "rank 0 of 2",
    }
    assert words.get(name, "`march`" if "compile" in name else "tracing") in reply["findings"][0]["message"]


# Each has its warnings, as a kind, a line, and words of the message or the fix.
ADVICE = {
    "eager_fix_freezes_numpy_rng": [("eager-dispatch", 5, "own `stack`")],
    "eager_blames_arithmetic": [("eager-dispatch", 12, "return what `point` does, and `key`")],
    "eager_shapes_spread": [("recompile", None, "more lines")],
    "ranking_note_beats_warning": [("eager-dispatch", 5, "to NumPy")],
    "small_loop_twice": [(None, 7, "")],
    "key_default_argument": [],
    "key_logging_same_step": [],
    "key_root_split_twice": [],
    "recompile_grad_hessian": [],
    "recompile_module_level_jit": [],
    "host_sync_idle_is_other_work": [],
    "unrolled_miscounted": [("unrolled-loop", 5, "traced 49 times")],
}


@pytest.mark.parametrize("name", mostly_slow(ADVICE))
def test_advice_is_true_safe_and_worth_taking(cli, shared, name):
    findings = cli("diagnose", shared(f"repro/advice/{name}.py"))["findings"]
    # On a slow machine, the few un-jitted transformations of the recompile programs do cost enough for a warning.
    by_timing = ("host-bound", "eager-dispatch") if name.startswith("recompile") else ("host-bound",)
    serious = [finding for finding in findings if finding["severity"] != "note" and finding["kind"] not in by_timing]
    assert len(serious) == len(ADVICE[name]), serious
    for finding, (kind, line, words) in zip(serious, ADVICE[name], strict=True):
        assert kind in (None, finding["kind"]) and line in (None, finding["location"]["line"])
        assert words in f"{finding['message']} {finding['fix']}"
    if name.startswith("recompile"):
        assert "recompile" not in [finding["kind"] for finding in findings]
    if fork := {"key_default_argument": 6, "key_root_split_twice": 7}.get(name):
        assert [finding["location"]["line"] for finding in findings] == [fork]


def test_the_advice_to_jit_names_what_jit_would_freeze(cli):
    cli.write(
        "program.py",
        """
        import jax.numpy as jnp, numpy as np

        def jitter(x):
            return x * 0.9 + np.random.rand()

        x = jnp.ones(3)
        for _ in range(4000):
            x = jnp.tanh(jitter(x))
        """,
    )
    (finding,) = cli("diagnose", "program.py")["findings"]
    assert "Pass it `x`. Keep `np.random.rand()` outside" in finding["fix"]


def test_the_programs_thread_never_asks_for_the_frames_of_all_threads(cli):
    """Before Python 3.12, that deadlocks with the sampler if it starts a garbage collection."""
    cli.write(
        "program.py",
        """
        import sys, threading, jax.numpy as jnp

        askers = set()
        sys.addaudithook(lambda event, _: event == "sys._current_frames" and askers.add(threading.get_ident()))
        jnp.sin(jnp.ones(3))
        print(threading.get_ident() in askers)
        """,
    )
    assert cli("diagnose", "program.py")["program"]["stdout_tail"].strip() == "False"


TRIED = """
    import atexit, weakref
    import jax.numpy as jnp, numpy as np

    class Log:
        def __del__(self):
            print("closed")

    def record(v):
        history.append(v * 2)
        with open("log.txt", "a") as file:
            file.write(".")
        return jnp.tanh(v + 1) * weights[0]

    def train(log, level):
        for _ in range(TURNS):
            level = record(level) - 0.1
        return weakref.ref(level)

    history, weights = [], jnp.arange(1000.0)
    np.random.seed(0)
    print(train(Log(), jnp.ones(3))())
    atexit.register(lambda: print(len(history), weights.sum(), np.random.randint(1000)))
"""


@pytest.mark.probe
def test_a_trial_of_jit_leaves_the_program_and_its_files_alone(cli):
    cli.write("program.py", TRIED.replace("TURNS", "2000"))
    reply = cli("diagnose", "program.py")
    (finding,) = (one for one in reply["findings"] if one["kind"] == "eager-dispatch")
    assert finding["evidence"]["fix_was_traced"] and "Let it return what `record` does" in finding["fix"]
    assert reply["program"]["stdout_tail"].split() == ["closed", "None", "2000", "499500.0", "684"]
    assert (cli.folder / "log.txt").read_text() == "." * 2000


@pytest.mark.slow
def test_objects_that_refer_to_each_other_do_not_use_up_the_time_for_trials(cli):
    cli.write("program.py", HEAD + PROGRAMS["tangled_objects.py"])
    reply = cli("diagnose", "--only", "eager-dispatch", "--check-seconds", 60, "--timeout", 120, "program.py")
    assert reply["findings"][0]["evidence"]["fix_was_traced"]


def test_a_trial_neither_writes_through_a_library_nor_loops_for_ever(cli):
    cli.write(
        "program.py",
        """
        import jax.numpy as jnp, numpy as np

        def keep(v):
            np.lib.format.open_memmap("kept.npy", "w+", np.float32, (3,))[:] = v
            return jnp.tanh(v * 2 + 1) - 1

        def search(v, turn=0):
            while not marks[turn]:
                turn = (turn + 1) % 999
            return v * 2

        level, marks = jnp.ones(3), np.ones(999)
        for _ in range(1500):
            level = keep(level)
        print(np.load("kept.npy").tolist())
        for _ in range(1000):
            level = search(level)
        """,
    )
    reply = cli("diagnose", "--check-seconds", 2, "program.py")
    assert np.load(cli.folder / "kept.npy").tolist() == json.loads(reply["program"]["stdout_tail"])
    trials = json.loads((cli.folder / reply["run_folder"] / "trials.state.json").read_text())
    assert ["effect", "open"] in [obstacle[2:] for obstacle in trials["obstacles"]]
    assert "ran out" in trials["cut_short"]


@pytest.mark.slow
@pytest.mark.parametrize("has_thread", [False, True])
def test_a_stopped_program_is_tried_unless_a_thread_still_runs_its_code(cli, has_thread):
    thread = "import threading, time; threading.Thread(target=lambda: time.sleep(99), daemon=True).start()"
    cli.write("program.py", TRIED.replace("TURNS", "10**9").replace("np.random.seed(0)", thread if has_thread else ""))
    findings = cli("diagnose", "--timeout", 6, "program.py")["findings"]
    (finding,) = (one for one in findings if one["kind"] == "eager-dispatch")
    assert finding["evidence"]["fix_was_traced"] != has_thread
    assert ("not tried, since the program was still running" in finding["fix"]) == has_thread


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "model", "jit"),
    [
        ("flax.nnx", "from flax import nnx; model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))", "nnx.jit"),
        ("equinox", "import equinox as eqx; model = eqx.nn.MLP(3, 3, 4, 1, key=jax.random.key(0))", "eqx.filter_jit"),
    ],
)
def test_a_model_is_tried_under_the_jit_of_its_library(cli, user_python, library, model, jit):
    if subprocess.run([user_python, "-c", f"import {library}"], capture_output=True).returncode:
        pytest.skip(f"the user's interpreter lacks {library}")
    cli.write("program.py", f"import jax\n{model}\nx = jax.numpy.ones(3)\nfor _ in range(2000):\n    x = model(x) / 2")
    (finding,) = (one for one in cli("diagnose", "program.py")["findings"] if one["kind"] == "eager-dispatch")
    assert f"under `{jit}`" in finding["fix"] and "Pass it `model` and `x`" in finding["fix"]


@pytest.mark.slow
def test_a_librarys_private_names_are_not_given_as_the_cause(cli, shared, user_python):
    if subprocess.run([user_python, "-c", "import equinox"], capture_output=True).returncode:
        pytest.skip("the user's interpreter lacks equinox")
    for finding in cli("diagnose", shared("repro/advice/recompile_equinox_names.py"))["findings"]:
        assert "nodonate" not in str(finding)
        assert finding["kind"] != "recompile" or finding["evidence"]["changes"][0]["argument"] == "net.gain"


@pytest.mark.slow
def test_a_mistimed_step_is_not_charged_with_the_queue_before_it(cli, shared):
    reply = cli("diagnose", shared("repro/advice/async_backlog.py"))
    (finding,) = (finding for finding in reply["findings"] if finding["kind"] == "async-timing")
    assert finding["evidence"]["missed_ms"] < 12 * reply["steady"]["step_ms"]  # the queue holds about 32 steps


@pytest.mark.probe
def test_sampling_survives_frequent_garbage_collection(cli):
    """On Python 3.11, a collection while another thread's frames are read can crash the process."""
    assert account(cli, "collecting.py")["program"]["exit_code"] == 0


@pytest.mark.probe
def test_watching_clocks_survives_a_garbage_collection_that_ends_its_window(cli):
    """Python's debug allocator overwrites freed memory, so that a call of a freed profile function always fails."""
    cli.write("program.py", TIMED["head.py"] + TIMED["collecting_after_a_call.py"])
    assert cli("diagnose", "program.py", env={"PYTHONMALLOC": "debug"})["program"]["exit_code"] == 0


# Wrong results and crashes, and the evaluation that they rest on

LEARNING = programs("rules/learning/")


LEARNING["wrong/jitted_inputs.py"] = "RUN = jax.jit\n" + LEARNING["inputs.py"]
LEARNING["wrong/eager_inputs.py"] = "RUN = functools.partial\n" + LEARNING["inputs.py"]
LEARNING["libraries/dropout_switched_off.py"] = without_marks(LEARNING["libraries/dropout.py"]).replace(
    "test_error =", "model.eval()\ntest_error ="
)
LEARNING["drifting.py"] = "AVERAGE = jnp.asarray\n" + LEARNING["replicas.py"]
LEARNING["averaged.py"] = "AVERAGE = lambda g: lax.pmean(g, 'devices')\n" + without_marks(LEARNING["replicas.py"])


def follow(cli, name, *options):
    cli.write("program.py", LEARNING["head.py"] + LEARNING[name])
    library = cli.write("site-packages/solving.py", LEARNING["solving.py"]).parent
    env = {"PYTHONPATH": f"{cli.env['PYTHONPATH']}:{library}"}
    return cli("diagnose", "--limit", 0, *options, "program.py", env=env)


def check_wrong_results(cli, name, *options):
    reply = follow(cli, name, "--check-seconds", 120, *options)
    lines = enumerate((cli.folder / "program.py").read_text().splitlines(), 1)
    wanted = {(mark[1], n): mark[2] for n, line in lines if (mark := re.search(r"# <- ([\w-]+): (.*)", line))}
    serious = (one for one in reply["findings"] if one["severity"] != "note" and not RULES[one["kind"]].cost)
    got = {(one["kind"], one["location"]["line"]): f"{one['message']} {one['fix']}" for one in serious}
    assert sorted(got) == sorted(wanted), got
    assert [got[key] for key, words in wanted.items() if words not in got[key]] == []
    assert [gap for gap in reply["not_checked"] if "failed" in gap["reason"]] == []
    return reply


def under(folder):
    return [name for name in LEARNING if name.startswith(folder)]


@pytest.mark.probe
@pytest.mark.parametrize("name", mostly_slow(under("wrong/"), quick=3))
def test_wrong_results_are_found_and_near_misses_are_not(cli, name):
    reply = check_wrong_results(cli, name)
    assert reply["program"]["exit_code"] == 0
    assert reply["program"]["stdout_tail"].count("the rule ran") <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", under("libraries/"))
def test_libraries_are_followed(cli, user_python, name):
    if subprocess.run([user_python, "-c", "import flax.nnx, optax, equinox"], capture_output=True).returncode:
        pytest.skip("the user's interpreter lacks flax, optax or equinox")
    assert check_wrong_results(cli, name)["program"]["exit_code"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "name"), [("numpyro", "numpyro.py"), ("diffrax", "diffrax.py"), ("diffrax", "unfinished_solve.py")]
)
def test_samplers_and_solvers_are_followed(cli, user_python, library, name):
    if subprocess.run([user_python, "-c", f"import {library}"], capture_output=True).returncode:
        pytest.skip(f"the user's interpreter lacks {library}")
    assert check_wrong_results(cli, name)["program"]["exit_code"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["drifting.py", "averaged.py"])
def test_replicas_drift_unless_their_gradients_are_averaged(cli, name):
    assert check_wrong_results(cli, name, "--host-devices", 2)["program"]["exit_code"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "name", "cause"),
    [
        ("optimistix", "singular.py", "construct"),
        ("optax", "mixed_types.py", "branches"),
        ("equinox", "layer_size.py", "shapes"),
        ("equinox", "unmapped.py", "shapes"),
        ("equinox", "plain_jit.py", "value"),
        ("optax", "column.py", "shapes"),
        ("numpyro", "negative_rate.py", "refused"),
        ("numpyro", "same_site.py", "construct"),
        ("numpyro", "no_start.py", None),
    ],
)
def test_a_crash_inside_a_library_is_explained(cli, user_python, library, name, cause):
    if subprocess.run([user_python, "-c", f"import {library}"], capture_output=True).returncode:
        pytest.skip(f"the user's interpreter lacks {library}")
    assert check_wrong_results(cli, name)["findings"][0]["evidence"].get("cause") == cause


@pytest.mark.slow
def test_a_loss_under_shard_map_is_a_gap_and_no_fault(cli):
    reply = check_wrong_results(cli, "sharded_loss.py", "--host-devices", 2)
    assert reply["program"]["exit_code"] == 0
    assert any("shard_map" in gap["reason"] for gap in reply["not_checked"] if gap["kind"] == "no-gradient")


@pytest.mark.probe
@pytest.mark.parametrize("name", mostly_slow(under("crashes/")))
def test_a_crash_is_explained_at_the_line_to_edit(cli, name):
    (finding,) = check_wrong_results(cli, name)["findings"]
    raised = int(re.search(r"crashed at program.py:(\d+)", finding["message"])[1])
    assert raised in [place["line"] for place in (finding["location"], *finding["related"][:1])]
    assert not re.search("For simplicity|https?:", finding["message"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["setting.py", "switch.py"])
def test_a_setting_is_made_static_where_jit_is_applied(cli, name):
    assert check_wrong_results(cli, name)["program"]["exit_code"] == 1


def test_a_warning_of_jax_is_given_its_line(cli):
    cli.write(
        "program.py",
        """
        import warnings, jax.numpy as jnp
        warnings.warn("the program's own")
        jnp.zeros(3, "float64")
        """,
    )
    (finding,) = cli("diagnose", "program.py")["findings"]
    assert (finding["kind"], finding["severity"], finding["location"]["line"]) == ("library-warning", "note", 3)
    assert "jax warns: Explicitly requested dtype" in finding["message"]


def test_the_end_of_a_fast_training_is_seen(cli):
    loop = "descend(squared, jnp.zeros(3), steps=20_000, rate=1e-4)"
    cli.write("program.py", LEARNING["head.py"] + loop)
    (training,) = cli("diagnose", "--check-seconds", 60, "program.py")["training"]
    assert training["last_loss"] < training["first_loss"] / 100  # which it is from step 14,000


def test_a_force_is_told_from_a_loss_and_a_nan_leaves_no_last_loss(cli):
    cli.write(
        "program.py",
        """
        import jax, jax.numpy as jnp
        def energy(place):
            return jnp.cos(place).sum()
        def loss(w):
            return jnp.log(w).sum()
        place = w = jnp.ones(3)
        for _ in range(12):
            place = place + 0.1 * jax.grad(energy)(place)
            w = w - 0.01 * jax.grad(loss)(w) - 0.3
        """,
    )
    rows = {row["function"]: row for row in cli("diagnose", "program.py")["training"]}
    assert (rows["energy"]["is_a_loss"], rows["loss"]["is_a_loss"]) == (False, True)
    assert (rows["loss"]["trend"], rows["loss"]["last_loss"]) == ("not-finite", None)


def test_a_tracer_error_is_found_behind_a_librarys_own_error(cli):
    assert "the field does not fit" in check_wrong_results(cli, "wrapped_tracer.py")["program"]["stderr_tail"]


@pytest.mark.probe
def test_checks_repeat_no_side_effect(cli):
    reply = follow(cli, "side_effects.py")
    assert reply["program"]["stdout_tail"].split() == ["traced", *["ran"] * 6]
    assert (cli.folder / "calls.txt").read_text() == "once\n"
    assert any("calls `open`" in gap["reason"] for gap in reply["not_checked"] if gap["kind"] == "wrong-gradient")
    (training,) = reply["training"]
    assert (training["function"], training["steps"], training["trend"], training["unmoved"]) == ("loss", 6, "flat", 1)


def test_a_long_answer_is_cut_to_its_limit(cli):
    updates = "".join(f"x.at[{index}].set({'1 + ' * 18}1)\n" for index in range(10))
    cli.write("a folder with a long name/" * 16 + "program.py", f"import jax.numpy as jnp\nx = jnp.ones(10)\n{updates}")
    reply = cli("diagnose", "a folder with a long name/" * 16 + "program.py")
    assert reply["findings"][0]["kind"] == "discarded-update" and reply["truncated"]
    assert len(json.dumps(reply, separators=(",", ":"))) <= 10_240


def test_what_the_time_for_checks_skips_is_listed(cli):
    reply = follow(cli, "wrong/rules.py", "--check-seconds", 0)
    assert "wrong-gradient" not in [finding["kind"] for finding in reply["findings"]]
    assert any("--check-seconds" in gap["reason"] for gap in reply["not_checked"] if gap["kind"] == "wrong-gradient")


@pytest.mark.slow
def test_a_nan_after_divergence_gets_no_epsilon(cli, shared):
    finding = cli("diagnose", shared("repro/advice/nan_divergence_fix.py"))["findings"][0]
    assert finding["evidence"]["was_diverging"] and "Lower the step size" in finding["fix"]


@pytest.mark.slow
def test_a_nan_is_traced_in_a_short_lived_jit(cli, shared):
    finding = cli("diagnose", shared("repro/advice/nan_short_lived_jit.py"))["findings"][0]
    assert (finding["evidence"]["primitive"], finding["location"]["line"]) == ("sqrt", 7)


@pytest.mark.slow
def test_a_library_that_does_not_go_with_this_jax(cli):
    """A stand-in with the fault that Flax 0.12.12 has on jax 0.12.2: it imports a name that JAX has dropped."""
    cli.write("site-packages/numpyro/__init__.py", "from jax.core import dropped_long_ago")
    metadata = "Metadata-Version: 2.1\nName: numpyro\nVersion: 1.0\nRequires-Dist: jax>=0.4.1"
    cli.write("site-packages/numpyro-1.0.dist-info/METADATA", metadata)
    cli.write("program.py", "import numpyro")
    env = {"PYTHONPATH": f"{cli.env['PYTHONPATH']}:{cli.folder / 'site-packages'}"}
    (finding,) = cli("diagnose", "program.py", env=env)["findings"]
    (check,) = (check for check in cli("env", env=env)["checks"] if check["id"] == "libraries")
    assert check["status"] == "fail"
    for answer in (finding, check):
        assert "numpyro 1.0" in answer["message"] and "pip install 'jax>=0.4.1,<" in answer["fix"]


@pytest.mark.probe
def test_the_host_evaluates_every_primitive_as_jax_does(cli, user_python):
    cli.write("check.py", LEARNING["head.py"] + LEARNING["primitives.py"])
    done = subprocess.run([user_python, "check.py"], cwd=cli.folder, env=cli.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def kinds(reply):
    return [finding["kind"] for finding in reply["findings"]]


@pytest.fixture(scope="module")
def slow(make_cli):
    cli = make_cli()
    shutil.copy(cli.root / "examples/slow_training.py", cli.folder)
    return cli, cli("diagnose", "slow_training.py", "--fail-on", "warning", exit_code=5)


@pytest.mark.probe
def test_the_example_has_three_faults_and_the_time_adds_up(slow):
    cli, reply = slow
    lines = {finding["kind"]: finding["location"]["line"] for finding in reply["findings"]}
    assert kinds(reply)[0] == "recompile"
    assert lines == {
        "recompile": cli.line("slow_training.py", "= loss_and_grads("),
        "eager-dispatch": cli.line("slow_training.py", "0.9 * v + g"),
        "host-sync": cli.line("slow_training.py", "float(loss)"),
    }
    summary = reply["summary"]
    measured = [summary[f"{part}_ms"] for part in ("import", "trace", "compile", "wait")]
    assert min(measured) > 0 and sum(measured) < summary["wall_ms"]  # nothing is counted twice
    assert reply["findings"][0]["cost"]["time_ms"] < summary["trace_ms"] + summary["compile_ms"]
    assert summary["jitted_calls"] == 400


@pytest.mark.probe
def test_a_stored_run_is_judged_again_after_the_source_changed(slow):
    cli, reply = slow
    script = cli.folder / "slow_training.py"
    text = script.read_text()
    try:
        script.write_text("# rewritten\n")
        assert cli("diagnose", reply["run_folder"])["findings"] == reply["findings"]
        assert kinds(cli("diagnose", reply["run_folder"], "--only", "host-sync,nan")) == ["host-sync"]
        assert "recompile" not in kinds(
            cli("diagnose", reply["run_folder"], "--ignore", "recompile", "--fail-on", "error")
        )
        script.write_text(text.replace("float(loss))", "float(loss))  # jaxskill: ignore[nan, host-sync]"))
        assert "host-sync" not in kinds(cli("diagnose", reply["run_folder"]))
    finally:
        script.write_text(text)


@pytest.mark.probe
def test_a_stopped_run_reports_what_it_saw_in_flat_memory(cli):
    cli.write(
        "forever.py",
        """
        import itertools, os, resource, signal, jax
        step, x = jax.jit(lambda x: x + 1), 0.0
        for i in itertools.count():
            x = step(x)
            float(x)
            if i in (10_000, 60_000):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
            if i == 60_000:
                os.kill(os.getppid(), signal.SIGINT)
        """,
    )
    reply = cli("diagnose", "forever.py")
    assert (set(kinds(reply)) - {"call-overhead"}, reply["program"]["stopped"]) == ({"host-sync"}, "interrupt")
    early, late = map(int, reply["program"]["stdout_tail"].split())
    assert late < early * 1.02
    sizes = {file.name: file.stat().st_size for file in (cli.folder / reply["run_folder"]).iterdir()}
    profiles = sum(size for name, size in sizes.items() if name.endswith(".xplane.pb"))
    assert sum(sizes.values()) - profiles < 60_000 and profiles < 1 << 20


@pytest.mark.probe
def test_libraries_are_seen_through_to_the_users_lines(cli, user_python):
    if subprocess.run([user_python, "-c", "import flax, optax, equinox"], capture_output=True).returncode:
        pytest.skip("the user's interpreter lacks flax, optax or equinox")
    cli.write(
        "model.py",
        """
        import equinox as eqx, jax, jax.numpy as jnp, numpy as np, optax
        from flax import nnx

        model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))

        @nnx.jit
        def predict(model, x):
            return jnp.sort(jnp.tanh(model(x))).cumsum()

        @eqx.filter_jit
        def scale(x, rate):
            return jnp.sort(jnp.tanh(x * rate)).cumsum()

        for n, rate in zip(range(12), [0.5**n for n in range(12)]):
            predict(model, np.ones((n + 1, 4), np.float32))  # shapes
            scale(np.ones(9, np.float32), rate)  # floats

        params, adam = {"w": jnp.ones(3)}, optax.adam(0.1)
        state, grad = adam.init(params), jax.jit(jax.grad(lambda p: (p["w"] ** 2).sum()))
        for _ in range(500):
            updates, state = adam.update(grad(params), state)  # optimiser
            params = optax.apply_updates(params, updates)
        """,
    )
    findings = cli("diagnose", "model.py")["findings"]
    found = {(f["kind"], f["location"]["file"], f["location"]["line"]) for f in findings}
    assert any(re.search(r"no array changed: .*1\.0.*0\.5", finding["message"]) for finding in findings)
    assert any("It is probably `rate`" in finding["fix"] for finding in findings)
    marks = [("recompile", "# shapes"), ("recompile", "# floats"), ("eager-dispatch", "# optimiser")]
    assert found == {(kind, "model.py", cli.line("model.py", mark)) for kind, mark in marks}


@pytest.mark.slow
def test_nnx_is_known_to_update_in_place_also_beneath_a_type_checker(cli):
    cli.write(
        "model.py",
        """
        import jax.numpy as jnp, jaxtyping, numpy as np
        from flax import nnx

        @jaxtyping.jaxtyped(typechecker=None)
        @nnx.jit
        def evaluate(model, metrics, x):
            metrics.update(loss=jnp.mean(model(x) ** 2))

        model = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(8)))
        metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
        for epoch in range(2000):
            evaluate(model, metrics, np.full((2, 4), epoch, np.float32))
            if epoch < 100:
                metrics.reset()
        """,
    )
    findings = {finding["kind"]: finding for finding in cli("diagnose", "model.py")["findings"]}
    assert "nnx.split" in findings["call-overhead"]["fix"] and "dropped-state" not in findings


def test_a_wrong_kind_gets_the_nearest(cli):
    assert "recompile" in cli("diagnose", "--only", "recompiles", "x.py", exit_code=2)["error"]["hint"]


@pytest.fixture(scope="module")
def stored(released):
    return released / "slow_training"


def test_a_failing_rule_hides_no_other(stored, monkeypatch):
    failing = dataclasses.replace(engine.RULES["recompile"], check=lambda evidence: 1 / 0)
    monkeypatch.setitem(engine.RULES, "recompile", failing)
    judgement, _ = engine.judge(Evidence(runs.open_all(stored)[0]))
    assert sorted(kinds(judgement)) == ["eager-dispatch", "host-sync"]
    assert any(gap["kind"] == "recompile" and "ZeroDivisionError" in gap["reason"] for gap in judgement["not_checked"])


def test_a_renamed_key_is_named_and_not_taken_for_health(cli, stored):
    folder = shutil.copytree(stored, cli.folder / "run")
    state = folder / "builds.state.json"
    state.write_text(state.read_text().replace('"first_s"', '"initial_s"'))
    reply = cli("diagnose", folder)
    assert sorted(kinds(reply)) == ["eager-dispatch", "host-sync"]
    reasons = {gap["kind"]: gap["reason"] for gap in reply["not_checked"]}
    assert "`repeated[0].first_s` is missing" in reasons["recompile"]


def test_ranks_merge_and_a_lost_rank_is_named(cli, stored):
    for rank in (0, 1, 3):
        folder = shutil.copytree(stored, cli.folder / f"job/run-{rank}")
        (folder / "runtime.state.json").write_text(json.dumps({"job": {"rank": rank, "size": 4, "coordinator": "c"}}))
    (folder / "reads.state.json").unlink()
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({**manifest, "program": None}))
    reply = cli("diagnose", "job")
    ranks = {finding["kind"]: finding["ranks"] for finding in reply["findings"]}
    assert ranks == {"recompile": [0, 1, 3], "eager-dispatch": [0, 1, 3], "host-sync": [0, 1]}
    assert reply["job"] == {"size": 4, "missing_ranks": [2], "killed_ranks": [3]}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@given(data=st.data())
def test_a_damaged_run_folder_is_judged_or_refused(stored, tmp_path_factory, data):
    folder = shutil.copytree(stored, tmp_path_factory.mktemp("damaged") / "run")
    file = data.draw(st.sampled_from(sorted(folder.glob("*.json")) + 5 * [folder / "run.json"]))
    content = json.loads(file.read_text())
    if isinstance(content, dict) and data.draw(st.booleans()):
        file.write_text(json.dumps({**content, data.draw(st.sampled_from(sorted(content))): data.draw(JSON)}))
    else:
        file.write_text(data.draw(st.sampled_from([file.read_text()[:50], "", json.dumps(data.draw(JSON))])))
    try:
        answer = diagnosis.of_folder(str(folder), engine.KINDS, Remarks())
    except BadInput as error:
        assert error.code in ("not-a-run-folder", "newer-run-format")
    else:
        assert set(kinds(answer)) <= {"recompile", "eager-dispatch", "host-sync"}


@pytest.mark.probe
@pytest.mark.slow
def test_the_casebook(cli):
    done = subprocess.run(
        [sys.executable, cli.root / "scripts/bench.py", "kinds"], env=cli.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok share found" in done.stdout


@pytest.mark.slow
def test_a_loop_of_one_turn_is_not_blamed_for_the_loop_inside_it(cli):
    source = """
        import jax, jax.numpy as jnp
        def pick(x):
            return jnp.stack([jnp.sin(x[i]) * i for i in range(300)])
        @jax.jit
        def step(batches):
            for x in batches:
                total = jnp.tanh(x) + 1
                total = total + pick(x)
            return total
        step([jnp.ones(300)])
    """
    cli.write("p.py", source)
    first = cli("diagnose", "p.py")["findings"][0]
    assert (first["kind"], first["location"]["line"]) == ("unrolled-loop", 3)


@pytest.mark.slow
def test_a_broadcast_product_costs_its_gradient_too(cli):
    source = """
        import jax, jax.numpy as jnp
        def loss(a, b):
            scores = (a[:, None] * b[None]).sum(-1)
            return jnp.tanh(scores).mean()
        step = jax.jit(lambda a, b: [x - g for x, g in zip((a, b), jax.grad(loss, (0, 1))(a, b))])
        a, b = jax.random.normal(jax.random.key(0), (2, 400, 64))
        for _ in range(60):
            a, b = jax.block_until_ready(step(a, b))
    """
    cli.write("p.py", source)
    reply = cli("diagnose", "--only", "costly-formulation", "p.py")
    (finding,) = reply["findings"]
    rows = [row for row in reply["time"] if (row["activity"], (row["location"] or {}).get("line")) == ("device", 3)]
    assert finding["cost"]["share_percent"] >= 0.7 * sum(row["share_percent"] for row in rows) > 0


def test_the_first_run_of_a_shared_folder_can_be_judged_again(cli):
    for name in ("first", "second"):
        cli.write(f"{name}.py", f"raise ValueError('{name}')")
        cli("diagnose", "--out", "runs", f"{name}.py")
    newest, first = cli("diagnose", "runs"), cli("diagnose", "--html", "page.html", "runs/run.json")
    assert newest["findings"][0]["location"]["file"] == "second.py"
    assert "run.json" in next(one["message"] for one in newest["warnings"] if one["code"] == "several-runs")
    assert first["findings"][0]["location"]["file"] == "first.py" and first["warnings"] == []
