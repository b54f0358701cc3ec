"""Keeps the recurrences of transformers' hybrid models whole.

Its models run them through a few functions that stand for the kernels of mamba_ssm, causal_conv1d and fla.
While a model is traced, each of those is one stateful op and the pointwise work around it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from stitch.frontend.lowering.stateful import linear_attention, short_convolution

_L2_EPSILON = 1e-6
_TYPES = (torch.bfloat16, torch.float16, torch.float32)

StatefulCall = Callable[[Tensor | None, Tensor | None], tuple[Tensor, Tensor]]


class Recurrences:
    """Stands in for those functions. A method takes their arguments, or gives NotImplemented."""

    # Whether a delta rule's state has its values adjacent, as transformers' caches do.
    keys_first = True

    def carry(self, op: StatefulCall, states: Tensor | None) -> tuple[Tensor, Tensor]:
        """Runs `op(states, spans)` from the `states` that the model gave. A subclass may keep its own."""
        return op(states, None)

    def unpadded(self, x: Tensor) -> Tensor:
        """What tokens add to a state, as `[batch, tokens, width]`. A subclass may hide some."""
        return x

    def decline(self, name: str) -> None:
        """Called before the model's own function runs after all."""

    def causal_conv1d_fn(
        self, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None,
        activation: str | None = None, dilation: int = 1, **_: Any,
    ) -> Any:  # fmt: skip
        return (
            self._convolve(hidden_states, weight, bias, activation, None) if dilation == 1 else NotImplemented
        )

    def causal_conv1d_update(
        self, hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Any:  # fmt: skip
        return self._convolve(hidden_states, weight, bias, activation, conv_state)

    def mamba_selective_scan(
        self, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
        z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
        return_last_state: bool = False, **_: Any,
    ) -> Any:  # fmt: skip
        x, dt = hidden_states.mT, _time_steps(dt.mT, delta_bias, delta_softplus)
        y, states = self._selective(x[..., None], dt, A, B.mT[:, :, None], C.mT[:, :, None], None)
        y = _skipped_and_gated(y[..., 0], x, D, None if z is None else z.mT).mT
        return (y, states[:, :, 0]) if return_last_state else y

    def mamba_selective_state_update(
        self, state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
        D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
        z: Tensor | None = None, **_: Any,
    ) -> Any:  # fmt: skip
        x, dt = hidden_states[:, None, :, None], _time_steps(dt, dt_bias, dt_softplus)[:, None]
        y, states = self._selective(x, dt, A, B[:, None, None], C[:, None, None], state)
        state.copy_(states)
        return _skipped_and_gated(y[:, 0, :, 0], hidden_states, D, z).to(hidden_states.dtype)

    def mamba2_chunk_scan(
        self, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int,
        D: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
        dt_softplus: bool = False, dt_limit: tuple[float, float] = (0.0, torch.inf),
        return_final_states: bool = False, **_: Any,
    ) -> Any:  # fmt: skip
        dt = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
        # The result is a float32, which may be beyond the range of float16.
        x = hidden_states.float() if hidden_states.dtype == torch.float16 else hidden_states
        y, states = self._selective(x, dt, A[:, None], B, C, _in_float32(initial_states))
        y = _skipped_and_gated(y.float(), hidden_states.float(), None if D is None else D[:, None], None)
        return (y, states) if return_final_states else y

    def mamba2_selective_state_update(
        self, state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
        D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
        z: Tensor | None = None, **_: Any,
    ) -> Any:  # fmt: skip
        # Models expand these from one number a head.
        strides = (dt.stride(2), *A.stride()[1:], 0 if dt_bias is None else dt_bias.stride(1))
        if any(stride != 0 for stride in strides):
            return NotImplemented
        dt = _time_steps(dt[:, None, :, 0], None if dt_bias is None else dt_bias[:, 0], dt_softplus)
        y, states = self._selective(hidden_states[:, None], dt, A[:, :1, 0], B[:, None], C[:, None], state)
        state.copy_(states)
        return _skipped_and_gated(y[:, 0], hidden_states, D, z).to(hidden_states.dtype)

    def torch_recurrent_gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *,
        initial_state: Tensor | None = None, output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False, **_: Any,
    ) -> Any:  # fmt: skip
        beta = self.unpadded(beta)
        gates, rates = g if g.dim() == 4 else g[..., None], g.new_ones(g.shape[2], 1)
        settings = (
            True,
            query.shape[3] ** -0.5,
            _L2_EPSILON if use_qk_l2norm_in_kernel else None,
            self.keys_first,
        )
        y, states = self.carry(
            lambda states, spans: linear_attention(
                query, key, value, beta, gates, rates, states, spans, *settings
            ),
            _in_float32(initial_state),
        )
        return y.to(query.dtype), states if output_final_state else None

    torch_chunk_gated_delta_rule = torch_recurrent_gated_delta_rule
    chunk_kimi_delta_attention = recurrent_kimi_delta_attention = torch_recurrent_gated_delta_rule

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, state: Tensor | None
    ) -> Tensor:
        from transformers.activations import ACT2FN

        is_silu, rows = activation in ("silu", "swish"), self.unpadded(x.mT.to(weight.dtype))
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        y, states = self.carry(
            lambda states, spans: short_convolution(rows, weight, bias, states, spans, is_silu), state
        )
        if state is not None:
            state.copy_(states)
        return (y if is_silu or activation is None else ACT2FN[activation](y)).mT.to(x.dtype)

    def _selective(
        self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, states: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        operands = (C, B, x, self.unpadded(dt), dt[..., None], A)
        return self.carry(
            lambda states, spans: linear_attention(*operands, states, spans, False, 1.0, None, False), states
        )


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return functional.softplus(dt) if softplus else dt


def _skipped_and_gated(y: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    y = y if skip is None else y + x * skip
    return y if gate is None else y * functional.silu(gate)


def _in_float32(states: Tensor | None) -> Tensor | None:
    return None if states is None else states.float()


_OWN = ("keys_first", "carry", "unpadded", "decline")
_NAMES = [name for name in vars(Recurrences) if not name.startswith("_") and name not in _OWN]
# The functions are globals, and another thread may be running the model meanwhile.
_ACTIVE: ContextVar[Recurrences | None] = ContextVar("recurrences", default=None)


def recurrence_functions(model: nn.Module) -> list[tuple[ModuleType, str]]:
    """Those functions, by their source file and name, in the files that the modules of `model` come from."""
    homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    sources = (sys.modules[home] for home in homes if home.startswith("transformers.models."))
    return [(source, name) for source in sources for name in vars(source).keys() & _NAMES]


@contextmanager
def whole_recurrences(model: nn.Module, recurrences: Recurrences) -> Iterator[None]:
    """Has `recurrences` stand in for the functions that the modules of `model` call, in this thread."""
    with ExitStack() as stack:
        stack.callback(_ACTIVE.reset, _ACTIVE.set(recurrences))
        for source, name in recurrence_functions(model):
            stack.enter_context(patch.object(source, name, partial(_call, name, getattr(source, name))))
        yield


def _call(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if recurrences := _ACTIVE.get():
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()]
        if all(x.dtype in _TYPES for x in tensors):
            result = getattr(recurrences, name)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        recurrences.decline(name)
    return original(*args, **kwargs)
