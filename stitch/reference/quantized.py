"""The values of the operands that quantised kernels read: codes with block scales, and packed weights."""

import torch
from torch import Tensor

from stitch.ir.ops import SCALE_BLOCK
from stitch.ir.packed_weights import DOUBLED_E2M1, STRIP, Tiling, WeightFormat

# Rounding to this step errs as `_scaled_mm` does on an H100: by 0.44 of 2^-14 for the root of each term.
_FP8_SUM_STEP = 0.44 * 12**0.5 * 2**-14


def block_scaled(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a `NarrowMatmul`, each times its scales."""
    k, n = b.shape
    column = torch.arange(n, device=b.device)
    by_column = b_scales[column // SCALE_BLOCK, column // 8 % 2].T
    return (
        a * a_scales.repeat_interleave(SCALE_BLOCK, 1)[:, :k],
        b * by_column.repeat_interleave(SCALE_BLOCK, 0)[:k],
    )


def as_fp8_sums(product: Tensor, terms: int) -> Tensor:
    """`product` with the error of FP8 tensor cores that add `terms` at a time, which follows its row's size.

    An element that cancels errs as much as the others. That shows where an activation then saturates those.
    """
    size = product.square().mean(1, keepdim=True).sqrt()
    step = size * (_FP8_SUM_STEP * terms**0.5)
    return torch.where((step > 0) & step.isfinite(), (product / step).round() * step, product)


def unpacked(
    form: WeightFormat, k: int, dtype: torch.dtype, codes: Tensor, table: Tensor | None = None
) -> Tensor:
    """The weights `[k, n]` of a `PackedMatmul`, with their padding columns, computed in `dtype`."""
    n = STRIP * codes.shape[1]
    if form.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    if form.codes == "e2m1":
        codes = codes.new_tensor([*DOUBLED_E2M1, *(-x for x in DOUBLED_E2M1)], dtype=dtype)[codes.int()]
    values = _untiled(codes.to(dtype), form.code_tiling(k, n)).reshape(-1, form.group_size, n)
    if table is not None:
        columns = _untiled(table.to(dtype), form.table_tiling(k, n)).reshape(-1, 1, n, form.table_columns)
        scale, shift = columns[..., 0], 0 if form.shift == "scale" else columns[..., 1]
        values = (
            (values - form.centre) * scale + shift if form.shift == "offset" else (values - shift) * scale
        )
    return values.reshape(-1, n)[:k]


def attention_operands(q: Tensor, k: Tensor, v: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The q, k and v of a `NarrowAttention`, with a head of each for every query head."""
    in_order = v.unflatten(3, (-1, 4, 2, 2)).transpose(4, 5).flatten(3).mT[:, :, : k.shape[2]]
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, in_order))
    return q * scales[..., 0, None, None], k, v * scales[..., 1, None, None]


def _untiled(tiled: Tensor, tiling: Tiling) -> Tensor:
    return tiled.reshape(tiling.permuted).permute(tiling.inverse)
