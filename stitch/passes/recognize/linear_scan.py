"""Rolls up a linear recurrence that capture unrolled, as in a state-space model.

for t: h = a[t] * h + b[t]  ->  Scan("linear")(a, b)
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import capture
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.recognize.rnn_stacking import Stacker
from stitch.passes.recognize.rolling import roll_all, with_loop_rolled

# A shorter loop fuses into a kernel or two as it is.
_MIN_STEPS = 8
_STEP = capture("gain") * capture("before") + capture("addend")


class _Step(NamedTuple):
    state: Node
    gain: Node
    before: Node
    addend: Node


def recognise_linear_scans(graph: Graph) -> Graph:
    return roll_all(graph, _loops, _roll)


def _loops(graph: Graph) -> Iterator[list[_Step]]:
    """The longest chains of steps, in which each takes the state of the one before."""
    readings: dict[str, list[_Step]] = {}
    lengths: dict[str, int] = {}
    for node in graph.nodes:
        # A 16-bit state is rounded after each step, and a scan's is not.
        if node.op == ops.Pointwise("add") and node.dtype.is_float and not node.dtype.is_half:
            steps = [_Step(node, x["gain"], x["before"], x["addend"]) for x in _STEP.matches(graph, node)]
            if steps:
                readings[node.name] = sorted(steps, key=lambda step: -lengths.get(step.before.name, 0))
                lengths[node.name] = 1 + lengths.get(readings[node.name][0].before.name, 0)
    continued = {steps[0].before.name for steps in readings.values()}
    for last in (name for name, length in lengths.items() if length >= _MIN_STEPS and name not in continued):
        loop = [readings[last][0]]
        while loop[-1].before.name in readings:
            loop.append(readings[loop[-1].before.name][0])
        # Nothing in the first step tells its state from its gain, but the second's gain looks alike.
        loop[-1] = max(readings[loop[-1].state.name], key=lambda step: _likeness(step.gain, loop[-2].gain))
        yield loop[::-1]


def _likeness(one: Node, other: Node) -> int:
    return (type(one.op) is type(other.op)) + (one.op == other.op) + (one.inputs == other.inputs)


def _roll(graph: Graph, loop: list[_Step]) -> Graph | None:
    """`graph` with `loop` as one op. None unless its steps do like work on what is known before the first."""
    needed = [loop[0].before, *(x for step in loop for x in (step.gain, step.addend))]
    places = {step.state.name: (time, *axes(step.state.shape)) for time, step in enumerate(loop)}
    return with_loop_rolled(graph, loop[0].state, needed, partial(_scan, loop=loop), places)


def _scan(builder: Builder, loop: list[_Step]) -> Node | None:
    stacker = Stacker(builder)
    gains, addends = (
        stacker.stack([step.gain for step in loop]),
        stacker.stack([step.addend for step in loop]),
    )
    if gains is None or addends is None:
        return None
    shape = gains.shape
    is_first = builder.pointwise("eq", builder.add(ops.Iota(axes(shape)[0]), [], shape, DType.INT64), 0)
    started = builder.pointwise("add", builder.pointwise("mul", gains, loop[0].before), addends)
    addends = builder.pointwise("where", is_first, started, addends)
    builder.hint = "states"
    return builder.add(ops.Scan("linear", 0), [gains, addends], shape, gains.dtype)
