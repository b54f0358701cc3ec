"""The sort of short lines, such as a router's scores."""

from stitch.codegen.cpp import boolean, power_of_two
from stitch.ir import ops
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.kernels.lines import line_dim
from stitch.kernels.problem import KernelProblem
from stitch.kernels.sort.sort import SHORT_LINE, SortKernel


@register
class ShortSort(SortKernel):
    """A thread for each element, which counts those that come before it."""

    name: str = "short_sort"

    header = "sort/short.cuh"

    @classmethod
    def supports(cls, problem: KernelProblem) -> bool:
        return (
            super().supports(problem) and problem.operands[0].bits <= 32 and _longest(problem) <= SHORT_LINE
        )

    @classmethod
    def candidates(cls, problem: KernelProblem) -> list[KernelCandidate]:
        threads = power_of_two(_longest(problem))
        strategy = cls(threads_per_row=threads, block_size=max(threads, 128))
        return [KernelCandidate(strategy, "latency", "has one barrier", Priority.FIRST)]

    @classmethod
    def safest(cls, problem: KernelProblem) -> None:  # type: ignore[override]
        return None

    def line_function(self, problem: KernelProblem) -> str:
        assert isinstance(problem.node.op, ops.Argsort)
        return f"rank_line<{boolean(problem.node.op.descending)}>"


def _longest(problem: KernelProblem) -> int:
    return problem.graph.bounds.interval(problem.node.shape[line_dim(problem)])[1]
