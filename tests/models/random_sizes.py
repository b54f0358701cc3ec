"""Seeded programs whose shapes and indices depend on dynamic sizes. Each is valid over its whole range."""

import itertools
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

# Each maps `x`, of shape [1, 2, rows, columns], to another such. `n` is its rows, and `m` those of the input.
FAMILIES = {
    "resize": [
        "F.interpolate(x, size=({big}, 3), mode={nearest!r})",
        "F.interpolate(x, scale_factor=({factor}, 1), mode={nearest!r})",
        "F.interpolate(x, size=(m * {step} + {small}, x.shape[3]), mode={nearest!r})",
        "F.interpolate(x, size=({big}, 2), mode={smooth!r}, align_corners={flag})",
        "F.interpolate(x, scale_factor=({factor}, 1), mode={smooth!r}, align_corners={flag})",
        "F.interpolate(x, size=({small}, 2), mode='area')",
    ],
    "slice": [
        "x[:, :, :{small}]",
        "x[:, :, -{small}:]",
        "x[:, :, {end}:{other_end}:{step}]",
        "x[..., {end}:, :]",
        "x[:, :, n - {small}:]",
        "x[:, :, :m // {step} + {small}]",
        "x[:, :, -(n // 3):]",
        "assigned(x, slice({end}, {other_end}))",
    ],
    "pad": [
        "F.pad(x, (0, 0, {small}, {step}), value=2.0)",
        "F.pad(x, (1, 0, {step}, {small}), mode='replicate')",
        "F.pad(x, (0, 0, 0, -n % {small}))",
        "F.pad(x, (0, 0, 1, 1), mode={edge!r})",
    ],
    "pool": [
        "F.max_pool2d(x, (3, 1), ({step}, 1), (1, 0), ceil_mode={flag})",
        "F.avg_pool2d(x, (2, 1), ({step}, 1), (1, 0), {flag}, {other_flag})",
        "F.adaptive_avg_pool2d(x, ({small}, 2))",
        "F.adaptive_max_pool2d(x, ({small}, 2))",
        "x.sum(2, keepdim=True) + x",
    ],
    "concatenate": [
        "torch.cat([x, x.flip(2) * 2], 2)",
        "torch.cat([x[:, :, {end}:], x[:, :, :{end}] + 1], 2)",
        "torch.cat([x[:, :, -{small}:], x], 2)",
        "torch.cat([x, -x], 3)",
    ],
    "index": [
        "x[:, :, (torch.arange(n, device=x.device) * {small} + {step}) % n]",
        "x[:, :, torch.arange({big}, device=x.device) * n // {big}]",
        "x.roll({end}, 2)",
        "x.repeat(1, 1, {step}, 1)",
        "x + (torch.arange(n, device=x.device) - m // 2).div({small}, rounding_mode='floor')[:, None]",
        "x - x[:, :, n // 2, None]",
    ],
}


def assigned(x, rows):
    x = x.clone()
    x[:, :, rows] = x[:, :, rows] * 3
    return x


class Lines(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.lines = lines

    def forward(self, x):
        names = {"torch": torch, "F": F, "assigned": assigned, "m": x.shape[2]}
        for line in self.lines:
            x = eval(line, names | {"x": x, "n": x.shape[2]})
        return x


@dataclass
class SizedProgram:
    lines: list[str]
    rows: range
    example: int

    def model(self):
        return Lines(self.lines)

    def input(self, rows, device="cpu"):
        return torch.randn(1, 2, rows, 3, generator=torch.Generator().manual_seed(rows)).to(device)

    @property
    def dynamic_shapes(self):
        return ({2: Dim("n", min=self.rows[0], max=self.rows[-1])},)

    def is_valid(self):
        try:
            results = [self.model()(self.input(rows)) for rows in self.rows]
        except (RuntimeError, IndexError, ZeroDivisionError):
            return False
        return any(result.numel() for result in results)


def draw_program(seed):
    """The first line's family goes by the seed, so that a few seeds meet them all."""
    chance, families = random.Random(seed), list(FAMILIES.values())
    for _ in itertools.count():
        picked = [families[seed % len(families)], *chance.choices(families, k=chance.randint(0, 2))]
        low = chance.choice([1, 1, 2, 5])
        rows = range(low, low + chance.choice([12, 30, 95]))
        program = SizedProgram([_line(chance, family) for family in picked], rows, chance.choice(rows))
        if program.is_valid():
            return program


def _line(chance, family):
    return chance.choice(family).format(
        small=chance.randint(1, 9),
        big=chance.choice([7, 41, 82, 123, 224]),
        step=chance.randint(1, 3),
        end=chance.randint(-9, 9),
        other_end=chance.choice([None, *range(-9, 20)]),
        factor=chance.choice([0.3, 0.5, 0.7, 1.1, 1.5, 2, 2.1, 3]),
        nearest=chance.choice(["nearest", "nearest-exact"]),
        smooth=chance.choice(["bilinear", "bicubic"]),
        edge=chance.choice(["reflect", "circular"]),
        flag=chance.random() < 0.5,
        other_flag=chance.random() < 0.5,
    )
