"""The GEMM of a mixture of quantised experts."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Self

from stitch.codegen.cpp import boolean
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.packed_weights import K_TILE, STRIP, WeightFormat
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType
from stitch.kernels.gemm.packed import PackedGemm, PackedGemmProblem, PackedSizes, packed_members
from stitch.kernels.gemm.routing import routed_members, routing_bytes
from stitch.kernels.gemm.tiles import most_stages
from stitch.kernels.gemm.variants import dispatched_by_rows, fastest_at_rows, variants_by_rows
from stitch.kernels.kernel import KernelCandidate, register
from stitch.schedule.operands import OperandScales, heavy_operands
from stitch.schedule.plan import FusedPlan, FusedStep, StepVariant
from stitch.schedule.roofline import chosen_groups
from stitch.target.shared_memory import SKINNY_ROWS, packed_bytes, packed_stage_bytes

_LEAST_TILE_M, _MAX_STAGES = 8, 8
_WGMMA_TILE_M = (32, 64, 96, 128)


@dataclass(frozen=True)
class RoutedPackedProblem(PackedGemmProblem):
    """The operands are `(x, codes, groups)` of an `ops.PackedRoutedMatmul`, and the codes have its table."""

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        node = plan.heavy_op(step)
        if node is None or not isinstance(node.op, ops.PackedRoutedMatmul):
            return None
        (a, codes, groups, *table), form = heavy_operands(plan, step), node.op.weights
        scales = OperandScales(table[0], (form.group_size, 1)) if table else None
        return cls(plan, step, (a, replace(codes, bits=form.bits, scales=scales), groups))

    @property
    def weights(self) -> WeightFormat:
        assert isinstance(self.node.op, ops.PackedRoutedMatmul)
        return self.node.op.weights

    @cached_property
    def routing(self) -> tuple[int, int, float]:
        """All the rows, the groups, and how many of those the rows choose at random."""
        rows, groups = self.at_example((self.assumed_rows or self.node.shape[0], self.operands[1].shape[0]))
        return rows, groups, max(chosen_groups(rows, groups), 1)

    @cached_property
    def sizes(self) -> PackedSizes:
        """Those of one expert, with as many rows as few get."""
        (rows, _, chosen), codes = self.routing, self.operands[1]
        parts = [codes, codes.scales.values] if codes.scales else [codes]
        strip_bytes = sum(self.at_example(x.shape)[3] * x.layout.itemsize for x in parts)
        m = max(math.ceil(rows / chosen + math.sqrt(rows / chosen)), _LEAST_TILE_M)
        n, k_tiles = self.at_example((self.node.shape[1], codes.shape[1]))
        return PackedSizes(m, n, k_tiles, strip_bytes)


@register
class RoutedPackedGemm(PackedGemm):
    """A block for each tile of rows that share an expert, which all its warps load by cp.async."""

    name: str = "routed_packed"
    wgmma: bool = False

    problem_type = RoutedPackedProblem
    header = "gemm/sm80_routed_packed.cuh"
    max_tile_m, max_accumulators = 64, 64

    @classmethod
    def supports(cls, problem: PackedGemmProblem) -> bool:
        a, codes, groups = problem.operands
        has_indices = groups.is_plain and groups.dtype in (DType.INT32, DType.INT64)
        return has_indices and super().supports(replace(problem, operands=(a, codes)))

    @classmethod
    def candidates(cls, problem: PackedGemmProblem) -> Iterator[KernelCandidate]:
        """With no warp that only loads, a block relies on others of its SM to hide its start and its end."""
        limits, (m, _, k_tiles, strip_bytes) = problem.target.limits, astuple(problem.sizes)
        tiles = [x for x in cls.tiles(problem, (4, 8)) if x["warps_n"] * x["warps_k"] in (4, 8)]
        if problem.target.has("wgmma") and m > SKINNY_ROWS:
            heights = (x for x in _WGMMA_TILE_M if x < 2 * m)
            widths = (x for x in (128, 256) if x % problem.step.epilogue.column_window == 0)
            wide = {"warps_n": 8, "warps_k": 1, "wgmma": True}
            tiles += [{"tile_m": x, "tile_n": y, **wide} for x, y in product(heights, widths)]
        for tile in tiles:
            size_of = partial(packed_bytes, tile["tile_m"], tile["tile_n"], tile["warps_k"], strip_bytes)
            most = min(math.ceil(k_tiles / tile["warps_k"]) + 1, _MAX_STAGES)
            for blocks in (1, 2) if "wgmma" in tile else (2, 3):
                if (stages := most_stages(size_of, limits.shared_bytes_each(blocks), most)) >= 2:
                    why, variety = "reads only the chosen experts' codes", (blocks, "wgmma" in tile)
                    yield KernelCandidate(cls(**tile, stages=stages), "memory", why, variety=variety)

    def estimate(self, problem: PackedGemmProblem) -> float:
        """An SM's share of the tiles, which unpack, multiply and load at once, and their loads' latency."""
        assert isinstance(problem, RoutedPackedProblem)
        (_, n, k_tiles, strip_bytes), (rows, _, chosen) = astuple(problem.sizes), problem.routing
        target, costs, each = problem.target, problem.target.calibration, rows / chosen
        tiles = (
            chosen * (1 if 2 * each <= self.tile_m else each / self.tile_m + 0.5) * math.ceil(n / self.tile_n)
        )
        stages = math.ceil(k_tiles / self.warps_k)
        weights = stages * self.warps_k * K_TILE * self.tile_n
        share = costs.packed_gemm.wgmma_share if self.wgmma else costs.packed_gemm.mma_sync_share
        sm_flops = share * target.half_flops / target.sm_count
        arithmetic = weights / costs.packed_gemm.unpack_rate + 2 * self.tile_m * weights / sm_flops
        stage_bytes = packed_stage_bytes(self.tile_m, self.tile_n, self.warps_k, strip_bytes)
        loads = stages * stage_bytes / costs.gemm.sm_bandwidth
        on_an_sm = math.ceil(tiles / target.sm_count)
        resident = target.limits.shared_bytes // (self.stages * stage_bytes)
        latency = (
            math.ceil(on_an_sm / resident)
            * (1 + stages / (self.stages - 1))
            * costs.gemm.memory_latency_seconds
        )
        from_dram = chosen * k_tiles * math.ceil(n / STRIP) * strip_bytes / target.bandwidth
        return math.hypot(from_dram, on_an_sm * max(arithmetic, loads), latency)

    def workspace(self, problem: PackedGemmProblem) -> Size:
        return routing_bytes(problem, _LEAST_TILE_M)

    def variants(self, problem: PackedGemmProblem) -> tuple[StepVariant, ...]:
        assert isinstance(problem, RoutedPackedProblem)
        (rows, groups, _), bounds = problem.routing, problem.graph.bounds.interval(problem.node.shape[0])
        fastest = partial(fastest_at_rows, self, problem)
        return variants_by_rows(
            self, rows, rows, bounds, fastest, (4 * groups, 20 * groups), many=128 * groups
        )

    def step_type(self, body_type: str) -> str:
        sizes = (self.tile_m, self.tile_n, self.warps_n, self.warps_k, self.stages)
        return f"sm80::RoutedPackedGemm<{body_type}, {', '.join(map(str, sizes))}, {boolean(self.wgmma)}>"

    def reason(self, problem: PackedGemmProblem) -> str:
        return super().reason(problem).replace("weights", "experts", 1)

    def emit(self, problem: PackedGemmProblem, body: Body) -> str:
        members = [*routed_members(problem, body), *packed_members(problem, body, "packed"), ""]
        step_type = dispatched_by_rows(self, body.step.variants, lambda kernel: kernel.step_type("Body"))
        return body.source([self.header], [*members, *generated_epilogue(body)], step_type)
