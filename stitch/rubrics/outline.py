"""The prompt of the form `strategy`: a step's outline in short phrases, and the strategies to choose from."""

import math
from collections.abc import Iterable
from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from stitch.ir import ops
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.kernels.attention.problem import AttentionProblem
from stitch.kernels.gemm.packed import PackedGemmProblem
from stitch.kernels.gemm.problem import GemmProblem
from stitch.kernels.problem import KernelProblem
from stitch.kernels.registry import supporting
from stitch.schedule.plan import Plan, Step
from stitch.schedule.roofline import pointwise_instructions
from stitch.settings import StrictModel

INSTRUCTION = "Name a faster strategy."

_GEMM_TILES = ((64, 64), (64, 128), (128, 128), (128, 192), (128, 256))
_QUERY_TILES = (64, 128, 192)
_FEW_ROWS = 16


class Outline(StrictModel):
    """What a step computes. `work` is the fused instructions for each result, and `sms` those of the GPU."""

    kind: str
    sizes: dict[str, NonNegativeInt]
    types: str
    fused: str = ""
    work: int = 0
    sms: PositiveInt

    @model_validator(mode="after")
    def _has_its_sizes(self) -> Self:
        for size, others in (("M", {"N"}), ("queries", {"batch", "heads"})):
            if size in self.sizes and (missing := others - self.sizes.keys()):
                raise ValueError(f"sizes has {size} and no {min(missing)}")
        return self

    @classmethod
    def of(cls, plan: Plan, step: Step) -> Self:
        _, problem = next(supporting(plan, step))
        kind, sizes = _kind_and_sizes(problem)
        operands = (x.dtype for x in problem.operands if x.dtype.is_float)
        dtype = min(operands, key=lambda x: x.itemsize, default=plan.graph[step.writes[0]].dtype)
        packed = [f"by {x.bits} bits" for x in problem.operands if x.bits < 8 * x.dtype.itemsize or x.scales]
        results = sizes["M"] * sizes["N"] if "M" in sizes else 0
        return cls(
            kind=kind,
            sizes=sizes,
            types=" ".join([str(dtype), *packed[:1]]),
            fused=problem.fused,
            work=pointwise_instructions(plan.graph, step.nodes) // results if results else 0,
            sms=plan.target.sm_count,
        )

    def __str__(self) -> str:
        """Such as `matmul 1024 4096 768 bfloat16: add, gelu`."""
        line = " ".join([self.kind, *map(str, self.sizes.values()), self.types])
        return f"{line}: {self.fused}" if self.fused else line

    def facts(self) -> list[str]:
        """Phrases from a small set, so that a model which has not seen these sizes has seen them all."""
        sizes = self.sizes
        found = [self.kind, self.types, *(f"{name} near {_near(size)}" for name, size in sizes.items())]
        found += [f"with {name}" for name in self.fused.split(", ") if name]
        if sizes.get("M", 0) > _FEW_ROWS:
            found.append(f"work near {_near(self.work)}")
            for tall, wide in _GEMM_TILES:
                tiles = math.ceil(sizes["M"] / tall) * math.ceil(sizes["N"] / wide)
                found.append(self._filling(f"{tall}x{wide}", tiles, sizes["M"] * sizes["N"] / (tall * wide)))
            found.append(f"waves near {_near(sizes['M'] * sizes['N'] / (128 * 128 * self.sms))}")
        elif sizes.get("queries", 0) > _FEW_ROWS:
            heads, queries = sizes["batch"] * sizes["heads"], sizes["queries"]
            for tall in _QUERY_TILES:
                tiles = heads * math.ceil(queries / tall)
                found.append(self._filling(f"{tall} queries", tiles, heads * queries / tall))
        return found

    def _filling(self, tile: str, tiles: int, whole_tiles: float) -> str:
        """The share of the waves' work that is of use. Padding and idle SMs in the last wave are the rest."""
        slots = max(math.ceil(tiles / self.sms), 1) * self.sms
        return f"{tile} fills {10 * round(10 * whole_tiles / slots)}%"


def question(outline: Outline, listed: Iterable[str], current: str, profile: str = "") -> str:
    """The user's message. `profile` is from `profiled`."""
    sizes = " x ".join(map(str, outline.sizes.values()))
    lines = [f"Step: {sizes}, {', '.join(outline.facts())}", f"Options: {', '.join(listed)}"]
    return "\n".join([*lines, f"Now {current}", *filter(None, [profile])])


def profiled(us: float, floor_us: float, bound: str) -> str:
    return f"Profile: {us:.1f} us, near {_near(us / floor_us)} times its floor, bound by {bound}"


def _near(size: float) -> str:
    """The nearest of ... 0.75, 1, 1.5, 2, 3, 4, 6, 8 ..."""
    below = 2.0 ** math.floor(math.log2(size)) if size else 0
    return f"{min((below, 1.5 * below, 2 * below), key=lambda x: abs(x - size)):.10g}"


def _kind_and_sizes(problem: KernelProblem) -> tuple[str, dict[str, int]]:
    def named(names: str, sizes: Iterable[int]) -> dict[str, int]:
        return dict(zip(names.split(), sizes, strict=True))

    graph, step = problem.graph, problem.step
    if problem.plan.heavy_op(step) is None:
        nest = step.loop_nest
        return f"loops along {nest.contiguous}", named(
            "rows cols", problem.at_example((nest.rows, nest.cols))
        )
    kind = ops.family_of(problem.node.op)
    if isinstance(problem, GemmProblem):
        tiles = problem.tiles
        kind = f"{kind} of {tiles.taps} taps" if tiles.taps else kind
        return kind, named("M N K", (tiles.m, tiles.n, tiles.k))
    if isinstance(problem, AttentionProblem):
        sizes = (*problem.at_example(problem.q.shape), problem.keys)
        return f"causal {kind}" if problem.op.causal else kind, named("batch heads queries width keys", sizes)
    if isinstance(problem, PackedGemmProblem):
        return kind, named("M N K", problem.at_example((*problem.node.shape, problem.operands[0].shape[-1])))
    return kind, {"results": math.prod(evaluate_shape(problem.node.shape, graph.example_sizes))}
