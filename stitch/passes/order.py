"""Moves nodes ahead, so that a rewrite can join ops that stand far apart."""

from collections.abc import Iterable
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import ancestors
from stitch.ir.graph import Graph, Node


def moved_before(graph: Graph, needed: Iterable[Node], place: Node) -> Graph | None:
    """`graph` with `needed` computed before `place`, or None if one of them depends on it."""
    early = ancestors(graph, (node.name for node in needed))
    if place.name in early:
        return None
    start = graph.nodes.index(place)
    # All sources move, which keeps their order.
    later = sorted(
        graph.nodes[start:], key=lambda x: x.name not in early and not isinstance(x.op, ops.Source)
    )
    return replace(graph, nodes=(*graph.nodes[:start], *later))
