"""Starts and ends a worker. Imports no torch, so that a worker can start before its caller is ready."""

import contextlib
import fcntl
import json
import mmap
import os
import re
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

WINDOW_BYTES = 32 << 20
NO_SANDBOX = "STITCH_NO_SANDBOX"

_PASSED_ON = re.compile(
    r"PATH|LD_LIBRARY_PATH|LANG|LC_\w+|CC|CXX|MAX_JOBS|TORCH_CUDA_ARCH_LIST|TRITON_INTERPRET"
    r"|(CUDA|NVIDIA|PYTORCH|OMP|MKL)_\w+|STITCH_(?!CACHE)\w+"
)
# A URL or a proxy's address can hold a password.
_SECRET = re.compile(
    r"KEY|TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTH|COOKIE|HEADERS|URL|PROXY", re.IGNORECASE
)


def is_secret(name: str) -> bool:
    """Whether an environment variable is named like one that holds a secret."""
    return bool(_SECRET.search(name))


def sandbox_is_on() -> bool:
    return os.environ.get(NO_SANDBOX) != "1"


@dataclass(frozen=True)
class Launch:
    """Runs `python -m module arguments`, under `wrapper` if there is one.

    A trusted worker runs the user's own code, and gets the caller's environment. Memory is host memory,
    by default four fifths of the machine's. `scratch` is another worker's folder to share, and `patience`
    the seconds that the worker gets to end by itself.
    """

    module: str
    arguments: tuple[str, ...] = ()
    trusted: bool = False
    confined: bool = field(default_factory=sandbox_is_on)
    memory_bytes: int | None = None
    scratch: str | None = None
    patience: float = 0.0
    wrapper: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    """`kind` is one of crash, memory, flood and stopped."""

    kind: str
    words: str
    output: str


@dataclass(frozen=True)
class Start:
    """`protections` are those that the kernel enforces, out of files, signals and network."""

    scratch: str | None = None
    protections: Sequence[str] = ()


class Process:
    """A worker under its supervisor, with the socket and the shared window that lead to it."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.socket, theirs = socket.socketpair()
        window = os.memfd_create("stitch-window", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(window, WINDOW_BYTES)
        # A worker that could shrink the window would crash the caller with SIGBUS.
        fcntl.fcntl(window, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        self.window = mmap.mmap(window, WINDOW_BYTES)
        socket.send_fds(self.socket, [b"w"], [window])
        settings = [f"{name}={value}" for name, value in launch.environment.items()]
        python = [sys.executable, "-P", "-m", launch.module, *launch.arguments]
        machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        job = {
            "command": [*(["env", *settings] if settings else []), *launch.wrapper, *python],
            "connection": theirs.fileno(),
            "scratch": launch.scratch,
            "memory_bytes": launch.memory_bytes or machine_bytes * 4 // 5,
            "confined": launch.confined and not launch.trusted,
            "trusted": launch.trusted,
        }
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "stitch.workers.supervisor", json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=_environment(launch.trusted),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        assert self._supervisor.stdout is not None
        self._reports = self._supervisor.stdout
        theirs.close()
        os.close(window)
        self._ending: Ending | None = None

    @cached_property
    def start(self) -> Start:
        return Start(**json.loads(self._reports.readline() or "{}"))

    def stop(self, patience: float = 0.0) -> Ending:
        """Hangs up, gives the worker `patience` seconds to end by itself, then ends it and its children."""
        if self._ending is None:
            self.socket.close()
            self._ending = self._end(max(patience, self.launch.patience))
        return self._ending

    def interrupt(self) -> None:
        """Ends the worker at once, from any thread. Whoever uses it finds it gone, and calls `stop`."""
        assert self._supervisor.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._supervisor.stdin.write(b".")

    def _end(self, patience: float) -> Ending:
        if self.start.scratch is not None:
            # The ending may be more than the pipe holds, so this waits for its first byte, not for the exit.
            select.select([self._reports], [], [], patience)
        try:
            return Ending(**json.loads(self._supervisor.communicate(timeout=20)[0]))
        except (subprocess.TimeoutExpired, ValueError):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
            self._supervisor.wait()
            return Ending("crash", "lost its supervisor", "")


def _environment(trusted: bool) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if trusted or name == "TMPDIR" or (_PASSED_ON.fullmatch(name) and not is_secret(name))
    }
    root = str(Path(__file__).resolve().parents[2])
    paths = [*(path for path in sys.path if os.path.isabs(path)), root]
    # Tools that a candidate's build needs, such as ninja, may sit beside the interpreter.
    tools = [environment.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    return environment | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)), "PATH": os.pathsep.join(tools)}
