"""The GEMM and implicit-GEMM convolution with cp.async and mma.sync, for whatever TMA cannot load."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Self

from stitch.codegen.cpp import WARP_SIZE
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.layout import ALIGNMENT
from stitch.ir.symbolic.expr import Size, ceil_div, divides, maximum, minimum
from stitch.ir.types import DType
from stitch.kernels.gemm.problem import GemmKernel, GemmProblem
from stitch.kernels.gemm.tiles import FEW_ROWS, MIN_K_TILES_PER_SPLIT
from stitch.kernels.gemm.variants import dispatched_by_rows, fastest_at_rows, variants_by_rows
from stitch.kernels.kernel import KernelCandidate, register
from stitch.kernels.overlap import overlapped
from stitch.schedule.plan import Step, StepVariant

# A tile's rows and columns, and the warps along each.
_TILES = (
    (128, 256, 2, 4), (256, 128, 4, 2), (128, 128, 2, 2), (128, 128, 2, 4), (128, 96, 2, 2), (256, 64, 4, 1),
    (128, 64, 2, 2), (128, 32, 4, 1), (128, 16, 4, 1), (64, 256, 1, 4), (64, 128, 2, 2), (64, 64, 2, 2),
    (64, 32, 2, 2), (32, 64, 2, 2), (32, 32, 2, 2), (16, 64, 1, 4),
)  # fmt: skip
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_SHORT_K_BYTES = 256
_SECTOR_BYTES = 32
_STAGES = (2, 3, 4, 6)
# What a thread needs beside its accumulators and fragments.
_SPARE_REGISTERS = 48


@register
class Sm80Gemm(GemmKernel):
    """`warps` take a tile of `tile_m` by `tile_n`, through `stages` of `k_bytes` from each row.

    With `split_k`, that many blocks divide each tile's K, and a second kernel adds their sums.
    """

    name: str = "sm80_gemm"
    tile_m: int
    tile_n: int
    warps: tuple[int, int]
    k_bytes: int
    stages: int
    split_k: int = 1

    header = "gemm/sm80_gemm.cuh"
    dtypes = frozenset({DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32})

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        if not super().supports(problem) or problem.has_norm:
            return False
        if problem.suits_tma_and_wgmma and not _has_short_k(problem):
            return False
        is_whole = divides(ALIGNMENT // problem.tiles.itemsize, problem.a.shape[2])
        return is_whole and (problem.is_convolution or problem.suits_tensor_cores)

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[KernelCandidate]:
        """The best settings for each tile, with split-K and without."""
        best: dict[object, KernelCandidate] = {}
        for x in sorted(cls.fitting(problem), key=lambda x: x.estimate(problem)):
            why = "splits K to fill the SMs" if (splits := x.split_k > 1) else "runs the epilogue on chip"
            candidate = KernelCandidate(x, "latency" if splits else "compute", why, variety=splits)
            best.setdefault((x.tile_m, x.tile_n, x.warps, splits), candidate)
        return list(best.values())

    @classmethod
    def fitting(cls, problem: GemmProblem) -> Iterator[Self]:
        tiles, budget = problem.tiles, problem.target.limits.shared_bytes
        # Partial sums take memory, so a variant that also serves far more rows or columns has none.
        is_bounded = isinstance(problem.b.shape[2], int) and (problem.assumed_rows or 0) <= FEW_ROWS
        for (tile_m, tile_n, warps_m, warps_n), k_bytes in itertools.product(_TILES, (128, 64)):
            if tile_n % tiles.window:
                continue
            k_tiles = math.ceil(tiles.k * tiles.itemsize / k_bytes)
            blocks = math.ceil(tiles.m / tile_m) * math.ceil(tiles.n / tile_n)
            # A split needs idle SMs, and k-tiles to give them.
            most = min(3 * problem.target.sm_count // blocks, k_tiles // MIN_K_TILES_PER_SPLIT)
            splits = [n for n in _SPLITS if n == 1 or (n <= most and is_bounded)]
            for stages, split_k in itertools.product(_STAGES, splits):
                found = cls(
                    tile_m=tile_m,
                    tile_n=tile_n,
                    warps=(warps_m, warps_n),
                    k_bytes=k_bytes,
                    stages=stages,
                    split_k=split_k,
                )
                if stages <= max(2, k_tiles // split_k) and found.shared_bytes(problem) <= budget:
                    yield found

    @classmethod
    def safest(cls, problem: GemmProblem) -> Self | None:
        """For a convolution, which cuBLASLt does not take."""
        if not problem.is_convolution:
            return None
        return cls(tile_m=64, tile_n=max(64, problem.tiles.window), warps=(2, 2), k_bytes=64, stages=3)

    def shared_bytes(self, problem: GemmProblem) -> int:
        """`GemmKernel::Storage` in gemm/sm80_gemm.cuh."""
        output = self.tile_m * (self.tile_n + 8) * problem.node.dtype.itemsize if self.split_k == 1 else 0
        return max(self.stages * (self.tile_m + self.tile_n) * self.k_bytes, output)

    def blocks_per_sm(self, problem: GemmProblem) -> int:
        """How many fit in an SM. The kernel's registers are held to that."""
        rows, cols = self.tile_m // self.warps[0], self.tile_n // self.warps[1]
        registers = rows * cols // WARP_SIZE + (rows + cols) // 2 + _SPARE_REGISTERS
        limits, threads = problem.target.limits, WARP_SIZE * math.prod(self.warps)
        shared_bytes = self.shared_bytes(problem) + limits.reserved_shared_bytes
        by_memory = int(problem.target.calibration.sm80_gemm.sm_shared_bytes) // shared_bytes
        return max(1, min(by_memory, limits.registers // (threads * registers)))

    def estimate(self, problem: GemmProblem) -> float:
        """An SM's tensor cores, its loads and its epilogues overlap, as far as blocks share it."""
        target, tiles = problem.target, problem.tiles
        costs, blocks = target.calibration.sm80_gemm, self._tile_count(problem) * self.split_k
        each_sm = math.ceil(blocks / target.sm_count)
        resident = min(self.blocks_per_sm(problem), each_sm)

        # As for 16 bits: a k-tile of 32 bits has half the terms, and TF32 half the rate.
        rate = min(target.half_flops / target.sm_count, costs.sm_flops)
        if _is_by_fma(problem):
            rate = 2 * costs.fma_share * target.fp32_flops / target.sm_count
        multiplying = self.tile_m * self.tile_n * self.k_bytes / rate
        fragments = (self.tile_m * self.warps[1] + self.tile_n * self.warps[0]) * self.k_bytes
        copied = (self.tile_m + self.tile_n) * (self.k_bytes + costs.row_bytes)
        if problem.is_convolution:
            # Each tap is a run of its own, and a sector that two runs share is fetched for each.
            tap_bytes = tiles.k // tiles.taps * tiles.itemsize
            runs = max(1, self.k_bytes / tap_bytes) * (2 if tap_bytes % _SECTOR_BYTES else 1)
            copied += self.tile_m * runs * costs.tap_bytes
        k_tile = overlapped(
            multiplying,
            fragments / costs.shared_bandwidth,
            copied / costs.sm_bandwidth,
            exponent=costs.overlap_exponent,
        )
        outputs = self.tile_m * self.tile_n
        ending = (
            outputs * (costs.store_instructions + tiles.work * (self.split_k == 1)) / costs.instruction_rate
        )
        busy = each_sm * (self._k_tiles(problem) * k_tile + ending)

        waiting = max(k_tile + costs.k_tile_seconds, costs.load_seconds / (self.stages - 1))
        alone = costs.block_seconds + self._k_tiles(problem) * waiting
        alone += ending * costs.saturating_warps / math.prod(self.warps)
        dram = (
            problem.step.bytes * tiles.m / max(problem.at_example(problem.a.shape)[1], 1) / target.bandwidth
        )
        seconds = overlapped(
            busy, math.ceil(each_sm / resident) * alone, dram, exponent=costs.overlap_exponent
        )
        if self.split_k > 1:
            seconds += costs.reduction_seconds + 4 * blocks * outputs / costs.partials_bandwidth
        return seconds

    def workspace(self, problem: GemmProblem) -> Size:
        """The partial sums of the variants that split K. A planned step may keep other variants."""
        step = problem.step
        kept = step.variants if isinstance(step, Step) and step.strategy == self else ()
        own = self.variants(problem) or (StepVariant(up_to=2**62, strategy=self),)
        nbytes: Size = 0
        for variant in (*own, *kept):
            kernel = variant.strategy
            assert isinstance(kernel, Sm80Gemm)
            if kernel.split_k > 1:
                rows = minimum(problem.a.shape[1], variant.up_to)
                cols = ceil_div(problem.b.shape[2], kernel._used_columns(problem)) * kernel.tile_n
                nbytes = maximum(nbytes, 4 * kernel.split_k * rows * cols)
        return problem.graph.bounds.simplify(nbytes)

    def variants(self, problem: GemmProblem) -> tuple[StepVariant, ...]:
        rows, bounds = problem.tiles.m, problem.graph.bounds.interval(problem.a.shape[1])
        # A tile or a split that suits few rows is slow at many.
        also = (
            [2 * rows] if self.split_k > 1 or self._tile_count(problem) < 2 * problem.target.sm_count else []
        )
        also = [limit for limit in also if rows > FEW_ROWS and 2 * limit <= bounds[1]]
        fastest = partial(fastest_at_rows, self, problem)
        return variants_by_rows(self, self.tile_m, rows, bounds, fastest, also, many=max(8 * rows, 2048))

    def emit(self, problem: GemmProblem, body: Body) -> str:
        groups, members = _groups(problem), self.members(problem, body)
        if groups > 1:
            members.append(
                f"static constexpr int kGroups = {groups}, kGroupFilters = {problem.tiles.n // groups};"
            )

        def type_of(x: Sm80Gemm) -> str:
            settings = (
                x.split_k,
                x.blocks_per_sm(problem),
                x.tile_m,
                x.tile_n,
                *x.warps,
                x.k_bytes,
                x.stages,
                int(_is_by_fma(problem)),
            )
            return f"sm80::Gemm<Body, {', '.join(map(str, settings))}>"

        step_type = dispatched_by_rows(self, body.step.variants, type_of)
        return body.source([self.header], [*members, *generated_epilogue(body)], step_type)

    def _used_columns(self, problem: GemmProblem) -> int:
        """At most the header's `used_columns`, which may have a narrower vector."""
        if (groups := _groups(problem)) == 1:
            return self.tile_n
        filters = problem.tiles.n // groups
        vector = math.gcd(filters, ALIGNMENT // problem.node.dtype.itemsize)
        return next(cols for cols in range(self.tile_n, 0, -vector) if filters % cols == 0)

    def _tile_count(self, problem: GemmProblem) -> int:
        return math.ceil(problem.tiles.m / self.tile_m) * math.ceil(
            problem.tiles.n / self._used_columns(problem)
        )

    def _k_tiles(self, problem: GemmProblem) -> int:
        """Those of one block."""
        return math.ceil(problem.tiles.k * problem.tiles.itemsize / self.k_bytes / self.split_k)


def beats_a_second_pass(problem: GemmProblem) -> bool:
    """Whether this kernel is likely faster than cuBLASLt and a kernel for the epilogue that it lacks."""
    tiles, target = problem.tiles, problem.target
    if not Sm80Gemm.supports(problem) or problem.library_epilogue or tiles.m <= FEW_ROWS:
        return False
    second_pass = 2 * tiles.m * tiles.n * tiles.itemsize / target.bandwidth
    library = 1e-6 * problem.step.floor_us + second_pass + target.calibration.sm80_gemm.library_seconds
    return any(x.estimate(problem) < library for x in Sm80Gemm.fitting(problem))


def _has_short_k(problem: GemmProblem) -> bool:
    """Whether the epilogue takes so much of the time that WGMMA may not pay."""
    tiles = problem.tiles
    return not problem.is_convolution and tiles.k * tiles.itemsize <= _SHORT_K_BYTES and tiles.m > FEW_ROWS


def _is_by_fma(problem: GemmProblem) -> bool:
    """Whether it is in full float32."""
    return problem.a.dtype == DType.FLOAT32 and not problem.allows_tf32


def _groups(problem: GemmProblem) -> int:
    return problem.node.op.groups if isinstance(problem.node.op, ops.ConvolutionLike) else 1
