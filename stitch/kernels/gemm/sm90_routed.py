"""The GEMMs of a mixture of experts, in which each row chooses its matrix."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, cast

from stitch.codegen.cpp import boolean
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType
from stitch.kernels.gemm.routing import routed_members, routing_bytes, top_of
from stitch.kernels.gemm.tiles import FEW_ROWS, most_stages
from stitch.kernels.gemm.variants import dispatched_by_rows, variants_by_rows
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.problem import KernelProblem
from stitch.passes.lower.routed_gemm import groups_of
from stitch.schedule.plan import FusedPlan, FusedStep, StepVariant
from stitch.schedule.roofline import chosen_groups
from stitch.target.shared_memory import K_TILE_BYTES, WGMMA_ROWS, persistent_bytes

_TILE_WIDTHS = (256, 192, 128, 96, 64, 32)
# With a tile no wider, the registers suffice for this many epilogue warps.
_NARROW_TILE, _MANY_EPILOGUE_WARPS = 128, 11
_GEMV_WIDTHS = (64, 32, 16)
# Its output and its barrier.
_GEMV_OTHER_BYTES = 512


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
            kinds = (kind for kind in (RoutedGemm, RoutedGemv) if kind.supports(typical))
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


@register
class RoutedGemv(RoutedKernel):
    """A block for `tile_n` columns of one row. If `early`, it asks for its weights before the PDL wait."""

    name: str = "routed_gemv"
    tile_n: int
    early: bool = False

    header = "gemm/sm90_routed_gemv.cuh"

    @classmethod
    def supports(cls, problem: RoutedGemmProblem) -> bool:
        weights = problem.operands[1]
        return super().supports(problem) and weights.layout.strides[2] == weights.shape[1]

    @classmethod
    def candidates(cls, problem: RoutedGemmProblem) -> Iterator[KernelCandidate]:
        """The widest tiles that leave room for several blocks, so that some load while others compute."""
        (m, _, k, n), limits = problem.sizes, problem.target.limits
        window = problem.step.epilogue.column_window
        widths = [x for x in _GEMV_WIDTHS if n % x == 0 and x % window == 0 and m <= problem.most_unsorted]
        for blocks in (4, 3, 2):
            room = limits.shared_bytes_each(blocks) - _GEMV_OTHER_BYTES
            if tile_n := next((x for x in widths if 2 * (x + 1) * k <= room), None):
                strategy = cls(tile_n=tile_n, early=problem.follows_another)
                yield KernelCandidate(strategy, "latency", "loads while the kernel before it ends")

    def estimate(self, problem: RoutedGemmProblem) -> float:
        m, groups, k, n = problem.sizes
        return 2 * chosen_groups(m, groups) * n * k / problem.target.bandwidth

    def step_type(self, problem: RoutedGemmProblem) -> str:
        k = problem.sizes[2]
        return f"sm90::RoutedGemv<Body, {k}, {self.tile_n}, {boolean(self.early)}>"
