"""Splits a LayerNorm or an RMSNorm between the epilogues of the GEMMs before and after it.

    x = a @ w1 + residual                   ->  the same, with sums of x and x² over parts of each row
    ((x - mean) * r * gains + shifts) @ w2  ->  (x @ w) * r + shifts @ w2,  where w = centred(gains * w2)

The first epilogue stores the partial sums. A later one adds up a row's few to get its `mean` and `r`, both to
scale a product and, after a post-norm, to normalise the residual. So the normalised rows are never stored.

Subtracting the mean is linear, and so moves into the weight: each of its columns is made to sum to zero. A
row's mean then stays out of the product, which is rounded before the epilogue.
"""

from dataclasses import replace
from functools import cached_property, partial, reduce

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import capture
from stitch.ir.symbolic.expr import divides, evaluate, evaluate_shape, product
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.idioms import ROW_VECTOR
from stitch.passes.lower.deferrable_norms import DeferrableNorm, NormSite, Terms, find_norm_sites
from stitch.passes.lower.norm_reader import spread, with_gains
from stitch.target.spec import Target

# A partial sum has this many terms, and a tile holds them all. Few rows need narrow tiles to fill the GPU.
_TERMS, _TERMS_OF_FEW_ROWS, _FEW_ROWS = 64, 32, 128
# From whole models on an H100. Scaling more products than this takes longer than the norm's kernel.
_MOST_SCALED = {DType.BFLOAT16: 4_000_000, DType.FLOAT16: 2_000_000}
# So long a K hides that work. But with fewer rows its GEMMs wait for their weights, which a norm's own kernel
# gives them the time to prefetch.
_LONG_K, _MANY_ROWS = 2048, 1024
# The variance is a difference of float32 sums, which loses a small one. So it is at least this share of the
# mean square. That is about what rounding a row to bf16 adds to it, or what float32 resolves.
_LEAST_VARIANCE = {DType.BFLOAT16: 2.0**-20, DType.FLOAT16: 2.0**-22}
# Keeps a column of zeros from being divided by its length.
_LEAST_SQUARES = 1e-30


def defer_norms(graph: Graph, context: PassContext) -> Graph:
    sites = (site for site in find_norm_sites(graph) if _pays(graph, site, context.target))
    by_matmul = {name: norm for site in sites for name, norm in site.consumers.items()}
    by_sum = {name: norm for norm in by_matmul.values() for name in norm.sums}
    layers = dict(_layer(graph, graph[name]) for name in by_matmul)
    new: dict[str, Node] = {}
    row_sums: dict[str, _RowSums] = {}

    def sums_of(builder: Builder, x: Node) -> _RowSums:
        if x.name not in row_sums:
            row_sums[x.name] = _RowSums(builder, new[x.name], _terms(graph, x))
        return row_sums[x.name]

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        new.update(zip(node.inputs, operands, strict=True))
        if norm := by_sum.get(node.name):
            total = sums_of(builder, norm.x).of(norm.sums[node.name])
            return builder.cast(builder.reshape(total, node.shape), node.dtype)
        if node.name not in layers:
            return None
        matmul, bias = layers[node.name]
        norm = by_matmul[matmul.name]
        # It is added again, behind its new operands.
        builder.nodes.pop(matmul.name, None)
        return _scaled_matmul(builder, matmul, new[matmul.inputs[1]], bias, norm, sums_of(builder, norm.x))

    return rewrite(graph, rule) if by_matmul else graph


def _pays(graph: Graph, site: NormSite, target: Target) -> bool:
    """Whether the launch that is saved is worth more than the epilogues' new work, at the example sizes."""
    if not target.has("tma", "wgmma") or not divides(_TERMS_OF_FEW_ROWS, site.producer.shape[1]):
        return False
    rows, width = evaluate_shape(site.producer.shape, graph.example_sizes)
    if width >= _LONG_K:
        return rows >= _MANY_ROWS
    scaled = sum(evaluate(graph[name].type.numel, graph.example_sizes) for name in site.consumers)
    return 0 < scaled <= _MOST_SCALED[site.producer.dtype]


def _layer(graph: Graph, matmul: Node) -> tuple[str, tuple[Node, Node | None]]:
    """The name of the result of the linear layer around `matmul`, and that matmul with any constant bias."""
    users = graph.users[matmul.name]
    is_private = len(users) == 1 and matmul.name not in graph.results
    found = (capture("matmul") + ROW_VECTOR).match(graph, users[0]) if is_private else None
    if found and found["matmul"] is matmul and found["vector"].name in graph.analysis(find_constants):
        return users[0].name, (matmul, found["vector"])
    return matmul.name, (matmul, None)


def _terms(graph: Graph, x: Node) -> int:
    has_many_rows = evaluate(product(x.shape[:-1]), graph.example_sizes) > _FEW_ROWS
    return _TERMS if has_many_rows and divides(_TERMS, x.shape[-1]) else _TERMS_OF_FEW_ROWS


class _RowSums:
    """The sums over each row of `x`, as `[rows, 1]`, by way of partial sums of so many `terms`."""

    def __init__(self, builder: Builder, x: Node, terms: int) -> None:
        self._builder, self._width = builder, evaluate(x.shape[-1], {})
        self.matrix = builder.reshape(x, (product(x.shape[:-1]), self._width))
        parts = builder.reshape(x, (self.matrix.shape[0], self._width // terms, terms))
        # An epilogue has more digits than it stores, and these must be the sums of what it stores.
        self._parts = builder.cast(builder.add(ops.Cast(), [parts], parts.shape, x.dtype), DType.FLOAT32)

    def of(self, terms: Terms) -> Node:
        if terms is not Terms.SQUARED_DEVIATIONS:
            return self._values if terms is Terms.VALUES else self._squares
        apply = self._builder.pointwise
        difference = apply("sub", self._squares, apply("mul", self._values, self.mean))
        return apply("maximum", difference, apply("mul", self._squares, _LEAST_VARIANCE[self.matrix.dtype]))

    @cached_property
    def mean(self) -> Node:
        return self._builder.pointwise("mul", self._values, 1 / self._width)

    @cached_property
    def _values(self) -> Node:
        return self._total(self._parts)

    @cached_property
    def _squares(self) -> Node:
        return self._total(self._builder.pointwise("mul", self._parts, self._parts))

    def _total(self, terms: Node) -> Node:
        builder = self._builder
        parts = builder.reduce(ops.Reduce("sum", (2,)), terms)
        return builder.reduce(ops.InlinedReduce("sum", (1,)), builder.reshape(parts, parts.shape[:2]))


def _scaled_matmul(
    builder: Builder, matmul: Node, weight: Node, bias: Node | None, found: DeferrableNorm, sums: _RowSums
) -> Node:
    """What replaces `matmul` and its `bias`."""
    apply, norm, (rows, cols) = builder.pointwise, found.norm, matmul.shape
    totals = partial(builder.reduce, ops.Reduce("sum", (1,)))

    def by_column(values: Node, dtype: DType = DType.BFLOAT16) -> Node:
        """`values` in a packed vector of 16 bits, which an epilogue loads fastest."""
        stored = builder.materialize(builder.cast(values, dtype))
        return builder.cast(builder.reshape(stored, (1, cols)), DType.FLOAT32)

    factor = spread(builder, norm.root, (rows, 1))
    scales = factor = apply("reciprocal", factor) if norm.divides else factor
    builder.hint = f"{matmul.name}_weight"
    plain, columns = (with_gains(builder, weight, gains) for gains in ((), norm.gains))
    lengths = None
    if found.is_centred:
        columns = apply("sub", columns, apply("div", totals(columns), evaluate(columns.shape[1], {})))
    if matmul.dtype == DType.FLOAT16:
        # With columns of length 1, neither a weight nor a product is far from the range that the rows have.
        lengths = apply("sqrt", apply("maximum", totals(apply("mul", columns, columns)), _LEAST_SQUARES))
        lengths = builder.cast(builder.cast(lengths, DType.BFLOAT16), DType.FLOAT32)
        columns, scales = apply("div", columns, lengths), apply("mul", factor, by_column(lengths))
    packed = builder.cast(columns, matmul.dtype)

    addends = [totals(apply("mul", plain, spread(builder, shift, plain.shape))) for shift in norm.shifts]
    if bias:
        addends.append(builder.cast(builder.reshape(builder.nodes[bias.name], (cols, 1)), DType.FLOAT32))
    shifts = [by_column(reduce(partial(apply, "add"), addends), matmul.dtype)] if addends else []
    if found.is_centred:
        # Once rounded, a column no longer sums to zero, and lets a little of the mean through.
        leaks = apply("mul", totals(builder.cast(packed, DType.FLOAT32)), -1.0)
        leaks = by_column(apply("mul", leaks, lengths) if lengths else leaks)
        correction = apply("mul", apply("mul", sums.mean, factor), leaks)
        shifts = [apply("add", correction, *shifts) if shifts else correction]
    in_epilogue = (builder.expand(x, matmul.shape) for x in (scales, *shifts))
    operands = [sums.matrix, builder.transpose(packed), *in_epilogue]
    return builder.keep(replace(matmul, op=ops.ScaledMatmul()), operands)
