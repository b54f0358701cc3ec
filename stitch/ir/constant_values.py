"""Finds what depends on frozen weights alone, and so can be computed when they are set."""

import hashlib
from collections.abc import Collection
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import is_source, reach
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate, names_in

# A weight that is this many times smaller than another counts for nothing beside it.
_NEGLIGIBLE = 1000


def with_live_weights(graph: Graph) -> Graph:
    """Marks every parameter and buffer as live."""

    def marked(node: Node) -> Node:
        if isinstance(node.op, ops.Weight) and node.op.role != "constant":
            return replace(node, op=replace(node.op, live=True))
        return node

    return replace(graph, nodes=tuple(map(marked, graph.nodes)))


def find_constants(graph: Graph) -> set[str]:
    """The names of the nodes that depend on frozen weights alone."""
    return _grown(graph, set())


def find_weight_values(graph: Graph) -> set[str]:
    """The constants, and what would be one if the live weights were frozen."""
    return _grown(graph, {node.name for node in graph.weights if node.name not in graph.mutations})


def _grown(graph: Graph, constants: set[str]) -> set[str]:
    for node in graph.nodes:
        if is_constant(graph, node, constants):
            constants.add(node.name)
    return constants


def is_constant(graph: Graph, node: Node, constants: set[str]) -> bool:
    """Whether `node` is a constant, given the `constants` among its operands."""
    if is_source(node):
        return isinstance(node.op, ops.Weight) and not node.op.live and node.name not in graph.mutations
    return constants.issuperset(node.inputs) and not _names_used(node) & graph.example_sizes.keys()


def is_private_weight(graph: Graph, name: str, users: int = 1) -> bool:
    """Whether nothing but its `users` reads what `name` is made of, so that packing it frees the original."""
    computed, leaves = reach(graph, [name], lambda x: not graph[x].inputs)
    made_of = {*computed, *leaves}
    # Shifts, masks and other small tables may be shared between layers, as they cost nothing to keep.
    sizes = {x: evaluate(graph[x].type.numel, graph.example_sizes) for x in leaves if is_source(graph[x])}
    held = {x for x, size in sizes.items() if size * _NEGLIGIBLE > max(sizes.values())}
    pending = list(held)
    while pending:
        readers = graph.users[current := pending.pop()]
        if current != name and not made_of.issuperset(x.name for x in readers):
            return False
        later = [x.name for x in readers if x.name in made_of and x.name not in held]
        held.update(later)
        pending += later
    return len(graph.users[name]) == users


def packing_keys(graph: Graph, constants: Collection[str]) -> dict[str, str]:
    """For each constant, `<first weight>@<digest of its recipe>`, which builds can share."""
    keys: dict[str, str] = {}
    for node in graph.nodes:
        if node.name in constants:
            operands = [keys[name] for name in node.inputs]
            stems = (key.rpartition("@")[0] for key in operands)
            stem = node.op.key if isinstance(node.op, ops.Weight) else next(filter(None, stems), "")
            recipe = repr((node.op, node.type, operands, graph.precision))
            keys[node.name] = f"{stem}@{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    return keys


def _names_used(node: Node) -> frozenset[str]:
    match node.op:
        case ops.View(index=index) | ops.Gather(index=index) | ops.Scatter(index=index):
            return names_in(*node.shape, *(size for size in index if size is not None))
        case ops.Iota(value=value):
            return names_in(*node.shape, value)
    return names_in(*node.shape)
