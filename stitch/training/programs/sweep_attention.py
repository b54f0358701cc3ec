"""Attention with heads of 64, and causal attention with heads of 128, in bfloat16."""

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional as F

family = "sweeps"
drawn_sizes = 60


class Model(nn.Module):
    def forward(self, narrow: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
        return (
            F.scaled_dot_product_attention(*narrow.permute(2, 0, 3, 1, 4)),
            F.scaled_dot_product_attention(*wide.permute(2, 0, 3, 1, 4), is_causal=True),
        )


def get_inputs() -> list[Tensor]:
    return [torch.randn(16, 1024, 3, 8, width, dtype=torch.bfloat16) for width in (64, 128)]


def get_dynamic_shapes() -> list[dict]:
    return [{0: Dim("batch_size", min=2, max=64), 1: Dim("length", min=96, max=1024)}] * 2
