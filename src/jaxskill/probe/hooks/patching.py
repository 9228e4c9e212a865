"""How the probe gets between a program and the functions that it calls, without the program being able to tell.

A hook is a generator function. It is called with the arguments of the function that it watches, runs up to its
`yield`, and is then sent that function's result. It never makes the call itself, so it cannot drop or change an
argument. If the call raises, the generator is closed, which runs its `finally` blocks.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import operator
import os
import sys
import types
from collections.abc import Callable, Generator
from importlib.machinery import ModuleSpec
from typing import Any

from ..frames import PROBE
from ..host import now

Steps = Generator[None, Any, Any]  # what a hook returns; a return value other than None replaces the call's result

# `warnings` skips frames whose file name holds these two words, so a warning still points at the user's line.
UNSEEN_FILE = os.path.join(PROBE, "importlib_bootstrap")

import_seconds: dict[str, float] = {}  # how long each awaited import took
_waiting: dict[str, list[Callable[[], None]]] = {}
_undoing: list[Callable[[], object]] = []
_at_fork: list[tuple[bool, Callable[[], object]]] = []  # whether it is for the child, and what to call


def on_undo(callback: Callable[[], object]) -> None:
    """Say how to take back a change that was just made to the process."""
    _undoing.append(callback)


def changes_made() -> int:
    return len(_undoing)


def undo(kept: int = 0) -> None:
    """Take back all but the first `kept` changes, the latest first."""
    while len(_undoing) > kept:
        _undoing.pop()()


def assign(owner: Any, name: str, value: object) -> None:
    on_undo(functools.partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def after_fork(callback: Callable[[], object], *, in_child: bool) -> None:
    """Like `os.register_at_fork`, which cannot be undone."""
    _at_fork.append((in_child, callback))
    on_undo(_at_fork.pop)


def _forked(*, is_child: bool) -> None:
    for in_child, callback in list(_at_fork):
        if in_child == is_child:
            callback()


os.register_at_fork(after_in_child=lambda: _forked(is_child=True), after_in_parent=lambda: _forked(is_child=False))


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once the module is imported: at once, if it already is."""
    if name in sys.modules:
        callback()
        return
    _waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    on_undo(functools.partial(_stop_waiting, name, callback))


def _stop_waiting(name: str, callback: Callable[[], None]) -> None:
    if callback in _waiting.get(name, ()):
        _waiting[name].remove(callback)
        if not _waiting[name]:
            del _waiting[name]
    if not _waiting and _finder in sys.meta_path:
        sys.meta_path.remove(_finder)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: types.ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


_finder = _Finder()


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        start = now()
        self._loader.exec_module(module)
        import_seconds[name] = now() - start
        on_undo(functools.partial(import_seconds.pop, name, None))
        for callback in _waiting.pop(name, []):
            callback()
        if not _waiting and _finder in sys.meta_path:
            sys.meta_path.remove(_finder)


def replace(owner: Any, name: str, substitute: Callable[..., Any]) -> Any:
    """Put `substitute` in the place of a function or method, and return what now stands there.

    Pickle stores a function by its name, and refuses one that is not the object found under that name. So a Python
    function is replaced in every module of its package that holds it, and a builtin pickles as its substitute.
    """
    original = getattr(owner, name)
    substitute.__code__ = substitute.__code__.replace(co_filename=UNSEEN_FILE)
    if _is_builtin(original):
        substitute = _like_builtin(original, substitute)
    else:
        with contextlib.suppress(TypeError):  # some native methods have a __qualname__ that is not a string
            functools.update_wrapper(substitute, original)
    holders = _holders(owner, name, original)
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    for holder in holders:
        setattr(holder, name, substitute)

    def restore() -> None:
        """What the program has put there since stays."""
        _replaced_builtins.pop(id(original), None)
        for holder in (*holders, *_holders(owner, name, substitute)):  # some may have imported it meanwhile
            if getattr(holder, "__dict__", {}).get(name) is substitute:
                delattr(holder, name) if is_inherited else setattr(holder, name, original)

    on_undo(restore)
    return substitute


def _is_builtin(function: Any) -> bool:
    """Whether it is a builtin, or what family.py has put in the place of one."""
    is_wrapped = type(function).__name__ == "_Wrapped"
    return isinstance(function.__wrapped__ if is_wrapped else function, types.BuiltinFunctionType)


def _holders(owner: Any, name: str, original: Any) -> list[Any]:
    if not isinstance(owner, types.ModuleType):
        return [owner]
    if _is_builtin(original):
        return [owner, sys.modules[original.__module__]]
    package, modules = owner.__name__.partition(".")[0], sys.modules.copy()
    relatives = (modules[key] for key in _names_in_package(package, tuple(modules)))
    return [owner, *(module for module in relatives if getattr(module, "__dict__", {}).get(name) is original)]


@functools.lru_cache(maxsize=1)  # Dozens of hooks are set in a row, among thousands of modules.
def _names_in_package(package: str, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.partition(".")[0] == package]


_replaced_builtins: dict[int, Any] = {}  # the substitutes, by the id of the builtin


def _reduce_builtin(builtin: Any) -> Any:
    """For the modules that imported a builtin before it was replaced."""
    substitute = _replaced_builtins.get(id(builtin))
    return builtin.__reduce__() if substitute is None else (operator.getitem, ((substitute,), 0))


def _like_builtin(original: Any, substitute: Callable[..., Any]) -> Any:
    """Like the builtin, the result does not bind as a method. It also equals the builtin, and pickles as it."""

    class Builtin:
        __call__ = staticmethod(substitute)

        def __eq__(self, other: object) -> bool:
            return other is self or other is original

        def __hash__(self) -> int:
            return hash(original)

        def __reduce__(self) -> str:
            return original.__name__

        def __repr__(self) -> str:
            return repr(original)

    copyreg.pickle(types.BuiltinFunctionType, _reduce_builtin)
    return _replaced_builtins.setdefault(id(original), functools.update_wrapper(Builtin(), original))


class Hook:
    """A hook that is installed on one function. After an error of its own it is reported, and only passes calls on.

    With `first_argument`, calls whose first argument has another type go straight to the function.
    """

    after_each: Callable[[], None] | None = None  # called whenever any hook hands control back

    def __init__(
        self,
        owner: Any,
        name: str,
        steps: Callable[..., Steps],
        on_error: Callable[[Exception], None],
        first_argument: type | None = None,
    ) -> None:
        self.name, self.fired = name, 0
        self._owner, self._on_error = owner, on_error
        self._steps: Callable[..., Steps] | None = steps
        original = getattr(owner, name)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            applies = first_argument is None or (args and issubclass(type(args[0]), first_argument))
            running = self._begin(args, kwargs) if applies else None
            try:
                result = original(*args, **kwargs)
                return result if running is None else self._end(running, result)
            except BaseException as error:
                if running is not None:
                    self._abandon(running)
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # leave this frame out
                raise
            finally:
                if Hook.after_each is not None:
                    Hook.after_each()

        self._installed = replace(owner, name, hooked)
        on_undo(self._switch_off)  # the program may have kept the hook under a name of its own

    def _switch_off(self) -> None:
        self._steps, self._on_error = None, lambda error: None

    @property
    def is_in_place(self) -> bool:
        return getattr(self._owner, self.name, None) is self._installed

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps | None:
        self.fired += 1
        if self._steps is None:
            return None
        try:
            running = self._steps(*args, **kwargs)
            next(running)
        except StopIteration:  # the hook has no interest in this call
            return None
        except Exception as error:
            self._fail(error)
            return None
        return running

    def _end(self, running: Steps, result: Any) -> Any:
        try:
            running.send(result)
        except StopIteration as end:
            return result if end.value is None else end.value
        except Exception as error:
            self._fail(error)
        return result

    def _abandon(self, running: Steps) -> None:
        try:
            running.close()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._steps = None
        self._on_error(error)
