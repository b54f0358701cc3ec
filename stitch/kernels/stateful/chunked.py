"""The kernel that takes linear attention a chunk at a time, on the tensor cores."""

from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size, ceil_div
from stitch.ir.types import DType
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.stateful.problem import DTYPES, MEMBER_NAMES, LinearAttentionProblem, flags_of
from stitch.kernels.stateful.recurrent import RecurrentAttention

# The header leaves so few tokens to the recurrent kernel.
_FEW_TOKENS = 8
# More would not leave registers beside the state.
_MOST_KEYS = 256


@register
class ChunkedAttention(Kernel[LinearAttentionProblem]):
    """Chunks of `chunk` tokens. Each of a block's `warps` keeps 16 values of a head's state.

    `keys` is the setting of the recurrent kernel, which takes the calls of few tokens.
    """

    name: str = "chunked_linear_attention"
    chunk: int
    warps: int
    stages: int = 2
    keys: int = 8

    problem_type = LinearAttentionProblem
    header = "stateful/chunked.cuh"
    dtypes = DTYPES
    member_names = MEMBER_NAMES

    @classmethod
    def supports(cls, problem: LinearAttentionProblem) -> bool:
        """A state may pass the range of float16, and could then not be an operand."""
        _, keys, _, values = problem.widths
        return (
            super().supports(problem)
            and all(x.dtype == DType.BFLOAT16 and x.layout.is_aligned for x in problem.operands[:3])
            and not (problem.gates_by_key or problem.rates_by_key or keys % 16 or values % 16)
            and keys <= _MOST_KEYS
            and not problem.graph.bounds.at_most(problem.tokens, _FEW_TOKENS)
        )

    @classmethod
    def candidates(cls, problem: LinearAttentionProblem) -> list[KernelCandidate]:
        values = problem.widths[3]
        # At 2048 tokens on an H100, chunks of 32 take 10 to 20% less time than those of 64.
        found = [
            cls(chunk=chunk, warps=n, stages=stages)
            for n in (4, 2, 8, 1)
            for chunk, stages in ((32, 3), (64, 3), (32, 2))
            if values % (16 * n) == 0
        ]
        fitting = [x for x in found if x._shared_bytes(problem) <= problem.target.limits.shared_bytes]
        if problem.at_example((problem.tokens,))[0] <= _FEW_TOKENS:
            # Tuning times the example, which the chunks' settings do not touch.
            return [
                KernelCandidate(
                    x.model_copy(update={"keys": n}), "latency", f"{n} keys a thread", Priority.FIRST
                )
                for x in fitting[:1]
                for n in (8, 4, 16)
            ]
        return [
            KernelCandidate(x, "latency", f"{x.warps} warps share the loads of a chunk", Priority.FIRST)
            for x in fitting[:6]
        ]

    def reason(self, problem: LinearAttentionProblem) -> str:
        return "a linear recurrence in chunks, in two kernels"

    def workspace(self, problem: LinearAttentionProblem) -> Size:
        rows, tokens = problem.rows, problem.tokens
        chunks = tokens // self.chunk + rows if problem.is_packed else rows * ceil_div(tokens, self.chunk)
        return chunks * (problem.widths[2] * self._factor_bytes(problem))

    def emit(self, problem: LinearAttentionProblem, body: Body) -> str:
        groups, _, heads, _ = problem.widths
        at_once = max(n for n in range(1, 3 if problem.op.delta else 5) if heads // groups % n == 0)
        decoding = RecurrentAttention(keys=self.keys).step_type(problem)
        step_type = (
            f"ChunkedAttentionStep<Body, {self.chunk}, {self.warps}, {self.stages}, {at_once}, {decoding}>"
        )
        flags = flags_of({"ZIsAligned": problem.op.gated and problem.operands[7].layout.is_aligned})
        return body.source([self.header], [flags, *problem.attention_members(body)], step_type)

    def _factor_bytes(self, problem: LinearAttentionProblem) -> int:
        """`ChunkFactors` in chunk_factors.cuh."""
        return (1 + problem.op.delta) * self.chunk * (self.chunk + 16) + 12 * self.chunk + 16

    def _shared_bytes(self, problem: LinearAttentionProblem) -> int:
        """`ChunkedBlock`, which is larger than the first kernel's block or else small."""
        row = 2 * problem.widths[1] + 16 * self.warps + 3 * 8
        return self.stages * (2 * self.chunk * row + self._factor_bytes(problem))
