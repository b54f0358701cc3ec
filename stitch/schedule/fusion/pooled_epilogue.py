"""Decides whether pooling, or other short reductions, can be the epilogue of a direct convolution.

A thread computes a whole element of the result, with loops of its own over the tile of the convolution's
output in shared memory. So each element may read only a small window of pixels:

    max_pool2d(relu(y), 2)       a window of 2 x 2 pixels, in its own filter
    y.amin(1)                    one pixel, in all filters
    y.mean((2, 3))               no epilogue, unless the image is tiny
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from stitch.ir import ops
from stitch.ir.access import operand_accesses
from stitch.ir.builder import replaced
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, evaluate, names_in, product, split_multiples, var
from stitch.ir.symbolic.index import Index, axes, axis_name, over
from stitch.schedule.fusion.loop_nest import grid_bounds, grid_index
from stitch.schedule.plan import PooledEpilogue, SlidingWindow

_MAX_FILTERS = 128
_MAX_TERMS = 128
_MAX_WINDOW_PIXELS = 64
# Overlapping windows may read each output this many times, on average.
_MAX_REREADS = 3.5


class _Reads(NamedTuple):
    """Where one element of a result reads the convolution, in its own axes and its reductions' variables."""

    indices: list[Index]
    bounds: Bounds
    terms: int


def find_pooled_epilogue(
    graph: Graph, conv: Node, result: Node, in_memory: Callable[[Node], bool]
) -> PooledEpilogue | None:
    """The epilogue of `conv` that computes `result`, if there is one."""
    if (reads := _reads_of(graph, conv, result, in_memory)) is None:
        return None
    pooling = []
    for dim in (0, *range(2, len(conv.shape))):
        if (along := _window_along([at[dim] for at in reads.indices], result, reads.bounds)) is None:
            return None
        pooling.append(along)
    row_dims, windows = [dim for dim, _ in pooling if dim is not None], [window for _, window in pooling]
    col_dims = [dim for dim, extent in enumerate(result.shape) if dim not in row_dims and extent != 1]
    rows, cols = (product(result.shape[dim] for dim in dims) for dims in (row_dims, col_dims))
    is_diagonal, mixes_images = len(set(row_dims)) < len(row_dims), windows[0] != (1, 1, 0)
    if is_diagonal or mixes_images or not isinstance(cols, int):
        return None

    filters, filters_read = evaluate(conv.shape[1], {}), list({at[1] for at in reads.indices})
    reads_own_filter = cols == filters and filters_read == [var(axis_name(dim)) for dim in col_dims]
    if not reads_own_filter and max(filters, cols) > _MAX_FILTERS:
        return None
    elements, outputs = (evaluate(node.type.numel, graph.example_sizes) for node in (result, conv))
    window_pixels = math.prod(size for size, _, _ in windows)
    if window_pixels > _MAX_WINDOW_PIXELS or reads.terms * elements > _MAX_REREADS * max(1, outputs):
        return None
    return PooledEpilogue(
        rows=rows,
        cols=cols,
        indices={result.name: grid_index(result.shape, row_dims, col_dims, grid_bounds(graph, rows, cols))},
        pooling=tuple(pooling),
        column_window=1 if reads_own_filter else filters,
    )


def _reads_of(graph: Graph, conv: Node, result: Node, in_memory: Callable[[Node], bool]) -> _Reads | None:
    """Follows `result` back to `conv`, with a new variable for each dimension that is reduced on the way."""
    bounds, terms = over(graph.bounds, result.shape), 0
    indices: list[Index] = []
    seen = set()
    pending = [(result, axes(result.shape), 1)]
    while pending:
        node, index, repeats = pending.pop()
        if (node.name, index) in seen or in_memory(node):
            continue
        seen.add((node.name, index))
        if node is conv:
            indices.append(index)
            terms += repeats
            continue
        if isinstance(node.op, ops.Gather | ops.Scatter):
            return None
        if isinstance(node.op, ops.Reduce):
            for dim in node.op.dims:
                extent, name = graph[node.inputs[0]].shape[dim], f"_term{len(bounds.extents)}"
                if not isinstance(extent, int) or node.op.function.startswith("arg"):
                    return None
                bounds, repeats = bounds.with_indices({name: extent}), repeats * extent
                index = replaced(index, dim, bounds.simplify(var(name)))
        if not 0 < repeats <= _MAX_TERMS:
            return None
        pending += [(x, at, repeats) for x, at in operand_accesses(graph, node, index, bounds)]
    return _Reads(indices, bounds, terms) if indices else None


def _window_along(
    positions: list[Size], result: Node, bounds: Bounds
) -> tuple[int | None, SlidingWindow] | None:
    """The result's dimension that moves `positions`, if any does, and the window that they stay in.

    `2 * x + term - 1`, with a `term` below 3, is a window of size 3, stride 2 and padding 1 along `x`.
    """
    dims = [dim for dim in range(len(result.shape)) if axis_name(dim) in names_in(*positions)]
    if len(dims) > 1 or names_in(*positions) - bounds.extents.keys():
        return None
    parts = [split_multiples(at, var(axis_name(dims[0]))) if dims else (1, at) for at in positions]
    stride = parts[0][0]
    if not isinstance(stride, int) or stride < 1 or any(step != stride for step, _ in parts):
        return None
    if names_in(*(offset for _, offset in parts)) & set(map(axis_name, dims)):
        return None
    ends = [end for _, offset in parts for end in bounds.interval(offset)]
    return (dims[0] if dims else None), (max(ends) - min(ends) + 1, stride, -min(ends))
