"""The generic kernel: pointwise work, reductions, gathers and scatters, as one loop nest."""

import math
from functools import cached_property
from typing import Literal, Self

from stitch.codegen.cpp import WARP_SIZE, power_of_two, widest_vector
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size, divides
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.loops.nest import (
    SECTOR_BYTES,
    UNROLLED_PER_THREAD,
    ThreadMapping,
    nest_members,
    shared_windows,
)
from stitch.kernels.problem import KernelProblem
from stitch.schedule.access_patterns import transposing_pitch, writes_transposed
from stitch.schedule.operands import whole_buffer
from stitch.schedule.plan import FusedPlan, FusedStep, LoopNest

_LOADS_IN_FLIGHT, _BYTES_IN_FLIGHT = 4, 32
# In `gpu_threads`, which counts one full block for each SM.
_RESIDENT = 2.2
_CACHE_LINE_BYTES = 128
# Limits on a thread that takes several windows.
_MOST_TAPS, _MOST_ACCUMULATORS = 64, 32


class LoopNestProblem(KernelProblem):
    """A step with no heavy op: `rows` by `cols` iterations, with any reductions over the columns.

    The operands are the buffers that it reads.
    """

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        if plan.heavy_op(step) or step.members:
            return None
        return cls(plan, step, tuple(whole_buffer(plan, name) for name in step.reads))

    @property
    def domain(self) -> LoopNest:
        return self.step.loop_nest

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """The rows and columns at the example sizes."""
        return self.at_example((self.domain.rows, self.domain.cols))

    @property
    def contiguous_extent(self) -> Size:
        """The extent that vectors divide."""
        return {"rows": self.domain.rows, "cols": self.domain.cols, "none": 1}[self.domain.contiguous]

    @cached_property
    def narrowest(self) -> int:
        """The bytes of the smallest element that it reads or writes."""
        return min(self.graph[name].dtype.itemsize for name in (*self.step.reads, *self.step.writes))

    @cached_property
    def transposes(self) -> bool:
        return writes_transposed(self.plan, self.step)

    @property
    def gpu_threads(self) -> int:
        """How many threads fill the GPU."""
        return self.target.limits.threads * self.target.sm_count


@register
class Loops(Kernel[LoopNestProblem]):
    """`threads_per_row` threads share each row of the nest, and take `vector_width` elements at a time.

    A thread may take several rows, or `windows`: neighbours where they overlap, as a pool's do.
    """

    name: str = "loops"
    vector_width: int = 1
    threads_per_row: int = 1
    block_size: int = 256
    windows: int = 1

    problem_type = LoopNestProblem
    header = "loops.cuh"

    @classmethod
    def candidates(cls, problem: LoopNestProblem) -> list[KernelCandidate]:
        usual, cols = min(8, 16 // problem.narrowest), problem.extents[1]
        mapping = _vectors_along_rows if problem.domain.contiguous == "cols" else _vectors_across_rows

        def candidate(
            width: int, scale: float, helps: Literal["memory", "latency"], why: str
        ) -> KernelCandidate:
            strategy = mapping(problem, widest_vector([problem.contiguous_extent], width), scale)
            return KernelCandidate(strategy, helps, why)

        found = [candidate(usual, 1, "memory", "16-byte accesses")]
        if cols > 1:
            found += [
                candidate(usual, 2, "latency", "more threads a row"),
                candidate(usual, 0.25, "memory", "fewer threads a row, so that more rows are in flight"),
            ]
        found += [
            candidate(2 * usual, 1, "memory", "more bytes in flight for each thread"),
            candidate(usual // 2, 1, "latency", "narrower vectors, for more threads"),
        ]
        filling: list[KernelCandidate] = []
        too_few: list[KernelCandidate] = []
        for strategy in _several_windows(problem, widest_vector([problem.contiguous_extent], usual)):
            fills = problem.extents[0] >= strategy.vector_width * strategy.windows * problem.gpu_threads // 2
            sharing = KernelCandidate(strategy, "compute", "neighbouring windows share their loads")
            (filling if fills else too_few).append(sharing)
        apart = [
            KernelCandidate(x, "memory", "several rows in flight")
            for x in _rows_apart(problem, found[0].strategy)
        ]
        is_narrow = widest_vector([problem.contiguous_extent], usual) == 1
        first = apart[:1] if is_narrow else []
        return [*filling[:2], *first, found[0], *apart, *found[1:], *too_few[-2:]]

    @classmethod
    def safest(cls, problem: LoopNestProblem) -> Self:
        return cls()

    def reason(self, problem: LoopNestProblem) -> str:
        if not problem.fused:
            return "a copy into the layout needed"
        return f"{problem.fused} in one kernel, so that nothing between them is stored"

    def emit(self, problem: LoopNestProblem, body: Body) -> str:
        mapping = ThreadMapping(self.vector_width, self.threads_per_row, self.block_size, self.windows)
        return body.source([self.header], nest_members(body, mapping), "LoopsStep<Body>")


def _vectors_along_rows(problem: LoopNestProblem, width: int, scale: float) -> Loops:
    """For contiguous rows, as in a layer norm. `scale` multiplies the threads that would suit a row."""
    (rows, cols), most = problem.extents, problem.target.limits.threads
    vectors = math.ceil(cols / width)
    # Two loads in flight keep memory busy, but a problem that the GPU holds at once is quickest with one.
    is_resident = rows * vectors <= _RESIDENT * problem.gpu_threads
    threads: float = vectors / (1 if is_resident else max(2, _BYTES_IN_FLIGHT // (width * problem.narrowest)))
    if problem.transposes and vectors <= 8 * UNROLLED_PER_THREAD:
        # A warp then has many rows, whose results lie side by side.
        threads = min(vectors, max(2, vectors / UNROLLED_PER_THREAD * 2))
    elif threads > most:
        threads = most // 2
    elif vectors <= WARP_SIZE * _LOADS_IN_FLIGHT and not is_resident:
        # One warp needs no barrier, and several loads in flight keep memory busy.
        is_large = rows * vectors >= _LOADS_IN_FLIGHT * problem.gpu_threads
        threads = min(vectors, max(4, vectors / _LOADS_IN_FLIGHT) if is_large else WARP_SIZE)
    threads = min(most, threads * scale)
    count = power_of_two(threads) if threads <= WARP_SIZE else WARP_SIZE * math.ceil(threads / WARP_SIZE)
    return Loops(vector_width=width, threads_per_row=count, block_size=count * max(1, 128 // count))


def _vectors_across_rows(problem: LoopNestProblem, width: int, scale: float) -> Loops:
    """For rows that lie side by side, as in pointwise work or a sum over the batch."""
    rows, cols = problem.extents
    is_small = rows * cols <= 2 * _LOADS_IN_FLIGHT * problem.gpu_threads * width and cols > WARP_SIZE
    if problem.transposes:
        threads = min(cols, WARP_SIZE // 2)
    else:
        threads = min(cols // (2 if is_small else 8), problem.gpu_threads * width // max(rows, 1))
    # A block's rows cover a cache line where bandwidth counts, and else one sector.
    covered = SECTOR_BYTES if is_small else _CACHE_LINE_BYTES
    side_by_side = min(8, math.ceil(covered / (width * problem.narrowest)))
    threads = min(power_of_two(threads * scale), (512 if is_small else 256) // side_by_side)
    return Loops(vector_width=width, threads_per_row=threads, block_size=max(256, threads * side_by_side))


def _rows_apart(problem: LoopNestProblem, plain: Kernel[LoopNestProblem]) -> list[Loops]:
    """For a large nest whose lines are no whole vectors, the ways for a thread to take several rows."""
    assert isinstance(plain, Loops)
    plan, step = problem.plan, problem.step
    lines = (
        extent
        for name in (*step.reads, *step.writes)
        for extent, stride in zip(problem.graph[name].shape, plan.buffers[name].strides, strict=True)
        if stride == 1 and extent != 1
    )
    is_ragged = plain.vector_width == 1 or not all(divides(plain.vector_width, extent) for extent in lines)
    is_large = problem.extents[0] >= _LOADS_IN_FLIGHT * problem.gpu_threads
    is_plain = plain.threads_per_row == 1 and problem.domain.contiguous != "cols" and not problem.transposes
    if not (is_ragged and is_large and is_plain and problem.extents[1] <= _MOST_TAPS):
        return []
    if shared_windows(plan, step) or transposing_pitch(plan, step) is not None:
        return []
    return [Loops(windows=count) for count in (4, 8, 2, 3) if divides(count, problem.domain.rows)][:2]


def _several_windows(problem: LoopNestProblem, widest: int) -> list[Loops]:
    """The ways for a thread to take several overlapping windows of a line, the most sharing first."""
    if not 1 < problem.extents[1] <= _MOST_TAPS or problem.domain.contiguous == "cols":
        return []
    line = shared_windows(problem.plan, problem.step)
    if line is None or transposing_pitch(problem.plan, problem.step) is not None or problem.transposes:
        return []
    pitch, length = line
    widest = min(widest, 4)
    return [
        Loops(vector_width=width, windows=windows)
        for windows in (4, 7, 5, 3, 2)
        for width in dict.fromkeys((widest, max(1, widest // 2)))
        if length % windows == 0 and pitch % width == 0 and width * windows <= _MOST_ACCUMULATORS
    ]
