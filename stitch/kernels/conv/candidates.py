"""Strategies for convolutions."""

import math
from dataclasses import replace

from stitch.ir.access import is_direct
from stitch.kernels.candidate import KernelCandidate
from stitch.kernels.conv.direct_tiles import rank_direct_tiles
from stitch.kernels.gemm.candidates import tile_options, tile_problem
from stitch.kernels.gemm.tiles import MANY_EPILOGUE_WARPS, rank_tiles
from stitch.schedule.access_patterns import columns_between_rows
from stitch.schedule.fusion.direct_convolution import fused_problem
from stitch.schedule.operands import heavy_op_of
from stitch.schedule.plan import Plan, Step

_BOXES_TRIED = 5


def convolution_options(plan: Plan, step: Step) -> list[KernelCandidate]:
    if is_direct(heavy_op_of(plan, step)):
        assert step.domain is not None
        problem = fused_problem(plan.graph, heavy_op_of(plan, step), step.domain)
        problem = replace(problem, channels_first=bool(columns_between_rows(plan, step)))
        return [
            KernelCandidate(strategy, "memory", f"a block takes {math.prod(strategy.tile)} places at a time")
            for _, strategy in rank_direct_tiles(problem, plan.target)[:_BOXES_TRIED]
        ]
    tiled = tile_problem(plan, step)
    assert tiled is not None, f"{step.name} was placed where the copy engine cannot read it"
    found = tile_options(tiled, plan.target)
    # Many epilogue warps are as fast as few where the epilogue is light, and the model cannot see its weight.
    best = found[0].strategy
    if getattr(best, "epilogue_warps", None) and (
        wider := best.model_copy(update={"epilogue_warps": MANY_EPILOGUE_WARPS})
    ) in rank_tiles(tiled, plan.target):
        found.insert(0, replace(found[0], strategy=wider))
    return found
