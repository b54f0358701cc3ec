"""Times a candidate in turns with the code that its prompt showed."""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from stitch.timing.results import Ratio
from stitch.timing.rounds import ratio
from stitch.verify.guards import Stopped
from stitch.verify.timing import TimedCandidate

# Other workers set up their contexts meanwhile, which slows most turns of 4 ms. So turns are short, and a
# round takes the faster of two.
ROUNDS, TURN_US, MOST_CALLS = 12, 400, 24
MOST_CHAINED_CALLS = 128
# About one heat in ten is disturbed throughout, which shows in the ratio of its interval's ends.
STEADY_WIDTH, MOST_HEATS = 1.02, 6
# With every core compiling, an H100's host took 12 to 35 µs to queue a call.
LEAD_US_PER_CALL = 45
PLAIN_TURNS, PLAIN_TURN_US, MOST_PLAIN_CALLS = 5, 4000, 2000


@dataclass
class Race:
    """A stopwatch for `Judge.time_briefly`. Afterwards it has the `speedup`, unless the `incumbent` failed.

    That compares the GPU's time, with the calls queued ahead: a busy host's own time would drown that of a
    small kernel. The incumbent is in another worker, where the candidate cannot slow it.

    A queued turn can miss the last 50 µs of another stream's work, so a file that makes streams `may_queue`
    nothing. If the race `is_captured`, each turn is one CUDA graph.
    """

    incumbent: TimedCandidate | None
    may_queue: bool = True
    is_captured: bool = False
    speedup: Ratio | None = None

    def __call__(self, candidate: TimedCandidate) -> float:
        """Gives the time of the candidate's plain calls, which is what the judge's guards check."""
        if self.is_captured:
            self._capture(candidate)
        us = _plain_time(candidate)
        for _ in range(MOST_HEATS):
            found = self._heat(candidate)
            self.speedup = min(self.speedup or found, found, key=_width) if self.incumbent else None
            if self.speedup is None or _width(self.speedup) < STEADY_WIDTH:
                break
        return us

    def _capture(self, candidate: TimedCandidate) -> None:
        candidate.capture()
        with self._excusing_the_incumbent():
            if self.incumbent:
                self.incumbent.capture()

    def _heat(self, candidate: TimedCandidate) -> Ratio:
        sides = (self._incumbent_turn, partial(self._turn, candidate))
        most = MOST_CHAINED_CALLS if self.is_captured else MOST_CALLS
        counts = [min(math.ceil(TURN_US / min(map(side, (1, 2, 4, 4)))), most) for side in sides]
        times: tuple[list[float], list[float]] = ([], [])
        for number in range(ROUNDS):
            # The order alternates, which cancels drift.
            for side in (0, 1) if number % 2 else (1, 0):
                times[side].append(min(sides[side](counts[side]) for _ in range(2)))
        return ratio(*times)

    def _turn(self, side: TimedCandidate, calls: int) -> float:
        if self.is_captured:
            return side.chained(calls)
        return side.queued(calls, LEAD_US_PER_CALL * calls if self.may_queue else 0)

    def _incumbent_turn(self, calls: int) -> float:
        with self._excusing_the_incumbent():
            if self.incumbent:
                return self._turn(self.incumbent, calls)
        return 1.0

    @contextmanager
    def _excusing_the_incumbent(self) -> Iterator[None]:
        try:
            yield
        except Stopped:  # Its fault is not the candidate's.
            self.incumbent = None


def _plain_time(candidate: TimedCandidate) -> float:
    candidate(2)
    calls = min(math.ceil(PLAIN_TURN_US / candidate(4)), MOST_PLAIN_CALLS)
    times = [candidate(calls) for _ in range(PLAIN_TURNS)]
    if candidate.check_clock().status != "pass":
        # A busy host's messages are late. In longer turns that counts for less, and a false clock for more.
        times = [candidate(8 * calls) for _ in range(2 * PLAIN_TURNS)]
    return statistics.median(times)


def _width(found: Ratio) -> float:
    return found.interval[1] / found.interval[0]
