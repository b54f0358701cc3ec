"""Nearest and linear resizing. PyTorch finds a source in floats, now and then beside the exact one."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stitch.frontend.lowering.context import Lowering, aten, lowers, widened
from stitch.ir import ops
from stitch.ir.builder import replaced
from stitch.ir.expr import Size, apply, chosen, is_below, is_equal, maximum, minimum
from stitch.ir.graph import Node
from stitch.ir.index import axes, over
from stitch.ir.rounding import bits32
from stitch.ir.types import DType

# Up to this height plus width, or from this many channels stored last, the CPU takes its vectorised kernel.
_SMALL_IMAGE, _VECTOR_CHANNELS = 128, 4
_LARGEST_DENOMINATOR = 1 << 20


def nearest(by_centre: bool, b: Lowering, x: Node, sizes: object, factors: Sequence[float] | None) -> Node:
    """`by_centre` scales the centre of a pixel, as `nearest-exact` does, and not its corner."""
    shape = b.result.shape
    index = axes(shape)
    for dim in range(2, len(shape)):
        source = _source(b, x, dim, by_centre, factors[dim - 2] if factors else None)
        index = replaced(index, dim, minimum(source, x.shape[dim] - 1))
    return b.view(x, shape, index)


def linear(b: Lowering, x: Node, sizes: object, align_corners: bool, factors: Sequence[float] | None) -> Node:
    shape, dtype = b.result.shape, widened(x.dtype) if x.dtype.is_float else DType.FLOAT32
    lines = [
        _neighbours(b, x, dim, align_corners, factors[dim - 2] if factors else None, dtype)
        for dim in range(2, len(shape))
    ]

    def pixels(picked: list[Node]) -> Node:
        gather = ops.Gather((*axes(shape)[:2], *[None] * len(lines)))
        return b.cast(b.add(gather, [x, *(b.expand(at, shape) for at in picked)], shape, x.dtype), dtype)

    def blended(picked: list[Node]) -> Node:
        if len(picked) == len(lines):
            return pixels(picked)
        return b.apply("add", *(b.apply("mul", blended([*picked, at]), w) for at, w in lines[len(picked)]))

    result = blended([])
    if not _is_on_cpu(b) and (is_copied := b.bounds.simplify(_is_unchanged(b, x))) != 0:
        # A weight of 0 would turn an infinity into a NaN.
        result = b.where(b.tensor(is_copied, (), DType.BOOL), pixels([at for (at, _), _ in lines]), result)
    return result if x.dtype.is_float else b.apply("round", result)


def _neighbours(
    b: Lowering, x: Node, dim: int, align_corners: bool, factor: float | None, dtype: DType
) -> list[tuple[Node, Node]]:
    """Along `dim`, the two sources of each pixel, with their weights."""
    extent, count = x.shape[dim], b.result.shape[dim]
    line = (count, *(1,) * (len(x.shape) - dim - 1))
    # Whatever the factor, the CPU copies along a dimension that keeps its size, and a GPU if all do.
    is_copied = b.bounds.simplify(is_equal(extent, count) if _is_on_cpu(b) else _is_unchanged(b, x))
    if factor and not align_corners:
        scale = b.tensor(1 / factor, (), dtype)
        scale = b.where(b.tensor(is_copied, (), DType.BOOL), 1.0, scale) if is_copied != 0 else scale
    else:
        taken, made = extent - align_corners, maximum(count - align_corners, 1)
        scale = b.apply("div", b.tensor(taken, (), dtype), made)
    at = b.cast(b.positions(line, 0), dtype)
    if align_corners:
        source = b.apply("mul", at, scale)
    else:
        source = b.apply("maximum", b.apply("sub", b.apply("mul", b.apply("add", at, 0.5), scale), 0.5), 0.0)
    first = b.apply("minimum", b.cast(source, DType.INT64), extent - 1)
    second = b.apply("minimum", b.apply("add", first, 1 - is_copied), extent - 1)
    share = b.apply("minimum", b.apply("sub", source, first), 1.0)
    return [(first, b.apply("sub", 1.0, share)), (second, share)]


def _is_on_cpu(b: Lowering) -> bool:
    return bool(b.call.meta["val"].device.type == "cpu")


def _is_unchanged(b: Lowering, x: Node) -> Size:
    """1 where the result has the size of `x`, which a factor near 1 allows, and else 0."""
    pairs = zip(x.shape, b.result.shape, strict=True)
    return is_below(sum((1 - is_equal(*pair) for pair in pairs), 0), 1)


def _source(b: Lowering, x: Node, dim: int, by_centre: bool, factor: float | None) -> Size:
    at, extent, count = axes(b.result.shape)[dim], x.shape[dim], b.result.shape[dim]
    bounds = over(b.bounds, b.result.shape)
    taken, made = _ratio(b, extent, count, factor)
    is_fixed = isinstance(taken, int) and isinstance(made, int)
    exact = (2 * at + 1) * taken // (2 * made) if by_centre else at * taken // made
    if factor:
        scale: Size = int(bits32(1 / factor))
    else:
        scale = apply("scale32", *((taken, made) if is_fixed else (extent, count)))

    def plain(source: Size) -> Size:
        """Where no position is moved by rounding, the exact form keeps vectors and windows together."""
        return exact if is_fixed and bounds.agree(source, exact) else source

    source = plain(apply("scaled32", 2 * at + 1, scale) // 2 if by_centre else apply("scaled32", at, scale))
    if not _is_on_cpu(b):
        is_copied = _is_unchanged(b, x) if factor and len(x.shape) == 4 else 0
        return chosen(bounds.simplify(is_copied), at, source)
    general = source
    if x.dtype == DType.FLOAT64:
        general = exact
    elif by_centre and torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        general = plain(apply("scaled_centre32", at, scale))
    if factor and not by_centre:
        # The vectorised kernel ignores the factor where the size stays or doubles.
        for multiple in (1, 2):
            source = chosen(bounds.simplify(is_equal(count, multiple * extent)), at // multiple, source)
    return chosen(bounds.simplify(_is_vectorised(b, x)), source, general)


def _ratio(b: Lowering, extent: Size, count: Size, factor: float | None) -> tuple[Size, Size]:
    """Source pixels to result pixels, in numbers if that holds at every size."""
    if factor:
        return (1 / Fraction(factor)).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
    taken, made = Fraction(b.example(extent), max(b.example(count), 1)).as_integer_ratio()
    return (taken, made) if extent * made == count * taken else (extent, count)


def _is_vectorised(b: Lowering, x: Node) -> Size:
    traced, shape = b.call.all_input_nodes[0].meta["val"], b.result.shape
    is_last = len(shape) > 3 and statically_known_true(traced.stride(1) == 1)
    by_channels = is_below(_VECTOR_CHANNELS - 1, x.shape[1]) if is_last else 0
    by_size = is_below(shape[2] + shape[3], _SMALL_IMAGE + 1) if len(shape) == 4 else 0
    return maximum(by_channels, by_size)


lowers(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)(linear)
for _rank in (1, 2, 3):
    lowers(getattr(aten, f"upsample_nearest{_rank}d").vec)(partial(nearest, False))
    lowers(getattr(aten, f"_upsample_nearest_exact{_rank}d").vec)(partial(nearest, True))
