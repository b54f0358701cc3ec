"""The weight-only quantised GEMM for sm_90, from one row to many."""

import math
from collections.abc import Iterator
from typing import Self

from stitch.codegen.cpp import boolean
from stitch.kernels.gemm.packed import PackedGemm, PackedGemmProblem
from stitch.kernels.gemm.tiles import most_stages
from stitch.kernels.kernel import KernelCandidate, register
from stitch.target.shared_memory import SKINNY_ROWS, SKINNY_SHARED_BYTES, packed_bytes

_MIN_K_TILES_PER_SPLIT = 4


@register
class Sm90PackedGemm(PackedGemm):
    """`split_k` blocks of a cluster divide K. Up to 16 rows take mma.sync, and more take wgmma.

    It fills its stages with weights while the previous kernel still runs. With `late_pdl`, the next kernel
    starts only once this one has asked for nearly all of its own.
    """

    name: str = "sm90_packed"
    split_k: int = 1
    late_pdl: bool = False

    header = "gemm/sm90_packed.cuh"
    features = ("tma", "wgmma")
    max_tile_m, max_accumulators = 256, 128

    @classmethod
    def candidates(cls, problem: PackedGemmProblem) -> Iterator[KernelCandidate]:
        """Each tile and split. For few rows, also what only the neighbouring kernels can decide between."""
        limits, is_skinny = problem.target.limits, problem.sizes.m <= SKINNY_ROWS
        half = limits.shared_bytes_each(2)
        for tiled in cls._tiled(problem):
            if not is_skinny:
                settings = [(limits.shared_bytes, False)]
            elif tiled.tile_count(problem) * tiled.split_k > problem.target.sm_count:
                settings = [(half, True)]
            else:
                settings = [(SKINNY_SHARED_BYTES, True), (SKINNY_SHARED_BYTES, False), (half, True)]
            for budget, late_pdl in settings:
                if strategy := tiled.model_copy(update={"late_pdl": late_pdl})._within(budget, problem):
                    variety = (len(settings), budget, late_pdl, tiled.split_k > 1)
                    yield KernelCandidate(
                        strategy, "memory", "unpacks the weights in registers", variety=variety
                    )

    @classmethod
    def _tiled(cls, problem: PackedGemmProblem) -> Iterator[Self]:
        """A strategy for each tile and split, with its stages yet to be chosen."""
        m, k_tiles = problem.sizes.m, problem.sizes.k_tiles
        # Eight warps leave registers for the next kernel. From nine rows on, a warp has more to wait for.
        for tile in cls.tiles(problem, (8, 16) if 8 < m <= SKINNY_ROWS else (8,)):
            if m > SKINNY_ROWS:
                if tile["warps_n"] % 4:
                    continue
                tile["warps_k"] = 8 // tile["warps_n"]
            for split_k in (1, 2, 4, 8):
                if split_k == 1 or k_tiles >= max(_MIN_K_TILES_PER_SPLIT, tile["warps_k"]) * split_k:
                    yield cls(**tile, stages=1, split_k=split_k)

    def _within(self, budget: int, problem: PackedGemmProblem) -> Self | None:
        """The same with as many stages as it can use and `budget` bytes hold, if those are enough."""

        def size_of(stages: int) -> int:
            sizes = (self.tile_m, self.tile_n, self.warps_k, problem.sizes.strip_bytes)
            return packed_bytes(*sizes, stages=stages, split_k=self.split_k)

        needed = math.ceil(problem.sizes.k_tiles / (self.warps_k * self.split_k))
        stages = most_stages(size_of, budget, limit=min(needed, 32))
        return self.model_copy(update={"stages": stages}) if stages >= min(needed, 3) else None

    def estimate(self, problem: PackedGemmProblem) -> float:
        costs = problem.target.calibration.packed_gemm
        share = costs.mma_sync_share if self.tile_m <= SKINNY_ROWS else costs.wgmma_share
        reduction = (self.split_k > 1) * problem.target.calibration.skinny_gemm.split_k_seconds
        return self.wave_seconds(problem, self.split_k, share) + reduction

    def step_type(self, body_type: str) -> str:
        sizes = (self.tile_m, self.tile_n, self.warps_n, self.warps_k, self.stages, self.split_k)
        return f"sm90::PackedGemm<{body_type}, {', '.join(map(str, sizes))}, {boolean(self.late_pdl)}>"
