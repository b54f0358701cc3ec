"""The dynamic sizes at which a graph's index arithmetic starts to clamp, or to round another way."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import chain, islice, zip_longest

import numpy as np

from stitch.ir import ops
from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import (
    Application,
    Shape,
    Size,
    as_atom,
    calls_in,
    evaluate,
    evaluate_over,
    names_in,
    var,
)
from stitch.ir.symbolic.index import axis_name
from stitch.ir.symbolic.rounding import float32, float64
from stitch.ir.types import Symbol

_MOST_SIZES = 12
_SWEPT_SIZES, _SWEPT_POSITIONS = 1 << 20, 1 << 12


def boundary_sizes(graph: Graph, others: Mapping[str, int]) -> list[dict[str, int]]:
    """Sizes worth testing, each of which moves one symbol away from `others`.

    For `x[:, :6]` with a dynamic `n`, those are the sizes around 6. Every clamp or division in the graph
    gives its first size before any gives its next.
    """
    found = [
        [{**others, symbol.name: size} for size in _boundaries(call, shape, symbol, others)]
        for call, shape in dict.fromkeys(_calls(graph) if graph.symbols else ())
        for symbol in graph.symbols
        if symbol.name in names_in(call.left, call.right, *shape)
    ]
    distinct = {tuple(sizes.values()): sizes for sizes in chain(*zip_longest(*found)) if sizes}
    return list(islice(distinct.values(), _MOST_SIZES))


def _calls(graph: Graph) -> Iterator[tuple[Application, Shape]]:
    """The clamps, divisions and scalings that depend on sizes, each with the shape that it ranges over."""
    for node in graph.nodes:
        sizes, shape = list(node.shape), node.shape
        match node.op:
            case ops.Iota(value=value):
                sizes.append(value)
            case ops.View(index=index) | ops.Gather(index=index) | ops.Scatter(index=index):
                sizes += [size for size in index if size is not None]
                shape = graph[node.inputs[1]].shape if isinstance(node.op, ops.Scatter) else shape
        for call in calls_in(*sizes):
            if names_in(call.left, call.right) <= graph.example_sizes.keys():
                yield call, ()
            elif call.function.startswith("scaled"):
                yield call, shape


def _boundaries(call: Application, shape: Shape, symbol: Symbol, others: Mapping[str, int]) -> list[int]:
    """The first values of `symbol` at which `call` changes its behaviour."""
    sizes = np.arange(symbol.low, min(symbol.high, symbol.low + _SWEPT_SIZES) + 1)
    if call.function.startswith("scaled"):
        rounded = (
            int(size)
            for size in sizes[:_SWEPT_POSITIONS]
            if _is_rounded(call, shape, {**others, symbol.name: int(size)})
        )
        return list(islice(rounded, 2))
    if call.function.startswith("scale"):
        return []
    with np.errstate(divide="ignore"):
        left, right = (evaluate_over(x, {**others, symbol.name: sizes}) for x in (call.left, call.right))
        side = np.sign(left - right) if call.function in ("min", "max") else left % right == 0
    changes = np.flatnonzero(np.diff(np.broadcast_to(side, sizes.shape)))[:2]
    return list(dict.fromkeys(int(size) for at in changes for size in sizes[at : at + 2]))


def _is_rounded(call: Application, shape: Shape, sizes: Mapping[str, int]) -> bool:
    """Whether floating point moves a position off the one that exact arithmetic gives."""
    scale = as_atom(call.right)
    if isinstance(scale, Application) and scale.function in ("scale32", "scale64"):
        top, bottom = evaluate(scale.left, sizes), max(evaluate(scale.right, sizes), 1)
    else:
        value = (float64 if call.function == "scaled64" else float32)(evaluate(call.right, sizes))
        top, bottom = Fraction(float(value)).limit_denominator(_SWEPT_POSITIONS).as_integer_ratio()
    position: Size = 2 * call.left + 1 if call.function == "scaled_centre32" else 2 * call.left
    steps = np.arange(_SWEPT_POSITIONS if shape else 1)
    values = {axis_name(dim): steps % max(evaluate(extent, sizes), 1) for dim, extent in enumerate(shape)}
    at = {**sizes, **values}
    return bool(np.any(evaluate_over(var(call), at) != evaluate_over(position, at) * top // (2 * bottom)))
