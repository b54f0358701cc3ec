"""Times a candidate in turns with the code that its prompt showed."""

import statistics
from dataclasses import dataclass

from stitch.timing.results import Ratio
from stitch.timing.rounds import TimedSide, ratio
from stitch.verify.guards import Stopped

ROUNDS, TURN_SECONDS, MOST_CALLS = 12, 0.004, 2000


@dataclass
class Race:
    """A stopwatch for `Judge.time_briefly`. Afterwards it has the `speedup`, unless the `incumbent` failed.

    The incumbent is in another worker, where the candidate cannot slow it.
    """

    incumbent: TimedSide | None
    speedup: Ratio | None = None

    def __call__(self, candidate: TimedSide) -> float:
        sides = (self._incumbent_turn, candidate)
        calls = [_calls_per_turn(side) for side in sides]
        times: tuple[list[float], list[float]] = ([], [])
        for number in range(ROUNDS):
            # The order alternates, which cancels drift.
            for side in (0, 1) if number % 2 else (1, 0):
                times[side].append(sides[side](calls[side]))
        self.speedup = ratio(*times) if self.incumbent else None
        return statistics.median(times[1])

    def _incumbent_turn(self, calls: int) -> float:
        try:
            return self.incumbent(calls) if self.incumbent else 1.0
        except Stopped:  # Its fault is not the candidate's.
            self.incumbent = None
            return 1.0


def _calls_per_turn(side: TimedSide) -> int:
    side(2)
    return min(int(TURN_SECONDS * 1e6 / side(4)) + 1, MOST_CALLS)
