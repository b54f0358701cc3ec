"""The floating-point steps by which PyTorch scales sizes and positions, as functions of integers.

A scale is passed as the bits of its float, which rise with it. `cuda/stitch/common/index.cuh` has them too.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

Rounded: TypeAlias = Literal["scale32", "scale64", "scaled32", "scaled64", "scaled_centre32"]


def bits32(scale: Any) -> Any:
    return np.asarray(scale, np.float32).view(np.int32).astype(np.int64)


def bits64(scale: Any) -> Any:
    return np.asarray(scale, np.float64).view(np.int64)


def float32(bits: Any) -> Any:
    return np.asarray(bits).astype(np.int32).view(np.float32)


def float64(bits: Any) -> Any:
    return np.asarray(bits, np.int64).view(np.float64)


def _floor(value: Any) -> Any:
    return np.floor(np.clip(value, -(2.0**62), 2.0**62)).astype(np.int64)


def _scaled_centre32(position: Any, scale: Any) -> Any:
    """The centre is scaled and moved back by a half in one fused multiply-add, then rounded to nearest."""
    moved = np.float32((np.float64(position) + 0.5) * np.float64(float32(scale)) - 0.5)
    return _floor(moved + np.float32(0.5))


ROUNDED: dict[str, Callable[[Any, Any], Any]] = {
    "scale32": lambda top, bottom: bits32(np.float32(top) / np.maximum(np.float32(bottom), np.float32(1))),
    "scale64": lambda top, bottom: bits64(np.float64(top) / np.maximum(np.float64(bottom), 1)),
    "scaled32": lambda position, scale: _floor(np.float32(position) * float32(scale)),
    "scaled64": lambda position, scale: _floor(np.float64(position) * float64(scale)),
    "scaled_centre32": _scaled_centre32,
}
