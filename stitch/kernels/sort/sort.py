"""The description of a sort, and the kernel that takes any whole one."""

from typing import cast

from stitch.codegen.cpp import boolean
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size
from stitch.ir.symbolic.index import Index
from stitch.kernels.accessors import Accessors
from stitch.kernels.kernel import register
from stitch.kernels.lines import LineKernel, line_length
from stitch.kernels.problem import KernelProblem

# Up to this length, it is fastest to count the elements that come before each.
SHORT_LINE = ops.Argsort.ALWAYS_WHOLE


class SortProblem(KernelProblem):
    """The indices that sort the one operand, or the first `count` of each line."""

    op_type = ops.Argsort

    @property
    def op(self) -> ops.Argsort:
        return cast(ops.Argsort, self.node.op)

    @property
    def count(self) -> Size:
        return self.node.shape[self.op.dim]

    @property
    def is_whole(self) -> bool:
        return self.count == line_length(self)

    def highest(self, size: Size) -> int:
        return self.graph.bounds.interval(size)[1]


def slot_of(problem: KernelProblem, accessors: Accessors, index: Index) -> str:
    address = accessors.address(problem.result, index)
    return f"STITCH_DEVICE int64_t& slot({accessors.parameters}) const {{ return *({address}); }}"


@register
class SortKernel(LineKernel):
    """A bitonic sort of each line, in one launch and with no workspace."""

    name: str = "sort"

    problem_type = SortProblem
    header = "sort.cuh"

    @classmethod
    def supports(cls, problem: KernelProblem) -> bool:
        return super().supports(problem) and cast(SortProblem, problem).is_whole

    def line_function(self, problem: KernelProblem) -> str:
        assert isinstance(problem.node.op, ops.Argsort)
        return f"sort_line<{boolean(problem.node.op.descending)}>"

    def output(self, problem: KernelProblem, accessors: Accessors, index: Index) -> str:
        return slot_of(problem, accessors, index)
