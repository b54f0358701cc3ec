"""Writes out a grouped matmul in simpler ops, none of which holds a matrix for each row.

Few rows    sum(x[r, k, 1] * w[group[r], k, n])     one kernel, which reads only the chosen matrices
Many rows   batched GEMMs over tiles of rows that share a group

Each group has one tile, so the first GEMM reads the weights where they lie. Rows that do not fit go to spare
tiles, which get copies of their matrices. There are at most half as many of those as there are groups.
"""

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, Size, ceil_div, evaluate, maximum, minimum
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType

# Tiles read every group's matrix, and sums one for each row.
ROWS_A_GROUP_FOR_TILES = 2
# With fewer rows a GEMM only waits for its weights, so the padding costs nothing.
SMALLEST_TILE = 128


def decompose_grouped_matmuls(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if type(node.op) is not ops.GroupedMatmul:  # A subclass has a kernel of its own.
            return None
        x, weights, groups = operands
        rows, count = evaluate(x.shape[0], graph.example_sizes), weights.shape[0]
        if isinstance(count, int) and rows > ROWS_A_GROUP_FOR_TILES * count:
            return _Tiles(builder, builder.cast(groups, DType.INT32), count).product(x, weights)
        return _as_sums(builder, x, weights, groups)

    return rewrite(graph, rule)


def _as_sums(builder: Builder, x: Node, weights: Node, groups: Node) -> Node:
    wide = x.dtype.accumulator
    # The summed axis goes where the weights are contiguous, which for a `linear` is last.
    is_last = isinstance(weights.op, ops.View) and weights.op.index[-1:] == (axes(weights.shape)[1],)
    chosen = _take(builder, builder.transpose(weights) if is_last else weights, groups)
    x = builder.reshape(x, (x.shape[0], 1, x.shape[1]) if is_last else (*x.shape, 1))
    terms = builder.pointwise("mul", builder.cast(x, wide), builder.cast(chosen, wide))
    total = builder.reduce(ops.Reduce("sum", (2 if is_last else 1,)), terms)
    return builder.cast(builder.reshape(total, (x.shape[0], weights.shape[2])), x.dtype)


class _Tiles:
    """Places each row in a tile of its group. `slots` run through the groups' tiles, then the spares."""

    def __init__(self, builder: Builder, groups: Node, count: int) -> None:
        self.builder, self.count, self.rows = builder, count, groups.shape[0]
        b, rows, most = builder, self.rows, builder.bounds.interval(self.rows)[1]
        twice_the_mean = 8 * ceil_div(rows, 4 * count)
        self.height = b.bounds.simplify(minimum(rows, maximum(twice_the_mean, SMALLEST_TILE)))
        lowest = self.height if isinstance(self.height, int) else SMALLEST_TILE
        self.spares = min((most - 1) // lowest, count // 2)
        height = self._iota(self.height, ())
        is_member = b.pointwise("eq", self._positions((count, rows)), groups)
        seen = self._running_sum(b.cast(is_member, DType.INT32))
        rank = b.pointwise(
            "sub", b.add(ops.Gather((None, *axes((rows,)))), [seen, groups], (rows,), seen.dtype), 1
        )
        tile = groups
        if self.spares:
            sizes = b.reshape(b.slice(seen, 1, rows - 1, 1), (count,))
            extra = b.pointwise(
                "trunc_divide", b.pointwise("maximum", b.pointwise("sub", sizes, 1), 0), height
            )
            ends = self._running_sum(extra)
            first = b.pointwise("add", _take(b, b.pointwise("sub", ends, extra), groups), count - 1)
            page = b.pointwise("trunc_divide", rank, height)
            tile = b.pointwise("where", b.pointwise("eq", page, 0), groups, b.pointwise("add", first, page))
            is_before = b.cast(b.pointwise("le", ends, self._positions((self.spares, count))), DType.INT32)
            owners = b.pointwise("minimum", b.reduce(ops.Reduce("sum", (1,)), is_before), count - 1)
            self.owners = b.reshape(owners, (self.spares,))
        self.slots = b.pointwise("add", b.pointwise("mul", tile, height), b.pointwise("fmod", rank, height))

    def product(self, x: Node, weights: Node) -> Node:
        b, tiles = self.builder, self.count + self.spares
        # An empty slot repeats row 0, and nothing reads its result.
        empty = b.full(0, (tiles * self.height,), DType.INT32)
        filled = [empty, self._positions((self.rows,)), self.slots]
        sources = b.reshape(
            b.add(ops.Scatter((None,)), filled, empty.shape, empty.dtype), (tiles, self.height)
        )
        parts = [b.matmul(_take(b, x, b.slice(sources, 0, 0, self.count)), weights)]
        if self.spares:
            overflow = _take(b, x, b.slice(sources, 0, self.count, self.spares))
            parts.append(b.matmul(overflow, _take(b, weights, self.owners)))
        flat = [b.reshape(part, (part.shape[0] * self.height, part.shape[2])) for part in parts]
        return _take(b, b.concat(flat, 0), self.slots)

    def _iota(self, value: Size, shape: Shape) -> Node:
        op = ops.Full(value) if isinstance(value, int) else ops.Iota(value)
        return self.builder.add(op, [], shape, DType.INT32)

    def _positions(self, shape: Shape) -> Node:
        return self._iota(axes(shape)[0], shape)

    def _running_sum(self, x: Node) -> Node:
        return self.builder.add(ops.Scan("sum", len(x.shape) - 1), [x], x.shape, x.dtype)


def _take(builder: Builder, x: Node, indices: Node) -> Node:
    """`x[indices]`."""
    shape, rank = (*indices.shape, *x.shape[1:]), len(indices.shape)
    spread = builder.view(indices, shape, axes(shape)[:rank])
    return builder.add(ops.Gather((None, *axes(shape)[rank:])), [x, spread], shape, x.dtype)
