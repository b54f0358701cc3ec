"""The recurrent kernel for any size, type and GPU."""

from typing import Self

from stitch.codegen.cpp import WARP_SIZE, power_of_two
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.kernels.rnn.problem import RecurrentKernel, RecurrentProblem
from stitch.target.shared_memory import recurrent_bytes


@register
class GenericRecurrent(RecurrentKernel):
    """A block takes a sequence and reads the weights from L2 at every step, `threads_per_row` to a row."""

    name: str = "generic_recurrent"
    threads_per_row: int = 1
    block_size: int = 256

    header = "rnn/generic.cuh"

    @classmethod
    def candidates(cls, problem: RecurrentProblem) -> list[KernelCandidate]:
        state = problem.at_example(problem.node.shape)[2]
        threads = power_of_two(4 * state // problem.op.layers)
        block = min(problem.target.limits.threads, max(WARP_SIZE, threads))
        return [
            KernelCandidate(
                cls(threads_per_row=count, block_size=block),
                "latency",
                f"{count} threads a row",
                Priority.LATE,
            )
            for count in (8, WARP_SIZE)
        ]

    @classmethod
    def safest(cls, problem: RecurrentProblem) -> Self:
        return cls()

    def workspace(self, problem: RecurrentProblem) -> Size:
        """The header's `RecurrentBlock` for each sequence, if one does not fit in shared memory."""
        nbytes = recurrent_bytes(
            problem.hidden, problem.gates, problem.op.layers, problem.node.dtype.itemsize
        )
        return problem.node.shape[1] * nbytes if nbytes > problem.target.limits.shared_bytes else 0

    def emit(self, problem: RecurrentProblem, body: Body) -> str:
        step_type = f"RecurrentStep<Body, {self.block_size}, {self.threads_per_row}>"
        return body.source([self.header], self.members(problem, body), step_type)
