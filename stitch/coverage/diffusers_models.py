"""diffusers: each public model class, with its constructor's defaults shrunk."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import diffusers
import torch

from stitch.coverage.instances import Recipe

SIDE, FRAMES, TOKENS, TEXT_WIDTH = 8, 5, 6, 32

# By a setting's whole name, the most that it may be. The first match counts.
_LIMITS = {
    r".*(layers|layers_per_block|_blocks|depth)": 1,
    r".*num_.*heads|.*heads": 2,
    r".*num_groups": 4,
    r"sample_(size|height|width)": SIDE,
    r"((joint|cross)_attention|text_embed|text|pooled_projection|cap_feat|context_in)_dim": TEXT_WIDTH,
    r"caption_channels|ffn_dim|base_dim|time_embed_dim": TEXT_WIDTH,
}
# What a model needs beyond its required arguments, most often.
_OPTIONAL = ("timestep", "encoder_hidden_states", "pooled_projections", "img_ids", "txt_ids", "class_labels")


def architectures() -> list[str]:
    members = inspect.getmembers(diffusers.models, inspect.isclass)
    return sorted(name for name, kind in members if diffusers.ModelMixin in kind.__mro__[1:])


def recipes(name: str) -> Iterator[Recipe]:
    """Few heads and channels, then only few layers."""
    for narrows in (True, False):
        yield Recipe(partial(_model, name, narrows), _calls)


def _model(name: str, narrows: bool) -> Any:
    model_class = getattr(diffusers, name)
    defaults = {key: x.default for key, x in inspect.signature(model_class.__init__).parameters.items()}
    limits = list(_LIMITS.items())[: None if narrows else 1]
    changes: dict[str, Any] = {}
    for key, value in defaults.items():
        limit = next((most for pattern, most in limits if re.fullmatch(pattern, key)), None)
        if type(value) is int and limit:
            changes[key] = min(value, limit)
        elif narrows and key.endswith("block_out_channels") and isinstance(value, tuple | list):
            changes[key] = (32,) * len(value)
    if (
        narrows
        and type(width := defaults.get("attention_head_dim")) is int
        and "num_attention_heads" in changes
    ):
        inner = width * defaults["num_attention_heads"]
        changes |= {k: width * changes["num_attention_heads"] for k, v in defaults.items() if v == inner}
    return model_class(**changes)


def _calls(model: Any) -> Iterator[dict[str, Any]]:
    """The sample as an image, a video, a sequence or a signal, with ever more of the other inputs."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    channels = config.get("in_channels") or 3
    side = 4 * SIDE if "Autoencoder" in type(model).__name__ or "VQ" in type(model).__name__ else SIDE
    shapes = [(channels, side, side), (channels, FRAMES, side, side), (FRAMES, channels, side, side)]
    shapes += [(SIDE * SIDE, channels), (channels, 256)]
    text = next((v for k, v in config.items() if _is_text_width(k) and isinstance(v, int)), TEXT_WIDTH)
    known = {
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, TOKENS, text),
        "encoder_attention_mask": torch.ones(1, TOKENS),
        "pooled_projections": torch.randn(1, config.get("pooled_projection_dim") or text),
        "img_ids": torch.randint(SIDE, (SIDE * SIDE, len(config.get("axes_dims_rope") or "xyz"))).float(),
        "txt_ids": torch.zeros(TOKENS, len(config.get("axes_dims_rope") or "xyz")),
        "class_labels": torch.tensor([1]),
        "guidance": torch.tensor([3.5]),
        "controlnet_cond": torch.randn(1, 3, 8 * side, 8 * side),
    }
    first, *others = parameters
    required = [name for name in others if parameters[name].default is inspect.Parameter.empty]
    for extra, shape in product(((), _OPTIONAL[:-1], _OPTIONAL), shapes):
        given = {name: known[name] for name in (*required, *extra) if name in known and name in parameters}
        yield {first: torch.randn(1, *shape), **given}


def _is_text_width(name: str) -> bool:
    return name in (
        "caption_channels",
        "joint_attention_dim",
        "text_embed_dim",
        "text_dim",
        "cross_attention_dim",
    )
