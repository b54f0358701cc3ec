"""Each idiom matches its own form, and none of its lookalikes."""

import pytest

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.types import DType
from stitch.passes.idioms import ROW_VECTOR, SOFTMAX, VARIANCE_SUM, linear
from stitch.passes.recognize.rnn_cells import read_cell


def given(builder, *shape):
    return builder.add(ops.Input(len(builder.nodes)), [], shape, DType.FLOAT32)


@pytest.mark.parametrize(("max_dim", "fits"), [(1, True), (0, False)])
def test_a_softmax_takes_its_maximum_and_its_sum_over_the_same_dimensions(max_dim, fits):
    b = Builder()
    x = given(b, 4, 4)
    exp = b.pointwise("exp", b.pointwise("sub", x, b.reduce(ops.Reduce("max", (max_dim,)), x)))
    result = b.pointwise("div", exp, b.reduce(ops.Reduce("sum", (1,)), exp))
    assert bool(SOFTMAX.match(b, result)) == fits


@pytest.mark.parametrize(("count", "dim", "fits"), [(4, 1, True), (3, 1, False), (4, 0, False)])
def test_a_variance_is_about_the_mean_of_its_own_terms(count, dim, fits):
    b = Builder()
    x = given(b, 4, 4)
    deviation = b.pointwise("sub", x, b.pointwise("div", b.reduce(ops.Reduce("sum", (dim,)), x), count))
    result = b.reduce(ops.Reduce("sum", (1,)), b.pointwise("mul", deviation, deviation))
    assert bool(VARIANCE_SUM.match(b, result)) == fits


@pytest.mark.parametrize(("length", "fits"), [(4, True), (6, False)])
def test_a_bias_is_a_whole_vector(length, fits):
    b = Builder()
    x, bias = given(b, 4, 4), b.slice(given(b, length), 0, 0, 4)
    assert bool(linear(ROW_VECTOR).match(b, b.pointwise("add", bias, b.matmul(x, x)))) == fits


@pytest.mark.parametrize(
    ("order", "fits"), [((0, 1, 2, 3), True), ((0, 1, 3, 2), False), ((1, 0, 2, 3), False)]
)
def test_an_lstm_has_its_gates_in_pytorchs_order(order, fits):
    b = Builder()
    gates, c = given(b, 2, 12), given(b, 2, 3)
    i, f, g, o = (
        b.pointwise(function, b.slice(gates, 1, 3 * place, 3))
        for function, place in zip(("sigmoid", "sigmoid", "tanh", "sigmoid"), order, strict=True)
    )
    c = b.pointwise("add", b.pointwise("mul", g, i), b.pointwise("mul", c, f))
    h = b.pointwise("mul", b.pointwise("tanh", c), o)
    assert bool(read_cell(b.finish([h]), h)) == fits
