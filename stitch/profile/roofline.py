"""Where a timed step stands under the target's roofline, and what bounds it."""

from stitch.profile import ncu
from stitch.profile.results import Bound, Counters, RooflineClass
from stitch.schedule.plan import Step
from stitch.target.spec import Target

# With less work than this, filling and draining the GPU takes as long as the work.
SHORT_US = 2.0
# A unit this busy, in percent of its peak, is what the kernel waits for.
BUSY = 60.0
LOW_OCCUPANCY = 25.0
# With this percentage of warps stalled on global memory, and no unit busy, latency is the bound.
STALLED = 50.0


def locate(step: Step, us: float, target: Target, counters: Counters | None = None) -> RooflineClass:
    """Classifies a step that took `us`, by its FLOPs and bytes and, if there are any, by NCU's counters."""
    us = max(us, 1e-3)
    memory_us = step.bytes / target.bandwidth * 1e6
    # The floor is the larger of two times, so it exceeds the bytes' time only on the compute roof.
    on_compute_roof = step.flops > 0 and step.floor_us > 1.01 * memory_us
    bound: Bound = "latency" if step.floor_us < SHORT_US else "compute" if on_compute_roof else "memory"
    evidence = [
        f"{step.flops / us / 1e6:.1f} TFLOP/s" if on_compute_roof else f"{step.bytes / us / 1e3:.0f} GB/s"
    ]
    if counters is not None:
        bound, cited = _by_counters(counters, bound)
        evidence += ncu.describe(counters, *cited)
    return RooflineClass(bound=bound, share=step.floor_us / us, evidence=evidence)


def _by_counters(counters: Counters, roof: Bound) -> tuple[Bound, tuple[str, ...]]:
    """The bound that the counters show, and the metrics that are the evidence for it."""

    def percent(name: str) -> float:
        return counters.metrics.get(name, 0.0)

    busiest = max((ncu.DRAM, ncu.L2, ncu.L1), key=percent)
    # A tensor-core loop keeps L1 busy and few warps resident by design.
    if roof == "compute" and percent(ncu.DRAM) < BUSY:
        return "compute", (ncu.TENSOR_PIPE, ncu.DRAM, ncu.OCCUPANCY)
    if percent(busiest) >= BUSY:
        return "memory", (busiest, ncu.WAITING_FOR_MEMORY, ncu.OCCUPANCY)
    has_few_warps = counters.metrics.get(ncu.OCCUPANCY, 100.0) < LOW_OCCUPANCY
    if has_few_warps or percent(ncu.WAITING_FOR_MEMORY) >= STALLED:
        return "latency", (ncu.OCCUPANCY, ncu.WAITING_FOR_MEMORY, ncu.REGISTERS, busiest)
    return roof, (busiest, ncu.WAITING_FOR_MEMORY, ncu.OCCUPANCY)
