"""A loop nest that scatters into few bins, which it first combines in shared memory."""

from stitch.codegen.cpp import compute_type
from stitch.codegen.step_struct import Body, last_offset
from stitch.ir import ops
from stitch.ir.access import work_shape
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, product
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.loops.mappings import mappings
from stitch.kernels.loops.nest import ThreadMapping, nest_members
from stitch.kernels.loops.problem import LoopNestProblem

# Static shared memory ends at 48 KB, and the nest's own reductions and transposes take some.
_MOST_BYTES = 32 * 1024
# With fewer updates for each bin, global atomics seldom collide.
_UPDATES_PER_BIN = 64
_BLOCK_SIZE, _THREADS_PER_SM = 512, 1536


@register
class Histogram(Kernel[LoopNestProblem]):
    """Resident blocks go round the nest, as `Loops` maps it. Each holds `copies` of the bins."""

    name: str = "histogram"
    vector_width: int
    threads_per_row: int
    block_size: int
    copies: int

    problem_type = LoopNestProblem
    header = "histogram.cuh"
    member_names = ("bins", "result")

    @classmethod
    def supports(cls, problem: LoopNestProblem) -> bool:
        return super().supports(problem) and _most_copies(problem) > 0

    @classmethod
    def candidates(cls, problem: LoopNestProblem) -> list[KernelCandidate]:
        (scatter,), most = _scatters(problem), _most_copies(problem)
        updates, bins = problem.at_example(
            (product(work_shape(problem.graph, scatter)), _bins(problem, scatter))
        )
        if updates < _UPDATES_PER_BIN * bins:
            return []
        found = []
        for mapping, helps, why in [x for x in mappings(problem) if x.mapping.windows == 1][:3]:
            threads = mapping.threads_per_row
            block = threads * max(1, _BLOCK_SIZE // threads)
            strategy = cls(
                vector_width=mapping.vector_width, threads_per_row=threads, block_size=block, copies=most
            )
            found.append(KernelCandidate(strategy, helps, why, Priority.FIRST))
        single = found[0].strategy.model_copy(update={"copies": 1})
        return [*found, KernelCandidate(single, "latency", "one copy to clear and add up", Priority.FIRST)]

    def reason(self, problem: LoopNestProblem) -> str:
        return f"{problem.fused} in one kernel, whose bins are in shared memory"

    def emit(self, problem: LoopNestProblem, body: Body) -> str:
        (scatter,) = _scatters(problem)
        assert isinstance(scatter.op, ops.Scatter) and scatter.op.combine
        mapping = ThreadMapping(self.vector_width, self.threads_per_row, self.block_size, 1)
        members = [
            f"using Combiner = {scatter.op.combine.title()}<{compute_type(scatter.dtype)}>;",
            f"static constexpr int kBins = {_bins(problem, scatter)}, kCopies = {self.copies};",
            "Combiner::Value* bins = nullptr;",
            f"STITCH_INLINE auto* result() const {{ return {body.pointers[scatter.name]}; }}",
            *nest_members(body, mapping, shared_bins="bins"),
        ]
        blocks = max(1, _THREADS_PER_SM // self.block_size)
        return body.source([self.header], members, f"HistogramStep<Body, {blocks}>")


def _scatters(problem: LoopNestProblem) -> list[Node]:
    written = (problem.graph[name] for name in problem.step.writes)
    return [node for node in written if isinstance(node.op, ops.Scatter) and node.op.combine]


def _bins(problem: LoopNestProblem, scatter: Node) -> Size:
    """How many elements the result spans. A part of a concatenation has gaps, which are never updated."""
    return 1 + last_offset(problem.plan, scatter.name)


def _most_copies(problem: LoopNestProblem) -> int:
    """How many copies of the bins fit, as a power of two up to a warp's lanes. 0 if this is no histogram."""
    scatters = _scatters(problem)
    if len(scatters) != 1 or not isinstance(bins := _bins(problem, scatters[0]), int):
        return 0
    fitting = _MOST_BYTES // (max(bins, 1) * max(4, scatters[0].dtype.itemsize))
    return min(32, 1 << fitting.bit_length() >> 1)
