"""Times strategies for the steps of a plan. All their code is generated, so it runs in this process."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor

from stitch.artifact.manifest import describe
from stitch.errors import HarnessError, UsageError
from stitch.ir.graph import Graph, Node
from stitch.ir.signature import Signature
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.planning.planner import with_strategies
from stitch.planning.sources import generated_files, source_files, write_files
from stitch.runtime.extension import Extension
from stitch.schedule.plan import Plan
from stitch.schedule.strategy import Strategy
from stitch.timing.clock import synchronize
from stitch.toolchain.library import CompileError, LibraryJob, Platform, compile_libraries
from stitch.workers.gpu_lock import GpuLock

Sizes = Mapping[str, int]
# The strategies to time for each source.
Wanted = Mapping[str, Sequence[Strategy]]
# For a source and a strategy, the step's microseconds in each pass.
Samples = dict[tuple[str, Strategy], list[float]]
_Side = tuple[Extension, Mapping[str, Strategy]]

_CALLS_PER_PASS = 3
_KEPT_ARENA_BYTES = 40 << 20
# Of a result's norm. Another order of rounding stays well inside it, and a dropped tile does not.
_TOLERANCE = 0.03


def at_sizes(graph: Graph, sizes: Sizes) -> Graph:
    """`graph` with other example values for its dynamic sizes."""
    symbols = {symbol.name: symbol for symbol in graph.symbols}
    for name, size in sizes.items():
        if name not in symbols or not symbols[name].low <= size <= symbols[name].high:
            raise UsageError(f"The program has no dynamic size {name} that can be {size}.")
        symbols[name] = replace(symbols[name], example=size)
    return replace(graph, symbols=tuple(symbols.values()))


def time_strategies(
    plan: Plan, cases: Sequence[tuple[Sizes, Wanted]], device: torch.device, passes: int
) -> list[Samples]:
    """The times of each case's strategies at its sizes, within the whole model, on random values.

    Library k has the k-th strategy of every source, and serves all sizes. Each must agree with the first,
    and the passes over them go to and fro, which cancels drift.
    """
    variants = _variants([wanted for _, wanted in cases])
    libraries = _compiled([with_strategies(plan, variant) for variant in variants], device)
    graph, lock = plan.graph, GpuLock.of(device)
    blanks = [[torch.empty(0)] * len(x) for x in (graph.inputs, graph.outputs)]
    manifest = describe(graph, Signature.of(blanks[0], {}, blanks[1]), plan.target.arch)
    generator = torch.Generator(device).manual_seed(0)

    def calls() -> Iterator[tuple[list[Tensor], list[_Side]]]:
        """Each case's inputs, which are too large to keep, and the libraries that it needs."""
        for sizes, wanted in cases:
            asked = ({s: x for s, x in variant.items() if x in wanted.get(s, ())} for variant in variants)
            sides: list[_Side] = [side for side in zip(extensions, asked, strict=True) if side[1]]
            yield [_random(node, sizes, generator) for node in graph.inputs], sides

    with ExitStack() as stack, torch.no_grad():
        extensions = [stack.enter_context(closing(Extension(x, manifest, device))) for x in libraries]
        with lock.shared():
            nodes = zip(manifest.weights, graph.weights, strict=True)
            weights = {spec.key: _random(node, {}, generator, is_weight=True) for spec, node in nodes}
            packed: dict[str, Tensor] = {}
            for extension in extensions:
                extension.set_weights(weights, ready=packed)
                packed |= extension.tensors()
            for inputs, sides in calls() if not graph.draws else ():
                _check_agreement(sides, inputs)
        with lock.exclusive():
            return [_timed(plan, sides, inputs, passes) for inputs, sides in calls()]


def _variants(all_wanted: Sequence[Wanted]) -> list[dict[str, Strategy]]:
    """Each library's strategies. Those that most cases want come first, so a case needs few libraries."""
    counts: dict[str, Counter[Strategy]] = {}
    for wanted in all_wanted:
        for source, strategies in wanted.items():
            counts.setdefault(source, Counter()).update(strategies)
    rows = zip_longest(*([strategy for strategy, _ in count.most_common()] for count in counts.values()))
    return [{s: x for s, x in zip(counts, row, strict=True) if x is not None} for row in rows]


def _timed(plan: Plan, sides: Sequence[_Side], inputs: Sequence[Tensor], passes: int) -> Samples:
    samples: Samples = {}
    for number in range(passes):
        for extension, variant in sides[:: -1 if number % 2 else 1]:
            times = extension.time_steps(inputs, _CALLS_PER_PASS)
            _drop_large_arena(extension)
            for source, strategy in variant.items():
                samples.setdefault((source, strategy), []).append(times[plan.by_source[source].name])
    return samples


def _drop_large_arena(extension: Extension) -> None:
    """A step may have forty libraries, and only one needs its arena at a time."""
    if extension.arena().nbytes > _KEPT_ARENA_BYTES:
        synchronize(extension.device)
        extension.share_weights(extension.store)


def _compiled(plans: Sequence[Plan], device: torch.device) -> list[Path]:
    platform: Platform = "gpu" if device.type == "cuda" else "host"
    with tempfile.TemporaryDirectory(prefix="stitch-reward-") as folder:
        jobs = []
        for position, plan in enumerate(plans):
            files = source_files(plan)
            src = write_files(files, Path(folder, str(position)))
            jobs.append(LibraryJob(src, None, plan.target.arch, platform, generated=generated_files(files)))
        paths = []
        for library in compile_libraries(jobs):
            if isinstance(library, CompileError):
                raise HarnessError(f"Generated code failed. {library.cause}")
            paths.append(library.path)
    return paths


def _random(node: Node, sizes: Sizes, generator: torch.Generator, is_weight: bool = False) -> Tensor:
    """Values that keep activations near 1. Vectors of weights are positive, since some are variances."""
    shape, device = evaluate_shape(node.shape, sizes), generator.device
    if not node.dtype.is_float:
        return torch.full(shape, int(not is_weight), dtype=node.dtype.as_torch, device=device)
    values = torch.randn(shape, generator=generator, device=device)
    if is_weight:
        values = values / math.sqrt(max(math.prod(shape[1:]), 1)) if len(shape) > 1 else values.sigmoid()
    return values.to(node.dtype.as_torch)


def _check_agreement(sides: Sequence[_Side], inputs: Sequence[Tensor]) -> None:
    expected: list[Tensor] = []
    for extension, variant in sides:
        extension.reset()
        results = [x.float() for x in extension.run([x.clone() for x in inputs])]
        _drop_large_arena(extension)
        expected = expected or results
        for got, right in zip(results, expected, strict=True):
            finite = right.isfinite()
            error, size = (x.where(finite, 0).norm() for x in (got - right, right))
            if not error <= _TOLERANCE * size:
                named = ", ".join(f"{strategy} for {source}" for source, strategy in variant.items())
                raise HarnessError(f"The model's result changes by {error / size:.0%} with {named}.")
