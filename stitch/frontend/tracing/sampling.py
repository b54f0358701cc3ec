"""Ops that read an image or a volume at computed places, as gathers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_NEAREST, _BORDER, _REFLECTION = 1, 1, 2


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys's kernel with a = -0.5, as Pillow has it."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _antialiased(
    kernel: Callable[[Tensor], Tensor],
    radius: int,
    x: Tensor,
    sizes: Sequence[int],
    align_corners: bool,
    height_factor: float | None = None,
    width_factor: float | None = None,
) -> Tensor:
    """Resizes one dimension after the other, with the kernel stretched over all that a pixel covers."""
    if not x.is_floating_point():
        return NotImplemented

    def number(size: float) -> Tensor:
        return torch.full((), size, dtype=torch.float64, device=x.device)

    # Whatever the factor, the CPU copies along a dimension whose size stays, and a GPU if both stay.
    stays = [number(taken) == made for taken, made in zip(x.shape[-2:], sizes, strict=True)]
    stays = stays if x.is_cpu else [stays[0] & stays[1]] * 2
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for dim, factor in ((1, width_factor), (0, height_factor)):
        taken, made = result.shape[-1], sizes[dim]
        if align_corners:
            scale = torch.where(number(made) > 1, number(taken - 1) / number(made - 1), 0)
        else:
            scale = torch.where(stays[dim], 1, number(1 / factor)) if factor else number(taken) / number(made)
        count = taken
        if isinstance(taken, int) and isinstance(made, int):
            widest = max(taken / max(made - align_corners, 1), 1 / (factor or 1), 1)
            count = min(2 * math.ceil(radius * widest) + 1, taken)
        stretch = scale.clamp(min=1)
        centres = (torch.arange(made, dtype=torch.float64, device=x.device)[:, None] + 0.5) * scale
        places = (centres - radius * stretch + 0.5).long().clamp(min=0) + torch.arange(count, device=x.device)
        weights = torch.where(places < taken, kernel((places + 0.5 - centres).abs() / stretch), 0)
        weights = (weights / weights.sum(1, keepdim=True)).to(result.dtype)
        terms = result[..., places.clamp(max=taken - 1)] * weights
        result = torch.where(weights == 0, 0, terms).sum(-1).mT
    return result.to(x.dtype, copy=True, memory_format=torch.contiguous_format)


def affine_grid(theta: Tensor, sizes: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """`F.affine_grid` for dynamic sizes, which PyTorch's own would fix."""
    rank, wide = len(sizes) - 2, torch.promote_types(theta.dtype, torch.float32)
    columns = theta.to(wide)[(slice(None), *(None,) * rank)].unbind(-1)
    grid = columns[-1]
    for axis, extent in enumerate(reversed(sizes[2:])):
        span = torch.full((), extent - bool(align_corners), dtype=wide, device=theta.device).clamp(min=1)
        places = (2 * torch.arange(extent, device=theta.device) - (extent - 1)) / span
        grid = grid + columns[axis] * places[(..., *(None,) * (axis + 1))]
    return grid.to(theta.dtype)


def _source_place(coordinate: Tensor, extent: int, padding: int, align_corners: bool) -> Tensor:
    place = (coordinate + 1) / 2 * (extent - 1) if align_corners else ((coordinate + 1) * extent - 1) / 2
    if padding == _REFLECTION:
        first, span = (0.0, torch.sym_max(extent - 1, 1)) if align_corners else (-0.5, extent)
        place = span - ((place - first).abs() % (2 * span) - span).abs() + first
    return place.clamp(0, extent - 1) if padding in (_BORDER, _REFLECTION) else place


def _grid_sample_3d(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    wide, extents = torch.promote_types(x.dtype, torch.float32), x.shape[2:]
    choices = []
    for coordinate, extent in zip(reversed(grid.to(wide).unbind(-1)), extents, strict=True):
        place = _source_place(coordinate, extent, padding, align_corners)
        below = place.floor()
        both = [(below, below + 1 - place), (below + 1, place - below)]
        choices.append([(place.round(), torch.ones_like(place))] if mode == _NEAREST else both)
    batch = torch.arange(x.shape[0], device=x.device).view(-1, 1, 1, 1)
    total = x.new_zeros((), dtype=wide)
    for corner in product(*choices):
        (z, y, w), weights = zip(*corner, strict=True)
        inside = [(at >= 0) & (at < extent) for at, extent in zip((z, y, w), extents, strict=True)]
        is_inside = inside[0] & inside[1] & inside[2]
        values = x.movedim(1, -1)[(batch, *(torch.where(is_inside, at, 0).long() for at in (z, y, w)))]
        total = total + torch.where(
            is_inside[..., None], values * (weights[0] * weights[1] * weights[2])[..., None], 0
        )
    return total.movedim(-1, 1).to(x.dtype, copy=True, memory_format=torch.contiguous_format)


def _fractional_max_pool(
    x: Tensor, kernel: Sequence[int], sizes: Sequence[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    rank = len(kernel)
    planes = x.flatten(-rank)
    samples = samples.reshape(-1, rank)[: planes.shape[:-1].numel()].view(*planes.shape[:-1], rank)
    # In two dimensions the first sample is the width's, and in three the depth's.
    shifts = reversed(samples.unbind(-1)) if rank == 2 else samples.unbind(-1)
    places = x.new_zeros((), dtype=torch.int64)
    for dim, (shift, taps, made) in enumerate(zip(shifts, kernel, sizes, strict=True)):
        last, steps = x.shape[dim - rank] - taps, torch.arange(made, device=x.device)
        stride = shift.new_full((), last) / max(made - 1, 1)
        starts = ((steps + shift[..., None]) * stride).long() - (shift[..., None] * stride).long()
        windows = torch.where(steps == made - 1, last, starts)[..., None] + torch.arange(
            taps, device=x.device
        )
        shape = [extent if at == dim else 1 for extent in (made, taps) for at in range(rank)]
        places = places * x.shape[dim - rank] + windows.view(*planes.shape[:-1], *shape)
    places = places.flatten(-rank)
    values, best = planes.gather(-1, places.flatten(-rank - 1)).view(places.shape).max(-1)
    return values, places.gather(-1, best[..., None]).squeeze(-1)


SAMPLING: dict[Any, Callable[..., Any]] = {
    aten._upsample_bilinear2d_aa.default: partial(_antialiased, _triangle, 1),
    aten._upsample_bicubic2d_aa.default: partial(_antialiased, _cubic, 2),
    aten.grid_sampler_3d.default: _grid_sample_3d,
    aten.fractional_max_pool2d.default: _fractional_max_pool,
    aten.fractional_max_pool3d.default: _fractional_max_pool,
}
