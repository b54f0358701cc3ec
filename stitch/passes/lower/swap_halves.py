"""Writes RoPE's exchange of two halves as one view and a sign, which needs no branch.

concat(-x[..., 64:], x[..., :64])  ->  x[..., i ± 64] * ∓1
"""

from stitch.ir import ops
from stitch.ir.access import is_plain_view
from stitch.ir.builder import Builder, replaced, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.index import axes, compose, over

_NEG = ops.Pointwise("neg")


def swap_halves(graph: Graph) -> Graph:
    return rewrite(graph, _swapped)


def _swapped(builder: Builder, node: Node, parts: list[Node]) -> Node | None:
    if not isinstance(node.op, ops.Concat) or not node.dtype.is_float or len(parts) != 2:
        return None
    dim, half = node.op.dim, parts[0].shape[node.op.dim]
    negated = builder.operands(parts[0])[0] if is_plain_view(parts[0]) else parts[0]
    if negated.op != _NEG or parts[0].shape != parts[1].shape or not isinstance(half, int) or half == 0:
        return None
    views = [builder.operands(negated)[0], parts[1]]
    if isinstance(parts[0].op, ops.View):
        views[0] = builder.view(views[0], parts[0].shape, parts[0].op.index)
    if not all(map(is_plain_view, views)) or views[0].inputs != views[1].inputs:
        return None
    place, bounds = axes(node.shape), over(builder.bounds, node.shape)
    side, within = place[dim] // half, replaced(place, dim, place[dim] % half)
    first, second = (compose(x.op.index, within, bounds) for x in views if isinstance(x.op, ops.View))
    steps = [bounds.simplify(b - a) for a, b in zip(first, second, strict=True)]
    if not all(isinstance(step, int) for step in steps):
        return None
    index = [start + step * side for start, step in zip(first, steps, strict=True)]
    exchanged = builder.view(builder.operands(views[0])[0], node.shape, index)
    return builder.pointwise(
        "mul", exchanged, builder.add(ops.Iota(2 * side - 1), [], node.shape, node.dtype)
    )
