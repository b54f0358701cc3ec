"""Writes out the clamping of a slice's ends during export, as in `x[-4:]` of fewer than four rows.

Left to itself, the tracer follows the example, and gives that slice four rows at every size. The same goes
for the last window of a pool.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stitch.frontend.lowering import UnsupportedError
from stitch.frontend.symbolic import Symbols
from stitch.frontend.tracing.last_windows import POOLS, pooled
from stitch.frontend.tracing.sampling import affine_grid
from stitch.frontend.tracing.scalar_indices import dim_indexed
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Expr, Shape
from stitch.ir.types import Symbol

Traced = Any  # An int or a SymInt.


class Clamping(TorchFunctionMode):
    """Rewrites slices, splits, pools and grids as they are traced.

    `tensors` are the traced inputs, and `shapes` what their sizes stand for.
    """

    def __init__(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], symbols: Sequence[Symbol]) -> None:
        super().__init__()
        self._symbols = Symbols(Bounds({symbol.name: (symbol.low, symbol.high) for symbol in symbols}))
        for tensor, shape in zip(tensors, shapes, strict=True):
            for traced, size in zip(tensor.shape, shape, strict=True):
                if isinstance(traced, torch.SymInt) and isinstance(size, Expr):
                    self._symbols.sizes.setdefault(traced.node._expr, size)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if self._symbols.sizes and func in POOLS:
            return pooled(func, args, kwargs or {})
        if self._symbols.sizes and func is torch.nn.functional.affine_grid:
            return affine_grid(*args, **(kwargs or {}))
        if self._symbols.sizes and func in (torch.tensor_split, Tensor.tensor_split):
            return self._split(func, *args, **(kwargs or {}))
        if self._symbols.sizes and func in (Tensor.__getitem__, Tensor.__setitem__):
            x, index, *value = args
            items = index if isinstance(index, tuple) else (index,)
            if any(isinstance(item, slice) for item in items):
                args = (x, tuple(self._item(x, items, place) for place in range(len(items))), *value)
        return func(*args, **(kwargs or {}))

    def _split(self, split: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("indices", "dim"), args, strict=False)) | kwargs
        if not isinstance(given.get("indices"), list | tuple):
            return split(x, *args, **kwargs)
        before = (slice(None),) * range(x.dim())[given.get("dim", 0)]
        indices = [(*before, slice(*ends)) for ends in pairwise([None, *given["indices"], None])]
        return tuple(x[(*before, self._item(x, index, len(before)))] for index in indices)

    def _item(self, x: Tensor, items: tuple[Any, ...], place: int) -> Any:
        item, dim = items[place], dim_indexed(x, items, place)
        if not isinstance(item, slice) or dim not in range(x.dim()):
            return item
        if all(isinstance(end, int | torch.SymInt | None) for end in (item.start, item.stop)):
            # An end that is read from a tensor has no range. Translation reports it, with its line.
            with contextlib.suppress(UnsupportedError):
                start, stop = self._clamped(item.start, x.shape[dim]), self._clamped(item.stop, x.shape[dim])
                is_ordered = start is None or stop is None
                return slice(start, stop if is_ordered else self._greatest(start, stop), item.step)
        return item

    def _clamped(self, end: Traced, extent: Traced) -> Traced:
        """An end of a slice as a position from 0 to `extent`."""
        if end is None:
            return None
        if self._at_most(0, end):
            return self._least(end, extent)
        if self._at_most(end, -1):
            return extent - self._least(-end, extent)
        is_negative = self._least(self._greatest(-end, 0), 1)
        return self._least(self._greatest(end + is_negative * extent, 0), extent)

    def _at_most(self, left: Traced, right: Traced) -> bool:
        return self._symbols.bounds.at_most(self._symbols.size(left), self._symbols.size(right))

    def _least(self, a: Traced, b: Traced) -> Traced:
        return a if self._at_most(a, b) else b if self._at_most(b, a) else torch.sym_min(a, b)

    def _greatest(self, a: Traced, b: Traced) -> Traced:
        return b if self._at_most(a, b) else a if self._at_most(b, a) else torch.sym_max(a, b)
