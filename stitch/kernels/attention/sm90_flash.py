"""Flash attention with TMA and WGMMA."""

import math

from stitch.codegen.cpp import boolean
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType
from stitch.kernels.attention.problem import TILE_KEYS, AttentionKernel, AttentionProblem
from stitch.kernels.kernel import KernelCandidate, Priority, register

# A tile's relative time, by its queries. A lone warpgroup has no other to hide its softmax behind.
_TILE_TIMES = {64: 0.75, 128: 1.0, 192: 1.55}
_BARE_TILE_TIMES = _TILE_TIMES | {192: 1.32}
# What starting a tile of keys costs, and masking a ragged one, in keys. From the times of BERT's, ViT's,
# Whisper's and FLUX's attention on an H100.
_TILE_START_KEYS, _WIDE_HEAD_TILE_START_KEYS, _RAGGED_TILE_KEYS = 20, 85, 40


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
        # TMA cannot broadcast an operand, or describe an empty one.
        is_broadcast = any(
            stride == 0 and extent != 1
            for operand in problem.operands
            for extent, stride in zip(operand.shape, operand.layout.strides, strict=True)
        )
        has_keys = problem.graph.bounds.at_most(1, problem.k.shape[2])
        return super().supports(problem) and has_keys and not is_broadcast

    @classmethod
    def candidates(cls, problem: AttentionProblem) -> list[KernelCandidate]:
        if problem.is_decode:
            return []
        return [
            KernelCandidate(
                cls(tile_queries=queries, tile_keys=keys, maps_mask=maps_mask),
                "compute",
                "overlaps softmax with matmul",
                Priority.RANKED if problem.keys > TILE_KEYS else Priority.EARLY,
            )
            for maps_mask in problem.ways_to_mask
            for queries, keys in _tiles(problem)
        ]

    def workspace(self, problem: AttentionProblem) -> Size:
        """The mask's map: a byte for each tile, and a bit for each score of a bool mask."""
        if not self.maps_mask or problem.mask is None:
            return 0
        bits = self.tile_queries * self.tile_keys if problem.mask.dtype == DType.BOOL else 0
        return problem.mapped_tiles(self.tile_queries, self.tile_keys) * (bits // 8 + 1)

    def emit(self, problem: AttentionProblem, body: Body) -> str:
        members = self.members(problem, body, maps_mask=self.maps_mask)
        settings = f"{self.tile_queries}, {self.tile_keys}, {boolean(self.maps_mask)}"
        if problem.is_emulated:
            step_type = f"sm90::Sm90EmulatedFlashAttention<Body, {settings}>"
            return body.source(["attention/sm90_emulated_flash.cuh"], members, step_type)
        return body.source([self.header], members, f"sm90::Sm90FlashAttention<Body, {settings}>")


def _tiles(problem: AttentionProblem) -> list[tuple[int, int]]:
    """The queries and keys of each tile worth trying, the most promising first."""
    batch, heads, queries, head_dim = problem.at_example(problem.q.shape)
    sm_count, is_half = problem.target.sm_count, problem.q.bits == 16

    def count(tall: int) -> int:
        return batch * heads * math.ceil(queries / tall)

    widths = (128, 64) if problem.head_bytes <= (256 if is_half else 128) else (64,)
    if problem.is_emulated:
        widths = (64,) if head_dim <= 64 else (32,)
    is_large = count(128) >= 0.7 * sm_count
    tiles = [(tall, wide) for tall in ((128, 64) if is_large else (64, 128)) for wide in widths]
    if head_dim <= 64 and not problem.is_emulated:
        tiles.insert(1, (192, 128 if is_half else 64))
    if not is_large or problem.op.causal:
        return tiles
    # A mask or a function of the scores takes the registers that the largest tiles need.
    is_bare = is_half and problem.mask is None and not problem.op.score
    if is_bare and head_dim <= 64 and problem.keys <= 208:
        tiles.append((128, 208))  # Over several tiles, narrow heads are faster with fewer keys.
    elif is_bare and 96 < head_dim <= 128:
        tiles.append((128, 176))

    def relative_time(tile: tuple[int, int]) -> float:
        """Every tile takes as long as the others, so a last wave with few of them costs a whole one."""
        tall, wide = tile
        waves = math.ceil(count(tall) / sm_count)
        if not is_bare:
            return waves * _TILE_TIMES[tall]
        each = wide + (_TILE_START_KEYS if head_dim <= 64 else _WIDE_HEAD_TILE_START_KEYS)
        keys = math.ceil(problem.keys / wide) * each + _RAGGED_TILE_KEYS * (problem.keys % wide > 0)
        return waves * _BARE_TILE_TIMES[tall] * keys

    return sorted(tiles, key=relative_time)
