"""Finds one loop nest in which several pointwise values and reductions can be computed together.

The nest is a grid of rows by columns, and reductions run over the columns. For a softmax over the last
dimension of `[2, 3, 50]`, it is 6 by 50: the maximum and the sum have one element for each row, and the
result has one at each point. A nest without a reduction has one column.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import takewhile

import numpy as np

from stitch.ir import ops
from stitch.ir.access import COL, ROW, reduced_index, trace, work_shape
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import Layouts, Order, steps_along, unflatten_dims
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import (
    Shape,
    Size,
    divides,
    dot,
    evaluate,
    evaluate_over,
    evaluate_shape,
    names_in,
    product,
    var,
)
from stitch.ir.symbolic.index import Index, axes, axis_name, dense_strides, flatten, over, unflatten
from stitch.schedule.plan import GridAxis, LoopNest

# Threads spread over a row if this many of its columns lie side by side, or if it is this long.
_MIN_ADJACENT_COLS, _MANY_COLS = 16, 1024
# No cluster shares a row that is scattered, so one block would take all of it.
_MOST_SCATTERED_COLS = 8192
# Reading elements one by one beats another step while a row stays in L1, or they take only a launch's time.
_MOST_CACHED_COLS, _MOST_GATHERED = 2**14, 2**19
_MOST_PERMUTED = 2**22


def grid_bounds(graph: Graph, rows: Size, cols: Size) -> Bounds:
    """The graph's bounds, with those of `_row` and `_col`."""
    return graph.bounds.with_indices({ROW: rows, COL: cols})


def grid_index(shape: Shape, row_dims: Sequence[int], col_dims: Sequence[int], bounds: Bounds) -> Index:
    """The index into `shape` whose `row_dims` count `_row`, and whose `col_dims` count `_col`."""
    found = unflatten_dims(var(ROW), row_dims, shape, bounds) | unflatten_dims(
        var(COL), col_dims, shape, bounds
    )
    return tuple(found.get(dim, 0) for dim in range(len(shape)))


def dims_in(graph: Graph, position: Size, shape: Shape) -> list[int]:
    """The axes that `position` depends on, from the one that moves it most to the one that moves it least."""
    steps = steps_along(position, shape, dict.fromkeys(names_in(position), 0) | graph.example_sizes)
    used = [dim for dim in range(len(shape)) if axis_name(dim) in names_in(position)]
    return sorted(used, key=lambda dim: -steps[dim])


def find_loop_nest(
    graph: Graph,
    layouts: Layouts,
    members: Sequence[Node],
    in_memory: Callable[[Node], bool],
    forced: Collection[str],
) -> LoopNest | None:
    """A loop nest in which every member reads the others only at the element that its own thread computes.

    The values that are `forced` will be stored, whatever reads them.
    """
    lead = next((node for node in members if isinstance(node.op, ops.Reduce)), members[0])
    grid = _Grid(graph, layouts, lead, in_memory, forced)
    for node in members:
        index = next((index for index in grid.candidates(node) if grid.admits(node, index)), None)
        if index is not None:
            grid.indices[node.name] = index
        elif not grid.follow(node):
            return None
    return LoopNest(rows=grid.rows, cols=grid.cols, indices=grid.indices, contiguous=grid.contiguous)


class _Grid:
    """The grid that follows the memory order of `lead`, and the members that have an index on it so far."""

    def __init__(
        self,
        graph: Graph,
        layouts: Layouts,
        lead: Node,
        in_memory: Callable[[Node], bool],
        forced: Collection[str],
    ) -> None:
        self.graph, self.layouts, self.in_memory, self.forced = graph, layouts, in_memory, forced
        self.indices: dict[str, Index] = {}
        self.shape = work_shape(graph, lead)
        self.reduced = lead.op.dims if isinstance(lead.op, ops.Reduce) else ()
        self.order = order = self._work_order(lead)
        self.row_dims = [dim for dim in order if dim not in self.reduced]
        col_dims = [dim for dim in order if dim in self.reduced]
        self.rows = product(self.shape[dim] for dim in self.row_dims)
        self.cols = product(self.shape[dim] for dim in col_dims)
        self.bounds = grid_bounds(graph, self.rows, self.cols)
        self.lead_index = grid_index(self.shape, self.row_dims, col_dims, self.bounds)
        self.contiguous = self._contiguous_axis(order)

    def _work_order(self, node: Node) -> Order:
        """The memory order of what `node` loops over: a reduction's operand, or a scatter's values."""
        operand = {ops.Reduce: 0, ops.Scatter: 1}.get(type(node.op))
        return self.layouts.orders[node.name if operand is None else node.inputs[operand]]

    def _contiguous_axis(self, order: Order) -> GridAxis:
        inner_first = [dim for dim in reversed(order) if self.shape[dim] != 1]
        if not inner_first or inner_first[0] not in self.reduced:
            return "rows"
        # A window's taps are many columns, but few of them lie side by side.
        run = product(self.shape[dim] for dim in takewhile(self.reduced.__contains__, inner_first))
        adjacent, cols = evaluate_shape((run, self.cols), self.graph.example_sizes)
        return "cols" if adjacent >= _MIN_ADJACENT_COLS or cols >= _MANY_COLS else "none"

    def candidates(self, node: Node) -> Iterator[Index]:
        """Ways to lay the work of `node` over the grid, the simplest first."""
        shape = work_shape(self.graph, node)
        if shape == self.shape:
            yield self.lead_index
        if product(shape) == product(self.shape):
            # A reshape of the lead's work.
            yield unflatten(flatten(self.lead_index, self.shape, self.bounds), shape, self.bounds)
        reduced_shape = tuple(1 if dim in self.reduced else extent for dim, extent in enumerate(self.shape))
        if product(shape) == self.rows:
            # One element for each row, such as a mean.
            row = reduced_index(ops.Reduce("sum", self.reduced), self.lead_index)
            yield unflatten(flatten(row, reduced_shape, self.bounds), shape, self.bounds)
        yield from self._permutations(node, reduced_shape)
        if product(shape) == product(self.shape):
            # What lies in memory as the lead's work does, such as a group norm seen with its channels last.
            address = dot(self.lead_index, dense_strides(self.shape, self.order))
            found = unflatten_dims(self.bounds.simplify(address), self._work_order(node), shape, self.bounds)
            yield tuple(found[dim] for dim in range(len(shape)))

    def _permutations(self, node: Node, reduced_shape: Shape) -> Iterator[Index]:
        """Indices whose rows follow the way in which `node` reads a member that has one element a row."""
        shape = work_shape(self.graph, node)
        bounds = over(self.graph.bounds, shape)
        row_shape = tuple(reduced_shape[dim] for dim in self.row_dims)
        for member, index in trace(self.graph, node, axes(shape), bounds, self.in_memory):
            if member.name in self.indices and member.shape == reduced_shape:
                row = flatten(tuple(index[dim] for dim in self.row_dims), row_shape, bounds)
                row_dims = dims_in(self.graph, row, shape)
                col_dims = [dim for dim in self._work_order(node) if dim not in row_dims]
                rows, cols = (product(shape[dim] for dim in dims) for dims in (row_dims, col_dims))
                if rows == self.rows and cols in (1, self.cols):
                    yield grid_index(shape, row_dims, col_dims, self.bounds)

    def follow(self, node: Node) -> bool:
        """Takes `node` in by visiting the rows in its order, as for a norm whose rows go into windows."""
        is_alike = node.shape[-1:] == (self.cols,) and node.type.numel == product(self.shape)
        if self.contiguous != "cols" or not is_alike or isinstance(node.op, ops.Reduce | ops.Scatter):
            return False
        last = len(node.shape) - 1
        index = grid_index(node.shape, range(last), [last], self.bounds)
        reads = trace(self.graph, node, index, self.bounds, self.in_memory)
        rows = {
            flatten(at, member.shape, self.bounds)
            for member, at in reads
            if member.name in self.indices and member.type.numel == self.rows
        }
        if len(rows) != 1 or not _permutes_rows(row := rows.pop(), self.rows, self.bounds):
            return False
        self.lead_index, *moved = (
            tuple(self.bounds.simplify(size, {ROW: row}) for size in old)
            for old in (self.lead_index, *self.indices.values())
        )
        self.indices = dict(zip(self.indices, moved, strict=True)) | {node.name: index}
        return all(self.admits(self.graph[name], at) for name, at in self.indices.items())

    def admits(self, node: Node, index: Index) -> bool:
        """Whether `node` can be computed at `index`, from memory and from what each point has at hand."""
        if isinstance(node.op, ops.Reduce):
            shape = work_shape(self.graph, node)
            if node.type.numel != self.rows or product(shape[dim] for dim in node.op.dims) != self.cols:
                return False
            if COL in names_in(*reduced_index(node.op, index)):
                return False
        elif self._is_uncoalesced(node, index):
            return False
        accesses = trace(self.graph, node, index, self.bounds, self.in_memory)
        return all(at == self._at_hand(member) for member, at in accesses if member.name in self.indices)

    def _is_uncoalesced(self, node: Node, index: Index) -> bool:
        """Whether a block would move a long row an element here and there. A step of its own transposes."""
        rows, cols = evaluate_shape((self.rows, self.cols), self.graph.example_sizes)
        if self.contiguous != "cols" or cols < _MANY_COLS:
            return False
        if isinstance(node.op, ops.Scatter):
            return cols > _MOST_SCATTERED_COLS and COL in names_in(*index)
        if node.name not in self.forced:
            return False
        if self._is_strided(node, index):
            return True
        if cols <= _MOST_CACHED_COLS or rows * cols <= _MOST_GATHERED:
            return False
        reads = trace(self.graph, node, index, self.bounds, self.in_memory)
        return any(x.type.numel == node.type.numel and self._is_strided(x, at) for x, at in reads)

    def _is_strided(self, node: Node, index: Index) -> bool:
        """Whether the elements of `node` that two neighbouring columns take lie apart."""
        address = dot(index, self.layouts.strides(node))
        origin = dict.fromkeys(names_in(address), 0) | self.graph.example_sizes
        first, second = (evaluate(address, origin | {COL: col}) for col in (0, 1))
        return abs(second - first) > 2

    def _at_hand(self, member: Node) -> Index | None:
        """The element of `member` that a point of the grid holds in registers."""
        if isinstance(member.op, ops.Scatter):
            return None
        index = self.indices[member.name]
        return reduced_index(member.op, index) if isinstance(member.op, ops.Reduce) else index


def _permutes_rows(row: Size, rows: Size, bounds: Bounds) -> bool:
    """Whether `row`, a function of `_row`, takes every value below `rows` once.

    It tries each row of a run of static length. With dynamic sizes, every run must go the same way.
    """
    run = evaluate(rows, dict.fromkeys(names_in(rows), 1))
    if names_in(row) != {ROW} or not 0 < run <= _MOST_PERMUTED or not divides(run, rows):
        return False
    runs = bounds.with_indices({ROW: run, COL: rows // run})
    start = var(COL) * run
    if rows != run and runs.simplify(runs.simplify(row, {ROW: start + var(ROW)}) - start) != runs.simplify(
        row
    ):
        return False
    return np.array_equal(np.sort(evaluate_over(row, {ROW: np.arange(run)})), np.arange(run))
