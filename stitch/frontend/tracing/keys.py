"""Hashable descriptions of an op's arguments in a trace: equal ones make the op do the same."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONSTANTS = (int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


def layout_of(tensor: Tensor) -> Hashable:
    if tensor.layout != torch.strided or tensor.is_nested:
        return object()
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return tensor.dtype, tensor.device, *(x if type(x) is int else key_of(x) for x in sizes)


def key_of(value: Any, operand: Callable[[Any], Hashable] = layout_of) -> Hashable:
    """`operand` describes each tensor or node. An object of an unknown kind equals nothing."""
    kind: Any = type(value)
    if isinstance(value, Tensor | fx.Node):
        return operand(value)
    if isinstance(value, _CONSTANTS):
        return kind, value
    if isinstance(value, list | tuple):
        return isinstance(value, list), *(key_of(each, operand) for each in value)
    if isinstance(value, NUMBERS):
        # As written: `expr` puts one size for another once the tracer has learnt that they are equal.
        return kind, value.node._expr
    if isinstance(value, float | complex):
        return kind, repr(value)  # -0.0 is not 0.0, and NaN is NaN.
    if isinstance(value, dict):
        return dict, *((name, key_of(each, operand)) for name, each in value.items())
    if isinstance(value, slice):
        return slice, key_of((value.start, value.stop, value.step), operand)
    return object()
