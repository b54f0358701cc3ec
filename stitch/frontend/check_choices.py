"""Lets the capture's check follow the module's own discrete choices, such as those of its routers.

A near tie can fall one way in the module and the other in its graph, and all that follows then differs.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from stitch.ir import ops
from stitch.ir.choices import discrete_choices
from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.reference import interpreter

_RANKINGS = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min")
_MOST_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class GivenChoices:
    """A `graph` that takes its choices as the `sources`. It also gives what the module's `scores` were."""

    graph: Graph
    sources: dict[str, Tensor]
    scores: list[Tensor]


class RankedScores(TorchFunctionMode):
    """Notes the floats that a call of a module ranks, if its `graph` has choices."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self._choices = graph, [graph[name] for name in graph.analysis(discrete_choices)]
        self._seen: list[Tensor] = []
        self._latest: Tensor | None = None

    def watching(self) -> AbstractContextManager[object]:
        return self if self._choices else nullcontext()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # A stable `topk` sorts its scores once more.
        if args and getattr(func, "__name__", "") in _RANKINGS and args[0] is not self._latest:
            # A plain `max` gives no places.
            gives_places = isinstance(result, tuple) or not result.is_floating_point()
            if gives_places and args[0].is_floating_point() and args[0].numel() <= _MOST_ELEMENTS:
                self._latest = args[0]
                self._seen.append(args[0].clone())
        return result

    def given(self, sizes: Mapping[str, int]) -> GivenChoices | None:
        """None unless the call ranked, in the graph's order, a tensor like the scores of each choice."""
        graph, seen, sources, scores = self._graph, iter(self._seen), dict[str, Tensor](), []
        for choice in self._choices:
            (operand,) = graph.operands(choice)
            like = (evaluate_shape(operand.shape, sizes), operand.dtype.as_torch)
            if (ranked := next((x for x in seen if (x.shape, x.dtype) == like), None)) is None:
                return None
            scores.append(ranked)
            sources |= interpreter.run_nodes(
                graph, [choice.name], {operand.name: ranked}, [choice.name], sizes
            )
        inputs = {
            x.name: replace(x, op=ops.Input(len(graph.inputs) + n), inputs=())
            for n, x in enumerate(self._choices)
        }
        nodes = tuple(inputs.get(node.name, node) for node in graph.nodes)
        outputs = (*graph.outputs, *(choice.inputs[0] for choice in self._choices))
        return GivenChoices(replace(graph, nodes=nodes, outputs=outputs), sources, scores) if scores else None
