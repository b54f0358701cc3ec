"""Strategies for loop nests, scans and sorts."""

import math

from stitch.ir import ops
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.kernels.candidate import KernelCandidate, power_of_two, widest_vector
from stitch.kernels.configs import Loops
from stitch.schedule.access_patterns import overlapping_windows, transposing_pitch, writes_against_lanes
from stitch.schedule.operands import heavy_op_of, heavy_operands
from stitch.schedule.plan import Plan, Step

_WARP = 32
_TURNS = 4
_HELD_TURNS = 16
_SECTOR_BYTES = 32
_LINE_BYTES = 128
_WINDOW_TAPS, _MOST_SUMS, _NARROWEST_PITCH = 64, 32, 8


def loop_options(plan: Plan, step: Step) -> list[KernelCandidate]:
    domain = step.domain
    assert domain is not None
    rows, cols = evaluate_shape((domain.rows, domain.cols), plan.graph.example_sizes)
    narrowest = min(plan.graph[name].dtype.itemsize for name in (*step.reads, *step.writes))
    extent = {"rows": domain.rows, "cols": domain.cols, "none": 1}[domain.lanes]
    usual = min(8, 16 // narrowest)
    threads = 1024 * plan.target.sm_count
    transposes = writes_against_lanes(plan, step)

    def along(vector: int, scale: float) -> Loops:
        chunks = math.ceil(cols / vector)
        team: float = chunks if chunks <= 1024 else 512
        if transposes and chunks <= 8 * _HELD_TURNS:
            # A warp then has many rows, whose results lie side by side.
            team = min(chunks, max(2, chunks / _HELD_TURNS * 2))
        elif chunks <= _WARP * _TURNS:
            # One warp needs no barrier, and several loads in flight keep memory busy.
            is_large = rows * chunks >= _TURNS * threads
            team = min(chunks, max(4, chunks / _TURNS) if is_large else _WARP)
        team = min(1024, power_of_two(team * scale))
        return Loops(vector_width=vector, threads_per_row=team, block_size=max(team, 128))

    def across(vector: int, scale: float) -> Loops:
        is_small = rows * cols <= 2 * _TURNS * threads * vector and cols > _WARP
        if transposes:
            team = min(cols, _WARP // 2)
        else:
            team = min(cols // (2 if is_small else 8), threads * vector // max(rows, 1))
        # A block's rows lie side by side: whole lines of them where bandwidth counts, and else one sector.
        width = math.ceil((_SECTOR_BYTES if is_small else _LINE_BYTES) / (vector * narrowest))
        team = min(power_of_two(team * scale), (512 if is_small else 256) // min(width, 8))
        return Loops(vector_width=vector, threads_per_row=team, block_size=max(256, team * min(width, 8)))

    def loops(vector: int, scale: float = 1) -> Loops:
        return (along if domain.lanes == "cols" else across)(widest_vector([extent], vector), scale)

    found = [
        KernelCandidate(loops(usual), "memory", "16-byte accesses"),
        KernelCandidate(loops(2 * usual), "memory", "more bytes in flight for each thread"),
        KernelCandidate(loops(usual // 2), "latency", "narrower vectors, for more threads"),
    ]
    if cols > 1:
        found[1:1] = [
            KernelCandidate(loops(usual, 2), "latency", "more threads a row"),
            KernelCandidate(
                loops(usual, 0.25), "memory", "fewer threads a row, so that more rows are in flight"
            ),
        ]
    if 1 < cols <= _WINDOW_TAPS and domain.lanes != "cols":
        shared = _sharing_windows(plan, step, widest_vector([extent], usual))
        fills = [x for x in shared if rows >= x.vector_width * x.windows * threads // 2]
        few = [x for x in shared if x not in fills]
        why = "neighbouring windows share their loads"
        found = [
            *(KernelCandidate(x, "compute", why) for x in fills[:2]),
            *found,
            *(KernelCandidate(x, "compute", why) for x in few[-2:]),
        ]
    return found


def _sharing_windows(plan: Plan, step: Step, vector: int) -> list[Loops]:
    """The ways for a thread to take several windows of a line, the most sharing first."""
    line = overlapping_windows(plan, step)
    if line is None or transposing_pitch(plan, step) is not None or writes_against_lanes(plan, step):
        return []
    pitch, length = line
    if pitch < _NARROWEST_PITCH:  # A warp's accesses would no longer fill their sectors.
        return []
    return [
        Loops(vector_width=lanes, windows=windows)
        for windows in (4, 7, 5, 3, 2)
        for lanes in dict.fromkeys((min(vector, 4), max(1, min(vector, 4) // 2)))
        if length % windows == 0 and pitch % lanes == 0 and lanes * windows <= _MOST_SUMS
    ]


def sequential_options(plan: Plan, step: Step) -> list[KernelCandidate]:
    heavy_op, operand = heavy_op_of(plan, step), heavy_operands(plan, step)[0]
    shape = evaluate_shape(heavy_op.shape, plan.graph.example_sizes)
    assert isinstance(heavy_op.op, ops.Scan | ops.Argsort)
    length = shape[heavy_op.op.dim]
    has_many_lines = math.prod(shape) >= 64 * plan.target.sm_count * length
    along = min(1024, power_of_two(length / 4))
    is_across = isinstance(heavy_op.op, ops.Scan) and operand.strides[heavy_op.op.dim] != 1 and has_many_lines
    teams = (1, along) if is_across else (min(along, 256), along)
    return [
        KernelCandidate(
            Loops(threads_per_row=team, block_size=max(team, 128)), "memory", f"{team} threads a line"
        )
        for team in teams
    ]
