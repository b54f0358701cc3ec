"""A sum over a view, read as a window that slides along each dimension of the view's source."""

from collections.abc import Mapping
from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Shape, Size, product
from stitch.ir.symbolic.index import Index, axes, flatten, linear_form, over
from stitch.passes.reassociate.rewriting import dims_named


@dataclass(frozen=True)
class Window:
    """Result `q` of `count` is the sum of `length` neighbours from `start + q * stride` on."""

    length: Size
    start: int = 0
    stride: int = 1
    count: Size = 1


def find_windows(
    source: Shape, shape: Shape, index: Index, summed: tuple[int, ...], bounds: Bounds
) -> tuple[dict[int, Window], Index] | None:
    """The windows by the source's dimension, and where the sum's elements lie in the windowed source."""
    rank, long = len(shape), {dim for dim in summed if shape[dim] != 1}
    used = [dims_named(rank, position) for position in index]
    windows, places = {}, list(index)
    flattened = [dim for dim, at in enumerate(index) if used[dim] & long and linear_form(at, shape) is None]
    covered = sorted(set[int]().union(*(used[dim] for dim in flattened)))
    if flattened:
        inside = over(bounds, shape)
        whole, part = tuple(source[dim] for dim in flattened), tuple(shape[dim] for dim in covered)
        position = flatten(tuple(index[dim] for dim in flattened), whole, inside)
        in_order = position == flatten(tuple(axes(shape)[dim] for dim in covered), part, inside)
        if not in_order or product(whole) != product(part):
            return None
    for dim, position in enumerate(index):
        if dim in flattened:
            windows[dim], places[dim] = Window(source[dim]), 0
        elif used[dim] & long:
            form, taps, slides = linear_form(position, shape), used[dim] & long, used[dim] - long
            assert form is not None
            (start, steps), tap, slide = form, min(taps), min(slides, default=None)
            stride, count = (1, 1) if slide is None else (steps[slide], shape[slide])
            if len(taps) > 1 or len(slides) > 1 or steps[tap] != 1:
                return None
            if not isinstance(start, int) or not isinstance(stride, int) or stride < 1:
                return None
            windows[dim] = Window(shape[tap], start, stride, count)
            places[dim] = 0 if slide is None else axes(shape)[slide]
            covered.append(tap)
    return (windows, tuple(places)) if sorted(covered) == sorted(long) else None


def window_sums(builder: Builder, x: Node, windows: Mapping[int, Window]) -> Node:
    if not windows:
        return x
    rank = len(x.shape)
    kept = tuple(windows[dim].count if dim in windows else extent for dim, extent in enumerate(x.shape))
    shape = (*kept, *(window.length for window in windows.values()))
    index = list(axes(shape))
    for tap, (dim, window) in enumerate(windows.items(), rank):
        index[dim] = window.start + index[dim] * window.stride + index[tap]
    taps = builder.view(x, shape, index[:rank])
    return builder.reshape(builder.reduce(ops.Reduce("sum", tuple(range(rank, len(shape)))), taps), kept)
