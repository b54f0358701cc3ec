"""Strategies for matmuls."""

from typing import Literal

from stitch.kernels.base import KernelConfig


class CublasLtGemm(KernelConfig):
    """cuBLASLt, with the `algorithm`-th of its suggestions."""

    name: Literal["cublaslt"] = "cublaslt"
    algorithm: int = 0


class PersistentGemm(KernelConfig):
    """Hopper: a block an SM works through the tiles, and each epilogue runs beside the next main loop.

    Two blocks load half of the `multicast` operand each. Tiles are visited in groups of `group_m` rows.
    `epilogue_warps` get a finished tile in `epilogue_subtiles` pieces: two need less shared memory.
    """

    name: Literal["persistent"] = "persistent"
    tile_m: int
    tile_n: int
    stages: int
    multicast: Literal["none", "a", "b"] = "none"
    group_m: int = 16
    epilogue_subtiles: int = 1
    epilogue_warps: int = 3


class ClusterSplitKGemm(KernelConfig):
    """Hopper, for few tiles: `split_k` blocks divide each tile's depth, and load weights ahead of their turn.

    Beyond the weights that fill the stages, `prefetch` stages' worth are brought into L2.
    """

    name: Literal["cluster_split_k"] = "cluster_split_k"
    tile_m: int
    tile_n: int
    stages: int
    multicast: Literal["none", "a", "b"] = "none"
    split_k: int = 1
    prefetch: int = 0


class SplitKGemm(KernelConfig):
    """Hopper, for few large tiles: `split_k` blocks divide each tile's depth, and a second kernel adds up."""

    name: Literal["split_k"] = "split_k"
    tile_m: int
    tile_n: int
    stages: int
    multicast: Literal["none", "a", "b"] = "none"
    split_k: int


class SkinnyGemm(KernelConfig):
    """Hopper, for at most 16 rows. `split_k` blocks divide K.

    If it is `late_pdl`, the next kernel starts only when this one has asked for nearly all its weights.
    """

    name: Literal["skinny"] = "skinny"
    tile_m: int
    tile_n: int
    k_tiles_per_stage: int = 1
    stages: int
    split_k: int = 1
    late_pdl: bool = False
