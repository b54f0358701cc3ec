"""A layer of BERT-large, in bfloat16 with random weights."""

import torch
from torch import Tensor
from transformers import BertConfig, BertModel

family = "bert"


class Model(BertModel):
    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.to(torch.bfloat16)


def get_init_inputs() -> list[BertConfig]:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    return [BertConfig(num_hidden_layers=1, vocab_size=8, **sizes)]


def get_inputs() -> dict[str, Tensor]:
    return {"inputs_embeds": torch.randn(8, 128, 1024, dtype=torch.bfloat16)}


def get_dynamic_shapes() -> dict:
    return {"inputs_embeds": {0: torch.export.Dim("batch_size", min=2, max=32)}}
