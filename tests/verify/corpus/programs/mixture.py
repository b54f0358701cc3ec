"""Three mixtures of experts in bf16, with so many tokens that eager's near ties widen the bound."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.routers = nn.Parameter(torch.randn(3, 16, 32, dtype=torch.bfloat16) / 6)
        self.experts = nn.Parameter(torch.randn(3, 16, 32, 32, dtype=torch.bfloat16) / 6)

    def forward(self, x):
        for router, experts in zip(self.routers, self.experts, strict=True):
            chosen = (x.sin() @ router.T).argmax(1)
            x = x + (experts[chosen] @ x.sin()[..., None])[..., 0] / 4
        return x


def get_inputs():
    return [torch.randn(2000, 32, dtype=torch.bfloat16)]


def get_init_inputs():
    return []
