"""Finds how pointwise values can be computed from a matmul's product while a tile of it is on chip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from stitch.ir import ops
from stitch.ir.access import COL, ROW, columns_last, reach, trace, work_shape
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import (
    Shape,
    Size,
    ceil_div,
    evaluate,
    evaluate_over,
    evaluate_shape,
    names_in,
    product,
    var,
)
from stitch.ir.symbolic.index import Index, axes, axis_name, compose, flatten, over
from stitch.schedule.fusion.loop_nest import dims_in, grid_bounds, grid_place
from stitch.schedule.plan import Domain

_MAX_WINDOW = 256
_RATIOS = (1, 2)
_MAX_PHASES = 16


@dataclass(frozen=True)
class _Section:
    """One result: `width` columns from `start`, with `place` in terms of `_row` and `_col`."""

    place: Index
    start: int
    width: Size
    ratio: int
    window: int
    cropped: bool = False


def find_epilogue(
    graph: Graph, matmul: Node, results: Sequence[Node], in_memory: Callable[[Node], bool]
) -> Domain | None:
    """`in_memory` must be false for whatever the step computes, so that results recompute one another."""
    sections = {}
    for node in results:
        section = _section(graph, matmul, node, lambda x: x is matmul or in_memory(x))
        if section is None:
            return None
        sections[node.name] = section
    ratios = {section.ratio for section in sections.values()}
    if len(ratios) != 1:
        return None
    (ratio,) = ratios
    if any(s.cropped for s in sections.values()) and any(
        s.width != _columns(matmul) or s.window > 1 for s in sections.values()
    ):
        return None
    return Domain(
        rows=product(columns_last(matmul, matmul.shape)[:-1]),
        cols=_columns(matmul) // ratio,
        places={name: section.place for name, section in sections.items()},
        lanes="cols",
        spans={name: (s.start, s.start + s.width) for name, s in sections.items()},
        ratio=ratio,
        window=max(section.window for section in sections.values()),
        cropped=any(section.cropped for section in sections.values()),
    )


def _columns(matmul: Node) -> Size:
    return columns_last(matmul, matmul.shape)[-1]


def _section(graph: Graph, matmul: Node, node: Node, stops: Callable[[Node], bool]) -> _Section | None:
    row_shape, cols = columns_last(matmul, matmul.shape)[:-1], _columns(matmul)
    rows = product(row_shape)
    if node is matmul:
        *dims, last = evaluate_shape(columns_last(matmul, tuple(range(len(matmul.shape)))), {})
        whole = grid_place(matmul.shape, dims, [last], var(COL), grid_bounds(graph, rows, cols))
        return _Section(whole, 0, cols, 1, 1)

    def reads_at(place: Index, bounds: Bounds) -> list[Index]:
        return [columns_last(x, at) for x, at in trace(graph, node, place, bounds, stops) if x is matmul]

    if isinstance(node.op, ops.Reduce) or _indexes_by_product(graph, matmul, node, stops):
        return None
    shape = work_shape(graph, node)
    inside = over(graph.bounds, shape)
    first = next(iter(reads_at(axes(shape), inside)), None)
    if first is None:
        return None
    elements = product(shape)
    shape, spread = _by_phase(graph, shape, flatten(first[:-1], row_shape, inside), first[-1])
    inside = over(graph.bounds, shape)
    first = compose(first, spread, inside)
    row_dims = dims_in(graph, flatten(first[:-1], row_shape, inside), shape)
    col_dims = dims_in(graph, first[-1], shape)
    width = product(shape[dim] for dim in col_dims)
    if set(row_dims) & set(col_dims) or product(shape[dim] for dim in row_dims) != rows:
        return None
    if rows * width != product(shape):
        return None
    bounds = grid_bounds(graph, rows, width)
    place = compose(spread, grid_place(shape, row_dims, col_dims, var(COL), bounds), bounds)
    reads = reads_at(place, bounds)
    if any(flatten(at[:-1], row_shape, bounds) != bounds.simplify(var(ROW)) for at in reads):
        return None
    columns, cropped = [at[-1] for at in reads], product(shape) != elements
    if cropped and (isinstance(node.op, ops.Scatter) or not graph.bounds.at_most(1, elements)):
        return None
    if width == cols and all(column == bounds.simplify(var(COL)) for column in columns):
        return _Section(place, 0, width, 1, 1, cropped)
    if cropped or not isinstance(width, int) or not isinstance(cols, int) or names_in(*columns) - {COL}:
        return None
    return _windowed(place, columns, width, cols)


def _by_phase(graph: Graph, shape: Shape, row: Size, col: Size) -> tuple[Shape, Index]:
    """Splits each dimension that interleaves rows and columns, as a pixel shuffle's do, into place and phase.

    Gives the finer shape and its map into `shape`, which at a split dimension's ends may point outside.
    """
    origin = dict.fromkeys(names_in(row), 0) | graph.example_sizes
    finer: list[Size] = []
    splits = []
    for dim, extent in enumerate(shape):
        period, shift = 1, 0
        if axis_name(dim) in names_in(row) & names_in(col):
            rows = [evaluate(row, {**origin, axis_name(dim): at}) for at in range(2 * _MAX_PHASES + 1)]
            runs = [len(list(run)) for _, run in groupby(rows)]
            if len(runs) > 2 and runs[0] <= runs[1]:
                period, shift = runs[1], runs[1] - runs[0]
        splits.append((len(finer), period, shift))
        finer += [graph.bounds.simplify(ceil_div(extent + shift, period)), period] if period > 1 else [extent]
    index = axes(tuple(finer))
    return tuple(finer), tuple(
        index[at] * period + index[at + 1] - shift if period > 1 else index[at]
        for at, period, shift in splits
    )


def _windowed(place: Index, columns: list[Size], width: int, cols: int) -> _Section | None:
    """Tries every column, which is simpler and surer than a proof."""
    own = np.arange(width)
    read = np.stack([evaluate_over(column, {COL: own}) + 0 * own for column in columns])
    for window in (2**power for power in range(_MAX_WINDOW.bit_length())):
        for ratio in _RATIOS:
            start = int(read.min()) // ratio
            fits = window >= ratio and cols % ratio == 0 and start >= 0 and (start + width) * ratio <= cols
            if fits and (read // window == (start + own) * ratio // window).all():
                return _Section(place, start, width, ratio, window)
    return None


def _indexes_by_product(graph: Graph, matmul: Node, node: Node, stops: Callable[[Node], bool]) -> bool:
    """Such an index would keep the epilogue's other loads from being issued ahead of the product."""

    def at_edge(name: str) -> bool:
        return stops(graph[name])

    for name in [node.name, *reach(graph, node.inputs, at_edge)[0]]:
        current = graph[name]
        first_index = {ops.Gather: 1, ops.Scatter: 2}.get(type(current.op))
        if first_index and matmul.name in reach(graph, current.inputs[first_index:], at_edge)[1]:
            return True
    return False
