"""Layer norms and RMS norms of many widths, in bfloat16."""

import torch
from torch import Tensor, nn
from torch.export import Dim

family = "sweeps"
drawn_sizes = 12

WIDTHS = (128, 256, 448, 640, 896, 1280, 1792, 2560, 4096, 7168)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        kinds = (nn.LayerNorm, nn.RMSNorm)
        self.norms = nn.ModuleList(kinds[i % 2](x, dtype=torch.bfloat16) for i, x in enumerate(WIDTHS))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [norm(x) for norm, x in zip(self.norms, inputs, strict=True)]


def get_inputs() -> list[Tensor]:
    return [torch.randn(16384, width, dtype=torch.bfloat16) for width in WIDTHS]


def get_dynamic_shapes() -> tuple:
    return (({0: Dim("rows", min=512, max=16384)},) * len(WIDTHS),)
