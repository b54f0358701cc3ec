"""Walks the Python objects that a model can reach, to see what a call changes in them and to undo it."""

import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import setitem
from pathlib import Path
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn

_INSTALLED = tuple(f"{sysconfig.get_path(name)}/" for name in ("purelib", "platlib"))
_LEAVES = (str, int, float, type(None), Tensor)


@dataclass(frozen=True)
class Holder:
    """An object with a copy of its members, at `path` as Python would spell it. A tuple has no `put`."""

    path: str
    item: Any
    members: dict[Any, Any]
    put: Callable[[Any, Any], None] | None
    by_name: bool = False

    def path_of(self, key: object) -> str:
        if self.by_name or self.path.endswith(("._modules", "._parameters", "._buffers")):
            owner = self.path if self.by_name else self.path.rpartition(".")[0]
            return f"{owner}.{key}"
        return f"{self.path}[{key!r}]"

    def restore(self) -> None:
        """Puts the members back in place, so that whatever else holds the object sees it as it was."""
        item, before = self.item, self.members
        now = _data_of(self.path, item)
        if isinstance(item, tuple) or not now or _is_same(now.members, before):
            return
        if isinstance(item, list | deque):
            item.clear()
            item.extend(before.values())
        elif isinstance(item, set):
            item.clear()
            item.update(before)
        elif isinstance(item, dict):
            item.clear()
            for key, value in before.items():
                item[key] = value
        else:
            for name in now.members.keys() - before.keys():
                object.__delattr__(item, name)
            for name, value in before.items():
                _set_attribute(item, name, value)


def holders(model: nn.Module, through_code: bool = False) -> list[Holder]:
    """The containers and instances that a model holds, outermost first.

    `through_code` adds the class attributes, closures and globals of code that is not an installed package's.
    """
    found, seen = [], set()
    pending: deque[tuple[str, Any]] = deque([("self", model)])
    while pending:
        path, item = pending.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        for holder in filter(None, (_data_of(path, item), *(_code_of(path, item) if through_code else ()))):
            found.append(holder)
            pending += [
                (holder.path_of(k), x) for k, x in holder.members.items() if not isinstance(x, _LEAVES)
            ]
    return found


def _is_same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return first.keys() == second.keys() and all(value is second[key] for key, value in first.items())


def _data_of(path: str, item: Any) -> Holder | None:
    if isinstance(item, dict):
        return Holder(path, item, dict(item), partial(setitem, item))
    if isinstance(item, list | deque):
        return Holder(path, item, dict(enumerate(item)), partial(setitem, item))
    if isinstance(item, tuple):
        return Holder(path, item, dict(enumerate(item)), None)
    if isinstance(item, set):
        return Holder(path, item, dict.fromkeys(item), None)
    if isinstance(item, nn.Module | SimpleNamespace) or not (
        isinstance(item, type | ModuleType) or _is_framework(type(item).__module__)
    ):
        slots = {name: getattr(item, name) for name in _slots_of(type(item)) if hasattr(item, name)}
        attributes = vars(item) if type(item).__dictoffset__ else {}
        return Holder(path, item, attributes | slots, partial(_set_attribute, item), by_name=True)
    return None


def _code_of(path: str, item: Any) -> Iterator[Holder]:
    """What `item` reaches through code: a method's object, a function's globals, a class's attributes."""
    if isinstance(item, MethodType | BuiltinMethodType | partial | staticmethod | classmethod | property):
        names = ("__self__", "__func__", "func", "args", "keywords", "fget")
        yield Holder(path, item, {n: getattr(item, n) for n in names if hasattr(item, n)}, None, by_name=True)
    elif isinstance(item, FunctionType):
        if _is_users(item.__module__):
            used = {
                name: item.__globals__[name] for name in _names_in(item.__code__) & item.__globals__.keys()
            }
            yield Holder(
                Path(item.__code__.co_filename).stem,
                item,
                used,
                partial(setitem, item.__globals__),
                by_name=True,
            )
            defaults = {"__defaults__": item.__defaults__, "__kwdefaults__": item.__kwdefaults__}
            yield Holder(path, item, defaults, None, by_name=True)
        cells = dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True))
        # A library's decorator holds the user's function in a cell.
        values = {name: cell.cell_contents for name, cell in cells.items() if cell != type(cell)()}
        yield Holder(
            path, item, values, lambda name, x: setattr(cells[name], "cell_contents", x), by_name=True
        )
    elif isinstance(item, type | ModuleType):
        if _is_users(item.__module__ if isinstance(item, type) else item.__name__):
            members = {k: x for k, x in vars(item).items() if k == "__call__" or not k.startswith("__")}
            yield Holder(item.__name__, item, members, partial(setattr, item), by_name=True)
    else:
        classes = {kind.__name__: kind for kind in type(item).__mro__ if _is_users(kind.__module__)}
        yield Holder(f"type({path})", type(item), classes, None, by_name=True)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _set_attribute(item: object, name: str, value: object) -> None:
    if name in _slots_of(type(item)):
        object.__setattr__(item, name, value)
    else:
        vars(item)[name] = value


def _slots_of(kind: type) -> list[str]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in bases for name, x in vars(base).items() if isinstance(x, MemberDescriptorType)]


def _is_framework(module: str) -> bool:
    """Whether objects from `module`, such as loggers and locks, are shared with the rest of the process."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "numpy", "stitch")


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not _is_framework(module or "") and not file.startswith(_INSTALLED)
