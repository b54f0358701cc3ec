"""How every command ends: its result on stdout, or a short message, and the right exit status."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, NoReturn

import typer

from stitch.errors import HarnessError, StitchError, memory_error

if TYPE_CHECKING:
    from rich.console import Console

    from stitch.progress import Progress
    from stitch.report.model import Report


class InterruptedByUser(StitchError):
    """Ctrl-C, or a polite kill."""

    exit_status = 130


@contextmanager
def working(as_json: bool, if_interrupted: str = "") -> Iterator[Progress]:
    """Runs a command's work with all its output on stderr, and turns any failure into an exit."""
    from rich.console import Console

    from stitch.progress import Progress

    try:
        with _stdout_to_stderr():
            yield Progress(None if as_json else Console(stderr=True))
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("STITCH_DEBUG"):
            traceback.print_exc()
        raise typer.Exit(print_failure(explained(error, if_interrupted), as_json)) from None


def console() -> Console:
    from rich.console import Console

    # A log file has no width, and 80 columns would fold every strategy.
    return Console(width=None if sys.stdout.isatty() else 140)


def finish(report: Report, as_json: bool) -> NoReturn:
    from stitch.report.terminal import show

    if as_json:
        sys.stdout.write(report.to_json())
    else:
        show(report, console())
    raise typer.Exit(report.exit_status)


def print_failure(error: StitchError, as_json: bool) -> int:
    if as_json:
        from stitch.report.model import Report

        sys.stdout.write(Report.of_error(error).to_json())
    else:
        typer.echo(f"{typer.style('error:', fg='red', bold=True)} {error}", err=True)
    return error.exit_status


def explained(error: BaseException, if_interrupted: str) -> StitchError:
    if isinstance(error, StitchError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return InterruptedByUser("Interrupted.", if_interrupted)
    if isinstance(error, OSError):
        return HarnessError(str(error), "Check the path, its permissions and the free space on its disk.")
    if lack := memory_error(error, "the command ran"):
        return lack
    place = traceback.extract_tb(error.__traceback__)[-1]
    return HarnessError(
        f"{type(error).__name__} at {os.path.basename(place.filename)}:{place.lineno}: {error}",
        "This is a bug in stitch. Run again with STITCH_DEBUG=1, and report the traceback.",
    )


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """A program may print, from Python or from C, and must not spoil the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
