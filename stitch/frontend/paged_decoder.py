"""A Hugging Face causal language model as one module over packed tokens and a paged KV cache."""

import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from stitch.errors import ProgramError
from stitch.frontend.causal_lm import (
    CHUNKED,
    OTHER_MODEL_FIX,
    CacheLayout,
    Heads,
    Layers,
    add_caches,
    refuse_other_models,
    spans_of,
)
from stitch.frontend.paged_attention import paged_attention
from stitch.frontend.quantized.plain import sharing_tensors
from stitch.frontend.recurrent_states import KeptStates, StateFinder, add_states, spans_of_rows, states_of
from stitch.frontend.tracing.hybrids import Recurrences, whole_recurrences
from stitch.runtime.generation.pages import PAGE_SIZE

_IMPLEMENTATION = "stitch"
# What the attention layers of the call in progress run.
_ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


class PagedDecoder(nn.Module):
    """A causal language model with a cache of `pages` pages, by default enough for `batch` rows of `length`.

    A call takes tokens of any rows, packed. Token `t` is `history[rows[t], positions[t]]`. Its keys and
    values go to the cache's slot `slots[t]`, and it attends to those of its row, whose pages are
    `table[rows[t]]`. The result has the logits that follow each token in `outputs`.

    A hybrid also has recurrent `states` for each row. A row's tokens must then be adjacent and in order, and
    go on from its last call, or else start at position 0.
    """

    def __init__(
        self, model: Any, batch: int, length: int, layout: CacheLayout | None = None, pages: int | None = None
    ) -> None:
        """Without a `layout`, the model is run once to find it."""
        super().__init__()
        refuse_other_models(model)
        self.model = _with_our_attention(model)
        self.length, self.pages = length, pages or batch * math.ceil(length / PAGE_SIZE)
        self.device, self.dtype = model.device, model.dtype
        self._takes_outputs = "logits_to_keep" in inspect.signature(model.forward).parameters
        config = model.config.get_text_config(decoder=True)
        spans = spans_of(config, length)
        if spans.get(CHUNKED):
            raise self._cannot_page("its attention is chunked")
        if self.dtype == torch.float64:
            raise self._cannot_page("it is in float64")
        self.layers, self.states = layout or self._find_layout()
        self._windows = {
            layer: spans[config.layer_types[layer] if len(spans) > 1 else next(iter(spans))]
            for layer in self.layers
        }
        add_caches(self, lambda heads, width: (heads, self.pages * PAGE_SIZE, width))
        add_states(self, self.states, batch, self.device)

    def forward(
        self, history: Tensor, table: Tensor, rows: Tensor, positions: Tensor, slots: Tensor, outputs: Tensor
    ) -> Tensor:
        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, cap: float | None
        ) -> Tensor:
            keys = _stored(self.get_buffer(f"keys_{layer}"), slots, k)
            values = _stored(self.get_buffer(f"values_{layer}"), slots, v)
            result: Tensor = paged_attention(
                q, keys, values, table, rows, positions, sinks, scale, PAGE_SIZE, self._windows[layer], cap
            )
            return result

        recurrences = Recurrences()
        if buffers := states_of(self):
            recurrences = KeptStates(buffers, spans_of_rows(rows, positions, len(buffers[0])))
        return self._logits(history[rows, positions], positions, outputs, attend, recurrences)

    def cache_of(self, layer: int) -> tuple[Tensor, Tensor]:
        """The keys and the values, as if all slots were one row's."""
        return self.get_buffer(f"keys_{layer}")[None], self.get_buffer(f"values_{layer}")[None]

    def _find_layout(self) -> CacheLayout:
        layers: Layers = {}
        finder = StateFinder()

        def note(layer: int, q: Tensor, k: Tensor, v: Tensor, *settings: object) -> Tensor:
            if layer in layers:
                raise self._cannot_page("a layer attends twice")
            layers[layer] = (Heads.of(k), Heads.of(v))
            return q.new_zeros(*q.shape[:2], v.shape[2])

        zero = torch.zeros(1, dtype=torch.int64, device=self.device)
        with torch.no_grad():
            self._logits(zero, zero, zero, note, finder)
        if not layers and not finder.states:
            raise self._cannot_page("it does not use transformers' AttentionInterface")
        return CacheLayout(layers, tuple(finder.states))

    def _logits(
        self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Callable[..., Tensor],
        recurrences: Recurrences,
    ) -> Tensor:  # fmt: skip
        options = {"logits_to_keep": outputs} if self._takes_outputs else {}
        before = _ATTEND.set(attend)
        try:
            with whole_recurrences(self.model, recurrences):
                logits: Tensor = self.model(
                    tokens[None], position_ids=positions[None], use_cache=False, **options
                ).logits[0]
        finally:
            _ATTEND.reset(before)
        return logits if self._takes_outputs else logits[outputs]

    def _cannot_page(self, why: str) -> ProgramError:
        return ProgramError(
            f"The cache of {type(self.model).__name__} cannot be paged: {why}.", OTHER_MODEL_FIX
        )


def _stored(cache: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    if cache.dtype == new.dtype:
        return cache.index_copy_(1, slots, new)
    # FP8 has no `index_copy_`, and its cast does not saturate in every PyTorch.
    limit = torch.finfo(cache.dtype).max
    cache[:, slots] = new.clamp(-limit, limit).to(cache.dtype)
    return cache


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None,
    scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """An attention function in transformers' form. It gets no mask unless the model makes one of its own."""
    if attention_mask is not None or others.get("position_bias") is not None:
        raise ProgramError(f"{type(module).__name__} has a mask or a bias of its own.", OTHER_MODEL_FIX)
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    q, sinks = query[0].transpose(0, 1), None if s_aux is None else s_aux.to(query.dtype)
    return _ATTEND.get()(module.layer_idx, q, key[0], value[0], sinks, scale, softcap)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def _with_our_attention(model: Any) -> Any:
    """A copy that shares the tensors of `model`, which stays as it is for its other users."""
    twin = sharing_tensors(model)
    for module in twin.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = _IMPLEMENTATION
    return twin
