"""Nearest-neighbour resizing. PyTorch finds a source in floating point, now and then beside the exact one."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stitch.frontend.lowering.context import Lowering, aten, lowers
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


def is_unchanged(b: Lowering, x: Node) -> Size:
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
    if b.call.meta["val"].device.type != "cpu":
        is_copied = is_unchanged(b, x) if factor and len(x.shape) == 4 else 0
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


for _rank in (1, 2, 3):
    lowers(getattr(aten, f"upsample_nearest{_rank}d").vec)(partial(nearest, False))
    lowers(getattr(aten, f"_upsample_nearest_exact{_rank}d").vec)(partial(nearest, True))
