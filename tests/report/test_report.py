"""Reports of made-up findings."""

import json

import pytest
from rich.console import Console

from stitch.errors import CandidateError, HarnessError, InconclusiveError, UsageError
from stitch.profile.results import Counters, KernelLaunch, Profile, RooflineClass, Timeline
from stitch.report import html, terminal
from stitch.report.model import Report, StepRow
from stitch.timing.results import ReferenceKernel
from stitch.verify.results import Check, Timing, Verification

AWKWARD = "<script>[bold]x[/red]"
PASSED = Verification(verdict="pass", level="gpu", seed=7, checks=[Check(id="n", status="pass", reason="ok")])


def timing(**fields):
    figures = {"us": 80, "speedup": 1.25, "interval": (1.2, 1.3), "peak_bytes": 1, "eager_peak_bytes": 2}
    return Timing(peers={"eager": 100}, best_peer="eager", **figures, **fields)


def printed(report, show=terminal.show):
    console = Console(width=200)
    with console.capture() as captured:
        show(report, console)
    return captured.get()


@pytest.mark.parametrize(
    ("error", "verdict", "status"),
    [
        (CandidateError, "fail", 1),
        (UsageError, "error", 2),
        (InconclusiveError, "inconclusive", 3),
        (HarnessError, "error", 4),
    ],
)
def test_an_error_has_every_field_of_the_contract(error, verdict, status):
    report = Report.of_error(error("cause", "fix"))
    fields = json.loads(report.to_json())
    assert {"schema_version", "verdict", "level", "seed", "checks", "speedup"} <= fields.keys()
    assert (fields["verdict"], fields["speedup"], report.exit_status) == (verdict, None, status)


@pytest.mark.parametrize(("status", "exit_status"), [("fail", 1), ("inconclusive", 3)])
def test_a_time_that_did_not_pass_its_checks_is_no_speedup(status, exit_status):
    report = Report.of(PASSED, timing(checks=[Check(id="timed", status=status, reason="stale output")]))
    assert (report.speedup, report.exit_status) == (None, exit_status)
    assert "1.25" not in printed(report) + html.render(report)


def test_a_full_report_shows_everything_and_trusts_no_text():
    position = RooflineClass(bound="memory", share=0.5, evidence=["900 GB/s"])
    step = StepRow(
        name="norm",
        source="norm",
        strategy=AWKWARD,
        reason=AWKWARD,
        flops=1,
        bytes=1,
        floor_us=5,
        us=10,
        position=position,
    )
    launches = [KernelLaunch(step="norm", name=AWKWARD, us=9)]
    profile = Profile(
        timeline=Timeline(launches=launches, span_us=9, gap_us=0, kernels=1, copies=0, copy_us=0, syncs=0),
        counters={"norm": Counters(kernel=AWKWARD, grid="(1)", block="(1)", metrics={"m": 1234567.0})},
    )
    kernels = [ReferenceKernel(name=AWKWARD, launches=2, us=3)]
    report = Report.of(
        PASSED, timing(), program=AWKWARD, steps=[step], profile=profile, reference_kernels=kernels
    )
    page, text = html.render(report), printed(report)
    assert "<script>" not in page and "://" not in page and "1,234,567" in page
    assert AWKWARD in text and "50%" in text and "1.250×" in text
    assert Report.model_validate_json(report.to_json()) == report


def test_a_host_report_says_what_did_not_happen():
    verification = PASSED.model_copy(update={"level": "host", "not_run": ["stitch/gemm/cublaslt_call.cuh"]})
    text = printed(Report.of(verification))
    assert "Nothing was timed" in text and "stitch/gemm/cublaslt_call.cuh" in text
