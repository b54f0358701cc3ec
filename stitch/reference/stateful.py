"""What the stateful ops mean, in plain PyTorch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stitch.ir import ops

# The tokens that are taken at once. With a decay for each key, every pair of them has that many elements.
_CHUNK, _CHUNK_BY_KEY = 64, 8

Stateful = ops.LinearAttention | ops.ShortConvolution


def run(op: Stateful, shape: Sequence[int], operands: Sequence[Tensor]) -> Tensor:
    """The result that `op` gives, which has `shape`."""
    outputs, states = advance(op, operands)
    return outputs if op.gives == "outputs" else states.reshape(shape)


def advance(op: Stateful, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The outputs, and the elements of the states afterwards, in float32 or float64."""
    leading, carried = operands[: op.leading], operands[op.leading :]
    wide = torch.promote_types(leading[0].dtype, torch.float32)
    may_round = leading[2].dtype == torch.bfloat16 and leading[0].shape[1] > 1

    def over(tokens: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        given = [(x[:, tokens] if x.dim() > 2 else x).to(wide) for x in leading]
        if isinstance(op, ops.ShortConvolution):
            return _short_convolution(op, state, *given)
        return _linear_attention(op, state, _to_bfloat16 if may_round else lambda x: x, *given)

    if len(carried) < 2:
        return over(slice(None), carried[0].to(wide) if carried else None)
    states, outputs = carried[0].to(wide, copy=True), []
    for row, start, end, resumes in carried[1].tolist():
        if start < end:
            found, state = over(slice(start, end), (states[row] if resumes else states[row].zero_())[None])
            states[row] = state.reshape(states.shape[1:])
            outputs.append(found)
    return torch.cat(outputs, 1), states


def _to_bfloat16(x: Tensor) -> Tensor:
    return x.bfloat16().to(x.dtype)


def _short_convolution(
    op: ops.ShortConvolution, state: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, taps = x.shape[1], weight.shape[1]
    past = x.new_zeros(len(x), taps, x.shape[2]) if state is None else state.mT
    whole = torch.cat([past, x], 1)
    first = past.shape[1] - taps + 1
    outputs = sum((whole[:, first + tap :][:, :tokens] * weight[:, tap] for tap in range(taps)), bias)
    return functional.silu(outputs) if op.silu else outputs, whole[:, tokens:].mT


def _linear_attention(
    op: ops.LinearAttention, initial: Tensor | None, rounded: Callable[[Tensor], Tensor],
    q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, gates: Tensor, rates: Tensor, *gating: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (batch, tokens, heads, values), (groups, keys) = v.shape, k.shape[2:]
    if op.epsilon is not None:
        q, k = (x * (x.square().sum(-1, keepdim=True) + op.epsilon).rsqrt() for x in (q, k))

    def by_head(x: Tensor) -> Tensor:
        """`[batch, groups, heads in a group, tokens, width]`"""
        return x.transpose(1, 2).unflatten(1, (groups, -1))

    if initial is None:
        state = v.new_zeros(batch, groups, heads // groups, keys, values)
    elif op.keys_first:
        state = initial.reshape(batch, groups, -1, keys, values)
    else:
        state = initial.reshape(batch, groups, -1, values, keys).mT
    size = _CHUNK if gates.shape[-1] == rates.shape[-1] == 1 else _CHUNK_BY_KEY
    outputs = torch.empty_like(v, memory_format=torch.contiguous_format)
    for start in range(0, tokens, size):
        at = slice(start, start + size)
        chunk = (q[:, at] * op.scale, k[:, at], v[:, at], strengths[:, at, :, None], gates[:, at] * rates)
        found, state = _chunk(op.delta, rounded, state, *map(by_head, chunk))
        outputs[:, at] = found.flatten(1, 2).transpose(1, 2)
    if gating:
        skips, z = gating
        outputs = (outputs + skips[:, None] * v) * functional.silu(z)
    return outputs, state if op.keys_first else state.mT


def _chunk(
    delta: bool, rounded: Callable[[Tensor], Tensor], state: Tensor,
    q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, logs: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Some tokens at once, as matrix products. `logs` has the logarithms of their decays."""
    order = torch.arange(v.shape[-2], device=v.device)
    # From just after token j to token i, at [i, j]. A difference of running sums would cancel.
    between = torch.where((order[:, None] > order)[..., None], logs[..., None, :], 0).cumsum(-3).exp()
    so_far = logs.cumsum(-2).exp()

    def with_keys(x: Tensor) -> Tensor:
        if logs.shape[-1] == 1:
            return x @ k.mT * between[..., 0]
        return (x[..., None, :] * k[..., None, :, :] * between).sum(-1)

    if delta:
        errors = rounded(v - k * so_far @ rounded(state))
        system = (strengths * with_keys(k)).tril(-1)
        updates = rounded(
            torch.linalg.solve_triangular(system, strengths * errors, upper=False, unitriangular=True)
        )
    else:
        updates = strengths * v
    outputs = q * so_far @ rounded(state) + rounded(with_keys(q).tril()) @ updates
    return outputs, so_far[..., -1:, :].mT * state + (k * between[..., -1, :, :]).mT @ rounded(updates)
