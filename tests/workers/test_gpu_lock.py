import fcntl
import threading
import time

import pytest
import torch

from stitch.baselines.locking import sharing_unless_compiling
from stitch.bench.baseline_service import locking_benchmarks
from stitch.progress import WAITING, Progress
from stitch.workers.gpu_lock import GpuLock
from tests.workers.locks import can_take


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "gpu.lock"


def test_blocks_nest_and_restore_the_mode_before_them(lock):
    holder = GpuLock(lock)
    with holder.shared():
        with holder.exclusive(), holder.shared():
            holder.yield_share()
            assert not can_take(lock, fcntl.LOCK_SH)
        assert can_take(lock, fcntl.LOCK_SH) and not can_take(lock, fcntl.LOCK_EX)
    assert can_take(lock, fcntl.LOCK_EX)


def test_only_a_share_that_may_yield_steps_aside(lock):
    holder = GpuLock(lock)
    for held, is_let_go in (
        (holder.shared, True),
        (holder.shared_without_yielding, False),
        (holder.exclusive, False),
    ):
        with held():
            with holder.stepping_aside():
                assert can_take(lock, fcntl.LOCK_EX) == is_let_go
            assert not can_take(lock, fcntl.LOCK_EX)


@pytest.mark.parametrize("yields", [True, False])
def test_a_sharer_yields_to_one_who_measures_and_its_clock_stops(lock, yields):
    progress, events = Progress(), []
    sharer = GpuLock(lock, progress.clock)

    def measure():
        with GpuLock(lock).exclusive():
            time.sleep(0.2)
            events.append("measured")

    with progress.stage("verify"), sharer.shared() if yields else sharer.shared_without_yielding():
        measurer = threading.Thread(target=measure)
        measurer.start()
        while can_take(lock.with_suffix(".queue"), fcntl.LOCK_EX):
            time.sleep(0.01)
        sharer.yield_share()
        events.append("went on")
    measurer.join()
    assert events == (["measured", "went on"] if yields else ["went on", "measured"])
    seconds = progress.seconds
    assert (
        seconds[WAITING] >= 0.2 * yields and seconds["verify"] + seconds[WAITING] <= seconds["total"] + 0.02
    )


def test_the_peers_leave_the_gpu_only_while_they_compile(lock):
    is_free = {}

    def backend(graph, examples):
        is_free["compiling"] = can_take(lock, fcntl.LOCK_EX)

        def run(*inputs):
            is_free["running"] = can_take(lock, fcntl.LOCK_EX)
            return graph(*inputs)

        return run

    with sharing_unless_compiling(GpuLock(lock)):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert is_free == {"compiling": True, "running": False}
    assert can_take(lock, fcntl.LOCK_EX)


def test_max_autotune_measures_alone(lock, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    monkeypatch.setattr(type(benchmarker), "benchmark_gpu", lambda self, call, **_: call())
    holder = GpuLock(lock)
    with sharing_unless_compiling(holder), locking_benchmarks(holder, "exclusive"):
        assert not benchmarker.benchmark(lambda: can_take(lock, fcntl.LOCK_SH), device="cuda")
        assert holder.mode == "shared"
