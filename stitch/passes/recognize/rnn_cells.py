"""The patterns of one step of a recurrent layer that a model has written out, or called as a cell."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import Match, Pattern, capture, pointwise, view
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


def _chunks(name: str, count: int) -> list[Pattern]:
    """The parts of `matrix.chunk(count, dim=1)`, with the matrix captured as `name`."""

    def is_chunk(position: int, part: Node, found: Match) -> bool:
        (row, col), (rows, width) = axes(part.shape), part.shape
        return part.op == ops.View((row, col + position * width)) and found[name].shape == (
            rows,
            count * width,
        )

    return [view(capture(name)).where(partial(is_chunk, position)) for position in range(count)]


_sigmoid, _tanh = partial(pointwise, "sigmoid"), partial(pointwise, "tanh")


def _lstm() -> Pattern:
    i, f, g, o = _chunks("gates", 4)
    c = _sigmoid(f) * capture("before") + _sigmoid(i) * _tanh(g)
    return _sigmoid(o) * _tanh(c.named("c"))


def _gru() -> Pattern:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = _chunks("gates", 3), _chunks("recalled", 3)
    new = _tanh(x_new + _sigmoid(x_reset + h_reset) * h_new)
    return new.named("new") + _sigmoid(x_update + h_update) * (capture("before") - capture("new"))


_LSTM, _GRU = _lstm(), _gru()


def read_cell(graph: Graph, h: Node) -> Cell | None:
    """The cell whose new hidden state is `h`, if there is one."""
    if len(h.shape) != 2 or not h.dtype.is_float or not isinstance(h.shape[1], int):
        return None
    for kind in ("tanh", "relu"):
        if h.op == ops.Pointwise(kind):
            return Cell(kind, (h,), graph[h.inputs[0]])
    if found := _LSTM.match(graph, h):
        return Cell("lstm", (h, found["c"]), found["gates"], found["before"])
    if found := _GRU.match(graph, h):
        return Cell("gru", (h,), found["gates"], found["before"], found["recalled"])
    return None
