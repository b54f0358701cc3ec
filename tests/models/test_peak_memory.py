"""A built model's peak memory against eager's, for each example program at its full size."""

import gc
from pathlib import Path

import pytest
import torch

from stitch.baselines.pytorch import Baselines
from stitch.frontend.program.load import ProgramOptions, load_program
from tests.support import build_module

PROGRAMS = sorted((Path(__file__).parents[2] / "programs").glob("*.py"))
# Eager's figure leaves out its own cuBLAS workspace, which lasts as long as the process.
WORKSPACE_BYTES = 64e6


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_build_takes_no_more_memory_than_eager(path):
    program = load_program(path, ProgramOptions(device="cuda"))
    baselines = Baselines(program, program.precision, False, program.device, False)
    eager = [baselines.eager_peak_bytes() for _ in range(2)][-1]
    call = (program.args, program.dynamic_shapes)
    built = build_module(program.model, *call, device="cuda", kwargs=program.kwargs)
    inputs = built.manifest.signature.flatten(program.args, program.kwargs)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        built.extension.run(inputs)
    held = sum(x.nbytes for x in (*built.extension.tensors().values(), *inputs))
    peak = held + torch.cuda.max_memory_allocated() - before
    print(f"{path.stem}: {peak / 1e6:.0f} MB, and eager {eager / 1e6:.0f} MB")
    assert peak <= eager + WORKSPACE_BYTES
