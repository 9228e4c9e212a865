"""The task that saves what a program lowers or compiles, for hlo-dot.

Each module becomes files under modules/ and a "module" record. Options: `stage`, `functions` (names; none means the
user's own), and `stablehlo` (a file to convert or compile, in place of a target).
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from .. import frames, records, target
from ..frames import Frame, Stack
from ..hooks import events, internals
from ..hooks.events import Bus
from ..records import ModuleSaved
from ..session import Finish, Session, Watch
from ..target import short_dtype

MAX_VARIANTS = 8  # of one function, which may be compiled for many shapes
MAX_MODULES = 200
MAX_EAGER = 10

_EAGER_CONTROL = ("scan", "while", "cond")
_JAX_OPERATION = re.compile(r"/jax/_src/(?!pmap|shard_map|checkify|custom_|ad_checkpoint|export)")


def main(session: Session) -> None:
    if session.options.get("stablehlo"):
        _convert(session.options["stablehlo"], ModuleSaver(session))
    elif session.target["kind"] == "function":
        session.run(lambda: _lower_function(session, ModuleSaver(session)))
    else:
        finish = follow(session)
        finish(session.run_target())


def follow(session: Session) -> Finish:
    return Watch(session, {"modules": ModuleSaver(session).subscribe}).finish


class ModuleSaver:
    def __init__(self, session: Session) -> None:
        self.session, self.stage = session, session.options["stage"]
        self.takes_all = False
        self._wanted = {comparable_name(name) for name in session.options.get("functions", [])}
        self._definitions: dict[str, Frame | None] = {}  # by the name of the module
        self._kernels: dict[str, list[records.Kernel]] = {}  # likewise
        self._pmap_names: dict[str, str | None] = {}
        self._seen: Counter[tuple[str, Frame]] = Counter()
        self._saved: Counter[bool] = Counter()  # by whether the module was asked for
        self._numbers = itertools.count()

    def subscribe(self, bus: Bus) -> None:
        bus.subscribe("modules", events.Lowered, self._lowered)
        if self.stage == "optimized":
            bus.subscribe("modules", events.Compiled, self._compiled)

    def _lowered(self, event: events.Lowered) -> None:
        jaxpr, program = internals.opened(event.jaxpr), event.program
        is_pmap = program and program.trace and program.trace.traceable.is_pmap
        self._definitions[event.name] = (is_pmap and program and program.function.source) or internals.definition_of(
            jaxpr
        )
        with self.session.guard("lowering"):  # one module that cannot be saved must not cost the others
            from ..program import graphs

            self._kernels[event.name] = graphs.kernels(event.jaxpr)
            self._pmap_names[event.name] = f"pmap_{program.function.name}" if program and is_pmap else None
            if self.stage != "optimized" and (module := self._admit(event.name)):
                texts = {"stablehlo": event.stablehlo.operation.get_asm(enable_debug_info=True)}
                hlo = internals.stablehlo_to_hlo(texts["stablehlo"])
                if self.stage == "jaxpr":
                    texts = {"jaxpr": jaxpr.pretty_print(source_info=True), "equations": Listing(jaxpr).text()}
                self.save(module, hlo, texts)

    def _compiled(self, event: events.Compiled) -> None:
        with self.session.guard("compiling"):
            if module := self._admit(event.name):
                module.temp, module.cached = internals.temp_bytes(event.executable), event.from_cache
                self.save(module, event.executable.hlo_modules()[0], {})

    def _admit(self, name: str) -> ModuleSaved | None:
        """What to record about a module, or None to leave it out. A few eager ones stand in when there is no other."""
        definition = self._definitions.get(name) or Frame("", 0, comparable_name(name))
        if self._wanted:
            asked = bool({comparable_name(name), comparable_name(definition.function)} & self._wanted)
        else:
            asked = definition.function in _EAGER_CONTROL or not _JAX_OPERATION.search(definition.file)
        asked = asked or self.takes_all
        self._seen[name, definition] += 1
        variant = self._seen[name, definition]
        room = MAX_MODULES if asked else 0 if self._wanted else MAX_EAGER
        if not self.takes_all and (variant > MAX_VARIANTS or self._saved[asked] >= room):
            if variant in (1, MAX_VARIANTS + 1):
                self.session.record(records.ModuleLeftOut(name, asked))
            return None
        self._saved[asked] += 1
        saved = ModuleSaved(name, asked, variant, definition if frames.is_user_file(definition.file) else None)
        saved.shown_name, saved.kernels = self._pmap_names.get(name), self._kernels.get(name, [])
        return saved

    def save(self, module: ModuleSaved, hlo: Any, texts: dict[str, str]) -> None:
        folder = os.path.join(self.session.folder, "modules")
        os.makedirs(folder, exist_ok=True)
        module.number, module.main = next(self._numbers), self.session.globals.get("__file__")
        contents = {kind: text.encode(errors="replace") for kind, text in {**texts, "hlo": hlo.to_string()}.items()}
        for kind, data in {**contents, "proto": hlo.as_serialized_hlo_module_proto()}.items():
            Path(folder, f"{module.number}.{kind}").write_bytes(data)
        self.session.record(module)


def comparable_name(name: str) -> str:
    """A function's name with only the letters that XLA keeps in the name of its module."""
    return re.sub(r"\W", "_", frames.plain_name(name)).strip("_")


def _lower_function(session: Session, saver: ModuleSaver) -> None:
    """Compile the function without running it. The CLI reads the last module, since tracing may compile others."""
    function = target.load_function(session.target)
    inputs = session.target["inputs"]
    jitted, arguments = target.jitted(function, target.make_arguments(inputs, function, abstract=True))
    import jax

    jax.clear_caches()  # importing the file may have compiled it already
    saver.takes_all = True
    Watch(session, {"modules": saver.subscribe})
    with target.mesh_context(inputs):
        lowered = jitted.lower(*arguments)
        if saver.stage == "optimized":
            lowered.compile()


def _convert(path: str, saver: ModuleSaver) -> None:
    import jax
    import numpy as np

    with open(path, encoding="utf-8") as file:
        text = file.read()
    try:
        hlo = internals.stablehlo_to_hlo(text)
    except Exception as error:
        saver.session.record(records.BadStableHlo(str(error)[:4000]))
        return
    temp = None
    if saver.stage == "optimized":
        counts = (re.search(rf"num_{kind} = (\d+)", text) for kind in ("replicas", "partitions"))
        replicas, partitions = (int(count[1]) if count else 1 for count in counts)
        if replicas * partitions > jax.device_count():
            message = f"The module is for {replicas * partitions} devices, and there are {jax.device_count()}."
            raise target.Refusal("bad-mesh", message, f"Add --host-devices {replicas * partitions}.")
        devices = np.array(jax.devices()[: replicas * partitions]).reshape(replicas, partitions)
        try:
            executable = internals.compile_stablehlo(text, devices)
        except Exception as error:
            message = f"XLA cannot compile it for {jax.default_backend()}: {str(error)[:600]}"
            raise target.Refusal("bad-hlo", message, "Leave out --stage to draw it as it is.") from None
        hlo, temp = executable.hlo_modules()[0], internals.temp_bytes(executable)
    saver.save(ModuleSaved(hlo.name, asked=True, variant=1, definition=None, temp=temp), hlo, {"stablehlo": text})


# A jaxpr in the syntax of HLO, so that one parser and one drawing serve every stage

# The HLO opcode that costs and draws as each primitive does. Any other is listed as a custom call of unknown cost.
_OPCODES = {
    "dot": "dot_general",
    "while": "while scan",
    "conditional": "cond",
    "add": "add add_any sub mul div neg max min abs sign square integer_pow select_n clamp convert_element_type "
    "eq ne lt le gt ge and or not xor rem floor ceil round is_finite shift_left shift_right_logical",
    "tanh": "exp exp2 expm1 log log1p logistic tanh sin cos tan sqrt rsqrt cbrt pow erf atan2",
    "reshape": "reshape squeeze expand_dims broadcast_in_dim transpose rev concatenate pad copy iota split "
    "stop_gradient sharding_constraint pvary",
    "slice": "slice dynamic_slice gather",
    "dynamic-update-slice": "dynamic_update_slice",
    "all-reduce": "psum psum2 psum_invariant pmax pmin",
    "all-gather": "all_gather all_gather_invariant",
    "all-to-all": "all_to_all",
    "reduce-scatter": "reduce_scatter",
    "collective-permute": "ppermute",
}
_OPCODE_OF = {primitive: opcode for opcode, primitives in _OPCODES.items() for primitive in primitives.split()}


class Listing:
    def __init__(self, jaxpr: Any) -> None:
        self.computations: list[str] = []
        self.numbers = itertools.count(1)
        self.computation(jaxpr, None, "", [])

    def text(self) -> str:
        return "\n".join(["HloModule jaxpr", *self.computations])

    def computation(self, jaxpr: Any, slots: list[int] | None, scope: str, caller: Stack) -> str:
        """`slots` says which element of its caller's one tuple each input is. The entry has none."""
        lines: list[str] = []
        names: dict[int, str] = {}

        def emit(stem: str, values: Any, rest: str) -> str:
            name = f"{re.sub('[^a-zA-Z0-9_]', '_', stem)}.{next(self.numbers)}"
            shape = f"({', '.join(map(_type, values))})" if isinstance(values, list) else _type(values)
            lines.append(f"  %{name} = {shape} {rest}")
            return f"%{name}"

        def read(values: Any) -> list[str]:
            return [names.get(id(value)) or emit("literal", value, "constant()") for value in values]

        packed = None if slots is None else emit("inputs", [], "parameter(0)")
        labels = internals.argument_names(jaxpr)
        for index, value in enumerate(jaxpr.invars):
            if slots is None:
                label = json.dumps(labels[index] or "" if index < len(labels) else "", ensure_ascii=False)
                names[id(value)] = emit("argument", value, f"parameter({index}), metadata={{op_name={label}}}")
            else:
                names[id(value)] = emit("input", value, f"get-tuple-element({packed}), index={slots[index]}")
        for equation in jaxpr.eqns:
            primitive, inputs, outputs = equation.primitive.name, list(equation.invars), list(equation.outvars)
            stack = caller or internals.traceback_frames(equation.source_info.traceback)
            path = "/".join(filter(None, [scope, str(equation.source_info.name_stack)]))
            operands, opcode = read(inputs), _OPCODE_OF.get(primitive, "custom-call")
            attributes = f", jaxpr_primitive={re.sub('[^a-zA-Z0-9_-]', '_', primitive)}"
            if inner := _inner_jaxprs(equation):
                opcode = "call" if opcode == "custom-call" else opcode
                called = [self.computation(one, at, path, stack if _is_jax(one) else []) for one, at in inner]
                whole = emit("operands", inputs, f"tuple({', '.join(operands)})")
                operands = [operands[0], *[whole] * len(inner)] if opcode == "conditional" else [whole]
                attributes += f", calls={{{', '.join(called)}}}"
            if primitive == "scan":
                attributes += f", backend_config={json.dumps({'known_trip_count': {'n': equation.params['length']}})}"
            if primitive == "dot_general":
                attributes += f", lhs_contracting_dims={[int(d) for d in equation.params['dimension_numbers'][0][0]]}"
            metadata = f"op_name={json.dumps(f'{path}/{primitive}', ensure_ascii=False)}"
            for file, line, _ in stack[:1]:
                metadata += f" source_file={json.dumps(file, ensure_ascii=False)} source_line={line}"
            is_single = len(outputs) == 1 and not inner
            rest = f"{opcode}({', '.join(operands)}){attributes}, metadata={{{metadata}}}"
            made = emit(primitive, outputs[0] if is_single else outputs, rest)
            for index, value in enumerate(outputs):
                names[id(value)] = (
                    made if is_single else emit("out", value, f"get-tuple-element({made}), index={index}")
                )
        emit("result", list(jaxpr.outvars), f"tuple({', '.join(read(jaxpr.outvars))})")
        name = f"%jaxpr.{next(self.numbers)}"
        self.computations.append("\n".join([f"{'ENTRY ' * (slots is None)}{name} {{", *lines, "}"]))
        return name


def _inner_jaxprs(equation: Any) -> list[tuple[Any, list[int]]]:
    """The jaxprs that an equation runs whole, each with the positions of the operands that it takes."""
    params, everything = equation.params, list(range(len(equation.invars)))
    if equation.primitive.name == "while":
        first, carried = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        found = [(params["cond_jaxpr"], everything[:first] + everything[carried:])]
        found.append((params["body_jaxpr"], everything[first:]))
    elif equation.primitive.name == "cond":
        found = [(branch, everything[1:]) for branch in params["branches"]]
    else:
        found = [(params[key], everything) for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in params]
    opened = [(internals.opened(inner), slots) for inner, slots in found]
    return [(inner, slots) for inner, slots in opened if hasattr(inner, "eqns") and len(inner.invars) == len(slots)]


def _is_jax(jaxpr: Any) -> bool:
    """JAX traces its own small functions once, so their equations all name the line that called them first."""
    defined = internals.definition_of(jaxpr)
    return bool(defined and re.search(r"/jax/_src/(numpy|nn|random|scipy)", defined.file))


def _type(value: Any) -> str:
    dtype = re.sub("^i", "s", short_dtype(str(getattr(value.aval, "dtype", "token"))))
    dtype = "key64" if dtype.startswith("key") else "pred" if dtype == "bool" else re.sub("[^a-z0-9]", "", dtype)
    sizes = (str(size) if isinstance(size, int) else "?" for size in getattr(value.aval, "shape", ()))
    return f"{dtype}[{','.join(sizes)}]"
