"""Flash attention with `mma.sync`, for every GPU."""

import math
from dataclasses import replace
from typing import Self

from stitch.codegen.cpp import boolean
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size, product
from stitch.kernels.attention.problem import DECODE_ROWS, TILE_KEYS, AttentionKernel, AttentionProblem
from stitch.kernels.kernel import KernelCandidate, Priority, register

_TILE_QUERIES = 64
_SHORTEST_TILE_KEYS = 32
_MOST_STAGES = 4
_LARGEST_CLUSTER = 16
# Stages times head_dim. With more, the blocks of a large cluster do not fit in one GPC.
_MOST_CLUSTERED_ELEMENTS = 512
_KEYS_IN_A_SHORT_SPLIT = 256
# So few blocks leave the GPU idle, unless they split their keys.
_MANY_SPLITS = 4
# Microseconds on an H100: a launch, the kernel that merges, and a tile of keys for a head of 128 bytes.
_START_US, _MERGE_US, _TILE_US = 3.7, 1.0, 1.1
_EMULATION_SLOWDOWN = 2.5


@register
class Sm80FlashAttention(AttentionKernel):
    """Four warps take 64 query rows or, to `decode`, share 16. `kv_splits` blocks divide the keys.

    A second kernel merges the splits' results, unless the blocks are `clustered` and do so themselves.
    With `maps_mask`, the tiles that the mask hides are skipped.
    """

    name: str = "sm80_flash_attention"
    decode: bool = False
    stages: int = 2
    kv_splits: int = 1
    clustered: bool = False
    maps_mask: bool = False

    header = "attention/sm80_flash.cuh"

    @classmethod
    def candidates(cls, problem: AttentionProblem) -> list[KernelCandidate]:
        batch, kv_heads, keys, _ = problem.at_example(problem.k.shape)
        tile_rows = DECODE_ROWS if problem.is_decode else _TILE_QUERIES
        blocks = max(1, batch * kv_heads * math.ceil(problem.rows_per_kv_head / tile_rows))
        splits = max(1, min(keys // (2 * TILE_KEYS), problem.target.sm_count // blocks))
        stages = min(_MOST_STAGES, problem.most_stages(decode=problem.is_decode))
        if problem.is_decode:
            strategies = cls._for_decode(problem, splits, stages)
            first, *others = (KernelCandidate(x, "memory", "splits the keys") for x in strategies)
        else:
            maps, *unlike = problem.ways_to_mask if _heads_share_a_map(problem) else (False,)
            first = KernelCandidate(cls(maps_mask=maps), "latency", "small tiles, for more blocks")
            others = [
                KernelCandidate(
                    cls(kv_splits=splits, maps_mask=maps), "latency", "splits the keys, for more blocks"
                ),
                KernelCandidate(cls(stages=min(3, stages), maps_mask=maps), "memory", "more keys in flight"),
                *(KernelCandidate(cls(maps_mask=x), "compute", "another way to mask") for x in unlike),
            ]
        late = [replace(candidate, priority=Priority.LATE) for candidate in (first, *others)]
        # With a single tile of keys there is nothing to overlap, and small blocks hide each other's latency.
        if problem.is_decode or keys <= TILE_KEYS:
            return [first, *late[1:]]
        return [others[0], *late] if splits >= _MANY_SPLITS else late

    def estimate(self, problem: AttentionProblem) -> float:
        if self.decode:
            return super().estimate(problem)
        tiles = problem.tiles_seen(_TILE_QUERIES, TILE_KEYS, maps_mask=self.maps_mask)[1] / self.kv_splits
        blocks = problem.query_tiles(_TILE_QUERIES) * self.kv_splits / problem.target.sm_count
        tile_us = (
            _TILE_US * max(1, problem.head_bytes / 128) * (_EMULATION_SLOWDOWN if problem.is_emulated else 1)
        )
        return 1e-6 * (
            _START_US + _MERGE_US * self._has_merge_kernel + math.ceil(tiles) * max(1, blocks) * tile_us
        )

    @classmethod
    def _for_decode(cls, problem: AttentionProblem, splits: int, deepest: int) -> list[Self]:
        """`splits` fill the GPU with one block an SM, and `deepest` are the most stages that fit."""
        tried = [(splits, deepest), (2 * splits, min(3, deepest)), (2 * splits, 2)]
        tried += [(max(1, splits // 2), deepest), (splits, 2)]
        plain = [cls(decode=True, stages=stages, kv_splits=count) for count, stages in tried]
        clustered = [
            x.model_copy(update={"clustered": True})
            for x in plain
            if problem.target.has("clusters")
            and 1 < x.kv_splits <= _LARGEST_CLUSTER
            and x.stages * problem.head_dim <= _MOST_CLUSTERED_ELEMENTS
        ]
        # A second kernel's loads would queue behind the weights that the next GEMM has asked for.
        short = [
            x
            for x in clustered
            if x.kv_splits <= _LARGEST_CLUSTER // 2
            and TILE_KEYS < problem.keys <= _KEYS_IN_A_SHORT_SPLIT * x.kv_splits
        ]
        return [*short[:1], *plain, *clustered]

    @classmethod
    def safest(cls, problem: AttentionProblem) -> Self:
        return cls()

    @property
    def _has_merge_kernel(self) -> bool:
        return self.kv_splits > 1 and not self.clustered

    def workspace(self, problem: AttentionProblem) -> Size:
        """Each split's rows in float32, with their maximum and their sum. Then the mask's map."""
        rows = product(problem.node.shape[:-1])
        parts = self.kv_splits * rows * (problem.head_dim + 2) * 4 if self._has_merge_kernel else 0
        return parts + (problem.mapped_tiles(_TILE_QUERIES, _SHORTEST_TILE_KEYS) if self.maps_mask else 0)

    def reason(self, problem: AttentionProblem) -> str:
        merge = "; a second kernel merges the splits" if self._has_merge_kernel else ""
        return super().reason(problem) + merge

    def emit(self, problem: AttentionProblem, body: Body) -> str:
        settings = f"{boolean(self.decode)}, {self.stages}, {self.kv_splits}, {boolean(self.clustered)}"
        members = self.members(problem, body, maps_mask=self.maps_mask)
        step_type = f"Sm80FlashAttention<Body, {settings}, {boolean(self.maps_mask)}>"
        return body.source([self.header], members, step_type)


def _heads_share_a_map(problem: AttentionProblem) -> bool:
    """Whether the heads of a block, which share their keys, also have one mask."""
    return problem.mask is None or problem.mask.extents[1] == 1 or problem.q.shape[1] == problem.k.shape[1]
