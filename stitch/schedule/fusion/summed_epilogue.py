"""Decides whether a depthwise convolution's step can also sum a result over each image, as a squeeze does.

    y = silu(conv(x));  m = y.sum((2, 3)) / n        one step, which stores y and m

A thread adds up the pixels that it has just stored. What follows the sum is computed once for each channel.
"""

from collections.abc import Callable, Sequence

from stitch.ir import ops
from stitch.ir.access import reach, trace
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.index import axes, over, reshaped
from stitch.passes.lower.conv_grouped import squeezed_convolution
from stitch.schedule.fusion.epilogue import find_epilogue
from stitch.schedule.fusion.loop_nest import grid_bounds, grid_index
from stitch.schedule.plan import GemmEpilogue


def find_grouped_epilogue(
    graph: Graph, members: Sequence[Node], results: Sequence[Node], in_memory: Callable[[Node], bool]
) -> GemmEpilogue | None:
    """The epilogue of the convolution with groups that leads `members`. It lacks the `results` of a sum."""
    conv, sums = members[0], [member for member in members if isinstance(member.op, ops.Reduce)]
    if len(sums) > 1 or (sums and squeezed_convolution(graph, sums[0]) is not conv):
        return None

    def follows_the_sum(result: Node) -> bool:
        return bool(sums) and sums[0].name in reach(graph, [result.name], lambda x: in_memory(graph[x]))[0]

    pixels = [result for result in results if not follows_the_sum(result)]
    found = find_epilogue(graph, conv, pixels, in_memory) if pixels else None
    # A tile holds only some of the groups, so a column cannot read another.
    if found is None or found.column_window > 1:
        return None
    if not sums:
        return found
    are_own = all(_reads_own_sum(graph, x, sums[0], conv, in_memory) for x in results if x not in pixels)
    return found if are_own and _sums_stored_pixels(graph, sums[0], conv, found, in_memory) else None


def _sums_stored_pixels(
    graph: Graph, total: Node, conv: Node, epilogue: GemmEpilogue, in_memory: Callable[[Node], bool]
) -> bool:
    """Whether each term of `total` needs only what the thread of that pixel and channel has stored."""
    rank, own = len(conv.shape), axes(conv.shape)
    on_grid = grid_index(
        conv.shape, (0, *range(2, rank)), [1], grid_bounds(graph, epilogue.rows, epilogue.cols)
    )

    def stops(node: Node) -> bool:
        return node is conv or node.name in epilogue.indices or in_memory(node)

    return all(
        in_memory(node)
        or (at == own and node.shape == conv.shape and epilogue.indices.get(node.name) == on_grid)
        for node, at in trace(graph, total, own, over(graph.bounds, conv.shape), stops)
    )


def _reads_own_sum(
    graph: Graph, result: Node, total: Node, conv: Node, in_memory: Callable[[Node], bool]
) -> bool:
    """Whether `result` has one element for each of `total`, in the same order, and reads no pixel."""
    if result is total:
        return True
    if result.type.numel != total.type.numel or isinstance(result.op, ops.Scatter):
        return False
    bounds = over(graph.bounds, total.shape)
    index = reshaped(result.shape, total.shape, bounds)
    reads = trace(graph, result, index, bounds, lambda x: x is total or x is conv or in_memory(x))
    return all(in_memory(node) or (node is total and at == axes(total.shape)) for node, at in reads)
