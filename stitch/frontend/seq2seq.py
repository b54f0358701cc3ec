"""A Hugging Face encoder-decoder as two modules: one that runs once for an input, and one for each token.

Both hold the whole model, so that their weights have the same names.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from stitch.errors import ProgramError, StitchError, UsageError, memory_error, shortened
from stitch.frontend.causal_lm import Heads, Layers, add_caches, cache_argument, cache_that_calls
from stitch.frontend.causal_lm_check import check_context
from stitch.frontend.causal_lm_program import DecoderProgram

_FIX = "Use a model like Whisper or T5, or call `stitch.compile` on its encoder."

Encoded = tuple[Tensor, ...]


class Encoder(nn.Module):
    """Gives the keys and values of cross-attention, as `[batch, 2 * layers, heads, positions, width]`.

    `inputs` are tokens, with their `mask`, or else audio features.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        visible = None if mask is None else _additive(mask[:, None, None] != 0, self.model.dtype)
        states = self.model.get_encoder()(inputs, attention_mask=visible)[0]
        # The decoder's layers project the states. The rest of its work here is dead code.
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        token = torch.zeros(inputs.shape[0], 1, dtype=torch.int64, device=inputs.device)
        _logits(self.model, states, visible, token, states.new_zeros(1, 1, 1, 1), cache)
        layers = cache.cross_attention_cache.layers
        return torch.stack([part for layer in layers for part in (layer.keys, layer.values)], dim=1)


class CrossDecoder(nn.Module):
    """The decoder, with a static KV cache. It gives the logits after each token.

    The tokens go into the first rows of the cache, from the slot `start`. That wraps around, so that any
    integer makes a valid call for the Verifier to draw. `encoded` and `mask` are the `Encoder`'s, the former
    with a tensor for each layer. At their offsets in one, the layers' steps could not share a source file.
    """

    def __init__(self, model: Any, batch: int, length: int, layers: Layers) -> None:
        super().__init__()
        self.model, self.length, self.layers, self.device = model, length, layers, model.device
        add_caches(self, lambda heads, width: (batch, heads, length, width))

    def forward(self, tokens: Tensor, start: Tensor, encoded: Encoded, mask: Tensor | None = None) -> Tensor:
        (rows, count), device, dtype = tokens.shape, tokens.device, self.model.dtype
        first = start[0] % (self.length - count + 1)
        slots = first + torch.arange(count, device=device)

        def store(keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            def stored(name: str, new: Tensor) -> Tensor:
                row, head = (torch.arange(extent, device=device) for extent in new.shape[:2])
                place = (row[:, None, None], head[:, None], slots)
                return self.get_buffer(f"{name}_{layer}").index_put_(place, new)[:rows]

            return stored("keys", keys), stored("values", values)

        cache = EncoderDecoderCache(cache_that_calls(store, first), DynamicCache())
        cache.is_updated = dict.fromkeys(self.layers, True)
        cache.cross_attention_cache.layers = [
            SimpleNamespace(keys=layer[:, 0], values=layer[:, 1]) for layer in encoded
        ]
        causal = _additive(torch.arange(self.length, device=device) <= slots[:, None], dtype)[None, None]
        visible = None if mask is None else _additive(mask[:, None, None] != 0, dtype)
        unread = encoded[0].new_zeros(rows, encoded[0].shape[3], self.model.get_encoder().config.hidden_size)
        return _logits(self.model, unread, visible, tokens, causal, cache)


def seq2seq_programs(
    model: Any, stand_in: Any, batch: int, length: int, source_length: int | None
) -> tuple[DecoderProgram, DecoderProgram]:
    """Those of the encoder and the decoder. The `stand_in` is run in the place of `model`."""
    check_context(model, length)
    source = _example_source(stand_in, source_length, length)
    layers, encoded = _checked(stand_in, source, length)
    rows = {0: Dim("batch", min=1, max=batch)} if batch > 1 else {}
    positions = Dim("source", min=1, max=source_length or length)
    text = [rows | {1: positions}] * 2 if len(source) == 2 else [rows]
    source, encoded = (tuple(x.to(model.device) for x in tensors) for tensors in (source, encoded))
    start = torch.tensor([length // 2], device=model.device)
    decoder_shapes = (
        rows | {1: Dim("length", min=1, max=length)},
        None,
        (rows | ({3: positions} if text[1:] else {}),) * len(encoded),
    )
    return DecoderProgram(Encoder(model).eval(), source, tuple(text)), DecoderProgram(
        CrossDecoder(model, batch, length, layers).eval(),
        (start.new_ones(1, 1), start, encoded, *source[1:]),
        (*decoder_shapes, *text[1:]),
    )


def _example_source(model: Any, source_length: int | None, length: int) -> tuple[Tensor, ...]:
    """One input for the encoder: tokens and their mask, or Whisper's 30 seconds of features."""
    config, generator = model.config, torch.Generator(model.device).manual_seed(0)
    if model.main_input_name == "input_ids":
        count = source_length or length
        if count > (getattr(config, "max_position_embeddings", None) or count):
            raise ProgramError(
                f"The model's encoder takes fewer than {count} tokens.", "Lower max_source_length."
            )
        shape = (1, max(count // 2, 2))
        tokens = torch.randint(config.vocab_size, shape, generator=generator, device=model.device)
        return tokens, (torch.arange(shape[1], device=model.device)[None] < max(shape[1] * 3 // 4, 1)).long()
    if not hasattr(config, "num_mel_bins") or model.main_input_name != "input_features":
        raise ProgramError(f"{type(model).__name__} encodes {model.main_input_name}.", _FIX)
    if source_length is not None:
        raise UsageError("This model's input has a fixed length.", "Leave out max_source_length.")
    frames = 2 * config.max_source_positions
    return (
        torch.randn(1, config.num_mel_bins, frames, generator=generator, device=model.device).to(model.dtype),
    )


@torch.no_grad()
def _checked(model: Any, source: tuple[Tensor, ...], length: int) -> tuple[Layers, Encoded]:
    """The decoder's layers and what it gets of `source`, if the two modules give the model's own logits."""
    name, count = type(model).__name__, min(length, 40)
    try:
        tokens = torch.arange(count, device=model.device)[None] % model.config.vocab_size
        inputs = dict(zip((model.main_input_name, "attention_mask"), source, strict=False))
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        expected = model(
            **inputs, decoder_input_ids=tokens, use_cache=True, **{cache_argument(model): cache}
        ).logits
        own = enumerate(cache.self_attention_cache.layers)
        layers = {number: (Heads.of(layer.keys), Heads.of(layer.values)) for number, layer in own}
        encoded = tuple(layer.clone() for layer in Encoder(model)(*source).split(2, dim=1))
        decoder = CrossDecoder(model, 1, length, layers)
        parts = [
            decoder(tokens[:, start:end], tokens.new_tensor([start]), encoded, *source[1:])
            for start, end in ((0, count - 1), (count - 1, count))
        ]
    except StitchError:
        raise
    except Exception as error:
        raise memory_error(error, "checking the model's cache") or ProgramError(
            f"{name} does not run with a static KV cache: {shortened(repr(error), 300)}",
            _FIX,
        ) from error
    tolerance = max(8 * torch.finfo(model.dtype).eps, 1e-2)
    for found, wanted in zip(parts, expected.float().split([count - 1, 1], dim=1), strict=True):
        if not (found.float() - wanted).norm() <= tolerance * wanted.norm():
            raise ProgramError(f"{name} gives other logits with a static KV cache.", _FIX)
    return layers, encoded


def _logits(
    model: Any, states: Tensor, mask: Tensor | None, tokens: Tensor, causal: Tensor, cache: Any
) -> Tensor:
    logits: Tensor = model(
        encoder_outputs=BaseModelOutput(last_hidden_state=states),
        attention_mask=mask,
        decoder_input_ids=tokens,
        decoder_attention_mask=causal,
        use_cache=True,
        **{cache_argument(model): cache},
    ).logits
    return logits


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, as transformers' own masks are, so that a row of nothing but padding gives no NaN."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
