"""Writes a matmul of int8 operands in floats, which later passes merge and give to the tensor cores.

float(int32(a) @ int32(b))  ->  float(a) @ float(b)                  the sum is rounded either way
int32(a) @ int32(b)         ->  Σ int32(float(a[:, part]) @ float(b[part]))      each sum is exact
"""

from functools import partial, reduce

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.types import DType
from stitch.passes.quantized.ranges import fits, range_of

# float32 holds any sum of this many products of int8.
_EXACT_TERMS = 1024


def float_integer_matmuls(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name in wanted:
            a, b = (builder.cast(x, DType.FLOAT32) for x in operands)
            return builder.matmul(a, b) if _is_only_cast(graph, node) else _exactly(builder, a, b)
        is_its_cast = isinstance(node.op, ops.Cast) and operands[0].dtype != graph[node.inputs[0]].dtype
        return builder.cast(operands[0], node.dtype) if is_its_cast else None

    wanted = {
        node.name
        for node in graph.nodes
        if isinstance(node.op, ops.Matmul) and node.dtype == DType.INT32
        if all(fits(range_of(graph, x), DType.INT8) for x in graph.operands(node))
    }
    return rewrite(graph, rule) if wanted else graph


def _is_only_cast(graph: Graph, node: Node) -> bool:
    """Whether all that reads `node` rounds it to float32 or less."""
    return node.name not in graph.results and all(
        _is_only_cast(graph, user)
        if isinstance(user.op, ops.View)
        else isinstance(user.op, ops.Cast) and user.dtype.accumulator == DType.FLOAT32
        for user in graph.users[node.name]
    )


def _exactly(builder: Builder, a: Node, b: Node) -> Node | None:
    k, dim = a.shape[-1], len(a.shape) - 1
    if not isinstance(k, int) or k == 0:
        return None
    parts = [(start, min(_EXACT_TERMS, k - start)) for start in range(0, k, _EXACT_TERMS)]
    sums = (builder.matmul(builder.slice(a, dim, *part), builder.slice(b, dim - 1, *part)) for part in parts)
    return reduce(partial(builder.pointwise, "add"), (builder.cast(x, DType.INT32) for x in sums))
