"""Which part of each operand a part of a node's result depends on. Sizes here are plain numbers."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, var
from stitch.ir.symbolic.index import axis_name, over
from stitch.ir.types import TensorType

Region = tuple[range, ...]

INDIVISIBLE = ops.Scatter | ops.Recurrent | ops.Stateful | ops.Foreign


@dataclass(frozen=True)
class Part:
    """A node cut down to a `region` of its result, with the regions that it needs of its `operands`."""

    node: Node
    region: Region
    operands: list[Region]


def part_of(node: Node, wanted: Region, wholes: Mapping[str, Region], sizes: Mapping[str, int]) -> Part:
    """The part of `node` that covers `wanted`, and all of each dimension that the op cannot cut."""
    apart = _kept_apart(node)
    region = tuple(wanted[dim] if dim in apart else span for dim, span in enumerate(wholes[node.name]))
    operands = [list(wholes[name]) for name in node.inputs]
    for dim, places in apart.items():
        for position, operand_dim in places.items():
            operands[position][operand_dim] = region[dim]
    bounds = over(Bounds({}), extents(region))

    def shifted(size: Size) -> Size:
        moved = {axis_name(dim): var(axis_name(dim)) + x.start for dim, x in enumerate(region) if x.start}
        return bounds.simplify(size, {**sizes, **moved})

    match op := node.op:
        case ops.Iota():
            op = replace(op, value=shifted(op.value))
        case ops.Gather():
            op = replace(op, index=tuple(None if place is None else shifted(place) for place in op.index))
        case ops.View():
            index = [shifted(place) for place in op.index]
            operands[0] = [
                _clipped(*bounds.interval(i), len(x)) for i, x in zip(index, operands[0], strict=True)
            ]
            op = replace(op, index=tuple(i - span.start for i, span in zip(index, operands[0], strict=True)))
    local = replace(node, op=op, type=TensorType(extents(region), node.dtype))
    return Part(local, region, [tuple(spans) for spans in operands])


def _kept_apart(node: Node) -> dict[int, dict[int, int]]:
    """For each dimension that can be cut: by an operand's position, the dimension that is cut with it."""
    rank, everyone = len(node.shape), range(len(node.inputs))

    def shared(positions: Sequence[int], *mixed: int) -> dict[int, dict[int, int]]:
        return {dim: dict.fromkeys(positions, dim) for dim in range(rank) if dim not in mixed}

    match node.op:
        case ops.Pointwise() | ops.Cast() | ops.Materialize():
            return shared(everyone)
        case ops.View() | ops.Full() | ops.Iota():
            return shared(())
        case ops.Gather():
            return shared(everyone[1:])
        case ops.Reduce(dims=dims):
            return shared(everyone, *dims)
        case ops.Scan(dim=dim) | ops.Argsort(dim=dim) | ops.Concat(dim=dim):
            return shared(everyone, dim)
        case ops.NarrowMatmul():
            return {0: dict.fromkeys(everyone[::2], 0)}
        case ops.PackedMatmul():
            return {0: {0: 0}}
        case ops.ScaledMatmul():
            return {dim: dict.fromkeys((dim, *everyone[2:]), dim) for dim in (0, 1)}
        case ops.MatmulLike():
            return shared(everyone) | {rank - 2: {0: rank - 2}, rank - 1: {1: rank - 1}}
        case ops.GroupedMatmul() if type(node.op) is ops.GroupedMatmul:
            return {0: {0: 0, 2: 0}, 1: {1: 2}}
        case ops.ConvolutionLike(groups=groups, transposed=transposed):
            return {0: {0: 0}} | ({1: {1: int(transposed)}} if groups == 1 else {})
        case ops.AttentionLike():
            return {0: dict.fromkeys(everyone, 0)}
    return {}


def _clipped(low: int, high: int, extent: int) -> range:
    """The indices from `low` to `high` that exist. A view of nothing but its fill still gets one."""
    start = max(min(low, extent - 1), 0)
    return range(start, min(max(high, start) + 1, extent))


def everything(shape: Sequence[int]) -> Region:
    return tuple(map(range, shape))


def extents(region: Region) -> tuple[int, ...]:
    return tuple(map(len, region))


def count(region: Region) -> int:
    return math.prod(extents(region))


def hull(left: Region, right: Region) -> Region:
    """The smallest region that holds both."""
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(left, right, strict=True))


def tiles(region: Region, shape: Sequence[int]) -> Iterator[Region]:
    """`region`, cut into tiles of `shape`, in row-major order."""
    cuts = (
        [span[first : first + step] for first in range(0, len(span), step)]
        for span, step in zip(region, shape, strict=True)
    )
    return itertools.product(*cuts)


def cut(tensor: Tensor, held: Region, wanted: Region) -> Tensor:
    """A view of `wanted`, in a tensor that has the values of `held`."""
    return tensor[
        tuple(slice(w.start - h.start, w.stop - h.start) for h, w in zip(held, wanted, strict=True))
    ]
