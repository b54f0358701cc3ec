"""The sort kernel."""

from stitch.codegen.cpp import boolean
from stitch.ir import ops
from stitch.ir.symbolic.index import Index
from stitch.kernels.accessors import Accessors
from stitch.kernels.kernel import register
from stitch.kernels.lines import LineKernel
from stitch.kernels.problem import KernelProblem


class SortProblem(KernelProblem):
    """The indices that sort the one operand."""

    op_type = ops.Argsort


@register
class SortKernel(LineKernel):
    """A stable argsort of each line, in one launch."""

    name: str = "sort"

    problem_type = SortProblem
    header = "sort.cuh"

    def line_function(self, problem: KernelProblem) -> str:
        assert isinstance(problem.node.op, ops.Argsort)
        return f"sort_line<{boolean(problem.node.op.descending)}>"

    def output(self, problem: KernelProblem, accessors: Accessors, index: Index) -> str:
        address = accessors.address(problem.result, index)
        return f"STITCH_DEVICE int64_t& slot({accessors.parameters}) const {{ return *({address}); }}"
