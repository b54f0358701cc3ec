"""A linear layer, one with GELU and one with a gate, in bfloat16. M, N and K are all dynamic."""

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional as F

family = "sweeps"
drawn_sizes = 260


class Model(nn.Module):
    def forward(self, x: Tensor, bias: Tensor, gate: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        first, second, third = weights
        return F.linear(x, first, bias), F.gelu(F.linear(x, second, bias)), F.silu(F.linear(x, third)) * gate


def get_inputs() -> list[Tensor]:
    m, n, k = 4096, 4096, 2048
    return [torch.randn(shape, dtype=torch.bfloat16) for shape in ((m, k), (n,), (m, n), *[(n, k)] * 3)]


def get_dynamic_shapes() -> tuple:
    m, n, k = Dim("m", min=192, max=8192), 128 * Dim("n", min=3, max=144), 128 * Dim("k", min=3, max=72)
    return {0: m, 1: k}, {0: n}, {0: m, 1: n}, ({0: n, 1: k},) * 3
