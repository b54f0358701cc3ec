"""Dead-code elimination: drops the nodes that no result depends on."""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import ancestors
from stitch.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """The graph without dead nodes. Sources stay, since callers still pass them."""
    needed = ancestors(graph, graph.results)
    nodes = tuple(node for node in graph.nodes if node.name in needed or isinstance(node.op, ops.Source))
    return replace(graph, nodes=nodes)
