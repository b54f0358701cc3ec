"""The header and the C++ type of each tiled matmul kernel."""

from stitch.codegen.cpp import boolean
from stitch.kernels.configs import (
    FewRowsMatmul,
    PersistentMatmul,
    SlidingConvolution,
    SplitMatmul,
    TiledMatmul,
)

HEADERS = {
    "persistent": "hopper/persistent_matmul.cuh",
    "streaming": "hopper/streaming_matmul.cuh",
    "sliding": "hopper/sliding_convolution.cuh",
    "few_rows": "hopper/few_rows_matmul.cuh",
    "split": "hopper/split_matmul.cuh",
}


def kernel_type(tiles: TiledMatmul, body: str = "Body") -> str:
    if isinstance(tiles, FewRowsMatmul):
        sizes = (tiles.tile_m, tiles.tile_n, tiles.slabs, tiles.stages, tiles.split)
        return f"hopper::FewRowsMatmul<{body}, {', '.join(map(str, sizes))}, {boolean(tiles.late)}>"
    shared = f"{body}, {tiles.tile_m}, {tiles.tile_n}, {tiles.stages}, Share::k{tiles.share.title()}"
    if isinstance(tiles, PersistentMatmul):
        return f"hopper::PersistentMatmul<{shared}, {tiles.band}, {tiles.parts}, {tiles.warps}>"
    if isinstance(tiles, SlidingConvolution):
        return f"hopper::SlidingConvolution<{shared}, {tiles.warps}>"
    if isinstance(tiles, SplitMatmul):
        return f"hopper::SplitMatmul<{shared}, {tiles.split}>"
    return f"hopper::StreamingMatmul<{shared}, {tiles.split}, {tiles.prefetch}>"
