"""The patterns of what capture writes out in several ops: softmax, means, variances and linear layers."""

from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.pattern import (
    ANY,
    Match,
    Pattern,
    capture,
    cast,
    matmul,
    pointwise,
    reduction,
    through,
    view,
)
from stitch.ir.symbolic.expr import names_in, product
from stitch.ir.symbolic.index import axes, axis_name


def reduced_dims(node: Node) -> tuple[int, ...]:
    assert isinstance(node.op, ops.Reduce)
    return node.op.dims


def is_constant_along(node: Node, *dims: int) -> bool:
    """Whether `node` is a view that repeats itself along each of `dims`."""
    return isinstance(node.op, ops.View) and names_in(*node.op.index).isdisjoint(map(axis_name, dims))


def broadcast(source: Pattern) -> Pattern:
    """`source`, repeated along its dimensions of extent 1."""
    return view(source).where(lambda node, found: node.op == ops.View(axes(_source(node, found).shape)))


def mean(total: Pattern) -> Pattern:
    """`total` over its number of terms. It must capture its sum as "total"."""

    def counts_the_terms(count: Node, found: Match) -> bool:
        shape = _source(found["total"], found).shape
        terms = product(shape[dim] for dim in reduced_dims(found["total"]))
        return isinstance(count.op, ops.Full | ops.Iota) and count.op.value == terms

    return total / through(ANY.where(counts_the_terms), cast())


def square(x: Pattern) -> Pattern:
    """Captures `x` as "squared"."""
    return x.named("squared") * capture("squared")


def linear(bias: Pattern, kind: type[ops.MatmulLike] = ops.Matmul) -> Pattern:
    """`x @ weight`, captured as "matmul", with or without an added "bias"."""
    gemm = matmul(capture("x"), capture("weight"), kind).named("matmul")
    return gemm | gemm + bias.named("bias")


def _source(node: Node, found: Match) -> Node:
    return found.graph.operands(node)[0]


def _is_in_every_row(node: Node, found: Match) -> bool:
    return node.op == ops.View(axes(node.shape)[1:]) and found["vector"].shape == node.shape[1:]


# A whole "vector" in every row of a matrix.
ROW_VECTOR = view(capture("vector")).where(_is_in_every_row)

_SHIFTED = capture("x") - broadcast(reduction("max", capture("x")).named("max"))
# sum(exp(x - max(x))), with both over the same dimensions.
SOFTMAX_SUM = (
    reduction("sum", pointwise("exp", _SHIFTED).named("exp"))
    .named("sum")
    .where(lambda node, found: reduced_dims(node) == reduced_dims(found["max"]))
)
SOFTMAX = capture("exp") / broadcast(SOFTMAX_SUM)


def squared_deviations(centre: Pattern) -> Pattern:
    """`sum((x - centre)²)`, where `centre` is the same for all the terms of a sum."""
    deviation = capture("x") - centre.named("centre")
    return reduction("sum", square(deviation)).where(
        lambda node, found: is_constant_along(found["centre"], *reduced_dims(node))
    )


# A variance before its division: sum((x - mean(x))²), with both sums over the same dimensions.
VARIANCE_SUM = squared_deviations(broadcast(mean(reduction("sum", capture("x")).named("total")))).where(
    lambda node, found: node.op == found["total"].op
)
