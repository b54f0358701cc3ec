import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stitch.bench.results import Results
from tests.support import build_module, capture_module

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks/brief_suite.py"


def test_a_library_that_is_right_only_for_positive_inputs_is_found_out():
    worst_finding, x = runpy.run_path(SCRIPT)["worst_finding"], torch.rand(8, 32)
    extension = build_module(torch.nn.ReLU(), [x]).extension
    same, other = (capture_module(model, [x]) for model in (torch.nn.ReLU(), torch.nn.LeakyReLU()))
    assert not worst_finding(extension, same, x.device).fails
    assert worst_finding(extension, other, x.device).fails


@pytest.mark.slow
def test_each_program_gets_a_row_and_a_crash_costs_only_its_own(tmp_path):
    shutil.copy(ROOT / "tests/agents/small_program.py", tmp_path / "good.py")
    (tmp_path / "crash.py").write_text("import os\nos.abort()\nclass Model: ...\n")
    subprocess.run([sys.executable, SCRIPT, tmp_path, tmp_path / "results.json", "--jobs", "1"], check=True)
    crash, good = Results.read(tmp_path / "results.json").entries
    assert (crash.verdict, good.verdict) == ("error", "pass")
    assert good.interval[0] <= good.speedup <= good.interval[1] and good.best_peer in good.peers
