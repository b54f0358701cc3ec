"""Reads and writes at places that a tensor gives, and writes into a part of a tensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from stitch.frontend.lowering.context import Lowering, Operand, UnsupportedError, aten, dim_of, lowers
from stitch.frontend.lowering.views import diagonal_map, from_start, slice_map, strided_map
from stitch.ir import ops
from stitch.ir.builder import broadcast_shapes
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Shape, Size, names_in, product
from stitch.ir.symbolic.index import Index, axes, compose, over
from stitch.ir.types import DType

Map = tuple[Size | None, ...]

_COMBINERS: dict[str | None, ops.Combiner | None] = {
    None: None, "add": "sum", "sum": "sum", "mean": "sum",
    "multiply": "prod", "prod": "prod", "amax": "max", "amin": "min",
}  # fmt: skip


def _advanced(b: Lowering, x: Node, indices: Sequence[Node | None]) -> tuple[Shape, Map, list[Node]]:
    """NumPy's advanced indexing: the shape that it selects, the map, and the index tensors in that shape."""
    tensors = [index for index in indices if index]
    if any(index.dtype in (DType.BOOL, DType.UINT8) for index in tensors):
        raise UnsupportedError(
            "with a boolean mask, which selects a number of elements that depends on the data"
        )
    indexed = [dim for dim, index in enumerate(indices) if index]
    others = [extent for dim, extent in enumerate(x.shape) if dim not in indexed]
    common = broadcast_shapes(*(index.shape for index in tensors))
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    shape = (*others[:first], *common, *others[first:])
    free = [*axes(shape)[:first], *axes(shape)[first + len(common) :]]
    mapping = tuple(None if dim in indexed else free.pop(0) for dim in range(len(x.shape)))
    trailing = (1,) * (len(others) - first)
    return shape, mapping, [b.expand(b.reshape(t, (*t.shape, *trailing)), shape) for t in tensors]


def _at_dim(b: Lowering, x: Node, dim: int, index: Node) -> tuple[Node, list[Node | None]]:
    """A scalar counts as a vector here."""
    return b.reshape(x, x.shape or (1,)), [*[None] * dim_of(x, dim), b.reshape(index, index.shape or (1,))]


def _take(b: Lowering, x: Node, indices: Sequence[Node | None], wrap: bool) -> Node:
    shape, mapping, tensors = _advanced(b, x, indices)
    return b.add(ops.Gather(mapping, wrap), [x, *tensors], shape, x.dtype)


def _put(
    b: Lowering,
    x: Node,
    indices: Sequence[Node | None],
    values: Operand,
    combine: ops.Combiner | None,
    wrap: bool,
) -> Node:
    shape, mapping, tensors = _advanced(b, x, indices)
    if isinstance(values, Node) and len(values.shape) > len(shape):
        values = b.reshape(values, values.shape[len(values.shape) - len(shape) :])
    return scatter_into(b, x, ops.Scatter(mapping, combine, wrap), b.tensor(values, shape, x.dtype), tensors)


def scatter_into(
    b: Lowering, base: Node, op: ops.Scatter, updates: Node, indices: Sequence[Node] = ()
) -> Node:
    if 0 in updates.shape:
        return base
    if op.combine and base.dtype == DType.BOOL:
        op = replace(op, combine="max" if op.combine in ("sum", "max") else "min")
    return b.add(op, [base, updates, *indices], base.shape, base.dtype)


def along_dim(shape: Shape, dim: int) -> Map:
    return tuple(None if d == dim else axis for d, axis in enumerate(axes(shape)))


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(b: Lowering, x: Node, indices: Sequence[Node | None]) -> Node:
    return _take(b, x, indices, wrap=True)


@lowers(aten.embedding)
def embedding(b: Lowering, table: Node, indices: Node, *_: object) -> Node:
    return _take(b, table, [indices], wrap=False)


@lowers(aten.index_select.default)
def index_select(b: Lowering, x: Node, dim: int, indices: Node) -> Node:
    return _take(b, *_at_dim(b, x, dim, indices), wrap=False)


@lowers(aten.gather.default)
def gather(b: Lowering, x: Node, dim: int, indices: Node, sparse_grad: bool = False) -> Node:
    x, indices = (b.reshape(t, t.shape or (1,)) for t in (x, indices))
    if 0 in indices.shape:
        return b.tensor(0, indices.shape, x.dtype)
    return b.add(ops.Gather(along_dim(indices.shape, dim_of(x, dim))), [x, indices], indices.shape, x.dtype)


@lowers(aten.select.int)
def select(b: Lowering, x: Node, dim: int, position: Size | Node) -> Node:
    if isinstance(position, Node):
        return _take(b, x, [*[None] * dim_of(x, dim), position], wrap=True)
    return b.view(x, b.result.shape, _select_map(b, x, b.result.shape, dim, position))


def _select_map(b: Lowering, x: Node, shape: Shape, dim: int, position: Size) -> Index:
    dim = dim_of(x, dim)
    return (*axes(shape)[:dim], from_start(b, position, x.shape[dim]), *axes(shape)[dim:])


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(b: Lowering, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    (first, mask), *more = [(dim, index) for dim, index in enumerate(indices) if index]
    if more or mask.dtype not in (DType.BOOL, DType.UINT8):
        return _put(b, x, indices, values, "sum" if accumulate else None, wrap=True)
    trailing = len(x.shape) - first - len(mask.shape)
    if product(values.shape[: max(len(values.shape) - trailing, 0)]) != 1:
        raise UnsupportedError("that assigns a value for each true element of a mask")
    values = b.reshape(values, values.shape[max(len(values.shape) - trailing, 0) :])
    mask = b.reshape(mask, (*mask.shape, *(1,) * trailing))
    return b.where(mask, b.apply("add", x, values) if accumulate else values, x, x.dtype)


@lowers(aten.index_copy.default)
def index_copy(b: Lowering, x: Node, dim: int, indices: Node, source: Node) -> Node:
    return _put(b, *_at_dim(b, x, dim, indices), source, None, wrap=False)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
@lowers(aten.scatter_reduce)
def scatter(
    b: Lowering,
    x: Node,
    dim: int,
    indices: Node,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    x, indices = (b.reshape(t, t.shape or (1,)) for t in (x, indices))
    if 0 in indices.shape:
        return x
    if isinstance(source, Node) and source.shape:
        source = b.view(source, indices.shape, axes(indices.shape))
    mapping, combine = along_dim(indices.shape, dim_of(x, dim)), _COMBINERS[reduce]

    def put(base: Node, values: Operand, how: ops.Combiner | None) -> Node:
        return scatter_into(
            b, base, ops.Scatter(mapping, how), b.tensor(values, indices.shape, base.dtype), [indices]
        )

    base = b.wide(x) if combine else x
    result = put(base if include_self else put(base, _neutral(combine, base.dtype), None), source, combine)
    if reduce != "mean":
        return result
    counts = put(b.tensor(include_self, x.shape, DType.INT32), 1, "sum")
    return b.apply("div" if x.dtype.is_float else "floor_divide", result, b.apply("maximum", counts, 1))


def _neutral(combine: ops.Combiner | None, dtype: DType) -> Any:
    if combine in ("sum", "prod") or dtype == DType.BOOL:
        return combine in ("prod", "min")
    if dtype.is_float:
        return float("inf" if combine == "min" else "-inf")
    limits = torch.iinfo(dtype.as_torch)
    return limits.max if combine == "min" else limits.min


@lowers(aten.scatter_add.default)
def scatter_add(b: Lowering, x: Node, dim: int, indices: Node, source: Node) -> Node:
    return scatter(b, x, dim, indices, source, "sum")


@lowers(aten.index_reduce)
def index_reduce(
    b: Lowering, x: Node, dim: int, indices: Node, source: Node, reduce: str, include_self: bool
) -> Node:
    indices = b.along(b.reshape(indices, (indices.type.numel,)), dim_of(x, dim), len(x.shape))
    return scatter(
        b, x, dim, b.expand(indices, source.shape) if x.shape else indices, source, reduce, include_self
    )


@lowers(aten.masked_scatter)
def masked_scatter(b: Lowering, x: Node, mask: Node, source: Node) -> Node:
    shape = b.result.shape
    if 0 in source.shape:
        return b.expand(x, shape)
    flags = b.reshape(b.tensor(mask, shape, DType.INT64), (product(shape),))
    counts = b.add(ops.Scan("sum", 0), [flags], flags.shape, flags.dtype)
    places = b.reshape(b.apply("maximum", b.apply("sub", counts, 1), 0), shape)
    return b.where(mask, _take(b, b.reshape(source, (source.type.numel,)), [places], wrap=False), x)


def _assign(b: Lowering, base: Node, mapping: Index, part: Node) -> Node:
    """`base`, with `part` in the view that `mapping` describes."""
    mapping = compose(mapping, axes(part.shape), over(b.bounds, part.shape))
    part = b.cast(part, base.dtype)
    if part.shape == base.shape and mapping == axes(base.shape):
        return part
    return _write_through(b, base, mapping, part) or scatter_into(b, base, ops.Scatter(mapping), part)


def _write_through(b: Lowering, base: Node, mapping: Index, part: Node) -> Node | None:
    """If `part` is that view with a few elements changed, writes only those.

    `cache[layer, :, position] = k` arrives so, and would otherwise copy the layer's whole cache.
    """
    if not isinstance(part.op, ops.Scatter):
        return None
    old, updates, *indices = b.operands(part)
    current = b.view(base, part.shape, mapping)
    if not isinstance(old.op, ops.View) or (old.op, old.inputs, old.type) != (
        current.op,
        current.inputs,
        current.type,
    ):
        return None
    indexed = [dim for dim, position in enumerate(part.op.index) if position is None]
    whole = [axes(part.shape)[dim] for dim in indexed]
    carriers = [dim for dim, position in enumerate(mapping) if names_in(position) & names_in(*whole)]
    if [(mapping[d], base.shape[d]) for d in carriers] != [
        (axes(part.shape)[d], part.shape[d]) for d in indexed
    ]:
        return None
    known = tuple(0 if position is None else position for position in part.op.index)
    composed = compose(mapping, known, over(b.bounds, updates.shape))
    index = tuple(None if dim in carriers else position for dim, position in enumerate(composed))
    return scatter_into(b, base, replace(part.op, index=index), updates, indices)


@lowers(aten.slice_scatter)
def slice_scatter(
    b: Lowering, x: Node, part: Node, dim: int, start: Size | None, end: object, step: Size
) -> Node:
    return _assign(b, x, slice_map(b, x, part.shape, dim, start, step), part)


@lowers(aten.select_scatter)
def select_scatter(b: Lowering, x: Node, part: Node, dim: int, position: Size | Node) -> Node:
    if isinstance(position, Node):
        return _put(b, x, [*[None] * dim_of(x, dim), position], part, None, wrap=True)
    return _assign(b, x, _select_map(b, x, part.shape, dim, position), part)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(b: Lowering, x: Node, part: Node, offset: int, rows: int, columns: int) -> Node:
    return _assign(b, x, diagonal_map(x, part.shape, offset, rows, columns), part)


@lowers(aten.as_strided_scatter)
def as_strided_scatter(
    b: Lowering, x: Node, part: Node, sizes: object, strides: Sequence[Size], offset: Size | None
) -> Node:
    return _assign(b, x, strided_map(b, x, part.shape, strides, offset), part)
