"""Finds one loop nest in which several pointwise values and reductions can be computed together."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from stitch.ir import ops
from stitch.ir.access import COL, ROW, reduced_index, trace, work_shape
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import Layouts, steps_along, unflatten_dims
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Shape, Size, dot, evaluate, evaluate_shape, names_in, product, var
from stitch.ir.symbolic.index import Index, axes, axis_name, flatten, over, unflatten
from stitch.schedule.plan import Domain, Lanes

_MIN_COLS_FOR_LANES = 16
_MANY_COLS = 1024


def grid_bounds(graph: Graph, rows: Size, cols: Size) -> Bounds:
    return graph.bounds.with_indices({ROW: rows, COL: cols})


def grid_place(
    shape: Shape, row_dims: Sequence[int], col_dims: Sequence[int], col: Size, bounds: Bounds
) -> Index:
    """The element of `shape` whose `row_dims` spell the row, and whose `col_dims` spell `col`."""
    found = unflatten_dims(var(ROW), row_dims, shape, bounds) | unflatten_dims(col, col_dims, shape, bounds)
    return tuple(found.get(dim, 0) for dim in range(len(shape)))


def dims_in(graph: Graph, position: Size, shape: Shape) -> list[int]:
    """The axes that `position` depends on, from the one that moves it most to the one that moves it least."""
    steps = steps_along(position, shape, dict.fromkeys(names_in(position), 0) | graph.example_sizes)
    used = [dim for dim in range(len(shape)) if axis_name(dim) in names_in(position)]
    return sorted(used, key=lambda dim: -steps[dim])


def find_nest(
    graph: Graph, layouts: Layouts, members: Sequence[Node], in_memory: Callable[[Node], bool]
) -> Domain | None:
    """A nest in which every member reads the others only at the element that the same thread computes."""
    lead = next((node for node in members if isinstance(node.op, ops.Reduce)), members[0])
    nest = _Nest(graph, layouts, lead, in_memory)
    for node in members:
        place = next((place for place in nest.candidates(node) if nest.admits(node, place)), None)
        if place is None:
            return None
        nest.places[node.name] = place
    return Domain(rows=nest.rows, cols=nest.cols, places=nest.places, lanes=nest.lanes)


class _Nest:
    def __init__(self, graph: Graph, layouts: Layouts, lead: Node, in_memory: Callable[[Node], bool]) -> None:
        self.graph, self.layouts, self.in_memory = graph, layouts, in_memory
        self.places: dict[str, Index] = {}
        self.shape = work_shape(graph, lead)
        self.reduced = lead.op.dims if isinstance(lead.op, ops.Reduce) else ()
        order = self._work_order(lead)
        self.row_dims = [dim for dim in order if dim not in self.reduced]
        col_dims = [dim for dim in order if dim in self.reduced]
        self.rows = product(self.shape[dim] for dim in self.row_dims)
        self.cols = product(self.shape[dim] for dim in col_dims)
        self.bounds = grid_bounds(graph, self.rows, self.cols)
        self.place = grid_place(self.shape, self.row_dims, col_dims, var(COL), self.bounds)
        innermost = next((dim for dim in reversed(order) if self.shape[dim] != 1), None)
        # A window's taps are many columns, but few of them lie side by side.
        run = takewhile(lambda dim: dim in self.reduced or self.shape[dim] == 1, reversed(order))
        adjacent, cols = evaluate_shape((product(self.shape[d] for d in run), self.cols), graph.example_sizes)
        is_long = adjacent >= _MIN_COLS_FOR_LANES or cols >= _MANY_COLS
        self.lanes: Lanes = "rows" if innermost not in self.reduced else "cols" if is_long else "none"

    def _work_order(self, node: Node) -> tuple[int, ...]:
        operand = {ops.Reduce: 0, ops.Scatter: 1}.get(type(node.op))
        return self.layouts.orders[node.name if operand is None else node.inputs[operand]]

    def candidates(self, node: Node) -> Iterator[Index]:
        """Ways to lay the work of `node` over the grid: as a reshape of the lead's, or as a permutation."""
        shape = work_shape(self.graph, node)
        if shape == self.shape:
            yield self.place
        if product(shape) == product(self.shape):
            yield unflatten(flatten(self.place, self.shape, self.bounds), shape, self.bounds)
        kept = tuple(1 if dim in self.reduced else extent for dim, extent in enumerate(self.shape))
        if product(shape) == self.rows:
            row = reduced_index(ops.Reduce("sum", self.reduced), self.place)
            yield unflatten(flatten(row, kept, self.bounds), shape, self.bounds)
        inside = over(self.graph.bounds, shape)
        for member, index in trace(self.graph, node, axes(shape), inside, self.in_memory):
            if member.name in self.places and member.shape == kept:
                row_shape = tuple(kept[dim] for dim in self.row_dims)
                position = flatten(tuple(index[dim] for dim in self.row_dims), row_shape, inside)
                row_dims = dims_in(self.graph, position, shape)
                col_dims = [dim for dim in self._work_order(node) if dim not in row_dims]
                rows, cols = (product(shape[dim] for dim in dims) for dims in (row_dims, col_dims))
                if rows == self.rows and cols in (1, self.cols):
                    yield grid_place(shape, row_dims, col_dims, var(COL), self.bounds)

    def admits(self, node: Node, place: Index) -> bool:
        if isinstance(node.op, ops.Reduce):
            shape = work_shape(self.graph, node)
            if node.type.numel != self.rows or product(shape[dim] for dim in node.op.dims) != self.cols:
                return False
            if COL in names_in(*reduced_index(node.op, place)):
                return False
        elif self._scatters_writes(node, place):
            return False
        accesses = trace(self.graph, node, place, self.bounds, self.in_memory)
        return all(index == self._held(x) for x, index in accesses if x.name in self.places)

    def _scatters_writes(self, node: Node, place: Index) -> bool:
        """Whether a block would write a long row an element here and there. A step of its own transposes."""
        sizes = self.graph.example_sizes
        if self.lanes != "cols" or evaluate(self.cols, sizes) < _MANY_COLS:
            return False
        if isinstance(node.op, ops.Scatter) or node.name not in self.graph.outputs:
            return False
        address = dot(place, self.layouts.strides(node))
        first, second = (evaluate(address, {**sizes, ROW: 0, COL: col}) for col in (0, 1))
        return abs(second - first) > 2

    def _held(self, member: Node) -> Index | None:
        """The element of `member` that is at hand at a point of the grid."""
        if isinstance(member.op, ops.Scatter):
            return None
        place = self.places[member.name]
        return reduced_index(member.op, place) if isinstance(member.op, ops.Reduce) else place
