"""Moves Mamba's skip connection and gate into its recurrence.

    (LinearAttention(q, k, v, ...) + v * D) * silu(z)  ->  LinearAttention(gated=True)(q, k, v, ..., D, z)

In a step of decoding that saves a kernel, since an RMSNorm after the gate can then join the next GEMM.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

from stitch.ir import ops
from stitch.ir.access import Access, gives_states, stateful_twin
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import names_in
from stitch.ir.symbolic.index import axes, axis_name, compose, over, reshaped
from stitch.ir.types import DType
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.order import moved_before
from stitch.passes.recognize.glue import float_behind


@dataclass(frozen=True)
class _Gate:
    """The `product` that ends a `recurrence`, in whose axes `skips` and `z` are."""

    product: Node
    recurrence: Node
    skips: Access
    z: Access


def gate_recurrences(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.LinearAttention) for node in graph.nodes):
        return graph
    gates = []
    for gate in [gate for node in graph.nodes for gate in _gates(graph, node)]:
        if ordered := moved_before(graph, [gate.skips[0], gate.z[0]], gate.recurrence):
            graph = ordered
            gates.append(gate)
    gated = _with_gates(graph, gates)
    # One whose plain outputs have another reader would run twice.
    private = [gate for gate in gates if gate.recurrence.name not in gated.by_name]
    return gated if private == gates else _with_gates(graph, private)


def _operands(
    graph: Graph, access: Access, function: ops.PointwiseFunction, bounds: Bounds
) -> Iterator[list[Access]]:
    """The operands in each order, if `access` is of that function."""
    node, index = access
    for operands in permutations(graph.operands(node)) if node.op == ops.Pointwise(function) else ():
        yield [float_behind(graph, x, index, bounds) for x in operands]


def _gates(graph: Graph, product: Node) -> Iterator[_Gate]:
    bounds = over(graph.bounds, product.shape)
    for total, silu in _operands(graph, (product, axes(product.shape)), "mul", bounds):
        for (z,) in _operands(graph, silu, "silu", bounds):
            for (y, at), skipped in _operands(graph, total, "add", bounds):
                # The product may be beyond the range of float16.
                if not isinstance(y.op, ops.LinearAttention) or gives_states(y) or y.dtype == DType.FLOAT16:
                    continue
                if y.type.numel != product.type.numel or at != reshaped(y.shape, product.shape, bounds):
                    continue
                inside = over(graph.bounds, y.shape)
                back = reshaped(product.shape, y.shape, inside)
                for v, skips in _operands(graph, skipped, "mul", bounds):
                    by_head = compose(skips[1], back, inside)
                    is_alike = (
                        names_in(*by_head).isdisjoint(map(axis_name, (0, 1, 3)))
                        and z[0].dtype == y.dtype
                        and skips[0].dtype != DType.FLOAT64
                    )
                    if (
                        is_alike
                        and not y.op.gated
                        and v == float_behind(graph, graph[y.inputs[2]], at, bounds)
                    ):
                        yield _Gate(product, y, (skips[0], by_head), (z[0], compose(z[1], back, inside)))


def _with_gates(graph: Graph, gates: list[_Gate]) -> Graph:
    by_recurrence = {gate.recurrence.name: gate for gate in gates}
    products: dict[str, Node] = {}
    states: dict[str, Node] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name in products:
            return builder.cast(builder.reshape(products[node.name], node.shape), node.dtype)
        if gate := by_recurrence.get(node.name):
            assert isinstance(node.op, ops.LinearAttention)
            (skips, by_head), (z, at), heads = gate.skips, gate.z, node.shape[2:3]
            index = compose(by_head, (0, 0, *axes(heads), 0), over(graph.bounds, heads))
            added = (
                builder.view(builder.nodes[skips.name], heads, index),
                builder.view(builder.nodes[z.name], node.shape, at),
            )
            op, given = replace(node.op, gated=True), [*operands[:6], *added, *operands[6:]]
            products[gate.product.name] = builder.add(op, given, node.shape, node.dtype)
            if twin := stateful_twin(graph, node):
                states[twin.name] = builder.add(replace(op, gives="states"), given, twin.shape, twin.dtype)
        return states.get(node.name)

    return remove_dead_code(rewrite(graph, rule)) if gates else graph
