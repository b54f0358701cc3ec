"""Compiles the sampling kernel, which is the same for every model, into a library of its own."""

from pathlib import Path

from stitch.artifact.headers import CUDA_ROOT
from stitch.toolchain.includes import IncludeScanner
from stitch.toolchain.link import link
from stitch.toolchain.objects import CompilerPool, Unit
from stitch.toolchain.recipes import SHIM_ROOT, Platform, toolchain_for


def compile_sampler(arch: str, platform: Platform) -> Path:
    """The library of `cuda/generation/sampler.cu`, in the cache."""
    toolchain, scanner, runner = (
        toolchain_for(arch, platform, sanitize=False),
        IncludeScanner(),
        CompilerPool(),
    )
    sources = {CUDA_ROOT / "generation/sampler.cu": toolchain.device}
    sources |= {source: toolchain.host for source in toolchain.support if source.is_relative_to(SHIM_ROOT)}
    objects = {
        source: runner.compile(Unit.of(source, CUDA_ROOT, recipe, scanner))
        for source, recipe in sources.items()
    }
    return link(runner, toolchain, objects, {})
