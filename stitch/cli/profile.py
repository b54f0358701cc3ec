"""`stitch profile`."""

from pathlib import Path
from typing import Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import console, finish, working


def profile(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `stitch build` wrote.")],
    program: Annotated[
        Path | None, typer.Option(help="Take the inputs from this program. Default: the build's own.")
    ] = None,
    no_sandbox: shared.NoSandbox = False,
    as_json: shared.Json = False,
) -> None:
    """Time a build's steps on the GPU, and show what Nsys and NCU say holds each back."""
    with working(as_json) as progress:
        from stitch.driver.inspection import profile_build
        from stitch.report.terminal import show_profile

        report = profile_build(directory, program, progress)
    if as_json:
        finish(report, as_json)
    show_profile(report, console())
