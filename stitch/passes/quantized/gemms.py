"""Gives each matmul of quantised operands to a kernel that reads their codes.

(cast(a) * sa) @ (cast(b) * sb)   ->  NarrowMatmul(a, b) * sa * sb       FP8 or int8, by row or tensor
                                  ->  NarrowMatmul(a, b, sa, sb)         FP8, by block
x @ ((cast(q) - z) * s)           ->  PackedMatmul(x, packed q, packed s and z)
x @ (cast(q) * s)                 ->  PackedMatmul(x, packed q) * s      8 bits, by column
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import ALIGNMENT
from stitch.ir.ops import SCALE_BLOCK
from stitch.ir.symbolic.expr import Size, ceil_div, minimum, names_in, var
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.quantized.dequantization import FREE, Dequantization, Reader
from stitch.passes.quantized.packing import Packer
from stitch.passes.quantized.ranges import fits, range_of
from stitch.target.architectures import MAX_TENSOR_CORE_K
from stitch.target.spec import Target

# The weight-only kernels load activations in runs of this many.
_K_UNIT = 64
# How many pointwise ops may lie between a product and its cast to 16 bits.
_SCALING_DEPTH = 6
_ADD, _MUL = ops.Pointwise("add"), ops.Pointwise("mul")


def lower_quantized_gemms(graph: Graph, context: PassContext) -> Graph:
    if not any(node.dtype.is_fp8 or _widens_codes(graph, node) for node in graph.nodes):
        return graph
    constants = find_constants(graph)

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Matmul) or len(node.shape) != 2 or node.name in constants:
            return None
        k, n = operands[1].shape
        if not (isinstance(k, int) and isinstance(n, int) and 0 < k <= MAX_TENSOR_CORE_K and n > 0):
            return None
        if node.dtype == DType.FLOAT64:
            return None
        # The product keeps its name, which steps are named after.
        builder.hint = f"{builder.hint}_weight"
        lowering = _Lowering(builder, context.target, node, _product_type(graph, node))
        return lowering.lowered(operands[0], operands[1], node.inputs[1] in constants)

    return rewrite(graph, rule)


def _widens_codes(graph: Graph, node: Node) -> bool:
    return isinstance(node.op, ops.Cast) and node.dtype.is_float and not graph[node.inputs[0]].dtype.is_float


def _product_type(graph: Graph, matmul: Node) -> DType:
    """bfloat16 if the model scales the product and rounds it to that, and so has no use for more digits.

    float16 would not hold a product that is yet to be scaled.
    """

    def is_rounded(node: Node, depth: int, may_scale: bool = True) -> bool:
        if node.dtype == DType.BFLOAT16:
            return True
        if depth == 0 or node.name in graph.results or not node.dtype.is_float:
            return False
        # What is added before a scale is a zero point's share, which cancels most of the product.
        steps = (_ADD, _MUL) if may_scale else (_ADD,)
        return all(
            (isinstance(x.op, ops.View | ops.Cast) or x.op in steps)
            and is_rounded(x, depth - 1, may_scale and x.op != _ADD)
            for x in graph.users[node.name]
        )

    return DType.BFLOAT16 if is_rounded(matmul, _SCALING_DEPTH) else DType.FLOAT32


class _Lowering:
    """The replacement of one `matmul`. Its product has type `dtype` while scales are yet to be applied."""

    def __init__(self, builder: Builder, target: Target, matmul: Node, dtype: DType) -> None:
        self.builder, self.target, self.matmul, self.dtype = builder, target, matmul, dtype
        self.reader = Reader(builder)

    def lowered(self, a: Node, b: Node, is_constant: bool) -> Node | None:
        if (right := self.reader.read(b)) is None:
            return None
        left = self.reader.read(a)
        if left and (found := self._narrow(left, right)):
            return found
        if not is_constant:
            return None
        if a.dtype.is_half:
            return self._packed(a, right, [])
        # Without tensor cores for 8 bits, the activations' codes are exact in bfloat16.
        if left and self._is_8_bits(left) and (scales := self._outer_scales(left, 1)) is not None:
            is_exact = self._outer_scales(right, 0) is not None
            return (
                self._packed(self.builder.cast(left.codes, DType.BFLOAT16), right, scales)
                if is_exact
                else None
            )
        return None

    def _is_8_bits(self, operand: Dequantization) -> bool:
        codes = operand.codes
        return codes.dtype.is_fp8 or fits(range_of(self.builder, codes), DType.INT8)

    def _outer_scales(self, operand: Dequantization, k_dim: int) -> list[Node] | None:
        """What multiplies the product in the place of the operand's scale, if that is the same along K."""
        if operand.zero or operand.offset:
            return None
        if operand.scale is None:
            return []
        k = operand.scale.shape[k_dim]
        if not isinstance(k, int) or not self.reader.is_even_in_runs(operand.scale, k_dim, k):
            return None
        row, column = axes(self.matmul.shape)
        return [self.builder.view(operand.scale, self.matmul.shape, (row, 0) if k_dim else (0, column))]

    def _narrow(self, left: Dequantization, right: Dequantization) -> Node | None:
        assert isinstance(self.matmul.op, ops.Matmul)
        builder, (k, n), has_wgmma = self.builder, right.codes.shape, self.target.has("tma", "wgmma")
        if left.codes.dtype == right.codes.dtype == DType.FLOAT8_E4M3FN:
            # cuBLASLt wants the output's rows aligned too.
            is_taken = has_wgmma or (self.target.has("fp8") and n % 8 == 0)
            codes = [left.codes, right.codes]
        else:
            are_integers = not (left.codes.dtype.is_float or right.codes.dtype.is_float)
            is_taken = has_wgmma and are_integers and self._is_8_bits(left) and self._is_8_bits(right)
            codes = [builder.cast(x.codes, DType.INT8) for x in (left, right)]
        if not is_taken or k % ALIGNMENT != 0:
            return None
        row_scales, column_scales = self._outer_scales(left, 1), self._outer_scales(right, 0)
        if row_scales is not None and column_scales is not None:
            op = ops.NarrowMatmul(self.matmul.op.fast_accumulation)
            return self._product(op, codes, self.dtype, [*row_scales, *column_scales])
        if not (has_wgmma and codes[0].dtype.is_fp8) or (tables := self._block_scales(left, right)) is None:
            return None
        is_even = right.scale is None or self.reader.is_even_in_runs(right.scale, 1, SCALE_BLOCK)
        return self._product(ops.NarrowMatmul(interleaved=not is_even), [*codes, *tables], self.dtype, [])

    def _block_scales(self, left: Dequantization, right: Dequantization) -> list[Node] | None:
        if left.zero or left.offset or right.zero or right.offset:
            return None
        builder, reader, (m, k), n = self.builder, self.reader, left.codes.shape, right.codes.shape[1]
        a, b = (x.scale or builder.full(1.0, x.codes.shape, DType.FLOAT32) for x in (left, right))
        k_blocks, n_blocks = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
        extents: dict[str, Size] = {
            "_k": k,
            "_block": n_blocks,
            "_run": 2,
            FREE[0]: SCALE_BLOCK // 16,
            FREE[1]: 8,
        }
        column = var("_block") * SCALE_BLOCK + var(FREE[0]) * 16 + var("_run") * 8 + var(FREE[1])
        if reader.varies(b, (var("_k"), column), builder.bounds.with_indices(extents)):
            return None
        if not (reader.is_even_in_runs(a, 1, SCALE_BLOCK) and reader.is_even_in_runs(b, 0, SCALE_BLOCK)):
            return None
        a_shape, b_shape = (m, k_blocks), (n_blocks, 2, k_blocks)
        (row, k_block), (block, run, b_k_block) = axes(a_shape), axes(b_shape)
        first_column = minimum(block * SCALE_BLOCK + run * 8, n - 1)
        return [
            builder.materialize(reader.wide(builder.view(a, a_shape, (row, k_block * SCALE_BLOCK)))),
            builder.materialize(
                reader.wide(builder.view(b, b_shape, (b_k_block * SCALE_BLOCK, first_column)))
            ),
        ]

    def _packed(self, a: Node, weights: Dequantization, row_scales: list[Node]) -> Node | None:
        dtype, scales = self.matmul.dtype, row_scales
        if names_in(*weights.codes.shape):
            return None
        # In float16 the table stays, so that the product is stored in 16 bits.
        if a.dtype == DType.BFLOAT16 and (column_scales := self._outer_scales(weights, 0)) is not None:
            weights, dtype, scales = replace(weights, scale=None), self.dtype, [*scales, *column_scales]
        if (packed := Packer(self.reader, weights, a.dtype).pack()) is None:
            return None
        shape = (a.shape[0], ceil_div(a.shape[1], _K_UNIT) * _K_UNIT)
        self.builder.hint = a.name
        rows = self.builder.view(a, shape, axes(shape), fill=0)
        return self._product(ops.PackedMatmul(packed[0]), [rows, *packed[1]], dtype, scales)

    def _product(self, op: ops.Op, operands: list[Node], dtype: DType, scales: list[Node]) -> Node:
        builder, matmul = self.builder, self.matmul
        product = builder.keep(replace(matmul, op=op, type=replace(matmul.type, dtype=dtype)), operands)
        builder.hint = f"{matmul.name}_scaled"
        for scale in scales:
            product = builder.pointwise("mul", self.reader.wide(product), self.reader.wide(scale))
        return builder.cast(product, matmul.dtype)
