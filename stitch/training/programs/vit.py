"""The embedding and a layer of ViT-S/16, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import ViTConfig, ViTModel

family = "vit"


class Model(ViTModel):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        self.to(torch.bfloat16)


def get_init_inputs() -> list[ViTConfig]:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    return [ViTConfig(num_hidden_layers=1, **sizes)]


def get_inputs() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(8, 3, 224, 224, dtype=torch.bfloat16)}


def get_dynamic_shapes() -> dict:
    return {"pixel_values": {0: torch.export.Dim("batch_size", min=2, max=32)}}
