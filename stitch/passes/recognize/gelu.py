"""Finds a GELU that is written out. The op takes half the instructions, and cuBLASLt has its tanh form.

    0.5 * x * (1 + tanh(√(2/π) * (x + 0.044715 * x³)))  ->  gelu_tanh(x)
    0.5 * x * (1 + erf(x / √2))                          ->  gelu(x)

The factors may come in any order, and the argument may be any polynomial that has those coefficients.
"""

import math

import numpy as np
from numpy.polynomial import Polynomial

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import capture, constant, pointwise, value_of

_SLOPE = math.sqrt(2 / math.pi)
# By the function in it, each GELU with the coefficients of that function's argument.
_FORMS: dict[ops.PointwiseFunction, tuple[ops.PointwiseFunction, Polynomial]] = {
    "tanh": ("gelu_tanh", Polynomial([0, _SLOPE, 0, 0.044715 * _SLOPE])),
    "erf": ("gelu", Polynomial([0, math.sqrt(0.5)])),
}
# About float32's rounding of a constant.
_TOLERANCE = 2e-7
_MOST_DEPTH = 8

_HALF = constant("half").where(lambda node, _: value_of(node) == 0.5)
_ONE = constant("one").where(lambda node, _: value_of(node) == 1)
_X, _ARGUMENT = capture("x"), capture("argument")
_GATE = _ONE + (pointwise("tanh", _ARGUMENT) | pointwise("erf", _ARGUMENT)).named("function")
_GELU = (_HALF * _X) * _GATE | (_HALF * _GATE) * _X | (_X * _GATE) * _HALF


def recognise_gelus(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.op != ops.Pointwise("mul") or node.dtype.itemsize > 4:
            return None
        for found in _GELU.matches(builder, builder.keep(node, operands)):
            function = found["function"].op
            assert isinstance(function, ops.Pointwise)
            gelu, wanted = _FORMS[function.function]
            argument = _polynomial(builder, found["argument"], found["x"], _MOST_DEPTH)
            if argument is not None and _are_close(argument.trim(), wanted):
                return builder.pointwise(gelu, found["x"])
        return None

    has_any = any(getattr(node.op, "function", None) in _FORMS for node in graph.nodes)
    return rewrite(graph, rule) if has_any else graph


def _are_close(found: Polynomial, wanted: Polynomial) -> bool:
    return found.degree() == wanted.degree() and np.allclose(found.coef, wanted.coef, _TOLERANCE, 0)


def _polynomial(builder: Builder, node: Node, x: Node, depth: int) -> Polynomial | None:
    """`node` in terms of `x`, if it is a polynomial in that. Casts may not round more than `x` is rounded."""
    if node is x or isinstance(node.op, ops.Full):
        return Polynomial([0, 1] if node is x else [value_of(node)])
    if depth == 0 or not isinstance(node.op, ops.Pointwise | ops.Cast):
        return None
    terms = [_polynomial(builder, operand, x, depth - 1) for operand in builder.operands(node)]
    match node.op, terms:
        case ops.Cast(), [same] if node.dtype in (x.dtype, x.dtype.accumulator):
            return same
        case ops.Pointwise(function="add"), [Polynomial() as a, Polynomial() as b]:
            return a + b
        case ops.Pointwise(function="mul"), [Polynomial() as a, Polynomial() as b]:
            return a * b
        case ops.Pointwise(function="div"), [Polynomial() as a, Polynomial() as b] if b.degree() == 0 != b(0):
            return a / b(0)
    return None
