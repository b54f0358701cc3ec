"""What the profilers found. Times are in microseconds."""

from typing import Literal, TypeAlias

from pydantic import BaseModel

Bound: TypeAlias = Literal["memory", "compute", "latency"]


class KernelLaunch(BaseModel):
    """A kernel, copy or memset on the device, with the step whose NVTX range launched it."""

    step: str
    name: str
    us: float


class Timeline(BaseModel):
    """What Nsys saw. `launches` come from a call without a CUDA graph, and the rest from an ordinary call.

    `gap_us` is the part of `span_us` in which the device ran nothing. Memsets count as copies.
    """

    launches: list[KernelLaunch]
    span_us: float
    gap_us: float
    kernels: int
    copies: int
    copy_us: float
    syncs: int


class Counters(BaseModel):
    """NCU's counters for the longest kernel of a step. Metrics have NCU's names and base units."""

    kernel: str
    grid: str
    block: str
    metrics: dict[str, float]


class Profile(BaseModel):
    """What both profilers found. `skipped` says why one gave nothing, by its name.

    In a build, the profile is of the code after round `round`, and the steps in `superseded` changed later.
    """

    timeline: Timeline | None = None
    counters: dict[str, Counters] = {}
    skipped: dict[str, str] = {}
    round: int | None = None
    superseded: list[str] = []

    def current_counters(self, step: str) -> Counters | None:
        return None if step in self.superseded else self.counters.get(step)


class RooflineClass(BaseModel):
    """A step under the roofline. `share` is its floor over its time, and `bound` rests on `evidence`."""

    bound: Bound
    share: float
    evidence: list[str]
