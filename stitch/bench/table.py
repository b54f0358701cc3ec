"""A suite's table and closing lines, and how the terminal shows them."""

from rich.console import Console

from stitch.bench.results import Entry, SuiteReport
from stitch.report import wording
from stitch.report.terminal import say, table

NAMES = ["Program", "Verdict", "Best peer"]
FIGURES = ["Peer", "stitch", "Speedup", "95% interval", "Over torch.compile", "Peak of eager's", "Build"]


def show_suite(report: SuiteReport, console: Console) -> None:
    if report.summary.timed:
        console.print(table(NAMES, FIGURES, list(map(timed_row, report.programs))))
    elif report.programs:
        rows = [[entry.name, entry.verdict, f"{entry.seconds:.0f} s"] for entry in report.programs]
        console.print(table(["Program", "Verdict"], ["Build"], rows))
    for line in problems(report):
        say(console, line)
    for line in totals(report):
        say(console, line, "bold")
    for note in report.notes:
        say(console, note)


def timed_row(entry: Entry) -> list[str]:
    times = [wording.time(entry.peers.get(entry.best_peer)), wording.time(entry.us)]
    ratios = (
        [f"{entry.speedup:.3f}×", "{:.3f} to {:.3f}".format(*entry.interval)] if entry.interval else ["", ""]
    )
    ratios.append(f"{entry.over_compile:.2f}×" if entry.over_compile else "")
    ratios.append(wording.share(entry.peak_bytes, entry.eager_peak_bytes))
    return [entry.name, entry.verdict, entry.best_peer, *times, *ratios, f"{entry.seconds:.0f} s"]


def problems(report: SuiteReport) -> list[str]:
    lines = [f"{x.name}: {x.verdict}. {x.reason}" for x in report.programs if x.verdict != "pass"]
    lines += [
        f"{x.name} was timed without {' and '.join(x.failed_peers)}."
        for x in report.programs
        if x.failed_peers
    ]
    lines += [
        f"{x.name} ignores its inputs, so the means leave it out."
        for x in report.programs
        if x.ignores_inputs
    ]
    if report.unfinished:
        lines.append(f"Not finished by the deadline: {', '.join(report.unfinished)}.")
    return lines


def shared_conditions(entries: list[Entry]) -> str:
    first = entries[0]
    return first.conditions if all(x.conditions == first.conditions for x in entries) else first.gpu


def totals(report: SuiteReport) -> list[str]:
    summary, lines = report.summary, []
    if report.programs:
        correct = f"{summary.correct} of {summary.finished} ({summary.share_correct:.0%})"
        lines.append(f"Correct: {correct}, on {shared_conditions(report.programs)}.")
    if summary.median_seconds is not None:
        lines.append(f"The median build of those took {summary.median_seconds:.0f} s.")
    if not summary.timed:
        return [*lines, "Nothing was timed."]
    faster = f"{summary.faster} of {summary.finished} ({summary.share_faster:.0%})"
    lines.append(f"Faster than the best peer beyond noise: {faster}.")
    lines.append(f"Geometric mean of the {summary.timed} timed: {summary.geometric_mean:.3f}×.")
    if summary.geometric_mean_over_compile:
        lines.append(f"Over torch.compile without a CUDA graph: {summary.geometric_mean_over_compile:.3f}×.")
    return lines
