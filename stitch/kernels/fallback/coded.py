"""The step whose kernel a language model or a user writes."""

from typing import Self

from stitch.codegen.step_struct import Body
from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.problem import KernelProblem
from stitch.schedule.plan import FusedPlan, FusedStep


class CodedProblem(KernelProblem):
    """A merged step, or an op that has no lowering."""

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        node = plan.heavy_op(step)
        return cls(plan, step, ()) if step.members or (node and isinstance(node.op, ops.Foreign)) else None


@register
class CodedKernel(Kernel[CodedProblem]):
    """A kernel that the code generator cannot write. Its file says how much workspace it needs."""

    name: str = "coded"
    workspace_bytes: Size = 0

    problem_type = CodedProblem
    header = "step.cuh"
    is_generated = False

    @classmethod
    def candidates(cls, problem: CodedProblem) -> list[KernelCandidate]:
        step = problem.step
        own = getattr(step, "strategy", cls())
        return [KernelCandidate(own, "latency", "only a written file can run it")] if step.members else []

    def workspace(self, problem: CodedProblem) -> Size:
        return self.workspace_bytes

    def reason(self, problem: CodedProblem) -> str:
        return getattr(problem.step, "reason", "a written kernel")

    def emit(self, problem: CodedProblem, body: Body) -> str:
        raise UsageError(
            f"The code generator cannot write {problem.step.name}.", "Give the step's source file."
        )
