"""Finds the inputs whose strides matter to a model. A trace holds for contiguous ones, and a call takes any.

Strides matter in two ways. The model may read them, or address memory through them. Or it may write to a
tensor that is a view of another at some strides and a copy at others, and then use the other.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stitch.frontend.blame import origin_of_call
from stitch.frontend.program.state import memory_of
from stitch.ir.tensors import DenseInput

# For each op that addresses memory, the place of `storage_offset` among its arguments.
_ADDRESSING = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}
_READ_OFFSET = {"storage_offset", "set_"}
_READ_STRIDES = {*_ADDRESSING, *_READ_OFFSET, "stride", "is_contiguous", "dim_order", "resize_", "resize_as_"}
_VIEW_OR_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNMENTS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS.split())}
# The strides of their results do not follow those of their operands.
_OWN_STRIDES = {"linear", "embedding", "mm", "bmm", "addmm", "new_zeros", "new_ones", "new_full", "new_empty"}

# The positions of some inputs, each with the line at which its strides come to matter.
_Blame = dict[int, str]


@dataclass(eq=False)
class _Memory:
    """What some tensors share at any strides. They share the memory of `links` at some strides only.

    `of_inputs` are the inputs that may own it. It is `unsure` once a write to a link may have reached it.
    """

    of_inputs: tuple[int, ...] = ()
    links: dict["_Memory", _Blame] = field(default_factory=dict)
    unsure: _Blame = field(default_factory=dict)

    def spread_write(self, blame: _Blame, source: "_Memory | None" = None) -> None:
        self.unsure |= blame
        for other, reason in self.links.items():
            if other is not source:
                other.spread_write(reason | blame, self)


@dataclass
class _Layout:
    """A tensor's memory, and the `inputs` whose strides may shape its own."""

    memory: _Memory
    inputs: frozenset[int] = frozenset()


class StrideWatch(TorchFunctionMode):
    """Follows, op by op, which inputs' strides shape each tensor and which tensors may share memory.

    y = x.contiguous()   # x itself or a copy, depending on its strides
    y += 1
    return x             # so x must be dense
    """

    def __init__(self, inputs: Sequence[Tensor], names: Sequence[str]) -> None:
        super().__init__()
        self._names = names
        self._layouts = WeakIdKeyDictionary()
        self._blame: _Blame = {}
        self._offsets: _Blame = {}
        for position, tensor in enumerate(inputs):
            self._layouts[tensor] = _Layout(_Memory((position,)), frozenset({position}))

    def dense_inputs(self, survivors: Iterable[object]) -> tuple[DenseInput, ...]:
        """The inputs that must be contiguous. `survivors` are the tensors that outlive the call."""
        self._read(_tensors(list(survivors)))
        return tuple(
            DenseInput(position=at, name=self._names[at], place=place, offset_matters=at in self._offsets)
            for at, place in sorted((self._blame | self._offsets).items())
        )

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo traces the branches of `torch.cond` through this mode, and cannot follow the rest.
            return func(*args, **(kwargs or {}))
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        operands = _tensors((args, kwargs))
        result = func(*args, **kwargs)
        if not operands:
            return result
        if name in _READ_STRIDES:
            given = (*args[_ADDRESSING.get(name, len(args)) :], kwargs.get("storage_offset"))
            self._expose(operands, name in _READ_OFFSET or any(x is not None for x in given))
        written = _written(name, operands, kwargs)
        if written or _tensors(result) or name in ("item", "tolist"):
            self._read(operands)
        for tensor in written:
            self._layout(tensor).memory.spread_write({})
        has_format = isinstance(result, Tensor) and any(map(_is_format, (*args, *kwargs.values())))
        is_conversion = has_format and name != "clone" and not name.endswith("_like")
        if self._layout(operands[0]).inputs and (name in _VIEW_OR_COPY or is_conversion):
            return self._view_or_copy(operands[0], result, is_dense=name == "contiguous")
        inputs = frozenset().union(*(self._layout(x).inputs for x in operands))
        bases = {memory_of(x): x for x in operands}
        for tensor in (x for x in _tensors(result) if x not in self._layouts):
            if (base := bases.get(memory_of(tensor))) is not None:
                self._layouts[tensor] = self._layout(base)
            else:
                is_fixed = name in _OWN_STRIDES or has_format
                self._layouts[tensor] = _Layout(_Memory(), frozenset() if is_fixed else inputs)
        return result

    def _layout(self, tensor: Tensor) -> _Layout:
        layout: _Layout = self._layouts.setdefault(tensor, _Layout(_Memory()))
        return layout

    def _read(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._blame = self._layout(tensor).memory.unsure | self._blame

    def _expose(self, operands: Sequence[Tensor], with_offset: bool) -> None:
        layout, place = self._layout(operands[0]), str(origin_of_call())
        self._blame = dict.fromkeys(layout.inputs, place) | self._blame
        if with_offset:
            self._offsets = dict.fromkeys(layout.memory.of_inputs, place) | self._offsets

    def _view_or_copy(self, source: Tensor, result: Tensor, is_dense: bool) -> Tensor:
        if result is source:
            result = torch.ops.aten.alias(source)  # The two have to be told apart from here on.
        layout = self._layout(source)
        memory = _Memory(layout.memory.of_inputs)
        blame = dict.fromkeys(layout.inputs, str(origin_of_call()))
        memory.links[layout.memory] = layout.memory.links[memory] = blame
        self._layouts[_unbatched(result)] = _Layout(memory, frozenset() if is_dense else layout.inputs)
        return result


def _tensors(nest: object) -> list[Tensor]:
    return [_unbatched(x) for x in tree_leaves(nest) if isinstance(x, Tensor)]


def _unbatched(tensor: Tensor) -> Tensor:
    """The tensor behind one that `vmap` shows, which has no memory of its own."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _written(name: str, operands: list[Tensor], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that an op writes, by its name: one made in inference mode has no version counter."""
    if name.startswith("_foreach") and name.endswith("_"):
        return operands
    if name in _ASSIGNMENTS or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__")):
        return operands[:1]
    return _tensors(kwargs.get("out"))


def _is_format(argument: object) -> bool:
    return isinstance(argument, torch.memory_format) and argument != torch.preserve_format
