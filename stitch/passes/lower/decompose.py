"""Writes out, in simpler ops, the attention and matmuls that no kernel takes. Coverage comes from here.

Attention(q, k, v)  ->  Attention(pad(q), pad(k), pad(v))   at odd or unequal head dimensions, over many keys
                    ->  softmax(q @ kᵀ * scale) @ v         otherwise, and in float64
a @ b               ->  sum(a[m, k, 1] * b[1, k, n])        for integers, K = 1, or one very long column
"""

import math

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape, names_in
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.target.architectures import MAX_TENSOR_CORE_K
from stitch.target.shared_memory import flash_stages
from stitch.target.spec import Target

MAX_HEAD_BYTES = 512
_HEAD_MULTIPLE = 8
# A stored score is a float32 that is written and read twice.
_SCORE_BYTES = 16
# Up to so many multiplications a matrix, a sum was as fast as cuBLASLt on an H100, and up to 60 times faster.
_MANY_MATRICES, _TINY_GEMM, _TINY_GEMV = 256, 4096, 16384


def decompose_heavy_ops(graph: Graph, context: PassContext) -> Graph:
    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        match node.op:
            case ops.Attention() if not has_fused_attention(operands, context.target):
                padded = _with_padded_heads(builder, graph, node, operands, context.target)
                return padded or _attention(builder, node.op, operands)
            case ops.Matmul() if not _suits_library(builder, *operands):
                return _matmul_as_sum(builder, *operands)
        return None

    return rewrite(graph, rule)


def write_out_tiny_matmuls(graph: Graph) -> Graph:
    """A batch of tiny matmuls as a sum of products. The library gives each a block, which is mostly idle."""

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Matmul) or names_in(*node.shape[-2:], operands[0].shape[-1]):
            return None
        *batch, m, k, n = evaluate_shape((*operands[0].shape, node.shape[-1]), graph.example_sizes)
        is_tiny = math.prod(batch) >= _MANY_MATRICES and m * k * n <= (_TINY_GEMV if n == 1 else _TINY_GEMM)
        return _matmul_as_sum(builder, *operands) if is_tiny else None

    return rewrite(graph, rule)


def has_fused_attention(operands: list[Node], target: Target) -> bool:
    """Whether an attention kernel takes these q, k and v."""
    q, k, v = operands[:3]
    width = q.shape[-1]
    return isinstance(width, int) and width == v.shape[-1] and _takes_width(q, k, width, target)


def _takes_width(q: Node, k: Node, width: int, target: Target) -> bool:
    if names_in(q.shape[1], k.shape[1]):
        return False
    nbytes = width * q.dtype.itemsize
    fits = 0 < nbytes <= MAX_HEAD_BYTES and flash_stages(target.limits, nbytes, few_rows=False) >= 2
    return (q.dtype.is_half or q.dtype == DType.FLOAT32) and width % _HEAD_MULTIPLE == 0 and fits


def _with_padded_heads(
    builder: Builder, graph: Graph, node: Node, operands: list[Node], target: Target
) -> Node | None:
    """Fused attention of heads that zeros widen, where their copies are smaller than the scores."""
    q, k, v, *mask = operands
    if not (isinstance(q.shape[3], int) and isinstance(v.shape[3], int)) or 0 in (q.shape[3], v.shape[3]):
        return None
    width = math.ceil(max(q.shape[3], v.shape[3]) / _HEAD_MULTIPLE) * _HEAD_MULTIPLE
    queries, keys = evaluate_shape((q.shape[2], k.shape[2]), graph.example_sizes)
    pays = queries * keys * _SCORE_BYTES > 4 * (queries + keys) * width * q.dtype.itemsize
    if not (pays and _takes_width(q, k, width, target)):
        return None

    def padded(x: Node) -> Node:
        shape = (*x.shape[:3], width)
        return x if x.shape == shape else builder.view(x, shape, axes(shape), fill=0)

    wide = builder.add(node.op, [*map(padded, (q, k, v)), *mask], (*node.shape[:3], width), node.dtype)
    return builder.view(wide, node.shape, axes(node.shape))


def _suits_library(builder: Builder, a: Node, b: Node) -> bool:
    """Whether cuBLASLt takes `a @ b`, so that at least one GEMM kernel does."""
    is_long_vector = b.shape[-1] == 1 and builder.bounds.at_most(MAX_TENSOR_CORE_K + 1, a.shape[-1])
    has_k = builder.bounds.at_most(1, a.shape[-1]) and a.shape[-1] != 1
    return a.dtype.is_float and has_k and not is_long_vector


def matmul_or_sum(builder: Builder, a: Node, b: Node) -> Node:
    return builder.matmul(a, b) if _suits_library(builder, a, b) else _matmul_as_sum(builder, a, b)


def _matmul_as_sum(builder: Builder, a: Node, b: Node) -> Node:
    shape = (*a.shape, b.shape[-1])
    *batch, row, k, col = axes(shape)
    left = builder.view(builder.cast(a, a.dtype.accumulator), shape, (*batch, row, k))
    right = builder.view(builder.cast(b, b.dtype.accumulator), shape, (*batch, k, col))
    total = builder.reduce(ops.Reduce("sum", (len(shape) - 2,)), builder.pointwise("mul", left, right))
    return builder.cast(builder.reshape(total, (*a.shape[:-1], b.shape[-1])), a.dtype)


def _attention(builder: Builder, op: ops.Attention, operands: list[Node]) -> Node:
    dtype = operands[0].dtype
    q, k, v = (builder.cast(x, dtype.accumulator) for x in operands[:3])
    batch, heads, queries, _ = q.shape
    shape = (batch, heads, queries, k.shape[2])
    # The queries of the heads that share keys become rows of one matmul.
    rows = (batch, k.shape[1], heads // k.shape[1] * queries)
    scores = matmul_or_sum(builder, builder.reshape(q, (*rows, q.shape[3])), builder.transpose(k))
    scores = builder.pointwise("mul", builder.reshape(scores, shape), op.scale)
    weights = _masked(builder, op, _apply_terms(builder, op.score, scores), operands[3:])
    if op.softmax:
        top = builder.reduce(ops.Reduce("max", (3,)), weights)
        weights = builder.pointwise("exp", builder.pointwise("sub", weights, top))
        weights = builder.pointwise("div", weights, builder.reduce(ops.Reduce("sum", (3,)), weights))
        if op.masked_rows == "zero" and operands[3:]:
            weights = builder.pointwise("where", builder.pointwise("ne", top, -math.inf), weights, 0.0)
    mixed = matmul_or_sum(builder, builder.reshape(weights, (*rows, shape[3])), v)
    return builder.cast(builder.reshape(mixed, (batch, heads, queries, v.shape[3])), dtype)


def _apply_terms(builder: Builder, terms: tuple[ops.Term, ...], argument: Node) -> Node:
    values = [argument]
    for term in terms:
        if term.function == "constant":
            values.append(builder.full(term.value, argument.shape, argument.dtype))
        else:
            values.append(builder.pointwise(term.function, *(values[number] for number in term.operands)))
    return values[-1]


def _masked(builder: Builder, op: ops.Attention, scores: Node, masks: list[Node]) -> Node:
    hidden, shape = -math.inf if op.softmax else 0.0, scores.shape
    for mask in masks:
        if mask.dtype == DType.BOOL:
            scores = builder.pointwise("where", mask, scores, hidden)
        else:
            scores = builder.pointwise(
                "add" if op.softmax else "mul", scores, builder.cast(mask, scores.dtype)
            )
    if op.causal:
        ahead = builder.add(ops.Iota(axes(shape)[3] - axes(shape)[2]), [], shape, DType.INT64)
        scores = builder.pointwise("where", builder.pointwise("le", ahead, 0), scores, hidden)
    return scores
