"""Gives pointwise functions forms that take fewer instructions.

x / d                ->  x * (1 / d)       for a constant, a softmax's sum or a root that a row shares
tanh(softplus(x))    ->  n / (n + 2)       with n = eˣ(eˣ + 2): the factor in Mish
"""

import math
from functools import cached_property

from stitch.ir import ops
from stitch.ir.access import is_heavy_op
from stitch.ir.graph import Node
from stitch.ir.pattern import capture, constant, pointwise, value_of
from stitch.ir.types import DType
from stitch.passes.idioms import SOFTMAX_SUM
from stitch.passes.reassociate.rewriting import WIDE, RewriteRule

# From here on, tanh is 1 to the last bit of a float64.
_SATURATED = 20.0
# Fewer divisions than this take less time than a launch.
_MANY = 1 << 16
_STEPPED = frozenset({"floor", "ceil", "round", "trunc", "floor_divide", "trunc_divide", "remainder", "fmod"})

_X = capture("x")
_SMOOTH = pointwise("log1p", pointwise("exp", _X))
_THRESHOLD = constant("threshold").where(lambda node, _: value_of(node) >= _SATURATED)
# PyTorch's softplus gives `x` itself above a threshold.
_SOFTPLUS = _SMOOTH | pointwise("where", pointwise("gt", _X, _THRESHOLD), _X, _SMOOTH)


class CheaperFunctions(RewriteRule):
    """The pass. It applies only in 32 bits or more, where one more rounding does not show."""

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        if node.dtype not in WIDE:
            return None
        if node.op == ops.Pointwise("tanh") and (found := _SOFTPLUS.match(self.builder, operands[0])):
            return self._tanh_of_softplus(found["x"])
        if node.op == ops.Pointwise("div") and self.count(node.type.numel) >= _MANY:
            reciprocal = self._reciprocal(*operands)
            if reciprocal and node.name not in self._exactly_compared and not self.is_constant(node):
                return self.builder.pointwise("mul", operands[0], reciprocal)
        return None

    def _tanh_of_softplus(self, x: Node) -> Node:
        """With `n = (1 + e^x)² - 1`, it is `n / (n + 2)`: one exponential, and nothing cancels."""
        apply = self.builder.pointwise
        exponential = apply("exp", apply("minimum", x, _SATURATED))
        n = apply("mul", exponential, apply("add", exponential, 2.0))
        return apply("div", n, apply("add", n, 2.0))

    def _reciprocal(self, dividend: Node, divisor: Node) -> Node | float | None:
        """`1 / divisor`, if that cannot overflow. A mean still divides: that of equal values is exact."""
        if isinstance(divisor.op, ops.Full):
            is_mean = isinstance(self.unwrapped(dividend)[0].op, ops.Reduce)
            return 1 / divisor.op.value if 1e-30 < abs(divisor.op.value) < 1e30 and not is_mean else None
        base, index = self.unwrapped(divisor)
        if 4 * self.count(base.type.numel) > self.count(divisor.type.numel) or not self._is_moderate(base):
            return None
        return self.builder.view(self.builder.pointwise("reciprocal", base), divisor.shape, index)

    def _is_moderate(self, x: Node) -> bool:
        """Whether `x` has a finite reciprocal: a softmax's sum, or a root, as of a sum of squares."""
        operands = [self.unwrapped(operand)[0] for operand in self.builder.operands(x)]
        match x.op:
            case ops.Full(value=value):
                return 1e-30 < value < 1e30
            case ops.Pointwise(function="sqrt"):
                return True
            case ops.Pointwise(function="maximum" | "add"):
                return any(isinstance(y.op, ops.Full) for y in operands) and all(
                    map(self._is_moderate, operands)
                )
        return SOFTMAX_SUM.match(self.builder, x) is not None

    @cached_property
    def _exactly_compared(self) -> set[str]:
        """Values in which the last bit can decide a rounding or a comparison, as in quantisation."""
        found: set[str] = set()
        for node in reversed(self.graph.nodes):
            is_stepped = not node.dtype.is_float or getattr(node.op, "function", None) in _STEPPED
            limits = [x.op.value for x in self.graph.operands(node) if isinstance(x.op, ops.Full)]
            if node.dtype == DType.BOOL and any(abs(limit) in (0, math.inf) for limit in limits):
                continue
            if is_stepped or (node.name in found and not is_heavy_op(node)):
                found.update(node.inputs)
        return found
