import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.ir import ops
from stitch.kernels.conv.sm90_sliding import SlidingConvolution
from stitch.kernels.gemm.sm90_cluster_split_k import ClusterSplitKGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.kernels.registry import step_source
from tests.kernels.checks import check
from tests.support import DEVICES, target_for

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.usefixtures("tf32_convolutions")]
slow = pytest.mark.slow


def gathers(plan):
    return [
        s for s in plan.steps if plan.heavy_op(s) and isinstance(plan.heavy_op(s).op, ops.ConvolutionLike)
    ]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(40, 72, (3, 2), (2, 1), (1, 2), (1, 3)), (3, 40, 13, 11)),
        (lambda: nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 21, 18)),
        pytest.param(lambda: nn.ConvTranspose2d(32, 12, (3, 4), 2, 1, (1, 0)), (2, 32, 7, 9), marks=slow),
        pytest.param(lambda: nn.Conv1d(64, 33, 5, 3, 4, 2), (5, 64, 101), marks=slow),
        pytest.param(
            lambda: nn.Conv3d(32, 8, (1, 3, 2), (1, 2, 3), (2, 1, 0)), (2, 32, 5, 9, 11), marks=slow
        ),
        pytest.param(lambda: nn.Conv2d(35, 16, 1, 2), (2, 35, 9, 8), marks=slow),
        pytest.param(lambda: nn.Conv2d(8, 64, 3), (9, 8, 30, 34), marks=slow),
        pytest.param(lambda: nn.ConvTranspose1d(48, 5, 3, 3, 7, 2, dilation=2), (2, 48, 19), marks=slow),
        pytest.param(lambda: nn.ConvTranspose2d(32, 8, 2, (5, 1), 0), (1, 32, 4, 6), marks=slow),
        pytest.param(lambda: nn.ConvTranspose3d(32, 6, 3, 2, 1), (2, 32, 3, 5, 4), marks=slow),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
def test_a_dense_convolution_needs_no_explicit_im2col(device, layer, shape, dtype):
    model = nn.Sequential(layer(), nn.ReLU()).to(dtype)
    tolerance = 2e-3 if dtype == torch.float32 else None
    plan = check(model, [torch.randn(shape).to(dtype)], device=device, tolerance=tolerance)
    if target_for(device).has("wgmma") and dtype == torch.float32:
        assert len(gathers(plan)) == 1


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.ConvTranspose2d(32, 6, (4, 3), (2, 3), 1)],
        pytest.param(lambda: [nn.Conv2d(32, 32, 3, padding=1), nn.PixelShuffle(2)], marks=slow),
        pytest.param(lambda: [nn.ConvTranspose2d(32, 8, 3, 2, 1, 1)], marks=slow),
    ],
)
def test_an_epilogue_interleaves_and_crops_the_phases(device, layers):
    calls = [[torch.randn(2, 32, height, 5)] for height in (7, 2, 30)]
    dynamic = [{2: Dim("h", min=2, max=64)}]
    plan = check(nn.Sequential(*layers(), nn.Tanh()), *calls, device=device, dynamic=dynamic, tolerance=3e-3)
    assert len(plan.steps) == 2 or not target_for(device).has("wgmma")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)
        self.norm = nn.BatchNorm2d(64).eval()
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        return (self.second(self.norm(self.first(x)).relu()) + x).relu()


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param(PersistentGemm(tile_m=128, tile_n=64, stages=4, multicast="b"), marks=slow),
        SlidingConvolution(tile_m=256, tile_n=64, stages=5, multicast="b"),
        pytest.param(SlidingConvolution(tile_m=128, tile_n=64, stages=5, multicast="b"), marks=slow),
        pytest.param(SlidingConvolution(tile_m=128, tile_n=32, stages=13, epilogue_warps=11), marks=slow),
        pytest.param(PersistentGemm(tile_m=64, tile_n=128, stages=4, epilogue_warps=11), marks=slow),
        pytest.param(ClusterSplitKGemm(tile_m=64, tile_n=64, stages=3, split_k=4), marks=slow),
        pytest.param(ClusterSplitKGemm(tile_m=128, tile_n=32, stages=3), marks=slow),
    ],
    ids=str,
)
def test_a_residual_block_is_one_copy_and_two_kernels_at_any_size(device, strategy):
    if not target_for(device).has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    sizes = [(3, 9, 14), (1, 2, 2), (2, 17, 5), *[(33, 56, 60)] * (device == "cuda")]
    calls = [[torch.randn(batch, 64, height, width).half()] for batch, height, width in sizes]
    dynamic = [{0: Dim("batch", min=1, max=64), 2: Dim("h", min=2, max=64), 3: Dim("w", min=2, max=64)}]
    plan = check(
        Residual().half(),
        *calls,
        device=device,
        dynamic=dynamic,
        strategies=lambda plan: {step.source: strategy for step in gathers(plan)},
    )
    assert len(plan.steps) == 3
    assert ["DownColumns" in step_source(plan, step) for step in gathers(plan)] == [False, True]


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(lambda: nn.Conv2d(12, 12, 3, 2, 1, groups=12), marks=slow),
        lambda: nn.ConvTranspose2d(12, 18, (3, 5), (2, 3), (1, 2), (1, 0), groups=3, dilation=(2, 1)),
        pytest.param(lambda: nn.ConvTranspose2d(12, 24, 3, 2, 1, groups=12), marks=slow),
        pytest.param(lambda: nn.Conv2d(12, 18, 3, groups=3), marks=slow),
    ],
)
def test_grouped_convolutions(device, layer):
    model = nn.Sequential(nn.Conv2d(5, 12, 1), nn.ReLU6(), layer())
    check(model, [torch.randn(2, 5, 9, 10)], device=device, tolerance=2e-3)
