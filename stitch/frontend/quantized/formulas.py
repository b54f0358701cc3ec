"""The maths of kernels that take packed or block-scaled operands, in ops that can be traced."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stitch.frontend.quantized.attention import fp8_attention
from stitch.runtime.quantization import tile_unpacked, unpacked

aten = torch.ops.aten


def spread(scales: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    """One scale for each `block` of a tensor of this `shape`, repeated so that it broadcasts against it."""
    for dim, (step, extent) in enumerate(zip(block, shape, strict=True)):
        if step > 1 and scales.shape[dim] > 1:
            scales = scales.repeat_interleave(step, dim).narrow(dim, 0, extent)
    return scales


def tinygemm_weight(codes: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    """The weight `[n, k]` that unsigned codes of 4 bits stand for, with a table `[k / group, n, 2]`."""
    scales, zeros = (spread(x.t(), (1, group), codes.shape) for x in scales_and_zeros.unbind(-1))
    return (codes.to(scales.dtype) - 8) * scales + zeros


def block_scaled_product(
    x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, block: Sequence[int]
) -> Tensor:
    """`x @ weightᵀ` in float32, for FP8 matrices. `x` has a scale for each row and block of K."""
    left = x.float() * spread(x_scales, (1, block[1]), x.shape)
    return F.linear(left, weight.float() * spread(scales, block, weight.shape))


def _int4pack_mm(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    return F.linear(x, tinygemm_weight(tile_unpacked(packed), group, scales_and_zeros))


def _int4pack_mm_for_cpu(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    """Its weights are `[n, k / 2]` bytes, in blocks of rows whose form depends on the CPU's vectors."""
    rows, depth, vectors = packed.shape[0], x.shape[-1], torch.backends.cpu.get_cpu_capability()
    height = 64 if vectors == "AVX512" else 32
    whole, blocks = rows // height * height, []
    if whole:
        nibbles = unpacked(packed[:whole].view(-1, depth, height // 2), 4).unflatten(-1, (-1, 2))
        # With vectors, a byte has a row from each half of the block, and otherwise two neighbours.
        order = (0, 3, 2, 1) if vectors in ("AVX512", "AVX2") else (0, 2, 3, 1)
        blocks.append(nibbles.permute(order).reshape(whole, depth))
    if whole < rows:
        blocks.append(unpacked(packed[whole:].view(depth, -1), 4).t())
    return F.linear(x, tinygemm_weight(torch.cat(blocks), group, scales_and_zeros))


def _int8pack_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype)) * scales.to(x.dtype)


def _quantized_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    dropout: float = 0.0,
    is_causal: bool = False,
    debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Attention on FP8 operands with a scale for each head of the keys."""
    # Its causal mask ends at the last key, and that of `scaled_dot_product_attention` starts at the first.
    if dropout or (is_causal and q.shape[2] != k.shape[2]):
        return NotImplemented

    def widened(x: Tensor, by: Tensor | None) -> Tensor:
        by = None if by is None else by.repeat_interleave(x.shape[1] // by.shape[1], 1)[..., None, None]
        return (x.float() if by is None else x.float() * by).bfloat16()

    q, k, v = widened(q, q_scale), widened(k, k_scale), widened(v, v_scale)
    # The log-sum-exp is dead code unless the model reads it, and the rest serve only a backward pass.
    scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    result, unused = fp8_attention(q, k, v, None, is_causal, scale, True), [q.new_zeros(0) for _ in range(5)]
    return result, scores.logsumexp(-1), *unused[:2], q.shape[2], k.shape[2], *unused[2:]


def _as_other_integers(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.view(dtype)` between integer types, which is how bytes and words of codes are often read."""
    if x.dtype == dtype:
        return x.clone()
    if any(kind.is_floating_point or kind.is_complex or kind == torch.bool for kind in (x.dtype, dtype)):
        return NotImplemented
    if dtype.itemsize <= x.itemsize:
        return (x if dtype.itemsize == x.itemsize else unpacked(x, 8 * dtype.itemsize)).to(dtype)
    bits, count = 8 * x.itemsize, dtype.itemsize // x.itemsize
    fields = (x.to(dtype) & (2**bits - 1)).unflatten(-1, (-1, count)).unbind(-1)
    return reduce(operator.or_, (field << bits * place for place, field in enumerate(fields)))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._weight_int4pack_mm.default: _int4pack_mm,
    aten._weight_int4pack_mm_for_cpu.default: _int4pack_mm_for_cpu,
    aten._scaled_dot_product_flash_attention.quantized: _quantized_attention,
    aten.view.dtype: _as_other_integers,
    aten._weight_int8pack_mm.default: _int8pack_mm,
}
