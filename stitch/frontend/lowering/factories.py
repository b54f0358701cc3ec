"""Ops that make a tensor from numbers, and assertions, which make none."""

from typing import Any

from stitch.frontend.lowering.context import Lowering, Operand, aten, lowers, prims
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Expr
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType


@lowers(aten.full.default, aten.full_like, aten.fill)
def full(b: Lowering, _: object, value: Operand) -> Node:
    return b.tensor(value, b.result.shape, b.result.dtype)


@lowers(aten.scalar_tensor)
def scalar_tensor(b: Lowering, value: Operand) -> Node:
    return b.tensor(value, (), b.result.dtype)


@lowers(aten.empty.memory_format, aten.empty_strided, aten.empty_like, aten.empty_permuted, aten.new_empty)
def empty(b: Lowering, *_: object) -> Node:
    return b.tensor(0, b.result.shape, b.result.dtype)


@lowers(aten.arange.start_step)
def arange(b: Lowering, start: Any, end: Any, step: Any) -> Node:
    shape = b.result.shape
    start, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, step))
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return b.iota(start + axes(shape)[0] * step, shape)
    dtype = DType.FLOAT64 if b.result.dtype.is_float else DType.INT64
    return b.apply("add", b.apply("mul", b.positions(shape, 0), step, dtype=dtype), start)


@lowers(prims.iota)
def iota(b: Lowering, length: object, start: Any, step: Any, requires_grad: bool) -> Node:
    return arange(b, start, None, step)


@lowers(aten.rand.default)
def uniform(b: Lowering, _: object) -> Node:
    return b.draw("uniform", b.result.shape, b.result.dtype)


@lowers(aten.randn.default)
def normal(b: Lowering, _: object) -> Node:
    return b.draw("normal", b.result.shape, b.result.dtype)
