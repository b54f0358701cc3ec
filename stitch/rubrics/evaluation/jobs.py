"""The jobs that an executor runs for a reward, such as examining one candidate."""

import copy
import gc
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from stitch.baselines.names import COMPILED
from stitch.baselines.pytorch import Baselines
from stitch.errors import OUT_OF_MEMORY_FIX, HarnessError, StitchError
from stitch.ir.precision import using_precision
from stitch.rubrics import ptx
from stitch.rubrics.evaluation.choices import examine_choice
from stitch.rubrics.evaluation.loading import LoadedTask, load
from stitch.rubrics.evaluation.modules import examine_module
from stitch.rubrics.evaluation.sanitizing import sanitize_files, start_sanitizers
from stitch.rubrics.evaluation.settings import EvaluationSettings, gpu_name
from stitch.rubrics.evaluation.sources import sources_with
from stitch.rubrics.evaluation.steps import examine_step, kernels_of
from stitch.rubrics.evidence import BaselineTime, Evidence
from stitch.rubrics.forward import module_around
from stitch.rubrics.tasks import Task
from stitch.runtime.extension import resolve_device
from stitch.settings import StrictModel
from stitch.timing.clock import time_calls
from stitch.timing.rounds import brief_time
from stitch.toolchain.library import preparing
from stitch.workers.gpu_lock import GpuLock

# Candidates that are judged at once may fill the GPU between them. One that finds no room waits and retries.
_WAITS_FOR_MEMORY = (2, 4, 8)


class EvaluationOrder(StrictModel):
    """A job's input: a task, and a candidate as `code` or as a `file`, which runs beside what it imports.

    The orders of one `call` of a reward share what they have loaded.
    """

    task: Task
    settings: EvaluationSettings
    code: str | None = None
    file: Path | None = None
    against_compile: bool = False
    call: str = ""


def examine(payload: dict[str, Any]) -> dict[str, Any]:
    """The job that gathers one candidate's `Evidence`."""
    order = EvaluationOrder.model_validate(payload)
    for seconds in (0, *_WAITS_FOR_MEMORY):
        time.sleep(seconds * random.uniform(0.5, 1.5))
        try:
            return _examine(_loaded(order), order).model_dump(mode="json")
        except StitchError as error:
            evidence = Evidence.abstaining(str(error), error.exit_status)
            if error.fix != OUT_OF_MEMORY_FIX:
                break
        # Only now are the tensors of the failed attempt free.
        gc.collect()
        torch.cuda.empty_cache()
    return evidence.model_dump(mode="json")


def measure_baseline(payload: dict[str, Any]) -> dict[str, Any]:
    """The job that gives a group's `BaselineTime`."""
    order = EvaluationOrder.model_validate(payload)
    loaded = _loaded(order)
    if order.settings.timed:
        return _time_pytorch(loaded, order.against_compile).model_dump(mode="json")
    source = loaded.framed(loaded.formula.body)
    return BaselineTime(cost=ptx.cost(kernels_of(source, loaded.step, loaded.plan.target.arch))).model_dump()


def warm_up(payload: dict[str, Any]) -> None:
    """The job that loads what later tasks like this one need."""
    order = EvaluationOrder.model_validate(payload)
    loaded = _loaded(order)
    form, settings = order.task.form, order.settings
    if form != "strategy":
        settings.session(loaded.device, shared=form == "function")
    if form == "file" and settings.timed:
        settings.session(loaded.device, shared=True)
    if not order.task.is_step:
        _ = loaded.reference
        return
    # The first capture imports most of PyTorch's compiler, and the first library compiles the runtime.
    with preparing(order.task.arch, "gpu" if loaded.device.type == "cuda" else "host"):
        sources = sources_with(loaded, None)
        with tempfile.TemporaryDirectory(prefix="stitch-reward-") as folder:
            sources.compile(sources.write(Path(folder, "src")), loaded.device)


def prepare_sanitizers(payload: dict[str, Any]) -> None:
    """The job that starts the sanitizers' workers for a later `sanitize`, and does not wait for them."""
    settings = EvaluationSettings.model_validate(payload)
    start_sanitizers(_device(settings), settings)


def sanitize(payload: dict[str, Any]) -> dict[str, Any]:
    """The job that gives one `Check` for the right files of several `orders`."""
    orders = [EvaluationOrder.model_validate(order) for order in payload["orders"]]
    return sanitize_files([(_loaded(x), x.code) for x in orders], orders[0].settings).model_dump(mode="json")


def _loaded(order: EvaluationOrder) -> LoadedTask:
    return load(order.task, _device(order.settings), order.call)


def _device(settings: EvaluationSettings) -> torch.device:
    device = resolve_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _examine(loaded: LoadedTask, order: EvaluationOrder) -> Evidence:
    if order.task.form == "strategy":
        return examine_choice(loaded, order.code or "", order.settings)
    if order.task.is_step:
        return examine_step(loaded, order.code, order.settings)
    if order.file:
        return examine_module(loaded, order.file, order.settings)
    code = order.code or ""
    if order.task.form == "forward":
        code = module_around(loaded.formula, code, loaded.device)
    with tempfile.TemporaryDirectory(prefix="stitch-reward-") as folder:
        file = Path(folder, "model_new.py")
        file.write_text(code, encoding="utf-8", errors="replace")
        return examine_module(loaded, file, order.settings)


def _time_pytorch(loaded: LoadedTask, against_compile: bool) -> BaselineTime:
    program, graph, device = loaded.reference.program, loaded.reference.graph, loaded.device
    assert program is not None
    model = copy.deepcopy(program.model) if graph.mutations else program.model
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (program.args, program.kwargs))
    peers = Baselines(program, graph.precision, bool(graph.mutations), device) if against_compile else None
    with GpuLock.of(device).shared():
        if peers and COMPILED in (failed := peers.prepare()["failed"]):
            raise HarnessError(f"torch.compile failed: {failed[COMPILED]}")
    with GpuLock.of(device).exclusive(), torch.no_grad(), using_precision(graph.precision):
        return BaselineTime(
            eager_us=brief_time(lambda calls: time_calls(lambda: model(*args, **kwargs), calls, device)[0]),
            compiled_us=brief_time(partial(peers.time_round, COMPILED)) if peers else None,
            gpu=gpu_name(device),
        )
