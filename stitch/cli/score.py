"""`stitch score`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import working
from stitch.errors import StitchError, UsageError


def score(
    target: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR|PROGRAM", help="A build, or with --candidate a program.", show_default=False
        ),
    ] = None,
    step: Annotated[str | None, typer.Option(help="The step of DIR that --candidate replaces.")] = None,
    candidate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A step's .cu, or a ModelNew.")
    ] = None,
    batch: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="Tasks, each with a completion.")
    ] = None,
    rubric: Annotated[
        str | None, typer.Option(metavar="FILE", help="Or default, table, stepped or naive.")
    ] = None,
    program: Annotated[
        Path | None, typer.Option(help="Judge DIR against this, not its stored graph.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat an earlier run's draws.")] = None,
    cluster: shared.Cluster = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    tf32: shared.Tf32 = None,
    mode: Annotated[shared.ModeName | None, typer.Option(help="Default: the build's, or eval.")] = None,
    assignments: shared.Set = None,
    allow_fallback: Annotated[
        bool, typer.Option("--allow-fallback", help="Always on here: partial work scores low.")
    ] = False,
    no_sandbox: shared.NoSandbox = False,
    as_json: shared.Json = False,
) -> None:
    """Give a candidate its reward, and each dimension of the rubric with its evidence."""
    with working(as_json):
        from stitch.driver.score import task_to_score
        from stitch.report.wording import sandbox_notes
        from stitch.rubrics.report import ScoreReport
        from stitch.rubrics.reward import Reward
        from stitch.rubrics.tasks import read_tasks

        try:
            options = shared.program_options(device, dtype, tf32, mode or shared.ModeName.EVAL, assignments)
            flags = {"dtype": dtype, "tf32": tf32, "mode": mode, "overrides": assignments}
            given = options.model_dump(include={name for name, x in flags.items() if x not in (None, [])})
            if batch and (target or step or candidate or program or given):
                raise UsageError(
                    "--batch takes its programs and their options from its lines.", "Pass it alone."
                )
            tasks = read_tasks(batch) if batch else [task_to_score(target, step, candidate, program, given)]
            if batch and (bare := [n for n, task in enumerate(tasks, 1) if task.completion is None]):
                raise UsageError(
                    f"Task {bare[0]} of {batch} has no field completion.", "Put the reply in it."
                )
            with Reward(rubric, device and device.value, cluster, seed=seed) as reward:
                if batch:
                    report = ScoreReport.of_batch(reward(tasks, [task.completion or "" for task in tasks]))
                else:
                    report = ScoreReport.of_score(reward.of_file(tasks[0], candidate))
            if report.error:
                raise _error(report.error.cause, report.error.exit_status)
        except StitchError as error:
            if not as_json:
                raise
            # So that the report has its `reward` on every exit status.
            report = ScoreReport.of_error(error)
        report.notes += sandbox_notes()
    sys.stdout.write(
        report.to_json() if as_json else "".join(f"{line}\n" for line in (*report.lines(), *report.notes))
    )
    raise typer.Exit(report.exit_status)


def _error(cause: str, exit_status: int) -> StitchError:
    return UsageError(cause) if exit_status == UsageError.exit_status else StitchError(cause)
