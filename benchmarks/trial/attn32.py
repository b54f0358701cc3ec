"""Causal attention in full float32."""

import torch
from torch import Tensor
from torch.nn import functional as F

batch_size, heads, seq_len, d = 4, 16, 1024, 64


class Model(torch.nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def get_init_inputs() -> list[int]:
    return []


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch_size, heads, seq_len, d) for _ in range(3)]


def get_dynamic_shapes() -> dict:
    n = torch.export.Dim("n", min=1, max=2048)
    return {x: {2: n} for x in "qkv"}
