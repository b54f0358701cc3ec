"""Ops that only move elements: each is an index map, or a concatenation."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from stitch.frontend.lowering.context import Lowering, UnsupportedError, aten, dim_of, lowers, prims
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Shape, Size, dot, is_below, maximum, minimum
from stitch.ir.symbolic.index import Index, axes, over, unflatten
from stitch.passes.canonical.constant_fold import converted

_EDGES: dict[str, Callable[[Size, Size], Size]] = {
    "constant": lambda position, extent: position,
    "replicate": lambda position, extent: minimum(maximum(position, 0), extent - 1),
    "reflect": lambda position, extent: minimum(maximum(position, -position), 2 * (extent - 1) - position),
    "circular": lambda position, extent: (position + extent) % extent,
}


@lowers(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, prims.squeeze, prims.split_dim)
def reshape(b: Lowering, x: Node, *_: object) -> Node:
    return b.reshape(x, b.result.shape)


@lowers(aten.permute, prims.transpose)
def permute(b: Lowering, x: Node, dims: Sequence[int]) -> Node:
    return b.permute(x, [dim_of(x, dim) for dim in dims])


@lowers(aten.expand)
def expand(b: Lowering, x: Node, sizes: object, implicit: bool) -> Node:
    return b.expand(x, b.result.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(b: Lowering, x: Node, sizes: object, dims: Sequence[int]) -> Node:
    index = axes(b.result.shape)
    return b.view(x, b.result.shape, [0 if n == 1 else index[d] for d, n in zip(dims, x.shape, strict=True)])


def from_start(b: Lowering, position: Size, extent: Size) -> Size:
    """A position counted from the start, where a negative one counts from the end."""
    return position + b.bounds.simplify(is_below(position, 0)) * extent


def slice_map(b: Lowering, x: Node, shape: Shape, dim: int, start: Size | None, step: Size) -> Index:
    dim = dim_of(x, dim)
    first = minimum(maximum(from_start(b, start or 0, x.shape[dim]), 0), x.shape[dim])
    return replaced(axes(shape), dim, b.bounds.simplify(first) + axes(shape)[dim] * step)


def diagonal_map(x: Node, shape: Shape, offset: int, rows: int, columns: int) -> Index:
    *others, along = axes(shape)
    places = {dim_of(x, rows): along + max(-offset, 0), dim_of(x, columns): along + max(offset, 0)}
    return tuple(places[dim] if dim in places else others.pop(0) for dim in range(len(x.shape)))


def strided_map(b: Lowering, x: Node, shape: Shape, strides: Sequence[Size], offset: Size | None) -> Index:
    """Where `as_strided` points. It counts in memory, so the layout that `x` has in PyTorch matters."""
    traced = b.call.all_input_nodes[0].meta["val"]
    order = traced.dim_order()
    if not traced.permute(order).is_contiguous() or traced.storage_offset() != 0:
        raise UnsupportedError("on a slice of another tensor")
    bounds = over(b.bounds, shape)
    address = bounds.simplify((offset or 0) + dot(axes(shape), strides))
    if 0 not in shape and b.example(x.type.numel) <= b.example(
        (offset or 0) + dot((extent - 1 for extent in shape), strides)
    ):
        raise UnsupportedError("that reaches beyond its tensor")
    digits = unflatten(address, tuple(x.shape[dim] for dim in order), bounds)
    return tuple(digits[order.index(dim)] for dim in range(len(x.shape)))


@lowers(aten.slice.Tensor)
def slice_(b: Lowering, x: Node, dim: int, start: Size | None, end: object, step: Size) -> Node:
    return b.view(x, b.result.shape, slice_map(b, x, b.result.shape, dim, start, step))


@lowers(aten.diagonal.default)
def diagonal(b: Lowering, x: Node, offset: int, rows: int, columns: int) -> Node:
    return b.view(x, b.result.shape, diagonal_map(x, b.result.shape, offset, rows, columns))


@lowers(aten.as_strided)
def as_strided(b: Lowering, x: Node, sizes: object, strides: Sequence[Size], offset: Size | None) -> Node:
    return b.view(x, b.result.shape, strided_map(b, x, b.result.shape, strides, offset))


@lowers(aten.split_with_sizes)
def split(b: Lowering, x: Node, sizes: Sequence[Size], dim: int) -> list[Node]:
    starts = accumulate(sizes, initial=0)
    return [b.slice(x, dim_of(x, dim), start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers(aten.cat.default)
def cat(b: Lowering, parts: Sequence[Node], dim: int) -> Node:
    shape, dtype = b.result.shape, b.result.dtype
    dim %= len(shape)
    fitted = [b.tensor(x, replaced(shape, dim, x.shape[dim]), dtype) for x in parts if 0 not in x.shape]
    return b.concat(fitted, dim) if fitted else b.tensor(0, shape, dtype)


@lowers(aten.flip, prims.rev)
def flip(b: Lowering, x: Node, dims: Sequence[int]) -> Node:
    flipped = {dim_of(x, dim) for dim in dims}
    return b.view(
        x, x.shape, [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(axes(x.shape))]
    )


@lowers(aten.roll)
def roll(b: Lowering, x: Node, shifts: Sequence[Size], dims: Sequence[int]) -> Node:
    if not dims:
        return roll(b, b.reshape(x, (x.type.numel,)), shifts, [0])
    index = list(axes(x.shape))
    for shift, dim in zip(shifts, dims, strict=True):
        index[dim] = (index[dim] + -shift % x.shape[dim]) % x.shape[dim] if x.shape[dim] != 0 else 0
    return b.view(x, x.shape, index)


@lowers(aten.repeat)
def repeat(b: Lowering, x: Node, counts: Sequence[Size]) -> Node:
    trailing = axes(b.result.shape)[len(counts) - len(x.shape) :]
    return b.view(x, b.result.shape, [i % (n or 1) for i, n in zip(trailing, x.shape, strict=True)])


@lowers(aten.unfold)
def unfold(b: Lowering, x: Node, dim: int, size: Size, step: Size) -> Node:
    if not x.shape:
        return b.expand(x, b.result.shape)
    *outer, inner = axes(b.result.shape)
    dim = dim_of(x, dim)
    return b.view(x, b.result.shape, replaced(tuple(outer), dim, outer[dim] * step + inner))


@lowers(aten.pad)
def pad(b: Lowering, x: Node, amounts: Sequence[Size], mode: str, value: float | None) -> Node:
    index = list(axes(b.result.shape))
    for dim, before, after in zip(reversed(range(len(index))), amounts[::2], amounts[1::2], strict=False):
        # A negative amount crops. Only circular padding then repeats what is left, and not the whole.
        start, end = (b.bounds.simplify(maximum(-n, 0)) if mode == "circular" else 0 for n in (before, after))
        index[dim] = start + _EDGES[mode](index[dim] - before - start, x.shape[dim] - start - end)
    if not isinstance(value, int | float | None):
        raise UnsupportedError("with a computed fill value")
    return b.view(x, b.result.shape, index, converted(value or 0, x.dtype) if mode == "constant" else None)


@lowers(aten.constant_pad_nd)
def constant_pad(b: Lowering, x: Node, amounts: Sequence[Size], value: float) -> Node:
    return pad(b, x, amounts, "constant", value)
