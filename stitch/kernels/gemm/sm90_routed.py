"""The GEMM of a mixture of experts, in which each row chooses its matrix."""

import math
from collections.abc import Iterator
from functools import partial

from stitch.kernels.gemm.routed_kernel import RoutedGemmProblem, RoutedKernel
from stitch.kernels.gemm.tiles import FEW_ROWS, most_stages
from stitch.kernels.kernel import KernelCandidate, register
from stitch.schedule.roofline import chosen_groups
from stitch.target.shared_memory import K_TILE_BYTES, WGMMA_ROWS, persistent_bytes

_TILE_WIDTHS = (256, 192, 128, 96, 64, 32)
# With a tile no wider, the registers suffice for this many epilogue warps.
_NARROW_TILE, _MANY_EPILOGUE_WARPS = 128, 11


@register
class RoutedGemm(RoutedKernel):
    """The persistent GEMM over tiles of rows that share a group."""

    name: str = "routed"
    tile_m: int
    tile_n: int
    stages: int
    epilogue_subtiles: int = 1
    epilogue_warps: int = 3

    header = "gemm/sm90_routed.cuh"

    @classmethod
    def candidates(cls, problem: RoutedGemmProblem) -> Iterator[KernelCandidate]:
        window = problem.step.epilogue.column_window
        for tile_m, tile_n in (
            (m, n) for m in (WGMMA_ROWS, FEW_ROWS) for n in _TILE_WIDTHS if n % window == 0
        ):
            subtiles = 2 if tile_n == 256 and window <= 128 else 1
            size_of = partial(persistent_bytes, tile_m, tile_n, itemsize=2, subtiles=subtiles)
            stages = most_stages(size_of, problem.target.limits.shared_bytes)
            for warps in (3, _MANY_EPILOGUE_WARPS) if tile_m == FEW_ROWS and tile_n == _NARROW_TILE else (3,):
                strategy = cls(
                    tile_m=tile_m,
                    tile_n=tile_n,
                    stages=stages,
                    epilogue_subtiles=subtiles,
                    epilogue_warps=warps,
                )
                yield KernelCandidate(
                    strategy, "memory", "reads only the chosen experts", variety=(tile_m, warps)
                )

    def estimate(self, problem: RoutedGemmProblem) -> float:
        """Waves of tiles, with rows that fall on the groups at random. An SM's share of DRAM has a limit."""
        (m, groups, k, n), target = problem.sizes, problem.target
        chosen = max(chosen_groups(m, groups), 1)
        row_tiles = chosen * (1 if 2 * m <= chosen * self.tile_m else m / chosen / self.tile_m + 0.5)
        tiles = max(row_tiles * math.ceil(n / self.tile_n), 1)
        waves = math.ceil(tiles / target.sm_count)
        rows, costs = min(self.tile_m, m / chosen), target.calibration
        columns = max(self.tile_n, costs.gemm.narrow_mma_columns + costs.gemm.narrow_mma_share * self.tile_n)
        mma = (
            2 * math.ceil(rows / WGMMA_ROWS) * WGMMA_ROWS * columns * k * target.sm_count / target.half_flops
        )
        from_l2 = min(costs.gemm.sm_bandwidth, costs.gemm.l2_bandwidth / min(tiles, target.sm_count))
        loads = 2 * k * (rows + self.tile_n) / from_l2
        latency = 2 * k / K_TILE_BYTES * costs.gemm.memory_latency_seconds / self.stages
        from_dram = 2 * chosen * n * k / target.bandwidth
        on_an_sm = waves * (max(mma, loads, latency) + costs.gemm.handover_seconds)
        return math.hypot(from_dram, on_an_sm)

    def step_type(self, problem: RoutedGemmProblem) -> str:
        sizes = (self.tile_m, self.tile_n, self.stages, self.epilogue_subtiles, self.epilogue_warps)
        return f"sm90::RoutedGemm<Body, {', '.join(map(str, sizes))}>"
