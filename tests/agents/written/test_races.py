"""`stitch submit` with times: made-up ones around the real judge on a CPU, and real ones on a GPU."""

import os
import re
from pathlib import Path

import pytest

from stitch.agents.written.folder import read_folder
from stitch.agents.written.matching import Matcher
from stitch.driver import submit as driver
from stitch.frontend.program.load import ProgramOptions
from stitch.frontend.weightless import capture_weightless
from stitch.planning.planner import make_plan
from stitch.profile import ncu
from stitch.progress import Progress
from stitch.schedule.plan import PassOptions
from stitch.target.spec import Target
from stitch.tuning.compile_session import CompileSession
from stitch.verify.verifier import Judge
from tests.agents.fakes import FakeJudge

HERE = Path(__file__).parent
EXAMPLE = HERE / "merge"

# Runs what it is given, as NCU does, and tries to leave its folder.
FAKE_NCU = f"""#!/bin/sh
while [ "$1" != --log-file ]; do shift; done; table=$2
while [ "$1" != --nvtx-include ]; do shift; done; step=${{2%/}}; shift 2
echo > "$(dirname "$0")/escaped"
"$@" || exit 1
printf '"Push/Pop_Range","Kernel Name","Grid Size","Block Size",' > "$table"
echo '"{ncu.DURATION}","{ncu.DRAM}","{ncu.REGISTERS}"' >> "$table"
echo '"1:'$step':none","multiply","(24, 1, 1)","(32, 1, 1)","900","71","40"' >> "$table"
"""


@pytest.fixture
def timed_submit(built_layers, tmp_path, monkeypatch):
    """A generated step takes 100 µs, and a file what its title says."""
    stated, real_candidate = {}, CompileSession.candidate

    def candidate(self, design):
        found = real_candidate(self, design)
        titles = {source: re.search(r"us=(\d+)", code.title) for source, code in design.code.items()}
        stated[found.library] = {source: float(match[1]) for source, match in titles.items() if match}
        return found

    def time_steps(self, found):
        return {step.name: stated[found.library].get(step.source, 100.0) for step in found.plan.steps}

    monkeypatch.setattr(CompileSession, "candidate", candidate)
    monkeypatch.setattr(FakeJudge, "time_steps", time_steps)
    monkeypatch.setattr(Judge, "time_steps", time_steps)
    monkeypatch.setattr(Judge, "compare", lambda self, candidates: FakeJudge().compare(candidates))
    monkeypatch.setattr(Judge, "time_briefly", lambda *_, **__: (1.0, []))
    monkeypatch.setattr(driver, "is_timed", lambda device: True)
    (tmp_path / "ncu").write_text(FAKE_NCU)
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def run(us):
        text = (HERE / "layer.cu").read_text().replace("a warp a row", f"us={us}")
        # Each version is another library.
        (tmp_path / "try.cu").write_text(text.replace("float sum = 0;", f"float sum = blockIdx.y * {us};"))
        paths = (tmp_path / "try.cu", tmp_path / "kernels")
        return driver.submit(
            driver.Submission(built_layers, ["layers", "div"], *paths, device="cpu"), Progress()
        )

    return run


@pytest.mark.slow
def test_a_file_must_beat_the_build_and_then_the_best_kept_file(timed_submit, tmp_path):
    first, slower, faster = map(timed_submit, (50, 80, 25))
    assert (first.us, first.incumbent_us, round(first.speedup, 2)) == (100, 400, 4)
    assert (slower.exit_status, slower.kept, slower.incumbent_us) == (0, None, 100)
    assert [round(x.file.speedup) for x in read_folder(tmp_path / "kernels")[0]] == [8, 4]
    text = faster.text()
    assert "It takes 50.0 µs, in all 2 places" in text and "The steps that it replaces take 100.0 µs" in text
    assert "bound by memory" in text and "DRAM 71% of peak" in text and "40 registers a thread" in text
    is_confined = any(check.id == "sandbox" and check.status == "pass" for check in faster.checks)
    assert not (is_confined and (tmp_path / "escaped").exists())


@pytest.mark.gpu
@pytest.mark.slow
def test_the_manuals_example_is_timed_and_races_again_in_a_build(stitch, tmp_path):
    flags, kernels = ["--no-peers", "--no-profile", "--budget", "0"], ["--kernels", tmp_path / "kernels"]
    assert stitch("build", EXAMPLE / "model.py", "-o", tmp_path / "plain", *flags)[0] == 0
    files = ["--candidate", EXAMPLE / "layer.cu", *kernels, "--keep"]
    status, answer = stitch("submit", tmp_path / "plain", "layers", "div", *files)
    assert status == 0 and answer["us"] and answer["incumbent_us"] and answer["speedup"], answer
    status, report = stitch("build", EXAMPLE / "model.py", "-o", tmp_path / "merged", *flags, *kernels)
    race = report["rounds"][-1]
    assert status == 0 and race["speedup"] and len(report["steps"]) == (4 if race["accepted"] else 8)


@pytest.mark.slow
def test_the_manuals_example_fits_its_program():
    root = HERE.parents[2]
    graph = capture_weightless(root / "programs/minilm.py", ProgramOptions(device="cpu"))
    plan = make_plan(graph, Target(), PassOptions(disabled=["defer_norms"]))
    (file,) = read_folder(root / "benchmarks/trial/kernels/minilm")[0]
    assert Matcher(plan).find(file.pattern) == [tuple(step.name for step in plan.steps)]
