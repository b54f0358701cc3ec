"""Reports and plots a file of results, for `stitch results`. It needs no GPU, and runs no program."""

from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from stitch.bench.results import Entry, SuiteReport, SuiteResults, Summary
from stitch.bench.table import averages, shared_conditions
from stitch.errors import UsageError


def stored_report(path: Path, mixed: bool = False, without: Sequence[str] = ()) -> SuiteReport:
    """The report on a file's latest entries. A note gives the speedup `without` the programs that match."""
    results = SuiteResults.read(path)
    if not results.entries:
        raise UsageError(f"There are no results in {path}.", "Name the file that `stitch bench` wrote.")
    entries, notes = results.latest(mixed), []
    for pattern in without:
        if not any(fnmatch(entry.name, pattern) for entry in entries):
            raise UsageError(f"No program matches {pattern}.", "Check the pattern given to --without.")
    rest = Summary.of([x for x in entries if not any(fnmatch(x.name, pattern) for pattern in without)])
    if without and rest.timed:
        notes.append(f"Without {', '.join(without)}, of {rest.timed} timed: {averages(rest)}.")
    if left_out := {entry.name for entry in results.entries} - {entry.name for entry in entries}:
        notes.append(f"Programs left out, as they were measured under other conditions: {len(left_out)}.")
    if (versions := len({entry.stitch for entry in entries})) > 1:
        notes.append(f"The rows are from {versions} versions of stitch.")
    return SuiteReport.of_entries(entries, [], notes)


def plot_speedups(entries: list[Entry], path: Path) -> None:
    """Writes a bar chart of the timed programs, in the format that the path's suffix names."""
    if path.suffix not in (".svg", ".png", ".pdf"):
        raise UsageError(f"Cannot plot to {path}.", "Give --plot a name that ends in .svg, .png or .pdf.")
    if not any(entry.speedup for entry in entries):
        raise UsageError("There is no timed program to plot.", "Run `stitch bench` on a GPU first.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs matplotlib.", "Run `pip install matplotlib`.") from None

    timed = sorted((entry for entry in entries if entry.speedup), key=lambda entry: entry.speedup or 0)
    figure = Figure(figsize=(9, 1.4 + 0.19 * len(timed)), layout="constrained")
    axes, places = figure.subplots(), range(len(timed))
    axes.barh(places, [(x.speedup or 1) - 1 for x in timed], left=1, label="over the best peer")
    dots = [(x.over_compile, at) for at, x in enumerate(timed) if x.over_compile]
    if dots:
        axes.plot(*zip(*dots, strict=True), "k.", label="over torch.compile without a CUDA graph")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(places, [entry.name[:48] for entry in timed], fontsize=8, parse_math=False)
    axes.set(ylim=(-1, len(timed)), xlabel=f"Speedup on {shared_conditions(timed)}")
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path)
