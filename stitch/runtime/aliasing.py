"""Refuses a mutated input that aliases another, since a build assumes that none does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import torch
from torch import Tensor

from stitch.artifact.manifest import TensorSpec
from stitch.errors import UsageError

# A tensor's shape and strides, in bytes, with its element as the last dimension.
_Footprint: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]


def check_aliasing(inputs: Sequence[Tensor], specs: Sequence[TensorSpec], mutated: Sequence[int]) -> None:
    ranges = [_byte_range(tensor) for tensor in inputs]
    for position in mutated:
        tensor, (start, end) = inputs[position], ranges[position]
        if not tensor.is_contiguous() and any(
            n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise UsageError(
                f"The model writes to input {specs[position].name}, which is an expanded view.",
                "Pass a clone.",
            )
        for other, (other_start, other_end) in enumerate(ranges):
            if (
                other != position
                and max(start, other_start) < min(end, other_end)
                and _overlap(_footprint(tensor), _footprint(inputs[other]), other_start - start)
            ):
                written, read = specs[position].name, specs[other].name
                raise UsageError(
                    f"The model writes to input {written}, which shares memory with {read}.",
                    "Pass a clone of one of them.",
                )


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + (tensor.nbytes if tensor.is_contiguous() else _span(_footprint(tensor)))


def _footprint(tensor: Tensor) -> _Footprint:
    return (*tensor.shape, tensor.itemsize), (*(stride * tensor.itemsize for stride in tensor.stride()), 1)


def _span(footprint: _Footprint) -> int:
    return 1 + sum((extent - 1) * stride for extent, stride in zip(*footprint, strict=True))


@lru_cache(maxsize=256)
def _overlap(first: _Footprint, second: _Footprint, gap: int) -> bool:
    """Whether they share a byte. Interleaved views, such as `cache[:, 0]` and `cache[:, 1]`, do not."""
    if gap < 0:
        return _overlap(second, first, -gap)
    taken = torch.zeros(max(_span(first), gap + _span(second)), dtype=torch.bool, device="cpu")
    taken.as_strided(*first).fill_(True)
    return bool(taken.as_strided(*second, gap).any())
