"""A block of a Llama-like model on one new token a sequence, in bfloat16 with random weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel, PreTrainedConfig

CACHED = 1024


class DecodingBlock(nn.Module):
    """A model's first layer, with its cache as two inputs. It also returns the new keys and values."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.layer = AutoModel.from_config(config).layers[0].to(torch.bfloat16)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        layer, attention = self.layer, self.layer.self_attn
        h = layer.input_layernorm(x)
        q = attention.q_proj(h).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
        x = x + attention.o_proj(attended.transpose(1, 2).flatten(2))
        return x + layer.mlp(layer.post_attention_layernorm(x)), attention.k_proj(h), attention.v_proj(h)


def inputs_for(config: PreTrainedConfig) -> Callable[[], list[Tensor]]:
    """A program's `get_inputs`: a token, and the cached keys and values."""
    cache = (8, config.num_key_value_heads, CACHED, config.hidden_size // config.num_attention_heads)
    return lambda: [torch.randn(x, dtype=torch.bfloat16) for x in ((8, 1, config.hidden_size), cache, cache)]


def dynamic_batch() -> list[dict]:
    """A range that one tile covers, so that each step has one kernel."""
    return [{0: torch.export.Dim("batch_size", min=5, max=8)}] * 3
