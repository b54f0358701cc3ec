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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from stitch.startup import program_folders
from stitch.workers.forkserver import find_server
from stitch.workers.supervisor import SupervisedJob

WINDOW_BYTES = 32 << 20
NO_SANDBOX = "STITCH_NO_SANDBOX"
_ENDING_SECONDS = 20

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
    """How to start a worker: `python -m module arguments`, under `wrapper` if there is one.

    A trusted worker runs the user's own code, and gets the caller's environment. Memory is host memory,
    by default four fifths of the machine's. `scratch` is another worker's folder to share, and `patience`
    the seconds that the worker gets to end by itself. One that `may_fork` can come from a `ForkServer`, so
    importing its module must leave no threads and no GPU state. The first of a kind does not, unless it
    `is_one_of_many`.
    """

    module: str
    arguments: tuple[str, ...] = ()
    trusted: bool = False
    confined: bool = field(default_factory=sandbox_is_on)
    memory_bytes: int | None = None
    scratch: str | None = None
    patience: float = 0.0
    may_fork: bool = False
    is_one_of_many: bool = False
    wrapper: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    """How a worker ended, and what it printed. `kind` is one of crash, memory, flood and stopped."""

    kind: str
    words: str
    output: str


@dataclass(frozen=True)
class Start:
    """A worker's folder, and the `protections` that the kernel enforces: files, signals and network."""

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
        os.close(window)
        (control, own_control), (own_reports, reports) = os.pipe(), os.pipe()
        self._control = os.fdopen(own_control, "wb", buffering=0)
        self._reports = os.fdopen(own_reports, "rb", buffering=0)
        self._start: Start | None = None
        self._ending: Ending | None = None
        try:
            job, environment = _job(launch, theirs.fileno()), _environment(launch.trusted)
            may_fork = launch.may_fork and not launch.wrapper
            settings = {**environment, **launch.environment}
            server = find_server(launch.module, settings, launch.is_one_of_many) if may_fork else None
            self._is_forked = server is not None
            if server:
                self._reap = server.fork(job, launch.arguments, environment["PYTHONPATH"], control, reports)
            else:
                self._reap = _spawn_supervisor(job, environment, control, reports)
        finally:
            theirs.close()
            os.close(control)
            os.close(reports)

    @property
    def start(self) -> Start:
        """Waits until the worker is confined."""
        if self._start is None:
            self._start = Start(**json.loads(self._reports.readline() or "{}"))
        return self._start

    def stop(self, patience: float = 0.0) -> Ending:
        """Hangs up, gives the worker `patience` seconds to end by itself, then ends it and its children."""
        if self._ending is None:
            self.socket.close()
            with self._control, self._reports:
                ending = self._end(max(patience, self.launch.patience))
            self._reap(ending is None)
            self._ending = ending or Ending("crash", "lost its supervisor", "")
        return self._ending

    def interrupt(self) -> None:
        """Ends the worker at once, from any thread. Whoever uses it finds it gone, and calls `stop`."""
        with contextlib.suppress(OSError, ValueError):
            self._control.write(b".")

    def _end(self, patience: float) -> Ending | None:
        """None if the supervisor reports no ending."""
        if self._is_forked and self._start is None and not self._has_report(0):
            # The server may still be importing. A supervisor that starts late finds its pipes closed.
            self._start = Start()
            return Ending("stopped", "was stopped", "")
        if self.start.scratch is not None:
            # The ending may be more than the pipe holds, so this waits for its first byte, not for the exit.
            self._has_report(patience)
        self._control.close()
        text = b""
        while self._has_report(_ENDING_SECONDS) and (piece := self._reports.read(1 << 16)):
            text += piece
        try:
            return Ending(**json.loads(text))
        except ValueError:
            return None

    def _has_report(self, seconds: float) -> bool:
        return bool(select.select([self._reports], [], [], seconds)[0])


def _job(launch: Launch, connection: int) -> SupervisedJob:
    settings = [f"{name}={value}" for name, value in launch.environment.items()]
    python = [sys.executable, "-P", "-m", launch.module, *launch.arguments]
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return SupervisedJob(
        command=[*(["env", *settings] if settings else []), *launch.wrapper, *python],
        connection=connection,
        scratch=launch.scratch,
        memory_bytes=launch.memory_bytes or machine_bytes * 4 // 5,
        confined=launch.confined and not launch.trusted,
        trusted=launch.trusted,
    )


def _spawn_supervisor(
    job: SupervisedJob, environment: Mapping[str, str], control: int, reports: int
) -> Callable[[bool], None]:
    """Gives the function that reaps it, after killing its process group if told to."""
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-m", "stitch.workers.supervisor", json.dumps(asdict(job))],
        stdin=control,
        stdout=reports,
        env=environment,
        pass_fds=[job.connection],
        start_new_session=True,
    )

    def reap(kill: bool) -> None:
        if kill:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(supervisor.pid, signal.SIGKILL)
        supervisor.wait()

    return reap


def _environment(trusted: bool) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if trusted or name == "TMPDIR" or (_PASSED_ON.fullmatch(name) and not is_secret(name))
    }
    root = str(Path(__file__).resolve().parents[2])
    paths = [*(path for path in sys.path if os.path.isabs(path) and path not in program_folders), root]
    # Tools that a candidate's build needs, such as ninja, may sit beside the interpreter.
    tools = [environment.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    return environment | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)), "PATH": os.pathsep.join(tools)}
