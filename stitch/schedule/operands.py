"""A step's anchor operands, as they lie in the plan's buffers."""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import columns_last, strided_operands
from stitch.ir.graph import Node
from stitch.ir.layout import Strided, strided
from stitch.ir.symbolic.expr import product
from stitch.schedule.plan import Plan, Step


def heavy_op_of(plan: Plan, step: Step) -> Node:
    heavy_op = plan.heavy_op(step)
    assert heavy_op is not None, f"{step.name} is a loop nest"
    return heavy_op


def heavy_operands(plan: Plan, step: Step) -> list[Strided]:
    """Those of a matmul are `[batch, rows, columns]`."""
    graph, heavy_op = plan.graph, heavy_op_of(plan, step)
    views = []
    for operand in strided_operands(graph, heavy_op):
        base = operand if operand.name in step.reads else graph[operand.inputs[0]]
        strides = plan.buffers[base.name].strides
        view = strided(operand, base, strides, graph.bounds, matrix=isinstance(heavy_op.op, ops.Matmul))
        assert view is not None, f"{operand.name} was placed where {heavy_op.name} cannot read it"
        views.append(view)
    return views


def product_operands(plan: Plan, step: Step) -> tuple[Strided, Strided]:
    """The two matrices of a matmul or a convolution. A convolution's first is its patches, as if stored."""
    heavy_op, (a, b) = heavy_op_of(plan, step), heavy_operands(plan, step)
    if isinstance(heavy_op.op, ops.Matmul):
        return a, b
    rows, depth = product(columns_last(heavy_op, heavy_op.shape)[:-1]), product(b.shape[1:])
    return (
        replace(a, shape=(1, rows, depth), strides=(0, depth, 1)),
        replace(b, shape=(1, depth, b.shape[0]), strides=(0, 1, depth)),
    )


def heavy_result(plan: Plan, step: Step) -> Strided:
    node = heavy_op_of(plan, step)
    return Strided(node.name, 0, node.shape, plan.buffers[node.name].strides, node.dtype.itemsize)
