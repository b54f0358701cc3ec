"""The strategies that a reply in the form `strategy` may name, and their short spelling."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from stitch.kernels.gemm.packed import PackedGemm
from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.sm90_main_loop import MainLoopGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.kernels.gemm.sm90_skinny import SkinnyGemm
from stitch.kernels.kernel import Kernel
from stitch.kernels.loops.loops import LoopNestProblem, Loops
from stitch.kernels.registry import candidates, safest, supporting
from stitch.llm.replies import BadReply
from stitch.schedule.plan import Plan, Step
from stitch.schedule.strategy import Strategy
from stitch.suggestions import nearest
from stitch.target.shared_memory import SKINNY_ROWS, WGMMA_ROWS

# The GEMMs offer over a hundred strategies for a step. These are few enough to time them all.
_TILES = frozenset({(64, 64), (64, 128), (128, 128), (128, 192), (128, 256), (256, 64)})
_SPLIT_TILES = frozenset({(64, 64), (128, 128)})
_FEW_ROWS_WIDTHS, _FEW_ROWS_SPLITS = (32, 64, 128), (1, 2, 4)
_CO_RESIDENT_STAGES = 4
_THREADS_PER_ROW = (32, 64, 128, 256)


def menu(plan: Plan, step: Step) -> dict[str, Strategy]:
    """The strategies that a prompt lists, by name. The first is the plain one, and no estimate ranks them."""
    found: list[Strategy] = []
    for kernel, problem in supporting(plan, step):
        found += _on_the_grid(kernel, problem)
    # Of those that differ only in their stages, the deepest gets the short name.
    found.sort(key=lambda strategy: -getattr(strategy, "stages", 0))
    plain, named = safest(plan, step), dict[str, Strategy]()
    for strategy in (*found, plain):
        named[name_of(strategy, named)] = strategy
    return {name_of(plain, named): plain} | dict(sorted(named.items()))


def options(plan: Plan, step: Step) -> dict[str, Strategy]:
    """The strategies that a reply may name: the menu, and the cost model's first choice."""
    listed, planned = menu(plan, step), candidates(plan, step)[0].strategy
    return listed | {name_of(planned, listed): planned}


def name_of(strategy: Strategy, known: Mapping[str, Strategy]) -> str:
    """The kernel and its settings in order, less the defaults at the end: `persistent 128 256`.

    The stages mostly follow from the rest, so they are named only to tell it from another of the `known`.
    """
    fields = {name: x for name, x in type(strategy).model_fields.items() if name not in ("name", "stages")}
    names = list(fields)
    while names and getattr(strategy, names[-1]) == fields[names[-1]].default:
        names.pop()
    short = spelt(" ".join([strategy.name, *(str(getattr(strategy, name)) for name in names)]))
    return short if known.get(short, strategy) == strategy else f"{short} stages {dict(strategy)['stages']}"


def _on_the_grid(kernel: type[Kernel[Any]], problem: Any) -> Iterable[Strategy]:
    offered = [candidate.strategy for candidate in kernel.candidates(problem)]
    if kernel is Loops:
        return [*offered, *_along_rows(offered[0], problem)]
    if kernel is SkinnyGemm:
        return filter(_suits_few_rows, SkinnyGemm.every_tile(problem))
    if issubclass(kernel, PackedGemm):
        # The first for each tile and split. The others differ in what only neighbouring kernels decide.
        firsts = {(x.tile_m, x.tile_n, getattr(x, "split_k", 1)): x for x in reversed(offered)}
        return filter(_suits_packed_weights, firsts.values())
    if issubclass(kernel, MainLoopGemm):
        return (strategy for strategy in offered if _suits_many_rows(strategy, problem))
    return (strategy for strategy in offered if getattr(strategy, "algorithm", 0) == 0)


def _along_rows(usual: Any, problem: LoopNestProblem) -> list[Strategy]:
    """The same threads a row for every width of a norm, so that what a model learns on one serves others."""
    vectors = problem.extents[1] // usual.vector_width if problem.domain.contiguous == "cols" else 0
    return [
        Loops(vector_width=usual.vector_width, threads_per_row=threads, block_size=max(threads, 128))
        for threads in _THREADS_PER_ROW
        if threads <= 2 * vectors
    ]


def _suits_few_rows(strategy: Any) -> bool:
    return strategy.tile_n in _FEW_ROWS_WIDTHS and getattr(strategy, "split_k", 1) in _FEW_ROWS_SPLITS


def _suits_packed_weights(strategy: Any) -> bool:
    if strategy.name == "sm80_packed":
        return bool(strategy.tile_n == 128)
    if strategy.tile_m <= SKINNY_ROWS:
        return _suits_few_rows(strategy)
    return strategy.tile_n in (128, 256) and strategy.split_k <= 2


def _suits_many_rows(strategy: Any, problem: GemmProblem) -> bool:
    tile, splits = (strategy.tile_m, strategy.tile_n), getattr(strategy, "split_k", 1)
    width = max(problem.tiles.n, 64)
    if strategy.multicast != "none" or strategy.tile_n >= 2 * width:
        return False
    if strategy.tile_m < WGMMA_ROWS:
        return bool(strategy.tile_n == 128 and splits in _FEW_ROWS_SPLITS)
    if splits > 1:
        return splits == 2 and tile in _SPLIT_TILES
    if isinstance(strategy, PersistentGemm) and strategy.tile_m == WGMMA_ROWS:
        return False
    is_shared = hasattr(strategy, "blocks_per_sm") and strategy.blocks_per_sm(problem.target.limits) > 1
    is_usual = tile in _TILES or (tile == (128, 64) and (width == 64 or strategy.name == "sliding"))
    return is_usual and (not is_shared or strategy.stages == _CO_RESIDENT_STAGES)


def spelling_in(answer: str) -> str:
    """The strategy that a reply names on its last line, as `name_of` spells it."""
    lines = [words for line in re.sub(r"```\w*", "", answer).splitlines() if (words := spelt(line))]
    if not lines:
        raise BadReply("the reply names no strategy")
    return lines[-1]


def refusal(choice: str, known: Collection[str]) -> str:
    return f"`{choice[:80]}` is none of the step's strategies. {nearest(choice, list(known))}"


def spelt(text: str) -> str:
    """`text` as a strategy's name is spelt: its words in lower case."""
    return " ".join(re.findall(r"\w+", text.lower()))
