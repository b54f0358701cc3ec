"""`stitch plan`."""

from typing import Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import console, finish, working


def _list_passes(asked: bool) -> None:
    if asked:
        from stitch.passes.pipeline import PASSES

        for each in PASSES:
            typer.echo(f"{each.name:21}{'optional' if each.optional else 'required':10}{each.summary}")
        raise typer.Exit


ListPasses = Annotated[
    bool,
    typer.Option(
        "--list-passes", callback=_list_passes, is_eager=True, help="List the graph passes, and stop."
    ),
]
DumpAfter = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Print the graph after this pass, on stderr.")
]


def plan(
    program: shared.Program,
    arch: shared.Arch = None,
    allow_fallback: shared.AllowFallback = False,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    tf32: shared.Tf32 = None,
    mode: shared.Mode = shared.ModeName.EVAL,
    assignments: shared.Set = None,
    list_passes: ListPasses = False,
    dump_after: DumpAfter = None,
    disable_passes: shared.DisablePass = None,
    as_yaml: Annotated[bool, typer.Option("--yaml", help="Print the whole plan, as in plan.yaml.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Show a program's steps, floors and memory. Nothing is compiled, and no weight is allocated."""
    with working(as_json) as progress:
        from stitch.artifact.documents import plan_yaml
        from stitch.driver.inspection import plan_program
        from stitch.report.terminal import show_plan

        options = shared.program_options(device, dtype, tf32, mode, assignments, quantize=quantize)
        whole, report = plan_program(
            program, options, arch, progress, allow_fallback, disable_passes or (), dump_after or ()
        )
    if as_json:
        finish(report, as_json)
    if as_yaml:
        typer.echo(plan_yaml(whole), nl=False)
    else:
        show_plan(report, console())
