"""A Hugging Face causal language model as one module with a static KV cache, for prefill and decode alike."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stitch.errors import ProgramError, UsageError

Update = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]

OTHER_MODEL_FIX = (
    "Use a decoder whose layers are full, sliding or chunked attention, "
    "or call `stitch.compile` on a module of your own."
)

_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_SPAN_FIELDS = {_SLIDING: "sliding_window", _CHUNKED: "attention_chunk_size"}


class CachedDecoder(nn.Module):
    """A causal language model with a static KV cache.

    `forward(tokens, start, padding)` gives the logits that follow the last token.

    The tokens go into the cache from the slot `start`. Each row's first `padding` slots are left padding.
    Slots wrap around, so that any integers make a valid call for the Verifier to draw.
    """

    def __init__(self, model: Any, batch: int, length: int) -> None:
        super().__init__()
        _refuse_other_architectures(model)
        if model.training:
            raise UsageError("The model is in training mode.", "Call `model.eval()` first.")
        self.model, self.length = model, length
        parameters = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        if "position_ids" not in parameters or self._cache_argument not in parameters:
            raise ProgramError(
                f"{type(model).__name__} takes no `position_ids`, or no cache.", OTHER_MODEL_FIX
            )
        self.device, self.dtype = model.device, model.dtype
        self._spans = _spans(model.config.get_text_config(decoder=True), length)
        self.layers: list[int] = []

        def allocate(keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            self.layers.append(layer)
            for name, new in ((f"keys_{layer}", keys), (f"values_{layer}", values)):
                cache = new.new_zeros(batch, new.shape[1], length, new.shape[3])
                self.register_buffer(name, cache, persistent=False)
            return keys, values

        zero = torch.zeros(1, 1, dtype=torch.int64, device=self.device)
        with torch.no_grad():
            self.logits(zero, zero, self.additive(zero[None, None] == 0), cache_that_calls(allocate))
        if not self.layers:
            raise ProgramError(
                f"{type(model).__name__} puts no keys or values in its cache.", OTHER_MODEL_FIX
            )

    def forward(self, tokens: Tensor, start: Tensor, padding: Tensor) -> Tensor:
        slots = (start + torch.arange(tokens.shape[1], device=tokens.device)) % self.length
        positions = (slots - padding[:, None]).clamp(0, self.length - 1)

        def store(keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            all_keys, all_values = self.cache_of(layer)
            return all_keys.index_copy_(2, slots, keys), all_values.index_copy_(2, slots, values)

        masks = self._masks(slots, positions, padding)
        return self.logits(tokens, positions, masks, cache_that_calls(store, slots[0]))

    def cache_of(self, layer: int) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"keys_{layer}"), self.get_buffer(f"values_{layer}")

    def logits(self, tokens: Tensor, positions: Tensor | None, mask: Any, cache: Any) -> Tensor:
        """The model's own call, for the last token."""
        options = {self._cache_argument: cache, "use_cache": cache is not None, **self._last_only}
        result = self.model(tokens, position_ids=positions, attention_mask=mask, **options)
        logits: Tensor = result.logits[:, -1]
        return logits

    def additive(self, visible: Tensor) -> Tensor:
        """A boolean mask as an additive one, which every attention implementation reads alike."""
        return torch.zeros_like(visible, dtype=self.dtype).masked_fill(~visible, -torch.inf)

    def _masks(self, slots: Tensor, positions: Tensor, padding: Tensor) -> Tensor | dict[str, Tensor]:
        """One mask, or as transformers takes them, one for each type of layer."""
        key, query = torch.arange(self.length, device=slots.device), slots[:, None]
        causal = (key <= query) & (key >= padding[:, None, None, None])

        def mask(layer_type: str) -> Tensor:
            visible = causal
            if span := self._spans[layer_type]:
                # Chunks count from the first token after the padding.
                behind = positions[:, None, :, None] % span if layer_type == _CHUNKED else span - 1
                visible = causal & (key >= query - behind)
            # A padding token sees itself, so that no row of the attention is empty.
            return self.additive(visible | (key == query))

        if len(self._spans) > 1 and any(self._spans.values()):
            return {layer_type: mask(layer_type) for layer_type in self._spans}
        return mask(next(iter(self._spans)))


def cache_that_calls(update: Update, filled: Tensor | int = 0) -> Any:
    """A transformers cache that leaves the storing to `update`, and says that it holds `filled` tokens."""
    from transformers import DynamicCache

    class Cache(DynamicCache):
        def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
            return update(keys, values, layer)

        def get_seq_length(self, layer_idx: int = 0) -> Tensor | int:
            return filled

    return Cache()


def _refuse_other_architectures(model: Any) -> None:
    from transformers import PreTrainedModel

    name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise ProgramError(
            f"{name} is not a transformers model that generates text.",
            "Load it with `AutoModelForCausalLM` and merge any adapters, or call `stitch.compile` on it.",
        )
    if model.config.is_encoder_decoder:
        raise ProgramError(f"{name} is an encoder-decoder.", OTHER_MODEL_FIX)
    layer_types = _layer_types(model.config.get_text_config(decoder=True))
    others = [kind for kind in layer_types if kind not in (_FULL, _SLIDING, _CHUNKED)]
    if others or getattr(model, "_is_stateful", False):
        raise ProgramError(
            f"{name} has {' and '.join(others) or 'recurrent'} layers, whose state is not a KV cache.",
            OTHER_MODEL_FIX,
        )
    if any("dynamic" in str(getattr(module, "rope_type", "")) for module in model.modules()):
        raise ProgramError(
            f"{name} has dynamic RoPE scaling, which branches on the values of the positions.",
            'Load it with the rope_type "default", which is the same within its context.',
        )


def _layer_types(config: Any) -> list[str]:
    if listed := getattr(config, "layer_types", None):
        return sorted(set(listed))
    return [next((kind for kind, field in _SPAN_FIELDS.items() if getattr(config, field, None)), _FULL)]


def _spans(config: Any, length: int) -> dict[str, int | None]:
    """The window or chunk of each type of layer, where it is shorter than the cache."""
    spans: dict[str, int | None] = {}
    for kind in _layer_types(config):
        span = None if kind == _FULL else getattr(config, _SPAN_FIELDS[kind], None)
        spans[kind] = span if span and span < length else None
    return spans
