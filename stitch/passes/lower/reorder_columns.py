"""Reorders the columns of a fused projection's weight, so that what follows the matmul can be its epilogue.

    gate, up = (x @ w).chunk(2, -1);  silu(gate) * up       the halves are interleaved, as a gated pair's are
    q, k, v = (x @ w).view(n, heads, 3, d).unbind(2)        all heads of Q come first, then K's, then V's

Both swap the two outer factors of the columns. Readers get a view that undoes the swap.
"""

from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.access import is_plain_view, trace
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.index import axes, over
from stitch.passes.lower.merge_projections import GATE_RUN, is_projection, pointwise_after

_HEAD_WIDTHS = range(32, 257, 8)


@dataclass(frozen=True)
class _Swap:
    """Columns as `outer` by `middle` by `inner`, which become `middle` by `outer` by `inner`."""

    outer: int
    middle: int
    inner: int

    def undone(self, builder: Builder, x: Node) -> Node:
        """The matrix `x`, whose columns were swapped, in its first order."""
        row, col = axes(x.shape)
        run = col // self.inner
        at = (run % self.middle * self.outer + run // self.middle) * self.inner + col % self.inner
        return builder.view(x, x.shape, (row, at))

    def applied(self, builder: Builder, x: Node) -> Node:
        return _Swap(self.middle, self.outer, self.inner).undone(builder, x)


def reorder_columns(graph: Graph) -> Graph:
    constants = find_constants(graph)
    swaps: dict[str, _Swap] = {}
    for node in graph.nodes:
        if is_projection(graph, node, constants) and isinstance(node.shape[1], int):
            chain = _with_bias_and_scales(graph, node, constants)
            result = chain[-1]
            is_viewed = result.name not in graph.results and all(map(is_plain_view, graph.users[result.name]))
            if is_viewed and (swap := _gated_halves(graph, result) or _heads_apart(graph, result)):
                swaps |= {x.name: swap for x in chain}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if (swap := swaps.get(node.name)) is None:
            return None
        kept = operands[:1] if isinstance(node.op, ops.Matmul) else []
        swapped = [swap.applied(builder, x) for x in operands[len(kept) :]]
        builder.hint = f"{node.name}_reordered"
        return swap.undone(builder, builder.add(node.op, [*kept, *swapped], node.shape, node.dtype))

    return rewrite(graph, rule) if swaps else graph


def _with_bias_and_scales(graph: Graph, matmul: Node, constants: set[str]) -> list[Node]:
    """`matmul`, and the chain of pointwise ops that alone read it, with nothing but constants and views."""
    chain = [matmul]
    while len(users := graph.users[chain[-1].name]) == 1 and chain[-1].name not in graph.results:
        others = (x for x in graph.operands(users[0]) if x is not chain[-1])
        is_simple = all(x.name in constants or is_plain_view(x) for x in others)
        if not (is_simple and isinstance(users[0].op, ops.Pointwise | ops.Cast)):
            break
        chain.append(users[0])
    return chain


def _gated_halves(graph: Graph, result: Node) -> _Swap | None:
    """The swap for a result whose two halves meet element by element."""
    half = _columns(result) // 2
    if _columns(result) % (2 * GATE_RUN) or half == GATE_RUN:
        return None
    after = pointwise_after(graph, result, (result.type.numel, result.shape[0] * half))
    for node in (graph[name] for name in after):
        if isinstance(node.op, ops.Pointwise) and len(node.inputs) == 2:
            bounds = over(graph.bounds, node.shape)
            found = trace(graph, node, axes(node.shape), bounds, lambda x: x.name not in after)
            reads = [index for x, index in found if x is result]
            if len(reads) == 2 and reads[0][0] == reads[1][0] and reads[0][1] - reads[1][1] in (half, -half):
                return _Swap(2, half // GATE_RUN, GATE_RUN)
    return None


def _heads_apart(graph: Graph, result: Node) -> _Swap | None:
    """The swap for a result with Q, K and V side by side in each head, of which every view shows one."""
    views, columns = graph.users[result.name], _columns(result)
    for width in (width for width in _HEAD_WIDTHS if columns % (3 * width) == 0 and columns > 3 * width):
        parts = {
            over(graph.bounds, x.shape).simplify(x.op.index[1] // width % 3)
            if isinstance(x.op, ops.View)
            else None
            for x in views
        }
        if parts == {0, 1, 2}:
            return _Swap(columns // (3 * width), 3, width)
    return None


def _columns(result: Node) -> int:
    assert isinstance(result.shape[1], int)
    return result.shape[1]
