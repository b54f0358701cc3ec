"""Two linear layers with nothing but a bias between them are one, whose weight is made when packing."""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import is_product
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate_shape, is_below, minimum, names_in, product
from stitch.ir.symbolic.index import axes, over, reshaped
from stitch.ir.types import DType
from stitch.passes.reassociate.rewriting import WIDE, RewriteRule, varying_dims
from stitch.schedule.roofline import product_seconds


class ComposedWeights(RewriteRule):
    """The first may be a convolution that is flattened. A low-rank pair stays, as it is the cheaper form."""

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        if node.op != ops.Matmul() or len(node.shape) != 2 or node.dtype not in WIDE:
            return None
        builder, (middle, second) = self.builder, operands
        (first, index), bias = self.unwrapped(middle), None
        if not self.is_private(middle) or not self.is_constant(second) or self.is_constant(middle):
            return None
        is_flattened = first.shape[:1] == middle.shape[:1] and first.type.numel == middle.type.numel
        if not is_flattened or index != reshaped(
            first.shape, middle.shape, over(builder.bounds, middle.shape)
        ):
            return None
        if first.op == ops.Pointwise("add"):
            first, bias = builder.operands(first)
            if 0 in varying_dims(bias) or not self.is_constant(bias := self.first(bias, [0])):
                return None
        if not is_product(first) or not self.is_private(first):
            return None
        x, weight = builder.operands(first)
        if not self.is_constant(weight) or not (composed := self._composed(first, second)):
            return None
        rows = builder.reshape(self._only_read(first, x), (x.shape[0], composed.shape[0]))
        result = builder.matmul(rows, composed)
        before = self._seconds(first, [x, weight]) + self._seconds(node, operands)
        is_small = self.count(composed.type.numel) <= self.count(weight.type.numel + second.type.numel)
        if not is_small or self._seconds(result, [rows, composed]) > 0.8 * before:
            return None
        if bias is None:
            return result
        terms = builder.pointwise("mul", builder.reshape(bias, (second.shape[0], 1)), second)
        return builder.pointwise("add", result, builder.reduce(ops.Reduce("sum", (0,)), terms))

    def _seconds(self, node: Node, operands: list[Node]) -> float:
        return product_seconds(self.graph, self.target, node, operands)

    def _only_read(self, first: Node, x: Node) -> Node:
        """`x`, with zeros where no window of a convolution reads it. A weight of zero would pass a NaN on."""
        if not isinstance(op := first.op, ops.Convolution):
            return x
        kernel = evaluate_shape(self.builder.operands(first)[1].shape[2:], {})
        for dim, (taps, stride, padding, dilation) in enumerate(
            zip(kernel, op.stride, op.padding, op.dilation, strict=True), 2
        ):
            at, reads = axes(x.shape)[dim], []
            for tap in range(taps):
                start = at + padding - tap * dilation
                is_inside = is_below(-1, start) * is_below(start, first.shape[dim] * stride)
                reads.append(is_inside * is_below(start % stride, 1))
            count = sum(reads, 0)
            if not over(self.builder.bounds, x.shape).agree(minimum(count, 1), 1):
                counts = self.builder.add(ops.Iota(count), [], x.shape, DType.INT64)
                x = self.builder.pointwise("where", self.builder.pointwise("gt", counts, 0), x, 0.0)
        return x

    def _composed(self, first: Node, second: Node) -> Node | None:
        """Through a convolution, each column of `second` goes backwards, as a gradient would."""
        builder, op, (x, weight) = self.builder, first.op, self.builder.operands(first)
        if not isinstance(op, ops.Convolution):
            return builder.matmul(weight, second) if len(first.shape) == 2 else None
        if op.transposed or op.end_padding or names_in(*x.shape[1:]):
            return None
        extents, kernel = (evaluate_shape(y.shape[2:], {}) for y in (x, weight))
        unread = tuple(
            (extent + 2 * padding - (taps - 1) * dilation - 1) % stride
            for extent, taps, stride, padding, dilation in zip(
                extents, kernel, op.stride, op.padding, op.dilation, strict=True
            )
        )
        columns = second.shape[1]
        images = builder.reshape(builder.transpose(second), (columns, *first.shape[1:]))
        backwards = replace(op, transposed=True, output_padding=unread)
        filters = builder.add(backwards, [images, weight], (columns, *x.shape[1:]), x.dtype)
        return builder.transpose(builder.reshape(filters, (columns, product(x.shape[1:]))))
