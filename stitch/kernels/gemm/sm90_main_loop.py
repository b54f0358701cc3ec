"""The kernels that are built on `gemm/sm90_main_loop.cuh`, and the part of their estimates that they share.

The constants are the target's `calibration.gemm`.
"""

import math

from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.tiled import TiledGemm
from stitch.kernels.gemm.tiles import Line, Multicast, tile_grid
from stitch.target.shared_memory import K_TILE_BYTES, WGMMA_ROWS

# A tile of this many rows by 64 is multiplied with its operands swapped (swap-AB), as 64 by 256.
SWAP_AB_ROWS = 256


class MainLoopGemm(TiledGemm):
    """A pipeline of `stages` k-tiles. A 2-CTA cluster may `multicast` one operand: each loads half."""

    stages: int
    multicast: Multicast = "none"

    def main_loop_arguments(self, body_type: str) -> str:
        """The template arguments that all these kernels start with."""
        multicast = f"Multicast::k{self.multicast.title()}"
        return f"{body_type}, {self.tile_m}, {self.tile_n}, {self.stages}, {multicast}"


class MainLoopEstimate:
    """How one strategy covers a problem, and the times that follow from that.

    A kernel's time is its main loop or its DRAM traffic, which overlap, plus what nothing hides. For example,
    4096 x 4096 x 4096 in 16 bits has 512 tiles of 128 x 256. On 132 SMs those are 4 waves of 64 k-tiles. A
    k-tile takes the tensor cores 0.7 us, and its loads are faster, so the main loop takes 190 us. DRAM would
    need only 32 us. The first load and the last epilogue add 5 us.
    """

    def __init__(
        self,
        kernel: MainLoopGemm,
        problem: GemmProblem,
        *,
        split_k: int = 1,
        splits_in_a_cluster: bool = False,
        blocks_per_sm: int = 1,
        line: Line | None = None,
    ) -> None:
        """`line` is given for a kernel whose taps along it share their loads."""
        self._kernel, self._line = kernel, line
        self.tiles, self.target, self.costs = problem.tiles, problem.target, problem.target.calibration.gemm
        # Such a kernel computes each line's halo too, and drops it.
        rows = self.tiles.m * (1 + line.halo / line.outputs) if line else self.tiles.m
        self._tiles_m, tiles_n = tile_grid(rows, self.tiles.n, kernel.tile_m, kernel.tile_n, kernel.multicast)
        self.blocks = self._tiles_m * tiles_n * split_k

        cluster = (1 if kernel.multicast == "none" else 2) * (split_k if splits_in_a_cluster else 1)
        sms = self.target.sm_count
        if cluster > 2:
            sms = int(self.costs.large_cluster_sm_share * sms) // cluster * cluster
        self.waves, self._busy_sms = math.ceil(self.blocks / sms), min(self.blocks, sms)
        self.resident_blocks = min(self.waves, blocks_per_sm)
        self._k_tiles = math.ceil(self.tiles.k_tiles / split_k)
        self.accumulators = min(self.tiles.m, kernel.tile_m) * kernel.tile_n
        # A convolution's im2col rows differ from block to block.
        self.l2_bandwidth = (
            self.costs.l2_bandwidth if self.tiles.is_convolution else self.costs.common_tile_l2_bandwidth
        )
        self.main_loop = self.waves * self._k_tiles * self._k_tile_seconds()

    def total(self, exposed: float, at_least: float = 0.0) -> float:
        """The kernel's time, given what nothing hides and any other bound on its main loop."""
        overlapping = self.overlapped(max(self.main_loop, at_least), self.dram_seconds())
        return overlapping + (exposed + self._multicast_seconds())

    def overlapped(self, *times: float) -> float:
        """The longest time, and a little more where others come close, as overlap is never perfect."""
        power = self.costs.overlap_exponent
        return float(sum(time**power for time in times) ** (1 / power))

    def dram_seconds(self) -> float:
        """Moving each operand and the output once, or else queueing for the weights' slices of L2."""
        tiles = self.tiles
        elements = (tiles.m / max(tiles.taps, 1) + tiles.n) * tiles.k
        elements += tiles.m * tiles.n * tiles.staged_itemsize / tiles.itemsize
        readers = self._tiles_m / (2 if self._kernel.multicast == "b" else 1)
        return max(elements * tiles.itemsize / self.target.bandwidth, readers * self.costs.l2_slice_seconds)

    def store_seconds(self, instructions: int = 0) -> float:
        """A whole block storing its tile, with `instructions` more for each accumulator."""
        each = self.costs.block_store_instructions + instructions
        return self.accumulators * each / self.costs.block_instruction_rate

    def epilogue_seconds(self) -> float:
        """A whole block running the epilogue on its tile."""
        return self.store_seconds(self.tiles.work)

    def _k_tile_seconds(self) -> float:
        """One iteration of the main loop: the MMAs, beside the loads from L2 and their latency."""
        kernel, line = self._kernel, self._line
        rows_of_a = (kernel.tile_m + line.halo) / line.taps if line else kernel.tile_m
        loaded = (rows_of_a + kernel.tile_n) * K_TILE_BYTES
        from_peer = {"none": 0, "a": kernel.tile_m, "b": kernel.tile_n}[kernel.multicast] * K_TILE_BYTES / 2
        return self.overlapped(
            self._mma_seconds(),
            (loaded - from_peer) * self._busy_sms / self.l2_bandwidth,
            loaded / self.costs.sm_bandwidth,
            self.costs.memory_latency_seconds / (kernel.stages * self.resident_blocks),
        )

    def _mma_seconds(self) -> float:
        costs, target, itemsize = self.costs, self.target, self.tiles.itemsize
        rows, cols = max(self._kernel.tile_m, WGMMA_ROWS), self._kernel.tile_n
        if rows == SWAP_AB_ROWS:
            rows, cols = 128, 128
        charged_cols = max(
            cols + costs.mma_extra_columns, costs.narrow_mma_columns + costs.narrow_mma_share * cols
        )
        sm_flops = (
            target.tf32_flops if itemsize == 4 else target.half_flops * 2 / itemsize
        ) / target.sm_count
        return 2 * rows * charged_cols * (K_TILE_BYTES / itemsize) / sm_flops

    def _multicast_seconds(self) -> float:
        """Two blocks that share an operand wait for each other. A GEMM's short tiles do not hide that."""
        if self._kernel.multicast == "none":
            return 0.0
        is_short = self._kernel.tile_m == WGMMA_ROWS and not self.tiles.is_convolution
        waits = self._k_tiles if is_short else 0
        return self.costs.multicast_start_seconds + waits * self.costs.multicast_k_tile_seconds
