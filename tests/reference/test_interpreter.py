"""The interpreter's own modes. What each op computes is compared with eager in the frontend's tests."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Precision
from stitch.ir.symbolic.expr import var
from stitch.ir.types import DType
from stitch.reference import addressing, arithmetic, interpreter, replay
from tests.support import DEVICES


def run(build, *tensors, precision=None, **options):
    builder = Builder(precision=precision)
    inputs = [builder.add(ops.Input(i), [], tuple(x.shape), DType.of(x.dtype)) for i, x in enumerate(tensors)]
    graph = builder.finish([build(builder, *inputs)])
    sources = {node.name: x for node, x in zip(inputs, tensors, strict=True)}
    return interpreter.run(graph, sources, {}, **options)[graph.outputs[0]]


def test_exact_mode_skips_the_rounding_of_casts():
    x = torch.tensor([1 + 2**-12])
    assert run(lambda b, x: b.cast(x, DType.BFLOAT16), x).item() == 1
    assert run(lambda b, x: b.cast(x, DType.BFLOAT16), x, exact=True).item() == 1 + 2**-12


def test_a_constant_meets_16_bit_operands_as_a_float32():
    x = torch.tensor([2**-10], dtype=torch.float16)
    assert run(lambda b, x: b.pointwise("mul", x, 2.0**20), x).item() == 1024


@pytest.mark.parametrize(
    ("declared", "tf32", "expected"),
    [
        (True, True, 1 + 2**-10),
        (True, "truncate", 1),
        (True, False, 1 + 3 * 2**-12),
        (False, True, 1 + 3 * 2**-12),
    ],
)
def test_operands_are_rounded_to_tf32_only_where_it_is_declared(declared, tf32, expected):
    x, one = torch.tensor([[1 + 3 * 2**-12]]), torch.ones(1, 1)
    assert run(Builder.matmul, x, one, precision=Precision(declared, True), tf32=tf32).item() == expected


@pytest.mark.parametrize("device", DEVICES)
def test_a_tf32_convolution_keeps_the_error_of_its_operands_and_adds_little(device):
    def convolve(builder, x, weight):
        op = ops.Convolution((1, 1), (0, 0), (1, 1))
        return builder.add(op, [x, weight], (2, 16, 10, 10), DType.FLOAT32)

    x, weight = torch.randn(2, 32, 12, 12, device=device), torch.randn(16, 32, 3, 3, device=device)
    got = run(convolve, x, weight, precision=Precision(True, True), exact=True, tf32="truncate")
    truncated = F.conv2d(*(arithmetic.round_to_tf32(y, truncate=True).double() for y in (x, weight)))
    assert got.dtype == torch.float64
    assert (got - truncated).norm() < 0.01 * (F.conv2d(x.double(), weight.double()) - truncated).norm()


def test_views_read_sources_with_any_strides_and_give_fresh_tensors():
    x = torch.arange(60.0).view(6, 10)[1:5, ::2].T
    assert run(lambda b, x: b.reshape(x, (2, 10)), x).equal(x.reshape(2, 10))
    assert run(lambda b, x: b.view(x, (5, 4), [4 - var("i0"), var("i1")]), x).equal(x.flip(0))
    result = run(lambda b, x: b.transpose(x), x)
    assert result.is_contiguous() and result.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


@pytest.mark.parametrize(("index", "wrap"), [(3, True), (-4, True), (-1, False)])
def test_an_index_out_of_range_is_reported(index, wrap):
    def gather(b, x, indices):
        return b.add(ops.Gather((None,), wrap), [x, indices], (1,), x.dtype)

    with pytest.raises(UsageError, match=f"Index {index} is out of range"):
        run(gather, torch.zeros(3), torch.tensor([index]))


@pytest.mark.parametrize("scores_at_once", [1, 100, 500])
def test_attention_is_the_same_in_chunks(monkeypatch, scores_at_once):
    monkeypatch.setattr(arithmetic, "SCORES_AT_ONCE", scores_at_once)
    q, k, v, bias = (
        torch.randn(3, 4, 7, 8),
        torch.randn(3, 2, 7, 8),
        torch.randn(3, 2, 7, 5),
        torch.randn(3, 4, 7, 7),
    )

    def attend(b, *operands):
        return b.add(ops.Attention(0.3, causal=True), operands, (3, 4, 7, 5), DType.FLOAT32)

    mask = bias + torch.full((7, 7), -torch.inf).triu(1)
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(run(attend, q, k, v, bias), expected)


def test_run_nodes_starts_from_the_given_values():
    builder = Builder()
    x = builder.add(ops.Input(0), [], (2,), DType.FLOAT32)
    middle = builder.pointwise("exp", x)
    last = builder.pointwise("add", middle, 1.0)
    graph = replace(builder.finish([last]), outputs=())
    results = interpreter.run_nodes(
        graph, [last.name], {middle.name: torch.tensor([5.0, 6.0])}, [last.name], {}
    )
    assert results[last.name].tolist() == [6, 7]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("cell", "layer"), [("lstm", torch.nn.LSTM), ("gru", torch.nn.GRU)])
@pytest.mark.parametrize("steps", [7, replay.WORTH_RECORDING + 3])
def test_a_recurrent_layer_runs_both_ways_as_pytorchs_does(device, cell, layer, steps):
    model = layer(5, 6, bidirectional=True).double().requires_grad_(False)
    x, start = torch.randn(steps, 3, 5).double(), torch.randn(2, 2, 3, 6).double()
    expected = model(x, tuple(start) if cell == "lstm" else start[0])[0].chunk(2, -1)
    for way, (w_in, w_hidden, b_in, b_hidden) in enumerate(model.all_weights):
        state = torch.cat(list(start[: 1 + (cell == "lstm"), way]), -1)
        operands = [y.to(device) for y in (F.linear(x, w_in, b_in), state, w_hidden, b_hidden)]
        got = arithmetic.recurrent(ops.Recurrent(cell, reverse=bool(way)), lambda y: y, *operands)
        torch.testing.assert_close(got[..., :6].cpu(), expected[way], rtol=0, atol=1e-12)
        assert torch.equal(operands[1][:, :6].cpu(), start[0, way])


def test_the_same_view_follows_each_sources_strides_and_offset():
    x, swapped = torch.arange(40.0), (var("i1"), 2 - var("i0"))
    for source in (x[:6].view(2, 3), x[7:13].view(2, 3), x[:6].view(3, 2).T, x[::5][:6].view(2, 3)):
        assert torch.equal(addressing.view(source, (3, 2), swapped, None), source.T.flip(0))


def test_rounding_to_tf32_keeps_nan_and_infinity():
    all_ones = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    special = torch.cat([all_ones, torch.tensor([torch.inf, -torch.inf])])
    for x in (special, special.double()):
        torch.testing.assert_close(arithmetic.round_to_tf32(x), x, equal_nan=True)
