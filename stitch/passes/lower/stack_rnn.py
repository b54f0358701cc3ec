"""Joins recurrent layers that feed each other into a stack, whose layers run at once as a wavefront.

Recurrent(Recurrent(x) @ w_ih + b_ih)  ->  Recurrent(layers=2)(x, ..., w_ih, b_ih)
"""

from dataclasses import dataclass, replace

from stitch.ir import ops
from stitch.ir.builder import Builder, replaced, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.index import axes, compose, over, reshaped
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.context import PassContext
from stitch.passes.idioms import ROW_VECTOR, linear
from stitch.passes.order import moved_before

# With fewer, filling the wavefront takes about as long as the layers would in turn.
_MIN_STEPS = 24


@dataclass(frozen=True)
class _Link:
    """How two layers join: `layer` takes the `h` of the one below, times `weight`, plus the vector `bias`."""

    layer: Node
    weight: Node
    bias: Node | None


def stack_recurrent_layers(graph: Graph, context: PassContext) -> Graph:
    for name in [node.name for node in graph.nodes if isinstance(node.op, ops.Recurrent)]:
        if name in graph.by_name and (links := _links_above(graph, context, graph[name])):
            graph = _stack(graph, graph[name], links)
    return graph


def _links_above(graph: Graph, context: PassContext, first: Node) -> list[_Link]:
    if graph.bounds.at_most(first.shape[0], _MIN_STEPS - 1):
        return []
    links: list[_Link] = []
    while context.fits_rnn_stack(graph, first, len(links) + 2):
        below = links[-1].layer if links else first
        alike = (x for x in graph.nodes if x.op == first.op and x.type == first.type)
        link = next(filter(None, (_link(graph, below, layer) for layer in alike)), None)
        if link is None or moved_before(graph, _needs(graph, link), first) is None:
            break
        links.append(link)
    return links


def _needs(graph: Graph, link: _Link) -> list[Node]:
    return [*graph.operands(link.layer)[1:], link.weight, *filter(None, [link.bias])]


def _link(graph: Graph, below: Node, layer: Node) -> _Link | None:
    """The link, if `layer` reads a linear projection of the hidden states of `below`."""
    projected = graph[layer.inputs[0]]
    if not isinstance(projected.op, ops.View):
        return None
    (product,) = graph.operands(projected)
    in_order = reshaped(product.shape, projected.shape, over(graph.bounds, projected.shape))
    rows = below.shape[0] * below.shape[1]
    if projected.op != ops.View(in_order) or product.shape != (rows, projected.shape[2]):
        return None
    found = linear(ROW_VECTOR).match(graph, product)
    if found is None:
        return None
    x = found["x"]
    hidden, bounds = graph[below.inputs[2]].shape[1], over(graph.bounds, x.shape)
    states = compose(reshaped((*below.shape[:2], hidden), x.shape, bounds), axes(x.shape), bounds)
    is_output = x.inputs == (below.name,) and x.shape[1] == hidden and x.op == ops.View(states)
    return _Link(layer, found["weight"], found.get("vector")) if is_output else None


def _stack(graph: Graph, first: Node, links: list[_Link]) -> Graph:
    ordered = moved_before(graph, [x for link in links for x in _needs(graph, link)], first)
    assert ordered is not None and isinstance(first.op, ops.Recurrent)
    op, width = replace(first.op, layers=len(links) + 1), first.shape[2]
    layers = [first, *(link.layer for link in links)]
    places = {layer.name: position for position, layer in enumerate(layers)}
    stack: list[Node] = []

    def bias_of(builder: Builder, link: _Link) -> Node:
        return link.bias or builder.full(0, link.weight.shape[1:], first.dtype)

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name == first.name:
            own = zip(*(graph.operands(layer)[1:] for layer in layers), strict=True)
            joined = [builder.concat(parts, dim) for parts, dim in zip(own, (1, 0, 0), strict=True)]
            joined.append(builder.concat([builder.transpose(link.weight) for link in links], 0))
            joined.append(builder.concat([bias_of(builder, link) for link in links], 0))
            shape = replaced(first.shape, 2, op.layers * width)
            stack.append(builder.add(op, [operands[0], *joined], shape, first.dtype))
        return builder.slice(stack[0], 2, places[node.name] * width, width) if node.name in places else None

    return remove_dead_code(rewrite(ordered, rule))
