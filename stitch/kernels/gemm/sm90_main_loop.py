"""The kernels that are built on `gemm/sm90_main_loop.cuh`, and the part of their estimates that they share.

The constants are the target's `calibration.gemm`.
"""

import math
from typing import ClassVar

from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.step_struct import Body
from stitch.ir.symbolic.expr import Size
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.tiled import TiledGemm
from stitch.kernels.gemm.tiles import FEW_ROWS, SUPERTILES, Line, Multicast, tile_grid
from stitch.kernels.overlap import overlapped
from stitch.schedule.plan import StepVariant
from stitch.target.shared_memory import K_TILE_BYTES, WGMMA_ROWS

# A tile of this many rows by 64 is multiplied with its operands swapped (swap-AB), as 64 by 256.
SWAP_AB_ROWS = 256
# What a consumer of an emulated GEMM takes to promote one k-tile and split the next. On an H100, a lone
# consumer's k-tiles took about this much longer than their MMAs.
_BETWEEN_TURNS_SECONDS = 0.12e-6


class MainLoopGemm(TiledGemm):
    """A pipeline of `stages` k-tiles. Blocks may `multicast` an operand's tile: each loads a share of it."""

    stages: int
    multicast: Multicast = "none"

    # Whether it has the main loop that emulates full float32.
    can_emulate: ClassVar[bool] = False

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        return cls.can_emulate if problem.emulation else super().supports(problem)

    def suited_rows(self, problem: GemmProblem) -> tuple[int, ...]:
        """A tile is too large where it leaves half the SMs idle. One fitted to a wave ends with it."""
        tiles, (fewest, most) = problem.tiles, problem.graph.bounds.interval(problem.a.shape[1])
        if tiles.m <= FEW_ROWS or fewest == most:
            return ()
        wave = MainLoopEstimate(self, problem, split_k=self.splits).rows_in_a_wave
        below = [wave // 2] if max(FEW_ROWS, 2 * fewest) < wave // 2 < tiles.m else []
        return (*below, *([wave] if tiles.m <= wave < most else []))

    @property
    def splits(self) -> int:
        """The blocks that divide a tile's K."""
        return 1

    def variants(self, problem: GemmProblem) -> tuple[StepVariant, ...]:
        return () if problem.emulation else super().variants(problem)

    def workspace(self, problem: GemmProblem) -> Size:
        if not problem.emulation:
            return super().workspace(problem)
        for_library = CublasLtGemm.workspace_for(problem, FEW_ROWS) if _may_have_few_rows(problem) else 0
        return problem.emulation.packed_bytes + for_library

    def emit(self, problem: GemmProblem, body: Body) -> str:
        if not problem.emulation:
            return super().emit(problem, body)
        headers, members = [self.header], [*self.members(problem, body), *generated_epilogue(body)]
        body_type = problem.emulation.body_type(self.tile_m * SUPERTILES[self.multicast][0])
        step_type = f"PackThen<{body_type},\n    {self.step_type(body_type)}>"
        if _may_have_few_rows(problem):
            library = CublasLtGemm()
            headers.append(library.header)
            members += library.epilogue_members(problem, body)
            few = library.step_type(problem, "Body")
            step_type = f"DispatchByRows<Body, {FEW_ROWS},\n    {few},\n    {step_type}>"
        return body.source(headers, members, step_type)

    def main_loop_arguments(self, body_type: str) -> str:
        """The template arguments that all these kernels start with."""
        multicast = f"Multicast::k{self.multicast.title()}"
        return f"{body_type}, {self.tile_m}, {self.tile_n}, {self.stages}, {multicast}"


def _may_have_few_rows(problem: GemmProblem) -> bool:
    """Whether an emulated GEMM may get so few rows that splitting B costs more than the library's product."""
    fewest, _ = problem.graph.bounds.interval(problem.a.shape[1])
    return not problem.is_convolution and problem.a.shape[0] == 1 and fewest <= FEW_ROWS < problem.tiles.m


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
        self.blocks = self.tiles.batch * self._tiles_m * tiles_n * split_k

        self._down, self._across = SUPERTILES[kernel.multicast]
        cluster = self._down * self._across * (split_k if splits_in_a_cluster else 1)
        sms = self.target.sm_count
        if cluster > 2:
            sms = int(self.costs.large_cluster_sm_share * sms) // cluster * cluster
        self.waves, self._busy_sms = math.ceil(self.blocks / sms), min(self.blocks, sms)
        self.rows_in_a_wave = sms // (tiles_n * split_k * self._down) * self._down * kernel.tile_m
        self.resident_blocks = min(self.waves, blocks_per_sm)
        self._k_tiles = math.ceil(self.tiles.k_tiles / split_k)
        # A taller tile writes longer runs of a column.
        by_columns = self.tiles.writes_columns * self.costs.column_store_instructions
        self.work = self.tiles.work + by_columns * FEW_ROWS / kernel.tile_m
        self.accumulators = min(self.tiles.m, kernel.tile_m) * kernel.tile_n
        # A convolution's im2col rows differ from block to block.
        self.l2_bandwidth = (
            self.costs.l2_bandwidth if self.tiles.is_convolution else self.costs.common_tile_l2_bandwidth
        )
        self.main_loop = self.waves * self._k_tiles * self._k_tile_seconds()
        if kernel.multicast == "both":
            self.main_loop *= self.costs.lockstep_share

    def total(self, exposed: float, at_least: float = 0.0) -> float:
        """The kernel's time, given what nothing hides and any other bound on its main loop."""
        overlapping = self.overlapped(max(self.main_loop, at_least), self.dram_seconds())
        return overlapping + (exposed + self._multicast_seconds() + self.tiles.packing_seconds)

    def overlapped(self, *times: float) -> float:
        """The longest time, and a little more where others come close, as overlap is never perfect."""
        return overlapped(*times, exponent=self.costs.overlap_exponent)

    def dram_seconds(self) -> float:
        """Moving each operand and the output once, or else queueing for the weights' slices of L2."""
        tiles = self.tiles
        rows_of_a, rows_of_b = tiles.loaded_rows(tiles.m, tiles.n)
        readers = self._tiles_m / self._down
        b_passes = 1 + (self.costs.reread_share if self._tiles_m > 1 else 0)
        elements = (rows_of_a / max(tiles.taps, 1) + b_passes * rows_of_b) * tiles.k
        elements += tiles.m * tiles.n * tiles.staged_itemsize / tiles.itemsize
        nbytes = tiles.batch * elements * tiles.itemsize
        return max(nbytes / self.target.bandwidth, readers * self.costs.l2_slice_seconds)

    def store_seconds(self, instructions: float = 0) -> float:
        """A whole block storing its tile, with `instructions` more for each accumulator."""
        each = self.costs.block_store_instructions + instructions
        return self.accumulators * each / self.costs.block_instruction_rate

    def epilogue_seconds(self) -> float:
        """A whole block running the epilogue on its tile."""
        return self.store_seconds(self.work)

    def awaited_epilogue_seconds(self) -> float:
        """The same by warps that have done their loads beforehand."""
        each = self.costs.awaited_store_instructions + self.work
        return self.accumulators * each / self.costs.block_instruction_rate

    def _k_tile_seconds(self) -> float:
        """One iteration of the main loop: the MMAs, beside the loads from L2 and their latency."""
        kernel, line = self._kernel, self._line
        rows_of_a, rows_of_b = self.tiles.loaded_rows(kernel.tile_m, kernel.tile_n)
        a_bytes = ((rows_of_a + line.halo) / line.taps if line else rows_of_a) * K_TILE_BYTES
        b_bytes = rows_of_b * K_TILE_BYTES
        # Neighbouring blocks lie below each other, and their requests for one tile merge, as by multicast.
        drifts = self.waves > 1 and kernel.tile_m == WGMMA_ROWS and not self.tiles.is_convolution
        merged = self.costs.drifted_load_share if drifts else self.costs.merged_load_share
        a_share = min(1 / self._across, max(merged, self._tiles_m / self.costs.merging_blocks))
        b_share = min(1 / self._down, max(merged, 1 / self._tiles_m))
        # The stage that is being multiplied loads nothing. With few rows, that is soon over.
        in_flight = self.resident_blocks * (kernel.stages - (self.tiles.m > FEW_ROWS))
        return self.overlapped(
            self._mma_seconds(),
            (a_share * a_bytes + b_share * b_bytes) * self._busy_sms / self.l2_bandwidth,
            (a_bytes + b_bytes) / self.costs.sm_bandwidth,
            self.costs.memory_latency_seconds / in_flight,
        )

    def _mma_seconds(self) -> float:
        costs, target, itemsize = self.costs, self.target, self.tiles.itemsize
        rows, cols = max(self._kernel.tile_m, WGMMA_ROWS), self._kernel.tile_n
        if self.tiles.swaps:
            rows, cols = self._kernel.tile_n, self._kernel.tile_m
        if rows == SWAP_AB_ROWS:
            rows, cols = 128, 128
        sm_flops = (
            target.tf32_flops if itemsize == 4 else target.half_flops * 2 / itemsize
        ) / target.sm_count
        column_seconds = 2 * (K_TILE_BYTES / itemsize) / sm_flops
        if not self.tiles.is_emulated:
            narrow = costs.narrow_mma_columns + costs.narrow_mma_share * cols
            return rows * max(cols + costs.mma_extra_columns, narrow) * column_seconds
        # A is in registers, so no tile is bound by shared memory. A consumer waits for its own turn to end.
        turn = WGMMA_ROWS * self.tiles.mmas * (cols + costs.mma_extra_columns) * column_seconds
        in_turns = rows // WGMMA_ROWS * max(turn, costs.shortest_turn_seconds)
        return self.overlapped(in_turns, turn + _BETWEEN_TURNS_SECONDS)

    def _multicast_seconds(self) -> float:
        """Blocks that share an operand wait for each other. Short tiles that share B do not hide that."""
        if self._kernel.multicast == "none":
            return 0.0
        is_short = self._kernel.tile_m == WGMMA_ROWS and self._kernel.multicast == "b"
        waits = self._k_tiles if is_short else 0
        return self.costs.multicast_start_seconds + waits * self.costs.multicast_k_tile_seconds
