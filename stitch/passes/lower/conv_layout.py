"""Where a convolution's input would lie, if no kernel asked for a layout."""

from stitch.ir.graph import Graph, Node
from stitch.ir.layout import Layouts


def is_channels_last(graph: Graph, x: Node) -> bool:
    order = graph.analysis(_natural_layouts).orders[x.name]
    return [dim for dim in order if x.shape[dim] != 1][-1:] == [1]


def _natural_layouts(graph: Graph) -> Layouts:
    layouts = Layouts(graph.example_sizes)
    for node in graph.nodes:
        layouts.place(node, graph.operands(node))
    return layouts
