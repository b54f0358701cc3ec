"""Which draws meet which weights at which sizes, within the work that the device can do."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from stitch.ir.boundaries import boundary_sizes
from stitch.ir.graph import Graph
from stitch.ir.types import DType
from stitch.verify.inputs.draws import DrawName
from stitch.verify.inputs.weights import SetName
from stitch.verify.structure import allows_tf32, computed_nodes, work

Sizes = dict[str, int]


@dataclass(frozen=True)
class WorkLimits:
    """What a device can afford.

    Operations a call. Sizes shrink to `usual`; past `few` the hard draws stay out, past `most` all.
    """

    usual: float
    few: float
    most: float


LIMITS = {"cpu": WorkLimits(8e9, 2.5e10, 1.5e11), "cuda": WorkLimits(2e14, 2e14, math.inf)}


@dataclass(frozen=True)
class Case:
    """What one trial runs: a kind of draw, a set of weights and the dynamic sizes."""

    draw: DrawName
    weights: SetName
    sizes: Sizes

    def __str__(self) -> str:
        where = "".join(f", {name}={size}" for name, size in self.sizes.items())
        return f"draw '{self.draw}' with the {self.weights} weights{where}"


@dataclass(frozen=True)
class Schedule:
    """The cases of a verification, most of them at the `main` sizes.

    Has no cases if even the smallest sizes are too much work. `left_out` are the sizes that were.
    """

    main: Sizes
    cases: list[Case]
    left_out: list[Sizes] = field(default_factory=list)


def make_schedule(
    graph: Graph, device_type: str, thorough: bool, key: str, tuned: Sequence[Sizes] = ()
) -> Schedule:
    """`tuned` are other sizes than the example's that have kernels of their own."""
    limits, chance = LIMITS[device_type], random.Random(key)
    main = _main_sizes(graph, limits.usual)
    if work(graph, main) > limits.most:
        return Schedule(main, [], [main])
    ragged = [_ragged(graph, main, chance, small) for small in (False, True, False, True)]
    if ragged[0] == main and work(graph, between := _between(graph, main)) <= limits.usual:
        # Nothing lies below a step of decoding, and kernels of their own run between it and the ends.
        ragged[0] = between
    cases = [
        Case("given", "given", main),
        Case("signed", "he-scaled", main),
        Case("fresh", "he-scaled", main),
        *(Case("fresh", "he-scaled", sizes) for sizes in tuned if work(graph, sizes) <= limits.usual),
    ]
    if not thorough:
        return Schedule(main, [*cases, *([Case("fresh", "he-scaled", ragged[0])] if graph.symbols else [])])
    ends = _ends(graph)
    boundaries = [sizes for sizes in boundary_sizes(graph, main) if sizes not in (main, *ends)]
    most = max(limits.usual, work(graph, main))
    affordable = [sizes for sizes in (*ends, *boundaries) if work(graph, sizes) <= most]
    if graph.symbols:
        cases += [Case("fresh", "he-scaled", sizes) for sizes in (ragged[0], *affordable)]
    if work(graph, main) <= limits.few:
        cases.insert(1, Case("fresh", "given", main))
        places = cycle([main, *ragged])
        cases += [Case(draw, "he-scaled", next(places)) for draw in _hard_draws(graph)]
        cases.append(Case("fresh", "own-scale", main))
    cases.append(Case("signed", "own-scale", main))
    return Schedule(
        main, cases, [sizes for sizes in (graph.example_sizes, *ends) if sizes not in [main, *affordable]]
    )


def sanitizer_sizes(graph: Graph, device_type: str) -> tuple[Sizes, Sizes]:
    """Small ragged sizes, and the main ones. A sanitizer slows a call tenfold and more."""
    main = _main_sizes(graph, LIMITS[device_type].usual / 4)
    return _capped(graph, min(67, (max(main.values(), default=1) - 2) | 1)), main


def _hard_draws(graph: Graph) -> list[DrawName]:
    draws: list[DrawName] = ["spike first", "spike last", "times 3", "times 0.01", "spikes", "shifted 10"]
    if any(node.dtype in (DType.FLOAT32, DType.FLOAT64) for node in graph.inputs):
        draws.append("beyond fp16")
        if not allows_tf32(graph, computed_nodes(graph)):
            draws.append("shifted 1000")
    return draws


def _capped(graph: Graph, cap: int) -> Sizes:
    return {
        symbol.name: max(symbol.low, min(symbol.example, cap), min(symbol.high, 1))
        for symbol in graph.symbols
    }


def _main_sizes(graph: Graph, limit: float) -> Sizes:
    """The example's if it is affordable, and otherwise the largest of some awkward ones."""
    for sizes in (
        graph.example_sizes,
        *(_capped(graph, cap) for cap in (515, 259, 131, 67, 35, 17, 9, 5, 3)),
    ):
        if work(graph, sizes) <= limit:
            return sizes
    return _capped(graph, 2)


def _ragged(graph: Graph, main: Mapping[str, int], chance: random.Random, small: bool) -> Sizes:
    """Odd sizes below the main ones: in their upper half, or below 100."""
    sizes = {}
    for symbol in graph.symbols:
        top = main[symbol.name]
        size = chance.randint(1, min(top, 100)) if small else chance.randint(top // 2, top)
        sizes[symbol.name] = min(max((size - 1) | 1, symbol.low, 1), symbol.high)
    return sizes


def _between(graph: Graph, main: Mapping[str, int]) -> Sizes:
    """Odd sizes near the geometric mean of the main ones and the highest."""
    return {s.name: min(math.isqrt(main[s.name] * s.high) | 1, s.high) for s in graph.symbols}


def _ends(graph: Graph) -> list[Sizes]:
    """Every size at its lowest, each alone at its highest, and all at their highest."""
    low = {symbol.name: min(max(symbol.low, 1), symbol.high) for symbol in graph.symbols}
    high = {symbol.name: symbol.high for symbol in graph.symbols}
    ends = [low, *(low | {name: size} for name, size in high.items()), high]
    return [sizes for position, sizes in enumerate(ends) if sizes not in ends[:position]]
