"""Finds a token that meets a wrong expert, where the candidate's choices cannot be read.

Eager's own near ties then widen the bound until it hides one. But a tie falls the other way once the values
are dithered, and a fault stays. So a row of the results is wrong if it is far from float64 in every round,
while eager's is near in most.

In a deep model some tie upsets every row. So one router is tried at a time: the others choose among equal
experts, and its own are made large enough to outweigh the other layers' rounding.
"""

from collections import defaultdict

import torch
from torch import Tensor

from stitch.reference import last_of_equals
from stitch.verify import guards
from stitch.verify.exact.contrasts import Contrasts, change
from stitch.verify.guards import Stopped
from stitch.verify.inputs.mixtures import Mixture, find_mixtures, isolated
from stitch.verify.numerics.choices import PEAK_FACTOR
from stitch.verify.numerics.oracle import NamedTensors
from stitch.verify.results import Check
from stitch.verify.trials import Undefined

FEWEST_DRAWS, MOST_DRAWS, DRAWS_FOR_A_ROUTER = 4, 64, 3
# A row whose ties fall another way four times in five lasts through all once in 10⁹.
FEWEST_ROUNDS, MOST_ROUNDS = 3, 100
# The second is for a model that overflows with the first.
GAINS = (3.0, 1.0)
# As shares of a row. No expert matters less, and smaller errors are for `numbers` to judge.
LEAST_ERROR = 2.0**-7
# Where eager errs by more, a wrong expert would not show.
MOST_NOISE = 0.1
# The judge and the worker each hold one more copy of the experts.
MOST_ISOLATED_BYTES = 8 << 30


def check_routing(contrasts: Contrasts) -> Check:
    """Tries the first router, the last, and as many others as the device affords. Raises Stopped."""
    drawn = {x.name for x in contrasts.drawn} if contrasts.weights.nbytes <= MOST_ISOLATED_BYTES else ()
    mixtures = find_mixtures(contrasts.graph, drawn, contrasts.sizes)
    places = dict.fromkeys((0, len(mixtures) - 1, *contrasts.random.orders((len(mixtures),)).tolist()))
    lives = [mixtures[place] if mixtures else None for place in places] * DRAWS_FOR_A_ROUTER
    tried = {
        live and live.choice
        for live in lives[: contrasts.affordable(FEWEST_DRAWS, MOST_DRAWS)]
        if any(_Rounds(contrasts, mixtures, live, gain).decide() for gain in GAINS)
    }
    if not tried:
        return guards.not_run("routing", "eager's own error would hide a wrong expert")
    return guards.passed(
        "routing", f"{len(tried)} of {len(mixtures)} routers tried alone" if mixtures else ""
    )


class _Rounds:
    """Dithered calls on one draw, and the errors of each row of their results."""

    def __init__(
        self, contrasts: Contrasts, mixtures: list[Mixture], live: Mixture | None, gain: float
    ) -> None:
        self._contrasts, self._mixtures, self._live, self._gain = contrasts, mixtures, live, gain
        self._where = f"where only {live.choice} decides" if live else "around a choice"
        self._drawn = contrasts.draw()
        self._eager: dict[str, list[Tensor]] = defaultdict(list)
        self._least: dict[str, Tensor] = {}

    def decide(self) -> bool:
        """Whether a wrong expert would have shown. Raises Stopped if one does."""
        for done in range(MOST_ROUNDS):
            try:
                self._call(self._dithered(done))
            except Undefined:
                return False
            far = {label: least > self._bound(label) for label, least in self._least.items()}
            if done + 1 >= FEWEST_ROUNDS and not any(bool(rows.any()) for rows in far.values()):
                return any(float(torch.stack(x).median()) <= MOST_NOISE for x in self._eager.values())
        label, rows = next((label, rows.nonzero()) for label, rows in far.items() if bool(rows.any()))
        raise Stopped(
            guards.failed(
                "routing",
                f"{label} is wrong in all of {MOST_ROUNDS} dithered calls {self._where}",
                detail=f"{len(rows)} of {far[label].numel()} rows, first at {rows[0].tolist()}",
            )
        )

    def _dithered(self, done: int) -> NamedTensors:
        contrasts = self._contrasts
        values = self._drawn | contrasts.dithered_weights(done)
        values |= {name: contrasts.dithered(values[name]) for name in contrasts.free_floats}
        if self._live:
            values |= isolated(self._mixtures, self._live, contrasts.weights.values | values, self._gain)
        return values

    def _call(self, values: NamedTensors) -> None:
        contrasts = self._contrasts
        expected = contrasts.expect(values)
        if not expected.is_finite:
            raise Undefined("the results are not finite")
        # A tie of zeros, or of saturated scores, outlasts any dither.
        otherwise = last_of_equals.run_nodes(
            contrasts.graph,
            contrasts.oracle.nodes,
            expected.values,
            contrasts.results.values(),
            contrasts.sizes,
        )
        for label, got in contrasts.candidate(values, self._where).items():
            name = contrasts.results[label]
            if got.numel():
                exact = expected.exact[name].whole()
                honest = (otherwise[name], *(x.values.whole() for x in expected.samples[name]))
                self._eager[label].append(torch.stack([_row_errors(exact, x) for x in honest]).amax(0))
                errors = _row_errors(exact, got)
                self._least[label] = errors.minimum(self._least.get(label, errors))

    def _bound(self, label: str) -> Tensor:
        """From the median of eager's errors in each row, or in all rows if that is larger."""
        errors = torch.stack(self._eager[label])
        return PEAK_FACTOR * errors.median(0).values.maximum(errors.median()) + LEAST_ERROR


def _row_errors(exact: Tensor, values: Tensor) -> Tensor:
    """Each relative to its row's size. A row that is small by cancellation keeps a larger one."""
    exact, values = torch.atleast_2d(exact, values.to(exact.device))
    sizes = exact.norm(dim=-1)
    return change(exact, values).norm(dim=-1) / sizes.maximum(sizes.mean() / 4).clamp_min(1e-30)
