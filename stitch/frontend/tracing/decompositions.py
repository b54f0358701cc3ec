"""How each op that has no lowering breaks into ops that have one."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from stitch.frontend.lowering import LOWERINGS
from stitch.frontend.quantized import formulas
from stitch.frontend.tracing.draws import random_decompositions
from stitch.frontend.tracing.linear_algebra import LINEAR_ALGEBRA
from stitch.frontend.tracing.sampling import SAMPLING
from stitch.frontend.tracing.special import SPECIAL_FUNCTIONS

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for export: ours first, then PyTorch's to core ATen, then any other of PyTorch's."""
    return _table(len(torch._C._dispatch_get_all_op_names()))


@lru_cache(maxsize=1)
def _table(known_ops: int) -> dict[Any, Callable[..., Any]]:
    """It is made anew once a library such as torchao has registered more ops."""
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


def _nanmedian_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """NaN sorts last, so the median of the others is at half their count."""
    values, places = torch.atleast_1d(x).sort(dim=dim, stable=True)
    middle = ((values == values).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    value, place = values.gather(dim, middle), places.gather(dim, middle)
    return (value, place) if keepdim and x.dim() else (value.squeeze(dim), place.squeeze(dim))


def _nanmedian(x: Tensor) -> Tensor:
    return _nanmedian_along(x.flatten(), 0)[0] if x.numel() else x.new_full((), math.nan)


def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    flags = x.flatten() != 0
    ranks = torch.where(flags, flags.cumsum(0) - 1, size).clamp(max=size)  # One more row, which is dropped.
    numbers = torch.arange(x.numel(), device=x.device)
    found = numbers.new_full((size + 1,), -1).scatter_reduce(0, ranks, numbers, "amax")[:size, None]
    digits = [found // max(math.prod(x.shape[dim + 1 :]), 1) % max(x.shape[dim], 1) for dim in range(x.dim())]
    return torch.where(found < 0, fill_value, torch.cat([found[:, :0], *digits], 1))


def _embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    is_used = table.new_zeros(table.shape[0], dtype=torch.bool).index_put([indices], indices == indices)
    norms = torch.linalg.vector_norm(table, norm_type, dim=1, keepdim=True)
    return torch.where(is_used[:, None] & (norms > max_norm), table * (max_norm / (norms + 1e-7)), table)


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    distances: Tensor = torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)
    return distances


def _histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    values, bins = x.flatten(), edges.shape[0] - 1
    is_inside = (values >= edges[0]) & (values <= edges[-1])
    places = (torch.searchsorted(edges, values, right=True) - 1).clamp(0, bins - 1)
    amounts = torch.where(is_inside, 1 if weight is None else weight.flatten(), 0).to(x.dtype)
    counts = x.new_zeros(bins).scatter_add(0, places, amounts)
    return counts / (counts.sum() * edges.diff()) if density else counts, edges.clone()


def _even_histogram(
    x: Tensor, bins: int = 100, *, range: Any = None, **options: Any
) -> tuple[Tensor, Tensor]:
    low, high = x.aminmax() if x.numel() and not range else (x.new_full((), end) for end in range or (0, 1))
    margin = (low == high) / 2
    shares = torch.arange(bins + 1, dtype=torch.float64, device=x.device) / bins
    edges = torch.lerp((low - margin).double(), (high + margin).double(), shares)
    return _histogram(x, edges.to(x.dtype), **options)


def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    if offsets is None:
        assert lengths is not None
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    axis, count = axis % data.dim(), offsets.shape[-1] - 1
    places = torch.arange(data.shape[axis], device=data.device)
    # What lies before the first segment or after the last goes to one that is dropped.
    segments = (offsets[..., None, :] <= places[:, None]).sum(-1)
    trailing = (..., *(None,) * (data.dim() - axis - 1))
    neutral = {"max": -math.inf, "min": math.inf, "prod": 1}.get(reduce, 0)
    shape = (*data.shape[:axis], count + 2, *data.shape[axis + 1 :])
    how = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    totals = data.new_full(shape, neutral if initial is None else initial)
    totals = totals.scatter_reduce(axis, segments[trailing].expand_as(data), data, how).narrow(axis, 1, count)
    sizes = offsets.diff()[trailing]
    return totals / (sizes if initial is None else sizes.clamp(min=1)) if reduce == "mean" else totals.clone()


_OURS: dict[Any, Callable[..., Any]] = {
    **formulas.DECOMPOSITIONS,
    **LINEAR_ALGEBRA,
    **SAMPLING,
    **SPECIAL_FUNCTIONS,
    aten.take.default: lambda x, index: x.flatten()[index.flatten()].view(index.shape),
    aten.nanmedian.default: _nanmedian,
    aten.nanmedian.dim: _nanmedian_along,
    aten.nonzero_static.default: _nonzero_static,
    aten.embedding_renorm.default: _embedding_renorm,
    aten._pdist_forward.default: _pdist,
    aten.histogram.bins_tensor: _histogram,
    aten.histogram.bin_ct: _even_histogram,
    aten.segment_reduce.default: _segment_reduce,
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
