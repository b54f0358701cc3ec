"""Facts about a node's arithmetic that several stages need: its FLOPs, and whether it may use TF32."""

import math
from collections.abc import Mapping

from stitch.ir import ops
from stitch.ir.access import is_quantized
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape


def is_tf32(graph: Graph, node: Node) -> bool:
    """Whether `node` multiplies float32 operands that it may round to TF32."""
    return not is_quantized(node) and graph.precision.allows_tf32(type(node.op), node.dtype)


def matmul_flops(graph: Graph, node: Node, sizes: Mapping[str, int] | None = None) -> int:
    """Twice the multiply-adds of the matrix products in `node`, at `sizes` or else at the example sizes."""
    if not isinstance(node.op, ops.Contraction):
        return 0
    at = graph.example_sizes if sizes is None else sizes
    result, *shapes = (evaluate_shape(x.shape, at) for x in (node, *graph.operands(node)))
    match node.op:
        case ops.ConvolutionLike(transposed=transposed):
            return 2 * math.prod(shapes[0] if transposed else result) * math.prod(shapes[1][1:])
        case ops.AttentionLike(causal=causal):
            (batch, heads, queries, width), keys = shapes[0], shapes[1][2]
            diagonal = min(queries, keys) if causal else 0
            pairs = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys
            return 2 * batch * heads * pairs * (width + result[-1])
        case ops.PagedAttention(page_size=page_size, window=window):
            # The lengths are data, so this is for rows that are half full.
            seen = min(shapes[3][1] * page_size // 2, window or math.inf)
            return 2 * math.prod(result[:2]) * int(seen) * (shapes[1][2] + shapes[2][2])
        case ops.Recurrent():
            steps, batch, _ = result
            weights = shapes[2::2]  # weight_hh, and in a stack weight_ih
            return 2 * steps * batch * sum(map(math.prod, weights))
    return 2 * math.prod(result) * shapes[0][-1]
