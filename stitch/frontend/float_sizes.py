"""Refuses a size that Python computes through floats, unless the IR's formula gives it at every size.

SymPy folds and reorders float arithmetic: `5 * (n / 35) * 7` becomes `35.0 * (n / 35)`, whose floor is
another number at n = 10. The traced graph still has the operations in Python's order, so they are replayed.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from stitch.errors import ProgramError
from stitch.frontend.lowering import UnsupportedError
from stitch.frontend.symbolic import Grid, Symbols, first_difference
from stitch.ir.symbolic.expr import evaluate_over

_MOST_SIZES_TRIED = 1 << 24
_IN_NUMPY: dict[Any, Callable[..., Any]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    torch.sym_float: np.float64,
    torch.sym_int: np.trunc,
    math.trunc: np.trunc,
    math.floor: np.floor,
    math.ceil: np.ceil,
    round: lambda value, _=None: np.round(value),
}
_FIX = "Compute it with integers and //."


def check_float_sizes(graph: fx.Graph, symbols: Symbols) -> None:
    for call in graph.nodes:
        size = call.meta.get("val")
        if not isinstance(size, torch.SymInt) or not any(map(_is_float, call.all_input_nodes)):
            continue
        if symbols.depends_on_data(size) or _keeps_its_rounding(call.args[0]):
            continue
        try:
            _check(call, symbols)
        except UnsupportedError:
            continue  # The op that takes this size reports it, with its line.


def _check(call: fx.Node, symbols: Symbols) -> None:
    expression = call.meta["val"].node.expr
    ranges, formula = symbols.ranges_of(expression), partial(symbols.in_floats, expression)
    formula({name: np.array(values[:1]) for name, values in ranges.items()})  # Raises if it is unsupported.

    def replay(node: Any, grid: Grid) -> Any:
        if not isinstance(node, fx.Node):
            return node
        if node is not call and not _is_float(node):
            return evaluate_over(symbols.size(node.meta["val"]), grid)
        if node.target not in _IN_NUMPY:
            raise ProgramError(f"The model computes a size from floats, with {node.name}.", _FIX)
        return _IN_NUMPY[node.target](*(replay(operand, grid) for operand in node.args))

    if math.prod(map(len, ranges.values())) > _MOST_SIZES_TRIED:
        raise ProgramError(
            f"The model computes a size from floats, and {' and '.join(ranges)} can take too many values to "
            "try their rounding at each.",
            f"{_FIX} Or narrow the dynamic shapes.",
        )
    if at := first_difference(partial(replay, call), formula, ranges):
        raise ProgramError(f"The model computes a size that hangs on a float's rounding at {at}.", _FIX)


def _keeps_its_rounding(value: Any) -> bool:
    """Whether `Symbols` rounds it as Python does: `a / b`, `a * 0.7`, `a * (b / c)` or an exact sum."""
    if _is_exact(value) or _is_quotient(value):
        return True
    if value.target is not operator.mul:
        return False
    scales = [x for x in value.args if not _is_whole(x)]
    return len(scales) == 1 and (isinstance(scales[0], float) or _is_quotient(scales[0]))


def _is_exact(value: Any) -> bool:
    """Whether nothing rounds, as in `n * 0.5 + 0.25`: every constant has only a few bits."""
    if _is_whole(value):
        return True
    if isinstance(value, float):
        return (value * 256).is_integer()
    if value.target is operator.truediv:
        top, bottom = value.args
        return _is_exact(top) and isinstance(bottom, int | float) and math.frexp(bottom)[0] == 0.5
    is_polynomial = value.target in (operator.add, operator.sub, operator.mul, operator.neg)
    return is_polynomial and all(map(_is_exact, value.args))


def _is_quotient(value: Any) -> bool:
    return isinstance(value, fx.Node) and value.target is operator.truediv and all(map(_is_whole, value.args))


def _is_whole(value: Any) -> bool:
    if isinstance(value, fx.Node):
        return not _is_float(value) or value.target is torch.sym_float
    return float(value).is_integer()


def _is_float(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymFloat)
