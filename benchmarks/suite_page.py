"""Turns a file of results from `stitch bench` into a Markdown page, with a row for each program and a plot.

    python benchmarks/suite_page.py level3.json docs/level3.md --without '3[4-9]_*' --without '4[0-2]_*'

The plot is an SVG file beside the page. It needs no GPU.
"""

import argparse
import re
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import quote

from matplotlib.figure import Figure

from stitch.bench.results import Entry, SuiteReport, SuiteResults, Summary
from stitch.bench.suite import natural_key
from stitch.bench.table import FIGURES, NAMES, problems, shared_conditions, timed_row, totals
from stitch.errors import StitchError, UsageError


def latest_entries(path: Path, mixed: bool = False) -> list[Entry]:
    """The last result of each program, among those measured as the file's last one was.

    If they may be `mixed`, the same GPU is enough.
    """

    def kind(entry: Entry) -> str:
        return entry.gpu if mixed else entry.conditions

    entries = SuiteResults.read(path).entries
    latest = {entry.name: entry for entry in entries if kind(entry) == kind(entries[-1])}
    if not any(entry.speedup for entry in latest.values()):
        raise UsageError(f"{path} has no timed program.", "Run `stitch bench --results` on a GPU first.")
    return sorted(latest.values(), key=lambda entry: natural_key(entry.name))


def page(entries: list[Entry], plot_name: str, without: list[str]) -> str:
    report = SuiteReport.of_entries(entries, [], [])
    lines = [*totals(report), *problems(report)]
    kept = [entry for entry in entries if not any(fnmatch(entry.name, pattern) for pattern in without)]
    if without and (rest := Summary.of(kept)).timed:
        lines.append(f"Without {', '.join(without)}: {rest.geometric_mean:.3f}× over {rest.timed} programs.")
    if (versions := len({entry.stitch for entry in entries})) > 1:
        lines.append(f"The rows are from {versions} versions of stitch.")
    header, body = [*NAMES, *FIGURES], list(map(timed_row, entries))
    if len({entry.conditions for entry in entries}) > 1:
        header.append("Run with")
        for row, entry in zip(body, entries, strict=True):
            row.append(entry.conditions.removeprefix(f"{entry.gpu}, "))
    rows = [header, ["---"] * len(header), *body]
    parts = [
        "\n".join(f"- {escaped(line)}" for line in lines),
        f"![The speedup of each program]({quote(plot_name)})",
        "\n".join(f"| {' | '.join(map(escaped, row))} |" for row in rows),
    ]
    return "\n\n".join(parts) + "\n"


def escaped(text: str) -> str:
    return re.sub(r"[\\|*`<\[]|\b_|_\b", r"\\\g<0>", text)


def plot(entries: list[Entry]) -> Figure:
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
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("page", type=Path)
    parser.add_argument("--without", action="append", default=[], help="Also give the mean without these.")
    parser.add_argument("--mixed", action="store_true", help="Take rows of any budget and kind of checks.")
    arguments = parser.parse_args()
    if arguments.page.suffix != ".md":
        parser.error("the page's name must end in .md")
    try:
        entries = latest_entries(arguments.results, arguments.mixed)
        picture = arguments.page.with_suffix(".svg")
        plot(entries).savefig(picture, metadata=dict.fromkeys(["Date", "Creator"]))
        arguments.page.write_text(page(entries, picture.name, arguments.without), encoding="utf-8")
    except (StitchError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
