"""The C interface of `stitch/cuda/runtime/stitch.h`, through ctypes. It needs no PyTorch."""

from __future__ import annotations

import ctypes
import enum
import struct
import threading
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stitch.errors import CandidateError, HarnessError, StitchError, UsageError
from stitch.runtime.fallback import serve_fallbacks

ABI_VERSION = 1
ARENA_ALIGNMENT = 256
TENSOR_ALIGNMENT = 16
ERROR_BYTES = 1024


class IndexFault(UsageError, IndexError):
    """A kernel met an index from a tensor that was out of range."""


class Kind(enum.IntEnum):
    """A tensor's role, as stitch.h numbers them."""

    INPUT, UNIFORM_DRAW, NORMAL_DRAW, OUTPUT, WEIGHT, STATE, PACKED = range(7)


@dataclass(frozen=True)
class Constant:
    """A weight, state or packed weight that the library uses."""

    key: str
    kind: Kind
    nbytes: int
    packing_only: bool


class _Symbol(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("low", c_int64), ("high", c_int64), ("example", c_int64))


class _TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p), ("kind", c_int), ("dtype", c_char_p),
        ("rank", c_int32), ("mutated", c_int32), ("packing_only", c_int32),
    )  # fmt: skip


class _Model(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_int32), ("arch", c_char_p),
        ("symbol_count", c_int32), ("symbols", POINTER(_Symbol)),
        ("tensor_count", c_int32), ("tensors", POINTER(_TensorInfo)), ("argument_count", c_int32),
        ("step_count", c_int32), ("step_names", POINTER(c_char_p)), ("packing_step_count", c_int32),
    )  # fmt: skip


class _Entry(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("data", c_void_p))


# Arrays of sizes and addresses travel as bytes, which is the cheapest thing to hand to ctypes.
_CALL = (c_void_p, c_char_p, c_char_p, c_void_p, c_size_t, c_void_p)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "describe": (POINTER(_Model),),
    "tensor_bytes": (c_int64, c_int32, c_char_p),
    "arena_bytes": (c_int64, c_char_p),
    "packing_arena_bytes": (c_int64,),
    "workspace_bytes": (c_int64, c_int32, c_char_p),
    "pack": (c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_char_p),
    "instance_create": (c_int, c_void_p, c_size_t, c_void_p, c_char_p),
    "instance_destroy": (None, c_void_p),
    "instance_check": (c_int, c_void_p, c_char_p),
    "context_create": (c_int, c_void_p, c_void_p, c_char_p),
    "context_destroy": (None, c_void_p),
    "run": (c_int, *_CALL, c_char_p),
    "run_direct": (c_int, *_CALL, c_char_p),
    "time_steps": (c_int, *_CALL, c_int32, c_void_p, c_char_p),
    "run_step": (c_int, c_int32, c_char_p, c_char_p, c_size_t, c_void_p, c_void_p, c_char_p),
}
# Libraries from before these were added lack them.
_GROUP_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "pack_group_count": (c_int32,),
    "pack_group_tensors": (POINTER(c_int32), c_int32, POINTER(c_int32)),
    "pack_group": (c_int, c_int32, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_char_p),
}

_ERRORS: dict[int, tuple[type[StitchError], str]] = {
    1: (UsageError, ""),
    2: (CandidateError, ""),
    3: (
        IndexFault,
        "Check the indices, such as token ids and positions. A GPU reports this on a later call.",
    ),
    4: (HarnessError, "Free some GPU memory, or use smaller sizes."),
    5: (HarnessError, "Rebuild on this GPU, or with --arch set to it."),
}

_versions_opened: dict[Path, list[tuple[int, int]]] = {}
_opening = threading.Lock()


class NativeLibrary:
    """A loaded library, and what it says of itself. Its code stays loaded, since a CUDA graph may hold it."""

    def __init__(self, path: Path) -> None:
        self.c = _open(Path(path).absolute())
        model = self.c.stitch_describe().contents
        self.arch = model.arch.decode()
        self.is_for_gpu = hasattr(self.c, "cudaGetDevice")  # found only through a link to cudart
        serve_fallbacks(self.c, self.is_for_gpu)
        self.symbols = [symbol.name.decode() for symbol in model.symbols[: model.symbol_count]]
        self.argument_count: int = model.argument_count
        self.step_names = [name.decode() for name in model.step_names[: model.step_count]]
        self.packing_step_count: int = model.packing_step_count
        examples = pack_integers([symbol.example for symbol in model.symbols[: model.symbol_count]])
        self.constants = [
            Constant(
                t.name.decode(), Kind(t.kind), self.c.stitch_tensor_bytes(i, examples), bool(t.packing_only)
            )
            for i, t in enumerate(model.tensors[: model.tensor_count])
            if i >= model.argument_count
        ]

    @cached_property
    def pack_groups(self) -> list[list[Constant]]:
        """The constants of each group that can be packed apart. An older library has no groups."""
        groups, count = [], c_int32()
        for group in range(self.c.stitch_pack_group_count() if _has_groups(self.c) else 0):
            tensors = self.c.stitch_pack_group_tensors(group, ctypes.byref(count))
            groups.append([self.constants[index - self.argument_count] for index in tensors[: count.value]])
        return groups

    def call(self, function: str, *arguments: object) -> None:
        """Calls `stitch_<function>`, whose last parameter is a `stitch_error`, and raises if it fails."""
        message = ctypes.create_string_buffer(ERROR_BYTES)
        if status := getattr(self.c, f"stitch_{function}")(*arguments, message):
            raise error_for(status, message.value)

    def create(self, what: str, *arguments: object) -> int:
        handle = c_void_p()
        self.call(f"{what}_create", *arguments, ctypes.byref(handle))
        return handle.value or 0


def error_for(status: int, message: bytes) -> StitchError:
    kind, fix = _ERRORS[status]
    text = message.decode(errors="replace")
    return kind(f"{text[:1].upper()}{text[1:]}.", fix)


def pack_integers(values: list[int]) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def address_table(addresses: Mapping[str, int]) -> tuple[object, int]:
    entries = [_Entry(key.encode(), address) for key, address in addresses.items()]
    return (_Entry * len(entries))(*entries), len(entries)


def _has_groups(library: ctypes.CDLL) -> bool:
    return hasattr(library, "stitch_pack_group")


def _open(path: Path) -> ctypes.CDLL:
    try:
        stat = path.stat()
        with _opening:
            # dlopen answers a path that it knows with the old library, even after a rebuild has replaced
            # the file. So each new file gets a new spelling of its path.
            versions = _versions_opened.setdefault(path, [])
            if (stat.st_dev, stat.st_ino) in versions:
                number = versions.index((stat.st_dev, stat.st_ino))
            else:
                number = len(versions)
            library = ctypes.CDLL(f"{path.parent}{'/.' * number}/{path.name}")
            versions[number : number + 1] = [(stat.st_dev, stat.st_ino)]
    except OSError as error:
        raise HarnessError(
            f"Cannot load {path}: {error}.",
            "A build needs CUDA of the major version that made it, and a C++ library at least as new."
            " One that calls cuDNN needs that too. Otherwise rebuild it here.",
        ) from error
    if not hasattr(library, "stitch_describe"):
        raise UsageError(f"{path} is not a library that stitch built.")
    library.stitch_describe.restype = POINTER(_Model)
    if (version := library.stitch_describe().contents.abi_version) > ABI_VERSION:
        raise UsageError(
            f"{path} has version {version} of the C interface, and this stitch knows up to {ABI_VERSION}.",
            "Upgrade stitch, or rebuild with this one.",
        )
    functions = _FUNCTIONS | (_GROUP_FUNCTIONS if _has_groups(library) else {})
    for name, (result, *parameters) in functions.items():
        function = getattr(library, f"stitch_{name}")
        function.restype, function.argtypes = result, parameters
    return library
