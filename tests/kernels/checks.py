"""Runs generated kernels and compares them with the module in float64."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.support import build_module

TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5, torch.float64: 1e-12}


class Function(nn.Module):
    """`function(*inputs, **weights)` as a module."""

    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterDict({name: nn.Parameter(value) for name, value in weights.items()})

    def forward(self, *inputs):
        return self.function(*inputs, **self.weights)


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor.clone()


def assert_close(actual, expected, tolerance=None):
    """Errors count against the whole tensor, as an element that cancels has no scale of its own."""
    assert actual.shape == expected.shape
    if actual.dtype not in TOLERANCE:
        assert torch.equal(widened(actual), widened(expected))
        return
    scale = expected[expected.isfinite()].abs().max().item() if expected.isfinite().any() else 1
    bound = (tolerance or TOLERANCE[actual.dtype]) * scale
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=bound, equal_nan=True)


def check(
    model, *calls, device="cpu", dynamic=None, strategies=None, tolerance=None, choices=None, target=None
):
    """Builds for the first of `calls`, runs them all, and gives the plan."""
    model = model.to(device)
    calls = [[x.to(device) for x in call] for call in calls]
    exact = copy.deepcopy(model).double()
    shapes = dynamic and tuple(dynamic)
    fast = build_module(
        model, [x.clone() for x in calls[0]], shapes, strategies, device, choices=choices, target=target
    )
    with torch.no_grad():
        for call in calls:
            wide = [widened(x) for x in call]
            pairs = zip(tree_leaves((fast(*call), call)), tree_leaves((exact(*wide), wide)), strict=True)
            for actual, expected in pairs:
                assert_close(actual, expected, tolerance)
    return fast.plan


def everywhere(strategy):
    """Forces `strategy` on every step of a call that is of its family. There must be one."""

    def choose(plan):
        forced = {step.source: strategy for step in plan.steps if strategy.problem_type.of(plan, step)}
        assert forced, f"no step is for {strategy}"
        return forced

    return choose
