"""Index maps applied to real tensors, for the interpreter. Sizes here are plain numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Atom, Function, Size, dot, terms_of
from stitch.ir.symbolic.index import axis_name, linear_form, over
from stitch.ir.symbolic.rounding import ROUNDED

_ON_TENSORS: dict[Function, Callable[[Tensor, Tensor], Tensor]] = {
    "//": torch.floor_divide,
    "%": torch.remainder,
    "min": torch.minimum,
    "max": torch.maximum,
}


class _Strided(NamedTuple):
    """A view as `as_strided` takes it, with the dimensions to flip afterwards."""

    offset: int
    strides: tuple[int, ...]
    backwards: tuple[int, ...]


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`. E4M3 saturates, also under versions of PyTorch that would give NaN."""
    if dtype == torch.float8_e4m3fn != x.dtype:
        limit = torch.finfo(dtype).max
        x = x.float().clamp(-limit, limit)
    return x.to(dtype)


def scalar(value: ops.Scalar, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A 0-d tensor. It converts as a cast does, where `torch.full` refuses a value that overflows."""
    wide = torch.float64 if isinstance(value, float) else torch.int64
    return cast(torch.full((), value, dtype=wide, device=device), dtype)


def index_values(size: Size, shape: Sequence[int], device: torch.device) -> Tensor:
    """`size` at every place in `shape`, with extent 1 along the axes that it ignores."""
    dims = {axis_name(dim): dim for dim in range(len(shape))}

    def value(atom: Atom) -> Tensor:
        if not isinstance(atom, str):
            left, right = (index_values(side, shape, device) for side in (atom.left, atom.right))
            if atom.function in ROUNDED:
                return torch.tensor(ROUNDED[atom.function](left.cpu().numpy(), right.cpu().numpy())).to(
                    device
                )
            return _ON_TENSORS[atom.function](left, right)
        extents = [extent if dim == dims[atom] else 1 for dim, extent in enumerate(shape)]
        return torch.arange(shape[dims[atom]], device=device).view(extents)

    total = torch.zeros([1] * len(shape), dtype=torch.int64, device=device)
    for monomial, factor in terms_of(size).items():
        term: Tensor | int = factor
        for atom in monomial:
            term = value(atom) * term
        total = total + term
    return total


def view(source: Tensor, shape: tuple[int, ...], index: Sequence[Size], fill: ops.Scalar | None) -> Tensor:
    """What a `View` gives. It shares the memory of `source` where strides can express the map."""
    if 0 in shape:
        return source.new_empty(shape)
    if fill is not None:
        source, index = _padded(source, index, over(Bounds({}), shape), fill)
    place = _place(shape, tuple(index), source.stride())
    if not isinstance(place, _Strided):
        return _memory(source)[index_values(place, shape, source.device)].expand(shape)
    strided = source.as_strided(shape, place.strides, source.storage_offset() + place.offset)
    if not place.backwards:
        return strided
    # PyTorch cannot flip FP8.
    return (
        (strided.view(torch.uint8) if source.itemsize == 1 else strided)
        .flip(place.backwards)
        .view(source.dtype)
    )


@functools.lru_cache(maxsize=1 << 14)
def _place(
    shape: tuple[int, ...], index: tuple[Size, ...], source_strides: tuple[int, ...]
) -> _Strided | Size:
    """The view as strides, or else as a formula for the address. Cached, since the algebra is slow."""
    address = over(Bounds({}), shape).simplify(dot(index, source_strides))
    form = linear_form(address, shape)
    if form is None:
        return address
    offset, *strides = (step for step in (form[0], *form[1]) if isinstance(step, int))
    backwards = tuple(dim for dim, stride in enumerate(strides) if stride < 0)
    offset += sum(strides[dim] * (shape[dim] - 1) for dim in backwards)
    return _Strided(offset, tuple(map(abs, strides)), backwards)


def gather(
    source: Tensor,
    shape: tuple[int, ...],
    index: Sequence[Size | None],
    tensors: Sequence[Tensor],
    wrap: bool,
) -> Tensor:
    if 0 in shape:
        return source.new_empty(shape)
    return _memory(source)[_addresses(source, shape, index, tensors, wrap)].expand(shape)


def scatter(
    base: Tensor,
    updates: Tensor,
    index: Sequence[Size | None],
    tensors: Sequence[Tensor],
    op: ops.Scatter,
) -> Tensor:
    result = base.clone(memory_format=torch.contiguous_format)
    if updates.numel() == 0:
        return result
    addresses = _addresses(result, updates.shape, index, tensors, op.wrap).expand(updates.shape).flatten()
    if op.combine is None:
        result.view(-1)[addresses] = updates.flatten()
        return result
    if base.dtype == torch.bool:  # CUDA has no atomics on bool.
        result, updates = result.int(), updates.int()
    name = {"max": "amax", "min": "amin"}.get(op.combine, op.combine)
    result.view(-1).scatter_reduce_(0, addresses, updates.flatten(), name)
    return result.to(base.dtype)


def compact(tensor: Tensor) -> Tensor:
    """Undoes an `expand`, so that work on the tensor is done once for each distinct element."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _memory(tensor: Tensor) -> Tensor:
    """Everything from the tensor's first element to its last, as a vector."""
    span = 1 + sum(
        (extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.as_strided((span,), (1,))


def _padded(
    source: Tensor, index: Sequence[Size], bounds: Bounds, fill: ops.Scalar
) -> tuple[Tensor, list[Size]]:
    """`source` with enough of `fill` around it to hold every place that `index` points to."""
    shape, shifted, inside = [], [], []
    for position, extent in zip(index, source.shape, strict=True):
        low, high = bounds.interval(position)
        before = max(-low, 0)
        shape.append(before + max(extent, high + 1))
        shifted.append(position + before)
        inside.append(slice(before, before + extent))
    padded = scalar(fill, source.dtype, source.device).expand(shape).clone()
    padded[tuple(inside)] = source
    return padded, shifted


def _addresses(
    target: Tensor, shape: Sequence[int], index: Sequence[Size | None], tensors: Sequence[Tensor], wrap: bool
) -> Tensor:
    """The offsets into `target` that a gather or scatter touches. Raises if an index is out of range."""
    known = [0 if position is None else position for position in index]
    addresses = index_values(dot(known, target.stride()), shape, target.device)
    for dim, tensor in zip((d for d, position in enumerate(index) if position is None), tensors, strict=True):
        positions, extent = compact(tensor).long(), target.shape[dim]
        # Checked here because on a GPU a bad index would end the process's CUDA context.
        for end in map(int, positions.aminmax()):
            if not (-extent if wrap else 0) <= end < extent:
                raise UsageError(f"Index {end} is out of range for a dimension of size {extent}.")
        addresses = addresses + positions % extent * target.stride(dim)
    return addresses
