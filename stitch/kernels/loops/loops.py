"""The generic kernel: pointwise work, reductions, gathers and scatters, as one loop nest."""

from dataclasses import asdict
from typing import Self

from stitch.codegen.step_struct import Body
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.loops.mappings import mappings
from stitch.kernels.loops.nest import (
    ThreadMapping,
    nest_members,
)
from stitch.kernels.loops.problem import LoopNestProblem


@register
class Loops(Kernel[LoopNestProblem]):
    """`threads_per_row` threads share each row of the nest, and take `vector_width` elements at a time.

    A thread may take several rows, or `windows`: neighbours where they overlap, as a pool's do.
    """

    name: str = "loops"
    vector_width: int = 1
    threads_per_row: int = 1
    block_size: int = 256
    windows: int = 1

    problem_type = LoopNestProblem
    header = "loops.cuh"

    @classmethod
    def candidates(cls, problem: LoopNestProblem) -> list[KernelCandidate]:
        return [KernelCandidate(cls(**asdict(x.mapping)), x.helps, x.why) for x in mappings(problem)]

    @classmethod
    def safest(cls, problem: LoopNestProblem) -> Self:
        return cls()

    def reason(self, problem: LoopNestProblem) -> str:
        if not problem.fused:
            return "a copy into the layout needed"
        return f"{problem.fused} in one kernel, so that nothing between them is stored"

    def emit(self, problem: LoopNestProblem, body: Body) -> str:
        mapping = ThreadMapping(self.vector_width, self.threads_per_row, self.block_size, self.windows)
        return body.source([self.header], nest_members(body, mapping), "LoopsStep<Body>")
