"""The small process between a caller and its worker. Whatever happens, it leaves no process or file behind.

It runs the worker until the worker ends, passes a limit, or the caller writes to or closes standard input, as
the caller's death also does. Standard output gets two lines of JSON: the start, then the ending.
"""

import contextlib
import json
import os
import select
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from stitch.workers.confine import confine, prctl

MAX_OUTPUT_BYTES = 64 << 20
MAX_PROCESSES = 512
KEPT_OUTPUT_BYTES = 16 << 10
WAKE_SECONDS = 0.05
PATROL_SECONDS = 0.4

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


@dataclass(frozen=True)
class SupervisedJob:
    """A worker's command and its limits.

    `connection` becomes its standard input. A trusted job keeps the caller's folder and home.
    """

    command: list[str]
    connection: int
    scratch: str | None
    memory_bytes: int
    confined: bool
    trusted: bool


class CapturedOutput:
    """The start and the end of all that the worker prints."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.head = self.tail = b""
        self.total = 0

    def read(self) -> bool:
        data = os.read(self.descriptor, 1 << 20)
        room = KEPT_OUTPUT_BYTES - len(self.head)
        self.head += data[:room]
        self.tail = (self.tail + data[room:])[-KEPT_OUTPUT_BYTES:]
        self.total += len(data)
        return bool(data)


def children_by_parent() -> dict[int, list[int]]:
    """The ids of all processes, by the id of their parent."""
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb", buffering=0) as stat:
            parent = int(stat.read(512).rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(entry))
    return children


def descendants() -> list[int]:
    children = children_by_parent()
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process, []))
    return found


def private_bytes(process: int) -> int:
    """A process's own resident memory. No address-space limit would do: CUDA and ASan reserve terabytes."""
    try:
        resident, shared = map(int, Path(f"/proc/{process}/statm").read_text().split()[1:3])
    except (OSError, ValueError):
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def become_worker(job: SupervisedJob, scratch: Path, output: int) -> None:
    """Confines this process, and connects its standard streams."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if not job.trusted:
        os.chdir(scratch)
        os.environ.update(HOME=str(scratch), TMPDIR=str(scratch))
    print(
        json.dumps({"scratch": str(scratch), "protections": confine(scratch) if job.confined else []}),
        flush=True,
    )
    os.dup2(job.connection, 0)
    os.close(job.connection)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)


def watch(worker: int, job: SupervisedJob, output: CapturedOutput) -> tuple[str, str]:
    """Waits for the worker to end or pass a limit. Gives the kind of ending, and the ending in words."""
    sources, next_patrol = [0, output.descriptor], 0.0
    while True:
        ready = select.select(sources, [], [], WAKE_SECONDS)[0]
        if output.descriptor in ready and not output.read():
            sources.remove(output.descriptor)
        if output.total > MAX_OUTPUT_BYTES:
            return "flood", f"printed more than {MAX_OUTPUT_BYTES >> 20} MB"
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return "crash", f"exited with status {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        if 0 in ready:
            return "stopped", "was stopped"
        if time.monotonic() >= next_patrol:
            next_patrol = time.monotonic() + PATROL_SECONDS
            processes = descendants()
            if len(processes) > MAX_PROCESSES:
                return "flood", f"started more than {MAX_PROCESSES} processes"
            if sum(map(private_bytes, processes)) > job.memory_bytes:
                return "memory", f"used more than {job.memory_bytes / 1e9:.1f} GB of memory"


def end_descendants() -> None:
    """Kills them all. Orphans come back to this process, so none escapes by forking twice or by `setsid`."""
    while processes := descendants():
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def supervise(job: SupervisedJob, run: Callable[[], NoReturn] | None = None) -> None:
    """Runs the job's command as the worker, or `run` in its place."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryDirectory(prefix="stitch-worker-", ignore_cleanup_errors=True) as scratch:
        reader, writer = os.pipe()
        worker = os.fork()
        if worker == 0:
            try:
                os.close(reader)
                become_worker(job, Path(job.scratch or scratch), writer)
                if run:
                    run()
                os.execvp(job.command[0], job.command)
            except OSError as error:
                print(error, file=sys.stderr, flush=True)
            os._exit(127)
        for descriptor in (writer, job.connection):
            os.close(descriptor)
        output = CapturedOutput(reader)
        try:
            kind, words = watch(worker, job, output)
        finally:
            end_descendants()
        while output.read():
            pass
    text = (output.head + output.tail).decode(errors="replace")
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps({"kind": kind, "words": words, "output": text}).encode() + b"\n")


if __name__ == "__main__":
    supervise(SupervisedJob(**json.loads(sys.argv[1])))
