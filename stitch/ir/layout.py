"""The order of each tensor's dimensions in memory, and the strides under which a heavy op sees an operand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Shape, Size, divides, dot, evaluate, product
from stitch.ir.symbolic.index import (
    Index,
    axes,
    axis_name,
    compose,
    dense_strides,
    linear_form,
    over,
    unflatten,
)

Order = tuple[int, ...]
ALIGNMENT = 16


def row_major(node: Node) -> Order:
    return tuple(range(len(node.shape)))


def channels_last(node: Node) -> Order:
    return (0, *range(2, len(node.shape)), 1)


def steps_along(address: Size, shape: Shape, sizes: Mapping[str, int]) -> list[int]:
    """How far `address` moves with the first step along each axis."""
    origin = {**sizes, **{axis_name(dim): 0 for dim in range(len(shape))}}
    start = evaluate(address, origin)
    return [abs(evaluate(address, {**origin, axis_name(dim): 1}) - start) for dim in range(len(shape))]


def unflatten_dims(position: Size, dims: Sequence[int], shape: Shape, bounds: Bounds) -> dict[int, Size]:
    """Spreads `position` over the dimensions `dims` of `shape`, the last of them fastest."""
    return dict(zip(dims, unflatten(position, tuple(shape[dim] for dim in dims), bounds), strict=True))


def _keeps_dimensions(index: Sequence[Size | None], gather: Node) -> bool:
    """Whether a gather only moves along some dimensions, as resampling does."""
    own = axes(gather.shape)
    return len(index) == len(own) and all(at in (None, axis) for at, axis in zip(index, own, strict=True))


class Layouts:
    """The order of dimensions in memory for each node. By default it is that of the largest operand.

    A kernel then reads as it writes, and a channels-last tensor stays so through pointwise work.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.orders: dict[str, Order] = {}
        self._distinct: dict[str, int] = {}
        self._borrowed: dict[str, Index] = {}

    @classmethod
    def natural(cls, graph: Graph) -> "Layouts":
        """The orders that the values take where nothing asks for another."""
        layouts = cls(graph.example_sizes)
        for node in graph.nodes:
            layouts.place(node, graph.operands(node))
        return layouts

    def copy(self) -> "Layouts":
        other = Layouts(self.sizes)
        other.orders, other._distinct = dict(self.orders), dict(self._distinct)
        other._borrowed = dict(self._borrowed)
        return other

    def strides(self, node: Node) -> Index:
        return self._borrowed.get(node.name) or dense_strides(node.shape, self.orders[node.name])

    def place_within(self, part: Node, whole: Node) -> None:
        self.orders[part.name], self._borrowed[part.name] = self.orders[whole.name], self.strides(whole)

    def place(self, node: Node, operands: Sequence[Node], order: Order | None = None) -> None:
        """Records `order` for `node`, or else its natural one. Its operands must have been placed."""
        distinct = evaluate(node.type.numel, self.sizes)
        natural = row_major(node)
        match node.op:
            case ops.View(index=mapping):
                natural = self._view_order(node, dot(mapping, self.strides(operands[0])))
                distinct = min(distinct, self._distinct[operands[0].name])
            case ops.ConvolutionLike():
                natural = channels_last(node)
            case ops.Pointwise() | ops.Cast() | ops.Concat() | ops.Reduce():
                natural = self.orders[max(operands, key=lambda x: self._distinct[x.name]).name]
            case ops.Scatter():
                natural = self.orders[operands[0].name]
            case ops.Gather(index=index) if _keeps_dimensions(index, node):
                natural = self.orders[operands[0].name]
            case ops.AttentionLike():
                # Heads side by side, as the projection that follows wants them, and rows as the queries' lie.
                natural = (2, 0, 1, 3) if self.orders[operands[0].name][0] == 2 else (0, 2, 1, 3)
            case ops.Full() | ops.Iota():
                distinct = 0
        self.orders[node.name] = natural if order is None else order
        self._distinct[node.name] = distinct

    def _view_order(self, node: Node, address: Size) -> Order:
        steps = steps_along(address, node.shape, self.sizes)
        moving = iter(sorted((dim for dim, step in enumerate(steps) if step), key=lambda dim: -steps[dim]))
        return tuple(next(moving) if step else dim for dim, step in enumerate(steps))


@dataclass(frozen=True)
class Strided:
    """An operand as `offset + sum(index * strides)` elements into the buffer of the value `base`."""

    base: str
    offset: Size
    shape: Shape
    strides: Index
    itemsize: int

    @property
    def is_aligned(self) -> bool:
        """Whether the last dimension is contiguous, and every row starts on a 16-byte boundary."""
        unit = ALIGNMENT // self.itemsize
        return self.strides[-1] == 1 and all(divides(unit, n) for n in (self.offset, *self.strides[:-1]))

    @property
    def transposed(self) -> "Strided":
        def swap(sizes: Index) -> Index:
            return (*sizes[:-2], sizes[-1], sizes[-2])

        return Strided(self.base, self.offset, swap(self.shape), swap(self.strides), self.itemsize)

    def row_pitch(self, bounds: Bounds) -> Size | None:
        """The leading dimension, if the last two dimensions form a row-major matrix."""
        (rows, cols), (row_stride, col_stride) = self.shape[-2:], self.strides[-2:]
        if cols != 1 and col_stride != 1:
            return None
        if rows == 1:
            return cols
        return row_stride if bounds.at_most(cols, row_stride) else None


def strided(operand: Node, base: Node, strides: Index, bounds: Bounds, *, matrix: bool) -> Strided | None:
    """`operand`, which is `base` or a view of it, as strides. None if its index is not linear.

    A `matrix` has its batch dimensions folded into one.
    """
    mapping = axes(operand.shape)
    if operand is not base:
        if not isinstance(operand.op, ops.View) or operand.op.fill is not None:
            return None
        mapping = operand.op.index
    shape = (product(operand.shape[:-2]), *operand.shape[-2:]) if matrix else operand.shape
    inside = over(bounds, shape)
    index = axes(shape)
    if matrix:
        index = (*unflatten(index[0], operand.shape[:-2], inside), *index[1:])
    form = linear_form(inside.simplify(dot(compose(mapping, index, inside), strides)), shape)
    if form is None or not all(bounds.at_most(0, stride) for stride in form[1]):
        return None
    return Strided(base.name, form[0], shape, form[1], operand.dtype.itemsize)
