"""Sums an operand of a matmul instead of its product, where only scaling and adding lie between the two."""

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.expr import evaluate, names_in, product
from stitch.ir.graph import Graph, Node
from stitch.ir.index import axes, axis_name, compose, over
from stitch.ir.types import DType

_MAX_DEPTH = 16


def sum_before_multiplying(graph: Graph) -> Graph:
    """Not in 16 bits, where the summed operand would have to be rounded, and could overflow."""
    new_operands: dict[str, list[Node]] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        new_operands[node.name] = operands
        is_wide = node.dtype in (DType.FLOAT32, DType.FLOAT64)
        if not isinstance(node.op, ops.Reduce) or node.op.function != "sum" or not is_wide:
            return None
        return _Summer(graph, builder, new_operands, node.op).summed(graph[node.inputs[0]], 0)

    return rewrite(graph, rule)


class _Summer:
    """Methods take nodes of the old graph. They give the new sum, or None where it would save nothing."""

    def __init__(
        self, graph: Graph, builder: Builder, operands: dict[str, list[Node]], op: ops.Reduce
    ) -> None:
        self.graph, self.builder, self.operands, self.op = graph, builder, operands, op

    def summed(self, node: Node, depth: int, view: Node | None = None) -> Node | None:
        """The sum of `node`, as `view` shows it if there is one."""
        if len(self.graph.users[node.name]) != 1 or node.name in self.graph.results or depth > _MAX_DEPTH:
            return None
        match node.op:
            case ops.Matmul() if len(node.shape) == 2:
                return self._product(node, view)
            case ops.View(fill=None) if view is None:
                return self.summed(self.graph[node.inputs[0]], depth + 1, node)
            case ops.Pointwise(function="add" | "sub" | "mul" | "div"):
                sides = (0,) if node.op.function == "div" else (0, 1)
                return next(filter(None, (self._affine(node, side, depth, view) for side in sides)), None)
        return None

    def _seen(self, node: Node, view: Node | None) -> Node:
        return (
            self.builder.view(node, view.shape, view.op.index)
            if view and isinstance(view.op, ops.View)
            else node
        )

    def _affine(self, node: Node, side: int, depth: int, view: Node | None) -> Node | None:
        assert isinstance(node.op, ops.Pointwise)
        total = self.summed(self.graph[node.inputs[side]], depth + 1, view)
        if total is None:
            return None
        other = self._seen(self.operands[node.name][1 - side], view)
        if node.op.function in ("add", "sub"):
            other = self.builder.reduce(self.op, other)
        elif isinstance(other.op, ops.Full) or (
            isinstance(other.op, ops.View)
            and not names_in(*other.op.index) & set(map(axis_name, self.op.dims))
        ):
            other = self.builder.view(other, total.shape, axes(total.shape))
        else:
            return None
        return self.builder.pointwise(node.op.function, *((other, total) if side else (total, other)))

    def _product(self, node: Node, view: Node | None) -> Node | None:
        builder, shape, sizes = self.builder, (view or node).shape, self.graph.example_sizes
        index = view.op.index if view and isinstance(view.op, ops.View) else axes(shape)
        row_dims, col_dims = ([d for d in range(len(shape)) if axis_name(d) in names_in(at)] for at in index)
        long_dims = [dim for dim, extent in enumerate(shape) if extent != 1]
        kept = tuple(1 if dim in self.op.dims else extent for dim, extent in enumerate(shape))
        saves = 2 * evaluate(product(kept), sizes) <= evaluate(node.type.numel, sizes)
        if sorted(row_dims + col_dims) != long_dims or not saves:
            return None
        a, b = self.operands[node.name]
        sides = []
        for operand, dims, at in ((a, row_dims, index[0]), (builder.transpose(b), col_dims, index[1])):
            own = (*(extent if dim in dims else 1 for dim, extent in enumerate(shape)), a.shape[1])
            (line,) = compose([at], axes(own), over(builder.bounds, own))
            lines = builder.view(operand, own, (line, axes(own)[-1]))
            if summed_dims := tuple(dim for dim in self.op.dims if dim in dims):
                lines = builder.reduce(ops.Reduce("sum", summed_dims), lines)
            sides.append(builder.reshape(lines, (product(lines.shape[:-1]), a.shape[1])))
        order = [*row_dims, *col_dims, *(dim for dim in range(len(shape)) if dim not in long_dims)]
        small = builder.reshape(
            builder.matmul(sides[0], builder.transpose(sides[1])), tuple(kept[d] for d in order)
        )
        return builder.permute(small, [order.index(dim) for dim in range(len(shape))])
