"""Lets a model compute sizes from integers that it keeps in buffers, as audio codecs do for their padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from stitch.frontend.program.state import Held, Slot

FixedIntegers = Sequence[tuple[Slot, Tensor]]


def fixed_integers(held: Sequence[Held]) -> FixedIntegers:
    """Copies of the integer scalars among the buffers that no `state_dict` has, and so no user sets."""
    scalars = (x for x in held if x.kind == "unsaved buffer" and x.tensor.dim() == 0)
    integers = (x for x in scalars if x.tensor.dtype in (torch.int32, torch.int64))
    return [(slot, entry.tensor.clone()) for entry in integers for slot in entry.slots]


@contextmanager
def as_constants(integers: FixedIntegers) -> Iterator[None]:
    """Bakes them into a trace. The capture's check refuses a model that changes one."""
    with ExitStack() as stack:
        for slot, value in integers:
            stack.enter_context(patch.dict(slot.module._buffers, {slot.name: value}))
        if integers:
            stack.enter_context(_KnownScalars([value for _, value in integers]))
        yield


class _KnownScalars(TorchFunctionMode):
    """Computes with real scalars outside the trace, and gives them to it as Python's numbers."""

    def __init__(self, scalars: Sequence[Tensor]) -> None:
        super().__init__()
        self._known = {id(x): x for x in scalars}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        traceable = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor | torch.SymInt)]
        if traceable and all(id(x) in self._known for x in traceable):
            with _outside_the_trace():
                result = func(*args, **kwargs)
                if not isinstance(result, Tensor):
                    return result
                if result.dim() == 0:
                    return self._known.setdefault(id(result), result)
        is_method = args and id(args[0]) in self._known and hasattr(Tensor, getattr(func, "__name__", ""))
        numbers, named = tree_map(self._number, (tuple(args), kwargs))
        if is_method:
            with _outside_the_trace():
                like: dict[str, Any] = {"dtype": args[0].dtype, "device": args[0].device}
            numbers = (torch.full((), numbers[0], **like), *numbers[1:])
        return func(*numbers, **named)

    def _number(self, x: Any) -> Any:
        if isinstance(x, slice):
            return slice(*map(self._number, (x.start, x.stop, x.step)))
        if id(x) not in self._known:
            return x
        with _outside_the_trace():
            return x.item()


@contextmanager
def _outside_the_trace() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
