"""Large random weights that take little memory: windows of one draw, or tensors drawn on each use."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stitch.reference import chunked
from stitch.reference.addressing import cast
from stitch.runtime.deferred import WeightCache
from stitch.verify.inputs.randomness import Randomness

# In elements: aligned as an allocation is, and with a prime factor, so that rows do not line up.
_WINDOW_STEP = 256 * 257


@dataclass
class Windows:
    """Where the tensors that share memory lie: for each name, the number of its draw and its start there."""

    draws: list[Tensor] = field(default_factory=list)
    places: dict[str, tuple[int, int]] = field(default_factory=dict)


class LargeWeights:
    """Draws the large weights of one set, and notes their `windows`."""

    def __init__(self, random: Randomness) -> None:
        self.windows = Windows()
        self._random = random
        self._cache = WeightCache(random.device)

    def normal(self, shapes: Mapping[str, torch.Size], dtype: torch.dtype, std: float) -> dict[str, Tensor]:
        """Normal tensors by name. Each is as random as a draw of its own, and independent of the others."""
        # A CPU is too slow to draw again.
        on_gpu = self._random.device.type == "cuda"
        huge = {name: shape for name, shape in shapes.items() if on_gpu and shape.numel() > chunked.HUGE}
        # Several take no more memory as windows than one does, and a worker need not be sent each.
        huge = huge if len(huge) == 1 else {}
        others = {name: shape for name, shape in shapes.items() if name not in huge}
        values = self._as_windows(others, dtype, std) if others else {}
        return values | {name: self._deferred(shape, dtype, std) for name, shape in huge.items()}

    def _deferred(self, shape: torch.Size, dtype: torch.dtype, std: float) -> Tensor:
        device, seed = self._random.device, self._random.integer(0, 2**62)

        def draw() -> Tensor:
            generator = torch.Generator(device).manual_seed(seed)
            # PyTorch draws no FP8.
            values = torch.empty(shape, dtype=dtype if dtype.itemsize > 1 else torch.bfloat16, device=device)
            return cast(values.normal_(0, std, generator=generator), dtype)

        return self._cache.defer(torch.empty(shape, dtype=dtype, device="meta"), draw)

    def _as_windows(
        self, shapes: Mapping[str, torch.Size], dtype: torch.dtype, std: float
    ) -> dict[str, Tensor]:
        """Views of one draw, each from another start, so that any two differ at every position."""
        starts = [_WINDOW_STEP * place for place in self._random.orders((len(shapes),)).tolist()]
        draw = self._random.normal((max(starts) + max(x.numel() for x in shapes.values()),), dtype, std)
        values = {}
        for start, (name, shape) in zip(starts, shapes.items(), strict=True):
            # A storage that starts there, since a model may call `as_strided` with an offset.
            memory = draw.untyped_storage()[start * dtype.itemsize : (start + shape.numel()) * dtype.itemsize]
            values[name] = draw.new_empty(0).set_(memory).view(shape)
            self.windows.places[name] = (len(self.windows.draws), start)
        self.windows.draws.append(draw)
        return values
