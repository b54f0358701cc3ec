import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.kernels.gemm.short_k import ShortKGemm
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES

slow = pytest.mark.slow


def residual_and_a_slice(x, skip, weight, bias):
    y = x @ weight.T + bias
    return (y + skip).relu(), y[:, 8:] * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("strategy", "dtype", "k", "n"),
    [
        (ShortKGemm(row_tiles=2, warps=(2, 2)), torch.bfloat16, 40, 136),
        pytest.param(ShortKGemm(row_tiles=1, warps=(1, 3)), torch.float16, 8, 42, marks=slow),
        pytest.param(ShortKGemm(row_tiles=4, warps=(4, 1)), torch.float32, 20, 52, marks=slow),
    ],
    ids=str,
)
def test_ragged_sizes_with_two_results(device, strategy, dtype, k, n):
    model = Function(residual_and_a_slice, weight=torch.randn(n, k), bias=torch.randn(n)).to(dtype)
    calls = [[torch.randn(rows, k).to(dtype), torch.randn(rows, n).to(dtype)] for rows in (300, 1)]
    calls[0][0][5, -1] = torch.inf
    with using_precision(Precision(tf32_matmul=True)):
        check(
            model,
            *calls,
            device=device,
            dynamic=[{0: Dim("rows", min=1, max=10**6)}] * 2,
            strategies=everywhere(strategy),
            tolerance=3e-3 if dtype == torch.float32 else None,
        )


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_blocks_take_several_turns_and_write_channels_first(device):
    model = nn.Sequential(nn.Conv2d(32, 24, 1), nn.SiLU()).half()
    strategy = ShortKGemm(row_tiles=1, warps=(1, 1))
    check(model, [torch.randn(3, 32, 171, 171).half()], device=device, strategies=everywhere(strategy))
