"""The timing loop: several sides in shuffled rounds, and the statistics of those rounds.

A side is one of the things compared. A turn is a run of back-to-back calls of one side, and a round gives
every side its turns. `median_times` runs a set number of rounds, and `interleave` runs until it is sure.
"""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence

from stitch.timing.clock import time_turns
from stitch.timing.results import Ratio

# Runs turns, each a side's index and a count of calls. Gives each turn's microseconds a call.
TurnRunner = Callable[[Sequence[tuple[int, int]]], Sequence[float]]
# Runs one turn of this many calls, and gives the microseconds a call.
TimedSide = Callable[[int], float]

WARM_UP_SECONDS = 0.5
BATCH_SECONDS = 0.2
MIN_ROUNDS = 9
MAX_CALLS = 20_000
# Timing ends early once every interval reaches no further than this share from its median.
PRECISION = 0.003
# A side that is surely this much slower than another is dropped, and the rest get its time.
DROP_RATIO = 1.08
# One that is this far behind in each of the first few rounds is dropped then.
EARLY_DROP_RATIO, EARLY_ROUNDS = 1.5, 3

_BRIEF_ROUNDS, _BRIEF_TURN_SECONDS, _BRIEF_MAX_CALLS = 7, 0.004, 2000


def one_by_one(sides: Sequence[TimedSide]) -> TurnRunner:
    """A runner for sides that each have a clock of their own, perhaps in another process."""
    return lambda turns: [sides[side](calls) for side, calls in turns]


def on_one_stream(sides: Sequence[Callable[[], object]]) -> TurnRunner:
    """A runner for functions that launch on the current CUDA stream."""
    return lambda turns: time_turns([(sides[side], calls) for side, calls in turns])


def median_times(run: TurnRunner, calls: Sequence[int], rounds: int, warm_up: int = 0) -> list[float]:
    """Each side's median microseconds a call, after `warm_up` rounds. Side i makes `calls[i]` a turn."""
    found = _run_rounds(run, dict(enumerate(calls)), warm_up + rounds, random.Random(0), mirrored=False)
    return [statistics.median(times[side] for times in found[warm_up:]) for side in range(len(calls))]


def brief_time(side: TimedSide) -> float:
    """One side's median microseconds a call, from about 30 ms of calls. It suits a reward, not a report."""
    side(2)
    calls = min(_calls_within(_BRIEF_TURN_SECONDS, side(4)), _BRIEF_MAX_CALLS)
    return median_times(one_by_one([side]), [calls], _BRIEF_ROUNDS)[0]


def interleave(run: TurnRunner, sides: int, turn_seconds: float, seconds: float) -> list[list[float]]:
    """The time of each side in each round that it took part in. The first side takes part in all.

    At its power cap, a GPU's clock swings by a tenth over tens to hundreds of milliseconds. So the GPU is
    warmed to the cap first, turns are short, and rounds are mirrored, which cancels drift. It ends after
    `seconds`, or once every ratio to the first side is precise, but not before `MIN_ROUNDS`.
    """
    active, shuffler = list(range(sides)), random.Random(0)
    run([(side, 2) for side in active])
    estimates = dict(enumerate(run([(side, 1) for side in active])))

    def batch(length: float) -> tuple[list[dict[int, float]], float]:
        """The rounds that fill about `length` seconds, and the seconds that they took."""
        calls = {side: _calls_within(turn_seconds, estimates[side]) for side in active}

        def round_seconds(us: Mapping[int, float]) -> float:
            return 2e-6 * sum(calls[side] * us[side] for side in active)

        count = math.ceil(length / round_seconds(estimates))
        rounds = _run_rounds(run, calls, count, shuffler, mirrored=True)
        return rounds, sum(map(round_seconds, rounds))

    # The first estimates came from lone calls, which take longer than calls in a run.
    for length in (turn_seconds, WARM_UP_SECONDS):
        rounds, _ = batch(length)
        estimates = rounds[-1]
    samples: list[list[float]] = [[] for _ in active]
    while True:
        rounds, spent = batch(BATCH_SECONDS)
        seconds -= spent
        for side in active:
            samples[side] += [times[side] for times in rounds]
        if (count := len(samples[0])) >= EARLY_ROUNDS:
            ratios = {side: ratio(samples[side], samples[0]) for side in active[1:]}
            best = min((found.interval[1] for found in ratios.values()), default=0.0)
            limit = best * (DROP_RATIO if count >= MIN_ROUNDS else EARLY_DROP_RATIO)
            active = [0, *(side for side, found in ratios.items() if found.interval[0] <= limit)]
            if count >= MIN_ROUNDS and (seconds <= 0 or all(_is_precise(ratios[x]) for x in active[1:])):
                return samples


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The median ratio over the rounds that both sides took part in, with the sign test's 95% interval.

    That interval holds for any distribution. Of 15 sorted ratios, it runs from the 4th to the 12th.
    """
    ratios = sorted(a / b for a, b in zip(numerators, denominators, strict=False))
    count = len(ratios)
    # Trim each end for as long as the binomial tail stays within 2.5%, a 40th of all outcomes.
    trimmed, tail = 0, 1 + count
    while 40 * tail <= 2**count:
        trimmed += 1
        tail += math.comb(count, trimmed + 1)
    return Ratio(median=statistics.median(ratios), interval=(ratios[trimmed], ratios[count - 1 - trimmed]))


def _run_rounds(
    run: TurnRunner, calls: Mapping[int, int], count: int, shuffler: random.Random, mirrored: bool
) -> list[dict[int, float]]:
    """Each round's microseconds a call, by side. A `mirrored` round, such as B A C C A B, gives means."""
    orders = [shuffler.sample(list(calls), len(calls)) for _ in range(count)]
    if mirrored:
        orders = [[*order, *reversed(order)] for order in orders]
    times = iter(run([(side, calls[side]) for order in orders for side in order]))
    rounds = [dict.fromkeys(calls, 0.0) for _ in orders]
    for result, order in zip(rounds, orders, strict=True):
        for side in order:
            result[side] += next(times) / order.count(side)
    return rounds


def _calls_within(seconds: float, us: float) -> int:
    return min(math.ceil(seconds * 1e6 / us), MAX_CALLS)


def _is_precise(found: Ratio) -> bool:
    return all(abs(end / found.median - 1) <= PRECISION for end in found.interval)
