"""How a step moves through memory: where it reads in one order and writes in another, or reads twice.

Kernels choose their thread layout by these. Each is found by evaluating an address at the example sizes, so
it may guide speed, but nothing that a result depends on.
"""

from stitch.ir import ops
from stitch.ir.access import COL, ROW, reduced_index, trace
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, dot, evaluate, names_in
from stitch.ir.symbolic.index import Index
from stitch.schedule.fusion.loop_nest import grid_bounds
from stitch.schedule.plan import FusedPlan, FusedStep

# Elements this far apart still share sectors.
_NEAR = 2


def transposing_pitch(plan: FusedPlan, step: FusedStep) -> Size | None:
    """How many rows apart lie those that the largest read, or else the largest write, holds side by side."""
    graph, domain = plan.graph, step.domain
    if domain is None or domain.lanes != "rows" or evaluate(domain.rows, graph.example_sizes) < 2:
        return None
    result = graph[step.writes[0]]
    pitches = [*plan.buffers[result.name].strides, *result.shape]
    for address in (_read_address(plan, step) if domain.cols == 1 else None, _write_address(plan, step)):
        if address is not None and _moved(plan, address, ROW, 1) > _NEAR:
            return next((pitch for pitch in pitches if 0 < _moved(plan, address, ROW, pitch) <= _NEAR), None)
    return None


def writes_against_lanes(plan: FusedPlan, step: FusedStep) -> bool:
    """Whether a nest that reads along its columns writes along its rows, or the other way round."""
    domain, address = step.domain, _write_address(plan, step)
    if domain is None or address is None or domain.lanes == "none" or COL not in names_in(address):
        return False
    along, against = (COL, ROW) if domain.lanes == "cols" else (ROW, COL)
    return 0 < _moved(plan, address, against, 1) <= _NEAR < _moved(plan, address, along, 1)


def columns_between_rows(plan: FusedPlan, step: FusedStep) -> dict[str, int]:
    """For each result of an epilogue that runs down the columns, how many columns lie between two rows."""
    assert step.domain is not None
    found = {}
    for name, place in step.domain.places.items():
        if isinstance(plan.graph[name].op, ops.Scatter):
            continue
        address = dot(place, plan.buffers[name].strides)
        below = _moved(plan, address, ROW, 1)
        if below in (2, 4) and _moved(plan, address, COL, below - 1) == below - 1:
            found[name] = below
        elif 0 < below < _moved(plan, address, COL, 1):
            found[name] = 1
    return found


def _moved(plan: FusedPlan, address: Size, index: str, distance: Size) -> int:
    origin = {**plan.graph.example_sizes, ROW: 0, COL: 0}
    return abs(evaluate(address, {**origin, index: evaluate(distance, origin)}) - evaluate(address, origin))


def overlapping_windows(plan: FusedPlan, step: FusedStep) -> tuple[int, int] | None:
    """How many rows apart lie those whose reductions read the same elements, and how many make a line."""
    graph, domain = plan.graph, step.domain
    assert domain is not None
    reduction = next((graph[name] for name in domain.places if isinstance(graph[name].op, ops.Reduce)), None)
    if reduction is None or not isinstance(domain.cols, int):
        return None
    terms, place = graph[reduction.inputs[0]], domain.places[reduction.name]
    address = _largest_read(plan, step, reduction, place)
    if address is None:
        return None
    taps, pitch = {_moved(plan, address, COL, col) for col in range(1, domain.cols)} - {0}, 1
    for _ in place:
        extent = next(
            (n for at, n in zip(place, terms.shape, strict=True) if _moved(plan, at, ROW, pitch)), None
        )
        if not isinstance(extent, int):
            return None
        if _moved(plan, address, ROW, pitch) in taps:
            return pitch, extent
        pitch *= extent
    return None


def _read_address(plan: FusedPlan, step: FusedStep) -> Size | None:
    assert step.domain is not None
    return _largest_read(plan, step, plan.graph[step.writes[0]], step.domain.places[step.writes[0]])


def _largest_read(plan: FusedPlan, step: FusedStep, result: Node, place: Index) -> Size | None:
    graph, domain, sizes = plan.graph, step.domain, plan.graph.example_sizes
    assert domain is not None
    bounds = grid_bounds(graph, domain.rows, domain.cols)
    reads = trace(graph, result, place, bounds, lambda x: x.name in step.reads)
    if not reads:
        return None
    node, index = max(reads, key=lambda read: evaluate(read[0].type.nbytes, sizes))
    address = dot(index, plan.buffers[node.name].strides)
    return None if names_in(address) - {ROW, COL, *sizes} else address


def _write_address(plan: FusedPlan, step: FusedStep) -> Size | None:
    graph = plan.graph
    node = max((graph[x] for x in step.writes), key=lambda x: evaluate(x.type.nbytes, graph.example_sizes))
    if step.domain is None or isinstance(node.op, ops.Scatter):
        return None
    place = step.domain.places[node.name]
    index = reduced_index(node.op, place) if isinstance(node.op, ops.Reduce) else place
    return dot(index, plan.buffers[node.name].strides)
