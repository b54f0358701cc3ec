"""Has paged attention bring a later GEMM's weight into L2.

    PagedAttention(q, ...) @ w1 @ w2  ->  PagedAttention(prefetches=True)(q, ..., w2[:rows]) @ w1 @ w2

In a step of decoding, attention is bound by latency and leaves the memory idle. The GEMM right after it asks
for its own weight meanwhile, under PDL. The one after that cannot start so early.
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import is_plain_view
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import row_major, strided
from stitch.ir.symbolic.expr import evaluate
from stitch.ir.symbolic.index import dense_strides
from stitch.passes.context import PassContext

# On an H100, a step of Llama-3.2-1B takes 933 µs with none, 908 with 6 MB, 915 with 12 and 937 with 24.
_MOST_BYTES = 6 << 20


def prefetch_weights(graph: Graph, context: PassContext) -> Graph:
    constants = find_constants(graph)
    weights = _weights_ahead(graph, constants) if context.target.has("tma") else {}

    wanted = {weight.name for weight in weights.values()}
    stored: dict[str, Node] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name in wanted:
            # In row-major order, which both readers take as it is.
            kept, is_stored = builder.keep(node, operands), isinstance(node.op, ops.Weight | ops.Materialize)
            stored[node.name] = kept if is_stored else builder.materialize(kept)
            return stored[node.name]
        if node.name not in weights:
            return None
        assert isinstance(node.op, ops.PagedAttention)
        weight = stored[weights[node.name].name]
        rows, nbytes = (evaluate(size, {}) for size in (weight.shape[0], weight.type.nbytes))
        first = builder.slice(weight, 0, 0, min(rows, max(rows * _MOST_BYTES // nbytes, 1)))
        return builder.keep(replace(node, op=replace(node.op, prefetches=True)), [*operands, first])

    # With constants first, a weight exists when the attention before its GEMM is reached.
    ordered = replace(graph, nodes=tuple(sorted(graph.nodes, key=lambda node: node.name not in constants)))
    return rewrite(ordered, rule) if weights else graph


def _weights_ahead(graph: Graph, constants: set[str]) -> dict[str, Node]:
    """For each attention, the weight of the second GEMM after it."""
    found, attention, gemms = {}, "", 0
    for node in graph.nodes:
        if isinstance(node.op, ops.PagedAttention):
            attention, gemms = node.name, 0
        elif attention and isinstance(node.op, ops.MatmulLike) and node.name not in constants:
            gemms += 1
            if gemms == 2 and node.inputs[1] in constants and (weight := _read_in_place(graph, node)):
                found[attention] = weight
    return found


def _read_in_place(graph: Graph, gemm: Node) -> Node | None:
    """The tensor that is the GEMM's weight, unless that will be copied into another layout."""
    operand = graph[gemm.inputs[1]]
    if isinstance(operand.op, ops.Materialize):
        return operand
    if len(operand.shape) != 2 or not is_plain_view(operand):
        return None
    (base,) = graph.operands(operand)
    layout = strided(operand, base, dense_strides(base.shape, row_major(base)), graph.bounds, matrix=False)
    is_k_major = layout and layout.strides == (1, operand.shape[0]) and operand.type.numel == base.type.numel
    return base if is_k_major else None
