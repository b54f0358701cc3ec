"""Compares a model's constructor arguments with those that a build was made for."""

import enum
import hashlib
import inspect
import json
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stitch.errors import UsageError

_MAX_DEPTH = 8
_VALUES = "values of the tensor"


def record_arguments(init_inputs: Sequence[Any] | Mapping[str, Any]) -> str:
    """What `get_init_inputs()` gave, as JSON."""
    args, kwargs = ((), init_inputs) if isinstance(init_inputs, Mapping) else (init_inputs, {})
    return json.dumps([[_plain(x) for x in args], {name: _plain(x) for name, x in kwargs.items()}])


def check_arguments(
    constructor: Callable[..., Any],
    recorded: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    weights: Sequence[Tensor],
) -> None:
    """Refuses other arguments than were compiled in. A tensor that became one of `weights` may differ."""
    signature = inspect.signature(constructor)

    def by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def same(built: Any, given: Any) -> bool:
        if isinstance(built, dict) and isinstance(given, dict) and built.keys() == given.keys():
            return all(
                same(built[key], given[key]) or (key == _VALUES and given[key] in map(_digest, weights))
                for key in built
            )
        if isinstance(built, list) and isinstance(given, list) and len(built) == len(given):
            return all(map(same, built, given))
        return bool(built == given)

    expected = by_name(*json.loads(recorded))
    for name, value in by_name(args, kwargs).items():
        if not same(built := _plain(expected[name]), given := _plain(value)):
            raise UsageError(
                f"This build is for {name}={reprlib.repr(built)}, and was given {reprlib.repr(given)}.",
                "Pass what get_init_inputs() gave, or change that and rebuild.",
            )


def _plain(value: Any, depth: int = 0) -> Any:
    """As JSON would hold it. An object goes by its public data, since its class may have been loaded anew."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, enum.Enum | nn.Module) or (isinstance(value, float) and not math.isfinite(value)):
        return repr(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"shape": list(value.shape), _VALUES: _digest(value)}
    if inspect.isfunction(value):
        return f"{value.__qualname__}, line {value.__code__.co_firstlineno}"
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__qualname__
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    public = {name: getattr(value, name, None) for name in dir(value) if not name.startswith("_")}
    data = {name: item for name, item in public.items() if not inspect.isroutine(item)}
    return _plain(data, depth) if hasattr(value, "__dict__") or hasattr(value, "__slots__") else repr(value)


def _digest(tensor: Tensor) -> str:
    content = tensor.detach().to("cpu", torch.float64, copy=True).numpy().tobytes()
    return hashlib.sha256(content).hexdigest()[:16]
