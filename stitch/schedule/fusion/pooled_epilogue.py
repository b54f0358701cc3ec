"""Finds how pooling, and other short reductions, can be computed from a box of a direct convolution."""

import math
from collections.abc import Callable

from stitch.ir import ops
from stitch.ir.access import operand_accesses
from stitch.ir.builder import replaced
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, evaluate, names_in, product, split_multiples, var
from stitch.ir.symbolic.index import Index, axes, axis_name, over
from stitch.schedule.fusion.loop_nest import grid_bounds, grid_index
from stitch.schedule.plan import Domain, Slide

WIDEST_TILE = 128
_MOST_TERMS = 128
_MOST_PLACES = 64
_MOST_REREADS = 3.5


def find_pooled_epilogue(
    graph: Graph, conv: Node, result: Node, in_memory: Callable[[Node], bool]
) -> Domain | None:
    """Each thread computes whole elements of `result`, with loops of its own for the reductions."""
    found = _reads_of(graph, conv, result, in_memory)
    if found is None:
        return None
    reads, bounds, terms = found
    dims, slides = [], []
    for dim in (0, *range(2, len(conv.shape))):
        sliding = _sliding([at[dim] for at in reads], result, bounds)
        if sliding is None:
            return None
        dims.append(sliding[0])
        slides.append(sliding[1])
    row_dims = [dim for dim in dims if dim is not None]
    col_dims = [dim for dim, extent in enumerate(result.shape) if dim not in row_dims and extent != 1]
    rows, cols = (product(result.shape[dim] for dim in chosen) for chosen in (row_dims, col_dims))
    filters, sizes = conv.shape[1], graph.example_sizes
    if len(set(row_dims)) < len(row_dims) or slides[0] != (1, 1, 0) or not isinstance(cols, int):
        return None
    is_own_column = cols == filters and [var(axis_name(dim)) for dim in col_dims] == list(
        {at[1] for at in reads}
    )
    if not is_own_column and (evaluate(filters, {}) > WIDEST_TILE or cols > WIDEST_TILE):
        return None
    rereads = terms * evaluate(result.type.numel, sizes) / max(1, evaluate(conv.type.numel, sizes))
    if math.prod(taps for taps, _, _ in slides) > _MOST_PLACES or rereads > _MOST_REREADS:
        return None
    place = grid_index(result.shape, row_dims, col_dims, grid_bounds(graph, rows, cols))
    return Domain(
        rows=rows,
        cols=cols,
        places={result.name: place},
        lanes="cols",
        spans={result.name: (0, cols)},
        window=1 if is_own_column else evaluate(filters, {}),
        pooled=tuple(zip(dims, slides, strict=True)),
    )


def _reads_of(
    graph: Graph, conv: Node, result: Node, in_memory: Callable[[Node], bool]
) -> tuple[list[Index], Bounds, int] | None:
    """Where an element of `result` reads `conv`, in its axes and the reductions' own, and how many times."""
    bounds, total = over(graph.bounds, result.shape), 0
    reads: list[Index] = []
    seen = set()
    pending = [(result, axes(result.shape), 1)]
    while pending:
        node, index, repeats = pending.pop()
        if (node.name, index) in seen or in_memory(node):
            continue
        seen.add((node.name, index))
        if node is conv:
            reads.append(index)
            total += repeats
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
        if not 0 < repeats <= _MOST_TERMS:
            return None
        pending += [(x, at, repeats) for x, at in operand_accesses(graph, node, index, bounds)]
    return (reads, bounds, total) if reads else None


def _sliding(positions: list[Size], result: Node, bounds: Bounds) -> tuple[int | None, Slide] | None:
    """The result's dimension that moves `positions`, if any does, and the window that they stay in."""
    dims = [dim for dim in range(len(result.shape)) if axis_name(dim) in names_in(*positions)]
    if len(dims) > 1 or names_in(*positions) - bounds.extents.keys():
        return None
    parts = [split_multiples(at, var(axis_name(dims[0]))) if dims else (1, at) for at in positions]
    stride = parts[0][0]
    if not isinstance(stride, int) or stride < 1 or any(step != stride for step, _ in parts):
        return None
    if names_in(*(rest for _, rest in parts)) & set(map(axis_name, dims)):
        return None
    ends = [end for _, rest in parts for end in bounds.interval(rest)]
    return (dims[0] if dims else None), (max(ends) - min(ends) + 1, stride, -min(ends))
