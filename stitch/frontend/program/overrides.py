"""Reads the text of `--set NAME=VALUE` by the type of the constant that it replaces."""

import ast
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

import torch
from pydantic import TypeAdapter

from stitch.errors import UsageError

_UNTYPED_WORDS = {"true": True, "false": False, "none": None}


def read_override(name: str, text: str, old: object) -> object:
    """The value that a text stands for. `None` can replace anything."""
    if text.strip() == "None":
        return None
    expected, read = _reader(old)
    try:
        return read(text.strip())
    except (ValueError, SyntaxError, TypeError, KeyError, RuntimeError):
        raise UsageError(
            f"--set {name}={text} cannot be read: the program has a {type(old).__name__} there.",
            f"Give {expected}.",
        ) from None


def _reader(old: Any) -> tuple[str, Callable[[str], object]]:
    match old:
        case bool():
            return "true or false", TypeAdapter(bool).validate_python
        case Enum():
            return f"one of {', '.join(type(old).__members__)}", type(old).__getitem__
        case int():
            return "a number", _number
        case float():
            return "a number", float
        case str():
            return "text", _text
        case torch.dtype():
            return "a dtype, such as float16", _dtype
        case torch.device() | PurePath():
            return f"a {type(old).__name__}", lambda text: type(old)(_text(text))
        case tuple() | list():
            return "a Python tuple or list, such as (2, 3)", lambda text: _sequence(text, old)
        case dict() | set():
            return f"a Python {type(old).__name__}", lambda text: _literal(text, type(old))
    return "a Python literal, with text in quotes, or a dtype such as torch.float16", _untyped


def _number(text: str) -> int | float:
    """Reads a number. It need not be whole, since a program may write `scale = 2` for any real one."""
    with suppress(ValueError):
        return int(text, 0)
    return int(number) if (number := float(text)).is_integer() else number


def _text(text: str) -> Any:
    return _literal(text, str) if text.startswith(("'", '"')) else text


def _dtype(text: str) -> torch.dtype:
    dtypes = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
    return dtypes[text.removeprefix("torch.")]


def _sequence(text: str, old: object) -> object:
    items = _literal(text, tuple | list)
    return list(items) if isinstance(old, list) else tuple(items)


def _literal(text: str, kind: Any) -> Any:
    if not isinstance(value := ast.literal_eval(text), kind):
        raise TypeError(text)
    return value


def _untyped(text: str) -> object:
    if text.lower() in _UNTYPED_WORDS:
        return _UNTYPED_WORDS[text.lower()]
    return _dtype(text) if text.startswith("torch.") else ast.literal_eval(text)
