"""The judge's end of a worker: what it holds, how long it may take, and whose fault a failure is."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor

from stitch.errors import (
    OUT_OF_MEMORY_FIX,
    HarnessError,
    memory_error,
)
from stitch.frontend.capture import key_of
from stitch.runtime.deferred import release
from stitch.runtime.weight_files import values_of
from stitch.verify import guards
from stitch.verify.client.blame import blame, lacks_memory
from stitch.verify.client.handle import Handle
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.replies import read_findings
from stitch.verify.guards import Stopped
from stitch.verify.inputs.weights import WeightSet
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import NO_SANDBOX, Start
from stitch.workers.rpc import Worker, WorkerFailure

SMALL_REPLY_BYTES = 1 << 20
_CLOSE_SECONDS = 10
# On average, in one call. A library asks once for each group of packing steps that reads the weight.
_REQUESTS_FOR_A_WEIGHT = 64
_SANDBOX_FIX = (
    "Some drivers need more than the sandbox allows. If you trust the code that is judged, "
    f"pass --no-sandbox or set {NO_SANDBOX}=1."
)


class Session:
    """A worker that is started again after it fails. `allowance` is the time that candidates have left.

    Under a sanitizer the worker is `bare`: its buffers have no junk and no redzones.
    """

    def __init__(
        self,
        workers: Workers,
        device: torch.device,
        bare: bool = False,
        start_seconds: float = 300,
        lock: GpuLock | None = None,
    ) -> None:
        self.device = device
        self.allowance = math.inf
        self.started: Start | None = None
        self._bare = bare
        self.lock = lock or GpuLock()
        self._start_seconds = start_seconds
        self.workers = workers
        self._worker: Worker | None = None
        self._loaded: dict[str, Any] = {}
        # The sets in the worker, and whether each is kept.
        self._weight_sets: dict[str, bool] = {}
        # The weights that the worker may ask for, by key.
        self._streamed: dict[str, Tensor] = {}
        self._has_tensors = False

    @property
    def is_alive(self) -> bool:
        return self._worker is not None and self._worker.alive

    def start(self) -> Worker:
        if self._worker is not None and self._worker.alive:
            return self._worker
        self._loaded, self._weight_sets, self._streamed, self._has_tensors = {}, {}, {}, False
        worker = Worker(self.workers.take(), self.device)
        try:
            with self.lock.stepping_aside():
                worker.call("start", self._start_seconds, device=str(self.device), bare=self._bare)
        except WorkerFailure as failure:
            if lacks_memory(failure):
                cause = "The GPU ran out of memory while the worker started."
                raise HarnessError(cause, OUT_OF_MEMORY_FIX) from None
            cause = f"The worker could not start: {failure.words}\n{failure.output[-2000:]}".strip()
            raise HarnessError(cause, _SANDBOX_FIX if worker.process.start.protections else "") from None
        self._worker, self.started = worker, worker.process.start
        return worker

    def open(self, handle: Handle) -> Any:
        """Loads `handle` unless it is loaded, and gives what its runner says of itself."""
        self.start()
        if handle.name not in self._loaded:
            reply = self.ask(handle, "open", kind=handle.kind, arguments=handle.arguments)
            read_findings(reply, "on loading")
            self._loaded[handle.name] = reply
        return self._loaded[handle.name]

    def keep_only(self, handles: Collection[Handle]) -> None:
        """Unloads every other candidate."""
        if self.is_alive:
            for name in self._loaded.keys() - {handle.name for handle in handles}:
                self.ask(Handle(name, "library"), "close")
                del self._loaded[name]

    def use_weights(self, handle: Handle, weights: WeightSet, shares: bool = False) -> None:
        """Gives the candidate a set of weights, and resets its state.

        A library that `shares`, to be timed, takes others' state, and what they packed of a streamed set.
        """
        self.open(handle)
        release(weights.values.values())
        is_streamed, sent = weights.is_streamed and handle.kind == "library", None
        if weights.name not in self._weight_sets or is_streamed != bool(self._streamed):
            self.drop_weights(handle)
            if is_streamed:
                self.stream(handle, weights)
            else:
                self._weight_sets[weights.name], sent = weights.kept, weights.by_key
        self.ask(handle, "use_weights", name=weights.name, weights=sent, shares=shares)

    def stream(self, handle: Handle, weights: WeightSet) -> None:
        """Sends a set's windows, and lets the worker ask for its other weights. Drop the last set first."""
        # The worker is about to take the memory that this process has cached.
        torch.cuda.empty_cache()
        layouts = {
            key_of(node): {
                "shape": list(weights.values[node.name].shape),
                "dtype": str(weights.values[node.name].dtype).removeprefix("torch."),
                "window": weights.windows.places.get(node.name),
            }
            for node in weights.graph.weights
        }
        self.ask(handle, "stream_weights", name=weights.name, layouts=layouts, draws=weights.windows.draws)
        self._weight_sets[weights.name], self._streamed = False, weights.by_key

    def by_reference(self, values: Mapping[str, Tensor]) -> dict[str, Tensor | str]:
        """`values`, with its key in place of each weight of the streamed set."""
        keys = {id(weight): key for key, weight in self._streamed.items()}
        return {name: keys.get(id(x), x) for name, x in values.items()}

    def drop_weights(self, handle: Handle) -> None:
        """Frees the worker's sets that are not kept, and what candidates made of them."""
        self._weight_sets = {name: True for name, kept in self._weight_sets.items() if kept}
        self._streamed = {}
        self.ask(handle, "drop_weights", keep=list(self._weight_sets))

    @contextmanager
    def lent(self, lock: GpuLock) -> Iterator[Self]:
        """Lends the session to a judge. Every model's weight sets have the same names, so they go."""
        self.lock, self._weight_sets, self._streamed = lock, {}, {}
        try:
            yield self
        finally:
            self.allowance = _CLOSE_SECONDS
            with suppress(Stopped):
                self.keep_only([])

    def ask(self, handle: Handle, method: str, max_bytes: float = 0, /, **arguments: Any) -> Any:
        """Calls a method of the worker for a candidate. Raises Stopped if the candidate is at fault.

        `max_bytes` limits the tensors in the reply.
        """
        reply = self._exchange(handle, method, max_bytes, arguments)
        for _ in range(_REQUESTS_FOR_A_WEIGHT * len(self._streamed)):
            key = reply.get("needs") if isinstance(reply, dict) else None
            if not isinstance(key, str) or key not in self._streamed:
                return reply
            reply = self._exchange(handle, "supply", max_bytes, {"values": values_of(self._streamed[key])})
        if self._streamed:
            self.discard_worker()
            raise Stopped(guards.failed("runs", "the worker asks for weights without end"))
        return reply

    def _exchange(self, handle: Handle, method: str, max_bytes: float, arguments: Mapping[str, Any]) -> Any:
        worker = self.start()
        self._has_tensors |= method != "open"
        self.lock.yield_share()
        seconds, limit = min(self.allowance, 1e6), max_bytes + SMALL_REPLY_BYTES
        try:
            return worker.call(method, seconds, limit, handle=handle.name, **arguments)
        except WorkerFailure as failure:
            raise blame(handle, failure, self._has_tensors) from None
        finally:
            self.allowance = worker.seconds_left

    @contextmanager
    def making_room(self, handle: Handle, needed: bool) -> Iterator[None]:
        """Empties both processes' allocator caches around a call with huge tensors."""
        if needed:
            torch.cuda.empty_cache()
        yield
        if needed:
            self.ask(handle, "release_memory")

    def discard_worker(self) -> None:
        """Replaces the worker, since a wrong candidate may have written anywhere in it."""
        self.close()
        self.workers.prepare()

    def close(self) -> str:
        """Ends the worker, and gives what it printed."""
        worker, self._worker = self._worker, None
        if worker is None:
            return ""
        worker.close()
        return worker.process.stop().output


@contextmanager
def explaining_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if explained := memory_error(error, doing):
            raise explained from None
        raise
