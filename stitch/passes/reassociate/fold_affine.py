"""Folds the constant scales and shifts after a GEMM or convolution, such as a batch norm's, into one of each.

    ((conv(x) + bias - mean) * rsqrt(var + eps)) * gamma + beta  ->  conv(x) * scale + shift

`scale` and `shift` are computed when the weights are packed. Elsewhere the shift's rounding could show; after
a GEMM it is no larger than the GEMM's own.
"""

from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.access import is_product
from stitch.ir.builder import broadcast_shapes
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import product
from stitch.ir.types import DType
from stitch.passes.reassociate.rewriting import WIDE, RewriteRule, varying_dims
from stitch.target.spec import Target


@dataclass(frozen=True)
class _Affine:
    """`start * scale + shift`, which the model wrote as `steps` ops."""

    start: Node
    scale: Node | None = None
    shift: Node | None = None
    steps: int = 0


class OneScaleAndShift(RewriteRule):
    """Follows each chain of ops from a GEMM, and replaces it where the folded form is shorter."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph, target)
        self._forms: dict[str, _Affine] = {}

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        form = self._form(node, operands)
        if form is None:
            return None
        self._forms[node.name] = form
        if node.dtype not in WIDE or form.steps <= bool(form.scale) + bool(form.shift):
            return None
        result = self.builder.cast(form.start, node.dtype)
        if form.scale:
            result = self.builder.pointwise("mul", result, form.scale)
        return self.builder.pointwise("add", result, form.shift) if form.shift else result

    def _form(self, node: Node, operands: list[Node]) -> _Affine | None:
        """`node` as a scale and shift of a GEMM's output, with constants that vary along one dimension."""
        if self.is_constant(node):
            return None
        side = next((k for k, x in enumerate(operands) if not self.is_constant(x) and varying_dims(x)), 0)
        if not operands or not self.is_private(operands[side]):
            return None
        x = operands[side]
        form = _Affine(x) if is_product(self.unwrapped(x)[0]) else None
        form = self._forms.get(node.inputs[side], form)
        if form is None:
            return None
        if node.op == ops.Cast() and x.dtype.is_half and node.dtype == DType.FLOAT32:
            return form
        if not isinstance(node.op, ops.Pointwise) or node.op.function not in ("add", "sub", "mul", "div"):
            return None
        constant = self.compact(operands[1 - side])
        if not self.is_constant(constant) or (side and node.op.function in ("sub", "div")):
            return None
        extents = broadcast_shapes(*(y.shape for y in (constant, form.scale, form.shift) if y))
        if sum(extent != 1 for extent in extents) > 1 or self.count(product(extents)) == 0:
            return None
        return self._extended(form, node.op.function, self._wide(constant))

    def _wide(self, x: Node) -> Node:
        dtype = x.dtype.accumulator
        if isinstance(x.op, ops.Full):
            return self.builder.full(x.op.value, x.shape, dtype)
        return self.builder.cast(x, dtype)

    def _extended(self, form: _Affine, function: ops.PointwiseFunction, constant: Node) -> _Affine:
        apply, scale, shift = self.builder.pointwise, form.scale, form.shift
        if function in ("mul", "div"):
            scale = apply(function, scale or 1.0, constant)
            shift = shift and apply(function, shift, constant)
        elif shift:
            shift = apply(function, shift, constant)
        else:
            shift = constant if function == "add" else apply("neg", constant)
        return _Affine(form.start, scale, shift, form.steps + 1)
