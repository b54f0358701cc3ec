"""Strategies for matmuls."""

import itertools
import math
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import is_normed
from stitch.ir.symbolic.expr import Size, ceil_div, divides, evaluate, evaluate_shape
from stitch.ir.traits import is_tf32
from stitch.kernels.candidate import KernelCandidate
from stitch.kernels.configs import (
    CublasLtGemm,
    PersistentGemm,
    SlidingConvolution,
    SplitKGemm,
    TiledGemm,
)
from stitch.kernels.gemm.library_epilogue import match_library_epilogue
from stitch.kernels.gemm.skinny_tiles import skinny_tiles
from stitch.kernels.gemm.tiles import FEW_ROWS, Line, Problem, blocks_an_sm, rank_tiles
from stitch.schedule.access_patterns import columns_between_rows
from stitch.schedule.operands import heavy_op_of, product_operands
from stitch.schedule.plan import Plan, Step
from stitch.schedule.roofline import pointwise_instructions
from stitch.target.architectures import MAX_TENSOR_CORE_K
from stitch.target.spec import Target

_LIBRARY_ALGORITHMS = 6
_TILES_TRIED = 6
_MANY_ROWS = 2048
_MAX_HALO = 64
_GROWTH = 4
_TF32_LIBRARY_LEAD, _LARGE_RESULT = 0.3, 2**24
_TRANSPOSING_WORK = 20


def tile_problem(plan: Plan, step: Step) -> Problem | None:
    """The matmul at the example sizes, if our Hopper kernels can take it."""
    matmul, (a, b) = heavy_op_of(plan, step), product_operands(plan, step)
    if (
        not plan.target.has("tma", "wgmma")
        or not (matmul.dtype.is_half or is_tf32(plan.graph, matmul))
        or a.shape[0] != 1
    ):
        return None
    for operand in (a, b.transposed):
        pitch = operand.row_pitch(plan.graph.bounds)
        if pitch is None or not operand.is_aligned or not divides(16 // operand.itemsize, pitch):
            return None
    assert step.domain is not None
    m, n, k = evaluate_shape((a.shape[1], b.shape[2], a.shape[2]), plan.graph.example_sizes)
    work = pointwise_instructions(plan.graph, step.nodes) // max(m * n, 1)
    most_rows, most_cols = (plan.graph.bounds.interval(size)[1] for size in (a.shape[1], b.shape[2]))
    if isinstance(matmul.op, ops.Matmul) and m <= FEW_ROWS:
        most_rows = m  # More than a few go to another kernel.
    may_grow = most_rows * most_cols > _GROWTH * m * n
    if not isinstance(matmul.op, ops.Convolution):
        if k > MAX_TENSOR_CORE_K:
            return None
        work += _TRANSPOSING_WORK * bool(columns_between_rows(plan, step))
        return (
            Problem(m, n, k, a.itemsize, step.domain.window, work=work, may_grow=may_grow)
            if m and n
            else None
        )
    kernel = evaluate_shape(plan.graph[matmul.inputs[1]].shape[2:], {})
    outputs = evaluate(matmul.shape[-1], plan.graph.example_sizes)
    halo = (kernel[-1] - 1) * matmul.op.dilation[-1]
    line = Line(outputs, kernel[-1], halo) if matmul.op.stride[-1] == 1 and 0 < halo <= _MAX_HALO else None
    return Problem(max(m, 1), n, k, a.itemsize, step.domain.window, math.prod(kernel), line, work, may_grow)


def tiles_by_rows(plan: Plan, step: Step, tuned: TiledGemm) -> list[tuple[int, TiledGemm]]:
    """Kernels for the whole range of a dynamic row count, each with the most rows that it takes.

    `tuned` serves the rows near the example, and the analytical model chooses for the others.
    """
    problem = tile_problem(plan, step)
    assert problem is not None, f"our kernels cannot take {step.name}"
    low, high = plan.graph.bounds.interval(product_operands(plan, step)[0].shape[1])
    limits = [FEW_ROWS, max(high, FEW_ROWS + 1)]
    if problem.m <= tuned.tile_m < FEW_ROWS:
        limits.insert(0, tuned.tile_m)
    variants = []
    for above, limit in itertools.pairwise([0, *limits]):
        if max(low, above + 1) <= min(high, limit):
            typical = replace(problem, m=min(high, limit, _MANY_ROWS), may_grow=True)
            variants.append(
                (limit, tuned if above < problem.m <= limit else rank_tiles(typical, plan.target)[0])
            )
    return variants


def matmul_options(plan: Plan, step: Step) -> list[KernelCandidate]:
    library = [
        KernelCandidate(CublasLtGemm(algorithm=rank), "compute", f"cuBLASLt's suggestion number {rank + 1}")
        for rank in range(_LIBRARY_ALGORITHMS)
    ]
    problem = tile_problem(plan, step)
    if problem is None:
        return library
    own = tile_options(problem, plan.target)
    if _library_leads(plan, step, problem):
        return [library[0], *own[:3], *library[1:], *own[3:]]
    late, normed = _feeds_a_heavy_op(plan, step), is_normed(heavy_op_of(plan, step))
    few = [
        KernelCandidate(tiles, "memory", "streams the weights with short ends")
        for tiles in skinny_tiles(problem, plan.target, late, normed)
    ]
    return [*few, *own[:3], library[0], *own[3:], *library[1:3]]


def _library_leads(plan: Plan, step: Step, problem: Problem) -> bool:
    # Where the result's rows are off 16-byte boundaries, the library falls back on kernels for older GPUs.
    if problem.m <= FEW_ROWS or problem.n * problem.itemsize % 16:
        return False
    has_epilogue = match_library_epilogue(plan, step) is not None
    if problem.itemsize == 2:
        return has_epilogue
    # In TF32 it leads only over many tiles, and there by more than a pass over a deep product costs.
    second_pass_us = 2e6 * problem.m * problem.n * problem.itemsize / plan.target.bandwidth
    is_deep = second_pass_us < _TF32_LIBRARY_LEAD * step.floor_us
    return problem.m * problem.n >= _LARGE_RESULT and (has_epilogue or is_deep)


def partials_bytes(plan: Plan, step: Step, tiles: SplitKGemm) -> Size:
    (a, b), problem = product_operands(plan, step), tile_problem(plan, step)
    assert problem is not None
    takes_only_few = not problem.taps and problem.m <= FEW_ROWS
    rows = FEW_ROWS if takes_only_few else ceil_div(a.shape[1], 16) * 16
    return 4 * tiles.split_k * rows * ceil_div(b.shape[2], tiles.tile_n) * tiles.tile_n


def normed_rows_bytes(plan: Plan, step: Step) -> Size:
    """For the kernels that read a fused norm's result from memory."""
    heavy_op = plan.heavy_op(step)
    if heavy_op is None or not is_normed(heavy_op):
        return 0
    return ceil_div(plan.graph[heavy_op.inputs[0]].type.nbytes, 256) * 256


def _feeds_a_heavy_op(plan: Plan, step: Step) -> bool:
    """A small kernel that came next would have its own loads held up by those of the one after it."""
    following = plan.steps[plan.steps.index(step) + 1 :][:1] if step in plan.steps else ()
    return any(map(plan.heavy_op, following))


def tile_options(problem: Problem, target: Target) -> list[KernelCandidate]:
    """The model's best. The best of each family comes early, as the model is least sure between them."""
    ranked = rank_tiles(problem, target)
    leaders = {
        (tiles.name, blocks_an_sm(tiles) > 1, getattr(tiles, "epilogue_warps", 0)): tiles
        for tiles in reversed(ranked)
    }.values()
    in_order = list(dict.fromkeys([*ranked[:2], *sorted(leaders, key=ranked.index), *ranked]))
    found = []
    for tiles in in_order[:_TILES_TRIED]:
        if isinstance(tiles, PersistentGemm):
            found.append(KernelCandidate(tiles, "compute", "hides each tile's epilogue behind the next tile"))
        elif isinstance(tiles, SlidingConvolution):
            found.append(KernelCandidate(tiles, "memory", "loads each pixel once for the taps along a line"))
        elif isinstance(tiles, SplitKGemm):
            found.append(
                KernelCandidate(tiles, "memory", "gives every SM a large tile and a part of the depth")
            )
        elif blocks_an_sm(tiles) > 1:
            found.append(KernelCandidate(tiles, "memory", "one block's epilogue runs beside another's loads"))
        else:
            found.append(KernelCandidate(tiles, "memory", "splits the work so that every SM streams weights"))
    return found
