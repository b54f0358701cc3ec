import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from stitch.target import measure as measuring
from stitch.target.spec import Target


@pytest.fixture
def measured(tmp_path, monkeypatch):
    measured = []

    def measure(device):
        measured.append(Target(bandwidth=len(measured) + 1))
        time.sleep(0.1)
        return measured[-1]

    monkeypatch.setenv("STITCH_CACHE", str(tmp_path))
    monkeypatch.setattr(measuring, "measure", measure)
    gpu = SimpleNamespace(name="Some GPU", multi_processor_count=2, major=8, minor=6)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    return measured


def test_builds_that_start_together_measure_the_gpu_once(measured, monkeypatch):
    monkeypatch.setattr(measuring, "_is_idle", lambda device: True)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(measuring.planning_target, [torch.device("cuda", 0)] * 4))
    assert found == measured * 4


@pytest.mark.parametrize("busy", [[False], [True, False]], ids=["from the start", "midway"])
def test_the_rates_of_a_busy_gpu_are_neither_used_nor_kept(measured, monkeypatch, busy):
    answers = iter([*busy, True, True])
    monkeypatch.setattr(measuring, "_is_idle", lambda device: next(answers))
    device = torch.device("cuda", 0)
    assert measuring.planning_target(device) == Target(name="Some GPU", arch="sm_86", sm_count=2)
    assert measuring.planning_target(device) == measured[-1]


@pytest.mark.gpu
def test_another_process_makes_the_gpu_busy():
    work = "import torch\nx = torch.ones(4096, 4096).cuda()\nfor _ in range(3000): x @ x; print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", work], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        is_idle = measuring._is_idle(torch.device("cuda", 0))
        other.kill()
    assert not is_idle
