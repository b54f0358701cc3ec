"""Chooses the convolutions of narrow groups that run from a tile of their channels-last input.

    conv(x, w, groups=channels)    ->  DepthwiseConv
    conv(x, w, groups of 8 or 16)  ->  ImplicitGemmConv
    conv(x, w, groups of 4)        ->  the same, with two groups as one and gaps in its filters

Their threads lie along the channels, so other layouts are left to the direct kernel or a plain sum.
"""

import math
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import reach
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import ALIGNMENT
from stitch.ir.symbolic.expr import evaluate_shape, names_in
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.lower.conv_implicit_gemm import static_sizes
from stitch.passes.lower.conv_layout import MANY_TAPS, is_channels_last
from stitch.passes.lower.conv_padding import with_own_padding
from stitch.passes.lower.conv_transposed import is_returned

# An image of fewer outputs has no inputs to reuse.
_MIN_PIXELS = 16
# Its smallest block holds 16 bytes of the input for each tap, their weights as floats, and a gap.
_BYTES_PER_TAP = 192
_MMA_COLUMNS = 8


def choose_grouped_convolutions(graph: Graph, context: PassContext) -> Graph:
    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Convolution) or not _can_be_tiled(graph, node):
            return None
        x, weight = graph.operands(node)
        filters, channels, *kernel = static_sizes(weight.shape)
        if (filters, channels) == (node.op.groups, 1):
            fits = math.prod(kernel) * _BYTES_PER_TAP <= context.target.limits.shared_bytes
            pays = is_channels_last(graph, x) or math.prod(kernel) >= MANY_TAPS
            return (
                _depthwise(builder, node, operands)
                if fits and pays and not is_returned(graph, node)
                else None
            )
        may_round = graph.precision.allows_tensor_cores(ops.Convolution, x.dtype)
        return _grouped(builder, node, operands) if may_round and is_channels_last(graph, x) else None

    return rewrite(graph, rule)


def squeezed_convolution(graph: Graph, node: Node) -> Node | None:
    """The depthwise convolution whose pixels `node` sums for each image, after pointwise work on them."""
    if not isinstance(node.op, ops.Reduce) or node.dtype != DType.FLOAT32:
        return None
    (summed,) = graph.operands(node)
    if node.op != ops.Reduce("sum", tuple(range(2, len(summed.shape)))):
        return None
    _, reads = reach(graph, [summed.name], lambda x: not isinstance(graph[x].op, ops.Pointwise | ops.Cast))
    found = [graph[name] for name in reads if isinstance(graph[name].op, ops.DepthwiseConv)]
    return found[0] if len(found) == 1 else None


def _can_be_tiled(graph: Graph, node: Node) -> bool:
    """Whether `node` has groups, and enough pixels of whole 16-byte chunks."""
    op, (x, weight) = node.op, graph.operands(node)
    assert isinstance(op, ops.Convolution)
    if op.groups == 1 or op.transposed or len(op.stride) > 2 or names_in(*weight.shape) or 0 in weight.shape:
        return False
    is_float = x.dtype.is_half or x.dtype == DType.FLOAT32
    is_aligned = static_sizes(weight.shape)[1] * op.groups * x.dtype.itemsize % ALIGNMENT == 0
    has_pixels = all(graph.bounds.at_most(1, n) for n in x.shape[2:])
    has_reuse = math.prod(evaluate_shape(node.shape[2:], graph.example_sizes)) >= _MIN_PIXELS
    return is_float and is_aligned and has_pixels and has_reuse


def _depthwise(builder: Builder, node: Node, operands: list[Node]) -> Node:
    assert isinstance(node.op, ops.Convolution)
    op, x = with_own_padding(builder, node.op, operands[0])
    return builder.add(ops.DepthwiseConv(**vars(op)), [x, operands[1]], node.shape, node.dtype)


def _grouped(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
    """An implicit GEMM, in which as many groups are one as make whole chunks and whole MMA tiles."""
    assert isinstance(node.op, ops.Convolution)
    weight = operands[1]
    filters, channels, *_ = static_sizes(weight.shape)
    own = filters // node.op.groups
    merged = max(
        _MMA_COLUMNS // math.gcd(own, _MMA_COLUMNS),
        ALIGNMENT // math.gcd(channels * node.dtype.itemsize, ALIGNMENT),
    )
    if node.op.groups % merged or (merged > 1 and merged * max(own, channels) > 3 * _MMA_COLUMNS):
        return None
    op, x = with_own_padding(builder, node.op, operands[0])
    if merged > 1:
        shape = (filters, merged * channels, *weight.shape[2:])
        out, channel, *taps = axes(shape)
        # Adding zero turns a weight's own -0.0 into 0.0.
        signed = builder.pointwise("add", weight, 0.0)
        weight = builder.view(signed, shape, (out, channel - out // own % merged * channels, *taps), -0.0)
        op = replace(op, groups=op.groups // merged, has_gaps=True)
    return builder.add(ops.ImplicitGemmConv(**vars(op)), [x, weight], node.shape, node.dtype)
