"""Builds without peers. Where there is no GPU, the shim is timed in its place."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from stitch.baselines.client import BaselineClient
from stitch.driver.build import BuildJob, build
from stitch.driver.options import BuildOptions
from stitch.errors import UsageError
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.progress import Progress
from stitch.report import html, wording
from stitch.verify import guards
from stitch.verify.integrity import confirmation
from stitch.verify.timing import TimedCandidate
from stitch.verify.verifier import Judge
from tests.support import DEVICES

PROGRAM = Path(__file__).parents[1] / "agents/small_program.py"


@pytest.mark.parametrize("device", DEVICES)
def test_a_build_is_timed_and_starts_no_baseline(monkeypatch, device):
    @contextmanager
    def timing_the_shim(self, candidates):
        with self._judging(candidates, "timing"):
            yield

    def forbidden(*arguments, **options):
        pytest.fail("A baseline was started.")

    if device == "cpu":
        monkeypatch.setattr(BuildJob, "timed", True)
        monkeypatch.setattr(Judge, "_timing", timing_the_shim)
        # The shim's times follow the machine's load, so the guards that compare times would fail at random.
        monkeypatch.setattr(confirmation, "compare_times", lambda *times: guards.passed("unseen"))
        monkeypatch.setattr(TimedCandidate, "check_clock", lambda self: guards.passed("clock"))
    monkeypatch.setattr(torch, "compile", forbidden)
    monkeypatch.setattr(BaselineClient, "start", forbidden)
    budget = 5 if device == "cuda" else 0
    options = BuildOptions(peers=False, budget=budget, quick=True, profile=False, cache=False)
    report = build(load_program(PROGRAM, ProgramOptions(device=device)), None, options, Progress())
    assert report.verdict == "pass" and report.speedup is None
    assert report.timing.us > 0 and not report.timing.peers
    assert "timed-calls" in {check.id for check in report.checks}
    assert ("optimise" in [round_.kind for round_ in report.rounds]) == bool(budget)
    assert "No peer was timed" in wording.summary(report)[0] and "No peer was timed" in html.render(report)


def test_max_autotune_needs_peers():
    with pytest.raises(UsageError, match="--no-peers"):
        BuildOptions.of(peers=False, max_autotune=True)
