"""A process that has imported a worker's module, and forks supervisors from there.

Importing PyTorch takes a worker seconds, and every wrong candidate costs a worker. A forked one is ready at
once. It is confined and supervised as any other: the server itself runs no candidate, and never starts CUDA.
"""

import contextlib
import gc
import importlib
import itertools
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn

from stitch.workers.supervisor import SupervisedJob, supervise

_MOST_KINDS = 4
# An unused server ends, to give its memory back. The caller gives up on it sooner, so no request is lost.
_IDLE_SECONDS, _USABLE_SECONDS = 360, 300
_MOST_REQUEST_BYTES = 1 << 17


class ForkServer:
    """The caller's end. The server ends with this object, or with the caller, and its workers run on."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._tickets = itertools.count()
        self._last_used = time.monotonic()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stitch.workers.forkserver", module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )
        weakref.finalize(self, _end_server, self._process, self._socket)

    @property
    def is_usable(self) -> bool:
        return self._process.poll() is None and time.monotonic() - self._last_used < _USABLE_SECONDS

    def fork(
        self, job: SupervisedJob, arguments: Sequence[str], python_path: str, control: int, reports: int
    ) -> Callable[[bool], None]:
        """Asks for a supervisor on these two pipes, and does not wait for it.

        Gives the function that reaps it, after killing its process group if told to.
        """
        ticket, self._last_used = next(self._tickets), time.monotonic()
        request = {"ticket": ticket, "job": asdict(job), "arguments": arguments, "python_path": python_path}
        socket.send_fds(self._socket, [json.dumps(request).encode()], [control, reports, job.connection])
        return partial(self._reap, ticket)

    def _reap(self, ticket: int, kill: bool) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(json.dumps({"ticket": ticket, "kill": kill}).encode())


_servers: OrderedDict[object, ForkServer | None] = OrderedDict()
_finding = threading.Lock()


def find_server(module: str, environment: Mapping[str, str], is_one_of_many: bool) -> ForkServer | None:
    """The server for workers of this kind, or None for a first one that may well be the only one."""
    settings = frozenset((name, value) for name, value in environment.items() if name != "PYTHONPATH")
    kind = (os.getpid(), module, settings)
    with _finding:
        is_known, server = kind in _servers, _servers.pop(kind, None)
        if (is_known or is_one_of_many) and not (server and server.is_usable):
            server = ForkServer(module, environment)
        _servers[kind] = server
        if len(_servers) > _MOST_KINDS:
            _servers.popitem(last=False)
        return server


def _end_server(process: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
    connection.close()
    process.kill()
    process.wait()


def _serve(module: str) -> None:
    # A module that cannot be imported fails again in each worker, whose output is reported.
    with contextlib.suppress(Exception):
        importlib.import_module(module)
        del sys.modules[module]
    # Otherwise a worker's collector would write to, and so copy, all the pages that it shares.
    gc.freeze()
    connection = socket.socket(fileno=0)
    supervisors: dict[int, int] = {}
    while select.select([connection], [], [], None if supervisors else _IDLE_SECONDS)[0]:
        message, descriptors, *_ = socket.recv_fds(connection, _MOST_REQUEST_BYTES, 3)
        if not message:
            return
        request = json.loads(message)
        if "job" in request:
            supervisors[request["ticket"]] = os.fork() or _become_supervisor(module, request, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            continue
        supervisor = supervisors.pop(request["ticket"])
        if request["kill"]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(supervisor, signal.SIGKILL)
        os.waitpid(supervisor, 0)


def _become_supervisor(
    module: str, request: Mapping[str, Any], control: int, reports: int, connection: int
) -> NoReturn:
    try:
        os.setsid()
        # This also closes the way to the server, which no worker may have.
        for descriptor, standard in ((control, 0), (reports, 1)):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        job = replace(SupervisedJob(**request["job"]), connection=connection)
        supervise(job, partial(_run_module, module, request["arguments"], request["python_path"]))
    finally:
        os._exit(0)


def _run_module(module: str, arguments: Sequence[str], python_path: str) -> NoReturn:
    """As `python -m module arguments` would, with that PYTHONPATH."""
    status = 1
    try:
        os.environ["PYTHONPATH"] = python_path
        sys.path[:] = python_path.split(os.pathsep)
        sys.argv[1:] = arguments
        tempfile.tempdir = None  # TMPDIR has changed since it was read.
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    _serve(sys.argv[1])
