"""Finds the norms whose input an epilogue makes, and whose result only GEMMs and epilogues read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from stitch.ir import ops
from stitch.ir.access import is_plain_view, reach
from stitch.ir.constant_values import find_constants, is_private_weight
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import ANY, Pattern, capture, cast, reduction, through
from stitch.ir.symbolic.expr import divides, names_in
from stitch.ir.symbolic.index import axis_name, over, reshaped
from stitch.ir.types import DType
from stitch.passes.idioms import broadcast, mean, reduced_dims, square
from stitch.passes.lower.norm_reader import Norm, NormReader

_VECTOR = 8


class Terms(Enum):
    """What a sum over a row adds up."""

    VALUES = auto()
    SQUARES = auto()
    SQUARED_DEVIATIONS = auto()


@dataclass(frozen=True)
class DeferrableNorm:
    """A norm of the rows of `x`, as one matmul reads it. `sums` names all its reductions."""

    x: Node
    norm: Norm
    is_centred: bool
    sums: dict[str, Terms]


@dataclass(frozen=True)
class NormSite:
    """A norm among its GEMMs: the one that makes its input, and by name those that read its result."""

    producer: Node
    consumers: dict[str, DeferrableNorm]


def find_norm_sites(graph: Graph) -> Iterator[NormSite]:
    return _Finder(graph).sites()


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.constants = graph, graph.analysis(find_constants)

    def sites(self) -> Iterator[NormSite]:
        graph = self.graph
        operands = (graph[node.inputs[0]] for node in graph.nodes if self._takes_gains(node))
        for origin in dict.fromkeys(map(self._origin, operands)):
            values, readers = self._descendants(origin)
            matmuls = [x for x in readers if self._takes_gains(x)]
            # After a post-norm, one epilogue normalises the residual for itself.
            others = [x for x in readers if x not in matmuls]
            if len(others) > 1 or not all(map(self._gemm_before, others)) or values & {*graph.results}:
                continue
            norms = {x.name: found for x in matmuls if (found := self._norm(graph[x.inputs[0]], values))}
            if len(norms) == len(matmuls) and (producer := self._gemm_before(norms[matmuls[0].name].x)):
                yield NormSite(producer, norms)

    def _is_gemm(self, node: Node) -> bool:
        """Whether `node` is a linear layer in 16 bits that our own kernels can run."""
        if node.op != ops.Matmul() or len(node.shape) != 2 or not node.dtype.is_half:
            return False
        has_weight = node.name not in self.constants and node.inputs[1] in self.constants
        return has_weight and divides(_VECTOR, self.graph[node.inputs[0]].shape[1])

    def _takes_gains(self, node: Node) -> bool:
        return self._is_gemm(node) and is_private_weight(self.graph, node.inputs[1])

    def _is_reshape(self, node: Node) -> bool:
        """Whether `node` shows the rows of its source, all of them and in order."""
        if not isinstance(node.op, ops.View) or not is_plain_view(node):
            return False
        source = self.graph[node.inputs[0]]
        if source.shape[-1:] != node.shape[-1:] or source.type.numel != node.type.numel:
            return False
        return node.op.index == reshaped(source.shape, node.shape, over(self.graph.bounds, node.shape))

    def _is_elementwise(self, node: Node) -> bool:
        return isinstance(node.op, ops.Pointwise | ops.Cast) or self._is_reshape(node)

    def _parent(self, node: Node) -> Node | None:
        """The one value of a call from which `node` is made element by element, as by a norm's gains."""

        def is_fixed(x: Node) -> bool:
            source = x.inputs[0] if is_plain_view(x) else x.name
            return source in self.constants or isinstance(x.op, ops.Full)

        varying = [x for x in self.graph.operands(node) if not is_fixed(x)]
        return varying[0] if len(varying) == 1 and self._is_elementwise(node) else None

    def _origin(self, node: Node) -> Node:
        while parent := self._parent(node):
            node = parent
        return node

    def _descendants(self, node: Node) -> tuple[frozenset[str], list[Node]]:
        """`node` with all that is made from it alone, and what else reads any of those."""
        values = [node]
        readers: list[Node] = []
        for value in values:
            for user in self.graph.users[value.name]:
                (values if self._parent(user) else readers).append(user)
        return frozenset(x.name for x in values), readers

    def _gemm_before(self, node: Node) -> Node | None:
        """The GEMM whose epilogue can compute `node`, with nothing else to store."""
        pending = [node]
        for current in pending:
            if self._is_gemm(current):
                return current
            if self._is_elementwise(current):
                pending += (x for x in self.graph.operands(current) if len(self.graph.users[x.name]) == 1)
        return None

    def _norm(self, operand: Node, shared: frozenset[str]) -> DeferrableNorm | None:
        graph = self.graph
        reader = NormReader(graph, self.constants, operand, shared)
        if (norm := reader.norm()) is None or axis_name(1) in names_in(*norm.root[1]):
            return None
        (rows, index), root = norm.rows, norm.root[0]
        if rows.type.numel != operand.type.numel or rows.shape[-1:] != operand.shape[1:]:
            return None
        deviations, patterns = _patterns(operand.dtype, self._is_reshape)
        centred = deviations.match(graph, rows)
        x = centred["x"] if centred else rows
        if x.dtype != operand.dtype or index != reshaped(rows.shape, operand.shape, reader.bounds):
            return None

        def is_from_sums(node: Node) -> bool:
            is_per_row = node.type.numel == root.type.numel
            return is_per_row and isinstance(node.op, ops.Pointwise | ops.Cast | ops.View | ops.Full)

        sums = {centred["total"].name: Terms.VALUES} if centred else {}
        for name in reach(graph, [root.name], lambda name: not is_from_sums(graph[name]))[1]:
            matches = ((terms, pattern.match(graph, graph[name])) for terms, pattern in patterns.items())
            if not (terms := next((terms for terms, found in matches if found and found["x"] is x), None)):
                return None
            sums[name] = terms
        return DeferrableNorm(x, norm, bool(centred), sums)


def _patterns(dtype: DType, is_reshape: Callable[[Node], bool]) -> tuple[Pattern, dict[Terms, Pattern]]:
    """The deviations of rows from their mean, and the sums over rows. Each captures the rows as "x"."""
    exact = ANY.where(lambda node, _: node.dtype in (dtype, DType.FLOAT32))
    casts = cast(exact).where(lambda node, _: node.dtype in (dtype, DType.FLOAT32))
    glue = casts | ANY.where(lambda node, _: is_reshape(node))

    def row_sum(terms: Pattern) -> Pattern:
        total = reduction("sum", through(terms, glue))
        return total.where(lambda node, _: reduced_dims(node) == (len(node.shape) - 1,))

    x = through(capture("x").where(lambda node, _: node.dtype == dtype and not is_reshape(node)), glue)
    deviations = x - broadcast(through(mean(through(row_sum(x).named("total"), casts)), casts))
    return deviations, {
        Terms.VALUES: row_sum(x),
        Terms.SQUARES: row_sum(square(x)),
        Terms.SQUARED_DEVIATIONS: row_sum(square(through(deviations, glue))),
    }
