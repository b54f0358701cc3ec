import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from stitch.kernels.conv.direct import DirectConvolution
from tests.kernels.checks import Function, check
from tests.support import DEVICES

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.usefixtures("tf32_convolutions")]
slow = pytest.mark.slow


def assert_one_kernel(model, *shapes, device, dtype=torch.float32, **options):
    calls = [[torch.randn(shape).to(dtype)] for shape in shapes]
    tolerance = 2e-3 if dtype == torch.float32 else None
    plan = check(model.to(dtype), *calls, device=device, tolerance=tolerance, **options)
    assert [step.strategy.name for step in plan.steps] == ["direct"]


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Tanh(), nn.Conv2d(3, 70, (3, 4), (2, 1), (1, 2), (2, 1)), nn.GELU()], (2, 3, 21, 38)),
        (lambda: [nn.Conv2d(3, 20, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], (3, 3, 45, 50)),
        (lambda: [nn.Conv2d(24, 18, 3, 1, 1, groups=3), nn.ReLU()], (2, 24, 17, 19)),
        pytest.param(
            lambda: [nn.ConvTranspose3d(3, 8, 3, 2, 1), nn.MaxPool3d(2)], (2, 3, 4, 5, 9), marks=slow
        ),
        pytest.param(lambda: [nn.ConvTranspose2d(6, 5, 3, 2, 1), nn.ReLU()], (2, 6, 9, 21), marks=slow),
        pytest.param(lambda: [nn.Conv1d(1, 7, 10, 5), nn.SiLU(), nn.AvgPool1d(3)], (3, 1, 1999), marks=slow),
        pytest.param(
            lambda: [nn.Conv3d(8, 16, 3), nn.MaxPool3d(2, ceil_mode=True)], (1, 8, 7, 9, 13), marks=slow
        ),
        pytest.param(lambda: [nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)], (9, 6, 14, 14), marks=slow),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
def test_few_channels_take_one_kernel_with_the_work_around_them(device, layers, shape, dtype):
    assert_one_kernel(nn.Sequential(*layers()), shape, device=device, dtype=dtype)


@slow
def test_a_reduction_over_the_filters_is_part_of_the_epilogue(device):
    model = Function(lambda x, w: F.conv2d(x, w).amin(1).tanh(), w=torch.randn(40, 4, 3, 3) / 12)
    assert_one_kernel(model, (2, 4, 19, 23), device=device)


@slow
def test_tiles_follow_dynamic_sizes(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    dynamic = [{0: Dim("n", min=1, max=9), 3: Dim("w", min=2, max=99)}]
    tile = DirectConvolution(tile=(2, 3, 5), tile_n=16, warps=4)
    shapes = (3, 4, 7, 20), (1, 4, 7, 2), (5, 4, 7, 99)
    assert_one_kernel(
        model, *shapes, device=device, dynamic=dynamic, strategies=lambda plan: {plan.steps[0].source: tile}
    )


@slow
def test_an_infinity_stays_one_where_k_is_padded(device):
    model = Function(lambda x, w: F.conv2d(x, w), w=torch.rand(5, 3, 3, 3) + 1)
    x = torch.randn(1, 3, 9, 9)
    x[0, 0, 4, 4] = torch.inf
    check(model, [x], device=device, tolerance=2e-3)
