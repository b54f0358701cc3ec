"""`stitch coverage`."""

import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, get_args

import typer

from stitch.cli import options as shared
from stitch.cli.bench import Redo
from stitch.cli.output import console, working

_NAMES = "Libraries, or architectures such as 'transformers/qwen*'. By default, all that are installed."


def coverage(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help=_NAMES)] = None,
    build: Annotated[bool, typer.Option("--build", help="Also compile and verify each one.")] = False,
    device: shared.Device = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only N that have an instance, by a fixed rule.")
    ] = None,
    results: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep each result here, and skip those that it has.")
    ] = None,
    redo: Annotated[Redo, typer.Option(help="Which stored results to run again.")] = Redo.NONE,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="How many to try at once. By default, one a core.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="The limit for each.")] = 600,
    as_json: shared.Json = False,
) -> None:
    """Try small random instances of the architectures in transformers, diffusers and timm."""
    with working(as_json):
        os.environ["HF_HUB_OFFLINE"] = "1"  # A few default configs name a backbone on the Hub.
        if not build or device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Export would start CUDA in every process.
        from stitch.coverage.results import CoverageReport, Outcome, Result, show
        from stitch.coverage.survey import choose, in_sample_order, sampled, survey
        from stitch.runtime.extension import resolve_device

        runs_on = resolve_device(device if build else "cpu").type
        chosen = choose(names or [])
        libraries = dict.fromkeys(["torch", *(name.partition("/")[0] for name in chosen)])
        versions = {library: version(library) for library in libraries}
        report = CoverageReport(
            level="build" if build else "plan", device=runs_on, versions=versions, results=[]
        )
        known = {result.name: result for result in report.earlier(results)} if results else {}
        kept = {Redo.NONE: get_args(Outcome), Redo.FAILED: ("right", "no instance"), Redo.ALL: ()}[redo]
        done = {name: result for name, result in known.items() if result.outcome in kept}
        chosen = in_sample_order(chosen, names or []) if sample else chosen

        def note(result: Result) -> None:
            known[result.name] = done[result.name] = result
            if results:
                report.model_copy(update={"results": list(known.values())}).write(results)
            print(f"{result.name}: {result.outcome}", file=sys.stderr, flush=True)

        def wanted() -> list[str]:
            return [name for name in sampled(chosen, done, sample) if name not in done]

        survey(wanted, build, jobs or len(os.sched_getaffinity(0)), timeout, note)
        report.results = [done[name] for name in sampled(chosen, done, sample)]
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        show(report, console())
    raise typer.Exit(report.exit_status)
