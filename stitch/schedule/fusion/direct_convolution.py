"""A direct convolution with its epilogue, as sizes: which tiles can compute it, and whether any fits.

A block computes a spatial tile of results. Pooling makes that a larger tile of the convolution's outputs,
and the convolution's window a larger one of its inputs. With a 2 x 2 pool after a 3 x 3 window:

    results 4 x 8   <-   outputs 8 x 16   <-   inputs 10 x 18
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, evaluate, evaluate_shape
from stitch.passes.lower.conv_prologue import is_plain_gemm
from stitch.schedule.plan import Epilogue, PooledEpilogue, SlidingWindow
from stitch.target.architectures import Limits

MMA_ROWS = 16
# These pad each row of the output tile, to spread a column over the banks.
ROW_PADDING_BYTES = 16
# What a warp's registers hold: MMA tiles of pixels, and those times filters.
_MAX_ROW_TILES, _MAX_ACCUMULATOR_COLUMNS = 4, 128
_WARPS = (4, 8)
# A thread holds all the channels of a pixel on their way to shared memory.
_MAX_1X1_CHANNELS = 32
MAX_TILE_OUTPUTS = MMA_ROWS * _MAX_ROW_TILES * max(_WARPS)
_ONE_PIXEL: SlidingWindow = (1, 1, 0)


@dataclass(frozen=True)
class DirectProblem:
    """The sizes of a direct convolution. Its tuples run over the images and then the spatial dimensions."""

    # The extents of the results, after any pooling.
    pixels: tuple[int, ...]
    pool: tuple[SlidingWindow, ...]
    window: tuple[SlidingWindow, ...]
    # The input channels of one group.
    channels: int
    taps: int
    itemsize: int
    filters: int
    groups: int
    # The epilogue reads this many filters together, so a tile must hold them all.
    min_tile_n: int = 1
    # What the epilogue writes for each pixel and filter.
    result_bytes: float = 4
    # Whether a filter's results lie side by side in memory.
    channels_first: bool = False
    # Whether it is a plain GEMM of its pixels that does not pool, which the 1 by 1 kernel takes at any size.
    is_gemm: bool = False

    @property
    def words(self) -> int:
        """Those of four bytes that hold a pixel's channels."""
        return math.ceil(self.channels * self.itemsize / 4)

    @property
    def k_steps(self) -> int:
        """An MMA takes eight words of K."""
        return math.ceil(self.taps * self.words / 8)


def result_pixels(graph: Graph, conv: Node, epilogue: Epilogue) -> tuple[Shape, tuple[SlidingWindow, ...]]:
    """The extents of the pixels that the epilogue's rows count, and the pooling window under each."""
    if not isinstance(epilogue, PooledEpilogue):
        pixels = (conv.shape[0], *conv.shape[2:])
        return pixels, (_ONE_PIXEL,) * len(pixels)
    (result,) = map(graph.__getitem__, epilogue.indices)
    dims, windows = zip(*epilogue.pooling, strict=True)
    return tuple(1 if dim is None else result.shape[dim] for dim in dims), windows


def fused_problem(graph: Graph, conv: Node, epilogue: Epilogue) -> DirectProblem:
    """The convolution with its `epilogue`, at the example sizes."""
    assert isinstance(conv.op, ops.ConvolutionLike)
    (pixels, pool), sizes = result_pixels(graph, conv, epilogue), graph.example_sizes
    weight = evaluate_shape(graph[conv.inputs[1]].shape, {})
    problem = plain_problem(conv.op, weight, evaluate_shape(pixels, sizes), conv.dtype.itemsize)
    written = sum(evaluate(graph[name].type.nbytes, sizes) for name in epilogue.indices)
    result_bytes = written / (math.prod(problem.pixels) * problem.filters)
    is_gemm = is_plain_gemm(conv.op, weight) and not isinstance(epilogue, PooledEpilogue)
    return replace(
        problem, pool=pool, min_tile_n=epilogue.column_window, result_bytes=result_bytes, is_gemm=is_gemm
    )


def plain_problem(
    op: ops.ConvolutionLike, weight: tuple[int, ...], pixels: tuple[int, ...], itemsize: int = 4
) -> DirectProblem:
    """The convolution with no epilogue, for a weight of the shape `weight`."""
    filters, channels, *kernel = weight
    settings = zip(kernel, op.stride, op.dilation, op.padding, strict=True)
    window = [((taps - 1) * dilation + 1, stride, padding) for taps, stride, dilation, padding in settings]
    return DirectProblem(
        pixels=tuple(max(extent, 1) for extent in pixels),
        pool=(_ONE_PIXEL,) * len(pixels),
        window=(_ONE_PIXEL, *window),
        channels=channels,
        taps=math.prod(kernel),
        itemsize=itemsize,
        filters=filters,
        groups=op.groups,
        result_bytes=itemsize,
    )


def receptive_field(tile: Sequence[int], windows: Sequence[SlidingWindow]) -> list[int]:
    """The extents that the windows of `tile` cover."""
    return [(side - 1) * stride + size for side, (size, stride, _) in zip(tile, windows, strict=True)]


def row_tiles(outputs: int, warps: int) -> int:
    """The MMA tiles that each of `warps` takes of `outputs` pixels."""
    return math.ceil(outputs / (MMA_ROWS * warps))


def block_bytes(problem: DirectProblem, tile: Sequence[int], tile_n: int) -> int:
    """`DirectTile::Staged` in conv/direct.cuh, or a little more, for `tile` and `tile_n` filters."""
    outputs = receptive_field(tile, problem.pool)
    inputs = receptive_field(outputs, problem.window)
    filters_and_taps = 8 * problem.k_steps * (tile_n + 1)
    input_planes = problem.words * (math.prod(inputs) + 32)
    output_tile = math.prod(outputs) * (tile_n * problem.itemsize + ROW_PADDING_BYTES)
    return 4 * (filters_and_taps + input_planes) + output_tile


def block_shapes(problem: DirectProblem, tile: Sequence[int], limits: Limits) -> Iterator[tuple[int, int]]:
    """Each `tile_n` and number of warps with which `tile` fits in registers and shared memory."""
    outputs = math.prod(receptive_field(tile, problem.pool))
    for tile_n in _tile_widths(problem):
        if block_bytes(problem, tile, tile_n) <= limits.shared_bytes:
            for warps in _WARPS:
                tiles = row_tiles(outputs, warps)
                if tiles <= _MAX_ROW_TILES and tiles * tile_n <= _MAX_ACCUMULATOR_COLUMNS:
                    yield tile_n, warps


def fits(problem: DirectProblem, limits: Limits) -> bool:
    """Whether a kernel can compute `problem`."""
    return problem.is_gemm or has_tile(problem, limits)


def has_tile(problem: DirectProblem, limits: Limits) -> bool:
    """Whether any spatial tile can compute `problem`. A tile of one pixel needs the least of everything."""
    is_wide_1x1 = problem.taps == 1 and problem.channels > _MAX_1X1_CHANNELS
    return not is_wide_1x1 and any(block_shapes(problem, (1,) * len(problem.pixels), limits))


def _tile_widths(problem: DirectProblem) -> set[int]:
    """A tile has all the filters of one group, or else an even share of them, in multiples of 16."""
    if problem.groups > 1:
        own = problem.filters // problem.groups
        return {math.ceil(own / 16) * 16} if problem.min_tile_n == 1 else set()
    fewest_tiles = math.ceil(problem.filters / max(64, problem.min_tile_n))
    widths = {math.ceil(problem.filters / tiles / 16) * 16 for tiles in (fewest_tiles, 2 * fewest_tiles)}
    return {width for width in widths if width >= problem.min_tile_n}
