"""Reads dynamic shapes, in `torch.export`'s form, as size symbols and a shape for each input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.export import Dim, ShapesCollection

from stitch.errors import ProgramError
from stitch.frontend.names import fresh_identifier
from stitch.ir.signature import Signature, Tree
from stitch.ir.symbolic.expr import Shape, Size, var
from stitch.ir.types import Symbol

_FORM = 'Write them as for torch.export, for example {"x": {0: torch.export.Dim("batch", min=1, max=64)}}.'


def read_dynamic_shapes(
    declared: Any, signature: Signature, inputs: Sequence[Tensor]
) -> tuple[tuple[Symbol, ...], list[Shape]]:
    """The size symbols, and each input's shape in terms of them.

    {"x": {0: 2 * Dim("n", max=8)}}  ->  n from 1 to 8, and x of shape (2 * n, ...)
    """
    reader = _ShapeReader()
    if isinstance(declared, ShapesCollection):
        specs = [declared[tensor] for tensor in inputs]
    else:
        trees = (*signature.args.children, *signature.kwargs.children)
        pairs = zip(trees, _by_argument(declared, signature), strict=True)
        specs = [leaf for tree, spec in pairs for leaf in _by_tensor(tree, spec)]
    named = zip(signature.input_names(), inputs, specs, strict=True)
    shapes = [reader.shape(name, tensor, spec) for name, tensor, spec in named]
    return tuple(s for s in reader.symbols.values() if s.low < s.high), shapes


def _by_argument(declared: Any, signature: Signature) -> list[Any]:
    """The declaration's entry for each argument, whether it goes by name or by position."""
    count = len(signature.args.children)
    names = [
        *signature.parameters[:count],
        *[None] * (count - len(signature.parameters)),
        *signature.kwargs.keys,
    ]
    if declared is None:
        return [None] * len(names)
    if isinstance(declared, Mapping):
        specs = [declared.get(name) for name in names]
        # What is left over may be the one entry for *args, and the one for **kwargs.
        for key in declared.keys() - set(names):
            rest = declared[key]
            if isinstance(rest, list | tuple) and len(rest) == names.count(None) > 0:
                specs[len(signature.parameters) : count] = rest
            elif isinstance(rest, Mapping) and rest and rest.keys() <= set(signature.kwargs.keys):
                specs = [rest.get(name, spec) for name, spec in zip(names, specs, strict=True)]
            else:
                known = ", ".join(str(name) for name in names if name)
                raise ProgramError(f"The dynamic shapes name {key!r}, and the inputs are: {known}.", _FORM)
        return specs
    first, extra = len(signature.parameters), names.count(None)
    if extra and isinstance(declared, list | tuple) and len(declared) == len(names) - extra + 1:
        rest = declared[first]  # torch.export nests the entries for *args. A flat list is taken too.
        is_nest = isinstance(rest, list | tuple) and len(rest) == extra
        if is_nest and all(isinstance(spec, Mapping | list | tuple | None) for spec in rest):
            declared = [*declared[:first], *rest, *declared[first + 1 :]]
    if not isinstance(declared, list | tuple) or len(declared) != len(names):
        raise ProgramError(f"The dynamic shapes need one entry for each of the {len(names)} inputs.", _FORM)
    return list(declared)


def _by_tensor(tree: Tree, spec: Any) -> list[Any]:
    if tree.kind == "tensor":
        return [spec]
    if spec is None:
        return [None] * len(tree.paths())
    if isinstance(spec, Mapping) and tree.keys and spec.keys() <= set(tree.keys):
        spec = [spec.get(key) for key in tree.keys]
    if not isinstance(spec, list | tuple) or len(spec) != len(tree.children):
        raise ProgramError(f"The dynamic shapes hold {spec!r} where the inputs hold a {tree.kind}.", _FORM)
    return [leaf for child, part in zip(tree.children, spec, strict=True) for leaf in _by_tensor(child, part)]


class _ShapeReader:
    """Reads one input's shape after another, and collects their symbols."""

    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}

    def shape(self, name: str, tensor: Tensor, spec: Any) -> Shape:
        rank = tensor.dim()
        dims = dict(enumerate(spec)) if isinstance(spec, list | tuple) else spec or {}
        if not isinstance(dims, Mapping) or any(dim not in range(-rank, rank) for dim in dims):
            raise ProgramError(
                f"The dynamic shape {spec!r} does not fit {name}, of shape {list(tensor.shape)}.", _FORM
            )
        return tuple(
            self._size(dims.get(dim, dims.get(dim - rank)), extent, name, dim)
            for dim, extent in enumerate(tensor.shape)
        )

    def _size(self, spec: Any, extent: int, name: str, dim: int) -> Size:
        """One dimension: its extent, or `step * symbol + offset` for a `Dim`."""
        if spec is None or spec == extent or spec is Dim.STATIC:
            return extent
        place = f"dimension {dim} of {name}"
        if isinstance(spec, int) or not hasattr(spec, "max"):
            raise ProgramError(f"The dynamic shapes hold {spec!r} for {place}, which is {extent}.", _FORM)
        root = getattr(spec, "root", spec)
        label = getattr(root, "__name__", f"{name}_size{dim}")
        if not isinstance(root.max, int):
            raise ProgramError(
                f"The dynamic size {label} has no maximum.", f'Give it one: Dim("{label}", max=...).'
            )
        offset = int(spec.fn(0)) if root is not spec else 0
        step = int(spec.fn(1)) - offset if root is not spec else 1
        example, remainder = divmod(extent - offset, step)
        # Dim's default minimum is 0, which is seldom meant; empty inputs are not supported.
        found = Symbol(label, max(root.min or 0, -((offset - 1) // step), 0), root.max, example)
        if remainder or not found.low <= example <= found.high:
            raise ProgramError(
                f"In the example, {place} is {extent}, which {getattr(spec, '__name__', label)} cannot be: "
                f"{label} runs from {found.low} to {found.high}.",
                "Widen the range, or change the example.",
            )
        identifier = fresh_identifier(label, {symbol.name for symbol in self.symbols.values()})
        symbol = self.symbols.setdefault(label, replace(found, name=identifier))
        if symbol.example != example:
            raise ProgramError(
                f"In the example, {label} is {example} in {place}, and {symbol.example} elsewhere.",
                "Give sizes that differ a Dim each.",
            )
        symbol = self.symbols[label] = replace(
            symbol, low=max(symbol.low, found.low), high=min(symbol.high, found.high)
        )
        return extent if symbol.low == symbol.high else var(symbol.name) * step + offset
