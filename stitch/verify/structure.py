"""What a graph says about the values that it can take, and about the cost of running it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import is_product, reach
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, evaluate, evaluate_shape, names_in, substitute
from stitch.ir.symbolic.index import axis_name, over
from stitch.ir.traits import is_tf32, matmul_flops
from stitch.reference.interpreter import DIVISIONS

# One element of a generic kernel costs the shim about as much as this many operations of a matmul.
ELEMENT_WORK = 40


def computed_nodes(graph: Graph) -> list[str]:
    return [node.name for node in graph.nodes if not isinstance(node.op, ops.Source)]


def with_weights_late(graph: Graph) -> Graph:
    """`graph` with the work on weights alone just before its first reader, so that little of it is held."""
    constant = {node.name for node in graph.weights} - graph.mutations.keys()
    waiting: dict[str, int] = {}
    order: list[int] = []
    for position, node in enumerate(graph.nodes):
        if not isinstance(node.op, ops.Source) and constant.issuperset(node.inputs):
            constant.add(node.name)
            waiting[node.name] = position
        else:
            due = reach(graph, node.inputs, lambda name: name not in waiting)[0]
            order += [*sorted(map(waiting.pop, due)), position]
    return replace(graph, nodes=tuple(graph.nodes[position] for position in (*order, *waiting.values())))


def behind_views(graph: Graph, name: str, stop: Iterable[str] = ()) -> Node:
    """The node whose values `name` shows, through views and casts."""
    node = graph[name]
    while isinstance(node.op, ops.View | ops.Cast) and node.name not in stop:
        node = graph[node.inputs[0]]
    return node


def uses(graph: Graph, name: str) -> Iterator[tuple[Node, int]]:
    """Each node that reads the values of `name`, through views and casts, with the operand's position."""
    for user in graph.users[name]:
        if isinstance(user.op, ops.View | ops.Cast):
            yield from uses(graph, user.name)
        else:
            yield from ((user, position) for position, operand in enumerate(user.inputs) if operand == name)


def index_uses(graph: Graph, name: str) -> list[tuple[Size, bool]]:
    """For each use of `name` as an index: the extent that it indexes, and whether repeats would race."""
    found = []
    for user, position in uses(graph, name):
        if isinstance(user.op, ops.Gather | ops.Scatter):
            first = 1 if isinstance(user.op, ops.Gather) else 2
            dims = [dim for dim, index in enumerate(user.op.index) if index is None]
            if position >= first:
                overwrites = isinstance(user.op, ops.Scatter) and user.op.combine is None
                found.append((graph[user.inputs[0]].shape[dims[position - first]], overwrites))
    return found


def integer_divisors(graph: Graph) -> list[str]:
    """The nodes that integers are divided by, but for constants, in the order of the divisions."""
    divisions = (x for x in graph.nodes if isinstance(x.op, ops.Pointwise) and x.op.function in DIVISIONS)
    names = dict.fromkeys(node.inputs[1] for node in divisions if not node.dtype.is_float)
    return [name for name in names if not isinstance(behind_views(graph, name).op, ops.Full)]


def compared_positions(graph: Graph, name: str) -> Node | None:
    """The `Iota` that `name` is compared with, as offsets are to find the segment of each position."""
    for user, position in uses(graph, name):
        if isinstance(user.op, ops.Pointwise) and user.op.function in ("lt", "le", "gt", "ge"):
            other = behind_views(graph, user.inputs[1 - position])
            if isinstance(other.op, ops.Iota):
                return other
    return None


def positions_in(iota: Node, sizes: Mapping[str, int]) -> int:
    """One more than its largest value."""
    assert isinstance(iota.op, ops.Iota)
    bounds = over(Bounds({}), evaluate_shape(iota.shape, sizes))
    return max(bounds.interval(substitute(iota.op.value, sizes))[1] + 1, 0)


def terms_summed(graph: Graph, node: Node, sizes: Mapping[str, int]) -> int:
    """How many terms go into one element of `node`."""
    if isinstance(node.op, ops.View | ops.Pointwise | ops.Cast):
        return 1
    shapes = [evaluate_shape(operand.shape, sizes) for operand in graph.operands(node)]
    match node.op:
        case ops.Reduce(function="sum" | "prod", dims=dims):
            return math.prod(shapes[0][dim] for dim in dims)
        case ops.Scan(dim=dim):
            return shapes[0][dim]
        case ops.MatmulLike() | ops.GroupedMatmul():
            return shapes[0][-1]
        case ops.ConvolutionLike(groups=groups):
            return shapes[0][1] // groups * math.prod(shapes[1][2:])
        case ops.AttentionLike():
            return max(shapes[1][-2:])
        case ops.PagedAttention(page_size=page_size):
            return max(shapes[3][1] * page_size, shapes[0][-1])
        case ops.Recurrent():
            return shapes[2][-1]
        case ops.LinearAttention():
            return max(shapes[1][1], shapes[1][3])
        case ops.Scatter(combine="sum" | "prod"):
            return math.prod(shapes[1]) // max(math.prod(shapes[0]), 1) + 1
    return 1


def longest_reduction(graph: Graph, names: Iterable[str], sizes: Mapping[str, int]) -> int:
    return max([1, *(terms_summed(graph, graph[name], sizes) for name in names)])


def allows_tf32(graph: Graph, names: Iterable[str]) -> bool:
    return any(is_tf32(graph, graph[name]) for name in names)


def has_narrow_floats(graph: Graph) -> bool:
    """16 bits or TF32, whose rounding can hide a near miss."""
    return any(node.dtype.is_half for node in graph.nodes) or allows_tf32(graph, graph.by_name)


def work(graph: Graph, sizes: Mapping[str, int]) -> int:
    """Roughly the arithmetic operations in one call."""
    total = 0
    for node in graph.nodes:
        if isinstance(node.op, ops.View | ops.Full | ops.Iota | ops.Weight):
            continue
        elements = evaluate(node.type.numel, sizes)
        if isinstance(node.op, ops.Reduce):
            elements = evaluate(graph[node.inputs[0]].type.numel, sizes)
        # The reference runs attention and recurrent layers as many small ops, which take longer.
        total += matmul_flops(graph, node, sizes) * (1 if is_product(node) else 2)
        total += ELEMENT_WORK * elements
    return total


def reduced_dims(graph: Graph, names: Sequence[str]) -> dict[str, set[int]]:
    """For each operand of the nodes `names`, the dimensions along which it is first reduced."""
    found: dict[str, set[int]] = {}
    for node in map(graph.__getitem__, reversed(names)):
        for name, dims in _reduced_operands(graph, node, found.get(node.name, set())):
            if long := {dim for dim in dims if graph[name].shape[dim] != 1}:
                found[name] = long
    return found


def _reduced_operands(graph: Graph, node: Node, later: set[int]) -> list[tuple[str, set[int]]]:
    rank = len(node.shape)
    match node.op:
        case ops.Reduce(dims=dims):
            return [(node.inputs[0], set(dims))]
        case ops.Scan(dim=dim):
            return [(node.inputs[0], {dim})]
        case ops.MatmulLike():
            return [(node.inputs[0], {rank - 1}), (node.inputs[1], {rank - 2})]
        case ops.GroupedMatmul():
            return [(node.inputs[0], {1}), (node.inputs[1], {1})]
        case ops.ConvolutionLike(transposed=transposed):
            return [(node.inputs[0], {1}), (node.inputs[1], {0 if transposed else 1})]
        case ops.AttentionLike():
            return [(node.inputs[2], {2})]
        case ops.Pointwise() | ops.Cast() | ops.Concat():
            return [(name, later) for name in node.inputs]
        case ops.View(index=index):
            axes = {axis_name(dim) for dim in later}
            return [(node.inputs[0], {dim for dim, place in enumerate(index) if names_in(place) & axes})]
    return []
