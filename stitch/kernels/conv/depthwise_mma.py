"""The depthwise convolution on the tensor cores, for large windows."""

import itertools
import math
from collections.abc import Iterator
from typing import Self

from stitch.codegen.cpp import WARP_SIZE
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir.types import DType
from stitch.kernels.conv.depthwise import DepthwiseConvolutionProblem
from stitch.kernels.conv.halo import HALO_MEMBER_NAMES, Pair, pipeline_bytes, pipeline_members
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register

_MIN_TAPS, _MAX_SIDE = 25, 7
_STRIPS, _STRIP_WIDTH, _WARP_CHANNELS = 4, 8, 8
_MIN_WARPS, _MAX_WARPS = 2, 12
# A thread has this many beside its taps and its sums.
_OTHER_REGISTERS = 40
_TILES_TRIED = 4
# With fewer taps it only tied with FMAs.
_TAPS_TO_LEAD = 42
# These are fitted to 5 by 5 and 7 by 7 windows on an H100. An SM takes the first for a warp's line of outputs
# under 8 lines of taps. Shares of that go to each line of halo, and to each instruction of the epilogue.
_LINE_SECONDS, _HALO_SHARE, _WORK_SHARE = 5e-8, 0.045, 0.031
# The bytes that copying a pixel costs beside its own, and the rate at which an SM copies.
_PIXEL_BYTES, _SM_BANDWIDTH = 71, 7e10
_SATURATING_WARPS, _FILTER_SECONDS, _START_SECONDS = 4.2, 5e-9, 2.2e-6


@register
class DepthwiseMma(Kernel[DepthwiseConvolutionProblem]):
    """A warp takes 8 of a block's `channels`, in four strips of `strip_height`, with `strips_x` abreast."""

    name: str = "depthwise_mma"
    channels: int
    strip_height: int
    strips_x: int
    warps_y: int

    problem_type = DepthwiseConvolutionProblem
    header = "conv/depthwise_mma.cuh"
    dtypes = (DType.FLOAT16, DType.BFLOAT16)
    member_names = HALO_MEMBER_NAMES

    @classmethod
    def supports(cls, problem: DepthwiseConvolutionProblem) -> bool:
        sizes = problem.sizes
        is_large = math.prod(sizes.taps) >= _MIN_TAPS and max(sizes.taps) <= _MAX_SIDE
        return super().supports(problem) and is_large and sizes.stride == (1, 1) and not sizes.has_squeeze

    @classmethod
    def candidates(cls, problem: DepthwiseConvolutionProblem) -> list[KernelCandidate]:
        ranked = sorted(cls.fitting(problem), key=lambda x: x.estimate(problem))
        why = "sums its taps on the tensor cores"
        priority = Priority.FIRST if math.prod(problem.sizes.taps) >= _TAPS_TO_LEAD else Priority.EARLY
        return [KernelCandidate(x, "compute", why, priority) for x in ranked[:_TILES_TRIED]]

    @classmethod
    def fitting(cls, problem: DepthwiseConvolutionProblem) -> Iterator[Self]:
        for channels, height, strips_x, warps_y in itertools.product(
            (16, 32, 48, 64), (2, 4, 6, 8, 14), (1, 2, 4), (1, 2, 4)
        ):
            found = cls(channels=channels, strip_height=height, strips_x=strips_x, warps_y=warps_y)
            if _MIN_WARPS <= found.warps <= _MAX_WARPS and found.resident(problem) > 0:
                yield found

    @property
    def outputs(self) -> Pair:
        return self.strip_height * _STRIPS // self.strips_x * self.warps_y, _STRIP_WIDTH * self.strips_x

    @property
    def warps(self) -> int:
        return self.channels // _WARP_CHANNELS * self.warps_y

    def resident(self, problem: DepthwiseConvolutionProblem) -> int:
        """How many blocks share an SM. A thread has 8 registers for each line of taps, and of open sums."""
        limits, lines = problem.target.limits, problem.sizes.taps[0] + 1
        registers = 8 * (lines + min(lines, self.strip_height)) + _OTHER_REGISTERS
        by_memory = limits.blocks_per_sm(
            pipeline_bytes(problem.sizes, self.outputs, self.channels, self.channels)
        )
        return min(by_memory, limits.registers // (WARP_SIZE * self.warps * registers))

    def estimate(self, problem: DepthwiseConvolutionProblem) -> float:
        """In each turn an SM's warps, its copies and one warp's latency overlap."""
        sizes, target = problem.sizes, problem.target
        ranges, tiles = math.ceil(sizes.channels / self.channels), sizes.tiles(self.outputs)
        turns = math.ceil(tiles / max(1, self.resident(problem) * target.sm_count // ranges))
        each_sm = math.ceil(math.ceil(tiles / turns) * ranges / target.sm_count)
        lines = self.strip_height * ((sizes.taps[0] + 1) / 8 + _WORK_SHARE * sizes.work)
        warp = _LINE_SECONDS * (lines + _HALO_SHARE * (sizes.taps[0] - 1))
        copying = math.prod(sizes.inputs(self.outputs)) * (2 * self.channels + _PIXEL_BYTES) / _SM_BANDWIDTH
        turn = math.hypot(each_sm * self.warps * warp, each_sm * copying, _SATURATING_WARPS * warp)
        return _START_SECONDS + each_sm * self.warps * _FILTER_SECONDS + turns * turn

    def reason(self, problem: DepthwiseConvolutionProblem) -> str:
        after = f", with {problem.fused} done while the sums are on chip" if problem.fused else ""
        return f"depthwise convolution{after}"

    def emit(self, problem: DepthwiseConvolutionProblem, body: Body) -> str:
        members = [*pipeline_members(problem, body), "", *generated_epilogue(body)]
        settings = (self.resident(problem), self.channels, self.strip_height, self.strips_x, self.warps_y)
        return body.source([self.header], members, f"DepthwiseMma<Body, {', '.join(map(str, settings))}>")
