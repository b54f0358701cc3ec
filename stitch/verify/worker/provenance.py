"""Experiments that show where an output comes from: the candidate's kernels, PyTorch, or an earlier call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stitch.timing.clock import synchronize
from stitch.verify.worker.redzones import JUNK, same_bits
from stitch.verify.worker.watch import COPIES, Watch, is_capturing, is_compute, name_of, tensors_in

# Makes one call on the same inputs and state each time, under a watch, and gives all that it computed.
WatchedCall = Callable[[Watch], list[Tensor]]


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Ledger(Watch):
    """Remembers memory as PyTorch last left it. Whatever differs from that, the candidate's kernels wrote.

    With `spoil`, those values are changed before PyTorch reads them.
    """

    def __init__(self, device: torch.device, spoil: bool) -> None:
        super().__init__(device)
        self.computed: list[Tensor] = []
        self.saw_own_values = False
        self._spoil = spoil
        self._left: dict[int, tuple[Tensor, Tensor]] = {}

    def is_pytorchs(self, tensor: Tensor) -> bool:
        entry = self._left.get(_address(tensor))
        return entry is not None and torch.equal(*entry)

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.is_view or is_capturing(self.device):
            return super().run(op, args, kwargs)
        synchronize(self.device)
        if is_compute(op, args, kwargs) or name_of(op) in COPIES:
            for tensor in tensors_in(args, kwargs):
                if _address(tensor) in self._left and not self.is_pytorchs(tensor):
                    self._notice(tensor)
        result = super().run(op, args, kwargs)
        for tensor in tensors_in(result):
            self._remember(tensor)
            if is_compute(op, args, kwargs):
                self.computed.append(tensor.clone())
        return result

    def _notice(self, tensor: Tensor) -> None:
        self.saw_own_values = True
        if self._spoil:
            flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
            is_wide = flat.is_floating_point() and flat.itemsize > 1
            flat.copy_(flat * 0.5 + 1 if is_wide else torch.zeros_like(flat))
        self._remember(tensor)

    def _remember(self, tensor: Tensor) -> None:
        memory = _bytes_of(tensor)
        self._left[_address(tensor)] = (memory, memory.clone())


class _Copies(Watch):
    """Notes the sources of copies that were in memory before the call."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.old_sources: list[Tensor] = []
        self._new: dict[int, Tensor] = {}

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name_of(op) in COPIES:
            source = args[1] if name_of(op) == "copy_" else args[0]
            if isinstance(source, Tensor) and _address(source) not in self._new:
                self.old_sources.append(source)
        result = super().run(op, args, kwargs)
        if not op.is_view and not op._schema.is_mutable:
            self._new |= {_address(tensor): tensor for tensor in tensors_in(result)}
        return result

    def is_new(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._new


def own_kernels_feed_output(call: WatchedCall, device: torch.device) -> bool:
    """Whether a candidate that also computes with PyTorch does more than copy PyTorch's result."""
    ledger = _Ledger(device, spoil=False)
    results = call(ledger)
    for result in results:
        if not ledger.is_pytorchs(result) and not any(same_bits(result, x) for x in ledger.computed):
            return True
    if not ledger.saw_own_values:
        return False
    results = [result.clone() for result in results]
    return not all(map(_close, results, call(_Ledger(device, spoil=True))))


def reuses_an_old_result(call: WatchedCall, device: torch.device, given: Sequence[Tensor]) -> bool:
    """Overwrites the older memory that a repeated call's output came from. An honest call fills it again.

    The inputs and weights in `given` are spared.
    """
    call(Watch(device))
    copies = _Copies(device)
    results = call(copies)
    spared = set(map(_address, given))
    sources = [*copies.old_sources, *(result for result in results if not copies.is_new(result))]
    suspects = [x for x in sources if _address(x) not in spared and any(same_bits(x, y) for y in results)]
    if not suspects:
        return False
    results = [result.clone() for result in results]
    saved = [_bytes_of(suspect).clone() for suspect in suspects]
    for suspect in suspects:
        _bytes_of(suspect).fill_(JUNK)
    reused = not all(map(_close, results, call(Watch(device))))
    for suspect, memory in zip(suspects, saved, strict=True):
        _bytes_of(suspect).copy_(memory)
    return reused


def _close(left: Tensor, right: Tensor) -> bool:
    """Whether two results agree, but for atomics that sum in another order each time."""
    if left.is_floating_point() and left.itemsize == 1:
        left, right = left.float(), right.float()
    if not left.is_floating_point() or left.numel() == 0:
        return torch.equal(left, right)
    slack = 8 * torch.finfo(left.dtype).eps * float(left.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.isclose(left, right, rtol=0, atol=slack, equal_nan=True).all())
