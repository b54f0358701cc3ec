"""A call as a CUDA graph, and the time of many copies of it within one launch.

Launching a graph costs the GPU about a microsecond, and a quarter more or less from one context to the next.
That would decide between two calls of a few microseconds.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stitch.timing.clock import time_turns


class CapturedCall:
    """Replays a call that neither draws random numbers nor updates state. `bind` makes it from its inputs.

    It has copies of them, which lie beside its results in the same way each time. In L2, that decides
    several percent of a call's time.
    """

    def __init__(
        self, bind: Callable[[list[Tensor]], Callable[[], object]], inputs: Sequence[Tensor]
    ) -> None:
        self._graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self._graph):
            self.inputs = [torch.empty_like(x) for x in inputs]
            self.result = bind(self.inputs)()
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        # The results' memory may still hold an earlier call's right answer.
        for tensor in (x for x in tree_leaves(self.result) if isinstance(x, Tensor)):
            tensor.untyped_storage().fill_(0x7F)  # type: ignore[attr-defined]
        self._chains: dict[int, Any] = {}

    def __call__(self) -> object:
        self._graph.replay()
        return self.result

    def time(self, calls: int) -> float:
        """The microseconds of each of so many calls in a row. All are copies of the one that was captured."""
        chain = self._chains[calls] = self._chains.get(calls) or self._chain(calls)
        stream = torch.cuda.current_stream().cuda_stream
        return time_turns([(lambda: _checked(driver.cuGraphLaunch(chain, stream)), 1)])[0] / calls

    def _chain(self, calls: int) -> Any:
        (graph,), last = _checked(driver.cuGraphCreate(0)), list[Any]()
        for _ in range(calls):
            last = _checked(
                driver.cuGraphAddChildGraphNode(graph, last, len(last), self._graph.raw_cuda_graph())
            )
        (chain,) = _checked(driver.cuGraphInstantiate(graph, 0))
        _checked(driver.cuGraphDestroy(graph))
        weakref.finalize(self, driver.cuGraphExecDestroy, chain).atexit = False
        return chain


def _checked(reply: Sequence[Any]) -> list[Any]:
    status, *values = reply
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA error: {status.name}")
    return values
