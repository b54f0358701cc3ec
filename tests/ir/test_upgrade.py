"""Ops that were stored as a plain op with a flag come back as ops of their own."""

import pytest
from pydantic import ConfigDict, TypeAdapter

from stitch.ir import ops

# As in a plan, which allows no field that it does not know.
OP = TypeAdapter(list[ops.Op], config=ConfigDict(extra="forbid"))
WINDOW = {"kind": "convolution", "stride": [2], "padding": [1], "dilation": [1], "groups": 1}
WINDOW |= {"transposed": False, "output_padding": []}
RELU = {"function": "relu", "operands": [0], "value": 0.0}
SCORES = {"kind": "attention", "scale": 1.0, "causal": False, "masked_rows": "zero", "score": [RELU]}
TERMS = (ops.Term("relu", (0,)),)


@pytest.mark.parametrize(
    ("stored", "op"),
    [
        ({"kind": "cast", "stored": True}, ops.Cast()),
        ({"kind": "matmul", "rms_epsilon": None}, ops.Matmul()),
        ({"kind": "matmul", "rms_epsilon": 0.0}, ops.RmsNormMatmul(0.0)),
        (WINDOW | {"end_padding": [], "direct": False}, ops.Convolution((2,), (1,), (1,))),
        (WINDOW | {"end_padding": [0], "direct": False}, ops.ImplicitGemmConv((2,), (1,), (0,), (1,))),
        (WINDOW | {"end_padding": [0], "direct": True}, ops.DirectConv((2,), (1,), (0,), (1,))),
        (SCORES | {"softmax": False, "is_bias": False}, ops.Attention(score=TERMS, softmax=False)),
        (SCORES | {"softmax": False, "is_bias": True}, ops.BackToBackGemm(TERMS)),
    ],
)
def test_a_stored_op_is_read_and_written_back(stored, op):
    assert OP.validate_python([stored]) == [op]
    assert OP.validate_json(OP.dump_json([op])) == [op]
