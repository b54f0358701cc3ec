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
_MANY_KEYS = 512


@register
class Sm90FlashAttention(AttentionKernel):
    """Persistent blocks whose warpgroups take 64 queries each, and overlap their softmax with the GEMMs.

    With `maps_mask`, a first kernel turns a bool mask into bits, and tiles that it hides are skipped.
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
            for maps_mask in _ways_to_mask(problem)
            for queries, keys in _tiles(problem)
        ]

    def workspace(self, problem: AttentionProblem) -> Size:
        """The mask's map: a bit for each score, and a byte for each tile."""
        if not self.maps_mask:
            return 0
        (batch, heads, *_), tall, wide = problem.mask_extents, self.tile_queries, self.tile_keys
        tiles = ((problem.q.shape[2] + tall - 1) // tall) * ((problem.k.shape[2] + wide - 1) // wide)
        return batch * heads * tiles * (tall * wide // 8 + 1)

    def emit(self, problem: AttentionProblem, body: Body) -> str:
        members = self.members(problem, body)
        if self.maps_mask:
            by_batch, by_head = (boolean(extent != 1) for extent in problem.mask_extents[:2])
            members.append(f"static constexpr bool kMaskByBatch = {by_batch}, kMaskByHead = {by_head};")
        settings = f"{self.tile_queries}, {self.tile_keys}, {boolean(self.maps_mask)}"
        return body.source([self.header], members, f"sm90::Sm90FlashAttention<Body, {settings}>")


def _tiles(problem: AttentionProblem) -> list[tuple[int, int]]:
    """The queries and keys of each tile worth trying, the most promising first."""
    batch, heads, queries, head_dim = problem.at_example(problem.q.shape)
    sm_count, is_half = problem.target.sm_count, problem.q.bits == 16

    def count(tall: int) -> int:
        return batch * heads * math.ceil(queries / tall)

    widths = (128, 64) if problem.head_bytes <= (256 if is_half else 128) else (64,)
    is_large = count(128) >= 0.7 * sm_count
    tiles = [(tall, wide) for tall in ((128, 64) if is_large else (64, 128)) for wide in widths]
    if head_dim <= 64:
        tiles.insert(1, (192, 128 if is_half else 64))
    if is_large and not problem.op.causal:
        # Every tile takes as long as the others, so a last wave with few of them costs a whole one.
        tiles.sort(key=lambda tile: math.ceil(count(tile[0]) / sm_count) * _TILE_TIMES[tile[0]])
    return tiles


def _ways_to_mask(problem: AttentionProblem) -> tuple[bool, ...]:
    """Whether to map the mask. That costs a launch, and pays where many tiles share it or may be skipped."""
    if problem.mask is None or problem.mask.dtype != DType.BOOL:
        return (False,)
    *_, queries, keys = problem.at_example(problem.mask_extents)
    pays = keys >= _MANY_KEYS or (queries > 1 and keys > 128)
    return pays, not pays
