"""Fuses a narrow MLP into a back-to-back GEMM, which keeps its hidden layer on chip.

    f(x @ w1 + b) @ w2  ->  BackToBackGemm(f)(x, w1ᵀ, w2, b)

That is attention without a softmax, whose keys are the columns of `w1` and whose values are the rows of `w2`.
So the attention kernels run it.
"""

import math
from collections import Counter

from stitch.ir import ops
from stitch.ir.builder import Builder, rewrite
from stitch.ir.constant_values import find_weight_values
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import ANY
from stitch.ir.symbolic.expr import evaluate
from stitch.passes.context import PassContext
from stitch.passes.idioms import is_constant_along, linear
from stitch.passes.lower.decompose import has_fused_attention
from stitch.passes.recognize.scores import products_behind, read_score_function
from stitch.target.spec import Target

# Only the rows' own dimension is kept by the reshapes between the two GEMMs.
_KEPT_DIMS = 1
# The hidden width over the input's. A narrower layer costs less to store than the result's extra pass.
_MIN_EXPANSION = 2
# A block takes this many rows through the whole hidden layer, so a last wave of few costs a whole one.
_TILE_ROWS = 128
# The share of its waves that the blocks must fill. By benchmarks/chains.py on an H100, full waves are 1.45
# times as fast as two matmuls up to a width of 128, or 96 in TF32, and 1.08 times at 256.
_MIN_FILL_IF_NARROW, _MIN_FILL = 0.7, 0.95

_BIASED = linear(ANY.where(lambda bias, _: is_constant_along(bias, 0)))


def fuse_back_to_back_gemms(graph: Graph, context: PassContext) -> Graph:
    weights = find_weight_values(graph)
    uses = Counter([*(name for node in graph.nodes for name in set(node.inputs)), *graph.results])
    mlps = {
        node.name: mlp
        for node in graph.nodes
        if _is_projection(node, weights) and (mlp := _find_mlp(graph, node, weights, uses))
        if _pays(graph, mlp[0], context.target)
    }
    new: dict[str, list[Node]] = {}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        new[node.name] = operands
        if node.name not in mlps:
            return None
        first, biased, terms = mlps[node.name]
        (x, w1), w2 = new[first.name], operands[1]
        heads = [builder.expand(y, (1, 1, *y.shape)) for y in (x, builder.transpose(w1), w2)]
        on_tensor_cores = builder.precision.allows_tensor_cores(ops.Attention, x.dtype)
        if not on_tensor_cores or not has_fused_attention(heads, context.target):
            return None
        if biased:
            bias = new[biased.name][1 - biased.inputs.index(first.name)]
            heads.append(builder.expand(bias, (1, 1, *bias.shape)))
        op = ops.BackToBackGemm(terms)
        return builder.reshape(builder.add(op, heads, heads[0].shape, node.dtype), node.shape)

    return rewrite(graph, rule) if mlps else graph


def _is_projection(node: Node, weights: set[str]) -> bool:
    is_matmul = isinstance(node.op, ops.Matmul) and len(node.shape) == 2
    return is_matmul and node.inputs[1] in weights and node.name not in weights


def _find_mlp(
    graph: Graph, second: Node, weights: set[str], uses: Counter[str]
) -> tuple[Node, Node | None, tuple[ops.Term, ...]] | None:
    """The first GEMM, the add of its bias if it has one, and the activation between it and `second`."""
    hidden = graph[second.inputs[0]]
    products = products_behind(graph, hidden, _KEPT_DIMS)
    if len(products) != 1 or not _is_projection(first := products[0], weights):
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


def _pays(graph: Graph, first: Node, target: Target) -> bool:
    rows, hidden, width = (
        evaluate(size, graph.example_sizes) for size in (*first.shape, graph[first.inputs[0]].shape[1])
    )
    wave = _TILE_ROWS * target.sm_count
    fill = rows / (max(1, math.ceil(rows / wave)) * wave)
    is_narrow = width <= (128 if first.dtype.is_half else 96)
    return fill >= (_MIN_FILL_IF_NARROW if is_narrow else _MIN_FILL) and hidden >= _MIN_EXPANSION * width
