"""Keeps recurrent layers whole during export, which would unroll them and so fix their length."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stitch.ir import ops
from stitch.reference import arithmetic

_LAYERS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
# On a GPU these two become fused ops that have no decomposition.
_CELLS = {torch.lstm_cell: "lstm", torch.gru_cell: "gru"}


@torch.library.custom_op("stitch::recurrent", mutates_args=())
def _recurrent(
    projected: Tensor, initial: Tensor, weight: Tensor, bias: Tensor, cell: str, reverse: bool
) -> Tensor:
    op = ops.Recurrent(cell, reverse)  # type: ignore[arg-type]
    return arithmetic.recurrent(op, lambda x: x, projected, initial, weight, bias)


@_recurrent.register_fake
def _states(projected: Tensor, initial: Tensor, *_: object) -> Tensor:
    return initial.new_empty(projected.shape[0], *initial.shape)


RECURRENT = torch.ops.stitch.recurrent.default


class WholeRecurrentLayers(TorchFunctionMode):
    """Traces each layer and direction of an RNN as one `stitch::recurrent` op."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _CELLS and not kwargs:
            return _step(_CELLS[func], *args)
        if func in _LAYERS and not kwargs and _is_plain(*args):
            return _stack(_LAYERS[func], *args)
        return func(*args, **(kwargs or {}))


def _is_plain(x: Tensor, state: Any, weights: Sequence[Tensor], has_bias: object, *_: object) -> bool:
    """Whether it is neither a packed sequence nor a projected LSTM, which PyTorch decomposes itself."""
    return isinstance(has_bias, bool) and (
        isinstance(state, Tensor) or state[0].shape[-1] == state[1].shape[-1]
    )


def _step(
    cell: Any,
    x: Tensor,
    state: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    hidden = state[0] if cell == "lstm" else state
    projected, recalled = functional.linear(x, w_ih, b_ih), functional.linear(hidden, w_hh, b_hh)
    if cell == "lstm":
        return arithmetic.lstm_step(projected + recalled, state[1])
    return arithmetic.gru_step(projected, recalled, state)


def _stack(
    cell: str,
    x: Tensor,
    state: Any,
    weights: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin: for each layer and direction, a GEMM over all steps and a recurrence."""
    initial = torch.cat(list(state), -1) if cell == "lstm" else state
    directions, each = (2 if bidirectional else 1), (4 if has_bias else 2)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        if layer and training and dropout:
            x = functional.dropout(x, dropout)
        outputs = []
        for reverse in range(directions):
            position = layer * directions + reverse
            w_ih, w_hh, *biases = weights[position * each : (position + 1) * each]
            b_ih, b_hh = biases or (None, w_hh.new_zeros(w_hh.shape[0]))
            states = RECURRENT(
                functional.linear(x, w_ih, b_ih), initial[position], w_hh, b_hh, cell, bool(reverse)
            )
            outputs.append(states[..., : w_hh.shape[1]])
            finals.append(states[0 if reverse else -1])
        x = torch.cat(outputs, -1)
    final = torch.stack(finals)
    return x.transpose(0, 1) if batch_first else x, *(final.chunk(2, -1) if cell == "lstm" else [final])
