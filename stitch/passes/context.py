"""What a pass may know beyond its graph."""

from collections.abc import Callable
from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.target.spec import Target


@dataclass(frozen=True)
class PassContext:
    """The target, and the two estimates that only a kernel can make. The planner supplies them.

    `direct_convolution_seconds(op, weight shape, (batch, *output size))` is infinite where no tile fits.
    `fits_rnn_stack(graph, first layer, layers)` says whether one kernel can run that many layers at once.
    """

    target: Target
    direct_convolution_seconds: Callable[[ops.ConvolutionLike, tuple[int, ...], tuple[int, ...]], float]
    fits_rnn_stack: Callable[[Graph, Node, int], bool]
