"""Jobs for the executors' tests. Each acts only on the process that the test started for it."""

import os
import time

import torch

from stitch.workers.gpu_lock import GpuLock


def whose(payload):
    return os.getpid()


def die(payload):
    os._exit(9)


def sleep(payload):
    time.sleep(payload["seconds"])
    return "woke"


def measure(payload):
    time.sleep(max(payload["at"] - time.time(), 0))
    with GpuLock.of(torch.device("cpu")).exclusive():
        began = time.time()
        time.sleep(0.3)
        return began, time.time()


def double_by_default(payload):
    torch.set_default_dtype(torch.float64)
    return os.getpid()
