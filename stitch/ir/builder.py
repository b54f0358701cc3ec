"""Makes graphs. Works out result types, folds views of views, and keeps names unique."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.graph import Graph, Node, Origin, Precision
from stitch.ir.naming import Numbering, identifier
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Shape, Size
from stitch.ir.symbolic.index import Index, axes, compose, over, reshaped
from stitch.ir.types import DType, Symbol, TensorType


class Builder:
    """A graph in the making. New nodes take the current `origin`, and are named after `hint` or their op."""

    def __init__(self, symbols: Sequence[Symbol] = (), precision: Precision | None = None) -> None:
        self.symbols = tuple(symbols)
        self.precision = precision or Precision()
        self.bounds = Bounds({symbol.name: (symbol.low, symbol.high) for symbol in symbols})
        self.nodes: dict[str, Node] = {}
        self.origin = Origin()
        self.hint = ""
        self.reserved = {symbol.name for symbol in symbols}
        self._numbering = Numbering()

    def finish(self, outputs: Sequence[Node], mutations: Mapping[str, Node] | None = None) -> Graph:
        updates = {target: value.name for target, value in (mutations or {}).items()}
        names = tuple(node.name for node in outputs)
        return Graph(tuple(self.nodes.values()), names, updates, self.symbols, self.precision)

    def add(self, op: ops.Op, inputs: Sequence[Node], shape: Shape, dtype: DType, name: str = "") -> Node:
        unique = self._unique(name or self.hint or getattr(op, "function", op.kind))
        node = Node(unique, op, tuple(x.name for x in inputs), TensorType(tuple(shape), dtype), self.origin)
        self.nodes[unique] = node
        return node

    def keep(self, node: Node, inputs: Sequence[Node]) -> Node:
        """Adds a node of another graph under its own name, with new operands."""
        names = tuple(x.name for x in inputs)
        kept = self.nodes[node.name] = node if names == node.inputs else replace(node, inputs=names)
        return kept

    def operands(self, node: Node) -> list[Node]:
        return [self.nodes[name] for name in node.inputs]

    def full(self, value: ops.Scalar, shape: Shape, dtype: DType) -> Node:
        return self.add(ops.Full(value), [], shape, dtype)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.add(ops.Cast(), [x], x.shape, dtype)

    def materialize(self, x: Node) -> Node:
        """`x`, kept in memory in row-major order. With a permuted view, a pass so asks for a layout."""
        return self.add(ops.Materialize(), [x], x.shape, x.dtype)

    def pointwise(self, function: ops.PointwiseFunction, *operands: Node | ops.Scalar) -> Node:
        """Applies `function`. Operands broadcast, and scalars take the type of the last tensor."""
        tensors = [x for x in operands if isinstance(x, Node)]
        shape = broadcast_shapes(*(x.shape for x in tensors))
        dtype = tensors[-1].dtype
        inputs = [
            self.expand(x, shape) if isinstance(x, Node) else self.full(x, shape, dtype) for x in operands
        ]
        result = DType.BOOL if function in ops.COMPARISONS else dtype
        return self.add(ops.Pointwise(function), inputs, shape, result)

    def view(self, x: Node, shape: Shape, index: Sequence[Size], fill: ops.Scalar | None = None) -> Node:
        """`x` at `index`, which is in terms of `axes(shape)`. A view of a view becomes one view."""
        shape = tuple(shape)
        bounds = over(self.bounds, shape)
        mapping = compose(index, axes(shape), bounds)
        if fill is not None and all(map(bounds.within, mapping, x.shape)):
            fill = None
        if fill is None and isinstance(x.op, ops.Full):
            return self.full(x.op.value, shape, x.dtype)
        if fill is None and isinstance(x.op, ops.View):
            mapping, fill, x = compose(x.op.index, mapping, bounds), x.op.fill, self.nodes[x.inputs[0]]
        if shape == x.shape and mapping == axes(shape):
            return x
        return self.add(ops.View(mapping, fill), [x], shape, x.dtype)

    def copy(self, x: Node) -> Node:
        """An identity view: the same values under a new name, which can have a buffer of its own."""
        return self.add(ops.View(axes(x.shape)), [x], x.shape, x.dtype)

    def reshape(self, x: Node, shape: Shape) -> Node:
        return self.view(x, shape, reshaped(x.shape, tuple(shape), over(self.bounds, shape)))

    def permute(self, x: Node, dims: Sequence[int]) -> Node:
        shape = tuple(x.shape[dim] for dim in dims)
        index = axes(shape)
        return self.view(x, shape, [index[list(dims).index(dim)] for dim in range(len(dims))])

    def transpose(self, x: Node) -> Node:
        """Swaps the last two dimensions."""
        rank = len(x.shape)
        return self.permute(x, [*range(rank - 2), rank - 1, rank - 2])

    def expand(self, x: Node, shape: Shape) -> Node:
        trailing = axes(shape)[len(shape) - len(x.shape) :]
        return self.view(x, shape, [0 if n == 1 else i for i, n in zip(trailing, x.shape, strict=True)])

    def slice(self, x: Node, dim: int, start: Size, length: Size, step: int = 1) -> Node:
        shape = replaced(x.shape, dim, length)
        index = axes(shape)
        return self.view(x, shape, replaced(index, dim, start + index[dim] * step))

    def concat(self, parts: Sequence[Node], dim: int) -> Node:
        if len(parts) == 1:
            return parts[0]
        shape = replaced(parts[0].shape, dim, sum((part.shape[dim] for part in parts), 0))
        return self.add(ops.Concat(dim), parts, shape, parts[0].dtype)

    def reduce(self, op: ops.Reduce, x: Node) -> Node:
        shape = tuple(1 if dim in op.dims else extent for dim, extent in enumerate(x.shape))
        return self.add(op, [x], shape, DType.INT64 if op.function.startswith("arg") else x.dtype)

    def matmul(self, a: Node, b: Node) -> Node:
        return self.add(ops.Matmul(), [a, b], (*a.shape[:-1], b.shape[-1]), a.dtype)

    def _unique(self, wish: str) -> str:
        stem = identifier(wish, "value")
        return self._numbering.free(stem, lambda name: name in self.nodes or name in self.reserved)


def replaced(sizes: Index, dim: int, size: Size) -> Index:
    """`sizes` with `size` at `dim`."""
    return (*sizes[:dim], size, *sizes[dim:][1:])


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((extent for extent in column if extent != 1), 1) for column in columns)


Rule = Callable[[Builder, Node, list[Node]], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Rebuilds `graph`. `rule(builder, old node, new operands)` gives a replacement, or None to keep it.

    Views are folded into the views that replace their sources.
    """
    builder = Builder(graph.symbols, graph.precision)
    builder.reserved |= graph.by_name.keys()
    new: dict[str, Node] = {}
    for node in graph.nodes:
        operands = [new[name] for name in node.inputs]
        builder.origin, builder.hint = node.origin, re.sub(r"_\d+$", "", node.name)
        result = rule(builder, node, operands)
        if result is None and isinstance(node.op, ops.View) and operands[0].name != node.inputs[0]:
            result = builder.view(operands[0], node.shape, node.op.index, node.op.fill)
        new[node.name] = result or builder.keep(node, operands)
    mutations = {target: new[value] for target, value in graph.mutations.items()}
    return builder.finish([new[name] for name in graph.outputs], mutations)
