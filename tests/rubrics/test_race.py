"""The race of a candidate against the code that its prompt showed."""

import itertools
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from stitch.rubrics.evaluation.race import Race
from stitch.timing.captured import CapturedCall
from stitch.verify import timing

now = [0.0]
ON_TWO_STREAMS = """\
import torch
from stitch.timing.clock import time_calls

device, x = torch.device("cuda"), torch.ones(1 << 24, device="cuda")
for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):

    def call():
        with torch.cuda.stream(stream):
            x.neg_()

    print(min(time_calls(call, 24, device, lead_us=3000)[0] for _ in range(9)))
"""


def side(us, late_seconds=0.0, reported_share=1.0):
    """Calls that take the GPU `us`, and the host 30 µs to queue, on a clock that only they advance."""

    def ask(handle, method, calls=0, lead_us=0, **_):
        each = max(float(us), 30 - lead_us / max(calls, 1))
        now[0] += (each * calls + lead_us) / 1e6 + late_seconds
        return {"us": each * reported_share}

    return timing.TimedCandidate(Mock(ask=ask), None, None, [])


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Mock(perf_counter=lambda: now[0]))


def test_a_slow_host_hides_no_gain_and_the_guards_get_the_plain_time():
    race = Race(side(12))
    assert race(side(4)) == 30 and race.speedup.median == 3


def test_a_file_that_makes_streams_is_timed_on_them_all():
    race = Race(side(12), may_queue=False)
    race(side(4))
    assert race.speedup.median == 1


def test_a_disturbed_heat_is_run_again():
    turns, candidate = itertools.count(), side(50)
    candidate.queued = lambda calls, lead_us: 50.0 + (turn if (turn := next(turns)) < 60 else 0)
    race = Race(side(100))
    race(candidate)
    assert race.speedup.interval == (2, 2)


def test_a_captured_race_leaves_out_the_launches():
    def captured(us):
        timed = side(us)
        timed.capture = lambda: setattr(timed, "chained", lambda calls: us - 1)
        return timed

    race = Race(captured(12), is_captured=True)
    race(captured(4))
    assert race.speedup.median == pytest.approx(11 / 3)


@pytest.mark.gpu
def test_a_captured_call_runs_as_often_as_asked_on_the_latest_inputs():
    x, runs = torch.ones(1024, device="cuda"), torch.zeros((), device="cuda")
    captured = CapturedCall(lambda inputs: lambda: (runs.add_(1), inputs[0] * 2)[1], [x])
    assert not (captured.result == 2).any()
    captured.time(7)
    assert runs == 2 * 7 and (captured.result == 2).all()
    captured.inputs[0].fill_(3)
    assert (captured() == 6).all()


def test_a_race_cancels_drift():
    turns = itertools.count()

    def slowing(us):
        timed = side(us)
        timed.queued = lambda calls, lead_us: us * 1.001 ** next(turns)
        return timed

    race = Race(slowing(200))
    race(slowing(100))
    assert race.speedup.median == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(
    ("late_seconds", "reported_share", "status"), [(0.008, 1, "pass"), (0, 0.3, "fail"), (0.008, 0.7, "fail")]
)
def test_late_messages_are_not_a_false_clock(late_seconds, reported_share, status):
    Race(side(12))(candidate := side(4, late_seconds, reported_share))
    assert candidate.check_clock().status == status


@pytest.mark.gpu
def test_with_one_queue_work_on_another_stream_cannot_start_before_the_clock():
    environment = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", ON_TWO_STREAMS], env=environment, timeout=120)
    own, other = map(float, printed.split())
    assert other > 0.9 * own
