"""Buffers that start out as junk, between redzones that show a stray write."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

REDZONE_BYTES = 4096
# Keeps the alignment of PyTorch's allocator.
_SHIFT_BYTES = 512
# As any float type these bytes are NaN, so a stray read spoils the result too.
JUNK = 0xFF


class RedzoneBuffer:
    """Memory filled with junk, with a redzone on each side.

    Under a sanitizer, `bare` buffers have neither: junk would count as written, and a redzone as valid.
    """

    def __init__(self, nbytes: int, device: torch.device, bare: bool = False) -> None:
        self._nbytes = nbytes
        self._start = 0 if bare else REDZONE_BYTES
        self._memory = torch.empty(nbytes + 2 * self._start, dtype=torch.uint8, device=device)
        if not bare:
            self._memory.fill_(JUNK)

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, bare: bool = False
    ) -> tuple["RedzoneBuffer", Tensor]:
        guarded = cls(math.prod(shape) * dtype.itemsize, device, bare)
        return guarded, guarded.tensor(shape, dtype)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        strides = [math.prod(shape[dim + 1 :]) or 1 for dim in range(len(shape))]
        return self._memory.new_empty(0, dtype=dtype).set_(self.storage(), 0, shape, strides)

    def shift(self) -> None:
        """Starts afresh at another address in the same memory. The buffer must not be bare."""
        self._start = REDZONE_BYTES + (_SHIFT_BYTES if self._start == REDZONE_BYTES else 0)
        self._memory.fill_(JUNK)

    def storage(self) -> torch.UntypedStorage:
        """The memory between the redzones, as a storage that starts there."""
        inner: torch.UntypedStorage = self._memory.untyped_storage()[self._start : self._start + self._nbytes]
        return inner

    def elements(self, dtype: torch.dtype) -> Tensor:
        usable = self._nbytes // dtype.itemsize * dtype.itemsize
        return self._memory[self._start : self._start + usable].view(dtype)

    def strided(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Tensor:
        elements = self.elements(dtype)
        return elements.as_strided(tuple(shape), tuple(strides), elements.storage_offset() + offset)

    def damage(self) -> str:
        """Where a redzone has changed, or nothing."""
        before = (self._memory[: self._start] != JUNK).nonzero()
        after = (self._memory[self._start + self._nbytes :] != JUNK).nonzero()
        if len(after):
            return f"{int(after[0])} bytes past the end"
        return f"{self._start - int(before[-1])} bytes before the start" if len(before) else ""


def same_bits(left: Tensor, right: Tensor) -> bool:
    """Bitwise equality. Unlike `torch.equal`, it holds for NaN, and between the host and a GPU."""
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[left.dtype.itemsize]
    return torch.equal(left.view(integers), right.view(integers).to(left.device))
