"""The scan kernel."""

import math

from stitch.codegen.cpp import compute_type
from stitch.ir import ops
from stitch.ir.symbolic.index import Index
from stitch.kernels.accessors import Accessors
from stitch.kernels.kernel import register
from stitch.kernels.lines import LineKernel, line_dim
from stitch.kernels.problem import KernelProblem

_LINES_TO_FILL_AN_SM = 64


class ScanProblem(KernelProblem):
    """A scan of the one operand, or a linear recurrence over two."""

    op_type = ops.Scan


def combiner_of(problem: KernelProblem) -> str:
    assert isinstance(problem.node.op, ops.Scan)
    return f"{problem.node.op.function.title()}<{compute_type(problem.node.dtype)}>"


@register
class ScanKernel(LineKernel):
    """An inclusive scan along each line, in one launch."""

    name: str = "scan"

    problem_type = ScanProblem
    header = "scan.cuh"

    @classmethod
    def suits_a_thread_per_line(cls, problem: KernelProblem) -> bool:
        """Strided lines lie side by side, so a warp's loads coalesce if each thread has one."""
        shape, dim = problem.at_example(problem.node.shape), line_dim(problem)
        fills_the_gpu = math.prod(shape) >= _LINES_TO_FILL_AN_SM * problem.target.sm_count * shape[dim]
        return problem.operands[0].layout.strides[dim] != 1 and fills_the_gpu

    def line_function(self, problem: KernelProblem) -> str:
        node = problem.node
        assert isinstance(node.op, ops.Scan)
        if node.op.function == "linear":
            return f"linear_scan_line<{compute_type(node.dtype)}>"
        return f"scan_line<{combiner_of(problem)}>"

    def output(self, problem: KernelProblem, accessors: Accessors, index: Index) -> str:
        addends = [accessors.reader("addend", operand, index) for operand in problem.operands[1:]]
        return "\n".join(
            [*addends, accessors.writer(problem.result, compute_type(problem.node.dtype), index)]
        )
