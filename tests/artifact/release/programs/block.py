"""A projection, attention and a norm, at a dynamic length."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 64, dtype=torch.float16)

    def forward(self, x):
        heads = torch.tanh(self.project(x))[None, None]
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return nn.functional.layer_norm(mixed[0, 0] + x, [64])


def get_inputs():
    return [torch.randn(160, 64, dtype=torch.float16)]


def get_dynamic_shapes():
    return {"x": {0: torch.export.Dim("length", min=1, max=192)}}
