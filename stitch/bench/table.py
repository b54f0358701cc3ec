"""A suite's table of programs and its closing lines, for the terminal or as Markdown."""

import re

from rich.console import Console

from stitch.bench.results import Entry, SuiteReport, Summary
from stitch.report import wording
from stitch.report.terminal import say, table

_FIGURES = ["Peer", "stitch", "Speedup", "95% interval", "Over torch.compile", "Peak of eager's", "Build"]


def show_suite(report: SuiteReport, console: Console) -> None:
    if report.programs:
        console.print(table(*_layout(report.programs)))
    for line in problems(report):
        say(console, line)
    for line in totals(report):
        say(console, line, "bold")
    for note in report.notes:
        say(console, note)


def suite_markdown(report: SuiteReport) -> str:
    words, figures, rows = _layout(report.programs)
    rule = ["---"] * len(words) + ["---:"] * len(figures)
    lines = [f"- {_escaped(line)}" for line in (*totals(report), *problems(report), *report.notes)]
    lines.append("")
    lines += [f"| {' | '.join(map(_escaped, row))} |" for row in ([*words, *figures], rule, *rows)]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"[\\|*`<\[]|\b_|_\b", r"\\\g<0>", text)


def _layout(entries: list[Entry]) -> tuple[list[str], list[str], list[list[str]]]:
    """The headings of the columns of words, those of the columns of figures, and the rows."""
    if any(entry.speedup for entry in entries):
        words, figures = ["Program", "Verdict", "Best peer"], _FIGURES
        rows = [_timed_row(entry) for entry in entries]
    elif any(entry.us for entry in entries):
        words, figures = ["Program", "Verdict"], ["stitch", "Build"]
        rows = [[x.name, x.verdict, wording.time(x.us), f"{x.seconds:.0f} s"] for x in entries]
    else:
        words, figures = ["Program", "Verdict"], ["Build"]
        rows = [[entry.name, entry.verdict, f"{entry.seconds:.0f} s"] for entry in entries]
    if len({entry.conditions for entry in entries}) > 1:
        figures = [*figures, "Run with"]
        for row, entry in zip(rows, entries, strict=True):
            row.append(entry.conditions.removeprefix(f"{entry.gpu}, "))
    return words, figures, rows


def _timed_row(entry: Entry) -> list[str]:
    times = [wording.time(entry.peers.get(entry.best_peer)), wording.time(entry.us)]
    ratios = (
        [f"{entry.speedup:.3f}×", "{:.3f} to {:.3f}".format(*entry.interval)] if entry.interval else ["", ""]
    )
    ratios.append(f"{entry.over_compile:.2f}×" if entry.over_compile else "")
    ratios.append(wording.share(entry.peak_bytes, entry.eager_peak_bytes))
    return [entry.name, entry.verdict, entry.best_peer, *times, *ratios, f"{entry.seconds:.0f} s"]


def problems(report: SuiteReport) -> list[str]:
    """The lines that name programs: those that failed, lacked a peer, are slower or did not finish."""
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
    if slower := [f"{x.name} ({x.speedup:.2f}×)" for x in report.programs if x.is_slower]:
        lines.append(f"Slower than the best peer: {', '.join(slower)}.")
    if report.unfinished:
        lines.append(f"Not finished by the deadline: {', '.join(report.unfinished)}.")
    return lines


def shared_conditions(entries: list[Entry]) -> str:
    """How all the entries were measured, or only on which GPU if that is all that they share."""
    first = entries[0]
    return first.conditions if all(x.conditions == first.conditions for x in entries) else first.gpu


def totals(report: SuiteReport) -> list[str]:
    """The summary, in words."""
    summary, lines = report.summary, []
    if report.programs:
        correct = f"{summary.correct} of {summary.finished} ({summary.share_correct:.0%})"
        lines.append(f"Correct: {correct}, on {shared_conditions(report.programs)}.")
    if summary.median_seconds is not None:
        lines.append(f"The median build of those took {summary.median_seconds:.0f} s.")
    if not summary.timed:
        is_alone = any(entry.us for entry in report.programs)
        return [*lines, "Nothing was timed beside a peer." if is_alone else "Nothing was timed."]
    faster = f"{summary.faster} of {summary.finished} ({summary.share_faster:.0%})"
    slower = f"{summary.slower} of {summary.finished} ({summary.share_slower:.0%})"
    lines.append(f"Faster than the best peer beyond noise: {faster}. Slower: {slower}.")
    lines.append(f"Speedup of the {summary.timed} timed: {averages(summary)}.")
    if mean := summary.geometric_mean_over_compile:
        both = _mean_and_median(mean, summary.median_speedup_over_compile)
        lines.append(f"Over torch.compile without a CUDA graph: {both}.")
    return lines


def averages(summary: Summary) -> str:
    """The speedup over the best peers, in words."""
    return _mean_and_median(summary.geometric_mean, summary.median_speedup)


def _mean_and_median(mean: float | None, median: float | None) -> str:
    return f"geometric mean {mean:.3f}×, median {median:.3f}×"
