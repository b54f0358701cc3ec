"""Chooses configs of the skinny GEMM, whose time is that of reading its weights."""

import itertools
import math
from functools import partial

from stitch.kernels.gemm.sm90_skinny import SkinnyGemm
from stitch.kernels.gemm.tiles import Problem, most_stages
from stitch.target.shared_memory import K_TILE_BYTES, skinny_bytes
from stitch.target.spec import Target

MOST_ROWS = 16
# For each width of a tile, the k-tiles in one stage.
_K_TILES_PER_STAGE = {32: 4, 48: 2, 64: 2, 96: 1, 112: 1, 128: 2, 160: 1, 192: 1, 224: 1, 256: 1}
# Over half an SM's shared memory, so that no SM gets two blocks, and yet with room for a small kernel.
_USUAL_SHARED_BYTES = 152 * 1024
_MIN_K_TILES_PER_SPLIT = 8


def skinny_tiles(problem: Problem, target: Target, late: bool, normed: bool = False) -> list[SkinnyGemm]:
    """The best config by the estimate, then variations that only the neighbouring kernels can decide between.

    `late` is the likelier choice of `late_pdl`, and `normed` says that the kernel applies an RMSNorm.
    """
    if not (ranked := rank_skinny_tiles(problem, target)):
        return []
    best, *others = ranked[:3]
    whole = target.limits.shared_bytes
    # A wide tile needs all the shared memory for enough stages.
    first, second = (whole, _USUAL_SHARED_BYTES) if best[0] > 128 else (_USUAL_SHARED_BYTES, whole)
    variations = [
        (best, first, late),
        (best, first, not late),
        (best, second, late),
        *((tile, _USUAL_SHARED_BYTES, late) for tile in others),
        (best, whole // 2, late),
    ]
    configs = (
        skinny_config(problem, *tile, budget, late_pdl, normed) for tile, budget, late_pdl in variations
    )
    return list(dict.fromkeys(configs))


def rank_skinny_tiles(problem: Problem, target: Target) -> list[tuple[int, int]]:
    """Each `tile_n` and `split_k` that can take `problem`, the fastest by the estimate first."""
    if problem.m > MOST_ROWS or problem.is_convolution:
        return []
    widths = [width for width in _K_TILES_PER_STAGE if width % problem.window == 0]
    splits = [s for s in (1, 2, 4) if s == 1 or problem.k_tiles >= _MIN_K_TILES_PER_SPLIT * s]
    return sorted(itertools.product(widths, splits), key=lambda tile: skinny_seconds(problem, target, *tile))


def skinny_seconds(problem: Problem, target: Target, tile_n: int, split_k: int) -> float:
    """The estimate: waves of blocks that each stream their part of the weights at one SM's pace."""
    costs = target.calibration.skinny_gemm
    blocks = math.ceil(problem.n / tile_n) * split_k
    sm_share = 1 if split_k <= 2 else target.calibration.gemm.large_cluster_sm_share
    waves = math.ceil(blocks / (sm_share * target.sm_count))
    # Every block reads the activations too, which makes a narrow tile the dearer one.
    block_bytes = (tile_n + MOST_ROWS) * problem.k_tiles * K_TILE_BYTES / split_k
    return (
        waves * (block_bytes / costs.sm_bandwidth + costs.block_seconds)
        + (split_k - 1) * costs.split_k_seconds
    )


def skinny_config(
    problem: Problem,
    tile_n: int,
    split_k: int,
    budget: int = _USUAL_SHARED_BYTES,
    late_pdl: bool = False,
    normed: bool = False,
) -> SkinnyGemm:
    """The config with as many stages as `budget` bytes of shared memory hold."""
    tile_m, per_stage = 8 if problem.m <= 8 else 16, _K_TILES_PER_STAGE[tile_n]
    size_of = partial(
        skinny_bytes, tile_m, tile_n, k_tiles_per_stage=per_stage, split_k=split_k, has_norm=normed
    )
    # A short K needs no deep pipeline, and leaves the next kernel its room.
    needed = math.ceil(problem.k_tiles / (split_k * per_stage))
    return SkinnyGemm(
        tile_m=tile_m,
        tile_n=tile_n,
        k_tiles_per_stage=per_stage,
        stages=max(2, most_stages(size_of, budget, limit=needed)),
        split_k=split_k,
        late_pdl=late_pdl,
    )
