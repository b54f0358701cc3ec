"""Sorting, selection by rank, searching and counting into bins."""

from stitch.frontend.lowering.context import Lowering, Operand, aten, dim_of, dims_of, lowers
from stitch.frontend.lowering.indexing import gather, scatter_into
from stitch.frontend.lowering.pointwise import common_type
from stitch.ir import ops
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType


def _ranked(
    b: Lowering, x: Node, dim: int, descending: bool, first: Size, count: Size | None
) -> tuple[Node, Node]:
    """The values and places of `count` elements from rank `first` on, or of all."""
    x = b.reshape(x, x.shape or (1,))
    dim = dim_of(x, dim)
    if count == 1 and first == 0 and descending:
        return b.reduced("max", x, [dim]), b.reduced("argmax", x, [dim])
    is_long = not b.bounds.at_most(x.shape[dim], ops.Argsort.ALWAYS_WHOLE)
    shape = replaced(x.shape, dim, first + count) if count is not None and is_long else x.shape
    order = b.add(ops.Argsort(dim, descending), [x], shape, DType.INT64)
    places = order if count is None else b.slice(order, dim, first, count)
    return gather(b, x, dim, places), places


@lowers(aten.sort.default, aten.sort.stable)
def sort(b: Lowering, x: Node, dim: int, descending: bool, stable: bool | None = None) -> tuple[Node, Node]:
    return _ranked(b, x, dim, descending, 0, None)


@lowers(aten.topk)
def topk(b: Lowering, x: Node, k: Size, dim: int, largest: bool, sorted_: bool) -> tuple[Node, Node]:
    return _ranked(b, x, dim, largest, 0, k)


@lowers(aten.kthvalue.default)
def kthvalue(b: Lowering, x: Node, k: Size, dim: int, keepdim: bool) -> tuple[Node, Node]:
    return _ranked(b, x, dim, False, k - 1, 1)


@lowers(aten.median.dim)
def median_along(b: Lowering, x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
    """The lower of two middle values, or NaN if there is one."""
    x = b.reshape(x, x.shape or (1,))
    value, place = _ranked(b, x, dim, False, (x.shape[dim] - 1) // 2, 1)
    if not x.dtype.is_float:
        return value, place
    largest, its_place = _ranked(b, x, dim, True, 0, 1)
    has_nan = b.apply("ne", largest, largest)
    return b.where(has_nan, largest, value), b.where(has_nan, its_place, place)


@lowers(aten.median.default)
def median(b: Lowering, x: Node) -> Node:
    return median_along(b, b.reshape(x, (x.type.numel,)), 0)[0]


@lowers(aten.searchsorted)
def searchsorted(
    b: Lowering,
    edges: Node,
    values: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Node | None = None,
) -> Node:
    """Counts the edges before each value. A count is the same in any order, so `sorter` is not needed."""
    dtype = common_type(edges, values)
    values = b.tensor(values, b.result.shape, dtype)
    if len(edges.shape) > 1:
        edges = b.reshape(edges, (*edges.shape[:-1], 1, edges.shape[-1]))
    stops = b.apply(
        "gt" if right or side == "right" else "ge", edges, b.reshape(values, (*values.shape, 1)), dtype=dtype
    )
    return b.reduced("sum", b.cast(b.apply("bitwise_not", stops), DType.INT64), dims_of(stops, -1))


@lowers(aten.bucketize)
def bucketize(b: Lowering, values: Operand, edges: Node, out_int32: bool, right: bool) -> Node:
    return searchsorted(b, edges, values, out_int32, right)


@lowers(aten.histc)
def histc(b: Lowering, x: Node, bins: Size, lowest: float, highest: float) -> Node:
    x = b.reshape(b.wide(x), (x.type.numel,))
    low, high = (b.tensor(end, (1,), x.dtype) for end in (lowest, highest))
    if lowest == highest:
        low, high = b.reduced("min", x, [0]), b.reduced("max", x, [0])
        margin = b.cast(b.apply("eq", low, high), x.dtype)
        low, high = b.apply("sub", low, margin), b.apply("add", high, margin)
    inside = b.apply("bitwise_and", b.apply("ge", x, low), b.apply("le", x, high))
    scaled = b.apply("mul", b.apply("sub", x, low), bins)
    place = b.apply("div" if x.dtype.is_float else "floor_divide", scaled, b.apply("sub", high, low))
    bin_ = b.apply("minimum", b.where(inside, place, 0), bins - 1, dtype=DType.INT64)
    counts = b.tensor(0, (bins,), DType.INT64)
    return scatter_into(b, counts, ops.Scatter((None,), "sum"), b.cast(inside, DType.INT64), [bin_])
