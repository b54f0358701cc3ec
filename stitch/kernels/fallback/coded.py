"""The step whose kernel a language model writes."""

from stitch.codegen.step_struct import Body
from stitch.errors import UsageError
from stitch.kernels.fallback.fallback import FallbackProblem
from stitch.kernels.kernel import Kernel, KernelCandidate, register


@register
class CodedKernel(Kernel[FallbackProblem]):
    """A kernel that the Coder writes for an op that has no lowering. The planner never proposes it."""

    name: str = "coded"

    problem_type = FallbackProblem
    header = "step.cuh"
    is_generated = False

    @classmethod
    def candidates(cls, problem: FallbackProblem) -> list[KernelCandidate]:
        return []

    def reason(self, problem: FallbackProblem) -> str:
        return problem.reason

    def emit(self, problem: FallbackProblem, body: Body) -> str:
        raise UsageError(
            f"Only a Coder can write {problem.step.name}, as {problem.op.function} has no lowering.",
            "Give the step's source, or leave the op in PyTorch.",
        )
