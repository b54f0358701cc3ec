"""A report as tables in the terminal. Every string goes in as `Text`, since shapes look like markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stitch.profile.results import Profile
from stitch.report import wording
from stitch.report.model import Report, StepRow
from stitch.verify.results import Timing

MAX_ROWS = 30
COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "error": "red"}


def show(report: Report, console: Console) -> None:
    if report.steps:
        console.print(steps_table(report.steps))
    if report.timing and report.speedup is not None:
        console.print(peers_table(report.timing))
    say(console, wording.headline(report), style=f"bold {COLOURS[report.verdict]}")
    for check in report.problems:
        say(console, f"  {check}\n  {check.advice}".rstrip())
    for line in wording.summary(report):
        say(console, line)
    if report.folder:
        say(console, f"Wrote {report.folder} in {report.seconds.get('total', 0):.0f} s.")


def show_plan(report: Report, console: Console) -> None:
    rows = [
        [
            s.name,
            s.strategy,
            s.reason,
            f"{s.flops / 1e9:.2f}",
            f"{s.bytes / 1e6:.2f}",
            wording.time(s.floor_us),
        ]
        for s in report.steps
    ]
    console.print(table(["Step", "Strategy", "Why"], ["GFLOP", "MB", "Floor"], rows))
    for line in (report.checks[0].reason, *(wording.left_in_pytorch(report, x) for x in report.fallbacks)):
        say(console, line)


def show_profile(report: Report, console: Console) -> None:
    console.print(steps_table(report.steps))
    console.print(diagnosis_table(report.steps, report.profile or Profile()))
    for line in (report.checks[0].reason, *wording.summary(report)):
        say(console, line)


def show_checks(report: Report, console: Console) -> None:
    words = {"pass": "found", "fail": "NEEDED", "not_run": "optional"}
    rows = [[check.id, words[check.status], f"{check.reason} {check.advice}"] for check in report.checks]
    console.print(table(["Part", "Status", "Details"], [], rows))


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(text, style=style), soft_wrap=True)


def table(
    left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]], caption: str = ""
) -> Table:
    """Columns of words, then columns of figures."""
    result = Table(box=box.SIMPLE_HEAD, caption=Text(caption) if caption else None, pad_edge=False)
    for name in left:
        result.add_column(name, overflow="fold")
    for name in right:
        result.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def steps_table(steps: list[StepRow]) -> Table:
    """Steps that share a source share a row, and a long plan shows its costliest rows."""
    by_source: dict[str, list[StepRow]] = {}
    for step in steps:
        by_source.setdefault(step.source, []).append(step)
    costliest = sorted(by_source, key=lambda source: -sum(s.us or s.floor_us for s in by_source[source]))
    timed = any(step.us is not None for step in steps)
    rows = []
    for source in filter(set(costliest[:MAX_ROWS]).__contains__, by_source):
        group = by_source[source]
        floor, us = sum(step.floor_us for step in group), sum(step.us or 0.0 for step in group)
        name = group[0].name + (f" ×{len(group)}" if len(group) > 1 else "")
        times = [wording.time(us), wording.share(floor, us)] if timed else []
        rows.append([name, group[0].strategy, wording.time(floor), *times])
    hidden = len(by_source) - len(rows)
    caption = f"and {hidden} cheaper ones, listed in the report" if hidden else ""
    return table(["Step", "Strategy"], ["Floor", *(["Time", "Of floor"] if timed else [])], rows, caption)


def peers_table(timing: Timing) -> Table:
    rows = [["stitch", wording.time(timing.us), ""]]
    for name, us in sorted(timing.peers.items(), key=lambda peer: peer[1]):
        speedup = timing.speedups[name].median if name in timing.speedups else us / timing.us
        rows.append([name, wording.time(us), f"{speedup:.3f}×"])
    return table(["Whole call"], ["Time", "stitch's speedup"], rows)


def diagnosis_table(steps: list[StepRow], profile: Profile) -> Table:
    """The steps that NCU saw, or without it the slowest ones."""
    slowest = sorted(steps, key=lambda step: -(step.us or 0.0))
    chosen = [step for step in slowest if step.name in profile.counters] or slowest[:5]
    rows = [[s.name, s.position.bound, ", ".join(s.position.evidence)] for s in chosen if s.position]
    return table(["Step", "Bound by", "Evidence"], [], rows)
