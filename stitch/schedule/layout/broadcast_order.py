"""Lays a broadcast value, such as a table of RoPE's angles, in the memory order of the step that reads it.

Such a table is written once and read many times, so its writer is the one to transpose.
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import is_heavy_op
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import Order, row_major, steps_along
from stitch.ir.symbolic.expr import evaluate
from stitch.ir.symbolic.index import axes, compose, over
from stitch.schedule.layout.assign import Placement


def order_broadcasts(placement: Placement, materialized: set[str]) -> Placement:
    """`placement`, with a new order for each materialised table whose layout nothing else decides."""
    graph, layouts, sizes = placement.graph, placement.layouts.copy(), placement.graph.example_sizes
    free = materialized - {*placement.forced, *placement.overwrites, *placement.overwrites.values()}
    # The last comes first, as a table's reader may be a table too.
    for table in (node for node in reversed(graph.nodes) if node.name in free):
        if is_heavy_op(table) or isinstance(table.op, ops.Reduce) or not graph.users[table.name]:
            continue
        chain = _inlined_chain(graph, table, materialized)
        operand, reader = chain[-1], graph.users[chain[-1].name][0]
        is_broadcast = evaluate(operand.type.numel, sizes) >= 2 * evaluate(table.type.numel, sizes)
        if is_broadcast and isinstance(reader.op, ops.Pointwise | ops.Cast | ops.AttentionLike):
            read_order = row_major(operand) if is_heavy_op(reader) else layouts.orders[reader.name]
            layouts.orders[table.name] = _order_as_read(graph, chain, layouts.orders[table.name], read_order)
    return replace(placement, layouts=layouts)


def _inlined_chain(graph: Graph, table: Node, materialized: set[str]) -> list[Node]:
    """`table`, its first user, and so on while they are computed where they are used."""
    chain = [table]
    while (user := graph.users[chain[-1].name][0]).name not in materialized:
        if not isinstance(user.op, ops.View | ops.Cast | ops.Pointwise):
            break
        chain.append(user)
    return chain


def _order_as_read(graph: Graph, chain: list[Node], order: Order, read_order: Order) -> Order:
    """The `order` of the first in `chain`, rearranged for a reader of the last that goes in `read_order`."""
    shape = chain[-1].shape
    index, bounds = axes(shape), over(graph.bounds, shape)
    for node in reversed(chain[1:]):
        if isinstance(node.op, ops.View):
            index = compose(node.op.index, index, bounds)
    moves = [steps_along(at, shape, graph.example_sizes) for at in index]
    # Each of the table's dimensions goes where the innermost of the reader's that moves it is.
    ranks = [max((rank for rank, dim in enumerate(read_order) if steps[dim]), default=-1) for steps in moves]
    moved = iter(sorted((dim for dim in order if ranks[dim] >= 0), key=ranks.__getitem__))
    return tuple(next(moved) if ranks[dim] >= 0 else dim for dim in order)
