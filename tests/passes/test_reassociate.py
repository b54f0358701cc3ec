"""Each identity keeps a graph's values, and removes the work that it is there to remove."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from stitch.ir import ops
from stitch.ir.constant_values import find_constants
from stitch.ir.symbolic.expr import evaluate, evaluate_shape
from stitch.ir.traits import matmul_flops
from stitch.ir.validate import validate
from stitch.passes.manager import run_passes, simplify
from stitch.passes.pipeline import PASSES
from stitch.planning.pass_context import pass_context
from stitch.reference import interpreter
from stitch.target.spec import Target
from tests.support import capture_module

# So slow that small tensors outweigh launches.
SLOW = Target(bandwidth=1e3, half_flops=1e4, tf32_flops=1e4, fp32_flops=1e4)


class Chain(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def assert_same_values(before, after, sizes, scale=1.0):
    validate(after)
    torch.manual_seed(0)
    values = {}
    for node in (node for node in before.nodes if isinstance(node.op, ops.Source)):
        drawn = torch.randn(evaluate_shape(node.shape, sizes), dtype=torch.float64)
        values[node.name] = drawn.abs() if "running_var" in node.name else drawn * scale
    expected, actual = (interpreter.run(graph, values, sizes, exact=True) for graph in (before, after))
    for old, new in zip(before.results, after.results, strict=True):
        torch.testing.assert_close(actual[new], expected[old])


def rewritten(model, *shape, dynamic=(), dtype=torch.float32, scale=1.0):
    """The graph before and after, which agree at two sizes of each dynamic dimension."""
    dims = {dim: torch.export.Dim(f"n{dim}", min=2, max=512) for dim in dynamic}
    before = simplify(capture_module(model.to(dtype), [torch.randn(shape, dtype=dtype)], {"x": dims}).graph)
    after = run_passes(
        before, pass_context(SLOW), passes=[x for x in PASSES if x.stage == "reassociate"]
    ).graph
    for sizes in (before.example_sizes, dict.fromkeys(before.example_sizes, 3)):
        assert_same_values(before, after, sizes, scale)
    return before, after


def per_call(graph):
    constants = find_constants(graph)
    return [node for node in graph.nodes if node.name not in constants]


def flops(graph):
    return sum(matmul_flops(graph, node) for node in per_call(graph))


def functions(graph, shape):
    """The pointwise functions of every element of a tensor of `shape`."""
    nodes = (node for node in per_call(graph) if evaluate_shape(node.shape, graph.example_sizes) == shape)
    return [node.op.function for node in nodes if isinstance(node.op, ops.Pointwise)]


@pytest.mark.parametrize(
    ("token", "causal", "dynamic"),
    [(0, False, ()), (1, True, ()), (-1, True, (1,)), pytest.param(0, False, (0, 1), marks=pytest.mark.slow)],
)
def test_only_the_token_that_is_read_is_computed(token, causal, dynamic):
    def block(x, query, norm, mlp):
        q, kv = (y.unflatten(2, (2, 8)).transpose(1, 2) for y in (query(x), x))
        heads = functional.scaled_dot_product_attention(q, kv, kv, is_causal=causal)
        x = x + heads.transpose(1, 2).flatten(2)
        return (x + mlp(norm(x)).relu())[:, token]

    model = Chain(block, nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    _, after = rewritten(model, 4, 10, 16, dynamic=dynamic)
    assert flops(after) == 4 * (2 * 2 * 16 * 16 + 2 * 2 * 10 * 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_norm_in_eval_mode_is_one_multiply_add(dtype):
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8)).eval()
    _, after = rewritten(Chain(lambda x, f: f(x), model), 4, 2, 9, dtype=dtype)
    assert functions(after, (4, 8, 7)) == ["mul", "add"]


@pytest.mark.parametrize(
    ("conv", "pool", "dynamic", "share"),
    [
        (nn.Conv2d(6, 4, 1, bias=False), nn.AvgPool2d(2), (0,), 1 / 4),
        (nn.Conv2d(6, 4, 1, groups=2, bias=False), nn.AvgPool2d((4, 2), 2), (), 3 / 16),
        (nn.Conv2d(6, 4, 1, bias=False), nn.AvgPool2d(3, 2, 1), (), 1),
        (nn.Conv2d(6, 4, 1, 2, bias=False), nn.AvgPool2d(2), (), 1),
        (nn.Conv2d(6, 4, 3, padding=1, bias=False), nn.AvgPool2d(2), (), 1),
        (nn.Conv2d(6, 4, 1, bias=False), nn.MaxPool2d(2), (), 1),
        (nn.Conv2d(6, 4, 1, bias=False), nn.AvgPool3d(2), (), 1),
    ],
)
def test_only_an_average_pool_over_pixels_moves_ahead_of_a_1x1_convolution(conv, pool, dynamic, share):
    model = Chain(lambda x, conv, pool: pool(conv(x)), conv, pool)
    before, after = rewritten(model, 5, 6, 8, 8, dynamic=dynamic)
    assert flops(after) == share * flops(before)


def passes(graph, elements):
    """The dimensions of each reduction that reads at least so many elements."""
    sums = (node for node in graph.nodes if isinstance(node.op, ops.Reduce))
    return [
        x.op.dims for x in sums if evaluate(graph[x.inputs[0]].type.numel, graph.example_sizes) >= elements
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_part_of_a_growing_concatenation_has_its_statistics_taken_once(dtype):
    def dense(x, *norms):
        for norm in norms:
            x = torch.cat([x, norm(x)[:, -2:].sin()], 1)
        return x

    _, after = rewritten(Chain(dense, *map(nn.BatchNorm1d, (2, 4, 6))), 4, 2, 10, dtype=dtype)
    assert (len(passes(after, 80)), len(passes(after, 81))) == (6, 0)


def test_mish_takes_one_exponential():
    _, after = rewritten(Chain(functional.mish), 4, 64, scale=30.0)
    assert not {"tanh", "log1p"} & set(functions(after, (4, 64)))


@pytest.mark.parametrize(
    ("function", "divides"),
    [
        (lambda x: x.softmax(1) / 3, False),
        (lambda x: (x / 3).floor(), True),
        (lambda x: x / x.sum(1, True), True),
        (lambda x: torch.stack([x, x, x]).mean(0, keepdim=True), True),
    ],
)
def test_a_division_is_a_multiplication_where_that_is_safe(function, divides):
    _, after = rewritten(Chain(function), 256, 256)
    assert ("div" in functions(after, (256, 256)) + functions(after, (1, 256, 256))) == divides


def test_a_softplus_with_an_early_threshold_is_not_taken_for_mish():
    before, after = rewritten(Chain(lambda x: functional.softplus(x, threshold=1).tanh()), 4, 64)
    assert after == before


def test_a_constant_less_a_product_is_not_folded_as_the_product_less_it():
    model = Chain(lambda x, f: (f.bias - f(x)) * 2 + 1, nn.Linear(8, 8))
    _, after = rewritten(model, 4, 8)
    assert "sub" in functions(after, (4, 8))
