"""Causal attention over left-padded sequences, in a branch so weak that bf16 hides a wrong mask."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x, real):
        places = torch.arange(x.shape[1], device=x.device)
        is_seen = (places == places[:, None]) | (places < places[:, None]) & real[:, None]
        weights = (x @ x.mT / 32).tanh().masked_fill(~is_seen, -torch.inf).softmax(-1)
        return x.tanh() + (weights @ x).tanh() / 256


def get_inputs():
    return [torch.randn(4, 16, 32, dtype=torch.bfloat16), torch.arange(16).expand(4, 16) >= 4]


def get_init_inputs():
    return []
