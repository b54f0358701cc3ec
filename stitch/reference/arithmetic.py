"""What the computing ops mean, in plain PyTorch. The interpreter widens 16-bit operands first."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from stitch.ir import ops
from stitch.reference.replay import repeat

Rounding = Callable[[Tensor], Tensor]

# Attention holds no more scores than this at once: 256 MB in float64.
SCORES_AT_ONCE = 2**25
# What FP8 attention scales the largest weight of a row to. It is off the grid, as a kernel's may be.
_TOP_FP8_WEIGHT = 67.0

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
}


def pointwise(function: ops.PointwiseFunction, *operands: Tensor) -> Tensor:
    return (_RENAMED.get(function) or getattr(torch, function))(*operands)


def round_to_tf32(x: Tensor, truncate: bool = False) -> Tensor:
    """`x` with ten bits of its fraction, rounded to nearest or truncated."""
    rounded = ((x.float().view(torch.int32) + (0 if truncate else 0x1000)) & ~0x1FFF).view(torch.float32)
    return torch.where(x.isnan(), x, rounded.to(x.dtype))


def reduce(op: ops.Reduce, x: Tensor) -> Tensor:
    if x.numel() == 0 and op.function in ("max", "min"):  # PyTorch refuses these; nothing reads the result.
        return x.sum(op.dims, keepdim=True, dtype=x.dtype)
    if op.dims and op.function == "sum":
        return x.sum(op.dims, keepdim=True, dtype=x.dtype)
    if op.dims and op.function in ("max", "min"):
        return x.amax(op.dims, keepdim=True) if op.function == "max" else x.amin(op.dims, keepdim=True)
    kept = [dim for dim in range(x.dim()) if dim not in op.dims]
    rows = x.permute((*kept, *op.dims)).unsqueeze(-1).flatten(len(kept))
    if op.function in ("argmax", "argmin"):
        result = getattr(torch, op.function)(rows.byte() if x.dtype == torch.bool else rows, -1)
    else:
        result = rows.prod(-1, dtype=x.dtype)
    return result.reshape([1 if dim in op.dims else extent for dim, extent in enumerate(x.shape)])


def scan(op: ops.Scan, x: Tensor, addends: Tensor | None = None) -> Tensor:
    if addends is not None:
        result = addends.clone(memory_format=torch.contiguous_format)
        states, gains = result.unbind(op.dim), x.unbind(op.dim)
        for before, state, gain in zip(states, states[1:], gains[1:], strict=False):
            state.addcmul_(gain, before)
        return result
    if op.function in ("max", "min"):
        return (x.cummax(op.dim) if op.function == "max" else x.cummin(op.dim)).values
    if op.function == "logsumexp":
        return x.logcumsumexp(op.dim)
    return x.cumsum(op.dim) if op.function == "sum" else x.cumprod(op.dim)


def argsort(op: ops.Argsort, x: Tensor) -> Tensor:
    keys = x.byte() if x.dtype == torch.bool else x
    return keys.argsort(stable=True, dim=op.dim, descending=op.descending)


def convolution(op: ops.ConvolutionLike, x: Tensor, weight: Tensor) -> Tensor:
    extra = op.output_padding or (0,) * len(op.stride)
    padding = op.padding
    if op.end_padding != padding or min(padding) < 0:
        margins = [side for pair in zip(padding[::-1], op.end_padding[::-1], strict=True) for side in pair]
        x, padding = torch.nn.functional.pad(x, margins), (0,) * len(padding)
    return torch.convolution(
        x, weight, None, op.stride, padding, op.dilation, op.transposed, extra, op.groups
    )


def attention(
    op: ops.AttentionLike, rounded: Rounding, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Attention, a block of queries at a time. `rounded` is applied to the operands of both matmuls.

    Unless they are float64, weights that may be rounded to FP8 are.
    """
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    q, k, v = rounded(q), rounded(k), rounded(v)
    result = q.new_empty(batch, heads, queries, v.shape[-1])
    rows = max(SCORES_AT_ONCE // max(heads * keys, 1), 1)
    samples = max(rows // max(queries, 1), 1)
    for sample in range(0, batch, samples):
        some = slice(sample, sample + samples)
        some_k, some_v = (x[some].repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        for first in range(0, queries, rows):
            chunk = (some, slice(None), slice(first, first + rows))
            scores, own_mask = (q[chunk] @ some_k.mT).mul_(op.scale), None if mask is None else mask[chunk]
            if isinstance(op, ops.BackToBackGemm) and own_mask is not None:
                scores, own_mask = scores.add_(own_mask), None
            weights = _weights(op, _apply_terms(op.score, scores), own_mask, first)
            if op.fp8_probabilities and weights.dtype != torch.float64:
                step = weights.amax(-1, keepdim=True).clamp_min(1e-30) / _TOP_FP8_WEIGHT
                weights = (weights / step).to(torch.float8_e4m3fn).to(step.dtype) * step
            result[chunk] = rounded(weights) @ some_v
    return result


def _apply_terms(terms: tuple[ops.Term, ...], argument: Tensor) -> Tensor:
    values = [argument]
    for term in terms:
        if term.function == "constant":
            values.append(argument.new_tensor(term.value))
        else:
            values.append(pointwise(term.function, *(values[number] for number in term.operands)))
    return values[-1]


def _weights(op: ops.AttentionLike, scores: Tensor, mask: Tensor | None, first_query: int) -> Tensor:
    """The masked scores, after any softmax. Overwrites `scores`."""
    hidden = -math.inf if op.softmax else 0
    if mask is not None and mask.dtype == torch.bool:
        scores.masked_fill_(~mask, hidden)
    elif mask is not None:
        scores = scores.add_(mask) if op.softmax else scores.mul_(mask)
    if op.causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(first_query + 1)
        scores.masked_fill_(future, hidden)
    if not op.softmax:
        return scores
    weights = scores.softmax(-1)
    if op.masked_rows == "zero":
        weights.masked_fill_(scores.isneginf().all(-1, keepdim=True), 0)
    return weights


def recurrent(
    op: ops.Recurrent, rounded: Rounding, projected: Tensor, initial: Tensor, *parameters: Tensor
) -> Tensor:
    rows, hidden = projected.shape[2], parameters[0].shape[1]
    weights, biases, *between = (x.split(rows) for x in parameters)
    results: list[Tensor] = []
    for layer, state in enumerate(initial.chunk(op.layers, 1)):
        if layer:
            weight, bias = (x[layer - 1] for x in between)
            projected = functional.linear(rounded(results[-1][..., :hidden]), rounded(weight), bias)
        results.append(_recurrent_layer(op, rounded, projected, state, weights[layer], biases[layer]))
    return torch.cat(results, 2)


def _recurrent_layer(
    op: ops.Recurrent, rounded: Rounding, projected: Tensor, state: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    weight, projected, steps = rounded(weight).T, projected.contiguous(), len(projected)
    state = state.clone(memory_format=torch.contiguous_format)
    parts = state.chunk(2, -1) if op.cell == "lstm" else (state,)
    after_each = state.new_empty(steps, *state.shape)
    place = torch.full((1,), steps - 1 if op.reverse else 0, device=state.device)

    def advance() -> None:
        recalled = torch.addmm(bias, rounded(parts[0]), weight)
        torch.cat(_next_state(op, projected.index_select(0, place)[0], recalled, parts), 1, out=state)
        after_each.index_copy_(0, place, state[None])
        place.add_(-1 if op.reverse else 1)

    repeat(advance, steps, state.device)
    return after_each


def _next_state(
    op: ops.Recurrent, projected: Tensor, recalled: Tensor, state: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """On a GPU the time is that of the launches, and PyTorch's own cells take one."""
    is_fused, aten = projected.is_cuda and projected.numel() > 0, torch.ops.aten
    if op.cell == "gru":
        if is_fused:
            return tuple(aten._thnn_fused_gru_cell.default(projected, recalled, state[0])[:1])
        return (gru_step(projected, recalled, state[0]),)
    if op.cell == "lstm":
        if is_fused:
            return tuple(aten._thnn_fused_lstm_cell.default(projected, recalled, state[1])[:2])
        return lstm_step(projected + recalled, state[1])
    return (pointwise(op.cell, projected + recalled),)


def gru_step(projected: Tensor, recalled: Tensor, hidden: Tensor) -> Tensor:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = projected.chunk(3, -1), recalled.chunk(3, -1)
    new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
    return new + torch.sigmoid(x_update + h_update) * (hidden - new)


def lstm_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, keep, new, emit = gates.chunk(4, -1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell
