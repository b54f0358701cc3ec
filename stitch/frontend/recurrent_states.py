"""The states of a hybrid decoder's recurrent layers, one for each row of its cache."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stitch.errors import ProgramError
from stitch.frontend.tracing.hybrids import Recurrences, StatefulCall
from stitch.runtime.generation.runner import RECURRENT


class State(NamedTuple):
    """What one recurrence or convolution keeps for a row."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@torch.inference_mode(False)
def add_states(decoder: nn.Module, states: Sequence[State], rows: int, device: torch.device) -> None:
    for number, (shape, dtype) in enumerate(states):
        zeros = torch.zeros(rows, *shape, dtype=dtype, device=device)
        decoder.register_buffer(f"{RECURRENT}{number}", zeros, persistent=False)


def states_of(decoder: nn.Module) -> list[Tensor]:
    return [x for name, x in decoder.named_buffers(recurse=False) if name.startswith(RECURRENT)]


def spans_of_rows(rows: Tensor, positions: Tensor, count: int) -> Tensor:
    """The `spans` of `ops.Stateful`, for a cache of `count` rows. A row starts afresh at position 0.

    A span goes from its row's first token to the next row's, so that any integers make a valid call for the
    Verifier to draw.
    """
    tokens, numbers = rows.shape[0], torch.arange(count, device=rows.device)
    is_own = rows.clamp(0, count - 1) == numbers[:, None]
    # In 32 bits, which the fastest sort takes.
    starts, owners = (
        torch.where(is_own, torch.arange(tokens, device=rows.device), tokens).amin(1).int().sort()
    )
    starts = starts.long()
    ends = torch.where(numbers < count - 1, starts.roll(-1), tokens)
    resumes = positions[starts.clamp(max=tokens - 1)] != 0
    return torch.stack([owners, starts, ends, resumes.long()], 1)


class _Undeclining(Recurrences):
    """For states that the model never sees, and so have the layout that decoding reads fastest."""

    keys_first = False

    def decline(self, name: str) -> None:
        raise ProgramError(
            f"The model calls {name} in float64 or with a dilation, so its state cannot be kept.",
            "Load it in 32 or 16 bits, or call `stitch.compile` on a module of your own.",
        )


class StateFinder(_Undeclining):
    """Notes the `states` of a call, in the order in which the model comes to them."""

    def __init__(self) -> None:
        self.states: list[State] = []

    def carry(self, op: StatefulCall, states: Tensor | None) -> tuple[Tensor, Tensor]:
        outputs, after = op(None, None)
        self.states.append(State(tuple(after.shape[1:]), after.dtype))
        return outputs, after


class KeptStates(_Undeclining):
    """Gives each recurrence of a call the next of `buffers`, and updates that.

    Packed tokens have `spans`. In a batch, the tokens that are not `real` are left padding.
    """

    def __init__(
        self, buffers: Iterable[Tensor], spans: Tensor | None = None, real: Tensor | None = None
    ) -> None:
        self._buffers, self._spans, self._real = iter(buffers), spans, real

    def unpadded(self, x: Tensor) -> Tensor:
        return x if self._real is None else torch.where(self._real[..., None], x, 0)

    def carry(self, op: StatefulCall, states: Tensor | None) -> tuple[Tensor, Tensor]:
        buffer = next(self._buffers)
        outputs, after = op(buffer, self._spans)
        return outputs, buffer.copy_(after)
