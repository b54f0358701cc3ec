"""The tensors that a module holds, and ways to run the module on others without changing it."""

import array
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import setitem
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from stitch.frontend.program.objects import holders
from stitch.ir import ops


@dataclass(frozen=True)
class Slot:
    """A place in a module that holds a tensor. The last two kinds are not in `state_dict`."""

    key: str
    module: nn.Module
    name: str
    kind: Literal["parameter", "buffer", "unsaved buffer", "attribute"]

    @property
    def is_saved(self) -> bool:
        return self.kind in ("parameter", "buffer")

    def get(self) -> Any:
        return getattr(self.module, self.name, None)

    def set(self, tensor: Tensor) -> None:
        stores: list[dict[str, Any]] = [self.module._parameters, self.module._buffers]
        next((store for store in stores if self.name in store), vars(self.module))[self.name] = tensor


@dataclass
class Held:
    """One tensor and every slot that holds it. More than one makes it tied."""

    tensor: Tensor
    slots: list[Slot] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.slots[0].key

    @property
    def kind(self) -> str:
        return self.slots[0].kind

    @property
    def as_weight(self) -> ops.Weight:
        first, *others = self.slots
        role: Any = {"unsaved buffer": "buffer", "attribute": "constant"}.get(first.kind, first.kind)
        return ops.Weight(first.key, role, tuple(s.key for s in others if s.is_saved == first.is_saved))

    def install(self, tensor: Tensor) -> None:
        if isinstance(self.tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        for slot in self.slots:
            slot.set(tensor)


def held_tensors(model: nn.Module) -> list[Held]:
    """A model's tensors in the order of `state_dict`, then those that it leaves out."""
    slots: list[Slot] = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        slots += [Slot(prefix + name, module, name, "parameter") for name in module._parameters]
        for name in module._buffers:
            is_saved = name not in module._non_persistent_buffers_set
            slots.append(Slot(prefix + name, module, name, "buffer" if is_saved else "unsaved buffer"))
        plain = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
        slots += [Slot(prefix + name, module, name, "attribute") for name in plain]
    held: dict[int, Held] = {}
    for slot in sorted(slots, key=lambda slot: not slot.is_saved):
        if isinstance(tensor := slot.get(), Tensor):
            held.setdefault(id(tensor), Held(tensor)).slots.append(slot)
    return list(held.values())


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Undoes, on exit, what a call does to a module and to the objects that it holds.

    That is every assignment, and every change in place to an array, a generator or a tensor that is in no
    `Slot`. A caller that lets the model write to a slot's tensor installs a copy first.
    """
    saved = holders(model)
    modules = [holder.item for holder in saved if isinstance(holder.item, nn.Module)]
    with_slots = {id(x) for module in modules for x in (module, module._buffers)}
    loose = {
        id(value): value
        for holder in saved
        for value in (holder.item if isinstance(holder.item, set) else holder.members.values())
        if not (isinstance(value, Tensor) and id(holder.item) in with_slots)
    }
    restorers = list(filter(None, map(_save_contents, loose.values())))
    try:
        yield
    finally:
        for restore in (*restorers, *(holder.restore for holder in saved)):
            restore()


def _save_contents(value: object) -> Callable[[], object] | None:
    """For a value that can change in place and has no members to walk: a function that puts it back."""
    match value:
        case Tensor(layout=torch.strided, is_meta=False, is_nested=False) if type(value) is Tensor:
            return partial(_restore_tensor, value, value.detach(), value.detach().clone())
        case np.ndarray() if value.flags.writeable:
            return partial(np.copyto, value, value.copy())
        case bytearray() | array.array():
            return partial(setitem, value, slice(None), value[:])
        case random.Random() if not isinstance(value, random.SystemRandom):
            return partial(value.setstate, value.getstate())
        case torch.Generator():
            return partial(value.set_state, value.get_state())
        case np.random.RandomState():
            return partial(value.set_state, value.get_state())
        case np.random.Generator():
            return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _restore_tensor(tensor: Tensor, alias: Tensor, values: Tensor) -> None:
    """Puts `values` back. `alias` kept the shape and memory, which `resize_` or `.data =` may change."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not tensor.is_set_to(alias):
            tensor.data = alias
        if not torch.equal(alias, values):
            # An expanded tensor cannot be written as a whole.
            once = tuple(slice(None) if stride else slice(1) for stride in alias.stride())
            alias[once].copy_(values[once])


def lift_attributes(held: list[Held]) -> None:
    """Makes plain tensor attributes buffers, since export drops an update to an attribute."""
    for slot in (slot for entry in held for slot in entry.slots):
        if slot.name in vars(slot.module):
            slot.module._buffers[slot.name] = vars(slot.module).pop(slot.name)
            slot.module._non_persistent_buffers_set.add(slot.name)


def memory_of(value: object) -> StorageWeakRef | None:
    """A key that is equal for tensors that share a storage."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return StorageWeakRef(value.untyped_storage())
    return None
