"""Replaces a loop over time that capture unrolled with one op, which gives the states of all its steps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from stitch.ir import ops
from stitch.ir.builder import Builder, replaced, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.index import Index, axes
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.order import moved_before
from stitch.passes.recognize.rnn_stacking import Stacker

Loop = TypeVar("Loop")

_FEWEST_JOINED = 4


def roll_all(
    graph: Graph, loops: Callable[[Graph], Iterable[Loop]], roll: Callable[[Graph, Loop], Graph | None]
) -> Graph:
    """Rolls one of the `loops` after another. They are found anew each time, since nodes have moved."""
    while rolled := next(filter(None, map(partial(roll, graph), loops(graph))), None):
        graph = rolled
    return graph


def with_loop_rolled(
    graph: Graph, first: Node, needed: Sequence[Node],
    whole: Callable[[Builder], Node | None], places: Mapping[str, Index],
) -> Graph | None:  # fmt: skip
    """`graph` with the op that `whole` makes in the place of the loop that starts at `first`.

    `places` has each step's state by name, as an index into that op. None if `whole` gives none, or if
    something `needed` depends on a step, as a decoder's input does.
    """
    ordered = moved_before(graph, needed, first)
    if ordered is None:
        return None
    states: Node | None = None

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        nonlocal states
        if node.name == first.name:
            states = whole(builder)
        if states and node.name in places:
            return builder.view(states, node.shape, places[node.name])
        return _joined(builder, node, operands) if states and isinstance(node.op, ops.Concat) else None

    rolled = rewrite(ordered, rule)
    return remove_dead_code(rolled) if states else None


def _joined(builder: Builder, node: Node, parts: Sequence[Node]) -> Node | None:
    """A concatenation of what each step gave, computed for all steps at once."""
    assert isinstance(node.op, ops.Concat)
    stack = Stacker(builder).stack(parts) if len(parts) >= _FEWEST_JOINED else None
    if stack is None:
        return None
    dim, index = node.op.dim, axes(node.shape)
    extent = parts[0].shape[dim]
    return builder.view(stack, node.shape, (index[dim] // extent, *replaced(index, dim, index[dim] % extent)))
