"""The interpreter with the other rule for exact ties: a sort, an argmax or an argmin takes the last first."""

import math
from collections.abc import Iterable, Mapping

from torch import Tensor

from stitch.ir import ops
from stitch.ir.choices import discrete_choices
from stitch.ir.graph import Graph, Node
from stitch.reference import interpreter


def ranked_dims(choice: Node) -> tuple[int, ...]:
    assert isinstance(choice.op, ops.Argsort | ops.Reduce)
    return (choice.op.dim,) if isinstance(choice.op, ops.Argsort) else tuple(choice.op.dims)


class _LastOfEquals(interpreter.Evaluator):
    def _compute(self, node: Node, shape: tuple[int, ...], operands: list[Tensor]) -> Tensor:
        if node.name not in self.graph.analysis(discrete_choices):
            return super()._compute(node, shape, operands)
        (scores,), dims = operands, ranked_dims(node)
        last = math.prod(scores.shape[dim] for dim in dims) - 1
        return last - super()._compute(node, shape, [scores.flip(dims)])


def run_nodes(
    graph: Graph,
    nodes: Iterable[str],
    values: Mapping[str, Tensor],
    wanted: Iterable[str],
    sizes: Mapping[str, int],
) -> dict[str, Tensor]:
    """As `interpreter.run_nodes`, in the nodes' own types."""
    evaluator = _LastOfEquals(graph, sizes, interpreter.device_of(values), exact=False, tf32=False)
    return interpreter.run_with(evaluator, nodes, values, wanted)
