"""A loop nest whose long rows are each shared by a cluster of blocks."""

from stitch.codegen.cpp import widest_vector
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import reach
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.loops.nest import ThreadMapping, nest_members
from stitch.kernels.loops.problem import LoopNestProblem
from stitch.schedule.access_patterns import adjacent_columns
from stitch.target.cluster_rows import ClusterMapping, LongRows, fits_on_chip, rank_cluster_mappings

_MAPPINGS_TRIED = 3


@register
class ClusterLoops(Kernel[LoopNestProblem]):
    """A `cluster` of blocks takes `rows_per_block` rows, and exchanges their totals through shared memory."""

    name: str = "cluster_loops"
    vector_width: int
    rows_per_block: int
    block_size: int
    cluster: int

    problem_type = LoopNestProblem
    header = "loops/cluster.cuh"
    features = ("clusters",)

    @property
    def mapping(self) -> ClusterMapping:
        return ClusterMapping(self.vector_width, self.rows_per_block, self.block_size, self.cluster)

    @classmethod
    def supports(cls, problem: LoopNestProblem) -> bool:
        reduces = any(isinstance(problem.graph[name].op, ops.Reduce) for name in problem.domain.indices)
        return super().supports(problem) and reduces

    @classmethod
    def candidates(cls, problem: LoopNestProblem) -> list[KernelCandidate]:
        """Only rows of a static length stay in registers. A scatter is left to the kernel for histograms."""
        scatters = any(isinstance(problem.graph[name].op, ops.Scatter) for name in problem.step.writes)
        if scatters or problem.domain.contiguous == "none" or not isinstance(problem.domain.cols, int):
            return []
        sizes = long_rows(problem)
        gains = _takes_two_passes(problem) or not sizes.across or fits_on_chip(sizes.nbytes, problem.target)
        priority = Priority.FIRST if gains and sizes.suits_a_cluster(problem.target) else Priority.EARLY
        return [
            KernelCandidate(cls(**x._asdict()), "memory", f"{x.cluster} blocks share each row", priority)
            for x in rank_cluster_mappings(sizes, problem.target)[:_MAPPINGS_TRIED]
        ]

    def reason(self, problem: LoopNestProblem) -> str:
        return f"{problem.fused} in one kernel, whose rows a cluster holds in registers"

    def emit(self, problem: LoopNestProblem, body: Body) -> str:
        mapping = ThreadMapping(self.vector_width, self.mapping.threads_per_row, self.block_size)
        threads = f"ClusterRowGroup<kBlock, {self.rows_per_block}, {self.cluster}>"
        resident = self.mapping.resident(long_rows(problem), problem.target)
        members = nest_members(body, mapping, threads=threads)
        return body.source([self.header], members, f"ClusterLoopsStep<Body, {resident}>")


def _takes_two_passes(problem: LoopNestProblem) -> bool:
    """Whether a thread needs its elements again after a reduction. Partial statistics do not."""
    graph = problem.graph
    reductions = [x for x in map(graph.__getitem__, problem.domain.indices) if isinstance(x.op, ops.Reduce)]
    terms, _ = reach(graph, [x.inputs[0] for x in reductions], problem.step.reads.__contains__)
    return problem.writes_rows or any(x.name in terms for x in reductions)


def long_rows(problem: LoopNestProblem) -> LongRows:
    nest, (rows, cols) = problem.domain, problem.extents
    across = nest.contiguous != "cols"
    run = (
        widest_vector([problem.contiguous_extent], 16)
        if across
        else adjacent_columns(problem.plan, problem.step)
    )
    members = [problem.graph[name] for name in nest.indices]
    rereads = sum(isinstance(x.op, ops.Reduce) or x.type.numel != nest.rows for x in members) > 1
    return LongRows(rows, cols, run, across, problem.narrowest, rereads)
