"""Strategies for matmuls."""

from typing import Literal

from stitch.kernels.base import KernelConfig


class CublasLtGemm(KernelConfig):
    """cuBLASLt, with the `algorithm`-th of its suggestions."""

    name: Literal["cublaslt"] = "cublaslt"
    algorithm: int = 0


class PersistentGemm(KernelConfig):
    """Hopper: a block an SM works through the tiles, and each epilogue runs beside the next main loop.

    Two blocks that `share` an operand load half of it each. Tiles are visited in bands of `band` tile rows.
    A finished tile is handed to the epilogue in `parts` pieces: two need less shared memory than one.
    That many `warps` run it.
    """

    name: Literal["persistent"] = "persistent"
    tile_m: int
    tile_n: int
    stages: int
    share: Literal["none", "a", "b"] = "none"
    band: int = 16
    parts: int = 1
    warps: int = 3


class ClusterSplitKGemm(KernelConfig):
    """Hopper, for few tiles: `split` blocks divide each tile's depth, and load weights ahead of their turn.

    Beyond the weights that fill the stages, `prefetch` stages' worth are brought into L2.
    """

    name: Literal["streaming"] = "streaming"
    tile_m: int
    tile_n: int
    stages: int
    share: Literal["none", "a", "b"] = "none"
    split: int = 1
    prefetch: int = 0


class SplitKGemm(KernelConfig):
    """Hopper, for few large tiles: `split` blocks divide each tile's depth, and a second kernel adds up."""

    name: Literal["split"] = "split"
    tile_m: int
    tile_n: int
    stages: int
    share: Literal["none", "a", "b"] = "none"
    split: int


class SkinnyGemm(KernelConfig):
    """Hopper, for at most 16 rows. A stage is `slabs` tiles deep, and `split` blocks divide the depth.

    If it is `late`, the next kernel starts only when this one has asked for nearly all its weights.
    """

    name: Literal["few_rows"] = "few_rows"
    tile_m: int
    tile_n: int
    slabs: int = 1
    stages: int
    split: int = 1
    late: bool = False
