"""Gives attention that was declared FP8 to the kernel that reads its codes.

    attention(cast(q) * sq, cast(k) * sk, cast(v) * sv)  ->  NarrowAttention(q, k, vᵀ, [sq * sk, sv])

Any other stays in 16 bits on the dequantised operands, which is more exact and slower.
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, ceil_div, evaluate, names_in, var
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.quantized.dequantization import FREE, Dequantization, Reader

_HEAD_DIM = 128
# Fewer queries than one warpgroup's leave the kernel idle.
_FEWEST_QUERIES = 64


def lower_fp8_attention(graph: Graph, context: PassContext) -> Graph:
    def suits(node: Node) -> bool:
        if not (isinstance(op := node.op, ops.Attention) and op.fp8_probabilities and len(node.inputs) == 3):
            return False
        q, k, v = graph.operands(node)
        return (
            (op.softmax and not op.score and node.dtype.is_half and context.target.has("tma", "wgmma"))
            and q.shape[3] == v.shape[3] == _HEAD_DIM
            and evaluate(q.shape[2], graph.example_sizes) >= _FEWEST_QUERIES
            and graph.bounds.at_most(1, k.shape[2])
        )

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name not in suited:
            return None
        assert isinstance(node.op, ops.Attention)
        reader = Reader(builder)
        found = [x for operand in operands if (x := reader.read(operand)) and _is_scaled_by_head(reader, x)]
        if len(found) < 3:
            return None
        q, k, v = found
        shape = (*node.shape[:2], 1)
        q_scale, k_scale, v_scale = (_by_query_head(reader, x, shape) for x in found)
        scales = builder.concat([builder.pointwise("mul", q_scale, k_scale), v_scale], 2)
        codes = [
            _unbroadcast(builder, q.codes),
            _unbroadcast(builder, k.codes),
            _transposed(builder, v.codes),
        ]
        op = ops.NarrowAttention(node.op.scale, node.op.causal)
        return builder.keep(replace(node, op=op), [*codes, builder.materialize(scales)])

    suited = {node.name for node in graph.nodes if suits(node)}
    return rewrite(graph, rule) if suited else graph


def _is_scaled_by_head(reader: Reader, x: Dequantization) -> bool:
    if x.codes.dtype != DType.FLOAT8_E4M3FN or x.zero or x.offset:
        return False
    names = ("_batch", "_head", *FREE)
    bounds = reader.builder.bounds.with_indices(dict(zip(names, x.codes.shape, strict=True)))
    return x.scale is None or not reader.varies(x.scale, tuple(map(var, names)), bounds)


def _by_query_head(reader: Reader, x: Dequantization, shape: Shape) -> Node:
    if x.scale is None:
        return reader.builder.full(1.0, shape, DType.FLOAT32)
    batch, head, _ = axes(shape)
    return reader.wide(
        reader.builder.view(x.scale, shape, (batch, head // (shape[1] // x.scale.shape[1]), 0, 0))
    )


def _unbroadcast(builder: Builder, codes: Node) -> Node:
    """TMA cannot repeat an operand."""
    is_repeated = isinstance(codes.op, ops.View) and not _uses_every_axis(codes)
    return builder.materialize(codes) if is_repeated else codes


def _uses_every_axis(view: Node) -> bool:
    assert isinstance(view.op, ops.View)
    return names_in(*axes(view.shape)) <= names_in(*view.op.index)


def _transposed(builder: Builder, v: Node) -> Node:
    """V with its keys last, in the order that `NarrowAttention` has."""
    shape = (*v.shape[:2], _HEAD_DIM, ceil_div(v.shape[2], 16) * 16)
    batch, head, dim, place = axes(shape)
    return builder.materialize(
        builder.view(v, shape, (batch, head, ops.NarrowAttention.key_at(place), dim), 0)
    )
