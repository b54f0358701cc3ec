"""The Euler characteristic curve of a 3-D image: that of its sublevel set at each of `bins` levels.

Voxels are the vertices of a cubical complex. An edge, a face or a cube enters at the level of its highest
vertex, and counts with the sign of its dimension.
"""

from itertools import product

import torch
from torch import Tensor, nn

size = 512
bins = 256


class Model(nn.Module):
    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, image: Tensor) -> Tensor:
        levels = (image * self.bins).clamp(0, self.bins - 1).int()
        changes = torch.zeros(self.bins, dtype=torch.int64, device=image.device)
        for spans in product((False, True), repeat=3):
            cells = levels
            for dim in (dim for dim in range(3) if spans[dim]):
                length = cells.shape[dim] - 1
                cells = torch.maximum(cells.narrow(dim, 0, length), cells.narrow(dim, 1, length))
            counts = torch.histc(cells.float(), self.bins, 0, self.bins)
            changes += (-1) ** sum(spans) * counts.long()
        return changes.cumsum(0)


def get_init_inputs() -> list[int]:
    return [bins]


def get_inputs() -> list[Tensor]:
    return [torch.rand(size, size, size)]
