"""How much shared memory a block of each kernel takes, for choosing tiles that fit.

The layouts themselves are C++ structs. Each function here names its struct, and gives at least that struct's
size, with barriers and padding rounded up. tests/target/test_shared_memory.py holds the two together.
"""

import math

from stitch.target.architectures import Limits

# A k-tile is one row of the 128-byte swizzle, whatever the element type.
K_TILE_BYTES = 128
# WGMMA reads this many rows of its first operand, even of a shorter tile.
WGMMA_ROWS = 64
# The skinny GEMM swaps A and B, and so takes at most this many rows as the N of its WGMMA.
SKINNY_ROWS = 16
# What a GEMM of so few rows usually takes. It is over half an SM's, so that no SM gets two blocks while
# another stays idle, and yet it leaves room for a small kernel.
SKINNY_SHARED_BYTES = 152 * 1024
# A main loop that promotes FP8 sums holds them beside its accumulators, which limits its tile.
MAX_PROMOTED_TILE_N = 128
_BARRIER_BYTES = 512


def main_loop_bytes(tile_m: int, tile_n: int, stages: int) -> int:
    """`MainLoop` in gemm/sm90_main_loop.cuh, which is all that the split-K kernels need."""
    overread_rows = max(0, WGMMA_ROWS - tile_m - tile_n)
    return (stages * (tile_m + tile_n) + overread_rows) * K_TILE_BYTES + _BARRIER_BYTES


def persistent_bytes(tile_m: int, tile_n: int, stages: int, *, itemsize: int, subtiles: int) -> int:
    """`PersistentStorage` in gemm/sm90_persistent.cuh: the main loop, and a subtile for the epilogue."""
    return main_loop_bytes(tile_m, tile_n, stages) + _output_tile_bytes(tile_m, tile_n // subtiles, itemsize)


def ping_pong_bytes(tile_m: int, tile_n: int, stages: int, *, itemsize: int) -> int:
    """`PingPongStorage` in gemm/sm90_ping_pong.cuh: the main loop, and a few rows for each of 8 warps."""
    slice_rows = 16 if tile_n * itemsize <= 256 else 8
    return main_loop_bytes(tile_m, tile_n, stages) + 8 * slice_rows * (tile_n + 8) * itemsize


def sliding_bytes(tile_m: int, tile_n: int, stages: int, *, itemsize: int, taps: int, halo: int) -> int:
    """`PersistentStorage` of a `SlidingLoop`, in conv/sm90_sliding.cuh.

    The stages hold only filters. The `taps` of a line share one run of pixels, `halo` longer than the tile.
    """
    runs = math.ceil((stages + taps - 1) / taps)
    rows = stages * tile_n + runs * (tile_m + math.ceil(halo / 8) * 8)
    # The runs start on a boundary of 1024 bytes, and the whole is padded to one.
    return rows * K_TILE_BYTES + 2048 + _output_tile_bytes(tile_m, tile_n, itemsize)


def skinny_bytes(
    tile_m: int, tile_n: int, stages: int, *, k_tiles_per_stage: int, split_k: int, has_norm: bool
) -> int:
    """`SkinnyGemmKernel::Storage` in gemm/sm90_skinny.cuh: the stages, and each split's accumulators."""
    # A norm's sums of squares are one more group of 64 columns.
    groups = math.ceil(tile_n / WGMMA_ROWS) + has_norm
    accumulators = tile_m * groups * WGMMA_ROWS * 4
    # The last group may reach past the tile, and that room holds the block's own padded rows afterwards.
    overread, padded = -tile_n % WGMMA_ROWS * K_TILE_BYTES, accumulators + 16 * tile_m
    tail = max(overread + (split_k - 1) * accumulators, split_k * padded)
    stage = k_tiles_per_stage * (tile_n + tile_m) * K_TILE_BYTES
    return stages * stage + max(tail, 48 * K_TILE_BYTES) + 2 * _BARRIER_BYTES


def packed_stage_bytes(tile_m: int, tile_n: int, warps_k: int, strip_bytes: int) -> int:
    """`Rows` and `Weights` in gemm/packed_tile.cuh. `strip_bytes` are those of 16 columns of a k-tile."""
    rows = math.ceil(2 * warps_k * tile_m * K_TILE_BYTES / 1024) * 1024
    return rows + warps_k * tile_n // 16 * strip_bytes + 128


def packed_bytes(
    tile_m: int, tile_n: int, warps_k: int, strip_bytes: int, stages: int, split_k: int = 1
) -> int:
    """`PackedGemmKernel::Storage` in gemm/sm80_packed.cuh and sm90_packed.cuh."""
    row = 4 * (tile_n + 4)
    pipeline = max(stages * packed_stage_bytes(tile_m, tile_n, warps_k, strip_bytes), warps_k * tile_m * row)
    inbox = split_k * math.ceil(tile_m / split_k) * row if split_k > 1 else row
    return (math.ceil(pipeline / 1024) + math.ceil((inbox + 16 * stages + 16) / 1024)) * 1024


def flash_stage_bytes(head_bytes: int, few_rows: bool) -> int:
    """`Sm80FlashKernel::Stage` in attention/sm80_flash.cuh: a tile of keys, and their values."""
    # For float32 heads of 33 to 64 elements, the kernel takes only 32 keys.
    tile_keys = 64 if few_rows or head_bytes <= 256 else 32
    return 2 * tile_keys * (head_bytes + 32)


def flash_stages(limits: Limits, head_bytes: int, few_rows: bool) -> int:
    """How many such stages fit in a block."""
    return limits.shared_bytes // flash_stage_bytes(head_bytes, few_rows)


def recurrent_bytes(hidden: int, gates: int, layers: int, itemsize: int) -> int:
    """`RecurrentBlock` in rnn/generic.cuh, exactly: one sequence's state and its gates' projections."""
    rows = gates * hidden
    return (2 * hidden + rows + (rows if layers > 1 else 1)) * max(4, itemsize)


def _output_tile_bytes(rows: int, cols: int, itemsize: int) -> int:
    return rows * (cols * itemsize + 16)
