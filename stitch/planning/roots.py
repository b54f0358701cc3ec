"""Chooses the roots: the values that are computed once, while all others are recomputed where they are used.

The choice affects speed only. A root whose users all join its step never reaches memory.
"""

from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.expr import evaluate
from stitch.ir.graph import Graph, Node
from stitch.planning.access import is_anchor, is_product, is_source
from stitch.planning.placement import Placement

_CHEAP_FUNCTIONS = ops.COMPARISONS | {
    "add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "where", "bitwise_and", "bitwise_or",
    "bitwise_xor", "bitwise_not",
}  # fmt: skip
_COSTLY_FUNCTION = 8
_MAX_REPEATED_COST = 6
_MAX_INLINED_NODES = 96
_BEYOND_CACHE, _COST_OF_STORING = 2**23, 14


@dataclass(frozen=True)
class _Inlined:
    """What it takes to compute one element from memory."""

    cost: int
    nodes: int
    reads: frozenset[str]


def choose_roots(placement: Placement) -> set[str]:
    graph = placement.graph
    roots: set[str] = set()
    inlined: dict[str, _Inlined] = {}
    for node in graph.nodes:
        parts = [inlined[name] for name in dict.fromkeys(node.inputs)]
        work = _Inlined(
            _own_cost(node) + sum(part.cost for part in parts),
            1 + sum(part.nodes for part in parts),
            frozenset[str]().union(*(part.reads for part in parts)),
        )
        if not is_source(node) and _is_root(placement, node, work):
            roots.add(node.name)
        in_memory = is_source(node) or node.name in roots
        inlined[node.name] = _Inlined(0, 0, frozenset([node.name])) if in_memory else work
    return roots


def _own_cost(node: Node) -> int:
    if isinstance(node.op, ops.Pointwise):
        return 1 if node.op.function in _CHEAP_FUNCTIONS else _COSTLY_FUNCTION
    return int(isinstance(node.op, ops.Gather | ops.Concat))


def _is_root(placement: Placement, node: Node, work: _Inlined) -> bool:
    graph, users = placement.graph, placement.graph.users[node.name]
    if node.name in placement.pinned or is_anchor(node) or isinstance(node.op, ops.Reduce | ops.Scatter):
        return True
    if isinstance(node.op, ops.View) or work.cost == 0:
        return False
    if work.nodes > _MAX_INLINED_NODES:
        return True
    size = _numel(graph, node)
    if node.name in placement.constants and _is_used_per_call(placement, node):
        return (
            size <= sum(_numel(graph, graph[name]) for name in work.reads) or work.cost > _MAX_REPEATED_COST
        )
    if any(_numel(graph, user) > size for user in users if isinstance(user.op, ops.View | ops.Gather)):
        return work.cost > _MAX_REPEATED_COST
    if _use_count(graph, node) < 2:
        return False
    large = [graph[name] for name in work.reads if 2 * _numel(graph, graph[name]) > size]
    # Where a reduction comes before or after, the product is in memory anyway.
    is_stored = any(_is_statistic(placement, graph[x], size) for x in work.reads) or any(
        isinstance(user.op, ops.Reduce) for user in users
    )
    if any(map(is_product, large)):
        return len(large) > 1 or work.cost > _MAX_REPEATED_COST or not is_stored
    is_cheap_again = large and size >= _BEYOND_CACHE and _use_count(graph, node) == 2
    return len(large) > 1 or work.cost > (_COST_OF_STORING if is_cheap_again else _MAX_REPEATED_COST)


def _is_statistic(placement: Placement, node: Node, size: int) -> bool:
    is_computed = not is_source(node) and node.name not in placement.constants
    return is_computed and 2 * _numel(placement.graph, node) <= size


def _numel(graph: Graph, node: Node) -> int:
    return evaluate(node.type.numel, graph.example_sizes)


def _use_count(graph: Graph, node: Node) -> int:
    """Counts the users, looking through the views and casts that are recomputed for each of theirs."""
    return sum(
        max(1, _use_count(graph, user)) if isinstance(user.op, ops.View | ops.Cast) else 1
        for user in graph.users[node.name]
    )


def _is_used_per_call(placement: Placement, node: Node) -> bool:
    return any(
        user.name not in placement.constants
        or (
            isinstance(user.op, ops.View | ops.Cast)
            and user.name not in placement.pinned
            and _is_used_per_call(placement, user)
        )
        for user in placement.graph.users[node.name]
    )
