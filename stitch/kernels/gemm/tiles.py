"""Lists the configs of the sm_90 GEMM and implicit-GEMM kernels that fit a problem, and estimates each.

The estimate ranks them, so that tuning tries only a few. Its constants are the target's `calibration.gemm`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

from stitch.kernels.configs import ClusterSplitKGemm, PersistentGemm, SlidingConvolution, SplitKGemm
from stitch.target import shared_memory
from stitch.target.architectures import SM90
from stitch.target.shared_memory import K_TILE_BYTES, WGMMA_ROWS
from stitch.target.spec import Target

# The most rows that one tile covers. A GEMM with no more is bound by reading its weights.
FEW_ROWS = 128
MANY_EPILOGUE_WARPS = 11

_TILE_WIDTHS = (256, 192, 128, 64, 32)
_MAX_STAGES = 24
_MAX_SPLIT_K = 16
_MIN_K_TILES_PER_SPLIT = 4
# A tile of this many rows by 64 is multiplied with its operands swapped (swap-AB), as 64 by 256.
_SWAP_AB_ROWS = 256
# An epilogue weighs on a main loop of at most this many k-tiles, or if it has this many instructions.
_SHORT_K_TILES, _HEAVY_EPILOGUE = 12, 8
# The shared memory that a split-K GEMM leaves free for a block of its reduction kernel.
_REDUCTION_BLOCK_BYTES = 19 * 1024 + 512

HopperMatmul = PersistentGemm | ClusterSplitKGemm | SplitKGemm | SlidingConvolution
Multicast = Literal["none", "a", "b"]


@dataclass(frozen=True)
class Line:
    """A convolution's innermost dimension, if its stride is 1: its windows cover `outputs + halo` pixels."""

    outputs: int
    taps: int
    halo: int


@dataclass(frozen=True)
class Problem:
    """A GEMM of `m` by `n` by `k`, or a convolution as one."""

    m: int
    n: int
    k: int
    itemsize: int
    # The epilogue reads aligned groups of this many columns, so a tile's width must be a multiple of it.
    window: int
    # A convolution's K is this many runs of channels. A GEMM has none.
    taps: int = 0
    line: Line | None = None
    # The epilogue's instructions for each accumulator.
    work: int = 0
    # Whether it also runs at far larger sizes, where split-K's partial sums would take too much memory.
    may_grow: bool = False

    @property
    def is_convolution(self) -> bool:
        return self.taps > 0

    @property
    def k_tiles(self) -> int:
        """The iterations of the main loop. Each tap of a convolution starts a new one."""
        runs = max(self.taps, 1)
        return runs * math.ceil(self.k // runs * self.itemsize / K_TILE_BYTES)


@cache
def rank_tiles(problem: Problem, target: Target) -> list[HopperMatmul]:
    """Every config that fits, the fastest by the estimate first."""
    found = list(_configs(problem, target))
    if problem.is_convolution or problem.work >= _HEAVY_EPILOGUE or problem.k_tiles <= _SHORT_K_TILES:
        # A narrow tile's accumulators leave registers for more warps. The sort is stable: fewer win a tie.
        narrow = [x for x in found if isinstance(x, PersistentGemm | SlidingConvolution) and x.tile_n <= 128]
        found += [config.model_copy(update={"epilogue_warps": MANY_EPILOGUE_WARPS}) for config in narrow]
    return sorted(found, key=lambda config: estimate_seconds(problem, config, target))


def estimate_seconds(problem: Problem, config: HopperMatmul, target: Target) -> float:
    """The kernel's time: its main loop or its DRAM traffic, which overlap, plus what nothing hides.

    For example, 4096 x 4096 x 4096 in 16 bits has 512 tiles of 128 x 256. On 132 SMs those are 4 waves of
    64 k-tiles. A k-tile takes the tensor cores 0.7 us, and its loads are faster, so the main loop takes
    190 us. DRAM would need only 32 us. The first load and the last epilogue add 5 us.
    """
    return _Estimate(problem, config, target).seconds()


class _Estimate:
    """How one config covers a problem, and the times that follow from that."""

    def __init__(self, problem: Problem, config: HopperMatmul, target: Target) -> None:
        self.problem, self.config, self.target, self.costs = problem, config, target, target.calibration.gemm
        self.split_k = config.split_k if isinstance(config, ClusterSplitKGemm | SplitKGemm) else 1
        # A sliding convolution computes each line's halo too, and drops it.
        self.line = problem.line if isinstance(config, SlidingConvolution) else None
        rows = problem.m * (1 + self.line.halo / self.line.outputs) if self.line else problem.m
        self.tiles_m, tiles_n = _tile_grid(rows, problem.n, config.tile_m, config.tile_n, config.multicast)
        self.blocks = self.tiles_m * tiles_n * self.split_k

        cluster = 1 if config.multicast == "none" else 2
        if isinstance(config, ClusterSplitKGemm):
            cluster *= config.split_k
        sms = target.sm_count
        if cluster > 2:
            sms = int(self.costs.large_cluster_sm_share * sms) // cluster * cluster
        self.waves, self.busy_sms = math.ceil(self.blocks / sms), min(self.blocks, sms)
        self.resident_blocks = min(self.waves, blocks_an_sm(config))
        self.k_tiles = math.ceil(problem.k_tiles / self.split_k)
        self.accumulators = min(problem.m, config.tile_m) * config.tile_n
        # A convolution's im2col rows differ from block to block.
        self.l2_bandwidth = (
            self.costs.l2_bandwidth if problem.is_convolution else self.costs.common_tile_l2_bandwidth
        )

    def seconds(self) -> float:
        main_loop = self.waves * self.k_tiles * self._k_tile_seconds()
        if isinstance(self.config, ClusterSplitKGemm):
            exposed = self._cluster_split_k_ends()
            if self.resident_blocks > 1:
                return self._co_resident_seconds(main_loop, exposed)
        elif isinstance(self.config, SplitKGemm):
            exposed = self._split_k_ends()
        else:
            exposed = self._persistent_ends()
            main_loop = max(main_loop, self._epilogue_bound_seconds(main_loop, self.config.epilogue_warps))
        return self._overlapped(main_loop, self._dram_seconds()) + (exposed + self._multicast_seconds())

    def _overlapped(self, *times: float) -> float:
        """The longest time, and a little more where others come close, as overlap is never perfect."""
        power = self.costs.overlap_exponent
        return float(sum(time**power for time in times) ** (1 / power))

    def _k_tile_seconds(self) -> float:
        """One iteration of the main loop: the MMAs, beside the loads from L2 and their latency."""
        config, costs = self.config, self.costs
        rows_of_a = (config.tile_m + self.line.halo) / self.line.taps if self.line else config.tile_m
        loaded = (rows_of_a + config.tile_n) * K_TILE_BYTES
        from_peer = {"none": 0, "a": config.tile_m, "b": config.tile_n}[config.multicast] * K_TILE_BYTES / 2
        return self._overlapped(
            self._mma_seconds(),
            (loaded - from_peer) * self.busy_sms / self.l2_bandwidth,
            loaded / costs.sm_bandwidth,
            costs.memory_latency_seconds / (config.stages * self.resident_blocks),
        )

    def _mma_seconds(self) -> float:
        costs, target, itemsize = self.costs, self.target, self.problem.itemsize
        rows, cols = max(self.config.tile_m, WGMMA_ROWS), self.config.tile_n
        if rows == _SWAP_AB_ROWS:
            rows, cols = 128, 128
        charged_cols = max(
            cols + costs.mma_extra_columns, costs.narrow_mma_columns + costs.narrow_mma_share * cols
        )
        sm_flops = (target.half_flops if itemsize == 2 else target.tf32_flops) / target.sm_count
        return 2 * rows * charged_cols * (K_TILE_BYTES / itemsize) / sm_flops

    def _dram_seconds(self) -> float:
        """Moving each operand and the output once, or else queueing for the weights' slices of L2."""
        problem = self.problem
        elements = (problem.m / max(problem.taps, 1) + problem.n) * problem.k + problem.m * problem.n
        readers = self.tiles_m / (2 if self.config.multicast == "b" else 1)
        return max(elements * problem.itemsize / self.target.bandwidth, readers * self.costs.l2_slice_seconds)

    def _epilogue_seconds(self, instructions: int) -> float:
        """A whole block storing its tile, with `instructions` more for each accumulator."""
        costs = self.costs
        return (
            self.accumulators * (costs.block_store_instructions + instructions) / costs.block_instruction_rate
        )

    def _cluster_split_k_ends(self) -> float:
        """Every wave waits for its first load, reduces across the cluster and runs its epilogue."""
        costs, reduction = self.costs, 0.0
        if self.split_k > 1:
            reduction = costs.cluster_sync_seconds + costs.cluster_reduction_factor * self._epilogue_seconds(
                0
            )
        epilogue = self._epilogue_seconds(self.problem.work) / self.split_k
        return self.waves * (costs.memory_latency_seconds + epilogue + reduction)

    def _co_resident_seconds(self, main_loop: float, ends: float) -> float:
        """While one block starts or ends, the others on its SM multiply. Only one wave's ends are exposed."""
        ends += self.waves * self.costs.block_start_seconds
        each_block = (main_loop + ends) / self.resident_blocks
        return self._overlapped(main_loop, self._dram_seconds(), each_block) + ends / self.waves

    def _split_k_ends(self) -> float:
        """The first load, the float32 partial sums' way through L2, and the kernel that adds them."""
        costs = self.costs
        partials = costs.partials_passes * 4 * self.accumulators * self.blocks / self.l2_bandwidth
        partials += costs.reduction_column_seconds * self.config.tile_n
        epilogue = self._epilogue_seconds(self.problem.work) / self.split_k
        return costs.memory_latency_seconds + costs.reduction_launch_seconds + partials + epilogue

    def _persistent_ends(self) -> float:
        """The first load, the last tile's epilogue, and a little of each earlier one."""
        costs = self.costs
        epilogues = costs.last_epilogue_factor + costs.earlier_epilogue_factor * (self.waves - 1)
        return costs.memory_latency_seconds + self._epilogue_seconds(self.problem.work) * epilogues

    def _epilogue_bound_seconds(self, main_loop: float, warps: int) -> float:
        """A persistent kernel's time if, after its first tile, the epilogue warps set the pace."""
        problem, costs = self.problem, self.costs
        store = (
            costs.convolution_store_instructions if problem.is_convolution else costs.warp_store_instructions
        )
        by_warps = self.accumulators * (problem.work + store) / (costs.warp_instruction_rate * warps)
        each_tile = max(by_warps, self._epilogue_seconds(problem.work)) + costs.handover_seconds
        return main_loop / self.waves + (self.waves - 1) * each_tile

    def _multicast_seconds(self) -> float:
        """Two blocks that share an operand wait for each other. A GEMM's short tiles do not hide that."""
        if self.config.multicast == "none":
            return 0.0
        is_short = self.config.tile_m == WGMMA_ROWS and not self.problem.is_convolution
        waits = self.k_tiles if is_short else 0
        return self.costs.multicast_start_seconds + waits * self.costs.multicast_k_tile_seconds


def blocks_an_sm(config: HopperMatmul) -> int:
    """How many blocks share an SM: `kBlocksPerSm` in gemm/sm90_cluster_split_k.cuh, and one for the rest."""
    if not isinstance(config, ClusterSplitKGemm):
        return 1
    producer_threads = 32 if config.tile_m < WGMMA_ROWS else 128
    threads = math.ceil(config.tile_m / WGMMA_ROWS) * 128 + producer_threads
    by_registers = SM90.limits.registers // (threads * (config.tile_n // 2 + 32))
    nbytes = shared_memory.main_loop_bytes(config.tile_m, config.tile_n, config.stages)
    return max(1, min(SM90.limits.blocks_per_sm(nbytes), by_registers))


def most_stages(size_of: Callable[[int], int], budget: int, limit: int = _MAX_STAGES) -> int:
    """The deepest pipeline of at most `limit` stages whose `size_of` is within `budget` bytes, or 0."""
    return next((stages for stages in range(limit, 0, -1) if size_of(stages) <= budget), 0)


def _tile_grid(m: float, n: int, tile_m: int, tile_n: int, multicast: Multicast) -> tuple[int, int]:
    """The tiles along M and along N. Blocks that multicast come in pairs."""
    tiles_m, tiles_n = math.ceil(m / tile_m), math.ceil(n / tile_n)
    if multicast == "b":
        tiles_m += tiles_m % 2
    elif multicast == "a":
        tiles_n += tiles_n % 2
    return tiles_m, tiles_n


def _configs(problem: Problem, target: Target) -> Iterator[HopperMatmul]:
    covering = max(8, 1 << (max(problem.m, 1) - 1).bit_length())
    heights = [covering] if covering <= WGMMA_ROWS else [128, 64]
    widths = [width for width in _TILE_WIDTHS if width % problem.window == 0]
    for tile_m, tile_n in itertools.product(heights, widths):
        for multicast in _multicasts(problem, tile_m, tile_n):
            yield from _persistent(problem, target, tile_m, tile_n, multicast)
            yield from _cluster_split_k(problem, target, tile_m, tile_n, multicast)
            yield from _split_k(problem, target, tile_m, tile_n, multicast)
        if problem.m > FEW_ROWS and problem.k_tiles <= _SHORT_K_TILES:
            yield from _co_resident(target, tile_m, tile_n)
        if tile_m == 128:
            yield from _sliding(problem, target, tile_m, tile_n)
            if tile_n == 64 and problem.n > 32:
                yield from _sliding(problem, target, _SWAP_AB_ROWS, tile_n)


def _multicasts(problem: Problem, tile_m: int, tile_n: int) -> list[Multicast]:
    """Two rows of tiles can share B. A single row can share A, unless that is loaded by im2col."""
    if tile_m < WGMMA_ROWS:
        return ["none"]
    if problem.m > tile_m:
        return ["none", "b"]
    return ["none", "a"] if problem.n > tile_n and not problem.is_convolution else ["none"]


def _persistent(
    problem: Problem, target: Target, tile_m: int, tile_n: int, multicast: Multicast
) -> Iterator[PersistentGemm]:
    """The widest tile may reach the epilogue in two subtiles, which leaves room for another stage."""
    can_halve = problem.itemsize == 2 and tile_n == 256 and problem.window <= 128
    for subtiles in (1, 2) if can_halve else (1,):
        size_of = partial(
            shared_memory.persistent_bytes, tile_m, tile_n, itemsize=problem.itemsize, subtiles=subtiles
        )
        stages = most_stages(size_of, target.limits.shared_bytes)
        if tile_m >= WGMMA_ROWS and stages >= 3:
            yield PersistentGemm(
                tile_m=tile_m, tile_n=tile_n, stages=stages, multicast=multicast, epilogue_subtiles=subtiles
            )


def _cluster_split_k(
    problem: Problem, target: Target, tile_m: int, tile_n: int, multicast: Multicast
) -> Iterator[ClusterSplitKGemm]:
    """One block an SM, in clusters of at most 8."""
    budget = target.limits.shared_bytes - WGMMA_ROWS * K_TILE_BYTES
    stages = most_stages(partial(shared_memory.main_loop_bytes, tile_m, tile_n), budget)
    for split_k in (1, 2, 4, 8) if multicast == "none" else (1, 2, 4):
        if split_k == 1 or problem.k_tiles >= _MIN_K_TILES_PER_SPLIT * split_k:
            yield ClusterSplitKGemm(
                tile_m=tile_m, tile_n=tile_n, stages=stages, multicast=multicast, split_k=split_k
            )


def _split_k(
    problem: Problem, target: Target, tile_m: int, tile_n: int, multicast: Multicast
) -> Iterator[SplitKGemm]:
    """Split-K through memory, with as many splits as one wave holds."""
    if tile_m < WGMMA_ROWS or tile_n < 64 or problem.may_grow:
        return
    tiles = math.prod(_tile_grid(problem.m, problem.n, tile_m, tile_n, multicast))
    split_k = min(target.sm_count // tiles, problem.k_tiles // _MIN_K_TILES_PER_SPLIT, _MAX_SPLIT_K)
    budget = target.limits.shared_bytes - _REDUCTION_BLOCK_BYTES
    stages = most_stages(partial(shared_memory.main_loop_bytes, tile_m, tile_n), budget)
    if split_k > 1:
        yield SplitKGemm(tile_m=tile_m, tile_n=tile_n, stages=stages, multicast=multicast, split_k=split_k)


def _co_resident(target: Target, tile_m: int, tile_n: int) -> Iterator[ClusterSplitKGemm]:
    """Few stages, so that blocks share an SM. All threads run the epilogue, which suits a short K."""
    size_of = partial(shared_memory.main_loop_bytes, tile_m, tile_n)
    for blocks in (2, 3, 4):
        stages = most_stages(size_of, target.limits.shared_bytes_each(blocks))
        config = ClusterSplitKGemm(tile_m=tile_m, tile_n=tile_n, stages=stages)
        # After the main loop, the stages' memory takes the float32 output tile.
        holds_output = stages * (tile_m + tile_n) * K_TILE_BYTES >= tile_m * (tile_n + 8) * 4
        if stages >= 2 and holds_output and blocks_an_sm(config) == blocks:
            yield config


def _sliding(problem: Problem, target: Target, tile_m: int, tile_n: int) -> Iterator[SlidingConvolution]:
    if (line := problem.line) is None:
        return
    size_of = partial(
        shared_memory.sliding_bytes, tile_m, tile_n, itemsize=problem.itemsize, taps=line.taps, halo=line.halo
    )
    if (stages := most_stages(size_of, target.limits.shared_bytes)) > 3:
        yield SlidingConvolution(tile_m=tile_m, tile_n=tile_n, stages=stages, multicast="b")
        yield SlidingConvolution(tile_m=tile_m, tile_n=tile_n, stages=stages)
