"""The attention kernel for a handful of keys."""

from stitch.codegen.cpp import power_of_two
from stitch.codegen.step_struct import Body
from stitch.kernels.attention.problem import AttentionKernel, AttentionProblem
from stitch.kernels.kernel import KernelCandidate, Priority, register

_KEYS_AT_WHICH_IT_LEADS, _MOST_KEYS_TRIED = 8, 32
# A query's threads take four elements each, and lie in one warp.
_ELEMENTS_PER_THREAD, _MAX_HEAD_DIM = 4, 128


@register
class ShortAttention(AttentionKernel):
    """A few threads take each query, without tensor cores."""

    name: str = "short_attention"

    header = "attention/short.cuh"

    @classmethod
    def supports(cls, problem: AttentionProblem) -> bool:
        return super().supports(problem) and problem.head_dim <= _MAX_HEAD_DIM

    @classmethod
    def candidates(cls, problem: AttentionProblem) -> list[KernelCandidate]:
        bounds, keys = problem.graph.bounds, problem.k.shape[2]
        if not bounds.at_most(keys, _MOST_KEYS_TRIED):
            return []
        priority = Priority.FIRST if bounds.at_most(keys, _KEYS_AT_WHICH_IT_LEADS) else Priority.EARLY
        return [KernelCandidate(cls(), "latency", "too few keys to fill a tile", priority)]

    def emit(self, problem: AttentionProblem, body: Body) -> str:
        threads = power_of_two(problem.head_dim / _ELEMENTS_PER_THREAD)
        return body.source([self.header], self.members(problem, body), f"ShortAttention<Body, {threads}>")
