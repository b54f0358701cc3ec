"""Folds a nearest-neighbour upsampling into the convolution after it, as in a U-Net's or a VAE's decoder.

    conv(upsample(x, 2), w)  ->  conv_transpose(x, sums of neighbouring taps of w, stride=2)

Taps that fall on copies of one pixel become one tap, so a 3x3 filter does four multiplications for nine.
"""

from stitch.ir import ops
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate_shape, names_in
from stitch.ir.symbolic.index import axes, compose, over
from stitch.passes.reassociate.rewriting import RewriteRule

_FACTORS = (1, 2, 3, 4)


class UpsampledConvolution(RewriteRule):
    """Matches a dense convolution of stride 1 whose filters are constant, and so are summed only once."""

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        op = node.op
        if (
            not isinstance(op, ops.Convolution)
            or op.transposed
            or {op.groups, *op.stride, *op.dilation} != {1}
        ):
            return None
        builder, (upsampled, weight) = self.builder, operands
        if names_in(*weight.shape) or not self.is_constant(weight) or not node.dtype.is_float:
            return None
        kernel, factors = evaluate_shape(weight.shape[2:], {}), self._factors(upsampled)
        padding = tuple(taps - 1 - own for taps, own in zip(kernel, op.padding, strict=True))
        if not any(factor > 1 and taps > 2 for factor, taps in zip(factors, kernel, strict=False)):
            return None
        if min(padding) < 0:
            return None
        filters = builder.cast(weight, weight.dtype.accumulator)
        for dim, factor in enumerate(factors, 2):
            filters = self._flipped_sums(filters, dim, factor)
        filters = builder.permute(builder.cast(filters, weight.dtype), (1, 0, *range(2, len(weight.shape))))
        transposed = ops.Convolution(factors, padding, op.dilation, 1, True, (0,) * len(factors))
        return builder.add(
            transposed, [self._one_of_each(upsampled, factors), filters], node.shape, node.dtype
        )

    def _factors(self, x: Node) -> tuple[int, ...]:
        """For each dimension of an image, how many times in a row the view `x` shows every pixel."""
        if not isinstance(x.op, ops.View) or x.op.fill is not None:
            return ()
        mapping, place, bounds = x.op.index, axes(x.shape), over(self.builder.bounds, x.shape)

        def repeats(dim: int, factor: int) -> bool:
            first_copy = replaced(place, dim, place[dim] // factor * factor)
            is_whole = bounds.simplify(x.shape[dim] % factor) == 0
            return is_whole and compose(mapping, first_copy, bounds) == compose(mapping, place, bounds)

        return tuple(max(n for n in _FACTORS if repeats(dim, n)) for dim in range(2, len(x.shape)))

    def _one_of_each(self, x: Node, factors: tuple[int, ...]) -> Node:
        for dim, factor in enumerate(factors, 2):
            x = self.builder.slice(x, dim, 0, self.builder.bounds.simplify(x.shape[dim] // factor), factor)
        return x

    def _flipped_sums(self, filters: Node, dim: int, count: int) -> Node:
        """Along `dim` and from the last tap to the first, the sum of each `count` neighbours."""
        shape = replaced(filters.shape, dim, filters.shape[dim] + count - 1)
        place = axes(shape)
        last = filters.shape[dim] - 1 - place[dim]
        total, *others = (
            self.builder.view(filters, shape, replaced(place, dim, last + n), 0.0) for n in range(count)
        )
        for other in others:
            total = self.builder.pointwise("add", total, other)
        return total
