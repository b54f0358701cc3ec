"""Keeps quantised weights narrow where no kernel reads their codes: each call dequantises them.

x @ dequantise(q)   ->  sum(xᵀ * dequantise(q))    for one row, so that nothing wide is stored
                    ->  x @ dequantise(live q)     otherwise, through memory that the layers share
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import ancestors
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType

_CODE_TYPES = (DType.INT8, DType.UINT8, DType.INT16, DType.INT32)


def dequantize_per_call(graph: Graph) -> Graph:
    if not any(map(_may_hold_codes, graph.weights)):
        return graph
    constants = find_constants(graph)
    packed = [x for node in graph.nodes if isinstance(node.op, ops.PackedMatmul) for x in node.inputs[1:]]
    taken = ancestors(graph, packed)
    codes = {
        node.name: {x for name in constants.intersection(node.inputs) for x in _widened(graph, name)} - taken
        for node in graph.nodes
        if isinstance(node.op, ops.Matmul) and node.name not in constants
    }
    live = set[str]().union(*codes.values())

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if isinstance(node.op, ops.Weight) and node.name in live:
            return builder.keep(replace(node, op=replace(node.op, live=True)), operands)
        if codes.get(node.name) and node.dtype.is_float and node.shape[:-1] == (1,):
            return _as_a_sum(builder, operands[0], operands[1], node.dtype)
        return None

    return rewrite(graph, rule) if live else graph


def _may_hold_codes(node: Node) -> bool:
    return node.dtype.is_fp8 or node.dtype in _CODE_TYPES


def _widened(graph: Graph, name: str) -> set[str]:
    """The weights of codes that the constant `name` is made of, if it takes far more memory than they do."""

    def nbytes(node: Node) -> int:
        return evaluate(node.type.nbytes, graph.example_sizes)

    value = graph[name]
    while isinstance(value.op, ops.View):
        value = graph[value.inputs[0]]
    sources = [graph[x] for x in ancestors(graph, [value.name]) if isinstance(graph[x].op, ops.Weight)]
    codes = list(filter(_may_hold_codes, sources))
    held = sum(map(nbytes, sources))
    is_widened = 2 * sum(map(nbytes, codes)) >= held and 4 * nbytes(value) > 5 * held
    return {x.name for x in codes} if is_widened else set()


def _as_a_sum(builder: Builder, row: Node, matrix: Node, dtype: DType) -> Node:
    wide = dtype.accumulator
    column = builder.view(row, matrix.shape, (0, axes(matrix.shape)[0]))
    terms = builder.pointwise("mul", builder.cast(column, wide), builder.cast(matrix, wide))
    return builder.cast(builder.reduce(ops.Reduce("sum", (0,)), terms), dtype)
