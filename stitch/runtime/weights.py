"""Weights by name: checking them, and the store that holds them on a device."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from stitch.artifact.manifest import WeightSpec
from stitch.errors import UsageError
from stitch.ir.tensors import require_plain
from stitch.runtime import devices, native
from stitch.runtime.deferred import DeferredTensor
from stitch.runtime.native import Constant, Kind, NativeLibrary
from stitch.runtime.weight_files import StoredTensor, Weight, bytes_of, values_of

_Given = TypeVar("_Given", bound=Weight)

# Originals of up to this size come to the device together, which takes fewer waits.
MOST_BYTES_PACKED_AT_ONCE = 256 << 20
LEAST_BYTES_SHARED = 4 << 20


def match_weights(
    specs: Sequence[WeightSpec], given: Mapping[str, _Given]
) -> tuple[dict[str, _Given], list[str]]:
    """Those of `specs` that are given, each under its main key, and the names that nothing has.

    Of a file, only weights that are there under several tied names are read.
    """
    matched: dict[str, _Given] = {}
    problems = []
    for spec in specs:
        names = [name for name in (spec.key, *spec.tied_keys) if name in given]
        for name in names:
            tensor = given[name]
            if _is_in_memory(tensor):
                if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
                    problems.append(f"{name} is not a dense tensor with values")
                    continue
                require_plain(tensor, f"Weight {name}")
                tensor = cast(_Given, tensor.detach())
            if (
                tensor.shape != spec.shape
                or tensor.dtype.is_floating_point != spec.dtype.is_float
                or tensor.dtype.is_complex
            ):
                found = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
                problems.append(f"{name} must be {spec.dtype}{list(spec.shape)}, and is {found}")
            elif spec.key not in matched:
                matched[spec.key] = tensor
            elif not _same_values(values_of(matched[spec.key]), values_of(tensor)):
                problems.append(f"{name} is tied to {names[0]} in this build, and their values differ")
    if problems:
        raise UsageError(
            f"These weights do not fit: {listed(problems, '; ')}.", "Give weights of the compiled model."
        )
    known = {name for spec in specs for name in (spec.key, *spec.tied_keys)}
    return matched, [name for name in given if name not in known]


def missing_weights_error(missing: Sequence[str], unexpected: Sequence[str]) -> UsageError:
    cause = [
        f"{label} weights: {listed(names)}."
        for label, names in (("Missing", missing), ("Unexpected", unexpected))
        if names
    ]
    nearest = difflib.get_close_matches(missing[0], unexpected, n=1) if missing else []
    return UsageError(
        " ".join(cause),
        f"Is {nearest[0]} meant to be {missing[0]}?"
        if nearest
        else "Use the names of the model's state_dict.",
    )


def listed(items: Sequence[str], separator: str = ", ", most: int = 20) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest


class WeightStore:
    """A build's weights. `resident` holds on the device what calls read, and the rest stays on the CPU.

    A store that `borrows` uses the given tensors where it can, and keeps no weight that calls do not read.
    Otherwise it owns a copy of each, so it can give them back and take new values in place.

    `ready` has resident tensors of another store of the same weights, which this one then shares.
    """

    def __init__(
        self, library: NativeLibrary, specs: Sequence[WeightSpec], weights: Mapping[str, Weight],
        device: torch.device, borrows: bool, ready: Mapping[str, Tensor] | None = None,
    ) -> None:  # fmt: skip
        self._library, self._device, self._borrows = library, device, borrows
        self._specs = {spec.key: spec for spec in specs}
        self._read_in_calls = {
            c.key for c in library.constants if c.kind == Kind.WEIGHT and not c.packing_only
        }
        self.packs = any(c.kind == Kind.PACKED for c in library.constants)
        shared = {c.key for c in library.constants if c.kind != Kind.STATE and not c.packing_only}
        self.resident = {key: tensor for key, tensor in (ready or {}).items() if key in shared}
        self._on_host: dict[str, Tensor] = {}
        # How often weights have been taken, for those who keep results of the old ones.
        self.revision = 0
        self._take(weights, ready=set(self.resident))

    def update(self, weights: Mapping[str, Weight]) -> None:
        """Takes matched weights. Resident tensors keep their addresses, so captured graphs stay valid."""
        self._require_ownership()
        self._take(weights)

    def reread(self, weights: Mapping[str, Weight]) -> None:
        """Takes the tensors that it has borrowed again, all of them, after their values have changed."""
        self._take({key: weights[key] for key, spec in self._specs.items() if not spec.mutated})

    def values(self) -> dict[str, Tensor]:
        """The weights as they were given. For state, that is its initial value."""
        self._require_ownership()
        held = self._on_host | self.resident
        return {key: held[key] for key in self._specs}

    def new_state(self) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            state = {
                key: torch.empty(self._on_host[key].shape, dtype=spec.dtype.as_torch, device=self._device)
                for key, spec in self._specs.items()
                if spec.mutated
            }
        self.restore(state)
        if state and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # its first call may be on another stream
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            initial = self._on_host[key]
            if initial.dim() and not any(initial.stride()):
                tensor.zero_()
            else:
                tensor.copy_(initial)

    def _require_ownership(self) -> None:
        if self._borrows:
            raise UsageError("These weights are borrowed.", "Set them with `borrow=False`.")

    def _take(self, weights: Mapping[str, Weight], ready: Collection[str] = ()) -> None:
        self.revision += 1
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # calls on any stream may be reading the old values
        with torch.inference_mode(False), torch.no_grad():
            for key, weight in weights.items():
                if key not in ready:
                    self._take_one(key, weight)
            self._pack(weights, ready)

    def _take_one(self, key: str, weight: Weight) -> None:
        is_callers = _is_in_memory(weight)
        if key in self.resident:
            values = values_of(weight)
            if not (self._borrows and self.resident[key].data_ptr() == values.data_ptr()):
                devices.fill(self.resident[key], values)
        elif key in self._read_in_calls:
            copy = is_callers and not self._borrows
            self.resident[key] = self._placed(key, values_of(weight), self._device, copy)
        elif self._specs[key].mutated or not self._borrows:
            self._on_host[key] = self._kept_on_host(key, values_of(weight), copy=is_callers)

    def _kept_on_host(self, key: str, weight: Tensor, copy: bool) -> Tensor:
        dtype = self._specs[key].dtype.as_torch
        if self._specs[key].mutated and not bytes_of(weight).any():
            # Caches are large and start as zeros: one zero stands for them all.
            return torch.zeros((), dtype=dtype, device="cpu").expand(weight.shape)
        # Packing on the CPU would take the clone's address, which copies it.
        may_share = copy and self._device.type == "cuda" and weight.dtype == dtype
        if may_share and (clone := copy_on_write(weight)) is not None:
            return clone
        return self._placed(key, weight, torch.device("cpu"), copy)

    def _placed(self, key: str, weight: Tensor, device: torch.device, copy: bool) -> Tensor:
        if not copy and self._is_in_place(key, weight, device):
            return weight
        place = torch.empty(weight.shape, dtype=self._specs[key].dtype.as_torch, device=device)
        return devices.fill(place, weight)

    def _is_in_place(self, key: str, weight: Weight, device: torch.device) -> bool:
        if not isinstance(weight, Tensor) or not _is_in_memory(weight):
            return False
        return (
            weight.device == device and weight.dtype == self._specs[key].dtype.as_torch and is_usable(weight)
        )

    def _pack(self, fresh: Mapping[str, Weight], ready: Collection[str]) -> None:
        """Packs group by group where that saves memory, or work: what is `ready` needs no packing."""
        library, device = self._library, self._device
        # A given tensor may be on the device already, and a stored one need not be read again.
        originals = {**fresh, **self._on_host, **{k: x for k, x in fresh.items() if _is_in_memory(x)}}
        for constant in library.constants:
            if (
                constant.kind == Kind.PACKED
                and not constant.packing_only
                and constant.key not in self.resident
            ):
                self.resident[constant.key] = _bytes_for(constant, device)
        arena = devices.scratch_memory(library.c.stitch_packing_arena_bytes(), device)

        def placed(constant: Constant) -> Tensor:
            if constant.key in self.resident:
                return self.resident[constant.key]
            if constant.kind == Kind.PACKED:
                return _bytes_for(constant, device)
            return self._placed(constant.key, values_of(originals[constant.key]), device, copy=False)

        def pack(constants: Sequence[Constant], *call: str | int) -> None:
            table = {c.key: placed(c) for c in constants if c.kind != Kind.STATE}
            with devices.on_device(device):
                memory = (arena.data_ptr(), arena.numel(), devices.current_stream(device))
                library.call(str(call[0]), *call[1:], *devices.table_of(table), *memory)

        passing = sum(
            c.nbytes
            for c in library.constants
            if c.packing_only
            and (c.kind == Kind.PACKED or not self._is_in_place(c.key, originals[c.key], device))
        )
        if not ((ready or passing > MOST_BYTES_PACKED_AT_ONCE) and library.pack_groups):
            pack(library.constants, "pack")
            return
        for number, group in enumerate(library.pack_groups):
            if any(c.kind == Kind.PACKED and not c.packing_only and c.key not in ready for c in group):
                pack(group, "pack_group", number)


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A clone of a large CPU tensor that shares its memory until either is written, if there can be one."""
    memory = tensor.untyped_storage()
    # Memory that cannot be resized is a file's, or is known to NumPy, whose writes PyTorch does not see.
    is_own = memory.resizable() and not memory.is_shared() and memory.nbytes() == tensor.nbytes
    if tensor.is_cpu and is_own and tensor.is_contiguous() and tensor.nbytes >= LEAST_BYTES_SHARED:
        with contextlib.suppress(RuntimeError):
            return torch._lazy_clone(tensor)
    return None


def _is_in_memory(weight: Weight) -> bool:
    return not isinstance(weight, StoredTensor | DeferredTensor)


def _bytes_for(constant: Constant, device: torch.device) -> Tensor:
    return torch.empty(constant.nbytes, dtype=torch.uint8, device=device)


def is_usable(tensor: Tensor) -> bool:
    """Whether a kernel can take the tensor's memory as it is."""
    return tensor.is_contiguous() and tensor.data_ptr() % native.TENSOR_ALIGNMENT == 0 and not tensor.is_neg()


def _same_values(first: Tensor, second: Tensor) -> bool:
    second = second.to(first)
    if first.data_ptr() == second.data_ptr() and first.stride() == second.stride():
        return True
    # Only NaNs need `allclose`, which makes several tensors of this size.
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
