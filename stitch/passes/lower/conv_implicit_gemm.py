"""Shapes a convolution for the implicit-GEMM kernels, which gather the im2col matrix as they load it.

Each tap costs TMA whole k-tiles, however few its channels, and cp.async whole sectors. So the innermost taps
may first be folded into the channels, in memory:

    conv(x[3 channels], w[7 by 7])  ->  ImplicitGemmConv(x'[24 channels], w'[7 by 1])
"""

import math
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.layout import ALIGNMENT
from stitch.ir.symbolic.expr import Shape, evaluate_shape, product
from stitch.ir.symbolic.index import axes, over, unflatten
from stitch.passes.lower.conv_explicit import as_im2col
from stitch.target.shared_memory import K_TILE_BYTES
from stitch.target.spec import Target

# TMA's limits in im2col mode: the stride, and by the number of spatial dimensions how far a window may reach.
_MAX_STRIDE = 8
MAX_REACH = {1: 32767, 2: 127, 3: 15}
_SECTOR_BYTES = 32
_MAX_GROWTH = 6


def suits_tma(op: ops.ConvolutionLike, weight: Node, target: Target) -> bool:
    """Whether TMA can gather the windows of `op`."""
    spans = [(taps - 1) * gap for taps, gap in zip(static_sizes(weight.shape[2:]), op.dilation, strict=True)]
    corners = (*op.padding, *(end - span for end, span in zip(op.end_padding, spans, strict=True)))
    reach = max(*spans, *map(abs, corners)) + max(op.stride)
    is_in_range = max(op.stride) <= _MAX_STRIDE and reach <= MAX_REACH[len(op.stride)]
    return target.has("tma", "wgmma") and op.groups == 1 and is_in_range


def choose_folding(op: ops.LoweredConv, weight: Node, target: Target) -> tuple[int, float]:
    """How many dimensions keep their taps, and the seconds that an output pixel then takes."""
    (filters, channels, *kernel), itemsize = static_sizes(weight.shape), weight.dtype.itemsize
    by_tma, rank = suits_tma(op, weight, target), len(kernel)

    def seconds(kept: int) -> float:
        nbytes = _folded_channels(weight, kept) * itemsize
        unit = K_TILE_BYTES if by_tma else _SECTOR_BYTES
        k_bytes = math.prod(kernel[:kept]) * math.ceil(nbytes / unit) * unit
        rate = target.half_flops if weight.dtype.is_half else target.tf32_flops
        byte = max(2 * filters / itemsize / rate, 2 * op.groups / target.calibration.gemm.l2_bandwidth)
        is_stored = _folded_channels(weight, kept) != channels
        folding = is_stored * 2 * nbytes * op.groups * math.prod(op.stride[:kept]) / target.bandwidth
        return math.hypot(k_bytes * byte, filters * itemsize / target.bandwidth) + folding

    def is_small(kept: int) -> bool:
        """Whether what is stored stays near the size of the input or of the output."""
        stored = _folded_channels(weight, kept) * op.groups * math.prod(op.stride[:kept])
        return kept == rank or stored <= max(
            _MAX_GROWTH * channels * op.groups * math.prod(op.stride), filters
        )

    # Patches that do not overlap are no larger than the input, and as a matrix TMA can load them.
    is_patchwise = target.has("tma", "wgmma") and op.groups == 1 and math.prod(kernel) <= math.prod(op.stride)
    kept = 0 if is_patchwise and not by_tma else min(filter(is_small, range(rank, -1, -1)), key=seconds)
    return kept, seconds(kept)


def _folded_channels(weight: Node, kept: int) -> int:
    """The channels once the taps after the first `kept` dimensions have joined them, padded to 16 bytes."""
    (_, channels, *kernel), unit = static_sizes(weight.shape), ALIGNMENT // weight.dtype.itemsize
    return math.ceil(channels * math.prod(kernel[kept:]) / unit) * unit


def as_implicit_gemm(
    builder: Builder, op: ops.LoweredConv, x: Node, weight: Node, shape: Shape, kept: int
) -> Node:
    """The convolution with the taps of its first `kept` dimensions. A 1 by 1 one is a plain matmul."""
    rank, (filters, channels, *kernel) = len(op.stride), static_sizes(weight.shape)
    ends, folded = op.end_padding, _folded_channels(weight, kept)
    if kept < rank or folded != channels:
        grid = (shape[0], *x.shape[2 : 2 + kept], *shape[2 + kept :])
        x = _with_taps(builder, x, grid, op, kept, kernel, folded)
        unmoved = ops.Convolution((1,) * rank, (0,) * rank, (1,) * rank)
        grid = (filters, *kernel[:kept], *(1,) * (rank - kept))
        weight = _with_taps(builder, weight, grid, unmoved, kept, kernel, folded)

        def outer(values: tuple[int, ...], rest: int) -> tuple[int, ...]:
            return (*values[:kept], *(rest,) * (rank - kept))

        ends = outer(ends, 0)
        op = replace(
            op, stride=outer(op.stride, 1), padding=outer(op.padding, 0), dilation=outer(op.dilation, 1)
        )
    is_plain = set(weight.shape[2:]) == set(op.stride) == {1} and not any((*op.padding, *ends))
    is_matmul = is_plain and op.groups == 1 and not op.has_gaps
    allows_tf32 = builder.precision.allows_tf32
    if is_matmul and allows_tf32(ops.Matmul, x.dtype) == allows_tf32(ops.Convolution, x.dtype):
        return as_im2col(builder, op, x, weight, shape)
    return builder.add(
        ops.ImplicitGemmConv(**vars(replace(op, end_padding=ends))), [x, weight], shape, x.dtype
    )


def _with_taps(
    builder: Builder, x: Node, grid: Shape, op: ops.ConvolutionLike, kept: int, kernel: list[int], folded: int
) -> Node:
    """`x` on `grid`, with the taps after the first `kept` dimensions as channels, `folded` to a group."""
    channels = x.shape[1] // op.groups
    window = (*kernel[kept:], channels)
    shape = (*grid, op.groups, product(window))
    image, *at, group, position = axes(shape)
    *taps, channel = unflatten(position, window, over(builder.bounds, shape))
    for dim, tap in enumerate(taps, kept):
        at[dim] = at[dim] * op.stride[dim] + tap * op.dilation[dim] - op.padding[dim]
    unpadded = builder.view(x, shape, (image, group * channels + channel, *at), fill=0)
    wider = (*grid, op.groups * folded)
    *pixel, position = axes(wider)
    in_group = unflatten(position, (op.groups, folded), over(builder.bounds, wider))
    padded = builder.view(unpadded, wider, (*pixel, *in_group), fill=0)
    return channels_second(builder, builder.materialize(padded))


def channels_second(builder: Builder, x: Node) -> Node:
    """A tensor with its channels last, seen in PyTorch's order."""
    last = len(x.shape) - 1
    return builder.permute(x, (0, last, *range(1, last)))


def static_sizes(shape: Shape) -> tuple[int, ...]:
    return evaluate_shape(shape, {})
