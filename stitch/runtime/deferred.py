"""Weights that have no memory on their device, and get their values whenever an op reads them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stitch.errors import UsageError
from stitch.runtime import devices

Read = Callable[[], Tensor]


class WeightCache:
    """The deferred weights that are on `device` now: the first `capacity` bytes read, and the latest one."""

    def __init__(self, device: torch.device, capacity: int = 0) -> None:
        self.device = device
        self._room = capacity
        self._kept: dict[Read, Tensor] = {}
        self._latest: dict[Read, Tensor] = {}
        self._from_host: dict[object, DeferredTensor] = {}

    def defer(self, like: Tensor, read: Read) -> DeferredTensor:
        """A tensor with the layout of `like`. `read` gives its values, on any device and always the same."""
        # `empty_like` on the meta device imports SymPy, which takes a worker two seconds.
        dense = like if like.is_contiguous() else torch.empty_like(like, device="meta")
        return DeferredTensor(dense, read, self)

    def from_host(self, tensor: Tensor) -> DeferredTensor:
        """`tensor` as if it were on the device. Aliases share their place in the cache."""
        values = tensor.detach()
        key = (values.untyped_storage(), values.storage_offset(), values.shape, values.stride(), values.dtype)
        return self._from_host.setdefault(key, self.defer(values, lambda: values))

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in (*self._kept.values(), *self._latest.values()))

    def clear(self) -> None:
        """Frees every weight, and from now on keeps only the latest."""
        self._room, self._kept, self._latest = 0, {}, {}

    def fetch(self, weight: DeferredTensor) -> Tensor:
        read = weight.read
        if read not in self._kept and read not in self._latest:
            self._latest.clear()  # First, so that its memory can serve again.
            values = read()
            if values.device != self.device or values.stride() != weight.stride() or values.storage_offset():
                place = torch.empty_strided(
                    weight.shape, weight.stride(), dtype=weight.dtype, device=self.device
                )
                values = devices.fill(place, values)
            has_room = values.nbytes <= self._room
            self._room -= values.nbytes if has_room else 0
            (self._kept if has_room else self._latest)[read] = values
        return self._kept[read] if read in self._kept else self._latest[read]


class DeferredTensor(Tensor):
    """A tensor whose values `read` gives. Ops on it give plain tensors, and may not write to it."""

    read: Read
    cache: WeightCache
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, read: Read, cache: WeightCache) -> DeferredTensor:
        with torch.inference_mode(False):
            tensor: DeferredTensor = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), dtype=like.dtype, device=cache.device
            )
        tensor.read, tensor.cache = read, cache
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return cls(args[0], args[0].read, args[0].cache)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise UsageError(
                f"The model writes to a weight with {func}, and that weight stays on the CPU.",
                "Keep state in a buffer, or move the model to the GPU.",
            )
        args, kwargs = tree_map_only(cls, lambda x: x.cache.fetch(x), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor({self.dtype}{list(self.shape)}, device={self.device})"


def release(tensors: Iterable[Tensor]) -> None:
    """Frees the device memory that the deferred ones among `tensors` have."""
    for cache in {tensor.cache for tensor in tensors if isinstance(tensor, DeferredTensor)}:
        cache.clear()
