"""The worker's main module: the methods that the judge calls."""

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stitch.runtime.weight_files import values_of
from stitch.timing.captured import CapturedCall
from stitch.timing.clock import synchronize, time_calls, time_turns
from stitch.verify.worker.library import LibraryRunner
from stitch.verify.worker.module import ModuleRunner
from stitch.verify.worker.redzones import RedzoneBuffer, same_bits
from stitch.verify.worker.runner import Findings, Runner
from stitch.verify.worker.streaming import streamed_weights
from stitch.workers.channel import Channel
from stitch.workers.rpc import serve

Reply = dict[str, Any]

RUNNERS: dict[str, Callable[..., Runner]] = {"library": LibraryRunner, "module": ModuleRunner}


@dataclass
class Timed:
    """A plain call, bound to its own inputs."""

    inputs: list[Tensor]
    call: Callable[[], object]
    last_result: object = None


class Service:
    """Holds the loaded candidates, each under its `handle`, and the sets of weights."""

    def __init__(self, channel: Channel, likely_device: str) -> None:
        self._channel = channel
        self._device = torch.device("cpu")
        self._bare = False
        self._launches = 0
        self._runners: dict[str, Runner] = {}
        self._weight_sets: dict[str, dict[str, Tensor]] = {}
        self._weights_of: dict[str, str] = {}
        # The set that is streamed, and what the latest library made of it, which outlasts that library.
        self._streamed: str | None = None
        self._placed: dict[str, Tensor] = {}
        self._inputs: list[tuple[RedzoneBuffer, Tensor]] = []
        self._timed: dict[str, Timed] = {}
        torch.set_grad_enabled(False)
        if likely_device != "cpu" and torch.cuda.device_count() == 1:
            self.start("cuda")

    def start(self, device: str, bare: bool = False) -> None:
        self._bare, self._channel.may_pin = bare, not bare
        self._device = self._channel.device = torch.empty(1, device=device).device
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            RedzoneBuffer(1, self._device).damage()

    def open(self, handle: str, kind: str, arguments: Mapping[str, Any]) -> Reply:
        self._runners[handle] = RUNNERS[kind](self._device, self._bare, **arguments)
        return self._runners[handle].describe()

    def close(self, handle: str) -> None:
        self._timed.pop(handle, None)
        self._weights_of.pop(handle, None)
        self._runners.pop(handle).close()

    def drop_weights(self, handle: str, keep: list[str]) -> None:
        """Frees the other sets. It is a request of its own, so that they go before the next one arrives."""
        self._weight_sets = {name: values for name, values in self._weight_sets.items() if name in keep}
        for user in [user for user, name in self._weights_of.items() if name not in keep]:
            del self._weights_of[user]
            self._timed.pop(user, None)
            self._runners[user].drop_weights()
        if self._streamed:
            self._streamed, self._placed = None, {}
            torch.cuda.empty_cache()

    def stream_weights(
        self, handle: str, name: str, layouts: dict[str, dict[str, Any]], draws: list[Tensor]
    ) -> None:
        self._streamed, self._weight_sets[name] = name, streamed_weights(self._channel, layouts, draws)

    def use_weights(
        self, handle: str, name: str, weights: dict[str, Tensor] | None, shares: bool = False
    ) -> None:
        if weights is not None:
            self._weight_sets[name] = weights
        self._weights_of[handle] = name
        self._timed.pop(handle, None)
        self._load(handle, self._weight_sets[name], shares)

    def change_weights(self, handle: str, changes: dict[str, Tensor]) -> None:
        """Loads the set in use with these in place of its own, until the next `use_weights`."""
        weights = self._weight_sets[self._weights_of[handle]]
        self._load(handle, weights | changes if changes else weights)

    def call(
        self,
        handle: str,
        inputs: list[Tensor],
        draws: list[Tensor],
        outputs: list[dict[str, Any]],
        updates: list[int | str],
        moved: bool,
        burst: int | None = None,
    ) -> Reply:
        """One checked call. With `burst`, it is a plain one that follows so many others without a pause."""
        self._vary_thread_order()
        runner, findings = self._runners[handle], Findings()
        placed = self._place(inputs, moved)
        if burst is None:
            results = runner.checked_call(placed, draws, outputs, findings)
        else:
            results = runner.outputs_of(_after_burst(runner, placed, inputs, burst), findings)
        synchronize(self._device)
        for position, (buffer, tensor) in enumerate(self._inputs):
            if damage := buffer.damage():
                findings["bounds"] = f"a write {damage} of input {position}"
            if position not in updates and not same_bits(tensor, inputs[position]):
                findings["inputs"] = f"input {position} was overwritten"
        return {"results": results + _updated(runner, placed, updates), "findings": findings}

    def run_step(self, handle: str, changed: dict[str, Tensor | str], **arguments: Any) -> Reply:
        """A string among the `changed` values is the key of a streamed weight."""
        streamed = self._weight_sets.get(self._streamed or "", {})
        values = {name: values_of(streamed[x]) if isinstance(x, str) else x for name, x in changed.items()}
        self._vary_thread_order()
        self._inputs = []
        return self._library(handle).run_step(changed=values, **arguments)

    def read_arena(self, handle: str, places: list[dict[str, Any]]) -> Reply:
        return {"results": self._library(handle).read_arena(places)}

    def release_memory(self, handle: str) -> None:
        torch.cuda.empty_cache()

    def inspect_work(self, handle: str, **arguments: Any) -> Reply:
        runner = self._runners[handle]
        assert isinstance(runner, ModuleRunner)
        return runner.inspect_work(**arguments)

    def time_steps(self, handle: str, inputs: list[Tensor]) -> Reply:
        return {"us": self._library(handle).time_steps(inputs)}

    def peak_bytes(self, handle: str, inputs: list[Tensor]) -> Reply:
        """The peak GPU memory of a call. A second instance makes it, so that all it holds is counted."""
        weights, runner = self._weight_sets[self._weights_of[handle]], self._runners[handle]
        gc.collect()
        before = torch.cuda.memory_allocated()
        if self._weights_of[handle] == self._streamed:
            # There is no room for a second copy of the weights, so the first is shared, and counted.
            call, shared_bytes = self._library(handle).forked_call([x.clone() for x in inputs])
            before -= shared_bytes
        else:
            call = runner.separate_call(weights, [x.clone() for x in inputs])
        call()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        call()
        synchronize(self._device)
        return {"bytes": torch.cuda.max_memory_allocated() - before}

    def prepare_timing(self, handle: str, inputs: list[Tensor] | str) -> None:
        """Binds a plain call to `inputs`, or to those of the candidate that `inputs` names."""
        self._inputs = []
        inputs = self._timed[inputs].inputs if isinstance(inputs, str) else inputs
        self._timed[handle] = Timed(inputs, self._runners[handle].plain_call(inputs))

    def time_round(self, handle: str, calls: int, lead_us: float = 0) -> Reply:
        timed = self._timed[handle]
        us, timed.last_result = time_calls(timed.call, calls, self._device, lead_us)
        return {"us": us}

    def capture_timed(self, handle: str) -> None:
        """From now on every timed call replays one graph, so that the checks on a time see what was timed."""
        captured = CapturedCall(self._runners[handle].plain_call, self._timed[handle].inputs)
        self._timed[handle] = Timed(captured.inputs, captured)

    def time_captured(self, handle: str, calls: int) -> Reply:
        timed = self._timed[handle]
        assert isinstance(timed.call, CapturedCall)
        timed.last_result = timed.call.result
        return {"us": timed.call.time(calls)}

    def time_turns(self, handle: str, turns: list[tuple[str, int]]) -> Reply:
        return {"us": time_turns([(self._timed[name].call, calls) for name, calls in turns])}

    def last_timed_result(self, handle: str, **_: Any) -> Reply:
        findings = Findings()
        results = self._runners[handle].outputs_of(self._timed[handle].last_result, findings)
        return {"results": results, "findings": findings}

    def time_unseen(self, handle: str, inputs: list[Tensor], updates: list[int | str], **_: Any) -> Reply:
        """Times one call on the values of the call before, and then one on `inputs`, in the same tensors."""
        runner, timed, findings = self._runners[handle], self._timed[handle], Findings()
        timed.last_result = None
        seen = [x.clone() for x in timed.inputs]

        def time_one(values: Sequence[Tensor]) -> tuple[float, object]:
            if any(isinstance(update, str) for update in updates):
                runner.set_weights(self._weight_sets[self._weights_of[handle]])
            for tensor, value in zip(timed.inputs, values, strict=True):
                # Through `data`, so that the tensor's version does not give the change away.
                tensor.data.copy_(value)
            return time_calls(timed.call, 1, self._device)

        seen_us = [time_one(seen)[0] for _ in range(3)][-1]
        unseen_us, result = time_one(inputs)
        results = runner.outputs_of(result, findings) + _updated(runner, timed.inputs, updates)
        return {"results": results, "findings": findings, "seen_us": seen_us, "unseen_us": unseen_us}

    def _load(self, handle: str, weights: Mapping[str, Tensor], shares: bool = False) -> None:
        if self._weights_of[handle] != self._streamed:
            self._runners[handle].set_weights(weights)
        else:
            runner, ready, self._placed = self._library(handle), self._placed if shares else {}, {}
            for user, name in self._weights_of.items() if shares else ():
                ready |= self._library(user).tensors() if name == self._streamed else {}
            runner.stream_weights(weights, ready)
            self._placed = runner.tensors() if weights is self._weight_sets[self._streamed] else {}
        synchronize(self._device)

    def _vary_thread_order(self) -> None:
        self._launches += 1
        os.environ["STITCH_SHIM_SEED"] = str(self._launches)

    def _library(self, handle: str) -> LibraryRunner:
        runner = self._runners[handle]
        assert isinstance(runner, LibraryRunner)
        return runner

    def _place(self, inputs: Sequence[Tensor], moved: bool) -> list[Tensor]:
        """Copies the inputs to the last call's addresses, or with `moved` to others."""
        fits = [(x.shape, x.dtype) for _, x in self._inputs] == [(x.shape, x.dtype) for x in inputs]
        if moved or not fits:
            try:
                self._inputs = [
                    RedzoneBuffer.dense(x.shape, x.dtype, self._device, self._bare) for x in inputs
                ]
            except torch.OutOfMemoryError:
                if self._bare or not fits:
                    raise
                # With the judge's two, the old and the new place would make five copies of the inputs.
                for buffer, _ in self._inputs:
                    buffer.shift()
                self._inputs = [(buffer, buffer.tensor(x.shape, x.dtype)) for buffer, x in self._inputs]
        for (_, tensor), values in zip(self._inputs, inputs, strict=True):
            tensor.data.copy_(values)
        return [tensor for _, tensor in self._inputs]


def _after_burst(runner: Runner, placed: Sequence[Tensor], inputs: Sequence[Tensor], burst: int) -> object:
    """The result of a call that follows `burst` others on halved floats, so a stale one is wrong."""
    call = runner.plain_call(placed)
    for tensor in placed:
        if tensor.is_floating_point() and tensor.itemsize > 1:
            tensor.data.mul_(0.5)
        elif tensor.is_floating_point():  # FP8 has no arithmetic of its own.
            tensor.data.copy_(tensor.half() * 0.5)
    for _ in range(burst):
        call()
    for tensor, values in zip(placed, inputs, strict=True):
        tensor.data.copy_(values)
    return call()


def _updated(runner: Runner, inputs: Sequence[Tensor], updates: Sequence[int | str]) -> list[Tensor]:
    return [inputs[update] if isinstance(update, int) else runner.state(update) for update in updates]


if __name__ == "__main__":
    serve(Service)
