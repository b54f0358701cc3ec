"""The weight-stationary GEMM for a short K, whose epilogue runs in registers."""

import math

from stitch.codegen.cpp import WARP_SIZE, boolean, storage_type
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir.layout import ALIGNMENT
from stitch.ir.symbolic.expr import divides
from stitch.ir.types import DType
from stitch.kernels.gemm.problem import GemmKernel, GemmProblem
from stitch.kernels.gemm.tiles import FEW_ROWS
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.kernels.overlap import overlapped
from stitch.schedule.access_patterns import columns_between_rows
from stitch.schedule.fusion.direct_convolution import MMA_ROWS

# At 256 bytes it lost to WGMMA on an H100. Up to the second, it also beat cuBLASLt with its own epilogue.
_MAX_K_BYTES, _K_BYTES_TO_LEAD, _ROWS_TO_LEAD = 192, 128, 4096
_SLAB_BYTES = 64
_MIN_WARPS, _MAX_WARPS, _OTHER_REGISTERS = 4, 8, 40
# What an SM takes for 16 rows of a slab: for each 64 bytes of K, and for each instruction of the epilogue on
# one column. They are fitted to 1 by 1 convolutions of 16 to 112 channels on an H100.
_STEP_SECONDS, _WORK_SECONDS = 1.66e-8, 6.4e-11


@register
class ShortKGemm(GemmKernel):
    """Each of `warps` takes `row_tiles` of 16 rows at a time, and keeps to a slab of 64 bytes of each."""

    name: str = "short_k"
    row_tiles: int
    warps: tuple[int, int]

    header = "gemm/short_k.cuh"
    dtypes = frozenset({DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32})
    member_names = ("rows", "row_of_a", "column_of_b", "line")

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        if not super().supports(problem) or problem.has_norm or problem.is_convolution:
            return False
        (_, k, n), itemsize = problem.b.shape, problem.tiles.itemsize
        is_short = (
            isinstance(k, int) and 0 < k * itemsize <= _MAX_K_BYTES and divides(ALIGNMENT // itemsize, k)
        )
        reads_own_column = problem.step.epilogue.column_window == 1
        return is_short and isinstance(n, int) and reads_own_column and problem.suits_tensor_cores

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[KernelCandidate]:
        """A block takes whole rows where it can, so that its warps share their loads of A."""
        if problem.tiles.m <= FEW_ROWS or columns_between_rows(problem.plan, problem.step):
            return []
        warps_n = math.ceil(_slabs(problem) / math.ceil(_slabs(problem) / _MAX_WARPS))
        warps = (math.ceil(_MIN_WARPS / warps_n), warps_n)
        tiles, why = problem.tiles, "stores its sums from registers"
        leads = tiles.itemsize == 2 and 2 * tiles.k <= _K_BYTES_TO_LEAD and tiles.m >= _ROWS_TO_LEAD
        priority = Priority.FIRST if leads else Priority.RANKED
        # Two tiles share an epilogue's loads, but with a longer K their registers cost more in warps.
        return [
            KernelCandidate(cls(row_tiles=count, warps=warps), "memory", why, priority)
            for count in ((1, 2) if _steps(problem) == 1 else (1,))
        ]

    def blocks_per_sm(self, problem: GemmProblem) -> int:
        """A thread has its fragments of A and of B, its sums, and what an epilogue loads for them."""
        chunk, rows = ALIGNMENT // problem.tiles.itemsize, 2 * self.row_tiles
        registers = 4 * _steps(problem) * (rows + chunk // 2) + rows * (chunk + 4) + _OTHER_REGISTERS
        return max(1, problem.target.limits.registers // (WARP_SIZE * math.prod(self.warps) * registers))

    def estimate(self, problem: GemmProblem) -> float:
        tiles = problem.tiles
        each_sm = math.ceil(tiles.m / MMA_ROWS) * _slabs(problem) / problem.target.sm_count
        slab = _steps(problem) * _STEP_SECONDS + _SLAB_BYTES / tiles.itemsize * tiles.work * _WORK_SECONDS
        return overlapped(each_sm * slab, 1e-6 * problem.step.floor_us, exponent=3)

    def epilogue_site(self, problem: GemmProblem) -> str:
        return "while the product is in registers"

    def emit(self, problem: GemmProblem, body: Body) -> str:
        a, b = problem.a.layout, problem.b.layout
        members = [
            f"using Element = {storage_type(problem.a.dtype)};",
            f"static constexpr int kK = {b.shape[1]}, kN = {b.shape[2]};",
            f"static constexpr bool kBIsWeight = {boolean(body.plan.is_weight(b.base))};",
            f"STITCH_INLINE Index rows() const {{ return {body.size(a.shape[1])}; }}",
            *(
                f"STITCH_INLINE const Element* {name}(Index line) const "
                f"{{ return {body.address(x)} + line * ({body.size(pitch)}); }}"
                for name, x, pitch in (("row_of_a", a, a.strides[1]), ("column_of_b", b, b.strides[2]))
            ),
            "",
            *generated_epilogue(body, held=ALIGNMENT // problem.tiles.itemsize),
        ]
        settings = ", ".join(map(str, (self.blocks_per_sm(problem), self.row_tiles, *self.warps)))
        return body.source([self.header], members, f"ShortKGemm<Body, {settings}>")


def _slabs(problem: GemmProblem) -> int:
    return math.ceil(problem.tiles.n * problem.tiles.itemsize / _SLAB_BYTES)


def _steps(problem: GemmProblem) -> int:
    return math.ceil(problem.tiles.k * problem.tiles.itemsize / _SLAB_BYTES)
