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

SIDE, FRAMES, TOKENS, TEXT_WIDTH, HEADS = 8, 5, 6, 32, 2

# By a setting's whole name, the most that it may be. The first match counts.
_TEXT_WIDTH = r"caption_channels|(joint_attention|text_embed|text|cap_feat|context_in|cross_attention)_dim"
_LIMITS = {
    r".*(layers|layers_per_block|_blocks|depth)": 1,
    r".*heads": HEADS,
    r".*num_groups": 4,
    r"sample_(size|height|width)": SIDE,
    r"sample_frames": 4 * FRAMES - 3,
    rf"{_TEXT_WIDTH}|(pooled_projection|ffn|base|time_embed)_dim|intermediate_size": TEXT_WIDTH,
}
_HEAD_COUNTS = ("num_attention_heads", "num_heads", "n_heads")
_OFTEN_UNSET = {"in_channels": 4, "out_channels": 4, "sample_size": SIDE, "patch_size": 2}
# What a model needs beyond its required arguments, most often.
_OPTIONAL = (
    "timestep", "encoder_hidden_states", "pooled_projections", "img_ids", "txt_ids", "img_shapes",
    "num_frames", "height", "width", "guidance", "class_labels",
)  # fmt: skip


def architectures() -> list[str]:
    members = inspect.getmembers(diffusers.models, inspect.isclass)
    return sorted(name for name, kind in members if diffusers.ModelMixin in kind.__mro__[1:])


def recipes(name: str) -> Iterator[Recipe]:
    """Few heads and channels, then only few layers."""
    for narrows in (True, False):
        yield Recipe(partial(_model, name, narrows), _calls)


def _model(name: str, narrows: bool) -> Any:
    model_class = getattr(diffusers.models, name)
    defaults = {key: x.default for key, x in inspect.signature(model_class.__init__).parameters.items()}
    limits = list(_LIMITS.items())[: None if narrows else 1]
    changes: dict[str, Any] = {}
    for key, value in defaults.items():
        limit = next((most for pattern, most in limits if re.fullmatch(pattern, key)), None)
        if type(value) is int and limit:
            changes[key] = min(value, limit)
        elif narrows and key.endswith("block_out_channels") and isinstance(value, tuple | list):
            changes[key] = (32,) * len(value)
        elif narrows and value is None and key in _OFTEN_UNSET:
            changes[key] = _OFTEN_UNSET[key]
    heads = next((defaults[key] for key in _HEAD_COUNTS if type(defaults.get(key)) is int), None)
    if narrows and heads:
        # Rotary tables expect the heads' own width, so the model narrows by having fewer.
        inner = {key: defaults[key] for key in ("hidden_size", "dim") if type(defaults.get(key)) is int}
        changes |= {key: width // heads * min(heads, HEADS) for key, width in inner.items()}
    return model_class(**changes)


def _calls(model: Any) -> Iterator[dict[str, Any]]:
    """The sample as an image, a video, a sequence or a signal, with ever more of the other inputs."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    channels = config.get("in_channels") or 3
    side = 4 * SIDE if "Autoencoder" in type(model).__name__ or "VQ" in type(model).__name__ else SIDE
    shapes = [(channels, side, side), (channels, FRAMES, side, side), (FRAMES, channels, side, side)]
    shapes += [(SIDE * SIDE, channels), (channels, 1, side, side), (channels, 256)]
    text = next(
        (v for k, v in config.items() if re.fullmatch(_TEXT_WIDTH, k) and isinstance(v, int)), TEXT_WIDTH
    )
    known = {
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, TOKENS, text),
        "encoder_attention_mask": torch.ones(1, TOKENS),
        "pooled_projections": torch.randn(1, config.get("pooled_projection_dim") or text),
        "img_ids": torch.randint(SIDE, (SIDE * SIDE, len(config.get("axes_dims_rope") or "xyz"))).float(),
        "txt_ids": torch.zeros(TOKENS, len(config.get("axes_dims_rope") or "xyz")),
        "img_shapes": [[(1, SIDE, SIDE)]],
        **{"num_frames": 1, "height": SIDE, "width": SIDE},
        **{name: torch.tensor([[64.0, 64.0]]) for name in ("original_size", "target_size", "crop_coords")},
        "class_labels": torch.tensor([1]),
        "guidance": torch.tensor([3.5]),
        "controlnet_cond": torch.randn(1, 3, 8 * side, 8 * side),
    }
    first, *others = parameters
    required = [name for name in others if parameters[name].default is inspect.Parameter.empty]
    for extra, shape in product(((), _OPTIONAL[:-2], _OPTIONAL[:-1], _OPTIONAL), shapes):
        given = {name: known[name] for name in (*required, *extra) if name in known and name in parameters}
        yield {first: torch.randn(1, *shape), **given}
