"""Discrete choices: the sorts and argmaxes of floats that decide other floats, as a router's top-k does."""

from stitch.ir import ops
from stitch.ir.graph import Graph, Node


def discrete_choices(graph: Graph) -> list[str]:
    """In the graph's order. A sort that only orders its own operand is none, as that has no jump at a tie."""
    return [node.name for node in graph.nodes if _ranks_floats(graph, node) and _decides_floats(graph, node)]


def _ranks_floats(graph: Graph, node: Node) -> bool:
    is_argmax = isinstance(node.op, ops.Reduce) and node.op.function in ("argmax", "argmin")
    return (is_argmax or isinstance(node.op, ops.Argsort)) and graph[node.inputs[0]].dtype.is_float


def _decides_floats(graph: Graph, choice: Node) -> bool:
    seen, pending = set(), list(graph.users[choice.name])
    while pending:
        node = pending.pop()
        if not node.dtype.is_float:
            pending += () if node.name in seen else graph.users[node.name]
            seen.add(node.name)
        elif not (isinstance(node.op, ops.Gather) and node.inputs[0] == choice.inputs[0]):
            return True
    return False
