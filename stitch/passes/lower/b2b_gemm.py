"""Keeps the hidden layer of a narrow MLP on chip.

`f(x @ w1 + b) @ w2` is attention without a softmax, whose keys are the columns of `w1` and whose values are
the rows of `w2`. So the attention kernels run it.
"""

from collections import Counter

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_weight_values
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import ANY
from stitch.ir.symbolic.expr import evaluate
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.context import PassContext
from stitch.passes.idioms import is_constant_along, linear
from stitch.passes.lower.decompose import has_fused_attention
from stitch.passes.recognize.scores import products_behind, read_score_function

# Only the rows' own dimension is kept by the reshapes between the two products.
_KEPT_DIMS = 1
# The hidden layer, in rows of the input. A narrower one costs less to store than the result's extra pass.
_LEAST_EXPANSION = 2
# Fewer rows leave SMs idle, which two matmuls would use.
_LEAST_ROWS = 4096

_BIASED = linear(ANY.where(lambda bias, _: is_constant_along(bias, 0)))


def fuse_chains(graph: Graph, context: PassContext) -> Graph:
    weights = find_weight_values(graph)
    uses = Counter([*(name for node in graph.nodes for name in set(node.inputs)), *graph.results])
    chains = {
        node.name: chain
        for node in graph.nodes
        if _is_projection(node, weights) and (chain := _chain(graph, node, weights, uses))
    }
    new: dict[str, list[Node]] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        new[node.name] = operands
        if node.name not in chains:
            return None
        first, biased, terms = chains[node.name]
        (x, w1), w2 = new[first.name], operands[1]
        heads = [builder.expand(y, (1, 1, *y.shape)) for y in (x, builder.transpose(w1), w2)]
        if not has_fused_attention(builder, heads, context.target):
            return None
        if biased:
            bias = new[biased.name][1 - biased.inputs.index(first.name)]
            heads.append(builder.expand(bias, (1, 1, *bias.shape)))
        op = ops.Attention(1.0, score=terms, softmax=False, is_bias=bool(biased))
        return builder.reshape(builder.add(op, heads, heads[0].shape, node.dtype), node.shape)

    return remove_dead_code(rewrite(graph, rule)) if chains else graph


def has_chains(graph: Graph) -> bool:
    weights = find_weight_values(graph)
    plain = (x for x in graph.nodes if isinstance(x.op, ops.Attention) and not x.op.softmax)
    return any(weights.issuperset(node.inputs[1:3]) for node in plain)


def _is_projection(node: Node, weights: set[str]) -> bool:
    is_matmul = isinstance(node.op, ops.Matmul) and len(node.shape) == 2
    return is_matmul and node.inputs[1] in weights and node.name not in weights


def _chain(
    graph: Graph, second: Node, weights: set[str], uses: Counter[str]
) -> tuple[Node, Node | None, tuple[ops.Term, ...]] | None:
    """The first product, the addition of its bias if it has one, and the function between the two."""
    hidden = graph[second.inputs[0]]
    products = products_behind(graph, hidden, _KEPT_DIMS)
    if len(products) != 1 or not _is_projection(first := products[0], weights) or not _pays(graph, first):
        return None
    (user, *others) = graph.users[first.name]
    biased = user if not others and _BIASED.match(graph, user) and user.op == ops.Pointwise("add") else None
    found = read_score_function(graph, hidden, biased or first, _KEPT_DIMS)
    if found is None or found.conditions or not found.terms or first.dtype != second.dtype:
        return None
    inner = {node.name for node in (*found.nodes, first)}
    read_inside = Counter(name for node in (*found.nodes, second) for name in set(node.inputs))
    if any(uses[name] != read_inside[name] for name in inner):
        return None
    return first, biased, tuple(found.terms)


def _pays(graph: Graph, first: Node) -> bool:
    rows, hidden, width = (
        evaluate(size, graph.example_sizes) for size in (*first.shape, graph[first.inputs[0]].shape[1])
    )
    return rows >= _LEAST_ROWS and hidden >= _LEAST_EXPANSION * width
