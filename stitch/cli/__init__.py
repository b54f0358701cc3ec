"""The `stitch` command. Each command imports its work when it runs, so that --help needs no PyTorch."""

import io
import os
import signal
import sys

import typer

from stitch.cli import bench, build, cache, coverage, doctor, plan, profile, score, task, train, verify
from stitch.cli.output import print_failure
from stitch.errors import UsageError

app = typer.Typer(
    help="Turns a whole PyTorch model into one verified CUDA extension.",
    no_args_is_help=True,
    add_completion=False,
    # Help as plain text. Loading rich for it takes as long as all the rest.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    build.build,
    verify.verify,
    plan.plan,
    profile.profile,
    bench.bench,
    bench.results,
    coverage.coverage,
    task.task,
    task.submit,
    task.mcp,
    task.skill,
    score.score,
    doctor.doctor,
    cache.cache,
):
    app.command()(command)
app.add_typer(train.app, name="train")


def main() -> None:
    # A polite kill unwinds as Ctrl-C does, so that workers end and nothing is left half written.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    as_json = "--json" in sys.argv[1:]
    _allow_unicode(as_json)
    if not as_json:
        app(prog_name="stitch")
        return
    try:
        sys.exit(app(prog_name="stitch", standalone_mode=False))
    except Exception as error:
        # The class of typer's own usage errors has moved between its versions.
        if not hasattr(error, "format_message"):
            raise
        sys.exit(print_failure(UsageError(error.format_message(), "See stitch --help."), as_json=True))


def _allow_unicode(as_json: bool) -> None:
    """Reports and paths hold µs and the user's own names, which the locale may lack."""
    if sys.getfilesystemencoding() == "ascii":
        arguments = [sys.executable, "-X", "utf8", "-m", "stitch", *sys.argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"PYTHONUTF8": "1"})
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if as_json else None, errors="backslashreplace")
