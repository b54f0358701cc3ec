"""The shareable part of a finding holds no tensor's values, and nothing that a candidate printed."""

import pytest
import torch

from stitch.reference.chunked import Result
from stitch.verify.client.blame import blame
from stitch.verify.client.faults import name_fault
from stitch.verify.client.handle import Handle
from stitch.verify.client.replies import read_findings
from stitch.verify.guards import Stopped
from stitch.verify.numerics.tolerance import ReferenceSample, Tolerance, judge_integers
from stitch.verify.results import Check
from stitch.workers.rpc import WorkerFailure
from tests.verify.test_corpus import judge

SECRET = 731904
MODULE = Handle("/models/new.py", "module")
QUOTES_ITS_INPUT = """import torch
class ModelNew(torch.nn.Module):
    def forward(self, x):
        raise ValueError(x)
"""


def failure(kind, words, output=""):
    return blame(MODULE, WorkerFailure(kind, words, output), has_tensors=True).check


def wrong_floats(got):
    exact = torch.full((40,), float(SECRET), dtype=torch.float64)
    tolerance = Tolerance(Result.of(exact), [ReferenceSample(Result.of(exact.float()))], torch.float32, 1)
    return tolerance.judge(torch.full((40,), got)).as_failure("numbers", "output 0 is wrong")


def wrong_integers():
    finding = judge_integers(torch.tensor([5]), torch.tensor([SECRET]), torch.tensor([False]))
    return finding.as_failure("numbers", "output 0 is wrong")


def quoted_result():
    with pytest.raises(Stopped) as stopped:
        read_findings({"findings": {"structure": ["another form", f"not {SECRET}"]}}, "on a call")
    return stopped.value.check


@pytest.mark.parametrize(
    ("make", "shared"),
    [
        (lambda: wrong_floats(1.0), "times its bound, worst at element [0]"),
        (lambda: wrong_floats(torch.nan), "out of place at element [0]"),
        (wrong_integers, "1 of 1 differ"),
        (quoted_result, "another form: on a call"),
        (lambda: failure("crash", "died: Aborted", f"w = {SECRET}"), "the candidate died: Aborted"),
        (
            lambda: failure("KeyError", f"tensor({SECRET})", 'File "/models/new.py", line 12, in forward'),
            "KeyError: at line 12",
        ),
        (lambda: failure("NeedsGpu", f"{SECRET} is not on the GPU"), "needs a GPU"),
        (lambda: Check(id="numbers", status="fail", reason=f"stored earlier: {SECRET}"), "numbers"),
    ],
)
def test_people_see_the_values_and_a_model_does_not(make, shared):
    check = Check.model_validate_json(make().model_dump_json())
    assert str(SECRET) in check.reason
    assert str(SECRET) not in check.shareable() and shared in check.shareable()


def test_an_exception_is_shared_whole_only_until_the_worker_gets_tensors(tmp_path):
    path = tmp_path / "candidate.py"
    path.write_text("class ModelNew(torch.nn.Module): ...\n")
    (problem,) = judge(path, "mean", "cpu")[0].problems
    assert problem.shareable() == "runs: NameError: name 'torch' is not defined"
    path.write_text(QUOTES_ITS_INPUT)
    (problem,) = judge(path, "mean", "cpu")[0].problems
    assert "tensor(" in problem.reason and problem.shareable() == "runs: ValueError: at line 4"


def test_a_report_is_named_by_its_fault_and_line():
    report = f"Invalid __global__ read of size 4 at gelu_kernel+0x{SECRET} in /src/steps/gelu.cu:31"
    assert name_fault(report) == "invalid __global__ read, at line 31"


@pytest.mark.parametrize("has_tensors", [False, True])
@pytest.mark.parametrize(
    ("kind", "words", "did_not_build"),
    [
        ("RuntimeError", "Error building extension 'fused': nvcc failed", True),
        ("CalledProcessError", "Command 'c++' returned non-zero exit status 1.", True),
        ("CompilationError", "at 3:4", True),
        ("ValueError", "this is no SyntaxError", False),
        ("crash", "was killed by SIGSEGV", False),
    ],
)
def test_a_check_says_whether_a_compiler_refused_the_candidate(kind, words, did_not_build, has_tensors):
    assert blame(MODULE, WorkerFailure(kind, words), has_tensors).check.did_not_build == did_not_build
