import pytest
import torch

from stitch.kernels.loops.loops import Loops
from stitch.profile import ncu
from stitch.profile.results import Counters
from stitch.profile.roofline import locate
from stitch.schedule.plan import Step
from stitch.target.measure import planning_target
from stitch.target.spec import Target

TARGET = Target(bandwidth=1e12, half_flops=1e14)


@pytest.mark.parametrize(
    ("flops", "nbytes", "metrics", "bound"),
    [
        (1e10, 1e6, None, "compute"),
        (1e6, 1e8, None, "memory"),
        (1e3, 1e3, None, "latency"),
        (1e10, 1e6, {ncu.L1: 80, ncu.OCCUPANCY: 12}, "compute"),
        (1e10, 1e6, {ncu.DRAM: 85}, "memory"),
        (1e6, 1e8, {ncu.DRAM: 20, ncu.OCCUPANCY: 10}, "latency"),
        (1e6, 1e8, {ncu.DRAM: 20, ncu.WAITING_FOR_MEMORY: 70}, "latency"),
        (1e6, 1e8, {ncu.DRAM: 20, ncu.WAITING_FOR_MEMORY: 30}, "memory"),
    ],
)
def test_what_bounds_a_step(flops, nbytes, metrics, bound):
    floor = max(flops / TARGET.half_flops, nbytes / TARGET.bandwidth) * 1e6
    names = {"name": "s", "source": "s", "nodes": (), "reads": (), "writes": (), "reason": ""}
    step = Step(**names, strategy=Loops(), flops=int(flops), bytes=int(nbytes), floor_us=floor)
    counters = metrics and Counters(kernel="", grid="", block="", metrics=metrics)
    position = locate(step, 4 * floor, TARGET, counters)
    assert (position.bound, position.share) == (bound, pytest.approx(0.25))


@pytest.mark.gpu
def test_a_machine_is_measured_once_and_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path))
    before = torch.cuda.get_rng_state(), torch.backends.cuda.matmul.allow_tf32
    target = planning_target(torch.device("cuda", 0))
    assert target.measured and target.half_flops > target.fp32_flops > 0
    assert planning_target(torch.device("cuda", 0)) == target
    assert torch.equal(before[0], torch.cuda.get_rng_state())
    assert before[1] == torch.backends.cuda.matmul.allow_tf32
