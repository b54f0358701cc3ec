"""Moves an RMS norm into the matmul of few rows that follows it.

The norm's gains go into the weight when that is packed. What is left is one factor for each row, which the
matmul can apply to its product, so that its main loop need not wait for a kernel of the norm's own.
"""

from dataclasses import dataclass, replace
from itertools import permutations

from stitch.ir import ops
from stitch.ir.access import Access
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants, is_private_weight
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import divides, evaluate, names_in
from stitch.ir.symbolic.index import Index, axes, axis_name, compose, over
from stitch.ir.types import DType
from stitch.kernels.gemm.skinny_tiles import MOST_ROWS
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.context import PassContext
from stitch.target.spec import Target

_VECTOR = 8
_WIDENING = (DType.BFLOAT16, DType.FLOAT32)


@dataclass(frozen=True)
class _Norm:
    """Its accesses are in terms of the axes of the matmul's first operand."""

    rows: Access
    epsilon: float
    gains: tuple[Access, ...]


def fuse_norms(graph: Graph, context: PassContext) -> Graph:
    norms = _find_norms(graph, context.target)

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name not in norms:
            return None
        norm, (x, index) = norms[node.name], norms[node.name].rows
        rows = builder.view(builder.nodes[x.name], operands[0].shape, index)
        builder.hint = f"{node.name}_weight"
        weight = _with_gains(builder, operands[1], norm.gains)
        return builder.keep(replace(node, op=ops.Matmul(rms_epsilon=norm.epsilon)), [rows, weight])

    return remove_dead_code(rewrite(graph, rule)) if norms else graph


def _with_gains(builder: Builder, weight: Node, gains: tuple[Access, ...]) -> Node:
    if not gains:
        return weight
    scaled = builder.cast(builder.transpose(weight), DType.FLOAT32)
    for gain, index in gains:
        spread = builder.view(builder.nodes[gain.name], scaled.shape, index)
        scaled = builder.pointwise("mul", scaled, builder.cast(spread, DType.FLOAT32))
    return builder.transpose(builder.cast(scaled, weight.dtype))


def _find_norms(graph: Graph, target: Target) -> dict[str, _Norm]:
    constants = find_constants(graph)

    def suits(node: Node) -> bool:
        # In float16, a weight times a small gain would lose its digits.
        if node.op != ops.Matmul() or len(node.shape) != 2 or node.dtype != DType.BFLOAT16:
            return False
        rows, weight = graph.operands(node)
        return (
            node.name not in constants
            and weight.name in constants
            and is_private_weight(graph, weight.name)
            and 0 < evaluate(rows.shape[0], graph.example_sizes) <= MOST_ROWS
            and divides(_VECTOR, rows.shape[1])
        )

    matmuls = {node.name: node for node in graph.nodes if target.has("tma", "wgmma") and suits(node)}
    norms = {}
    for name, node in matmuls.items():
        rows = graph[node.inputs[0]]
        # With another reader, the norm's kernel would stay.
        is_all_fused = all(user.name in matmuls for user in graph.users[rows.name])
        if is_all_fused and (norm := _Reader(graph, constants, rows).norm()):
            norms[name] = norm
    return norms


class _Reader:
    """Reads a matmul's first operand back to `rows * rsqrt(mean(rows ** 2) + epsilon) * gains`."""

    def __init__(self, graph: Graph, constants: set[str], operand: Node) -> None:
        self.graph, self.constants, self.operand = graph, constants, operand
        self.bounds = over(graph.bounds, operand.shape)

    def norm(self) -> _Norm | None:
        factors, divisors = self._factors(self.operand, axes(self.operand.shape))
        gains = tuple(factor for factor in factors if self._is_gain(*factor))
        others = [factor for factor in factors if factor not in gains]
        roots = [x for x in others if x[0].op == ops.Pointwise("rsqrt")]
        others = [x for x in others if x not in roots]
        if any(node.op != ops.Pointwise("sqrt") for node, _ in divisors):
            return None
        match others, [*roots, *divisors]:
            case [rows], [root] if rows[0].dtype == DType.BFLOAT16:
                for mean, (epsilon, _) in permutations(self._operands(self._inner(*root), "add"), 2):
                    if isinstance(epsilon.op, ops.Full) and self._is_mean_square(mean, rows):
                        return _Norm(rows, float(epsilon.op.value), gains)
        return None

    def _factors(self, node: Node, index: Index) -> tuple[list[Access], list[Access]]:
        """What is multiplied and what divides, as far back as nothing else reads the product."""
        is_private = node is self.operand or len(self.graph.users[node.name]) == 1
        if is_private and node.name not in self.graph.results and node.name not in self.constants:
            operands = self.graph.operands(node)
            if self._keeps_values(node, may_round=True):
                return self._factors(*self._inner(node, index))
            if node.op == ops.Pointwise("mul"):
                left, right = (self._factors(x, index) for x in operands)
                return left[0] + right[0], left[1] + right[1]
            if node.op == ops.Pointwise("div"):
                factors, divisors = self._factors(operands[0], index)
                return factors, [*divisors, self._source(operands[1], index)]
        return [self._source(node, index)], []

    def _is_gain(self, node: Node, index: Index) -> bool:
        is_fixed = node.name in self.constants and axis_name(0) not in names_in(*index)
        return is_fixed or isinstance(node.op, ops.Full)

    def _is_mean_square(self, mean: Access, rows: Access) -> bool:
        """Whether `mean` is over exactly the elements that the matmul sums in that row."""
        depth, along = self.operand.shape[1], axes(self.operand.shape)[1]
        match self._operands(mean, "div"):
            case [(total, at), (count, _)] if count.op == ops.Full(evaluate(depth, {})):
                if total.op != ops.Reduce("sum", (len(at) - 1,)) or axis_name(1) in names_in(*at):
                    return False
                squares = self.graph[total.inputs[0]]
                sides = self._operands((squares, (*at[:-1], along)), "mul")
                return squares.shape[-1] == depth and sides == [rows, rows]
        return False

    def _operands(self, value: Access, function: ops.PointwiseFunction) -> list[Access]:
        """Empty, unless `value` is that function's result."""
        node, index = self._source(*value, may_round=True)
        is_it = node.op == ops.Pointwise(function)
        return [self._source(x, index) for x in self.graph.operands(node) if is_it]

    def _source(self, node: Node, index: Index, may_round: bool = False) -> Access:
        while self._keeps_values(node, may_round):
            node, index = self._inner(node, index)
        return node, index

    def _keeps_values(self, node: Node, may_round: bool) -> bool:
        if not isinstance(node.op, ops.Cast):
            return isinstance(node.op, ops.View) and node.op.fill is None
        types = (self.graph[node.inputs[0]].dtype, node.dtype)
        return types == _WIDENING or (may_round and types == _WIDENING[::-1])

    def _inner(self, node: Node, index: Index) -> Access:
        inner = compose(node.op.index, index, self.bounds) if isinstance(node.op, ops.View) else index
        return self.graph[node.inputs[0]], inner
