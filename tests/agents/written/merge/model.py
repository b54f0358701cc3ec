"""Narrow layers that project each row and then scale it. The generator makes two steps of each."""

import torch

rows = 262144


class Model(torch.nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width, bias=False) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            h = layer(x)
            x = h / (1 + h.square().sum(-1, keepdim=True)).sqrt()
        return x


def get_init_inputs() -> list[int]:
    return [32, 4]


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, 32)]


def get_dynamic_shapes() -> dict[str, object]:
    return {"x": {0: torch.export.Dim("rows", min=1, max=1 << 19)}}
