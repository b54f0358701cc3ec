"""Builds a transformers decoder for generation."""

from collections.abc import Callable
from typing import Any

import torch

from stitch.driver import placement
from stitch.errors import UsageError
from stitch.frontend.causal_lm import CachedDecoder
from stitch.frontend.causal_lm_check import check_against_model
from stitch.frontend.quantized.plain import plain_model, runnable
from stitch.runtime.deferred import WeightCache
from stitch.runtime.generation import CausalLM
from stitch.runtime.generation_settings import CONFIG_FILE, decode_config, encode_config
from stitch.runtime.module import CompiledModule


def build_causal_lm(
    compile: Callable[..., CompiledModule],
    model: Any,
    cache: WeightCache | None,
    max_batch: int,
    max_length: int,
    /,
    **options: Any,
) -> CausalLM:
    """With a `cache`, the model is on the host, and is built for the cache's device."""
    if max_batch < 1 or max_length < 2:
        raise UsageError("max_batch must be at least 1, and max_length at least 2.")
    model = runnable(model)
    plain = plain_model(model)
    check_against_model(placement.stand_in(plain, cache) if cache else plain, max_length)
    # A config that cannot be stored or read back is refused before the build, and not after it.
    decode_config(settings := encode_config(model.generation_config))
    decoder = CachedDecoder(model, max_batch, max_length).eval()
    zeros = torch.zeros(max_batch, dtype=torch.int64, device=decoder.device)
    example = (zeros[:, None] + 1, zeros.new_tensor([max_length // 2]), zeros)
    length = torch.export.Dim("length", min=1, max=max_length)
    module = compile(decoder, example, None, ({1: length}, None, None), cache, **options)
    module.files[CONFIG_FILE] = settings
    return CausalLM(module)
