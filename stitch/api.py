"""`stitch.compile` and `stitch.compile_causal_lm`."""

import gc
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import stitch
from stitch.agents.llm.config import read_config
from stitch.driver import placement
from stitch.driver.build import open_job
from stitch.driver.memory import check_weights_fit
from stitch.driver.options import BuildOptions
from stitch.errors import CandidateError, InconclusiveError, UsageError
from stitch.frontend.causal_lm_checkpoint import load_checkpoint
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.model import Report
from stitch.runtime.deferred import WeightCache, release
from stitch.runtime.extension import resolve_device
from stitch.runtime.generation import CausalLM
from stitch.runtime.module import CompiledModule
from stitch.runtime.weight_files import values_of

Device: TypeAlias = torch.device | str | int | None

_NEVER = 1 << 30


def compile(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    device: Device | WeightCache = None,
    tf32: bool | None = None,
    quantize: str | None = None,
    llm: str | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    llm_config: str | Path | None = None,
    verbose: bool = False,
    **build_options: Any,
) -> CompiledModule:
    """Builds `model` in the mode that it is in. Raises unless it verifies.

    It is built for the device of its tensors. With a GPU as `device`, or a cache of its weights on one, a
    model on the CPU stays there.

    `args` and `kwargs` are an example call, and `dynamic_shapes` is as for `torch.export`. `build_options`
    are the fields of `BuildOptions`, such as `budget`, as on the command line.
    """
    if not isinstance(args, Tensor | tuple | list):
        raise UsageError(f"args is a {type(args).__name__}.", "Pass the positional arguments as a tuple.")
    weight_cache = device if isinstance(device, WeightCache) else _cache_for(model, device)
    if not isinstance(device, WeightCache | None):
        home = "cpu" if weight_cache else resolve_device(device)
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(home), (args, kwargs))
    options = BuildOptions.of(
        llm=read_config(llm, base_url, Path(llm_config) if llm_config else None, api_key_env), **build_options
    )
    program = Program.from_module(model, args, kwargs, dynamic_shapes, ProgramOptions.of(tf32, quantize))
    with tempfile.TemporaryDirectory(prefix="stitch-") as scratch, _without_full_collections():
        folder = Path(scratch) / "build"
        progress = Progress(Console(stderr=True) if verbose else None)
        report, weights = _build_without_weights(program, folder, options, progress, weight_cache)
        if report.verdict != "pass":
            error = InconclusiveError if report.verdict == "inconclusive" else CandidateError
            advice = [check.advice for check in report.problems if check.advice]
            raise error(
                " ".join([wording.headline(report), *map(str, report.problems)]),
                " ".join(advice + report.notes),
            )
        return stitch.load(folder, weights, weight_cache.device if weight_cache else program.device)


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """Collects only young garbage. A full scan of PyTorch and transformers takes a third of a second."""
    young, middle, old = gc.get_threshold()
    if old != _NEVER:
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        # Otherwise a build on another thread set it, and puts it back.
        if old != _NEVER:
            gc.set_threshold(young, middle, old)


def _build_without_weights(
    program: Program, folder: Path, options: BuildOptions, progress: Progress, cache: WeightCache | None
) -> tuple[Report, dict[str, Tensor]]:
    """Writes a build but for its weights, and gives those where they lie, which spares a trip to the disk."""
    with open_job(program, folder, options, progress, cache=cache) as job:
        report = job.run(writes_weights=False)
        release(job.capture.weights.values())
        return report, {key: values_of(weight) for key, weight in job.capture.weights.items()}


def compile_causal_lm(
    model: nn.Module | str | os.PathLike[str],
    max_batch: int,
    max_length: int,
    *,
    device: Device = None,
    **options: Any,
) -> CausalLM:
    """Builds a transformers decoder for generation, tuned for decode and prefill. `options` are `compile`'s.

    `model` may be a checkpoint folder. That is built for `device`, by default the GPU where there is one.
    """
    from stitch.driver.causal_lm import build_causal_lm  # It imports transformers.

    if isinstance(model, str | os.PathLike):
        device = resolve_device(device)
        model = load_checkpoint(Path(model).expanduser())
    if (cache := _cache_for(model, device)) and not options.get("quantize"):
        check_weights_fit(model, cache.device)
    return build_causal_lm(_compile_with_cache, model, cache, max_batch, max_length, **options)


def _compile_with_cache(
    model: nn.Module, args: Any, kwargs: Any, shapes: Any, cache: WeightCache | None, /, **options: Any
) -> CompiledModule:
    return compile(model, args, kwargs, shapes, device=cache, **options)


def _cache_for(model: nn.Module, device: Device) -> WeightCache | None:
    """Where the weights of a model on the host go, if `device` is a GPU."""
    if device is None or not isinstance(model, nn.Module):
        return None
    wanted = resolve_device(device)
    homes = {x.device for x in (*model.parameters(), *model.buffers())} or {torch.device("cpu")}
    if homes == {wanted}:
        return None
    if homes != {torch.device("cpu")}:
        raise UsageError(
            f"The model is on {' and '.join(sorted(map(str, homes)))}, and device is {wanted}.",
            "Move it to that device or to the CPU, or leave `device` out.",
        )
    return placement.new_cache(model, wanted)
