"""The header and the C++ type of each tiled matmul kernel."""

from stitch.codegen.cpp import boolean
from stitch.kernels.configs import (
    PersistentGemm,
    SkinnyGemm,
    SlidingConvolution,
    SplitKGemm,
    TiledGemm,
)

HEADERS = {
    "persistent": "gemm/sm90_persistent.cuh",
    "streaming": "gemm/sm90_cluster_split_k.cuh",
    "sliding": "conv/sm90_sliding.cuh",
    "few_rows": "gemm/sm90_skinny.cuh",
    "split": "gemm/sm90_split_k.cuh",
}


def kernel_type(tiles: TiledGemm, body: str = "Body") -> str:
    if isinstance(tiles, SkinnyGemm):
        sizes = (tiles.tile_m, tiles.tile_n, tiles.slabs, tiles.stages, tiles.split)
        return f"sm90::SkinnyGemm<{body}, {', '.join(map(str, sizes))}, {boolean(tiles.late)}>"
    shared = f"{body}, {tiles.tile_m}, {tiles.tile_n}, {tiles.stages}, Multicast::k{tiles.share.title()}"
    if isinstance(tiles, PersistentGemm):
        return f"sm90::PersistentGemm<{shared}, {tiles.band}, {tiles.parts}, {tiles.warps}>"
    if isinstance(tiles, SlidingConvolution):
        return f"sm90::SlidingConvolution<{shared}, {tiles.warps}>"
    if isinstance(tiles, SplitKGemm):
        return f"sm90::SplitKGemm<{shared}, {tiles.split}>"
    return f"sm90::ClusterSplitKGemm<{shared}, {tiles.split}, {tiles.prefetch}>"
