"""Layers with the same maths, each a matmul and then a step that scales its rows."""

import torch

rows = 24
width = 32
depth = 2


class Model(torch.nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width, bias=False) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            h = layer(x)
            x = h / (1 + h.square().sum(-1, keepdim=True)).sqrt()
        return x


def get_init_inputs():
    return [width, depth]


def get_inputs():
    return [torch.randn(rows, width)]


def get_dynamic_shapes():
    return {"x": {0: torch.export.Dim("rows", min=1, max=96)}}
