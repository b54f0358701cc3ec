"""Merges the matmuls of one input with several weights into one matmul with a packed weight.

    x @ wq + bq, x @ wk + bk  ->  slices of x @ concat(wq, wk) + concat(bq, bk)

The two weights of a gated activation are interleaved instead, so that its epilogue finds both halves.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants, is_private_weight
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size, divides
from stitch.ir.symbolic.index import axes
from stitch.passes.canonical.cse import merge_common_subexpressions
from stitch.passes.idioms import ROW_VECTOR, linear

# The columns of a gated pair alternate in runs of one 16-byte vector, so that every tile holds both.
GATE_RUN = 8
# How many ops after the two matmuls their results may meet.
_GATE_DEPTH = 12


def merge_projections(graph: Graph) -> Graph:
    constants = find_constants(graph)
    by_input: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if not _has_a_weight(node, constants):
            continue
        uses = graph.users[node.inputs[1]]
        if all(_has_a_weight(x, constants) for x in uses) and is_private_weight(
            graph, node.inputs[1], len(uses)
        ):
            # A module that is called again must merge in the same way each time, to be packed only once.
            by_input[node.inputs[0], node.op, frozenset((x.inputs[0], x.op) for x in uses)].append(node)
    families = {node.name: family for family in by_input.values() if len(family) > 1 for node in family}
    if not families:
        return graph
    # With constants first, every weight of a family exists when its first matmul is reached.
    nodes = sorted(graph.nodes, key=lambda node: node.name not in constants)
    ordered = replace(graph, nodes=tuple(nodes))
    merged: dict[str, Node] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name in families and node.name not in merged:
            merged.update(_merge(builder, graph, families[node.name], operands[0], constants))
        return merged.get(node.name)

    result = rewrite(ordered, rule)
    is_called_again = any(len(graph.users[graph[name].inputs[1]]) > 1 for name in families)
    return merge_common_subexpressions(result) if is_called_again else result


def is_projection(graph: Graph, node: Node, constants: set[str]) -> bool:
    """Whether each call computes `node` as a plain matmul with a weight that nothing else reads."""
    return _has_a_weight(node, constants) and is_private_weight(graph, node.inputs[1])


def _has_a_weight(node: Node, constants: set[str]) -> bool:
    is_matmul = isinstance(node.op, ops.Matmul) and len(node.shape) == 2 and node.name not in constants
    return is_matmul and node.inputs[1] in constants


def _merge(
    builder: Builder, graph: Graph, family: Sequence[Node], x: Node, constants: set[str]
) -> dict[str, Node]:
    """Adds the merged matmul, and gives what replaces each matmul of `family` and each bias's add."""
    name = _joint_name([node.name for node in family])
    gated = len(family) == 2 and are_combined(graph, *family) and divides(GATE_RUN, family[0].shape[1])

    def joined(parts: list[Node], role: str) -> Node:
        builder.hint = f"{name}_{role}"
        if not gated:
            return builder.concat(parts, 0)
        count, *rest = parts[0].shape
        runs = [builder.reshape(part, (count // GATE_RUN, GATE_RUN, *rest)) for part in parts]
        return builder.reshape(builder.concat(runs, 1), (2 * count, *rest))

    weight = joined([builder.transpose(builder.nodes[node.inputs[1]]) for node in family], "weight")
    weight = builder.transpose(weight)
    builder.hint = name
    product = builder.add(family[0].op, [x, weight], (x.shape[0], weight.shape[1]), x.dtype)
    results = {node.name: product for node in family}
    biases = [found for node in family if (found := bias_of(graph, node, constants))]
    if len(biases) == len(family):
        bias = joined([builder.nodes[vector] for _, vector in biases], "bias")
        builder.hint = f"{name}_biased"
        biased = builder.pointwise("add", product, bias)
        results |= {add: biased for add, _ in biases}
    start: Size = 0
    replacements = {}
    for position, node in enumerate(family):
        row, col = axes(node.shape)
        at = (col // GATE_RUN * 2 + position) * GATE_RUN + col % GATE_RUN if gated else start + col
        start += node.shape[1]
        builder.hint = node.name
        for old in (node, *graph.users[node.name]):
            if old.name in results:
                replacements[old.name] = builder.view(results[old.name], node.shape, (row, at))
    return replacements


def bias_of(graph: Graph, matmul: Node, constants: set[str]) -> tuple[str, str] | None:
    """The add that is the only user of `matmul`, and the constant vector that it adds to every row."""
    users = graph.users[matmul.name]
    found = linear(ROW_VECTOR).match(graph, users[0]) if len(users) == 1 else None
    if found is None or found["matmul"] != matmul:
        return None
    return (users[0].name, found["vector"].name) if found["vector"].name in constants else None


def are_combined(graph: Graph, first: Node, second: Node) -> bool:
    """Whether the two products meet element by element, as the halves of a gated activation do."""
    left, right = (pointwise_after(graph, x, (x.type.numel,)) for x in (first, second))
    return first.shape == second.shape and bool(left & right)


def pointwise_after(graph: Graph, start: Node, sizes: Sequence[Size]) -> set[str]:
    """The pointwise ops, casts and views soon after `start`, while they have one of `sizes` elements."""
    seen: set[str] = set()
    frontier = [start]
    for _ in range(_GATE_DEPTH):
        users = (user for node in frontier for user in graph.users[node.name] if user.name not in seen)
        frontier = [
            x
            for x in users
            if isinstance(x.op, ops.Pointwise | ops.Cast | ops.View) and x.type.numel in sizes
        ]
        seen.update(user.name for user in frontier)
    return seen


def _joint_name(names: list[str]) -> str:
    """`q_proj`, `k_proj` and `v_proj` give `q_k_v_proj`."""
    words = [re.sub(r"_\d+$", "", name).split("_") for name in names]
    shared = [word for word in words[0] if all(word in other for other in words)]
    distinct = [word for other in words for word in other if word not in shared]
    at = next((position for position, word in enumerate(words[0]) if word not in shared), len(shared))
    return "_".join([*shared[:at], *distinct[:4], *shared[at:]])
