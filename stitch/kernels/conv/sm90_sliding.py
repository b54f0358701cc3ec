"""The implicit GEMM for convolutions of stride 1 along a line."""

from collections.abc import Iterator
from functools import partial
from typing import Self

from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.sm90_main_loop import SWAP_AB_ROWS, MainLoopEstimate
from stitch.kernels.gemm.sm90_persistent import PersistentKernel
from stitch.kernels.gemm.tiles import FEW_ROWS, most_stages
from stitch.kernels.kernel import KernelCandidate, register
from stitch.target.shared_memory import sliding_bytes


@register
class SlidingConvolution(PersistentKernel):
    """A persistent convolution whose taps along a line share one load of their pixels.

    With a `tile_m` of 256, its 64 filters are the tall operand (swap-AB), which keeps the tensor cores fed.
    """

    name: str = "sliding"

    header = "conv/sm90_sliding.cuh"

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        return super().supports(problem) and problem.tiles.line is not None

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[KernelCandidate]:
        why = "loads each pixel once for the taps along a line"
        return [
            KernelCandidate(x, "memory", why, variety=x.epilogue_warps) for x in cls.with_any_warps(problem)
        ]

    @classmethod
    def fitting(cls, problem: GemmProblem) -> Iterator[Self]:
        tiles, line = problem.tiles, problem.tiles.line
        assert line is not None
        for tile_n in (tile_n for tile_m, tile_n in tiles.tile_shapes() if tile_m == FEW_ROWS):
            for tile_m in (FEW_ROWS, SWAP_AB_ROWS) if tile_n == 64 and tiles.n > 32 else (FEW_ROWS,):
                size_of = partial(
                    sliding_bytes, tile_m, tile_n, itemsize=tiles.itemsize, taps=line.taps, halo=line.halo
                )
                if (stages := most_stages(size_of, problem.target.limits.shared_bytes)) > 3:
                    yield cls(tile_m=tile_m, tile_n=tile_n, stages=stages, multicast="b")
                    yield cls(tile_m=tile_m, tile_n=tile_n, stages=stages)

    def estimate(self, problem: GemmProblem) -> float:
        return self.seconds(MainLoopEstimate(self, problem, line=problem.tiles.line))

    def step_type(self, body_type: str) -> str:
        return f"sm90::SlidingConvolution<{self.main_loop_arguments(body_type)}, {self.epilogue_warps}>"
