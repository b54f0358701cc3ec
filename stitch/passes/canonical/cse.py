"""Common-subexpression elimination: computes each value once.

a = x + y; b = y + x; f(a, b)  ->  a = x + y; f(a, a)
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.graph import Graph, Node


def merge_common_subexpressions(graph: Graph) -> Graph:
    first: dict[object, Node] = {}
    names: dict[str, str] = {}
    for node in graph.nodes:
        inputs = tuple(names[name] for name in node.inputs)
        commutes = getattr(node.op, "function", None) in ops.COMMUTATIVE
        # Ops are compared as text: to Python, 0.0 equals -0.0, 1 equals True, and NaN differs from itself.
        key = (repr(node.op), tuple(sorted(inputs)) if commutes else inputs, node.type)
        names[node.name] = first.setdefault(key, replace(node, inputs=inputs)).name
    return replace(
        graph,
        nodes=tuple(first.values()),
        outputs=tuple(names[name] for name in graph.outputs),
        mutations={target: names[value] for target, value in graph.mutations.items()},
    )
