"""Finds sizes at which a trace may not hold.

While tracing, every decision that looks at a dynamic size leaves a guard. Most are harmless, such as a choice
between a view and a copy. Some are a branch in the model. Running both at a size that breaks the guard tells.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from stitch.ir.symbolic.expr import Size, names_in
from stitch.ir.types import Symbol

_TRIED_ONE_BY_ONE = 4096


@dataclass(frozen=True)
class Doubt:
    """Sizes within the declared ranges at which an `assumption` of the trace is false."""

    sizes: dict[str, int]
    assumption: str


def find_doubts(
    shape_env: Any, meanings: Mapping[sympy.Symbol, Size], symbols: Sequence[Symbol]
) -> list[Doubt]:
    """For each guard that the declared ranges do not imply, about the smallest sizes that break it."""
    asserted = [check for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
    conditions = dict.fromkeys(guard.expr for guard in (*shape_env.guards, *asserted))
    doubts: dict[tuple[int, ...], Doubt] = {}
    for condition in conditions:
        if not condition.free_symbols or not condition.free_symbols <= meanings.keys():
            continue
        used = names_in(*(meanings[symbol] for symbol in condition.free_symbols))
        renamed = {symbol: sympy.Symbol(f"({meanings[symbol]})") for symbol in condition.free_symbols}
        text = _as_python(condition, renamed)
        holds = _compiled(text)
        constants = [abs(int(number)) for number in condition.atoms(sympy.Integer)]
        witness = next((sizes for sizes in _candidates(symbols, used, constants) if not holds(sizes)), None)
        if witness:
            doubts.setdefault(tuple(witness.values()), Doubt(witness, text))
    return list(doubts.values())


def _as_python(condition: sympy.Expr, renamed: Mapping[sympy.Symbol, sympy.Symbol]) -> str:
    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: sympy.Symbol) -> str:
            name = renamed[symbol].name
            return str(name[1:-1] if name[1:-1].isidentifier() else name)

    return str(Printer().doprint(condition))


def _compiled(text: str) -> Callable[[dict[str, int]], bool]:
    code, names = compile(text, "<guard>", "eval"), {"math": math, "torch": torch}

    def holds(sizes: dict[str, int]) -> bool:
        try:
            return bool(eval(code, names, sizes))
        except ArithmeticError:
            return False

    return holds


def _candidates(
    symbols: Sequence[Symbol], used: frozenset[str], constants: list[int]
) -> Iterator[dict[str, int]]:
    """Sweeps each symbol with the others held low, then at the example, then high."""
    # Sizes of 1 break most guards, and are always checked anyway.
    low = {s.name: max(s.low, min(2, s.high)) for s in symbols}
    example, high = {s.name: max(s.example, low[s.name]) for s in symbols}, {s.name: s.high for s in symbols}
    for rest in (low, example, high) if len(used) > 1 else (low,):
        base = low | {name: rest[name] for name in used}
        for name in sorted(used):
            near = {
                n + step for n in (*constants, high[name], *(2**e for e in range(40))) for step in (-1, 0, 1)
            }
            values = near.union(range(low[name], min(high[name], low[name] + _TRIED_ONE_BY_ONE)))
            yield from ({**base, name: n} for n in sorted(values) if low[name] <= n <= high[name])
