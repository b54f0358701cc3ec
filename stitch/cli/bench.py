import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from stitch.cli import options as shared
from stitch.cli.output import console, finish, working
from stitch.errors import UsageError

DEFAULT_RESULTS = Path("build/bench.json")


class Redo(StrEnum):
    NONE = "none"
    FAILED = "failed"
    ALL = "all"


def bench(
    folder: Annotated[Path | None, typer.Argument(help="Programs, at any depth.", show_default=False)] = None,
    gemm: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Instead, time N fp16 matmuls beside cuBLASLt.")
    ] = None,
    results: Annotated[
        Path, typer.Option(metavar="FILE", help="Results to go on from, and to add to.")
    ] = DEFAULT_RESULTS,
    only: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Such as 'level3/1*'.")] = None,
    redo: Annotated[Redo, typer.Option(help="Which stored results to run again.")] = Redo.NONE,
    deadline: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop the whole run then.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For one program.")] = 900,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Programs at once. Default: one for two cores.")
    ] = None,
    keep: Annotated[Path | None, typer.Option(metavar="DIR", help="Write each build under this.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Verify with three draws, not all.")] = False,
    cluster: shared.Cluster = None,
    arch: shared.Arch = None,
    budget: shared.Budget = None,
    timing: shared.Timing = True,
    peers: shared.Peers = True,
    max_autotune: shared.MaxAutotune = False,
    frozen_peers: shared.FrozenPeers = True,
    device: shared.Device = None,
    dtype: shared.DType = None,
    tf32: shared.Tf32 = None,
    mode: shared.Mode = shared.ModeName.EVAL,
    assignments: shared.Set = None,
    no_sandbox: shared.NoSandbox = False,
    as_json: shared.Json = False,
) -> None:
    """Build every program in a folder, and compare each with its peers."""
    seconds = math.inf if deadline is None else deadline
    if gemm and not folder:
        _gemm(gemm, device and device.value, seconds, as_json)
    with working(as_json, f"What finished is in {results}. The same command goes on from there.") as progress:
        if gemm or not folder:
            raise UsageError(
                "There must be one thing to run.", "Give either a folder of programs or --gemm N."
            )
        from stitch.bench.suite import SuiteSettings, run_suite
        from stitch.bench.table import show_suite
        from stitch.driver.options import BuildOptions

        settings = SuiteSettings(
            program=shared.program_options(device, dtype, tf32, mode, assignments),
            # A stored time would not be this run's, and profilers would keep the GPU from other programs.
            build=BuildOptions.of(
                arch=arch,
                budget=budget,
                timing=timing,
                peers=peers,
                max_autotune=max_autotune,
                frozen_peers=frozen_peers and peers,
                quick=quick,
                cache=False,
                profile=False,
            ),
            results=results,
            only=only or (),
            redo=redo.value,
            jobs=jobs,
            deadline=seconds,
            timeout=timeout,
            keep=keep,
            cluster=cluster,
        )
        report = run_suite(folder, settings, progress)
    if as_json:
        finish(report, as_json)
    show_suite(report, console())
    raise typer.Exit(report.exit_status)


def results(
    file: Annotated[Path, typer.Argument(help="A file of results from `stitch bench`.")] = DEFAULT_RESULTS,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a bar chart.")] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Also give the speedup without these.")
    ] = None,
    mixed: Annotated[
        bool, typer.Option("--mixed", help="Take all rows from the last GPU, however they were measured.")
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Print a suite's stored results, with a row for each program."""
    with working(as_json):
        if markdown and as_json:
            raise UsageError("There can be one format.", "Give either --markdown or --json.")
        from stitch.bench.stored import plot_speedups, stored_report
        from stitch.bench.table import show_suite, suite_markdown

        report = stored_report(file, mixed, without or ())
        if plot:
            plot_speedups(report.programs, plot)
    if as_json:
        typer.echo(report.to_json(), nl=False)
    elif markdown:
        typer.echo(suite_markdown(report), nl=False)
    else:
        show_suite(report, console())


def _gemm(count: int, device: str | None, deadline: float, as_json: bool) -> NoReturn:
    with working(as_json) as progress:
        from stitch.bench.gemm_report import run_gemm_suite, show_gemm

        report = run_gemm_suite(count, device, deadline, progress)
    if as_json:
        finish(report, as_json)
    show_gemm(report, console())
    raise typer.Exit(report.exit_status)
