"""Takes a maximum or minimum ahead of a costly monotone function, which then sees fewer elements."""

from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.passes.reassociate.rewriting import MAX_DEPTH, WIDE, Dims, RewriteRule, varying_dims

# Each is defined everywhere, so that no NaN is lost with the elements that are dropped.
_RISING = frozenset({"exp", "exp2", "expm1", "tanh", "sigmoid", "erf", "atan", "sinh", "asinh"})


class ExtremeFirst(RewriteRule):
    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        op = node.op
        if not isinstance(op, ops.Reduce) or op.function not in ("max", "min") or node.dtype not in WIDE:
            return None
        return (
            self._through(operands[0], op.dims, op.function == "max", 0)
            if self.is_private(operands[0])
            else None
        )

    def _through(self, x: Node, dims: Dims, largest: bool, depth: int) -> Node | None:
        base, _ = self.unwrapped(x)
        if not isinstance(base.op, ops.Pointwise) or depth > MAX_DEPTH:
            return None
        function, operands = base.op.function, self.seen_operands(x)
        sides = [side for side, operand in enumerate(operands) if varying_dims(operand) & set(dims)]
        if len(sides) != 1 or (rises := _rises(function, sides[0], operands)) is None:
            return None
        side, largest, found = sides[0], largest == rises, None
        if self.is_private(self.builder.operands(base)[side]):
            found = self._through(operands[side], dims, largest, depth + 1)
        if found is None and function in _RISING:
            found = self.builder.reduce(ops.Reduce("max" if largest else "min", dims), operands[side])
        if found is None:
            return None
        small = [found if k == side else self.first(operand, dims) for k, operand in enumerate(operands)]
        return self.builder.pointwise(function, *small)


def _rises(function: str, side: int, operands: list[Node]) -> bool | None:
    """Whether the result rises or falls with operand `side`. The sign of a weight is not known."""
    if function in _RISING or function in ("relu", "add", "maximum", "minimum"):
        return True
    if function in ("neg", "sub"):
        return (function, side) == ("sub", 0)
    if function == "mul" or (function, side) == ("div", 0):
        factor = operands[1 - side].op
        if isinstance(factor, ops.Full) and 0 < abs(factor.value) < float("inf"):
            return factor.value > 0
    return None
