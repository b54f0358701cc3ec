"""What a lowering function works with.

A lowering takes the `Lowering` and the op's arguments in the order of its schema, with defaults filled in and
without dtype, device and layout options. Its result is then cast and reshaped to the type that PyTorch gives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor, fx

from stitch.frontend.lowering.grouped import grouped_matmul
from stitch.frontend.names import CONSTANT_PREFIX
from stitch.ir import ops
from stitch.ir.builder import Builder, broadcast_shapes
from stitch.ir.graph import Node, Precision
from stitch.ir.symbolic.expr import Expr, Shape, Size, evaluate, product
from stitch.ir.symbolic.index import axes, over
from stitch.ir.types import DType, Symbol, TensorType
from stitch.passes.canonical.constant_fold import converted

Operand: TypeAlias = Node | Expr | bool | int | float
Dims: TypeAlias = int | Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])

aten = torch.ops.aten
prims = torch.ops.prims

LOWERINGS: dict[Any, Callable[..., Any]] = {}


class UnsupportedError(Exception):
    """This use of an op has no lowering. The message says what about it is the trouble."""


def functional_overloads(target: Any) -> list[Any]:
    """A packet's overloads, or the one given, but for those that mutate or that only TorchScript has."""
    is_packet = isinstance(target, torch._ops.OpOverloadPacket)
    overloads = [getattr(target, name) for name in target.overloads()] if is_packet else [target]
    return [op for op in overloads if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())]


def lowers(*targets: Any) -> Callable[[Function], Function]:
    """Registers a function for overloads, or for every overload of a packet that mutates nothing."""

    def register(function: Function) -> Function:
        LOWERINGS.update({op: function for target in targets for op in functional_overloads(target)})
        return function

    return register


class Lowering(Builder):
    """A graph builder with PyTorch's rules for numbers and broadcasting.

    `call` is the op being lowered, and `result` the type of its first result.
    """

    call: fx.Node
    result: TensorType

    def __init__(self, symbols: Sequence[Symbol], precision: Precision) -> None:
        super().__init__(symbols, precision)
        self.constants: dict[str, Tensor] = {}
        self._draws = 0

    def constant(self, tensor: Tensor) -> Node:
        dtype = DType.of(tensor.dtype)
        if tensor.numel() <= 1:
            return self.full(tensor.item() if tensor.numel() else 0, tuple(tensor.shape), dtype)
        key = f"{CONSTANT_PREFIX} {len(self.constants)}>"
        self.constants[key] = tensor.detach()
        return self.add(ops.Weight(key, "constant"), [], tuple(tensor.shape), dtype, key)

    def matmul(self, a: Node, b: Node) -> Node:
        return grouped_matmul(self, a, b) or super().matmul(a, b)

    def draw(self, distribution: Literal["uniform", "normal"], shape: Shape, dtype: DType) -> Node:
        self._draws += 1
        return self.add(ops.Random(self._draws - 1, distribution), [], shape, dtype, distribution)

    def iota(self, value: Size, shape: Shape) -> Node:
        """An integer tensor whose element is `value`, which is in terms of `axes(shape)`."""
        value = over(self.bounds, shape).simplify(value)
        return self.add(
            ops.Iota(value) if isinstance(value, Expr) else ops.Full(value), [], shape, DType.INT64
        )

    def positions(self, shape: Shape, dim: int) -> Node:
        return self.iota(axes(shape)[dim], shape)

    def tensor(self, value: Operand, shape: Shape, dtype: DType) -> Node:
        """`value` as a tensor of this type would hold it."""
        if isinstance(value, Node):
            return self.expand(self.cast(value, dtype), shape)
        if isinstance(value, Expr):
            return self.cast(self.iota(value, shape), dtype)
        return self.full(converted(value, dtype), shape, dtype)

    def apply(self, function: ops.PointwiseFunction, *operands: Operand, dtype: DType | None = None) -> Node:
        """Broadcasts the operands, and converts them to `dtype`, or to the type of the first tensor.

        A number is not rounded to 16 bits, and unless it is extreme it keeps the digits that the user wrote.
        """
        tensors = [x for x in operands if isinstance(x, Node)]
        dtype = dtype or tensors[0].dtype
        shape = broadcast_shapes((), *(x.shape for x in tensors))
        inputs = [
            self.full(float(x) if 1e-30 < abs(x) < 1e30 else converted(x, dtype.accumulator), shape, dtype)
            if dtype.is_float and isinstance(x, int | float)
            else self.tensor(x, shape, dtype)
            for x in operands
        ]
        return self.pointwise(function, *inputs)

    def where(self, condition: Node, chosen: Operand, otherwise: Operand, dtype: DType | None = None) -> Node:
        branches = [x for x in (chosen, otherwise) if isinstance(x, Node)]
        dtype = dtype or branches[0].dtype
        shape = broadcast_shapes(condition.shape, *(x.shape for x in branches))
        inputs = [self.tensor(x, shape, dtype) for x in (chosen, otherwise)]
        return self.pointwise("where", self.cast(condition, DType.BOOL), *inputs)

    def wide(self, x: Node) -> Node:
        return self.cast(x, x.dtype.accumulator)

    def reduced(self, function: Any, x: Node, dims: Iterable[int]) -> Node:
        """A reduction that keeps its dimensions, and gives float32 for 16-bit floats."""
        x = self.wide(x)
        dims = tuple(sorted(dims))
        if all(x.shape[dim] == 1 for dim in dims):
            return self.full(0, x.shape, DType.INT64) if function.startswith("arg") else x
        if any(x.shape[dim] == 0 for dim in dims):
            shape = tuple(1 if dim in dims else extent for dim, extent in enumerate(x.shape))
            return self.tensor(function in ("prod", "min"), shape, x.dtype)
        return self.reduce(ops.Reduce(function, dims), x)

    def mean(self, x: Node, dims: Sequence[int]) -> Node:
        return self.apply("div", self.reduced("sum", x, dims), product(x.shape[dim] for dim in dims))

    def along(self, x: Node, dim: int, rank: int) -> Node:
        """A vector, placed to broadcast along `dim`."""
        return self.reshape(x, (x.shape[0], *(1,) * (rank - dim - 1)))

    def example(self, size: Size) -> int:
        """`size` at the example. A branch on it is one that export took too, and guarded."""
        return evaluate(size, {symbol.name: symbol.example for symbol in self.symbols})


def dim_of(x: Node, dim: int) -> int:
    return dim % max(len(x.shape), 1)


def dims_of(x: Node, dims: Dims) -> list[int]:
    """The dimensions that `dims` names, in order. None, and an empty list, mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted({dim % len(x.shape) for dim in listed}) if x.shape else []


def static(size: Size, what: str) -> int:
    if isinstance(size, Expr):
        raise UnsupportedError(f"with a dynamic {what}")
    return size


def for_each_dim(values: Sequence[Size], count: int, what: str) -> tuple[int, ...]:
    """One value for each spatial dimension, where ATen lets one number stand for all."""
    numbers = tuple(static(value, what) for value in values)
    return numbers * count if len(numbers) == 1 else numbers
