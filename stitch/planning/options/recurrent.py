"""Strategies for recurrent layers."""

import math

from stitch.ir.expr import evaluate_shape
from stitch.planning.operands import anchor_of, anchor_operands
from stitch.planning.options.option import Option, power_of_two
from stitch.planning.plan import Plan, Step
from stitch.planning.strategies import (
    Loops,
    ResidentRecurrent,
)
from stitch.planning.tiles import (
    REGISTERS,
)

_SPARE_REGISTERS = 48


def recurrent_options(plan: Plan, step: Step) -> list[Option]:
    anchor, sizes = anchor_of(plan, step), plan.graph.example_sizes
    _, batch, state = evaluate_shape(anchor.shape, sizes)
    rows, hidden = evaluate_shape(anchor_operands(plan, step)[2].shape, sizes)
    block = min(1024, max(32, power_of_two(4 * state)))
    plain = [Option(Loops(team=team, block=block), "latency", f"{team} threads a row") for team in (8, 32)]
    if not plan.machine.is_hopper or anchor.dtype.itemsize > 4:
        return plain

    def fits(cluster: int, team: int) -> bool:
        units = math.ceil(hidden / cluster)
        threads = math.ceil(units * team / 128) * 128
        registers = rows // hidden * 4 * math.ceil(hidden / (4 * team)) + _SPARE_REGISTERS
        return (
            (cluster - 1) * units < hidden and threads <= 1024 and registers <= min(255, REGISTERS // threads)
        )

    # The largest cluster with which all sequences run at once, and otherwise the smallest.
    clusters = sorted((8, 4, 2), key=lambda size: max(size * batch, 0.9 * plan.machine.sm_count))
    resident = [
        Option(ResidentRecurrent(cluster=cluster, team=team), "latency", "keeps the weights in registers")
        for cluster in clusters
        for team in (8, 16)
        if fits(cluster, team)
    ]
    return [*resident[:3], *plain]
