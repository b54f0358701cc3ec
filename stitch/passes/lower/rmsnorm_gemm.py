"""Moves an RMSNorm into the skinny GEMM that follows it.

    (x * rsqrt(mean(x²) + eps) * gains) @ w  ->  RmsNormMatmul(eps)(x, gains * w)

The gains go into the weight when that is packed. What is left is one factor for each row, which the epilogue
applies, so that the main loop need not wait for a kernel of the norm's own.
"""

from dataclasses import dataclass, replace

from stitch.ir import ops
from stitch.ir.access import Access, is_plain_view, look_through, operand_accesses, trace
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants, is_private_weight
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import ANY, constant, reduction, through, value_of
from stitch.ir.symbolic.expr import divides, evaluate, names_in
from stitch.ir.symbolic.index import Index, axes, axis_name, over
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.idioms import mean, reduced_dims, square
from stitch.target.shared_memory import SKINNY_ROWS
from stitch.target.spec import Target

_VECTOR = 8
_WIDENING = (DType.BFLOAT16, DType.FLOAT32)


@dataclass(frozen=True)
class _Norm:
    """An RMSNorm of `rows`. Its accesses are in terms of the axes of the matmul's first operand."""

    rows: Access
    epsilon: float
    gains: tuple[Access, ...]


def fuse_rmsnorms(graph: Graph, context: PassContext) -> Graph:
    norms = _find_norms(graph, context.target)

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name not in norms:
            return None
        norm, (x, index) = norms[node.name], norms[node.name].rows
        rows = builder.view(builder.nodes[x.name], operands[0].shape, index)
        builder.hint = f"{node.name}_weight"
        weight = _with_gains(builder, operands[1], norm.gains)
        return builder.keep(replace(node, op=ops.RmsNormMatmul(norm.epsilon)), [rows, weight])

    return rewrite(graph, rule) if norms else graph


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
            and 0 < evaluate(rows.shape[0], graph.example_sizes) <= SKINNY_ROWS
            and divides(_VECTOR, rows.shape[1])
        )

    matmuls = {node.name: node for node in graph.nodes if target.has("tma", "wgmma") and suits(node)}
    norms = {}
    for name, node in matmuls.items():
        rows = graph[node.inputs[0]]
        # With another reader, the norm's kernel would stay.
        is_all_fused = all(user.name in matmuls for user in graph.users[rows.name])
        if is_all_fused and (norm := _NormReader(graph, constants, rows).norm()):
            norms[name] = norm
    return norms


class _NormReader:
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
                epsilon = self._epsilon(root, rows)
                return None if epsilon is None else _Norm(rows, epsilon, gains)
        return None

    def _factors(self, node: Node, index: Index) -> tuple[list[Access], list[Access]]:
        """What is multiplied and what divides, as far back as nothing else reads the product."""
        is_private = node is self.operand or len(self.graph.users[node.name]) == 1
        if is_private and node.name not in self.graph.results and node.name not in self.constants:
            operands = self.graph.operands(node)
            if self._keeps_values(node, may_round=True):
                return self._factors(*operand_accesses(self.graph, node, index, self.bounds)[0])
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

    def _epsilon(self, root: Access, rows: Access) -> float | None:
        """`eps`, if `root` is of `mean(x²) + eps`, over just the elements that the matmul sums in a row."""
        glue = ANY.where(lambda node, _: self._keeps_values(node, may_round=True))
        total = reduction("sum", through(square(ANY), glue)).named("total")
        pattern = through(through(mean(through(total, glue)), glue) + constant("epsilon"), glue)
        found = pattern.match(self.graph, self.graph[root[0].inputs[0]])
        if found is None:
            return None
        ((_, at),) = trace(self.graph, *root, self.bounds, lambda node: node is found["total"])
        last, terms = len(at) - 1, self.graph[found["total"].inputs[0]]
        is_whole_row = reduced_dims(found["total"]) == (last,) and terms.shape[-1] == self.operand.shape[1]
        if not is_whole_row or axis_name(1) in names_in(*at):
            return None
        _, index = self._source(terms, (*at[:last], axes(self.operand.shape)[1]), may_round=True)
        return float(value_of(found["epsilon"])) if self._source(found["squared"], index) == rows else None

    def _source(self, node: Node, index: Index, may_round: bool = False) -> Access:
        return look_through(self.graph, node, index, self.bounds, lambda x: self._keeps_values(x, may_round))

    def _keeps_values(self, node: Node, may_round: bool) -> bool:
        """Whether `node` is a view or a widening cast. With `may_round`, a cast back counts too."""
        if not isinstance(node.op, ops.Cast):
            return is_plain_view(node)
        types = (self.graph[node.inputs[0]].dtype, node.dtype)
        return types == _WIDENING or (may_round and types == _WIDENING[::-1])
