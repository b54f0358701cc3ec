"""The maths of kernels that take packed or block-scaled operands, in ops that can be traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stitch.runtime.quantization import tile_unpacked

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


def _int8pack_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype)) * scales.to(x.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._weight_int4pack_mm.default: _int4pack_mm,
    aten._weight_int8pack_mm.default: _int8pack_mm,
}
