"""Two layers in bf16, whose rounding errs about as much as INT8 weights do."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(128, 128, bias=False, dtype=torch.bfloat16)
        self.down = nn.Linear(128, 64, bias=False, dtype=torch.bfloat16)

    def forward(self, x):
        return self.down(self.up(x).relu())


def get_inputs():
    return [torch.randn(4, 128, dtype=torch.bfloat16)]


def get_init_inputs():
    return []
