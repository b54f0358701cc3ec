"""Searches the spatial tiles of the direct convolution, and estimates each.

The estimate's constants are the target's `calibration.direct_convolution`.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from stitch.schedule.fusion.direct_convolution import (
    MAX_TILE_OUTPUTS,
    MMA_ROWS,
    DirectProblem,
    block_bytes,
    block_shapes,
    receptive_field,
    row_tiles,
)
from stitch.target.spec import Target

_SIDES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512)
# The kernel's registers allow an SM this many warps.
_RESIDENT_WARPS = 16
_SECTOR_FLOATS = 8

Tile = tuple[int, ...]


class RankedTile(NamedTuple):
    """A block's share of a direct convolution, with the estimate for it."""

    seconds: float
    tile: Tile
    tile_n: int
    warps: int


@cache
def rank_direct_tiles(problem: DirectProblem, target: Target) -> list[RankedTile]:
    """The best tile for each shape of a warp's work, the fastest first."""
    best: dict[tuple[int, int, int], tuple[float, Tile]] = {}
    for tile in _tiles(problem):
        outputs = math.prod(receptive_field(tile, problem.pool))
        for tile_n, warps in block_shapes(problem, tile, target.limits):
            found = direct_seconds(problem, target, tile, tile_n, warps), tile
            shape = tile_n, warps, row_tiles(outputs, warps)
            best[shape] = min(found, best.get(shape, found))
    return [
        RankedTile(seconds, tile, tile_n, warps)
        for (tile_n, warps, _), (seconds, tile) in sorted(best.items(), key=lambda item: item[1])
    ]


def direct_seconds(problem: DirectProblem, target: Target, tile: Tile, tile_n: int, warps: int) -> float:
    """The estimate: an SM loads its filters once, and then works through its share of the tiles.

    That takes the longer of two times. By throughput, each tile costs the SM its instructions, beside its
    share of DRAM. By latency, the blocks that are resident together each take as long as a block alone.
    For example, with 1,320 tiles on 132 SMs and two resident blocks, those are 10 tiles' throughput and
    5 tiles' latency.
    """
    costs = target.calibration.direct_convolution
    tiles = problem.groups * math.ceil(problem.filters / problem.groups / tile_n)
    tiles *= math.prod(math.ceil(extent / side) for extent, side in zip(problem.pixels, tile, strict=True))
    tiles_per_sm = math.ceil(tiles / target.sm_count)
    resident = min(target.limits.blocks_per_sm(block_bytes(problem, tile, tile_n)), _RESIDENT_WARPS // warps)

    written = math.prod(tile) * min(tile_n, problem.filters / problem.groups) * problem.result_bytes
    issuing = _instruction_cycles(problem, target, tile, tile_n, warps, written)
    traffic = written
    if problem.channels_first and (run := _unaligned_run(problem, tile)):
        traffic *= 1 + costs.partial_sector_bytes / (4 * run)
    dram = traffic * target.sm_count / target.bandwidth * costs.cycles_per_second

    by_throughput = tiles_per_sm * math.hypot(issuing, dram)
    alone = costs.tile_latency_cycles + issuing * costs.saturating_warps / warps
    by_latency = math.ceil(tiles_per_sm / resident) * alone
    loading_filters = 8 * problem.k_steps * tile_n / warps * costs.filter_load_cycles
    return (loading_filters + max(by_throughput, by_latency)) / costs.cycles_per_second


def _instruction_cycles(
    problem: DirectProblem, target: Target, tile: Tile, tile_n: int, warps: int, written: float
) -> float:
    """What it takes an SM to multiply one tile, to load its input, and to store its `written` bytes."""
    costs = target.calibration.direct_convolution
    output_tile = receptive_field(tile, problem.pool)
    input_tile = receptive_field(output_tile, problem.window)
    outputs, inputs = math.prod(output_tile), math.prod(input_tile)

    rows = row_tiles(outputs, warps)
    # For each 8 of K, a warp reads shared memory for its pixels, its filters and their taps' offsets.
    fragment_loads = 4 * rows + tile_n / 4 + 2
    k_step = max(fragment_loads, costs.mma_cycles * rows * tile_n / 8)
    multiplying = problem.k_steps * math.ceil(outputs / (MMA_ROWS * rows)) * k_step

    # Every line of a tile touches sectors that it uses only a part of.
    loading = inputs * (costs.load_pixel_cycles + costs.load_element_cycles * problem.channels)
    loading += costs.load_line_cycles * problem.channels * inputs / input_tile[-1]
    storing = costs.store_element_cycles * outputs * tile_n + costs.store_line_cycles * written / tile[-1]
    return multiplying + loading + storing


def _unaligned_run(problem: DirectProblem, tile: Tile) -> int | None:
    """How many results of one filter a tile writes side by side, if such runs can end inside a sector."""
    run, is_aligned = 1, True
    # From the innermost dimension outwards, for as long as the tile spans the whole image.
    for side, extent in zip(reversed(tile[1:]), reversed(problem.pixels[1:]), strict=True):
        is_aligned = run * side % _SECTOR_FLOATS == 0 and run * extent % _SECTOR_FLOATS == 0
        run *= side
        if side < extent:
            break
    return None if is_aligned else run


def _tiles(problem: DirectProblem, inner: Tile = ()) -> Iterator[Tile]:
    """The tiles worth estimating whose innermost sides are `inner`."""
    dim = len(problem.pixels) - len(inner) - 1
    if dim < 0:
        yield inner
        return
    # A tile takes several images only if it takes them whole.
    sides = _sides(problem.pixels[dim]) if dim > 0 or inner == problem.pixels[1:] else [1]
    for side in sides:
        smallest = (*(1,) * dim, side, *inner)
        if math.prod(receptive_field(smallest, problem.pool)) <= MAX_TILE_OUTPUTS:
            yield from _tiles(problem, (side, *inner))


@cache
def _sides(extent: int) -> Sequence[int]:
    """The usual sides, and for each the smallest that needs no more tiles: for 28, both 16 and 14."""
    evened = {math.ceil(extent / math.ceil(extent / side)) for side in _SIDES}
    return sorted({min(side, extent) for side in _SIDES} | evened)
