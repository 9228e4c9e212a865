"""The one grammar for targets: a script or notebook, `-m module`, `file.py:function` with its inputs, or a command.

Inputs are array types and meshes as JAX prints them: `bf16[8@data,1024@(x,y)]` on `data=4,x=2,y=2`.
"""

from __future__ import annotations

import ast
import dataclasses
import json
import math
import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jaxskill import cache
from jaxskill.answer import Remarks, show_path
from jaxskill.errors import BadInput, no_such_file, suggest_name
from jaxskill.probe.target import CONNECTION_FILE, short_dtype

MAX_TEXT = 2000
MAX_DEVICES = 1 << 24

_FLOAT8 = ["e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu"]

# NumPy's name -> bits per element
DTYPE_BITS = {
    "bool": 8,
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6, "complex32": 32, "bcomplex32": 32},
    **{f"float8_{variant}": 8 for variant in _FLOAT8},
    **{"bfloat16": 16, "float16": 16, "float32": 32, "float64": 64, "complex64": 64, "complex128": 128},
    "key<fry>": 64,
}


_SPELLINGS = {
    **{name: name for name in DTYPE_BITS},
    **{short_dtype(name): name for name in DTYPE_BITS},
    **{short_dtype(name).replace("_", ""): name for name in DTYPE_BITS},  # XLA's f8e4m3fn
    **{f"s{bits}": f"int{bits}" for bits in (1, 2, 4, 8, 16, 32, 64)},
    "pred": "bool",
    "key": "key<fry>",
}
_NAME = r"[^\W\d]\w*"
_TYPE = re.compile(r"([\w<>]+)\[([^\[\]]*)\]")
_DIMENSION = re.compile(rf"([0-9]{{1,18}})(?:@({_NAME}|\({_NAME}(?:,{_NAME})*,?\)))?")
_EXAMPLE = "Write it like f32[128,512], i32[] or bf16[8@data,1024@(x,y)]."


@dataclass(frozen=True)
class ArrayType:
    dtype: str
    shape: tuple[int, ...]
    spec: tuple[tuple[str, ...], ...]  # the mesh axes that split each dimension


def looks_like_type(text: str) -> bool:
    return re.match(r"\s*[\w<>]+\s*\[", text) is not None


def parse_mesh(text: str | None) -> dict[str, int]:
    mesh: dict[str, int] = {}
    for part in text.split(",") if text is not None else []:
        match = re.fullmatch(rf"\s*({_NAME})\s*=\s*([0-9]{{1,9}})\s*", part)
        if not match or int(match[2]) == 0 or match[1] in mesh:
            hint = "Give each axis once, with a positive size: --mesh data=4,model=2"
            raise BadInput("bad-mesh", f"Cannot read {part!r} in the mesh {text!r}.", hint)
        mesh[match[1]] = int(match[2])
        if math.prod(mesh.values()) > MAX_DEVICES:
            raise BadInput("bad-mesh", f"The mesh {text!r} has over {MAX_DEVICES} devices.", "Use a smaller mesh.")
    return mesh


def parse_type(text: str, mesh: dict[str, int]) -> ArrayType:
    """Read a type, and check that the mesh splits it evenly."""
    if len(text) > MAX_TEXT:
        raise BadInput("bad-type", f"The type {text[:40]!r}... is longer than {MAX_TEXT} characters.", _EXAMPLE)
    match = _TYPE.fullmatch(re.sub(r"\s*([\[\](),@])\s*", r"\1", text.strip()))
    if not match:
        raise BadInput("bad-type", f"{text!r} is not an array type.", _EXAMPLE)
    if match[1] not in _SPELLINGS:
        raise BadInput("bad-type", f"{text!r} has the unknown dtype {match[1]!r}.", suggest_name(match[1], _SPELLINGS))
    shape, spec = [], []
    for part in re.split(r",(?![^(]*\))", match[2]) if match[2] else []:
        if not (dimension := _DIMENSION.fullmatch(part)):
            raise BadInput("bad-type", f"Cannot read the dimension {part!r} in {text!r}.", _EXAMPLE)
        shape.append(int(dimension[1]))
        spec.append(tuple(re.findall(_NAME, dimension[2] or "")))
    if math.prod(shape) >= 2**63:
        raise BadInput("bad-type", f"{text!r} has more elements than 64 bits can count.", "Use smaller sizes.")
    array = ArrayType(_SPELLINGS[match[1]], tuple(shape), tuple(spec))
    _check_split(text, array, mesh)
    return array


def _check_split(text: str, array: ArrayType, mesh: dict[str, int]) -> None:
    used = [axis for axes in array.spec for axis in axes]
    for axis in used:
        if axis not in mesh:
            hint = suggest_name(axis, mesh) if mesh else f"Give its size: --mesh {axis}=8"
            raise BadInput("unknown-axis", f"{text} names the axis {axis!r}, which the mesh lacks.", hint)
        if used.count(axis) > 1:
            raise BadInput("bad-type", f"{text} uses the axis {axis!r} twice.", "Split one dimension per mesh axis.")
    for index, (size, axes) in enumerate(zip(array.shape, array.spec, strict=True)):
        ways = math.prod(mesh[axis] for axis in axes)
        if size % ways:
            names, below = " x ".join(axes), size - size % ways
            message = f"Dimension {index} of {text} has size {size}, which {names} cannot split {ways} ways."
            sizes = " or ".join(str(near) for near in (below, below + ways) if near)
            fewer = next(count for count in range(ways, 0, -1) if size % count == 0)
            more = next((count for count in range(ways, min(size, 4 * ways) + 1) if size % count == 0), None)
            counts = f"{fewer} or {more}" if more else str(fewer)
            hint = f"The nearest sizes that divide: {sizes} for the dimension; {counts} for {names}."
            raise BadInput("uneven-split", message, hint)


_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_FORMS = (
    "Give a script (train.py), a notebook, a module (-m pkg.train), a function (model.py:step), "
    "or any command after two dashes (-- bash train.sh)."
)
_SHELL_ENDINGS = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_FIRST_BYTES = 1024


@dataclass(frozen=True)
class Inputs:
    """How a function target gets its arguments."""

    types: tuple[str, ...] = ()
    maker: str | None = None
    mesh: str | None = None
    seed: int = 0

    def argv(self) -> list[str]:
        named = [*(("--arg", text) for text in self.types), ("--inputs", self.maker), ("--mesh", self.mesh)]
        return [f"{name}={value}" for name, value in [*named, ("--seed", self.seed)] if value]

    def spec(self) -> dict[str, Any]:
        """The checked form that the probe reads."""
        if self.types and self.maker:
            raise BadInput("usage", "--arg and --inputs both give the arguments.", "Use one of them.")
        mesh = parse_mesh(self.mesh)
        maker = _function(self.maker, Inputs()).spec() if self.maker else None
        return {"args": [_argument(text, mesh) for text in self.types], "maker": maker, "mesh": mesh, "seed": self.seed}


def _argument(text: str, mesh: dict[str, int]) -> dict[str, Any]:
    if looks_like_type(text):
        return dataclasses.asdict(parse_type(text, mesh))
    try:
        ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        hint = "Write a type like f32[128,512], or a literal like 3, 0.1, True or \"'text'\"."
        raise BadInput("bad-type", f"--arg {text!r} is neither an array type nor a Python literal.", hint) from None
    return {"literal": text}


@dataclass(frozen=True)
class Target:
    """A file (`path`) or a module, run whole with `args`, or imported for its `function`.

    With neither a file nor a module, `args` is a command.
    """

    path: str | None = None
    module: str | None = None
    function: str | None = None
    args: tuple[str, ...] = ()
    inputs: Inputs = dataclasses.field(default_factory=Inputs)

    @property
    def kind(self) -> Literal["script", "module", "function", "command"]:
        return "function" if self.function else "script" if self.path else "module" if self.module else "command"

    @property
    def is_notebook(self) -> bool:
        return self.path is not None and self.path.endswith(".ipynb")

    @property
    def name(self) -> str:
        if self.kind == "command":
            return shlex.join(self.args)
        home = show_path(self.path) if self.path else str(self.module)
        return f"{home}:{self.function}" if self.function else home

    def argv(self) -> list[str]:
        """The words that name this target again. They must end the command line."""
        named = {"module": ["-m", self.name], "command": []}.get(self.kind, [self.name])
        return [*self.inputs.argv(), *named, *(["--", *self.args] if self.args else [])]

    def spec(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "path": self.path,
            "file": os.path.abspath(self.path) if self.path else None,
            "module": self.module,
            "function": self.function,
            "args": list(self.args),
            "inputs": self.inputs.spec(),
        }


class CommandLine(tuple[str, ...]):
    """The words after `--`, when they are a command to run."""


def is_command(word: str) -> bool:
    """Whether the first word after `--` is a program to run, and none of the other targets and inputs."""
    if os.path.isfile(word):
        return _interpreter_of(word) is not None or (_is_binary(word) and os.access(word, os.X_OK))
    names_a_file = re.search(r"[:\[]|\.[a-z]+$", word) is not None and not word.endswith(_SHELL_ENDINGS)
    return not os.path.exists(word) and (shutil.which(word) is not None or not names_a_file)


def _start_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_FIRST_BYTES)


def _is_binary(path: str) -> bool:
    return b"\0" in _start_of(path)


def _interpreter_of(path: str) -> str | None:
    """The program that a script in another language asks for. None for a file that may be Python."""
    if path.endswith((".py", ".ipynb")):
        return None
    start = _start_of(path)
    named = re.match(rb"#!\s*(?:\S*/)?(?:env +(?:-\S+ +)*)?([\w.-]+)", start)
    if named is None:
        return "bash" if path.endswith(_SHELL_ENDINGS) else None
    is_python = re.match(rb"python|pypy|uv$", named[1]) or b"'''exec'" in start  # pip's form for a long path
    return None if is_python else named[1].decode()


def parse_target(words: Sequence[str], module: str | None = None, inputs: Inputs | None = None) -> Target:
    """`words` are the target and its arguments; with `module`, only the arguments."""
    inputs = inputs or Inputs()
    if isinstance(words, CommandLine):
        target = Target(args=tuple(words))
    elif module is not None:
        if not _DOTTED.fullmatch(module):
            raise BadInput("bad-target", f"{module!r} is not a module name.", _FORMS)
        target = Target(module=module, args=tuple(words))
    elif not words:
        raise BadInput("usage", "No target was given.", _FORMS)
    elif ":" in words[0] and not os.path.exists(words[0]):
        if words[1:]:
            raise BadInput("usage", f"A function takes no {words[1]!r} on the command line.", "Use --arg or --inputs.")
        inputs.spec()
        return _function(words[0], inputs)
    else:
        target = Target(path=_python_file(words[0], words[1:]), args=tuple(words[1:]))
        if target.is_notebook and target.args:
            raise BadInput("usage", f"A notebook takes no {words[1]!r}.", "Pass settings in environment variables.")
    if inputs.types or inputs.maker:
        hint = f"Name the function, as in {target.name}:step, or put a script's own arguments after --."
        raise BadInput("usage", "--arg and --inputs apply only to a function target.", hint)
    return target


def _function(text: str, inputs: Inputs) -> Target:
    home, _, function = text.rpartition(":")
    if not home or not _DOTTED.fullmatch(function):
        raise BadInput("bad-target", f"{text!r} is neither a file nor FILE:FUNCTION.", _FORMS)
    if _DOTTED.fullmatch(home) and not home.endswith((".py", ".ipynb")) and not os.path.isfile(home):
        return Target(module=home, function=function, inputs=inputs)
    if home.endswith(".ipynb"):
        hint = "Pass the whole notebook, or move the function to a Python file."
        raise BadInput("notebook", f"A function cannot be imported from the notebook {home}.", hint)
    return Target(path=_python_file(home), function=function, inputs=inputs)


def _python_file(path: str, arguments: Sequence[str] = ()) -> str:
    as_command = shlex.join([path, *arguments])
    if os.path.isdir(path):
        raise BadInput("bad-target", f"{path} is a folder.", _FORMS)
    if not os.path.isfile(path):
        if shutil.which(path):
            raise BadInput("not-found", f"{path} is no file here, but a command.", f"Put it after --: -- {as_command}")
        raise no_such_file(path, _FORMS, ".py")
    if interpreter := _interpreter_of(path):
        hint = f"Run it as a command, after two dashes: -- {interpreter} {as_command}"
        raise BadInput("bad-target", f"{path} is a {interpreter} script, and not Python source.", hint)
    if not path.endswith((".py", ".ipynb")) and _is_binary(path):
        raise BadInput("bad-target", f"{path} is a binary file, and not Python source.", _FORMS)
    return path


# A notebook, whose cells are sent to the kernel that the probe starts. Its file is never written.


MAX_NOTEBOOK_BYTES = 512 << 20
POLL_S = 0.05


class Notebook:
    def __init__(self, path: str, remarks: Remarks) -> None:
        cache.importable("notebook", remarks)
        import nbformat

        hint = "Open it in Jupyter and save it again, or pass a script."
        if os.path.getsize(path) > MAX_NOTEBOOK_BYTES:
            message = f"{show_path(path)} is larger than {MAX_NOTEBOOK_BYTES >> 20} MiB."
            raise BadInput("notebook", message, "Clear its outputs in a copy, and pass that.")
        try:
            self._content = nbformat.reads(Path(path).read_text("utf-8-sig"), as_version=4)
            language = self._content.metadata.get("kernelspec", {}).get("language", "python")
            self.cells = [
                {
                    "number": number,
                    "text": cell.source,
                    "may_raise": "raises-exception" in cell.metadata.get("tags", []),
                }
                for number, cell in enumerate(self._content.cells, 1)
                if cell.cell_type == "code"
            ]
        except (ValueError, AttributeError, TypeError, KeyError, RecursionError, nbformat.ValidationError) as error:
            raise BadInput("notebook", f"{show_path(path)} is not a notebook: {str(error)[:200]}", hint) from None
        if str(language).lower() != "python":
            raise BadInput("notebook", f"{show_path(path)} is written in {language}.", "Pass a Python notebook.")

    def spec(self, run_folder: Path, python_version: tuple[int, ...]) -> dict[str, Any]:
        """What the probe needs besides the file's name. It may borrow the launcher's kernel, for the same Python."""
        spare = cache.site_of("notebook") if python_version[:2] == sys.version_info[:2] else None
        return {"cells": self.cells, "run_folder": str(run_folder), "spare_packages": spare}

    def play(self, run_folder: Path, ended: threading.Event) -> None:
        """Run the cells in order, up to the first that fails, and then stop the kernel. Call this on a thread."""
        from jupyter_client.asynchronous.client import AsyncKernelClient
        from jupyter_core.utils import run_sync
        from nbclient import NotebookClient
        from nbclient.exceptions import CellExecutionError, DeadKernelError

        file = run_folder / CONNECTION_FILE
        while not file.is_file():
            if ended.wait(POLL_S):
                return
        connection = json.loads(file.read_bytes())
        file.unlink()  # it holds the key to the kernel

        class Client(AsyncKernelClient):  # type: ignore[misc]
            async def is_alive(self) -> bool:  # a busy kernel may miss its heartbeat
                return not ended.is_set()

        async def run_cells() -> None:
            kernel = player.kc = Client()
            kernel.load_connection_info(connection)
            kernel.start_channels(hb=False, stdin=False)
            kernel.allow_stdin = False
            try:
                await kernel.wait_for_ready()
                for index, cell in enumerate(self._content.cells):
                    await player.async_execute_cell(cell, index)
                    cell.pop("outputs", None)  # the kernel has written what it printed to the run's logs
            except (CellExecutionError, DeadKernelError, RuntimeError):  # the probe has recorded how it ended
                pass
            finally:
                kernel.shutdown()
                ended.wait()
                kernel.stop_channels()

        player = NotebookClient(self._content, timeout=None, record_timing=False)
        run_sync(run_cells)()
