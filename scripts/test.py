#!/usr/bin/env python3
"""Set up an environment in the user cache, and run the tests in it. Needs only Python 3.10 or later.

python3 scripts/test.py [PYTEST ARGUMENTS]     the suite; --slow adds the slow tests, --installs those that download
python3 scripts/test.py --jax 0.5.3            the tests that run user code, under only that JAX
python3 scripts/test.py --where                print the environment's interpreter (with --jax, that one's)

With --jax, user code runs on the oldest Python that can install that JAX, unless you add, say, --python 3.13.
--gpu-compiler adds XLA's CUDA compiler to that JAX, for the tests of `fit --target gpu:...`. It takes 1.2 GB.
The tests are those marked `probe`, unless you add a marker expression of your own, such as -m hooks.
"""

import argparse
import ast
import fcntl
import glob
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KEPT_ENVIRONMENTS = 10  # .ci/run uses up to seven, and the rest is room for your own.
# The test programs import these beside JAX. pyproject.toml says why one release of ml-dtypes is left out.
USER_PACKAGES = ["cloudpickle", "joblib", "scipy", "time-machine", "ml-dtypes!=0.7.0; python_version < '3.12'"]


def say(message: str) -> None:
    print(f"test.py: {message}", file=sys.stderr, flush=True)


def requirements() -> "list[str]":
    """The dependencies and the `test` extra. Python 3.10 has no TOML reader, but these lists are Python too."""
    lists = re.findall(r"^(?:dependencies|test) = (\[.*?^\])", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    return [requirement for text in lists for requirement in ast.literal_eval(text)]


def environment(name: str, packages: "list[str]", pythons: "Iterable[str]") -> str:
    """The interpreter of an environment with these packages, made from the first Python that can install them."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(ROOT / "src"))
    from jaxskill import cache

    folder = Path(cache.folder("tests"))
    home = folder / f"{name}-{hashlib.sha256(repr(packages).encode()).hexdigest()[:8]}"
    python, ready = home / "bin" / "python", home / "ready"
    with open(folder / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (ready.exists() and python.exists()):
            complaints: list[str] = []
            if not any(build(home, base, packages, complaints) for base in pythons):
                print(*complaints, sep="\n", file=sys.stderr)
                shutil.rmtree(home, ignore_errors=True)
                sys.exit(f"test.py: no Python that was found could install {' '.join(packages)}")
            older = [str(path) for path in folder.iterdir() if path.is_dir() and path != home]
            cache.prune(older, keep=KEPT_ENVIRONMENTS - 1, max_bytes=8 << 30, spare_s=86400)
        ready.touch()
    return str(python)


def build(home: Path, base: str, packages: "list[str]", complaints: "list[str]") -> bool:
    def run(*command: str) -> bool:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            complaints.append(f"with {base}: {(done.stdout + done.stderr)[-1000:]}")
        return done.returncode == 0

    say(f"making {home} from {base}; this can take a few minutes")
    python, install = str(home / "bin" / "python"), ["install", "--quiet", "--only-binary", "jaxlib", *packages]
    venv = [base, "-m", "venv", "--clear", str(home)]
    uv = shutil.which("uv")
    if uv and run(*venv, "--without-pip") and run(uv, "pip", *install, "--compile-bytecode", "--python", python):
        return True
    install += ["--no-user", "--disable-pip-version-check"]
    if run(*venv):
        return run(python, "-m", "pip", *install)
    return run(*venv, "--without-pip") and run(base, "-m", "pip", "--python", python, *install)  # no ensurepip


def installed_pythons(minors: "Iterable[int]") -> "Iterator[str]":
    """One Python 3 of each of these minor versions that is installed, from PATH or pyenv."""
    pyenv = glob.escape(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    for minor in minors:
        name = f"python3.{minor}"
        own = sys.executable if sys.version_info[1] == minor else None
        for path in filter(None, [own, shutil.which(name), *sorted(glob.glob(f"{pyenv}/versions/*/bin/{name}"))]):
            if subprocess.run([path, "-c", "import venv"], capture_output=True).returncode == 0:  # a shim may be dead
                yield path
                break


def user_environment(jax: str, python: "str | None", gpu_compiler: bool) -> str:
    """The interpreter that runs user code with this JAX, on this version of Python or the oldest that can."""
    packages = [f"jax=={jax}", *USER_PACKAGES]
    if gpu_compiler:
        packages += [f"jax-cuda13-plugin=={jax}", f"jax-cuda13-pjrt=={jax}", "nvidia-cuda-nvcc", "nvidia-nvvm"]
    if python is None:
        return environment(f"jax{jax}", packages, installed_pythons(range(10, 20)))
    bases = list(installed_pythons([int(python.partition(".")[2])]))
    if not bases:
        sys.exit(f"test.py: Python {python} is neither on PATH nor in pyenv")
    return environment(f"jax{jax}-py{python}", packages, bases)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--jax", metavar="VERSION")
    parser.add_argument("--python", metavar="VERSION")
    parser.add_argument("--gpu-compiler", action="store_true")
    parser.add_argument("--where", action="store_true")
    options, arguments = parser.parse_known_args()
    if sys.version_info < (3, 10):  # noqa: UP036
        parser.error("needs Python 3.10 or later")
    if options.python and not (options.jax and re.fullmatch(r"3\.[1-9][0-9]", options.python)):
        parser.error("--python goes with --jax, and takes a version from 3.10, such as 3.13")
    user_python = None
    if options.jax:
        if not re.fullmatch(r"[0-9][\w.]*", options.jax):
            parser.error("--jax takes a version, such as 0.5.3")
        user_python = user_environment(options.jax, options.python, options.gpu_compiler)
        # pytest obeys the last -m, so the caller's overrides this one.
        arguments = ["-m", "probe", f"--user-python={user_python}", *arguments]
    if options.where and user_python:
        print(user_python)
        return
    python = environment(f"py3.{sys.version_info[1]}", requirements(), [sys.executable])
    if options.where:
        print(python)
        return
    if not shutil.which("dot"):
        say("Graphviz is not installed, so the tests that draw SVG are skipped; DOT and HLO text are still tested")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
    if not any(os.path.exists(word.partition("::")[0]) for word in arguments):
        os.chdir(ROOT)
    os.execv(python, [python, "-m", "pytest", "-n", "2", "--dist", "worksteal", *arguments])


if __name__ == "__main__":
    main()
