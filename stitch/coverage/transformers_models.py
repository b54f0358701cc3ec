"""transformers: each model type of `AutoModelForCausalLM`, or else of `AutoModel`, with a shrunk config."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
import transformers.modeling_utils  # Once here, and not in each child.
from torch import nn
from transformers.models.auto import modeling_auto

from stitch.coverage.instances import Recipe

BATCH, TOKENS, VOCABULARY, HEADS = 2, 12, 128, 4
NARROW, WIDE = 16, 128

_LAYERS = r"(^|_)(layers?|blocks)$|^depth$"
_NO_DEPTH = r"dense|shared|nextn|feat_extract"
_OFTEN_UNSET = r"num_experts_per_tok|n_routed_experts|n_shared_experts|vocab_size"
# By a setting's whole name, the most that it may be. The first match counts.
_LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r".*experts_per_tok.*|.*top_?k|num_selected_experts|moe_k": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"topk_group|first_k_dense_replace|.*_layer_offset|n_groups|mamba_n_groups|num_dense_layers": 1,
    r"n_group|.*_layer_period|.*_interval|sliding_window_pattern": 2,
    r"(.*_)?(num|n)_.*experts": 4,
    r".*chunk_size|sliding_window|.*_d_state|.*state_size": 8,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r".*(key_value|kv)_heads": HEADS // 2,
    r".*heads?": HEADS,
}
_HEAD_WIDTH = r".*head_(dim|size)|.*d_head|d_kv|kv_channels|dim_head"
_WIDTH = (
    r"(?!num_|conv_dim).*(hidden|intermediate|embed|ffn|proj|inner|rank|width|_dim).*|d_model|d_ff|n_embd|dim"
)
_FEATURE_WIDTHS = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim")
_ALL = {**modeling_auto.MODEL_MAPPING_NAMES, **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}


def architectures() -> list[str]:
    return sorted(_ALL)


def recipes(name: str) -> Iterator[Recipe]:
    """Narrow heads, then heads as wide as rotary sections expect, then the default widths."""
    for head_width in (NARROW, WIDE, WIDE // 2, None):
        yield Recipe(partial(_model, name, head_width), _calls)


def _model(name: str, head_width: int | None) -> nn.Module:
    config_class = transformers.CONFIG_MAPPING[name]
    config = config_class(**_shrunk(config_class(), head_width))
    classes = _ALL[name]
    model_class = getattr(transformers, classes if isinstance(classes, str) else classes[0])
    is_text_only = model_class.config_class is not config_class and hasattr(config, "text_config")
    model: nn.Module = model_class._from_config(
        config.text_config if is_text_only else config, dtype=torch.float32
    )
    return model


def _shrunk(config: Any, head_width: int | None) -> dict[str, Any]:
    """The settings that make a config small. Each kind of layer in it is kept once."""
    defaults = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    changes: dict[str, Any] = {"use_cache": False} if "use_cache" in defaults else {}
    depth = getattr(config, "num_hidden_layers", 0)
    by_layer = {
        k: v for k, v in defaults.items() if isinstance(v, list | tuple) and len(v) == depth and depth > 4
    }
    kinds = [
        tuple(v[at] for v in by_layer.values() if isinstance(v[at], str))
        for at in range(depth if by_layer else 0)
    ]
    kept = sorted({kinds.index(kind) for kind in kinds}) if len(set(kinds)) > 1 else [0, 1]
    for name, value in defaults.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = {"model_type": value.model_type, **_shrunk(value, head_width)}
        elif name in by_layer:
            changes[name] = [value[at] for at in kept]
        elif name == "image_size" and head_width == NARROW and value:
            side = 4 * patch if isinstance(patch := defaults.get("patch_size"), int) and patch > 8 else 128
            changes[name] = min(value, side) if isinstance(value, int) else [min(n, side) for n in value]
        elif name in ("depths", "blocks_per_stage") and isinstance(value, list | tuple):
            changes[name] = [min(count, 2) for count in value]
        elif value is None and re.fullmatch(_OFTEN_UNSET, name):
            changes[name] = _limit(name, VOCABULARY, defaults, NARROW)
        elif type(value) is int and re.search(_LAYERS, name) and not re.search(_NO_DEPTH, name):
            changes[name] = min(value, len(kept))
        elif type(value) is int and (limit := _limit(name, value, defaults, head_width)) < value:
            changes[name] = limit
    return changes


def _limit(name: str, value: int, defaults: dict[str, Any], head_width: int | None) -> int:
    if re.search(r"token_(id|index)$", name):
        return value if value < VOCABULARY else VOCABULARY // 2 + value % (VOCABULARY // 2)
    if head_width is None:
        return VOCABULARY if "vocab_size" in name else value
    if "key_value_heads" in name and value == defaults.get("num_attention_heads"):
        return HEADS
    if name == "num_heads" and "expand" in defaults:
        return HEADS * int(defaults["expand"])
    if re.fullmatch(_HEAD_WIDTH, name):
        return head_width
    limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
    return next(limits, HEADS * head_width if re.fullmatch(_WIDTH, name) else value)


def _calls(model: Any) -> Iterator[dict[str, Any]]:
    """The main input alone, then with each other kind of input that `forward` takes."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    vision, audio = (getattr(config, name, None) or config for name in ("vision_config", "audio_config"))
    side = getattr(vision, "image_size", None) or 64
    image = (
        getattr(vision, "num_channels", 3),
        *(side if isinstance(side, list | tuple) else (side, side))[-2:],
    )
    bins = next((getattr(audio, name) for name in _FEATURE_WIDTHS if hasattr(audio, name)), 80)
    tokens = torch.randint(3, VOCABULARY // 2, (BATCH, TOKENS))
    mask = torch.ones_like(tokens)
    mask[0, -3:] = 0
    frames = getattr(vision, "num_frames", 2)
    kinds: dict[str, list[dict[str, Any]]] = {
        "input_ids": [{"input_ids": tokens, "attention_mask": mask}],
        "pixel_values": [{"pixel_values": torch.randn(BATCH, *shape)} for shape in (image, (frames, *image))],
        "pixel_values_videos": [{"pixel_values_videos": torch.randn(BATCH, frames, *image)}],
        "input_values": [{"input_values": torch.randn(BATCH, *shape)} for shape in ((4000,), (1, 4000))],
        "input_features": [
            {"input_features": torch.randn(1, *shape)}
            for shape in ((bins, 2 * getattr(audio, "max_source_positions", 32)), (64, bins))
        ],
    }
    order = sorted(kinds.keys() & taken.keys(), key=lambda name: (name != model.main_input_name, name))
    singles = [call for name in order for call in kinds[name]]
    for call in (*singles, *(singles[0] | other for other in singles[1:])):
        batch = len(next(iter(call.values())))
        call = call | {"decoder_input_ids": tokens[:batch, :5].clone(), "use_cache": False}
        yield {name: value for name, value in call.items() if name in taken}
