import fcntl
import threading
import time
from contextlib import closing

import pytest
import torch

from stitch.baselines.locking import alone_for_benchmarks, sharing_unless_compiling
from stitch.report.progress import WAITING, Progress
from stitch.workers.gpu_lock import GpuLock
from tests.workers.locks import can_take


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "gpu.lock"


def test_measuring_takes_the_whole_gpu_and_compiling_none_of_it(lock):
    progress = Progress()
    with progress.taking_turns(lock):
        with progress.stage("compare", gpu="alone"):
            progress.give_way()
            assert not can_take(lock, fcntl.LOCK_SH)
        with progress.stage("verify"):
            with progress.alone():
                assert not can_take(lock, fcntl.LOCK_SH)
            assert can_take(lock, fcntl.LOCK_SH) and not can_take(lock, fcntl.LOCK_EX)
        with progress.stage("compile variants", gpu="unused"):
            assert can_take(lock, fcntl.LOCK_EX)


def test_a_kept_share_lasts_from_one_stage_into_the_next(lock):
    progress = Progress()
    with progress.taking_turns(lock):
        with progress.keeping_a_share():
            with progress.stage("verify"):
                assert can_take(lock, fcntl.LOCK_SH)
            assert not can_take(lock, fcntl.LOCK_EX)
        assert can_take(lock, fcntl.LOCK_EX)
        with progress.stage("time"):
            assert not can_take(lock, fcntl.LOCK_EX)


def test_a_sharer_gives_way_to_one_who_measures_and_its_clock_stops(lock):
    progress, events = Progress(), []

    def measure():
        with closing(GpuLock(lock)) as turns:
            turns.take("alone")
            time.sleep(0.5)
            events.append("measured")

    with progress.taking_turns(lock), progress.stage("verify"):
        measurer = threading.Thread(target=measure)
        measurer.start()
        while can_take(lock.with_suffix(".queue"), fcntl.LOCK_EX):
            time.sleep(0.01)
        progress.give_way()
        events.append("went on")
    measurer.join()
    assert events == ["measured", "went on"]
    seconds = progress.seconds
    assert seconds[WAITING] >= 0.5 and seconds["verify"] + seconds[WAITING] <= seconds["total"] + 0.02


def test_the_peers_leave_the_gpu_only_while_they_compile(lock):
    is_free = {}

    def backend(graph, examples):
        is_free["compiling"] = can_take(lock, fcntl.LOCK_EX)

        def run(*inputs):
            is_free["running"] = can_take(lock, fcntl.LOCK_EX)
            return graph(*inputs)

        return run

    with sharing_unless_compiling(lock):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert is_free == {"compiling": True, "running": False}
    assert can_take(lock, fcntl.LOCK_EX)


def test_max_autotune_measures_alone(lock, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    monkeypatch.setattr(type(benchmarker), "benchmark_gpu", lambda self, call, **_: call())
    with sharing_unless_compiling(lock) as turns, alone_for_benchmarks(turns):
        assert not benchmarker.benchmark(lambda: can_take(lock, fcntl.LOCK_SH), device="cuda")
        assert turns.held == "shared"
