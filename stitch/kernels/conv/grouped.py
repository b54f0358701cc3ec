"""The weight-stationary convolution, for narrow groups."""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from stitch.codegen.cpp import WARP_SIZE
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.types import DType
from stitch.kernels.conv.halo import (
    HALO_MEMBER_NAMES,
    HaloProblem,
    HaloSizes,
    Pair,
    even_shares,
    pipeline_bytes,
    pipeline_members,
)
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.overlap import overlapped
from stitch.schedule.fusion.direct_convolution import MMA_ROWS
from stitch.target.spec import Target

_MAX_FILTER_REGISTERS, _OTHER_REGISTERS = 160, 56
_MIN_WARPS, _MAX_WARPS = 4, 8
_MAX_PIXELS, _MAX_PIXEL_BYTES = 512, 256
_FEW_CHANNELS = 32
_TILES_TRIED = 5


class GroupedProblem(HaloProblem):
    """An implicit GEMM whose windows overlap."""

    op_type = ops.ImplicitGemmConv


class GroupedTile(NamedTuple):
    """A block takes `outputs` of some `groups`. For each `warp_n` filters, `warps_m` warps divide those."""

    outputs: Pair
    groups: int
    warp_n: int
    warps_m: int


@register
class GroupedConvolution(Kernel[GroupedProblem]):
    """Warps hold their filters in registers, and read a tile's windows from shared memory."""

    name: str = "grouped"
    outputs: tuple[int, int]
    groups: int
    warp_n: int
    warps_m: int

    problem_type = GroupedProblem
    header = "conv/grouped.cuh"
    dtypes = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
    member_names = HALO_MEMBER_NAMES

    @property
    def tile(self) -> GroupedTile:
        return GroupedTile(self.outputs, self.groups, self.warp_n, self.warps_m)

    @classmethod
    def supports(cls, problem: GroupedProblem) -> bool:
        node = problem.node
        if not super().supports(problem) or len(node.shape) > 4 or problem.step.epilogue.column_window > 1:
            return False
        may_round = problem.graph.precision.allows_tensor_cores(ops.Convolution, node.dtype)
        return (
            may_round
            and math.prod(problem.sizes.taps) > 1
            and bool(rank_tiles(problem.sizes, problem.target))
        )

    @classmethod
    def candidates(cls, problem: GroupedProblem) -> list[KernelCandidate]:
        """Without groups it has won only for few channels in 16 bits, so otherwise it waits for tuning."""
        sizes, why = problem.sizes, "loads each pixel once for all the taps"
        may_lead = sizes.groups > 1 or (sizes.itemsize == 2 and sizes.channels <= _FEW_CHANNELS)
        priority, count = (Priority.RANKED, _TILES_TRIED) if may_lead else (Priority.LATE, 1)
        tiles = rank_tiles(sizes, problem.target)[:count]
        return [KernelCandidate(cls(**tile._asdict()), "memory", why, priority) for tile in tiles]

    def estimate(self, problem: GroupedProblem) -> float:
        return _seconds(problem.sizes, problem.target, self.tile)

    def reason(self, problem: GroupedProblem) -> str:
        return (
            f"convolution, with {problem.fused} done while the product is on chip"
            if problem.fused
            else "convolution"
        )

    def emit(self, problem: GroupedProblem, body: Body) -> str:
        sizes = problem.sizes
        members = [
            *pipeline_members(problem, body),
            f"static constexpr int kGroupFilters = {sizes.filters // sizes.groups};",
            "",
            *generated_epilogue(body),
        ]
        blocks = _resident_blocks(sizes, problem.target, self.tile)
        settings = ", ".join(map(str, (blocks, *self.outputs, self.groups, self.warp_n, self.warps_m)))
        return body.source([self.header], members, f"GroupedConvolution<Body, {settings}>")


@cache
def rank_tiles(sizes: HaloSizes, target: Target) -> list[GroupedTile]:
    """The best tile for each way to divide the filters, the fastest first. None suits a wide group."""
    best: dict[tuple[int, int], GroupedTile] = {}
    for tile in sorted(grouped_tiles(sizes, target), key=lambda tile: _seconds(sizes, target, tile)):
        best.setdefault((tile.groups, tile.warp_n), tile)
    return list(best.values())


def grouped_tiles(sizes: HaloSizes, target: Target) -> Iterator[GroupedTile]:
    """Those that fit in registers and in shared memory."""
    height, width = sizes.phase_outputs
    sides = itertools.product(even_shares(height, 16), even_shares(width, _MAX_PIXELS if height == 1 else 32))
    outputs = [x for x in sides if min(2 * MMA_ROWS, height * width // 2) <= math.prod(x) <= _MAX_PIXELS]
    for groups, warp_n, warps_m in itertools.product(range(1, _MAX_WARPS + 1), _widths(sizes), (1, 2, 4, 8)):
        split = GroupedTile((1, 1), groups, warp_n, warps_m)
        is_narrow = groups == 1 or _pixel_bytes(sizes, split) <= _MAX_PIXEL_BYTES
        has_warps = _MIN_WARPS <= _warps(sizes, split) <= _MAX_WARPS
        if sizes.groups % groups == 0 and is_narrow and has_warps:
            tiles = (split._replace(outputs=x) for x in outputs)
            yield from (x for x in tiles if block_bytes(sizes, x) <= target.limits.shared_bytes)


def _widths(sizes: HaloSizes) -> list[int]:
    """The filters that a warp may hold. With 8, each MMA waits for an ldmatrix, so that comes last."""
    even = [n for n in (8, 16, 24, 32) if sizes.filters // sizes.groups % n == 0]
    fitting = [n for n in even if _filter_registers(sizes, n) <= _MAX_FILTER_REGISTERS]
    return [n for n in fitting if n > 8] or fitting


def block_bytes(sizes: HaloSizes, tile: GroupedTile) -> int:
    channels, filters = (tile.groups * n // sizes.groups for n in (sizes.channels, sizes.filters))
    return pipeline_bytes(sizes, tile.outputs, channels, filters)


def _seconds(sizes: HaloSizes, target: Target, tile: GroupedTile) -> float:
    """After the filters' loads, an SM's warps, its copies from L2 and DRAM's traffic overlap."""
    costs, warps, ranges = (
        target.calibration.grouped_convolution,
        _warps(sizes, tile),
        sizes.groups // tile.groups,
    )
    resident, tiles = _resident_blocks(sizes, target, tile), sizes.tiles(tile.outputs)
    turns = math.ceil(tiles / max(1, resident * target.sm_count // ranges))
    each_sm = math.ceil(math.ceil(tiles / turns) * ranges / target.sm_count)

    registers = _filter_registers(sizes, tile.warp_n)
    row_tile = costs.row_tile_cycles + registers * (
        costs.mma_cycles / 2 + 4 * costs.ldmatrix_cycles / tile.warp_n
    )
    row_tile += tile.warp_n * (costs.output_cycles + sizes.work * costs.work_cycles)
    row_tiles = math.ceil(math.prod(tile.outputs) / MMA_ROWS / tile.warps_m)
    warp = row_tiles * row_tile / costs.cycles_per_second
    copied = math.prod(sizes.inputs(tile.outputs)) * (_pixel_bytes(sizes, tile) + costs.pixel_bytes)
    alone = turns * (costs.turn_seconds + warp * costs.saturating_warps)
    busy = (each_sm * turns * x for x in (warps * warp, copied / costs.sm_bandwidth))
    loading_filters = each_sm * warps * registers * costs.filter_cycles / costs.cycles_per_second
    return loading_filters + overlapped(
        *busy, alone, sizes.nbytes / target.bandwidth, exponent=costs.overlap_exponent
    )


def _pixel_bytes(sizes: HaloSizes, tile: GroupedTile) -> int:
    return tile.groups * sizes.channels // sizes.groups * sizes.itemsize


def _warps(sizes: HaloSizes, tile: GroupedTile) -> int:
    return tile.groups * sizes.filters // sizes.groups // tile.warp_n * tile.warps_m


def _filter_registers(sizes: HaloSizes, warp_n: int) -> int:
    k_bytes = math.prod(sizes.taps) * sizes.channels // sizes.groups * sizes.itemsize
    return math.ceil(k_bytes / 32) * warp_n // 4


def _blocks_by_registers(sizes: HaloSizes, target: Target, tile: GroupedTile) -> int:
    warps = math.ceil(_warps(sizes, tile) / 4) * 4
    return target.limits.registers // (
        WARP_SIZE * warps * (_filter_registers(sizes, tile.warp_n) + _OTHER_REGISTERS)
    )


def _resident_blocks(sizes: HaloSizes, target: Target, tile: GroupedTile) -> int:
    return min(
        target.limits.blocks_per_sm(block_bytes(sizes, tile)), _blocks_by_registers(sizes, target, tile)
    )
