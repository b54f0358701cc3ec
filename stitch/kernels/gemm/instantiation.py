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
    "cluster_split_k": "gemm/sm90_cluster_split_k.cuh",
    "sliding": "conv/sm90_sliding.cuh",
    "skinny": "gemm/sm90_skinny.cuh",
    "split_k": "gemm/sm90_split_k.cuh",
}


def kernel_type(tiles: TiledGemm, body: str = "Body") -> str:
    if isinstance(tiles, SkinnyGemm):
        sizes = (tiles.tile_m, tiles.tile_n, tiles.k_tiles_per_stage, tiles.stages, tiles.split_k)
        return f"sm90::SkinnyGemm<{body}, {', '.join(map(str, sizes))}, {boolean(tiles.late_pdl)}>"
    shared = f"{body}, {tiles.tile_m}, {tiles.tile_n}, {tiles.stages}, Multicast::k{tiles.multicast.title()}"
    if isinstance(tiles, PersistentGemm):
        epilogue = f"{tiles.epilogue_subtiles}, {tiles.epilogue_warps}"
        return f"sm90::PersistentGemm<{shared}, {tiles.group_m}, {epilogue}>"
    if isinstance(tiles, SlidingConvolution):
        return f"sm90::SlidingConvolution<{shared}, {tiles.epilogue_warps}>"
    if isinstance(tiles, SplitKGemm):
        return f"sm90::SplitKGemm<{shared}, {tiles.split_k}>"
    return f"sm90::ClusterSplitKGemm<{shared}, {tiles.split_k}, {tiles.prefetch}>"
