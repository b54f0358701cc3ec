"""What our own GEMM kernels share: the generated epilogue, and a variant for each range of a dynamic M."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import ClassVar

from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType
from stitch.kernels.gemm.cublaslt import CublasLtGemm, suits_library
from stitch.kernels.gemm.problem import GemmKernel, GemmProblem, after_norm, norm_headers
from stitch.kernels.gemm.tiles import FEW_ROWS
from stitch.kernels.gemm.variants import MANY_ROWS, dispatched_by_rows, variants_by_rows
from stitch.kernels.kernel import Priority
from stitch.kernels.registry import kernels
from stitch.schedule.plan import StepVariant
from stitch.target.shared_memory import SKINNY_ROWS


class TiledGemm(GemmKernel):
    """A GEMM with TMA and WGMMA, in which a block takes a tile of `tile_m` by `tile_n` of the output."""

    tile_m: int
    tile_n: int

    features = ("tma", "wgmma")
    dtypes = frozenset({DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT8_E4M3FN, DType.INT8})
    # Whether it applies a fused RMSNorm itself, with no kernel before it.
    applies_norm: ClassVar[bool] = False

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        return (
            super().supports(problem) and problem.a.dtype == problem.b.dtype and problem.suits_tma_and_wgmma
        )

    @abstractmethod
    def step_type(self, body_type: str) -> str:
        """The header's template with this strategy's settings."""

    def suited_rows(self, problem: GemmProblem) -> tuple[int, ...]:
        """The row counts, near the example's, at which another strategy should take over."""
        return ()

    def variants(self, problem: GemmProblem) -> tuple[StepVariant, ...]:
        rows, bounds = problem.tiles.m, problem.graph.bounds.interval(problem.a.shape[1])

        def fastest(others: int) -> GemmKernel:
            if others > FEW_ROWS and self._shares_with_library(problem):
                return CublasLtGemm()
            return _fastest(replace(problem, assumed_rows=others))

        # A step of decoding also runs for a batch.
        also = (SKINNY_ROWS,) if rows <= SKINNY_ROWS else self.suited_rows(problem)
        return variants_by_rows(self, self.tile_m, rows, bounds, fastest, also, max(MANY_ROWS, 4 * rows))

    def workspace(self, problem: GemmProblem) -> Size:
        if self._shares_with_library(problem):
            return CublasLtGemm().workspace(problem)
        return super().workspace(problem)

    def emit(self, problem: GemmProblem, body: Body) -> str:
        headers = set()

        def type_of(kernel: TiledGemm | CublasLtGemm) -> str:
            headers.add(kernel.header)
            if isinstance(kernel, CublasLtGemm):
                return after_norm(problem, partial(kernel.step_type, problem))
            return kernel.step_type("Body") if kernel.applies_norm else after_norm(problem, kernel.step_type)

        step_type = dispatched_by_rows(self, body.step.variants, type_of)
        members = [*self.members(problem, body), *generated_epilogue(body)]
        if CublasLtGemm.header in headers:
            members += CublasLtGemm().epilogue_members(problem, body)
        return body.source([*norm_headers(problem), *sorted(headers, key=str)], members, step_type)

    def _shares_with_library(self, problem: GemmProblem) -> bool:
        """Whether cuBLASLt, which chooses a tile for each size, runs the rows that this one does not suit."""
        is_for_library = not problem.is_narrow and suits_library(problem)
        return is_for_library and bool(self.suited_rows(problem))


def _fastest(problem: GemmProblem) -> TiledGemm:
    able = (
        kernel for kernel in kernels().values() if issubclass(kernel, TiledGemm) and kernel.supports(problem)
    )
    offered = [x for kernel in able for x in kernel.candidates(problem)]
    first = (x.strategy for x in offered if x.priority is Priority.FIRST)
    ranked = (x.strategy for x in offered if x.priority is Priority.RANKED)
    best = next(first, None) or min(ranked, key=lambda strategy: strategy.estimate(problem))
    assert isinstance(best, TiledGemm)
    return best
