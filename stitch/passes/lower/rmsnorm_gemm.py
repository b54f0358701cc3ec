"""Moves an RMSNorm into the skinny GEMM that follows it.

    (x * rsqrt(mean(x²) + eps) * gains) @ w  ->  RmsNormMatmul(eps)(x, gains * w)

The gains go into the weight when that is packed. What is left is one factor for each row, which the epilogue
applies, so that the main loop need not wait for a kernel of the norm's own.
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import trace
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants, is_private_weight
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import ANY, constant, reduction, through, value_of
from stitch.ir.symbolic.expr import divides, evaluate, names_in
from stitch.ir.symbolic.index import axes, axis_name
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.idioms import mean, reduced_dims, square
from stitch.passes.lower.norm_reader import Norm, NormReader, with_gains
from stitch.target.shared_memory import SKINNY_ROWS
from stitch.target.spec import Target

_VECTOR = 8


def fuse_rmsnorms(graph: Graph, context: PassContext) -> Graph:
    norms = _find_norms(graph, context.target)

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name not in norms:
            return None
        norm, epsilon = norms[node.name]
        (x, index), weight = norm.rows, operands[1]
        rows = builder.view(builder.nodes[x.name], operands[0].shape, index)
        builder.hint = f"{node.name}_weight"
        if norm.gains:
            weight = builder.transpose(builder.cast(with_gains(builder, weight, norm.gains), weight.dtype))
        return builder.keep(replace(node, op=ops.RmsNormMatmul(epsilon)), [rows, weight])

    return rewrite(graph, rule) if norms else graph


def _find_norms(graph: Graph, target: Target) -> dict[str, tuple[Norm, float]]:
    """By matmul, each norm with its epsilon."""
    constants = find_constants(graph)

    def suits(node: Node) -> bool:
        # In float16, a weight times a small gain would lose its digits.
        if node.op != ops.Matmul() or len(node.shape) != 2 or node.dtype != DType.BFLOAT16:
            return False
        rows, weight = graph.operands(node)
        return (
            node.name not in constants
            and weight.name in constants
            and is_private_weight(graph, weight.name)
            and 0 < evaluate(rows.shape[0], graph.example_sizes) <= SKINNY_ROWS
            and divides(_VECTOR, rows.shape[1])
        )

    matmuls = {node.name: node for node in graph.nodes if target.has("tma", "wgmma") and suits(node)}
    norms = {}
    for name, node in matmuls.items():
        rows = graph[node.inputs[0]]
        # With another reader, the norm's kernel would stay.
        is_all_fused = all(user.name in matmuls for user in graph.users[rows.name])
        reader = NormReader(graph, constants, rows)
        if is_all_fused and (norm := reader.norm()) and (epsilon := _epsilon(reader, norm)) is not None:
            norms[name] = norm, epsilon
    return norms


def _epsilon(reader: NormReader, norm: Norm) -> float | None:
    """`eps`, if the root is of `mean(x²) + eps`, over just the elements that the matmul sums in a row."""
    graph, operand = reader.graph, reader.operand
    if norm.shifts or norm.rows[0].dtype != DType.BFLOAT16:
        return None
    glue = ANY.where(lambda node, _: reader.keeps_values(node, may_round=True))
    total = reduction("sum", through(square(ANY), glue)).named("total")
    pattern = through(through(mean(through(total, glue)), glue) + constant("epsilon"), glue)
    found = pattern.match(graph, graph[norm.root[0].inputs[0]])
    if found is None:
        return None
    ((_, at),) = trace(graph, *norm.root, reader.bounds, lambda node: node is found["total"])
    last, terms = len(at) - 1, graph[found["total"].inputs[0]]
    is_whole_row = reduced_dims(found["total"]) == (last,) and terms.shape[-1] == operand.shape[1]
    if not is_whole_row or axis_name(1) in names_in(*at):
        return None
    _, index = reader.source(terms, (*at[:last], axes(operand.shape)[1]), may_round=True)
    return float(value_of(found["epsilon"])) if reader.source(found["squared"], index) == norm.rows else None
