"""Stops a build that cannot fit in the GPU's memory, before anything is compiled."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from stitch.errors import OUT_OF_MEMORY_FIX, HarnessError
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate
from stitch.reference import chunked
from stitch.report.wording import size
from stitch.runtime.deferred import WeightCache
from stitch.schedule.plan import Plan
from stitch.schedule.roofline import peak_bytes
from stitch.verify.inputs.schedule import make_schedule

# The driver and the CUDA contexts of a build's own processes may take this much outside PyTorch's count.
_CONTEXT_BYTES = 2e9


@dataclass(frozen=True)
class GpuMemory:
    """A GPU's bytes. This process's tensors take `allocated`, and with PyTorch's cached blocks `reserved`."""

    total: int
    free: int
    allocated: int
    reserved: int

    @property
    def elsewhere(self) -> int:
        return self.total - self.free - self.reserved

    def available(self, waits_for_others: bool) -> int:
        """The most that a build can get. Cached blocks count, since PyTorch can give them back."""
        return self.total - self.allocated - (0 if waits_for_others else self.elsewhere)


def gpu_memory(device: torch.device) -> GpuMemory | None:
    """The memory of `device` as it is now, or None for the CPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return GpuMemory(total, free, torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device))


def least_bytes(plan: Plan, device: torch.device, defers: bool = False) -> int:
    """What one trial holds at once beside the model, at the sizes that are always verified.

    A judge that `defers` the weights brings them to the device one at a time.
    """
    graph = plan.graph
    schedule = make_schedule(graph, device.type, thorough=False, key="")
    if not schedule.cases:
        return 0
    sizes = schedule.main

    def nbytes(nodes: Iterable[Node]) -> list[int]:
        return [evaluate(node.type.nbytes, sizes) for node in nodes]

    results = [graph[name] for name in graph.results]
    # The judge draws the inputs and the state, and the worker receives the inputs before it places them.
    sources = 2 * sum(nbytes(graph.inputs)) + sum(
        nbytes(x for x in graph.weights if x.name in graph.mutations)
    )
    # Eager's results, the candidate's, and the exact ones.
    references = 2 * sum(nbytes(results)) + chunked.exact_bytes(graph, graph.results, sizes)
    fetched = max(nbytes(graph.weights), default=0) if defers else 0
    return peak_bytes(plan, sizes) + sources + references + fetched


def check_fit(
    plan: Plan, device: torch.device, waits_for_others: bool = False, cache: WeightCache | None = None
) -> None:
    """Raises HarnessError if `plan` cannot run. With `waits_for_others`, their memory counts as free."""
    # The cache gives its memory up before the worker takes any, as the model would by moving to the host.
    cached = cache.nbytes if cache else 0
    movable = 0 if cache else sum(evaluate(node.type.nbytes, {}) for node in plan.graph.weights)
    _require(least_bytes(plan, device, cache is not None), device, waits_for_others, cached, movable)


def check_weights_fit(model: nn.Module, device: torch.device) -> None:
    """Raises HarnessError if a decoder's own layers cannot fit, before any of its checks has run."""
    layers = model.get_decoder() if hasattr(model, "get_decoder") else model  # type: ignore[operator]
    # A quantised tensor gives the size that it would have in floats.
    _require(sum(x.nbytes for x in layers.parameters() if type(x) is nn.Parameter), device)


def _require(
    needed: int, device: torch.device, waits_for_others: bool = False, cached: int = 0, movable: int = 0
) -> None:
    memory = gpu_memory(device)
    if memory and needed > memory.available(waits_for_others) + cached:
        # Garbage may still hold tensors.
        gc.collect()
        memory = gpu_memory(device)
    if memory is None or needed <= (available := memory.available(waits_for_others) + cached):
        return
    held = memory.allocated - cached
    cause = (
        f"The build would run out of memory: it needs at least {size(needed)} more on the GPU, and "
        f"{size(available)} of {size(memory.total)} is free. This process holds {size(held)}."
    )
    if not waits_for_others and memory.elsewhere > _CONTEXT_BYTES:
        raise HarnessError(f"{cause} Other processes hold {size(memory.elsewhere)}.", OUT_OF_MEMORY_FIX)
    fix = "Lower a size with --set NAME=VALUE, or use a GPU with more memory."
    if needed <= available + movable:
        fix += ' From Python, keep the model on the CPU and pass device="cuda".'
    raise HarnessError(cause, fix)
