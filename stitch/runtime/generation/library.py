"""`libsampler.so`, the native part of generation: the sampling kernel, and copies to the device."""

import ctypes
import functools
import tempfile

from stitch.errors import HarnessError

_ERROR_BYTES = 256


class GenerationLibrary:
    """One thread at a time calls an instance. Both functions only enqueue their work on `stream`."""

    def __init__(self, contents: bytes) -> None:
        self._c, self._error = _load(contents), ctypes.create_string_buffer(_ERROR_BYTES)

    def sample(self, call: bytes, stream: int) -> None:
        if self._c.stitch_sample_1(call, stream, self._error, _ERROR_BYTES):
            raise HarnessError(f"Sampling failed: {self._error.value.decode()}.")

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """A copy to the device, without the cost of `Tensor.copy_`. An unpinned `source` is read at once."""
        if self._c.stitch_upload_1(target, source, nbytes, stream, self._error, _ERROR_BYTES):
            raise HarnessError(f"A step failed: {self._error.value.decode()}.")


@functools.cache
def _load(contents: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="stitch-", suffix=".so") as file:
        file.write(contents)
        file.flush()
        library = ctypes.CDLL(file.name)
    pointer, text, size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
    library.stitch_sample_1.argtypes = [text, pointer, text, size]
    library.stitch_upload_1.argtypes = [pointer, pointer, size, pointer, text, size]
    return library
