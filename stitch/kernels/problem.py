"""What a kernel is told about a step."""

from dataclasses import dataclass
from typing import ClassVar, Self

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, evaluate_shape
from stitch.schedule.operands import Operand, heavy_op_of, heavy_operands, whole_buffer
from stitch.schedule.plan import FusedPlan, FusedStep
from stitch.target.spec import Target


@dataclass(frozen=True)
class KernelProblem:
    """A step, as one family of kernels sees it. Each family has a subclass, which names the `operands`."""

    # The heavy op of the family's steps.
    op_type: ClassVar[type]
    # How many of the candidates that compete by their estimates are worth timing. None is all of them.
    shortlist: ClassVar[int | None] = None

    plan: FusedPlan
    step: FusedStep
    operands: tuple[Operand, ...]

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        """The description of `step`, or None if the step is not of this family."""
        node = plan.heavy_op(step)
        if node is None or not isinstance(node.op, cls.op_type):
            return None
        return cls(plan, step, heavy_operands(plan, step))

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @property
    def target(self) -> Target:
        return self.plan.target

    @property
    def node(self) -> Node:
        """The step's heavy op."""
        return heavy_op_of(self.plan, self.step)

    @property
    def result(self) -> Operand:
        """Where the heavy op's result goes, if the step stores it."""
        return whole_buffer(self.plan, self.node.name)

    @property
    def fused(self) -> str:
        """The step's arithmetic apart from its heavy op, in words, such as "add, relu"."""
        heavy_op = self.plan.heavy_op(self.step)
        work = (node.op for name in self.step.nodes if (node := self.graph[name]) is not heavy_op)
        shown = (op for op in work if not isinstance(op, ops.View | ops.Full | ops.Iota | ops.Cast))
        return ", ".join(dict.fromkeys(getattr(op, "function", op.kind) for op in shown))

    def at_example(self, shape: Shape) -> tuple[int, ...]:
        """`shape` at the sizes that the plan is tuned for."""
        return evaluate_shape(shape, self.graph.example_sizes)
