"""Turns a mask that is computed from positions alone into attention's `causal`, which skips blocks.

    Attention(q, k, v, (key <= query) & padding)  ->  Attention(causal=True)(q, k, v, padding)

A mask that is an input or a weight stays, whatever it holds now: the caller may change it.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce

from stitch.ir import ops
from stitch.ir.access import is_plain_view, look_through
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node, Nodes
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size
from stitch.ir.symbolic.index import Index, axes, compose, over
from stitch.ir.types import DType
from stitch.passes.canonical.constant_fold import computed, position_of

# No score that a softmax can resolve makes up for this much. It is also float16's lowest value.
_HIDING_SCORE = -65504
_MAX_DEPTH = 12


@dataclass(frozen=True)
class _Triangle:
    """A tensor that holds `past` where the key is not after the query, and `future` elsewhere."""

    past: ops.Scalar
    future: ops.Scalar


def recover_causal_masks(graph: Graph) -> Graph:
    return rewrite(graph, _recover)


def hides(score: float) -> bool:
    """Whether adding `score` leaves a key no weight."""
    return score <= _HIDING_SCORE


def is_causal(graph: Nodes, bounds: Bounds, condition: Node, attends: bool) -> bool:
    """Whether `condition` equals `attends` exactly where the key is not after the query."""
    return _triangle_of(graph, bounds, condition) == _Triangle(attends, not attends)


def _recover(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
    if not isinstance(node.op, ops.Attention) or len(operands) < 4:
        return None
    causal, remaining = node.op.causal, []
    parts = _conjuncts(builder, operands[3])
    for part in parts:
        triangle = _triangle_of(builder, builder.bounds, part)
        neutral = part.dtype == DType.BOOL or not node.op.softmax
        if triangle and triangle.past == neutral and triangle.future == neutral:
            continue
        if (
            triangle
            and triangle.past == neutral
            and (triangle.future == 0 if neutral else hides(triangle.future))
        ):
            causal = True
        else:
            remaining.append(part)
    if len(remaining) == len(parts):
        return None
    mask = [reduce(partial(builder.pointwise, "bitwise_and"), remaining)] if remaining else []
    return builder.keep(replace(node, op=replace(node.op, causal=causal)), [*operands[:3], *mask])


def _conjuncts(builder: Builder, mask: Node) -> list[Node]:
    """The masks that all have to hold, such as a causal one and one for padding."""
    view = mask.op if isinstance(mask.op, ops.View) and mask.op.fill is None else None
    source = builder.operands(mask)[0] if view else mask
    if mask.dtype != DType.BOOL or source.op != ops.Pointwise("bitwise_and"):
        return [mask]
    parts = [builder.view(x, mask.shape, view.index) if view else x for x in builder.operands(source)]
    return [conjunct for part in parts for conjunct in _conjuncts(builder, part)]


def _triangle_of(graph: Nodes, outer: Bounds, mask: Node) -> _Triangle | None:
    """The values of `mask`, whose last two axes are the query and the key, if they form a triangle."""
    bounds = over(outer, mask.shape)
    query, key = axes(mask.shape)[-2:]

    def position(node: Node, index: Index) -> Size | None:
        node, index = look_through(graph, node, index, bounds, is_plain_view)
        value = position_of(node)
        return None if value is None else compose([value], index, bounds)[0]

    def triangle(node: Node, index: Index, depth: int) -> _Triangle | None:
        node, index = look_through(graph, node, index, bounds, is_plain_view)
        op, operands = node.op, graph.operands(node)
        if isinstance(op, ops.Full):
            return _Triangle(op.value, op.value)
        if not isinstance(op, ops.Pointwise | ops.Cast) or depth == _MAX_DEPTH:
            return None
        if isinstance(op, ops.Pointwise) and op.function in ("lt", "le", "gt", "ge"):
            left, right = (position(x, index) for x in operands)
            if left is not None and right is not None:
                # The comparison holds where this is not negative.
                larger, smaller = (left, right) if op.function in ("gt", "ge") else (right, left)
                slack = larger - smaller - int(op.function in ("lt", "gt"))
                triangles = {query - key: _Triangle(True, False), key - query - 1: _Triangle(False, True)}
                return triangles.get(slack)
        parts = []
        for x in operands:
            if (part := triangle(x, index, depth + 1)) is None:
                return None
            parts.append(part)
        past = computed(node, operands, [part.past for part in parts])
        future = computed(node, operands, [part.future for part in parts])
        return None if past is None or future is None else _Triangle(past, future)

    return triangle(mask, axes(mask.shape), 0)
