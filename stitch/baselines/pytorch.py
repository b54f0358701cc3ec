"""What a candidate has to beat: eager and `torch.compile`, each with and without a CUDA graph.

As a worker's main module, this serves the peers of a program file, so that they compile in the background.
"""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stitch.baselines.locking import sharing_unless_compiling
from stitch.errors import tells_of_no_memory
from stitch.frontend.program.load import Program, ProgramOptions, load_program
from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.startup import long_lived_imports
from stitch.timing.clock import synchronize, time_calls
from stitch.timing.results import ReferenceKernel
from stitch.workers.channel import Channel
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.rpc import serve

Call = Callable[[], object]

EAGER, COMPILED, AUTOTUNED = "eager", "torch.compile", "max-autotune"
_MODES = {COMPILED: None, AUTOTUNED: "max-autotune-no-cudagraphs"}


class Baselines:
    """Peers run on the example inputs, at their static shape. A `stateful` model is copied first."""

    def __init__(self, program: Program, precision: Precision, stateful: bool, device: torch.device) -> None:
        self._model = copy.deepcopy(program.model) if stateful else program.model
        self._args, self._kwargs = pytree.tree_map_only(Tensor, torch.clone, (program.args, program.kwargs))
        self._precision = precision
        self._device = device
        self._calls: dict[str, Call] = {}
        self._failures: dict[str, str] = {}
        self._read_by_graphs: list[Tensor] = []

    def prepare(self, max_autotune: bool) -> dict[str, Any]:
        """The names of the peers that are ready, and why each other one is not."""
        for name in _plain(max_autotune):
            self._add(name, partial(self._call, name))
            if name in self._calls:
                self._add(_in_graph(name), partial(self._capture, self._calls[name]))
            else:
                self._failures[_in_graph(name)] = self._failures[name]
        asked = [variant for name in _plain(max_autotune) for variant in (name, _in_graph(name))]
        return {
            "ready": [name for name in asked if name in self._calls],
            "failed": {name: self._failures[name] for name in asked if name in self._failures},
        }

    def warm(self, max_autotune: bool) -> None:
        """Compiles, but captures no graph, which would hold its memory until it is timed."""
        for name in _plain(max_autotune):
            self._add(name, partial(self._call, name))
        self._failures = {name: why for name, why in self._failures.items() if not tells_of_no_memory(why)}

    def time_round(self, name: str, calls: int) -> float:
        with self._settings():
            return time_calls(self._calls[name], calls, self._device)[0]

    def eager_peak_bytes(self) -> int:
        held = [*self._model_tensors(), *pytree.tree_leaves((self._args, self._kwargs))]
        storages = [x.untyped_storage() for x in held if isinstance(x, Tensor) and x.is_cuda]
        gc.collect()
        with self._settings(), torch.cuda.device(self._device):
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            self._bind(self._model)()
            during = torch.cuda.max_memory_allocated() - before
        return during + sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def eager_kernels(self) -> list[ReferenceKernel]:
        """The slowest first."""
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

    def _add(self, name: str, make: Callable[[], Call]) -> None:
        if name in self._calls or name in self._failures:
            return
        with self._settings():
            try:
                self._calls[name] = make()
            except Exception as error:
                self._failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"

    def _call(self, name: str) -> Call:
        call = self._bind(self._model) if name == EAGER else self._compile(_MODES[name])
        call()
        synchronize(self._device)
        return call

    def _compile(self, mode: str | None) -> Call:
        # Nothing of an earlier peer's stays cached while this one compiles.
        torch.cuda.empty_cache()
        call = self._bind(torch.compile(self._model, mode=mode, dynamic=False))
        # Past its limit, which earlier models in this process count towards, Dynamo quietly runs eager.
        with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
            call()
        return call

    def _capture(self, call: Call) -> Call:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self._device)
        # The outer context restores the current stream, which a failed capture does not.
        with torch.cuda.stream(stream):
            for _ in range(2):
                call()
            # A model that rebinds an attribute would otherwise free memory that the graph reads.
            self._read_by_graphs += self._model_tensors()
            with torch.cuda.graph(graph, stream=stream):
                call()
        synchronize(self._device)
        return graph.replay

    def _bind(self, model: Callable[..., object]) -> Call:
        args, kwargs = self._args, self._kwargs
        return lambda: model(*args, **kwargs)

    def _model_tensors(self) -> list[Tensor]:
        attributes = (value for module in self._model.modules() for value in vars(module).values())
        plain = [value for value in attributes if isinstance(value, Tensor)]
        return [*self._model.parameters(), *self._model.buffers(), *plain]

    @contextmanager
    def _settings(self) -> Iterator[None]:
        with torch.no_grad(), using_precision(self._precision):
            yield


class BaselineService:
    def __init__(self, channel: Channel) -> None:
        self._peers: Baselines

    def load(
        self,
        path: str,
        options: str,
        precision: dict[str, bool],
        device: str,
        lock_file: str | None,
        max_autotune: bool,
    ) -> None:
        place = torch.device(device)
        if place.type == "cuda":
            torch.cuda.set_device(place)
        lock = GpuLock(Path(lock_file) if lock_file else None)
        with sharing_unless_compiling(lock):
            program = load_program(Path(path), ProgramOptions.model_validate_json(options))
            self._peers = Baselines(program, Precision(**precision), False, place)
            self._warm(lock, max_autotune)
            torch.cuda.empty_cache()

    def _warm(self, lock: GpuLock, max_autotune: bool) -> None:
        """Compiles in the background. max-autotune times its kernels, so it waits until the build is idle."""
        self._peers.warm(max_autotune=False)

    def __getattr__(self, method: str) -> Any:
        return getattr(self._peers, method)


def _plain(max_autotune: bool) -> list[str]:
    return [EAGER, COMPILED, *([AUTOTUNED] if max_autotune else [])]


def _in_graph(name: str) -> str:
    return f"{name} + CUDA graph"


def main(service: type[BaselineService]) -> None:
    with long_lived_imports():
        import torch._inductor.compile_fx  # noqa: F401  Now, while the build is still capturing.

    serve(service)


if __name__ == "__main__":
    main(BaselineService)
