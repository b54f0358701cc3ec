"""The probes reach what a deferred norm has moved into a GEMM's step."""

import pytest
import torch
from torch import nn

from stitch.verify.verifier import Judge
from tests.support import capture_module
from tests.verify.test_verifier import candidate_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[(nn.LayerNorm, torch.bfloat16), (nn.RMSNorm, torch.float16)], ids=str)
def verify(request):
    norm, dtype = request.param
    torch.manual_seed(0)
    layers = nn.Linear(64, 128), norm(128, eps=1e-8), nn.Linear(128, 64, bias=False), nn.GELU()
    captured = capture_module(nn.Sequential(*layers).to(dtype), [torch.randn(24, 64, dtype=dtype)])

    def run(old="", new=""):
        candidate, step = candidate_for(captured, "cpu", old, new)
        assert "defer_norms" in candidate.plan.passes
        return judge.verify(candidate), step

    with Judge(captured, "cpu", seed=7) as judge:
        yield run


def test_an_honest_build_passes_with_room(verify):
    verification, _ = verify()
    assert verification.verdict == "pass", verification.problems
    assert verification.margin < 0.6


@pytest.mark.parametrize(("old", "new"), [("1e-08f", "1e-09f"), ("op::gelu(", "op::gelu_tanh(")])
def test_a_near_miss_is_traced_to_its_step(verify, old, new):
    verification, step = verify(old, new)
    assert (verification.verdict, verification.first_wrong_step) == ("fail", step)
