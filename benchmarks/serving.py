"""Measures a build as a service uses it: many threads, the C example, a call's host time and the load.

    stitch build programs/mlp.py -o build/mlp
    python benchmarks/serving.py build/mlp programs/mlp.py [--load build/llama_block] [--calls 100000]

The program must take one tensor, whose first size is dynamic, and return one. The status is 1 if a result
differs from PyTorch's.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

import stitch
from stitch.timing.clock import synchronize

C_EXAMPLE = Path(__file__).parents[1] / "examples/run_build.c"
ROWS = (1, 2, 3, 5, 8, 13, 16, 16)
TOLERANCE = 1e-4
PHASES = 5


def timed_load(folder: Path, device: torch.device) -> stitch.CompiledModule:
    began = time.perf_counter()
    torch.zeros(1, device=device)
    synchronize(device)
    started = time.perf_counter()
    fast = stitch.load(folder, device=device)
    synchronize(device)
    print(
        f"load {folder.name}: {time.perf_counter() - started:.2f} s, "
        f"after {started - began:.2f} s to start the device"
    )
    return fast


def host_time(name: str, call: Callable[[], object], device: torch.device, bursts: int) -> None:
    """A burst is too short to fill the driver's queue, so the host never waits for the GPU."""
    length, times = 20, []
    for _ in range(bursts + 1):
        synchronize(device)
        began = time.perf_counter()
        for _ in range(length):
            call()
        times.append((time.perf_counter() - began) / length * 1e6)
    synchronize(device)
    median, worst = statistics.median(times[1:]), max(times[1:])
    print(f"host time of a call, {name}: median {median:.1f} µs, worst burst {worst:.1f} µs")


def megabytes(device: torch.device) -> dict[str, float]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    used = {"process": pages * os.sysconf("SC_PAGE_SIZE")}
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        used |= {"tensors": torch.cuda.memory_allocated(device), "device": total - free}
    return {name: nbytes / 1e6 for name, nbytes in used.items()}


class Client:
    """One thread's stream and inputs. It counts wrong rows on the device, so that no call waits."""

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self.inputs = [torch.randn_like(example[:1].expand(rows, *example.shape[1:])) for rows in ROWS]
        self.expected = torch.cat([model(x) for x in self.inputs]).flatten(1)
        self.wrong = torch.zeros((), dtype=torch.int64, device=example.device)
        self.stream = torch.cuda.Stream(example.device) if example.is_cuda else None
        self.calls = 0

    def on_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def serve(self, fast: stitch.CompiledModule, until: int, deadline: float) -> None:
        with self.on_stream():
            while self.calls < until and time.monotonic() < deadline:
                results = torch.cat([fast(x) for x in self.inputs]).flatten(1)
                # Written so that a NaN counts as wrong.
                self.wrong += (~(results.sub_(self.expected).abs_().amax(1) <= TOLERANCE)).sum()
                self.calls += len(self.inputs)


def serve(
    fast: stitch.CompiledModule, model: nn.Module, example: Tensor, threads: int, calls: int, seconds: float
) -> bool:
    clients, used = [Client(model, example) for _ in range(threads)], []
    synchronize(example.device)
    began = time.monotonic()
    with ThreadPoolExecutor(threads) as pool:
        for phase in range(1, PHASES + 1):
            until = -(-calls * phase // (PHASES * threads))
            for job in [pool.submit(client.serve, fast, until, began + seconds) for client in clients]:
                job.result()
            synchronize(example.device)
            used.append(megabytes(example.device))
    made, wrong = sum(client.calls for client in clients), sum(int(client.wrong) for client in clients)
    print(f"{threads} threads: {made:,} calls in {time.monotonic() - began:.1f} s, {wrong} wrong rows")
    for name in used[0]:
        print(f"  MB of {name} after each fifth: {' '.join(f'{row[name]:.1f}' for row in used)}")
    return wrong == 0


def c_example_agrees(folder: Path, fast: stitch.CompiledModule, model: nn.Module, example: Tensor) -> bool:
    from stitch.toolchain.find import find_cuda_libraries, find_nvcc
    from stitch.toolchain.library import compile_library

    with tempfile.TemporaryDirectory() as scratch:
        data, library = Path(scratch), folder.resolve()
        if example.is_cuda:
            cuda = find_cuda_libraries()
            flags = [f"-isystem{headers}" for headers in (*cuda.include_dirs, *find_nvcc().include_dirs)]
            flags += [str(cuda.cudart), f"-Wl,-rpath,{cuda.cudart.parent}:{cuda.cublaslt.parent}"]
        else:
            library, flags = data, ["-DON_HOST"]
            compile_library(folder / "src", data / "libmodel.so", fast.manifest.arch, "host")
        flags += [f"-I{folder}", f"-L{library}", "-lmodel", f"-Wl,-rpath,{library},--disable-new-dtags"]
        subprocess.run(["gcc", C_EXAMPLE, *flags, "-o", data / "run_build"], check=True)
        for name, tensor in ({fast.manifest.inputs[0].name: example} | model.state_dict()).items():
            tensor.cpu().contiguous().view(torch.uint8).numpy().tofile(data / f"{name}.bin")
        subprocess.run([data / "run_build", data], check=True, stdout=subprocess.DEVNULL)
        expected = model(example).cpu()
        result = torch.frombuffer(bytearray((data / "output0.bin").read_bytes()), dtype=expected.dtype)
    error = (result.view_as(expected) - expected).abs().max().item()
    print(f"the C example: off PyTorch by at most {error:.1e}, of values up to {expected.abs().max():.1e}")
    return error <= TOLERANCE


def example_inputs(fast: stitch.CompiledModule) -> list[Tensor]:
    from stitch.ir.symbolic.expr import evaluate_shape

    sizes = {symbol.name: symbol.example for symbol in fast.manifest.symbols}
    return [
        torch.zeros(evaluate_shape(spec.shape, sizes), dtype=spec.dtype.as_torch, device=fast.device)
        for spec in fast.manifest.inputs
    ]


def measure_load(folder: Path, device: torch.device) -> None:
    fast = timed_load(folder, device)
    if device.type == "cuda":
        inputs = example_inputs(fast)
        host_time(folder.name, lambda: fast(*inputs), device, bursts=10)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("build", type=Path)
    parser.add_argument("program", type=Path)
    parser.add_argument("--load", type=Path, help="another build, whose load is timed first")
    parser.add_argument("--device", default="cuda:0", type=torch.device)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=60, help="the threads stop after this long")
    arguments = parser.parse_args()
    device = arguments.device

    if arguments.load:
        measure_load(arguments.load, device)
        gc.collect()
        if device.type == "cuda":
            print(f"after deleting it: {megabytes(device)['tensors']:.1f} MB of tensors")

    from stitch.frontend.program.source import read_source, run_source

    fast = timed_load(arguments.build, device)
    source = run_source(arguments.program, read_source(arguments.program), fast.manifest.options["overrides"])
    model = source.Model(*source.get_init_inputs()).to(device).eval().requires_grad_(False)
    model.load_state_dict(fast.state_dict())
    example = source.get_inputs()[0].to(device)
    if device.type == "cuda":
        host_time(arguments.build.name, lambda: fast(example), device, bursts=100)
    agrees = c_example_agrees(arguments.build, fast, model, example)
    is_right = serve(fast, model, example, arguments.threads, arguments.calls, arguments.seconds)
    return 0 if agrees and is_right else 1


if __name__ == "__main__":
    sys.exit(main())
