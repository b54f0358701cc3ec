"""The readers of a launch trace and of a sanitizer's output, on made-up text in those formats."""

import pytest

from stitch.verify.integrity.sanitizers import first_finding
from stitch.verify.worker import launches


def launch(name, number, at, stream=7, lasts=5):
    return [
        {
            "cat": "cuda_runtime",
            "name": "cudaLaunchKernel",
            "ts": at,
            "dur": 1,
            "args": {"correlation": number},
        },
        {
            "cat": "kernel",
            "name": name,
            "ts": at + 2,
            "dur": lasts,
            "args": {"correlation": number, "stream": stream},
        },
    ]


CALL = [{"cat": "user_annotation", "name": launches.CALL, "ts": 0, "dur": 100}]
MARKER = launch("at::native::vectorized_elementwise_kernel<FillFunctor<float>>", 99, at=110)
WAIT = [
    {"cat": "cuda_runtime", "name": "cudaStreamWaitEvent", "ts": 50, "dur": 1, "args": {"correlation": 5}}
]


def test_a_kernel_is_pytorchs_if_an_operator_launched_it():
    operator = [{"cat": "cpu_op", "name": "aten::mm", "ts": 18, "dur": 10}]
    events = CALL + MARKER + operator + launch("nvjet_a", 1, at=10) + launch("nvjet_b", 2, at=20, lasts=15)
    seen = launches.read(events)
    assert (seen.own_us, seen.pytorch_us, seen.pytorch) == (5, 15, ["nvjet_b"])


@pytest.mark.parametrize(
    ("wait", "lasts", "unjoined"), [([], 5, ["side"]), (WAIT, 5, []), (WAIT, 500, ["side"])]
)
def test_a_side_stream_must_be_waited_for(wait, lasts, unjoined):
    assert (
        launches.read(CALL + MARKER + wait + launch("side", 1, 10, stream=9, lasts=lasts)).unjoined
        == unjoined
    )


def test_copies_to_the_host_and_16_bit_kernels_are_seen():
    copy = [{"cat": "gpu_memcpy", "name": "Memcpy DtoH (Device -> Pageable)", "args": {"bytes": 4096}}]
    kernels = launch("sm90_xmma_gemm_f16f16_f32", 1, 10) + launch(
        "sm90_xmma_gemm_f32f32_tf32f32_buf16", 2, 20
    )
    seen = launches.read(CALL + MARKER + copy + kernels)
    assert (seen.bytes_to_host, seen.sixteen_bit) == (4096, ["sm90_xmma_gemm_f16f16_f32"])


def test_a_trace_without_kernels_proves_nothing():
    assert launches.read(CALL) is None


def test_only_a_finding_in_the_candidates_kernel_counts():
    def record(kernel):
        return (
            f"========= Invalid __global__ read of size 4 bytes\n=========     at {kernel}+0x70\n=========\n"
        )

    library = "========= COMPUTE-SANITIZER\n" + record("nvjet_tst_128x256")
    assert first_finding(library + "========= ERROR SUMMARY: 1 error\n") == ""
    assert (
        first_finding(library + record("rows_kernel"))
        == "Invalid __global__ read of size 4 bytes at rows_kernel+0x70"
    )


def test_a_race_in_a_template_shows_both_accesses():
    kernel = f"void tile_kernel<<unnamed>::Body, Loop<{'(int)128, ' * 60}float>>(T1)"
    report = f"========= Error: Race reported between Write access at {kernel}+0x10\n"
    report += f"=========     and Read access at {kernel}+0x20\n"
    assert first_finding(report) == (
        "Error: Race reported between Write access at void tile_kernel(T1)+0x10 "
        "and Read access at void tile_kernel(T1)+0x20"
    )
