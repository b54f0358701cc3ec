"""Recognises a state-space model that is written as a linear scan, so that its states stay on chip.

sum(Scan("linear")(exp(dt * A), dt * x * B) * C, n)  ->  LinearAttention(C, B, x, dt, dt, A)
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import permutations

from stitch.ir import ops
from stitch.ir.access import Access, is_plain_view
from stitch.ir.builder import Builder, replaced, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import unflatten_dims
from stitch.ir.pattern import capture, constant, pointwise, value_of
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Shape, Size, dot, names_in, product
from stitch.ir.symbolic.index import Index, axes, axis_name, compose, dense_strides, over
from stitch.ir.types import DType
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.order import moved_before
from stitch.passes.recognize.glue import float_behind
from stitch.passes.recognize.rolling import roll_all

# A warp holds them in its registers.
_MOST_KEYS = 512
_MOST_FACTORS = 8
_HIGHEST_RANK = 64
# How a rolled loop takes in its initial state.
_STARTED = pointwise(
    "where",
    pointwise("eq", capture("time"), constant("first")),
    capture("gain") * capture("initial") + capture("addend"),
    capture("addend"),
)

Dims = Sequence[int]


@dataclass(frozen=True)
class _Readout:
    """A sum of the `scan`'s states times `q`, over the dimension `key`.

    `q` is in the scan's axes, and `place` is the scan's index in the axes of the sum, `node`.
    """

    scan: Node
    node: Node
    key: int
    q: Access
    place: Index


def recognise_selective_scans(graph: Graph) -> Graph:
    return roll_all(graph, _readouts, _fused)


def _readouts(graph: Graph) -> Iterator[_Readout]:
    if not any(map(_is_linear_scan, graph.nodes)):
        return
    for node in graph.nodes:
        if not (found := _summed_product(graph, node)):
            continue
        shape, dim, pair, place = found
        for (states, index), (q, at) in permutations(pair):
            scan, index = float_behind(graph, states, index, over(graph.bounds, shape))
            inverse = _is_linear_scan(scan) and _inverse(graph, index, shape, scan.shape)
            if inverse and len(keys := _dims_in(inverse[dim : dim + 1])) == 1:
                q_at = compose(at, inverse, over(graph.bounds, scan.shape))
                yield _Readout(
                    scan, node, keys.pop(), (q, q_at), compose(index, place, over(graph.bounds, node.shape))
                )


def _is_linear_scan(node: Node) -> bool:
    return isinstance(node.op, ops.Scan) and node.op.function == "linear" and node.dtype == DType.FLOAT32


def _summed_product(graph: Graph, node: Node) -> tuple[Shape, int, list[Access], Index] | None:
    """If `node` sums products: their shape, the summed dimension, both factors, and each sum's first term."""
    own = axes(node.shape)
    if isinstance(node.op, ops.Matmul):
        a, b = graph.operands(node)
        *batch, row, k, col = axes(shape := (*a.shape, b.shape[-1]))
        return shape, len(shape) - 2, [(a, (*batch, row, k)), (b, (*batch, k, col))], (*own[:-1], 0, own[-1])
    if isinstance(node.op, ops.Reduce) and node.op.function == "sum" and len(node.op.dims) == 1:
        (terms,), (dim,) = graph.operands(node), node.op.dims
        each, index = float_behind(graph, terms, axes(terms.shape), over(graph.bounds, terms.shape))
        if each.op == ops.Pointwise("mul"):
            return terms.shape, dim, [(x, index) for x in graph.operands(each)], replaced(own, dim, 0)
    return None


def _dims_in(index: Sequence[Size]) -> set[int]:
    names = names_in(*index)
    return {dim for dim in range(_HIGHEST_RANK) if axis_name(dim) in names}


def _flat(index: Index, dims: Dims, shape: Shape) -> Size:
    """The row-major position of `index` among `dims`."""
    return dot(
        [index[dim] for dim in dims], dense_strides(tuple(shape[dim] for dim in dims), range(len(dims)))
    )


def _inverse(graph: Graph, index: Index, shape: Shape, source: Shape) -> Index | None:
    """The inverse of a view of `shape`, if that only moves and merges the dimensions of its `source`."""
    own, bounds, inverse = axes(source), over(graph.bounds, source), []
    for axis, extent in enumerate(shape):
        dims = [dim for dim, place in enumerate(index) if axis in _dims_in([place])]
        if product(source[dim] for dim in dims) != extent:
            return None
        spread = (
            unflatten_dims(axes(shape)[axis], order, source, over(graph.bounds, shape))
            for order in permutations(dims)
        )
        order = next((list(x) for x in spread if all(index[dim] == x[dim] for dim in dims)), None)
        if order is None:
            return None
        inverse.append(bounds.simplify(_flat(own, order, source)))
    return tuple(inverse) if product(shape) == product(source) else None


def _factors(graph: Graph, access: Access, bounds: Bounds) -> list[Access]:
    """The factors of a product, each as the value that is broadcast into it."""
    pending = [access]
    found: list[Access] = []
    while pending:
        node, index = float_behind(graph, *pending.pop(), bounds)
        if node.op == ops.Pointwise("mul") and len(pending) + len(found) < _MOST_FACTORS:
            pending += [(x, index) for x in reversed(graph.operands(node))]
        else:
            found.append((node, (0,) * len(index) if isinstance(node.op, ops.Full) else index))
    return found


def _spanned(factors: Sequence[Access]) -> set[int]:
    return _dims_in([place for _, index in factors for place in index])


def _split(factors: Sequence[Access], dims: Dims) -> tuple[list[Access], list[Access]]:
    """The factors that vary along any of `dims`, and the others."""
    varying = [x for x in factors if _spanned([x]) & set(dims)]
    return varying, [x for x in factors if x not in varying]


def _fused(graph: Graph, readout: _Readout) -> Graph | None:
    """`graph` without the scan. None if it has another form, or any other reader than of its last state."""
    scan, key, shape = readout.scan, readout.key, readout.scan.shape
    assert isinstance(scan.op, ops.Scan)
    time, own, bounds = scan.op.dim, axes(shape), over(graph.bounds, shape)
    gain, addend = graph.operands(scan)
    decay, at = float_behind(graph, gain, own, bounds)
    initial: list[Access] = []
    for found in _STARTED.matches(graph, addend):
        is_first = found["time"].op == ops.Iota(own[time]) and value_of(found["first"]) == 0
        if is_first and float_behind(graph, found["gain"], own, bounds) == (decay, at):
            initial, addend = [(found["initial"], replaced(own, time, 0))], found["addend"]
    if decay.op != ops.Pointwise("exp") or key == time:
        return None
    gates, rates = _split(_factors(graph, (graph.operands(decay)[0], at), bounds), [time])
    q, (k, v) = _factors(graph, readout.q, bounds), _split(_factors(graph, (addend, own), bounds), [key])

    others = [dim for dim in range(len(shape)) if dim not in (time, key) and shape[dim] != 1]
    by_sequence, by_head = _spanned([*q, *k]), _spanned([*gates, *rates])
    batch = [dim for dim in others if dim in by_sequence - _spanned(rates)]
    groups = [dim for dim in others if dim in by_sequence and dim not in batch]
    heads = groups + [dim for dim in others if dim in by_head - by_sequence]
    values = [dim for dim in others if dim not in (*batch, *heads)]
    if names_in(*(shape[dim] for dim in (key, *heads, *values))) or not graph.bounds.at_most(
        shape[key], _MOST_KEYS
    ):
        return None
    v, strengths = _split(v, values) if values else (v[-1:], v[:-1])
    if not (ordered := moved_before(graph, [node for node, _ in q], scan)):
        return None
    by_group, by_token = (batch, [time], groups, [key]), (batch, [time], heads)
    of_outputs, of_states = (*by_token, values), (batch, heads, values, [key])
    results: list[Node] = []

    def arranged(builder: Builder, factors: Sequence[Access], dims: Sequence[Dims]) -> Node:
        """The product of `factors`, with a dimension for each of `dims`."""
        wanted = tuple(product(shape[dim] for dim in each) for each in dims)
        inside = over(graph.bounds, wanted)
        places: dict[int, Size] = {}
        for axis, each in zip(axes(wanted), dims, strict=True):
            places |= unflatten_dims(axis, each, shape, inside)
        index = tuple(places.get(dim, 0) for dim in range(len(shape)))
        views = [builder.view(builder.nodes[x.name], wanted, compose(at, index, inside)) for x, at in factors]
        # A kernel widens what it reads, but its outputs have the type of `v`.
        if len(views) == 1 and views[0].dtype.is_half and dims not in (of_outputs, of_states):
            return views[0]
        wide = [builder.cast(x, DType.FLOAT32) for x in views] or [builder.full(1.0, wanted, DType.FLOAT32)]
        return reduce(partial(builder.pointwise, "mul"), wide)

    def shown(builder: Builder, node: Node, index: Index, result: Node, dims: Sequence[Dims]) -> Node:
        return builder.cast(
            builder.view(result, node.shape, [_flat(index, x, shape) for x in dims]), node.dtype
        )

    def rule(builder: Builder, node: Node, _: list[Node]) -> Node | None:
        if node.name == scan.name:
            parts = [(q, by_group), (k, by_group), (v, of_outputs), (strengths, by_token)]
            parts += [(gates, (*by_token, [key] * (key in _spanned(gates))))]
            parts += [(rates, (heads, [key] * (key in _spanned(rates))))]
            parts += [(initial, of_states)] if any(x.op != ops.Full(0.0) for x, _ in initial) else []
            operands, op = [arranged(builder, *part) for part in parts], ops.LinearAttention()
            builder.hint = "selective_scan"
            for each, dims in ((op, of_outputs), (replace(op, gives="states"), of_states)):
                extents = tuple(product(shape[dim] for dim in part) for part in dims)
                results.append(builder.add(each, operands, extents, DType.FLOAT32))
        elif node.name == readout.node.name:
            return shown(builder, node, readout.place, results[0], of_outputs)
        elif is_plain_view(node):
            source, index = float_behind(ordered, node, axes(node.shape), over(graph.bounds, node.shape))
            if source.name == scan.name and index[time] == shape[time] - 1:
                return shown(builder, node, index, results[1], of_states)
        return None

    fused = remove_dead_code(rewrite(ordered, rule))
    return None if scan.name in fused.by_name else fused
