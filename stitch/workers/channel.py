"""Messages between two processes: JSON on a socket, and the tensors in it through a shared window.

Nothing is unpickled, and the receiver copies each piece out of the window before it looks at it.
"""

import contextlib
import json
import math
import mmap
import socket
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

MAX_TEXT_BYTES = 16 << 20
SLOWEST_BYTES_PER_SECOND = 2e8
_ANY_DEVICE = 1  # cudaHostRegisterPortable

_DTYPES = {
    str(dtype): dtype
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.float8_e4m3fn, torch.float8_e5m2),
    )
}


class ProtocolError(Exception):
    """The other side sent something that is not a message."""


class Channel:
    """One end of the connection. Tensors arrive dense, on `device`.

    Past `deadline`, a time on the monotonic clock, it raises TimeoutError. Moving tensors puts that off.
    """

    def __init__(self, connection: socket.socket, window: mmap.mmap, device: torch.device) -> None:
        self.device = device
        self.deadline: float | None = None
        self._connection = connection
        self._window = torch.frombuffer(window, dtype=torch.uint8)
        self.may_pin = True

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Any) -> None:
        tensors: list[torch.Tensor] = []

        def set_aside(tensor: object) -> dict[str, Any]:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"a message cannot hold a {type(tensor).__name__}")
            tensors.append(tensor)
            return {"$tensor": str(tensor.dtype), "shape": list(tensor.shape)}

        text = json.dumps(message, default=set_aside).encode()
        self._write(len(text).to_bytes(4, "little") + text)
        for tensor in tensors:
            for piece in self._pieces(tensor.detach().contiguous()):
                self._window[: len(piece)].copy_(piece)
                self._write(b">")
                self._read(1)

    def receive(self, max_bytes: float = math.inf) -> Any:
        """The next message. `max_bytes` limits what the other side can make this one allocate."""

        def fetch(fields: dict[str, Any]) -> Any:
            nonlocal max_bytes
            if "$tensor" not in fields:
                return fields
            dtype, shape = _DTYPES[fields["$tensor"]], fields["shape"]
            if not all(isinstance(extent, int) and 0 <= extent < 1 << 40 for extent in shape):
                raise ProtocolError("a tensor with an impossible shape")
            max_bytes -= math.prod(shape) * dtype.itemsize
            if max_bytes < 0 or len(shape) > 32 or math.prod(max(extent, 1) for extent in shape) > 1 << 48:
                raise ProtocolError("more data than the call can give")
            return self._fetch(shape, dtype)

        length = int.from_bytes(self._read(4), "little")
        if length > MAX_TEXT_BYTES:
            raise ProtocolError("a message that is too long")
        try:
            return json.loads(self._read(length), object_hook=fetch)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ProtocolError("a message that cannot be read") from error

    def _fetch(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.uint8 if dtype == torch.bool else dtype, device=self.device)
        for piece in self._pieces(tensor):
            if self._read(1) != b">":
                raise ProtocolError("a tensor that breaks off")
            piece.copy_(self._window[: len(piece)])
            self._write(b"<")
        # A byte other than 0 or 1 is not a valid bool.
        return tensor != 0 if dtype == torch.bool else tensor

    def _pieces(self, dense: torch.Tensor) -> Iterator[torch.Tensor]:
        if dense.numel() == 0:
            return
        if self.may_pin and dense.is_cuda and dense.nbytes > len(self._window):
            self._pin_window(dense.device)
        for piece in dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).split(len(self._window)):
            started = time.monotonic()
            yield piece
            if self.deadline is not None:
                self.deadline += min(time.monotonic() - started, len(piece) / SLOWEST_BYTES_PER_SECOND)

    def _pin_window(self, device: torch.device) -> None:
        """Pins the window, which makes a GPU's copies several times faster. Some sandboxes refuse."""
        self.may_pin, runtime = False, torch.cuda.cudart()
        with torch.cuda.device(device):
            if int(runtime.cudaHostRegister(self._window.data_ptr(), len(self._window), _ANY_DEVICE)) == 0:
                # The argument keeps the window mapped until then.
                unpin = weakref.finalize(
                    self, lambda x: runtime.cudaHostUnregister(x.data_ptr()), self._window
                )
                unpin.atexit = False
                return
            # The next launch would report the refusal as its own error.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)

    def _write(self, data: bytes) -> None:
        self._set_timeout()
        self._connection.sendall(data)

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            self._set_timeout()
            piece = self._connection.recv(count - len(data))
            if not piece:
                raise ConnectionResetError
            data += piece
        return bytes(data)

    def _set_timeout(self) -> None:
        left = None if self.deadline is None else self.deadline - time.monotonic()
        if left is not None and left <= 0:
            raise TimeoutError
        self._connection.settimeout(left)
