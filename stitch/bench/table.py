"""A suite's report in the terminal."""

from rich.console import Console

from stitch.bench.results import Entry, SuiteReport
from stitch.report import wording
from stitch.report.terminal import say, table
from stitch.verify.peers import COMPILED


def show_suite(report: SuiteReport, console: Console) -> None:
    summary = report.summary
    if summary.timed:
        rows = [[entry.name, entry.verdict, entry.best_peer, *_figures(entry)] for entry in report.programs]
        figures = [
            "Peer",
            "stitch",
            "Speedup",
            "95% interval",
            "Over torch.compile",
            "Peak of eager's",
            "Build",
        ]
        console.print(table(["Program", "Verdict", "Best peer"], figures, rows))
    elif report.programs:
        rows = [[entry.name, entry.verdict, f"{entry.seconds:.0f} s"] for entry in report.programs]
        console.print(table(["Program", "Verdict"], ["Build"], rows))
    for entry in report.programs:
        if entry.verdict != "pass":
            say(console, f"{entry.name}: {entry.verdict}. {entry.reason}")
    if report.unfinished:
        say(console, f"Not finished by the deadline: {', '.join(report.unfinished)}.")
    if report.programs:
        correct = f"{summary.correct} of {summary.finished} ({summary.share_correct:.0%})"
        say(console, f"Correct: {correct}, on {report.programs[0].conditions}.", "bold")
    if summary.timed:
        faster = f"{summary.faster} of {summary.finished} ({summary.share_faster:.0%})"
        say(console, f"Faster than the best peer beyond noise: {faster}.", "bold")
        say(console, f"Geometric mean of the {summary.timed} timed: {summary.geometric_mean:.3f}×.", "bold")
    else:
        say(console, "Nothing was timed.")
    for note in report.notes:
        say(console, note)


def _figures(entry: Entry) -> list[str]:
    times = [wording.time(entry.peers.get(entry.best_peer)), wording.time(entry.us)]
    ratios = (
        [f"{entry.speedup:.3f}×", "{:.3f} to {:.3f}".format(*entry.interval)] if entry.interval else ["", ""]
    )
    compiled = entry.peers.get(COMPILED)
    ratios.append(f"{compiled / entry.us:.2f}×" if compiled and entry.us else "")
    ratios.append(wording.share(entry.peak_bytes, entry.eager_peak_bytes))
    return [*times, *ratios, f"{entry.seconds:.0f} s"]
