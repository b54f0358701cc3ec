"""Where an integer result may differ from the reference's, because the floats that decide it are tied."""

import math
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.reference import interpreter

# Gives a float node's float64 values, and how far honest arithmetic may move one of them.
Deciders = Callable[[str], tuple[Tensor, float]]


def tied(
    graph: Graph,
    name: str,
    got: Tensor,
    exact: Tensor,
    sizes: Mapping[str, int],
    deciders: Deciders,
    given: Collection[str],
) -> Tensor:
    """True where `got` is as good an answer as `exact` for the argmax, sort, comparison or cast `name`.

    What was `given` is not decided again.
    """
    views: list[str] = []
    node = graph[name]
    while node.name not in given and _shows_integers(graph, node):
        views.insert(0, node.name)
        node = graph[node.inputs[0]]
    if node.name in given or not node.inputs or not graph[node.inputs[0]].dtype.is_float:
        return torch.zeros_like(exact, dtype=torch.bool)
    places = _places(graph, node, views, sizes, exact.device)
    values, slack = deciders(node.inputs[0])
    match node.op:
        case ops.Reduce(function="argmax" | "argmin", dims=dims):
            rows = values.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
            return _equally_good(rows.reshape(-1, rows.shape[-1]), places, got, exact, slack)
        case ops.Argsort(dim=dim):
            length, inner = values.shape[dim], math.prod(values.shape[dim + 1 :])
            row = places // (evaluate_shape(node.shape, sizes)[dim] * inner) * inner + places % inner
            return _equally_good(values.movedim(dim, -1).reshape(-1, length), row, got, exact, slack)
        case ops.Pointwise():
            right, right_slack = deciders(node.inputs[1])
            return (values - right).abs().flatten()[places] < slack + right_slack
        case ops.Cast():
            near_whole = (values - values.round()).abs().flatten()[places] < slack
            return near_whole & ((got.long() - exact.long()).abs() == 1)
    return torch.zeros_like(exact, dtype=torch.bool)


def _shows_integers(graph: Graph, node: Node) -> bool:
    return isinstance(node.op, ops.View | ops.Cast) and not graph[node.inputs[0]].dtype.is_float


def _places(
    graph: Graph, node: Node, views: list[str], sizes: Mapping[str, int], device: torch.device
) -> Tensor:
    """For each element of the last view, its row-major place in `node`."""
    shape = evaluate_shape(node.shape, sizes)
    places = torch.arange(math.prod(shape), device=device).reshape(shape)
    for view in map(graph.__getitem__, views):
        if isinstance(view.op, ops.View):
            shown = interpreter.run_nodes(graph, [view.name], {view.inputs[0]: places}, [view.name], sizes)
            places = shown[view.name].long().clamp(0, math.prod(shape) - 1)
    return places


def _equally_good(rows: Tensor, row: Tensor, got: Tensor, exact: Tensor, slack: float) -> Tensor:
    chosen = got.long().clamp(0, rows.shape[1] - 1)
    mine, best = rows[row, chosen], rows[row, exact.long()]
    return (chosen == got) & ((mine == best) | ((mine - best).abs() <= 2 * slack))
