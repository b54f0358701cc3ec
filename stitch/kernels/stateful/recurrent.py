"""The kernel that takes linear attention token by token."""

import math
from typing import Self

from stitch.codegen.cpp import WARP_SIZE, power_of_two, widest_vector
from stitch.codegen.step_struct import Body
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.stateful.problem import DTYPES, MEMBER_NAMES, LinearAttentionProblem

_BLOCK = 128
# The elements that a block stages at a time. They wait in registers, and then lie in static shared memory.
_STAGED, _MOST_TOKENS = 48 * _BLOCK, 32


@register
class RecurrentAttention(Kernel[LinearAttentionProblem]):
    """A thread keeps about `keys` keys of up to `columns` values of a state in its registers."""

    name: str = "recurrent_linear_attention"
    keys: int = 8
    columns: int = 4

    problem_type = LinearAttentionProblem
    header = "stateful/recurrent.cuh"
    dtypes = DTYPES
    member_names = MEMBER_NAMES

    @classmethod
    def candidates(cls, problem: LinearAttentionProblem) -> list[KernelCandidate]:
        shapes = [(8, 4), (4, 4), (8, 2), (16, 4), (16, 1)]
        if problem.widths[3] == 1:
            # Only fewer keys give more threads.
            shapes.insert(0, (4, 1))
        elif problem.at_example((problem.tokens,))[0] > _MOST_TOKENS:
            # A long sequence is bound by the latency of a thread's work on each token.
            shapes.insert(0, (8, 2))
        elif problem.op.keys_first and problem.carried:
            # Values are adjacent in such a state, so a warp's accesses grow with a thread's keys.
            shapes.insert(0, (16, 4))
        found = [cls(keys=keys, columns=columns) for keys, columns in shapes]
        distinct: dict[str, RecurrentAttention] = {}
        for each in found:
            distinct.setdefault(each.step_type(problem), each)
        return [
            KernelCandidate(x, "latency", f"{x.keys} keys of {x.columns} values a thread", Priority.LATE)
            for x in distinct.values()
        ]

    @classmethod
    def safest(cls, problem: LinearAttentionProblem) -> Self:
        return cls()

    def reason(self, problem: LinearAttentionProblem) -> str:
        return "a linear recurrence, token by token in one kernel"

    def step_type(self, problem: LinearAttentionProblem) -> str:
        _, keys, _, values = problem.widths
        lanes = min(power_of_two(math.ceil(keys / self.keys)), WARP_SIZE)
        columns = widest_vector([values], self.columns)
        padded, block_columns = math.ceil(keys / (4 * lanes)) * 4 * lanes, _BLOCK // lanes * columns
        heads = 1 if values % block_columns == 0 else block_columns // values + 2
        staged = (
            2 * padded
            + (1 + problem.op.gated) * block_columns
            + heads * (1 + (padded if problem.gates_by_key else 1))
        )
        longest = int(problem.graph.bounds.interval(problem.tokens)[1])
        tokens = min(power_of_two(max(_STAGED // staged, 1) + 1) // 2, _MOST_TOKENS, max(longest, 1))
        return f"RecurrentAttentionStep<Body, {lanes}, {columns}, {tokens}>"

    def emit(self, problem: LinearAttentionProblem, body: Body) -> str:
        return body.source([self.header], problem.attention_members(body), self.step_type(problem))
