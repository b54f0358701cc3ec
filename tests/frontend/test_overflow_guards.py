import pytest
import torch
from torch import nn

from stitch.errors import ProgramError
from tests.support import build_module, capture_module


class Guarded(nn.Module):
    def forward(self, x):
        x = x * 2
        if x.dtype == torch.float16 and not torch.isfinite(x).all():
            most = torch.finfo(x.dtype).max - 1000
            x = torch.clamp(x, min=-most, max=most)
        y = x - 1
        if y.isinf().any() or torch.isnan(y).any():
            y = y.nan_to_num(7.0)
        return x, y


class LimitUsedLater(nn.Module):
    def forward(self, x):
        most = 1.0
        if torch.isinf(x).any():
            most = 100.0
            x = x.clamp(max=most)
        return x * most


class ClampsInPlace(nn.Module):
    def forward(self, x):
        if torch.isinf(x).any():
            x = torch.clamp(x, max=1, out=x)
        return x + 1


def test_a_guard_clamps_only_a_call_that_overflows():
    model, code = Guarded(), Guarded.forward.__code__
    fast = build_module(model, [torch.ones(3).half()])
    assert Guarded.forward.__code__ is code
    for values in ([1, 32736, -2], [1, 32736, -torch.inf], [torch.nan, 32736, 4]):
        x = torch.tensor(values).half()
        torch.testing.assert_close(fast(x), model(x), equal_nan=True)


@pytest.mark.parametrize("kind", [LimitUsedLater, ClampsInPlace])
def test_a_branch_that_does_more_is_refused(kind):
    with pytest.raises(ProgramError, match="depends on the values"):
        capture_module(kind(), [torch.ones(3)])
