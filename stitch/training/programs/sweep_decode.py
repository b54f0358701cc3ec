"""A linear layer with a residual on a few rows, in bfloat16. M, N and K are all dynamic."""

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional as F

family = "sweeps"
drawn_sizes = 100


class Model(nn.Module):
    def forward(self, x: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
        return F.linear(x, weight) + residual


def get_inputs() -> list[Tensor]:
    m, n, k = 8, 8192, 4096
    return [torch.randn(shape, dtype=torch.bfloat16) for shape in ((m, k), (n, k), (m, n))]


def get_dynamic_shapes() -> tuple:
    m, n, k = Dim("m", min=2, max=8), 256 * Dim("n", min=4, max=96), 512 * Dim("k", min=2, max=20)
    return {0: m, 1: k}, {0: n, 1: k}, {0: m, 1: n}
