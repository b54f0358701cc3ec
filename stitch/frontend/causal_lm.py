"""Calling a Hugging Face causal language model, and the decoder for one whose KV cache cannot be paged."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stitch.errors import ProgramError, UsageError
from stitch.frontend.recurrent_states import KeptStates, State, StateFinder, add_states, states_of
from stitch.frontend.tracing.hybrids import recurrence_functions, whole_recurrences

Update = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]

OTHER_MODEL_FIX = (
    "Use a decoder whose layers are full, sliding or chunked attention, Mamba or a gated delta net, "
    "or call `stitch.compile` on a module of your own."
)

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_RECURRENT_TYPES = ("linear_attention", "mamba", "conv")
_SPAN_FIELDS = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}


class Heads(NamedTuple):
    """One token's keys, or its values, in one layer."""

    number: int
    width: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Heads":
        return Heads(tensor.shape[-3], tensor.shape[-1], tensor.dtype)


# The keys and the values of each layer that has a cache, by its number.
Layers = dict[int, tuple[Heads, Heads]]


class CacheLayout(NamedTuple):
    """What a model keeps between calls."""

    layers: Layers
    states: tuple[State, ...] = ()


class CachedDecoder(nn.Module):
    """A causal language model with a static KV cache.

    `forward(tokens, start, padding)` gives the logits that follow the last token.

    The tokens go into the cache from the slot `start`. Each row's first `padding` slots are left padding.
    Slots wrap around, so that any integers make a valid call for the Verifier to draw.

    A hybrid also has recurrent `states`, which must be zeros before the first slot.
    """

    def __init__(self, model: Any, batch: int, length: int, layout: CacheLayout | None = None) -> None:
        """Without a `layout`, the model is run once to find it."""
        super().__init__()
        refuse_other_models(model)
        self.model, self.length = model, length
        self.device, self.dtype = model.device, model.dtype
        self._spans = spans_of(model.config.get_text_config(decoder=True), length)
        self.layers, self.states = layout or self._find_layout()
        # The runtime reads the cache's sizes off the first buffer.
        add_caches(self, lambda heads, width: (batch, heads, length, width))
        add_states(self, self.states, batch, self.device)

    def forward(self, tokens: Tensor, start: Tensor, padding: Tensor) -> Tensor:
        slots = (start + torch.arange(tokens.shape[1], device=tokens.device)) % self.length
        positions = (slots - padding[:, None]).clamp(0, self.length - 1)

        def store(keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            all_keys, all_values = self.cache_of(layer)
            return all_keys.index_copy_(2, slots, keys), all_values.index_copy_(2, slots, values)

        masks = self._masks(slots, positions, padding)
        cache = cache_that_calls(store, slots[0], self.model)
        with whole_recurrences(self.model, KeptStates(states_of(self), real=slots >= padding[:, None])):
            return last_logits(self.model, tokens, positions, masks, cache)

    def cache_of(self, layer: int) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"keys_{layer}"), self.get_buffer(f"values_{layer}")

    def _find_layout(self) -> CacheLayout:
        layers: Layers = {}
        finder = StateFinder()

        def note(keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            layers[layer] = (Heads.of(keys), Heads.of(values))
            return keys, values

        zero = torch.zeros(1, 1, dtype=torch.int64, device=self.device)
        mask, cache = additive(zero[None, None] == 0, self.dtype), cache_that_calls(note, 0, self.model)
        with torch.no_grad(), whole_recurrences(self.model, finder):
            last_logits(self.model, zero, zero, mask, cache)
        if not layers:
            raise ProgramError(
                f"{type(self.model).__name__} puts no keys or values in its cache.", OTHER_MODEL_FIX
            )
        return CacheLayout(layers, tuple(finder.states))

    def _masks(self, slots: Tensor, positions: Tensor, padding: Tensor) -> Tensor | dict[str, Tensor | None]:
        """One mask, or as transformers takes them, one for each type of layer."""
        key, query = torch.arange(self.length, device=slots.device), slots[:, None]
        causal = (key <= query) & (key >= padding[:, None, None, None])

        def mask(layer_type: str) -> Tensor:
            visible = causal
            if span := self._spans[layer_type]:
                # Chunks count from the first token after the padding.
                behind = positions[:, None, :, None] % span if layer_type == CHUNKED else span - 1
                visible = causal & (key >= query - behind)
            # A padding token sees itself, so that no row of the attention is empty.
            return additive(visible | (key == query), self.dtype)

        if len(self._spans) > 1 and any(self._spans.values()):
            return {kind: None if kind in _RECURRENT_TYPES else mask(kind) for kind in self._spans}
        return mask(next(iter(self._spans)))


@torch.inference_mode(False)
def add_caches(decoder: Any, shape: Callable[[int, int], tuple[int, ...]]) -> None:
    """Gives each of the decoder's `layers` its two buffers. `shape` takes the number and width of heads."""
    for layer, parts in decoder.layers.items():
        for name, (number, width, dtype) in zip(("keys", "values"), parts, strict=True):
            cache = torch.zeros(shape(number, width), dtype=dtype, device=decoder.device)
            decoder.register_buffer(f"{name}_{layer}", cache, persistent=False)


def last_logits(model: Any, tokens: Tensor, positions: Tensor | None, mask: Any, cache: Any) -> Tensor:
    """The model's own call, for the last token."""
    parameters = inspect.signature(model.forward).parameters
    options = {cache_argument(model): cache, "use_cache": cache is not None}
    options |= {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
    logits: Tensor = model(tokens, position_ids=positions, attention_mask=mask, **options).logits[:, -1]
    return logits


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as an additive one, which every attention implementation reads alike."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)


def cache_that_calls(update: Update, filled: Tensor | int = 0, model: Any = None) -> Any:
    """A transformers cache that leaves the storing to `update`, and says that it holds `filled` tokens.

    For a hybrid `model` it holds no recurrent state, so each call looks like the first to those layers.
    """
    from transformers import DynamicCache

    class Cache(DynamicCache):
        def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
            return update(keys, values, layer)

        def get_seq_length(self, layer_idx: int = 0) -> Tensor | int:
            return filled

        def update_conv_state(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return inputs

        def update_recurrent_state(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return states

    return Cache(config=model.config if model is not None and recurrence_functions(model) else None)


def require_generating_model(model: Any) -> None:
    from transformers import PreTrainedModel

    name = type(model).__name__
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise ProgramError(
            f"{name} is not a transformers model that generates text.",
            "Load it with `AutoModelForCausalLM` and merge any adapters, or call `stitch.compile` on it.",
        )
    if model.training:
        raise UsageError("The model is in training mode.", "Call `model.eval()` first.")


def refuse_other_models(model: Any) -> None:
    """Raises unless the model is a decoder whose only state is a KV cache, or else a known kind of hybrid."""
    name, is_hybrid = type(model).__name__, bool(recurrence_functions(model))
    layer_types = _layer_types(model.config.get_text_config(decoder=True))
    others = [kind for kind in layer_types if kind not in (FULL, SLIDING, CHUNKED)]
    if not is_hybrid and (others or getattr(model, "_is_stateful", False)):
        raise ProgramError(
            f"{name} has {' and '.join(others) or 'recurrent'} layers, whose state is not a KV cache.",
            OTHER_MODEL_FIX,
        )
    if any("dynamic" in str(getattr(module, "rope_type", "")) for module in model.modules()):
        raise ProgramError(
            f"{name} has dynamic RoPE scaling, which branches on the values of the positions.",
            'Load it with the rope_type "default", which is the same within its context.',
        )
    needed = {cache_argument(model), *([] if is_hybrid else ["position_ids"])}
    if not needed <= inspect.signature(model.forward).parameters.keys():
        raise ProgramError(f"{name} takes no `position_ids`, or no cache.", OTHER_MODEL_FIX)


def cache_argument(model: Any) -> str:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def _layer_types(config: Any) -> list[str]:
    if listed := getattr(config, "layer_types", None):
        return sorted(set(listed))
    return [next((kind for kind, field in _SPAN_FIELDS.items() if getattr(config, field, None)), FULL)]


def spans_of(config: Any, length: int) -> dict[str, int | None]:
    """The window or chunk of each type of layer, where it is shorter than the cache."""
    spans: dict[str, int | None] = {}
    for kind in _layer_types(config):
        span = getattr(config, _SPAN_FIELDS[kind], None) if kind in _SPAN_FIELDS else None
        spans[kind] = span if span and span < length else None
    return spans
