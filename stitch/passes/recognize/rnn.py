"""Rolls up a loop over time that capture unrolled, into a `Recurrent` between two large matmuls.

for t: h = cell(x[t] @ w_ih + h @ w_hh + b)  ->  Recurrent(cell)(x @ w_ih + b, h0, w_hh)
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size
from stitch.ir.symbolic.index import axes
from stitch.passes.idioms import ROW_VECTOR
from stitch.passes.recognize.rnn_cells import Cell, read_cell
from stitch.passes.recognize.rnn_stacking import Stacker, project_steps
from stitch.passes.recognize.rolling import roll_all, with_loop_rolled

_MIN_STEPS = 4
# A wider layer's weights do not stay on chip, and a matmul a step is the faster way.
_MAX_HIDDEN = 256
_MAX_TERMS = 8


@dataclass(frozen=True)
class _Step:
    """A cell, with the sum that reads the earlier `h` taken apart.

    That sum is the `addends` plus `parts`, side by side, times `weight`. `h` is the part at `place`.
    """

    cell: Cell
    addends: tuple[Node, ...]
    parts: tuple[Node, ...]
    place: int
    weight: Node

    @property
    def before(self) -> tuple[Node, ...]:
        h, c = self.parts[self.place], self.cell.before
        return (h, c) if c and self.cell.kind == "lstm" else (h,)

    @property
    def inputs(self) -> tuple[Node, ...]:
        """What it reads apart from the state and the weight."""
        return (*self.addends, *self.other_parts, *([self.cell.gates] if self.cell.recalled else []))

    @property
    def other_parts(self) -> tuple[Node, ...]:
        return (*self.parts[: self.place], *self.parts[self.place + 1 :])

    @property
    def form(self) -> object:
        """What all steps of a loop share."""
        biases = self.addends if self.cell.recalled else ()
        return self.cell.kind, self.weight, self.place, biases, [x.type for x in self.inputs]


def recognise_recurrences(graph: Graph) -> Graph:
    return roll_all(graph, _loops, _roll)


def _terms(graph: Graph, node: Node) -> list[Node]:
    """The terms of the sum `node`, in order."""
    terms = [node]
    while len(terms) < _MAX_TERMS and (sums := [x for x in terms if x.op == ops.Pointwise("add")]):
        place = terms.index(sums[0])
        terms[place : place + 1] = graph.operands(sums[0])
    return terms


def _readings(graph: Graph, cell: Cell) -> Iterator[_Step]:
    """The ways to read `cell` as a step: one for each matmul operand that could be the earlier state."""
    terms = _terms(graph, cell.recalled or cell.gates)
    for position, term in enumerate(terms):
        if not isinstance(term.op, ops.Matmul):
            continue
        (x, weight), addends = graph.operands(term), (*terms[:position], *terms[position + 1 :])
        parts = tuple(graph.operands(x)) if x.op == ops.Concat(1) else (x,)
        is_biased_only = len(parts) == 1 and all(ROW_VECTOR.match(graph, x) for x in addends)
        for place, part in enumerate(parts):
            if part.type == cell.state[0].type and (
                not cell.recalled or (part is cell.before and is_biased_only)
            ):
                yield _Step(cell, addends, parts, place, weight)


def _loops(graph: Graph) -> Iterator[list[_Step]]:
    """The chains of like steps, in which each takes the state of the one before."""
    loops: list[list[_Step]] = []
    ending_in: dict[tuple[Node, ...], list[list[_Step]]] = {}
    for node in graph.nodes:
        cell = read_cell(graph, node)
        for step in (
            _readings(graph, cell) if cell and graph.bounds.at_most(node.shape[1], _MAX_HIDDEN) else ()
        ):
            open_loops = ending_in.get(step.before, [])
            loop = next((x for x in open_loops if x[-1].form == step.form), None)
            if loop is None:
                loops.append(loop := [])
            else:
                open_loops.remove(loop)
            loop.append(step)
            ending_in.setdefault(step.cell.state, []).append(loop)
    return (loop for loop in loops if len(loop) >= _MIN_STEPS)


def _roll(graph: Graph, loop: list[_Step]) -> Graph | None:
    start = loop[0]
    needed = [*start.before, start.weight, *(x for step in loop for x in step.inputs)]
    row, col = axes(start.before[0].shape)
    places = {
        x.name: (time, row, col + part * x.shape[1])
        for time, step in enumerate(loop)
        for part, x in enumerate(step.cell.state)
    }
    return with_loop_rolled(graph, start.cell.state[-1], needed, partial(_recurrent, loop=loop), places)


def _recurrent(builder: Builder, loop: list[_Step]) -> Node:
    start, stacker = loop[0], Stacker(builder)
    columns = list(zip(*(step.inputs for step in loop), strict=True))
    shape, dtype = (len(loop), *start.cell.gates.shape), start.weight.dtype
    add = partial(builder.pointwise, "add")

    def rows_for(place: int) -> Node:
        first: Size = sum((part.shape[1] for part in start.parts[:place]), 0)
        return builder.slice(start.weight, 0, first, start.parts[place].shape[1])

    bias = builder.full(0, shape[2:], dtype)
    if start.cell.recalled:
        terms = [stacker.stack_or_copy(columns[-1])]
        bias = reduce(add, [builder.operands(x)[0] for x in start.addends] or [bias])
    else:
        stacks = [stacker.stack_or_copy(column) for column in columns]
        places = [place for place in range(len(start.parts)) if place != start.place]
        others = zip(stacks[len(start.addends) :], places, strict=True)
        terms = [
            *(project_steps(builder, x, rows_for(place)) for x, place in others),
            *stacks[: len(start.addends)],
        ]
    # As rows, which is how a layer's projection is written, and what a matmul's epilogue takes.
    rows = [builder.reshape(x, (shape[0] * shape[1], shape[2])) for x in terms]
    projected = builder.reshape(reduce(add, rows), shape) if rows else builder.full(0, shape, dtype)
    initial, weight = builder.concat(start.before, 1), builder.transpose(rows_for(start.place))
    builder.hint = "recurrent"
    op = ops.Recurrent(start.cell.kind)
    return builder.add(op, [projected, initial, weight, bias], (len(loop), *initial.shape), dtype)
