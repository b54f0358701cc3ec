"""The stem and a block of each of the first two stages of ResNet-18, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import ResNetConfig, ResNetModel

family = "resnet"


class Model(ResNetModel):
    def __init__(self, config: ResNetConfig) -> None:
        super().__init__(config)
        self.to(torch.bfloat16)


def get_init_inputs() -> list[ResNetConfig]:
    sizes = {"hidden_sizes": [64, 128], "depths": [1, 1]}
    return [ResNetConfig(layer_type="basic", **sizes)]


def get_inputs() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(8, 3, 224, 224, dtype=torch.bfloat16)}


def get_dynamic_shapes() -> dict:
    return {"pixel_values": {0: torch.export.Dim("batch_size", min=2, max=32)}}
