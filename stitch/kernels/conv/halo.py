"""What the kernels of `conv/halo.cuh` share: their sizes, their spatial tiles and their body."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from stitch.codegen.cpp import boolean, storage_type
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.layout import ALIGNMENT
from stitch.kernels.conv.squeeze import squeeze_of
from stitch.kernels.conv.window import window_members
from stitch.kernels.problem import KernelProblem
from stitch.schedule.roofline import pointwise_instructions

T = TypeVar("T")
Pair = tuple[int, int]

HALO_MEMBER_NAMES = ("images", "pixel", "image", "at_y", "at_x")


@dataclass(frozen=True)
class HaloSizes:
    """A convolution at the example sizes. Pairs are for the height and the width."""

    images: int
    outputs: Pair
    channels: int
    filters: int
    groups: int
    taps: Pair
    stride: Pair
    dilation: Pair
    itemsize: int
    # The epilogue's instructions for each output.
    work: int = 0
    # Whether the step also sums a result over each image.
    has_squeeze: bool = False

    @property
    def phase_outputs(self) -> Pair:
        """A tile's outputs are a dilation apart, so these are the most that one can have."""
        height, width = (math.ceil(n / gap) for n, gap in zip(self.outputs, self.dilation, strict=True))
        return height, width

    @property
    def nbytes(self) -> int:
        """Those of the input and the output."""
        pixel = self.filters + self.channels * math.prod(self.stride)
        return self.images * math.prod(self.outputs) * pixel * self.itemsize

    def inputs(self, outputs: Pair) -> Pair:
        """The pixels that the windows of a tile of `outputs` cover."""
        height, width = (
            (n - 1) * step + taps for n, step, taps in zip(outputs, self.stride, self.taps, strict=True)
        )
        return height, width

    def tiles(self, outputs: Pair) -> int:
        """How many tiles of `outputs` cover the images."""
        along = (math.ceil(n / side) for n, side in zip(self.phase_outputs, outputs, strict=True))
        return self.images * math.prod(self.dilation) * math.prod(along)


class HaloProblem(KernelProblem):
    """A convolution of a channels-last input, in one or two dimensions."""

    @cached_property
    def sizes(self) -> HaloSizes:
        op, (x, filters) = self.node.op, self.operands
        assert isinstance(op, ops.LoweredConv)
        images, count, *outputs = shape = [max(n, 1) for n in self.at_example(self.node.shape)]
        return HaloSizes(
            images=images,
            outputs=as_pair(outputs, 1),
            channels=self.at_example(x.shape)[1],
            filters=count,
            groups=op.groups,
            taps=as_pair(self.at_example(filters.shape[2:]), 1),
            stride=as_pair(op.stride, 1),
            dilation=as_pair(op.dilation, 1),
            itemsize=filters.dtype.itemsize,
            work=pointwise_instructions(self.graph, self.step.nodes) // math.prod(shape),
            has_squeeze=squeeze_of(self.plan, self.step) is not None,
        )


def halo_members(problem: HaloProblem, body: Body) -> list[str]:
    """All of the body that `conv/halo.cuh` asks for, but the epilogue."""
    node, (x, filters) = problem.node, (operand.layout for operand in problem.operands)
    strides = zip(("image", "at_y", "at_x"), (x.strides[0], *as_pair(x.strides[2:], 0)), strict=True)
    offset = " + ".join(f"{name} * ({body.size(stride)})" for name, stride in strides)
    return [
        f"using Element = {storage_type(node.dtype)};",
        *window_members(body, node, rank=2),
        f"static constexpr int kChannels = {x.shape[1]};",
        f"STITCH_INLINE Index images() const {{ return {body.size(node.shape[0])}; }}",
        f"STITCH_INLINE const Element* filters() const {{ return {body.address(filters)}; }}",
        "STITCH_INLINE const Element* pixel(Index image, Index at_y, Index at_x) const {",
        f"  return {body.address(x)} + ({offset});",
        "}",
    ]


def pipeline_members(problem: HaloProblem, body: Body) -> list[str]:
    """The same for `conv/halo_pipeline.cuh`."""
    are_weights = boolean(body.plan.is_weight(problem.operands[1].layout.base))
    return [*halo_members(problem, body), f"static constexpr bool kFiltersAreWeights = {are_weights};"]


def pipeline_bytes(sizes: HaloSizes, outputs: Pair, channels: int, filters: int) -> int:
    """`HaloPipeline::Staged` in conv/halo_pipeline.cuh, exactly, for a tile's `channels` and `filters`."""
    images = 2 * math.prod(sizes.inputs(outputs)) * (channels * sizes.itemsize | ALIGNMENT)
    return images + math.prod(outputs) * (filters | 8) * sizes.itemsize


def as_pair(values: Sequence[T], height: T) -> tuple[T, T]:
    """For the height and the width. A line is an image of one row, for which `height` stands."""
    return (values[0] if len(values) > 1 else height), values[-1]


def even_shares(count: int, most: int) -> set[int]:
    """The shares of up to `most` that leave at most an eighth of what they cover unused."""
    shares = {math.ceil(count / math.ceil(count / share)) for share in range(1, min(count, most) + 1)}
    return {share for share in shares if 8 * count >= 7 * share * math.ceil(count / share)}
