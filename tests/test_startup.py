import threading

import pytest
import torch

from stitch.startup import starting_gpu


@pytest.mark.parametrize(("device", "starts"), [(None, True), ("cuda", True), ("cpu", False)])
def test_the_gpu_starts_on_another_thread_and_its_failure_is_left_to_the_command(device, starts, monkeypatch):
    threads, escaped = [], []

    def out_of_memory(*_, **__):
        threads.append(threading.current_thread())
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", out_of_memory)
    monkeypatch.setattr(threading, "excepthook", escaped.append)
    with starting_gpu(device):
        pass
    assert [thread.is_alive() for thread in threads] == [False] * starts
    assert not escaped
