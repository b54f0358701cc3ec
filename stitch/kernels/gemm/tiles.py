"""An analytical model of our Hopper matmul kernels, which ranks tiles so that tuning tries only a few."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from stitch.kernels.configs import ClusterSplitKGemm, PersistentGemm, SlidingConvolution, SplitKGemm
from stitch.target.spec import Target

FEW_ROWS = 128
# Tensor cores truncate as they add, so a much longer sum drifts by more than its operands were rounded.
LONGEST_DEPTH = 2**16
SHARED_BYTES = 227 * 1024
_RESERVED_BYTES = 512  # barriers
ROW_BYTES = 128  # the depth of one stage
_TILE_WIDTHS = (256, 192, 128, 64, 32)
_MAX_STAGES = 24
_SHORT_DEPTH = 12
_TURNED_ROWS = 256
REGISTERS = 65536

L2_BANDWIDTH = 7.5e12
# Blocks that ask for the same tile at once get more. A convolution's patches differ from block to block.
_COMMON_L2_BANDWIDTH = 11.8e12
_SM_BANDWIDTH = 110e9
_MEMORY_LATENCY = 1.0e-6
# A thread's instructions a second, in a whole block and in one of a persistent kernel's epilogue warps.
_BLOCK_RATE, _WARP_RATE = 180e9, 28e9
# What an element costs them apart from its arithmetic. A convolution's has more to index.
_BLOCK_WORK, _WARP_WORK, _CONVOLUTION_WORK = 15, 21, 56
_HEAVY_WORK = 8
_MANY_WARPS = 11
_CLUSTERED_SHARE = 0.91
_CLUSTER_SYNC, _HANDOVER, _BLOCK_START, _SLICE_SECONDS = 0.9e-6, 0.6e-6, 3e-6, 18e-9
# Blocks that share an operand wait for each other, which a matmul's short steps do not hide.
_PAIR_START, _PAIR_STEP = 0.7e-6, 19e-9

# The second kernel of a split depth takes longer for each column of a tile.
_SECOND_KERNEL, _ADDING_SECONDS = 0.5e-6, 25e-9
_MOST_PARTS = 16
_ADDING_BYTES = 19 * 1024

HopperMatmul = PersistentGemm | ClusterSplitKGemm | SplitKGemm | SlidingConvolution
Share = Literal["none", "a", "b"]


@dataclass(frozen=True)
class Line:
    """A convolution's innermost dimension, if its stride is 1: its windows cover `outputs + halo` pixels."""

    outputs: int
    taps: int
    halo: int


@dataclass(frozen=True)
class Problem:
    """A tile's width must be a multiple of `window`. A convolution's depth is `taps` runs of channels.

    The epilogue's arithmetic and indexing take `work` instructions for each element of the product.
    One that `may_grow` is also run at far larger sizes, where partial sums would take too much memory.
    """

    m: int
    n: int
    k: int
    itemsize: int
    window: int
    taps: int = 0
    line: Line | None = None
    work: int = 0
    may_grow: bool = False

    @property
    def depth_steps(self) -> int:
        runs = max(self.taps, 1)
        return runs * math.ceil(self.k // runs * self.itemsize / ROW_BYTES)


@cache
def rank_tiles(problem: Problem, target: Target) -> list[HopperMatmul]:
    """Every kernel configuration that fits, the fastest by the model first."""
    found = list(_configurations(problem, target))
    if problem.taps or problem.work >= _HEAVY_WORK or problem.depth_steps <= _SHORT_DEPTH:
        # A narrow tile's sums leave registers for more warps. The sort is stable, so a tie goes to fewer.
        narrow = [x for x in found if isinstance(x, PersistentGemm | SlidingConvolution) and x.tile_n <= 128]
        found += [tiles.model_copy(update={"epilogue_warps": _MANY_WARPS}) for tiles in narrow]
    return sorted(found, key=lambda tiles: estimate_seconds(problem, tiles, target))


def estimate_seconds(problem: Problem, tiles: HopperMatmul, target: Target) -> float:
    split = tiles.split_k if isinstance(tiles, ClusterSplitKGemm | SplitKGemm) else 1
    line = problem.line if isinstance(tiles, SlidingConvolution) else None
    rows = problem.m * (1 + line.halo / line.outputs) if line else problem.m
    across_m, across_n = math.ceil(rows / tiles.tile_m), math.ceil(problem.n / tiles.tile_n)
    across_m += across_m % 2 * (tiles.multicast == "b")
    across_n += across_n % 2 * (tiles.multicast == "a")
    blocks = across_m * across_n * split
    cluster = (split if isinstance(tiles, ClusterSplitKGemm) else 1) * (1 if tiles.multicast == "none" else 2)
    # Clusters cannot span GPCs, so large ones leave some SMs unused.
    usable = target.sm_count if cluster <= 2 else int(_CLUSTERED_SHARE * target.sm_count) // cluster * cluster
    waves, active = math.ceil(blocks / usable), min(blocks, usable)
    stages = math.ceil(problem.depth_steps / split)
    resident = min(waves, blocks_an_sm(tiles))

    rate = (target.half_flops if problem.itemsize == 2 else target.tf32_flops) / target.sm_count
    # A narrow tile is bound by reading its operands from shared memory.
    height, width = (128, 128) if tiles.tile_m == _TURNED_ROWS else (max(tiles.tile_m, 64), tiles.tile_n)
    multiply = 2 * height * max(width + 6, 69 + 0.52 * width) * (ROW_BYTES / problem.itemsize) / rate
    loaded_rows = (tiles.tile_m + line.halo) / line.taps if line else tiles.tile_m
    stage_bytes = (loaded_rows + tiles.tile_n) * ROW_BYTES
    shared = {"none": 0, "a": tiles.tile_m, "b": tiles.tile_n}[tiles.multicast] * ROW_BYTES / 2
    l2_bandwidth = L2_BANDWIDTH if problem.taps else _COMMON_L2_BANDWIDTH
    from_l2 = (stage_bytes - shared) * active / l2_bandwidth
    limits = (multiply, from_l2, stage_bytes / _SM_BANDWIDTH, _MEMORY_LATENCY / (tiles.stages * resident))
    main_loop = waves * stages * _soft_max(*limits)
    elements = (problem.m / max(problem.taps, 1) + problem.n) * problem.k + problem.m * problem.n
    # Every row of tiles reads the same weights, and so the same slices of L2.
    from_slices = across_m / (2 if tiles.multicast == "b" else 1) * _SLICE_SECONDS
    from_memory = max(elements * problem.itemsize / target.bandwidth, from_slices)

    results = min(problem.m, tiles.tile_m) * tiles.tile_n
    moving, epilogue = (results * (_BLOCK_WORK + work) / _BLOCK_RATE for work in (0, problem.work))
    if isinstance(tiles, ClusterSplitKGemm):
        ends = waves * (_MEMORY_LATENCY + epilogue / split + (split > 1) * (_CLUSTER_SYNC + 2.3 * moving))
        if resident > 1:
            # While one block starts or ends, the others on its SM multiply.
            ends += waves * _BLOCK_START
            return _soft_max(main_loop, from_memory, (main_loop + ends) / resident) + ends / waves
    elif isinstance(tiles, SplitKGemm):
        partials = 3 * 4 * results * blocks / l2_bandwidth + _ADDING_SECONDS * tiles.tile_n
        ends = _MEMORY_LATENCY + _SECOND_KERNEL + partials + epilogue / split
    else:
        ends = _MEMORY_LATENCY + epilogue * (1.1 + 0.15 * (waves - 1))
        work = problem.work + (_CONVOLUTION_WORK if problem.taps else _WARP_WORK)
        hidden = max(results * work / (_WARP_RATE * tiles.epilogue_warps), epilogue) + _HANDOVER
        main_loop = max(main_loop, main_loop / waves + (waves - 1) * hidden)
    if tiles.multicast != "none":
        ends += _PAIR_START + (tiles.tile_m == 64 and not problem.taps) * stages * _PAIR_STEP
    return _soft_max(main_loop, from_memory) + ends


def blocks_an_sm(tiles: HopperMatmul) -> int:
    """As `kBlocksPerSm` in `streaming_matmul.cuh`."""
    if not isinstance(tiles, ClusterSplitKGemm):
        return 1
    threads = math.ceil(tiles.tile_m / 64) * 128 + (32 if tiles.tile_m < 64 else 128)
    nbytes = tiles.stages * (tiles.tile_m + tiles.tile_n) * ROW_BYTES + _RESERVED_BYTES + 1024
    return max(1, min((SHARED_BYTES + 1024) // nbytes, REGISTERS // (threads * (tiles.tile_n // 2 + 32))))


def _soft_max(*times: float) -> float:
    """The largest time, and a little more where others come close, as overlap is never perfect."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _configurations(problem: Problem, target: Target) -> Iterator[HopperMatmul]:
    snug = max(8, 1 << (max(problem.m, 1) - 1).bit_length())
    heights = [snug] if snug <= 64 else [128, 64]
    widths = [width for width in _TILE_WIDTHS if width % problem.window == 0]
    for tile_m, tile_n in itertools.product(heights, widths):
        stage_bytes = (tile_m + tile_n) * ROW_BYTES
        shares: list[Share] = ["none"]
        if tile_m >= 64:
            shares += (
                ["b"] if problem.m > tile_m else ["a"] if problem.n > tile_n and not problem.taps else []
            )
        for share in shares:
            can_halve = problem.itemsize == 2 and tile_n == 256 and problem.window <= 128
            for parts in (1, 2) if can_halve else (1,):
                staging = tile_m * (tile_n // parts * problem.itemsize + 16)
                stages = min((SHARED_BYTES - _RESERVED_BYTES - staging) // stage_bytes, _MAX_STAGES)
                if tile_m >= 64 and stages >= 3:
                    yield PersistentGemm(
                        tile_m=tile_m, tile_n=tile_n, stages=stages, multicast=share, epilogue_subtiles=parts
                    )
            stages = min((SHARED_BYTES - _RESERVED_BYTES - 64 * ROW_BYTES) // stage_bytes, _MAX_STAGES)
            for split in (1, 2, 4) if share != "none" else (1, 2, 4, 8):
                if split == 1 or problem.depth_steps >= 4 * split:
                    yield ClusterSplitKGemm(
                        tile_m=tile_m, tile_n=tile_n, stages=stages, multicast=share, split_k=split
                    )
            if tile_m >= 64 and tile_n >= 64 and not problem.may_grow:
                yield from _split_through_memory(problem, target, tile_m, tile_n, share)
        if problem.m > FEW_ROWS and problem.depth_steps <= _SHORT_DEPTH:
            yield from _co_resident(tile_m, tile_n)
        if problem.line and tile_m == 128:
            yield from _sliding(problem, problem.line, tile_m, tile_n)
            if tile_n == 64 and problem.n > 32:
                yield from _sliding(problem, problem.line, _TURNED_ROWS, tile_n)


def _split_through_memory(
    problem: Problem, target: Target, tile_m: int, tile_n: int, share: Share
) -> Iterator[SplitKGemm]:
    """As many parts as one wave holds. The stages leave room for the second kernel's blocks."""
    tall, wide = tile_m * (1 + (share == "b")), tile_n * (1 + (share == "a"))
    tiles = math.ceil(problem.m / tall) * math.ceil(problem.n / wide) * (1 + (share != "none"))
    split = min(target.sm_count // tiles, problem.depth_steps // 4, _MOST_PARTS)
    room = SHARED_BYTES - 2 * _RESERVED_BYTES - _ADDING_BYTES
    stages = room // ((tile_m + tile_n) * ROW_BYTES)
    if split > 1:
        yield SplitKGemm(tile_m=tile_m, tile_n=tile_n, stages=stages, multicast=share, split_k=split)


def _sliding(problem: Problem, line: Line, tile_m: int, tile_n: int) -> Iterator[SlidingConvolution]:
    # The runs start on a boundary of 1024 bytes, and the whole is padded to one.
    room = SHARED_BYTES - 2048 - tile_m * (tile_n * problem.itemsize + 16)
    for stages in range(_MAX_STAGES, 3, -1):
        runs = math.ceil((stages + line.taps - 1) / line.taps)
        if (stages * tile_n + runs * (tile_m + math.ceil(line.halo / 8) * 8)) * ROW_BYTES <= room:
            yield SlidingConvolution(tile_m=tile_m, tile_n=tile_n, stages=stages, multicast="b")
            yield SlidingConvolution(tile_m=tile_m, tile_n=tile_n, stages=stages)
            return


def _co_resident(tile_m: int, tile_n: int) -> Iterator[ClusterSplitKGemm]:
    """Few stages, so that blocks share an SM. All threads run the epilogue, which suits a short depth."""
    stage_bytes = (tile_m + tile_n) * ROW_BYTES
    for blocks in (2, 3, 4):
        stages = ((SHARED_BYTES + 1024) // blocks - _RESERVED_BYTES - 1024) // stage_bytes
        holds_sums = stages >= 2 and stages * stage_bytes >= tile_m * (tile_n + 8) * 4
        if (
            holds_sums
            and blocks_an_sm(tiles := ClusterSplitKGemm(tile_m=tile_m, tile_n=tile_n, stages=stages))
            == blocks
        ):
            yield tiles
