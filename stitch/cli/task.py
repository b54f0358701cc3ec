"""`stitch task`."""

from pathlib import Path
from typing import Annotated

import typer

from stitch.cli.output import working


def task(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `stitch build` wrote.")],
    step: Annotated[str, typer.Argument(help="The name of one of its steps.")],
) -> None:
    """Print the Coder's prompt for one step. Edit its file, then run `stitch verify DIR`."""
    with working(as_json=False):
        from stitch.driver.task import task_text

        text = task_text(directory, step)
    typer.echo(text, nl=False)
