"""Runs a 1 by 1 convolution that reads and writes channels first as a batched matmul, with no transpose.

    conv1x1(x[images, channels, pixels], w)  ->  w @ x

Only the library takes such a matmul, and it has no epilogue for it. So this is for a result that is returned
as it is.
"""

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate, product
from stitch.passes.lower.conv_layout import is_channels_last

# With fewer, an image fills no tile of the library's, or the direct kernel is as fast.
_MIN_PIXELS, _MIN_CHANNELS = 1024, 32


def suits_a_batched_matmul(graph: Graph, node: Node) -> bool:
    op, (x, weight) = node.op, graph.operands(node)
    assert isinstance(op, ops.Convolution)
    is_1x1 = {*weight.shape[2:], *op.stride, op.groups} == {1} and not (any(op.padding) or op.transposed)
    if not is_1x1 or node.name not in graph.outputs or not node.dtype.is_float or is_channels_last(graph, x):
        return False
    allows_tf32 = graph.precision.allows_tf32
    rounds_alike = allows_tf32(ops.Matmul, x.dtype) == allows_tf32(ops.Convolution, x.dtype)
    pixels, channels = (evaluate(size, graph.example_sizes) for size in (product(x.shape[2:]), x.shape[1]))
    return rounds_alike and pixels >= _MIN_PIXELS and channels >= _MIN_CHANNELS


def as_batched_matmul(builder: Builder, node: Node, x: Node, weight: Node) -> Node:
    images = builder.reshape(x, (*x.shape[:2], product(x.shape[2:])))
    filters = builder.expand(builder.reshape(weight, weight.shape[:2]), (x.shape[0], *weight.shape[:2]))
    return builder.reshape(builder.matmul(filters, images), node.shape)
