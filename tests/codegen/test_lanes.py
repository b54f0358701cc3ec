"""Lanes that are not neighbours in memory, but near each other, still share their loads."""

import pytest
import torch

from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check
from tests.support import DEVICES, capture_module

NEAR = [
    lambda x: torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1) * x,
    lambda x: torch.stack([x[:, 1::2].exp(), x[:, ::2] * 3], -1).flatten(1),
    lambda x: torch.stack([x[:, :8], x[:, 8:16] + 1, x[:, 16:24], torch.ones_like(x[:, :8])], -1).flatten(1),
    lambda x: x[:, 1::2] * x[:, ::2],
    lambda x: x.flip(1) + 1,
    lambda x: x[:, 8:24].repeat_interleave(2, 1) - x,
]


def source_of(function, x):
    plan = make_plan(capture_module(Function(function), [x]).graph, Target())
    (step,) = plan.steps
    return step_source(plan, step)


@pytest.mark.parametrize("function", NEAR)
def test_no_element_is_loaded_alone(function):
    assert "load(" not in source_of(function, torch.randn(3, 32).bfloat16())


def test_no_load_passes_the_end_of_its_buffer():
    assert "load<" not in source_of(lambda x: x[::2] + 1, torch.randn(31).bfloat16())


@pytest.mark.parametrize("device", DEVICES)
def test_each_lane_picks_its_own_element(device):
    model = Function(lambda x, w: [f(y) for f in NEAR for y in (x, x @ w)], w=torch.randn(32, 32).half() / 8)
    check(model, [torch.randn(20, 32).half()], device=device)
