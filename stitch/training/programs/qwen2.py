"""A block of Qwen2.5-1.5B, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import Qwen2Config, Qwen2Model

family = "qwen2"
also_quantized = "fp8"


class Model(Qwen2Model):
    def __init__(self, config: Qwen2Config) -> None:
        super().__init__(config)
        self.to(torch.bfloat16)


def get_init_inputs() -> list[Qwen2Config]:
    sizes = {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
    }
    return [Qwen2Config(num_hidden_layers=1, vocab_size=8, use_cache=False, **sizes)]


def get_inputs() -> dict[str, Tensor]:
    return {"inputs_embeds": torch.randn(8, 256, 1536, dtype=torch.bfloat16)}


def get_dynamic_shapes() -> dict:
    return {"inputs_embeds": {0: torch.export.Dim("batch_size", min=2, max=32)}}
