"""The small process that a profiler starts: `python -m stitch.profile.driver FOLDER MODE`.

It goes through the C interface, since importing PyTorch under a profiler takes longer than all the rest.
"""

import ctypes
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p
from pathlib import Path

import nvtx

from stitch.runtime.native import ARENA_ALIGNMENT, NativeLibrary, address_table, pack_integers

JOB, DATA = "job.json", "tensors.bin"
# The two profilers start together, which is most of their time, and take turns to record. NCU's driver is
# setting up while the first of these files is there, and Nsys's has yet to record while the second is.
PREPARING, TRACING = "preparing", "tracing"
# The NVTX range around the call that replays the CUDA graph. No step can have this name.
CALL_RANGE = "stitch call"
WARM_UP_CALLS = 3
_CUDA_MEMCPY_DEFAULT = 4


class ShimDevice:
    """Host memory, for a library that was compiled for the shim."""

    def __init__(self) -> None:
        self._blocks: dict[int, object] = {}

    def allocate(self, nbytes: int) -> int:
        block = ctypes.create_string_buffer(nbytes + ARENA_ALIGNMENT)
        address = ctypes.addressof(block) + -ctypes.addressof(block) % ARENA_ALIGNMENT
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def fill(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def call(self, function: str, *arguments: object) -> None:
        """There is no CUDA to call."""


class CudaDevice(ShimDevice):
    """A GPU, reached through the CUDA runtime's C interface."""

    def __init__(self, libraries: list[str], index: int) -> None:
        # A build names its CUDA libraries without a path, and expects them to be loaded.
        self._runtime, *_ = map(ctypes.CDLL, libraries)
        self._runtime.cudaGetErrorString.restype = ctypes.c_char_p
        self.call("cudaSetDevice", index)

    def allocate(self, nbytes: int) -> int:
        address = c_void_p()
        self.call("cudaMalloc", ctypes.byref(address), c_size_t(max(nbytes, 1)))
        return address.value or 0

    def free(self, address: int) -> None:
        self.call("cudaFree", c_void_p(address))

    def fill(self, address: int, data: bytes) -> None:
        self.call("cudaMemcpy", c_void_p(address), data, c_size_t(len(data)), _CUDA_MEMCPY_DEFAULT)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._runtime, function)(*arguments):
            raise SystemExit(f"{function}: {self._runtime.cudaGetErrorString(status).decode()}")


class ProfiledCall:
    """The job's library, with its weights packed and its arguments in place."""

    def __init__(self, folder: Path) -> None:
        job = json.loads((folder / JOB).read_bytes())
        self.device = CudaDevice(job["cuda_libraries"], job["gpu"]) if job["cuda_libraries"] else ShimDevice()
        self._library = library = NativeLibrary(Path(job["library"]))
        self._sizes = pack_integers([job["sizes"][name] for name in library.symbols])
        keys = [*map(str, range(library.argument_count)), *(constant.key for constant in library.constants)]
        addresses = []
        with (folder / DATA).open("rb") as data:
            for index, key in enumerate(keys):
                nbytes = library.c.stitch_tensor_bytes(index, self._sizes)
                addresses.append(self.device.allocate(nbytes))
                offsets = job["arguments" if index < library.argument_count else "weights"]
                if key in offsets:
                    data.seek(offsets[key])
                    self.device.fill(addresses[-1], data.read(nbytes))
        self.arguments = addresses[: library.argument_count]
        table = dict(zip(keys[library.argument_count :], addresses[library.argument_count :], strict=True))
        self._pack(table)
        self._context = library.create("context", library.create("instance", *address_table(table)))
        self._arena_bytes = library.c.stitch_arena_bytes(self._sizes)
        self._arena = self.device.allocate(self._arena_bytes)

    def __call__(self, function: str) -> None:
        """Calls `run`, which replays a CUDA graph, or `run_direct`, which launches each step."""
        addresses = pack_integers(self.arguments)
        self._library.call(function, self._context, self._sizes, addresses, self._arena, self._arena_bytes, 0)

    def _pack(self, table: dict[str, int]) -> None:
        nbytes = self._library.c.stitch_packing_arena_bytes()
        arena = self.device.allocate(nbytes)
        self._library.call("pack", *address_table(table), arena, nbytes, 0)
        self.device.free(arena)
        for constant in self._library.constants:
            if constant.packing_only:
                self.device.free(table.pop(constant.key))


def drive(folder: Path, mode: str) -> ProfiledCall:
    """Records one call without a graph and, for a `timeline`, one as a user makes it."""
    call = ProfiledCall(folder)
    call("run_direct")
    for _ in range(WARM_UP_CALLS if mode == "timeline" else 0):
        call("run")
    with _recording(call.device, folder, mode == "timeline"):
        call("run_direct")
        if mode == "timeline":
            # Launching the first graph under the tracer is slow, and is left out of the range.
            call("run")
            call.device.call("cudaDeviceSynchronize")
            with nvtx.annotate(CALL_RANGE):
                call("run")
    return call


def wait_until_gone(marker: Path) -> None:
    """The profilers' time-out bounds this."""
    while marker.exists():
        time.sleep(0.01)


@contextmanager
def _recording(device: ShimDevice, folder: Path, is_timeline: bool) -> Iterator[None]:
    """The range that the profilers capture, in which the other driver leaves the GPU alone."""
    device.call("cudaDeviceSynchronize")
    if not is_timeline:
        (folder / PREPARING).unlink(missing_ok=True)
    wait_until_gone(folder / (PREPARING if is_timeline else TRACING))
    device.call("cudaProfilerStart")
    yield
    device.call("cudaDeviceSynchronize")
    (folder / TRACING).unlink(missing_ok=True)
    device.call("cudaProfilerStop")


if __name__ == "__main__":
    drive(Path(sys.argv[1]), sys.argv[2])
