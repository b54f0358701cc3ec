"""How a step moves through memory: where it reads in one order and writes in another, or reads twice.

Kernels choose their thread mappings by these. Each is found by evaluating an address at the example sizes.
"""

from typing import NamedTuple

import numpy as np

from stitch.ir import ops
from stitch.ir.access import COL, ROW, reduced_index, trace
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, dot, evaluate, evaluate_over, names_in
from stitch.schedule.fusion.loop_nest import grid_bounds
from stitch.schedule.plan import FusedPlan, FusedStep

# Elements this far apart still share sectors.
_NEAR = 2
# A longer run of neighbours coalesces no better.
_LONG_RUN = 256


class Transposition(NamedTuple):
    """Rows that lie `pitch` apart are neighbours `in_reading`, or else in writing, in runs of `run`."""

    pitch: Size
    run: int
    in_reading: bool


def transposition(plan: FusedPlan, step: FusedStep) -> Transposition | None:
    """As `transposing_pitch`, with how far the neighbours go on."""
    if (found := _transposed_access(plan, step)) is None:
        return None
    pitch, address, in_reading = found
    lines = evaluate(step.loop_nest.rows // pitch, plan.graph.example_sizes)
    return Transposition(pitch, _run(plan, address, ROW, pitch, lines), in_reading)


def transposing_pitch(plan: FusedPlan, step: FusedStep) -> Size | None:
    """In a loop nest that transposes, how many rows apart lie those that are neighbours on its other side.

    That side is the largest read, or else the largest write. For `x.T` with `x` of 64 by 100, rows follow
    the result, and those 64 apart read neighbours in `x`.
    """
    found = _transposed_access(plan, step)
    return found and found[0]


def _transposed_access(plan: FusedPlan, step: FusedStep) -> tuple[Size, Size, bool] | None:
    """The pitch, the address on that side, and whether it is a read's."""
    graph, nest = plan.graph, step.loop_nest
    if nest.contiguous == "cols" or evaluate(nest.rows, graph.example_sizes) < 2:
        return None
    result = graph[step.writes[0]]
    pitches = [*plan.buffers[result.name].strides, *result.shape]
    read = _largest_read(plan, step, result) if nest.cols == 1 else None
    for address, is_read in ((read, True), (_largest_write(plan, step), False)):
        if address is not None and _moved(plan, address, ROW, 1) > _NEAR:
            near = (pitch for pitch in pitches if 0 < _moved(plan, address, ROW, pitch) <= _NEAR)
            return next(((pitch, address, is_read) for pitch in near), None)
    return None


def writes_transposed(plan: FusedPlan, step: FusedStep) -> bool:
    """Whether a loop nest that reads along its columns writes along its rows, or the other way round."""
    nest, address = step.loop_nest, _largest_write(plan, step)
    if address is None or nest.contiguous == "none" or COL not in names_in(address):
        return False
    along, against = (COL, ROW) if nest.contiguous == "cols" else (ROW, COL)
    return 0 < _moved(plan, address, against, 1) <= _NEAR < _moved(plan, address, along, 1)


def columns_between_rows(plan: FusedPlan, step: FusedStep) -> dict[str, int]:
    """For each result of an epilogue that runs down the columns, how many columns lie between two rows.

    That is 1 for a convolution's channels-first result, and 2 after a pixel shuffle by 2.
    """
    found = {}
    for name, index in step.epilogue.indices.items():
        if isinstance(plan.graph[name].op, ops.Scatter):
            continue
        address = dot(index, plan.buffers[name].strides)
        below = _moved(plan, address, ROW, 1)
        if below in (2, 4) and _moved(plan, address, COL, below - 1) == below - 1:
            found[name] = below
        elif 0 < below < _moved(plan, address, COL, 1):
            found[name] = 1
    return found


def overlapping_windows(plan: FusedPlan, step: FusedStep) -> tuple[int, int] | None:
    """How many rows apart lie those whose reductions read the same elements, and how many make a line.

    For a pool of size 3 and stride 1 along 50 pixels of 8 channels, stored channels-last, that is (8, 48).
    """
    graph, nest = plan.graph, step.loop_nest
    reduction = next((graph[name] for name in nest.indices if isinstance(graph[name].op, ops.Reduce)), None)
    if reduction is None or not isinstance(nest.cols, int):
        return None
    if (address := _largest_read(plan, step, reduction)) is None:
        return None
    dims = list(zip(nest.indices[reduction.name], graph[reduction.inputs[0]].shape, strict=True))
    taps, pitch = {_moved(plan, address, COL, col) for col in range(1, nest.cols)} - {0}, 1
    # From the innermost dimension of the rows outwards.
    for _ in dims:
        extent = next((extent for at, extent in dims if _moved(plan, at, ROW, pitch)), None)
        if not isinstance(extent, int):
            return None
        if _moved(plan, address, ROW, pitch) in taps:
            return pitch, extent
        pitch *= extent
    return None


def adjacent_columns(plan: FusedPlan, step: FusedStep) -> int:
    """How many of a row's first columns its first reduction reads side by side.

    For a group norm of a channels-last image, those are the channels of a group.
    """
    reductions = (plan.graph[name] for name in step.loop_nest.indices)
    address = _largest_read(plan, step, next(x for x in reductions if isinstance(x.op, ops.Reduce)))
    cols = evaluate(step.loop_nest.cols, plan.graph.example_sizes)
    return min(cols, _LONG_RUN) if address is None else _run(plan, address, COL, 1, cols)


def _run(plan: FusedPlan, address: Size, axis: str, step: Size, count: int) -> int:
    """For how many of `count` steps along `axis` the `address` moves to its neighbour, up to a long run."""
    at = np.arange(max(1, min(count, _LONG_RUN)))
    origin = {**plan.graph.example_sizes, ROW: 0, COL: 0}
    addresses = np.broadcast_to(
        evaluate_over(address, {**origin, axis: at * evaluate(step, origin)}), at.shape
    )
    return int(np.argmax(np.append(addresses - addresses[0] != at, True)))


def _moved(plan: FusedPlan, address: Size, axis: str, distance: Size) -> int:
    """How far `address` moves when the grid's first point moves by `distance` along `axis`."""
    origin = {**plan.graph.example_sizes, ROW: 0, COL: 0}
    return abs(evaluate(address, {**origin, axis: evaluate(distance, origin)}) - evaluate(address, origin))


def _largest_read(plan: FusedPlan, step: FusedStep, result: Node) -> Size | None:
    """The address at which `result` reads the largest of its buffers, unless data decides it."""
    graph, nest, sizes = plan.graph, step.loop_nest, plan.graph.example_sizes
    bounds = grid_bounds(graph, nest.rows, nest.cols)
    reads = trace(graph, result, nest.indices[result.name], bounds, lambda x: x.name in step.reads)
    if not reads:
        return None
    node, index = max(reads, key=lambda read: evaluate(read[0].type.nbytes, sizes))
    address = dot(index, plan.buffers[node.name].strides)
    return None if names_in(address) - {ROW, COL, *sizes} else address


def _largest_write(plan: FusedPlan, step: FusedStep) -> Size | None:
    """The address at which a loop nest writes the largest of its buffers, unless that is a scatter's."""
    graph = plan.graph
    node = max((graph[x] for x in step.writes), key=lambda x: evaluate(x.type.nbytes, graph.example_sizes))
    if isinstance(node.op, ops.Scatter):
        return None
    index = step.loop_nest.indices[node.name]
    if isinstance(node.op, ops.Reduce):
        index = reduced_index(node.op, index)
    return dot(index, plan.buffers[node.name].strides)
