"""Drops the nodes that no result depends on."""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """Sources stay, since callers still pass them."""
    needed = set(graph.results)
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    nodes = tuple(node for node in graph.nodes if node.name in needed or isinstance(node.op, ops.Source))
    return replace(graph, nodes=nodes)
