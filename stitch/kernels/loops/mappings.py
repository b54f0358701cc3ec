"""The ways to lay threads over a loop nest. The thresholds are fitted to times on an H100."""

import math
from typing import Literal, NamedTuple

from stitch.codegen.cpp import WARP_SIZE, power_of_two, widest_vector
from stitch.ir import ops
from stitch.ir.symbolic.expr import divides
from stitch.kernels.loops.nest import (
    SECTOR_BYTES,
    UNROLLED_PER_THREAD,
    ThreadMapping,
    shared_windows,
)
from stitch.kernels.loops.problem import LoopNestProblem
from stitch.schedule.access_patterns import transposing_pitch

_LOADS_IN_FLIGHT, _BYTES_IN_FLIGHT = 4, 32
# In `gpu_threads`, which counts one full block for each SM.
_RESIDENT = 2.2
_CACHE_LINE_BYTES = 128
# Limits on a thread that takes several windows.
_MOST_TAPS, _MOST_ACCUMULATORS, _MOST_LOADS = 64, 32, 128
_THREADS_PER_HELD_ROW, _MOST_HELD = 16, 16
_LONG_COLUMN = 512


class Offer(NamedTuple):
    """A mapping, with the bottleneck that it `helps` with and `why`."""

    mapping: ThreadMapping
    helps: Literal["memory", "compute", "latency"]
    why: str


def mappings(problem: LoopNestProblem) -> list[Offer]:
    """The mappings worth timing, the likeliest first."""
    usual, cols = min(8, 16 // problem.narrowest), problem.extents[1]
    vectors = _vectors_along_rows if problem.domain.contiguous == "cols" else _vectors_across_rows

    def plain(width: int, scale: float = 1) -> ThreadMapping:
        return vectors(problem, widest_vector([problem.contiguous_extent], width), scale)

    first = plain(usual)
    others: list[Offer] = []
    if cols > 1:
        others += [
            Offer(plain(usual, 2), "latency", "more threads a row"),
            Offer(plain(usual, 0.25), "memory", "fewer threads a row, so that more rows are in flight"),
        ]
    others += [
        Offer(plain(2 * usual), "memory", "more bytes in flight for each thread"),
        Offer(plain(usual // 2), "latency", "narrower vectors, for more threads"),
    ]
    filling: list[Offer] = []
    too_few: list[Offer] = []
    concatenates = _concatenates(problem)
    for x in _several_windows(problem, first.vector_width):
        fills = problem.extents[0] >= x.vector_width * x.windows * problem.gpu_threads // 2
        offer = Offer(x, "compute", "neighbouring windows share their loads")
        (filling if fills and not concatenates else too_few).append(offer)
    apart = [Offer(x, "memory", "several rows in flight") for x in _rows_apart(problem, first)]
    held = [Offer(x, "memory", "each row stays in registers") for x in _rows_held(problem)]
    # Whole vectors serve pointwise work as well, however ragged its lines.
    best_apart = apart[:1] if first.vector_width == 1 or cols > 1 else []
    ragged = [Offer(x, "memory", "a warp reads whole lines") for x in _ragged_columns(problem, first)]
    halved = [Offer(x, "latency", "fewer registers for each thread") for x in _two_warps(problem, first)]
    better = [*filling[:2], *best_apart, *held, *ragged, *halved]
    return [*better, Offer(first, "memory", "16-byte accesses"), *apart, *others, *too_few[-2:]]


def _vectors_along_rows(problem: LoopNestProblem, width: int, scale: float) -> ThreadMapping:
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
    return ThreadMapping(vector_width=width, threads_per_row=count, block_size=count * max(1, 128 // count))


def _vectors_across_rows(problem: LoopNestProblem, width: int, scale: float) -> ThreadMapping:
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
    return ThreadMapping(
        vector_width=width, threads_per_row=threads, block_size=max(256, threads * side_by_side)
    )


def _two_warps(problem: LoopNestProblem, plain: ThreadMapping) -> list[ThreadMapping]:
    """For a norm of 768 or 1024 halves, of which one warp would hold so many that few warps fit in an SM."""
    cols, threads = problem.domain.cols, 2 * WARP_SIZE
    has_one_warp = problem.domain.contiguous == "cols" and plain.threads_per_row == WARP_SIZE
    if not (has_one_warp and problem.writes_rows and isinstance(cols, int) and cols > _MOST_HELD * WARP_SIZE):
        return []
    widths = (width for width in (plain.vector_width, plain.vector_width // 2) if width >= 4)
    whole = [width for width in widths if cols % (width * threads) == 0]
    return [ThreadMapping(width, threads, 2 * threads) for width in whole[:1]]


def _has_ragged_lines(problem: LoopNestProblem, width: int) -> bool:
    """Whether a buffer's contiguous dimension is no whole number of vectors."""
    plan, step = problem.plan, problem.step
    lines = (
        extent
        for name in (*step.reads, *step.writes)
        for extent, stride in zip(problem.graph[name].shape, plan.buffers[name].strides, strict=True)
        if stride == 1 and extent != 1
    )
    return not all(divides(width, extent) for extent in lines)


def _ragged_columns(problem: LoopNestProblem, plain: ThreadMapping) -> list[ThreadMapping]:
    """For long sums of many floats side by side, whose vectors would be loaded an element at a time."""
    rows, cols = problem.extents
    is_large = problem.domain.contiguous == "rows" and rows >= problem.gpu_threads and cols >= _LONG_COLUMN
    is_ragged = problem.narrowest == 4 and _has_ragged_lines(problem, plain.vector_width)
    suits = is_large and is_ragged and not problem.transposes
    return [ThreadMapping(threads_per_row=8, block_size=problem.target.limits.threads)] if suits else []


def _rows_apart(problem: LoopNestProblem, plain: ThreadMapping) -> list[ThreadMapping]:
    """For a large nest whose lines are no whole vectors, the ways for a thread to take several rows."""
    plan, step = problem.plan, problem.step
    is_ragged = plain.vector_width == 1 or _has_ragged_lines(problem, plain.vector_width)
    is_large = problem.extents[0] >= _LOADS_IN_FLIGHT * problem.gpu_threads
    is_plain = plain.threads_per_row == 1 and problem.domain.contiguous != "cols" and not problem.transposes
    if not (is_ragged and is_large and is_plain and problem.extents[1] <= _MOST_TAPS):
        return []
    if shared_windows(plan, step) or transposing_pitch(plan, step) is not None:
        return []
    counts = (count for count in (8, 4, 2, 3) if count * problem.extents[1] <= _MOST_LOADS)
    return [ThreadMapping(windows=count) for count in counts if divides(count, problem.domain.rows)][:2]


def _rows_held(problem: LoopNestProblem) -> list[ThreadMapping]:
    """For a norm over channels that come first: so many threads a row that it is read only once."""
    (rows, cols), nest = problem.extents, problem.domain
    fits = isinstance(nest.cols, int) and 8 <= cols <= _THREADS_PER_HELD_ROW * UNROLLED_PER_THREAD
    if not (problem.writes_rows and fits and nest.contiguous == "rows") or problem.transposes:
        return []
    width = widest_vector([nest.rows], max(1, min(4, 8 // problem.narrowest)))
    threads = min(_THREADS_PER_HELD_ROW, power_of_two(cols / _LOADS_IN_FLIGHT))
    fills = rows * threads >= problem.gpu_threads * width
    return [ThreadMapping(vector_width=width, threads_per_row=threads)] if fills else []


def _concatenates(problem: LoopNestProblem) -> bool:
    """Then each load stands behind a test, and the compiler merges none."""
    return any(isinstance(problem.graph[name].op, ops.Concat) for name in problem.step.nodes)


def _several_windows(problem: LoopNestProblem, widest: int) -> list[ThreadMapping]:
    """The ways for a thread to take several overlapping windows of a line, the most sharing first."""
    if not 1 < problem.extents[1] <= _MOST_TAPS or problem.domain.contiguous == "cols":
        return []
    line = shared_windows(problem.plan, problem.step)
    if line is None or transposing_pitch(problem.plan, problem.step) is not None or problem.transposes:
        return []
    pitch, length = line
    widest = min(widest, 4)
    return [
        ThreadMapping(vector_width=width, windows=windows)
        for windows in (4, 7, 5, 3, 2)
        for width in dict.fromkeys((widest, max(1, widest // 2)))
        if length % windows == 0 and pitch % width == 0 and width * windows <= _MOST_ACCUMULATORS
    ]
