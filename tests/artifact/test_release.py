"""What the release stored still opens whole. release/README.txt says how it was written."""

import gzip
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from typer.testing import CliRunner

import stitch
from stitch.artifact.documents import PLAN, REPORT, read_graph
from stitch.bench.results import SuiteResults
from stitch.cli import app
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.stored import read_plan
from stitch.report.model import Report
from stitch.rubrics.tasks import read_tasks
from stitch.target.spec import Target
from stitch.tuning.design import Tuning
from tests.runtime.handmade import Tally, example

RELEASE = Path(__file__).parent / "release"
BUILD = RELEASE / "build"
STEPS = ["project", "attention", "as_float16"]


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_a_builds_plan_graph_and_report_open():
    plan, stored = read_plan(BUILD), yaml.safe_load((BUILD / PLAN).read_text())
    assert [step.name for step in plan.steps] == STEPS
    assert (plan.steps[0].strategy.tile_m, plan.steps[0].strategy.stages) == (64, 18)
    assert plan.buffers.keys() == stored["buffers"].keys() and plan.target.sm_count == 132
    assert [(symbol.name, symbol.high) for symbol in read_graph(BUILD).symbols] == [("length", 192)]
    report = Report.model_validate_json((BUILD / REPORT).read_bytes())
    assert report.verdict == "pass" and [row.name for row in report.steps] == STEPS


def test_a_build_loads_runs_and_can_be_saved_again(tmp_path):
    stitch.load(BUILD, device="cpu").save(tmp_path / "copy")
    fast = stitch.load(tmp_path / "copy", device="cpu")
    model = runpy.run_path(str(RELEASE / "programs/block.py"))["Model"]()
    model.load_state_dict(fast.state_dict())
    for length in (3, 160):
        x = torch.randn(length, 64, dtype=torch.float16)
        torch.testing.assert_close(fast(x), model(x), atol=0.01, rtol=0.01)


def test_a_build_with_state_takes_new_weights():
    model = Tally(seed=1)
    fast = stitch.load(RELEASE / "handmade_build", model.state_dict(), "cpu")
    result, expected = fast(*example(6)), model(*example(6))
    torch.testing.assert_close((result["y"], result["calls"]), (expected["y"], expected["calls"]))


@pytest.mark.parametrize(
    "flags",
    [
        ["--device", "cpu", "--no-sanitizer"],
        pytest.param(["--device", "cpu", "--program", RELEASE / "programs/block.py"], marks=pytest.mark.slow),
        pytest.param(["--device", "cuda", "--require", "gpu"], marks=pytest.mark.gpu),
    ],
)
def test_a_build_passes_verification(flags):
    report = run("verify", BUILD, *flags)
    passed = {check["id"] for check in report["checks"] if check["status"] == "pass"}
    assert report["verdict"] == "pass" and {"includes", "compile", "numbers"} <= passed


def test_the_task_for_a_step_speaks_of_the_releases_headers():
    result = CliRunner().invoke(app, ["task", str(BUILD), "project"])
    assert result.exit_code == 0, result.output
    assert "<stitch/hopper/streaming_matmul.cuh>:" in result.stdout and "void launch_early(" in result.stdout
    assert "launch_pdl" not in result.stdout and "stitch/common/" not in result.stdout


@pytest.fixture
def data(tmp_path):
    copy = shutil.copytree(RELEASE / "data", tmp_path / "data")
    (copy / "files.jsonl").write_bytes(gzip.decompress((copy / "files.jsonl.gz").read_bytes()))
    return copy


def test_a_data_set_opens(data):
    for path in (data / f"{name}.jsonl" for name in ("train", "test", "files")):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        assert [task.model_dump(include=set(lines[0])) for task in read_tasks(path)] == lines
    assert [read_tasks(data / name)[0].headers for name in ("test.jsonl", "files.jsonl")] == [
        "installed",
        "format 1",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test.jsonl", "files.jsonl"])
def test_a_data_sets_answers_are_still_rewarded(data, name):
    (score,) = run("score", "--batch", data / name, "--device", "cpu")["scores"]
    assert score["reward"] > 0, score


def test_a_training_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))
    before = [json.loads(line) for line in Path("run/log.jsonl").read_text().splitlines()]
    flags = ["--recipe", "recipe.yaml", "--device", "cpu", "--set", "sft.steps=3"]
    log = run("train", "sft", "data", "-o", "run", "--resume", *flags)["log"]
    assert log[:2] == before and [line["step"] for line in log] == [1, 2, 3]


def test_a_file_of_results_opens_and_its_tuning_applies():
    stored = json.loads((RELEASE / "bench.json").read_text())["entries"]
    entries = SuiteResults.read(RELEASE / "bench.json").entries
    fields = stored[0].keys() - {"tuning"}
    assert [x.model_dump(include=fields) for x in entries] == [{k: x[k] for k in fields} for x in stored]
    tuning = Tuning.model_validate(entries[0].tuning)
    plan = with_strategies(make_plan(read_graph(BUILD), Target(), tuning.choices), tuning.strategies)
    assert [step.strategy for step in plan.steps] == [step.strategy for step in read_plan(BUILD).steps]
