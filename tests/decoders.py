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


def tiny_seq2seq(family, **settings):
    torch.manual_seed(0)
    tokens = {
        "vocab_size": 96,
        "pad_token_id": 0,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
        "d_model": 32,
    }
    if family in ("t5", "mt5"):
        sizes = {"d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4, "initializer_factor": 2.0}
    else:
        layer = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in layer.items()}
        sizes |= {"init_std": 0.3, "bos_token_id": 1}
    if family == "whisper":
        sizes |= {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 24}
        sizes |= {"begin_suppress_tokens": None}
    config = transformers.AutoConfig.for_model(family, **tokens | sizes | settings)
    kind = (
        transformers.AutoModelForSpeechSeq2Seq if family == "whisper" else transformers.AutoModelForSeq2SeqLM
    )
    return kind.from_config(config).eval()
