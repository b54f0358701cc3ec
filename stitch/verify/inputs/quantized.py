"""Random weights for quantised layers: valid codes and zero points, and scales that suit them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.access import ancestors
from stitch.ir.constant_values import find_weight_values
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate
from stitch.reference import chunked
from stitch.runtime.deferred import DeferredTensor, WeightCache
from stitch.verify import structure
from stitch.verify.inputs.randomness import Randomness, rms

_UNPACKING = ("shift_left", "shift_right", "bitwise_and", "floor_divide", "trunc_divide", "remainder")
# How far a draw strays from integers that are all alike, such as the zero points of symmetric weights.
_SPREAD = 7


@dataclass(frozen=True)
class QuantizedLayer:
    """A matmul or convolution whose `operand` is computed from integer or FP8 weights.

    `codes` has those weights, zero points among them, each with whether several values share its elements.
    Of the float weights, `scales` are inside the operand, `factors` multiply the sums, and `steps` do too,
    after they have divided the activations.
    """

    operand: str
    terms: int
    codes: dict[str, bool]
    scales: list[str]
    factors: list[str]
    steps: list[str]

    @property
    def weights(self) -> list[str]:
        return [*self.codes, *self.scales, *self.factors, *self.steps]


def quantized_layers(graph: Graph) -> list[QuantizedLayer]:
    if all(node.dtype.is_float and not node.dtype.is_fp8 for node in graph.weights):
        return []
    constants, layers = find_weight_values(graph), []
    for node in (
        x for x in graph.nodes if isinstance(x.op, ops.MatmulLike | ops.GroupedMatmul | ops.ConvolutionLike)
    ):
        for operand, other in (node.inputs[:2], node.inputs[1::-1]):
            if operand not in constants or other in constants:
                continue
            found = dict(_weights_in(graph, operand))
            codes = {name: is_packed for name, is_packed in found.items() if _holds_codes(graph[name])}
            scales = [name for name in found if graph[name].dtype.is_float and name not in codes]
            later = list(_factors(graph, node.name, constants)) if codes else []
            steps = [name for name in later if _divides(graph, name)]
            # Integers with no scale may be anything, such as a graph's adjacency matrix.
            if any(graph[name].dtype.is_fp8 for name in codes) or (codes and (scales or later)):
                terms = structure.terms_summed(graph, node, graph.example_sizes)
                factors = [name for name in later if name not in steps]
                layers.append(QuantizedLayer(operand, terms, codes, scales, factors, steps))
    return layers


def draw_layers(
    graph: Graph, drawn: set[str], given: Callable[[Node], Tensor], bold: bool, random: Randomness
) -> dict[str, Tensor]:
    """Values for the weights among `drawn` that belong to a quantised layer.

    Scales stay near the given ones. If `bold`, they then move together, so that the layer is He-scaled.
    """
    values: dict[str, Tensor] = {}
    cache = WeightCache(random.device)

    def current(node: Node) -> Tensor:
        return values[node.name] if node.name in values else given(node)

    for layer in graph.analysis(quantized_layers):
        fresh = [name for name in layer.weights if name in drawn and name not in values]
        for name in fresh:
            own = given(graph[name])
            if name in layer.codes:
                values[name] = _codes_like(own, layer.codes[name], random, cache)
            else:
                factors = random.uniform(own.shape, own.dtype, 0.5, 1.5 if bold else 1.0)
                values[name] = own * factors if own.any() else factors
        movable = layer.factors[:1] or layer.scales
        if bold and movable and set(movable) <= set(fresh):
            size = _size_of(graph, layer, current)
            gain = math.sqrt(2 / layer.terms) / size if 0 < size < math.inf else 1.0
            values |= {name: values[name] * gain for name in movable}
    return values


def _holds_codes(node: Node) -> bool:
    return node.dtype.is_fp8 or not (node.dtype.is_float or node.dtype.as_torch == torch.bool)


def _weights_in(graph: Graph, name: str, is_packed: bool = False) -> Iterator[tuple[str, bool]]:
    """The weights whose values go into `name`, but for indices and masks, and whether each is packed."""
    node = graph[name]
    inputs = node.inputs
    if isinstance(node.op, ops.Weight):
        yield name, is_packed
    elif isinstance(node.op, ops.Gather):
        inputs = inputs[:1]
    elif isinstance(node.op, ops.Pointwise) and node.op.function in _UNPACKING and not node.dtype.is_float:
        is_packed, inputs = True, (max(inputs, key=lambda x: _stored_elements(graph, x)),)
    for operand in inputs:
        yield from _weights_in(graph, operand, is_packed)


def _stored_elements(graph: Graph, name: str) -> int:
    weights = [graph[x] for x in ancestors(graph, [name]) if isinstance(graph[x].op, ops.Weight)]
    return sum(evaluate(weight.type.numel, {}) for weight in weights)


def _factors(graph: Graph, name: str, constants: set[str]) -> Iterator[str]:
    """The float weights that multiply the value `name`, before anything is added to it."""
    for user, position in structure.uses(graph, name):
        if isinstance(user.op, ops.Pointwise) and user.op.function in ("mul", "sub"):
            other = user.inputs[1 - position]
            if user.op.function == "mul" and other in constants:
                yield from (x for x, _ in _weights_in(graph, other) if not _holds_codes(graph[x]))
            # A subtraction takes out the activations' zero point.
            if user.op.function == "mul" or position == 0:
                yield from _factors(graph, user.name, constants)


def _divides(graph: Graph, name: str) -> bool:
    return any(
        isinstance(user.op, ops.Pointwise) and (user.op.function, position) in (("div", 1), ("reciprocal", 0))
        for user, position in structure.uses(graph, name)
    )


def _size_of(graph: Graph, layer: QuantizedLayer, value_of: Callable[[Node], Tensor]) -> float:
    """The RMS of the weights that the layer stands for."""
    nodes = [graph[name] for name in ancestors(graph, [layer.operand])]
    sources: Mapping[str, Tensor] = {x.name: value_of(x) for x in nodes if isinstance(x.op, ops.Weight)}
    computed = [x.name for x in nodes if x.name not in sources]
    operand = chunked.run_nodes(graph, computed, sources, [layer.operand], {})[layer.operand]
    return rms(operand.sample()) * math.prod(rms(value_of(graph[name])) for name in layer.factors)


def _codes_like(given: Tensor, is_packed: bool, random: Randomness, cache: WeightCache) -> Tensor:
    """Codes over the range of the given ones. Those of a deferred tensor are deferred too."""
    shape, dtype, device, seed = given.shape, given.dtype, random.device, random.integer(0, 2**62)
    if dtype.is_floating_point:
        std = rms(given) or 1.0
    else:
        kind, low, high = torch.iinfo(dtype), int(given.min()), int(given.max())
        if is_packed:
            low, high = kind.min, kind.max
        elif low == high:
            low, high = max(low - _SPREAD, kind.min), min(high + _SPREAD, kind.max)

    def draw() -> Tensor:
        own = Randomness(device, seed)
        if dtype.is_floating_point:
            return own.normal(shape, dtype, std)
        end = min(high + 1, torch.iinfo(torch.int64).max)
        return torch.randint(low, end, shape, generator=own.generator, dtype=dtype, device=device)

    if isinstance(given, DeferredTensor) and device.type == "cuda":
        return cache.defer(torch.empty(shape, dtype=dtype, device="meta"), draw)
    return draw()
