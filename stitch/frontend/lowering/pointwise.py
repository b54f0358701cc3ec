"""Elementwise ops, with PyTorch's type promotion made explicit."""

import math
from functools import partial
from typing import Any

import torch

from stitch.frontend.lowering.context import Lowering, Operand, UnsupportedError, aten, lowers, prims
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Expr
from stitch.ir.types import DType

_ON_BOOL: dict[str, ops.PointwiseFunction] = {"add": "bitwise_or", "mul": "bitwise_and"}
_ROUNDINGS = ("floor", "ceil", "round", "trunc")
_DIVISIONS: dict[str | None, ops.PointwiseFunction] = {
    None: "div",
    "floor": "floor_divide",
    "trunc": "trunc_divide",
}


def unary(function: ops.PointwiseFunction, b: Lowering, x: Node) -> Node:
    dtype = b.result.dtype
    if (function in _ROUNDINGS and not dtype.is_float) or (
        function in ("abs", "sign") and dtype == DType.BOOL
    ):
        return x
    return b.apply(function, x, dtype=dtype)


def binary(function: ops.PointwiseFunction, b: Lowering, left: Operand, right: Operand) -> Node:
    dtype = b.result.dtype
    if dtype == DType.BOOL:
        function = _ON_BOOL.get(function, function)
    # A size, or a lone float32, meets 16-bit operands unrounded, as a Python number does.
    if any(
        isinstance(x, Expr) or (isinstance(x, Node) and not x.shape and x.dtype != dtype)
        for x in (left, right)
    ):
        dtype = dtype.accumulator
    return b.apply(function, left, right, dtype=dtype)


def compare(function: ops.PointwiseFunction, b: Lowering, left: Node, right: Operand) -> Node:
    dtype = common_type(left, right)
    if isinstance(right, int | float):
        right = b.tensor(right, left.shape, dtype)  # PyTorch rounds the number to the tensor's type.
    return b.apply(function, left, right, dtype=dtype)


def logical(function: ops.PointwiseFunction, b: Lowering, *operands: Node) -> Node:
    return b.apply(function, *operands, dtype=DType.BOOL)


def common_type(left: Operand, right: Operand) -> DType:
    def stand_in(x: Operand) -> Any:
        if isinstance(x, Node):
            return torch.empty([1] * len(x.shape), dtype=x.dtype.as_torch, device="meta")
        return 1 if isinstance(x, Expr) else x

    return DType.of(torch.result_type(stand_in(left), stand_in(right)))


def _register_plain_ops() -> None:
    function: Any
    for function in sorted(ops.UNARY - {"gelu", "gelu_tanh"}):
        lowers(getattr(aten, function).default)(partial(unary, function))
    for function in ops.COMPARISONS:
        lowers(getattr(aten, function))(partial(compare, function))
    renamed = {"shift_left": "bitwise_left_shift", "shift_right": "bitwise_right_shift"}
    for function in ops.BINARY - {"add", "sub", "div", "trunc_divide", "pow"}:
        lowers(getattr(aten, renamed.get(function, function)))(partial(binary, function))
    lowers(aten.__lshift__)(partial(binary, "shift_left"))
    lowers(aten.__rshift__)(partial(binary, "shift_right"))
    for function in ("and", "or", "xor", "not"):
        lowers(getattr(aten, f"logical_{function}"))(partial(logical, f"bitwise_{function}"))  # type: ignore[arg-type]


_register_plain_ops()


def _scaled(b: Lowering, x: Operand, alpha: Operand) -> Operand:
    if alpha == 1:
        return x
    if isinstance(x, int | float) and isinstance(alpha, int | float):
        return x * alpha
    function: Any = "bitwise_and" if b.result.dtype == DType.BOOL else "mul"
    return b.apply(function, x, alpha, dtype=b.result.dtype.accumulator)


@lowers(aten.add)
def add(b: Lowering, left: Operand, right: Operand, alpha: Operand) -> Node:
    dtype = b.result.dtype
    if alpha != 1 and dtype.is_half:
        return b.apply("add", left, _scaled(b, right, alpha), dtype=dtype.accumulator)
    return binary("add", b, left, _scaled(b, right, alpha))


@lowers(aten.sub)
def sub(b: Lowering, left: Operand, right: Operand, alpha: Operand) -> Node:
    dtype = b.result.dtype
    if alpha != 1 and dtype.is_half:
        return b.apply("sub", left, _scaled(b, right, alpha), dtype=dtype.accumulator)
    return binary("sub", b, left, _scaled(b, right, alpha))


@lowers(aten.div)
def div(b: Lowering, left: Operand, right: Operand, rounding_mode: str | None = None) -> Node:
    return binary(_DIVISIONS[rounding_mode], b, left, right)


@lowers(aten.pow)
def power(b: Lowering, base: Operand, exponent: Operand) -> Node:
    if not isinstance(base, Node) or not isinstance(exponent, int | float):
        return binary("pow", b, base, exponent)
    x = b.cast(base, b.result.dtype)
    if exponent in (0, 1):
        return x if exponent else b.tensor(1, x.shape, x.dtype)
    if exponent == 2:
        return b.apply("mul", x, x)
    if exponent == 3:
        return b.apply("mul", b.apply("mul", x := b.wide(x), x), x)
    special: dict[float, ops.PointwiseFunction] = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    return b.apply(special[exponent], x) if exponent in special else b.apply("pow", x, exponent)


@lowers(aten.gelu)
def gelu(b: Lowering, x: Node, approximate: str) -> Node:
    return b.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@lowers(aten.where.self)
def where(b: Lowering, condition: Node, chosen: Node, otherwise: Node) -> Node:
    return b.where(condition, chosen, otherwise, b.result.dtype)


@lowers(aten.masked_fill)
def masked_fill(b: Lowering, x: Node, mask: Node, value: Operand) -> Node:
    return b.where(mask, value, x, x.dtype)


@lowers(aten.clamp, aten.hardtanh, aten.clamp_min)
def clamp(b: Lowering, x: Node, low: Operand | None, high: Operand | None = None) -> Node:
    x = b.cast(x, b.result.dtype)
    if low is not None:
        x = b.apply("maximum", x, low)
    return x if high is None else b.apply("minimum", x, high)


@lowers(aten.clamp_max)
def clamp_max(b: Lowering, x: Node, high: Operand) -> Node:
    return clamp(b, x, None, high)


@lowers(aten.leaky_relu)
def leaky_relu(b: Lowering, x: Node, slope: float) -> Node:
    return b.where(b.apply("gt", x, 0), x, b.apply("mul", x, slope))


@lowers(aten.rrelu_with_noise_functional)
def randomised_leaky_relu(
    b: Lowering, x: Node, noise: Node, low: float, high: float, training: bool, generator: object
) -> tuple[Node, Node]:
    if training:
        raise UnsupportedError("in training mode")
    return leaky_relu(b, x, (low + high) / 2), noise


@lowers(aten.isnan)
def isnan(b: Lowering, x: Node) -> Node:
    return b.apply("ne", x, x)


@lowers(aten.isinf)
def isinf(b: Lowering, x: Node) -> Node:
    return (
        b.apply("eq", b.apply("abs", x), math.inf)
        if x.dtype.is_float
        else b.tensor(False, x.shape, DType.BOOL)
    )


@lowers(aten.signbit)
def signbit(b: Lowering, x: Node) -> Node:
    return b.apply("lt", b.apply("copysign", 1.0, x) if x.dtype.is_float else x, 0)


@lowers(aten.fmax, aten.fmin)
def extreme_ignoring_nan(b: Lowering, left: Node, right: Node) -> Node:
    left, right = (b.cast(x, b.result.dtype) for x in (left, right))
    extreme = b.apply("maximum" if b.call.target == aten.fmax.default else "minimum", left, right)
    return b.where(isnan(b, left), right, b.where(isnan(b, right), left, extreme))


@lowers(aten.hypot)
def hypot(b: Lowering, left: Node, right: Node) -> Node:
    """√(x² + y²) in float64, where the squares of float32 values neither overflow nor vanish."""
    squares = [b.apply("mul", x, x, dtype=DType.FLOAT64) for x in (left, right)]
    is_infinite = b.apply("bitwise_or", isinf(b, left), isinf(b, right))  # Even beside a NaN.
    return b.where(is_infinite, math.inf, b.apply("sqrt", b.apply("add", *squares)))


@lowers(aten.round.decimals)
def round_to_decimals(b: Lowering, x: Node, decimals: int) -> Node:
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    scale = 10.0 ** abs(decimals)
    return b.apply(back, b.apply("round", b.apply(there, b.wide(x), scale)), scale)  # type: ignore[arg-type]


@lowers(prims.copy_strided)
@lowers(aten._to_copy, aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy, prims.convert_element_type)
def unchanged(b: Lowering, x: Operand, *_: object) -> Node:
    """Under `vmap`, a number can come here to be converted."""
    return x if isinstance(x, Node) else b.tensor(x, (), b.result.dtype)


@lowers(aten.copy.default)
def copy(b: Lowering, target: Node, source: Operand) -> Node:
    if isinstance(source, Node) and len(source.shape) > len(target.shape):
        source = b.reshape(source, source.shape[len(source.shape) - len(target.shape) :])
    return b.tensor(source, target.shape, target.dtype)
