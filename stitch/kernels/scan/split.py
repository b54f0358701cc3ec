"""The scan of few long lines, such as the cumulative sum over a vocabulary."""

from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.lines import line_count, line_length
from stitch.kernels.scan.members import SCAN_MEMBER_NAMES, scan_members
from stitch.kernels.scan.scan import FusedScanProblem, combiner_of, is_linear

# One block scans a shorter line in the time of a second launch.
_SHORTEST_LINE = 8192
_BLOCKS_AN_SM, _MOST_PARTS = 4, 512


@register
class SplitScan(Kernel[FusedScanProblem]):
    """Up to `parts` blocks share a line. One kernel finds their totals, and a second scans from those."""

    name: str = "split_scan"
    parts: int

    problem_type = FusedScanProblem
    header = "scan/split.cuh"
    member_names = SCAN_MEMBER_NAMES

    @classmethod
    def supports(cls, problem: FusedScanProblem) -> bool:
        return super().supports(problem) and not is_linear(problem)

    @classmethod
    def candidates(cls, problem: FusedScanProblem) -> list[KernelCandidate]:
        lines, length = problem.at_example((line_count(problem), line_length(problem)))
        if length < _SHORTEST_LINE or not 0 < lines < 2 * problem.target.sm_count:
            return []
        parts = min(_BLOCKS_AN_SM * problem.target.sm_count // lines, _MOST_PARTS)
        return [KernelCandidate(cls(parts=parts), "latency", "fills the GPU with few lines", Priority.FIRST)]

    def reason(self, problem: FusedScanProblem) -> str:
        return "scan in two kernels, so that blocks share a line"

    def workspace(self, problem: FusedScanProblem) -> Size:
        return line_count(problem) * (self.parts * 8)

    def emit(self, problem: FusedScanProblem, body: Body) -> str:
        step_type = f"SplitScanStep<Body, {combiner_of(problem)}, {self.parts}>"
        return body.source([self.header], scan_members(problem, body, "lines"), step_type)
