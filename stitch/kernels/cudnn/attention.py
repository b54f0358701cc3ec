"""Attention by cuDNN."""

from dataclasses import replace

from stitch.codegen.cpp import boolean, literal
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.layout import Strided
from stitch.ir.symbolic.expr import names_in, product
from stitch.ir.symbolic.index import Index
from stitch.ir.types import DType
from stitch.kernels.attention.problem import AttentionProblem
from stitch.kernels.cudnn.call import CudnnKernel, call_members
from stitch.kernels.kernel import KernelCandidate, Priority, register

_MAX_HEAD_DIM, _MAX_HOPPER_HEAD_DIM = 128, 256
# Ours finish fewer scores than these in little more than a launch, and the library takes a second to compile.
_MIN_QUERIES = 128


@register
class CudnnAttention(CudnnKernel[AttentionProblem]):
    """Plain or causal attention in 16 bits. The library compiles for each size, so sizes are static."""

    name: str = "cudnn_attention"

    problem_type = AttentionProblem
    header = "cudnn/attention.cuh"
    dtypes = (DType.FLOAT16, DType.BFLOAT16)

    @classmethod
    def supports(cls, problem: AttentionProblem) -> bool:
        op = problem.op
        is_plain = isinstance(op, ops.Attention) and op.softmax and not op.score and problem.mask is None
        if not is_plain or not super().supports(problem):
            return False
        tensors = _tensors(problem)
        is_static = not any(names_in(*x.shape, *x.strides) for x in tensors)
        is_dense = all(x.is_aligned and 0 not in _strides(x) for x in tensors)
        widest = _MAX_HOPPER_HEAD_DIM if problem.target.has("wgmma") else _MAX_HEAD_DIM
        return is_static and is_dense and problem.head_dim <= widest and cls.can_describe(problem, tensors)

    @classmethod
    def candidates(cls, problem: AttentionProblem) -> list[KernelCandidate]:
        queries = problem.at_example(problem.q.shape)[2]
        return cls.suggestions([Priority.EARLY] if min(queries, problem.keys) >= _MIN_QUERIES else [])

    def reason(self, problem: AttentionProblem) -> str:
        return "attention in one kernel, so that the scores stay on chip"

    def emit(self, problem: AttentionProblem, body: Body) -> str:
        op = problem.op
        settings = [f".scale = {literal(op.scale, DType.FLOAT32)}", f".causal = {boolean(op.causal)}"]
        tensors = [replace(x, strides=_strides(x)) for x in _tensors(problem)]
        members = call_members(body, "Attention", problem.node.dtype, tensors, settings)
        return body.source([self.header], members, f"cudnn::Attention<Body, {self.algorithm}>")


def _tensors(problem: AttentionProblem) -> list[Strided]:
    return [operand.layout for operand in (*problem.operands, problem.result)]


def _strides(x: Strided) -> Index:
    """cuDNN takes no stride of 0, so a dimension of one element gets that of a whole tensor."""
    return tuple(
        product(x.shape) if extent == 1 else stride for extent, stride in zip(x.shape, x.strides, strict=True)
    )
