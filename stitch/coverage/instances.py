"""Makes a small random instance of an architecture, from the first recipe that runs in eager PyTorch."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stitch.frontend.blame import summary

LIBRARIES = ("transformers", "diffusers", "timm")
MAX_ELEMENTS = 60_000_000


@dataclass(frozen=True)
class Recipe:
    """One way to make a model, and the keyword arguments to try on it, in order."""

    make: Callable[[], nn.Module]
    calls: Callable[[Any], Iterable[dict[str, Any]]]


class Library(Protocol):
    """A module of this package, named `<library>_models`."""

    def architectures(self) -> list[str]: ...

    def recipes(self, name: str) -> Iterator[Recipe]: ...


class NoInstanceError(Exception):
    """No recipe gives a small model that runs. That says nothing about stitch."""


def library_of(name: str) -> Library:
    return cast(Library, importlib.import_module(f"{__package__}.{name}_models"))


def instance_of(library: str, name: str) -> tuple[nn.Module, dict[str, Any]]:
    """A model in eval mode, and a call that gives finite results."""
    failures = []
    for recipe in library_of(library).recipes(name):
        try:
            torch.manual_seed(0)
            model = _made(recipe)
            for kwargs in recipe.calls(model):
                try:
                    return model, _tried(model, kwargs)
                except Exception as error:
                    failures.append(summary(error))
        except Exception as error:
            failures.append(summary(error))
    raise NoInstanceError(failures[0] if failures else "Its inputs are of no known kind.")


def elements_of(make: Callable[[], nn.Module]) -> int:
    """The size of a model's weights, found without allocating them."""
    with torch.device("meta"):
        model = make()
    return sum(x.numel() for x in (*model.parameters(), *model.buffers()))


def _made(recipe: Recipe) -> nn.Module:
    if (elements := elements_of(recipe.make)) > MAX_ELEMENTS:
        raise ValueError(f"It still has {elements:,} weights.")
    model = recipe.make().eval()
    for weight in (x for x in model.state_dict().values() if isinstance(x, Tensor) and x.is_floating_point()):
        # A layer or a codebook of zeros would hide all before it, and `torch.empty` may leave anything.
        if not weight.any() or not bool((weight.abs() < 1e4).all()):
            weight.normal_(std=0.02)
    return model


def _tried(model: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    with torch.no_grad():
        results = [x for x in tree_leaves(model(**kwargs)) if isinstance(x, Tensor)]
    if any(x.isnan().any() for x in results):
        raise ValueError("Its results hold NaN.")
    return kwargs
