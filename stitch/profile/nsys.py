"""Traces the driver with Nsight Systems, and reads the SQLite export."""

import sqlite3
from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from stitch.profile.driver import CALL_RANGE
from stitch.profile.results import KernelLaunch, Timeline
from stitch.profile.tools import ProfilerError, ToolRunner, find_nsys, keep_captures, output_tail


class _Event(NamedTuple):
    """An interval in nanoseconds. A call on the host and its work on the device share a `correlation`."""

    start: int
    end: int
    name: str
    correlation: int

    @property
    def us(self) -> float:
        return (self.end - self.start) / 1e3

    def holds(self, other: "_Event") -> bool:
        return self.start <= other.start <= self.end


def trace(runner: ToolRunner, driver: Sequence[str], steps: Collection[str]) -> Timeline:
    """The timeline of one call. `driver` is the command to trace, and `steps` name its NVTX ranges."""
    nsys, folder = find_nsys(), runner.folder
    report, export = folder / "nsys.nsys-rep", folder / "nsys.sqlite"
    options = ["--trace=cuda,nvtx", "--cuda-graph-trace=node", "--sample=none", "--cpuctxsw=none"]
    options += ["--capture-range=cudaProfilerApi", "--capture-range-end=stop", "--force-overwrite=true"]
    _, output = runner.run(nsys, "profile", *options, f"--output={folder / 'nsys'}", *driver)
    if not report.exists():
        if report.with_suffix(".qdstrm").exists():
            raise ProfilerError(
                "nsys traced the call, but could not write its report.",
                "Its importer needs libdw.so.1: install libdw1 and libelf1.",
            )
        raise ProfilerError(f"nsys wrote no report: {output_tail(output)}")
    status, output = runner.run(
        nsys, "export", "--type=sqlite", "--force-overwrite=true", f"--output={export}", report
    )
    keep_captures(report, export)
    if status != 0 or not export.exists():
        raise ProfilerError(f"nsys could not export its report: {output_tail(output)}")
    return read_export(export, steps)


def read_export(path: Path, steps: Collection[str]) -> Timeline:
    """The timeline in a SQLite export."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            ranges = _events(database, "NVTX_EVENTS", f"coalesce(text, {_string('textId')})", "0")
            calls = _events(database, "CUPTI_ACTIVITY_KIND_RUNTIME", _string("nameId"))
            kernels = _events(database, "CUPTI_ACTIVITY_KIND_KERNEL", _string("shortName"))
            copies = _events(database, "CUPTI_ACTIVITY_KIND_MEMCPY", "'copy'")
            copies += _events(database, "CUPTI_ACTIVITY_KIND_MEMSET", "'memset'")
    except sqlite3.Error as error:
        raise ProfilerError(f"The export of nsys could not be read: {error}.") from None

    def launched_in(span: _Event, work: list[_Event]) -> list[_Event]:
        # The device runs behind the host, so work belongs to the range that holds its launch.
        correlations = {call.correlation for call in calls if span.holds(call)}
        return [event for event in work if event.correlation in correlations]

    work = sorted(kernels + copies)
    launches = [
        KernelLaunch(step=span.name, name=event.name, us=event.us)
        for span in ranges
        if span.name in steps
        for event in launched_in(span, work)
    ]
    whole = next((span for span in ranges if span.name == CALL_RANGE), None)
    if whole is None or not (replayed := launched_in(whole, work)):
        raise ProfilerError(
            "nsys recorded no work on the GPU.", "Check that this nsys is as new as the CUDA driver."
        )
    replayed_copies = launched_in(whole, copies)
    return Timeline(
        launches=launches,
        span_us=(max(event.end for event in replayed) - replayed[0].start) / 1e3,
        gap_us=_idle_ns(replayed) / 1e3,
        kernels=len(replayed) - len(replayed_copies),
        copies=len(replayed_copies),
        copy_us=sum(event.us for event in replayed_copies),
        syncs=sum(whole.holds(call) and "Synchronize" in call.name for call in calls),
    )


def _string(column: str) -> str:
    """SQL for the text of an interned string."""
    return f"(SELECT value FROM StringIds WHERE id = {column})"


def _events(
    database: sqlite3.Connection, table: str, name: str, correlation: str = "correlationId"
) -> list[_Event]:
    # The export leaves out the tables that would be empty.
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone():
        return []
    query = f"SELECT start, end, coalesce({name}, ''), {correlation} FROM {table} WHERE end IS NOT NULL"
    return sorted(_Event(*row) for row in database.execute(query))


def _idle_ns(work: list[_Event]) -> int:
    """The time in which no event ran. Kernels overlap under PDL, so a gap starts at the latest end so far."""
    idle, busy_until = 0, work[0].start
    for event in work:
        idle += max(0, event.start - busy_until)
        busy_until = max(busy_until, event.end)
    return idle
