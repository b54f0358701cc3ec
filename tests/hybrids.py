"""Small random hybrids of transformers. Their states are wide enough for the chunked kernel."""

import pytest
import torch

ATTENTION = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
}
DELTA = ATTENTION | {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
}  # fmt: skip
SETTINGS = {
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 16, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | {
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "jamba": ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "bamba": ATTENTION | {
        "attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16,
        "mamba_chunk_size": 8,
    },
}  # fmt: skip
OTHERS = {
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "kimi_linear": ATTENTION | {
        "layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "dense"],
        "num_key_value_heads": 2, "linear_head_dim": 16, "linear_num_heads": 2, "kv_lora_rank": 16,
        "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16, "bos_token_id": 1,
    },
}  # fmt: skip


def hybrid(name, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    small = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "use_cache": False}
    config = transformers.AutoConfig.for_model(
        name, **small | (SETTINGS | OTHERS)[name] | settings, initializer_range=0.2
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()
