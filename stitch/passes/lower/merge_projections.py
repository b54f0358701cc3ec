"""Merges matmuls of one input with several weights into one matmul with a packed weight."""

import re
from collections import defaultdict
from collections.abc import Sequence

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants, is_private_weight
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size, divides, names_in
from stitch.ir.symbolic.index import axes

# The columns of a gated pair alternate in runs of one 16-byte vector, so that every tile holds both.
_RUN = 8


def merge_projections(graph: Graph) -> Graph:
    constants = find_constants(graph)
    by_input: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        is_projection = isinstance(node.op, ops.Matmul) and len(node.shape) == 2
        has_weight = is_projection and node.inputs[1] in constants and node.name not in constants
        if has_weight and is_private_weight(graph, node.inputs[1]):
            by_input[node.inputs[0]].append(node)
    families = {node.name: family for family in by_input.values() if len(family) > 1 for node in family}
    if not families:
        return graph
    # With constants first, every weight of a family exists when its first matmul is reached.
    nodes = sorted(graph.nodes, key=lambda node: node.name not in constants)
    ordered = Graph(tuple(nodes), graph.outputs, graph.mutations, graph.symbols, graph.precision)
    merged: dict[str, Node] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name in families and node.name not in merged:
            merged.update(_merge(builder, graph, families[node.name], operands[0], constants))
        return merged.get(node.name)

    return rewrite(ordered, rule)


def _merge(
    builder: Builder, graph: Graph, family: Sequence[Node], x: Node, constants: set[str]
) -> dict[str, Node]:
    name = _joint_name([node.name for node in family])
    gated = len(family) == 2 and _are_combined(graph, *family) and divides(_RUN, family[0].shape[1])

    def joined(parts: list[Node], role: str) -> Node:
        builder.hint = f"{name}_{role}"
        if not gated:
            return builder.concat(parts, 0)
        count, *rest = parts[0].shape
        runs = [builder.reshape(part, (count // _RUN, _RUN, *rest)) for part in parts]
        return builder.reshape(builder.concat(runs, 1), (2 * count, *rest))

    weight = joined([builder.transpose(builder.nodes[node.inputs[1]]) for node in family], "weight")
    weight = builder.transpose(weight)
    builder.hint = name
    product = builder.matmul(x, weight)
    results = {node.name: product for node in family}
    biases = [found for node in family if (found := _bias(graph, node, constants))]
    if len(biases) == len(family):
        bias = joined([builder.nodes[vector] for _, vector in biases], "bias")
        builder.hint = f"{name}_biased"
        biased = builder.pointwise("add", product, bias)
        results |= {add: biased for add, _ in biases}
    start: Size = 0
    replacements = {}
    for position, node in enumerate(family):
        row, col = axes(node.shape)
        at = (col // _RUN * 2 + position) * _RUN + col % _RUN if gated else start + col
        start += node.shape[1]
        builder.hint = node.name
        for old in (
            old for old in (node.name, *(user.name for user in graph.users[node.name])) if old in results
        ):
            replacements[old] = builder.view(results[old], node.shape, (row, at))
    return replacements


def _bias(graph: Graph, matmul: Node, constants: set[str]) -> tuple[str, str] | None:
    """The add that is the only user of `matmul`, and the constant vector that it adds to every row."""
    users = graph.users[matmul.name]
    if len(users) != 1 or users[0].op != ops.Pointwise("add"):
        return None
    for other in (x for x in graph.operands(users[0]) if isinstance(x.op, ops.View)):
        vector = graph[other.inputs[0]]
        is_row = other.op == ops.View(axes(matmul.shape)[1:]) and vector.shape == matmul.shape[1:]
        if is_row and vector.name in constants and not names_in(*vector.shape):
            return users[0].name, vector.name
    return None


def _are_combined(graph: Graph, first: Node, second: Node) -> bool:
    """Whether the two products meet element by element, as the halves of a gated activation do."""

    def downstream(start: Node) -> set[str]:
        seen: set[str] = set()
        frontier = [start]
        for _ in range(12):
            users = (user for node in frontier for user in graph.users[node.name] if user.name not in seen)
            frontier = [
                user
                for user in users
                if isinstance(user.op, ops.Pointwise | ops.Cast | ops.View)
                and user.type.numel == start.type.numel
            ]
            seen.update(user.name for user in frontier)
        return seen

    return first.shape == second.shape and bool(downstream(first) & downstream(second))


def _joint_name(names: list[str]) -> str:
    """`q_proj`, `k_proj` and `v_proj` give `q_k_v_proj`."""
    words = [re.sub(r"_\d+$", "", name).split("_") for name in names]
    shared = [word for word in words[0] if all(word in other for other in words)]
    distinct = [word for other in words for word in other if word not in shared]
    at = next((position for position, word in enumerate(words[0]) if word not in shared), len(shared))
    return "_".join([*shared[:at], *distinct[:4], *shared[at:]])
