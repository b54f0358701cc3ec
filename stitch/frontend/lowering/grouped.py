"""Finds a matmul whose matrices are gathered by an index, as a mixture of experts does it.

bmm(x[:, None], weights[experts])  ->  GroupedMatmul(x, weights, experts)
"""

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Expr, names_in, product
from stitch.ir.symbolic.index import axes, compose, over
from stitch.ir.types import DType

# With more rows for each matrix, a batched GEMM on the copies makes up for them.
_FEW_ROWS = 8


def grouped_matmul(b: Builder, left: Node, right: Node) -> Node | None:
    """`left @ right` without the copies, if an operand has a copy of a matrix for every few rows."""
    if b.bounds.at_most(left.shape[-2], _FEW_ROWS) and (found := _gathered_matrices(b, right)):
        return _product(b, left, *found)
    if b.bounds.at_most(right.shape[-1], _FEW_ROWS) and (found := _gathered_matrices(b, b.transpose(left))):
        return b.transpose(_product(b, b.transpose(right), *found))
    return None


def _gathered_matrices(b: Builder, x: Node) -> tuple[Node, Node] | None:
    """`(matrices, groups)` such that `x` is `matrices[groups]`."""
    gather, shown = x, axes(x.shape)
    if isinstance(x.op, ops.View) and x.op.fill is None:
        gather, shown = b.operands(x)[0], x.op.index
    if len(x.shape) < 3 or not isinstance(gather.op, ops.Gather) or gather.op.index.count(None) != 1:
        return None
    source, indices = b.operands(gather)
    batch, matrix = x.shape[:-2], x.shape[-2:]
    place = gather.op.index.index(None)
    within = compose([position or 0 for position in gather.op.index], shown, over(b.bounds, x.shape))
    indices, count = b.view(indices, x.shape, shown), source.shape[place]
    # Rows of a table, such as embeddings or tokens, are gathered by an index that runs along the matrix.
    if not isinstance(indices.op, ops.View) or names_in(*indices.op.index) & names_in(*axes(x.shape)[-2:]):
        return None
    if names_in(*within) & names_in(*axes(x.shape)[:-2]) or 1 in matrix or 0 in x.shape:
        return None
    shape = (count, *matrix)
    group, *inner = axes(shape)
    within = compose(within, (*(0,) * len(batch), *inner), over(b.bounds, shape))
    matrices = b.view(source, shape, (*within[:place], group, *within[place + 1 :]))
    # Gathering the groups' own numbers checks the indices, and counts negative ones from the end.
    numbers = b.add(ops.Iota(group) if isinstance(group, Expr) else ops.Full(0), [], (count,), DType.INT64)
    chosen = [numbers, b.view(indices, batch, (*axes(batch), 0, 0))]
    return matrices, b.add(ops.Gather((None,), gather.op.wrap), chosen, batch, DType.INT64)


def _product(b: Builder, x: Node, matrices: Node, groups: Node) -> Node:
    leading, rows, columns = x.shape[:-1], product(x.shape[:-1]), matrices.shape[2]
    by_row = b.reshape(b.view(groups, leading, axes(leading)[:-1]), (rows,))
    operands = [b.reshape(x, (rows, x.shape[-1])), matrices, by_row]
    return b.reshape(b.add(ops.GroupedMatmul(), operands, (rows, columns), x.dtype), (*leading, columns))
