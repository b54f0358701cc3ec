"""The direct convolution, for few channels. It computes its own input, and its epilogue may pool."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Self

from stitch.codegen.cpp import boolean, storage_type, widest_vector
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.expression import LANE
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import is_direct
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate, var
from stitch.ir.symbolic.index import dense_strides
from stitch.ir.types import DType
from stitch.kernels.conv.direct_tiles import direct_seconds, rank_direct_tiles
from stitch.kernels.conv.input import input_function
from stitch.kernels.conv.window import window_members
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.problem import KernelProblem
from stitch.schedule.access_patterns import columns_between_rows
from stitch.schedule.fusion.direct_convolution import (
    ROW_PADDING_BYTES,
    DirectProblem,
    fused_problem,
    has_tile,
    receptive_field,
    result_pixels,
)
from stitch.schedule.operands import heavy_operands
from stitch.schedule.plan import FusedPlan, FusedStep

_SPATIAL_NAMES = ("z", "y", "x")
_TILES_TRIED = 5


class DirectConvolutionProblem(KernelProblem):
    """A convolution whose input is generated code, in any layout. Its one operand is the filters."""

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        node = plan.heavy_op(step)
        return cls(plan, step, heavy_operands(plan, step)) if node and is_direct(node) else None

    @cached_property
    def sizes(self) -> DirectProblem:
        """The sizes that the cost model goes by."""
        sizes = fused_problem(self.graph, self.node, self.step.epilogue)
        return replace(sizes, channels_first=bool(columns_between_rows(self.plan, self.step)))


@register
class DirectConvolution(Kernel[DirectConvolutionProblem]):
    """A block of `warps` takes `tile_n` filters and a `tile` of pixels: images, then each dimension."""

    name: str = "direct"
    tile: tuple[int, ...]
    tile_n: int
    warps: int

    problem_type = DirectConvolutionProblem
    header = "conv/direct.cuh"
    dtypes = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)

    @classmethod
    def supports(cls, problem: DirectConvolutionProblem) -> bool:
        return super().supports(problem) and has_tile(problem.sizes, problem.target.limits)

    @classmethod
    def candidates(cls, problem: DirectConvolutionProblem) -> list[KernelCandidate]:
        return [
            KernelCandidate(
                cls(tile=x.tile, tile_n=x.tile_n, warps=x.warps),
                "memory",
                f"a block takes {math.prod(x.tile)} pixels at a time",
            )
            for x in rank_direct_tiles(problem.sizes, problem.target)[:_TILES_TRIED]
        ]

    @classmethod
    def safest(cls, problem: DirectConvolutionProblem) -> Self:
        last = rank_direct_tiles(problem.sizes, problem.target)[:_TILES_TRIED][-1]
        return cls(tile=last.tile, tile_n=last.tile_n, warps=last.warps)

    def estimate(self, problem: DirectConvolutionProblem) -> float:
        return direct_seconds(problem.sizes, problem.target, self.tile, self.tile_n, self.warps)

    def reason(self, problem: DirectConvolutionProblem) -> str:
        if not problem.fused:
            return "convolution"
        return f"convolution, with {problem.fused} done while the product is on chip"

    def emit(self, problem: DirectConvolutionProblem, body: Body) -> str:
        node, domain, filters = problem.node, problem.step.epilogue, problem.operands[0].layout
        assert isinstance(node.op, ops.ConvolutionLike)
        pixels, pool = result_pixels(problem.graph, node, domain)
        pitch = self.tile_n + ROW_PADDING_BYTES // node.dtype.itemsize
        tile_strides = [stride * pitch for stride in dense_strides(tuple(receptive_field(self.tile, pool)))]
        slides = ", ".join(f"WindowDim<{taps}, {stride}, 1, {padding}>" for taps, stride, padding in pool[1:])
        reads_all_filters = domain.column_window > 1
        extents = " : ".join(f"dim == {dim} ? {body.size(extent)}" for dim, extent in enumerate(pixels[:-1]))
        members = [
            f"using Element = {storage_type(node.dtype)};",
            *window_members(body, node),
            f"using Pool = Convolution<1, {slides}>;",
            f"static constexpr int kFilters = {node.shape[1]}, kGroups = {node.op.groups}, kPitch = {pitch};",
            f"static constexpr int kResultCols = {domain.cols if reads_all_filters else 0};",
            f"static constexpr bool kFiltersAreWeights = {boolean(body.plan.is_weight(filters.base))};",
            f"STITCH_INLINE const Element* filters() const {{ return {body.address(filters)}; }}",
            "STITCH_INLINE Index pooled_extent(int dim) const "
            f"{{ return {extents} : {body.size(pixels[-1])}; }}",
            "",
            *_input_function(body, problem.graph[node.inputs[0]], node.op.groups),
            *generated_epilogue(body, tile_strides),
        ]
        sizes = ", ".join(map(str, (self.tile_n, self.warps, *self.tile)))
        return body.source([self.header], members, f"DirectConvolution<Body, {sizes}>")


def _input_function(body: Body, x: Node, groups: int) -> list[str]:
    """The function that gives one vector of the channels of one pixel of `x`."""
    channels = evaluate(x.shape[1], {})
    width = widest_vector([channels // groups], 4)
    names = [f"_{name}" for name in ("chunk", "image", *_SPATIAL_NAMES[5 - len(x.shape) :])]
    extents = dict(zip(names, (channels // width, x.shape[0], *x.shape[2:]), strict=True))
    chunk, image, *pixel = map(var, names)
    return [
        f"static constexpr int kInputVector = {width};",
        *input_function(body, x, width, extents, (image, chunk * width + var(LANE), *pixel)),
    ]
