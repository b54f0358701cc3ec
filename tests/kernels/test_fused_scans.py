"""Scans that compute their input and have an epilogue."""

import pytest
import torch
from torch.export import Dim

from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check
from tests.support import DEVICES, capture_module

slow = pytest.mark.slow


def backwards(x):
    return (x * (x > 0)).flip(1).cumsum(1).flip(1) * x


def exclusive(x):
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)


def both(x):
    sums = x.cumsum(0)
    return sums, sums.flip(0, 1) + 1


def kernels_of(plan):
    return [step.strategy.name for step in plan.steps]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("function", "shape", "dtype", "kernel"),
    [
        (backwards, (60, 1100), torch.float32, "scan"),
        pytest.param(exclusive, (70, 1030), torch.bfloat16, "scan", marks=slow),
        pytest.param(backwards, (3, 30_001), torch.float32, "split_scan", marks=slow),
        pytest.param(exclusive, (2, 40_000), torch.float32, "split_scan", marks=slow),
        pytest.param(both, (8, 9000), torch.float32, "scan", marks=slow),
    ],
)
def test_the_work_around_a_scan_is_in_its_step(device, function, shape, dtype, kernel):
    assert kernels_of(check(Function(function), [torch.randn(shape).to(dtype)], device=device)) == [kernel]


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_lines_of_any_length_go_backwards(device):
    calls = [[torch.randn(shape)] for shape in ((300, 300), (2, 2), (5, 1031))]
    dynamic = [{0: Dim("lines", min=2, max=512), 1: Dim("length", min=2, max=2048)}]
    assert kernels_of(check(Function(backwards), *calls, device=device, dynamic=dynamic)) == ["scan"]


@pytest.mark.parametrize(
    "after",
    [lambda sums: sums / sums[:, -1:], lambda sums: sums.roll(1, 1), lambda sums: sums.amax(1)],
    ids=["two places", "no way back", "a reduction"],
)
def test_other_readers_take_a_step_of_their_own(after):
    graph = capture_module(Function(lambda x: after(x.cumsum(1))), [torch.empty(300, 300)]).graph
    assert kernels_of(make_plan(graph, Target())) == ["scan", "loops"]
