"""The given weights, and two random sets in which a model's output depends on all of its parts."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from stitch.frontend.capture import key_of
from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.runtime.deferred import release
from stitch.verify import structure
from stitch.verify.inputs import masks
from stitch.verify.inputs.draws import Caution, InputDraws
from stitch.verify.inputs.large import LargeWeights, Windows
from stitch.verify.inputs.quantized import draw_layers, quantized_layers
from stitch.verify.inputs.randomness import Randomness, rms
from stitch.verify.reference import Reference

SetName = Literal["given", "he-scaled", "own-scale"]

MAX_KEPT_BYTES = 2 << 30
# In elements. Random weights of this size share their memory, and are drawn again rather than held.
LARGE = 1 << 20


@dataclass(frozen=True)
class WeightSet:
    """One value for every weight.

    `values` go by the names of the graph's nodes. A worker holds on to a set that is `kept`.
    """

    name: SetName
    graph: Graph
    values: dict[str, Tensor]
    kept: bool
    windows: Windows = field(default_factory=Windows)

    @property
    def by_key(self) -> dict[str, Tensor]:
        return {key_of(node): self.values[node.name] for node in self.graph.weights}

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values.values())

    @property
    def is_streamed(self) -> bool:
        """Whether a build's worker asks for each weight when it needs it, and keeps only what calls read."""
        return self.nbytes > MAX_KEPT_BYTES


class WeightSets:
    """Makes a model's sets of weights from a seed."""

    def __init__(self, reference: Reference, device: torch.device, seed: int) -> None:
        self._reference = reference
        self._device = device
        self._seed = seed
        self._kept: dict[SetName, WeightSet] = {}

    def get(self, name: SetName, sizes: Mapping[str, int]) -> WeightSet:
        """The set of this name, with its batch norms calibrated at `sizes`."""
        if name in self._kept:
            return self._kept[name]
        graph = self._reference.graph
        random = Randomness(self._device, self._seed, name)
        large = LargeWeights(random)
        drawn = {} if name == "given" else self._draw(name, random, large)
        values = {x.name: drawn[x.name] if x.name in drawn else self._given(x) for x in graph.weights}
        if drawn:
            self._calibrate_batch_norms(values, sizes, random)
            release(self._reference.weights.values())
        small = sum(value.nbytes for value in values.values()) <= MAX_KEPT_BYTES
        weights = WeightSet(name, graph, values, small and self._device.type == "cuda", large.windows)
        if weights.kept:
            self._kept[name] = weights
        return weights

    @cached_property
    def drawn(self) -> list[Node]:
        """The weights that the random sets replace, and that any float values suit: no codes or scales."""
        return [x for x in self._replaced if x.name not in self._quantized and not x.dtype.is_fp8]

    @cached_property
    def _replaced(self) -> list[Node]:
        return list(filter(self._is_drawn, self._reference.graph.weights))

    @cached_property
    def large(self) -> set[str]:
        """The drawn weights that are large, and that no call changes."""
        graph, given = self._reference.graph, self._reference.weights
        return {x.name for x in self._replaced if given[key_of(x)].numel() >= LARGE} - graph.mutations.keys()

    @cached_property
    def _quantized(self) -> set[str]:
        return {name for layer in self._reference.graph.analysis(quantized_layers) for name in layer.weights}

    def _given(self, node: Node) -> Tensor:
        return self._reference.weights[key_of(node)].to(self._device)

    def _draw(self, name: SetName, random: Randomness, large: LargeWeights) -> dict[str, Tensor]:
        """The second set stays near the given scales, in case the first is out of domain."""
        names = {node.name for node in self._replaced}
        values = draw_layers(self._reference.graph, names, self._given, name == "he-scaled", random)
        alike: dict[tuple[torch.dtype, float], dict[str, torch.Size]] = defaultdict(dict)
        for node in [node for node in self._replaced if node.name not in values]:
            assert isinstance(node.op, ops.Weight)
            given = self._reference.weights[node.op.key]
            if node.dtype.is_fp8:
                values[node.name] = random.normal(given.shape, given.dtype, rms(given) or 1.0)
                continue
            bold = name == "he-scaled" and node.op.role == "parameter"
            std = _std_of_operand(self._reference.graph, node, bold)
            if std is None and node.name in self.large:
                std = _std_if_signed(self._given(node), bold)
            if std is None:
                values[node.name] = _like(self._given(node), bold, random)
            elif node.name in self.large:
                alike[given.dtype, std][node.name] = given.shape
            else:
                values[node.name] = random.normal(given.shape, given.dtype, std)
        for (dtype, std), shapes in alike.items():
            values |= large.normal(shapes, dtype, std)
        return values

    def _is_drawn(self, node: Node) -> bool:
        assert isinstance(node.op, ops.Weight)
        given = self._reference.weights[node.op.key]
        if node.op.role == "constant" or given.numel() == 0 or node.op.key in self._reference.fixed:
            return False
        if node.name in self._quantized or node.dtype.is_fp8:
            return True
        if not node.dtype.is_float:
            return False
        return node.op.role == "parameter" or not (masks.is_mask(given) or masks.is_structural(given))

    def _calibrate_batch_norms(
        self, values: dict[str, Tensor], sizes: Mapping[str, int], random: Randomness
    ) -> None:
        """Gives each norm statistics near those of its real input, so that deep models keep their signal."""
        graph, program = self._reference.graph, self._reference.program
        names = {key_of(node): node.name for node in self.drawn}
        targets: dict[torch.nn.Module, list[str]] = {}
        for path, module in program.model.named_modules() if program else ():
            keys = [f"{path}.{statistic}".lstrip(".") for statistic in ("running_mean", "running_var")]
            is_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and not module.training
            if is_norm and all(key in names for key in keys):
                targets[module] = [names[key] for key in keys]
        if not targets:
            return

        def calibrate(module: Any, arguments: tuple[Tensor, ...]) -> None:
            channels = arguments[0].transpose(0, 1).flatten(1).float()
            variance = channels.var(1, correction=0)
            variance += 0.1 * variance.mean() + 0.01 * channels.square().mean() + module.eps
            mean = channels.mean(1) + variance.sqrt() * random.normal(variance.shape, torch.float32, 0.2)
            variance *= random.uniform(variance.shape, torch.float32, 0.7, 1.4)
            in_use = (module.running_mean, module.running_var)
            for name, tensor, statistic in zip(targets[module], in_use, (mean, variance), strict=True):
                values[name] = tensor.copy_(statistic).clone()

        draws = InputDraws(graph, [x.to(self._device) for x in self._reference.inputs], random)
        draws.caution = Caution.GIVEN_DIVISORS
        hooks = [module.register_forward_pre_hook(calibrate) for module in targets]
        try:
            self._reference.run_eager(values | draws.draw("fresh", sizes) | draws.hidden(sizes))
        finally:
            for hook in hooks:
                hook.remove()


def _std_of_operand(graph: Graph, node: Node, bold: bool) -> float | None:
    """For a parameter that is an operand of a product: the scale at which that keeps its input's."""
    assert isinstance(node.op, ops.Weight)
    if node.op.role == "parameter":
        for user, position in structure.uses(graph, node.name):
            terms = max(structure.terms_summed(graph, user, graph.example_sizes), 1)
            if isinstance(user.op, ops.MatmulLike | ops.ConvolutionLike | ops.GroupedMatmul):
                return math.sqrt((2 if bold else 1) / terms)
            if isinstance(user.op, ops.Recurrent) and position == 2:
                # A larger gain makes the recurrence chaotic.
                return 0.6 / math.sqrt(terms)
    return None


def _like(given: Tensor, bold: bool, random: Randomness) -> Tensor:
    """Random values with the signs that `given` allows."""
    if (std := _std_if_signed(given, bold)) is not None:
        return random.normal(given.shape, given.dtype, std)
    if bool(given.min() > 0):
        factors = random.uniform(given.shape, given.dtype, 0.5, 1.5 if bold else 1.0)
        return factors if bold else given * factors
    return given * random.uniform(given.shape, given.dtype, 0.5, 1.0)


def _std_if_signed(given: Tensor, bold: bool) -> float | None:
    """The scale of normal values in place of `given`, unless it has positive values and no negative one."""
    if bool(given.min() >= 0) and bool(given.max() > 0):
        return None
    scale = rms(given) or 0.3
    return max(scale, 0.3) if bold else scale
