"""Element types, tensor types and size symbols."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import torch

from stitch.ir.symbolic.expr import Shape, Size, product


class DType(StrEnum):
    """An element type, under PyTorch's name for it."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    @classmethod
    def of(cls, dtype: torch.dtype) -> DType:
        """Raises ValueError for a type that the IR lacks."""
        return cls(str(dtype).removeprefix("torch."))

    @cached_property
    def as_torch(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.value)
        return dtype

    @property
    def bits(self) -> int:
        """The width of one element in memory."""
        return 8 * self.as_torch.itemsize

    @cached_property
    def itemsize(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.as_torch.is_floating_point

    @property
    def is_half(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16)

    @property
    def is_fp8(self) -> bool:
        return self in (DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2)

    @property
    def accumulator(self) -> DType:
        """The type in which values of this one are computed and summed."""
        return DType.FLOAT32 if self.is_half or self.is_fp8 else self


@dataclass(frozen=True)
class TensorType:
    """A shape and an element type. How the elements lie in memory is decided by layout assignment."""

    shape: Shape
    dtype: DType

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Symbol:
    """A dynamic size. A build is tuned at `example`, and right from `low` to `high` inclusive.

    The name is a C identifier that does not look like an axis (`i0`, `i1`, ...).
    """

    name: str
    low: int
    high: int
    example: int
