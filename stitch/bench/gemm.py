"""The GEMM suite: fp16 matmuls of CUDA-L2's shapes, beside cuBLASLt's best suggestion called the same way."""

import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import torch
from pydantic import BaseModel
from torch import Tensor

from stitch.artifact.manifest import describe
from stitch.errors import HarnessError
from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.signature import Signature
from stitch.ir.symbolic.expr import Size, var
from stitch.ir.types import DType, Symbol
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.tiles import FEW_ROWS
from stitch.kernels.registry import candidates
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import generated_files, source_files, write_files
from stitch.runtime.extension import Extension
from stitch.schedule.plan import Plan
from stitch.schedule.strategy import Strategy
from stitch.target.spec import Target
from stitch.timing.clock import time_latency
from stitch.timing.rounds import median_times, one_by_one
from stitch.toolchain.library import CompileError, LibraryJob, Platform, compile_libraries

SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 12288, 16384)
SUGGESTIONS = 16
# Dynamic sizes are multiples of this.
_UNIT = 64
# Of the largest result. Float32 accumulators stay well inside it, and a dropped tile or term does not.
_TOLERANCE = 2e-3
_TUNING_CALLS, _OFFLINE_CALLS, _SERVER_CALLS = 7, 31, 9
_SERVER_CALLS_PER_SECOND = 100

Key = TypeVar("Key")
# cuBLASLt's best; our best; the cost model's first choice among ours; the best of all.
GemmSide = Literal["library", "own", "first", "stitch"]
# Calls back to back, or with idle gaps.
Scenario = Literal["offline", "server"]
# Makes a call, waits for it, and gives the microseconds that both took.
Clock = Callable[[Callable[[], object]], float]


class GemmShape(NamedTuple):
    m: int
    n: int
    k: int


class GemmRow(BaseModel):
    """One shape's results: each side's strategy, and its microseconds in each scenario."""

    shape: GemmShape
    strategies: dict[GemmSide, str]
    us: dict[Scenario, dict[GemmSide, float]]


def sample_shapes(count: int, seed: int = 0) -> list[GemmShape]:
    """A seeded sample of the shapes. A larger sample starts with the smaller one."""
    shapes = [GemmShape(*sizes) for sizes in itertools.product(SIZES, repeat=3)]
    random.Random(seed).shuffle(shapes)
    return shapes[:count]


def geometric_mean(rows: Sequence[GemmRow], mode: Scenario, slower: GemmSide, faster: GemmSide) -> float:
    return statistics.geometric_mean(row.us[mode][slower] / row.us[mode][faster] for row in rows)


@dataclass
class GemmSuite:
    """Compiles, checks and times our GEMM kernels and the first `suggestions` of cuBLASLt's heuristic."""

    target: Target
    device: torch.device
    clock: Clock = time_latency
    suggestions: int = SUGGESTIONS

    def __post_init__(self) -> None:
        self._builds: dict[tuple[int, Strategy], tuple[Plan, Path]] = {}
        self._extensions: dict[tuple[int, Strategy], Extension] = {}
        self._random = random.Random(0)

    def compile(self, shapes: Sequence[GemmShape]) -> None:
        """Compiles every strategy that the shapes will try. Sizes are dynamic, so each compiles once."""
        plans = {}
        for shape in shapes:
            for strategy in self._strategies(shape):
                if (key := _key(shape, strategy)) not in plans:
                    plan = self._plan(shape, is_library=isinstance(strategy, CublasLtGemm))
                    plans[key] = _at_all_sizes(plan, strategy)
        platform: Platform = "gpu" if self.device.type == "cuda" else "host"
        with tempfile.TemporaryDirectory() as scratch:
            jobs = []
            for at, files in enumerate(map(source_files, plans.values())):
                src = write_files(files, Path(scratch, str(at)))
                jobs.append(
                    LibraryJob(src, None, self.target.arch, platform, generated=generated_files(files))
                )
            built = compile_libraries(jobs)
        for key, library in zip(plans, built, strict=True):
            if isinstance(library, CompileError):
                raise library
            self._builds[key] = plans[key], library.path

    def measure(self, shape: GemmShape) -> GemmRow:
        """Tunes one shape, then times the winners afresh, so that no side keeps a lucky sample."""
        generator = torch.Generator(self.device).manual_seed(0)
        a, b = (
            torch.randn(rows, shape.k, generator=generator, dtype=torch.float16, device=self.device)
            for rows in shape[:2]
        )
        expected = a.float() @ b.float().T
        calls = {x: self._checked(x, shape, [a, b], expected) for x in self._strategies(shape)}
        tuned = self._times(calls, _TUNING_CALLS, idle=False)
        own = [strategy for strategy in calls if not isinstance(strategy, CublasLtGemm)]
        winners: dict[GemmSide, Strategy] = {
            "library": min(calls.keys() - own, key=tuned.__getitem__),
            "own": min(own, key=tuned.__getitem__),
            "first": own[0],
        }
        library = winners["library"]
        # Our kernels replay a graph. The library gets that or a direct launch, whichever is faster for it.
        direct = partial(self._extensions[_key(shape, library)].run_direct, [a, b])
        launches = self._times({"graph": calls[library], "direct": direct}, _OFFLINE_CALLS, idle=False)
        if launches["direct"] < launches["graph"]:
            calls[library] = direct
            tuned[library] *= launches["direct"] / launches["graph"]
        winners["stitch"] = min(library, winners["own"], key=tuned.__getitem__)
        offline = self._times({x: calls[x] for x in winners.values()}, _OFFLINE_CALLS, idle=False)
        finalists = (winners["library"], winners["own"])
        server = self._times({x: calls[x] for x in finalists}, _SERVER_CALLS, idle=True)
        us: dict[Scenario, dict[GemmSide, float]] = {
            "offline": {side: offline[x] for side, x in winners.items()},
            "server": {side: server[x] for side, x in winners.items() if side != "first"},
        }
        # Every graph that is alive makes a sync slower, until that would hide the kernels.
        for strategy in calls:
            self._extensions.pop(_key(shape, strategy)).close()
        return GemmRow(shape=shape, strategies={side: str(x) for side, x in winners.items()}, us=us)

    def _plan(self, shape: GemmShape, *, is_library: bool = False, is_largest: bool = False) -> Plan:
        """One matmul's plan. Its sizes run up to the suite's largest or, if `is_largest`, the shape's.

        For our kernels a small M is a constant, as it would be in a model.
        """
        fewest_rows = _UNIT if is_library else FEW_ROWS + _UNIT
        symbols = [
            Symbol(name, low // _UNIT, (size if is_largest else SIZES[-1]) // _UNIT, size // _UNIT)
            for name, size, low in zip("mnk", shape, (fewest_rows, _UNIT, _UNIT), strict=True)
            if size >= low
        ]
        m: Size = shape.m if shape.m < fewest_rows else var("m") * _UNIT
        builder = Builder(symbols)
        a, b = (
            builder.add(ops.Input(position), [], (rows, var("k") * _UNIT), DType.FLOAT16, "ab"[position])
            for position, rows in enumerate((m, var("n") * _UNIT))
        )
        return make_plan(builder.finish([builder.matmul(a, builder.transpose(b))]), self.target)

    def _strategies(self, shape: GemmShape) -> list[Strategy]:
        plan = self._plan(shape, is_largest=True)
        (step,) = plan.steps
        own = [x.strategy for x in candidates(plan, step) if not isinstance(x.strategy, CublasLtGemm)]
        if not own:
            raise HarnessError(
                f"stitch has no matmul of its own for {self.target.arch}.", "Use an sm_90 GPU."
            )
        return [*own, *(CublasLtGemm(algorithm=rank) for rank in range(self.suggestions))]

    def _checked(
        self, strategy: Strategy, shape: GemmShape, inputs: list[Tensor], expected: Tensor
    ) -> Callable[[], object]:
        """A call of the strategy's library, once its result has matched `expected`."""
        if (key := _key(shape, strategy)) not in self._extensions:
            plan, library = self._builds[key]
            manifest = describe(plan.graph, Signature.of(inputs, {}, expected), self.target.arch)
            self._extensions[key] = Extension(library, manifest, self.device)
            self._extensions[key].set_weights({})
        extension = self._extensions[key]
        poisoned = torch.full_like(expected, torch.nan, dtype=torch.float16)
        (result,) = extension.run(inputs, outputs=[poisoned])
        if not (result - expected).abs_().max() <= _TOLERANCE * expected.abs().max():
            raise HarnessError(
                f"{strategy} is wrong at {shape}.", "This is a bug in stitch: please report it."
            )
        return lambda: extension.run(inputs)

    def _times(self, calls: dict[Key, Callable[[], object]], repeats: int, idle: bool) -> dict[Key, float]:
        """The median latency of each call. With `idle`, calls arrive as a Poisson process."""

        def one_call(call: Callable[[], object], _count: int) -> float:
            if idle:
                time.sleep(self._random.expovariate(_SERVER_CALLS_PER_SECOND))
            return self.clock(call)

        run = one_by_one([partial(one_call, call) for call in calls.values()])
        return dict(zip(calls, median_times(run, [1] * len(calls), repeats, warm_up=2), strict=True))


def _at_all_sizes(plan: Plan, strategy: Strategy) -> Plan:
    """`plan` with `strategy`, and no variant that would take over at other rows."""
    plan = with_strategies(plan, {plan.steps[0].source: strategy})
    (step,) = plan.steps
    return Plan.model_validate(plan.fields() | {"steps": [step.model_copy(update={"variants": ()})]})


def _key(shape: GemmShape, strategy: Strategy) -> tuple[int, Strategy]:
    """What a library is compiled for: its constant row count, or 0, and its strategy."""
    is_constant = shape.m <= FEW_ROWS and not isinstance(strategy, CublasLtGemm)
    return shape.m if is_constant else 0, strategy
