"""Makes other inputs from given ones: at other sizes, or a few last bits away."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.graph import Graph

# Larger weights stay as they are: they are slow to copy, and the values that meet them move anyway.
LARGEST_PERTURBED_WEIGHT = 1 << 20


def resized(example: Tensor, shape: Sequence[int]) -> Tensor:
    """`example`, cut or repeated along each dimension."""
    for dim, extent in enumerate(shape):
        if extent != example.shape[dim]:
            places = torch.arange(extent, device=example.device) % example.shape[dim]
            example = example.index_select(dim, places)
    return example


def perturbed(graph: Graph, values: Mapping[str, Tensor], generator: torch.Generator) -> dict[str, Tensor]:
    """`values` with their floats moved by up to four last bits, so that every rounding falls afresh.

    Where a model amplifies rounding, its error on one input is a lucky or an unlucky sample. These give more.
    """

    def steps(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        wide = torch.empty(shape, dtype=torch.promote_types(dtype, torch.float32), device=generator.device)
        return wide.uniform_(-2.0, 2.0, generator=generator).to(dtype)

    def moved(name: str, x: Tensor) -> Tensor:
        is_large_weight = isinstance(graph[name].op, ops.Weight) and x.numel() > LARGEST_PERTURBED_WEIGHT
        # The last bit of FP8 is too coarse a step.
        if not x.is_floating_point() or x.itemsize == 1 or is_large_weight:
            return x
        # Steps of their own average out in a long sum, which would then round as before.
        step = (steps(x.shape, x.dtype) + steps((), x.dtype)) * torch.finfo(x.dtype).eps
        return torch.where(x.abs() < torch.finfo(x.dtype).max / 2, x + x * step, x)

    return {name: moved(name, x) for name, x in values.items()}
