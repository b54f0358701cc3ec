"""`ops.LinearAttention` and `ops.ShortConvolution` as PyTorch operators, which a capture keeps whole.

Each gives the outputs and the states afterwards.
"""

from dataclasses import replace

import torch
from torch import Tensor

from stitch.frontend.lowering.context import Lowering, lowers
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.types import DType
from stitch.reference import stateful


@torch.library.custom_op("stitch::linear_attention", mutates_args=())
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, gates: Tensor, rates: Tensor, states: Tensor | None,
    spans: Tensor | None, delta: bool, scale: float, epsilon: float | None, keys_first: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    op = ops.LinearAttention(delta, scale, epsilon, keys_first)
    operands = [q, k, v, strengths, gates, rates, states, spans]
    return _computed(op, operands, _attention_results(*operands, delta, scale, epsilon, keys_first))


@linear_attention.register_fake
def _attention_results(
    q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, gates: Tensor, rates: Tensor, states: Tensor | None,
    spans: Tensor | None, delta: bool, scale: float, epsilon: float | None, keys_first: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if states is not None:
        return v.new_empty(v.shape), states.new_empty(states.shape)
    matrix = (k.shape[3], v.shape[3]) if keys_first else (v.shape[3], k.shape[3])
    return v.new_empty(v.shape), v.new_empty(v.shape[0], v.shape[2], *matrix, dtype=torch.float32)


@torch.library.custom_op("stitch::short_convolution", mutates_args=())
def short_convolution(
    x: Tensor, weight: Tensor, bias: Tensor, states: Tensor | None, spans: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor]:
    operands = [x, weight, bias, states, spans]
    return _computed(ops.ShortConvolution(silu), operands, _convolution_results(*operands, silu))


@short_convolution.register_fake
def _convolution_results(
    x: Tensor, weight: Tensor, bias: Tensor, states: Tensor | None, spans: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(
        x.shape[0], *weight.shape
    ) if states is None else states.new_empty(states.shape)


def _computed(
    op: stateful.Stateful, operands: list[Tensor | None], results: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    found = stateful.advance(op, [x for x in operands if x is not None])
    for result, values in zip(results, found, strict=True):
        result.copy_(values.reshape(result.shape))
    return results


@lowers(torch.ops.stitch.linear_attention.default)
def _linear_attention(
    b: Lowering, q: Node, k: Node, v: Node, strengths: Node, gates: Node, rates: Node, states: Node | None,
    spans: Node | None, delta: bool, scale: float, epsilon: float | None, keys_first: bool,
) -> tuple[Node, Node]:  # fmt: skip
    op = ops.LinearAttention(delta, scale, epsilon, keys_first)
    return _twins(b, op, [q, k, v, strengths, gates, rates, states, spans])


@lowers(torch.ops.stitch.short_convolution.default)
def _short_convolution(
    b: Lowering, x: Node, weight: Node, bias: Node, states: Node | None, spans: Node | None, silu: bool
) -> tuple[Node, Node]:
    return _twins(b, ops.ShortConvolution(silu), [x, weight, bias, states, spans])


def _twins(b: Lowering, op: stateful.Stateful, operands: list[Node | None]) -> tuple[Node, Node]:
    given, states = [x for x in operands if x], b.call.meta["val"][1]
    outputs = b.add(op, given, b.result.shape, b.result.dtype)
    rows = given[op.leading].shape[0] if len(given) > op.leading else outputs.shape[0]
    shape = (rows, *map(int, states.shape[1:]))
    return outputs, b.add(replace(op, gives="states"), given, shape, DType.of(states.dtype))
