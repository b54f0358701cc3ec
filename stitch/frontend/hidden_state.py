"""Refuses a model that carries state from call to call where a graph cannot: in Python, or in a generator.

A few calls cannot show that a counter matters, so each value that keeps changing is swapped for one that
cannot be read. If the model still runs, the value is only a log. A value that settles is a cache.
"""

import io
import itertools
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from stitch.errors import ProgramError
from stitch.frontend.blame import blaming, origin_of_call, origin_of_error, pointing_at
from stitch.frontend.capture import Capture
from stitch.frontend.program.objects import holders
from stitch.frontend.program.state import Held, held_tensors, memory_of
from stitch.frontend.tracing.eager_mode import EagerMode

_FIX = (
    "Keep state in a tensor that a module holds from its constructor on, and choose with torch.where. "
    "Python values are baked into a build."
)


def check_hidden_state(capture: Capture, inputs: Sequence[Tensor]) -> None:
    """Raises ProgramError if a call changes a Python value that a later call reads."""
    model, device = capture.program.model, capture.program.device
    watch = _Watch(device)

    def call() -> None:
        tensors = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
        watch.derived.update(map(memory_of, tensors))
        args, kwargs = capture.signature.unflatten(tensors)
        with torch.no_grad(), watch:
            capture.signature.flatten_result(model(*args, **kwargs))

    with capture.holding({}) as held, torch.random.fork_rng([device] if device.type == "cuda" else []):
        slots = _addresses_of(held_tensors(model))
        state = _addresses_of(entry for name, entry in held.items() if name in capture.graph.mutations)
        history = [_places(model)]
        with blaming("running forward()", "Make it run in plain PyTorch, call after call."):
            for _ in range(3):
                call()
                history.append(_places(model))
                # The trace saw the first call. If that changed only tensors, it stands for every call.
                is_traced = _only_tensors_changed(history[0], history[1], slots)
                if is_traced and not capture.graph.draws:
                    break
        if not is_traced:
            kept = [path for path, place in history[-1].items() if watch.is_derived(place.value)]
            suspects = {path: history[-1][path] for path in (*_changed(*history[-2:]), *kept)}
            _require_unread({path: x for path, x in suspects.items() if x.address not in state}, call)


@dataclass(frozen=True)
class _Place:
    """A member of an object that the model can reach.

    `summary` changes whenever the value does. `put` swaps the value, or the tuple that it is in.
    """

    address: tuple[int, object]
    value: Any
    summary: object
    put: Callable[[object], None] | None
    original: object


def _places(model: nn.Module) -> dict[str, _Place]:
    places: dict[str, _Place] = {}
    for holder in holders(model, through_code=True):
        outer = places.get(holder.path)
        for key, value in holder.members.items():
            put, original = (outer.put, outer.original) if outer else (None, None)
            if holder.put:
                put, original = partial(holder.put, key), value
            place = _Place((id(holder.item), key), value, _summary(value), put, original)
            places.setdefault(holder.path_of(key), place)
    return places


def _addresses_of(held: Iterable[Held]) -> set[tuple[int, object]]:
    slots = [slot for entry in held for slot in entry.slots]
    return {(id(x), s.name) for s in slots for x in (s.module, s.module._buffers, s.module._parameters)}


def _only_tensors_changed(
    before: Mapping[str, _Place], after: Mapping[str, _Place], slots: set[tuple[int, object]]
) -> bool:
    return all(
        after[path].address in slots and getattr(after[path].value, "shape", None) == before[path].value.shape
        for path in _changed(before, after)
    )


def _summary(value: Any) -> object:
    if isinstance(value, int | str | bytes | NoneType):
        return value
    if isinstance(value, float | complex | np.generic | itertools.count):
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return value.getstate()
    if value is np or value is np.random:
        return pickle.dumps(np.random.get_state())
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return pickle.dumps(value)
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return object()  # Where an iterator stands cannot be seen.
    return type(value), len(value) if isinstance(value, dict | list | tuple | set | deque) else None


def _changed(before: Mapping[str, _Place], after: Mapping[str, _Place]) -> list[str]:
    return [
        path for path, place in after.items() if path not in before or before[path].summary != place.summary
    ]


def _require_unread(suspects: Mapping[str, _Place], call: Callable[[], None]) -> None:
    if not suspects:
        return
    reads: list[str] = []
    with ExitStack() as undo:
        for path, place in suspects.items():
            if place.put:
                undo.callback(place.put, place.original)
                place.put(_Unreadable(path, reads))
        try:
            call()
        except Exception as error:
            names = reads[0] if reads else ", ".join(list(suspects)[:3])
            raise _carried(names, pointing_at(origin_of_error(error))) from None
    if reads:
        raise _carried(reads[0], "")


def _carried(names: str, place: str) -> ProgramError:
    return ProgramError(f"forward() changes {names}, and a later call reads it.{place}", _FIX)


class _Unreadable:
    """A stand-in that can be added to, as a counter or a log is. Any other use is noted, and raises."""

    def __init__(self, path: str, reads: list[str]) -> None:
        self._path, self._reads = path, reads

    def _read(self, *_: object, **__: object) -> NoReturn:
        self._reads.append(self._path)
        raise TypeError(f"{self._path} was read")

    def _write(self, *_: object) -> "_Unreadable":
        return self

    __add__ = __radd__ = __sub__ = __setitem__ = append = extend = add = update = clear = _write
    __getattr__ = __bool__ = __eq__ = __ne__ = __hash__ = __index__ = __float__ = __format__ = __str__ = _read
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __len__ = __getitem__ = __iter__ = __next__ = _read


class _Watch(EagerMode):
    """Follows which memory holds values made from inputs, and refuses draws that repeat."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.derived: set[StorageWeakRef | None] = set()
        on_gpu = [torch.cuda.default_generators[device.index or 0]] if device.type == "cuda" else []
        self._generators = [torch.default_generator, *on_gpu]
        self._spent: set[bytes] = set()

    def is_derived(self, value: object) -> bool:
        return (memory := memory_of(value)) is not None and memory in self.derived

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        before = self._states() if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) else set()
        result = func(*args, **(kwargs or {}))
        if before:
            self._spend(before - self._states())
        name = func.__name__.partition(".")[0]
        reads_values = not name.startswith("new_") and not name.endswith("_like")
        if reads_values and any(map(self.is_derived, tree_leaves((args, kwargs)))):
            self.derived.update(map(memory_of, tree_leaves(result)))
        return result

    def _states(self) -> set[bytes]:
        return {generator.get_state().numpy().tobytes() for generator in self._generators}

    def _spend(self, states: set[bytes]) -> None:
        if states & self._spent:
            raise ProgramError(
                "forward() seeds or rewinds PyTorch's generator, so its draws repeat, and a build's would "
                f"not.{pointing_at(origin_of_call())}",
                "Draw once and keep the result in a buffer, or pass the noise in as an input.",
            )
        self._spent |= states
