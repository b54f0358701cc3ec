"""What the reassociating passes share: they know the readers and the constants of the graph they build."""

from functools import partial

from stitch.ir import ops
from stitch.ir.access import is_plain_view, look_through
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants, is_constant
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size, evaluate, names_in
from stitch.ir.symbolic.index import Index, axes, axis_name, over
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.target.spec import Target

Dims = tuple[int, ...]

WIDE = (DType.FLOAT32, DType.FLOAT64)


class RewriteRule:
    """A pass that replaces one node at a time. Its helpers take and give nodes of the new graph."""

    builder: Builder

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self._constants = find_constants(graph)
        self._shared: set[str] = set()

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        """The replacement for `node` of the old graph, whose `operands` are of the new. None keeps it."""
        raise NotImplementedError

    @classmethod
    def run(cls, graph: Graph, context: PassContext) -> Graph:
        return rewrite(graph, partial(cls(graph, context.target)._rule, set(graph.results)))

    def _rule(self, results: set[str], builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        self.builder = builder
        for old, new in zip(node.inputs, operands, strict=True):
            if old in results or len(self.graph.users[old]) > 1:
                self._shared |= {new.name, self.unwrapped(new)[0].name}
        return self.replace(node, operands)

    def is_private(self, x: Node) -> bool:
        """Whether `x`, and what it views, have one reader, and so vanish if that is rewritten."""
        return self._shared.isdisjoint((x.name, self.unwrapped(x)[0].name))

    def is_constant(self, x: Node) -> bool:
        if x.name not in self.graph.by_name and x.name not in self._constants:
            known = {operand.name for operand in self.builder.operands(x) if self.is_constant(operand)}
            if is_constant(self.graph, x, known):
                self._constants.add(x.name)
        return x.name in self._constants

    def unwrapped(self, x: Node) -> tuple[Node, Index]:
        """The value that `x` shows, and where."""
        return look_through(self.builder, x, axes(x.shape), over(self.builder.bounds, x.shape), is_plain_view)

    def compact(self, x: Node) -> Node:
        """`x`, with extent 1 wherever it only repeats itself."""
        varying = varying_dims(x)
        shape = tuple(extent if dim in varying else 1 for dim, extent in enumerate(x.shape))
        return self.builder.view(x, shape, axes(shape))

    def number(self, size: Size, like: Node) -> Node:
        """`size` as a tensor of the type of `like`."""
        if isinstance(size, int):
            return self.builder.full(float(size), like.shape, like.dtype)
        return self.builder.cast(self.builder.add(ops.Iota(size), [], like.shape, DType.INT64), like.dtype)

    def count(self, size: Size) -> int:
        """`size` at the example sizes."""
        return evaluate(size, self.graph.example_sizes)


def varying_dims(x: Node) -> set[int]:
    """The dimensions along which `x` does not merely repeat itself."""
    if isinstance(x.op, ops.Full):
        return set()
    index = x.op.index if isinstance(x.op, ops.View) else axes(x.shape)
    return dims_named(len(x.shape), *index)


def dims_named(rank: int, *positions: Size) -> set[int]:
    """The dimensions whose axes appear in `positions`."""
    names = names_in(*positions)
    return {dim for dim in range(rank) if axis_name(dim) in names}
