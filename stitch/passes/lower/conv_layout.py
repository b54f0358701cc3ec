"""Where a convolution's input would lie, if no kernel asked for a layout."""

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import Layouts
from stitch.ir.symbolic.expr import product

# From this many taps on, the depthwise kernel gains more than transposing its input costs.
MANY_TAPS = 25


def is_channels_last(graph: Graph, x: Node) -> bool:
    order = graph.analysis(_natural_layouts).orders[x.name]
    return [dim for dim in order if x.shape[dim] != 1][-1:] == [1]


def _natural_layouts(graph: Graph) -> Layouts:
    layouts = Layouts(graph.example_sizes)
    for node in graph.nodes:
        order = layouts.orders[node.inputs[0]] if _keeps_its_order(graph, node) else None
        layouts.place(node, graph.operands(node), order)
    return layouts


def _keeps_its_order(graph: Graph, node: Node) -> bool:
    """Whether `node` is a depthwise convolution that is a plain sum where its input lies channels first."""
    if not isinstance(node.op, ops.Convolution):
        return False
    x, weight = graph.operands(node)
    is_depthwise = node.shape[1] == x.shape[1] == node.op.groups > 1
    return is_depthwise and graph.bounds.at_most(product(weight.shape[2:]), MANY_TAPS - 1)
