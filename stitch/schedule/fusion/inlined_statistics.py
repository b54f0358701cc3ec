"""Finds the reductions that are never materialised, as each step that needs one computes it.

One kind is an `InlinedReduce`. The other is the RMSNorm over each head of a skinny GEMM's output, such as
Qwen3's of Q and K. A tile holds whole heads, so each thread of the epilogue can sum its head's squares for
itself. That repeats work, and saves a launch that would take longer than the GEMM does.
"""

import numpy as np

from stitch.ir import ops
from stitch.ir.access import is_heavy_op, is_plain_view, is_quantized, is_source, reach, trace, work_shape
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import ANY
from stitch.ir.symbolic.expr import evaluate, evaluate_over, names_in
from stitch.ir.symbolic.index import axes, axis_name, over
from stitch.passes.idioms import square
from stitch.target.shared_memory import SKINNY_ROWS

_HEAD_WIDTHS = (16, 32, 64, 128, 256)


def inlined_statistics(graph: Graph) -> set[str]:
    """Those reductions, and what is computed from them alone, or from those that an epilogue may take."""
    found: set[str] = set()
    runs: set[str] = set()
    for node in graph.nodes:
        operands = [x for x in graph.operands(node) if not isinstance(x.op, ops.Full)]
        follows = (
            isinstance(node.op, ops.Pointwise | ops.Cast | ops.View)
            and operands
            and all(x.name in found or x.name in runs for x in operands)
            and all(x.type.numel == node.type.numel for x in operands)
        )
        if follows or isinstance(node.op, ops.InlinedReduce) or _sums_a_head(graph, node):
            found.add(node.name)
        elif reduces_a_run(graph, node):
            runs.add(node.name)
    return found


def reduces_a_run(graph: Graph, node: Node) -> bool:
    """Whether `node` reduces a matmul's 16-bit output over as many elements as some lanes of a warp hold."""
    if not isinstance(node.op, ops.Reduce) or node.op.function.startswith("arg") or not node.dtype.is_float:
        return False
    terms = work_shape(graph, node)[-1]
    if node.op.dims != (len(node.shape) - 1,) or terms not in _HEAD_WIDTHS:
        return False
    reads = (graph[name] for name in reach(graph, node.inputs, lambda x: _is_stored(graph[x]))[1])
    return any(isinstance(x.op, ops.MatmulLike) and x.dtype.is_half and not is_quantized(x) for x in reads)


def is_partial_sum(graph: Graph, node: Node) -> bool:
    """Whether `node` is there for later steps to finish, as those of a deferred norm are."""
    users = graph.users[node.name]
    return bool(users) and all(
        isinstance(x.op, ops.InlinedReduce) or (is_plain_view(x) and is_partial_sum(graph, x)) for x in users
    )


def _sums_a_head(graph: Graph, node: Node) -> bool:
    if node.op != ops.Reduce("sum", (len(node.shape) - 1,)) or is_partial_sum(graph, node):
        return False
    (terms,) = graph.operands(node)
    if terms.shape[-1] not in _HEAD_WIDTHS or not square(ANY).match(graph, terms):
        return False
    reads = trace(graph, terms, axes(terms.shape), over(graph.bounds, terms.shape), _is_stored)
    # Only the GEMM and constants may vary along a head. That allows a bias, and a quantised GEMM's scales.
    constants, last = graph.analysis(find_constants), axis_name(len(terms.shape) - 1)
    whole = [(x, at) for x, at in reads if last in names_in(*at) and x.name not in constants]
    if len(whole) != 1 or not isinstance(whole[0][0].op, ops.MatmulLike) or len(whole[0][1]) != 2:
        return False
    ((gemm, index),) = whole
    rows, width = gemm.shape[0], terms.shape[-1]
    if (
        evaluate(rows, graph.example_sizes) > SKINNY_ROWS
        or last in names_in(index[0])
        or gemm.shape[1] == width
    ):
        return False
    assert isinstance(width, int)
    first_head = dict.fromkeys(names_in(index[1]), 0) | {last: np.arange(width)}
    columns = np.broadcast_to(evaluate_over(index[1], first_head), width)
    return bool(columns[0] % width == 0 and (np.diff(columns) == 1).all())


def _is_stored(node: Node) -> bool:
    return is_source(node) or is_heavy_op(node) or isinstance(node.op, ops.Reduce | ops.Scatter | ops.Gather)
