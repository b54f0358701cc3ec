import pytest
import torch
from torch.export import Dim

from tests.kernels.checks import Function, check
from tests.support import DEVICES


def normed_heads(width, start=0):
    def heads(x, w, gain):
        y = (x @ w.T)[:, start : start + 4 * width].unflatten(1, (4, width))
        y = y * (y.float().square().mean(2, keepdim=True) + 1e-6).rsqrt().to(y.dtype) * gain
        return y + torch.cat([-y[..., width // 2 :], y[..., : width // 2]], 2)

    torch.manual_seed(0)
    return Function(heads, w=torch.randn(6 * width, 64) / 8, gain=torch.randn(width)).bfloat16()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("width", "start", "is_fused"),
    [
        (32, 64, True),
        pytest.param(32, 8, False, marks=pytest.mark.slow),
        pytest.param(24, 0, False, marks=pytest.mark.slow),
    ],
)
def test_a_norm_over_whole_aligned_heads_joins_a_skinny_gemm(device, width, start, is_fused):
    calls = [[torch.randn(rows, 64).bfloat16()] for rows in (2, 1, 150)]
    plan = check(
        normed_heads(width, start), *calls, device=device, dynamic=[{0: Dim("rows", min=1, max=256)}]
    )
    assert (len(plan.steps) == 1) == is_fused
