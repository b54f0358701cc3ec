"""Matmul steps: the operands, the epilogue, and the library call or main loop that runs them."""

from collections.abc import Callable
from functools import partial

from stitch.codegen.cpp import boolean, indent, literal, storage_type
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import is_normed
from stitch.ir.layout import Strided
from stitch.ir.traits import is_tf32
from stitch.ir.types import DType
from stitch.kernels.configs import CublasLtGemm, SkinnyGemm, TiledGemm
from stitch.kernels.gemm.candidates import tiles_by_rows
from stitch.kernels.gemm.instantiation import HEADERS, kernel_type
from stitch.kernels.gemm.library_epilogue import LibraryEpilogue, match_library_epilogue
from stitch.schedule.operands import heavy_op_of, product_operands
from stitch.schedule.plan import Plan, Step

_ACTIVATIONS = {"relu": "kRelu", "gelu_tanh": "kGeluTanh"}


def matmul_source(plan: Plan, step: Step, strategy: CublasLtGemm | TiledGemm) -> str:
    body = Body(plan, step)
    members = [*_problem(body), *window_members(body), *_norm(body)]
    includes = ["gemm/rmsnorm_prologue.cuh"] * is_normed(heavy_op_of(plan, step))
    if isinstance(strategy, CublasLtGemm):
        native = match_library_epilogue(plan, step)
        members += _library_epilogue(body, native) if native else generated_epilogue(body)
        call = "CublasLtGemm" if native else "CublasLtGemmThenEpilogue"
        step_type = _after_norm(body, lambda name: f"{call}<{name}, {strategy.algorithm}>")
        return body.source(["gemm/cublaslt.cuh", *includes], members, step_type)
    variants = tiles_by_rows(plan, step, strategy)
    step_type = _kernel(body, variants[-1][1])
    for rows, tiles in variants[-2::-1]:
        step_type = f"DispatchByRows<Body, {rows},\n    {_kernel(body, tiles)},\n    {step_type}>"
    includes += sorted({HEADERS[tiles.name] for _, tiles in variants})
    return body.source(includes, [*members, *generated_epilogue(body)], step_type)


def _kernel(body: Body, tiles: TiledGemm) -> str:
    applies_norms = isinstance(tiles, SkinnyGemm)
    return kernel_type(tiles) if applies_norms else _after_norm(body, partial(kernel_type, tiles))


def _after_norm(body: Body, step_type: Callable[[str], str]) -> str:
    """`step_type` takes the name of the body's type."""
    if not is_normed(heavy_op_of(body.plan, body.step)):
        return step_type("Body")
    is_aligned = product_operands(body.plan, body.step)[0].is_aligned
    return f"RmsNormThen<Body, {boolean(is_aligned)}, {step_type('Normed<Body>')}>"


def _norm(body: Body) -> list[str]:
    node = heavy_op_of(body.plan, body.step)
    if not isinstance(node.op, ops.Matmul) or node.op.rms_epsilon is None:
        return []
    depth, epsilon = body.graph[node.inputs[0]].shape[-1], literal(node.op.rms_epsilon, DType.FLOAT32)
    scale = f"op::rsqrt(squares / {body.size(depth)} + {epsilon})"
    return [f"STITCH_DEVICE static float row_scale(float squares) {{ return {scale}; }}", ""]


def _matrix(body: Body, view: Strided, *, prefer_transposed: bool = False) -> str:
    for transposed in (prefer_transposed, not prefer_transposed):
        pitch = (view.transposed if transposed else view).row_pitch(body.graph.bounds)
        if pitch is not None:
            fields = (body.address(view), body.size(pitch), boolean(transposed), body.size(view.strides[0]))
            return f"{{{', '.join(fields)}}}"
    raise AssertionError(f"{view.base} is not a matrix")


def _problem(body: Body) -> list[str]:
    a, b = product_operands(body.plan, body.step)
    batch, m, k, n = map(body.size, (*a.shape, b.shape[2]))
    return [
        f"using Element = {storage_type(heavy_op_of(body.plan, body.step).dtype)};",
        "Matmul<Element> matmul() const {",
        f"  return {{.a = {_matrix(body, a)},",
        f"          .b = {_matrix(body, b, prefer_transposed=True)},",
        f"          .batch = {batch}, .m = {m}, .n = {n}, .k = {k},",
        f"          .b_is_weight = {boolean(body.plan.is_weight(b.base))},"
        f" .allow_tf32 = {boolean(is_tf32(body.graph, heavy_op_of(body.plan, body.step)))}}};",
        "}",
        "",
    ]


def window_members(body: Body) -> list[str]:
    node = heavy_op_of(body.plan, body.step)
    if not isinstance(node.op, ops.Convolution):
        return []
    op, (x, weight) = node.op, body.graph.operands(node)
    settings = zip(weight.shape[2:], op.stride, op.dilation, op.padding, strict=True)
    slides = ", ".join(f"Slide<{', '.join(map(str, slide))}>" for slide in settings)
    inputs, outputs = (", ".join(map(body.size, sizes[2:])) for sizes in (x.shape, node.shape))
    return [
        f"using Window = Convolution<{weight.shape[1]}, {slides}>;",
        "STITCH_INLINE Window window() const {",
        f"  return {{.input = {{{inputs}}}, .output = {{{outputs}}}}};",
        "}",
        "",
    ]


def _library_epilogue(body: Body, epilogue: LibraryEpilogue) -> list[str]:
    fields = [f".output = {_matrix(body, epilogue.output)},"]
    if epilogue.scale != 1:
        fields.append(f".scale = {literal(epilogue.scale, DType.FLOAT64)},")
    for name, view in (("bias", epilogue.bias), ("residual", epilogue.residual)):
        if view:
            fields.append(f".{name} = {body.address(view)},")
    if epilogue.activation != "none":
        fields.append(f".activation = Activation::{_ACTIVATIONS[epilogue.activation]},")
    return ["LibraryEpilogue<Element> epilogue() const {", "  return {", *indent(indent(fields)), "  };", "}"]
