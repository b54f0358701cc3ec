"""Finds attention that is written out as matmul, a function of the scores, masks, any softmax, and matmul."""

import math
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, names_in, product
from stitch.ir.symbolic.index import axes, axis_name
from stitch.ir.types import DType
from stitch.passes.recognize.causal_mask import hides, is_causal
from stitch.passes.recognize.scores import Condition, is_glue, products_behind, read_score_function

# Wider "heads" are two ordinary layers around a softmax, and run faster as such.
MAX_HEAD_WIDTH = 256


@dataclass
class _Match:
    """`inner` holds the nodes that attention replaces.

    Each of `biases` is added with its factor, and each of `conditions` attends where it has the given value.
    `gains` multiply the weights where there is no softmax, and otherwise the queries.
    """

    inner: list[Node] = field(default_factory=list)
    scale: float = 1.0
    biases: list[tuple[Node, float]] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    gains: list[Node] = field(default_factory=list)
    score: tuple[ops.Term, ...] = ()
    softmax: bool = True

    def fork(self) -> "_Match":
        return replace(
            self,
            inner=[*self.inner],
            biases=[*self.biases],
            conditions=[*self.conditions],
            gains=[*self.gains],
        )


def recognise_attention(graph: Graph) -> Graph:
    # The nodes that a match reads keep their names, unless they are themselves replaced.
    new: dict[str, Node] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        new.update(zip(node.inputs, operands, strict=True))
        match = _match(graph, node) if isinstance(node.op, ops.Matmul) else None
        return _build(builder, graph, node, match, new) if match else None

    return rewrite(graph, rule)


def _match(graph: Graph, node: Node) -> _Match | None:
    match = _Match()
    weights, v = graph.operands(node)
    scores = _softmax_input(graph, _skip_glue(graph, weights, match), match)
    if scores is None:
        match = _Match(softmax=False)
    if not (_match_scores(graph, scores, match) if scores else _match_weights(graph, weights, match)):
        return None
    q, transposed_k = graph.operands(match.inner[-1])
    if not match.softmax and not _gains_from_fusion(graph, match, transposed_k, v):
        return None
    widths = (q.shape[-1], v.shape[-1])
    if q.dtype != v.dtype or not all(isinstance(w, int) and w <= MAX_HEAD_WIDTH for w in widths):
        return None
    names = {inner.name for inner in match.inner}
    readers = {user.name for name in names for user in graph.users[name]}
    is_private = readers <= names | {node.name} and names.isdisjoint((*graph.results, v.name))
    others = (*(x for x, _ in (*match.biases, *match.conditions)), *match.gains)
    return match if is_private and all(x.name not in names for x in others) else None


def _gains_from_fusion(graph: Graph, match: _Match, transposed_k: Node, v: Node) -> bool:
    """Two linear layers are not attention, and two bare products are better taken in the other order."""
    width, keys = transposed_k.shape[-2:]
    is_bare = not match.conditions and not match.gains and _is_scaling(match.score)
    sources = (graph[x.inputs[0]] if isinstance(x.op, ops.View) else x for x in (transposed_k, v))
    is_layer = len(v.shape) == 2 or any(isinstance(x.op, ops.Weight) for x in sources)
    return not is_bare and not is_layer and width == v.shape[-1] and not graph.bounds.at_most(keys, 8)


def _is_scaling(terms: tuple[ops.Term, ...]) -> bool:
    return not terms or [term.function for term in terms] in (["constant", "mul"], ["constant", "div"])


def _is(node: Node, function: str) -> bool:
    return isinstance(node.op, ops.Pointwise) and node.op.function == function


def _skip_glue(graph: Graph, node: Node, match: _Match) -> Node:
    while is_glue(graph, node):
        match.inner.append(node)
        node = graph[node.inputs[0]]
    return node


def _is_row_reduction(graph: Graph, node: Node, function: str, x: Node, match: _Match) -> bool:
    """Whether `node` is `function` over the rows of `x`, spread back along them."""
    if not isinstance(node.op, ops.View) or node.op.index != (*axes(node.shape)[:-1], 0):
        return False
    (reduced,) = graph.operands(node)
    match.inner += [node, reduced]
    op = reduced.op
    is_reduction = isinstance(op, ops.Reduce) and (op.function, op.dims) == (function, (len(x.shape) - 1,))
    return is_reduction and reduced.inputs == (x.name,)


def _softmax_input(graph: Graph, node: Node, match: _Match) -> Node | None:
    if not _is(node, "div"):
        return None
    exponential, total = graph.operands(node)
    if not _is(exponential, "exp") or not _is_row_reduction(graph, total, "sum", exponential, match):
        return None
    (shifted,) = graph.operands(exponential)
    if not _is(shifted, "sub"):
        return None
    scores, largest = graph.operands(shifted)
    match.inner += [node, exponential, shifted]
    return scores if _is_row_reduction(graph, largest, "max", scores, match) else None


def _match_scores(graph: Graph, node: Node, match: _Match) -> bool:
    """Walks back to the product of q and k, which ends up last in `match.inner`."""
    node = _skip_glue(graph, node, match)
    match.inner.append(node)
    if not isinstance(node.op, ops.Pointwise):
        return isinstance(node.op, ops.Matmul)
    function, operands = node.op.function, graph.operands(node)
    if function == "where":
        condition, *branches = operands
        for attends, (scores, fill) in ((True, branches), (False, branches[::-1])):
            if isinstance(fill.op, ops.Full) and _is_mask(
                graph, condition, attends, fill.op.value * match.scale
            ):
                match.conditions.append((condition, attends))
                return _match_scores(graph, scores, match)
    if function in ("mul", "div"):
        for scores, factor in (operands, operands[::-1]) if function == "mul" else (operands,):
            if isinstance(factor.op, ops.Full) and 0 < factor.op.value < math.inf:
                match.scale *= factor.op.value if function == "mul" else 1 / factor.op.value
                return _match_scores(graph, scores, match)
    if function == "mul":
        for scores, gain in (operands, operands[::-1]):
            trial = match.fork()
            if _is_alike_for_all_keys(gain) and _is_scaled_product(graph, scores, trial):
                vars(match).update(vars(trial), gains=[*trial.gains, gain])
                return True
    if function in ("add", "sub") and len(match.biases) < 4:
        for scores, bias in (operands, operands[::-1]) if function == "add" else (operands,):
            factor_of_bias = match.scale if function == "add" else -match.scale
            trial = match.fork()
            trial.biases.append((bias, factor_of_bias))
            if _match_scores(graph, scores, trial):
                vars(match).update(vars(trial))
                return True
    found = read_score_function(graph, node)
    if found is None or found.conditions:
        return False
    last = len(found.terms)
    scaling = (ops.Term("constant", value=match.scale), ops.Term("mul", (last, last + 1)))
    match.score, match.scale = (*found.terms, *scaling * (match.scale != 1)), 1.0
    match.inner += found.nodes
    return True


def _is_alike_for_all_keys(node: Node) -> bool:
    is_view = isinstance(node.op, ops.View) and node.op.fill is None
    return is_view and axis_name(len(node.shape) - 1) not in names_in(*getattr(node.op, "index", ()))


def _is_scaled_product(graph: Graph, node: Node, match: _Match) -> bool:
    masks = len(match.biases) + len(match.conditions)
    is_found = _match_scores(graph, node, match)
    return is_found and not match.score and len(match.biases) + len(match.conditions) == masks


def _match_weights(graph: Graph, node: Node, match: _Match) -> bool:
    """As `_match_scores`, for weights that no softmax has made."""
    node = _skip_glue(graph, node, match)
    if found := read_score_function(graph, node):
        match.score = tuple(found.terms)
        match.conditions += found.conditions
        match.inner += found.nodes
        return True
    match.inner.append(node)
    operands = graph.operands(node)
    if _is(node, "where"):
        for attends, (weights, fill) in ((True, operands[1:]), (False, operands[:0:-1])):
            if fill.op == ops.Full(0):
                match.conditions.append((operands[0], attends))
                return _match_weights(graph, weights, match)
    if _is(node, "mul"):
        for weights, gain in (operands, operands[::-1]):
            if not products_behind(graph, gain):
                match.gains.append(gain)
                return _match_weights(graph, weights, match)
    return False


def _is_mask(graph: Graph, condition: Node, attends: bool, fill: float) -> bool:
    """A finite fill makes a row that sees no key uniform, so it is a mask only where no row is such."""
    return fill == -math.inf or (hides(fill) and is_causal(graph.by_name, graph.bounds, condition, attends))


def _build(builder: Builder, graph: Graph, node: Node, match: _Match, new: dict[str, Node]) -> Node:
    batch = next((x.shape[:2] for x in (node, *match.inner) if len(x.shape) == 4), _two_dims(node.shape[:-2]))
    builder.hint = "_".join(filter(None, [node.origin.module, "attention"]))

    def operand(x: Node) -> Node:
        return builder.reshape(new[x.name], (*batch, *x.shape[-2:]))

    q, transposed_k = map(operand, graph.operands(match.inner[-1]))
    v = operand(graph.operands(node)[1])
    gains = [builder.cast(operand(x), _wide(*(x.dtype for x in match.gains))) for x in match.gains]
    for gain in gains if match.softmax else ():
        scaled = builder.pointwise("mul", builder.cast(q, gain.dtype), builder.slice(gain, 3, 0, 1))
        q = builder.cast(scaled, q.dtype)
    operands = [q, builder.transpose(transposed_k), v]
    conditions = [
        operand(x) if attends else builder.pointwise("bitwise_not", operand(x))
        for x, attends in match.conditions
    ]
    mask = reduce(partial(builder.pointwise, "bitwise_and"), conditions) if conditions else None
    if match.biases:
        bias = _sum(builder, [(operand(x), factor) for x, factor in match.biases])
        mask = builder.pointwise("where", mask, bias, -math.inf) if mask else bias
    if gains and not match.softmax:
        gain = reduce(partial(builder.pointwise, "mul"), gains)
        mask = builder.pointwise("where", mask, gain, 0.0) if mask else gain
    op = ops.Attention(match.scale, masked_rows="nan", score=match.score, softmax=match.softmax)
    result = builder.add(op, [*operands, mask] if mask else operands, (*q.shape[:3], v.shape[3]), node.dtype)
    return builder.reshape(result, node.shape)


def _two_dims(batch: Shape) -> Shape:
    return (product(batch[:-1]), product(batch[-1:])) if len(batch) > 1 else (product(batch), 1)


def _wide(*dtypes: DType) -> DType:
    return DType.FLOAT64 if DType.FLOAT64 in dtypes else DType.FLOAT32


def _sum(builder: Builder, terms: list[tuple[Node, float]]) -> Node:
    if len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0]
    dtype = _wide(*(x.dtype for x, _ in terms))
    wide = [(builder.cast(x, dtype), factor) for x, factor in terms]
    scaled = [x if factor == 1 else builder.pointwise("mul", x, factor) for x, factor in wide]
    return reduce(partial(builder.pointwise, "add"), scaled)
