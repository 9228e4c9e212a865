"""What does my program do? The commands `diagnose`, `run`, `array-info` and `hlo-dot`.

A function that builds a command imports what only that command needs, so that the others start fast. A command's
annotations are evaluated at once here, because `schema` could not look up such local names later.
"""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jaxskill.answer import SEVERITIES, Gate, Severity, Unavailable, show_path
from jaxskill.cli.output import current_reply, html_option, limit_option, render
from jaxskill.errors import BadInput, suggest_name

if TYPE_CHECKING:
    from jaxskill.diagnosis import Diagnosis
    from jaxskill.launch.settings import Launch
    from jaxskill.launch.target import Target

FINISH_S = 40  # replays for NaNs and accumulators run after a timeout too
MAX_CHECK_S = 86_400
MAX_PID = 2**31 - 1
FEWEST_TIME_ROWS = 4  # when findings need the room


def _kinds(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> set[str]:
    kinds = {kind for value in values for kind in re.split(r"[\s,]+", value) if kind}
    if not kinds:
        return kinds
    from jaxskill.rules.engine import KINDS

    for kind in sorted(kinds - set(KINDS)):
        raise BadInput("usage", f"There is no finding kind {kind!r}.", suggest_name(kind, KINDS))
    return kinds


def _names_a_stored_run(word: str) -> bool:
    """A folder, or the manifest in one. A script is told from these without the slow import of the records."""
    if word.endswith(".json"):
        from jaxskill.runs import is_run_folder

        return is_run_folder(word)
    return os.path.isdir(word)


def _diagnose_program(
    target: "Target", launch: "Launch", only: set[str], ignore: set[str], check_seconds: float | None
) -> "Diagnosis":
    """The rules take long to import, so unless the options name some, that is done while the program runs."""
    from jaxskill.launch.settings import ask_ahead

    ask_ahead(launch.python, target.path)
    from jaxskill.launch.running import start_task

    options = {"watchers": None, "deep_nan": False, "check_seconds": check_seconds}
    if only or ignore:
        from jaxskill.rules.engine import chosen_kinds, probe_options

        options = probe_options(chosen_kinds(only, ignore), deep_nan="nan" in only, check_seconds=check_seconds)
    grace_s = FINISH_S + (check_seconds or 0)
    with start_task("diagnose", "diagnose", target, launch, options, grace_s=grace_s, merges=True) as running:
        from jaxskill import diagnosis
        from jaxskill.rules.engine import chosen_kinds

        diagnosis.prepare()
        outcome = running.wait()
    return diagnosis.of_program(target, launch, chosen_kinds(only, ignore), outcome)


def diagnose_command() -> click.Command:
    from jaxskill.cli.options import launch_options, step_option, target_words
    from jaxskill.launch.settings import Launch
    from jaxskill.launch.target import Inputs, parse_target

    @click.command("diagnose")
    @target_words
    @click.option(
        "--only",
        multiple=True,
        callback=_kinds,
        metavar="KIND,...",
        help="Check only these kinds. With nan among them, every call is checked.",
    )
    @click.option("--ignore", multiple=True, callback=_kinds, metavar="KIND,...", help="Leave these kinds out.")
    @click.option("--fail-on", type=click.Choice(SEVERITIES), help="Exit 5 on a finding of this severity or worse.")
    @click.option(
        "--check-seconds",
        type=click.FloatRange(0, MAX_CHECK_S),
        metavar="SECONDS",
        help="How long the checks of gradients, state and indices may take once the program has ended.",
    )
    @click.option(
        "--target",
        "hardware",
        metavar="HARDWARE",
        help="Only compile the step, as fit does, and name its waste on gpu:h100:8 or the like.",
    )
    @step_option
    @click.option(
        "--pid",
        type=click.IntRange(1, MAX_PID),
        metavar="N",
        help="Sample a process that is already running, for 3 seconds or for --timeout. It is not stopped or changed.",
    )
    @launch_options
    @limit_option()
    @html_option
    def command(
        words: tuple[str, ...],
        module: str | None,
        inputs: Inputs,
        check_seconds: float | None,
        hardware: str | None,
        step: str | None,
        pid: int | None,
        only: set[str],
        ignore: set[str],
        fail_on: Severity | None,
        launch: Launch,
    ) -> "Diagnosis":
        """Run a program once. Say where its time went, and name each fault with its line, its cost and its fix.

        TARGET is a script, a notebook, -m MODULE, FILE:FUNCTION, or the run folder of an earlier diagnosis, to judge it
        again. After --, it may be any command. Every Python process below it that imports JAX is watched.

        \b
        jaxskill diagnose train.py -- --epochs 1
        jaxskill diagnose --timeout 60 long_job.py
        jaxskill diagnose -- mpiexec -n 2 python train.py
        jaxskill diagnose --pid 4242
        jaxskill diagnose --only nan train.py
        jaxskill diagnose --target gpu:h100:8 train.py
        """
        if step and not hardware:
            raise BadInput("usage", "--step applies only with --target.", "Leave it out: a run checks every function.")
        if pid and (words or module or hardware or inputs.argv() or launch.policy.argv() or launch.python):
            message = "--pid samples a program that is already running, so it takes no target or launch option."
            raise BadInput("usage", message, "Keep only --timeout, --out and the options for the reply.")
        is_folder = module is None and len(words) == 1 and _names_a_stored_run(words[0])
        if pid or hardware or is_folder:
            from jaxskill import diagnosis
            from jaxskill.rules.engine import chosen_kinds

            kinds = chosen_kinds(only, ignore)
            if pid:
                answer = diagnosis.of_process(pid, launch, kinds)
            elif hardware:
                answer = diagnosis.on_target(parse_target(words, module, inputs), launch, kinds, hardware, step)
            else:
                answer = diagnosis.of_folder(words[0], kinds, launch.remarks)
        else:
            answer = _diagnose_program(parse_target(words, module, inputs), launch, only, ignore, check_seconds)
        from jaxskill.diagnosis import series

        current_reply().page_data = lambda: series(answer)
        current_reply().yielding = {"processes": FEWEST_TIME_ROWS, "time": FEWEST_TIME_ROWS}
        if fail_on:
            failing = SEVERITIES[: SEVERITIES.index(fail_on) + 1]
            count = sum(finding["severity"] in failing for finding in answer["findings"])
            launch.remarks.gate = Gate(tripped=count > 0, reason=f"{count} findings of severity {fail_on} or worse")
        return answer

    return command


def run_command() -> click.Command:
    from jaxskill.cli.options import launch_options, target_words
    from jaxskill.launch.settings import Launch
    from jaxskill.launch.target import Inputs, parse_target
    from jaxskill.machine import run

    @click.command("run")
    @target_words
    @launch_options
    @click.option("--debug-nans", is_flag=True, help="Stop at the first operation that makes a NaN.")
    @click.option(
        "--config", multiple=True, metavar="KEY=VALUE", help="Set a JAX option (see env --config). Repeatable."
    )
    @click.option(
        "--dump-hlo",
        is_flag=False,
        flag_value="text",
        metavar="[text|html]",
        help="Dump every module before and after optimisation, and list the files.",
    )
    @click.option(
        "--dry-run", is_flag=True, help="Print the variables for a job script, and run nothing. No target is needed."
    )
    @limit_option()
    def command(
        words: tuple[str, ...],
        module: str | None,
        inputs: Inputs,
        launch: Launch,
        debug_nans: bool,
        config: tuple[str, ...],
        dump_hlo: str | None,
        dry_run: bool,
    ) -> run.Ran | run.DryRun:
        """Run a program under a device policy.

        \b
        jaxskill run --host-devices 8 train.py -- --epochs 1
        jaxskill run --dump-hlo train.py
        jaxskill run --dry-run --visible-gpus 0,1 --no-preallocate | jq -r .shell
        """
        if dump_hlo is not None and dump_hlo not in ("text", "html"):  # the option has no value, and took the target
            if module or not (os.path.exists(dump_hlo) or {".", ":"} & set(dump_hlo)):
                raise BadInput("usage", f"--dump-hlo has no form {dump_hlo!r}.", "Choose from: text, html.")
            words, dump_hlo = (dump_hlo, *words), "text"
        extras = run.Extras(config, debug_nans, dump_hlo)
        if dry_run:
            return run.dry_run(parse_target(words, module, inputs) if words or module else None, launch, extras)
        return run.run(parse_target(words, module, inputs), launch, extras)

    return command


def array_info_command() -> click.Command:
    from jaxskill.arrays import sources
    from jaxskill.cli.options import launch_options, target_words
    from jaxskill.launch.settings import Launch
    from jaxskill.launch.target import CommandLine, Inputs, parse_mesh, parse_target

    @click.command("array-info")
    @target_words
    @click.option("--at", metavar="end|peak|FILE:LINE", help="When to look at a program. Default: at its end.")
    @click.option(
        "--hit", type=click.IntRange(min=1), default=1, metavar="N", help="Look the Nth time that the line runs."
    )
    @click.option("--stop", is_flag=True, help="End the program once the line has been seen.")
    @click.option("--name", "part", metavar="TEXT", help="List only the arrays whose name contains this.")
    @click.option("--stats", is_flag=True, help="Add min, max, mean, and NaN and Inf counts.")
    @click.option("--picture", is_flag=True, help="Add a text grid of which device holds what.")
    @click.option(
        "--device",
        "devices",
        type=click.IntRange(min=0),
        multiple=True,
        metavar="ID",
        help="List only this device's shard.",
    )
    @launch_options
    @limit_option(None)
    def command(
        words: tuple[str, ...],
        module: str | None,
        inputs: Inputs,
        launch: Launch,
        at: str | None,
        hit: int,
        stop: bool,
        part: str | None,
        stats: bool,
        picture: bool,
        devices: tuple[int, ...],
    ) -> sources.Arrays | sources.ProgramArrays:
        """Show the sizes and shardings of array types, of the arrays in files, or of those in a program, which it runs.

        \b
        jaxskill array-info 'f32[128,128@gpus,128]' --mesh gpus=8 --picture
        jaxskill array-info weights.safetensors --stats
        jaxskill array-info train.py --at peak
        jaxskill array-info train.py --at train.py:24 --stop --name params
        """
        if module is None and not words:
            raise BadInput(
                "usage", "Nothing to look at was given.", "Give a type (f32[8,128]), an array file or a script."
            )

        names_a_program = module is not None or isinstance(words, CommandLine)
        if not names_a_program and (sources.is_type(words[0]) or sources.is_data_file(words[0])):
            if at or stop or hit != 1 or inputs.types or inputs.maker:
                raise BadInput(
                    "usage", f"{words[0]} is no program.", "Leave out --at, --hit, --stop, --arg and --inputs."
                )
            mesh = parse_mesh(inputs.mesh)
            return sources.listing(
                [
                    found
                    for word in words
                    for found in sources.read_word(word, mesh, stats, len(words) > 1, launch.remarks)
                ],
                part,
                picture,
                devices,
            )

        target = parse_target(words, module, inputs)
        seen = sources.look(target, launch, at or "end", hit=hit, stop=stop, stats=stats)
        arrays = sources.listing([(sources.name_of(facts), facts) for facts in seen.arrays], part, picture, devices)
        if seen.moment["at"] == "end" and not seen.outcome.succeeded:
            failure = seen.outcome.failure()
            failure.extra.update({**arrays, **seen.moment})  # what was alive when it failed is evidence too
            raise failure
        seen.outcome.warn_if_failed()
        if any(device["allocator"] is None for device in seen.moment["devices"]):
            arrays["unavailable"].append(
                Unavailable(what="allocator", reason="this backend keeps no allocator statistics")
            )
        return sources.ProgramArrays(**arrays, **seen.moment)

    return command


def hlo_dot_command() -> click.Command:
    from jaxskill import hlo, runs
    from jaxskill.cli.options import launch_options, target_words
    from jaxskill.drawing import draw, inputs
    from jaxskill.launch.settings import Launch
    from jaxskill.launch.target import CommandLine, Inputs, parse_target

    @click.command("hlo-dot")
    @target_words
    @click.option(
        "--function", "functions", multiple=True, metavar="NAME", help="Show only this function's module. Repeatable."
    )
    @click.option(
        "--stage",
        type=click.Choice(["jaxpr", "stablehlo", "optimized"]),
        help="What JAX traced, what it gave XLA, or what runs. Default: optimized, or the stage that a file holds.",
    )
    @click.option(
        "--target", "hardware", metavar="HARDWARE", help="Compile the step for gpu:h100:8 or the like, as fit does."
    )
    @click.option(
        "--focus", metavar="OP|FILE:LINE", help="Draw the neighbourhood of an instruction, an opcode or a line."
    )
    @click.option(
        "--depth", type=click.IntRange(min=0), metavar="N", help="How many edges --focus reaches. Default: 2."
    )
    @click.option(
        "--max-nodes",
        type=click.IntRange(min=4),
        default=draw.NODE_BUDGET,
        metavar="N",
        help=f"The most nodes to draw. Default: {draw.NODE_BUDGET}.",
    )
    @click.option("--full", is_flag=True, help="Collapse nothing: draw every instruction, which is slow for thousands.")
    @click.option("--png", is_flag=True, help="Write a PNG beside the SVG and the HTML page.")
    @launch_options
    @limit_option(None)
    def command(
        words: tuple[str, ...],
        module: str | None,
        functions: tuple[str, ...],
        stage: inputs.Stage | None,
        hardware: str | None,
        focus: str | None,
        depth: int | None,
        max_nodes: int,
        full: bool,
        png: bool,
        launch: Launch,
        **given: Inputs,
    ) -> draw.Drawn:
        """Summarise and draw what XLA compiled.

        TARGET is a script (which runs), a function (which is only compiled), HLO text or proto, StableHLO text, an
        --xla_dump_to folder or a trace.

        \b
        jaxskill hlo-dot train.py --function train_step --png
        jaxskill hlo-dot model.py:step --mesh data=4 --arg 'f32[128@data,512]'
        jaxskill hlo-dot model.py:step --inputs model.py:make_inputs --target tpu:v5e:2x2 --mesh data=4
        jaxskill hlo-dot step.hlo.txt --focus all-gather --depth 1
        jaxskill hlo-dot dump/ --focus model.py:42
        """
        if depth is not None and not focus:
            raise BadInput("usage", "--depth applies only with --focus.", "Add --focus OP or --focus FILE:LINE.")
        if hardware and stage not in (None, "optimized"):
            raise BadInput("usage", "--target gives the optimized stage.", "Leave out --stage or --target.")
        view = draw.View(focus, 2 if depth is None else depth, full, max_nodes)
        ran = draw.Ran()
        if module or not words or isinstance(words, CommandLine) or inputs.is_program(words[0]):
            target = parse_target(words, module, given["inputs"])
            if functions and target.function:
                raise BadInput("usage", f"{target.name} is one function already.", "Leave out --function.")
            if hardware:
                sources, outcome = inputs.for_hardware(target, launch, hardware)
            else:
                sources, outcome = inputs.from_program(target, launch, stage or "optimized", functions)
            run, ran["program"] = outcome.run, outcome.program
        else:
            if words[1:] or given["inputs"].argv() or hardware:
                raise BadInput(
                    "usage", f"{words[0]} is no program, so it takes no arguments or --target.", "Give it alone."
                )
            run = runs.create("hlo-dot", launch.out, launch.remarks)
            sources = inputs.from_path(run, words[0], launch, stage, functions)
        sources.sort(key=lambda source: (source.variant, -hlo.weight(hlo.computation_cost(source.module.entry))))
        rows = draw.write_all(sources, run.path, view, png, launch.timeout or draw.LAYOUT_SECONDS, launch.remarks)
        for row in rows:
            Path(row["files"]["json"]).write_bytes(render(row, rows=None, max_bytes=None))
        launch.remarks.add(draw.suggest_focus(rows[0], view))
        answer: draw.Drawn = {
            "modules": rows,
            "unavailable": draw.unavailable(rows),
            "run_folder": show_path(run.path),
            **ran,
        }
        return current_reply().thinned(answer, "modules", draw.ModuleRow.__required_keys__, draw.MODULE_LISTS)

    return command
