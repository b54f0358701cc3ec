import itertools
import math
from collections import Counter

import pytest
import torch

from stitch.timing.rounds import brief_time, interleave, median_times, on_one_stream, one_by_one, ratio


def test_the_interval_of_a_ratio_is_the_sign_tests():
    found = ratio([float(n) for n in range(1, 16)], [1.0] * 15)
    assert (found.median, found.interval) == (8, (4, 12))


def swinging_card(times):
    """Turns on a made-up GPU whose speed swings by a tenth, three times a second."""
    now = 0.0

    def run(turns):
        nonlocal now
        found = []
        for side, calls in turns:
            found.append(times[side] * (1 + 0.1 * math.sin(now * 2e-5)))
            now += found[-1] * calls
        return found

    return run


def test_rounds_see_through_a_swinging_clock_and_drop_a_slow_side():
    own, close, slow = interleave(swinging_card([1000.0, 1010.0, 1500.0]), 3, turn_seconds=0.012, seconds=5)
    low, high = ratio(close, own).interval
    assert 1.004 < low <= 1.01 <= high < 1.016
    assert len(slow) <= len(close) == len(own)
    assert ratio(slow, own).median == pytest.approx(1.5, rel=0.02)


def test_a_side_that_is_far_behind_leaves_after_the_first_rounds():
    own, best, near, far = interleave(swinging_card([1e3, 2e3, 2.4e3, 9e4]), 4, turn_seconds=0.012, seconds=0)
    assert len(far) == 3 and len(near) == len(best) == len(own) >= 9


def test_a_steady_drift_cancels_within_each_round():
    slowing = itertools.count(1000)
    first, second = interleave(one_by_one([lambda _: next(slowing)] * 2), 2, turn_seconds=0.012, seconds=1)
    assert first == second


def test_a_median_leaves_out_the_warm_up_and_an_outlier():
    times = [iter([900, 900, 1, 50, 2]), iter([900, 900, 7, 6, 5])]
    turns = []

    def run(asked):
        turns.extend(asked)
        return [next(times[side]) for side, _ in asked]

    assert median_times(run, calls=[3, 4], rounds=3, warm_up=2) == [2, 6]
    assert Counter(turns) == {(0, 3): 5, (1, 4): 5}
    assert len({side for side, _ in turns[::2]}) == 2, "The same side always went first."


@pytest.mark.parametrize(("us", "calls"), [(100.0, 40), (1e6, 1), (0.01, 2000)])
def test_a_brief_time_fits_its_turns_to_the_call(us, calls):
    asked = []
    assert brief_time(lambda count: asked.append(count) or us) == us
    assert asked[2:] == [calls] * 7


@pytest.mark.gpu
def test_turns_on_one_stream_are_timed_apart():
    small, large = torch.ones(2**24, device="cuda"), torch.ones(2**28, device="cuda")
    short, long = median_times(on_one_stream([small.sum, large.sum]), [4, 2], rounds=5, warm_up=1)
    assert 4 < long / short < 40
