"""Recognises masks in example inputs, and draws others of the same kind."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stitch.reference.inputs import resized
from stitch.verify.inputs.randomness import Randomness

MASKED_SCORE = -1e4


def is_mask(example: Tensor, masks_attention: bool = False) -> bool:
    """Whether it holds only 0 and 1, or 0 and a hugely negative score. Floats of one value are data."""
    if example.dtype == torch.bool:
        return True
    if example.numel() < 2:
        return False
    low, high = example.min().item(), example.max().item()
    if low == high and example.is_floating_point():
        return masks_attention and low == 0
    plausible = {low, high} <= {0, 1} or (high == 0 and low <= MASKED_SCORE)
    return plausible and bool(((example == low) | (example == high)).all())


def is_structural(example: Tensor) -> bool:
    """Whether it is constant along its diagonals, as causal and banded masks are."""
    if example.ndim < 2 or min(example.shape[-2:]) < 3 or bool((example == example.flatten()[0]).all()):
        return False
    return torch.equal(example[..., 1:, 1:], example[..., :-1, :-1])


def resized_mask(example: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(shape) == example.shape or not is_structural(example):
        return resized(example, shape)
    diagonals = torch.cat([example[..., 1:, 0].flip(-1), example[..., 0, :]], -1)
    rows, columns = (torch.arange(extent, device=example.device) for extent in shape[-2:])
    # The diagonals are counted from the last corner, where a query meets its own key.
    places = (columns - shape[-1]) - (rows[:, None] - shape[-2]) + example.shape[-1] - 1
    return resized(diagonals[..., places.clamp(0, diagonals.shape[-1] - 1)], shape)


def draw_mask(example: Tensor, shape: Sequence[int], random: Randomness) -> Tensor:
    """Another mask of this kind: structure stays, padding gets ragged, and the rest is shuffled."""
    if example.ndim == 0:
        return random.integers((), 0, 1).to(example.dtype)
    if is_structural(example):
        return resized_mask(example, shape)
    rows = example.reshape(-1, example.shape[-1])
    changes = (rows[:, 1:] != rows[:, :-1]).sum(1)
    if int(changes.max()) > 1 or (int(changes.max()) == 0 and not bool((rows == rows[0, 0]).all())):
        shuffled = resized(example, shape)
        return (
            shuffled.gather(-1, random.orders(shape)) if int(changes.max()) else random.resample(rows, shape)
        )
    row = rows[int(changes.argmax())]
    uniform = int(changes.max()) == 0
    lengths = random.integers((*shape[:-1], 1), 1, shape[-1] if uniform else max(shape[-1] - 1, 1))
    before = torch.arange(shape[-1], device=example.device) < lengths
    return torch.where(before, row[0], _opposite(row[0]) if uniform else row[-1])


def _opposite(value: Tensor) -> Tensor:
    return torch.full_like(value, -torch.inf) if value.is_floating_point() else (value == 0).to(value.dtype)
