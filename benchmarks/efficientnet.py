"""EfficientNet-B0 with its classifier, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import EfficientNetConfig, EfficientNetForImageClassification

batch_size = 32
image_size = 224
dtype = torch.bfloat16


class Model(EfficientNetForImageClassification):
    def __init__(self, config: EfficientNetConfig) -> None:
        super().__init__(config)
        self.to(dtype)


def get_init_inputs() -> list[EfficientNetConfig]:
    return [
        EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000)
    ]


def get_inputs() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(batch_size, 3, image_size, image_size, dtype=dtype)}
