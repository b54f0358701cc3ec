"""The tiled depthwise convolution."""

import math
from typing import Self

from stitch.codegen.cpp import widest_vector
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size, ceil_div, product
from stitch.ir.types import DType
from stitch.kernels.conv.depthwise_tiles import (
    DepthwiseTile,
    depthwise_seconds,
    rank_depthwise_tiles,
    resident_blocks,
)
from stitch.kernels.conv.halo import HALO_MEMBER_NAMES, HaloProblem, as_pair, halo_members
from stitch.kernels.conv.squeeze import squeeze_members, squeeze_of
from stitch.kernels.kernel import Kernel, KernelCandidate, register

_TILES_TRIED = 6


class DepthwiseConvolutionProblem(HaloProblem):
    """A convolution with one filter for each channel."""

    op_type = ops.DepthwiseConv


@register
class DepthwiseConvolution(Kernel[DepthwiseConvolutionProblem]):
    """A block takes `channels` and some `patches`. A thread takes `held` channels of a `patch` of outputs."""

    name: str = "depthwise"
    channels: int
    held: int
    patch: tuple[int, int]
    patches: tuple[int, int]

    problem_type = DepthwiseConvolutionProblem
    header = "conv/depthwise.cuh"
    dtypes = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
    member_names = (*HALO_MEMBER_NAMES, "terms", "finish_sum")

    @property
    def tile(self) -> DepthwiseTile:
        return DepthwiseTile(self.channels, self.held, self.patch, self.patches)

    @classmethod
    def candidates(cls, problem: DepthwiseConvolutionProblem) -> list[KernelCandidate]:
        return [
            KernelCandidate(
                cls(**tile._asdict()), "compute", f"a thread sums {math.prod(tile.patch)} pixels at a time"
            )
            for tile in rank_depthwise_tiles(problem.sizes, problem.target)[:_TILES_TRIED]
        ]

    @classmethod
    def safest(cls, problem: DepthwiseConvolutionProblem) -> Self:
        """The fewest outputs for each thread."""
        tiles = rank_depthwise_tiles(problem.sizes, problem.target)
        return cls(**min(tiles, key=lambda tile: tile.patch)._asdict())

    def estimate(self, problem: DepthwiseConvolutionProblem) -> float:
        return depthwise_seconds(problem.sizes, problem.target, self.tile)

    def workspace(self, problem: DepthwiseConvolutionProblem) -> Size:
        """A squeeze's sums for each tile."""
        images, channels, *outputs = problem.node.shape
        sides = zip(as_pair(outputs, 1), self.tile.outputs, problem.sizes.dilation, strict=True)
        tiles = product(ceil_div(extent, side * gap) * gap for extent, side, gap in sides)
        return 4 * images * tiles * channels if problem.sizes.has_squeeze else 0

    def reason(self, problem: DepthwiseConvolutionProblem) -> str:
        after = f", with {problem.fused} done while the sums are in registers" if problem.fused else ""
        return f"depthwise convolution{after}"

    def emit(self, problem: DepthwiseConvolutionProblem, body: Body) -> str:
        multiples = ", ".join(str(_known_factor(extent)) for extent in as_pair(problem.node.shape[2:], 1))
        total = squeeze_of(problem.plan, problem.step)
        members = [
            *halo_members(problem, body),
            f"static constexpr int kOutputMultiple[] = {{{multiples}}};",
            "",
            *(squeeze_members(body, total, self.held) if total else []),
            *generated_epilogue(body, held=self.held),
        ]
        blocks = resident_blocks(problem.sizes, problem.target, self.tile)
        sizes = ", ".join(map(str, (blocks, self.channels, self.held, *self.patch, *self.patches)))
        return body.source([self.header], members, f"DepthwiseConvolution<Body, {sizes}>")


def _known_factor(extent: Size) -> int:
    return extent if isinstance(extent, int) else widest_vector([extent], 16)
