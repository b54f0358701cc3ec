import random
import shutil
from dataclasses import asdict, replace

import pytest
import torch
import yaml

from benchmarks import refit
from stitch.ir import ops
from stitch.kernels.conv.direct import DirectConvolution
from stitch.kernels.conv.direct_tiles import rank_direct_tiles
from stitch.schedule.fusion.direct_convolution import plain_problem
from stitch.target.calibration import H100, load_calibration
from stitch.target.spec import Target
from tests.support import DEVICES, target_for
from tests.target.problems import gemm_step

SHIPPED, EMPTY = Target(), 2.5e-6
# What the synthetic GPU has, as factors of the shipped values.
TRUTH = {
    "launch": {"kernel_seconds": 0.6},
    "gemm": {"sm_bandwidth": 0.7, "start_seconds": 1.5, "cluster_sync_seconds": 1.8},
    "skinny_gemm": {"sm_bandwidth": 0.6, "block_seconds": 1.5, "split_k_seconds": 2},
    "direct_convolution": {"tile_latency_cycles": 1.6},
}


def untimed():
    yield refit.LaunchTiming(problem="kernel_seconds", floor_seconds=1e-7, seconds=0)
    for m, n, k, dtype, _ in refit.GEMMS:
        ranked = refit.configs_of(*gemm_step(m, n, k, dtype.itemsize))
        yield from ranked[:56:5] if ranked[0].group == "gemm" else ranked
    for images, channels, side in [(1, 1, 16), (4, 3, 64), (64, 8, 30), (32, 3, 100)]:
        problem = plain_problem(
            ops.Convolution((1, 1), (0, 0), (1, 1)), (64, channels, 3, 3), (images, side, side)
        )
        for x in rank_direct_tiles(problem, SHIPPED):
            config = DirectConvolution(tile=x.tile, tile_n=x.tile_n, warps=x.warps)
            yield refit.KernelTiming(group="direct_convolution", problem=problem, config=config)


@pytest.fixture(scope="module")
def synthetic():
    groups = {}
    for group, factors in TRUTH.items():
        old = getattr(SHIPPED.calibration, group)
        groups[group] = replace(old, **{name: getattr(old, name) * x for name, x in factors.items()})
    gpu, noise = Target(calibration=replace(SHIPPED.calibration, **groups)), random.Random(0)
    found = refit.Timings(target=SHIPPED, empty_kernel_seconds=[EMPTY], timings=list(untimed()))
    for timing in found.timings:
        overhead = 0 if timing.group == "launch" else EMPTY
        timing.seconds = (timing.estimate(gpu) + overhead) * noise.lognormvariate(0, 0.005)
    return found


def test_saved_timings_give_back_the_constants_that_made_them(synthetic, tmp_path, capsys):
    (saved := tmp_path / "timings.json").write_text(synthetic.model_dump_json())
    data = shutil.copy(H100, tmp_path / "data.yaml")
    refit.main([str(saved), "--saved", "--write"], data)
    old, new, entries = (
        asdict(SHIPPED.calibration),
        asdict(load_calibration(data)),
        yaml.safe_load(data.read_text()),
    )
    for group, factors in TRUTH.items():
        for name, factor in factors.items():
            assert new[group][name] == pytest.approx(old[group][name] * factor, rel=0.1), name
            assert "timings.json" in entries[group][name]["measurement"]
    # No timing depends on this one.
    name = "convolution_store_instructions"
    assert entries["gemm"][name] == yaml.safe_load(H100.read_text())["gemm"][name]
    held_out = [line.split()[-3] for line in capsys.readouterr().out.splitlines() if "held-out" in line]
    assert len(held_out) == 3 and all(float(error.rstrip("%")) < 3 for error in held_out)


def test_nothing_is_overwritten_unasked(synthetic, tmp_path):
    few = synthetic.model_copy(update={"timings": synthetic.timings[:20]})
    (saved := tmp_path / "timings.json").write_text(few.model_dump_json())
    data = shutil.copy(H100, tmp_path / "data.yaml")
    refit.main([str(saved), "--saved"], data)
    with pytest.raises(SystemExit):
        refit.main([str(saved)], data)
    assert data.read_text() == H100.read_text() and saved.read_text() == few.model_dump_json()


def test_the_regret_is_that_of_the_first_choice_and_held_out_fits_never_see_their_problem(synthetic):
    timings = [x.model_copy() for x in synthetic.timings if x.group == "skinny_gemm"]
    model = refit.Refit("skinny_gemm", SHIPPED, timings, EMPTY)
    before, problems = model.held_out_fits(), model.by_problem()
    for position, timing in enumerate(problems[0]):
        timing.seconds = 3e-6 if position == 0 else 2e-6
    assert model.quality([model.old] * len(problems))[2] == pytest.approx(0.5)
    after = model.held_out_fits()
    assert after[0] == before[0] and after[1] != before[1]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_every_model_gets_timings(device):
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    found = refit.Timings(target=target_for(device))
    if not found.target.has("wgmma"):
        pytest.skip("The GEMM models are of sm_90 kernels.")
    refit.time_launches(found, device, count=3, calls=1)
    with device:
        gemms = [(2, 64, 128, refit.HALF, "gate"), (70, 64, 64, refit.TF32, "gelu")]
        model = refit.Sweep(gemms, [(2, 12, 3, 16, 3, 1, refit.TF32, 2)], [(2, 64, 256, 4)])
        inputs = model.inputs()
    next(refit.time_kernels(found, refit.captured(model, inputs, device), device, repeats=1))
    assert refit.Timings.model_validate_json(found.model_dump_json()) == found
    assert {x.group: len(x.timings) for x in refit.refits(found)} == {
        "launch": 3, "skinny_gemm": 3, "gemm": 3, "packed_gemm": 3, "direct_convolution": 3,
    }  # fmt: skip
    assert all(timing.seconds > 0 for timing in found.timings)
