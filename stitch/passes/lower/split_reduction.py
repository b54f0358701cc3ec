"""Splits a long reduction with few results in two, so that its first stage fills the GPU.

    sum(x[n])  ->  sum(sum(x[parts, n / parts], dim=1), dim=0)

A mean and its variance then share the first stage, and so one pass over their data. Rows that a cluster of
blocks can hold are not split, as it needs only one launch.
"""

import math
from dataclasses import dataclass
from itertools import takewhile

from stitch.ir import ops
from stitch.ir.access import reach
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import Layouts, Order
from stitch.ir.pattern import ANY
from stitch.ir.symbolic.expr import ceil_div, evaluate, evaluate_shape, minimum, product
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.idioms import SOFTMAX_SUM, squared_deviations
from stitch.passes.lower.conv_grouped import squeezed_convolution
from stitch.target.cluster_rows import LongRows, beats_a_split
from stitch.target.spec import Target

# Below these lengths a second launch costs more than idle SMs do.
_LONG_ALONG_MEMORY = 65536
_LONG_ACROSS_MEMORY = 1024
# A norm goes over its row three times, and these have too few rows for a quarter of the SMs.
_LONG_IN_FEW_NORMS = 32768
_RESULTS_PER_BLOCK_ACROSS = 64
_BLOCKS_PER_SM = 4
_LONGEST_RUN = 16384
_SHORT_RUN = 32
# In a small tensor, one block can hold this many terms of its sums between passes.
_SMALL, _ON_CHIP_ACROSS = 2**22, 3200

_ELEMENTWISE = ops.Pointwise | ops.Cast | ops.View
_DEVIATIONS = squared_deviations(ANY)


def split_reductions(graph: Graph, context: PassContext) -> Graph:
    layouts = Layouts.natural(graph)
    spreads = {x.name: found for x in graph.nodes if (found := _squared_deviations(graph, x))}
    spread_over = {(data, graph[name].op) for name, (data, _) in spreads.items()}
    softmaxes = filter(None, (SOFTMAX_SUM.match(graph, x) for x in graph.nodes))
    in_softmax = {softmax[part].name for softmax in softmaxes for part in ("max", "sum")}
    new: dict[str, list[Node]] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        new[node.name] = operands
        if (
            not isinstance(node.op, ops.Reduce)
            or node.op.function == "argmax"
            or node.op.function == "argmin"
            # The convolution's own blocks are its first stage.
            or squeezed_convolution(graph, node)
        ):
            return None
        data, deviation = spreads.get(node.name, (node.inputs[0], ""))
        shape = evaluate_shape(operands[0].shape, graph.example_sizes)
        order, has_variance = layouts.orders[data], (data, node.op) in spread_over
        if (runs := _choose_runs(node.op, shape, order, context.target, has_variance)) is None:
            return None
        rows = _long_rows(graph, node.op, graph[data], order, has_variance or node.name in in_softmax)
        if rows and beats_a_split(rows, context.target):
            return None
        if deviation:
            return builder.reshape(runs.spread(builder, *new[deviation]), node.shape)
        return builder.reshape(runs.reduce(builder, node.op.function, operands[0]), node.shape)

    return rewrite(graph, rule)


def _squared_deviations(graph: Graph, node: Node) -> tuple[str, str] | None:
    """The names of `x` and of `x - centre`, if `node` sums the squares of those, in 32 bits or more."""
    found = _DEVIATIONS.match(graph, node) if node.dtype in (DType.FLOAT32, DType.FLOAT64) else None
    return (found["x"].name, found["squared"].name) if found else None


@dataclass(frozen=True)
class _Runs:
    """A split of the reduced `dims`: the first stage leaves `outer` alone, and cuts `dim` into runs.

    A run has `length` terms. `first` and `second` are the two stages' dimensions once `dim` has become two.
    """

    dims: tuple[int, ...]
    outer: tuple[int, ...]
    dim: int
    length: int

    @property
    def first(self) -> tuple[int, ...]:
        return tuple(d + (d >= self.dim) for d in self.dims if d not in self.outer)

    @property
    def second(self) -> tuple[int, ...]:
        return tuple(sorted(d + (d > self.dim) for d in (*self.outer, self.dim)))

    def view(self, builder: Builder, x: Node, fill: ops.Scalar) -> Node:
        dim = self.dim
        shape = (*x.shape[:dim], ceil_div(x.shape[dim], self.length), self.length, *x.shape[dim + 1 :])
        index = axes(shape)
        return builder.view(
            x, shape, (*index[:dim], index[dim] * self.length + index[dim + 1], *index[dim + 2 :]), fill
        )

    def reduce(self, builder: Builder, function: ops.Combiner, x: Node) -> Node:
        runs = self.view(builder, x, identity(function, x.dtype))
        partial = builder.reduce(ops.Reduce(function, self.first), runs)
        return builder.reduce(ops.Reduce(function, self.second), partial)

    def spread(self, builder: Builder, x: Node, centre: Node) -> Node:
        """The sum of `(x - centre)²`, with a first stage that does not wait for `centre`.

        Each run is summed about one of its own elements, so shifted data loses no digits.
        """
        apply, dim, runs = builder.pointwise, self.dim, self.view(builder, x, 0)
        shape = tuple(1 if d in self.first else extent for d, extent in enumerate(runs.shape))
        index, start = axes(shape), axes(shape)[dim] * self.length
        middle = [extent // 2 if d in self.first else index[d] for d, extent in enumerate(runs.shape)]
        middle[dim : dim + 2] = [minimum(start + self.length // 2, x.shape[dim] - 1)]
        pivot = builder.view(x, shape, middle)

        def shifted() -> Node:
            """Each sum gets its own. A shared one could lead a step, apart from the sum for the mean."""
            difference = apply("sub", runs, pivot)
            if runs.type.numel == x.type.numel:
                return difference
            position = axes(runs.shape)[dim] * self.length + axes(runs.shape)[dim + 1]
            # With the whole shape, this would decide the order of the sums in memory.
            along = tuple(extent if d in (dim, dim + 1) else 1 for d, extent in enumerate(runs.shape))
            beyond = builder.add(ops.Iota(position - x.shape[dim]), [], along, DType.INT64)
            return apply("where", apply("lt", beyond, 0), difference, 0.0)

        term = shifted()
        total, squares = (
            builder.reduce(ops.Reduce("sum", self.first), terms)
            for terms in (shifted(), apply("mul", term, term))
        )
        across = product(runs.shape[d] for d in self.first if d != dim + 1)
        terms = builder.add(
            ops.Iota(minimum(self.length, x.shape[dim] - start) * across), [], shape, DType.INT64
        )
        offset = apply("sub", pivot, builder.view(centre, shape, middle))
        moved = apply("add", apply("mul", total, 2.0), apply("mul", offset, builder.cast(terms, x.dtype)))
        return builder.reduce(
            ops.Reduce("sum", self.second), apply("add", squares, apply("mul", offset, moved))
        )


def _long_rows(graph: Graph, op: ops.Reduce, x: Node, layout: Order, rereads: bool) -> LongRows | None:
    """The reduction as a cluster would see it, if its rows have a static length."""
    sizes = graph.example_sizes
    shape, cols = evaluate_shape(x.shape, sizes), product(x.shape[dim] for dim in op.dims)
    if not isinstance(cols, int):
        return None
    inner_first = [dim for dim in reversed(layout) if shape[dim] > 1]
    adjacent = list(takewhile(op.dims.__contains__, inner_first))
    run = math.prod(shape[dim] for dim in adjacent or inner_first[:1])
    _, stored = reach(graph, [x.name], lambda name: not isinstance(graph[name].op, _ELEMENTWISE))
    itemsize = max(
        (graph[name] for name in stored), key=lambda y: evaluate(y.type.numel, sizes)
    ).dtype.itemsize
    return LongRows(math.prod(shape) // cols, cols, run, not adjacent, itemsize, rereads)


def _choose_runs(
    op: ops.Reduce, shape: tuple[int, ...], layout: Order, target: Target, has_variance: bool
) -> _Runs | None:
    """The split that fills the GPU, or None if the reduction is short or fills it already.

    `layout` orders the dimensions from outermost to innermost in memory. With a variance, a long
    reduction is split in any case, which saves a pass over memory.
    """
    order = [dim for dim in layout if shape[dim] > 1]
    length = math.prod(shape[dim] for dim in op.dims)
    adjacent = list(takewhile(op.dims.__contains__, reversed(order)))
    width = math.prod(shape[dim] for dim in adjacent)
    # Where few neighbours are summed, as a group's channels are, they are left to the second stage.
    outer = adjacent if width < _SHORT_RUN and length // width >= _LONG_ACROSS_MEMORY else []
    along, length = bool(adjacent) and not outer, length // width if outer else length
    long = _LONG_ALONG_MEMORY if along else _LONG_ACROSS_MEMORY
    if along and has_variance and 4 * math.prod(shape) <= length * target.sm_count:
        long = _LONG_IN_FEW_NORMS
    if length < (max(long, _ON_CHIP_ACROSS) if math.prod(shape) <= _SMALL and not outer else long):
        return None
    blocks = math.ceil(math.prod(shape) // length / (1 if along else _RESULTS_PER_BLOCK_ACROSS))
    if blocks == 0 or (blocks >= 2 * target.sm_count and not has_variance and not outer):
        return None
    parts = min(math.ceil(_BLOCKS_PER_SM * target.sm_count / blocks), 8 * length // long)
    if has_variance:
        parts = max(parts, 2, length // _LONGEST_RUN)
    for dim in [dim for dim in order if dim in op.dims and dim not in outer]:
        if shape[dim] >= parts:
            most = shape[dim] // parts
            even = (n for n in range(min(most, _LONGEST_RUN), most // 2, -1) if shape[dim] % n == 0)
            # The innermost dimension is read in vectors, which a power of two keeps whole.
            run = 1 << (most.bit_length() - 1)
            return _Runs(op.dims, tuple(outer), dim, run if dim == order[-1] else next(even, run))
        outer.append(dim)
        parts = math.ceil(parts / shape[dim])
    return None


def identity(function: str, dtype: DType) -> ops.Scalar:
    """The value that leaves a reduction unchanged."""
    if function in ("sum", "prod"):
        return int(function == "prod")
    if dtype == DType.BOOL:
        return function == "min"
    if dtype.is_float:
        return math.inf if function == "min" else -math.inf
    bits = dtype.bits
    lowest = 0 if dtype == DType.UINT8 else -(2 ** (bits - 1))
    return lowest + 2**bits - 1 if function == "min" else lowest
