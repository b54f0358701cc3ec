"""One layer of Qwen3-30B-A3B as transformers has it, in bfloat16 with random weights."""

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeDecoderLayer, Qwen3MoeRotaryEmbedding

tokens = 4096
width = 2048
expert_width = 768
experts = 128
chosen = 8
dtype = torch.bfloat16


class Model(nn.Module):
    def __init__(self, config: Qwen3MoeConfig, tokens: int) -> None:
        super().__init__()
        self.layer = Qwen3MoeDecoderLayer(config, 0).to(dtype)
        for weight in (x for x in self.parameters() if x.dim() > 1):
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        cos, sin = Qwen3MoeRotaryEmbedding(config)(torch.empty(0, dtype=dtype), torch.arange(tokens)[None])
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.layer(x, position_embeddings=(self.cos, self.sin))
        return result


def get_init_inputs() -> list[object]:
    config = Qwen3MoeConfig(
        hidden_size=width,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        moe_intermediate_size=expert_width,
        num_experts=experts,
        num_experts_per_tok=chosen,
        norm_topk_prob=True,
        attn_implementation="sdpa",
        experts_implementation="grouped_mm",
    )
    return [config, tokens]


def get_inputs() -> list[Tensor]:
    return [torch.randn(1, tokens, width, dtype=dtype)]
