"""Chooses the roots: the values that are computed once, while all others are recomputed where they are used.

The choice affects speed only. A root whose users all join its step never reaches memory.
"""

from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.access import is_heavy_op, is_product, is_source
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate
from stitch.schedule.layout.assign import Placement
from stitch.schedule.roofline import ONE_INSTRUCTION

_CHEAP_FUNCTIONS = ONE_INSTRUCTION | {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"}
_COSTLY_FUNCTION = 8
_MAX_REPEATED_COST = 6
# A gather of shorter rows than this pays for its index at nearly every element.
_SHORT_ROW = 64
_MAX_INLINED_NODES = 96
_BEYOND_CACHE, _COST_OF_STORING = 2**23, 14
_FEW_REREADS, _MANY_REREADS = 4, 256
# In cheap functions: a launch, and writing an element and reading it again.
_COST_OF_A_STEP, _COST_OF_A_PASS = 4e7, 40


@dataclass(frozen=True)
class _Inlined:
    """What it takes to compute one element from memory."""

    cost: int
    nodes: int
    reads: frozenset[str]


def choose_materialized(placement: Placement) -> set[str]:
    graph = placement.graph
    roots: set[str] = set()
    inlined: dict[str, _Inlined] = {}
    for node in graph.nodes:
        parts = [inlined[name] for name in dict.fromkeys(node.inputs)]
        work = _Inlined(
            _own_cost(graph, node) + sum(part.cost for part in parts),
            1 + sum(part.nodes for part in parts),
            frozenset[str]().union(*(part.reads for part in parts)),
        )
        if not is_source(node) and _is_root(placement, node, work):
            roots.add(node.name)
        in_memory = is_source(node) or node.name in roots
        inlined[node.name] = _Inlined(0, 0, frozenset([node.name])) if in_memory else work
    return roots


def _own_cost(graph: Graph, node: Node) -> int:
    if isinstance(node.op, ops.Gather):
        indices = (graph[x.inputs[0]] if isinstance(x.op, ops.View) else x for x in graph.operands(node)[1:])
        is_scattered = _SHORT_ROW * max(_numel(graph, x) for x in indices) > _numel(graph, node)
        return _COSTLY_FUNCTION if is_scattered else 1
    if isinstance(node.op, ops.Pointwise):
        return 1 if node.op.function in _CHEAP_FUNCTIONS else _COSTLY_FUNCTION
    return int(isinstance(node.op, ops.Concat))


def _is_root(placement: Placement, node: Node, work: _Inlined) -> bool:
    graph, users = placement.graph, placement.graph.users[node.name]
    if node.name in placement.pinned or is_heavy_op(node) or isinstance(node.op, ops.Reduce | ops.Scatter):
        return True
    if isinstance(node.op, ops.View) or work.cost == 0:
        return False
    if work.nodes > _MAX_INLINED_NODES:
        # A cast that follows takes its place, and may have fewer bytes to store.
        return len(users) > 1 or not all(isinstance(user.op, ops.Cast) for user in users)
    size = _numel(graph, node)
    if node.name in placement.constants and _is_used_per_call(placement, node):
        return (
            size <= sum(_numel(graph, graph[name]) for name in work.reads) or work.cost > _MAX_REPEATED_COST
        )
    large = [graph[name] for name in work.reads if 2 * _numel(graph, graph[name]) > size]
    has_statistic = any(_is_statistic(placement, graph[x], size) for x in work.reads)
    if (spread := _spread(graph, node)) > size:
        # Under a window, a product's epilogue does the work once and for nothing.
        is_free = any(map(is_product, large)) and not has_statistic
        is_window = _FEW_REREADS * size <= spread <= _MANY_REREADS * size
        repeated = work.cost * spread
        return work.cost > _MAX_REPEATED_COST or (
            is_window and (is_free or repeated > _COST_OF_A_STEP + _COST_OF_A_PASS * size)
        )
    if _use_count(graph, node) < 2 or (not large and _uses_meet(graph, node)):
        return False
    # Where a reduction comes before or after, the product is in memory anyway.
    is_stored = has_statistic or any(isinstance(user.op, ops.Reduce) for user in users)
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


def _spread(graph: Graph, node: Node) -> int:
    """The most elements that a view or a gather makes of `node`, also after it has been padded or widened."""
    found = 0
    for user in graph.users[node.name]:
        if isinstance(user.op, ops.View | ops.Gather):
            found = max(found, _numel(graph, user))
        widens = isinstance(user.op, ops.Cast) and user.dtype.itemsize > node.dtype.itemsize
        if widens or isinstance(user.op, ops.View):
            found = max(found, _spread(graph, user))
    return found


def _uses_meet(graph: Graph, node: Node) -> bool:
    """Whether the users lie on one line of pointwise work, as in `a + t * (b - a)`, and so share a thread."""
    users = graph.users[node.name]
    line = [users[0]]
    while len(line) < _MAX_REPEATED_COST and len(after := graph.users[line[-1].name]) == 1:
        if not isinstance(after[0].op, ops.Pointwise):
            break
        line.append(after[0])
    return isinstance(line[0].op, ops.Pointwise) and all(user in line for user in users)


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
