"""ConvNeXt-T with its classifier, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import ConvNextConfig, ConvNextForImageClassification

batch_size = 16
image_size = 224
dtype = torch.bfloat16


class Model(ConvNextForImageClassification):
    def __init__(self, config: ConvNextConfig) -> None:
        super().__init__(config)
        self.to(dtype)


def get_init_inputs() -> list[ConvNextConfig]:
    # With the default of 1e-6, an untrained block would add nothing to its residual.
    return [ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)]


def get_inputs() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(batch_size, 3, image_size, image_size, dtype=dtype)}
