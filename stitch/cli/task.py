"""The commands for a coding agent: `stitch task`, `submit`, `mcp` and `skill`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import working
from stitch.startup import long_lived_imports, starting_gpu

Directory = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `stitch build` wrote.")]
_STEPS = "Names of its steps, or a range FIRST..LAST."


def task(
    directory: Directory,
    steps: Annotated[list[str] | None, typer.Argument(metavar="[STEP]...", help=_STEPS)] = None,
    kernels: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also list what is kept here.")
    ] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Also list what was tried here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Print the Coder's prompt for one step that replaces these. Without steps, rank what can be saved."""
    with working(as_json):
        from stitch.driver.task import ranking, ranking_text, task_text

        if steps:
            text = task_text(directory, *steps, kernels=kernels, log=log)
            text = json.dumps({"prompt": text}) + "\n" if as_json else text
        else:
            text = ranking(directory).model_dump_json(indent=1) + "\n" if as_json else ranking_text(directory)
    typer.echo(text, nl=False)


def submit(
    directory: Directory,
    steps: Annotated[list[str], typer.Argument(metavar="STEP...", help=_STEPS)],
    candidate: Annotated[Path, typer.Option(metavar="FILE.cu", help="The file that replaces those steps.")],
    kernels: Annotated[Path, typer.Option(metavar="FOLDER", help="Where a winner is kept.")],
    program: Annotated[Path | None, typer.Option(help="Judge against this, not the stored graph.")] = None,
    author: Annotated[str, typer.Option(metavar="NAME", help="Who wrote it, for the file's stamp.")] = "",
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep it unless it fails: also if it loses, or cannot run here.")
    ] = False,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the attempt to this JSONL log.")
    ] = None,
    profile: Annotated[bool, typer.Option(help="On a GPU, collect NCU's counters.")] = True,
    device: shared.Device = None,
    no_sandbox: shared.NoSandbox = False,
    as_json: shared.Json = False,
) -> None:
    """Judge a kernel, race it against the steps that it replaces, and keep a winner. Never changes DIR."""
    where = device and device.value
    with working(as_json) as progress:
        from stitch.verify.client.prespawn import Workers

        # The worker imports PyTorch while this process does.
        with Workers(where) as workers:
            with progress.stage("start"), long_lived_imports(), starting_gpu(where):
                from stitch.driver import submit as driver
            submission = driver.Submission(
                directory, steps, candidate, kernels, program, where, author, profile, keep, log
            )
            answer = driver.submit(submission, progress, workers)
    sys.stdout.write(answer.to_json() if as_json else answer.text())
    raise typer.Exit(answer.exit_status)


def mcp() -> None:
    """Serve build, task and submit to a coding agent over MCP, on standard input and output."""
    with working(as_json=False):
        from stitch.cli.mcp_server import make_server

        server = make_server()
    server.run("stdio")


def skill(
    folder: Annotated[
        Path | None, typer.Argument(help="A coding agent's folder of skills, such as .claude/skills.")
    ] = None,
) -> None:
    """Install the skill that teaches a coding agent these commands. Without a folder, print it."""
    with working(as_json=False):
        from stitch.agents.skill import install, skill_text

        text = f"Wrote {install(folder)}.\n" if folder else skill_text()
    typer.echo(text, nl=False)
