"""`CausalLM`: a compiled language model with transformers' `generate`.

Modules that need transformers are imported where they are used.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.ir.symbolic.expr import evaluate
from stitch.runtime.generation import runner, static
from stitch.runtime.generation.cross_decoding import CrossDecoding
from stitch.runtime.generation.encoder import ENCODER_FOLDER, MODEL_CONFIG_FILE
from stitch.runtime.generation.paged import PagedGenerator
from stitch.runtime.generation.sampling import SAMPLER_FILE
from stitch.runtime.generation.static import StaticGenerator
from stitch.runtime.generation.stepwise import Streamer
from stitch.runtime.module import CompiledModule

_CacheOwner: TypeAlias = PagedGenerator | StaticGenerator | CrossDecoding

# A module has one cache, however many `CausalLM` objects wrap it.
_OWNERS: weakref.WeakKeyDictionary[CompiledModule, _CacheOwner] = weakref.WeakKeyDictionary()
_OWNERS_LOCK = threading.Lock()
# Those whose calls the running code is inside of.
_ENTERED: ContextVar[tuple[_CacheOwner, ...]] = ContextVar("entered", default=())


class CausalLM:
    """A language model with `generate`, on a module from `stitch.compile_causal_lm` or its saved folder.

    `eos_token_id` replaces that of the build's `generation_config`. If it `is_paged`, calls share a batch.
    """

    def __init__(self, module: CompiledModule, eos_token_id: int | Sequence[int] | None = None) -> None:
        from stitch.runtime.generation.request import CONFIG_FILE, decode_config

        for name in module.manifest.files.keys() - module.files.keys():
            if name in (CONFIG_FILE, SAMPLER_FILE, MODEL_CONFIG_FILE) or name.startswith(ENCODER_FOLDER):
                raise UsageError(
                    f"The build's {name} is missing, damaged or edited.",
                    "Copy the build again. To change settings, set `lm.generation_config` and save.",
                )
        self.module, self._owner = module, _owner_of(module)
        self._calls = _calls_on(module, self._owner, decode_config(module.files.get(CONFIG_FILE, b"{}")))
        self.max_batch, self.max_length = self._owner.max_batch, self._owner.max_length
        self.is_paged = isinstance(self._owner, PagedGenerator)
        if eos_token_id is not None:
            self.generation_config.eos_token_id = torch.as_tensor(eos_token_id).tolist()

    @property
    def generation_config(self) -> Any:
        """The defaults of `generate`, as a `transformers.GenerationConfig`. `save` stores them."""
        return self._calls.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self._calls.generation_config = config

    def save(self, directory: str | os.PathLike[str]) -> None:
        from stitch.runtime.generation.request import CONFIG_FILE, encode_config

        self.module.save(directory, {CONFIG_FILE: encode_config(self.generation_config)})

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        attention_mask: Any = None,
        *,
        generator: torch.Generator | None = None,
        streamer: Streamer | None = None,
        **arguments: Any,
    ) -> Any:
        """transformers' `generate`. `generator` gives the seeds of the random draws.

        The second argument by position is the attention mask or, as in transformers, a `GenerationConfig`.
        """
        second = "generation_config" if hasattr(attention_mask, "max_new_tokens") else "attention_mask"
        given = {"inputs": inputs, second: attention_mask, "generator": generator, "streamer": streamer}
        lm = self
        if self._owner in _ENTERED.get():
            # A streamer or a processor has called `generate`, and its own call holds the cache.
            lm = CausalLM(self.module.fork())
            lm.generation_config = self.generation_config
        outside = _ENTERED.set((*_ENTERED.get(), lm._owner))
        try:
            return lm._calls.generate(given | arguments)
        finally:
            _ENTERED.reset(outside)


def _owner_of(module: CompiledModule) -> _CacheOwner:
    with _OWNERS_LOCK:
        if module not in _OWNERS:
            _OWNERS[module] = _new_owner(module)
        return _OWNERS[module]


def _new_owner(module: CompiledModule) -> _CacheOwner:
    inputs = [spec.name for spec in module.manifest.inputs]
    has_cache = any(spec.mutated for spec in module.manifest.weights)
    if has_cache and inputs == runner.INPUTS:
        paged = PagedGenerator(module.extension, module.files.get(SAMPLER_FILE))
        module.register_forward_pre_hook(paged.engine.lend_cache)
        return paged
    if has_cache and inputs == static.INPUTS:
        return StaticGenerator(module.extension)
    if has_cache and MODEL_CONFIG_FILE in module.files:
        return CrossDecoding(module)
    raise UsageError("This build is not a language model.", "Make one with `stitch.compile_causal_lm`.")


def _calls_on(module: CompiledModule, owner: _CacheOwner, defaults: Any) -> Any:
    from stitch.runtime.generation.decoder_only import DecoderOnly
    from stitch.runtime.generation.encoder_decoder import EncoderDecoder

    if isinstance(owner, CrossDecoding):
        return EncoderDecoder(owner, module.files[MODEL_CONFIG_FILE], module.device, defaults)
    return DecoderOnly(owner, evaluate(module.manifest.outputs[0].shape[1], {}), module.device, defaults)
