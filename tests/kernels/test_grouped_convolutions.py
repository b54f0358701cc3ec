import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.kernels.conv.grouped import GroupedConvolution
from tests.kernels.checks import check, everywhere
from tests.kernels.test_depthwise import ChannelsLast, kernels_of
from tests.support import DEVICES

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.usefixtures("tf32_convolutions")]
slow = pytest.mark.slow


def tile(outputs, groups, warp_n, warps_m):
    return GroupedConvolution(outputs=outputs, groups=groups, warp_n=warp_n, warps_m=warps_m)


@pytest.mark.parametrize(
    ("layer", "strategy", "dtype"),
    [
        (lambda: nn.Conv2d(96, 96, 3, (2, 1), (1, 3), (1, 2), 4), tile((3, 6), 2, 24, 2), torch.bfloat16),
        pytest.param(
            lambda: nn.Conv2d(32, 128, (2, 5), groups=2), tile((4, 5), 1, 32, 1), torch.float16, marks=slow
        ),
        pytest.param(
            lambda: nn.Conv2d(48, 64, 3, 1, 1, groups=4), tile((8, 8), 4, 8, 1), torch.float32, marks=slow
        ),
        pytest.param(lambda: nn.Conv2d(32, 16, 3, 2, 1), tile((2, 9), 1, 16, 4), torch.float16, marks=slow),
    ],
)
def test_any_window_at_any_size(device, layer, strategy, dtype):
    model = ChannelsLast(layer(), nn.ReLU()).to(dtype)
    sizes = [(2, 13, 11), (1, 4, 6), *[(40, 50, 60)] * (device == "cuda")]
    calls = [[torch.randn(*size, model[0].in_channels).to(dtype)] for size in sizes]
    dynamic = [{0: Dim("batch", min=1, max=64), 1: Dim("h", min=4, max=64), 2: Dim("w", min=6, max=64)}]
    tolerance = 3e-3 if dtype == torch.float32 else None
    plan = check(
        model, *calls, device=device, dynamic=dynamic, strategies=everywhere(strategy), tolerance=tolerance
    )
    assert kernels_of(plan) == ["grouped"]


@pytest.mark.parametrize("width", [4, pytest.param(2, marks=slow), pytest.param(12, marks=slow)])
def test_merged_groups_keep_an_infinity_to_its_own(device, width):
    model = ChannelsLast(nn.Conv1d(16 * width, 16 * width, 3, padding=1, groups=16)).half()
    x = torch.randn(2, 70, 16 * width).half()
    x[0, 5, width], x[1, 9, 0] = torch.inf, torch.nan
    plan = check(model, [x], device=device, strategies=everywhere(tile((1, 35), 2, 8, 2)))
    assert kernels_of(plan) == ["grouped"]
