"""Strategies for recurrent layers."""

import math

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size, evaluate_shape, product
from stitch.ir.traits import is_tf32
from stitch.kernels.candidate import KernelCandidate, power_of_two
from stitch.kernels.configs import Loops, ResidentRecurrent, TensorRecurrent
from stitch.schedule.operands import heavy_op_of, heavy_operands
from stitch.schedule.plan import Plan, Step
from stitch.target.spec import Target

_SPARE_REGISTERS = 48
_MAX_TENSOR_HIDDEN = 256
# Clusters cannot use every SM, as each has to lie in one group of them.
_USABLE_SHARE = 0.85


def recurrent_options(plan: Plan, step: Step) -> list[KernelCandidate]:
    heavy_op, sizes = heavy_op_of(plan, step), plan.graph.example_sizes
    _, batch, state = evaluate_shape(heavy_op.shape, sizes)
    rows, hidden = evaluate_shape(heavy_operands(plan, step)[2].shape, sizes)
    assert isinstance(heavy_op.op, ops.Recurrent)
    block = min(1024, max(32, power_of_two(4 * state // heavy_op.op.layers)))
    plain = [
        KernelCandidate(Loops(threads_per_row=team, block_size=block), "latency", f"{team} threads a row")
        for team in (8, 32)
    ]
    tensor = [
        KernelCandidate(strategy, "latency", "several sequences share the weights, on the tensor cores")
        for strategy in tensor_strategies(plan.graph, plan.target, heavy_op, heavy_op.op.layers)
    ]
    if not plan.target.has("clusters") or heavy_op.dtype.itemsize > 4 or heavy_op.op.layers > 1:
        return [*tensor, *plain]

    limits = plan.target.limits

    def fits(cluster: int, team: int) -> bool:
        units = math.ceil(hidden / cluster)
        threads = math.ceil(units * team / 128) * 128
        registers = rows // hidden * 4 * math.ceil(hidden / (4 * team)) + _SPARE_REGISTERS
        return (
            (cluster - 1) * units < hidden
            and threads <= limits.threads
            and registers <= min(limits.thread_registers, limits.registers // threads)
        )

    # The largest cluster with which all sequences run at once, and otherwise the smallest.
    clusters = sorted((8, 4, 2), key=lambda size: max(size * batch, 0.9 * plan.target.sm_count))
    resident = [
        KernelCandidate(
            ResidentRecurrent(cluster_size=cluster, threads_per_unit=team),
            "latency",
            "keeps the weights in registers",
        )
        for cluster in clusters
        for team in (8, 16)
        if fits(cluster, team)
    ]
    return [*tensor, *resident[:3], *plain]


def tensor_strategies(graph: Graph, target: Target, node: Node, layers: int) -> list[TensorRecurrent]:
    """For a stack of `layers` like `node`. Such a stack has none unless all its clusters run at once."""
    sizes = graph.example_sizes
    batch, hidden = evaluate_shape((node.shape[1], graph.operands(node)[2].shape[1]), sizes)
    if (
        not target.has("clusters")
        or hidden > _MAX_TENSOR_HIDDEN
        or not (node.dtype.is_half or is_tf32(graph, node))
    ):
        return []
    found = []
    # Half of the GPU first, which leaves room for a layer that runs the other way.
    for share in (_USABLE_SHARE / 2, _USABLE_SHARE)[layers > 1 :]:
        for units in (32, 16):
            clusters = int(share * target.sm_count) // (math.ceil(hidden / units) * (2 * layers - 1))
            each = math.ceil(max(1, batch) / clusters) if clusters else math.inf
            found += [
                TensorRecurrent(units=units, sequences=math.ceil(each / groups), groups=groups)
                for groups in (1, 2)
                if groups <= each <= 8 * groups
            ]
    return found or [TensorRecurrent(groups=2)] * (layers == 1)


def wavefront_bytes(plan: Plan, step: Step) -> Size:
    """The later layers' projections, and a counter for as many blocks as any strategy has."""
    heavy_op = heavy_op_of(plan, step)
    assert isinstance(heavy_op.op, ops.Recurrent)
    projected, layers = plan.graph.operands(heavy_op)[0], heavy_op.op.layers
    counters = 2 * layers * projected.shape[1] * (_MAX_TENSOR_HIDDEN // 16)
    return 4 * ((layers - 1) * product(projected.shape) + counters) if layers > 1 else 0


def spilled_state_bytes(plan: Plan, step: Step) -> Size:
    """A `RecurrentBlock` of rnn/generic.cuh for each sequence, if one does not fit in shared memory."""
    heavy_op = heavy_op_of(plan, step)
    assert isinstance(heavy_op.op, ops.Recurrent)
    all_rows, hidden = evaluate_shape(plan.graph.operands(heavy_op)[2].shape, {})
    rows = all_rows // heavy_op.op.layers
    block = (2 * hidden + rows + (rows if heavy_op.op.layers > 1 else 1)) * max(4, heavy_op.dtype.itemsize)
    return heavy_op.shape[1] * block if block > plan.target.limits.shared_bytes else 0
