"""What a rule is, what it reads (a run's records and the user's source), and what it returns."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import json
import os
import re
import tokenize
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from jaxskill.answer import Severity, Suggestion, show_ms, where
from jaxskill.probe import diagnosis_records, records
from jaxskill.probe.frames import Frame, Stack, as_python, split_cell
from jaxskill.probe.records import State
from jaxskill.rules.account import Account
from jaxskill.runs import DamagedRecord, Run
from jaxskill.step import Step

if TYPE_CHECKING:
    from jaxskill.hlo import Module
    from jaxskill.launch.running import Program

MIB = 1 << 20


@dataclass
class Found:
    """A finding as a rule returns it. Findings with one `subject` may be a cause and its symptom."""

    severity: Severity
    at: Frame | None
    message: str
    fix: str
    evidence: dict[str, Any]
    related: Sequence[Frame | None] = ()
    seconds: float | None = None
    memory_bytes: int | None = None
    estimated: bool = False
    subject: object = None
    next: Sequence[Suggestion] = ()
    steady_s: float | None = None  # the part of `seconds` that falls between steps, where that is known
    saving: float = 1.0  # the share of `seconds` that the fix saves
    keeps_severity: bool = False  # however small its share of the time
    also_about: Sequence[object] = ()  # further subjects, whose findings it explains
    apart_from: Sequence[str] = ()  # kinds that it neither explains nor is explained by, since their fixes differ
    step_share: float | None = None  # of its step's memory or work, which ranks notes whose cost was not measured


class Unchecked(NamedTuple):
    """Why a rule could not see everything. If `sampled`, it still saw a fair part of the whole run."""

    reason: str
    sampled: bool = False


Verdicts = Iterator[Found | Unchecked]


@dataclass(frozen=True)
class Rule:
    kind: str
    check: Callable[[Evidence], Verdicts]  # its docstring is the kind's section of references/findings.md
    order: int
    cost: bool
    reads: Sequence[str]
    explains: Sequence[str]
    on_target: bool
    tries_jit: bool

    @property
    def watchers(self) -> set[str]:
        return {name.partition(".")[0] for name in self.reads}


def rule(
    kind: str,
    *,
    order: int,
    cost: bool = False,
    reads: Sequence[str] = (),
    explains: Sequence[str] = (),
    on_target: bool = False,
    tries_jit: bool = False,
) -> Callable[[Callable[[Evidence], Verdicts]], Rule]:
    """Make a function of a family's module into the rule for one finding kind.

    A `cost` is time or memory; any other finding is a crash or a wrong result, and ranks by `order`, in which a cause
    comes before what it may lead to. `reads` names the watchers that it needs, or parts of what they record, so that
    their failures and limits are listed under `not_checked`. It `explains` findings of other kinds that have the same
    subject. With `on_target`, it also reads the saved steps, and so it can judge one that was only compiled, for a
    `--target`. With `tries_jit`, its fixes come from the trials of `jit`, where the run has them.
    """
    return lambda check: Rule(kind, check, order, cost, reads, explains, on_target, tries_jit)


class Evidence:
    """One run's records. A state that was not recorded reads as empty, and a damaged one raises DamagedRecord."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.sources = Sources(run)
        self.program: Program | None = run.program
        self._modules: dict[str, Module] = {}

    @functools.cached_property
    def crash(self) -> records.Crash | None:
        return self.run.last(records.Crash)

    @functools.cached_property
    def calls(self) -> records.Calls | None:
        return self.run.state(records.CALLS)

    @property
    def sites(self) -> list[records.CallSite]:
        return self.calls.sites if self.calls else []

    @functools.cached_property
    def lines(self) -> list[Frame]:
        """The user's lines that called JAX, and their callers."""
        return list(dict.fromkeys(frame for site in self.sites for frame in site.stack))

    @property
    def files(self) -> list[str]:
        """The files of those lines."""
        return list(dict.fromkeys(frame.file for frame in self.lines))

    @functools.cached_property
    def builds(self) -> records.Builds:
        return self.run.state(records.BUILDS) or records.Builds()

    @functools.cached_property
    def baked(self) -> records.Baked:
        return self.run.state(records.BAKED) or records.Baked()

    @functools.cached_property
    def reads(self) -> records.Reads:
        return self.run.state(records.READS) or records.Reads()

    @functools.cached_property
    def clocks(self) -> list[records.Interval]:
        return self.run.state(records.CLOCKS) or []

    @functools.cached_property
    def failed_hooks(self) -> list[records.HookFailed]:
        return self.run.records(records.HookFailed)

    @functools.cached_property
    def gaps(self) -> list[records.Gap]:
        return self.run.records(records.Gap)

    @functools.cached_property
    def keys(self) -> list[records.KeyReuse]:
        return self.run.state(records.KEYS) or []

    @functools.cached_property
    def nans(self) -> records.Nans:
        return self.run.state(records.NANS) or records.Nans()

    @functools.cached_property
    def precision(self) -> records.Precision:
        return self.run.state(records.PRECISION) or records.Precision()

    @functools.cached_property
    def learning(self) -> diagnosis_records.Learning:
        return self.run.state(diagnosis_records.LEARNING) or diagnosis_records.Learning()

    @functools.cached_property
    def values(self) -> diagnosis_records.Values:
        return self.run.state(diagnosis_records.VALUES) or diagnosis_records.Values()

    @functools.cached_property
    def trials(self) -> diagnosis_records.Trials:
        return self.run.state(diagnosis_records.TRIALS) or diagnosis_records.Trials()

    @functools.cached_property
    def donation(self) -> records.Donation:
        return self.run.state(records.DONATION) or records.Donation()

    @functools.cached_property
    def growth(self) -> records.Growth:
        return self.run.state(records.GROWTH) or records.Growth()

    @functools.cached_property
    def account(self) -> Account:
        """It is empty for a run that recorded no samples."""
        return Account(self.run, self._process_s or self._watched_s, self.sources.innermost_turn)

    @functools.cached_property
    def steps(self) -> list[Step]:
        """The larger compiled functions, the one that needs most memory first."""
        saved = sorted(self.run.state(diagnosis_records.STEPS) or [], key=lambda one: -(one.needed_bytes or 0))
        return [Step(one, self.run.path, self.module(one.hlo) if one.hlo else None) for one in saved]

    @functools.cached_property
    def live(self) -> diagnosis_records.Live | None:
        """Set for a process that was only sampled from outside."""
        return self.run.state(diagnosis_records.LIVE)

    @functools.cached_property
    def is_only_compiled(self) -> bool:
        """Whether this is a step that was compiled for a `--target`, and never ran."""
        return (
            self.run.manifest.get("task") != "diagnose"
            and self.run.has_state(diagnosis_records.STEPS.name)
            and not self.calls
        )

    def subject_of(self, step: Step) -> object:
        """What the findings on a function's memory are about."""
        return next(
            (one.hlo for one in self.builds.programs if one.name == step.saved.name and one.hlo), step.saved.hlo
        )

    def module(self, file: str) -> Module:
        from jaxskill import hlo

        if file not in self._modules:
            data = (self.run.path / file).read_bytes()
            is_text = file.endswith(".txt")
            self._modules[file] = hlo.parse_text(data.decode(errors="replace")) if is_text else hlo.parse_proto(data)
        return self._modules[file]

    @property
    def backend(self) -> str | None:
        if self.is_only_compiled and self.steps:
            return self.steps[0].saved.platform
        return self.program["backend"] if self.program else None

    @property
    def was_stopped(self) -> bool:
        return bool(self.program and self.program["stopped"])

    @property
    def jitted_calls(self) -> int:
        return self.calls.steps if self.calls else 0

    @property
    def wall_s(self) -> float:
        """Without the checks that were made once the program had ended."""
        return self._process_s - self.account.record.checks_s if self._process_s else self._watched_s

    @property
    def _process_s(self) -> float:
        return (self.program["wall_ms"] or 0) / 1e3 if self.program else 0.0

    @property
    def _watched_s(self) -> float:
        if self.live and (sampled := self.run.state(diagnosis_records.TIME)):
            return sampled.sampled_s
        return self.calls.program_s if self.calls else 0.0

    @property
    def running_s(self) -> float:
        """The wall time less importing JAX, tracing and compiling."""
        calls = self.calls
        return self.wall_s - ((calls.import_s or 0) + calls.trace_s + calls.compile_s if calls else 0)

    def share(self, seconds: float) -> float:
        return min(1.0, seconds / self.wall_s) if self.wall_s else 0.0

    def is_in_steady_loop(self, subject: object) -> bool:
        """False for a loop that is not around the steady step, although its time may fall between two steps."""
        steady = self.account.record.steady
        around = dict(self.sources.loops(steady.stack)) if steady else {}
        return subject in around or not (around and isinstance(subject, Loop))

    def spent(self, seconds: float) -> str:
        """`1.9 s, 71% of the run`"""
        share = f"{self.share(seconds):.0%}"
        return f"{show_ms(seconds * 1e3)}, {'under 1%' if share == '0%' else share} of the run"

    @property
    def out_of_memory(self) -> bool:
        text = f"{self.crash.type} {self.crash.message}".lower() if self.crash else ""
        return any(sign in text for sign in ("resource_exhausted", "out of memory", "memoryerror"))

    def is_ignored(self, found: Found, kind: str) -> bool:
        """Whether a comment on its line, or on a related one, silences a finding of this kind."""
        return any(self.sources.ignores(frame, kind) for frame in [found.at, *found.related] if frame)

    def keep_out_of_jit(self, lines: Iterable[Frame]) -> str:
        """Sentences to follow untried advice to jit these lines, on all that `jit` would run only once."""
        calls: list[str] = []
        stores: list[str] = []
        for file, node in self.sources.reached_nodes(lines, self.files):
            if isinstance(node, ast.Call) and re.fullmatch(_IMPURE_CALL, self.sources.full_name(file, node)):
                calls.append(f"`{ast.unparse(node.func)}` at {where(Frame(file, node.lineno, ''))}")
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                stores.append(ast.unparse(node))
            elif isinstance(node, (ast.Global, ast.Nonlocal)):
                stores += node.names
        cautions = ""
        if calls := list(dict.fromkeys(calls))[:MAX_CAUTIONS]:
            cautions += (
                f" Keep {' and '.join(calls)} outside, and pass in the result of each call: under `jit` it would run "
                "only once."
            )
        if stores:
            cautions += (
                f" Pass in and return {listed(stores, MAX_STORES)}: under `jit`, assigning to it is lost. Leave out "
                "any that each call resets, or that is only a setting."
            )
        return cautions

    def on_same_target(self, step: Suggestion) -> list[Suggestion]:
        """The step, for the program of this run. There is none from another folder, where its paths would be wrong."""
        if self.run.manifest.get("cwd") != os.getcwd() or not self.run.manifest.get("argv"):
            return []
        return [Suggestion(step.why, (*step.arguments, *(self.run.manifest["argv"] or ())))]


def top(stack: Sequence[Frame]) -> Frame | None:
    return stack[0] if stack else None


def innermost_holder(weighted: Sequence[tuple[Stack, float]], share: float) -> Frame | None:
    """The heaviest line of the innermost function that lies on stacks with this share of the weight."""
    by_function: dict[object, dict[Frame, float]] = {}
    for stack, weight in weighted:
        for frame in {one[::2]: one for one in reversed(stack)}.values():
            lines = by_function.setdefault(frame[::2], {})
            lines[frame] = lines.get(frame, 0) + weight
    needed = share * sum(weight for _, weight in weighted)
    heaviest = max(weighted, key=lambda pair: pair[1])[0]
    holders = (by_function[frame[::2]] for frame in heaviest)
    return next((max(one, key=one.__getitem__) for one in holders if sum(one.values()) >= needed), None)


def listed(items: Iterable[str], shown: int = 3) -> str:
    """`a`, `b` and 22 more."""
    names = [f"`{item}`" for item in dict.fromkeys(items)]
    if len(names) > shown:
        return f"{', '.join(names[:shown])} and {len(names) - shown} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


# The user's source as it was when it ran, and what its syntax says about a line


SOURCES = State("sources", dict[str, str])
MAX_FILE_BYTES = 2 << 20
MAX_CODE_LETTERS = 100
_IGNORE = re.compile(r"#\s*jaxskill:\s*ignore(?:\[([^\]]*)\])?")
TIMER_LINES = 3
MAX_CAUTIONS, MAX_STORES = 5, 20
_TIMER = re.compile(r"perf_counter|timeit|time\.time|block_until_ready")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPING_CALL = re.compile(r"map|((functools|ft)\.)?reduce|((itertools|it)\.)?(accumulate|starmap)")
_ITERATING_BUILTINS = ("sum", "max", "min", "any", "all", "sorted", "list", "tuple", "math.prod")
# Calls whose result or effect differs each time. Under jit they would run only once, while it traces.
_IMPURE_CALL = (
    r"(.*numpy\.)?random\.\w+|scipy\.stats\..*\.rvs|(.*\.)?(\w*_)?(rng|rs|generator|np_random)\.\w+"
    r"|time\.\w+|next|(.*\.)?env\.\w+"
)
# For a notebook's cell, whose imports may be in another
_USUAL_IMPORTS = {
    "random": "jax.random",
    "np": "numpy",
    "onp": "numpy",
    "npr": "numpy.random",
    "plt": "matplotlib.pyplot",
}
_JOINING_CALL = r".*\.(append|concatenate|concat|[hv]stack)"
_TRANSFORMING_CALL = r"(.*\.)?(\w*(grad|jit|vmap)|jacfwd|jacrev|jacobian|hessian|checkpoint|remat|partial)"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Loop(NamedTuple):
    at: Frame
    is_statement: bool  # rather than a comprehension, or a call such as `reduce`


class Sources:
    """Files are copied into the run folder when first judged, since the user goes on to edit them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._stored: dict[str, str] | None = None
        with contextlib.suppress(DamagedRecord):  # the files themselves will do
            self._stored = run.state(SOURCES)
        self._texts = dict(self._stored or {})
        self._trees: dict[str, list[ast.AST]] = {}
        self._spanning = functools.cache(self._find_spanning)
        self._imports = functools.cache(self._find_imports)

    def store(self) -> None:
        if self._stored != self._texts:
            with contextlib.suppress(OSError):
                (self._run.path / f"{SOURCES.name}.state.json").write_text(json.dumps(self._texts))

    def text(self, file: str) -> str:
        if file not in self._texts:
            self._texts[file] = _read(file)
        return self._texts[file]

    def line(self, frame: Frame | None) -> str:
        return _line(self.text(frame.file), frame.line) if frame else ""

    def code(self, frame: Frame | None) -> str:
        """The line without its comment, short enough for a sentence."""
        text = _without_comment(self.line(frame))
        if frame and text.startswith((")", "]")) and (statement := self.own_statement(frame)):
            text = f"{_without_comment(self.line(frame._replace(line=statement.lineno)))}...{text}"
        text += "...)" if text.endswith("(") else ""
        return text if len(text) <= MAX_CODE_LETTERS else f"{text[: MAX_CODE_LETTERS - 3]}..."

    def statement(self, frame: Frame) -> str:
        """Like `code`, for the first line of the statement that the frame's line is part of."""
        statements = [node for node in self.around(frame) if isinstance(node, (ast.Assign, ast.AugAssign, ast.Expr))]
        return self.code(frame._replace(line=statements[-1].lineno) if statements else frame)

    def ignores(self, frame: Frame, kind: str) -> bool:
        """A comment added since the run counts too, while the line's code is the same."""
        then, today = self.line(frame), _line(_read(frame.file), frame.line)
        match = _IGNORE.search(today if _IGNORE.split(today)[0].strip() == _IGNORE.split(then)[0].strip() else then)
        return match is not None and (match[1] is None or kind in re.split(r"[\s,]+", match[1]))

    def nodes(self, file: str) -> list[Any]:
        """Every node that has a position, outer ones first."""
        if file not in self._trees:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # The program's own stderr has them already.
                    tree = ast.parse(self.text(file))
                self._trees[file] = [node for node in ast.walk(tree) if hasattr(node, "lineno")]
            except (SyntaxError, ValueError, RecursionError):
                self._trees[file] = []
        return self._trees[file]

    def around(self, frame: Frame | None) -> list[Any]:
        """The nodes that span the frame's line, inside its innermost `def`, outer ones first."""
        if frame is None:
            return []
        spanning = self._spanning(frame.file, frame.line)
        starts = [i for i, node in enumerate(spanning) if isinstance(node, _FUNCTIONS[:2]) and node.lineno < frame.line]
        return spanning[starts[-1] if starts else 0 :]

    def _find_spanning(self, file: str, line: int) -> list[Any]:
        return [node for node in self.nodes(file) if node.lineno <= line <= node.end_lineno]

    def statements(self, frame: Frame | None) -> list[Any]:
        """The statements among those nodes. The last is the line's own."""
        return [node for node in self.around(frame) if isinstance(node, ast.stmt)]

    def own_statement(self, frame: Frame | None) -> ast.stmt | None:
        return next(reversed(self.statements(frame)), None)

    def only_definition(self, file: str, name: str) -> Frame | None:
        """The file's function of this name, unless it has several."""
        defined = [node for node in self.nodes(file) if isinstance(node, ast.FunctionDef) and node.name == name]
        return Frame(file, defined[0].lineno, name) if len(defined) == 1 else None

    def loops(self, stack: Stack) -> Iterator[tuple[Loop, Frame]]:
        """The Python loops that a stack is inside, outermost first, each with the frame in its body."""
        for frame in reversed(stack):
            if frame.function.endswith(("comp>", "<genexpr>")):  # its parent frame has its loops
                continue
            nodes = self.around(frame)
            if frame.function == "<lambda>":  # likewise for the loops around a lambda
                nodes = list(itertools.dropwhile(lambda node: not isinstance(node, ast.Lambda), nodes))
            for node in nodes:
                is_statement = isinstance(node, (ast.For, ast.AsyncFor, ast.While))
                if is_statement or _is_looping_expression(node):
                    yield Loop(frame._replace(line=node.lineno), is_statement), frame

    def first_growing_array(self, lines: Iterable[Frame]) -> tuple[Frame, str] | None:
        """The first of these lines that lengthens an array, and the name of that array."""
        return next(((line, name) for line in lines if (name := self._grown_array(line))), None)

    def _grown_array(self, line: Frame) -> str | None:
        """The `x` of a statement like `x = jnp.append(x, item)`, if `x` seems to live on from turn to turn.

        A layer that joins a bias or a skipped input to its argument has the same form, and starts afresh each time.
        """
        statement = self.own_statement(line)
        if not (isinstance(statement, ast.Assign) and isinstance(call := statement.value, ast.Call)):
            return None
        name = ast.unparse(statement.targets[0])
        parts = (part for argument in call.args for part in getattr(argument, "elts", [argument]))
        if not (_is_call_of(call, _JOINING_CALL) and name in map(ast.unparse, parts)):
            return None
        if loops := [node for node in self.around(line) if isinstance(node, (ast.For, ast.While))]:
            lives_on = sum(_stores(node, name) for node in ast.walk(loops[-1])) <= 1  # an attribute has none
        else:
            lives_on = "." in name or _is_call_of(call, r".*\.append")
        return name if lives_on else None

    def full_name(self, file: str, call: ast.Call) -> str:
        """What is called, with the file's imports undone: `numpy.random.rand` for `rand` or `npr.rand`."""
        first, dot, rest = _callee_text(call).partition(".")
        return self._imports(file).get(first, first) + dot + rest

    def _find_imports(self, file: str) -> dict[str, str]:
        imports = dict(_USUAL_IMPORTS)
        for node in self.nodes(file):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imports.update({alias.asname or alias.name: prefix + alias.name for alias in node.names})
        return imports

    def reached_nodes(self, lines: Iterable[Frame], files: Sequence[str]) -> Iterator[tuple[str, ast.AST]]:
        """All that is on these lines, or in the functions of these files that they name, each with its file."""
        for line in dict.fromkeys(lines):
            statement = self.statements(line)[-1:]
            own = [*statement, *self.reached_functions(line.file, statement)]
            others = {file: list(self.reached_functions(file, own)) for file in files if file != line.file}
            for file, parts in {line.file: own, **others}.items():
                yield from ((file, node) for part in parts for node in ast.walk(part))

    def reached_functions(self, file: str, statements: Sequence[ast.AST]) -> dict[ast.AST, str]:
        """The file's functions and methods that these statements call or pass on, directly or not, with their names."""
        defined: list[tuple[str, ast.AST]] = []
        for node in self.nodes(file):
            if isinstance(node, ast.FunctionDef):
                defined.append((node.name, node))
            elif isinstance(node, ast.ClassDef):
                defined += [(node.name, method) for method in node.body if getattr(method, "name", "") == "__call__"]
            elif isinstance(node, ast.Assign) and _makes_a_function(node.value):
                defined.append((ast.unparse(node.targets[0]).rpartition(".")[2], node.value))
        pending, reached = list(statements), {}
        for part in pending:
            calls = [node for node in ast.walk(part) if isinstance(node, ast.Call)]
            callbacks = [call.args[:1] for call in calls if _is_call_of(call, r".*callback")]  # which are never traced
            used = {node.id for node in ast.walk(part) if isinstance(node, ast.Name) and [node] not in callbacks}
            methods = (node for call in calls for node in (call.func, *call.args) if [node] not in callbacks)
            used |= {node.attr for node in methods if isinstance(node, ast.Attribute)}
            for name, function in defined:
                if name in used and function not in reached:
                    reached[function] = name
                    pending.append(function)
        return reached

    def innermost_turn(self, stack: Stack) -> Frame | None:
        """The line of the innermost loop statement's body that a stack is in."""
        return next((frame for loop, frame in reversed(list(self.loops(stack))) if loop.is_statement), None)

    def whole_statement(self, frame: Frame) -> str:
        simple = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)
        statements = [node for node in self.around(frame) if isinstance(node, simple)]
        return ast.unparse(statements[-1]) if statements else self.code(frame)

    def is_in_a_class(self, frame: Frame) -> bool:
        classes = (node for node in self.nodes(frame.file) if isinstance(node, ast.ClassDef))
        return any(node.lineno <= frame.line <= (node.end_lineno or 0) for node in classes)

    def has_word(self, frames: Iterable[Frame | None], word: str) -> bool:
        return any(re.search(rf"\b{re.escape(word)}\b", self.text(frame.file)) for frame in frames if frame)

    def names_argument(self, frames: Iterable[Frame | None], path: str) -> bool:
        """Whether the path of an argument starts with the user's name, and not with that of a wrapper's packing."""
        root = re.split(r"[.\[ ]", path)[0]
        return root.isidentifier() and root != "args" and self.has_word(frames, root)

    def usual_jit(self, frame: Frame) -> str:
        """A library's own jit, if the file uses that library. Its models may not pass through `jax.jit`."""
        if equinox := re.search(r"\b(eqx|equinox)\.(filter|Module|nn\.)", self.text(frame.file)):
            return f"{equinox[1]}.filter_jit"
        return "nnx.jit" if re.search(r"\bnnx\.\w", self.text(frame.file)) else "jax.jit"

    def is_near_a_timer(self, frame: Frame | None) -> bool:
        offsets = range(-TIMER_LINES, TIMER_LINES + 1)
        return frame is not None and any(_TIMER.search(self.line(frame._replace(line=frame.line + n))) for n in offsets)

    def frame_at(self, file: str, line: int) -> Frame:
        """With the name of the function that holds the line."""
        holders = [node for node in self.around(Frame(file, line, "")) if isinstance(node, _FUNCTIONS[:2])]
        return Frame(file, line, holders[0].name if holders else "<module>")

    def function_at(self, definition: Frame | None) -> Any:
        """The `def` or lambda that starts at this line, which for a decorated function is its first decorator's."""
        for node in self.nodes(definition.file) if definition else ():
            starts = [part.lineno for part in (node, *getattr(node, "decorator_list", ()))]
            if isinstance(node, _FUNCTIONS) and definition and definition.line in starts:
                return node
        return None

    def calls(self, frames: Iterable[Frame], pattern: str, within: Frame | None = None) -> list[Frame]:
        """The calls of a function whose text matches, in the files of these frames or in the `def` around `within`."""
        found = []
        for file in dict.fromkeys(frame.file for frame in frames):
            nodes = self.nodes(file)
            if within:
                holders = [node for node in self.around(within)[:1] if isinstance(node, _FUNCTIONS)]
                nodes = list(ast.walk(holders[0])) if holders and file == within.file else []
            lines = {node.lineno for node in nodes if _is_call_of(node, pattern)}
            found += [self.frame_at(file, line) for line in sorted(lines)]
        return found

    def calls_on(self, stack: Stack, pattern: str) -> list[Frame]:
        """The frames of a stack whose line makes such a call."""
        return [frame for frame in stack if any(_is_call_of(node, pattern) for node in self.around(frame))]

    def transformed_at(self, line: Frame, transformation: str) -> Frame | None:
        """The line that applies a transformation to what this line calls. It is this one, or an assignment."""
        called = [ast.unparse(node.func) for node in self.around(line) if isinstance(node, ast.Call)]
        assignments = filter(None, (self.assignment(line, name) for name in called))
        return next(iter(self.calls_on([line, *assignments], rf"(.*\.)?{transformation}")), None)

    def returned(self, definition: Frame | None, position: int | None) -> ast.expr | None:
        """What a function's last `return` gives, or one element of that tuple."""
        function = self.function_at(definition)
        last = function and (function.body if isinstance(function, ast.Lambda) else function.body[-1])
        value = last.value if isinstance(last, ast.Return) else last if isinstance(last, ast.expr) else None
        if isinstance(value, ast.Tuple) and position is not None:
            return value.elts[position] if position < len(value.elts) else None
        return value

    def result_line(self, definition: Frame | None, position: int | None, path: str) -> Frame | None:
        """The line that computes what a function returns: one element of it, and then the part at a pytree path."""
        function, value = self.function_at(definition), self.returned(definition, position)
        if definition is None or function is None or (value := value or self.returned(definition, None)) is None:
            return definition
        for key in re.findall(r"""\[['"]?(\w+)['"]?\]|\.(\w+)""", path):
            value = _part(value, "".join(key)) or value
        stores = [node.lineno for node in ast.walk(function) if _stores(node, ast.unparse(value))]
        return Frame(definition.file, max(stores, default=value.lineno), getattr(function, "name", "<lambda>"))

    def assignment(self, line: Frame, name: str) -> Frame | None:
        """The line that last gave a name its value, in the line's function or else at the top. None for a parameter."""
        holders = [
            node
            for node in self.nodes(line.file)
            if isinstance(node, _FUNCTIONS) and node.lineno <= line.line <= (node.end_lineno or 0)
        ]
        for holder in reversed(holders) if line.function != "<module>" else ():
            if stores := [node.lineno for node in ast.walk(holder) if _stores(node, name) and node.lineno < line.line]:
                return self.frame_at(line.file, max(stores))
            if any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(holder.args)):
                return None
        everywhere = [self.frame_at(line.file, node.lineno) for node in self.nodes(line.file) if _stores(node, name)]
        at_top = [one for one in everywhere if one.function == "<module>" and (holders or one.line < line.line)]
        return max(at_top, default=None)

    def stores(self, frames: Iterable[Frame], key: str) -> list[Frame]:
        """The lines that set a dictionary's key, an attribute or a keyword of this name."""

        def sets_key(node: Any) -> bool:
            if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
                return ast.unparse(node).endswith((f".{key}", f"[{key!r}]"))
            return isinstance(node, ast.keyword) and node.arg == key

        found = []
        for file in dict.fromkeys(frame.file for frame in frames):
            entries = (_part(node, key) for node in self.nodes(file) if isinstance(node, ast.Dict))
            found += [
                self.frame_at(file, node.lineno)
                for node in (*filter(None, entries), *filter(sets_key, self.nodes(file)))
            ]
        return sorted(set(found))

    def passed_function(self, line: Frame, position: int, keywords: Sequence[str] = ()) -> Frame | None:
        """The definition of a function that a line passes to a transformation, or calls under one."""
        defined = {node.name: node for node in self.nodes(line.file) if isinstance(node, ast.FunctionDef)}
        calls = [node for node in self.around(line) if isinstance(node, ast.Call)]
        for call in calls:
            made = self.assignment(line, ast.unparse(call.func))
            for one in (*(node for node in self.around(made) if isinstance(node, ast.Call)), call):
                for argument in (
                    *(word.value for word in one.keywords if word.arg in keywords),
                    *one.args[position : position + 1],
                ):
                    if isinstance(argument, ast.Call) and not re.search(
                        "partial|jit|checkpoint|remat|map", ast.unparse(argument.func)
                    ):
                        continue
                    named = (
                        defined.get(ast.unparse(part).rpartition(".")[2])
                        for part in ast.walk(argument)
                        if isinstance(part, (ast.Name, ast.Attribute))
                    )
                    function = argument if isinstance(argument, ast.Lambda) else next(filter(None, named), None)
                    if function:
                        return Frame(line.file, function.lineno, getattr(function, "name", "<lambda>"))
        return None

    def function_passed_to(self, line: Frame, called: str, position: int) -> Frame | None:
        """The lambda, or the file's one function of that name, that a line passes to a call just as it is."""
        calls = [node for node in self.around(line) if _is_call_of(node, rf"(.*\.)?{called}")]
        for argument in (argument for call in calls[:1] for argument in call.args[position : position + 1]):
            if isinstance(argument, ast.Lambda):
                return Frame(line.file, argument.lineno, "<lambda>")
            return self.only_definition(line.file, ast.unparse(argument))
        return None

    def fate_of_result(self, call: Frame, position: int | None) -> tuple[str | None, bool]:
        """The name to which a line assigns a result, and whether that result is used in the loop around the line."""
        around = self.around(call)
        statement = self.own_statement(call)
        if not isinstance(statement, ast.Assign):
            is_bare = isinstance(statement, ast.Expr) and sum(isinstance(n, ast.Call) for n in ast.walk(statement)) == 1
            return None, not is_bare
        target = statement.targets[0]
        if isinstance(target, (ast.Tuple, ast.List)) and position is not None and position < len(target.elts):
            target = target.elts[position]
        if not isinstance(target, ast.Name) or not isinstance(statement.value, ast.Call):
            return ast.unparse(target), True
        scope = next((node for node in reversed(around) if isinstance(node, (ast.For, ast.While))), around[0])
        loads = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        return target.id, any(node.id == target.id for node in loads)

    def unread_result(self, line: Frame) -> str | None:
        """The name that a line of a function assigns, if nothing in that function reads it afterwards."""
        statements = self.statements(line)
        if len(statements) < 2 or not isinstance(statements[0], ast.FunctionDef):
            return None
        own = statements[-1]
        name = getattr(own.targets[0], "id", "_") if isinstance(own, ast.Assign) else "_"
        return None if name.startswith("_") or self.is_read_later(line, name) else name

    def is_read_later(self, line: Frame, name: str, scope: ast.stmt | None = None) -> bool:
        """Whether a name is read after a line, or in the next turn of a loop, in `scope` or else in its function."""
        statements = self.statements(line)
        scope, own = scope or statements[0], statements[-1]
        statements = statements[statements.index(scope) + 1 :]
        loops = [node for node in statements if isinstance(node, (ast.For, ast.While))]
        start = loops[0].lineno if loops else own.end_lineno + 1
        loads = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        return any(node.id == name and node.lineno >= start for node in loads)

    def inside_call(self, line: Frame, name: str) -> Frame | None:
        """For `a, name = load()`, the line of that function of the same file which computes the value."""
        own = self.own_statement(line)
        if not (isinstance(own, ast.Assign) and isinstance(own.value, ast.Call)):
            return None
        names = list(map(ast.unparse, getattr(own.targets[0], "elts", ())))
        called = self.only_definition(line.file, ast.unparse(own.value.func))
        return self.result_line(called, names.index(name), "") if called and name in names else None

    def share_a_loop(self, line: Frame, stack: Stack) -> bool:
        """Whether a line is in a loop that a stack is in, or in a function that such a loop is running."""
        loops = {loop.at[:2] for loop, _ in self.loops(stack)}
        inner = {frame[::2] for frame in stack[:-1]} if loops else set()
        return line[::2] in inner or any(loop.at[:2] in loops for loop, _ in self.loops([line]))

    def derivative_rules(self, definition: Frame, argument: int | None) -> list[Frame]:
        """Of a custom rule: the line that computes an argument's derivative, and then each rule's `def`."""
        nodes, name = self.nodes(definition.file), definition.function
        functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        declared = [node for node in nodes if _is_call_of(node, r"\w+\.def(vjp|jvps?)")]
        declared = [node for node in declared if node.func.value.id == name] or declared[:1] * (len(declared) == 1)
        rules: list[Any] = [functions.get(ast.unparse(part), part) for node in declared for part in node.args[::-1]]
        rules += [
            one
            for one in nodes
            if any(ast.unparse(mark).startswith(f"{name}.defjvp") for mark in getattr(one, "decorator_list", ()))
        ]
        lines = [self.frame_at(definition.file, one.lineno) for one in rules]
        if rules and isinstance(rules[0], ast.FunctionDef):
            start = Frame(definition.file, rules[0].lineno, rules[0].name)
            is_jvp = rules[0].decorator_list or len(rules) == 1
            last = start._replace(line=rules[0].body[-1].lineno)
            lines.insert(
                0, last if argument is None else self.result_line(start, 1 if is_jvp else argument, "") or last
            )
        return lines

    def outermost_loop(self, stack: Stack) -> Loop | None:
        return next((loop for loop, _ in self.loops(stack)), None)


def _stores(node: Any, name: str) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name


def _part(node: ast.expr, key: str) -> ast.expr | None:
    """An element of a tuple, a dictionary or a constructor's call, as it is written."""
    if isinstance(node, (ast.Tuple, ast.List)) and key.isdigit() and int(key) < len(node.elts):
        return node.elts[int(key)]
    if isinstance(node, ast.Dict):
        return next((v for k, v in zip(node.keys, node.values, strict=True) if getattr(k, "value", None) == key), None)
    by_keyword = (word.value for word in getattr(node, "keywords", ()) if word.arg == key)
    named_alike = (one for one in node.args if getattr(one, "id", None) == key) if isinstance(node, ast.Call) else ()
    return next(itertools.chain(by_keyword, named_alike), None)


def _is_call_of(node: ast.AST, pattern: str) -> bool:
    return isinstance(node, ast.Call) and re.fullmatch(pattern, _callee_text(node)) is not None


@functools.lru_cache(maxsize=1 << 14)
def _callee_text(call: ast.Call) -> str:
    return ast.unparse(call.func)


def _makes_a_function(node: ast.expr) -> bool:
    return isinstance(node, ast.Lambda) or _is_call_of(node, _TRANSFORMING_CALL)


def bound_arguments(function: ast.FunctionDef, call: ast.Call, skipped: int = 0) -> dict[str, ast.expr]:
    """A call's arguments by the names of the function's parameters."""
    positional = dict(zip((one.arg for one in function.args.args), call.args[skipped:], strict=False))
    return positional | {word.arg: word.value for word in call.keywords if word.arg}


def own_variables(function: ast.AST) -> set[str]:
    """The parameters of a function, and the names that it assigns."""
    nodes = list(ast.walk(function))
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return parameters | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def iterating_builtin(node: ast.AST) -> str | None:
    """The name of one of Python's functions that goes through its argument, which is no comprehension."""
    if not isinstance(node, ast.Call) or len(node.args) != 1 or isinstance(node.args[0], _COMPREHENSIONS):
        return None
    name = ast.unparse(node.func)
    return name if name in _ITERATING_BUILTINS else None


def _is_looping_expression(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _LOOPING_CALL.fullmatch(ast.unparse(node.func)) is not None or iterating_builtin(node) is not None
    return isinstance(node, _COMPREHENSIONS)


def _read(file: str) -> str:
    notebook, cell = split_cell(file)
    try:
        if cell is not None:
            return as_python("".join(json.loads(Path(notebook).read_bytes())["cells"][cell - 1]["source"]))
        if not os.path.isfile(file) or os.path.getsize(file) > MAX_FILE_BYTES:
            return ""
        with tokenize.open(file) as source:
            return source.read()
    except (OSError, SyntaxError, ValueError, LookupError, TypeError):
        return ""


def _without_comment(line: str) -> str:
    return re.sub(r"\s+#.*", "", line)


def _line(text: str, number: int | None) -> str:
    lines = text.split("\n")
    return lines[number - 1].strip() if number and 0 < number <= len(lines) else ""
