"""Mamba's selective scan, as the reference implementation writes it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

batch_size, length, width, state = 8, 64, 1024, 16


class Model(nn.Module):
    def __init__(self, width: int, state: int) -> None:
        super().__init__()
        self.A_log = nn.Parameter(torch.log(torch.arange(1, state + 1.0)).repeat(width, 1))
        self.D = nn.Parameter(torch.ones(width))

    def forward(self, u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
        A, dt = -self.A_log.exp(), F.softplus(dt)
        h, ys = u.new_zeros(u.shape[0], width, state), []
        for t in range(u.shape[1]):
            h = (dt[:, t, :, None] * A).exp() * h + (dt[:, t] * u[:, t])[..., None] * B[:, t, None]
            ys.append((h * C[:, t, None]).sum(-1))
        return torch.stack(ys, 1) + u * self.D


def get_init_inputs() -> list[int]:
    return [width, state]


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch_size, length, n) for n in (width, width, state, state)]
