"""`stitch.compile` and `stitch.compile_causal_lm`."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

import stitch
from stitch.agents.llm.config import read_config
from stitch.driver.build import open_job
from stitch.driver.options import BuildOptions
from stitch.errors import CandidateError, InconclusiveError, UsageError
from stitch.frontend.causal_lm import CachedDecoder
from stitch.frontend.causal_lm_check import check_against_model
from stitch.frontend.causal_lm_checkpoint import load_checkpoint
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.model import Report
from stitch.runtime.extension import resolve_device
from stitch.runtime.generation import CausalLM
from stitch.runtime.module import CompiledModule


def compile(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    tf32: bool | None = None,
    llm: str | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    llm_config: str | Path | None = None,
    verbose: bool = False,
    **build_options: Any,
) -> CompiledModule:
    """Builds `model` for the device of its tensors, in the mode that it is in. Raises unless it verifies.

    `args` and `kwargs` are an example call, and `dynamic_shapes` is as for `torch.export`. `build_options`
    are `arch`, `budget`, `profile`, `timing`, `peers`, `max_autotune`, `frozen_peers`, `cache`, `resume`,
    `allow_fallback` and `disable_passes`, as on the command line.
    """
    if not isinstance(args, Tensor | tuple | list):
        raise UsageError(f"args is a {type(args).__name__}.", "Pass the positional arguments as a tuple.")
    options = BuildOptions.of(
        llm=read_config(llm, base_url, Path(llm_config) if llm_config else None, api_key_env), **build_options
    )
    program = Program.from_module(model, args, kwargs, dynamic_shapes, ProgramOptions(tf32=tf32))
    with tempfile.TemporaryDirectory(prefix="stitch-") as scratch:
        folder = Path(scratch) / "build"
        progress = Progress(Console(stderr=True) if verbose else None)
        report, weights = _build_without_weights(program, folder, options, progress)
        if report.verdict != "pass":
            error = InconclusiveError if report.verdict == "inconclusive" else CandidateError
            advice = [check.advice for check in report.problems if check.advice]
            raise error(
                " ".join([wording.headline(report), *map(str, report.problems)]),
                " ".join(advice + report.notes),
            )
        return stitch.load(folder, weights, program.device)


def _build_without_weights(
    program: Program, folder: Path, options: BuildOptions, progress: Progress
) -> tuple[Report, dict[str, Tensor]]:
    """Writes a build but for its weights, and gives those where they lie, which spares a trip to the disk."""
    with open_job(program, folder, options, progress) as job:
        return job.run(writes_weights=False), job.capture.weights


def compile_causal_lm(
    model: nn.Module | str | os.PathLike[str],
    max_batch: int,
    max_length: int,
    *,
    device: torch.device | str | int | None = None,
    **options: Any,
) -> CausalLM:
    """Builds a transformers decoder for generation, tuned for one token a step. `options` are `compile`'s.

    `model` may be a checkpoint folder. That is loaded onto `device`, by default the GPU where there is one.
    """
    from stitch.runtime.generation_settings import CONFIG_FILE, decode_config, encode_config

    if max_batch < 1 or max_length < 2:
        raise UsageError("max_batch must be at least 1, and max_length at least 2.")
    model = _decoder_on(model, device)
    check_against_model(model, max_length)
    # A config that cannot be stored or read back is refused before the build, and not after it.
    decode_config(settings := encode_config(model.generation_config))
    decoder = CachedDecoder(model, max_batch, max_length).eval()
    zeros = torch.zeros(max_batch, dtype=torch.int64, device=decoder.device)
    example = (zeros[:, None] + 1, zeros.new_tensor([max_length // 2]), zeros)
    length = torch.export.Dim("length", min=1, max=max_length)
    module = compile(decoder, example, dynamic_shapes=({1: length}, None, None), **options)
    module.files[CONFIG_FILE] = settings
    return CausalLM(module)


def _decoder_on(
    model: nn.Module | str | os.PathLike[str], device: torch.device | str | int | None
) -> nn.Module:
    if isinstance(model, str | os.PathLike):
        return load_checkpoint(Path(model).expanduser(), resolve_device(device))
    if device is not None and (wanted := resolve_device(device)) != getattr(model, "device", wanted):
        raise UsageError(
            f"The model is on {model.device}, and device is {wanted}.",
            "Move it with `model.to(device)`, or pass its checkpoint folder.",
        )
    return model
