"""Strategies for loop nests, scans and sorts."""

import math

from stitch.ir import ops
from stitch.ir.expr import evaluate_shape
from stitch.planning.operands import anchor_of, anchor_operands
from stitch.planning.options.option import Option, power_of_two, widest_vector
from stitch.planning.plan import Plan, Step
from stitch.planning.strategies import (
    Loops,
)


def loop_options(plan: Plan, step: Step) -> list[Option]:
    domain = step.domain
    assert domain is not None
    rows, cols = evaluate_shape((domain.rows, domain.cols), plan.graph.example_sizes)
    narrowest = min(plan.graph[name].dtype.itemsize for name in (*step.reads, *step.writes))
    extent = {"rows": domain.rows, "cols": domain.cols, "none": 1}[domain.lanes]
    usual = min(8, 16 // narrowest)
    threads = 1024 * plan.machine.sm_count

    def loops(vector: int, team_scale: float = 1) -> Loops:
        vector = widest_vector([extent], vector)
        if domain.lanes == "cols":
            chunks = math.ceil(cols / vector)
            team = chunks if chunks <= 1024 else 512
        else:
            team = min(32, cols // 8, threads * vector // max(rows, 1))
        team = min(1024 if domain.lanes == "cols" else 64, power_of_two(team * team_scale))
        return Loops(vector=vector, team=team, block=max(team, 256 if domain.lanes != "cols" else 128))

    found = [
        Option(loops(usual), "memory", "16-byte accesses"),
        Option(loops(2 * usual), "memory", "more bytes in flight for each thread"),
        Option(loops(usual // 2), "latency", "narrower vectors, for more threads"),
    ]
    if cols > 1:
        found.append(
            Option(loops(usual, 0.25), "memory", "fewer threads a row, so that more rows are in flight")
        )
        found.append(Option(loops(usual, 2), "latency", "more threads a row"))
    return found


def sequential_options(plan: Plan, step: Step) -> list[Option]:
    anchor, operand = anchor_of(plan, step), anchor_operands(plan, step)[0]
    shape = evaluate_shape(anchor.shape, plan.graph.example_sizes)
    assert isinstance(anchor.op, ops.Scan | ops.Argsort)
    length = shape[anchor.op.dim]
    has_many_lines = math.prod(shape) >= 64 * plan.machine.sm_count * length
    along = min(1024, power_of_two(length / 4))
    is_across = isinstance(anchor.op, ops.Scan) and operand.strides[anchor.op.dim] != 1 and has_many_lines
    teams = (1, along) if is_across else (min(along, 256), along)
    return [
        Option(Loops(team=team, block=max(team, 128)), "memory", f"{team} threads a line") for team in teams
    ]
