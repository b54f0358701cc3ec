"""Kernel-enforced limits that a process puts on itself, and that all its children inherit."""

import ctypes
import os
import platform
import resource
import socket
import struct
from pathlib import Path

MAX_FILE_BYTES = 8 << 30

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_SCOPE_SIGNAL = 1 << 1
_CAPABILITIES_V3, _FILE_CAPABILITIES = 0x20080522, 0b110

# For each processor: its audit code, then the numbers of socket(2) and io_uring_setup(2).
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 41, 425), "aarch64": (0xC00000B7, 198, 425)}

_libc = ctypes.CDLL(None, use_errno=True)


def confine(scratch: Path) -> list[str]:
    """Confines this process, and names the protections that took effect. Call it before any thread starts."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    size = MAX_FILE_BYTES if hard == resource.RLIM_INFINITY else min(hard, MAX_FILE_BYTES)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    if prctl(_PR_SET_NO_NEW_PRIVS, 1) != 0:
        return []
    _drop_capabilities()
    return [*_restrict_files(scratch), *_restrict_network()]


def prctl(option: int, *arguments: int) -> int:
    padded = (*arguments, 0, 0, 0, 0)[:4]
    return int(_libc.prctl(option, *map(ctypes.c_ulong, padded)))


def _system_call(number: int, *arguments: int | bytes | None) -> int:
    passed = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    return int(_libc.syscall(ctypes.c_long(number), *passed))


def _drop_capabilities() -> None:
    """Leaves root only its access to files. With more, it could read another process despite Landlock."""
    header, sets = (
        ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0)),
        (ctypes.c_uint32 * 6)(),
    )
    if _libc.capget(header, sets) == 0:
        _libc.capset(header, (ctypes.c_uint32 * 6)(*(held & _FILE_CAPABILITIES for held in sets[:2])))


def _restrict_files(scratch: Path) -> list[str]:
    """Landlock, which also closes the memory and the environment of every process outside."""
    version = _system_call(_LANDLOCK_CREATE, None, 0, 1)
    if version < 1:
        return []
    writes = _WRITE_FILE | _REMOVE_AND_MAKE
    writes |= (_REFER if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
    attributes = struct.pack("QQQ", writes, 0, _SCOPE_SIGNAL) if version >= 6 else struct.pack("Q", writes)
    ruleset = _system_call(_LANDLOCK_CREATE, attributes, len(attributes), 0)
    if ruleset < 0:
        return []
    # The CUDA driver opens devices for writing, and names its threads through /proc.
    for folder in (scratch, "/dev", "/proc"):
        descriptor = os.open(folder, os.O_PATH)
        _system_call(_LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", writes, descriptor), 0)
        os.close(descriptor)
    restricted = _system_call(_LANDLOCK_RESTRICT, ruleset, 0) == 0
    os.close(ruleset)
    return ["files", *(["signals"] if version >= 6 else [])] if restricted else []


def _restrict_network() -> list[str]:
    """seccomp: only unix and netlink sockets open. io_uring could open others, so it is refused too."""
    if platform.machine() not in _SYSTEM_CALLS:
        return []
    audit_code, open_socket, start_ring = _SYSTEM_CALLS[platform.machine()]
    load, if_equal, if_at_least, finish = 0x20, 0x15, 0x35, 0x06
    allow, refuse = 0x7FFF0000, 0x00050000 | 13
    instructions = [  # (operation, instructions to skip if true, and if false, operand)
        (load, 0, 0, 4),
        (if_equal, 0, 7, audit_code),
        (load, 0, 0, 0),
        (if_at_least, 5, 0, 0x40000000),  # the x32 numbers of the same calls
        (if_equal, 4, 0, start_ring),
        (if_equal, 0, 4, open_socket),
        (load, 0, 0, 16),
        (if_equal, 2, 0, socket.AF_UNIX),
        (if_equal, 1, 0, socket.AF_NETLINK),
        (finish, 0, 0, refuse),
        (finish, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    return ["network"] if prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(program)) == 0 else []
