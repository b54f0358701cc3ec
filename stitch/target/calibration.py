"""The fitted constants of the cost models. A data file gives each one's value and its measurement.

benchmarks/refit.py measures them again.
"""

from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml

H100 = Path(__file__).with_name("h100.yaml")


@dataclass(frozen=True)
class LaunchCosts:
    """What a kernel costs beyond its roofline bound."""

    # A tiny kernel, as rewrites count it.
    kernel_seconds: float
    # A small step, as the multi-stream schedule counts it.
    stream_step_seconds: float
    # An implicit GEMM, when it is weighed against a direct convolution.
    convolution_seconds: float


@dataclass(frozen=True)
class GemmCosts:
    """The constants of the TMA GEMMs in kernels/gemm/. Bandwidths are in bytes a second."""

    # A WGMMA takes as long as this many more columns would.
    mma_extra_columns: float
    # A narrow one waits for shared memory: this many columns' time, and a share of its own.
    narrow_mma_columns: float
    narrow_mma_share: float
    # From L2 to all SMs. They get more if they ask for the same tiles at once, as a GEMM's do.
    l2_bandwidth: float
    common_tile_l2_bandwidth: float
    # The share of their requests for one tile that reaches L2, where so many neighbouring blocks make them.
    merged_load_share: float
    merging_blocks: float
    # That share for several waves of short tiles, whose blocks fall out of step.
    drifted_load_share: float
    # What B costs in DRAM beyond its bytes, where several blocks read it.
    reread_share: float
    # From L2 to one SM.
    sm_bandwidth: float
    memory_latency_seconds: float
    # From the end of the kernel before to the first k-tile.
    start_seconds: float
    # For each row of tiles, as all of them read the same weights from the same L2 slices.
    l2_slice_seconds: float
    # Work that overlaps takes the p-norm of its times, with this p.
    overlap_exponent: float
    # Clusters cannot span GPCs, so those of over two blocks get only this share of the SMs.
    large_cluster_sm_share: float
    # Thread instructions a second in an epilogue: of a whole block, and of one epilogue warp.
    block_instruction_rate: float
    warp_instruction_rate: float
    # What storing an element costs a block, an epilogue warp, and such a warp in a convolution.
    block_store_instructions: float
    warp_store_instructions: float
    convolution_store_instructions: float
    # What a convolution adds to store 128 rows down their columns.
    column_store_instructions: float
    # What storing an element costs warps whose loads are back already.
    awaited_store_instructions: float
    # Both for a ping-pong consumer.
    consumer_instruction_rate: float
    consumer_store_instructions: float
    # How much of each earlier epilogue stays exposed there.
    consumer_epilogue_factor: float
    # Persistent kernels: the epilogues that stay exposed, for the last tile and each earlier one.
    last_epilogue_factor: float
    earlier_epilogue_factor: float
    # Passing a finished tile to the epilogue warps.
    handover_seconds: float
    # Cluster split-K: its barriers, and its reduction in units of storing what it sends.
    cluster_sync_seconds: float
    cluster_reduction_factor: float
    # What it adds where blocks fetch the partial sums.
    pull_seconds: float
    # Starting a block on an SM that it shares.
    block_start_seconds: float
    # Split-K through memory: passes over the partial sums, and the second kernel's own costs.
    partials_passes: float
    reduction_launch_seconds: float
    reduction_column_seconds: float
    # Blocks that multicast wait for each other: at the start, and at each short k-tile.
    multicast_start_seconds: float
    multicast_k_tile_seconds: float
    # What is left of the main loop where blocks multicast both operands, and so stay in step.
    lockstep_share: float
    # In full float32: the least that a consumer's MMAs of a k-tile take.
    shortest_turn_seconds: float


@dataclass(frozen=True)
class SkinnyGemmCosts:
    """The constants of kernels/gemm/sm90_skinny.py."""

    # The bytes a second that one SM draws from memory when the others leave it room.
    sm_bandwidth: float
    # A block's start and end, and each further split of K.
    block_seconds: float
    split_k_seconds: float


@dataclass(frozen=True)
class PackedGemmCosts:
    """The constants of kernels/gemm/packed.py."""

    # The weights that one SM unpacks in a second.
    unpack_rate: float
    # The share of the GPU's matmul rate that each kind of MMA reaches.
    mma_sync_share: float
    wgmma_share: float
    # A stage's barriers, and a block's start and end.
    stage_seconds: float
    block_seconds: float


@dataclass(frozen=True)
class DirectConvolutionCosts:
    """The constants of kernels/conv/direct_tiles.py. Cycles are those of one SM."""

    cycles_per_second: float
    # One warp's MMA of 16 pixels, 8 filters and 8 of K.
    mma_cycles: float
    # Loading the input tile: for each pixel, each element, and each line of a channel.
    load_pixel_cycles: float
    load_element_cycles: float
    load_line_cycles: float
    # The epilogue: for each accumulator, and each byte of a column of the output tile.
    store_element_cycles: float
    store_line_cycles: float
    # The traffic that a run of results costs if it ends inside a sector, which is read first.
    partial_sector_bytes: float
    # The part of a tile in which its block only waits.
    tile_latency_cycles: float
    # The warps that it takes to keep an SM busy.
    saturating_warps: float
    # Loading a filter's element at the start, with one warp.
    filter_load_cycles: float


@dataclass(frozen=True)
class Direct1x1Costs:
    """The constants of kernels/conv/direct_1x1.py. Cycles are those that a warp takes of its SM."""

    cycles_per_second: float
    # For 64 bytes of K: computing 16 pixels, loading 8 filters, and multiplying the two.
    row_tile_cycles: float
    filter_cycles: float
    mma_cycles: float
    # The epilogue, for 16 pixels of one filter.
    output_cycles: float
    # From L2 to one SM.
    sm_bandwidth: float
    # What a block waits: once, and for each round of loads. The warps that it takes to keep an SM busy.
    block_seconds: float
    round_seconds: float
    saturating_warps: float
    overlap_exponent: float


@dataclass(frozen=True)
class DepthwiseConvolutionCosts:
    """The constants of kernels/conv/depthwise_tiles.py. Instructions are one thread's."""

    # Warps' instructions a second on one SM, and those of a warp that waits for nothing but itself.
    instruction_rate: float
    thread_instruction_rate: float
    # Finding the thread's place, and copying 16 bytes of the input.
    thread_instructions: float
    copy_instructions: float
    # From L2 to one SM, and what each pixel of a tile costs beyond its own bytes.
    sm_bandwidth: float
    pixel_bytes: float
    # The part of a tile in which its block only waits.
    block_seconds: float
    # Of what a block takes of its SM, the share that it also waits for.
    serial_share: float
    # The kernel that adds up the tiles' sums of a squeeze.
    squeeze_seconds: float
    # Times that overlap are added as this norm.
    overlap_exponent: float


@dataclass(frozen=True)
class GroupedConvolutionCosts:
    """The constants of kernels/conv/grouped.py. Cycles are those that a warp takes of its SM."""

    cycles_per_second: float
    # For 16 pixels: finding them, one ldmatrix and one MMA.
    row_tile_cycles: float
    ldmatrix_cycles: float
    mma_cycles: float
    # For 16 pixels of one filter: storing them, and each instruction of the epilogue.
    output_cycles: float
    work_cycles: float
    # Loading one register of filters at the start.
    filter_cycles: float
    # From L2 to one SM, and what each pixel of a tile costs beyond its own bytes.
    sm_bandwidth: float
    pixel_bytes: float
    # What a block waits for each tile, and the warps that it takes to keep an SM busy.
    turn_seconds: float
    saturating_warps: float
    overlap_exponent: float


@dataclass(frozen=True)
class Sm80GemmCosts:
    """The constants of kernels/gemm/sm80_gemm.py. Rates are those of one SM, a second."""

    # In 16 bits with mma.sync, where that is less than the GPU's measured rate.
    sm_flops: float
    # In full float32, of the GPU's measured rate.
    fma_share: float
    # Reading fragments, and copying from L2. Each row of a k-tile costs some bytes more than its own.
    shared_bandwidth: float
    sm_bandwidth: float
    row_bytes: float
    # And so does each tap in it, in a convolution.
    tap_bytes: float
    # The shared memory that blocks share.
    sm_shared_bytes: float
    # The epilogue: threads' instructions, and those that staging and storing an output take.
    instruction_rate: float
    store_instructions: float
    saturating_warps: float
    # What a block waits: once, at each k-tile's barrier, and for a copy.
    block_seconds: float
    k_tile_seconds: float
    load_seconds: float
    # The second kernel of split-K: its launch, and the whole GPU's rate for partial sums.
    reduction_seconds: float
    partials_bandwidth: float
    # What cuBLASLt and a kernel for its epilogue take beyond their rooflines.
    library_seconds: float
    overlap_exponent: float


@dataclass(frozen=True)
class Calibration:
    """One group of constants for each cost model."""

    launch: LaunchCosts
    gemm: GemmCosts
    skinny_gemm: SkinnyGemmCosts
    packed_gemm: PackedGemmCosts
    direct_convolution: DirectConvolutionCosts
    direct_1x1: Direct1x1Costs
    depthwise_convolution: DepthwiseConvolutionCosts
    grouped_convolution: GroupedConvolutionCosts
    sm80_gemm: Sm80GemmCosts


@cache
def load_calibration(path: Path = H100) -> Calibration:
    data = yaml.safe_load(path.read_bytes())
    groups: dict[str, Any] = {group.name: group.type for group in fields(Calibration)}
    return Calibration(
        **{
            group: constants(**{name: float(entry["value"]) for name, entry in data[group].items()})
            for group, constants in groups.items()
        }
    )
