"""Builds a transformers model for generation, with the files that `CausalLM` needs beside its library."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stitch.driver import placement
from stitch.driver.options import NO_PEERS
from stitch.errors import UsageError
from stitch.frontend.causal_lm import require_generating_model
from stitch.frontend.causal_lm_program import DecoderProgram, decoder_program
from stitch.frontend.paged_decoder import PagedDecoder
from stitch.frontend.quantized.plain import plain_model, runnable
from stitch.frontend.seq2seq import seq2seq_programs
from stitch.runtime.deferred import WeightCache
from stitch.runtime.generation import CausalLM
from stitch.runtime.generation.encoder import MODEL_CONFIG_FILE, encoder_files
from stitch.runtime.generation.encoder_decoder import encode_model_config
from stitch.runtime.generation.request import CONFIG_FILE, decode_config, encode_config
from stitch.runtime.generation.sampling import SAMPLER_FILE
from stitch.runtime.module import CompiledModule
from stitch.runtime.quantization import Recipes
from stitch.target.measure import planning_target
from stitch.toolchain.sampler import compile_sampler
from stitch.workers.gpu_lock import GpuLock

Compile = Callable[..., CompiledModule]


def build_causal_lm(
    compile: Compile,
    model: Any,
    cache: WeightCache | None,
    max_batch: int,
    max_length: int,
    /,
    **options: Any,
) -> CausalLM:
    """`stitch.compile_causal_lm` for a loaded model. With a `cache`, that is on the host."""
    if max_batch < 1 or max_length < 2:
        raise UsageError("max_batch must be at least 1, and max_length at least 2.")
    model = runnable(model)
    require_generating_model(model)
    # A config that cannot be stored or read back is refused before the build, and not after it.
    decode_config(settings := encode_config(model.generation_config))
    build = _encoder_decoder if model.config.is_encoder_decoder else _decoder
    module = build(compile, model, cache, max_batch, max_length, **options)
    module.files[CONFIG_FILE] = settings
    return CausalLM(module)


def _decoder(
    compile: Compile, model: Any, cache: WeightCache | None, batch: int, length: int, /, *,
    cache_tokens: int | None = None, prefill_chunk_size: int | None = None, **options: Any,
) -> CompiledModule:  # fmt: skip
    is_narrow = Recipes.parse(options.get("quantize")).kv_cache
    decoder, args, shapes = decoder_program(
        model, batch, length, cache_tokens, prefill_chunk_size, _stand_in(model, cache), is_narrow
    )
    if not isinstance(decoder, PagedDecoder):
        return compile(decoder, args, None, shapes, cache, **options)
    options = _without_peers(options)
    device = cache.device if cache else model.device
    with GpuLock.of(device).shared():
        arch = planning_target(device, options.get("arch")).arch
    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(compile_sampler, arch, "gpu")
        module = compile(decoder, args, None, shapes, cache, **options)
    module.files[SAMPLER_FILE] = sampler.result().read_bytes()
    return module


def _encoder_decoder(
    compile: Compile, model: Any, cache: WeightCache | None, batch: int, length: int, /, *,
    max_source_length: int | None = None, **options: Any,
) -> CompiledModule:  # fmt: skip
    """The decoder's build, with the encoder's among its files."""
    config = encode_model_config(model)
    encoder, decoder = seq2seq_programs(model, _stand_in(model, cache), batch, length, max_source_length)

    def built(program: DecoderProgram) -> CompiledModule:
        return compile(program.module, program.args, None, program.dynamic_shapes, cache, **options)

    files = encoder_files(built(encoder)) | {MODEL_CONFIG_FILE: config}
    module = built(decoder)
    module.files.update(files)
    return module


def _stand_in(model: Any, cache: WeightCache | None) -> Any:
    """The model as PyTorch can run it on the build's device."""
    plain = plain_model(model)
    return placement.stand_in(plain, cache) if cache else plain


def _without_peers(options: dict[str, Any]) -> dict[str, Any]:
    """The peers would run a paged decoder's attention as its slow reference, and so flatter the build."""
    if asked := [name for name in NO_PEERS if options.get(name)]:
        warnings.warn(
            f"A paged decoder has no peer in PyTorch, which {asked[0]} asks for, so it is timed alone.",
            stacklevel=1,
        )
    return options | NO_PEERS
