from typing import Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import console, finish, working


def plan(
    program: shared.Program,
    arch: shared.Arch = None,
    allow_fallback: shared.AllowFallback = False,
    device: shared.Device = None,
    dtype: shared.DType = None,
    tf32: shared.Tf32 = None,
    mode: shared.Mode = shared.ModeName.EVAL,
    assignments: shared.Set = None,
    as_yaml: Annotated[bool, typer.Option("--yaml", help="Print the whole plan, as in plan.yaml.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Show a program's steps, each with its reason and its floor. Nothing is compiled."""
    with working(as_json) as progress:
        from stitch.artifact.documents import plan_yaml
        from stitch.driver.inspection import plan_program
        from stitch.frontend.program.load import load_program
        from stitch.report.terminal import show_plan

        loaded = load_program(program, shared.program_options(device, dtype, tf32, mode, assignments))
        whole, report = plan_program(loaded, arch, progress, allow_fallback)
    if as_json:
        finish(report, as_json)
    if as_yaml:
        typer.echo(plan_yaml(whole), nl=False)
    else:
        show_plan(report, console())
