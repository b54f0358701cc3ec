"""Times `x + down(gelu(up(x)))` as one back-to-back GEMM and as two matmuls, each with its best strategies.

    python benchmarks/chains.py

Every library's result is compared with PyTorch's in float64. It needs an sm_90 GPU.
"""

import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from stitch.artifact.manifest import describe
from stitch.frontend.capture import Capture, capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.kernels.registry import candidates
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import source_files, write_files
from stitch.runtime.extension import Extension
from stitch.schedule.plan import PassOptions, Plan
from stitch.target.measure import planning_target
from stitch.target.spec import Target
from stitch.timing.rounds import interleave, on_one_stream, ratio
from stitch.toolchain.library import CompileError, LibraryJob, compile_libraries

# Rows, width, hidden width and type. Float32 is multiplied as TF32.
SHAPES = [
    (65536, 64, 256, torch.bfloat16),
    (65536, 128, 512, torch.bfloat16),
    (65536, 256, 1024, torch.bfloat16),
    (32768, 96, 384, torch.float32),
    (12544, 128, 512, torch.bfloat16),
]
STRATEGIES_PER_STEP = 8


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(x)))


@dataclass
class Side:
    plan: Plan
    extension: Extension


def captured_mlp(rows: int, width: int, hidden: int, dtype: torch.dtype, device: str) -> Capture:
    model, x = Mlp(width, hidden).to(device, dtype), torch.randn(rows, width, device=device, dtype=dtype)
    return capture(Program.from_module(model, (x,), options=ProgramOptions(tf32=True)))


def variants(captured: Capture, target: Target, fused: bool) -> list[Plan]:
    """Variant k has the k-th strategy of every step that has so many."""
    plan = make_plan(captured.graph, target, PassOptions(disabled=() if fused else ("b2b_gemm",)))
    choices = {step.source: candidates(plan, step) for step in plan.steps}
    return [
        with_strategies(plan, {source: found[k % len(found)].strategy for source, found in choices.items()})
        for k in range(STRATEGIES_PER_STEP)
    ]


def compiled(plans: list[Plan]) -> list[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write_files(source_files(plan), Path(scratch, str(k))) for k, plan in enumerate(plans)]
        built = compile_libraries([LibraryJob(src, None, plans[0].target.arch, "gpu") for src in folders])
    paths = []
    for library in built:
        if isinstance(library, CompileError):
            raise library
        paths.append(library.path)
    return paths


def checked(captured: Capture, plans: list[Plan]) -> list[Side]:
    weights = {key: x.double() for key, x in captured.weights.items()}
    expected = torch.func.functional_call(captured.program.model, weights, captured.inputs[0].double())
    sides = []
    for plan, library in zip(plans, compiled(plans), strict=True):
        extension = Extension(library, describe(captured.graph, captured.signature, plan.target.arch), "cuda")
        extension.set_weights(captured.weights)
        (result,) = extension.run(captured.inputs)
        if not (result - expected).abs().max() <= 0.01 * expected.abs().max():
            raise SystemExit(f"Wrong with {[str(step.strategy) for step in plan.steps]}")
        sides.append(Side(plan, extension))
    return sides


def tuned(captured: Capture, target: Target, fused: bool) -> Side:
    sides = checked(captured, variants(captured, target, fused))
    times = [(side.plan, side.extension.time_steps(captured.inputs)) for side in sides]
    first = sides[0].plan
    best = {s.source: min(times, key=lambda x: x[1][s.name])[0].by_name[s.name].strategy for s in first.steps}
    return checked(captured, [with_strategies(first, best)])[0]


def compare(captured: Capture, target: Target) -> str:
    sides = [tuned(captured, target, fused) for fused in (True, False)]
    calls = [lambda side=side: side.extension.run(captured.inputs) for side in sides]
    chain, apart = interleave(on_one_stream(calls), 2, 0.002, 0.3)
    times = f"{statistics.median(chain):.1f} µs against {statistics.median(apart):.1f}"
    return f"{times}, {ratio(apart, chain).median:.2f}×, with {sides[0].plan.steps[0].strategy}"


def main() -> None:
    target = planning_target(torch.device("cuda"))
    for shape in SHAPES:
        print(*shape, compare(captured_mlp(*shape, "cuda"), target), flush=True)


if __name__ == "__main__":
    main()
