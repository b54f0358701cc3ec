"""What our own GEMM kernels share: the generated epilogue, and a variant for each range of a dynamic M."""

import itertools
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir.types import DType
from stitch.kernels.gemm.problem import GemmKernel, GemmProblem, after_norm, norm_headers
from stitch.kernels.gemm.tiles import FEW_ROWS
from stitch.kernels.kernel import Priority
from stitch.kernels.registry import kernels
from stitch.schedule.plan import StepVariant

# Beyond this many rows, the best tile no longer changes.
_MANY_ROWS = 2048


class TiledGemm(GemmKernel):
    """A GEMM with TMA and WGMMA, in which a block takes a tile of `tile_m` by `tile_n` of the output."""

    tile_m: int
    tile_n: int

    features = ("tma", "wgmma")
    dtypes = frozenset({DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32})
    # Whether it applies a fused RMSNorm itself, with no kernel before it.
    applies_norm: ClassVar[bool] = False

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        return super().supports(problem) and problem.suits_tma_and_wgmma

    @abstractmethod
    def step_type(self, body_type: str) -> str:
        """The header's template with this strategy's settings."""

    def variants(self, problem: GemmProblem) -> tuple[StepVariant, ...]:
        """This strategy serves the rows near the example, and the best estimate serves each other range.

        For example, a decode step tuned at 1 row of up to 2048 has variants for 8, 128 and 2048 rows.
        """
        rows, (low, high) = problem.tiles.m, problem.graph.bounds.interval(problem.a.shape[1])
        limits = [FEW_ROWS, max(high, FEW_ROWS + 1)]
        if rows <= self.tile_m < FEW_ROWS:
            limits.insert(0, self.tile_m)
        variants = []
        for above, limit in itertools.pairwise([0, *limits]):
            if above < rows <= limit:
                variants.append(StepVariant(up_to=limit, strategy=self))
            elif max(low, above + 1) <= min(high, limit):
                typical = replace(problem, assumed_rows=min(high, limit, _MANY_ROWS))
                variants.append(StepVariant(up_to=limit, strategy=_fastest(typical)))
        return tuple(variants) if len(variants) > 1 else ()

    def emit(self, problem: GemmProblem, body: Body) -> str:
        variants = [(x.up_to, x.strategy) for x in body.step.variants] or [(0, self)]
        step_type, headers = "", set()
        for rows, kernel in reversed(variants):
            assert isinstance(kernel, TiledGemm)
            own = kernel.step_type("Body") if kernel.applies_norm else after_norm(problem, kernel.step_type)
            step_type = f"DispatchByRows<Body, {rows},\n    {own},\n    {step_type}>" if step_type else own
            headers.add(kernel.header)
        members = [*self.members(problem, body), *generated_epilogue(body)]
        return body.source([*norm_headers(problem), *sorted(headers, key=str)], members, step_type)


def _fastest(problem: GemmProblem) -> TiledGemm:
    able = (
        kernel for kernel in kernels().values() if issubclass(kernel, TiledGemm) and kernel.supports(problem)
    )
    ranked = (
        x.strategy for kernel in able for x in kernel.candidates(problem) if x.priority is Priority.RANKED
    )
    best = min(ranked, key=lambda strategy: strategy.estimate(problem))
    assert isinstance(best, TiledGemm)
    return best
