"""The race: an A/B timing of whole calls, which a challenger must win to replace the incumbent."""

import statistics

from stitch.errors import CandidateError
from stitch.report.model import Round
from stitch.timing.rounds import ratio
from stitch.verify.results import Verification
from stitch.verify.verifier import Candidate, Judge

# A race that leans to the challenger without deciding is repeated, up to this many times in all.
MAX_REPEATS = 3


def may_race(challenger: Verification, incumbent: Verification | None) -> bool:
    """Whether a challenger is right enough to race. It may be inconclusive only if the incumbent is too."""
    allowed = {"pass", "inconclusive"} if incumbent and incumbent.verdict == "inconclusive" else {"pass"}
    return challenger.verdict in allowed


def run_race(round_: Round, judge: Judge, incumbent: Candidate, challenger: Candidate) -> None:
    """Records the times and the outcome in `round_`. It is accepted if the gain is beyond noise."""
    before: list[float] = []
    after: list[float] = []
    for _ in range(MAX_REPEATS):
        try:
            samples = judge.compare([incumbent, challenger]).samples
        except CandidateError as error:
            round_.outcome = f"Crashed while it was timed, so dropped: {error.cause}"
            return
        before, after = before + samples[0], after + samples[1]
        speedup = ratio(before, after)
        if speedup.interval[0] > 1 or speedup.median <= 1:
            break
    round_.before_us, round_.after_us = statistics.median(before), statistics.median(after)
    round_.speedup, round_.accepted = speedup, speedup.interval[0] > 1
    round_.outcome = (
        "Verified and faster, so kept." if round_.accepted else "Not faster beyond noise, so dropped."
    )
