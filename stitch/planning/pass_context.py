"""Hands the passes the kernels' estimates, since a pass may not import a kernel."""

import math

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.kernels.conv.direct_tiles import rank_direct_tiles
from stitch.kernels.rnn.sm90_tensor import TensorRecurrent
from stitch.passes.context import PassContext
from stitch.schedule.fusion.direct_convolution import plain_problem
from stitch.target.spec import Target


def pass_context(target: Target) -> PassContext:
    def direct_seconds(op: ops.ConvolutionLike, weight: tuple[int, ...], pixels: tuple[int, ...]) -> float:
        ranked = rank_direct_tiles(plain_problem(op, weight, pixels), target)
        return ranked[0].seconds if ranked else math.inf

    def fits_rnn_stack(graph: Graph, first: Node, layers: int) -> bool:
        return bool(TensorRecurrent.for_stack(graph, target, first, layers))

    return PassContext(target, direct_seconds, fits_rnn_stack)
