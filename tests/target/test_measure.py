import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from stitch.target import measure as measuring
from stitch.target.spec import Target


def test_builds_that_start_together_measure_the_gpu_once(tmp_path, monkeypatch):
    measured = []

    def measure(device):
        measured.append(Target(bandwidth=len(measured) + 1))
        time.sleep(0.1)
        return measured[-1]

    monkeypatch.setenv("STITCH_CACHE", str(tmp_path))
    monkeypatch.setattr(measuring, "measure", measure)
    gpu = SimpleNamespace(name="Some GPU", multi_processor_count=2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(measuring.planning_target, [torch.device("cuda", 0)] * 4))
    assert found == measured * 4
