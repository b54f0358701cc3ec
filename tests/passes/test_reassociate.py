"""Each identity keeps a graph's values, and removes the work that it is there to remove."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.constant_values import find_constants
from stitch.ir.symbolic.expr import evaluate, evaluate_shape
from stitch.ir.types import DType
from stitch.ir.validate import validate
from stitch.passes import simplify
from stitch.passes.reassociate import remove_work
from stitch.passes.reassociate.pooled_convolutions import pooled_convolution
from stitch.passes.reassociate.windows import Window, window_sums
from stitch.planning.planner import make_plan
from stitch.reference import arithmetic, interpreter
from stitch.schedule.roofline import matmul_flops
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


def rewritten(model, *shape, dynamic=(0,), dtype=torch.float32, scale=1.0):
    """The graph before and after, which agree at two sizes of each dynamic dimension."""
    dims = {dim: torch.export.Dim(f"n{dim}", min=2, max=512) for dim in dynamic}
    before = simplify(capture_module(model.to(dtype), [torch.randn(shape, dtype=dtype)], {"x": dims}).graph)
    after = remove_work(before, SLOW)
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


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.data())
def test_windows_over_every_form_of_a_convolution(data):
    rank, transposed, groups = map(data.draw, (st.integers(1, 2), st.booleans(), st.sampled_from((1, 1, 2))))

    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    kernel, stride, padding, dilation, space = each(1, 4), each(1, 3), each(0, 3), each(1, 2), each(14, 20)
    extra = tuple(data.draw(st.integers(0, step - 1)) for step in stride) if transposed else ()
    op = ops.Convolution(stride, padding, dilation, groups, transposed, extra)
    builder = Builder()
    x = builder.add(ops.Input(0), [], (2, 2 * groups, *space), DType.FLOAT32, "x")
    bank = (2 * groups, 3) if transposed else (3 * groups, 2)
    weight = builder.add(ops.Weight("w"), [], (*bank, *kernel), DType.FLOAT32, "w")
    shape = arithmetic.convolution(op, torch.zeros(x.shape), torch.zeros(weight.shape)).shape
    convolution = builder.add(op, [x, weight], shape, DType.FLOAT32)
    windows = {}
    for dim, extent in enumerate(shape):
        kind = data.draw(st.sampled_from(("kept", "whole", "pooled")))
        start, length, step = (data.draw(st.integers(*ends)) for ends in ((0, 1), (1, 3), (1, 4)))
        step *= stride[dim - 2] if transposed and dim > 1 else 1
        if kind == "whole":
            windows[dim] = Window(extent - start, start)
        elif kind == "pooled" and start + length <= extent:
            windows[dim] = Window(length, start, step, (extent - start - length) // step + 1)
    before = builder.finish([window_sums(builder, convolution, windows)])
    pooled = pooled_convolution(builder, convolution, windows)
    assume(pooled)
    assert_same_values(before, make_plan(builder.finish([pooled[1]]), Target()).graph, {})


@pytest.mark.parametrize(
    ("function", "layer", "shape", "most"),
    [
        (lambda x, f: (f(x) / 2 - 1).sum(1), nn.Linear(8, 16), (4, 8), 0),
        (lambda x, f: functional.avg_pool1d(f(x), 4), nn.Linear(8, 16), (4, 8), 1 / 4),
        (lambda x, f: f(x).flatten(2).mean(2), nn.ConvTranspose2d(2, 8, 3, 2, 1, 1), (4, 2, 9, 8), 1 / 72),
        (lambda x, f: (f(x) * f.bias[:, None]).sum((1, 2)), nn.Conv1d(2, 8, 3, 2), (4, 2, 21), 1 / 10),
        (lambda x, f: functional.avg_pool2d(f(x.relu()), 2), nn.Conv2d(4, 8, 1), (4, 4, 6, 6), 1 / 4),
    ],
)
def test_a_sum_moves_ahead_of_a_product(function, layer, shape, most):
    before, after = rewritten(Chain(function, layer), *shape)
    assert flops(after) <= most * flops(before)


def test_a_product_that_is_needed_anyway_is_summed_as_it_is():
    before, after = rewritten(Chain(lambda x, f: (y := f(x)) - y.mean(2, True), nn.Conv1d(2, 8, 3)), 4, 2, 21)
    assert after == before


@pytest.mark.parametrize(("middle", "composed"), [(32, True), (2, False)])
def test_linear_layers_are_composed_unless_their_rank_is_low(middle, composed):
    model = Chain(lambda x, f, g: g(f(x)), nn.Linear(16, middle), nn.Linear(middle, 16))
    before, after = rewritten(model, 64, 16)
    assert flops(after) == (2 * 64 * 16 * 16 if composed else flops(before))


def test_a_flattened_convolution_is_composed_with_a_linear_layer():
    model = Chain(lambda x, f, g: g(f(x).flatten(1)), nn.Conv1d(2, 16, 3, 3, 1), nn.Linear(16 * 4, 5))
    _, after = rewritten(model, 4, 2, 12)
    assert flops(after) == 2 * 4 * 24 * 5


@pytest.mark.parametrize(("token", "causal"), [(0, False), (1, True), (-1, True)])
def test_only_the_token_that_is_read_is_computed(token, causal):
    def block(x, query, norm, mlp):
        q, kv = (y.unflatten(2, (2, 8)).transpose(1, 2) for y in (query(x), x))
        heads = functional.scaled_dot_product_attention(q, kv, kv, is_causal=causal)
        x = x + heads.transpose(1, 2).flatten(2)
        return (x + mlp(norm(x)).relu())[:, token]

    model = Chain(block, nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    _, after = rewritten(model, 4, 10, 16, dynamic=(0, 1))
    assert flops(after) == 4 * (2 * 2 * 16 * 16 + 2 * 2 * 10 * 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_norm_in_eval_mode_is_one_multiply_add(dtype):
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8)).eval()
    _, after = rewritten(Chain(lambda x, f: f(x), model), 4, 2, 9, dtype=dtype)
    assert functions(after, (4, 8, 7)) == ["mul", "add"]


def passes(graph, elements):
    """The dimensions of each reduction that reads at least so many elements."""
    sums = (node for node in graph.nodes if isinstance(node.op, ops.Reduce))
    return [
        x.op.dims for x in sums if evaluate(graph[x.inputs[0]].type.numel, graph.example_sizes) >= elements
    ]


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 6), nn.BatchNorm1d(6)])
@pytest.mark.parametrize("dims", [(2,), (1, 2)])
def test_the_mean_of_a_normalised_value_shares_the_pass_of_its_statistics(norm, dims):
    _, after = rewritten(Chain(lambda x, f: f(x).mean(dims), norm), 4, 6, 10)
    assert passes(after, 240) == [(2,), (2,)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_part_of_a_growing_concatenation_has_its_statistics_taken_once(dtype):
    def dense(x, *norms):
        for norm in norms:
            x = torch.cat([x, norm(x)[:, -2:].sin()], 1)
        return x

    _, after = rewritten(Chain(dense, *map(nn.BatchNorm1d, (2, 4, 6))), 4, 2, 10, dtype=dtype, dynamic=())
    assert (len(passes(after, 80)), len(passes(after, 81))) == (6, 0)


def test_a_second_normalisation_reuses_the_squares_of_the_first():
    _, after = rewritten(Chain(lambda x: functional.normalize(functional.normalize(x).flatten(1))), 4, 6, 10)
    assert passes(after, 240) == [(1,)]


def test_a_maximum_moves_ahead_of_monotone_functions_but_not_of_a_weight():
    def pooled(x, f):
        return functional.max_pool1d(1 - 2 * (x * f.bias[:, None]).tanh(), 2)

    _, after = rewritten(Chain(pooled, nn.Linear(1, 6)), 4, 6, 10)
    assert functions(after, (4, 6, 10)) == ["mul"]


@pytest.mark.parametrize(("limit", "reductions"), [(5, 1), (100, 2)])
def test_a_softmax_of_small_values_needs_no_maximum(limit, reductions):
    _, after = rewritten(Chain(lambda x: x.clamp(-limit, 1).softmax(1)), 256, 256)
    assert len(passes(after, 256 * 256)) == reductions


def test_mish_takes_one_exponential():
    _, after = rewritten(Chain(functional.mish), 4, 64, scale=30.0)
    assert not {"tanh", "log1p"} & set(functions(after, (4, 64)))


@pytest.mark.parametrize(
    ("function", "divides"),
    [
        (lambda x: x.softmax(1) / 3, False),
        (lambda x: (x / 3).floor(), True),
        (lambda x: x / x.sum(1, True), True),
    ],
)
def test_a_division_is_a_multiplication_where_that_is_safe(function, divides):
    _, after = rewritten(Chain(function), 256, 256)
    assert ("div" in functions(after, (256, 256))) == divides


def test_a_transposed_convolution_counts_each_tap_of_each_input_once():
    graph = capture_module(nn.ConvTranspose1d(2, 8, 3, 2), [torch.randn(4, 2, 9)]).graph
    assert flops(graph) == 2 * 4 * 2 * 9 * 8 * 3
