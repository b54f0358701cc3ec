"""Finds the groups of a plan that a kernel file was written for, by their maths, sizes and layouts.

Users commit files that hold these digests. So they go by no name, and by no field that has its default.
"""

import dataclasses
import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from stitch.ir.access import reach
from stitch.ir.symbolic.expr import Expr, Size, substitute, var
from stitch.ir.traits import is_tf32
from stitch.planning.kernel_file import Pattern
from stitch.planning.merges import Group, StepGraph
from stitch.schedule.plan import Plan, Step

# How many steps the search tries from one first step, for each member and in all, before it gives up.
_TRIES_A_MEMBER, _TRIES = 64, 4096
_FORM_DIGITS = 6


class Matcher:
    """Takes patterns from a plan without merges, and finds them in it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.steps = StepGraph(plan)
        self._by_position = list(plan.by_name.values())
        self._forms = {
            source: _digest(self._form(step), _FORM_DIGITS) for source, step in plan.by_source.items()
        }
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, step in enumerate(self._by_position):
            self._positions[self._forms[step.source]].append(position)

    def pattern(self, group: Group) -> Pattern:
        links, seen = [], dict[str, int]()
        for step in map(self.plan.by_name.__getitem__, group):
            links.append(self._link(step, seen))
            seen = _with_values(seen, step)
        return Pattern(self._maths(group), tuple(links), self.plan.choices)

    def find(self, pattern: Pattern) -> list[Group]:
        """The groups that fit, in the plan's order. No two overlap."""
        found: list[Group] = []
        taken: set[str] = set()
        for first in self._positions.get(pattern.links[0][:_FORM_DIGITS], ()):
            groups = self._linked(pattern.links, first, taken)
            if group := next((x for x in groups if self._fits(x, pattern)), None):
                found.append(group)
                taken.update(group)
        return found

    def _fits(self, group: Group, pattern: Pattern) -> bool:
        phases = {self.steps.position[name] < len(self.plan.packing) for name in group}
        return len(phases) == 1 and not self.steps.between(group) and self._maths(group) == pattern.maths

    def _linked(self, links: Sequence[str], first: int, taken: set[str]) -> Iterator[Group]:
        """The groups from the step at `first` whose members have `links`, by a depth-first search."""
        members: list[str] = []
        levels: list[tuple[Iterator[int], dict[str, int]]] = [(iter([first]), {})]
        for _ in range(_TRIES + _TRIES_A_MEMBER * len(links)):
            if not levels:
                return
            positions, seen = levels[-1]
            del members[len(levels) - 1 :]
            if (position := next(positions, None)) is None:
                levels.pop()
                continue
            step = self._by_position[position]
            if step.name in taken or self._link(step, seen) != links[len(members)]:
                continue
            members.append(step.name)
            if len(members) == len(links):
                yield tuple(members)
            else:
                alike = self._positions.get(links[len(members)][:_FORM_DIGITS], [])
                levels.append((islice(alike, bisect_right(alike, position), None), _with_values(seen, step)))

    def _link(self, step: Step, seen: Mapping[str, int]) -> str:
        """The step's form, and which of the values that earlier members have `seen` it reads."""
        return self._forms[step.source] + _digest([seen.get(value) for value in step.reads], 3)

    def _maths(self, group: Group) -> str:
        step = self.steps.step(group)
        storages = [self.steps.buffers[value].storage for value in (*step.reads, *step.writes)]
        shared = [storages.index(storage) for storage in storages]
        return _digest((self._form(step), shared), 24)

    def _form(self, step: Step) -> object:
        """All that a written file may rely on, but for which of its buffers share memory."""
        plan, graph = self.plan, self.plan.graph
        nodes = [graph[name] for name in reach(graph, step.writes, set(step.reads).__contains__)[0]]
        number = {name: position for position, name in enumerate((*step.reads, *(x.name for x in nodes)))}
        plain = _Plain({symbol.name: var(f"_{position}") for position, symbol in enumerate(graph.symbols)})
        buffers = [
            (number[name], plain(graph[name].type), plain(plan.buffers[name].strides), plan.is_weight(name))
            for name in (*step.reads, *step.writes)
        ]
        work = [(plain(x.op), plain(x.type), [number[name] for name in x.inputs]) for x in nodes]
        ranges = [(i, x.low, x.high) for i, x in enumerate(graph.symbols) if x.name in plain.names]
        return buffers, work, ranges, any(is_tf32(graph, node) for node in nodes)


class _Plain:
    """Turns an op or a type into nested lists, with each dynamic size renamed. `names` has those it met."""

    def __init__(self, renamed: Mapping[str, Size]) -> None:
        self.names: set[str] = set()
        self._renamed = renamed

    def __call__(self, value: object) -> object:
        if isinstance(value, Expr):
            self.names |= value.names
            return str(substitute(value, self._renamed))
        if isinstance(value, tuple):
            return list(map(self, value))
        if dataclasses.is_dataclass(value):
            fields = ((x, getattr(value, x.name)) for x in dataclasses.fields(value))
            return sorted((x.name, self(own)) for x, own in fields if x.name == "kind" or own != x.default)
        return str(value)


def _with_values(seen: Mapping[str, int], step: Step) -> dict[str, int]:
    values = dict.fromkeys((*seen, *step.reads, *step.writes))
    return {value: position for position, value in enumerate(values)}


def _digest(value: object, digits: int) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:digits]
