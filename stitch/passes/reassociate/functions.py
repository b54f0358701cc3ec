"""Pointwise functions in forms that take fewer instructions."""

import math
from functools import cached_property

from stitch.ir import ops
from stitch.ir.access import is_heavy_op
from stitch.ir.graph import Node
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.reassociate.rewriting import WIDE, RewriteRule

# From here on, tanh is 1 to the last bit of a float64.
_SATURATED = 20.0
# Fewer divisions than this take less time than a launch.
_MANY = 1 << 16
_STEPPED = frozenset({"floor", "ceil", "round", "trunc", "floor_divide", "trunc_divide", "remainder", "fmod"})


class CheaperFunctions(RewriteRule):
    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        if node.dtype not in WIDE:
            return None
        if node.op == ops.Pointwise("tanh") and (x := self._under_softplus(operands[0])):
            return self._tanh_of_softplus(x)
        if node.op == ops.Pointwise("div") and self.count(node.type.numel) >= _MANY:
            if bounded := self._bounded_softmax(*operands):
                return bounded
            reciprocal = self._reciprocal(*operands)
            if reciprocal and node.name not in self._exactly_compared and not self.is_constant(node):
                return self.builder.pointwise("mul", operands[0], reciprocal)
        return None

    def _under_softplus(self, y: Node) -> Node | None:
        """`x`, if `y` is `log1p(exp(x))`, or is `x` itself where that is large."""
        operands = self.builder.operands(y)
        if y.op == ops.Pointwise("log1p") and operands[0].op == ops.Pointwise("exp"):
            return self.builder.operands(operands[0])[0]
        if y.op != ops.Pointwise("where") or operands[0].op != ops.Pointwise("gt"):
            return None
        x, threshold = self.builder.operands(operands[0])
        is_late = isinstance(threshold.op, ops.Full) and threshold.op.value >= _SATURATED
        return x if is_late and x == operands[1] == self._under_softplus(operands[2]) else None

    def _tanh_of_softplus(self, x: Node) -> Node:
        """With `n = (1 + e^x)² - 1`, it is `n / (n + 2)`: one exponential, and nothing cancels."""
        apply = self.builder.pointwise
        exponential = apply("exp", apply("minimum", x, _SATURATED))
        n = apply("mul", exponential, apply("add", exponential, 2.0))
        return apply("div", n, apply("add", n, 2.0))

    def _reciprocal(self, dividend: Node, divisor: Node) -> Node | float | None:
        """Only of a divisor whose reciprocal cannot overflow. The mean of equal values stays exact."""
        if isinstance(divisor.op, ops.Full):
            is_mean = isinstance(self.unwrapped(dividend)[0].op, ops.Reduce)
            return 1 / divisor.op.value if 1e-30 < abs(divisor.op.value) < 1e30 and not is_mean else None
        base, index = self.unwrapped(divisor)
        if 4 * self.count(base.type.numel) > self.count(divisor.type.numel) or not self._is_moderate(base):
            return None
        return self.builder.view(self.builder.pointwise("reciprocal", base), divisor.shape, index)

    def _is_moderate(self, x: Node) -> bool:
        """A softmax's sum, or a root, as of a sum of squares."""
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
        return self._softmax_input(x) is not None

    def _softmax_input(self, total: Node) -> Node | None:
        """`x`, if `total` sums `exp(x - max(x))`."""
        if not isinstance(total.op, ops.Reduce) or total.op.function != "sum":
            return None
        operands = self.builder.operands
        (exponential,) = operands(total)
        if exponential.op != ops.Pointwise("exp") or operands(exponential)[0].op != ops.Pointwise("sub"):
            return None
        x, spread = operands(*operands(exponential))
        top, index = self.unwrapped(spread)
        is_top = top.op == ops.Reduce("max", total.op.dims) and index == axes(top.shape)
        return x if is_top and top.inputs == (x.name,) else None

    def _bounded_softmax(self, dividend: Node, divisor: Node) -> Node | None:
        """Where the exponentials cannot overflow, no pass is needed to find the maximum."""
        builder, (total, index) = self.builder, self.unwrapped(divisor)
        x = self._softmax_input(total)
        if x is None or total.inputs != (dividend.name,) or index != axes(total.shape):
            return None
        assert isinstance(total.op, ops.Reduce)
        source, places = self.unwrapped(x)
        if max(map(abs, self._range(source))) > _SATURATED:
            return None
        exponential = builder.view(builder.pointwise("exp", source), x.shape, places)
        return builder.pointwise(
            "mul", exponential, builder.pointwise("reciprocal", builder.reduce(total.op, exponential))
        )

    def _range(self, x: Node, depth: int = 4) -> tuple[float, float]:
        if isinstance(x.op, ops.Full) and math.isfinite(x.op.value):
            return x.op.value, x.op.value
        function = x.op.function if isinstance(x.op, ops.Pointwise) and depth else ""
        if function in ("tanh", "sigmoid"):
            return -1, 1
        if function in ("minimum", "maximum", "mul"):
            a, b = (self._range(operand, depth - 1) for operand in self.builder.operands(x))
            if function != "mul":
                pick = min if function == "minimum" else max
                return pick(a[0], b[0]), pick(a[1], b[1])
            if all(map(math.isfinite, (*a, *b))):
                return -(most := max(map(abs, a)) * max(map(abs, b))), most
        return -math.inf, math.inf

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
