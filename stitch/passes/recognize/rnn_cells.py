"""Reads one step of a recurrent layer that a model has written out, or called as a cell."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size
from stitch.ir.symbolic.index import axes


@dataclass(frozen=True)
class Cell:
    """A step that gives `state`: `h`, and for an LSTM `c`. `gates` is what its nonlinearities take.

    `before` is as much of the earlier state as is read outside the matmul. A GRU has `recalled`, its
    projection of that state, apart from `gates`.
    """

    kind: Literal["tanh", "relu", "gru", "lstm"]
    state: tuple[Node, ...]
    gates: Node
    before: Node | None = None
    recalled: Node | None = None


def read_cell(graph: Graph, h: Node) -> Cell | None:
    if len(h.shape) != 2 or not h.dtype.is_float or not isinstance(h.shape[1], int):
        return None
    for kind in ("tanh", "relu"):
        if h.op == ops.Pointwise(kind):
            return Cell(kind, (h,), graph[h.inputs[0]])
    return next(_lstm(graph, h), None) or next(_gru(graph, h), None)


def _either_way(graph: Graph, node: Node, function: ops.PointwiseFunction) -> list[list[Node]]:
    return [graph.operands(node), graph.operands(node)[::-1]] if node.op == ops.Pointwise(function) else []


def _argument(graph: Graph, node: Node | None, function: ops.PointwiseFunction) -> Node | None:
    return graph[node.inputs[0]] if node and node.op == ops.Pointwise(function) else None


def _whole(graph: Graph, part: Node | None, position: int, count: int) -> Node | None:
    """The matrix of whose `count` runs of columns `part` is the one at `position`."""
    if part is None or not isinstance(part.op, ops.View):
        return None
    (row, col), (whole,) = axes(part.shape), graph.operands(part)
    width: Size = part.shape[1]
    is_run = part.op == ops.View((row, col + position * width))
    return whole if is_run and whole.shape == (part.shape[0], count * width) else None


def _lstm(graph: Graph, h: Node) -> Iterator[Cell]:
    def gates_of(node: Node, position: int) -> Node | None:
        return _whole(graph, _argument(graph, node, "tanh" if position == 2 else "sigmoid"), position, 4)

    for emit, squashed in _either_way(graph, h, "mul"):
        gates, c = gates_of(emit, 3), _argument(graph, squashed, "tanh")
        if gates is None or c is None:
            continue
        for kept, admitted in _either_way(graph, c, "add"):
            if any(gates_of(a, 0) is gates_of(b, 2) is gates for a, b in _either_way(graph, admitted, "mul")):
                for keep, before in _either_way(graph, kept, "mul"):
                    if gates_of(keep, 1) is gates:
                        yield Cell("lstm", (h, c), gates, before)


def _gru(graph: Graph, h: Node) -> Iterator[Cell]:
    """In the form `new + update * (before - new)`."""

    def is_gate(node: Node, position: int, gates: Node, recalled: Node) -> bool:
        total = _argument(graph, node, "sigmoid")
        pairs = _either_way(graph, total, "add") if total else []
        return any(
            _whole(graph, a, position, 3) is gates and _whole(graph, b, position, 3) is recalled
            for a, b in pairs
        )

    for new, change in _either_way(graph, h, "add"):
        total = _argument(graph, new, "tanh")
        for update, difference in _either_way(graph, change, "mul"):
            if total is None or difference.op != ops.Pointwise("sub") or difference.inputs[1] != new.name:
                continue
            for from_input, gated in _either_way(graph, total, "add"):
                for reset, from_state in _either_way(graph, gated, "mul"):
                    gates, recalled = _whole(graph, from_input, 2, 3), _whole(graph, from_state, 2, 3)
                    if (
                        gates
                        and recalled
                        and all(is_gate(x, n, gates, recalled) for n, x in enumerate((reset, update)))
                    ):
                        yield Cell("gru", (h,), gates, graph[difference.inputs[0]], recalled)
