"""The persistent, warp-specialised GEMM, for many tiles."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Self

from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.sm90_main_loop import MainLoopEstimate, MainLoopGemm
from stitch.kernels.gemm.tiles import TileProblem, most_stages
from stitch.kernels.kernel import KernelCandidate, register
from stitch.target.shared_memory import K_TILE_BYTES, WGMMA_ROWS, persistent_bytes

# The most epilogue warps, by the widest tile that leaves the registers for them.
_MANY_EPILOGUE_WARPS = {128: 11, 192: 7}
# In instructions for each accumulator.
_HEAVY_EPILOGUE = 8


class PersistentKernel(MainLoopGemm):
    """One block an SM works through the tiles, and `epilogue_warps` finish each during the next main loop."""

    epilogue_warps: int = 3

    @classmethod
    @abstractmethod
    def fitting(cls, problem: GemmProblem) -> Iterator[Self]:
        """The strategies that fit in shared memory, with the usual number of epilogue warps."""

    @classmethod
    def with_any_warps(cls, problem: GemmProblem) -> list[Self]:
        """Those, and then the same with many warps where the epilogue may set the pace. Fewer win a tie."""
        usual, tiles = list(cls.fitting(problem)), problem.tiles
        if not _epilogue_may_lag(tiles):
            return usual
        return list(dict.fromkeys([*usual, *(x._with_many_warps(tiles) for x in usual)]))

    def preferred(self, problem: GemmProblem) -> Self:
        """Many warps are as fast as few on a light epilogue, and hide latency that estimates leave out."""
        is_underrated = _epilogue_may_lag(problem.tiles) or problem.awaits_reductions
        return self._with_many_warps(problem.tiles) if is_underrated else self

    def _with_many_warps(self, tiles: TileProblem) -> Self:
        warps = [count for widest, count in _MANY_EPILOGUE_WARPS.items() if self.tile_n <= widest]
        has_registers = warps and not tiles.is_promoted
        return self.model_copy(update={"epilogue_warps": max(warps)}) if has_registers else self

    def seconds(self, model: MainLoopEstimate) -> float:
        """The first load and the last epilogue are exposed, and the epilogue warps may set the pace."""
        costs, epilogue, later_waves = model.costs, model.epilogue_seconds(), model.waves - 1
        exposed_epilogues = costs.last_epilogue_factor + costs.earlier_epilogue_factor * later_waves
        is_convolution = model.tiles.is_convolution
        store = costs.convolution_store_instructions if is_convolution else costs.warp_store_instructions
        rate = costs.warp_instruction_rate * self.epilogue_warps
        each_tile = max(model.accumulators * (model.work + store) / rate, epilogue) + costs.handover_seconds
        return model.total(
            exposed=costs.start_seconds + epilogue * exposed_epilogues,
            at_least=model.main_loop / model.waves + later_waves * each_tile,
        )


@register
class PersistentGemm(PersistentKernel):
    """The persistent GEMM or implicit GEMM. It visits the tiles in groups of `group_m` rows, which share L2.

    A finished tile reaches the epilogue in `epilogue_subtiles` pieces. Two leave room for another stage.
    """

    name: str = "persistent"
    group_m: int = 16
    epilogue_subtiles: int = 1

    header = "gemm/sm90_persistent.cuh"
    can_emulate = True

    @classmethod
    def candidates(cls, problem: GemmProblem) -> list[KernelCandidate]:
        why = "hides each tile's epilogue behind the next tile"
        return [
            KernelCandidate(x, "compute", why, variety=x.epilogue_warps) for x in cls.with_any_warps(problem)
        ]

    @classmethod
    def fitting(cls, problem: GemmProblem) -> Iterator[Self]:
        tiles = problem.tiles
        for tile_m, tile_n in tiles.tile_shapes():
            can_halve = tiles.staged_itemsize == 2 and tile_n > 192 and tile_n // 2 % tiles.window == 0
            for multicast in tiles.multicasts(tile_m, tile_n):
                for subtiles in (1, 2) if can_halve else (1,):
                    size_of = partial(_shared_bytes, tiles, tile_m, tile_n, subtiles)
                    stages = most_stages(size_of, problem.target.limits.shared_bytes)
                    if (tile_m >= WGMMA_ROWS or tiles.swaps) and stages >= 3:
                        yield cls(
                            tile_m=tile_m,
                            tile_n=tile_n,
                            stages=stages,
                            multicast=multicast,
                            epilogue_subtiles=subtiles,
                        )

    def estimate(self, problem: GemmProblem) -> float:
        return self.seconds(MainLoopEstimate(self, problem))

    def step_type(self, body_type: str) -> str:
        settings = f"{self.group_m}, {self.epilogue_subtiles}, {self.epilogue_warps}"
        return f"sm90::PersistentGemm<{self.main_loop_arguments(body_type)}, {settings}>"


def _epilogue_may_lag(tiles: TileProblem) -> bool:
    return tiles.is_convolution or tiles.work >= _HEAVY_EPILOGUE or tiles.has_short_k


def _shared_bytes(tiles: TileProblem, tile_m: int, tile_n: int, subtiles: int, stages: int) -> int:
    low_parts = stages * (sum(tiles.loaded_rows(tile_m, tile_n)) - tile_m - tile_n) * K_TILE_BYTES
    return (
        persistent_bytes(tile_m, tile_n, stages, itemsize=tiles.staged_itemsize, subtiles=subtiles)
        + low_parts
    )
