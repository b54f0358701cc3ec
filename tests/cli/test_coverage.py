"""`stitch coverage`, and how it judges one model."""

import json
import subprocess
import sys

import pytest
import torch

from stitch.coverage.results import CoverageReport, Result
from stitch.coverage.survey import choose, judge
from stitch.errors import UsageError
from tests.frontend.helpers import Function


class Keyed(Function):
    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "outcome", "reason"),
    [
        (torch.sin, "right", ""),
        (torch.nonzero, "refused", "aten.nonzero"),
        (lambda x: x + torch.compiler.is_exporting(), "wrong", "off by"),
    ],
)
def test_an_outcome_comes_with_its_reason(function, outcome, reason):
    found, why = judge(Keyed(function), {"x": torch.randn(3)})
    assert found == outcome and reason in why


def test_only_a_wrong_result_or_a_crash_fails_the_command():
    def status(outcome):
        result = Result(name="timm/a", outcome=outcome, reason="", seconds=1)
        return CoverageReport(level="plan", versions={}, results=[result]).exit_status

    assert list(map(status, ["right", "refused", "no instance", "wrong", "crashed"])) == [0, 0, 0, 1, 1]


def test_a_misspelt_library_is_named():
    with pytest.raises(UsageError, match="Did you mean transformers"):
        choose(["transformer/llama"])


@pytest.mark.slow
@pytest.mark.parametrize("as_json", [False, True])
def test_the_command_lists_what_is_refused_and_why(as_json):
    pytest.importorskip("transformers")
    names = ["transformers/mixtra*", "transformers/fsmt", "transformers/autoformer"]
    command = [sys.executable, "-m", "stitch", "coverage", *names, "--jobs", "1", *["--json"] * as_json]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr[-2000:]
    assert "modeling_fsmt.py" in finished.stdout
    if as_json:
        outcomes = [result["outcome"] for result in json.loads(finished.stdout)["results"]]
        assert outcomes == ["right", "refused", "no instance"]
    else:
        assert finished.stdout.split()[-7:] == ["1", "1", "0", "0", "0", "1", "50.0%"]


@pytest.mark.slow
def test_the_command_builds_and_verifies():
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "stitch", "coverage", "transformers/mixtral", "--build", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, text=True, check=False).stdout)
    assert report["level"] == "build"
    assert [(result["outcome"], result["reason"]) for result in report["results"]] == [("right", "")]
