"""Lays a broadcast value, such as a table of RoPE's angles, in the order of the step that reads it."""

from stitch.ir import ops
from stitch.ir.access import is_heavy_op
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import row_major, steps_along
from stitch.ir.symbolic.expr import evaluate
from stitch.ir.symbolic.index import axes, compose, over
from stitch.schedule.layout.assign import Placement


def order_tables(placement: Placement, roots: set[str]) -> None:
    """A table is written once and read many times, so its writer is the one to transpose."""
    graph, orders, sizes = placement.graph, placement.layouts.orders, placement.graph.example_sizes
    fixed = {*placement.pinned, *placement.inside, *placement.inside.values()}
    for table in map(graph.__getitem__, roots - fixed):
        if is_heavy_op(table) or isinstance(table.op, ops.Reduce) or not graph.users[table.name]:
            continue
        line = _inlined_from(graph, table, roots)
        operand, reader = line[-1], graph.users[line[-1].name][0]
        if evaluate(operand.type.numel, sizes) < 2 * evaluate(table.type.numel, sizes):
            continue
        if not isinstance(reader.op, ops.Pointwise | ops.Cast | ops.Attention):
            continue
        order = row_major(operand) if is_heavy_op(reader) else orders[reader.name]
        index, bounds = axes(operand.shape), over(graph.bounds, operand.shape)
        for node in line[:0:-1]:
            if isinstance(node.op, ops.View):
                index = compose(node.op.index, index, bounds)
        moves = [steps_along(at, operand.shape, sizes) for at in index]
        # Each of the table's dimensions goes where the innermost of the reader's that moves it is.
        ranks = [max((rank for rank, dim in enumerate(order) if steps[dim]), default=-1) for steps in moves]
        moved = iter(sorted((dim for dim in orders[table.name] if ranks[dim] >= 0), key=ranks.__getitem__))
        orders[table.name] = tuple(next(moved) if ranks[dim] >= 0 else dim for dim in orders[table.name])


def _inlined_from(graph: Graph, table: Node, roots: set[str]) -> list[Node]:
    """`table`, its first user, and so on while they are computed where they are used."""
    line = [table]
    while (user := graph.users[line[-1].name][0]).name not in roots:
        if not isinstance(user.op, ops.View | ops.Cast | ops.Pointwise):
            break
        line.append(user)
    return line
