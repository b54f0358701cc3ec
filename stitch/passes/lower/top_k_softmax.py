"""Takes a router's softmax after its top-k, where the chosen probabilities are normalised again.

    p = softmax(x);  top = topk(p);  p[top] / sum(p[top])  ->  top = topk(x);  softmax(x[top])

That is one launch fewer between the router's GEMM and the experts', which cannot start until it has chosen.
"""

from stitch.ir import ops
from stitch.ir.access import is_plain_view
from stitch.ir.builder import Builder, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.index import axes


def softmax_after_top_k(graph: Graph) -> Graph:
    found = [match for node in graph.nodes if (match := _matched(graph, node))]
    orders = {order.name: logits for _, _, order, logits in found}
    shares = {share.name: (chosen, logits) for share, chosen, _, logits in found}

    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node.name in orders:
            return builder.keep(node, [builder.nodes[orders[node.name].name]])
        if node.name not in shares:
            return None
        (chosen, logits), top = shares[node.name], builder.operands(operands[0])[1]
        x = builder.cast(
            builder.add(chosen.op, [builder.nodes[logits.name], top], node.shape, logits.dtype), node.dtype
        )
        last = (len(node.shape) - 1,)
        shifted = builder.pointwise(
            "sub", x, builder.expand(builder.reduce(ops.Reduce("max", last), x), x.shape)
        )
        powers = builder.pointwise("exp", shifted)
        total = builder.expand(builder.reduce(ops.Reduce("sum", last), powers), x.shape)
        return builder.keep(node, [powers, total])

    return rewrite(graph, rule) if found else graph


def _matched(graph: Graph, share: Node) -> tuple[Node, Node, Node, Node] | None:
    """`share`, the chosen probabilities that it normalises, their order, and the unwidened logits."""
    chosen = _with_its_own(graph, share, "div", "sum")
    if chosen is None or chosen.op != ops.Gather((*axes(share.shape)[:-1], None)):
        return None
    probabilities, top = graph.operands(chosen)
    order = graph[top.inputs[0]] if is_plain_view(top) else top
    if (order.op, order.inputs) != (ops.Argsort(len(top.shape) - 1, descending=True), (probabilities.name,)):
        return None
    powers = _with_its_own(graph, probabilities, "div", "sum")
    if powers is None or powers.op != ops.Pointwise("exp") or len(graph.users[probabilities.name]) > 2:
        return None
    if (logits := _with_its_own(graph, graph[powers.inputs[0]], "sub", "max")) is None:
        return None
    narrow = graph[logits.inputs[0]] if isinstance(logits.op, ops.Cast) else logits
    return share, chosen, order, narrow if narrow.dtype.is_half else logits


def _with_its_own(
    graph: Graph, node: Node, function: ops.PointwiseFunction, combiner: ops.Combiner
) -> Node | None:
    """The `x` for which `node` is `function(x, combiner(x))` along the last dimension."""
    if node.op != ops.Pointwise(function) or not node.shape:
        return None
    (x, spread), last = graph.operands(node), len(node.shape) - 1
    if not isinstance(spread.op, ops.View) or spread.op.fill is not None:
        return None
    (total,) = graph.operands(spread)
    along = tuple(
        0 if extent == 1 else axis for axis, extent in zip(axes(node.shape), total.shape, strict=False)
    )
    is_own = (total.op, total.inputs) == (ops.Reduce(combiner, (last,)), (x.name,))
    return x if is_own and tuple(spread.op.index) == along else None
