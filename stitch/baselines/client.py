"""Reaches the baselines: in a process of their own for a program file, and in this one for a live module."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from stitch.baselines.pytorch import Baselines
from stitch.errors import HarnessError
from stitch.frontend.program.load import Program
from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import evaluate
from stitch.reference import chunked
from stitch.timing.results import ReferenceKernel
from stitch.workers.process import Process
from stitch.workers.rpc import Worker, WorkerFailure

TIMEOUT_SECONDS = 3600
# Rough counts for the Verifier, its worker and the baselines together.
_COPIES_OF_LARGEST, _COPIES_OF_WEIGHTS = 24, 4
_USABLE_SHARE = 0.75


def bytes_to_verify(graph: Graph) -> int:
    """About the most GPU memory that verifying and timing take."""
    stored = filter(chunked.takes_memory, graph.nodes)
    nbytes = {x.name: evaluate(x.type.nbytes, graph.example_sizes) for x in stored}
    weights = sum(nbytes[x.name] for x in graph.weights)
    return _COPIES_OF_LARGEST * max(nbytes.values(), default=0) + _COPIES_OF_WEIGHTS * weights


def _has_room(graph: Graph, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return bytes_to_verify(graph) < _USABLE_SHARE * torch.cuda.get_device_properties(device).total_memory


class BaselineClient:
    """A proxy for a program's `Baselines`. `spawn` gives the process that they compile and run in.

    A thread would not do: while `torch.compile` traces, it patches `nn.Module` for the whole process.
    """

    def __init__(
        self, program: Program, graph: Graph, device: torch.device, spawn: Callable[[], Process]
    ) -> None:
        # Then they take too much of the GPU's memory to be kept beside the Verifier's references.
        self.are_huge = chunked.has_huge(graph, graph.example_sizes) and not _has_room(graph, device)
        self._spawn = spawn
        self._program = program
        self._graph = graph
        self._device = device
        self._worker: Worker | None = None
        self.is_compiling = False
        self._failure: WorkerFailure | None = None

    @cached_property
    def local(self) -> Baselines:
        stateful = bool(self._graph.mutations)
        return Baselines(self._program, self._graph.precision, stateful, self._device, self.are_huge)

    def eager_kernels(self) -> list[ReferenceKernel]:
        """Eager's kernels, profiled in this process so that it need not wait for `torch.compile`."""
        kernels = self.local.eager_kernels()
        if self._program.path is not None or self.are_huge:
            del self.local
        return kernels

    def start(self, lock_file: Path | None = None, extras: Sequence[str] = ()) -> None:
        """Starts compiling in the background, under the GPU lock at `lock_file`, unless it has started."""
        program = self._program
        if self._worker is not None or program.path is None:
            return
        self._worker = Worker(self._spawn(), self._device)
        try:
            self._worker.post(
                "load",
                TIMEOUT_SECONDS,
                path=str(program.path.absolute()),
                options=program.options.model_dump_json(),
                precision=asdict(self._graph.precision),
                device=str(self._device),
                huge=self.are_huge,
                lock_file=str(lock_file) if lock_file else None,
                extras=list(extras),
            )
            self.is_compiling = True
        except WorkerFailure as failure:
            self._failure = failure

    def wait(self) -> None:
        """Returns once the peers are idle. A failure is kept for whoever asks for them."""
        if self.is_compiling and self._worker is not None:
            self.is_compiling = False
            try:
                self._worker.collect(TIMEOUT_SECONDS)
            except WorkerFailure as failure:
                self._failure = failure

    def ask(self, method: str, **arguments: Any) -> Any:
        """Calls a method of `Baselines`."""
        self.start()
        self.wait()
        if self._worker is None:
            return getattr(self.local, method)(**arguments)
        if self._failure is None:
            try:
                return self._worker.call(method, TIMEOUT_SECONDS, **arguments)
            except WorkerFailure as failure:
                self._failure = failure
        output = self._failure.output[-1500:]
        raise HarnessError(
            f"The process that runs the peers failed: {self._failure.words}\n{output}".strip(),
            "Check that the program runs in eager PyTorch, and that the GPU has room for a second copy.",
        )

    def close(self) -> None:
        """Ends the process and frees the baselines. The next `ask` prepares them afresh."""
        vars(self).pop("local", None)
        worker, self._worker, self.is_compiling = self._worker, None, False
        if worker is not None:
            worker.close()
