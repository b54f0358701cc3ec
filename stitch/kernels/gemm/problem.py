"""What the GEMM kernels share: the description of the problem, and the body that hands it to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from stitch.codegen.cpp import boolean, literal, storage_type
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import columns_last, is_direct, is_normed, is_product, work_shape
from stitch.ir.graph import Node
from stitch.ir.layout import ALIGNMENT, Strided
from stitch.ir.symbolic.expr import Size, ceil_div, divides, product
from stitch.ir.traits import is_tf32
from stitch.ir.types import DType
from stitch.kernels.conv.window import window_members
from stitch.kernels.gemm.emulated import MAX_PACKED_BYTES, Emulation
from stitch.kernels.gemm.library_epilogue import LibraryEpilogue, match_library_epilogue
from stitch.kernels.gemm.tiles import FEW_ROWS, Line, TileProblem
from stitch.kernels.kernel import Kernel
from stitch.kernels.problem import KernelProblem
from stitch.passes.lower.conv_implicit_gemm import suits_tma
from stitch.schedule.access_patterns import columns_between_rows
from stitch.schedule.memory.arena import ARENA_ALIGNMENT
from stitch.schedule.operands import Operand, OperandScales, heavy_operands
from stitch.schedule.plan import FusedPlan, FusedStep
from stitch.schedule.roofline import pointwise_instructions
from stitch.target.architectures import MAX_TENSOR_CORE_K

# The most pixels by which a line's windows may overhang for a sliding convolution.
_MAX_HALO = 64
# A result whose dynamic sizes let it grow by more than this counts as one that may grow.
_GROWTH = 4
# The instructions that an epilogue adds for each accumulator if it writes down the columns, or odd rows.
_SCALAR_STORE_WORK = 20
# The same for a reduction with its shuffles, or for scaling the rows.
_NORM_WORK = 3


@dataclass(frozen=True)
class GemmProblem(KernelProblem):
    """`a @ b` and its epilogue, where `a` is `[batch, m, k]` and `b` is `[batch, k, n]`.

    A convolution is an implicit GEMM: `a` is its im2col matrix as if that were stored, and `b` its filters.
    With `assumed_rows`, estimates are for that `m` and not the example's.
    """

    shortlist = 6

    assumed_rows: int | None = None

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        node = plan.heavy_op(step)
        if (
            node is None
            or not is_product(node)
            or is_direct(node)
            or isinstance(node.op, ops.PackedMatmul | ops.RoutedMatmul | ops.DepthwiseConv)
        ):
            return None
        a, b, *scales = heavy_operands(plan, step)
        if scales:
            a = replace(a, scales=OperandScales(scales[0], (1, ops.SCALE_BLOCK)))
            b = replace(b, scales=OperandScales(scales[1], (ops.SCALE_BLOCK, ops.SCALE_BLOCK)))
        return cls(
            plan, step, _as_matrices(node, a, b) if isinstance(node.op, ops.ConvolutionLike) else (a, b)
        )

    @property
    def a(self) -> Operand:
        return self.operands[0]

    @property
    def b(self) -> Operand:
        return self.operands[1]

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.node.op, ops.ConvolutionLike)

    @property
    def has_norm(self) -> bool:
        """Whether an RMSNorm of the rows of `a` comes first."""
        return is_normed(self.node)

    @property
    def awaits_reductions(self) -> bool:
        """Whether the epilogue goes on from a reduction across lanes, as a norm over each head does."""
        inner = (self.graph[name] for name in self.step.nodes if name not in self.step.writes)
        return any(type(node.op) is ops.Reduce for node in inner)

    @property
    def is_narrow(self) -> bool:
        """Whether the operands are FP8 or int8, and the product a wider float."""
        return isinstance(self.node.op, ops.NarrowMatmul)

    @property
    def is_promoted(self) -> bool:
        """Whether FP8 sums must move to float32 after each k-tile."""
        return self.a.dtype.is_fp8 and self.node.op != ops.NarrowMatmul(fast_accumulation=True)

    @property
    def allows_tf32(self) -> bool:
        return is_tf32(self.graph, self.node)

    @property
    def is_full_float32(self) -> bool:
        return self.a.dtype == DType.FLOAT32 and not (self.allows_tf32 or self.has_norm)

    @cached_property
    def emulation(self) -> Emulation | None:
        """How the tensor cores would run it, if it is in full float32 and the target has the kernels."""
        is_empty = 0 in self.at_example((*self.a.shape, *self.b.shape))
        if not self.is_full_float32 or not self._has_tma_loads or (is_empty and not self.is_convolution):
            return None
        found = Emulation.of(self.a.layout, self.b.layout, self.graph, is_convolution=self.is_convolution)
        return found if self.at_example((found.packed_bytes,))[0] <= MAX_PACKED_BYTES else None

    @cached_property
    def library_epilogue(self) -> LibraryEpilogue | None:
        """The epilogue as cuBLASLt's own, if the library has it."""
        return match_library_epilogue(self.plan, self.step)

    @cached_property
    def tiles(self) -> TileProblem:
        """The sizes that the cost models go by."""
        rows, cols = self.a.shape[1], self.b.shape[2]
        batch, m, n, k = self.at_example((self.a.shape[0], rows, cols, self.a.shape[2]))
        most_rows, most_cols = (self.graph.bounds.interval(size)[1] for size in (rows, cols))
        if not (self.is_convolution or self.emulation) and m <= FEW_ROWS:
            most_rows = m  # More than a few go to another variant.
        work = (pointwise_instructions(self.graph, self.step.nodes) + self._norm_work) // max(
            batch * m * n, 1
        )
        may_grow = most_rows * most_cols > _GROWTH * m * n
        itemsize, window = self.a.layout.itemsize, self.step.epilogue.column_window
        tiles = TileProblem(m, n, k, itemsize, window, work=work, may_grow=may_grow)
        by_columns = bool(columns_between_rows(self.plan, self.step))
        if self.is_narrow:
            tiles = replace(tiles, output_itemsize=self.node.dtype.itemsize, is_promoted=self.is_promoted)
        if emulation := self.emulation:
            (nbytes,) = self.at_example((emulation.packed_bytes + emulation.read_bytes,))
            launches = (1 + emulation.copies_a) * self.target.calibration.launch.kernel_seconds
            packing = launches + nbytes / self.target.bandwidth
            tiles = replace(
                tiles,
                is_promoted=True,
                mmas=emulation.mmas,
                batch=batch,
                swaps=emulation.swaps,
                packing_seconds=packing,
            )
        if isinstance(op := self.node.op, ops.ConvolutionLike):
            kernel = self.at_example(self.graph[self.node.inputs[1]].shape[2:])
            halo = (kernel[-1] - 1) * op.dilation[-1]
            slides = op.stride[-1] == 1 and 0 < halo <= _MAX_HALO
            line = Line(self.at_example(self.node.shape)[-1], kernel[-1], halo) if slides else None
            tiles = replace(tiles, m=max(m, 1), taps=math.prod(kernel), line=line, writes_columns=by_columns)
        elif by_columns or n % 2:
            tiles = replace(tiles, work=work + _SCALAR_STORE_WORK)
        return tiles if self.assumed_rows is None else replace(tiles, m=self.assumed_rows, may_grow=True)

    @property
    def _norm_work(self) -> int:
        """The instructions in all that the epilogue's reductions and the scales of its rows take."""
        nodes = (self.graph[name] for name in self.step.nodes)
        shapes = (work_shape(self.graph, x) for x in nodes if isinstance(x.op, ops.Reduce | ops.ScaledMatmul))
        return _NORM_WORK * sum(self.at_example(tuple(map(product, shapes))))

    @cached_property
    def suits_tma_and_wgmma(self) -> bool:
        """Whether the sm_90 kernels can run it."""
        return self.suits_tensor_cores and self._has_tma_loads

    @property
    def _has_tma_loads(self) -> bool:
        if isinstance(op := self.node.op, ops.ConvolutionLike):
            return suits_tma(op, self.graph[self.node.inputs[1]], self.target)
        return self.target.has("tma", "wgmma")

    @cached_property
    def suits_tensor_cores(self) -> bool:
        """Whether it is one GEMM in 8 or 16 bits or TF32, whose operands are K-major with aligned rows."""

        def is_k_major(layout: Strided) -> bool:
            pitch = layout.row_pitch(self.graph.bounds)
            return pitch is not None and layout.is_aligned and divides(ALIGNMENT // layout.itemsize, pitch)

        if not (self.a.bits <= 16 or self.allows_tf32):
            return False
        if self.a.shape[0] != 1 or not (is_k_major(self.a.layout) and is_k_major(self.b.layout.transposed)):
            return False
        return self.is_convolution or (self.tiles.m * self.tiles.n > 0 and self.tiles.k <= MAX_TENSOR_CORE_K)


def _as_matrices(convolution: Node, x: Operand, filters: Operand) -> tuple[Operand, Operand]:
    m, k = product(columns_last(convolution, convolution.shape)[:-1]), product(filters.shape[1:])
    return (
        replace(x, layout=replace(x.layout, shape=(1, m, k), strides=(0, k, 1))),
        replace(filters, layout=replace(filters.layout, shape=(1, k, filters.shape[0]), strides=(0, 1, k))),
    )


class GemmKernel(Kernel[GemmProblem]):
    """A kernel whose body gives a `Matmul` and an epilogue, as `gemm/epilogue.cuh` describes."""

    problem_type = GemmProblem
    dtypes = frozenset({DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64})

    @classmethod
    def takes(cls, operand: Operand) -> bool:
        return super().takes(replace(operand, scales=None) if operand.dtype.is_fp8 else operand)

    def workspace(self, problem: GemmProblem) -> Size:
        """The normalised rows, which a fused RMSNorm stores unless the kernel applies it."""
        if not problem.has_norm:
            return 0
        nbytes = problem.graph[problem.node.inputs[0]].type.nbytes
        return ceil_div(nbytes, ARENA_ALIGNMENT) * ARENA_ALIGNMENT

    def reason(self, problem: GemmProblem) -> str:
        kind = "RMS norm and matmul" if problem.has_norm else ops.family_of(problem.node.op)
        return f"{kind}, with {problem.fused} done {self.epilogue_site(problem)}" if problem.fused else kind

    def epilogue_site(self, problem: GemmProblem) -> str:
        """Where the epilogue runs, in words."""
        return "while the product is on chip"

    def members(self, problem: GemmProblem, body: Body) -> list[str]:
        """All of the body but its epilogue."""
        a, b = problem.a.layout, problem.b.layout
        batch, m, k, n = map(body.size, (*a.shape, b.shape[2]))
        return [
            f"using Element = {storage_type(problem.a.dtype)};",
            *(_narrow_members(problem) if problem.is_narrow else []),
            "Matmul<Element> matmul() const {",
            f"  return {{.a = {matrix(body, a)},",
            f"          .b = {matrix(body, b, prefer_transposed=True)},",
            f"          .batch = {batch}, .m = {m}, .n = {n}, .k = {k},",
            f"          .b_is_weight = {boolean(body.plan.is_weight(b.base))},"
            f" .allow_tf32 = {boolean(problem.allows_tf32)}{_block_scales(problem, body)}}};",
            "}",
            "",
            *(window_members(body, problem.node) if problem.is_convolution else []),
            *(_row_scale(body, problem.node) if problem.has_norm else []),
        ]


def norm_headers(problem: GemmProblem) -> list[str]:
    return ["gemm/rmsnorm_prologue.cuh"] if problem.has_norm else []


def after_norm(problem: GemmProblem, step_type: Callable[[str], str]) -> str:
    """The step's C++ type, behind the kernel of a fused RMSNorm. `step_type` takes the body's type."""
    if not problem.has_norm:
        return step_type("Body")
    return f"RmsNormThen<Body, {boolean(problem.a.layout.is_aligned)}, {step_type('Normed<Body>')}>"


def matrix(body: Body, layout: Strided, *, prefer_transposed: bool = False) -> str:
    """The initialiser of a C++ `Matrix`: address, pitch, whether it is transposed, and batch stride."""
    for transposed in (prefer_transposed, not prefer_transposed):
        pitch = (layout.transposed if transposed else layout).row_pitch(body.graph.bounds)
        if pitch is not None:
            fields = (
                body.address(layout),
                body.size(pitch),
                boolean(transposed),
                body.size(layout.strides[0]),
            )
            return f"{{{', '.join(fields)}}}"
    raise AssertionError(f"{layout.base} is not a matrix")


def _narrow_members(problem: GemmProblem) -> list[str]:
    accumulation = "BlockScaled" if problem.a.scales else "Promoted" if problem.is_promoted else "Direct"
    return [
        f"using Output = {storage_type(problem.node.dtype)};",
        f"static constexpr Accumulation kAccumulation = Accumulation::k{accumulation};",
    ]


def _block_scales(problem: GemmProblem, body: Body) -> str:
    """The last field of a `Matmul`, if it has scales by block."""
    if not (problem.a.scales and problem.b.scales):
        return ""
    a, b = problem.a.scales.values.layout, problem.b.scales.values.layout
    sizes = (f"int({body.size(size)})" for size in (a.shape[1], b.shape[0], b.shape[2]))
    return f", .scales = {{{', '.join([body.address(a), body.address(b), *sizes])}}}"


def _row_scale(body: Body, node: Node) -> list[str]:
    assert isinstance(node.op, ops.RmsNormMatmul)
    k, epsilon = body.graph[node.inputs[0]].shape[-1], literal(node.op.epsilon, DType.FLOAT32)
    scale = f"op::rsqrt(squares / {body.size(k)} + {epsilon})"
    return [f"STITCH_DEVICE static float row_scale(float squares) {{ return {scale}; }}", ""]
