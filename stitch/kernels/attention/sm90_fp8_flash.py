"""Flash attention on the FP8 tensor cores."""

from stitch.codegen.cpp import boolean, literal, storage_type
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.types import DType
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.problem import KernelProblem


class Fp8AttentionProblem(KernelProblem):
    """The operands are those of `ops.NarrowAttention`."""

    op_type = ops.NarrowAttention


@register
class Sm90Fp8FlashAttention(Kernel[Fp8AttentionProblem]):
    """Three warpgroups take 64 queries each, and 128 keys at a time."""

    name: str = "sm90_fp8_flash_attention"

    problem_type = Fp8AttentionProblem
    header = "attention/sm90_fp8_flash.cuh"
    features = ("tma", "wgmma")
    dtypes = (DType.FLOAT8_E4M3FN, DType.FLOAT32)

    @classmethod
    def candidates(cls, problem: Fp8AttentionProblem) -> list[KernelCandidate]:
        return [KernelCandidate(cls(), "compute", "multiplies in FP8")]

    def reason(self, problem: Fp8AttentionProblem) -> str:
        return "attention in FP8 in one kernel, so that the scores stay on chip"

    def emit(self, problem: Fp8AttentionProblem, body: Body) -> str:
        op = problem.node.op
        assert isinstance(op, ops.NarrowAttention)
        q, k, v, scales, output = (operand.layout for operand in (*problem.operands, problem.result))
        sizes = (f"int({body.size(n)})" for n in (*q.shape[:2], k.shape[1], q.shape[2], k.shape[2]))
        members = [
            f"using Output = {storage_type(problem.node.dtype)};",
            f"static constexpr float kScale = {literal(op.scale, DType.FLOAT32)};",
            f"static constexpr bool kCausal = {boolean(op.causal)};",
            "",
            "Fp8Attention<Output> attention() const {",
            "  return {",
            *(
                f"    {{{body.address(x)}, {', '.join(map(body.size, x.strides[:3]))}}},"
                for x in (q, k, v, output)
            ),
            f"    {body.address(scales)}, {', '.join(sizes)},",
            "  };",
            "}",
        ]
        return body.source([self.header], members, "sm90::Fp8FlashAttention<Body>")
