"""Lets a tensor of rank 0 serve as an index during export, as in `cache[:, position] = k`.

PyTorch reads such an index into a Python integer, which a trace cannot do.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ScalarIndices(TorchFunctionMode):
    """Rewrites indexing by a tensor of rank 0, whose value export would ask for."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            x, index, *value = args
            index = index if isinstance(index, tuple) else (index,)
            if any(map(_is_scalar_index, index)):
                return _write(x, index, *value) if value else _read(x, index)
        return func(*args, **(kwargs or {}))


def _is_scalar_index(item: object) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0 and item.dtype in (torch.int64, torch.int32)


def _split(x: Tensor, index: tuple[Any, ...]) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """The dimension of the first scalar index, that index as a vector, and `index` with 0 in its place."""
    place = next((place for place, item in enumerate(index) if _is_scalar_index(item)), None)
    if place is None:
        return None
    dim = dim_indexed(x, index, place)
    position = index[place].long().reshape(1).to(x.device)
    return (
        dim,
        torch.where(position < 0, position + x.shape[dim], position),
        (*index[:place], 0, *index[place + 1 :]),
    )


def dim_indexed(x: Tensor, index: tuple[Any, ...], place: int) -> int:
    """The dimension of `x` that `index[place]` applies to."""
    from_end = any(item is Ellipsis for item in index[:place])
    taken = sum(map(_dims_taken, index[place:] if from_end else index[:place]))
    return x.dim() - taken if from_end else taken


def _dims_taken(item: object) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.dim()
    return 0 if item is None or isinstance(item, bool) else 1


def _read(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    """Indexes, but gives a copy where eager gives a view. The capture check catches a write through it."""
    while found := _split(x, index):
        dim, position, index = found
        x = x.index_select(dim, position)
    return x[index]


def _write(x: Tensor, index: tuple[Any, ...], value: Any) -> None:
    if not (found := _split(x, index)):
        x[index] = value
        return
    dim, position, rest = found
    part = x.index_select(dim, position)
    _write(part, rest, value)
    x.index_copy_(dim, position, part)
