"""Refits the constants of the cost models to this GPU. docs/targets.md explains what it prints.

python benchmarks/refit.py timings.json                    times kernels, saves the timings, and fits
python benchmarks/refit.py timings.json --saved            fits saved timings again, without a GPU
python benchmarks/refit.py timings.json --saved --write    also rewrites stitch/target/h100.yaml
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional

from stitch.artifact.manifest import describe
from stitch.frontend.capture import Capture, capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.kernels.conv.direct import DirectConvolution
from stitch.kernels.conv.direct_tiles import rank_direct_tiles
from stitch.kernels.gemm.packed import PackedSizes
from stitch.kernels.gemm.sm90_main_loop import MainLoopGemm
from stitch.kernels.gemm.sm90_packed import Sm90PackedGemm
from stitch.kernels.gemm.sm90_skinny import SkinnyGemm
from stitch.kernels.gemm.tiles import TileProblem
from stitch.kernels.registry import supporting
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import generated_files, source_files, write_files
from stitch.runtime.extension import Extension
from stitch.schedule.fusion.direct_convolution import DirectProblem
from stitch.schedule.plan import Plan, Step
from stitch.schedule.strategy import Strategy
from stitch.target.calibration import H100
from stitch.target.fit import fit_constants, write_constants
from stitch.target.measure import planning_target
from stitch.target.spec import Target
from stitch.timing.clock import time_calls
from stitch.toolchain.library import CompileError, LibraryJob, compile_libraries

HALF, TF32 = torch.bfloat16, torch.float32
# M, N, K, the type and the epilogue. Those of at most 16 rows go to the skinny GEMM.
GEMMS = [
    (1, 4096, 4096, HALF, "none"), (1, 2048, 8192, HALF, "none"), (4, 3072, 2048, HALF, "none"),
    (8, 16384, 2048, HALF, "gate"), (16, 4096, 14336, HALF, "none"), (16, 768, 3072, HALF, "none"),
    (32, 6144, 4096, HALF, "none"), (64, 2048, 8192, HALF, "none"), (128, 4096, 4096, HALF, "none"),
    (128, 16384, 2048, HALF, "gate"), (128, 768, 3072, TF32, "none"), (256, 1024, 16384, HALF, "none"),
    (512, 3072, 768, HALF, "gelu"), (512, 768, 3072, HALF, "none"), (1024, 1024, 1024, TF32, "gelu"),
    (4096, 4096, 4096, HALF, "none"),
    (2048, 2048, 8192, HALF, "none"), (2048, 8192, 2048, HALF, "gate"), (4096, 3072, 768, HALF, "gelu"),
    (4096, 1536, 384, TF32, "none"), (16384, 384, 384, HALF, "none"), (65536, 256, 64, HALF, "gelu"),
    (65536, 64, 256, HALF, "none"),
]  # fmt: skip
# M, N, K and the bits of weight-only quantised weights.
PACKED_GEMMS = [
    (1, 4096, 4096, 4), (1, 28672, 4096, 4), (1, 4096, 14336, 4), (4, 6144, 4096, 8), (16, 4096, 14336, 4),
    (16, 16384, 2048, 4), (64, 4096, 4096, 4), (128, 28672, 4096, 4), (128, 4096, 14336, 8),
    (512, 3072, 768, 8), (2048, 4096, 4096, 4), (4096, 768, 3072, 4),
]  # fmt: skip
# Images, their side, channels, filters, the kernel's side, the stride, the type and the pool's side.
# Those of a few channels go to the direct convolution.
CONVOLUTIONS = [
    (32, 56, 64, 64, 3, 1, HALF, 1), (32, 28, 128, 128, 3, 1, TF32, 1), (32, 14, 256, 256, 3, 1, HALF, 1),
    (8, 7, 512, 512, 3, 1, HALF, 1), (32, 56, 128, 256, 3, 2, HALF, 1), (16, 112, 64, 128, 3, 1, TF32, 1),
    (32, 224, 3, 64, 7, 2, TF32, 1), (32, 126, 3, 16, 3, 1, TF32, 1), (64, 128, 8, 64, 3, 1, TF32, 2),
    (256, 32, 1, 32, 5, 1, TF32, 2), (8, 250, 4, 32, 3, 1, TF32, 1), (4, 64, 3, 64, 3, 1, TF32, 1),
    (64, 96, 3, 32, 3, 1, TF32, 4), (128, 30, 8, 16, 3, 1, TF32, 1),
]  # fmt: skip
EPILOGUES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "gelu": functional.gelu,
    "gate": lambda y: functional.silu(y[:, 0::2]) * y[:, 1::2],
}
CHAIN_STEPS = 48
# A round times one config of every problem. A few rounds are compiled together, to keep all cores busy.
MAX_ROUNDS, ROUNDS_AT_ONCE = 24, 3
# Configs that are estimated to be this much slower than the best say little about choosing one.
MAX_SLOWDOWN = 2.5
FOLDS = 3


class KernelTiming(BaseModel):
    """One config's time on one problem. `group` is the part of the calibration that its estimate uses."""

    group: Literal["gemm", "skinny_gemm", "packed_gemm", "direct_convolution"]
    problem: TileProblem | PackedSizes | DirectProblem
    config: Strategy
    seconds: float = 0

    def estimate(self, target: Target) -> float:
        # An estimate reads only its problem's sizes and target, so saved timings need no plan.
        return self.config.estimate(SimpleNamespace(tiles=self.problem, sizes=self.problem, target=target))


class LaunchTiming(BaseModel):
    """The mean step of a long chain. Its `problem` names the launch cost that it measures."""

    group: Literal["launch"] = "launch"
    problem: str
    floor_seconds: float
    seconds: float

    def estimate(self, target: Target) -> float:
        return self.floor_seconds + getattr(target.calibration.launch, self.problem)


Timing = KernelTiming | LaunchTiming


class Timings(BaseModel):
    """The raw timings. Kernels are timed between CUDA events, where even an empty one takes some time."""

    target: Target
    empty_kernel_seconds: list[float] = []
    timings: list[Timing] = []


# Timing.


class PackedLinear(nn.Module):
    """Codes of 4 or 8 `bits`, with a scale for each 128."""

    def __init__(self, k: int, n: int, bits: int) -> None:
        super().__init__()
        self.mask = 2**bits - 1
        self.register_buffer("codes", torch.randint(256, (n, k // 128, 128), dtype=torch.uint8))
        self.register_buffer("scales", torch.rand(n, k // 128, 1, dtype=HALF) / k)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, ((self.codes & self.mask).to(HALF) * self.scales).flatten(1))


class Sweep(nn.Module):
    """Independent layers, each with an input of its own, and a kernel that does next to nothing."""

    def __init__(
        self, gemms: Sequence[tuple], convolutions: Sequence[tuple], packed: Sequence[tuple]
    ) -> None:
        super().__init__()
        self.gemms = [*gemms, *((m, n, k, HALF, "none") for m, n, k, _ in packed)]
        self.convolutions = convolutions
        self.linears = nn.ModuleList(nn.Linear(k, n, bias=False, dtype=dtype) for _, n, k, dtype, _ in gemms)
        self.linears.extend(PackedLinear(k, n, bits) for _, n, k, bits in packed)
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, filters, side, stride, side // 2, bias=False, dtype=dtype)
            for _, _, channels, filters, side, stride, dtype, _ in convolutions
        )

    def inputs(self) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        rows = [torch.randn(m, k, dtype=dtype) for m, _, k, dtype, _ in self.gemms]
        images = [
            torch.randn(n, side, side, c, dtype=dtype) for n, side, c, *_, dtype, _ in self.convolutions
        ]
        return torch.randn(4), rows, images

    def forward(self, tiny: Tensor, rows: list[Tensor], images: list[Tensor]) -> list[Tensor]:
        results = [
            EPILOGUES[case[-1]](f(x)) for f, x, case in zip(self.linears, rows, self.gemms, strict=True)
        ]
        for conv, x, (*_, pool) in zip(self.convs, images, self.convolutions, strict=True):
            y = conv(x.permute(0, 3, 1, 2)).relu()
            y = functional.max_pool2d(y, pool) if pool > 1 else y
            # As in models: a first layer's result may be an output, and a later one's is channels-last.
            results.append(y if conv.in_channels <= 8 else y.permute(0, 2, 3, 1))
        return [*results, tiny + 1]


class Chain(nn.Module):
    """`layer`, applied `count` times."""

    def __init__(self, layer: Callable[[Tensor], Tensor], count: int) -> None:
        super().__init__()
        self.layer, self.count = layer, count

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.count):
            x = self.layer(x)
        return x


def launch_chains(count: int) -> dict[str, tuple[nn.Module, Tensor]]:
    """For each launch cost, a chain of steps that cannot fuse, and its input."""

    def softmax(x: Tensor) -> Tensor:
        # Each row reads another row of the step before.
        return x.flip(0).softmax(1)

    conv = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1, bias=False, dtype=HALF), nn.Tanh())
    return {
        "kernel_seconds": (Chain(softmax, count), torch.randn(8, 32)),
        "stream_step_seconds": (Chain(softmax, count), torch.randn(512, 1024)),
        "convolution_seconds": (Chain(conv, count), torch.randn(1, 64, 16, 16, dtype=HALF)),
    }


def captured(model: nn.Module, inputs: tuple, device: torch.device) -> Capture:
    return capture(
        Program.from_module(model, inputs, {}, None, ProgramOptions(device=device.type, tf32=True))
    )


def configs_of(plan: Plan, step: Step) -> list[KernelTiming]:
    """All that the cost model of `step` ranks, the best first and not yet timed."""
    problems = dict(supporting(plan, step))
    if problem := problems.get(DirectConvolution):
        ranked = rank_direct_tiles(problem.sizes, plan.target)
        configs = [DirectConvolution(tile=x.tile, tile_n=x.tile_n, warps=x.warps) for x in ranked]
        return [KernelTiming(group="direct_convolution", problem=problem.sizes, config=x) for x in configs]
    if (problem := problems.get(SkinnyGemm)) and (configs := SkinnyGemm.every_tile(problem)):
        return [KernelTiming(group="skinny_gemm", problem=problem.tiles, config=x) for x in configs]
    if problem := problems.get(Sm90PackedGemm):
        strategies = sorted(
            (x.strategy for x in Sm90PackedGemm.candidates(problem)), key=lambda x: x.estimate(problem)
        )
        return [KernelTiming(group="packed_gemm", problem=problem.sizes, config=x) for x in strategies]
    found = [
        KernelTiming(group="gemm", problem=problem.tiles, config=candidate.strategy)
        for kernel, problem in problems.items()
        if issubclass(kernel, MainLoopGemm)
        for candidate in kernel.candidates(problem)
    ]
    return sorted(found, key=lambda timing: timing.estimate(plan.target))


def spread(ranked: Sequence[KernelTiming], target: Target, generator: random.Random) -> list[KernelTiming]:
    """The order in which to time configs: by turns the best that is left, and a random one."""
    left = [x for x in ranked if x.estimate(target) <= MAX_SLOWDOWN * ranked[0].estimate(target)]
    return [left.pop(generator.randrange(len(left)) if turn % 2 else 0) for turn in range(len(left))]


def rounds_of(plan: Plan) -> Iterator[tuple[Plan, dict[str, KernelTiming]]]:
    """Variants of `plan`, each with the configs that it is the first to time, by step."""
    generator = random.Random(0)
    orders = {step.name: spread(configs_of(plan, step), plan.target, generator) for step in plan.steps}
    for turn in range(min(MAX_ROUNDS, max(map(len, orders.values())))):
        untimed = {name: order[turn] for name, order in orders.items() if turn < len(order)}
        plan = with_strategies(plan, {plan.by_name[name].source: x.config for name, x in untimed.items()})
        yield plan, untimed


def compiled(plans: Sequence[Plan], device: torch.device) -> list[Path]:
    platform = "gpu" if device.type == "cuda" else "host"
    with tempfile.TemporaryDirectory() as scratch:
        jobs = []
        for number, plan in enumerate(plans):
            files = source_files(plan)
            src = write_files(files, Path(scratch, str(number)))
            jobs.append(LibraryJob(src, None, plan.target.arch, platform, generated=generated_files(files)))
        libraries = compile_libraries(jobs)
    for library in libraries:
        if isinstance(library, CompileError):
            raise library
    return [library.path for library in libraries]


def loaded(library: Path, model: Capture, target: Target, device: torch.device) -> closing[Extension]:
    extension = Extension(library, describe(model.graph, model.signature, target.arch), device)
    extension.set_weights(model.weights)
    return closing(extension)


def time_launches(found: Timings, device: torch.device, count: int = CHAIN_STEPS, calls: int = 20) -> None:
    """Times whole calls of each chain, in which kernels overlap as they do in a model."""
    with device:
        models = launch_chains(count)
    chains = {name: captured(chain, (x,), device) for name, (chain, x) in models.items()}
    plans = [make_plan(chain.graph, found.target) for chain in chains.values()]
    for (name, chain), plan, library in zip(chains.items(), plans, compiled(plans, device), strict=True):
        with loaded(library, chain, found.target, device) as extension:
            call = partial(extension.run, chain.inputs)
            us = statistics.median(time_calls(call, calls, device)[0] for _ in range(5))
        floor_us = statistics.mean(step.floor_us for step in plan.steps)
        found.timings.append(
            LaunchTiming(problem=name, floor_seconds=floor_us / 1e6, seconds=us / len(plan.steps) / 1e6)
        )


def time_kernels(found: Timings, sweep: Capture, device: torch.device, repeats: int = 15) -> Iterator[None]:
    """Adds the timings of a few more rounds to `found` for each item that is taken."""
    rounds = rounds_of(make_plan(sweep.graph, found.target))
    while batch := list(itertools.islice(rounds, ROUNDS_AT_ONCE)):
        for (plan, untimed), library in zip(
            batch, compiled([plan for plan, _ in batch], device), strict=True
        ):
            with loaded(library, sweep, found.target, device) as extension:
                extension.time_steps(sweep.inputs, repeats)  # The GPU was idle while this compiled.
                us = extension.time_steps(sweep.inputs, repeats)
            empty = min(plan.steps, key=lambda step: step.bytes)
            found.empty_kernel_seconds.append(us[empty.name] / 1e6)
            found.timings += [x.model_copy(update={"seconds": us[name] / 1e6}) for name, x in untimed.items()]
        yield


def measure(path: Path, deadline: float) -> Timings:
    """Times rounds for as long as they would end before `deadline`, and saves after each batch."""
    if not torch.cuda.is_available():
        raise SystemExit("Timing needs a GPU. To fit timings that were saved, pass --saved.")
    device = torch.device("cuda", torch.cuda.current_device())
    found = Timings(target=planning_target(device))
    if not found.target.has("tma", "wgmma"):
        raise SystemExit(f"The GEMM models are of sm_90 kernels, and this GPU is {found.target.arch}.")
    time_launches(found, device)
    with device:
        model = Sweep(GEMMS, CONVOLUTIONS, PACKED_GEMMS)
        inputs = model.inputs()
    sweep = captured(model, inputs, device)
    started = time.monotonic()
    for _ in time_kernels(found, sweep, device):
        path.write_text(found.model_dump_json(indent=1))
        took, started = time.monotonic() - started, time.monotonic()
        print(f"{len(found.timings)} timings, the last batch in {took:.0f} s", flush=True)
        if started + took > deadline:
            break
    return found


# Fitting.


@dataclass
class Refit:
    """One cost model's timings, which all include `overhead` seconds that the model leaves out."""

    group: str
    target: Target
    timings: list[Timing]
    overhead: float

    @property
    def old(self) -> Any:
        return getattr(self.target.calibration, self.group)

    def estimates(self, constants: Any, timings: Sequence[Timing]) -> np.ndarray:
        calibration = replace(self.target.calibration, **{self.group: constants})
        target = self.target.model_copy(update={"calibration": calibration})
        return np.array([timing.estimate(target) for timing in timings]) + self.overhead

    def fit(self, timings: Sequence[Timing]) -> Any:
        seconds = np.array([timing.seconds for timing in timings])
        return fit_constants(self.old, lambda constants: np.log(self.estimates(constants, timings) / seconds))

    def by_problem(self) -> list[list[Timing]]:
        problems = dict.fromkeys(timing.problem for timing in self.timings)
        return [[timing for timing in self.timings if timing.problem == problem] for problem in problems]

    def held_out_fits(self) -> list[Any]:
        """For each problem, constants that were fitted without it."""
        problems = self.by_problem()
        fits = [
            self.fit([x for at, own in enumerate(problems) if at % FOLDS != fold for x in own])
            for fold in range(FOLDS)
        ]
        return [fits[at % FOLDS] for at in range(len(problems))]

    def quality(self, constants: Sequence[Any]) -> tuple[float, float, float]:
        """The RMS error, and the mean and the worst regret, with one set of `constants` for each problem.

        The regret is how much slower the model's first choice is than the fastest config that was timed.
        """
        errors, regrets = [], []
        for own, timings in zip(constants, self.by_problem(), strict=True):
            estimates, seconds = self.estimates(own, timings), np.array([x.seconds for x in timings])
            errors += np.log(estimates / seconds).tolist()
            regrets.append(seconds[estimates.argmin()] / seconds.min() - 1)
        return float(np.expm1(np.sqrt(np.mean(np.square(errors))))), statistics.mean(regrets), max(regrets)


def refits(found: Timings) -> list[Refit]:
    empty = statistics.median(found.empty_kernel_seconds)
    return [
        Refit(
            group,
            found.target,
            [x for x in found.timings if x.group == group],
            0 if group == "launch" else empty,
        )
        for group in dict.fromkeys(timing.group for timing in found.timings)
    ]


def report(refit: Refit, new: Any) -> str:
    count = len(refit.by_problem())
    lines = [
        f"{refit.group}: {len(refit.timings)} timings of {count} problems",
        f"  {'':36}{'old':>10}{'new':>10}",
    ]
    lines += [f"  {name:36}{old:10.3g}{getattr(new, name):10.3g}" for name, old in asdict(refit.old).items()]
    # Each launch cost has one timing, so there is nothing to choose between or to hold out.
    if refit.group != "launch":
        rows = {
            "old": [refit.old] * count,
            "new": [new] * count,
            "new, on held-out problems": refit.held_out_fits(),
        }
        lines.append(f"  {'':36}{'RMS error':>10}{'regret':>10}{'worst':>10}")
        for label, constants in rows.items():
            lines.append(f"  {label:36}" + "".join(f"{share:10.1%}" for share in refit.quality(constants)))
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None, data_file: Path = H100) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("timings", type=Path, help="the JSON file of raw timings")
    parser.add_argument("--saved", action="store_true", help="read the timings, in place of measuring them")
    parser.add_argument("--seconds", type=float, default=65, help="how long to compile and time for")
    parser.add_argument("--write", action="store_true", help="put the new values in the data file")
    given = parser.parse_args(arguments)
    if given.saved != given.timings.exists():
        parser.error(
            f"There is no {given.timings}."
            if given.saved
            else f"{given.timings} exists: pass --saved, or another name."
        )
    if given.saved:
        found = Timings.model_validate_json(given.timings.read_bytes())
    else:
        given.timings.parent.mkdir(parents=True, exist_ok=True)
        found = measure(given.timings, time.monotonic() + given.seconds)
    for refit in refits(found):
        new = refit.fit(refit.timings)
        print(report(refit, new), end="\n\n", flush=True)
        if given.write:
            # A constant that the timings did not move keeps its old measurement.
            old = asdict(refit.old)
            moved = {name: x for name, x in asdict(new).items() if f"{x:.3g}" != f"{old[name]:.3g}"}
            source = f"{len(refit.timings)} timings on an {found.target.name}, in {given.timings.name}"
            write_constants(data_file, refit.group, moved, f"Fitted by benchmarks/refit.py to {source}.")


if __name__ == "__main__":
    main()
