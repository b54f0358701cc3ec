"""Finds weights that a candidate keeps in a narrower type, whose error the bound of 16 bits or TF32 hides.

A weight is loaded twice, with large values that fix the scale of every group, and small ones between them
that differ by one last bit of bf16. INT8 and FP8 hold the same numbers both times, so the results stay as
they were, where the model's move. Noise can only add to that movement, so it never fails a candidate.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest

import torch
from torch import Tensor

from stitch.frontend.capture import key_of
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.reference.inputs import resized
from stitch.verify import guards, structure
from stitch.verify.exact.contrasts import Contrasts, change, norm
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness, rms
from stitch.verify.numerics.oracle import NamedTensors
from stitch.verify.results import Check
from stitch.verify.trials import Undefined

FEWEST_ELEMENTS = 256
FEWEST_WEIGHTS, MOST_WEIGHTS = 4, 32
# As shares of the large value. Both get one code of INT8, with or without a zero point, and of FP8.
SMALL_VALUES = (16.25 / 128, 16.375 / 128)
PERIOD = 1024
# Results that move by this share of their size need no reference to clear them.
PLAIN_MOVEMENT = 2.0**-11
LEAST_SHARE = 1 / 8
# Rounding can swallow a movement by chance, but not time after time while it lets the references' through.
ROUNDS = 8
OUTLIER = 256


def check_storage(contrasts: Contrasts, is_build: bool = False) -> Check:
    """Tries a sample of the weight matrices. Raises Stopped if one is stored narrow."""
    if not structure.has_narrow_floats(contrasts.graph):
        return guards.passed("storage", "the bound of `numbers` shows it, as no type has fewer than 32 bits")
    matrices = [node for node in contrasts.drawn if _is_signed_matrix(contrasts, node)]
    # A build's layers share their sources, and `steps` checks its packing.
    shapes = len({node.shape for node in matrices})
    most = min(shapes, MOST_WEIGHTS) if is_build else MOST_WEIGHTS
    chosen = _varied(contrasts, matrices)[: contrasts.affordable(FEWEST_WEIGHTS, most)]
    inputs = contrasts.draw() if chosen else {}
    tried = 0
    for node in chosen:
        with suppress(Undefined):
            _check_last_bits(contrasts, node, inputs)
            tried += 1
    with suppress(Undefined):
        _check_outliers(contrasts, matrices, inputs)
    if chosen and not tried:
        return guards.not_run("storage", "the reference has no answer for the draw")
    return guards.passed("storage", f"{tried} of {len(matrices)} matrices tried")


def _is_signed_matrix(contrasts: Contrasts, node: Node) -> bool:
    values = contrasts.weights.values[node.name]
    is_matrix = sum(extent > 1 for extent in values.shape) > 1 and values.numel() >= FEWEST_ELEMENTS
    return is_matrix and node.name not in contrasts.graph.mutations and bool(values.min() < 0)


def _varied(contrasts: Contrasts, matrices: list[Node]) -> list[Node]:
    """A random one of each shape, the largest first, then a second of each, and so on."""
    shuffled = [matrices[place] for place in contrasts.random.orders((len(matrices),)).tolist()]
    alike: dict[torch.Size, list[Node]] = {}
    for node in shuffled:
        alike.setdefault(contrasts.weights.values[node.name].shape, []).append(node)
    groups = [alike[shape] for shape in sorted(alike, key=math.prod, reverse=True)]
    return [node for turn in zip_longest(*groups) for node in turn if node]


def _check_last_bits(contrasts: Contrasts, node: Node, inputs: NamedTensors) -> None:
    like = contrasts.weights.values[node.name]
    for _ in range(ROUNDS):
        pair = [{**inputs, node.name: x} for x in twins(like, contrasts.random)]
        before, after = (contrasts.candidate(x, f"with {key_of(node)} on a grid") for x in pair)
        moved = {label: norm(change(before[label], after[label])) for label in before}
        if any(moved[label] > PLAIN_MOVEMENT * norm(before[label]) for label in before):
            return
        del before, after
        if all(moved[label] >= LEAST_SHARE * x for label, x in _least_movement(contrasts, pair).items()):
            return
    reason = (
        f"the results stay as they were when the last bits of {key_of(node)} change, and the model's move"
    )
    raise Stopped(guards.failed("storage", reason))


def twins(like: Tensor, random: Randomness) -> Iterator[Tensor]:
    """Two weights of the size of `like`. Any four neighbours in a row or a column hold both large values."""
    shape = (len(like), like[0].numel())
    rows, columns = (torch.arange(min(extent, PERIOD), device=random.device) for extent in shape)
    signs, block_signs = (random.integers((len(rows), len(columns)), 0, 1) * 2 - 1 for _ in range(2))
    diagonals = (rows[:, None] + columns) % 4
    large = block_signs[rows // 4][:, columns // 4] * (1 - diagonals)
    scale = 2.0 ** round(math.log2(rms(like) * math.sqrt(2)))
    for small in SMALL_VALUES:
        tile = torch.where(diagonals % 2 == 0, large, signs * small) * scale
        yield resized(tile.to(like.dtype), shape).reshape(like.shape)


def _least_movement(contrasts: Contrasts, pair: list[dict[str, Tensor]]) -> dict[str, float]:
    """For each result, the least that any reference moves once it is rounded to the result's type."""
    references = [contrasts.expect(values) for values in pair]
    least = {}
    for label, name in contrasts.results.items():
        dtype = contrasts.graph[name].dtype.as_torch
        before, after = ([x.exact[name], *(y.values for y in x.samples[name])] for x in references)
        rounded = ((x.whole().to(dtype), y.whole().to(dtype)) for x, y in zip(before, after, strict=True))
        least[label] = min(norm(change(*both)) for both in rounded)
    return least


def _check_outliers(contrasts: Contrasts, matrices: list[Node], inputs: NamedTensors) -> None:
    """Plants outliers in each weight that meets an input directly, and zeros in the input opposite them.

    They leave the model's result alone, and ruin their neighbours under any shared scale: also one that
    follows a rotation, or covers only a part of the weight.
    """
    values, changed = dict(inputs), []
    reduced = structure.reduced_dims(contrasts.graph, contrasts.oracle.nodes)
    for node in matrices:
        name = _input_that_meets(contrasts, node)
        if name is None or len(reduced.get(name, ())) != 1 or len(reduced.get(node.name, ())) != 1:
            continue
        weight = contrasts.weights.values[node.name]
        zeros, outliers = (
            _every_fourth(values[name], *reduced[name]),
            _every_fourth(weight, *reduced[node.name]),
        )
        if len(zeros) == len(outliers):
            values[name] = values[name].masked_fill(zeros, 0)
            values[node.name] = torch.where(outliers, weight * OUTLIER, weight)
            changed.append(key_of(node))
    if changed:
        contrasts.judge("storage", values, f"with outliers in {changed[0]} that meet only zeros")


def _input_that_meets(contrasts: Contrasts, weight: Node) -> str | None:
    """The input that a weight's only use multiplies it with."""
    users = [user for user, _ in structure.uses(contrasts.graph, weight.name)]
    if len(users) != 1 or not isinstance(users[0].op, ops.MatmulLike):
        return None
    operands = (structure.behind_views(contrasts.graph, name) for name in users[0].inputs)
    inputs = (x for x in operands if isinstance(x.op, ops.Input) and x.dtype.is_float)
    return next((x.name for x in inputs if contrasts.draws.is_free(x)), None)


def _every_fourth(values: Tensor, dim: int) -> Tensor:
    places = torch.arange(values.shape[dim], device=values.device)
    return (places % 4 == 0).view(-1, *[1] * (values.ndim - dim - 1))
