"""`stitch coverage`, and how it judges one model."""

import json
import subprocess
import sys

import pytest
import torch

from stitch.coverage.results import CoverageReport, Result
from stitch.coverage.survey import choose, in_sample_order, judge, sampled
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


def test_a_sample_has_those_named_and_counts_only_instances():
    names = in_sample_order([f"timm/{letter}" for letter in "abcdef"], ["timm/c", "timm"])
    assert names[0] == "timm/c" and names[1:] == in_sample_order(names[:0:-1], [])
    lacking = {names[1]: Result(name=names[1], outcome="no instance", reason="", seconds=1)}
    assert [len(sampled(names, lacking, count)) for count in (1, 2, 5, 9, None)] == [1, 3, 6, 6, 6]


def test_results_of_another_kind_of_run_or_file_are_not_replaced(tmp_path):
    path, ours = tmp_path / "results.json", CoverageReport(level="build", versions={"torch": "2"}, results=[])
    assert ours.earlier(path) == []
    for change, words in (
        ({"level": "plan"}, "the level plan"),
        ({"versions": {"torch": "1"}}, "the torch 1"),
    ):
        ours.model_copy(update=change).write(path)
        with pytest.raises(UsageError, match=words):
            ours.earlier(path)
    path.write_text('{"notes": 1}')
    with pytest.raises(UsageError, match="is not a file of results"):
        ours.earlier(path)


@pytest.mark.slow
def test_a_run_goes_on_from_its_file_of_results(tmp_path):
    pytest.importorskip("transformers")

    def tried(*flags):
        names = ["transformers/fsmt", "transformers/autoformer", "transformers/llama"]
        command = [sys.executable, "-m", "stitch", "coverage", *names, "--results", tmp_path / "results.json"]
        finished = subprocess.run(
            [*command, "--jobs", "1", *flags], capture_output=True, text=True, check=True
        )
        return {name for name in names if f"{name}: " in finished.stderr}

    first, rest = tried("--sample", "1"), tried()
    assert first and rest and not first & rest and len(first | rest) == 3
    assert tried("--redo", "failed") == {"transformers/fsmt"}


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
