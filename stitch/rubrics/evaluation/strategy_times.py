"""Times strategies for the steps of a plan. All their code is generated, so it runs in this process."""

import math
import tempfile
from collections.abc import Mapping, Sequence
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
from stitch.toolchain.library import CompileError, LibraryJob, Platform, compile_libraries
from stitch.workers.gpu_lock import GpuLock

Sizes = Mapping[str, int]
# For a source and a strategy, the step's microseconds in each pass.
Samples = dict[tuple[str, Strategy], list[float]]

_CALLS_PER_PASS = 5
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
    plan: Plan,
    wanted: Mapping[str, Sequence[Strategy]],
    all_sizes: Sequence[Sizes],
    device: torch.device,
    passes: int,
) -> list[Samples]:
    """The times at each of `all_sizes`, within the whole model, on random weights and inputs.

    Library k has the k-th strategy of every source. Each must agree with the first, and the passes over
    them go to and fro, which cancels drift.
    """
    rows = zip_longest(*wanted.values())
    variants = [{s: x for s, x in zip(wanted, row, strict=True) if x is not None} for row in rows]
    libraries = _compiled([with_strategies(plan, variant) for variant in variants], device)
    graph, lock = plan.graph, GpuLock.of(device)
    blanks = [[torch.empty(0)] * len(x) for x in (graph.inputs, graph.outputs)]
    manifest = describe(graph, Signature.of(blanks[0], {}, blanks[1]), plan.target.arch)
    generator = torch.Generator(device).manual_seed(0)
    with ExitStack() as stack, torch.no_grad():
        extensions = [stack.enter_context(closing(Extension(x, manifest, device))) for x in libraries]
        with lock.shared():
            nodes = zip(manifest.weights, graph.weights, strict=True)
            weights = {spec.key: _random(node, {}, generator, is_weight=True) for spec, node in nodes}
            calls = [[_random(node, sizes, generator) for node in graph.inputs] for sizes in all_sizes]
            for extension in extensions:
                extension.set_weights(weights)
            for inputs in calls if not graph.draws else ():
                _check_agreement(extensions, variants, inputs)
        found: list[Samples] = [{} for _ in calls]
        sides = list(zip(extensions, variants, strict=True))
        with lock.exclusive():
            for inputs, samples in zip(calls, found, strict=True):
                for number in range(passes):
                    for extension, variant in sides[:: -1 if number % 2 else 1]:
                        times = extension.time_steps(inputs, _CALLS_PER_PASS)
                        for source, strategy in variant.items():
                            us = times[plan.by_source[source].name]
                            samples.setdefault((source, strategy), []).append(us)
    return found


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


def _check_agreement(
    extensions: Sequence[Extension], variants: Sequence[Mapping[str, Strategy]], inputs: Sequence[Tensor]
) -> None:
    expected: list[Tensor] = []
    for extension, variant in zip(extensions, variants, strict=True):
        extension.reset()
        results = [x.float() for x in extension.run([x.clone() for x in inputs])]
        expected = expected or results
        for got, right in zip(results, expected, strict=True):
            finite = right.isfinite()
            error, size = (x.where(finite, 0).norm() for x in (got - right, right))
            if not error <= _TOLERANCE * size:
                named = ", ".join(f"{strategy} for {source}" for source, strategy in variant.items())
                raise HarnessError(f"The model's result changes by {error / size:.0%} with {named}.")
