"""Takes the mean and variance of a concatenation from those of its parts.

    mean(concat(a, b)), mean(concat(a, b, c))  ->  concat(mean(a), mean(b)), concat(mean(a), mean(b), mean(c))

A DenseNet with batch statistics normalises a concatenation that grows by one part at each layer. Each part
is then read once, instead of once for each later layer.
"""

from collections import defaultdict
from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import product
from stitch.passes.idioms import VARIANCE_SUM, reduced_dims
from stitch.passes.reassociate.rewriting import WIDE, Dims, RewriteRule
from stitch.target.spec import Target


@dataclass(frozen=True)
class Moments:
    """A norm's two sums over `dims`: `total` of `data`, and `spread` of its squared deviations."""

    data: Node
    dims: Dims
    total: Node
    spread: Node


def find_moments(graph: Graph) -> list[Moments]:
    return [
        Moments(found["x"], reduced_dims(spread), found["total"], spread)
        for spread in graph.nodes
        if spread.dtype in WIDE and (found := VARIANCE_SUM.match(graph, spread))
    ]


class MomentsOfParts(RewriteRule):
    """The pass. Norms whose concatenations start with the same part are a family, rewritten together."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph, target)
        self._joined: dict[str, tuple[Moments, int]] = {}
        self._new: dict[str, Node] = {}
        self._mapped: dict[object, Node] = {}
        self._statistics: set[str] = set()
        self._made: dict[tuple[str, Dims], tuple[Node, Node]] = {}
        families: dict[tuple[str, Dims], list[Moments]] = defaultdict(list)
        for moments in find_moments(graph):
            families[self._parts(moments)[1][0].name, moments.dims].append(moments)
        for family in filter(self._pays, families.values()):
            for moments in family:
                dim, parts = self._parts(moments)
                if len(parts) > 1:
                    self._joined |= dict.fromkeys((moments.total.name, moments.spread.name), (moments, dim))

    def _pays(self, family: list[Moments]) -> bool:
        """Whether the reads saved outweigh the launch that each norm's running statistics then need."""
        parts = [part for moments in family for part in self._parts(moments)[1]]
        saved = sum(part.type.nbytes for part in parts) - sum(part.type.nbytes for part in set(parts))
        launches = len(family) + 2 * max(len(set(parts)) - len(family), 0)
        return (
            self.count(saved) / self.target.bandwidth
            > launches * self.target.calibration.launch.kernel_seconds
        )

    def _parts(self, moments: Moments) -> tuple[int, list[Node]]:
        """The dimension along which the norm's data is concatenated, and its parts."""
        whole = moments.data
        whole = self.graph[whole.inputs[0]] if whole.op == ops.Cast() else whole
        if not isinstance(whole.op, ops.Concat) or whole.op.dim in moments.dims:
            return 0, [whole]
        parts, pending = [], [whole]
        while pending:
            if (part := pending.pop()).op == whole.op:
                pending += self.graph.operands(part)[::-1]
            else:
                parts.append(part)
        return whole.op.dim, parts

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        builder = self.builder
        self._new.update(zip(node.inputs, operands, strict=True))
        if node.name in self._joined:
            moments, dim = self._joined[node.name]
            results = []
            for part in self._parts(moments)[1]:
                wide = (
                    self._once(ops.Cast(), [self._new[part.name]], node)
                    if part.dtype != node.dtype
                    else self._new[part.name]
                )
                results.append(self._moments_of(wide, moments.dims)[0 if node is moments.total else 1])
        elif isinstance(node.op, ops.Pointwise) and operands[0].name in self._statistics:
            # Up to the reciprocal root, which leaves no step between a part's statistics and their use.
            joined, *numbers = operands
            assert isinstance(joined.op, ops.Concat)
            if node.op.function not in ("add", "div", "rsqrt") or not all(
                isinstance(x.op, ops.Full) for x in numbers
            ):
                return None
            dim, results = (
                joined.op.dim,
                [self._once(node.op, [part, *numbers], node) for part in builder.operands(joined)],
            )
        else:
            return None
        joined = builder.concat(results, dim)
        self._statistics.add(joined.name)
        return joined

    def _once(self, op: ops.Op, operands: list[Node], like: Node) -> Node:
        """`op` of a part and some constants, shared by all the norms that need it."""
        part, *numbers = operands
        key = (op, part.name, *(x.op for x in numbers))
        if key not in self._mapped:
            inputs = [part, *(self.builder.add(x.op, [], part.shape, x.dtype) for x in numbers)]
            self._mapped[key] = self.builder.add(op, inputs, part.shape, like.dtype)
        return self._mapped[key]

    def _moments_of(self, x: Node, dims: Dims) -> tuple[Node, Node]:
        """The sum and the sum of squared deviations, written as a norm writes them."""
        if (x.name, dims) not in self._made:
            apply, op = self.builder.pointwise, ops.Reduce("sum", dims)
            total = self.builder.reduce(op, x)
            mean = apply("div", total, self.number(product(x.shape[dim] for dim in dims), total))
            deviation = apply("sub", x, mean)
            self._made[x.name, dims] = (total, self.builder.reduce(op, apply("mul", deviation, deviation)))
        return self._made[x.name, dims]
