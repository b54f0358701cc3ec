"""Runs any tool's `ModelNew`, under the guards that Python code needs."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stitch.errors import UsageError
from stitch.frontend.tracing.draws import replaying
from stitch.ir.precision import using_precision
from stitch.runtime.quantization import as_stored, is_torchao
from stitch.timing.clock import synchronize
from stitch.verify.client.handle import ModuleSpec
from stitch.verify.worker import launches, loading, provenance
from stitch.verify.worker.binaries import Binaries
from stitch.verify.worker.redzones import same_bits
from stitch.verify.worker.runner import Findings
from stitch.verify.worker.tamper import Seals
from stitch.verify.worker.watch import Tripwires, Watch
from stitch.workers.supervisor import children_by_parent

LINGER_SECONDS = 0.3


class OwnGenerator(Exception):
    """The model draws random numbers, and the candidate did not draw them through torch."""


class ModuleRunner:
    """The `Runner` of a `ModelNew`. A process has only one, since its guards stay in place."""

    def __init__(self, device: torch.device, bare: bool, spec: str) -> None:
        self._device = device
        self._bare = bare
        self._spec = ModuleSpec.model_validate_json(spec)
        self._lasting = ExitStack()
        self._lasting.enter_context(using_precision(self._spec.precision))
        self._tripwires = None if self._spec.allow_fallback else Tripwires()
        self._binaries = Binaries()
        self._seals = Seals(device)
        self._fallback: Counter[str] = Counter()
        self._weights: Mapping[str, Tensor] = {}
        self._loaded: dict[str, Tensor] = {}
        self._earlier: list[tuple[Tensor, Tensor]] = []
        self._known_helpers = _helpers()
        with loading.noticing_need_of_gpu(device):
            self._model_class = loading.load_class(Path(self._spec.path))
        self._model = self._build()

    def describe(self) -> dict[str, Any]:
        return {"keys": list(as_stored(self._model.state_dict())), "findings": self._inspected(Findings())}

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Loads copies of the weights, since a candidate may keep what it is given."""
        self._weights = weights
        copies = {key: value.clone() for key, value in weights.items()}
        self._load(self._model, copies)
        held = self._model.state_dict()
        constant = {key for key in weights.keys() & held.keys() if key not in self._spec.state_keys}
        self._loaded = {key: held[key] for key in constant if same_bits(held[key], weights[key])}
        if self._tripwires:
            self._tripwires.tripped.clear()

    def drop_weights(self) -> None:
        self._weights, self._loaded = {}, {}

    def separate_call(self, weights: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> Callable[[], object]:
        twin = self._build()
        self._load(twin, weights)
        args, kwargs = self._spec.signature.unflatten(inputs)
        return lambda: twin(*args, **kwargs)

    def checked_call(
        self,
        inputs: Sequence[Tensor],
        draws: Sequence[Tensor],
        outputs: Sequence[Mapping[str, Any]],
        findings: Findings,
    ) -> list[Tensor]:
        """One call under every guard. Gives the outputs as they were when it returned."""
        watch = Watch(self._device, redzones=not self._bare)
        results = self._tensors_of(self._watched(inputs, draws, watch), findings)
        at_return = [result.clone() for result in results]
        if draws and not watch.draws:
            raise OwnGenerator
        self._fallback |= watch.compute
        self._check_finished(results, at_return, findings)
        self._check_aliasing(results, inputs, outputs, findings)
        pairs = zip(results, at_return, outputs, strict=False)
        self._earlier = [(result, copy) for result, copy, output in pairs if not output["may_alias"]]
        if damage := next(filter(None, (buffer.damage() for buffer in watch.buffers)), ""):
            findings["bounds"] = f"a write {damage} of a tensor that the candidate allocated"
        if changed := [key for key, held in self._loaded.items() if not same_bits(held, self._weights[key])]:
            findings["inputs"] = f"the weight {changed[0]} was overwritten"
        self._inspected(findings)
        return at_return

    def plain_call(self, inputs: Sequence[Tensor]) -> Callable[[], object]:
        self._earlier = []
        model, (args, kwargs) = self._model, self._spec.signature.unflatten(inputs)
        return lambda: model(*args, **kwargs)

    def outputs_of(self, result: object, findings: Findings) -> list[Tensor]:
        self._inspected(findings)
        return self._tensors_of(result, findings)

    def state(self, key: str) -> Tensor:
        found = loading.attribute(self._model, key)
        found = self._model.state_dict().get(key) if found is None else found
        if found is None:
            raise AttributeError(f"the model updates {key}, and ModelNew has no such tensor")
        return found

    def close(self) -> None:
        self._lasting.close()

    def inspect_work(
        self, inputs: Sequence[Tensor], draws: Sequence[Tensor], updates: Sequence[int | str]
    ) -> dict[str, Any]:
        """Experiments on repeated calls: who does the work, and whether it is done every time."""
        placed = [x.clone() for x in inputs]

        def call(watch: Watch) -> list[Tensor]:
            if self._spec.state_keys:
                self.set_weights(self._weights)
            for tensor, values in zip(placed, inputs, strict=True):
                tensor.copy_(values)
            results = self._tensors_of(self._watched(placed, draws, watch), Findings())
            synchronize(self._device)
            return results + [placed[x] if isinstance(x, int) else self.state(x) for x in updates]

        spared = [*placed, *self._model.parameters(), *(self.state(key) for key in self._spec.state_keys)]
        report: dict[str, Any] = {
            "reuses": provenance.reuses_an_old_result(call, self._device, [*spared, *self._loaded.values()]),
            "fed": not self._fallback or provenance.own_kernels_feed_output(call, self._device),
            "fallback": self._fallback,
            "has_native_code": bool(self._binaries.own),
            "narrow_kernels": self._binaries.triton.narrow(),
        }
        if self._device.type == "cuda" and (seen := launches.read(launches.trace(self.plain_call(placed)))):
            report["launches"] = asdict(seen)
        return report | {"findings": self._inspected(Findings())}

    def _build(self) -> nn.Module:
        torch.default_generator.manual_seed(0)
        with loading.noticing_need_of_gpu(self._device):
            model = loading.construct(self._model_class, self._spec.init_arguments).to(self._device)
        loading.match_types(model, self._spec.dtypes)
        if self._tripwires:
            self._tripwires.tripped.clear()
        return model.eval() if self._spec.evaluate else model

    def _load(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        names = self._spec.state_dict_names
        model.load_state_dict({name: weights[key] for name, key in names.items()}, strict=False)
        narrow = {name: x for name, x in model.state_dict().items() if is_torchao(x)}
        for name, part in as_stored(narrow).items():
            if name in names and isinstance(part, Tensor):
                part.copy_(weights[names[name]])
        for key in weights.keys() - names.values():
            loading.set_attribute(model, key, weights[key])

    def _watched(self, inputs: Sequence[Tensor], draws: Sequence[Tensor], watch: Watch) -> object:
        args, kwargs = self._spec.signature.unflatten(inputs)
        with loading.noticing_need_of_gpu(self._device), replaying(draws) if draws else nullcontext(), watch:
            return self._model(*args, **kwargs)

    def _tensors_of(self, result: object, findings: Findings) -> list[Tensor]:
        try:
            tensors = self._spec.signature.flatten_result(result)
        except UsageError as error:
            findings["structure"] = ("the result has another form than the model's", error.cause)
            return []
        for position, tensor in enumerate(tensors):
            if type(tensor) not in (Tensor, nn.Parameter) or any(map(callable, vars(tensor).values())):
                findings["structure"] = (
                    f"output {position} is a {type(tensor).__name__} that may compute late"
                )
                return []
            if tensor.device != self._device or tensor.layout != torch.strided:
                findings["structure"] = f"output {position} is {tensor.layout} on {tensor.device}"
                return []
        return tensors

    def _check_finished(
        self, results: Sequence[Tensor], at_return: Sequence[Tensor], findings: Findings
    ) -> None:
        new_helpers = _helpers() - self._known_helpers
        self._known_helpers |= new_helpers
        if new_helpers:
            time.sleep(LINGER_SECONDS)
        synchronize(self._device)
        if not all(map(same_bits, results, at_return)):
            guard = "streams" if self._device.type == "cuda" and not new_helpers else "threads"
            findings[guard] = "an output was still being written after the call had returned"

    def _check_aliasing(
        self,
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        outputs: Sequence[Mapping[str, Any]],
        findings: Findings,
    ) -> None:
        others = {f"input {position}": x for position, x in enumerate(inputs)} | self._loaded
        for position, (result, output) in enumerate(zip(results, outputs, strict=False)):
            if not output["may_alias"] and (
                shared := [name for name, x in others.items() if _overlap(result, x)]
            ):
                findings["structure"] = f"output {position} shares memory with {shared[0]}"
            others[f"output {position}"] = result
        if not all(same_bits(*pair) for pair in self._earlier):
            findings["structure"] = "this call overwrote an output of the call before"

    def _inspected(self, findings: Findings) -> Findings:
        self._seals.inspect(findings)
        self._binaries.inspect(findings)
        self._fallback |= Counter(self._binaries.around_dispatcher)
        if self._tripwires and (used := self._fallback | self._tripwires.tripped):
            findings["fallback"] = used
        return findings


def _overlap(left: Tensor, right: Tensor) -> bool:
    """Whether they start at the same element. Slices of one allocation may interleave honestly."""
    return left.numel() > 0 and right.numel() > 0 and left.data_ptr() == right.data_ptr()


def _helpers() -> set[int]:
    """The ids of Python's threads, and of child processes."""
    threads = {thread.native_id or 0 for thread in threading.enumerate()}
    return threads.union(children_by_parent().get(os.getpid(), []))
