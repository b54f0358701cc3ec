"""`stitch cache`."""

from typing import Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import console, finish, working


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove what stitch wrote there.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Show what the cache holds, or clear it."""
    with working(as_json):
        from stitch.report.cache import cache_report
        from stitch.report.terminal import say

        report = cache_report(clear)
    if as_json:
        finish(report, as_json)
    for line in (*report.notes, *(f"{check.id}: {check.reason}" for check in report.checks)):
        say(console(), line)
