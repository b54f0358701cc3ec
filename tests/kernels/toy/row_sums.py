"""A kernel from outside the package, as docs/kernels.md shows it. Importing this registers it."""

from pathlib import Path

from stitch.ir import ops
from stitch.ir.types import DType
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.scan.scan import ScanProblem


@register
class RowSums(Kernel[ScanProblem]):
    """Cumulative sums of short rows, with a thread for each row."""

    name: str = "row_sums"
    block_size: int

    problem_type = ScanProblem
    header = Path(__file__).with_suffix(".cuh")
    dtypes = (DType.FLOAT32,)
    member_names = ("rows", "x", "y")

    @classmethod
    def supports(cls, problem):
        x, y = problem.operands[0].layout, problem.result.layout
        is_dense = isinstance(x.shape[-1], int) and x.strides == y.strides == (x.shape[-1], 1)
        return super().supports(problem) and problem.node.op == ops.Scan("sum", 1) and is_dense

    @classmethod
    def candidates(cls, problem):
        return [KernelCandidate(cls(block_size=n), "latency", "needs no shuffles") for n in (64, 256)]

    def estimate(self, problem):
        return 1e-6 + 20e-9 * problem.node.shape[1]

    def emit(self, problem, body):
        (rows, length), x, y = problem.node.shape, problem.operands[0].layout, problem.result.layout
        members = [
            f"static constexpr int kLength = {length};",
            f"STITCH_INLINE int64_t rows() const {{ return {body.size(rows)}; }}",
            f"STITCH_INLINE const float* x() const {{ return {body.address(x)}; }}",
            f"STITCH_INLINE float* y() const {{ return {body.address(y)}; }}",
        ]
        return body.source([self.header], members, f"RowSums<Body, {self.block_size}>")
