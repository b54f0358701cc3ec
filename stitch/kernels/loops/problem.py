"""A step with no heavy op, as the kernels of loop nests see it."""

from functools import cached_property
from typing import Self

from stitch.ir.symbolic.expr import Size
from stitch.kernels.problem import KernelProblem
from stitch.schedule.access_patterns import writes_transposed
from stitch.schedule.operands import whole_buffer
from stitch.schedule.plan import FusedPlan, FusedStep, LoopNest


class LoopNestProblem(KernelProblem):
    """A step with no heavy op: `rows` by `cols` iterations, with any reductions over the columns.

    The operands are the buffers that it reads.
    """

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        if plan.heavy_op(step) or step.members:
            return None
        return cls(plan, step, tuple(whole_buffer(plan, name) for name in step.reads))

    @property
    def domain(self) -> LoopNest:
        return self.step.loop_nest

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """The rows and columns at the example sizes."""
        return self.at_example((self.domain.rows, self.domain.cols))

    @property
    def contiguous_extent(self) -> Size:
        """The extent that vectors divide."""
        return {"rows": self.domain.rows, "cols": self.domain.cols, "none": 1}[self.domain.contiguous]

    @cached_property
    def narrowest(self) -> int:
        """The bytes of the smallest element that it reads or writes."""
        return min(self.graph[name].dtype.itemsize for name in (*self.step.reads, *self.step.writes))

    @property
    def writes_rows(self) -> bool:
        """Whether it writes an element for each point, as a norm does."""
        points = self.domain.rows * self.domain.cols
        return any(self.graph[name].type.numel == points for name in self.step.writes)

    @cached_property
    def transposes(self) -> bool:
        return writes_transposed(self.plan, self.step)

    @property
    def gpu_threads(self) -> int:
        """How many threads fill the GPU."""
        return self.target.limits.threads * self.target.sm_count
