import pytest
import torch
from torch import nn

from stitch.ir import ops
from tests.kernels.checks import check
from tests.passes.test_reassociate import Chain, rewritten
from tests.support import DEVICES


def upsampled(convolution, factor, mode="nearest"):
    return Chain(lambda x, up, conv: conv(up(x)), nn.Upsample(scale_factor=factor, mode=mode), convolution)


@pytest.mark.parametrize(
    ("model", "size", "is_folded"),
    [
        (upsampled(nn.Conv2d(3, 4, 3, padding=1), 2), (5, 6), True),
        (upsampled(nn.Conv2d(3, 4, (5, 2), padding=(1, 0)), (4, 2)), (5, 6), True),
        (upsampled(nn.Conv1d(3, 4, 7, padding=3), 3), (5,), True),
        (upsampled(nn.Conv3d(3, 4, 3, padding=1), (1, 2, 2)), (4, 3, 5), True),
        (upsampled(nn.Conv2d(3, 4, 3, padding=3), 2), (5, 6), False),
        (upsampled(nn.Conv2d(3, 4, 3, stride=2), 2), (5, 6), False),
        (upsampled(nn.Conv2d(3, 3, 3, groups=3), 2), (5, 6), False),
        (upsampled(nn.Conv2d(3, 4, 1), 2), (5, 6), False),
        (upsampled(nn.Conv2d(3, 4, 3), 1.5), (4, 6), False),
        (upsampled(nn.Conv2d(3, 4, 3), 2, "bilinear"), (5, 6), False),
    ],
)
def test_only_repeated_pixels_are_folded_into_the_filters(model, size, is_folded):
    _, after = rewritten(model, 2, 3, *size, dynamic=[0])
    assert [x.op.transposed for x in after.nodes if isinstance(x.op, ops.Convolution)] == [is_folded]


def test_the_image_may_have_any_size():
    _, after = rewritten(upsampled(nn.Conv2d(3, 4, 3, padding=1), 2), 2, 3, 5, 6, dynamic=[2, 3])
    assert any(isinstance(x.op, ops.Convolution) and x.op.transposed for x in after.nodes)


@pytest.mark.parametrize("device", DEVICES)
def test_the_upsampled_image_is_never_stored(device):
    torch.manual_seed(0)
    model = upsampled(nn.Conv2d(64, 32, 3, padding=1), 2).half()
    plan = check(model, [torch.randn(2, 64, 5, 6).half()], device=device)
    assert all(plan.graph[name].type.numel < 2 * 64 * 10 * 12 for step in plan.steps for name in step.writes)
