"""Looks behind the views and casts that stand between the parts of a formula."""

from stitch.ir.access import Access, look_through
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.index import Index
from stitch.reference.interpreter import explicit_roundings


def float_behind(graph: Graph, node: Node, index: Index, bounds: Bounds) -> Access:
    """The float that `node` shows at `index`. A cast that is part of the model's maths stops the search."""
    kept = graph.analysis(explicit_roundings)
    return look_through(
        graph, node, index, bounds, lambda x: x.name not in kept and graph[x.inputs[0]].dtype.is_float
    )
