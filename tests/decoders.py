"""Tiny transformers decoders with random weights, and prompts for them."""

import torch
import transformers

SIZES = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
PROMPTS = torch.tensor([[5, 9, 17, 3, 40], [0, 0, 0, 7, 61]])
MASK = (PROMPTS != 0).long()


def tiny(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()
