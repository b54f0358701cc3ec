"""The attention half of a Swin block, with shifted windows and a bias by relative position, in bfloat16."""

import torch
from torch import Tensor, nn

batch_size = 32
size = 56
window = 7
width = 96
heads = 3
dtype = torch.bfloat16


def windows_of(x: Tensor) -> Tensor:
    count = size // window
    x = x.unflatten(2, (count, window)).unflatten(1, (count, window)).transpose(2, 3)
    return x.flatten(3, 4).flatten(1, 2)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.bias = nn.Parameter(torch.randn(heads, window**2, window**2))
        line = torch.arange(size)
        band = (line >= size - window).int() + (line >= size - window // 2).int()
        region = windows_of((3 * band[:, None] + band)[None, :, :, None])[0]
        self.register_buffer("mask", -100.0 * (region != region.mT)[:, None])
        self.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        shift, count = window // 2, size // window
        y = windows_of(self.norm(x).roll((-shift, -shift), (1, 2)))
        q, k, v = self.qkv(y).unflatten(-1, (3, heads, -1)).permute(3, 0, 1, 4, 2, 5)
        scores = q @ k.mT * q.shape[-1] ** -0.5 + self.bias + self.mask
        y = self.out((scores.softmax(-1) @ v).transpose(2, 3).flatten(3))
        y = y.unflatten(2, (window, window)).unflatten(1, (count, count)).transpose(2, 3)
        return x + y.reshape(x.shape).roll((shift, shift), (1, 2))


def get_init_inputs() -> list[int]:
    return []


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch_size, size, size, width, dtype=dtype)]
