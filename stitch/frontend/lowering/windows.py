"""Pooling, as a padded view of the windows and a reduction over it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from stitch.frontend.lowering.context import Lowering, aten, for_each_dim, lowers
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, ceil_div, maximum, minimum, product
from stitch.ir.symbolic.index import axes


@dataclass(frozen=True)
class Windows:
    """Along one dimension: where each window starts, in terms of the result's axis, and what it spans.

    Adaptive windows differ in `length`, and `taps` is then the most that any has.
    """

    start: Size
    length: Size
    taps: Size
    dilation: int = 1


def _sliding(
    b: Lowering,
    x: Node,
    rank: int,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[Windows]:
    settings = [
        for_each_dim(setting, rank, "window") for setting in (kernel, stride or kernel, padding, dilation)
    ]
    places = axes(b.result.shape)[-rank:]
    # With `ceil_mode` a window may be far larger than the image, and the taps beyond that are left out.
    largest = [b.bounds.interval(extent)[1] for extent in x.shape[-rank:]]
    return [
        Windows(i * s - p, k, min(k, math.ceil((n + p) / d)), d)
        for i, n, k, s, p, d in zip(places, largest, *settings, strict=True)
    ]


def _adaptive(b: Lowering, x: Node, rank: int) -> list[Windows]:
    windows = []
    for dim in range(-rank, 0):
        place, extent, count = axes(b.result.shape)[dim], x.shape[dim], b.result.shape[dim]
        start = place * extent // count
        taps = extent // count if extent % count == 0 else ceil_div(extent, count) + 1
        windows.append(Windows(start, ceil_div((place + 1) * extent, count) - start, taps))
    return windows


def _pool(b: Lowering, function: str, x: Node, windows: Sequence[Windows]) -> Node:
    lowest = -math.inf if x.dtype.is_float else torch.iinfo(x.dtype.as_torch).min
    neutral = 0.0 if function == "sum" else lowest
    rank = len(b.result.shape)
    shape = (*b.result.shape, *(window.taps for window in windows))
    index = axes(shape)
    places = [window.start + tap * window.dilation for window, tap in zip(windows, index[rank:], strict=True)]
    taps = b.view(b.wide(x), shape, (*index[: rank - len(windows)], *places), neutral)
    for dim, window in enumerate(windows, rank):
        if not b.bounds.at_most(window.taps, window.length):
            taps = b.where(b.apply("lt", b.positions(shape, dim), window.length), taps, neutral)
    return b.reshape(b.reduced(function, taps, range(rank, len(shape))), b.result.shape)


def _max_and_place(b: Lowering, x: Node, windows: Sequence[Windows]) -> tuple[Node, Node]:
    tap = _pool(b, "argmax", x, windows)
    place = b.tensor(0, tap.shape, tap.dtype)
    for dim, window in enumerate(windows):
        inner_taps = product(later.taps for later in windows[dim + 1 :])
        step = b.apply("remainder", b.apply("floor_divide", tap, inner_taps), window.taps)
        position = b.apply("add", b.apply("mul", step, window.dilation), window.start)
        # In a window of -inf the first tap wins, and it may lie in the padding.
        position = b.apply("maximum", position, window.start % window.dilation)
        place = b.apply("add", b.apply("mul", place, x.shape[dim - len(windows)]), position)
    return _pool(b, "max", x, windows), place


def max_pool(
    rank: int,
    b: Lowering,
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[Node, Node]:
    return _max_and_place(b, x, _sliding(b, x, rank, kernel, stride, padding, dilation))


def average_pool(
    rank: int,
    b: Lowering,
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Node:
    windows = _sliding(b, x, rank, kernel, stride, padding, [1])
    count: Size = 1
    for window, extent, margin in zip(
        windows, x.shape[-rank:], for_each_dim(padding, rank, "window"), strict=True
    ):
        counted = margin if count_include_pad else 0
        if ceil_mode or counted != margin:
            count *= minimum(window.start + window.length, extent + counted) - maximum(window.start, -counted)
        else:
            count *= window.length
    return b.apply(
        "div" if x.dtype.is_float else "trunc_divide", _pool(b, "sum", x, windows), divisor or count
    )


def adaptive_max_pool(rank: int, b: Lowering, x: Node, sizes: object) -> tuple[Node, Node]:
    return _max_and_place(b, x, _adaptive(b, x, rank))


def adaptive_average_pool(rank: int, b: Lowering, x: Node, sizes: object) -> Node:
    windows = _adaptive(b, x, rank)
    return b.apply("div", _pool(b, "sum", x, windows), product(window.length for window in windows))


for _rank in (2, 3):
    lowers(getattr(aten, f"max_pool{_rank}d_with_indices"))(partial(max_pool, _rank))
    lowers(getattr(aten, f"avg_pool{_rank}d"))(partial(average_pool, _rank))
    lowers(getattr(aten, f"adaptive_max_pool{_rank}d"))(partial(adaptive_max_pool, _rank))
    lowers(getattr(aten, f"_adaptive_avg_pool{_rank}d"))(partial(adaptive_average_pool, _rank))
