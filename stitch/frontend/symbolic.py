"""Turns export's symbolic numbers into the IR's: sizes into expressions, and the rest into scalar nodes."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import permutations
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from stitch.frontend.lowering import Lowering, UnsupportedError
from stitch.ir.graph import Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import (
    Shape,
    Size,
    apply,
    ceil_div,
    evaluate_over,
    maximum,
    minimum,
    names_in,
    product,
)
from stitch.ir.symbolic.rounding import bits64
from stitch.ir.types import DType, TensorType

_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": ceil_div,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": minimum,
    "Max": maximum,
}
_ON_SCALARS: dict[str, Any] = {
    "Add": "add", "Mul": "mul", "FloatTrueDiv": "div", "IntTrueDiv": "div", "FloorDiv": "floor_divide",
    "Mod": "remainder", "PythonMod": "remainder", "Pow": "pow", "FloatPow": "pow", "PowByNatural": "pow",
    "Min": "minimum", "Max": "maximum", "Abs": "abs", "FloorToInt": "floor", "CeilToInt": "ceil",
    "TruncToInt": "trunc", "TruncToFloat": "trunc", "RoundToInt": "round",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "tanh")},
}  # fmt: skip
_ON_FLOATS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
}
_GRID_POINTS = 1 << 16

# Many values of each dynamic size, by its name.
Grid = Mapping[str, np.ndarray]


class DataDependentError(UnsupportedError):
    """A size depends on the values in a tensor."""


class Symbols:
    """Translates export's SymPy expressions.

    `sizes` holds what export's size symbols stand for, and `items` the result of each `.item()`.
    """

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.sizes: dict[sympy.Symbol, Size] = {}
        self.items: dict[sympy.Symbol, Node] = {}
        self._known: dict[sympy.Expr, Size] = {}

    def size(self, value: int | torch.SymInt) -> Size:
        if isinstance(value, int):
            return value
        expression = value.node.expr
        if expression not in self._known:
            if not expression.free_symbols <= self.sizes.keys():
                raise DataDependentError("whose result has a size that depends on the data")
            self._known[expression] = self.bounds.simplify(self._integer(expression))
        return self._known[expression]

    def shape(self, sizes: Sequence[int | torch.SymInt]) -> Shape:
        return tuple(map(self.size, sizes))

    def type(self, tensor: Tensor) -> TensorType:
        if tensor.layout != torch.strided:
            raise UnsupportedError("on a sparse tensor")
        try:
            parts = (2,) if tensor.is_complex() else ()  # The IR holds it as `view_as_real` shows it.
            return TensorType((*self.shape(tensor.shape), *parts), DType.of(tensor.dtype.to_real()))
        except ValueError:
            raise UnsupportedError(f"on {tensor.dtype}") from None

    def depends_on_data(self, value: Any) -> bool:
        return not value.node.expr.free_symbols <= self.sizes.keys()

    def ranges_of(self, expression: sympy.Expr) -> dict[str, range]:
        """The values of each dynamic size that `expression` depends on."""
        names = sorted(names_in(*(self.sizes[symbol] for symbol in expression.free_symbols)))
        return {name: range(self.bounds.symbols[name][0], self.bounds.symbols[name][1] + 1) for name in names}

    def in_floats(self, expression: sympy.Expr, grid: Grid) -> Any:
        """`expression` over `grid` in float64, with its operations in SymPy's order."""
        name = type(expression).__name__
        if name == "ToFloat":
            return self.in_floats(expression.args[0], grid)
        if name == "RoundToInt":
            return np.round(self.in_floats(expression.args[0], grid))
        if expression.is_Number:
            return float(expression)
        if name not in _ON_FLOATS:
            return evaluate_over(self._integer(expression), grid)
        return reduce(_ON_FLOATS[name], (self.in_floats(operand, grid) for operand in expression.args))

    def number(self, b: Lowering, value: Any) -> Size | float | Node:
        """A `SymInt` or `SymFloat` as an argument of an op."""
        if isinstance(value, torch.SymInt) and not self.depends_on_data(value):
            return self.size(value)
        scalar = self._scalar(b, value.node.expr)
        return (
            b.cast(scalar, DType.INT64)
            if isinstance(value, torch.SymInt) and isinstance(scalar, Node)
            else scalar
        )

    def _integer(self, expression: sympy.Expr) -> Size:
        name = type(expression).__name__
        if name in ("FloorToInt", "TruncToInt", "CeilToInt", "floor", "ceiling"):
            (value,) = expression.args
            if name.lower().startswith("ceil"):
                return -self._floor(value, -1)
            below = self._floor(value, 1)
            if name != "TruncToInt" or self.bounds.at_most(0, below):
                return below
            return maximum(below, 0) + minimum(-self._floor(value, -1), 0)
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self.sizes[expression]
        if name in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] >= 0:
            return product([self._integer(expression.args[0])] * int(expression.args[1]))
        if name not in _ON_SIZES:
            raise UnsupportedError(f"with a size computed by {name}")
        return reduce(_ON_SIZES[name], map(self._integer, expression.args))

    def _floor(self, expression: sympy.Expr, sign: int) -> Size:
        """The floor of `sign * expression`, as Python's floats give it: `int(90 * 0.7)` is 62."""
        numerator, denominator = self._fraction(expression)
        exact = sign * numerator // denominator
        factors = sympy.Mul.make_args(expression)
        for whole, other in permutations(factors) if len(factors) == 2 else ():
            count = whole.args[0] if type(whole).__name__ == "ToFloat" else whole
            if (count.is_integer or (count.is_Number and count % 1 == 0)) and (scale := self._scale(other)):
                position = int(count) if count.is_Number else self._integer(count)
                rounded = apply("scaled64", sign * position, scale)
                is_exact = other.is_Number and float(other).as_integer_ratio()[1] == denominator
                return exact if is_exact or self.bounds.agree(rounded, exact) else rounded
        self._require_exact(expression, sign, exact)
        return exact

    def _require_exact(self, expression: sympy.Expr, sign: int, exact: Size) -> None:
        """Tries the low end of the ranges for a size at which floats give another number than `exact`.

        This is for the floats in PyTorch's own shape formulas. `float_sizes.py` checks the model's.
        """
        ranges = self.ranges_of(expression)
        most = round(_GRID_POINTS ** (1 / max(len(ranges), 1)))

        low_ends = {name: values[:most] for name, values in ranges.items()}

        def rounded(grid: Grid) -> Any:
            return np.floor(sign * self.in_floats(expression, grid))

        if at := first_difference(rounded, partial(evaluate_over, exact), low_ends):
            raise UnsupportedError(
                f"with a size that hangs on a float's rounding at {at} (compute it with //)"
            )

    def _scale(self, expression: sympy.Expr) -> Size | None:
        """The bits of a positive number, or of a quotient of sizes."""
        if expression.is_Number:
            return int(bits64(float(expression))) if expression > 0 else None
        if type(expression).__name__ != "IntTrueDiv":
            return None
        top, bottom = map(self._integer, expression.args)
        is_positive = self.bounds.at_most(0, top) and self.bounds.at_most(1, bottom)
        return apply("scale64", top, bottom) if is_positive else None

    def _fraction(self, expression: sympy.Expr) -> tuple[Size, Size]:
        """The exact numerator and denominator, for sizes such as `int(n * 0.5)` and `math.ceil(n / 4)`."""
        name = type(expression).__name__
        if expression.is_Number:
            exact = sympy.Rational(repr(float(expression))).limit_denominator(2**20)
            return exact.p, exact.q
        if name == "ToFloat":
            return self._fraction(expression.args[0])
        if name not in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self._integer(expression), 1
        (top, bottom), *others = map(self._fraction, expression.args)
        for upper, lower in others:
            if name == "Add":
                top, bottom = top * lower + upper * bottom, bottom * lower
            else:
                top, bottom = (
                    (top * upper, bottom * lower) if name == "Mul" else (top * lower, bottom * upper)
                )
        return top, bottom

    def _scalar(self, b: Lowering, expression: sympy.Expr) -> Node | float:
        name = type(expression).__name__
        dtype = DType.INT64 if expression.is_integer and not name.endswith("ToInt") else DType.FLOAT64
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression in self.items or expression in self.sizes:
            return b.tensor(self.items.get(expression) or self.sizes[expression], (), dtype)
        if name != "ToFloat" and name not in _ON_SCALARS:
            raise UnsupportedError(f"with a number computed by {name}")
        first, *others = (b.tensor(self._scalar(b, argument), (), dtype) for argument in expression.args)
        if not others:
            return first if name == "ToFloat" else b.apply(_ON_SCALARS[name], first)
        return reduce(lambda left, right: b.apply(_ON_SCALARS[name], left, right), others, first)


def first_difference(
    rounded: Callable[[Grid], Any], formula: Callable[[Grid], Any], ranges: Mapping[str, range]
) -> str:
    """The first sizes in `ranges` at which the two give other numbers, in words, or nothing."""
    extents = [len(values) for values in ranges.values()]
    total = math.prod(extents) if ranges else 0
    for start in range(0, total, _GRID_POINTS):
        steps = np.unravel_index(np.arange(start, min(start + _GRID_POINTS, total)), extents)
        grid = {name: ranges[name].start + step for name, step in zip(ranges, steps, strict=True)}
        with np.errstate(all="ignore"):
            values = rounded(grid)
            differs = np.isfinite(values) & (values != formula(grid))
        if differs.any():
            return ", ".join(f"{name} = {sizes[differs][0]}" for name, sizes in grid.items())
    return ""
