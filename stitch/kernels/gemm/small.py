"""The GEMM for small problems in full float32."""

import math

from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir.layout import Strided
from stitch.ir.symbolic.expr import divides, maximum
from stitch.ir.types import DType
from stitch.kernels.gemm.problem import GemmKernel, GemmProblem
from stitch.kernels.kernel import KernelCandidate, register

_TILES = ((8, 8), (16, 8), (16, 16), (32, 16), (32, 32))
_THREADS, _PATCH, _VECTOR, _RESIDENT = 256, 16, 4, 2
# At any size of a dynamic range. Beyond it, the tensor cores are several times as fast.
_MOST_FMAS = 2**27
# For one row, the library streams a larger matrix faster.
_MOST_WEIGHTS_FOR_A_ROW = 2**21
# On an H100: a launch, and a wave's start and end. Then a step along K: its wait, and its share of an SM.
_START_SECONDS, _WAVE_SECONDS, _WAIT_SECONDS, _STEP_SECONDS = 1.2e-6, 1.0e-6, 0.25e-6, 0.25e-6


@register
class SmallGemm(GemmKernel):
    """A block takes a tile of `tile_m` by `tile_n`, and its threads divide K."""

    name: str = "small"
    tile_m: int
    tile_n: int

    header = "gemm/small.cuh"
    dtypes = frozenset({DType.FLOAT32})

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        if not super().supports(problem) or not problem.is_full_float32 or problem.is_convolution:
            return False
        (batch, m, k), n = problem.a.shape, problem.b.shape[2]
        rows, depth, columns = problem.at_example((m, k, n))
        if rows == 1 and depth * columns > _MOST_WEIGHTS_FOR_A_ROW:
            return False
        most = math.prod(
            problem.graph.bounds.interval(size)[1] for size in (batch, maximum(m, 8), maximum(n, 8), k)
        )
        return most <= _MOST_FMAS and _TILES[-1][1] % problem.tiles.window == 0

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[KernelCandidate]:
        return [
            KernelCandidate(
                cls(tile_m=tile_m, tile_n=tile_n), "latency", "one launch, with no pipeline to fill"
            )
            for tile_m, tile_n in _TILES
            if tile_n % problem.tiles.window == 0
        ]

    def estimate(self, problem: GemmProblem) -> float:
        batch, m, k, n = problem.at_example((*problem.a.shape, problem.b.shape[2]))
        blocks = batch * math.ceil(m / self.tile_m) * math.ceil(n / self.tile_n)
        each_sm, vector = math.ceil(blocks / problem.target.sm_count), _vector(problem)
        steps = math.ceil(k * self.tile_m * self.tile_n / (_THREADS * _PATCH * vector))
        waves = math.ceil(each_sm / _RESIDENT)
        busy = steps * math.hypot(waves * _WAIT_SECONDS, each_sm * _STEP_SECONDS)
        return _START_SECONDS + waves * _WAVE_SECONDS + max(busy, 1e-6 * problem.step.floor_us)

    def emit(self, problem: GemmProblem, body: Body) -> str:
        members = [*self.members(problem, body), *generated_epilogue(body)]
        step_type = f"SmallGemm<Body, {self.tile_m}, {self.tile_n}, {_vector(problem)}>"
        return body.source([self.header], members, step_type)


def _vector(problem: GemmProblem) -> int:
    """The elements of K that a thread can load at once."""

    def is_k_major(rows: Strided) -> bool:
        return rows.is_aligned and rows.row_pitch(problem.graph.bounds) is not None

    is_whole = divides(_VECTOR, problem.a.shape[2])
    return (
        _VECTOR
        if is_whole and is_k_major(problem.a.layout) and is_k_major(problem.b.layout.transposed)
        else 1
    )
