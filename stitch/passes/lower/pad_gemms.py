"""Pads the matrices whose rows lie off 16-byte boundaries, which no fast GEMM kernel can load.

a[m, 180] @ b[180, n]            ->  pad(a)[m, 184] @ pad(b)[184, n]
(x @ w[k, 195] + bias)[:, :96]   ->  (x @ pad(w)[k, 200] + pad(bias))[:, :96]
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder, replaced, rewrite
from stitch.ir.constant_values import find_constants, is_private_weight
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import ALIGNMENT, Layouts
from stitch.ir.symbolic.expr import Size, ceil_div, evaluate, evaluate_shape
from stitch.ir.symbolic.index import axes
from stitch.passes.lower.merge_projections import bias_of, is_projection

# A copy is a launch and a pass over the operand. It pays from this much work, and so many uses of an element.
_LEAST_FLOPS, _LEAST_USES = 2e8, 64


def pad_gemms(graph: Graph) -> Graph:
    return _pad_depths(_pad_widths(graph))


def _pad_depths(graph: Graph) -> Graph:
    """Where an operand is misaligned, both become K-major with whole vectors along K."""
    constants, layouts = find_constants(graph), Layouts.natural(graph)

    def is_misaligned(operand: Node, k_dim: int) -> bool:
        """A weight is packed K-major, whatever its layout."""
        inner = k_dim if operand.name in constants else layouts.orders[operand.name][-1]
        return isinstance(extent := operand.shape[inner], int) and extent != _aligned(extent, operand)

    def is_cheap(operand: Node, uses: Size) -> bool:
        if operand.name in constants:
            return is_private_weight(graph, operand.name)
        return evaluate(uses, graph.example_sizes) >= _LEAST_USES

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not _is_large_gemm(graph, node, constants) or not isinstance(k := operands[0].shape[1], int):
            return None
        (a, b), (m, n), depth = graph.operands(node), node.shape, _aligned(k, node)
        misaligned = is_misaligned(a, 1), is_misaligned(b, 0)
        copies_a, copies_b = (x or depth != k for x in misaligned)
        if not any(misaligned) or (copies_a and not is_cheap(a, n)) or (copies_b and not is_cheap(b, m)):
            return None
        left, right = operands
        if copies_a:
            left = builder.materialize(_padded(builder, left, 1, depth))
        if copies_b:
            right = builder.transpose(
                builder.materialize(_padded(builder, builder.transpose(right), 1, depth))
            )
        return builder.keep(node, [left, right])

    return rewrite(graph, rule)


def _pad_widths(graph: Graph) -> Graph:
    """A projection that is only read in slices gets whole vectors along N, so its epilogue stores those."""
    constants = find_constants(graph)
    # For each add of a bias: the padded product, and the vector.
    biased: dict[str, tuple[Node, str]] = {}

    def is_sliced(x: Node) -> bool:
        whole = evaluate(x.type.numel, graph.example_sizes)
        return x.name not in graph.results and all(
            isinstance(user.op, ops.View) and evaluate(user.type.numel, graph.example_sizes) < whole
            for user in graph.users[x.name]
        )

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name in biased:
            wide, vector = biased[node.name]
            total = builder.pointwise("add", wide, _padded(builder, builder.nodes[vector], 0, wide.shape[1]))
            return builder.slice(total, 1, 0, node.shape[1])
        if not (_is_large_gemm(graph, node, constants) and is_projection(graph, node, constants)):
            return None
        (m, n), bias = node.shape, bias_of(graph, node, constants)
        if n == (width := _aligned(n, node)) or not is_sliced(graph[bias[0]] if bias else node):
            return None
        weight = _padded(builder, operands[1], 1, width)
        wide = builder.keep(replace(node, type=replace(node.type, shape=(m, width))), [operands[0], weight])
        if bias:
            biased[bias[0]] = wide, bias[1]
        return builder.slice(wide, 1, 0, n)

    return rewrite(graph, rule)


def _is_large_gemm(graph: Graph, node: Node, constants: set[str]) -> bool:
    """Whether each call computes `node` as one GEMM on the tensor cores. Full float32 has its own copies."""
    if type(node.op) is not ops.Matmul or len(node.shape) != 2 or node.name in constants:
        return False
    m, n, k = evaluate_shape((*node.shape, graph[node.inputs[0]].shape[1]), graph.example_sizes)
    return graph.precision.allows_tensor_cores(ops.Matmul, node.dtype) and 2 * m * n * k >= _LEAST_FLOPS


def _aligned(extent: Size, x: Node) -> Size:
    unit = ALIGNMENT // x.dtype.itemsize
    return ceil_div(extent, unit) * unit


def _padded(builder: Builder, x: Node, dim: int, extent: Size) -> Node:
    shape = replaced(x.shape, dim, extent)
    return builder.view(x, shape, axes(shape), fill=0)
