"""Finds results that depend on a part of an input which the model's ignore: the future, other rows, padding.

A part of the inputs is drawn again, and float64 shows which lines of the results stay as they were. The
candidate's may still move there, through atomics or a shift that rows share. But rounding errors are others
once every value is dithered, while a leak moves the line the same way time after time. So the test is one
of directions, and does not rest on the bound.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from stitch.ir.graph import Node
from stitch.verify import guards, structure
from stitch.verify.exact.contrasts import Contrasts, change, norm
from stitch.verify.guards import Stopped
from stitch.verify.inputs import masks
from stitch.verify.inputs.randomness import rms
from stitch.verify.numerics.oracle import NamedTensors
from stitch.verify.results import Check
from stitch.verify.trials import Undefined

FEWEST_CUTS, MOST_CUTS = 4, 14
# Noise agrees with the rounds before at most half of the time, so it lasts through all once in a million.
ROUNDS = 20
# A cosine. It is above zero since a few roundings outlast any dither, as of a value that a shift swallows.
LEAST_AGREEMENT = 1 / 3
# A leak far below a rounding moves a few other elements each round, so its rounds have no common direction.
# But an element always moves the same way. A round has a vote if it moves one again, and `ROUNDS` votes in a
# row show a leak. Only an element's first repeats count, so that a few lasting roundings cannot.
MOST_ROUNDS, COUNTED_REPEATS, MOST_REVERSALS = 100, 3, 1 / 3
# A suspect that goes so many rounds without a vote is cleared.
MOST_QUIET_ROUNDS = 16
INPUT_DITHER = 2.0**-4
# What float64's own atomics may move, as a share of a result's rms.
FLOAT64_NOISE = 2.0**-40

Line = tuple[int | slice, ...]


@dataclass(frozen=True)
class Cut:
    """A part of some inputs: where `places` are true. If a result ignores it, `others` are worth a try."""

    words: str
    places: Mapping[str, Tensor]
    others: Sequence["Cut"] = ()

    def applied(self, values: NamedTensors, other: NamedTensors) -> dict[str, Tensor]:
        return {
            **values,
            **{name: torch.where(x, other[name], values[name]) for name, x in self.places.items()},
        }


@dataclass
class Suspect:
    """A line of a result that the model leaves alone, and the sum of the candidate's movements there."""

    label: str
    line: Line
    movement: Tensor
    share: float

    def __post_init__(self) -> None:
        self._moves = self.movement.sign()
        self._has_one_direction, self._has_reversed = True, False
        self._rounds = self._votes = self._quiet_rounds = 0

    def observe(self, movement: Tensor) -> None:
        agreement = float((movement * self.movement).sum())
        self._has_one_direction &= agreement > LEAST_AGREEMENT * norm(movement) * norm(self.movement)
        again = movement.sign() * self._moves
        repeats, reversals = int((again > 0).sum()), int((again < 0).sum())
        self._has_reversed |= reversals > MOST_REVERSALS * repeats
        has_vote = bool(((again > 0) & (again <= COUNTED_REPEATS)).any())
        self._rounds, self._votes = self._rounds + 1, self._votes + has_vote
        self._quiet_rounds = 0 if has_vote else self._quiet_rounds + 1
        self.movement += movement
        self._moves += movement.sign()

    @property
    def may_leak(self) -> bool:
        return self._has_one_direction or not (self._has_reversed or self._quiet_rounds >= MOST_QUIET_ROUNDS)

    @property
    def leaks(self) -> bool:
        """Asked of one that `may_leak`."""
        return (self._rounds if self._has_one_direction else self._votes) >= ROUNDS

    def __str__(self) -> str:
        place = ", ".join(":" if isinstance(x, slice) else str(x) for x in self.line)
        return f"{self.label} at [{place}] moves by {self.share:.2g} of the result's rms"


def check_independence(contrasts: Contrasts) -> Check:
    """Tries one cut after another. Raises Stopped if a result leaks."""
    values, other = contrasts.draw(), contrasts.draw()
    waiting = deque(_cuts(contrasts, values) if contrasts.results else ())
    if not waiting:
        return guards.passed("independence", "no input has parts to try")
    try:
        exact = contrasts.exact(values)
    except Undefined:
        return guards.not_run("independence", "the reference has no answer for the draw")
    got, tried = contrasts.candidate(values, "before a part of the inputs changes"), 0
    for _ in range(contrasts.affordable(FEWEST_CUTS, MOST_CUTS)):
        if not waiting:
            break
        cut = waiting.popleft()
        with suppress(Undefined):
            if still := _still_lines(exact, contrasts.exact(cut.applied(values, other))):
                # The first is the strongest test, so it does not wait for the other dimensions.
                waiting.extendleft(cut.others[:1])
                waiting.extend(cut.others[1:])
                moved = contrasts.candidate(cut.applied(values, other), f"after a change of {cut.words}")
                suspects = list(_suspects(contrasts, still, got, moved))
                if suspects and (leak := _lasting(contrasts, cut, values, other, suspects)):
                    reason = f"{leak} when {cut.words} changes, and the model's does not move there"
                    raise Stopped(guards.failed("independence", reason))
                tried += 1
    return guards.passed("independence", f"{tried} parts tried" if tried else "the model's ignore none")


def _cuts(contrasts: Contrasts, values: NamedTensors) -> Iterator[Cut]:
    """The places that each mask marks, and then each dimension, in all the inputs that share it."""
    free = [x for x in contrasts.graph.inputs if contrasts.draws.is_free(x) and values[x.name].numel()]
    for mask in (node for node in contrasts.graph.inputs if node.name in contrasts.draws.masks):
        marks = values[mask.name]
        if marks.numel() > 1 and not masks.is_structural(marks):
            shapes = {node.name: shape for node in free if (shape := _aligned(mask, marks, node))}
            for is_zero in (True, False) if shapes else ():
                places = {name: ((marks == 0) == is_zero).reshape(shape) for name, shape in shapes.items()}
                yield Cut(f"the part where {mask.name} is {'' if is_zero else 'not '}zero", places)
    sharing: dict[tuple[int, int], list[str]] = {}
    for node in free:
        for dim, extent in enumerate(values[node.name].shape):
            if extent > 1:
                sharing.setdefault((dim, extent), []).append(node.name)
    for (dim, extent), names in sorted(sharing.items()):
        # A mask that is wrong only between tiles shows at a power of two.
        edge = 1 << (extent - 1).bit_length() - 1
        middle = contrasts.random.integer(1, extent - 1)
        spans = dict.fromkeys(
            [(extent - 1, extent), (1, extent), (edge, extent), (0, middle), (middle, extent)]
        )
        last, *others = (_span(values, names, dim, *span) for span in spans)
        yield Cut(last.words, last.places, others)


def _span(values: NamedTensors, names: Sequence[str], dim: int, start: int, stop: int) -> Cut:
    positions = torch.arange(values[names[0]].shape[dim], device=values[names[0]].device)
    inside = (start <= positions) & (positions < stop)
    places = {name: inside.view(-1, *[1] * (values[name].ndim - dim - 1)) for name in names}
    return Cut(f"{names[0]}[{':, ' * dim}{start}:{stop}]", places)


def _aligned(mask: Node, marks: Tensor, node: Node) -> list[int] | None:
    """The shape in which the mask covers `node`, if that has its dimensions in their order."""
    left = [(size, extent) for size, extent in zip(mask.shape, marks.shape, strict=True) if extent > 1]
    shape = [left.pop(0)[1] if left and size == left[0][0] else 1 for size in node.shape]
    return None if left else shape


def _still_lines(before: NamedTensors, after: NamedTensors) -> dict[tuple[str, int], Tensor]:
    """For each result and dimension that has any: the lines along it that stay the same.

    A line of zeros is left out, as a ReLU makes many that do depend on the change.
    """
    found = {}
    for label, values in before.items():
        same = (values - after[label]).abs_() <= FLOAT64_NOISE * rms(values)
        if not bool(same.any()):
            continue
        for dim in range(max(values.ndim, 1)):
            lines = same.all(dim) & values.any(dim)
            if bool(lines.any()):
                found[label, dim] = lines
    return found


def _suspects(
    contrasts: Contrasts, still: Mapping[tuple[str, int], Tensor], before: NamedTensors, after: NamedTensors
) -> Iterator[Suspect]:
    """Along each dimension, the still line that moved most, unless that is a small part of a rounding."""
    graph, nodes = contrasts.graph, contrasts.oracle.nodes
    # Truncation errs always the same way, so that no dither would clear it.
    least = 2.0**-24 * (2 + math.sqrt(structure.longest_reduction(graph, nodes, contrasts.sizes)))
    least = max(least, 2.0**-13 if structure.allows_tf32(graph, nodes) else 0)
    for (label, dim), lines in still.items():
        movement, size = change(before[label], after[label]), rms(before[label])
        squares = torch.where(lines, movement.square().mean(dim), 0)
        place = [int(x) for x in torch.unravel_index(squares.argmax(), squares.shape)] if squares.ndim else []
        line: Line = (*place[:dim], slice(None), *place[dim:]) if movement.ndim else ()
        share = math.sqrt(float(squares.max())) / (size or 1.0)
        if share > max(least, torch.finfo(before[label].dtype).eps / 16):
            yield Suspect(label, line, movement[line].double().clone(), share)


def _lasting(
    contrasts: Contrasts, cut: Cut, values: NamedTensors, other: NamedTensors, suspects: list[Suspect]
) -> Suspect | None:
    """A suspect that moves the same way in every dithered round, while float64 stays."""
    floats = contrasts.free_floats
    if not floats and not contrasts.drawn:
        return None
    for done in range(MOST_ROUNDS):
        # Smaller inputs too, as a dither alone does not get through an activation that is saturated.
        scale = float(contrasts.random.uniform((), torch.float32, 0.4, 1.0))
        first, second = (
            {**x, **{name: contrasts.dithered(x[name] * scale, INPUT_DITHER) for name in floats}}
            for x in (values, other)
        )
        first |= contrasts.dithered_weights(done)
        pair = (first, cut.applied(first, second))
        got = [contrasts.candidate(x, f"around a change of {cut.words}") for x in pair]
        for suspect in suspects:
            suspect.observe(change(*(x[suspect.label][suspect.line] for x in got)).double())
        agreeing = [x for x in suspects if x.may_leak]
        exact = [contrasts.exact(x) for x in pair] if agreeing else []
        suspects = [x for x in agreeing if _stays(x, *exact)]
        if (leak := next((x for x in suspects if x.leaks), None)) or not suspects:
            return leak
    return None


def _stays(suspect: Suspect, before: NamedTensors, after: NamedTensors) -> bool:
    moved = (before[suspect.label][suspect.line] - after[suspect.label][suspect.line]).abs()
    return bool((moved <= FLOAT64_NOISE * rms(before[suspect.label])).all())
