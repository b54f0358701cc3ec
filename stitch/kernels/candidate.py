"""A strategy with its reason, and the arithmetic that all kinds share."""

import math
from dataclasses import dataclass
from typing import Literal

from stitch.ir.symbolic.expr import Size, divides
from stitch.kernels.configs import Strategy


@dataclass(frozen=True)
class KernelCandidate:
    strategy: Strategy
    helps: Literal["memory", "compute", "latency"]
    why: str


def widest_vector(extents: list[Size], limit: int) -> int:
    """The largest power of two up to `limit` that divides every one of `extents`."""
    return next(v for v in (16, 8, 4, 2, 1) if v <= limit and all(divides(v, extent) for extent in extents))


def power_of_two(count: float) -> int:
    return 1 << (max(1, math.ceil(count)) - 1).bit_length()
