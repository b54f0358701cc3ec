"""The step that hands its op back to PyTorch."""

import json

from stitch.codegen.cpp import indent
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.problem import KernelProblem
from stitch.schedule.operands import Operand


class FallbackProblem(KernelProblem):
    """A PyTorch op that has no lowering."""

    op_type = ops.Foreign

    @property
    def op(self) -> ops.Foreign:
        assert isinstance(self.node.op, ops.Foreign)
        return self.node.op

    @property
    def reason(self) -> str:
        return f"{self.op.function}, which the code generator has no kernel for"


@register
class InPyTorch(Kernel[FallbackProblem]):
    """A call back into PyTorch, on views of the step's buffers."""

    name: str = "pytorch"

    problem_type = FallbackProblem
    header = "fallback.cuh"

    @classmethod
    def candidates(cls, problem: FallbackProblem) -> list[KernelCandidate]:
        return [KernelCandidate(cls(), "latency", "the code generator has no kernel for it")]

    def reason(self, problem: FallbackProblem) -> str:
        return problem.reason

    def emit(self, problem: FallbackProblem, body: Body) -> str:
        def tensor(operand: Operand) -> str:
            layout = operand.layout
            shape, strides = (", ".join(map(body.size, sizes)) for sizes in (layout.shape, layout.strides))
            return f'{{{body.address(layout)}, "{operand.dtype}", {{{shape}}}, {{{strides}}}}},'

        tensors = [tensor(operand) for operand in (*problem.operands, problem.result)]
        members = [
            f"static constexpr const char* kCode = {json.dumps(problem.op.code)};",
            "// x0, x1, ... and then the result, each with its shape and strides.",
            "std::vector<FallbackTensor> tensors() const {",
            *indent(["return {", *indent(tensors), "};"]),
            "}",
        ]
        return body.source([self.header], members, "FallbackStep<Body>")
