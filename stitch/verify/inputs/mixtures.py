"""Weights with which only one router of a deep mixture of experts decides anything."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from stitch.frontend.capture import key_of
from stitch.ir import ops
from stitch.ir.access import ancestors, is_plain_view
from stitch.ir.choices import discrete_choices
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.reference import addressing
from stitch.verify import structure
from stitch.verify.numerics.choices import line_length


@dataclass(frozen=True)
class Mixture:
    """The experts that a `choice` chooses among.

    Each of the `stacks` is a weight and its views, of which the last has an expert for each index of its
    first dimension. Each of the `lists` has a weight for each expert.
    """

    choice: str
    stacks: list[list[Node]]
    lists: list[list[str]]

    @property
    def weights(self) -> set[str]:
        return {stack[0].name for stack in self.stacks}.union(*self.lists)

    def experts(self, weights: Mapping[str, Tensor]) -> Iterator[Sequence[Tensor]]:
        """For each kind of weight, every expert's. They share the memory of `weights`."""
        for weight, *views in self.stacks:
            values = weights[weight.name]
            for view in views:
                assert isinstance(view.op, ops.View)
                values = addressing.view(values, evaluate_shape(view.shape, {}), view.op.index, None)
            if all(values.stride()):
                yield values.unbind()
        yield from ([weights[name] for name in names] for names in self.lists)


def find_mixtures(graph: Graph, drawn: Collection[str], sizes: Mapping[str, int]) -> list[Mixture]:
    """The choices that have experts among the `drawn` weights: as many as it has scores, before the next."""
    choices = graph.analysis(discrete_choices)
    seen, found = ancestors(graph, choices[:1]), []
    for number, choice in enumerate(choices):
        following = ancestors(graph, choices[number + 1 : number + 2] or graph.results, seen) - seen
        seen |= following
        count = line_length(graph, graph[choice], sizes)
        nodes = [node for node in graph.nodes if node.name in following]
        stacks = [x for node in nodes if (x := _stack(graph, node, count)) and x[0].name in drawn]
        alike = defaultdict(list)
        for node in (x for x in nodes if x.name in drawn):
            alike[re.sub(r"\d+", "", key_of(node)), node.shape].append(node.name)
        lists = [names for names in alike.values() if len(names) >= count > 1]
        if stacks or lists:
            found.append(Mixture(choice, stacks, lists))
    return found


def isolated(
    mixtures: Sequence[Mixture], live: Mixture, weights: Mapping[str, Tensor], gain: float
) -> dict[str, Tensor]:
    """The experts' weights, those of `live` times `gain`, and in every other mixture all like its first."""
    changed = {name: weights[name].clone() for name in set().union(*(x.weights for x in mixtures))}
    for mixture in mixtures:
        for experts in mixture.experts(changed):
            for expert in experts:
                expert.copy_(expert * gain if mixture is live else experts[0])
    return changed


def _stack(graph: Graph, node: Node, count: int) -> list[Node] | None:
    """The way from a weight to `node`, if that is the first on it to have `count` experts."""
    way = [node]
    while is_plain_view(way[0]):
        way.insert(0, graph[way[0].inputs[0]])
    is_static = all(isinstance(extent, int) for x in way for extent in x.shape)
    if not is_static or [x for x in way if x.shape[:1] == (count,)] != [node]:
        return None
    # A plain matrix with a row for each expert is the next router's.
    is_multiplied = any(isinstance(user.op, ops.MatmulLike) for user, _ in structure.uses(graph, node.name))
    return way if len(node.shape) > 1 + is_multiplied else None
