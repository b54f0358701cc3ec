"""A block of GPT-2, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2Model

family = "gpt2"


class Model(GPT2Model):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.to(torch.bfloat16)


def get_init_inputs() -> list[GPT2Config]:
    sizes = {"n_embd": 768, "n_head": 12}
    return [GPT2Config(n_layer=1, vocab_size=8, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)]


def get_inputs() -> dict[str, Tensor]:
    return {"inputs_embeds": torch.randn(8, 256, 768, dtype=torch.bfloat16)}


def get_dynamic_shapes() -> dict:
    return {"inputs_embeds": {0: torch.export.Dim("batch_size", min=2, max=32)}}
