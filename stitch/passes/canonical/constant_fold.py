"""Folds what is known without running: constants, arithmetic on positions, and ops that change nothing.

    x * 1  ->  x        table[arange(4) * 2]  ->  a view of table        x.float().half()  ->  x

Only exact identities are used. For floats `x * 0` may be NaN and `-0.0 + 0.0` is `0.0`, so both stay.
"""

import math
import operator
from collections.abc import Callable, Sequence

import torch

from stitch.ir import ops
from stitch.ir.builder import Builder, replaced, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, maximum, minimum
from stitch.ir.symbolic.index import axes, compose, over
from stitch.ir.types import DType
from stitch.reference import addressing, arithmetic

_CPU = torch.device("cpu")
_ON_POSITIONS: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "minimum": minimum,
    "maximum": maximum,
}
_RIGHT_IDENTITY = {"mul": 1, "div": 1, "pow": 1, "add": 0, "sub": 0, "bitwise_or": 0, "bitwise_xor": 0}


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def converted(value: ops.Scalar, dtype: DType) -> ops.Scalar:
    return addressing.scalar(value, dtype.as_torch, _CPU).item()


def computed(node: Node, operands: Sequence[Node], values: Sequence[ops.Scalar]) -> ops.Scalar | None:
    """What a `Pointwise` or `Cast` node gives where its operands hold `values`, if that is defined."""
    if not isinstance(node.op, ops.Pointwise):
        value = converted(values[0], operands[0].dtype)
        return converted(value, node.dtype) if node.dtype.is_float or abs(value) < 2**63 else None
    dtypes = [x.dtype.accumulator.as_torch for x in operands]
    tensors = [addressing.scalar(value, dtype, _CPU) for value, dtype in zip(values, dtypes, strict=True)]
    try:
        return converted(arithmetic.pointwise(node.op.function, *tensors).item(), node.dtype)
    except RuntimeError:  # An integer divided by zero.
        return None


def position_of(node: Node) -> Size | None:
    """The integer expression that a node holds, in terms of its axes."""
    if node.dtype in (DType.INT64, DType.INT32) and isinstance(node.op, ops.Iota | ops.Full):
        return node.op.value if isinstance(node.op, ops.Iota) else int(node.op.value)
    return None


def _fold(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
    values = [x.op.value for x in operands if isinstance(x.op, ops.Full)]
    all_constant = len(values) == len(operands)
    match op := node.op:
        case ops.Pointwise() | ops.Cast() if all_constant:
            value = computed(node, operands, values)
            return None if value is None else builder.full(value, node.shape, node.dtype)
        case ops.Pointwise():
            return _fold_positions(builder, node, op, operands) or _fold_identity(op, operands)
        case ops.Cast():
            return _fold_cast(builder, node, operands[0])
        case ops.View() if op.fill is None and isinstance(source := operands[0].op, ops.Iota):
            return _iota(
                builder, node, compose([source.value], op.index, over(builder.bounds, node.shape))[0]
            )
        case ops.Gather():
            return _fold_gather(builder, node, op, operands)
        case ops.Concat():
            return _fold_concat(builder, node, op, operands)
        case ops.Scan(function="sum") if values == [0]:
            return operands[0]
    return None


def _iota(builder: Builder, node: Node, value: Size) -> Node | None:
    bounds = over(builder.bounds, node.shape)
    value = bounds.simplify(value)
    if node.dtype != DType.INT64 and not node.dtype.is_float:
        (low, high), limits = bounds.interval(value), torch.iinfo(node.dtype.as_torch)
        if low < limits.min or high > limits.max:  # The tensor would wrap around, and an expression does not.
            return None
    if isinstance(value, int):
        return builder.full(converted(value, node.dtype), node.shape, node.dtype)
    return builder.add(ops.Iota(value), [], node.shape, node.dtype)


def _fold_positions(builder: Builder, node: Node, op: ops.Pointwise, operands: list[Node]) -> Node | None:
    positions = [position for x in operands if (position := position_of(x)) is not None]
    if len(positions) != len(operands):
        return None
    bounds = over(builder.bounds, node.shape)
    if op.function in ops.COMPARISONS:
        verdict = _decide(op.function, positions[0] - positions[1], bounds)
        return None if verdict is None else builder.full(verdict, node.shape, node.dtype)
    if op.function in ("floor_divide", "remainder") and not bounds.at_most(1, positions[1]):
        return None
    return (
        _iota(builder, node, _ON_POSITIONS[op.function](*positions)) if op.function in _ON_POSITIONS else None
    )


def _decide(comparison: str, difference: Size, bounds: Bounds) -> bool | None:
    signs = {-1, 0, 1}
    for sign in (-1, 1):
        if bounds.at_most(difference * sign, 0):
            signs -= {sign, 0} if bounds.at_most(difference * sign, -1) else {sign}
    verdicts = {getattr(operator, comparison)(sign, 0) for sign in signs}
    return verdicts.pop() if len(verdicts) == 1 else None


def _fold_identity(op: ops.Pointwise, operands: list[Node]) -> Node | None:
    if op.function == "where":
        condition = operands[0].op
        return operands[1 if condition.value else 2] if isinstance(condition, ops.Full) else None
    if len(operands) != 2:
        return None
    commutes = op.function in ops.COMMUTATIVE
    for x, constant in (operands, operands[::-1]) if commutes else (operands,):
        if not isinstance(constant.op, ops.Full):
            continue
        value = constant.op.value
        if x.dtype == DType.BOOL and op.function in ("bitwise_and", "bitwise_or"):
            return x if bool(value) == (op.function == "bitwise_and") else constant
        keeps_zeros = (
            not x.dtype.is_float or value != 0 or (math.copysign(1, value) < 0) == (op.function == "add")
        )
        if value == _RIGHT_IDENTITY.get(op.function) and keeps_zeros:
            return x
    return None


def _fold_cast(builder: Builder, node: Node, x: Node) -> Node | None:
    if node.dtype in (DType.INT64, DType.INT32) and (position := position_of(x)) is not None:
        return _iota(builder, node, position)
    if node.dtype == DType.FLOAT8_E4M3FN and (inner := _unclamped(builder, x)) is not x:
        return builder.cast(inner, node.dtype)
    if isinstance(x.op, ops.Cast):
        (original,) = builder.operands(x)
        if original.dtype.is_float and x.dtype.is_float and x.dtype.itemsize > original.dtype.itemsize:
            return builder.cast(original, node.dtype)
    return None


def _unclamped(builder: Builder, x: Node) -> Node:
    """`x` without a clamp to E4M3's range or a wider one, where the cast saturates by itself."""
    for op, sign in ((ops.Pointwise("minimum"), 1), (ops.Pointwise("maximum"), -1)):
        if x.op == op:
            inner, limit = builder.operands(x)
            if (
                isinstance(limit.op, ops.Full)
                and sign * limit.op.value >= torch.finfo(torch.float8_e4m3fn).max
            ):
                return _unclamped(builder, inner)
    return x


def _fold_gather(builder: Builder, node: Node, op: ops.Gather, operands: list[Node]) -> Node | None:
    """Indices that are expressions, and provably in range, make a view."""
    source, indices = operands[0], iter(operands[1:])
    bounds = over(builder.bounds, node.shape)
    index: list[Size] = []
    for position, extent in zip(op.index, source.shape, strict=True):
        if position is None:
            position = position_of(next(indices))
            if position is None or not bounds.within(position, extent):
                return None
        index.append(position)
    if isinstance(source.op, ops.Iota):
        return _iota(builder, node, compose([source.op.value], tuple(index), bounds)[0])
    return builder.view(source, node.shape, index)


def _fold_concat(builder: Builder, node: Node, op: ops.Concat, parts: list[Node]) -> Node | None:
    """Runs of positions that continue one another are one run."""
    index, bounds = axes(node.shape), over(builder.bounds, node.shape)
    last = position_of(parts[-1])
    if last is None:
        return None
    last_start = node.shape[op.dim] - parts[-1].shape[op.dim]
    (whole,) = compose([last], replaced(index, op.dim, index[op.dim] - last_start), builder.bounds)
    start: Size = 0
    for part in parts:
        within = axes(part.shape)
        (expected,) = compose([whole], replaced(within, op.dim, within[op.dim] + start), bounds)
        if position_of(part) != expected:
            return None
        start += part.shape[op.dim]
    return _iota(builder, node, whole)
