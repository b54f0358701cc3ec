"""Resizing. PyTorch finds a source in floats, now and then beside the exact one."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial, reduce

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stitch.frontend.lowering.context import Lowering, aten, lowers
from stitch.ir import ops
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, apply, chosen, is_below, is_equal, maximum, minimum
from stitch.ir.symbolic.index import axes, over
from stitch.ir.symbolic.rounding import bits32
from stitch.ir.types import DType

# Up to this height plus width, or from this many channels stored last, the CPU takes its vectorised kernel.
_SMALL_IMAGE, _VECTOR_CHANNELS = 128, 4
_LARGEST_DENOMINATOR = 1 << 20
# Keys's kernel with a = -0.75, as polynomials in the distance, within one pixel and beyond.
_CUBIC_NEAR, _CUBIC_FAR = (1.25, -2.25, 0.0, 1.0), (-0.75, 3.75, -6.0, 3.0)


def nearest(by_centre: bool, b: Lowering, x: Node, sizes: object, factors: Sequence[float] | None) -> Node:
    """Nearest-neighbour resizing.

    `by_centre` scales the centre of a pixel, as `nearest-exact` does, and not its corner.
    """
    shape = b.result.shape
    index = axes(shape)
    for dim in range(2, len(shape)):
        source = _source(b, x, dim, by_centre, factors[dim - 2] if factors else None)
        index = replaced(index, dim, minimum(source, x.shape[dim] - 1))
    return b.view(x, shape, index)


def interpolated(
    is_cubic: bool, b: Lowering, x: Node, sizes: object, align_corners: bool, factors: Sequence[float] | None
) -> Node:
    """Linear or cubic resizing."""
    shape, dtype = b.result.shape, x.dtype.accumulator if x.dtype.is_float else DType.FLOAT32
    # Whatever the factor, a GPU copies if no size changes, and the CPU's linear kernel wherever one stays.
    is_copied = 0 if _is_on_cpu(b) else b.bounds.simplify(_is_unchanged(b, x))
    if is_copied == 1:
        return x
    lines = []
    for dim in range(2, len(shape)):
        stays = b.bounds.simplify(is_equal(x.shape[dim], shape[dim])) if _is_on_cpu(b) and not is_cubic else 0
        at = b.cast(b.positions((shape[dim], *(1,) * (len(shape) - dim - 1)), 0), dtype)
        place = _place(b, at, x.shape[dim], align_corners, factors[dim - 2] if factors else None)
        place = b.where(b.tensor(stays, (), DType.BOOL), at, place) if stays != 0 else place
        last = x.shape[dim] - 1
        lines.append(_cubic_taps(b, place, last) if is_cubic else _linear_taps(b, place, last, 1 - stays))

    def pixels(picked: list[Node]) -> Node:
        gather = ops.Gather((*axes(shape)[:2], *[None] * len(lines)))
        return b.cast(b.add(gather, [x, *(b.expand(at, shape) for at in picked)], shape, x.dtype), dtype)

    def blended(picked: list[Node]) -> Node:
        if len(picked) == len(lines):
            return pixels(picked)
        terms = [b.apply("mul", blended([*picked, at]), weight) for at, weight in lines[len(picked)]]
        return reduce(partial(b.apply, "add"), terms)

    result = blended([])
    if is_copied != 0:
        result = b.where(b.tensor(is_copied, (), DType.BOOL), b.view(x, shape, axes(shape), 0), result)
    if x.dtype.is_float:
        return result
    limits = torch.iinfo(x.dtype.as_torch)
    return b.apply("round", b.apply("minimum", b.apply("maximum", result, limits.min), limits.max))


def _place(b: Lowering, at: Node, extent: Size, align_corners: bool, factor: float | None) -> Node:
    """Where in the source the pixels `at` lie."""
    taken, made = extent - align_corners, maximum(at.shape[0] - align_corners, 1)
    scale = b.apply("div", b.tensor(taken, (), at.dtype), made)
    if align_corners:
        return b.apply("mul", at, scale)
    return b.apply("sub", b.apply("mul", b.apply("add", at, 0.5), 1 / factor if factor else scale), 0.5)


def _linear_taps(b: Lowering, place: Node, last: Size, step: Size) -> list[tuple[Node, Node]]:
    """The sources of each pixel, with their weights."""
    place = b.apply("maximum", place, 0.0)
    first = b.apply("minimum", b.cast(place, DType.INT64), last)
    share = b.apply("minimum", b.apply("sub", place, first), 1.0)
    return [
        (first, b.apply("sub", 1.0, share)),
        (b.apply("minimum", b.apply("add", first, step), last), share),
    ]


def _cubic_taps(b: Lowering, place: Node, last: Size) -> list[tuple[Node, Node]]:
    below, taps = b.apply("floor", place), []
    share = b.apply("sub", place, below)
    for offset in (-1, 0, 1, 2):
        distance = b.apply("abs", b.apply("sub", share, offset))
        leading, *rest = _CUBIC_NEAR if offset in (0, 1) else _CUBIC_FAR
        weight = b.tensor(leading, place.shape, place.dtype)
        for coefficient in rest:
            weight = b.apply("add", b.apply("mul", weight, distance), coefficient)
        source = b.apply("add", b.cast(below, DType.INT64), offset)
        taps.append((b.apply("minimum", b.apply("maximum", source, 0), last), weight))
    return taps


def _is_on_cpu(b: Lowering) -> bool:
    return bool(b.call.meta["val"].device.type == "cpu")


def _is_unchanged(b: Lowering, x: Node) -> Size:
    """1 where the result has the size of `x`, which a factor near 1 allows, and else 0."""
    pairs = zip(x.shape, b.result.shape, strict=True)
    return is_below(sum((1 - is_equal(*pair) for pair in pairs), 0), 1)


def _source(b: Lowering, x: Node, dim: int, by_centre: bool, factor: float | None) -> Size:
    """The source pixel of each result pixel along `dim`, rounded as PyTorch's floats round it."""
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
        # The 2-D kernel ignores the factor along a dimension whose size stays.
        is_copied = is_equal(extent, count) if factor and len(x.shape) == 4 else 0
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


for _op in (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d):
    lowers(_op.vec)(partial(interpolated, False))
lowers(aten.upsample_bicubic2d.vec)(partial(interpolated, True))
for _rank in (1, 2, 3):
    lowers(getattr(aten, f"upsample_nearest{_rank}d").vec)(partial(nearest, False))
    lowers(getattr(aten, f"_upsample_nearest_exact{_rank}d").vec)(partial(nearest, True))
