"""The models whose steps the prompts' worked examples are."""

import torch
from torch import nn
from torch.nn import functional as F

family = "rows"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        shape = {"rows": (512,), "matmul": (32, 64), "window": (3, 128)}.get(family, (1,))
        self.weight = nn.Parameter(torch.randn(shape, dtype=get_inputs()[0].dtype))

    def forward(self, x, k=None, v=None):
        if family == "rows":
            wide = x.float()
            return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight).to(x.dtype)
        if family == "matmul":
            return F.linear(x, self.weight).relu()
        if family == "window":
            return (F.pad(x, (0, 0, 1, 1)).unfold(0, 3, 1).transpose(1, 2) * self.weight).sum(1).tanh()
        return (x @ k.mT / 4).softmax(-1) @ v


def get_init_inputs():
    return []


def get_inputs():
    if family == "attention":
        return [torch.randn(2, 40, 16) for _ in range(3)]
    width = {"rows": 512, "matmul": 64, "window": 128}[family]
    return [torch.randn(40, width, dtype=torch.float32 if family == "window" else torch.bfloat16)]


def get_dynamic_shapes():
    rows = torch.export.Dim("rows", min=2, max=100)
    return {name: {1: rows} for name in "xkv"} if family == "attention" else {"x": {0: rows}}
