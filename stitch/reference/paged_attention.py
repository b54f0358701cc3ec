"""The reference for attention over a paged KV cache. Its cost follows the rows' lengths."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.reference.arithmetic import SCORES_AT_ONCE, Rounding


def paged_attention(
    op: ops.PagedAttention, rounded: Rounding, q: Tensor, k: Tensor, v: Tensor, table: Tensor, rows: Tensor,
    positions: Tensor, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """One row at a time, in the type of `q`. `rounded` is applied to the operands of both matmuls."""
    (tokens, heads, _), (kv_heads, slots, _), size = q.shape, k.shape, op.page_size
    table, positions = table.clamp(0, slots // size - 1), positions.clamp(0, table.shape[1] * size - 1)
    tokens_of, ends = defaultdict(list), (positions + 1).tolist()
    for token, row in enumerate(rows.clamp(0, len(table) - 1).tolist()):
        tokens_of[row].append(token)
    result = q.new_empty(tokens, heads, v.shape[2])
    for row, own in tokens_of.items():
        keys = torch.arange(max(ends[token] for token in own), device=q.device)
        places = table[row, keys // size] * size + keys % size
        own_k, own_v = (rounded(x[:, places].to(q.dtype)) for x in (k, v))
        for some in rows.new_tensor(own).split(max(SCORES_AT_ONCE // (heads * len(keys)), 1)):
            grouped = rounded(q[some]).unflatten(1, (kv_heads, -1))
            scores = torch.einsum("thgd,hkd->thgk", grouped, own_k).flatten(1, 2)
            weights = _weights(op, scores, positions[some, None, None] - keys, sinks)
            grouped = rounded(weights).unflatten(1, (kv_heads, -1))
            result[some] = torch.einsum("thgk,hkd->thgd", grouped, own_v).flatten(1, 2)
    return result


def _weights(op: ops.PagedAttention, products: Tensor, distances: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax of `products`, `[tokens, heads, keys]`. A key lies `distances` behind its token."""
    scores = products * op.scale
    if op.soft_cap:
        scores = (scores / op.soft_cap).tanh() * op.soft_cap
    scores.masked_fill_((distances < 0) | (distances >= (op.window or math.inf)), -math.inf)
    if sinks is None:
        return scores.softmax(2)
    return torch.cat([scores, sinks.to(scores.dtype)[:, None].expand(len(scores), -1, 1)], 2).softmax(2)[
        ..., :-1
    ]
