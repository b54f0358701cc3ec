"""Seeded random tensors that leave PyTorch's global generator alone."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from stitch.reference.addressing import cast

# Larger tensors repeat their values. The periods are prime, so that no two rows come out alike.
_PERIODS = {"cpu": 1_048_573, "cuda": 268_435_399}


class Randomness:
    """A stream of random tensors. Equal keys give equal streams."""

    def __init__(self, device: torch.device, *key: object) -> None:
        self.device = device
        seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])
        self.generator = torch.Generator(device).manual_seed(seed)

    def twin(self) -> Self:
        """Gives the values that this stream would give from here on."""
        twin = copy.copy(self)
        twin.generator = torch.Generator(self.device).set_state(self.generator.get_state())
        return twin

    def normal(self, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0, mean: float = 0.0) -> Tensor:
        def draw(count: int) -> Tensor:
            values = self._empty(count, dtype).normal_(generator=self.generator)
            return cast(values.mul_(std).add_(mean), dtype)

        return self._tiled(shape, draw)

    def uniform(
        self, shape: Sequence[int], dtype: torch.dtype, low: float = 0.0, high: float = 1.0
    ) -> Tensor:
        def draw(count: int) -> Tensor:
            return self._empty(count, dtype).uniform_(low, high, generator=self.generator).to(dtype)

        return self._tiled(shape, draw)

    def resample(self, example: Tensor, shape: Sequence[int]) -> Tensor:
        """Elements of `example`, picked with replacement."""
        pool = example.flatten()
        return self._tiled(shape, lambda count: pool[self.integers((count,), 0, len(pool) - 1)])

    def integers(self, shape: Sequence[int], low: int, high: int) -> Tensor:
        """From `low` to `high` inclusive."""
        end = min(high + 1, torch.iinfo(torch.int64).max)
        return torch.randint(low, end, tuple(shape), generator=self.generator, device=self.device)

    def integer(self, low: int, high: int) -> int:
        return int(self.integers((), low, high))

    def orders(self, shape: Sequence[int]) -> Tensor:
        """A permutation for each row."""
        return self.uniform(shape, torch.float32).argsort(-1)

    def _empty(self, count: int, dtype: torch.dtype) -> Tensor:
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        return torch.empty(count, dtype=wide, device=self.device)

    def _tiled(self, shape: Sequence[int], draw: Callable[[int], Tensor]) -> Tensor:
        count, period = math.prod(shape), _PERIODS[self.device.type]
        if count <= period:
            return draw(count).reshape(tuple(shape))
        values = draw(period)
        return torch.cat([values[: count - start] for start in range(0, count, period)]).reshape(tuple(shape))


def rms(tensor: Tensor) -> float:
    """The root mean square of the finite elements among at most a million, spread over the tensor."""
    flat = tensor.flatten()
    sample = flat[:: len(flat) // 1_000_000 | 1].double()
    sample = sample[sample.isfinite()]
    return float(sample.square().mean().sqrt()) if len(sample) else 0.0
