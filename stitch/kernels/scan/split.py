"""The scan of few long lines, such as the cumulative sum over a vocabulary."""

from stitch.codegen.cpp import compute_type
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.lines import LineAccess, line_count, line_length
from stitch.kernels.scan.scan import ScanProblem, combiner_of

# One block scans a shorter line in the time of a second launch.
_SHORTEST_LINE = 8192
_BLOCKS_AN_SM, _MOST_PARTS = 4, 512


@register
class SplitScan(Kernel[ScanProblem]):
    """Up to `parts` blocks share a line. One kernel finds their totals, and a second scans from those."""

    name: str = "split_scan"
    parts: int

    problem_type = ScanProblem
    header = "scan/split.cuh"
    member_names = ("lines", "length", "read", "write")

    @classmethod
    def supports(cls, problem: ScanProblem) -> bool:
        return super().supports(problem) and len(problem.operands) == 1

    @classmethod
    def candidates(cls, problem: ScanProblem) -> list[KernelCandidate]:
        lines, length = problem.at_example((line_count(problem), line_length(problem)))
        if length < _SHORTEST_LINE or not 0 < lines < 2 * problem.target.sm_count:
            return []
        parts = min(_BLOCKS_AN_SM * problem.target.sm_count // lines, _MOST_PARTS)
        return [KernelCandidate(cls(parts=parts), "latency", "fills the GPU with few lines", Priority.FIRST)]

    def reason(self, problem: ScanProblem) -> str:
        return "scan in two kernels, so that blocks share a line"

    def workspace(self, problem: ScanProblem) -> Size:
        return line_count(problem) * (self.parts * 8)

    def emit(self, problem: ScanProblem, body: Body) -> str:
        access = LineAccess(problem, body)
        writer = access.accessors.writer(problem.result, compute_type(problem.node.dtype), access.index)
        step_type = f"SplitScanStep<Body, {combiner_of(problem)}, {self.parts}>"
        return body.source([self.header], [*access.members("lines"), writer], step_type)
