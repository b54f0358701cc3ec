"""The form `strategy`: a step in one line, the strategies that a reply may name, and their short spelling."""

import re
from collections.abc import Collection

from stitch.ir import ops
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.kernels.attention.problem import AttentionProblem
from stitch.kernels.gemm.packed import PackedGemmProblem
from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.gemm.sm90_main_loop import MainLoopGemm
from stitch.kernels.loops.loops import LoopNestProblem, Loops
from stitch.kernels.problem import KernelProblem
from stitch.kernels.registry import candidates, safest, supporting
from stitch.llm.replies import BadReply
from stitch.schedule.plan import Plan, Step
from stitch.schedule.strategy import Strategy
from stitch.suggestions import nearest

# The tiled GEMMs offer over a hundred strategies for a step. These are few enough to time them all.
_TILES = frozenset({(64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (256, 64)})
_SPLIT_TILES, _MOST_SPLITS = frozenset({(64, 128), (128, 128)}), 2
_THREADS_PER_ROW = (32, 64, 128, 256)

INSTRUCTION = "Name a faster strategy."


def question(problem: str, current: str, profile: str = "") -> str:
    """The user's message, from the results of `described`, `spelled` and `profiled`."""
    return "\n".join([problem, f"Now: {current}", *filter(None, [profile])])


def profiled(us: float, floor_us: float, bound: str) -> str:
    return f"{us:.0f} us, floor {floor_us:.0f}, bound by {bound}"


def options(plan: Plan, step: Step) -> dict[str, Strategy]:
    """The strategies that a reply may name, by their spelling. The first is the plain one."""
    found = [safest(plan, step), candidates(plan, step)[0].strategy]
    for kernel, problem in supporting(plan, step):
        found += [x.strategy for x in kernel.candidates(problem) if _is_on_the_grid(x.strategy, problem)]
        if isinstance(problem, LoopNestProblem) and isinstance(planned := found[1], Loops):
            found += _along_rows(planned, problem)
    return {spelled(strategy): strategy for strategy in found}


def _along_rows(planned: Loops, problem: LoopNestProblem) -> list[Strategy]:
    """The same threads a row for every width of a norm, so that what a model learns on one serves others."""
    vectors = problem.extents[1] // planned.vector_width if problem.domain.contiguous == "cols" else 0
    return [
        Loops(vector_width=planned.vector_width, threads_per_row=threads, block_size=max(threads, 128))
        for threads in _THREADS_PER_ROW
        if threads <= 2 * vectors
    ]


def _is_on_the_grid(strategy: Strategy, problem: KernelProblem) -> bool:
    if not isinstance(strategy, MainLoopGemm) or not isinstance(problem, GemmProblem):
        return getattr(strategy, "algorithm", 0) == 0
    tile, tiles, splits = (strategy.tile_m, strategy.tile_n), problem.tiles, getattr(strategy, "split_k", 1)
    if strategy.multicast != "none" or splits > _MOST_SPLITS or strategy.tile_n >= 2 * max(tiles.n, 64):
        return False
    return strategy.tile_m < 64 or tile in (_TILES if splits == 1 else _SPLIT_TILES)


def spelled(strategy: Strategy) -> str:
    """The kernel and its settings in order, less the defaults at the end: `persistent 128 256 3`."""
    fields = {name: x for name, x in type(strategy).model_fields.items() if name != "name"}
    names = list(fields)
    while names and getattr(strategy, names[-1]) == fields[names[-1]].default:
        names.pop()
    return _words(" ".join([strategy.name, *(str(getattr(strategy, name)) for name in names)]))


def spelling_in(answer: str) -> str:
    """The strategy that a reply names on its last line, as `spelled` gives it."""
    lines = [words for line in re.sub(r"```\w*", "", answer).splitlines() if (words := _words(line))]
    if not lines:
        raise BadReply("the reply names no strategy")
    return lines[-1]


def refusal(choice: str, known: Collection[str]) -> str:
    return f"`{choice[:80]}` is none of the step's strategies. {nearest(choice, list(known))}"


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


def described(plan: Plan, step: Step) -> str:
    """A step's kind, sizes, type and fused work, such as `matmul 1024 4096 768 bfloat16: add, gelu`."""
    _, problem = next(supporting(plan, step))
    kind, sizes = _kind_and_sizes(problem)
    operands = (x.dtype for x in problem.operands if x.dtype.is_float)
    dtype = min(operands, key=lambda x: x.itemsize, default=plan.graph[step.writes[0]].dtype)
    packed = [f"by {x.bits} bits" for x in problem.operands if x.bits < 8 * x.dtype.itemsize or x.scales]
    line = " ".join([kind, *map(str, sizes), str(dtype), *packed[:1]])
    return f"{line}: {problem.fused}" if problem.fused else line


def _kind_and_sizes(problem: KernelProblem) -> tuple[str, tuple[int, ...]]:
    graph, step = problem.graph, problem.step
    if problem.plan.heavy_op(step) is None:
        nest = step.loop_nest
        return f"loops along {nest.contiguous}", problem.at_example((nest.rows, nest.cols))
    kind = ops.family_of(problem.node.op)
    if isinstance(problem, GemmProblem):
        tiles = problem.tiles
        return f"{kind} of {tiles.taps} taps" if tiles.taps else kind, (tiles.m, tiles.n, tiles.k)
    if isinstance(problem, AttentionProblem):
        return kind, (*problem.at_example(problem.q.shape), problem.keys)
    if isinstance(problem, PackedGemmProblem):
        return kind, problem.at_example((*problem.node.shape, problem.operands[0].shape[-1]))
    return kind, evaluate_shape(problem.node.shape, graph.example_sizes)
