"""Fresh inputs for a graph: hard floats, with valid indices and masks."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import Literal, Self

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.access import ancestors
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate, evaluate_shape
from stitch.reference.inputs import resized
from stitch.verify import structure
from stitch.verify.inputs import masks
from stitch.verify.inputs.randomness import Randomness, rms

DrawName = Literal[
    "given", "fresh", "signed", "times 3", "times 0.01", "shifted 10", "shifted 1000", "beyond fp16",
    "spikes", "spike first", "spike last",
]  # fmt: skip

BEYOND_FP16 = 2e5


class Caution(IntEnum):
    """How near integers stay to the example's. The last two hold only for those that a divisor is made of."""

    NONE = 0
    OWN_RANGE = 1
    OWN_VALUES = 2
    GIVEN_DIVISORS = 3


class InputDraws:
    """Draws a graph's inputs after its examples.

    Floats stay within the example's own range of values where `signed` is off.
    """

    def __init__(self, graph: Graph, examples: Sequence[Tensor], random: Randomness) -> None:
        self.signed = True
        self.caution = Caution.NONE
        self._graph = graph
        self._random = random
        self._examples = {
            # Few ops take FP8, so it is drawn as float16, which holds all its values.
            node.name: x.half() if node.dtype.is_fp8 else x
            for node, x in zip(graph.inputs, examples, strict=True)
        }
        self._reduced = structure.reduced_dims(graph, structure.computed_nodes(graph))
        self._divisors = ancestors(graph, structure.integer_divisors(graph))
        self._offsets = {
            name: iota
            for name, example in self._examples.items()
            if _may_be_offsets(example) and (iota := structure.compared_positions(graph, name))
        }
        self.masks = {node.name for node in graph.inputs if self._is_mask(node)}

    def twin(self) -> Self:
        """Makes the draws that this one would make from here on."""
        twin = copy.copy(self)
        twin._random = self._random.twin()
        return twin

    def draw(self, draw: DrawName, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        return {node.name: _as_type_of(node, self._input(node, draw, sizes)) for node in self._graph.inputs}

    def hidden(self, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        """The values of the model's own random draws, which both sides replay."""
        values = {}
        for node in self._graph.draws:
            shape, dtype = evaluate_shape(node.shape, sizes), node.dtype.as_torch
            if isinstance(node.op, ops.Random) and node.op.distribution == "normal":
                values[node.name] = self._random.normal(shape, dtype)
            else:
                values[node.name] = self._random.uniform(shape, dtype).clamp_max(1 - torch.finfo(dtype).eps)
        return values

    def is_free(self, node: Node) -> bool:
        """Whether each element is drawn by itself, so that a mix of two draws is as valid as they are."""
        if node.name in self.masks or node.dtype.is_float:
            return node.name not in self.masks
        uses = structure.index_uses(self._graph, node.name)
        is_ordered = _ascends(self._examples[node.name]) or node.name in self._offsets
        return bool(uses) and not is_ordered and not any(overwrites for _, overwrites in uses)

    def _is_mask(self, node: Node) -> bool:
        users = structure.uses(self._graph, node.name)
        masks_attention = any(isinstance(user.op, ops.AttentionLike) and place == 3 for user, place in users)
        is_index = bool(structure.index_uses(self._graph, node.name))
        return (
            not is_index
            and node.name not in self._offsets
            and masks.is_mask(self._examples[node.name], masks_attention)
        )

    def _input(self, node: Node, draw: DrawName, sizes: Mapping[str, int]) -> Tensor:
        example, shape = self._examples[node.name], evaluate_shape(node.shape, sizes)
        if draw == "given" and sizes == self._graph.example_sizes:
            return example
        if 0 in shape or example.numel() == 0:
            return example.new_zeros(shape)
        if self.caution == Caution.GIVEN_DIVISORS and node.name in self._divisors and not node.dtype.is_float:
            return resized(example, shape)
        if node.name in self.masks:
            given = draw == "given"
            return (
                masks.resized_mask(example, shape) if given else masks.draw_mask(example, shape, self._random)
            )
        if node.name in self._offsets:
            return self._starts(node, shape, sizes).to(example.dtype)
        if not node.dtype.is_float:
            return self._integers(node, draw, shape, sizes).to(example.dtype)
        if draw == "given":
            return resized(example, shape)
        return self._floats(example, draw, shape, self._reduced.get(node.name, {len(shape) - 1}))

    def _floats(
        self, example: Tensor, draw: DrawName, shape: Sequence[int], reduced: Collection[int]
    ) -> Tensor:
        scale = rms(example) or 1.0
        if self.signed and draw != "fresh":
            values = self._random.normal(shape, example.dtype, scale)
        elif example.numel() >= 64 and bool(example.min() != example.max()):
            values = self._random.resample(example, shape)
        elif bool((example == 0).all()):
            values = self._random.normal(shape, example.dtype)
        else:
            values = resized(example, shape) * self._random.uniform(shape, example.dtype, 0.5, 1.0)
        match draw:
            case "times 3":
                return values * 3
            case "times 0.01":
                return values * 0.01
            case "shifted 10":
                return values + 10 * scale
            case "shifted 1000" if example.dtype.itemsize >= 4:
                return values + 1000 * scale
            case "beyond fp16" if example.dtype.itemsize >= 4:
                return values * (BEYOND_FP16 / scale)
            case "spikes":
                count = values.numel()
                values.view(-1)[self._random.integers((count // 500 + 1,), 0, count - 1)] *= 30
            case "spike first" | "spike last" if shape:
                add_spike(values, reduced, 0 if draw == "spike first" else -1, scale)
        return values

    def _integers(self, node: Node, draw: DrawName, shape: Sequence[int], sizes: Mapping[str, int]) -> Tensor:
        example = self._examples[node.name].long()
        if self.caution >= Caution.OWN_VALUES and node.name in self._divisors:
            return self._random.resample(example, shape)
        low, high = int(example.min()), int(example.max())
        uses = structure.index_uses(self._graph, node.name)
        if uses:
            last = min(evaluate(extent, sizes) for extent, _ in uses) - 1
            low, high = (min(low, last), min(high, last)) if self.caution else (0, last)
        elif low == high:
            low = min(low, 1)
        steps = example.diff(dim=-1) if example.ndim else example.new_ones(0)
        distinct = any(overwrites for _, overwrites in uses)
        if shape and steps.numel() > 1 and bool((steps == 1).all()):
            return self._positions(draw, shape, low, high)
        if distinct and math.prod(shape) > 1:
            return self._distinct(example, shape, last + 1)
        values = self._random.integers(shape, low, high)
        if draw in ("spike first", "spike last"):
            values.view(-1)[0 if draw == "spike first" else -1] = low if draw == "spike first" else high
        if node.name in self._divisors and bool(example.all()):
            values = torch.where(values == 0, self._random.resample(example, shape), values)
        return values.sort(-1).values if _ascends(example) else values

    def _starts(self, node: Node, shape: Sequence[int], sizes: Mapping[str, int]) -> Tensor:
        """Where each segment starts: ascending from 0, and up to the end if the example's are."""
        iota, example = self._offsets[node.name], self._examples[node.name]
        end = structure.positions_in(iota, sizes)
        starts = self._random.integers(shape, 0, end).sort().values
        if int(example[-1]) == structure.positions_in(iota, self._graph.example_sizes):
            starts[-1] = end
        starts[0] = 0
        return starts

    def _positions(self, draw: DrawName, shape: Sequence[int], low: int, high: int) -> Tensor:
        """Consecutive numbers, from a random start."""
        latest = max(high + 1 - shape[-1], low)
        start = {"spike first": low, "spike last": latest}.get(draw, self._random.integer(low, latest))
        return (start + torch.arange(shape[-1], device=self._random.device)).expand(tuple(shape)).contiguous()

    def _distinct(self, example: Tensor, shape: Sequence[int], extent: int) -> Tensor:
        """Indices that repeat only where the example's do."""
        order, count = self._random.orders((extent,)), math.prod(shape)
        if count <= extent:
            return order[:count].reshape(tuple(shape))
        return order[resized(example, shape) % extent]


def _as_type_of(node: Node, values: Tensor) -> Tensor:
    if not node.dtype.is_fp8:
        return values
    largest = torch.finfo(node.dtype.as_torch).max
    return values.clamp(-largest, largest).to(node.dtype.as_torch)


def _ascends(example: Tensor) -> bool:
    steps = example.long().diff(dim=-1) if example.ndim else example.new_ones(0)
    return steps.numel() > 4 and bool((steps >= 0).all()) and bool(steps.any())


def _may_be_offsets(example: Tensor) -> bool:
    if example.dtype not in (torch.int32, torch.int64) or example.ndim != 1 or not len(example):
        return False
    return int(example[0]) == 0 and bool((example.diff() >= 0).all())


def end_of(dims: Collection[int], rank: int, end: int) -> tuple[int | slice, ...]:
    """Selects the first (`end` 0) or the last (-1) term of each reduction over `dims`."""
    return tuple(end if dim in dims else slice(None) for dim in range(rank))


def add_spike(values: Tensor, dims: Collection[int], end: int, scale: float) -> None:
    """Makes one term of each reduction weigh as much as the others do together, signed or squared."""
    terms = math.prod(values.shape[dim] for dim in dims)
    place = end_of(dims, values.ndim, end)
    height = min(scale * math.sqrt(terms), torch.finfo(values.dtype).max / 4)
    values[place] = values[place].abs() + height
