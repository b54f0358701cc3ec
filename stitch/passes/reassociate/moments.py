"""Takes a norm's statistics from sums that are needed anyway."""

from collections import defaultdict
from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import product
from stitch.ir.symbolic.index import axes
from stitch.passes.reassociate.rewriting import WIDE, Dims, RewriteRule
from stitch.target.spec import Target


@dataclass(frozen=True)
class Moments:
    """`total` sums `data`, and `spread` sums the square of `deviation`, which is `data` less its mean."""

    data: Node
    dims: Dims
    total: Node
    deviation: Node
    spread: Node


def find_moments(graph: Graph) -> list[Moments]:
    found = []
    for spread in graph.nodes:
        if not isinstance(spread.op, ops.Reduce) or spread.op.function != "sum" or spread.dtype not in WIDE:
            continue
        square = graph[spread.inputs[0]]
        if square.op != ops.Pointwise("mul") or square.inputs[0] != square.inputs[1]:
            continue
        deviation = graph[square.inputs[0]]
        if deviation.op != ops.Pointwise("sub"):
            continue
        data, centre = graph.operands(deviation)
        if centre.op != ops.View(axes(spread.shape)) or graph[centre.inputs[0]].op != ops.Pointwise("div"):
            continue
        total, count = graph.operands(graph[centre.inputs[0]])
        while isinstance(count.op, ops.Cast):
            count = graph[count.inputs[0]]
        terms = product(data.shape[dim] for dim in spread.op.dims)
        is_mean = isinstance(count.op, ops.Full | ops.Iota) and count.op.value == terms
        if is_mean and total.op == spread.op and total.inputs == (data.name,):
            found.append(Moments(data, spread.op.dims, total, deviation, spread))
    return found


class _FromMoments(RewriteRule):
    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph, target)
        self.moments = find_moments(graph)
        self._made: dict[tuple[str, Dims], tuple[Node, Node, Node]] = {}

    def moments_of(self, x: Node, dims: Dims) -> tuple[Node, Node, Node]:
        """The sum, the mean and the sum of squared deviations, written as a norm writes them."""
        if (x.name, dims) not in self._made:
            apply, op = self.builder.pointwise, ops.Reduce("sum", dims)
            total = self.builder.reduce(op, x)
            mean = apply("div", total, self.number(product(x.shape[dim] for dim in dims), total))
            deviation = apply("sub", x, mean)
            self._made[x.name, dims] = (
                total,
                mean,
                self.builder.reduce(op, apply("mul", deviation, deviation)),
            )
        return self._made[x.name, dims]


class MomentsOfParts(_FromMoments):
    """The statistics of a concatenation that grows, as a DenseNet's does, are those of its parts."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph, target)
        self._joined: dict[str, tuple[Moments, int]] = {}
        self._new: dict[str, Node] = {}
        self._mapped: dict[object, Node] = {}
        self._statistics: set[str] = set()
        families: dict[tuple[str, Dims], list[Moments]] = defaultdict(list)
        for moments in self.moments:
            families[self._parts(moments)[1][0].name, moments.dims].append(moments)
        for family in filter(self._pays, families.values()):
            for moments in family:
                dim, parts = self._parts(moments)
                if len(parts) > 1:
                    self._joined |= dict.fromkeys((moments.total.name, moments.spread.name), (moments, dim))

    def _pays(self, family: list[Moments]) -> bool:
        """Each norm then needs a launch of its own for its running statistics."""
        parts = [part for moments in family for part in self._parts(moments)[1]]
        saved = sum(part.type.nbytes for part in parts) - sum(part.type.nbytes for part in set(parts))
        launches = len(family) + 2 * max(len(set(parts)) - len(family), 0)
        return (
            self.count(saved) / self.target.bandwidth
            > launches * self.target.calibration.launch.kernel_seconds
        )

    def _parts(self, moments: Moments) -> tuple[int, list[Node]]:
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
                results.append(self.moments_of(wide, moments.dims)[0 if node is moments.total else 2])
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
        part, *numbers = operands
        key = (op, part.name, *(x.op for x in numbers))
        if key not in self._mapped:
            inputs = [part, *(self.builder.add(x.op, [], part.shape, x.dtype) for x in numbers)]
            self._mapped[key] = self.builder.add(op, inputs, part.shape, like.dtype)
        return self._mapped[key]
