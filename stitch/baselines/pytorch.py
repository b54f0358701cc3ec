"""What a candidate has to beat: eager and `torch.compile` in its modes, each with and without a CUDA graph.

As a worker's main module, this serves the baselines of a program file, so they compile in the background.
"""

import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from stitch.baselines import frozen
from stitch.baselines.locking import sharing_unless_compiling
from stitch.baselines.names import AUTOTUNED, CHANNELS_LAST, COMPILED, EAGER, FROZEN, in_graph
from stitch.errors import tells_of_no_memory
from stitch.frontend.program.load import Program, ProgramOptions, load_program
from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.runtime.quantization import is_torchao, parts_of
from stitch.startup import long_lived_imports
from stitch.timing.clock import synchronize, time_calls
from stitch.timing.results import ReferenceKernel
from stitch.workers.channel import Channel
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.rpc import serve

BoundCall = Callable[[], object]
Returned = TypeVar("Returned")

_COMPILE_ARGUMENTS: dict[str, dict[str, Any]] = {
    COMPILED: {},
    AUTOTUNED: {"mode": "max-autotune-no-cudagraphs"},
    FROZEN: {"options": frozen.OPTIONS},
    CHANNELS_LAST: {"options": frozen.OPTIONS},
}
_FROZEN = {name for plain in (FROZEN, CHANNELS_LAST) for name in (plain, in_graph(plain))}


class Baselines:
    """One program's baselines, by name. They run on copies of the example inputs, at their static shape.

    A `stateful` model is copied too. `extras` are `AUTOTUNED` and `FROZEN`, or some of them. If the
    tensors are `huge`, the frozen baselines get no graph: each would hold gigabytes to save microseconds.
    """

    def __init__(
        self, program: Program, precision: Precision, stateful: bool, device: torch.device, huge: bool = False
    ) -> None:
        self._model = copy.deepcopy(program.peer) if stateful else program.peer
        self._args, self._kwargs = pytree.tree_map_only(Tensor, torch.clone, (program.args, program.kwargs))
        self._precision = precision
        self._device = device
        self._huge = huge
        self._calls: dict[str, BoundCall] = {}
        self._failures: dict[str, str] = {}
        self._copies: list[nn.Module] = []
        self._read_by_graphs: list[Tensor] = []

    def warm(self, extras: Sequence[str] = ()) -> None:
        """Compiles the baselines. It captures no graph, which would hold its memory until it is timed."""
        for name in self._names(extras):
            self._add(name, partial(self._first_call, name))
        # Others may have given memory back by the next try.
        self._failures = {name: why for name, why in self._failures.items() if not tells_of_no_memory(why)}

    def prepare(self, extras: Sequence[str] = ()) -> dict[str, Any]:
        """Captures the graphs. Gives the names of the baselines that are `ready`, and why others `failed`.

        cuDNN benchmarks its algorithms for the frozen baselines here, so the GPU should be idle.
        """
        asked = []
        for name in self._names(extras):
            asked.append(name)
            self._add(name, partial(self._first_call, name))
            if self._huge and name in _FROZEN:
                continue
            asked.append(in_graph(name))
            if name in self._calls:
                self._add(in_graph(name), partial(self._run_as, name, partial(self._capture, name)))
            else:
                self._failures[in_graph(name)] = self._failures[name]
        return {
            "ready": [name for name in asked if name in self._calls],
            "failed": {name: self._failures[name] for name in asked if name in self._failures},
        }

    def time_round(self, name: str, calls: int) -> float:
        """The microseconds a call of one baseline, over so many back-to-back calls."""
        return self._run_as(name, lambda: time_calls(self._calls[name], calls, self._device)[0])

    def eager_peak_bytes(self) -> int:
        """Eager's peak GPU memory in one call, with its weights and inputs."""
        held = [*_tensors_of(self._model), *pytree.tree_leaves((self._args, self._kwargs))]
        storages = [x.untyped_storage() for x in held if isinstance(x, Tensor) and x.is_cuda]
        gc.collect()
        with self._settings(), torch.cuda.device(self._device):
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            self._bind(self._model)()
            during = torch.cuda.max_memory_allocated() - before
        return during + sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def eager_kernels(self) -> list[ReferenceKernel]:
        """The kernels of one eager call, the slowest first."""
        call = self._bind(self._model)
        with self._settings():
            call()
            synchronize(self._device)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                call()
                synchronize(self._device)
        kernels: dict[str, ReferenceKernel] = {}
        for event in profile.events() or []:
            if event.device_type == torch.autograd.DeviceType.CUDA:
                kernel = kernels.setdefault(event.name, ReferenceKernel(name=event.name, launches=0, us=0))
                kernel.launches += 1
                kernel.us += event.time_range.elapsed_us()
        return sorted(kernels.values(), key=lambda kernel: -kernel.us)

    def _names(self, extras: Sequence[str]) -> list[str]:
        """The baselines to run, without those in a graph.

        Channels-last is slower for some models and breaks others' views, so it is beside plain freezing.
        """
        names = [EAGER, COMPILED, *extras]
        return [*names, CHANNELS_LAST] if FROZEN in extras and frozen.has_convolutions(self._model) else names

    def _add(self, name: str, make: Callable[[], BoundCall]) -> None:
        """Makes a baseline once, or records why it cannot be made."""
        if name in self._calls or name in self._failures:
            return
        try:
            self._calls[name] = make()
        except Exception as error:
            self._failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"

    def _first_call(self, name: str) -> BoundCall:
        with self._settings(name):
            call = self._bind(self._model) if name == EAGER else self._compile(name)
            call()
            synchronize(self._device)
        return call

    def _compile(self, name: str) -> BoundCall:
        # Nothing of an earlier baseline's stays cached while this one compiles.
        torch.cuda.empty_cache()
        model = self._model
        if name == CHANNELS_LAST:
            model = frozen.with_channels_last(model)
        call = self._bind(torch.compile(model, dynamic=False, **_COMPILE_ARGUMENTS[name]))
        # Past its limit, which earlier models in this process count towards, Dynamo quietly runs eager.
        with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
            call()
            if name in _FROZEN:
                # A tensor that the model rebinds is a new constant each time: that would time the compiler.
                call()
                with torch._dynamo.config.patch(error_on_recompile=True):
                    call()
        if model is not self._model:
            self._copies.append(model)
        return call

    def _capture(self, name: str) -> BoundCall:
        call = self._calls[name]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self._device)
        # The outer context restores the current stream, which a failed capture does not.
        with torch.cuda.stream(stream):
            for _ in range(2):
                call()
            # A model that rebinds an attribute would otherwise free memory that the graph reads.
            self._read_by_graphs += [x for model in (self._model, *self._copies) for x in _tensors_of(model)]
            with torch.cuda.graph(graph, stream=stream):
                call()
        synchronize(self._device)
        return graph.replay

    def _bind(self, model: Callable[..., object]) -> BoundCall:
        args, kwargs = self._args, self._kwargs
        return lambda: model(*args, **kwargs)

    def _run_as(self, name: str, work: Callable[[], Returned]) -> Returned:
        """Does `work` under the settings of baseline `name`, and in its thread."""

        def with_settings() -> Returned:
            with self._settings(name):
                return work()

        return self._benchmarking.run(with_settings) if name in _FROZEN else with_settings()

    @cached_property
    def _benchmarking(self) -> frozen.CudnnBenchmarkThread:
        return frozen.CudnnBenchmarkThread(self._device)

    @contextmanager
    def _settings(self, name: str = EAGER) -> Iterator[None]:
        freezing = frozen.freezing() if name in _FROZEN else nullcontext()
        with torch.no_grad(), using_precision(self._precision), freezing:
            yield


def _tensors_of(model: nn.Module) -> list[Tensor]:
    attributes = (value for module in model.modules() for value in vars(module).values())
    held = [*model.parameters(), *model.buffers(), *(x for x in attributes if isinstance(x, Tensor))]
    return [part for x in held for part in (parts_of(x).values() if is_torchao(x) else [x])]


class BaselineService:
    """The worker's side of `BaselineClient`. After `load`, it has the methods of `Baselines`."""

    def __init__(self, channel: Channel) -> None:
        self._baselines: Baselines

    def load(
        self,
        path: str,
        options: str,
        precision: dict[str, bool],
        device: str,
        huge: bool,
        lock_file: str | None,
        extras: list[str],
    ) -> None:
        place = torch.device(device)
        if place.type == "cuda":
            torch.cuda.set_device(place)
        lock = GpuLock(Path(lock_file) if lock_file else None)
        with sharing_unless_compiling(lock):
            program = load_program(Path(path), ProgramOptions.model_validate_json(options))
            self._baselines = Baselines(program, Precision(**precision), False, place, huge)
            self._warm(lock, extras)
            torch.cuda.empty_cache()

    def _warm(self, lock: GpuLock, extras: list[str]) -> None:
        """Compiles in the background. max-autotune times its kernels, so it waits until the build is idle."""
        self._baselines.warm([name for name in extras if name != AUTOTUNED])

    def __getattr__(self, method: str) -> Any:
        return getattr(self._baselines, method)


def main(service: type[BaselineService]) -> None:
    with long_lived_imports():
        import torch._inductor.compile_fx  # noqa: F401  Now, while the build is still capturing.

    serve(service)


if __name__ == "__main__":
    main(BaselineService)
