import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.ir import ops
from stitch.kernels.gemm.sm90_routed import RoutedGemm
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES, build_module

GROUPS, TOP = 24, 3


class Experts(nn.Module):
    """Gated experts with a bias, as transformers' batched form has them."""

    def __init__(self, width=200, hidden=112):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(GROUPS, 2 * hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(GROUPS, hidden, 272) / hidden**0.5)
        self.bias = nn.Parameter(torch.randn(GROUPS, 272))

    def forward(self, x, chosen, shares):
        rows, groups = x.repeat_interleave(TOP, 0), chosen.flatten()
        gate, up = torch.bmm(self.gate_up[groups], rows[:, :, None])[:, :, 0].chunk(2, -1)
        y = torch.bmm((F.silu(gate) * up)[:, None], self.down[groups])[:, 0] + self.bias[groups]
        return (y.unflatten(0, (-1, TOP)) * shares[:, :, None]).sum(1)


def call(tokens, among=GROUPS, dtype=torch.bfloat16):
    chosen = GROUPS - 1 - torch.randint(among, (tokens, TOP))
    return [torch.randn(tokens, 200).to(dtype), chosen, torch.rand(tokens, TOP).to(dtype)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "strategy",
    [
        RoutedGemm(tile_m=64, tile_n=96, stages=4),
        pytest.param(
            RoutedGemm(tile_m=128, tile_n=256, stages=4, epilogue_subtiles=2), marks=pytest.mark.slow
        ),
        pytest.param(RoutedGemm(tile_m=128, tile_n=128, stages=3, epilogue_warps=11), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_build_serves_every_routing(device, strategy):
    torch.manual_seed(0)
    tokens = Dim("tokens", max=4096)
    calls = [call(5), call(1), call(70, among=1), call(100, among=2), *[call(3000)] * (device == "cuda")]
    plan = check(
        Experts().bfloat16(),
        *calls,
        device=device,
        dynamic=[{0: tokens}] * 3,
        strategies=everywhere(strategy),
    )
    routed = [node.op for step in plan.steps if (node := plan.heavy_op(step))]
    assert routed == [ops.RoutedMatmul(repeat=TOP, interleaves=True), ops.RoutedMatmul()]
    assert [step.epilogue.column_ratio for step in plan.steps if plan.heavy_op(step)] == [2, 1]


@pytest.mark.parametrize("device", DEVICES)
def test_an_expert_out_of_range_is_reported(device):
    model = Function(lambda x, groups, w: torch.bmm(x[:, None], w[groups]), w=torch.randn(4, 16, 16)).half()
    x, groups = torch.randn(6, 16, device=device).half(), torch.arange(6, device=device)
    fast = build_module(model.to(device), [x, groups % 4], device=device)
    with pytest.raises(IndexError):
        fast(x, groups)
        fast.check()
