"""Moves a padding with zeros into the convolution that reads it, which then needs no padded copy.

conv(pad(x, (0, 1, 0, 1)))  ->  conv(x), with a padding of 0 before each dimension and 1 after it
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import names_in
from stitch.ir.symbolic.index import axes


def with_own_padding(builder: Builder, op: ops.Convolution, x: Node) -> tuple[ops.LoweredConv, Node]:
    """`op` in the form that kernels take, and its input. It must not be transposed."""
    plain = ops.LoweredConv(op.stride, op.padding, op.padding, op.dilation, op.groups)
    if not isinstance(x.op, ops.View) or x.op.fill != 0:
        return plain, x
    (source,), index, shape = builder.operands(x), list(x.op.index), list(x.shape)
    before, after = list(op.padding), list(op.padding)
    for dim, axis in enumerate(axes(x.shape)[2:]):
        moved = [own for own, at in enumerate(index) if names_in(at) & names_in(axis)]
        if len(moved) != 1:
            continue
        (own,) = moved
        first, added = axis - index[own], shape[2 + dim] - source.shape[own]
        has_pixels = builder.bounds.at_most(1, source.shape[own])
        if isinstance(first, int) and isinstance(added, int) and 0 <= first <= added and has_pixels:
            index[own], shape[2 + dim] = axis, source.shape[own]
            before[dim], after[dim] = before[dim] + first, after[dim] + added - first
    if tuple(shape) == x.shape:
        return plain, x
    padded = replace(plain, padding=tuple(before), end_padding=tuple(after))
    return padded, builder.view(source, tuple(shape), index, fill=0)
