"""The race: an A/B timing of whole calls, which a challenger must win to replace the incumbent."""

import statistics
from collections.abc import Sequence

from stitch.errors import CandidateError
from stitch.kernels.by_size import Sizes, sizes_label
from stitch.report import wording
from stitch.report.model import Round
from stitch.timing.results import Ratio
from stitch.timing.rounds import ratio
from stitch.verify.results import Verification
from stitch.verify.verifier import Candidate, Judge

# A race that leans to the challenger without deciding is repeated, up to this many times in all.
MAX_REPEATS = 3
# Two libraries differ by about this share where they run the same kernels, from where their memory lies.
MAX_LOSS = 0.005


def may_race(challenger: Verification, incumbent: Verification | None) -> bool:
    """Whether a challenger is right enough to race. It may be inconclusive only if the incumbent is too."""
    allowed = {"pass", "inconclusive"} if incumbent and incumbent.verdict == "inconclusive" else {"pass"}
    return challenger.verdict in allowed


def run_race(
    round_: Round,
    judge: Judge,
    incumbent: Candidate,
    challenger: Candidate,
    at: Sequence[Sizes | None] = (None,),
) -> list[bool]:
    """Records the times and the outcome in `round_`, and gives whether the challenger won `at` each size.

    None is the example. It is accepted if it gains beyond noise somewhere, and surely loses nowhere. Only a
    round of tuning goes on without a win at the first size.
    """
    won, has_lost, notes = [], False, []
    for sizes in at:
        try:
            speedup, before, after = _heat(judge, [incumbent, challenger], sizes)
        except CandidateError as error:
            round_.outcome = f"Crashed while it was timed, so dropped: {error.cause}"
            return []
        won.append(speedup.interval[0] > 1)
        has_lost |= speedup.interval[1] < 1 - MAX_LOSS
        if sizes is None:
            round_.speedup, round_.before_us, round_.after_us = speedup, before, after
        else:
            times = f"{wording.time(before)} → {wording.time(after)}"
            notes.append(f"At {sizes_label(sizes)}: {speedup.median:.3f}×, {times}.")
        if round_.kind != "optimise" and not won[0]:
            break
    round_.accepted = any(won) and not has_lost
    dropped = "Slower at some sizes, so dropped." if any(won) else "Not faster beyond noise, so dropped."
    round_.outcome = " ".join(["Verified and faster, so kept." if round_.accepted else dropped, *notes])
    return won


def _heat(judge: Judge, pair: list[Candidate], sizes: Sizes | None) -> tuple[Ratio, float, float]:
    """The speedup at `sizes` or else the example's, and both median times."""
    before: list[float] = []
    after: list[float] = []
    for _ in range(MAX_REPEATS):
        samples = (judge.compare(pair, sizes) if sizes else judge.compare(pair)).samples
        before, after = before + samples[0], after + samples[1]
        speedup = ratio(before, after)
        if speedup.interval[0] > 1 or speedup.median <= 1:
            break
    return speedup, statistics.median(before), statistics.median(after)
