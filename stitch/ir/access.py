"""Which elements of which operands a node reads, as index expressions."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import replaced
from stitch.ir.graph import Graph, Node, Nodes
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Shape, Size, var
from stitch.ir.symbolic.index import Index, compose

# Size symbols never start with an underscore, so these cannot clash with one.
ROW, COL = "_row", "_col"
_FROM_DATA = var("_data")

Access = tuple[Node, Index]


def is_source(node: Node) -> bool:
    """Whether `node` is an input, a weight or an RNG input."""
    return isinstance(node.op, ops.Source)


def is_plain_view(node: Node) -> bool:
    """Whether `node` is a view without a fill, so that each of its elements is one of its source's."""
    return isinstance(node.op, ops.View) and node.op.fill is None


def is_heavy_op(node: Node) -> bool:
    """Whether the op stays whole, for tuned code to take."""
    return isinstance(node.op, ops.Contraction | ops.Stateful | ops.Scan | ops.Argsort | ops.Foreign)


def gives_states(node: Node) -> bool:
    return isinstance(node.op, ops.Stateful) and node.op.gives == "states"


def stateful_twin(graph: Graph, node: Node) -> Node | None:
    """The op that gives the other result of a stateful `node`, and so shares its step."""
    if not isinstance(node.op, ops.LinearAttention | ops.ShortConvolution):
        return None
    other = replace(node.op, gives="outputs" if gives_states(node) else "states")
    return next((x for x in graph.users[node.inputs[0]] if (x.op, x.inputs) == (other, node.inputs)), None)


def is_product(node: Node) -> bool:
    """Whether `node` is a GEMM or a convolution, whose filters are the output's columns."""
    return isinstance(node.op, ops.MatmulLike | ops.RoutedMatmul | ops.ConvolutionLike)


def is_normed(node: Node) -> bool:
    return isinstance(node.op, ops.RmsNormMatmul)


def is_quantized(node: Node) -> bool:
    """Whether `node` is a GEMM that reads codes, so that its operands' types are not its own."""
    return isinstance(node.op, ops.NarrowMatmul | ops.PackedMatmul)


def columns_last(product: Node, sizes: Index) -> Index:
    """A shape of `product`, or an index into it, with the dimensions that make the rows first."""
    return (sizes[0], *sizes[2:], sizes[1]) if isinstance(product.op, ops.ConvolutionLike) else sizes


def is_direct(node: Node) -> bool:
    return isinstance(node.op, ops.DirectConv)


def stored_positions(heavy_op: Node) -> range:
    """The operands read from memory. Masks, scales and a direct convolution's input are computed in place."""
    if isinstance(heavy_op.op, ops.ScaledMatmul):
        return range(2)
    may_have_mask = isinstance(heavy_op.op, ops.Attention | ops.BackToBackGemm)
    return range(int(is_direct(heavy_op)), 3 if may_have_mask else len(heavy_op.inputs))


def strided_operands(graph: Graph, heavy_op: Node) -> list[Node]:
    return [graph[heavy_op.inputs[position]] for position in stored_positions(heavy_op)]


def work_shape(graph: Graph, node: Node) -> Shape:
    """The shape that computing `node` loops over."""
    if isinstance(node.op, ops.Reduce):
        return graph[node.inputs[0]].shape
    return graph[node.inputs[1]].shape if isinstance(node.op, ops.Scatter) else node.shape


def reduced_index(op: ops.Reduce, place: Index) -> Index:
    """The element of a reduction's result that the element `place` of its operand goes to."""
    return tuple(0 if dim in op.dims else position for dim, position in enumerate(place))


def concat_parts(graph: Nodes, node: Node, index: Index, bounds: Bounds) -> list[tuple[Size, Access]]:
    """The parts that `index` may fall in, each with the position at which it ends."""
    assert isinstance(node.op, ops.Concat)
    dim, position = node.op.dim, index[node.op.dim]
    parts = []
    end: Size = 0
    for part in graph.operands(node):
        start, end = end, end + part.shape[dim]
        if start == end or bounds.at_most(position + 1, start) or bounds.at_most(end, position):
            continue
        inside = position - start
        if isinstance(part.shape[dim], int):
            # The same wherever this part is chosen, and now provably in range.
            inside = bounds.simplify(inside % part.shape[dim])
        parts.append((end, (part, replaced(index, dim, inside))))
    return parts


def operand_accesses(graph: Nodes, node: Node, index: Index, bounds: Bounds) -> list[Access]:
    """What `node` reads at the point `index` of its work shape."""
    operands = graph.operands(node)
    match node.op:
        case ops.View(index=mapping):
            return [(operands[0], compose(mapping, index, bounds))]
        case ops.Concat():
            return [access for _, access in concat_parts(graph, node, index, bounds)]
        case ops.Gather(index=partial):
            source = compose([_FROM_DATA if size is None else size for size in partial], index, bounds)
            return [(operands[0], source), *((operand, index) for operand in operands[1:])]
        case ops.Scatter():
            return [(operand, index) for operand in operands[1:]]
    return [(operand, index) for operand in operands]


def look_through(
    graph: Nodes, node: Node, index: Index, bounds: Bounds, skips: Callable[[Node], bool] = lambda _: True
) -> Access:
    """The element that `node` shows at `index`, behind the casts and plain views that it `skips`."""
    while (is_plain_view(node) or isinstance(node.op, ops.Cast)) and skips(node):
        index = compose(node.op.index, index, bounds) if isinstance(node.op, ops.View) else index
        (node,) = graph.operands(node)
    return node, index


def trace(
    graph: Graph, node: Node, index: Index, bounds: Bounds, stops: Callable[[Node], bool]
) -> list[Access]:
    """Follows `node` at `index` back to the nodes at which `stops`, and gives each access to those."""
    seen: set[tuple[str, Index]] = set()
    found = []
    pending = operand_accesses(graph, node, index, bounds)[::-1]
    while pending:
        current, at = pending.pop()
        if (current.name, at) in seen:
            continue
        seen.add((current.name, at))
        if stops(current):
            found.append((current, at))
        else:
            pending += operand_accesses(graph, current, at, bounds)[::-1]
    return found


def reach(graph: Graph, starts: Iterable[str], stops: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """The backward slice from `starts`: the nodes passed through, and those at which it `stops`."""
    passed: dict[str, None] = {}
    stopped: dict[str, None] = {}
    pending = list(starts)[::-1]
    while pending:
        name = pending.pop()
        if stops(name):
            stopped[name] = None
        elif name not in passed:
            passed[name] = None
            pending += graph[name].inputs[::-1]
    return list(passed), list(stopped)


def ancestors(graph: Graph, names: Iterable[str], stop: Iterable[str] = ()) -> set[str]:
    """`names` and all that they are computed from, back to the nodes in `stop` and including those."""
    passed, stopped = reach(graph, names, set(stop).__contains__)
    return {*passed, *stopped}
