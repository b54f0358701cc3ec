"""Runs a library that stitch built: whole, a step at a time, or as a user would."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stitch.artifact.manifest import Manifest
from stitch.runtime.extension import Extension
from stitch.runtime.module import CompiledModule
from stitch.timing.clock import synchronize
from stitch.verify.worker.redzones import RedzoneBuffer, same_bits
from stitch.verify.worker.runner import Findings

Placed = Mapping[str, Any]

_TIMING_US, _FEWEST_REPEATS, _MOST_REPEATS = 50_000, 3, 50


class LibraryRunner:
    """The `Runner` of a build's library."""

    def __init__(self, device: torch.device, bare: bool, path: str, manifest: str) -> None:
        self._path = Path(path)
        self._bare = bare
        self._device = device
        self._extension = Extension(self._path, Manifest.model_validate_json(manifest), device)
        self._weights: Mapping[str, Tensor] | None = None
        self._shares = False
        self._step_values: dict[str, Tensor] = {}

    def describe(self) -> dict[str, Any]:
        return {"findings": {}}

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._step_values = {}
        if weights is self._weights:
            self._extension.reset()
        else:
            self._extension.set_weights(weights)
            self._weights = weights

    def stream_weights(self, weights: Mapping[str, Tensor], ready: dict[str, Tensor]) -> None:
        """`set_weights` for a streamed set. It shares what it can of `ready`, and frees the rest first."""
        if weights is self._weights and (ready or not self._shares):
            self.set_weights(weights)
            return
        self.drop_weights()
        self._step_values = {}
        for key in ready.keys() - {constant.key for constant in self._extension.library.constants}:
            del ready[key]
        self._extension.set_weights(weights, ready=ready)
        self._weights, self._shares = weights, bool(ready)
        # The originals of the packed weights have left memory that the judge can use.
        torch.cuda.empty_cache()

    def tensors(self) -> dict[str, Tensor]:
        return self._extension.tensors()

    def forked_call(self, inputs: Sequence[Tensor]) -> tuple[Callable[[], object], int]:
        """A plain call of a second instance, and the bytes of the weights that it shares with the first."""
        shared = sum(tensor.nbytes for tensor in self._extension.store.resident.values())
        return _bound(self._extension.fork(), inputs), shared

    def drop_weights(self) -> None:
        self._weights = None
        self._extension.close()

    def separate_call(self, weights: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> Callable[[], object]:
        second = Extension(self._path, self._extension.manifest, self._device)
        second.set_weights(weights, borrow=False)
        return _bound(second, inputs)

    def checked_call(
        self,
        inputs: Sequence[Tensor],
        draws: Sequence[Tensor],
        outputs: Sequence[Mapping[str, Any]],
        findings: Findings,
    ) -> list[Tensor]:
        guarded = [RedzoneBuffer.dense(x["shape"], getattr(torch, x["dtype"]), self._device) for x in outputs]
        results = self._extension.run(inputs, draws, [tensor for _, tensor in guarded])
        synchronize(self._device)
        self._extension.check()
        for position, (memory, _) in enumerate(guarded):
            if damage := memory.damage():
                findings["bounds"] = f"a write {damage} of output {position}"
        return results

    def plain_call(self, inputs: Sequence[Tensor]) -> Callable[[], object]:
        return _bound(self._extension, inputs)

    def outputs_of(self, result: object, findings: Findings) -> list[Tensor]:
        return self._extension.manifest.signature.flatten_result(result)

    def state(self, key: str) -> Tensor:
        return self._extension.state()[key]

    def read_arena(self, places: Sequence[Placed]) -> list[Tensor]:
        """The int64 values that the last call left at these places."""
        arena = self._extension.arena()
        words = arena[: len(arena) // 8 * 8].view(torch.int64)
        return [
            words.as_strided(
                x["size"], x["stride"], words.storage_offset() + x["storage_offset"]
            ).contiguous()
            for x in places
        ]

    def close(self) -> None:
        self._extension.close()

    def time_steps(self, inputs: Sequence[Tensor]) -> dict[str, float]:
        """Microseconds for each step.

        A first call sets the repeats, since a poor strategy can be a thousand times above its floor.
        """
        us = sum(self._extension.time_steps(inputs, 1).values())
        repeats = min(max(round(_TIMING_US / max(us, 1)), _FEWEST_REPEATS), _MOST_REPEATS)
        return self._extension.time_steps(inputs, repeats)

    def run_step(
        self,
        step: str,
        sizes: Mapping[str, int],
        reads: Sequence[Placed],
        writes: Sequence[Placed],
        changed: Mapping[str, Tensor],
        keeps: bool = False,
    ) -> dict[str, Any]:
        """Runs one step, with each of its storages between redzones.

        A read that is not in `changed` has its value from the call before: a read, or with `keeps` a write.
        """
        known = self._step_values | dict(changed)
        values = self._step_values = {read["name"]: known[read["name"]] for read in reads}
        del known
        nbytes = {buffer["storage"]: buffer["nbytes"] for buffer in (*reads, *writes)}
        storages = {name: RedzoneBuffer(size, self._device, self._bare) for name, size in nbytes.items()}
        views = {
            x["name"]: storages[x["storage"]].strided(
                getattr(torch, x["dtype"]), x["shape"], x["strides"], x["offset"]
            )
            for x in (*reads, *writes)
        }
        for name, value in values.items():
            views[name].copy_(value)
        self._extension.run_step(step, [views[x["name"]] for x in (*reads, *writes)], sizes)
        synchronize(self._device)
        findings, written = Findings(), {write["storage"] for write in writes}
        for buffer in (*reads, *writes):
            name = buffer["name"]
            if damage := storages[buffer["storage"]].damage():
                findings["bounds"] = f"a write {damage} of {name}"
            # A sanitizer would spend its time on this comparison, which the plain walk has made.
            if (
                not self._bare
                and buffer["storage"] not in written
                and not same_bits(views[name], values[name])
            ):
                findings["inputs"] = f"{name} was overwritten"
        if keeps:
            self._step_values |= {write["name"]: views[write["name"]] for write in writes}
        return {"results": [views[write["name"]] for write in writes], "findings": findings}


def _bound(extension: Extension, inputs: Sequence[Tensor]) -> Callable[[], object]:
    module, (args, kwargs) = CompiledModule(extension), extension.manifest.signature.unflatten(inputs)
    return lambda: module(*args, **kwargs)
