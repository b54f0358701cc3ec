"""The skinny GEMM, for at most 16 rows. Its time is that of reading its weights."""

import itertools
import math
from functools import partial
from typing import Self

from stitch.codegen.cpp import boolean
from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.tiled import TiledGemm
from stitch.kernels.gemm.tiles import most_stages
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.target.shared_memory import K_TILE_BYTES, SKINNY_ROWS, SKINNY_SHARED_BYTES, skinny_bytes

# For each width of a tile, the k-tiles in one stage.
_K_TILES_PER_STAGE = {32: 4, 48: 2, 64: 2, 96: 1, 112: 1, 128: 2, 160: 1, 192: 1, 224: 1, 256: 1}
_MIN_K_TILES_PER_SPLIT = 8


@register
class SkinnyGemm(TiledGemm):
    """The weights are the tall operand (swap-AB), and `split_k` blocks of a cluster divide K.

    With `late_pdl`, the next kernel starts only when this one has asked for nearly all its weights.
    """

    name: str = "skinny"
    k_tiles_per_stage: int = 1
    stages: int
    split_k: int = 1
    late_pdl: bool = False

    header = "gemm/sm90_skinny.cuh"
    applies_norm = True

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        return super().supports(problem) and not problem.is_convolution

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[KernelCandidate]:
        """The best by the estimate, then variations that only the neighbouring kernels can decide between."""
        if not (ranked := cls.every_tile(problem)):
            return []
        best, *others = ((x.tile_n, x.split_k) for x in ranked[:3])
        late = _feeds_a_heavy_op(problem)
        whole = problem.target.limits.shared_bytes
        # A wide tile needs all the shared memory for enough stages.
        first, second = (whole, SKINNY_SHARED_BYTES) if best[0] > 128 else (SKINNY_SHARED_BYTES, whole)
        strategies = [
            cls._within(first, problem, *best, late),
            cls._within(first, problem, *best, not late),
            cls._within(second, problem, *best, late),
            *(cls._within(SKINNY_SHARED_BYTES, problem, *tile, late) for tile in others),
            cls._within(whole // 2, problem, *best, late),
        ]
        why = "streams the weights with short ends"
        return [KernelCandidate(strategy, "memory", why, Priority.FIRST) for strategy in strategies]

    @classmethod
    def every_tile(cls, problem: GemmProblem) -> list[Self]:
        """A strategy for each `tile_n` and `split_k` that suits `problem`, the best by the estimate first."""
        tiles = problem.tiles
        if tiles.m > SKINNY_ROWS:
            return []
        widths = [width for width in _K_TILES_PER_STAGE if width % tiles.window == 0]
        splits = [s for s in (1, 2, 4) if s == 1 or tiles.k_tiles >= _MIN_K_TILES_PER_SPLIT * s]
        ranked = sorted(itertools.product(widths, splits), key=lambda tile: _seconds(problem, *tile))
        return [cls._within(SKINNY_SHARED_BYTES, problem, *tile, late_pdl=False) for tile in ranked]

    @classmethod
    def _within(cls, budget: int, problem: GemmProblem, tile_n: int, split_k: int, late_pdl: bool) -> Self:
        """The strategy with as many stages as `budget` bytes of shared memory hold."""
        tile_m, per_stage = 8 if problem.tiles.m <= 8 else SKINNY_ROWS, _K_TILES_PER_STAGE[tile_n]
        size_of = partial(
            skinny_bytes,
            tile_m,
            tile_n,
            k_tiles_per_stage=per_stage,
            split_k=split_k,
            has_norm=problem.has_norm,
        )
        # A short K needs no deep pipeline, and leaves the next kernel its room.
        needed = math.ceil(problem.tiles.k_tiles / (split_k * per_stage))
        return cls(
            tile_m=tile_m,
            tile_n=tile_n,
            k_tiles_per_stage=per_stage,
            stages=max(2, most_stages(size_of, budget, limit=needed)),
            split_k=split_k,
            late_pdl=late_pdl,
        )

    def estimate(self, problem: GemmProblem) -> float:
        return _seconds(problem, self.tile_n, self.split_k)

    def step_type(self, body_type: str) -> str:
        sizes = (self.tile_m, self.tile_n, self.k_tiles_per_stage, self.stages, self.split_k)
        return f"sm90::SkinnyGemm<{body_type}, {', '.join(map(str, sizes))}, {boolean(self.late_pdl)}>"


def _seconds(problem: GemmProblem, tile_n: int, split_k: int) -> float:
    """Waves of blocks that each stream their part of the weights at one SM's pace."""
    tiles, target = problem.tiles, problem.target
    costs = target.calibration.skinny_gemm
    blocks = math.ceil(tiles.n / tile_n) * split_k
    sm_share = 1 if split_k <= 2 else target.calibration.gemm.large_cluster_sm_share
    waves = math.ceil(blocks / (sm_share * target.sm_count))
    # Every block reads the activations too, which makes a narrow tile the dearer one.
    block_bytes = (tile_n + SKINNY_ROWS) * tiles.k_tiles * K_TILE_BYTES / split_k
    each_wave = block_bytes / costs.sm_bandwidth + costs.block_seconds
    return waves * each_wave + (split_k - 1) * costs.split_k_seconds


def _feeds_a_heavy_op(problem: GemmProblem) -> bool:
    """Whether the next step is a heavy op, for which a late launch pays.

    A small kernel that came next would have its own loads held up by those of the one after it.
    """
    pairs = itertools.pairwise(problem.plan.steps)
    return any(step.name == problem.step.name and problem.plan.heavy_op(after) for step, after in pairs)
