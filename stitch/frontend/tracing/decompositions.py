"""How each op that has no lowering breaks into ops that have one."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from stitch.frontend.lowering import LOWERINGS
from stitch.frontend.tracing.draws import random_decompositions

aten = torch.ops.aten


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for export: ours first, then PyTorch's to core ATen, then any other of PyTorch's."""
    others = {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and not op._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not is_assertion(op)
    }
    table = others | dict(torch.export.default_decompositions().items()) | random_decompositions() | _OURS
    return {op: function for op, function in table.items() if op not in LOWERINGS}


def is_assertion(op: object) -> bool:
    """Whether an op is an assertion or a print, which give no value and are left out of the graph."""
    return any(
        word in str(op) for word in ("_assert", "sym_constrain", "dep_token", "check_errors", "_print")
    )


def _addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


def _bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = (left.unsqueeze(-1) * right.unsqueeze(-2)).flatten(-2)
    return torch.nn.functional.linear(pairs, weight.flatten(1), bias)


def _cdist(left: Tensor, right: Tensor, p: float, compute_mode: int | None) -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), p, dim=-1)
    return distances


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


def _repeated_places(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        return NotImplemented
    places = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


def _angle(x: Tensor) -> Tensor:
    return NotImplemented if x.is_complex() else torch.where(x != x, x, (x < 0) * math.pi)


def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """An embedding bag, of whose results the last three serve only the backward pass."""
    bags = offsets.shape[0] - include_last_offset
    bag = (
        torch.searchsorted(offsets.long(), torch.arange(indices.shape[0], device=table.device), right=True)
        - 1
    )
    bag = torch.where(indices == padding_idx, bags, bag)  # One more bag, which is dropped.
    rows = torch.nn.functional.embedding(indices, table)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    pooled = table.new_zeros(bags + 1, table.shape[1]).scatter_reduce(
        0, bag.unsqueeze(1).expand_as(rows), rows, ("sum", "mean", "amax")[mode], include_self=False
    )
    return pooled[:bags].clone(), *(indices.new_zeros(0) for _ in range(3))


def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of the most frequent values, and its last place."""
    values, places = (part.movedim(dim, -1) for part in torch.atleast_1d(x).sort(dim=dim, stable=True))
    ranks = torch.arange(values.shape[-1], device=x.device)
    run_starts = torch.where(values != values.roll(1, -1), ranks, 0).cummax(-1).values
    longest = (ranks - run_starts).argmax(-1, keepdim=True)
    value, place = (part.gather(-1, longest).movedim(-1, dim) for part in (values, places))
    return (value, place) if keepdim and x.dim() else (value.squeeze(dim), place.squeeze(dim))


_OURS: dict[Any, Callable[..., Any]] = {
    aten.addbmm.default: _addbmm,
    aten.bilinear.default: _bilinear,
    aten._cdist_forward.default: _cdist,
    aten.put.default: _put,
    aten.repeat_interleave.Tensor: _repeated_places,
    aten.angle.default: _angle,
    aten._embedding_bag.default: _embedding_bag,
    aten._embedding_bag_forward_only.default: _embedding_bag,
    aten.mode.default: _mode,
}
