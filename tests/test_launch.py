"""Running user code, alone, as the ranks of a job, and on its own copy of the files: what it sees and what survives."""

import contextlib
import dataclasses
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import mostly_slow

from jaxskill import runs
from jaxskill.answer import Remarks
from jaxskill.compare.sides import from_git, make_side
from jaxskill.errors import BadInput
from jaxskill.launch import isolation
from jaxskill.launch.process import LOG_HEAD_BYTES, LOG_TAIL_BYTES
from jaxskill.launch.settings import Launch
from jaxskill.launch.target import parse_target
from jaxskill.probe import records

# The commands that run a script, each with its exit code for one that ends well and computes nothing.
RUNNERS = {"run": 0, "diagnose": 0, "collect-profile": 2, "array-info": 0, "hlo-dot": 2}

WITNESS = """
    import os
    os.environ["JAX_ENABLE_X64"] = "1"
    import json, multiprocessing, sys, threading

    def square(x):
        return x * x

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            squares = pool.map(square, [2, 3])
        threads = threading.active_count()
        import jax.numpy as jnp
        tools = sorted(name for name in ("click", "orjson", "jaxskill") if name in sys.modules)
        seen = [sys.argv, sys.path, os.getcwd(), __file__, sorted(globals()), squares, str(jnp.ones(1).dtype), tools]
        print(json.dumps([*seen, threads, sorted(os.environ), sys.modules["__main__"].square is square]))
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.probe
@pytest.mark.parametrize("target", mostly_slow([["sub dir/main.py"], ["-m", "pkg.main"]]))
def test_a_program_sees_what_it_sees_under_plain_python(cli, user_python, target):
    for name in ("sub dir/main.py", "pkg/main.py"):
        cli.write(name, WITNESS)
    plain = subprocess.check_output([user_python, *target, "--flag", "é"], cwd=cli.folder, env=cli.env, text=True)
    reply = cli("diagnose", *target, "--", "--flag", "é")
    assert json.loads((cli.folder / reply["program"]["stdout_log"]).read_text()) == json.loads(plain)


@pytest.mark.probe
def test_a_function_gets_seeded_sharded_arguments(cli):
    cli.write(
        "m.py", "def show(x, n, key):\n    print(x.dtype, x.sharding.shard_shape(x.shape), n, key.shape, x.sum())"
    )
    command = ["run", "m.py:show", "--mesh", "d=4", "--arg", "bf16[8@d,2]", "--arg", "3", "--arg", "key[]"]
    first, again, other = (cli(*command, *seed)["program"]["stdout_tail"] for seed in ([], [], ["--seed", 1]))
    assert first.startswith("bfloat16 (2, 2) 3 ()")
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["book.ipynb:step"], "notebook", "whole notebook"),
        (["trian.py"], "not-found", "train.py"),
        (["train.py:stpe"], "no-such-function", "step"),
        (["train.py:step"], "bad-arguments", "--arg"),
        (["train.py:step", "--arg", "f33[2]"], "bad-type", "f32"),
        (["-m", "absent_module"], "not-found", "--python"),
        (["train.py", "--python", "train.py"], "bad-python", "executable"),
        (["train.py", "--out", "train.py"], "bad-out", "--out"),
        ([], "usage", "script"),
    ],
)
def test_a_bad_target_gets_the_next_move(cli, arguments, code, words):
    cli.write("train.py", "def step(x): pass")
    error = cli("run", *arguments, exit_code=2)["error"]
    assert error["code"] == code
    assert words in error["hint"]


def test_an_interpreter_without_jax_is_skipped_with_a_warning_or_refused_by_name(cli):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cli.folder / "bare"], check=True)
    cli.write("a.py", "pass")
    reply = cli("run", "a.py", env={"JAXSKILL_PYTHON": str(cli.folder / "bare/bin/python")})
    assert [warning["code"] for warning in reply["warnings"]] == ["fallback-interpreter"]
    assert cli("run", "a.py", "--python", "bare", exit_code=3)["error"]["code"] == "no-jax"


STUBBORN = """
    import os, signal, subprocess, sys, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    children = [subprocess.Popen(sleeper), subprocess.Popen(sleeper, start_new_session=True)]
    print("started")
    with open("pids.new", "w") as file:
        file.write(" ".join(str(pid) for pid in [os.getpid(), *(child.pid for child in children)]))
    os.rename("pids.new", "pids")
    time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="children that leave the process group are found through /proc")
@pytest.mark.parametrize("how", ["timeout", signal.SIGINT, signal.SIGTERM])
def test_stopping_ends_the_whole_tree_and_keeps_the_output(cli, how):
    cli.write("hang.py", STUBBORN)
    process = cli.start("run", "hang.py", "--timeout", 8 if how == "timeout" else 600)
    wait_for((cli.folder / "pids").exists)
    if how != "timeout":
        process.send_signal(how)
    reply = cli.finish(process, exit_code=4)
    assert reply["error"]["code"] == ("timeout" if how == "timeout" else "interrupted")
    assert reply["program"]["stdout_tail"] == "started\n"
    assert not [pid for pid in (cli.folder / "pids").read_text().split() if is_alive(pid)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_program_does_not_outlive_a_killed_jaxskill(cli):
    cli.write("hang.py", STUBBORN.replace(", start_new_session=True", ""))
    process = cli.start("run", "hang.py")
    wait_for((cli.folder / "pids").exists)
    process.kill()
    process.communicate()
    wait_for(lambda: not any(map(is_alive, (cli.folder / "pids").read_text().split())))


UNRULY = {
    "segfault": ("import ctypes; ctypes.string_at(0)", -signal.SIGSEGV),
    "killed": ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
    "exit": ("os._exit(7)", 7),
    "syntax": ("def (", 1),
    "rude": (
        "sys.stdin.read(); os.chdir('/'); os.write(1, b'\\xff\\xfe'); sys.stdout.close()\n"
        "if not os.fork(): sys.exit(3)\nos.wait(); os.closerange(1, 99)",
        0,
    ),
}


@pytest.mark.parametrize("command", mostly_slow(RUNNERS, quick=2))
@pytest.mark.parametrize("name", UNRULY)
def test_unruly_programs_get_one_json_object(cli, command, name):
    source, status = UNRULY[name]
    cli.write("p.py", f"import os, sys\n{source}\n")
    process = cli.start(command, "p.py", stdin=subprocess.PIPE)
    process.wait(300)
    reply = cli.finish(process, exit_code=4 if status and command != "diagnose" else RUNNERS[command])
    assert reply["program"]["exit_code"] == status
    if command == "diagnose":
        assert [finding["kind"] for finding in reply["findings"]] == (["crash"] if status else [])


def test_a_flooded_log_keeps_its_start_and_end(cli):
    cli.write("flood.py", "import os\nfor _ in range(1024): os.write(1, b'x' * (1 << 20))\nprint('the end')")
    reply = cli("run", "flood.py")
    log = cli.folder / reply["program"]["stdout_log"]
    assert log.stat().st_size < LOG_HEAD_BYTES + LOG_TAIL_BYTES + 100
    assert reply["program"]["stdout_tail"].endswith("the end\n")
    assert [warning["code"] for warning in reply["warnings"]] == ["log-cut"]
    log.unlink()


@pytest.mark.parametrize("name", ["it's é #1 $(x).py", "-dash.py", os.fsdecode(b"caf\xe9.py")])
def test_odd_paths_work_in_a_c_locale_and_next_runs_as_printed(cli, name):
    (cli.folder / name).write_bytes("\ufeffprint('é')\r\nraise ValueError('é')\r\n".encode())
    locale = {"LC_ALL": "C", "LANG": "C"}
    reply = cli("run", "--", name, env=locale, exit_code=4)
    assert "ValueError" in reply["error"]["message"]
    again = subprocess.run(
        ["bash", "-c", reply["next"][0]["command"]], cwd=cli.folder, env={**cli.env, **locale}, capture_output=True
    )
    (finding,) = json.loads(again.stdout)["findings"]
    assert (finding["kind"], finding["code"]) == ("crash", "raise ValueError('é')")


@pytest.mark.parametrize("out", mostly_slow([[], ["--out", "shared"]]))
def test_eight_runs_at_once_keep_apart(cli, out):
    cli.write("echo.py", "import sys; print(sys.argv[1])")
    started = [cli.start("run", *out, "echo.py", number) for number in range(8)]
    logs = [cli.folder / cli.finish(process)["program"]["stdout_log"] for process in started]
    assert [log.read_text() for log in logs] == [f"{number}\n" for number in range(8)]


def test_old_default_runs_are_pruned_but_never_the_users(cli):
    cli.write("a.py", "pass")
    template = cli.folder / cli("run", "a.py")["run_folder"]
    mine = cli.folder / cli("run", "a.py", "--out", ".jaxskill/20200101-000000-run-mine")["run_folder"]
    for number in range(runs.KEPT_RUNS + 10):
        shutil.copytree(template, template.with_name(f"20200101-000000-run-{number}"))
    for path in template.parent.rglob("*"):
        os.utime(path, (1, 1) if mine in (path, path.parent) else (2, 2))
    cli("run", "a.py")
    assert len(list(template.parent.glob("2*"))) == runs.KEPT_RUNS + 2
    assert (mine / "run.json").exists()
    assert (template.parent / ".gitignore").read_text() == "*\n"


def in_private_mounts(cli, setup, *arguments):
    if subprocess.run(["sh", "-c", "unshare -rm mount -t tmpfs none /mnt"], capture_output=True).returncode:
        pytest.skip("cannot make a private mount namespace")
    script = f"{setup} && cd . && cd {shlex.quote(str(cli.folder))} && exec {shlex.join([*cli.argv, *arguments])}"
    return subprocess.Popen(["unshare", "-rm", "sh", "-c", script], cwd=cli.folder, env=cli.env, stdout=subprocess.PIPE)


def test_the_probe_is_compiled_once_although_the_program_writes_no_bytecode(cli):
    cli.write("helper.py", "")
    cli.write("a.py", "import helper")
    cli("run", "a.py", env={"PYTHONDONTWRITEBYTECODE": "1", "XDG_CACHE_HOME": str(cli.folder / "cache")})
    compiled = {path.name.partition(".")[0] for path in cli.folder.rglob("*.pyc")}
    assert "session" in compiled and "helper" not in compiled


def test_a_read_only_folder_and_home_still_get_an_answer(cli):
    cli.write("a.py", "print('ran')")
    cli.env.update(HOME=str(cli.folder), XDG_CACHE_HOME="", TMPDIR=cli.env["XDG_CACHE_HOME"])
    reply = cli.finish(in_private_mounts(cli, 'mount --bind . . && mount -o remount,ro,bind "$PWD"', "run", "a.py"))
    assert reply["program"]["stdout_tail"] == "ran\n"
    assert [warning["code"] for warning in reply["warnings"]] == ["run-folder-moved"]


@pytest.mark.parametrize("fill", ["head -c 99999 /dev/zero > disk/full 2>/dev/null; true", "true"])
def test_a_full_disk_is_named(cli, fill):
    cli.write("a.py", "print('x' * 999999)")
    setup = f"mkdir disk && mount -t tmpfs -o size=32k none disk && {{ {fill}; }}"
    reply = cli.finish(in_private_mounts(cli, setup, "diagnose", "--out", "disk/run", "a.py"), exit_code=3)
    assert reply["error"]["code"] == "disk-full"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_no_room_for_the_answer_is_not_called_a_bug(cli):
    with open("/dev/full", "w") as full:
        assert cli.start("profile-options", stdout=full).wait() == 3


def test_a_closed_pipe_is_no_error(cli):
    process = cli.start("schema", "analyze", stderr=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0)


# jax.distributed jobs: real processes on loopback, each started through jaxskill, with one shared --out

JOB = """
import itertools, os, sys, time
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

address, rank, size, mode = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(  # which raises if a backend has started
    address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
sys.excepthook = lambda *error: os._exit(1)  # or JAX's own exit would wait 100 s for a lost partner
mesh = Mesh(np.array(jax.devices()), ("data",))
batch = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), np.ones((32, 64), np.float32))
weights = jax.make_array_from_process_local_data(NamedSharding(mesh, P()), np.eye(64, dtype=np.float32))

@jax.jit
def step(w, x):
    return w - 1e-3 * jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)

if mode == "endless" and rank == 2:  # slow to leave, so that its next collective finds the others gone
    shutdown = jax.distributed.shutdown
    jax.distributed.shutdown = lambda: (shutdown(), time.sleep(5))
if mode == "recompiling":
    pad = jax.jit(lambda x: x + 1)
    [pad(np.ones(n)) for n in range(1, 30)]  # pad
if rank == 0:  # the ranks differ, so a collective added for each array would wait for a partner that never comes
    extra = jnp.ones((300, 300))
for n in itertools.count() if mode in ("endless", "killed") else range(20):
    if rank == 1:
        time.sleep(0.15 if mode == "endless" else 0.01)
        if mode == "killed" and n == 6:
            os.kill(os.getpid(), 9)
    weights = step(weights, batch).block_until_ready()
print("finished")
"""


@contextlib.contextmanager
def job(cli, command, mode, size=2, plain=()):
    """Starts every rank, those in `plain` without jaxskill."""
    cli.write("job.py", JOB)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    ranks = []
    try:
        for rank in range(size):
            arguments = [address, str(rank), str(size), mode]
            if rank in plain:
                bare = [cli.env["JAXSKILL_PYTHON"], "job.py", *arguments]
                ranks.append(subprocess.Popen(bare, cwd=cli.folder, stdout=subprocess.PIPE))
            else:
                ranks.append(cli.start(command, "--out=shared", "--timeout=240", "job.py", "--", *arguments))
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.communicate()


def replies(cli, command, mode, size=2):
    with job(cli, command, mode, size) as ranks:
        answers = [cli.finish(process) for process in ranks]
    assert len({answer["run_folder"] for answer in answers}) == size
    return answers


@pytest.mark.probe
def test_an_endless_job_stops_cleanly_and_its_straggler_is_named(cli):
    answers = replies(cli, "collect-profile", "endless", size=3)
    assert [answer["job"] for answer in answers] == [{"rank": rank, "size": 3} for rank in range(3)]
    for answer in answers:
        assert (answer["program"]["stopped"], answer["step"]["recorded"], answer["warnings"]) == ("done", 10, [])
        assert "Traceback" not in (cli.folder / answer["program"]["stderr_log"]).read_text()
        assert (cli.folder / answer["traces"][0]).stat().st_size
    analysis = cli("analyze", "shared")
    assert sorted(host["rank"] for host in analysis["hosts"]) == [0, 1, 2]
    assert analysis["straggler"]["rank"] == 1


@pytest.mark.slow
@pytest.mark.probe
def test_a_job_is_not_stopped_when_a_rank_is_not_profiled(cli):
    with job(cli, "collect-profile", "finite", plain=[1]) as (profiled, plain):
        answer = cli.finish(profiled)
        assert plain.communicate(timeout=240)[0].endswith(b"finished\n")
        assert plain.returncode == 0
    assert (answer["program"]["exit_code"], answer["step"]["recorded"]) == (0, 10)
    assert [(lost["rank"], lost["status"]) for lost in cli("analyze", "shared")["lost_ranks"]] == [(1, "missing")]


@pytest.mark.slow
def test_run_keeps_each_rank_apart(cli):
    for answer in replies(cli, "run", "finite"):
        assert (cli.folder / answer["program"]["stdout_log"]).read_text().count("finished") == 1


@pytest.mark.slow
def test_a_killed_rank_is_reported_and_its_partner_ends(cli):
    with job(cli, "collect-profile", "killed") as (survivor, killed):
        assert cli.finish(killed, 4)["program"]["signal"] == "SIGKILL"
        answer = json.loads(survivor.communicate(timeout=300)[0])
    assert answer["program"]["stopped"] is None
    assert (1, "killed") in [(lost["rank"], lost["status"]) for lost in cli("analyze", "shared")["lost_ranks"]]


@pytest.mark.slow
@pytest.mark.probe
def test_array_info_describes_arrays_that_no_rank_holds_whole(cli):
    for rank, answer in enumerate(replies(cli, "array-info", "finite")):
        arrays = {array["name"]: array for array in answer["arrays"]}
        assert (arrays["batch"]["shape"], arrays["batch"]["shard_shape"]) == ([64, 64], [32, 64])
        assert arrays["weights"]["replicas"] == 2
        assert ("extra" in arrays) == (rank == 0)


@pytest.mark.probe
def test_diagnose_reports_a_finding_once_with_its_ranks(cli):
    replies(cli, "diagnose", "recompiling")
    findings = cli("diagnose", "shared")["findings"]
    (padding,) = [one for one in findings if one["location"] and one["location"]["line"] == cli.line("job.py", "# pad")]
    assert padding["ranks"] == [0, 1]


WRITTEN = """
import json, sys, types
probe = sys.modules["_jaxskill_probe.isolation"]
found = probe.written_files(types.SimpleNamespace(folder=sys.orig_argv[2], first_pid=os.getpid()))
print(json.dumps({path: open(place).read() for path, place in found.items()}))
"""


def allows_overlay():
    return sys.platform == "linux" and not subprocess.run("unshare -Urm true", shell=True).returncode


class Project:
    """A project at an awkward path, whose scripts run as the sides of one comparison."""

    def __init__(self, top, mode, python):
        self.top, self.mode, self.python = top, mode, python
        self.root = top / "my project, v:1"
        self.root.mkdir()
        self.remarks, self.comparison = Remarks(), None

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def git(self, *words):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *identity, *words], check=True, capture_output=True)

    def commit(self, files):
        self.write(files)
        self.git("init"), self.git("add", "."), self.git("commit", "-m", "first")

    def side(self, *words, ref=None, timeout=60):
        self.comparison = self.comparison or runs.create("compare", None, self.remarks)
        launch = Launch(python=self.python, timeout=timeout, remarks=self.remarks)
        side = make_side("before", parse_target(words), launch)
        return from_git(ref, side, self.comparison) if ref else side

    def run(self, side):
        with side.start(self.comparison.child(side.role), "plain") as running:
            return running.wait()

    def printed(self, side):
        outcome = self.run(side)
        assert outcome.succeeded, outcome.program["stderr_tail"]
        return (outcome.run.path / "stdout.log").read_text().strip()

    def originals(self):
        files = (path for path in self.top.rglob("*") if ".jaxskill" not in path.parts)
        return {path: path.read_bytes() if path.is_file() else None for path in files}

    def warning(self, code):
        return " ".join(notice["message"] for notice in self.remarks.warnings if notice["code"] == code)


@pytest.fixture(params=["overlay", "mirror"])
def project(request, tmp_path, tmp_path_factory, monkeypatch, user_python):
    if request.param == "overlay" and not allows_overlay():
        pytest.skip("this system allows no mount namespace")
    made = Project(tmp_path.resolve(), request.param, user_python)
    monkeypatch.chdir(made.root)
    monkeypatch.setenv("JAXSKILL_ISOLATION", "mirror" if request.param == "mirror" else "auto")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "isolation-cache"))
    yield made
    if request.param == "overlay":
        assert not made.warning("partial-isolation")


only_overlay = pytest.mark.parametrize("project", ["overlay"], indirect=True)
only_mirror = pytest.mark.parametrize("project", ["mirror"], indirect=True)


@pytest.mark.probe
def test_no_kind_of_write_reaches_an_original(project):
    script = f"""
import mmap, os, pathlib, shutil, sqlite3, subprocess, sys
root = {str(project.root)!r}
assert not os.path.exists("new") and not list(pathlib.Path().rglob("*.ckpt"))
os.makedirs("new/deep")
open("new/deep/w.ckpt", "w").write("weights")
open("over.txt", "w").write("new")
open("log.txt", "a").write(" and new")
open("link.txt", "a").write(" and new")
open("../sibling.txt", "w").write("new")
pathlib.Path(root, "absolute.txt").write_text("new")
pathlib.Path(__file__).with_name("beside.txt").write_text("new")
os.rename("folder", "renamed")
assert open(root + "/renamed/inner.txt").read() == "old" and not os.path.exists(root + "/folder")
os.remove(root + "/gone.txt")
shutil.rmtree("tree")
with open("mapped.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:] = b"new"
sqlite3.connect("native.db").execute("create table t (x)").connection.commit()
subprocess.run("echo child > shell.txt", shell=True, check=True)
subprocess.run([sys.executable, "-c", "import sys; open(sys.argv[1], 'w')", root + "/python.txt"], check=True)
print(open("log.txt").read())
"""
    names = ["over.txt", "log.txt", "absolute.txt", "beside.txt", "gone.txt", "folder/inner.txt", "tree/a/b.txt"]
    names += ["mapped.bin", "shell.txt", "python.txt", "../sibling.txt", "../linked.txt"]
    project.write({"s.py": script, **dict.fromkeys(names, "old")})
    (project.root / "link.txt").symlink_to(project.top / "linked.txt")
    before, side = project.originals(), project.side("s.py")
    assert [project.printed(side), project.printed(side)] == ["old and new"] * 2
    assert project.originals() == before
    outputs = project.run(side).run.path / "files" / project.root.relative_to("/")
    assert (outputs / "new/deep/w.ckpt").read_text() == "weights"
    assert (outputs / "mapped.bin").read_text() == (outputs / "../sibling.txt").read_text() == "new"
    assert (outputs / "native.db").is_file()
    assert not project.warning("writes-not-isolated")


@pytest.mark.probe
def test_written_files_are_those_that_changed_and_remain(project):
    script = """
import os, helper
for name in ("made.txt", "changed.txt", "deleted.txt", os.environ["XDG_CACHE_HOME"] + "/cached.txt"):
    with open(name, "w") as file:
        file.write("new")
os.remove("deleted.txt")
open("opened.txt", "r+").close()
"""
    project.write({"s.py": script + WRITTEN, "helper.py": "", "changed.txt": "old", "opened.txt": "old"})
    written = json.loads(project.printed(project.side("s.py")))
    assert written == {str(project.root / name): "new" for name in ("changed.txt", "made.txt")}


@pytest.mark.probe
def test_large_data_is_not_copied_and_is_still_safe(project, monkeypatch):
    monkeypatch.setattr(isolation, "MAX_ENTRIES_PER_TREE", 20)
    script = """
import os, shutil, sys
print(os.path.getsize("large.bin"), sum(len(files) for _, _, files in os.walk("data")))
open("data/0/0.txt", "w").write("new")
shutil.rmtree("data/1")
os.rename("data/2", "data/two")
open("data/two/2.txt", "w").write("new")
"""
    project.write({"s.py": script, **{f"data/{number % 3}/{number}.txt": "old" for number in range(30)}})
    with open("large.bin", "wb") as file:
        file.truncate(isolation.MAX_BYTES_PER_FOLDER + 1)
    before, side = project.originals(), project.side("s.py")
    with side.start(project.comparison.child("before"), "plain") as running:
        assert all(path.is_symlink() for path in project.comparison.path.rglob("large.bin"))
        program = running.wait().program
    assert program["stdout_tail"].split() == [str(isolation.MAX_BYTES_PER_FOLDER + 1), "30"]
    assert program["exit_code"] == 0, program["stderr_tail"]
    assert project.originals() == before


@only_overlay
@pytest.mark.probe
def test_a_checkpoint_outside_the_project_is_isolated(project):
    checkpoint = project.top / "elsewhere" / "step"
    project.write({"s.py": f"import os\nos.makedirs({str(checkpoint)!r})\nprint('fresh')"})
    side = project.side("s.py")
    assert [project.printed(side), project.printed(side)] == ["fresh"] * 2
    assert not checkpoint.parent.exists()


@only_mirror
@pytest.mark.probe
def test_a_mirror_names_what_changed_for_real(project):
    script = f"""
import os, subprocess, tempfile
open({str(project.top / "outside.txt")!r}, "w").write("new")
os.remove({str(project.top / "removed.txt")!r})
subprocess.run(["touch", {str(project.root / "native.txt")!r}], check=True)
with tempfile.NamedTemporaryFile(prefix="passing"):
    pass
"""
    project.write({"s.py": script, "../removed.txt": "old"})
    project.printed(project.side("s.py"))
    message = project.warning("writes-not-isolated")
    assert "outside.txt" in message and "removed.txt" in message and "native.txt" in message
    assert "passing" not in message
    assert "native code" in project.warning("partial-isolation")


@pytest.mark.probe
def test_the_old_side_sees_the_old_code_everywhere(project, monkeypatch):
    script = """
import multiprocessing, os, sys
from pkg import rate
def ask(_):
    return rate.RATE
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(rate.RATE, *pool.map(ask, [0]), open(sys.argv[1]).read(), open("../data.txt").read())
    print(*(name for name in ("added", "removed.txt", "untracked.txt") if os.path.exists(name)))
    print(os.path.abspath("out"))
"""
    project.commit({"s.py": script, "src/pkg/rate.py": "RATE = 1", "config.txt": "old", "removed.txt": ""})
    project.write({"src/pkg/rate.py": "RATE = 2", "config.txt": "new", "added/a.py": "", "../data.txt": "data"})
    project.git("add", "added"), project.git("rm", "removed.txt")
    project.write({"untracked.txt": ""})
    (project.top / "site").symlink_to(project.root / "src")  # PYTHONPATH cannot hold the project's own path.
    monkeypatch.setenv("PYTHONPATH", str(project.top / "site"))
    subprocess.run([project.python, "-c", "import pkg.rate"], check=True)  # This leaves today's bytecode.
    before, words = project.originals(), ("s.py", str(project.root / "config.txt"))
    old = project.printed(project.side(*words, ref="HEAD")).splitlines()
    new = project.printed(project.side(*words)).splitlines()
    assert old[:2] == ["1 1 old data", "removed.txt untracked.txt"]
    assert new == ["2 2 new data", "added untracked.txt", old[2]]
    assert project.originals() == before


@pytest.mark.probe
def test_a_side_can_start_without_an_earlier_checkpoint(project):
    project.write({"s.py": "import os\nprint(os.listdir('out'))", "out/ckpt/w": "old", "out/kept": ""})
    side = dataclasses.replace(project.side("s.py"), hidden=(str(project.root / "out/ckpt"),))
    assert project.printed(side) == "['kept']"
    assert Path("out/ckpt/w").exists()


@pytest.mark.probe
def test_an_error_of_the_old_side_names_the_projects_file(project):
    project.commit({"s.py": "import helper", "helper.py": "\n1 / 0"})
    project.write({"helper.py": ""})
    assert "ZeroDivisionError at helper.py:2" in project.run(project.side("s.py", ref="HEAD")).failure().message


@only_overlay
@pytest.mark.probe
def test_the_program_runs_as_under_plain_python(project):
    script = """
import os, signal, socket
socket.socket(socket.AF_UNIX).connect("../server")
print(os.getuid(), os.getgid(), os.getcwd(), sorted(os.environ.items()), os.access("locked", os.W_OK))
print(signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), oct(os.stat(".").st_mode))
"""
    project.write({"s.py": script, "locked": "", "dies.py": "import os\nos.kill(os.getpid(), 15)"})
    os.chmod("locked", 0o444)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(project.top / "server"))
        server.listen()
        seeded = {"PYTHONHASHSEED": "0", **os.environ}  # the one variable that `compare` adds
        plain = subprocess.check_output([project.python, "s.py"], text=True, env=seeded)
        assert project.printed(project.side("s.py")) == plain.strip()
    assert project.run(project.side("dies.py")).program["signal"] == "SIGTERM"


@pytest.mark.probe
def test_a_timeout_keeps_the_outputs(project):
    project.write({"s.py": "import time\nopen('w.txt', 'w').close()\ntime.sleep(60)"})
    outcome = project.run(project.side("s.py", timeout=2))
    assert outcome.program["stopped"] == "timeout"
    assert [path.name for path in (outcome.run.path / "files").rglob("*.txt")] == ["w.txt"]


@pytest.mark.probe
def test_killing_the_tool_loses_nothing(project, cli):
    project.write({"s.py": "import time\nopen('w.txt', 'w').write('new')\nprint('written')\ntime.sleep(60)"})
    project.write({"w.txt": "old"})
    tool = cli.start(
        "compare", "s.py", "s.py", cwd=project.root, env={"JAXSKILL_ISOLATION": os.environ["JAXSKILL_ISOLATION"]}
    )
    deadline = time.monotonic() + 60
    while not any(log.stat().st_size for log in Path(".jaxskill").glob("*/before*/**/stdout.log")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    tool.send_signal(signal.SIGKILL)
    tool.communicate()
    assert Path("w.txt").read_text() == "old"
    assert all(os.access(folder, os.R_OK | os.W_OK) for folder in Path(".jaxskill").glob("*/before*/**/layers/*/work"))
    shutil.rmtree(".jaxskill", ignore_errors=True)


@only_overlay
@pytest.mark.probe
def test_a_mount_inside_the_project_is_seen_and_isolated(project, cli):
    """The tool runs in a namespace of the test's own, as a user without privileges."""
    script = "print('read', len(open('disk/data.txt').read() + open('top.txt').read()))\n"
    script += "open('disk/data.txt', 'a').write('more')\nopen('top.txt', 'a').write('more')"
    project.write({"s.py": script, "top.txt": "old", "disk/hidden.txt": ""})
    steps = "mount -t tmpfs none disk && printf old > disk/data.txt"
    steps += ' && unshare --map-user=7 --map-group=7 "$@" && cat disk/data.txt'
    compare = [*cli.argv, "compare", "s.py", "s.py", "--runs=1", "--no-diagnose"]
    command = ["unshare", "-Urm", "sh", "-c", steps, "sh", *compare]
    reply, data = subprocess.check_output(command, env=cli.env, text=True).splitlines()
    assert "isolat" not in str(json.loads(reply).get("warnings"))
    printed = [log.read_text() for log in Path(".jaxskill").rglob("stdout.log") if log.stat().st_size]
    assert printed == ["read 6\n"] * 2
    assert data == Path("top.txt").read_text() == "old"


@only_mirror
@pytest.mark.probe
def test_a_wrong_mode_is_refused(project, monkeypatch):
    monkeypatch.setenv("JAXSKILL_ISOLATION", "off")
    project.write({"s.py": ""})
    with pytest.raises(BadInput):
        project.run(project.side("s.py"))


def test_a_record_is_a_dataclass_whichever_part_is_used_first():
    first_uses = [dataclasses.fields, lambda kind: kind(0), lambda kind: kind.__eq__, lambda kind: kind.__repr__]
    for use in first_uses:

        @records.record
        class Parent:
            size: int

        @records.record
        class Child(Parent):
            names: list[str] = dataclasses.field(default_factory=list)

        use(Child)
        assert [field.name for field in dataclasses.fields(Child)] == ["size", "names"]
        assert dataclasses.replace(Child(1), size=2) == Child(2, []) != Child(2, ["a"])
        assert Child(1).names is not Child(1).names
        assert repr(Parent(1)).endswith("Parent(size=1)")
        with pytest.raises(TypeError):
            hash(Child(1))


def test_events_that_are_recorded_after_a_reading_are_read_too(tmp_path):
    run = runs.create_under("diagnose", str(tmp_path))
    for count in range(3):
        assert len(run.records(records.ProbeWarning)) == count
        with (run.path / runs.EVENTS).open("a") as file:
            print(json.dumps({"kind": "warning", "code": "a", "message": "b"}), file=file)
