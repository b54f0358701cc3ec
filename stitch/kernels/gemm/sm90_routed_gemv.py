"""The GEMV of a mixture of experts, for a step of decoding."""

from collections.abc import Iterator

from stitch.codegen.cpp import boolean
from stitch.kernels.gemm.routed_kernel import RoutedGemmProblem, RoutedKernel
from stitch.kernels.kernel import KernelCandidate, register
from stitch.schedule.roofline import chosen_groups

_WIDTHS = (64, 32, 16)
# Its output and its barrier.
_OTHER_BYTES = 512


@register
class RoutedGemv(RoutedKernel):
    """A block for `tile_n` columns of one row. If `early`, it asks for its weights before the PDL wait."""

    name: str = "routed_gemv"
    tile_n: int
    early: bool = False

    header = "gemm/sm90_routed_gemv.cuh"

    @classmethod
    def supports(cls, problem: RoutedGemmProblem) -> bool:
        weights = problem.operands[1]
        return super().supports(problem) and weights.layout.strides[2] == weights.shape[1]

    @classmethod
    def candidates(cls, problem: RoutedGemmProblem) -> Iterator[KernelCandidate]:
        """The widest tiles that leave room for several blocks, so that some load while others compute."""
        (m, _, k, n), limits = problem.sizes, problem.target.limits
        window = problem.step.epilogue.column_window
        widths = [x for x in _WIDTHS if n % x == 0 and x % window == 0 and m <= problem.most_unsorted]
        for blocks in (4, 3, 2):
            room = limits.shared_bytes_each(blocks) - _OTHER_BYTES
            if tile_n := next((x for x in widths if 2 * (x + 1) * k <= room), None):
                strategy = cls(tile_n=tile_n, early=problem.follows_another)
                yield KernelCandidate(strategy, "latency", "loads while the kernel before it ends")

    def estimate(self, problem: RoutedGemmProblem) -> float:
        m, groups, k, n = problem.sizes
        return 2 * chosen_groups(m, groups) * n * k / problem.target.bandwidth

    def step_type(self, problem: RoutedGemmProblem) -> str:
        k = problem.sizes[2]
        return f"sm90::RoutedGemv<Body, {k}, {self.tile_n}, {boolean(self.early)}>"
