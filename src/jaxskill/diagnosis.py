"""Diagnose a program, a block, a live process or a stored run, with all its workers and the ranks of its job."""

from __future__ import annotations

import importlib
import itertools
import re
import shlex
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from jaxskill import runs
from jaxskill.answer import Location, Remarks, show_path, where
from jaxskill.errors import BadInput
from jaxskill.launch.process import describe_command
from jaxskill.launch.running import Outcome, Program, frame_location
from jaxskill.launch.settings import Launch
from jaxskill.launch.target import Target
from jaxskill.probe import diagnosis_records, frames, records
from jaxskill.rules import engine
from jaxskill.rules.evidence import Evidence

LONG_COMPILE_MS = 5000
ANNOTATED_SHARE, CONTEXT_LINES = 0.003, 3


class Job(TypedDict):
    size: int
    missing_ranks: list[int]
    killed_ranks: list[int]


class ProcessRow(TypedDict):
    id: int  # 0 is the script itself
    pid: int | None
    host: str | None
    rank: int | None
    command: str  # or the name that `multiprocessing` or Ray gave it
    backend: str | None  # null if it imported JAX and never used it
    wall_ms: float | None
    ended: Literal["exit", "stopped", "killed"]
    run_folder: str  # `diagnose` on it gives this process's own time account


class LiveProcess(TypedDict):
    pid: int
    command: str
    samples: int
    state: diagnosis_records.Doing | Literal["stuck"]
    doing: diagnosis_records.Doing  # in most samples, whether it is stuck or not
    location: Location | None


class _Optional(TypedDict, total=False):
    job: Job
    processes: list[ProcessRow]
    timed_process: int  # the `id` of the one that `time`, `summary`, `steady` and `training` describe
    live: LiveProcess


class Diagnosis(engine.Judgement, _Optional):
    run_folder: str
    program: Program | None  # null for --pid, and when jaxskill itself was killed before the program ended


def prepare() -> None:
    """Do what needs no evidence while the program runs, so that the answer follows soon after its end."""
    importlib.import_module("jaxskill.hlo")
    runs.prepare_to_decode(records, diagnosis_records)


def of_program(target: Target, launch: Launch, kinds: Sequence[str], outcome: Outcome) -> Diagnosis:
    if target.kind == "command" and not outcome.processes and outcome.program["exit_code"]:
        raise outcome.failure()
    every_run = [outcome.run, *outcome.processes]
    if stopped := outcome.program["stopped"]:
        stop = next(filter(None, (run.last(diagnosis_records.Stopped) for run in every_run)), None)
        at = f" at {where(stop.threads[0].stack[0])}" if stop and stop.threads[0].stack else ""
        launch.remarks.warn(
            "partial-run", f"The program was stopped ({stopped}){at}, so the findings cover what ran until then."
        )
    judgement = _judge_with_workers(outcome.run, kinds, launch.remarks)
    _warn_if_hooks_failed(every_run, launch.remarks)
    serious = [finding for finding in judgement["findings"] if finding["severity"] != "note"]
    if outcome.program["exit_code"] and "crash" not in kinds and not any(f["severity"] == "error" for f in serious):
        outcome.warn_if_failed()
    if runs.job_of(outcome.run):
        launch.remarks.suggest(
            "merge the findings of all ranks, once they have ended", "diagnose", launch.out or outcome.run_folder
        )
    elif serious:
        launch.remarks.suggest(
            "after the edit, check that the findings are gone", "diagnose", *launch.argv(), *target.argv()
        )
    elif judgement["summary"]["compiles"]:
        if (judgement["summary"]["compile_ms"] or 0) > max(LONG_COMPILE_MS, (outcome.program["wall_ms"] or 0) / 2):
            launch.remarks.suggest(
                "compiling took most of the run, so see what is compiled", "hlo-dot", *launch.argv(), *target.argv()
            )
        launch.remarks.suggest(
            "see the step op by op",
            "collect-profile",
            "--analyze",
            *launch.argv(),
            *target.argv(),
        )
    return _diagnosis(judgement, outcome.run_folder, outcome.program)


def _warn_if_hooks_failed(every_run: Sequence[runs.Run], remarks: Remarks) -> None:
    if any(run.last(records.HookFailed) for run in every_run):
        message = "Some checks did not work on this JAX, so having no finding proves little: see `not_checked`."
        remarks.warn("hook-failed", message)


def of_block(run: runs.Run, kinds: Sequence[str], seconds: float, remarks: Remarks) -> Diagnosis:
    """Judge what `jaxskill.watch` has recorded in this very process."""
    runtime = run.state(records.RUNTIME) or records.Runtime()
    program = Program(
        python=sys.executable,
        jax_version=runtime.jax_version,
        backend=runtime.backend,
        exit_code=None,
        signal=None,
        stopped=None,
        wall_ms=round(seconds * 1e3, 1),
        peak_rss_bytes=None,
        stdout_log="",
        stderr_log="",
        stdout_tail="",
        stderr_tail="",
    )
    run.update(program=program)
    _warn_if_hooks_failed([run], remarks)
    return _diagnosis(_judge(run, kinds, remarks), show_path(run.path), program)


def of_process(pid: int, launch: Launch, kinds: Sequence[str]) -> Diagnosis:
    from jaxskill import live

    return _of_samples(live.sample(pid, launch.timeout, launch.out, launch.remarks), kinds, launch.remarks)


def _of_samples(run: runs.Run, kinds: Sequence[str], remarks: Remarks) -> Diagnosis:
    sampled = run.state(diagnosis_records.LIVE)
    assert sampled is not None
    for child in sampled.children[:2]:
        remarks.suggest("sample a process below it that has JAX", "diagnose", f"--pid={child}")
    if sampled.has_jax is False:
        remarks.warn("no-jax-process", f"Process {sampled.pid} has not loaded JAX. One of its children may have.")
    live = LiveProcess(
        pid=sampled.pid,
        command=shlex.join(sampled.command)[:200],
        samples=sampled.samples,
        state="stuck" if sampled.is_in_one_call and sampled.doing != "compiling" else sampled.doing,
        doing=sampled.doing,
        location=frame_location(sampled.stack),
    )
    return {**_diagnosis(_judge(run, kinds, remarks), show_path(run.path), None), "live": live}


def on_target(target: Target, launch: Launch, kinds: Sequence[str], hardware: str, step: str | None) -> Diagnosis:
    """Judge the step as it compiles for hardware that need not be here. It does not run."""
    from jaxskill.fit import compiler, verdict

    attempt, outcome = compiler.compile_for("diagnose", target, launch, hardware, step)
    launch.remarks.add(verdict.advise_on_script(attempt))
    judgement = _judge(outcome.run, kinds, launch.remarks)
    if attempt.fits is False and not any(finding["severity"] == "error" for finding in judgement["findings"]):
        launch.remarks.warn("does-not-fit", f"The step does not fit {hardware}, beside the script's other arrays.")
    if target.kind != "function":
        options = ["--target", hardware, *(["--step", step] if step else [])]
        why = "see what holds the memory, and compile the edits that would save it"
        launch.remarks.suggest(why, "fit", "--plan", *options, *launch.argv(), *target.argv())
    return _diagnosis(judgement, outcome.run_folder, outcome.program)


def of_folder(folder: str, kinds: Sequence[str], remarks: Remarks) -> Diagnosis:
    opened = runs.open_all(folder, remarks)
    stored = [run for run in opened if run.manifest.get("task") == "diagnose" or Evidence(run).is_only_compiled]
    if not stored:
        raise BadInput("not-a-run-folder", f"{folder} was not written by diagnose.", "Pass the program itself.")
    ranks, size = runs.latest_job(stored)
    if len(ranks) < len(stored):
        remarks.warn(
            "several-runs",
            f"{folder} holds {len(stored)} runs. The newest launch was judged. For another, name its `run-N` folder, "
            f"or {runs.MANIFEST} in this folder for the first.",
        )
    first = next(iter(ranks.values()))
    if first.has_state(diagnosis_records.LIVE.name):
        return _of_samples(first, kinds, remarks)
    if size == 1 or runs.is_worker(first):
        if not (program := first.program):
            remarks.warn("partial-run", "This run has not ended, or was killed. The findings cover what it recorded.")
        return _diagnosis(_judge_with_workers(first, kinds, remarks), show_path(first.path), program)
    judgement = engine.merge({rank: _judge(run, kinds, Remarks()) for rank, run in ranks.items()}, "ranks")
    engine.explain_hang(judgement, {rank: Evidence(run) for rank, run in ranks.items()}, size)
    killed = [rank for rank, run in ranks.items() if not run.program or run.program.get("signal")]
    return {**_diagnosis(judgement, show_path(folder), first.program), "job": _job(size, ranks, killed, remarks)}


def _job(size: int, present: Collection[int], killed: list[int], remarks: Remarks) -> Job:
    job = Job(size=size, missing_ranks=[rank for rank in range(size) if rank not in present], killed_ranks=killed)
    for code, lost, what in (
        ("missing-rank", job["missing_ranks"], "left no record"),
        ("killed-rank", job["killed_ranks"], "were killed, or still run"),
    ):
        if lost:
            remarks.warn(code, f"{len(lost)} of {size} ranks {what}: {', '.join(map(str, lost[:20]))}.")
    return job


# A program of several processes


class _Merged(engine.Judgement, _Optional):
    pass


def _judge_with_workers(first: runs.Run, kinds: Sequence[str], remarks: Remarks) -> engine.Judgement:
    workers = runs.processes_of(first)
    is_command = (first.manifest.get("target") or {}).get("kind") == "command" and not runs.is_worker(first)
    if not workers:
        judgement = _judge(first, kinds, remarks)
        for gap in judgement["not_checked"] if is_command else ():
            gap["reason"] = "No Python process that imports JAX was seen below the command."
        return judgement
    everyone = {0: first, **workers}
    judgements = {number: _judge(run, kinds, remarks) for number, run in everyone.items()}
    work = {number: _jax_work_s(run) for number, run in everyone.items()}
    timed = max(workers if is_command else everyone, key=work.__getitem__)
    for number, judgement in judgements.items():
        if not work[number] and number != timed:  # it had nothing to check
            judgement["not_checked"] = []
    _drop_echoes(judgements, everyone, is_command=is_command)
    rows = {number: _process_row(number, run) for number, run in everyone.items() if number or not is_command}
    merged = cast(_Merged, engine.merge(judgements, "processes", timed))
    merged["processes"], merged["timed_process"] = sorted(rows.values(), key=lambda row: -work[row["id"]]), timed
    if killed := [str(number) for number, row in rows.items() if number and row["ended"] == "killed"]:
        message = "lost up to its last second, and the checks of gradients, state and indices that run at the end"
        remarks.warn("killed-process", f"A process that was killed has {message}: {', '.join(killed[:20])}.")
    _add_ranks(merged, rows, everyone, remarks)
    return merged


def _jax_work_s(run: runs.Run) -> float:
    """A process's CPU time, less its import of JAX. It is 0 for one that ran no JAX computation."""
    calls = run.state(records.CALLS)
    if calls is None or not (calls.dispatches or calls.compiles):
        return 0.0
    return max(calls.cpu_s - (calls.import_s or 0), calls.compile_s, 1e-3)


def _drop_echoes(judgements: dict[int, engine.Judgement], everyone: dict[int, runs.Run], *, is_command: bool) -> None:
    """A parent that waits for its workers is not stuck, and a command that fails with one has no crash of its own."""

    def is_wait(finding: engine.Finding) -> bool:
        return finding["kind"] == "stuck" and finding["evidence"]["where"] == "lock"

    stopped = [number for number, run in everyone.items() if run.last(diagnosis_records.Stopped)]
    is_anyone_busy = any(not any(map(is_wait, judgements[number]["findings"])) for number in stopped)
    blocked_workers = [one for number in stopped if number for one in judgements[number]["findings"] if is_wait(one)]
    for number, judgement in judgements.items():
        has_blocked_worker = number == 0 and any(one["location"] for one in blocked_workers)
        judgement["findings"] = [
            one
            for one in judgement["findings"]
            if not (is_wait(one) and (is_anyone_busy or has_blocked_worker or (number and not one["location"])))
        ]
    errors = (one for number in everyone if number for one in judgements[number]["findings"])
    if (is_command or not everyone[0].last(records.Crash)) and any(one["severity"] == "error" for one in errors):
        judgements[0]["findings"] = [one for one in judgements[0]["findings"] if one["kind"] != "crash"]


def _process_row(number: int, run: runs.Run) -> ProcessRow:
    process, job, program = run.state(records.PROCESS), runs.job_of(run), run.program or {}
    was_killed = process.ended is None and not program.get("stopped") if process else program.get("signal")
    target = run.manifest.get("target") or {}
    return ProcessRow(
        id=number,
        pid=process.pid if process else run.manifest.get("pid"),
        host=process.host if process else None,
        rank=job.rank if job else process.launcher_rank if process else None,
        command=describe_command(process) if process else target.get("path") or target.get("module") or "",
        backend=program.get("backend"),
        wall_ms=program.get("wall_ms"),
        ended="killed" if was_killed else "stopped" if program.get("stopped") else "exit",
        run_folder=show_path(run.path),
    )


def _add_ranks(merged: _Merged, rows: dict[int, ProcessRow], everyone: dict[int, runs.Run], remarks: Remarks) -> None:
    """A rank's own workers inherit its launcher's variables, so the first process with a rank is that rank."""
    jobs = {number: job for number in rows if (job := runs.job_of(everyone[number]))}
    by_rank: dict[int, int] = {}
    for number in list(jobs) or list(reversed(rows)):
        if (rank := rows[number]["rank"]) is not None:
            by_rank[rank] = number
    size = max([*(job.size for job in jobs.values()), max(by_rank, default=0) + 1])
    if size < 2:
        return
    for finding in merged["findings"]:
        ranks = (rows[number]["rank"] for number in finding["processes"] if number in rows)
        finding["ranks"] = sorted({rank for rank in ranks if rank is not None})
    evidence = {rank: Evidence(everyone[number]) for rank, number in by_rank.items()}
    if hang := engine.explain_hang(merged, evidence, size):
        hang["processes"] = sorted(by_rank[rank] for rank in hang["ranks"])
    killed = sorted(rank for rank, number in by_rank.items() if rows[number]["ended"] == "killed")
    merged["job"] = _job(size, by_rank, killed, remarks)


# One process


def _judge(run: runs.Run, kinds: Sequence[str], remarks: Remarks) -> engine.Judgement:
    evidence = Evidence(run)
    for path in process.own_code if (process := run.state(records.PROCESS)) else ():
        frames.claim(path)
    judgement, next_steps = engine.judge(evidence, kinds)
    remarks.add(next_steps)
    for at, _, _ in evidence.account.lines():
        evidence.sources.text(at.file)  # for the page's annotated source
    evidence.sources.store()
    cells = run.state(records.CELLS)
    return _in_cells(judgement, cells) if cells else judgement


def _in_cells(value: Any, cells: dict[str, records.Cell]) -> Any:
    """A judgement with `In[3]` in place of each name under which a live notebook compiled a cell."""
    if isinstance(value, list):
        return [_in_cells(item, cells) for item in value]
    if isinstance(value, dict):
        if cell := cells.get(str(value.get("file"))):
            line = value["line"] and value["line"] + cell.skipped_lines
            return {**value, "file": f"In[{cell.number}]", "line": line, "cell": cell.number}
        return {key: _in_cells(item, cells) for key, item in value.items()}
    for name, cell in cells.items() if isinstance(value, str) else ():
        for line in sorted(set(re.findall(rf"{re.escape(name)}:(\d+)", value) if name in value else ()), reverse=True):
            value = value.replace(f"{name}:{line}", f"In[{cell.number}]:{int(line) + cell.skipped_lines}")
    return value


def _diagnosis(judgement: engine.Judgement, folder: str, program: Program | None) -> Diagnosis:
    return cast("Diagnosis", {**judgement, "run_folder": folder, "program": program})


def series(answer: Diagnosis) -> dict[str, Any]:
    """What the HTML page charts, which is too long for the reply."""
    timed = (row["run_folder"] for row in answer.get("processes", ()) if row["id"] == answer["timed_process"])
    folder = Path(next(timed, answer["run_folder"]))
    is_shared_by_ranks = "job" in answer and "processes" not in answer
    evidence = Evidence(runs.open_all(folder if is_shared_by_ranks else folder / runs.MANIFEST)[-1])
    charts: dict[str, Any] = {}
    if len(samples := evidence.growth.samples) > 1:
        times, sizes = [sample.time_s * 1e3 for sample in samples], [sample.bytes for sample in samples]
        charts["memory_over_time"] = {"time_ms": times, "in_use_bytes": sizes}
    if evidence.calls and (step := evidence.calls.step):
        spans = itertools.pairwise(step.pace)
        means = [(last, (end - start) * 1e3 / (last - first)) for (first, start), (last, end) in spans]
        charts["pace"] = {"name": step.name, "points": means}
    charts["annotated"] = _annotated(evidence)
    return charts


def _annotated(evidence: Evidence) -> dict[str, list[tuple[int, str, dict[str, float]]]]:
    """The source as it ran, around the lines that took time. Each line has its milliseconds by activity."""
    files: dict[str, dict[int, dict[str, float]]] = {}
    for at, activity, seconds in evidence.account.lines():
        if seconds >= ANNOTATED_SHARE * evidence.wall_s:
            files.setdefault(at.file, {}).setdefault(at.line, {})[activity] = seconds * 1e3
    annotated = {}
    for file, spent in files.items():
        texts = evidence.sources.text(file).split("\n")
        shown = {line + offset for line in spent for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
        numbers = sorted(number for number in shown if 0 < number <= len(texts))
        annotated[show_path(file)] = [(number, texts[number - 1][:300], spent.get(number, {})) for number in numbers]
    return annotated
