"""The recurrent kernel on the tensor cores."""

import math
from typing import Self

from stitch.codegen.step_struct import Body
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size, evaluate_shape, product
from stitch.ir.traits import is_tf32
from stitch.kernels.kernel import KernelCandidate, Priority, register
from stitch.kernels.rnn.problem import RecurrentKernel, RecurrentProblem
from stitch.target.spec import Target

_MAX_HIDDEN = 256
_UNITS = (32, 16)
_MOST_SEQUENCES = 8
# Clusters cannot use every SM, as each has to lie in one GPC.
_USABLE_SHARE = 0.85


@register
class TensorRecurrent(RecurrentKernel):
    """A cluster takes `groups` of `sequences`, and each of its blocks `units` of the hidden state.

    Stacked layers run at once, as a wavefront, and tell each other how far they are every `sync_steps`.
    """

    name: str = "tensor_recurrent"
    units: int = 32
    sequences: int = _MOST_SEQUENCES
    groups: int = 1
    sync_steps: int = 4

    header = "rnn/sm90_tensor.cuh"
    features = ("clusters",)

    @classmethod
    def supports(cls, problem: RecurrentProblem) -> bool:
        return super().supports(problem) and _suits_tensor_cores(problem.graph, problem.target, problem.node)

    @classmethod
    def candidates(cls, problem: RecurrentProblem) -> list[KernelCandidate]:
        why = "several sequences share the weights, on the tensor cores"
        strategies = cls.for_stack(problem.graph, problem.target, problem.node, problem.op.layers)
        return [KernelCandidate(strategy, "latency", why, Priority.FIRST) for strategy in strategies]

    @classmethod
    def for_stack(cls, graph: Graph, target: Target, node: Node, layers: int) -> list[Self]:
        """The strategies for `layers` like `node`. A stack has none unless all its clusters run at once."""
        if not _suits_tensor_cores(graph, target, node):
            return []
        batch, hidden = _batch_and_hidden(graph, node)
        # A lone layer first tries half of the GPU, which leaves room for one that runs the other way.
        shares = (_USABLE_SHARE / 2, _USABLE_SHARE) if layers == 1 else (_USABLE_SHARE,)
        found = []
        for share in shares:
            for units in _UNITS:
                clusters = int(share * target.sm_count) // (math.ceil(hidden / units) * (2 * layers - 1))
                each = math.ceil(max(1, batch) / clusters) if clusters else math.inf
                found += [
                    cls(units=units, sequences=math.ceil(each / groups), groups=groups)
                    for groups in (1, 2)
                    if groups <= each <= _MOST_SEQUENCES * groups
                ]
        return found if found or layers > 1 else [cls(groups=2)]

    def workspace(self, problem: RecurrentProblem) -> Size:
        """A stack's later projections, and a counter for as many blocks as any strategy has."""
        projected, layers = problem.operands[0].shape, problem.op.layers
        counters = 2 * layers * projected[1] * (_MAX_HIDDEN // min(_UNITS))
        return 4 * ((layers - 1) * product(projected) + counters) if layers > 1 else 0

    def emit(self, problem: RecurrentProblem, body: Body) -> str:
        settings = f"{self.units}, {self.sequences}, {self.groups}, {self.sync_steps}"
        return body.source(
            [self.header], self.members(problem, body), f"sm90::TensorRecurrent<Body, {settings}>"
        )


def _batch_and_hidden(graph: Graph, node: Node) -> tuple[int, ...]:
    return evaluate_shape((node.shape[1], graph.operands(node)[2].shape[1]), graph.example_sizes)


def _suits_tensor_cores(graph: Graph, target: Target, node: Node) -> bool:
    is_narrow_type = node.dtype.is_half or is_tf32(graph, node)
    return target.has("clusters") and is_narrow_type and _batch_and_hidden(graph, node)[1] <= _MAX_HIDDEN
