"""Flash attention with TMA and WGMMA."""

import math

from stitch.codegen.cpp import boolean
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size
from stitch.kernels.attention.problem import TILE_KEYS, AttentionKernel, AttentionProblem
from stitch.kernels.kernel import KernelCandidate, Priority, register

# A tile's relative time, by its queries. A lone warpgroup has no other to hide its softmax behind.
_TILE_TIMES = {64: 0.75, 128: 1.0, 192: 1.55}
_BARE_TILE_TIMES = _TILE_TIMES | {192: 1.32}
# What starting a tile of keys costs, and masking a ragged one, in keys. From the times of BERT's, ViT's,
# Whisper's and FLUX's attention on an H100.
_TILE_START_KEYS, _WIDE_HEAD_TILE_START_KEYS, _RAGGED_TILE_KEYS = 20, 85, 40
# Microseconds on an H100: a launch, a tile of queries, and a key for 128 queries of 16 bits.
_START_US, _QUERY_TILE_US, _KEY_US, _WIDE_HEAD_KEY_US = 1.9, 0.9, 0.0078, 0.0084
_EXPOSED_MEMORY = 0.15
# Of a mask that is evaluated for every score, and the times to map one and to scan its keys.
_MASK_SLOWDOWN, _MAP_US, _SCAN_US = 2.3, 4.0, 1.7


@register
class Sm90FlashAttention(AttentionKernel):
    """Persistent blocks whose warpgroups take 64 queries each, and overlap their softmax with the GEMMs.

    With `maps_mask`, the tiles that the mask hides are skipped.
    """

    name: str = "sm90_flash_attention"
    tile_queries: int = 128
    tile_keys: int = 128
    maps_mask: bool = False

    header = "attention/sm90_flash.cuh"
    features = ("tma", "wgmma")

    @classmethod
    def supports(cls, problem: AttentionProblem) -> bool:
        return super().supports(problem) and problem.suits_tma

    @classmethod
    def candidates(cls, problem: AttentionProblem) -> list[KernelCandidate]:
        if problem.is_decode:
            return []
        return [
            KernelCandidate(
                cls(tile_queries=queries, tile_keys=keys, maps_mask=maps_mask),
                "compute",
                "overlaps softmax with matmul",
                Priority.RANKED if problem.keys > TILE_KEYS or problem.is_emulated else Priority.EARLY,
            )
            for maps_mask in problem.ways_to_mask
            for queries, keys in _tiles(problem)
        ]

    def estimate(self, problem: AttentionProblem) -> float:
        """Every tile of queries takes about as long, so a last wave with few of them costs a whole one."""
        tall, wide, is_narrow = self.tile_queries, self.tile_keys, problem.head_dim <= 64
        each = wide + (_TILE_START_KEYS if is_narrow else _WIDE_HEAD_TILE_START_KEYS)
        key_us = (_KEY_US if is_narrow else _WIDE_HEAD_KEY_US) * problem.q.bits / 16
        key_us *= (_BARE_TILE_TIMES if _is_bare(problem) else _TILE_TIMES)[tall]
        is_skipped = self.maps_mask and not (problem.mask and problem.mask.is_bias)
        if problem.mask and not is_skipped and not isinstance(problem.op, ops.BackToBackGemm):
            key_us *= _MASK_SLOWDOWN
        mean, most = (
            _QUERY_TILE_US + key_us * (count * each + _RAGGED_TILE_KEYS * (problem.keys % wide > 0))
            for count in problem.tiles_seen(tall, wide, maps_mask=self.maps_mask)
        )
        busy = max(most, mean * math.ceil(problem.query_tiles(tall) / problem.target.sm_count))
        mapping = (_MAP_US if problem.masks_by_query else _SCAN_US) if self.maps_mask else 0
        return 1e-6 * (_START_US + mapping + busy + _EXPOSED_MEMORY * problem.memory_us)

    def workspace(self, problem: AttentionProblem) -> Size:
        """The mask's map: a byte for each tile, and a bit for each score of a bool mask."""
        if not self.maps_mask or problem.mask is None:
            return 0
        # A thread's bits fill whole words, each of which covers 64 keys.
        bits = self.tile_queries * math.ceil(self.tile_keys / 64) * 64 if problem.mask.is_bool else 0
        return problem.mapped_tiles(self.tile_queries, self.tile_keys) * (bits // 8 + 1)

    def emit(self, problem: AttentionProblem, body: Body) -> str:
        members = self.members(problem, body, maps_mask=self.maps_mask)
        settings = f"{self.tile_queries}, {self.tile_keys}, {boolean(self.maps_mask)}"
        if problem.is_emulated:
            step_type = f"sm90::Sm90EmulatedFlashAttention<Body, {settings}>"
            return body.source(["attention/sm90_emulated_flash.cuh"], members, step_type)
        return body.source([self.header], members, f"sm90::Sm90FlashAttention<Body, {settings}>")


def _tiles(problem: AttentionProblem) -> list[tuple[int, int]]:
    """The queries and keys of each tile worth trying."""
    head_dim, is_half = problem.head_dim, problem.q.bits == 16
    widths = (128, 64) if problem.head_bytes <= (256 if is_half else 128) else (64,)
    if problem.is_emulated:
        widths = (64,) if head_dim <= 64 else (32,)
    is_large = problem.query_tiles(128) >= 0.7 * problem.target.sm_count
    tiles = [(tall, wide) for tall in ((128, 64) if is_large else (64, 128)) for wide in widths]
    if head_dim <= 64 and not problem.is_emulated:
        tiles.insert(1, (192, 128 if is_half else 64))
    # A mask or a function of the scores takes the registers that the largest tiles need.
    if is_large and not problem.op.causal and _is_bare(problem):
        if head_dim <= 64 and problem.keys <= 208:
            tiles.append((128, 208))  # Over several tiles, narrow heads are faster with fewer keys.
        elif 96 < head_dim <= 128:
            tiles.append((128, 176))
    return tiles


def _is_bare(problem: AttentionProblem) -> bool:
    return problem.q.bits == 16 and problem.mask is None and not problem.op.score
