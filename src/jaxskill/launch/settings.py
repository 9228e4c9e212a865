"""How a program is launched: its interpreter, and the policy that becomes its environment variables."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxskill import cache
from jaxskill.answer import Remarks
from jaxskill.errors import BadInput, Missing, suggest_name
from jaxskill.probe import policy as shared

PRECISIONS = (
    *("default", "high", "highest", "bfloat16", "tensorfloat32", "float32"),
    # The presets of jax.lax.DotAlgorithmPreset
    *("ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM", "ANY_F8_ANY_F8_ANY", "ANY_F8_ANY_F8_ANY_FAST_ACCUM"),
    *("F8E4M3FN_F8E4M3FN_F32_X3", "F8E4M3FN_F8E4M3FN_F32_X4", "F16_F16_F16", "F16_F16_F32", "BF16_BF16_BF16"),
    *("BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9"),
    *("TF32_TF32_F32", "TF32_TF32_F32_X3", "F32_F32_F32", "F64_F64_F64"),
)
_GPU = re.compile(r"0|[1-9]\d{0,8}|(GPU|MIG)-[\w/-]+", re.ASCII)
_FLAG_DEATH = re.compile(
    r"Unknown flags? in XLA_FLAGS: (?P<unknown>.+)"
    r"|Flag parsing failed\.\nusage: (?P<unparsed>.+)"
    r'|Could not open file "(?P<file>.*)" to read flags for environment variable "XLA_FLAGS"'
)
_LIBTPU_DEATH = re.compile(r"(?m)^ERROR: (?:Unknown command line|Illegal value '(.*)' specified for) flag '(\w+)'")
_SEARCHED_LOG_BYTES = 1 << 18  # how much of the end of a log is searched for XLA's last words


@dataclass(frozen=True)
class Policy:
    host_devices: int | None = None
    visible_gpus: str | None = None
    tpu_chip: int | None = None
    preallocate: bool | None = None
    matmul_precision: str | None = None
    x64: bool = False
    disable_jit: bool = False
    xla_flags: tuple[str, ...] = ()
    # Only `run` sets these two, so `argv` leaves them out.
    dump_flags: tuple[str, ...] = ()
    jax_options: tuple[tuple[str, object, bool], ...] = ()  # name, value, whether JAX reads it from the environment

    def __post_init__(self) -> None:
        gpus = self.visible_gpus.split(",") if self.visible_gpus else []
        if not all(map(_GPU.fullmatch, gpus)) or len(set(gpus)) < len(gpus):
            hint = "List each GPU once, by index or UUID, with commas and no spaces: 0,1. An empty list hides them all."
            raise BadInput("usage", f"{self.visible_gpus!r} is not a list of distinct GPUs.", hint)
        if self.matmul_precision not in (None, *PRECISIONS):
            hint = suggest_name(str(self.matmul_precision), PRECISIONS)
            raise BadInput("usage", f"{self.matmul_precision!r} is not a matmul precision. {hint}", hint)
        for text in self.xla_flags:
            flags, rest = shared.split_flags(text)
            if rest or not flags or "\0" in text or not all(re.match(r"--\w+(=|\Z)", flag, re.ASCII) for flag in flags):
                hint = "Write --name=value with two dashes and no spaces, or quote the value: --name='a b'."
                raise BadInput("bad-flag", f"{text!r} is not an XLA flag of the form --name=value.", hint)

    def argv(self) -> list[str]:
        """The options that give this policy again."""
        valued = {
            "host-devices": self.host_devices,
            "visible-gpus": self.visible_gpus,
            "tpu-chip": self.tpu_chip,
            "matmul-precision": self.matmul_precision,
        }
        switches = {
            "preallocate": self.preallocate is True,
            "no-preallocate": self.preallocate is False,
            "x64": self.x64,
            "disable-jit": self.disable_jit,
        }
        return [
            *(f"--{name}={value}" for name, value in valued.items() if value is not None),
            *(f"--{name}" for name, chosen in switches.items() if chosen),
            *(f"--xla-flag={flag}" for flag in self.xla_flags),
        ]

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The variables to set on top of `environment`."""
        return shared.variables(vars(self), environment)


def explain_flag_death(stderr_log: str, python: str) -> tuple[str | None, Remarks]:
    """A sentence for a program that a bad flag ended, or else None; and the command that checks the flags."""
    remarks = Remarks()
    try:
        with Path(stderr_log).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - _SEARCHED_LOG_BYTES))
            text = log.read().decode(errors="replace")
    except OSError:
        return None, remarks
    why = "name each bad flag and the nearest valid one"
    if death := _FLAG_DEATH.search(text):
        flags = death["unknown"] or death["unparsed"] or death["file"] or ""
        remarks.suggest(why, "xla-flags", f"--python={python}", f"--check={flags}")
        cause = "a flag that this jaxlib does not know" if death["unknown"] else "text that XLA cannot parse"
        return f"XLA ended the program because XLA_FLAGS holds {cause}: {flags[:300]}", remarks
    refused = {f"--{name}={value}" if value else f"--{name}" for value, name in _LIBTPU_DEATH.findall(text)}
    if any(flag.startswith(("--xla", "--megascale")) for flag in refused):  # other programs use this parser too
        flags = " ".join(sorted(refused))
        remarks.suggest(why, "xla-flags", f"--python={python}", "--libtpu", f"--check={flags}")
        return f"libtpu ended the program because it refuses this part of LIBTPU_INIT_ARGS: {flags[:300]}", remarks
    return None, remarks


@dataclass(frozen=True)
class Launch:
    """How to run a program, and where the warnings about its run go."""

    remarks: Remarks
    python: str | None = None
    out: str | None = None
    timeout: float | None = None
    policy: Policy = dataclasses.field(default_factory=Policy)

    def with_policy(self, **changes: Any) -> Launch:
        return dataclasses.replace(self, policy=dataclasses.replace(self.policy, **changes))

    def argv(self) -> list[str]:
        """The options that launch the same way again, into a new run folder."""
        python = [f"--python={self.python}"] if self.python else []
        return [*python, *([f"--timeout={self.timeout:g}"] if self.timeout else []), *self.policy.argv()]


# Finds JAX without importing it. The working directory leaves the path first, so that a folder named jax is no match.
# The answer is a Python literal, since every run would wait for the import of `json`.
_QUESTION = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import importlib.util
spec = importlib.util.find_spec("jax")
print("\\n" + ascii([sys.executable, sys.version_info[:3], spec and spec.origin]))
"""


class Interpreter(NamedTuple):
    executable: str
    version: tuple[int, ...]
    jax_file: str | None  # jax/__init__.py, when it has JAX


@functools.cache
def _ask(path: str) -> subprocess.Popen[bytes]:
    unused = subprocess.DEVNULL
    return subprocess.Popen([path, "-c", _QUESTION], stdin=unused, stdout=subprocess.PIPE, stderr=unused)


@functools.cache
def _inspect(path: str) -> Interpreter | None:
    """None when `path` is no working Python 3."""
    try:
        answer = _ask(path).communicate(timeout=60)[0].splitlines()[-1]
        executable, version, jax_file = ast.literal_eval(answer.decode())
    except subprocess.TimeoutExpired:
        _ask(path).kill()
        return None
    except (OSError, ValueError, SyntaxError, TypeError, IndexError):
        return None
    return Interpreter(executable, version, jax_file)


def ask_ahead(requested: str | None, near: str | None) -> None:
    """Start the interpreter that `choose_interpreter` will try first, so that it answers while the caller goes on."""
    with contextlib.suppress(OSError, ValueError):
        _ask(next(_candidates(near))[1] if requested is None else _executable(requested))


def _executable(requested: str) -> str:
    path = os.path.expanduser(requested)
    return os.path.join(path, "bin", "python") if os.path.isdir(path) else path


def choose_interpreter(
    requested: str | None, remarks: Remarks, near: str | None = None, *, need_jax: bool = True
) -> Interpreter:
    """The interpreter that `--python` names, or the first candidate that has JAX.

    `near` is the target's file, where the search for a .venv starts. Without `need_jax`, an interpreter that
    lacks JAX is returned rather than refused, and JAX is never installed.
    """
    if requested is not None:
        return _named(requested, need_jax)
    skipped: dict[str, str] = {}
    first = None
    for source, path in _candidates(near):
        found = _inspect(path)
        problem = "is not a working Python" if found is None else _problem(found)
        if found and not problem:
            if skipped:
                remarks.warn(
                    "fallback-interpreter", f"Using {found.executable} ({source}): {'; '.join(skipped.values())}."
                )
            return found
        first = first or found
        skipped.setdefault(found.executable if found else path, f"{path} ({source}) {problem}")
    if not need_jax and first:
        return first
    reasons = "; ".join(skipped.values())
    try:
        private = _inspect(cache.python_with("jax", remarks)) if cache.launched else None
    except Missing as error:
        raise Missing("no-jax", f"No interpreter has JAX: {reasons}. {error.message}", _GET_JAX) from None
    if private is None or _problem(private):
        raise Missing("no-jax", f"No interpreter has JAX: {reasons}.", _GET_JAX)
    remarks.warn(
        "fallback-interpreter",
        f"You have no JAX ({reasons}), so the launcher installed a CPU-only JAX in its private cache and is using "
        f"{private.executable}. It has none of your packages; pass --python to use your own environment.",
    )
    return private


_GET_JAX = "Pass --python with an interpreter that has JAX, or install it there: python -m pip install jax"


def _problem(found: Interpreter) -> str | None:
    return "is older than Python 3.10" if found.version < (3, 10) else None if found.jax_file else "has no JAX"


def _named(requested: str, need_jax: bool) -> Interpreter:
    found = _inspect(_executable(requested))
    if found is None:
        hint = "Name a Python executable or a virtual environment, such as .venv/bin/python."
        raise BadInput("bad-python", f"--python {requested} is not a working Python.", hint)
    if need_jax and (problem := _problem(found)):
        raise Missing("no-jax", f"{requested} {problem}.", _GET_JAX)
    return found


def _candidates(near: str | None) -> Iterator[tuple[str, str]]:
    if path := os.environ.get("JAXSKILL_PYTHON"):
        yield "JAXSKILL_PYTHON", path
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if home := os.environ.get(variable):
            yield variable, os.path.join(home, "bin", "python")
    starts = [*(Path(near).absolute().parents if near else []), Path.cwd(), *Path.cwd().parents]
    if venv := next(filter(os.path.lexists, (folder / ".venv" / "bin" / "python" for folder in starts)), None):
        yield "the nearest .venv", str(venv)
    if path := shutil.which("python3"):
        yield "python3 on PATH", path
    yield "the tool's own", sys.executable
