"""Reductions and scans. Both accumulate 16-bit floats in float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from stitch.frontend.lowering.context import Dims, Lowering, aten, dim_of, dims_of, lowers, prims
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import maximum, product
from stitch.ir.types import DType
from stitch.reference import arithmetic


@torch.library.custom_op("stitch::linear_scan", mutates_args=())
def _linear_scan(gains: Tensor, addends: Tensor, dim: int) -> Tensor:
    return arithmetic.scan(ops.Scan("linear", dim), gains, addends)


_linear_scan.register_fake(lambda gains, addends, dim: addends.new_empty(addends.shape))
LINEAR_SCAN = torch.ops.stitch.linear_scan.default


def reduce(function: str, b: Lowering, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    dtype = b.result.dtype
    if function in ("sum", "prod") and dtype == DType.BOOL:
        function = "max" if function == "sum" else "min"
    return b.reduced(function, x if function.startswith("arg") else b.cast(x, dtype), dims_of(x, dims))


def truth(function: str, b: Lowering, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return b.reduced(function, b.cast(x, DType.BOOL), [] if dims == [] else dims_of(x, dims))


def extreme_and_place(function: str, b: Lowering, x: Node, dim: int, keepdim: bool) -> tuple[Node, Node]:
    return b.reduced(function, x, dims_of(x, dim)), b.reduced(f"arg{function}", x, dims_of(x, dim))


def scan(function: Any, b: Lowering, x: Node, dim: int) -> Node:
    x = b.wide(b.cast(x, b.result.dtype))
    return b.add(ops.Scan(function, dim_of(x, dim)), [x], x.shape, x.dtype) if x.shape else x


@lowers(LINEAR_SCAN)
def linear_scan(b: Lowering, gains: Node, addends: Node, dim: int) -> Node:
    return b.add(
        ops.Scan("linear", dim), [b.wide(gains), b.wide(addends)], gains.shape, gains.dtype.accumulator
    )


def running_extreme(function: str, b: Lowering, x: Node, dim: int) -> tuple[Node, Node]:
    """`cummax` or `cummin`. The index is the last one that holds the extreme, as in PyTorch."""
    values = scan(function, b, x, dim)
    if not x.shape:
        return values, b.tensor(0, (), DType.INT64)
    leads = b.apply("bitwise_or", b.apply("eq", values, x), b.apply("ne", x, x))
    places = b.where(leads, b.positions(x.shape, dim), 0)
    return values, b.add(ops.Scan("max", dim_of(x, dim)), [places], x.shape, DType.INT64)


lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum)(partial(reduce, "sum"))
lowers(aten.prod.default, aten.prod.dim_int, prims.prod)(partial(reduce, "prod"))
lowers(aten.amax, aten.max.default)(partial(reduce, "max"))
lowers(aten.amin, aten.min.default)(partial(reduce, "min"))
lowers(aten.argmax)(partial(reduce, "argmax"))
lowers(aten.argmin)(partial(reduce, "argmin"))
lowers(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true)(partial(truth, "max"))
lowers(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true)(partial(truth, "min"))
lowers(aten.max.dim)(partial(extreme_and_place, "max"))
lowers(aten.min.dim)(partial(extreme_and_place, "min"))
lowers(aten.cumsum.default)(partial(scan, "sum"))
lowers(aten.cumprod.default)(partial(scan, "prod"))
lowers(aten.logcumsumexp.default)(partial(scan, "logsumexp"))
lowers(aten.cummax.default)(partial(running_extreme, "max"))
lowers(aten.cummin.default)(partial(running_extreme, "min"))


@lowers(aten.mean.default, aten.mean.dim)
def mean(b: Lowering, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return b.mean(b.cast(x, b.result.dtype.accumulator), dims_of(x, dims))


@lowers(aten.var_mean.correction)
def var_mean(b: Lowering, x: Node, dims: Dims, correction: float | None, keepdim: bool) -> tuple[Node, Node]:
    """Variance and mean in two passes, since E[x²] - E[x]² loses everything on shifted data."""
    x, dims = b.wide(x), dims_of(x, dims)
    centre = b.mean(x, dims)
    deviation = b.apply("sub", x, centre)
    total = b.reduced("sum", b.apply("mul", deviation, deviation), dims)
    count, correction = product(x.shape[dim] for dim in dims), 1 if correction is None else correction
    if correction == int(correction):
        return b.apply("div", total, b.bounds.simplify(maximum(count - int(correction), 0))), centre
    freedom = b.apply("maximum", b.apply("sub", count, correction, dtype=x.dtype), 0)
    return b.apply("div", total, freedom), centre


@lowers(aten.var.correction)
def var(b: Lowering, x: Node, dims: Dims, correction: float | None, keepdim: bool) -> Node:
    return var_mean(b, x, dims, correction, keepdim)[0]
