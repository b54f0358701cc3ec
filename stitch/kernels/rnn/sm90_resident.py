"""The recurrent kernel whose weights stay in registers."""

import math

from stitch.codegen.cpp import WARPGROUP_SIZE
from stitch.codegen.step_struct import Body
from stitch.ir.types import DType
from stitch.kernels.kernel import KernelCandidate, register
from stitch.kernels.rnn.problem import RecurrentKernel, RecurrentProblem

# What a thread needs besides its weights.
_SPARE_REGISTERS = 48
_TRIED = 3


@register
class ResidentRecurrent(RecurrentKernel):
    """A cluster takes a sequence, and holds one layer's weights in its registers."""

    name: str = "resident_recurrent"
    cluster_size: int
    threads_per_unit: int

    header = "rnn/sm90_resident.cuh"
    features = ("clusters",)
    dtypes = frozenset({DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32})

    @classmethod
    def supports(cls, problem: RecurrentProblem) -> bool:
        return super().supports(problem) and problem.op.layers == 1

    @classmethod
    def candidates(cls, problem: RecurrentProblem) -> list[KernelCandidate]:
        # The largest cluster with which all sequences run at once, and otherwise the smallest.
        usable_sms = 0.9 * problem.target.sm_count
        sizes = sorted((8, 4, 2), key=lambda size: max(size * problem.batch, usable_sms))
        every = (cls(cluster_size=size, threads_per_unit=threads) for size in sizes for threads in (8, 16))
        fitting = [strategy for strategy in every if strategy._fits(problem)]
        return [KernelCandidate(x, "latency", "keeps the weights in registers") for x in fitting[:_TRIED]]

    def _fits(self, problem: RecurrentProblem) -> bool:
        hidden, limits = problem.hidden, problem.target.limits
        units = math.ceil(hidden / self.cluster_size)
        threads = math.ceil(units * self.threads_per_unit / WARPGROUP_SIZE) * WARPGROUP_SIZE
        registers = problem.gates * 4 * math.ceil(hidden / (4 * self.threads_per_unit)) + _SPARE_REGISTERS
        every_block_has_units = (self.cluster_size - 1) * units < hidden
        return (
            every_block_has_units
            and threads <= limits.threads
            and registers <= min(limits.thread_registers, limits.registers // threads)
        )

    def emit(self, problem: RecurrentProblem, body: Body) -> str:
        step_type = f"sm90::ResidentRecurrent<Body, {self.cluster_size}, {self.threads_per_unit}>"
        return body.source([self.header], self.members(problem, body), step_type)
