"""The non-persistent GEMM with split-K inside a cluster, for few tiles or a short K."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Self

from stitch.codegen.cpp import WARP_SIZE, WARPGROUP_SIZE
from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.sm90_main_loop import MainLoopEstimate, MainLoopGemm
from stitch.kernels.gemm.tiles import (
    FEW_ROWS,
    MIN_K_TILES_PER_SPLIT,
    SUPERTILES,
    TALL_TILE,
    TileProblem,
    most_stages,
    tile_grid,
)
from stitch.kernels.kernel import KernelCandidate, register
from stitch.target.architectures import Limits
from stitch.target.shared_memory import K_TILE_BYTES, WGMMA_ROWS, main_loop_bytes

# The accumulators that the epilogue's own warps load for at once, and the most that leave them registers.
_AWAITED_OUTPUTS, _AWAITED_TILE = 10240, 12288
# Shared memory for the blocks of a small kernel, beside which this one starts under PDL.
_SPARE_BYTES = 8 * 1024


@register
class ClusterSplitKGemm(MainLoopGemm):
    """`split_k` blocks of a cluster divide each tile's K, and add up through distributed shared memory.

    Under PDL, it loads weights while the previous kernel still runs: those that fill its stages, and
    `prefetch` stages' worth more into L2.
    """

    name: str = "cluster_split_k"
    split_k: int = 1
    prefetch: int = 0

    header = "gemm/sm90_cluster_split_k.cuh"
    can_emulate = True

    @classmethod
    def candidates(cls, problem: GemmProblem) -> Iterator[KernelCandidate]:
        for tile_m, tile_n in _tile_shapes(problem.tiles):
            for strategy in (
                *cls._deepest(problem, tile_m, tile_n),
                *cls._co_resident(problem, tile_m, tile_n),
            ):
                if not problem.tiles.is_emulated and strategy.blocks_per_sm(problem.target.limits) > 1:
                    why = "one block's epilogue runs beside another's loads"
                    yield KernelCandidate(strategy, "memory", why, variety="co-resident")
                else:
                    why = "splits the work so that every SM streams weights"
                    yield KernelCandidate(strategy, "memory", why, variety=strategy.multicast == "both")

    @classmethod
    def _deepest(cls, problem: GemmProblem, tile_m: int, tile_n: int) -> Iterator[Self]:
        """One block an SM, in clusters of at most 8."""
        if not problem.tiles.has_registers(tile_m, tile_n):
            return
        tiles, budget = problem.tiles, problem.target.limits.shared_bytes - _SPARE_BYTES
        stages = most_stages(partial(main_loop_bytes, *tiles.loaded_rows(tile_m, tile_n)), budget)
        usual = cls(tile_m=tile_m, tile_n=tile_n, stages=stages)
        for multicast in tiles.multicasts(tile_m, tile_n):
            for split_k in (1,) if tile_m > FEW_ROWS else (1, 2, 4, 8) if multicast == "none" else (1, 2, 4):
                if split_k == 1 or tiles.k_tiles >= MIN_K_TILES_PER_SPLIT * split_k:
                    yield usual.model_copy(update={"multicast": multicast, "split_k": split_k})
        if _may_share_both(problem, tile_m, tile_n):
            yield usual.model_copy(update={"multicast": "both"})

    @classmethod
    def _co_resident(cls, problem: GemmProblem, tile_m: int, tile_n: int) -> Iterator[Self]:
        """Few stages, so that blocks share an SM. All threads run the epilogue, which suits a short K."""
        if problem.tiles.m <= FEW_ROWS or not problem.tiles.has_short_k or problem.tiles.is_promoted:
            return
        limits = problem.target.limits
        for blocks in (2, 3, 4):
            stages = most_stages(partial(main_loop_bytes, tile_m, tile_n), limits.shared_bytes_each(blocks))
            strategy = cls(tile_m=tile_m, tile_n=tile_n, stages=stages)
            # After the main loop, the stages' memory takes the float32 output tile.
            holds_output = stages * (tile_m + tile_n) * K_TILE_BYTES >= tile_m * (tile_n + 8) * 4
            if stages >= 2 and holds_output and strategy.blocks_per_sm(limits) == blocks:
                yield strategy

    @classmethod
    def safest(cls, problem: GemmProblem) -> Self | None:
        """For a convolution or 8-bit operands, which the library does not always take."""
        if not (problem.is_convolution or problem.is_narrow) or problem.emulation:
            return None
        return cls(tile_m=WGMMA_ROWS, tile_n=max(64, problem.tiles.window), stages=4)

    def blocks_per_sm(self, limits: Limits) -> int:
        """The header's `kBlocksPerSm`."""
        producer_threads = WARP_SIZE if self.tile_m < WGMMA_ROWS else WARPGROUP_SIZE
        threads = math.ceil(self.tile_m / WGMMA_ROWS) * WARPGROUP_SIZE + producer_threads
        by_registers = limits.registers // (threads * (self.tile_n // 2 + 32))
        by_memory = limits.blocks_per_sm(main_loop_bytes(self.tile_m, self.tile_n, self.stages))
        return max(1, min(by_memory, by_registers))

    def has_small_tile(self, tiles: TileProblem) -> bool:
        """The header's `kIsSmall`. With an SM to itself, such a tile's epilogue has warps of its own."""
        is_small = self.tile_m * self.tile_n <= min(_AWAITED_TILE, _AWAITED_OUTPUTS * self.split_k)
        return is_small and tiles.is_plain and self._pushes(tiles)

    def _pushes(self, tiles: TileProblem) -> bool:
        """Whether each split owns whole warps' rows, and is sent their sums. If not, all warps fetch them."""
        return self.tile_m >= WGMMA_ROWS and self.tile_m % (16 * self.split_k) == 0 and not tiles.swaps

    @property
    def splits(self) -> int:
        return self.split_k

    def estimate(self, problem: GemmProblem) -> float:
        """Every wave waits for its first load, reduces across the cluster and runs its epilogue."""
        blocks = 1 if problem.tiles.is_emulated else self.blocks_per_sm(problem.target.limits)
        model = MainLoopEstimate(
            self, problem, split_k=self.split_k, splits_in_a_cluster=True, blocks_per_sm=blocks
        )
        costs, reduction = model.costs, 0.0
        if self.split_k > 1:
            sent = model.store_seconds() * (self.split_k - 1) / self.split_k
            reduction = costs.cluster_sync_seconds + costs.cluster_reduction_factor * sent
            reduction += 0 if self._pushes(problem.tiles) else costs.pull_seconds
        is_awaited = blocks == 1 and self.has_small_tile(problem.tiles)
        epilogue = model.awaited_epilogue_seconds() if is_awaited else model.epilogue_seconds()
        ends = model.waves * (costs.start_seconds + epilogue / self.split_k + reduction)
        if model.resident_blocks == 1:
            return model.total(exposed=ends)
        # While one block starts or ends, the others on its SM multiply. Only one wave's ends are exposed.
        ends += model.waves * costs.block_start_seconds
        each_block = (model.main_loop + ends) / model.resident_blocks
        return model.overlapped(model.main_loop, model.dram_seconds(), each_block) + ends / model.waves

    def step_type(self, body_type: str) -> str:
        settings = f"{self.split_k}, {self.prefetch}"
        return f"sm90::ClusterSplitKGemm<{self.main_loop_arguments(body_type)}, {settings}>"


def _tile_shapes(tiles: TileProblem) -> Iterator[tuple[int, int]]:
    """The output reuses the stages, so there is also room for a third consumer's rows."""
    tall, widest = TALL_TILE
    for tile_m, tile_n in tiles.tile_shapes():
        yield tile_m, tile_n
        if tiles.is_plain and tile_m == FEW_ROWS < tiles.m and tall // 2 <= tile_n <= widest:
            yield tall, tile_n


def _may_share_both(problem: GemmProblem, tile_m: int, tile_n: int) -> bool:
    """For one wave of short tiles and a long K, which L2 bounds. A block's share of B is groups of 8 rows."""
    tiles, (down, _) = problem.tiles, SUPERTILES["both"]
    if not tiles.is_plain or tiles.is_convolution or tiles.has_short_k:
        return False
    # On an H100, 64 by 64 lost a quarter by it.
    if tile_m != WGMMA_ROWS or tile_n < 2 * WGMMA_ROWS:
        return False
    is_one_wave = math.prod(tile_grid(tiles.m, tiles.n, tile_m, tile_n, "both")) <= problem.target.sm_count
    return is_one_wave and tiles.m > (down - 1) * tile_m and tile_n % (8 * down) == 0
