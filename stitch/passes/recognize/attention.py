"""Recognises attention that a model has written out.

    softmax(mask(f(q @ kᵀ * scale)) + bias) @ v  ->  Attention(scale, score=f)(q, k, v, mask)

The softmax may be missing, as in ReLU attention. The scores must have no other reader.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Literal

from stitch.ir import ops
from stitch.ir.access import is_plain_view
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import capture, cast, constant, pointwise, through, value_of, view
from stitch.ir.symbolic.expr import Shape, product
from stitch.ir.types import DType
from stitch.passes.idioms import SOFTMAX, broadcast, is_constant_along, reduced_dims
from stitch.passes.recognize.causal_mask import hides, is_causal
from stitch.passes.recognize.scores import (
    Condition,
    is_glue,
    masked_fill,
    products_behind,
    read_score_function,
)

# Wider "heads" are two ordinary layers around a softmax, and run faster as such.
MAX_HEAD_WIDTH = 256
# Each bias doubles the ways to read a sum.
_MAX_BIASES = 4

_X = capture("x")
_FACTOR = constant("factor").where(lambda node, _: 0 < value_of(node) < math.inf)
_SCALED = _X * _FACTOR | _X / _FACTOR
_GAINED = _X * capture("gain")
_BIASED = _X + capture("bias") | _X - capture("bias")
_MINUS_INFINITY = constant("lowest").where(lambda node, _: value_of(node) == -math.inf)
_ZERO = constant("zero").where(lambda node, _: value_of(node) == 0)
# Zeros in place of the NaNs of a row that has no score.
_SAFE_SOFTMAX = pointwise(
    "where", broadcast(pointwise("eq", capture("max"), _MINUS_INFINITY)), _ZERO, SOFTMAX
)


@dataclass
class _Parts:
    """The parts of one attention, as far as they have been read. `inner` holds the nodes that it replaces.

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
    masked_rows: Literal["zero", "nan"] = "nan"

    def adopt(self, trial: "_Parts") -> bool:
        """Takes over what a fork has read, and reports success."""
        vars(self).update(vars(trial))
        return True

    def fork(self) -> "_Parts":
        """A copy, to try one reading of a node on."""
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


def _match(graph: Graph, node: Node) -> _Parts | None:
    """The attention that ends in the matmul `node`, if there is one."""
    match = _Parts()
    weights, v = graph.operands(node)
    scores = _softmax_input(graph, _skip_glue(graph, weights, match), match)
    if scores is None:
        match = _Parts(softmax=False)
    if not (_match_scores(graph, scores, match) if scores else _match_weights(graph, weights, match)):
        return None
    q, transposed_k = graph.operands(match.inner[-1])
    if not match.softmax and not _gains_from_fusion(graph, match, transposed_k, v):
        return None
    widths = (q.shape[-1], v.shape[-1])
    is_typed_alike = q.dtype == v.dtype or all(_is_widened(graph, x, v.dtype) for x in (q, transposed_k))
    if not is_typed_alike or not all(isinstance(w, int) and w <= MAX_HEAD_WIDTH for w in widths):
        return None
    names = {inner.name for inner in match.inner}
    readers = {user.name for name in names for user in graph.users[name]}
    is_private = readers <= names | {node.name} and names.isdisjoint((*graph.results, v.name))
    others = (*(x for x, _ in (*match.biases, *match.conditions)), *match.gains)
    return match if is_private and all(x.name not in names for x in others) else None


def _is_widened(graph: Graph, node: Node, dtype: DType) -> bool:
    """Whether `node` is a float32 that shows values of a 16-bit `dtype`, whose products are exact anyway."""
    widened = cast(_X.where(lambda x, _: x.dtype == dtype))
    return dtype.is_half and node.dtype == DType.FLOAT32 and bool(through(widened, view()).match(graph, node))


def _unwidened(builder: Builder, node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    source = _unwidened(builder, builder.operands(node)[0], dtype)
    return (
        builder.view(source, node.shape, node.op.index, node.op.fill)
        if isinstance(node.op, ops.View)
        else source
    )


def _gains_from_fusion(graph: Graph, match: _Parts, transposed_k: Node, v: Node) -> bool:
    """Whether two matmuls without a softmax between them are worth fusing.

    Two linear layers are not attention, and two bare products are better taken in the other order.
    """
    width, keys = transposed_k.shape[-2:]
    is_bare = not match.conditions and not match.gains and _is_scaling(match.score)
    sources = (graph[x.inputs[0]] if isinstance(x.op, ops.View) else x for x in (transposed_k, v))
    is_layer = len(v.shape) == 2 or any(isinstance(x.op, ops.Weight) for x in sources)
    return not is_bare and not is_layer and width == v.shape[-1] and not graph.bounds.at_most(keys, 8)


def _is_scaling(terms: tuple[ops.Term, ...]) -> bool:
    return not terms or [term.function for term in terms] in (["constant", "mul"], ["constant", "div"])


def _skip_glue(graph: Graph, node: Node, match: _Parts) -> Node:
    """The first node behind `node` that is not glue."""
    glue = (view() | cast()).where(lambda x, _: is_glue(graph, x))
    *_, farthest = through(capture("x"), glue).matches(graph, node)
    match.inner += farthest.inner
    return farthest["x"]


def _softmax_input(graph: Graph, node: Node, match: _Parts) -> Node | None:
    """The scores, if `node` is their softmax over the keys."""
    found = SOFTMAX.match(graph, node) or _SAFE_SOFTMAX.match(graph, node)
    if found is None or reduced_dims(found["sum"]) != (len(node.shape) - 1,):
        return None
    match.inner += found.inner
    match.masked_rows = "zero" if found.get("zero") else "nan"
    return found["x"]


def _match_scores(graph: Graph, node: Node, match: _Parts) -> bool:
    """Whether `node` is a function of `q @ kᵀ`. Walks back to that matmul, the last of `match.inner`."""
    node = _skip_glue(graph, node, match)
    match.inner.append(node)
    if not isinstance(node.op, ops.Pointwise):
        return isinstance(node.op, ops.Matmul)
    if (masked := masked_fill(graph, node)) and _is_mask(graph, *masked.condition, masked.fill * match.scale):
        match.conditions.append(masked.condition)
        return _match_scores(graph, masked.kept, match)
    if scaled := _SCALED.match(graph, node):
        factor = value_of(scaled["factor"])
        match.scale *= factor if node.op.function == "mul" else 1 / factor
        return _match_scores(graph, scaled["x"], match)
    for gained in _GAINED.matches(graph, node):
        trial = match.fork()
        if _is_alike_for_all_keys(gained["gain"]) and _is_scaled_product(graph, gained["x"], trial):
            trial.gains.append(gained["gain"])
            return match.adopt(trial)
    for biased in _BIASED.matches(graph, node) if len(match.biases) < _MAX_BIASES else ():
        trial = match.fork()
        trial.biases.append((biased["bias"], match.scale if node.op.function == "add" else -match.scale))
        if _match_scores(graph, biased["x"], trial):
            return match.adopt(trial)
    found = read_score_function(graph, node)
    if found is None or found.conditions:
        return False
    last = len(found.terms)
    scaling = (ops.Term("constant", value=match.scale), ops.Term("mul", (last, last + 1)))
    match.score, match.scale = (*found.terms, *scaling * (match.scale != 1)), 1.0
    match.inner += found.nodes
    return True


def _is_alike_for_all_keys(node: Node) -> bool:
    return is_plain_view(node) and is_constant_along(node, len(node.shape) - 1)


def _is_scaled_product(graph: Graph, node: Node, match: _Parts) -> bool:
    masks = len(match.biases) + len(match.conditions)
    is_found = _match_scores(graph, node, match)
    return is_found and not match.score and len(match.biases) + len(match.conditions) == masks


def _match_weights(graph: Graph, node: Node, match: _Parts) -> bool:
    """As `_match_scores`, for weights that no softmax has made."""
    node = _skip_glue(graph, node, match)
    if found := read_score_function(graph, node):
        match.score = tuple(found.terms)
        match.conditions += found.conditions
        match.inner += found.nodes
        return True
    match.inner.append(node)
    if (masked := masked_fill(graph, node)) and masked.fill == 0:
        match.conditions.append(masked.condition)
        return _match_weights(graph, masked.kept, match)
    for gained in _GAINED.matches(graph, node):
        if not products_behind(graph, gained["gain"]):
            match.gains.append(gained["gain"])
            return _match_weights(graph, gained["x"], match)
    return False


def _is_mask(graph: Graph, condition: Node, attends: bool, fill: float) -> bool:
    """Whether `fill` hides a key. A finite one makes a row with no key uniform, so it must be causal."""
    return fill == -math.inf or (hides(fill) and is_causal(graph, graph.bounds, condition, attends))


def _build(builder: Builder, graph: Graph, node: Node, match: _Parts, new: dict[str, Node]) -> Node:
    batch = next((x.shape[:2] for x in (node, *match.inner) if len(x.shape) == 4), _two_dims(node.shape[:-2]))
    builder.hint = "_".join(filter(None, [node.origin.module, "attention"]))

    def operand(x: Node) -> Node:
        return builder.reshape(new[x.name], (*batch, *x.shape[-2:]))

    q, transposed_k = (_unwidened(builder, operand(x), node.dtype) for x in graph.operands(match.inner[-1]))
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
    op = ops.Attention(match.scale, masked_rows=match.masked_rows, score=match.score, softmax=match.softmax)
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
