"""The range of an integer value, from the shifts and masks that unpack it."""

import operator

import torch

from stitch.ir import ops
from stitch.ir.access import is_plain_view
from stitch.ir.graph import Node, Nodes
from stitch.ir.symbolic.bounds import Interval
from stitch.ir.types import DType

_FEW_VALUES = 16
_EXACT = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "bitwise_and": operator.and_,
    "shift_right": operator.rshift,
}  # fmt: skip


def range_of(graph: Nodes, node: Node) -> Interval:
    """Inclusive bounds on every element: `(w >> 4) & 15` lies in 0 to 15, whatever `w` holds."""
    found = _unwrapped_range(graph, node)
    return found if found and fits(found, node.dtype) else _limits(node.dtype)


def values_of(graph: Nodes, node: Node) -> set[int] | None:
    """All that an element can be, if those are few: `(0x620 >> 4 * (w & 1)) & 15` is 0 or 2."""
    operands, (low, high) = graph.operands(node), range_of(graph, node)
    found = None
    moves = is_plain_view(node) or isinstance(node.op, ops.Cast | ops.Concat)
    if moves and not operands[0].dtype.is_float:
        parts = [values_of(graph, x) for x in operands]
        found = set[int]().union(*filter(None, parts)) if all(parts) else None
    elif isinstance(node.op, ops.Pointwise) and (apply := _EXACT.get(node.op.function)):
        left, right = (values_of(graph, x) for x in operands)
        if left and right and (apply is not operator.rshift or min(right) >= 0):
            found = {apply(a, b) for a in left for b in right}
    if found and len(found) <= _FEW_VALUES and low <= min(found) and max(found) <= high:
        return found
    return set(range(low, high + 1)) if high - low < _FEW_VALUES else None


def may_wrap(graph: Nodes, node: Node) -> bool:
    """Whether the op's result in whole numbers may lie outside its type."""
    found = _unwrapped_range(graph, node)
    return found is None or not fits(found, node.dtype)


def fits(bounds: Interval, dtype: DType) -> bool:
    low, high = _limits(dtype)
    return low <= bounds[0] and bounds[1] <= high


def _limits(dtype: DType) -> Interval:
    if dtype == DType.BOOL:
        return 0, 1
    limits = torch.iinfo(dtype.as_torch)
    return limits.min, limits.max


def _unwrapped_range(graph: Nodes, node: Node) -> Interval | None:
    operands = graph.operands(node)
    match node.op:
        case ops.Full(value=value):
            return int(value), int(value)
        case ops.Cast() if operands[0].dtype.is_float:
            return None
        case ops.View(fill=None) | ops.Cast() | ops.Gather():
            return range_of(graph, operands[0])
        case ops.View(fill=fill) if fill is not None:
            return _union(range_of(graph, operands[0]), (int(fill), int(fill)))
        case ops.Concat():
            return _union(*(range_of(graph, x) for x in operands))
        case ops.Pointwise(function="where"):
            return _sign_extended(graph, *operands) or _union(*(range_of(graph, x) for x in operands[1:]))
        case ops.Pointwise(function=function) if function in ops.BINARY:
            return _binary(function, *(range_of(graph, x) for x in operands))
    return None


def _union(*ranges: Interval) -> Interval:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _binary(function: str, left: Interval, right: Interval) -> Interval | None:
    (a, b), (c, d) = left, right
    match function:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "minimum":
            return min(a, c), min(b, d)
        case "maximum":
            return max(a, c), max(b, d)
        case "bitwise_and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in (left, right) if low >= 0)
        case "bitwise_or" | "bitwise_xor" if a >= 0 and c >= 0:
            return 0, (1 << max(b, d).bit_length()) - 1
        case "shift_right" if c == d >= 0:
            return a >> c, b >> c
        case "floor_divide" if c == d > 0:
            return a // c, b // c
        case "remainder" if c > 0:
            return 0, d - 1
    return None


def _sign_extended(graph: Nodes, condition: Node, chosen: Node, other: Node) -> Interval | None:
    """For `where(q > 7, q - 16, q)` or the same with `>=`, whose branches each see only part of `q`."""
    if condition.op not in (ops.Pointwise("gt"), ops.Pointwise("ge")) or chosen.op != ops.Pointwise("sub"):
        return None
    (compared, limit), (lessened, step) = graph.operands(condition), graph.operands(chosen)
    if not (
        compared == lessened == other and isinstance(limit.op, ops.Full) and isinstance(step.op, ops.Full)
    ):
        return None
    low, high = range_of(graph, other)
    first, by = int(limit.op.value) + (condition.op == ops.Pointwise("gt")), int(step.op.value)
    return _union((low, first - 1), (first - by, high - by)) if low < first <= high else None
