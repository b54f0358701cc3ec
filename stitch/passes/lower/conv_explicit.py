"""Writes a convolution out in simpler ops, where no convolution kernel takes it.

conv(x, w)            ->  im2col(x) @ w                 explicit im2col
conv_transpose(x, w)  ->  col2im(x @ w)                 a matmul, then a sum over the overlaps
depthwise conv(x, w)  ->  sum(windows(x) * w)           a loop nest
"""

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Shape, Size, product
from stitch.ir.symbolic.index import Index, axes
from stitch.passes.lower.decompose import matmul_or_sum


def written_out(
    builder: Builder, op: ops.ConvolutionLike, x: Node, weight: Node, shape: Shape, is_thin: bool
) -> Node:
    """The convolution in one of the three forms. A thin one has too few filters in a group for a matmul."""
    # A matmul follows the setting for matmuls, which may allow less precision than that for convolutions.
    allows_tf32 = builder.precision.allows_tf32
    too_coarse = allows_tf32(ops.Matmul, x.dtype) and not allows_tf32(ops.Convolution, x.dtype)
    if is_thin or too_coarse:
        return _as_sum(builder, op, x, weight, shape)
    return (_as_col2im if op.transposed else as_im2col)(builder, op, x, weight, shape)


def as_im2col(builder: Builder, op: ops.ConvolutionLike, x: Node, weight: Node, shape: Shape) -> Node:
    """A matmul over the im2col matrix `[groups, pixels, taps * channels]`."""
    batch, out_channels, *space = shape
    kernel, rank = weight.shape[2:], len(space)
    channels, filters = x.shape[1] // op.groups, out_channels // op.groups
    grid = (op.groups, batch, *space, *kernel, channels)
    group, image, *moving, channel = axes(grid)
    under = _under_taps(op, x, kernel, tuple(moving))
    patches = builder.view(x, grid, (image, group * channels + channel, *under), fill=0)
    groups, k = _batch_of(op), product(kernel) * channels
    right = builder.reshape(_by_tap(builder, op, weight, channels, filters), (*groups, k, filters))
    flat = matmul_or_sum(builder, builder.reshape(patches, (*groups, batch * product(space), k)), right)
    by_group = builder.reshape(flat, (op.groups, batch, *space, filters))
    return builder.reshape(builder.permute(by_group, (1, 0, rank + 2, *range(2, rank + 2))), shape)


def _as_col2im(builder: Builder, op: ops.ConvolutionLike, x: Node, weight: Node, shape: Shape) -> Node:
    """A transposed convolution: a matmul gives each input pixel's patch, and a sum overlaps those."""
    (batch, _, *space), (_, filters, *kernel) = x.shape, weight.shape
    rank, channels, groups = len(space), x.shape[1] // op.groups, _batch_of(op)
    pixels = builder.reshape(x, (batch, op.groups, channels, *space))
    pixels = builder.permute(pixels, (1, 0, *range(3, rank + 3), 2))
    bank = _by_tap(builder, op, weight, channels, filters)
    bank = builder.permute(bank, (0, rank + 1, *range(1, rank + 1), rank + 2))
    flat = matmul_or_sum(
        builder,
        builder.reshape(pixels, (*groups, batch * product(space), channels)),
        builder.reshape(bank, (*groups, channels, product(kernel) * filters)),
    )
    patches = builder.reshape(
        builder.cast(flat, x.dtype.accumulator), (op.groups, batch, *space, *kernel, filters)
    )
    grid = (batch, op.groups, filters, *shape[2:], *kernel)
    image, group, out, *moving = axes(grid)
    under = _under_taps(op, x, tuple(kernel), tuple(moving))
    terms = builder.view(patches, grid, (group, image, *under, *moving[rank:], out), fill=0)
    total = builder.reduce(ops.Reduce("sum", tuple(range(3 + rank, len(grid)))), terms)
    return builder.cast(builder.reshape(total, shape), x.dtype)


def _as_sum(builder: Builder, op: ops.ConvolutionLike, x: Node, weight: Node, shape: Shape) -> Node:
    """A sum over taps and channels, without tensor cores."""
    batch, out_channels, *space = shape
    kernel, rank = weight.shape[2:], len(space)
    channels, filters = x.shape[1] // op.groups, out_channels // op.groups
    # Neighbouring threads take neighbouring groups, so their weights lie side by side.
    bank = builder.permute(
        _by_tap(builder, op, weight, channels, filters), (*range(1, rank + 2), 0, rank + 2)
    )
    grid = (batch, op.groups, filters, *space, *kernel, channels)
    image, group, out, *moving, channel = axes(grid)
    under = _under_taps(op, x, kernel, tuple(moving))
    left = builder.view(
        builder.cast(x, x.dtype.accumulator), grid, (image, group * channels + channel, *under), 0
    )
    bank = builder.cast(builder.materialize(bank), x.dtype.accumulator)
    terms = builder.pointwise("mul", left, builder.view(bank, grid, (*moving[rank:], channel, group, out)))
    total = builder.reduce(ops.Reduce("sum", tuple(range(3 + rank, len(grid)))), terms)
    return builder.cast(builder.reshape(total, shape), x.dtype)


def _batch_of(op: ops.ConvolutionLike) -> Shape:
    """The batch dimensions of the matmul: one for the groups, if there are several."""
    return (op.groups,) if op.groups > 1 else ()


def _by_tap(builder: Builder, op: ops.ConvolutionLike, weight: Node, channels: Size, filters: Size) -> Node:
    """The weight as `[groups, *kernel, channels, filters]`."""
    shape = (op.groups, *weight.shape[2:], channels, filters)
    group, *taps, channel, out = axes(shape)
    pair = (group * channels + channel, out) if op.transposed else (group * filters + out, channel)
    return builder.view(weight, shape, (*pair, *taps))


def _under_taps(op: ops.ConvolutionLike, x: Node, kernel: Shape, moving: Index) -> list[Size]:
    """The input pixel under a tap. `moving` is the output pixel, then the tap."""
    pixel = []
    for dim, stride in enumerate(op.stride):
        at, reach = moving[dim], moving[len(kernel) + dim] * op.dilation[dim] - op.padding[dim]
        beyond = x.shape[2 + dim] + kernel[dim] * op.dilation[dim]
        pixel.append(divided_exactly(at - reach, stride, beyond) if op.transposed else at * stride + reach)
    return pixel


def divided_exactly(position: Size, step: int, beyond: Size) -> Size:
    """`position / step`. One that falls between two elements is moved on by `beyond`, out of range."""
    return position // step + position % step * beyond
