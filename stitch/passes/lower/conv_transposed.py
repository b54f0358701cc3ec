"""Turns a transposed convolution into a plain one of stride 1, by sub-pixel decomposition.

    conv_transpose(x, w, stride=s)  ->  pixel_shuffle(conv(x, w by phase), s)

The outputs with one remainder modulo the stride are a *phase*, and each phase gets its own filters. With
a kernel of 3 at stride 2, even outputs use taps (2, 0) and odd ones (gap, 1).
"""

import math
from collections.abc import Callable

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, Size, evaluate_shape
from stitch.ir.symbolic.index import axes, over, unflatten
from stitch.passes.lower.conv_explicit import divided_exactly

# Adds a lowered convolution of this input with these filters and this result shape, or declines.
AddConvolution = Callable[[ops.LoweredConv, Node, Node, Shape], Node | None]


def by_phases(
    builder: Builder,
    op: ops.Convolution,
    x: Node,
    weight: Node,
    shape: Shape,
    add_convolution: AddConvolution,
    row_major: bool,
) -> Node | None:
    """The result of the transposed `op`, as a view of what `add_convolution` gives. None if that declines.

    For a `row_major` result, a filter's phases along a line are neighbours, as they will be in memory.
    A phase that lacks a tap has a gap there, which only a convolution's own kernels can skip.
    """
    rank, (channels, filters, *kernel) = len(op.stride), evaluate_shape(weight.shape, {})
    phasings = map(_phasing, kernel, op.stride, op.padding, op.dilation)
    shifts, firsts, taps = zip(*phasings, strict=True)

    # The filters of every phase, gathered from the weight.
    channels //= op.groups
    by_phase = (op.groups, *op.stride, filters, channels, *taps)
    group, *index = axes(by_phase)
    sources = []
    for dim in range(rank):
        offset = index[dim] + op.padding[dim] - shifts[dim]
        offset -= (index[rank + 2 + dim] + firsts[dim]) * op.stride[dim]
        sources.append(divided_exactly(offset, op.dilation[dim], kernel[dim] + op.stride[dim] * 2))
    has_gaps = math.prod(taps) * math.prod(op.stride) != math.prod(kernel)
    if has_gaps:
        weight = builder.pointwise("add", weight, 0.0)  # Turns a weight's own -0.0 into 0.0.
    bank = builder.view(weight, by_phase, (group * channels + index[rank + 1], index[rank], *sources), -0.0)
    if row_major:
        bank = builder.permute(bank, (*range(rank), rank + 1, rank, *range(rank + 2, len(by_phase))))
    group_width = math.prod(op.stride) * filters
    bank = builder.reshape(bank, (op.groups * group_width, channels, *taps))

    # One convolution computes all the phases, as channels.
    extra = op.output_padding or (0,) * rank
    pixels, ends = [], []
    for dim, stride in enumerate(op.stride):
        span = (kernel[dim] - 1) * op.dilation[dim] + 1
        added = math.ceil((span + extra[dim] - 2 * op.padding[dim] + shifts[dim]) / stride) - 1
        pixels.append(x.shape[2 + dim] + added)
        ends.append(added + firsts[dim] + taps[dim] - 1)
    ones = (1,) * rank
    starts = tuple(-first for first in firsts)
    plain = ops.LoweredConv(ones, starts, tuple(ends), ones, op.groups, has_gaps)
    phases = add_convolution(plain, x, bank, (shape[0], bank.shape[0], *pixels))
    if phases is None:
        return None

    # The pixel shuffle, as a view.
    image, out, *at = axes(shape)
    phase: Size = 0
    for position, shift, stride in zip(at, shifts, op.stride, strict=True):
        phase = phase * stride + (position + shift) % stride
    coarse = [(position + shift) // s for position, shift, s in zip(at, shifts, op.stride, strict=True)]
    inner = op.stride[-1] if row_major else 1
    inside = over(builder.bounds, shape)
    group, own = unflatten(out, (op.groups, filters), inside)
    column = (inside.simplify(phase // inner) * filters + own) * inner + inside.simplify(phase % inner)
    column += group * group_width
    return builder.view(phases, shape, (image, column, *coarse))


def _phasing(length: int, stride: int, padding: int, dilation: int) -> tuple[int, int, int]:
    """`(shift, first, taps)` with the fewest taps, and of those the smallest shift, which crops the least.

    Output `o` is phase `(o + shift) % stride` of pixel `(o + shift) // stride`, which reads `taps` inputs
    from `first` pixels on.
    """
    found = []
    for shift in range(stride):
        first = -(((length - 1) * dilation + shift - padding) // stride)
        found.append((shift, first, (stride - 1 + padding - shift) // stride - first + 1))
    return min(found, key=lambda phasing: phasing[2])


def is_returned(graph: Graph, node: Node) -> bool:
    """Whether only pointwise work lies between `node` and an output, so that an epilogue writes that."""
    reached, pending = {node.name}, [node]
    while pending:
        for user in graph.users[pending.pop().name]:
            if not isinstance(user.op, ops.Pointwise | ops.Cast):
                return False
            if user.name not in reached:
                reached.add(user.name)
                pending.append(user)
    return True
