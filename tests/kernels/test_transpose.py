import pytest
import torch
from torch.export import Dim

from stitch.kernels.loops.transpose import Transpose
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES

slow = pytest.mark.slow


@pytest.mark.parametrize("device", DEVICES)
def test_channels_go_first_at_any_size(device):
    model = Function(lambda x, gain: (x * gain).relu().movedim(-1, 1).contiguous(), gain=torch.randn(40))
    calls = [[torch.randn(batch, height, 12, 40)] for batch, height in ((3, 7), (1, 2))]
    dynamic = [{0: Dim("batch", min=1, max=8), 1: Dim("height", min=2, max=64)}]
    check(model, *calls, device=device, dynamic=dynamic, strategies=everywhere(Transpose(tile=(24, 64))))


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lambda x: x.movedim(1, -1).contiguous(), (2, 48, 8, 13), torch.bfloat16),
        (lambda x: (x.t() > 0).contiguous(), (67, 131), torch.float32),
        (lambda x: (x[:, 1:].sin() + 1).transpose(0, 2).contiguous(), (36, 5, 20), torch.float16),
    ],
    ids=["channels last", "odd sides and another type", "a slice with a dimension between"],
)
def test_other_transposes(device, function, shape, dtype):
    x = torch.randn(shape).to(dtype)
    check(Function(function), [x], device=device, strategies=everywhere(Transpose(tile=(64, 32))))
