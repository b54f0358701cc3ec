"""Patterns over graphs, with captures, commutativity, and steps through views and casts.

    x = capture("x")
    SILU = x * pointwise("sigmoid", x)
    if found := SILU.match(graph, node):
        return builder.pointwise("silu", found["x"])

A name stands for one node wherever it appears. `*` and `+` match their operands in either order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stitch.ir import ops
from stitch.ir.graph import Node, Nodes


@dataclass(frozen=True)
class Match:
    """The captured nodes by name. `inner` holds every node whose operands the pattern looked at."""

    graph: Nodes
    captures: Mapping[str, Node] = field(default_factory=dict)
    inner: tuple[Node, ...] = ()

    def __getitem__(self, name: str) -> Node:
        return self.captures[name]

    def get(self, name: str) -> Node | None:
        return self.captures.get(name)


@dataclass(frozen=True)
class Pattern:
    """`extend(node, match)` gives each way in which `node` fits, given what `match` has captured."""

    extend: Callable[[Node, Match], Iterator[Match]]

    def match(self, graph: Nodes, node: Node) -> Match | None:
        return next(self.matches(graph, node), None)

    def matches(self, graph: Nodes, node: Node) -> Iterator[Match]:
        return self.extend(node, Match(graph))

    def named(self, name: str) -> Pattern:
        """Also captures the node that fits."""

        def extend(node: Node, match: Match) -> Iterator[Match]:
            if match.captures.get(name, node).name == node.name:
                yield from self.extend(node, Match(match.graph, {**match.captures, name: node}, match.inner))

        return Pattern(extend)

    def where(self, test: Callable[[Node, Match], bool]) -> Pattern:
        """Fits only if `test` holds for the node, and for the match up to and including it."""
        return Pattern(lambda node, match: (x for x in self.extend(node, match) if test(node, x)))

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(lambda node, match: (x for each in (self, other) for x in each.extend(node, match)))

    def __add__(self, other: Pattern) -> Pattern:
        return pointwise("add", self, other)

    def __sub__(self, other: Pattern) -> Pattern:
        return pointwise("sub", self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return pointwise("mul", self, other)

    def __truediv__(self, other: Pattern) -> Pattern:
        return pointwise("div", self, other)


ANY = Pattern(lambda node, match: iter([match]))


def capture(name: str) -> Pattern:
    return ANY.named(name)


def constant(name: str) -> Pattern:
    """Captures a `Full`, whose number `value_of` gives."""
    return capture(name).where(lambda node, _: isinstance(node.op, ops.Full))


def value_of(node: Node) -> ops.Scalar:
    assert isinstance(node.op, ops.Full)
    return node.op.value


def pointwise(function: ops.PointwiseFunction, *operands: Pattern) -> Pattern:
    op = ops.Pointwise(function)
    orders = [operands, operands[::-1]] if function in ops.COMMUTATIVE else [operands]
    return _applied(lambda found: found == op, *orders)


def reduction(function: ops.Combiner, operand: Pattern) -> Pattern:
    """Over any dimensions."""
    return _applied(lambda op: isinstance(op, ops.Reduce) and op.function == function, [operand])


def matmul(left: Pattern = ANY, right: Pattern = ANY, kind: type[ops.MatmulLike] = ops.Matmul) -> Pattern:
    """A plain matmul, unless `kind` also admits the lowered ones."""
    return _applied(lambda op: isinstance(op, kind), [left, right])


def view(source: Pattern = ANY) -> Pattern:
    """A view without a fill."""
    return _applied(lambda op: isinstance(op, ops.View) and op.fill is None, [source])


def cast(source: Pattern = ANY) -> Pattern:
    return _applied(lambda op: isinstance(op, ops.Cast), [source])


def through(pattern: Pattern, skipped: Pattern | None = None) -> Pattern:
    """`pattern`, behind any number of one-operand nodes that fit `skipped`: by default, views and casts."""
    skips = skipped or view() | cast()

    def extend(node: Node, match: Match) -> Iterator[Match]:
        yield from pattern.extend(node, match)
        if further := next(skips.extend(node, match), None):
            yield from extend(match.graph.operands(node)[0], further)

    return Pattern(extend)


def _applied(fits: Callable[[ops.Op], bool], *orders: Sequence[Pattern]) -> Pattern:
    """A node whose op `fits`, and whose operands fit the patterns in one of the `orders`."""

    def extend(node: Node, match: Match) -> Iterator[Match]:
        if fits(node.op):
            inside = Match(match.graph, match.captures, (*match.inner, node))
            for patterns in orders:
                # A quantised matmul has scales after its two operands.
                yield from _in_turn(list(zip(patterns, match.graph.operands(node), strict=False)), inside)

    return Pattern(extend)


def _in_turn(pairs: Sequence[tuple[Pattern, Node]], match: Match) -> Iterator[Match]:
    if not pairs:
        yield match
        return
    (pattern, node), *rest = pairs
    for extended in pattern.extend(node, match):
        yield from _in_turn(rest, extended)
