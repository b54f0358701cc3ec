import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.kernels.conv.depthwise import DepthwiseConvolution
from stitch.kernels.conv.depthwise_mma import DepthwiseMma
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES, capture_module

on_each_device = pytest.mark.parametrize("device", DEVICES)
slow = pytest.mark.slow


class ChannelsLast(nn.Sequential):
    """Its layers, between an input and a result with their channels last."""

    def forward(self, x):
        return super().forward(x.movedim(-1, 1)).movedim(1, -1)


def depthwise(rank, channels, *settings):
    return (nn.Conv1d, nn.Conv2d)[rank - 1](channels, channels, *settings, groups=channels)


def kernels_of(plan):
    return [step.strategy.name for step in plan.steps]


@on_each_device
@pytest.mark.parametrize(
    ("settings", "shape", "dtype"),
    [
        (((3, 5), (2, 1), (1, 4), (1, 2)), (2, 13, 11, 24), torch.bfloat16),
        pytest.param((7, 1, 3), (2, 14, 14, 96), torch.float16, marks=slow),
        pytest.param((5, 2, 2), (3, 17, 20, 44), torch.float32, marks=slow),
        pytest.param((3, 2, 12, 12), (1, 33, 29, 8), torch.bfloat16, marks=slow),
        pytest.param((13, 1, 6), (1, 9, 15, 16), torch.float32, marks=slow),
        pytest.param((2, 3), (2, 20, 20, 200), torch.float16, marks=slow),
        pytest.param((31, 1, 15), (2, 75, 72), torch.bfloat16, marks=slow),
        pytest.param((101, 2, 50), (2, 90, 12), torch.float32, marks=slow),
        pytest.param((3, 1, 64, 64), (2, 150, 32), torch.float16, marks=slow),
    ],
)
def test_any_window_is_one_kernel_with_its_epilogue(device, settings, shape, dtype):
    model = ChannelsLast(depthwise(len(shape) - 2, shape[-1], *settings), nn.SiLU()).to(dtype)
    kernel = "depthwise_mma" if settings == (7, 1, 3) else "depthwise"
    assert kernels_of(check(model, [torch.randn(shape).to(dtype)], device=device)) == [kernel]


@on_each_device
@pytest.mark.parametrize(
    ("tile", "settings", "dtype"),
    [
        (DepthwiseMma(channels=16, strip_height=4, strips_x=2, warps_y=1), (7, 1, 3), torch.bfloat16),
        pytest.param(
            DepthwiseMma(channels=32, strip_height=2, strips_x=1, warps_y=2),
            ((6, 5), 1, (5, 0), (2, 1)),
            torch.float16,
            marks=slow,
        ),
        pytest.param(
            DepthwiseMma(channels=8, strip_height=14, strips_x=4, warps_y=1),
            (5, 1, 2),
            torch.float16,
            marks=slow,
        ),
    ],
    ids=str,
)
def test_on_the_tensor_cores_an_infinity_keeps_to_its_windows(device, tile, settings, dtype):
    x = torch.randn(2, 11, 19, 24).to(dtype)
    x[0, 7, 9, 3], x[1, 0, 18, 22] = torch.inf, torch.nan
    model = ChannelsLast(depthwise(2, 24, *settings), nn.LeakyReLU()).to(dtype)
    check(model, [x], device=device, strategies=everywhere(tile))


@on_each_device
@pytest.mark.parametrize(
    "tile",
    [
        DepthwiseConvolution(channels=32, held=4, patch=(2, 4), patches=(2, 3)),
        pytest.param(DepthwiseConvolution(channels=8, held=2, patch=(1, 7), patches=(1, 1)), marks=slow),
        pytest.param(DepthwiseConvolution(channels=40, held=2, patch=(4, 4), patches=(5, 2)), marks=slow),
    ],
    ids=str,
)
def test_a_padded_slice_is_read_in_place_at_any_size(device, tile):
    def block(x, weight):
        image = x[..., 8:48].movedim(-1, 1)
        return (F.conv2d(F.pad(image, (0, 2, 2, 0)), weight, groups=40) + image).movedim(1, -1)

    calls = [[torch.randn(*size, 56).half()] for size in [(2, 9, 14), (1, 2, 2), (3, 17, 5)]]
    dynamic = [{0: Dim("batch", min=1, max=8), 1: Dim("h", min=2, max=64), 2: Dim("w", min=2, max=64)}]
    model = Function(block, weight=torch.randn(40, 1, 3, 3).half())
    plan = check(model, *calls, device=device, dynamic=dynamic, strategies=everywhere(tile))
    assert kernels_of(plan) == ["depthwise"]


@slow
@on_each_device
@pytest.mark.parametrize(
    "after",
    [
        lambda y: (y[..., :6].relu(), y[..., 6:].tanh()),
        lambda y: F.glu(y),
        lambda y: F.pixel_shuffle(y.movedim(-1, 1), 2).relu(),
        lambda y: F.layer_norm(y, [16]),
    ],
)
def test_what_follows_may_read_any_channels(device, after):
    def block(x, weight):
        return after(F.conv2d(x.movedim(-1, 1), weight, padding=1, groups=16).movedim(1, -1))

    plan = check(Function(block, weight=torch.randn(16, 1, 3, 3)), [torch.randn(2, 7, 9, 16)], device=device)
    assert "depthwise" in kernels_of(plan)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Sequential(depthwise(2, 16, 3), nn.Conv2d(16, 16, 1)), (2, 16, 9, 9)),
        (ChannelsLast(depthwise(2, 6, 3)), (2, 9, 9, 6)),
        (ChannelsLast(depthwise(1, 16, 4)), (2, 4, 16)),
        (ChannelsLast(depthwise(2, 16, 41)), (1, 50, 50, 16)),
    ],
    ids=["channels first", "unaligned pixels", "one output", "a window beyond shared memory"],
)
def test_the_rest_are_plain_sums(model, shape):
    plan = make_plan(capture_module(model, [torch.randn(shape)]).graph, Target(arch="sm_80"))
    assert "depthwise" not in kernels_of(plan)


def squeezed(x, weight):
    y = F.silu(F.conv2d(x.movedim(-1, 1), weight, padding=1, groups=40))
    return (y * y.mean((2, 3), keepdim=True)).movedim(1, -1)


@on_each_device
@pytest.mark.parametrize(
    ("tile", "dtype"),
    [
        (DepthwiseConvolution(channels=32, held=4, patch=(2, 4), patches=(2, 2)), torch.bfloat16),
        pytest.param(
            DepthwiseConvolution(channels=40, held=2, patch=(1, 7), patches=(1, 1)), torch.float32, marks=slow
        ),
    ],
    ids=str,
)
def test_a_squeeze_is_summed_by_one_tile_or_by_many(device, tile, dtype):
    calls = [[torch.randn(*size, 40).to(dtype)] for size in [(2, 9, 14), (3, 3, 7), (1, 41, 30)]]
    dynamic = [{0: Dim("batch", min=1, max=8), 1: Dim("h", min=2, max=64), 2: Dim("w", min=2, max=64)}]
    model = Function(squeezed, weight=torch.randn(40, 1, 3, 3)).to(dtype)
    plan = check(model, *calls, device=device, dynamic=dynamic, strategies=everywhere(tile))
    assert kernels_of(plan) == ["depthwise", "loops"]
    assert "sum" in plan.steps[0].reason and "sum" not in plan.steps[1].reason


@slow
@on_each_device
@pytest.mark.parametrize(
    "after",
    [
        lambda y, mean: (y * mean.sigmoid()).movedim(1, -1),
        lambda y, mean: mean,
        lambda y, mean: (y.movedim(1, -1), mean.flip(1), mean + y[:, :, :1, :1], y.var((2, 3))),
        lambda y, mean: (y.movedim(1, -1).flip(-1), mean.flatten(1).T + 1),
    ],
)
def test_what_follows_a_squeeze_may_read_anything(device, after):
    def block(x, weight):
        y = F.conv2d(x.movedim(-1, 1), weight, groups=16).relu()
        return after(y, y.mean((2, 3), keepdim=True))

    check(Function(block, weight=torch.randn(16, 1, 3, 3)), [torch.randn(2, 70, 69, 16)], device=device)
