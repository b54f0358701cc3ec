"""The GEMM with split-K through memory, for few large tiles and a long K."""

import math
from collections.abc import Iterator
from functools import partial

from stitch.ir.symbolic.expr import Size, ceil_div
from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.sm90_main_loop import MainLoopEstimate, MainLoopGemm
from stitch.kernels.gemm.tiles import FEW_ROWS, MIN_K_TILES_PER_SPLIT, most_stages, tile_grid
from stitch.kernels.kernel import KernelCandidate, register
from stitch.target.shared_memory import WGMMA_ROWS, main_loop_bytes

_MAX_SPLIT_K = 16
# The shared memory that it leaves free for a block of its reduction kernel.
_REDUCTION_BLOCK_BYTES = 19 * 1024 + 512
_PARTIAL_BYTES = 4


@register
class SplitKGemm(MainLoopGemm):
    """`split_k` blocks divide each tile's K. A second kernel adds up their parts and runs the epilogue."""

    name: str = "split_k"
    split_k: int

    header = "gemm/sm90_split_k.cuh"
    can_emulate = True

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        return super().supports(problem) and problem.a.shape[0] == 1 and not problem.tiles.swaps

    @classmethod
    def candidates(cls, problem: GemmProblem) -> Iterator[KernelCandidate]:
        """Each has as many splits as one wave holds."""
        tiles, target = problem.tiles, problem.target
        budget = target.limits.shared_bytes - _REDUCTION_BLOCK_BYTES
        for tile_m, tile_n in tiles.tile_shapes():
            if tile_m < WGMMA_ROWS or tile_n < 64 or tiles.may_grow:
                continue
            if not tiles.has_registers(tile_m, tile_n):
                continue
            stages = most_stages(partial(main_loop_bytes, *tiles.loaded_rows(tile_m, tile_n)), budget)
            for multicast in tiles.multicasts(tile_m, tile_n):
                count = math.prod(tile_grid(tiles.m, tiles.n, tile_m, tile_n, multicast))
                split_k = min(target.sm_count // count, tiles.k_tiles // MIN_K_TILES_PER_SPLIT, _MAX_SPLIT_K)
                if split_k > 1:
                    strategy = cls(
                        tile_m=tile_m, tile_n=tile_n, stages=stages, multicast=multicast, split_k=split_k
                    )
                    yield KernelCandidate(strategy, "memory", "gives every SM a large tile and a part of K")

    @property
    def splits(self) -> int:
        return self.split_k

    def estimate(self, problem: GemmProblem) -> float:
        """The first load, the partial sums' way through L2 and the kernel that adds them are exposed."""
        model = MainLoopEstimate(self, problem, split_k=self.split_k)
        costs = model.costs
        partials = (
            costs.partials_passes * _PARTIAL_BYTES * model.accumulators * model.blocks / model.l2_bandwidth
        )
        partials += costs.reduction_column_seconds * self.tile_n
        epilogue = model.epilogue_seconds() / self.split_k
        return model.total(costs.start_seconds + costs.reduction_launch_seconds + partials + epilogue)

    def workspace(self, problem: GemmProblem) -> Size:
        """The partial sums. A GEMM that is tuned for few rows gives more than those to another variant."""
        takes_only_few = not (problem.is_convolution or problem.emulation) and problem.tiles.m <= FEW_ROWS
        rows = FEW_ROWS if takes_only_few else ceil_div(problem.a.shape[1], 16) * 16
        cols = ceil_div(problem.b.shape[2], self.tile_n) * self.tile_n
        return super().workspace(problem) + _PARTIAL_BYTES * self.split_k * rows * cols

    def epilogue_site(self, problem: GemmProblem) -> str:
        return "by a second kernel, which adds up the partial products"

    def step_type(self, body_type: str) -> str:
        return f"sm90::SplitKGemm<{self.main_loop_arguments(body_type)}, {self.split_k}>"
