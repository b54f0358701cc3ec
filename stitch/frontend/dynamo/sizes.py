"""The sizes and integers that Dynamo lets vary, and the ranges of them that one build serves.

Dynamo gives each tensor's size a symbol of its own, even where the model needs two to agree, as for the keys
and values of a cache. So sizes that start out equal, or one apart, are tied until a call shows otherwise.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

SMALLEST_RANGE = 8
# A size that grows from call to call, as a cache's does, would soon pass each power of two.
SMALLEST_GROWING_RANGE, GROWTH = 256, 4
LARGEST_NUMBER = 1 << 20


class Place(NamedTuple):
    """A dimension of an argument, or without a `dim` an argument that is an integer."""

    argument: int
    dim: int | None = None

    def read(self, args: Sequence[Any] | Mapping[int, Any]) -> Any:
        return args[self.argument] if self.dim is None else args[self.argument].shape[self.dim]


class Form(NamedTuple):
    """`scale * symbol + offset`."""

    symbol: str
    scale: int = 1
    offset: int = 0

    @classmethod
    def of(cls, size: object) -> "Form | None":
        if not isinstance(size, torch.SymInt):
            return None
        offset, term = size.node.expr.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        is_linear = symbol.is_Symbol and scale.is_Integer and scale > 0 and offset.is_Integer
        return cls(str(symbol), int(scale), int(offset)) if is_linear else None


@dataclass(frozen=True)
class Variable:
    """One of Dynamo's symbols: where a call shows it, its range, and its value in the first call."""

    place: Place
    low: int
    high: float
    first: int
    grows: bool


@dataclass(frozen=True)
class DynamicSizes:
    """The form of each dynamic place. `ties` are groups of symbols that keep their distances, least first."""

    forms: Mapping[Place, Form]
    variables: Mapping[str, Variable]
    ties: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, traced: Mapping[Place, Any], results: Sequence[Any], excluded: set[str]) -> "DynamicSizes":
        """`traced` has the size at each place, dimensions first, and `results` the sizes of the results."""
        forms = {at: form for at, size in traced.items() if (form := Form.of(size))}
        extended = {form.symbol for size in results if (form := Form.of(size)) and form.offset > 0}
        variables: dict[str, Variable] = {}
        for at, form in forms.items():
            if form == Form(form.symbol) and form.symbol not in excluded | variables.keys():
                node, is_number = traced[at].node, at.dim is None
                known = node.shape_env.var_to_range[node.expr]
                high = min(float(known.upper), LARGEST_NUMBER) if is_number else float(known.upper)
                grows = is_number or form.symbol in extended
                variables[form.symbol] = Variable(at, int(max(known.lower, 1)), high, int(node.hint), grows)
        ties: list[list[str]] = []
        for symbol in sorted(variables, key=lambda symbol: variables[symbol].first):
            if ties and variables[symbol].first - variables[ties[-1][0]].first <= 1:
                ties[-1].append(symbol)
            else:
                ties.append([symbol])
        forms = {at: form for at, form in forms.items() if form.symbol in variables}
        return cls(forms, variables, tuple(map(tuple, ties)))

    def untied(self, args: Sequence[Any]) -> "DynamicSizes":
        """These sizes without the ties that a call breaks."""
        groups = defaultdict(list)
        for tie in self.ties:
            for symbol in tie:
                groups[tie, self._change(symbol, args)].append(symbol)
        return replace(self, ties=tuple(map(tuple, groups.values())))

    def observed(self, args: Sequence[Any]) -> "DynamicSizes":
        """Only the symbols that a call changes, tied where they change alike, from the smaller value up."""
        variables, groups = {}, defaultdict(list)
        for symbol in sorted(self.variables, key=lambda symbol: self.variables[symbol].first):
            if change := self._change(symbol, args):
                old = self.variables[symbol]
                variables[symbol] = replace(old, low=max(old.low, old.first + min(change, 0)))
                groups[change].append(symbol)
        forms = {at: form for at, form in self.forms.items() if form.symbol in variables}
        return DynamicSizes(forms, variables, tuple(map(tuple, groups.values())))

    def ranges(self, args: Sequence[Any]) -> tuple[tuple[str, int, int], ...] | None:
        """Each tie's least symbol, with the range to build for. None if a call breaks a tie or a limit.

        Dynamo seldom has a maximum, so a size past the one chosen here brings another build.
        """
        ranges = []
        for tie, (low, limit, grows) in zip(self.ties, self._limits, strict=True):
            size = self.variables[tie[0]].place.read(args)
            if not low <= size <= limit or len({self._change(symbol, args) for symbol in tie}) > 1:
                return None
            high, factor = (SMALLEST_GROWING_RANGE, GROWTH) if grows else (SMALLEST_RANGE, 2)
            while high < size:
                high *= factor
            ranges.append((tie[0], low, int(min(high, limit))))
        return tuple(ranges)

    @cached_property
    def tied_forms(self) -> dict[Place, Form]:
        """Each form in terms of the least symbol of its tie."""
        leaders = {symbol: tie[0] for tie in self.ties for symbol in tie}
        return {
            at: Form(leaders[symbol], scale, offset + scale * self._distance(leaders[symbol], symbol))
            for at, (symbol, scale, offset) in self.forms.items()
        }

    @cached_property
    def carried(self) -> list[str]:
        """The least symbols that are no input's size. Each reaches a build as an extra input's length."""
        return [tie[0] for tie in self.ties if self.variables[tie[0]].place.dim is None]

    @cached_property
    def _limits(self) -> list[tuple[int, float, bool]]:
        return [
            (
                max(self.variables[symbol].low - self._distance(tie[0], symbol) for symbol in tie),
                min(self.variables[symbol].high - self._distance(tie[0], symbol) for symbol in tie),
                any(self.variables[symbol].grows for symbol in tie),
            )
            for tie in self.ties
        ]

    def _change(self, symbol: str, args: Sequence[Any]) -> int:
        variable = self.variables[symbol]
        return int(variable.place.read(args) - variable.first)

    def _distance(self, leader: str, symbol: str) -> int:
        return self.variables[symbol].first - self.variables[leader].first


STATIC = DynamicSizes({}, {}, ())
