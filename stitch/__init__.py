"""stitch turns a whole PyTorch model into one verified CUDA extension.

Importing this package imports neither torch nor the compiler: each name brings in only what it needs.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import os
    from pathlib import Path

    import torch

    from stitch.api import compile, compile_causal_lm
    from stitch.rubrics.reward import Reward
    from stitch.runtime.generation import CausalLM
    from stitch.runtime.module import CompiledModule
    from stitch.runtime.weight_files import WeightSource

__all__ = ["CausalLM", "CompiledModule", "Reward", "compile", "compile_causal_lm", "load"]

_HOMES = {
    "CompiledModule": "stitch.runtime.module",
    "CausalLM": "stitch.runtime.generation",
    "Reward": "stitch.rubrics.reward",
    "compile": "stitch.api",
    "compile_causal_lm": "stitch.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stitch' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load(
    directory: str | os.PathLike[str],
    weights: WeightSource | None = None,
    device: torch.device | str | int | None = None,
) -> CompiledModule:
    """Opens a saved build. `weights`, if given, is a `state_dict`, a safetensors file or a folder of shards.

    `device` defaults to the current GPU. On the CPU the build's sources are compiled for the host shim.
    """
    from stitch.runtime import module

    return module.load(directory, weights, device, _compile_for_host)


def _compile_for_host(src_dir: Path, arch: str) -> Path:
    from stitch.toolchain.library import compile_library

    return compile_library(src_dir, None, arch, "host").path
