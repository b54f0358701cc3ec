"""Whole builds, through the shim."""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import stitch
from stitch.agents.verifier import Verifier
from stitch.artifact.documents import read_graph
from stitch.artifact.headers import installed_headers, read_headers
from stitch.driver import write
from stitch.driver.build import BuildJob, build, open_job
from stitch.driver.options import BuildOptions
from stitch.driver.store import StoredResult, open_store
from stitch.driver.task import task_text
from stitch.errors import CandidateError, HarnessError, StitchError, UsageError
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.kernels.registry import alternatives, safest
from stitch.planning.stored import read_plan
from stitch.profile import driver
from stitch.profile.job import write_job
from stitch.progress import Progress
from stitch.toolchain.library import compile_library
from stitch.tuning import compile_session
from stitch.tuning.database import TuningDatabase
from stitch.tuning.design import Design
from stitch.tuning.winners import Winner, problem_key
from stitch.verify.results import Verification
from stitch.verify.verifier import Judge

PROGRAM = Path(__file__).parents[1] / "agents/small_program.py"


def run_build(target, device="cpu", program=None, **options):
    program = program or load_program(PROGRAM, ProgramOptions(device=device))
    return build(program, target, BuildOptions(**options), Progress())


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    target = tmp_path_factory.mktemp("builds") / "small"
    return target, run_build(target, cache=False)


@pytest.fixture
def program():
    return load_program(PROGRAM, ProgramOptions(device="cpu"))


@pytest.fixture
def plant(monkeypatch):
    """Makes the generator write a sigmoid for the tanh, in the strategies that `where` picks."""
    generate = compile_session.step_source

    def install(where):
        def with_bug(plan, step):
            text = generate(plan, step)
            return text.replace("op::tanh(", "op::sigmoid(") if where(plan, step) else text

        monkeypatch.setattr(compile_session, "step_source", with_bug)

    return install


def test_the_folder_is_whole_and_computes_the_model(built, program):
    target, report = built
    assert (report.verdict, report.level, report.speedup, report.stored) == ("pass", "host", None, False)
    assert {path.name for path in target.iterdir()} == {
        *("manifest.json", "graph.json", "plan.yaml", "src", "libmodel.so", "stitch.h"),
        *("weights.safetensors", "model_new.py", "report.json", "report.html"),
    }
    assert read_headers(target / "src/include") == installed_headers()
    plan = read_plan(target)
    assert [step.name for step in plan.steps] == [row.name for row in report.steps]
    assert {path.stem for path in (target / "src/steps").iterdir()} == set(plan.by_source)
    assert len(read_graph(target).inputs) == len(plan.steps) == 2
    assert {"capture", "compile", "verify", "total"} <= json.loads((target / "report.json").read_text())[
        "seconds"
    ].keys()
    torch.testing.assert_close(stitch.load(target, device="cpu")(*program.args), program.model(*program.args))


def test_the_task_for_a_step_holds_its_contract_and_its_source(built):
    target, step = built[0], built[1].steps[0].name
    text = task_text(target, step)
    assert f"STITCH_STEP({step}, YourClass)" in text and (target / f"src/steps/{step}.cu").read_text() in text
    with pytest.raises(UsageError, match=f"Its steps are {step}"):
        task_text(target, "nothing")


def test_model_new_makes_and_takes_weights_as_the_model_does(built, program):
    # As KernelBench's evaluator runs it: the text alone, and the same seed for both models.
    scope = {}
    exec((built[0] / "model_new.py").read_text(), scope)
    torch.manual_seed(5)
    model = type(program.model)(32)
    torch.manual_seed(5)
    new = scope["ModelNew"](32)
    torch.testing.assert_close(new(*program.args), model(*program.args))
    new.load_state_dict(program.model.state_dict())
    torch.testing.assert_close(new(*program.args), program.model(*program.args))


def test_compile_reuses_the_stored_build_and_checks_its_own_weights(built, program, monkeypatch):
    monkeypatch.setattr(compile_session, "step_source", None)
    with torch.no_grad():
        program.model.scale.mul_(3)
    fast = stitch.compile(program.model, program.args)
    assert fast.report["stored"] and fast.report["verdict"] == "pass"
    assert any(check["id"].startswith("again.") for check in fast.report["checks"])
    torch.testing.assert_close(fast(*program.args), program.model(*program.args))


def test_a_stored_build_that_fails_with_these_weights_is_not_used(built, program, monkeypatch):
    failure = Verification(verdict="fail", level="host", seed=0, checks=[])
    monkeypatch.setattr(Judge, "verify", Mock(return_value=failure))
    monkeypatch.setattr(BuildJob, "_search", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        run_build(None, program=program)
    Judge.verify.assert_called_once()


def test_a_damaged_result_is_not_found(built, tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path))
    with open_store("key", Progress()) as store:
        store.keep(BuildOptions(), StoredResult(design=Design(), report=built[1]))
        assert store.find(BuildOptions()).report.verdict == "pass"
        (entry,) = tmp_path.glob("builds/*.json")
        entry.write_text(entry.read_text().replace('"level":"host"', '"level":"gpu"'))
        assert store.find(BuildOptions()) is None


def test_a_stored_build_does_not_spare_the_capture_its_check(built, program):
    # The program's text and its graph are as before. Only the eager model shows the change.
    program.model.register_forward_hook(
        lambda _, args, out: out if torch.compiler.is_exporting() else out + 1
    )
    with pytest.raises(StitchError, match="captured"):
        run_build(None, program=program)


def test_a_planted_bug_is_traced_to_its_step_and_repaired(built, plant, tmp_path):
    guilty = built[1].steps[-1].source
    plant(lambda plan, step: step.strategy != safest(plan, step))
    report = run_build(tmp_path / "out", cache=False, budget=1)
    assert [round_.kind for round_ in report.rounds] == ["plan", "repair"]
    assert f"in step {guilty}" in report.rounds[0].outcome
    assert [change.source for change in report.rounds[1].changes] == [guilty]
    assert report.verdict == "pass"


@pytest.mark.slow
def test_a_bug_in_every_strategy_fails_and_leaves_the_previous_build(built, plant):
    target, good = built
    before = contents(target.parent)
    plant(lambda plan, step: True)
    report = run_build(target, cache=False)
    assert (report.exit_status, report.first_wrong_step) == (1, good.steps[-1].name)
    assert contents(target.parent) == before


def test_resume_goes_on_from_the_checkpoint_and_a_plain_build_does_not(program, monkeypatch):
    def interrupted(self, state):
        raise KeyboardInterrupt

    monkeypatch.setattr(Verifier, "compile", interrupted)
    for resume, plans in ((False, True), (True, False), (False, True)):
        progress = Progress()
        with pytest.raises(KeyboardInterrupt):
            build(program, None, BuildOptions(cache=False, resume=resume), progress)
        assert ("plan" in progress.seconds) == plans


def test_a_failure_while_writing_leaves_the_previous_build(built, monkeypatch):
    def disk_full(*arguments):
        raise OSError(28, "No space left on device")

    before = contents(built[0].parent)
    monkeypatch.setattr(write, "write_reports", disk_full)
    with pytest.raises(HarnessError, match="No space left"):
        run_build(built[0])
    assert contents(built[0].parent) == before


def test_compile_raises_unless_verified(program, monkeypatch):
    monkeypatch.setattr(compile_session, "step_source", lambda plan, step: "#error planted")
    places = set()
    for _ in range(2):
        with pytest.raises(CandidateError, match="planted") as caught:
            stitch.compile(program.model, program.args, cache=False)
        places.add(Path(re.search(r"report are in (.*)\.", caught.value.fix)[1]))
    # People debug in that folder, so the next failure leaves it alone.
    assert len(places) == 2 and all((place / "src/model.cpp").is_file() for place in places)


@pytest.mark.parametrize(
    ("options", "message"), [({"bugdet": 1}, "no option bugdet"), ({"budget": -1}, "budget cannot be -1")]
)
def test_compile_names_a_bad_option(program, options, message):
    with pytest.raises(UsageError, match=message):
        stitch.compile(program.model, program.args, **options)


def test_the_profilers_driver_runs_a_stored_job(built, program, tmp_path):
    manifest = stitch.load(built[0], device="cpu").manifest
    library = compile_library(built[0] / "src", None, "sm_90", "host").path
    write_job(tmp_path, library, manifest, program.model.state_dict(), program.args, torch.device("cpu"))
    call, expected = driver.drive(tmp_path, "timeline"), program.model(*program.args)
    result = torch.frombuffer(
        bytearray(ctypes.string_at(call.arguments[-1], expected.nbytes)), dtype=expected.dtype
    )
    torch.testing.assert_close(result.view_as(expected), expected)

    without_torch = "import sys; sys.modules['torch'] = None; from stitch.profile.driver import *; "
    subprocess.run(
        [sys.executable, "-c", f"{without_torch}drive(Path({str(tmp_path)!r}), 'counters')"], check=True
    )


@pytest.mark.gpu
def test_a_build_on_the_gpu_is_tuned_profiled_and_timed(tmp_path):
    report = run_build(tmp_path / "out", "cuda", cache=False)
    assert (report.verdict, report.level) == ("pass", "gpu")
    assert report.speedup and all(step.us for step in report.steps)
    assert report.rounds[1].kind == "optimise" and report.rounds[1].measurements
    assert report.profile.timeline or "Nsys" in report.profile.skipped
    assert report.profile.counters or "NCU" in report.profile.skipped


def test_a_build_takes_known_winners_unless_the_cache_is_off(monkeypatch):
    program = load_program(PROGRAM, ProgramOptions(device="cpu"))
    with open_job(program, None, BuildOptions(cache=False), Progress()) as job:
        plan = job.compiler.plan(job.first_design)
    step = plan.steps[0]
    winner = alternatives(plan, step)[0].strategy
    # A version of its own keeps this winner from the other tests' builds.
    monkeypatch.setattr("stitch.tuning.database.kernels_version", lambda: "a test's")
    database = TuningDatabase.of(plan.target, "cpu", Progress())
    database.keep({problem_key(plan, step.source): Winner(strategy=winner)})
    for use_cache, expected in ((True, winner), (False, step.strategy)):
        with open_job(program, None, BuildOptions(cache=use_cache, budget=0.25), Progress()) as job:
            assert job.first_design.code[step.source].strategy == expected
