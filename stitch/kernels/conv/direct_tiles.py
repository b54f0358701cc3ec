"""An analytical model of the direct convolution, which ranks the boxes that a block may take."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Shape, evaluate, evaluate_shape
from stitch.kernels.configs import DirectConvolution
from stitch.schedule.plan import Domain, Slide
from stitch.target.spec import Target

PITCH_PADDING = 4
_SIDES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512)
_MOST_SUMS = 128  # tiles of 16 rows, times columns, that a warp holds
_RESIDENT_WARPS = 16
_CLOCK = 1.7e9
_LATENCY = 2500  # cycles of a tile in which its block only waits
_MMA_CYCLES = 1.6
_SPLIT_SECTOR_BYTES = 330
_ONE_PLACE: Slide = (1, 1, 0)


@dataclass(frozen=True)
class BoxProblem:
    """`places`, `pool` and `window` run over the images and then the spatial dimensions.

    A slide's first number is its span. A tile has at least `least_width` filters of one group, and a place
    has `result_bytes` for each of them. With `runs_along_lines`, a filter's results lie side by side.
    """

    places: tuple[int, ...]
    pool: tuple[Slide, ...]
    window: tuple[Slide, ...]
    channels: int
    depth: int
    filters: int
    least_width: int
    result_bytes: float
    groups: int
    runs_along_lines: bool = False


def pooled_places(graph: Graph, conv: Node, domain: Domain) -> tuple[Shape, tuple[Slide, ...]]:
    """The places that the epilogue's rows count, and the window of the product under each."""
    if not domain.pooled:
        places = (conv.shape[0], *conv.shape[2:])
        return places, (_ONE_PLACE,) * len(places)
    (result,) = map(graph.__getitem__, domain.places)
    dims, slides = zip(*domain.pooled, strict=True)
    return tuple(1 if dim is None else result.shape[dim] for dim in dims), slides


def box_problem(graph: Graph, conv: Node, domain: Domain) -> BoxProblem:
    assert isinstance(conv.op, ops.Convolution)
    (places, pool), sizes = pooled_places(graph, conv, domain), graph.example_sizes
    problem = plain_problem(
        conv.op, evaluate_shape(graph[conv.inputs[1]].shape, {}), evaluate_shape(places, sizes)
    )
    written = sum(evaluate(graph[name].type.nbytes, sizes) for name in domain.places)
    result_bytes = written / (math.prod(problem.places) * problem.filters)
    return replace(problem, pool=pool, least_width=domain.window, result_bytes=result_bytes)


def plain_problem(op: ops.Convolution, weight: tuple[int, ...], places: tuple[int, ...]) -> BoxProblem:
    filters, channels, *kernel = weight
    settings = zip(kernel, op.stride, op.dilation, op.padding, strict=True)
    window = (
        _ONE_PLACE,
        *(((taps - 1) * gap + 1, stride, padding) for taps, stride, gap, padding in settings),
    )
    places = tuple(max(extent, 1) for extent in places)
    return BoxProblem(
        places, (_ONE_PLACE,) * len(places), window, channels, math.prod(weight[1:]), filters, 1, 4, op.groups
    )


def under(box: Sequence[int], slides: Sequence[Slide]) -> list[int]:
    """The box that the windows of `box` cover."""
    return [(side - 1) * stride + span for side, (span, stride, _) in zip(box, slides, strict=True)]


@cache
def rank_boxes(problem: BoxProblem, target: Target) -> list[tuple[float, DirectConvolution]]:
    """The best box for each shape of a warp's work, with its seconds, the fastest first."""
    best: dict[tuple[int, int, int], tuple[float, tuple[int, ...]]] = {}
    for box in _boxes(problem):
        pixels = math.prod(under(box, problem.pool))
        for tile_n, warps in itertools.product(_widths(problem), (4, 8)):
            row_tiles = math.ceil(pixels / (16 * warps))
            if row_tiles <= 4 and row_tiles * tile_n <= _MOST_SUMS:
                found = _seconds(problem, box, tile_n, warps, target), box
                best[tile_n, warps, row_tiles] = min(found, best.get((tile_n, warps, row_tiles), found))
    return [
        (seconds, DirectConvolution(tile=box, tile_n=tile_n, warps=warps))
        for (tile_n, warps, _), (seconds, box) in sorted(best.items(), key=lambda item: item[1])
        if seconds < math.inf
    ]


def _widths(problem: BoxProblem) -> set[int]:
    if problem.groups > 1:
        own = problem.filters // problem.groups
        return {math.ceil(own / 16) * 16} if problem.least_width == 1 else set()
    fewest = math.ceil(problem.filters / max(64, problem.least_width))
    widths = {math.ceil(problem.filters / parts / 16) * 16 for parts in (fewest, 2 * fewest)}
    return {width for width in widths if width >= problem.least_width}


def _boxes(problem: BoxProblem) -> Iterator[tuple[int, ...]]:
    sides = [
        sorted(
            {min(side, extent) for side in _SIDES}
            | {math.ceil(extent / math.ceil(extent / s)) for s in _SIDES}
        )
        for extent in problem.places
    ]

    def grown(box: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        dim = len(sides) - len(box) - 1
        if dim < 0:
            yield box
            return
        for side in sides[dim] if dim or box == problem.places[1:] else [1]:
            if math.prod(under((*(1,) * dim, side, *box), problem.pool)) <= 512:
                yield from grown((side, *box))

    return grown(())


def _split_sector_share(problem: BoxProblem, box: tuple[int, ...]) -> float:
    """What the runs of results that end inside a sector add to their cost, as that sector is read first."""
    run, aligned = 1, True
    for side, extent in zip(box[:0:-1], problem.places[:0:-1], strict=True):
        aligned = run * side % 8 == 0 and run * extent % 8 == 0
        run *= side
        if side < extent:
            break
    return _SPLIT_SECTOR_BYTES / (4 * run) if problem.runs_along_lines and not aligned else 0.0


def _seconds(problem: BoxProblem, box: tuple[int, ...], tile_n: int, warps: int, target: Target) -> float:
    outputs = under(box, problem.pool)
    inputs = under(outputs, problem.window)
    pixels, staged, steps = math.prod(outputs), math.prod(inputs), math.ceil(problem.depth / 8)
    words = 8 * steps * (tile_n + 1) + pixels * (tile_n + PITCH_PADDING) + problem.channels * (staged + 32)
    if 4 * words > target.limits.shared_bytes:
        return math.inf
    resident = min((target.limits.shared_bytes + 1024) // (4 * words + 1024), _RESIDENT_WARPS // warps)
    row_tiles = math.ceil(pixels / (16 * warps))
    a_step = max(4 * row_tiles + tile_n / 4 + 2, _MMA_CYCLES * row_tiles * tile_n / 8)
    # Every line of a box touches sectors that it uses only a part of.
    loading = staged * (0.3 + 0.08 * problem.channels) + 1.5 * problem.channels * staged / inputs[-1]
    result_bytes = math.prod(box) * min(tile_n, problem.filters / problem.groups) * problem.result_bytes
    storing = 0.1 * pixels * tile_n + 0.25 * result_bytes / box[-1]
    work = steps * math.ceil(pixels / (16 * row_tiles)) * a_step + loading + storing
    tiles = problem.groups * math.ceil(problem.filters / problem.groups / tile_n)
    tiles *= math.prod(math.ceil(extent / side) for extent, side in zip(problem.places, box, strict=True))
    moved = result_bytes * (1 + _split_sector_share(problem, box))
    memory = moved * target.sm_count / target.bandwidth * _CLOCK
    # One block alone keeps neither the tensor cores nor memory busy.
    alone = _LATENCY + work * 12 / warps
    turns = math.ceil(tiles / target.sm_count)
    start = 8 * steps * tile_n / warps / 2
    return (start + max(turns * math.hypot(work, memory), math.ceil(turns / resident) * alone)) / _CLOCK
