"""A build shares its CUDA context with the caller, and must leave that unharmed."""

import ctypes
import gc
import subprocess
import threading

import pytest
import torch
from torch import nn

from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.toolchain.recipes import toolchain_for
from tests.kernels.checks import everywhere
from tests.support import build_module, target_for

pytestmark = pytest.mark.gpu

LONG_KERNEL = """
#include <cuda_runtime.h>
#include <cstdint>
__device__ uint64_t now() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}
__global__ void spin() {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const uint64_t start = now(); now() - start < 7'000'000'000;) {}
}
extern "C" __attribute__((visibility("default"))) void start(cudaStream_t stream) {
  spin<<<1, 1, 0, stream>>>();
}
"""


def test_waiting_behind_a_long_kernel_that_allows_pdl_does_not_trap(tmp_path):
    if not target_for("cuda").has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    toolchain = toolchain_for("sm_90", "gpu", sanitize=False)
    (tmp_path / "spin.cu").write_text(LONG_KERNEL)
    subprocess.run([*toolchain.device.command, "-c", "spin.cu"], cwd=tmp_path, check=True)
    subprocess.run(
        [*toolchain.link, "spin.o", *toolchain.libraries, "-o", "spin.so"], cwd=tmp_path, check=True
    )
    model = nn.Linear(1024, 1024, dtype=torch.bfloat16, device="cuda").requires_grad_(False)
    x = torch.randn(4, 1024, dtype=torch.bfloat16, device="cuda")
    fast = build_module(model, [x], dynamic_shapes=({0: torch.export.Dim("rows", max=8)},), device="cuda")
    assert fast.plan.steps[0].strategy.name == "skinny"
    expected = fast(x)
    ctypes.CDLL(tmp_path / "spin.so").start(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    # At a new size the steps launch directly, and so overlap the kernel before them.
    assert torch.equal(fast(x[:3]), expected[:3])


def test_deleting_a_build_leaves_another_threads_capture_whole():
    x = torch.randn(64, 64, device="cuda")
    alive = [
        build_module(nn.Linear(64, 64).cuda(), [x], strategies=everywhere(CublasLtGemm()), device="cuda")
    ]
    with torch.no_grad():
        for _ in range(3):
            alive[0](x)

    def delete():
        alive.clear()
        gc.collect()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = x * 2
        thread = threading.Thread(target=delete)
        thread.start()
        thread.join()
        result = doubled + 1
    graph.replay()
    assert torch.equal(result, x * 2 + 1)
