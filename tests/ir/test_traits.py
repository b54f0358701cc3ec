"""FLOP counts, and where TF32 is allowed."""

import pytest

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Precision
from stitch.ir.traits import matmul_flops
from stitch.ir.types import DType
from stitch.ir.validate import validate

HEADS = (2, 3, 4, 8)


@pytest.mark.parametrize(
    ("op", "operands", "result", "multiply_adds"),
    [
        (ops.Matmul(), [(2, 3, 5), (2, 5, 7)], (2, 3, 7), 2 * 3 * 5 * 7),
        (ops.Convolution((1,), (0,), (1,), 2), [(4, 6, 9), (8, 3, 3)], (4, 8, 7), 4 * 8 * 7 * 3 * 3),
        (ops.Convolution((2,), (0,), (1,), 1, True), [(4, 2, 9), (2, 8, 3)], (4, 8, 19), 4 * 2 * 9 * 8 * 3),
        (ops.Attention(), [HEADS] * 3, HEADS, 2 * 3 * 16 * (8 + 8)),
        (ops.Attention(causal=True), [HEADS] * 3, HEADS, 2 * 3 * 10 * (8 + 8)),
        (ops.Recurrent("lstm"), [(5, 2, 12), (2, 6), (12, 3), (12,)], (5, 2, 6), 5 * 2 * 12 * 3),
        (
            ops.Recurrent("tanh", layers=2),
            [(5, 2, 3), (2, 6), (6, 3), (6,), (3, 3), (3,)],
            (5, 2, 6),
            5 * 2 * 3 * (3 * 3),
        ),
        (ops.Pointwise("exp"), [(4,)], (4,), 0),
    ],
)
def test_flops_are_twice_the_multiply_adds(op, operands, result, multiply_adds):
    builder = Builder()
    inputs = [builder.add(ops.Input(k), [], shape, DType.FLOAT32) for k, shape in enumerate(operands)]
    node = builder.add(op, inputs, result, DType.FLOAT32)
    validate(graph := builder.finish([node]))
    assert matmul_flops(graph, node) == 2 * multiply_adds


def test_each_op_follows_its_own_tf32_switch():
    matmuls = {ops.Matmul, ops.RmsNormMatmul, ops.Attention, ops.BackToBackGemm, ops.Recurrent}
    convolutions = {ops.Convolution, ops.DirectConv, ops.ImplicitGemmConv}

    def allowed(precision, dtype=DType.FLOAT32):
        return {op for op in (*matmuls, *convolutions, ops.Reduce) if precision.allows_tf32(op, dtype)}

    assert allowed(Precision(tf32_matmul=True)) == matmuls
    assert allowed(Precision(tf32_convolution=True)) == convolutions
    assert not allowed(Precision(True, True), DType.FLOAT64)
