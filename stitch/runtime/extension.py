"""A loaded library as a function from tensors to tensors."""

from __future__ import annotations

import copy
import ctypes
import statistics
import struct
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from stitch.artifact.manifest import Manifest, TensorSpec
from stitch.errors import HarnessError, UsageError
from stitch.ir.signature import bind_sizes
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.ir.tensors import require_plain
from stitch.runtime import devices, native
from stitch.runtime.aliasing import check_aliasing
from stitch.runtime.native import TENSOR_ALIGNMENT, Kind, NativeLibrary
from stitch.runtime.weight_files import Weight, values_of
from stitch.runtime.weights import WeightStore, is_usable, match_weights, missing_weights_error

MOST_SHAPES = 4096
MOST_STREAMS = 128

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_Types = list[tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True, slots=True)
class _Shapes:
    """All that follows from the shapes of a call's inputs."""

    sizes: bytes
    draws: _Types
    outputs: _Types
    allocators: list[Callable[[], Tensor]]
    arena_bytes: int


class _Instance:
    """A `stitch_instance`: the weights, and one copy of the state."""

    def __init__(
        self, library: NativeLibrary, store: WeightStore, state: dict[str, Tensor], device: torch.device
    ) -> None:
        self.store, self.state = store, state
        with devices.on_device(device):
            self.handle = library.create("instance", *devices.table_of(store.resident | self.state))
        weakref.finalize(self, library.c.stitch_instance_destroy, self.handle).atexit = False


class _Context:
    """A `stitch_context`: the arena and the CUDA graphs that the calls on one stream share."""

    def __init__(self, library: NativeLibrary, instance: _Instance) -> None:
        self.instance = instance
        self.lock = threading.Lock()
        self.error = ctypes.create_string_buffer(native.ERROR_BYTES)
        self.arena: Tensor | None = None
        self.arena_start, self.arena_bytes = 0, -1
        self.handle = library.create("context", instance.handle)
        weakref.finalize(self, library.c.stitch_context_destroy, self.handle).atexit = False

    def grow_arena(self, nbytes: int, device: torch.device) -> None:
        if self.arena is None and device.type == "cuda":
            # The allocator must not hand out a deleted model's memory while this stream still reads it.
            stream = torch.cuda.current_stream(device)
            for tensor in (*self.instance.store.resident.values(), *self.instance.state.values()):
                tensor.record_stream(stream)
        self.arena, self.arena_bytes = None, -1  # the old one goes first, to keep the peak down
        self.arena = devices.scratch_memory(nbytes, device)
        self.arena_start, self.arena_bytes = self.arena.data_ptr(), nbytes


class Extension:
    """A build's library with its weights and state.

    Any thread may call it, on any stream. Calls that update state must be ordered by the caller.
    """

    def __init__(self, library: Path, manifest: Manifest, device: torch.device | str) -> None:
        self.manifest = manifest
        self.device = resolve_device(device)
        self.library = NativeLibrary(library)
        self._check_library(library)
        self.step_names = self.library.step_names[self.library.packing_step_count :]

        self._input_graph = manifest.input_graph()
        self._mutated = [position for position, spec in enumerate(manifest.inputs) if spec.mutated]
        self._dense_inputs = manifest.signature.dense_inputs
        self._samplers = [torch.rand if d.distribution == "uniform" else torch.randn for d in manifest.draws]
        self._pack_addresses = struct.Struct(f"{self.library.argument_count}P").pack
        self._run = self.library.c.stitch_run
        self._on_gpu = self.device.type == "cuda"
        self._current_stream = devices.stream_getter(self.device)
        self._shapes: dict[object, _Shapes] = {}
        self._tables_lock = threading.Lock()
        self._instance: _Instance | None = None
        self._contexts: dict[int, _Context] = {}

    @property
    def store(self) -> WeightStore:
        return self._loaded().store

    def set_weights(
        self, weights: Mapping[str, Weight], *, borrow: bool = True, share_state: bool = False,
        ready: Mapping[str, Tensor] | None = None,
    ) -> None:  # fmt: skip
        """Packs `weights`, and starts from fresh state. With `borrow`, calls read the given tensors.

        With `share_state`, calls also update the given state, which a kernel must be able to take as it is.
        `ready` has the `tensors` of other builds with the same weights: they are shared, the state too.
        """
        matched, unexpected = match_weights(self.manifest.weights, weights)
        used = {constant.key for constant in self.library.constants}
        needed = [s.key for s in self.manifest.weights if s.key in used or s.mutated or not borrow]
        if missing := [key for key in needed if key not in matched]:
            raise missing_weights_error(missing, unexpected)
        self.close()
        state = None
        if share_state:
            specs = [spec for spec in self.manifest.weights if spec.mutated]
            state = {spec.key: values_of(matched.pop(spec.key)) for spec in specs}
            types = [(evaluate_shape(spec.shape, {}), spec.dtype.as_torch) for spec in specs]
            self._check_given(list(state.values()), types, "mutated buffers")
        store = WeightStore(self.library, self.manifest.weights, matched, self.device, borrow, ready)
        keys = [spec.key for spec in self.manifest.weights if spec.mutated]
        if ready and all(key in ready for key in keys):
            store.restore(state := {key: ready[key] for key in keys})
        self.share_weights(store, state)

    def share_weights(self, store: WeightStore, state: dict[str, Tensor] | None = None) -> None:
        """Uses the store of another build that packs the same way. The state is fresh, unless given."""
        state = store.new_state() if state is None else state
        self._instance = _Instance(self.library, store, state, self.device)
        self._contexts = {}

    def run(
        self,
        inputs: Sequence[Tensor],
        draws: Sequence[Tensor] | None = None,
        outputs: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """Enqueues a call on the current stream. Draws are fresh and outputs are new, unless given."""
        return self._call(self._run, inputs, draws, outputs)

    def run_direct(
        self,
        inputs: Sequence[Tensor],
        draws: Sequence[Tensor] | None = None,
        outputs: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """As `run`, with no CUDA graph and an NVTX range around each step."""
        return self._call(self.library.c.stitch_run_direct, inputs, draws, outputs)

    def time_steps(self, inputs: Sequence[Tensor], repeats: int = 20) -> dict[str, float]:
        """The median microseconds of each step within a call. These calls advance the state."""
        count = len(self.step_names)
        times = (ctypes.c_float * (repeats * count))()

        def timed(*arguments: object) -> int:
            status: int = self.library.c.stitch_time_steps(*arguments[:-1], repeats, times, arguments[-1])
            return status

        self.run_direct(inputs)  # loads the kernels
        self._call(timed, inputs, None, None)
        return {name: statistics.median(times[column::count]) for column, name in enumerate(self.step_names)}

    def run_step(self, name: str, buffers: Sequence[Tensor], sizes: Mapping[str, int]) -> None:
        """Runs one step and waits. `buffers` start at the first element of each of its reads, then writes."""
        if name not in self.library.step_names:
            raise UsageError(
                f"There is no step {name}.", f"The steps are {', '.join(self.library.step_names)}."
            )
        if any(buffer.device != self.device for buffer in buffers):
            raise UsageError(f"The buffers of {name} must be on {self.device}.")
        index = self.library.step_names.index(name)
        values = self._pack_sizes(sizes)
        workspace = devices.scratch_memory(
            max(self.library.c.stitch_workspace_bytes(index, values), 0), self.device
        )
        addresses = native.pack_integers([buffer.data_ptr() for buffer in buffers])
        with devices.on_device(self.device):
            stream = devices.current_stream(self.device)
            self.library.call(
                "run_step", index, values, addresses, len(buffers), workspace.data_ptr(), stream
            )

    def check(self) -> None:
        """Raises `IndexFault` if a call that has finished met an index out of range. It does not wait."""
        self.library.call("instance_check", self._loaded().handle)

    def state(self) -> dict[str, Tensor]:
        """The mutated buffers themselves, which later calls update."""
        return dict(self._loaded().state)

    def tensors(self) -> dict[str, Tensor]:
        """What calls read on the device, by key: weights, packed weights and state."""
        return self._instance.store.resident | self._instance.state if self._instance else {}

    def arena(self) -> Tensor:
        """The bytes of the current stream's arena, as its last call left them."""
        arena = self._contexts[self._current_stream()].arena
        assert arena is not None
        return arena

    def reset(self) -> None:
        self.store.restore(self._loaded().state)

    def fork(self) -> Extension:
        """An extension that shares these weights, and has fresh state."""
        forked = copy.copy(self)
        forked.share_weights(self.store)
        return forked

    def close(self) -> None:
        """Frees the state, the arenas and the graphs, and the weights unless something else shares them."""
        self._contexts = {}
        self._instance = None

    def _call(
        self, function: Callable[..., int], inputs: Sequence[Tensor], draws: Sequence[Tensor] | None,
        outputs: Sequence[Tensor] | None,
    ) -> list[Tensor]:  # fmt: skip
        # Every microsecond here is a call's. So `is_usable` is written out, and loops are plain: `map` and
        # comprehensions cost more to set up than a few tensors take.
        key: tuple[object, ...] = ()
        for tensor in inputs:
            key += (tensor.shape, tensor.dtype, tensor.device, tensor.layout, type(tensor))
        shapes = self._shapes.get(key) or self._remember(self._shapes, key, self._bind(inputs), MOST_SHAPES)
        for dense_input in self._dense_inputs:
            dense_input.require(inputs[dense_input.position])
        if self._mutated:
            check_aliasing(inputs, self.manifest.inputs, self._mutated)
        addresses: list[int] = []
        copies = {}
        for tensor in inputs:
            address = tensor.data_ptr()
            if address % TENSOR_ALIGNMENT or not tensor.is_contiguous() or tensor.is_neg():
                dense = copies[len(addresses)] = _dense_copy(tensor)
                address = dense.data_ptr()
            addresses.append(address)
        if draws is not None or shapes.draws:
            draws = self._draws(draws, shapes.draws)
            addresses += map(Tensor.data_ptr, draws)
        if outputs is None:
            results = []
            for allocate in shapes.allocators:
                results.append(result := allocate())
                addresses.append(result.data_ptr())
        else:
            self._check_given(outputs, shapes.outputs, "outputs")
            results = list(outputs)
            addresses += map(Tensor.data_ptr, results)

        stream, nbytes = self._current_stream(), shapes.arena_bytes
        context = self._contexts.get(stream) or self._new_context(stream)
        with context.lock:
            if stream and _is_capturing(self.device):
                # From the caller's graph's own pool, so that it lasts as long as that graph does.
                arena = devices.scratch_memory(nbytes, self.device)
                start = arena.data_ptr()
            else:
                if context.arena_bytes < nbytes:
                    context.grow_arena(nbytes, self.device)
                start = context.arena_start
            packed = self._pack_addresses(*addresses)
            if status := function(context.handle, shapes.sizes, packed, start, nbytes, stream, context.error):
                raise native.error_for(status, context.error.value)
            if not self._on_gpu:
                self.check()

        for position in self._mutated:
            if position in copies:
                inputs[position].data.copy_(copies[position])
            torch.autograd.graph.increment_version(inputs[position])
        return results

    def _draws(self, given: Sequence[Tensor] | None, types: _Types) -> Sequence[Tensor]:
        if given is not None:
            self._check_given(given, types, "draws")
            return given
        pairs = zip(self._samplers, types, strict=True)
        return [sample(shape, dtype=dtype, device=self.device) for sample, (shape, dtype) in pairs]

    def _bind(self, inputs: Sequence[Tensor]) -> _Shapes:
        sizes = bind_sizes(self._input_graph, inputs)
        for spec, tensor in zip(self.manifest.inputs, inputs, strict=True):
            if tensor.device != self.device:
                raise UsageError(
                    f"Input {spec.name} is on {tensor.device}, and the model is on {self.device}.",
                    "Move the input, or load the build on its device.",
                )
            require_plain(tensor, f"Input {spec.name}")

        def types(specs: Sequence[TensorSpec]) -> _Types:
            return [(evaluate_shape(spec.shape, sizes), spec.dtype.as_torch) for spec in specs]

        values = self._pack_sizes(sizes)
        arena_bytes = self.library.c.stitch_arena_bytes(values)
        outputs = types(self.manifest.outputs)
        allocators = [devices.allocator(shape, dtype, self.device) for shape, dtype in outputs]
        return _Shapes(values, types(self.manifest.draws), outputs, allocators, max(arena_bytes, 0))

    def _pack_sizes(self, sizes: Mapping[str, int]) -> bytes:
        if missing := [name for name in self.library.symbols if name not in sizes]:
            raise UsageError(f"No size was given for {', '.join(missing)}.")
        return native.pack_integers([sizes[name] for name in self.library.symbols])

    def _new_context(self, stream: int) -> _Context:
        return self._remember(self._contexts, stream, _Context(self.library, self._loaded()), MOST_STREAMS)

    def _remember(self, table: dict[_Key, _Value], key: _Key, value: _Value, most: int) -> _Value:
        with self._tables_lock:
            if len(table) >= most:
                del table[next(iter(table))]
            return table.setdefault(key, value)

    def _check_given(self, tensors: Sequence[Tensor], types: _Types, what: str) -> None:
        given = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        if given != types or not all(
            tensor.device == self.device and is_usable(tensor) for tensor in tensors
        ):
            raise UsageError(
                f"The {what} must be {types}, dense, aligned and on {self.device}; they are {given}."
            )

    def _check_library(self, path: Path) -> None:
        if self.library.is_for_gpu != (self.device.type == "cuda"):
            target = "a GPU" if self.library.is_for_gpu else "the host shim"
            raise UsageError(f"{path} was compiled for {target}, and cannot run on {self.device}.")
        manifest = self.manifest
        nbytes = {
            spec.key: torch.Size(evaluate_shape(spec.shape, {})).numel() * spec.dtype.itemsize
            for spec in manifest.weights
        }
        if (
            self.library.argument_count != len(manifest.inputs) + len(manifest.draws) + len(manifest.outputs)
            or self.library.symbols != [symbol.name for symbol in manifest.symbols]
            or any(c.kind != Kind.PACKED and nbytes.get(c.key) != c.nbytes for c in self.library.constants)
        ):
            raise UsageError(f"{path} and its manifest describe different models.", "Rebuild it.")

    def _loaded(self) -> _Instance:
        if self._instance is None:
            raise UsageError("The extension has no weights.", "Call `set_weights` first.")
        return self._instance


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The CPU, or a GPU with its index. The default is the current GPU where there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise UsageError(f"stitch cannot run on {device!r}.", "Name cuda, cuda:N or cpu.")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise HarnessError(
            f"There is no {chosen}: torch sees {count} GPUs.", "Check the driver, or use the device cpu."
        )
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def _is_capturing(device: torch.device) -> bool:
    if torch._C._cuda_getDevice() == device.index:
        return torch._C._cuda_isCurrentStreamCapturing()
    with devices.on_device(device):
        return torch.cuda.is_current_stream_capturing()


def _dense_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
