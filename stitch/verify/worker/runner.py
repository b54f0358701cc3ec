"""What the worker needs of a loaded candidate."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

# What the worker's own guards saw: for each guard that failed, the words. A pair adds a quotation of the
# candidate's result, which the judge keeps from language models. `fallback` has counts of operators.
Findings = dict[str, str | tuple[str, str] | Mapping[str, int]]


class Runner(Protocol):
    """A loaded candidate: a build's library, or a `ModelNew`."""

    def describe(self) -> dict[str, Any]:
        """What the judge should know of the candidate, and the findings so far."""

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Loads weights, and resets the state. The tensors are the worker's, and stay unchanged."""

    def drop_weights(self) -> None:
        """Lets go of the weights. Only steps can run until the next `set_weights`."""

    def separate_call(self, weights: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> Callable[[], object]:
        """A plain call of a second instance, which has its own copy of the weights."""

    def checked_call(
        self,
        inputs: Sequence[Tensor],
        draws: Sequence[Tensor],
        outputs: Sequence[Mapping[str, Any]],
        findings: Findings,
    ) -> list[Tensor]:
        """One call under every guard. `outputs` has the shape and the type of each result."""

    def plain_call(self, inputs: Sequence[Tensor]) -> Callable[[], object]:
        """The call as a user makes it, with nothing watching."""

    def outputs_of(self, result: object, findings: Findings) -> list[Tensor]:
        """The tensors in the result of a plain call."""

    def state(self, key: str) -> Tensor: ...

    def close(self) -> None: ...
