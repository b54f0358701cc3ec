"""The mixture of experts of one Qwen3-30B-A3B layer, in bfloat16 with random weights."""

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

tokens = 4096
width = 2048
expert_width = 768
experts = 128
chosen = 8
dtype = torch.bfloat16


class Model(Qwen3MoeSparseMoeBlock):
    def __init__(self, config: Qwen3MoeConfig) -> None:
        super().__init__(config)
        self.to(dtype)
        for weight in self.parameters():
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)


def get_init_inputs() -> list[Qwen3MoeConfig]:
    config = Qwen3MoeConfig(
        hidden_size=width,
        moe_intermediate_size=expert_width,
        num_experts=experts,
        num_experts_per_tok=chosen,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    return [config]


def get_inputs() -> list[Tensor]:
    return [torch.randn(1, tokens, width, dtype=dtype)]
