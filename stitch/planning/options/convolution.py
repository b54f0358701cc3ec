"""Strategies for convolutions."""

from stitch.planning.options.matmul import tile_options, tile_problem
from stitch.planning.options.option import Option
from stitch.planning.plan import Plan, Step


def convolution_options(plan: Plan, step: Step) -> list[Option]:
    problem = tile_problem(plan, step)
    assert problem is not None, f"{step.name} was placed where the copy engine cannot read it"
    return tile_options(problem, plan.machine)
