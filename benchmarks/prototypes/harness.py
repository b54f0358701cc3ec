"""Compiles instantiations of a prototype kernel side by side, and times launches in a CUDA graph."""

import ctypes
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from stitch.toolchain.recipes import toolchain_for

Launcher = Callable[..., None]

_ENTRY = """
extern "C" __attribute__((visibility("default"))) int entry_{number}(void** p, int* n, cudaStream_t stream) {{
  try {{ {statement}; }} catch (const std::exception& error) {{ return puts(error.what()), 1; }}
  return 0;
}}
"""


def compile_launchers(headers: Sequence[str], statements: Sequence[str]) -> list[Launcher]:
    """A function of tensors and integers for each C++ statement, which sees them as `p` and `n`."""
    toolchain, workers = toolchain_for("sm_90", "gpu", sanitize=False), len(os.sched_getaffinity(0))

    def compile_share(folder: Path, share: int) -> ctypes.CDLL:
        entries = [_ENTRY.format(number=i, statement=x) for i, x in enumerate(statements)][share::workers]
        source, built, library = (folder / f"{share}{suffix}" for suffix in (".cu", ".o", ".so"))
        include = "".join(f'#include "{Path(__file__).resolve().with_name(x)}"\n' for x in headers)
        source.write_text(include + "using namespace stitch;\n" + "".join(entries))
        subprocess.run(
            [*toolchain.device.command, "-Xptxas=-warn-spills", "-c", source, "-o", built], check=True
        )
        subprocess.run([*toolchain.link, built, *toolchain.libraries, "-o", library], check=True)
        return ctypes.CDLL(str(library))

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:
        libraries = list(pool.map(partial(compile_share, Path(folder)), range(min(workers, len(statements)))))
    return [partial(_launch, libraries[i % workers][f"entry_{i}"]) for i in range(len(statements))]


def _launch(entry: Callable[..., int], tensors: Sequence[Tensor | None], numbers: Sequence[int]) -> None:
    pointers = (ctypes.c_void_p * len(tensors))(*(None if x is None else x.data_ptr() for x in tensors))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if entry(pointers, (ctypes.c_int * len(numbers))(*numbers), stream):
        raise RuntimeError("the launch failed")


def race(sides: dict[str, Sequence[Callable[[], object]]], rounds: int = 7) -> dict[str, float]:
    """The median microseconds of one call of each side. Each side is one graph, and they take turns."""
    graphs = {name: torch.cuda.CUDAGraph() for name in sides}
    for name, calls in sides.items():
        calls[0]()
        with torch.cuda.graph(graphs[name]):
            for call in calls:
                call()
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3 / len(sides[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return ((actual.double() - exact).norm() / exact.norm()).item()
