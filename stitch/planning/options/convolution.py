"""Strategies for convolutions."""

import math

from stitch.planning.access import is_direct
from stitch.planning.boxes import box_problem, rank_boxes
from stitch.planning.operands import anchor_of
from stitch.planning.options.matmul import tile_options, tile_problem
from stitch.planning.options.option import Option
from stitch.planning.plan import Plan, Step

_BOXES_TRIED = 5


def convolution_options(plan: Plan, step: Step) -> list[Option]:
    if is_direct(anchor_of(plan, step)):
        assert step.domain is not None
        problem = box_problem(plan.graph, anchor_of(plan, step), step.domain)
        return [
            Option(strategy, "memory", f"a block takes {math.prod(strategy.box)} places at a time")
            for _, strategy in rank_boxes(problem, plan.machine)[:_BOXES_TRIED]
        ]
    tiled = tile_problem(plan, step)
    assert tiled is not None, f"{step.name} was placed where the copy engine cannot read it"
    return tile_options(tiled, plan.machine)
