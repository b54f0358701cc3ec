"""The ping-pong GEMM, whose two consumer warpgroups take every other tile."""

from collections.abc import Iterator
from functools import partial

from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.sm90_main_loop import MainLoopEstimate, MainLoopGemm
from stitch.kernels.gemm.tiles import FEW_ROWS, most_stages
from stitch.kernels.kernel import KernelCandidate, register
from stitch.schedule.access_patterns import columns_between_rows
from stitch.target.shared_memory import ping_pong_bytes

# The tiles that one warpgroup's registers hold, and that load little enough for their MMAs.
_TILES = ((128, 128), (64, 256))
# It holds only 16-bit results through the epilogue.
_HALF_TILES = (*_TILES, (128, 192))


@register
class PingPongGemm(MainLoopGemm):
    """One consumer runs its tile's epilogue while the other multiplies. `group_m` rows of tiles share L2."""

    name: str = "ping_pong"
    group_m: int = 16

    header = "gemm/sm90_ping_pong.cuh"

    @classmethod
    def supports(cls, problem: GemmProblem) -> bool:
        return super().supports(problem) and problem.tiles.is_plain

    @classmethod
    def candidates(cls, problem: GemmProblem) -> Iterator[KernelCandidate]:
        tiles = problem.tiles
        # A warp's few rows would make short runs of a result that is stored by columns.
        if tiles.m <= FEW_ROWS or columns_between_rows(problem.plan, problem.step):
            return
        for tile_m, tile_n in _HALF_TILES if tiles.itemsize == 2 else _TILES:
            size_of = partial(ping_pong_bytes, tile_m, tile_n, itemsize=tiles.itemsize)
            stages = most_stages(size_of, problem.target.limits.shared_bytes)
            for multicast in tiles.multicasts(tile_m, tile_n) if tile_n % tiles.window == 0 else ():
                strategy = cls(tile_m=tile_m, tile_n=tile_n, stages=stages, multicast=multicast)
                yield KernelCandidate(strategy, "compute", "hides each epilogue behind the other consumer")

    def estimate(self, problem: GemmProblem) -> float:
        """A consumer's epilogue holds it up if that is longer than the other's main loop."""
        model = MainLoopEstimate(self, problem)
        costs, main_loop = model.costs, model.main_loop / model.waves
        instructions = model.accumulators * (model.tiles.work + costs.consumer_store_instructions)
        epilogue = instructions / costs.consumer_instruction_rate
        turns = (model.waves - 1) * (main_loop + epilogue) / 2
        exposed = epilogue * (1 + costs.consumer_epilogue_factor * (model.waves - 1))
        return model.total(exposed=costs.start_seconds + exposed, at_least=main_loop + turns)

    def step_type(self, body_type: str) -> str:
        return f"sm90::PingPongGemm<{self.main_loop_arguments(body_type)}, {self.group_m}>"
