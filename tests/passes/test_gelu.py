import math

import pytest
import torch
from transformers import activations

from stitch.ir import ops
from stitch.passes.manager import simplify
from tests.kernels.checks import Function
from tests.support import capture_module


def functions_of(function, dtype=torch.bfloat16):
    graph = simplify(capture_module(Function(function), [torch.randn(4, 8, dtype=dtype)]).graph)
    return [node.op.function for node in graph.nodes if isinstance(node.op, ops.Pointwise)]


@pytest.mark.parametrize(
    ("function", "gelu"),
    [
        (activations.NewGELUActivation().forward, "gelu_tanh"),
        (activations.FastGELUActivation().forward, "gelu_tanh"),
        (lambda x: x * (0.5 * (1 + torch.erf(x / math.sqrt(2)))), "gelu"),
        (lambda x: (torch.erf(x * 0.70710678) + 1) * x * 0.5, "gelu"),
    ],
)
def test_a_written_gelu_is_one_op(function, gelu):
    assert functions_of(function) == [gelu]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * x * (1 + torch.erf(x * 0.7071)),
        lambda x: 0.5 * x * (1 + torch.tanh(x * 0.70710678)),
        lambda x: 0.5 * x * (1 + torch.erf((x + 1e-3) * 0.70710678)),
        lambda x: 0.5 * x * (1 + torch.erf(x.relu() * 0.70710678)),
        lambda x: 0.5 * x * (1 + torch.erf(x.half().float() * 0.70710678)),
    ],
    ids=["short constant", "another function", "shifted", "another argument", "rounded"],
)
def test_near_misses_stay(function):
    assert not any("gelu" in name for name in functions_of(function, torch.float32))
