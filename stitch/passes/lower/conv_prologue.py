"""Lets a 1 by 1 convolution compute its input, where that would otherwise take a pass over memory of its own.

conv1x1(x * gate(mean(x)))        ->  DirectConv      the gate comes too late for the epilogue that made x
conv1x1(relu(norm(cat(a, b))))    ->  DirectConv      no one epilogue makes a concatenation
conv1x1(x), with x channels first ->  DirectConv      it would have to be transposed
"""

from collections.abc import Collection

from stitch.ir import ops
from stitch.ir.access import reach
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate, names_in
from stitch.passes.context import PassContext
from stitch.passes.lower.conv_channels_first import suits_a_batched_matmul
from stitch.passes.lower.conv_implicit_gemm import static_sizes
from stitch.passes.lower.conv_layout import is_channels_last
from stitch.target.cluster_rows import fits_on_chip

# Each tile of filters computes the input anew, and with more filters the GEMM is no longer bound by memory.
_MAX_FILTERS = 128
# After a norm it saves one pass of three, which on an H100 paid only up to this many.
_MAX_FILTERS_AFTER_A_NORM = 64


def fuse_convolution_inputs(graph: Graph, context: PassContext) -> Graph:
    if not any(isinstance(node.op, ops.Convolution) for node in graph.nodes):
        return graph
    constants = find_constants(graph)

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Convolution) or node.op.transposed:
            return None
        x, weight = graph.operands(node)
        if names_in(*weight.shape) or not graph.precision.allows_tensor_cores(ops.Convolution, x.dtype):
            return None
        op = ops.DirectConv(
            node.op.stride, node.op.padding, node.op.padding, node.op.dilation, node.op.groups
        )
        if (
            not is_plain_gemm(op, static_sizes(weight.shape))
            or not 0 < static_sizes(weight.shape)[0] <= _MAX_FILTERS
        ):
            return None
        if is_channels_last(graph, x):
            # A cluster applies a norm as it takes the statistics, for the price of a store.
            nbytes, filters = evaluate(x.type.nbytes, graph.example_sizes), static_sizes(weight.shape)[0]
            takes_norms = filters <= _MAX_FILTERS_AFTER_A_NORM and not fits_on_chip(nbytes, context.target)
            pays = _takes_a_pass(graph, x, constants, takes_norms=takes_norms)
        else:
            # A warp reads 8 pixels of a channel at a time, which fill a sector only in 32 bits.
            pays = x.dtype.itemsize == 4 and not suits_a_batched_matmul(graph, node)
        return builder.add(op, operands, node.shape, node.dtype) if pays else None

    return rewrite(graph, rule)


def is_plain_gemm(op: ops.ConvolutionLike, weight: tuple[int, ...]) -> bool:
    """Whether each output pixel reads its own input pixel, whose channels are whole vectors."""
    _, channels, *kernel = weight
    keeps_pixels = {*kernel, *op.stride} == {1} and not any((*op.padding, *op.end_padding))
    return keeps_pixels and op.groups == 1 and channels > 0 and channels % 8 == 0


def _takes_a_pass(graph: Graph, x: Node, constants: Collection[str], *, takes_norms: bool) -> bool:
    """Whether `x` is pointwise work for one reader, which the step that makes its image cannot do."""

    def numel(node: Node) -> int:
        return evaluate(node.type.numel, graph.example_sizes)

    def is_read(name: str) -> bool:
        node = graph[name]
        is_private = len(graph.users[name]) == 1 and name not in graph.results
        is_inlined = isinstance(node.op, ops.Pointwise | ops.Cast | ops.View) and is_private
        return not is_inlined or numel(node) < numel(x)

    passed, reads = reach(graph, [x.name], is_read)
    varying = [graph[name] for name in reads if name not in constants]
    images = [node for node in varying if numel(node) >= numel(x)]
    if len(images) != 1 or not any(isinstance(graph[name].op, ops.Pointwise) for name in passed):
        return False
    (image,) = images
    if not takes_norms and any(node.op == ops.Pointwise("rsqrt") for node in varying):
        return False
    waits_for_a_statistic = len(varying) > 1 and len(graph.users[image.name]) > 1
    return waits_for_a_statistic or isinstance(image.op, ops.Concat)
