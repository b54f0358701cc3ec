"""The two profilers start together, and record in turn."""

import time

import pytest
import torch

from stitch.profile import driver, session
from stitch.profile.tools import ProfilerError


@pytest.fixture
def profile(monkeypatch):
    """Runs a session whose profilers only pass the driver's gates. Gives what they did, in order."""

    def run(missing=None, has_room=True):
        events = []

        def profiler(runner, command, steps):
            mode = command[-1]
            if mode == missing:
                raise ProfilerError("It was not found.")
            events.append(f"{mode} starts")
            time.sleep(0.1 if mode == "counters" else 0.02)
            events.append(f"{mode} is ready")
            with driver._recording(driver.ShimDevice(), runner.folder, mode == "timeline"):
                time.sleep(0.05)
                events.append(f"{mode} records")

        monkeypatch.setattr(session, "write_job", lambda *args: None)
        monkeypatch.setattr(session, "_has_room_for_two", lambda *args: has_room)
        monkeypatch.setattr(session.nsys, "trace", profiler)
        monkeypatch.setattr(session.ncu, "collect", profiler)
        return events, session.profile_call(None, None, {}, [], torch.device("cpu"), [], [])

    return run


def test_nsys_records_once_ncu_is_ready_and_before_ncu_does(profile):
    events, _ = profile()
    assert events[-2:] == ["timeline records", "counters records"]
    assert events.index("counters is ready") < events.index("timeline records")


def test_without_room_for_two_drivers_ncu_starts_afterwards(profile):
    events, _ = profile(has_room=False)
    assert events.index("timeline records") < events.index("counters starts")


@pytest.mark.parametrize(
    ("missing", "tool", "other"), [("timeline", "Nsys", "counters"), ("counters", "NCU", "timeline")]
)
def test_a_missing_profiler_does_not_hold_up_the_other(profile, missing, tool, other):
    events, result = profile(missing)
    assert events[-1] == f"{other} records" and list(result.skipped) == [tool]
