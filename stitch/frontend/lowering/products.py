"""Matmuls, convolutions, attention and recurrent layers, which stay whole for tuned code to take."""

import math
from collections.abc import Sequence
from typing import Any

from torch.nn.functional import ScalingType

from stitch.frontend.lowering.context import Lowering, UnsupportedError, aten, for_each_dim, lowers
from stitch.frontend.lowering.norms import softmax_or_zeros
from stitch.frontend.quantized.attention import fp8_attention
from stitch.frontend.tracing.recurrent import RECURRENT
from stitch.ir import ops
from stitch.ir.builder import broadcast_shapes, replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Expr, Shape, Size, product
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType


def _batched(b: Lowering, left: Node, right: Node) -> Node:
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    dtype = b.result.dtype
    if depth == 0:
        return b.tensor(0, (*batch, rows, columns), dtype)
    left, right = (
        b.tensor(left, (*batch, rows, depth), dtype),
        b.tensor(right, (*batch, depth, columns), dtype),
    )
    if dtype.is_float and depth != 1:
        return b.matmul(left, right)
    terms = b.apply("mul", b.reshape(left, (*left.shape, 1)), b.reshape(right, (*batch, 1, depth, columns)))
    return b.reshape(b.reduced("sum", terms, [len(batch) + 1]), (*batch, rows, columns))


def _rows(b: Lowering, x: Node) -> Node:
    return b.reshape(x, (product(x.shape[:-1]), x.shape[-1]))


@lowers(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv)
def matmul(b: Lowering, left: Node, right: Node) -> Node:
    if len(right.shape) == 1:
        right = b.reshape(right, (*right.shape, 1))
    return _batched(b, _rows(b, left) if len(right.shape) == 2 or len(left.shape) == 1 else left, right)


@lowers(aten.linear)
def linear(b: Lowering, x: Node, weight: Node, bias: Node | None) -> Node:
    y = _batched(b, _rows(b, x), b.transpose(_rows(b, weight)))
    if bias and len(bias.shape) > 1:
        y = b.reshape(y, b.result.shape)
    return b.apply("add", y, bias, dtype=b.result.dtype) if bias else y


@lowers(aten.addmm.default, aten.baddbmm.default)
def add_product(b: Lowering, addend: Node, left: Node, right: Node, beta: float, alpha: float) -> Node:
    y = _batched(b, left, right)
    if alpha != 1:
        y = b.apply("mul", y, alpha)
    if beta == 0:  # The addend is not read, so a NaN in it does not spread.
        return y
    return b.apply("add", y, addend if beta == 1 else b.apply("mul", addend, beta))


@lowers(aten._int_mm)
def int8_product(b: Lowering, left: Node, right: Node) -> Node:
    if left.shape[-1] in (0, 1):
        return _batched(b, left, right)
    return b.matmul(b.cast(left, DType.INT32), b.cast(right, DType.INT32))


@lowers(aten._scaled_mm)
def scaled_product(
    b: Lowering,
    left: Node,
    right: Node,
    left_scale: Node,
    right_scale: Node,
    bias: Node | None,
    result_scale: Node | None,
    out_dtype: object,
    use_fast_accum: bool,
) -> Node:
    """A product of FP8 matrices. Scales that vary along K multiply the operands, and the others the sums."""
    if result_scale and b.result.dtype.is_fp8:
        raise UnsupportedError("with scale_result, which a CPU and a GPU apply differently")
    (rows, depth), columns = left.shape, right.shape[1]
    if depth == 0:
        raise UnsupportedError("of empty matrices")
    operands, later = [], []
    for x, scale, k in ((left, left_scale, 1), (right, right_scale, 0)):
        x = b.cast(x, DType.FLOAT32)
        if len(scale.shape) != 2:
            scale = b.reshape(scale, replaced((scale.type.numel,) * 2, k, 1))
        if scale.shape[k] == 1:
            later.append(_spread(b, scale, (rows, columns)))
        else:
            x = b.apply("mul", x, _spread(b, scale, x.shape))
        operands.append(x)
    y = b.add(ops.Matmul(use_fast_accum), operands, (rows, columns), DType.FLOAT32)
    for scale in later:
        y = b.apply("mul", y, scale)
    return b.apply("add", y, bias) if bias else y


@lowers(aten._scaled_mm_v2)
def scaled_product_by_recipe(
    b: Lowering,
    left: Node,
    right: Node,
    left_scales: Sequence[Node],
    left_recipes: Sequence[int],
    left_swizzles: object,
    right_scales: Sequence[Node],
    right_recipes: Sequence[int],
    right_swizzles: object,
    bias: Node | None,
    out_dtype: object,
    contraction: Sequence[int],
    use_fast_accum: bool,
) -> Node:
    """`F.scaled_mm`, which lays its block scales out in other ways than `_scaled_mm`."""
    if len(left_scales) != 1 or len(right_scales) != 1 or tuple(contraction) not in ((), (1, 0)):
        raise UnsupportedError("with several levels of scales, or another contraction_dim")

    def along_k(scale: Node, recipe: int, k: int) -> Node:
        if recipe == ScalingType.BlockWise128x128.value:  # K comes first, and is padded.
            scale = b.slice(scale, 0, 0, left.shape[1] // ops.SCALE_BLOCK)
            return b.transpose(scale) if k else scale
        return b.transpose(scale) if recipe == ScalingType.BlockWise1x128.value and not k else scale

    scales = along_k(left_scales[0], left_recipes[0], 1), along_k(right_scales[0], right_recipes[0], 0)
    return scaled_product(b, left, right, *scales, bias, None, out_dtype, use_fast_accum)


def _spread(b: Lowering, scale: Node, shape: Shape) -> Node:
    """Scales at every element that they cover. A dimension has one in all, one each, or one a block."""
    index: list[Size] = []
    for place, count, extent in zip(axes(shape), scale.shape, shape, strict=True):
        if count == 1 or b.example(count) == b.example(extent):
            index.append(0 if count == 1 else place)
        elif b.example(count) == math.ceil(b.example(extent) / ops.SCALE_BLOCK):
            index.append(place // ops.SCALE_BLOCK)
        else:
            raise UnsupportedError(
                f"with scales that are not by tensor, by row or by blocks of {ops.SCALE_BLOCK}"
            )
    return b.view(scale, shape, index)


@lowers(aten.convolution)
def convolution(
    b: Lowering,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: Size,
) -> Node:
    if not x.dtype.is_float or isinstance(groups, Expr):
        raise UnsupportedError("with dynamic groups" if x.dtype.is_float else f"on {x.dtype}")
    rank = len(x.shape)
    steps, margins, gaps, extra = (
        for_each_dim(setting, rank - 2, "window") for setting in (stride, padding, dilation, output_padding)
    )
    op = ops.Convolution(steps, margins, gaps, groups, transposed, extra if transposed else ())
    y = b.add(op, [x, weight], b.result.shape, x.dtype)
    return b.apply("add", y, b.along(bias, 1, rank)) if bias else y


@lowers(aten.scaled_dot_product_attention)
def attention(
    b: Lowering,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    scale: float | Node | None,
    enable_gqa: bool,
    fp8_probabilities: bool = False,
) -> Node:
    """Scaled dot-product attention."""
    width = q.shape[-1]
    if scale is None:
        scale = (
            1 / math.sqrt(width) if isinstance(width, int) else b.apply("rsqrt", width, dtype=DType.FLOAT32)
        )
    if isinstance(scale, Node):
        q, scale = b.cast(b.apply("mul", b.wide(q), scale), q.dtype), 1.0
    batch = b.result.shape[:-2]
    shared = (
        replaced(batch, len(batch) - 1, k.shape[-3]) if enable_gqa and k.shape[-3] == v.shape[-3] else batch
    )

    def by_head(x: Node, leading: Shape, matrix: Shape) -> Node:
        if len(x.shape) > 2 and x.shape[-3] not in (1, leading[-1]):
            x = _repeat_heads(b, x, leading[-1])
        heads = (
            (product(leading[:-1]), leading[-1]) if len(leading) > 1 or enable_gqa else (product(leading), 1)
        )
        return b.reshape(b.expand(x, (*leading, *matrix)), (*heads, *matrix))

    operands = [by_head(x, leading, x.shape[-2:]) for x, leading in ((q, batch), (k, shared), (v, shared))]
    if mask:
        operands.append(by_head(mask, batch, (q.shape[-2], k.shape[-2])))
    op = ops.Attention(float(scale), is_causal, fp8_probabilities=fp8_probabilities)
    if dropout > 0:
        return _attention_with_dropout(b, op, dropout, *operands)
    return b.add(op, operands, (*operands[0].shape[:3], v.shape[-1]), q.dtype)


@lowers(fp8_attention._opoverload)
def attention_in_fp8(
    b: Lowering,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    return attention(b, q, k, v, mask, 0.0, is_causal, scale, enable_gqa, fp8_probabilities=True)


def _repeat_heads(b: Lowering, x: Node, heads: Size) -> Node:
    shape = (*x.shape[:-3], heads, *x.shape[-2:])
    index = axes(shape)
    return b.view(x, shape, (*index[:-3], index[-3] // (heads // x.shape[-3]), *index[-2:]))


def _attention_with_dropout(
    b: Lowering, op: ops.Attention, dropout: float, q: Node, k: Node, v: Node, mask: Node | None = None
) -> Node:
    k, v = (_repeat_heads(b, x, q.shape[1]) for x in (k, v))
    scores = b.apply("mul", b.matmul(b.wide(q), b.transpose(b.wide(k))), op.scale)
    if mask:
        scores = (
            b.where(mask, scores, -math.inf) if mask.dtype == DType.BOOL else b.apply("add", scores, mask)
        )
    if op.causal:
        is_past = b.apply("le", b.positions(scores.shape, 3), b.positions(scores.shape, 2))
        scores = b.where(is_past, scores, -math.inf)
    if dropout == 1:
        return b.tensor(0, b.result.shape, q.dtype)
    is_kept = b.apply("lt", b.draw("uniform", scores.shape, DType.FLOAT32), 1 - dropout)
    weights = b.where(is_kept, b.apply("div", softmax_or_zeros(b, scores), 1 - dropout), 0)
    return b.matmul(b.cast(weights, v.dtype), v)


@lowers(RECURRENT)
def recurrent(
    b: Lowering, projected: Node, initial: Node, weight: Node, bias: Node, cell: Any, reverse: bool
) -> Node:
    return b.add(
        ops.Recurrent(cell, reverse), [projected, initial, weight, bias], b.result.shape, b.result.dtype
    )
