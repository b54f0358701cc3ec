"""Packs a dequantised weight for the weight-only kernels, by ops that run when weights are set."""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.packed_weights import DOUBLED_E2M1, GROUP_SIZES, K_TILE, STRIP, Tiling, WeightFormat
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.quantized.dequantization import Dequantization, Reader
from stitch.passes.quantized.ranges import range_of, values_of

# Whole numbers up to twice this are exact in bfloat16, so a code less a zero point is.
_LARGEST_ZERO = 128


class Packer:
    """The format and the packed operands for `weights`, which meet activations of type `dtype`.

    With `groups`, the columns are those of so many matrices, each of which is packed by itself.
    """

    def __init__(
        self, reader: Reader, weights: Dequantization, dtype: DType, groups: int | None = None
    ) -> None:
        self.reader, self.builder, self.weights, self.dtype = reader, reader.builder, weights, dtype
        self.k, self.n = evaluate_shape(weights.codes.shape, {})
        self.groups = groups

    def pack(self) -> tuple[WeightFormat, list[Node]] | None:
        """None unless the codes have at most 8 bits, and 16 or more rows share each scale."""
        codes, shift = self.weights.codes, 0
        if codes.dtype == DType.FLOAT8_E4M3FN:
            form = WeightFormat("e4m3")
        elif codes.dtype.is_float:
            return None
        elif self._is_e2m1():
            form = WeightFormat("e2m1")
        else:
            low, high = range_of(self.builder, codes)
            if high - low > 255 or max(-low, high) > 2 * _LARGEST_ZERO:
                return None
            form = WeightFormat("int4" if high - low <= 15 else "int8")
            # What is added to each code, to bring it into the format's range.
            shift = -low if form.codes == "int4" else min(0, 127 - high) + max(0, -128 - low)
        if self.weights.is_bare and shift == 0:
            return form, [self._codes(form, shift)]
        parts = [x for x in (self.weights.zero, self.weights.scale, self.weights.offset) if x]
        even = (g for g in GROUP_SIZES if all(self.reader.is_even_in_runs(x, 0, g) for x in parts))
        if (group_size := next(even, None)) is None:
            return None
        form, scale, second = self._table_columns(WeightFormat(form.codes, "offset", group_size), shift)
        return form, [self._codes(form, shift), self._table(form, scale, second)]

    def _is_e2m1(self) -> bool:
        """Whether the codes are twice those of FP4, and too far apart for int4."""
        values = values_of(self.builder, self.weights.codes) or {0}
        return max(values) - min(values) > 15 and set(map(abs, values)) <= set(DOUBLED_E2M1)

    def _table_columns(self, form: WeightFormat, shift: int) -> tuple[WeightFormat, Node, Node]:
        """The cheapest form that rounds no scale, with its scale and shift for each group."""
        builder, wide, dtype = self.builder, self.reader.wide, self.dtype
        shape = (-(-self.k // form.group_size), self.n)
        group, column = axes(shape)

        def by_group(x: Node | None, identity: int) -> Node:
            if x is None:
                return builder.full(identity, shape, dtype)
            return builder.view(x, shape, (group * form.group_size, column))

        weights = self.weights
        zero, scale, offset = (
            by_group(weights.zero, 0),
            by_group(weights.scale, 1),
            by_group(weights.offset, 0),
        )
        whole = self.reader.integers_behind(zero)
        is_small = whole is not None and max(abs(end + shift) for end in whole) <= _LARGEST_ZERO
        if self._is_exact(scale) and self._is_exact(offset):
            scale = builder.cast(scale, dtype)
            if form.codes == "e2m1" and weights.zero is None and weights.offset is None:
                return replace(form, shift="scale"), scale, offset
            if whole and is_small and whole[0] == whole[1]:
                return replace(form, centre=whole[0] + shift), scale, builder.cast(offset, dtype)
            if weights.offset is None and is_small:
                shifted = builder.pointwise("add", wide(zero), float(shift))
                return replace(form, shift="integer_zero"), scale, builder.cast(shifted, dtype)
            if weights.offset is None and shift == 0 and self._is_exact(zero):
                return replace(form, shift="zero"), scale, builder.cast(zero, dtype)
        lost = builder.pointwise("mul", builder.pointwise("add", wide(zero), float(shift)), wide(scale))
        return form, wide(scale), builder.pointwise("sub", wide(offset), lost)

    def _is_exact(self, x: Node) -> bool:
        """Whether the activations' type holds the values of `x`."""
        if x.dtype == self.dtype:
            return True
        moves = isinstance(x.op, ops.View | ops.Concat) or (
            isinstance(x.op, ops.Cast) and x.dtype == DType.FLOAT32
        )
        return moves and all(map(self._is_exact, self.builder.operands(x)))

    def _codes(self, form: WeightFormat, shift: int) -> Node:
        builder, codes = self.builder, self.weights.codes
        if form.codes == "e2m1":
            codes = builder.cast(_e2m1_bits(builder, builder.cast(codes, DType.INT32)), DType.UINT8)
        elif form.codes != "e4m3":
            shifted = builder.pointwise("add", builder.cast(codes, DType.INT32), shift) if shift else codes
            codes = builder.cast(shifted, DType.UINT8 if form.codes == "int4" else DType.INT8)
        if form.bits == 4:
            # Each code is read twice below. So it is stored once, in a byte, and not in the type of its word.
            codes = builder.transpose(builder.materialize(builder.transpose(codes)))
        tiling = form.code_tiling(self.k, self.n)
        tiled = _tiled(builder, self._padded(codes, K_TILE), tiling)
        if form.bits == 4:
            low, high = (builder.slice(tiled, len(tiled.shape) - 1, side, 1) for side in (0, 1))
            tiled = builder.pointwise("bitwise_or", low, builder.pointwise("shift_left", high, 4))
        return self._stored(tiled, form.strip_elements()[0])

    def _table(self, form: WeightFormat, scale: Node, second: Node) -> Node:
        builder, groups = self.builder, K_TILE // form.group_size
        columns = [self._padded(x, groups) for x in (scale, second)[: form.table_columns]]
        pairs = builder.concat([builder.reshape(x, (*x.shape, 1)) for x in columns], 2)
        return self._stored(
            _tiled(builder, pairs, form.table_tiling(self.k, self.n)), form.strip_elements()[1]
        )

    def _padded(self, x: Node, rows_a_tile: int) -> Node:
        shape = (-(-self.k // K_TILE) * rows_a_tile, -(-self.n // STRIP) * STRIP)
        return self.builder.view(x, shape, axes(shape), fill=0)

    def _stored(self, tiled: Node, elements: int) -> Node:
        shape = (-(-self.k // K_TILE), -(-self.n // STRIP), elements)
        if self.groups is None:
            return self.builder.materialize(self.builder.reshape(tiled, shape))
        split = self.builder.reshape(tiled, (shape[0], self.groups, shape[1] // self.groups, elements))
        return self.builder.materialize(self.builder.permute(split, (1, 0, 2, 3)))


def _e2m1_bits(builder: Builder, doubled: Node) -> Node:
    """Up to 4 a magnitude is its own code, and 6, 8 and 12 have 5, 6 and 7."""
    size = builder.pointwise("abs", doubled)
    low = builder.pointwise(
        "minimum", size, builder.pointwise("add", builder.pointwise("shift_right", size, 2), 4)
    )
    return builder.pointwise(
        "where", builder.pointwise("lt", doubled, 0), builder.pointwise("add", low, 8), low
    )


def _tiled(builder: Builder, x: Node, tiling: Tiling) -> Node:
    return builder.permute(builder.reshape(x, tiling.split), tiling.order)
