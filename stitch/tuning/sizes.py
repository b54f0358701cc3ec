"""Tuning at several dynamic sizes: which sizes, and strategies that have a part for each.

One file of a round holds an alternative for every size, so more sizes need no more files or libraries.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import evaluate
from stitch.kernels.by_size import (
    BySize,
    Sizes,
    TunedAt,
    as_if_example,
    dispatch_size,
    running_at,
    symbols_of,
)
from stitch.schedule.plan import Plan, Step
from stitch.schedule.roofline import peak_bytes
from stitch.schedule.strategy import Strategy

MAX_OTHER_SIZES = 3
# The top of the ranges is tuned if an input is this many times the example's there.
_FAR = 4
# A gap between two tuned sizes, or down to the bottom of the ranges, is halved while it is wider than this.
_WIDE = 32
# Larger sizes are tuned while a call's floor stays within this, or `_FAR` times the example's.
_MOST_FLOOR_US = 5000.0
_MOST_MORE_BYTES = 2 << 30

# A strategy for each tuned size of a step, by its place among the build's. The example's place is 0.
Parts = dict[int, Strategy]


def other_sizes(plan: Plan) -> list[dict[str, int]]:
    """The sizes to tune at beside the example's: the top of the ranges, then the middle of the widest gap.

    For example, a step of 1 token with a range up to 512 is also tuned at 512 and at 16.
    """
    graph, example = plan.graph, plan.graph.example_sizes
    if not graph.symbols:
        return []
    top = {symbol.name: symbol.high for symbol in graph.symbols}
    most_us = max(_MOST_FLOOR_US, _FAR * _floor_us(plan, example))
    most_bytes = peak_bytes(plan) + _MOST_MORE_BYTES
    while top != example and (peak_bytes(plan, top) > most_bytes or _floor_us(plan, top) > most_us):
        top = {name: max(size // 2, example[name]) for name, size in top.items()}
    found = [top] if _growth(graph, example, top) >= _FAR else []
    bottom = {symbol.name: min(max(symbol.low, 1), symbol.example) for symbol in graph.symbols}
    ladder = [bottom, example, *found]
    while len(found) < MAX_OTHER_SIZES:
        gap, at = max((_growth(graph, *ladder[at - 1 : at + 1]), at) for at in range(1, len(ladder)))
        middle = {name: _middle(size, ladder[at][name]) for name, size in ladder[at - 1].items()}
        if gap <= _WIDE or middle in ladder:
            break
        ladder.insert(at, middle)
        found.append(middle)
    return found


def _middle(low: int, high: int) -> int:
    """The geometric mean, rounded down to a power of two, which is where a kernel's range tends to end."""
    return max(1 << math.isqrt(low * high).bit_length() >> 1, low)


def _growth(graph: Graph, smaller: Sizes, larger: Sizes) -> float:
    counts = (node.type.numel for node in graph.inputs)
    return max((evaluate(x, larger) / max(evaluate(x, smaller), 1) for x in counts), default=1)


def _floor_us(plan: Plan, sizes: Sizes) -> float:
    return sum(floors_at(plan, sizes).values())


def floors_at(plan: Plan, sizes: Sizes) -> dict[str, float]:
    """Each step's floor at `sizes`."""
    by_source = {
        source: as_if_example(plan, step, sizes)[1].floor_us for source, step in plan.by_source.items()
    }
    return {step.name: by_source[step.source] for step in plan.steps}


@dataclass(frozen=True)
class SizedStep:
    """A step among a build's tuned `sizes`, of which the first are the example's."""

    plan: Plan
    step: Step
    sizes: Sequence[Sizes]

    @classmethod
    def of(cls, plan: Plan, source: str, others: Sequence[Sizes]) -> "SizedStep":
        return cls(plan, plan.by_source[source], [plan.graph.example_sizes, *others])

    @cached_property
    def places(self) -> list[int]:
        """The sizes that this step can tell apart, by their places."""
        size = dispatch_size(self.plan, self.step)
        values = [evaluate(size, sizes) for sizes in self.sizes]
        return [values.index(value) for value in dict.fromkeys(values)]

    def part_of(self, strategy: Strategy, at: int) -> Strategy:
        return running_at(self.plan, self.step, strategy, self.sizes[at])

    def parts_of(self, strategy: Strategy) -> Parts:
        return {at: self.part_of(strategy, at) for at in self.places}

    def changes_in(self, strategy: Strategy) -> Parts:
        """The parts of `strategy` that are not the step's own."""
        own = self.parts_of(self.step.strategy)
        return {at: part for at, part in self.parts_of(strategy).items() if part != own[at]}

    def changed(self, changes: Parts) -> Strategy:
        """The step's strategy with other parts. It is a plain one where that would run just the same."""
        parts = self.parts_of(self.step.strategy) | changes
        if parts == self.parts_of(parts[0]):
            return parts[0]
        names = symbols_of(self.plan, self.step)
        others = (
            TunedAt(sizes=tuple((name, self.sizes[at][name]) for name in names), strategy=parts[at])
            for at in self.places[1:]
        )
        return BySize(example=parts[0], others=tuple(others))
