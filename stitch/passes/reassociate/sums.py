"""Moves a sum ahead of a matmul, a convolution or a norm, where only scaling and adding lie between."""

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import product
from stitch.ir.symbolic.index import axes, compose, over
from stitch.passes.reassociate.moments import find_moments
from stitch.passes.reassociate.pooled_convolutions import pooled_convolution
from stitch.passes.reassociate.rewriting import MAX_DEPTH, WIDE, Dims, RewriteRule, dims_named, varying_dims
from stitch.passes.reassociate.windows import find_windows
from stitch.schedule.roofline import product_seconds
from stitch.target.spec import Target


class SumFirst(RewriteRule):
    """Not in 16 bits, where the summed operand would have to be rounded, and could overflow.

    Methods give the sum of `x` over `dims`, or None where it would save nothing. `private` says that
    nothing else needs the values passed on the way. A product that a norm reads too is left alone: the
    rounding of its weights cancels against the norm's mean only if both come from the same product.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph, target)
        self.launch_seconds = target.calibration.launch.kernel_seconds
        self._deviations = {moments.deviation.name for moments in find_moments(graph)}

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        if isinstance(node.op, ops.Reduce) and node.op.function == "sum" and node.dtype in WIDE:
            return self._summed(operands[0], node.op.dims, self.is_private(operands[0]), 0)
        return None

    def _summed(self, x: Node, dims: Dims, private: bool, depth: int) -> Node | None:
        base, _ = self.unwrapped(x)
        if depth > MAX_DEPTH or not set(dims) & varying_dims(x):
            return None
        match base.op:
            case ops.Matmul() if private and len(base.shape) == 2:
                return self._matmul(x, dims)
            case ops.Convolution() if private:
                return self._convolution(x, dims)
            case ops.Pointwise(function="sub") if base.name in self._deviations:
                return self._deviation(x, dims)
            case ops.Pointwise(function="add" | "sub"):
                return self._terms(x, dims, private, depth)
            case ops.Pointwise(function="mul" | "div"):
                return self._scaled(x, dims, private, depth)
        return None

    def _operand_sum(self, x: Node, side: int, dims: Dims, private: bool, depth: int) -> Node | None:
        private = private and self.is_private(self.builder.operands(self.unwrapped(x)[0])[side])
        return self._summed(self.seen_operands(x)[side], dims, private, depth + 1)

    def _plain(self, x: Node, dims: Dims) -> Node:
        """What repeats is multiplied instead of being summed."""
        builder, total = self.builder, self.compact(x)
        if long := tuple(dim for dim in dims if total.shape[dim] != 1):
            total = builder.reduce(ops.Reduce("sum", long), total)
        repeats = product(x.shape[dim] for dim in dims if dim not in long)
        return total if repeats == 1 else builder.pointwise("mul", total, self.number(repeats, total))

    def _terms(self, x: Node, dims: Dims, private: bool, depth: int) -> Node | None:
        op, terms = self.unwrapped(x)[0].op, self.seen_operands(x)
        assert isinstance(op, ops.Pointwise)
        if not private and all(set(dims) & varying_dims(term) for term in terms):
            return None
        totals = [self._operand_sum(x, side, dims, private, depth) for side in (0, 1)]
        if not any(totals):
            return None
        sums = [total or self._plain(term, dims) for total, term in zip(totals, terms, strict=True)]
        return self.builder.expand(self.builder.pointwise(op.function, *sums), self.first(x, dims).shape)

    def _deviation(self, x: Node, dims: Dims) -> Node | None:
        """A norm's input less its mean. The input's own sums can share a pass with its statistics."""
        builder, (data, centre) = self.builder, self.seen_operands(x)
        source, index = self.unwrapped(data)
        found = find_windows(source.shape, x.shape, index, dims, builder.bounds)
        if (
            found is None
            or varying_dims(centre) & set(dims)
            or self._read_seconds(x) < 2 * self.launch_seconds
        ):
            return None
        windows, places = found
        if any(window.length != source.shape[dim] for dim, window in windows.items()):
            return None
        total = builder.view(
            builder.reduce(ops.Reduce("sum", tuple(windows)), source), self.first(x, dims).shape, places
        )
        return builder.pointwise("sub", total, self._plain(centre, dims))

    def _scaled(self, x: Node, dims: Dims, private: bool, depth: int) -> Node | None:
        """The dimensions along which the factor varies are summed afterwards."""
        op, operands = self.unwrapped(x)[0].op, self.seen_operands(x)
        assert isinstance(op, ops.Pointwise)
        side = int(op.function == "mul" and len(varying_dims(operands[1])) > len(varying_dims(operands[0])))
        factor = operands[1 - side]
        inner = tuple(dim for dim in dims if dim not in varying_dims(factor))
        total = self._operand_sum(x, side, inner, private, depth)
        if total is None:
            return None
        scaled = self.builder.pointwise(op.function, total, self.first(factor, inner))
        return self._plain(scaled, tuple(dim for dim in dims if dim not in inner))

    def _convolution(self, x: Node, dims: Dims) -> Node | None:
        builder, (convolution, index) = self.builder, self.unwrapped(x)
        found = find_windows(convolution.shape, x.shape, index, dims, builder.bounds)
        if found is None:
            return None
        windows, places = found
        pooled = pooled_convolution(builder, convolution, windows)
        if pooled is None:
            return None
        small, result = pooled
        before = self._seconds(convolution) + self._read_seconds(convolution)
        after = self._seconds(small)
        source, new_source = (builder.operands(y)[0] for y in (convolution, small))
        if self.count(new_source.type.numel) != self.count(source.type.numel):
            after += self._read_seconds(source) + len(windows) * self.launch_seconds
        return builder.view(result, self.first(x, dims).shape, places) if after < before else None

    def _read_seconds(self, x: Node) -> float:
        return self.count(x.type.nbytes) / self.target.bandwidth + self.launch_seconds

    def _seconds(self, node: Node) -> float:
        return product_seconds(self.graph, self.target, node, self.builder.operands(node))

    def _matmul(self, x: Node, dims: Dims) -> Node | None:
        builder, (matmul, index), shape = self.builder, self.unwrapped(x), x.shape
        row_dims, col_dims = (sorted(dims_named(len(shape), at)) for at in index)
        long_dims = [dim for dim, extent in enumerate(shape) if extent != 1]
        kept = self.first(x, dims).shape
        saves = 2 * self.count(product(kept)) <= self.count(matmul.type.numel)
        if sorted(row_dims + col_dims) != long_dims or not saves:
            return None
        a, b = builder.operands(matmul)
        sides = []
        for operand, own_dims, at in ((a, row_dims, index[0]), (builder.transpose(b), col_dims, index[1])):
            own = (*(extent if dim in own_dims else 1 for dim, extent in enumerate(shape)), a.shape[1])
            (line,) = compose([at], axes(own), over(builder.bounds, own))
            lines = builder.view(operand, own, (line, axes(own)[-1]))
            if summed_dims := tuple(dim for dim in dims if dim in own_dims):
                lines = builder.reduce(ops.Reduce("sum", summed_dims), lines)
            sides.append(builder.reshape(lines, (product(lines.shape[:-1]), a.shape[1])))
        if sides[1].shape[0] == 1:
            # As a loop, a single column shares its pass over the rows with what follows.
            small = builder.reduce(ops.Reduce("sum", (1,)), builder.pointwise("mul", *sides))
        else:
            small = builder.matmul(sides[0], builder.transpose(sides[1]))
        order = [*row_dims, *col_dims, *(dim for dim in range(len(shape)) if dim not in long_dims)]
        small = builder.reshape(small, tuple(kept[dim] for dim in order))
        return builder.permute(small, [order.index(dim) for dim in range(len(shape))])
