"""The problem of 16-bit experts, and the base of the kernels for it."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType
from stitch.kernels.gemm.routing import routed_members, routing_bytes, top_of
from stitch.kernels.gemm.tiles import FEW_ROWS
from stitch.kernels.gemm.variants import dispatched_by_rows, variants_by_rows
from stitch.kernels.kernel import Kernel
from stitch.kernels.problem import KernelProblem
from stitch.passes.lower.routed_gemm import groups_of
from stitch.schedule.plan import FusedPlan, FusedStep, StepVariant
from stitch.schedule.strategy import config_types
from stitch.target.shared_memory import WGMMA_ROWS


@dataclass(frozen=True)
class RoutedGemmProblem(KernelProblem):
    """The operands are those of `ops.RoutedMatmul`. `assumed_rows` replaces the example's M."""

    op_type = ops.RoutedMatmul
    shortlist = 8

    assumed_rows: int | None = None

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        problem = super().of(plan, step)
        return None if problem is None or isinstance(problem.node.op, ops.PackedRoutedMatmul) else problem

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """M, and then the groups, K and N."""
        return self.at_example((self.assumed_rows or self.node.shape[0], *self.operands[1].shape))

    @property
    def most_unsorted(self) -> int:
        """Up to so many rows, few share a group. It is `kMostUnsorted` of `gemm/routing.cuh`."""
        return max(self.sizes[1] // 8, top_of(self))

    @property
    def follows_another(self) -> bool:
        """Whether an earlier product has the same groups, as the gate's has before the down projection."""
        products = (x for x in self.graph.nodes if isinstance(x.op, ops.RoutedMatmul))
        own = groups_of(self.graph, self.node)
        return next(x for x in products if groups_of(self.graph, x) is own).name != self.node.name


class RoutedKernel(Kernel[RoutedGemmProblem]):
    """What the kernels for 16-bit experts share. Each range of a dynamic M gets the fastest of them."""

    problem_type = RoutedGemmProblem
    features = ("tma", "wgmma")
    dtypes = (DType.FLOAT16, DType.BFLOAT16, DType.INT32, DType.INT64)

    @abstractmethod
    def step_type(self, problem: RoutedGemmProblem) -> str: ...

    def workspace(self, problem: RoutedGemmProblem) -> Size:
        return routing_bytes(problem, WGMMA_ROWS)

    def variants(self, problem: RoutedGemmProblem) -> tuple[StepVariant, ...]:
        def fastest(rows: int) -> RoutedKernel:
            typical = replace(problem, assumed_rows=rows)
            kinds = (
                x for x in config_types().values() if issubclass(x, RoutedKernel) and x.supports(typical)
            )
            offered = (cast(RoutedKernel, x.strategy) for kind in kinds for x in kind.candidates(typical))
            return min(offered, key=lambda x: x.estimate(typical))

        (rows, groups, *_), bounds = problem.sizes, problem.graph.bounds.interval(problem.node.shape[0])
        limits = (problem.most_unsorted, 32 * groups)
        return variants_by_rows(self, FEW_ROWS, rows, bounds, fastest, limits, many=256 * groups)

    def reason(self, problem: RoutedGemmProblem) -> str:
        kind = "matmul with each row's expert"
        return f"{kind}, with {problem.fused} done while the product is on chip" if problem.fused else kind

    def emit(self, problem: RoutedGemmProblem, body: Body) -> str:
        b, variants = problem.operands[1].layout, body.step.variants
        weights = f" .b = {body.address(b)}, .b_pitch = {body.size(b.strides[2])},"
        members = [*routed_members(problem, body, weights), "", *generated_epilogue(body)]
        headers = {cast(RoutedKernel, x.strategy).header for x in variants} | {self.header}
        step_type = dispatched_by_rows(self, variants, lambda kernel: kernel.step_type(problem))
        return body.source(sorted(headers), members, step_type)
