"""How the arguments and the result of a call map to the flat lists of tensors of a graph."""

from __future__ import annotations

import dataclasses
import enum
import importlib
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from stitch.errors import ProgramError, UsageError
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Expr, as_atom, evaluate, names_in, substitute, terms_of
from stitch.ir.tensors import DenseInput

# A stored name never makes stitch import anything but these: a build folder is not trusted code.
_IMPORTABLE = ("collections", "torch", "transformers")
_SEEN_CLASSES: dict[str, type] = {}


class Tree(BaseModel):
    """The structure of an argument or result: nested containers, with tensors and constants as leaves.

    `keys` name the children of all but tuples and lists. A `constant` holds its `value`. A `float`, or a
    `named` dtype, device or enum member, holds its text. A `complex` tensor crosses as its `view_as_real`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal[
        "tensor", "complex", "constant", "float", "named", "tuple", "list", "dict", "namedtuple", "dataclass"
    ]
    children: tuple[Tree, ...] = ()
    keys: tuple[str | int, ...] = ()
    value: bool | int | str | None = None
    class_name: str = ""

    @classmethod
    def of(cls, item: object, path: str) -> Tree:
        if isinstance(item, Tensor):
            return cls(kind="complex" if item.is_complex() else "tensor")
        if isinstance(item, torch.dtype | torch.device | enum.Enum):
            return cls(kind="named", value=str(item), class_name=_remember(type(item)))
        if isinstance(item, float):
            return cls(kind="float", value=repr(float(item)))  # As text, since JSON has no infinity.
        if item is None or isinstance(item, int | str):
            return cls(kind="constant", value=item)
        kind, members = _members(item, path)
        children = tuple(cls.of(member, f"{path}[{key!r}]") for key, member in members.items())
        if kind in ("tuple", "list"):
            return cls(kind=kind, children=children)
        return cls(kind=kind, children=children, keys=tuple(members), class_name=_remember(type(item)))

    def collect(self, item: Any, tensors: list[Tensor]) -> None:
        """Appends the tensors of `item`, or raises `_Mismatch`."""
        kind = self.kind
        if kind == "tensor":
            if not isinstance(item, Tensor):
                raise _Mismatch(f"must be a tensor, not {_describe(item)}")
            tensors.append(item)
        elif kind == "complex":
            if not isinstance(item, Tensor) or not item.is_complex():
                raise _Mismatch(f"must be a complex tensor, not {_describe(item)}")
            tensors.append(torch.view_as_real(item.resolve_conj()))
        elif kind in ("constant", "float", "named"):
            if not self._is_constant(item):
                raise _Mismatch(f"was {self.value} when the model was compiled, and is now {_describe(item)}")
        else:
            for position, member in enumerate(self._members_of(item)):
                try:
                    self.children[position].collect(member, tensors)
                except _Mismatch as mismatch:
                    mismatch.path.insert(0, self.keys[position] if self.keys else position)
                    raise

    def build(self, tensors: Iterator[Tensor]) -> Any:
        """The item with these tensors. A class that this process lacks becomes a dict or a namedtuple."""
        if self.kind == "tensor":
            return next(tensors)
        if self.kind == "complex":
            return torch.view_as_complex(next(tensors).contiguous())
        if self.kind in ("constant", "float", "named"):
            return self._constant()
        members = [child.build(tensors) for child in self.children]
        if self.kind in ("tuple", "list"):
            return tuple(members) if self.kind == "tuple" else members
        found = _find_class(self.class_name)
        named: dict[Any, Any] = dict(zip(self.keys, members, strict=True))
        if self.kind == "namedtuple" and found and issubclass(found, tuple):
            return found(*members) if hasattr(found, "_fields") else found(members)
        if found and dataclasses.is_dataclass(found):
            return found(**named)
        if self.kind != "dict":
            return _record_class(self.keys)(*members)
        if found and issubclass(found, Mapping):
            with suppress(TypeError):
                return found(named)  # type: ignore[call-arg]
        return named

    def paths(self) -> list[tuple[str | int, ...]]:
        """The way down to each tensor."""
        if self.kind in ("tensor", "complex"):
            return [()]
        keys = self.keys or range(len(self.children))
        return [
            (key, *path) for key, child in zip(keys, self.children, strict=True) for path in child.paths()
        ]

    def _members_of(self, item: Any) -> Sequence[Any]:
        if self.kind in ("tuple", "list", "namedtuple"):
            if not isinstance(item, tuple | list) or len(item) != len(self.children):
                raise _Mismatch(
                    f"must be a {self.kind} of length {len(self.children)}, not {_describe(item)}"
                )
            return item
        if self.kind == "dataclass":
            if not all(hasattr(item, str(key)) for key in self.keys):
                raise _Mismatch(f"must have the fields {list(self.keys)}, and is {_describe(item)}")
            return [getattr(item, str(key)) for key in self.keys]
        if not isinstance(item, Mapping) or item.keys() != set(self.keys):
            raise _Mismatch(f"must have the keys {list(self.keys)}, and is {_describe(item)}")
        return [item[key] for key in self.keys]

    def _is_constant(self, item: object) -> bool:
        if self.kind == "constant":
            return type(item) is type(self.value) and item == self.value
        if self.kind == "float":
            return isinstance(item, float) and repr(float(item)) == self.value
        return not isinstance(item, Tensor) and str(item) == self.value

    def _constant(self) -> object:
        if self.kind == "constant":
            return self.value
        text = str(self.value)
        if self.kind == "float":
            return float(text)
        found = _find_class(self.class_name)
        if found is torch.device:
            return torch.device(text)
        choices = found if found and issubclass(found, enum.Enum) else vars(torch).values()
        return next((c for c in choices if type(c) is found and str(c) == text), text)


class Signature(BaseModel):
    """A model's calling convention. Tensors are numbered through `args`, then `kwargs`.

    Every other argument is baked into the graph. `parameters` are the names of the model's positional
    parameters, so that a call may pass one either way. A call must pass each of `dense_inputs` contiguous.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    args: Tree
    kwargs: Tree
    output: Tree
    parameters: tuple[str, ...] = ()
    dense_inputs: tuple[DenseInput, ...] = ()

    @classmethod
    def of(
        cls,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        result: object,
        parameters: Sequence[str] = (),
    ) -> Signature:
        return cls(
            args=Tree.of(tuple(args), "args"),
            kwargs=Tree.of(dict(kwargs), "kwargs"),
            output=Tree.of(result, "the result"),
            parameters=tuple(parameters),
        )

    def flatten(self, args: Sequence[object], kwargs: Mapping[str, object] | None = None) -> list[Tensor]:
        kwargs = kwargs or {}
        if len(args) != len(self.args.children):
            args, kwargs = self._rebind(args, kwargs)
        tensors: list[Tensor] = []
        root = "args"
        try:
            self.args.collect(args, tensors)
            if kwargs or self.kwargs.keys:
                root = "kwargs"
                self.kwargs.collect(kwargs, tensors)
        except _Mismatch as mismatch:
            raise UsageError(
                mismatch.sentence(root), "Pass arguments like those of the example, or compile for these."
            ) from None
        return tensors

    def unflatten(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining = iter(tensors)
        return self.args.build(remaining), self.kwargs.build(remaining)

    def result(self, tensors: Sequence[Tensor]) -> Any:
        return self.output.build(iter(tensors))

    def flatten_result(self, result: object) -> list[Tensor]:
        tensors: list[Tensor] = []
        try:
            self.output.collect(result, tensors)
        except _Mismatch as mismatch:
            raise UsageError(mismatch.sentence("The result")) from None
        return tensors

    def input_names(self) -> list[str]:
        """A name for each tensor argument, after its parameter."""
        known = dict(enumerate(self.parameters))
        paths = [(known.get(int(first), f"arg{first}"), *rest) for first, *rest in self.args.paths()]
        return ["_".join(map(str, path)) for path in paths + self.kwargs.paths()]

    def _rebind(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Sequence[object], Mapping[str, object]]:
        """Passes each argument as the example did, where that is possible."""
        count = len(self.args.children)
        named = dict(zip(self.parameters, args, strict=False))
        if max(len(args), count) > len(self.parameters) or named.keys() & kwargs.keys():
            return args, kwargs
        named |= kwargs
        if not named.keys() >= set(self.parameters[:count]):
            return args, kwargs
        return [named.pop(name) for name in self.parameters[:count]], named


def bind_sizes(graph: Graph, inputs: Sequence[Tensor]) -> dict[str, int]:
    """The value of each size symbol in a call with these tensors."""
    nodes = graph.inputs
    if len(inputs) != len(nodes):
        raise UsageError(f"The model takes {len(nodes)} tensors, and got {len(inputs)}.")
    sizes: dict[str, int] = {}
    for node, tensor in zip(nodes, inputs, strict=True):
        if tensor.dtype != node.dtype.as_torch or tensor.dim() != len(node.shape):
            raise _wrong_input(node, tensor, sizes)
        for size, extent in zip(node.shape, tensor.shape, strict=True):
            if isinstance(size, Expr) and isinstance(name := as_atom(size), str):
                sizes.setdefault(name, extent)
    for node, tensor in zip(nodes, inputs, strict=True):
        for size, extent in zip(node.shape, tensor.shape, strict=True):
            for name in names_in(size) - sizes.keys():  # A derived size, such as 2 * n + 1.
                terms = terms_of(substitute(size, sizes))
                sizes[name] = (extent - terms.get((), 0)) // terms[(name,)]
            if extent != (size if isinstance(size, int) else evaluate(size, sizes)):
                raise _wrong_input(node, tensor, sizes)
    for symbol in graph.symbols:
        if not symbol.low <= sizes.setdefault(symbol.name, symbol.example) <= symbol.high:
            raise UsageError(
                f"{symbol.name} is {sizes[symbol.name]}, outside its range of {symbol.low} to {symbol.high}.",
                "Compile with a wider range in the dynamic shapes.",
            )
    return sizes


def _wrong_input(node: Node, tensor: Tensor, sizes: Mapping[str, int]) -> UsageError:
    bound = ", ".join(f"{name} = {sizes[name]}" for name in sorted(names_in(*node.shape) & sizes.keys()))
    given = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return UsageError(
        f"Input {node.name} must be {node.type}{f' with {bound}' if bound else ''}, and is {given}.",
        "Pass a tensor of that type, or compile for this one. Declare the sizes that vary as dynamic shapes.",
    )


class _Mismatch(Exception):
    """An item does not fit its tree. `path` leads from the root to the misfit."""

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint
        self.path: list[str | int] = []

    def sentence(self, root: str) -> str:
        return f"{root}{''.join(f'[{key!r}]' for key in self.path)} {self.complaint}."


def _members(
    item: Any, path: str
) -> tuple[Literal["tuple", "list", "dict", "namedtuple", "dataclass"], dict[Any, Any]]:
    if isinstance(item, Mapping) and all(isinstance(key, str | int) for key in item):
        return "dict", dict(item.items())
    # torch.return_types are structseqs, which have __match_args__ and no _fields.
    if isinstance(item, tuple) and (fields := getattr(item, "__match_args__", None)):
        return "namedtuple", dict(zip(fields, item, strict=True))
    if isinstance(item, tuple | list):
        return "tuple" if isinstance(item, tuple) else "list", dict(enumerate(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return "dataclass", {f.name: getattr(item, f.name) for f in dataclasses.fields(item) if f.init}
    fix = "Use tensors, numbers, strings and None, in tuples, lists, dicts and dataclasses."
    if type(item).__name__.endswith("Cache"):
        fix = "Pass use_cache=False, or keep the keys and values as tensors and build the cache in forward()."
    raise ProgramError(f"A compiled model cannot take or return a {type(item).__name__} ({path}).", fix)


def _describe(item: object) -> str:
    if isinstance(item, Mapping):
        return f"a {type(item).__name__} with the keys {list(item)}"
    if isinstance(item, tuple | list):
        return f"a {type(item).__name__} of length {len(item)}"
    return repr(item) if item is None or isinstance(item, int | float | str) else f"a {type(item).__name__}"


def _remember(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    _SEEN_CLASSES[name] = cls
    return name


def _find_class(name: str) -> type | None:
    """The class stored as `module:name`, if it has been seen, is imported already, or is safe to import."""
    if name not in _SEEN_CLASSES:
        module, _, qualified = name.partition(":")
        if module.partition(".")[0] in _IMPORTABLE and "__main__" not in module:
            with suppress(ImportError):
                importlib.import_module(module)
        found: object = sys.modules.get(module)
        for part in qualified.split("."):
            found = getattr(found, part, None)
        if not isinstance(found, type):
            return None
        _SEEN_CLASSES[name] = found
    return _SEEN_CLASSES[name]


@cache
def _record_class(keys: tuple[str | int, ...]) -> Any:
    return namedtuple("Result", [str(key) for key in keys], rename=True)
