"""Searches the tiles of the depthwise convolution, and estimates each.

The estimate's constants are the target's `calibration.depthwise_convolution`.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from stitch.codegen.cpp import WARP_SIZE
from stitch.ir.layout import ALIGNMENT
from stitch.kernels.conv.halo import HaloSizes, Pair, even_shares
from stitch.kernels.overlap import overlapped
from stitch.target.spec import Target

_PATCHES = ((1, 1), (1, 2), (1, 4), (2, 2), (1, 7), (1, 8), (2, 4), (2, 7), (1, 16), (4, 4))
_MAX_SUMS = 32
# Larger blocks were slower wherever they were timed, as fewer then copy while others compute.
_MAX_PATCHES, _MAX_THREADS = 16, 256
_LINE_BYTES, _SECTOR_BYTES = 128, 32
# The header unrolls a window of up to this many taps, and only one line of a larger one.
_UNROLLED_TAPS = 49
_SM_THREADS, _SM_BLOCKS = 2048, 32


class DepthwiseTile(NamedTuple):
    """A block takes `channels` and some `patches`. A thread takes `held` channels of a `patch` of outputs."""

    channels: int
    held: int
    patch: Pair
    patches: Pair

    @property
    def threads(self) -> int:
        return self.channels // self.held * math.prod(self.patches)

    @property
    def outputs(self) -> Pair:
        return self.patch[0] * self.patches[0], self.patch[1] * self.patches[1]


@cache
def rank_depthwise_tiles(problem: HaloSizes, target: Target) -> list[DepthwiseTile]:
    """The best tile for each shape of a thread's work, the fastest first."""
    best: dict[tuple[int, Pair], tuple[float, DepthwiseTile]] = {}
    for tile in depthwise_tiles(problem, target):
        found = depthwise_seconds(problem, target, tile), tile
        best[tile.held, tile.patch] = min(found, best.get((tile.held, tile.patch), found))
    smallest = DepthwiseTile(ALIGNMENT // problem.itemsize, held=2, patch=(1, 1), patches=(1, 1))
    return [tile for _, tile in sorted(best.values())] or [smallest]


def depthwise_tiles(problem: HaloSizes, target: Target) -> Iterator[DepthwiseTile]:
    """The tiles that fit, and that do not overhang the image by more than they must."""
    extents = problem.phase_outputs
    for patch, held in itertools.product(_PATCHES, (2, 4)):
        if held * math.prod(patch) > _MAX_SUMS or any(map(int.__gt__, patch, extents)):
            continue
        if patch == (1, 1) and extents[1] > 1:
            continue
        counts = (
            even_shares(math.ceil(n / side), _MAX_PATCHES) for n, side in zip(extents, patch, strict=True)
        )
        for down, along, channels in itertools.product(*counts, _tile_channels(problem)):
            tile = DepthwiseTile(channels, held, patch, (down, along))
            if tile.threads <= _MAX_THREADS and block_bytes(problem, tile) <= target.limits.shared_bytes:
                yield tile


def block_bytes(problem: HaloSizes, tile: DepthwiseTile) -> int:
    """`DepthwiseBlock::Staged` in conv/depthwise.cuh, exactly."""
    (height, width), pixel = problem.inputs(tile.outputs), tile.channels * problem.itemsize
    step_y, step_x = (side * stride for side, stride in zip(tile.patch, problem.stride, strict=True))
    line = width * pixel + (width - 1) // step_x * (pixel * (1 - step_x) % _LINE_BYTES)
    gaps = (height - 1) // step_y * ((tile.patches[1] * pixel - step_y * line) % _LINE_BYTES)
    floats = math.prod(problem.taps) + (math.prod(tile.patches) if problem.has_squeeze else 1)
    return height * line + gaps + 4 * floats * tile.channels


def resident_blocks(problem: HaloSizes, target: Target, tile: DepthwiseTile) -> int:
    """How many blocks share an SM, if a thread holds its sums and the inputs under one line of taps."""
    under = tile.patch[0] * problem.inputs(tile.patch)[1] if problem.taps[0] > 1 else 2 * tile.patch[1]
    registers = math.ceil((tile.held * (math.prod(tile.patch) + under) + 24) / 8) * 8
    threads = math.ceil(tile.threads / WARP_SIZE) * WARP_SIZE
    by_memory = target.limits.blocks_per_sm(block_bytes(problem, tile))
    by_registers = target.limits.registers // (threads * registers)
    return max(1, min(by_memory, by_registers, _SM_THREADS // threads, _SM_BLOCKS))


def depthwise_seconds(problem: HaloSizes, target: Target, tile: DepthwiseTile) -> float:
    """The estimate: the SMs' instructions, L2's traffic and DRAM's overlap, as far as blocks share an SM."""
    costs = target.calibration.depthwise_convolution
    blocks = problem.tiles(tile.outputs) * math.ceil(problem.channels / tile.channels)
    each_sm, resident = math.ceil(blocks / target.sm_count), resident_blocks(problem, target, tile)

    inputs, pixel = math.prod(problem.inputs(tile.outputs)), tile.channels * problem.itemsize
    instructions = _thread_instructions(problem, tile) + costs.thread_instructions
    instructions += costs.copy_instructions * math.ceil(
        (inputs + math.prod(problem.taps)) * pixel / ALIGNMENT / tile.threads
    )
    issuing = each_sm * math.ceil(tile.threads / WARP_SIZE) * instructions / costs.instruction_rate

    moved = (inputs + math.prod(problem.taps) + math.prod(tile.outputs)) * (pixel + costs.pixel_bytes)
    from_l2 = each_sm * moved / costs.sm_bandwidth
    # A block copies, and only then computes.
    alone = costs.block_seconds + instructions / costs.thread_instruction_rate
    alone += costs.serial_share * (issuing + from_l2) / each_sm
    waiting = math.ceil(each_sm / resident) * alone
    times = (issuing, from_l2, problem.nbytes / target.bandwidth, waiting)
    has_second_kernel = problem.has_squeeze and problem.tiles(tile.outputs) > problem.images
    return overlapped(*times, exponent=costs.overlap_exponent) + has_second_kernel * costs.squeeze_seconds


def _thread_instructions(problem: HaloSizes, tile: DepthwiseTile) -> float:
    """A thread's loads, multiply-adds and epilogue."""
    taps, outputs, (height, width) = (
        math.prod(problem.taps),
        math.prod(tile.patch),
        problem.inputs(tile.patch),
    )
    lines = height if taps <= _UNROLLED_TAPS else tile.patch[0] * problem.taps[0]
    loading = lines * width * (1 + tile.held * (problem.itemsize < 4)) + taps
    return loading + outputs * (tile.held * (taps + problem.work) + 3)


def _tile_channels(problem: HaloSizes) -> set[int]:
    """Even shares of the channels, in whole sectors if that is possible, of up to 512 bytes."""
    unit = math.gcd(problem.channels, _SECTOR_BYTES // problem.itemsize)
    fewest = min(problem.channels, _SECTOR_BYTES // problem.itemsize)
    most = 4 * _LINE_BYTES // problem.itemsize // unit
    shares = {unit * share for share in even_shares(problem.channels // unit, most)}
    powers = {nbytes // problem.itemsize for nbytes in (64, 128, 256)}
    return {n for n in shares | powers if fewest <= n <= problem.channels}
