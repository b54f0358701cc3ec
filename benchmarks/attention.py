"""Llama-3-8B's attention alone, on a long prompt, in bfloat16."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

seq_len = 8192
heads = 32
kv_heads = 8
head_width = 128
causal = True


class Model(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def get_init_inputs() -> list[int]:
    return []


def get_inputs() -> list[Tensor]:
    return [
        torch.randn(1, count, seq_len, head_width, dtype=torch.bfloat16)
        for count in (heads, kv_heads, kv_heads)
    ]
