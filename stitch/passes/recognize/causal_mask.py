"""Replaces masks that are computed from positions alone with attention's `causal`, which can skip blocks.

A mask that is an input or a weight stays, whatever it holds now: the caller may change it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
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
    return score <= _HIDING_SCORE


def is_causal(nodes: Mapping[str, Node], bounds: Bounds, condition: Node, attends: bool) -> bool:
    return _triangle_of(nodes, bounds, condition) == _Triangle(attends, not attends)


def _recover(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
    if not isinstance(node.op, ops.Attention) or len(operands) < 4:
        return None
    causal, remaining = node.op.causal, []
    parts = _conjuncts(builder, operands[3])
    for part in parts:
        triangle = _triangle_of(builder.nodes, builder.bounds, part)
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


def _triangle_of(nodes: Mapping[str, Node], outer: Bounds, mask: Node) -> _Triangle | None:
    """The values of `mask`, whose last two axes are the query and the key, if they form a triangle."""
    bounds = over(outer, mask.shape)
    query, key = axes(mask.shape)[-2:]

    def position(node: Node, index: Index) -> Size | None:
        if isinstance(node.op, ops.View) and node.op.fill is None:
            return position(nodes[node.inputs[0]], compose(node.op.index, index, bounds))
        value = position_of(node)
        return None if value is None else compose([value], index, bounds)[0]

    def triangle(node: Node, index: Index, depth: int) -> _Triangle | None:
        op, operands = node.op, [nodes[name] for name in node.inputs]
        if isinstance(op, ops.Full):
            return _Triangle(op.value, op.value)
        if isinstance(op, ops.View) and op.fill is None:
            return triangle(operands[0], compose(op.index, index, bounds), depth)
        if not isinstance(op, ops.Pointwise | ops.Cast) or depth == _MAX_DEPTH:
            return None
        if isinstance(op, ops.Pointwise) and op.function in ("lt", "le", "gt", "ge"):
            left, right = (position(x, index) for x in operands)
            if left is not None and right is not None:
                # The comparison holds where this is not negative.
                slack = (left - right if op.function[0] == "g" else right - left) - (op.function[1] == "t")
                return {query - key: _Triangle(True, False), key - query - 1: _Triangle(False, True)}.get(
                    slack
                )
        parts = []
        for x in operands:
            if (part := triangle(x, index, depth + 1)) is None:
                return None
            parts.append(part)
        past = computed(node, operands, [part.past for part in parts])
        future = computed(node, operands, [part.future for part in parts])
        return None if past is None or future is None else _Triangle(past, future)

    return triangle(mask, axes(mask.shape), 0)
