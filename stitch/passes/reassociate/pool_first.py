"""Moves an average pool ahead of the 1x1 convolution before it, as in DenseNet's transition layers.

    avg_pool(conv1x1(x))  ->  conv1x1(avg_pool(x))

The convolution then has fewer pixels, and the pool fuses with whatever made `x`.
"""

from stitch.ir import ops
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.index import axes
from stitch.passes.reassociate.rewriting import WIDE, RewriteRule, dims_named


class PoolFirst(RewriteRule):
    """Matches the sum over a pool's windows. 16-bit types are left alone, since their sums could overflow."""

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Reduce) or node.op.function != "sum" or node.dtype not in WIDE:
            return None
        builder, (windows,) = self.builder, operands
        if (
            not isinstance(windows.op, ops.View)
            or windows.op.fill is not None
            or not self.is_private(windows)
        ):
            return None
        (conv,), index, rank = builder.operands(windows), windows.op.index, len(windows.shape)
        if not self._is_1x1(conv) or node.op.dims != tuple(range(len(conv.shape), rank)):
            return None
        keeps_channels = windows.shape[:2] == conv.shape[:2] and index[1] == axes(windows.shape)[1]
        shrinks = self.count(node.type.numel) < self.count(conv.type.numel)
        if not keeps_channels or 1 in dims_named(rank, index[0], *index[2:]) or not shrinks:
            return None
        x, weight = builder.operands(conv)
        shape = replaced(windows.shape, 1, x.shape[1])
        sums = builder.reduce(node.op, builder.view(x, shape, index))
        pooled = builder.reshape(sums, shape[: len(x.shape)])
        small = builder.add(conv.op, [pooled, weight], node.shape[: len(x.shape)], conv.dtype)
        return builder.reshape(small, node.shape)

    def _is_1x1(self, conv: Node) -> bool:
        if not isinstance(conv.op, ops.Convolution):
            return False
        x, weight = self.builder.operands(conv)
        is_plain = set(conv.op.stride) == {1} and set(conv.op.padding) == {0} and not conv.op.transposed
        return is_plain and set(weight.shape[2:]) == {1} and x.shape[2:] == conv.shape[2:]
