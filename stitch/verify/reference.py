"""What a candidate is judged against: a captured program, or only the graph that a build stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from stitch.artifact.folder import WEIGHTS, Build
from stitch.artifact.manifest import describe
from stitch.errors import ProgramError, StitchError
from stitch.frontend.capture import Capture
from stitch.frontend.program.load import Program
from stitch.ir import ops
from stitch.ir.access import ancestors
from stitch.ir.graph import Graph, Node
from stitch.ir.signature import Signature, bind_sizes
from stitch.ir.symbolic.expr import evaluate, evaluate_shape
from stitch.reference import interpreter
from stitch.runtime.quantization import as_stored
from stitch.runtime.weight_files import open_weights
from stitch.runtime.weights import match_weights, missing_weights_error
from stitch.startup import gc_paused
from stitch.verify import structure
from stitch.verify.inputs.randomness import Randomness


@dataclass(frozen=True)
class Reference:
    """A model's graph, weights and example inputs, and a way to run it in eager PyTorch.

    `weights` go by key. Those in `fixed` keep their given values in every trial.
    """

    graph: Graph
    signature: Signature
    weights: Mapping[str, Tensor]
    inputs: Sequence[Tensor]
    run_eager: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
    program: Program | None = None
    fixed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, capture: Capture) -> Reference:
        return cls(
            capture.graph,
            capture.signature,
            capture.weights,
            capture.inputs,
            partial(_run_module, capture),
            capture.program,
        )

    @classmethod
    def stored(
        cls, graph: Graph, build: Build, device: torch.device, weights: Path | None = None
    ) -> Reference:
        """A reference from a build alone. The interpreter stands in for eager, on made-up inputs."""
        given = open_weights(build.checked(WEIGHTS))
        specs = describe(graph, build.manifest.signature, build.manifest.arch).weights
        matched, unexpected = match_weights(specs, given)
        if missing := [spec.key for spec in specs if spec.key not in matched]:
            raise missing_weights_error(missing, unexpected)
        if weights:
            matched |= match_weights(specs, as_stored(open_weights(weights), build.manifest))[0]
        on_device = {spec.key: matched[spec.key].to(device, spec.dtype.as_torch) for spec in specs}
        random = Randomness(device, "stored")
        inputs = [_example(graph, node, random) for node in graph.inputs]
        return cls(graph, build.manifest.signature, on_device, inputs, partial(_interpret, graph))


def _run_module(capture: Capture, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    try:
        # Undoing a call takes many short-lived objects, which would set off scans of all others.
        with gc_paused():
            return capture.run_eager(sources)
    except (StitchError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ProgramError(f"{type(error).__name__}: {error}") from error


def _interpret(graph: Graph, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return interpreter.run(graph, sources, bind_sizes(graph, [sources[node.name] for node in graph.inputs]))


def _example(graph: Graph, node: Node, random: Randomness) -> Tensor:
    """A made-up value for an input, with valid indices, offsets and divisors."""
    shape, dtype = evaluate_shape(node.shape, graph.example_sizes), node.dtype.as_torch
    if node.dtype.is_float:
        return random.normal(shape, dtype)
    extents = [evaluate(extent, graph.example_sizes) for extent, _ in structure.index_uses(graph, node.name)]
    if not extents and _holds_offsets(graph, node):
        return torch.arange(shape[0], dtype=dtype, device=random.device)
    if not extents:
        # Each is another number, in case their difference is the divisor.
        divides = node.name in ancestors(graph, structure.integer_divisors(graph))
        value = 2 + graph.inputs.index(node) if divides else 1
        return torch.full(shape, value, device=random.device).to(dtype)
    return (
        (torch.arange(torch.Size(shape).numel(), device=random.device) % min(extents))
        .reshape(shape)
        .to(dtype)
    )


def _holds_offsets(graph: Graph, node: Node) -> bool:
    """Whether it tells the segment that each position is scattered to."""
    indices = [name for x in graph.nodes if isinstance(x.op, ops.Scatter) for name in x.inputs[2:]]
    is_compared = len(node.shape) == 1 and structure.compared_positions(graph, node.name) is not None
    return is_compared and node.name in ancestors(graph, indices)
