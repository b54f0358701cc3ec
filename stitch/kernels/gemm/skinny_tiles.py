"""Ranks the tiles of the matmul for few rows, whose time is that of reading its weights."""

import itertools
import math

from stitch.kernels.configs import SkinnyGemm
from stitch.kernels.gemm.tiles import ROW_BYTES, SHARED_BYTES, Problem
from stitch.target.spec import Target

MOST_ROWS = 16
_WIDTHS = (32, 48, 64, 96, 112, 128, 160, 192, 224, 256)
# Over half an SM's shared memory, so that no SM gets two blocks, and yet with room for a small kernel.
_USUAL_RING = 152 * 1024
_LEAST_STEPS_A_BLOCK = 8
# What one SM can draw from memory when the others leave it room.
_SM_BANDWIDTH = 40e9
_BLOCK_SECONDS, _SPLIT_SECONDS = 1.5e-6, 0.5e-6


def skinny_tiles(problem: Problem, target: Target, late: bool, normed: bool = False) -> list[SkinnyGemm]:
    """The model's best, and then variations that only the neighbouring kernels can decide between."""
    widths = [width for width in _WIDTHS if width % problem.window == 0]
    if problem.m > MOST_ROWS or problem.taps or not widths:
        return []
    splits = [s for s in (1, 2, 4) if s == 1 or problem.depth_steps >= _LEAST_STEPS_A_BLOCK * s]
    ranked = sorted(itertools.product(widths, splits), key=lambda tile: _seconds(problem, target, *tile))
    best, *others = ranked[:3]
    rings = (SHARED_BYTES, _USUAL_RING) if best[0] > 128 else (_USUAL_RING, SHARED_BYTES)
    found = [
        (best, rings[0], late),
        (best, rings[0], not late),
        (best, rings[1], late),
        *((tile, _USUAL_RING, late) for tile in others),
        (best, SHARED_BYTES // 2, late),
    ]
    return list(
        dict.fromkeys(_strategy(problem, *tile, nbytes, is_late, normed) for tile, nbytes, is_late in found)
    )


def _seconds(problem: Problem, target: Target, width: int, split: int) -> float:
    blocks = math.ceil(problem.n / width) * split
    # Clusters cannot span GPCs, so large ones leave some SMs unused.
    waves = math.ceil(blocks / (target.sm_count if split <= 2 else 0.91 * target.sm_count))
    # Every block reads the rows too, which makes a narrow tile the dearer one.
    a_block = (width + MOST_ROWS) * problem.depth_steps * ROW_BYTES / split
    return waves * (a_block / _SM_BANDWIDTH + _BLOCK_SECONDS) + (split - 1) * _SPLIT_SECONDS


def _strategy(problem: Problem, width: int, split: int, nbytes: int, late: bool, normed: bool) -> SkinnyGemm:
    tile_m = 8 if problem.m <= 8 else 16
    slabs = 4 if width == 32 else 2 if width in (48, 64, 128) else 1
    # A norm's sums of squares are one more group of 64 columns.
    sums = split * tile_m * ((math.ceil(width / 64) + normed) * 64 + 4) * 4
    stages = (nbytes - max(sums, 48 * ROW_BYTES) - 1024) // (slabs * (width + tile_m) * ROW_BYTES)
    # A short depth needs no long ring, and leaves the next kernel its room.
    stages = max(2, min(stages, math.ceil(problem.depth_steps / (split * slabs))))
    return SkinnyGemm(
        tile_m=tile_m, tile_n=width, k_tiles_per_stage=slabs, stages=stages, split_k=split, late_pdl=late
    )
