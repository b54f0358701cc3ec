"""The progress lines that open and close a round."""

from stitch.progress import Progress
from stitch.report import wording
from stitch.report.model import Round


def announce(progress: Progress, number: int, round_: Round) -> None:
    progress.say(round_.diagnosis, heading=f"Round {number}, {round_.kind}. ")


def conclude(progress: Progress, round_: Round) -> None:
    failures = [
        f"{m.source}: {m.strategy} is out: {' '.join(m.failure.split())[:300]}"
        for m in round_.measurements
        if m.failure
    ]
    for line in (*failures, *map(wording.change, round_.changes), wording.outcome(round_)):
        progress.say(f"  {line}")
