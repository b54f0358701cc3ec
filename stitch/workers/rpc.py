"""Calls the methods of an object in a worker. `Worker` is the caller's end and `serve` the other."""

import math
import mmap
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stitch.errors import shortened
from stitch.workers.channel import Channel, ProtocolError
from stitch.workers.process import WINDOW_BYTES, Process

MAX_WORDS_LENGTH = 2000


class WorkerFailure(Exception):
    """The worker is gone. `kind` is crash, hang, memory, flood, protocol, or the type of an exception."""

    def __init__(self, kind: str, words: str, output: str = "") -> None:
        super().__init__(words)
        self.kind = kind
        self.words = words
        self.output = output


class Worker:
    """The caller's end.

    Any failure ends the process: after a CUDA error or a stray write, nothing in it can be trusted.
    """

    def __init__(self, process: Process, device: torch.device) -> None:
        self.process = process
        self.alive = True
        self._channel = Channel(process.socket, process.window, device)

    def call(self, method: str, seconds: float, max_bytes: float = math.inf, /, **arguments: Any) -> Any:
        self.post(method, seconds, **arguments)
        return self.collect(self.seconds_left, max_bytes)

    @property
    def seconds_left(self) -> float:
        """What remains of the latest call's time."""
        return (self._channel.deadline or 0.0) - time.monotonic()

    def post(self, method: str, seconds: float, /, **arguments: Any) -> None:
        """Starts a call, whose result `collect` must take before the next."""
        with self._exchange(seconds):
            self._channel.send({"method": method, "arguments": arguments})

    def collect(self, seconds: float, max_bytes: float = math.inf) -> Any:
        with self._exchange(seconds):
            match self._channel.receive(max_bytes):
                case {"result": result}:
                    return result
                case {"error": str(kind), "words": str(words)}:
                    raise WorkerFailure(kind[:100], words[:MAX_WORDS_LENGTH], self.process.stop().output)
            raise ProtocolError("a reply with no result")

    def close(self) -> None:
        self.alive = False
        self.process.stop()

    @contextmanager
    def _exchange(self, seconds: float) -> Iterator[None]:
        self._channel.deadline = time.monotonic() + seconds
        self.alive = False
        try:
            yield
            self.alive = True
        except TimeoutError:
            output = self.process.stop().output
            raise WorkerFailure("hang", "gave no answer before the deadline", output) from None
        except ConnectionError:
            ending = self.process.stop(patience=3)
            raise WorkerFailure(ending.kind, ending.words, ending.output) from None
        except ProtocolError as error:
            raise WorkerFailure("protocol", f"sent {error}", self.process.stop().output) from None
        finally:
            if not self.alive:
                self.process.stop()


def serve(make_service: Callable[..., object]) -> None:
    """The worker's main function. `make_service` gets the channel and the launch's arguments."""
    # Standard input is the one descriptor that every wrapper passes on. No child inherits its copy.
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    (window,) = socket.recv_fds(connection, 1, 1)[1]
    channel = Channel(connection, mmap.mmap(window, WINDOW_BYTES), torch.device("cpu"))
    os.close(window)
    service = make_service(channel, *sys.argv[1:])
    while True:
        try:
            request = channel.receive()
        except ConnectionError:
            return
        channel.send(_answer(service, request))
        del request


def _answer(service: object, request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(service, request["method"])(**request["arguments"])}
    except Exception as error:
        traceback.print_exc()
        return {"error": type(error).__name__, "words": shortened(str(error), MAX_WORDS_LENGTH)}
