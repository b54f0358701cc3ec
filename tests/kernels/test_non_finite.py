"""A NaN or an infinity reaches the outputs that it reaches in PyTorch, and no others."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.ir import ops
from stitch.passes.lower.conv import lower_convolutions
from stitch.planning.pass_context import pass_context
from stitch.target.spec import Target
from tests.frontend.helpers import captured
from tests.kernels.checks import check
from tests.support import DEVICES

pytestmark = pytest.mark.usefixtures("tf32_convolutions")
slow = pytest.mark.slow


def spoilt(x, value, place):
    x = x.clone()
    x.view(-1)[place % x.numel()] = value
    return x


def up(*settings, **more):
    return nn.ConvTranspose2d(*settings, **more)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [up(3, 5, 3, 2), nn.Tanh()], (2, 3, 5, 6)),
        (lambda: [up(64, 16, 3, 2, 1, 1)], (2, 64, 5, 6)),
        pytest.param(lambda: [up(4, 8, 5, 3, 1), nn.MaxPool2d(2)], (2, 4, 6, 6), marks=slow),
        pytest.param(lambda: [up(8, 12, (2, 3), (3, 1), groups=2, dilation=2)], (1, 8, 4, 7), marks=slow),
        pytest.param(lambda: [up(128, 16, 3, 2, groups=2)], (1, 128, 4, 5), marks=slow),
        pytest.param(lambda: [up(20, 96, 3, 2, 1)], (2, 20, 6, 5), marks=slow),
        pytest.param(lambda: [up(32, 8, 4, 2, 1)], (1, 32, 4, 5), marks=slow),
        pytest.param(lambda: [nn.ConvTranspose1d(48, 5, 3, 3, 2, dilation=2)], (2, 48, 19), marks=slow),
        pytest.param(lambda: [nn.ConvTranspose3d(32, 6, 3, 2, 1)], (1, 32, 3, 5, 4), marks=slow),
        pytest.param(lambda: [nn.Conv2d(3, 8, 3, 2, dilation=2)], (1, 3, 9, 10), marks=slow),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
def test_a_convolution_spreads_them_as_far_as_its_taps(device, layers, shape, dtype):
    model, x = nn.Sequential(*layers()).to(dtype), torch.randn(shape).to(dtype)
    with torch.no_grad():
        model[0].weight[0, 0] = -0.0  # A real tap, which turns an infinity into a NaN.
    calls = [[spoilt(x, value, at)] for value in (math.nan, math.inf, -math.inf) for at in (0, 8, 137, -1)]
    tolerance = 3e-3 if dtype == torch.float32 else None
    check(model, [x], *calls, device=device, dynamic=[{0: Dim("n", min=1, max=4)}], tolerance=tolerance)


@pytest.mark.parametrize(("kernel", "has_gaps"), [(4, False), (2, False), (3, True), (1, True)])
def test_only_a_kernel_that_is_no_multiple_of_its_stride_has_gaps(kernel, has_gaps):
    graph = lower_convolutions(
        captured(up(64, 32, kernel, 2), torch.randn(2, 64, 8, 8)).graph, pass_context(Target())
    )
    assert [x.op.has_gaps for x in graph.nodes if isinstance(x.op, ops.ConvolutionLike)] == [has_gaps]
