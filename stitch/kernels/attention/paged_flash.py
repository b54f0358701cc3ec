"""Flash attention over a paged KV cache, with `mma.sync`."""

import math

from stitch.codegen.cpp import boolean, power_of_two
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size, product
from stitch.kernels.attention.paged import PagedKernel, PagedProblem
from stitch.kernels.attention.problem import DECODE_ROWS, TILE_KEYS
from stitch.kernels.gemm.sm90_resident import ResidentGemm
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.target.shared_memory import flash_stages

_TILE_ROWS = 64
_FEW_TOKENS = 32
_MOST_STAGES, _MOST_SPLITS = 4, 8
_MOST_HEAD_BYTES = 512
# Stages times a head's bytes. With more, the blocks of a cluster do not fit in one GPC.
_MOST_CLUSTERED_BYTES = 1024
# The same beside resident GEMMs. On an H100, a step of Qwen3-0.6B takes 524, 522 and 570 µs with 512, 768 and
# 1024 after 144 tokens, and 717, 694 and 661 µs after 2000.
_MOST_SHARING_BYTES = 768


@register
class PagedFlashAttention(PagedKernel):
    """One kernel for up to `few_tokens` tokens, as in decoding, and one for more.

    In the first, up to `kv_splits` blocks divide a token's keys, and merge their results themselves if they
    are `clustered`. It `prefetches` a later GEMM's weight, if the op has one.
    """

    name: str = "paged_flash_attention"
    few_tokens: int = 0
    stages: int = 2
    kv_splits: int = 1
    clustered: bool = False
    prefetches: bool = True

    header = "attention/paged_flash.cuh"

    @classmethod
    def supports(cls, problem: PagedProblem) -> bool:
        is_narrow = problem.operands[1].dtype.is_fp8
        return (
            super().supports(problem)
            and problem.graph.precision.allows_tensor_cores(ops.PagedAttention, problem.node.dtype)
            and all(operand.layout.is_aligned for operand in (*problem.operands[:3], problem.result))
            and all(isinstance(pitch, int) for pitch in _pitches(problem))
            and problem.head_dim == problem.value_dim
            and problem.head_dim % (16 if is_narrow else 8) == 0
            and (problem.node.dtype.is_half or not is_narrow)
            and problem.heads <= _TILE_ROWS * problem.kv_heads
            and problem.op.page_size % TILE_KEYS == 0
            and _head_bytes(problem) <= _MOST_HEAD_BYTES
            and flash_stages(problem.target.limits, _head_bytes(problem), few_rows=False) >= 2
        )

    @classmethod
    def candidates(cls, problem: PagedProblem) -> list[KernelCandidate]:
        head_bytes = _head_bytes(problem)
        fitting = flash_stages(problem.target.limits, head_bytes, few_rows=True)
        if fitting < 2 or problem.heads > DECODE_ROWS * problem.kv_heads:
            return [KernelCandidate(cls(), "compute", "uses the tensor cores", Priority.FIRST)]
        deepest = max(2, min(_MOST_STAGES, fitting, _MOST_CLUSTERED_BYTES // head_bytes))
        most = min(_MOST_SPLITS, power_of_two(math.ceil(problem.most_keys / TILE_KEYS)))
        # Resident GEMMs load their own weights meanwhile, if this leaves them the shared memory.
        makes_room = ResidentGemm.leads_in(problem.plan)
        usual = max(2, min(deepest, _MOST_SHARING_BYTES // head_bytes)) if makes_room else deepest
        tried = [(usual, most, True), (2, most, True), (deepest, most, False), (deepest, 1, False)]
        strategies = [
            cls(
                few_tokens=_FEW_TOKENS,
                stages=stages,
                kv_splits=splits,
                clustered=clustered and splits > 1 and problem.target.has("clusters"),
                prefetches=not makes_room,
            )
            for stages, splits, clustered in tried
        ]
        return [KernelCandidate(x, "memory", "splits the keys", Priority.FIRST) for x in strategies]

    def workspace(self, problem: PagedProblem) -> Size:
        """Each split's rows in float32, with their maximum and their sum."""
        rows = self.few_tokens * problem.heads * self.kv_splits
        return 0 if self.clustered or self.kv_splits == 1 else rows * (problem.head_dim + 2) * 4

    def emit(self, problem: PagedProblem, body: Body) -> str:
        settings = f"{self.few_tokens}, {self.stages}, {self.kv_splits}, {boolean(self.clustered)}"
        pitches = "static constexpr int kKeyPitch = {}, kValuePitch = {};".format(*_pitches(problem))
        members = [pitches, *self.members(problem, body)]
        if problem.op.prefetches and self.prefetches:
            ahead = problem.operands[-1].layout
            nbytes = body.size(product(ahead.shape) * ahead.itemsize)
            members.append(f"Prefetch ahead() const {{ return {{{body.address(ahead)}, {nbytes}}}; }}")
        return body.source([self.header], members, f"PagedFlashAttention<Body, {settings}>")


def _pitches(problem: PagedProblem) -> list[Size]:
    """The strides from one slot to the next, of the keys and of the values."""
    return [operand.layout.strides[1] for operand in problem.operands[1:3]]


def _head_bytes(problem: PagedProblem) -> int:
    return problem.head_dim * problem.node.dtype.itemsize
