"""Brings each convolution into a form that a kernel takes.

One stays whole if it is direct, with few channels to a group. So does a dense one on Hopper, as a matmul
whose first operand the copy engine gathers. Any other is written out: as a plain sum for thin groups, or as a
matmul over stored patches.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import ALIGNMENT
from stitch.ir.symbolic.expr import Shape, Size, evaluate_shape, names_in, product
from stitch.ir.symbolic.index import Index, axes, unflatten
from stitch.ir.symbolic.index import over as ranging_over
from stitch.passes.context import PassContext
from stitch.passes.lower.decompose import matmul_or_sum
from stitch.target.shared_memory import K_TILE_BYTES
from stitch.target.spec import Target

_THIN = 4
_FEW_CHANNELS, _MOST_DIRECT_DEPTH = 32, 320
# Measured times of stacking and gathering, over those of their model.
_GATHERED_SLOWDOWN = 1.5
_MAX_STRIDE = 8
# How far the copy engine's window may reach from a pixel, by the number of spatial dimensions.
_MAX_REACH = {1: 32767, 2: 127, 3: 15}


def choose_direct_convolutions(graph: Graph, context: PassContext) -> Graph:
    """Marks the convolutions that the direct kernel runs faster than a GEMM would."""

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Convolution) or not _stays_whole(builder, node, *operands):
            return None
        op, (x, weight) = node.op, operands
        can_gather = _suits_copy_engine(op, weight, context.target)

        def direct(plain: ops.Convolution, filters: Node, shape: Shape) -> Node | None:
            if not _is_narrow(filters, can_gather):
                return None
            _, seconds = _stacking(plain, x, filters, context.target, can_gather)
            places = evaluate_shape((shape[0], *shape[2:]), graph.example_sizes)
            as_gemm = (
                _GATHERED_SLOWDOWN * seconds * math.prod(places)
                + context.target.calibration.launch.convolution_seconds
            )
            if context.direct_convolution_seconds(plain, _sizes(filters.shape), places) >= as_gemm:
                return None
            marked = replace(plain, end_padding=plain.end_padding or plain.padding, direct=True)
            return builder.add(marked, [x, filters], shape, x.dtype)

        if op.transposed:
            return _transposed(builder, op, x, weight, node.shape, direct, _is_returned(graph, node))
        return direct(op, weight, node.shape)

    return rewrite(graph, rule)


def lower_convolutions(graph: Graph, context: PassContext) -> Graph:
    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Convolution) or node.op.direct:
            return None
        op, (x, weight) = node.op, operands
        is_thin = _is_thin(builder, node)
        if not _stays_whole(builder, node, x, weight):
            return _written_out(builder, op, x, weight, node.shape, is_thin)

        def lowered(plain: ops.Convolution, filters: Node, shape: Shape) -> Node | None:
            if _suits_copy_engine(op, weight, context.target):
                kept, _ = _stacking(plain, x, filters, context.target, can_gather=True)
                return _gathered(builder, plain, x, filters, shape, kept)
            return None if plain.has_gaps else _written_out(builder, plain, x, filters, shape, is_thin)

        if op.transposed:
            by_phase = _transposed(builder, op, x, weight, node.shape, lowered, _is_returned(graph, node))
            return by_phase or _written_out(builder, op, x, weight, node.shape, is_thin)
        return lowered(op, weight, node.shape)

    return rewrite(graph, rule)


def _is_thin(builder: Builder, node: Node) -> bool:
    """Whether a group has too few filters to fill a tensor core's tile."""
    assert isinstance(node.op, ops.Convolution)
    return builder.bounds.at_most(node.shape[1] // node.op.groups, _THIN)


def _stays_whole(builder: Builder, node: Node, x: Node, weight: Node) -> bool:
    """Whether a convolution kernel may take `node`."""
    assert isinstance(node.op, ops.Convolution)
    is_depthwise = node.op.groups > 1 and _is_thin(builder, node)
    return _suits_tensor_cores(builder, node.op, x, weight) and not is_depthwise


def _is_narrow(weight: Node, can_gather: bool) -> bool:
    """A wider group is better off as a batch of matmuls, unless it has taps and its filters are small."""
    _, channels, *kernel = _sizes(weight.shape)
    is_reused = math.prod(kernel) > 1 and channels * math.prod(kernel) <= _MOST_DIRECT_DEPTH
    return channels < _FEW_CHANNELS or (is_reused and not can_gather)


def _written_out(
    builder: Builder, op: ops.Convolution, x: Node, weight: Node, shape: Shape, is_thin: bool
) -> Node:
    # A matmul follows the setting for matmuls, which may allow less precision than that for convolutions.
    allows_tf32 = builder.precision.allows_tf32
    too_coarse = allows_tf32(ops.Matmul, x.dtype) and not allows_tf32(ops.Convolution, x.dtype)
    if is_thin or too_coarse:
        return _as_sum(builder, op, x, weight, shape)
    return (_as_overlap_add if op.transposed else _as_matmul)(builder, op, x, weight, shape)


def share_channels_last(graph: Graph, context: PassContext) -> Graph:
    """An input that is stored channels last for one convolution is read there by the other windows on it."""
    target = context.target
    copies: dict[str, Node] = {}

    def is_window(node: Node) -> bool:
        if not isinstance(node.op, ops.View | ops.Convolution):
            return False
        x = graph[node.inputs[0]]
        is_pool = len(x.shape) > 2 and len(node.shape) == 2 * len(x.shape) - 2
        return (is_pool or isinstance(node.op, ops.Convolution)) and isinstance(x.op, ops.Input)

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not is_window(node):
            return None
        x = operands[0]
        windows = [user for user in graph.users[x.name] if is_window(user) and user.inputs[0] == x.name]
        if (
            len(windows) < 2
            or not target.has("tma", "wgmma")
            or not builder.bounds.at_most(_FEW_CHANNELS, x.shape[1])
        ):
            return None
        if not any(
            isinstance(w.op, ops.Convolution)
            and w.op.groups == 1
            and _suits_tensor_cores(builder, w.op, *graph.operands(w))
            for w in windows
        ):
            return None
        if x.name not in copies:
            last = builder.stored(builder.permute(x, (0, *range(2, len(x.shape)), 1)))
            copies[x.name] = _channels_second(builder, last)
        if isinstance(node.op, ops.View):
            return builder.view(copies[x.name], node.shape, node.op.index, node.op.fill)
        return builder.keep(node, [copies[x.name], *operands[1:]])

    return rewrite(graph, rule)


def _suits_tensor_cores(builder: Builder, op: ops.Convolution, x: Node, weight: Node) -> bool:
    is_coarse = builder.precision.allows_tensor_cores(ops.Convolution, x.dtype)
    if not is_coarse or names_in(*weight.shape) or 0 in weight.shape:
        return False
    return len(op.stride) in _MAX_REACH and all(builder.bounds.at_most(1, extent) for extent in x.shape[2:])


def _suits_copy_engine(op: ops.Convolution, weight: Node, target: Target) -> bool:
    spans = [(taps - 1) * gap for taps, gap in zip(_sizes(weight.shape[2:]), op.dilation, strict=True)]
    reach = max(*spans, *op.padding) + max(op.stride)
    is_in_range = max(op.stride) <= _MAX_STRIDE and reach <= _MAX_REACH[len(op.stride)]
    return target.has("tma", "wgmma") and op.groups == 1 and is_in_range


def _is_returned(graph: Graph, node: Node) -> bool:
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


def _sizes(shape: Shape) -> tuple[int, ...]:
    return evaluate_shape(shape, {})


def _channels_second(builder: Builder, x: Node) -> Node:
    last = len(x.shape) - 1
    return builder.permute(x, (0, last, *range(1, last)))


def _transposed(
    builder: Builder,
    op: ops.Convolution,
    x: Node,
    weight: Node,
    shape: Shape,
    lowered: Callable[[ops.Convolution, Node, Shape], Node | None],
    row_major: bool,
) -> Node | None:
    """As a convolution of stride 1 with a set of filters for each phase of the stride, then interleaved.

    For a `row_major` result, a filter's phases along a line are neighbours, as they will be in memory.
    A phase that lacks a tap has a gap there, which only a convolution's own kernels can skip.
    """
    rank, (channels, filters, *kernel) = len(op.stride), _sizes(weight.shape)
    phasings = map(_phasing, kernel, op.stride, op.padding, op.dilation)
    shifts, firsts, taps = zip(*phasings, strict=True)

    channels //= op.groups
    by_phase = (op.groups, *op.stride, filters, channels, *taps)
    group, *index = axes(by_phase)
    sources = []
    for dim in range(rank):
        offset = index[dim] + op.padding[dim] - shifts[dim]
        offset -= (index[rank + 2 + dim] + firsts[dim]) * op.stride[dim]
        sources.append(_divided(offset, op.dilation[dim], kernel[dim] + op.stride[dim] * 2))
    has_gaps = math.prod(taps) * math.prod(op.stride) != math.prod(kernel)
    if has_gaps:
        weight = builder.pointwise("add", weight, 0.0)  # Turns a weight's own -0.0 into 0.0.
    bank = builder.view(weight, by_phase, (group * channels + index[rank + 1], index[rank], *sources), -0.0)
    if row_major:
        bank = builder.permute(bank, (*range(rank), rank + 1, rank, *range(rank + 2, len(by_phase))))
    group_width = math.prod(op.stride) * filters
    bank = builder.reshape(bank, (op.groups * group_width, channels, *taps))

    extra = op.output_padding or (0,) * rank
    places, ends = [], []
    for dim, stride in enumerate(op.stride):
        span = (kernel[dim] - 1) * op.dilation[dim] + 1
        added = math.ceil((span + extra[dim] - 2 * op.padding[dim] + shifts[dim]) / stride) - 1
        places.append(x.shape[2 + dim] + added)
        ends.append(added + firsts[dim] + taps[dim] - 1)
    ones = (1,) * rank
    starts = tuple(-first for first in firsts)
    plain = ops.Convolution(ones, starts, ones, op.groups, end_padding=tuple(ends), has_gaps=has_gaps)
    phases = lowered(plain, bank, (shape[0], bank.shape[0], *places))
    if phases is None:
        return None

    image, out, *at = axes(shape)
    phase: Size = 0
    for position, shift, stride in zip(at, shifts, op.stride, strict=True):
        phase = phase * stride + (position + shift) % stride
    coarse = [(position + shift) // s for position, shift, s in zip(at, shifts, op.stride, strict=True)]
    inner = op.stride[-1] if row_major else 1
    inside = ranging_over(builder.bounds, shape)
    group, own = unflatten(out, (op.groups, filters), inside)
    column = (inside.simplify(phase // inner) * filters + own) * inner + inside.simplify(phase % inner)
    column += group * group_width
    return builder.view(phases, shape, (image, column, *coarse))


def _phasing(length: int, stride: int, padding: int, dilation: int) -> tuple[int, int, int]:
    """`(shift, first, taps)` with the fewest taps, and of those the smallest shift, which crops the least.

    Output `o` is phase `(o + shift) % stride` of place `(o + shift) // stride`, which reads `taps` inputs
    from `first` places on.
    """
    found = []
    for shift in range(stride):
        first = -(((length - 1) * dilation + shift - padding) // stride)
        found.append((shift, first, (stride - 1 + padding - shift) // stride - first + 1))
    return min(found, key=lambda phasing: phasing[2])


def _divided(position: Size, step: int, beyond: Size) -> Size:
    """`position / step`. One that falls between two elements is moved on by `beyond`, out of range."""
    return position // step + position % step * beyond


def _stacked_depth(weight: Node, kept: int) -> int:
    (_, channels, *kernel), unit = _sizes(weight.shape), ALIGNMENT // weight.dtype.itemsize
    return math.ceil(channels * math.prod(kernel[kept:]) / unit) * unit


def _stacking(
    op: ops.Convolution, x: Node, weight: Node, target: Target, can_gather: bool
) -> tuple[int, float]:
    """How many dimensions keep their taps, and the seconds that a place of the output then takes.

    A tap costs whole stages however few its channels, so the innermost taps may be stored as channels.
    """
    filters, channels, *kernel = _sizes(weight.shape)

    def seconds(kept: int) -> float:
        nbytes = _stacked_depth(weight, kept) * x.dtype.itemsize
        stages = math.prod(kernel[:kept]) * math.ceil(nbytes / K_TILE_BYTES)
        rate = target.half_flops if x.dtype.is_half else target.tf32_flops
        stage = max(
            2 * filters * K_TILE_BYTES / x.dtype.itemsize / rate,
            2 * K_TILE_BYTES / target.calibration.gemm.l2_bandwidth,
        )
        is_stored = _stacked_depth(weight, kept) != channels
        stacking = is_stored * 2 * nbytes * op.groups * math.prod(op.stride[:kept]) / target.bandwidth
        return math.hypot(stages * stage, filters * x.dtype.itemsize / target.bandwidth) + stacking

    kept = min(range(len(kernel), -1, -1), key=seconds) if can_gather else 0
    return kept, seconds(kept)


def _gathered(builder: Builder, op: ops.Convolution, x: Node, weight: Node, shape: Shape, kept: int) -> Node:
    rank, (filters, channels, *kernel) = len(op.stride), _sizes(weight.shape)
    ends, depth = op.end_padding or op.padding, _stacked_depth(weight, kept)
    if kept < rank or depth != channels:
        grid = (shape[0], *x.shape[2 : 2 + kept], *shape[2 + kept :])
        x = _with_taps(builder, x, grid, op, kept, kernel, depth)
        unmoved = ops.Convolution((1,) * rank, (0,) * rank, (1,) * rank)
        grid = (filters, *kernel[:kept], *(1,) * (rank - kept))
        weight = _with_taps(builder, weight, grid, unmoved, kept, kernel, depth)

        def outer(values: tuple[int, ...], rest: int) -> tuple[int, ...]:
            return (*values[:kept], *(rest,) * (rank - kept))

        ends = outer(ends, 0)
        op = replace(
            op, stride=outer(op.stride, 1), padding=outer(op.padding, 0), dilation=outer(op.dilation, 1)
        )
    is_plain = set(weight.shape[2:]) == set(op.stride) == {1} and not any((*op.padding, *ends))
    if is_plain and not op.has_gaps and builder.precision.allows_tensor_cores(ops.Matmul, x.dtype):
        return _as_matmul(builder, op, x, weight, shape)
    return builder.add(replace(op, output_padding=(), end_padding=ends), [x, weight], shape, x.dtype)


def _with_taps(
    builder: Builder, x: Node, grid: Shape, op: ops.Convolution, kept: int, kernel: list[int], depth: int
) -> Node:
    """`x` on `grid`, with the taps after the first `kept` dimensions as channels, and zeros up to `depth`."""
    window = (*kernel[kept:], x.shape[1])
    shape = (*grid, product(window))
    image, *at, position = axes(shape)
    *taps, channel = unflatten(position, window, ranging_over(builder.bounds, shape))
    for dim, tap in enumerate(taps, kept):
        at[dim] = at[dim] * op.stride[dim] + tap * op.dilation[dim] - op.padding[dim]
    stacked = builder.view(x, shape, (image, channel, *at), fill=0)
    padded = builder.view(stacked, (*grid, depth), axes((*grid, depth)), fill=0)
    return _channels_second(builder, builder.stored(padded))


def _as_matmul(builder: Builder, op: ops.Convolution, x: Node, weight: Node, shape: Shape) -> Node:
    """Over patches `[groups, places, taps * channels]`."""
    batch, out_channels, *space = shape
    kernel, rank = weight.shape[2:], len(space)
    channels, filters = x.shape[1] // op.groups, out_channels // op.groups
    grid = (op.groups, batch, *space, *kernel, channels)
    group, image, *moving, channel = axes(grid)
    under = _under_taps(op, x, kernel, tuple(moving))
    patches = builder.view(x, grid, (image, group * channels + channel, *under), fill=0)
    groups, depth = (op.groups,) * (op.groups > 1), product(kernel) * channels
    right = builder.reshape(_by_tap(builder, op, weight, channels, filters), (*groups, depth, filters))
    flat = matmul_or_sum(builder, builder.reshape(patches, (*groups, batch * product(space), depth)), right)
    by_group = builder.reshape(flat, (op.groups, batch, *space, filters))
    return builder.reshape(builder.permute(by_group, (1, 0, rank + 2, *range(2, rank + 2))), shape)


def _as_overlap_add(builder: Builder, op: ops.Convolution, x: Node, weight: Node, shape: Shape) -> Node:
    """A transposed one: a matmul gives each input pixel's patch, and a sum adds those over each output."""
    (batch, _, *space), (_, filters, *kernel) = x.shape, weight.shape
    rank, channels, groups = len(space), x.shape[1] // op.groups, (op.groups,) * (op.groups > 1)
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


def _as_sum(builder: Builder, op: ops.Convolution, x: Node, weight: Node, shape: Shape) -> Node:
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
    bank = builder.cast(builder.stored(bank), x.dtype.accumulator)
    terms = builder.pointwise("mul", left, builder.view(bank, grid, (*moving[rank:], channel, group, out)))
    total = builder.reduce(ops.Reduce("sum", tuple(range(3 + rank, len(grid)))), terms)
    return builder.cast(builder.reshape(total, shape), x.dtype)


def _by_tap(builder: Builder, op: ops.Convolution, weight: Node, channels: Size, filters: Size) -> Node:
    """`[groups, *kernel, channels, filters]`."""
    shape = (op.groups, *weight.shape[2:], channels, filters)
    group, *taps, channel, out = axes(shape)
    pair = (group * channels + channel, out) if op.transposed else (group * filters + out, channel)
    return builder.view(weight, shape, (*pair, *taps))


def _under_taps(op: ops.Convolution, x: Node, kernel: Shape, moving: Index) -> list[Size]:
    """The input's place under a tap. `moving` is the output's place, then the tap."""
    places = []
    for dim, stride in enumerate(op.stride):
        at, reach = moving[dim], moving[len(kernel) + dim] * op.dilation[dim] - op.padding[dim]
        beyond = x.shape[2 + dim] + kernel[dim] * op.dilation[dim]
        places.append(_divided(at - reach, stride, beyond) if op.transposed else at * stride + reach)
    return places
