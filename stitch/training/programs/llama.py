"""A block of Llama-3.2-1B, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaModel

family = "llama"
also_quantized = "fp8"


class Model(LlamaModel):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.to(torch.bfloat16)


def get_init_inputs() -> list[LlamaConfig]:
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    return [LlamaConfig(num_hidden_layers=1, vocab_size=8, use_cache=False, **sizes)]


def get_inputs() -> dict[str, Tensor]:
    return {"inputs_embeds": torch.randn(8, 128, 2048, dtype=torch.bfloat16)}


def get_dynamic_shapes() -> dict:
    return {"inputs_embeds": {0: torch.export.Dim("batch_size", min=2, max=32)}}
