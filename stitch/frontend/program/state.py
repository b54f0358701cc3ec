"""The tensors that a module holds, and ways to run the module on others without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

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
    """In the order of `state_dict`, then what that leaves out."""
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
    """Undoes, on exit, every assignment to the attributes of a module, and of the objects that it holds."""
    saved = holders(model)
    try:
        yield
    finally:
        for holder in saved:
            holder.restore()


def lift_attributes(held: list[Held]) -> None:
    """Makes plain tensor attributes buffers, since export drops an update to an attribute."""
    for slot in (slot for entry in held for slot in entry.slots):
        if slot.name in vars(slot.module):
            slot.module._buffers[slot.name] = vars(slot.module).pop(slot.name)
            slot.module._non_persistent_buffers_set.add(slot.name)


def memory_of(value: object) -> StorageWeakRef | None:
    """Equal for tensors that share a storage."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return StorageWeakRef(value.untyped_storage())
    return None
