"""What a measurement gives."""

from pydantic import BaseModel

ConfidenceInterval = tuple[float, float]


class Ratio(BaseModel):
    """The median over rounds of one time divided by another, with a 95% interval."""

    median: float
    interval: ConfidenceInterval


class TimeComparison(BaseModel):
    """Whole calls of several candidates in one interleaved run. Each `speedup` is over the first of them.

    A clearly slower candidate leaves early, and has fewer `samples`. `us` follows from the ratios.
    """

    us: list[float]
    speedups: list[Ratio]
    samples: list[list[float]]


class ReferenceKernel(BaseModel):
    """A kernel of the eager model: its launches in one call, and their total time."""

    name: str
    launches: int
    us: float
