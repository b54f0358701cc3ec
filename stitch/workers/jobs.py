"""The main module of an executor's process: runs trusted functions by name, on JSON."""

import importlib
import select
import signal
import threading
from typing import Any

from stitch.workers.channel import Channel
from stitch.workers.rpc import serve


class Jobs:
    """The service of an executor's process."""

    def __init__(self, channel: Channel) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        self._is_busy = False
        threading.Thread(target=self._interrupt_on_hang_up, args=(channel.fileno(),), daemon=True).start()

    def run(self, function: str, payload: Any) -> Any:
        module, _, name = function.partition(":")
        self._is_busy = True
        try:
            return getattr(importlib.import_module(module), name)(payload)
        finally:
            self._is_busy = False

    def _interrupt_on_hang_up(self, descriptor: int) -> None:
        """A job that nobody waits for unwinds as on Ctrl-C, so that it leaves nothing half written."""
        poll = select.poll()
        poll.register(descriptor, select.POLLRDHUP)
        poll.poll()
        if self._is_busy:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    serve(Jobs)
