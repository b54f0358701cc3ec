import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES, capture_module, target_for

K = 72


@pytest.fixture(params=DEVICES)
def device(request):
    torch.manual_seed(0)
    if not target_for(request.param).has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    return request.param


def after_gemm(function, n, k=K, dtype=torch.bfloat16):
    weights = {"w": torch.randn(n, k) / k**0.5, "g": torch.randn(64)}
    return Function(lambda x, w, g: function(x @ w.T, g), **weights).to(dtype)


def normed_heads(y, g):
    """An RMSNorm and a partial RoPE on Q, a LayerNorm on K, and V as it is."""
    q, k, v = (part.unflatten(1, (-1, 64)) for part in y.split([192, 64, 64], 1))
    q = F.rms_norm(q, (64,), g, 1e-3)
    q = torch.cat([q[..., 16:32] * g[:16], -q[..., :16], q[..., 32:]], -1)
    return q.transpose(0, 1).contiguous(), F.layer_norm(k, (64,), g), v.contiguous()


@pytest.mark.parametrize(
    "strategy",
    [
        PersistentGemm(tile_m=128, tile_n=192, stages=4),
        pytest.param(CublasLtGemm(), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_norms_over_heads_are_an_epilogue_for_any_number_of_rows(device, strategy):
    plan = check(
        after_gemm(normed_heads, 320),
        *([torch.randn(rows, K).bfloat16()] for rows in (150, 1, 37)),
        device=device,
        dynamic=[{0: Dim("rows", min=1, max=512)}],
        strategies=everywhere(strategy),
    )
    assert len(plan.steps) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "n", "dtype"),
    [
        (lambda y, g: (3 * y).view(-1, 2, 256).softmax(2), 512, torch.float16),
        (lambda y, g: F.group_norm(y, 6).relu(), 96, torch.float16),
        (
            lambda y, g: (y.view(-1, 2, 128) - y.view(-1, 2, 128).amin(2, keepdim=True), y + 1),
            256,
            torch.bfloat16,
        ),
        (
            lambda y, g: F.normalize((F.silu(y[:, ::2]) * y[:, 1::2]).view(-1, 3, 32), dim=2),
            192,
            torch.float16,
        ),
    ],
    ids=["softmax", "groups", "two results", "gated"],
)
def test_other_reductions_of_short_runs(device, function, n, dtype):
    plan = check(after_gemm(function, n, dtype=dtype), [torch.randn(70, K, dtype=dtype)], device=device)
    assert len(plan.steps) == 1


@pytest.mark.parametrize(
    ("function", "n", "k"),
    [
        (lambda y, g: y.view(-1, 2, 512).softmax(2), 1024, K),
        (lambda y, g: y.softmax(1), 64, K),
        (lambda y, g: y.view(-1, 2, 256).softmax(2), 512, 4096),
        (lambda y, g: y.softmax(0), 64, K),
        (lambda y, g: (y[:, 8:72].softmax(1), y), 128, K),
        (lambda y, g: y.view(-1, 2, 64).softmax(2).flatten(1).roll(1, 0) + y, 128, K),
        (lambda y, g: y.view(64, 16, 4).transpose(1, 2).softmax(2), 64, K),
    ],
    ids=[
        "too wide",
        "a whole row",
        "too few tiles",
        "down the columns",
        "off the lanes",
        "read by another step",
        "strided",
    ],
)
def test_other_reductions_are_a_step_of_their_own(function, n, k):
    captured = capture_module(after_gemm(function, n, k), [torch.randn(64, k).bfloat16()])
    gemm, *rest = make_plan(captured.graph, Target()).steps
    assert rest and gemm.epilogue.column_window == 1
