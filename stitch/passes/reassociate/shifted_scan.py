"""Moves the zeros before a cumulative sum into its input, as in an exclusive scan.

    concat(zeros, cumsum(x))  ->  cumsum(concat(zeros, x))

The scan then writes the whole result, and no step copies it.
"""

from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.passes.reassociate.rewriting import RewriteRule

_IDENTITIES = {"sum": 0, "prod": 1}


class ShiftedScan(RewriteRule):
    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Concat) or len(operands) != 2:
            return None
        builder, (start, rest) = self.builder, operands
        scan = builder.operands(rest)[0] if isinstance(rest.op, ops.Cast) else rest
        if (
            not isinstance(scan.op, ops.Scan)
            or scan.op.dim != node.op.dim
            or not isinstance(start.op, ops.Full)
        ):
            return None
        if start.op.value != _IDENTITIES.get(scan.op.function) or not all(map(self.is_private, (rest, scan))):
            return None
        (x,) = builder.operands(scan)
        padded = builder.concat([builder.full(start.op.value, start.shape, x.dtype), x], node.op.dim)
        return builder.cast(builder.add(scan.op, [padded], node.shape, scan.dtype), node.dtype)
