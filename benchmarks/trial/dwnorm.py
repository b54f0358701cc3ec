"""ConvNeXt's token mixer: depthwise 7x7 convolution, then LayerNorm over channels. Channels last, bf16."""

import torch
from torch import Tensor, nn

batch_size = 32
max_batch = 64
size = 56
channels = 128
dtype = torch.bfloat16


class Model(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.dw = nn.Conv2d(c, c, 7, padding=3, groups=c, dtype=dtype)
        self.norm = nn.LayerNorm(c, eps=1e-6, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:  # N, H, W, C
        return self.norm(self.dw(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


def get_init_inputs() -> list[int]:
    return [channels]


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch_size, size, size, channels, dtype=dtype)]


def get_dynamic_shapes() -> dict:
    return {"x": {0: torch.export.Dim("batch", min=1, max=max_batch)}}
