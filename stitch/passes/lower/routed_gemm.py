"""Gives a mixture's grouped matmuls to the kernel that gathers its rows, where the GPU has it.

    GroupedMatmul(x[i // 8], w, groups)       ->  RoutedMatmul(repeat=8)(x, w, groups)
    silu(y[:, :n]) * y[:, n:]                 ->  the same of interleaved columns, in an epilogue

The kernel interleaves the two halves as it loads them, so the weights stay as they are. Quantised ones are
packed in that order, for a `PackedRoutedMatmul`.
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import ancestors, is_plain_view
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.ir.packed_weights import WeightFormat
from stitch.ir.symbolic.expr import divides, evaluate, evaluate_shape, names_in
from stitch.ir.symbolic.index import axes, compose, over
from stitch.ir.types import DType
from stitch.passes.context import PassContext
from stitch.passes.lower.merge_projections import are_combined
from stitch.passes.quantized.dequantization import Reader
from stitch.passes.quantized.packing import Packer
from stitch.target.architectures import MAX_TENSOR_CORE_K

# One block of this many threads sorts the rows, with a thread for each group.
_MAX_GROUPS = 1024
_RUN = 8


def route_grouped_matmuls(graph: Graph, context: PassContext) -> Graph:
    suited = {x.name for x in graph.nodes if _suits(graph, x)}
    constants = find_constants(graph) if suited else set()

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name not in suited:
            return None
        (x, repeat), weights = _unrepeated(builder, operands[0], graph), operands[1]
        groups = _unchecked(builder, operands[2], weights)
        groups = (
            _by_line(builder, groups, graph)
            if groups.dtype == DType.INT64
            else builder.cast(groups, DType.INT32)
        )
        is_gated, op = _is_gated(graph, node), ops.RoutedMatmul(repeat=repeat)
        if node.inputs[1] in constants and (packed := _packed(builder, weights, is_gated)):
            form, (codes, *table) = packed
            op, operands = ops.PackedRoutedMatmul(repeat=repeat, weights=form), [x, codes, groups, *table]
        elif context.target.has("tma", "wgmma"):
            op, operands = replace(op, interleaves=is_gated), [x, weights, groups]
        else:
            return None
        product = builder.keep(replace(node, op=op), operands)
        if not is_gated:
            return product
        (row, column), half = axes(node.shape), node.shape[1] // 2
        place = column % half // _RUN * 2 * _RUN + column // half * _RUN + column % _RUN
        return builder.view(product, node.shape, (row, place))

    return _first_products_early(rewrite(graph, rule)) if suited else graph


def _first_products_early(graph: Graph) -> Graph:
    """Moves each mixture's first product up to its operands.

    Work such as the router's softmax then runs beside it, and not before it. One token gains nothing.
    """
    nodes = list(graph.nodes)
    places = {node.name: place for place, node in enumerate(nodes)}
    end = 0
    for product in (x for x in graph.nodes if isinstance(x.op, ops.RoutedMatmul)):
        order = groups_of(graph, product)
        if not isinstance(order.op, ops.Argsort) or places[order.name] < end:
            continue
        start, end = places[order.name], places[product.name] + 1
        if evaluate(graph[product.inputs[0]].shape[0], graph.example_sizes) > 1:
            needed = ancestors(graph, [product.name], (x.name for x in nodes[:start]))
            nodes[start:end] = sorted(nodes[start:end], key=lambda x: x.name not in needed)
    return replace(graph, nodes=tuple(nodes))


def groups_of(graph: Graph, product: Node) -> Node:
    """What the groups of a grouped matmul are a view of."""
    node = graph[product.inputs[2]]
    while is_plain_view(node):
        node = graph[node.inputs[0]]
    return node


def _packed(builder: Builder, weights: Node, is_gated: bool) -> tuple[WeightFormat, list[Node]] | None:
    """The format and the packed operands of weights that are made of codes."""
    reader, (count, k, n) = Reader(builder), evaluate_shape(weights.shape, {})
    if (found := reader.read(weights)) is None:
        return None
    row, column = axes(shape := (k, count * n))
    own = column % n
    source = own // (2 * _RUN) * _RUN + own // _RUN % 2 * (n // 2) + own % _RUN if is_gated else own
    side_by_side = found.each(lambda x: builder.view(x, shape, (column // n, row, source)))
    return Packer(reader, side_by_side, weights.dtype, count).pack()


def _suits(graph: Graph, node: Node) -> bool:
    if not isinstance(node.op, ops.GroupedMatmul) or not node.dtype.is_half:
        return False
    count, k, n = graph[node.inputs[1]].shape
    if not (isinstance(count, int) and isinstance(k, int) and isinstance(n, int)):
        return False
    return 0 < count <= _MAX_GROUPS and 0 < k <= MAX_TENSOR_CORE_K and k % 8 == 0 and n > 0 and n % 16 == 0


def _is_gated(graph: Graph, product: Node) -> bool:
    """Whether all that reads `product` is its two halves, which then meet element by element."""
    halves = graph.users[product.name]
    if len(halves) != 2 or product.name in graph.results or not all(map(is_plain_view, halves)):
        return False
    half = product.shape[1] // 2
    starts = {x.op.index[1] - axes(x.shape)[-1] for x in halves if isinstance(x.op, ops.View)}
    return halves[0].shape[-1] == half and starts == {0, half} and are_combined(graph, *halves)


def _unrepeated(builder: Builder, x: Node, graph: Graph) -> tuple[Node, int]:
    """The rows that `x` holds several times in a row, and how many times."""
    if not is_plain_view(x):
        return x, 1
    assert isinstance(x.op, ops.View)
    rows = evaluate(x.shape[0], graph.example_sizes)
    for repeat in (n for n in range(min(rows, 64), 1, -1) if divides(n, x.shape[0])):
        shape = (x.shape[0] // repeat, repeat, x.shape[1])
        token, copy, column = axes(shape)
        index = compose(x.op.index, (token * repeat + copy, column), over(builder.bounds, shape))
        if names_in(*index).isdisjoint(names_in(copy)):
            return builder.slice(x, 0, 0, shape[0], repeat), repeat
    return x, 1


def _unchecked(builder: Builder, groups: Node, weights: Node) -> Node:
    """`arange(count)[top]  ->  top`, for indices from a sort of at most that many."""
    if groups.op != ops.Gather((None,), wrap=True):
        return groups
    table, indices = builder.operands(groups)
    if table.op != ops.Iota(axes(table.shape)[0]) or not isinstance(count := table.shape[0], int):
        return groups
    return _places(builder, indices, count) or groups


def _places(builder: Builder, x: Node, count: int) -> Node | None:
    """`x` as a view of a sort of at most `count`, without any clamp to that range."""
    operands = builder.operands(x)
    match x.op:
        case ops.Argsort(dim=dim):
            return x if builder.bounds.at_most(operands[0].shape[dim], count) else None
        case ops.View(index=index, fill=None):
            return (found := _places(builder, operands[0], count)) and builder.view(found, x.shape, index)
        case ops.Pointwise(function="minimum" | "maximum" as side) if isinstance(operands[1].op, ops.Full):
            is_idle = operands[1].op.value >= count - 1 if side == "minimum" else operands[1].op.value <= 0
            return _places(builder, operands[0], count) if is_idle else None
    return None


def _by_line(builder: Builder, groups: Node, graph: Graph) -> Node:
    """`order[:, :top].flatten()  ->  order[:, :top]`, which a kernel can read where it lies."""
    order = builder.operands(groups)[0] if is_plain_view(groups) else groups
    if not isinstance(order.op, ops.Argsort):
        return groups
    rows, scores, length = evaluate_shape(
        (*groups.shape, order.type.numel, order.shape[-1]), graph.example_sizes
    )
    top = rows * length // max(scores, 1)
    is_whole = 1 < top <= length and divides(top, groups.shape[0])
    return builder.reshape(groups, (groups.shape[0] // top, top)) if is_whole else groups
