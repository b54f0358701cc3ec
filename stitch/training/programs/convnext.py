"""The stem and a block of each of the first two stages of ConvNeXt-T, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import ConvNextConfig, ConvNextModel

family = "convnext"


class Model(ConvNextModel):
    def __init__(self, config: ConvNextConfig) -> None:
        super().__init__(config)
        self.to(torch.bfloat16)


def get_init_inputs() -> list[ConvNextConfig]:
    sizes = {"hidden_sizes": [96, 192], "depths": [1, 1]}
    return [ConvNextConfig(num_stages=2, **sizes)]


def get_inputs() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(8, 3, 224, 224, dtype=torch.bfloat16)}


def get_dynamic_shapes() -> dict:
    return {"pixel_values": {0: torch.export.Dim("batch_size", min=2, max=32)}}
