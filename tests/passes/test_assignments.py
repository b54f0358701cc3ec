import pytest
import torch
from numpy import s_
from torch.export import Dim

from stitch.ir import ops
from stitch.passes.canonical.assignments import concatenate_assignments
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.manager import simplify
from tests.kernels.checks import Function, check
from tests.passes.test_reassociate import assert_same_values
from tests.support import DEVICES, capture_module


def filled(start, *slices):
    def function(x):
        y = start(x)
        for number, where in enumerate(slices):
            y[where] = x[where] * (number + 2)
        return y.sin()

    return Function(function)


def threes(x):
    return torch.full_like(x, 3)


@pytest.mark.parametrize(
    ("model", "scatters"),
    [
        (filled(torch.cos, s_[..., 4:], s_[..., :4]), 0),
        (filled(torch.cos, s_[..., 1::2], s_[..., 0::2]), 0),
        (filled(torch.cos, s_[:, 2], s_[:, 0], s_[:, 1]), 0),
        (filled(torch.cos, s_[:1], s_[1:]), 0),
        (filled(threes, s_[1:-1, :, 2:5]), 0),
        (filled(threes, s_[:, 1]), 0),
        (filled(torch.cos, s_[..., :4]), 1),
        (filled(threes, s_[..., ::2]), 1),
        (filled(threes, s_[..., :5], s_[..., 3:]), 2),
        (filled(threes, s_[..., :2], s_[..., 3:]), 2),
        (filled(torch.cos, s_[..., ::2], s_[..., ::2]), 2),
        (filled(threes, s_[..., :4], s_[:, 1:]), 1),
    ],
)
def test_only_slices_that_make_a_whole_are_concatenated(model, scatters):
    dynamic = (({0: Dim("n", min=4, max=64)},),)
    before = simplify(capture_module(model, [torch.randn(5, 3, 8)], dynamic).graph)
    after = remove_dead_code(concatenate_assignments(before))
    assert sum(isinstance(node.op, ops.Scatter) for node in after.nodes) == scatters
    for sizes in (before.example_sizes, dict.fromkeys(before.example_sizes, 4)):
        assert_same_values(before, after, sizes)


def test_a_value_that_is_read_between_two_assignments_stays():
    def function(x):
        y = x.cos()
        y[:, :4] = x[:, 4:]
        y[:, 4:] = y[:, 2:6] + 1
        return y

    before = simplify(capture_module(Function(function), [torch.randn(5, 8)]).graph)
    assert_same_values(before, concatenate_assignments(before), {})


@pytest.mark.parametrize("device", DEVICES)
def test_rope_by_pairs_is_one_step(device):
    def function(x, angles):
        y, (even, odd) = torch.empty_like(x), x.unflatten(-1, (-1, 2)).unbind(-1)
        y[..., 0::2] = even * angles[:, 0::2] - odd * angles[:, 1::2]
        y[..., 1::2] = even * angles[:, 1::2] + odd * angles[:, 0::2]
        return y

    call = [torch.randn(3, 5, 16).bfloat16(), torch.randn(5, 16).bfloat16()]
    assert len(check(Function(function), call, device=device).steps) == 1
