"""The scan kernel."""

import math
from typing import Self

from stitch.codegen.cpp import compute_type
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.layout import strided
from stitch.ir.symbolic.index import Index
from stitch.kernels.accessors import Accessors
from stitch.kernels.kernel import register
from stitch.kernels.lines import LineKernel, line_dim
from stitch.kernels.problem import KernelProblem
from stitch.kernels.scan.members import SCAN_MEMBER_NAMES, reads_along_lines, scan_members
from stitch.schedule.operands import whole_buffer
from stitch.schedule.plan import FusedPlan, FusedStep

_LINES_TO_FILL_AN_SM = 64


class ScanProblem(KernelProblem):
    """A step that is only a scan of its one operand, or a linear recurrence over two."""

    op_type = ops.Scan

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        scan, graph = plan.heavy_op(step), plan.graph
        if scan is None or not isinstance(scan.op, ops.Scan) or step.domain:
            return None
        for x in (x for x in graph.operands(scan) if x.name not in step.reads):
            is_view = isinstance(x.op, ops.View) and x.inputs[0] in step.reads
            base = x.inputs[0] if is_view else ""
            if not base or not strided(
                x, graph[base], plan.buffers[base].strides, graph.bounds, matrix=False
            ):
                return None
        return super().of(plan, step)


class FusedScanProblem(KernelProblem):
    """Any scan, which may compute its input and have an epilogue. Its operands are then the step's reads."""

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        scan = plan.heavy_op(step)
        if scan is None or not isinstance(scan.op, ops.Scan):
            return None
        plain = ScanProblem.of(plan, step)
        return cls(plan, step, plain.operands if plain else tuple(whole_buffer(plan, x) for x in step.reads))


def is_linear(problem: KernelProblem) -> bool:
    return len(problem.node.inputs) > 1


def combiner_of(problem: KernelProblem) -> str:
    assert isinstance(problem.node.op, ops.Scan)
    return f"{problem.node.op.function.title()}<{compute_type(problem.node.dtype)}>"


@register
class ScanKernel(LineKernel):
    """An inclusive scan along each line, in one launch."""

    name: str = "scan"

    problem_type = FusedScanProblem
    header = "scan.cuh"
    member_names = SCAN_MEMBER_NAMES

    @classmethod
    def suits_a_thread_per_line(cls, problem: KernelProblem) -> bool:
        """Strided lines lie side by side, so a warp's loads coalesce if each thread has one."""
        shape, dim = problem.at_example(problem.node.shape), line_dim(problem)
        fills_the_gpu = math.prod(shape) >= _LINES_TO_FILL_AN_SM * problem.target.sm_count * shape[dim]
        return fills_the_gpu and not reads_along_lines(problem)

    def reason(self, problem: KernelProblem) -> str:
        return f"scan in one launch, with {problem.fused}" if problem.fused else "scan in one launch"

    def line_function(self, problem: KernelProblem) -> str:
        if is_linear(problem):
            return f"linear_scan_line<{compute_type(problem.node.dtype)}>"
        return f"scan_line<{combiner_of(problem)}>"

    def line_members(self, problem: KernelProblem, body: Body) -> list[str]:
        return (
            super().line_members(problem, body)
            if is_linear(problem)
            else scan_members(problem, body, "groups")
        )

    def output(self, problem: KernelProblem, accessors: Accessors, index: Index) -> str:
        addend = accessors.reader("addend", problem.operands[1], index)
        return f"{addend}\n{accessors.writer(problem.result, compute_type(problem.node.dtype), index)}"
