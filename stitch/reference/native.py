"""The interpreter with 16-bit matmuls and attention left to PyTorch's own kernels, as eager mode runs them.

It rounds no better than eager, so it is no reference for numerics. On a GPU it is many times faster.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.reference import chunked, interpreter
from stitch.reference.chunked import Result


class _NativeEvaluator(interpreter.Evaluator):
    def _compute(self, node: Node, shape: tuple[int, ...], operands: list[Tensor]) -> Tensor:
        if not _is_native(self.graph, node) or any(x.numel() == 0 for x in operands):
            return super()._compute(node, shape, operands)
        if isinstance(op := node.op, ops.Attention):
            q, k, v, mask = operands[0], operands[1], operands[2], next(iter(operands[3:]), None)
            return functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=op.causal, scale=op.scale, enable_gqa=k.shape[1] != q.shape[1]
            )
        return operands[0] @ operands[1]


def run(graph: Graph, sources: Mapping[str, Tensor], sizes: Mapping[str, int]) -> dict[str, Result]:
    """As `chunked.run`, which it leaves a graph to that has no such op, or that computes a huge tensor."""
    computed = [node for node in graph.nodes if not isinstance(node.op, ops.Source)]
    shapes = {node.shape for node in computed if chunked.takes_memory(node)}
    is_huge = any(torch.Size(evaluate_shape(shape, sizes)).numel() > chunked.HUGE for shape in shapes)
    if is_huge or not any(_is_native(graph, node) for node in computed):
        return chunked.run(graph, sources, sizes)
    evaluator = _NativeEvaluator(graph, sizes, interpreter.device_of(sources), exact=False, tf32=False)
    results = interpreter.run_with(evaluator, [node.name for node in computed], sources, graph.results)
    return {name: Result.of(x) for name, x in results.items()}


def _is_native(graph: Graph, node: Node) -> bool:
    match op := node.op:
        case ops.Matmul():
            pass
        case ops.Attention(softmax=True, score=(), masked_rows="zero") if len(node.inputs) + op.causal <= 4:
            pass
        case _:
            return False
    return node.dtype.is_half and all(
        x.dtype == node.dtype or not x.dtype.is_float for x in graph.operands(node)
    )
