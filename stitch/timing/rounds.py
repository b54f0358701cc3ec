"""Times several sides in interleaved rounds, and turns the rounds into ratios.

At its power cap, a GPU's clock swings by a tenth over tens to hundreds of milliseconds. So the card is
warmed to the cap first, turns are short, and a round goes through the sides and back, which cancels drift.
"""

import math
import random
import statistics
from collections.abc import Callable, Sequence

from stitch.timing.results import Ratio

# Runs turns, each a side's number and a count of back-to-back calls. Gives each turn's microseconds a call.
Turns = Callable[[Sequence[tuple[int, int]]], Sequence[float]]

WARM_UP_SECONDS = 0.5
BATCH_SECONDS = 0.2
MIN_ROUNDS = 9
MAX_CALLS = 20_000
# Timing ends early once every interval reaches no further than this share from its median.
PRECISION = 0.003
# A side that is surely this much slower than another leaves, and the rest get its time.
OUTRUN = 1.08
# One that is this far behind in each of the first few rounds leaves then.
FAR_OUTRUN, FIRST_ROUNDS = 1.5, 3


def interleave(run: Turns, sides: int, turn_seconds: float, seconds: float) -> list[list[float]]:
    """The time of each side in each round that it took part in. The first side takes part in all."""
    active, order = list(range(sides)), random.Random(0)
    run([(side, 2) for side in active])
    us = list(run([(side, 1) for side in active]))

    def batch(length: float) -> tuple[list[dict[int, float]], float]:
        calls = {side: min(math.ceil(turn_seconds * 1e6 / us[side]), MAX_CALLS) for side in active}
        round_seconds = 2e-6 * sum(calls[side] * us[side] for side in active)
        orders = [order.sample(active, len(active)) for _ in range(math.ceil(length / round_seconds))]
        turns = [(side, calls[side]) for out in orders for side in (*out, *reversed(out))]
        times = iter(run(turns))
        rounds = [dict.fromkeys(active, 0.0) for _ in orders]
        for result, out in zip(rounds, orders, strict=True):
            for side in (*out, *reversed(out)):
                result[side] += next(times) / 2
        return rounds, 2e-6 * sum(calls[side] * result[side] for result in rounds for side in active)

    # The first estimates came from lone calls, which take longer than calls in a run.
    for length in (turn_seconds, WARM_UP_SECONDS):
        us = list(batch(length)[0][-1].values())
    samples: list[list[float]] = [[] for _ in active]
    while True:
        rounds, spent = batch(BATCH_SECONDS)
        seconds -= spent
        for side in active:
            samples[side] += [result[side] for result in rounds]
        if (count := len(samples[0])) >= FIRST_ROUNDS:
            ratios = {side: ratio(samples[side], samples[0]) for side in active[1:]}
            best = min((found.interval[1] for found in ratios.values()), default=0.0)
            limit = best * (OUTRUN if count >= MIN_ROUNDS else FAR_OUTRUN)
            active = [0, *(side for side, found in ratios.items() if found.interval[0] <= limit)]
            if count >= MIN_ROUNDS and (seconds <= 0 or all(_is_precise(ratios[x]) for x in active[1:])):
                return samples


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """Over the rounds that both took part in. The sign test gives the interval, for any distribution."""
    ratios = sorted(a / b for a, b in zip(numerators, denominators, strict=False))
    count, trimmed, outcomes = len(ratios), 0, 1
    while 40 * (outcomes := outcomes + math.comb(count, trimmed + 1)) <= 2**count:
        trimmed += 1
    return Ratio(median=statistics.median(ratios), interval=(ratios[trimmed], ratios[count - 1 - trimmed]))


def _is_precise(found: Ratio) -> bool:
    return all(abs(end / found.median - 1) <= PRECISION for end in found.interval)
