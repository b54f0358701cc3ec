"""The tests that take `run` also run on a GPU, which keeps the shim's meaning the same as CUDA's."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from stitch.artifact.manifest import describe
from stitch.errors import CandidateError
from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.signature import Signature
from stitch.ir.types import DType, Symbol, TensorType
from stitch.planning.sources import host_sources
from stitch.runtime.extension import Extension
from stitch.schedule.plan import Storage
from stitch.toolchain.find import sanitizer_environment
from tests.runtime.handmade import make_plan, step
from tests.support import DEVICES, compile_sources, target_for

SIZES = ("blocks", "threads", "shared", "count")


@functools.cache
def load_kernels(device, sanitize=False):
    source = Path(__file__).with_name("kernels.cu").read_text()
    scalar = TensorType((), DType.FLOAT32)
    names = re.findall(r"STITCH_STEP\((\w+)", source)
    nodes = (Node("source", ops.Input(0), (), scalar), *(Node(x, ops.Full(0.0), (), scalar) for x in names))
    graph = Graph(nodes, (names[-1],), symbols=tuple(Symbol(name, 0, 2**30, 1) for name in SIZES))
    steps = tuple(step(name, ("source",), (name,)) for name in names)
    storages = {"source": Storage(kind="input", nbytes=4), "result": Storage(kind="output", nbytes=4)}
    arch = target_for(device).arch
    plan = make_plan(graph, (), steps, storages, dict.fromkeys(names, "result"), arch)
    sources = host_sources(plan) | {"steps/kernels.cu": source}
    library = compile_sources(sources, arch, "host" if device == "cpu" else "gpu", sanitize)
    return Extension(library.path, describe(graph, Signature.of((), {}, None), arch), device)


def launch(name, source, result, blocks=1, threads=32, shared=0, count=0, device="cpu", sanitize=False):
    result = result.to(device)
    sizes = dict(zip(SIZES, (blocks, threads, shared, count), strict=True))
    load_kernels(device, sanitize).run_step(name, [source.to(device), result], sizes)
    return result.cpu()


@pytest.fixture(params=DEVICES)
def run(request):
    return functools.partial(launch, device=request.param)


def convert(run, values, dtype):
    name = f"{DType.of(values.dtype)}_to_{DType.of(dtype)}"
    count = len(values)
    return run(
        name, values, torch.empty(count, dtype=dtype), blocks=count // 256 + 1, threads=256, count=count
    )


def assert_same_bits(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    numbers = ~expected.isnan()
    assert torch.equal(actual[numbers].view(torch.uint8), expected[numbers].view(torch.uint8))


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("size", [1.0, 30.0, 1e6, 1e8, 1e11, 1e30])
def test_attentions_softmax_is_right_at_any_size_of_score(run, size):
    scores = size * torch.randn(16, 40, generator=torch.Generator().manual_seed(0))
    weights = run("softmax_by_tiles", scores, torch.empty_like(scores), count=5)
    torch.testing.assert_close(weights.double(), (0.1 * scores.double()).softmax(1), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_widens_exactly(run, dtype):
    assert_same_bits(convert(run, every_value(dtype), torch.float32), every_value(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_floats_round_to_nearest_even_at_and_around_every_tie(run, dtype):
    exact = every_value(dtype).double()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    edges = torch.tensor([65519.99, 65520, 3.39e38, 3.4e38, 1e-45])
    values = torch.cat(
        [exact.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), edges, -edges]
    )
    assert_same_bits(convert(run, values, dtype), values.to(dtype))


def test_doubles_are_rounded_once(run):
    exact = every_value(torch.float16).double()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([ties, ties * (1 + 2**-40), ties * (1 - 2**-40)])
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(values.numpy().astype(np.float16))
    assert_same_bits(convert(run, values, torch.float16), expected)


@pytest.mark.parametrize(("threads", "count"), [(1, 1), (50, 50), (128, 33), (1024, 1024)])
def test_a_barrier_waits_for_every_thread_that_has_not_returned(run, threads, count):
    x = torch.randn(3, count)
    assert torch.equal(run("reverse_block", x, torch.empty_like(x), 3, threads, count=count), x.flip(1))


def test_shuffles_dynamic_shared_memory_and_atomics_make_a_sum(run):
    x = torch.randint(100, (5, 256)).float()
    assert torch.equal(run("sum_block", x, torch.zeros(5), 5, 256, shared=32), x.sum(1))


def test_extern_shared_arrays_are_one_block_of_up_to_the_allowed_size(run):
    x = torch.randn(64)
    assert torch.equal(run("two_views", x, torch.empty(64), threads=64, shared=90_000), x.flip(0))


def test_collectives_mean_what_cuda_says(run):
    values = [(7 * i * i + i) % 10 for i in range(32)] + [1 + i % 5 for i in range(32)]
    result = run("collectives", torch.tensor(values).int(), torch.empty(64, 12).int(), threads=64)
    for thread, row in enumerate((result.long() % 2**32).tolist()):
        warp, lane = values[thread // 32 * 32 :][:32], thread % 32
        assert row == [
            warp[lane // 8 * 8 + 3],
            warp[lane - 3 if lane % 16 >= 3 else lane],
            warp[lane + 5 if lane % 16 < 11 else lane],
            warp[lane ^ 9],
            sum(value % 2 << i for i, value in enumerate(warp)),
            (0 in warp) + 2 * (max(warp) < 9),
            sum((value == warp[lane]) << i for i, value in enumerate(warp)),
            sum(warp),
            sum(value % 2 for value in values),
            1,
            warp[2 if lane < 8 else 30],
            int(f"{warp[lane]:08b}"[::-1], 2) + (warp[lane].bit_count() << 8),
        ]


def test_device_math_and_vector_types(run):
    x = torch.rand(32) + 0.5
    expected = torch.stack([x.rsqrt(), x.exp() / 3, -x, x.bfloat16().float() * 4], 1)
    torch.testing.assert_close(run("device_math", x, torch.empty(32, 4)), expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("reverse_block", {"threads": 1025}, r"block of \(1025, 1, 1\)"),
        ("tall_grid", {"blocks": 65536}, r"grid of \(1, 65536, 1\)"),
        ("sum_block", {"shared": 49153}, "allow_shared_bytes"),
        ("two_views", {"shared": 300_000}, "232448 bytes"),
    ],
)
def test_launch_limits_are_enforced(name, shape, message):
    with pytest.raises(CandidateError, match=f"{name}.*{message}"):
        launch(name, torch.zeros(2048), torch.zeros(2048), **shape)


def test_a_missing_barrier_gives_a_wrong_result():
    x = torch.randn(64)
    assert launch("reverse_without_barrier", x, torch.empty(64), threads=64, count=64).isnan().any()


def test_every_block_starts_with_junk_in_shared_memory():
    assert launch("read_unwritten", torch.zeros(1), torch.zeros(3, 64), blocks=3, shared=128).isnan().all()


def test_a_deadlock_is_reported_and_the_next_launch_works():
    with pytest.raises(CandidateError, match=r"deadlock: 1 threads wait at __syncthreads.*31 at a shuffle"):
        launch("deadlock", torch.zeros(1), torch.zeros(32))
    assert launch("sum_block", torch.ones(64), torch.zeros(1), threads=64, shared=8) == 64


def test_the_seed_decides_the_order_of_threads(monkeypatch):
    def order(seed):
        monkeypatch.setenv("STITCH_SHIM_SEED", str(seed))
        return tuple(launch("arrival_order", torch.zeros(1), torch.zeros(141).int(), 2, 70)[1:].tolist())

    orders = [order(seed) for seed in range(4)]
    assert all(sorted(each) == list(range(140)) for each in orders)
    assert len(set(orders)) == 4
    assert order(2) == orders[2]


SANITIZED = """
import torch
from stitch.errors import CandidateError
from tests.cuda.test_shim import launch

x = torch.ones(2048)
print(launch("sum_block", x, torch.zeros(1), threads=64, shared=8, sanitize=True).item())
for name, out, shape in [("device_math", x[1:], {}), ("reverse_block", x, {"threads": 8, "count": 1030})]:
    try:
        launch(name, x, out, **shape, sanitize=True)
    except CandidateError as error:
        print(error, flush=True)
launch("sum_block", %s, torch.zeros(1), threads=64, shared=%d, sanitize=True)
"""


@pytest.mark.parametrize(
    ("source", "shared", "finding"),
    [
        ("torch.ones(63)", 8, "heap-buffer-overflow"),
        pytest.param("x", 4, "use-after-poison", marks=pytest.mark.slow),
    ],
)
def test_sanitizers_catch_misaligned_and_out_of_bounds_accesses(source, shared, finding):
    command = [sys.executable, "-c", SANITIZED % (source, shared)]
    environment = os.environ | sanitizer_environment()
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert re.match(
        r"64.0\n.*misaligned address at .*kernels.cu:\d+.*\n.*index out of bounds", done.stdout
    ), done.stderr
    assert done.returncode != 0
    assert f"AddressSanitizer: {finding}" in done.stderr
