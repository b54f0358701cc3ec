from dataclasses import replace

import pytest

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.symbolic.expr import var
from stitch.ir.types import DType, Symbol
from stitch.ir.validate import InvalidGraphError, validate

F32, I64 = DType.FLOAT32, DType.INT64
I0, I1 = var("i0"), var("i1")
INPUTS = {
    "x": ((2, 3), F32),
    "y": ((3, 2), F32),
    "whole": ((2, 3), I64),
    "q": ((1, 4, 5, 8), F32),
    "k": ((1, 3, 5, 8), F32),
}


def graph_with(op, operands, shape, dtype):
    builder = Builder([Symbol("n", 1, 8, 4)])
    inputs = {name: builder.add(ops.Input(i), [], *INPUTS[name], name) for i, name in enumerate(INPUTS)}
    return builder.finish(
        [builder.add(op, [inputs[name] for name in operands.split()], shape, dtype, "suspect")]
    )


@pytest.mark.parametrize(
    ("op", "operands", "shape", "dtype", "complaint"),
    [
        (ops.Pointwise("add"), "x y", (2, 3), F32, "differ in shape"),
        (ops.Pointwise("add"), "x whole", (2, 3), F32, "differ in element type"),
        (ops.Pointwise("add"), "x", (2, 3), F32, "has 1 operands"),
        (ops.Pointwise("exp"), "whole", (2, 3), I64, "exp is not defined on int64"),
        (ops.Pointwise("lt"), "x x", (2, 3), F32, r"make it bool\[2, 3\]"),
        (ops.Pointwise("where"), "x x x", (2, 3), F32, "must be a bool"),
        (ops.View((I0, I1 + 1)), "x", (2, 3), F32, "leaves x"),
        (ops.View((I0, var("i2"))), "x", (2, 3), F32, "unknown names"),
        (ops.View((I0,)), "x", (2,), F32, "rank of x"),
        (ops.Gather((None, I1)), "x x", (2, 3), F32, "cannot be an index"),
        (ops.Scatter((None, I1)), "x y whole", (2, 3), F32, "wrong shape"),
        (ops.Concat(0), "x y", (5, 3), F32, "do not fit"),
        (ops.Reduce("sum", (1,)), "x", (2,), F32, r"make it float32\[2, 1\]"),
        (ops.Reduce("sum", (1, 0)), "x", (1, 1), F32, "dims are illegal"),
        (ops.Scan("sum", 2), "x", (2, 3), F32, "out of range"),
        (ops.Matmul(), "x x", (2, 3), F32, "do not fit"),
        (ops.Convolution((1, 1), (0, 0), (1, 1)), "q k", (1, 1, 1, 1), F32, "channels"),
        (ops.Attention(1.0), "q k k", (1, 4, 5, 8), F32, "do not fit"),
        (ops.Recurrent("gru"), "x x x x", (2, 3), F32, "wrong ranks"),
        (ops.Full(0.5), "", (2,), I64, "not an integer"),
        (ops.Full(0), "", (var("m"),), I64, "undeclared symbol"),
        (ops.Weight("w"), "", (var("n"),), F32, "dynamic size"),
    ],
)
def test_an_illegal_node_is_named(op, operands, shape, dtype, complaint):
    with pytest.raises(InvalidGraphError, match=f"node suspect: .*{complaint}"):
        validate(graph_with(op, operands, shape, dtype))


def test_a_legal_graph_passes_until_its_structure_is_broken():
    graph = graph_with(ops.Matmul(), "x y", (2, 2), F32)
    validate(graph)
    broken = {
        "no earlier node": replace(graph, nodes=graph.nodes[::-1]),
        "name is taken": replace(graph, nodes=(*graph.nodes, graph.nodes[-1])),
        "no node gone": replace(graph, outputs=("gone",)),
        "does not have the type": replace(graph, mutations={"x": "suspect"}),
        "cannot be mutated": replace(graph, mutations={"suspect": "suspect"}),
        "cannot name a symbol": replace(graph, symbols=(Symbol("i3", 1, 2, 1),)),
    }
    for complaint, damaged in broken.items():
        with pytest.raises(InvalidGraphError, match=complaint):
            validate(damaged)
