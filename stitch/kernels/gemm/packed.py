"""What the weight-only quantised GEMMs share: their problem, their body and their tiles."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

from stitch.codegen.cpp import boolean, power_of_two, storage_type
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.packed_weights import K_TILE, STRIP, WeightFormat
from stitch.kernels.gemm.variants import dispatched_by_rows, fastest_at_rows, variants_by_rows
from stitch.kernels.kernel import Kernel
from stitch.kernels.problem import KernelProblem
from stitch.schedule.operands import OperandScales, heavy_operands
from stitch.schedule.plan import FusedPlan, FusedStep, StepVariant
from stitch.target.shared_memory import packed_stage_bytes


@dataclass(frozen=True)
class PackedSizes:
    """What the cost model goes by. `strip_bytes` are those of one strip's k-tile, with its scales."""

    m: int
    n: int
    k_tiles: int
    strip_bytes: int


@dataclass(frozen=True)
class PackedGemmProblem(KernelProblem):
    """`a @ b` and its epilogue, for 16-bit `a` and packed `b`. `assumed_rows` replaces the example's `m`."""

    shortlist = 12

    assumed_rows: int | None = None

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        node = plan.heavy_op(step)
        if node is None or not isinstance(node.op, ops.PackedMatmul):
            return None
        (a, codes, *table), form = heavy_operands(plan, step), node.op.weights
        scales = OperandScales(table[0], (form.group_size, 1)) if table else None
        return cls(plan, step, (a, replace(codes, bits=form.bits, scales=scales)))

    @property
    def weights(self) -> WeightFormat:
        assert isinstance(self.node.op, ops.PackedMatmul)
        return self.node.op.weights

    @cached_property
    def sizes(self) -> PackedSizes:
        codes = self.operands[1]
        m, n, k_tiles = self.at_example((*self.node.shape, codes.shape[0]))
        parts = [codes, codes.scales.values] if codes.scales else [codes]
        strip_bytes = sum(self.at_example(x.shape)[2] * x.layout.itemsize for x in parts)
        return PackedSizes(max(self.assumed_rows or m, 1), n, k_tiles, strip_bytes)


class PackedGemm(Kernel[PackedGemmProblem]):
    """A block takes `tile_m` by `tile_n`. `warps_n` warps divide its columns, and `warps_k` its K."""

    tile_m: int
    tile_n: int
    warps_n: int
    warps_k: int
    stages: int

    problem_type = PackedGemmProblem
    # The most rows of a tile, and the most accumulators of a thread.
    max_tile_m: ClassVar[int]
    max_accumulators: ClassVar[int]

    @classmethod
    def supports(cls, problem: PackedGemmProblem) -> bool:
        a, codes = problem.operands
        return problem.target.has(*cls.features) and a.is_plain and a.dtype.is_half and codes.index is None

    @classmethod
    def tiles(cls, problem: PackedGemmProblem, warp_counts: tuple[int, ...]) -> Iterator[dict[str, Any]]:
        """The tiles and divisions among warps that suit the problem and its epilogue."""
        m, n, k_tiles, _ = astuple(problem.sizes)
        covering = min(power_of_two(m), cls.max_tile_m)
        window = problem.step.epilogue.column_window
        for tile_m in {covering, min(covering, max(covering // 2, 64))}:
            for strips, warps_n in ((s, w) for s in (1, 2) for w in (1, 2, 3, 4, 6, 7, 8)):
                tile_n = STRIP * strips * warps_n
                if tile_n % window or strips * tile_m // 2 > cls.max_accumulators:
                    continue
                if tile_n > max(2 * n, window, 128):
                    continue
                for warps_k in {min(warps // warps_n, power_of_two(k_tiles), 8) for warps in warp_counts}:
                    yield {"tile_m": tile_m, "tile_n": tile_n, "warps_n": warps_n, "warps_k": warps_k}

    def tile_count(self, problem: PackedGemmProblem) -> int:
        return math.ceil(problem.sizes.m / self.tile_m) * math.ceil(problem.sizes.n / self.tile_n)

    def wave_seconds(self, problem: PackedGemmProblem, split_k: int, mma_share: float) -> float:
        """The main loops of all waves, where the MMAs reach `mma_share` of the GPU's rate.

        An SM unpacks, multiplies and loads at once, and all of them share DRAM and L2.
        """
        (m, n, k_tiles, strip_bytes), target = astuple(problem.sizes), problem.target
        costs, tiles = target.calibration.packed_gemm, self.tile_count(problem)
        stages = math.ceil(math.ceil(k_tiles / self.warps_k) / split_k)
        weights = stages * self.warps_k * K_TILE * self.tile_n
        sm_flops = mma_share * target.half_flops / target.sm_count
        arithmetic = weights / costs.unpack_rate + 2 * max(self.tile_m, 8) * weights / sm_flops
        stage_bytes = packed_stage_bytes(self.tile_m, self.tile_n, self.warps_k, strip_bytes)
        loads = stages * stage_bytes / target.calibration.gemm.sm_bandwidth
        sm_share = 1 if split_k <= 2 else target.calibration.gemm.large_cluster_sm_share
        waves = math.ceil(tiles * split_k / (sm_share * target.sm_count))
        from_dram = k_tiles * math.ceil(n / STRIP) * strip_bytes / target.bandwidth
        rows_from_l2 = (
            tiles * min(m, self.tile_m) * k_tiles * K_TILE * 2 / target.calibration.gemm.l2_bandwidth
        )
        on_an_sm = waves * (max(arithmetic, loads) + stages * costs.stage_seconds)
        return float(math.hypot(from_dram, on_an_sm, rows_from_l2) + waves * costs.block_seconds)

    @abstractmethod
    def step_type(self, body_type: str) -> str:
        """The header's template with this strategy's settings."""

    def variants(self, problem: PackedGemmProblem) -> tuple[StepVariant, ...]:
        fastest = partial(fastest_at_rows, self, problem)
        bounds = problem.graph.bounds.interval(problem.node.shape[0])
        return variants_by_rows(self, self.tile_m, problem.sizes.m, bounds, fastest, also=(16,))

    def reason(self, problem: PackedGemmProblem) -> str:
        kind = f"matmul with {problem.weights.codes} weights"
        return f"{kind}, with {problem.fused} done while the product is on chip" if problem.fused else kind

    def emit(self, problem: PackedGemmProblem, body: Body) -> str:
        members = [*packed_members(problem, body, "matmul"), "", *generated_epilogue(body)]
        step_type = dispatched_by_rows(self, body.step.variants, lambda kernel: kernel.step_type("Body"))
        return body.source([self.header], members, step_type)


def packed_members(problem: PackedGemmProblem, body: Body, function: str) -> list[str]:
    """The body's `Format`, and its `function` that gives the `PackedMatmul`."""
    (a, codes, *_), form = problem.operands, problem.weights
    table = codes.scales.values if codes.scales else None
    settings = [storage_type(a.dtype), f"Codes::k{form.codes.capitalize()}"]
    if table:
        shift = form.shift.title().replace("_", "")
        settings += [
            f"Shift::k{shift}",
            storage_type(table.dtype),
            str(form.group_size),
            str(form.centre),
        ]
    pitch = a.layout.row_pitch(problem.graph.bounds)
    assert pitch is not None
    m, n, k = map(body.size, (*problem.node.shape, a.shape[-1]))
    return [
        f"using Format = WeightFormat<{', '.join(settings)}>;",
        f"PackedMatmul<Format> {function}() const {{",
        f"  return {{.a = {body.address(a.layout)}, .pitch = {body.size(pitch)},",
        f"          .codes = {body.address(codes.layout)},"
        f" .table = {body.address(table.layout) if table else 'nullptr'},",
        f"          .m = {m}, .n = {n}, .k = {k},"
        f" .b_is_weight = {boolean(body.plan.is_weight(codes.layout.base))}}};",
        "}",
    ]
