"""Calls of one candidate on sources that differ in one respect, so that it can be compared with itself."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stitch.errors import StitchError
from stitch.frontend.capture import key_of
from stitch.ir.graph import Graph, Node
from stitch.reference import chunked
from stitch.reference.inputs import LARGEST_PERTURBED_WEIGHT
from stitch.verify import structure
from stitch.verify.guards import Stopped
from stitch.verify.inputs.schedule import LIMITS, Sizes
from stitch.verify.inputs.weights import MAX_KEPT_BYTES, WeightSet
from stitch.verify.numerics.oracle import Expected, NamedTensors, calls_to_pool
from stitch.verify.numerics.pooling import elements_of_call
from stitch.verify.trials import Trials, Undefined

_SMALL_SIZE = 259
_BYTES_LOADED = {"cpu": 1 << 30, "cuda": 1 << 35}
DITHER = 2.0**-6
# Large weights are slow to send, and most noise is cleared without them.
ROUNDS_WITHOUT_LARGE_WEIGHTS = 6


def sizes_for_contrasts(graph: Graph, main: Sizes) -> Sizes | None:
    """Sizes at which several calls can be held at once, if there are any. A batch gets a second row."""
    wide = {x.name: max(main[x.name], min(x.high, 2)) for x in graph.symbols}
    small = {x.name: max(min(wide[x.name], _SMALL_SIZE), x.low) for x in graph.symbols}
    return next((x for x in (wide, small) if elements_of_call(graph, x) <= chunked.HUGE // 2), None)


class Contrasts:
    """Runs the candidate and the references on chosen values.

    `values` are a call's inputs and draws, and any of the `drawn` weights that differ from `weights`.

    Results go by label, and are only the floats. Values that the model has no answer for raise Undefined.
    """

    def __init__(
        self,
        trials: Trials,
        weights: WeightSet,
        drawn: Sequence[Node],
        sizes: Sizes,
    ) -> None:
        self.graph, self.oracle, self.draws = trials.oracle.graph, trials.oracle, trials.draws
        self.weights, self.drawn, self.sizes, self.random = weights, drawn, sizes, trials.oracle.random
        self.results = {x: name for x, name in self.oracle.results.items() if self.oracle.has_tolerance(name)}
        self._trials, self._session, self._handle = trials, trials.session, trials.handle
        self._has_state = any(node.name in self.graph.mutations for node in self.graph.weights)
        self._changes: NamedTensors = {}

    def affordable(self, fewest: int, most: int) -> int:
        """How many contrasts the device has time for."""
        device = self._session.device.type
        calls = LIMITS[device].usual // max(structure.work(self.graph, self.sizes), 1)
        loads = _BYTES_LOADED[device] // max(self.weights.nbytes, 1)
        return int(min(max(min(calls, loads), fewest), most))

    def draw(self) -> dict[str, Tensor]:
        return self.draws.draw("signed", self.sizes) | self.draws.hidden(self.sizes)

    @property
    def free_floats(self) -> list[str]:
        """The inputs that can be dithered."""
        floats = (x for x in self.graph.inputs if x.dtype.is_float and not x.dtype.is_fp8)
        return [node.name for node in floats if self.draws.is_free(node)]

    def dithered(self, values: Tensor, share: float = DITHER) -> Tensor:
        """`values`, each moved by up to `share` of itself, so that every rounding falls afresh."""
        return values + values * self.random.uniform(values.shape, values.dtype, -share, share)

    def dithered_weights(self, rounds_done: int) -> dict[str, Tensor]:
        """The small ones, or all of them in later rounds and where nothing else can be dithered."""
        weights = {node.name: self.weights.values[node.name] for node in self.drawn}
        small = {name: x for name, x in weights.items() if x.numel() <= LARGEST_PERTURBED_WEIGHT}
        spares_large = rounds_done < ROUNDS_WITHOUT_LARGE_WEIGHTS or self.weights.nbytes > MAX_KEPT_BYTES
        chosen = small if spares_large and (self.free_floats or small) else weights
        return {name: self.dithered(x) for name, x in chosen.items()}

    def candidate(self, values: NamedTensors, where: str) -> dict[str, Tensor]:
        results = self._call(values, where)
        return {label: results[label] for label in self.results}

    def _call(self, values: NamedTensors, where: str) -> NamedTensors:
        changes = {key_of(node): values[node.name] for node in self.drawn if node.name in values}
        try:
            if self._has_state or _identities(changes) != _identities(self._changes):
                self._changes = changes
                self._session.ask(self._handle, "change_weights", changes=changes)
            return self._trials.results_on(values, self.sizes, where)
        except Stopped as stopped:
            # It is not at fault where the model has no answer either, as for an index out of range.
            if stopped.hung or self._has_answer(values):
                raise
            self._session.discard_worker()
            self.restore()
            raise Undefined(stopped.check.reason) from None

    def exact(self, values: NamedTensors) -> dict[str, Tensor]:
        sources = self._checked(values)
        try:
            results = self.oracle.in_float64(sources, self.sizes)
        except StitchError as error:
            raise Undefined(error.cause) from None
        return {label: results[name].whole() for label, name in self.results.items()}

    def expect(self, values: NamedTensors) -> Expected:
        try:
            return self.oracle.expect(self._checked(values), self.sizes)
        except StitchError as error:
            raise Undefined(error.cause) from None

    def judge(self, guard: str, values: NamedTensors, where: str) -> float:
        """One call under the numeric rule: gives its margin, or raises Stopped."""
        expected = self.expect(values)
        if not expected.is_finite or calls_to_pool(expected) > 1:
            raise Undefined("the results are not finite, or too few to judge from one call")
        judgement = self.oracle.judge([self._trials.observed(expected, self._call(values, where), where)])
        if judgement.finding.fails:
            raise Stopped(judgement.finding.as_failure(guard, f"{judgement.label} is wrong {where}"))
        return judgement.finding.margin

    def restore(self) -> None:
        self._changes = {}
        self._session.use_weights(self._handle, self.weights)

    def _has_answer(self, values: NamedTensors) -> bool:
        try:
            self.exact(values)
        except Undefined:
            return False
        return True

    def _checked(self, values: NamedTensors) -> dict[str, Tensor]:
        sources = {**self.weights.values, **values}
        if self._trials.divides_by_zero(sources, self.sizes):
            raise Undefined("An integer is divided by zero.")
        return sources


def change(before: Tensor, after: Tensor) -> Tensor:
    """`after - before` in at least float32, and zero where either is not finite."""
    return (after.to(torch.promote_types(after.dtype, torch.float32)) - before).nan_to_num_(0, 0, 0)


def norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values.nan_to_num(0, 0, 0), dtype=torch.float64))


def _identities(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {key: id(x) for key, x in tensors.items()}
