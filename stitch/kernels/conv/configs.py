"""Strategies that only convolutions have."""

from typing import Literal

from stitch.kernels.base import KernelConfig


class SlidingConvolution(KernelConfig):
    """Hopper: a persistent convolution whose taps along a line share one load of their pixels."""

    name: Literal["sliding"] = "sliding"
    tile_m: int
    tile_n: int
    stages: int
    multicast: Literal["none", "b"] = "none"
    epilogue_warps: int = 3


class DirectConvolution(KernelConfig):
    """A block of `warps` takes `tile_n` filters and a `tile` of places: images, then each dimension."""

    name: Literal["direct"] = "direct"
    tile: tuple[int, ...]
    tile_n: int
    warps: int
