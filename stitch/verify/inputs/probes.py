"""Inputs for one step on which a near miss shows. A model's own activations hide most of them."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.access import ancestors
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate
from stitch.ir.types import DType
from stitch.runtime.weight_files import bytes_of
from stitch.schedule.fusion.inlined_statistics import is_partial_sum
from stitch.schedule.plan import Step
from stitch.verify import structure
from stitch.verify.inputs import masks
from stitch.verify.inputs.draws import BEYOND_FP16, add_spike, end_of
from stitch.verify.inputs.randomness import Randomness, rms

Probe = tuple[str, dict[str, Tensor]]

ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "erf")
CANCELLING_TERM = 256
OVERFLOWS_EXP = 200


def without_zeros(reads: Mapping[str, Tensor], random: Randomness) -> Iterator[Probe]:
    """Fills the reads that are all zero, such as token types or a new adapter: they may hide the step."""
    zeros = {name: x for name, x in reads.items() if x.numel() and not bytes_of(x).any()}
    changes = {
        name: random.uniform(x.shape, x.dtype, 0.5, 1.5) if x.is_floating_point() else torch.ones_like(x)
        for name, x in zeros.items()
    }
    if changes:
        yield "other values in place of zeros", changes


class Prober:
    """Makes the probes for one step. A probe is a name, and new values for some of the step's reads."""

    def __init__(self, graph: Graph, step: Step, values: Mapping[str, Tensor], random: Randomness) -> None:
        self._graph = graph
        self._step = step
        self._random = random
        self._nodes = [graph[name] for name in step.nodes]
        self._floats = {
            name: x
            for name, x in values.items()
            if x.is_floating_point()
            and x.itemsize > 1
            and x.numel()
            and not masks.is_mask(x.flatten()[:4096])
        }
        self._reduced = {
            name: dims
            for name, dims in structure.reduced_dims(graph, step.nodes).items()
            if name in self._floats
        }

    def probes(self, result_scale: float) -> Iterator[Probe]:
        yield from self._activation_tails()
        yield from self._small_variances()
        yield from self._dominant_addends(result_scale or 1.0)
        yield from self._spikes()
        yield from self._cancelling_terms()
        yield from self._beyond_fp16()

    def _activation_tails(self) -> Iterator[Probe]:
        """Puts an activation's input on [-4, -3], where the forms of GELU differ by a quarter."""
        for node in self._with_function(*ACTIVATIONS)[:2]:
            changes = {name: self._floats[name] * 1e-4 for name in self._addends(self._nodes)}
            feeder = self._behind(node.inputs[0])
            while self._scaled_operand(feeder) is not None:
                feeder = self._behind(self._scaled_operand(feeder) or "")
            if addends := self._addends([feeder]):
                changes |= {name: self._floats[name] * 0.01 for name in self._reads_of(feeder.name)}
                changes[addends[0]] = self._uniform(addends[0], -4, -3)
            elif feeder.name in self._floats:
                changes[feeder.name] = self._uniform(feeder.name, -4, -3)
            elif isinstance(feeder.op, ops.MatmulLike | ops.ConvolutionLike) and (
                pair := self._operand_reads(feeder)
            ):
                terms = self._floats[pair[1]].numel() // self._lines(pair[1])
                changes[pair[0]] = self._uniform(pair[0], 0.9, 1.1)
                changes[pair[1]] = self._uniform(pair[1], -3.8 / terms, -3.2 / terms)
                changes |= self._without_norm(feeder)
            else:
                continue
            yield f"{node.name} on [-4, -3]", changes

    def _without_norm(self, node: Node) -> dict[str, Tensor]:
        """Values with which a deferred norm scales the product `node` by 1, and shifts it by nothing."""
        if not isinstance(node.op, ops.ScaledMatmul):
            return {}
        changes = {name: self._floats[name] * 0 for x in node.inputs[2:] for name in self._reads_of(x)}
        for name in self._reads_of(node.inputs[2]):
            is_sum = isinstance(self._graph[name].op, ops.Reduce)
            changes[name] += self._squares_in(name) if is_sum else 1
        return changes

    def _squares_in(self, name: str) -> int:
        """How many squares each element of the read `name` adds up, if it is a norm's partial sums."""
        node = self._graph[name]
        terms = self._graph[node.inputs[0]] if is_partial_sum(self._graph, node) else node
        is_square = terms is not node and terms.op == ops.Pointwise("mul")
        return evaluate(terms.shape[-1], {}) if is_square else 0

    def _small_variances(self) -> Iterator[Probe]:
        """Brings a norm's variance down to its epsilon, so that a wrong epsilon shows."""
        for node in self._with_function("add"):
            operands = [self._behind(name) for name in node.inputs]
            epsilon = next((x.op.value for x in operands if isinstance(x.op, ops.Full)), 0)
            if not 0 < epsilon < 0.01:
                continue
            changes = {}
            for name in self._reads_of(node.name):
                if name in [x.name for x in operands]:
                    changes[name] = self._uniform(name, epsilon / 2, epsilon * 2)
                elif count := self._squares_in(name):
                    changes[name] = self._uniform(name, count * epsilon / 2, count * epsilon * 2)
                else:
                    changes[name] = self._rescaled(name, math.sqrt(epsilon))
            yield f"a variance near the epsilon of {node.name}", changes

    def _dominant_addends(self, result_scale: float) -> Iterator[Probe]:
        """Makes each addend outweigh the rest in turn, so that a dropped one shows."""
        addends = self._addends(self._nodes)
        for name in addends[:4]:
            yield f"{name} dominant", {name: self._rescaled(name, 8 * result_scale)}
        for name, factor in self._weak_addends()[:2]:
            yield f"{name} dominant", {name: self._rescaled(name, 8 * result_scale / factor)}
        if addends and len(addends) < len(self._floats):
            yield "the other addends dominant", {name: self._floats[name] * 1e-3 for name in addends}

    def _spikes(self) -> Iterator[Probe]:
        """Makes the first or the last term of a long sum large, so that dropping it leaves the bound."""
        if name := next((name for name in self._step.reads if name in self._reduced), None):
            for end, place in ((0, "first"), (-1, "last")):
                spiked = self._floats[name].clone()
                add_spike(spiked, self._reduced[name], end, rms(spiked) or 1.0)
                yield f"a spike in the {place} term", {name: spiked}
                del spiked
                if self._with_function("exp") and any(isinstance(x.op, ops.Reduce) for x in self._nodes):
                    towering = self._floats[name].clone()
                    towering[end_of(self._reduced[name], towering.ndim, end)] += OVERFLOWS_EXP
                    yield f"a {place} term whose exponential overflows", {name: towering}
                    del towering

    def _cancelling_terms(self) -> Iterator[Probe]:
        """Puts large opposite terms at a sum's ends: a 16-bit accumulator loses those in between."""
        for node in self._nodes:
            is_sum = isinstance(node.op, ops.Reduce) and node.op.function == "sum"
            reads = self._operand_reads(node) if is_sum or isinstance(node.op, ops.MatmulLike) else []
            if not reads or not self._graph[reads[0]].dtype.is_half:
                continue
            changes = {name: self._floats[name].clone() for name in reads}
            for name, values in changes.items():
                first, last = (end_of(self._reduced[name], values.ndim, end) for end in (0, -1))
                if name == reads[0]:
                    values[first] = CANCELLING_TERM * (rms(values) or 1.0)
                values[last] = -values[first] if name == reads[0] else values[first]
            yield f"large terms that cancel in {node.name}", changes
            return

    def _beyond_fp16(self) -> Iterator[Probe]:
        name = next((name for name in self._floats if self._graph[name].dtype == DType.FLOAT32), None)
        if name and any(isinstance(node.op, ops.MatmulLike | ops.ConvolutionLike) for node in self._nodes):
            yield "values beyond the range of fp16", {name: self._rescaled(name, BEYOND_FP16)}

    def _with_function(self, *functions: str) -> list[Node]:
        return [x for x in self._nodes if isinstance(x.op, ops.Pointwise) and x.op.function in functions]

    def _behind(self, name: str) -> Node:
        return structure.behind_views(self._graph, name, self._step.reads)

    def _scaled_operand(self, node: Node) -> str | None:
        """The operand that `node` multiplies or divides by a constant, as inside a written-out GELU."""
        if node in self._with_function("mul", "div") and isinstance(
            self._behind(node.inputs[1]).op, ops.Full
        ):
            return node.inputs[0]
        return None

    def _addends(self, nodes: list[Node]) -> list[str]:
        """The reads that `nodes` add as they are, the smallest first."""
        sums = [node for node in nodes if node in self._with_function("add", "sub")]
        names = dict.fromkeys(self._behind(name).name for node in sums for name in node.inputs)
        return sorted((name for name in names if name in self._floats), key=lambda n: self._floats[n].numel())

    def _weak_addends(self) -> list[tuple[str, float]]:
        """The reads that are added after a small constant has scaled them, each with that constant."""
        found = []
        for term in (
            self._behind(name) for node in self._with_function("add", "sub") for name in node.inputs
        ):
            operands = (
                [self._behind(name) for name in term.inputs] if term in self._with_function("mul") else []
            )
            factors = [abs(x.op.value) for x in operands if isinstance(x.op, ops.Full)]
            found += [(x.name, k) for x in operands if x.name in self._floats for k in factors if 0 < k < 1]
        return found

    def _reads_of(self, name: str) -> list[str]:
        upstream = ancestors(self._graph, [name], self._step.reads)
        return [read for read in self._floats if read in upstream]

    def _operand_reads(self, node: Node) -> list[str]:
        """The operands of a reduction, if each is a read of its own."""
        inputs = node.inputs[:2] if isinstance(node.op, ops.ScaledMatmul) else node.inputs
        names = [self._behind(name).name for name in inputs]
        return names if len(set(names)) == len(names) and set(names) <= self._reduced.keys() else []

    def _lines(self, name: str) -> int:
        """How many reductions the read `name` feeds. A convolution also sums over its window."""
        shape = self._floats[name].shape
        if any(isinstance(node.op, ops.ConvolutionLike) for node in self._nodes):
            return shape[1 - min(self._reduced[name])]
        return math.prod(extent for dim, extent in enumerate(shape) if dim not in self._reduced[name])

    def _uniform(self, name: str, low: float, high: float) -> Tensor:
        return self._random.uniform(self._floats[name].shape, self._floats[name].dtype, low, high)

    def _rescaled(self, name: str, scale: float) -> Tensor:
        values = self._floats[name]
        size = rms(values)
        if size == 0:
            return self._random.normal(values.shape, values.dtype, scale)
        return (values.to(torch.promote_types(values.dtype, torch.float32)) * (scale / size)).to(values.dtype)
