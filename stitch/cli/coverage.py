"""`stitch coverage`."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import console, working

_NAMES = "Libraries, or architectures such as 'transformers/qwen*'. By default, all that are installed."


def coverage(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help=_NAMES)] = None,
    build: Annotated[bool, typer.Option("--build", help="Also compile and verify each one.")] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="How many to try at once. By default, one a core.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="The limit for each.")] = 600,
    as_json: shared.Json = False,
) -> None:
    """Try small random instances of the architectures in transformers, diffusers and timm."""
    with working(as_json):
        os.environ["HF_HUB_OFFLINE"] = "1"  # A few default configs name a backbone on the Hub.
        if not build:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Export starts CUDA, which a forked child cannot use.
        from stitch.coverage.results import CoverageReport, Result, show
        from stitch.coverage.survey import choose, survey

        chosen = choose(names or [])

        def note(result: Result) -> None:
            print(f"{result.name}: {result.outcome}", file=sys.stderr, flush=True)

        results = survey(chosen, build, jobs or len(os.sched_getaffinity(0)), timeout, note)
        libraries = dict.fromkeys(["torch", *(name.partition("/")[0] for name in chosen)])
        versions = {library: version(library) for library in libraries}
        report = CoverageReport(level="build" if build else "plan", versions=versions, results=results)
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        show(report, console())
    raise typer.Exit(report.exit_status)
