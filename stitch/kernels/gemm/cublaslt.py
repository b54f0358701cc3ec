"""GEMMs by cuBLASLt."""

import math
from functools import partial
from typing import Self

from stitch.codegen.cpp import indent, literal
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import strided_operands
from stitch.ir.layout import ALIGNMENT
from stitch.ir.ops import SCALE_BLOCK
from stitch.ir.symbolic.expr import Size, divides
from stitch.ir.types import DType
from stitch.kernels.gemm.library_epilogue import LibraryEpilogue
from stitch.kernels.gemm.problem import GemmKernel, GemmProblem, after_norm, matrix, norm_headers
from stitch.kernels.gemm.sm80_gemm import beats_a_second_pass
from stitch.kernels.gemm.small import SmallGemm
from stitch.kernels.gemm.tiles import FEW_ROWS
from stitch.kernels.kernel import KernelCandidate, Priority, register

_LIBRARY_WORKSPACE = 32 * 2**20
_ALGORITHMS = 6
# It leads where K is this many times the result's mean side. Its clusters there have up to eight blocks.
_LONG_K = 8
# The share of its best rate that it reaches in full float32 on the GEMMs of a BERT layer.
_FP32_SHARE = 0.84
# On an H100, 16 and 32 rows took as long as this many would at that rate. Up to the second, none was timed.
_FP32_TILE_ROWS, _VECTOR_ROWS = 48, 8
# Small ones of several rows took 3 to 11 µs longer than their FMAs and launches.
_FP32_START_SECONDS = 5e-6
# In TF32 it writes a result of so many bytes a fifth faster, if that is most of the work and K is not tiny.
_LARGE_RESULT_BYTES, _TINY_K = 2**27, 64
_ACTIVATIONS = {"relu": "kRelu", "gelu_tanh": "kGeluTanh"}


@register
class CublasLtGemm(GemmKernel):
    """cuBLASLt, with the `algorithm`-th of its suggestions. An epilogue that it lacks is a second kernel."""

    name: str = "cublaslt"
    algorithm: int = 0

    header = "gemm/cublaslt.cuh"

    dtypes = GemmKernel.dtypes | {DType.FLOAT8_E4M3FN}

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        if problem.is_narrow and not divides(ALIGNMENT // 2, problem.b.shape[2]):
            return False
        if problem.a.scales:
            (_, m, k), n = problem.a.shape, problem.b.shape[2]
            if problem.node.op != ops.NarrowMatmul() or not (
                divides(4, m) and divides(SCALE_BLOCK, n) and divides(SCALE_BLOCK, k)
            ):
                return False
        return super().supports(problem) and not problem.is_convolution

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[KernelCandidate]:
        if problem.emulation or SmallGemm.supports(problem):
            # The estimates decide. Where they put the library far behind, it is still timed.
            ranks = [(0, Priority.RANKED), (0, Priority.EARLY), (1, Priority.LATE), (2, Priority.LATE)]
        elif _leads(problem):
            ranks = [(0, Priority.FIRST), *((rank, Priority.EARLY) for rank in range(1, _ALGORITHMS))]
        else:
            ranks = [(0, Priority.EARLY), *((rank, Priority.LATE) for rank in (1, 2, 3))]
        return [
            KernelCandidate(
                cls(algorithm=rank), "compute", f"cuBLASLt's suggestion number {rank + 1}", priority
            )
            for rank, priority in ranks
        ]

    @classmethod
    def safest(cls, problem: GemmProblem) -> Self:
        return cls()

    def estimate(self, problem: GemmProblem) -> float:
        """Only full float32 has a model, as the library then runs without tensor cores."""
        if not problem.is_full_float32:
            return super().estimate(problem)
        tiles, target = problem.tiles, problem.target
        launch = target.calibration.launch.kernel_seconds
        seconds = 2 * launch + max(_fp32_seconds(problem), problem.step.bytes / target.bandwidth)
        seconds += _FP32_START_SECONDS if tiles.m > 1 else 0
        second_pass = launch + 2 * tiles.batch * tiles.m * tiles.n * tiles.itemsize / target.bandwidth
        return seconds if problem.library_epilogue else seconds + second_pass

    @staticmethod
    def workspace_for(problem: GemmProblem, rows: int) -> Size:
        """That of a plain GEMM with at most `rows`."""
        output = 0 if problem.library_epilogue else rows * problem.b.shape[2] * problem.node.dtype.itemsize
        return _LIBRARY_WORKSPACE + output

    def workspace(self, problem: GemmProblem) -> Size:
        output = 0 if problem.library_epilogue else problem.node.type.nbytes
        # More than the copy of the scales by block needs, with its padding.
        scales = sum(2 * x.type.nbytes + 256 for x in strided_operands(problem.graph, problem.node)[2:])
        return super().workspace(problem) + scales + _LIBRARY_WORKSPACE + output

    def epilogue_site(self, problem: GemmProblem) -> str:
        if problem.library_epilogue:
            return super().epilogue_site(problem)
        return "by a second kernel, which reads the product from memory"

    def emit(self, problem: GemmProblem, body: Body) -> str:
        members = self.members(problem, body)
        members += self.epilogue_members(problem, body) or generated_epilogue(body)
        if problem.a.scales:
            step_type = f"LibraryScalesThen<Body, {self.step_type(problem, 'WithLibraryScales<Body>')}>"
            return body.source([self.header, "gemm/cublaslt_block_scales.cuh"], members, step_type)
        step_type = after_norm(problem, partial(self.step_type, problem))
        return body.source([self.header, *norm_headers(problem)], members, step_type)

    def epilogue_members(self, problem: GemmProblem, body: Body) -> list[str]:
        """The epilogue as the library's own. There are none if it lacks it."""
        native = problem.library_epilogue
        return _epilogue_members(body, native, "Output" if problem.is_narrow else "Element") if native else []

    def step_type(self, problem: GemmProblem, body_type: str) -> str:
        call = "CublasLtGemm" if problem.library_epilogue else "CublasLtGemmThenEpilogue"
        return f"{call}<{body_type}, {self.algorithm}>"


def _fp32_seconds(problem: GemmProblem) -> float:
    """The library's FMAs."""
    rows = problem.tiles.m
    padding = max(1, _FP32_TILE_ROWS / rows) if rows > _VECTOR_ROWS else 1
    return padding * problem.step.flops / (_FP32_SHARE * problem.target.fp32_flops)


def suits_library(problem: GemmProblem) -> bool:
    """Whether it has many rows, and the library runs it in one kernel for the newest GPUs."""
    tiles = problem.tiles
    # Where the result's rows are off 16-byte boundaries, the library falls back on kernels for older GPUs.
    is_aligned = tiles.n * tiles.itemsize % ALIGNMENT == 0
    is_plain = not (problem.is_convolution or problem.a.scales)
    return tiles.m > FEW_ROWS and is_aligned and is_plain and problem.library_epilogue is not None


def _leads(problem: GemmProblem) -> bool:
    """Whether the library is likely to beat our kernels. It has no estimate, so this is a rule."""
    if not problem.suits_tma_and_wgmma:
        return not beats_a_second_pass(problem)
    if not suits_library(problem):
        return False
    if problem.is_narrow:
        return problem.is_promoted
    tiles, epilogue = problem.tiles, problem.library_epilogue
    is_mostly_stores = _TINY_K < tiles.k <= tiles.n // 2 and 4 * tiles.m * tiles.n >= _LARGE_RESULT_BYTES
    if tiles.itemsize == 4 and is_mostly_stores and epilogue and epilogue.activation != "gelu_tanh":
        return True
    # Our variants go by the rows alone.
    is_b_dynamic = not all(isinstance(size, int) for size in problem.b.shape)
    return is_b_dynamic or tiles.k >= _LONG_K * math.sqrt(tiles.m * tiles.n)


def _epilogue_members(body: Body, epilogue: LibraryEpilogue, output_type: str) -> list[str]:
    fields = [f".output = {matrix(body, epilogue.output)},"]
    if epilogue.scale != 1:
        fields.append(f".scale = {literal(epilogue.scale, DType.FLOAT64)},")
    for name, view in (("bias", epilogue.bias), ("residual", epilogue.residual)):
        if view:
            fields.append(f".{name} = {body.address(view)},")
    for name, view in sorted(epilogue.scales.items(), reverse=True):
        fields.append(f".{name}_scales = {body.address(view)},")
    if any(any(view.strides) for view in epilogue.scales.values()):
        fields.append(".scales_are_vectors = true,")
    if epilogue.activation != "none":
        fields.append(f".activation = Activation::{_ACTIVATIONS[epilogue.activation]},")
    return [
        f"LibraryEpilogue<{output_type}> epilogue() const {{",
        "  return {",
        *indent(indent(fields)),
        "  };",
        "}",
    ]
