"""Computes only the slice of a value that is used, such as the class token's row of the last layer.

    mlp(attention(q, k, v))[:, 0]  ->  mlp(attention(q[:, 0], k, v))

A backward sweep finds the slice of each node that its readers need. A node is cut to its slice if that saves
work in a matmul, attention or a reduction, or if one of its operands has been cut.
"""

from dataclasses import dataclass, replace

from stitch.ir import ops
from stitch.ir.access import is_heavy_op
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, Size, names_in
from stitch.ir.symbolic.index import Index, axes, compose, linear_form, over
from stitch.ir.types import DType
from stitch.passes.reassociate.rewriting import RewriteRule, dims_named
from stitch.target.spec import Target


@dataclass(frozen=True)
class _Span:
    """The indices `start + k * step`, for `k` below `count`."""

    start: Size
    count: Size
    step: Size = 1


# For each dimension the places that are needed, or None for all.
_Slice = tuple[_Span | None, ...]


class NeededSlices(RewriteRule):
    """The pass. `_slices` has what is needed of each node, and `_cut` the nodes that compute only that."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph, target)
        self._slices = {name: _whole(graph[name]) for name in graph.results}
        for node in reversed(graph.nodes):
            if node.name in self._slices:
                self._slices[node.name] = self._supported(node, self._slices[node.name])
                for operand, needed in self._needs(node):
                    known = self._slices.setdefault(operand.name, needed)
                    self._slices[operand.name] = tuple(
                        a if a == b else None for a, b in zip(known, needed, strict=True)
                    )
        # Pointwise values are computed only where they are used anyway.
        self._cut: set[str] = set()
        for node in graph.nodes:
            if any(self._slices.get(node.name, ())) and (
                self._saves(node) or self._cut.intersection(node.inputs)
            ):
                self._cut.add(node.name)

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        builder = self.builder
        if node.name not in self._slices:
            return builder.keep(node, operands)
        if node.name not in self._cut and self._cut.isdisjoint(node.inputs):
            return None
        own, new = self._slices[node.name], dict(zip(node.inputs, operands, strict=True))
        shape = _shape(node, own)
        if isinstance(node.op, ops.View):
            held, places = self._held(node.inputs[0]), self._source_places(node)
            index = [inside if span else at for span, (at, _, inside) in zip(held, places, strict=True)]
            return builder.view(operands[0], shape, index, node.op.fill)
        parts = []
        for operand, needed in self._needs(node):
            rest = tuple(
                None if span else wanted
                for span, wanted in zip(self._held(operand.name), needed, strict=True)
            )
            parts.append(self._sliced(new[operand.name], rest))
        op = node.op
        if isinstance(op, ops.Concat) and own[op.dim]:
            return parts[0]
        if isinstance(op, ops.Attention) and op.causal and own[2]:
            scores = (*shape[:3], parts[1].shape[2])
            ahead = builder.add(ops.Iota(axes(scores)[3] - _places(scores, own)[2]), [], scores, DType.INT64)
            op, parts = replace(op, causal=False), [*parts, builder.pointwise("le", ahead, 0)]
        return builder.add(op, parts, shape, node.dtype)

    def _held(self, name: str) -> _Slice:
        """The slice that the new graph has of the old node `name`."""
        return self._slices[name] if name in self._cut else _whole(self.graph[name])

    def _sliced(self, x: Node, needed: _Slice) -> Node:
        shape = _shape(x, needed)
        return self.builder.view(x, shape, _places(shape, needed)) if any(needed) else x

    def _saves(self, node: Node) -> bool:
        is_part = isinstance(node.op, ops.Concat) and self._slices[node.name][node.op.dim] is not None
        return is_part or is_heavy_op(node) or isinstance(node.op, ops.Reduce)

    def _supported(self, node: Node, wanted: _Slice) -> _Slice:
        """The part of `wanted` that the op can compute by itself. Constants are computed once, and whole."""
        match node.op:
            case _ if not any(wanted) or self.is_constant(node):
                return _whole(node)
            case ops.Pointwise() | ops.Cast() | ops.View() | ops.Reduce() | ops.Matmul():
                return wanted
            case ops.Concat(dim=dim):
                return wanted if self._part(node, wanted[dim]) else (*wanted[:dim], None, *wanted[dim + 1 :])
            case ops.Attention(causal=causal):
                return wanted[0], None, None if causal and len(node.inputs) > 3 else wanted[2], None
        return _whole(node)

    def _part(self, node: Node, span: _Span | None) -> tuple[Node, _Span] | None:
        """The one part of a concatenation that holds all of `span`, and where."""
        assert isinstance(node.op, ops.Concat)
        for part in self.graph.operands(node):
            if span is None:
                break
            ends = span.start, span.start + (span.count - 1) * span.step
            if all(self.graph.bounds.within(end, part.shape[node.op.dim]) for end in ends):
                return part, span
            span = replace(span, start=span.start - part.shape[node.op.dim])
        return None

    def _needs(self, node: Node) -> list[tuple[Node, _Slice]]:
        """The slice of each operand that the slice of `node` reads."""
        own, operands = self._slices[node.name], self.graph.operands(node)
        match node.op:
            case ops.View(fill=None):
                return [(operands[0], tuple(span for _, span, _ in self._source_places(node)))]
            case ops.Concat(dim=dim) if found := self._part(node, own[dim]):
                part, span = found
                is_all = span.count == part.shape[dim]
                return [(part, (*own[:dim], None if is_all else span, *own[dim + 1 :]))]
            case ops.Pointwise() | ops.Cast() | ops.Reduce() | ops.Concat():
                return [(operand, own) for operand in operands]
            case ops.Matmul():
                return [(operands[0], (*own[:-1], None)), (operands[1], (*own[:-2], None, own[-1]))]
            case ops.Attention():
                keys = (own[0], None, None, None)
                return list(zip(operands, (own, keys, keys, own), strict=False))
        return [(operand, _whole(operand)) for operand in operands]

    def _source_places(self, view: Node) -> list[tuple[Size, _Span | None, Size]]:
        """By the source's dimension: the place read, its span if that is short, and the place within it."""
        assert isinstance(view.op, ops.View)
        own = self._slices[view.name]
        shape = _shape(view, own)
        bounds = over(self.graph.bounds, shape)
        index = compose(view.op.index, _places(shape, own), bounds) if any(own) else view.op.index
        found: list[tuple[Size, _Span | None, Size]] = []
        for at, extent in zip(index, self.graph[view.inputs[0]].shape, strict=True):
            dims = list(dims_named(len(shape), at))
            form = linear_form(at, shape) if len(dims) == 1 else None
            span, inside = None, at
            if not dims:
                span, inside = _Span(at, 1), 0
            elif form and bounds.at_most(1, form[1][dims[0]]):
                span, inside = _Span(form[0], shape[dims[0]], form[1][dims[0]]), axes(shape)[dims[0]]
            elif not names_in(extent, *shape):
                low, high = bounds.interval(at)
                span, inside = _Span(low, high - low + 1), at - low
                span = span if bounds.within(at, extent) else None
            is_short = span and 0 < 2 * self.count(span.count) <= self.count(extent)
            found.append((at, span if is_short else None, inside))
        return found


def _whole(node: Node) -> _Slice:
    return (None,) * len(node.shape)


def _shape(node: Node, needed: _Slice) -> Shape:
    return tuple(span.count if span else extent for span, extent in zip(needed, node.shape, strict=True))


def _places(shape: Shape, needed: _Slice) -> Index:
    """Where the slice's elements, over `shape`, lie in the whole."""
    return tuple(
        span.start + at * span.step if span else at for span, at in zip(needed, axes(shape), strict=True)
    )
