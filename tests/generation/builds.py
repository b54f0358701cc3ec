"""Unverified builds of tiny decoders, and what transformers generates with their models."""

import functools

from stitch.frontend import causal_lm_program
from stitch.frontend.causal_lm import CachedDecoder
from stitch.runtime.generation.sampling import SAMPLER_FILE
from stitch.runtime.module import CompiledModule, Snapshot
from stitch.toolchain.sampler import compile_sampler
from tests.decoders import PROMPTS, tiny
from tests.support import build_module, target_for

BATCH, LENGTH, PAGES, CHUNK = 3, 200, 6, 64


def build_paged(model, batch, length, **options):
    decoder, args, shapes = causal_lm_program.decoder_program(model, batch, length, **options)
    built = build_module(decoder, args, shapes, device=model.device.type)
    files = {}
    if model.device.type == "cuda":
        files[SAMPLER_FILE] = compile_sampler(target_for(model.device).arch, "gpu").read_bytes()
    module = CompiledModule(built.extension, Snapshot(None, files, None))
    module.plan = built.plan
    return module


@functools.cache
def shared_build(kind, device):
    """A model and its module. The paged one's cache holds fewer than `BATCH` whole rows."""
    model = tiny("mistral", num_hidden_layers=1, sliding_window=6 if kind == "static" else 150).to(device)
    if kind == "paged":
        return model, build_paged(model, BATCH, LENGTH, cache_tokens=64 * PAGES, prefill_chunk_size=CHUNK)
    program = causal_lm_program._static_program(CachedDecoder(model, BATCH, 16), BATCH)
    return model, build_module(*program, device=device)


def mask_of(prompts):
    """Leading zeros are padding."""
    return (prompts != 0).long().cummax(1).values


def expected_of(model, prompts=PROMPTS, **settings):
    prompts = prompts.to(model.device)
    return model.generate(prompts, attention_mask=mask_of(prompts), **settings)


class Recorder(list):
    put = list.append

    def end(self):
        self.append("end")
