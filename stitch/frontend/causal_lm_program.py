"""The program that is built for a causal language model: its decoder, an example call and its ranges."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim

from stitch.errors import ProgramError, UsageError
from stitch.frontend.causal_lm import CachedDecoder, CacheLayout, Heads
from stitch.frontend.causal_lm_check import check_against_model
from stitch.frontend.paged_decoder import PagedDecoder
from stitch.frontend.tracing.hybrids import recurrence_functions
from stitch.runtime.generation.pages import PAGE_SIZE

# With few more tokens than this a step is no more efficient, and it holds up the rows that are decoding.
_USUAL_CHUNK = 512
# A step can give at least this many logits, for prompt lookup. They cost no more than one.
_FEWEST_OUTPUTS = 8


class DecoderProgram(NamedTuple):
    """A module with its example call. A decoder's is one step of decoding, halfway along a row."""

    module: nn.Module
    args: tuple[Any, ...]
    dynamic_shapes: tuple[Any, ...]


def decoder_program(
    model: Any, max_batch: int, max_length: int, cache_tokens: int | None = None,
    prefill_chunk_size: int | None = None, stand_in: Any = None, is_narrow: bool = False,
) -> DecoderProgram:  # fmt: skip
    """A `PagedDecoder` if that reproduces the model, and otherwise a `CachedDecoder`.

    A `stand_in` is run in the place of a model that lies on the host. A cache that `is_narrow` is E4M3.
    """
    for name, value, least in (
        ("cache_tokens", cache_tokens, max_length),
        ("prefill_chunk_size", prefill_chunk_size, 1),
    ):
        if value is not None and (not isinstance(value, int) or value < least):
            raise UsageError(f"{name} is {value!r}.", f"Pass an integer of at least {least}.")
    try:
        layers, states = check_against_model(stand_in or model, max_length, PagedDecoder)
    except ProgramError as error:
        unpaged = error
    else:
        pages = None if cache_tokens is None else math.ceil(cache_tokens / PAGE_SIZE)
        if is_narrow:
            layers = {n: (_narrow(keys), _narrow(values)) for n, (keys, values) in layers.items()}
        decoder = PagedDecoder(model, max_batch, max_length, CacheLayout(layers, states), pages)
        return _paged_program(decoder, max_batch, prefill_chunk_size or _USUAL_CHUNK)
    try:
        layout = check_against_model(stand_in or model, max_length, CachedDecoder)
    except ProgramError:
        # A static cache needs attention layers, so its refusal may say nothing of a hybrid's trouble.
        if recurrence_functions(model):
            raise unpaged from None
        raise
    if cache_tokens or prefill_chunk_size or is_narrow:
        raise UsageError(
            f"cache_tokens, prefill_chunk_size and fp8-kv-cache need a paged cache. {unpaged.cause}",
            "Leave them out.",
        )
    return _static_program(CachedDecoder(model, max_batch, max_length, layout), max_batch)


def _narrow(heads: Heads) -> Heads:
    return heads._replace(dtype=torch.float8_e4m3fn)


def _paged_program(decoder: PagedDecoder, batch: int, chunk: int) -> DecoderProgram:
    length, row_pages = decoder.length, math.ceil(decoder.length / PAGE_SIZE)
    most_outputs = max(batch, _FEWEST_OUTPUTS)
    most_tokens = min(max(chunk, most_outputs), batch * length, decoder.pages * PAGE_SIZE)
    # The Verifier draws integers from the range of the example's.
    generator, vocabulary = (
        torch.Generator("cpu").manual_seed(0),
        decoder.model.config.get_text_config(decoder=True).vocab_size,
    )
    history = torch.randint(vocabulary, (batch, length), generator=generator, device="cpu")
    table = (
        torch.randperm(batch * row_pages, generator=generator, device="cpu").view(batch, -1) % decoder.pages
    )
    page, offset = divmod(length // 2, PAGE_SIZE)
    step = (batch - 1, length // 2, int(table[-1, page]) * PAGE_SIZE + offset, 0)
    args = (history, table, *(table.new_tensor([value]) for value in step))
    tokens = {0: Dim("tokens", min=1, max=most_tokens)}
    shapes = (
        None,
        None,
        tokens,
        tokens,
        tokens,
        {0: Dim("results", min=1, max=min(most_outputs, most_tokens))},
    )
    return DecoderProgram(decoder.eval(), tuple(x.to(decoder.device) for x in args), shapes)


def _static_program(decoder: CachedDecoder, batch: int) -> DecoderProgram:
    zeros = torch.zeros(batch, dtype=torch.int64, device=decoder.device)
    args = (zeros[:, None] + 1, zeros.new_tensor([decoder.length // 2]), zeros)
    shapes = ({1: Dim("length", min=1, max=decoder.length)}, None, None)
    return DecoderProgram(decoder.eval(), args, shapes)
