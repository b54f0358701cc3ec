"""The weight-only quantised GEMM for GPUs without TMA."""

from collections.abc import Iterator
from functools import partial

from stitch.kernels.gemm.packed import PackedGemm, PackedGemmProblem
from stitch.kernels.gemm.tiles import most_stages
from stitch.kernels.kernel import KernelCandidate, register
from stitch.target.shared_memory import packed_bytes

_MAX_STAGES = 8


@register
class Sm80PackedGemm(PackedGemm):
    """All warps load by cp.async, and multiply by mma.sync."""

    name: str = "sm80_packed"

    header = "gemm/sm80_packed.cuh"
    max_tile_m, max_accumulators = 64, 64

    @classmethod
    def supports(cls, problem: PackedGemmProblem) -> bool:
        return super().supports(problem) and not problem.target.has("tma", "wgmma")

    @classmethod
    def candidates(cls, problem: PackedGemmProblem) -> Iterator[KernelCandidate]:
        for tile in cls.tiles(problem, (8,)):
            size_of = partial(
                packed_bytes, tile["tile_m"], tile["tile_n"], tile["warps_k"], problem.sizes.strip_bytes
            )
            stages = most_stages(size_of, problem.target.limits.shared_bytes, _MAX_STAGES)
            if stages >= 2:
                yield KernelCandidate(
                    cls(**tile, stages=stages), "memory", "unpacks the weights in registers"
                )

    def estimate(self, problem: PackedGemmProblem) -> float:
        return self.wave_seconds(problem, 1, problem.target.calibration.packed_gemm.mma_sync_share)

    def step_type(self, body_type: str) -> str:
        sizes = (self.tile_m, self.tile_n, self.warps_n, self.warps_k, self.stages)
        return f"sm80::PackedGemm<{body_type}, {', '.join(map(str, sizes))}>"
