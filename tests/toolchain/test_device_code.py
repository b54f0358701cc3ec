"""nvcc compiles only the device code of a generated step, and g++ its host code."""

import os
import re
import subprocess
from dataclasses import replace

import pytest

from stitch.artifact.headers import CUDA_ROOT
from stitch.toolchain.device_code import host_name
from stitch.toolchain.objects import CompileError, CompilerPool, Unit
from stitch.toolchain.recipes import toolchain_for

STEP = """\
#include <stitch/step.cuh>
namespace {
struct Body2 { float* x; };
template <class Body> __global__ void __launch_bounds__(32) fill(const __grid_constant__ Body body) {
  asm volatile("mov.f32 %0, 1.0;" : "=f"(body.x[threadIdx.x]));
  body.x[32] = __shfl_xor_sync(~0u, rsqrtf(body.x[0]), 1);
}
struct Fill : stitch::Step {
  Body2 body;
  void prepare(const stitch::Binding& binding) override { body = {binding.buffer<float>(0)}; }
  void launch(cudaStream_t stream) const override { stitch::launch(fill<Body2>, {1, 32}, stream, body); }
};
}
STITCH_STEP(fill, Fill)
"""


@pytest.fixture
def compile_step(tmp_path, monkeypatch):
    """Gives a step's object, and how many times nvcc compiled host code for it."""

    def compile_text(text, arch="sm_90", is_generated=True):
        commands, run = [], CompilerPool.run
        monkeypatch.setattr(CompilerPool, "run", lambda *args: commands.append(args[1]) or run(*args))
        (source := tmp_path / "fill.cu").write_text(f"{text}// {os.urandom(8).hex()}\n")
        unit = Unit.of(source, tmp_path, toolchain_for(arch, "gpu", sanitize=False).device)
        binary = CompilerPool().compile(replace(unit, is_generated=is_generated))
        return binary, sum(command[0].endswith("nvcc") and "-c" in command for command in commands)

    return compile_text


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_a_generated_step_registers_its_kernel_without_nvcc_s_host_passes(compile_step, arch):
    binary, whole = compile_step(STEP, arch)
    symbols = subprocess.check_output(["nm", binary], text=True)
    (kernel,) = re.findall(r"(\w+) r _Z\w*4fillI\w+", symbols)
    assert whole == 0 and f"{kernel} r stitch_kernel_0" in symbols and "U __cudaRegisterFunction" in symbols
    assert ".nv_fatbin" in subprocess.check_output(["readelf", "--sections", "--wide", binary], text=True)


def test_nvcc_compiles_the_whole_of_a_step_that_someone_wrote(compile_step):
    assert compile_step(STEP, is_generated=False)[1] == 1


def test_nvcc_takes_over_what_the_host_compiler_cannot_read(compile_step):
    text = STEP.replace(
        "stitch::launch(fill<Body2>, {1, 32}, stream, body)", "fill<<<1, 32, 0, stream>>>(body)"
    )
    assert compile_step(text)[1] == 1


def test_an_error_in_device_code_names_its_line(compile_step):
    with pytest.raises(CompileError, match=r"fill.cu\(6\).*rsqrtg"):
        compile_step(STEP.replace("rsqrtf", "rsqrtg"))


def test_the_host_compiler_can_read_every_header(tmp_path):
    """Or each step that uses it would take twice as long. `runtime/host_pass.h` declares what g++ lacks."""
    headers = sorted(path.relative_to(CUDA_ROOT) for path in (CUDA_ROOT / "stitch").rglob("*.cuh"))
    (source := tmp_path / "all.cu").write_text("".join(f"#include <{name}>\n" for name in headers))
    runner, host_pass = CompilerPool(), toolchain_for("sm_90", "gpu", sanitize=False).device.host_pass
    assert (
        runner.run([*runner.command_of(host_pass), "-fsyntax-only", source], "all", tmp_path, tmp_path) == ""
    )


@pytest.mark.parametrize(
    ("device", "host"),
    [
        ("_Z1kIN45_GLOBAL__N__89ed0369_12_attention_cu_a5444ae54BodyEEvT_", "_Z1kIN12_GLOBAL__N_14BodyEEvT_"),
        ("_ZN4sm9036_GLOBAL__N__89ed0369_4_a_cu_a5444ae51kEv", "_ZN4sm9012_GLOBAL__N_11kEv"),
        ("_ZN6stitch1kIfEEvT_", "_ZN6stitch1kIfEEvT_"),
    ],
)
def test_a_kernel_s_name_on_the_host(device, host):
    assert host_name(device) == host
