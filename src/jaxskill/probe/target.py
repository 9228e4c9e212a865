"""Run a script, module or notebook as Python or Jupyter would; load a function and make its arguments."""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import importlib.util
import inspect
import linecache
import math
import os
import runpy
import shlex
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from . import frames, isolation

Spec = dict[str, Any]

CONNECTION_FILE = "kernel.json"


class Refusal(Exception):
    """The request cannot be served. With `choices`, the hint names those nearest to `wrong`."""

    def __init__(
        self, code: str, message: str, hint: str, *, exit_code: int = 2, wrong: str = "", choices: Sequence[str] = ()
    ) -> None:
        self.code, self.message, self.hint, self.exit_code = code, message, hint, exit_code
        self.wrong, self.choices = wrong, list(choices)


def run(target: Spec, announce: Callable[[dict[str, Any]], None]) -> None:
    """`announce` gets the namespace that the code runs in. A function's holds its arguments and result."""
    if target["kind"] == "function":
        function = load_function(target)
        namespace: dict[str, Any] = {"args": make_arguments(target["inputs"], function)}
        announce(namespace)
        with mesh_context(target["inputs"]):
            namespace["result"] = sys.modules["jax"].block_until_ready(function(*namespace["args"]))
        return
    if "cells" in target:
        _run_kernel(target, announce)
        return
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    announce(vars(main))
    if target["kind"] == "module":
        sys.argv = ["-m", *map(isolation.own_path, target["args"])]
        _claim_module(target["module"])
        runpy._run_module_as_main(target["module"])  # type: ignore[attr-defined]  # what python -m calls
    else:
        file = isolation.own_path(target["file"])
        sys.argv = [isolation.own_path(word) for word in (target["path"], *target["args"])]
        _put_first(os.path.dirname(os.path.realpath(file)))
        frames.claim(target["file"])
        vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        with open(file, "rb") as source:
            code = compile(source.read(), isolation.source_name(file), "exec", dont_inherit=True)
        exec(code, vars(main))
    threading._shutdown()  # type: ignore[attr-defined]  # the program includes its other threads


def _run_kernel(target: Spec, announce: Callable[[dict[str, Any]], None]) -> None:
    """Be the notebook's kernel until the CLI has sent it all the cells. What a cell raised is then raised here."""
    if importlib.util.find_spec("ipykernel") is None:
        if not target["spare_packages"]:
            hint = (
                f"Pass --python with the notebook's environment, or run: {shlex.quote(sys.executable)} -m pip install"
            )
            message = f"A notebook needs a kernel, and {sys.executable} lacks ipykernel."
            raise Refusal("missing-package", message, f"{hint} ipykernel", exit_code=3)
        sys.path.append(target["spare_packages"])
    file = os.path.join(target["run_folder"], CONNECTION_FILE)
    os.chdir(os.path.dirname(isolation.own_path(target["file"])))
    sys.argv = ["ipykernel_launcher.py"]
    application = importlib.import_module("ipykernel.kernelapp").IPKernelApp.instance(
        connection_file=f"{file}.new", ip="127.0.0.1", quiet=False, capture_fd_output=False, parent_handle=0
    )
    application.log_connection_info = lambda: vars(application).update(ports={})  # it would print our file's name
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # the kernel's debugger would print a warning
    application.initialize(["--HistoryManager.enabled=False", "--InteractiveShell.xmode=Minimal", "--log-level=ERROR"])
    cells = _Cells(application.shell, target)
    announce(application.shell.user_ns)
    os.replace(f"{file}.new", file)
    application.start()
    application.reset_io()
    if cells.error is not None:
        raise cells.error


class _Cells:
    """Makes a kernel compile each cell under a name that tells its number, with every line where the user sees it."""

    def __init__(self, shell: Any, target: Spec) -> None:
        self.error: BaseException | None = None
        self._file, self._to_come = target["file"], list(target["cells"])
        self._cell: Spec = {"number": 0, "text": "", "may_raise": False}
        self._transform = shell.transform_cell
        cells = self

        class Compiler(type(shell.compile)):  # type: ignore[misc]
            def cache(self, *args: Any, **kwargs: Any) -> str:
                return cells.name

            def __call__(self, source: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
                if filename == "<magic-timeit>" and isinstance(source, ast.Module):
                    _move_timing_loop(source)
                is_part_of_cell = filename.startswith(("<timed ", "<magic-timeit>"))  # what a timing magic runs
                return super().__call__(source, cells.name if is_part_of_cell else filename, *args, **kwargs)

        shell.compile.__class__, shell.transform_cell = Compiler, self._transform_in_place
        shell.events.register("post_run_cell", self._ended)

    @property
    def name(self) -> str:
        return frames.cell_name(self._file, self._cell["number"])

    def _transform_in_place(self, text: str) -> str:
        """`text` is the next cell, or the part of the current one that a magic runs."""
        later = [cell["text"] for cell in self._to_come]
        if text in later:
            self._cell, *self._to_come = self._to_come[later.index(text) :]
            lines = frames.as_python(text).splitlines(keepends=True)
            if "%prun" in text:  # which compiles its code itself
                frames.claim_name("<string>")
            linecache.cache[self.name] = len(text), None, lines, self.name
        start = max(0, self._cell["text"].find(text.strip()))
        return "\n" * self._cell["text"].count("\n", 0, start) + self._transform(text)

    def _ended(self, result: Any) -> None:
        self.error = None if self._cell["may_raise"] else result.error_before_exec or result.error_in_exec


def _move_timing_loop(module: ast.Module) -> None:
    """Give the loop that `%timeit` puts around a statement the line of that statement."""
    loop = next(node for node in ast.walk(module) if isinstance(node, ast.For))
    theirs = {node for statement in loop.body for node in ast.walk(statement)}
    for node in ast.walk(module):
        if node not in theirs and hasattr(node, "lineno"):
            line = loop.body[0].lineno
            vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)


def _put_first(folder: str) -> None:
    if folder not in sys.path[:1] and not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)


def _claim_module(name: str) -> None:
    _put_first(os.getcwd())
    top = name.partition(".")[0]
    spec = importlib.util.find_spec(top)
    if spec is None:
        hint = "Run the command in the folder that holds it, or pass --python with the environment that has it."
        raise Refusal("not-found", f"{sys.executable} finds no module {top!r}.", hint)
    if spec.origin and top not in ("pytest", "unittest"):  # with a test runner, the user's code is the tests
        frames.claim(isolation.source_name(spec.origin))


def import_home(target: Spec) -> ModuleType:
    """Import the file or module that holds a function target. A file inside a package is imported as part of it."""
    if target["module"]:
        _claim_module(target["module"])
        return importlib.import_module(target["module"])
    file = isolation.own_path(target["file"])
    frames.claim(target["file"])
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == file:
            return module
    root, name = os.path.split(os.path.splitext(file)[0])
    _put_first(root)
    sys.argv = [target["path"]]
    while os.path.exists(os.path.join(root, "__init__.py")) and os.path.basename(root).isidentifier():
        root, package = os.path.split(root)
        name = f"{package}.{name}"
    if root != sys.path[0] and name.rpartition(".")[2].isidentifier():
        _put_first(root)
        return importlib.import_module(name)
    name = name.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, file))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_function(target: Spec) -> Callable[..., Any]:
    found: Any = import_home(target)
    where = target["path"] or target["module"]
    for name in target["function"].split("."):
        if not hasattr(found, name):
            choices = [key for key in dir(found) if not key.startswith("__") and callable(getattr(found, key, None))]
            raise Refusal(
                "no-such-function", f"{where} has no {name!r}.", "Name a function.", wrong=name, choices=choices
            )
        found = getattr(found, name)
    if not callable(found):
        raise Refusal("no-such-function", f"{target['function']} in {where} is not callable.", "Name a function.")
    return found


def make_mesh(axes: dict[str, int], devices: Sequence[Any] | None = None) -> Any:
    """A mesh with automatic axes on the first devices, or None without axes."""
    import jax
    import numpy as np

    if not axes:
        return None
    devices, size = jax.devices() if devices is None else devices, math.prod(axes.values())
    if size > len(devices):
        message = f"The mesh needs {size} devices, and there are {len(devices)} ({devices[0].platform})."
        raise Refusal("bad-mesh", message, "Use a smaller mesh, or set JAX_PLATFORMS=cpu for virtual devices.")
    return jax.sharding.Mesh(np.array(devices[:size]).reshape(list(axes.values())), tuple(axes))


def mesh_context(inputs: Spec, mesh: Any = None) -> Any:
    """Makes `--mesh` the current mesh, so that the function may use bare PartitionSpecs."""
    import contextlib

    import jax

    mesh = mesh or make_mesh(inputs["mesh"])
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh


def make_arguments(
    inputs: Spec, function: Callable[..., Any], *, abstract: bool = False, mesh: Any = None
) -> list[Any]:
    """Arguments from `--arg` or `--inputs`. With `abstract`, types become ShapeDtypeStructs.

    An `--inputs` function that has a parameter named `mesh` is given the mesh.
    """
    import jax
    import numpy as np

    mesh = mesh or make_mesh(inputs["mesh"])
    if inputs["maker"]:
        maker = load_function(inputs["maker"])
        made = maker(mesh=mesh) if "mesh" in inspect.signature(maker).parameters else maker()
        arguments = list(made) if type(made) in (tuple, list) else [made]
    else:
        arguments, rng = [], np.random.default_rng(inputs["seed"])
        for argument in inputs["args"]:
            if "literal" in argument:
                arguments.append(ast.literal_eval(argument["literal"]))
                continue
            spec = jax.sharding.PartitionSpec(*(tuple(axes) or None for axes in argument["spec"]))
            sharding = None if mesh is None else jax.sharding.NamedSharding(mesh, spec)
            shape, dtype = tuple(argument["shape"]), _dtype(argument["dtype"])
            if abstract:
                arguments.append(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
            else:
                arguments.append(jax.device_put(_random_array(rng, shape, dtype), sharding))
    check_call(function, arguments)
    return arguments


def _dtype(name: str) -> Any:
    import jax

    if name.startswith("key"):
        return jax.eval_shape(jax.random.key, 0).dtype
    if not hasattr(jax.numpy, name):
        raise Refusal("bad-type", f"jax {jax.__version__} has no dtype {name}.", "Use another dtype or a newer JAX.")
    dtype = jax.numpy.dtype(getattr(jax.numpy, name))
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise Refusal("bad-type", f"JAX would narrow a {name} argument to 32 bits.", "Add --x64.")
    return dtype


def _random_array(rng: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Standard normal floats; integers from 0 to 7 (to 1 in 2 bits), which index most tables safely."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(rng.integers(0, 2**32, (*shape, 2), dtype=np.uint32), impl="threefry2x32")
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.asarray(rng.standard_normal(shape, np.float64 if dtype == np.float64 else np.float32)).astype(dtype)
    if dtype.name == "int1":  # which holds only -1 and 0
        return np.zeros(shape, dtype)
    return np.asarray(rng.integers(0, 2 if dtype.name in ("bool", "int2", "uint2", "uint1") else 8, shape)).astype(
        dtype
    )


def check_call(function: Callable[..., Any], arguments: list[Any]) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*arguments)
    except TypeError as error:
        name = getattr(function, "__name__", "The function")
        message = f"{name}({', '.join(signature.parameters)}) cannot take {len(arguments)} arguments: {error}."
        raise Refusal("bad-arguments", message, "Give one --arg for each parameter, or --inputs FILE:FUNC.") from None


def by_parameter(function: Callable[..., Any], arguments: Sequence[Any]) -> dict[str, Any]:
    """The arguments under the names of the function's parameters, where it has a signature that takes them."""
    try:
        return dict(inspect.signature(function).bind(*arguments).arguments)
    except (TypeError, ValueError):
        return {"args": arguments}


def jitted(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The function under jit, and what to call it with.

    One that is jitted already keeps its own options. Otherwise arguments that hold no array are closed over.
    """
    import jax

    if hasattr(function, "lower"):
        return function, list(arguments)
    traced = [i for i, value in enumerate(arguments) if any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(value))]
    if len(traced) == len(arguments):
        return jax.jit(function), list(arguments)
    fixed = {i: value for i, value in enumerate(arguments) if i not in traced}

    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def with_literals(*values: Any) -> Any:
        merged = {**fixed, **dict(zip(traced, values, strict=True))}
        return function(*(merged[i] for i in range(len(merged))))

    return jax.jit(with_literals), [arguments[i] for i in traced]


def short_dtype(dtype: str) -> str:
    """`float32` as JAX abbreviates it: `f32`."""
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        dtype = dtype.replace(long, short)
    return dtype
