"""The passes that bring each convolution into a form that a kernel takes.

    few channels to a group       ->  DirectConv
    any other of 16 or 32 bits    ->  ImplicitGemmConv
    the rest                      ->  explicit im2col, or a plain sum for thin groups

A transposed convolution first becomes one of stride 1, where one of the two kernels then takes that.
"""

import math

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import channels_last
from stitch.ir.symbolic.expr import Shape, evaluate_shape, names_in
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.lower.conv_channels_first import as_batched_matmul, suits_a_batched_matmul
from stitch.passes.lower.conv_explicit import written_out
from stitch.passes.lower.conv_implicit_gemm import (
    MAX_REACH,
    as_implicit_gemm,
    channels_second,
    choose_folding,
    static_sizes,
)
from stitch.passes.lower.conv_layout import is_channels_last
from stitch.passes.lower.conv_padding import with_own_padding
from stitch.passes.lower.conv_prologue import is_plain_gemm
from stitch.passes.lower.conv_transposed import AddConvolution, by_phases, is_returned

# A group of at most this many filters leaves most of an MMA tile empty.
_THIN = 4
# The direct kernel is for fewer channels than this. A wider group is better off as a GEMM.
_FEW_CHANNELS = 32
# Measured times of folding and an implicit GEMM on an H100, over those that `choose_folding` estimates.
_IMPLICIT_GEMM_SLOWDOWN = 1.5


def share_channels_last(graph: Graph, context: PassContext) -> Graph:
    """Transposes an input once, where one convolution needs it channels last and other windows read it too.

    conv(x), max_pool(x)  ->  t = channels_last(x); conv(t), max_pool(t)
    """
    copies: dict[str, Node] = {}

    def is_window(node: Node) -> bool:
        """Whether `node` is a convolution of an input, or a pool's view of one."""
        if not isinstance(node.op, ops.View | ops.Convolution):
            return False
        x = graph[node.inputs[0]]
        is_pool = len(x.shape) > 2 and len(node.shape) == 2 * len(x.shape) - 2
        return (is_pool or isinstance(node.op, ops.Convolution)) and isinstance(x.op, ops.Input)

    def is_shared(x: Node) -> bool:
        windows = [user for user in graph.users[x.name] if is_window(user) and user.inputs[0] == x.name]
        dense = (node for node in windows if isinstance(node.op, ops.Convolution) and node.op.groups == 1)
        is_wide = graph.bounds.at_most(_FEW_CHANNELS, x.shape[1])
        return len(windows) > 1 and is_wide and any(_suits_a_kernel(graph, node) for node in dense)

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not is_window(node) or not is_shared(x := operands[0]):
            return None
        if x.name not in copies:
            copies[x.name] = channels_second(
                builder, builder.materialize(builder.permute(x, channels_last(x)))
            )
        if isinstance(node.op, ops.View):
            return builder.view(copies[x.name], node.shape, node.op.index, node.op.fill)
        return builder.keep(node, [copies[x.name], *operands[1:]])

    return rewrite(graph, rule)


def choose_direct_convolutions(graph: Graph, context: PassContext) -> Graph:
    """Gives the direct kernel the convolutions that it runs faster than a GEMM would."""
    target = context.target

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Convolution) or not _suits_a_kernel(graph, node):
            return None
        if not graph.precision.allows_tensor_cores(ops.Convolution, node.dtype):
            return None

        is_last = is_channels_last(graph, graph[node.inputs[0]])

        def add_direct(op: ops.LoweredConv, x: Node, filters: Node, shape: Shape) -> Node | None:
            weight = static_sizes(filters.shape)
            if weight[1] >= _FEW_CHANNELS or (is_last and is_plain_gemm(op, weight)):
                return None
            pixels = evaluate_shape((shape[0], *shape[2:]), graph.example_sizes)
            _, pixel_seconds = choose_folding(op, filters, target)
            as_gemm = _IMPLICIT_GEMM_SLOWDOWN * pixel_seconds * math.prod(pixels)
            as_gemm += target.calibration.launch.convolution_seconds
            if context.direct_convolution_seconds(op, weight, pixels) >= as_gemm:
                return None
            return builder.add(ops.DirectConv(**vars(op)), [x, filters], shape, x.dtype)

        return _lowered(builder, graph, node, operands, add_direct)

    return rewrite(graph, rule)


def lower_convolutions(graph: Graph, context: PassContext) -> Graph:
    """Leaves no plain `Convolution`: each becomes an implicit GEMM, or is written out."""

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, ops.Convolution):
            return None

        def add_gemm(op: ops.LoweredConv, x: Node, filters: Node, shape: Shape) -> Node:
            kept, _ = choose_folding(op, filters, context.target)
            return as_implicit_gemm(builder, op, x, filters, shape, kept)

        if suits_a_batched_matmul(graph, node):
            return as_batched_matmul(builder, node, *operands)
        if _suits_a_kernel(graph, node):
            return _lowered(builder, graph, node, operands, add_gemm)
        return written_out(builder, node.op, operands[0], operands[1], node.shape, _is_thin(graph, node))

    return rewrite(graph, rule)


def _lowered(
    builder: Builder, graph: Graph, node: Node, operands: list[Node], add: AddConvolution
) -> Node | None:
    """The convolution `node`, computed by the lowered one that `add` makes. None if that declines."""
    op, (x, weight) = node.op, operands
    assert isinstance(op, ops.Convolution)
    if op.transposed:
        return by_phases(builder, op, x, weight, node.shape, add, row_major=is_returned(graph, node))
    return add(*with_own_padding(builder, op, x), weight, node.shape)


def _is_thin(graph: Graph, node: Node) -> bool:
    assert isinstance(node.op, ops.Convolution)
    return graph.bounds.at_most(node.shape[1] // node.op.groups, _THIN)


def _suits_a_kernel(graph: Graph, node: Node) -> bool:
    """Whether the convolution `node` has 16 or 32 bits, has static filters, and is not depthwise."""
    op, (x, weight) = node.op, graph.operands(node)
    assert isinstance(op, ops.Convolution)
    has_filters = not names_in(*weight.shape) and 0 not in weight.shape
    has_pixels = len(op.stride) in MAX_REACH and all(graph.bounds.at_most(1, n) for n in x.shape[2:])
    is_depthwise = op.groups > 1 and _is_thin(graph, node)
    return (x.dtype.is_half or x.dtype == DType.FLOAT32) and has_filters and has_pixels and not is_depthwise
