"""Watching: it changes nothing that a program can see, reports a broken hook, and works wherever JAX runs."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import nbclient
import nbformat
import pytest
from conftest import mostly_slow, programs

PROGRAMS = programs("watching/")
AWKWARD = [name for name in PROGRAMS if name.startswith("awkward/")]
COMMANDS = {
    "diagnose": ["diagnose"],
    "run": ["run"],
    "diagnose-every-call": ["diagnose", "--only", "nan"],
    "collect-profile": ["collect-profile", "--run-to-end"],
    "hlo-dot": ["hlo-dot"],
    "array-info": ["array-info"],
    "array-info-peak": ["array-info", "--at", "peak"],
    "array-info-line": ["array-info", "--at", "program.py:{line}"],
    "compare": ["compare", "--runs", "1", "program.py"],
}
# What the documentation states that a command changes.
STATED_CHANGES = {"diagnose-every-call": "donation_reuses_the_buffer"}


def write(cli, name):
    cli.write("program.py", PROGRAMS["head.py"] * name.startswith("awkward/") + PROGRAMS[name])


@pytest.fixture(scope="module")
def plainly(make_cli, user_python):
    @functools.cache
    def run(name):
        cli = make_cli()
        write(cli, name)
        return subprocess.run([user_python, "program.py"], cwd=cli.folder, capture_output=True, text=True)

    return run


def runs_of(cli, command, words):
    """The output and exit status of each run of the program. The command's own status is beside the point."""
    process = cli.start(*words, "--out", "out", "program.py")
    process.communicate(timeout=600)
    logs = sorted(log for log in (cli.folder / "out").rglob("stdout.log") if not log.parent.match("process-*"))
    assert logs, f"{command} ran nothing"
    for log in logs:
        (status,) = re.findall(r'"exit_code": (\S+),', log.with_name("run.json").read_text())
        yield log.read_text(), int(status)


@pytest.mark.probe
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize(
    "command", [name if name == "diagnose" else pytest.param(name, marks=pytest.mark.slow) for name in COMMANDS]
)
def test_a_program_behaves_as_under_plain_python(cli, plainly, command, name):
    plain = plainly(name)
    assert plain.stdout and "raised ModuleNotFoundError" not in plain.stdout, plain.stderr
    write(cli, name)
    line = cli.line("program.py", "# looked at" if "# looked at" in PROGRAMS[name] else "print(function.__name__")
    words = [word.format(line=line) for word in COMMANDS[command]]

    def cases(output):
        return [line for line in output.splitlines() if line.split(" ")[0] != STATED_CHANGES.get(command)]

    for output, status in runs_of(cli, command, words):
        assert (cases(output), status) == (cases(plain.stdout), plain.returncode)


def test_reading_a_threads_frames_keeps_none_of_its_variables_alive(cli):
    """An audit hook is Python code, during which the thread that is being read could run on and return."""
    script = """if True:
        import sys, threading
        from jaxskill.probe.hooks import interpreter

        def note_holders(event, arguments):
            extra_references.add(sys.getrefcount(frame) - usual)

        frame, extra_references = sys._getframe(), set()
        usual = sys.getrefcount(frame)
        sys.addaudithook(note_holders)
        assert interpreter.stack_of(threading.get_ident()) and interpreter.running_code()
        assert extra_references == {0}, extra_references
        """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=cli.root / "src")


@pytest.mark.probe
def test_a_process_does_not_end_while_its_work_is_running(cli):
    """The process would then free the kernel of the matrix product, and crash in some runs."""
    cli.write(
        "program.py",
        """
        import atexit
        atexit.register(lambda: print("ready:", level.is_ready()))
        import jax, jax.numpy as jnp
        step = jax.jit(lambda level: jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), level))
        level = step(jnp.ones((1200, 1200)))
        """,
    )
    program = cli("diagnose", "--only", "recompile", "program.py")["program"]
    assert (program["exit_code"], program["stdout_tail"]) == (0, "ready: True\n")


@pytest.mark.probe
def test_an_inherited_descriptor_stays_open(cli):
    """MPICH's mpiexec hands each rank a socket in this way."""
    reader, writer = os.pipe()
    cli.write("program.py", f"import os; os.write({writer}, b'rank 0')")
    cli("run", "program.py", pass_fds=[writer])
    os.close(writer)
    assert os.read(reader, 100) == b"rank 0"


@pytest.mark.probe
@pytest.mark.hooks
def test_every_hook_fires(cli):
    write(cli, "every_hook.py")
    reply = cli("diagnose", "--limit", 0, "program.py")
    kinds = re.findall(r"# <- (\S+)", PROGRAMS["every_hook.py"])
    found = {(finding["kind"], finding["location"]["line"]) for finding in reply["findings"]}
    assert found == {(kind, cli.line("program.py", f"# <- {kind}")) for kind in kinds}
    assert reply["warnings"] == []


@pytest.mark.probe
@pytest.mark.hooks
def test_a_pmap_is_the_step(cli):
    write(cli, "pmap.py")
    profiled, diagnosed = cli("collect-profile", "program.py"), cli("diagnose", "program.py")
    step = profiled["step"]
    assert (step["name"], step["location"]["line"]) == ("train_step", cli.line("program.py", "w = step(w)"))
    assert diagnosed["summary"]["jitted_calls"] == 60
    assert "hook-failed" not in [warning["code"] for warning in profiled["warnings"] + diagnosed["warnings"]]


def unchecked(reply):
    return {gap["kind"]: gap["reason"] for gap in reply["not_checked"]}


@pytest.mark.probe
@pytest.mark.hooks
def test_a_hook_that_does_not_fit_a_call_passes_it_on(cli):
    write(cli, "new_keyword.py")
    reply = cli("diagnose", "program.py")
    assert (reply["findings"], reply["program"]["stdout_tail"]) == ([], "2.0\n")
    assert "A hook failed" in unchecked(reply)["recompile"]


@pytest.mark.probe
@pytest.mark.parametrize("place", ["compiler compile_or_get_cached", "pjit _infer_params"])
def test_a_hook_that_never_fires_is_reported(cli, place):
    write(cli, "silent_hook.py")
    reply = cli("diagnose", "program.py", "--", *place.split())
    assert re.search("without the hook|does not fire", unchecked(reply)["recompile"])
    assert [warning["code"] for warning in reply["warnings"]] == ["hook-failed"]


@pytest.mark.probe
def test_a_failing_watcher_spares_the_program_and_the_others(cli):
    write(cli, "failing_watcher.py")
    reply = cli("diagnose", "program.py")
    assert ([finding["kind"] for finding in reply["findings"]], reply["program"]["stdout_tail"]) == (
        ["key-reuse"],
        "0.0\n",
    )
    assert list(unchecked(reply)) == ["memory-growth"]


@pytest.mark.probe
@pytest.mark.slow
def test_a_cap_that_is_reached_is_listed(cli):
    write(cli, "many_programs.py")
    assert "first 64 large programs" in unchecked(cli("diagnose", "program.py"))["large-intermediate"]


# Every route gives the same finding


@pytest.fixture
def routes(cli, user_python):
    """A folder with the recompiling program and the ways to it, where `python` is the user's interpreter."""
    for name, text in programs("watching/routes/").items():
        cli.write(name, text)
    cli.env["PATH"] = os.pathsep.join([os.path.dirname(user_python), os.path.dirname(sys.executable), cli.env["PATH"]])
    return cli


def check_the_finding(cli, reply):
    (finding,) = [one for one in reply["findings"] if one["severity"] != "note"]
    line = cli.line("work.py", "# <- recompile")
    assert (finding["kind"], finding["location"]) == (
        "recompile",
        {"file": "work.py", "line": line, "function": "main"},
    )
    assert "`score` compiled 24 times" in finding["message"] and "shape of `tokens`" in finding["message"]
    assert (reply["time"][0]["time_ms"] > 0, reply["warnings"]) == (True, [])
    return finding


def without_network(cli):
    """Ray and jax.distributed look for other hosts, so they get a network that has only loopback."""
    words = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace of its own, and `unshare -n` is not allowed here")
    cli.argv = [*words, *cli.argv]


@pytest.mark.parametrize(
    "words",
    [
        pytest.param("-- bash train.sh", marks=pytest.mark.probe),
        pytest.param("pool.py fork early", marks=pytest.mark.probe),
        *mostly_slow(["pool.py spawn", "pool.py fork", "futures.py", "parallel.py", "child.py"]),
        *mostly_slow(["-- pytest -q test_work.py", "-- uv run --no-project --offline python work.py"], quick=0),
    ],
)
def test_a_command_or_a_worker_gives_the_finding(routes, words):
    reply = routes("diagnose", "--out", "out", *words.split())
    (number,) = check_the_finding(routes, reply)["processes"]
    worker = reply["processes"][0]
    assert (worker["id"], worker["backend"], reply["timed_process"]) == (number, "cpu", number)
    assert "never imported" not in str(reply["not_checked"])
    check_the_finding(routes, routes("diagnose", "out"))
    assert "processes" not in routes("diagnose", worker["run_folder"])


@pytest.mark.slow
def test_a_console_script_is_followed_into_its_installed_package(routes, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "shared.pth").write_text(os.path.dirname(os.path.dirname(pytest.__file__)))
    (site / "trainer").mkdir()
    shutil.copy(routes.folder / "work.py", site / "trainer/__init__.py")
    script = tmp_path / "bin/train"
    script.write_text(f"#!{tmp_path}/bin/python\nfrom trainer import main\nmain()\n")
    script.chmod(0o755)
    reply = routes("diagnose", "--", "train", env={"PATH": f"{script.parent}:{routes.env['PATH']}"})
    assert reply["findings"][0]["location"]["file"] == str(site / "trainer/__init__.py")


@pytest.mark.slow
def test_rays_actors_share_one_finding(routes):
    without_network(routes)
    routes.env.update(HOME=str(routes.folder), RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="disabled")
    with tempfile.TemporaryDirectory(dir="/tmp") as short_path:  # for its sockets
        reply = routes("diagnose", "--timeout", 200, "actors.py", "--", short_path)
    assert check_the_finding(routes, reply)["processes"] == [1, 2]
    assert [row["command"] for row in reply["processes"]] == ["ray::Scorer", "ray::Scorer", "actors.py"]


@pytest.mark.slow
def test_the_ranks_of_mpiexec_share_one_finding(routes):
    without_network(routes)
    reply = routes("diagnose", "--timeout", 200, "--", "mpiexec", "-n", 2, "python", "work.py")
    assert (check_the_finding(routes, reply)["ranks"], reply["job"]["size"]) == ([0, 1], 2)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "state"), [("sleeps", "elsewhere"), ("ends", "ended")])
def test_a_hang_names_the_rank_that_never_arrived(routes, how, state):
    without_network(routes)
    routes.write("ranks.py", PROGRAMS["ranks.py"])
    process = routes.start("diagnose", "--timeout", 200, "--", "mpiexec", "-n", 2, "python", "ranks.py", how)
    while not (routes.folder / "ready").exists() and process.poll() is None:
        time.sleep(0.1)
    time.sleep(5)
    process.send_signal(signal.SIGINT)
    (hang,) = [one for one in routes.finish(process)["findings"] if one["kind"] == "stuck"]
    waiting, absent = hang["evidence"]["ranks"]
    assert (hang["location"]["line"], hang["evidence"]["absent"]) == (routes.line("ranks.py", "# <- waits"), [1])
    assert (waiting["ranks"], waiting["function"], waiting["calls"], absent["state"]) == ([0], "step", 6, state)
    assert how == "ends" or hang["related"][0]["line"] == routes.line("ranks.py", "# <- absent")


# Commands and workers


@pytest.mark.probe
def test_a_script_keeps_its_environment_and_a_child_its_sitecustomize(cli):
    cli.write("site/sitecustomize.py", "import os; os.environ['CUSTOMISED'] = 'yes'")
    cli.write(
        "parent.py",
        """
        import os, subprocess, sys
        print(os.environ["PYTHONPATH"], [entry for entry in sys.path if "jaxskill" in entry.split(os.sep)[-3:]])
        child = "import os, sys; print(os.environ['CUSTOMISED'], [e for e in sys.path if 'startup' in e], flush=True)"
        subprocess.run([sys.executable, "-c", child], env={"PYTHONPATH": "site"})
        subprocess.run([sys.executable, "-c", "import importlib.util as u; assert u.find_spec('jax')"], check=True)
        """,
    )
    reply = cli("diagnose", "parent.py", env={"PYTHONPATH": f"{cli.env['PYTHONPATH']}:site"})
    assert reply["program"]["stdout_tail"] == f"{cli.env['PYTHONPATH']}:site []\nyes []\n"
    assert "processes" not in reply


@pytest.mark.parametrize(
    ("command", "cause"),
    mostly_slow(
        [
            ("true", "in a container"),
            ("python -I work.py", "the option -I"),
            ("PYTHONPATH=. python work.py", "a new PYTHONPATH"),
        ]
    ),
)
def test_a_command_without_a_watched_process_says_why(routes, command, cause):
    reply = routes("diagnose", "--", "sh", "-c", command)
    (said,) = [warning["message"] for warning in reply["warnings"] if warning["code"] == "no-jax-process"]
    assert cause in said and "No Python process" in unchecked(reply)["recompile"]


@pytest.mark.parametrize(
    ("words", "exit_code", "code", "hint"),
    [
        ("diagnose train.sh", 2, "bad-target", "-- bash train.sh"),
        ("diagnose -- ./train.sh", 2, "not-found", "-- bash ./train.sh"),
        ("diagnose -- A=1 python work.py", 2, "not-found", "-- env A=1"),
        ("diagnose -- wrok.py", 2, "not-found", "work.py"),
        ("diagnose -- false", 4, "program-failed", "stderr.log"),
        ("hlo-dot -- true", 2, "no-jax-process", "container"),
        ("diagnose --pid 1 work.py", 2, "usage", "--timeout"),
    ],
)
def test_a_wrong_command_gets_the_next_move(routes, words, exit_code, code, hint):
    error = routes(*words.split(), exit_code=exit_code)["error"]
    assert error["code"] == code and hint in error["hint"]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["Process(target=work); child.start(); child.join()", "Pool(1).apply(work)"])
def test_a_workers_crash_is_at_the_workers_line(cli, start):
    source = f"""
        import multiprocessing
        def work():
            import jax.numpy as jnp
            jnp.ones((2, 3)) @ jnp.ones((2, 3))
        child = multiprocessing.get_context("fork").{start}
    """
    cli.write("p.py", source)
    (crash,) = cli("diagnose", "p.py")["findings"]
    assert (crash["kind"], crash["location"]["line"]) == ("crash", 4)


@pytest.mark.slow
def test_a_child_that_dies_or_is_left_behind_is_reported(routes):
    routes.write("dies.py", "import ctypes\nimport jax\nctypes.string_at(0)")
    reply = routes("diagnose", "--", "sh", "-c", "python dies.py; sleep 60 &")
    assert (reply["findings"][0]["location"]["line"], reply["findings"][0]["evidence"]["signal"]) == (3, "SIGSEGV")
    assert {"killed-process", "left-running"} == {warning["code"] for warning in reply["warnings"]}


@pytest.mark.slow
def test_one_jaxskill_per_mpi_rank_ends_and_merges(routes):
    source = "import jax\nfrom mpi4py.MPI import COMM_WORLD as comm\nassert comm.rank == 0\ncomm.recv(source=1)"
    routes.write("p.py", source)
    alone = routes.argv
    routes.argv = ["mpiexec", "-n", "2", *alone]
    without_network(routes)
    routes.start(
        "diagnose", "--timeout", 8, "--out", "job", "p.py", env={"JAXSKILL_PYTHON": sys.executable}
    ).communicate(timeout=120)
    routes.argv = alone
    crash, hang = routes("diagnose", "job")["findings"]
    assert (crash["ranks"], crash["location"]["line"]) == ([1], 3)
    assert (hang["evidence"]["absent"], hang["location"]["line"]) == ([1], 4)


@pytest.mark.slow
def test_a_parent_that_waits_for_a_busy_worker_is_not_stuck(cli):
    source = """
        import multiprocessing
        def work(_):
            import jax
            step, x = jax.jit(lambda x: x @ x), jax.numpy.eye(600)
            while True:
                for _ in range(10**9):
                    x = step(x).block_until_ready()
        multiprocessing.get_context("fork").Pool(2).map(work, [0])
    """
    cli.write("p.py", source)
    reply = cli("diagnose", "--timeout", 12, "p.py")
    assert reply["processes"][0]["ended"] == "stopped"
    assert "stuck" not in [finding["kind"] for finding in reply["findings"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "query", "goes_on"),
    [
        ("collect-profile --analyze", lambda reply: reply["step"]["name"] == "train_step", False),
        ("fit", lambda reply: reply["step"]["name"] == "train_step" and reply["peak"], False),
        ("hlo-dot", lambda reply: reply["modules"][0]["name"] == "jit_train_step", True),
        ("array-info --at train.py:42 --stop", lambda reply: "labels" in [a["name"] for a in reply["arrays"]], False),
        ("run --x64", lambda reply: reply["program"]["stdout_tail"].startswith("float64"), True),
    ],
)
def test_the_other_commands_take_a_command(routes, words, query, goes_on):
    shutil.copy(routes.root / "examples/train.py", routes.folder)
    routes.write("job.sh", "python -c 'import jax; print(jax.numpy.ones(1).dtype)'\npython train.py\ntouch after")
    assert query(routes(*words.split(), "--", "sh", "job.sh"))
    assert (routes.folder / "after").exists() == goes_on


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "mirror"])
def test_compare_runs_a_command_on_the_old_code(routes, mode):
    source = "import jax\nresult = jax.jit(lambda x: x * {})(jax.numpy.arange(9.0))\nopen('log', 'w').write('done')"
    routes.write("p.py", source.format(2))
    commit = "git init -q . && git add p.py && git -c user.name=a -c user.email=a@example.org commit -qm old"
    subprocess.run(commit, shell=True, cwd=routes.folder, check=True)
    routes.write("p.py", source.format(3))
    reply = routes(
        "compare", "--git=HEAD", "--runs=1", "--", "sh", "-c", "python p.py", env={"JAXSKILL_ISOLATION": mode}
    )
    assert reply["numerics"]["verdict"] == "different"
    assert reply["numerics"]["first_difference"]["after"]["file"] == "p.py"
    assert not (routes.folder / "log").exists()


# Notebooks


def notebook(*sources):
    return nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_markdown_cell("#"), *map(nbformat.v4.new_code_cell, sources)]
    )


DEFINITIONS = (
    "import jax\nimport numpy as np\n!true\n@jax.jit\ndef score(tokens):\n    return jax.numpy.log(tokens).sum()"
)
LOOP = "\nfor length in range(1, 25):\n    score(np.ones(length, np.float32))"


def test_a_notebook_is_run_in_a_kernel_and_left_alone(cli):
    path = cli.folder / "é b.ipynb"
    path.write_bytes(
        b"\xef\xbb\xbf" + nbformat.writes(notebook(DEFINITIONS, f"%%time\n{LOOP}", "1 / 0", "no")).encode()
    )
    before = path.read_bytes()
    reply = cli("diagnose", "--html", "page.html", path.name)
    crash, recompile = reply["findings"]
    assert (crash["location"]["cell"], crash["code"]) == (4, "1 / 0")
    assert recompile["location"] == {"file": path.name, "cell": 3, "line": 4, "function": "<module>"}
    assert "`score` compiled 24 times" in recompile["message"] and recompile["code"].startswith("score(")
    assert path.read_bytes() == before and "Wall time" in reply["program"]["stdout_tail"]


@pytest.mark.slow
def test_the_magic_sees_into_a_function_that_an_earlier_cell_compiled(cli):
    warm_up, bad_call = "score(np.ones(30, np.float32))", "%%jaxskill\nprint(score(-np.ones(30, np.float32)))"
    book = notebook("%load_ext jaxskill", DEFINITIONS, warm_up, f"%%jaxskill\n{LOOP}", bad_call, "%%jaxskill\n1 / 0")
    player = nbclient.NotebookClient(book, allow_errors=True, resources={"metadata": {"path": str(cli.folder)}})
    path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])  # A line that starts with `!` needs a shell.
    player.execute(env={**cli.env, "PATH": path, "IPYTHONDIR": str(cli.folder)})
    loop, nan, crash = ("".join(output.get("text", "") for output in cell.outputs) for cell in book.cells[-3:])
    assert "warning: recompile at In[4]:4\n  `score` compiled 24 times" in loop
    assert re.search(r"% +compile +score +In\[4\]:4", loop)
    assert "nan at In[2]:6" in nan
    assert (
        "crash at In[6]:2" in crash
        and [output.get("ename") for output in book.cells[-1].outputs].count("ZeroDivisionError") == 1
    )


# The Python API and the pytest plugin


def run_in_python(cli, python, *words):
    done = subprocess.run([python, *words], cwd=cli.folder, env=cli.env, capture_output=True, text=True)
    print(done.stdout[-5000:], done.stderr[-5000:])
    return done.stdout


def test_a_block_gives_the_finding(routes):
    reply = json.loads(run_in_python(routes, sys.executable, "block.py"))
    assert check_the_finding(routes, reply) == routes("diagnose", reply["run_folder"])["findings"][0]


@pytest.mark.probe
def test_blocks_work_on_used_functions_and_leave_jax_as_it_was(cli, user_python):
    write(cli, "blocks.py")
    *twice, warm, outer, inner = json.loads(run_in_python(cli, user_python, "program.py").splitlines()[-1])
    for reply, kind in zip([*twice, warm, outer], ["recompile", "recompile", "nan", "crash"], strict=True):
        first = reply["findings"][0]
        assert (first["kind"], first["location"]["line"]) == (kind, cli.line("program.py", f"# <- {kind}"))
        assert reply["warnings"] == []
    assert all("`step` compiled 20 times" in reply["findings"][0]["message"] for reply in twice)
    assert (warm["summary"]["compiles"], warm["summary"]["jitted_calls"], inner["summary"]["jitted_calls"]) == (0, 6, 1)


def test_a_marker_holds_a_test_to_its_budget(routes):
    routes.write("test_budgets.py", PROGRAMS["test_budgets.py"])
    output = run_in_python(routes, sys.executable, "-m", "pytest", "-p", "jaxskill.watching", "test_budgets.py")
    assert "2 failed, 14 passed, 1 xfailed" in output
    assert "`score` compiled 2 times, and the budget is 1." in output
    assert "the type of `tokens` changed from f32[30] to f32[31]" in output
    assert re.search("no jitted function named `scores`.*score", output)


@pytest.mark.slow
def test_the_plugin_reports_each_test_under_xdist(routes):
    routes.write("test_budgets.py", PROGRAMS["test_budgets.py"])
    options = ["-p", "jaxskill.watching", "-n", "2", "--jaxskill-fail-on=recompile", "-k", "scores or purpose"]
    output = run_in_python(routes, sys.executable, "-m", "pytest", *options)
    line = routes.line("work.py", "# <- recompile")
    assert f"test_work.py::test_scores\nwarning: recompile at work.py:{line}\n  `score` compiled 24 times" in output
    assert "1 of 13 watched tests" in output and "1 failed, 12 passed" in output


# A live process


@pytest.fixture
def job(cli):
    """Starts the live program in one of its modes."""
    started = []

    def start(mode):
        write(cli, "live.py")
        started.append(subprocess.Popen([sys.executable, "program.py", mode], cwd=cli.folder, stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        time.sleep(0.5)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("state", mostly_slow(["stuck", "waiting-for-device", "compiling", "loading-data"]))
def test_a_live_process_shows_what_it_is_doing(cli, job, state):
    process = job(state)
    answer = cli.start("diagnose", "--pid", process.pid, "--timeout", 2)
    if answer.wait() == 3:
        pytest.skip(f"this system does not let py-spy read a process: {answer.communicate()[0]}")
    reply, line = cli.finish(answer), cli.line("program.py", f"# <- {state}")
    assert (reply["live"]["state"], reply["live"]["location"]["line"]) == (state, line)
    assert [(one["kind"], one["location"]["line"]) for one in reply["findings"]] == [("stuck", line)] * (
        state == "stuck"
    )
    assert reply["time"][0]["location"]["line"] == line and "nan" in unchecked(reply)
    assert process.poll() is None
    assert cli("diagnose", reply["run_folder"])["live"] == reply["live"]


def test_a_process_that_cannot_be_sampled_gets_the_next_move(cli):
    with subprocess.Popen(["sleep", "60"]) as process:
        try:
            error = json.loads(cli.start("diagnose", "--pid", process.pid).communicate()[0])["error"]
            assert error["code"] in ("not-python", "no-permission")
        finally:
            process.kill()
    assert cli("diagnose", "--pid", process.pid, exit_code=2)["error"]["code"] == "no-such-process"


@pytest.mark.slow
def test_a_process_of_another_user_namespace_cannot_be_read(cli, job):
    if subprocess.run("unshare -U true", shell=True, capture_output=True).returncode:
        pytest.skip("needs `unshare -U`, to run without the right to read another process")
    cli.argv = ["unshare", "-U", *cli.argv]
    error = cli("diagnose", "--pid", job("loading-data").pid, exit_code=3)["error"]
    assert error["code"] == "no-permission" and "sudo" in error["hint"]
