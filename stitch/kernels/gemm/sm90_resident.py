"""The GEMM for at most 8 rows whose whole weight waits in shared memory. Its time is its latency."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Self

from stitch.ir.symbolic.expr import divides
from stitch.ir.types import DType
from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.tiled import TiledGemm
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.schedule.plan import FusedPlan
from stitch.target.shared_memory import K_TILE_BYTES

_ROWS = 8
# A block's share of the weight, which must leave room for other kernels'.
_MOST_BYTES = 100 * 1024
# A warp keeps its eighth of the rows in registers.
_MOST_K_TILES = 48
_MOST_TILE_N = 256
# On an H100, a step of Qwen3-0.6B takes 41 µs longer with 16 KB than with 24, 19 with 32 and 46 with 48.
_BYTES_IN_FLIGHT = (24 * 1024, 32 * 1024)
# What each of a block's k-tiles adds after its rows have come. On an H100, a step of Qwen3-0.6B gains 16 µs
# by splitting its 28 GEMMs of 32 k-tiles in four, and loses 24 µs by splitting those of 16 in two.
_K_TILE_SECONDS = 0.03e-6
# It leads where this share of a plan's GEMMs can run it, and their weights are more than L2 holds.
_MOST_GEMMS, _L2_BYTES = 0.85, 50e6


@register
class ResidentGemm(TiledGemm):
    """One wave of blocks, each with `k_tiles` of its `tile_n` columns, and `in_flight` of those on their way.

    `split_k` blocks of a cluster divide K.
    """

    name: str = "resident"
    tile_m: int = _ROWS
    k_tiles: int
    split_k: int = 1
    in_flight: int = 1

    header = "gemm/sm90_resident.cuh"
    dtypes = frozenset({DType.FLOAT16, DType.BFLOAT16})
    applies_norm = True

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        k = problem.a.shape[2]
        return (
            super().supports(problem) and not problem.is_convolution and isinstance(k, int) and divides(8, k)
        )

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[KernelCandidate]:
        if not (fitting := sorted(cls._fitting(problem), key=lambda x: x._latency(problem))):
            return []
        usual, more = _BYTES_IN_FLIGHT
        strategies = [
            fitting[0]._paced(usual),
            fitting[0]._paced(more),
            *(x._paced(usual) for x in fitting[1:2]),
        ]
        priority = Priority.FIRST if cls.leads_in(problem.plan) else Priority.LATE
        why = "has all its weights on chip before its rows are ready"
        return [KernelCandidate(strategy, "latency", why, priority) for strategy in strategies]

    @classmethod
    def _fitting(cls, problem: GemmProblem) -> Iterator[Self]:
        """For each split, the narrowest tile that gives one wave."""
        tiles, target = problem.tiles, problem.target
        unit = math.lcm(8, tiles.window)
        for split_k in (1, 2, 4) if tiles.m <= _ROWS else ():
            tile_n = unit * math.ceil(tiles.n / (unit * (target.sm_count // split_k)))
            k_tiles = math.ceil(tiles.k_tiles / split_k)
            is_small = tile_n * k_tiles * K_TILE_BYTES <= _MOST_BYTES
            if is_small and k_tiles <= _MOST_K_TILES and tile_n <= _MOST_TILE_N and split_k <= tiles.k_tiles:
                yield cls(tile_n=tile_n, k_tiles=k_tiles, split_k=split_k)

    @classmethod
    def leads_in(cls, plan: FusedPlan) -> bool:
        """Whether nearly all GEMMs suit it. Its weights come early only beside kernels that leave room."""
        gemms, suited, nbytes = 0, 0, 0
        for source, count in Counter(step.source for step in plan.steps).items():
            if other := GemmProblem.of(plan, plan.by_source[source]):
                gemms += count
                if cls.supports(other) and plan.is_weight(other.b.layout.base) and any(cls._fitting(other)):
                    suited += count
                    nbytes += count * other.tiles.n * other.tiles.k * other.tiles.itemsize
        return suited >= _MOST_GEMMS * gemms and nbytes > _L2_BYTES

    def _paced(self, nbytes: int) -> Self:
        in_flight = min(max(nbytes // (self.tile_n * K_TILE_BYTES), 1), self.k_tiles)
        return self.model_copy(update={"in_flight": in_flight})

    def _latency(self, problem: GemmProblem) -> float:
        """What differs among the splits. A block's weights come at one SM's pace."""
        costs = problem.target.calibration.skinny_gemm
        loads = self.tile_n * K_TILE_BYTES / costs.sm_bandwidth
        return self.k_tiles * (loads + _K_TILE_SECONDS) + (self.split_k > 1) * costs.split_k_seconds

    def estimate(self, problem: GemmProblem) -> float:
        return problem.target.calibration.skinny_gemm.block_seconds

    def step_type(self, body_type: str) -> str:
        sizes = (self.tile_n, self.k_tiles, self.split_k, self.in_flight)
        return f"sm90::ResidentGemm<{body_type}, {', '.join(map(str, sizes))}>"
