"""Decides whether a scan's step can also compute pointwise values from its result.

    cumsum(x.flip(1), 1).flip(1) * 2        one step, which reads x and writes the product backwards

The grid's rows are the scan's lines. Each element of a result must read one of the scan's own.
"""

from collections.abc import Callable, Sequence

from stitch.ir import ops
from stitch.ir.access import trace
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate, product
from stitch.ir.symbolic.index import Index, axes, compose, over
from stitch.schedule.fusion.loop_nest import grid_bounds, grid_index
from stitch.schedule.plan import LoopNest

# The passes around a smaller one cost little, and its few threads would compute them slowly.
_MIN_ELEMENTS = 2**16


def is_fusing_scan(graph: Graph, node: Node) -> bool:
    """Whether `node` is a scan whose step computes its input, and may have an epilogue."""
    is_scan = isinstance(node.op, ops.Scan) and len(node.inputs) == 1
    return is_scan and evaluate(node.type.numel, graph.example_sizes) >= _MIN_ELEMENTS


def scan_grid(graph: Graph, scan: Node) -> LoopNest:
    """The grid of `scan` alone."""
    assert isinstance(scan.op, ops.Scan)
    dim, shape = scan.op.dim, scan.shape
    others = [other for other in range(len(shape)) if other != dim]
    rows = product(shape[other] for other in others)
    index = grid_index(shape, others, [dim], grid_bounds(graph, rows, shape[dim]))
    return LoopNest(rows=rows, cols=shape[dim], indices={scan.name: index}, contiguous="cols")


def find_scan_epilogue(
    graph: Graph, members: Sequence[Node], results: Sequence[Node], in_memory: Callable[[str], bool]
) -> LoopNest | None:
    """The grid on which the scan that leads `members` gives all of `results`. A lone scan has none."""
    scan, grid = members[0], scan_grid(graph, members[0])
    if len(members) == 1 or any(isinstance(x.op, ops.Reduce | ops.Scatter) for x in members):
        return None
    indices, inlined = dict(grid.indices), {member.name for member in members[1:]}
    for result in (result for result in results if result is not scan):
        if (
            read := _own_inverse(graph, scan, result, lambda x: in_memory(x.name) and x.name not in inlined)
        ) is None:
            return None
        indices[result.name] = compose(read, indices[scan.name], grid_bounds(graph, grid.rows, grid.cols))
    return grid.model_copy(update={"indices": indices})


def _own_inverse(graph: Graph, scan: Node, result: Node, in_memory: Callable[[Node], bool]) -> Index | None:
    """Where `result` reads `scan`, if that is one place and leads back, as the same place or a flip does."""
    own, bounds = axes(scan.shape), over(graph.bounds, scan.shape)
    if result.shape != scan.shape:
        return None
    reads = [
        at for x, at in trace(graph, result, own, bounds, lambda x: x is scan or in_memory(x)) if x is scan
    ]
    is_inside = len(reads) == 1 and all(map(bounds.within, reads[0], scan.shape))
    return (
        reads[0] if is_inside and compose(reads[0], reads[0], bounds) == compose(own, own, bounds) else None
    )
