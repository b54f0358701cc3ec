"""Recovers grouped-query attention from keys and values that were repeated for each query head.

Attention(q, repeat_interleave(k), repeat_interleave(v))  ->  Attention(q, k, v)
"""

from stitch.ir import ops
from stitch.ir.builder import Builder, replaced, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import names_in, var
from stitch.ir.symbolic.index import Index, axes, compose, over

_MEMBER = "member of group"  # Not an identifier, so no symbol has this name.


def recover_grouped_heads(graph: Graph) -> Graph:
    return rewrite(graph, _ungroup)


def _ungroup(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
    if not isinstance(node.op, ops.Attention) or not isinstance(heads := operands[1].shape[1], int):
        return None
    q, k, v, *mask = operands
    for group in range(heads, 1, -1):
        if heads % group == 0 and all(_repeats(builder, x, group) for x in (k, v)):
            k, v = (builder.slice(x, 1, 0, heads // group, step=group) for x in (k, v))
            return builder.keep(node, [q, k, v, *mask])
    return None


def _repeats(builder: Builder, x: Node, group: int) -> bool:
    """Whether each run of `group` heads of `x` is one head of its source."""
    if not isinstance(x.op, ops.View):
        return False
    shape = replaced(x.shape, 1, x.shape[1] // group)
    index: Index = replaced(axes(shape), 1, axes(shape)[1] * group + var(_MEMBER))
    bounds = over(builder.bounds, shape).with_indices({_MEMBER: group})
    return _MEMBER not in names_in(*compose(x.op.index, index, bounds))
