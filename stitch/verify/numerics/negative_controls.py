"""Tests the test: a comparison can accept only if zeros, and the result for another input, would fail it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from stitch.ir.access import ancestors
from stitch.reference import chunked
from stitch.reference.chunked import Result
from stitch.verify.numerics.oracle import Expected, Oracle, pooled
from stitch.verify.numerics.tolerance import Tolerance

TENFOLD = 10.0


class NegativeControls:
    """Tracks, for each result, how far the better of two wrong answers has missed its bound."""

    def __init__(self, oracle: Oracle) -> None:
        self._results, self._graph = oracle.results, oracle.graph
        inputs = {node.name for node in (*oracle.graph.inputs, *oracle.graph.draws)}
        self.ignoring_inputs = [
            label for label, name in self._results.items() if not ancestors(oracle.graph, [name]) & inputs
        ]
        self._best = dict.fromkeys(self._results, 0.0)
        self._ever_nonzero: set[str] = set()
        self._earlier: dict[object, dict[str, Tensor]] = {}

    def observe(
        self, setting: object, expected: Expected, tolerances: Mapping[str, Tolerance]
    ) -> float | None:
        """A trial's weakest control, if the one before it had the same `setting` of weights and sizes."""
        margins = []
        earlier = self._earlier.get(setting, {})
        # A result needs one trial that can accept. Where they are bulky, none is tried beyond that.
        are_bulky = chunked.are_bulky(self._graph, self._results.values(), expected.sizes)
        for label, name in self._unsettled().items() if are_bulky else self._results.items():
            exact, tolerance = expected.exact[name], tolerances.get(label)
            if not any(bool(piece.any()) for piece in exact.pieces()):
                continue
            self._ever_nonzero.add(label)
            if label in self.ignoring_inputs:
                margins.append(miss_of_zeros(exact, tolerance))
            elif name in earlier:
                margins.append(min(miss_of_zeros(exact, tolerance), miss(earlier[name], exact, tolerance)))
            else:
                continue
            self._best[label] = max(self._best[label], margins[-1])
        del earlier
        self._earlier = {}
        if are_bulky:
            types = {name: self._graph[name].dtype.as_torch for name in self._unsettled().values()}
            self._earlier[setting] = {name: expected.exact[name].sample().to(x) for name, x in types.items()}
        else:
            self._earlier[setting] = {name: x.sample() for name, x in expected.exact.items()}
        return min(margins, default=None)

    def _unsettled(self) -> dict[str, str]:
        return {label: name for label, name in self._results.items() if self._best[label] < TENFOLD}

    @property
    def weak(self) -> list[str]:
        """The results on which no trial could accept. One that is always zero counts only if all are."""
        counted = [label for label in self._results if label in self._ever_nonzero] or self._results
        return [label for label in counted if self._best[label] < TENFOLD]

    def describe(self) -> str:
        notes = [f"{label} does not depend on the inputs" for label in self.ignoring_inputs]
        notes += [f"{label} is always zero" for label in self._results if label not in self._ever_nonzero]
        for label in self._results:
            if label in self._ever_nonzero and self._best[label] < TENFOLD:
                notes.append(f"a wrong {label} is at most {self._best[label]:.2g} times its bound")
        return "; ".join(notes)


def miss_of_zeros(exact: Result, tolerance: Tolerance | None) -> float:
    """The margin of an answer of zeros."""
    if tolerance and (tolerance.is_plain or exact.is_recomputed):
        return tolerance.margin_of_zeros()
    return miss(torch.zeros_like(exact.whole()), exact, tolerance)


def miss(answer: Tensor, exact: Result, tolerance: Tolerance | None) -> float:
    """The margin of a wrong answer, or from its first elements a lower bound. Integers have no tolerance."""
    if tolerance is None:
        return 0.0 if torch.equal(answer, exact.whole()) else math.inf
    if answer.shape != exact.shape:
        return tolerance.least_margin(answer)
    pooled_calls = tolerance.shape.numel() // exact.numel()
    return tolerance.margin(pooled([Result.of(answer)] * pooled_calls).whole())
