"""Batched forms for the mixtures in transformers that have only a loop over their experts, or run them all.

Each stands in for one class's `forward` while a model is traced. The capture's check compares the two.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


@contextmanager
def without_loops_over_experts(model: nn.Module) -> Iterator[None]:
    with ExitStack() as patches:
        for module in model.modules():
            kind = type(module)
            if kind.__module__.startswith("transformers.") and (forward := _FORWARDS.get(kind.__name__)):
                patches.enter_context(patch.object(module, "forward", partial(forward, module)))
        yield


def _by_row(x: Tensor, matrices: Tensor, chosen: Tensor) -> Tensor:
    return torch.bmm(x[:, None], matrices[chosen])[:, 0]


def _mixed(run: Callable[[Tensor, Tensor], Tensor], x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`run(rows, experts)` for each token's `chosen` experts, added up by their `shares`."""
    top = chosen.shape[1]
    results = run(x.repeat_interleave(top, 0), chosen.flatten())
    return (results.unflatten(0, (-1, top)) * shares[:, :top, None]).sum(1).to(x.dtype)


class _AsAllExperts(TorchFunctionMode):
    """Gives each row, in the first expert's linear layers, the weights of the expert that it has `chosen`."""

    def __init__(self, experts: Sequence[nn.Module], chosen: Tensor) -> None:
        super().__init__()
        self._alike = list(zip(*(expert.parameters() for expert in experts), strict=True))
        self._chosen = chosen

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is not F.linear:
            return func(*args, **(kwargs or {}))
        x, weight, bias = args
        y = _by_row(x, self._stacked(weight).mT, self._chosen)
        return y if bias is None else y + self._stacked(bias)[self._chosen]

    def _stacked(self, first: Tensor) -> Tensor:
        return torch.stack(next(each for each in self._alike if each[0] is first))


def _modules(experts: Any, rows: Tensor, chosen: Tensor) -> Tensor:
    each = [experts[f"expert_{number}"] for number in range(experts.num_experts)]
    with _AsAllExperts(each, chosen):
        result: Tensor = each[0](rows)
    return result


def _dbrx(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    w1, v1, w2 = (
        x.view(-1, self.ffn_hidden_size, self.hidden_size) for x in (self.mlp.w1, self.mlp.v1, self.mlp.w2)
    )

    def run(rows: Tensor, chosen: Tensor) -> Tensor:
        gate = self.mlp.activation_fn(_by_row(rows, w1.mT, chosen))
        return _by_row(gate * _by_row(rows, v1.mT, chosen), w2, chosen)

    return _mixed(run, hidden_states.flatten(0, -2), top_k_index, top_k_weights).view(hidden_states.shape)


def _llama4(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Its own form runs every expert, on zeros for the tokens that chose another."""
    if type(self.experts).__name__ != "Llama4TextExperts":
        return cast(tuple[Tensor, Tensor], type(self).forward(self, hidden_states))
    x = hidden_states.reshape(-1, self.hidden_dim)
    # Through the router's own call, whose second result transformers may record.
    with patch.object(self.router, "forward", lambda rows: (None, nn.Linear.forward(self.router, rows))):
        logits = self.router(x)[1]
    scores, chosen = logits.topk(self.top_k)
    rows = (x[:, None] * scores.float().sigmoid().to(x.dtype)[..., None]).flatten(0, 1)
    gate, up = _by_row(rows, self.experts.gate_up_proj, chosen.flatten()).chunk(2, -1)
    results = _by_row(up * self.experts.act_fn(gate), self.experts.down_proj, chosen.flatten())
    return self.shared_expert(x) + results.unflatten(0, (-1, self.top_k)).sum(1), logits


def _nllb(self: Any, hidden_states: Tensor, router_mask: Tensor, router_probs: Tensor) -> Tensor:
    shares = router_probs if self.training else router_probs * (1 - self.moe_token_dropout)
    return _mixed(lambda *rows: self.token_dropout(_modules(self, *rows)), hidden_states, router_mask, shares)


def _switch(self: Any, hidden_states: Tensor, selected_experts: Tensor, routing_weights: Tensor) -> Tensor:
    """A token beyond its expert's capacity has selected none."""
    is_kept, chosen = selected_experts.max(-1)
    return _mixed(partial(_modules, self), hidden_states, chosen, routing_weights * is_kept)


def _converting_router(self: Any, *args: Any) -> Any:
    """It converts its classifier in every call, which export cannot trace even where that changes nothing."""
    if self.classifier.weight.dtype != self.dtype:
        return type(self).forward(self, *args)
    with patch.object(self.classifier, "to", lambda dtype: self.classifier):
        return type(self).forward(self, *args)


def _jetmoe_gating(self: Any, hidden_states: Tensor) -> Any:
    """The count of each expert's rows stays a tensor."""
    with patch.object(FakeTensor, "tolist", lambda counts: counts):
        return type(self).forward(self, hidden_states)


def _jetmoe(self: Any, inputs: Tensor, expert_size: Tensor) -> Tensor:
    return F.grouped_mm(inputs, self.weight.mT, offs=expert_size.cumsum(0, dtype=torch.int32))


_FORWARDS: dict[str, Callable[..., Any]] = {
    "DbrxExperts": _dbrx,
    "JetMoeParallelExperts": _jetmoe,
    "JetMoeTopKGating": _jetmoe_gating,
    "Llama4TextMoe": _llama4,
    "NllbMoeExperts": _nllb,
    "NllbMoeTop2Router": _converting_router,
    "SwitchTransformersExperts": _switch,
    "SwitchTransformersTop1Router": _converting_router,
}
