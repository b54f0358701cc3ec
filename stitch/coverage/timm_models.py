"""timm: each module of `timm.models`, by one of its smallest models, at that model's own image size."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import timm
import torch

from stitch.coverage.instances import Recipe, elements_of

# Counting the weights of every variant would take longer than all else.
_VARIANTS_COUNTED = 6
_SMALL = (
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "tiny",
    "_xs",
    "small",
    "_s",
    "_t",
    "b0",
    "10",
    "18",
    "base",
)


def architectures() -> list[str]:
    return sorted(timm.list_modules())


def recipes(name: str) -> Iterator[Recipe]:
    def hint(variant: str) -> int:
        return next((rank for rank, word in enumerate(_SMALL) if word in variant), len(_SMALL))

    sizes = {}
    for variant in sorted(timm.list_models(module=name), key=hint)[:_VARIANTS_COUNTED]:
        with suppress(Exception):
            sizes[variant] = elements_of(partial(timm.create_model, variant))
    for variant in sorted(sizes, key=sizes.__getitem__)[:2]:
        yield Recipe(partial(timm.create_model, variant), _calls)


def _calls(model: Any) -> Iterator[dict[str, Any]]:
    yield {"x": torch.randn(1, *model.pretrained_cfg["input_size"])}
