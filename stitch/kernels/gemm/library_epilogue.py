"""Recognises the epilogues that cuBLASLt has: `activation(scale * (a @ b) + bias + residual)`."""

from dataclasses import dataclass, field
from typing import Literal

from stitch.ir import ops
from stitch.ir.access import COL, ROW, Access, ancestors, look_through
from stitch.ir.graph import Node
from stitch.ir.layout import ALIGNMENT, Strided
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import divides, dot, product
from stitch.ir.symbolic.index import Index, axes, flatten, linear_form, over
from stitch.ir.types import DType
from stitch.schedule.operands import heavy_op_of
from stitch.schedule.plan import FusedPlan, FusedStep

# By a stored scale's strides, the operands whose scale it can be.
_SCALED_SIDES: dict[Index, tuple[str, ...]] = {
    (0, 0, 0): ("row", "col"),
    (0, 1, 0): ("row",),
    (0, 0, 1): ("col",),
}


@dataclass
class LibraryEpilogue:
    """The arguments of cuBLASLt's own epilogue. Matrices are `[batch, rows, columns]`."""

    output: Strided
    scale: float = 1.0
    bias: Strided | None = None
    residual: Strided | None = None
    activation: Literal["none", "relu", "gelu_tanh"] = "none"
    # Those of an FP8 product in memory, under "row" and "col": each a number, or each a vector.
    scales: dict[str, Strided] = field(default_factory=dict)


def match_library_epilogue(plan: FusedPlan, step: FusedStep) -> LibraryEpilogue | None:
    """The step's epilogue as the library's, or None if it does anything else."""
    matmul, fused = heavy_op_of(plan, step), step.epilogue
    result = plan.graph[step.writes[0]]
    if (
        len(step.writes) != 1
        or fused.column_window != 1
        or fused.column_ranges[result.name] != (0, matmul.shape[-1])
    ):
        return None
    if fused.cropped or isinstance(matmul.op, ops.ScaledMatmul):
        return None
    matcher = _Matcher(plan, step, matmul)
    batch, row, col = axes(matcher.shape)
    grid = {ROW: batch * matmul.shape[-2] + row, COL: col}
    place = tuple(matcher.bounds.simplify(size, grid) for size in fused.indices[result.name])
    return None if isinstance(result.op, ops.Scatter) else matcher.match(result, place)


class _Matcher:
    """Walks back from a step's one result to its GEMM, and follows each element's index on the way."""

    def __init__(self, plan: FusedPlan, step: FusedStep, matmul: Node) -> None:
        self.plan, self.graph, self.step, self.matmul = plan, plan.graph, step, matmul
        self.shape = (product(matmul.shape[:-2]), *matmul.shape[-2:])
        self.bounds: Bounds = over(self.graph.bounds, self.shape)
        self.is_narrow = isinstance(matmul.op, ops.NarrowMatmul)
        self.has_block_scales = len(matmul.inputs) > 2

    def match(self, result: Node, place: Index) -> LibraryEpilogue | None:
        output = self._in_memory(result, place)
        if output is None or output.row_pitch(self.graph.bounds) is None:
            return None
        epilogue = LibraryEpilogue(output)
        node, place = self._plain(result, place)
        # The library's GELU uses a fast tanh, which is too coarse for full float32.
        is_coarse = self.graph.precision.allows_tensor_cores(ops.Matmul, result.dtype)
        for activation in () if self.is_narrow else ("relu", "gelu_tanh") if is_coarse else ("relu",):
            if self._is(node, activation) and epilogue.activation == "none":
                epilogue.activation = activation
                node, place = self._plain(self.graph[node.inputs[0]], place)
        addends = self._addends(node, place)
        if self.is_narrow and not self.has_block_scales:
            addends = [self._without_stored_scales(epilogue, *addend) for addend in addends]
            if not self._has_scale_mode(epilogue):
                return None
        scales = [scale for addend in addends if (scale := self._scale_of_gemm(*addend)) is not None]
        others = [addend for addend in addends if self._scale_of_gemm(*addend) is None]
        if len(scales) != 1 or not all(self._take(epilogue, *addend) for addend in others):
            return None
        epilogue.scale = scales[0]
        is_fused = epilogue.bias is not None or epilogue.activation != "none"
        return None if is_fused and not self._has_fused_kernel(output) else epilogue

    def _has_fused_kernel(self, output: Strided) -> bool:
        """Whether the library is sure to have a kernel with a bias or an activation for this problem."""
        is_aligned = output.is_aligned and divides(ALIGNMENT // output.itemsize, self.shape[2])
        if self.has_block_scales or (self.is_narrow and not self.matmul.dtype.is_half):
            return False
        return self.shape[0] == 1 and self.matmul.dtype != DType.FLOAT64 and is_aligned

    def _is(self, node: Node, function: str) -> bool:
        """Whether the step computes `node`, by the pointwise `function`."""
        is_computed = node.name not in self.step.reads
        return is_computed and isinstance(node.op, ops.Pointwise) and node.op.function == function

    def _plain(self, node: Node, index: Index) -> Access:
        """Looks through views, and through casts that cannot round more than the GEMM's type does."""

        def skips(x: Node) -> bool:
            is_exact = isinstance(x.op, ops.View) or x.dtype in (self.matmul.dtype, DType.FLOAT32)
            return is_exact and x.name not in self.step.reads

        return look_through(self.graph, node, index, self.bounds, skips)

    def _addends(self, node: Node, index: Index) -> list[Access]:
        """The terms of a tree of additions."""
        if not self._is(node, "add"):
            return [(node, index)]
        return [term for x in self.graph.operands(node) for term in self._addends(*self._plain(x, index))]

    def _scale_of_gemm(self, node: Node, index: Index) -> float | None:
        """`c`, if `node` at `index` is a constant `c` times the GEMM's own element there."""
        if node is self.matmul:
            in_place = flatten(index, node.shape, self.bounds) == flatten(
                axes(self.shape), self.shape, self.bounds
            )
            return 1.0 if in_place else None
        if self._is(node, "mul"):
            for value, factor in (self.graph.operands(node), self.graph.operands(node)[::-1]):
                # With a factor of zero the library skips the GEMM, and with it any NaN.
                if isinstance(factor.op, ops.Full) and 0 < abs(factor.op.value) < 1e30:
                    inner = self._scale_of_gemm(*self._plain(value, index))
                    return None if inner is None else inner * factor.op.value
        return None

    def _without_stored_scales(self, epilogue: LibraryEpilogue, node: Node, index: Index) -> Access:
        """Moves up to two float32 factors in memory from `node` to the scales of `epilogue`."""
        if not self._is(node, "mul"):
            return node, index
        operands = [self._plain(x, index) for x in self.graph.operands(node)]
        for value, (factor, at) in (operands, operands[::-1]):
            is_stored = factor.name in self.step.reads and self.matmul.name in ancestors(
                self.graph, [value[0].name], self.step.reads
            )
            view = self._in_memory(factor, at, DType.FLOAT32) if is_stored else None
            sides = _SCALED_SIDES.get(view.strides, ()) if view and view.offset == 0 else ()
            if view and (side := next((x for x in sides if x not in epilogue.scales), None)):
                epilogue.scales[side] = view
                return self._without_stored_scales(epilogue, *value)
        return node, index

    def _has_scale_mode(self, epilogue: LibraryEpilogue) -> bool:
        """The library takes numbers, or on sm_90 two vectors."""
        vectors = sum(any(view.strides) for view in epilogue.scales.values())
        return vectors == 0 or (vectors == 2 and self.plan.target.has("wgmma"))

    def _take(self, epilogue: LibraryEpilogue, node: Node, index: Index) -> bool:
        """Makes a stored addend the bias or the residual of `epilogue`, if it can be either."""
        view = self._in_memory(node, index) if node.name in self.step.reads else None
        if view is None:
            return False
        if view.strides == (0, 0, 1) and view.is_aligned and epilogue.bias is None:
            epilogue.bias = view
        elif view.strides == epilogue.output.strides and view.offset == 0 and epilogue.residual is None:
            epilogue.residual = view
        else:
            return False
        return True

    def _in_memory(self, node: Node, index: Index, dtype: DType | None = None) -> Strided | None:
        """`node` at `index` as a strided matrix of the GEMM's shape, and of its type or else `dtype`."""
        address = self.bounds.simplify(dot(index, self.plan.buffers[node.name].strides))
        form = linear_form(address, self.shape)
        if form is None or node.dtype != (dtype or self.matmul.dtype):
            return None
        return Strided(node.name, form[0], self.shape, form[1], node.dtype.itemsize)
