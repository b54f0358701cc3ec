"""Flash attention with TMA and WGMMA whose small blocks share an SM."""

import math
from itertools import product
from typing import Literal

from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.types import DType
from stitch.kernels.attention.problem import AttentionKernel, AttentionProblem
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.target.shared_memory import K_TILE_BYTES, WGMMA_ROWS

MaskAccess = Literal["by_score", "scanned", "staged"]

_WGMMA_WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 176, 192, 208, 256)
_WIDEST_HEAD, _MOST_STAGES, _MOST_CANDIDATES, _MANY_KEYS = 128, 4, 5, 512
# What a thread needs beside its scores and its results, and what a scanned mask adds to that.
_OTHER_REGISTERS, _SCAN_REGISTERS = 30, 10
# Microseconds on an H100, fitted to shapes like those of benchmarks/operators.py. A tile of keys takes a
# fixed time and some for each key: for a warpgroup alone, and as its share of a busy SM.
_START_US, _QUERY_TILE_US, _RELOAD_US = 1.85, 0.1, 0.1
_ALONE_US, _SHARE_US = (0.1, 0.0066), (0.03, 0.0041)
_WIDTH_SHARE, _EXPOSED_MEMORY = 0.4, 0.3
_MASK_SLOWDOWNS = {"by_score": 2.2, "scanned": 1.1, "staged": 1.7}


@register
class Sm90ShortFlashAttention(AttentionKernel):
    """Blocks of a few `warpgroups`, of 64 queries each. Keys that fit in the `stages` are loaded once.

    `mask_access` is as in the header, and counts only where there is a mask.
    """

    name: str = "sm90_short_flash_attention"
    tile_keys: int = 64
    stages: int = 2
    warpgroups: int = 1
    mask_access: MaskAccess = "by_score"

    header = "attention/sm90_short_flash.cuh"
    features = ("tma", "wgmma")
    dtypes = (DType.FLOAT16, DType.BFLOAT16)

    @classmethod
    def supports(cls, problem: AttentionProblem) -> bool:
        return super().supports(problem) and problem.suits_tma and problem.head_dim <= _WIDEST_HEAD

    @classmethod
    def candidates(cls, problem: AttentionProblem) -> list[KernelCandidate]:
        if problem.is_decode or isinstance(problem.op, ops.BackToBackGemm):
            return []
        most_keys, access = problem.graph.bounds.interval(problem.k.shape[2])[1], _mask_access(problem)
        whole = [wide for wide in _WGMMA_WIDTHS if wide >= most_keys][:1]
        tiles = [(wide, 1) for wide in whole] + [
            (wide, stages)
            for wide in (64, 128)
            for stages in range(2, min(_MOST_STAGES, math.ceil(most_keys / wide)) + 1)
        ]
        strategies = (
            cls(tile_keys=wide, stages=stages, warpgroups=count, mask_access=access)
            for (wide, stages), count in product(tiles, (1, 2, 4))
        )
        fitting = sorted(
            (x for x in strategies if x.blocks_per_sm(problem)), key=lambda x: x.estimate(problem)
        )
        # A wide head leaves room for few blocks, which over many keys lose to the other kernel's pipeline.
        may_lose = problem.head_dim > 64 and most_keys > _MANY_KEYS
        priority = Priority.EARLY if may_lose else Priority.RANKED
        why = "small blocks hide each other's waits"
        return [KernelCandidate(x, "latency", why, priority) for x in fitting[:_MOST_CANDIDATES]]

    def blocks_per_sm(self, problem: AttentionProblem) -> int:
        limits, scores = problem.target.limits, self.tile_keys // 2
        results = math.ceil(problem.head_dim / 16) * 8 if problem.head_dim <= 96 else _WIDEST_HEAD // 2
        if problem.graph.bounds.at_most(problem.k.shape[2], self.tile_keys):
            # The results come only once the scores have been packed.
            held = max(scores + 8, scores // 2 + results)
        else:
            held = scores + results + _SCAN_REGISTERS * (self.mask_access == "scanned")
        registers = (
            math.ceil((held + scores // 2 * (self.mask_access == "staged") + _OTHER_REGISTERS) / 8) * 8
        )
        if registers > limits.thread_registers:
            return 0
        by_registers = limits.registers // (128 * self.warpgroups * registers)
        return min(by_registers, limits.blocks_per_sm(self._shared_bytes(problem)))

    def _shared_bytes(self, problem: AttentionProblem) -> int:
        """`ShortFlashKernel::Storage`: Q, K and V, a tile for the results, and the barriers."""
        queries, blocks = self.warpgroups * WGMMA_ROWS, math.ceil(problem.head_bytes / K_TILE_BYTES)
        return ((queries + 2 * self.stages * self.tile_keys) * blocks + queries + 1) * K_TILE_BYTES

    def estimate(self, problem: AttentionProblem) -> float:
        batch, heads, queries, head_dim = problem.at_example(problem.q.shape)
        sm_count, resident, pairs = (
            problem.target.sm_count,
            max(1, self.blocks_per_sm(problem)),
            max(1, batch * heads),
        )
        # As the header's `prepare` divides the queries.
        turns = max(1, math.ceil(queries / (self.warpgroups * WGMMA_ROWS)))
        reloads = problem.keys > self.stages * self.tile_keys
        rounds = 1 if reloads else math.ceil(turns / max(1, resident * sm_count // pairs))
        blocks = math.ceil(pairs * math.ceil(turns / rounds) / sm_count)

        slowdown = 1 + _WIDTH_SHARE * max(0, math.ceil(head_dim / 16) / 4 - 1)
        slowdown *= _MASK_SLOWDOWNS[self.mask_access] if problem.mask else 1
        alone, share = (fixed + each * self.tile_keys * slowdown for fixed, each in (_ALONE_US, _SHARE_US))
        alone += _RELOAD_US * reloads
        is_scanned = self.mask_access == "scanned"
        mean, most = problem.tiles_seen(
            WGMMA_ROWS * (self.warpgroups if reloads else 1), self.tile_keys, maps_mask=is_scanned
        )
        # Of unequal blocks, the last wave waits for the longest.
        mean += (most - mean) / 2 / math.ceil(blocks / resident)

        def wave(count: int) -> float:
            groups = count * self.warpgroups
            return (
                rounds * (mean * math.hypot(alone, groups * share) + groups * _QUERY_TILE_US) if count else 0
            )

        busy = max(
            blocks // resident * wave(resident) + wave(blocks % resident), most * math.hypot(alone, share)
        )
        return 1e-6 * (_START_US + busy + _EXPOSED_MEMORY * problem.memory_us)

    def emit(self, problem: AttentionProblem, body: Body) -> str:
        access = self.mask_access if problem.mask else "by_score"
        members = self.members(problem, body, maps_mask=access == "scanned")
        settings = f"{self.tile_keys}, {self.stages}, {self.warpgroups}, {self.blocks_per_sm(problem)}"
        enumerator = f"sm90::MaskAccess::k{access.title().replace('_', '')}"
        return body.source(
            [self.header], members, f"sm90::Sm90ShortFlashAttention<Body, {settings}, {enumerator}>"
        )


def _mask_access(problem: AttentionProblem) -> MaskAccess:
    if problem.mask is None:
        return "by_score"
    if problem.can_map_mask and not problem.masks_by_query:
        return "scanned"
    is_added = problem.op.softmax and problem.mask.node.dtype == problem.q.dtype
    return "staged" if is_added else "by_score"
