"""Reads a matmul's first operand back to the norm that computes it, however the model wrote that."""

from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.access import Access, is_plain_view, look_through, operand_accesses
from stitch.ir.builder import Builder
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, names_in
from stitch.ir.symbolic.index import Index, axes, axis_name, over
from stitch.ir.types import DType


@dataclass(frozen=True)
class Norm:
    """`rows * root * gains + shifts`, or if it `divides`, the same with `rows / root`.

    `root` is an rsqrt, or else a square root. All accesses are in terms of the operand's axes.
    """

    rows: Access
    root: Access
    divides: bool
    gains: tuple[Access, ...]
    shifts: tuple[Access, ...]


class NormReader:
    """Looks back from `operand` as far as nothing else reads a value, apart from those that are `shared`."""

    def __init__(
        self, graph: Graph, constants: set[str], operand: Node, shared: frozenset[str] = frozenset()
    ) -> None:
        self.graph, self.constants, self.operand = graph, constants, operand
        self.shared = shared | {operand.name}
        self.bounds = over(graph.bounds, operand.shape)

    def norm(self) -> Norm | None:
        product, shifts = self._without_shifts(self.operand, axes(self.operand.shape))
        factors, divisors = self._factors(*product)
        gains = tuple(factor for factor in factors if self._is_fixed(*factor))
        others = [factor for factor in factors if factor not in gains]
        roots = [x for x in others if x[0].op == ops.Pointwise("rsqrt")]
        others = [x for x in others if x not in roots]
        if any(node.op != ops.Pointwise("sqrt") for node, _ in divisors):
            return None
        match others, [*roots, *divisors]:
            case [rows], [root]:
                return Norm(rows, root, bool(divisors), gains, shifts)
        return None

    def source(self, node: Node, index: Index, may_round: bool = False) -> Access:
        return look_through(self.graph, node, index, self.bounds, lambda x: self.keeps_values(x, may_round))

    def keeps_values(self, node: Node, may_round: bool) -> bool:
        """Whether `node` is a view or a widening cast. With `may_round`, a cast back counts too."""
        if not isinstance(node.op, ops.Cast):
            return is_plain_view(node)
        types = (self.graph[node.inputs[0]].dtype, node.dtype)
        widening = (self.operand.dtype, DType.FLOAT32)
        return types == widening or (may_round and types == widening[::-1])

    def _without_shifts(self, node: Node, index: Index) -> tuple[Access, tuple[Access, ...]]:
        """What is left of a sum, and the constant vectors that were added to that."""
        if self._is_private(node) and self.keeps_values(node, may_round=True):
            return self._without_shifts(*operand_accesses(self.graph, node, index, self.bounds)[0])
        if self._is_private(node) and node.op == ops.Pointwise("add"):
            operands = self.graph.operands(node)
            for rest, addend in (operands, operands[::-1]):
                if self._is_fixed(*(shift := self.source(addend, index))):
                    product, shifts = self._without_shifts(rest, index)
                    return product, (*shifts, shift)
        return (node, index), ()

    def _factors(self, node: Node, index: Index) -> tuple[list[Access], list[Access]]:
        """What is multiplied and what divides."""
        if self._is_private(node):
            operands = self.graph.operands(node)
            if self.keeps_values(node, may_round=True):
                return self._factors(*operand_accesses(self.graph, node, index, self.bounds)[0])
            if node.op == ops.Pointwise("mul"):
                left, right = (self._factors(x, index) for x in operands)
                return left[0] + right[0], left[1] + right[1]
            if node.op == ops.Pointwise("div"):
                factors, divisors = self._factors(operands[0], index)
                return factors, [*divisors, self.source(operands[1], index)]
        return [self.source(node, index)], []

    def _is_private(self, node: Node) -> bool:
        has_one_user = node.name in self.shared or len(self.graph.users[node.name]) == 1
        return has_one_user and node.name not in self.graph.results and node.name not in self.constants

    def _is_fixed(self, node: Node, index: Index) -> bool:
        """Whether it is a constant that is the same in every row."""
        is_fixed = node.name in self.constants and axis_name(0) not in names_in(*index)
        return is_fixed or isinstance(node.op, ops.Full)


def spread(builder: Builder, access: Access, shape: Shape) -> Node:
    """A norm's gain, shift or root in float32, over a `shape` whose axes stand for the operand's."""
    node, index = access
    return builder.cast(builder.view(builder.nodes[node.name], shape, index), DType.FLOAT32)


def with_gains(builder: Builder, weight: Node, gains: tuple[Access, ...]) -> Node:
    """The transpose of `weight` times the gains, in float32."""
    scaled = builder.cast(builder.transpose(weight), DType.FLOAT32)
    for gain in gains:
        scaled = builder.pointwise("mul", scaled, spread(builder, gain, scaled.shape))
    return scaled
