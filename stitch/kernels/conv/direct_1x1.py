"""The 1 by 1 convolution that computes its own input, as that after a squeeze-and-excite gate."""

import itertools
import math
from collections.abc import Iterator
from typing import Self

from stitch.codegen.cpp import WARP_SIZE, storage_type
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.expression import LANE
from stitch.codegen.step_struct import Body
from stitch.ir.layout import ALIGNMENT
from stitch.ir.symbolic.expr import product, var
from stitch.ir.symbolic.index import unflatten
from stitch.ir.types import DType
from stitch.kernels.conv.direct import DirectConvolutionProblem
from stitch.kernels.conv.input import input_function
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.overlap import overlapped
from stitch.passes.lower.conv_layout import is_channels_last
from stitch.schedule.fusion.direct_convolution import MMA_ROWS

_WARPS = ((4, 1), (2, 2), (1, 4), (2, 4), (1, 8))
_MAX_ACCUMULATOR_COLUMNS, _MAX_COLUMN_TILES = 128, 8
_K_STEP_BYTES = 64
# What a thread takes beside its accumulators and its filters' fragments.
_OTHER_REGISTERS = 40
_TILES_TRIED = 5


@register
class Direct1x1(Kernel[DirectConvolutionProblem]):
    """`warps` divide the pixels and K. Each takes `row_tiles` of 16 pixels, and `tile_n` filters."""

    name: str = "direct_1x1"
    tile_n: int
    row_tiles: int
    warps: tuple[int, int]

    problem_type = DirectConvolutionProblem
    header = "conv/direct_1x1.cuh"
    dtypes = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
    member_names = ("pixels",)

    @classmethod
    def supports(cls, problem: DirectConvolutionProblem) -> bool:
        return super().supports(problem) and problem.sizes.is_gemm

    @classmethod
    def candidates(cls, problem: DirectConvolutionProblem) -> list[KernelCandidate]:
        """Its threads read along the channels, and the other direct kernel's along the pixels."""
        x, why = problem.graph[problem.node.inputs[0]], "loads its operands into registers"
        priority = Priority.FIRST if is_channels_last(problem.graph, x) else Priority.LATE
        ranked = sorted(cls.fitting(problem), key=lambda config: config.estimate(problem))
        return [KernelCandidate(config, "memory", why, priority) for config in ranked[:_TILES_TRIED]]

    @classmethod
    def fitting(cls, problem: DirectConvolutionProblem) -> Iterator[Self]:
        fewest = math.ceil(problem.sizes.filters / _MAX_ACCUMULATOR_COLUMNS)
        widths = {
            math.ceil(problem.sizes.filters / tiles / 8) * 8
            for tiles in range(fewest, fewest + _MAX_COLUMN_TILES)
        }
        for tile_n, row_tiles, warps in itertools.product(sorted(widths), (1, 2), _WARPS):
            found = cls(tile_n=tile_n, row_tiles=row_tiles, warps=warps)
            # Two warps that divide a long K read whole lines of L1 between them.
            steps = math.ceil(_k_bytes(problem) / _K_STEP_BYTES)
            has_k = min(2, steps // 2) <= warps[1] <= steps
            if (
                has_k
                and row_tiles * tile_n <= _MAX_ACCUMULATOR_COLUMNS
                and found.shared_bytes <= problem.target.limits.shared_bytes
            ):
                yield found

    @classmethod
    def safest(cls, problem: DirectConvolutionProblem) -> Self:
        return cls(tile_n=16, row_tiles=1, warps=(4, 1))

    @property
    def rows(self) -> int:
        return MMA_ROWS * self.row_tiles * self.warps[0]

    @property
    def shared_bytes(self) -> int:
        """`Direct1x1Tile::Sums` in conv/direct_1x1.cuh, or a little more."""
        return 4 * self.warps[1] * self.rows * (self.tile_n + 8)

    def estimate(self, problem: DirectConvolutionProblem) -> float:
        """A warp's instructions, its loads from L2 and its waits for them overlap with the other warps'."""
        sizes, target = problem.sizes, problem.target
        costs, k_bytes = target.calibration.direct_1x1, _k_bytes(problem)
        blocks = math.ceil(math.prod(sizes.pixels) / self.rows) * math.ceil(sizes.filters / self.tile_n)
        each_sm, warps = math.ceil(blocks / target.sm_count), math.prod(self.warps)
        steps = math.ceil(k_bytes / _K_STEP_BYTES / self.warps[1])

        step = self.row_tiles * costs.row_tile_cycles + self.tile_n / 8 * (
            costs.filter_cycles + self.row_tiles * costs.mma_cycles
        )
        warp = (steps * step + self.row_tiles * self.tile_n * costs.output_cycles) / costs.cycles_per_second
        from_l2 = each_sm * (self.rows + self.tile_n) * k_bytes / costs.sm_bandwidth
        rounds = math.ceil(steps / (4 // self.row_tiles + 1))
        alone = costs.block_seconds + rounds * costs.round_seconds + warp * costs.saturating_warps
        registers = WARP_SIZE * warps * (self.row_tiles * self.tile_n + _OTHER_REGISTERS)
        waves = math.ceil(each_sm / max(1, target.limits.registers // registers))
        times = (each_sm * warps * warp, from_l2, waves * alone, 1e-6 * problem.step.floor_us)
        return overlapped(*times, exponent=costs.overlap_exponent)

    def reason(self, problem: DirectConvolutionProblem) -> str:
        return (
            f"convolution, with {problem.fused} done on the way in and out"
            if problem.fused
            else "convolution"
        )

    def emit(self, problem: DirectConvolutionProblem, body: Body) -> str:
        node, filters = problem.node, problem.operands[0].layout
        x, width = problem.graph[node.inputs[0]], ALIGNMENT // node.dtype.itemsize
        pixels = (x.shape[0], *x.shape[2:])
        extents = {"_row": product(pixels), "_chunk": x.shape[1] // width}
        image, *pixel = unflatten(var("_row"), pixels, body.graph.bounds.with_indices(extents))
        members = [
            f"using Element = {storage_type(node.dtype)};",
            f"static constexpr int kChannels = {x.shape[1]}, kFilters = {node.shape[1]};",
            f"STITCH_INLINE Index pixels() const {{ return {body.size(product(pixels))}; }}",
            f"STITCH_INLINE const Element* filters() const {{ return {body.address(filters)}; }}",
            "",
            *input_function(body, x, width, extents, (image, var("_chunk") * width + var(LANE), *pixel)),
            *generated_epilogue(body),
        ]
        sizes = ", ".join(map(str, (self.tile_n, self.row_tiles, *self.warps)))
        return body.source([self.header], members, f"Direct1x1<Body, {sizes}>")


def _k_bytes(problem: DirectConvolutionProblem) -> int:
    return problem.sizes.channels * problem.node.dtype.itemsize
