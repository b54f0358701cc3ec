"""Sums over windows of a convolution's result, as one smaller convolution."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

from stitch.ir import ops
from stitch.ir.builder import Builder, replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Shape, Size, evaluate_shape, minimum, names_in
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.reassociate.windows import Window, window_sums

_MAX_BORDER = 16


@dataclass(frozen=True)
class _Line:
    """A convolution along one dimension, from `extent` inputs to `results` outputs."""

    taps: int
    stride: int
    padding: int
    dilation: int
    transposed: bool
    extent: Size
    results: Size

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.padding, self.extent) == (1, 1, 0, self.results)

    def reach(self, start: int, length: int, tap: int) -> range:
        """The inputs, padding included, that `tap` carries to `length` outputs from `start` on."""
        offset = tap * self.dilation - self.padding
        if self.transposed:
            return range(-((offset - start) // self.stride), (start + length - 1 - offset) // self.stride + 1)
        return range(
            start * self.stride + offset, (start + length - 1) * self.stride + offset + 1, self.stride
        )

    def reaches(self, builder: Builder, start: int, length: int, at: Size, tap: Size, shape: Shape) -> Node:
        """Whether the input `at` is in `reach(start, length, tap)`, over the axes of `shape`."""
        offset = tap * self.dilation - self.padding
        if self.transposed:
            output = at * self.stride + offset
        else:
            # An input between two outputs' is sent below the window.
            between = minimum((at - offset) % self.stride, 1)
            output = (at - offset) // self.stride * (1 - between) + (start - 1) * between
        place = builder.add(ops.Iota(output - start), [], shape, DType.INT64)
        tests = builder.pointwise("ge", place, 0), builder.pointwise("lt", place, length)
        return builder.pointwise("bitwise_and", *tests)


def pooled_convolution(
    builder: Builder, convolution: Node, windows: Mapping[int, Window]
) -> tuple[Node, Node] | None:
    """The new convolution, and its result in the old one's rank."""
    op, (x, weight) = convolution.op, builder.operands(convolution)
    assert isinstance(op, ops.Convolution)
    if names_in(*weight.shape) or (1 in windows and op.groups > 1) or 0 in (*weight.shape, *x.shape):
        return None
    kernel = evaluate_shape(weight.shape[2:], {})
    settings = zip(kernel, op.stride, op.padding, op.dilation, strict=True)
    lines = {
        dim: _Line(*setting, op.transposed, x.shape[dim], convolution.shape[dim])
        for dim, setting in enumerate(settings, 2)
    }
    ahead = {d: window for d, window in windows.items() if d == 0 or (d > 1 and lines[d].is_pointwise)}
    rest = {dim: window for dim, window in windows.items() if dim > 1 and dim not in ahead}
    if names_in(*(size for dim, window in rest.items() for size in (window.length, lines[dim].extent))):
        return None
    x = window_sums(builder, x, ahead)
    if 1 in windows:
        weight = window_sums(builder, weight, {int(op.transposed): windows[1]})
    shape = tuple(windows[d].count if d in windows else n for d, n in enumerate(convolution.shape))
    lines |= {d: replace(lines[d], extent=shape[d], results=shape[d]) for d in ahead if d > 1}

    whole = [dim for dim, window in rest.items() if window.count == 1]
    for dim in whole:
        under_taps = _sums_under_taps(builder, x, dim, lines.pop(dim), rest.pop(dim))
        if under_taps is None:
            return None
        x = under_taps
    x = _as_channels(builder, x, whole, 1)
    weight = _as_channels(builder, weight, whole, int(not op.transposed))
    sizes = (*shape[:2], *(shape[dim] for dim in lines))
    if not lines:
        x, weight, sizes = *(builder.reshape(y, (*y.shape, 1)) for y in (x, weight)), (*sizes, 1)
        lines = {0: _Line(1, 1, 0, 1, op.transposed, 1, 1)}
    small = _convolved(builder, op, x, weight, [(line, rest.get(dim)) for dim, line in lines.items()], sizes)
    return (small, builder.reshape(small, shape)) if small else None


def _sums_under_taps(builder: Builder, x: Node, dim: int, line: _Line, window: Window) -> Node | None:
    """Along `dim`, the sum that each tap multiplies. Taps share the interior, and differ at its borders."""
    extent, length = evaluate_shape((line.extent, window.length), {})
    reaches = [line.reach(window.start, length, tap) for tap in range(line.taps)]
    step, inputs = reaches[0].step, range(extent)
    low = max(0, *(reach.start - step + 1 for reach in reaches))
    periods = (min(extent, *(reach.stop + step - 1 for reach in reaches)) - low) // step
    border = [at for at in (*inputs[:low], *inputs[low + periods * step :]) if any(at in r for r in reaches)]
    if periods < 2 or len(border) > _MAX_BORDER:
        return None

    by_phase = (*x.shape[:dim], periods, step, *x.shape[dim + 1 :])
    index = axes(by_phase)
    interior = builder.view(
        x, by_phase, (*index[:dim], low + index[dim] * step + index[dim + 1], *index[dim + 2 :])
    )
    shape = replaced(x.shape, dim, line.taps)
    index = axes(shape)
    phase = (window.start * line.stride + index[dim] * line.dilation - line.padding - low) % step
    totals = builder.reduce(ops.Reduce("sum", (dim,)), interior)
    terms = [builder.view(totals, shape, (*index[:dim], 0, phase, *index[dim + 1 :]))]
    for at in border:
        is_reached = line.reaches(builder, window.start, length, at, index[dim], shape)
        terms.append(
            builder.pointwise("where", is_reached, builder.view(x, shape, replaced(index, dim, at)), 0.0)
        )
    return reduce(lambda a, b: builder.pointwise("add", a, b), terms)


def _as_channels(builder: Builder, x: Node, dims: list[int], channels: int) -> Node:
    """Merges `dims` into the dimension `channels`."""
    others = [dim for dim in range(channels + 1, len(x.shape)) if dim not in dims]
    moved = builder.permute(x, [*range(channels + 1), *dims, *others])
    merged = math.prod(evaluate_shape((x.shape[dim] for dim in (channels, *dims)), {}))
    return builder.reshape(moved, (*x.shape[:channels], merged, *(x.shape[dim] for dim in others)))


def _convolved(
    builder: Builder,
    op: ops.Convolution,
    x: Node,
    weight: Node,
    lines: list[tuple[_Line, Window | None]],
    shape: Shape,
) -> Node | None:
    """A transposed convolution becomes a plain one if its windows step over whole strides."""
    if (
        op.transposed
        and not any(window for line, window in lines)
        and max(line.stride for line, _ in lines) > 1
    ):
        strides, paddings, dilations = zip(
            *((n.stride, n.padding, n.dilation) for n, _ in lines), strict=True
        )
        extra = tuple(
            n.results - (n.extent - 1) * n.stride + 2 * n.padding - (n.taps - 1) * n.dilation - 1
            for n, _ in lines
        )
        same = ops.Convolution(strides, paddings, dilations, op.groups, True, evaluate_shape(extra, {}))
        return builder.add(same, [x, weight], shape, x.dtype)
    if op.transposed:
        channels, filters, *kernel = weight.shape
        grouped = builder.reshape(weight, (op.groups, channels // op.groups, filters, *kernel))
        swapped = builder.permute(grouped, (0, 2, 1, *range(3, len(grouped.shape))))
        weight = builder.reshape(swapped, (op.groups * filters, channels // op.groups, *kernel))
    settings = []
    for dim, (line, window) in enumerate(lines, 2):
        if window is None and line.transposed and line.stride == 1:
            last = line.taps - 1
            weight = builder.slice(weight, dim, last, line.taps, -1)
            stride, padding, dilation = 1, last * line.dilation - line.padding, line.dilation
        elif window is None and not line.transposed:
            stride, padding, dilation = line.stride, line.padding, line.dilation
        elif window is None or (line.transposed and window.stride % line.stride):
            return None
        else:
            if not (found := _composed(builder, weight, dim, line, window)):
                return None
            weight, first = found
            stride = window.stride // line.stride if line.transposed else window.stride * line.stride
            padding, dilation = -first, 1
        span = (weight.shape[dim] - 1) * dilation + 1
        end = (shape[dim] - 1) * stride + span - padding - line.extent
        if builder.bounds.simplify((line.extent + 2 * padding - span) // stride + 1) == shape[dim]:
            end = padding
        if not isinstance(end, int):
            return None
        settings.append((stride, padding, dilation, end))
    strides, paddings, dilations, ends = zip(*settings, strict=True)
    is_even = ends == paddings and min(paddings) >= 0
    plain = ops.Convolution(strides, paddings, dilations, op.groups, end_padding=() if is_even else ends)
    return builder.add(plain, [x, weight], shape, x.dtype)


def _composed(
    builder: Builder, weight: Node, dim: int, line: _Line, window: Window
) -> tuple[Node, int] | None:
    """The weight of each input in the first window's sum, and the first such input.

    None if the sum skips an input, since a weight of zero would let a NaN there through.
    """
    (length,) = evaluate_shape([window.length], {})
    reached = {at for tap in range(line.taps) for at in line.reach(window.start, length, tap)}
    first = min(reached, default=0)
    if not reached or max(reached) - first >= len(reached):
        return None
    composed = replaced(weight.shape, dim, len(reached))
    shape = (*composed, line.taps)
    *index, tap = axes(shape)
    is_reached = line.reaches(builder, window.start, length, first + index[dim], tap, shape)
    terms = builder.pointwise(
        "where", is_reached, builder.view(weight, shape, replaced(tuple(index), dim, tap)), 0.0
    )
    return builder.reshape(builder.reduce(ops.Reduce("sum", (len(composed),)), terms), composed), first
