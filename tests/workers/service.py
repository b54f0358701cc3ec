"""A worker that does as it is told. It touches only the files, ports and processes that a test gives it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stitch.workers.rpc import serve


class Service:
    def __init__(self, channel):
        self._channel = channel

    def echo(self, value):
        return value

    def surroundings(self):
        return {
            "environment": dict(os.environ),
            "folder": os.getcwd(),
            "temporary": tempfile.gettempdir(),
            "pid": os.getpid(),
            "is_forked": "stitch.workers.forkserver" in sys.orig_argv,
        }

    def descriptors(self):
        return [str(path.readlink()) for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]

    def remember(self, value):
        before, socket.remembered = getattr(socket, "remembered", None), value
        return before

    def raise_exit(self):
        sys.exit(7)

    def write(self, path):
        return _is_allowed(lambda: Path(path).write_text("written"))

    def connect(self, port):
        return _is_allowed(lambda: socket.create_connection(("127.0.0.1", port), 2).close())

    def read_environment_of(self, pid):
        return _is_allowed(Path(f"/proc/{pid}/environ").read_bytes)

    def start_daemon(self):
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    def hang(self):
        time.sleep(600)

    def flood(self):
        while True:
            sys.stdout.write("flood" * 100_000)

    def hoard(self, megabytes):
        held = bytearray(b"x") * (megabytes << 20)
        time.sleep(600)
        return len(held)

    def exit(self):
        print("last words", flush=True)
        os._exit(0)


def _is_allowed(action):
    try:
        action()
    except PermissionError:
        return False
    return True


if __name__ == "__main__":
    serve(Service)
