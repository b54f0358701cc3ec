"""The check that a decoder behaves as its model does, up to the last slot of the cache.

The Verifier judges a build against the decoder, so only this check ties it to the model. It runs one
row, and its cost is linear in the length: far slots are reached by filling both caches, with no prefill.

Over many layers, bfloat16's rounding grows as large as a real fault. So each attention layer is compared by
itself, and then continues from the model's own result.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stitch.errors import ProgramError, StitchError, memory_error, shortened
from stitch.frontend.causal_lm import (
    OTHER_MODEL_FIX,
    CachedDecoder,
    CacheLayout,
    additive,
    cache_that_calls,
    last_logits,
)
from stitch.frontend.paged_decoder import PagedDecoder
from stitch.frontend.recurrent_states import states_of

LONGEST_PROMPT = 512

Decoder = CachedDecoder | PagedDecoder


def check_against_model(model: Any, length: int, kind: type[Decoder] = CachedDecoder) -> CacheLayout:
    """Gives what the model keeps, unless this `kind` of decoder with `length` slots does not reproduce it."""
    try:
        with torch.no_grad():
            decoder = kind(model, 1, length)
            check_context(model, length)
            probes = _Probes(model, decoder)
            probes.check_prompt(min(length, 4))
            if decoder.layers:
                probes.check_positions()
                for slot in sorted({length // 3, 2 * length // 3, length - 1} - {0}):
                    probes.check_slot(slot, padding=0)
            if kind is CachedDecoder:
                probes.check_slot(length - 1, padding=(length - 1) // 3)
            probes.check_prompt(min(length, LONGEST_PROMPT))
            return CacheLayout(decoder.layers, decoder.states)
    except StitchError:
        raise
    except Exception as error:
        raise memory_error(error, "checking the model's cache") or ProgramError(
            f"{type(model).__name__} does not run with a static KV cache of {length} tokens: "
            f"{type(error).__name__}: {shortened(str(error), 300)}",
            f'Load it with attn_implementation="sdpa" or "eager". Otherwise: {OTHER_MODEL_FIX}',
        ) from error


def check_context(model: Any, length: int) -> None:
    """Refuses a cache longer than the model's context.

    That is read and not tried, since on a GPU an index past a table of positions ends the CUDA context.
    """
    config = model.config.get_text_config(decoder=True)
    for field in ("max_position_embeddings", "max_target_positions"):
        if 0 < (limit := getattr(config, field, None) or 0) < length:
            raise ProgramError(
                f"max_length is {length}, and the model's context is {limit}.", "Lower max_length."
            )


def _attention_layers(module: nn.Module) -> list[nn.Module]:
    """The innermost modules that take a mask."""
    inner = [layer for child in module.children() for layer in _attention_layers(child)]
    return inner or ([module] if "attention_mask" in inspect.signature(module.forward).parameters else [])


@contextlib.contextmanager
def _attention_results(
    layers: list[nn.Module], is_hybrid: bool, replacements: list[Tensor] | None = None
) -> Iterator[list[Tensor]]:
    """Collects what the layers give, in order. The model continues from `replacements`, if there are any.

    Attention gives a tuple, and a hybrid's recurrent layers give a tensor.
    """
    results: list[Tensor] = []
    thread = threading.get_ident()

    def collect(layer: nn.Module, arguments: object, output: Any) -> Any:
        # Another thread may be using the model meanwhile.
        if threading.get_ident() != thread or not isinstance(output, tuple | Tensor if is_hybrid else tuple):
            return output
        results.append((output[0] if isinstance(output, tuple) else output).clone())
        if not replacements:
            return output
        replacement = replacements[len(results) - 1].clone()
        return (replacement, *output[1:]) if isinstance(output, tuple) else replacement

    with contextlib.ExitStack() as hooks:
        for layer in dict.fromkeys(layers):
            hooks.enter_context(layer.register_forward_hook(collect))
        yield results


class _Probes:
    """Calls that compare a decoder with its model. Each `check_` raises on a difference."""

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self.model, self.decoder, self.name = model, decoder, type(model).__name__
        self.attention_layers, self.decoders_layers = (
            _attention_layers(model),
            _attention_layers(decoder.model),
        )
        self.is_hybrid = bool(decoder.states)
        self.generator = torch.Generator(decoder.device).manual_seed(0)
        self.tolerance = max(8 * torch.finfo(decoder.dtype).eps, 1e-2)

    def check_prompt(self, count: int) -> None:
        """A prefill and a step, where the model makes its own masks and cache, and the prefill's positions.

        The step is told its position, as in `generate`. Bamba would otherwise count from 0 again.
        """
        tokens, cache = self._tokens(count), self._fresh_start()
        for start, end in ((0, count - 1), (count - 1, count)):
            positions = self._integers(start)[None] if start else None
            if not self._agree(tokens[:, start:end], start, 0, positions, None, cache):
                raise self._differs(end, "it is not causal, or has a state, positions or masks of its own")

    def check_positions(self) -> None:
        """Checks that a key does not depend on how far the sequence goes, as it is cached once."""
        last = self.decoder.length - 1
        ladder = sorted({last, *(2**power for power in range(last.bit_length()))})
        tokens, positions = self._tokens(len(ladder)), self._integers(*ladder)[None]
        with _attention_results(self.attention_layers, self.is_hybrid) as attended:
            at_full_length = self._keys(tokens, positions)
        for count in range(1, len(ladder)):
            with _attention_results(self.attention_layers, self.is_hybrid, attended):
                shorter = self._keys(tokens, positions.clamp(max=ladder[count - 1]))
            pairs = [(a[:, :, :count], b[:, :, :count]) for a, b in zip(shorter, at_full_length, strict=True)]
            # Later layers may round differently, where experts take tokens in groups.
            is_first_same = all(torch.equal(*pair) for pair in pairs[:2])
            if not is_first_same or not all(self._close(*pair) for pair in pairs):
                raise ProgramError(
                    f"{self.name} changes the keys of earlier tokens as a sequence grows to {last + 1}, as "
                    "longrope scaling does, so they cannot be cached.",
                    "Lower max_length to where the scaling starts, usually original_max_position_embeddings.",
                )

    def check_slot(self, slot: int, padding: int) -> None:
        """One step at `slot`, against the model with its own cache and masks and the same past."""
        token, position = self._tokens(1), self._integers(slot - padding)[None]
        mask = (torch.arange(slot + 1, device=token.device) >= padding).long()[None]
        for past in (self._random_past, self._telescoping_past):
            cache = self._fresh_start()
            for layer in self.decoder.layers:
                keys, values = (whole[:, :, :slot] for whole in self.decoder.cache_of(layer))
                past(keys, values)
                cache.update(keys, values, layer)
            if not self._agree(token, slot, padding, position, mask, cache):
                raise self._differs(slot + 1, "it has a window or a pattern of attention of its own")

    def _agree(
        self, tokens: Tensor, start: int, padding: int,
        positions: Tensor | None, mask: Tensor | None, cache: Any,
    ) -> bool:  # fmt: skip
        """Whether the decoder at `start` does as the model does with `positions`, `mask` and `cache`."""
        with _attention_results(self.attention_layers, self.is_hybrid) as expected:
            expected.append(last_logits(self.model, tokens, positions, mask, cache))
        with _attention_results(self.decoders_layers, self.is_hybrid, expected) as found:
            found.append(self._step(tokens, start, padding))
        return all(self._close(*pair) for pair in zip(found, expected, strict=True))

    def _step(self, tokens: Tensor, start: int, padding: int) -> Tensor:
        decoder, count = self.decoder, tokens.shape[1]
        if isinstance(decoder, CachedDecoder):
            return decoder.forward(tokens, self._integers(start), self._integers(padding))
        history, slots = nn.functional.pad(tokens, (start, 0)), self._integers(*range(start, start + count))
        table = self._integers(*range(decoder.pages))[None]
        return decoder.forward(
            history, table, torch.zeros_like(slots), slots, slots, self._integers(count - 1)
        )

    def _fresh_start(self) -> Any:
        """An empty cache of the model's own. The decoder's recurrent states are emptied too."""
        from transformers import DynamicCache

        for states in states_of(self.decoder):
            states.zero_()
        return DynamicCache(config=self.model.config)

    def _random_past(self, keys: Tensor, values: Tensor) -> None:
        keys.normal_(generator=self.generator)
        values.normal_(generator=self.generator)

    def _telescoping_past(self, keys: Tensor, values: Tensor) -> None:
        """A past in which one key more or fewer changes the whole result, so that rounding cannot hide it.

        Equal keys get equal weights. The values are differences of a random sequence, so their sum over a
        window depends only on its two ends. They are large, since attention divides by the window's length.
        """
        keys.zero_()
        rows, heads, count, width = values.shape
        levels = values.new_empty(rows, heads, count + 1, width).random_(2, generator=self.generator)
        values.copy_(levels.diff(dim=2) * min(2 ** count.bit_length(), torch.finfo(values.dtype).max / 256))

    def _keys(self, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        seen: list[Tensor] = []

        def record(keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            seen.extend((keys, values))
            return keys, values

        order = torch.arange(tokens.shape[1], device=tokens.device)
        mask = additive((order <= order[:, None])[None, None], self.decoder.dtype)
        last_logits(
            self.model,
            tokens,
            positions,
            mask,
            cache_that_calls(record, 0, self.model),
        )
        return seen

    def _tokens(self, count: int) -> Tensor:
        """Tokens from the middle of the vocabulary, since the special ones are at its ends."""
        size = self.decoder.model.config.get_text_config(decoder=True).vocab_size
        return torch.randint(
            size // 4, size - size // 4, (1, count), generator=self.generator, device=self.decoder.device
        )

    def _integers(self, *values: int) -> Tensor:
        return torch.tensor(values, device=self.decoder.device)

    def _close(self, found: Tensor, expected: Tensor) -> bool:
        return bool((found.float() - expected.float()).norm() <= self.tolerance * expected.float().norm())

    def _differs(self, count: int, cause: str) -> ProgramError:
        return ProgramError(
            f"After {count} tokens, {self.name} gives other results with a static KV cache: {cause}.",
            f"Lower max_length, if the model has a window. Otherwise: {OTHER_MODEL_FIX}",
        )
